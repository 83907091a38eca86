from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from nscommon.kernels import KernelClass, find_kernel_class, shorten_kernel_name
from nscommon.kernels.names import shorten_name
from nscommon.units import format_time
from nsysan.model.serving.iterations import find_serving
from nsysan.model.steps.contents import ContentKind, explain_slow_steps
from nsysan.model.steps.kinds import find_period
from nsysan.model.steps.loop import StepKind
from nsysan.optimizations.registry import (
    JAX,
    TF,
    TORCH,
    TRAINER,
    Fix,
    NotApplicableError,
    Proposal,
    create_setting_fixes,
    load_optimizations,
    register_optimization,
)
from nsysan.optimizations.step import StepContext
from nsysan.replay.edits import SkipSteps

_SAVES = "They copy data to the host, as a checkpoint or logging does. Do that less often"
_MAX_LISTED_STEPS = 6
_MAX_LISTED_EXTRAS = 3
_MAX_OUTLIER_SHARE = 0.3
"""A larger share of slow steps is part of the program's normal work, and may have to stay."""
_MAJORITY = 0.5
_MIN_SINGLE_OUTLIER_RATIO = 2
"""A single slow step counts as noise unless it is this many times as long as the rest."""


def format_step_list(numbers: Sequence[int]) -> str:
    """Format as `step 7`, `steps 7, 19 and 31` or `steps 1, 2, 3, 4, 5, 6 and 20 more`."""
    items = [str(number) for number in numbers[:_MAX_LISTED_STEPS]]
    items += [f"{len(numbers) - _MAX_LISTED_STEPS:,} more"] * (len(numbers) > _MAX_LISTED_STEPS)
    return f"steps {', '.join(items[:-1])} and {items[-1]}" if items[1:] else f"step {items[0]}"


def format_extra_label(kind: str, name: str) -> str:
    """Return the label of one kind of extra time in a slow step."""
    match kind:
        case ContentKind.HOST_CODE:
            return "host time outside CUDA calls"
        case ContentKind.RANGE:
            return f"the range “{shorten_name(name, 40)}”"
        case ContentKind.PROFILER:
            return "profiler overhead"
        case ContentKind.KERNEL:
            return shorten_kernel_name(name, 40)
    return shorten_name(name, 40)


def compute_mean_extras(extras: pd.DataFrame) -> pd.DataFrame:
    """Average the rows of `Steps.extras` over their steps, the largest first."""
    sums = extras.groupby(["kind", "name"])[["extra_count", "extra_ns", "is_new"]].sum()
    means = sums / extras["index"].nunique()
    return means.sort_values("extra_ns", ascending=False).reset_index()


def format_extras(extras: pd.DataFrame) -> str:
    """Format what slow steps contain beyond a steady one: `210 ms in cudaMalloc (3 more)`."""
    return "; ".join(
        f"{format_time(row['extra_ns'])} in {format_extra_label(row['kind'], row['name'])}"
        + (f" ({row['extra_count']:,.0f} more)" if row["extra_count"] >= 1 else "")
        for row in compute_mean_extras(extras).head(_MAX_LISTED_EXTRAS).to_dict("records")
    )


