"""Estimates the run without the profiler, by removing the profiler's host overhead from the replay.

A profiler slows the host where it records events, and barely affects the GPU. Its overhead is a
share of the host's time there, since a faster host also runs the profiler faster. Sleeps, data
loading, driver work and waits for the GPU keep their duration.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from nscommon.caching import memoize
from nscommon.diagnostics import Estimate
from nscommon.errors import UsageError
from nscommon.kernels import KernelClass, Library, classify_kernel
from nscommon.units import format_time
from nsysan.model.host.calls import CallKind, match_names
from nsysan.model.host.states import get_host_states
from nsysan.model.intervals import Intervals, get_bounds, iter_groups
from nsysan.model.kernel_classes import classify_operations, identify_framework
from nsysan.model.operators.tree import build_operator_tree
from nsysan.model.view import View
from nsysan.replay.costs import Cost, get_cost
from nsysan.replay.edits import Amount, Edit, EstimateBound, Save, Scale, ScaleHost, select_value
from nsysan.replay.predictor import MAX_DISPATCH_NS, Predictor
from nsysan.replay.simulation import build_replay
from nsysan.replay.sites import (
    find_cudnn_planning,
    find_loader_intervals,
    select_replayed_calls,
    union_by_thread,
)

_EVENT_OVERHEAD_NS, _CALL_OVERHEAD_NS = 50_000, 10_000
"""In a longer pause, or without a framework, only so much after each record is dispatch."""
_DRIVER_CALL_KINDS = (CallKind.ALLOCATION, CallKind.MODULE_LOAD)
_OVERHEAD_RATIOS = np.geomspace(1, 16, 25)
"""The overhead ratios that are tried in fitting a step time that the user measured."""
_MAX_GIVEN_RATIO = 3
"""A given step time that is off by this factor has a wrong unit, or is of another loop."""
_MIN_GPU_TIME_SHARE = 0.75
"""Without the profiler, the GPU's own work can take this share of its traced time."""
_ESTIMATE_BOUNDS = (EstimateBound.LIKELY, EstimateBound.LOW, EstimateBound.HIGH)


@dataclass(frozen=True)
class ProfilerOverhead:
    dispatch: Mapping[int, Intervals]
    ratios: Cost
    """The dispatch took this many times as long."""
    others: tuple[Edit, ...]
    recorded_step_ns: int | None
    """The untraced step that `nsysan record` measured, if these are the steps that it timed."""

    def build_edits(self, factor: Amount) -> tuple[Edit, ...]:
        """Return edits that scale dispatch time by `factor` and remove other overheads."""
        return ScaleHost(self.dispatch, factor), *self.others


@dataclass(frozen=True)
class UntracedModel:
    """Predicts step times without the profiler."""

    run: Predictor
    edits: tuple[Edit, ...]
    scale: float = 1
    """The ratio of the given step time to the fitted one."""
    given_ns: int | None = None
    is_measured: bool = False
    """Whether `nsysan record` measured `given_ns`."""
    unmatched_ns: int = 0
    """The time per step in collectives whose wait cannot be separated from their transfer."""

    @property
    def untraced(self) -> Estimate:
        """The step time without the profiler: exact if given, else predicted."""
        if self.given_ns:
            return Estimate(self.given_ns, self.given_ns, self.given_ns)
        return self.predict_estimates([()])[0]

    @cached_property
    def _unedited_ns(self) -> int:
        return self.predict_expected([()])[0]

    def with_unmatched_collectives(self, without: Edit) -> "UntracedModel":
        """Return a model that widens its ranges by the time of the collectives that `without`
        removes.
        """
        with_ns, without_ns = self.predict_expected([(), [without]])
        return replace(self, unmatched_ns=with_ns - without_ns)

    def predict_expected(self, changes: Sequence[Sequence[Edit]]) -> list[int]:
        """Return the expected untraced mean step after each set of edits."""
        times = self.run.predict_each(
            [((*self.edits, *edits), EstimateBound.LIKELY) for edits in changes]
        )
        return [round(time_ns * self.scale) for time_ns in times]

    def predict_estimates(self, changes: Sequence[Sequence[Edit]]) -> list[Estimate]:
        """Return the same with a range: all costs at their low bounds, and all at their high
        bounds.
        """
        cases = [((*self.edits, *edits), end) for edits in changes for end in _ESTIMATE_BOUNDS]
        margins = [
            select_value(get_cost("replay"), end).item() * self.scale for end in _ESTIMATE_BOUNDS
        ]
        times = np.reshape(self.run.predict_each(cases), (-1, len(_ESTIMATE_BOUNDS))) * margins
        # The larger a predicted speedup, the likelier that something else becomes the bottleneck.
        speedups = np.maximum(self._unedited_ns / np.maximum(times[:, 0], 1), 1)
        times[:, 2] *= speedups ** get_cost("gain_error")[2]
        estimates = [
            Estimate(round(bound_times[0]), round(bound_times.min()), round(bound_times.max()))
            for bound_times in times
        ]
        return list(self._widen_for_other_ranks(estimates)) if self.unmatched_ns else estimates

    def _widen_for_other_ranks(self, estimates: Sequence[Estimate]) -> Iterator[Estimate]:
        """Widen each range: waits for other ranks can absorb a gain or a loss, or shrink
        with it.
        """
        [before_ns], traced_ns = self.predict_expected([()]), self.given_ns or self.run.measured_ns
        for estimate in estimates:
            gain_ns = int(
                np.clip(before_ns - estimate.expected_ns, -self.unmatched_ns, self.unmatched_ns)
            )
            shrinks_ns = self.unmatched_ns * (traced_ns - estimate.expected_ns) // max(traced_ns, 1)
            low_ns = max(estimate.low_ns - max(shrinks_ns, -gain_ns, 0), 0)
            yield Estimate(estimate.expected_ns, low_ns, estimate.high_ns + max(gain_ns, 0))


