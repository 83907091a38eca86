"""Numbers as NVIDIA's tools print them under any locale, and as spreadsheets save them.

`117.344` differs by a factor of 1,000 between English and German, so the decimal mark is decided
once per file, from all of its numbers.
"""

import math
import re
from collections.abc import Iterable
from typing import Literal

from nscommon.io.files import InputFile

DecimalMark = Literal[".", ","]

_SPACING = str.maketrans("−", "-", " \u00a0\u202f\u2009'’")
_MARKS: tuple[DecimalMark, ...] = (".", ",")
# Digits group in threes, in India in twos before a last three, and in old Chinese locales in fours.
_GROUPED = r"[1-9]\d{0,2}(?:G\d{3})+|[1-9]\d?(?:G\d\d)+G\d{3}|[1-9]\d{0,3}(?:G\d{4})+"
_NUMBER = {
    mark: re.compile(
        # A number with an exponent has no groups.
        rf"[-+]?(?:(?:\d+|(?!.*[eE])(?:{_GROUPED.replace('G', re.escape(group))}))"
        rf"(?:{re.escape(mark)}\d*)?"
        rf"|{re.escape(mark)}\d+)(?:[eE][-+]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, group in zip(_MARKS, reversed(_MARKS), strict=True)
}


def parse_number(text: str, mark: DecimalMark) -> float:
    """Return the value of `text` under the decimal `mark`, or NaN if it is not a number."""
    plain = text.strip().translate(_SPACING)
    if not _NUMBER[mark].fullmatch(plain):
        return math.nan
    value = float(plain.replace("," if mark == "." else ".", "").replace(",", "."))
    return value if math.isfinite(value) else math.nan


def detect_decimal_mark(
    file: InputFile,
    numbers: Iterable[str],
    whole_numbers: Iterable[str] = (),
    default: DecimalMark | None = None,
) -> DecimalMark:
    """Return the decimal mark of `file`, or raise UnreadableInput if it is ambiguous.

    `whole_numbers` are integer cells, in which a mark must group digits. `default` applies if the
    numbers give no evidence.
    """
    evidence: dict[DecimalMark, str] = {}
    undecided = None
    for cells, whole in ((whole_numbers, True), (numbers, False)):
        for text in cells:
            if "." not in text and "," not in text:
                continue
            values = {mark: parse_number(text, mark) for mark in _MARKS}
            possible = [mark for mark, value in values.items() if not math.isnan(value)]
            if len(possible) == 2 and whole:
                possible = [mark for mark in _MARKS if mark not in text]
            if len(possible) == 1:
                evidence.setdefault(possible[0], text.strip())
            elif possible:
                undecided = undecided or text.strip()
    if len(evidence) == 2:
        raise file.create_error(
            f"mixes decimal points and decimal commas ({evidence['.']} and {evidence[',']})",
            "Save it again with one number format.",
        )
    if evidence:
        return next(iter(evidence))
    if undecided is None or default:
        return default or "."
    raise file.create_error(
        f"is ambiguous: the separator in {undecided} may be a decimal mark or a thousands "
        "separator",
        "Write the numbers without digit grouping, or export again under LC_ALL=C.",
    )
