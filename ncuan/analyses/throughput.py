"""Throughput: operations and bytes over kernel time, against the GPU's peaks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ncuan.model import counters
from ncuan.model.collection import find_collection_warnings, has_instrumented_metrics
from ncuan.model.commands import OPTIONAL_METRICS, build_plain_run_command, build_throughput_command
from ncuan.model.counters import KINDS_OF_WORK
from ncuan.model.metrics import Flags, Quantity, get_durations_ns, index_metrics, select_launches
from ncuan.model.operations import (
    PACKING_CAPABILITIES,
    WEIGHTS,
    compute_clock_hz,
    compute_overhead_ns,
    compute_quantities,
    create_compiler_fp16_warning,
    get_device_column,
    get_instruction_count,
    mask_compiler_fp16,
)
from ncuan.model.overrides import (
    Amount,
    ByPrecision,
    Overrides,
    apply_overrides,
    match_plain_durations,
)
from ncuan.model.tensor import (
    INTEGER_TENSOR_WORK,
    TENSOR_NOT_MEASURED,
    has_all_floating_paths,
    list_floating_paths,
)
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import MissingData
from nscommon.kernels import TensorCores, classify_kernel
from nscommon.profile import Profile
from nscommon.result import Result
from nscommon.units import NANOSECONDS, format_share

NO_DURATION = register_warning_code(
    "no_duration",
    "The counters have no durations, so there are counts and no rates.",
    decisive=True,
)
ABOVE_PEAK = register_warning_code(
    "above_peak",
    "A rate is above its peak, so a count, a time or the peak is wrong.",
    decisive=True,
)
TENSOR_PARTLY_MEASURED = register_warning_code(
    "tensor_partly_measured",
    "Tensor-core work was counted for some input types only.",
    decisive=True,
)
INCOMPLETE_COUNT = register_warning_code(
    "incomplete_count", "A precision lacks the counter of one of its instructions.", decisive=True
)

BOUND_SHARE = 0.6
"""From this fraction of its peak, a resource bounds the kernel. ncu's own rules use the same
threshold.
"""
LAUNCH_BOUND_SHARE = 0.5
VISIBLE_SHARE = 0.01
"""A precision with less than this fraction of the largest count gets no rate in the report."""
_MAX_PEAK_RATIO = 1.05
"""Counters of different passes can put a kernel a few percent over its peak."""
_FIRST_WITH_TENSOR_CORES = 7.0
_MULTI_PASS_HINT = (
    "Counting operations always needs several passes. To check the duration, pass ncuan compare "
    f"a run with ncu --metrics {counters.DURATION} alone."
)
_COUNTS = [*KINDS_OF_WORK, "dram_bytes"]
_PEAKS = [*(f"peak_{kind}" for kind in KINDS_OF_WORK), "peak_bytes_per_second"]


@dataclass(frozen=True, repr=False, eq=False)
class CounterThroughput(Result):
    """Rates, fractions of peak, and each kernel's bound. An unmeasured value is NaN."""

    profile: Profile
    durations: Profile | None
    """The run without metrics that supplied the durations, if any."""
    launches: pd.DataFrame
    """`bound` is `compute`, `memory`, `launch`, `neither` or `unknown`."""
    kernels: pd.DataFrame
    """The same, summed over each kernel's launches; the longest first."""
    total: pd.DataFrame
    """One row, summed over all launches."""
    arithmetic: Mapping[str, Quantity]
    """The formulas of each count and peak."""
    warnings: tuple[AnalysisWarning, ...]


