"""Aligns profiles on one clock, and selects the interval of each that a timeline shows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.profile import Profile
from nscommon.result import Result
from nscommon.units import format_quantity
from nsysan.distributed.clocks import align_clocks
from nsysan.distributed.record import build_rank_records
from nsysan.model.gpu.operations import compute_extents
from nsysan.model.intervals import Intervals
from nsysan.model.processes import list_ranks
from nsysan.model.scope import Scope, warn_hidden_kernels, warn_no_gpu_work
from nsysan.model.steps.detection import open_view
from nsysan.model.view import View
from nsysan.model.windows import NAMED_WINDOWS, Window, resolve_window

_LARGE_BYTES = 500 * 10**6
"""A browser's tab has about 2 GB, and Perfetto takes a few times the size of the JSON."""

_WARN_SEPARATE_CLOCKS = register_warning_code(
    "separate_clocks", "A timeline's profiles share no clock, so each begins at zero."
)
_WARN_LARGE_TIMELINE = register_warning_code(
    "large_timeline", "A timeline may be too large for Perfetto to open in a browser."
)


@dataclass(frozen=True, repr=False)
class TimelineExport(Result):
    """A description of the file that `timeline` wrote."""

    output: str
    json_bytes: int
    """Before compression."""
    scopes: tuple[Scope, ...]
    shared_clock: bool
    tracks: pd.DataFrame
    """`group`, `name`, and the count of `events`."""
    step_count: int
    steps_on_path: int
    """Those whose critical path is drawn."""
    warnings: tuple[AnalysisWarning, ...]


@dataclass(frozen=True)
class AlignedView:
    view: View
    """Its window is one interval."""
    whole: View
    """The view in which steps are found and numbered, whatever part is shown."""
    offset_ns: int
    """What to add to the profile's times. It leaves none negative."""


def _has_common_clock(profiles: Sequence[Profile]) -> bool:
    """Return True if all `profiles` store their start time, and their sessions overlap."""
    spans = [
        [start_ns + time_ns for time_ns in compute_extents(profile)["session"]]
        for profile in profiles
        if (start_ns := profile.metadata.start_epoch_ns) is not None
    ]
    return len(spans) == len(profiles) and max(s[0] for s in spans) <= min(s[1] for s in spans)


def _find_time_origins(profiles: Sequence[Profile]) -> list[int] | None:
    """Return each profile's time zero on a common clock, or None if there is none."""
    stored = [profile.metadata.start_epoch_ns or 0 for profile in profiles]
    if profiles[1:] and all(list_ranks(each)["communicates"].any() for each in profiles):
        by_profile = [build_rank_records(open_view(profile)) for profile in profiles]
        records = [record for profile_records in by_profile for record in profile_records]
        alignment = align_clocks(records)
        if not any(alignment.roots):
            zeros = []
            for record_index, stored_ns in zip(
                accumulate(map(len, by_profile), initial=0), stored, strict=False
            ):
                middle = np.mean(records[record_index].gpu_extent)
                zero_ns = stored[0] + round(float(alignment.clocks[record_index](middle) - middle))
                is_off = abs(zero_ns - stored_ns) > 2 * alignment.errors_ns[record_index]
                zeros.append(zero_ns if is_off else stored_ns)
            return zeros
    return stored if _has_common_clock(profiles) else None


def align_profiles(
    profiles: Sequence[Profile], window: str, device: int | None, step: str | None
) -> tuple[list[AlignedView], bool]:
    """Return the aligned views, and whether they share a clock. If so, the first sets the
    window.
    """
    common = _find_time_origins(profiles)
    shared, zeros = common is not None, common or [0] * len(profiles)
    views: list[View] = []
    wholes = []
    for profile, zero_ns in zip(profiles, zeros, strict=True):
        if views and shared and window not in NAMED_WINDOWS:
            view = open_view(profile, "session", device, step=step, needs_work=False)
            selected = _shift_window_hull(views[0].window, zeros[0] - zero_ns)
        else:
            view = open_view(profile, window, device, step=step, needs_work=False)
            selected = _shift_window_hull(view.window, 0)
        views.append(view.with_window(selected))
        wholes.append(
            view.whole
            or view.with_window(resolve_window(profile, "api" if view.gpus else "session"))
        )
    first_ns = min(
        zero_ns + min(compute_extents(view.profile)["session"][0], view.window.start_ns)
        for view, zero_ns in zip(views, zeros, strict=True)
    )
    return list(map(AlignedView, views, wholes, [zero_ns - first_ns for zero_ns in zeros])), shared


def _shift_window_hull(window: Window, shift_ns: int) -> Window:
    """Return one span from the window's start to its end, moved by `shift_ns`."""
    span = Intervals.from_span(window.start_ns + shift_ns, window.end_ns + shift_ns)
    return Window(window.name, window.description, span, window.warnings)


def find_view_warnings(view: View) -> Iterator[AnalysisWarning]:
    """Yield the scope's warnings, and those for no GPU work or hidden kernels."""
    yield from view.scope.warnings
    yield from warn_no_gpu_work(view.profile, view.scope)
    yield from warn_hidden_kernels(view.profile)


def find_file_warnings(
    profile_count: int, shared_clock: bool, json_bytes: int
) -> Iterator[AnalysisWarning]:
    """Warn if the profiles share no clock, or the JSON is too large for a browser."""
    if profile_count > 1 and not shared_clock:
        yield _WARN_SEPARATE_CLOCKS(
            "The profiles were not recorded at the same time, or do not store when they began. "
            "Each begins at zero, so what lines up on the screen did not happen together.",
            "To compare ranks in time, give the profiles of one run.",
        )
    if json_bytes > _LARGE_BYTES:
        yield _WARN_LARGE_TIMELINE(
            f"The timeline is {format_quantity(json_bytes, 'B')} of JSON, which a browser may "
            "not open.",
            "Choose a part of it, such as --window step:10.",
        )
