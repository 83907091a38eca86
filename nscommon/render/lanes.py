"""The geometry of timelines.

They are drawn as stretchable SVG with the labels in HTML, so that text keeps its size on a phone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nscommon.document import HeatMap, Lane, Span, Timeline
from nscommon.units import choose_time_unit

HEIGHT = 100
_MIN_BAR_HEIGHT = 4
"""Out of `HEIGHT`. It keeps a bin with very little work visible."""
_MAX_TICKS = 7
_SHADE_COUNT = 8
_MAX_ROW_LABELS = 16


@dataclass(frozen=True)
class Tick:
    percent: float
    label: str


def accumulate_layers(lane: Lane) -> list[tuple[str, NDArray[np.float64]]]:
    """Return each layer's category and cumulative height from 0 to 1, topmost layer first."""
    layers = []
    stacked = np.zeros(count_bins(lane))
    for category, fractions in lane.layers.items():
        stacked = stacked + np.asarray(fractions)
        if np.any(fractions):
            layers.append(
                (category, np.where(stacked > 0, stacked.clip(_MIN_BAR_HEIGHT / HEIGHT, 1), 0))
            )
    return layers[::-1]


def build_layer_paths(lane: Lane) -> list[tuple[str, str]]:
    """Return each layer's category and SVG path, in a box of one unit per bin."""
    paths = []
    for category, fractions in accumulate_layers(lane):
        heights = np.rint(fractions * HEIGHT)
        changes = np.flatnonzero(np.diff(heights, prepend=0))
        steps = "".join(f"H{x}V{HEIGHT - int(heights[x])}" for x in changes)
        paths.append((category, f"M0 {HEIGHT}{steps}H{len(heights)}V{HEIGHT}Z"))
    return paths


def count_bins(lane: Lane) -> int:
    """Return the length of the lane's longest layer, or 1 if it has none."""
    return max((len(fractions) for fractions in lane.layers.values()), default=1)


def locate_span(span: Span, timeline: Timeline) -> tuple[float, float]:
    """Return a span's left edge and width, in percent of the timeline."""
    length = max(timeline.end_ns - timeline.start_ns, 1)
    left, right = (
        min(max(100 * (time_ns - timeline.start_ns) / length, 0), 100)
        for time_ns in (span.start_ns, span.end_ns)
    )
    return round(left, 2), round(right - left, 2)


def compute_ticks(timeline: Timeline) -> list[Tick]:
    """Return ticks at round times, except at the right edge."""
    length = max(timeline.end_ns - timeline.start_ns, 1)
    magnitude = 10 ** max(math.floor(math.log10(length / _MAX_TICKS)), 0)
    step = next(magnitude * m for m in (1, 2, 5, 10) if length / (magnitude * m) <= _MAX_TICKS)
    unit, size = choose_time_unit(max(abs(timeline.start_ns), abs(timeline.end_ns)))
    decimals = max(0, -math.floor(math.log10(step / size)))
    first = -(-timeline.start_ns // step) * step
    return [
        Tick(round(percent, 2), f"{time_ns / size:,.{decimals}f} {unit}".replace("-", "−"))
        for time_ns in range(first, timeline.end_ns + 1, step)
        if (percent := 100 * (time_ns - timeline.start_ns) / length) <= 94
    ]


def build_shade_paths(heat: HeatMap) -> list[tuple[float, str]]:
    """Return each shade's opacity and the SVG path of its cells, at one unit per cell."""
    levels = np.rint(np.clip(heat.values, 0, 1) * _SHADE_COUNT).astype(int)
    return [
        (
            level / _SHADE_COUNT,
            "".join(f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(levels == level)),
        )
        for level in np.unique(levels[levels > 0]).tolist()
    ]


def select_row_labels(heat: HeatMap) -> list[Tick]:
    """Return ticks for evenly spaced rows, at most `_MAX_ROW_LABELS`."""
    return _select_labels(heat.rows, _MAX_ROW_LABELS, 0.5)


def select_column_labels(heat: HeatMap) -> list[Tick]:
    """Return ticks for evenly spaced columns, except those at the right edge."""
    return [tick for tick in _select_labels(heat.columns, _MAX_TICKS, 0) if tick.percent <= 94]


def _select_labels(labels: Sequence[str], max_count: int, inset: float) -> list[Tick]:
    """Return up to `max_count` evenly spaced ticks, each `inset` into its cell."""
    indices = range(0, len(labels), -(-len(labels) // max_count))
    return [Tick(round(100 * (n + inset) / len(labels), 2), labels[n]) for n in indices]