@memoize
def build_untraced_model(view: View, given_ns: int | None = None) -> UntracedModel:
    """`given_ns` is the mean step that the program itself timed without a profiler."""
    run, overhead = build_replay(view), estimate_profiler_overhead(view)
    is_collective = np.asarray(
        classify_operations(view.profile, run.operations) == KernelClass.COMMUNICATION
    )
    base = fit_untraced_model(run, overhead.build_edits, overhead, given_ns)
    return base.with_unmatched_collectives(Scale(is_collective, 0)) if is_collective.any() else base


@memoize
def estimate_profiler_overhead(view: View) -> ProfilerOverhead:
    recording, has_recorded_steps = (
        view.profile.recording,
        build_replay(view).has_steps and not view.step,
    )
    step_ns = recording.step_ns if recording and has_recorded_steps else None
    return ProfilerOverhead(
        _find_dispatch_intervals(view),
        get_cost(_select_overhead_name(view)),
        tuple(_iter_other_overheads(view)),
        step_ns,
    )


def fit_untraced_model(
    run: Predictor,
    untraced: Callable[[Amount], tuple[Edit, ...]],
    profiler: ProfilerOverhead,
    given_ns: int | None,
) -> UntracedModel:
    """Return the model with the default overhead, or with one fitted to `given_ns`.

    `untraced` maps a factor on the dispatch time to the edits that remove the overhead.
    """
    default_ratios = profiler.ratios
    if given_ns is None and profiler.recorded_step_ns:
        # A time that cannot belong to these steps is of another loop, so the estimate stands.
        with suppress(UsageError):
            return replace(
                fit_untraced_model(run, untraced, profiler, profiler.recorded_step_ns),
                is_measured=True,
            )
    if given_ns is None:
        return UntracedModel(run, untraced(1 / default_ratios))
    tried = [(untraced(1 / ratio), EstimateBound.LIKELY) for ratio in _OVERHEAD_RATIOS]
    times = np.array(run.predict_each(tried))
    nearest_ns = np.clip(given_ns, times[-1], times[0])
    if not nearest_ns / _MAX_GIVEN_RATIO < given_ns < nearest_ns * _MAX_GIVEN_RATIO:
        raise UsageError(
            "--untraced-step",
            f"{format_time(given_ns)} cannot be a step that takes {format_time(run.measured_ns)} "
            "under the profiler",
            "Check its unit, and that nsysan steps finds the step that you timed.",
        )
    if given_ns < _MIN_GPU_TIME_SHARE * times[-1]:
        raise UsageError(
            "--untraced-step",
            f"{format_time(given_ns)} is less than the {format_time(times[-1])} that this step "
            "needs without any profiler overhead",
            "Synchronize before you stop your timer, and check that nsysan steps finds the step "
            "that you timed.",
        )
    if given_ns > times[0]:
        # The remainder is not in the profile, so no change shortens it.
        return UntracedModel(run, (*untraced(1), Save(times[0] - given_ns)), given_ns=given_ns)
    # If the GPU is the bottleneck, many ratios give the same step, and the default is used.
    fitting = _OVERHEAD_RATIOS[np.abs(times - nearest_ns) <= 0.01 * nearest_ns]
    ratios = 1 / default_ratios
    if len(fitting) > 1:
        ratios = np.clip(ratios, 1 / fitting.max(), 1 / fitting.min())
    else:
        ratios = np.full_like(ratios, 1 / np.interp(-nearest_ns, -times, _OVERHEAD_RATIOS))
    edits = untraced(ratios)
    [fitted_ns] = run.predict_each([(edits, EstimateBound.LIKELY)])
    return UntracedModel(run, edits, given_ns / max(fitted_ns, 1), given_ns)


