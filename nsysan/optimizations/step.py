"""The input of every rule: the replayed GPU operations, their classes and their call sites."""

import re
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.diagnostics import Finding, Location
from nscommon.kernels import (
    Framework,
    KernelClass,
    KernelTraits,
    Library,
    classify_kernel,
    shorten_kernel_name,
)
from nscommon.kernels.names import shorten_name
from nscommon.profile import Profile
from nscommon.units import format_count, format_share, format_time
from nsysan.model.arrays import NONE
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.intervals import Indices, Intervals, Mask, Times
from nsysan.model.kernel_classes import (
    CATEGORIES,
    classify_operations,
    identify_framework,
)
from nsysan.model.operators.tree import (
    build_operator_tree,
    find_operators_at,
    find_origins,
    iter_ancestors,
)
from nsysan.model.serving.decode import DecodeBandwidth
from nsysan.model.training import OPTIMIZER_RANGE, is_training
from nsysan.model.view import View
from nsysan.replay.kernel_causes import KernelCauses
from nsysan.replay.simulation import build_replay
from nsysan.replay.sites import (
    find_pauses,
    find_user_ranges,
    find_waits,
    get_launch_times,
    union_by_thread,
)

_LIGHTNING_RANGE = r"^\[pl\]\[|^\[(?:LightningModule|Strategy)\]"
_LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning")
_LIGHTNING_LOOP_FILES = ("trainer.py", "training_epoch_loop.py", "evaluation_loop.py", "call.py")
_ACCELERATE_LOOP_FILES = ("accelerator.py", "optimizer.py", "data_loader.py")
"""Accelerate's hooks.py also runs for `device_map`, without an `Accelerator`."""


class TrainingFramework(StrEnum):
    TRAINER = auto()
    """The `Trainer` of Transformers."""
    LIGHTNING = auto()
    ACCELERATE = auto()
    PLAIN = auto()
    """The loop is known to be the user's own."""


@memoize
def detect_training_framework(profile: Profile) -> TrainingFramework | None:
    """Identify the framework from `profile.recording`, else from Python stacks or ranges.

    Return None if the profile has none of that evidence.
    """
    if profile.recording:
        return TrainingFramework(profile.recording.framework or TrainingFramework.PLAIN)
    frames = profile.frame("python_frames", "package", "file")

    def has_frame(packages: tuple[str, ...], files: tuple[str, ...]) -> bool:
        return bool((frames["package"].isin(packages) & frames["file"].isin(files)).any())

    # Trainer is built on Accelerate, so it is tested first.
    if has_frame(("transformers",), ("trainer.py",)):
        return TrainingFramework.TRAINER
    has_lightning_range = match_names(get_nvtx_ranges(profile), _LIGHTNING_RANGE).any()
    if has_lightning_range or has_frame(_LIGHTNING_PACKAGES, _LIGHTNING_LOOP_FILES):
        return TrainingFramework.LIGHTNING
    if has_frame(("accelerate",), _ACCELERATE_LOOP_FILES):
        return TrainingFramework.ACCELERATE
    return TrainingFramework.PLAIN if len(frames) else None


MIN_GAIN_SHARE = 0.03
"""The minimum gain, as a share of the step. Run-to-run noise is about as large."""
_MIN_SITE_SHARE, _WHOLE_SITE_SHARE = 0.75, 0.98
"""A call site is named from the first share of the time, and called "mostly" below the second."""
_GRADIENT_KERNEL = r"(?i)backward|bwd|bprop|[dw]grad|_bw_"


@dataclass(frozen=True)
class CallSite:
    """The range, operator and source line that account for most of some time."""

    range: str = ""
    operator: str = ""
    source: str = ""
    is_partial: bool = False
    """Whether part of that time lies elsewhere."""
    location: Location | None = None
    """The user's function with the largest share, however small."""

    @property
    def subject(self) -> str:
        """The first non-empty one of `range`, `operator` and `source`."""
        return self.range or self.operator or self.source

    def __str__(self) -> str:
        """Format as the end of a clause: ` in “forward” (aten::mm, train.py:12)`."""
        parts = (part for part in (self.operator, self.source) if part not in ("", self.range))
        details = ", ".join(shorten_name(part, 40) for part in parts)
        where = ", mostly in" if self.is_partial else " in"
        if not self.range:
            return f"{where} {details}" if details else ""
        return f"{where} “{shorten_name(self.range, 40)}”" + (f" ({details})" if details else "")


