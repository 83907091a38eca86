from collections.abc import Iterator

import numpy as np

from nscommon.units import format_quantity
from nsysan.model.view import get_link_bandwidth
from nsysan.optimizations.registry import (
    CUPY,
    JAX,
    TF,
    TORCH,
    Effort,
    Fix,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.step import StepContext
from nsysan.optimizations.waits import MIN_LARGE_COPY_BYTES
from nsysan.replay.costs import Cost, get_cost
from nsysan.replay.edits import DropStaging, Scale
from nsysan.replay.sites import describe_transfers, find_loader_intervals

AHEAD_IN_JAX = Fix(
    "Keep data that is reused on the GPU, and copy the rest a step ahead from another thread",
    "batch = jax.device_put(batch)",
    JAX,
)
AHEAD_IN_TENSORFLOW = Fix(
    "Let the input pipeline copy ahead, through its pinned buffers",
    'dataset = dataset.apply(tf.data.experimental.prefetch_to_device("/gpu:0"))',
    TF,
)
_INTO = "Copy into a pinned buffer that is made once. Each copy overwrites the last"
_LESS = "Fetch less: reduce the result on the GPU first, or fetch it less often."

MIN_COPY_SHARE = 0.002
"""Pageable copies that take less of the step are not worth pinning."""


@register_optimization(
    name="pin_memory",
    code="pageable_copies",
    fixes=[
        Fix(
            "Keep the data in pinned memory: pin a reused tensor once, before the loop. If a "
            "loader makes the batches, give it pin_memory=True instead",
            "batch = batch.pin_memory()",
            TORCH,
        ),
        Fix(
            _INTO,
            'host = torch.empty_like(result, device="cpu", pin_memory=True)  # once\n'
            "host.copy_(result)  # in place of result.cpu()",
            TORCH,
            "download",
        ),
        Fix(
            "Make the host's array once, in pinned memory",
            "host = cupyx.empty_pinned(shape, dtype)",
            CUPY,
        ),
        AHEAD_IN_JAX,
        AHEAD_IN_TENSORFLOW,
        Fix(_LESS, framework=JAX, when="download"),
        Fix(_LESS, framework=TF, when="download"),
        Fix(
            "Allocate the host's buffers once, in pinned memory", "cudaMallocHost(&buffer, bytes);"
        ),
        Fix(
            "Load the batches into pinned memory",
            "DataLoader(..., pin_memory=True)",
            TORCH,
            "loader",
            "data_loader",
        ),
        *create_setting_fixes(
            "Load the batches into pinned memory", "loader", trainer="dataloader_pin_memory=True"
        ),
    ],
    risk="Pinned memory cannot be swapped out.",
    injection="pin_memory",
    injected_case="loader",
    effort=Effort.SETTING,
)
def detect_pageable_copies(step: StepContext) -> Iterator[Proposal]:
    """Large copies go to or from pageable host memory, which the driver must stage."""
    if not step.is_sequential:
        return
    facts, rates = (
        describe_transfers(step.view),
        get_link_bandwidth(step.view) * get_cost("pinned_of_link"),
    )
    sizes = facts["bytes"].to_numpy()
    for direction, preposition, when in (("to_gpu", "from", ""), ("to_host", "to", "download")):
        mask = (facts["pageable"] & facts[direction]).to_numpy() & (sizes > MIN_LARGE_COPY_BYTES)
        mask &= step.in_steady_steps
        if (time_ns := step.sum_time_ns(mask)) <= MIN_COPY_SHARE * step.replay.measured_ns:
            continue
        size, call_site = step.sum_per_step(mask * sizes), step.locate_operations(mask)
        yield Proposal(
            f"Copies {preposition} pageable memory",
            f"{format_quantity(size, 'B')} are copied in "
            f"{step.format_duration(time_ns)}{call_site}, at "
            f"{format_quantity(size / time_ns * 1e9, 'B/s')}. The driver stages them through an "
            "internal buffer.",
            [Scale(mask, compute_pinned_factors(step)), DropStaging(mask)],
            f"Pinned copies reach {rates[1, 0] / 1e9:.0f} GB/s, as is usual for this GPU's bus.",
            call_site,
            step.find_largest_name(mask),
            when=when or ("loader" if find_loader_intervals(step.view).total else ""),
        )


def compute_pinned_factors(step: StepContext) -> Cost:
    """Return each copy's duration from pinned memory, as a share of its recorded duration."""
    rates = get_link_bandwidth(step.view) * get_cost("pinned_of_link")
    pinned_ns = describe_transfers(step.view)["bytes"].to_numpy() / rates * 1e9
    return np.asarray(np.minimum(pinned_ns / np.maximum(step.durations, 1), 1))
