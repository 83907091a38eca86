"""Converts events to Arrow tables by kind, with times still on the file's clock."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import compress
from typing import Any

import pyarrow as pa

from nscommon.progress import report_progress
from nsysan.importers.kineto.document import ByteRange, TraceFile
from nsysan.importers.kineto.events import (
    CallArguments,
    CollectiveArguments,
    KernelArguments,
    MemoryArguments,
    OperatorArguments,
    SyncArguments,
    TraceEvent,
    TransferArguments,
    decode_arguments,
    parse_spans,
)

Events = Sequence[TraceEvent]
Columns = dict[str, Any]


class EventKind(Enum):
    KERNEL = auto()
    TRANSFER = auto()
    GRAPH = auto()
    CALL = auto()
    SYNC = auto()
    EVENT_RECORD = auto()
    ANNOTATION = auto()
    OVERHEAD = auto()
    SESSION = auto()
    COLLECTIVE = auto()
    OPERATOR = auto()
    PYTHON = auto()
    MEMORY = auto()


KINDS: Mapping[str, EventKind] = {
    **dict.fromkeys(["kernel", "Kernel"], EventKind.KERNEL),
    **dict.fromkeys(["gpu_memcpy", "gpu_memset", "Memcpy", "Memset"], EventKind.TRANSFER),
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "Runtime"], EventKind.CALL),
    **dict.fromkeys(["cpu_op", "Operator"], EventKind.OPERATOR),
    "gpu_graph": EventKind.GRAPH,  # Written by `nsysan timeline`, and not by Kineto.
    "cuda_sync": EventKind.SYNC,
    "cuda_event": EventKind.EVENT_RECORD,
    "user_annotation": EventKind.ANNOTATION,
    "overhead": EventKind.OVERHEAD,
    "Trace": EventKind.SESSION,
    "python_function": EventKind.PYTHON,
}
"""By category; the capitalised ones are PyTorch 1's. `gpu_user_annotation` is left out: it is the
shadow of a range on a stream, and not GPU work."""
_UNNAMED = "(unnamed)"
_DIGITS = re.compile(r"-?\d{1,18}")


def build_table(kind: EventKind, events: Events) -> pa.Table:
    """Build the columns `start_ns`, `end_ns`, `name`, `pid`, `tid`, and the arguments of `kind`."""
    starts, ends = parse_spans(
        events, is_instant=kind in (EventKind.MEMORY, EventKind.EVENT_RECORD)
    )
    columns = {
        "start_ns": starts,
        "end_ns": ends,
        "pid": _to_integer_array(list(map(_parse_track_id, [event.pid for event in events]))),
        "tid": _to_integer_array(list(map(_parse_track_id, [event.tid for event in events]))),
    }
    columns |= _ARGUMENTS.get(kind, lambda _: {})(events)
    if "name" not in columns:
        columns["name"] = _to_string_array([event.name or _UNNAMED for event in events])
    return pa.table(columns)


@lru_cache(4096)
def _parse_track_id(name: int | str | None) -> int | None:
    """Parse the number in `7`, `"7"` or `"stream 7"`. Kineto prints some thread IDs as signed."""
    digits = _DIGITS.search(str(name))
    if not digits:
        return None
    return int(digits[0]) if -1 <= int(digits[0]) < 2**32 else int(digits[0]) % 2**32


def _to_integer_array(values: Sequence[int | None]) -> pa.Array:
    return pa.array(values, pa.int64())


def _to_string_array(values: Sequence[str | None]) -> pa.Array:
    """Return `values` as a dictionary-encoded Arrow array."""
    return pa.array(values, pa.string()).dictionary_encode()


def _to_json_array(values: Sequence[Any]) -> pa.Array:
    """Keep arrays as dictionary-encoded JSON text, to be parsed only where needed."""
    return pa.array([bytes(value) or None for value in values], pa.binary()).dictionary_encode()


def _decode_calls(events: Events) -> Columns:
    """Return the `correlation_id` column of API call events."""
    decoded = decode_arguments(events, CallArguments)
    return {"correlation_id": _to_integer_array([args.correlation for args in decoded])}


def _build_gpu_columns(arguments: Sequence[Any]) -> Columns:
    """Return the correlation ID, device, context and stream columns."""
    return {
        "correlation_id": _to_integer_array([args.correlation for args in arguments]),
        "device": _to_integer_array([args.device for args in arguments]),
        "context": _to_integer_array([args.context for args in arguments]),
        "stream": _to_integer_array([args.stream for args in arguments]),
    }


def _decode_kernels(events: Events) -> Columns:
    decoded = decode_arguments(events, KernelArguments)
    grids = zip(*[args.grid for args in decoded], strict=True)
    blocks = zip(*[args.block for args in decoded], strict=True)
    names = [
        args.full_name or event.name or _UNNAMED
        for args, event in zip(decoded, events, strict=True)
    ]
    return {
        **_build_gpu_columns(decoded),
        "name": _to_string_array(names),
        **{
            f"grid_{axis}": _to_integer_array(sizes)
            for axis, sizes in zip("xyz", grids, strict=True)
        },
        **{
            f"block_{axis}": _to_integer_array(sizes)
            for axis, sizes in zip("xyz", blocks, strict=True)
        },
        "registers_per_thread": _to_integer_array([args.registers for args in decoded]),
        "graph_node_id": _to_integer_array([args.graph_node or None for args in decoded]),
        "is_collective": pa.array([args.collective is not None for args in decoded], pa.bool_()),
    }


def _decode_transfers(events: Events) -> Columns:
    decoded = decode_arguments(events, TransferArguments)
    # PyTorch's `cupti_monitor` backend has in the arguments what Kineto has in the name.
    names = [
        f"Memcpy {args.direction} ({args.source} -> {args.destination})"
        if args.direction
        else event.name or _UNNAMED
        for args, event in zip(decoded, events, strict=True)
    ]
    sizes = _to_integer_array([args.bytes for args in decoded])
    return {**_build_gpu_columns(decoded), "name": _to_string_array(names), "bytes": sizes}


def _decode_syncs(events: Events) -> Columns:
    decoded = decode_arguments(events, SyncArguments)
    return {
        **_build_gpu_columns(decoded),
        "record_stream": _to_integer_array([args.wait_on_stream for args in decoded]),
        "record": _to_integer_array([args.wait_on_cuda_event_record_corr_id for args in decoded]),
        "event_id": _to_integer_array(
            [args.wait_on_cuda_event_id or args.event_id for args in decoded]
        ),
    }


def _decode_collectives(events: Events) -> Columns:
    decoded = decode_arguments(events, CollectiveArguments)
    numbers = ("elements_in", "elements_out", "group_size", "source", "destination")
    return {
        **_build_gpu_columns(decode_arguments(events, TransferArguments)),
        **{key: _to_integer_array([getattr(args, key) for args in decoded]) for key in numbers},
        **{
            key: _to_string_array([getattr(args, key) for args in decoded])
            for key in ("name", "dtype", "group", "group_ranks")
        },
    }


def _decode_operators(events: Events) -> Columns:
    decoded = decode_arguments(events, OperatorArguments)
    return {
        "shape": _to_json_array([args.dims or args.old_dims for args in decoded]),
        "input_types": _to_json_array([args.types for args in decoded]),
        "input_values": _to_json_array([args.values for args in decoded]),
        "sequence": _to_integer_array([args.sequence for args in decoded]),
        "forward_thread": _to_integer_array([args.forward_thread for args in decoded]),
        "call_stack": _to_string_array([args.call_stack for args in decoded]),
    }


def _decode_memory(events: Events) -> Columns:
    decoded = decode_arguments(events, MemoryArguments)
    numbers = ("device_type", "device", "bytes", "allocated", "reserved")
    return {
        **{key: _to_integer_array([getattr(args, key) for args in decoded]) for key in numbers},
        "address": _to_integer_array([args.address and args.address % 2**63 for args in decoded]),
    }


_ARGUMENTS: Mapping[EventKind, Callable[[Events], Columns]] = {
    EventKind.KERNEL: _decode_kernels,
    EventKind.TRANSFER: _decode_transfers,
    EventKind.GRAPH: _decode_transfers,
    EventKind.CALL: _decode_calls,
    EventKind.SYNC: _decode_syncs,
    EventKind.EVENT_RECORD: _decode_syncs,
    EventKind.COLLECTIVE: _decode_collectives,
    EventKind.OPERATOR: _decode_operators,
    EventKind.MEMORY: _decode_memory,
}


_DEFERRED_KINDS = frozenset({EventKind.OPERATOR, EventKind.PYTHON, EventKind.MEMORY})
"""These are most of a trace, and few analyses read them."""
_MAX_RETAINED_BYTES = 32 * 2**20
"""Deferred events in this much of a trace stay decoded. Later ones are decoded again on demand."""
_OPERATOR_NAME = re.compile(r"::|Backward|^detach_?$")
_BUILT_IN_RANGE = re.compile(r"ProfilerStep#|Optimizer\.\w+#|enumerate\(DataLoader\)")


class EventIndex:
    """One pass over the events: builds the common tables, and indexes the deferred kinds."""

    def __init__(self, document: TraceFile) -> None:
        self._document = document
        self._tables: dict[EventKind, list[pa.Table]] = defaultdict(list)
        self._batches: dict[EventKind, list[ByteRange]] = defaultdict(list)
        self._retained: dict[tuple[EventKind, ByteRange], list[TraceEvent]] = {}
        self.ranges_among_operators = False
        """Before PyTorch 1.13, `record_function` ranges have the category of operators."""
        report_progress("Reading the trace")
        for batch, events in document.iter_batches():
            for kind, group in _group_by_kind(events).items():
                self._batches[kind].append(batch)
                if kind not in _DEFERRED_KINDS:
                    self._add_events(kind, group)
                elif batch[1] <= _MAX_RETAINED_BYTES:
                    self._retained[kind, batch] = group
                if kind is EventKind.OPERATOR and not self.ranges_among_operators:
                    names = {event.name or "" for event in group}
                    self.ranges_among_operators = group[0].cat == "Operator" or any(
                        map(_BUILT_IN_RANGE.match, names)
                    )
        self.ranges_among_operators &= not self.has_events(EventKind.ANNOTATION)

    def has_events(self, kind: EventKind) -> bool:
        return kind in self._batches

    def take_table(self, kind: EventKind) -> pa.Table:
        """Return all rows of `kind`, and release them from the index."""
        if kind in _DEFERRED_KINDS:
            for batch in self._batches.get(kind, ()):
                events = self._retained.pop((kind, batch), None)
                events = events or _group_by_kind(self._document.decode_batch(batch))[kind]
                self._add_events(kind, events)
        parts = self._tables.pop(kind, None)
        return pa.concat_tables(parts) if parts else build_table(kind, [TraceEvent()]).slice(0, 0)

    def _add_events(self, kind: EventKind, events: Sequence[TraceEvent]) -> None:
        """Append `events` as a table, and add collective kernels as collectives too."""
        rows = build_table(kind, events)
        if kind is EventKind.KERNEL:
            if collectives := list(compress(events, rows["is_collective"].to_numpy())):
                self._batches.setdefault(EventKind.COLLECTIVE, [])
                self._add_events(EventKind.COLLECTIVE, collectives)
            rows = rows.drop_columns("is_collective")
        self._tables[kind].append(rows)


def _group_by_kind(events: Sequence[TraceEvent]) -> dict[EventKind, list[TraceEvent]]:
    """Group memory, complete and `cuda_event` events by kind; drop all others."""
    by_category: dict[str | None, list[TraceEvent]] = defaultdict(list)
    groups: dict[EventKind, list[TraceEvent]] = defaultdict(list)
    for event in events:
        if event.name == "[memory]":
            groups[EventKind.MEMORY].append(event)
        elif event.ph == "X" or event.cat == "cuda_event":
            by_category[event.cat].append(event)
    for category, group in by_category.items():
        if category and category in KINDS:
            groups[KINDS[category]] += group
    return groups


@lru_cache(4096)
def is_range(name: str) -> bool:
    """Return True if an old trace's operator `name` is really a user-defined range."""
    return not _OPERATOR_NAME.search(name)
