"""The reports of the history commands."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nscommon.document import Column, Document, KeyMetric, Paragraph, Plot, Section, Series, Table
from nscommon.kernels import shorten_kernel_name
from nscommon.kernels.names import shorten_name
from nscommon.units import (
    choose_time_unit,
    format_change,
    format_ratio,
    format_share,
    format_time,
    pluralize,
)
from nsysan.analyses.compare.noise import GATE_ALPHA, MIN_CHANGE
from nsysan.analyses.documents import CAUSE_LABELS, build_time_columns, lowercase_first
from nsysan.history.change_points import SERIES_ALPHA
from nsysan.history.commands import Added, Listing
from nsysan.history.series import CONFIGURATION_COLUMNS, Measure
from nsysan.history.summary import shorten_commit
from nsysan.history.trend import GPU_BUSY, Trend

Row = Mapping[Any, Any]
_MEASURE_LABELS: Mapping[str, str] = {Measure.WALL_TIME: "Wall time", Measure.GPU_TIME: "GPU time"}


def _format_summary(result: Trend) -> str:
    """Describe the most relevant change point, and then the result for the judged commit."""
    commits = pluralize(result.commits["number"].nunique(), "commit")
    changes = result.changes
    if result.not_judged():
        return _format_commit_result(result)
    if changes.empty:
        steady = f"No significant change in {commits}."
        if "no_baseline" not in set(result.newest["verdict"]) and _is_newest_commit(result):
            return steady
        compared = result.commits.duplicated(CONFIGURATION_COLUMNS).any()
        return (
            f"{steady} {_format_commit_result(result)}"
            if compared
            else _format_commit_result(result)
        )
    number = (result.slowdowns() if result.is_slower() else changes)["number"].iloc[-1]
    rows = changes[changes["number"] == number].to_dict("records")
    commit = rows[0]["commit"]
    effects = " and ".join(
        f"{lowercase_first(_MEASURE_LABELS[row['measure']])} "
        f"{'slower' if row['ratio'] > 1 else 'faster'} ({format_ratio(row['ratio'])})"
        for row in rows
    )
    range_names = [row["range"] for row in rows if pd.notna(row["range"])]
    where = f", mainly in “{shorten_name(range_names[0], 40)}”" if range_names else ""
    if commit == result.commit and not result.broken_by:
        return f"{_format_commit_subject(result)} made {effects}{where}."
    return f"Commit {shorten_commit(commit)} made {effects}{where}. {_format_commit_result(result)}"


def _is_newest_commit(result: Trend) -> bool:
    return bool(result.commits["commit"].iloc[-1] == result.commit)


def _format_commit_subject(result: Trend) -> str:
    """Return "The newest commit, HASH," or "The judged commit, HASH,"."""
    which = "newest" if _is_newest_commit(result) else "judged"
    return f"The {which} commit, {shorten_commit(result.commit)},"


def _format_commit_result(result: Trend) -> str:
    """Return a sentence on whether the judged commit changed the time."""
    verdicts, subject = set(result.newest["verdict"]), _format_commit_subject(result)
    if result.broken_by:
        return f"{subject} cannot be judged: no earlier commit has its {result.broken_by}."
    if blocker := result.find_blocker():
        return f"{subject} cannot be judged: {blocker.cause}."
    if verdicts == {"no_baseline"}:
        return f"{subject} is the first, and has nothing to be compared with."
    if verdicts == {"within_noise"}:
        further = " further" if _is_newest_commit(result) and len(result.changes) else ""
        return f"{subject} shows no{further} change."
    return f"{subject} changed the time too."


def _format_metric_basis(result: Trend, row: Row) -> str:
    """Return a key metric's caption: the commit, its change and the verdict."""
    where = (
        f"in {'the newest commit' if _is_newest_commit(result) else shorten_commit(result.commit)}"
    )
    if row["verdict"] == "no_baseline":
        return f"{where}; nothing to compare with"
    verdict = row["verdict"]
    if result.find_blocker():
        verdict = "not judged"
    elif verdict == "within_noise":
        verdict = f"within the noise of ±{format_share(row['margin'])}"
    return f"{where}; {format_ratio(row['ratio'])} from the previous level, {verdict}"


def _format_change(row: Row) -> str:
    """Return, for example, `c7: GPU time went from 22.20 ms to 22.45 ms (+1.1%). Largest changes:
    …`.
    """
    text = (
        f"{shorten_commit(row['commit'])}: {lowercase_first(_MEASURE_LABELS[row['measure']])} "
        f"went from {format_time(row['before_ns'], 4)} to {format_time(row['after_ns'], 4)} "
        f"({format_ratio(row['ratio'])})."
    )
    if parts := list(_format_attribution(row)):
        text += f" Largest changes: {'; '.join(parts)}."
    if isinstance(row["new_findings"], list) and row["new_findings"]:
        text += f" The review now also finds: {', '.join(row['new_findings'])}."
    return text


