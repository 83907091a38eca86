"""Two rules about serialized accesses: shared-memory bank conflicts, and contended atomics."""

from ncuan.diagnostics.rule import (
    MIN_WASTE,
    Advice,
    Bottleneck,
    KernelCause,
    KernelRule,
    UncheckedRule,
)
from ncuan.model.launch import SATURATED, WARP_THREADS, Launch, Unit
from nscommon.units import format_count, format_share, format_significant

_MIN_WIDE_ACCESS_SHARE = 0.05
"""Below this share of shared accesses, the wide ones are not those with the conflicts."""


def detect_bank_conflicts(launch: Launch) -> Bottleneck | UncheckedRule | None:
    if 0 in (launch["shared_bytes"], launch["excess_wavefronts"]):
        return None
    proof: tuple[str, ...] = ("shared_wavefronts", "ideal_shared_wavefronts")
    wavefronts, ideal = launch[proof[0]], launch[proof[1]]
    if launch.find_missing(*proof):
        # The hardware counter includes arbitration with other traffic, so it is the fallback.
        if launch.find_missing("shared_pipe_wavefronts", "bank_conflicts"):
            if launch["bank_conflicts"] == 0:
                return None
            return _infer_bank_conflicts(launch, proof) or UncheckedRule(
                KernelCause.BANK_CONFLICTS, proof
            )
        proof = ("shared_pipe_wavefronts", "bank_conflicts")
        wavefronts = launch[proof[0]]
        ideal = max(wavefronts - launch[proof[1]], wavefronts / WARP_THREADS)
    if not 0 < ideal < wavefronts * (1 - MIN_WASTE):
        return None
    wasted = launch.shared_memory_utilization * (1 - ideal / wavefronts)
    waiting = launch.get_stall_share("mio_throttle", "short_scoreboard") * (1 - ideal / wavefronts)
    predicted_ns, limit = launch.predict_with_utilizations(
        {Unit.L1: launch.get_utilization(Unit.L1) - wasted}, waiting
    )
    figures = {"wavefronts": wavefronts, "ideal": ideal}
    # Atomics on one word are replayed too, and no padding helps them.
    if launch["shared_atomic_wavefronts"] > wavefronts / 2:
        proof = ("shared_atomic_wavefronts", *proof)
        return Bottleneck(KernelCause.ATOMIC_CONTENTION, predicted_ns, proof, figures, limit)
    return Bottleneck(KernelCause.BANK_CONFLICTS, predicted_ns, proof, figures, limit)


def _infer_bank_conflicts(launch: Launch, needs: tuple[str, ...]) -> Bottleneck | None:
    """From the default sections: L1 replays accesses in a kernel that mostly uses shared memory."""
    if not (launch.is_shared_memory_heavy and (replays := launch.l1_replays) > 1):
        return None
    predicted_ns, limit = launch.predict_with_utilizations(
        {Unit.L1: launch.get_utilization(Unit.L1) / replays}
    )
    proof = ("l1_wavefronts", "l1_requests")
    return Bottleneck(
        KernelCause.BANK_CONFLICTS, predicted_ns, proof, {"replays": replays}, limit, needs
    )


def describe_bank_conflicts(launch: Launch, fault: Bottleneck) -> Advice:
    if fault.missing_signals:
        times = format_significant(fault.details["replays"], 2)
        evidence = f"Shared memory takes about {times} times the cycles that its accesses need."
    else:
        wavefronts, ideal = fault.details["wavefronts"], fault.details["ideal"]
        evidence = (
            f"Its shared-memory accesses take {format_count(wavefronts)} wavefronts instead of "
            f"{format_count(ideal)}: {format_significant(wavefronts / ideal, 2)} times as many."
        )
    by_one = (
        "pad each row of the shared array by one element, as in {}, or index it with a stride of 1."
    )
    accesses = launch["shared_load_share"] + launch["shared_store_share"]
    if launch["wide_shared_share"] > _MIN_WIDE_ACCESS_SHARE * accesses or launch.uses_tensor_cores:
        how = (
            "pad each row of the shared array by 16 bytes, or swizzle its columns with the row's "
            "index. Padding by one element would break the alignment of its wide accesses."
        )
    else:
        how = by_one.format(
            launch.select_by_language("tile[32][33]", numba="cuda.shared.array((32, 33), …)")
        )
        how += (
            " Where rows are read as float4, pad by four." if launch.find_missing("counted") else ""
        )
    return evidence, launch.select_by_language(
        f"Let the threads of a warp use different banks: {how}",
        triton="Triton lays out shared memory itself. Try other block sizes and num_warps, and "
        "load operands in the orientation in which they are used, without tl.trans.",
    )


