"""Compares two files of counters: each metric, and each kernel's bottlenecks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pandas as pd

from ncuan.diagnostics.rule import KernelCause
from ncuan.diagnostics.verdicts import (
    LaunchVerdict,
    aggregate_by_kernel,
    build_launch_table,
    diagnose_launches,
    is_ruled_out,
)
from ncuan.model import counters
from ncuan.model.collection import (
    DIFFERENT_DEVICES,
    find_collection_warnings,
    merge_warnings,
    read_collection_settings,
)
from ncuan.model.commands import build_overhead_command
from ncuan.model.matching import UNMATCHED_KERNELS, pair_names, pair_renamed_kernels
from ncuan.model.metrics import get_label_columns, index_metrics, matches_any, select_launches
from ncuan.model.signals import read_signals
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import MissingData, UsageError
from nscommon.kernels.names import shorten_name
from nscommon.kernels.signature import extract_function_name
from nscommon.profile import Profile
from nscommon.result import Result
from nscommon.units import format_quantity, pluralize

_COLUMNS = ["kernel", "cause", "outcome", "before_ns", "predicted_ns", "after_ns", "cause_after"]


class CauseOutcome(StrEnum):
    GONE = "gone"
    NEW = "new"
    REMAINS = "remains"
    UNCHECKED = "unchecked"


class KernelVersion(NamedTuple):
    """The diagnosis of one kernel in one file."""

    verdict: LaunchVerdict
    """The verdict of its longest launch with its main cause."""
    mean_ns: float
    predicted_ns: float


class VersionPair(NamedTuple):
    before: KernelVersion
    after: KernelVersion


def diagnose_versions(
    before: Profile, after: Profile, pairs: Mapping[str, str]
) -> dict[str, VersionPair]:
    """Diagnose both files, and pair their kernels by `pairs`."""
    old, new = _diagnose_kernels(before), _diagnose_kernels(after)
    return {name: VersionPair(old[name], new[new_name]) for name, new_name in pairs.items()}


def compare_causes(kernels: Mapping[str, VersionPair]) -> pd.DataFrame:
    """Return one row per bottleneck of each kernel, sorted by the change in duration."""
    rows = []
    for name, (old, new) in kernels.items():
        old_verdict, new_verdict = old.verdict, new.verdict
        for cause in dict.fromkeys(
            bottleneck.cause for bottleneck in (*old_verdict.bottlenecks, *new_verdict.bottlenecks)
        ):
            times = (
                old.mean_ns,
                old.predicted_ns if cause is old_verdict.cause else None,
                new.mean_ns,
            )
            rows.append(
                (
                    name,
                    cause.value,
                    _classify_outcome(cause, old_verdict, new_verdict).value,
                    *times,
                    new_verdict.cause.value,
                )
            )
    table = pd.DataFrame(rows, columns=_COLUMNS)
    table = table.astype({column: float for column in _COLUMNS if column.endswith("_ns")})
    change = (table["after_ns"] - table["before_ns"]).abs()
    return table.loc[change.sort_values(ascending=False, kind="stable").index].reset_index(
        drop=True
    )


def _diagnose_kernels(profile: Profile) -> dict[str, KernelVersion]:
    """Map each kernel to its verdict and its mean measured and predicted times."""
    verdicts = diagnose_launches(profile, read_signals(profile))
    kernels = aggregate_by_kernel(build_launch_table(profile, verdicts)).set_index("kernel")
    means = kernels[["duration_ns", "predicted_ns"]].div(kernels["launches"], axis=0)
    return {
        name: KernelVersion(verdicts[row], measured, predicted)
        for name, measured, predicted, row in means.assign(row=kernels["row"]).itertuples()
    }


def _classify_outcome(
    cause: KernelCause, before: LaunchVerdict, after: LaunchVerdict
) -> CauseOutcome:
    """Classify `cause` as remaining, gone or new; unchecked if it may be hidden."""
    had, has = (
        any(bottleneck.cause is cause for bottleneck in (*side.bottlenecks, *side.minor))
        for side in (before, after)
    )
    if had and has:
        return CauseOutcome.REMAINS
    with_it, without = (before, after) if had else (after, before)
    # A debug build hides most other bottlenecks.
    hidden = without.cause is KernelCause.DEBUG_BUILD
    if hidden or not is_ruled_out(cause, with_it.launch, without.launch):
        return CauseOutcome.UNCHECKED
    return CauseOutcome.GONE if had else CauseOutcome.NEW


DIFFERENT_SHAPES = register_warning_code(
    "different_shapes",
    "A kernel ran with other grid or block sizes in the two files.",
    decisive=True,
)
DIFFERENT_COLLECTION = register_warning_code(
    "different_collection",
    "Two files of counters were recorded at different clocks, or with different cache control.",
    decisive=True,
)

_MAX_CLOCK_DIFFERENCE = 0.05
_GROUP_KEYS = ["kernel", "shape", "name"]
_STATISTICS = ["value", "low", "high", "resolution"]
_REPETITION = re.compile(
    r"#|no\.?|run|rep(?:eat|etition)?|trial|iter(?:ation)?|sample|launch", re.I
)
"""Labels that number the repetitions of one case, which must be pooled."""
_ROUNDING = 1e-9
"""A relative tolerance, so that a difference of exactly one printed digit is within precision."""


@dataclass(frozen=True, repr=False, eq=False)
class CounterComparison(Result):
    """Every metric that two files share, kernel by kernel."""

    before: Profile
    after: Profile
    metrics: pd.DataFrame
    """One row per kernel and metric. `ratio` is after / before.

    `verdict` is `equal`, `within_precision`, `within_spread`, `different`, or `unrepeated` where
    a side has one launch.
    """
    kernels: pd.DataFrame
    """How many launches of each kernel were compared."""
    only_before: tuple[str, ...]
    only_after: tuple[str, ...]
    warnings: tuple[AnalysisWarning, ...]
    causes: pd.DataFrame
    """One row per bottleneck of a kernel in either file. Times are means over its launches.

    `outcome` is `gone`, `remains`, `new`, or `unchecked` if one file lacks the metrics.
    """
    versions: Mapping[str, VersionPair]
    """Each kernel's diagnosis in both files, by its name in the first."""


