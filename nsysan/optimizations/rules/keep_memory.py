from collections.abc import Iterator

from nscommon.kernels.names import shorten_name
from nsysan.model.host.calls import match_names
from nsysan.model.intervals import get_bounds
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
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.replay.edits import DropWaits, Edit, ScaleHost
from nsysan.replay.sites import find_allocations, is_still_allocating, union_by_thread

FREE_CALL = r"Free|Release|Unmap|Unregister|Destroy"


def remove_allocations(step: StepContext) -> list[Edit]:
    """Return the edits that remove every allocation call and its wait."""
    times = union_by_thread(find_allocations(step.view))
    return [ScaleHost(times, 0), DropWaits(times)]


def describe_allocations(step: StepContext) -> tuple[str, str]:
    """Return a sentence about a step's allocation calls, and the name of the most frequent."""
    calls = find_allocations(step.view)
    time_ns = ((calls["end_ns"] - calls["start_ns"]) * calls["weight"]).sum()
    counts = calls["weight"].groupby(calls["name"], observed=True).sum().nlargest(2)
    listed = " and ".join(
        f"{format_mean_count(n)} {shorten_name(name)}" for name, n in counts.items() if n
    )
    return f"A step makes {listed} calls, which take {step.format_duration(time_ns)}.", str(
        counts.index[0]
    )


_DEFAULT = "Use the default allocator, which keeps its memory"


@register_optimization(
    name="keep_memory",
    code="allocation",
    fixes=[
        Fix(
            "Take torch.cuda.empty_cache() out of the loop. If there is none, the allocator is "
            "short of memory and frees its cache: set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
            framework=TORCH,
        ),
        Fix(_DEFAULT, "unset XLA_PYTHON_CLIENT_ALLOCATOR", JAX),
        Fix(_DEFAULT, "unset TF_GPU_ALLOCATOR", TF),
        Fix(
            "Keep CuPy's memory pool on, and take free_all_blocks() out of the loop.",
            framework=CUPY,
        ),
        Fix(
            "Allocate the buffers once, before the loop, and reuse them. Where their sizes vary, "
            "take them from a pool with cudaMallocAsync and cudaFreeAsync."
        ),
        *create_setting_fixes(
            "Take torch.cuda.empty_cache() out of the callbacks and the model, and stop Trainer "
            "from calling it. If nothing calls it, set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True instead",
            trainer="torch_empty_cache_steps=None",
        ),
    ],
    risk="The program holds its memory between steps.",
    injection="keep_memory",
    effort=Effort.SETTING,
)
def detect_repeated_allocations(step: StepContext) -> Iterator[Proposal]:
    """Each step allocates memory from the driver, and frees it."""
    if not step.is_sequential or not is_still_allocating(step.view):
        return
    calls = find_allocations(step.view)
    if (frees := calls[match_names(calls, FREE_CALL) & (calls["weight"] > 0)]).empty:
        return
    starts, ends = get_bounds(frees)
    call_site = step.locate_times(
        frees["thread"].to_numpy(), starts, (ends - starts) * frees["weight"]
    )
    evidence, call_name = describe_allocations(step)
    yield Proposal(
        "Every step allocates and frees memory",
        evidence + f" It frees{call_site}." * bool(call_site.subject),
        remove_allocations(step),
        "The steps no longer allocate or free.",
        call_site,
        call_name,
    )
