from collections.abc import Iterator

import pandas as pd

from nscommon.kernels.names import shorten_name
from nsysan.model.host.calls import CallKind
from nsysan.model.idle.causes import IdleCause, attribute_idle_time
from nsysan.model.idle.launch_bound import find_launch_bound_regions
from nsysan.model.intervals import Intervals, get_bounds
from nsysan.optimizations.idle_causes import IDLE_TIME_ASSUMPTION, RECOMMENDATIONS, remove_idle_time
from nsysan.optimizations.registry import Fix, Proposal, register_optimization
from nsysan.optimizations.step import MIN_GAIN_SHARE, StepContext, format_mean_count
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import ScaleHost
from nsysan.replay.sites import find_waits, select_replayed_calls, union_by_thread

_UNCOVERED_CAUSES = (IdleCause.MODULE_LOAD, IdleCause.MPI, IdleCause.HOST_CALLBACK)
_MAX_CALL_NAMES = 3
_MIN_SLOW_CALL_NS = 20_000
"""Cheaper calls, such as cudaGetDevice, are part of the cost of launching."""


@register_optimization(
    name="less_idle_time",
    code="",
    fixes=[Fix("{advice}")],
    for_engines=True,
)
def detect_other_idle_time(step: StepContext) -> Iterator[Proposal]:
    """The GPU is idle for a cause that no other change covers, such as a slow CUDA call, MPI or a
    callback."""
    if step.is_sequential:
        yield from _detect_slow_calls(step)
    view, loop = step.view, step.replay.loop
    steady, causes = (
        Intervals.from_frame(loop.steady),
        [attribute_idle_time(view, gpu) for gpu in view.gpus],
    )
    for cause in _UNCOVERED_CAUSES if step.is_sequential else ():
        if sum(
            gpu_causes.sum_cause(cause, steady) for gpu_causes in causes
        ) < MIN_GAIN_SHARE * steady.total * len(causes):
            continue
        regions = [find_launch_bound_regions(view, gpu).times for gpu in view.gpus]
        total_ns = sum(a.sum_cause(cause, steady - b) for a, b in zip(causes, regions, strict=True))
        time_ns, advice = total_ns / len(causes) / len(loop.counted), RECOMMENDATIONS[cause]
        yield Proposal(
            advice.title,
            f"The GPU was idle for {step.format_duration(time_ns)} "
            f"{advice.circumstance}.{_format_slowest_call(step, cause)}",
            remove_idle_time(step, time_ns),
            IDLE_TIME_ASSUMPTION,
            subject=cause.value,
            values={"advice": advice.next_step},
            code=cause.value,
            best_case=True,
        )


def _sum_call_times(step: StepContext, kind: str) -> pd.DataFrame:
    """Return `count` and `time_ns` per step for each name of a call of `kind`, the slowest
    first."""
    calls = select_replayed_calls(step.view)
    calls = calls[(calls["kind"] == kind) & calls["step"].isin(step.replay.loop.steady.index)]
    times = (calls["end_ns"] - calls["start_ns"]) * calls["weight"]
    totals = pd.DataFrame({"count": calls["weight"], "time_ns": times})
    return (
        totals.groupby(calls["name"], observed=True).sum().sort_values("time_ns", ascending=False)
    )


def _format_slowest_call(step: StepContext, cause: str) -> str:
    names = _sum_call_times(step, cause).index
    return f" The slowest call is {shorten_name(str(names[0]))}." if len(names) else ""


def _detect_slow_calls(step: StepContext) -> Iterator[Proposal]:
    """Propose to remove each slow call that neither launches, copies, allocates nor waits."""
    totals, calls = _sum_call_times(step, CallKind.OTHER_API), select_replayed_calls(step.view)
    totals = totals[totals["time_ns"] >= MIN_GAIN_SHARE * step.replay.measured_ns]
    totals = totals[totals["time_ns"] >= _MIN_SLOW_CALL_NS * totals["count"]]
    # A call that blocks because the launch queue is full is slow only for the GPU's sake.
    calls = calls.drop(find_waits(step.view).index)
    for name, row in totals.head(_MAX_CALL_NAMES).iterrows():
        if (slow_calls := calls[calls["name"] == name]).empty:
            continue
        starts, ends = get_bounds(slow_calls)
        call_site = step.locate_times(slow_calls["thread"].to_numpy(), starts, ends - starts)
        yield Proposal(
            f"The host spends its time in {shorten_name(str(name))}",
            f"{format_mean_count(row['count'])} calls of {shorten_name(str(name))} take "
            f"{step.format_duration(row['time_ns'])}{call_site}.",
            [ScaleHost(union_by_thread(slow_calls), get_cost("best_case"))],
            "The call can be made once, before the loop.",
            call_site,
            str(name),
            values={"advice": RECOMMENDATIONS[IdleCause.OTHER_API].next_step},
            code=IdleCause.OTHER_API.value,
            best_case=True,
        )
