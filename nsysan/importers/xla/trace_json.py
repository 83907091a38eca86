"""Reads `trace.json.gz` and `perfetto_trace.json.gz`, which JAX exports from the `.xplane.pb`."""

import re
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from nscommon.io.files import InputFile
from nsysan.importers.kineto.document import TraceFile
from nsysan.importers.kineto.events import Id, decode_arguments, parse_spans
from nsysan.importers.xla.xplane import INTEGER_STATS, TEXT_STATS, EventFilterFactory, XlaTrace

_EVENT_LIMIT = 1_000_000
"""The exporter keeps only the earliest events. TF_PROFILER_TRACE_VIEWER_MAX_EVENTS sets another."""
_PROFILER_CALL = re.compile(r"\$profiler\.py:\d+ (start|stop)(?:_trace)?")
_TYPES = dict.fromkeys(INTEGER_STATS, Id) | dict.fromkeys(TEXT_STATS, str | None)
_Arguments: Any = msgspec.defstruct("_Arguments", [(n, kind, None) for n, kind in _TYPES.items()])


def read_trace_json(file: InputFile, create_filter: EventFilterFactory) -> XlaTrace:
    """Read the events that pass the filter. Raise UnreadableInput if the export is partial."""
    trace, event_count, event_names = XlaTrace(), 0, set[str]()
    is_selected = create_filter(trace)
    track_names: dict[tuple[Any, Any], str] = {}
    lines: dict[tuple[Any, Any], int] = {}
    for _, batch in TraceFile(file, "JAX").iter_batches():
        namings = [e for e in batch if e.ph == "M" and e.name in ("process_name", "thread_name")]
        for event, args in zip(namings, decode_arguments(namings, _Arguments), strict=True):
            tid = event.tid if event.name == "thread_name" else None
            track_names[event.pid, tid] = args.name or ""
        events = [event for event in batch if event.ph == "X"]
        event_count += len(events)
        event_names.update(event.name or "" for event in events)
        if not (events := [event for event in events if is_selected(event.name or "")]):
            continue
        arguments, (starts, ends) = decode_arguments(events, _Arguments), parse_spans(events)
        columns = {
            "line": np.array([lines.setdefault((e.pid, e.tid), len(lines)) for e in events], "i4"),
            "start_ns": starts,
            "end_ns": ends,
            "event": pa.array([e.name or "" for e in events], pa.string()).dictionary_encode(),
        }
        for name in (*INTEGER_STATS, *TEXT_STATS):
            value_type = pa.int64() if name in INTEGER_STATS else pa.string()
            values = pa.array([getattr(args, name) for args in arguments], value_type)
            columns[name] = values if name in INTEGER_STATS else values.dictionary_encode()
        trace.batches.append(pa.table(columns))
    # Under a custom limit, the capture starts the profiler and ends before it is stopped.
    calls = {match[1] for match in map(_PROFILER_CALL.fullmatch, event_names) if match}
    if event_count and not event_count % (100 if calls == {"start"} else _EVENT_LIMIT):
        raise file.create_error(
            f"was cut at the exporter's limit of {event_count:,} events, so GPU work is missing",
            "Give the .xplane.pb file in the same directory, which is complete.",
        )
    trace.planes = {name: {} for (_, tid), name in track_names.items() if tid is None}
    for pid, tid in lines:
        plane, name = track_names.get((pid, None), ""), track_names.get((pid, tid), "")
        trace.lines.append((plane, tid % 2**32 if isinstance(tid, int) else 0, name))
    return trace
