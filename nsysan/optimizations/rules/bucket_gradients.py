from collections.abc import Iterator

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.kernels import KernelClass
from nscommon.units import format_quantity, format_time
from nsysan.distributed.collectives import CollectiveType, find_collectives
from nsysan.model.host.calls import match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.intervals import Mask
from nsysan.optimizations.registry import (
    TORCH,
    Fix,
    NotApplicableError,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.rules.overlap_communication import find_shortest_durations
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Scale, ScaleHost
from nsysan.replay.sites import find_pauses, union_by_thread

_LARGER_BUCKETS = (
    "Remove any manual all_reduce of gradients, and use larger buckets than the default 25 MB"
)
_MIN_ALL_REDUCE_COUNT = 40
"""Per step. Even a small network has more parameters than this, and far fewer buckets."""
_SMALL_BYTES, _SMALL_NS = 1_000_000, 100_000
"""A smaller all-reduce is latency-bound. Without recorded sizes, its duration is tested instead."""
_MIN_FORWARD_SHARE = 0.2
"""The forward pass takes at least this share of a step's compute, and produces no gradients."""
_MIN_BACKWARD_SHARE = 0.9


@register_optimization(
    name="bucket_gradients",
    code="small_collectives",
    fixes=[
        Fix(
            "Let DistributedDataParallel sum the gradients in buckets, and remove your own "
            "all_reduce calls and their division. If it is in use, remove its small bucket_cap_mb",
            "model = torch.nn.parallel.DistributedDataParallel(model)",
            TORCH,
        ),
        Fix(
            _LARGER_BUCKETS,
            "model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=100)",
            TORCH,
            "DDP",
        ),
        *create_setting_fixes(
            _LARGER_BUCKETS,
            trainer="ddp_bucket_cap_mb=100",
            lightning="strategy=DDPStrategy(bucket_cap_mb=100)",
            accelerate="kwargs_handlers=[accelerate.DistributedDataParallelKwargs(bucket_cap_mb=100)]",
        ),
        Fix("Pack the values into buffers of about 25 MB, and all-reduce each buffer once."),
    ],
    risk="The buckets take as much memory as the gradients.",
)
def detect_small_all_reduces(step: StepContext) -> Iterator[Proposal]:
    """Dozens or hundreds of small all-reduces follow the forward pass, one for each gradient."""
    communicates = step.select_class(KernelClass.COMMUNICATION)
    if not step.is_sequential or step.sum_per_step(communicates) < _MIN_ALL_REDUCE_COUNT:
        return
    rows = find_collectives(step.view)
    rows = rows[rows["row"] >= 0].set_index("row").reindex(step.operations.index)
    mask = (rows["operation"] == CollectiveType.ALL_REDUCE).to_numpy()
    times = np.ones(len(mask))
    times[mask] = np.maximum(find_shortest_durations(step.operations[mask]), 1)
    sizes = rows["bytes"].where(rows["bytes"] > 0).to_numpy(float)
    small = mask & np.where(np.isnan(sizes), times < _SMALL_NS, sizes < _SMALL_BYTES)
    if step.sum_per_step(small) < _MIN_ALL_REDUCE_COUNT:
        return
    if step.sum_per_step(
        small & _is_after_forward_pass(step, communicates)
    ) < _MIN_BACKWARD_SHARE * step.sum_per_step(small):
        raise NotApplicableError(
            "they also run in the forward pass, where the next layer needs each result"
        )
    if 2 * step.sum_per_step(rows["operation"] == CollectiveType.ALL_GATHER) > step.sum_per_step(
        small
    ):
        raise NotApplicableError("they pair with all-gathers, as those of SyncBatchNorm do")
    latency_ns = np.quantile(times[small], 0.25)
    host = step.replay.host
    following = np.searchsorted(step.operations["node"].to_numpy(), host["node"].to_numpy())
    host = host[
        concatenate(mask, False)[following] & ~host.index.isin(find_pauses(step.view).index)
    ]
    size = format_time(np.median(times[mask]))
    size = (
        f"takes {size}"
        if np.isnan(sizes[mask]).any()
        else f"moves {format_quantity(np.median(sizes[mask]), 'B')}"
    )
    yield Proposal(
        "Gradients are all-reduced one by one",
        f"A step makes {format_mean_count(step.sum_per_step(mask))} all-reduces, and the median "
        f"one {size}. They run for {step.format_duration(step.sum_time_ns(mask))}, and the host "
        f"takes {format_time((host['duration_ns'] * host['weight']).sum())} to launch them.",
        [
            Scale(mask, np.maximum(1 - latency_ns / times, 0)),
            ScaleHost(union_by_thread(host), get_cost("batched_host")),
        ],
        "Nothing reads the reduced gradients before the optimizer.",
        step.locate_operations(mask),
        CollectiveType.ALL_REDUCE.value,
        when="DDP"
        if match_names(get_nvtx_ranges(step.view.profile), "^DistributedDataParallel").any()
        else "",
    )


def _is_after_forward_pass(step: StepContext, communicates: Mask) -> Mask:
    """Mark backward operations, and those past `_MIN_FORWARD_SHARE` of a step's compute."""
    compute = pd.Series(step.durations * ~communicates).groupby(step.step_indices)
    return np.asarray(
        (compute.cumsum() >= _MIN_FORWARD_SHARE * compute.transform("sum")) | step.is_backward
    )
