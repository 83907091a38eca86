"""Two rules about wasted instructions: accidental FP64 conversions, and warp divergence."""

import math

from ncuan.diagnostics.rule import (
    MIN_WASTE,
    Advice,
    Bottleneck,
    KernelCause,
    KernelRule,
    UncheckedRule,
)
from ncuan.model.launch import (
    ISSUE_LANES,
    PIPES,
    WARP_THREADS,
    Launch,
    Unit,
    compute_fraction,
    compute_ratio,
)
from nscommon.units import format_significant, pluralize

_SPECIAL_LANES = 16
"""Thread instructions per cycle of an SM's special-function pipe."""
_MIN_COUNTED_CONVERSIONS = 0.1
"""Conversions per FP64 operation that suffice if a report's opcodes count them exactly."""
_DEFAULT_FP64_LANES = 64
"""For a GPU that neither the file nor our table describes."""
_CONVERSIONS_PER_OPERATION = (0.5, 3)
"""A stray double constant costs two or three conversions for a few FP64 operations. A division in
real FP64 code uses the same pipe, but once in eight; and more than three is some other work."""


def detect_fp64_conversion(launch: Launch) -> Bottleneck | UncheckedRule | None:
    """Detect float-to-double conversions. All rates are in thread instructions per cycle per SM.

    A report counts the conversions. An export shows them as special-function work proportional to
    the FP64 work, or as FP64-pipe work that is not arithmetic.
    """
    if 0 in (launch["fp64"], launch["conversions"], launch["conversion_share"]):
        return None
    if missing := launch.find_missing("fp64", "special"):
        return UncheckedRule(KernelCause.FP64_CONVERSION, missing)
    loads, lanes = launch.utilizations, launch.signals.get("fp64_lanes", _DEFAULT_FP64_LANES)
    fp64, special = loads[Unit.FP64] * lanes, loads[Unit.SPECIAL] * _SPECIAL_LANES
    cycles = launch["sms"] * launch["elapsed_cycles"]
    count = launch.signals.get("conversions", launch["conversion_share"] * launch["instructions"])
    conversions = compute_ratio(count * WARP_THREADS, cycles)
    typical_ratio, max_ratio = _CONVERSIONS_PER_OPERATION
    min_ratio = typical_ratio if math.isnan(conversions) else _MIN_COUNTED_CONVERSIONS
    # GPUs with few FP64 lanes convert on the FP64 pipe itself.
    on_fp64_pipe = lanes < _SPECIAL_LANES
    if math.isnan(conversions) and on_fp64_pipe:
        full_warps = WARP_THREADS / (launch.signals.get("lanes") or WARP_THREADS)
        conversions = fp64 - compute_ratio(launch["fp64_arithmetic"], launch["sms"]) * full_warps
        if math.isnan(conversions):
            return UncheckedRule(KernelCause.FP64_CONVERSION, ("fp64_arithmetic",))
    elif math.isnan(conversions):
        conversions = min(special, max_ratio * fp64)
    on_special = 0 if on_fp64_pipe else min(conversions, special)
    operations = max(fp64 - (conversions - on_special), 0)
    if not (conversions >= min_ratio * operations and conversions > 0):
        return None
    # With few conversions, the FP64 operations belong to a function such as sqrt, and are removed
    # too.
    removed = conversions + operations * (conversions < typical_ratio * operations)
    predicted_ns, limit = launch.predict_with_utilizations(
        {
            Unit.FP64: 0,
            Unit.SPECIAL: (special - on_special) / _SPECIAL_LANES,
            Unit.FP32: loads.get(Unit.FP32, 0)
            + compute_fraction(operations, launch["fp32_lanes"], 0),
            Unit.ISSUE: max(loads.get(Unit.ISSUE, 0) - removed / ISSUE_LANES, 0),
        }
    )
    figures = {"per_operation": compute_ratio(conversions, operations)}
    return Bottleneck(
        KernelCause.FP64_CONVERSION, predicted_ns, ("special", "fp64"), figures, limit
    )


def describe_fp64_conversion(launch: Launch, fault: Bottleneck) -> Advice:
    rate = fault.details["per_operation"]
    evidence = "It converts between float and double"
    if launch.find_missing("conversion_share"):
        evidence = "Its pipe utilizations suggest that it converts to double and back"
    return (
        evidence
        + (f" {format_significant(rate, 2)} times per FP64 operation." if rate > 0 else "."),
        launch.select_by_language(
            "Write constants as floats (0.5f, not 0.5), and call float functions (sqrtf, expf).",
            triton="Cast what arrives as float64 with .to(tl.float32), before it is used.",
            numba="Python's floats are float64: write constants and the start of each sum as "
            "numba.float32(0.5).",
        ),
    )


FP64_CONVERSION = KernelRule(
    KernelCause.FP64_CONVERSION,
    "FP64 conversion",
    "converts floats to double and back",
    detect_fp64_conversion,
    describe_fp64_conversion,
    wastes=frozenset({Unit.FP64, Unit.SPECIAL, Unit.SM}),
    measure="conversions",
    measure_label="the conversions",
)


def detect_divergence(launch: Launch) -> Bottleneck | UncheckedRule | None:
    """Detect inactive threads: an instruction occupies its pipe equally long for 1 or 32."""
    if launch.find_missing("lanes"):
        return UncheckedRule(KernelCause.DIVERGENCE, ("lanes",))
    active_share = launch["lanes"] / WARP_THREADS
    if not 0 < active_share < 1 - MIN_WASTE:
        return None
    loads = {unit: launch.utilizations.get(unit, 0) * active_share for unit in PIPES | {Unit.SM}}
    predicted_ns, limit = launch.predict_with_utilizations(loads)
    threads = launch.signals.get("block_threads", WARP_THREADS)
    figures = {"possible_lanes": threads / math.ceil(threads / WARP_THREADS)}
    return Bottleneck(KernelCause.DIVERGENCE, predicted_ns, ("lanes",), figures, limit)


def describe_divergence(launch: Launch, fault: Bottleneck) -> Advice:
    evidence = f"On average, {format_significant(launch['lanes'])} of 32 threads are active."
    if (possible := fault.details["possible_lanes"]) - launch["lanes"] < 32 - possible:
        threads = pluralize(int(launch["block_threads"]), "thread")
        return f"{evidence} A block has {threads}.", "Make the block a multiple of 32 threads."
    return (
        evidence,
        launch.select_by_language(
            "Let the threads of a warp take the same path: branch on the warp's index rather than "
            "the thread's, or sort the work so that adjacent threads get the same kind."
            + (
                " In a reduction, let the first threads of the block do each step's work."
                if launch["barrier_share"] > 0
                else ""
            ),
            triton="Choose block sizes that fit the data, so that masks turn off fewer elements.",
        ),
    )


DIVERGENCE = KernelRule(
    KernelCause.DIVERGENCE,
    "Divergence",
    "leaves threads of its warps idle",
    detect_divergence,
    describe_divergence,
    wastes=PIPES | {Unit.SM},
    measure="idle_lanes",
)
