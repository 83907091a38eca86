"""Matches each collective across its ranks.

Those that end together in one communicator are matched first. They then serve as anchors for the
rest, such as broadcasts, which are matched by their order between two anchors. A collective that
lacks one of its ranks stays unmatched, since that rank may have been the last to arrive.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nsysan.distributed.clock_fit import SLACK_NS, Floats
from nsysan.distributed.clocks import ClockAlignment, has_communicator_names
from nsysan.distributed.collectives import ONE_WAY, ROOTED, UNKNOWN_RANK, CollectiveType
from nsysan.distributed.record import RankRecord
from nsysan.model.arrays import NONE
from nsysan.model.intervals import Indices, Mask, Times, get_bounds, iter_groups

MIXED = -2
"""The group number of a stream that serves several groups, whose collectives match one by one."""
_SAMPLE_SIZE = 32
_MIN_MISMATCH_FACTOR = 5
_MIN_COINCIDENT_SHARE = 0.8
_MIN_LANE_SIZE = 3
_MIN_SUBGROUP_RATIO = 4
"""Lanes may be a group of their own if they end this many times closer than the rest."""
_RESOLUTION_NS = 1_000


def infer_groups(rows: pd.DataFrame, slack_ns: float) -> Indices:
    """Infer which ranks share a communicator; return a group number per row, NONE or MIXED.

    A lane is one kernel on one stream of one rank. Lanes form a group if their collectives nearly
    always end together. `rows` must be on one clock.
    """
    groups, count = np.full(len(rows), NONE), 0
    lane_of = rows.groupby(["rank_index", "stream"], sort=True).ngroup().to_numpy()
    for _, indices in iter_groups(pd.factorize(rows["kernel"])[0]):
        lanes = _CollectiveLanes(rows.iloc[indices], pd.factorize(lane_of[indices], sort=True)[0])
        if rows["family"].iloc[indices[0]] != CollectiveType.SEND_RECV and lanes.are_mixed(
            slack_ns
        ):
            groups[indices] = MIXED
            continue
        lane_groups = np.full(len(lanes.counts), NONE)
        free = lanes.counts >= _MIN_LANE_SIZE
        for first in np.argsort(-lanes.counts, kind="stable").tolist():
            if free[first]:
                peers = lanes.find_peers(first, np.flatnonzero(free), slack_ns)
                free[peers] = free[first] = False
                if len(peers) > 1:
                    lane_groups[peers], count = count, count + 1
        groups[indices] = lane_groups[lanes.lane_of]
    return groups


class _CollectiveLanes:
    """The lanes lie end to end on one axis, so that one search finds a time in each."""

    def __init__(self, rows: pd.DataFrame, lane_of: Indices) -> None:
        starts, ends = get_bounds(rows)
        order = np.lexsort((ends, lane_of))
        self.lane_of, self.counts = lane_of, np.bincount(lane_of)
        self._starts, self._ends = starts[order], ends[order]
        self._firsts = np.cumsum(self.counts) - self.counts
        self._lasts = self._firsts + self.counts - 1
        self._ranks = rows["rank_index"].to_numpy()[order][self._firsts]
        self._width_ns = int(np.ptp(ends)) + 1
        self._axis = lane_of[order] * self._width_ns + self._ends

    def _find_nearest(self, lanes: Indices, times: Times) -> Indices:
        """Return the collective that ends nearest to each of `times` (columns) in each lane
        (rows).
        """
        after = np.searchsorted(self._axis, lanes[:, None] * self._width_ns + times)
        limits = self._firsts[lanes, None], self._lasts[lanes, None]
        before, after = np.clip(after - 1, *limits), np.clip(after, *limits)
        nearer = times - self._ends[before] <= self._ends[after] - times
        return np.where(nearer, before, after)

    def are_mixed(self, slack_ns: float) -> bool:
        """Return True if the longest lane's ends coincide with one rank at times, and else
        another.
        """
        first = int(self.counts.argmax())
        lanes = np.flatnonzero(self._ranks != self._ranks[first])
        if not len(lanes):
            return False
        ends = self._ends[self._firsts[first] : self._lasts[first] + 1]
        ends = ends[max(len(ends) // 2 - 4 * _SAMPLE_SIZE, 0) :][: 8 * _SAMPLE_SIZE]
        errors = np.abs(self._ends[self._find_nearest(lanes, ends)] - ends)
        best = (errors <= slack_ns).sum(axis=1).argmax()
        seen = (ends > self._ends[self._firsts[lanes[best]]]) & (
            ends < self._ends[self._lasts[lanes[best]]]
        )
        apart = seen & (errors[best] > _MIN_MISMATCH_FACTOR * slack_ns)
        with_another = (errors[:, apart] <= slack_ns).sum(axis=1).max()
        return bool(with_another >= max(_MIN_LANE_SIZE, apart.sum() / 2))

    def find_peers(self, first: int, lanes: Indices, slack_ns: float) -> Indices:
        """Return those of `lanes` that share a communicator with lane `first`, itself included."""
        count = min(self.counts[first], _SAMPLE_SIZE)
        sampled = np.linspace(self._firsts[first], self._lasts[first], count).round().astype(int)
        nearest = self._find_nearest(lanes, self._ends[sampled])
        starts, ends = self._starts[nearest], self._ends[nearest]
        errors = ends - self._ends[sampled]
        shorter = np.minimum(ends - starts, (self._ends - self._starts)[sampled])
        coincides = np.abs(errors) <= shorter + slack_ns
        seen = coincides | (
            (self._ends[sampled] > self._ends[self._firsts[lanes], None])
            & (self._ends[sampled] < self._ends[self._lasts[lanes], None])
        )
        # Between the first and the last that coincide, both must have as many collectives.
        sampled_count, counts = (
            np.where(coincides, rows, 0).max(axis=1)
            - np.where(coincides, rows, rows.max()).min(axis=1)
            for rows in (sampled, nearest)
        )
        fits = (
            coincides.sum(axis=1) >= np.maximum(_MIN_COINCIDENT_SHARE * seen.sum(axis=1), 2)
        ) & (
            np.minimum(sampled_count, counts)
            >= _MIN_COINCIDENT_SHARE * np.maximum(sampled_count, counts)
        )
        fits &= (self._ranks[lanes] != self._ranks[first]) | (lanes == first)
        distances = np.where(coincides, np.abs(errors), 0).sum(axis=1) / np.maximum(
            coincides.sum(axis=1), 1
        )
        candidates = np.flatnonzero(fits)[np.argsort(distances[fits], kind="stable")]
        candidates = candidates[
            np.sort(np.unique(self._ranks[lanes[candidates]], return_index=True)[1])
        ]
        shared = nearest[candidates][:, coincides[candidates].all(axis=0)]
        member_count = self._count_group_members(lanes, candidates, shared, distances[candidates])
        return np.asarray(lanes[candidates[:member_count]])

    def _count_group_members(
        self, lanes: Indices, candidates: Indices, rows: Indices, distances: Floats
    ) -> int:
        """Return how many of the `candidates`, closest first, form the first one's group.

        Parallel groups also end at about the same time, as do the nodes of one group. But another
        group has lanes that do not coincide with this one's, or its end shifts with its own last
        arrival.
        """
        starts, ends = self._starts[rows], self._ends[rows]
        jumps = distances[2:] > _MIN_SUBGROUP_RATIO * (distances[1:-1] + _RESOLUTION_NS)
        for size in (np.flatnonzero(jumps) + 2).tolist() if rows.shape[1] >= _MIN_LANE_SIZE else ():
            near = self._find_nearest(lanes, ends[size])
            apart = np.median(np.abs(self._ends[near] - ends[size]), axis=1)
            other_group = np.flatnonzero(_MIN_SUBGROUP_RATIO * apart < distances[size])
            ended_later = ends[size] - ends[0]
            arrived_later = self._starts[near[other_group]].max(axis=0) - starts[:size].max(axis=0)
            follows = np.abs(ended_later - arrived_later).sum() < np.abs(ended_later).sum() / 2
            if follows or not np.isin(other_group, candidates).all():
                return size
        return len(candidates)


_MIN_RECURRENCES = 3
"""Ranks in no known group are treated as one if they end together this many times."""
_TIMES = ("start_ns", "end_ns", "stall_ns")
_TEXTS = ("kernel", "family", "operation", "communicator")


def fill_caller_ranks(records: Sequence[RankRecord], numbers: Sequence[int]) -> list[RankRecord]:
    """Fill in unrecorded caller ranks of sends and receives with the rank's number in the job.

    The guess is used only if another rank names the same pair. Otherwise the pair stays unnamed.
    """
    names = [record.collectives["communicator"].cat.categories for record in records]
    guesses = [
        {name: name.replace(UNKNOWN_RANK, str(number)) for name in mapping}
        for mapping, number in zip(names, numbers, strict=True)
    ]
    ends = Counter(pair for mapping in guesses for pair in mapping.values())
    filled = []
    for record, mapping in zip(records, guesses, strict=True):
        confirmed = {
            name: pair if pair == name or ends[pair] == 2 else "" for name, pair in mapping.items()
        }
        rows = record.collectives
        named = rows["communicator"].astype(object).map(confirmed).astype("category")
        filled.append(replace(record, collectives=rows.assign(communicator=named)))
    return filled


def match_collectives(records: Sequence[RankRecord], alignment: ClockAlignment) -> pd.DataFrame:
    """Return all ranks' collectives on their common clock, sorted by rank and start.

    `rank_index` is the position in `records`. `instance` numbers the shared collectives, or is
    NONE. Until `ready_ns` the rank waited for another; the transfer follows.
    """
    rows = _concatenate_ranks(records, alignment)
    slack_ns = SLACK_NS + 2 * float(np.median(alignment.errors_ns[1:] or [0]))
    instances = np.full(len(rows), NONE)
    for _, indices in iter_groups(np.array(alignment.roots)[rows["rank_index"].to_numpy()]):
        if rows["rank_index"].iloc[indices[0]] != rows["rank_index"].iloc[indices[-1]]:
            labels = _assign_instances(rows.iloc[indices].reset_index(drop=True), slack_ns)
            instances[indices] = np.where(labels == NONE, NONE, labels + instances.max() + 1)
    starts, ends = get_bounds(rows)
    last = pd.Series(starts).groupby(instances).transform("max").to_numpy()
    ready = np.where(instances == NONE, starts, np.minimum(last, ends))
    return rows.assign(instance=instances, ready_ns=ready)


def _concatenate_ranks(records: Sequence[RankRecord], alignment: ClockAlignment) -> pd.DataFrame:
    """Return all ranks' collectives in one table, with times on the aligned clock."""
    tables = [record.collectives for record in records]
    columns: dict[str, object] = {
        "rank_index": np.repeat(np.arange(len(tables)), list(map(len, tables)))
    }
    for key in _TIMES:
        moved = [
            clock(rows[key].to_numpy())
            for rows, clock in zip(tables, alignment.clocks, strict=True)
        ]
        columns[key] = np.rint(np.concatenate(moved)).astype(np.int64)
    for key in ("stream", "group_size", "bytes"):
        columns[key] = np.concatenate([rows[key].to_numpy(np.int64) for rows in tables])
    for key in _TEXTS:
        columns[key] = pd.Categorical(
            np.concatenate([rows[key].to_numpy(object) for rows in tables])
        )
    rows = pd.DataFrame(columns)
    return rows if has_communicator_names(records) else rows.assign(communicator="")


