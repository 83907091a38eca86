"""Reads CSV with one row per metric: ncu's details and summary pages, and nvprof's metric
tables.
"""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ncuan.importers import assemble, delimited
from ncuan.importers.assemble import NCU, NVPROF, TRUNCATED, ParsedText, extract_innermost_range
from ncuan.importers.delimited import read_columns
from ncuan.importers.names import resolve_field, resolve_label
from nscommon.diagnostics import AnalysisWarning
from nscommon.io.files import InputFile
from nscommon.io.text_tables import HeaderLine, find_headers, split_line

_HEADER = re.compile(r"(?:Metric|metric|METRIC|Event)[ _\u00a0]+(?:Name|name|NAME)")
_COLUMNS = {
    **dict.fromkeys(["metric name", "event name"], "label"),
    **dict.fromkeys(["metric value", "average", "avg", "value"], "value"),
    **dict.fromkeys(["minimum", "min"], "minimum"),
    **dict.fromkeys(["maximum", "max"], "maximum"),
    **dict.fromkeys(["metric unit", "unit"], "unit"),
    "section name": "section",
    "body item label": "body_item",
}
_IDENTITY = ("id", "pid", "device", "name", "short_name", "grid", "block")
_MAX_COMBINATIONS = 2**62
_UNIVERSAL_RULE = "SOLBottleneck"
"""The rule that has output for every launch, if rules are applied at all."""
_LABEL_PARTS = ("section", "label", "body_item")

Codes = NDArray[np.int64]


def read_long_table(file: InputFile, text: str) -> ParsedText | None:
    """Parse the table in `text`, or return None if it has none."""
    headers = find_headers(text, _HEADER, _is_header, max_tries=delimited.MAX_HEADER_CANDIDATES)
    header = next(headers, None)
    return (
        _parse_table(file, text[header.start :], header.delimiter, header.cells) if header else None
    )


def _is_header(header: HeaderLine) -> bool:
    """Return whether `header` starts a table with one metric per row."""
    keys = set(map(_resolve_column, header.cells))
    # A text page whose spaces became tabs has an indented header, and no kernel in it.
    is_text_page = header.line.startswith("\t") and not {"id", "name"} & keys
    return {"label", "value"} <= keys and not is_text_page


def _resolve_column(header: str) -> str | None:
    """Return the internal key for the column titled `header`, or None."""
    normalized = " ".join(header.lower().replace("_", " ").split())
    return _COLUMNS.get(normalized) or resolve_field(header) or resolve_field(normalized)


def _parse_table(file: InputFile, text: str, delimiter: str, header: list[str]) -> ParsedText:
    """Split a table with one metric per row into launches and metric cells."""
    keys = [_resolve_column(cell) for cell in header]
    nvprof = "Metric Description" in header or "Event Name" in header
    text = delimited.remove_messages(text, from_ncu=not nvprof)
    positions = {key: keys.index(key) for key in keys if key}
    _check_last_row(file, text, delimiter, positions)
    # An unquoted comma in a value would push its tail into one more column.
    after_value = positions["value"] + 1
    if after_value == len(keys) or keys[after_value] is None:
        positions["after_value"] = after_value
    table = read_columns(file, text, delimiter, len(header), positions)

    headers = table["label"].isin(
        [c for c in table["label"].cat.categories if _resolve_column(c) == "label"]
    )
    table["export"] = headers.cumsum()
    if not (is_metric := ~headers & (table["label"] != "")).all():
        table = table[is_metric]
    if "after_value" in table and not nvprof:
        tails = table["after_value"].cat.remove_unused_categories().cat.categories
        if any(tail.strip()[:1].isdigit() for tail in tails):
            raise file.create_error(
                f"is ambiguous: a value holds an unquoted {delimiter!r}",
                "Quote such values, or export again under LC_ALL=C.",
            )
    blank = pd.Categorical.from_codes(np.zeros(len(table), np.int8), pd.Index([""]))
    table = table.assign(**{key: blank for key in ("unit", *_LABEL_PARTS) if key not in table})
    labels, first_labels = _label_groups(table, _LABEL_PARTS)
    names = [
        resolve_label(*parts)
        for parts in table.iloc[first_labels][list(_LABEL_PARTS)].itertuples(index=False)
    ]
    name_codes, distinct = pd.factorize(np.array(names, dtype=object))
    rows, first_rows = _label_groups(table, ("export", *_IDENTITY))
    if "id" not in table:
        # Without IDs, a repeated metric belongs to the kernel's next launch.
        repeat = pd.Series(rows).groupby([rows, labels]).cumcount().to_numpy()
        rows, first_rows = _label_groups(
            pd.DataFrame({"row": rows, "again": repeat}), ("row", "again")
        )

    statistics = [key for key in ("unit", "value", "minimum", "maximum") if key in table]
    cells = table[statistics].assign(
        row=rows, name=pd.Categorical.from_codes(name_codes[labels], pd.Index(distinct))
    )
    launches = table.iloc[first_rows].drop(columns=statistics)
    if "nvtx" in launches:
        launches["nvtx"] = launches["nvtx"].map(extract_innermost_range)
    with_source = np.unique(rows[(table["section"] == assemble.SOURCE_SECTION).to_numpy()])
    page = "summary" if "invocations" in table else "details"
    return ParsedText(
        "an nvprof metric table (CSV)" if nvprof else f"an ncu {page} page (CSV)",
        launches,
        cells,
        delimiter=delimiter,
        tool=NVPROF if nvprof else NCU,
        warnings=find_truncation_warnings(rows, labels),
        source_lines=_parse_rule_rows(text, delimiter, positions, launches, with_source),
    )