def throughput(
    profile: Profile,
    *,
    kernel: str | Sequence[str] = (),
    launch: Sequence[int] = (),
    durations: Profile | None = None,
    flops: ByPrecision | None = None,
    bytes: Amount | None = None,
    peak_flops: ByPrecision | None = None,
    peak_bandwidth: Amount | None = None,
) -> CounterThroughput:
    """Divide each launch's operations and DRAM bytes by its duration.

    `kernel` and `launch` select by name and id. `durations` is a plain run to take the times from.
    `flops` and `bytes`, per launch, stand in for absent counters; the peaks replace the file's.
    """
    profile = select_launches(profile, kernel, launch)
    overrides = Overrides(flops, bytes, peak_flops, peak_bandwidth)
    arithmetic, warnings = apply_overrides(profile, compute_quantities(profile), overrides)
    table = index_metrics(profile).launches.assign(
        duration_ns=get_durations_ns(profile),
        overhead_ns=compute_overhead_ns(profile),
        clock_hz=compute_clock_hz(profile),
        **{key: quantity.values for key, quantity in arithmetic.items()},
    )
    if table[_COUNTS].isna().all(axis=None):
        raise _create_missing_metrics_error(profile)
    collection_warnings = [
        replace(warning, next_step=_MULTI_PASS_HINT) if warning.code == "multi_pass" else warning
        for warning in find_collection_warnings(profile)
    ]
    if durations is not None:
        table["duration_ns"], duration_warnings = match_plain_durations(profile, durations)
        table["overhead_ns"] = np.nan
        warnings += duration_warnings
        collection_warnings = [w for w in collection_warnings if w.code != "instrumented_duration"]
    capability = pd.to_numeric(get_device_column(profile, "compute_capability"), errors="coerce")
    table["tensor_unknown"] = table["tensor"].isna() & ~(capability < _FIRST_WITH_TENSOR_CORES)
    table["tensor_unknown"] |= _mask_uncounted_integer_work(table)
    table["fp16_from_compiler"] = mask_compiler_fp16(profile)

    launches = _add_rates(table)
    kernels = _add_rates(_sum_launches(table, table["kernel"]))
    kernels["time_share"] = kernels["duration_ns"] / kernels["duration_ns"].sum(min_count=1)
    kernels = kernels.sort_values("duration_ns", ascending=False, kind="stable", ignore_index=True)
    total = _add_rates(_sum_launches(table, pd.Series("", table.index, name="kernel")))
    warnings += _find_throughput_warnings(profile, launches)
    return CounterThroughput(
        profile, durations, launches, kernels, total, arithmetic, (*warnings, *collection_warnings)
    )


def _mask_uncounted_integer_work(table: pd.DataFrame) -> Flags:
    """Return True for tensor-core kernels, by name, that did none of the counted tensor work."""
    idle = (table["tensor"] == 0) & table["integer"].isna()
    names = table["kernel"][idle].unique()
    on_cores = [name for name in names if classify_kernel(name).tensor_cores is TensorCores.YES]
    return idle & table["kernel"].isin(on_cores)


def _create_missing_metrics_error(profile: Profile) -> MissingData:
    cause = "has no complete count of floating-point operations, and none of DRAM bytes"
    codes = {warning.code for warning in find_collection_warnings(profile)}
    cause += "; a launch in it failed" if "failed_launch" in codes else ""
    cause += "; ncu did not know some of its metrics" if "unknown_metric" in codes else ""
    command = build_throughput_command()
    if profile.metadata.tool == "nvprof":
        metrics = "flop_count_sp,flop_count_dp,dram_read_transactions,dram_write_transactions"
        command = f"nvprof --csv --log-file metrics.csv --metrics {metrics} ./your-program"
    return MissingData(profile.path, cause, f"Pass --flops or --bytes, or record with: {command}")


def _sum_launches(table: pd.DataFrame, keys: "pd.Series[str]") -> pd.DataFrame:
    """Sum launches by `keys`. A sum with a missing term is NaN, so that it is never too low."""
    timed = table["duration_ns"].notna()
    counted = table[_COUNTS].notna().any(axis=1)
    # A failed launch has no duration and no count. One absent from `--durations` has no duration.
    usable = timed & counted
    is_included = usable | (counted & ~usable.groupby(keys).transform("any"))
    table, keys = table[is_included], keys[is_included]
    additive = table[["duration_ns", "overhead_ns", *_COUNTS]].mul(table["invocations"], axis=0)
    sums = additive.groupby(keys, sort=False).sum()
    sums = sums.mask(additive.isna().groupby(keys, sort=False).any())
    # Peaks follow the clock, so they are averaged over time.
    weights = additive["duration_ns"].fillna(1)
    levels = table[[*_PEAKS, "clock_hz"]]
    means = levels.mul(weights, axis=0).groupby(keys, sort=False).sum(min_count=1)
    means /= levels.notna().mul(weights, axis=0).groupby(keys, sort=False).sum()
    groups = table.groupby(keys, sort=False)
    is_source_fp16 = (table["fp16"] > 0) & ~table["fp16_from_compiler"]
    columns = {
        "launches": groups["invocations"].sum(),
        "tensor_unknown": groups["tensor_unknown"].any(),
        "fp16_from_compiler": (sums["fp16"] > 0) & ~is_source_fp16.groupby(keys, sort=False).any(),
    }
    return (
        pd.concat([pd.DataFrame(columns), sums, means], axis=1).rename_axis("kernel").reset_index()
    )


