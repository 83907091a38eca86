"""`nsysan.what_if` and its document."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pandas as pd

from nscommon.document import Block, Column, Document, KeyMetric, Paragraph, Section, Table
from nscommon.result import build_document
from nscommon.units import format_estimate, format_ratio, format_time, pluralize
from nsysan.analyses import critical_path
from nsysan.analyses.critical_path import (
    build_path_bar,
    build_rank_columns,
    build_sample_notes,
    format_bottleneck,
    shorten_part_names,
)
from nsysan.analyses.documents import build_time_columns, create_document
from nsysan.analyses.ranks.reading import Profiles, RankReadOptions, open_replay
from nsysan.analyses.runner import public
from nsysan.analyses.what_if.analysis import (
    EditOption,
    RequestedEdit,
    WhatIf,
    predict_changes,
    resolve_on_rank,
    validate_requests,
)

METHOD = (
    *critical_path.METHOD,
    "A prediction changes durations in that graph and reschedules it. It is an estimate, and "
    "assumes that all other durations stay the same. Without the profiler, the host's time is "
    "shorter.",
)
_MIN_RESOLVED_CHANGE = 0.01
"""A smaller relative change is below the resolution of a replay."""


@public
def what_if(
    profile: Profiles,
    window: str = "api",
    device: int | None = None,
    *,
    step: str | None = None,
    kernels: Mapping[str, float] | None = None,
    classes: Mapping[str, float] | None = None,
    ranges: Mapping[str, float] | None = None,
    no_sync: Sequence[str] = (),
    graph: Sequence[str] = (),
    changes: Sequence[str] = (),
    rank: int | None = None,
    scheduler: str | None = None,
    jobs: int | None = None,
    details: bool = True,
) -> WhatIf:
    """Predict the mean step after some changes, which combine.

    `kernels`, `classes` and `ranges` map a glob or a class to a factor on its time. `no_sync` and
    `graph` name the ranges that no longer wait for the GPU, or launch their work as one graph.
    `changes` are the names that the review's findings have, such as `compile`.

    The profiles of a job are read as by `ranks`, and `rank` confines the changes to one of them.
    Without `details`, the page has no timeline, and the call is faster.
    """
    requests = [
        *(RequestedEdit(EditOption.KERNEL, *item) for item in (kernels or {}).items()),
        *(RequestedEdit(EditOption.CLASS, *item) for item in (classes or {}).items()),
        *(RequestedEdit(EditOption.RANGE, *item) for item in (ranges or {}).items()),
        *(RequestedEdit(EditOption.NO_SYNC, pattern) for pattern in no_sync),
        *(RequestedEdit(EditOption.GRAPH, pattern) for pattern in graph),
        *(RequestedEdit(EditOption.CHANGE, name) for name in dict.fromkeys(changes)),
    ]
    validate_requests(requests)
    options = RankReadOptions(window, device, step, scheduler=scheduler, jobs=jobs)
    source = open_replay(profile, options, partial(resolve_on_rank, requests=requests), rank)
    return predict_changes(source, requests, details=details)


@build_document.register
def describe_what_if(result: WhatIf) -> Document:
    keys = (
        "step_count",
        "sampled_steps",
        "before_step_ns",
        "after_step_ns",
        "untraced_before",
        "untraced",
        "declined",
        "changes",
        "parts",
        "rank",
    )
    document = create_document(
        result.scope,
        {key: getattr(result, key) for key in keys},
        analysis="what-if",
        title="What if",
        verdict=_format_summary(result),
        warnings=result.warnings,
        key_metrics=_build_key_metrics(result),
        overview=list(_build_overview(result)),
        findings=result.findings,
        sections=[
            *_build_sections(result),
            *critical_path.build_step_sections(result.step_times, result.step_events, result.scope),
        ],
        method=METHOD,
        table=result.parts,
    )
    return result.job.apply_to(document) if result.job else document


def _format_summary(result: WhatIf) -> str:
    subject = "a mean step" if result.step_count else "nothing repeats, and the window"
    before, after = result.untraced_before, result.untraced
    is_measured = 0 < before.low_ns == before.high_ns
    measured = f"a measured {format_time(before.expected_ns)}" if is_measured else ""
    rejections = [
        f"No, {name} does not apply, because {reason}." for name, reason in result.declined.items()
    ]
    if len(rejections) == len(result.changes):
        takes = f"{subject.capitalize()} takes {measured or format_estimate(before)}"
        takes += " without the profiler."
        return " ".join(
            [*rejections, takes, ("No change was given." if not rejections else "")]
        ).strip()
    if abs(after.expected_ns - before.expected_ns) <= _MIN_RESOLVED_CHANGE * before.expected_ns:
        outcome = f"would still take {format_estimate(after)} without the profiler."
        outcome += (
            f" {format_bottleneck(result.parts, 'after_ns', 'is')}"
            if (
                result.before_step_ns - result.after_step_ns
                <= _MIN_RESOLVED_CHANGE * result.before_step_ns
            )
            else ""
        )
    else:
        outcome = (
            f"would go from {measured or format_estimate(before, with_range=False)} to "
            f"{format_estimate(after)} "
            "without the profiler."
        )
    if result.rank is not None:
        subject = f"with only rank {result.rank} changed, {subject}"
    return " ".join([f"{subject.capitalize()} {outcome}".strip(), *rejections])


def _build_key_metrics(result: WhatIf) -> list[KeyMetric]:
    before, after = result.before_step_ns, result.after_step_ns
    basis = (
        f"the mean of {pluralize(result.step_count, 'step')}" if result.step_count else "the window"
    )
    return [
        KeyMetric("Measured", format_time(before), f"under the profiler: {basis}"),
        KeyMetric(
            "Predicted", format_time(after), "under the profiler: an estimate, from a replay"
        ),
        KeyMetric("Change", format_ratio(after / max(before, 1)), "of the measured time"),
    ]


def _build_overview(result: WhatIf) -> Iterator[Block]:
    yield build_path_bar("The critical path as measured", result.parts, "before_ns")
    if len(result.changes):
        yield build_path_bar("The critical path as predicted", result.parts, "after_ns")
        if sentence := format_bottleneck(result.parts, "after_ns", "would then be"):
            yield Paragraph(f"Under the profiler: {sentence}")
    yield from build_sample_notes(result.step_count, result.sampled_steps)


def _build_sections(result: WhatIf) -> Iterator[Section]:
    if len(changes := result.changes):
        typed = [
            f"--{row['option']} {row['pattern']}"
            + ("" if pd.isna(row["factor"]) else f"={row['factor']:g}")
            for row in changes.to_dict("records")
        ]
        columns = [Column("typed", "Change", "name"), Column("matched", "Names matched", "count")]
        columns += build_time_columns(alone_step_ns="Predicted with this alone")
        yield Section("Each change", [Table(changes.assign(typed=typed), columns)])
    columns = [*build_rank_columns(result.parts), Column("name", "Kernel, range or wait", "name")]
    columns.append(Column("kind", "Kind"))
    columns += build_time_columns(before_ns="Measured", after_ns="Predicted")
    yield Section("The parts of the path", [Table(shorten_part_names(result.parts), columns)])
