"""Reads ncu's details, raw and summary pages as text, alone or mixed with program output."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pandas as pd

from ncuan.importers import assemble
from ncuan.importers.assemble import TRUNCATED, ParsedText
from ncuan.importers.delimited import create_truncation_error
from ncuan.importers.long_table import find_truncation_warnings
from ncuan.importers.names import DEVICE_NAME, is_known_unit, is_metric_name, resolve_label
from nscommon.io.files import InputFile

PAGE = re.compile(r"Section: \S|Metric Name[ \t]+Metric Unit|, Context \d+, Stream \d")
_PROCESS = re.compile(r"\[(\d+)\] \S*@")
_DEVICE = re.compile(r"Device (\d+)(?:, CC (\d+[.,]\d))?")
_KERNEL_FACTS = re.compile(r", (?:Context \d|Device \d+, CC|Invocations \d|Block Size \d)")
_SHAPE = re.compile(r" ?(\([^()]{5,60}\))x(\([^()]{5,60}\))$")
_DATE = re.compile(r", \d{4}-\w+-\d\d \d\d:\d\d:\d\d$")
_FACTS = {
    "stream": re.compile(r"Stream (\d+)"),
    "device": re.compile(r"Device (\d+)"),
    "compute_capability": re.compile(r"CC (\d+[.,]\d)"),
    "invocations": re.compile(r"Invocations (\d[\d.,\u00a0\u202f ]*)"),
    "grid": re.compile(r"Grid Size (\d+)"),
    "block": re.compile(r"Block Size (\d+)"),
}
_RULE = re.compile(r"-{3,}(?:\s+-{3,}){2}(?:(?:\s+-{3,}){2})?")
_NVTX_RANGE = re.compile(r"<\d+,(.*)>")
_ADVICE = re.compile(r"(?:OPT|INF|WRN)\s")
_VALUE = re.compile(r"[-+]?\d.*|n/a|nan|no data|\(!\).*")


@dataclass
class _PageParser:
    """A line-by-line parser. A table is open from its header or first horizontal rule to its last
    rule.
    """

    launches: list[dict[str, str]] = field(default_factory=list)
    cells: list[list[str | int]] = field(default_factory=list)
    context: dict[str, str] = field(default_factory=dict)
    seen: set[tuple[str, str]] = field(default_factory=set)
    section: str = ""
    columns: list[tuple[int, int]] = field(default_factory=list)
    header: str = ""
    """The open table's header. Old versions print none."""
    rows: int = 0
    is_open: bool = False
    previous: str = ""
    has_advice: bool = False
    source_section_lines: dict[int, list[str]] = field(default_factory=dict)
    """Per launch, the lines of the Source Counters section."""

    def parse_line(self, line: str) -> None:
        text = line.strip()
        if not text or text.startswith("=="):
            return
        if _RULE.fullmatch(text):
            self._handle_horizontal_rule(line)
        elif text.startswith("Metric Name") and "Metric Unit" in text:
            self.header, self.rows, self.is_open = text, 0, True
        elif text.startswith("Section: "):
            self.section, self.is_open, self.header = text.removeprefix("Section: "), False, ""
        elif process := _PROCESS.match(text):
            self.context, self.is_open = {"pid": process[1]}, False
        elif device := _DEVICE.fullmatch(text):
            self.context |= {"device": device[1], "compute_capability": device[2] or ""}
        elif facts := _KERNEL_FACTS.search(text):
            self._start_launch(text[: facts.start()], text[facts.start() :])
        elif text.startswith(f"{DEVICE_NAME} ") and self.launches:
            self.launches[-1]["device_name"] = text.removeprefix(DEVICE_NAME).strip()
        elif self.is_open:
            self._parse_row(line)
        elif (name := _NVTX_RANGE.fullmatch(text)) and self.launches:
            self.launches[-1]["nvtx"] = name[1]
        elif is_metric_name(text.split()[0]) and _VALUE.fullmatch(text.split()[-1]):
            self._add_metric(*_split_unaligned_cells(text, "", 1))
        elif _ADVICE.match(text):
            self.has_advice = True
        if (
            self.section == assemble.SOURCE_SECTION
            and self.cells
            and self.cells[-1][1] == self.section
        ):
            self.source_section_lines.setdefault(len(self.launches) - 1, []).append(text)
        self.previous = text

    def _handle_horizontal_rule(self, line: str) -> None:
        """Take the column spans from a line of dashes, and open or close the table."""
        self.columns = [dashes.span() for dashes in re.finditer("-+", line)]
        if self.is_open and self.rows:
            self.is_open, self.header = False, ""
        else:
            # ncu's rules print their own tables, with other headers, after their advice.
            self.is_open = self.is_open or self.previous.startswith("Section: ")
        self.rows = 0

    def _start_launch(self, name: str, facts: str) -> None:
        """Append a launch, parsed from its header line, and reset the section state."""
        launch = dict(self.context)
        if shape := _SHAPE.search(name[-140:]):
            name = name[: -len(shape[0])]
            launch |= {"grid": shape[1], "block": shape[2]}
        matches = {key: pattern.search(facts) for key, pattern in _FACTS.items()}
        launch |= {key: match[1] for key, match in matches.items() if match}
        self.launches.append(launch | {"name": _DATE.sub("", name)})
        self.seen, self.section, self.is_open, self.header = set(), "", False, ""

    def _parse_row(self, line: str) -> None:
        """Add the row's metric, or append a wrapped name to the previous row's."""
        self.rows += 1
        count = 3 if "Average" in self.header or len(self.columns) == 5 else 1
        cells = self._split_aligned_cells(line) if len(self.columns) == count + 2 else None
        if cells and not any(cells[1:]) and not self.header and self.cells and self.rows > 1:
            # Old versions wrap a long name.
            self.cells[-1][2] = f"{self.cells[-1][2]}{cells[0]}"
            self.seen.discard((self.section, str(self.cells[-1][2]).removesuffix(cells[0])))
        elif (cells := cells or _split_unaligned_cells(line.strip(), self.section, count))[
            0
        ] and cells[-1]:
            self._add_metric(*cells)

    def _split_aligned_cells(self, line: str) -> list[str] | None:
        """Split `line` at the rule's columns, or return None if it is not aligned."""
        gaps = [line[: self.columns[0][0]], *(line[a[1] : b[0]] for a, b in pairwise(self.columns))]
        if any(gap.strip() for gap in gaps) or "\t" in line:
            return None
        cells = [line[start:end].strip() for start, end in self.columns[:-1]]
        cells.append(line[self.columns[-1][0] :].strip())
        loose = not cells[-1] and len(line.split()) > 1
        return None if loose or " " in cells[1] else cells

    def _add_metric(self, label: str, unit: str, *values: str) -> None:
        """Add a metric; `values` is one value, or the minimum, maximum and average."""
        # A copy can lack the kernel's header line: a repeated metric then starts a launch.
        is_repeated = (self.section, label) in self.seen
        if not self.launches or (is_repeated and "name" not in self.launches[-1]):
            self.launches.append(dict(self.context))
            self.seen = set()
        self.seen.add((self.section, label))
        extremes = values[:2] if len(values) == 3 else ("", "")
        self.cells.append(
            [len(self.launches) - 1, self.section, label, unit, values[-1], *extremes]
        )