def _select_overhead_name(view: View) -> str:
    """Return the name of the cost entry for this profiler, framework and options."""
    profile, options = view.profile, view.profile.metadata.settings
    if profile.metadata.is_xla:
        return "untraced_jax_python" if "python_tracer" in options else "untraced_jax"
    if identify_framework(profile) is None:
        return "untraced_cuda"
    if build_operator_tree(profile).empty:
        return "untraced_nsys"
    if not len(profile.frame("operators", "start_ns")):
        return "untraced_nsys_operators"
    if "with_stack" in options:
        names = build_replay(view).operations["name"].unique()
        is_compiled = any(classify_kernel(name).library is Library.INDUCTOR for name in names)
        return "untraced_compiled_stacks" if is_compiled else "untraced_stacks"
    return "untraced_shapes" if "record_shapes" in options else "untraced_pytorch"


def _find_dispatch_intervals(view: View) -> Mapping[int, Intervals]:
    """Return when each thread was slowed by the recording of calls and operators."""
    host, calls, states = (
        build_replay(view).host,
        select_replayed_calls(view),
        get_host_states(view.profile),
    )
    operators, in_framework = (
        build_operator_tree(view.profile),
        identify_framework(view.profile) is not None,
    )
    lasts_ns = _EVENT_OVERHEAD_NS if in_framework else _CALL_OVERHEAD_NS
    short = union_by_thread(host[(host["duration_ns"] <= MAX_DISPATCH_NS) & in_framework])
    in_driver = calls[calls["kind"].isin(_DRIVER_CALL_KINDS) | match_names(calls, "GraphLaunch")]
    driver_work = union_by_thread(pd.concat([in_driver, find_cudnn_planning(view)], join="inner"))
    of_operators, none = dict(iter_groups(operators["thread"].to_numpy())), Intervals.from_bounds()
    dispatch, of_calls, of_all_operators = {}, get_bounds(calls), get_bounds(operators)
    for thread, rows in iter_groups(calls["thread"].to_numpy()):
        events = [times[rows] for times in of_calls]
        events += [times[of_operators.get(thread, rows[:0])] for times in of_all_operators]
        starts = np.concatenate(events)
        recorded = Intervals.from_bounds(starts, starts + lasts_ns) | short.get(thread, none)
        asleep = states.in_os[thread] - states.waiting[thread]
        dispatch[thread] = (
            recorded - driver_work.get(thread, none) - asleep - find_loader_intervals(view)
        )
    return dispatch


def _iter_other_overheads(view: View) -> Iterator[Edit]:
    """Yield edits that remove profiler stalls, loader tracing and graph-launch overhead."""
    calls, held = select_replayed_calls(view), get_host_states(view.profile).in_profiler
    yield ScaleHost({thread: held[thread] for thread in calls["thread"].unique().tolist()}, 0)
    if "with_stack" in view.profile.metadata.settings:
        yield ScaleHost(find_loader_intervals(view), 1 / get_cost("untraced_loader_stacks"))
    nodes = build_replay(view).operations["call"].value_counts()
    of_nodes = match_names(calls, "GraphLaunch") & calls.index.isin(nodes.index[nodes > 1])
    yield ScaleHost(union_by_thread(calls[of_nodes]), 1 / get_cost("untraced_graph_launch"))
