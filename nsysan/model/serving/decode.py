"""A server's decodes: their GPU and host work, CUDA graphs, bandwidth limit and delays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.kernels import KernelClass
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.gpu.peaks import get_gpu_peaks
from nsysan.model.host.calls import get_host_calls, get_launched_operations, match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.host.threads import get_thread_table
from nsysan.model.host.waits import mark_blocking_calls
from nsysan.model.intervals import Intervals, get_bounds
from nsysan.model.kernel_classes import classify_operations
from nsysan.model.operators.matmuls import build_matmul_table, find_enclosing_matmuls
from nsysan.model.serving.iterations import ServerIterations
from nsysan.model.serving.labels import Phase
from nsysan.model.serving.passes import is_model
from nsysan.model.view import View, get_operations, get_process_operations

_MIN_MAJORITY = 0.8
_MIN_PIECEWISE_GRAPHS = 3
"""With this many graphs per iteration, they are the pieces between attention kernels."""
_MAX_WAKEUP_NS = 200_000
"""A thread that waits for the GPU resumes within this time."""
_HOST_PHASES: Mapping[str, str] = {
    "scheduling": r"schedule|recv_requests|process_input_requests|get_next_batch_to_run",
    "inputs": r"update_states|prepare_inputs|build_attention_metadata|preprocess|replay_prepare"
    r"|init_forward_metadata|init_new|prepare_inputs_for_generation",
    "sampling": r"sample",
    "outputs": r"bookkeep(?:ing_sync)?|update_from_output|process_batch_result",
    "model": r"model_forward|compute_logits|forward|forward_raw|postprocess|run_batch|model",
}
"""The names of vLLM's and SGLang's functions and ranges. Where they nest, the first counts."""


class DecodePart(StrEnum):
    """What the GPU does during a decode."""

    PRODUCTS = auto()
    ATTENTION = auto()
    SAMPLING = auto()
    """Everything launched after the model's last matmul."""
    COMMUNICATION = auto()
    OTHER_KERNELS = auto()
    GRAPHS = auto()
    """Those that were traced as a whole."""
    IDLE = auto()


class GraphUse(StrEnum):
    NONE = auto()
    WHOLE = auto()
    PIECEWISE = auto()


def label_decode_parts(
    view: View, serving: ServerIterations, iterations: pd.DataFrame
) -> pd.DataFrame:
    """Return the operations of `iterations`, with the columns `iteration` and `part`."""
    owned = serving.mark_operations(iterations)
    work = get_operations(view)[owned].assign(iteration=serving.owner[owned])
    classes = classify_operations(view.profile, work)
    last_product = work["start_ns"].where(is_model(view, work)).groupby(work["iteration"])
    is_graph = work["kind"].to_numpy() == OperationKind.GRAPH
    signs = {
        DecodePart.GRAPHS: is_graph,
        DecodePart.COMMUNICATION: classes == KernelClass.COMMUNICATION,
        DecodePart.SAMPLING: (work["start_ns"] > last_product.transform("max")).to_numpy(),
        DecodePart.PRODUCTS: classes == KernelClass.MATMUL,
        DecodePart.ATTENTION: classes == KernelClass.ATTENTION,
    }
    part = np.select(list(signs.values()), list(map(str, signs)), DecodePart.OTHER_KERNELS.value)
    return work.assign(part=part)