def _split_unaligned_cells(text: str, section: str, count: int) -> list[str]:
    """Split a row whose column alignment is lost, as in a pasted copy."""
    tokens = text.replace("(!) ", "").replace("no data", "n/a").replace("\t", " ").split(" ")
    tokens = [token for token in tokens if token]
    if count == 1:
        # Some locales group digits with spaces.
        while len(tokens) > 2 and tokens[-2].isdigit() and re.match(r"\d{3}(?!\d)", tokens[-1]):
            tokens[-2:] = [f"{tokens[-2]} {tokens[-1]}"]
    label, values = tokens[:-count], tokens[-count:]
    if not label or not all(map(_VALUE.fullmatch, values)):
        return ["", "", ""]
    whole, shorter, last = " ".join(label), " ".join(label[:-1]), label[-1]
    if shorter and not is_metric_name(resolve_label(section, whole)):
        is_unit = "/" in last or (is_known_unit(last) and not last.istitle())
        if is_unit or is_metric_name(resolve_label(section, shorter)):
            return [shorter, last, *values]
    return [whole, "", *values]


def read_text_pages(file: InputFile, text: str) -> ParsedText | None:
    """Parse ncu's pages, or bare lines of name, unit and value. Return None if `text` has
    neither.
    """
    parser = _PageParser()
    *lines, unfinished = text.split("\n")
    for line in lines:
        parser.parse_line(line)
    in_row = parser.is_open and parser.columns and unfinished.strip(" -")
    if in_row and len(unfinished) < parser.columns[-1][1]:
        raise create_truncation_error(file)
    parser.parse_line(unfinished)
    if not parser.cells:
        return None
    keys = ["row", "section", "label", "unit", "value", "minimum", "maximum"]
    cells = pd.DataFrame(parser.cells, columns=keys)
    codes, labels = pd.MultiIndex.from_frame(cells[["section", "label"]]).factorize()
    cells["name"] = np.array([resolve_label(*label) for label in labels], dtype=object)[codes]
    launches = pd.DataFrame(parser.launches, index=range(len(parser.launches)))
    summary = (cells["minimum"] != "").any()
    page = "summary" if summary else "details" if (cells["section"] != "").any() else "raw"
    warnings = find_truncation_warnings(cells["row"].to_numpy(), codes)
    # The raw page's tables have no last rule.
    if not warnings and ((parser.is_open and parser.section) or not parser.seen):
        message = "The last table does not end: the file appears to be truncated."
        warnings = (TRUNCATED(message, "Export or copy the profile again."),)
    advice = {
        row: " ".join(section_lines) for row, section_lines in parser.source_section_lines.items()
    }
    return ParsedText(
        f"an ncu {page} page (text)",
        launches,
        cells if summary else cells.drop(columns=["minimum", "maximum"]),
        warnings=warnings,
        source_lines=assemble.parse_excess_counts(advice, advice) if parser.has_advice else None,
    )
