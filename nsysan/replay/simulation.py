"""Replays a run's steps, as recorded or with edits."""

from collections.abc import Sequence
from functools import cached_property
from inspect import unwrap
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.progress import report_progress
from nsysan.model.arrays import NONE
from nsysan.model.host.calls import match_names
from nsysan.model.host.states import get_host_states
from nsysan.model.intervals import Indices, Intervals, Times, iter_groups
from nsysan.model.kernel_classes import (
    CATEGORIES,
    classify_operations,
    persist_per_classification,
    sum_busy_by_category,
    sum_exposed_by_category,
)
from nsysan.model.steps.detection import find_loop
from nsysan.model.steps.loop import Loop, StepSource
from nsysan.model.view import View, get_operations
from nsysan.replay.call_sequence import (
    CallAction,
    CallRecord,
    ThreadHandoffs,
    build_call_sequence,
    find_thread_handoffs,
)
from nsysan.replay.edited_graph import EditedGraph
from nsysan.replay.edits import Edit, SkipSteps
from nsysan.replay.graph import EdgeKind, Graph, Schedule, compute_schedule
from nsysan.replay.graph_builder import DriverModel, GraphBuilder
from nsysan.replay.predictor import Predictor
from nsysan.replay.sample import build_window_loop, sample_steps

_MIN_SHARE_OF_STEPS = 0.75
"""A copy that this share of the steps makes is taken to be needed by every step."""


