"""The times that a program printed, in one of two forms.

    A table with the unit in a heading        Lines with a unit after each time

        label,elapsed_ms                          kernel 1 took 21.5 us
        first,0.0215                              kernel 2 took 2 ms

An ambiguous file is rejected, because a misread time would give a wrong explanation.
"""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from nscommon.io.files import InputFile
from nscommon.io.numbers import detect_decimal_mark
from nscommon.io.text import read_text
from nscommon.io.text_tables import (
    HeaderLine,
    extract_numbers,
    find_headers,
    parse_quantities,
    split_line,
)
from nscommon.output import StrPath
from nscommon.units import MAX_DURATION_NS, NANOSECONDS

_FORMAT_HINT = "Give one time per line, such as 21.4 us, or a CSV with a column such as elapsed_ms."
_UNITS = "|".join(sorted(set(NANOSECONDS) - {"min"}, key=len, reverse=True))
_TIME_WITH_UNIT = re.compile(
    rf"(?<![\w.,])(?P<number>-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?)\s*(?P<unit>{_UNITS})\b", re.IGNORECASE
)

_DELIMITERS = ("\t", ";", "|", ",")
"""The comma comes last, because it may also be a decimal mark."""
_LETTER = re.compile(r"[^\W\d]")
_UNIT_IN_HEADING = re.compile(rf"(?:^|[\s_(\[/-])({_UNITS})[)\]]?\s*$", re.IGNORECASE)
_CAMEL_CASE_UNIT = re.compile(r"[a-z](Ns|Us|Ms)$")
_TIMESTAMP_HEADING = re.compile(r"start|end|stop|stamp", re.IGNORECASE)
_TOTAL_LABEL = re.compile(r"(?:grand )?total:?|sum|mean|average", re.IGNORECASE)
_STARTS_AS_NUMBER = re.compile(r"[-+.\d]")

_COMMA_SEPARATED_HEADER = re.compile(r"[^\d,]+(?:,[^,]+)+")
_NUMBER_BEFORE_COMMA = re.compile(r"(\d{1,9}),\d+\s*[^\d.,\s]")
_SEPARATING_COMMA = re.compile(
    r"""[^\d\s],       # after a word:                   first,21us
      | ,\d*\.\d.*,    # beside a decimal point:         1,21.5,...
      | ^\d+,\d+\.     # between a row number and one:   1,21.5us""",
    re.VERBOSE,
)
_ONLY_A_NUMBER = re.compile(r"\s*[\d.,]+\s*")


class _NumberedLine(NamedTuple):
    number: int
    text: str


class _NumberedRow(NamedTuple):
    line_number: int
    cells: list[str]


class _PrintedTime(NamedTuple):
    line_number: int
    text: str
    column_unit: str = ""
    """Applies unless the text has a unit of its own."""


def load_timings(path: StrPath) -> list[int]:
    """Read the times in a file, in order, as nanoseconds."""
    file = InputFile(path)
    if file.container != "text":
        raise file.create_error("is not text", _FORMAT_HINT)
    lines = [
        _NumberedLine(number, text)
        for number, text in enumerate(read_text(file).split("\n"), 1)
        if text.strip(' \t,;"') and not text.lstrip().startswith("#")
    ]
    times = _find_times_in_table(file, lines)
    if times is None:
        times = _find_times_in_lines(file, lines)
    if not times:
        raise file.create_error("holds no times with a unit", _FORMAT_HINT)
    return _convert_to_nanoseconds(file, times)


def _convert_to_nanoseconds(file: InputFile, times: Sequence[_PrintedTime]) -> list[int]:
    """Parse each time in its own or its column's unit; raise if one is invalid."""
    texts = [time.text for time in times]
    # Programs print a decimal point and do not group digits, so only a comma is ambiguous.
    has_commas = any("," in text for text in texts)
    mark = detect_decimal_mark(file, extract_numbers(texts), default=None if has_commas else ".")
    nanoseconds = []
    for line_number, text, column_unit in times:
        with_unit = _TIME_WITH_UNIT.fullmatch(text)
        number, unit = with_unit.groups() if with_unit else (text, column_unit)
        [value] = parse_quantities([number], mark, unit, NANOSECONDS)
        if math.isnan(value) or not 0 <= value <= MAX_DURATION_NS:
            raise file.create_error(
                f"line {line_number} has {text[:40]!r} where a time should be", _FORMAT_HINT
            )
        nanoseconds.append(round(value))
    return nanoseconds


