"""Printed GPU traces: `nsys stats -r cuda_gpu_trace` and `nvprof --print-gpu-trace`."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from nscommon.diagnostics import (
    INVALID_TIMESTAMPS,
    UNREADABLE_ROWS,
    AnalysisWarning,
    register_warning_code,
)
from nscommon.io.files import InputFile
from nscommon.io.numbers import DecimalMark, detect_decimal_mark
from nscommon.io.text_tables import PrintedTable, extract_numbers, find_tables, parse_quantities
from nscommon.profile import Capture, Metadata, Profile, Source
from nscommon.units import MAX_DURATION_NS, NANOSECONDS, format_time, pluralize
from nsysan.importers import vocabulary
from nsysan.importers.vocabulary import get_nsys_capture

_HINT = re.compile("duration", re.IGNORECASE)
_HEADINGS = {
    "start_ns": ("start",),
    "duration_ns": ("duration",),
    "name": ("name",),
    "device": ("device",),
    "stream": ("strm", "stream"),
    "correlation_id": ("corrid", "correlation id"),
    "bytes": ("bytes", "size"),
    "migrated": ("unified memory",),
    "source_memory": ("srcmemkd", "srcmemtype"),
    "destination_memory": ("dstmemkd", "dstmemtype"),
    "registers_per_thread": ("reg/trd", "regs", "registers per thread"),
    "static_shared_bytes": ("stcsmem", "ssmem", "static smem"),
    "dynamic_shared_bytes": ("dymsmem", "dsmem", "dynamic smem"),
    "grid": ("grid size",),
    "block": ("block size",),
    **{f"grid_{axis}": (f"grd{axis}", f"grid {axis}") for axis in "xyz"},
    **{f"block_{axis}": (f"blk{axis}", f"block {axis}") for axis in "xyz"},
}
_SHAPE = [f"{level}_{axis}" for level in ("grid", "block") for axis in "xyz"]
_SIZES = ("bytes", "static_shared_bytes", "dynamic_shared_bytes")
_BINARY = {"": 1, "b": 1} | {f"{prefix}ib": 1024**n for n, prefix in enumerate("kmg", 1)}
NSYS_BYTES = _BINARY | {f"{prefix}b": 1000**n for n, prefix in enumerate("kmg", 1)}
_NVPROF_BYTES = _BINARY | {f"{prefix}b": 1024**n for n, prefix in enumerate("kmg", 1)}
_TRANSFER = r"\[(?:CUDA |Unified Memory )+[mM]em(?:cpy|set)"
# Page faults, throttling and the like are notes on the timeline, not work.
_NOTE = r"\[(?:CUDA )?Unified Memory "
_TIME = re.compile(r"\d[\d.,]*(?:[num]?s)?")
_WINDOWS_PATH = re.compile(r"\b[A-Z]:\\|\.exe\b")
_PREAMBLE_LENGTH = 2**16
_MAX_RESOLUTION_SHARE = 0.1
"""Start times are too coarse if their resolution exceeds this share of the median duration."""

_COARSE_TIMESTAMPS = register_warning_code(
    "coarse_timestamps",
    "Start times are printed with too little precision for short operations.",
    decisive=True,
)


def load_printed_trace(file: InputFile, text: str) -> Profile | None:
    """Load the GPU trace in `text`, or return None if it has none."""
    tables = find_tables(text, _HINT, _is_header)
    if not tables:
        return None
    is_nvprof = "stream" in tables[0].headings
    if len(tables) > 1 and len(set(re.findall(r"==(\d+)== Profiling result", text))) > 1:
        raise file.create_error(
            "holds the traces of several processes, whose clocks do not agree",
            "Save one file per process, with nvprof --log-file trace_%p.txt.",
        )
    parts = [_extract_columns(table) for table in tables]
    times = (cell for cells, _ in parts for c in ("start_ns", "duration_ns") for cell in cells[c])
    sizes = detect_size_mark(
        file, (cell for cells, _ in parts for c in _SIZES for cell in cells.get(c, ()))
    )
    in_ns = {
        cell for cells, units in parts if units["start_ns"] == "ns" for cell in cells["start_ns"]
    }
    as_printed = is_nvprof or tables[0].delimiter in ",\t"
    mark = detect_decimal_mark(
        file, extract_numbers(times), extract_numbers(in_ns), "." if as_printed else sizes
    )
    rows = pd.concat(
        [_parse_rows(file, *part, (mark, sizes or mark), is_nvprof) for part in parts],
        ignore_index=True,
    )
    rows = rows[rows["name"].str.match(_TRANSFER) | ~rows["name"].str.match(_NOTE)]
    valid = rows["start_ns"].abs().le(MAX_DURATION_NS) & rows["duration_ns"].between(
        0, MAX_DURATION_NS
    )
    valid &= rows["name"] != ""
    work = rows[valid].astype({"start_ns": "int64", "duration_ns": "int64"})
    work["end_ns"] = work["start_ns"] + work["duration_ns"]
    work["device"], devices = _parse_devices(work["device"])
    metadata = Metadata(
        kind="timeline",
        format="printed GPU trace",
        tool="nvprof" if is_nvprof else "Nsight Systems",
        warnings=tuple(_find_warnings(text, work, int((~valid).sum()))),
        capture=detect_capture(text),
    )
    if work.empty and len(rows):
        raise file.create_error(
            "has no row with a readable start and duration", "Save the trace again."
        )
    return Profile(file.display_path, metadata, Source({**_split_frames(work), "devices": devices}))


def detect_capture(text: str) -> Capture:
    """Return the capture commands for the platform that the paths in `text` show."""
    return get_nsys_capture("windows" if _WINDOWS_PATH.search(text, 0, _PREAMBLE_LENGTH) else None)


def detect_size_mark(file: InputFile, cells: Iterable[str]) -> DecimalMark | None:
    """Return the decimal mark of sizes, if any. In nsys's CSV, only sizes follow the locale.

    Sizes are printed with decimals, so a single mark does not group digits.
    """
    marked = [number for number in extract_numbers(cells) if re.search("[.,]", number)]
    return (
        detect_decimal_mark(file, marked, default="," if "," in min(marked) else ".")
        if marked
        else None
    )


def _is_header(headings: Sequence[str]) -> bool:
    """Return whether `headings` are a GPU trace's: start, duration, name, stream."""
    present = set(headings)
    return {"start", "duration", "name"} <= present and bool(present & {"strm", "stream"})


