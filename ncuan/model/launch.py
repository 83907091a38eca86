"""The performance model of one launch: hardware units that run concurrently.

A unit's utilization is the fraction of its peak rate. The busiest unit determines the duration.
A fix removes work from some units, and the next busiest then becomes the limit:

    L1 and shared memory  ██░░░░░░░░░░░░░░░░░░     ░ wasted on bank conflicts
    DRAM                  ███████████              the new limit
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from ncuan.model.code import KernelCode, Language
from nscommon.kernels import Library, classify_kernel

SATURATED = 0.75
"""From this utilization, a unit is the bottleneck: ramp-up, drain and queueing account for the
rest.
"""
ATTAINABLE = 0.9
"""The utilization that a well-tuned kernel sustains. No prediction exceeds it on any unit."""
_DEFAULT_OVERHEAD_NS = 2000
_OVERHEAD_RANGE_NS = (1000, 3000)
"""The GPU-side cost of a launch. A value outside this range is noise between passes."""
SECTOR_BYTES = 32
WARP_THREADS = 32
ISSUE_LANES = 128
"""Thread instructions that an SM can issue per cycle."""
_CYCLES_PER_ATOMIC = 3
"""Atomics on one address serialize, so the unit is saturated at a third of its peak."""
_MIN_HOT_SLICE_RATIO = 3
"""An L2 slice with this many times the mean slice's atomics holds a contended address."""
_ROUNDING = 0.02
_SAME_PERCENT = 0.015
_MAX_IDLE_UTILIZATION = 0.02
_MIN_REPLAYS = 1.45
_MIN_REPLAYS_OF_ANY_WIDTH = 4.5
"""A conflict-free access of 16 bytes per thread takes four cycles."""
_MIN_WAVES = 0.005
"""Exports round the waves to two decimals."""
BLOCK_LIMITS = (
    "blocks_by_warps",
    "blocks_by_slots",
    "blocks_by_registers",
    "blocks_by_shared_memory",
)


class Unit(StrEnum):
    DRAM = "dram"
    L2 = "l2"
    L1 = "l1"
    ATOMIC = "atomic"
    LOAD_STORE = "load_store"
    MEMORY = "memory"
    """Some part of the memory system, where the file does not say which."""
    ISSUE = "issue"
    FP32 = "fp32"
    INTEGER = "integer"
    FP64 = "fp64"
    SPECIAL = "special"
    TENSOR = "tensor"
    SM = "sm"
    """Some other part of the SMs."""
    BLOCKS = "blocks"
    """The work distributor, which starts at most one block per cycle."""


MEMORY_PATH = frozenset({Unit.DRAM, Unit.L2, Unit.L1, Unit.ATOMIC, Unit.LOAD_STORE, Unit.MEMORY})
PIPES = frozenset({Unit.ISSUE, Unit.FP32, Unit.INTEGER, Unit.FP64, Unit.SPECIAL, Unit.LOAD_STORE})
"""The units whose utilization is proportional to the instruction count."""
_SUMMARIES = {Unit.SM: PIPES | {Unit.TENSOR}, Unit.MEMORY: MEMORY_PATH - {Unit.ATOMIC}}
_SHARED_BY_SMS = (Unit.DRAM, Unit.L2, Unit.ATOMIC, Unit.MEMORY, Unit.BLOCKS)
_MEASURED_UNITS = [unit for unit in Unit if unit not in (Unit.ATOMIC, Unit.BLOCKS, *_SUMMARIES)]


