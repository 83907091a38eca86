"""Steps from the sequence of launches alone.

The sequence is the busiest stream's launches, with the host's synchronizations among them. A loop
shows as an anchor: a name that comes back after the same number of launches, among the same
neighbours. Loops nest, so several anchors can qualify:

    layer layer layer argmax sync layer layer layer argmax sync …
    ↑     ↑     ↑                 ↑     ↑     ↑                     the inner loop's anchor
                      ↑                             ↑               the outer loop's
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.errors import UsageError
from nscommon.kernels.classification import KernelClass, find_kernel_class
from nscommon.kernels.signature import extract_function_name
from nscommon.patterns import find_matching_kernels, format_suggestions, matches_pattern
from nsysan.model.arrays import NONE, get_category_codes
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import CallKind, get_host_calls, match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.intervals import Indices, Intervals, Mask, Times, iter_groups
from nsysan.model.serving.passes import READBACK_NAME
from nsysan.model.steps.loop import StepMarks, StepSource
from nsysan.model.steps.ranges import MIN_STEP_COUNT
from nsysan.model.training import NOT_OPTIMIZER_PATTERN, OPTIMIZER_RANGE
from nsysan.model.view import View
from nsysan.model.windows import NAMED_WINDOWS

KERNEL_PREFIX = "kernel:"
_LENGTH_TOLERANCE = 0.1
_MIN_COVERAGE = 0.6
"""Repeats of the usual length must hold this share of the sequence."""
_NEIGHBOUR_COUNT = 64
_MIN_NEIGHBOUR_MATCH = 0.6
"""Libraries choose other kernels as shapes change, so neighbours need not all be the same."""
_NAMES_PER_COUNT = 3
_MIN_KERNELS_PER_READBACK = 8
"""A readback after fewer kernels is one of several that end the same step."""
_MAX_MEAN_RATIO = 10
"""The mean length of variable-length steps is at most this multiple of their median."""
_SAMPLE_SIZE = 50


@dataclass(frozen=True, eq=False)
class _LaunchSequence:
    symbols: NDArray[np.int32]
    """A launch's symbol is its name's code. All synchronizations share the next higher one."""
    names: Sequence[str]
    starts: Times
    ends: Times
    threads: Indices
    is_kernel: Mask
    began_ns: int
    """When the last wait before the first launch ended, or else zero."""

    @property
    def sync(self) -> int:
        """The symbol that denotes a synchronization: one past the last name's index."""
        return len(self.names)

    def match_names(self, pattern: str) -> Mask:
        """Mark the sequence's launches whose name matches the regex `pattern`."""
        mask: Mask = np.array([*(bool(re.search(pattern, n)) for n in self.names), False])
        return mask[self.symbols]

    def match_class(self, class_: KernelClass) -> Mask:
        """Mark the sequence's kernel launches that belong to `class_`."""
        is_member = np.array([*(find_kernel_class(name) is class_ for name in self.names), False])
        mask: Mask = is_member[self.symbols] & self.is_kernel
        return mask


@dataclass(frozen=True, eq=False)
class _Repeat:
    anchors: Indices
    """The anchor's position in the sequence, once per repeat."""
    period: int

    def has_flag_in_each(self, flags: Mask) -> bool:
        """Return True if nearly every repeat contains an entry of `flags`."""
        return bool((np.diff(np.cumsum(flags)[self.anchors]) > 0).mean() > 0.9)


def iter_loop_candidates(view: View, work: pd.DataFrame) -> Iterator[StepMarks]:
    """Yield candidates for the main loop in the launches of `work`, the most likely first."""
    sequence = _merge_collective_symbols(_build_sequence(view, work))
    outermost = next(iter(_find_loop_nest(sequence)), None)
    updates = _find_optimizer_updates(view, sequence)
    if outermost and not (
        len(updates) and _is_misaligned_with_updates(sequence, outermost, updates)
    ):
        yield _build_marks(sequence, outermost)
    if len(updates):
        yield _build_marks_from_ends(sequence, updates)
    if len(reads := _find_readbacks(sequence)):
        yield _build_marks_from_ends(sequence, reads)


