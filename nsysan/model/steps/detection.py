"""Finding the program's main loop.

Steps come from the user's pattern, else from a serving engine's labels, else from PyTorch's
`ProfilerStep#N` or the outermost repeated range that holds the work, else from a server's
iterations, else from the period of the launches.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.errors import MissingData, UsageError
from nscommon.kernels import KernelClass
from nscommon.profile import Profile
from nscommon.units import pluralize
from nsysan.model.arrays import NONE, get_category_codes, pack_keys
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import CallKind, get_host_calls, match_names
from nsysan.model.intervals import (
    Indices,
    Intervals,
    Times,
    get_bounds,
    iter_groups,
    measure_union_by,
)
from nsysan.model.kernel_classes import classify_operations, persist_per_classification
from nsysan.model.lost_records import find_lost_records
from nsysan.model.operators.tree import build_operator_tree
from nsysan.model.serving.iterations import ServerIterations, find_serving
from nsysan.model.serving.labels import STEP_PATTERNS, Phase
from nsysan.model.serving.passes import SAMPLER_PATTERN, is_attention
from nsysan.model.steps.kinds import classify_steps
from nsysan.model.steps.loop import Loop, StepMarks, StepSource, get_host_intervals
from nsysan.model.steps.period import (
    KERNEL_PREFIX,
    build_kernel_marks,
    find_launch_loops,
    iter_loop_candidates,
)
from nsysan.model.steps.ranges import build_range_marks, find_marked_loops
from nsysan.model.view import View, find_main_process, get_operations, get_process_operations
from nsysan.model.windows import STEP_WINDOW_PATTERN, Window

_MAX_LAYER_COUNT = 512
_MAX_ATTENTION_CALLS = 2
"""A layer runs self-attention, and at most one cross-attention."""
_MAX_MARKER_SHARE = 0.25
"""Markers that occur in a larger share of the repeats belong to the repeats themselves."""
_MARKER_CLASSES = [KernelClass.OPTIMIZER, KernelClass.CONVOLUTION]
_EMBEDDING_KERNEL = r"indexSelect|vectorized_gather_kernel|embedding"


def is_layer_loop(view: View, loop: Loop) -> bool:
    """Return True if each repeat of `loop` is one transformer layer rather than a step.

    A layer runs attention once or twice. Work that a model does once per pass (the token or
    patch embedding, the sampler, the optimizer) must be in the profile, but not in the repeats.
    """
    count, work = len(loop.steps), get_operations(view)
    if loop.source is StepSource.PROFILER_STEP or count > _MAX_LAYER_COUNT:
        return False
    attention = is_attention(view, work) & (loop.owner != NONE)
    keys = pack_keys(loop.owner[attention], get_category_codes(work["name"])[attention])
    call_counts = np.unique(keys, return_counts=True)[1]
    if 2 * len(call_counts) < count or np.median(call_counts) > _MAX_ATTENTION_CALLS:
        return False
    is_marker = match_names(work, f"{SAMPLER_PATTERN}|{_EMBEDDING_KERNEL}")
    is_marker |= classify_operations(view.profile, work).isin(_MARKER_CLASSES)
    # The embedding's GPU record can be missing at the start of a capture.
    operators = build_operator_tree(view.profile)
    embedding_starts = operators["start_ns"][operators["name"] == "aten::embedding"]
    marked_steps = np.union1d(
        loop.owner[is_marker], np.searchsorted(loop.steps["host_end_ns"], embedding_starts)
    )
    return 0 < len(marked_steps) <= _MAX_MARKER_SHARE * count


def build_iteration_marks(serving: ServerIterations, *, in_calls: bool) -> StepMarks:
    """Return one step per server iteration, or per call of a function such as `generate`."""
    iterations = serving.iterations
    firsts, names = np.arange(len(iterations)), iterations["name"].tolist()
    if in_calls:
        firsts = np.flatnonzero(iterations["phase"] == Phase.PREFILL)
        names = [f"step {number}" for number in range(len(firsts))]
    label = STEP_PATTERNS[serving.engine] if serving.engine and serving.labelled else ""
    # A pause in a custom loop may be host work, so it counts for the next step.
    earliest = iterations["start_ns"].to_numpy()[firsts if serving.engine else 0 * firsts]
    return StepMarks(
        StepSource.NVTX if label else StepSource.PATTERN,
        label,
        names,
        iterations["host_start_ns"].to_numpy()[firsts],
        iterations["host_end_ns"].to_numpy()[concatenate(firsts[1:], len(iterations)) - 1],
        iterations["thread"].to_numpy()[firsts],
        np.zeros(len(firsts), bool),
        earliest,
    )


def find_step_phases(
    serving: ServerIterations, owner: NDArray[np.int32], count: int
) -> NDArray[np.object_]:
    """Return the phase of the iterations in each step, or `mixed` if they differ."""
    both = (owner != NONE) & (serving.owner != NONE)
    # A step's edge can cut a few launches off an iteration, which counts where most of it is.
    steps = pd.Series(owner[both]).groupby(serving.owner[both]).quantile(0.5, "lower")
    by_step = serving.iterations["phase"][steps.index].groupby(steps.to_numpy(int))
    phases = by_step.first().where(by_step.nunique() == 1, Phase.MIXED.value)
    # A step that is shorter than an iteration, such as a layer, has that iteration's phase.
    inside = pd.Series(serving.owner[both]).groupby(owner[both]).first()
    phases = phases.combine_first(inside.map(serving.iterations["phase"]))
    return phases.reindex(range(count), fill_value=Phase.DECODE.value).to_numpy(object)


_MIN_STEP_COVERAGE = 0.9
"""A range that launches a smaller share of the GPU time may be only a phase of the step."""
_MIN_REGULAR_SHARE = 0.6
"""Repeats are steps only if this share of them is within a factor of two of the median."""
_MIN_BUSY_SHARE = 0.5
_MIN_LAYER_RATIO = 1.5
"""A range that occurs this many times per server iteration marks a layer."""
_MAX_LOST_SHARE = 0.01
"""A step is partial if GPU records are missing from this share of it."""


@memoize
def find_loop(view: View, pid: int | None = None) -> Loop | None:
    """Return the steps in the window of process `pid`, by default the busiest; None if it
    has none.
    """
    if view.whole and view.window.steps:
        whole = find_loop(view.whole, pid)
        return whole and replace(
            whole, steps=whole.steps[whole.steps.index.isin(view.window.steps)]
        )
    return _detect_main_loop(view, pid)


@persist_per_classification
def _detect_main_loop(view: View, pid: int | None) -> Loop | None:
    """Find the loop by `view.step`, else server iterations, ranges or launch patterns."""
    work = get_process_operations(view, pid)
    if work.empty:
        return None
    if view.step is not None:
        choose = build_kernel_marks if view.step.startswith(KERNEL_PREFIX) else build_range_marks
        return build_loop(view, choose(view, work, view.step), pid)
    marked = next(find_marked_loops(view, work), None)
    covers = marked is not None and marked.share >= _MIN_STEP_COVERAGE
    if serving := _find_process_serving(view, int(work["pid"].iloc[0])):
        if marked and covers and not serving.labelled:
            covers = len(marked.marks.ends) < _MIN_LAYER_RATIO * len(serving.iterations)
        if serving.labelled or not covers:
            return build_loop(view, build_iteration_marks(serving, in_calls=serving.in_calls), pid)
    marked_loop = marked and build_loop(view, marked.marks, pid)
    if marked_loop and is_layer_loop(view, marked_loop):
        marked_loop = None
    if marked_loop and covers:
        return marked_loop
    loops = (build_loop(view, marks, pid) for marks in iter_loop_candidates(view, work))
    loop = next(
        (loop for loop in loops if _is_regular(view, loop, work) and not is_layer_loop(view, loop)),
        None,
    )
    if marked_loop and not (loop and 2 * len(loop.steps) <= len(marked_loop.steps)):
        return marked_loop
    return loop


def _find_process_serving(view: View, pid: int) -> ServerIterations | None:
    return find_serving(view) if pid == find_main_process(view) else find_serving(view, pid)


def require_loop(view: View) -> Loop:
    """Return the view's main loop; raise MissingData if it has none."""
    if loop := find_loop(view):
        return loop
    raise MissingData(
        view.profile.path,
        "has no steps: no range or sequence of launches repeats three times and contains most of "
        "the GPU work",
        "Name the range with --step PATTERN, or put an NVTX range around each iteration and "
        f"record several with: {view.scope.capture.with_nvtx}",
    )