def _add_rates(table: pd.DataFrame) -> pd.DataFrame:
    """Return a copy with rates, shares of peak, main precision, intensity and bound."""
    seconds = table["duration_ns"] / NANOSECONDS["s"]
    counts = table[list(KINDS_OF_WORK)].to_numpy(float)
    peaks = table[_PEAKS[:-1]].where(lambda peak: peak > 0).to_numpy(float)
    rates = counts / seconds.to_numpy()[:, None]
    shares = np.where(counts == 0, 0, rates / peaks)
    # The main precision is the one nearest its peak or, where a peak is unknown, the commonest.
    comparable = ~((counts > 0) & np.isnan(shares)).any(axis=1)
    ranking = np.nan_to_num(np.where(np.reshape(comparable, (-1, 1)), shares, counts), nan=-1)
    ranking[table["fp16_from_compiler"].to_numpy(bool), KINDS_OF_WORK.index("fp16")] = -2
    main = (np.arange(len(table)), ranking.argmax(axis=1))
    some = pd.Series(counts[main] > 0)
    # A count of zero is unknown if tensor-core work was not measured.
    known = some | (table[list(WEIGHTS)].notna().any(axis=1) & ~table["tensor_unknown"])
    bandwidth = table["dram_bytes"] / seconds
    table = table.assign(
        **{f"{p}_per_second": rates[:, i] for i, p in enumerate(KINDS_OF_WORK)},
        **{f"{p}_share": shares[:, i] for i, p in enumerate(KINDS_OF_WORK)},
        precision=pd.Series(np.array(KINDS_OF_WORK)[main[1]], dtype=object).where(some, None),
        main_flops=pd.Series(counts[main]).where(some, 0).where(known),
        main_flops_per_second=pd.Series(rates[main]).where(some, 0).where(known & seconds.notna()),
        compute_share=pd.Series(shares[main]).where(some, 0).where(known & seconds.notna()),
        dram_bytes_per_second=bandwidth,
        dram_share=bandwidth / table["peak_bytes_per_second"].where(lambda peak: peak > 0),
        overhead_share=table["overhead_ns"] / table["duration_ns"],
    )
    table["intensity"] = table["main_flops"] / table["dram_bytes"].where(lambda size: size > 0)
    return table.assign(bound=_classify_bound(table))


def _classify_bound(table: pd.DataFrame) -> "pd.Series[str]":
    """Label each row "compute", "memory", "launch", "neither" or "unknown"."""
    compute, memory = table["compute_share"], table["dram_share"]
    conditions: dict[str, Flags] = {
        "compute": (compute >= BOUND_SHARE) & ~(memory > compute),
        "memory": memory >= BOUND_SHARE,
        "launch": table["overhead_share"] >= LAUNCH_BOUND_SHARE,
        "neither": compute.notna() & memory.notna() & ~table["tensor_unknown"],
    }
    return pd.Series(
        np.select(list(conditions.values()), list(conditions), "unknown"), dtype=object
    )


