"""Prints one launch's throughput calculation step by step, so that a reader can reproduce it."""

from collections.abc import Iterator

import pandas as pd

from ncuan.analyses.throughput import VISIBLE_SHARE, CounterThroughput
from ncuan.model.counters import KINDS_OF_WORK, PRECISION_NAMES, PRECISIONS, get_work_unit
from ncuan.model.metrics import Formula, Term, to_records
from nscommon.units import (
    format_count,
    format_number,
    format_quantity,
    format_share,
    format_significant,
    format_time,
)

_DIGITS = 7
"""Enough for a product of the shown numbers to give the shown result."""


def iter_calculation_steps(result: CounterThroughput, row: int) -> Iterator[str]:
    """Yield the calculation for position `row` of `result.launches`."""
    [launch] = to_records(result.launches.iloc[[row]])
    timed = pd.notna(launch["duration_ns"])
    time = format_time(launch["duration_ns"], _DIGITS - 2)
    if timed and result.durations is not None:
        yield f"Duration = {time}, this kernel's mean in {result.durations.name}"
    work = [(key, PRECISION_NAMES[key], get_work_unit(key), f"peak_{key}") for key in KINDS_OF_WORK]
    work = [entry for entry in work if launch[entry[0]] > 0]
    largest = max((launch[entry[0]] for entry in work), default=0)
    for key, name, unit, peak in [*work, ("dram_bytes", "DRAM", "B", "peak_bytes_per_second")]:
        formula = result.arithmetic[key].get_formula(row)
        if formula is None:
            continue
        amount = format_quantity(launch[key], unit)
        noun = "traffic" if key == "dram_bytes" else "work"
        added = key == "fp16" and bool(launch["fp16_from_compiler"])
        origin = ", most likely added by the compiler" if added else ""
        yield f"{name} {noun} = {_format_formula(formula, row)} = {amount}{origin}"
        if added or not timed or (key in KINDS_OF_WORK and launch[key] < largest * VISIBLE_SHARE):
            continue
        rate = format_quantity(launch[f"{key}_per_second"], f"{unit}/s")
        yield f"{name} rate = {amount} ÷ {time} = {rate}"
        if (formula := result.arithmetic[peak].get_formula(row)) and launch[peak] > 0:
            peak_text = format_quantity(launch[peak], f"{unit}/s")
            share = format_share(launch[f"{key}_per_second"] / launch[peak])
            kind = "peak (estimate)" if formula.origin == "estimate" else "peak"
            yield (
                f"{name} {kind} = {_format_formula(formula, row)} = {peak_text}; {rate} is "
                f"{share} of it"
            )
    if launch["intensity"] > 0:
        unit = get_work_unit(launch["precision"])
        flops = format_quantity(launch["main_flops"], unit)
        size = format_quantity(launch["dram_bytes"], "B")
        text = (
            f"Intensity = {flops} ÷ {size} = {format_number(launch['intensity'])} {unit} per byte"
        )
        peak, bandwidth = launch[f"peak_{launch['precision']}"], launch["peak_bytes_per_second"]
        if peak > 0 and bandwidth > 0:
            roof = "DRAM" if launch["intensity"] < peak / bandwidth else "arithmetic"
            text += (
                f"; the roofs meet at {format_significant(peak / bandwidth)}, so {roof} is the "
                "ceiling"
            )
        yield text


def _format_formula(formula: Formula, row: int) -> str:
    """Return the arithmetic with launch `row`'s values; a long sum omits zeros."""
    terms = list(formula.terms)
    if len(terms) > len(PRECISIONS) - 1:
        terms = [term for term in terms if term.values.iloc[row]] or terms[:1]
    total = " + ".join(_format_term(term, row) for term in terms)
    if len(terms) > 1 and formula.factors:
        total = f"({total})"
    return " × ".join([total, *(_format_term(factor, row) for factor in formula.factors)])


def _format_term(term: Term, row: int) -> str:
    """Return "weight × value label" for launch `row`, omitting a weight of 1."""
    value = float(term.values.iloc[row])
    if term.unit:
        text = f"{format_quantity(value, term.unit)} {term.label}"
    else:
        number = format_count(value) if value % 1 == 0 else format_significant(value, _DIGITS)
        text = f"{number} {term.label}"
    return text if term.weight == 1 else f"{term.weight:g} × {text}"
