import math
from collections.abc import Iterator

from nsysan.model.host.calls import match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.optimizations.host_work import HostActivity, find_host_sites
from nsysan.optimizations.registry import (
    JAX,
    TF,
    TORCH,
    TRAINER,
    Effort,
    Fix,
    Proposal,
    create_setting_fixes,
    register_optimization,
)
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Floor, ScaleHost
from nsysan.replay.sites import LOADER_RANGE, find_loader_intervals

_WORKER_HEADROOM = 3
"""Workers slow each other, and must also keep up after later optimizations."""
_MAX_WORKERS = 16
_WITH_WORKERS = "DataLoader(..., num_workers={workers}, pin_memory=True)"
_PREFETCH = "Prepare the next input on {workers} worker threads or processes, while the GPU works."


@register_optimization(
    name="loader_workers",
    code="host_code",
    fixes=[
        Fix(
            "Load the batches in worker processes, while the GPU works",
            _WITH_WORKERS,
            TORCH,
        ),
        Fix(
            "Load the batches in parallel, while the GPU works",
            "dataset.map(load, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)",
            TF,
        ),
        Fix(
            "Load the next batches and jax.device_put them on {workers} background threads, "
            "while the GPU works.",
            framework=JAX,
        ),
        Fix(_PREFETCH),
        Fix(
            "The loader's workers do not keep up. Raise their number, or make samples cheaper.",
            framework=TORCH,
            when="has workers",
        ),
        *create_setting_fixes(
            "Load the batches in worker processes",
            when="",
            trainer="dataloader_num_workers={workers}",
        ),
        Fix(
            "The loader's workers do not keep up. Raise dataloader_num_workers, or make samples "
            "cheaper.",
            "",
            TRAINER,
            "has workers",
            "framework",
        ),
        Fix(
            "If that time is a DataLoader's, load the batches in worker processes, while the GPU "
            "works",
            _WITH_WORKERS,
            TORCH,
            "unknown",
        ),
        *create_setting_fixes(
            "If that time is the loader's, use worker processes",
            "unknown",
            trainer="dataloader_num_workers={workers}",
        ),
        Fix(_PREFETCH, framework=TORCH, when="no loader"),
    ],
    risk="Each worker takes a CPU core, and memory for its copy of the dataset.",
    injection="loader_workers",
    location="data_loader",
    effort=Effort.SETTING,
)
def detect_input_stalls(step: StepContext) -> Iterator[Proposal]:
    """The GPU waits in each step while the host prepares the next batch."""
    for site in find_host_sites(step, HostActivity.INPUT):
        needed = site.time_ns / max(step.replay.predict_time(ScaleHost(site.times, 0)), 1)
        workers = min(2 ** math.ceil(math.log2(max(_WORKER_HEADROOM * needed, 2))), _MAX_WORKERS)
        has_workers = match_names(
            get_nvtx_ranges(step.view.profile), f"{LOADER_RANGE}_MultiProcessing"
        ).any()
        yield Proposal(
            "The GPU waits for input",
            site.evidence + site.hint,
            [
                ScaleHost(site.times, get_cost("best_case") if has_workers else site.leftover),
                Floor(site.time_ns / workers * get_cost("loader_contention")),
            ],
            "More workers keep up."
            if has_workers
            else f"The time is spent preparing the input, and {workers} CPU cores are free for it.",
            site.call_site,
            "host code",
            when="has workers" if has_workers else _identify_case(step),
            values={"workers": workers},
            code=site.code,
            # Only a framework's input is known to come in batches that workers can make.
            best_case=bool(has_workers) or not step.framework,
        )


def _identify_case(step: StepContext) -> str:
    """PyTorch's profiler records a range for every DataLoader, so its absence there is evidence."""
    if find_loader_intervals(step.view).total or step.framework is not TORCH:
        return ""
    return "no loader" if step.has_operators else "unknown"