def find_launch_loops(view: View, work: pd.DataFrame) -> list[StepMarks]:
    """Return the loops in the launches of `work`: the main one, then those inside it."""
    sequence = _merge_collective_symbols(_build_sequence(view, work))
    return [_build_marks(sequence, repeat) for repeat in _find_loop_nest(sequence)]


def _find_loop_nest(sequence: _LaunchSequence) -> list[_Repeat]:
    """Return the sequence's repeats, without leading ones that are periodic tasks."""
    repeats = _find_repeats(sequence)
    while len(repeats) > 1 and _is_periodic_task(sequence, repeats[1:]):
        del repeats[0]
    return repeats


def _find_optimizer_updates(view: View, sequence: _LaunchSequence) -> Indices:
    """Return the last entry of each optimizer update; empty unless they follow similar launches."""
    updating = sequence.match_class(KernelClass.OPTIMIZER) & ~sequence.match_names(
        NOT_OPTIMIZER_PATTERN
    )
    ranges = get_nvtx_ranges(view.profile)
    in_step = Intervals.from_frame(ranges[match_names(ranges, OPTIMIZER_RANGE)]).contains_times(
        sequence.starts
    )
    updating |= in_step & sequence.is_kernel
    computes = sequence.match_class(KernelClass.MATMUL) | sequence.match_class(
        KernelClass.CONVOLUTION
    )
    rows = np.flatnonzero(updating)
    runs = np.cumsum(computes & ~updating)[rows]
    firsts, lasts = rows[np.diff(runs, prepend=-1) > 0], rows[np.diff(runs, append=-1) != 0]
    # Two optimizers that alternate follow different backward passes.
    return (
        lasts
        if _has_same_predecessors(sequence, firsts, _NEIGHBOUR_COUNT, _MIN_NEIGHBOUR_MATCH + 0.2)
        else rows[:0]
    )


def _find_readbacks(sequence: _LaunchSequence) -> Indices:
    """Return the device-to-host copies; empty unless they always follow the same launch."""
    rows = np.flatnonzero(sequence.match_names(READBACK_NAME))
    rows = rows[np.diff(np.cumsum(sequence.is_kernel)[rows], prepend=0) > _MIN_KERNELS_PER_READBACK]
    return rows if _has_same_predecessors(sequence, rows, 1, 1) else rows[:0]


def _has_same_predecessors(
    sequence: _LaunchSequence, positions: Indices, depth: int, share: float
) -> bool:
    """Return True if `share` of the `depth` entries before successive `positions` are equal."""
    if len(positions) < MIN_STEP_COUNT:
        return False
    lengths = np.diff(positions)
    near = 1 + np.arange(min(depth, int(lengths.min())))
    before = sequence.symbols.take(positions[1:][:_SAMPLE_SIZE, None] - near, mode="clip")
    alike = (before[1:] == before[:-1]).mean() >= share
    return bool(alike and _MAX_MEAN_RATIO * np.median(lengths) >= lengths.mean())


def _is_misaligned_with_updates(
    sequence: _LaunchSequence, repeat: _Repeat, updates: Indices
) -> bool:
    """Return True if the repeats are micro-batches, span several steps, or omit an evaluation."""
    if not 1 / 1.5 < len(repeat.anchors) / len(updates) < 1.5:
        return True
    between = np.diff(np.cumsum(sequence.is_kernel)[updates])
    return bool(between.max() > (1 + _LENGTH_TOLERANCE) * np.median(between))


