"""The ranks in one profile. A rank is a process on a GPU."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from nscommon.caching import memoize
from nscommon.kernels import KernelClass
from nscommon.profile import Profile, Source
from nscommon.schema import SCHEMA
from nsysan.model.arrays import NONE, filter_rows, to_numpy
from nsysan.model.gpu.operations import get_gpu_operations
from nsysan.model.intervals import get_bounds
from nsysan.model.kernel_classes import classify_operations, copy_classes

_MIN_RANK_SHARE = 0.01
"""A rank often touches GPU 0 too. Less than this share of the busiest GPU's time is no rank."""


class _ProcessSource(Source):
    def __init__(self, whole: Profile, pid: int) -> None:
        super().__init__()
        self._whole, self._pid = whole, pid

    def read_frame(self, frame: str, columns: Sequence[str]) -> pd.DataFrame:
        """Read the frame's rows that belong to this process or to no process."""
        if "pid" not in SCHEMA[frame]:
            return self._whole.frame(frame, *columns)
        rows = self._whole.frame(frame, *dict.fromkeys([*columns, "pid"]))
        pids = to_numpy(rows["pid"])
        return filter_rows(rows, (pids == self._pid) | (pids == NONE))


def filter_process(profile: Profile, pid: int) -> Profile:
    """Return a profile with only the records of process `pid`."""
    if (get_gpu_operations(profile)["pid"].to_numpy() == pid).all():
        return profile
    ranks = {part: rank for part, rank in profile.metadata.ranks.items() if part == pid}
    part = Profile(
        profile.path, replace(profile.metadata, ranks=ranks), _ProcessSource(profile, pid)
    )
    copy_classes(part, profile)
    return part


@memoize
def list_ranks(profile: Profile) -> pd.DataFrame:
    """Return each rank's `pid` and `device`, sorted, and whether it `communicates`.

    If any process runs collectives, those that run none are not ranks.
    """
    work = get_gpu_operations(profile)
    starts, ends = get_bounds(work)
    communicates = classify_operations(profile, work) == KernelClass.COMMUNICATION
    ranks = (
        work[["pid", "device"]]
        .assign(time_ns=ends - starts, communicates=communicates)
        .groupby(["pid", "device"], as_index=False)
        .agg({"time_ns": "sum", "communicates": "any"})
    )
    if ranks["communicates"].any():
        return filter_rows(ranks, ranks["communicates"].to_numpy())
    return filter_rows(
        ranks, (ranks["time_ns"] >= _MIN_RANK_SHARE * ranks["time_ns"].max()).to_numpy()
    )


def has_multiple_ranks(profile: Profile) -> bool:
    """Return True if the profile holds several ranks of one job."""
    work = get_gpu_operations(profile)
    if work.empty or not any(np.ptp(work[key].to_numpy()) for key in ("pid", "device")):
        return False
    ranks = list_ranks(profile)
    return len(ranks) > 1 and bool(ranks["communicates"].any() or profile.metadata.ranks)
