from collections.abc import Iterator

import numpy as np

from nscommon.units import format_time
from nsysan.optimizations.decodes import find_replayed_decodes
from nsysan.optimizations.fusion import select_memory_bound
from nsysan.optimizations.registry import Fix, NotApplicableError, Proposal, register_optimization
from nsysan.optimizations.step import CallSite, StepContext
from nsysan.optimizations.waits import classify_waits
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import DropWaits, Edit, LaunchAsGraph, Save, Scale
from nsysan.replay.sites import union_by_thread

_APPENDS = "CatArrayBatchedCopy"
_MIN_LAYER_COUNT = 2


@register_optimization(
    name="static_cache",
    code="growing_cache",
    fixes=[
        Fix(
            "Allocate the cache once, at its full length, and compile the decode to a CUDA graph",
            'model.generate(**inputs, cache_implementation="static")  # in Transformers; or else:\n'
            "keys[:, :, position] = key  # in place of torch.cat, and the same for the values\n"
            'decode = torch.compile(decode, mode="reduce-overhead")',
        )
    ],
    risk="The first call compiles for up to minutes, and so does a new batch size or length.",
    explains=("cuda_graph", "compile", "stable_shapes", "batch_operations"),
)
def detect_growing_cache(step: StepContext) -> Iterator[Proposal]:
    """The KV cache grows by copying, so a decode's shapes change and no graph can capture it."""
    if not (decodes := find_replayed_decodes(step)):
        return
    model, joins = decodes.model, step.match_name(_APPENDS)
    if decodes.is_in_graph(step):
        raise NotApplicableError("the decodes run in a graph already")
    # Keys and values are joined one after the other. A rotary embedding's joins stand alone.
    appends = model & joins & (np.roll(joins, 1) | np.roll(joins, -1))
    copies, launches = (step.sum_per_step(mask) / decodes.count for mask in (appends, model))
    if copies < 2 * _MIN_LAYER_COUNT and not decodes.server.recomputes:
        return
    calls, regions = classify_waits(step), decodes.find_launch_intervals(step, model)
    edits: list[Edit] = [
        LaunchAsGraph(regions),
        DropWaits(union_by_thread(calls[regions.contains_times(calls["start_ns"].to_numpy())])),
        Save(-decodes.count * get_cost("compiled_call_ns")),
    ]
    call_site, evidence = (
        CallSite(),
        "Once there is a cache, its growth changes each decode's shapes.",
    )
    if not decodes.server.recomputes:
        edits.append(Scale(model & select_memory_bound(step), get_cost("static_decode")))
        call_site = step.locate_operations(appends)
        evidence = (
            f"To append a token, {round(copies):,} kernels copy the cache{call_site}, and each "
            "decode has new shapes."
        )
    yield Proposal(
        "A growing KV cache keeps the decode out of a graph",
        f"{evidence} So the host makes the model's {round(launches):,} launches one by one, which "
        f"takes it {format_time(decodes.measure_launch_time_ns(step, model))} under the profiler.",
        edits,
        "The model compiles without a graph break. Prefills and the code around the model are "
        "unchanged.",
        call_site,
        "KV cache",
        needs=("kv_cache",) * decodes.server.recomputes,
    )
