"""Decodes nsys's global thread IDs, and maps each process's CUDA ordinals to physical GPUs.

Each process numbers its visible GPUs from 0, and nsys's own IDs often differ from both. GPUs are
numbered here by bus address, as nvidia-smi does.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.io.sqlite import NULL, Database
from nsysan.importers.tables import ColumnMapping, Int64Array, is_id

ID_BITS = 24
ID_MASK = 2**ID_BITS - 1


def split_global_id(global_id: int) -> tuple[int, int]:
    """Return the pid and tid. The low 24 bits are the thread, and the next 24 the process."""
    return global_id >> ID_BITS & ID_MASK, global_id & ID_MASK


def extract_pids(global_ids: Int64Array) -> NDArray[np.int32]:
    processes = np.empty(len(global_ids), np.int32)
    np.right_shift(global_ids, ID_BITS, out=processes, casting="unsafe")
    processes &= ID_MASK
    return processes


def map_pid(column: str) -> ColumnMapping:
    """Return a mapping that extracts the process ID from the global ID `column`."""
    return ColumnMapping(
        lambda ids: pd.arrays.IntegerArray(extract_pids(ids), ids == NULL), (column,)
    )


def map_tid(column: str) -> ColumnMapping:
    """Return a mapping that extracts the thread ID from the global ID `column`."""
    return ColumnMapping(lambda ids: pd.arrays.IntegerArray(ids & ID_MASK, ids == NULL), (column,))


_GPU_IDENTITY_ASSUMED = register_warning_code(
    "gpu_identity_assumed", "The export does not say which GPUs each of its processes saw."
)


_BUS_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]")


class _DeviceRow(NamedTuple):
    """A row of the `devices` frame."""

    name: str | None
    compute_capability: str | None
    sm_count: int | None
    memory_bytes: int | None
    peak_bytes_per_second: int | None
    cuda_number: int | None
    bus_address: str | None


def _read_gpus(database: Database) -> dict[int, _DeviceRow]:
    """Read the machine's GPUs, by nsys's ID."""
    listed = database.read_rows(
        "TARGET_INFO_GPU",
        smCount=int,
        id=int,
        deviceId=int,
        cuDevice=int,
        busLocation=str,
        name=str,
        computeMajor=int,
        computeMinor=int,
        totalMemory=int,
        memoryBandwidth=int,
    )
    # Windows also lists display adapters, with no SMs and all with cuDevice 0.
    listed = [row for row in listed if row[0]] or listed
    gpus = {}
    for sms, new_id, old_id, ordinal, bus, name, major, minor, memory, bandwidth in listed:
        if is_id(nsys_id := old_id if new_id is None else new_id):
            gpus[nsys_id] = _DeviceRow(
                name,
                f"{major}.{minor}" if major else None,
                sms or None,
                memory or None,
                bandwidth or None,
                ordinal if is_id(ordinal) else None,
                bus.lower() if bus and _BUS_ADDRESS.fullmatch(bus.lower()) else None,
            )
    return gpus


def _read_gpu_links(database: Database, gpus: dict[int, _DeviceRow]) -> dict[tuple[int, int], int]:
    """Map (pid, CUDA ordinal) to nsys's GPU ID, where the export records it."""
    by_bus = {gpu.bus_address: nsys_id for nsys_id, gpu in gpus.items()}
    oldest = database.read_rows("TARGET_INFO_CUDA_GPU", pid=int, deviceId=int, pciBusId=str)
    newest = database.read_rows("TARGET_INFO_CUDA_DEVICE", pid=int, cudaId=int, gpuId=int)
    links = [(pid, n, by_bus.get(bus.lower())) for pid, n, bus in oldest if bus] + newest
    return {(pid, n): nsys_id for pid, n, nsys_id in links if is_id(nsys_id) and is_id(n)}


