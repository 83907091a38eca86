"""Replays a job: all ranks' graphs, merged at the collectives that they share."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.progress import report_progress
from nsysan.distributed.job import Job
from nsysan.distributed.merged_graph import MergedGraph
from nsysan.distributed.rank_graph import (
    MAX_JOB_OPERATIONS,
    MIN_REPLAYED_STEPS,
    RankGraph,
    RankGraphRequest,
    RankKey,
)
from nsysan.distributed.record import RankRecord, build_rank_records
from nsysan.distributed.stragglers import find_connected_ranks
from nsysan.model.arrays import NONE, get_category_codes
from nsysan.model.intervals import Indices, Intervals, Mask, Times, get_bounds, iter_groups
from nsysan.model.kernel_classes import CATEGORIES, sum_exposed_by_category
from nsysan.model.steps.detection import find_loop
from nsysan.model.steps.loop import Loop, StepKind
from nsysan.model.view import View
from nsysan.replay.edited_graph import EditedGraph
from nsysan.replay.edits import (
    Amount,
    Edit,
    OnRanks,
    Scale,
    ScaleHost,
    SkipSteps,
)
from nsysan.replay.predictor import Predictor

RankReader = Callable[[Mapping[RankKey, int]], Sequence[RankRecord]]
"""Reads ranks again, for their steps up to a time on their own clocks."""


def _find_group(job: Job, rank_index: int | None = None) -> Indices:
    """Return the ranks connected to `rank_index`, or else the job's main group. It may be empty."""
    compared = job.stragglers.rank_indices if job.stragglers else np.arange(0)
    if len(compared) and (rank_index is None or rank_index in compared):
        return compared
    groups = find_connected_ranks(job.matched, len(job.records))
    return next(
        (members for members in groups if rank_index is None or rank_index in members), np.arange(0)
    )


def _select_graphs(
    job: Job, group: Indices, read_again: RankReader, needed: Sequence[int] = ()
) -> dict[int, RankGraph]:
    """Return the graphs to replay by rank index, reading ranks again if they share no steps."""
    records = job.records
    graphs = {
        rank_index: graph for rank_index in group.tolist() if (graph := records[rank_index].graph)
    }
    if len(graphs) == len(group):
        is_whole = all(rank.is_whole for rank in graphs.values())
        if is_whole or all(item.any() for item in mark_shared_steps(job, graphs)):
            return graphs
    rank_indices = _select_ranks_within_budget(
        job,
        group,
        [rank_index for rank_index in (*needed, *job.straggler_indices) if rank_index in group],
    )
    until_ns = _find_last_shared_time(job, rank_indices)
    keys = {_get_rank_key(records[rank_index]): rank_index for rank_index in rank_indices}
    read = read_again(
        {
            key: int(job.clocks[rank_index].invert_mapping()(until_ns))
            for key, rank_index in keys.items()
        }
    )
    return dict(sorted((keys[_get_rank_key(item)], item.graph) for item in read if item.graph))


def mark_shared_steps(job: Job, graphs: Mapping[int, RankGraph]) -> list[Mask]:
    """Return each rank's mask of the steps that follow a step which all ranks replay.

    If a rank omits some steps, only steady ones are marked, to represent the rest.
    """
    spans = [
        np.array([job.clocks[p](t) for t in get_bounds(rank.steps)]) for p, rank in graphs.items()
    ]
    first_ns, last_ns = max(span[0, 0] for span in spans), min(span[1, -1] for span in spans)
    masks, is_whole = [], all(rank.is_whole for rank in graphs.values())
    for rank, span in zip(graphs.values(), spans, strict=True):
        middles, counts = span.mean(axis=0), rank.steps["weight"].to_numpy() > 0
        if not is_whole:
            counts &= (rank.steps["kind"] == StepKind.STEADY).to_numpy()
        if rank.has_steps and len(middles) > 1:
            counts &= concatenate(False, middles[:-1] >= first_ns) & (middles <= last_ns)
        elif not is_whole:
            counts &= (middles >= first_ns) & (middles <= last_ns)
        masks.append(counts)
    return masks


