"""Two rules about too few warps: a grid too small for the GPU, and low theoretical occupancy."""

import math

from ncuan.diagnostics.block_scheduling import LARGER_CALLS_FIX
from ncuan.diagnostics.rule import Advice, Bottleneck, KernelCause, KernelRule, UncheckedRule
from ncuan.model.launch import BLOCK_LIMITS, ISSUE_LANES, SATURATED, Launch, Unit, compute_fraction
from nscommon.kernels.classification import TENSOR_CORE_CLASSES, classify_kernel
from nscommon.units import format_count, format_quantity, format_share, pluralize

_MAX_LOW_OCCUPANCY = 0.5
"""Above this occupancy, more warps rarely hide more latency."""
_MAX_LATENCY_BOUND_UTILIZATION = 0.6
"""At 50% occupancy, warps are the limit only if the busiest unit is below this utilization."""
_MIN_TENSOR_UTILIZATION = 0.25
"""Tensor-core kernels use a few large tiles per SM by design, and hide latency by pipelining."""
_MIN_REGISTER_TILED_FMA_SHARE = 0.7
"""From this share of FMAs, a matmul gains more from its registers than from more warps."""
_THROTTLE_STALLS = (
    "stall_lg_throttle",
    "stall_mio_throttle",
    "stall_tex_throttle",
    "stall_math_pipe_throttle",
)


def detect_low_occupancy(launch: Launch) -> Bottleneck | UncheckedRule | None:
    if missing := launch.find_missing("possible_occupancy", "waves"):
        return UncheckedRule(KernelCause.LOW_OCCUPANCY, missing)
    possible = launch["possible_occupancy"] / 100
    if launch["waves"] <= possible or not _needs_more_warps(launch):
        return None
    limiter = min(BLOCK_LIMITS, key=lambda signal: launch.signals.get(signal) or math.inf)
    predicted_ns, limit = _predict_with_more_warps(launch, 1 / possible)
    # Without pipe utilizations, a well-tuned register-tiled matmul looks the same.
    may_be_tiled = limiter == "blocks_by_registers" and launch["shared_bytes"] > 0
    needs = launch.find_missing("tensor", "fp32") if may_be_tiled else ()
    proof = ("possible_occupancy", limiter)
    return Bottleneck(KernelCause.LOW_OCCUPANCY, predicted_ns, proof, {}, limit, needs)


def _compute_fillable_occupancy(launch: Launch) -> float:
    """Return the fraction of the GPU's warp slots that the launch can fill."""
    return launch["possible_occupancy"] / 100 * min(launch["waves"], 1)


def _needs_more_warps(launch: Launch) -> bool:
    """Return whether low occupancy is a plausible reason for low utilization."""
    warps = _compute_fillable_occupancy(launch)
    max_utilization = (
        SATURATED if warps <= _MAX_LOW_OCCUPANCY / 2 else _MAX_LATENCY_BOUND_UTILIZATION
    )
    if not (
        0 < warps <= _MAX_LOW_OCCUPANCY
        and launch.is_limit_known
        and _compute_active_utilization(launch) < max_utilization
    ):
        return False
    return not (launch.blocks_per_sm < 1 or _is_insensitive_to_occupancy(launch))


def _predict_with_more_warps(
    launch: Launch, growth: float, sms: float = 1
) -> tuple[float, Unit | None]:
    """Predict the duration with `growth` times the warps per SM, so that more stalls overlap.

    The busiest unit's idle time shrinks by that factor. `sms` is the fraction of SMs that have work
    now.
    """
    busy = (
        1 if _is_insensitive_to_occupancy(launch) else min(_compute_active_utilization(launch), 1)
    )
    return launch.predict_rebalanced(sms * (busy + (1 - busy) / growth))


def _compute_active_utilization(launch: Launch) -> float:
    """Return the busiest unit's utilization over SM-active cycles: an idle SM is not limited by
    occupancy.
    """
    active = compute_fraction(launch["mean_active_cycles"], launch["elapsed_cycles"], 1)
    return launch.max_utilization / (active or 1)


def _is_insensitive_to_occupancy(launch: Launch) -> bool:
    """Return True for a matmul, which has few warps by design, or if warps mostly stall on full
    queues.
    """
    traits = classify_kernel(launch.kernel)
    tiled = (
        launch.multiply_add_share >= _MIN_REGISTER_TILED_FMA_SHARE and launch.is_shared_memory_heavy
    )
    queueing = sum(launch.signals.get(stall, 0) for stall in _THROTTLE_STALLS)
    return (
        launch.utilizations.get(Unit.TENSOR, 0) >= _MIN_TENSOR_UTILIZATION
        or (traits.kernel_class in TENSOR_CORE_CLASSES and traits.library is not None)
        or (tiled and launch["possible_occupancy"] >= 25)
        or queueing > launch["warp_cycles"] / 2
    )


def describe_low_occupancy(launch: Launch, fault: Bottleneck) -> Advice:
    evidence, fix = _describe_limiter(launch, fault)
    triton = {
        "blocks_by_shared_memory": "Lower num_stages or the block sizes, or raise num_warps.",
        "blocks_by_registers": "Raise num_warps or lower the block sizes, so that a thread holds "
        "fewer values.",
    }.get(fault.proof[-1], "Raise num_warps to 4 or 8, with block sizes to match.")
    numba = fix.replace("__launch_bounds__(threads, blocks)", "@cuda.jit(max_registers=…)")
    return evidence, launch.select_by_language(fix, triton, numba)


