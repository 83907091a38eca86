"""nvprof's databases (`.nvvp`, `.nvprof`). One holds one process, with times since 1970."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files

import numpy as np
import pandas as pd
import pycxxfilt

from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.io.sqlite import NULL, Database
from nscommon.profile import Metadata, Profile
from nscommon.units import MAX_DURATION_NS
from nsysan.importers import vocabulary
from nsysan.importers.columns import to_categorical
from nsysan.importers.tables import (
    LAUNCH_SHAPE,
    ColumnMapping,
    Int64Array,
    TableMapping,
    TableSource,
    build_streams_frame,
    map_constant,
    map_enum,
    map_integer,
    to_nullable_ids,
)

_CUPTI = "CUPTI_ACTIVITY_KIND_"
_MEMORY_KINDS = dict(enumerate(vocabulary.MEMORY_KINDS, 1))
# Counter kinds of unified memory that are migrations, as copy kinds.
_MIGRATIONS = {1: 11, 2: 12, 8: 13}
_TO_DEVICE = 1
_OVERHEAD = {
    1: "Driver JIT compiler",
    1 << 16: "CUPTI buffer flush",
    2 << 16: "CUPTI instrumentation",
    3 << 16: "CUPTI resource management",
    4 << 16: "Runtime-triggered module loading",
    5 << 16: "Lazy function loading",
    6 << 16: "Command buffer full",
    7 << 16: "CUPTI buffer request",
}
_MARKER_START, _MARKER_END = 2, 4
_UNSIGNED = 0xFFFFFFFF  # Thread ids are stored signed.
_TIMED = ("RUNTIME", "DRIVER", "CONCURRENT_KERNEL", "KERNEL", "MEMCPY", "MEMSET", "OVERHEAD")

_SERIALIZED_KERNELS = register_warning_code(
    "serialized_kernels", "nvprof ran the kernels one at a time, to collect metrics.", decisive=True
)


def load_nvprof(database: Database) -> Profile:
    """Open a database. Times count from its first record."""
    origin_ns = _find_time_origin(database)
    pid = _find_pid(database)
    ranges, unclosed = _read_ranges(database, origin_ns)
    frames = {
        "devices": _read_devices(database),
        "streams": _read_streams(database, pid),
        "ranges": ranges,
    }
    source = TableSource(
        database,
        _build_table_mappings(database, pid),
        frames,
        origin_ns,
        ("threadId", lambda thread: (pid, thread & _UNSIGNED)),
    )
    source.dropped["ranges"] = unclosed
    metadata = Metadata(
        kind="timeline",
        format="nvprof database",
        tool="nvprof",
        settings={"skips_some_calls": "false"},
        warnings=tuple(_find_warnings(database)),
        start_epoch_ns=origin_ns or None,
    )
    return Profile(database.file.display_path, metadata, source)


def _select_first(database: Database, table: str, column: str, select: str) -> int | None:
    """Return the SQL expression `select` over rows with `column` > 0, or None."""
    if column not in database.get_columns(_CUPTI + table):
        return None
    rows = database.run_query(f"SELECT {select} FROM {_CUPTI}{table} WHERE {column} > 0 LIMIT 1")
    return rows[0][0] if rows and isinstance(rows[0][0], int) else None


def _find_time_origin(database: Database) -> int:
    """Return the earliest positive timestamp, or 0 if there is none."""
    firsts = [_select_first(database, table, "start", "min(start)") for table in _TIMED]
    firsts.append(_select_first(database, "UNIFIED_MEMORY_COUNTER", "start", "min(start)"))
    firsts.append(_select_first(database, "MARKER", "timestamp", "min(timestamp)"))
    return min((first for first in firsts if first), default=0)


def _find_pid(database: Database) -> int:
    """Return the process ID of the first runtime or driver call, or -1."""
    pids = (
        _select_first(database, table, "processId", "processId") for table in ("RUNTIME", "DRIVER")
    )
    return next((pid for pid in pids if pid and pid < 2**31), -1)


def _find_warnings(database: Database) -> Iterator[AnalysisWarning]:
    """Warn if nvprof ran the kernels one at a time."""
    if _select_first(database, "KERNEL", "start", "start"):
        yield _SERIALIZED_KERNELS(
            "nvprof ran these kernels one at a time, as it does to collect metrics. The gaps "
            "between them are mostly the profiler's.",
            "Record the timeline without --metrics, --events or --analysis-metrics.",
        )


@cache
def _load_callback_names(table: str) -> dict[int, str]:
    """Map CUPTI callback IDs to API names; `table` is "RUNTIME" or "DRIVER"."""
    lines = files(__package__).joinpath("cupti_callbacks.tsv").read_text("ascii").splitlines()
    rows = (line.split("\t") for line in lines if line.startswith(table))
    return {int(callback): name for _, callback, name in rows}


def _demangle_name(name: str) -> str:
    """Demangle a C++ name; return any other or invalid `name` unchanged."""
    try:
        return (name.startswith("_Z") and pycxxfilt.demangle(name)) or name
    except ValueError:
        return name


def _parse_owner(object_ids: pd.Categorical, position: int) -> pd.arrays.IntegerArray:
    """Extract the pid (`position` 0) or tid (1) from little-endian object IDs. Zero is missing."""
    owners = [struct.unpack_from("<II", blob.ljust(8, b"\0")) for blob in object_ids.categories]
    ids = np.array([owner[position] or NULL for owner in owners], np.int64)
    return to_nullable_ids(ids[object_ids.codes], small=position == 0)


def _select_migration_gpu(
    kind: Int64Array, source: Int64Array, destination: Int64Array
) -> pd.arrays.IntegerArray:
    """Return `destination` for migrations to a GPU, and `source` for the others."""
    return to_nullable_ids(np.where(kind == _TO_DEVICE, destination, source), small=True)


def _build_table_mappings(database: Database, pid: int) -> Mapping[str, Sequence[TableMapping]]:
    """Map each frame's name to the nvprof tables and columns that fill it."""

    def lookup_kernel_names(ids: list[int]) -> dict[int, str]:
        strings = database.read_strings("StringTable", "_id_", ids)
        return {i: _demangle_name(strings.get(i, "(unnamed)")) for i in ids}

    def map_calls(table: str) -> TableMapping:
        def lookup_names(ids: list[int]) -> dict[int, str]:
            return {i: _load_callback_names(table).get(i, f"{table.lower()} call {i}") for i in ids}

        fields = {
            "pid": process,
            "tid": ColumnMapping(lambda ids: to_nullable_ids(ids & _UNSIGNED), ("threadId",)),
            "correlation_id": map_integer("correlationId"),
            "name": ColumnMapping(lambda ids: to_categorical(ids, lookup_names), ("cbid",)),
            "return_value": map_integer("returnValue", small=True),
        }
        return TableMapping(_CUPTI + table, fields)

    def map_copy(column: str, directions: Mapping[int, str]) -> dict[str, ColumnMapping]:
        names = {kind: vocabulary.format_copy_name(to) for kind, to in directions.items()}
        return {
            "name": map_enum(column, names, vocabulary.format_copy_name(None)),
            "direction": map_enum(column, directions),
            "source_memory": map_enum("srcKind", _MEMORY_KINDS),
            "destination_memory": map_enum("dstKind", _MEMORY_KINDS),
        }

    process = ColumnMapping(lambda absent: to_nullable_ids(np.full(len(absent), pid), small=True))
    on_gpu = {
        "device": map_integer("deviceId", small=True),
        "pid": process,
        "stream": map_integer("streamId", small=True),
        "correlation_id": map_integer("correlationId"),
        "context": map_integer("contextId", small=True),
        "bytes": map_integer("bytes"),
    }
    kernel = on_gpu | LAUNCH_SHAPE
    kernel["name"] = ColumnMapping(lambda ids: to_categorical(ids, lookup_kernel_names), ("name",))
    memset = {"name": map_constant(vocabulary.MEMSET)}
    memset["destination_memory"] = map_enum("memoryKind", _MEMORY_KINDS)
    migration = {
        **map_copy("counterKind", {k: vocabulary.DIRECTIONS[to] for k, to in _MIGRATIONS.items()}),
        "device": ColumnMapping(_select_migration_gpu, ("counterKind", "srcId", "dstId")),
        "pid": process,
        "bytes": map_integer("value"),
        "migration_cause": map_enum("flags", vocabulary.MIGRATION_CAUSES),
    }
    kinds = {
        i: kind for i, n in _OVERHEAD.items() if (kind := vocabulary.classify_cuda_overhead(n))
    }
    overhead = {
        "pid": ColumnMapping(lambda owners: _parse_owner(owners, 0), (), ("objectId",)),
        "tid": ColumnMapping(lambda owners: _parse_owner(owners, 1), (), ("objectId",)),
        "name": map_enum("overheadKind", _OVERHEAD, "Unknown"),
        "kind": map_enum("overheadKind", kinds),
    }
    is_cudas = f"overheadKind IN {tuple(kinds)}"
    return {
        "kernels": [
            TableMapping(_CUPTI + table, kernel) for table in ("CONCURRENT_KERNEL", "KERNEL")
        ],
        "transfers": [
            TableMapping(_CUPTI + "MEMCPY", on_gpu | map_copy("copyKind", vocabulary.DIRECTIONS)),
            TableMapping(_CUPTI + "MEMCPY2", on_gpu | map_copy("copyKind", vocabulary.DIRECTIONS)),
            TableMapping(_CUPTI + "MEMSET", on_gpu | memset),
            TableMapping(
                _CUPTI + "UNIFIED_MEMORY_COUNTER", migration, f"counterKind IN {tuple(_MIGRATIONS)}"
            ),
        ],
        "graphs": [
            TableMapping(_CUPTI + "GRAPH_TRACE", on_gpu | {"graph_id": map_integer("graphId")})
        ],
        "api_calls": [map_calls("RUNTIME"), map_calls("DRIVER")],
        "events": [
            TableMapping(
                _CUPTI + "CUDA_EVENT", on_gpu | {"event_id": map_integer("eventId")}, timed=False
            )
        ],
        "syncs": [
            TableMapping(
                _CUPTI + "SYNCHRONIZATION", on_gpu | {"event_id": map_integer("cudaEventId")}
            )
        ],
        "profiler_overhead": [TableMapping(_CUPTI + "OVERHEAD", overhead, f"NOT {is_cudas}")],
        "cuda_overhead": [TableMapping(_CUPTI + "OVERHEAD", overhead, is_cudas)],
    }


