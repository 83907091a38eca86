"""Kernels that overlap on one stream, as programmatic dependent launch lets them.

stream   [ first ········]
              [ second, waiting |·····]     it adds only what lies past the first one's end
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from nscommon.caching import persist
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.profile import Profile
from nscommon.units import format_share, format_time
from nsysan.model.arrays import NONE, find_true_indices, map_batches, pack_keys
from nsysan.model.gpu.operations import OperationKind, get_gpu_operations
from nsysan.model.intervals import Indices, Mask, Times, compute_previous_ends, get_bounds

_MIN_OVERLAP_SHARE = 0.03
"""Adjacent kernels' timestamps often overlap by less than this, which changes no ranking."""

_WARN_STREAM_OVERLAP = register_warning_code(
    "stream_overlap", "Kernels overlap on one stream, so their durations overstate what they cost."
)


@persist
def _find_early_starts(profile: Profile) -> tuple[Indices, Times]:
    """Return the kernels that start during an earlier one on their stream, and each overlap."""
    work = get_gpu_operations(profile)
    starts, ends = get_bounds(work)
    rows = find_true_indices(
        (work["kind"].to_numpy() == OperationKind.KERNEL) & (work["stream"].to_numpy() != NONE)
    )
    if not map_batches(lambda a, b: starts[b] < ends[a], rows[:-1], rows[1:]).any():
        return rows[:0], starts[:0]
    device_keys = pd.factorize(pack_keys(work["pid"], work["device"]))[0]
    streams = pd.factorize(pack_keys(device_keys, work["stream"])[rows])[0]
    del device_keys
    order = np.argsort(streams, kind="stable")
    rows, streams = rows[order], streams[order]
    since = np.minimum(compute_previous_ends(streams, ends[rows], starts[rows]), ends[rows])
    early = since > starts[rows]
    return rows[early], since[early] - starts[rows[early]]


def compute_effective_starts(profile: Profile) -> Times:
    """Return each operation's start, or the end of earlier kernels on its stream if later."""
    since, (rows, overlaps) = (
        get_bounds(get_gpu_operations(profile))[0],
        _find_early_starts(profile),
    )
    if len(rows):
        since = since.copy()
        since[rows] += overlaps
    return since


def warn_stream_overlap(profile: Profile, counted: Mask) -> Iterator[AnalysisWarning]:
    """Yield a warning if the selected kernels' durations count much time twice."""
    rows, overlaps = _find_early_starts(profile)
    if not len(rows):
        return
    work = get_gpu_operations(profile)
    starts, ends = get_bounds(work)
    kernels = counted & (work["kind"].to_numpy() == OperationKind.KERNEL)
    twice_ns = int(overlaps.sum(where=kernels[rows]))
    total_ns = int((ends - starts).sum(where=kernels))
    if twice_ns > _MIN_OVERLAP_SHARE * total_ns:
        yield _WARN_STREAM_OVERLAP(
            f"Kernels overlap on their own stream for {format_time(twice_ns)}, "
            f"{format_share(twice_ns / total_ns)} of their summed durations. One that starts "
            "early, as with dependent launch or in a graph, looks costlier than it is.",
            "Rank a kernel by the time that it adds to its stream, which nsysan summary shows.",
        )
