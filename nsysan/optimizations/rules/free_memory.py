from collections.abc import Iterator

from nsysan.model.host.calls import match_names
from nsysan.model.intervals import get_bounds
from nsysan.optimizations.registry import JAX, TF, TORCH, Fix, Proposal, register_optimization
from nsysan.optimizations.rules.keep_memory import (
    FREE_CALL,
    describe_allocations,
    remove_allocations,
)
from nsysan.optimizations.step import StepContext
from nsysan.replay.sites import find_allocations, is_still_allocating

_DROP = "Drop the references to each step's"


@register_optimization(
    name="free_memory",
    code="memory_growth",
    fixes=[
        Fix(
            f"{_DROP} tensors: look for a list or a running sum that keeps them, and keep only "
            "what is needed, off the GPU",
            "kept.append(value.detach().cpu())",
            TORCH,
        ),
        Fix(f"{_DROP} arrays, or keep them off the GPU", "kept.append(jax.device_get(value))", JAX),
        Fix(f"{_DROP} tensors, or keep them off the GPU", "kept.append(value.numpy())", TF),
        Fix("Free what each step allocates with cudaFree, or allocate it once and reuse it."),
    ],
)
def detect_memory_growth(step: StepContext) -> Iterator[Proposal]:
    """Each step keeps more GPU memory than the one before."""
    edits = remove_allocations(step) if step.is_sequential else []
    assumption = "The steps no longer allocate new memory."
    if growth := step.memory_growth:
        subject = growth.subject or ""
        yield Proposal(
            growth.title, growth.evidence, edits, assumption, subject=subject, is_risk=True
        )
        return
    calls = find_allocations(step.view)
    calls = calls[calls["weight"] > 0]
    if (
        not step.is_sequential
        or not is_still_allocating(step.view)
        or match_names(calls, FREE_CALL).any()
    ):
        return
    evidence, call_name = describe_allocations(step)
    starts, ends = get_bounds(calls)
    yield Proposal(
        "Every step allocates memory",
        f"{evidence} Nothing is freed. To measure the growth: "
        f"{step.view.scope.capture.with_memory}",
        edits,
        assumption,
        step.locate_times(calls["thread"].to_numpy(), starts, (ends - starts) * calls["weight"]),
        call_name,
        code="allocation",
        is_risk=True,
    )