def find_other_levels(view: View, loop: Loop) -> list[StepMarks]:
    """Return the loops inside and around `loop`."""
    work = get_process_operations(view, loop.pid)
    candidates = [marked.marks for marked in find_marked_loops(view, work)]
    candidates += [marks for marks in find_launch_loops(view, work) if marks.label]
    counts, levels = [len(loop.steps)], []
    for marks in candidates:
        if all(max(n, len(marks.ends)) >= 1.8 * min(n, len(marks.ends)) for n in counts):
            counts.append(len(marks.ends))
            levels.append(marks)
    return sorted(levels, key=lambda marks: len(marks.ends))


def _is_regular(view: View, loop: Loop, work: pd.DataFrame) -> bool:
    """Return whether enough steps are within 2x of the median and cover the GPU work."""
    ratios = loop.steps["duration_ns"] / max(loop.steps["duration_ns"].median(), 1)
    regular = loop.steps[ratios.between(0.5, 2)]
    busy_ns = (Intervals.from_frame(work) & view.window.intervals).total
    return bool(
        len(regular) >= max(_MIN_REGULAR_SHARE * len(loop.steps), 2)
        and loop.steps["busy_ns"].sum() >= _MIN_BUSY_SHARE * busy_ns
        and regular["busy_ns"].sum() >= _MIN_BUSY_SHARE / 2 * busy_ns
    )


