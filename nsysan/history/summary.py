"""Converts a run to the row that a history stores, and back.

A row holds numbers, codes, and the names of GPUs, kernels and ranges. It holds no file name, and no
message, since a warning can quote the profiler's diagnostics.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import pandas as pd

from nscommon import __version__
from nscommon.diagnostics import WARNING_CODES, AnalysisWarning
from nscommon.errors import MissingData
from nscommon.kernels import find_kernel_class
from nscommon.profile import Capture, Profile
from nscommon.render.escape import escape_control_characters
from nsysan.analyses.compare.analysis import WHOLE_RUNS
from nsysan.analyses.compare.runs import NO_RANGE, RunSummary, find_common_loops, measure_run
from nsysan.analyses.documents import format_gpu_names
from nsysan.analyses.memory.analysis import Memory
from nsysan.model.intervals import Intervals
from nsysan.model.scope import Scope
from nsysan.model.steps.detection import find_loop, open_view
from nsysan.model.view import View
from nsysan.model.windows import Window
from nsysan.report.analysis import REVIEW
from nsysan.report.review import review

_MAX_STORED_NAMES = 1000
"""Per table of kernels or ranges. The remaining rows are summed, so that a run stays small."""
_OTHERS = "[others]"


class StoredKernel(msgspec.Struct):
    name: str
    kind: str
    count: float
    time_ns: float
    range: str


class StoredRange(msgspec.Struct):
    name: str
    host_ns: float
    gpu_ns: float


class StoredFinding(msgspec.Struct):
    code: str
    subject: str | None
    predicted_step_ns: int | None


class RunDetails(msgspec.Struct):
    """The JSON of the `details` column. Times are per step. A new field needs a default."""

    nsysan_version: str
    gpus: list[str]
    settings: dict[str, str]
    warnings: list[str]
    findings: list[StoredFinding]
    step_kinds: dict[str, int]
    work_left_out: float
    outside_steps: float
    classes: dict[str, float]
    idle_causes: dict[str, float]
    ranges: list[StoredRange]
    kernels: list[StoredKernel]
    all_steps: int = 0
    trailing_gpu_ns: float | None = None


def measure_view(view: View, step: str | None) -> RunSummary:
    """Summarize per step, or as a whole if `step` is `WHOLE_RUNS` or none is found."""
    steps = None if step == WHOLE_RUNS else find_common_loops([view], step)
    return measure_run(view, steps[0] if steps else None, named=step is not None)


def format_profiler(settings: Mapping[str, str]) -> str:
    """Return, for example, `Nsight Systems 2026.1, traced=Cuda`. Histories store it, so it must not
    change.
    """
    options = (f"{key}={value}" for key, value in sorted(settings.items()) if key != "tool")
    return ", ".join([settings.get("tool", ""), *options])


def get_configuration(run: RunSummary) -> dict[str, str]:
    """Return the values on which comparable runs must agree."""
    return {
        "gpu": escape_control_characters(format_gpu_names(sorted(run.scope.gpus.values()))),
        "profiler": escape_control_characters(format_profiler(run.settings)),
        "step": escape_control_characters(run.step or ""),
        "window": escape_control_characters(run.scope.span.name),
    }


def summarize_profile(
    profile: Profile, window: str, device: int | None, step: str | None
) -> tuple[dict[str, Any], tuple[AnalysisWarning, ...]]:
    """Return a row for the runs table, and the profile's warnings."""
    profile.preload(*REVIEW.needs)
    view = open_view(profile, window, device, step=None if step == WHOLE_RUNS else step)
    run = measure_view(view, step)
    if not run.complete:
        raise MissingData(
            profile.path,
            "lacks GPU records in the time to store, so it would appear faster than it was",
            "Record a shorter run, or choose a --window that avoids the loss.",
        )
    findings, peak_bytes = run_review(profile, window, device, view.step)
    loop = find_loop(view) if run.step else None
    kinds = loop.steps["kind"].value_counts().to_dict() if loop else {}
    row = {
        "fingerprint": run.fingerprint,
        **get_configuration(run),
        "step_count": run.steps if run.step else 0,
        "step_ns": loop.step_ns if loop else None,
        "wall_ns": float(run.wall_ns),
        "gpu_ns": float(run.gpu_ns),
        "peak_bytes": peak_bytes,
        "details": msgspec.to_builtins(_build_details(run, findings, kinds)),
    }
    return row, run.scope.warnings