def _find_throughput_warnings(
    profile: Profile, launches: pd.DataFrame
) -> Iterator[AnalysisWarning]:
    """Warn of missing durations or counts, compiler FP16 and rates above a peak."""
    if launches["duration_ns"].isna().all():
        nvprof = profile.metadata.tool == "nvprof" or has_instrumented_metrics(profile)
        yield NO_DURATION(
            "The file has no durations, so there are counts and no rates."
            + (
                " A time from the same nvprof run would be inflated by the counting."
                if nvprof
                else ""
            ),
            f"For --durations, use the output of: {build_plain_run_command()}"
            if nvprof
            else f"Add {counters.DURATION} to ncu's --metrics, or pass --durations FILE.",
        )
    yield from _find_tensor_warnings(profile, launches)
    yield from _find_incomplete_counts(profile, launches)
    largest = launches[list(KINDS_OF_WORK)].max(axis=1)
    added = launches["fp16_from_compiler"] & (launches["fp16"] >= VISIBLE_SHARE * largest)
    if added.any():
        yield create_compiler_fp16_warning(
            launches["kernel"][added].nunique(),
            "They are counted and marked, but do not affect any kernel's precision or bound.",
        )
    highest = launches[["compute_share", "dram_share"]].max().max()
    if highest > _MAX_PEAK_RATIO:
        yield ABOVE_PEAK(
            f"A launch reaches {format_share(highest)} of a peak, so a count, a time or the peak "
            "is wrong, or given bytes came from a cache and not from DRAM.",
            "Check the arithmetic below, and the units of what you gave.",
        )


def _find_tensor_warnings(profile: Profile, launches: pd.DataFrame) -> Iterator[AnalysisWarning]:
    """Warn of tensor-core work that is unmeasured, partly measured or integer."""
    metrics = index_metrics(profile)
    counts = pd.concat([compute_quantities(profile)[key].values for key in WEIGHTS], axis=1)
    collect = (
        "Add the sm__ops_path_tensor_* counters to ncu's --metrics, as the command that collects "
        "everything does, or pass --flops tensor=COUNT."
    )
    if list_floating_paths(metrics) and not has_all_floating_paths(metrics):
        kinds = ", ".join(sorted({path.source for path in list_floating_paths(metrics)}))
        message = (
            f"Tensor-core work was measured for {kinds} inputs only. Any other is not counted."
        )
        yield TENSOR_PARTLY_MEASURED(message, collect)
    elif (launches["tensor_unknown"] & launches["tensor"].notna()).any():
        yield TENSOR_PARTLY_MEASURED(
            "Integer tensor-core work was not measured, and some kernels seem to do only that.",
            f"Record with: {build_throughput_command()}",
        )
    elif (launches["tensor_unknown"] & counts.notna().any(axis=1)).any():
        yield TENSOR_NOT_MEASURED(
            "Tensor-core work was not measured. A matmul can do nearly all of its "
            "work there, and none of that is in these FLOPs.",
            collect if profile.metadata.tool != "nvprof" else "Pass --flops tensor=COUNT.",
        )
    if (launches["integer"] > 0).any():
        yield INTEGER_TENSOR_WORK(
            "Tensor cores did integer work, which is counted in OPs against its own peak, and is "
            "excluded from FLOP counts.",
            "For its counters, run: ncuan metrics FILE --metric ops_path_tensor",
        )


def _find_incomplete_counts(profile: Profile, launches: pd.DataFrame) -> Iterator[AnalysisWarning]:
    """Warn of each precision whose FLOP count lacks some opcode's counter."""
    metrics = index_metrics(profile)

    def has_opcode(opcode: str) -> bool:
        suffixes = ("", ".per_cycle_elapsed", ".per_second")
        return any(get_instruction_count(metrics, opcode, end).notna().any() for end in suffixes)

    for precision, opcodes in WEIGHTS.items():
        absent = [opcode for opcode in opcodes if not has_opcode(opcode)]
        if 0 < len(absent) < len(opcodes) and launches[precision].isna().all():
            yield INCOMPLETE_COUNT(
                f"{precision.upper()} has no count of {' or '.join(absent)}, so it has no total.",
                f"Add to ncu's --metrics: {','.join(map(counters.get_instruction_metric, absent))}",
            )
    packs = get_device_column(profile, "compute_capability").isin(PACKING_CAPABILITIES).any()
    if packs and has_opcode("ffma") and not has_opcode("ffma2"):
        yield INCOMPLETE_COUNT(
            "This GPU has packed FP32 instructions, which were not counted: FP32 may be too low.",
            f"Add this to ncu's --metrics: '{OPTIONAL_METRICS}'",
        )
