"""A program's main loop, as a table of steps.

    host   |── step 0 ──|── step 1 ──|·|── step 2 ──|
    GPU       ▓▓▓▓▓▓ 0 ▓▓▓▓▓▓░░░░░░ 1 ░░░░░░▓▓ 2 ▓▓
    steps  |────── 0 ───────|────── 1 ──────|── 2 ──|

A step ends when its host range and the GPU work that it launched have both ended. It lasts from
the end of the step before it, so no time between steps is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nsysan.model.intervals import Indices, Intervals, Mask, Times
from nsysan.model.serving.labels import Phase


class StepSource(StrEnum):
    NVTX = auto()
    PROFILER_STEP = auto()
    PATTERN = auto()
    """The period of the sequence of launches."""


class StepKind(StrEnum):
    WARM_UP = auto()
    STEADY = auto()
    OUTLIER = auto()
    PARTIAL = auto()
    """Truncated by the capture or the window, or missing GPU records."""


@dataclass(frozen=True, eq=False)
class StepMarks:
    """The host-side start and end of each repeat, sorted by end."""

    source: StepSource
    label: str
    """The range series, or the `--step` value that selects this level."""
    names: Sequence[str]
    starts: Times
    ends: Times
    threads: Indices
    cut: Mask
    earliest: Times | None = None
    """When each can have begun. Before, an engine had no requests, or ran unrecorded work."""

    @property
    def concurrent(self) -> bool:
        """Whether repeats overlap, as requests on a thread pool do."""
        together_ns = Intervals.from_bounds(self.starts, self.ends).total
        return bool((self.ends - self.starts).sum() > _MIN_CONCURRENCY * together_ns)


_MIN_CONCURRENCY = 1.1
"""Repeats are concurrent if their lengths sum to this many times their union."""


@dataclass(frozen=True, eq=False)
class Loop:
    source: StepSource
    label: str
    pid: int
    """With several processes, the steps are those of one."""
    concurrent: bool
    steps: pd.DataFrame
    """Per step: `name`, `kind`, `start_ns`, `end_ns`, `duration_ns`, `busy_ns`, `kernel_count`,
    `operation_count`; its range's `host_start_ns`, `host_end_ns` and `thread`; and
    `host_from_ns`, when the host left the step before. A server's steps also have a `phase`, and
    a count of `launches`."""
    owner: NDArray[np.int32]
    """For each row of `get_operations(view)`, its step's label in `steps`, or NONE."""
    is_server_loop: bool = False
    """Whether each step is one iteration of a server."""

    def select_kinds(self, *kinds: StepKind) -> pd.DataFrame:
        """Return the steps whose kind is one of `kinds`."""
        return self.steps[self.steps["kind"].isin(kinds)]

    @cached_property
    def counted(self) -> pd.DataFrame:
        """The steady steps and the outliers; if there are none, all steps with operations."""
        whole = self.select_kinds(StepKind.STEADY, StepKind.OUTLIER)
        counts = self.steps["operation_count"]
        return whole if len(whole) else self.steps[counts >= min(counts.max(), 1)]

    @cached_property
    def steady(self) -> pd.DataFrame:
        """The steady steps, or the counted steps if none is steady."""
        steady = self.select_kinds(StepKind.STEADY)
        return steady if len(steady) else self.counted

    @cached_property
    def representative(self) -> pd.DataFrame:
        """The steady steps; for a server, its steady decodes if it has any."""
        if "phase" in self.steps and (decodes := self.steady["phase"] == Phase.DECODE).any():
            return self.steady[decodes]
        return self.steady

    @property
    def mean_step_ns(self) -> int:
        """The mean duration of the counted steps."""
        return round(float(self.counted["duration_ns"].mean()))

    @property
    def step_ns(self) -> int:
        """The median representative step. Concurrent requests end in bursts, so they get
        the mean.
        """
        return (
            self.mean_step_ns
            if self.concurrent
            else round(self.representative["duration_ns"].median())
        )

    def mark_operations(self, steps: pd.DataFrame) -> Mask:
        """Return a mask of the operations that the given rows of `steps` launched."""
        return np.isin(self.owner, steps.index, kind="table")


def get_host_intervals(steps: pd.DataFrame) -> Intervals:
    """Return when the host worked on `steps`, including the time between their ranges."""
    return Intervals.from_bounds(steps["host_from_ns"], steps["host_end_ns"])
