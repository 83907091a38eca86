"""Attributes the host time between launches to what the host was doing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import pandas as pd

from nscommon.caching import memoize
from nscommon.kernels import Framework, KernelClass, Library, shorten_kernel_name
from nscommon.kernels.names import shorten_name
from nsysan.model.arrays import NONE
from nsysan.model.host.calls import CallKind, match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.host.states import get_host_states
from nsysan.model.idle.causes import IdleCause, attribute_idle_time
from nsysan.model.intervals import Indices, Intervals, Mask, get_bounds
from nsysan.model.operators.tree import build_operator_tree
from nsysan.model.serving.iterations import find_serving
from nsysan.model.training import OPTIMIZER_RANGE
from nsysan.optimizations.step import MIN_GAIN_SHARE, CallSite, StepContext
from nsysan.optimizations.waits import MIN_LARGE_COPY_BYTES, classify_waits
from nsysan.replay.costs import Cost, get_cost
from nsysan.replay.edits import Amount, DropStaging, DropWaits, Edit, Scale, ScaleHost
from nsysan.replay.sites import (
    describe_transfers,
    find_loader_intervals,
    find_pauses,
    select_replayed_calls,
    union_by_thread,
)

_MAX_SITE_COUNT = 4
_MIN_OCCASIONAL_SHARE = 0.1
"""A pause that most steps lack counts as noise below this share of the mean step."""
_MAX_DURATION_RATIO = 2
_FOREIGN_CAUSES = (IdleCause.LOST_RECORDS, IdleCause.PROFILER, IdleCause.MODULE_LOAD)
_MID_STEP_SHARE = 0.05
"""A pause is in mid-step if this share of the kernel time lies on each side of it."""
_MIN_TENSOR_BYTES = 4096
_MASK_OPERATOR = (
    r"^aten::(?:rand|rand_like|bernoulli|uniform|tri[ul]|ones|full|eye|arange|masked_fill|where"
    r"|[gl][te]|eq|ne|sin|cos|outer)_?$"
)
"""These generate masks and position tables. A batch is made by stacking, indexing or copying."""
_COMPILER_FILES = ("convert_frame.py", "compile_fx.py")
_DRIVER_PACKAGES = ("torch", "generated")
_MAX_POLICY_NS, _MAX_POLICY_OPERATIONS, _MIN_ROLLOUT_LENGTH = 500_000, 100, 4
_MIN_COMPILE_NS = 50_000_000
"""So long a pause before one of Inductor's kernels is a compilation, even if no kernel is
loaded."""
_RECORD_HINT = (
    " The profile does not show what that code is. To see its Python stacks: nsysan record -- "
    "COMMAND"
)
_COPY_OFFSETS = np.arange(-2, 3)
"""The copies of a tensor that the CPU computes lie this near the pause, in GPU operations."""


class HostActivity(Enum):
    INPUT = auto()
    """It makes the next batch."""
    TENSORS = auto()
    """It computes tensors on the CPU that the GPU could."""
    OPTIMIZER = auto()
    """It updates offloaded parameters."""
    COMPILING = auto()
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class HostSite:
    """A point in the step at which the host regularly does other work than launching."""

    activity: HostActivity
    times: Mapping[int, Intervals]
    time_ns: float
    call_site: CallSite
    following: Indices
    """For each pause, the index of the operation that is launched next."""
    is_asleep: bool
    is_attributed: bool
    """Whether a loader's range, operators or Python stacks show what the host did."""
    evidence: str
    hint: str
    """How to attribute the time, if it is not attributed."""

    @property
    def code(self) -> str:
        """The idle cause's name: OS wait if the host is asleep, else host code."""
        return IdleCause.OS_WAIT.value if self.is_asleep else IdleCause.HOST_CODE.value

    @property
    def leftover(self) -> Cost:
        """The share of the time that stays once the work is moved; less certain if unattributed."""
        leftover = get_cost("host_leftover")
        return leftover if self.is_attributed else np.maximum(leftover, get_cost("unattributed"))


def find_host_sites(step: StepContext, activity: HostActivity) -> list[HostSite]:
    return [site for site in _find_all_sites(step) if site.activity is activity]


