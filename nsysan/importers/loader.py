"""Loads a file as a `Profile`. The format is detected by content, never by extension.

Each reader is imported on first use, so that `--help` and other formats do not pay for it.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from nscommon.errors import ProfileError, UnreadableInput, UsageError
from nscommon.io.files import InputFile, format_path, get_natural_sort_key, read_head
from nscommon.io.text import contains_line, read_text
from nscommon.output import StrPath
from nsysan.cache.directory import REPORT_SUFFIXES, hash_input_path, list_entries

_COUNTERS = r"(?-i)==PROF==|Metric Name|Section: |\b(?:gpu|sm|smsp|dram)__[a-z]"
_USE_NCUAN = "Use ncuan for it, for example: ncuan report FILE -o counters.html"


def _create_format_error(file: InputFile) -> UnreadableInput:
    """Create an error that says what the file appears to be, and what to provide instead."""
    if file.container == "ncu-report":
        return file.create_error("is an Nsight Compute report, which has no timeline", _USE_NCUAN)
    if file.container != "text":
        return file.create_error(
            "is a SQLite database, but not one from Nsight Systems or nvprof",
            "Export the profile with: nsys export --type sqlite REPORT.nsys-rep",
        )
    if contains_line(file, [_COUNTERS]):
        return file.create_error(
            "holds Nsight Compute or nvprof counters, and no timeline", _USE_NCUAN
        )
    if file.is_json:
        return file.create_error(
            "looks like JSON, but is not a PyTorch profiler trace",
            "Give the file that export_chrome_trace wrote, or a .sqlite export from nsys.",
        )
    if b"<?xml" in file.head[:64].replace(b"\0", b""):
        return file.create_error(
            "is XML, such as a Visual Profiler session, which holds no data",
            "Give the database that nvprof -o wrote.",
        )
    if file.head.startswith(b"version https://git-lfs"):
        return file.create_error(
            "is a Git LFS pointer, not the profile", "Fetch it with: git lfs pull"
        )
    return file.create_error(
        "holds no trace or summary from Nsight Systems, nvprof, PyTorch or JAX",
        "Give a .sqlite, .nsys-rep or .nvvp file, a PyTorch or JAX trace, or the output of nsys "
        "stats.",
    )


if TYPE_CHECKING:
    from nscommon.io.sqlite import Database
    from nscommon.profile import Profile

_MIN_PREFETCH_BYTES = 20 * 10**6
_KERNEL_TABLE = "CUPTI_ACTIVITY_KIND_KERNEL"
_KERNEL_COLUMNS = ("start", "end", "deviceId", "streamId", "globalPid", "demangledName")
_LAUNCH_COLUMNS = ("correlationId", "gridX", "gridY", "gridZ")
_XLA_SIGNATURE = re.compile(rb'"name":\s*"(?:[^" ]+ )?/(?:host:|device:[A-Z]+:\d)')
_NOT_A_KEY = r"""["'*]*(?:$|[^=:\w"'*])"""
_TEXT_TABLE_HEADERS = (
    (f"duration{_NOT_A_KEY}", "start", "name", "strm|stream"),
    (
        f"total(?:.{{0,3}}time)?{_NOT_A_KEY}",
        "instances|calls|count|operations",
        "name|operation|range",
    ),
    (f"avg{_NOT_A_KEY}", "calls", "name", "min", "max"),
)
"""Patterns that a header line matches: of a GPU trace, an nsys summary and an nvprof summary."""


class SharedInput:
    """The file that importers inspect in order. It is opened as a database at most once."""

    def __init__(self, file: InputFile) -> None:
        self.file = file

    @cached_property
    def database(self) -> "Database":
        from nscommon.io.sqlite import Database

        return Database(self.file)

    def has_table(self, name: str) -> bool:
        return self.file.container == "sqlite" and name in self.database.tables


@dataclass(frozen=True)
class Importer:
    """A file format, and the means to recognize its files in a directory."""

    load: Callable[[SharedInput], "Profile | None"]
    """Load the file, or return None if it is in another format."""
    suffixes: tuple[str, ...] = ()
    """Identify a profile in a directory, even a corrupt one. Files that differ only in these
    suffixes are one capture, and the first suffix is preferred."""
    signature: re.Pattern[bytes] | None = None
    """Matches the decompressed start of a profile that has another suffix."""


def _load_nsys(source: SharedInput) -> "Profile | None":
    """Load an nsys export, exporting a report first; None for another format."""
    if source.file.container == "nsys-report":
        from nsysan.importers.nsys.report import export_report

        source = SharedInput(export_report(source.file))
    if not source.has_table("StringIds"):
        return None
    from nsysan.importers.nsys.sqlite import load_nsys

    return load_nsys(source.database)


def _load_nvprof(source: SharedInput) -> "Profile | None":
    if not source.has_table("StringTable"):
        return None
    from nsysan.importers.nvprof import load_nvprof

    return load_nvprof(source.database)


def _load_kineto(source: SharedInput) -> "Profile | None":
    if not source.file.is_json or _XLA_SIGNATURE.search(source.file.head):
        return None
    from nsysan.importers.kineto.trace import load_kineto

    return load_kineto(source.file)


def _load_xla(source: SharedInput) -> "Profile | None":
    file = source.file
    if file.container != "xplane" and not (file.is_json and _XLA_SIGNATURE.search(file.head)):
        return None
    from nsysan.importers.xla.trace import load_xla

    return load_xla(file)


def _load_text(source: SharedInput) -> "Profile | None":
    """Load a printed GPU trace, else a printed summary; None for another format."""
    file = source.file
    if file.container != "text" or not contains_line(file, *_TEXT_TABLE_HEADERS):
        return None
    from nsysan.importers.text.summary import load_printed_summary
    from nsysan.importers.text.trace import load_printed_trace

    text = read_text(file)
    return load_printed_trace(file, text) or load_printed_summary(file, text)


IMPORTERS: tuple[Importer, ...] = (
    Importer(
        _load_nsys,
        (".sqlite", *REPORT_SUFFIXES),
        re.compile(rb"\A(?:SQLite format 3|NVIDIA Tegra Profiler)"),
    ),
    Importer(_load_nvprof, (".nvvp", ".nvprof"), re.compile(rb"\ASQLite format 3")),
    Importer(
        _load_kineto,
        (".pt.trace.json",),
        re.compile(rb'"traceEvents"|"schemaVersion"[\s\S]*"(?:deviceProperties|distributedInfo)"'),
    ),
    Importer(_load_xla, (".xplane.pb", ".trace.json")),
    # Last, because it searches all of any text. A job's directory also holds logs and other
    # tables, so text is read only when it is named.
    Importer(_load_text),
)
"""Every format, in the order in which they are tried."""


def load(path: StrPath) -> "Profile":
    """Open a timeline or a saved summary, from nsys, nvprof, PyTorch or JAX.

    `-` is standard input. A JAX log directory stands for its latest capture.
    """
    if len(hosts := list_xla_captures(Path(path))) > 1:
        raise UsageError(
            format_path(path),
            f"holds the profiles of {len(hosts)} hosts",
            "Give one of them, or use nsysan ranks or nsysan report.",
        )
    path = hosts[0] if hosts else path
    from nsysan.cache.profile_store import MIN_CACHED_BYTES, ProfileStore

    store = ProfileStore.for_path(path)
    if store and (cached := store.load_profile(lambda file: _import_file(InputFile(file)))):
        return cached
    file = InputFile(path)
    profile = _import_file(file)
    return store.attach_profile(profile) if store and file.size >= MIN_CACHED_BYTES else profile


def list_xla_captures(directory: Path) -> list[Path]:
    """Return one file per host for the latest run in a JAX log directory, or else nothing.

    JAX writes `plugins/profile/TIME/HOST.xplane.pb`, and JSON exports of it beside that.
    """
    if not os.path.isdir(directory):  # noqa: PTH112 (it also accepts invalid names)
        return []
    run_directories = [directory]
    for pattern in ("plugins/profile/*/", "profile/*/", "20??_??_??_??_??_??/"):
        run_directories += sorted(directory.glob(pattern), reverse=True)
    for run in run_directories:
        by_host: dict[str, Path] = {}
        for pattern in ("*.xplane.pb*", "*.trace.json*", "perfetto_trace.json*"):
            for path in sorted(run.glob(pattern)) if pattern[0] == "*" or not by_host else ():
                by_host.setdefault(path.name.partition(pattern.strip("*"))[0], path)
        is_xla = by_host and all(
            ".xplane.pb" in path.name or _XLA_SIGNATURE.search(read_head(path))
            for path in by_host.values()
        )
        if is_xla:
            return sorted(by_host.values(), key=lambda path: get_natural_sort_key(path.name))
    return []


def prefetch_profile(path: str, *, with_launches: bool) -> None:
    """Start reading a large nsys export's kernels, while the caller imports the analyses.

    `with_launches` adds correlation IDs and grid sizes. Any error is left for `load` to report.
    """
    with suppress(ProfileError, OSError, ValueError):
        if not Path(path).is_file() or Path(path).stat().st_size < _MIN_PREFETCH_BYTES:
            return
        with Path(path).open("rb") as stream:
            is_sqlite = stream.read(16) == b"SQLite format 3\0"
        prefix = hash_input_path(Path(path))
        is_cached = any(entry.path.name.startswith(prefix) for entry in list_entries("tables"))
        has_journal = any(Path(path + suffix).exists() for suffix in ("-wal", "-journal"))
        if is_sqlite and not is_cached and not has_journal:
            columns = _KERNEL_COLUMNS + _LAUNCH_COLUMNS if with_launches else _KERNEL_COLUMNS
            SharedInput(InputFile(path)).database.prefetch_columns(_KERNEL_TABLE, columns)


def _import_file(file: InputFile) -> "Profile":
    """Load with the first importer that accepts `file`, and correct its times."""
    from nsysan.importers.corrections import correct_profile

    source = SharedInput(file)
    for importer in IMPORTERS:
        if profile := importer.load(source):
            return correct_profile(profile)
    raise _create_format_error(file)
