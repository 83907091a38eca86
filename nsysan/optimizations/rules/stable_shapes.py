from collections.abc import Iterator

import pandas as pd

from nscommon.arrays import concatenate
from nscommon.kernels import Library
from nsysan.model.intervals import Mask, get_bounds
from nsysan.model.steps.loop import StepKind
from nsysan.optimizations.host_work import HostActivity, find_compile_times, find_host_sites
from nsysan.optimizations.registry import JAX, TORCH, Effort, Fix, Proposal, register_optimization
from nsysan.optimizations.rules.fewer_stalls import format_step_list
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.optimizations.waits import WaitReason, classify_waits, find_autotuning_kernels
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import DropWaits, Edit, Scale, ScaleHost, SkipSteps
from nsysan.replay.sites import find_cudnn_planning, find_pauses, union_by_thread

_PAD = "Pad the inputs to a few fixed sizes"
_PADDING = (
    "batch = torch.nn.functional.pad(batch, (0, -batch.shape[-1] % 256, 0, -batch.shape[-2] % 256))"
)
_PLANNING_NS = 200_000
"""In a step that autotunes or compiles, a longer pause is part of that, unless it prepares
input.
"""


@register_optimization(
    name="stable_shapes",
    code="shapes_keep_changing",
    fixes=[
        Fix(
            f"{_PAD}, so that each is tuned once. If padding is impossible, set "
            "torch.backends.cudnn.benchmark = False, which gains less",
            _PADDING,
            TORCH,
        ),
        Fix(f"{_PAD}, so that each is planned once", _PADDING, TORCH, "plans"),
        Fix(
            f"{_PAD}, or compile once for any size. TORCH_LOGS=recompiles names what changes",
            "model = torch.compile(model, dynamic=True)",
            TORCH,
            "compiles",
        ),
        Fix(
            f"{_PAD}, and pass values that change as arrays, not as static arguments. Call jax.jit "
            "once, outside the loop. JAX_LOG_COMPILES=1 names what compiles.",
            framework=JAX,
        ),
        Fix(f"{_PAD}, and warm up each."),
    ],
    risk="Padding adds work, and must be masked where it would change the result.",
    explains=(
        "shorter_host_work",
        "fewer_syncs",
        "keep_memory",
        "free_memory",
        "batch_operations",
        "less_idle_time",
        "fewer_stalls",
    ),
    effort=Effort.REWRITE,
)
def detect_changing_shapes(step: StepContext) -> Iterator[Proposal]:
    """cuDNN autotuning, cuDNN planning or compilation recurs in steady steps."""
    if not step.is_sequential:
        return
    if (autotuning := find_autotuning_kernels(step))[step.in_steady_steps].any():
        yield _build_autotuning_proposal(step, autotuning)
    elif host_sites := find_host_sites(step, HostActivity.COMPILING):
        host = step.replay.host
        loading = find_compile_times(step).measure_overlap(*get_bounds(host)) > 0
        # A compiler also times its kernels, to choose among them.
        timed = find_compile_times(step).contains_times(step.operations["call_start_ns"].to_numpy())
        mask = loading | _select_long_pauses(step) & host["step"].isin(host["step"][loading])
        yield Proposal(
            "Kernels are compiled again in each step",
            f"{host_sites[0].evidence} New kernels are compiled or loaded in that time.",
            [ScaleHost(union_by_thread(host[mask]), 0), Scale(timed, 0)],
            "A new shape causes it, and the steps then run compiled code only.",
            host_sites[0].call_site,
            "compilation",
            when="compiles",
        )
    elif len(compiling_steps := _find_compiling_outliers(step)) > 1:
        yield Proposal(
            "Kernels are compiled again in some steps",
            f"{format_step_list(compiling_steps).capitalize()} compile or load kernels, long after "
            "the first step.",
            [SkipSteps(compiling_steps)],
            "A new shape causes it, and those steps then take as long as the steady ones.",
            subject="compilation",
            when="compiles",
        )
    elif len(plans := find_cudnn_planning(step.view)):
        yield _build_planning_proposal(step, plans)


def _find_compiling_outliers(step: StepContext) -> list[int]:
    """Return the outlier steps that contain a compilation, if the program uses a compiler."""
    if not step.select_kernels(lambda k: k.library in (Library.INDUCTOR, Library.XLA)).any():
        return []
    outliers = step.replay.loop.select_kinds(StepKind.OUTLIER)
    bounds = (outliers[column].to_numpy() for column in ("host_start_ns", "host_end_ns"))
    return list(outliers.index[find_compile_times(step).measure_overlap(*bounds) > 0])


def _build_planning_proposal(step: StepContext, plans: pd.DataFrame) -> Proposal:
    times = plans["duration_ns"] * plans["weight"]
    middles = (plans["start_ns"] + plans["end_ns"]).to_numpy() // 2
    call_site = step.locate_times(plans["thread"].to_numpy(), middles, times)
    return Proposal(
        "cuDNN plans its convolutions again in each step",
        f"It plans {format_mean_count(plans['weight'].sum())} convolutions{call_site}, for "
        f"{step.format_duration(times.sum())}. It does so for each new input size.",
        [ScaleHost(union_by_thread(plans), 0), Scale(step.is_kernel, get_cost("padded_shapes"))],
        "Each size is planned once, in the first steps.",
        call_site,
        "cuDNN's planning",
        when="plans",
    )


def _select_long_pauses(step: StepContext) -> "pd.Series[bool]":
    """Mark host segments longer than `_PLANNING_NS`, except those that feed input data."""
    host, feeds = step.replay.host, find_pauses(step.view)["feeds"]
    return (host["duration_ns"] > _PLANNING_NS) & ~host.index.isin(feeds.index[feeds])


def _build_autotuning_proposal(step: StepContext, autotuning: Mask) -> Proposal:
    host, calls = step.replay.host, classify_waits(step)
    calls = calls[calls["reason"].isin([WaitReason.TUNING, WaitReason.ALLOCATION])]
    mask = host["call"].isin(concatenate(step.operations["call"][autotuning], calls.index))
    mask |= _select_long_pauses(step)
    mask &= host["step"].isin(step.step_indices[autotuning])
    edits: list[Edit] = [
        ScaleHost(union_by_thread(host[mask]), 0),
        DropWaits(union_by_thread(calls)),
    ]
    spent_ns = (host["duration_ns"] * host["weight"])[mask].sum() + step.sum_time_ns(autotuning)
    call_site = step.locate_operations(autotuning)
    return Proposal(
        "cuDNN tunes its convolutions again in each step",
        f"It plans and times {format_mean_count(step.sum_per_step(autotuning))} trial "
        f"kernels{call_site}, for {step.format_duration(min(spent_ns, step.replay.measured_ns))}. "
        "It does so for each new input size.",
        [*edits, Scale(step.is_kernel | autotuning, ~autotuning * get_cost("padded_shapes"))],
        "Each size is tuned once, in the first steps.",
        call_site,
        "cuDNN's tuning",
    )
