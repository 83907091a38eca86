"""Corrects impossible GPU timestamps before any analysis sees them.

The frame `corrections` lists what was changed, and what could not be.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from nscommon.profile import CallExtent, Profile, Source
from nscommon.schema import SCHEMA
from nsysan.importers.clock_shift import (
    GPU_FRAMES,
    MAX_IGNORED_ERROR_NS,
    MIN_VIOLATION_COUNT,
    ClockShift,
    build_launched_work,
    fit_clock_shift,
)

_BATCH, _AHEAD = 2**16, 2**12
"""Kernels are looked through in batches, each with the first of the next."""
_MIN_OVERLONG_RATIO = 2
"""An overlong record takes more than this many times the median of its name."""
_STREAM_COLUMNS = ["pid", "device", "stream"]
_CUT_COLUMNS = ["frame", "row", "pid", "device", "name", "recorded_end_ns", "end_ns"]


def find_overlong_kernels(profile: Profile) -> pd.DataFrame:
    """Find kernels that outlast the next two of their stream, and estimate their true `end_ns`.

    One kernel may begin before the previous one ends, by programmatic dependent launch, and a
    graph's branches may share a stream ID.
    """
    kernels = profile.frame("kernels", "start_ns", "end_ns", "name", *_STREAM_COLUMNS)
    batch_limits = []
    for first in range(0, max(len(kernels), 1), _BATCH):
        batch = kernels.iloc[first : first + _BATCH + _AHEAD]
        streams = [batch[key].to_numpy(np.int32, na_value=-1) for key in _STREAM_COLUMNS]
        starts, ends = (batch[key].to_numpy(np.int64) for key in ("start_ns", "end_ns"))
        order = np.lexsort((starts, *streams))
        current, after, last = order[:-2], order[1:-1], order[2:]
        outlasts = (ends[current] > ends[last] + MAX_IGNORED_ERROR_NS) & (
            ends[after] <= starts[last]
        )
        current, after, last = current[outlasts], after[outlasts], last[outlasts]
        same = np.all([(ids[current] == ids[last]) for ids in streams], axis=0) & (
            streams[-1][current] >= 0
        )
        batch_limits.append(pd.Series(starts[after[same]], first + current[same]))
    limits = pd.concat(batch_limits).groupby(level=0).min()
    if limits.empty:
        return pd.DataFrame(np.empty((0, len(_CUT_COLUMNS)), np.int64), columns=_CUT_COLUMNS)
    ids = profile.frame("kernels", "pid", "correlation_id", "graph_node_id")
    shared = ids["correlation_id"].notna() & ids.duplicated(["pid", "correlation_id"], keep=False)
    limits = limits[~(shared | ids["graph_node_id"].notna())[limits.index]]
    cuts = _truncate_rows(kernels, limits).assign(frame="kernels", row=lambda rows: rows.index)
    # Where most kernels of a name do so, the file has several queues under one number.
    return cuts.loc[cuts["is_unusual"], _CUT_COLUMNS]


def find_work_past_synchronization(work: pd.DataFrame) -> pd.DataFrame | None:
    """Find the `work` that outlasts a synchronization on it. None if the clock is wrong instead."""
    early = work["called_ns"] - work["start_ns"] > MAX_IGNORED_ERROR_NS
    after = work[["start_ns", "end_ns"]].sub(work["awaited_ns"], axis=0).fillna(0)
    if (
        early.sum() >= MIN_VIOLATION_COUNT
        or (after["start_ns"] > MAX_IGNORED_ERROR_NS).sum() >= MIN_VIOLATION_COUNT
    ):
        return None
    late = (after["end_ns"] > MAX_IGNORED_ERROR_NS) & (after["start_ns"] < 0)
    return _truncate_rows(work, work["awaited_ns"][late])[_CUT_COLUMNS]


def _truncate_rows(rows: pd.DataFrame, limits: "pd.Series[int]") -> pd.DataFrame:
    """Give the rows in `limits` the median duration of their name, ending no later than the
    limit.
    """
    cut = rows.loc[limits.index]
    same_name = rows[rows["name"].isin(cut["name"])] if len(cut) else cut
    lengths = (same_name["end_ns"] - same_name["start_ns"]).groupby(
        same_name["name"].astype(object)
    )
    median_ns = cut["name"].astype(object).map(lengths.quantile(0.5, "lower")).astype("Int64")
    recorded = cut["end_ns"] - cut["start_ns"]
    return cut.assign(
        recorded_end_ns=cut["end_ns"],
        end_ns=np.minimum(cut["start_ns"] + median_ns.fillna(recorded), limits).astype(np.int64),
        is_unusual=(recorded > _MIN_OVERLONG_RATIO * median_ns).fillna(False).astype(bool),
    )


_ON_THE_GPU_CLOCK = (*GPU_FRAMES, "collectives", "events")
_TIMES = ["start_ns", "end_ns", "timestamp_ns"]
_SPAN_AND_STREAM = ("start_ns", "end_ns", "pid", "device", "stream")


def correct_profile(profile: Profile) -> Profile:
    """Wrap a timeline so that impossible GPU timestamps are corrected as frames are read."""
    if profile.metadata.kind != "timeline":
        return profile
    return Profile(profile.path, profile.metadata, _CorrectedSource(profile))


class _CorrectedSource(Source):
    def __init__(self, recorded: Profile) -> None:
        super().__init__()
        self._recorded = recorded
        self.dropped = recorded.source.dropped

    def scan_call_extent(self) -> CallExtent | None:
        return self._recorded.source.scan_call_extent()

    def prefetch_frame(self, frame: str, columns: Sequence[str]) -> None:
        if frame not in _ON_THE_GPU_CLOCK:  # Those are read together with other columns.
            self._recorded.source.prefetch_frame(frame, columns)

    def read_frame(self, frame: str, columns: Sequence[str]) -> pd.DataFrame:
        """Read `frame`, with overlong operations shortened and GPU clocks shifted."""
        if frame == "corrections":
            return self._build_corrections_frame()
        timed = frame in _ON_THE_GPU_CLOCK and not set(columns).isdisjoint(_TIMES)
        if not timed:
            return self._recorded.source.read_frame(frame, columns)
        self._recorded.preload({frame: columns}, {"kernels": (*_SPAN_AND_STREAM, "name")})
        rows, (cuts, shifts) = self._recorded.frame(frame, *columns), self._corrections
        if len(cuts) and "end_ns" in rows and len(frame_cuts := cuts[cuts["frame"] == frame]):
            ends = rows["end_ns"].to_numpy(np.int64, copy=True)
            ends[frame_cuts["row"].to_numpy(np.intp)] = frame_cuts["end_ns"]
            rows = rows.assign(end_ns=ends)
        for (pid, device), shift in shifts.items():
            if shift:
                owners = self._recorded.frame(frame, "pid", "device").fillna(-1)
                others = ((owners["pid"] != pid) | (owners["device"] != device)).to_numpy(bool)
                for column in rows.columns.intersection(_TIMES):
                    times = rows[column].to_numpy(np.int64, na_value=0)
                    rows[column] = rows[column] + np.where(others, 0, shift.compute_offsets(times))
        return rows

    @cached_property
    def _corrections(self) -> tuple[pd.DataFrame, dict[tuple[int, int], ClockShift | None]]:
        """The records that end too late, and the shift of each process's GPU. None if none fits."""
        recorded = self._recorded
        cuts = find_overlong_kernels(recorded)
        # A large profile is checked by its first records, and in full only if they disagree.
        sample = recorded.source.create_sample()
        for profile in [Profile(recorded.path, recorded.metadata, sample), recorded]:
            shifts: dict[tuple[int, int], ClockShift | None] = {}
            late = []
            owner: Any
            for owner, work in build_launched_work(profile, cuts).groupby(["pid", "device"]):
                if (shift := fit_clock_shift(work)) is None and (
                    overlong := find_work_past_synchronization(work)
                ) is not None:
                    late.append(overlong)
                elif shift != ClockShift():
                    shifts[owner] = shift
            if sample is recorded.source or not (shifts or late):
                break
        return pd.concat([cuts, *late]).drop_duplicates(["frame", "row"], keep="last"), shifts

    def _build_corrections_frame(self) -> pd.DataFrame:
        """Return a row per clock shift, unusable clock and shortened operation."""
        (cuts, shifts), moved_ns = self._corrections, self._recorded.source.gpu_shift_ns
        rows = [
            ("clock", *owner, None, shift.offset_ns + moved_ns)
            if shift
            else ("unusable_clock", *owner, None, None)
            for owner, shift in shifts.items()
        ]
        changes = cuts["end_ns"] - cuts["recorded_end_ns"]
        rows += [
            ("overlong", *row)
            for row in zip(cuts["pid"], cuts["device"], cuts["name"], changes, strict=True)
        ]
        return pd.DataFrame(rows, columns=list(SCHEMA["corrections"]), dtype=object)