BANK_CONFLICTS = KernelRule(
    KernelCause.BANK_CONFLICTS,
    "Bank conflicts",
    "has bank conflicts in shared memory",
    detect_bank_conflicts,
    describe_bank_conflicts,
    wastes=frozenset({Unit.L1, Unit.MEMORY}),
    measure="excess_wavefronts",
)


_MIN_OCCUPANCY_PERCENT, _MAX_UTILIZATION = 50, 0.05
"""Latency alone cannot explain this occupancy together with this peak utilization."""


def detect_atomic_contention(launch: Launch) -> Bottleneck | UncheckedRule | None:
    """Detect atomics that serialize at the L2 slice that holds their address."""
    if 0 in (launch["atomic_sectors"], launch["mean_atomic_unit"]):
        return None
    proof = ("busiest_atomic_unit", "mean_atomic_unit")
    if missing := launch.find_missing(*proof):
        return _infer_atomic_contention(launch, missing) or UncheckedRule(
            KernelCause.ATOMIC_CONTENTION, missing
        )
    # Threads do not wait for most atomics, so these cost time only once their queue is full.
    if launch.utilizations.get(Unit.ATOMIC, 0) < SATURATED:
        return None
    predicted_ns, limit = launch.predict_with_utilizations({Unit.ATOMIC: 0})
    return Bottleneck(
        KernelCause.ATOMIC_CONTENTION, predicted_ns, (*proof, "atomic_sectors"), {}, limit
    )


def _infer_atomic_contention(launch: Launch, needs: tuple[str, ...]) -> Bottleneck | None:
    """On a details page: high occupancy with every listed unit idle suggests the unlisted atomic
    unit.
    """
    full = launch["waves"] >= 1 and launch["occupancy"] >= _MIN_OCCUPANCY_PERCENT
    if not (full and launch.is_limit_known and launch.max_utilization < _MAX_UTILIZATION):
        return None
    predicted_ns, limit = launch.clamp_prediction(launch.utilizations, 0)
    return Bottleneck(
        KernelCause.ATOMIC_CONTENTION, predicted_ns, ("occupancy", "memory"), {}, limit, needs
    )


def describe_atomic_contention(launch: Launch, fault: Bottleneck) -> Advice:
    combine = "Combine the values first, in a register and then across the warp or block"
    fix = launch.select_by_language(
        f"{combine} (__shfl_down_sync, cub::BlockReduce), and make one atomic call for the result. "
        "For a histogram, give each block private bins in shared memory.",
        triton="Reduce the block with tl.sum first, and call tl.atomic_add once for the result.",
        numba=f"{combine} (cuda.shfl_down_sync), and call cuda.atomic.add once for the result.",
    )
    if fault.missing_signals:
        return (
            "Occupancy is high and all units are nearly idle, as when atomics serialize on one "
            "address. Reads of host memory look the same.",
            fix,
        )
    if "wavefronts" in fault.details:
        wavefronts, ideal = (format_count(fault.details[key]) for key in ("wavefronts", "ideal"))
        return f"Its atomics in shared memory take {wavefronts} wavefronts instead of {ideal}.", fix
    busiest, mean = (format_share(launch[f"{k}_atomic_unit"] / 100) for k in ("busiest", "mean"))
    return (
        f"One L2 slice processes atomics in {busiest} of all cycles, against {mean} for the mean "
        "slice. On one address, a third is the maximum.",
        fix,
    )


ATOMIC_CONTENTION = KernelRule(
    KernelCause.ATOMIC_CONTENTION,
    "Atomic contention",
    "serializes atomics on a few addresses",
    detect_atomic_contention,
    describe_atomic_contention,
    measure="atomics",
    measure_label="the atomics",
)
