"""Multi-rank information in PyTorch traces: merged traces, and the metadata of collectives."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import pandas as pd

from nsysan.importers.kineto.events import DistributedInfo

_SAMPLED_KERNEL_COUNT = 2000
_TOLERANCE_NS = 10_000


def has_repeated_ids(calls: pd.DataFrame) -> bool:
    """Return True if most correlation IDs occur in several processes, as in a merged trace."""
    ids = calls[["pid", "correlation_id"]].dropna().drop_duplicates()["correlation_id"]
    return bool(2 * ids.duplicated(keep=False).sum() > len(ids))


def match_tracks_to_processes(
    calls: pd.DataFrame, kernels: pd.DataFrame
) -> dict[tuple[int, int], int]:
    """Map each kernel track, as (`pid`, `device`), to its process in a merged trace.

    GPU events name no process, and correlation IDs repeat between processes. The owner is the
    process that has an earlier call for each kernel. Ties go by file order.
    """
    calls = calls.dropna(subset=["pid", "correlation_id"])
    calls = calls.drop_duplicates(["pid", "correlation_id"])[["pid", "correlation_id", "start_ns"]]
    pids = calls["pid"].unique().tolist()
    tracks = kernels.fillna({"pid": -1, "device": -1}).groupby(["pid", "device"], sort=False)
    choices = []
    for track_index, (_, track_kernels) in enumerate(tracks):
        track = int(track_kernels["pid"].iloc[0]), int(track_kernels["device"].iloc[0])
        track_kernels = track_kernels.iloc[:: 1 + len(track_kernels) // _SAMPLED_KERNEL_COUNT][
            ["correlation_id", "start_ns"]
        ]
        pairs = track_kernels.merge(calls, on="correlation_id", suffixes=("", "_call"))
        fits = (pairs["start_ns"] + _TOLERANCE_NS >= pairs["start_ns_call"]).groupby(pairs["pid"])
        shares = (fits.sum() / len(track_kernels)).round(2)
        choices += [
            (-shares.get(pid, 0), abs(track_index - n), track, pid) for n, pid in enumerate(pids)
        ]
    owners: dict[tuple[int, int], int] = {}
    for *_, track, pid in sorted(choices):
        if track not in owners and pid not in owners.values():
            owners[track] = pid
    # A track that is left over is a second GPU of the process that fits it best.
    return {track: pid for *_, track, pid in sorted(choices, reverse=True)} | owners


_ELEMENT_BYTES: Mapping[str, int] = {
    **dict.fromkeys(["Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2"], 1),
    **dict.fromkeys(["Float8_e4m3fnuz", "Float8_e5m2fnuz", "Float8_e8m0fnu"], 1),
    **dict.fromkeys(["Short", "Half", "BFloat16", "UInt16"], 2),
    **dict.fromkeys(["Int", "Float", "UInt32", "ComplexHalf"], 4),
    **dict.fromkeys(["Long", "Double", "UInt64", "ComplexFloat"], 8),
    "ComplexDouble": 16,
}


def build_collectives_frame(
    rows: pd.DataFrame, job: DistributedInfo, ranks: "pd.Series[Any]"
) -> pd.DataFrame:
    """Build the `collectives` frame from the kernels' arguments and the rank of each kernel."""
    element_bytes = rows["dtype"].astype(object).map(_ELEMENT_BYTES).astype("Int64")
    # A kernel's list of ranks is cut short in a large group. The header has each in full.
    listed = {str(group.pg_name): str(group.ranks) for group in job.pg_config if group.ranks}
    members = rows["group"].astype(object).map(listed).astype(object)
    members = members.where(members.notna(), rows["group_ranks"].astype(object))
    group_ranks = list(
        map(cache(_find_group_rank), members.fillna(""), ranks.fillna(-1).astype(int))
    )
    max_elements = 2**63 // max(_ELEMENT_BYTES.values())

    def compute_bytes(column: str) -> "pd.Series[int]":
        return rows[column].where(rows[column].between(0, max_elements)) * element_bytes

    return rows.assign(
        input_bytes=compute_bytes("elements_in"),
        output_bytes=compute_bytes("elements_out"),
        communicator=rows["group"],
        communicator_rank=pd.array(group_ranks, "Int64"),
        communicator_size=rows["group_size"].where(rows["group_size"].between(1, 2**31 - 1)),
        members=members,
        peer=rows["destination"].fillna(rows["source"]),
    )


def _find_group_rank(members: str, rank: int) -> int | None:
    """Return the index of `rank` in `members`; None if absent or abbreviated."""
    ranks = [] if "..." in members else re.findall(r"\d+", members)
    return ranks.index(str(rank)) if str(rank) in ranks else None