def _get_rank_key(record: RankRecord) -> RankKey:
    return record.input, record.pid, record.device


def _find_last_shared_time(job: Job, rank_indices: Sequence[int]) -> float:
    """Return the last steady step's end, or else the earliest end of a rank's GPU work."""
    if job.stragglers:
        return float(job.stragglers.steps["end_ns"][job.stragglers.steady].iloc[-1])
    return min(
        float(job.clocks[rank_index](job.records[rank_index].gpu_extent[1]))
        for rank_index in rank_indices
    )


def _select_ranks_within_budget(job: Job, group: Indices, first: Sequence[int]) -> list[int]:
    """Return as many ranks as fit the budget, from `first` outward, smallest communicators first.

    That selects whole pipelines and tensor-parallel groups before their replicas.
    """
    rows = job.matched[job.matched["instance"] != NONE]
    rank_indices, groups_of = rows["rank_index"].to_numpy(), defaultdict(list)
    for members in {
        tuple(rank_indices[indices].tolist())
        for _, indices in iter_groups(rows["instance"].to_numpy())
    }:
        for rank_index in members:
            groups_of[rank_index].append(members)
    queue = [
        (0, order, (rank_index,)) for order, rank_index in enumerate(first or group[:1].tolist())
    ]
    remaining, seen, selected, operations = (
        set(group.tolist()),
        set[tuple[int, ...]](),
        list[int](),
        0.0,
    )
    while queue:
        for rank_index in sorted(remaining.intersection(heapq.heappop(queue)[2])):
            operations += MIN_REPLAYED_STEPS * job.records[rank_index].operations_per_step
            if operations > MAX_JOB_OPERATIONS and len(selected) > 1:
                return sorted(selected)
            remaining.remove(rank_index)
            selected.append(rank_index)
            for members in sorted(set(groups_of[rank_index]) - seen):
                seen.add(members)
                heapq.heappush(queue, (len(members), len(selected), members))
    return sorted(selected)


