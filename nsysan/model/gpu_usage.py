"""Which GPUs a run used, and which processes and threads drove each."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.kernels import KernelClass, find_kernel_class
from nscommon.profile import Profile
from nscommon.units import format_time, pluralize
from nsysan.model.arrays import NONE, get_category_codes
from nsysan.model.gpu.operations import get_gpu_operations
from nsysan.model.host.calls import get_host_calls, get_launched_operations
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.host.threads import get_thread_table
from nsysan.model.intervals import Mask, get_bounds

_MAX_MINOR_SHARE = 0.01
"""A GPU is minor below this share of the busiest GPU's time and of its operation count."""
_MAX_MINOR_COUNT = 10
"""This operation count is minor however short the run."""

_WARN_MINOR_GPU = register_warning_code(
    "minor_gpu", "A GPU ran negligible work, and is left out of the averages."
)


@memoize
def _summarize_usage(profile: Profile) -> pd.DataFrame:
    """Return the operation `count` and `time_ns` per process and GPU."""
    work = get_gpu_operations(profile)
    starts, ends = get_bounds(work)
    durations = pd.Series(ends - starts).groupby([work["pid"], work["device"]])
    return pd.DataFrame({"count": durations.size(), "time_ns": durations.sum()})


def find_minor_gpus(profile: Profile) -> list[int]:
    """Return the GPUs with negligible work, such as one stray copy, and with no collective."""
    use, work = _summarize_usage(profile).groupby("device").sum(), get_gpu_operations(profile)
    few = use["count"] <= max(_MAX_MINOR_SHARE * use["count"].max(), _MAX_MINOR_COUNT)
    return [
        gpu
        for gpu in use.index[
            few & (use["time_ns"] < _MAX_MINOR_SHARE * use["time_ns"].max())
        ].tolist()
        if KernelClass.COMMUNICATION
        not in map(find_kernel_class, work["name"][work["device"] == gpu].unique())
    ]


def warn_minor_gpus(profile: Profile, minor: Mapping[int, str]) -> Iterator[AnalysisWarning]:
    """Yield one warning that the barely used GPUs in `minor` are excluded, if any."""
    if minor:
        use = _summarize_usage(profile).groupby("device").sum().loc[list(minor)].sum()
        subject = f"GPU{'s' * (len(minor) > 1)} {', '.join(map(str, minor))}"
        yield _WARN_MINOR_GPU(
            f"Left out: {subject}, with only {pluralize(use['count'], 'operation')} of "
            f"{format_time(use['time_ns'])} in total.",
            f"To see it, give --device {next(iter(minor))}. If it is not meant to be used, choose "
            "the GPU before the first CUDA call, or set CUDA_VISIBLE_DEVICES.",
        )


def find_gpu_processes(profile: Profile, gpu: int) -> list[int]:
    """Return the processes that use `gpu`; those with negligible work only if there is no other."""
    time_ns = _summarize_usage(profile)["time_ns"]
    shares = (time_ns / time_ns.groupby("pid").transform("max").clip(lower=1)).xs(
        gpu, level="device"
    )
    users: list[int] = shares.index[shares >= _MAX_MINOR_SHARE].tolist() or shares.index.tolist()
    return users


def mark_gpu_processes(profile: Profile, gpu: int, pids: object) -> Mask:
    """Return a mask of the `pids` that use `gpu`, or are unknown."""
    users = find_gpu_processes(profile, gpu)
    return np.isin(np.asarray(pids), [*users, NONE]) | (NONE in users)


def mark_gpu_threads(profile: Profile, gpu: int) -> Mask:
    """Return a mask of the threads whose process uses `gpu`, less those that only drive other GPUs.

    The extra last entry is for NONE.
    """
    work, table = get_launched_operations(profile), get_thread_table(profile)
    threads = work["thread"].to_numpy()
    elsewhere = np.zeros(len(table) + 1, bool)
    elsewhere[threads] = True
    elsewhere[concatenate(threads[work["device"].to_numpy() == gpu], NONE)] = False
    return mark_gpu_processes(profile, gpu, table.pids) & ~elsewhere


def mark_gpu_calls(profile: Profile, gpu: int | None) -> Mask:
    """Return a mask of the host calls made for `gpu`; all calls if it is None."""
    calls, work = get_host_calls(profile), get_launched_operations(profile)
    if gpu is None:
        return np.ones(len(calls), bool)
    mask: Mask = concatenate(mark_gpu_threads(profile, gpu)[calls["thread"].to_numpy()], False)
    launches = work["call"].to_numpy()
    mask[launches] = False
    mask[launches[work["device"].to_numpy() == gpu]] = True
    return mask[:-1]


def select_gpu_ranges(profile: Profile, gpu: int | None) -> pd.DataFrame:
    """Return the NVTX ranges of `gpu`, or all if it is None, with their original index.

    Another GPU's thread can open a range for the whole process, such as the step. That range is
    included, unless this GPU's threads have one of the same name.
    """
    ranges = get_nvtx_ranges(profile)
    if gpu is None or ranges.empty:
        return ranges
    is_gpu_thread, series = (
        mark_gpu_threads(profile, gpu)[ranges["thread"].to_numpy()],
        get_category_codes(ranges["series"]),
    )
    shared = mark_gpu_processes(profile, gpu, ranges["pid"]) & ~np.isin(
        series, series[is_gpu_thread]
    )
    return ranges[is_gpu_thread | shared]
