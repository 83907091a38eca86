from collections.abc import Iterator

import numpy as np

from nscommon.kernels import KernelClass
from nsysan.optimizations.registry import (
    Fix,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.optimizations.waits import classify_waits
from nsysan.replay.edits import DropWaits, Scale, ScaleHost
from nsysan.replay.sites import union_by_thread

_LOCAL_STATISTICS = r"batch_norm_(?:collect_statistics|backward_reduce)"
_MAX_DISTANCE = 4
"""A layer's collective follows its local statistics within this many GPU operations."""
_MIN_SYNCHRONIZED_SHARE = 0.8
"""In plain batch normalization, only an occasional gradient bucket follows those kernels."""


@register_optimization(
    name="local_batch_norm",
    code="synchronized_batch_norm",
    fixes=[
        Fix(
            "If each rank has about 16 samples or more, use plain BatchNorm: remove the call of "
            "SyncBatchNorm.convert_sync_batchnorm. Otherwise synchronize fewer layers, or only the "
            "ranks of one node with its process_group argument."
        ),
        *create_setting_fixes(
            "If each rank has about 16 samples or more, use plain BatchNorm",
            lightning="sync_batchnorm=False",
        ),
    ],
    risk="Each rank then normalizes by the statistics of its own batch, so check the accuracy.",
    explains=("bucket_gradients", "overlap_communication"),
)
def detect_synchronized_batch_norm(step: StepContext) -> Iterator[Proposal]:
    """SyncBatchNorm runs a small blocking collective for each layer, in both passes."""
    is_collective, statistics = (
        step.select_class(KernelClass.COMMUNICATION),
        step.match_name(_LOCAL_STATISTICS),
    )
    rows, collective_rows = np.flatnonzero(statistics), np.flatnonzero(is_collective)
    if not len(rows) or not len(collective_rows):
        return
    next_rows = collective_rows.take(np.searchsorted(collective_rows, rows), mode="clip")
    is_followed = (next_rows > rows) & (next_rows - rows <= _MAX_DISTANCE)
    if is_followed.mean() < _MIN_SYNCHRONIZED_SHARE:
        return
    positions, waits = np.arange(len(step.operations)), classify_waits(step)
    collectives = np.isin(positions, next_rows[is_followed])
    # The forward pass then filters out empty ranks with a boolean index, which blocks the host.
    follows_collective = np.convolve(collectives, np.ones(2 * _MAX_DISTANCE))[: len(positions)] > 0
    waits = waits[follows_collective[waits["after"].to_numpy()] & waits["inner"]]
    evidence = (
        f"SyncBatchNorm runs {format_mean_count(step.sum_per_step(collectives))} small "
        f"collectives, which take {step.format_duration(step.sum_time_ns(collectives))}. The next "
        "layer needs each result, so neither buckets nor overlap can hide them."
    )
    if len(waits):
        wait_count = waits.drop_duplicates("after")["weight"].sum()
        evidence += (
            f" It also blocks the host {format_mean_count(wait_count)} times{step.unit_suffix}."
        )
    yield Proposal(
        "SyncBatchNorm synchronizes the ranks in every layer",
        evidence,
        [
            Scale(collectives, 0),
            ScaleHost(step.find_dispatch_times(collectives), 0),
            DropWaits(union_by_thread(waits)),
        ],
        "The layers compute their statistics on each rank alone.",
        subject="SyncBatchNorm",
    )