@memoize
def _find_all_sites(step: StepContext) -> list[HostSite]:
    """Return the largest recurring host pauses by site; empty unless steps are serial."""
    # XLA launches a sharded function from a thread pool, whose pauses are waits for the next call.
    thread_count = step.operations["thread"][step.is_kernel].nunique()
    if not step.is_sequential or (step.view.profile.metadata.is_xla and thread_count > 1):
        return []
    run, all_pauses, host_sites = step.replay, find_pauses(step.view), []
    # The pauses in one range are one site to the user.
    keys = all_pauses["range"].where(all_pauses["range"] != "", all_pauses["site"].astype(str))
    steady = all_pauses[all_pauses["step"].isin(run.loop.steady.index)]
    times = (steady["duration_ns"] * steady["weight"]).groupby(keys).sum()
    for key in times[times >= MIN_GAIN_SHARE * run.measured_ns].nlargest(_MAX_SITE_COUNT).index:
        usual, rows = steady[keys[steady.index] == key], all_pauses[keys == key]
        # A slow step may pause longer there. Without a range, far longer is taken for other work.
        alike = rows["duration_ns"] <= _MAX_DURATION_RATIO * usual["duration_ns"].max()
        rows, steps = rows[alike | (rows["range"] != "")], usual["step"].nunique()
        is_regular = 2 * steps >= run.steps.index.isin(run.loop.steady.index).sum()
        if is_regular or (steps > 1 and times[key] >= _MIN_OCCASIONAL_SHARE * run.measured_ns):
            host_sites.append(_build_site(step, rows))
    return host_sites


def _build_site(step: StepContext, rows: pd.DataFrame) -> HostSite:
    times_by_thread, states = (
        _exclude_attributed_time(step, rows),
        get_host_states(step.view.profile),
    )
    together = Intervals.union_all(times_by_thread.values())
    weights = together.measure_overlap(*get_bounds(rows)) * rows["weight"]
    middles = (rows["start_ns"] + rows["end_ns"]).to_numpy() // 2
    call_site = step.locate_times(rows["thread"].to_numpy(), middles, weights)
    asleep = (
        2 * sum((times & states.in_os[t]).total for t, times in times_by_thread.items())
        > together.total
    )
    following = np.searchsorted(step.operations["node"].to_numpy(), rows["node"].to_numpy())
    following %= len(step.operations)
    feeds = 2 * weights[rows["feeds"]].sum() > weights.sum()
    activity = _classify_activity(step, rows, together, following, feeds=feeds, asleep=asleep)
    next_up = "it copies to the GPU" if feeds else _format_next_launch(rows["before"].mode()[0])
    if activity is HostActivity.OPTIMIZER:
        call_site = replace(call_site, range=_find_cpu_optimizer(step, together))
    evidence = (
        f"The host {'sleeps or waits' if asleep else 'runs its own code'} for "
        f"{step.format_duration(weights.sum())}{call_site}, before {next_up}."
    )
    culprit = _describe_host_code(step, together)
    is_attributed = (
        bool(culprit or call_site.location)
        or activity in (HostActivity.COMPILING, HostActivity.OPTIMIZER)
        or _contains_majority(find_loader_intervals(step.view), together)
    )
    can_record = step.framework is Framework.PYTORCH and not find_serving(step.view)
    hint = _RECORD_HINT if can_record and not is_attributed else ""
    return HostSite(
        activity,
        times_by_thread,
        float(weights.sum()),
        call_site,
        following,
        asleep,
        is_attributed,
        evidence + culprit,
        hint,
    )


