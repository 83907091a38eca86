"""How each analysis contributes to the report, by its key in `Review.parts`."""

from collections.abc import Callable, Mapping
from typing import Any

from ncuan.timeline import BOTTLENECK_CAUSES, CAUSE_TEXTS, KernelCause, format_label
from nscommon.document import Column, Section, Table
from nscommon.units import format_share
from nsysan.analyses import idle, launches, operators, ranges, steps, summary
from nsysan.analyses.compare import report as compare
from nsysan.analyses.compare.findings import find_comparison_findings
from nsysan.analyses.documents import MAX_REPORT_ROWS, ReportPart
from nsysan.analyses.events import report as events
from nsysan.analyses.events.findings import find_timer_findings
from nsysan.analyses.idle import find_idle_findings
from nsysan.analyses.launches import find_launch_findings
from nsysan.analyses.memory import report as memory
from nsysan.analyses.memory.report import find_memory_growth
from nsysan.analyses.ranks import sections as job
from nsysan.analyses.runner import FindingRule
from nsysan.analyses.serving import report as serving
from nsysan.analyses.throughput import report as throughput
from nsysan.analyses.utilization import report as utilization
from nsysan.analyses.utilization.report import find_utilization_findings
from nsysan.replay.kernel_causes import KernelCauses
from nsysan.report import kernel_classes

_CAUSES_METHOD = (
    "A kernel's cause comes from ncuan diagnose, on the counters of the launches with its name, "
    "grid and block. A bottleneck is assumed to cost the same share of a launch in the trace.",
)
_MIN_DIAGNOSED_SHARE = 0.9


def build_causes_part(result: KernelCauses) -> ReportPart:
    kernels = result.kernels
    rows = kernels.assign(
        label=[
            format_label(verdict)
            if verdict and verdict.cause == cause
            else CAUSE_TEXTS[KernelCause(cause)].label
            for cause, verdict in zip(kernels["cause"], result.verdicts, strict=True)
        ],
        mended_ns=kernels["mended_ns"].where(kernels["cause"].isin(BOTTLENECK_CAUSES)),
    )
    columns = [
        Column("name", "Kernel", "kernel"),
        Column("label", "Cause"),
        Column("kernel_ns", "Time per step" if result.per_step else "Time", "time"),
        Column("mended_ns", "After the fix (estimate)", "time"),
        Column("share", "Of kernel time", "bar"),
    ]
    unavailable = {}
    if result.settled < _MIN_DIAGNOSED_SHARE:
        unavailable[f"The cause of {format_share(1 - result.settled)} of the kernel time"] = (
            "Those kernels have no counters, or too few. Record a whole step with ncu --set full; "
            "ncuan diagnose prints a shorter command for what the file lacks."
        )
    data = {"settled": result.settled, "per_step": result.per_step, "kernels": kernels}
    section = Section(
        "What the counters say about each kernel", [Table(rows, columns, MAX_REPORT_ROWS)]
    )
    return ReportPart(data, [section], _CAUSES_METHOD, unavailable)


PART_BUILDERS: Mapping[str, Callable[[Any], ReportPart]] = {
    "compare": compare.build_report_part,
    "events": events.build_report_part,
    "idle": idle.build_report_part,
    "job": job.build_report_part,
    "kernel_causes": build_causes_part,
    "kernel_classes": kernel_classes.build_classes_part,
    "launches": launches.build_report_part,
    "memory": memory.build_report_part,
    "operators": operators.build_report_part,
    "ranges": ranges.build_report_part,
    "serving": serving.build_report_part,
    "steps": steps.build_report_part,
    "summary": summary.build_report_part,
    "throughput": throughput.build_report_part,
    "utilization": utilization.build_report_part,
}
FINDING_RULES: Mapping[str, FindingRule[Any]] = {
    "compare": find_comparison_findings,
    "events": find_timer_findings,
    "idle": find_idle_findings,
    "launches": find_launch_findings,
    "memory": find_memory_growth,
    "steps": steps.find_step_findings,
    "utilization": find_utilization_findings,
}
