from collections.abc import Iterator

from nsysan.optimizations.fusion import FUSED_OPTIMIZER_KERNEL, select_unfused_adam
from nsysan.optimizations.registry import (
    ANY_CASE,
    LIGHTNING,
    Effort,
    Fix,
    NotApplicableError,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.optimizations.waits import WaitReason, classify_waits
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import DropWaits, Scale, ScaleHost
from nsysan.replay.sites import union_by_thread

_ADD_ARGUMENT = (
    "Add this argument to your optimizer, and remove any foreach=, which conflicts with it"
)


@register_optimization(
    name="fused_optimizer",
    code="unfused_optimizer",
    fixes=[
        Fix(_ADD_ARGUMENT, "fused=True"),
        *create_setting_fixes(
            "Use the fused AdamW. If you pass Trainer an optimizer, give that fused=True instead",
            trainer='optim="adamw_torch_fused"',
        ),
        Fix(
            "Under mixed precision, Lightning rejects gradient_clip_val with a fused optimizer: "
            "with bf16-mixed, "
            "call clip_grad_norm_ in on_before_optimizer_step instead. " + _ADD_ARGUMENT,
            "fused=True",
            LIGHTNING,
            ANY_CASE,
        ),
    ],
    injection="fused_optimizer",
    location="optimizer",
    effort=Effort.SETTING,
)
def detect_unfused_optimizer(step: StepContext) -> Iterator[Proposal]:
    """PyTorch's Adam passes over the parameters many times per step."""
    if not (mask := select_unfused_adam(step)).any():
        if step.match_name(FUSED_OPTIMIZER_KERNEL).any():
            raise NotApplicableError("the optimizer is fused already")
        return
    in_lists = 2 * step.sum_per_step(
        mask & step.match_name("multi_tensor_apply")
    ) > step.sum_per_step(mask)
    on_host = get_cost("fused_optimizer_host" if in_lists else "host_leftover")
    calls = classify_waits(step)
    scaler = calls[calls["reason"] == WaitReason.SCALER]
    yield Proposal(
        "The optimizer is not fused",
        f"Its {format_mean_count(step.sum_per_step(mask))} kernels take "
        f"{step.format_duration(step.sum_time_ns(mask))}."
        + " GradScaler also synchronizes before it, which a fused optimizer avoids."
        * (len(scaler) > 0),
        [
            Scale(mask, get_cost("fused_adam")),
            ScaleHost(step.find_dispatch_times(mask), on_host),
            DropWaits(union_by_thread(scaler)),
        ],
        "It is Adam or AdamW, which then pass over the parameters once.",
        step.locate_operations(mask),
        "optimizer",
    )
