"""One clock for all ranks.

Each rank is fitted to a few earlier ones that are likely to share a communicator with it. The best
fits that join all ranks form a tree, along which each clock is carried to that of the first rank.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nsysan.distributed.clock_fit import ClockFit, ClockMapping, CollectiveEnds, fit_clock
from nsysan.distributed.collectives import ROOTED, CollectiveType
from nsysan.distributed.record import RankRecord
from nsysan.model.arrays import NONE, get_category_codes
from nsysan.model.intervals import get_bounds, iter_groups

_MAX_LANES = 4
_SAME_FILE = ClockFit(ClockMapping(), np.inf, 0, True)
_EQUAL_SIZES = (
    CollectiveType.ALL_REDUCE,
    CollectiveType.ALL_GATHER,
    CollectiveType.REDUCE_SCATTER,
    *ROOTED[:2],
)
_Kind = tuple[str, str]
"""A communicator and an operation; or, where no communicator is known, nothing and a kernel."""


@dataclass(frozen=True)
class ClockAlignment:
    """Each list has an entry per rank."""

    clocks: list[ClockMapping]
    roots: list[int]
    """The rank whose clock each is mapped to. Ranks with different roots share no clock."""
    errors_ns: list[float]


class DisjointSets:
    """A union-find structure. Each set is identified by its smallest member."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def find_root(self, member: int) -> int:
        while (parent := self._parents[member]) != member:
            self._parents[member] = self._parents[parent]
            member = parent
        return member

    def merge_sets(self, first: int, second: int) -> bool:
        """Merge the sets of `first` and `second`; return True if they were distinct."""
        low, high = sorted((self.find_root(first), self.find_root(second)))
        self._parents[high] = low
        return low != high


def has_communicator_names(records: Sequence[RankRecord]) -> bool:
    """Return True if every rank names its communicators, and all with the same profiler."""
    rows = [record.collectives["communicator"] for record in records if len(record.collectives)]
    tools = {record.capture for record in records}
    return len(tools) == 1 and all(any(names.cat.categories) for names in rows)


def align_clocks(records: Sequence[RankRecord]) -> ClockAlignment:
    """Map each rank's clock to its group's root, along a spanning tree of best fits."""
    links: defaultdict[int, list[tuple[int, ClockMapping, float]]] = defaultdict(list)
    joined = DisjointSets(len(records))
    for index, other, clock_fit in sorted(
        _iter_clock_fits(records), key=lambda link: (-link[2].score, link[2].error_ns)
    ):
        if joined.merge_sets(index, other):
            links[other].append((index, clock_fit.clock, clock_fit.error_ns))
            links[index].append((other, clock_fit.clock.invert_mapping(), clock_fit.error_ns))
    roots = [joined.find_root(rank) for rank in range(len(records))]
    mapped = {root: (ClockMapping(), 0.0) for root in roots}
    reached = list(mapped)
    for rank in reached:
        for neighbour, clock, error_ns in links[rank]:
            if neighbour not in mapped:
                so_far, error_so_far_ns = mapped[rank]
                mapped[neighbour] = (
                    clock.compose_with(so_far),
                    float(np.hypot(error_ns, error_so_far_ns)),
                )
                reached.append(neighbour)
    clocks, errors = zip(*(mapped[rank] for rank in range(len(records))), strict=True)
    return ClockAlignment(list(clocks), roots, list(errors))


def get_stored_offset(record: RankRecord, other: RankRecord) -> float:
    """Return the offset from the times of `record` to those of `other` by their start times, or
    NaN.
    """
    if record.start_epoch_ns is None or other.start_epoch_ns is None:
        return np.nan
    return record.start_epoch_ns - other.start_epoch_ns


