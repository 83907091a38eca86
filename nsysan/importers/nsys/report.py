"""`.nsys-rep` and `.qdrep`: closed formats, which an installed nsys exports for us."""

import hashlib
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import UnreadableInput
from nscommon.io.files import InputFile, format_path, read_head
from nscommon.io.tools import find_tool
from nscommon.progress import report_progress
from nsysan.cache.directory import (
    KEY_DIGITS,
    find_export,
    list_report_paths,
    prepare_cache_directory,
    store_export,
)

_STALE_EXPORT = register_warning_code(
    "stale_export", "The export that was read is older than its report.", decisive=True
)
_RECORDER = re.compile(rb"NVIDIA Tegra Profiler Report (\d{4})@(\d+)@(\d+)")
_TOO_OLD = re.compile(r"version \((\d+(?:\.\d+){0,2}).*newer than .*?\((\d+(?:\.\d+){0,2})")
_SESSION_BYTES = 2**16
"""A report names its session among its settings, at its start."""


def export_report(report: InputFile) -> InputFile:
    """Return `report` as a SQLite export, from the cache or by running nsys."""
    cache = prepare_cache_directory("exports")
    if cache is None:
        return report.open_conversion(_run_nsys_export(report, report.get_temporary_directory()))
    report_progress(f"Looking for an export of {Path(report.display_path).name}")
    with report.path.open("rb") as stream:
        key = hashlib.file_digest(stream, "sha256").hexdigest()[:KEY_DIGITS]
    if not (export := find_export(key)):
        # An nsys that fails leaves part of a file behind.
        with tempfile.TemporaryDirectory(prefix=".", dir=cache) as scratch:
            export = store_export(cache, key, _run_nsys_export(report, Path(scratch)))
    return report.open_conversion(export)


def _run_nsys_export(report: InputFile, directory: Path) -> Path:
    """Run `nsys export` into `directory`, and return the SQLite file's path."""
    nsys = find_tool("nsys")
    if nsys is None:
        required = (
            f"nsys {version} or later" if (version := _parse_recorder_version(report)) else "nsys"
        )
        raise report.create_error(
            f"is an Nsight Systems report, which only {required} can open, and none was found",
            "Install it (on Linux, conda-forge's nsight-compute holds one) and set NSYSAN_NSYS to "
            f"it, or export where it is installed: {_format_export_command(report.display_path)}",
        )
    report_progress(f"Exporting {Path(report.display_path).name} with nsys")
    # nsys goes by the extension and may write beside its input, so it gets a link elsewhere.
    link = report.get_temporary_directory() / "report.nsys-rep"
    try:
        link.symlink_to(report.path.resolve())
    except OSError:
        shutil.copyfile(report.path, link)
    # nsys expands % in an output name, and the directory's name may contain one.
    target = directory / "export.sqlite"
    process = subprocess.run(
        [nsys, "export", "--type=sqlite", "--force-overwrite=true", "-o", target.name, link],
        cwd=directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if process.returncode or not target.exists():
        raise _create_export_error(
            report, (process.stdout + process.stderr).decode("ascii", "replace")
        )
    return target


def _create_export_error(report: InputFile, message: str) -> UnreadableInput:
    command = _format_export_command(report.display_path)
    if versions := _TOO_OLD.search(message):
        needed, installed = versions.groups()
        return report.create_error(
            f"needs nsys {needed} or later, and the one found is {installed}",
            f"Set NSYSAN_NSYS to a newer one, or export where it was recorded: {command}",
        )
    version = _parse_recorder_version(report)
    too_new = f"this nsys is older than {version}" if version else "newer than this nsys"
    return report.create_error(
        f"nsys could not export it: it is damaged, {too_new}, or the disk is full",
        f"For nsys's own message, run: {command}",
    )


def _parse_recorder_version(report: InputFile) -> str | None:
    """Return the nsys version that recorded `report`. Some builds write only a build number."""
    version = _RECORDER.match(report.head)
    return b".".join(version.groups()).decode() if version else None


def _format_export_command(report: str, *options: str) -> str:
    return shlex.join(["nsys", "export", "--type", "sqlite", *options, report])


def find_stale_export(export: InputFile, session: str | None) -> Iterator[AnalysisWarning]:
    """Warn if the program was recorded again after this export was made.

    Copying files changes their times, so a newer report of the export's own `session` is fine.
    """
    if export.original_path is None:
        return
    for report in list_report_paths(export.original_path):
        if (
            not report.is_file()
            or report.stat().st_mtime_ns <= export.original_path.stat().st_mtime_ns
        ):
            continue
        if not session or session.encode() not in read_head(report, _SESSION_BYTES):
            name = format_path(report.name)
            yield _STALE_EXPORT(
                f"{name} is newer than this export, so these figures may be of an earlier run.",
                "Give the report instead, or export it again in its directory: "
                + _format_export_command(name, "--force-overwrite=true"),
            )
