"""Finds delimited or space-aligned tables in a tool's output, among titles and other text."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from nscommon.io.numbers import DecimalMark, parse_number

DELIMITERS = (",", ";", "\t", "|")
SPACE_ALIGNED = " "
"""The delimiter of a table that is laid out with spaces."""
COLUMN_GAP = re.compile(r" {2,}|\s*\t\s*")


@dataclass(frozen=True)
class HeaderLine:
    """A candidate header line, split at one delimiter."""

    start: int
    """The line's offset in the text."""
    line: str
    delimiter: str
    cells: list[str]

    @property
    def end(self) -> int:
        return self.start + len(self.line)


def find_headers(
    text: str,
    hint: re.Pattern[str],
    score: Callable[[HeaderLine], int],
    delimiters: Sequence[str] = DELIMITERS,
    max_tries: int | None = None,
) -> Iterator[HeaderLine]:
    """Yield the lines that match `hint` and have a positive `score` under some delimiter.

    The delimiter with the best score wins. Ties go to the one that gives most cells.
    """
    for start, line in islice(_iter_matching_lines(text, hint), max_tries):
        splits = [HeaderLine(start, line, mark, split_line(line, mark)) for mark in delimiters]
        best = max(splits, key=lambda header: (score(header), len(header.cells)))
        if score(best):
            yield best


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line` without quotes or padding, or [] if it cannot be split."""
    return [cell.strip() for cell in split_padded_cells(line, delimiter)]


def split_padded_cells(line: str, delimiter: str) -> list[str]:
    """Split `line` and keep the padding, so that a name that contains the delimiter can be
    rejoined.
    """
    if delimiter == SPACE_ALIGNED:
        return COLUMN_GAP.split(line.strip())
    if line and '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _iter_matching_lines(text: str, pattern: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """Yield (offset, line) for each line of `text` that contains `pattern`."""
    position = 0
    while position < len(text) and (match := pattern.search(text, position)):
        start = text.rfind("\n", 0, match.start()) + 1
        end = text.find("\n", match.end())
        position = len(text) if end < 0 else end
        yield start, text[start:position]


_HORIZONTAL_RULE = re.compile(r"[-+=| \t]*---[-+=| \t]*")
_UNIT_IN_HEADING = re.compile(r"(.*?)\s*[(\[]([^()\[\]]*)[)\]]")
_NUMBER_WITH_UNIT = re.compile(r"(.*\d)\s*([^\W\d]{0,3}|%)")
_MAX_HEADER_LENGTH = 2000
_TITLE_LINES = 8


@dataclass
class PrintedTable:
    """A header, and every line from there to the next header."""

    headings: list[str]
    """In lower case, without units or stars."""
    units: list[str]
    delimiter: str
    title: str
    """The few lines above the header."""
    lines: list[str] = field(default_factory=list)
    _spans: list[int] = field(default_factory=list)

    def find_column(self, *headings: str) -> int | None:
        """Return the index of the first of `headings` that the table has, or None."""
        available = [heading.replace(" ", "") for heading in self.headings]
        candidates = (heading.replace(" ", "") for heading in headings)
        return next(
            (available.index(heading) for heading in candidates if heading in available), None
        )

    def split_row(self, line: str) -> list[str]:
        """Return the cells of `line`, without a truncated last cell.

        The last column is a name, and keeps any delimiters that it contains.
        """
        count = len(self.headings)
        if self.delimiter != SPACE_ALIGNED:
            cells = _split_cells(line, self.delimiter)
            if _is_truncated_in_quotes(line, self.delimiter):
                return [cell.strip() for cell in cells[: min(len(cells), count) - 1]]
            if len(cells) > count:
                rest = self.delimiter.join(cells[count - 1 :]).rstrip(self.delimiter + " ")
                cells = [*cells[: count - 1], rest]
            return [cell.strip() for cell in cells]
        cells = COLUMN_GAP.split(line.strip(), maxsplit=count - 1)
        if len(cells) < count and len(self._spans) == count and len(line) > self._spans[-1]:
            # Some cells are blank. The rule under the header says where each column starts.
            bounds = zip(self._spans, [*self._spans[1:], None], strict=True)
            aligned = [line[start:end].strip() for start, end in bounds]
            if list(filter(None, aligned)) == cells:
                return aligned
        return cells


def find_tables(
    text: str, hint: re.Pattern[str], is_header: Callable[[Sequence[str]], bool]
) -> list[PrintedTable]:
    """Split `text` into tables at each header. Only lines that match `hint` are candidates."""

    def score_header(header: HeaderLine) -> bool:
        return len(header.line) < _MAX_HEADER_LENGTH and is_header(_parse_headings(header)[0])

    text = "\n".join(line for line in text.split("\n") if line.strip(" \t,;"))
    headers = list(find_headers(text, hint, score_header, (*DELIMITERS, SPACE_ALIGNED)))
    ends = [*(header.start for header in headers[1:]), len(text)]
    return [_build_table(text, header, end) for header, end in zip(headers, ends, strict=False)]


def _build_table(text: str, header: HeaderLine, end: int) -> PrintedTable:
    """Collect the lines from `header` to offset `end`, with the title above it."""
    above = text[max(header.start - _TITLE_LINES * _MAX_HEADER_LENGTH, 0) : header.start]
    title = "\n".join(above.split("\n")[-_TITLE_LINES - 1 : -1])
    table = PrintedTable(*_parse_headings(header), header.delimiter, title)
    for line in filter(None, text[header.end : end].split("\n")):
        if not _HORIZONTAL_RULE.fullmatch(line):
            table.lines.append(line)
        elif not table.lines:
            table._spans = [dashes.start() for dashes in re.finditer("-+", line)]
    return table


def _parse_headings(header: HeaderLine) -> tuple[list[str], list[str]]:
    """Return (lowercase headings, the unit that each states or "")."""
    cells = _split_cells(header.line, header.delimiter)
    while cells and not cells[-1].strip():
        cells.pop()
    headings, units = [], []
    for cell in cells:
        label = " ".join(cell.split()).strip("\"'*")
        match = _UNIT_IN_HEADING.fullmatch(label)
        heading, unit = match.groups() if match else (label, "")
        headings.append("percent" if unit == "%" else heading.lower().replace("_", " "))
        units.append(unit)
    return headings, units


def _split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":  # A table that is drawn has borders.
        line = line.strip().removeprefix("|").removesuffix("|")
    return split_padded_cells(line, delimiter)


def _is_truncated_in_quotes(line: str, delimiter: str) -> bool:
    """Return True if `line` ends inside a quoted cell, where an added delimiter starts no
    new cell.
    """
    if '"' not in line or not line.count('"') % 2:
        return False
    return len(split_padded_cells(line + delimiter, delimiter)) == len(
        split_padded_cells(line, delimiter)
    )


def extract_numbers(cells: Iterable[str]) -> set[str]:
    """Return the distinct numbers in `cells` that are not plain digits, without their unit
    suffixes.
    """
    return {
        m[1]
        for cell in set(cells)
        if not cell.isdigit() and (m := _NUMBER_WITH_UNIT.fullmatch(cell))
    }


def parse_quantities(
    cells: Sequence[str], mark: DecimalMark, unit: str = "", scales: Mapping[str, int] | None = None
) -> NDArray[np.float64]:
    """Convert `cells` to base units, by each cell's suffix or else by `unit`. Invalid cells are
    NaN.
    """
    scale_of = scales or {"": 1}

    def parse_cell(cell: str) -> float:
        if cell.isdecimal() and len(cell) < 20:
            return int(cell) * scale_of.get(unit.lower(), math.nan)
        match = _NUMBER_WITH_UNIT.fullmatch(cell)
        if not match:
            return math.nan
        return parse_number(match[1], mark) * scale_of.get((match[2] or unit).lower(), math.nan)

    values = {cell: parse_cell(cell) for cell in set(cells)}
    return np.array([values[cell] for cell in cells], dtype=float)