def _parse_rule_rows(
    text: str, delimiter: str, positions: dict[str, int], launches: pd.DataFrame, rows: Codes
) -> pd.DataFrame | None:
    """Return the excess counts in the rows of rule output, which `read_columns` drops."""
    if not len(rows) or "id" not in launches or not launches["id"].is_unique:
        return None
    row_of = {str(launch): row for row, launch in enumerate(launches["id"])}
    advice: dict[int, str] = {}
    for mention in assemble.UNCOALESCED_MENTION.finditer(text):
        start, end = text.rfind("\n", 0, mention.start()) + 1, text.find("\n", mention.end())
        line = text[start : end if end > 0 else None]
        cells = dict(enumerate(split_line(line, delimiter)))
        if (row := row_of.get(cells.get(positions["id"], ""))) is None:
            return None
        advice[row] = f"{advice.get(row, '')} {line}"
    return (
        assemble.parse_excess_counts(advice, rows.tolist())
        if advice or _UNIVERSAL_RULE in text
        else None
    )


def _check_last_row(file: InputFile, text: str, delimiter: str, positions: dict[str, int]) -> None:
    """Raise an error if the file ends inside a row."""
    last = text[text.rfind("\n") + 1 :]
    cells = split_line(last, delimiter)
    is_row = last.startswith('"') or (len(cells) > 1 and cells[0].isdigit())
    no_value = len(cells) <= positions["value"] or (
        last.endswith(delimiter) and len(cells) == positions["value"] + 1
    )
    if is_row and (no_value or last.count('"') % 2):
        raise delimited.create_truncation_error(file)


def _label_groups(table: pd.DataFrame, keys: tuple[str, ...]) -> tuple[Codes, Codes]:
    """Number the distinct combinations of `keys` in order of appearance. Also return each one's
    first row.
    """
    combined, kinds = np.zeros(len(table), dtype=np.int64), 1
    for key in keys:
        if key in table:
            column = table[key].astype("category").cat
            if kinds * len(column.categories) > _MAX_COMBINATIONS:
                combined, kinds = pd.factorize(combined)[0].astype(np.int64), len(table)
            if len(column.categories) > 1:
                combined *= len(column.categories)
                combined += column.codes.to_numpy()
                kinds *= len(column.categories)
    combined = pd.factorize(combined)[0].astype(np.int64)
    return combined, np.flatnonzero(np.diff(np.maximum.accumulate(combined), prepend=-1))


def find_truncation_warnings(rows: Codes, names: Codes) -> tuple[AnalysisWarning, ...]:
    """Warn if the last launch has only a prefix of the previous launch's metrics."""
    if not len(rows):
        return ()
    last, before = names[rows == rows[-1]], names[rows == rows[-1] - 1]
    if len(last) >= len(before) or (last != before[: len(last)]).any():
        return ()
    message = (
        f"The last launch has {len(last):,} of the {len(before):,} metrics of the previous launch: "
        "the file appears to be truncated, and launches may be missing."
    )
    return (TRUNCATED(message, "Export or copy the profile again."),)
