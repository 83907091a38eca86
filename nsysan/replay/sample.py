"""Selects the steps to replay, and their weights."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from nsysan.model.arrays import NONE
from nsysan.model.host.calls import get_host_calls
from nsysan.model.intervals import Indices, get_bounds
from nsysan.model.steps.detection import build_loop
from nsysan.model.steps.loop import Loop, StepKind, StepMarks, StepSource
from nsysan.model.view import View, find_main_process, get_operations
from nsysan.replay.call_sequence import is_migration

MAX_REPLAYED_OPERATIONS = 20_000
"""The graph is built in plain Python, and a review replays it a hundred times. Longer runs are
sampled."""
_MAX_STEPS = 300
_RUN_COUNT = 3
_OUTLIER_GROUP_COUNT = 6
_SLICE_SIZE = 2_000


def sample_steps(loop: Loop) -> list[pd.DataFrame]:
    """Return runs of consecutive rows of `loop.steps`, with weights that add up to 1."""
    steps, counted = loop.steps, loop.counted
    weights = pd.Series(0.0, steps.index)
    if counted["operation_count"].sum() <= MAX_REPLAYED_OPERATIONS and len(counted) <= _MAX_STEPS:
        weights[counted.index] = 1 / len(counted)
    else:
        members = _sample_steady_steps(loop.representative)
        weights[members] = len(loop.representative) / len(counted) / len(members)
        for group in _group_outliers(counted["duration_ns"].drop(loop.representative.index)):
            weights[group.index[int((group - group.mean()).abs().argmin())]] = len(group) / len(
                counted
            )
    sampled = weights.index[weights > 0]
    # Where the host runs ahead, a step can be replayed only after the one before it.
    ahead = sampled[steps.loc[sampled, "host_from_ns"] < steps.loc[sampled, "start_ns"]]
    included = steps.assign(weight=weights)[steps.index.isin([*sampled, *(ahead - 1)])]
    waited = included["start_ns"] > included["end_ns"].shift()
    runs = np.cumsum((np.diff(included.index, prepend=-2) != 1) | waited.to_numpy())
    return [run for _, run in included.groupby(runs)]


def _sample_steady_steps(steady: pd.DataFrame) -> Indices:
    """Return, from each part of the run, consecutive steps whose mean is nearest to the part's."""
    fitting = max(int(MAX_REPLAYED_OPERATIONS / max(steady["operation_count"].mean(), 1)), 1)
    fitting = min(fitting, _MAX_STEPS)
    runs = min(_RUN_COUNT, max(fitting // _RUN_COUNT, 1), len(steady))
    samples = []
    for part in np.array_split(np.arange(len(steady)), runs):
        durations, size = steady["duration_ns"].iloc[part], min(fitting // runs, len(part))
        last = int((durations.rolling(size).mean() - durations.mean()).abs().argmin())
        samples.append(durations.index.to_numpy()[last + 1 - size : last + 1])
    return np.concatenate(samples)


def _group_outliers(durations: "pd.Series[int]") -> Iterator["pd.Series[int]"]:
    """Group outliers by equal shares of their total time, so that the longest stand alone."""
    ordered = durations.sort_values(ascending=False)
    before = (ordered.cumsum() - ordered) / max(ordered.sum(), 1)
    return (group for _, group in ordered.groupby((before * _OUTLIER_GROUP_COUNT).astype(int)))


def build_window_loop(view: View) -> Loop:
    """Return a window without steps as one step, or as slices if it must be sampled."""
    work, window = get_operations(view), view.window
    process_work = work[(work["pid"].to_numpy() == find_main_process(view))]
    launched = process_work[~is_migration(process_work)]
    times = np.sort(
        np.where(launched["call"] == NONE, launched["start_ns"], launched["call_start_ns"])
    )
    times = times[(times > window.start_ns) & (times < window.end_ns)]
    cuts = (
        np.unique(times[_SLICE_SIZE::_SLICE_SIZE])
        if len(times) > MAX_REPLAYED_OPERATIONS
        else times[:0]
    )
    # After its last call the host is not at work, and only the GPU goes on.
    calls = get_host_calls(view.profile)
    last_ns = (
        get_bounds(calls)[1].max(initial=times.max(initial=window.start_ns) + 1)
        if len(calls)
        else window.end_ns
    )
    # What runs in the window can have been launched before it.
    queued = launched[(launched["call"] != NONE) & (launched["start_ns"] >= window.start_ns)]
    first_ns = int(queued["call_start_ns"].to_numpy().min(initial=window.start_ns))
    edges = np.array([first_ns, *cuts, min(int(last_ns), window.end_ns)], np.int64)
    count = len(edges) - 1
    launching = process_work["thread"][process_work["call"] != NONE]
    threads = np.full(count, launching.mode()[0] if len(launching) else NONE)
    whole, earliest = np.zeros(count, bool), np.full(count, window.start_ns)
    marks = StepMarks(
        StepSource.PATTERN, "", [""] * count, edges[:-1], edges[1:], threads, whole, earliest
    )
    loop = build_loop(view, marks)
    # A slice that is far longer than the rest is sampled as an outlier, so that it is not missed.
    slow = loop.steps["duration_ns"] > 2 * loop.steps["duration_ns"].median()
    kinds = np.where(slow, StepKind.OUTLIER.value, StepKind.STEADY.value)
    return replace(loop, steps=loop.steps.assign(kind=kinds))