class StepContext:
    """The replayed operations of a view.

    A mask has one value per row of `operations`. Times and counts are per mean step, or for the
    whole window if nothing repeats.
    """

    causes: KernelCauses | None = None
    """The kernel bottlenecks that a separate Nsight Compute run shows."""
    memory_growth: Finding | None = None
    """The memory analysis's finding, if memory grows."""
    bandwidth: DecodeBandwidth | None = None
    """The bytes that a server's decode reads, if the user gave the model size."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.replay = build_replay(view)
        self.operations = self.replay.operations
        self.framework = identify_framework(view.profile)
        self.training_framework = detect_training_framework(view.profile)
        self.durations: Times = self.operations["duration_ns"].to_numpy()
        self.weights: NDArray[np.float64] = self.operations["weight"].to_numpy()
        self.step_indices: Indices = self.operations["step"].to_numpy()
        self.is_kernel: Mask = self.operations["kind"].to_numpy() == OperationKind.KERNEL
        self.name_codes, names = pd.factorize(self.operations["name"])
        self.names: list[str] = list(names)
        self.memo: dict[object, object] = {}

    def with_inputs(
        self,
        causes: KernelCauses | None = None,
        growth: Finding | None = None,
        bandwidth: DecodeBandwidth | None = None,
    ) -> "StepContext":
        """Return a copy that also has the results of other analyses."""
        step = copy(self)
        step.causes, step.memory_growth, step.bandwidth = causes, growth, bandwidth
        step.memo = dict(self.memo)
        return step

    @property
    def is_sequential(self) -> bool:
        """Whether there are steps and they do not overlap, which host-time rules require."""
        return (
            self.replay.has_steps and not self.replay.loop.concurrent and len(self.operations) > 0
        )

    def match_name(self, pattern: str) -> Mask:
        """Select the operations whose name matches the regular expression `pattern`."""
        return np.array([bool(re.search(pattern, n)) for n in self.names], bool)[self.name_codes]

    def select_kernels(self, predicate: Callable[[KernelTraits], object]) -> Mask:
        """Select the kernels whose traits satisfy `predicate`."""
        matches = np.array([bool(predicate(classify_kernel(name))) for name in self.names], bool)
        return np.asarray(matches[self.name_codes] & self.is_kernel)

    @cached_property
    def classes(self) -> Indices:
        """Each operation's index in `CATEGORIES`."""
        return np.asarray(classify_operations(self.view.profile, self.operations).codes, np.intp)

    def select_class(self, *classes: str) -> Mask:
        """Mark the operations whose kernel class is one of `classes`."""
        return np.isin(self.classes, [CATEGORIES.index(name) for name in classes])

    @cached_property
    def in_steady_steps(self) -> Mask:
        """A mask of the operations that belong to a steady step."""
        return np.isin(self.step_indices, self.replay.loop.steady.index)

    @cached_property
    def in_graph(self) -> Mask:
        """Selects the nodes of CUDA graphs, and graphs that were traced as a whole."""
        calls = self.operations["call"]
        together = (calls.duplicated(keep=False) & (calls != NONE)).to_numpy()
        return np.asarray(together | (self.operations["kind"].to_numpy() == OperationKind.GRAPH))

    @cached_property
    def is_backward(self) -> Mask:
        """Selects the operations that PyTorch's autograd thread launched."""
        threads = self.operations["thread"].to_numpy()
        on_autograd_thread = self.select_kernels(
            lambda k: k.library in (Library.ATEN, Library.INDUCTOR, Library.CUBLAS)
        )
        on_autograd_thread |= self.match_name(_GRADIENT_KERNEL)
        on_autograd_thread &= np.isin(threads, list(self.replay.graph.helpers))
        return np.isin(threads, threads[on_autograd_thread]) & (self.framework is Framework.PYTORCH)

    @cached_property
    def is_update(self) -> Mask:
        """Selects the operations from the end of a backward pass to the end of the optimizer's
        step.
        """
        optimizer = self.select_class(KernelClass.OPTIMIZER) | self.match_name("addcdiv")
        forward = self.select_class(KernelClass.MATMUL, KernelClass.CONVOLUTION) & ~self.is_backward
        marks = pd.Series(np.select([self.is_backward, optimizer, forward], [1, 2, 3], np.nan))
        between = marks.ffill().isin([1, 2]) & (marks.bfill() == 2)
        in_range = self.select_optimizer_range()
        return np.asarray(between.to_numpy() & ~self.is_backward | optimizer | in_range)

    @memoize
    def select_optimizer_range(
        self, class_pattern: str = "", *, with_closure: bool = False
    ) -> Mask:
        """Select the operations launched inside `Optimizer.step`, optionally of one optimizer
        class.

        The forward and backward passes of a closure are excluded unless `with_closure` is set.
        """
        ranges, launches = (
            get_nvtx_ranges(self.view.profile),
            self.operations["call_start_ns"].to_numpy(),
        )
        spans = Intervals.from_frame(ranges, match_names(ranges, OPTIMIZER_RANGE + class_pattern))
        inside = spans.contains_times(launches)
        if with_closure or not inside.any():
            return inside
        matmuls = self.select_class(KernelClass.MATMUL, KernelClass.CONVOLUTION)
        model = pd.Series((self.is_backward if self.is_backward.any() else matmuls) & inside)[::-1]
        in_closure = model.groupby(np.searchsorted(spans.ends, launches)[::-1]).cummax()[::-1]
        return np.asarray(inside & ~in_closure.to_numpy(bool))

    @property
    def is_training(self) -> bool:
        return is_training(self.view)

    @cached_property
    def follows_wait(self) -> Mask:
        """Selects the operations launched directly after the host waited for the GPU."""
        return np.isin(np.arange(len(self.operations)) - 1, find_waits(self.view)["after"])

    @property
    def has_operators(self) -> bool:
        return not build_operator_tree(self.view.profile).empty

    @cached_property
    def operator_rows(self) -> Indices:
        """For each operation, the row in `build_operator_tree` of the innermost launching
        operator."""
        return find_operators_at(self.view.profile, *get_launch_times(self.operations))

    def is_inside_operator(self, pattern: str) -> Mask:
        """Select the operations launched inside an operator that matches, or by its backward."""
        tree = build_operator_tree(self.view.profile)
        enclosing = concatenate(find_outermost(tree, pattern), NONE)
        forward_rows = concatenate(tree["forward"], NONE)[self.operator_rows]
        return np.asarray(
            np.maximum(enclosing[self.operator_rows], enclosing[forward_rows]) != NONE
        )

    def find_operator_name(self, pattern: str) -> str:
        """Return the name of the first operator that matches `pattern`, or an empty string."""
        tree = build_operator_tree(self.view.profile)
        return str(next(iter(tree["name"][match_names(tree, pattern)]), ""))

    def get_kernel_column(self, name: str) -> NDArray[np.float64]:
        """Return a column of the kernels frame, such as `grid_x`, with NaN for other operations."""
        values = self.view.profile.frame("kernels", name)[name]
        result = np.full(len(self.operations), np.nan)
        rows = self.operations["row"].to_numpy()[self.is_kernel]
        result[self.is_kernel] = values.iloc[rows].to_numpy(float, na_value=np.nan)
        return result

    def sum_time_ns(self, mask: ArrayLike) -> float:
        """Return the GPU time per step of the operations in `mask`."""
        return float((self.durations * self.weights) @ np.asarray(mask, float))

    def sum_per_step(self, values: ArrayLike) -> float:
        """Return the weighted sum of `values` per step: for a mask, the number of operations."""
        return float(self.weights @ np.asarray(values, float))

    def find_largest_name(self, mask: Mask) -> str:
        """Return the operation name with the most GPU time in `mask`."""
        times = np.bincount(self.name_codes, self.durations * self.weights * mask + mask * 1e-9)
        return self.names[int(times.argmax())]

    def find_dispatch_times(
        self, mask: Mask, max_duration_ns: float = np.inf
    ) -> Mapping[int, Intervals]:
        """Return the host intervals that precede the launches in `mask`, by thread.

        Pauses for other host work, and intervals over `max_duration_ns`, are excluded.
        """
        host, calls = self.replay.host, self.operations["call"].to_numpy()
        is_dispatch = host["call"].isin(np.setdiff1d(calls[mask], concatenate(calls[~mask], NONE)))
        is_dispatch &= host["duration_ns"] <= max_duration_ns
        return union_by_thread(host[is_dispatch & ~host.index.isin(find_pauses(self.view).index)])

    def locate_operations(self, mask: Mask) -> CallSite:
        """Return the call site that launched most of the GPU time in `mask`."""
        rows = self.operations[mask]
        return self.locate_times(*get_launch_times(rows), rows["duration_ns"] * rows["weight"])

    def locate_times(self, threads: Indices, times: Times, weights: ArrayLike) -> CallSite:
        """Return the call site that holds most of the `weights` of some host timestamps."""
        origins, shares = (
            find_origins(self.view.profile, threads, times),
            pd.Series(np.asarray(weights)),
        )

        def sum_shares(names: Iterable[Any]) -> "pd.Series[float]":
            return shares.groupby(np.asarray(names, object)).sum() / max(shares.sum(), 1e-9)

        columns = (find_user_ranges(self.view, threads, times), origins["outer"], origins["source"])
        shares_by_name = [sum_shares(names) for names in columns]
        names = [
            str(totals.idxmax()) if totals.max() > _MIN_SITE_SHARE else ""
            for totals in shares_by_name
        ]
        mostly = any(
            name and totals.max() < _WHOLE_SITE_SHARE
            for name, totals in zip(names, shares_by_name, strict=True)
        )
        location = None
        if len(shares_by_name[2]):
            file, _, line = (source := str(shares_by_name[2].idxmax())).rpartition(":")
            function = origins["function"][origins["source"] == source].iloc[0]
            location = Location(file, int(line) if line.isdecimal() else 0, str(function), True)
        return CallSite(names[0], names[1], names[2], mostly, location)

    @property
    def unit_suffix(self) -> str:
        """The text that follows a time or a count."""
        return " per step" if self.replay.has_steps else ""

    def format_duration(self, time_ns: float) -> str:
        """Format as `262 ms per step (79.8% of the traced step)`."""
        if time_ns > self.replay.measured_ns:
            note = "a sum over streams or threads that overlap"
            return f"{format_time(time_ns)}{self.unit_suffix} ({note})"
        share = format_share(time_ns / max(self.replay.measured_ns, 1))
        whole = "the traced step" if self.replay.has_steps else "the window"
        return f"{format_time(time_ns)}{self.unit_suffix} ({share} of {whole})"

    def format_operations(self, mask: Mask, call_site: CallSite) -> str:
        """Format as `take 24.1 ms per step (77% of the traced step) in “forward”. The largest is
        “sgemm”.`
        """
        largest = shorten_kernel_name(self.find_largest_name(mask), 48)
        duration = self.format_duration(self.sum_time_ns(mask))
        return f"take {duration}{call_site}. The largest is “{largest}”."


def find_outermost(tree: pd.DataFrame, pattern: str) -> Indices:
    """For each operator in `tree`, return the outermost match among itself and its ancestors."""
    matches = match_names(tree, pattern)
    outermost = np.where(matches, np.arange(len(tree)), NONE)
    for rows, ancestor_rows in iter_ancestors(tree["parent"].to_numpy()) if matches.any() else ():
        outermost[rows] = np.where(matches[ancestor_rows], ancestor_rows, outermost[rows])
    return outermost


@memoize
def get_step_context(view: View) -> StepContext:
    return StepContext(view)


def format_mean_count(count: float) -> str:
    """Format as `3`, `2.5` or `1,204`."""
    return f"{round(count, 1):g}" if count < 10 else format_count(count)
