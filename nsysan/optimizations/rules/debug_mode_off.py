from collections.abc import Iterator

import numpy as np

from nsysan.model.idle.launch_bound import MIN_GAP_COUNT
from nsysan.optimizations.registry import (
    Effort,
    Fix,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.optimizations.waits import WaitReason, classify_waits
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import DropWaits, Scale, ScaleHost
from nsysan.replay.sites import union_by_thread

_NAN_CHECK_LENGTH = 4
"""A NaN check is four operations: a comparison, a memset, a reduction and a copy."""


@register_optimization(
    name="debug_mode_off",
    code="debug_mode",
    fixes=[
        Fix("Unset it in the environment and in os.environ", "unset CUDA_LAUNCH_BLOCKING"),
        Fix(
            "Turn it off, and remove any detect_anomaly() around the step",
            "torch.autograd.set_detect_anomaly(False)",
            when="anomaly",
        ),
        *create_setting_fixes(
            "Turn it off, and remove any set_detect_anomaly(True)",
            "anomaly",
            lightning="detect_anomaly=False",
        ),
    ],
    risk="An error is then reported later than where it arose.",
    explains=("fewer_syncs", "batch_operations", "shorter_host_work", "overlap_scheduler"),
    for_engines=True,
    injection="debug_mode_off",
    injected_case="anomaly",
    effort=Effort.SETTING,
)
def detect_debug_modes(step: StepContext) -> Iterator[Proposal]:
    """Every launch waits for its kernel, or anomaly detection checks every gradient."""
    calls = classify_waits(step)
    if len(blocking := calls[calls["reason"] == WaitReason.BLOCKING_LAUNCH]):
        yield Proposal(
            "Every launch waits for its kernel",
            f"{format_mean_count(blocking['weight'].sum())} launch calls{step.unit_suffix} return "
            "only once their kernel has ended, so the host and the GPU never overlap.",
            [
                DropWaits(union_by_thread(blocking)),
                ScaleHost(step.find_dispatch_times(step.is_kernel), get_cost("warm_host")),
            ],
            "CUDA_LAUNCH_BLOCKING=1 is set, and no debugger or other profiler is attached.",
            subject="CUDA_LAUNCH_BLOCKING",
        )
    compares = np.flatnonzero(step.match_name("CompareEqFunctor|isnan") & step.is_backward)
    reads = np.unique(
        calls["after"][calls["reason"].isin([WaitReason.READ, WaitReason.BLOCKING_LAUNCH])]
    )
    reads = reads[step.match_name("Device-to-Host")[reads] & step.is_backward[reads]]
    firsts = compares[np.searchsorted(compares, reads) - 1] if len(compares) else reads
    checks = (firsts < reads) & (reads - firsts < _NAN_CHECK_LENGTH)
    mask = np.zeros(len(step.operations), bool)
    for first, last in zip(firsts[checks], reads[checks], strict=True):
        mask[first : last + 1] = True
    if (count := step.weights[reads[checks]].sum()) < MIN_GAP_COUNT:
        return
    waiting, host = calls[mask[calls["after"].to_numpy()]], step.replay.host
    yield Proposal(
        "Anomaly detection checks every gradient",
        f"The backward pass tests {format_mean_count(count)} gradients{step.unit_suffix} for NaN, "
        "and waits for each result. The tests alone take the GPU "
        f"{step.format_duration(step.sum_time_ns(mask))}.",
        [
            Scale(mask, 0),
            DropWaits(union_by_thread(waiting)),
            ScaleHost(step.find_dispatch_times(mask), 0),
            ScaleHost(union_by_thread(host[host["call"].isin(waiting.index)]), 0),
            ScaleHost(
                step.find_dispatch_times(~step.is_backward & ~step.is_update),
                get_cost("anomaly_host"),
            ),
        ],
        "These checks come from autograd anomaly detection, not from a user hook.",
        subject="anomaly detection",
        when="anomaly",
    )
