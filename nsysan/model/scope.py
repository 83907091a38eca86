"""The window and GPUs that an analysis covers, and checks that the profile supports them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import MissingData, UsageError
from nscommon.kernels import shorten_kernel_name
from nscommon.profile import Capture, Profile
from nscommon.units import format_time, pluralize
from nsysan.model.arrays import filter_rows, map_batches
from nsysan.model.gpu.operations import FRAMES, get_call_extent, list_used_gpus
from nsysan.model.gpu_usage import find_minor_gpus, warn_minor_gpus
from nsysan.model.intervals import Mask
from nsysan.model.lost_records import warn_lost_records
from nsysan.model.windows import Window, check_window, resolve_window

_MAX_LISTED_NAMES = 3

_WARN_OVERLONG_RECORDS = register_warning_code(
    "overlong_records", "Some GPU records have impossible end times, and were shortened."
)
_WARN_GPU_CLOCK_SHIFTED = register_warning_code(
    "gpu_clock_shifted", "A GPU's clock disagrees with the host's, and its records were moved."
)
_WARN_CLOCKS_DISAGREE = register_warning_code(
    "clocks_disagree",
    "A GPU's clock disagrees with the host's in a way that no constant offset corrects.",
    decisive=True,
)


def has_unusable_clock(profile: Profile, gpu: int) -> bool:
    """Return True if the GPU's timestamps cannot be related to the host's."""
    rows = profile.frame("corrections")
    return bool(((rows["kind"] == "unusable_clock") & (rows["device"] == gpu)).any())


def warn_corrections(profile: Profile, gpus: Sequence[int]) -> Iterator[AnalysisWarning]:
    """Yield warnings on the clock disagreements and overlong records of `gpus`."""
    rows = profile.frame("corrections")
    rows = rows[rows["device"].isin(gpus)]
    next_step = "Record a shorter run, with the newest profiler and driver, to compare."
    if (rows["kind"] == "unusable_clock").any():
        yield _WARN_CLOCKS_DISAGREE(
            "The GPU's clock and the host's disagree: work starts before its launch, or ends after "
            "the wait for it, and no constant offset corrects both. Idle time is given no cause.",
            next_step,
        )
    if len(shifts := rows["change_ns"][rows["kind"] == "clock"]):
        largest_ns = int(max(shifts, key=abs))
        yield _WARN_GPU_CLOCK_SHIFTED(
            f"The GPU's clock and the host's disagree: the GPU's is {format_time(abs(largest_ns))} "
            f"{'behind' if largest_ns > 0 else 'ahead'}. Its records were moved to lie between "
            "their launches and synchronizations, so launch latencies are estimates.",
            next_step,
        )
    if len(shortened := rows[rows["kind"] == "overlong"]):
        names = [shorten_kernel_name(name, 48) for name in shortened["name"].dropna().unique()]
        listed = ", ".join(names[:_MAX_LISTED_NAMES]) + " and others" * (
            len(names) > _MAX_LISTED_NAMES
        )
        yield _WARN_OVERLONG_RECORDS(
            f"{pluralize(len(shortened), 'GPU record')} cannot be correct, ending after later work "
            f"on the stream or after a completed synchronization: {listed or 'a CUDA graph'}. With "
            "the median duration substituted, "
            f"{format_time(-int(shortened['change_ns'].sum()))} are left out.",
            next_step,
        )


_WARN_NO_GPU_WORK = register_warning_code(
    "no_gpu_work", "The profile has no GPU work.", decisive=True
)
_WARN_INVALID_TIMESTAMPS = register_warning_code(
    "invalid_timestamps",
    "Some GPU records have invalid timestamps, and are left out.",
    decisive=True,
)
_WARN_GRAPHS_HIDE_KERNELS = register_warning_code(
    "graphs_hide_kernels", "CUDA graphs were traced as a whole, which hides their kernels."
)


class GpuIdentity(NamedTuple):
    """The CUDA device number and PCI address of a GPU, where the profile records them."""

    cuda_number: int | None = None
    bus_address: str | None = None


@dataclass(frozen=True)
class Scope:
    """The resolved window and GPUs. It does not reference the profile, so results stay small."""

    path: str
    tool: str
    window: Window | None
    """None for a saved summary, which has no times."""
    gpus: Mapping[int, str]
    """The names of the selected GPUs that ran work."""
    unused_gpus: Mapping[int, str]
    warnings: tuple[AnalysisWarning, ...]
    capture: Capture
    """The commands that record what the profile lacks."""
    minor_gpus: Mapping[int, str] = field(default_factory=dict)
    """GPUs with negligible work. They are in `gpus` only if selected explicitly."""
    identities: Mapping[int, GpuIdentity] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The profile's file name, without its directory."""
        return PurePath(self.path).name

    @property
    def span(self) -> Window:
        """The window, which must exist."""
        assert self.window is not None
        return self.window

    def mark_selected_gpus(self, work: pd.DataFrame) -> Mask:
        """Return a mask of the operations in `work` that ran on the selected GPUs."""
        devices = work["device"].to_numpy()
        return map_batches(lambda batch: np.isin(batch, list(self.gpus)), devices)

    def filter_operations(self, work: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `work` that ran on the selected GPUs."""
        return filter_rows(work, self.mark_selected_gpus(work))


def build_summary_scope(profile: Profile) -> Scope:
    """Build the scope of a saved summary, which has no window and no GPUs."""
    require_totals(profile)
    metadata = profile.metadata
    return Scope(profile.path, metadata.tool, None, {}, {}, metadata.warnings, metadata.capture)


def build_timeline_scope(
    profile: Profile, window: str, device: int | None, *, needs_work: bool = True
) -> Scope:
    """Check that `profile` is a timeline with GPU work, and resolve `window` and `device`."""
    check_window(window)
    require_timeline(profile)
    used = list_used_gpus(profile)
    if needs_work and not used:
        raise create_no_gpu_work_error(profile)
    devices = profile.frame("devices", "device", "name").dropna()
    names = dict(zip(devices["device"].tolist(), devices["name"].tolist(), strict=True))
    identities = _read_gpu_identities(profile)
    if device is not None and device not in used:
        choices = ", ".join(format_gpu_label(gpu, identities) for gpu in used)
        raise (MissingData if device in names else UsageError)(
            profile.path,
            f"has no work on GPU {device}",
            f"Choose --device from: {choices or 'none'}.",
        )
    resolved = resolve_window(profile, window, device)
    used_names = {gpu: names.get(gpu) or "unknown GPU" for gpu in used}
    minor = (
        {gpu: used_names[gpu] for gpu in find_minor_gpus(profile)}
        if device is None and used[1:]
        else {}
    )
    selected_gpus = [gpu for gpu in used if device in (None, gpu) and gpu not in minor]
    lost = warn_lost_records(profile, selected_gpus, resolved.intervals)
    return Scope(
        profile.path,
        profile.metadata.tool,
        resolved,
        {gpu: used_names[gpu] for gpu in selected_gpus},
        {gpu: name for gpu, name in names.items() if gpu not in used},
        (
            *lost,
            *warn_corrections(profile, selected_gpus),
            *profile.metadata.warnings,
            *_warn_invalid_timestamps(profile),
            *resolved.warnings,
            *warn_minor_gpus(profile, minor),
        ),
        profile.metadata.capture,
        minor,
        identities,
    )


def _read_gpu_identities(profile: Profile) -> dict[int, GpuIdentity]:
    listed = profile.frame("devices", "device", *GpuIdentity._fields)
    rows = listed.to_numpy(object, na_value=cast(Any, None)).tolist()
    return {gpu: GpuIdentity(*identity) for gpu, *identity in rows}


def format_gpu_label(gpu: int, identities: Mapping[int, GpuIdentity]) -> str:
    """Return a label such as `1 (cuda:0, 0000:41:00.0)`."""
    number, address = identities.get(gpu, GpuIdentity())
    known = ", ".join(filter(None, [None if number is None else f"cuda:{number}", address]))
    return f"{gpu} ({known})" if known else str(gpu)


def require_totals(profile: Profile) -> None:
    """Raise MissingData for a saved summary that has no GPU totals."""
    if profile.frame("summaries", "kind")["kind"].eq("range").all():
        raise MissingData(
            profile.path,
            "holds only the host times of NVTX ranges, and nothing about the GPU",
            "Give the .nsys-rep or .sqlite that it was printed from, or print the kernels too: "
            "nsys stats --report cuda_gpu_kern_sum,cuda_api_sum REPORT.nsys-rep",
        )


def require_timeline(profile: Profile) -> None:
    """Raise MissingData if the profile is a saved summary or holds only counters."""
    if profile.metadata.kind == "summary":
        require_totals(profile)
        raise MissingData(
            profile.path,
            "is a saved summary: it has totals per name, but no timestamps, so it cannot "
            "show utilization, idle time, launch delays or timers",
            "nsysan summary and nsysan events --measured can use it; for the rest, record with: "
            + profile.metadata.capture.trace,
        )
    if profile.metadata.kind == "counters":
        raise MissingData(
            profile.path,
            "holds counters, and no timeline",
            f"Use ncuan on it, or record a timeline with: {profile.metadata.capture.trace}",
        )


def create_no_gpu_work_error(profile: Profile) -> MissingData:
    """Return the error for a profile without GPU work, with the likely cause."""
    metadata = profile.metadata
    reasons = [w.message.rstrip(".") for w in metadata.warnings if w.code == "tracing_failed"]
    advice = "Record"
    if invalid := sum(map(profile.count_dropped_rows, FRAMES)):
        reasons.append(f"all of its {pluralize(invalid, 'GPU record')} have invalid timestamps")
    elif get_call_extent(profile):
        reasons.append("CUDA was called, but no kernel, copy or memset was recorded")
        advice = "Check that the program launches work and waits for it before it exits, and record"
    elif reasons:
        advice = "Use an nsys that supports this GPU and driver, and record"
    elif "traced" in metadata.settings and "Cuda" not in metadata.settings["traced"]:
        reasons.append("CUDA was not traced")
    else:
        reasons.append("it has no CUDA calls either, so CUDA was not traced or not used")
    return MissingData(
        profile.path,
        f"has no GPU activity ({'; '.join([*reasons, *metadata.hints])})",
        f"{advice} with: {profile.metadata.capture.trace}",
    )


def warn_no_gpu_work(profile: Profile, scope: Scope) -> Iterator[AnalysisWarning]:
    """Yield a warning if `scope` has no GPU work, for analyses that can run without any."""
    if not scope.gpus:
        absent = create_no_gpu_work_error(profile)
        yield _WARN_NO_GPU_WORK(f"The profile {absent.cause}.", absent.next_step)


def _warn_invalid_timestamps(profile: Profile) -> Iterator[AnalysisWarning]:
    if invalid := sum(map(profile.count_dropped_rows, FRAMES)):
        yield _WARN_INVALID_TIMESTAMPS(
            f"Left out: {pluralize(invalid, 'GPU record')} with invalid timestamps. The GPU was "
            "busier than shown.",
            "Record again, and synchronize before the program exits or resets the device.",
        )


def warn_hidden_kernels(profile: Profile) -> Iterator[AnalysisWarning]:
    """Yield a warning if CUDA graphs were traced as a whole, without their kernels."""
    if graphs := len(profile.frame("graphs", "start_ns")):
        yield _WARN_GRAPHS_HIDE_KERNELS(
            f"The profile has {pluralize(graphs, 'CUDA graph execution')} traced as a whole. Each "
            "counts as compute from start to end; its kernels, and any gaps between them, are "
            "hidden.",
            f"To see them, record with: {profile.metadata.capture.with_graph_nodes}",
        )