def _describe_limiter(launch: Launch, fault: Bottleneck) -> Advice:
    """Return (evidence, fix) for the resource that limits the blocks per SM."""
    evidence = f"At most {format_share(launch['possible_occupancy'] / 100)} of an SM's warps fit"
    limiter = fault.proof[-1]
    if launch.find_missing(limiter):
        return f"{evidence}.", "Use less shared memory per block, or fewer registers per thread."
    blocks = pluralize(int(launch[limiter]), "block")
    if limiter == "blocks_by_shared_memory":
        size = launch["shared_bytes"]
        each = f" of {format_quantity(size, 'B')}" if size > 0 else ""
        return (
            f"{evidence}: its shared memory has room for {blocks}{each}.",
            "Reserve less shared memory per block, or put more threads in each block.",
        )
    if limiter == "blocks_by_registers":
        each = (
            f" at {format_count(launch['registers'])} per thread" if launch["registers"] > 0 else ""
        )
        return (
            f"{evidence}: its registers have room for {blocks}{each}.",
            "Use fewer registers per thread, with __launch_bounds__(threads, blocks) or by "
            "splitting the kernel, and check that nothing spills.",
        )
    return f"{evidence}: it takes {blocks}, however small.", "Use blocks of 128 or 256 threads."


LOW_OCCUPANCY = KernelRule(
    KernelCause.LOW_OCCUPANCY,
    "Low occupancy",
    "has too few resident warps per SM",
    detect_low_occupancy,
    describe_low_occupancy,
)


_MAX_STARVED_OCCUPANCY = 4 / 64
"""One warp per scheduler. A block this small cannot hide latency even on its own SM."""
_MAX_WARP_GROWTH = 4
"""Work that was launched on so small a grid rarely divides by a larger factor."""


def detect_small_grid(launch: Launch) -> Bottleneck | UncheckedRule | None:
    used = launch.blocks_per_sm
    if math.isnan(used) and not launch["waves"] > 1:
        return UncheckedRule(KernelCause.SMALL_GRID, launch.find_missing("blocks", "sms", "waves"))
    if 0 < used < 1:
        slots = launch["possible_occupancy"] / 100 / launch.resident_blocks
        is_small = slots <= _MAX_STARVED_OCCUPANCY or launch["block_threads"] <= ISSUE_LANES
        starved = is_small and slots > 0 and launch.is_limit_known
        growth = min(launch.resident_blocks, _MAX_WARP_GROWTH) if starved else 1
        predicted_ns, limit = _predict_with_more_warps(launch, growth, used)
        proof = ("blocks", "sms", "waves")
        return Bottleneck(KernelCause.SMALL_GRID, predicted_ns, proof, {"sms_used": used}, limit)
    filled = min(launch["waves"], 1)
    if not (filled <= launch["possible_occupancy"] / 100 and _needs_more_warps(launch)):
        return None
    no_atomics = 0 in (launch["atomic_sectors"], launch["mean_atomic_unit"])
    if not no_atomics and launch.find_missing("busiest_atomic_unit"):
        # A reduction is launched with few blocks too, and more would only lengthen its queue.
        return UncheckedRule(KernelCause.SMALL_GRID, ("busiest_atomic_unit", "mean_atomic_unit"))
    predicted_ns, limit = _predict_with_more_warps(launch, 1 / filled)
    proof = ("waves", "blocks", "occupancy")
    return Bottleneck(
        KernelCause.SMALL_GRID,
        predicted_ns,
        proof,
        {"warps": _compute_fillable_occupancy(launch)},
        limit,
    )


def describe_small_grid(launch: Launch, fault: Bottleneck) -> Advice:
    blocks = pluralize(int(launch["blocks"]), "block") if launch["blocks"] > 0 else "The grid"
    if "warps" in fault.details:
        warps = format_share(fault.details["warps"])
        evidence = f"{blocks} can fill only {warps} of the GPU's warp slots."
    elif launch.find_missing("blocks", "sms"):
        used = format_share(fault.details["sms_used"])
        # An export rounds a very small number of waves to zero.
        how_many = "only about" if launch["waves"] else "at most"
        evidence = f"{blocks} can use {how_many} {used} of the SMs."
    else:
        size = (
            f" of {pluralize(int(launch['block_threads']), 'thread')}"
            if launch["block_threads"] > 0
            else ""
        )
        evidence = f"It has {blocks}{size} for {format_count(launch['sms'])} SMs."
    wave = launch["sms"] * launch.resident_blocks
    target = f"{format_count(wave)} fill this GPU" if wave > 0 else "at least one for each SM"
    if launch.library:
        return evidence, LARGER_CALLS_FIX
    divide = launch.select_by_language(
        "Divide the same work among more blocks",
        triton="Start more programs, with smaller block sizes or one more axis in the grid",
    )
    wasteful = launch["global_sectors"] > 2 * launch["ideal_global_sectors"]
    if (wasteful or launch.l1_replays > 1) and not launch.is_shared_memory_heavy:
        target += ". If each thread reads a row, use a warp or block per row, which also coalesces"
    return (
        evidence,
        f"{divide}: {target}. If it cannot be divided, run it concurrently with other kernels, on "
        "a separate stream.",
    )


SMALL_GRID = KernelRule(
    KernelCause.SMALL_GRID,
    "Small grid",
    "has too few blocks to fill the GPU",
    detect_small_grid,
    describe_small_grid,
)
