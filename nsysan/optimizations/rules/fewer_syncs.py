import re
from collections.abc import Iterator

import pandas as pd

from nscommon.kernels.names import shorten_name
from nscommon.units import format_time
from nsysan.model.host.calls import CallKind
from nsysan.model.intervals import get_bounds
from nsysan.model.kernel_classes import is_distributed_torch
from nsysan.optimizations.decodes import find_decodes
from nsysan.optimizations.registry import (
    CUPY,
    JAX,
    TF,
    TORCH,
    Effort,
    Fix,
    NotApplicableError,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.optimizations.waits import WaitReason, classify_waits
from nsysan.replay.edits import DropWaits, EstimateBound
from nsysan.replay.sites import find_user_ranges, union_by_thread

DDP_TIMERS = "DistributedDataParallel times its first 10 steps, and every 100th, with CUDA events."
_MAX_SITE_COUNT = 4
_MIN_SITE_GAIN_SHARE = 0.8
"""One call site is named alone if it gives this share of the gain of removing every wait."""
_READ_LESS_OFTEN = "Read results only every N steps"
_NECESSARY_WAITS = {
    WaitReason.TOKENS: "the host needs the sampled tokens",
    WaitReason.MPI: "MPI sends the GPU's results",
    WaitReason.SHAPE: "the host needs those values to size its tensors",
    WaitReason.OPERATOR: "the waits are inside PyTorch's own operators or optimizer",
    WaitReason.XLA_PREDICATE: "the waits are those of XLA's while loop",
    WaitReason.SCALER: "the wait is GradScaler's, and an optimizer with fused=True removes it",
}


@register_optimization(
    name="fewer_syncs",
    code="synchronization",
    fixes=[
        Fix(
            "Keep the value on the GPU, and read it only every N steps. .item(), .cpu(), "
            "print() and an if on a tensor all wait",
            "total += loss.detach()  # in place of loss.item()",
            TORCH,
        ),
        Fix(
            "Keep the values on the GPU, and read them only every N steps. .item(), .cpu(), "
            "print() and an if on a tensor all wait.",
            framework=TORCH,
            when="inference",
        ),
        Fix(
            "Keep such values on the GPU, and read only the sampled tokens. .item(), .cpu(), "
            "print() and an if on a tensor all wait.",
            framework=TORCH,
            when="server",
        ),
        Fix(
            "Copy without waiting, and make constant tensors once, on the GPU",
            'tensor = tensor.to("cuda", non_blocking=True)',
            TORCH,
            "upload",
        ),
        Fix(
            "Take the synchronize() out of the loop, or call it only every N steps. Timers "
            "and libraries' logging call it too.",
            framework=TORCH,
            when="explicit",
        ),
        Fix(
            f"{DDP_TIMERS} Record later steps. If the wait is your own, take the synchronize() out "
            "of the loop.",
            framework=TORCH,
            when="DDP",
        ),
        Fix(
            f"{_READ_LESS_OFTEN}. float(), print(), np.asarray() and block_until_ready() all wait.",
            framework=JAX,
        ),
        Fix(f"{_READ_LESS_OFTEN}. .numpy(), float() and print() all wait.", framework=TF),
        Fix(
            f"{_READ_LESS_OFTEN}. float(), .get(), print() and an if on an array all wait.",
            framework=CUPY,
        ),
        Fix(
            "Remove the wait, or move it to after the next launches. To order streams without "
            "blocking the host, use cudaStreamWaitEvent."
        ),
        *create_setting_fixes(
            "Stop Trainer's test of each loss for NaN, which waits. Keep logging_steps large, and "
            ".item() out of the model and callbacks",
            "",
            trainer="logging_nan_inf_filter=False",
        ),
        *create_setting_fixes(
            "Pass tensors to self.log, and not .item(). The progress bar reads each value that has "
            "prog_bar=True, so refresh it less often",
            "",
            lightning="callbacks=[TQDMProgressBar(refresh_rate=50)]",
        ),
        *create_setting_fixes(
            "Copy the batches without waiting",
            "upload",
            trainer='accelerator_config={{"non_blocking": True}}',
            accelerate="dataloader_config=accelerate.DataLoaderConfiguration(non_blocking=True)",
        ),
    ],
    effort=Effort.REWRITE,
)
def detect_avoidable_waits(step: StepContext) -> Iterator[Proposal]:
    """The host waits for the GPU in each step, and the GPU then waits for the host."""
    if not step.is_sequential:
        return
    run, all_waits = step.replay, classify_waits(step)
    all_waits = all_waits[
        all_waits["step"].isin(run.loop.steady.index) | (all_waits["weight"] == 0)
    ]
    if (calls := all_waits[all_waits["reason"].isin([WaitReason.READ, WaitReason.UPLOAD])]).empty:
        if needed := [
            explanation
            for reason, explanation in _NECESSARY_WAITS.items()
            if (all_waits["reason"] == reason).any()
        ]:
            raise NotApplicableError(needed[0])
        return
    ranges = find_user_ranges(step.view, calls["thread"].to_numpy(), get_bounds(calls)[0])
    sites = sorted(
        (rows for _, rows in calls.groupby([ranges, calls["reason"]])), key=_sum_wait_time_ns
    )
    if len(sites) > 1:
        tried = [*sites[::-1][:_MAX_SITE_COUNT], calls]
        times = run.predict_each(
            [([DropWaits(union_by_thread(rows))], EstimateBound.LIKELY) for rows in tried]
        )
        target_ns = times[-1] + (1 - _MIN_SITE_GAIN_SHARE) * max(run.measured_ns - times[-1], 0)
        calls = next(rows for rows, ns in zip(tried, times, strict=True) if ns <= target_ns)
    waited = (calls["end_ns"] - calls["start_ns"]) * calls["weight"]
    call_site = step.locate_times(calls["thread"].to_numpy(), get_bounds(calls)[0], waited)
    # Reading a value takes a copy and a synchronization, which are one wait.
    steady = len(run.loop.steady) / len(run.loop.counted)
    count = round(calls.drop_duplicates("after")["weight"].sum() / steady, 1)
    explicit = calls["kind"] == CallKind.SYNCHRONIZATION
    name = str(waited[explicit | (not explicit.any())].groupby(calls["name"]).sum().idxmax())
    yield Proposal(
        "Waiting for the GPU empties its queue",
        f"The host waits {'once' if count == 1 else f'{format_mean_count(count)} times'} per step"
        f"{call_site}, through {shorten_name(name)}, for "
        f"{format_time(_sum_wait_time_ns(calls) / steady)}. The GPU then has nothing to run until "
        "the host catches up.",
        [DropWaits(union_by_thread(calls))],
        "The host does not need the result before it launches more work.",
        call_site,
        name,
        when="upload"
        if (calls["reason"] == WaitReason.UPLOAD).all()
        else _identify_case(step, name),
        best_case=True,
    )


def _identify_case(step: StepContext, call: str) -> str:
    """Return the case of the fix. A framework reads a value with a stream synchronization, so any
    other call was explicit.
    """
    if "EventSynchronize" in call and is_distributed_torch(step.view.profile):
        return "DDP"
    if re.search("(?:Event|Device)Synchronize", call):
        return "explicit"
    return "server" if find_decodes(step) else "inference" * (not step.is_training)


def _sum_wait_time_ns(calls: pd.DataFrame) -> float:
    """Return the calls' durations summed by weight, which gives the time per step."""
    return float(((calls["end_ns"] - calls["start_ns"]) * calls["weight"]).sum())
