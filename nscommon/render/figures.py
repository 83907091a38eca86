"""Matplotlib figures of a document's charts, for `Result.plot`, `--plot` and the page's SVG.

pyplot is never imported, so no display or backend is needed. Sizes, fonts and the colors of
series without a category come from the current `rcParams`.
"""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from typing import Any, cast

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.rcsetup import cycler
from matplotlib.ticker import Formatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from nscommon import document as doc
from nscommon.kernels.names import shorten_name
from nscommon.render import cells, lanes
from nscommon.render.cells import COLORS, SERIES_COLORS
from nscommon.render.escape import escape_control_characters
from nscommon.units import choose_time_unit, format_share, format_time

_MAX_POINTS = 1500
"""Per chart on a page. This bounds the page's size."""
_MAX_LEGEND_LABEL_LENGTH = 32
_MAX_TICK_LABEL_LENGTH = 18
_MAX_HORIZONTAL_TICK_CHARACTERS = 50
"""Tick labels with more characters in total are rotated."""
_MAX_HEAT_MAP_TICKS = 16
_MARKERS = "os^Dvp>h"
_LINE_STYLES = {"line": "-", "dashed": "--", "line_and_points": "-"}
_PREDICTED_HATCH = "///"
_TEX_ESCAPES = str.maketrans(
    {character: rf"\symbol{{{ord(character)}}}" for character in '\\{}$&#^_%~<>|"'}
)
_PAGE_WIDTH_INCHES = 6
"""Small, so that text stays legible when the page is 400 px wide."""
_PAGE_STYLE: Mapping[Any, Any] = {
    "axes.edgecolor": COLORS["reference"],
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=SERIES_COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.color": "#e4e7eb",
    "legend.fontsize": 9,
    "lines.markersize": 4.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "nsysan",
}

type Legend = list[tuple[Artist, str]]


class NotebookFigure(Figure):
    """A figure that a notebook displays even though pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return encode_figure(self, "png")


def draw_chart(chart: doc.Chart, ax: Axes | None = None) -> Figure:
    """Draw `chart` on `ax`, or on a new figure, and return the figure."""
    is_new = ax is None
    if ax is None:
        width, height = mpl.rcParams["figure.figsize"]
        size = (width, max(height, _compute_min_height(chart)))
        ax = NotebookFigure(size, layout="constrained").add_subplot()
    match chart:
        case doc.Plot():
            legend = _draw_plot(chart, ax)
        case doc.StackedBar():
            legend = _draw_breakdown(chart, ax)
        case doc.RangedBars():
            legend = _draw_bars(chart, ax)
        case doc.Timeline():
            legend = _draw_timeline(chart, ax)
        case doc.HeatMap():
            legend = _draw_heat_map(chart, ax)
    figure = cast(Figure, ax.get_figure(root=True))
    if legend and is_new:
        _add_figure_legend(figure, legend, loc="outside lower center")
    elif legend and isinstance(chart, doc.Timeline):  # Its lanes leave no empty corner.
        options: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3}
        ax.legend(*_split_legend(legend), fontsize="small", frameon=False, **options)
    elif legend:
        ax.legend(*_split_legend(legend), fontsize="small")
    return figure


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return the contents of a `png`, `svg` or `pdf` file."""
    buffer = io.BytesIO()
    with _filter_glyph_warnings():
        figure.savefig(buffer, format=file_format)
    return buffer.getvalue()


def render_inline_svg(plot: doc.Plot) -> tuple[str, str]:
    """Return the `viewBox` and the content of an `<svg>` element, whatever the `rcParams`."""
    plot = replace(plot, series=[_reduce_points(s, len(plot.series)) for s in plot.series])
    with mpl.rc_context(), _filter_glyph_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_PAGE_STYLE)
        # The tight bounding box adds the labels' space, which is faster than a layout engine.
        figure = Figure((_PAGE_WIDTH_INCHES * 0.87, 1.75 if plot.is_compact else 2.9))
        ax = figure.add_axes((0, 0, 1, 1))
        if legend := _draw_plot(plot, ax):
            offset = (0.5, 1)
            _add_figure_legend(figure, legend, loc="lower center", bbox_to_anchor=offset)
        buffer = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", bbox_inches="tight", metadata=metadata)
    root = re.search(r'<svg [^>]*viewBox="([^"]*)"[^>]*>(.*)</svg>', buffer.getvalue(), re.DOTALL)
    assert root
    # In HTML, the style sheet would apply to the whole page, and group IDs would repeat.
    return root[1], re.sub(r'<style.*?</style>|(?<=<g) id="\w+(?:\.\w+)?"|\n *', " ", root[2])


