"""Loads a PyTorch profiler trace as a `Profile`."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from nscommon.io.files import InputFile
from nscommon.profile import Capture, Metadata, Profile
from nsysan.importers.kineto.document import NotATraceError, TraceFile
from nsysan.importers.kineto.events import DeviceProperties, TraceHeader
from nsysan.importers.kineto.frames import KinetoSource
from nsysan.importers.kineto.rows import EventIndex, EventKind
from nsysan.importers.recording import parse_recording

_DEVICE_COLUMNS = [
    "name",
    "compute_capability",
    "sm_count",
    "memory_bytes",
    "device",
    "cuda_number",
]
_MIN_THREADS_PER_SM = 1024
"""PyTorch's Python exporter writes the SM count in the field for threads per SM."""
_AMD_BOARDS = {(9, 4, 304, 192): "MI300X", (9, 4, 304, 256): "MI325X"}
"""ROCm may give no name. The architecture, the compute units and the GiB tell these apart."""


def is_amd(header: TraceHeader) -> bool:
    return bool(header.hip_runtime_version) or any(
        (gpu.name or "").startswith(("AMD", "Radeon")) for gpu in header.devices
    )


def _build_devices_frame(header: TraceHeader, used: Collection[int]) -> pd.DataFrame:
    """Match the header's GPUs to the device numbers in `used`, which the GPU events have."""
    amd = is_amd(header)
    listed = {
        gpu.id: extract_gpu_properties(gpu, amd)
        for gpu in header.devices
        if gpu.id is not None and 0 <= gpu.id < 2**31
    }
    rows: list[tuple[object, ...]] = [
        (*listed[number], number, number) for number in sorted(listed)
    ]
    # ROCm's events count the CPUs as devices too, so their numbers are not the header's.
    if len(models := set(listed.values())) == 1 and (amd or not set(used) <= set(listed)):
        rows = [(*facts, number, None) for facts in models for number in sorted(used)] or rows
    return pd.DataFrame(rows, columns=_DEVICE_COLUMNS, dtype=object)


def extract_gpu_properties(
    gpu: DeviceProperties, amd: bool
) -> tuple[str | None, str | None, int | None, int | None]:
    """Return (name, compute capability, SM count, memory bytes), None if unknown."""
    sms, threads = gpu.num_sms, gpu.max_threads_per_multiprocessor
    if not sms and threads and threads < _MIN_THREADS_PER_SM:
        sms = threads
    major, minor, memory = gpu.compute_major, gpu.compute_minor, gpu.total_global_mem
    if not major or minor is None:
        return gpu.name, None, sms, memory
    if not amd:
        return gpu.name, f"{major}.{minor}", sms, memory
    # AMD reports its own architecture's number in the fields for the compute capability.
    if gpu.name and gpu.name != "AMD Radeon Graphics":
        return gpu.name, None, sms, memory
    board = _AMD_BOARDS.get((major, minor, sms or 0, round((memory or 0) / 2**30)))
    return f"AMD Instinct {board}" if board else f"AMD gfx{major}{minor}x", None, sms, memory


_PROFILE = "torch.profiler.profile({})"
_BOTH = "activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
CAPTURE = Capture(
    trace=_PROFILE.format(_BOTH),
    with_nvtx='torch.profiler.record_function("NAME") around each phase, and prof.step()',
    with_os_calls=_PROFILE.format("with_stack=True"),
    with_event_times=Capture.with_event_times,
    with_awaited_events=_PROFILE.format(
        "experimental_config=torch.profiler._ExperimentalConfig(enable_cuda_sync_events=True)"
    ),
    with_graph_nodes=_PROFILE.format(_BOTH),
    with_sm_samples=Capture.with_sm_samples,
    steady_state=_PROFILE.format("schedule=torch.profiler.schedule(wait=5, warmup=2, active=10)"),
    with_all_apis=Capture.with_all_apis,
    with_memory=_PROFILE.format("profile_memory=True"),
    with_operators=_PROFILE.format(f"{_BOTH}, record_shapes=True, with_stack=True"),
)
"""Event timestamps, SM samples and the rarer calls are beyond `torch.profiler`, and need nsys."""
_SINCE_THE_EPOCH = range(10**18, 2**63)
"""From 2001 on. Older traces have no base time, and count from 1970 in each event."""
_MAX_FIRST_CORRELATION_ID = 1000
"""Correlation IDs count calls, so a larger first ID means that the capture began mid-run."""
_LONG_WAIT_NS = 1_000_000
_PYTORCH_KINDS = (
    EventKind.KERNEL,
    EventKind.TRANSFER,
    EventKind.GRAPH,
    EventKind.CALL,
    EventKind.OPERATOR,
    EventKind.ANNOTATION,
)


def load_kineto(file: InputFile) -> Profile | None:
    """Read the GPU work, the calls and the ranges. Operators and stacks are read when needed."""
    try:
        document = TraceFile(file)
    except NotATraceError:
        return None
    scan = EventIndex(document)
    if not any(map(scan.has_events, _PYTORCH_KINDS)):
        raise file.create_error(
            "is JSON with no operators, CUDA calls or kernels from PyTorch's profiler",
            f"Record with {CAPTURE.trace}, and save with export_chrome_trace.",
        )
    header, source = document.header, KinetoSource(scan, document.header.job)
    if source.is_ambiguous:
        raise file.create_error(
            "joins the traces of several ranks, and does not tell their GPUs apart",
            "Give each rank's own trace to nsysan ranks.",
        )
    source.add_frame("devices", _build_devices_frame(header, source.gpus))
    options = {
        "with_stack": header.with_stack or scan.has_events(EventKind.PYTHON),
        "record_shapes": header.record_shapes,
        "profile_memory": header.profile_memory or scan.has_events(EventKind.MEMORY),
    }
    start_ns = (header.base_ns or 0) + source.origin_ns
    metadata = Metadata(
        kind="timeline",
        format="PyTorch profiler trace",
        tool=_format_tool_name(header),
        duration_ns=source.duration_ns or None,
        settings={option: "true" for option, is_enabled in options.items() if is_enabled},
        capture=replace(CAPTURE, is_nvidia=not is_amd(header)),
        start_epoch_ns=start_ns if start_ns in _SINCE_THE_EPOCH else None,
        began_mid_run=_has_delayed_start(source),
        ranks=source.ranks,
        recording=parse_recording(header.recording),
    )
    return Profile(file.display_path, metadata, source)


def _format_tool_name(header: TraceHeader) -> str:
    if header.other.generator == "nsysan":
        return "nsysan timeline"
    return "PyTorch profiler (ROCm)" if is_amd(header) else "PyTorch profiler"


def _has_delayed_start(source: KinetoSource) -> bool:
    """Detect a mid-run start from step numbers, else from correlation IDs or queued work."""
    names = source.read_frame("ranges", ["name"])["name"].cat.categories
    if any(name.startswith("ProfilerStep#") for name in names):
        return "ProfilerStep#0" not in names
    calls = source.read_frame("api_calls", ["end_ns", "correlation_id"]).dropna()
    starts = source.read_frame("kernels", ["start_ns", "end_ns", "correlation_id"]).nsmallest(
        2, "start_ns"
    )
    first = starts.merge(calls, on="correlation_id", suffixes=("", "_call"))
    since = np.maximum(first["end_ns_call"], first["end_ns"].shift(fill_value=0))
    is_queued = (first["start_ns"] - since > _LONG_WAIT_NS).any()
    return bool(
        is_queued or (len(calls) and calls["correlation_id"].min() > _MAX_FIRST_CORRELATION_ID)
    )
