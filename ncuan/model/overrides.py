"""Values that the user supplies where counters are absent: counts, peaks and durations."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd

from ncuan.model import counters
from ncuan.model import overrides as amounts
from ncuan.model.collection import INSTRUMENTED_DURATION, has_instrumented_metrics
from ncuan.model.counters import PRECISIONS
from ncuan.model.matching import UNMATCHED_KERNELS, pair_names
from ncuan.model.metrics import SHAPE, Formula, Quantity, Term, Values, format_shapes, index_metrics
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import MissingData, UsageError
from nscommon.profile import Profile
from nscommon.units import DECIMAL_PREFIXES, pluralize

Amount = str | float
ByPrecision = Amount | Sequence[str] | Mapping[str, Amount]
"""One amount, a list of `fp64=…` strings, or a mapping by precision."""

_NUMBER = r"((?:[1-9]\d{0,2}(?:,\d{3}){2,}|\d[\d_]*)(?:\.\d*)?|\.\d+)(?:[eE]([-+]?\d{1,2}))?"
_AMOUNT = re.compile(rf"\s*{_NUMBER}\s*(?:([kKMGTPE])(i?))?\s*(\S*)\s*", re.ASCII)
_MAX_AMOUNT = 1e30


def parse_flops(amount: Amount, option: str = "--flops") -> float:
    """Parse an operation count, such as `2.1GFLOP`."""
    return _parse_amount(amount, option, "(?i:flops?|ops?)?", "2.1GFLOP or 2.1e9")


def parse_bytes(amount: Amount, option: str = "--bytes") -> float:
    """Parse a byte count. `MB` is 10⁶ bytes, and `MiB` is 2²⁰."""
    return _parse_amount(amount, option, "(?:B|[Bb]ytes?)?", "16MiB, 16.8MB or 16777216")


def parse_flop_rate(amount: Amount, option: str = "--peak-flops") -> float:
    return _parse_amount(amount, option, "(?i:(?:fl)?ops|(?:fl)?ops?/s)?", "67TFLOP/s", rate=True)


def parse_bandwidth(amount: Amount, option: str = "--peak-bandwidth") -> float:
    return _parse_amount(amount, option, "(?:(?:B|[Bb]ytes?)/s|Bps)?", "86.4GB/s", rate=True)


def split_by_precision(amounts: ByPrecision | None, option: str) -> dict[str | None, Amount]:
    """Split the `fp64=` prefix off each amount. The key is None for an amount without one."""
    pairs: list[tuple[str | None, Amount]] = []
    if isinstance(amounts, Mapping):
        pairs += amounts.items()
    elif isinstance(amounts, int | float):
        pairs.append((None, amounts))
    elif amounts is not None:
        for text in [amounts] if isinstance(amounts, str) else amounts:
            precision, equals, amount = text.rpartition("=")
            pairs.append((precision.strip().lower() if equals else None, amount))
    keys = [key for key, _ in pairs]
    for key in keys:
        if key not in (None, *PRECISIONS) or keys.count(key) > 1:
            raise UsageError(
                option,
                "is given twice for one precision"
                if keys.count(key) > 1
                else f"{key!r} is not a precision",
                f"Give each of {', '.join(PRECISIONS)} at most once, as in fp64=2e9.",
            )
    return dict(pairs)


def _parse_amount(
    amount: Amount, option: str, unit: str, example: str, rate: bool = False
) -> float:
    """Parse a number with an optional prefix and `unit` (a regex) to base units."""
    value = -1.0 if isinstance(amount, str) else float(amount)
    match = _AMOUNT.fullmatch(amount) if isinstance(amount, str) else None
    if match and re.fullmatch(unit, match[5]):
        prefix = (match[3] or "").replace("K", "k")
        size = (
            1024 ** list(DECIMAL_PREFIXES).index(prefix) if match[4] else DECIMAL_PREFIXES[prefix]
        )
        value = float(Decimal(re.sub("[,_]", "", match[1])).scaleb(int(match[2] or 0)) * size)
        # No GPU is this slow: a bare `86.4` was meant in some larger unit.
        if rate and not (prefix or match[5]) and value < DECIMAL_PREFIXES["M"]:
            value = -1
    if not (0 < value < _MAX_AMOUNT or (value == 0 and not rate)):
        raise UsageError(option, f"{amount!r} is not a valid amount", f"Write it as {example}.")
    return value


GIVEN_UNUSED = register_warning_code(
    "given_unused",
    "A count that you gave was not used, because the file has counters for it.",
    decisive=True,
)
GIVEN_FOR_SEVERAL = register_warning_code(
    "given_for_several",
    "A count that you gave was applied to different kernels or grids.",
    decisive=True,
)
MEAN_DURATIONS = register_warning_code(
    "mean_durations", "The plain run has one mean time for a kernel that ran on several grids."
)


@dataclass(frozen=True)
class Overrides:
    """Unparsed amounts from the command line. Counts are per launch."""

    flops: amounts.ByPrecision | None = None
    bytes: amounts.Amount | None = None
    peak_flops: amounts.ByPrecision | None = None
    peak_bandwidth: amounts.Amount | None = None


def apply_overrides(
    profile: Profile, measured: Mapping[str, Quantity], overrides: Overrides
) -> tuple[dict[str, Quantity], list[AnalysisWarning]]:
    """Fill unmeasured counts from `overrides`, and replace the file's peaks with its peaks."""
    launches = index_metrics(profile).launches
    merged = dict(measured)
    warnings: list[AnalysisWarning] = []

    def build_formula(option: str, value: float) -> Formula:
        return Formula(
            [Term(f"from {option}", pd.Series(np.full(len(launches), value)))], (), "given"
        )

    counts = {
        (precision or "fp32", "--flops"): amounts.parse_flops(amount)
        for precision, amount in amounts.split_by_precision(overrides.flops, "--flops").items()
    }
    if overrides.bytes is not None:
        counts["dram_bytes", "--bytes"] = amounts.parse_bytes(overrides.bytes)
    for (key, option), value in counts.items():
        merged[key] = Quantity.from_formulas(
            [*measured[key].formulas, build_formula(option, value)], len(launches)
        )
        warnings += _find_override_warnings(key, option, launches[merged[key].origins == "given"])

    busiest = max(counters.PRECISIONS, key=lambda precision: merged[precision].values.sum())
    peaks = {
        (f"peak_{precision or busiest}", "--peak-flops"): amounts.parse_flop_rate(amount)
        for precision, amount in amounts.split_by_precision(
            overrides.peak_flops, "--peak-flops"
        ).items()
    }
    if overrides.peak_bandwidth is not None:
        bandwidth = amounts.parse_bandwidth(overrides.peak_bandwidth)
        peaks["peak_bytes_per_second", "--peak-bandwidth"] = bandwidth
    for (key, option), value in peaks.items():
        merged[key] = Quantity.from_formulas([build_formula(option, value)], len(launches))
    return merged, warnings