@contextmanager
def _filter_glyph_warnings() -> Iterator[None]:
    """Names from a profile may be in any script."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        yield


def _escape_text(text: str) -> str:
    """Keep `text` from being parsed as mathtext or TeX."""
    text = escape_control_characters(text)
    if mpl.rcParams["text.usetex"]:
        return text.translate(_TEX_ESCAPES)
    return text.replace("$", r"\$") if mpl.rcParams["text.parse_math"] else text


def _count_line_characters(figure: Any, font_scale: float = 1) -> int:
    """Estimate how many characters fit in the width of `figure`."""
    width_points = figure.bbox.width * 72 / figure.dpi
    return max(int(width_points / (0.58 * font_scale * mpl.rcParams["font.size"])), 10)


def _set_title(ax: Axes, title: str) -> None:
    width = _count_line_characters(ax.figure) * ax.get_position().width
    ax.set_title(_wrap_text(title.removesuffix("."), max(int(width), 10)), fontsize="medium")


def _wrap_text(text: str, width: int) -> str:
    """Wrap `text` to `width` characters, and escape it for Matplotlib."""
    return "\n".join(map(_escape_text, textwrap.wrap(text, width)))


def _compute_min_height(chart: doc.Chart) -> float:
    """Return the height in inches that keeps the row labels apart."""
    row_count = 0
    match chart:
        case doc.Timeline():
            row_count = len(chart.lanes)
        case doc.RangedBars():
            row_count = 2 * len(chart.bars)
        case doc.StackedBar():
            row_count = len(chart.parts)
    return float((1.6 * row_count + 10) * mpl.rcParams["font.size"] / 72)


def _split_legend(legend: Legend) -> tuple[list[Artist], list[str]]:
    """Return (handles, escaped labels)."""
    return [handle for handle, _ in legend], [_escape_text(label) for _, label in legend]


def _add_figure_legend(figure: Figure, legend: Legend, **options: Any) -> None:
    column_width = max(len(label) for _, label in legend) + 6
    column_count = max(_count_line_characters(figure, 0.83) // column_width, 1)
    figure.legend(
        *_split_legend(legend),
        ncols=column_count,
        frameon=False,
        fontsize="small",
        columnspacing=1.2,
        handletextpad=0.5,
        **options,
    )


def _shorten_middle(label: str) -> str:
    """Generated kernel names differ as often at the end as at the start."""
    half = _MAX_LEGEND_LABEL_LENGTH // 2
    return label if len(label) <= 2 * half else f"{label[:half]}…{label[1 - half :]}"


def _select_points(series: doc.Series, indices: Any) -> doc.Series:
    weights, labels = series.weights, series.point_labels
    return replace(
        series,
        x=np.asarray(series.x, float)[indices].tolist(),
        y=np.asarray(series.y, float)[indices].tolist(),
        weights=None if weights is None else np.nan_to_num(weights)[indices].tolist(),
        point_labels=None if labels is None else [labels[index] for index in indices],
    )


def _reduce_points(series: doc.Series, series_count: int) -> doc.Series:
    """Keep the minimum and the maximum of each bucket of points, so that no spike is lost."""
    y = np.asarray(series.y, float)
    indices = np.flatnonzero(np.isfinite(y))
    if len(indices) <= (max_count := max(_MAX_POINTS // series_count, 50)):
        return series
    buckets = np.array_split(indices, max_count // 2)
    return _select_points(
        series, np.unique([(b[y[b].argmin()], b[y[b].argmax()]) for b in buckets])
    )


def _drop_invalid_points(series: doc.Series, plot: doc.Plot) -> doc.Series:
    """Return a copy without points that are not finite, or ≤ 0 on a log axis."""
    is_valid = np.ones(len(series.x), bool)
    for values, is_log in ((series.x, plot.log_x), (series.y, plot.log_y)):
        array = np.asarray(values, float)
        is_valid &= np.isfinite(array) & ((array > 0) | (not is_log))
    return _select_points(series, np.flatnonzero(is_valid))


def _draw_plot(plot: doc.Plot, ax: Axes) -> Legend:
    """Draw `plot` on `ax`, and return its legend entries if there are several."""
    all_series = [_drop_invalid_points(series, plot) for series in plot.series]
    x, y = ([value for s in all_series for value in getattr(s, name)] for name in "xy")
    if plot.log_x and x:
        ax.set_xscale("log")
    if plot.log_y and y:
        ax.set_yscale("log")
    colors = mpl.rcParams["axes.prop_cycle"].by_key().get("color", SERIES_COLORS)
    styles = zip(cycle(colors), cycle(_MARKERS))
    legend: Legend = []
    for series in all_series:
        color, marker = (COLORS[series.category], "o") if series.category else next(styles)
        handle = _draw_series(series, ax, color, marker)
        if series.label:
            legend.append((handle, _shorten_middle(series.label)))
    if plot.y_from_zero and not plot.log_y and min(y, default=0) >= 0:
        ax.set_ylim(0, 1.08 * max(y, default=0) or 1)
    ax.set(xlabel=_escape_text(plot.x_label), ylabel=_escape_text(plot.y_label))
    if plot.x_ticks:
        labels = [shorten_name(label, _MAX_TICK_LABEL_LENGTH) for label in plot.x_ticks.values()]
        is_crowded = sum(map(len, labels)) > _MAX_HORIZONTAL_TICK_CHARACTERS
        rotation: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(
            list(plot.x_ticks), map(_escape_text, labels), **rotation if is_crowded else {}
        )
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        _set_number_ticks(ax.xaxis, is_integer=all(value.is_integer() for value in x))
    _set_number_ticks(ax.yaxis)
    for series in all_series:
        _draw_point_labels(series, ax)
    return legend if len(legend) > 1 else []


def _set_number_ticks(axis: Axis, *, is_integer: bool = False) -> None:
    """Label ticks as plain numbers, with no offset or exponent."""
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high > 5 * low:
        axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    else:
        locator = MaxNLocator("auto", steps=[1, 2, 5, 10], integer=is_integer, min_n_ticks=1)
        axis.set_major_locator(locator if is_integer else MaxNLocator(6, steps=[1, 2, 5, 10]))
    if axis.get_scale() == "log":
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: Formatter.fix_minus(f"{value + 0.0:,.10g}"))
    )


def _draw_series(series: doc.Series, ax: Axes, color: str, marker: str) -> Artist:
    """Draw `series`, and return its legend handle."""
    size = mpl.rcParams["lines.markersize"]
    if series.weights is not None:
        areas = size**2 * (0.8 + 35 * np.asarray(series.weights))
        ax.scatter(series.x, series.y, areas, color=color, marker=marker, alpha=0.7, linewidths=0)
        return Line2D([], [], color=color, marker=marker, linestyle="")
    style: dict[str, Any] = {"marker": "" if series.style in ("line", "dashed") else marker}
    if series.style == "rings":
        style = {"marker": "o", "markersize": 2 * size, "markerfacecolor": "none"}
    linestyle = _LINE_STYLES.get(series.style, "")
    return ax.plot(series.x, series.y, color=color, linestyle=linestyle, **style)[0]


def _draw_point_labels(series: doc.Series, ax: Axes) -> None:
    for index, label in enumerate(series.point_labels or ()):
        if not label:
            continue
        point = series.x[index], series.y[index]
        is_right = ax.transLimits.transform(ax.transScale.transform(point))[0] > 0.7
        options: dict[str, Any] = {"ha": "right" if is_right else "left"}
        if series.style == "line" and len(series.x) == 2:
            # The slope at the label, in data coordinates. It also holds on logarithmic axes.
            start, end = ax.transScale.transform(list(zip(series.x, series.y, strict=True)))
            nearby = ax.transScale.inverted().transform(
                (end if index else start) + 1e-6 * (end - start)
            )
            options = {
                "ha": "right" if index else "left",
                "rotation": math.degrees(math.atan2(nearby[1] - point[1], nearby[0] - point[0])),
                "rotation_mode": "anchor",
                "transform_rotates_text": True,
            }
        ax.text(*point, _escape_text(label), va="bottom", fontsize="small", **options)


def _set_row_labels(ax: Axes, positions: Sequence[float], labels: Sequence[str]) -> None:
    ax.set_yticks(positions, [_wrap_text(shorten_name(label, 60), 24) for label in labels])
    ax.tick_params("y", length=0)
    ax.grid(False, axis="y")
    ax.set_axisbelow(True)


def _draw_row_notes(ax: Axes, notes: Sequence[str]) -> None:
    """Print one note to the right of each row."""
    for row, note in enumerate(notes):
        ax.text(1.02, row, _escape_text(note), transform=ax.get_yaxis_transform(), va="center")


def _draw_breakdown(bar: doc.StackedBar, ax: Axes) -> Legend:
    """Draw one bar for each part."""
    shares = cells.compute_shares(bar)
    unit, unit_ns = choose_time_unit(max((part.time_ns for part, _ in shares), default=1))
    rows = range(len(shares))
    colors = [COLORS[part.category] for part, _ in shares]
    ax.barh(rows, [part.time_ns / unit_ns for part, _ in shares], 0.6, color=colors or None)
    _set_row_labels(ax, rows, [part.label for part, _ in shares])
    _draw_row_notes(ax, [f"{format_time(p.time_ns)} ({format_share(s)})" for p, s in shares])
    ax.set(xlabel=f"Time ({unit})", ylim=(max(len(shares), 1) - 0.4, -0.6))
    _set_title(ax, bar.label)
    return []


def _draw_bars(chart: doc.RangedBars, ax: Axes) -> Legend:
    """Draw horizontal stacked bars with their ranges; return the legend entries."""
    unit, unit_ns = choose_time_unit(cells.find_max_time_ns(chart))
    text_color, background = mpl.rcParams["text.color"], ax.get_facecolor()
    for row, bar in enumerate(chart.bars):
        parts = [part for part in bar.parts if part.time_ns > 0]
        widths = np.array([part.time_ns / unit_ns for part in parts])
        if parts:
            ax.barh(
                row,
                widths,
                0.55,
                left=widths.cumsum() - widths,
                color=[COLORS[part.category] for part in parts],
                hatch=_PREDICTED_HATCH if bar.source == "predicted" else None,
                edgecolor=background,
                linewidth=0,
            )
        if bar.estimate.low_ns < bar.estimate.high_ns:
            ends = [bar.estimate.low_ns / unit_ns, bar.estimate.high_ns / unit_ns]
            ax.plot(ends, [row + 0.38] * 2, color=text_color, marker="|", linewidth=1)
    _set_row_labels(ax, range(len(chart.bars)), [bar.label for bar in chart.bars])
    _draw_row_notes(ax, [cells.format_bar_time(bar, with_range=False) for bar in chart.bars])
    ax.set(xlabel=f"Time ({unit})", xlim=(0, None), ylim=(len(chart.bars) - 0.4, -0.6))
    _set_title(ax, chart.label)
    legend = _build_category_legend(cells.build_legend(chart))
    if any(bar.source == "predicted" for bar in chart.bars):
        hatched = Patch(facecolor=COLORS["startup"], edgecolor=background, hatch=_PREDICTED_HATCH)
        legend.append((hatched, "Predicted"))
    if cells.has_ranges(chart):
        legend.append((Line2D([], [], color=text_color, linewidth=1), "Range"))
    return legend


def _build_category_legend(labels: Mapping[str, str]) -> Legend:
    return [(Patch(color=COLORS[category]), label) for category, label in labels.items()]


def _draw_timeline(timeline: doc.Timeline, ax: Axes) -> Legend:
    """Draw the lanes from top to bottom, and return the legend entries."""
    unit, unit_ns = choose_time_unit(max(abs(timeline.start_ns), abs(timeline.end_ns)))
    start, end = timeline.start_ns / unit_ns, max(timeline.end_ns, timeline.start_ns + 1) / unit_ns
    top, centers = 0.0, []
    for lane in timeline.lanes:
        height = 3 if isinstance(lane, doc.Lane) and lane.tall else 1
        bottom = top - height
        ax.axhspan(bottom, top, color=COLORS["startup"], alpha=0.12, linewidth=0)
        if isinstance(lane, doc.Lane):
            edges = np.linspace(start, end, lanes.count_bins(lane) + 1)
            for category, fractions in lanes.accumulate_layers(lane):
                tops = bottom + height * fractions
                ax.stairs(tops, edges, baseline=bottom, fill=True, color=COLORS[category], lw=0)
        else:
            _draw_spans(lane, timeline, ax, bottom, unit_ns)
        if height > 1:
            for y, label, alignment in ((bottom, "0", "bottom"), (top, "100%", "top")):
                options: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "va": alignment}
                ax.text(1.01, y, _escape_text(label), fontsize="small", **options)
        centers.append(bottom + height / 2)
        top = bottom - 0.15
    _set_row_labels(ax, centers, [lane.label for lane in timeline.lanes])
    ax.set(xlabel=f"Time ({unit})", xlim=(start, end), ylim=(top, 0.15))
    _set_number_ticks(ax.xaxis)
    return _build_category_legend(timeline.legend)


def _draw_spans(
    lane: doc.SpanLane, timeline: doc.Timeline, ax: Axes, bottom: float, unit_ns: float
) -> None:
    length_ns = timeline.end_ns - timeline.start_ns
    for span in lane.spans:
        left_percent, width_percent = lanes.locate_span(span, timeline)
        left = (timeline.start_ns + length_ns * left_percent / 100) / unit_ns
        width = length_ns * max(width_percent, 0.2) / 100 / unit_ns
        color = COLORS[span.category]
        edge = ax.get_facecolor() if width_percent > 1 else "none"
        ax.barh(bottom, width, 1, left=left, align="edge", color=color, edgecolor=edge, lw=0.5)
        line_length = _count_line_characters(ax.figure, 0.83) * ax.get_position().width
        if (max_length := int(line_length * width_percent / 100) - 1) >= 4:
            ax.text(
                left + width / 2,
                bottom + 0.5,
                _escape_text(shorten_name(span.label, max_length)),
                color="black" if np.mean(to_rgb(color)) > 0.45 else "white",
                ha="center",
                va="center",
                fontsize="small",
            )


def _draw_heat_map(heat_map: doc.HeatMap, ax: Axes) -> Legend:
    """Draw `heat_map` with a color bar, and return an empty legend."""
    colors = LinearSegmentedColormap.from_list("", [ax.get_facecolor(), COLORS["outlier"]])
    image = ax.imshow(heat_map.values, colors, vmin=0, vmax=1, aspect="auto", interpolation="none")
    color_bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.03, 1)))
    color_bar.set_ticks([0, 1], labels=["0", _wrap_text(heat_map.max_label, 12)])
    rows = range(0, len(heat_map.rows), math.ceil(len(heat_map.rows) / _MAX_HEAT_MAP_TICKS))
    _set_row_labels(ax, rows, [heat_map.rows[row] for row in rows])
    columns = range(0, len(heat_map.columns), math.ceil(len(heat_map.columns) / 6))
    ax.set_xticks(columns, [_escape_text(heat_map.columns[column]) for column in columns])
    ax.grid(False)
    _set_title(ax, heat_map.description)
    return []
