from collections.abc import Iterator

import numpy as np

from nsysan.optimizations.registry import JAX, Effort, Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.optimizations.waits import WaitReason, classify_waits
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import DropWaits, Scale, ScaleHost
from nsysan.replay.sites import union_by_thread

_ALTERNATIVES = "vectorize it over independent inputs, or run a loop this small on the CPU"


@register_optimization(
    name="unroll_loop",
    code="xla_while_loop",
    fixes=[
        Fix(
            f"Give the loop a static trip count and unroll it; or {_ALTERNATIVES}",
            "state = jax.lax.fori_loop(0, count, body, state, unroll=16)  # count: a Python int",
            JAX,
        ),
        Fix(f"Give the loop a static trip count and unroll it; or {_ALTERNATIVES}."),
    ],
    risk="Compilation takes longer, and a loop that ended early must mask its extra iterations.",
    explains=("compile",),
    effort=Effort.REWRITE,
)
def detect_xla_while_loop(step: StepContext) -> Iterator[Proposal]:
    """XLA copies the predicate of a `while` to the host in every iteration."""
    waits, host = classify_waits(step), step.replay.host
    if (waits := waits[waits["reason"] == WaitReason.XLA_PREDICATE]).empty:
        return
    copies = np.isin(np.arange(len(step.operations)), waits["after"])
    yield Proposal(
        "XLA's while loop waits for the GPU in every iteration",
        f"The loop is compiled, but XLA copies its predicate to the host and waits for it "
        f"{format_mean_count(step.sum_per_step(copies))} times{step.unit_suffix}.",
        [
            Scale(copies, 0),
            DropWaits(union_by_thread(waits)),
            ScaleHost(union_by_thread(host[host["call"].isin(waits.index)]), 0),
            ScaleHost(step.find_dispatch_times(copies), get_cost("best_case")),
        ],
        "The trip count can be static. Fusion across iterations may gain more.",
        subject="while",
        best_case=True,
    )
