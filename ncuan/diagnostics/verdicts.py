"""Determines the cause of each launch's duration.

Each rule detects one bottleneck, and predicts the duration without it. The cause is the bottleneck
with the largest gain or, if there is none, the limiting unit. That is certain only if every rule
that could waste the unit has been excluded: a busy unit does not prove useful work.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from ncuan.diagnostics.block_scheduling import SMALL_BLOCKS, TAIL_WAVE, UNEVEN_BLOCKS
from ncuan.diagnostics.contention import ATOMIC_CONTENTION, BANK_CONFLICTS
from ncuan.diagnostics.instruction_waste import DIVERGENCE, FP64_CONVERSION
from ncuan.diagnostics.local_memory import LOCAL_MEMORY
from ncuan.diagnostics.occupancy import LOW_OCCUPANCY, SMALL_GRID
from ncuan.diagnostics.rule import Bottleneck, KernelCause, KernelRule, UncheckedRule
from ncuan.diagnostics.slow_variants import DEBUG_BUILD, MISALIGNED_SHAPE, is_debug_build_possible
from ncuan.diagnostics.uncoalesced_access import UNCOALESCED_ACCESS
from ncuan.model.code import HotLine, KernelCode
from ncuan.model.collection import mask_failed_launches
from ncuan.model.launch import MEMORY_PATH, SATURATED, Launch, Unit, find_limiting_unit
from ncuan.model.metrics import index_metrics
from ncuan.model.signals import Signals, load_signal_definitions
from nscommon.kernels import KernelClass, find_kernel_class
from nscommon.profile import Profile

RULES: dict[KernelCause, KernelRule] = {
    rule.cause: rule
    for rule in (
        DEBUG_BUILD,
        MISALIGNED_SHAPE,
        UNCOALESCED_ACCESS,
        BANK_CONFLICTS,
        LOCAL_MEMORY,
        ATOMIC_CONTENTION,
        DIVERGENCE,
        FP64_CONVERSION,
        SMALL_GRID,
        TAIL_WAVE,
        UNEVEN_BLOCKS,
        SMALL_BLOCKS,
        LOW_OCCUPANCY,
    )
}
"""To add a rule, define it in this package and list it here."""
MIN_GAIN = 0.1
"""A fraction of the duration. The model cannot resolve a smaller gain."""
_MIN_GAIN_IN_OVERHEADS = 2
"""Launch overhead and cache warm-up take this many overheads in any kernel."""
_TOO_SHORT_IN_OVERHEADS = 5
_SATURATED_TENSOR = 0.6
"""On a GPU with wgmma or tcgen05, mma.sync reaches only two thirds of the tensor peak."""
_STALL_SIGNALS = tuple(
    signal for signal in load_signal_definitions() if signal.startswith("stall_")
)
BOTTLENECK_CAUSES = tuple(RULES)
_ACCESS_PATTERN_CAUSES = (
    KernelCause.UNCOALESCED_ACCESS,
    KernelCause.BANK_CONFLICTS,
    KernelCause.ATOMIC_CONTENTION,
)
"""These remain when compiler options change."""


@dataclass(frozen=True)
class LaunchVerdict:
    """The diagnosis of one launch."""

    launch: Launch
    cause: KernelCause
    limit: Unit | None = None
    """The saturated unit, if there is one."""
    bottlenecks: tuple[Bottleneck, ...] = ()
    """Those with a significant gain, the largest first."""
    unchecked: tuple[UncheckedRule, ...] = ()
    """The rules whose missing metrics could change the result."""
    minor: tuple[Bottleneck, ...] = ()
    """Bottlenecks whose fix gains little under the launch's current limit."""

    @property
    def certain(self) -> bool:
        """False where the counters only suggest the cause."""
        if self.bottlenecks:
            return not self.bottlenecks[0].missing_signals
        if self.cause is KernelCause.UNKNOWN or is_debug_build_possible(self.launch):
            return False
        return all(check.cause not in BOTTLENECK_CAUSES for check in self.unchecked)

    @property
    def predicted_ns(self) -> float:
        """The duration after the fix: the measured one if there is nothing to fix, or NaN if
        unknown.
        """
        if self.bottlenecks:
            return self.bottlenecks[0].predicted_ns
        return self.launch["duration"] if self.certain else math.nan

    @property
    def range_ns(self) -> tuple[float, float]:
        """The (low, high) predicted time after the top bottleneck, if any, is fixed."""
        if self.bottlenecks:
            return self.bottlenecks[0].compute_range_ns(self.launch["duration"])
        return self.predicted_ns, self.predicted_ns

    @property
    def missing_signals(self) -> tuple[str, ...]:
        """The signals that the unchecked rules need, with repeats."""
        return tuple(signal for check in self.unchecked for signal in check.missing_signals)

    @property
    def measure(self) -> str:
        """The `source_lines` measure that locates the cause."""
        if self.bottlenecks:
            return RULES[self.cause].measure
        return "samples" if self.cause is KernelCause.LATENCY else ""

    @property
    def hot_line(self) -> HotLine | None:
        """The code line with the largest share of `measure`, if known."""
        return self.launch.code.find_top_line(self.measure)


