from collections.abc import Iterator

import numpy as np
import pandas as pd

from nscommon.caching import memoize
from nscommon.kernels import KernelClass
from nscommon.units import format_time
from nsysan.model.intervals import Indices, Mask
from nsysan.optimizations.host_work import select_closed_loop
from nsysan.optimizations.registry import CUPY, TORCH, Effort, Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.optimizations.waits import WaitReason, classify_waits
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import DropWaits, Merge, Scale, ScaleHost
from nsysan.replay.sites import describe_transfers, find_pauses, union_by_thread

_RECURRENT_CELL_KERNEL = r"(?:lstm|gru)_cell_(?:for|back)ward"
_MIN_ITERATION_COUNT = 8
_MAX_BODY_LENGTH, _MAX_PLAIN_BODY_LENGTH = 24, 6
"""In operations. Without a wait or a recurrent cell, a longer loop body may be a model layer."""
_ENVIRONMENT_COUNT = 16
_MAX_MEAN_KERNEL_NS = 20_000
_LAYER_CLASSES = (KernelClass.CONVOLUTION, KernelClass.ATTENTION, KernelClass.NORMALIZATION)


@memoize
def find_recurrent_loops(step: StepContext) -> Indices:
    """Return, for each operation in a loop over an LSTM or GRU cell, its iteration count;
    else 0.
    """
    return _find_loops(
        step,
        step.match_name(_RECURRENT_CELL_KERNEL),
        _MAX_BODY_LENGTH,
        step.select_class(KernelClass.ATTENTION),
    )


@memoize
def find_readback_loops(step: StepContext) -> Indices:
    """Like `find_recurrent_loops`, for loops that read a value back in each iteration."""
    calls = classify_waits(step)
    reads = np.isin(
        np.arange(len(step.operations)),
        calls["after"][calls["reason"].isin([WaitReason.READ, WaitReason.SHAPE])],
    )
    return _find_loops(
        step,
        reads & step.match_name("Device-to-Host"),
        _MAX_BODY_LENGTH,
        step.select_class(*_LAYER_CLASSES),
    )


@memoize
def find_elementwise_loops(step: StepContext) -> Indices:
    """Like `find_recurrent_loops`, for loops around the most frequent kernel that have no
    matmul.
    """
    plain = step.is_kernel & ~step.is_update & ~step.is_backward & ~step.in_graph
    commonest = plain & (step.name_codes == np.bincount(step.name_codes, plain).argmax())
    return _find_loops(
        step,
        commonest,
        _MAX_PLAIN_BODY_LENGTH,
        step.select_class(KernelClass.MATMUL, *_LAYER_CLASSES),
    )


def _find_loops(step: StepContext, marks: Mask, max_gap: int, barriers: Mask) -> Indices:
    """Return each operation's iteration count, or 0 outside a loop.

    A loop is a run of `marks` at most `max_gap` operations apart, with no `barriers` between them.
    """
    rows, counts = np.flatnonzero(marks), np.zeros(len(marks), np.intp)
    apart = (np.diff(rows) > max_gap) | (np.diff(step.step_indices[rows]) != 0)
    apart |= np.diff(np.cumsum(barriers)[rows]) > 0
    for loop in np.split(rows, np.flatnonzero(apart) + 1):
        if len(loop) >= _MIN_ITERATION_COUNT:
            counts[loop[0] : loop[-1] + np.diff(loop).min()] = len(loop)
    return counts * (
        step.sum_time_ns(counts > 0) < _MAX_MEAN_KERNEL_NS * step.sum_per_step(counts > 0)
    )


