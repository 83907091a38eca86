from collections.abc import Iterator

from nscommon.units import format_time
from nsysan.model.serving.decode import is_scheduler_overlapped
from nsysan.model.serving.labels import Engine
from nsysan.optimizations.decodes import find_replayed_decodes
from nsysan.optimizations.registry import Fix, NotApplicableError, Proposal, register_optimization
from nsysan.optimizations.step import StepContext
from nsysan.optimizations.waits import classify_waits
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import DropWaits, Save
from nsysan.replay.sites import union_by_thread


@register_optimization(
    name="overlap_scheduler",
    code="scheduler_not_overlapped",
    fixes=[
        Fix(
            "vLLM overlaps scheduling by default. Upgrade it, and start it without "
            "--no-async-scheduling. If it is still off, its log names the executor backend or "
            "option that disabled it.",
            when=Engine.VLLM,
        ),
        Fix(
            "Start SGLang without --disable-overlap-schedule. If you did not give that, its log "
            "says which other option turned the overlap off.",
            when=Engine.SGLANG,
        ),
    ],
    risk="Some versions cannot combine it with speculative decoding or pipeline parallelism.",
    for_engines=True,
)
def detect_serial_scheduler(step: StepContext) -> Iterator[Proposal]:
    """An engine prepares the next iteration only when it has the tokens of the one before."""
    if not (decodes := find_replayed_decodes(step)) or not decodes.server.engine:
        return
    if overlapped := is_scheduler_overlapped(step.view, decodes.server):
        raise NotApplicableError("the scheduler overlaps with the GPU already")
    if overlapped is None:
        return
    first = (
        step.operations["start_ns"][decodes.model].groupby(decodes.iteration[decodes.model]).min()
    )
    last = step.operations["end_ns"].groupby(decodes.iteration).max()
    if (between := (first - last.set_axis(last.index + 1)).dropna()).empty:
        return
    before_ns = max(float(between.median()), 0)
    idle_ns = (decodes.replayed["duration_ns"] - decodes.replayed["busy_ns"]).median()
    yield Proposal(
        "The GPU waits for the scheduler",
        "The host waits for a decode's tokens before it prepares the next. Under the profiler, "
        f"the GPU is idle for {format_time(idle_ns)} of a decode.",
        [
            DropWaits(union_by_thread(classify_waits(step))),
            Save(-decodes.count * before_ns * get_cost("host_leftover")),
        ],
        "The host stays one iteration ahead, and still delivers every token.",
        subject="scheduler",
        when=decodes.server.engine,
    )
