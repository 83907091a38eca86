import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from nscommon.kernels import KernelClass, Library
from nscommon.units import format_time, pluralize
from nsysan.model.arrays import NONE
from nsysan.model.idle.launch_bound import MIN_GAP_COUNT
from nsysan.model.intervals import Intervals
from nsysan.model.serving.decode import GraphUse, classify_graph_use
from nsysan.model.serving.labels import Engine, Phase
from nsysan.model.steps.loop import get_host_intervals
from nsysan.optimizations.decodes import Decodes, find_decodes
from nsysan.optimizations.registry import (
    ACCELERATE,
    ANY_CASE,
    CUPY,
    JAX,
    LIGHTNING,
    TF,
    TORCH,
    TRAINER,
    Effort,
    Fix,
    NotApplicableError,
    Proposal,
    create_setting_fixes,
    load_optimizations,
    register_optimization,
)
from nsysan.optimizations.rules.batch_operations import find_readback_loops
from nsysan.optimizations.step import StepContext, format_mean_count
from nsysan.optimizations.waits import WaitReason, classify_waits
from nsysan.replay.edits import DropWaits, LaunchAsGraph
from nsysan.replay.sites import find_allocations, find_pauses, is_still_allocating, union_by_thread

_MIN_SHAPE_SHARE = 0.2
"""Steps of one shape justify a graph from this share of all steps."""
_MAX_DISPATCH_NS = 200_000
"""A host that takes longer per launch also does work that a graph may not replace."""
_CAPTURE = "After three warm-up steps, capture the step once, and replay it on each new input"
_WITH_COLLECTIVES = (
    " Its collectives must be captured too, on every rank. DistributedDataParallel must then be "
    "made on a side stream, and run 11 steps first."
)
_IN_PYTORCH = (
    "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # once\n"
    "    out = step(static_input)\n"
    "static_input.copy_(batch); graph.replay()  # in each step"
)
_THROUGH_COMPILER = "Let the compiler capture the model as CUDA graphs"
_COMPILE_TO_GRAPHS = 'model = torch.compile(model, mode="reduce-overhead")'
_CAPTURE_BLOCKERS = {
    WaitReason.SHAPE: "a tensor's shape depends on the data, as after nonzero() or a boolean index",
    WaitReason.OPERATOR: "one of PyTorch's operators, or the optimizer, waits for the GPU",
}
_RENAMED = "Before 0.5.14 the flag is --cuda-graph-max-bs."