@register_optimization(
    name="batch_operations",
    code="host_loop",
    fixes=[
        Fix(
            "Replace the cell by cuDNN's layer, before the optimizer is made, and pass it the "
            "whole sequence",
            "layer = torch.nn.{layer}(cell.input_size, cell.hidden_size, bias=cell.bias)  # once\n"
            'weights = {{f"{{name}}_l0": value for name, value in cell.state_dict().items()}}\n'
            "layer.to(cell.weight_ih).load_state_dict(weights)  # once\n"
            "outputs, state = layer(sequence)  # in each call, with time as the first dimension",
            TORCH,
            "cells",
        ),
        Fix(
            "Sort the rows by their group once, and multiply all groups in one call",
            "groups, order = chosen.sort()\n"
            'ends = torch.searchsorted(groups, torch.arange(1, count + 1, device="cuda")).int()\n'
            "out[order] = torch._grouped_mm(x[order], weights, ends)",
            TORCH,
            "groups",
        ),
        Fix(
            "Work on the whole list with a torch._foreach_ function, and read any results at once",
            "norms = torch.stack(torch._foreach_norm(tensors)).tolist()  # for example",
            TORCH,
            "list",
        ),
        Fix(
            "If the iterations are independent, batch them into one call on a stacked tensor",
            "out = torch.vmap(turn)(torch.stack(items))",
            TORCH,
        ),
        Fix("If the iterations are independent, batch them into one call on a stacked array."),
        Fix(
            "Step several environments or requests together, as gymnasium.make_vec does, and run "
            "the model once on their stacked inputs. A model this small may also be faster on the "
            "CPU.",
            when="environment",
        ),
    ],
    risk="The loop must be rewritten, so compare its results.",
    effort=Effort.REWRITE,
)
def detect_host_loops(step: StepContext) -> Iterator[Proposal]:
    """A loop on the host repeats a few small kernels: over experts, time steps, parameters or
    rows."""
    if not step.is_sequential or step.framework not in (TORCH, CUPY):
        return
    if (closed_loop := select_closed_loop(step)).any():
        yield _build_environment_proposal(step, closed_loop)
        return
    detectors = (find_recurrent_loops, find_readback_loops, find_elementwise_loops)
    if (
        detector := next((detector for detector in detectors if detector(step).any()), None)
    ) is None:
        return
    iteration_counts, calls, host = detector(step), classify_waits(step), step.replay.host
    mask, iteration_count = iteration_counts > 0, np.median(iteration_counts[iteration_counts > 0])
    inside = calls[
        mask[calls["after"].to_numpy()] & calls["reason"].isin([WaitReason.READ, WaitReason.SHAPE])
    ]
    when = (
        "cells"
        if detector is find_recurrent_loops
        else _identify_loop_case(step, mask, iteration_count, inside)
    )
    on_host = np.full((3, 1), 1 / iteration_count)
    if when in ("cells", ""):
        on_host = (
            get_cost("batched_host")
            if when
            else np.maximum(get_cost("batched_host"), get_cost("best_case"))
        )
    call_site = step.locate_operations(mask)
    yield Proposal(
        "A loop on the host repeats a few small kernels",
        f"Loops of {format_mean_count(iteration_count)} iterations{call_site} launch "
        f"{format_mean_count(step.sum_per_step(mask))} operations{step.unit_suffix}, of "
        f"{format_time(step.sum_time_ns(mask) / step.sum_per_step(mask))} on average."
        + " Each iteration waits for the GPU."
        * (detector is find_readback_loops),
        [
            Scale(mask, get_cost("batched_kernels") if when else 1),
            Merge(mask & (when in ("groups", "list"))),
            ScaleHost(step.find_dispatch_times(mask), on_host),
            ScaleHost(union_by_thread(host[host["call"].isin(inside.index)]), on_host),
            DropWaits(union_by_thread(inside)),
        ],
        "One call does the work of all iterations.",
        call_site,
        step.find_largest_name(mask),
        when=when,
        values={"layer": "GRU" if step.match_name("gru_cell").any() else "LSTM"},
        best_case=not when,
    )


def _build_environment_proposal(step: StepContext, mask: Mask) -> Proposal:
    """The host's time before each upload steps the environment, and stays. The rest is shared."""
    uploads = mask & describe_transfers(step.view)["to_gpu"].to_numpy()
    host, waits, operations = step.replay.host, classify_waits(step), step.operations
    in_loop = host["call"].isin(
        [*operations["call"][mask], *waits.index[mask[waits["after"].to_numpy()]]]
    )
    in_environment = host["call"].isin(operations["call"][uploads]) | host.index.isin(
        find_pauses(step.view).index
    )
    environment_ns = (host["duration_ns"] * host["weight"])[in_loop & in_environment].sum()
    call_site = step.locate_operations(mask)
    return Proposal(
        "Small forward passes alternate with host work",
        f"The host reads each result before it uploads the next small input{call_site}, as when an "
        "environment is stepped. The GPU is busy for "
        f"{step.format_duration(step.sum_time_ns(mask))}, and the host takes "
        f"{format_time(environment_ns)} between the passes.",
        [
            Scale(mask, 1 / _ENVIRONMENT_COUNT),
            Merge(mask),
            ScaleHost(
                union_by_thread(host[in_loop & ~in_environment]),
                1 / _ENVIRONMENT_COUNT,
            ),
            ScaleHost(
                union_by_thread(host[in_loop & in_environment]), get_cost("environment_host")
            ),
        ],
        f"{_ENVIRONMENT_COUNT} independent environments or requests share each forward pass. The "
        "predicted time is for the same number of samples.",
        call_site,
        "environment loop",
        when="environment",
        best_case=True,
    )


def _identify_loop_case(
    step: StepContext, mask: Mask, iteration_counts: float, waits: pd.DataFrame
) -> str:
    """Return `groups` for a loop over data-dependent row groups, `list` for one over tensors of
    different sizes, or else an empty string.
    """
    if step.sum_per_step(mask & step.select_class(KernelClass.MATMUL)) >= iteration_counts / 2:
        return "groups" * bool((waits["reason"] == WaitReason.SHAPE).any())
    grids = pd.Series(step.get_kernel_column("grid_x") * step.get_kernel_column("grid_y"))[mask]
    return "list" * bool(grids.groupby(step.name_codes[mask]).nunique().max() > 2)