def _read_devices(database: Database) -> pd.DataFrame:
    rows = database.read_rows(
        _CUPTI + "DEVICE",
        id=int,
        name=int,
        computeCapabilityMajor=int,
        computeCapabilityMinor=int,
        numMultiprocessors=int,
        globalMemorySize=int,
        globalMemoryBandwidth=int,
    )
    names = database.read_strings("StringTable", "_id_", [row[1] for row in rows])
    devices = {
        gpu: {
            "device": gpu,
            "cuda_number": gpu,
            "name": names.get(name),
            "compute_capability": f"{major}.{minor}",
            "sm_count": sms,
            "memory_bytes": memory,
            "peak_bytes_per_second": kilobytes and kilobytes * 1000,
        }
        for gpu, name, major, minor, sms, memory, kilobytes in rows
        if gpu is not None and 0 <= gpu < 2**31
    }
    return pd.DataFrame(list(devices.values()), dtype=object)


def _read_streams(database: Database, pid: int) -> pd.DataFrame:
    flags = database.read_rows(_CUPTI + "STREAM", streamId=int, contextId=int, flag=int)
    streams = {
        (pid, stream): (vocabulary.STREAM_KINDS.get(flag), context)
        for stream, context, flag in flags
    }
    defaults = database.read_rows(_CUPTI + "CONTEXT", nullStreamId=int, contextId=int)
    streams |= {(pid, stream): ("default", context) for stream, context in defaults}
    return build_streams_frame(streams)


