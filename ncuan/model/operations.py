"""Operations, bytes and peaks of each launch, from whichever counters a file has."""

import re
from collections.abc import Mapping

import pandas as pd

from ncuan.model import counters
from ncuan.model.metrics import (
    Flags,
    Formula,
    MetricIndex,
    Quantity,
    Term,
    Values,
    get_durations_ns,
    index_metrics,
)
from ncuan.model.tensor import (
    build_tensor_formulas,
    build_tensor_peak_formulas,
    has_all_floating_paths,
    has_int8_path,
    list_floating_paths,
    list_integer_paths,
)
from nscommon.caching import memoize
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.profile import Profile
from nscommon.units import NANOSECONDS, pluralize

WEIGHTS = {
    "fp32": {"fadd": 1, "fmul": 1, "ffma": 2},
    "fp64": {"dadd": 1, "dmul": 1, "dfma": 2},
    # A half-precision instruction works on a pair of values.
    "fp16": {"hadd": 2, "hmul": 2, "hfma": 4},
}
"""Operations per thread instruction, as in NVIDIA's rooflines."""
PACKED_FP32 = {"fadd2": 2, "fmul2": 2, "ffma2": 4}
PACKING_CAPABILITIES = ("10.0", "10.3")
_NVPROF_SUFFIXES = {"fp32": "sp", "fp64": "dp", "fp16": "hp"}
_SECTOR_BYTES = 32
_FMA_LANES = {
    # Fused multiply-adds that one SM starts in a cycle, as (FP32, FP64), by compute capability.
    **dict.fromkeys(["6.0", "7.0", "8.0"], (64, 32)),
    **dict.fromkeys(["6.1", "6.2"], (128, 4)),
    **dict.fromkeys(["7.2", "7.5"], (64, 2)),
    **dict.fromkeys(["8.6", "8.7", "8.9", "10.1", "10.3", "11.0", "12.0", "12.1"], (128, 2)),
    **dict.fromkeys(["9.0", "10.0"], (128, 64)),
}
DEFAULT_FP32_LANES = 128
"""Every GPU has had this many since compute capability 8.6."""
_HALF_TYPE = re.compile(r"half|f(?:p|loat)?16|hgemm|h884|h16[0-9]", re.I)
_COMPILER_FP16 = register_warning_code(
    "compiler_fp16", "A kernel's FP16 instructions seem to be added by the compiler."
)
_MAX_COMPILER_FP16_SHARE = 0.1
"""A fraction of the FP16 peak. Instructions that load constants never saturate the pipe."""
_MIN_PRECISE_PERCENT = 5
"""From this value, a percentage with two decimals determines its denominator to 0.1%."""


def compute_launch_operations(profile: Profile) -> pd.DataFrame:
    """Return each launch's operation counts, DRAM bytes and peaks. An unmeasured value is NaN."""
    metrics = index_metrics(profile)
    table = pd.DataFrame(
        {
            "launch": metrics.launches["id"],
            "duration_ns": get_durations_ns(profile),
            **{key: quantity.values for key, quantity in compute_quantities(profile).items()},
            "overhead_ns": compute_overhead_ns(profile),
            "clock_hz": compute_clock_hz(profile),
        }
    )
    return table[
        [
            *("launch", "duration_ns", *counters.PRECISIONS, "dram_bytes", "overhead_ns"),
            *(f"peak_{precision}" for precision in counters.PRECISIONS),
            *("peak_bytes_per_second", "clock_hz"),
        ]
    ]


def compute_overhead_cycles(profile: Profile) -> Values:
    """Return the cycles of each launch in which even the busiest SM was inactive."""
    metrics = index_metrics(profile)
    elapsed = metrics[counters.ELAPSED_MAX]
    return elapsed.where(elapsed > 0) - metrics[counters.ACTIVE_MAX]


def compute_overhead_ns(profile: Profile) -> Values:
    """Return the overhead cycles' share of each launch's duration."""
    elapsed = index_metrics(profile)[counters.ELAPSED_MAX]
    return get_durations_ns(profile) * compute_overhead_cycles(profile) / elapsed


def compute_clock_hz(profile: Profile) -> Values:
    """Return the SM clock frequency during each launch."""
    metrics = index_metrics(profile)
    measured = metrics.get_first(
        *(f"{unit}__cycles_elapsed.avg.per_second" for unit in ("sm", "smsp", "gpc"))
    )
    cycles = metrics.get_first(
        counters.ELAPSED_MAX, "sm__cycles_elapsed.avg", counters.DETAILS_ELAPSED
    )
    clock = measured.fillna(cycles / get_durations_ns(profile) * NANOSECONDS["s"])
    return clock.where(clock > 0)


