"""Nsight Systems' SQLite exports, from 2019 on. Columns come and go, so all are taken by name."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.io.sqlite import NULL, Database
from nscommon.profile import Profile
from nscommon.units import MAX_DURATION_NS, pluralize
from nsysan.importers import vocabulary
from nsysan.importers.columns import to_categorical
from nsysan.importers.nsys.identifiers import (
    GpuMap,
    extract_pids,
    map_pid,
    map_tid,
    split_global_id,
)
from nsysan.importers.nsys.metadata import read_metadata, read_time_origin
from nsysan.importers.nsys.nvtx import map_nvtx_ranges
from nsysan.importers.tables import (
    LAUNCH_SHAPE,
    ColumnMapping,
    Int64Array,
    TableMapping,
    TableSource,
    build_streams_frame,
    map_constant,
    map_enum,
    map_integer,
    to_nullable_ids,
)

_GRAPHICS_WORK = register_warning_code(
    "graphics_work", "The GPU also ran graphics work, which counts as busy time."
)
_GRAPHICS_TABLES = {
    "OPENGL_WORKLOAD": "OpenGL",
    "VULKAN_WORKLOAD": "Vulkan",
    "DX12_WORKLOAD": "DirectX 12",
}


def _map_graphics_tables(gpus: GpuMap) -> list[TableMapping]:
    """Map OpenGL, Vulkan and DirectX work, for `graphics` and, as busy time, for `kernels`."""

    def map_device(ids: Int64Array) -> pd.arrays.IntegerArray:
        return to_nullable_ids(gpus.map_nsys_ids(np.maximum(ids, 0)), small=True)

    fields = {"device": ColumnMapping(map_device, ("gpu",)), "pid": map_pid("globalTid")}
    return [
        TableMapping(
            table, {**fields, "api": map_constant(api), "name": map_constant(f"[{api} workload]")}
        )
        for table, api in _GRAPHICS_TABLES.items()
    ]


def _find_graphics_warnings(database: Database) -> Iterator[AnalysisWarning]:
    """Warn if the GPU also ran graphics workloads, which count as busy time."""
    workloads = [
        pluralize(count, f"{api} workload")
        for table, api in _GRAPHICS_TABLES.items()
        if table in database.tables
        and (count := database.run_query(f"SELECT count(*) FROM {table}")[0][0])
    ]
    if workloads:
        yield _GRAPHICS_WORK(
            f"The GPU also ran {' and '.join(workloads)}. They count as busy time, and "
            "are listed among the kernels. The idle time before them has no known cause.",
            "To see what each draws, open the report in Nsight Systems.",
        )


_CUPTI = "CUPTI_ACTIVITY_KIND_"
# Event classes that are not calls: the second row that carries a CUDA call's backtrace, and the
# marks of where the tracing of OS calls started and finished.
_NOT_CALLS = {_CUPTI + "RUNTIME": (67,), "OSRT_API": (31, 32)}
_MAX_LAUNCH_NAMES = 100
_MEMORY_KINDS = dict(enumerate(vocabulary.MEMORY_KINDS))
_FREE = 1
_MPI_TABLES = [f"MPI_{kind}_EVENTS" for kind in ("P2P", "COLLECTIVES", "START_WAIT", "OTHER")]
_SAMPLED = {
    "sm_active": re.compile(r"SMs? Active\b", re.IGNORECASE),
    "tensor_active": re.compile(r"Tensor Active\b", re.IGNORECASE),
}
_GPU_IN_TYPE_ID = 0xFF


def load_nsys(database: Database) -> Profile:
    """Open an export. Only its small tables are read now."""
    gpus = GpuMap(database)
    origin_ns = read_time_origin(database)
    source = TableSource(
        database,
        _MappingBuilder(database, gpus, origin_ns).build_mappings(),
        {"devices": gpus.devices, "streams": _read_streams(database)},
        origin_ns,
        (
            "globalTid" if "globalTid" in database.get_columns(_CUPTI + "RUNTIME") else "NULL",
            split_global_id,
        ),
        _build_launch_condition(database),
    )
    warnings = (*gpus.find_warnings(), *_find_graphics_warnings(database))
    return Profile(database.file.display_path, read_metadata(database, warnings), source)


def _build_launch_condition(database: Database) -> str | None:
    """Build SQL that is true for launch calls. Comparisons take a third of the time of `IN`."""
    names = "SELECT id FROM StringIds WHERE value GLOB 'cu*Launch*' AND typeof(id) = 'integer'"
    if "nameId" not in database.get_columns(_CUPTI + "RUNTIME"):
        return None
    ids = database.run_query(names)
    if len(ids) > _MAX_LAUNCH_NAMES:
        return None
    return " OR ".join(f"nameId = {number}" for (number,) in ids) or "0"


def _read_streams(database: Database) -> pd.DataFrame:
    ids = {"processId": int, "contextId": int}
    flags = database.read_rows("TARGET_INFO_CUDA_STREAM", **ids, streamId=int, flag=int)
    streams = {
        (pid, stream): (vocabulary.STREAM_KINDS.get(flag), context)
        for pid, context, stream, flag in flags
    }
    defaults = database.read_rows("TARGET_INFO_CUDA_NULL_STREAM", **ids, streamId=int)
    defaults += database.read_rows("TARGET_INFO_CUDA_CONTEXT_INFO", **ids, nullStreamId=int)
    streams |= {(pid, stream): ("default", context) for pid, context, stream in defaults}
    return build_streams_frame(streams)


class _MappingBuilder:
    def __init__(self, database: Database, gpus: GpuMap, origin_ns: int) -> None:
        self._database = database
        self._gpus = gpus
        self._origin_ns = origin_ns

    def build_mappings(self) -> Mapping[str, Sequence[TableMapping]]:
        """Map each frame's name to the SQLite tables and columns that fill it."""
        on_gpu = {
            "device": ColumnMapping(
                lambda ordinal, pid: to_nullable_ids(
                    self._gpus.map_ordinals(extract_pids(pid), ordinal), small=True
                ),
                ("deviceId", "globalPid"),
            ),
            "pid": map_pid("globalPid"),
            "stream": map_integer("streamId", small=True),
            "correlation_id": map_integer("correlationId"),
            "context": map_integer("contextId", small=True),
        }
        on_host = {
            "pid": map_pid("globalTid"),
            "tid": map_tid("globalTid"),
            "name": self._map_name("nameId"),
        }
        event = ColumnMapping(
            lambda ids: to_nullable_ids(np.where(ids == vocabulary.NO_ID, NULL, ids)), ("eventId",)
        )
        kernel_columns = self._database.get_columns(_CUPTI + "KERNEL")
        kernel_name = "demangledName" if "demangledName" in kernel_columns else "shortName"
        copy = {
            "name": map_enum(
                "copyKind",
                {
                    kind: vocabulary.format_copy_name(to)
                    for kind, to in vocabulary.DIRECTIONS.items()
                },
                vocabulary.format_copy_name(None),
            ),
            "direction": map_enum("copyKind", vocabulary.DIRECTIONS),
            "source_memory": map_enum("srcKind", _MEMORY_KINDS),
            "destination_memory": map_enum("dstKind", _MEMORY_KINDS),
            "migration_cause": map_enum("migrationCause", vocabulary.MIGRATION_CAUSES),
            "bytes": map_integer("bytes"),
        }
        memset = {
            "name": map_constant(vocabulary.MEMSET),
            "destination_memory": map_enum("memKind", _MEMORY_KINDS),
            "bytes": map_integer("bytes"),
        }
        call = {
            "name": self._map_name("nameId", vocabulary.strip_api_version),
            "correlation_id": map_integer("correlationId"),
            "return_value": map_integer("returnValue", small=True),
        }
        mpi_call = {"name": self._map_name("textId"), "bytes": map_integer("size")}
        stamp = {
            "timestamp_ns": ColumnMapping(self._convert_event_times, ("timestamp",)),
            "event_id": event,
        }
        return {
            "kernels": [
                TableMapping(
                    _CUPTI + "KERNEL", on_gpu | LAUNCH_SHAPE | {"name": self._map_name(kernel_name)}
                ),
                *_map_graphics_tables(self._gpus),
            ],
            "transfers": [
                TableMapping(_CUPTI + "MEMCPY", on_gpu | copy),
                TableMapping(_CUPTI + "MEMSET", on_gpu | memset),
            ],
            "graphs": [
                TableMapping(_CUPTI + "GRAPH_TRACE", on_gpu | {"graph_id": map_integer("graphId")})
            ],
            "api_calls": [self._map_calls(_CUPTI + "RUNTIME", on_host | call)],
            "os_calls": [self._map_calls("OSRT_API", on_host)],
            "mpi_calls": [TableMapping(table, on_host | mpi_call) for table in _MPI_TABLES],
            "host_callbacks": [TableMapping(_CUPTI + "GRAPH_HOST_NODE_AND_HOST_LAUNCH", on_gpu)],
            "graphics": _map_graphics_tables(self._gpus),
            "memory": [self._map_memory(on_gpu)],
            "ranges": [map_nvtx_ranges(self._database)],
            "events": [TableMapping(_CUPTI + "CUDA_EVENT", on_gpu | stamp, timed=False)],
            "syncs": [TableMapping(_CUPTI + "SYNCHRONIZATION", on_gpu | {"event_id": event})],
            "samples": self._map_samples(),
            **self._map_overhead(on_host),
        }

    def _map_calls(self, table: str, fields: Mapping[str, ColumnMapping]) -> TableMapping:
        """Return the mapping of `table`, excluding event classes that are not calls."""
        if "eventClass" not in self._database.get_columns(table):
            return TableMapping(table, fields)
        return TableMapping(table, fields, excluded_values=("eventClass", _NOT_CALLS[table]))

    def _map_memory(self, on_gpu: Mapping[str, ColumnMapping]) -> TableMapping:
        """Return the mapping of allocation events, in which a free has negative bytes."""

        def to_signed_size(size: Int64Array, operation: Int64Array) -> pd.arrays.IntegerArray:
            return pd.arrays.IntegerArray(np.where(operation == _FREE, -size, size), size < 0)

        fields = {
            **on_gpu,
            "timestamp_ns": ColumnMapping(lambda times: times - self._origin_ns, ("start",)),
            "bytes": ColumnMapping(to_signed_size, ("bytes", "memoryOperationType")),
            "kind": map_enum("memKind", _MEMORY_KINDS),
            "address": map_integer("address"),
            "allocator": map_constant("cuda"),
        }
        return TableMapping(
            "CUDA_GPU_MEMORY_USAGE_EVENTS", fields, "start IS NOT NULL", timed=False
        )

    def _read_strings(self, ids: Sequence[int]) -> dict[int, str]:
        return self._database.read_strings("StringIds", "id", ids)

    def _map_name(self, column: str, normalize: Callable[[str], str] = str) -> ColumnMapping:
        """Return a mapping from the string IDs in `column` to normalized names."""

        def lookup_names(ids: list[int]) -> dict[int, str]:
            strings = self._read_strings(ids)
            return {i: normalize(strings.get(i, "(unnamed)")) for i in ids}

        return ColumnMapping(lambda ids: to_categorical(ids, lookup_names), (column,))

    def _convert_event_times(self, timestamps: Int64Array) -> pd.arrays.IntegerArray:
        """Return times relative to the origin; NA if not positive or out of range."""
        # Without --cuda-event-trace=true the column holds zeros.
        times = timestamps - self._origin_ns
        return pd.arrays.IntegerArray(times, (timestamps <= 0) | (np.abs(times) > MAX_DURATION_NS))

    def _map_overhead(self, on_host: Mapping[str, ColumnMapping]) -> dict[str, list[TableMapping]]:
        """Split overhead records between `profiler_overhead` and `cuda_overhead`."""
        # Before schema 3.24, CUDA's own costs are among the profiler's, so sort them by name.
        layouts: dict[str, list[TableMapping]] = {"profiler_overhead": [], "cuda_overhead": []}
        for table in ("PROFILER_OVERHEAD", _CUPTI + "OVERHEAD"):
            if "nameId" not in self._database.get_columns(table):
                continue
            used = self._database.run_query(f"SELECT DISTINCT CAST(nameId AS INT) FROM {table}")
            names = self._read_strings([name_id for (name_id,) in used])
            kinds = {
                i: kind for i, n in names.items() if (kind := vocabulary.classify_cuda_overhead(n))
            }
            is_cudas = f"nameId IN ({', '.join(map(str, kinds))})"
            fields = {**on_host, "kind": map_enum("nameId", kinds)}
            layouts["cuda_overhead"].append(TableMapping(table, fields, is_cudas))
            layouts["profiler_overhead"].append(TableMapping(table, on_host, f"NOT {is_cudas}"))
        return layouts

    def _map_samples(self) -> list[TableMapping]:
        """Return the mapping of known sampled GPU metrics, as fractions, or []."""
        # Metric ids differ between GPUs, so a metric is identified by both.
        known = self._database.read_rows(
            "TARGET_INFO_GPU_METRICS", typeId=int, metricId=int, metricName=str
        )
        metrics = {
            (type_id & _GPU_IN_TYPE_ID, metric): name
            for type_id, metric, label in known
            for name, pattern in _SAMPLED.items()
            if type_id is not None and metric is not None and pattern.match(label or "")
        }
        if not metrics:
            return []
        names = {metric << 8 | gpu: name for (gpu, metric), name in metrics.items()}
        fields = {
            "timestamp_ns": ColumnMapping(lambda times: times - self._origin_ns, ("timestamp",)),
            "device": ColumnMapping(
                lambda ids: to_nullable_ids(
                    self._gpus.map_nsys_ids(ids & _GPU_IN_TYPE_ID), small=True
                ),
                ("typeId",),
            ),
            "name": ColumnMapping(
                lambda ids, metrics: to_categorical(
                    metrics << 8 | ids & _GPU_IN_TYPE_ID, lambda _: names
                ),
                ("typeId", "metricId"),
            ),
            "value": ColumnMapping(lambda percent: percent / 100, ("value",)),
        }
        where = " OR ".join(
            f"(metricId = {metric} AND typeId & {_GPU_IN_TYPE_ID} = {gpu})"
            for gpu, metric in metrics
        )
        return [TableMapping("GPU_METRICS", fields, f"({where}) AND value >= 0", timed=False)]
