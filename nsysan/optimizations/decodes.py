"""The decode iterations of an inference server among the replayed operations."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nscommon.caching import memoize
from nscommon.kernels import KernelClass
from nsysan.model.intervals import Indices, Intervals, Mask
from nsysan.model.serving.decode import (
    DecodeBandwidth,
    compute_decode_bandwidth,
    compute_mean_parts,
)
from nsysan.model.serving.iterations import ServerIterations, find_serving
from nsysan.model.serving.labels import Phase
from nsysan.model.serving.passes import is_model
from nsysan.optimizations.step import StepContext


@dataclass(frozen=True, eq=False)
class Decodes:
    server: ServerIterations
    iteration: Indices
    """For each operation, its index in `server.iterations`, or NONE."""
    is_decode: Mask
    """Selects the operations of decode iterations."""
    in_model: Mask
    """Selects, in every iteration, the operations from the model's first layer to its last
    matmul.
    """
    count: float
    """The number of decodes per step."""

    @property
    def model(self) -> Mask:
        """A mask of the operations that are both in a decode and in the model."""
        return self.is_decode & self.in_model

    @property
    def replayed(self) -> pd.DataFrame:
        """The decodes' rows of the server's iterations."""
        return self.server.iterations.loc[np.unique(self.iteration[self.is_decode])]

    def get_iteration_column(self, column: str) -> "pd.Series[float]":
        """Return a column of `server.iterations`, with one value per operation."""
        return self.server.iterations[column].reindex(self.iteration)

    def find_launch_intervals(self, step: StepContext, mask: Mask) -> Intervals:
        """Return, for each iteration, the interval from the first launch in `mask` to the last."""
        rows = step.operations[mask].groupby(self.iteration[mask])
        return Intervals.from_bounds(rows["call_start_ns"].min(), rows["call_end_ns"].max())

    def measure_launch_time_ns(self, step: StepContext, mask: Mask) -> float:
        """Return the median length of `find_launch_intervals`."""
        times = self.find_launch_intervals(step, mask)
        return float(np.median(times.ends - times.starts))

    def compute_bandwidth(self, step: StepContext) -> DecodeBandwidth:
        """Return what a decode reads: as the user stated it, or else from the recorded shapes."""
        if step.bandwidth:
            return step.bandwidth
        parts = compute_mean_parts(step.view, self.server, self.replayed)
        return compute_decode_bandwidth(step.view, self.server, sum(parts.values()), parts)

    def is_in_graph(self, step: StepContext) -> bool:
        """Return whether most of the model's decode operations run in a CUDA graph."""
        return 2 * step.sum_per_step(self.model & step.in_graph) > step.sum_per_step(self.model)


@memoize
def find_decodes(step: StepContext) -> Decodes | None:
    """Return None if the program is not an inference server."""
    if not (server := find_serving(step.view)):
        return None
    graph = step.replay.graph
    iteration = server.owner[graph.rows[graph.operations]].astype(np.intp)
    mask = np.isin(iteration, server.select_phases(Phase.DECODE).index)
    matmuls = pd.Series(is_model(step.view, step.operations))
    opening = matmuls | step.select_class(KernelClass.NORMALIZATION)
    begun = opening.groupby(iteration).cummax().to_numpy(bool)
    goes_on = matmuls[::-1].groupby(iteration[::-1]).cummax().to_numpy(bool)[::-1]
    count = step.sum_per_step(mask & ~pd.Series(iteration).duplicated().to_numpy())
    return Decodes(server, iteration, mask, begun & goes_on, count)


def find_replayed_decodes(step: StepContext) -> Decodes | None:
    """Return the decodes only if the counted steps are sequential and contain one."""
    decodes = find_decodes(step)
    return decodes if decodes and decodes.count and step.is_sequential else None