def get_device_column(profile: Profile, column: str) -> "pd.Series[str]":
    """Return a column of `devices` with one row per launch."""
    facts = profile.frame("devices").set_index("device")[column].astype(object)
    return facts.reindex(profile.frame("kernels", "device")["device"]).reset_index(drop=True)


def get_fma_lanes(profile: Profile, precision: str) -> Values:
    """Return the FMAs per SM per cycle for `fp32` or `fp64`, or NaN if unknown.

    The file's own value has priority, since GPUs of one compute capability can differ in FP64.
    """
    metrics, capability = index_metrics(profile), get_device_column(profile, "compute_capability")
    listed = {key: pair[precision == "fp64"] for key, pair in _FMA_LANES.items()}
    lanes = capability.map(listed).astype(float)
    if precision == "fp32":
        lanes = lanes.mask(
            lanes.isna() & (pd.to_numeric(capability, "coerce") > 9), DEFAULT_FP32_LANES
        )
    else:
        slower = metrics["device__attribute_single_to_double_precision_perf_ratio"]
        lanes = (get_fma_lanes(profile, "fp32") / slower.where(slower > 0)).fillna(lanes)
    counted = metrics[counters.get_fma_peak_metric(precision)] / metrics.get_first(*counters.SMS)
    return counted.where(counted.between(1, 1024)).fillna(lanes)


@memoize
def compute_quantities(profile: Profile) -> Mapping[str, Quantity]:
    """Return the counts and peaks with their formulas, by column of `compute_launch_operations`."""
    metrics = index_metrics(profile)
    seconds = get_durations_ns(profile) / NANOSECONDS["s"]
    clock = Term("(the SM clock in this run)", compute_clock_hz(profile), unit="Hz")
    cycles = clock.values * seconds
    floating, integer = list_floating_paths(metrics), list_integer_paths(metrics)
    formulas = {
        **{
            precision: _build_flop_formulas(metrics, precision, seconds, clock)
            for precision in WEIGHTS
        },
        "tensor": build_tensor_formulas(
            metrics, floating, has_all_floating_paths(metrics), cycles, seconds
        ),
        "integer": build_tensor_formulas(metrics, integer, has_int8_path(metrics), cycles, seconds),
        "dram_bytes": _build_byte_formulas(metrics, seconds),
        **{
            f"peak_{precision}": _build_peak_formulas(profile, precision, clock)
            for precision in WEIGHTS
        },
        "peak_tensor": build_tensor_peak_formulas(metrics, floating, cycles, seconds, clock),
        "peak_integer": build_tensor_peak_formulas(metrics, integer, cycles, seconds, clock),
        "peak_bytes_per_second": _build_bandwidth_formulas(profile),
    }
    return {
        key: Quantity.from_formulas(candidates, len(seconds))
        for key, candidates in formulas.items()
    }


def get_instruction_count(metrics: MetricIndex, opcode: str, suffix: str = "") -> Values:
    """Return the thread instructions with `opcode`, from the SM sub-partition or the SM counter."""
    return metrics.get_first(
        *(counters.get_instruction_metric(opcode, unit) + suffix for unit in ("smsp", "sm"))
    )


def mask_compiler_fp16(profile: Profile) -> Flags:
    """Return True for each launch whose FP16 instructions were probably added by the compiler.

    To load a constant while other pipes are busy, the compiler emits an FP16 FMA of two zeros and
    the constant. It never uses a plain add or multiply for that.
    """
    metrics, quantities = index_metrics(profile), compute_quantities(profile)
    fp16 = quantities["fp16"].values
    plain = (
        get_instruction_count(metrics, opcode, suffix) > 0
        for opcode in ("hadd", "hmul")
        for suffix in ("", ".per_cycle_elapsed", ".per_second")
    )
    only_fused = (fp16 > 0) & ~pd.concat(plain, axis=1).any(axis=1)
    names = metrics.launches["kernel"]
    typed = [name for name in names[only_fused].unique() if _HALF_TYPE.search(name)]
    others = quantities["fp32"].values.fillna(0) + quantities["fp64"].values.fillna(0)
    share = fp16 / (get_durations_ns(profile) / NANOSECONDS["s"]) / quantities["peak_fp16"].values
    return only_fused & ~names.isin(typed) & ((fp16 < others) | (share < _MAX_COMPILER_FP16_SHARE))


def create_compiler_fp16_warning(kernels: int, treatment: str) -> AnalysisWarning:
    return _COMPILER_FP16(
        f"The FP16 operations of {pluralize(kernels, 'kernel')} seem to be added by the compiler, "
        f"which loads constants with an FP16 multiply-add. {treatment}",
        "To check, look for HFMA2 with RZ operands in the output of cuobjdump --dump-sass.",
    )