def compare(
    before: Profile,
    after: Profile,
    *,
    kernel: str | Sequence[str] = (),
    metric: str | Sequence[str] = (),
    pair: str | Sequence[str] = (),
) -> CounterComparison:
    """Compare the medians of launches with the same kernel, grid, block and labels.

    A kernel that ran on several grids gets the mean of those medians, weighted alike on both sides.
    Each `pair`, as in `"naive=tiled"`, names a kernel of `before` and its version in `after`.
    """
    before, after = select_launches(before, kernel), select_launches(after, kernel)
    explicit_pairs = [
        _parse_pair(text, before, after) for text in ([pair] if isinstance(pair, str) else pair)
    ]
    if explicit_pairs:
        before, after = (
            _select_kernels(side, [p[index] for p in explicit_pairs])
            for index, side in enumerate((before, after))
        )
    old_launches, new_launches = index_metrics(before).launches, index_metrics(after).launches
    pairs = dict(explicit_pairs) or _pair_kernels(
        list(old_launches["kernel"].unique()), list(new_launches["kernel"].unique())
    )
    if len(set(pairs.values())) < len(explicit_pairs):
        raise UsageError("--pair", "names a kernel twice", "Compare one of those pairs at a time.")
    if not pairs:
        raise MissingData(
            after.path,
            f"shares no kernel with {before.path}",
            "Name two versions with --pair OLD=NEW; ncuan metrics lists the kernels of each file.",
        )
    old_names = new_launches["kernel"].map(
        {name: old_launches for old_launches, name in pairs.items()}
    )
    sides = [
        old_launches.assign(kernel=old_launches["kernel"].where(old_launches["kernel"].isin(pairs)))
    ]
    sides.append(new_launches.assign(kernel=old_names))
    sides, reshaped = _with_shapes(sides, _build_case_keys(before, after))
    # A new version is expected to have a new grid.
    reshaped = [
        name
        for name in reshaped
        if not explicit_pairs and extract_function_name(name) == extract_function_name(pairs[name])
    ]
    patterns = [metric] if isinstance(metric, str) else metric
    cells = [
        _aggregate_metrics(p, side, patterns)
        for p, side in zip((before, after), sides, strict=True)
    ]
    joined = cells[0].merge(cells[1], on=_GROUP_KEYS, suffixes=("_before", "_after"))
    measured = ~joined["name"].astype(object).map(_is_descriptive).astype(bool)
    if joined.empty or not (patterns or measured.any()):
        raise MissingData(
            after.path,
            f"shares no {'such' if patterns else 'measured'} metric with {before.path}",
            f"Record both with some of the same metrics, as in: {build_overhead_command()}",
        )
    counts = joined.groupby(["kernel", "shape"], sort=False)[["count_before", "count_after"]].max()
    kernels = counts.groupby("kernel", sort=False).sum().reset_index()
    only_before = tuple(name for name in old_launches["kernel"].unique() if name not in pairs)
    only_after = tuple(new_launches.loc[old_names.isna(), "kernel"].unique())
    warnings = merge_warnings([(p, find_collection_warnings(p)) for p in (before, after)])
    comparison_warnings = _find_comparison_warnings(
        before, after, reshaped, len(only_before) + len(only_after)
    )
    version_pairs = diagnose_versions(before, after, pairs)
    return CounterComparison(
        before,
        after,
        _classify_differences(joined),
        kernels.set_axis(["kernel", "launches_before", "launches_after"], axis=1),
        only_before,
        only_after,
        (*comparison_warnings, *warnings),
        compare_causes(version_pairs),
        version_pairs,
    )


