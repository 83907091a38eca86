from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nscommon.kernels import KernelClass, classify_kernel
from nsysan.model.gpu.peaks import get_gpu_peaks
from nsysan.model.operators.flops import ELEMENT_BYTES
from nsysan.optimizations.decodes import find_replayed_decodes
from nsysan.optimizations.registry import Effort, Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Scale

_DEFAULT_RIDGE_TOKENS = 150
"""The token count from which a matmul is compute-bound, if its dtype or the GPU is unknown."""


@register_optimization(
    name="kv_cache",
    code="no_kv_cache",
    fixes=[
        Fix(
            "Keep each layer's keys and values, and pass only the new token. In Transformers",
            "out = model(new_token, past_key_values=out.past_key_values, use_cache=True)",
        )
    ],
    risk="The cache takes memory for each token of each request.",
    instead_of=("tf32", "mixed_precision", "fused_attention"),
    explains=("cuda_graph", "stable_shapes", "pad_shapes"),
    effort=Effort.REWRITE,
)
def detect_missing_kv_cache(step: StepContext) -> Iterator[Proposal]:
    """The model recomputes the whole sequence for each new token."""
    if not (decodes := find_replayed_decodes(step)) or not decodes.server.recomputes:
        return
    tokens = decodes.server.iterations["tokens"]
    # Each request has one token more than in the pass before.
    requests = max(int(tokens.diff()[decodes.replayed.index].fillna(1).median()), 1)
    length = np.maximum(decodes.get_iteration_column("tokens").fillna(1).to_numpy(), requests)
    # A matmul still reads its weights, which takes as long as computing on some tokens.
    reading = np.maximum(_compute_ridge_tokens(step), requests)
    factors = np.where(step.select_class(KernelClass.MATMUL), reading, requests) / length
    min_factors = get_cost("smallest_kernel_ns") / np.maximum(step.durations, 1)
    mask, call_site = decodes.is_decode & step.is_kernel, step.locate_operations(decodes.is_decode)
    yield Proposal(
        "Each token recomputes the whole sequence",
        f"The model's input grows from {tokens.min():,} to {tokens.max():,} tokens, "
        f"where {requests:,} would do. The decodes' kernels take "
        f"{step.format_duration(step.sum_time_ns(mask))}{call_site}, and longer with each token.",
        [
            Scale(mask, np.minimum(factors + min_factors, 1)),
        ],
        "A decode's matmuls then take as long as reading their weights.",
        call_site,
        "KV cache",
        is_risk=True,
        reduces_work=True,
    )


def _compute_ridge_tokens(step: StepContext) -> NDArray[np.float64]:
    """Return, for each matmul, the token count at which its FLOPs take as long as reading its
    weights.
    """
    peaks = get_gpu_peaks(step.view.profile, step.view.gpus[0])

    def count_tokens(name: str) -> float:
        kind = classify_kernel(name).input_type
        if kind and kind in peaks.flops and peaks.memory_bytes_per_second:
            return ELEMENT_BYTES[kind] * peaks.flops[kind] / 2 / peaks.memory_bytes_per_second
        return _DEFAULT_RIDGE_TOKENS

    return np.array([count_tokens(name) for name in step.names])[step.name_codes]
