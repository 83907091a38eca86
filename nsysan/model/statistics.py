"""Duration statistics per name, and Student's t quantile."""

import math
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.profile import Profile
from nsysan.model.arrays import NONE, get_category_codes, iter_batches
from nsysan.model.intervals import Indices, Mask, Times, get_bounds, sum_by


@cache
def compute_t_quantile(degrees_of_freedom: int, level: float) -> float:
    """Return the quantile of Student's t distribution for a `level` above 0.5.

    With t = √n · tan θ, the density is proportional to cos θ to the power n − 1. This integrates it
    numerically and inverts the result.
    """
    edges = np.linspace(0, math.pi / 2, 20_001)
    summed = concatenate(
        0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees_of_freedom - 1))
    )
    angle = np.interp(2 * level - 1, summed / summed[-1], edges)
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


STATISTICS = ("count", "total_ns", "mean_ns", "median_ns", "min_ns", "max_ns", "stddev_ns")


class GroupedDurations:
    """Durations sorted within their groups, for per-group statistics."""

    def __init__(self, groups: NDArray[Any], times: Times, count: int) -> None:
        """Sort `times` in place. `count` is the number of groups."""
        self.counts: Times = sum_by(groups, np.broadcast_to(1, len(groups)), count)
        self._firsts: Times = np.cumsum(self.counts) - self.counts
        low = int(times.min(initial=0))
        width = int(times.max(initial=0)) - low + 1
        if width * count >= 2**62:
            self._times = times[np.lexsort((times, groups))]
            return
        # With the group in the high digits, one plain sort does it.
        for rows in iter_batches(len(times)):
            times[rows] += groups[rows].astype(np.int64) * width - low
        times.sort()
        for rows in iter_batches(len(times)):
            times[rows] += low - times[rows] // width * width
        self._times = times

    def _take_at(self, offsets: Indices) -> Times:
        """Return the duration at an offset within each group. It is undefined for an empty
        group.
        """
        return (
            self._times.take(self._firsts + offsets, mode="clip") if len(self._times) else offsets
        )

    def compute_medians(self) -> NDArray[np.float64]:
        """Return each group's median, or NaN for an empty group."""
        middle = (self._take_at((self.counts - 1) // 2) + self._take_at(self.counts // 2)) / 2
        return np.where(self.counts > 0, middle, np.nan)

    def compute_statistics(self) -> pd.DataFrame:
        """Return the `STATISTICS` columns for each non-empty group."""
        used = np.flatnonzero(self.counts)
        counts, firsts = self.counts[used], self._firsts[used]
        totals = np.add.reduceat(self._times, firsts)
        squares = np.repeat(totals / counts, counts)
        squares -= self._times
        squares *= squares
        columns = (
            counts,
            totals,
            totals / counts,
            self.compute_medians()[used],
            self._times[firsts],
            self._times[firsts + counts - 1],
            np.sqrt(np.add.reduceat(squares, firsts) / np.maximum(counts - 1, 1)),
        )
        return pd.DataFrame(dict(zip(STATISTICS, columns, strict=True)), used)


def summarize_by_name(rows: pd.DataFrame, mask: Mask | None = None) -> pd.DataFrame:
    """Return duration statistics per name, the largest total first.

    The standard deviation divides by n − 1, as that of nsys does.
    """
    names, groups = rows["name"].cat.categories, get_category_codes(rows["name"])
    mask = (groups != NONE) & (True if mask is None else mask)
    durations = np.subtract(*get_bounds(rows)[::-1])
    if not mask.all():
        groups, durations = groups[mask], durations[mask]
    table = GroupedDurations(groups, durations, len(names)).compute_statistics()
    table.insert(0, "name", names[table.index].astype(str))
    return table.sort_values(["total_ns", "name"], ascending=[False, True], ignore_index=True)


def read_summary_rows(profile: Profile, kind: str) -> pd.DataFrame:
    """Return the rows of one `kind` from a saved summary. Columns that it lacks are missing."""
    rows = profile.frame("summaries")
    rows = rows[rows["kind"] == kind].astype({"name": str})
    whole = {
        c: rows[c].where(rows[c].abs() < 2**62).round().astype("Int64")
        for c in ("total_ns", "min_ns", "max_ns")
    }
    rows = rows.assign(**whole)[["name", *STATISTICS, "total_bytes"]]
    return rows.sort_values("total_ns", ascending=False, kind="stable", ignore_index=True)


def summarize_frame(profile: Profile, frame: str) -> pd.DataFrame:
    """Return duration statistics per name for a frame of a timeline or of a saved summary."""
    if profile.metadata.kind == "summary":
        return read_summary_rows(profile, frame.removesuffix("s"))
    return summarize_by_name(profile.frame(frame, "name", "start_ns", "end_ns"))