def _pair_kernels(old_names: list[str], new_names: list[str]) -> dict[str, str]:
    """Map old names to new ones. Two sole kernels pair whatever their names."""
    if len(old_names) == len(new_names) == 1:
        return {old_names[0]: new_names[0]}
    pairs = pair_names(old_names, new_names)
    taken = set(pairs.values())
    return pairs | pair_renamed_kernels(
        [n for n in old_names if n not in pairs], [n for n in new_names if n not in taken]
    )


def _parse_pair(text: str, before: Profile, after: Profile) -> tuple[str, str]:
    """Resolve `OLD=NEW` to the full name of one kernel in each profile."""
    old, _, new = (part.strip() for part in text.partition("="))
    if not (old and new):
        raise UsageError("--pair", f"needs two names, not {text!r}", "Write it as --pair OLD=NEW.")
    return _find_unique_kernel(before, old), _find_unique_kernel(after, new)


def _find_unique_kernel(profile: Profile, pattern: str) -> str:
    """Return the one matching name, preferring an exact match; raise if several."""
    names = [
        str(name)
        for name in index_metrics(select_launches(profile, pattern)).launches["kernel"].unique()
    ]
    names = [name for name in names if pattern in (name, extract_function_name(name))] or names
    if len(names) > 1:
        raise UsageError(
            profile.path,
            f"has {len(names):,} kernels that match {pattern!r}",
            f"Pass a longer name to --pair, such as {shorten_name(names[0], 60)!r}.",
        )
    return names[0]


def _select_kernels(profile: Profile, names: list[str]) -> Profile:
    """Return a profile with only the launches of the kernels in `names`."""
    launches = index_metrics(profile).launches
    return select_launches(profile, ids=launches.loc[launches["kernel"].isin(names), "id"].tolist())


def _is_descriptive(name: str) -> bool:
    """Return whether metric `name` describes the setup and is not a measurement."""
    return name.startswith(counters.DESCRIPTIVE)


def _build_case_keys(before: Profile, after: Profile) -> list["pd.Series[str]"]:
    """Return, per file, one key per launch from the labels that both files vary alike, such as a
    sweep's size.
    """
    labels = [get_label_columns(profile).fillna("") for profile in (before, after)]
    cases = [pd.Series("", side.index, dtype=object) for side in labels]
    for name in labels[0].columns.intersection(labels[1].columns):
        if set(labels[0][name]) == set(labels[1][name]) and not _REPETITION.fullmatch(name):
            cases = [case + " " + side[name] for case, side in zip(cases, labels, strict=True)]
    return cases


def _with_shapes(
    sides: list[pd.DataFrame], cases: list["pd.Series[str]"]
) -> tuple[list[pd.DataFrame], list[str]]:
    """Add a `shape` key, so that only equal shapes are compared. Also return the kernels that share
    none, which are pooled.
    """
    sides = [
        side.assign(shape=side["grid"] + " " + side["block"] + case).dropna(subset="kernel")
        for side, case in zip(sides, cases, strict=True)
    ]
    shapes = [side[["kernel", "shape"]].astype(object).drop_duplicates() for side in sides]
    shared = set(shapes[0].merge(shapes[1])["kernel"])
    known = all((side["grid"] != "").all() for side in sides)
    reshaped = [name for name in sides[0]["kernel"].unique() if known and name not in shared]
    pooled = [s.assign(shape=s["shape"].where(s["kernel"].isin(shared), "")) for s in sides]
    return pooled, reshaped


