"""The parts of Kineto's JSON that are read. Other fields are never decoded."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Meta, Raw, Struct, field
from numpy.typing import NDArray

from nscommon.units import MAX_DURATION_NS

Id = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None

INVALID = -(2**63)
"""A time that is absent, or is not a number that nanoseconds in int64 can hold."""
_FRACTION = r"(?:\.\d{1,20})?"
_MICROSECONDS = (
    rf"^-?(?:(?:\d{{1,15}}|[0-8]\d{{15}}){_FRACTION}"
    rf"|[0-8]{_FRACTION}[eE]\+?15|\d{_FRACTION}[eE](?:[+-]?0?\d|\+?1[0-4]))$"
)
"""Numbers below 9e15, with or without an exponent."""


class TraceEvent(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Raw = Raw(b"null")
    """Microseconds, kept as digits: a float loses the nanoseconds of a time since the epoch."""
    dur: float | None = None
    args: Raw = Raw(b"{}")


class DeviceProperties(Struct, rename="camel"):
    id: Id = None
    name: str | None = None
    total_global_mem: Id = None
    compute_major: Id = None
    compute_minor: Id = None
    num_sms: Id = None
    max_threads_per_multiprocessor: Id = None


class ProcessGroup(Struct):
    pg_name: str | int | None = None
    ranks: list[int] | str | None = None


class DistributedInfo(Struct):
    rank: Id = None
    world_size: Id = None
    pg_config: list[ProcessGroup] = []


class OtherData(Struct):
    generator: str | None = None


class TraceHeader(Struct):
    """The top-level fields. The host name and the trace's path are deliberately omitted."""

    devices: list[DeviceProperties] = field(name="deviceProperties", default_factory=list)
    job: DistributedInfo = field(name="distributedInfo", default_factory=DistributedInfo)
    base_ns: Id = field(name="baseTimeNanoseconds", default=None)
    record_shapes: bool = False
    with_stack: bool = False
    profile_memory: bool = False
    hip_runtime_version: Id = None
    other: OtherData = field(name="otherData", default_factory=OtherData)
    recording: Raw = field(name="nsysan", default=Raw())


class CallArguments(Struct, gc=False):
    correlation: Id = None


class GpuArguments(CallArguments):
    device: Id = None
    context: Id = None
    stream: Id = None


class TransferArguments(GpuArguments):
    bytes: Id = None
    direction: str | int | None = field(name="copy kind", default=None)
    source: str | int | None = field(name="src kind", default=None)
    destination: str | int | None = field(name="dst kind", default=None)


class SyncArguments(GpuArguments):
    wait_on_stream: Id = None
    wait_on_cuda_event_record_corr_id: Id = None
    wait_on_cuda_event_id: Id = None
    event_id: Id = None


class KernelArguments(GpuArguments):
    grid: tuple[Id, Id, Id] = (None, None, None)
    block: tuple[Id, Id, Id] = (None, None, None)
    registers: Id = field(name="registers per thread", default=None)
    shared_bytes: Id = field(name="shared memory", default=None)
    graph_node: Id = field(name="graph node id", default=None)
    collective: str | None = field(name="Collective name", default=None)
    full_name: str | None = field(name="full name", default=None)
    """`nsysan timeline` writes the short name as the event's name, and the full name here."""


class CollectiveArguments(Struct, gc=False):
    correlation: Id = None
    name: str | None = field(name="Collective name", default=None)
    elements_in: Id = field(name="In msg nelems", default=None)
    elements_out: Id = field(name="Out msg nelems", default=None)
    dtype: str | None = None
    group: str | None = field(name="Process Group Name", default=None)
    group_size: Id = field(name="Group size", default=None)
    group_ranks: str | None = field(name="Process Group Ranks", default=None)
    source: Id = field(name="Src Rank", default=None)
    destination: Id = field(name="Dst Rank", default=None)