@dataclass(frozen=True)
class Launch:
    kernel: str
    signals: Mapping[str, float]
    """Only those that were measured."""
    code: KernelCode = field(default_factory=KernelCode)

    def __getitem__(self, signal: str) -> float:
        return self.signals.get(signal, math.nan)

    def find_missing(self, *signals: str) -> tuple[str, ...]:
        """Return those of `signals` that were not measured."""
        return tuple([signal for signal in signals if signal not in self.signals])

    @property
    def library(self) -> Library | None:
        """The library that provides the kernel, or None if the user can edit it."""
        library = classify_kernel(self.kernel).library
        return None if library is Library.TRITON else library

    @property
    def language(self) -> Language:
        return self.code.detect_language(self.kernel)

    def select_by_language(self, cuda: str, triton: str = "", numba: str = "") -> str:
        """Return the text for the kernel's language. The default is the text for CUDA C++."""
        return {Language.TRITON: triton, Language.NUMBA: numba}.get(self.language) or cuda

    def get_stall_share(self, *reasons: str) -> float:
        """Return the fraction of warp time that is stalled for any of `reasons`."""
        waiting = sum(self[f"stall_{reason}"] for reason in reasons)
        return compute_fraction(waiting, self["warp_cycles"], math.nan)

    def get_utilization(self, *units: Unit) -> float:
        """Return the highest utilization among `units`, or 0 if none was measured."""
        return max([self.utilizations.get(unit, 0) for unit in units])

    @property
    def overhead_ns(self) -> float:
        """The measured or default launch overhead, clamped to a plausible range."""
        min_ns, max_ns = _OVERHEAD_RANGE_NS
        return min(max(self.signals.get("overhead_ns", _DEFAULT_OVERHEAD_NS), min_ns), max_ns)

    @cached_property
    def utilizations(self) -> Mapping[Unit, float]:
        """The fraction of its peak rate at which each measured unit ran."""
        active = compute_ratio(self["mean_active_cycles"], self["elapsed_cycles"])
        percent = {unit: self.signals[unit] for unit in _MEASURED_UNITS if unit in self.signals}
        for unit in (Unit.L1, Unit.ISSUE):
            if unit not in percent:
                percent[unit] = self[f"{unit}_while_active"] * active
        # Both of ncu's summary throughputs include the LSU pipe, so they are equal if it is
        # busiest.
        if self.find_missing("load_store") and abs(self["sm"] - self["memory"]) < _SAME_PERCENT:
            percent[Unit.LOAD_STORE] = self["sm"]
        if self["fp32_heavy"] > percent.get(Unit.FP32, math.nan):
            percent[Unit.FP32] = self["fp32_heavy"]
        if self["busiest_atomic_unit"] > _MIN_HOT_SLICE_RATIO * self["mean_atomic_unit"]:
            percent[Unit.ATOMIC] = self["busiest_atomic_unit"] * _CYCLES_PER_ATOMIC
        percent[Unit.BLOCKS] = 100 * compute_ratio(self["blocks"], self["elapsed_cycles"])
        result = {unit: min(p / 100, 1) for unit, p in percent.items() if not math.isnan(p)}
        # Each summary throughput is the maximum of its units. It is used if that unit is
        # unmeasured.
        for summary, parts in _SUMMARIES.items():
            if summary in self.signals:
                explained = max(result.get(part, 0) for part in parts)
                if self[summary] / 100 > explained + _ROUNDING:
                    result[summary] = min(self[summary] / 100, 1)
        return result

    @cached_property
    def max_utilization(self) -> float:
        """The busiest unit's share of its peak, or 0 if none was measured."""
        return max(self.utilizations.values(), default=0)

    @cached_property
    def is_limit_known(self) -> bool:
        """True if there is a duration, and no unmeasured unit can be the bottleneck."""
        timed = "duration" in self.signals
        return timed and (
            self.max_utilization >= SATURATED or not self.find_missing("sm", "memory")
        )

    @property
    def resident_blocks(self) -> float:
        """The maximum number of resident blocks per SM."""
        limits = [self[signal] for signal in BLOCK_LIMITS if self[signal] > 0]
        return min(limits, default=math.nan)

    @cached_property
    def blocks_per_sm(self) -> float:
        """The grid's blocks per SM, estimated from waves if either count is missing."""
        given = compute_ratio(self["blocks"], self["sms"])
        return given if given > 0 else max(self["waves"], _MIN_WAVES) * self.resident_blocks

    @cached_property
    def balance(self) -> float:
        """The mean SM's active time, as a fraction of the longest SM's."""
        running = 1 - compute_fraction(self.overhead_ns, self["duration"], 0)
        # The SMs' own elapsed cycles are collected in the same pass as their active cycles.
        elapsed = min(
            self["elapsed_cycles"], compute_ratio(self["total_elapsed_cycles"], self["sms"])
        )
        longest = self.signals.get("most_active_cycles", elapsed * running)
        return compute_fraction(self["mean_active_cycles"], longest, math.nan)

    @property
    def shared_memory_utilization(self) -> float:
        """The part of L1's utilization that is shared memory. An SM serves at most one wavefront
        per cycle.
        """
        load = self["shared_pipe"] / 100
        if math.isnan(load):
            wavefronts = self.signals.get("shared_wavefronts", self["shared_pipe_wavefronts"])
            load = compute_fraction(wavefronts, self["sms"] * self["elapsed_cycles"], 0)
        return min(load, self.utilizations.get(Unit.L1, 0))

    def scale_traffic(self, before: float, after: float) -> dict[Unit, float]:
        """Return the memory units' utilizations if the threads requested `after` sectors instead of
        `before`.

        L1 handles every requested sector. L2 and DRAM see only misses, so they improve only if they
        now move more than `after` sectors.
        """
        factor, utilizations = compute_fraction(after, before, 1), self.utilizations
        dram = compute_fraction(after * SECTOR_BYTES, self["dram_bytes"], factor)
        l1, shared = utilizations.get(Unit.L1, 0), self.shared_memory_utilization
        return {
            Unit.L1: shared + (l1 - shared) * factor,
            Unit.L2: utilizations.get(Unit.L2, 0)
            * compute_fraction(after, self["l2_sectors"], factor),
            Unit.DRAM: utilizations.get(Unit.DRAM, 0) * dram,
            Unit.MEMORY: utilizations.get(Unit.MEMORY, 0) * max(factor, dram),
        }

    @property
    def l1_replays(self) -> float:
        """The ratio of L1's cycles to those that the count and width of the accesses need.

        It uses only ncu's default sections, and is 1 if they show no significant excess.
        """
        if self.uses_tensor_cores:
            return 1  # Matrix instructions and bulk copies use L1 without LSU requests.
        if not self.find_missing("counted", "l1_wavefronts", "l1_requests", "l1_returns"):
            kinds = ("global_load", "global_store", "shared_load", "shared_store", "local")
            # Loads need their writeback cycles, and stores one cycle per 4 bytes.
            stored = sum(
                self[f"{kind}_share"] * self.signals.get(f"{kind}_width", 16) / 4
                for kind in ("global_store", "shared_store", "async_copy", "local")
            )
            store_cycles = compute_ratio(stored, sum(self[f"{kind}_share"] for kind in kinds))
            needed = max(
                self["l1_returns"] + self["l1_requests"] * store_cycles, self["l1_requests"]
            )
            replays = compute_ratio(self["l1_wavefronts"], needed)
            return replays if replays >= _MIN_REPLAYS else 1
        replays = compute_ratio(self["l1_wavefronts"], max(self["l1_requests"], self["l1_returns"]))
        if math.isnan(replays) and find_limiting_unit(self.utilizations) is Unit.L1:
            replays = compute_ratio(self.get_utilization(Unit.L1), self["sm"] / 100)
        return replays if replays >= _MIN_REPLAYS_OF_ANY_WIDTH else 1

    @property
    def uses_tensor_cores(self) -> bool:
        return self.get_utilization(Unit.TENSOR) > _MAX_IDLE_UTILIZATION

    @property
    def has_newer_matrix_instructions(self) -> bool:
        """True if the GPU has Hopper's wgmma or Blackwell's tcgen05. No GeForce does."""
        return 9 <= self["capability"] < 12

    @property
    def has_tensor_cores(self) -> bool:
        """False before Volta and on the GTX 16 series. An unknown GPU is assumed to have them."""
        return not self["capability"] < 7 and self["has_tensor_cores"] != 0

    @property
    def is_before_ampere(self) -> bool:
        """True if the GPU lacks TF32, BF16 and asynchronous copies to shared memory."""
        return self["capability"] < 8

    @property
    def multiply_add_share(self) -> float:
        """The share of FMA instructions. Without opcodes, the share of FP32 instructions if they
        dominate.
        """
        share = compute_ratio(self["fp32"] * self["fp32_lanes"] / ISSUE_LANES, self["issue"])
        return self.signals.get("multiply_add_share", min(share, 1) if share > 2 / 3 else math.nan)

    @property
    def is_shared_memory_heavy(self) -> bool:
        """Whether shared loads exceed half the global ones; if unknown, any allocation."""
        # The newest matrix instructions read shared memory without a load.
        if self.find_missing("shared_load_share", "global_load_share") or self.uses_tensor_cores:
            return self["shared_bytes"] > 0
        return self["shared_load_share"] > self["global_load_share"] / 2

    def predict_with_utilizations(
        self, utilizations: Mapping[Unit, float], stall_share: float = 0
    ) -> tuple[float, Unit | None]:
        """Return the duration with the reduced `utilizations`, and the unit that is then the
        busiest.

        A saturated launch scales with its busiest unit. Any other launch saves the time that this
        unit no longer needs, and at least half of `stall_share`, the fraction of warp time stalled
        on the removed work.
        """
        if not self.is_limit_known:
            return math.nan, None
        after = {
            **self.utilizations,
            **{unit: utilizations[unit] for unit in utilizations if unit in self.utilizations},
        }
        # Idle SMs stay idle, so the per-SM units of the others are busier by that factor.
        balance = self.balance if self.balance > 0 else 1
        full = SATURATED * (
            1 if find_limiting_unit(self.utilizations) in _SHARED_BY_SMS else balance
        )
        freed = (self.max_utilization - max(after.values(), default=0)) / max(
            self.max_utilization, full
        )
        if self.max_utilization < full and stall_share / 2 > freed:
            freed = stall_share / 2
        needed = {u: load / (1 if u in _SHARED_BY_SMS else balance) for u, load in after.items()}
        return self.clamp_prediction(needed, self["duration"] * (1 - freed))

    def predict_rebalanced(self, factor: float) -> tuple[float, Unit | None]:
        """Return the duration and the busiest unit if the SMs' active time is multiplied by
        `factor`.
        """
        running_ns = self["duration"] - self.overhead_ns
        # However finely the work is divided, one memory round trip takes about this long.
        running_ns = max(running_ns * factor, self.overhead_ns)
        return self.clamp_prediction(self.utilizations, self.overhead_ns + running_ns)

    def clamp_prediction(
        self, utilizations: Mapping[Unit, float], time_ns: float
    ) -> tuple[float, Unit | None]:
        """Clamp `time_ns` between the floor that `utilizations` impose and the measured duration.

        Also return the limiting unit.
        """
        if math.isnan(time_ns):
            return math.nan, None
        floor_ns = (
            self.overhead_ns + self["duration"] * max(utilizations.values(), default=0) / ATTAINABLE
        )
        return min(max(time_ns, floor_ns), self["duration"]), find_limiting_unit(utilizations)


def find_limiting_unit(utilizations: Mapping[Unit, float]) -> Unit | None:
    """Return the busiest unit, or a nearly as busy unit for which it only carries traffic.

    All DRAM traffic passes through L2, all pipe instructions are issued, and shared memory feeds
    the tensor cores.
    """
    busiest = max(utilizations, key=utilizations.__getitem__, default=None)
    for server, served in (
        (Unit.L2, Unit.DRAM),
        (Unit.ISSUE, Unit.FP32),
        (Unit.L1, Unit.TENSOR),
        (Unit.LOAD_STORE, Unit.L1),
    ):
        if busiest is server and utilizations.get(served, 0) >= ATTAINABLE * utilizations[server]:
            return served
    return busiest


def compute_ratio(part: float, whole: float) -> float:
    """Return `part / whole`, or NaN if `whole` is zero or unknown."""
    return part / whole if whole > 0 else math.nan


def compute_fraction(part: float, whole: float, default: float) -> float:
    """Return the ratio clamped to [0, 1], since its counters can come from different passes, or
    `default`.
    """
    value = compute_ratio(part, whole)
    return default if math.isnan(value) else min(max(value, 0), 1)
