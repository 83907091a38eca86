"""Builds the schema's frames from the indexed events, each on first use."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from nscommon.profile import RecordedRank, Source
from nsysan.importers import vocabulary
from nsysan.importers.columns import map_categories, to_categorical
from nsysan.importers.kineto.distributed import (
    build_collectives_frame,
    has_repeated_ids,
    match_tracks_to_processes,
)
from nsysan.importers.kineto.events import INVALID, DistributedInfo
from nsysan.importers.kineto.python_frames import find_entry_path, find_user_frame, parse_frame
from nsysan.importers.kineto.rows import EventIndex, EventKind, is_range

_MAX_DISTANCE_NS = 7 * 86_400 * 10**9
"""No trace lasts a week, so a time that far from the median is a lost timestamp."""
_MAX_QUEUE_DELAY_NS = 60 * 10**9
"""A larger gap between calls and GPU work means that their clocks have different origins."""
_GPU_KINDS = (EventKind.KERNEL, EventKind.TRANSFER, EventKind.GRAPH, EventKind.COLLECTIVE)
_TIMELINE = {
    EventKind.KERNEL: "kernels",
    EventKind.TRANSFER: "transfers",
    EventKind.GRAPH: "graphs",
    EventKind.CALL: "api_calls",
    EventKind.ANNOTATION: "ranges",
    EventKind.SESSION: "session",
}
_OPTIONAL_FRAMES = {
    "graphs": [EventKind.GRAPH],
    "syncs": [EventKind.SYNC],
    "events": [EventKind.SYNC, EventKind.EVENT_RECORD],
    "profiler_overhead": [EventKind.OVERHEAD],
    "cuda_overhead": [EventKind.OVERHEAD],
    "memory": [EventKind.MEMORY],
    "collectives": [EventKind.COLLECTIVE],
}
"""The kinds of events from which each frame is built."""
_SMALL_IDS = ("pid", "device", "stream", "record_stream", "context")
_MEMORY_KINDS_IN_NAME = re.compile(
    r"\((?P<source>[\w ]+?) -> (?P<destination>[\w ]+)\)|\((?P<only>[\w ]+)\)"
)
_CUDA_DEVICE = 1
"""PyTorch's `DeviceType`, which it also gives to AMD's GPUs."""


class KinetoSource(Source):
    def __init__(self, scan: EventIndex, job: DistributedInfo) -> None:
        super().__init__()
        self._job = job
        self._scan = scan
        self._built_frames: dict[str, pd.DataFrame] = {}
        taken = {kind: scan.take_table(kind) for kind in _TIMELINE}
        self.gpu_shift_ns = _estimate_gpu_shift(taken)
        taken = {kind: self._shift_gpu_times(kind, rows) for kind, rows in taken.items()}
        timed = [rows for rows in taken.values() if len(rows)]
        starts, ends = (
            np.concatenate([rows[column].to_numpy() for rows in timed] or [[INVALID]])
            for column in ("start_ns", "end_ns")
        )
        known = starts[starts > 0]
        self._middle_ns = int(np.median(known)) if len(known) else 0
        valid = self._mask_valid_times(starts, ends)
        self.origin_ns = int(starts[valid].min()) if valid.any() else 0
        """The start of the capture, on the trace's clock."""
        self.duration_ns = int(ends[valid].max()) - self.origin_ns if valid.any() else None
        self._rows = {
            kind: self._convert_table(taken.pop(kind), name) for kind, name in _TIMELINE.items()
        }

    def add_frame(self, frame: str, rows: pd.DataFrame) -> None:
        self._built_frames[frame] = rows

    def read_frame(self, frame: str, columns: Sequence[str]) -> pd.DataFrame:
        """Build and cache `frame`, and return those of `columns` that it has."""
        builders: Mapping[str, Callable[[], pd.DataFrame]] = {
            "kernels": lambda: self._assign_gpu_ids(self._rows[EventKind.KERNEL]),
            "graphs": lambda: self._assign_gpu_ids(self._rows[EventKind.GRAPH]),
            "transfers": self._build_transfers,
            "api_calls": self._build_calls,
            "ranges": self._build_ranges,
            "syncs": lambda: self._syncs,
            "events": self._build_events,
            "profiler_overhead": lambda: self._overhead[self._overhead["kind"].isna()],
            "cuda_overhead": lambda: self._overhead[self._overhead["kind"].notna()],
            "operators": self._build_operators,
            "python_frames": self._build_python_frames,
            "memory": self._build_memory,
            "collectives": self._build_collectives,
        }
        if frame not in self._built_frames:
            # Building an empty frame takes as long as building a small one.
            is_empty = frame in _OPTIONAL_FRAMES and not any(
                map(self._scan.has_events, _OPTIONAL_FRAMES[frame])
            )
            self._built_frames[frame] = builders.get("" if is_empty else frame, pd.DataFrame)()
        rows = self._built_frames[frame]
        # The profile converts every column that it is handed, so it gets only those it asks for.
        return rows[[column for column in columns if column in rows]]

    def _shift_gpu_times(self, kind: EventKind, rows: pa.Table) -> pa.Table:
        """Add `gpu_shift_ns` to GPU rows with a positive start; leave other kinds."""
        if kind in _GPU_KINDS and self.gpu_shift_ns:
            valid = rows["start_ns"].to_numpy() > 0
            for column in ("start_ns", "end_ns"):
                times = pa.array(rows[column].to_numpy() + valid * self.gpu_shift_ns)
                rows = rows.set_column(rows.schema.get_field_index(column), column, times)
        return rows

    def _mask_valid_times(self, starts: Any, ends: Any) -> Any:
        """Mask the spans that are ordered, end at nonzero and lie near the trace."""
        low, high = self._middle_ns - _MAX_DISTANCE_NS, self._middle_ns + _MAX_DISTANCE_NS
        return (starts >= low) & (ends <= high) & (ends >= starts) & (ends != 0)

    def _convert_table(self, rows: pa.Table, name: str) -> pd.DataFrame:
        """Convert to pandas, dropping invalid times and counting them under `name`."""
        valid = self._mask_valid_times(rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy())
        self.dropped[name] = self.dropped.get(name, 0) + int(np.count_nonzero(~valid))
        valid_rows = rows if valid.all() else rows.filter(valid)
        frame = pd.DataFrame(
            {
                column: self._convert_column(column, valid_rows[column])
                for column in valid_rows.column_names
            },
            copy=False,
        )
        if not valid.all():
            frame["name"] = frame["name"].cat.remove_unused_categories()
        return frame

    def _convert_column(self, name: str, values: pa.ChunkedArray) -> Any:
        """Convert to an array: times relative to the origin, invalid IDs as NA."""
        if name in ("start_ns", "end_ns"):
            return values.to_numpy() - self.origin_ns
        if values.type != pa.int64():
            return values.to_pandas().array
        numbers, missing = np.array(values.fill_null(0)), np.array(values.is_null(), bool)
        if name in _SMALL_IDS:
            missing |= (numbers < 0) | (numbers >= 2**31)
        return pd.arrays.IntegerArray(numbers, missing)

    def _take_frame(self, kind: EventKind, name: str) -> pd.DataFrame:
        """Take the events of `kind` from the scan, as a frame with valid times."""
        return self._convert_table(self._shift_gpu_times(kind, self._scan.take_table(kind)), name)

    def _assign_gpu_ids(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Assign device, stream and process: a GPU event's `pid` and `tid` are its device and
        stream.
        """
        stream = rows["tid"].where(rows["tid"].between(0, 2**31 - 1))
        return rows.assign(
            device=rows["device"].fillna(rows["pid"]).fillna(0),
            stream=rows["stream"].fillna(stream),
            pid=self._find_processes(rows),
        )

    @property
    def gpus(self) -> set[int]:
        """The numbers of the GPUs that did work."""
        work = [
            self._rows[kind] for kind in (EventKind.KERNEL, EventKind.TRANSFER, EventKind.GRAPH)
        ]
        return {
            int(n) for rows in work for n in rows["device"].fillna(rows["pid"]).fillna(0).unique()
        }

    @cached_property
    def pids(self) -> list[int]:
        """The host's processes, the busiest first. Only a merged trace has several."""
        owners = [self._rows[kind]["pid"] for kind in (EventKind.CALL, EventKind.ANNOTATION)]
        return list(map(int, pd.concat(owners).value_counts().index))

    @cached_property
    def owners(self) -> dict[tuple[int, int], int]:
        """The process of each GPU's track, if the file joins traces that were numbered apart."""
        calls = self._rows[EventKind.CALL]
        is_merged = len(self.pids) > 1 and has_repeated_ids(calls)
        return match_tracks_to_processes(calls, self._rows[EventKind.KERNEL]) if is_merged else {}

    def _find_processes(self, rows: pd.DataFrame) -> "pd.Series[Any]":
        """Return each GPU row's host PID, by track or launch call, else the first PID."""
        calls, pids, correlation_ids = self._rows[EventKind.CALL], self.pids, rows["correlation_id"]
        usual = pd.Series(pids[0] if pids else pd.NA, correlation_ids.index, "Int64")
        if len(pids) < 2:
            return usual
        if self.owners:
            tracks = pd.MultiIndex.from_frame(rows[["pid", "device"]].fillna(-1))
            return pd.Series(tracks.map(self.owners), rows.index, "Int64").fillna(usual)
        callers = calls.dropna(subset="correlation_id").drop_duplicates("correlation_id")
        return correlation_ids.map(callers.set_index("correlation_id")["pid"]).fillna(usual)

    def _build_transfers(self) -> pd.DataFrame:
        rows = self._assign_gpu_ids(self._rows[EventKind.TRANSFER])
        names = rows["name"]
        return rows.assign(
            name=map_categories(names, vocabulary.normalize_transfer_name),
            direction=map_categories(names, vocabulary.parse_copy_direction),
            source_memory=map_categories(names, lambda name: _parse_memory_kind(name, "source")),
            destination_memory=map_categories(
                names, lambda n: _parse_memory_kind(n, "destination", "only")
            ),
        )

    def _build_calls(self) -> pd.DataFrame:
        calls = self._rows[EventKind.CALL]
        return calls.assign(name=map_categories(calls["name"], vocabulary.strip_api_version))

    def _build_ranges(self) -> pd.DataFrame:
        rows = self._rows[EventKind.ANNOTATION]
        if self._scan.ranges_among_operators:
            rows = self._host_operators[self._mask_ranges()]
        return rows.assign(name=rows["name"].cat.remove_unused_categories(), style="push_pop")

    @cached_property
    def _host_operators(self) -> pd.DataFrame:
        return self._take_frame(EventKind.OPERATOR, "operators")

    def _mask_ranges(self) -> Any:
        """Mask the host operators whose names show that they are annotation ranges."""
        names = self._host_operators["name"].cat
        return np.array(list(map(is_range, names.categories)), bool)[names.codes]

    def _build_operators(self) -> pd.DataFrame:
        rows = self._host_operators
        if self._scan.ranges_among_operators:
            rows = rows[~self._mask_ranges()]
        return rows.assign(
            **{
                key: map_categories(rows[key], _normalize_json_array)
                for key in ("shape", "input_types", "input_values")
            },
            sequence=rows["sequence"].where(rows["sequence"] >= 0),
            is_backward=(rows["forward_thread"] > 0).fillna(False),
        )

    def _build_python_frames(self) -> pd.DataFrame:
        """Return frames from Python events, else from the operators' call stacks."""
        if self._scan.has_events(EventKind.PYTHON):
            rows = self._take_frame(EventKind.PYTHON, "python_frames")
            durations = rows["end_ns"] - rows["start_ns"]
            longest = durations.groupby(rows["name"], observed=True).max()
            entry_path = find_entry_path(longest.sort_values(ascending=False).index)
            parsed = [parse_frame(text, entry_path) for text in rows["name"].cat.categories]
        else:
            rows = self._host_operators
            rows = rows.assign(name=rows["call_stack"]).dropna(subset="name")
            parsed = list(map(find_user_frame, rows["name"].cat.categories))
        rows = rows[np.array([frame is not None for frame in parsed], bool)[rows["name"].cat.codes]]
        codes = np.asarray(rows["name"].cat.codes, np.int64)

        def build_column(field: str) -> pd.Categorical:
            return to_categorical(codes, lambda used: {i: getattr(parsed[i], field) for i in used})

        lines = np.array([frame.line if frame else 0 for frame in parsed], np.int64)[codes]
        return rows.assign(
            name=build_column("function"),
            file=build_column("file"),
            line=lines,
            package=build_column("package"),
        )

    def _build_memory(self) -> pd.DataFrame:
        """Return the PyTorch allocator's events for CUDA devices only."""
        rows = self._take_frame(EventKind.MEMORY, "memory")
        rows = rows[(rows["device_type"] == _CUDA_DEVICE).fillna(False)]
        return rows.rename(
            columns={
                "start_ns": "timestamp_ns",
                "allocated": "allocated_bytes",
                "reserved": "reserved_bytes",
            }
        ).assign(kind="device", allocator="pytorch")

    def _build_collectives(self) -> pd.DataFrame:
        rows = self._assign_gpu_ids(self._take_frame(EventKind.COLLECTIVE, "collectives"))
        ranks = {pid: recorded.rank for pid, recorded in self.ranks.items()}
        return build_collectives_frame(rows, self._job, rows["pid"].map(ranks))

    @property
    def ranks(self) -> dict[int, RecordedRank]:
        """By process id. Joined traces are numbered in the order of their GPUs' tracks."""
        if in_order := dict.fromkeys(self.owners[track] for track in sorted(self.owners)):
            return {pid: RecordedRank(rank) for rank, pid in enumerate(in_order)}
        job = self._job
        if job.rank is None or job.rank < 0 or len(self.pids) > 1:
            return {}
        return dict.fromkeys(self.pids, RecordedRank(job.rank, job.world_size))

    @property
    def is_ambiguous(self) -> bool:
        """Whether joined traces have all their GPUs' events on one track."""
        ids = self._rows[EventKind.KERNEL]["correlation_id"]
        return len(self.owners) == 1 and bool(ids.duplicated(keep=False).mean() > 0.5)

    @cached_property
    def _syncs(self) -> pd.DataFrame:
        rows = self._take_frame(EventKind.SYNC, "syncs")
        record = rows["record"].where(rows["record"] >= 0)
        event = rows["event_id"].where(rows["event_id"].between(1, vocabulary.NO_ID - 1))
        # Early versions name the record that is waited for, and not its event.
        event_id = event if event.notna().any() else record
        return self._assign_gpu_ids(rows).assign(
            stream=rows["stream"], record=record, event_id=event_id
        )

    def _build_events(self) -> pd.DataFrame:
        """Build the event records, which most versions show only through the waits on them."""
        waits = self._syncs.dropna(subset="record")
        waited = waits.assign(correlation_id=waits["record"], stream=waits["record_stream"])
        recorded = self._assign_gpu_ids(self._take_frame(EventKind.EVENT_RECORD, "events"))
        columns = ["device", "pid", "stream", "context", "correlation_id", "event_id"]
        records = pd.concat([recorded[columns], waited[columns]])
        return records.drop_duplicates("correlation_id").sort_values("correlation_id")

    @cached_property
    def _overhead(self) -> pd.DataFrame:
        """Kineto gives these no thread. Each belongs to the call during which it began, if any."""
        rows = self._take_frame(EventKind.OVERHEAD, "profiler_overhead").sort_values("start_ns")
        calls = self._rows[EventKind.CALL][["start_ns", "end_ns", "pid", "tid"]].sort_values(
            "start_ns"
        )
        last = pd.merge_asof(rows[["start_ns"]], calls, on="start_ns").set_index(rows.index)
        inside = last["end_ns"] >= rows["start_ns"]
        return rows.assign(
            pid=rows["pid"].fillna(last["pid"]),
            tid=rows["tid"].where(rows["pid"].notna(), last["tid"].where(inside)),
            kind=map_categories(rows["name"], vocabulary.classify_cuda_overhead),
        )


def _estimate_gpu_shift(taken: Mapping[EventKind, pa.Table]) -> int:
    """Return a shift that puts GPU times just before the first call, if their origin differs.

    The clock correction then refines it from the launches.
    """
    calls = taken[EventKind.CALL]["start_ns"].to_numpy()
    work = np.concatenate([taken[kind]["start_ns"].to_numpy() for kind in _GPU_KINDS[:-1]])
    calls, work = calls[calls > 0], work[work > 0]
    if not (len(calls) and len(work)):
        return 0
    apart_ns = max(work.min() - calls.max(), calls.min() - work.max())
    return int(calls.min() - work.min()) - 10**6 if apart_ns > _MAX_QUEUE_DELAY_NS else 0


def _normalize_json_array(array: bytes) -> str:
    """Return the array's text with one space after commas and none at brackets."""
    text = re.sub(r"\s*([\[\],])\s*", r"\1", array.decode(errors="replace"))
    return text.replace(",", ", ")


def _parse_memory_kind(name: str, *groups: str) -> str | None:
    """Parse a memory kind from a name such as `Memcpy HtoD (Pinned -> Device)`."""
    match = _MEMORY_KINDS_IN_NAME.search(name)
    kinds = [(match[group] or "").lower().replace(" ", "_") for group in groups] if match else []
    return next((kind for kind in kinds if kind in vocabulary.MEMORY_KINDS), None)