def compute_mean_parts(
    view: View, serving: ServerIterations, iterations: pd.DataFrame
) -> dict[DecodePart, int]:
    """Split the mean iteration by part. Overlapping time counts for the earlier operation."""
    work, times = label_decode_parts(view, serving, iterations), Intervals.from_frame(iterations)
    starts, ends = get_bounds(work)
    reached = np.maximum.accumulate(concatenate(starts[:1], ends))
    exclusive_ns = pd.Series(times.measure_overlap(np.maximum(starts, reached[:-1]), reached[1:]))
    totals = exclusive_ns.groupby(work["part"].to_numpy()).sum() // len(iterations)
    parts = {part: int(totals[part]) for part in DecodePart if part in totals}
    return parts | {DecodePart.IDLE: times.total // len(iterations) - sum(parts.values())}


def summarize_host_phases(view: View, iterations: pd.DataFrame) -> pd.DataFrame:
    """Return the mean host time per engine phase; empty unless stacks or ranges name the phases.

    Columns: `phase`; `host_ns`, without waits for the GPU; `idle_ns`, the GPU's idle part of it.
    """
    thread, calls = int(iterations["thread"].iloc[0]), get_host_calls(view.profile)
    waits = Intervals.from_frame(
        calls, mark_blocking_calls(view.profile) & (calls["thread"] == thread).to_numpy()
    )
    remaining = (
        Intervals.from_bounds(iterations["host_start_ns"], iterations["host_end_ns"]) - waits
    )
    idle = Intervals.from_frame(iterations) - Intervals.from_frame(get_operations(view))
    by_phase = {}
    for phase, times in _iter_phase_intervals(view, thread):
        by_phase[phase], remaining = remaining.split_by(times)
    by_phase = {phase: times for phase, times in by_phase.items() if times.total}
    rows = [
        (phase, times.total // len(iterations), (times & idle).total // len(iterations))
        for phase, times in (by_phase | {"other": remaining}).items()
    ]
    return pd.DataFrame(rows if len(by_phase) > 1 else [], columns=["phase", "host_ns", "idle_ns"])


def _iter_phase_intervals(view: View, thread: int) -> Iterator[tuple[str, Intervals]]:
    """Yield (host phase, its intervals on `thread`), from Python frames and ranges."""
    frames = view.profile.frame("python_frames", "start_ns", "end_ns", "pid", "tid", "name")
    frames = frames[get_thread_table(view.profile).lookup_threads(frames) == thread]
    ranges = get_nvtx_ranges(view.profile)
    ranges = ranges[ranges["thread"] == thread]
    for phase, names in _HOST_PHASES.items():
        pattern = rf"(?i)^(?:_|\w+: )?(?:{names})(?:$|:)"
        yield (
            phase,
            Intervals.union_all(
                Intervals.from_frame(r, match_names(r, pattern)) for r in (frames, ranges)
            ),
        )


def classify_graph_use(iterations: pd.DataFrame) -> "pd.Series[str]":
    """Return the `GraphUse` of each iteration."""
    graphs = iterations["graph_launches"]
    uses = [GraphUse.NONE.value, GraphUse.WHOLE.value]
    # A draft model adds graphs of its own to a whole one.
    whole = (graphs < _MIN_PIECEWISE_GRAPHS) | iterations["attends_in_graph"]
    use = np.select([graphs == 0, whole], uses, GraphUse.PIECEWISE.value)
    return pd.Series(use, iterations.index, str)


def is_scheduler_overlapped(view: View, serving: ServerIterations) -> bool | None:
    """Return whether the host prepares a decode while the previous one runs; None if unknown."""
    decodes = serving.select_phases(Phase.DECODE)
    work = label_decode_parts(view, serving, decodes)
    if work.empty:
        return None
    calls = get_host_calls(view.profile)
    waits = calls[
        mark_blocking_calls(view.profile) & calls["thread"].isin(decodes["thread"]).to_numpy()
    ]
    waiting, by_decode = Intervals.from_frame(waits), work.groupby("iteration")
    # A draft model can keep the GPU busy while the next iteration begins, with no overlap at all.
    half_done = by_decode["end_ns"].median()
    is_before_host_end = half_done < decodes["host_end_ns"][half_done.index]
    if (
        is_before_host_end & waiting.contains_times(half_done.to_numpy(np.int64))
    ).mean() >= _MIN_MAJORITY:
        return False
    if (decodes["start_ns"] > decodes["host_start_ns"]).mean() >= _MIN_MAJORITY:
        return True
    done = by_decode["end_ns"].max().to_numpy()
    return (
        False
        if (waiting.measure_overlap(done - 1, done + _MAX_WAKEUP_NS) > 0).mean() >= _MIN_MAJORITY
        else None
    )


def find_token_delays(serving: ServerIterations) -> pd.DataFrame:
    """Return each time that a prefill delayed the next token of the running requests.

    `index` is the iteration that produced the token, and `gap_ns` the time since the previous one.
    """
    iterations = serving.iterations
    decoding = iterations[iterations["phase"] != Phase.PREFILL]
    since = decoding["end_ns"].shift().fillna(decoding["start_ns"]).astype(np.int64)
    # If only the requests of a prefill decode after it, none was running.
    only_new = decoding["requests"].between(1, iterations["requests"].shift()[decoding.index])
    prompts = (decoding.index.to_series().diff() > 1) & ~only_new | (
        decoding["phase"] == Phase.MIXED
    )
    # After a wait for requests none is running, nor is one when the next call begins.
    waited = iterations["waited_ns"].cumsum()[decoding.index].diff() > 0
    gaps = (decoding["end_ns"] - since).mask(waited, decoding["duration_ns"])
    is_delayed = prompts & (~waited | (decoding["phase"] == Phase.MIXED)) & (not serving.in_calls)
    return gaps[is_delayed].rename("gap_ns").reset_index()


_MIN_SHAPE_COVERAGE = 0.9
"""Shapes give the weights' size only if they cover this share of the matmul time."""


@dataclass(frozen=True)
class DecodeBandwidth:
    """The bytes that a decode reads on one GPU, against the peak bandwidth. Unknown is None."""

    peak_bytes_per_second: float | None
    decode_ns: int | None
    product_ns: int | None
    """The time of a decode's matmuls."""
    cache_bytes: int | None
    weight_bytes: int | None = None
    stated: bool = False
    """Whether the user gave the size of the weights."""
    limit_ns: int | None = None
    """The time that reading the weights and the cache takes at the peak."""
    share: float | None = None
    """That time as a share of the decode's."""
    product_share: float | None = None
    """The share of the peak at which the matmuls read the weights."""

    def with_weights(self, weight_bytes: int, *, stated: bool = False) -> "DecodeBandwidth":
        """Return a copy with `weight_bytes`, and the time limit and shares derived from it."""
        known = replace(self, weight_bytes=weight_bytes, stated=stated)
        if not self.peak_bytes_per_second or not self.decode_ns:
            return known
        ns_per_byte = 1e9 / self.peak_bytes_per_second
        limit_ns = round((weight_bytes + (self.cache_bytes or 0)) * ns_per_byte)
        matmul_share = weight_bytes * ns_per_byte / self.product_ns if self.product_ns else None
        return replace(
            known,
            limit_ns=limit_ns,
            share=limit_ns / self.decode_ns if limit_ns <= self.decode_ns else None,
            product_share=matmul_share if matmul_share and matmul_share <= 1 else None,
        )


def compute_decode_bandwidth(
    view: View, serving: ServerIterations, decode_ns: int | None, parts: Mapping[DecodePart, int]
) -> DecodeBandwidth:
    """Compute it from recorded shapes; those of a prefill, if a CUDA graph hides the decode's."""
    weights, cache = _count_bytes_read(view, serving, Phase.DECODE)
    weights = weights or _count_bytes_read(view, serving, Phase.PREFILL)[0]
    gpu = int(get_process_operations(view, serving.pid)["device"].mode()[0])
    product_ns = (
        parts.get(DecodePart.PRODUCTS) if decode_ns and DecodePart.GRAPHS not in parts else None
    )
    peak = get_gpu_peaks(view.profile, gpu).memory_bytes_per_second
    result = DecodeBandwidth(peak, decode_ns, product_ns, cache)
    return result.with_weights(weights) if weights else result


def _count_bytes_read(
    view: View, serving: ServerIterations, phase: Phase
) -> tuple[int | None, int | None]:
    """Return the bytes of weights and of KV cache that the median iteration of `phase` reads."""
    profile, known = view.profile, build_matmul_table(view.profile).dropna(subset="bytes")
    if known.empty:
        return None, None
    product_of = find_enclosing_matmuls(profile)[
        view.scope.mark_selected_gpus(get_launched_operations(profile))
    ]
    work = label_decode_parts(view, serving, serving.select_phases(phase))
    work = work.assign(product=product_of[work.index], ns=work["end_ns"] - work["start_ns"])
    shaped = work[work["product"].isin(known.index)]
    whole, covered = (rows.groupby("part")["ns"].sum() for rows in (work, shaped))
    is_covered = covered.reindex(whole.index, fill_value=0) >= _MIN_SHAPE_COVERAGE * whole
    if DecodePart.GRAPHS in whole or not is_covered.get(DecodePart.PRODUCTS, False):
        return None, None
    # A prompt's activations can be larger than the weights. A decode's are not.
    operands = ["left_bytes", "right_bytes"] if phase is Phase.DECODE else ["right_bytes"]
    known = known[["cache_bytes"]].assign(weight_bytes=known[operands].max(axis=1))
    matmuls = shaped.drop_duplicates("product").join(known, "product")
    median = matmuls.groupby("iteration")[["weight_bytes", "cache_bytes"]].sum().median()
    has_cache = is_covered.get(DecodePart.ATTENTION, True) and not serving.recomputes
    return int(median["weight_bytes"]) or None, int(median["cache_bytes"]) if has_cache else None
