"""What keeps a profile from being called healthy: unassessed GPU work, and a drifting step time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ncuan.timeline import KernelCause
from nscommon.arrays import concatenate
from nscommon.diagnostics import Finding, register_finding_code
from nscommon.kernels import InputType, KernelClass, Library, TensorCores, shorten_kernel_name
from nscommon.units import format_time
from nsysan.model.arrays import NONE
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.steps.detection import find_loop
from nsysan.model.steps.kinds import find_drift
from nsysan.model.steps.loop import StepKind
from nsysan.model.view import View
from nsysan.optimizations.decodes import find_replayed_decodes
from nsysan.optimizations.matmuls import (
    HALF_TYPES,
    find_misaligned_matmuls,
    is_helper,
    select_matmuls,
)
from nsysan.optimizations.step import StepContext

_MIN_UNASSESSED_SHARE = 0.15
"""Of the GPU time. Halving a smaller part would barely shorten the step."""
_WIDE_TYPES = (InputType.FP64, InputType.FP32, InputType.TF32)
_COUNTERS = "Record it with ncu --set full, and add the file with --counters."
_BANDWIDTH = "Compare them with the memory's bandwidth: nsysan serving PROFILE --model-size 16GB"

_STEP_TIME_DRIFTS = register_finding_code(
    "step_time_drifts", "The step time drifts during the run."
)


@dataclass(frozen=True)
class UnassessedWork:
    what: str
    share: float
    """Of the GPU's time."""
    largest: str
    how: str
    """How to assess it."""


def _is_bandwidth_limit_unknown(step: StepContext) -> bool:
    """Return True for a server whose decodes cannot be compared with the memory bandwidth."""
    decodes = find_replayed_decodes(step)
    return decodes is not None and decodes.compute_bandwidth(step).limit_ns is None


def find_unassessed_work(step: StepContext, *, in_a_job: bool = False) -> UnassessedWork | None:
    """Return the largest kind of work that is not known to be efficient, if all such work is a
    large share.
    """
    matmuls = select_matmuls(step) | step.select_class(
        KernelClass.CONVOLUTION, KernelClass.ATTENTION
    )
    on_cores = step.select_kernels(
        lambda k: k.tensor_cores is TensorCores.YES and k.input_type not in _WIDE_TYPES
    )
    on_cores |= step.select_kernels(
        lambda k: k.library and k.input_type in HALF_TYPES and not k.misses_tensor_cores
    )
    of_library = step.select_kernels(lambda kernel: kernel.library not in (None, Library.TRITON))
    helpers = step.select_kernels(is_helper)
    collectives, kinds = (
        step.select_class(KernelClass.COMMUNICATION),
        step.operations["kind"].to_numpy(),
    )
    is_efficient = np.where(
        matmuls, on_cores & ~find_misaligned_matmuls(step)[0] | helpers & of_library, of_library
    )
    is_efficient &= ~step.select_class(KernelClass.OTHER, KernelClass.COMMUNICATION)
    if step.causes:
        known = concatenate(step.causes.kernels["cause"] != KernelCause.UNKNOWN, False)
        is_efficient |= known[step.causes.row_of] & (step.causes.row_of != NONE)
    server = find_replayed_decodes(step)
    in_decodes = step.select_class(KernelClass.MATMUL) & (server.is_decode if server else False)
    parts = {
        ("the decodes' matmuls, whose bytes are unknown", _BANDWIDTH): in_decodes
        & is_efficient
        & _is_bandwidth_limit_unknown(step),
        ("matmuls that are not in a library's 16-bit kernels", _COUNTERS): matmuls & ~is_efficient,
        ("kernels whose efficiency cannot be judged by name", _COUNTERS): step.is_kernel
        & ~(is_efficient | matmuls | collectives),
        ("collectives", "Give nsysan report the profiles of all ranks."): collectives
        & (not in_a_job),
        (
            "graphs that hide their kernels",
            "Record with nsys profile --cuda-graph-trace=node.",
        ): kinds == OperationKind.GRAPH,
        ("copies", "nsysan summary shows their sizes and rates."): step.match_name("Host|Peer")
        & ~step.is_kernel,
    }
    whole_ns = max(step.sum_per_step(step.durations), 1)
    times = {labels: step.sum_time_ns(mask) for labels, mask in parts.items()}
    if sum(times.values()) < _MIN_UNASSESSED_SHARE * whole_ns:
        return None
    what, how = labels = max(times, key=times.__getitem__)
    if 2 * step.sum_time_ns(parts[labels] & in_decodes) > times[labels]:
        how = _BANDWIDTH
    elif how == _COUNTERS:
        how = step.view.scope.capture.select_advice(how)
    return UnassessedWork(
        what,
        times[labels] / whole_ns,
        shorten_kernel_name(step.find_largest_name(parts[labels]), 40),
        how,
    )


def find_drift_findings(view: View) -> Iterator[Finding]:
    """Yield a risk if the step time drifts. A server's varies with its load, so it is exempt."""
    loop = find_loop(view)
    if not loop or loop.concurrent or "phase" in loop.steps:
        return
    steps = loop.select_kinds(StepKind.STEADY)
    if not (drift := find_drift(steps["duration_ns"].to_numpy())):
        return
    first_ns, last_ns = drift
    count = max(len(steps) // 5, 3)
    first, last = (
        part[["busy_ns", "operation_count"]].median() for part in (steps[:count], steps[-count:])
    )
    if last_ns < first_ns:
        cause = "The mean includes steps that were still warming up."
        fix = "Record again after a longer warm-up, or choose the later steps with --window."
    elif last["operation_count"] > 1.01 * first["operation_count"]:
        cause = (
            f"GPU operations per step grow from {first['operation_count']:,.0f} to "
            f"{last['operation_count']:,.0f}."
        )
        fix = "Look for a list, a cache or an autograd graph that grows with each step."
    elif 2 * (last["busy_ns"] - first["busy_ns"]) > last_ns - first_ns:
        cause = "The same number of kernels takes longer, as under thermal or power throttling."
        fix = (
            "Unless the inputs grow, check the clocks during a run with nvidia-smi -q -d "
            "PERFORMANCE, and whether another process uses the GPU."
        )
    else:
        cause = "The GPU's work is the same, so the host slows down."
        fix = "Compare nsysan idle --window step:N for an early and a late step."
    yield Finding(
        _STEP_TIME_DRIFTS.code,
        f"Steps get {'slower' if last_ns > first_ns else 'faster'} during the run",
        f"The step time drifts from {format_time(first_ns)} to {format_time(last_ns)}. {cause}",
        fix,
        is_risk=True,
    )
