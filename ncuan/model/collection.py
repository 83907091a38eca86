"""How the counters were collected, and the warnings that follow from that."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from ncuan.model import counters
from ncuan.model.commands import build_overhead_command, build_plain_run_command
from ncuan.model.metrics import Flags, get_durations_ns, index_metrics
from ncuan.model.operations import compute_clock_hz
from nscommon.caching import memoize
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.kernels.names import shorten_name
from nscommon.profile import Profile
from nscommon.units import format_count, format_quantity, format_share, format_time, pluralize

_METRIC_NAME = re.compile(r"[\w.]*(?:__|\.)[\w.]*")


@memoize
def find_unknown_metrics(profile: Profile) -> list[str]:
    """Return the metrics without a value or a unit. ncu prints a valid metric's unit even for a
    failed launch.
    """
    rows = index_metrics(profile).metrics
    if _mask_missing_grids(profile).all():
        return []
    known = rows["value"].notna() | (rows["unit"].notna() & (rows["unit"] != ""))
    blank = ~known.groupby(rows["name"], observed=True, sort=False).any()
    names = map(str, blank.index[blank])
    return [name for name in names if _METRIC_NAME.fullmatch(name) and _is_measured(name)]


@memoize
def mask_failed_launches(profile: Profile) -> Flags:
    """Return True for each launch without measured data. It can still have device attributes and
    zeros.
    """
    metrics, unknown = index_metrics(profile), find_unknown_metrics(profile)
    names = [name for name in metrics.names if _is_measured(name) and name not in unknown]
    rows = metrics.metrics
    valued = rows.loc[rows["name"].isin(names) & rows["value"].notna(), "row"]
    empty = pd.Series(~metrics.launches.index.isin(valued.unique()))
    return (empty & bool(names)) | _mask_missing_grids(profile)


def _is_measured(name: str) -> bool:
    """Return whether metric `name` is a measurement, not a property of the setup."""
    return not name.startswith(counters.DESCRIPTIVE)


def _mask_missing_grids(profile: Profile) -> Flags:
    """A failed launch has a grid of (0, 0, 0) in exports, and no grid in a report."""
    metrics = index_metrics(profile)
    blocks = metrics.launches["blocks"]
    is_report = "report" in profile.metadata.format
    return (blocks == 0) | (is_report & blocks.isna() & metrics[counters.DURATION].isna())


FAILED_LAUNCH = register_warning_code(
    "failed_launch", "A launch failed or gave no value, so totals exclude it.", decisive=True
)
UNKNOWN_METRIC = register_warning_code(
    "unknown_metric", "A metric is misspelled, or this GPU does not have it.", decisive=True
)
INSTRUMENTED_DURATION = register_warning_code(
    "instrumented_duration",
    "The durations may come from a run that nvprof slowed by counting operations.",
    decisive=True,
)
MULTI_PASS = register_warning_code(
    "multi_pass", "The counters come from several runs of each kernel, so their ratios are noisy."
)
OVER_100_PERCENT = register_warning_code(
    "over_100_percent",
    "A share is above 100%, because its two counters come from different passes.",
)
CLOCKS_UNLOCKED = register_warning_code(
    "clocks_unlocked", "The clocks were not locked, so times can change from run to run."
)
CLOCKS_LOCKED = register_warning_code(
    "clocks_locked", "The clocks were locked, so the application may run its kernels faster."
)
CACHES_FLUSHED = register_warning_code(
    "caches_flushed", "The caches were flushed before each pass, so every kernel started cold."
)
CACHES_NOT_FLUSHED = register_warning_code(
    "caches_not_flushed", "Later passes found the data of earlier ones in the caches."
)
SERIALIZED = register_warning_code(
    "serialized", "The profiler ran kernels of several streams one at a time."
)
LONG_KERNEL = register_warning_code(
    "long_kernel", "A launch ran long enough to be interrupted, if the GPU was shared."
)
DIFFERENT_DEVICES = register_warning_code(
    "different_devices", "Two files of counters come from different GPUs.", decisive=True
)

TIME_SLICE_NS = 1_000_000
"""A GPU that has other work, such as a display, switches contexts every millisecond or two."""
_MAX_LOCKED_CLOCK_RATIO = 0.9
"""Below this fraction of the rated clock, clocks are taken to be locked. Boost varies by a few
percent.
"""
_BOUNDED_PERCENTAGE = re.compile(r"hit_rate|\.(?:avg|sum)\.pct_of_peak_sustained")
"""Metrics that cannot exceed 100%. A `.max` can, since it is divided by the units' mean cycles."""
_MAX_LISTED_METRICS = 3
_MAX_PERCENT = 100.5
_INSTRUMENTED = re.compile(r"flop_count_\w+|inst_(?:integer|fp_\d+|control|compute_ld_st|misc)\w*")
_MULTI_PASS_METRICS = (counters.SM_THROUGHPUT, counters.MEMORY_THROUGHPUT)


