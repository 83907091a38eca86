"""Converts printed cells to values in base units, each with its printed precision."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ncuan.importers.names import is_known_unit, to_base_unit
from ncuan.model import counters
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.io.files import InputFile
from nscommon.io.numbers import DecimalMark, detect_decimal_mark, parse_number

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_SPACES = " \u00a0\u202f\u2009'’"
# After the number may come its unit, and the instances of an instanced metric.
_CELL = re.compile(
    rf"(?:\(!\) ?)?([-+−]?[.,]?\d(?:[\d.,{_SPACES}]*[\d.,])?(?:[eE][-+]?\d{{1,3}})?)"
    r" ?([%a-zA-Zµμ][a-zA-Z/]*)?(?: ?\{\d+\}| \(.*)?",
    re.ASCII | re.DOTALL,
)
_LEVEL = re.compile(r"(?:Idle|Low|Mid|High|Max) \((\d+)\)")
_MISSING = re.compile(r"^-?$|n/a|nan|no data|^<\w+>$", re.IGNORECASE)
_C_FORMAT = re.compile(r"-?\d+\.\d{6}")
"""With scaled units, ncu's raw CSV prints some values in this format in every locale."""
_MAX_NUMBER_LENGTH = 60
_POWERS_OF_TEN = 10.0 ** np.arange(_MAX_NUMBER_LENGTH)
_TO_SHAPE = bytes.maketrans(b"0123456789", b"1" * 10)
_TO_DIGITS = str.maketrans("−", "-", ".," + _SPACES)


class NumberColumn:
    """A column of printed numbers, parsed without a loop over its cells.

    A million cells have only a few dozen shapes, such as `11,111.11`. Regular expressions run once
    per shape.
    """

    def __init__(self, column: "pd.Series[str]") -> None:
        texts = pa.array(column).cast(pa.large_string())
        self._texts = pa.concat_arrays(getattr(texts, "chunks", [texts]))
        _, offsets, data = self._texts.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(column) + 1)
        raw = data.to_pybytes() if data else b""
        shaped = np.frombuffer(bytearray(raw.translate(_TO_SHAPE)), np.uint8)
        # A leading zero stays, since the mark after it must be a decimal mark.
        starts = bounds[:-1][np.diff(bounds) > 0]
        shaped[starts[np.frombuffer(raw, np.uint8)[starts] == ord("0")]] = ord("0")
        buffers = [None, offsets, pa.py_buffer(shaped)]
        shapes = pa.Array.from_buffers(pa.large_string(), len(column), buffers).dictionary_encode()
        self._shape_of: NDArray[np.int32] = shapes.indices.to_numpy()
        self._shapes: list[str] = shapes.dictionary.to_pylist()

    def __getitem__(self, row: int) -> str:
        return str(self._texts[row].as_py())

    def _expand_to_rows(self, by_shape: list[bool]) -> Mask:
        """Convert one flag per distinct cell shape to one flag per row."""
        mask: Mask = np.array(by_shape, dtype=bool).take(self._shape_of)
        return mask

    def has_unit(self) -> Mask:
        return self._expand_to_rows([bool(_split_unit(shape)[1]) for shape in self._shapes])

    def has_digit(self) -> Mask:
        return self._expand_to_rows([any(map(str.isdigit, shape)) for shape in self._shapes])

    def is_missing(self) -> Mask:
        return self._expand_to_rows(
            [bool(_MISSING.search(shape.strip())) for shape in self._shapes]
        )

    def sample_numbers(self, mask: Mask) -> list[str]:
        """Return one number of each shape among the rows in `mask`."""
        rows = np.flatnonzero(mask)
        by_shape = np.full(len(self._shapes), -1)
        by_shape[self._shape_of[rows]] = rows
        parts = (_split_unit(self[row]) for row in by_shape[by_shape >= 0])
        return [number for number, _ in parts if number and not _C_FORMAT.fullmatch(number)]

    def parse_numbers(self, mark: DecimalMark) -> tuple[Floats, Floats, dict[str, Mask]]:
        """Return each cell's digits as a number (or NaN), its power of ten, and the rows of each
        inline unit.
        """
        marks: list[DecimalMark] = ["." if _C_FORMAT.fullmatch(s) else mark for s in self._shapes]
        is_plain = list(map(_is_plain, self._shapes, marks))
        plain = self._expand_to_rows(is_plain)
        decimals = [parts[2].count("1") for parts in map(str.partition, self._shapes, marks)]
        powers = np.where(is_plain, -np.array(decimals, dtype=float), 0)[self._shape_of]
        digits = np.full(len(plain), np.nan)
        bare = self._texts.filter(pa.array(plain))
        used = {c for shape, ok in zip(self._shapes, is_plain, strict=True) if ok for c in shape}
        for character in used - set("01-"):
            bare = pc.replace_substring(bare, character, "-" if character == "−" else "")
        digits[plain] = bare.cast(pa.float64()).to_numpy()

        others = self._texts.filter(pa.array(~plain)).dictionary_encode()
        distinct = [_parse_cell(text, mark) for text in others.dictionary.to_pylist()]
        parts = pd.DataFrame(distinct, columns=["digits", "power", "unit"], dtype=object)
        parts = parts.iloc[others.indices.to_numpy()]
        digits[~plain], powers[~plain] = parts["digits"], parts["power"]
        units = {}
        for unit in sorted({unit for _, _, unit in distinct if unit}):
            units[unit] = np.zeros(len(plain), dtype=bool)
            units[unit][~plain] = parts["unit"] == unit
        return digits, powers, units