class Replay(Predictor):
    """The graph of one process's steps. Without steps, `loop` holds slices of the window."""

    def __init__(
        self, view: View, loop: Loop, has_steps: bool, graph: Graph, steps: pd.DataFrame
    ) -> None:
        self.view, self.loop, self.has_steps, self.graph = view, loop, has_steps, graph
        self.steps = steps
        """The replayed rows of `loop.steps`, with their `weight`, the `origin` node of their run,
        and the node at which the host `ends` them."""
        self.graphs, self.replayed_step_counts = [graph], [len(steps)]
        # Another process's work can make the window longer than this one's slices.
        window_ns = max(int(loop.steps["duration_ns"].sum()), view.window.duration_ns)
        self.measured_ns = loop.mean_step_ns if has_steps else window_ns
        self.repeats = len(loop.counted) if has_steps else 1
        weighted_count = int((steps["weight"] > 0).sum())
        self.sampled = weighted_count if weighted_count < len(loop.counted) else None

    @property
    def step_times(self) -> pd.DataFrame:
        """`index`, `duration_ns` and `kind` of every step. It is empty where nothing repeats."""
        return self.loop.steps[["duration_ns", "kind"]].reset_index()[
            : None if self.has_steps else 0
        ]

    @cached_property
    def operations(self) -> pd.DataFrame:
        """The replayed rows of `get_operations(view)` in order of launch, with `node`, `step`,
        `duration_ns` and `weight`: a weighted sum is per mean step, or per window."""
        nodes = self.graph.operations
        rows = self.graph.rows[nodes]
        steps = self.loop.owner[rows]
        return (
            get_operations(self.view)
            .iloc[rows]
            .assign(
                node=nodes,
                step=steps,
                duration_ns=self.graph.durations[nodes],
                weight=self.get_step_weights(steps),
            )
        )

    @cached_property
    def host(self) -> pd.DataFrame:
        """The host intervals between calls that launch or wait: `thread`, `start_ns`, `end_ns`,
        `duration_ns`, the `node` and `call` at the end, `step` and `weight`.
        """
        graph = self.graph
        edges = graph.host_edges
        nodes = graph.targets[edges]
        starts, ends = graph.times[graph.sources[edges]], graph.times[nodes]
        at = np.searchsorted(self.steps["host_end_ns"].to_numpy(), starts, "right")
        steps = self.steps.index.to_numpy().take(at, mode="clip")
        columns = {"thread": graph.threads[nodes], "start_ns": starts, "end_ns": ends}
        return pd.DataFrame(columns).assign(
            duration_ns=ends - starts,
            node=nodes,
            call=graph.calls[nodes],
            step=steps,
            weight=self.get_step_weights(steps),
        )

    def get_step_weights(self, steps: NDArray[Any]) -> NDArray[np.float64]:
        """Return the weights of `steps` in the mean step, or in the window if no loop."""
        scale = 1 if self.has_steps else len(self.loop.steps)
        return self.steps["weight"].reindex(steps).to_numpy() * scale

    @cached_property
    def recorded(self) -> Schedule:
        """The recorded schedule, with each node's critical predecessor."""
        origins = {node: int(self.graph.times[node]) for node in self.graph.origins}
        return compute_schedule(self.graph, self.graph.lags, self.graph.durations, origins)

    def split_edits(self, edits: Sequence[Edit]) -> tuple[Sequence[Edit], list[Sequence[Edit]]]:
        """Return no job-level edits, and all `edits` for the single graph."""
        return (), [edits]

    def compute_node_times(self, cases: Sequence[Sequence[EditedGraph]]) -> Times:
        """Return the earliest time of each node, one row per case."""
        graph = self.graph
        lengths = np.array([edited.lags + edited.durations[graph.targets] for [edited] in cases])
        return graph.compute_earliest_times(lengths, graph.origins)

    def compute_mean_step(self, times: Times, graph_edits: Sequence[Sequence[Edit]]) -> float:
        """Return the measured step time, scaled by the edited-to-unedited replay ratio."""
        mean_ns = max(self._average_steps(times, graph_edits[0]), 1)
        return self.measured_ns * mean_ns / self._unedited_ns

    def sum_time_by_class(self, edits: Sequence[Edit] = ()) -> dict[str, float]:
        """Return exposed ns per kernel class in the mean step after `edits`, mean over GPUs."""
        work, nodes = self.operations, self.graph.operations
        timing = EditedGraph(self.graph, edits).compute_schedule()
        ends, codes = timing.times[nodes], classify_operations(self.view.profile, work).codes
        starts = ends - timing.durations[nodes]
        weights = (work["weight"] * ~work["step"].isin(_list_skipped_steps(edits))).to_numpy()
        by_device = [
            sum_exposed_by_category(starts[rows], ends[rows], codes[rows], weights[rows])
            for _, rows in iter_groups(work["device"].to_numpy())
        ]
        times = np.mean(by_device or [np.zeros(len(CATEGORIES))], axis=0)
        if not self.has_steps:
            # Work that was queued before the capture is in the window, but is not replayed.
            outside = self.view.window.intervals - Intervals.from_frame(self.loop.steps)
            times += sum_busy_by_category(self.view, outside).to_numpy()
        return {name: ns for name, ns in zip(CATEGORIES, times.tolist(), strict=True) if ns}

    def compute_copy_floor(self, edited_graphs: Sequence[EditedGraph]) -> int:
        """Return the busiest link's copy time per step, at most the measured step time."""
        durations = edited_graphs[0].durations[self.graph.operations]
        return min(round((self.link_weights @ durations).max(initial=0)), self.measured_ns)

    @cached_property
    def link_weights(self) -> NDArray[np.float64]:
        """A row for each GPU and direction of copy, whose product with the operations' durations is
        that link's busy time per step. No step is shorter, however well its copies overlap."""
        work = self.operations.reset_index(drop=True)
        copies = work[
            match_names(work, "Host-to-Device|Device-to-Host")
            & work["step"].isin(self.loop.steady.index)
        ]
        links = copies.groupby(["device", "name"], observed=True)
        weights = np.zeros((links.ngroups, len(work)))
        for row, (_, link) in zip(weights, links, strict=True):
            concurrency = link["duration_ns"].sum() / max(Intervals.from_frame(link).total, 1)
            # With prefetching, the first or the last recorded step lacks its copy.
            step_share = self.steps["weight"][link["step"].unique()].sum()
            step_share = step_share if step_share >= _MIN_SHARE_OF_STEPS else 1
            row[link.index] = link["weight"] / max(concurrency, 1) / step_share
        return weights

    @cached_property
    def _unedited_ns(self) -> float:
        """The replayed mean step with no edits. It equals `measured_ns` if nothing is sampled."""
        return max(self._average_steps(self.compute_node_times([self.unedited_graphs])[0], ()), 1)

    def _average_steps(self, times: Times, edits: Sequence[Edit]) -> float:
        """Return the weighted mean step duration, excluding the steps that `edits` skip."""
        starts, ends = self._compute_step_bounds(times)
        weights = included = self._step_weights
        if skipped := _list_skipped_steps(edits):
            included = weights * ~np.isin(self.steps.index, skipped)
        return float((ends - starts) @ included * weights.sum() / max(included.sum(), 1e-9))

    @cached_property
    def _step_weights(self) -> NDArray[np.float64]:
        return self.get_step_weights(self.steps.index.to_numpy())

    @cached_property
    def members(self) -> tuple[Indices, Indices, Indices]:
        """The nodes of all steps in order, the offset of each step among them, and its run's
        origin.
        """
        owners = concatenate(self.steps.index, self.operations["step"])
        order = np.argsort(owners, kind="stable")
        nodes = concatenate(self.steps["ends"], self.operations["node"])[order]
        return (
            nodes,
            np.searchsorted(owners[order], self.steps.index),
            self.steps["origin"].to_numpy(),
        )

    def _compute_step_bounds(self, times: Times) -> tuple[Times, Times]:
        """Return each step's start and end: from the end of the previous step to its last node."""
        nodes, firsts, origins = self.members
        ends = np.maximum(np.maximum.reduceat(times[nodes], firsts), times[origins])
        opens_a_run = np.diff(origins, prepend=NONE) != 0
        runs = np.split(ends, np.flatnonzero(opens_a_run)[1:])
        ends = np.concatenate([np.maximum.accumulate(run) for run in runs])
        return np.where(opens_a_run, times[origins], np.roll(ends, 1)), ends

    def compute_step_spans(self, timing: Schedule) -> pd.DataFrame:
        """Return each step's `start_ns` and `end_ns` in `timing`, and the `node` that ends it."""
        nodes, firsts, _ = self.members
        last = [
            step_nodes[::-1][timing.times[step_nodes[::-1]].argmax()]
            for step_nodes in np.split(nodes, firsts[1:])
        ]
        starts, ends = self._compute_step_bounds(timing.times)
        return self.steps[["weight"]].assign(start_ns=starts, end_ns=ends, node=last)

    def compute_step_durations(self, timing: Schedule) -> "pd.Series[int]":
        """Return the duration in `timing` of each step with a weight."""
        spans = self.compute_step_spans(timing)
        return (spans["end_ns"] - spans["start_ns"])[spans["weight"] > 0]


