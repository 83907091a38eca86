from collections.abc import Iterator

import numpy as np

from ncuan.timeline import CAUSE_MEANINGS, explain_verdict, format_predicate
from nscommon.diagnostics import register_finding_code
from nscommon.kernels import shorten_kernel_name
from nscommon.units import format_share
from nsysan.optimizations.registry import Fix, NotApplicableError, Proposal, register_optimization
from nsysan.optimizations.step import CallSite, StepContext
from nsysan.replay.edits import Scale

_MAX_KERNEL_COUNT = 10
"""Each kernel costs several replays. The table of causes lists the rest."""

for code, meaning in CAUSE_MEANINGS.items():
    register_finding_code(code, meaning)


@register_optimization(
    name="mend_kernel",
    code="",
    fixes=[Fix("{advice}")],
    for_engines=True,
)
def detect_kernel_bottlenecks(step: StepContext) -> Iterator[Proposal]:
    """The counters of a separate run show a bottleneck inside a kernel."""
    if (causes := step.causes) is None:
        raise NotApplicableError("it needs counters: run nsysan report with --counters")
    factors = causes.optimized_ns.to_numpy() / np.maximum(step.durations, 1)
    for row, kernel in enumerate(causes.kernels.head(_MAX_KERNEL_COUNT).to_dict("records")):
        verdict = causes.verdicts[row]
        if not (verdict and verdict.bottlenecks and kernel["mended_ns"] < kernel["kernel_ns"]):
            continue
        mask, explanation = causes.row_of == row, explain_verdict(verdict)
        call_site, (low_ns, high_ns) = step.locate_operations(mask), verdict.range_ns
        relative_range = np.array([[low_ns], [verdict.predicted_ns], [high_ns]]) / max(
            verdict.predicted_ns, 1
        )
        yield Proposal(
            f"“{shorten_kernel_name(kernel['name'], 48)}” {format_predicate(verdict)}",
            f"It takes {step.format_duration(kernel['kernel_ns'])}{call_site}. "
            f"{explanation.evidence}",
            [Scale(mask, np.minimum(factors * relative_range, 1))],
            f"After the fix, it takes {format_share(kernel['mended_ns'] / kernel['kernel_ns'])} of "
            "its time, as estimated from the counters of a separate run.",
            CallSite(location=call_site.location),
            kernel["name"],
            values={"advice": explanation.fix},
            code=verdict.cause.value,
        )