def remove_grouping(number: str, mark: DecimalMark) -> str:
    """Remove the thousands separators of `number`, and make its decimal mark a point."""
    whole, point, fraction = number.strip().partition(mark)
    return whole.translate(_TO_DIGITS) + ("." + fraction.translate(_TO_DIGITS) if point else "")


def _parse_cell(text: str, mark: DecimalMark) -> tuple[float, int, str]:
    """Return (significand, decimal exponent, unit), or (NaN, 0, "") if `text` is not a number."""
    number, unit = _split_unit(text)
    if not math.isnan(parse_number(number, mark)) and (not unit or is_known_unit(unit)):
        exact = Decimal(remove_grouping(number, mark))
        power = int(exact.as_tuple().exponent)
        if abs(power) < _MAX_NUMBER_LENGTH:
            return float(exact.scaleb(-power)), power, unit
    return math.nan, 0, ""


def _split_unit(text: str) -> tuple[str, str]:
    """Return (number, unit) as text, or two empty strings if it is not a number."""
    text = text.strip()
    if level := _LEVEL.fullmatch(text):
        return level[1], ""
    match = _CELL.fullmatch(text[: 4 * _MAX_NUMBER_LENGTH])
    return (match[1], match[2] or "") if match and len(match[1]) < _MAX_NUMBER_LENGTH else ("", "")


def _is_plain(shape: str, mark: DecimalMark) -> bool:
    """Return whether `shape` parses as a number with no exponent."""
    return (
        len(shape) < _MAX_NUMBER_LENGTH
        and "e" not in shape.lower()
        and not math.isnan(parse_number(shape, mark))
    )


UNIT_ASSUMED = register_warning_code(
    "unit_assumed", "Durations with no unit were read as nanoseconds.", decisive=True
)