def _list_skipped_steps(edits: Sequence[Edit]) -> list[int]:
    skips = (edit for edit in edits if isinstance(edit, SkipSteps))
    return [step for edit in skips for step in np.asarray(edit.steps).tolist()]


@memoize
def build_replay(view: View) -> Replay:
    """Return the replay of the window's steps, or of the window itself if it has none."""
    report_progress("Replaying the steps")
    return Replay(
        view, _get_replay_loop(view), find_loop(view) is not None, *_build_sampled_graph(view)
    )


@persist_per_classification
def _build_sampled_graph(view: View) -> tuple[Graph, pd.DataFrame]:
    loop = _get_replay_loop(view)
    return _build_graph(view, loop, sample_steps(loop))


@memoize
def _get_replay_loop(view: View) -> Loop:
    """Return the main loop, falling back to a loop built from the window."""
    return find_loop(view) or build_window_loop(view)


def build_step_replay(view: View, loop: Loop, step: int) -> Replay:
    """Return the replay of one step."""
    return Replay(
        view, loop, True, *_build_graph(view, loop, [loop.steps.loc[[step]].assign(weight=1.0)])
    )


def pin_replay(
    view: View, loop: Loop, steps: pd.DataFrame, moments: Sequence[CallRecord], *, has_steps: bool
) -> Replay:
    """Make the consecutive `steps` the view's replay, with an extra node at each of `moments`.

    The ranks of a job must replay the same steps, so they cannot each take a sample.
    """
    run = Replay(view, loop, has_steps, *_build_graph(view, loop, [steps], moments))
    view.memo[unwrap(build_replay),] = run
    return run


