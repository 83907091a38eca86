"""Signals: the counters that a diagnosis reads, each under one name on every GPU and in every
export.

`signals.tsv` has one row per source of a signal, in order of preference: the ncu section that
collects it, and its metric, or several joined by ` + `. A new chip's name for a counter is one more
row.
"""

import csv
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

import pandas as pd

from ncuan.model.code import KernelCode, compute_instruction_mix, read_kernel_code
from ncuan.model.collection import mask_failed_launches
from ncuan.model.counters import PASSES
from ncuan.model.launch import WARP_THREADS
from ncuan.model.matching import pair_names
from ncuan.model.metrics import SHAPE, Flags, get_durations_ns, index_metrics
from ncuan.model.operations import (
    DEFAULT_FP32_LANES,
    compute_launch_operations,
    get_device_column,
    get_fma_lanes,
)
from nscommon.errors import MissingData
from nscommon.profile import Profile
from nscommon.units import NANOSECONDS

_SCHEDULERS_PER_SM = 4
"""Each issues at most one instruction per cycle."""
_HALF_RATE_PERCENT = 51
_TURING_WITHOUT_TENSOR_CORES = r"GTX 16|MX[45]50|\bT(?:400|500|550|600|1000|1200|2000)\b"
_MAX_RERUN_DRIFT = 0.03
"""The relative difference in kernel time up to which two recordings are of the same code."""
_SECTION_MARKERS = {
    "SpeedOfLight": "memory",
    "LaunchStats": "waves",
    "Occupancy": "blocks_by_warps",
    "SourceCounters": "branches",
    "MemoryWorkloadAnalysis_Tables": "l2_sectors",
    "WarpStateStats": "warp_cycles",
}
"""For each section, a signal that every export of it has."""


@dataclass(frozen=True)
class SignalDefinition:
    section: str
    metrics: list[str]


@dataclass(frozen=True)
class Signals:
    values: pd.DataFrame
    """One row per launch, and one column per signal that any launch has."""
    metrics: Mapping[str, str]
    """The metric name of each signal in this file."""
    codes: Mapping[int, KernelCode]
    """By launch id."""

    def select_rows(self, mask: Flags) -> "Signals":
        return replace(self, values=self.values[mask].reset_index(drop=True))

    @property
    def sections(self) -> set[str]:
        """The sections that were collected, even if the export omits most of their metrics."""
        return {section for section, mark in _SECTION_MARKERS.items() if mark in self.values}


@cache
def load_signal_definitions() -> Mapping[str, SignalDefinition]:
    lines = files(__package__).joinpath("signals.tsv").read_text("utf-8").splitlines()
    result: dict[str, SignalDefinition] = {}
    for row in csv.DictReader(lines, delimiter="\t"):
        result.setdefault(row["signal"], SignalDefinition(row["section"], [])).metrics.append(
            row["metric"]
        )
    return result


def read_signals(profile: Profile, more: Sequence[Profile] = ()) -> Signals:
    """Read the signals of `profile`, and fill missing ones from `more` recordings of the same
    program.
    """
    primary = _read_profile_signals(profile)
    values, metrics, codes = primary.values, primary.metrics, dict(primary.codes)
    for other in more:
        secondary, rows = _read_profile_signals(other), _match_launches(profile, other)
        aligned = secondary.values.reindex(rows).reset_index(drop=True)
        # Executed-instruction counts take priority over estimates from a listing.
        if "counted" in values and "counted" in aligned:
            mix = aligned.columns.intersection(compute_instruction_mix(other).columns)
            values.loc[aligned["counted"] > values["counted"], mix] = math.nan
        values, metrics = values.combine_first(aligned), {**secondary.metrics, **metrics}
        other_ids = index_metrics(other).launches["id"].reindex(rows)
        id_map = dict(zip(other_ids, index_metrics(profile).launches["id"], strict=True))
        for launch, code in secondary.codes.items():
            if launch in id_map and not codes.get(id_map[launch], KernelCode()).lines:
                codes[id_map[launch]] = code
    return Signals(values.dropna(axis=1, how="all"), metrics, codes)