def _build_marks_from_ends(sequence: _LaunchSequence, lasts: Indices) -> StepMarks:
    """Return variable-length steps that end at `lasts`, plus the waits and copies that follow."""
    kernels = concatenate(np.flatnonzero(sequence.is_kernel), len(sequence.symbols))
    waiting = (sequence.symbols == sequence.sync) | sequence.match_names(READBACK_NAME)
    waits = concatenate(NONE, np.flatnonzero(waiting))
    following = kernels[np.searchsorted(kernels, lasts, "right")]
    lasts = np.maximum(lasts, waits[np.searchsorted(waits, following) - 1])
    # What follows the last update is part of that step if other steps have as much more.
    lengths, rest = np.diff(lasts), len(sequence.symbols) - 1 - lasts[-1]
    if rest <= (1 + _LENGTH_TOLERANCE) * (lengths.max() - lengths.min()) + 2:
        lasts[-1] += rest
    ends = np.maximum.accumulate(sequence.ends)[lasts]
    pause_ns = max(int(np.median(sequence.starts[lasts[:-1] + 1] - ends[:-1])), 0)
    # Before the first step there may be a start-up, which is left out as far as it can be told.
    first = max(int(lasts[0]) + 1 - int((1 + _LENGTH_TOLERANCE) * lengths.max()), 0)
    since = int(sequence.ends[first - 1]) if first else sequence.began_ns
    opening = int(sequence.starts[first])
    return StepMarks(
        StepSource.PATTERN,
        "",
        [f"step {number}" for number in range(len(lasts))],
        concatenate(min(max(opening - pause_ns, since), opening), ends[:-1]),
        ends,
        sequence.threads[lasts],
        np.zeros(len(lasts), bool),
    )


def _merge_collective_symbols(sequence: _LaunchSequence) -> _LaunchSequence:
    """Give all collectives one symbol: NCCL picks their kernels by message size, not by
    position.
    """
    collective = sequence.match_class(KernelClass.COMMUNICATION)
    names, others = np.unique(sequence.symbols[collective]), sequence.is_kernel & ~collective
    if len(names) < 2 or not others.any():
        return sequence
    symbols = np.where(collective, names[0], sequence.symbols)
    return replace(sequence, symbols=symbols, is_kernel=others)


def build_kernel_marks(view: View, work: pd.DataFrame, pattern: str) -> StepMarks:
    """Return one step per launch of the kernel that `pattern` names."""
    names = work["name"].cat.remove_unused_categories().cat.categories
    glob = pattern.removeprefix(KERNEL_PREFIX)
    mask = work["name"].isin(find_matching_kernels(names, glob)).to_numpy()
    anchors = np.arange(0)
    if mask.any():
        sequence = _build_sequence(view, work, stream=int(work["stream"][mask].mode()[0]))
        anchors = np.flatnonzero(np.isin(sequence.symbols, get_category_codes(work["name"])[mask]))
    if len(anchors) < 2:
        raise UsageError(
            view.profile.path,
            f"no kernel that repeats matches {glob!r}",
            f"Its kernels include {format_suggestions(names, glob, extract_function_name)}.",
        )
    period = int(np.quantile(np.diff(anchors), 0.5, method="lower"))
    return replace(_build_marks(sequence, _Repeat(anchors, period)), label=pattern)


def _build_sequence(view: View, work: pd.DataFrame, stream: int | None = None) -> _LaunchSequence:
    """Encode syncs and the launches on `stream` (default: most kernels) as symbols."""
    # The nodes of a graph share one call, and count as one launch.
    launched = work["call"].to_numpy() != NONE
    rows = np.flatnonzero(~work["call"].duplicated().to_numpy() | ~launched)
    if len(rows) < len(work):
        # Its branches start in any order, so the first node of its lowest stream represents it.
        by_stream = np.argsort(work["stream"].to_numpy(), kind="stable")
        later = work["call"].iloc[by_stream].duplicated().to_numpy() & launched[by_stream]
        rows = np.sort(by_stream[~later])
    streams = work["stream"].to_numpy()[rows]
    if stream is None:
        stream = int(
            pd.Series(streams[work["kind"].to_numpy()[rows] != OperationKind.TRANSFER])
            .mode()
            .get(0, NONE)
        )
    rows = rows[streams == stream]
    if launched[rows].any():
        rows, times = rows[launched[rows]], ("call_start_ns", "call_end_ns")
    else:  # A printed trace has no calls.
        times = ("start_ns", "end_ns")
    threads, calls = work["thread"].to_numpy()[rows], get_host_calls(view.profile)
    syncs = calls[calls["kind"] == CallKind.SYNCHRONIZATION]
    syncs = syncs[syncs["thread"].isin(pd.unique(threads))]
    names = list(work["name"].cat.categories)
    starts = concatenate(work[times[0]].to_numpy()[rows], syncs["start_ns"])
    order = np.argsort(starts, kind="stable")
    order = order[view.window.contains_starts(starts[order]) | (view.window.name in NAMED_WINDOWS)]
    # Waits before the first launch are no part of a step.
    leading = np.logical_and.accumulate(order >= len(rows))
    began_ns = int(syncs["end_ns"].to_numpy()[order[leading] - len(rows)].max(initial=0))
    order = order[~leading]
    return _LaunchSequence(
        concatenate(get_category_codes(work["name"])[rows], np.full(len(syncs), len(names))).astype(
            np.int32
        )[order],
        names,
        starts[order],
        concatenate(work[times[1]].to_numpy()[rows], syncs["end_ns"])[order],
        concatenate(threads, syncs["thread"])[order],
        concatenate(
            work["kind"].to_numpy()[rows] != OperationKind.TRANSFER, np.zeros(len(syncs), bool)
        )[order],
        began_ns,
    )


