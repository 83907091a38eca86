"""One rank's collectives: kernels of the class `communication`, and MPI's blocking calls."""

import re
from collections.abc import Callable, Mapping
from enum import StrEnum, auto
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.kernels import KernelClass
from nscommon.kernels.signature import extract_function_name
from nscommon.profile import Profile
from nsysan.model.arrays import NONE, filter_rows, get_category_codes, to_numpy
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.host.states import MPI_DOMAIN
from nsysan.model.host.threads import get_thread_table
from nsysan.model.intervals import Intervals, Times, get_bounds, iter_groups
from nsysan.model.kernel_classes import classify_operations
from nsysan.model.view import View, get_operations


class CollectiveType(StrEnum):
    ALL_REDUCE = auto()
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    ALL_TO_ALL = auto()
    BARRIER = auto()
    BROADCAST = auto()
    REDUCE = auto()
    GATHER = auto()
    SCATTER = auto()
    SEND_RECV = auto()
    OTHER = auto()


_TYPE_PATTERNS: Mapping[CollectiveType, str] = {
    CollectiveType.BARRIER: r"barrier",
    CollectiveType.REDUCE_SCATTER: r"reduce_?scatter",
    CollectiveType.ALL_REDUCE: r"all_?reduce|cross_device_reduce|(?:one|two)_?shot",
    CollectiveType.ALL_GATHER: r"all_?gather|fcollect",
    CollectiveType.ALL_TO_ALL: r"all_?(?:to|2)_?all|dispatch|combine",
    CollectiveType.BROADCAST: r"broadcast|bcast",
    CollectiveType.SEND_RECV: r"send|recv|^MPI_(?:Wait|Probe)",
    CollectiveType.REDUCE: r"reduce",
    CollectiveType.GATHER: r"gather",
    CollectiveType.SCATTER: r"scatter",
}
"""The first pattern that matches, ignoring case, gives the type."""

ROOTED = (
    CollectiveType.BROADCAST,
    CollectiveType.REDUCE,
    CollectiveType.GATHER,
    CollectiveType.SCATTER,
)
"""Data flows from or to one rank, so a rank can leave before the last has arrived."""
ONE_WAY = (*ROOTED, CollectiveType.SEND_RECV)
SIZED_PER_RANK = (
    CollectiveType.ALL_GATHER,
    CollectiveType.REDUCE_SCATTER,
    CollectiveType.ALL_TO_ALL,
)
"""NCCL's ranges give one rank's part of these, and nccl-tests counts the whole buffer."""

BUS_FACTORS: Mapping[str, Callable[[float], float]] = {
    CollectiveType.ALL_REDUCE: lambda ranks: 2 * (ranks - 1) / ranks,
    **dict.fromkeys(SIZED_PER_RANK, lambda ranks: (ranks - 1) / ranks),
    **dict.fromkeys(
        (CollectiveType.BROADCAST, CollectiveType.REDUCE, CollectiveType.SEND_RECV), lambda _: 1
    ),
}
"""Bus bandwidth over algorithm bandwidth, as nccl-tests defines them."""


@lru_cache(4096)
def parse_collective_type(name: str) -> CollectiveType:
    """Return the type that the name of a kernel, a library's range or an MPI call implies."""
    bare = extract_function_name(name) if "(" in name or "<" in name else name
    matches = (
        op for op, pattern in _TYPE_PATTERNS.items() if re.search(pattern, bare, re.IGNORECASE)
    )
    return next(matches, CollectiveType.OTHER)


ON_HOST = -2
"""The `stream` of an MPI call."""
UNKNOWN_RANK = "?"
"""Stands for the caller's rank in the `communicator` of a send or receive, if unrecorded."""
_BLOCKING_MPI = (
    r"^MPI_(?:All\w+|Barrier|Bcast|Reduce(?:_scatter\w*)?|Gatherv?|Scatterv?|[SR]?[Ss]end\w*"
    r"|Recv|Probe|Wait\w*|Neighbor_\w+)(?<!_init)$"
)
_CALLS = r"^nccl(?!Comm|Group|RedOp|Mem)[:A-Z]"
"""NCCL's own ranges, as in `ncclAllReduce`, and PyTorch's, as in `nccl:all_reduce`."""
_MIN_MAIN_STREAM_SHARE = 0.1
"""A stream with a smaller share of the compute, such as a loader's, does not drive the step."""
_UNKNOWN = {"communicator": "", "group_size": NONE, "bytes": NONE}
_PAYLOAD = ("message_bytes", "communicator", "communicator_rank", "communicator_size", "peer")
_SPAN = ["start_ns", "end_ns"]


@memoize
def select_local_operations(view: View) -> pd.DataFrame:
    """Return the operations that are not collectives."""
    work = get_operations(view)
    return filter_rows(
        work, np.asarray(classify_operations(view.profile, work) != KernelClass.COMMUNICATION)
    )


@memoize
def select_compute_kernels(view: View) -> pd.DataFrame:
    """Return the local (non-collective) GPU operations, excluding transfers."""
    return filter_rows(
        select_local_operations(view),
        select_local_operations(view)["kind"].to_numpy() != OperationKind.TRANSFER,
    )