def _extract_columns(table: PrintedTable) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return each column's cells and unit. A truncated line becomes a row of blanks."""
    positions = {column: table.find_column(*headings) for column, headings in _HEADINGS.items()}
    indices = {column: position for column, position in positions.items() if position is not None}
    units, rows, width = table.units, [], len(table.headings)
    for line in table.lines:
        cells = table.split_row(line)
        start = cells[indices["start_ns"]] if len(cells) > indices["start_ns"] else ""
        if start.lower() in NANOSECONDS:
            units = cells + [""] * width
        elif len(cells) == width and cells[indices["name"]]:
            rows.append(cells)
        elif len(cells) > 1 and _TIME.fullmatch(start):
            rows.append([""] * width)
    return (
        {column: [row[at] for row in rows] for column, at in indices.items()},
        {column: units[at] for column, at in indices.items()},
    )


def _parse_rows(
    file: InputFile,
    cells: dict[str, list[str]],
    units: dict[str, str],
    marks: tuple[DecimalMark, DecimalMark],
    is_nvprof: bool,
) -> pd.DataFrame:
    """Parse text `cells` to typed rows; `marks` are for (times, sizes)."""
    mark, mark_of_sizes = marks

    def get_texts(column: str) -> "pd.Series[str]":
        return pd.Series(cells.get(column, [""] * len(cells["name"])), dtype=object)

    def to_integers(values: object, maximum: int) -> "pd.Series[int]":
        numbers = pd.Series(values, dtype=float).round()
        return numbers.where(numbers.between(0, maximum)).astype("Int64")

    rows = pd.DataFrame({"name": get_texts("name"), "device": get_texts("device")})
    for column in ("start_ns", "duration_ns"):
        if not units[column] and any(cell[-1:].isdigit() for cell in cells[column]):
            raise file.create_error(
                "does not give the unit of its times",
                "Keep the units in the header, or the row of units under it.",
            )
        rows[column] = parse_quantities(cells[column], mark, units[column], NANOSECONDS).round()
    last_digits = get_texts("start_ns").str.replace(r"\d", "0", regex=True)
    last_digits = last_digits.str.replace(r"0(?=\D*$)", "1", regex=True).str.lstrip("-")
    rows["resolution_ns"] = parse_quantities(
        list(last_digits), mark, units["start_ns"], NANOSECONDS
    )
    for level in ("grid", "block"):
        if level in cells:  # nvprof's text has one cell for the three: "(128 1 1)".
            axes = get_texts(level).str.extract(r"\((\d+)\s(\d+)\s(\d+)\)").fillna("")
            cells |= {f"{level}_{axis}": list(axes[n]) for n, axis in enumerate("xyz")}
    for column in ("stream", "correlation_id", "registers_per_thread", *_SHAPE):
        rows[column] = to_integers(parse_quantities(list(get_texts(column)), mark), 2**31 - 1)
    scales = _NVPROF_BYTES if is_nvprof else NSYS_BYTES
    for column in (*_SIZES, "migrated"):
        sizes = parse_quantities(
            list(get_texts(column)), mark_of_sizes, units.get(column, ""), scales
        )
        rows[column] = to_integers(sizes, 2**53)
    is_blank = get_texts("bytes").isin(["", "-"])
    rows["size_unreadable"] = rows["bytes"].isna() & ~is_blank
    # A size that is printed as 0.000 MB is too small to show, not zero.
    rows["bytes"] = rows["bytes"].fillna(rows.pop("migrated")).replace(0, pd.NA)
    for column in ("source_memory", "destination_memory"):
        kinds = get_texts(column).str.lower().str.replace(" ", "_")
        rows[column] = kinds.where(kinds.isin(vocabulary.MEMORY_KINDS))
    if is_nvprof:  # It puts the correlation id after a kernel's name.
        rows["name"] = rows["name"].str.replace(r" \[\d+\]$", "", regex=True)
    return rows


