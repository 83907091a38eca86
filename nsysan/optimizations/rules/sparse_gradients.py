from collections.abc import Iterator

import numpy as np

from nscommon.units import format_time
from nsysan.optimizations.fusion import select_unfused_adam
from nsysan.optimizations.registry import (
    ANY_CASE,
    LIGHTNING,
    TRAINER,
    Effort,
    Fix,
    NotApplicableError,
    Proposal,
    register_optimization,
)
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost, get_likely_cost
from nsysan.replay.edits import Save, Scale

_MOVE_TABLE = (
    "Make the table's gradient sparse, and give it a separate optimizer. Pass only the dense "
    "parameters to your optimizer and to clip_grad_norm_, which raises on a sparse gradient"
)
_SPARSE_TABLE = (
    "table.sparse = True\n"
    "table_optimizer = torch.optim.SparseAdam(table.parameters(), lr)  # step and zero it too\n"
    "dense = [weight for weight in model.parameters() if weight is not table.weight]"
)
_GRADIENT = r"compute_grad_weight|sum_and_scatter|embedding_backward_feature"
_MAX_FILL_DISTANCE = 40
"""The dense gradient is zeroed within this many operations before its rows are written."""
_MIN_FILL_RATIO = 3
"""Zeroing the table takes this many times as long as writing the rows that a batch touches."""


@register_optimization(
    name="sparse_gradients",
    code="dense_embedding_update",
    fixes=[
        Fix(_MOVE_TABLE, _SPARSE_TABLE),
        Fix(
            f"A second optimizer needs automatic_optimization = False. {_MOVE_TABLE}",
            _SPARSE_TABLE,
            LIGHTNING,
            ANY_CASE,
        ),
    ],
    risk="Rows outside a batch get no weight decay or momentum, so check the training.",
    instead_of=("cuda_graph",),
    effort=Effort.REWRITE,
)
def detect_dense_embedding_update(step: StepContext) -> Iterator[Proposal]:
    """The optimizer updates a whole embedding table, although a batch uses few of its rows."""
    writes, fills = step.match_name(_GRADIENT), step.match_name("FillFunctor") & step.is_backward
    before = np.convolve(writes, np.ones(_MAX_FILL_DISTANCE))[_MAX_FILL_DISTANCE - 1 :] > 0
    clears = fills & before
    clear_ns, update_ns = step.sum_time_ns(clears), step.sum_time_ns(step.is_update)
    if not update_ns or clear_ns <= _MIN_FILL_RATIO * step.sum_time_ns(writes):
        return
    if step.training_framework is TRAINER:
        raise NotApplicableError("Trainer has one optimizer, and clips all gradients")
    passes = get_cost("adam_passes") * (
        1 if select_unfused_adam(step).any() else get_likely_cost("fused_adam")
    )
    share = np.minimum(clear_ns * passes / update_ns, 1)
    yield Proposal(
        "A whole embedding table is updated in each step",
        f"Its gradient takes {format_time(clear_ns)} to clear, and the batch's rows "
        f"{format_time(step.sum_time_ns(writes))} to write. The optimizer spends about "
        f"{step.format_duration(share[1, 0] * update_ns)} on it.",
        [Scale(clears, 0), Scale(step.is_update, 1 - share), Save(-get_cost("sparse_host_ns"))],
        "Only the rows of a batch are updated, and no other layer shares the table.",
        step.locate_operations(writes),
        "optimizer",
    )
