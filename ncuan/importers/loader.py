"""Loads any file of counters as a `Profile`. The format is detected by content."""

import re
from collections.abc import Callable
from pathlib import PurePath

from ncuan.importers.assemble import ParsedText, ProfilerLog, convert_to_profile, read_log
from ncuan.importers.long_table import read_long_table
from ncuan.importers.nvprof import read_metric_text, read_timings
from ncuan.importers.text_pages import PAGE, read_text_pages
from ncuan.importers.wide_table import read_raw_page, read_wide_table
from ncuan.model.commands import build_overhead_command
from nscommon.errors import UnreadableInput
from nscommon.io.files import UNKNOWN_FORMAT, InputFile
from nscommon.io.text import contains_line, read_text
from nscommon.output import StrPath
from nscommon.profile import Profile

_NSYS_STATS = re.compile(r"Total Time \(ns\)|Start \(ns\)")
_NVPROF = re.compile(r"==\d+== (?:NVPROF|Profiling)")
_MAX_UNSCREENED_BYTES = 2**22
"""A larger file is parsed only if it matches `_SIGNATURE`, so that a log is rejected quickly."""
_SIGNATURE = (
    r"[a-z0-9]__\w+\.(?:sum|avg|min|max|ratio|pct)|(?:launch|device)__\w|(?:elapsed|active)\.max"
    r"|(?:metric|event)[ _\xa0\xc2]+name[^=:]*(?:value|avg|average)|, context \d+, stream \d"
    r"|==\d+== (?:nvprof|profiling)|flop_count_|dram_(?:read|write)_|achieved_occupancy"
    r"|(?:duration|throughput|cycles|start|total time) ?[\[(](?:[nmu]s|..s|%|cycle|[kmg]?b)"
    r"|start[^=:]+duration[^=:]+grid|calls[^=:]+avg[^=:]+min[^=:]+max[^=:]+name"
)
"""A metric name or a table header of any supported text format, for `contains_line`."""
_NSYSAN_HINT = "Read it with nsysan, as in: nsysan report FILE -o report.html"


def load(path: StrPath) -> Profile:
    """Read an ncu report or export, a table of metrics, or nvprof's metrics. `-` is
    standard input.
    """
    file = _open_input(path)
    if file.container == "ncu-report":
        from ncuan.importers.report import read_report  # Only reports need Protocol Buffers.

        return read_report(file)
    if file.container == "nsys-report":
        raise file.create_error(
            "is an Nsight Systems report, a timeline with no counters", _NSYSAN_HINT
        )
    if file.container == "xplane":
        raise file.create_error("is a JAX profile, a timeline with no counters", _NSYSAN_HINT)
    if file.container == "sqlite":
        raise _create_database_error(file)
    if file.size > _MAX_UNSCREENED_BYTES and not contains_line(file, [_SIGNATURE]):
        raise _create_text_error(
            file, "", ProfilerLog({}, (), (), contains_line(file, ["^==PROF=="]))
        )
    text = read_text(file)
    parsed = next(filter(None, (read(file, text) for read in TEXT_READERS)), None)
    log = read_log(text)
    if parsed is None:
        raise _create_text_error(file, text, log)
    return convert_to_profile(file, parsed, log)


def _open_input(path: StrPath) -> InputFile:
    """Open `path`, reporting an unrecognized `.ncu-rep` as a damaged report."""
    try:
        return InputFile(path)
    except UnreadableInput as error:
        # The extension only selects the error message.
        if error.cause is UNKNOWN_FORMAT and ".ncu-rep" in PurePath(path).name:
            cause = "is damaged, or is not a report: it does not start with an ncu report's header"
            raise UnreadableInput(error.subject, cause, "Copy or record it again.") from None
        raise


def _read_ncu_pages(file: InputFile, text: str) -> ParsedText | None:
    """Parse ncu's text pages, or return None if `text` has none."""
    return read_text_pages(file, text) if PAGE.search(text) else None


def _reject_nsys_stats(file: InputFile, text: str) -> None:
    """Raise `UnreadableInput` if `text` is the output of `nsys stats`."""
    if _NSYS_STATS.search(text):
        raise file.create_error("is the output of nsys stats, which has no counters", _NSYSAN_HINT)


TEXT_READERS: tuple[Callable[[InputFile, str], ParsedText | None], ...] = (
    read_raw_page,
    read_long_table,
    read_metric_text,
    _read_ncu_pages,
    _reject_nsys_stats,
    read_timings,
    read_wide_table,
    read_text_pages,
)
"""Each returns None for a text in another format. The strictest readers come first."""


def _create_database_error(file: InputFile) -> UnreadableInput:
    """Return an error that says which unsupported kind of database `file` is."""
    from nscommon.io.sqlite import Database  # Slow to import, and needed only here.

    database = Database(file)
    if "StringIds" in database.tables:
        return file.create_error(
            "is an Nsight Systems export, a timeline with no counters", _NSYSAN_HINT
        )
    if "StringTable" not in database.tables:
        return file.create_error(
            "is a database, but not a profile", "Pass an ncu report or export."
        )
    tables = {"CUPTI_ACTIVITY_KIND_METRIC", "CUPTI_ACTIVITY_KIND_EVENT"} & database.tables
    if any(database.run_query(f"SELECT 1 FROM {table} LIMIT 1") for table in tables):
        return file.create_error(
            "is an nvprof metric database, which stores metric IDs without names",
            "Only nvprof knows the names: nvprof --import-profile FILE --csv --log-file FILE.csv",
        )
    return file.create_error("is an nvprof timeline with no counters", _NSYSAN_HINT)


def _create_text_error(file: InputFile, text: str, log: ProfilerLog) -> UnreadableInput:
    """Return an error that gives the likeliest reason why `text` has no counters."""
    if log.errors:
        return file.create_error(
            f"holds no counters, because ncu failed ({log.errors[0]})",
            "Correct that, and record again.",
        )
    if log.from_ncu:
        return file.create_error(
            "holds ncu's messages but no counters: they went to a report, or no kernel ran",
            f"Pass the report, or record with: {build_overhead_command()}",
        )
    if _NVPROF.search(text):
        return file.create_error(
            "is nvprof output with no table of metrics or kernel times that can be read",
            "Record with: nvprof --csv --metrics flop_count_sp --log-file metrics.csv PROGRAM",
        )
    return file.create_error(
        UNKNOWN_FORMAT,
        "Pass an ncu report or export, nvprof metrics, or a table with headers such as "
        "'sm__cycles_elapsed.max [cycle]'.",
    )