def _parse_devices(labels: "pd.Series[str]") -> tuple["pd.Series[int]", pd.DataFrame]:
    """Parse labels such as `Tesla V100 (0)`. nvprof's text output may truncate the number."""
    matches = {label: re.fullmatch(r"(.*?) ?\((\d{1,6})\)", label) for label in labels.unique()}
    gpus = {label: (int(m[2]), m[1]) for label, m in matches.items() if m}
    for label in matches:
        if label not in gpus:
            unused = set(range(len(gpus) + 1)) - {number for number, _ in gpus.values()}
            gpus[label] = (min(unused), label)
    devices = pd.DataFrame(sorted(set(gpus.values())), columns=["device", "name"])
    numbers = labels.map({label: number for label, (number, _) in gpus.items()})
    return numbers, devices.drop_duplicates("device")


def _split_frames(work: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Split `work` by name into the `kernels` and `transfers` frames."""
    is_transfer = work["name"].str.match(_TRANSFER).astype(bool)
    transfers = work[is_transfer].copy()
    directions = {
        name: vocabulary.parse_copy_direction(name) for name in transfers["name"].unique()
    }
    names = {
        name: vocabulary.MEMSET if "memset" in name else vocabulary.format_copy_name(direction)
        for name, direction in directions.items()
    }
    transfers["direction"] = transfers["name"].map(directions)
    transfers["name"] = transfers["name"].map(names)
    return {"kernels": work[~is_transfer], "transfers": transfers}


def _find_warnings(text: str, work: pd.DataFrame, unreadable: int) -> Iterator[AnalysisWarning]:
    """Warn of unreadable rows or sizes, untimed records and coarse timestamps."""
    left_out = [f"{pluralize(unreadable, 'row')} cut short or without a valid time"] * bool(
        unreadable
    )
    if sizes := int(work["size_unreadable"].sum()):
        left_out.append(
            f"{pluralize(sizes, 'unreadable size')}, so bytes and bandwidth are too low"
        )
    if left_out:
        yield UNREADABLE_ROWS(
            f"Left out: {'; and '.join(left_out)}.",
            "Save the trace again, or use the profiler's database.",
        )
    if lost := re.search(r"(\d+) records have invalid timestamps", text):
        yield INVALID_TIMESTAMPS(
            f"nvprof could not time {lost[1]} records, so the GPU was busier than shown.",
            "Record again with a larger --device-buffer-size.",
        )
    resolution_ns = float(np.nan_to_num(work["resolution_ns"].max()))
    if resolution_ns > max(
        1, _MAX_RESOLUTION_SHARE * work["duration_ns"].median() if len(work) else 0
    ):
        yield _COARSE_TIMESTAMPS(
            f"Start times are printed to {format_time(resolution_ns)}, so short operations seem "
            "to overlap. Busy time is an estimate, probably too low.",
            "Use the profiler's database, or print with nvprof --csv --normalized-time-unit ns.",
        )