def _format_attribution(row: Row) -> Iterator[str]:
    """Yield "name, time change" for the row's range, cause, class and kernel."""
    formatters = {
        "range": lambda name: f"the range “{shorten_name(name, 40)}”",
        "cause": _format_cause,
        "class": lambda name: f"{name} kernels",
        "kernel": _format_operation,
    }
    for part, formatter in formatters.items():
        if pd.notna(row[part]):
            yield f"{formatter(row[part])}, {format_change(row[f'{part}_change_ns'])}"


def _format_operation(name: str) -> str:
    """Transfers have bracketed names, which are shown unchanged."""
    return name if name.startswith("[CUDA ") else f"the kernel {shorten_kernel_name(name, 60)}"


def _format_cause(cause: str) -> str:
    if cause == GPU_BUSY:
        return "the GPU's busy time"
    return f"idle time from {lowercase_first(CAUSE_LABELS.get(cause, cause.replace('_', ' ')))}"


METHOD = (
    "Each run is one sample: its mean step after warm-up, or its whole window if it has no steps. "
    "Runs are compared only with others that have the same GPU, profiler, options, step and "
    "window. A run much slower than the fastest of its commit is excluded as an outlier.",
    "A change is a shift in the mean time that noise alone produces in under "
    f"{SERIES_ALPHA + GATE_ALPHA:.1%} of such histories, and that exceeds {MIN_CHANGE:.1%}. "
    "The noise is the variation of the runs around their level; with few runs it is partly "
    "assumed. Each attribution is an observed difference, and includes noise.",
)
_MAX_OVERVIEW_CHANGES = 4
_TICK_COUNT = 7
_BAND_SIGMAS = 2
"""The half-width of the noise band, which contains 95% of runs."""


def describe_trend(result: Trend) -> Document:
    commits, changes = result.commits, result.changes.iloc[::-1]
    keys = ("name", "commit", "commits", "changes", "newest", "outliers", "breaks", "broken_by")
    return Document(
        analysis="history",
        title=f"History of {result.name}",
        inputs=[result.database],
        context={
            "Database": result.database,
            "Commits": f"{commits['number'].nunique():,}",
            "Runs": f"{commits['runs'].sum():,}",
            "GPU": "; ".join(commits["gpu"].unique()),
        },
        verdict=_format_summary(result),
        warnings=result.warnings,
        key_metrics=list(_build_key_metrics(result)),
        overview=[
            Paragraph(_format_change(row))
            for row in changes.head(_MAX_OVERVIEW_CHANGES).to_dict("records")
        ],
        sections=[
            *(_build_chart_section(result, measure) for measure in Measure),
            *_build_table_sections(result),
        ],
        method=METHOD,
        data={key: getattr(result, key) for key in keys},
        table=commits.assign(labels=commits["labels"].map(_format_labels)),
    )


def _format_per_step(result: Trend) -> str:
    """Return " per step" if the last commit was measured by step, else ""."""
    return " per step" if result.commits["step"].iloc[-1] else ""


def _format_labels(labels: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in labels.items())


def _build_key_metrics(result: Trend) -> Iterator[KeyMetric]:
    for row in result.newest.to_dict("records"):
        where = f" on {row['gpu']}" if len(result.newest) > len(Measure) else ""
        label = _MEASURE_LABELS[row["measure"]] + _format_per_step(result) + where
        yield KeyMetric(label, format_time(row["after_ns"], 4), _format_metric_basis(result, row))


def _build_chart_section(result: Trend, measure: Measure) -> Section:
    commits, prefix = result.commits, measure.column.removesuffix("_ns")
    unit, size = choose_time_unit(commits[measure.column].median())
    lines: list[Series] = []
    configurations = commits.groupby(CONFIGURATION_COLUMNS, sort=False)
    differing = [key for key in CONFIGURATION_COLUMNS if commits[key].nunique() > 1]
    for _, rows in configurations:
        x, first = rows["number"].to_numpy() + 1, not lines
        label = ", ".join(shorten_name(rows[key].iloc[0], 50) or "no steps" for key in differing)
        label = label or "Commit"
        lines.append(Series(label, list(x), list(rows[measure.column] / size)))
        level = np.repeat(rows[f"{prefix}_level_ns"].to_numpy(float) / size, 2)
        edges = np.column_stack([x - 0.5, x + 0.5]).ravel()
        corners = np.diff(level, prepend=0).astype(bool) | np.diff(level, append=0).astype(bool)
        spread = np.exp(_BAND_SIGMAS * rows[f"{prefix}_noise"].iloc[0])
        for name, factor in (("Level", 1), ("Noise band", spread), ("", 1 / spread)):
            x_y = list(edges[corners]), list(level[corners] * factor)
            lines.append(
                Series(name * first, *x_y, "line" if factor == 1 else "dashed", "reference")
            )
    changes = result.changes[result.changes["measure"] == measure]
    if len(changed := commits.merge(changes[["number", "gpu"]])):
        x_y = list(changed["number"] + 1), list(changed[measure.column] / size)
        lines.append(Series("Change", *x_y, "rings", "outlier"))
    names = commits.drop_duplicates("number")["commit"]
    tick_indices = np.unique(
        np.linspace(0, len(names) - 1, min(_TICK_COUNT + 2, len(names))).round().astype(int)
    )
    plot = Plot(
        f"{_MEASURE_LABELS[measure]} of each commit. The noise band contains 95% of runs.",
        "Commit",
        f"{_MEASURE_LABELS[measure]}{_format_per_step(result)} ({unit})",
        lines,
        x_ticks={index + 1: shorten_commit(names.iloc[index]) for index in tick_indices},
        y_from_zero=False,
    )
    noise = format_share(commits[f"{prefix}_noise"].iloc[-1])
    count = pluralize(len(changes), "change") if len(changes) else "no change"
    if changes.empty and len(result.breaks):
        count += ", but a configuration change"
    elif changes.empty and result.find_blocker():
        count = "not judged"
    note = Paragraph(f"The run-to-run standard deviation is an estimated {noise}.")
    return Section(f"{_MEASURE_LABELS[measure]}: {count}", [plot, note])