def build_loop(view: View, marks: StepMarks, pid: int | None = None) -> Loop:
    """Assign the operations to `marks`, and compute each step's times and kind."""
    work, count = get_operations(view), len(marks.ends)
    pid = find_main_process(view) if pid is None else pid
    starts, ends = get_bounds(work)
    in_process, launched = work["pid"].to_numpy() == pid, work["call"].to_numpy() != NONE
    times = np.where(launched, work["call_start_ns"].to_numpy(), starts)
    owner = _assign_steps(marks, times, work["thread"].to_numpy())
    owner[~in_process | (~launched & launched[in_process].any())] = NONE
    finished = marks.ends.copy()
    np.maximum.at(finished, owner[owner != NONE], ends[owner != NONE])
    finished = np.maximum.accumulate(finished)
    # Work that was queued before the first step acts as the previous step.
    first_work = starts[owner != NONE].min(initial=finished[0])
    earlier = ends[in_process & (owner == NONE) & (ends <= first_work)]
    begins = concatenate(earlier.max(initial=marks.starts.min()), finished[:-1])
    host_from = np.minimum(concatenate(marks.starts[0], marks.ends[:-1]), marks.starts)
    if marks.earliest is not None:
        host_from = np.where(marks.earliest > begins, marks.starts, host_from)
        begins = np.maximum(begins, marks.earliest)
    # An operation whose launch is not in the profile belongs to the step in which it starts.
    orphans = in_process & ~launched & (starts >= begins[0]) & (starts < finished[-1])
    owner[orphans] = np.searchsorted(finished, starts[orphans], "right")
    rows = np.flatnonzero(owner != NONE)
    rows = rows[np.argsort(owner[rows], kind="stable")]
    computes = work["kind"].to_numpy()[rows] != OperationKind.TRANSFER
    steps = pd.DataFrame(
        {
            "name": marks.names,
            "start_ns": begins,
            "end_ns": finished,
            "duration_ns": finished - begins,
            "busy_ns": measure_union_by(
                owner[rows].astype(np.intp), starts[rows], ends[rows], count
            ),
            "kernel_count": np.bincount(owner[rows][computes], minlength=count),
            "operation_count": np.bincount(owner[rows], minlength=count),
            "host_from_ns": host_from,
            "host_start_ns": marks.starts,
            "host_end_ns": marks.ends,
            "thread": marks.threads,
        }
    )
    lacks_records = find_lost_records(view.profile).get_intervals(view.gpus).measure_overlap(
        begins, finished
    ) > _MAX_LOST_SHARE * (finished - begins)
    if serving := _find_process_serving(view, pid):
        steps["phase"] = find_step_phases(serving, owner, count)
        launches = ~pd.Index(work["call"].to_numpy()[rows]).duplicated()
        steps["launches"] = np.bincount(owner[rows][launches], minlength=count)
    mid_run = view.profile.metadata.began_mid_run
    if serving or marks.source is StepSource.PATTERN:
        mid_run |= not _has_startup_calls(view, int(marks.ends[0]))
    steps["kind"] = classify_steps(
        steps, marks.cut | lacks_records, concurrent=marks.concurrent, mid_run=mid_run
    )
    of_iterations = bool(
        serving and 1 / _MIN_LAYER_RATIO < count / len(serving.iterations) < _MIN_LAYER_RATIO
    )
    return Loop(marks.source, marks.label, pid, marks.concurrent, steps, owner, of_iterations)


