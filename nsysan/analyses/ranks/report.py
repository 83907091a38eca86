"""`nsysan.ranks` and its document."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pandas as pd

from nscommon.document import (
    Block,
    Column,
    Document,
    HeatMap,
    KeyMetric,
    Paragraph,
    Plot,
    Section,
    Series,
    Table,
)
from nscommon.kernels import KernelClass, Library, classify_kernel, find_kernel_class
from nscommon.output import StrPath
from nscommon.privacy import shorten_paths
from nscommon.result import build_document
from nscommon.units import format_share, format_time, pluralize
from nsysan.analyses import idle
from nsysan.analyses.documents import build_time_columns, format_gpu_names
from nsysan.analyses.ranks import sections as job
from nsysan.analyses.ranks.analysis import (
    Ranks,
    add_job_findings,
    collect_inter_rank_proposals,
    find_inter_rank_findings,
)
from nsysan.analyses.ranks.reading import RankReadOptions, read_job, resolve_profile_paths
from nsysan.analyses.runner import public
from nsysan.analyses.utilization import report as utilization

_BY_TOTALS = (
    "No collectives were matched, so ranks are compared by their totals, each over its own window."
)
_METHOD_BY_TOTALS = (
    _BY_TOTALS,
    "A collective is overlapped while another kernel runs, and exposed otherwise. A rank that "
    "waits inside one counts as busy, although it does no work.",
    "A straggler spends at least 5% of the window less time in collectives than the median rank, "
    "because the others wait there for it. Without collectives, it has that much more GPU work.",
)
_TITLES = {
    "ranks": "The ranks of a job",
    "report": "GPU performance review, all ranks",
    "utilization": "GPU utilization, all ranks",
}
_MAX_ROWS = 128
_MAX_NAMED_STRAGGLERS = 4


@public
def ranks(
    profiles: Iterable[StrPath],
    window: str = "api",
    device: int | None = None,
    *,
    step: str | None = None,
    collectives: Sequence[str] = (),
    explain_idle: bool = False,
    scheduler: str | None = None,
    jobs: int | None = None,
) -> Ranks:
    """Find the straggler of a distributed job. `profiles` are files, directories or globs.

    `collectives` are globs for further kernels that are collectives. Local jobs are new processes,
    so a script must call this under `if __name__ == "__main__"`. The workers of a Dask `scheduler`
    must see the files at the same paths.
    """
    options = RankReadOptions(window, device, step, collectives, explain_idle, scheduler, jobs)
    result, outcomes, run = read_job(
        resolve_profile_paths(profiles), options, collect_inter_rank_proposals
    )
    return add_job_findings(result, outcomes, find_inter_rank_findings(run) if run else ())


@build_document.register
def describe_ranks(result: Ranks) -> Document:
    devices = result.devices[~result.devices["minor"]].reset_index(drop=True)
    devices = devices.assign(rank=_format_device_labels(devices))
    explained = result.causes is not None
    idle_parts = []
    if result.causes is not None:
        idle_parts = idle.build_window_segments(result.causes, devices["window_ns"].mean())
    together, matched = result.job, len(result.collectives) > 0
    window_bar = utilization.build_window_bar(devices, idle_parts)
    document = Document(
        analysis=result.command,
        title=_TITLES[result.command],
        inputs=result.inputs,
        context={
            "Profiles": f"{len(result.inputs) - len(result.missing):,} of {len(result.inputs):,}",
            "Ranks": f"{len(result.ranks):,}",
            "GPU": format_gpu_names(devices["name"]),
            "Tool": result.tool,
            "Window": (
                f"{format_time(devices['window_ns'].mean())} on average, "
                f"{result.window_description}"
            ),
        },
        verdict=_format_summary(result, devices),
        warnings=result.warnings,
        key_metrics=_build_key_metrics(result, devices),
        overview=[window_bar],
        findings=result.findings,
        sections=[*_build_device_sections(result, devices), *_build_detail_sections(result)],
        unavailable=dict(job.list_unavailable_topics(together))
        if result.command != "utilization"
        else {},
        main_chart_type=HeatMap,
        method=[
            *(job.METHOD if matched else _METHOD_BY_TOTALS),
            *utilization.METHOD,
            *(idle.METHOD if explained else ()),
        ],
        data={
            "window": {"name": result.window_name, "description": result.window_description},
            "devices": result.devices,
            "kernels": result.kernels,
            "idle_causes": result.causes,
            "missing": result.missing,
            **job.build_json(together),
        },
        table=result.ranks if result.command == "ranks" else result.devices,
    )
    if not matched or result.command == "utilization":
        return document
    hidden = any(warning.code == "graphs_hide_kernels" for warning in result.warnings)
    whole = Section(
        "The whole window", [Paragraph(f"{_format_utilization(result, devices)}."), window_bar]
    )
    return replace(
        document,
        verdict=job.format_summary(together, result.findings, hidden=hidden),
        decisive_first=True,
        key_metrics=list(job.build_key_metrics(together)),
        overview=list(job.build_step_bars(together)),
        sections=[
            *job.build_sections(together),
            *([whole, *document.sections] if explained else _build_missing_sections(result)),
        ],
    )


def _format_device_labels(devices: pd.DataFrame) -> list[str]:
    """Label each row by its shortened path, adding the GPU if the profile has several."""
    several = devices.groupby("input")["device"].transform("nunique") > 1
    rows = zip(shorten_paths(list(devices["input"])), devices["device"], several, strict=True)
    return [f"{name}, GPU {gpu}" if many else name for name, gpu, many in rows]


def _format_utilization(result: Ranks, devices: pd.DataFrame) -> str:
    share = format_share(utilization.compute_window_share(devices, "busy_ns"))
    subject = pluralize(len(devices), "GPU was", "GPUs were")
    prefix = "" if result.window_name == "session" else "the time "
    return f"On average, {subject} busy for {share} of {prefix}{result.window_description}"


def _format_summary(result: Ranks, devices: pd.DataFrame) -> str:
    sentence = _format_utilization(result, devices)
    if result.job.unrelated and not len(result.collectives):
        return f"{sentence}. The profiles are not of one job, so none is called a straggler."
    if len(result.ranks) == 1:
        return f"{sentence}. One rank alone cannot show who waits for whom."
    if not (len(result.collectives) or result.job.by_totals):
        return f"{sentence}. No collectives were matched in it, so none is called a straggler."
    if len(result.collectives) and not result.job.stragglers:
        return f"{sentence}; there are too few steps to tell a straggler from start-up."
    late = list(devices.loc[devices["straggler"], "rank"])
    if not late:
        return f"{sentence}; no rank stands out as a straggler."
    more = (
        f" and {len(late) - _MAX_NAMED_STRAGGLERS} more"
        if len(late) > _MAX_NAMED_STRAGGLERS
        else ""
    )
    return (
        f"{sentence}; {', '.join(late[:_MAX_NAMED_STRAGGLERS])}{more} "
        f"{'straggles' if len(late) == 1 else 'straggle'}."
    )


def _build_key_metrics(result: Ranks, devices: pd.DataFrame) -> list[KeyMetric]:
    def format_window_share(column: str) -> str:
        return format_share(utilization.compute_window_share(devices, column))

    of_all = f"of the {format_time(devices['window_ns'].sum())} of all windows"
    figures = [KeyMetric("Busy", format_window_share("busy_ns"), of_all)]
    for label, row in (
        ("Least busy", devices["utilization"].argmin()),
        ("Busiest", devices["utilization"].argmax()),
    ):
        basis = f"of its window: {devices['rank'].iloc[row]}"
        figures.append(KeyMetric(label, format_share(devices["utilization"].iloc[row]), basis))
    if not devices["collective_ns"].any():
        return [*figures, KeyMetric("Computing", format_window_share("compute_ns"), of_all)]
    for part in ("exposed", "overlapped"):
        column = f"collective_{part}_ns"
        figures.append(
            KeyMetric(
                f"{_get_library_label(result)}, {part}",
                format_time(devices[column].mean()),
                f"per GPU; {format_window_share(column)} {of_all}",
            )
        )
    return figures


def _get_library_label(result: Ranks) -> str:
    """Return "NCCL" if all collectives are NCCL's, and otherwise "Collectives"."""
    names = result.kernels["name"]
    libraries = {
        classify_kernel(name).library
        for name in names
        if find_kernel_class(name) == KernelClass.COMMUNICATION
    }
    return "NCCL" if libraries == {Library.NCCL} else "Collectives"


