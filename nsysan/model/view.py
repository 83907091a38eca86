"""A profile with its window and GPUs resolved once: the input of every analysis."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from nscommon.caching import Store, memoize
from nscommon.kernels import InputType
from nscommon.profile import Profile
from nsysan.model.arrays import filter_rows
from nsysan.model.gpu.peaks import get_gpu_peaks
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.intervals import Intervals, get_bounds
from nsysan.model.scope import Scope, build_summary_scope, build_timeline_scope
from nsysan.model.windows import Window

_MAX_CACHED_VIEWS = 3
"""For each profile. Their tables can be as long as the profile's own."""


@dataclass(frozen=True, eq=False)
class View:
    """Tables that depend on the window or the GPUs are cached on it by `memoize`."""

    profile: Profile
    scope: Scope
    device: int | None
    """The one GPU that the user chose, if any."""
    step: str | None = None
    """The pattern by which the user named the steps, if any."""
    whole: "View | None" = None
    """For a window of steps, the view in which they were found."""
    memo: dict[object, object] = field(default_factory=dict, repr=False)

    @staticmethod
    def from_profile(
        profile: Profile,
        window: str = "api",
        device: int | None = None,
        *,
        step: str | None = None,
        needs_work: bool = True,
    ) -> "View":
        """Check that `profile` is a timeline, and resolve a window that does not depend on steps.

        Views with the same arguments share their memoized tables.
        """
        recent, choices = _get_recent_views(profile), (window, device, step)
        scope = build_timeline_scope(profile, window, device, needs_work=needs_work)
        recent[choices] = recent.pop(choices, {})
        if len(recent) > _MAX_CACHED_VIEWS:
            del recent[next(iter(recent))]
        return View(profile, scope, device, step, memo=recent[choices])

    @staticmethod
    def from_summary(profile: Profile) -> "View":
        """Return the view of a saved summary, which has no window."""
        return View(profile, build_summary_scope(profile), None)

    @property
    def window(self) -> Window:
        return self.scope.span

    @property
    def gpus(self) -> list[int]:
        return list(self.scope.gpus)

    @property
    def store(self) -> Store:
        return self.profile.store

    @cached_property
    def cache_key(self) -> str:
        """A hash of the window and the GPUs, for `persist`."""
        window = self.window
        digest = hashlib.sha256(repr((window.name, self.gpus, self.device)).encode())
        for times in (window.intervals, window.host_intervals or Intervals.from_bounds()):
            digest.update(np.concatenate([[len(times)], times.starts, times.ends]).data)
        return digest.hexdigest()

    def with_window(self, window: Window) -> "View":
        """Return a view of the same GPUs in another window."""
        scope = replace(self.scope, window=window)
        return View(self.profile, scope, self.device, self.step, self if window.steps else None)


@memoize
def _get_recent_views(profile: Profile) -> dict[object, dict[object, object]]:
    """The derived tables of the latest views, the oldest first."""
    return {}


@memoize
def get_operations(view: View) -> pd.DataFrame:
    """Return the rows of `get_launched_operations` that ran on the view's GPUs, at any time."""
    return view.scope.filter_operations(get_launched_operations(view.profile))


@memoize
def find_main_process(view: View) -> int:
    """Return the ID of the process with the most GPU time."""
    work = get_operations(view)
    starts, ends = get_bounds(work)
    times = pd.Series(ends - starts).groupby(work["pid"].to_numpy()).sum()
    return int(times.index[int(times.argmax())])


def get_process_operations(view: View, pid: int | None) -> pd.DataFrame:
    """Return the operations of process `pid`, or of the main process if it is None."""
    work = get_operations(view)
    if work.empty:
        return work
    return filter_rows(
        work, work["pid"].to_numpy() == (find_main_process(view) if pid is None else pid)
    )


DEFAULT_LINK_BANDWIDTH = 16e9
"""Bytes per second of PCIe 3, assumed where the link is unknown."""


def get_compute_capability(view: View) -> float | None:
    """Return the lowest compute capability among the view's GPUs, or None if unknown."""
    devices = view.profile.frame("devices", "device", "compute_capability").dropna()
    versions = devices["compute_capability"][devices["device"].isin(view.gpus)].astype(str)
    return min((float(text) for text in versions if re.fullmatch(r"\d+\.\d+", text)), default=None)


def compute_peak_ratio(
    view: View, fast: InputType, slow: InputType = InputType.FP32
) -> float | None:
    """Return the peak FLOP/s of type `fast` over that of `slow`; None if either is unsupported."""
    flops = get_gpu_peaks(view.profile, view.gpus[0]).flops
    return flops[fast] / flops[slow] if flops.get(fast) and flops.get(slow) else None


def get_link_bandwidth(view: View) -> float:
    """Return the bytes per second between the host and the view's first GPU."""
    return get_gpu_peaks(view.profile, view.gpus[0]).link_bytes_per_second or DEFAULT_LINK_BANDWIDTH
