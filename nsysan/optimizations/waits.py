"""Classifies the host's waits for the GPU by their reason."""

from enum import StrEnum, auto

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.kernels import Framework, KernelClass
from nscommon.kernels.classification import LAYOUT_CONVERSION
from nsysan.model.arrays import NONE
from nsysan.model.host.calls import CallKind, match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.host.states import get_host_states
from nsysan.model.idle.launch_bound import MIN_GAP_COUNT
from nsysan.model.intervals import Intervals, Mask, get_bounds, iter_groups
from nsysan.model.operators.tree import build_operator_tree, find_operators_at
from nsysan.optimizations.decodes import find_decodes
from nsysan.optimizations.fusion import FUSED_OPTIMIZER_KERNEL
from nsysan.optimizations.step import StepContext, find_outermost
from nsysan.replay.sites import describe_transfers, find_waits, is_uncompiled

MIN_LARGE_COPY_BYTES = 2**16
"""A larger pageable copy always blocks the host. A smaller one is bound by latency, not by the
link.
"""
_DYNAMIC_SHAPE_KERNEL = (
    r"DeviceSelect|DeviceCompact|nonzero|write_indices|DeviceRunLength|flag_kernel"
)
_COUNT_KERNEL = r"DeviceUnique|SendRecv"
"""A read directly after these fetches a count: of distinct values, or of what other ranks send."""
_READ_OPERATOR = r"aten::(?:item|_local_scalar_dense|is_nonzero|equal|allclose|to|_to_copy|copy_)$"
"""The operators with which a program requests a value. Any other operator waits internally."""
_XLA_RANGE, _XLA_WHILE_RANGE = r"^Thunk:", r"^Thunk:.*hlo_op=while\b"
_BOUNDARY_SHARE = 0.02
"""A wait with at most this share of the launches on one side is at the step's boundary."""


class WaitReason(StrEnum):
    READ = auto()
    """It reads a value, or was told to wait."""
    UPLOAD = auto()
    STAGED_COPY = auto()
    SHAPE = auto()
    """It needs a count to size the next tensor, as nonzero() and a boolean index do."""
    OPERATOR = auto()
    """One of PyTorch's operators waits inside, as coalesce() does, or an optimizer."""
    SCALER = auto()
    """GradScaler reads whether the gradients overflowed, unless the optimizer is fused."""
    TOKENS = auto()
    """A server delivers what it has sampled."""
    MPI = auto()
    """An MPI call follows, which reads what the GPU made."""
    XLA_PREDICATE = auto()
    """XLA reads the condition of a compiled `while` loop."""
    TUNING = auto()
    BLOCKING_LAUNCH = auto()
    ALLOCATION = auto()


@memoize
def classify_waits(step: StepContext) -> pd.DataFrame:
    """Return the step's waits with `reason`, and `inner`: True inside a step or a server's
    model.
    """
    calls = find_waits(step.view)
    after = calls["after"].to_numpy()
    copies = describe_transfers(step.view).iloc[after]
    by_step = pd.Series(step.is_kernel).groupby(step.step_indices)
    done, whole = by_step.cumsum().to_numpy()[after], by_step.transform("sum").to_numpy()[after]
    near = np.maximum(_BOUNDARY_SHARE * whole, MIN_GAP_COUNT / 2)
    sizing = (
        np.convolve(step.match_name(_DYNAMIC_SHAPE_KERNEL), np.ones(3))[: len(step.operations)] > 0
    )
    inner = np.minimum(done, whole - done) > near
    if server := find_decodes(step):
        inner = server.in_model[after] & server.in_model.take(after + 1, mode="clip")
        inner &= server.iteration[after] == server.iteration.take(after + 1, mode="clip")
    sized = sizing.take(after + 2, mode="clip") | inner & step.match_name(_COUNT_KERNEL)[after - 1]
    reasons = {
        WaitReason.ALLOCATION: calls["kind"] == CallKind.ALLOCATION,
        WaitReason.BLOCKING_LAUNCH: calls["kind"] == CallKind.LAUNCH_CALL,
        WaitReason.TUNING: find_autotuning_kernels(step)[after],
        WaitReason.XLA_PREDICATE: _is_xla_predicate(step, calls, copies),
        WaitReason.STAGED_COPY: copies["pageable"] & (copies["bytes"] > MIN_LARGE_COPY_BYTES),
        WaitReason.UPLOAD: copies["to_gpu"],
        WaitReason.SHAPE: copies["to_host"].to_numpy() & sized,
        WaitReason.OPERATOR: inner & _is_inside_operator(step, calls)
        | copies["to_host"].to_numpy() & step.select_optimizer_range()[after],
        WaitReason.SCALER: _select_scaler_reads(step)[after],
        WaitReason.MPI: _is_before_mpi(step, calls),
        WaitReason.TOKENS: ~inner & (server is not None),
    }
    reason = np.select(
        [np.asarray(mask, bool) for mask in reasons.values()], list(reasons), WaitReason.READ
    )
    return calls.assign(reason=reason, inner=inner)


