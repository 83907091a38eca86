"""Findings that explain why a timer differs from its kernel time, and how to time correctly."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from nscommon.diagnostics import Finding, register_finding_code
from nscommon.kernels.names import shorten_name
from nscommon.units import format_time
from nsysan.analyses.events.analysis import Events, sort_by_error
from nsysan.analyses.events.timers import TimerCause
from nsysan.model.kernel_classes import is_distributed_torch
from nsysan.model.view import View
from nsysan.optimizations.rules.fewer_syncs import DDP_TIMERS

_MAX_REVIEW_FINDINGS = 3


@dataclass(frozen=True)
class TimerExplanation:
    label: str
    title: str
    reason: str
    """Ends a sentence. `{time}` is the time that the cause explains."""
    advice: str


EXPLANATIONS: Mapping[str, TimerExplanation] = {
    TimerCause.NONE: TimerExplanation(
        "agrees", "The timer is right", "the two agree", "No change is needed."
    ),
    TimerCause.LAUNCH_COST: TimerExplanation(
        "launch cost",
        "The timer includes the cost of launching",
        "it also counts {time} in which the GPU waited for work to be launched and events to be "
        "recorded",
        "To time the kernel, put many launches, or a graph of them, inside one timer and divide; "
        "or read its duration from the trace.",
    ),
    TimerCause.MODULE_LOAD: TimerExplanation(
        "first launch",
        "The timer includes loading the kernel",
        "on a first launch CUDA must load the kernel's code, and the timer kept running for the "
        "{time} that this took",
        "Launch the kernel once before you time it, or set CUDA_MODULE_LOADING=EAGER.",
    ),
    TimerCause.HOST_LATE: TimerExplanation(
        "host late",
        "The host launches long after the start event",
        "the host did other things for {time} between starting the timer and launching",
        "Prepare everything first, and record the start event just before the launch.",
    ),
    TimerCause.HOST_GAPS: TimerExplanation(
        "host gaps",
        "The timer includes gaps between launches",
        "the GPU waited {time} for the host between launches",
        "That is right for end-to-end time. To time the kernels, move host work out of the "
        "timer, or give each kernel its own.",
    ),
    TimerCause.LATE_STOP: TimerExplanation(
        "late stop",
        "The stop event is recorded late",
        "the host recorded the stop event {time} after the work had ended",
        "Record the stop event straight after the last launch, and only then synchronize or do "
        "host work.",
    ),
    TimerCause.INCLUDES_TRANSFER: TimerExplanation(
        "includes copies",
        "The timer includes copies",
        "copies or memsets inside it take {time}",
        "Record the start event after the input copies, and the stop event before the output "
        "copies.",
    ),
    TimerCause.WAITS_ON_OTHER_STREAM: TimerExplanation(
        "waits on a stream",
        "The timer includes waiting for another stream",
        "its stream waited {time} for work on another stream",
        "Record the start event after cudaStreamWaitEvent, or let the other streams finish first.",
    ),
    TimerCause.WRONG_STREAM: TimerExplanation(
        "wrong stream",
        "The timer is on the wrong stream",
        "the {time} of work launched between its events went to a stream that it does not cover",
        "Record both events on the stream that runs the work: cudaEventRecord(event, stream).",
    ),
    TimerCause.NO_WORK: TimerExplanation(
        "no work",
        "The timer contains no GPU work",
        "nothing was launched between its events",
        "Put the launch between the two records. An empty timer shows the minimum that any timer "
        "can read.",
    ),
    TimerCause.NOT_READY: TimerExplanation(
        "not ready",
        "The timer is read before it has stopped",
        "the host did not wait for its stop event, and until that has happened, "
        "cudaEventElapsedTime returns cudaErrorNotReady and no time",
        "Call cudaEventSynchronize(stop) before reading the timer, and check what "
        "cudaEventElapsedTime returns. Synchronizing another stream does not wait for this one.",
    ),
    TimerCause.HOST_CALLBACK: TimerExplanation(
        "host callback",
        "The timer includes a host callback",
        "a host function blocked its stream for {time}",
        "Queue the callback after the stop event, or on a separate stream.",
    ),
}

Row = Mapping[Any, Any]
"""A row of `Events.groups`."""


for _cause, _explanation in EXPLANATIONS.items():
    if _cause != TimerCause.NONE:
        register_finding_code(f"timer_{_cause}", f"{_explanation.title}.")


def find_timer_findings(view: View, result: Events) -> Iterator[Finding]:
    if result.pairs.empty:
        return
    if result.pairs["cause"].nunique() > 1 or TimerCause.NOT_READY in set(result.pairs["cause"]):
        yield from _build_findings(result)
        return
    # The summary line already gives the explanation.
    [main] = sort_by_error(result.groups).head(1).to_dict("records")
    evidence = (
        f"This accounts for {format_time(main['cause_ns'])}; the timer reads "
        f"{format_time(main['elapsed_ns'])}."
    )
    yield from (replace(finding, evidence=evidence) for finding in _build_findings(result))


def find_review_findings(view: View, result: Events) -> list[Finding]:
    """Return the most misleading timers, or only one if they may be DDP's and not the user's."""
    findings = list(_build_findings(result, misleading_only=True))
    if not is_distributed_torch(view.profile):
        return findings[:_MAX_REVIEW_FINDINGS]
    return [
        replace(finding, next_step=f"{DDP_TIMERS} If this timer is your own: {finding.next_step}")
        for finding in findings[:1]
    ]


def _build_findings(result: Events, *, misleading_only: bool = False) -> Iterator[Finding]:
    """Build one finding per cause. A timer costs no time, so none has a gain.

    With `misleading_only`, only timers that are less than half kernel time are included.
    """
    counts, groups = result.pairs["cause"].value_counts(), result.groups
    if misleading_only:
        groups = groups[
            (2 * groups["kernel_ns"] < groups["elapsed_ns"])
            & (groups["cause"] != TimerCause.NO_WORK)
            | (groups["cause"] == TimerCause.NOT_READY)
        ]
    for group in sort_by_error(groups).drop_duplicates("cause").to_dict("records"):
        if (cause := group["cause"]) != TimerCause.NONE:
            explanation = EXPLANATIONS[cause]
            subject = (
                "The timer" if counts[cause] == 1 else f"Of {counts[cause]:,} such timers, one"
            )
            evidence = f"{subject}{format_timer_range(group)} {describe_timer(group)}"
            yield Finding(f"timer_{cause}", explanation.title, evidence, explanation.advice)


def describe_timer(group: Row) -> str:
    """Describe what a timer reads, how long its kernels ran, and why the two differ."""
    count, kernel = group["kernel_count"], format_time(group["kernel_ns"])
    graphs = group["graph_count"]
    what = "graph" if graphs == count else "kernel"
    plural = "kernels and graphs" if 0 < graphs < count else f"{what}s"
    ran = f"its {what if count == 1 else f'{count:,} {plural}'} ran for {kernel}"
    joint = "and" if group["cause"] == TimerCause.NONE else "but"
    reason = EXPLANATIONS[group["cause"]].reason.format(time=format_time(group["cause_ns"]))
    if group["cause"] == TimerCause.NOT_READY:
        return f"would read {format_time(group['elapsed_ns'])}, but {reason}."
    return (
        f"reads {format_time(group['elapsed_ns'])}, {joint} "
        f"{ran if count else 'holds no kernel'}: {reason}."
    )


def format_timer_range(group: Row) -> str:
    """Return the suffix " in “NAME”" for the group's NVTX range, or "" if it has none."""
    return "" if pd.isna(group["range"]) else f" in “{shorten_name(group['range'], 40)}”"