def _find_times_in_table(
    file: InputFile, lines: Sequence[_NumberedLine]
) -> list[_PrintedTime] | None:
    """Return the cells under the first heading that has a unit and numbers below it, if any."""
    text = "\n".join(line.text for line in lines)
    for header in find_headers(text, _LETTER, _has_unit_heading, _DELIMITERS):
        column, unit = _find_timer_column(file, header.cells)
        rows = _split_data_rows(header, lines[text.count("\n", 0, header.start) + 1 :])
        if not any(_STARTS_AS_NUMBER.match(_get_cell(row, column)) for row in rows):
            continue  # It was a sentence that ends in a unit.
        for row in rows:
            if any(row.cells[len(header.cells) :]):
                raise file.create_error(
                    f"line {row.line_number} has more cells than the header", _FORMAT_HINT
                )
        if len(header.cells) > 1:  # Then a line of one cell is other output of the program.
            rows = [row for row in rows if any(row.cells[1:])]
        return [_PrintedTime(row.line_number, _get_cell(row, column), unit) for row in rows]
    return None


def _parse_heading_unit(heading: str) -> str | None:
    """Return the unit in a heading such as `elapsed_ms`, `Time (ms)` or `elapsedMs`."""
    match = _UNIT_IN_HEADING.search(heading) or _CAMEL_CASE_UNIT.search(heading)
    return match[1] if match else None


def _has_unit_heading(header: HeaderLine) -> bool:
    """Return whether a heading names a time unit and the line holds no time."""
    return not _TIME_WITH_UNIT.search(header.line) and any(map(_parse_heading_unit, header.cells))


def _find_timer_column(file: InputFile, headings: Sequence[str]) -> tuple[int, str]:
    """Return the index and unit of the time column, preferring a duration to timestamps."""
    units = {
        column: unit for column, name in enumerate(headings) if (unit := _parse_heading_unit(name))
    }
    durations = [column for column in units if not _TIMESTAMP_HEADING.search(headings[column])]
    columns = durations or list(units)
    if len(columns) > 1:
        names = ", ".join(headings[column] for column in columns)
        raise file.create_error(f"has several columns of times ({names})", "Keep only the timer's.")
    return columns[0], units[columns[0]]


def _split_data_rows(header: HeaderLine, lines: Sequence[_NumberedLine]) -> list[_NumberedRow]:
    """Split `lines` into rows, without repeated headers or a final row of totals."""
    rows = [
        _NumberedRow(number, split_line(text, header.delimiter) or [text]) for number, text in lines
    ]
    rows = [row for row in rows if row.cells != header.cells]
    # If other rows are labelled alike, "total" is the name of one of the program's timers.
    totals = [row for row in rows if _TOTAL_LABEL.fullmatch(row.cells[0])]
    return rows[:-1] if len(rows) > 2 and totals == rows[-1:] else rows


def _get_cell(row: _NumberedRow, column: int) -> str:
    """Return the cell at index `column`, or "" if the row is too short."""
    return row.cells[column] if column < len(row.cells) else ""


def _find_times_in_lines(file: InputFile, lines: Sequence[_NumberedLine]) -> list[_PrintedTime]:
    """Find at most one time in each line.

    In `0,5 ms` the comma is a decimal mark, unless a header with as many commas, or the rest of the
    line, shows that it separates cells.
    """
    commas_in_headers = {
        text.count(",") for _, text in lines if _COMMA_SEPARATED_HEADER.fullmatch(text)
    }
    if not commas_in_headers and _has_row_numbers(lines):
        raise file.create_error(
            "is ambiguous: its commas may be decimal marks or follow a row number",
            "Add a header line, or write a decimal point.",
        )
    times = []
    for number, text in lines:
        has_cells = text.count(",") in commas_in_headers or _SEPARATING_COMMA.search(text)
        matches = list(_TIME_WITH_UNIT.finditer(text.replace(",", " ") if has_cells else text))
        if len(matches) > 1:
            raise file.create_error(f"line {number} has several times", _FORMAT_HINT)
        if _ONLY_A_NUMBER.fullmatch(text):
            raise file.create_error(f"line {number} has a number with no unit", _FORMAT_HINT)
        times += [_PrintedTime(number, match[0]) for match in matches]
    return times


def _has_row_numbers(lines: Sequence[_NumberedLine]) -> bool:
    """Return True if the numbers before the commas count up by one, as in `1,21us` and `2,22us`."""
    timed = (text for _, text in lines if _TIME_WITH_UNIT.search(text))
    counts = [int(match[1]) for text in timed if (match := _NUMBER_BEFORE_COMMA.match(text))]
    return len(counts) > 1 and all(after == before + 1 for before, after in pairwise(counts))