def _select_scaler_reads(step: StepContext) -> Mask:
    """Select GradScaler's read: the first copy to the host after the gradients are unscaled."""
    unscales, reads = (
        step.match_name("non_finite_check"),
        describe_transfers(step.view)["to_host"].to_numpy(),
    )
    marks = pd.Series(np.select([unscales, reads], [1, 2], np.nan)).ffill().shift()
    return np.asarray(reads & (marks == 1) & (not step.match_name(FUSED_OPTIMIZER_KERNEL).any()))


def _is_inside_operator(step: StepContext, calls: pd.DataFrame) -> Mask:
    """Select the waits inside an ATen operator that the program did not call to read a value."""
    tree = build_operator_tree(step.view.profile)
    rows = find_operators_at(step.view.profile, calls["thread"].to_numpy(), get_bounds(calls)[0])
    outermost = concatenate(find_outermost(tree, "^aten::"), NONE)[rows]
    return np.asarray(concatenate(~match_names(tree, _READ_OPERATOR), False)[outermost])


def _is_xla_predicate(step: StepContext, calls: pd.DataFrame, copies: pd.DataFrame) -> Mask:
    """Select the waits for a 1-byte copy inside XLA's `while`, or many per step without ranges."""
    mask = (copies["to_host"] & (copies["bytes"] == 1)).to_numpy()
    if step.framework not in (Framework.JAX, Framework.TENSORFLOW) or not mask.any():
        return np.zeros(len(calls), bool)
    ranges = get_nvtx_ranges(step.view.profile)
    if match_names(ranges, _XLA_RANGE).any():
        loops = Intervals.from_frame(ranges, match_names(ranges, _XLA_WHILE_RANGE))
        return np.asarray(mask & loops.contains_times(get_bounds(calls)[0]))
    is_eager = is_uncompiled(step.view)
    return np.asarray(mask & (calls["weight"][mask].sum() >= MIN_GAP_COUNT) & (not is_eager))


def _is_before_mpi(step: StepContext, calls: pd.DataFrame) -> Mask:
    """Select the waits after which an MPI call comes before the next kernel launch."""
    launches = np.sort(step.operations["call_start_ns"].to_numpy()[step.is_kernel])
    mask, ends = np.zeros(len(calls), bool), get_bounds(calls)[1]
    until = concatenate(launches, step.view.window.end_ns)[np.searchsorted(launches, ends)]
    for thread, rows in iter_groups(calls["thread"].to_numpy()):
        in_mpi = get_host_states(step.view.profile).in_mpi[thread]
        mask[rows] = in_mpi.measure_overlap(ends[rows], np.maximum(until, ends)[rows]) > 0
    return mask


@memoize
def find_autotuning_kernels(step: StepContext) -> Mask:
    """Select the kernels that cuDNN's autotuner runs only to time them.

    An event synchronization follows each, many times per step.
    """
    calls = find_waits(step.view)
    timed = np.isin(
        np.arange(len(step.operations)), calls["after"][match_names(calls, "EventSynchronize")]
    )
    of_cudnn = step.select_class(KernelClass.CONVOLUTION, KernelClass.MATMUL, KernelClass.OTHER)
    of_cudnn |= step.match_name(rf"{LAYOUT_CONVERSION}|(?i:cudnn)|Padding|\[CUDA memset")
    marks = pd.Series(np.select([~of_cudnn, timed], [0, 1], np.nan)).bfill().to_numpy() == 1
    convolves = step.select_class(KernelClass.CONVOLUTION) | step.match_name(LAYOUT_CONVERSION)
    counts = pd.Series(timed & convolves).groupby(step.step_indices).transform("sum").to_numpy()
    return np.asarray(marks & (counts >= MIN_GAP_COUNT))
