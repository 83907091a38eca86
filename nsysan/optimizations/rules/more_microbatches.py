from collections.abc import Iterator

from nscommon.units import format_share, format_time
from nsysan.distributed.bottlenecks import find_pipeline_bubble
from nsysan.distributed.job_replay import JobReplay
from nsysan.optimizations.registry import Fix, Proposal, register_job_optimization
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import ScaleStep


@register_job_optimization(
    name="more_microbatches",
    code="pipeline_bubble",
    fixes=[
        Fix(
            "Split the same batch into {count} micro-batches: double n_microbatches in a schedule "
            "of torch.distributed.pipelining, or halve Megatron's --micro-batch-size. Where they "
            "hold one sample each, an interleaved schedule with two stages per rank halves the "
            "bubble too."
        )
    ],
    risk="Batch normalization then sees smaller batches.",
)
def detect_pipeline_bubble(run: JobReplay) -> Iterator[Proposal]:
    """Every stage of a pipeline waits while it fills and drains."""
    if not (bubble := find_pipeline_bubble(run.job)):
        return
    count, share = bubble.microbatches, bubble.share
    work = (
        f" work on {count} micro-batch{'es' * (count != 1)}" if count else " pass on their results"
    )
    yield Proposal(
        f"The pipeline's bubble takes {format_share(share)} of a step",
        f"{bubble.stages} stages{work}. Even the busiest waits for the others for "
        f"{format_time(share * run.measured_ns)} per step, while the pipeline fills and drains.",
        # The work stays, and filling and draining take half as long.
        [ScaleStep((1 - share / 2) * get_cost("smaller_microbatches"), launches=2)],
        "Micro-batches of half the size still fill the GPU, and their transfers take half as long.",
        subject="pipeline",
        values={"count": 2 * count if count else "twice as many"},
    )