def _find_repeats(sequence: _LaunchSequence) -> list[_Repeat]:
    """Return one repeat per nesting level, outermost first."""
    # Names that come equally often mostly belong to one loop, so only the first few are tried.
    by_count: defaultdict[int, list[Indices]] = defaultdict(list)
    for _, positions in iter_groups(sequence.symbols):
        by_count[len(positions)].append(positions)
    repeats: list[_Repeat] = []
    for count in sorted(by_count):
        candidates = sorted(by_count[count], key=lambda positions: positions[0])[:_NAMES_PER_COUNT]
        tried = (
            _build_repeat(sequence, positions)
            for positions in candidates
            if count >= MIN_STEP_COUNT
        )
        if repeat := next(filter(None, tried), None):
            repeats.append(repeat)
    levels: list[_Repeat] = []
    for repeat in sorted(repeats, key=lambda repeat: -repeat.period):
        if not levels or 1.5 * repeat.period <= levels[-1].period:
            levels.append(repeat)
    return levels


def _build_repeat(sequence: _LaunchSequence, positions: Indices) -> _Repeat | None:
    """Return the loop whose anchors are at `positions`, or None if they do not repeat regularly."""
    # An anchor can come several times in a row. The distance in which a typical launch lies is
    # the period, and anchors that follow much sooner are dropped.
    distances = np.sort(np.diff(positions))
    usual = distances[np.searchsorted(np.cumsum(distances), distances.sum() / 2)]
    anchors = positions[concatenate(True, 2 * np.diff(positions) > usual)]
    lengths = np.diff(anchors)
    period = int(np.quantile(lengths, 0.5, method="lower"))
    alike = np.abs(lengths - period) <= _LENGTH_TOLERANCE * period
    if alike.sum() < MIN_STEP_COUNT - 1 or lengths[alike].sum() + period < _MIN_COVERAGE * len(
        sequence.symbols
    ):
        return None
    pairs = np.flatnonzero(alike)[:: max(alike.sum() // _SAMPLE_SIZE, 1)]
    near = np.arange(min(period, _NEIGHBOUR_COUNT))
    these, those = (
        sequence.symbols.take(anchors[pairs + later, None] + near, mode="clip") for later in (0, 1)
    )
    repeat = _Repeat(anchors, period)
    if (these == those).mean() < _MIN_NEIGHBOUR_MATCH or not repeat.has_flag_in_each(
        sequence.is_kernel
    ):
        return None
    return repeat


def _is_periodic_task(sequence: _LaunchSequence, inner: Sequence[_Repeat]) -> bool:
    """Return True if the loop around `inner` is only an occasional task, such as a checkpoint."""
    trains = sequence.match_class(KernelClass.OPTIMIZER)
    computes = sequence.is_kernel & ~trains
    if any(
        repeat.has_flag_in_each(trains) and repeat.has_flag_in_each(computes) for repeat in inner
    ):
        return True
    # A checkpoint adds copies and no kernel, to steps that already end in a wait of their own.
    kernels = np.diff(np.cumsum(sequence.is_kernel)[inner[0].anchors])
    waits = inner[0].has_flag_in_each(sequence.symbols == sequence.sync)
    return waits and kernels.min() == kernels.max()


def _build_marks(sequence: _LaunchSequence, repeat: _Repeat) -> StepMarks:
    """Convert a repeat to step boundaries, flagging partially recorded steps as cut."""
    count, period = len(sequence.symbols), repeat.period
    firsts = repeat.anchors - _find_anchor_offset(sequence, repeat)
    cut = firsts < 0
    firsts = np.maximum.accumulate(np.maximum(firsts, 0))
    last = min(firsts[-1] + period, count) - 1
    # A step begins with the usual pause. A longer one counts for the step before.
    finished = np.maximum.accumulate(sequence.ends)[np.maximum(firsts[1:] - 1, 0)]
    pause_ns = max(int(np.median(sequence.starts[firsts[1:]] - finished)), 0)
    boundaries = np.minimum(
        np.maximum(sequence.starts[firsts[1:]] - pause_ns, finished), sequence.starts[firsts[1:]]
    )
    opening = int(sequence.starts[firsts[0]])
    since = int(sequence.ends[firsts[0] - 1]) if firsts[0] else sequence.began_ns
    starts = concatenate(min(max(opening - pause_ns, since), opening), boundaries)
    cut[0] |= opening - starts[0] < pause_ns - _LENGTH_TOLERANCE * np.median(np.diff(starts))
    cut[-1] |= count - firsts[-1] < period
    return StepMarks(
        StepSource.PATTERN,
        _derive_label(sequence, repeat),
        [f"step {number}" for number in range(len(firsts))],
        starts,
        concatenate(boundaries, sequence.ends[last]),
        sequence.threads[firsts],
        cut,
    )


def _find_anchor_offset(sequence: _LaunchSequence, repeat: _Repeat) -> int:
    """Return how many entries of a step precede its anchor."""
    symbols, anchors, period = sequence.symbols, repeat.anchors, repeat.period
    # A capture that begins and ends with a step holds whole periods, and perhaps a last wait.
    offset = int(anchors[0])
    lengths = np.diff(anchors)
    spread = np.ptp(lengths[np.abs(lengths - period) <= _LENGTH_TOLERANCE * period])
    if offset < period and -spread <= len(symbols) - (anchors[-1] - offset + period) <= spread + 2:
        return offset
    # Otherwise a step begins after the longest pause, best one that follows a wait or an update.
    positions = anchors[1:][:: max(len(anchors) // _SAMPLE_SIZE, 1), None] - np.arange(period)
    positions = np.maximum(positions, 1)
    pauses = np.median(sequence.starts[positions] - sequence.ends[positions - 1], axis=0)
    closes = (symbols == sequence.sync) | sequence.match_class(KernelClass.OPTIMIZER)
    after_a_close = (closes[positions - 1] & ~closes[positions]).mean(axis=0) > 0.5
    return int(np.lexsort((pauses, after_a_close))[-1])


def _derive_label(sequence: _LaunchSequence, repeat: _Repeat) -> str:
    """Return a short `--step` pattern for a kernel that occurs once per repeat, or an empty
    string.
    """
    counts = np.bincount(sequence.symbols[sequence.is_kernel], minlength=sequence.sync)
    once = [sequence.names[n] for n in np.flatnonzero(counts == len(repeat.anchors))[:_SAMPLE_SIZE]]
    globs = (f"*{word}*" for name in once for word in re.findall(r"\w{8,40}", name))
    for glob in islice(dict.fromkeys([*map(extract_function_name, once), *globs]), _SAMPLE_SIZE):
        matching = [name for name in sequence.names if matches_pattern(name, glob, part=True)]
        if len(matching) == 1:
            return KERNEL_PREFIX + glob
    return ""
