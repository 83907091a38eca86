"""The JSON from which `timeline.js` draws a page's interactive timelines."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.diagnostics import Finding, Highlight
from nscommon.document import Document, Timeline, TimelineEvents
from nscommon.kernels import shorten_kernel_name
from nscommon.render.cells import COLORS
from nscommon.render.escape import escape_control_characters
from nscommon.units import format_time

_MAX_EVENTS = 70_000
"""Per timeline. More would not fit in a page, or redraw at full frame rate."""
_DERIVED_LEVEL_COUNT = 7
_MAX_TRACKS = 48
_MAX_DEPTH = 16
_MAX_TEXT_LENGTH = 8192
_MAX_SHORTENED_NAMES = 300
"""Shortening is slow, so only the kernel names with the most time get a short label."""
_FIRST_TIMELINE_SHARE = 0.7
"""Of the remaining bytes, for each timeline but the last."""
_SCRIPT_ESCAPES = str.maketrans({"<": r"\u003c", ">": r"\u003e", "&": r"\u0026"})


@dataclass(frozen=True, eq=False)
class Selection:
    """What a finding marks on one timeline."""

    title: str
    event_mask: NDArray[np.bool_]
    intervals: NDArray[np.int64]
    """Rows of start and end."""


class InteractiveTimelines:
    """A document's timelines that have events, and the findings that link to each."""

    def __init__(self, document: Document) -> None:
        blocks = [*document.overview, *(b for section in document.sections for b in section.blocks)]
        self._timelines = [b for b in blocks if isinstance(b, Timeline) and b.events]
        self._selections: list[dict[int, Selection]] = [{} for _ in self._timelines]
        self._findings = [*(item.finding for item in document.plan), *document.findings]
        for number, finding in enumerate(self._findings):
            if self._findings.index(finding) < number:
                continue
            for timeline, selections in zip(self._timelines, self._selections, strict=True):
                if selection := _select_events(timeline, finding):
                    selections[number] = selection
                    break

    def __len__(self) -> int:
        return len(self._timelines)

    def get_index(self, timeline: Timeline) -> int | None:
        """Return the index of this very object, or None if it is not interactive."""
        return next((n for n, item in enumerate(self._timelines) if item is timeline), None)

    def get_link(self, finding: Finding) -> tuple[int, int] | None:
        """Return the index of the timeline that shows `finding`, and the finding's number."""
        number = self._findings.index(finding)
        return next(
            ((n, number) for n, keys in enumerate(self._selections) if number in keys), None
        )

    def to_json(self, max_bytes: int) -> str:
        """Return ASCII JSON of at most about `max_bytes`, which is safe in a script element."""
        texts: list[str] = []
        for timeline, selections in zip(self._timelines, self._selections, strict=True):
            share = 1 if timeline is self._timelines[-1] else _FIRST_TIMELINE_SHARE
            budget = share * (max_bytes - sum(map(len, texts)))
            texts.append(_encode_within_budget(timeline, selections, budget))
        return f"[{','.join(texts)}]"


def _select_events(timeline: Timeline, finding: Finding) -> Selection | None:
    """Return what `finding` marks on `timeline`, or None if that is nothing."""
    events = timeline.events
    assert events
    highlight: Highlight | None = getattr(finding, "highlight", None)
    rows, mask = events.rows, np.zeros(len(events.rows), bool)
    for track in events.tracks:
        mask[track.event_indices] = track.role == "stream" or (
            track.role == "idle" and not highlight
        )
    if highlight:
        mask &= np.isin(rows["start_ns"] + events.origin_ns, highlight.operation_starts)
        mask &= np.isin(rows["end_ns"] + events.origin_ns, highlight.operation_ends)
    else:
        mask &= (rows["category"] == events.finding_categories.get(finding.code, "")).to_numpy()
        highlight = Highlight()
    intervals = np.column_stack([highlight.host_starts, highlight.host_ends]).astype(np.int64)
    intervals = (intervals - events.origin_ns).clip(timeline.start_ns, timeline.end_ns)
    intervals = intervals[intervals[:, 0] < intervals[:, 1]]
    return Selection(finding.title, mask, intervals) if mask.any() or len(intervals) else None