def _read_ranges(database: Database, origin_ns: int) -> tuple[pd.DataFrame, int]:
    """Pair NVTX start and end markers into ranges. Also return how many never ended."""
    table = _CUPTI + "MARKER"
    if table not in database.tables:
        return pd.DataFrame(), 0
    columns = [
        c
        for c in ("flags", "timestamp", "id", "name", "domain")
        if c in database.get_columns(table)
    ]
    integers, blobs = database.read_columns(table, columns, ["objectId"])
    markers = pd.DataFrame(integers).reindex(
        columns=["flags", "timestamp", "id", "name", "domain"], fill_value=0
    )
    markers["pid"], markers["tid"] = (
        _parse_owner(blobs["objectId"], position) for position in (0, 1)
    )
    markers["timestamp"] -= origin_ns
    markers = markers[markers["timestamp"].between(0, MAX_DURATION_NS)]
    starts = markers[markers["flags"] & _MARKER_START > 0]
    ends = markers[markers["flags"] & _MARKER_END > 0].drop_duplicates("id")
    pairs = starts.merge(ends, on="id", suffixes=("", "_end"))
    pairs = pairs[pairs["timestamp_end"] >= pairs["timestamp"]]

    def lookup_strings(ids: list[int], otherwise: str | None) -> dict[int, str | None]:
        strings = database.read_strings(
            "StringTable", "_id_", filter(None, ids)
        )  # 0 is "-- null --".
        return {i: strings.get(i, otherwise) for i in ids}

    ranges = pd.DataFrame(
        {
            "start_ns": pairs["timestamp"],
            "end_ns": pairs["timestamp_end"],
            "pid": pairs["pid"],
            "tid": pairs["tid"],
            "end_tid": pairs["tid_end"],
            "name": to_categorical(
                pairs["name"].to_numpy(), lambda ids: lookup_strings(ids, "(unnamed)")
            ),
            "domain": to_categorical(
                pairs["domain"].to_numpy(), lambda ids: lookup_strings(ids, None)
            ),
        }
    )
    return ranges, len(starts) - len(pairs)
