"""Times steps without stalling the GPU, and decides when warm-up is over."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

_MAX_PENDING_EVENT_COUNT = 8
_STABLE_DIFFERENCE = 0.05
_MAX_DRIFT = 0.1
_MAX_RETRY_COUNT = 3
_MAX_WARMUP_STEP_COUNT = 200
_MAX_WARMUP_NS = 20 * 10**9
_TIMED_NS = 1.5e9
_SLOW_STEP_NS = 0.5e9
"""Slower steps are averaged over fewer repetitions."""


class StepTimer:
    """Measures the time between boundaries: with CUDA events if `cuda` is given, else on the host.

    Synchronizing at a boundary would stop the host from running ahead, and so change the step.
    """

    def __init__(self, cuda: Any = None) -> None:
        self.durations_ns: list[int] = []
        self._cuda = cuda
        self._marks: deque[Any] = deque()

    def mark_boundary(self) -> None:
        marks = self._marks
        if not self._cuda:
            marks.append(time.perf_counter_ns())
            if len(marks) > 1:
                self.durations_ns.append(marks[1] - marks.popleft())
            return
        marks.append(self._cuda.Event(enable_timing=True))
        marks[-1].record()
        while len(marks) > 2 and (len(marks) > _MAX_PENDING_EVENT_COUNT or marks[1].query()):
            marks[1].synchronize()
            self.durations_ns.append(round(marks.popleft().elapsed_time(marks[0]) * 1e6))


@dataclass
class TimedRange:
    """The indices of the timed steps in `StepTimer.durations_ns`."""

    start: int
    stop: int
    is_stable: bool


def select_timed_steps(
    durations_ns: list[int],
    count_compilations: Callable[[], int],
    *,
    worker_count: int,
    prefetched_batch_count: int,
    max_count: int,
    step_limit: int | None,
) -> Generator[str, None, TimedRange]:
    """Yield the phase once per step, until `durations_ns` ends with enough stable steps.

    DataLoader workers deliver in bursts, so every window is a multiple of `worker_count`.
    """
    limit = step_limit or 2**62
    burst = max(worker_count, 1)
    first_index, compilation_count = 0, count_compilations()
    while len(durations_ns) < limit // 3:
        if count_compilations() != compilation_count:
            first_index, compilation_count = len(durations_ns) + 1, count_compilations()
        is_stable = _is_stable(durations_ns[first_index:], burst)
        if len(durations_ns) >= 2 * prefetched_batch_count and is_stable:
            break
        if len(durations_ns) >= _MAX_WARMUP_STEP_COUNT + 2 * prefetched_batch_count:
            break
        if len(durations_ns) > 10 and sum(durations_ns[10:]) > _MAX_WARMUP_NS:
            break
        yield "Warming up"

    step_ns = statistics.median(durations_ns[-2 * burst - 2 :] or [_TIMED_NS])
    min_count = 6 if step_ns > _SLOW_STEP_NS else 12
    count = min(max(round(_TIMED_NS / max(step_ns, 1)), min_count), max_count)
    count = max(math.ceil(count / burst), 4) * burst
    for _ in range(_MAX_RETRY_COUNT):
        start, compilation_count = len(durations_ns), count_compilations()
        stop = max(min(start + count, limit), start + 1)
        while len(durations_ns) < stop:
            yield "Timing"
        is_stable = count_compilations() == compilation_count and not _has_drift(
            durations_ns[start:stop]
        )
        if is_stable or stop + count > limit:
            break
    return TimedRange(start, stop, is_stable)


def _is_stable(durations_ns: list[int], burst: int) -> bool:
    """Return whether the last two windows of steps agree, within 5% or within their noise."""
    is_slow = bool(durations_ns) and min(durations_ns) > _SLOW_STEP_NS
    size = math.ceil((2 if is_slow else 5) / burst) * burst
    if len(durations_ns) < 2 * size:
        return False
    earlier, later = durations_ns[-2 * size : -size], durations_ns[-size:]
    noise_ns = min(statistics.stdev(earlier), statistics.stdev(later)) * 2 / math.sqrt(size)
    difference_ns = abs(statistics.fmean(later) - statistics.fmean(earlier))
    return difference_ns <= max(_STABLE_DIFFERENCE * statistics.fmean(later), noise_ns)


def _has_drift(durations_ns: list[int]) -> bool:
    """Return whether the two halves differ in both mean and median, which a stall does not do."""
    middle = len(durations_ns) // 2
    halves = durations_ns[:middle], durations_ns[middle:]
    return middle > 0 and all(
        abs(math.log(max(average(halves[0]), 1) / max(average(halves[1]), 1))) > _MAX_DRIFT
        for average in (statistics.fmean, statistics.median)
    )