def _aggregate_metrics(
    profile: Profile, launches: pd.DataFrame, patterns: Sequence[str]
) -> pd.DataFrame:
    """Return the median and the interquartile range per kernel, shape and metric."""
    metrics = index_metrics(profile)
    rows = metrics.metrics.dropna(subset="value")
    if patterns:
        rows = rows[rows["name"].isin([n for n in metrics.names if matches_any(n, patterns)])]
    keys = launches[["kernel", "shape", "invocations"]]
    rows = rows.join(
        keys.astype({"kernel": "category", "shape": "category"}), on="row", how="inner"
    )
    groups = rows.assign(
        low=rows["minimum"].fillna(rows["value"]), high=rows["maximum"].fillna(rows["value"])
    ).groupby(_GROUP_KEYS, observed=True)
    cells = pd.DataFrame(
        {
            "value": groups["value"].median(),
            "low": groups["low"].quantile(0.25, interpolation="lower"),
            "high": groups["high"].quantile(0.75, interpolation="higher"),
            "resolution": groups["resolution"].max().fillna(0),
            "count": groups["invocations"].sum(),
            "unit": groups["unit"].first().astype(object),
            "row": groups["row"].min(),
        }
    )
    return (
        cells.reset_index()
        .astype(dict.fromkeys(_GROUP_KEYS, object))
        .sort_values("row", kind="stable")
    )


def _classify_differences(joined: pd.DataFrame) -> pd.DataFrame:
    """Return a row per kernel and metric: weighted means, ratio and a verdict."""
    keys = [joined["kernel"], joined["name"]]
    weight = joined[["count_before", "count_after"]].min(axis=1)
    share = weight / weight.groupby(keys, sort=False).transform("sum")
    columns = [f"{level}_{side}" for level in _STATISTICS for side in ("before", "after")]
    mean = joined[columns].mul(share, axis=0).groupby(keys, sort=False).sum()
    before, after = mean["value_before"], mean["value_after"]
    # Each printed value is within half a step of the true one.
    precision = (mean["resolution_before"] + mean["resolution_after"]) / 2
    gap = (after - before).abs()
    overlap = (mean["low_before"] <= mean["high_after"] + precision) & (
        mean["low_after"] <= mean["high_before"] + precision
    )
    conditions = {
        "equal": gap == 0,
        "within_precision": gap <= precision + _ROUNDING * before.abs(),
        "within_spread": overlap,
        "unrepeated": weight.groupby(keys, sort=False).max() < 2,
    }
    table = pd.DataFrame(
        {
            "unit": joined["unit_before"].groupby(keys, sort=False).first(),
            "before": before,
            "after": after,
            "ratio": after / before.where(before != 0),
            "precision": precision,
            "verdict": np.select(list(conditions.values()), list(conditions), "different"),
        }
    ).reset_index()
    table["measured"] = ~table["name"].isin(list(filter(_is_descriptive, table["name"].unique())))
    return table


def _describe_setting_differences(before: Profile, after: Profile) -> str:
    """Name the differences in SM clock and cache flushing, or return ""."""
    old, new, differences = read_collection_settings(before), read_collection_settings(after), []
    if (
        old.clock_hz
        and new.clock_hz
        and abs(new.clock_hz / old.clock_hz - 1) > _MAX_CLOCK_DIFFERENCE
    ):
        clocks = " and ".join(format_quantity(hz, "Hz") for hz in (old.clock_hz, new.clock_hz))
        differences.append(f"their SM clocks ({clocks})")
    if {old.cache_control, new.cache_control} == {"all", "none"}:
        differences.append("whether the caches were flushed")
    return " and ".join(differences)


def _find_comparison_warnings(
    before: Profile, after: Profile, reshaped: list[str], unpaired: int
) -> Iterator[AnalysisWarning]:
    """Warn of different GPUs, settings or launch shapes, and of unpaired kernels."""
    gpus = [sorted(map(str, each.devices["name"].dropna().unique())) for each in (before, after)]
    if all(gpus) and gpus[0] != gpus[1]:
        yield DIFFERENT_DEVICES(
            f"The GPUs differ ({', '.join(gpus[0])} and {', '.join(gpus[1])}), so a difference "
            "may come from the hardware.",
            "Record both on one GPU.",
        )
    elif differences := _describe_setting_differences(before, after):
        yield DIFFERENT_COLLECTION(
            f"The files differ in {differences}, which alone changes a kernel's time.",
            "To judge a change of code, record both with the same --clock-control and "
            "--cache-control.",
        )
    if reshaped:
        yield DIFFERENT_SHAPES(
            f"The two files share no grid and block size for {pluralize(len(reshaped), 'kernel')}, "
            f"such as {shorten_name(reshaped[0], 40)}, so the work itself may differ.",
            "Record both with the same input.",
        )
    if unpaired:
        yield UNMATCHED_KERNELS(
            f"In only one file, and not compared: {pluralize(unpaired, 'kernel')}.",
            "Record both with the same kernel and launch filters.",
        )
