"""The format-independent description of a result, which every renderer takes.

All strings are plain text, and the renderers escape them. A `category` is a key of
`nscommon.render.cells.COLORS`, so that it has the same color on every page.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.diagnostics import AnalysisWarning, Estimate, Finding

CellKind = Literal[
    "text",
    "name",
    "kernel",
    "count",
    "number",
    "formatted",
    "time",
    "instant",
    "change",
    "share",
    "bar",
    "bytes",
    "bandwidth",
    "flops",
    "flop_rate",
]
"""How a cell is formatted. `name` is text from the profile; `kernel` is a full kernel name, which
is shortened; `instant` is a timestamp; `change` is a signed duration; `bar` is a fraction with a
small bar; `formatted` is a number that is already a string.
"""


@dataclass(frozen=True)
class KeyMetric:
    """A headline number. `basis` names its denominator, or what it was measured over."""

    label: str
    value: str
    basis: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class ShellCommand:
    """A shell command to copy. Build `line` with `shlex.join`."""

    line: str


@dataclass(frozen=True)
class NumberedList:
    """A numbered list, such as arithmetic that a reader can repeat."""

    items: Sequence[str]


@dataclass(frozen=True)
class Column:
    key: str
    label: str
    kind: CellKind = "text"
    missing: str = "–"
    """The text of a missing value."""


@dataclass(frozen=True)
class Table:
    """The first `limit` rows of a frame. The renderers state how many rows are omitted."""

    rows: pd.DataFrame
    columns: Sequence[Column]
    limit: int = 15
    indent_by: str | None = None
    """A column of depths, which turns the first column into a tree."""


@dataclass(frozen=True)
class Segment:
    """One colored segment of a bar."""

    label: str
    time_ns: float
    category: str


@dataclass(frozen=True)
class StackedBar:
    """Segments that add up to the total that `label` names."""

    label: str
    parts: Sequence[Segment]


@dataclass(frozen=True)
class RangedBar:
    """Segments that add up to the expected time of `estimate`."""

    label: str
    parts: Sequence[Segment]
    estimate: Estimate
    source: Literal["measured", "predicted"] | None = None
    """Printed beside the time. A predicted bar is also hatched."""
    is_exact: bool = False
    """Whether the time is printed in full, without "about". A measured time always is."""


@dataclass(frozen=True)
class RangedBars:
    """Bars on one scale, each with its range."""

    label: str
    bars: Sequence[RangedBar]


@dataclass(frozen=True)
class Lane:
    """One row of a timeline: per category, the filled fraction of each equal bin, stacked."""

    label: str
    layers: Mapping[str, Sequence[float]]
    tall: bool = False


@dataclass(frozen=True)
class Span:
    label: str
    start_ns: float
    end_ns: float
    category: str


@dataclass(frozen=True)
class SpanLane:
    """One row of a timeline, with a few intervals drawn exactly."""

    label: str
    spans: Sequence[Span]


@dataclass(frozen=True, eq=False)
class EventTrack:
    """One group of rows in the interactive timeline."""

    label: str
    event_indices: NDArray[np.intp]
    role: Literal["host", "stream", "idle", "path"]


@dataclass(frozen=True, eq=False)
class TimelineEvents:
    """The individual events behind a timeline, which the page lets the reader explore."""

    rows: pd.DataFrame
    """`start_ns`, `end_ns`, `name`, `category`, `depth` in its track, and the row of its `launch`
    call or -1."""
    tracks: Sequence[EventTrack]
    detail_columns: Mapping[str, str]
    """By label, further columns of strings that a tooltip shows unless they are empty."""
    origin_ns: int
    """The profile's timestamp at the timeline's time 0."""
    finding_categories: Mapping[str, str]
    """By code, the category of GPU work or idle time that a finding without a highlight marks."""


@dataclass(frozen=True)
class Timeline:
    """Lanes on one time axis. `legend` maps categories to labels."""

    description: str
    start_ns: int
    end_ns: int
    lanes: Sequence[Lane | SpanLane]
    legend: Mapping[str, str]
    export_command: str = ""
    """The command that exports the whole trace for Perfetto."""
    events: TimelineEvents | None = None


@dataclass(frozen=True)
class Series:
    """Points or a line. Without a `category`, it takes the next color and marker."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    style: Literal["points", "line", "dashed", "line_and_points", "rings"] = "points"
    category: str | None = None
    weights: Sequence[float] | None = None
    """Per point, a fraction of 1 that sets its area."""
    point_labels: Sequence[str] | None = None
    """On a `line` of two points, a label runs along the line from its end."""