def diagnose_launches(profile: Profile, signals: Signals) -> list[LaunchVerdict]:
    """Return a verdict per launch, in order; a failed launch's cause is unknown."""
    names = [str(name) for name in signals.values.columns]
    launches, result = index_metrics(profile).launches, []
    rows = signals.values.to_numpy(float).tolist()
    columns = (launches["id"], launches["kernel"], mask_failed_launches(profile))
    for launch_id, kernel, failed, row in zip(*columns, rows, strict=True):
        measured = {name: value for name, value in zip(names, row, strict=True) if value == value}
        launch = Launch(kernel, measured, signals.codes.get(launch_id, KernelCode()))
        result.append(
            LaunchVerdict(launch, KernelCause.UNKNOWN) if failed else diagnose_launch(launch)
        )
    return result


def is_collective(launch: Launch) -> bool:
    """Return True for a collective, which spins until other GPUs respond, so its counters describe
    the wait.
    """
    return find_kernel_class(launch.kernel) is KernelClass.COMMUNICATION


def diagnose_launch(launch: Launch) -> LaunchVerdict:
    """Run every rule on `launch`, and rank the bottlenecks that they find."""
    if is_collective(launch):
        return LaunchVerdict(launch, KernelCause.UNKNOWN)
    busiest = find_limiting_unit(launch.utilizations)
    may_be_capped = launch.has_newer_matrix_instructions or bool(launch.find_missing("capability"))
    is_capped = busiest is Unit.TENSOR and may_be_capped
    saturated = launch.max_utilization >= (_SATURATED_TENSOR if is_capped else SATURATED)
    limit = busiest if saturated else None
    outcomes = {rule: rule.detect(launch) for rule in RULES.values()}
    detected = [
        bottleneck for bottleneck in outcomes.values() if isinstance(bottleneck, Bottleneck)
    ]
    bottlenecks = [f for f in detected if f.predicted_ns > 0 and not _has_small_gain(launch, f)]
    bottlenecks.sort(key=lambda bottleneck: bottleneck.predicted_ns)
    # Atomics can contend in shared memory and in L2. A cause is listed once, by its larger gain.
    others = sorted(
        filter(_is_always_reported, detected), key=lambda bottleneck: -bottleneck.predicted_ns
    )
    named = {bottleneck.cause for bottleneck in bottlenecks}
    minor = list({f.cause: f for f in others if f.cause not in named}.values())[::-1]
    for bottleneck in detected:
        if bottleneck.cause is KernelCause.DEBUG_BUILD:
            persistent = (
                each
                for each in detected
                if each.cause in _ACCESS_PATTERN_CAUSES and not each.missing_signals
            )
            return LaunchVerdict(
                launch, bottleneck.cause, limit, (bottleneck,), (), tuple(persistent)
            )
        if bottleneck.cause is KernelCause.MISALIGNED_SHAPE and not _has_small_gain(
            launch, bottleneck
        ):
            return LaunchVerdict(launch, bottleneck.cause, limit, (bottleneck,))
    open_checks = {
        rule: UncheckedRule(outcome.cause, outcome.missing_signals)
        for rule, outcome in outcomes.items()
        if outcome and outcome.missing_signals
    }
    unchecked = (
        UncheckedRule(KernelCause.UNKNOWN, launch.find_missing("duration", "sm", "memory")),
        *open_checks.values(),
    )
    if launch.is_limit_known:
        # Removing waste helps only on the busiest unit, and removing idleness only if none is
        # saturated.
        unchecked = tuple(
            outcome
            for rule, outcome in open_checks.items()
            if (busiest in rule.wastes if rule.wastes else not saturated)
        )
    else:
        # A proven bottleneck is reported even if its cost is unknown.
        bottlenecks = bottlenecks or [
            f for f in minor if math.isnan(f.predicted_ns) and not f.missing_signals
        ]
    # Minor bottlenecks in a library's kernel are omitted, since the user cannot fix them.
    reported_minor = tuple(
        bottleneck
        for bottleneck in minor
        if bottleneck not in bottlenecks
        and (not launch.library or bottleneck.cause is KernelCause.MISALIGNED_SHAPE)
    )
    if bottlenecks:
        suspects = [
            UncheckedRule(bottleneck.cause, bottleneck.missing_signals)
            for bottleneck in bottlenecks
            if bottleneck.missing_signals
        ]
        is_open = bool(suspects) or math.isnan(bottlenecks[0].predicted_ns)
        unchecked = tuple(dict.fromkeys([*suspects, *unchecked])) if is_open else ()
        return LaunchVerdict(
            launch, bottlenecks[0].cause, limit, tuple(bottlenecks), unchecked, reported_minor
        )
    if launch["duration"] <= _TOO_SHORT_IN_OVERHEADS * launch.overhead_ns:
        return LaunchVerdict(launch, KernelCause.TOO_SHORT, minor=reported_minor)
    if not launch.is_limit_known:
        return LaunchVerdict(launch, KernelCause.UNKNOWN, limit, (), unchecked)
    if saturated:
        cause = (
            KernelCause.AT_MEMORY_LIMIT if limit in MEMORY_PATH else KernelCause.AT_COMPUTE_LIMIT
        )
        return LaunchVerdict(launch, cause, limit, (), unchecked, reported_minor)
    if len(launch.find_missing(*_STALL_SIGNALS)) == len(_STALL_SIGNALS):
        unchecked += (UncheckedRule(KernelCause.LATENCY, ("warp_cycles", *_STALL_SIGNALS)),)
    return LaunchVerdict(launch, KernelCause.LATENCY, None, (), unchecked, reported_minor)


