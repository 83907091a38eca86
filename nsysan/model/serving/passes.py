"""A language model's forward passes, where no range names them.

    layer layer layer argmax copy wait │ layer layer layer argmax copy wait │ …

A pass ends where the host reads the sampled tokens. A loop that keeps its tokens on the GPU ends
a pass with the kernel that samples them.
"""

import json
import re

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.kernels import KernelClass
from nscommon.profile import Profile
from nsysan.model.arrays import NONE, filter_rows, get_category_codes, to_numpy
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import CallKind, get_host_calls, match_names
from nsysan.model.intervals import Indices, Mask, Times, get_bounds, sum_by
from nsysan.model.kernel_classes import classify_operations
from nsysan.model.operators.tree import build_operator_tree
from nsysan.model.serving.labels import Phase
from nsysan.model.view import View

SAMPLER_PATTERN = r"(?i)argmax|multinomial|sampling_?from|(?:greedy|gumbel|rejection|random)_sample"
READBACK_NAME = "Device-to-Host"
_SOFTMAX = r"(?i)soft_?max"
_MIN_PASS_COUNT = 3


def is_attention(view: View, work: pd.DataFrame) -> Mask:
    """Return a mask of the attention kernels, or of the softmax kernels if attention is unfused."""
    fused: Mask = classify_operations(view.profile, work) == KernelClass.ATTENTION
    return fused if fused.any() else match_names(work, _SOFTMAX)


def is_model(view: View, work: pd.DataFrame) -> Mask:
    """Return a mask of the matmuls, attention kernels and opaque graphs."""
    classes = classify_operations(view.profile, work).isin(
        [KernelClass.MATMUL, KernelClass.ATTENTION]
    )
    mask: Mask = classes | (work["kind"].to_numpy() == OperationKind.GRAPH)
    return mask


def find_pass_ends(view: View, work: pd.DataFrame) -> Indices:
    """Return the last operation of each pass, or none. `work` is in launch order."""
    model, reads = is_model(view, work), match_names(work, re.escape(READBACK_NAME))
    graphs, attention = work["kind"].to_numpy() == OperationKind.GRAPH, is_attention(view, work)
    # All that lies between two of the model's kernels shares a number.
    between: Indices = np.cumsum(model, dtype=np.intp)
    after_graph = concatenate(False, graphs[model])[between]
    for closes in (match_names(work, SAMPLER_PATTERN) & ~model | reads & after_graph, reads):
        rows = np.flatnonzero(closes & (between > 0))
        rows = rows[np.diff(between[rows], prepend=0) > 0]
        if len(rows) >= _MIN_PASS_COUNT and _contains_layers(work, rows, attention, graphs):
            return _extend_past_readbacks(work, rows, between, reads)
    return np.arange(0)


def _contains_layers(work: pd.DataFrame, lasts: Indices, attention: Mask, graphs: Mask) -> bool:
    """Return True if the passes repeat attention. An MoE router also samples, but in every
    layer.
    """
    passes = np.searchsorted(lasts, np.arange(len(work)))
    repeats = (
        pd.Series(get_category_codes(work["name"])[attention])
        .groupby(passes[attention])
        .value_counts()
    )
    deep = np.union1d(repeats[repeats > 1].index.get_level_values(0), passes[graphs])
    return bool((repeats > 1).any() and (deep < len(lasts)).sum() > 0.8 * len(lasts))


def _extend_past_readbacks(
    work: pd.DataFrame, rows: Indices, between: Indices, reads: Mask
) -> Indices:
    """Move each pass's end past the device-to-host copies that precede the next pass."""
    read_rows = concatenate(np.flatnonzero(reads), len(work) - 1)
    first = read_rows[np.searchsorted(read_rows, rows)]
    others = concatenate(np.flatnonzero(~reads), len(work))
    last = others[np.searchsorted(others, first)] - 1
    return np.where(reads[first] & (between[first] == between[rows]), last, rows)


def find_host_ends(view: View, work: pd.DataFrame, lasts: Indices) -> Times:
    """Return when each pass's last launch, or the synchronization after it, returned."""
    launches, returns = (work[column].to_numpy() for column in ("call_start_ns", "call_end_ns"))
    calls = get_host_calls(view.profile)
    waits = calls[calls["kind"] == CallKind.SYNCHRONIZATION]
    waits = waits[waits["thread"].isin(work["thread"].iloc[lasts].unique())].sort_values("start_ns")
    starts, ends = (concatenate(times, np.iinfo(np.int64).max) for times in get_bounds(waits))
    wait = np.searchsorted(starts, returns[lasts])
    following = concatenate(launches, ends[-1])[lasts + 1]
    done: Times = np.where(ends[wait] < following, ends[wait], returns[lasts])
    return done.clip(max=following)


