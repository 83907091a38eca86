"""Parsing and formatting of times, sizes, ratios and counts."""

import math
import re
from collections.abc import Mapping
from dataclasses import astuple
from decimal import Decimal

from nscommon.diagnostics import Estimate
from nscommon.errors import UsageError

_MAX_SHARED_UNIT_RATIO = 30
"""If `high_ns` exceeds the estimate by this factor, each number gets its own unit."""
UNKNOWN = "–"

NANOSECONDS: Mapping[str, int] = {
    **dict.fromkeys(["ns", "nsec", "nsecond", "nanosecond", "nanoseconds"], 1),
    **dict.fromkeys(["us", "µs", "μs", "usec", "usecond", "microsecond", "microseconds"], 10**3),
    **dict.fromkeys(["ms", "msec", "msecond", "millisecond", "milliseconds"], 10**6),
    **dict.fromkeys(["s", "sec", "second", "seconds"], 10**9),
    "min": 60 * 10**9,
}
"""Nanoseconds per unit, for each spelling of a unit of time, in lower case."""

MAX_DURATION_NS = 10**17
"""Three years. No capture lasts that long, and sums of such times still fit in int64."""

DECIMAL_PREFIXES: Mapping[str, int] = {
    "": 1,
    "k": 10**3,
    "M": 10**6,
    "G": 10**9,
    "T": 10**12,
    "P": 10**15,
    "E": 10**18,
}
_NUMBER_WITH_UNIT = re.compile(
    r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*([^\W\d]*)\s*"
)


def parse_time(text: str, option: str) -> int:
    """Read a time such as `21us` or `1.5 s` into nanoseconds. Only zero may lack a unit."""
    match = _NUMBER_WITH_UNIT.fullmatch(text)
    if match and (match[2].lower() in NANOSECONDS or not (match[2] or Decimal(match[1]))):
        time_ns = round(Decimal(match[1]) * NANOSECONDS.get(match[2].lower(), 1))
        if abs(time_ns) <= MAX_DURATION_NS:
            return time_ns
    raise UsageError(
        option, f"{text!r} is not a time", "Give it with a unit, such as 21us or 1.5s."
    )


def parse_timeout(text: str, option: str) -> float:
    """Parse a positive duration such as `90s`, `10m` or `1h` into seconds."""
    match = _NUMBER_WITH_UNIT.fullmatch(text)
    unit_s = match and {"s": 1, "m": 60, "min": 60, "h": 3600}.get(match[2].lower())
    if not match or not unit_s or float(match[1]) <= 0:
        raise UsageError(
            option, f"must be a positive duration; got {text!r}", "Give one such as 90s or 10m."
        )
    return float(match[1]) * unit_s


def parse_bytes(text: str, option: str) -> int:
    """Read a size such as `16GB` or `15 GiB`."""
    match = _NUMBER_WITH_UNIT.fullmatch(text)
    if match and (unit := re.fullmatch(r"([KMGT]?)(I?)B", match[2].upper())):
        size: int = round(
            Decimal(match[1]) * (1024 if unit[2] else 1000) ** " KMGT".index(unit[1] or " ")
        )
        if 0 < size < 2**63:
            return size
    raise UsageError(option, f"{text!r} is not a size", "Give it with a unit, such as 16GB.")


def format_significant(value: float, digits: int = 3) -> str:
    """Round to significant digits, without an exponent and without dropping whole digits."""
    if value == 0:
        return "0"
    rounded = float(f"{value:.{digits}g}")
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(rounded))))
    return f"{value:,.{decimals}f}".replace("-", "−")


def choose_time_unit(time_ns: float) -> tuple[str, int]:
    """Return the most readable unit for `time_ns`, and its size in nanoseconds."""
    for unit in ("s", "ms", "µs"):
        if abs(time_ns) >= NANOSECONDS[unit] * 0.9995:
            return unit, NANOSECONDS[unit]
    return "ns", 1


def format_time(time_ns: float | None, digits: int = 3) -> str:
    """Format a duration, as in `1.02 µs` or `143 ms`."""
    if time_ns is None or not math.isfinite(time_ns):
        return UNKNOWN
    unit, size = choose_time_unit(time_ns)
    number = (
        f"{round(time_ns)}".replace("-", "−")
        if size == 1
        else format_significant(time_ns / size, digits)
    )
    return f"{number} {unit}"


def format_approximate_time(time_ns: float) -> str:
    """Format a duration with two significant digits, as in `39 ms`."""
    return format_time(float(f"{time_ns:.2g}"), 2)


def format_estimate(estimate: Estimate, *, with_range: bool = True) -> str:
    """Format as `about 11 ms (9.2 to 14)`, with a third digit if two would hide the range."""
    second_digit_ns = 10 ** (math.floor(math.log10(max(estimate.expected_ns, 1))) - 1)
    digits = 2 if estimate.high_ns - estimate.low_ns >= 3 * second_digit_ns else 3
    times = [float(f"{ns:.{digits}g}") for ns in astuple(estimate)]
    unit, size = choose_time_unit(times[0])
    if times[2] > _MAX_SHARED_UNIT_RATIO * times[0]:
        return (
            f"about {format_approximate_time(times[0])}"
            + f" ({format_approximate_time(times[1])} to {format_approximate_time(times[2])})"
            * with_range
        )
    expected, low, high = (format_significant(ns / size, digits) for ns in times)
    return f"about {expected} {unit}" + f" ({low} to {high})" * (with_range and low != high)


def format_distinct_times(first_ns: float, second_ns: float) -> tuple[str, str]:
    """Format two durations with as many digits as it takes to distinguish them."""
    pairs = [(format_time(first_ns, n), format_time(second_ns, n)) for n in range(3, 10)]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


def format_change(change_ns: float | None) -> str:
    """Format a signed duration, as in `+4.06 ms`."""
    return ("+" if change_ns is not None and change_ns >= 0.5 else "") + format_time(change_ns)


def format_ratio(ratio: float) -> str:
    """Format an after/before ratio, as in `−12.5%`, `+3.0%` or `4.60×`."""
    return f"{ratio:.2f}×" if ratio >= 2 else f"{ratio - 1:+.1%}".replace("-", "−")


def format_share(share: float | None) -> str:
    """Format a fraction as a percentage, never rounding it to exactly 0% or 100%."""
    if share is None or not math.isfinite(share):
        return UNKNOWN
    if share in (0, 1):
        return f"{share:.0%}"
    if 0 < share < 0.0005:
        return "<0.1%"
    if 0.9995 <= share < 1:
        return ">99.9%"
    return f"{share:.1%}".replace("-", "−")


def format_count(count: float | None) -> str:
    """Format an integer with thousands separators."""
    if count is None or not math.isfinite(count):
        return UNKNOWN
    return f"{round(count):,}".replace("-", "−")


def format_number(value: float | None) -> str:
    """Format an integer in full, and any other number with four significant digits."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    return format_count(value) if value == round(value) else format_significant(value, 4)


def format_quantity(value: float | None, unit: str) -> str:
    """Format a value with an SI prefix, as in `2.083 GB/s`."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    for prefix, size in reversed(list(DECIMAL_PREFIXES.items())):
        if prefix and abs(value) >= size * 0.99995:
            return f"{format_significant(value / size, 4)} {prefix}{unit}"
    return f"{format_number(value)} {unit}"


def pluralize(count: int, noun: str, plural: str = "") -> str:
    """Format a count with a singular or plural noun, as in `1 kernel` or `6,360 kernels`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
