"""`.ncu-rep` files, read by NVIDIA's `ncu-report` package or else by an installed `ncu`."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from ncuan.importers.assemble import NCU, build_profile
from ncuan.importers.container import inspect_report
from ncuan.importers.names import DEVICE_NAME, to_base_unit
from ncuan.importers.report_worker import SourceRow
from ncuan.importers.values import convert_cells
from ncuan.importers.wide_table import read_wide_table
from nscommon.errors import MissingData, UnreadableInput
from nscommon.io.files import InputFile
from nscommon.io.tools import find_tool
from nscommon.profile import Metadata, Profile
from nscommon.progress import report_progress

_BASE_TIMEOUT_S = 60
_MIN_BYTES_PER_SECOND = 100_000
"""Both readers are about 50 times faster than this, so a slower one has hung."""
_CAST = re.compile(r"(?<=[< ])\((?:unsigned )?(?:int|bool|long long|long|short|char)\)(?=-?\d)")
"""ncu prints `<(int)4096>` as `<4096>`."""
_EXPORT = "ncu --import FILE --page raw --csv --print-units base > FILE.csv"


def read_report(file: InputFile) -> Profile:
    """Read all launches of a report, or raise an error if any is unreadable."""
    session = inspect_report(file)
    if not session.results:
        raise MissingData(
            file.display_path,
            "is a report with no launch in it, or one that was truncated before the first",
            "Record it again, and check ncu's kernel and launch filters.",
        )
    report_progress(f"Reading {Path(file.display_path).name}")
    lines = None
    if find_spec("ncu_report") is not None:
        launches, metrics, lines = _read_with_package(file)
    elif ncu := find_tool("ncu"):
        launches, metrics = _read_with_ncu(file, ncu)
    else:
        raise file.create_error(
            "is an ncu report, which only NVIDIA's software can read",
            f"Run: pip install 'nsysan[ncu]'. Or, where ncu is installed: {_EXPORT}",
        )
    if len(launches) != session.results:
        raise file.create_error(
            f"is damaged: {len(launches):,} of its {session.results:,} launches can be read",
            "Copy or record it again.",
        )
    tool = f"{NCU} {session.version}".strip()
    metadata = Metadata("counters", "an ncu report", tool, settings=session.settings)
    return build_profile(file, metadata, launches, metrics, pd.DataFrame(), lines)


def _read_with_package(file: InputFile) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the launches, their metrics, and their source lines."""
    output = file.get_temporary_directory() / "launches.jsonl"
    worker = Path(__file__).with_name("report_worker.py")
    # -P keeps this directory's modules from hiding the standard library's.
    _run_reader(
        file,
        "ncu-report",
        [sys.executable, "-P", str(worker), _link_with_extension(file), str(output)],
    )
    launches, cells, source_rows = [], [], []
    units: dict[str, tuple[str, float]] = {}
    with output.open(encoding="ascii") as lines:
        for row, launch in enumerate(map(json.loads, lines)):
            units |= {
                _sanitize_text(k): to_base_unit(_sanitize_text(unit))
                for k, unit in launch["units"].items()
            }
            values = launch["values"]
            launches.append(
                {
                    "name": _CAST.sub("", _sanitize_text(launch["name"])),
                    "nvtx": _sanitize_text(launch["nvtx"]),
                    "device_name": _sanitize_text(values.get(DEVICE_NAME) or ""),
                }
            )
            cells += [
                (row, _sanitize_text(name), math.nan if value is None else float(value))
                for name, value in values.items()
                if not isinstance(value, str)
            ]
            source_rows += [
                (
                    row,
                    *(
                        _sanitize_text(cell) if isinstance(cell, str) else cell
                        for cell in cells_of_line
                    ),
                )
                for cells_of_line in launch["source_lines"]
            ]
    if not cells:
        raise _create_reader_error(file, "ncu-report")
    metrics = pd.DataFrame(cells, columns=["row", "name", "value"])
    metrics["unit"] = metrics["name"].map({name: unit for name, (unit, _) in units.items()})
    metrics["value"] *= metrics["name"].map({name: size for name, (_, size) in units.items()})
    by_line = pd.DataFrame(source_rows, columns=["row", *SourceRow._fields])
    return pd.DataFrame(launches), metrics.assign(resolution=0.0), by_line


def _sanitize_text(text: object) -> str:
    """Replace the lone surrogates that the reader returns for invalid UTF-8."""
    text = str(text)
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def _read_with_ncu(file: InputFile, ncu: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return (launches, metrics), from the raw page that `ncu --import` prints."""
    options = ["--page", "raw", "--csv", "--print-units", "base"]
    page = _run_reader(file, "ncu", [str(ncu), "--import", _link_with_extension(file), *options])
    parsed = read_wide_table(file, page.replace("\r", "").replace("\0", ""))
    if parsed is None or parsed.cells.empty:
        raise _create_reader_error(file, "ncu")
    return parsed.launches, convert_cells(file, parsed.cells, ",", binary=False).metrics


def _link_with_extension(file: InputFile) -> str:
    """Return a path to `file` that ends in `.ncu-rep`, which NVIDIA's readers require."""
    link = file.get_temporary_directory() / "input.ncu-rep"
    try:
        link.symlink_to(file.path.resolve())
    except OSError:
        shutil.copyfile(file.path, link)
    return str(link)


def _run_reader(file: InputFile, reader: str, command: list[str]) -> str:
    """Return the stdout of `command`; raise `UnreadableInput` if it fails."""
    try:
        finished = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=file.get_temporary_directory(),
            env={**os.environ, "LC_ALL": "C"},
            timeout=_BASE_TIMEOUT_S + file.size / _MIN_BYTES_PER_SECOND,
            check=True,
        )
    except OSError as error:
        raise file.create_error(
            f"needs {reader}, which cannot be started ({error.strerror})",
            f"Repair it or, on another machine, run: {_EXPORT}",
        ) from None
    except subprocess.SubprocessError:
        raise _create_reader_error(file, reader) from None
    return finished.stdout.decode("utf-8", "replace")


def _create_reader_error(file: InputFile, reader: str) -> UnreadableInput:
    return file.create_error(
        f"is damaged, or of a version that the installed {reader} cannot read",
        f"Run: pip install -U ncu-report. Or, with the ncu that recorded it: {_EXPORT}",
    )