@memoize
def find_collectives(view: View) -> pd.DataFrame:
    """Return a row for each collective of the view's rank, sorted by start.

    `kernel` is the bare name, `family` the operation that this name implies, and `operation` the
    one that was called. `communicator`, `group_size` and `bytes` are empty or NONE if unrecorded.
    From `stall_ns` to the end, the rank computed nothing. `row` is a kernel's in `get_operations`,
    and `thread` made the call.
    """
    work = get_operations(view)
    kernels = work[classify_operations(view.profile, work) == KernelClass.COMMUNICATION]
    rows = _build_collective_rows(kernels, kernels["stream"].to_numpy()).assign(row=kernels.index)
    if len(rows):
        rows.update(_read_range_payloads(view.profile, kernels))
        rows.update(_read_kernel_arguments(view.profile, kernels))
        rows["communicator"] = _fill_communicators(rows)
    if len(calls := _select_mpi_calls(view)):
        rows = pd.concat(
            [rows, _build_collective_rows(calls, ON_HOST).assign(row=NONE)], ignore_index=True
        )
    rows = rows.sort_values("start_ns", kind="stable", ignore_index=True)
    return rows.assign(stall_ns=_find_stall_starts(view, rows))


def _build_collective_rows(records: pd.DataFrame, streams: object) -> pd.DataFrame:
    """Convert records to collective rows, with the type parsed from each name."""
    names = records["name"].cat.remove_unused_categories()
    bare = np.array([extract_function_name(name) for name in names.cat.categories], object)
    family = np.array([parse_collective_type(name).value for name in bare], object)[
        get_category_codes(names)
    ]
    columns = {
        "kernel": bare[get_category_codes(names)],
        "family": family,
        "operation": family,
        **_UNKNOWN,
    }
    return records[[*_SPAN, "thread"]].assign(stream=np.int32(0) + streams, **columns)  # type: ignore[operator]


def _select_mpi_calls(view: View) -> pd.DataFrame:
    """Return the blocking MPI calls of the launching threads; a progress thread delays nothing."""
    calls, ranges = view.profile.frame("mpi_calls"), get_nvtx_ranges(view.profile)
    if len(calls):
        calls = calls.assign(thread=get_thread_table(view.profile).lookup_threads(calls))
    elif (calls := ranges[ranges["domain"] == MPI_DOMAIN]).empty:
        return calls
    launching = calls["thread"].isin(select_compute_kernels(view)["thread"].unique())
    return calls[match_names(calls, _BLOCKING_MPI) & launching]


def _read_range_payloads(profile: Profile, kernels: pd.DataFrame) -> pd.DataFrame:
    """Return the details in the ranges around each launch. Grouped calls share one launch."""
    ranges = profile.frame("ranges", *_SPAN, "pid", "tid", "name")
    is_call = match_names(ranges, _CALLS)
    launches = kernels.loc[kernels["call"] != NONE, ["thread", "call_start_ns"]]
    if not is_call.any() or launches.empty:
        return pd.DataFrame()
    payloads = profile.frame("ranges", *_PAYLOAD)
    sizes = payloads.groupby("communicator", observed=True)["communicator_size"].max()
    ranges = ranges.assign(thread=get_thread_table(profile).lookup_threads(ranges))
    closing = ranges.loc[match_names(ranges, "^ncclGroupEnd$"), ["thread", *_SPAN]]
    calls = _join_next_event(
        ranges[is_call].join(payloads), closing.set_axis(["thread", "at_ns", "closed_ns"], axis=1)
    )
    launches = launches.set_axis(["thread", "at_ns"], axis=1).reset_index(names="row")
    calls = _join_next_event(calls.drop(columns="at_ns"), launches)
    # A call that was captured into a graph has no launch of its own.
    calls = calls[calls["at_ns"] <= calls[["end_ns", "closed_ns"]].max(axis=1)]
    names = calls["name"].astype(str)
    operation = names.map(lambda name: parse_collective_type(name).value)
    # PyTorch's range lies around NCCL's, so it comes first, and names what the user called.
    by_row = calls.assign(operation=operation.where(operation != CollectiveType.OTHER)).groupby(
        "row"
    )
    details = by_row[["operation", "communicator"]].first().astype(object)
    group_sizes = calls["communicator"].astype(object).map(sizes).astype(float)
    parts = group_sizes.where(operation.isin(SIZED_PER_RANK), 1)
    moved = calls["message_bytes"].astype(float) * parts
    each_way = moved.groupby([calls["row"], names == "ncclRecv"]).sum(min_count=1)
    details["bytes"] = each_way.groupby("row").max()
    details["group_size"] = group_sizes.groupby(calls["row"]).max()
    # Two ranks of a communicator take part in a send, so each pair is a group of its own.
    is_pair = details["operation"] == CollectiveType.SEND_RECV
    caller_ranks = _infer_caller_ranks(ranges[["pid"]].join(payloads), calls, group_sizes)
    channels = (
        calls["communicator"].astype(object)
        + " "
        + _format_channels(caller_ranks, calls["peer"], names == "ncclSend")
    )
    by_kernel = channels[calls["peer"].notna()].groupby(calls["row"])
    only = by_kernel.first().where(by_kernel.nunique(dropna=False) == 1).reindex(details.index)
    details["communicator"] = details["communicator"].where(~is_pair, only)
    details["group_size"] = details["group_size"].where(~is_pair, np.where(only.notna(), 2, np.nan))
    return details.set_axis(details.index.astype(np.int64))