def _assign_instances(rows: pd.DataFrame, slack_ns: float) -> Indices:
    """Return an ID per row, shared by the ranks of one collective; NONE if unmatched."""
    rooted = rows["operation"].isin(ROOTED).to_numpy()
    groups = pd.factorize(rows["communicator"].where(rows["communicator"] != ""))[0]
    unnamed = (groups == NONE) & ~rooted
    inferred = infer_groups(rows[unnamed], slack_ns)
    mixed = np.zeros(len(rows), bool)
    mixed[unnamed] = inferred == MIXED
    groups[unnamed] = np.where(inferred < 0, NONE, inferred + groups.max() + 1)
    rows = rows.assign(
        group=groups,
        # How far apart ends may be: a transfer's length, unless only the ends separate the groups.
        reach_ns=np.where(mixed, slack_ns, rows["end_ns"] - rows["start_ns"]),
        members=rows["rank_index"].groupby(groups).transform("nunique").where(groups != NONE, 0),
        kind=pd.factorize(rows["family"])[0],
    )
    instances = np.full(len(rows), NONE)

    def add_instances(mask: Mask, labels: Indices) -> None:
        instances[mask] = np.where(labels == NONE, NONE, labels + instances.max() + 1)

    add_instances(~rooted, _match_by_ends(rows[~rooted], slack_ns))
    # Without its peer, the order of a rank's sends and receives says nothing.
    is_unmatched = (instances == NONE) & (
        (groups != NONE) | (rows["family"] != CollectiveType.SEND_RECV)
    )
    is_unmatched &= ~mixed
    add_instances(
        is_unmatched.to_numpy(), _match_by_order(rows, instances, is_unmatched.to_numpy(), slack_ns)
    )
    is_unmatched = (instances == NONE) & rooted
    add_instances(is_unmatched, _match_by_ends(rows[is_unmatched], slack_ns))
    return instances