def _build_flop_formulas(
    metrics: MetricIndex, precision: str, seconds: Values, clock: Term
) -> list[Formula]:
    """Return alternative formulas for the FLOP count, in order of preference."""

    def build_terms(suffix: str, per: str) -> list[Term]:
        result = [
            Term(opcode + per, get_instruction_count(metrics, opcode, suffix), weight)
            for opcode, weight in WEIGHTS[precision].items()
        ]
        for opcode, weight in PACKED_FP32.items() if precision == "fp32" else ():
            if (packed := get_instruction_count(metrics, opcode, suffix)).notna().any():
                result.append(Term(opcode + per, packed.fillna(0), weight))
        return result

    rate = metrics["smsp__cycles_elapsed.avg.per_second"].fillna(clock.values)
    elapsed = metrics.get_first("smsp__cycles_elapsed.avg", "sm__cycles_elapsed.avg")
    cycles = Term("cycles", (rate * seconds).fillna(elapsed))
    total = f"flop_count_{_NVPROF_SUFFIXES[precision]}"
    parts = {f"{total}_add": 1, f"{total}_mul": 1, f"{total}_fma": 2}
    return [
        Formula(build_terms("", "")),
        Formula(build_terms(".per_cycle_elapsed", " per cycle"), [cycles]),
        Formula(build_terms(".per_second", " per second"), [Term("s", seconds)]),
        # nvprof prints a large total to five digits, and its smaller parts in full.
        Formula([Term(name, metrics[name], weight) for name, weight in parts.items()]),
        Formula([Term(total, metrics[total])]),
    ]


def _build_byte_formulas(metrics: MetricIndex, seconds: Values) -> list[Formula]:
    """Return alternative formulas for DRAM bytes, in order of preference."""

    def build_read_write_terms(pattern: str, weight: int = 1) -> list[Term]:
        names = (pattern.format(direction) for direction in ("read", "write"))
        return [Term(name, metrics[name], weight) for name in names]

    rate = f"{counters.DRAM_BYTES}.per_second"
    return [
        Formula([Term(counters.DRAM_BYTES, metrics[counters.DRAM_BYTES])]),
        Formula(build_read_write_terms("dram__bytes_{}.sum")),
        Formula(build_read_write_terms("dram__bytes_op_{}.sum")),
        Formula(build_read_write_terms("dram__sectors_{}.sum", _SECTOR_BYTES)),
        Formula(build_read_write_terms("dram__sectors_op_{}.sum", _SECTOR_BYTES)),
        Formula([Term(rate, metrics[rate])], [Term("s", seconds)]),
        Formula(build_read_write_terms("dram__bytes_{}.sum.per_second"), [Term("s", seconds)]),
        Formula(build_read_write_terms("dram_{}_bytes")),
        Formula(build_read_write_terms("dram_{}_transactions", _SECTOR_BYTES)),
    ]


def _build_peak_formulas(profile: Profile, precision: str, clock: Term) -> list[Formula]:
    """Return formulas for peak FLOP/s: from counters, then (not FP16) an estimate."""
    metrics = index_metrics(profile)
    opcode, weight = list(WEIGHTS[precision].items())[-1]
    per_cycle = get_instruction_count(metrics, opcode, ".peak_sustained")
    formulas = [Formula([Term(f"{opcode} per cycle", per_cycle, weight)], [clock])]
    if precision != "fp16":
        term = Term(f"{opcode} per cycle per SM", get_fma_lanes(profile, precision), weight)
        sms = metrics.get_first(*counters.SMS)
        formulas.append(Formula([term], [Term("SMs", sms), clock], "estimate"))
    return formulas


def _build_bandwidth_formulas(profile: Profile) -> list[Formula]:
    """Return formulas for peak DRAM bandwidth: from counters, then two estimates."""
    metrics = index_metrics(profile)
    per_cycle = Term("bytes per cycle", metrics[counters.DRAM_PEAK_PER_CYCLE])
    clock = Term("(the DRAM clock in this run)", metrics[counters.DRAM_CLOCK], unit="Hz")
    rated = pd.to_numeric(get_device_column(profile, "peak_bytes_per_second")).astype(float)
    percent = metrics.get_first(
        *(
            f"{name}.avg.pct_of_peak_sustained_elapsed"
            for name in ("dram__throughput", "gpu__dram_throughput")
        )
    )
    scale = Term(
        "(the inverse of ncu's DRAM throughput)",
        100 / percent.where(percent >= _MIN_PRECISE_PERCENT),
    )
    counted = Quantity.from_formulas(
        _build_byte_formulas(metrics, get_durations_ns(profile) / 1e9), len(percent)
    )
    achieved = Term("B/s achieved", counted.values / get_durations_ns(profile) * NANOSECONDS["s"])
    return [
        Formula([per_cycle], [clock]),
        Formula([Term("B/s (2 × bus width × rated memory clock)", rated)], (), "estimate"),
        Formula([achieved], [scale], "estimate"),
    ]