def _build_graph(
    view: View, loop: Loop, runs: Sequence[pd.DataFrame], moments: Sequence[CallRecord] = ()
) -> tuple[Graph, pd.DataFrame]:
    """Return the dependency graph of `runs` of steps, and the table of those steps."""
    builder = GraphBuilder()
    steps = pd.concat([_add_run(builder, view, loop, run, moments) for run in runs])
    return builder.build_graph(), steps


def _add_run(
    builder: GraphBuilder,
    view: View,
    loop: Loop,
    steps: pd.DataFrame,
    moments: Sequence[CallRecord],
) -> pd.DataFrame:
    """Add consecutive steps to `builder`. This links each thread's calls; `DriverModel` adds the
    GPU.
    """
    rows = np.flatnonzero((loop.owner >= steps.index[0]) & (loop.owner <= steps.index[-1]))
    calls = build_call_sequence(view, steps, rows, moments)
    start_ns = int(steps["start_ns"].iloc[0])
    driver = DriverModel(builder, view, loop.pid, rows, start_ns)
    host_start_ns = min(int(steps["host_from_ns"].min()), calls[0].start_ns, start_ns)
    host_origin = builder.add_node(host_start_ns)
    # The host may have been far ahead of the GPU only because the GPU was slow. So after a step of
    # weight 0, which is replayed only to fill the queue, the host starts together with the GPU.
    builder.origins[host_origin] = start_ns if steps["weight"].iloc[0] == 0 else host_start_ns
    lanes, handoffs = _assign_lanes(view, loop, steps, calls)
    builder.helpers |= dict.fromkeys(handoffs.helpers, int(steps["thread"].iloc[0]))
    # Where no call and no range was recorded, a step ends with its GPU work.
    has_host = loop.source != StepSource.PATTERN or any(call.call != NONE for call in calls)
    latest: dict[int, int] = {}
    reached: list[int] = []
    ends = {}
    for number, (call, lane) in enumerate(zip(calls, lanes.tolist(), strict=True)):
        node = NONE
        if call.action != CallAction.UNSEEN_LAUNCH:
            previous = latest.get(lane, host_origin)
            source = reached[handoffs.follows[number]] if number in handoffs.follows else previous
            moment_ns = driver.get_effective_time(call) if has_host else host_start_ns
            time_ns = max(moment_ns, builder.times[source], builder.times[previous])
            node = builder.add_node(time_ns, call.thread, call.call)
            if source != previous:
                builder.add_edge(previous, 0, EdgeKind.ORDER)
            builder.add_edge(source, time_ns - builder.times[source], EdgeKind.HOST)
        if call.action == CallAction.STEP_END:
            ends[call.rows[0]] = node
        node = driver.execute_call(call, node)
        reached.append(node)
        if node != NONE:
            latest[lane] = node
    return steps.assign(origin=driver.origin, ends=pd.Series(ends))


def _assign_lanes(
    view: View, loop: Loop, steps: pd.DataFrame, calls: Sequence[CallRecord]
) -> tuple[Indices, ThreadHandoffs]:
    """Return each call's lane and the thread handoffs. All step threads share one lane."""
    lanes = np.array([call.thread for call in calls], np.intp)
    if loop.concurrent:
        return lanes, ThreadHandoffs({}, frozenset())
    main, states = int(steps["thread"].iloc[0]), get_host_states(view.profile)
    lanes[np.isin(lanes, steps["thread"])] = main
    return lanes, find_thread_handoffs(
        calls, lanes, main, states.in_os[main] if states.has_os_calls else None
    )