def _read_profile_signals(profile: Profile) -> Signals:
    """Read each signal from its first available metric, estimating missing ones."""
    index = index_metrics(profile)
    columns = _compute_derived_signals(profile)
    metrics: dict[str, str] = {}
    for signal, definition in load_signal_definitions().items():
        for metric in reversed(definition.metrics):
            parts = metric.split(" + ")
            if all(part in index.positions and part in index for part in parts):
                values = sum((index[part] for part in parts[1:]), index[parts[0]])
                values = values.where(values >= 0)
                columns[signal] = values.fillna(columns[signal]) if signal in columns else values
                metrics[signal] = metric
    table = pd.DataFrame(columns)
    # These cannot be zero, so a zero means that they were not measured.
    sizes = table.columns.intersection(
        ["duration", "elapsed_cycles", "blocks", "block_threads", "sms"]
    )
    table[sizes] = table[sizes].where(table[sizes] > 0)
    table = table.combine_first(_estimate_missing_signals(profile, table))
    if "tensor" in table:
        table["tensor"] = _correct_geforce_tensor_utilization(profile, table)
    table.loc[mask_failed_launches(profile)] = math.nan
    return Signals(table, metrics, read_kernel_code(profile))


def _correct_geforce_tensor_utilization(
    profile: Profile, table: pd.DataFrame
) -> "pd.Series[float]":
    """Correct for GeForce GPUs, which accumulate in FP32 at half rate, so that a full tensor pipe
    reads 50%.

    Operation counters give the true rate. Without them, opcodes show which instructions accumulate
    in FP32.
    """
    known = table.reindex(columns=["fp32_tensor_rate", "fp32_matrix_share", "warp_matrix_share"])
    halved = get_device_column(profile, "name").astype(str).str.contains("GeForce")
    halved &= table["tensor"] <= _HALF_RATE_PERCENT
    in_fp32 = (known["fp32_matrix_share"] / known["warp_matrix_share"]).fillna(0)
    rate = known["fp32_tensor_rate"].fillna(table["tensor"] * (1 + in_fp32))
    return table["tensor"].mask(halved & (rate > table["tensor"]), rate)


def _estimate_missing_signals(profile: Profile, table: pd.DataFrame) -> pd.DataFrame:
    """Estimate unmeasured signals from other counters.

    An export has no instruction mix, and the default sections count neither bytes nor instructions.
    """
    known = table.reindex(columns=list(load_signal_definitions()))
    cycles = known["elapsed_cycles"]
    issued = known["issue"] / 100 * _SCHEDULERS_PER_SM * known["sms"] * cycles
    instructions = known["instructions"].fillna(issued).where(lambda count: count > 0)
    peak = compute_launch_operations(profile)["peak_bytes_per_second"]
    loaded = known["load_sectors"] * known["load_bytes_used"]
    return pd.DataFrame(
        {
            "instructions": instructions,
            "dram_bytes": known["dram"] / 100 * peak * known["duration"] / NANOSECONDS["s"],
            "global_load_share": (known["global_loads"] + known["async_copies"].fillna(0))
            / instructions,
            "shared_load_share": known["shared_loads"] / instructions,
            "async_copy_share": known["async_copies"] / instructions,
            "multiply_add_share": known["fp32_fmas"] * cycles / WARP_THREADS / instructions,
            "global_load_width": loaded / WARP_THREADS / known["load_requests"].where(loaded > 0),
        }
    )


