"""The types that a diagnostic rule defines and returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from ncuan.model.launch import Launch, Unit, compute_ratio

_LOW_END_FIT, _HIGH_END_FIT = (1.05, 0.25), (1.2, 0.08)
"""Each end of a range is (factor, exponent of the predicted speedup), fitted to fixtures/ncu."""
_UNPROVEN_RANGE_FACTOR = 1.15
MIN_WASTE = 0.25
"""A fraction of a unit's work. Misaligned rows and ragged edges waste a fifth even in good
kernels.
"""
Advice = tuple[str, str]
"""The evidence and the fix."""


class KernelCause(StrEnum):
    DEBUG_BUILD = "debug_build"
    MISALIGNED_SHAPE = "misaligned_shape"
    UNCOALESCED_ACCESS = "uncoalesced_access"
    BANK_CONFLICTS = "bank_conflicts"
    LOCAL_MEMORY = "local_memory"
    ATOMIC_CONTENTION = "atomic_contention"
    DIVERGENCE = "divergence"
    FP64_CONVERSION = "fp64_conversion"
    SMALL_GRID = "small_grid"
    TAIL_WAVE = "tail_wave"
    UNEVEN_BLOCKS = "uneven_blocks"
    SMALL_BLOCKS = "small_blocks"
    LOW_OCCUPANCY = "low_occupancy"
    AT_MEMORY_LIMIT = "at_memory_limit"
    AT_COMPUTE_LIMIT = "at_compute_limit"
    LATENCY = "latency"
    TOO_SHORT = "too_short"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Bottleneck:
    """An inefficiency that the counters show, with the predicted duration without it."""

    cause: KernelCause
    predicted_ns: float
    """NaN if the file lacks the duration or the utilizations."""
    proof: tuple[str, ...]
    """The signals that show it."""
    details: Mapping[str, float] = field(default_factory=dict)
    """Derived values that the rule's description prints."""
    next_limit: Unit | None = None
    missing_signals: tuple[str, ...] = ()
    """The signals that would prove it, if the available ones only suggest it."""
    known_range_ns: tuple[float, float] | None = None

    def compute_range_ns(self, duration_ns: float) -> tuple[float, float]:
        """Return the range of the duration after the fix. It widens with the predicted speedup."""
        if self.known_range_ns:
            return self.known_range_ns
        speedup = compute_ratio(duration_ns, self.predicted_ns)
        (below, below_power), (above, above_power) = _LOW_END_FIT, _HIGH_END_FIT
        widening = _UNPROVEN_RANGE_FACTOR if self.missing_signals else 1
        high = self.predicted_ns * above * speedup**above_power * widening
        return self.predicted_ns / (below * speedup**below_power * widening), min(high, duration_ns)


@dataclass(frozen=True)
class UncheckedRule:
    """A rule that can neither detect nor exclude its cause without `missing_signals`."""

    cause: KernelCause
    missing_signals: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class CauseText:
    cause: KernelCause
    label: str
    phrase: str
    """The predicate that follows a kernel's name in a sentence."""


@dataclass(frozen=True, eq=False)
class KernelRule(CauseText):
    """The detection and the description of one kind of bottleneck."""

    detect: Callable[[Launch], Bottleneck | UncheckedRule | None]
    describe: Callable[[Launch, Bottleneck], Advice]
    wastes: frozenset[Unit] = frozenset()
    """The units on which it wastes work. Empty for a bottleneck that leaves units idle."""
    measure: str = ""
    """The `source_lines` measure that locates it. Empty if it is in the launch configuration."""
    measure_label: str = "the waste"