class JobReplay(Predictor):
    """The replay of several ranks. Edits of a rank's graph are passed inside `OnRanks`.

    Arrays of steps have a row for each replayed rank, and are padded to one length.
    """

    def __init__(
        self, job: Job, group: Indices, ranks: Mapping[int, RankGraph], loop: Loop | None = None
    ) -> None:
        """With a `loop`, gains are taken from its mean step, which a file's other pages show."""
        self.job, self.group, self.ranks = job, group, ranks
        self.rank_indices, self.joined = list(ranks), MergedGraph(job, ranks)
        graphs = list(ranks.values())
        self.has_steps = any(rank.has_steps for rank in graphs)
        self.is_whole = all(rank.is_whole for rank in graphs)
        sizes = np.array([len(rank.steps) for rank in graphs])
        self._is_step = np.arange(sizes.max()) < sizes[:, None]
        looping = np.array([rank.has_steps == self.has_steps for rank in graphs])[:, None]
        if not self.has_steps:
            # The job lasts as long as its longest window.
            self._windows = np.array([job.records[rank_index].window.total for rank_index in ranks])
            looping = np.arange(len(graphs))[:, None] == self._windows.argmax()
        self.counted = self._pad_steps(mark_shared_steps(job, ranks)) & looping
        if not self.counted.any():
            self.counted = self._pad_steps([rank.steps["weight"] > 0 for rank in graphs]) & looping
        steady = self.counted & self._pad_steps(
            [r.steps["kind"] == StepKind.STEADY for r in graphs]
        )
        self._steady = steady if steady.any() else self.counted
        nodes, firsts, origins = zip(*(rank.members for rank in graphs), strict=True)
        self._members = self.joined.successors[self.joined.to_job_nodes(nodes)]
        before = np.cumsum([0, *map(len, nodes)])[:-1]
        self._firsts = np.concatenate(firsts) + np.repeat(before, sizes)
        self._origins = self.joined.to_job_nodes([rank_origins[:1] for rank_origins in origins])
        self.measured_ns, self._steady_ns, self.repeats = self._measure_steps()
        self._job_step_ns = self.measured_ns
        if loop and self.has_steps:
            self.measured_ns, self.repeats = loop.mean_step_ns, len(loop.counted)
        self.graphs, self.replayed_step_counts = [rank.graph for rank in graphs], sizes.tolist()
        self.sampled = None if self.is_whole else int(self.counted.sum(axis=1).max())

    def _pad_steps(self, values: Sequence[object]) -> Mask:
        """Combine the ranks' per-step flags into one 2-D mask, padded with False."""
        padded = np.zeros(self._is_step.shape, bool)
        padded[self._is_step] = np.concatenate(values)  # type: ignore[arg-type]
        return padded

    def _measure_steps(self) -> tuple[int, float, int]:
        """Return the mean step, the mean steady step, and the step count."""
        stragglers = self.job.stragglers
        if stragglers and self.has_steps and self.group[0] in stragglers.rank_indices:
            steady_ns = stragglers.steps["duration_ns"][stragglers.steady].mean()
            return stragglers.mean_step_ns, float(steady_ns), len(stragglers.steps)
        lengths = np.diff(self.compute_step_edges(self.joined.times))
        if self.has_steps:
            count = int(self.counted.sum(axis=1).max())
            return round(lengths[self.counted].mean()), lengths[self._steady].mean(), count
        window_ns = int(self._windows.max())
        return window_ns, window_ns * self.joined.ranks[self.reference_member].steady_share, 1

    @property
    def numbers(self) -> Indices:
        """The number of each replayed rank."""
        return np.asarray(self.job.ranks["rank"].to_numpy()[self.rank_indices])

    @cached_property
    def reference_member(self) -> int:
        """The position in `ranks` of the rank whose steps represent the job's."""
        return int(self.counted.sum(axis=1).argmax())

    @property
    def displayed_index(self) -> int:
        """The key in `ranks` of the rank whose timeline a page shows: the straggler, if any."""
        suspect, first = self.job.suspect, next(iter(self.ranks))
        index = self.job.find_rank_index(suspect.rank) if suspect else None
        return index if index is not None and index in self.ranks else first

    def compute_step_edges(self, times: Times) -> Times:
        """Return each rank's first step start, followed by the end of each of its steps."""
        edges = np.repeat(times[self._origins][:, None], self._is_step.shape[1] + 1, axis=1)
        edges[:, 1:][self._is_step] = np.maximum.reduceat(times[self._members], self._firsts)
        return np.maximum.accumulate(edges, axis=1)

    def find_last_node(self, times: Times, member: int, step: int) -> int:
        """Return the node that ends `step` on the rank at position `member`."""
        nodes = np.split(self._members, self._firsts[1:])[self._is_step[:member].sum() + step][::-1]
        return int(nodes[times[nodes].argmax()])

    def build_step_table(self, edits: Sequence[Edit] | None = None) -> pd.DataFrame:
        """Return the reference rank's steps, with `predicted_ns` if `edits` are given."""
        rank_index, rank = (
            self.rank_indices[self.reference_member],
            self.joined.ranks[self.reference_member],
        )
        steps = self.job.records[rank_index].steps
        steps = steps[["kind"]].assign(duration_ns=np.subtract(*get_bounds(steps)[::-1]))
        if edits is not None:
            [times] = self.compute_node_times([self.apply_edits(edits)])
            counted = np.flatnonzero(self.counted[self.reference_member])
            lengths = np.diff(self.compute_step_edges(times))[self.reference_member, counted]
            steps["predicted_ns"] = pd.Series(lengths, rank.steps.index[counted])
        return steps.reset_index()

    def split_edits(self, edits: Sequence[Edit]) -> tuple[Sequence[Edit], list[Sequence[Edit]]]:
        """Return (`edits` unchanged, each replayed rank's edits from the `OnRanks` ones)."""
        by_rank = [edit.edits for edit in dict.fromkeys(edits) if isinstance(edit, OnRanks)]
        return edits, [
            [edit for mapping in by_rank for edit in mapping.get(index, ())] for index in self.ranks
        ]

    def compute_node_times(self, cases: Sequence[Sequence[EditedGraph]]) -> Times:
        """Return the earliest time of each node of the merged graph, one row per case."""
        lengths = np.array([self.joined.compute_edge_lengths(edited) for edited in cases])
        return self.joined.compute_earliest_times(lengths)

    def scale_transfers(self, mask: Mask, factor: Amount) -> OnRanks:
        """Return the edit that multiplies the transfer time of the collectives in `mask`."""
        rows, edits = self.joined.collectives[mask], dict[int, list[Edit]]()
        for member, indices in iter_groups(rows["member"].to_numpy()):
            rank_index, graph = self.rank_indices[member], self.joined.ranks[member].graph
            nodes = (
                rows[["arrives", "leaves"]].to_numpy()[indices] - self.joined.first_nodes[member]
            )
            calls = Intervals.from_bounds(*graph.times[nodes].T)
            edits[rank_index] = [
                Scale(np.isin(graph.operations, nodes), factor),
                ScaleHost(calls, factor),
            ]
        return OnRanks(edits)

    def sum_time_by_class(self, edits: Sequence[Edit] = ()) -> dict[str, float]:
        """Of a collective, only the transfer counts as busy."""
        joined, edited_graphs = self.joined, self.apply_edits(edits)
        totals, rows = np.zeros(len(CATEGORIES)), joined.collectives
        transfer_shares = (rows["end_ns"] - rows["ready_ns"]) / rows["own_ns"].clip(lower=1)
        shares = np.ones(len(joined.times))
        shares[rows["leaves"]] = transfer_shares.clip(upper=1)
        [times] = self.compute_node_times([edited_graphs])
        for member, (rank, edited) in enumerate(zip(joined.ranks, edited_graphs, strict=True)):
            nodes, work = rank.graph.operations + joined.first_nodes[member], rank.operations
            ends = times[joined.successors[nodes]]
            starts = ends - np.rint(edited.durations[rank.graph.operations] * shares[nodes])
            codes, weights = (
                get_category_codes(work["category"]),
                self.counted[member, work["step"]],
            )
            totals += sum_exposed_by_category(starts.astype(np.int64), ends, codes, weights)
        totals /= self.counted.sum() if self.has_steps else 1
        return {name: ns for name, ns in zip(CATEGORIES, totals.tolist(), strict=True) if ns}

    @cached_property
    def _unedited_lengths(self) -> Times:
        return np.diff(self.compute_step_edges(self.compute_node_times([self.unedited_graphs])[0]))

    def compute_mean_step(self, times: Times, graph_edits: Sequence[Sequence[Edit]]) -> float:
        """Stalls that are not replayed keep their duration."""
        lengths = np.diff(self.compute_step_edges(times))
        ratio, steady_ratio = (
            lengths[mask].sum() / max(int(self._unedited_lengths[mask].sum()), 1)
            for mask in (self.counted, self._steady)
        )
        if any(isinstance(edit, SkipSteps) for edits in graph_edits for edit in edits):
            return float(self._steady_ns * steady_ratio)
        if self.is_whole:
            return float(self.measured_ns + self._job_step_ns * (ratio - 1))
        return float(self.measured_ns + self._steady_ns * (steady_ratio - 1))


def build_job_replay(
    job: Job, read_again: RankReader, rank_index: int | None = None, loop: Loop | None = None
) -> JobReplay | None:
    """Return the replay of the ranks connected to `rank_index`, or None if there are none."""
    if not len(group := _find_group(job, rank_index)):
        return None
    report_progress("Joining the ranks' graphs")
    ranks = _select_graphs(job, group, read_again, [] if rank_index is None else [rank_index])
    run = JobReplay(job, group, ranks, loop) if len(ranks) > 1 else None
    # Ranks that communicate only at start-up do not delay each other's steps.
    return run if run and len(run.joined.collectives) else None


def build_single_file_replay(
    view: View, job: Job, request: RankGraphRequest, rank_index: int | None = None
) -> JobReplay | None:
    """`request` must be the one with which `job` was read."""

    def read_again(until_ns: Mapping[RankKey, int]) -> Sequence[RankRecord]:
        return build_rank_records(view, replace(request, until_ns=until_ns))

    return build_job_replay(job, read_again, rank_index, find_loop(view))