def _iter_clock_fits(records: Sequence[RankRecord]) -> Iterator[tuple[int, int, ClockFit]]:
    """Yield (rank index, earlier rank index, fit) for the pairs whose clocks align."""
    by_name, joined = has_communicator_names(records), DisjointSets(len(records))
    kinds: list[dict[_Kind, CollectiveEnds]] = []
    firsts: dict[object, int] = {}
    for index, record in enumerate(records):
        by_kind, lanes = _group_collective_ends(record.collectives, by_name)
        kinds.append(by_kind)
        has_tight = False
        if (first := firsts.setdefault(record.input, index)) != index:
            has_tight = joined.merge_sets(index, first)
            yield index, first, _SAME_FILE
        sharing = [firsts.setdefault(kind, index) for kind in by_kind]
        # Groups are runs of ranks, or ranks at a stride, which as a rule is a power of two.
        near = [index - stride for stride in (1, 2, 3, *(2 ** np.arange(2, 20)).tolist())]
        for other in dict.fromkeys([*sharing, *near]):
            if not (0 <= other < index and _can_be_same_job(record, records[other])):
                continue
            # Pipeline stages share a period, but only neighbours share collectives.
            is_due = other == index - 1 and record.input != records[other].input
            if has_tight and not is_due and joined.find_root(index) == joined.find_root(other):
                continue
            stored_ns = get_stored_offset(record, records[other])
            for kind, lane in lanes:
                if kind in kinds[other] and (
                    clock_fit := fit_clock(lane, kinds[other][kind], stored_ns)
                ):
                    if clock_fit.is_tight or kind[0]:  # Ranks that name one communicator share it.
                        joined.merge_sets(index, other)
                        has_tight = True
                    yield index, other, clock_fit


def _can_be_same_job(record: RankRecord, other: RankRecord) -> bool:
    """Return False if world sizes differ, or one rank was recorded at disjoint times."""
    if len({record.world_size, other.world_size} - {None}) > 1:
        return False
    # A launcher inside a launcher can leave every process with the same number.
    twice = record.recorded_rank is not None and record.recorded_rank == other.recorded_rank
    return not (twice and are_disjoint_in_time(record, other))


def are_disjoint_in_time(record: RankRecord, other: RankRecord) -> bool:
    """Return True if, by the stored start times, one capture ended before the other began."""
    start_ns, end_ns = (time_ns + get_stored_offset(record, other) for time_ns in record.session)
    return end_ns < other.session[0] or start_ns > other.session[1]


def _group_collective_ends(
    rows: pd.DataFrame, by_name: bool
) -> tuple[dict[_Kind, CollectiveEnds], list[tuple[_Kind, CollectiveEnds]]]:
    """Return a rank's collectives by kind, and the (kind, stream) groups that are best to fit."""
    starts, ends = get_bounds(rows)
    order = np.argsort(ends, kind="stable")
    sized = rows["operation"].isin(_EQUAL_SIZES).to_numpy() & (rows["bytes"].to_numpy() != NONE)
    sizes = np.where(sized, rows["bytes"], np.nan)
    all_ends = CollectiveEnds(
        ends.astype(float), (ends - starts).astype(float), rows["step"].to_numpy(), sizes
    )
    names, kernels, families = (
        np.asarray(rows[column].cat.categories, object)[get_category_codes(rows[column])]
        for column in ("communicator", "kernel", "family")
    )
    names = names if by_name else np.full(len(rows), "", object)
    keys = np.where(names == "", kernels, families)
    by_kind, lanes = {}, []
    for _, positions in iter_groups(pd.factorize(names + "\n" + keys)[0][order]):
        indices = order[positions]
        kind = (names[indices[0]], keys[indices[0]])
        by_kind[kind] = all_ends.take_rows(indices)
        for _, lane in iter_groups(rows["stream"].to_numpy()[indices]):
            lanes.append((families[indices[0]] in ROOTED, kind, all_ends.take_rows(indices[lane])))
    # A broadcast does not end together, and a lone collective fits anything.
    lanes.sort(key=lambda lane: (len(lane[2]) < 3, lane[0], -lane[2].durations.sum()))
    best = [
        lane for lane in lanes if (len(lane[2]) < 3, lane[0]) == (len(lanes[0][2]) < 3, lanes[0][0])
    ]
    return by_kind, [(kind, lane) for _, kind, lane in best[:_MAX_LANES]]
