"""Tracks as the events of Chrome's Trace Event Format, which counts in microseconds.

Perfetto knows a thread by its id alone, and takes 32 bits of it. The ranks of a job repeat each
other's ids, so groups and tracks are numbered afresh, and their names hold the recorded ids.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import IO, Any

import msgspec
import numpy as np
import pandas as pd

from nsysan.exporters.timeline.tracks import CounterTrack, Slices, Track, TrackGroup, assign_lanes
from nsysan.model.intervals import Indices, Times, get_bounds

_BATCH_SIZE = 50_000
_FIXED = ["start_ns", "end_ns", "name"]
_JSON_TEXT = frozenset({"Input Dims", "Input type", "Concrete Inputs", "grid", "block"})
"""Columns that hold JSON arrays as text."""

JsonEvent = dict[str, Any]


class EventWriter:
    """Writes one event a line, so that a file of any size takes little memory."""

    def __init__(self, stream: IO[bytes], header: Mapping[str, object]) -> None:
        self._stream = stream
        self._ids = count(1)
        self._separator = b"\n"
        self.tracks: list[tuple[str, str, int]] = []
        """Group, name and count of events."""
        stream.write(msgspec.json.encode(header)[:-1] + b',"traceEvents":[')

    def write_footer(self) -> None:
        self._stream.write(b"\n]}\n")

    def write_group(self, group: TrackGroup, offset_ns: int) -> None:
        """Write `group` as one process, omitting empty tracks, shifted by `offset_ns`."""
        tracks = [track for track in group.tracks if any(len(s.rows) for s in track.slices)]
        if not tracks and not group.counters:
            return
        pid = next(self._ids)
        self._write_events(_build_name_events("process", pid, pid, group.name))
        for track in tracks:
            written = self._write_track(track, pid, offset_ns)
            self.tracks.append((group.name, track.name, written))
        for counter in group.counters:
            self._write_events(_build_counter_events(counter, pid, offset_ns))
            self.tracks.append((group.name, counter.name, len(counter.times)))

    def _write_track(self, track: Track, pid: int, offset_ns: int) -> int:
        """Write the track's slices and flow events, and return the slice count."""
        spans = [get_bounds(slices.rows) for slices in track.slices]
        starts, ends = (np.concatenate(times) + offset_ns for times in zip(*spans, strict=True))
        order = np.lexsort((-ends, starts))
        lane = assign_lanes(starts, ends, order, nests=track.nests)
        tids = np.array([next(self._ids) for _ in range(lane.max() + 1)])
        for number, tid in enumerate(tids.tolist()):
            name = f"{track.name} (overlap {number})" if number else track.name
            self._write_events(_build_name_events("thread", pid, tid, name))
        firsts = np.cumsum([0, *(len(slices.rows) for slices in track.slices)])
        for at in range(0, len(order), _BATCH_SIZE):
            batch = order[at : at + _BATCH_SIZE]
            events = np.empty(len(batch), object)
            for slices, first in zip(track.slices, firsts, strict=False):
                mask = (batch >= first) & (batch < first + len(slices.rows))
                rows = batch[mask]
                events[mask] = _build_slice_events(
                    slices, rows - first, pid, tids[lane[rows]], offset_ns
                )
            self._write_events(events.tolist())
        for slices, first in zip(track.slices, firsts, strict=False):
            if arrows := slices.arrows:
                for at in range(0, len(arrows.rows), _BATCH_SIZE):
                    rows, ids = (
                        first + arrows.rows[at : at + _BATCH_SIZE],
                        arrows.ids[at : at + _BATCH_SIZE],
                    )
                    self._write_events(
                        _build_flow_events(
                            ids, pid, tids[lane[rows]], starts[rows], is_source=arrows.is_source
                        )
                    )
        return len(order)

    def _write_events(self, events: Sequence[JsonEvent]) -> None:
        if events:
            # A line break within a string is escaped, so each one here ends an event.
            lines = msgspec.json.Encoder().encode_lines(events)[:-1]
            self._stream.write(self._separator + lines.replace(b"\n", b",\n"))
            self._separator = b",\n"


def _to_microseconds(times: Times) -> Any:
    """Below 10¹⁵ ns, eleven days, a float prints with exactly the nanoseconds' digits."""
    return (times / 1000).tolist()


def _build_name_events(scope: str, pid: int, tid: int, name: str) -> list[JsonEvent]:
    """Return the name and sort-order events of a "process" or "thread" `scope`."""
    event = {"ph": "M", "pid": pid, "tid": tid, "ts": 0}
    return [
        {**event, "name": f"{scope}_name", "args": {"name": name}},
        {**event, "name": f"{scope}_sort_index", "args": {"sort_index": tid}},
    ]


def _build_slice_events(
    slices: Slices, at: Indices, pid: int, tids: Indices, offset_ns: int
) -> list[JsonEvent]:
    """Return complete ("X") trace events for the rows at positions `at`."""
    rows, category = slices.rows.iloc[at], slices.category.value
    starts, ends = get_bounds(rows)
    columns = (
        rows["name"].to_numpy(object, na_value="(unnamed)").tolist(),
        tids.tolist(),
        _to_microseconds(starts + offset_ns),
        _to_microseconds(ends - starts),
        _build_arguments(rows.drop(columns=_FIXED)),
    )
    return [
        {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
        | {"ts": ts, "dur": dur, "args": args}
        for name, tid, ts, dur, args in zip(*columns, strict=True)
    ]


def _build_arguments(rows: pd.DataFrame) -> Iterator[dict[str, object]]:
    """Return each row's `args` dict, without its missing values."""
    arguments: list[dict[str, object]] = [{} for _ in range(len(rows))]
    for key in rows.columns:
        known = np.flatnonzero(rows[key].notna())
        values = rows[key].iloc[known].tolist()
        for row, value in zip(known.tolist(), values, strict=True):
            arguments[row][key] = msgspec.Raw(value) if key in _JSON_TEXT else value
    return iter(arguments)


def _build_flow_events(
    ids: Indices, pid: int, tids: Indices, times: Times, *, is_source: bool
) -> list[JsonEvent]:
    """Build flow events, each bound to the slice around its time. `bp` requests that for
    targets.
    """
    end = {"ph": "s"} if is_source else {"ph": "f", "bp": "e"}
    return [
        {**end, "cat": "launch", "name": "launch", "id": number, "pid": pid, "tid": tid, "ts": ts}
        for number, tid, ts in zip(
            ids.tolist(), tids.tolist(), _to_microseconds(times), strict=True
        )
    ]


def _build_counter_events(counter: CounterTrack, pid: int, offset_ns: int) -> list[JsonEvent]:
    points = zip(_to_microseconds(counter.times + offset_ns), counter.bytes.tolist(), strict=True)
    return [
        {"ph": "C", "name": counter.name, "pid": pid, "tid": pid, "ts": ts, "args": {"bytes": size}}
        for ts, size in points
    ]
