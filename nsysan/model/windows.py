"""The window: the time interval that an analysis covers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import MissingData, UsageError
from nscommon.kernels.names import shorten_name
from nscommon.profile import Profile
from nscommon.units import format_share, format_time, parse_time, pluralize
from nsysan.model.arrays import NONE
from nsysan.model.gpu.operations import compute_extents, get_call_extent
from nsysan.model.gpu_usage import select_gpu_ranges
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.host.nvtx import match_ranges
from nsysan.model.intervals import Intervals, Mask, Times, get_bounds

NAMED_WINDOWS = {
    "api": "from the first CUDA activity to the last",
    "session": "the whole capture",
    "gpu": "from the first GPU work to the last",
}
STEP_WINDOW_PATTERN = re.compile(r"steady|step:([0-9]{1,9})")
BIN_COUNT = 400
"""The number of bins in a chart, whatever the size of the trace."""
_MAX_SUGGESTED_NAMES = 5

_WARN_WINDOW_BEYOND_CAPTURE = register_warning_code(
    "window_beyond_capture", "The window reaches outside the capture."
)
_WARN_WINDOW_MISSES_ITS_WORK = register_warning_code(
    "window_misses_its_work",
    "Most of the GPU work that the window's ranges launched runs after they have closed.",
    decisive=True,
)


@dataclass(frozen=True)
class Window:
    """A `--window` value, resolved against one profile."""

    name: str
    description: str
    intervals: Intervals
    warnings: tuple[AnalysisWarning, ...] = ()
    steps: tuple[int, ...] | None = None
    """For a window of whole steps, their numbers."""
    host_intervals: Intervals | None = None
    """When the host launched those steps, which can be long before the GPU ran them."""

    @property
    def start_ns(self) -> int:
        return int(self.intervals.starts[0])

    @property
    def end_ns(self) -> int:
        return int(self.intervals.ends[-1])

    @property
    def duration_ns(self) -> int:
        """Less than end − start where the window is a union of ranges."""
        return self.intervals.total

    def compute_bin_edges(self) -> Times:
        """Return the edges of up to `BIN_COUNT` equal bins from the start to the end."""
        span = self.end_ns - self.start_ns
        bins = min(BIN_COUNT, span)
        return np.array([self.start_ns + span * n // bins for n in range(bins + 1)], np.int64)

    def contains_starts(self, starts: Times) -> Mask:
        """Return a mask of the records that start in the window."""
        if self.name == "session":
            return np.ones(len(starts), bool)
        at_the_end = (starts == self.end_ns) & (self.name in NAMED_WINDOWS)
        is_inside: Mask = self.intervals.contains_times(starts) | at_the_end
        return is_inside

    def contains_calls(self, starts: Times) -> Mask:
        """Return a mask of the host records that start in the window, or in its steps' host
        time.
        """
        return (
            self.contains_starts(starts)
            if self.host_intervals is None
            else self.host_intervals.contains_times(starts)
        )

    def contains_operations(self, work: pd.DataFrame) -> Mask:
        """Return a mask of the operations that start in the window, or that its steps launched."""
        begins = self.contains_starts(work["start_ns"].to_numpy())
        if self.host_intervals is None:
            return begins
        launched = self.host_intervals.contains_times(work["call_start_ns"].to_numpy())
        return np.where(work["call"].to_numpy() == NONE, begins, launched)


def check_window(choice: str) -> None:
    """Raise UsageError if `choice` is malformed. This needs no profile."""
    if not (
        choice in NAMED_WINDOWS
        or choice.startswith("nvtx:")
        or STEP_WINDOW_PATTERN.fullmatch(choice)
    ):
        _parse_time_span(choice)


def resolve_window(profile: Profile, choice: str, device: int | None = None) -> Window:
    """Convert `api`, `session`, `gpu`, `nvtx:PATTERN` or `START:END` into time intervals."""
    if choice.startswith("nvtx:"):
        window = _resolve_range_window(profile, choice, device)
    elif choice in NAMED_WINDOWS:
        span = compute_extents(profile).get(choice, (0, 0))
        meaning = "gpu" if choice == "api" and not get_call_extent(profile) else choice
        window = Window(choice, NAMED_WINDOWS[meaning], Intervals.from_span(*span))
    else:
        window = _resolve_time_window(profile, choice)
    if not window.duration_ns:
        raise MissingData(
            profile.path, f"the window {choice} has no length", "Choose another --window."
        )
    return window


def _resolve_range_window(profile: Profile, choice: str, device: int | None) -> Window:
    """Resolve `nvtx:PATTERN` to the union of the matching ranges; raise if none match."""
    pattern = choice.removeprefix("nvtx:")
    ranges = select_gpu_ranges(profile, device)
    if ranges.empty:
        raise MissingData(
            profile.path,
            f"has no NVTX ranges for the window {choice}",
            f"Add ranges to the program and record with: {profile.metadata.capture.with_nvtx}",
        )
    mask = match_ranges(ranges, pattern)
    if not mask.any():
        common = ranges["series"].value_counts().index[:_MAX_SUGGESTED_NAMES]
        raise UsageError(
            profile.path,
            f"no NVTX range matches {pattern!r}",
            f"Its ranges include {', '.join(repr(shorten_name(name)) for name in common)}.",
        )
    description = f"while the host was in {pluralize(int(mask.sum()), 'matching NVTX range')}"
    times = Intervals.from_frame(ranges, mask)
    return Window(choice, description, times, tuple(_warn_work_outside_ranges(profile, times)))


def _warn_work_outside_ranges(profile: Profile, times: Intervals) -> Iterator[AnalysisWarning]:
    """Warn if over half of the GPU time launched in `times` runs outside them."""
    work = get_launched_operations(profile)
    launched = (work["call"].to_numpy() != NONE) & times.contains_times(
        work["call_start_ns"].to_numpy()
    )
    starts, ends = (column[launched] for column in get_bounds(work))
    total_ns = int((ends - starts).sum())
    if (missed_ns := total_ns - int(times.measure_overlap(starts, ends).sum())) > total_ns / 2:
        yield _WARN_WINDOW_MISSES_ITS_WORK(
            f"The host runs ahead of the GPU: {format_share(missed_ns / total_ns)} of the GPU time "
            "that these ranges launched lies outside them, so the window shows other work.",
            "For the work that they launched, use --window steady or step:N, or nsysan ranges.",
        )


def _parse_time_span(choice: str) -> tuple[int | None, int | None]:
    """Parse `START:END` into nanoseconds, with None for an omitted bound."""
    first, colon, last = choice.partition(":")
    if not colon or first == "step":
        raise UsageError(
            "--window",
            f"{choice!r} is not a window",
            "Use api, session, gpu, steady, step:N, nvtx:PATTERN, or START:END such as 1.5s:2s.",
        )
    start, end = (parse_time(text, "--window") if text.strip() else None for text in (first, last))
    if start is not None and end is not None and end <= start:
        raise UsageError("--window", f"{choice} ends before it starts", "Give START:END in order.")
    return start, end


def _resolve_time_window(profile: Profile, choice: str) -> Window:
    """Resolve `START:END`, clipped to the capture if the capture's duration is known."""
    first, last = compute_extents(profile)["session"]
    requested = _parse_time_span(choice)
    start, end = (
        bound if time is None else time
        for time, bound in zip(requested, (first, last), strict=True)
    )
    recorded = f"{format_time(first)} to {format_time(last, 6)}"
    if start >= last or end <= first:
        raise UsageError(
            profile.path,
            f"the window {choice} lies outside the capture",
            f"Choose times from {recorded}.",
        )
    warnings: tuple[AnalysisWarning, ...] = ()
    if start < first or end > last:
        if profile.metadata.duration_ns is None:
            problem = "reaches beyond the profile's records; that part is counted as idle"
        else:
            problem = "reaches beyond the capture, and was cut to fit it"
            start, end = max(start, first), min(end, last)
        message = f"The window {choice} {problem}."
        warnings = (_WARN_WINDOW_BEYOND_CAPTURE(message, f"Choose times from {recorded}."),)
    description = f"from {format_time(start, 6)} to {format_time(end, 6)}"
    return Window(choice, description, Intervals.from_span(start, end), warnings)