def _infer_caller_ranks(
    payloads: pd.DataFrame, calls: pd.DataFrame, sizes: "pd.Series[float]"
) -> "pd.Series[float]":
    """Return each caller's rank in its communicator, which a call's own payload omits.

    The call that created the communicator has it. In a pair, it is the rank that the peer is not.
    """
    keys = ["pid", "communicator"]
    made = payloads.dropna(subset=[*keys, "communicator_rank"]).drop_duplicates(keys)
    ranks = calls[keys].merge(made, "left", on=keys)["communicator_rank"].set_axis(calls.index)
    return ranks.astype(float).fillna((1 - calls["peer"].astype(float)).where(sizes == 2))


def _join_next_event(calls: pd.DataFrame, events: pd.DataFrame) -> pd.DataFrame:
    """Join each call with the first of `events` on its thread at or after the call's start."""
    return pd.merge_asof(
        calls.astype({"thread": np.int64}).sort_values("start_ns", kind="stable"),
        events.astype({"thread": np.int64}).sort_values("at_ns", kind="stable"),
        left_on="start_ns",
        right_on="at_ns",
        by="thread",
        direction="forward",
    )


def _read_kernel_arguments(profile: Profile, kernels: pd.DataFrame) -> pd.DataFrame:
    """Return the details that a PyTorch trace records on each kernel."""
    noted, keys = profile.frame("collectives"), ["start_ns", "device", "stream"]
    if noted.empty:
        return pd.DataFrame()
    noted = noted.assign(**{key: to_numpy(noted[key]) for key in keys}).drop_duplicates(keys)
    noted = kernels[keys].reset_index(names="row").merge(noted).set_index("row")
    names = noted["name"].astype(object).fillna("")
    operation = names.map(lambda name: parse_collective_type(name).value)
    group = noted["communicator"].astype(object) + " " + noted["members"].astype(object).fillna("")
    is_pair = operation == CollectiveType.SEND_RECV
    # PyTorch names the peer by its rank in the whole job.
    ranks = {pid: recorded.rank for pid, recorded in profile.metadata.ranks.items()}
    channel = _format_channels(noted["pid"].map(ranks), noted["peer"], names.str.contains("send"))
    return pd.DataFrame(
        {
            "operation": operation.where(operation != CollectiveType.OTHER),
            "communicator": group.where(~is_pair, group + " " + channel.astype(object)),
            "group_size": noted["communicator_size"].astype(float).where(~is_pair, 2),
            "bytes": noted[["input_bytes", "output_bytes"]].astype(float).max(axis=1),
        }
    )


def _format_channels(
    caller: "pd.Series[Any]", peer: "pd.Series[Any]", sends: "pd.Series[bool]"
) -> "pd.Series[Any]":
    """Return `sender→receiver`, which is equal at both ends; missing if the peer is."""
    first, second = (ranks.astype("Int64").astype(str) for ranks in (caller, peer))
    first = first.where(caller.notna(), UNKNOWN_RANK)
    channels = (first + "→" + second).where(sends, second + "→" + first)
    return channels.astype(object).where(peer.notna())


def _fill_communicators(rows: pd.DataFrame) -> "pd.Series[str]":
    """Give a kernel launched before the capture its stream's communicator, if there is only one."""
    known = rows["communicator"].where(rows["communicator"] != "")
    by_stream = known.groupby([rows["stream"], rows["family"]])
    only = by_stream.transform("first").where(by_stream.transform("nunique") == 1)
    return known.where(known.notna(), only).where(lambda names: names.notna(), "")


def _find_stall_starts(view: View, rows: pd.DataFrame) -> Times:
    """When the last compute that ran during each collective ended.

        compute      ███ ██ ███            ████
        collective       ████████████████
                               ╰─ stall ─╯

    Earlier gaps are no stall: the rank went on while the collective was still running.
    """
    kernels, (starts, ends) = select_compute_kernels(view), get_bounds(rows)
    lengths = np.subtract(*get_bounds(kernels)[::-1])
    driving = np.zeros(len(kernels), bool)
    for _, indices in iter_groups(kernels["stream"].to_numpy()):
        driving[indices] = lengths[indices].sum() >= _MIN_MAIN_STREAM_SHARE * lengths.sum()
    compute = Intervals.from_frame(kernels, driving if driving.any() else slice(None))
    # What a collective releases can begin a moment before its recorded end, and does not count.
    begun = np.searchsorted(compute.starts, ends - np.minimum((ends - starts) // 100, 5_000))
    reached = concatenate(starts.min(initial=0), compute.ends)[begun]
    return np.asarray(np.clip(reached, starts, ends))