def _build_device_sections(result: Ranks, devices: pd.DataFrame) -> Iterator[Section]:
    library = _get_library_label(result)
    communicates = devices["collective_ns"].any()
    rows = devices.assign(
        work_ns=devices["busy_ns"] - devices["collective_exposed_ns"],
        note=devices["straggler"].map({True: "straggler", False: ""}),
    )
    columns = [
        Column("rank", "Profile", "name"),
        *build_time_columns(window_ns="Window", idle_ns="Idle", work_ns="Own work"),
    ]
    if communicates:
        columns += build_time_columns(
            collective_exposed_ns=f"{library}, exposed",
            collective_overlapped_ns=f"{library}, overlapped",
        )
    columns += [
        Column("utilization", "Busy share of window", "bar"),
        *([Column("note", "Note")] if rows["straggler"].any() else []),
    ]
    blocks: list[Block] = [_build_device_plot(rows, library)] if len(rows) > 2 else []
    blocks.append(
        Table(rows.sort_values("straggler", ascending=False, kind="stable"), columns, _MAX_ROWS)
    )
    notes = ["Own work is busy time minus exposed collectives."] if communicates else []
    notes += [] if len(result.collectives) else [_BY_TOTALS]
    yield Section("The spread over GPUs", [*blocks, Paragraph(" ".join(notes))])