def _compute_derived_signals(profile: Profile) -> dict[str, "pd.Series[float]"]:
    """Return the signals that are not a single metric, and fallbacks for some that are."""
    work = compute_launch_operations(profile)
    seconds = work["duration_ns"] / NANOSECONDS["s"]
    block = profile.frame("kernels", *SHAPE[3:]).astype(float)
    totals = _sum_source_lines(profile)
    gpu_names = get_device_column(profile, "name").astype(str)
    mix = (
        compute_instruction_mix(profile)
        .reindex(index_metrics(profile).launches["id"])
        .reset_index(drop=True)
    )
    return {
        **{str(name): column for name, column in mix.items()},
        "load_passes": totals["load_passes"],
        "capability": pd.to_numeric(get_device_column(profile, "compute_capability"), "coerce"),
        "has_tensor_cores": 1.0 - gpu_names.str.contains(_TURING_WITHOUT_TENSOR_CORES),
        "overhead_ns": work["overhead_ns"],
        "dram_bytes": work["dram_bytes"],
        "dram": 100 * work["dram_bytes"] / seconds / work["peak_bytes_per_second"],
        "blocks": index_metrics(profile).launches["blocks"],
        "block_threads": block.prod(axis=1, skipna=False),
        "fp32_lanes": get_fma_lanes(profile, "fp32").fillna(DEFAULT_FP32_LANES),
        "fp64_lanes": get_fma_lanes(profile, "fp64"),
        **{name: totals[name] for name in ("conversions", "excess_sectors", "excess_wavefronts")},
        "global_sectors": totals["sectors"],
        "ideal_global_sectors": totals["sectors"] - totals["excess_sectors"],
        "shared_wavefronts": totals["wavefronts"],
        "ideal_shared_wavefronts": totals["wavefronts"] - totals["excess_wavefronts"],
    }


def _sum_source_lines(profile: Profile) -> pd.DataFrame:
    """Return a row per launch with the totals of its per-line counters."""
    rows = profile.frame("source_lines", "launch", "name", "value").astype({"name": object})
    totals = rows.groupby(["launch", "name"])["value"].sum().unstack()
    names = ["conversions", "sectors", "excess_sectors", "wavefronts", "excess_wavefronts"]
    ids = index_metrics(profile).launches["id"]
    totals = totals.reindex(index=ids, columns=[*names, "load_passes"])
    return totals.astype(float).reset_index(drop=True)


def is_complementary(profile: Profile, other: Profile) -> bool:
    """Return True if `other` recorded the same launches of the same code with other metrics.

    A change in the code shows as a different kernel, launch shape or total duration.
    """
    index, other_index = index_metrics(profile), index_metrics(other)
    if not any(name not in index.positions for name in other_index.names if name != PASSES):
        return False
    try:
        rows = _match_launches(profile, other)
    except MissingData:
        return False
    if rows.hasnans:
        return False
    total_ns, other_total_ns = get_durations_ns(profile).sum(), get_durations_ns(other)[rows].sum()
    return not (total_ns and other_total_ns) or math.isclose(
        total_ns, other_total_ns, rel_tol=_MAX_RERUN_DRIFT
    )


def _match_launches(profile: Profile, other: Profile) -> "pd.Series[float]":
    """Return, for each launch, the row in `other` with the same kernel, shape and occurrence
    number.
    """
    launches, other_launches = index_metrics(profile).launches, index_metrics(other).launches
    pairs = pair_names(launches["kernel"], other_launches["kernel"], same_code=True)
    sides = [
        launches.assign(kernel=[pairs.get(name, "") for name in launches["kernel"]]),
        other_launches,
    ]
    keys = (
        ["kernel", "grid", "block"] if all((s["grid"] != "").all() for s in sides) else ["kernel"]
    )
    launches, other_launches = (
        s[keys].astype(object).assign(occurrence=s.groupby(keys).cumcount()) for s in sides
    )
    rows = launches.merge(other_launches.reset_index(names="row"), how="left")["row"]
    if rows.isna().all():
        raise MissingData(
            other.path,
            f"has none of the launches of {profile.name}",
            "Record the same program, with the same input.",
        )
    return rows