def _classify_activity(
    step: StepContext,
    rows: pd.DataFrame,
    times: Intervals,
    following: Indices,
    *,
    feeds: bool,
    asleep: bool,
) -> HostActivity:
    """Classify the pauses in `rows` by ranges, stacks and operators, and else by the copies around
    them."""
    if _contains_majority(find_loader_intervals(step.view), times):
        return HostActivity.INPUT
    if 2 * (find_compile_times(step).measure_overlap(*get_bounds(rows)) > 0).sum() > len(rows):
        return HostActivity.COMPILING
    if find_serving(step.view) or select_closed_loop(step)[following].mean() > 0.5:
        return HostActivity.OTHER
    if _find_cpu_optimizer(step, times):
        return HostActivity.OPTIMIZER
    copies = describe_transfers(step.view)
    # The downloads since the last kernel, such as the logits and then the labels.
    downloaded = (copies["bytes"] * copies["to_host"]).groupby(np.cumsum(step.is_kernel)).cumsum()
    download_bytes = float(np.median(downloaded.to_numpy()[following - 1]))
    if step.framework in (Framework.PYTORCH, Framework.CUPY) and not asleep:
        tree, frames = build_operator_tree(step.view.profile), _get_python_frames(step)
        in_model = _is_mid_step(step, following) or _contains_majority(
            Intervals.from_frame(frames, match_names(frames, "^forward$")), times
        )
        builds_mask = _contains_majority(
            Intervals.from_frame(tree, match_names(tree, _MASK_OPERATOR)), times
        )
        on_tensors = _contains_majority(Intervals.from_frame(tree), times)
        if feeds and (in_model or builds_mask):
            return HostActivity.TENSORS
        if download_bytes > _MIN_TENSOR_BYTES and (in_model or on_tensors or step.is_training):
            return HostActivity.TENSORS
    # A large download, host work and an upload are a round trip, and no input pipeline.
    upload_bytes = float(np.median(copies["bytes"].to_numpy()[following]))
    is_round_trip = 2 * download_bytes > max(upload_bytes, MIN_LARGE_COPY_BYTES)
    return HostActivity.INPUT if feeds and not is_round_trip else HostActivity.OTHER


def _contains_majority(intervals: Intervals, times: Intervals) -> bool:
    """Return whether `intervals` covers more than half of the duration of `times`."""
    return 2 * (intervals & times).total > times.total


def _get_python_frames(step: StepContext) -> pd.DataFrame:
    return step.view.profile.frame("python_frames", "start_ns", "end_ns", "name", "file", "package")


def _is_mid_step(step: StepContext, following: Indices) -> bool:
    """Return True if the operations `following` lie amid a step's kernels, and before its
    update."""
    kernel_ns = step.durations * step.is_kernel
    by_step = pd.Series(kernel_ns).groupby(step.step_indices)
    done = ((by_step.cumsum() - kernel_ns) / by_step.transform("sum")).to_numpy()
    last_kernel = np.maximum.accumulate(np.arange(len(kernel_ns)) * step.is_kernel)
    is_amid = _MID_STEP_SHARE < np.median(done[following]) < 1 - _MID_STEP_SHARE
    return bool(is_amid and not step.is_update[last_kernel[following - 1]].any())


def _describe_host_code(step: StepContext, times: Intervals) -> str:
    """Name the CPU operator or the library that takes most of `times`, if one does."""
    tree, frames = build_operator_tree(step.view.profile), _get_python_frames(step)
    operators = tree[(tree["parent"] == NONE) & match_names(tree, "^aten::")]
    libraries = frames[frames["package"].notna() & ~frames["package"].isin(_DRIVER_PACKAGES)]
    for rows, column, label in (
        (operators, "name", "the CPU operator "),
        (libraries, "package", ""),
    ):
        rows = rows[times.measure_overlap(*get_bounds(rows)) > 0]
        for name, group in rows.groupby(column, observed=True):
            shared = Intervals.from_frame(group) & times
            # A library that also launches the GPU work is the caller, and not the cause.
            launches = Intervals.from_frame(group).contains_times(
                step.operations["call_start_ns"].to_numpy()[step.is_kernel]
            )
            if 2 * shared.total > times.total and not launches.any():
                return f" Most of that is in {label}{shorten_name(str(name))}."
    return ""


@memoize
def select_closed_loop(step: StepContext) -> Mask:
    """Select the small forward passes whose input is uploaded only after the last result was read.

    Reinforcement learning has this pattern, with an environment step between two passes.
    """
    copies, count = describe_transfers(step.view), len(step.operations)
    is_upload, is_download = copies["to_gpu"].to_numpy(), copies["to_host"].to_numpy()
    begins = is_upload & np.roll(is_download, 1)
    if not begins.any() or find_serving(step.view):
        return np.zeros(count, bool)
    passes = (
        pd.DataFrame(
            {
                "time_ns": step.durations,
                "bytes": copies["bytes"].to_numpy() * (is_upload | is_download),
                "matmuls": step.select_class(KernelClass.MATMUL, KernelClass.CONVOLUTION),
                "gradients": step.is_backward | step.is_update,
                "operations": 1,
            }
        )
        .groupby(np.cumsum(begins))
        .transform("sum")
    )
    mask = (passes["matmuls"] > 0) & (passes["gradients"] == 0)
    mask &= (passes["time_ns"] < _MAX_POLICY_NS) & (passes["bytes"] < MIN_LARGE_COPY_BYTES)
    mask &= passes["operations"] < _MAX_POLICY_OPERATIONS
    # Beside a training update, a rollout has many passes. Without one, a step may be one pass.
    min_count = _MIN_ROLLOUT_LENGTH if step.is_training else 0.5
    return np.asarray(mask & (step.sum_per_step(begins & mask) >= min_count))


