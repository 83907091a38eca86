"""Diagnoses each launch: its limiting unit, its bottleneck, and its duration after the fix."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import pandas as pd

from ncuan.diagnostics.verdicts import (
    LaunchVerdict,
    aggregate_by_kernel,
    build_launch_table,
    diagnose_launches,
)
from ncuan.model.collection import find_collection_warnings
from ncuan.model.commands import build_diagnosis_command, build_export_command
from ncuan.model.counters import UNNAMED
from ncuan.model.matching import find_version_series
from ncuan.model.metrics import index_metrics, select_launches
from ncuan.model.signals import Signals, load_signal_definitions, read_signals
from nscommon.diagnostics import AnalysisWarning, Finding
from nscommon.kernels.signature import extract_function_name
from nscommon.profile import Profile
from nscommon.result import Result, build_document

_MAX_FILTERED_KERNELS = 10
"""With more inconclusive kernels than this, the command has no kernel filter."""


class CollectionAction(StrEnum):
    EXPORT = "export"
    """The counters were collected, but the exported page omits them."""
    RECORD = "record"


@dataclass(frozen=True)
class CollectionStep:
    action: CollectionAction
    command: str


def find_collection_step(
    profile: Profile,
    signals: Signals,
    needs: Iterable[str],
    kernels: Sequence[str],
    kernel_count: int,
) -> CollectionStep | None:
    """Return the cheapest way to get the signals `needs` for `kernels`, of `kernel_count` in the
    file.

    Return None if ncu was already asked for all of them, and gave no value.
    """
    requested = set(index_metrics(profile).names)
    missing = [load_signal_definitions()[signal] for signal in dict.fromkeys(needs)]
    missing = [
        definition for definition in missing if not requested.intersection(definition.metrics)
    ]
    if not missing:
        return None
    sections = dict.fromkeys(d.section for d in missing if d.section not in signals.sections)
    if not sections and any(page in profile.metadata.format for page in ("details", "summary")):
        return CollectionStep(CollectionAction.EXPORT, build_export_command())
    metrics = [
        part
        for definition in missing
        if definition.section in signals.sections
        for metric in definition.metrics
        if ": " not in metric
        for part in metric.split(" + ")
    ]
    names = list(dict.fromkeys(map(extract_function_name, kernels)))
    # ncu filters by the plain function name, which a mangled or missing name does not give.
    plain = UNNAMED not in kernels and all(n.isidentifier() and n[:2] != "_Z" for n in names)
    named = (
        names
        if plain and len(names) <= _MAX_FILTERED_KERNELS and len(kernels) < kernel_count
        else []
    )
    clocks = profile.metadata.settings.get("clock_control", "unknown")
    return CollectionStep(
        CollectionAction.RECORD, build_diagnosis_command(list(sections), metrics, named, clocks)
    )


_MULTI_PASS_HINT = (
    "A diagnosis always needs several passes. If a kernel's runs differ, use a steady input."
)


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(Result):
    """Predictions are estimates. An unknown value is NaN."""

    profile: Profile
    more: tuple[Profile, ...]
    """Other recordings of the program, which supplied the counters that `profile` lacks."""
    launches: pd.DataFrame
    """`id`, `kernel`, `duration_ns`, `cause`, `limit`, `predicted_ns` with its `low_ns` and
    `high_ns`, `source` and `certain`."""
    kernels: pd.DataFrame
    """One row per kernel, sorted by potential saving. Times are sums over its launches."""
    verdicts: Sequence[LaunchVerdict]
    """The reasoning behind each row of `launches`."""
    metrics: Mapping[str, str]
    """The metric name of each signal in these files."""
    collection_step: CollectionStep | None
    """How to collect the metrics that the inconclusive launches lack."""
    warnings: tuple[AnalysisWarning, ...]

    @cached_property
    def ladders(self) -> list[list[str]]:
        """Each series of kernels that seem to be versions of one."""
        return find_version_series(self.launches)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The kernels to fix, each with its evidence and its fix, sorted by gain."""
        return tuple(build_document(self).findings)


def diagnose(
    profile: Profile, *more: Profile, kernel: str | Sequence[str] = (), launch: Sequence[int] = ()
) -> Diagnosis:
    """Name the cause of each launch's time, and predict the time without it.

    `more` are recordings of the same program with other counters. `kernel` and `launch` select by
    name and id.
    """
    signals = read_signals(profile, more)
    selected_profile = select_launches(profile, kernel, launch)
    launches = index_metrics(selected_profile).launches
    selected = signals.select_rows(index_metrics(profile).launches["id"].isin(launches["id"]))
    launch_verdicts = diagnose_launches(selected_profile, selected)
    table = build_launch_table(selected_profile, launch_verdicts)
    undecided = [verdict for verdict in launch_verdicts if verdict.unchecked]
    needs = dict.fromkeys(signal for verdict in undecided for signal in verdict.missing_signals)
    names = list(dict.fromkeys(verdict.launch.kernel for verdict in undecided))
    warnings = [
        replace(warning, next_step=_MULTI_PASS_HINT) if warning.code == "multi_pass" else warning
        for warning in find_collection_warnings(selected_profile)
    ]
    return Diagnosis(
        selected_profile,
        more,
        table,
        aggregate_by_kernel(table),
        launch_verdicts,
        signals.metrics,
        find_collection_step(
            selected_profile,
            signals,
            needs,
            names,
            len(index_metrics(profile).launches["kernel"].unique()),
        ),
        (*warnings, *(warning for other in more for warning in other.metadata.warnings)),
    )