def _match_by_ends(rows: pd.DataFrame, slack_ns: float) -> Indices:
    """Match the collectives of one group and kind that end together on all of its ranks."""
    if rows.empty:
        return np.arange(0)
    starts, ends = get_bounds(rows)
    rank_indices = rows["rank_index"].to_numpy()
    keys = rows.groupby(["group", "kind"]).ngroup().to_numpy()
    order = np.lexsort((ends, keys))
    labels = np.empty(len(rows), np.intp)
    columns = [keys, rank_indices, starts, ends, rows["reach_ns"].to_numpy()]
    labels[order] = _label_coincident_runs([column[order].tolist() for column in columns], slack_ns)
    sizes = np.bincount(labels)[labels]
    # The sum of a random number per rank is a hash of the set of ranks.
    tokens = np.random.default_rng(0).integers(2**40, size=rank_indices.max() + 1)
    sets = pd.Series(tokens[rank_indices]).groupby(labels).transform("sum")
    recurs = sets.groupby([sets, keys]).transform("size").to_numpy() >= _MIN_RECURRENCES * sizes
    everyone = rows["rank_index"].groupby(keys).transform("nunique").to_numpy()
    members = rows["members"].to_numpy()
    whole = np.where(members > 0, sizes == members, recurs | (sizes == everyone))
    return np.where(whole & (sizes > 1), labels, NONE)