def _find_cpu_optimizer(step: StepContext, times: Intervals) -> str:
    """Return the name of the optimizer's range if it covers most of `times` and has no kernel.

    A closure, such as Lightning's, runs the whole model inside that range.
    """
    ranges = get_nvtx_ranges(step.view.profile)
    ranges = ranges[match_names(ranges, OPTIMIZER_RANGE)]
    launches = np.sort(step.operations["call_start_ns"].to_numpy()[step.is_kernel])
    starts, ends = get_bounds(ranges)
    ranges = ranges[np.searchsorted(launches, starts) == np.searchsorted(launches, ends)]
    overlaps = times.measure_overlap(*get_bounds(ranges))
    return str(ranges["name"].iloc[overlaps.argmax()]) if 2 * overlaps.sum() > times.total else ""


def remove_host_round_trip(
    step: StepContext, host_sites: list[HostSite], factor: Amount
) -> list[Edit]:
    """Return the edits that scale `host_sites` by `factor`, and remove the copies around them."""
    nearby = np.concatenate(
        [(site.following[:, None] + _COPY_OFFSETS).ravel() for site in host_sites]
    )
    facts, calls = describe_transfers(step.view), classify_waits(step)
    copies = (
        np.isin(np.arange(len(facts)), nearby) & (facts["to_gpu"] | facts["to_host"]).to_numpy()
    )
    waits = union_by_thread(calls[copies[calls["after"].to_numpy()]])
    return [
        *(ScaleHost(site.times, factor) for site in host_sites),
        ScaleHost(waits, 0),
        Scale(copies, 0),
        DropStaging(copies),
        DropWaits(waits),
    ]


@memoize
def find_compile_times(step: StepContext) -> Intervals:
    """Return the intervals in which kernels were loaded, or a range of a compiler was open."""
    profile, calls = step.view.profile, select_replayed_calls(step.view)
    intervals = [Intervals.from_frame(calls[calls["kind"] == CallKind.MODULE_LOAD])]
    for rows in (get_nvtx_ranges(profile), build_operator_tree(profile)):
        intervals.append(
            Intervals.from_frame(
                rows, match_names(rows, r"compile_id=|dynamo_timed|compile_inner|XLA compilation")
            )
        )
    frames = _get_python_frames(step)
    intervals.append(Intervals.from_frame(frames, frames["file"].isin(_COMPILER_FILES).to_numpy()))
    host = step.replay.host[step.replay.host["duration_ns"] >= _MIN_COMPILE_NS]
    before_inductor = step.operations["call"][
        step.select_kernels(lambda k: k.library is Library.INDUCTOR)
    ]
    if not step.has_operators:
        intervals.append(Intervals.from_frame(host[host["call"].isin(before_inductor)]))
    return Intervals.union_all(intervals)


def _format_next_launch(name: str) -> str:
    if name.startswith("[CUDA mem"):
        return "a memset" if "memset" in name else "a copy"
    return f"it launches {shorten_kernel_name(name, 40)}"


def _exclude_attributed_time(step: StepContext, rows: pd.DataFrame) -> Mapping[int, Intervals]:
    """Return the pauses in `rows` by thread, without the calls that other rules account for."""
    view = step.view
    calls = select_replayed_calls(view)
    in_calls = union_by_thread(calls[calls["kind"] != CallKind.LAUNCH_CALL])
    causes = [attribute_idle_time(view, gpu) for gpu in view.gpus]
    other = Intervals.union_all(gpu_causes[c] for gpu_causes in causes for c in _FOREIGN_CAUSES)
    in_mpi = get_host_states(view.profile).in_mpi
    return {
        thread: times - in_calls.get(thread, Intervals.from_bounds()) - in_mpi[thread] - other
        for thread, times in union_by_thread(rows).items()
    }
