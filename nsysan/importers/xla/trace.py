"""Loads a capture of JAX's profiler as a `Profile`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from nscommon.arrays import concatenate
from nscommon.diagnostics import DROPPED_RECORDS
from nscommon.io.files import InputFile
from nscommon.profile import Capture, Metadata, Profile, Source
from nscommon.units import MAX_DURATION_NS
from nsysan.importers import vocabulary
from nsysan.importers.columns import (
    SPAN,
    extract_group,
    extract_integer,
    find_enclosing,
    map_categories,
    select_outermost,
)
from nsysan.importers.kineto.events import DeviceProperties
from nsysan.importers.kineto.trace import extract_gpu_properties
from nsysan.importers.xla.hlo import build_origins, find_user_files
from nsysan.importers.xla.trace_json import read_trace_json
from nsysan.importers.xla.xplane import INTEGER_STATS, TEXT_STATS, XlaTrace, read_xplane

_WITH_XPLANE = 'jax.profiler.trace("DIRECTORY"), and give its .xplane.pb file'
_CAPTURE = Capture(
    trace=_WITH_XPLANE,
    with_nvtx='jax.profiler.StepTraceAnnotation("train", step_num=step) around each step',
    steady_state="jax.profiler.start_trace() after the first steps have compiled",
    with_memory=_WITH_XPLANE,
    with_operators=_WITH_XPLANE,
)
_GPU_PLANE = re.compile(r"/device:GPU:(\d{1,6})\b")
_STREAM_LINE = re.compile(r"Stream #(\d{1,9})\b")
_TRANSFER = r"^Mem(?:cpy(?:[HDP]2[HDP]|Other)?|set)$"
_MODULE_RUN = ":XLA GPU module"
_HOST_WAIT = r"^np\.asarray\(jax\.Array\)|^(?:\$\S+ \w*)?block_until_ready$|::Await$"
_TRANSFER_REQUEST = r"DevicePut|shard_arg|^np\.asarray|copy_to_host"
_RUNTIME_EVENT = (
    r"::|:XLA GPU|^(?:PjitFunction\(|PJRT_|Memory(?:Dea|A)llocation|<UNKN"
    r"|\w*DevicePut|\w*shard_arg|np\.asarray\(|trace_to_jaxpr|lower_sharding|backend_compile"
    r"|batched_\w+|copy_to_host|pickle_util\.|ExecuteReplicated|ThenExecuteCallback|ArrayImpl\.)"
)
"""The outermost events of JAX and XLA. Host events outside them are the user's annotations."""
_FREQUENT_EVENT = re.compile(
    r"ThreadpoolListener|ParseArguments|Wait for \w+ holds|Thunks::|command_buffer|GpuExecutable::"
    r"|\w*LoadedExecutable|PythonRefManager|ComputeSemaphore|Resolve constant|Build buffer"
)
"""Several of these accompany each call of a compiled function, and none is needed."""
_RUNTIME_THREAD = re.compile(r"tf_|py_xla|Host Threads|pjrt|xla|llvm", re.IGNORECASE)
_MIN_EAGER_MODULE_COUNT, _MAX_EAGER_KERNELS_PER_RUN = 5, 3
_NULLABLE = {pa.int64(): pd.Int64Dtype()}
_LINE = ["device", "stream", "tid", "is_runtime"]
_MEMORY_STATS = ("allocator_name", "allocation_bytes", "bytes_allocated", "addr")
_WORK_STATS = [name for name in (*INTEGER_STATS, *TEXT_STATS) if name not in _MEMORY_STATS]
_EMPTY_TABLE = pa.schema(
    [("line", pa.int32())]
    + [(name, pa.int64()) for name in ("start_ns", "end_ns", *INTEGER_STATS)]
    + [(name, pa.dictionary(pa.int32(), pa.string())) for name in ("event", *TEXT_STATS)]
).empty_table()


