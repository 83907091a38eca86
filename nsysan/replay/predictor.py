"""Step time predictions from edited graphs, for one process and for a job alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from nsysan.model.intervals import Times
from nsysan.replay.edited_graph import EditedGraph, HostSegments
from nsysan.replay.edits import Edit, EstimateBound, Floor, Save, ScaleStep, select_value
from nsysan.replay.graph import Graph

MAX_DISPATCH_NS = 1_000_000
"""Up to this length, a framework's time between two launches is all dispatch."""
_EDGE_BATCH_SIZE = 1_000_000
"""Edges per graph that are scheduled in one pass, over all cases. It bounds the arrays' size."""
_MAX_BATCHED_GRAPHS = 8

type Case = tuple[Sequence[Edit], EstimateBound]


class Predictor(ABC):
    """A replay of one graph per rank. A single process is a job of one rank."""

    graphs: Sequence[Graph]
    has_steps: bool
    """If False, every time is that of the whole window."""
    measured_ns: int
    """The mean step under the profiler, or the window."""
    repeats: int
    """The length of the run in multiples of `measured_ns`."""
    sampled: int | None
    """The number of replayed steps, or None if all are replayed."""
    replayed_step_counts: Sequence[int]

    @abstractmethod
    def split_edits(self, edits: Sequence[Edit]) -> tuple[Sequence[Edit], list[Sequence[Edit]]]:
        """Return the edits of the whole job, and those of each graph."""

    @abstractmethod
    def compute_node_times(self, cases: Sequence[Sequence[EditedGraph]]) -> Times:
        """Return a row of node times for each case's edited graphs."""

    @abstractmethod
    def compute_mean_step(self, times: Times, graph_edits: Sequence[Sequence[Edit]]) -> float:
        """Return the mean step that the node `times` imply."""

    @abstractmethod
    def sum_time_by_class(self, edits: Sequence[Edit] = ()) -> dict[str, float]:
        """Return a mean GPU's busy time per step and class, without what overlap hides."""

    def compute_copy_floor(self, edited_graphs: Sequence[EditedGraph]) -> int:
        """Return the time per step that the busiest host link needs."""
        return 0

    @property
    def step_count(self) -> int | None:
        """The number of steps, or None if nothing repeats."""
        return self.repeats if self.has_steps else None

    @cached_property
    def unedited_graphs(self) -> list[EditedGraph]:
        return list(map(EditedGraph, self.graphs))

    def apply_edits(self, edits: Sequence[Edit] = ()) -> list[EditedGraph]:
        """Return each graph with `edits` at their likely values."""
        pairs = zip(self.graphs, self.split_edits(edits)[1], strict=True)
        return [EditedGraph(graph, graph_edits) for graph, graph_edits in pairs]

    def predict_time(self, *edits: Edit) -> int:
        """Return the mean step under the profiler, or the window, after `edits`."""
        return self.predict_each([(edits, EstimateBound.LIKELY)])[0]

    def predict_each(self, cases: Sequence[Case]) -> list[int]:
        """Return `predict_time` for each set of edits, at the given bound of its range."""
        keys = [(tuple(edits), bound) for edits, bound in cases]
        if missing := [key for key in dict.fromkeys(keys) if key not in self._predictions]:
            self._predictions |= zip(missing, self._compute_predictions(missing), strict=True)
        return [self._predictions[key] for key in keys]

    @cached_property
    def _predictions(self) -> dict[Case, int]:
        """Planning asks for the same edits repeatedly. They compare by identity."""
        return {}

    def _compute_predictions(self, cases: Sequence[Case]) -> list[int]:
        """Return the predicted step time in ns of each case, solving them in batches."""
        splits = [self.split_edits(edits) for edits, _ in cases]
        segments = [
            HostSegments.from_host_edges(graph, (edit for edits in all_edits for edit in edits))
            for graph, *all_edits in zip(self.graphs, *(split[1] for split in splits), strict=True)
        ]
        budget = _EDGE_BATCH_SIZE * min(len(self.graphs), _MAX_BATCHED_GRAPHS)
        batch_size = max(budget // max(sum(len(graph.lags) for graph in self.graphs), 1), 1)
        predictions = []
        for first in range(0, len(cases), batch_size):
            indices = range(first, min(first + batch_size, len(cases)))
            batch = [self._apply_case(splits[i][1], cases[i][1], segments) for i in indices]
            for i, edited, times in zip(
                indices, batch, self.compute_node_times(batch), strict=True
            ):
                predictions.append(self._apply_step_edits(times, *splits[i], cases[i][1], edited))
        return predictions

    def _apply_case(
        self,
        graph_edits: Sequence[Sequence[Edit]],
        bound: EstimateBound,
        segments: Sequence[HostSegments],
    ) -> list[EditedGraph]:
        """Return each graph with its edits applied; unedited graphs are shared."""
        rows = zip(self.graphs, graph_edits, segments, self.unedited_graphs, strict=True)
        return [
            EditedGraph(graph, edits, bound, shared) if edits else unedited
            for graph, edits, shared, unedited in rows
        ]

    def _apply_step_edits(
        self,
        times: Times,
        job_edits: Sequence[Edit],
        graph_edits: Sequence[Sequence[Edit]],
        bound: EstimateBound,
        edited_graphs: Sequence[EditedGraph],
    ) -> int:
        """Return the mean step after the edits that act on it directly, and not on a graph.

        A job saves only what all of its ranks save, and takes as long as any rank needs.
        """

        def sum_savings(edits: Sequence[Edit]) -> float:
            return -sum(
                select_value(-e.time_ns, bound).item() for e in edits if isinstance(e, Save)
            )

        time_ns = self.compute_mean_step(times, graph_edits)
        time_ns -= sum_savings(job_edits) + min(map(sum_savings, graph_edits))
        floors = []
        for edit in (edit for edits in (job_edits, *graph_edits) for edit in edits):
            if isinstance(edit, Floor):
                floors.append(select_value(edit.time_ns, bound).item())
            elif isinstance(edit, ScaleStep):
                time_ns *= select_value(edit.factor, bound).item()
                floors.append(edit.launches * self._measure_launch_time(edited_graphs))
        floors = [] if bound is EstimateBound.IDEAL else floors
        return round(max(time_ns, self.compute_copy_floor(edited_graphs), *floors))

    def _measure_launch_time(self, edited_graphs: Sequence[EditedGraph]) -> float:
        """Return the most host time per step that any rank needs to launch its work."""
        times = []
        for graph, edited in zip(self.graphs, edited_graphs, strict=True):
            edges = graph.host_edges
            times.append(edited.lags[edges[graph.lags[edges] <= MAX_DISPATCH_NS]].sum())
        return float(np.divide(times, self.replayed_step_counts).max())