def is_ruled_out(cause: KernelCause, before: Launch, after: Launch) -> bool:
    """Return True if the rule that found `cause` in `before` had the metrics to check `after`."""
    if cause is KernelCause.DEBUG_BUILD:
        return not after.find_missing("move_share")
    all_detectors = [each.detect for each in RULES.values()]
    detectors = [
        detect
        for detect in all_detectors
        if isinstance(o := detect(before), Bottleneck) and o.cause is cause
    ]
    return not any(isinstance(detect(after), UncheckedRule) for detect in detectors)


def _has_small_gain(launch: Launch, bottleneck: Bottleneck) -> bool:
    """Return True if the fix is known to gain less than the model can resolve."""
    min_ns = max(MIN_GAIN * launch["duration"], _MIN_GAIN_IN_OVERHEADS * launch.overhead_ns)
    return launch["duration"] - bottleneck.predicted_ns < min_ns


def _is_always_reported(bottleneck: Bottleneck) -> bool:
    """Some imbalance between SMs is normal, so it is reported only if its gain is significant."""
    return bottleneck.cause not in (KernelCause.TAIL_WAVE, KernelCause.UNEVEN_BLOCKS)


def build_launch_table(profile: Profile, verdicts: Sequence[LaunchVerdict]) -> pd.DataFrame:
    """Return one row per launch."""

    def to_strings(values: Iterable[object]) -> "pd.Series[str]":
        return pd.Series([value and str(value) for value in values], dtype=object)

    return (
        index_metrics(profile)
        .launches[["id", "kernel", "invocations"]]
        .assign(
            duration_ns=[verdict.launch["duration"] for verdict in verdicts],
            cause=to_strings(verdict.cause for verdict in verdicts),
            limit=to_strings(verdict.limit for verdict in verdicts),
            predicted_ns=[verdict.predicted_ns for verdict in verdicts],
            source=to_strings(verdict.hot_line and verdict.hot_line.source for verdict in verdicts),
            certain=[verdict.certain for verdict in verdicts],
            low_ns=[verdict.range_ns[0] for verdict in verdicts],
            high_ns=[verdict.range_ns[1] for verdict in verdicts],
        )
    )


def aggregate_by_kernel(launches: pd.DataFrame) -> pd.DataFrame:
    """Return one row per kernel, sorted by potential saving.

    Its `cause` has the largest gain over its launches, or else the most time. `gain_ns` and
    `affected` cover the launches with that cause, and `row` is the longest of them.
    """
    duration, count = launches["duration_ns"], launches["invocations"]
    table = launches[["kernel", "cause"]].assign(
        affected=count,
        time_ns=duration * count,
        gain_ns=(duration - launches["predicted_ns"]) * count,
        length=duration.fillna(0),
    )
    groups = table.groupby(["kernel", "cause"], sort=False)
    causes = groups[["affected", "time_ns", "gain_ns"]].sum(min_count=1)
    causes = causes.assign(row=groups["length"].idxmax()).reset_index()
    causes = causes.assign(rank=causes["gain_ns"].fillna(0))
    causes = causes.sort_values(["rank", "time_ns"], ascending=False, kind="stable")
    kernels = causes.drop_duplicates("kernel").drop(columns=["rank", "time_ns"])
    totals = table.groupby("kernel")[["affected", "time_ns"]].sum(min_count=1)
    kernels = kernels.join(totals.set_axis(["launches", "duration_ns"], axis=1), on="kernel")
    kernels["predicted_ns"] = kernels["duration_ns"] - kernels["gain_ns"]
    return kernels.reset_index(drop=True)