def sort_by_launch(work: pd.DataFrame) -> pd.DataFrame:
    """Sort by launch time, dropping the operations that have no launch call."""
    launched = filter_rows(work, work["call"].to_numpy() != NONE)
    return launched.sort_values("call_start_ns", kind="stable")


_BLOCK_PER_TOKEN_PATTERN = (
    r"vectorized_layer_norm_kernel|RowwiseMoments|\brms_norm_kernel|fused_add_rms_norm_kernel"
    r"|::(?:FusedAdd)?RMSNormKernel|reshape_and_cache"
)
"""These kernels run one block for each token of the pass."""
_EMBEDDING_KERNEL = "vectorized_gather_kernel"
"""Also one block per token. It is the embedding if it precedes the first matmul."""
_SMALL_EMBEDDING_KERNEL, _MAX_SMALL_EMBEDDING_TOKENS = "indexSelectSmallIndex", 16
"""PyTorch dispatches this embedding kernel up to this token count."""
_KV_CACHE_PATTERN = r"(?i)decode|paged|kv_?cache|unified_attention|multihead_attention_kernel"
_TOKEN_BYTES = 8
"""PyTorch's argmax gives 64-bit numbers."""
_MAX_DECODE_BATCH = 1024
"""A pass with more tokens is not a decode."""
_PADDING = 8
"""A graph's batch is padded to a multiple of this at most, or to the next power of two."""
_MIN_PREFILL_RATIO, _MIN_SAME_KERNEL_RATIO = 1.25, 3
"""A decode's matmul time barely depends on its batch. A prefill's is the first multiple of it
or more if its attention kernel or graph differs too, and otherwise the second."""


