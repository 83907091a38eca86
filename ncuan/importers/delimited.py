"""Reads a delimited table whose rows are mixed with profiler messages and program output."""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from ncuan.importers import delimited
from nscommon.errors import UnreadableInput
from nscommon.io.files import InputFile
from nscommon.io.text_tables import split_line

MAX_HEADER_CANDIDATES = 200
"""The number of header-like lines to try. A table's header is among the first few."""
_MESSAGE = re.compile(r"\n(?!\")(?:==\w+==[^\n]*|(?<=[\",]\n)[^\"\d\n,;\t][^\n]*)(?=\n|\Z)")
_PROFILER_MESSAGE = re.compile(r"\n==\w+==[^\n]*")


def remove_messages(table: str, from_ncu: bool) -> str:
    """Drop the lines that are not table rows, since a quote in one would merge the rows after it.

    ncu quotes every cell, so in its tables any unquoted line is program output.
    """
    return (_MESSAGE if from_ncu and table.startswith('"') else _PROFILER_MESSAGE).sub("", table)


def read_rows(file: InputFile, table: str, delimiter: str) -> list[list[str]]:
    """Return the stripped cells of each non-blank row."""
    for strict in (True, False):
        reader = csv.reader(
            io.StringIO(table), delimiter=delimiter, skipinitialspace=True, strict=strict
        )
        try:
            return [cells for row in reader if any(cells := [cell.strip() for cell in row])]
        except csv.Error as error:
            if "end of data" in str(error):
                break
    raise create_truncation_error(file)


def create_truncation_error(file: InputFile) -> UnreadableInput:
    return file.create_error(
        "is truncated or damaged: a row of its table is incomplete",
        "Export it again, or delete the incomplete row.",
    )


_CHUNK_LENGTH = 2**22
_THREAD_COUNT = min(os.cpu_count() or 1, 4)


def read_columns(
    file: InputFile, text: str, delimiter: str, width: int, positions: Mapping[str, int]
) -> pd.DataFrame:
    """Read the columns at `positions` of a long table as text. Rows without a `label` may be
    dropped.
    """
    table = _read_with_arrow(text, delimiter, positions)
    return _read_with_pandas(file, text, delimiter, width, positions) if table is None else table


def _read_with_arrow(
    text: str, delimiter: str, positions: Mapping[str, int]
) -> pd.DataFrame | None:
    """Read rows of equal width with Arrow, which is several times faster than pandas.

    In ncu's own files only the rows of rules have another width. Return None if a metric row has.
    """
    body = text.find("\n") + 1
    first = text[body : text.find("\n", body)]
    width = len(split_line(first, delimiter))
    if not body or width <= positions["value"] or f"{delimiter} " in text[:body]:
        return None
    skipped_rows: list[str] = []

    def skip_row(row: arrow_csv.InvalidRow) -> str:
        skipped_rows.append(row.text)
        return "skip"

    names = {str(position): key for key, position in positions.items() if position < width}
    repeated = pa.dictionary(pa.int32(), pa.string())
    types = {name: pa.string() if key == "value" else repeated for name, key in names.items()}
    options = (
        # The handler is Python, which must not be left running on Arrow's threads.
        arrow_csv.ReadOptions(column_names=list(map(str, range(width))), use_threads=False),
        arrow_csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_row
        ),
        arrow_csv.ConvertOptions(column_types=types, include_columns=list(names), check_utf8=False),
    )
    label = slice(positions["label"], positions["label"] + 1)

    def parse_chunk(lines: slice) -> "pa.Table":
        chunk = _to_arrow_buffer(text[lines])
        if np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord('"')) % 2:
            raise csv.Error("the chunk ends inside a quoted cell, or has a stray quote")
        return arrow_csv.read_csv(pa.BufferReader(chunk), *options)

    try:
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            tables = list(pool.map(parse_chunk, _iter_chunks(text, body)))
        if any(
            any(row[label]) for row in csv.reader(skipped_rows, delimiter=delimiter, strict=True)
        ):
            return None
    except (pa.ArrowException, csv.Error):
        return None
    as_arrow = {pa.string(): pd.ArrowDtype(pa.string())}
    frame: pd.DataFrame = pa.concat_tables(tables).to_pandas(types_mapper=as_arrow.get)
    return frame.rename(columns=names)


def read_quoted_table(text: str, width: int) -> "pa.Table | None":
    """Read the rows under the header as text. Return None unless all have `width` quoted cells."""
    if not text.rstrip("\n").endswith('"') or text.count('"') % 2:
        return None
    names = list(map(str, range(width)))
    try:
        return arrow_csv.read_csv(
            pa.BufferReader(_to_arrow_buffer(text)),
            arrow_csv.ReadOptions(column_names=names, skip_rows=1, block_size=_CHUNK_LENGTH),
            convert_options=arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
            ),
        )
    except pa.ArrowException:
        return None


def _iter_chunks(text: str, start: int) -> Iterator[slice]:
    """Yield slices of whole lines, so that the file is not held in memory twice."""
    while start < len(text):
        end = text.find("\n", start + _CHUNK_LENGTH) + 1 or len(text)
        yield slice(start, end)
        start = end


def _to_arrow_buffer(text: str) -> "pa.Buffer":
    encoded = text.encode("utf-8", "replace")
    buffer = pa.allocate_buffer(len(encoded))
    pa.FixedSizeBufferWriter(buffer).write(encoded)
    return buffer


def _read_with_pandas(
    file: InputFile, text: str, delimiter: str, width: int, positions: Mapping[str, int]
) -> pd.DataFrame:
    """Read the columns at `positions` as text, under their keys; pad short rows."""
    # The widest row must come first.
    padding = delimiter * width + "\n"
    try:
        table = pd.read_csv(
            io.BytesIO((padding + text).encode("utf-8", "replace")),
            sep=delimiter,
            header=None,
            names=range(width + 1),
            usecols=sorted(positions.values()),
            dtype={p: object if key == "value" else "category" for key, p in positions.items()},
            na_filter=False,
            skipinitialspace=True,
            index_col=False,
            skip_blank_lines=delimiter != "\t",
        )
    except pd.errors.ParserError:
        raise delimited.create_truncation_error(file) from None
    return table.rename(columns={position: key for key, position in positions.items()})
