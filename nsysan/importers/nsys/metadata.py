"""How an Nsight Systems capture was made, and whether it went well.

The file also holds the environment, host names, paths and command lines, some of them inside its
diagnostics. So settings come from an allow-list, and diagnostics are restated, never quoted.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from nscommon.diagnostics import DROPPED_RECORDS, AnalysisWarning, register_warning_code
from nscommon.io.sqlite import Database
from nscommon.profile import Metadata, RecordedRank
from nscommon.units import MAX_DURATION_NS
from nsysan.importers.nsys.identifiers import split_global_id
from nsysan.importers.nsys.report import find_stale_export
from nsysan.importers.recording import parse_recording
from nsysan.importers.vocabulary import get_nsys_capture

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "PMIX_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
"""A rank and its world size. Launchers nest, so the innermost comes first."""
_NUMBERED_VARIABLE = re.compile(r'(?:^|[;\n])(\w+)="?(\d{1,9})"?(?=$|[;\n])')
_ENVIRONMENTS = {
    "TARGET_INFO_SYSTEM_ENV": "DeviceEnvironment",
    "META_DATA_CAPTURE": "%ENVIRONMENT_VARIABLE",
}
_MPI_THREAD_NAME = re.compile(r"MPI Rank (\d{1,9})")


def _read_ranks(database: Database) -> dict[int, RecordedRank]:
    """Return each process's rank, from MPI tracing or else from the launcher's variables."""
    launched = _read_launcher_rank(database)
    if by_mpi := _read_mpi_ranks(database):
        # The launcher's world is MPI's only if it numbered one of these processes.
        size = launched.world_size if launched and launched.rank in by_mpi.values() else None
        size = size if size and size > max(by_mpi.values()) else None
        return {pid: RecordedRank(rank, size) for pid, rank in by_mpi.items()}
    # The environment is that of nsys itself, so it cannot tell several workers apart.
    workers = {
        pid for (pid,) in database.read_rows("TARGET_INFO_CUDA_STREAM", processId=int) if pid
    }
    return dict.fromkeys(workers, launched) if launched and len(workers) == 1 else {}


def _read_mpi_ranks(database: Database) -> dict[int, int]:
    """Map each PID to its MPI rank, from `MPI_RANKS` or else from thread names."""
    ranks = database.read_rows("MPI_RANKS", globalTid=int, rank=int)
    if not ranks:  # Older versions name the thread that called MPI_Init.
        threads = database.read_rows("ThreadNames", globalTid=int, nameId=int)
        names = database.read_strings("StringIds", "id", {name for _, name in threads})
        named = ((tid, _MPI_THREAD_NAME.fullmatch(names.get(name, ""))) for tid, name in threads)
        ranks = [(tid, int(match[1])) for tid, match in named if match]
    return {split_global_id(tid)[0]: rank for tid, rank in ranks if None not in (tid, rank)}


def _read_launcher_rank(database: Database) -> RecordedRank | None:
    """Read the rank and world size, and nothing else, from the recorded environment."""
    numbers: dict[str, int] = {}
    for table, key in _ENVIRONMENTS.items():
        if {"name", "value"} <= database.get_columns(table):
            sql = f"SELECT CAST(value AS TEXT) FROM {table} WHERE name LIKE ?"
            for (text,) in database.run_query(sql, [key]):
                numbers |= {name: int(n) for name, n in _NUMBERED_VARIABLE.findall(text or "")}
    for rank, size in _RANK_VARIABLES:
        if rank in numbers:
            return RecordedRank(numbers[rank], numbers.get(size))
    return None


_SETTINGS = {
    "CAPTURE_EVENT_TYPE": "traced",
    "CUDA_GRAPH_TRACE_OPTIONS:MODE": "graph_trace",
    "PROCESS_0:CUDA_SKIP_SOME_API_CALLS": "skips_some_calls",
    # Where a capture has both, this one holds, so it comes last.
    "CUDA_SKIP_SOME_API_CALLS": "skips_some_calls",
    "RATE_HZ": "cpu_sampling_hz",
    "COLLECT_GPU_MEMORY_USAGE": "gpu_memory_usage",
}
_VERSION, _NORMALIZED, _SHIFT = (
    "EXPORT_PRODUCT_VERSION",
    "EXPORT_PARAM_TIME_NORMALIZE",
    "EXPORT_PARAM_TIME_SHIFT",
)
_SESSION = "PROFILING_SESSION_UUID"
_SAFE_VALUE = re.compile(r"[\w.+-]{1,40}")
_WARNING, _ERROR = 2, 3
_CUPTI_ERROR = re.compile(r"CUPTI_ERROR_[A-Z_]+")
_CUDA_FAILED = re.compile(r"(?:CUDA|CUPTI) (?:injection|profiling|trac\w+)[\w ]{0,30} failed")
_DROPPED = re.compile(r"\b(?:dropped|lost|overflow\w*|incomplete|discarded)\b", re.IGNORECASE)
_ABOUT_GPU_WORK = re.compile(r"CUDA|CUPTI|NVTX")
_DRIVER = re.compile(r"driver version \(([\d.]+)\) is not supported")
_HINTS = {
    "might have not been started": "CUDA tracing may not have started",
    "No CUDA events collected": "nsys saw no CUDA events",
    "Zero CUDA events": "nsys saw no CUDA events",
}

_TRACING_FAILED = register_warning_code(
    "tracing_failed", "The profiler reported that CUDA tracing failed.", decisive=True
)
_UNPROCESSED_RECORDS = register_warning_code(
    "unprocessed_records", "Nsight Systems failed while it wrote the report.", decisive=True
)
_POSSIBLY_INCOMPLETE = register_warning_code(
    "possibly_incomplete", "The capture ended before the last GPU records were collected."
)


def _read_settings(
    database: Database, tables: Iterable[str], names: Iterable[str]
) -> dict[str, str]:
    """Read the settings in `names`. The values of a repeated name are joined with commas."""
    allowed = list(names)
    values: dict[str, set[str]] = {}
    for table in tables:
        if {"name", "value"} <= database.get_columns(table):
            marks = ",".join("?" * len(allowed))
            sql = f"SELECT name, CAST(value AS TEXT) FROM {table} WHERE name IN ({marks})"
            for name, value in database.run_query(sql, allowed):
                if _SAFE_VALUE.fullmatch(value or ""):
                    values.setdefault(name, set()).add(value)
    return {name: ",".join(sorted(distinct)) for name, distinct in values.items()}


def _read_export_settings(database: Database) -> dict[str, str]:
    """Return the export's version and its timestamp normalization and shift."""
    tables = ("META_DATA_EXPORT", "EXPORT_META_DATA")
    return _read_settings(database, tables, (_VERSION, _NORMALIZED, _SHIFT))


