"""Warps access more sectors than their requested bytes fill."""

from dataclasses import replace

from ncuan.diagnostics.rule import (
    MIN_WASTE,
    Advice,
    Bottleneck,
    KernelCause,
    KernelRule,
    UncheckedRule,
)
from ncuan.model.launch import MEMORY_PATH, SECTOR_BYTES, WARP_THREADS, Launch, Unit, compute_ratio
from nscommon.units import format_count, format_significant

_EXACT = ("global_sectors", "ideal_global_sectors")
_MIN_OVERFETCH = 1.3
_WIDEST_REQUEST = WARP_THREADS * 16 // SECTOR_BYTES
"""Sectors per coalesced request at 16 bytes per thread."""
_NARROW_REQUEST = WARP_THREADS * 4 // SECTOR_BYTES
"""Sectors per coalesced request at 4 bytes per thread."""


def detect_uncoalesced_access(launch: Launch) -> Bottleneck | UncheckedRule | None:
    if launch["excess_sectors"] == 0:
        return None
    measured = _count_global_sectors(launch, _WIDEST_REQUEST)
    if measured is None:
        return _infer_from_replays(launch) or UncheckedRule(KernelCause.UNCOALESCED_ACCESS, _EXACT)
    sectors, ideal, proof = measured
    if not ideal < sectors * (1 - MIN_WASTE):
        is_partial = launch.find_missing(*_EXACT) and launch.find_missing(
            "load_sectors", "store_sectors"
        )
        return UncheckedRule(KernelCause.UNCOALESCED_ACCESS, _EXACT) if is_partial else None
    predicted_ns, limit = _predict_time(launch, sectors, ideal)
    figures = {"sectors": sectors, "ideal": ideal}
    fault = Bottleneck(KernelCause.UNCOALESCED_ACCESS, predicted_ns, proof, figures, limit)
    # With an unknown access width, `ideal` assumes 16 bytes per thread, and the range 4 bytes.
    _, narrow_ideal, _ = _count_global_sectors(launch, _NARROW_REQUEST) or measured
    if narrow_ideal < ideal:
        narrow = replace(fault, predicted_ns=_predict_time(launch, sectors, narrow_ideal)[0])
        duration_ns = launch["duration"]
        range_ns = narrow.compute_range_ns(duration_ns)[0], fault.compute_range_ns(duration_ns)[1]
        return replace(fault, known_range_ns=range_ns, details=figures | {"narrow": narrow_ideal})
    return fault


def _predict_time(launch: Launch, sectors: float, ideal: float) -> tuple[float, Unit | None]:
    """Return (time in ns, next limiting unit) if `sectors` fell to `ideal`."""
    local = launch.signals.get("local_sectors", 0)
    loads = launch.scale_traffic(sectors + local, ideal + local)
    waiting = launch.get_stall_share("lg_throttle", "long_scoreboard") * (1 - ideal / sectors)
    return launch.predict_with_utilizations(loads, waiting)


def _infer_from_replays(launch: Launch) -> Bottleneck | None:
    """From the default sections: L1 replays accesses, or DRAM moves more bytes than they can
    request.
    """
    widths = [launch[f"global_{kind}_width"] for kind in ("load", "store")]
    width = max((each for each in widths if each > 0), default=16) if launch["counted"] == 0 else 16
    accesses = launch["l1_requests"] / 100 * launch["sms"] * launch["elapsed_cycles"]
    overfetch = compute_ratio(launch["dram_bytes"], accesses * WARP_THREADS * width)
    bulk_copies = launch["async_copy_share"] > 0 or launch.uses_tensor_cores
    if bulk_copies or not overfetch >= _MIN_OVERFETCH:
        overfetch = 1
    # Bank conflicts and atomics on one address are replayed too.
    explained = launch.is_shared_memory_heavy or launch.get_utilization(Unit.ATOMIC) > 0
    replays = 1 if explained else launch.l1_replays
    if max(replays, overfetch) == 1:
        return None
    loads = {
        unit: launch.get_utilization(unit) / max(replays, overfetch)
        for unit in (Unit.L1, Unit.L2, Unit.MEMORY)
    }
    predicted_ns, limit = launch.predict_with_utilizations(
        loads | {Unit.DRAM: launch.get_utilization(Unit.DRAM) / overfetch}
    )
    figures = {"replays": replays, "overfetch": overfetch}
    proof = ("l1_wavefronts" if replays > overfetch else "dram", "l1_requests")
    return Bottleneck(KernelCause.UNCOALESCED_ACCESS, predicted_ns, proof, figures, limit, _EXACT)


