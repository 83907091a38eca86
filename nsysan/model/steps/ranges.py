"""Steps that the program marked: `ProfilerStep#N`, or a repeated NVTX range."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nscommon.errors import UsageError
from nscommon.patterns import format_suggestions
from nsysan.model.arrays import NONE
from nsysan.model.host.calls import match_names
from nsysan.model.host.nvtx import find_range_parents, get_nvtx_ranges, match_ranges
from nsysan.model.intervals import Intervals, get_bounds
from nsysan.model.steps.loop import StepMarks, StepSource
from nsysan.model.view import View
from nsysan.model.windows import NAMED_WINDOWS

MIN_STEP_COUNT = 3
_PROFILER_STEP = re.compile(r"ProfilerStep#")
LIBRARY_RANGE = re.compile(
    r"aten::|autograd::|torch::|c10d::|nccl|gloo:|MPI_|cub::|thrust::|cublas|cudnn|\[DALI\]"
    r"|FSDP::|Optimizer\.|\w+Backward\d|record_param_comms|enumerate\(DataLoader\)"
    r"|ProfilerStep#|## Call CompiledFxGraph|Torch-Compiled Region|\[XLA compilation"
)
"""Ranges that libraries open once per call. They repeat, but are never the user's loop."""
_MIN_LOOP_SHARE = 0.5
"""A range is a loop only if it launches this share of the GPU work."""
_MAX_CANDIDATES = 8


@dataclass(frozen=True)
class MarkedLoop:
    marks: StepMarks
    share: float
    """Of the GPU time in the window, what was launched while one of its ranges was open."""


def find_marked_loops(view: View, work: pd.DataFrame) -> Iterator[MarkedLoop]:
    """Yield the range series that repeat and launch most of `work`, the main loop first."""
    ranges = _select_process_ranges(view, work)
    lengths = (ranges["end_ns"] - ranges["start_ns"]).groupby(ranges["series"], observed=True)
    series = lengths.agg(["size", "sum"]).sort_values("sum", ascending=False, kind="stable")
    if (profiler_steps := match_names(ranges, f"^{_PROFILER_STEP.pattern}")).any():
        marks = _build_marks(view, work, ranges[profiler_steps], "ProfilerStep#*")
        yield MarkedLoop(marks, 1)
    repeating = [
        name
        for name in series.index[series["size"] >= MIN_STEP_COUNT]
        if not LIBRARY_RANGE.match(name)
    ]
    inside = view.window.intervals.measure_overlap(*get_bounds(work))
    launched = np.where(work["call"] == NONE, work["start_ns"], work["call_start_ns"])
    for name in repeating[:_MAX_CANDIDATES]:
        marks = _build_marks(view, work, ranges[ranges["series"] == name], name)
        is_inside = Intervals.from_bounds(marks.starts, marks.ends).contains_times(launched)
        share = inside[is_inside].sum() / max(int(inside.sum()), 1)
        if share >= _MIN_LOOP_SHARE and len(marks.ends) >= MIN_STEP_COUNT:
            yield MarkedLoop(marks, share)


def build_range_marks(view: View, work: pd.DataFrame, pattern: str) -> StepMarks:
    """Return one step per range that matches the user's `pattern`."""
    ranges = _select_process_ranges(view, work)
    matching = ranges[match_ranges(ranges, pattern)]
    if matching.empty:
        near = format_suggestions(
            ranges["series"].value_counts().loc[lambda n: n > 0].index, pattern
        )
        raise UsageError(
            view.profile.path,
            f"no NVTX range in the window matches {pattern!r}",
            f"Its ranges include {near}." if near else "It has none; leave out --step.",
        )
    return _build_marks(view, work, matching, pattern)


def _select_process_ranges(view: View, work: pd.DataFrame) -> pd.DataFrame:
    """Return the ranges of the process of `work` that overlap the window."""
    ranges = get_nvtx_ranges(view.profile)
    mask = np.isin(ranges["pid"].to_numpy(), [work["pid"].iloc[0], NONE])
    if view.window.name not in NAMED_WINDOWS:
        mask &= view.window.intervals.measure_overlap(*get_bounds(ranges)) > 0
    return ranges[mask]


def _build_marks(view: View, work: pd.DataFrame, ranges: pd.DataFrame, label: str) -> StepMarks:
    """Build step marks from the outermost `ranges`, flagging those the window cuts."""
    ranges = ranges[find_range_parents(ranges) == NONE]
    if ranges["thread"].nunique() > 1:
        ranges = _select_launching_threads(ranges, work)
    ranges = ranges.sort_values("end_ns", kind="stable")
    starts, ends = get_bounds(ranges)
    names = ranges["name"].astype(str).tolist()
    cut = np.zeros(len(ranges), bool)
    if view.window.name not in NAMED_WINDOWS:
        cut = view.window.intervals.measure_overlap(starts, ends) < ends - starts
    by_profiler = all(map(_PROFILER_STEP.match, names))
    source = StepSource.PROFILER_STEP if by_profiler else StepSource.NVTX
    return StepMarks(source, label, names, starts, ends, ranges["thread"].to_numpy(), cut)


def _select_launching_threads(ranges: pd.DataFrame, work: pd.DataFrame) -> pd.DataFrame:
    """Keep the ranges of one GPU's threads, since each GPU's thread can mark the same step."""
    on_one_gpu = work["thread"].to_numpy()[work["device"].to_numpy() == work["device"].mode()[0]]
    launching = ranges["thread"].isin(pd.unique(on_one_gpu))
    return ranges[launching] if launching.any() else ranges