_COUNT = re.compile(
    r".*__.*\.(?:sum|min|max)|(?:launch|device)__\w+|flop_count_\w+|\w+_(?:transactions|bytes)"
)
_COUNT_UNITS = ("", "cycle", "inst", "byte", "ns", "sector", "thread")
_MUST_BE_NUMBER = re.compile(r".*__.*\.(?:sum|min|max|avg)(?:\.\w+)?|flop_count_\w+")
_BASE_UNITS = {
    re.compile(r"gpu__time_(?:duration|active)\.\w+"): "ns",
    re.compile(r"\w+__cycles_(?:elapsed|active)\.\w+"): "cycle",
    re.compile(r"\w+__cycles_elapsed\.\w+\.per_second"): "hz",
    re.compile(r"dram__bytes\w*\.\w+"): "byte",
    re.compile(r"dram__bytes\w*\.\w+\.per_second"): "byte/s",
    re.compile(r"\w+__sass_thread_inst_executed_op_\w+\.\w+"): "inst",
}
"""The metrics that analyses compute with. Any other unit on them is an error."""
_MIN_GROUPED_DIGITS = 5
"""Every locale with thousands separators uses them from this many digits."""
STATISTICS = ("value", "minimum", "maximum")


@dataclass(frozen=True)
class ConvertedMetrics:
    metrics: pd.DataFrame
    """Columns `row`, `name`, `value`, `unit` and `resolution`; for a summary also the extremes."""
    mark: DecimalMark
    warnings: tuple[AnalysisWarning, ...]