class OperatorArguments(Struct, gc=False):
    dims: Raw = field(name="Input Dims", default=Raw())
    old_dims: Raw = field(name="Input dims", default=Raw())
    types: Raw = field(name="Input type", default=Raw())
    values: Raw = field(name="Concrete Inputs", default=Raw())
    sequence: Id = field(name="Sequence number", default=None)
    forward_thread: Id = field(name="Fwd thread id", default=None)
    call_stack: str | None = field(name="Call stack", default=None)


class MemoryArguments(Struct, gc=False):
    device_type: Id = field(name="Device Type", default=None)
    device: Id = field(name="Device Id", default=None)
    bytes: Id = field(name="Bytes", default=None)
    address: int | None = field(name="Addr", default=None)
    allocated: Id = field(name="Total Allocated", default=None)
    reserved: Id = field(name="Total Reserved", default=None)


def decode_list[S: Struct](data: bytes, kind: type[S]) -> list[S]:
    """Decode an array of objects, treating a field of an unexpected type as absent."""
    try:
        return _get_decoder(kind).decode(data)  # type: ignore[no-any-return]
    except msgspec.ValidationError:
        return [_decode_leniently(item, kind) for item in msgspec.json.decode(data, type=list[Raw])]


def _decode_leniently[S: Struct](data: Raw, kind: type[S]) -> S:
    """Decode an object field by field."""
    with suppress(msgspec.ValidationError):
        return msgspec.json.decode(data, type=kind, strict=False)
    try:
        return from_fields(msgspec.json.decode(data, type=dict[str, Raw]), kind)
    except msgspec.ValidationError:
        return kind()


def from_fields[S: Struct](fields: dict[str, Raw], kind: type[S]) -> S:
    """Decode `fields` into a `kind`; a missing or invalid one keeps its default."""
    values = {}
    for each in _fields(kind):
        if each.encode_name in fields:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                raw = fields[each.encode_name]
                values[each.name] = msgspec.json.decode(raw, type=each.type, strict=False)
    return kind(**values)


_fields = cache(msgspec.structs.fields)


@cache
def _get_decoder(kind: type[Struct]) -> "msgspec.json.Decoder[Any]":
    """Return a cached, non-strict decoder for a JSON list of `kind`."""
    return msgspec.json.Decoder(list[kind], strict=False)  # type: ignore[valid-type]


def decode_arguments[S: Struct](events: Sequence[TraceEvent], kind: type[S]) -> list[S]:
    """Decode the `args` of each event as `kind`."""
    return decode_list(b"[%b]" % b",".join([event.args for event in events]), kind)


def parse_spans(
    events: Sequence[TraceEvent], *, is_instant: bool = False
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the starts and ends in nanoseconds. A start is INVALID if either time is."""
    starts = _parse_timestamps(events)
    lengths = np.array([0 if is_instant else event.dur for event in events], np.float64)
    valid = (starts != INVALID) & (lengths >= 0) & (lengths < MAX_DURATION_NS / 1000)
    ends = starts + np.rint(np.where(valid, lengths, 0) * 1000).astype(np.int64)
    return np.where(valid, starts, INVALID), ends


def _parse_timestamps(events: Sequence[TraceEvent]) -> NDArray[np.int64]:
    """Return each `ts` in nanoseconds, parsed as a decimal because a float would round it."""
    # A NUL cannot occur in JSON, so it separates the values whatever they are.
    joined = b"\0".join([event.ts for event in events]).replace(b'"', b"")
    texts = pc.split_pattern(pa.array([joined], pa.binary()), b"\0").flatten()
    valid = pc.match_substring_regex(texts, _MICROSECONDS)
    digits = pc.if_else(valid, texts, b"0").cast(pa.string())
    fine = digits.cast(pa.decimal128(38, 20), safe=False)
    exact = pc.round(fine, 3).cast(pa.decimal128(38, 3))
    # A decimal is stored as its digits in a 128-bit integer, here the nanoseconds; low half first.
    nanoseconds = np.frombuffer(exact.buffers()[1], np.int64, 2 * len(exact))[::2]
    return np.where(valid.to_numpy(zero_copy_only=False), nanoseconds, INVALID)