@register_optimization(
    name="cuda_graph",
    code="launch_bound",
    fixes=[
        Fix(_CAPTURE, _IN_PYTORCH, TORCH),
        Fix(
            f"{_CAPTURE}. Warm up on a side stream, and give an Adam or AdamW capturable=True",
            _IN_PYTORCH,
            TORCH,
            "training",
        ),
        Fix(
            "Capture the decode once for each batch size, and read the tokens after each replay",
            "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # once, after warm-up\n"
            "    logits = model(static_tokens)\n"
            "static_tokens.copy_(tokens); graph.replay()  # in each decode",
            TORCH,
            "server",
        ),
        Fix(
            "Start vLLM without --enforce-eager, and with its default cudagraph_mode.", when="vllm"
        ),
        Fix(
            "Capture larger batches too. From vLLM 0.36, prefer "
            """--compilation-config '{{"max_decode_cudagraph_capture_requests": {requests}}}'. """
            "Any version takes the size in tokens, draft tokens included",
            "--max-cudagraph-capture-size {tokens}",
            when="vllm larger",
        ),
        Fix(
            "Capture whole decodes, if the attention backend allows it. Start vLLM with",
            """--compilation-config '{{"cudagraph_mode": "FULL_AND_PIECEWISE"}}'""",
            when="vllm piecewise",
        ),
        Fix(
            "Start SGLang without --disable-decode-cuda-graph or --cuda-graph-backend-decode "
            f"disabled. If you gave neither, raise --cuda-graph-max-bs-decode. {_RENAMED}",
            when="sglang",
        ),
        Fix(
            f"Capture larger batches too. {_RENAMED} Start SGLang with",
            "--cuda-graph-max-bs-decode {requests}",
            when="sglang larger",
        ),
        Fix(
            "Capture the step once on a separate stream, with its results written in place",
            "with (stream := cupy.cuda.Stream(non_blocking=True)):  # once\n"
            "    stream.begin_capture(); step(); graph = stream.end_capture()\n"
            "graph.launch()  # in each step",
            CUPY,
        ),
        Fix(
            "Capture the launches once as a CUDA graph, between cudaStreamBeginCapture and "
            "cudaStreamEndCapture, and replay it",
            "cudaGraphLaunch(graph_exec, stream);",
        ),
        Fix(_THROUGH_COMPILER, _COMPILE_TO_GRAPHS, TORCH, "compiler", "model"),
        Fix(
            f"{_THROUGH_COMPILER}, before trainer.fit(model)",
            _COMPILE_TO_GRAPHS,
            LIGHTNING,
            ANY_CASE,
            "model",
        ),
        *create_setting_fixes(
            _THROUGH_COMPILER,
            trainer='torch_compile_mode="reduce-overhead"',
            accelerate='dynamo_plugin=TorchDynamoPlugin("inductor", "reduce-overhead")',
        ),
    ],
    risk="A graph has fixed shapes, takes memory, and skips the host code between its launches.",
    for_engines=True,
    effort=Effort.RESTRUCTURE,
    injection="cuda_graph",
    injected_case="compiler",
)
def detect_launch_bound_steps(step: StepContext) -> Iterator[Proposal]:
    """The host launches more slowly than the GPU runs, and the launches can be captured."""
    if not step.is_sequential:
        return
    if (server := find_decodes(step)) and server.server.engine:
        yield from _detect_eager_decodes(step, server)
        return
    if step.framework in (JAX, TF):
        raise NotApplicableError("XLA chooses by itself what to launch as a graph")
    if 2 * step.sum_per_step(step.in_graph) > step.sum_per_step(step.is_kernel):
        raise NotApplicableError("most kernels run in a graph already")
    if server and server.is_in_graph(step):
        raise NotApplicableError("the decodes run in a graph already")
    if (
        step.framework is CUPY
        and step.select_kernels(
            lambda k: k.library is Library.CUBLAS or k.kernel_class is KernelClass.MATMUL
        ).any()
    ):
        raise NotApplicableError("CuPy raises an error on a cuBLAS call during a capture")
    uses_compiler = step.training_framework in (TRAINER, LIGHTNING, ACCELERATE)
    run, calls, steps = step.replay, classify_waits(step), _select_static_steps(step)
    if steps.empty:
        return
    calls = calls[calls["step"].isin(steps.index)]
    for wait_reason, reason in _CAPTURE_BLOCKERS.items():
        if 2 * calls["step"][calls["reason"] == wait_reason].nunique() > len(steps):
            raise NotApplicableError(reason)
    # Plain CUDA can have a graph between each two waits. A framework's step is captured whole.
    inner = calls["inner"] & (step.framework is not None) | (
        calls["reason"] == WaitReason.BLOCKING_LAUNCH
    )
    scales = (calls["reason"] == WaitReason.SCALER) & (not uses_compiler)
    # The compiler ends a graph at each wait, and leaves the optimizer outside.
    inner &= (calls["reason"] != WaitReason.ALLOCATION) & ~scales & (not uses_compiler)
    if inner.any() and (loop := find_readback_loops(step) > 0).any() and not _has_debug_mode(step):
        reads = format_mean_count(step.sum_per_step(loop & step.follows_wait))
        raise NotApplicableError(f"a loop inside each step reads {reads} values back")
    is_small = run.loop.steady["operation_count"].median() < MIN_GAP_COUNT
    step_ends = steps["host_end_ns"][: 0 if is_small else None]
    breaks = Intervals.from_frame(
        calls[~inner & ~scales & (calls["reason"] != WaitReason.ALLOCATION)]
    )
    breaks |= Intervals.from_frame(find_pauses(step.view)) | Intervals.from_bounds(
        step_ends - 1, step_ends
    )
    if uses_compiler:
        breaks |= Intervals.union_all(step.find_dispatch_times(step.is_update).values())
    if server:
        prompts = server.server.select_phases(Phase.PREFILL, Phase.MIXED)
        breaks |= Intervals.from_bounds(prompts["host_start_ns"], prompts["host_end_ns"])
    regions, starts = (
        get_host_intervals(steps) - breaks,
        step.operations["call_start_ns"].to_numpy(),
    )
    launched = ~step.in_graph & (step.operations["call"] != NONE).to_numpy()
    counts = np.diff(
        np.searchsorted(np.sort(starts[launched]), [regions.starts, regions.ends]), axis=0
    )
    regions = regions.select_intervals(counts[0] >= MIN_GAP_COUNT)
    if not (count := step.sum_per_step(mask := launched & regions.contains_times(starts))):
        return
    spans = (run.steps[column].to_numpy() for column in ("host_from_ns", "host_end_ns"))
    host_ns = (
        (regions & Intervals.from_frame(run.host)).measure_overlap(*spans) * run.steps["weight"]
    ).sum()
    call_site, graphs = step.locate_operations(mask), round(len(regions) / len(steps))
    noun, each = ("decode", server.count) if server and run.loop.is_server_loop else ("step", 1)
    needs = _list_prerequisites(
        step, regions, waits_inside=2 * calls["step"][inner].nunique() > len(steps)
    )
    needs += ("fused_optimizer",) * bool(scales.any())
    yield Proposal(
        "Launching too slowly to fill the GPU"
        if host_ns > step.sum_time_ns(mask)
        else "Launches leave small gaps",
        f"A {noun} makes {pluralize(round(count / each), 'launch', 'launches')}{call_site}. "
        "Under the profiler, "
        f"each takes {format_time(host_ns / count)} on the host and "
        f"{format_time(step.sum_time_ns(mask) / count)} on the GPU, on average."
        + f" Waits and host work split them into {graphs:,} parts, which need a graph each."
        * (graphs > 1)
        + " One graph must capture many steps." * bool(is_small)
        + _WITH_COLLECTIVES
        * bool((mask & step.select_class(KernelClass.COMMUNICATION)).any() and not uses_compiler),
        [LaunchAsGraph(regions), DropWaits(union_by_thread(calls[inner]))],
        "The same kernels run in each step, and the host code between them can be skipped."
        + " The synchronizations inside it are in your code, not in a library, and can be removed."
        * ("fewer_syncs" in needs),
        call_site,
        "kernel launches",
        when="server" if server else "training" * step.is_training,
        needs=needs,
        best_case=host_ns > _MAX_DISPATCH_NS * count or "fewer_syncs" in needs,
    )