@register_optimization(
    name="fewer_stalls",
    code="step_outliers",
    fixes=[
        Fix(
            f"{_SAVES}, keep gc.collect() out of the loop, or save in the background",
            "import torch.distributed as dist\nimport torch.distributed.checkpoint as dcp\n"
            "group = dist.new_group(backend='gloo') if dist.is_initialized() else None  # once\n"
            "saving = dcp.async_save(state, checkpoint_id=path, process_group=group)\n"
            "saving.result()  # before the next save, and before the program ends",
            TORCH,
        ),
        Fix(f"{_SAVES}, or save in the background with Orbax's AsyncCheckpointer.", framework=JAX),
        Fix(
            f"{_SAVES}, or save in the background",
            "tf.train.CheckpointOptions(enable_async=True)",
            TF,
        ),
        Fix(f"{_SAVES}, or copy to pinned memory and write it from another thread."),
        Fix("{advice}", "{line}", when="other"),
        Fix(
            f"{_SAVES}: raise save_steps, eval_steps or logging_steps.",
            "",
            TRAINER,
            location="framework",
        ),
        *create_setting_fixes(
            f"{_SAVES}, or save in the background", "", lightning="plugins=[AsyncCheckpointIO()]"
        ),
    ],
)
def detect_step_outliers(step: StepContext) -> Iterator[Proposal]:
    """Some steps take far longer than the rest."""
    loop = step.replay.loop
    slow, steady = loop.select_kinds(StepKind.OUTLIER), loop.select_kinds(StepKind.STEADY)
    if not step.replay.has_steps or steady.empty or slow.empty:
        return
    if find_serving(step.view):
        raise NotApplicableError(
            "a server's long iterations are prefills, which are its normal work"
        )
    slow_ns, usual_ns = slow["duration_ns"].mean(), steady["duration_ns"].mean()
    if len(slow) == 1 and slow_ns < _MIN_SINGLE_OUTLIER_RATIO * usual_ns:
        return
    extras = explain_slow_steps(step.view)
    extras = extras[extras["index"].isin(slow.index)]
    if _are_accumulation_updates(step, extras, slow_ns - usual_ns):
        raise NotApplicableError("the slow steps are those that apply the accumulated gradients")
    kernels = compute_mean_extras(extras[extras["kind"] == ContentKind.KERNEL])
    if kernels["extra_ns"][kernels["extra_count"] < 1].sum() > _MAJORITY * (slow_ns - usual_ns):
        raise NotApplicableError(
            "the slow steps run the usual kernels for longer, as on larger inputs"
        )
    numbers, period = list(slow.index), find_period(slow.index.to_numpy())
    ranges = extras.sort_values("extra_ns", ascending=False)["name"][
        extras["kind"] == ContentKind.RANGE
    ]
    many = len(slow) > max(_MAX_OUTLIER_SHARE * len(loop.steps), 2)
    fix = _select_fix_for_extras(step, compute_mean_extras(extras), regular=bool(period))
    yield Proposal(
        "Many steps are slow"
        if many
        else "A few steps stall"
        if numbers[1:]
        else "One step stalls",
        f"{format_step_list(numbers).capitalize()}{f', one in every {period},' if period else ''} "
        f"{'take' if numbers[1:] else 'takes'} {format_time(slow_ns)}, and a steady step "
        f"{format_time(loop.step_ns)}."
        + (f" The extra time: {format_extras(extras)}." if len(extras) else ""),
        [SkipSteps(numbers)],
        "Those steps then take as long as the steady ones.",
        subject=next(iter(ranges), format_step_list(numbers)),
        when="other" if fix else "",
        values={"advice": fix.instruction, "line": fix.line} if fix else {},
        best_case=many,
    )


def _are_accumulation_updates(step: StepContext, extras: pd.DataFrame, extra_ns: float) -> bool:
    """Return True if the slow steps are only those in which accumulated gradients are applied."""
    loop, updating = step.replay.loop, step.step_indices[step.select_class(KernelClass.OPTIMIZER)]
    slow = loop.select_kinds(StepKind.OUTLIER)["duration_ns"]
    # One that is far slower than the other updates holds something more.
    alike = len(slow) > 1 and slow.max() < _MIN_SINGLE_OUTLIER_RATIO * slow.min()
    if alike and len(updating) and not np.isin(updating, loop.steady.index).any():
        return True
    kernels = compute_mean_extras(extras[(extras["kind"] == ContentKind.KERNEL) & extras["is_new"]])
    updates = [find_kernel_class(name) == KernelClass.OPTIMIZER for name in kernels["name"]]
    return bool(kernels["extra_ns"][updates].sum() > _MAJORITY * extra_ns)


def _select_fix_for_extras(step: StepContext, extras: pd.DataFrame, *, regular: bool) -> Fix | None:
    """Return the fix for what the slow steps contain, or None if that is a copy to the host."""

    def has_extra(kind: ContentKind, pattern: str) -> bool:
        rows = extras[(extras["kind"] == kind) & (extras["extra_count"] >= 1)]
        return bool(rows["name"].str.contains(pattern).any())

    if len(extras) and extras["kind"][0] == ContentKind.PROFILER:
        return Fix("This is profiler overhead, and a run without the profiler does not stall here.")
    if has_extra(ContentKind.CUDA_CALL, r"(?:Module|Library)Load"):
        return Fix(
            "They compile or load kernels. Pad the inputs to a few fixed shapes, and warm up each."
        )
    if has_extra(ContentKind.TRANSFER, "Device-to-Host"):
        return None
    if has_extra(ContentKind.CUDA_CALL, "Malloc|Free"):
        return load_optimizations()["keep_memory"].select_fix(
            step.framework, step.training_framework
        )
    if has_extra(ContentKind.KERNEL, ""):
        return Fix(
            "They run extra GPU work, such as an evaluation. Run it less often, or elsewhere."
        )
    if regular:
        return Fix(
            "Find what the program does at that interval, such as a checkpoint, logging, "
            "gc.collect() or waiting for a round of loader workers. Do it less often, or in the "
            "background."
        )
    return Fix(
        "Look for input that comes late, garbage collection, or other programs on the machine. "
        "To see what the host waits for, record with",
        step.view.scope.capture.with_os_calls,
    )