def _encode_within_budget(
    timeline: Timeline, selections: Mapping[int, Selection], max_bytes: float
) -> str:
    """Encode every event or, if that is too large, merge ever longer runs of short events."""
    events = timeline.events
    assert events
    track_numbers = np.full(len(events.rows), -1)
    tracks = sorted(events.tracks, key=lambda track: -len(track.event_indices))[:_MAX_TRACKS]
    tracks = [track for track in events.tracks if track in tracks]
    for number, track in enumerate(tracks):
        track_numbers[track.event_indices] = number
    rows = events.rows.assign(track=track_numbers, duration_ns=lambda r: r.end_ns - r.start_ns)
    rows = rows[(rows["track"] >= 0) & (rows["depth"] < _MAX_DEPTH)]
    rows = rows.sort_values(["track", "depth", "start_ns"], kind="stable")
    omitted_count = len(events.rows) - len(rows)
    omission_note = f" {omitted_count:,} events on further tracks or nesting levels are omitted."
    is_derived = np.array([track.role in ("idle", "path") for track in tracks])[rows["track"]]
    max_count, text = _MAX_EVENTS, ""
    levels = list(_iter_aggregation_levels(timeline.end_ns - timeline.start_ns))
    for bucket_ns, derived_bucket_ns in levels:
        is_first = _mark_group_starts(rows, np.where(is_derived, derived_bucket_ns, bucket_ns))
        if is_first.sum() > max_count and (bucket_ns, derived_bucket_ns) != levels[-1]:
            continue
        note = _format_aggregation_note(bucket_ns, derived_bucket_ns)
        data = _encode_events(events, rows, is_first, selections, bucket_ns) | {
            "start": timeline.start_ns,
            "end": timeline.end_ns,
            "tracks": [escape_control_characters(track.label) for track in tracks],
            "note": note + omission_note if omitted_count else note,
        }
        text = json.dumps(data, separators=(",", ":")).translate(_SCRIPT_ESCAPES)
        if len(text) <= max_bytes:
            break
        max_count = int(0.9 * int(is_first.sum()) * max_bytes / len(text))
    return text


def _iter_aggregation_levels(length_ns: int) -> Iterator[tuple[int, int]]:
    """Yield ever larger bucket sizes, for recorded events and for the tracks derived from them.

    Idle gaps and the critical path are merged first, so that kernels and calls stay distinct.
    """
    sizes = [max(length_ns >> shift, 1) for shift in range(16, -1, -1)]
    derived_sizes = sizes[:_DERIVED_LEVEL_COUNT]
    yield from ((0, size) for size in (0, *derived_sizes))
    yield from ((size, max(size, derived_sizes[-1])) for size in sizes)


def _format_aggregation_note(bucket_ns: int, derived_bucket_ns: int) -> str:
    """Return a note on which short events were merged, or "" if none were."""
    if not derived_bucket_ns:
        return ""
    merged = f"idle gaps and parts of the critical path under {format_time(derived_bucket_ns)}"
    if bucket_ns:
        merged = f"events under {format_time(bucket_ns)}, and {merged},"
    return (
        f"This timeline is too large to embed, so it is aggregated: adjacent {merged} are merged, "
        "and a bar's height is their busy share. Perfetto shows all, with the command below."
    )