def _has_startup_calls(view: View, until_ns: int) -> bool:
    """Return True if the program loads code or allocates before `until_ns`, or has no calls."""
    calls = get_host_calls(view.profile)
    early = calls["kind"][calls["start_ns"].to_numpy() < until_ns]
    return calls.empty or bool(early.isin([CallKind.MODULE_LOAD, CallKind.ALLOCATION]).any())


def _assign_steps(marks: StepMarks, times: Times, threads: Indices) -> NDArray[np.int32]:
    """Return the step of each launch: the one open on its thread, or else the next to end."""
    owner = np.searchsorted(marks.ends, times, "right").astype(np.int32)
    owner[(owner == len(marks.ends)) | (times < marks.starts.min())] = NONE
    if marks.concurrent:
        by_thread = dict(iter_groups(marks.threads))
        for thread, rows in iter_groups(threads):
            if (thread_steps := by_thread.get(thread)) is not None:
                candidates = thread_steps.take(
                    np.searchsorted(marks.ends[thread_steps], times[rows], "right"), mode="clip"
                )
                inside = (marks.starts[candidates] <= times[rows]) & (
                    times[rows] < marks.ends[candidates]
                )
                owner[rows[inside]] = candidates[inside]
    return owner


def open_view(
    profile: Profile,
    window: str = "api",
    device: int | None = None,
    *,
    step: str | None = None,
    needs_work: bool = True,
) -> View:
    """Return the view for the user's `window`, `device` and `step`, also for a window of steps."""
    if not STEP_WINDOW_PATTERN.fullmatch(window):
        return View.from_profile(profile, window, device, step=step, needs_work=needs_work)
    whole = View.from_profile(profile, "api", device, step=step)
    return whole.with_window(resolve_step_window(whole, window))


def resolve_step_window(whole: View, choice: str) -> Window:
    """Return the window `steady` or `step:N`."""
    loop = require_loop(whole)
    if choice == "steady":
        steps, description = loop.steady, f"in {pluralize(len(loop.steady), 'steady step')}"
    else:
        index = int(choice.removeprefix("step:"))
        steps, description = loop.steps[index : index + 1], f"in step {index}"
    if not steps["duration_ns"].sum():
        raise UsageError(
            whole.profile.path,
            f"has no time {description}",
            f"Choose from step:0 to step:{len(loop.steps) - 1}; nsysan steps lists them.",
        )
    numbers = tuple(steps.index.tolist())
    return Window(
        choice, description, Intervals.from_frame(steps), (), numbers, get_host_intervals(steps)
    )