def load_xla(file: InputFile) -> Profile:
    """Load one host's `.xplane.pb`, or the JSON that was exported from it."""
    trace = (read_trace_json if file.is_json else read_xplane)(file, _create_event_filter)
    if any("/device:TPU" in name for name in trace.planes):
        raise file.create_error("is a JAX profile of a TPU", "nsysan reads only GPUs. Use XProf.")
    if not any(map(_GPU_PLANE.search, trace.planes)):
        raise file.create_error(
            "is a JAX profile with no GPU: the program ran on a CPU, or CUPTI did not load",
            "Check that jax.devices() lists a GPU and that no other profiler is attached.",
        )
    source = _XlaSource(trace)
    start_ns = trace.planes.get("Task Environment", {}).get("profile_start_time")
    is_dropped = re.search("(?i)dropped|too many", " ".join(trace.diagnostics))
    dropped = DROPPED_RECORDS("The profiler dropped GPU records.", "Record fewer steps.")
    metadata = Metadata(
        kind="timeline",
        format="JAX profiler trace",
        tool="JAX profiler (ROCm)" if source.is_amd else "JAX profiler",
        duration_ns=source.duration_ns or None,
        settings=trace.settings,
        warnings=(dropped,) if is_dropped else (),
        capture=replace(_CAPTURE, is_nvidia=not source.is_amd),
        start_epoch_ns=source.origin_ns or (start_ns if isinstance(start_ns, int) else None),
        began_mid_run=True,
        is_xla=True,
    )
    return Profile(file.display_path, metadata, source)


def _create_event_filter(trace: XlaTrace) -> Callable[[str], bool]:
    """Drop frequent events, and Python calls (`$FILE:LINE NAME`), except waits and the user's.

    The tracer records only base names. The user's files are known from the HLO's full paths.
    """
    user_files = {name for program in trace.programs.values() for name in find_user_files(program)}

    @cache
    def is_selected(name: str) -> bool:
        if not name.startswith("$"):
            return not _FREQUENT_EVENT.match(name)
        trace.settings["python_tracer"] = "true"
        return name[1:].partition(":")[0] in user_files or bool(re.search(_HOST_WAIT, name))

    return is_selected


def _match_events(rows: pd.DataFrame, pattern: str) -> Any:
    """Return a boolean mask of the rows whose event name contains regex `pattern`."""
    names, search = rows["event"].cat, re.compile(pattern).search
    return np.array([bool(search(name)) for name in names.categories], bool)[names.codes]


def _filter_events(rows: pd.DataFrame, pattern: str) -> pd.DataFrame:
    return rows.iloc[np.flatnonzero(_match_events(rows, pattern))]


