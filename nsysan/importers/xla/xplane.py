"""Decodes `.xplane.pb` files with the protobuf library, a batch of events at a time."""

import mmap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from google.protobuf.message import DecodeError

from nscommon.io.files import InputFile
from nscommon.io.protobuf import build_message_classes, decode_columns
from nscommon.progress import report_progress

_ALLOCATION_STATS = ("allocation_bytes", "bytes_allocated", "addr")
_DETAIL_STATS = ("kernel_details", "memcpy_details", "memset_details")
INTEGER_STATS = ("correlation_id", "program_id", "step_num", *_ALLOCATION_STATS)
TEXT_STATS = ("hlo_op", "hlo_module", "name", "allocator_name", *_DETAIL_STATS)
_DECLARATIONS = {
    "Space": "*bytes planes 1, *bytes errors 2, *bytes warnings 3",
    "Plane": "bytes name 2, *bytes lines 3, *Entry events 4, *Entry stat_names 5, *Stat stats 6",
    "Entry": "int64 key 1, Named value 2",
    "Named": "bytes name 2, *Stat stats 5",
    "Line": "int64 id 1, bytes name 2, int64 timestamp_ns 3, *bytes events 4",
    "Stat": "int64 id 1, int64 unsigned 3, int64 signed 4, bytes text 5, bytes data 6, int64 ref 7",
    "Events": "*int64 id 1, *int64 offset_ps 2, *int64 duration_ps 3, *bytes stats 4",
    "Stats": "*int64 id 1, *int64 unsigned 3, *int64 signed 4",
    "Hlo": "Module module 1",
    "Module": "*Computation computations 3, FrameIndex frame_index 17",
    "Computation": "*Instruction instructions 2",
    "Instruction": "bytes name 1, OpMetadata metadata 7",
    "OpMetadata": "bytes op_name 2, bytes file 3, int64 line 4, int64 frame_id 15",
    "FrameIndex": "*bytes files 1, *bytes functions 2, *Location locations 3, *Frame frames 4",
    "Location": "int64 file_id 1, int64 function_id 2, int64 line 3",
    "Frame": "int64 location_id 1, int64 parent_id 2",
}
"""The fields that are read, from XLA's `xplane.proto`, `hlo.proto` and `xla_data.proto`."""
MESSAGES = build_message_classes(_DECLARATIONS)
_BATCH_SIZE = 2**15


@dataclass
class XlaTrace:
    """The content of a capture in either format."""

    lines: list[tuple[str, int, str]] = field(default_factory=list)
    """The plane's name, the ID and the name of each line: a GPU stream or a host thread."""
    batches: list[pa.Table] = field(default_factory=list)
    """Events: `line` as an index, `start_ns`, `end_ns`, `event` as the name, and any stats."""
    planes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The stats of each plane."""
    programs: dict[int, bytes] = field(default_factory=dict)
    """Serialized HLO modules, by program ID."""
    diagnostics: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)


type EventFilterFactory = Callable[[XlaTrace], Callable[[str], bool]]


def decode_text(data: bytes) -> str:
    """Decode UTF-8, replacing invalid bytes."""
    return data.decode(errors="replace")


def read_xplane(file: InputFile, create_filter: EventFilterFactory) -> XlaTrace:
    """Read the events whose names pass the filter, which is created once the HLO is known."""
    trace = XlaTrace()
    try:
        with file.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=1) as data:
            space = MESSAGES["Space"].FromString(memoryview(data))
        trace.diagnostics = list(map(decode_text, [*space.errors, *space.warnings]))
        planes = list(map(MESSAGES["Plane"].FromString, space.planes))
        del space
        for plane in planes:
            _read_plane_metadata(plane, trace)
        if not any(name.startswith("/host:CPU") for name in trace.planes):
            raise DecodeError  # The file ends exactly between two planes.
        is_selected = create_filter(trace)
        while planes:
            trace.batches += _iter_event_batches(planes.pop(0), trace, is_selected)
    except DecodeError:
        raise file.create_error(
            "is a truncated or damaged XLA profile (.xplane.pb)",
            "Copy it again, or let jax.profiler.stop_trace() finish before the program exits.",
        ) from None
    return trace


def _map_names(entries: Any) -> dict[int, str]:
    """Map the ID of each protobuf metadata entry to its name."""
    return {entry.key: decode_text(entry.value.name) for entry in entries}


def _get_stat_value(stat: Any, stat_names: Mapping[int, str]) -> Any:
    """Return a stat's string, which is inline or refers to an entry among the stats' names."""
    return stat_names.get(stat.ref) if stat.HasField("ref") else decode_text(stat.text) or None


def _read_plane_metadata(plane: Any, trace: XlaTrace) -> None:
    """Store the plane's stats, and any serialized HLO programs, in `trace`."""
    names = _map_names(plane.stat_names)
    trace.planes[decode_text(plane.name)] = {
        names.get(stat.id, ""): _get_stat_value(stat, names) or stat.signed or stat.unsigned
        for stat in plane.stats
    }
    for entry in plane.events if plane.name == b"/host:metadata" else ():
        program_id = entry.value.name.rpartition(b"(")[2].rstrip(b")")
        for stat in entry.value.stats:
            if stat.data and program_id.isdigit() and len(program_id) < 19:
                trace.programs[int(program_id)] = stat.data