def _label_coincident_runs(columns: Sequence[Sequence[int]], slack_ns: float) -> Indices:
    """Number the runs of rows, sorted by key and end, that can be one collective.

    No rank is in a run twice, all arrive before the first leaves, and no end is further from the
    one before than the shortest reach among them.
    """
    numbers, number, seen = [], NONE, set[int]()
    current = first_end = last_end = shortest = NONE
    for key, rank_index, start, end, reach in zip(*columns, strict=True):
        shortest = min(shortest, reach)
        apart = start > first_end + slack_ns or end - last_end > shortest + slack_ns
        if key != current or rank_index in seen or apart:
            number, current, first_end, shortest, seen = number + 1, key, end, reach, set()
        seen.add(rank_index)
        last_end = end
        numbers.append(number)
    return np.array(numbers, np.intp)


def _match_by_order(
    rows: pd.DataFrame, instances: Indices, is_unmatched: Mask, slack_ns: float
) -> Indices:
    """Match the collectives at the same position between the same two matched collectives."""
    if not is_unmatched.any():
        return np.arange(0)
    anchors = pd.Series(instances).where(instances != NONE)
    in_group, on_rank = (
        anchors.groupby([rows["rank_index"], rows["group"]]),
        anchors.groupby(rows["rank_index"]),
    )
    grouped_ = rows["group"] != NONE
    before = in_group.ffill().where(grouped_, on_rank.ffill()).fillna(NONE).astype(int)
    after = in_group.bfill().where(grouped_, on_rank.bfill()).fillna(NONE).astype(int)
    rest = rows.assign(before=before, after=after)[is_unmatched]
    between = ["group", "kind", "before", "after"]
    gaps = rest.groupby(["rank_index", *between])
    # At either end of a capture, ranks have different counts, so they are counted from the anchor.
    rest["position"] = gaps.cumcount().where(rest["before"] != NONE, gaps.cumcount(ascending=False))
    inside = (rest["before"] != NONE) & (rest["after"] != NONE)
    rest["count"] = gaps["rank_index"].transform("size").where(inside, 0)
    same = rest.groupby([*between, "position", "count"])
    anchor = rest[["before", "after"]].max(axis=1).to_numpy()
    anchor_sizes = concatenate(np.bincount(instances[instances != NONE]), 0)[anchor]
    members = np.where(rest["members"] > 0, rest["members"], anchor_sizes)
    meet = same["start_ns"].transform("max") <= same["end_ns"].transform("min") + slack_ns
    one_way = rest["operation"].isin(ONE_WAY)
    whole = (same["rank_index"].transform("size") == members) & (anchor != NONE) & (meet | one_way)
    return np.asarray(np.where(whole, same.ngroup(), NONE), np.int64)