@dataclass(frozen=True)
class CollectionSettings:
    """How one file's counters were collected. None and `unknown` mean that the file does
    not say.
    """

    input: str
    format: str
    tool: str
    passes: int | None
    """The maximum over launches."""
    clock_control: str
    cache_control: str
    replay_mode: str
    clock_hz: float | None
    """The median SM clock."""
    sass_metrics: bool


def read_collection_settings(profile: Profile) -> CollectionSettings:
    metrics, settings = index_metrics(profile), profile.metadata.settings
    passes, clocks = metrics[counters.PASSES].dropna(), compute_clock_hz(profile).dropna()
    return CollectionSettings(
        profile.path,
        profile.metadata.format,
        profile.metadata.tool,
        int(passes.max()) if len(passes) else None,
        settings.get("clock_control", "unknown"),
        settings.get("cache_control", "unknown"),
        settings.get("replay_mode", "unknown"),
        float(clocks.median()) if len(clocks) else None,
        any("__sass_" in name for name in metrics.names),
    )


def find_collection_warnings(profile: Profile) -> list[AnalysisWarning]:
    """Return the importer's warnings, and those that follow from the collection settings."""
    settings = read_collection_settings(profile)
    checks = (
        _check_failures,
        _check_instrumentation,
        _check_passes,
        _check_percentages,
        _check_clocks,
        _check_caches,
        _check_serialization,
        _check_long_kernels,
    )
    return [
        *profile.metadata.warnings,
        *(warning for check in checks for warning in check(profile, settings)),
    ]


def merge_warnings(
    by_file: Sequence[tuple[Profile, Sequence[AnalysisWarning]]],
) -> tuple[AnalysisWarning, ...]:
    """Deduplicate the warnings of several files. One that does not apply to all is prefixed with
    its files.
    """
    files: dict[AnalysisWarning, list[str]] = {}
    for name, (_, warnings) in zip(list_file_names([p for p, _ in by_file]), by_file, strict=True):
        for warning in dict.fromkeys(warnings):
            files.setdefault(warning, []).append(name)
    return tuple(
        warning
        if len(names) == len(by_file)
        else replace(warning, message=f"{', '.join(names)}: {warning.message}")
        for warning, names in files.items()
    )


def list_file_names(profiles: Sequence[Profile]) -> list[str]:
    """Return the file names without directories, numbered if two are equal."""
    names = [profile.name for profile in profiles]
    return [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names, 1)]


def has_instrumented_metrics(profile: Profile) -> bool:
    """Return True if nvprof or CUPTI's legacy API collected a metric by instrumenting the
    kernel.
    """
    return any(map(_INSTRUMENTED.fullmatch, index_metrics(profile).names))


def _is_multi_pass(profile: Profile, settings: CollectionSettings) -> bool:
    """Use the recorded pass count, or else look for metrics that never fit in one pass."""
    if settings.passes is not None:
        return settings.passes > 1
    metrics = index_metrics(profile)
    with_hardware = settings.sass_metrics and counters.DURATION in metrics
    return with_hardware or any(name in metrics for name in _MULTI_PASS_METRICS)


def _check_failures(profile: Profile, settings: CollectionSettings) -> Iterator[AnalysisWarning]:
    """Warn of launches that gave no data, and of metrics that ncu did not know."""
    failed = mask_failed_launches(profile)
    if failed.any() and all(w.code != "failed_launch" for w in profile.metadata.warnings):
        first = index_metrics(profile).launches[failed].iloc[0]
        yield FAILED_LAUNCH(
            f"{failed.sum():,} of {pluralize(len(failed), 'launch', 'launches')} gave no data, as "
            f"a launch that fails does; the first is {shorten_name(first['kernel'], 40)}, id "
            f"{first['id']}. No figure includes them, and later launches may be missing.",
            "Find the error with: compute-sanitizer --tool memcheck ./your-program",
        )
    if names := find_unknown_metrics(profile):
        more = (
            f" and {len(names) - _MAX_LISTED_METRICS:,} more"
            if len(names) > _MAX_LISTED_METRICS
            else ""
        )
        listed = ", ".join(shorten_name(name) for name in names[:_MAX_LISTED_METRICS])
        yield UNKNOWN_METRIC(
            f"ncu gave no value for {listed}{more}. Such a name is misspelled, or this GPU has no "
            "such metric.",
            "List the names with: ncu --query-metrics",
        )


def _check_instrumentation(
    profile: Profile, settings: CollectionSettings
) -> Iterator[AnalysisWarning]:
    """Warn if instrumented metrics may have inflated the profile's durations."""
    if has_instrumented_metrics(profile) and counters.DURATION in index_metrics(profile):
        yield INSTRUMENTED_DURATION(
            "nvprof and CUPTI's old metric API count flop_count_* and inst_* by rewriting the "
            "kernel, which inflates times taken in the same run (4× has been measured). If these "
            "durations are from that run, the rates are too low.",
            f"For --durations, use the output of: {build_plain_run_command()}",
        )