def convert_cells(
    file: InputFile, cells: pd.DataFrame, delimiter: str, binary: bool
) -> ConvertedMetrics:
    """Parse `cells`, which has the text columns `row`, `name`, `unit` and those of `STATISTICS`.

    Non-numeric values such as `CachePreferNone` are dropped, and missing values become NaN.
    """
    names, units = cells["name"].astype("category").cat, cells["unit"].astype("category").cat
    # Work that depends on the metric and its unit is done once per distinct pair.
    pair_of, pairs = pd.factorize(
        names.codes.to_numpy().astype(np.int64) * len(units.categories) + units.codes.to_numpy()
    )
    name_list, unit_list = names.categories.tolist(), units.categories.tolist()
    kinds = [(name_list[p // len(unit_list)], unit_list[p % len(unit_list)].strip()) for p in pairs]
    is_count = np.array([_is_count(name, unit) for name, unit in kinds])[pair_of]
    columns = {key: NumberColumn(cells[key]) for key in STATISTICS if key in cells}
    mark = _detect_mark(file, list(columns.values()), is_count, delimiter)

    metrics = pd.DataFrame(
        {"row": cells["row"].to_numpy(), "name": cells["name"].astype("category").array}
    )
    # The value comes last, and gives each row its unit and its precision.
    for key, column in reversed(columns.items()):
        digits, powers, inline_units = column.parse_numbers(mark)
        kind_of = _apply_inline_units(kinds, pair_of, inline_units)
        bases = [_resolve_unit(file, name, unit, binary) for name, unit in kinds]
        scale = np.array([size for _, size in bases], dtype=float)[kind_of]
        scale *= _POWERS_OF_TEN.take(powers.astype(np.intp), mode="clip")
        # Dividing last makes 8.054 ms exactly 8,054,000 ns.
        divisor = _POWERS_OF_TEN.take(-powers.astype(np.intp), mode="clip")
        metrics[key] = digits * scale / divisor
    unit_codes, base_names = pd.factorize(np.array([base for base, _ in bases], dtype=object))
    metrics["unit"] = pd.Categorical.from_codes(unit_codes[kind_of], pd.Index(base_names))
    metrics["resolution"] = np.where(np.isnan(digits), np.nan, scale / divisor)
    warnings = _check_unitless_durations(file, kinds, kind_of, metrics["value"].to_numpy())
    is_text = _mask_text_values(file, kinds, kind_of, columns["value"], np.isnan(digits))
    return ConvertedMetrics(metrics[~is_text] if is_text.any() else metrics, mark, warnings)


def _is_count(name: str, unit: str) -> bool:
    """Return whether metric `name`, in `unit`, is an unscaled integer count."""
    base, size = to_base_unit(unit)
    unitless_time = not unit and "time" in name
    return size == 1 and base in _COUNT_UNITS and bool(_COUNT.fullmatch(name)) and not unitless_time


def _detect_mark(
    file: InputFile, columns: Sequence[NumberColumn], is_count_metric: Mask, delimiter: str
) -> DecimalMark:
    """Infer whether the decimal mark is "." or "," from samples of `columns`."""
    counts: list[str] = []
    others: list[str] = []
    for column in columns:
        # An inline unit can scale the value, which is then not an integer count.
        is_count = is_count_metric & ~column.has_unit()
        counts += column.sample_numbers(is_count)
        others += column.sample_numbers(~is_count)
    points, commas = (any(mark in text for text in others) for mark in ".,")
    ungrouped = any(text.isdigit() and len(text) >= _MIN_GROUPED_DIGITS for text in counts + others)
    default_mark: DecimalMark | None = None
    if points and not commas and (ungrouped or delimiter != ";"):
        default_mark = "."
    elif commas and not points and (ungrouped or delimiter == ";"):
        default_mark = ","
    return detect_decimal_mark(file, others, counts, default_mark)


def _apply_inline_units(
    kinds: list[tuple[str, str]], kind_of: NDArray[np.intp], inline_units: dict[str, Mask]
) -> NDArray[np.intp]:
    """Return `kind_of` with each cell's own unit replacing its column's. New kinds are appended to
    `kinds`.
    """
    changed = kind_of.copy()
    for unit, rows in inline_units.items():
        for kind in np.unique(kind_of[rows]):
            changed[rows & (kind_of == kind)] = len(kinds)
            kinds.append((kinds[kind][0], unit))
    return changed


def _resolve_unit(file: InputFile, name: str, unit: str, binary: bool) -> tuple[str, float]:
    """Return (base unit, multiplier); raise if `unit` does not suit metric `name`."""
    base, size = to_base_unit(unit, binary)
    for pattern, expected in _BASE_UNITS.items():
        if pattern.fullmatch(name):
            if base not in ("", expected):
                raise file.create_error(
                    f"gives {name} in {unit[:40]!r}, which is not a multiple of {expected}",
                    f"Correct the unit, as in '{name} [{expected}]'.",
                )
            return expected, size
    return base, size


def _check_unitless_durations(
    file: InputFile, kinds: Sequence[tuple[str, str]], kind_of: NDArray[np.intp], values: Floats
) -> tuple[AnalysisWarning, ...]:
    """Return a warning if durations lack a unit; raise if those have fractions."""
    unitless = [index for index, kind in enumerate(kinds) if kind == (counters.DURATION, "")]
    durations = values[np.isin(kind_of, unitless) & ~np.isnan(values)]
    next_step = f"Write the unit in the header, as in '{counters.DURATION} [us]'."
    if (durations % 1).any():
        raise file.create_error("is ambiguous: its durations have fractions and no unit", next_step)
    if not len(durations):
        return ()
    message = "The durations have no unit, and were read as nanoseconds, which is ncu's base unit."
    return (UNIT_ASSUMED(message, next_step),)


def _mask_text_values(
    file: InputFile,
    kinds: Sequence[tuple[str, str]],
    kind_of: NDArray[np.intp],
    cells: NumberColumn,
    unread: Mask,
) -> Mask:
    """Return True for each row whose value is text. A malformed number in a counter is an error."""
    is_counter = [
        bool(_MUST_BE_NUMBER.fullmatch(name)) and not name.startswith(("breakdown:", "group:"))
        for name, _ in kinds
    ]
    numeric = np.array(is_counter)[kind_of]
    for row in np.flatnonzero(unread & numeric & cells.has_digit())[:1]:
        raise file.create_error(
            f"has {cells[row][:40]!r} for {kinds[kind_of[row]][0][:80]}, which is not a number",
            "Correct the value, or export the profile again.",
        )
    is_text: Mask = unread & ~numeric & ~cells.is_missing()
    return is_text