def _iter_event_batches(
    plane: Any, trace: XlaTrace, is_selected: Callable[[str], bool]
) -> Iterator[pa.Table]:
    """Yield tables of the selected events, and append each line to `trace.lines`."""
    names = {key: name for key, name in _map_names(plane.events).items() if is_selected(name)}
    ids, stat_names = pd.Index(list(names), dtype="int64"), _map_names(plane.stat_names)
    event_names = pa.array(list(names.values()), pa.string()).dictionary_encode()
    for line in map(MESSAGES["Line"].FromString, plane.lines):
        trace.lines.append((decode_text(plane.name), line.id % 2**32, decode_text(line.name)))
        for offset in range(0, len(line.events), _BATCH_SIZE):
            report_progress(f"Reading {trace.lines[-1][0]}: {offset:,} events")
            events = line.events[offset : offset + _BATCH_SIZE]
            codes = ids.get_indexer(decode_columns(MESSAGES["Events"], events, "id")[1])
            events = list(compress(events, (codes >= 0).tolist()))
            merged, offset_ps, duration_ps = decode_columns(
                MESSAGES["Events"], events, "offset_ps", "duration_ps", stats=[b""]
            )
            columns = {
                "line": np.full(len(events), len(trace.lines) - 1, np.int32),
                "start_ns": line.timestamp_ns + (offset_ps + 500) // 1000,
                "end_ns": line.timestamp_ns + (offset_ps + duration_ps + 500) // 1000,
                "event": event_names.take(codes[codes >= 0]),
            }
            if events:
                yield pa.table(columns | _decode_stats(merged.stats[:], len(events), stat_names))


def _decode_stats(stats: list[bytes], count: int, names: Mapping[int, str]) -> dict[str, Any]:
    """Decode the stats of `count` events, each of which ends with an empty stat."""
    encoded = pa.array(stats, pa.binary()).dictionary_encode()
    distinct, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    is_end = codes == distinct.index(b"")
    if is_end.sum() != count:
        raise DecodeError
    event_rows = np.cumsum(is_end) - is_end
    _, ids, *integers = decode_columns(MESSAGES["Stats"], distinct, "id", "unsigned", "signed")
    columns = {}
    for stat_id in pd.unique(ids).tolist():
        if (name := names.get(stat_id)) not in (*INTEGER_STATS, *TEXT_STATS):
            continue
        matching = np.flatnonzero(ids == stat_id)
        positions = np.flatnonzero((ids == stat_id)[codes] & ~is_end)
        indices = np.full(count, -1, np.int32)
        indices[event_rows[positions]] = np.searchsorted(matching, codes[positions])
        rows = pa.array(indices, mask=indices < 0)
        if name in INTEGER_STATS:
            columns[name] = pa.array(np.bitwise_or(*integers)[matching]).take(rows)
        else:
            parsed = (MESSAGES["Stat"].FromString(distinct[i]) for i in matching)
            texts = pa.array([_get_stat_value(stat, names) or "" for stat in parsed], pa.string())
            columns[str(name)] = texts.dictionary_encode().take(rows)
    return columns
