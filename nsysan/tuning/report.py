"""The result of `tune`, and its document."""

from dataclasses import asdict, dataclass, fields

import pandas as pd

from nscommon.diagnostics import AnalysisWarning, Estimate, Finding
from nscommon.document import (
    Block,
    Column,
    Document,
    Paragraph,
    RangedBar,
    RangedBars,
    Segment,
    Table,
)
from nscommon.result import Result, build_document
from nscommon.units import format_count, format_ratio, format_time, pluralize
from nsysan.tuning.changes import COMPILER_CHANGES
from nsysan.tuning.search import Trial, TrialStatus

_COLUMNS = (
    Column("label", "Change"),
    Column("predicted_ns", "Predicted", "time"),
    Column("step_ns", "Measured", "time"),
    Column("peak_bytes", "Peak memory", "bytes"),
    Column("status", "Status"),
)
_METHOD = (
    "Each trial runs the unedited program with the accepted changes and one more. Its steps are "
    "timed after warm-up, with no profiler.",
    "A gain is accepted only beyond the noise between runs. The final time is from a fresh run.",
    "Results are compared with the baseline's on the same seed, within the variation of baseline "
    "reruns. A match over the first steps does not prove that training converges.",
)


@dataclass(frozen=True)
class BaselineRun:
    step_ns: int
    peak_bytes: int
    """The peak of allocated GPU memory; on a CPU, of the process's resident memory."""
    warmup_ns: int


@dataclass(frozen=True)
class BestVariant:
    changes: tuple[str, ...]
    """Empty if nothing helped."""
    step_ns: int
    peak_bytes: int | None = None
    extra_warmup_ns: int = 0
    """The warm-up in excess of the baseline's, which is mostly compile time."""
    break_even_step_count: int = 0
    """The number of steps whose saving repays `extra_warmup_ns`."""


@dataclass(frozen=True, repr=False)
class TuneResult(Result):
    program: str
    gpu_name: str | None
    framework: str | None
    baseline: BaselineRun
    best: BestVariant
    trials: tuple[Trial, ...]
    compared_values: str
    """`loss` or `outputs`."""
    compared_step_count: int
    """0 if there was nothing to compare."""
    findings: tuple[Finding, ...]
    """The accepted changes, then the predicted ones that need an edit by hand."""
    warnings: tuple[AnalysisWarning, ...]


@build_document.register
def build_tune_document(result: TuneResult) -> Document:
    trials = pd.DataFrame(map(asdict, result.trials), columns=[f.name for f in fields(Trial)])
    trials["changes"] = trials["changes"].map("+".join)
    context = {"Program": result.program, "Device": result.gpu_name or "CPU"}
    keys = ("baseline", "best", "trials", "framework", "compared_values", "compared_step_count")
    return Document(
        analysis="tune",
        title="Measured changes",
        inputs=(),
        context=context | ({"Framework": result.framework} if result.framework else {}),
        verdict=_format_summary(result),
        data={key: getattr(result, key) for key in keys},
        table=trials,
        warnings=result.warnings,
        overview=_build_overview(result),
        findings=result.findings,
        leading_finding_count=len(result.findings),
        method=_METHOD,
    )


def _format_summary(result: TuneResult) -> str:
    before, best = format_time(result.baseline.step_ns), result.best
    if not best.changes:
        is_tried = any(trial.status is not TrialStatus.NOT_APPLIED for trial in result.trials)
        outcome = (
            "No change that was tried is faster with the same results."
            if is_tried
            else "No change was tried."
        )
        return f"Step time: {before}, measured. {outcome}"
    speedup = format_ratio(result.baseline.step_ns / best.step_ns)
    summary = f"Step time: {before} → {format_time(best.step_ns)} ({speedup} faster), measured."
    if result.compared_step_count:
        subject = "loss matches" if result.compared_values == "loss" else "outputs match"
        steps = pluralize(result.compared_step_count, "step")
        summary += f" The {subject} the baseline over {steps}."
    return summary


def _build_overview(result: TuneResult) -> list[Block]:
    baseline, best = result.baseline, result.best
    rows = [
        {"label": "baseline", "step_ns": baseline.step_ns, "peak_bytes": baseline.peak_bytes},
        *(asdict(trial) | {"label": _format_label(trial)} for trial in result.trials),
    ]
    table = pd.DataFrame(rows, columns=[column.key for column in _COLUMNS])
    table["status"] = ["", *(str(trial.status) for trial in result.trials)]
    blocks: list[Block] = [_build_chart(result), Table(table, _COLUMNS, limit=len(rows))]
    blocks += [
        Paragraph(f"{trial.changes[-1]}, {trial.status}: {trial.reason.rstrip('.')}.")
        for trial in result.trials
        if trial.reason
    ]
    if {*COMPILER_CHANGES} & {*best.changes}:
        blocks.append(
            Paragraph(
                f"Compilation adds {format_time(best.extra_warmup_ns)} to the first run, which is "
                f"amortized after {format_count(best.break_even_step_count)} steps."
            )
        )
    return blocks


def _format_label(trial: Trial) -> str:
    name = trial.changes[-1]
    return (
        f"+ {name} ({trial.worker_count})"
        if name == "loader_workers" and trial.worker_count
        else f"+ {name}"
    )


def _build_chart(result: TuneResult) -> RangedBars:
    """Return a bar for the baseline, each accepted trial, and each predicted edit by hand."""

    def build_measured_bar(label: str, step_ns: int) -> RangedBar:
        segments = [Segment("Step time", step_ns, "compute")]
        return RangedBar(label, segments, Estimate(step_ns, step_ns, step_ns), "measured")

    bars = [build_measured_bar("Baseline", result.baseline.step_ns)]
    bars += [
        build_measured_bar(_format_label(trial), trial.step_ns)
        for trial in result.trials
        if trial.status is TrialStatus.ACCEPTED and trial.step_ns
    ]
    bars += [
        RangedBar(
            f"By hand: {finding.change}",
            [Segment("Step time", finding.untraced.expected_ns, "compute")],
            finding.untraced,
            "predicted",
        )
        for finding in result.findings
        if finding.untraced
    ]
    return RangedBars("Step time", bars)