def _index_by_bus_address(gpus: dict[int, _DeviceRow]) -> dict[int, int]:
    """Map nsys's IDs to indices in bus order. Without addresses, the IDs are kept."""
    if not all(gpu.bus_address for gpu in gpus.values()):
        return {nsys_id: nsys_id for nsys_id in sorted(gpus)}
    by_bus = sorted(gpus, key=lambda i: (str(gpus[i].bus_address).zfill(16), i))
    return {nsys_id: number for number, nsys_id in enumerate(by_bus)}


class GpuMap:
    """Maps CUDA ordinals to physical GPUs, by the most exact link that the export has."""

    def __init__(self, database: Database) -> None:
        self._database = database
        gpus = _read_gpus(database)
        self._by_process = _read_gpu_links(database, gpus)
        # Some versions leave cuDevice at 0 for every GPU, which tells nothing.
        claims = Counter(gpu.cuda_number for gpu in gpus.values())
        self._by_ordinal = {
            gpu.cuda_number: nsys_id
            for nsys_id, gpu in gpus.items()
            if gpu.cuda_number is not None and claims[gpu.cuda_number] == 1
        }
        self._numbers = _index_by_bus_address(gpus)
        rows = [
            (number, *gpus[nsys_id]._replace(cuda_number=self._find_cuda_ordinal(nsys_id)))
            for nsys_id, number in self._numbers.items()
        ]
        self.devices = pd.DataFrame(rows, columns=["device", *_DeviceRow._fields], dtype=object)

    def _find_cuda_ordinal(self, nsys_id: int) -> int | None:
        """Return the ordinal by which the processes know a GPU, if they all agree."""
        if self._by_process:
            numbers = {n for (_, n), gpu in self._by_process.items() if gpu == nsys_id}
        else:
            numbers = {n for n, gpu in self._by_ordinal.items() if gpu == nsys_id}
        return numbers.pop() if len(numbers) == 1 else None

    def map_ordinals(self, pids: NDArray[np.int32], ordinals: Int64Array) -> Int64Array:
        """Return the physical GPU of each (pid, CUDA ordinal) pair."""
        if len(pids) > 1 and pids.min() == pids.max() and ordinals.min() == ordinals.max():
            return np.full(len(pids), self.map_ordinals(pids[:1], ordinals[:1])[0])
        codes, keys = pd.factorize(pids.astype(np.int64) << 32 | np.clip(ordinals, 0, 2**31 - 1))
        gpus = [self._map_ordinal(*divmod(key, 2**32)) for key in keys.tolist()]
        return np.array(gpus, np.int64)[codes]

    def map_nsys_ids(self, nsys_ids: Int64Array) -> Int64Array:
        """Return the physical GPU of each of nsys's GPU IDs."""
        codes, ids = pd.factorize(nsys_ids)
        return np.array([self._numbers.get(i, i) for i in ids.tolist()], np.int64)[codes]

    def _map_ordinal(self, pid: int, ordinal: int) -> int:
        """Return the GPU number of a process's CUDA `ordinal`, or `ordinal` if unknown."""
        nsys_id = self._by_process.get((pid, ordinal), self._by_ordinal.get(ordinal))
        # With no link, assume CUDA's default for GPUs of one kind: the order of the bus.
        return ordinal if nsys_id is None else self._numbers.get(nsys_id, nsys_id)

    def find_warnings(self) -> Iterator[AnalysisWarning]:
        """Warn if several processes' CUDA ordinals cannot be mapped to physical GPUs."""
        if self._by_process or len(self.devices) < 2:
            return
        users = {
            pid for (pid,) in self._database.read_rows("TARGET_INFO_CUDA_STREAM", processId=int)
        }
        if len(users) > 1:
            yield _GPU_IDENTITY_ASSUMED(
                "This export does not say which GPUs each process saw. If the processes had "
                "different CUDA_VISIBLE_DEVICES, work on different GPUs is counted as one GPU's.",
                "Record and export with Nsight Systems 2025.1 or later.",
            )