def run_review(
    profile: Profile, window: str, device: int | None, step: str | None
) -> tuple[list[StoredFinding], int | None]:
    """Return the review's findings, and the peak memory in bytes."""
    result = review(profile, window, device, step=step)
    findings = [StoredFinding(f.code, f.subject, f.predicted_step_ns) for f in result.findings]
    memory = result.part(Memory)
    return findings, int(memory.devices["peak_bytes"].max()) if memory else None


def _build_details(
    run: RunSummary, findings: list[StoredFinding], step_kinds: dict[Any, int]
) -> RunDetails:
    """Return the breakdown to store for `run`, with kernels and ranges truncated."""
    kernels = run.work[run.work["kind"] == "kernel"]["time_ns"]
    classes = kernels.groupby(find_kernel_class).sum()
    work = _truncate_rows(run.work, "time_ns").fillna({"kind": "other", "range": NO_RANGE})
    return RunDetails(
        __version__,
        list(run.scope.gpus.values()),
        dict(run.settings),
        [warning.code for warning in run.scope.warnings],
        findings,
        step_kinds,
        float(run.excluded_work_share),
        float(run.outside_steps),
        {str(name): float(time_ns) for name, time_ns in classes.items()},
        {str(cause): float(time_ns) for cause, time_ns in run.causes.items() if time_ns},
        msgspec.convert(
            _truncate_rows(run.ranges, "host_ns").to_dict("records"), list[StoredRange]
        ),
        msgspec.convert(work.to_dict("records"), list[StoredKernel]),
        run.all_steps,
        run.trailing_gpu_ns,
    )


def _truncate_rows(table: pd.DataFrame, by: str) -> pd.DataFrame:
    """Keep the largest rows, sum the rest into one, and make the index a `name` column."""
    table = table.sort_values(by, ascending=False, kind="stable")
    if len(table) > _MAX_STORED_NAMES:
        others = table.iloc[_MAX_STORED_NAMES:].sum(numeric_only=True).to_frame(_OTHERS).T
        table = pd.concat([table.iloc[:_MAX_STORED_NAMES], others])
    return table.rename_axis("name").reset_index()


def shorten_commit(commit: str) -> str:
    """Shorten a full git hash to 10 digits. Return any other name unchanged."""
    digits, dash, rest = commit.partition("-")
    is_hash = len(digits) in (40, 64) and not digits.strip("0123456789abcdef")
    return digits[:10] + dash + rest if is_hash else commit


def restore_run(row: Mapping[Any, Any], details: RunDetails) -> tuple[RunSummary, RunDetails]:
    """Convert a row from `normalize_steps` to a run, which is named by its commit."""
    holds = row["holds"]
    scope = Scope(
        f"commit {shorten_commit(row['commit'])}",
        details.settings.get("tool", ""),
        Window(row["window"], "", Intervals.from_span(0, round(row["wall_ns"]))),
        dict(enumerate(details.gpus)),
        {},
        tuple(_restore_warning(code) for code in details.warnings if code in WARNING_CODES),
        Capture(),
    )
    run = RunSummary(
        scope,
        details.settings,
        row["step"] or None,
        max(row["step_count"], 1),
        row["wall_ns"] * holds,
        row["gpu_ns"] * holds,
        details.outside_steps,
        details.work_left_out,
        _to_frame(details.kernels, StoredKernel),
        _to_frame(details.ranges, StoredRange),
        pd.Series(details.idle_causes, dtype=float),
        trailing_gpu_ns=details.trailing_gpu_ns,
    )
    classes = {name: time_ns / holds for name, time_ns in details.classes.items()}
    return run.scale_step(1 / holds), msgspec.structs.replace(details, classes=classes)


def _restore_warning(code: str) -> AnalysisWarning:
    """Rebuild a stored warning from its `code`, with a generic message and advice."""
    advice = "If the run is invalid, delete its commit with nsysan history remove."
    return AnalysisWarning(code, WARNING_CODES[code].meaning, advice)


def _to_frame(rows: list[Any], kind: type[msgspec.Struct]) -> pd.DataFrame:
    """Return the structs in `rows` as a frame indexed by their `name` field."""
    table = pd.DataFrame(map(msgspec.structs.astuple, rows), columns=list(kind.__struct_fields__))
    return table.set_index("name").rename_axis(None)
