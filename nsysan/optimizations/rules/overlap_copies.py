from collections.abc import Iterator

import numpy as np

from nsysan.optimizations.registry import TORCH, Effort, Fix, Proposal, register_optimization
from nsysan.optimizations.rules.pin_memory import (
    AHEAD_IN_JAX,
    AHEAD_IN_TENSORFLOW,
    MIN_COPY_SHARE,
    compute_pinned_factors,
)
from nsysan.optimizations.step import MIN_GAIN_SHARE, StepContext
from nsysan.optimizations.waits import MIN_LARGE_COPY_BYTES
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Floor, Scale
from nsysan.replay.sites import describe_transfers

FEWER_BYTES_ASSUMPTION = "Half as much data crosses the bus."
_LESS = "Move less: keep the data on the GPU between steps, or send it in a smaller type."


@register_optimization(
    name="overlap_copies",
    code="transfers",
    fixes=[
        Fix(
            "Copy the next batch on a separate stream, while this one is in use. Without both of "
            "the last lines, kernels can read wrong data",
            'with torch.cuda.stream(copy_stream): ahead = pinned.to("cuda", non_blocking=True)\n'
            "torch.cuda.current_stream().wait_stream(copy_stream)  # a step later, before its use\n"
            "ahead.record_stream(torch.cuda.current_stream())",
            TORCH,
        ),
        Fix(
            "Copy each result on a separate stream, and read it a step later. Without every one "
            "of these lines, the host can read wrong data",
            "copy_stream.wait_stream(torch.cuda.current_stream())\n"
            "with torch.cuda.stream(copy_stream): pinned.copy_(result, non_blocking=True)\n"
            "result.record_stream(copy_stream)\n"
            "copy_stream.synchronize()  # a step later, before the host reads it",
            TORCH,
            "download",
        ),
        AHEAD_IN_JAX,
        AHEAD_IN_TENSORFLOW,
        Fix(
            "Keep the data on the GPU between steps, or copy it one step ahead, into a second "
            "buffer and on a separate stream. Wait for an event recorded after the copy before "
            "its data is read",
            "cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, copy_stream);",
        ),
        Fix(_LESS, when="less"),
    ],
    risk="A second buffer takes memory, and neither may change while it is copied.",
    effort=Effort.REWRITE,
)
def detect_exposed_copies(step: StepContext) -> Iterator[Proposal]:
    """Kernels wait for large copies between the host and the GPU."""
    facts, run = describe_transfers(step.view), step.replay
    large = facts["bytes"] > MIN_LARGE_COPY_BYTES
    up, down = ((large & facts[direction]).to_numpy() for direction in ("to_gpu", "to_host"))
    pinned_or_steady = ~facts["pageable"].to_numpy() | step.in_steady_steps
    up, down = up & pinned_or_steady, down & pinned_or_steady
    mask = up | down
    if not step.is_sequential or step.sum_time_ns(mask) < MIN_GAIN_SHARE * run.measured_ns:
        return
    # A pageable copy blocks the host, so it must be pinned before it can overlap.
    pageable = mask & facts["pageable"].to_numpy()
    durations = step.durations * np.where(pageable, compute_pinned_factors(step)[1], 1)
    bus_ns, call_site = (
        float((run.link_weights @ (durations * mask)).max(initial=0)),
        step.locate_operations(mask),
    )
    evidence = (
        "Copies between the host and the GPU take "
        f"{step.format_duration(step.sum_time_ns(mask))}{call_site}."
    )
    about = (call_site, step.find_largest_name(mask))
    if bus_ns > (1 - MIN_GAIN_SHARE) * run.measured_ns > 2 * run.predict_time(Scale(mask, 0)):
        # The bus is never free, so there is nothing left to overlap.
        edits = [Scale(mask, get_cost("fewer_bytes"))]
        assumption = FEWER_BYTES_ASSUMPTION
        yield Proposal(
            "Copies are the bottleneck",
            evidence,
            edits,
            assumption,
            *about,
            "less",
            best_case=True,
            reduces_work=True,
        )
        return
    yield Proposal(
        "Kernels wait for copies",
        evidence,
        [Scale(mask, 0), Floor(bus_ns)],
        "The copies overlap with another step's kernels.",
        *about,
        needs=("pin_memory",)
        if step.sum_time_ns(pageable) > 2 * MIN_COPY_SHARE * run.measured_ns
        else (),
        when="download" * (step.sum_time_ns(down) > step.sum_time_ns(up)),
    )
