"""Compares a measured time with kernel totals, for a profile that has no event timers."""

from dataclasses import dataclass

import pandas as pd

from nscommon.kernels import shorten_kernel_name
from nscommon.units import format_time
from nsysan.analyses.events.timers import TOLERANCE, TimerCause
from nsysan.model.host.calls import CALL_KINDS, CallKind


@dataclass(frozen=True)
class Reconciliation:
    """What totals can say about one measured time. `likely_cause` is a guess, and called one."""

    measured_ns: int
    kernel: str
    kernel_ns: float
    """The kernel time that the timer is assumed to hold."""
    difference_ns: float
    likely_cause: str
    explanation: tuple[str, ...]


def reconcile_measurement(
    measured_ns: int, kernels: pd.DataFrame, calls: pd.DataFrame
) -> Reconciliation:
    """Compare with the longest kernel time that fits: one launch of a kernel, or all launches."""
    means = kernels["total_ns"].astype(float) / kernels["count"].astype(float)
    options = [
        (
            float(mean),
            f"{'the' if count == 1 else 'one mean'} launch of {shorten_kernel_name(name, 50)}",
            name,
        )
        for name, count, mean in zip(kernels["name"], kernels["count"], means, strict=True)
    ]
    if (launches := int(kernels["count"].sum())) > 1:
        options.append(
            (float(kernels["total_ns"].sum()), f"all {launches:,} launches", "all kernels")
        )
    fitting = [option for option in options if option[0] <= measured_ns * (1 + TOLERANCE)]
    kernel_ns, what, name = max(fitting) if fitting else min(options)
    difference_ns = measured_ns - kernel_ns
    lines = [
        f"You measured {format_time(measured_ns)}, and {what} ran for {format_time(kernel_ns)}: "
        f"a difference of {format_time(difference_ns)}."
    ]
    if abs(difference_ns) <= TOLERANCE * measured_ns:
        cause = TimerCause.NONE.value
        lines.append("They agree.")
    elif difference_ns < 0:
        cause = TimerCause.WRONG_STREAM.value
        lines.append(
            "The timer is shorter than any kernel, so it probably did not cover the work: it was "
            "on another stream, or was a host timer with no synchronization."
        )
    else:
        cause, more = _explain_by_host_calls(difference_ns, measured_ns, calls)
        lines += more
    return Reconciliation(measured_ns, name, kernel_ns, difference_ns, cause, tuple(lines))


def _explain_by_host_calls(
    difference_ns: float, measured_ns: int, calls: pd.DataFrame
) -> tuple[str, list[str]]:
    """Return the likely cause of `difference_ns`, and sentences that explain it."""

    def select_calls(kind: CallKind) -> list[tuple[str, int, float]]:
        rows = zip(calls["name"], calls["count"], calls["total_ns"], strict=True)
        return [
            (name, n, float(total / n)) for name, n, total in rows if CALL_KINDS[kind].search(name)
        ]

    likely: list[str] = []
    excluded: list[str] = []
    explained_ns, cause = 0.0, TimerCause.LAUNCH_COST.value
    for name, count, mean_ns in select_calls(CallKind.LAUNCH_CALL)[:1]:
        took = f"{format_time(mean_ns)}{' on average' if count > 1 else ''}"
        if mean_ns <= measured_ns:
            explained_ns = mean_ns
            first = (
                ", which is typical of a first launch" if count == 1 and mean_ns > 20_000 else ""
            )
            likely.append(
                f"The likely source is the launch: {name} took {took} on the host{first}, and an "
                "idle GPU waits through that call with the timer running."
            )
        else:
            excluded.append(
                f"{name} took {took}, longer than the timer, so your run launched faster than "
                "this one."
            )
    for name, _, mean_ns in select_calls(CallKind.MODULE_LOAD)[:1]:
        if mean_ns > difference_ns:
            excluded.append(
                f"{name} took {format_time(mean_ns)}, more than the whole difference, so this "
                "timer cannot include it: the call preceded the timer, or your time is from "
                "another run."
            )
        elif mean_ns > explained_ns:
            cause = TimerCause.MODULE_LOAD.value
            explained_ns = min(explained_ns + mean_ns, difference_ns)
            likely.insert(
                0,
                f"Loading code is a likely source: {name} took {format_time(mean_ns)}, which "
                "would fit inside the timer.",
            )
    if 2 * explained_ns < difference_ns:
        cause = "unknown"
        likely = [
            "No launch or load call explains most of it. The timer may include several launches, "
            "copies or host work."
        ]
    return cause, [*likely, *excluded]
