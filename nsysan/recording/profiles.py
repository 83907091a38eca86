"""Turns a profiler's raw output into a profile that carries the measurements, and no secrets."""

import gzip
import json
import re
import shutil
import sqlite3
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from nscommon.output import OutputKind, write_atomically
from nsysan.recording.injected.protocol import Measurement

_APPLICATION_ID = b"NSYA"
"""SQLite stores it at byte 68 of the file."""
TRACE = OutputKind("recording", re.compile(rb'\{"nsysan":'), (".json", ".json.gz"))
EXPORT = OutputKind(
    "recording", re.compile(rb"SQLite format 3.{53}" + _APPLICATION_ID, re.DOTALL), (".sqlite",)
)

_LOCATION_ROLES = ("model", "optimizer", "data_loader", "framework", "forward", "backward")
_INJECTED_FRAME = re.compile(
    rb'\{\s*"ph":\s*"X",\s*"cat":\s*"python_function",\s*"name":\s*"[^"]*_nsysan_injected/'
    rb"[^{}]*\{[^{}]*\}\s*\},"
)
_PRIVATE_VALUE = re.compile(rb'("host_name":\s*"|"CallFrom":\s*"(?=_nsysan_injected/))[^"]*')
_ABSOLUTE_DIRECTORY = re.compile(rb'"/(?:(?:[^"/\n]+/)*?(?:site|dist)-packages/|(?:[^"/\n]+/)+)')
_SCRUB_STATEMENTS = (
    # An environment is stored as one string, whose variables are separated by NUL.
    "UPDATE StringIds SET value = '' WHERE instr(CAST(value AS BLOB), x'00')",
    # The program's output.
    "UPDATE StringIds SET value = '' WHERE id IN (SELECT contentId FROM ProcessStreams)",
    "UPDATE StringIds SET value = '' WHERE id IN (SELECT contentId FROM ANALYSIS_FILE)",
    "DELETE FROM TARGET_INFO_SYSTEM_ENV WHERE name IN ('DeviceEnvironment', 'Hostname')",
    "DELETE FROM META_DATA_CAPTURE WHERE name LIKE '%ENVIRONMENT%' OR name LIKE '%ARGUMENT%'"
    " OR name LIKE '%WORKING_DIR' OR name LIKE '%COMMAND' OR name = 'DEVICE_DISPLAY_NAME'",
    "DELETE FROM META_DATA_EXPORT WHERE name LIKE '%PATH%' OR name LIKE '%HOST'"
    " OR name LIKE '%USER'",
)


def compute_step_ns(measurements: Sequence[Measurement]) -> int:
    """Return the mean step time of the slowest rank."""
    return round(max(statistics.fmean(each.durations_ns) for each in measurements))


def encode_recording(measurement: Measurement, step_ns: int, step_count: int) -> str:
    """Return the JSON that the importers read as `Profile.recording`."""
    call_sites = measurement.observations.call_sites
    locations = {
        role: asdict(call_sites[role][0]) for role in _LOCATION_ROLES if call_sites.get(role)
    }
    return json.dumps(
        {
            "step_ns": step_ns,
            "step_count": step_count,
            "framework": measurement.observations.framework,
            "locations": locations,
        }
    )


def write_trace(raw_path: Path, recording: str, output_path: Path) -> None:
    """Write a PyTorch trace without our own stack frames, the host name and absolute paths."""
    trace = _INJECTED_FRAME.sub(b"", raw_path.read_bytes())
    trace = _ABSOLUTE_DIRECTORY.sub(b'"', _PRIVATE_VALUE.sub(rb"\1", trace))
    trace = b'{"nsysan": %b,%b' % (recording.encode(), trace.partition(b"{")[2])
    with write_atomically(output_path) as temporary_path:
        is_compressed = output_path.suffix == ".gz"
        temporary_path.write_bytes(gzip.compress(trace, 3) if is_compressed else trace)


def write_export(raw_path: Path, recording: str | None, output_path: Path) -> None:
    """Write an nsys export without the environment, the command line and the program's output."""
    with closing(sqlite3.connect(raw_path, autocommit=True)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        for statement in _SCRUB_STATEMENTS:
            if tables >= set(re.findall(r"(?:UPDATE|FROM) (\w+)", statement)):
                database.execute(statement)
        if recording:
            database.execute("CREATE TABLE NSYSAN_RECORDING AS SELECT ? AS json", [recording])
        database.execute(f"PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)}")
        # Deleted values stay in free pages until the file is rebuilt.
        database.execute("VACUUM")
    with write_atomically(output_path) as temporary_path:
        shutil.copyfile(raw_path, temporary_path)