def _count_global_sectors(
    launch: Launch, sectors_per_request: int
) -> tuple[float, float, tuple[str, ...]] | None:
    """Return the sectors that global accesses touched, the minimum needed, and the signals used.

    Loads or stores that were not measured are omitted. `sectors_per_request` is what a coalesced
    request is assumed to need where the access width is unknown.
    """
    if not launch.find_missing(*_EXACT):
        return launch[_EXACT[0]], launch[_EXACT[1]], _EXACT
    sectors = ideal = 0.0
    proof: list[str] = []
    kinds = _list_measured_kinds(launch)
    if not kinds:
        return None
    for kind in kinds:
        touched, requests = launch[f"{kind}_sectors"], launch[f"{kind}_requests"]
        if f"{kind}_bytes_used" in launch.signals:
            signal = f"{kind}_bytes_used"
            needed = touched * launch[signal] / SECTOR_BYTES
        elif f"{kind}_percent_used" in launch.signals:
            signal, needed = f"{kind}_percent_used", touched * launch[f"{kind}_percent_used"] / 100
        elif _NARROW_REQUEST < compute_ratio(touched, requests) <= _WIDEST_REQUEST:
            return None  # Wide accesses and strided narrow ones look alike.
        else:
            signal, needed = f"{kind}_requests", min(touched, requests * sectors_per_request)
        # Each request needs at least one sector, however few bytes it uses.
        needed = min(max(needed, requests), touched)
        sectors, ideal = sectors + touched, ideal + needed
        proof += [f"{kind}_sectors", signal] if needed < touched else []
    return sectors, ideal, tuple(proof)


def _list_measured_kinds(launch: Launch) -> list[str]:
    """Return which of "load" and "store" have both sector and request counts."""
    return [
        k for k in ("load", "store") if not launch.find_missing(f"{k}_sectors", f"{k}_requests")
    ]


def describe_uncoalesced_access(launch: Launch, fault: Bottleneck) -> Advice:
    figures = fault.details
    if not fault.missing_signals:
        kinds = _list_measured_kinds(launch) if launch.find_missing(*_EXACT) else ["load", "store"]
        needed = format_count(figures["ideal"])
        if "narrow" in figures:
            needed = f"{format_count(figures['narrow'])} (4 bytes per thread) to {needed} (16)"
        evidence = (
            f"Its global {'s and '.join(kinds)}s touch {format_count(figures['sectors'])} sectors "
            f"of 32 bytes, where coalesced accesses need {needed}."
        )
    elif figures["replays"] > figures["overfetch"]:
        times = format_significant(figures["replays"], 2)
        evidence = f"L1 takes about {times} times the cycles that its accesses should need."
    else:
        times = format_significant(figures["overfetch"], 2)
        evidence = f"DRAM moves at least {times} times the bytes that its threads request."
    adjacent = "Make adjacent threads access adjacent addresses"
    if launch.library:
        return evidence, "Give the library contiguous operands, not transposed or strided views."
    return evidence, launch.select_by_language(
        f"{adjacent}: run threadIdx.x along the contiguous dimension, keep each field in a "
        "separate array, or go through a tile in shared memory.",
        triton="Let the block's tl.arange run along the dimension whose stride is 1. If the other "
        "one is needed, load a two-dimensional block that is wide along the contiguous one.",
        numba=f"{adjacent}: let x of cuda.grid() index the array's last axis, or go through a "
        "tile in cuda.shared.array.",
    )


UNCOALESCED_ACCESS = KernelRule(
    KernelCause.UNCOALESCED_ACCESS,
    "Uncoalesced access",
    "makes uncoalesced accesses",
    detect_uncoalesced_access,
    describe_uncoalesced_access,
    wastes=MEMORY_PATH - {Unit.ATOMIC},
    measure="excess_sectors",
)
