"""Splits collective time into wait and transfer: per rank, per collective and per type."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from nsysan.distributed.collectives import BUS_FACTORS, ONE_WAY, ROOTED
from nsysan.model.arrays import NONE, to_nullable
from nsysan.model.intervals import Intervals, get_bounds, iter_groups


def sum_rank_times(rows: pd.DataFrame, windows: Sequence[Intervals]) -> pd.DataFrame:
    """Return each rank's collective time in its window, as wait, transfer and unmatched.

    Overlapping time counts for the first of these.
    """
    times = np.zeros((len(windows), 4), np.int64)
    (starts, ends), ready = get_bounds(rows), rows["ready_ns"].to_numpy()
    is_matched = rows["instance"].to_numpy() != NONE
    for rank_index, indices in iter_groups(rows["rank_index"].to_numpy()):
        whole, matched, wait = (
            (Intervals.from_bounds(starts[selected], until[selected]) & windows[rank_index]).total
            for selected, until in (
                (indices, ends),
                (indices[is_matched[indices]], ends),
                (indices, ready),
            )
        )
        times[rank_index] = whole, wait, matched - wait, whole - matched
    table = pd.DataFrame(times, columns=["collective_ns", "wait_ns", "transfer_ns", "unmatched_ns"])
    unknown = (table["unmatched_ns"] == table["collective_ns"]) & (table["unmatched_ns"] > 0)
    return table.assign(
        **{k: table[k].astype("Int64").mask(unknown) for k in ("wait_ns", "transfer_ns")}
    )


def with_wait_and_transfer(rows: pd.DataFrame) -> pd.DataFrame:
    """The matched rows, each with its `wait_ns` and `transfer_ns`."""
    rows = rows[rows["instance"] != NONE]
    return rows.assign(
        wait_ns=rows["ready_ns"] - rows["start_ns"], transfer_ns=rows["end_ns"] - rows["ready_ns"]
    )


def measure_end_spread(parts: pd.DataFrame) -> float:
    """Return the 75th percentile of the time between the first and last rank leaving a
    collective.
    """
    ends = parts[~parts["operation"].isin(ROOTED)].groupby("instance")["end_ns"]
    return float(np.nan_to_num((ends.max() - ends.min()).quantile(0.75)))


def summarize_instances(parts: pd.DataFrame, *, all_ranks_given: bool) -> pd.DataFrame:
    """Return a row per shared collective in time order, with times averaged over its ranks."""
    shared = parts.groupby("instance")
    last = parts.loc[shared["start_ns"].idxmax()]
    count = shared.size().to_numpy()
    # A call's name is known only on the ranks whose capture holds its launch.
    called = (
        parts["operation"]
        .astype(object)
        .where(lambda names: names != parts["family"].astype(object))
    )
    operation = called.groupby(parts["instance"]).first()
    operation = operation.where(operation.notna(), last["family"].to_numpy(object))
    one_way = operation.isin(ONE_WAY)
    transfer = shared["transfer_ns"].mean().where(~one_way, shared["transfer_ns"].max())
    recorded = shared["group_size"].max().to_numpy()
    table = pd.DataFrame(
        {
            "operation": operation.to_numpy(),
            "communicator": shared["communicator"]
            .first()
            .astype(object)
            .where(lambda n: n != "")
            .to_numpy(),
            "rank_count": count,
            "group_size": to_nullable(
                np.where(recorded > 0, recorded, count if all_ranks_given else NONE)
            ),
            "start_ns": shared["start_ns"].min().to_numpy(),
            "last_rank": last["rank"].to_numpy(),
            "wait_ns": shared["wait_ns"].mean().round().to_numpy(np.int64),
            "transfer_ns": transfer.round().to_numpy(np.int64),
            "bytes": to_nullable(shared["bytes"].max()),
        }
    )
    return _with_bandwidth(table.sort_values("start_ns", kind="stable", ignore_index=True))


def _with_bandwidth(table: pd.DataFrame) -> pd.DataFrame:
    """Return a copy with algorithm and bus bandwidth columns, in bytes per second."""
    sizes = table["group_size"].astype(float)
    factors = pd.Series(np.nan, table.index)
    for operation, factor in BUS_FACTORS.items():
        factors = factors.mask(table["operation"] == operation, sizes.map(factor))
    seconds = table["transfer_ns"].where(table["transfer_ns"] > 0) / 1e9
    algorithm = table["bytes"].astype(float).where(lambda size: size > 0) / seconds
    return table.assign(
        algorithm_bytes_per_second=algorithm, bus_bytes_per_second=algorithm * factors
    )


def summarize_by_type(table: pd.DataFrame) -> pd.DataFrame:
    """Sum `summarize_instances` by operation and group size. Bandwidth is all bytes over
    all time.
    """
    keys = ["operation", "rank_count", "group_size"]
    sized = table["algorithm_bytes_per_second"].notna()
    table = table.assign(
        sized_bytes=table["bytes"].astype(float).where(sized),
        sized_ns=table["transfer_ns"].where(sized),
    )
    types = table.groupby(keys, dropna=False, as_index=False).agg(
        count=("wait_ns", "size"),
        wait_ns=("wait_ns", "sum"),
        transfer_ns=("transfer_ns", "sum"),
        median_bytes=("sized_bytes", "median"),
        sized_bytes=("sized_bytes", "sum"),
        sized_ns=("sized_ns", "sum"),
    )
    rates = _with_bandwidth(
        types.assign(bytes=types.pop("sized_bytes"), transfer_ns=types.pop("sized_ns"))
    )
    types = types.join(rates[["algorithm_bytes_per_second", "bus_bytes_per_second"]])
    order = np.argsort(-(types["wait_ns"] + types["transfer_ns"]).to_numpy(), kind="stable")
    return types.iloc[order].reset_index(drop=True)


def summarize_by_rank(parts: pd.DataFrame) -> pd.DataFrame:
    """Sum the durations by rank and operation. Overlapping time counts twice."""
    return (
        parts.astype({"operation": object})
        .groupby(["rank", "operation"], as_index=False)
        .agg(
            count=("wait_ns", "size"),
            wait_ns=("wait_ns", "sum"),
            transfer_ns=("transfer_ns", "sum"),
        )
    )
