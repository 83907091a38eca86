"""Warnings about what a replay cannot know."""

from collections.abc import Iterator

import numpy as np

from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.kernels import KernelClass
from nscommon.kernels.names import shorten_name
from nscommon.units import format_share, pluralize
from nsysan.model.arrays import NONE
from nsysan.model.host.calls import match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.kernel_classes import classify_operations
from nsysan.model.processes import has_multiple_ranks
from nsysan.model.steps.loop import Loop, get_host_intervals
from nsysan.model.steps.ranges import MIN_STEP_COUNT
from nsysan.model.view import View, get_operations
from nsysan.replay.simulation import Replay

_MIN_TIME_SHARE = 0.05
"""A smaller share of the GPU time cannot move a prediction much."""

_WARN_MISSING_DEPENDENCIES = register_warning_code(
    "missing_dependencies", "The trace lacks launch calls that a replay needs."
)
_WARN_GUESSED_DEPENDENCIES = register_warning_code(
    "guessed_dependencies", "The trace does not say which event a stream waited for."
)
_WARN_WAITS_FOR_OTHER_RANKS = register_warning_code(
    "waits_for_other_ranks", "One rank alone cannot tell waits from transfers.", decisive=True
)
_WARN_CONCURRENT_STEPS = register_warning_code(
    "concurrent_steps", "The steps are requests that run concurrently.", decisive=True
)
_WARN_STEPS_OF_ONE_PROCESS = register_warning_code(
    "steps_of_one_process", "Several processes use the GPUs, and the steps are those of one."
)
_WARN_STEPS_ARE_LAYERS = register_warning_code(
    "steps_are_layers", "What repeats is a model's layers, and not its steps.", decisive=True
)
_LAYER = r"\b(?:layers?|blocks?|h)\.\d"
"""How PyTorch names the modules of a list, in ranges such as FSDP's."""


def find_loop_warnings(view: View, loop: Loop) -> Iterator[AnalysisWarning]:
    """Yield warnings if steps are layers, run concurrently or omit other processes."""
    if layer := _find_step_layers(view, loop):
        yield _WARN_STEPS_ARE_LAYERS(
            f"Each step here is one layer of the model, such as “{shorten_name(layer, 60)}”. The "
            "window contains too few whole steps to find them, so times are for a layer.",
            "Record three whole steps or more.",
        )
    if loop.concurrent:
        threads = pluralize(loop.steps["thread"].nunique(), "thread")
        yield _WARN_CONCURRENT_STEPS(
            f"The {len(loop.steps):,} steps overlap on {threads}. "
            "The step time is the time from one finishing to the next, and not how long each "
            "takes.",
            "If requests arrive at a fixed rate, a change shortens each and leaves this time as it "
            "is. For how long each takes, use nsysan ranges.",
        )
    pids = get_operations(view)["pid"].to_numpy()
    if (pids != loop.pid).mean() > _MIN_TIME_SHARE:
        yield _WARN_STEPS_OF_ONE_PROCESS(
            f"The steps are those of process {loop.pid}, which has the most GPU time. The work of "
            "the other processes is assumed to be unchanged.",
            "Choose another GPU with --device, or compare the processes with nsysan ranks.",
        )


def _find_step_layers(view: View, loop: Loop) -> str:
    """A layer's name, if there are many, and a step holds one, or parts of two."""
    ranges = get_nvtx_ranges(view.profile)
    if view.step is not None or not (mask := match_names(ranges, _LAYER)).any():
        return ""
    ranges = ranges[mask & ranges["pid"].isin([loop.pid, NONE])]
    ranges = ranges[get_host_intervals(loop.steps).contains_times(ranges["start_ns"].to_numpy())]
    layers = ranges["name"].astype(str).str.extract(f"({_LAYER}+)")[0]
    steps = np.searchsorted(loop.steps["host_end_ns"].to_numpy(), ranges["start_ns"], "right")
    if layers.nunique() < MIN_STEP_COUNT or layers.groupby(steps).nunique().median() > 2:
        return ""
    return str(layers.iloc[0])


def find_replay_warnings(replay: Replay) -> Iterator[AnalysisWarning]:
    """Yield loop warnings, then those on missing or guessed dependencies and collectives."""
    view, work = replay.view, replay.operations
    yield from find_loop_warnings(view, replay.loop)
    times = work["duration_ns"] * work["weight"]
    shares = times / max(times.sum(), 1)
    if (unseen := shares[work["call"] == NONE].sum()) > _MIN_TIME_SHARE:
        yield _WARN_MISSING_DEPENDENCIES(
            f"The trace has no launch call for {format_share(unseen)} of the GPU time. The gaps "
            "before that work keep their duration in a replay, whatever the host does.",
            f"For a whole trace: {view.scope.capture.trace}",
        )
    if replay.graph.guessed:
        yield _WARN_GUESSED_DEPENDENCIES(
            f"In {pluralize(replay.graph.guessed, 'wait')} between streams, the trace does not say "
            "which event was awaited. The replay assumes the most recently finished operation, so "
            "a change that reorders the streams may gain more or less than predicted.",
            f"Record with: {view.scope.capture.with_awaited_events}",
        )
    collectives = shares[classify_operations(view.profile, work) == KernelClass.COMMUNICATION].sum()
    if collectives > _MIN_TIME_SHARE:
        yield _WARN_WAITS_FOR_OTHER_RANKS(
            f"Collectives take {format_share(collectives)} of the GPU time. One rank alone cannot "
            "tell their waits from their transfers, so a gain may only become more waiting. The "
            "ranges are wider for that.",
            "Leave out --device, so that the ranks are replayed together."
            if has_multiple_ranks(view.profile) and view.device is not None
            else "Give the profiles of all ranks, recorded over the same steps.",
        )