def _detect_eager_decodes(step: StepContext, decodes: Decodes) -> Iterator[Proposal]:
    """Propose the flag with which a serving engine captures the model's part of more decodes."""
    each = decodes.server.iterations
    use, is_decode = classify_graph_use(each), each["phase"] == Phase.DECODE
    eager, case = each[is_decode & (use == GraphUse.NONE)], ""
    if eager.empty and decodes.server.engine is Engine.VLLM:
        eager, case = each[is_decode & (use == GraphUse.PIECEWISE)], " piecewise"
    elif (use != GraphUse.NONE).any():
        captured, case = each["requests"][is_decode & (use != GraphUse.NONE)], " larger"
        eager = eager[eager["requests"] > captured.to_numpy().max(initial=0)]
    mask = np.isin(decodes.iteration, eager.index) & decodes.in_model
    if not step.sum_per_step(mask):
        raise NotApplicableError(
            "the decodes run in a graph already" if decodes.count else "there are no decodes"
        )
    regions, max_size = decodes.find_launch_intervals(step, mask), int(eager["requests"].max())
    which = (
        f" of more than {captured.max():,} requests" if case == " larger" and len(captured) else ""
    )
    yield Proposal(
        "Decodes run as piecewise graphs"
        if case == " piecewise"
        else "Decodes run without a graph",
        f"A decode{which} makes {eager['launches'].median():,.0f} launches. Under the profiler, "
        f"the model's launches take {format_time(decodes.measure_launch_time_ns(step, mask))} on "
        f"the host and {format_time(step.durations[mask].sum() / len(regions))} on the GPU.",
        [LaunchAsGraph(regions)],
        "One graph captures the model. Scheduling and sampling are unchanged.",
        subject="kernel launches",
        when=f"{decodes.server.engine}{case}",
        values={"requests": max_size, "tokens": _compute_vllm_capture_size(eager)},
    )


def _compute_vllm_capture_size(decodes: pd.DataFrame) -> int:
    """Return the smallest --max-cudagraph-capture-size with which vLLM captures all `decodes`.

    vLLM captures multiples of 8 tokens, or of 16 above 256. It rounds each size up to whole
    requests, and drops it if it then exceeds the maximum.
    """

    def round_up(token_count: int, multiple: int | None = None) -> int:
        multiple = multiple or (8 if token_count <= 256 else 16)
        return math.ceil(token_count / multiple) * multiple

    requests = decodes["requests"].clip(lower=1)
    tokens_per_request = max(math.ceil((decodes["tokens"] / requests).max()), 1)
    size = round_up(int(requests.max()) * tokens_per_request)
    return round_up(round_up(size, tokens_per_request))


def _select_static_steps(step: StepContext) -> pd.DataFrame:
    """Return the replayed steps that run the same kernels on the same grids as many others.

    For a server these are the decodes, which get one graph per batch size.
    """
    if step.replay.loop.is_server_loop:
        return step.replay.steps[step.replay.steps["phase"] == Phase.DECODE]
    grids = np.nan_to_num(
        step.get_kernel_column("grid_x")
        * step.get_kernel_column("grid_y")
        * step.get_kernel_column("grid_z")
    )
    shapes = (
        pd.Series((step.name_codes + 1) * grids * step.is_kernel).groupby(step.step_indices).sum()
    )
    alike = shapes.map(shapes.value_counts())
    common = shapes.index[alike >= max(_MIN_SHAPE_SHARE * len(shapes), min(len(shapes), 2))]
    if common.empty:
        raise NotApplicableError("its kernels or their shapes change from step to step")
    return step.replay.steps.loc[common]


def _has_debug_mode(step: StepContext) -> bool:
    """Return whether the `debug_mode_off` rule makes any proposal for this step."""
    return bool(load_optimizations()["debug_mode_off"].detect(step))


def _list_prerequisites(
    step: StepContext, regions: Intervals, *, waits_inside: bool
) -> tuple[str, ...]:
    """Return the optimizations that must come first, since a capture fails on a wait or an
    allocation.
    """
    needs = []
    if waits_inside:
        needs.append("debug_mode_off" if _has_debug_mode(step) else "fewer_syncs")
    if (
        is_still_allocating(step.view)
        and (Intervals.from_frame(find_allocations(step.view)) & regions).total
    ):
        needs.append("keep_memory")
    return tuple(needs)