def _mark_group_starts(rows: pd.DataFrame, buckets_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Mark the first of each run of short events in one time bucket. A size of 0 merges none."""
    bucket_numbers = rows["start_ns"].to_numpy() // np.maximum(buckets_ns, 1)
    keys = np.stack([rows["track"].to_numpy(), rows["depth"].to_numpy(), bucket_numbers])
    is_long = rows["duration_ns"].to_numpy() >= buckets_ns
    is_first = np.ones(len(rows), bool)
    is_first[1:] = np.diff(keys).any(axis=0) | is_long[1:] | is_long[:-1]
    return is_first


def _encode_events(
    events: TimelineEvents,
    rows: pd.DataFrame,
    is_first: NDArray[np.bool_],
    selections: Mapping[int, Selection],
    bucket_ns: int,
) -> dict[str, Any]:
    """Return columns with one entry per group, described by the group's longest event."""
    firsts, groups = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    durations = rows["duration_ns"].to_numpy()
    longest = rows.iloc[np.lexsort((-durations, groups))[firsts]]
    starts = rows["start_ns"].to_numpy()[firsts]
    lengths = np.maximum.reduceat(rows["end_ns"].to_numpy(), firsts) - starts
    group_of_row = np.full(len(events.rows) + 1, -1)  # The extra entry maps -1 to -1.
    group_of_row[rows.index] = groups
    launches = group_of_row[longest["launch"]]
    # Most events differ only in their times, so the rest is stored once for each distinct type.
    keys = ["name", "category", *events.detail_columns.values()]
    type_numbers = longest.groupby(keys, observed=True, sort=False).ngroup().to_numpy()
    types = longest[keys].iloc[np.unique(type_numbers, return_index=True)[1]].astype(object)
    types["category"] = types["category"].map(COLORS)
    short_names = _shorten_kernel_names(events)
    types["label"] = [short_names.get(name, name) for name in types["name"]]
    codes, strings = pd.factorize(types.to_numpy(object).ravel())
    display_rows = longest.groupby(["track", "depth"]).size()
    data = {
        "strings": [escape_control_characters(text[:_MAX_TEXT_LENGTH]) for text in strings],
        "detailLabels": list(events.detail_columns),
        "types": codes.reshape(types.shape).tolist(),
        "rows": display_rows.reset_index().to_numpy().tolist(),
        "type": type_numbers.tolist(),
        "startDeltas": np.diff(starts, prepend=0).tolist(),
        "durations": lengths.tolist(),
        "launchDeltas": np.diff(launches, prepend=0).tolist(),
        "findings": {
            number: {
                "title": escape_control_characters(selection.title),
                "eventDeltas": _encode_indices(group_of_row[:-1][selection.event_mask]),
                "intervalDeltas": _encode_intervals(selection.intervals, bucket_ns),
            }
            for number, selection in selections.items()
        },
    }
    if len(firsts) < len(rows):
        busy_share = np.add.reduceat(durations, firsts) / np.maximum(lengths, 1)
        data["counts"] = np.diff(firsts, append=len(rows)).tolist()
        data["busyPercent"] = np.rint(100 * busy_share.clip(0, 1)).astype(int).tolist()
    return data


def _encode_indices(indices: NDArray[np.int64]) -> Sequence[int]:
    """Delta-encode the sorted, distinct, non-negative `indices`."""
    return list(np.diff(np.unique(indices[indices >= 0]), prepend=0).tolist())


def _encode_intervals(intervals: NDArray[np.int64], bucket_ns: int) -> Sequence[int]:
    """Delta-encode sorted intervals, joining those that are less than `bucket_ns` apart."""
    is_apart = intervals[1:, 0] - intervals[:-1, 1] >= bucket_ns
    is_edge = np.ones(intervals.shape, bool)
    is_edge[1:, 0] = is_edge[:-1, 1] = is_apart
    return list(np.diff(intervals[is_edge], prepend=0).tolist())


def _shorten_kernel_names(events: TimelineEvents) -> dict[str, str]:
    """Map full to short names, for the stream events with the most total time."""
    indices = [i for track in events.tracks if track.role == "stream" for i in track.event_indices]
    rows = events.rows.iloc[indices]
    times = (rows["end_ns"] - rows["start_ns"]).groupby(rows["name"], observed=True).sum()
    return {name: shorten_kernel_name(name) for name in times.nlargest(_MAX_SHORTENED_NAMES).index}