def measure_pass_sizes(
    view: View, work: pd.DataFrame, passes: Indices, ends: Times
) -> pd.DataFrame:
    """Return the `requests`, `tokens` and `read_bytes` of each pass, or NONE.

    `work` is in launch order, and `passes` has the pass of each row.
    """
    count, profile = len(ends), view.profile
    reads = match_names(work, re.escape(READBACK_NAME))
    read_bytes = _take_first_per_pass(
        passes[reads][::-1], _read_column(profile, work[reads], "bytes")[::-1], count
    )
    requests = _count_input_elements(profile, "aten::argmax", 0, slice(-1), work, ends)
    if (reads[1:] & match_names(work, "ArgMaxOps")[:-1]).any():
        whole = (requests == NONE) & (read_bytes % _TOKEN_BYTES == 0)
        requests = np.where(whole, read_bytes // _TOKEN_BYTES, requests)
    tokens = count_tokens(view, work, passes, ends)
    return pd.DataFrame({"requests": requests, "tokens": tokens, "read_bytes": read_bytes})


def count_tokens(view: View, work: pd.DataFrame, passes: Indices, ends: Times) -> Times:
    """Return the tokens of each pass, from the embedding's shape or a kernel's grid, or NONE."""
    count, profile = len(ends), view.profile
    tokens = _count_input_elements(profile, "aten::embedding", 1, slice(None), work, ends)
    counting = match_names(work, _BLOCK_PER_TOKEN_PATTERN) | match_names(
        work, _EMBEDDING_KERNEL
    ) & _mark_before_first_matmul(view, work, passes)
    blocks = _take_first_per_pass(
        passes[counting], _read_column(profile, work[counting], "grid_x"), count
    )
    return np.where(tokens == NONE, blocks, tokens)


def _read_column(profile: Profile, work: pd.DataFrame, column: str) -> Times:
    """Return `column` for `work`: from the transfers if "bytes", else from the kernels."""
    frame = "transfers" if column == "bytes" else "kernels"
    before = sum(len(profile.frame(f, "start_ns")) for f in ("kernels", "graphs"))
    rows = work["row"].to_numpy() - (before if frame == "transfers" else 0)
    values: Times = to_numpy(profile.frame(frame, column)[column])[rows]
    return values


def _take_first_per_pass(passes: Indices, values: Times, count: int) -> Times:
    """Return the first of `values` in each of `count` passes, or NONE if it has none."""
    result = np.full(count + 1, NONE)
    distinct, firsts = np.unique(passes, return_index=True)
    result[distinct] = values[firsts]
    return result[:count]


def _mark_before_first_matmul(view: View, work: pd.DataFrame, passes: Indices) -> Mask:
    """Mark the operations that precede the first matmul of their pass."""
    products = pd.Series(classify_operations(view.profile, work) == KernelClass.MATMUL)
    leading: Mask = ~products.groupby(passes).cummax().to_numpy(bool)
    return leading


def _count_input_elements(
    profile: Profile, name: str, argument: int, dimensions: slice, work: pd.DataFrame, ends: Times
) -> Times:
    """Return, per pass, the product of `dimensions` of an input of its first operator `name`."""
    tree = build_operator_tree(profile)
    tree = tree[(tree["name"] == name) & tree["shape"].notna()]
    tree = tree[tree["thread"].isin(work["thread"].unique())]

    def count_elements(shape: str) -> int:
        try:
            return int(np.prod(json.loads(shape)[argument][dimensions]))
        except (ValueError, TypeError, LookupError, OverflowError):
            return NONE

    values = np.array([count_elements(shape) for shape in tree["shape"]], np.int64)
    return _take_first_per_pass(np.searchsorted(ends, get_bounds(tree)[0]), values, len(ends))


def mark_recomputing_passes(pass_sizes: pd.DataFrame) -> Mask:
    """Return a mask of the passes that process the previous pass's tokens plus one per request."""
    tokens, requests = pass_sizes["tokens"].to_numpy(), pass_sizes["requests"].to_numpy()
    growth = np.diff(tokens, prepend=tokens[0])
    grows = (growth > 0) & (tokens - growth > 0) & (tokens % np.maximum(growth, 1) == 0)
    grows &= (requests == NONE) | (requests == growth)
    grows &= (growth == np.roll(growth, 1)) | (growth == np.roll(growth, -1))
    return grows if 2 * grows.sum() > len(grows) else np.zeros(len(grows), bool)


def classify_phases(
    view: View, work: pd.DataFrame, passes: Indices, pass_sizes: pd.DataFrame
) -> list[Phase]:
    """Return the phase of each pass; empty if none is shown to decode, as in a classifier's
    loop.
    """
    tokens, requests = pass_sizes["tokens"].to_numpy(), pass_sizes["requests"].to_numpy()
    decodes = mark_recomputing_passes(pass_sizes)
    if not decodes.any():
        short = np.isin(
            np.arange(len(pass_sizes)), passes[match_names(work, _SMALL_EMBEDDING_KERNEL)]
        )
        counted = (tokens != NONE) & (requests != NONE)
        one_each = tokens <= np.maximum(2 * requests, requests + _PADDING - 1)
        heavy = _mark_heavy_passes(view, work, passes, len(pass_sizes))
        if short.any():
            heavy |= ~short & (tokens > _MAX_SMALL_EMBEDDING_TOKENS)
        decodes = np.where(counted, one_each, ~heavy) & (tokens <= _MAX_DECODE_BATCH)
        # Varying batch sizes are no evidence: a decode's batch stays constant for a while.
        steady = 2 * (np.diff(tokens[decodes]) == 0).sum() >= decodes.sum() - 1
        shown = (counted | short)[decodes].any() or (steady and not decodes.all())
        if decodes.sum() < 2 or not (shown or match_names(work, _KV_CACHE_PATTERN).any()):
            return []
    return [Phase.DECODE if decode else Phase.PREFILL for decode in decodes]


def _mark_heavy_passes(view: View, work: pd.DataFrame, passes: Indices, count: int) -> Mask:
    """Return a mask of the passes whose matmuls take much longer than those of the lightest."""
    starts, ends = get_bounds(work)
    graphs = work["kind"].to_numpy() == OperationKind.GRAPH
    products = graphs | (classify_operations(view.profile, work) == KernelClass.MATMUL)
    product_ns = sum_by(passes[products], (ends - starts)[products], count + 1)[:count]

    def identify_kernel_sets(mask: Mask) -> Indices:
        """Return an ID per pass, equal for passes that ran the same set of the selected kernels."""
        names = (
            pd.Series(get_category_codes(work["name"])[mask]).groupby(passes[mask]).agg(frozenset)
        )
        return pd.factorize(names.reindex(range(count)))[0]

    # The capture may have begun in the middle of the first pass.
    lightest = 1 + int(product_ns[1:].argmin())
    attention, others = (
        identify_kernel_sets(is_attention(view, work) | graphs),
        identify_kernel_sets(products),
    )
    alike = (attention == attention[lightest]) & (others == others[lightest])
    usual_ns = np.median(
        product_ns[alike & (product_ns < _MIN_SAME_KERNEL_RATIO * product_ns[lightest] + 1)]
    )
    factor = np.where(attention == attention[lightest], _MIN_SAME_KERNEL_RATIO, _MIN_PREFILL_RATIO)
    heavy: Mask = product_ns > factor * usual_ns
    return heavy