def _read_start_epoch_ns(database: Database) -> int | None:
    starts = database.read_rows("TARGET_INFO_SESSION_START_TIME", utcEpochNs=int)
    return next((start for (start,) in starts if start), None)


def read_time_origin(database: Database) -> int:
    """Return the capture's start: zero, unless --ts-normalize or --ts-shift moved it."""
    export = _read_export_settings(database)
    shift = export.get(_SHIFT, "0")
    origin_ns = int(shift) if re.fullmatch(r"-?\d{1,19}", shift) else 0
    if export.get(_NORMALIZED) == "true":
        origin_ns += _read_start_epoch_ns(database) or 0
    return origin_ns if abs(origin_ns) < 2**62 else 0


def read_metadata(database: Database, warnings: Iterable[AnalysisWarning]) -> Metadata:
    """Read the metadata that is safe to show."""
    version = ".".join(_read_export_settings(database).get(_VERSION, "").split(".")[:3])
    capture = _read_settings(database, ["META_DATA_CAPTURE"], _SETTINGS)
    platform = _read_platform(database)
    session = _read_settings(database, ["META_DATA_CAPTURE"], [_SESSION]).get(_SESSION)
    durations = [d for (d,) in database.read_rows("ANALYSIS_DETAILS", duration=int) if d]
    diagnostics = [
        (severity, text)
        for severity, text in database.read_rows("DIAGNOSTIC_EVENT", severity=int, text=str)
        if severity in (_WARNING, _ERROR) and text
    ]
    recordings = database.read_rows("NSYSAN_RECORDING", json=str)
    return Metadata(
        kind="timeline",
        format="Nsight Systems export",
        # The file gives the version that exported it, not the one that recorded it.
        tool=f"Nsight Systems {version} (exporter)" if version else "Nsight Systems",
        duration_ns=max((d for d in durations if 0 < d < MAX_DURATION_NS), default=None),
        settings={key: capture[name] for name, key in _SETTINGS.items() if name in capture},
        warnings=(
            *find_stale_export(database.file, session),
            *_translate_diagnostics(database, diagnostics),
            *warnings,
        ),
        hints=tuple(dict.fromkeys(_extract_hints(text for _, text in diagnostics))),
        capture=get_nsys_capture(platform),
        platform=platform,
        start_epoch_ns=_read_start_epoch_ns(database),
        began_mid_run=_has_delayed_start(database),
        ranks=_read_ranks(database),
        recording=next((parse_recording(text.encode()) for (text,) in recordings if text), None),
    )


