"""The chart of step times and the timeline of one step, which several pages show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd

from nscommon.document import (
    EventTrack,
    Lane,
    Plot,
    Section,
    Series,
    Span,
    SpanLane,
    Timeline,
    TimelineEvents,
)
from nscommon.kernels.names import shorten_name
from nscommon.units import choose_time_unit, format_time
from nsysan.analyses.documents import CAUSE_LABELS, format_export_command, lowercase_first
from nsysan.analyses.step_events import (
    CALLS,
    DETAIL_COLUMNS,
    IDLE,
    OPERATORS,
    OTHER_STEP,
    PATH,
    PATH_HOST,
    PATH_WAIT,
    RANGES,
    STREAM,
    StepEvents,
)
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Intervals, Times
from nsysan.model.serving.labels import Phase
from nsysan.model.steps.loop import StepKind
from nsysan.model.windows import BIN_COUNT

CLASS_LABELS: Mapping[str, str] = {
    "matmul": "Matmuls",
    "convolution": "Convolutions",
    "attention": "Attention",
    "normalization": "Normalization",
    "elementwise": "Elementwise kernels",
    "reduction": "Reductions",
    "optimizer": "Optimizer",
    "communication": "Communication",
    "memory": "Data movement kernels",
    "other": "Other kernels",
    "transfer": "Copies and memsets",
}
_LEGEND = {
    **CLASS_LABELS,
    **CAUSE_LABELS,
    PATH_HOST: "Path: host time",
    PATH_WAIT: "Path: launch latency and waits",
    OTHER_STEP: "Work of other steps",
}
_IDLE_LABELS = {cause: lowercase_first(label) for cause, label in CAUSE_LABELS.items()}
_FINDING_CATEGORIES = {
    **{cause: cause for cause in CAUSE_LABELS},
    "exposed_communication": "communication",
    "transfers": "transfer",
}
_DETAIL_LABELS = ("Grid", "Block", "Bytes", "Operator", "Shapes", "Source")
_TRACK_ROLES: Mapping[int, Literal["stream", "idle", "path"]] = {
    STREAM: "stream",
    IDLE: "idle",
    PATH: "path",
}
_MAX_STATIC_LANES = {RANGES: 1, CALLS: 3, STREAM: 6, PATH: 1}
"""Figures, print and pages without JavaScript show only the busiest tracks of each kind."""
_MAX_STATIC_RANGE_DEPTH, _MAX_STATIC_RANGES = 3, 40
_STEP_STYLES: Mapping[str, tuple[str, str]] = {
    StepKind.STEADY: ("Steady", "compute"),
    **{phase: (phase.capitalize(), phase.value) for phase in Phase},
    StepKind.OUTLIER: ("Outlier", "outlier"),
    StepKind.WARM_UP: ("Warm-up", "transfer"),
    StepKind.PARTIAL: ("Partial", "unknown"),
}
_MIN_LOG_SCALE_RATIO = 50
"""The axis is logarithmic if the slowest step takes this many times the median."""


def build_step_plot(steps: pd.DataFrame) -> Plot:
    """Plot step times from `index`, `duration_ns`, `kind` and optional `phase`, `predicted_ns`."""
    unit, size = choose_time_unit(steps["duration_ns"].median())
    kinds = steps["kind"]
    if "phase" in steps:
        kinds = kinds.mask(kinds == StepKind.STEADY, steps["phase"])
    series = [
        Series(label, list(rows["index"]), list(rows["duration_ns"] / size), category=category)
        for kind, (label, category) in _STEP_STYLES.items()
        if len(rows := steps[kinds == kind])
    ]
    if "predicted_ns" in steps:
        predicted = list(steps["predicted_ns"] / size)
        series.append(Series("Predicted", list(steps["index"]), predicted, "rings", "sm_active"))
    spread = steps["duration_ns"].max() > _MIN_LOG_SCALE_RATIO * steps["duration_ns"].median() > 0
    description = "The time of each step, from the end of the step before it."
    return Plot(
        description, "Step", f"Step time ({unit})", series, log_y=bool(spread), is_compact=True
    )


def build_timeline_sections(steps: Sequence[StepEvents], paths: Sequence[str]) -> Iterator[Section]:
    """Yield timelines for up to two `steps`: the typical one, then the slowest."""
    for title, step in zip(("A typical step", "The slowest step"), steps, strict=False):
        heading = "The window in detail" if step.index is None else f"{title}: step {step.index}"
        timeline = _build_timeline(step, format_export_command(paths))
        yield Section(f"{heading}, {format_time(step.duration_ns)}", [timeline])


def _build_timeline(step: StepEvents, export_command: str) -> Timeline:
    origin_ns = 0 if step.index is None else step.start_ns
    events = step.events.assign(
        start_ns=step.events["start_ns"] - origin_ns, end_ns=step.events["end_ns"] - origin_ns
    )
    start_ns, end_ns = step.first_ns - origin_ns, step.end_ns - origin_ns
    edges = start_ns + (end_ns - start_ns) * np.arange(BIN_COUNT + 1) // BIN_COUNT
    has_many_gpus = events["owner"][events["kind"] == STREAM].nunique() > 1
    tracks: list[EventTrack] = []
    candidates: dict[int, list[tuple[int, str, pd.DataFrame]]] = defaultdict(list)
    for _, rows in events.groupby(["kind", "owner", "stream"]):
        kind, owner, stream = (int(rows[key].iloc[0]) for key in ("kind", "owner", "stream"))
        label = _format_track_label(kind, owner, stream, has_many_gpus)
        tracks.append(EventTrack(label, rows.index.to_numpy(), _TRACK_ROLES.get(kind, "host")))
        candidates[kind].append((int((rows["end_ns"] - rows["start_ns"]).sum()), label, rows))
    lanes: list[Lane | SpanLane] = []
    for kind, max_count in _MAX_STATIC_LANES.items():
        busiest = sorted(candidates[kind], key=lambda item: -item[0])[:max_count]
        for _, label, rows in sorted(busiest, key=lambda item: item[1]):
            lanes += (
                _build_range_lanes(rows)
                if kind == RANGES
                else [_build_binned_lane(label, rows, edges)]
            )
    description = (
        "The critical path shows what the end of the step was waiting for at each moment."
        if candidates[PATH]
        else "The critical path is omitted: these operations cannot be replayed whole."
    )
    if start_ns < 0 and step.index is not None:
        description += " The host runs ahead of the GPU, so it launched this step before time 0."
    shown = {key for lane in lanes if isinstance(lane, Lane) for key in lane.layers}
    legend = {category: label for category, label in _LEGEND.items() if category in shown}
    is_idle = events["kind"] == IDLE
    names = events["name"].astype(object)
    names = names.mask(is_idle, "GPU idle: " + names[is_idle].map(_IDLE_LABELS).astype(str))
    details = {label: key for key, label in zip(DETAIL_COLUMNS, _DETAIL_LABELS, strict=True)}
    return Timeline(
        description,
        start_ns,
        end_ns,
        lanes,
        legend,
        export_command,
        TimelineEvents(events.assign(name=names), tracks, details, origin_ns, _FINDING_CATEGORIES),
    )


def _format_track_label(kind: int, owner: int, stream: int, has_many_gpus: bool) -> str:
    gpu = f"GPU {owner}, " if has_many_gpus else ""
    thread = "" if owner == NONE else f", thread {owner}"
    return {
        RANGES: f"Ranges{thread}",
        OPERATORS: f"Operators{thread}",
        CALLS: f"CUDA calls{thread}",
        STREAM: gpu + ("No stream" if stream == NONE else f"Stream {stream}"),
        IDLE: f"{gpu or 'GPU '}idle, by cause",
        PATH: "Critical path",
    }[kind]


def _build_binned_lane(label: str, rows: pd.DataFrame, edges: Times) -> Lane:
    """Build a lane of the share of each bin that each event category covers."""
    layers = {
        str(category): Intervals.from_frame(group).compute_bin_shares(edges).tolist()
        for category, group in rows.groupby("category", observed=True)
    }
    return Lane(label, {category: bins for category, bins in layers.items() if any(bins)})


def _build_range_lanes(rows: pd.DataFrame) -> Iterator[SpanLane]:
    """Yield one lane per nesting depth, limited to the outer levels and longest ranges."""
    rows = rows[rows["depth"] < _MAX_STATIC_RANGE_DEPTH]
    for depth, group in rows.groupby("depth"):
        longest = (group["end_ns"] - group["start_ns"]).nlargest(_MAX_STATIC_RANGES).index
        spans = [
            Span(shorten_name(row["name"], 60), row["start_ns"], row["end_ns"], "range")
            for row in group.loc[longest].sort_values("start_ns").to_dict("records")
        ]
        yield SpanLane("" if depth else "Ranges", spans)