class _XlaSource(Source):
    def __init__(self, trace: XlaTrace) -> None:
        super().__init__()
        self._trace = trace
        self._table = pa.concat_tables([_EMPTY_TABLE, *trace.batches], promote_options="default")
        trace.batches.clear()
        starts, ends = (self._table[column].to_numpy() for column in SPAN[:2])
        # Old captures count from 1970, and newer ones from the start of the capture.
        middle_ns = int(np.median(starts[::97])) if len(starts) else 0
        self.origin_ns = int(starts[starts > middle_ns / 2].min()) if middle_ns > 10**18 else 0
        is_valid = (starts > self.origin_ns - MAX_DURATION_NS) & (starts <= ends)
        is_valid &= ends < self.origin_ns + MAX_DURATION_NS
        self.duration_ns = int(ends[is_valid].max(initial=self.origin_ns)) - self.origin_ns
        self._lines = pd.DataFrame([_classify_line(*line) for line in trace.lines], columns=_LINE)
        lines = self._table["line"].to_numpy()
        is_work = (self._lines["stream"].to_numpy(int) >= 0)[lines]
        self.dropped["kernels"] = int((is_work & ~is_valid).sum())
        self._is_host = (self._lines["tid"].to_numpy(int) >= 0)[lines] & is_valid
        is_call = self._is_host & self._table["correlation_id"].is_valid().to_numpy()
        self._work = self._select_events(is_work & is_valid, *_LINE[:2], *_WORK_STATS)
        is_span = self._is_host & ~is_call & (starts < ends)
        self._host = self._select_events(is_span, *_LINE[2:], "step_num")
        self._runs = _filter_events(self._host, f"{_MODULE_RUN}$")
        self._calls = self._assign_threads(self._select_events(is_call, "tid", "correlation_id"))
        self.is_amd = bool(_match_events(self._calls, "^hip[A-Z]").any())

    def _select_events(self, mask: Any, *columns: str) -> pd.DataFrame:
        """Return the times and names of some events, with their stats or lines' `columns`."""
        stats = [column for column in columns if column not in _LINE]
        table = self._table.select(["line", "start_ns", "end_ns", "event", *stats]).filter(mask)
        times = {column: table[column].to_numpy() - self.origin_ns for column in SPAN[:2]}
        lines = {c: self._lines[c].to_numpy()[table["line"]] for c in columns if c in _LINE}
        rows = table.select(["event", *stats]).to_pandas(types_mapper=_NULLABLE.get)
        return pd.DataFrame(rows.assign(**times, **lines))

    def read_frame(self, frame: str, columns: Sequence[str]) -> pd.DataFrame:
        builders: dict[str, Callable[[], pd.DataFrame]] = {
            "devices": self._build_devices,
            "kernels": lambda: self._build_kernels(columns),
            "transfers": self._build_transfers,
            "api_calls": self._build_calls,
            "ranges": self._build_ranges,
            "operators": lambda: self._origins[0],
            "python_frames": self._build_python_frames,
            "memory": self._build_memory,
        }
        return builders.get(frame, pd.DataFrame)().assign(pid=0).filter(list(columns))

    def _assign_threads(self, calls: pd.DataFrame) -> pd.DataFrame:
        """Give each call to the thread that caused it.

        CUPTI and XLA can use different IDs for one thread, whose module runs enclose its calls.
        Copies are issued by a thread pool, for the Python thread that last requested a transfer.
        """
        runs_by_thread = dict(list(self._runs.groupby("tid")))
        for _, rows in calls[~calls["tid"].isin(runs_by_thread)].groupby("tid"):
            shares = {
                tid: (find_enclosing(rows.iloc[:1000], runs, None) >= 0).mean()
                for tid, runs in runs_by_thread.items()
            }
            if max(shares.values(), default=0) >= 0.5:
                calls.loc[rows.index, "tid"] = max(shares, key=shares.__getitem__)
        requests = _filter_events(self._host[~self._host["is_runtime"]], _TRANSFER_REQUEST)
        copies = _filter_events(calls[~calls["tid"].isin(runs_by_thread)], _TRANSFER)
        latest = find_enclosing(copies, requests.assign(end_ns=MAX_DURATION_NS), None)
        calls.loc[copies.index[latest >= 0], "tid"] = requests["tid"].to_numpy()[
            latest[latest >= 0]
        ]
        return calls

    def _build_devices(self) -> pd.DataFrame:
        rows = []
        for plane, stats in self._trace.planes.items():
            if match := _GPU_PLANE.search(plane):
                keys = ("memory_size", "compute_cap_major", "compute_cap_minor", "core_count")
                numbers = {key: value for key, value in stats.items() if isinstance(value, int)}
                name = str(stats.get("gpu_device_name") or "") or None
                gpu = DeviceProperties(0, name, *map(numbers.get, keys))
                bandwidth = None if self.is_amd else numbers.get("memory_bandwidth")
                rows.append((int(match[1]), *extract_gpu_properties(gpu, self.is_amd), bandwidth))
        columns = ["device", "name", "compute_capability", "sm_count", "memory_bytes"]
        devices = pd.DataFrame(rows, columns=[*columns, "peak_bytes_per_second"], dtype=object)
        return devices.drop_duplicates("device").assign(cuda_number=lambda gpus: gpus["device"])

    def _build_kernels(self, columns: Sequence[str]) -> pd.DataFrame:
        """Return the non-transfer GPU events, parsing only the details in `columns`."""
        rows: pd.DataFrame = self._work[~_match_events(self._work, _TRANSFER)]
        prefixes = {"registers_per_thread": "regs:"}
        prefixes |= {f"{kind}_shared_bytes": f"{kind}_shared:" for kind in ("static", "dynamic")}
        for level in ("grid", "block"):
            prefixes |= {f"{level}_{a}": f"{level}:" + r"\d+," * n for n, a in enumerate("xyz")}
        for column in prefixes.keys() & set(columns):
            rows[column] = extract_integer(rows["kernel_details"], prefixes[column])
        return rows.assign(name=map_categories(rows["event"], str))

    def _build_transfers(self) -> pd.DataFrame:
        rows = _filter_events(self._work, _TRANSFER)
        details, kinds = rows["memcpy_details"], "|".join(vocabulary.MEMORY_KINDS)
        sizes = pd.Series(extract_integer(details, "size:"), rows.index)
        memset_sizes = pd.Series(extract_integer(rows["memset_details"], "num_bytes:"), rows.index)
        names = pd.Series(map_categories(rows["event"], lambda name: name.replace("2", "to")))
        return rows.assign(
            name=map_categories(names, vocabulary.normalize_transfer_name),
            direction=map_categories(names, lambda name: vocabulary.parse_copy_direction(name[6:])),
            source_memory=extract_group(details, rf"kind_src:({kinds})\b"),
            destination_memory=extract_group(details, rf"kind_dst:({kinds})\b"),
            bytes=sizes.fillna(memset_sizes),
        )

    def _build_calls(self) -> pd.DataFrame:
        """Return the CUDA calls, and JAX's own waits that outlasted all earlier kernels."""
        normalize = partial(_normalize_call_name, set(self._work["event"].unique()))
        calls = self._calls.assign(name=map_categories(self._calls["event"], normalize))
        if (waits := select_outermost(_filter_events(self._host, _HOST_WAIT))).empty:
            return calls
        # A read encloses its copy call. The longer part, before or after that, is the wait.
        copies, spans = (_filter_events(calls, _TRANSFER), waits[SPAN[:2]].to_numpy(copy=True))
        for start, end, row in np.c_[copies[SPAN[:2]], find_enclosing(copies, waits)]:
            if row >= 0 and spans[row, 0] <= start and end <= spans[row, 1]:
                is_before = start - spans[row, 0] > spans[row, 1] - end
                spans[row] = (spans[row, 0], start) if is_before else (end, spans[row, 1])
        waits[SPAN[:2]] = spans
        launches = self._launches[~_match_events(self._launches, _TRANSFER)].sort_values("start_ns")
        counts = np.searchsorted(launches["start_ns"], waits["end_ns"])
        # XLA's threads may still be launching. Only the time after that is a wait for the GPU.
        launched, drained = (launches[c].cummax().to_numpy() for c in ("end_ns", "gpu_end_ns"))
        waits["start_ns"] = np.maximum(waits["start_ns"], concatenate(0, launched)[counts])
        waits = waits[waits["end_ns"] >= concatenate(0, drained)[counts].clip(waits["start_ns"])]
        names = np.where(_match_events(waits, r"^np\."), vocabulary.JAX_READ, vocabulary.JAX_BLOCK)
        return pd.concat([calls.astype({"name": str}), waits.assign(name=names)])

    @cached_property
    def _launches(self) -> pd.DataFrame:
        """The GPU operations with their calls' threads and times, in launch order."""
        calls = self._calls[[*SPAN, "correlation_id"]].drop_duplicates("correlation_id")
        work = self._work.rename(columns={"start_ns": "gpu_start_ns", "end_ns": "gpu_end_ns"})
        launches = work.merge(calls, on="correlation_id")
        return launches.sort_values(["tid", "start_ns", "gpu_start_ns"], ignore_index=True)

    def _build_ranges(self) -> pd.DataFrame:
        """Return the user's annotations, compilations, and the runs of compiled functions."""
        host, runs = self._host[~_match_events(self._host, r"^\$")], self._runs
        is_runtime = _match_events(host, _RUNTIME_EVENT) | host["is_runtime"]
        is_runtime &= host["step_num"].isna()
        annotations = host[~is_runtime]
        is_nested = find_enclosing(annotations, select_outermost(host[is_runtime])) >= 0
        suffixes = (" " + annotations["step_num"].astype("string")).fillna("")
        parts = [
            annotations.assign(name=annotations["event"].astype("string") + suffixes)[~is_nested],
            _filter_events(host, "^backend_compile").assign(name=vocabulary.JAX_COMPILATION),
        ]
        # An un-jitted program runs one small module per primitive, and none of them is a step.
        is_small = len(self._work) <= _MAX_EAGER_KERNELS_PER_RUN * len(runs)
        if not is_small or runs["event"].nunique() < _MIN_EAGER_MODULE_COUNT:
            # One call of a sharded function runs its module on a thread for each GPU.
            calls = select_outermost(_filter_events(host, "^PjitFunction"))
            callers = find_enclosing(runs, calls, None)
            names = runs["event"].astype("string").str.removesuffix(_MODULE_RUN).to_numpy()
            used, firsts = np.unique(callers, return_index=True)
            parts.append(calls.iloc[used[used >= 0]].assign(name=names[firsts[used >= 0]]))
            parts.append(runs.assign(name=names)[callers < 0])
        ranges = pd.concat([part[[*SPAN, "name"]].astype({"name": object}) for part in parts])
        return ranges.assign(style="push_pop")

    @cached_property
    def _origins(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The operations of one call, such as a graph launch, each get an equal part of it."""
        work = self._launches
        by_call = work.groupby("correlation_id")["start_ns"]
        index, count = by_call.cumcount(), by_call.transform("size")
        starts, lengths = work["start_ns"], work["end_ns"] - work["start_ns"]
        runs = find_enclosing(work, self._runs)
        work = work.assign(
            start_ns=starts + lengths * index // count,
            end_ns=starts + lengths * (index + 1) // count,
            run=np.where(runs < 0, -1 - by_call.ngroup(), runs),
        )
        return build_origins(work[work["hlo_module"].notna()], self._trace.programs)

    def _build_python_frames(self) -> pd.DataFrame:
        """Return the Python tracer's frames, and the source lines of HLO instructions."""
        rows = _filter_events(self._host, r"^\$.+\.py:\d{1,9} (?!block_until_ready$)")
        frames = rows[SPAN].assign(
            file=extract_group(rows["event"], r"^\$(.+):\d+ ").astype(object),
            line=extract_integer(rows["event"], r"py:"),
            name=extract_group(rows["event"], r":\d+ (.+)").astype(object),
        )
        types: Any = {"file": object, "name": object, "line": "Int64"}
        return pd.concat([frames, self._origins[1].astype(types)])

    def _build_memory(self) -> pd.DataFrame:
        """Return XLA's GPU allocator events, in which a free has negative bytes."""
        has_size = self._table["allocation_bytes"].is_valid().to_numpy()
        rows = self._select_events(self._is_host & has_size, "tid", *_MEMORY_STATS)
        return rows.assign(
            timestamp_ns=rows["start_ns"],
            device=extract_integer(rows["allocator_name"], r"GPU_(?=\d+_bfc)"),
            bytes=rows["allocation_bytes"] * np.where(_match_events(rows, "Deallocation"), -1, 1),
            allocated_bytes=rows["bytes_allocated"],
            address=rows["addr"],
            kind="device",
            allocator="xla",
        ).dropna(subset="device")


def _classify_line(plane: str, line_id: int, name: str) -> tuple[int, int, int, bool]:
    """Return a line's device, stream and thread, each or -1, and whether XLA owns the thread.

    A GPU's other lines, such as `XLA Ops`, repeat the time of its streams.
    """
    if (gpu := _GPU_PLANE.search(plane)) and (stream := _STREAM_LINE.match(name)):
        return int(gpu[1]), int(stream[1]), -1, False
    return -1, -1, line_id if "/host:CPU" in plane else -1, bool(_RUNTIME_THREAD.match(name))


def _normalize_call_name(kernel_names: set[str], name: str) -> str:
    """XLA names a launch call after its kernel, and a copy call after its direction."""
    if re.search(_TRANSFER, name):
        return f"cu{name.replace('2', 'to').removesuffix('Other')}Async"
    call = None if name in kernel_names else re.match(r"(?:cu|cuda|hip)[A-Z]\w*", name)
    return call[0] if call else "cuLaunchKernel"
