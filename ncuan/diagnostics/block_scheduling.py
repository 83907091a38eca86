"""Three rules about block scheduling: a partial last wave, uneven blocks, and very short blocks."""

import math
from dataclasses import replace

from ncuan.diagnostics.rule import Advice, Bottleneck, KernelCause, KernelRule, UncheckedRule
from ncuan.model.launch import SATURATED, Launch, Unit, compute_ratio
from nscommon.units import format_count, format_share, format_significant

_MIN_SCHEDULER_UTILIZATION, _MIN_SCHEDULER_LEAD = 0.5, 2
"""Below saturation: the scheduler's utilization, and its ratio to that of every other unit."""


def _is_scheduler_bound(launch: Launch) -> bool:
    """Return True if block launch rate is the limit. Large blocks reach it below one block per
    cycle.
    """
    scheduler = launch.get_utilization(Unit.BLOCKS)
    if scheduler < _MIN_SCHEDULER_UTILIZATION:
        return False
    others = launch.get_utilization(*(unit for unit in Unit if unit is not Unit.BLOCKS))
    leads = launch.is_limit_known and scheduler >= _MIN_SCHEDULER_LEAD * others
    return leads or scheduler >= SATURATED


def detect_small_blocks(launch: Launch) -> Bottleneck | UncheckedRule | None:
    if not _is_scheduler_bound(launch):
        return None
    predicted_ns, limit = launch.predict_with_utilizations({Unit.BLOCKS: 0})
    return Bottleneck(
        KernelCause.SMALL_BLOCKS, predicted_ns, ("blocks", "elapsed_cycles"), {}, limit
    )


def describe_small_blocks(launch: Launch, fault: Bottleneck) -> Advice:
    return (
        f"It starts {format_count(launch['blocks'])} blocks in "
        f"{format_count(launch['elapsed_cycles'])} cycles, and the GPU starts at most one per "
        "cycle.",
        launch.select_by_language(
            "Use fewer blocks, with several elements per thread."
            if launch["block_threads"] >= 256
            else (
                "Use fewer and larger blocks: 256 threads or more, and several elements per thread."
            ),
            triton="Give each program more elements: raise the block size to 1024 or more.",
        ),
    )


SMALL_BLOCKS = KernelRule(
    KernelCause.SMALL_BLOCKS,
    "Small blocks",
    "has blocks too short to keep the SMs busy",
    detect_small_blocks,
    describe_small_blocks,
)


LARGER_CALLS_FIX = (
    "Give the library the same work in fewer and larger calls, as with a larger batch."
)


def detect_tail_wave(launch: Launch) -> Bottleneck | UncheckedRule | None:
    if not _are_all_sms_used(launch):
        return None
    if math.isnan(launch.balance):
        return UncheckedRule(
            KernelCause.TAIL_WAVE, launch.find_missing("mean_active_cycles", "elapsed_cycles")
        )
    return (
        _create_imbalance(launch, KernelCause.TAIL_WAVE) if _is_explained_by_grid(launch) else None
    )


def _are_all_sms_used(launch: Launch) -> bool:
    return launch.blocks_per_sm >= 1 or launch["waves"] > 1


def _count_waves(launch: Launch) -> float:
    """Return the wave count if it exceeds 1, else the blocks per SM."""
    return launch["waves"] if launch["waves"] > 1 else launch.blocks_per_sm


def _is_explained_by_grid(launch: Launch) -> bool:
    """Return True if the partial last wave accounts for at least half of the SMs' idle time."""
    rounds = _count_waves(launch)
    return 1 - rounds / math.ceil(rounds) >= (1 - launch.balance) / 2


def _create_imbalance(launch: Launch, cause: KernelCause) -> Bottleneck:
    """Return a `cause` bottleneck that predicts the time with evenly loaded SMs."""
    predicted_ns, limit = launch.predict_rebalanced(launch.balance)
    proof = ("waves", "mean_active_cycles", "most_active_cycles")
    return Bottleneck(
        cause,
        predicted_ns,
        proof,
        {"balance": launch.balance, "rounds": _count_waves(launch)},
        limit,
    )


def _format_balance(fault: Bottleneck) -> str:
    return f"the mean SM is active {format_share(fault.details['balance'])} as long as the longest"


def describe_tail_wave(launch: Launch, fault: Bottleneck) -> Advice:
    rounds = fault.details["rounds"]
    per_sm, size = compute_ratio(launch["blocks"], rounds * launch["sms"]), "whole waves of blocks"
    if per_sm > 0:
        size = f"a multiple of {format_count(round(per_sm) * launch['sms'])} blocks"
    summary = f"Its blocks make {format_significant(rounds)} waves"
    if not launch["waves"] > 1:
        summary = f"It has {format_significant(rounds)} blocks for each SM, all in one wave"
    fix = f"Divide the same work among {size}, or among many more and shorter ones."
    return f"{summary}, and {_format_balance(fault)}.", LARGER_CALLS_FIX if launch.library else fix


TAIL_WAVE = KernelRule(
    KernelCause.TAIL_WAVE,
    "Tail wave",
    "ends with a wave that leaves SMs idle",
    detect_tail_wave,
    describe_tail_wave,
)


def detect_uneven_blocks(launch: Launch) -> Bottleneck | None:
    if not _are_all_sms_used(launch) or math.isnan(launch.balance) or _is_explained_by_grid(launch):
        return None
    if _is_scheduler_bound(launch):
        return None
    # Without the maximum active cycles, all SMs may have finished early and their stores late.
    return replace(
        _create_imbalance(launch, KernelCause.UNEVEN_BLOCKS),
        missing_signals=launch.find_missing("most_active_cycles"),
    )


def describe_uneven_blocks(launch: Launch, fault: Bottleneck) -> Advice:
    return (
        f"Its blocks differ in length: {_format_balance(fault)}, which the grid does not explain.",
        "Balance the work across blocks: split the long ones, or start them first.",
    )


UNEVEN_BLOCKS = KernelRule(
    KernelCause.UNEVEN_BLOCKS,
    "Uneven blocks",
    "waits for a few long blocks",
    detect_uneven_blocks,
    describe_uneven_blocks,
)