@dataclass(frozen=True)
class Plot:
    """An XY chart. `description` is its caption and alternative text."""

    description: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log_x: bool = False
    log_y: bool = False
    x_ticks: Mapping[float, str] | None = None
    y_from_zero: bool = True
    is_compact: bool = False
    """Whether the page draws it at reduced height."""


@dataclass(frozen=True)
class HeatMap:
    """A row of values for each label, shaded from nothing at 0 to full at 1."""

    description: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: Sequence[Sequence[float]]
    max_label: str
    """The meaning of the value 1."""


Chart = StackedBar | RangedBars | Timeline | Plot | HeatMap
Block = Paragraph | ShellCommand | NumberedList | Table | Chart


@dataclass(frozen=True)
class Section:
    """Blocks under a heading that states what they show."""

    heading: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class PlanItem:
    """A finding in a plan, with the step time after it and all earlier items."""

    finding: Finding
    after: Estimate


@dataclass(frozen=True)
class Document:
    """A result in reading order, with its JSON keys and its CSV table."""

    analysis: str
    title: str
    inputs: Sequence[str]
    context: Mapping[str, str]
    """What was profiled: file, GPU, tool, window."""
    verdict: str
    data: Mapping[str, object]
    """The JSON keys. Frames become lists of rows, dataclasses objects, and NaN null."""
    table: pd.DataFrame | Callable[[], pd.DataFrame]
    """What `--format csv` prints, or a function that builds it if that is expensive."""
    warnings: Sequence[AnalysisWarning] = ()
    decisive_first: bool = False
    """Whether only the warnings that can change the conclusion appear at the top."""
    side_warnings: Sequence[AnalysisWarning] = ()
    """The `warnings` that appear at the bottom even if they are decisive."""
    key_metrics: Sequence[KeyMetric] = ()
    overview: Sequence[Block] = ()
    """The blocks between the key metrics and the findings."""
    findings: Sequence[Finding] = ()
    plan: Sequence[PlanItem] = ()
    """The findings that are shown first, in order."""
    sections: Sequence[Section] = ()
    unavailable: Mapping[str, str] = field(default_factory=dict)
    """Topics that the profile cannot show, each with the capture option that would."""
    method: Sequence[str] = ()
    note: str = ""
    """The text of `--note`."""
    command: str = ""
    """The command that reproduces the page."""
    main_chart_type: type[Chart] | None = None
    """The first chart of this type is the one that `--plot` draws. By default, the first of all."""
    leading_finding_count: int | None = None
    """Overrides the number of findings that are shown in full if there is no plan."""
    first_screen_only: bool = False
    """Whether text output omits the sections and the secondary warnings."""
    details_hint: str = "Add --all for every finding, warning and table, or -o FILE for the page."
    """The last line of the first screen."""

    def list_charts(self) -> list[Chart]:
        """Return the main chart, then the others in page order. Adjacent bars form one chart."""
        charts: list[Chart] = []
        for blocks in (self.overview, *(section.blocks for section in self.sections)):
            for _, group in groupby(blocks, type):
                adjacent = [block for block in group if isinstance(block, Chart)]
                bars = [block for block in adjacent if isinstance(block, StackedBar)]
                charts += [_combine_bars(self.title, bars)] if len(bars) > 1 else adjacent
        types = [type(chart) for chart in charts]
        if self.main_chart_type in types:
            charts.insert(0, charts.pop(types.index(self.main_chart_type)))
        return charts


def build_exact_bar(label: str, parts: Sequence[Segment]) -> RangedBar:
    """Return a bar without a range, whose time is the sum of `parts`."""
    total_ns = round(sum(part.time_ns for part in parts))
    return RangedBar(label, parts, Estimate(total_ns, total_ns, total_ns), is_exact=True)


def _combine_bars(label: str, bars: Sequence[StackedBar]) -> RangedBars:
    """Return one chart with a row for each of `bars`, without uncertainty ranges."""
    return RangedBars(label, [build_exact_bar(bar.label, bar.parts) for bar in bars])
