from collections.abc import Iterator

import numpy as np

from nscommon.arrays import concatenate
from nscommon.kernels import shorten_kernel_name
from nscommon.units import format_quantity, pluralize
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.intervals import Intervals, get_bounds
from nsysan.model.view import get_link_bandwidth
from nsysan.optimizations.registry import Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Scale

_TO_THE_GPU = "Unified Host-to-Device"
_ON_DEMAND = ("page_fault", "speculative_prefetch")
_SAME_STALL_NS = 1_000_000
"""Migrations this close belong to one stall, in which the driver handles the faults."""


@register_optimization(
    name="prefetch_pages",
    code="page_migration",
    fixes=[
        Fix(
            "Prefetch the managed memory before the launch, on the kernel's stream, or allocate it "
            "with cudaMalloc and copy it",
            "#if CUDART_VERSION >= 13000\n"
            "cudaMemPrefetchAsync(data, bytes, {{cudaMemLocationTypeDevice, device}}, 0, stream);\n"
            "#else\ncudaMemPrefetchAsync(data, bytes, device, stream);\n#endif",
        )
    ],
)
def detect_page_faults(step: StepContext) -> Iterator[Proposal]:
    """Kernels stall on page faults in managed memory."""
    view, work = step.view, step.operations
    if not view.profile.frame("transfers", "direction")["direction"].eq(_TO_THE_GPU).any():
        return
    moves = view.profile.frame("transfers")
    moves = moves[(moves["direction"] == _TO_THE_GPU) & moves["device"].isin(view.gpus)]
    moves = moves[moves["migration_cause"].isin(_ON_DEMAND)].sort_values("start_ns")
    moved, starts = get_bounds(moves)[0], get_bounds(work)[0]
    firsts, stops = (np.searchsorted(moved, times) for times in get_bounds(work))
    mask = (stops > firsts) & (work["kind"] != OperationKind.TRANSFER).to_numpy()
    if not mask.any():
        return
    total = concatenate(0, np.cumsum(moves["bytes"].fillna(0).to_numpy(float)))
    sizes = (total[stops] - total[firsts]) * mask
    widened = Intervals.from_bounds(moved, get_bounds(moves)[1] + _SAME_STALL_NS)
    stalls = Intervals(widened.starts, widened.ends - _SAME_STALL_NS)
    stalled = stalls.measure_overlap(starts, get_bounds(work)[1]) * mask
    rates, lengths = (
        get_link_bandwidth(view) * get_cost("pinned_of_link"),
        np.maximum(step.durations, 1),
    )
    left = lengths - stalled + np.minimum(sizes / rates * 1e9, stalled)
    top, count = step.find_largest_name(mask), round(step.sum_per_step((stops - firsts) * mask))
    yield Proposal(
        "Managed memory migrates to the GPU page by page",
        "Kernels stall on page faults for about "
        f"{step.format_duration(step.sum_per_step(stalled))}, led by "
        f"{shorten_kernel_name(top, 40)}. {pluralize(count, 'on-demand migration')} move "
        f"{format_quantity(step.sum_per_step(sizes), 'B')}.",
        [Scale(mask, left / lengths)],
        f"The data moves in one piece, at {rates[1, 0] / 1e9:.0f} GB/s, and fits the GPU's memory.",
        subject=top,
    )
