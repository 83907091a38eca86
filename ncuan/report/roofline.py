"""The roofline chart: achieved FLOP/s against arithmetic intensity, under the GPU's peaks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ncuan.model.counters import PRECISION_NAMES, get_work_unit
from nscommon.document import Plot, Series
from nscommon.units import DECIMAL_PREFIXES, format_quantity

_MARGIN = 4
"""How far the roofs reach beyond the outermost point or ridge, as a factor."""
_LABEL_WIDTH = 0.45
"""The width of a roof's label, as a share of the width that the points take."""
_LABEL_HEIGHT = 0.06
"""The same for its height."""
_MAX_TICKS = 7
_PLAIN_POWER = 4
_MAX_SERIES = 7
"""The number of colors. Further points share one series."""


@dataclass(frozen=True)
class RooflinePoint:
    label: str
    intensity: float
    """FLOP per byte of DRAM traffic."""
    flops_per_second: float
    weight: float | None = None
    """A fraction of 1 that sets its area, such as its share of the kernel time."""


def build_roofline(
    points: Sequence[RooflinePoint],
    peak_flops: Mapping[str, float | Sequence[float]],
    peak_bytes_per_second: float | None,
) -> Plot | None:
    """Draw the points, most important first, under one roof for each named peak.

    What is unknown, zero or infinite is left out. With no point left there is no chart.
    """
    shown = [p for p in points if _is_drawable(p.intensity) and _is_drawable(p.flops_per_second)]
    if not shown:
        return None
    roofs = [
        (peak, name)
        for name, some in peak_flops.items()
        for peak in (some if isinstance(some, Sequence) else [some])
        if _is_drawable(peak)
    ]
    peaks = [peak for peak, _ in roofs]
    bandwidth = peak_bytes_per_second if _is_drawable(peak_bytes_per_second) else None
    ridges = [peak / bandwidth for peak in peaks] if bandwidth else []
    extent = [*(point.intensity for point in shown), *ridges]
    left = min(extent) / _MARGIN
    # A roof needs some length to carry its label.
    right = max([*extent, *(ridge * _MARGIN for ridge in ridges)]) * _MARGIN
    # The roofs are named at their right ends, clear of the points.
    furthest = max(point.intensity for point in shown)
    right = max(right, furthest * (furthest / left) ** _LABEL_WIDTH) if peaks else right
    highest = max([*peaks, *(point.flops_per_second for point in shown)])
    prefix = "T" if highest >= DECIMAL_PREFIXES["T"] else "G"
    scale = DECIMAL_PREFIXES[prefix]

    series = []
    if bandwidth:
        top = max(ridges, default=right)
        label = f"DRAM {format_quantity(bandwidth, 'B/s')}"
        heights = [left * bandwidth / scale, top * bandwidth / scale]
        series.append(Series("", [left, top], heights, "line", "reference", None, ["", label]))
    lowest = min(left * (bandwidth or math.inf), *(point.flops_per_second for point in shown))
    room = (highest / lowest) ** _LABEL_HEIGHT
    labelled, unlabelled = math.inf, []
    for peak, name in sorted(roofs, reverse=True):
        start = peak / bandwidth if bandwidth else left
        label = (
            f"{PRECISION_NAMES.get(name, name)} {format_quantity(peak, f'{get_work_unit(name)}/s')}"
        )
        if labelled / peak >= room:
            labelled = peak
        else:
            unlabelled.append(label)
            label = ""
        heights = [peak / scale] * 2
        series.append(Series("", [start, right], heights, "line", "reference", None, ["", label]))

    groups: dict[str, list[RooflinePoint]] = {}
    for point in shown:
        named = point.label in groups or len(groups) < _MAX_SERIES
        groups.setdefault(point.label if named else "", []).append(point)
    weighted = all(point.weight is not None for point in shown)
    series += [
        Series(
            label or "Others",
            [point.intensity for point in group],
            [point.flops_per_second / scale for point in group],
            category=None if label else "unknown",
            weights=[point.weight or 0 for point in group] if weighted else None,
        )
        for label, group in groups.items()
    ]
    description = "A point near the slope is limited by DRAM, and one near a roof by arithmetic."
    if not (peaks or bandwidth):
        description = "FLOP/s against arithmetic intensity. No peak is known, so there is no roof."
    if weighted:
        description += " A larger point took more time."
    if unlabelled:
        description += f" The roofs with no room for a label: {', '.join(unlabelled)}."
    labels = ("FLOP per byte of DRAM traffic", f"{prefix}FLOP/s")
    return Plot(description, *labels, series, True, True, _build_ticks(left, right))


def _build_ticks(left: float, right: float) -> dict[float, str]:
    """Return a subset of the powers of ten, in short form: intensities can span 15 of them."""
    first, last = math.ceil(math.log10(left)), math.floor(math.log10(right))
    every = max(math.ceil((last - first + 1) / _MAX_TICKS), 1)
    powers = [power for power in range(first, last + 1) if power % every == 0]
    return {
        10.0**power: f"{10.0**power:,g}" if abs(power) <= _PLAIN_POWER else f"1e{power}"
        for power in powers
    }


def _is_drawable(value: float | None) -> bool:
    """Return whether `value` is finite and positive, as a log axis requires."""
    return value is not None and math.isfinite(value) and value > 0
