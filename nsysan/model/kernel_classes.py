"""GPU time by category: a kernel class, or `transfer`."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize, persist
from nscommon.kernels import Framework, KernelClass, detect_framework, find_kernel_class
from nscommon.kernels.classification import load_patterns as kernel_patterns
from nscommon.patterns import find_matching_kernels
from nscommon.profile import Profile
from nsysan.model.arrays import get_category_codes, iter_batches, map_batches
from nsysan.model.gpu.operations import OperationKind, get_gpu_operations
from nsysan.model.intervals import Indices, Intervals, Times, get_bounds, iter_groups, sum_by
from nsysan.model.view import View, get_operations

TRANSFER = "transfer"
CATEGORIES = (*map(str, KernelClass), TRANSFER)
_PRECEDENCE = np.array(
    [{KernelClass.COMMUNICATION: 2, TRANSFER: 3}.get(name, 1) for name in CATEGORIES], np.int8
)
"""Per category. Time in which operations overlap counts for the lowest value."""


@memoize
def _classify_names(profile: Profile) -> NDArray[np.int8]:
    """Return the index into `CATEGORIES` of each distinct GPU operation name."""
    names = get_gpu_operations(profile)["name"].cat.categories
    return np.array([CATEGORIES.index(find_kernel_class(name)) for name in names], np.int8)


def persist_per_classification[**P, T](
    function: Callable[Concatenate[View, P], T],
) -> Callable[Concatenate[View, P], T]:
    """`persist` for a result that also depends on the user's step pattern and kernel classes."""
    return persist(function, _get_classification_key)


def _get_classification_key(view: View) -> object:
    """Return a cache key of the step pattern, kernel patterns and resulting classes."""
    patterns = [
        (p.value, p.expression.pattern) for patterns in kernel_patterns().values() for p in patterns
    ]
    return view.step, patterns, _classify_names(view.profile).tobytes()


def mark_as_collectives(profile: Profile, patterns: Sequence[str]) -> None:
    """Put the kernels that match `patterns` in the class `communication`. Call it before
    analyses.
    """
    names = get_gpu_operations(profile)["name"].cat.categories
    matching_names = [
        name for pattern in patterns for name in find_matching_kernels(names, pattern)
    ]
    _classify_names(profile)[names.isin(matching_names)] = CATEGORIES.index(
        KernelClass.COMMUNICATION
    )


def copy_classes(part: Profile, whole: Profile) -> None:
    """Copy the kernel classes, with the user's overrides, from profile `whole` to `part`."""
    part_names, names = (get_gpu_operations(each)["name"].cat.categories for each in (part, whole))
    _classify_names(part)[:] = _classify_names(whole)[names.get_indexer(part_names)]


def classify_operations(profile: Profile, work: pd.DataFrame) -> "pd.Categorical[str]":
    """Return the category of each row of `work`."""
    result = map_batches(_classify_names(profile).take, get_category_codes(work["name"]))
    result[work["kind"].to_numpy() == OperationKind.TRANSFER] = CATEGORIES.index(TRANSFER)
    return pd.Categorical.from_codes(result, pd.Index(CATEGORIES), validate=False)


def sum_busy_by_category(view: View, times: Intervals) -> "pd.Series[float]":
    """Return the busy time within `times` per category, averaged over the GPUs.

    Overlapping time counts once: for the kernels of the busiest stream, then other kernels, then
    collectives, then transfers. Among equals it counts for the one that started first.
    """
    work, totals = get_operations(view), np.zeros(len(CATEGORIES))
    starts, ends = get_bounds(work)
    kinds = np.asarray(classify_operations(view.profile, work).codes, np.int8)
    for _, device_rows in iter_groups(work["device"].to_numpy()):
        levels, remaining = _rank_by_precedence(work, kinds, device_rows), times
        for level in np.flatnonzero(np.bincount(levels)).tolist():
            level_rows = device_rows[levels == level]
            reach = starts[level_rows[0]]
            for rows in (level_rows[batch] for batch in iter_batches(len(level_rows))):
                reached = np.maximum.accumulate(concatenate(reach, ends[rows]))
                since, reach = np.maximum(starts[rows], reached[:-1]), reached[-1]
                totals += sum_by(
                    kinds[rows], remaining.measure_overlap(since, reached[1:]), len(CATEGORIES)
                )
            if level < levels.max():
                # Only the time of later levels is still needed, which keeps the set small.
                remaining &= Intervals.from_frame(work, device_rows[levels > level])
                remaining -= Intervals.from_frame(work, level_rows)
    return pd.Series(totals / len(view.gpus), CATEGORIES)


def _rank_by_precedence(
    work: pd.DataFrame, kinds: NDArray[np.int8], rows: Indices
) -> NDArray[np.int8]:
    """Return 0 for kernels on the busiest stream, 1 for others, 2 for collectives, 3 for copies."""
    levels, (starts, ends) = _PRECEDENCE[kinds[rows]], get_bounds(work)
    streams = pd.factorize(work["stream"].to_numpy()[rows])[0]
    lengths = map_batches(lambda batch: ends[batch] - starts[batch], rows) * (levels == 1)
    levels[(levels == 1) & (streams == np.bincount(streams, lengths).argmax())] = 0
    return levels


def is_distributed_torch(profile: Profile) -> bool:
    """Return True if PyTorch ran collectives, as DistributedDataParallel does."""
    collective = CATEGORIES.index(KernelClass.COMMUNICATION)
    return identify_framework(profile) is Framework.PYTORCH and collective in _classify_names(
        profile
    )


@memoize
def identify_framework(profile: Profile) -> Framework | None:
    """Return the framework whose kernels ran, or whose profiler recorded the trace."""
    result = detect_framework(get_gpu_operations(profile)["name"].cat.categories)
    if profile.metadata.is_xla:
        return result if result is Framework.TENSORFLOW else Framework.JAX
    return result or (Framework.PYTORCH if len(profile.frame("operators", "start_ns")) else None)


def sum_exposed_by_category(
    starts: Times, ends: Times, category_codes: NDArray[Any], weights: NDArray[Any]
) -> NDArray[Any]:
    """Return the weighted busy time per category of one GPU's operations, without overlap.

    Overlapping time goes to compute, then to collectives, then to transfers, and within each of
    these to the operation that started first.
    """
    exposed, covered = np.zeros(len(starts), np.int64), Intervals.from_bounds()
    order = np.argsort(starts, kind="stable")
    for _, indices in iter_groups(_PRECEDENCE[category_codes[order]]):
        rows = order[indices]
        reached = np.maximum.accumulate(concatenate(starts[rows[0]], ends[rows]))
        since, until = np.maximum(starts[rows], reached[:-1]), reached[1:]
        exposed[rows] = np.maximum(until - since, 0) - covered.measure_overlap(since, until)
        covered |= Intervals.from_bounds(starts[rows], ends[rows])
    return np.bincount(category_codes, exposed * weights, len(CATEGORIES))