def _find_override_warnings(
    key: str, option: str, used_for: pd.DataFrame
) -> Iterator[AnalysisWarning]:
    """Warn if `option` applied to no launch, or to several kernels or shapes."""
    kinds = len(used_for[["kernel", "grid", "block"]].drop_duplicates())
    if not kinds:
        other = "Name another precision, as in --flops tensor=2e12, or omit it."
        yield GIVEN_UNUSED(
            f"{option} was not used, because the file has counters for {key}.",
            other if option == "--flops" else "Omit it.",
        )
    elif kinds > 1:
        yield GIVEN_FOR_SEVERAL(
            f"{option} was applied to each launch of {kinds:,} different kernels or grids, which "
            "is right only if they all do the same work.",
            "Choose one with --kernel NAME or --launch ID.",
        )


def match_plain_durations(profile: Profile, plain: Profile) -> tuple[Values, list[AnalysisWarning]]:
    """Return each launch's mean duration in `plain`, matched by kernel and, if both have it, by
    shape.
    """
    timed = plain.frame("kernels", "name", "duration_ns", "invocations", *SHAPE)
    timed = timed[timed["duration_ns"].fillna(0) > 0]
    if timed.empty:
        raise MissingData(
            plain.path, "has no kernel durations", "Pass nvprof's summary of a run with no metrics."
        )
    launches = index_metrics(profile).launches
    names = timed["name"].astype(object)
    pairs = pair_names(launches["kernel"].unique(), names.unique(), same_code=True)
    count = timed["invocations"].fillna(1).astype(float)
    plain_launches = pd.DataFrame(
        {
            "kernel": names,
            **{level: format_shapes(timed, level) for level in ("grid", "block")},
            "count": count,
            "total_ns": timed["duration_ns"].astype(float) * count,
        }
    )
    with_shapes = bool((launches["grid"] != "").all() and (plain_launches["grid"] != "").all())
    keys = ["kernel", "grid", "block"] if with_shapes else ["kernel"]
    sums = plain_launches.groupby(keys, as_index=False)[["count", "total_ns"]].sum()
    renamed_launches = launches.assign(kernel=[pairs.get(name, "") for name in launches["kernel"]])
    joined = (
        renamed_launches[keys]
        .astype(object)
        .merge(sums.astype(dict.fromkeys(keys, object)), how="left")
    )
    durations = joined["total_ns"] / joined["count"]
    if durations.isna().all():
        raise MissingData(
            plain.path,
            f"has none of the kernels of {profile.name}",
            "Time the same program, with the same input.",
        )
    return durations, list(_find_duration_warnings(launches, durations, plain, with_shapes))


def _find_duration_warnings(
    launches: pd.DataFrame, durations: Values, plain: Profile, with_shapes: bool
) -> Iterator[AnalysisWarning]:
    """Warn if the times from the run `plain` are inflated, missing or means."""
    yield from (
        w for w in plain.metadata.warnings if w.code in ("instrumented_duration", "truncated")
    )
    if plain.metadata.kind == "counters" and has_instrumented_metrics(plain):
        yield INSTRUMENTED_DURATION(
            f"{plain.name} holds instrumented metrics too, so its times may be inflated.",
            "Time the kernels again with no --metrics.",
        )
    if unmatched := int(durations.isna().sum()):
        yield UNMATCHED_KERNELS(
            f"{plain.name} has no time for {pluralize(unmatched, 'launch', 'launches')} of "
            f"{len(launches):,}, which get no rate.",
            "Time the same program, with the same input.",
        )
    if not with_shapes and (launches.groupby("kernel")["grid"].nunique() > 1).any():
        yield MEAN_DURATIONS(
            f"{plain.name} has one mean time for a kernel that ran on several grids, so only its "
            "rate over all launches is meaningful.",
            "For a time per grid, record the plain run with nvprof --print-gpu-trace.",
        )