def _check_passes(profile: Profile, settings: CollectionSettings) -> Iterator[AnalysisWarning]:
    """Warn if the counters come from several replay passes."""
    if not _is_multi_pass(profile, settings):
        return
    passes = (
        f"{settings.passes} passes"
        if settings.passes
        else "several passes (inferred from the metrics)"
    )
    message = (
        f"The counters come from {passes}, each a separate run of the kernel. Operation "
        "counts are exact, but differences and ratios of counters from two passes are noisy."
    )
    if settings.sass_metrics:
        message += " SASS metrics run in separate passes, so the duration is valid."
    yield MULTI_PASS(message, f"For launch overhead, use one pass: {build_overhead_command()}")


def _check_percentages(profile: Profile, settings: CollectionSettings) -> Iterator[AnalysisWarning]:
    """Warn of the largest bounded percentage that exceeds 100%."""
    metrics = index_metrics(profile)
    rows = metrics.metrics
    rows = rows[rows["name"].isin(list(filter(_BOUNDED_PERCENTAGE.search, metrics.names)))]
    rows = rows[rows["value"] > _MAX_PERCENT]
    if len(rows):
        worst = rows.iloc[int(rows["value"].to_numpy().argmax())]
        yield OVER_100_PERCENT(
            f"{worst['name']} reads {worst['value']:,.1f}% in launch {worst['launch']}. Its two "
            "counters came from different passes, in which the kernel behaved differently. The "
            "value is kept.",
            "Collect it alone, with ncu --cache-control all --metrics NAME, on a longer kernel.",
        )


def _check_clocks(profile: Profile, settings: CollectionSettings) -> Iterator[AnalysisWarning]:
    """Warn that the clocks were unlocked, or were or seem to be locked to base."""
    if settings.clock_control == "none":
        yield CLOCKS_UNLOCKED(
            "The clocks were not locked: times are like the application's, but can change from "
            "run to run. Cycles change less.",
            "To compare runs, record both with ncu --clock-control base.",
        )
        return
    rated = index_metrics(profile)[counters.RATED_CLOCK_KHZ].dropna() * 1000
    ratio = (
        settings.clock_hz / rated.max()
        if settings.clock_hz and len(rated) and rated.max() > 0
        else None
    )
    if settings.clock_control == "base" or (ratio is not None and ratio < _MAX_LOCKED_CLOCK_RATIO):
        lock = "were locked" if settings.clock_control != "unknown" else "seem to have been locked"
        level = (
            f"at {format_quantity(settings.clock_hz, 'Hz')}"
            if settings.clock_hz
            else "at their base"
        )
        if ratio is not None:
            level += f", {format_share(ratio)} of the rated {format_quantity(rated.max(), 'Hz')}"
        yield CLOCKS_LOCKED(
            f"The clocks {lock} {level}. An application whose clocks boost runs these kernels "
            "faster, and has higher peaks.",
            "For the application's own times, record with ncu --clock-control none.",
        )


def _check_caches(profile: Profile, settings: CollectionSettings) -> Iterator[AnalysisWarning]:
    """Warn that caches were flushed, or were left warm between replay passes."""
    if settings.cache_control == "all":
        yield CACHES_FLUSHED(
            "The caches were flushed before each pass, so every kernel started cold: it can take "
            "longer and read more from DRAM than in the application.",
            "For warm caches, record with ncu --cache-control none --replay-mode application.",
        )
    elif (
        settings.cache_control == "none"
        and settings.replay_mode != "application"
        and _is_multi_pass(profile, settings)
    ):
        yield CACHES_NOT_FLUSHED(
            "The caches were not flushed between passes, so later passes found the data of "
            "earlier ones: DRAM bytes can be too low, and hit rates too high.",
            "Record with ncu --replay-mode application, or with --cache-control all.",
        )


def _check_serialization(
    profile: Profile, settings: CollectionSettings
) -> Iterator[AnalysisWarning]:
    """Warn if the profiler serialized launches from several streams of one GPU."""
    queues = profile.frame("kernels", "pid", "device", "stream").dropna(subset="stream")
    streams = len(queues.drop_duplicates())
    timed_plainly = (
        index_metrics(profile).names == [counters.DURATION] and settings.tool == "nvprof"
    )
    if (
        streams > queues["device"].nunique()
        and "range" not in settings.replay_mode
        and not timed_plainly
    ):
        yield SERIALIZED(
            f"The launches come from {format_count(streams)} streams, and the profiler ran them "
            "one at a time. Any overlap in the application is invisible here.",
            "To see it, trace with nsys profile --trace=cuda, and run nsysan utilization.",
        )


def _check_long_kernels(
    profile: Profile, settings: CollectionSettings
) -> Iterator[AnalysisWarning]:
    """Warn of launches longer than `TIME_SLICE_NS`, which may have been preempted."""
    durations = get_durations_ns(profile)
    long = int(index_metrics(profile).launches["invocations"][durations > TIME_SLICE_NS].sum())
    if long and settings.tool != "nvprof":
        yield LONG_KERNEL(
            f"{pluralize(long, 'launch', 'launches')} ran for over "
            f"{format_time(TIME_SLICE_NS, 1)}. If a display or another process shared the GPU, "
            "the duration and the overhead include context switches.",
            "Record on a GPU that nothing else uses, with ncu --devices N, or on a smaller input.",
        )