def _read_platform(database: Database) -> Literal["linux", "windows"] | None:
    """Return the platform on which the program ran, which may not be the exporter's."""
    tables = ("TARGET_INFO_SYSTEM_ENV", "META_DATA_CAPTURE")
    names = _read_settings(database, tables, ("SoftwarePlatform", "DEVICE_TYPE")).values()
    if not names:
        return None
    return "windows" if any(name.startswith("Windows") for name in names) else "linux"


def _has_delayed_start(database: Database) -> bool:
    """Detect a capture range or a delay from its effects, since the settings record neither."""
    origin_ns = read_time_origin(database)
    for time, text in database.read_rows("DIAGNOSTIC_EVENT", timestamp=int, text=str):
        if time is not None and time < origin_ns and "CUDA injection initialized" in (text or ""):
            return True
    calls = "CUPTI_ACTIVITY_KIND_RUNTIME"
    if not {"start", "nameId"} <= database.get_columns(calls):
        return False
    # A range that cudaProfilerStart opens holds only the driver's half of that call.
    first = database.run_query(
        f"SELECT nameId FROM (SELECT start, nameId FROM {calls} LIMIT 1000) ORDER BY start LIMIT 1"
    )
    names = database.read_strings("StringIds", "id", [name_id for (name_id,) in first])
    return "cuProfilerStart" in names.values()


def _translate_diagnostics(
    database: Database, diagnostics: list[tuple[int, str]]
) -> Iterator[AnalysisWarning]:
    """Yield warnings for the (severity, text) messages that imply lost GPU work."""
    texts = [text for _, text in diagnostics]
    errors = sorted({code for text in texts for code in _CUPTI_ERROR.findall(text)})
    if errors or any(_CUDA_FAILED.search(text) for level, text in diagnostics if level == _ERROR):
        codes = f" with {', '.join(errors)}" if errors else ""
        yield _TRACING_FAILED(
            f"CUDA tracing failed{codes}, so GPU work may be missing.",
            "Record again with an Nsight Systems that supports this GPU and driver.",
        )
    if any("Error when processing events" in text for text in texts):
        yield _UNPROCESSED_RECORDS(
            "Nsight Systems failed to process some of what it recorded, so calls and GPU work may "
            "be missing.",
            "Record again with a newer Nsight Systems, or with --trace=cuda alone.",
        )
    elif any(_DROPPED.search(text) and _ABOUT_GPU_WORK.search(text) for text in texts):
        yield DROPPED_RECORDS(
            "The profiler dropped records, so the GPU may have been busier than shown.",
            "Reduce the capture duration, or add --cuda-flush-interval=1000.",
        )
    elif any("Not all CUDA events" in text for text in texts) and not _has_final_flush(database):
        yield _POSSIBLY_INCOMPLETE(
            "The capture ended while the program ran, so its last GPU work may be missing.",
            "Let the program exit, or end the capture with cudaProfilerStop().",
        )


def _has_final_flush(database: Database) -> bool:
    """Return True if buffers were flushed on stop. nsys warns about every capture range anyway."""
    if "nameId" not in database.get_columns("PROFILER_OVERHEAD"):
        return False
    used = database.run_query("SELECT DISTINCT nameId FROM PROFILER_OVERHEAD")
    names = database.read_strings("StringIds", "id", [name_id for (name_id,) in used])
    return any(re.search("flush on.*stop", name, re.IGNORECASE) for name in names.values())


def _extract_hints(texts: Iterable[str]) -> Iterator[str]:
    """Yield the reasons for missing CUDA data that nsys's diagnostics give."""
    for text in texts:
        if driver := _DRIVER.search(text):
            yield f"this nsys does not support CUDA driver {driver[1]}"
        elif text.startswith(("CUDA", "No CUDA", "Zero CUDA")):
            yield from (hint for phrase, hint in _HINTS.items() if phrase in text)