def _format_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort `rows` newest first, and format the displayed columns as text."""
    rows = rows.sort_values("number", kind="stable").iloc[::-1]
    formatters: dict[str, Callable[[Any], str]] = {
        "commit": shorten_commit,
        "measure": _MEASURE_LABELS.__getitem__,
        "ratio": format_ratio,
        "labels": _format_labels,
    }
    return rows.assign(
        **{key: rows[key].map(formatter) for key, formatter in formatters.items() if key in rows}
    )


def _build_table_sections(result: Trend) -> Iterator[Section]:
    commit, measure = Column("commit", "Commit", "name"), Column("measure", "Measure")
    ratio = Column("ratio", "Change", "formatted")
    if len(result.changes) > _MAX_OVERVIEW_CHANGES:
        columns = [
            commit,
            measure,
            ratio,
            *build_time_columns(before_ns="Before", after_ns="After"),
        ]
        columns += [Column("range", "Range", "name"), Column("kernel", "Kernel", "kernel")]
        yield Section("All changes", [Table(_format_rows(result.changes), columns, 30)])
    if len(result.outliers):
        note = Paragraph("Each is one run, which the next commit did not confirm.")
        yield Section(
            "Outliers", [Table(_format_rows(result.outliers), [commit, measure, ratio]), note]
        )
    if len(result.breaks):
        columns = [commit, Column("gpu", "GPU", "name"), Column("step", "Step", "name")]
        columns += [Column("window", "Window", "name"), Column("profiler", "Profiler")]
        note = Paragraph("Runs with a different GPU, profiler, step or window are not compared.")
        yield Section("Configuration changes", [Table(_format_rows(result.breaks), columns), note])
    rows = _format_rows(result.commits)
    columns = [commit, Column("runs", "Runs", "count"), *_build_run_time_columns(rows)]
    columns += [Column("peak_bytes", "Peak memory", "bytes")] if rows["peak_bytes"].count() else []
    columns += [Column("gpu", "GPU", "name")] if rows["gpu"].nunique() > 1 else []
    columns += [Column("labels", "Labels", "name")] if rows["labels"].any() else []
    yield Section("Commits, the newest first", [Table(rows, columns)])


def _build_run_time_columns(rows: pd.DataFrame) -> list[Column]:
    """Return the wall and GPU time columns, after the median step if any has one."""
    median = build_time_columns(step_ns="Median step") * bool(rows["step_ns"].count())
    return [*median, *build_time_columns(wall_ns="Wall time", gpu_ns="GPU time")]


def describe_added(result: Added) -> Document:
    runs = result.runs
    stored, known = int(runs["stored"].sum()), int((~runs["stored"]).sum())
    commit = shorten_commit(result.commit)
    sentence = f"Added {pluralize(stored, 'run')} to {result.name}, at commit {commit}."
    if known:
        sentence += f" That commit already had {pluralize(known, 'run')} of those given."
    columns = [Column("gpu", "GPU", "name"), Column("step", "Step", "name")]
    columns += [Column("step_count", "Steps", "count"), *_build_run_time_columns(runs)]
    return Document(
        analysis="history_add",
        title=f"History of {result.name}",
        inputs=list(runs["input"]),
        context={"Database": result.database},
        verdict=sentence,
        warnings=result.warnings,
        overview=[Table(runs, columns)],
        data={"name": result.name, "commit": result.commit, "runs": runs},
        table=runs,
    )


def describe_listing(result: Listing) -> Document:
    rows = result.histories
    sentence = f"The database holds {pluralize(len(rows), 'history', 'histories')}."
    if result.removed_runs is not None:
        sentence = f"Removed {pluralize(result.removed_runs, 'run')}. {sentence}"
    columns = [Column("name", "Name", "name"), Column("commits", "Commits", "count")]
    columns += [Column("runs", "Runs", "count"), Column("newest_commit", "Newest commit", "name")]
    shown = rows.assign(newest_commit=rows["newest_commit"].map(shorten_commit))
    return Document(
        analysis="history_list",
        title="Histories",
        inputs=[result.database],
        context={"Database": result.database},
        verdict=sentence,
        overview=([Table(shown, columns, len(rows))] if len(rows) else []),
        data={"histories": rows, "removed_runs": result.removed_runs},
        table=rows,
    )
