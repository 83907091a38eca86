"""Per-thread variables are in local memory instead of registers."""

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
    MEMORY_PATH,
    SECTOR_BYTES,
    WARP_THREADS,
    Launch,
    Unit,
    compute_fraction,
    compute_ratio,
)
from nscommon.units import format_count, format_share

_SECTORS_PER_ACCESS = WARP_THREADS * 4 // SECTOR_BYTES


def detect_local_memory(launch: Launch) -> Bottleneck | UncheckedRule | None:
    local = launch["local_sectors"]
    if 0 in (local, launch["local_share"]):
        return None
    others = launch.signals.get("global_sectors", launch["load_sectors"] + launch["store_sectors"])
    if math.isnan(local + others):
        needs = launch.find_missing("local_sectors", "global_sectors")
        return _infer_from_listing(launch, needs) or UncheckedRule(KernelCause.LOCAL_MEMORY, needs)
    if local < (local + others) * MIN_WASTE:
        return None
    loads = launch.scale_traffic(local + others, others)
    accesses = launch.signals.get("local_requests", local / _SECTORS_PER_ACCESS)
    spilled = compute_fraction(launch["spills"], accesses, math.nan)
    # A spill is one instruction. An access to an array needs another to compute its address.
    removed = accesses * (1 if math.isnan(spilled) else 2 - spilled)
    remaining_share = 1 - compute_fraction(removed, launch["instructions"], 0)
    loads |= {
        unit: launch.utilizations.get(unit, 0) * remaining_share
        for unit in (Unit.ISSUE, Unit.INTEGER)
    }
    # What remains for the load/store pipe passes through L1 too.
    loads[Unit.LOAD_STORE] = min(launch.utilizations.get(Unit.LOAD_STORE, 0), loads[Unit.L1])
    waiting = launch.get_stall_share("lg_throttle", "long_scoreboard") * local / (local + others)
    predicted_ns, limit = launch.predict_with_utilizations(loads, waiting)
    proof = ("local_sectors", "global_sectors", "spills")
    figures = {"local": local, "others": others, "spilled": spilled}
    return Bottleneck(KernelCause.LOCAL_MEMORY, predicted_ns, proof, figures, limit)


def _infer_from_listing(launch: Launch, needs: tuple[str, ...]) -> Bottleneck | None:
    """From the default sections: the kernel's SASS has local loads and stores in its loops."""
    others = sum(launch[f"{kind}_share"] for kind in ("global_load", "global_store", "shared_load"))
    share = compute_ratio(launch["local_share"], launch["local_share"] + others)
    if not share >= MIN_WASTE:
        return None
    predicted_ns, limit = launch.predict_with_utilizations(
        {u: launch.get_utilization(u) * (1 - share) for u in MEMORY_PATH}
    )
    return Bottleneck(
        KernelCause.LOCAL_MEMORY, predicted_ns, ("local_share",), {"share": share}, limit, needs
    )


def describe_local_memory(launch: Launch, fault: Bottleneck) -> Advice:
    spilled = fault.details.get("spilled", math.nan)
    if fault.missing_signals:
        share = format_share(fault.details["share"])
        evidence = f"Its SASS suggests that about {share} of its accesses go to local memory."
    else:
        local, total = fault.details["local"], fault.details["local"] + fault.details["others"]
        evidence = (
            f"Local memory accounts for {format_share(local / total)} of the {format_count(total)} "
            "sectors that its threads request."
        )
    array = (
        "index each per-thread array with constants only, by unrolling its loops (#pragma unroll)"
    )
    spill = "allow more registers (__launch_bounds__, -maxrregcount), or keep fewer values live"
    fix = f"If nvcc -Xptxas -v reports spills, {spill}. If not, {array}."
    if not math.isnan(spilled):
        evidence += f" Register spills are {format_share(spilled)} of those accesses."
        fix = f"Keep the variables in registers: {spill if spilled > 1 / 2 else array}."
    return evidence, launch.select_by_language(
        fix,
        triton="Its blocks do not fit in registers: raise num_warps, or use smaller block sizes.",
        numba="Keep the variables in registers: index each cuda.local.array only in loops of "
        "constant length, or use scalars, and raise max_registers if you set it.",
    )


LOCAL_MEMORY = KernelRule(
    KernelCause.LOCAL_MEMORY,
    "Local memory",
    "keeps its variables in local memory",
    detect_local_memory,
    describe_local_memory,
    wastes=MEMORY_PATH,
    measure="local_sectors",
    measure_label="the local traffic",
)