def _build_missing_sections(result: Ranks) -> Iterator[Section]:
    """Yield a table of the profiles that could not be analysed, if there are any."""
    if len(result.missing):
        missing = result.missing.assign(input=shorten_paths(list(result.missing["input"])))
        columns = [Column("input", "Profile", "name"), Column("cause", "Why")]
        yield Section(
            "Profiles that are missing from the figures", [Table(missing, columns, _MAX_ROWS)]
        )


def _build_detail_sections(result: Ranks) -> Iterator[Section]:
    yield from _build_missing_sections(result)
    if len(result.kernels):
        columns = [
            Column("name", "Kernel", "kernel"),
            Column("count", "Launches", "count"),
            *build_time_columns(total_ns="Sum of durations"),
        ]
        yield Section("The top kernels, over all ranks", [Table(result.kernels.head(10), columns)])


def _build_device_plot(rows: pd.DataFrame, library: str) -> Plot:
    def build_series(label: str, selected: pd.DataFrame, column: str, category: str) -> Series:
        return Series(
            label,
            list(selected.index),
            list(100 * selected[column] / selected["window_ns"]),
            category=category,
        )

    points = [build_series("Own work", rows[~rows["straggler"]], "work_ns", "compute")]
    if rows["straggler"].any():
        points.append(
            build_series("Own work, straggler", rows[rows["straggler"]], "work_ns", "outlier")
        )
    if rows["collective_ns"].any():
        points.append(
            build_series(f"{library}, exposed", rows, "collective_exposed_ns", "communication")
        )
    return Plot(
        "Each GPU's share of its own window, in the order of the inputs.",
        "Rank",
        "Own work, % of the window" if len(points) == 1 else "% of the window",
        points,
    )
