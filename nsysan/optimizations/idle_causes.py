"""The advice for each cause of idle time that no optimization covers."""

from collections.abc import Mapping
from dataclasses import dataclass

from nscommon.diagnostics import register_finding_code
from nsysan.model.idle.causes import IdleCause
from nsysan.model.intervals import Intervals
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Edit, Floor, Save

ONE_TIME_COSTS = {
    "startup": "start-up",
    "module_load": "loading code",
    "first_launches": "loading code",
    "shutdown": "shutdown",
}
"""The causes that a program pays once, however long it runs, with their labels."""
UNFIXABLE_CAUSES = (*ONE_TIME_COSTS, IdleCause.PROFILER, IdleCause.LOST_RECORDS)
IDLE_TIME_ASSUMPTION = "That idle time disappears entirely."


def remove_idle_time(step: StepContext, time_ns: float) -> list[Edit]:
    """Return the edits that take up to `time_ns` off a step, but never go below its busy time."""
    busy_ns = (
        Intervals.from_frame(step.operations).total
        / max(int(step.durations.sum()), 1)
        * step.sum_per_step(step.durations)
    )
    return [
        Save(time_ns * (1 - get_cost("best_case"))),
        Floor(min(busy_ns, step.replay.measured_ns - time_ns)),
    ]


@dataclass(frozen=True)
class Recommendation:
    title: str
    circumstance: str
    next_step: str
    """A format string, in which `{capture}` is the profile's `Capture`."""


RECOMMENDATIONS: Mapping[str, Recommendation] = {
    "startup": Recommendation(
        "Start-up, before any GPU work",
        "before its first work",
        "A process's first CUDA call creates its context, which takes 100 ms or more and is paid "
        "once. For a long-running program, leave it out with --window gpu.",
    ),
    "shutdown": Recommendation(
        "Time after the last GPU work",
        "after its last work",
        "Leave it out with --window gpu, unless the time to finish matters.",
    ),
    "launch_latency": Recommendation(
        "Launch latency",
        "with work already launched that had not begun",
        "Each operation pays a microsecond or more to start: use fewer, larger ones, or a CUDA "
        "graph. Long waits point to another stream's event, or to a GPU shared with other "
        "programs.",
    ),
    "profiler": Recommendation(
        "Profiler overhead",
        "while the profiler blocked the launching thread",
        "This is not the program's cost. Call cudaProfilerStart() after warm-up, and record "
        "with: {capture.steady_state}",
    ),
    "module_load": Recommendation(
        "Loading kernels on first use",
        "while CUDA loaded or compiled code",
        "Warm up before the part that matters, or set CUDA_MODULE_LOADING=EAGER to load at "
        "start-up. Build for this GPU's architecture, so that nothing is compiled at run time.",
    ),
    "allocation": Recommendation(
        "Allocating and freeing memory",
        "while the host allocated or freed memory",
        "Allocate once and reuse the buffers, or take them from a pool with cudaMallocAsync.",
    ),
    "synchronization": Recommendation(
        "Synchronization that drains the GPU",
        "while the host was still inside a synchronizing call",
        "Queue the next work before waiting, and wait less often. In PyTorch, .item(), .cpu() and "
        "printing a tensor all wait.",
    ),
    "copy_call": Recommendation(
        "Host time in copy calls",
        "while the host was inside a copy or memset call",
        "Use pinned memory with cudaMemcpyAsync, and merge small copies.",
    ),
    "launch_call": Recommendation(
        "Host time in launch calls",
        "while the host was inside a launch call",
        "Launch fewer, larger kernels, or replay them as a CUDA graph.",
    ),
    "first_launches": Recommendation(
        "Slow first launches",
        "while the host launched a kernel for the first time, which is when CUDA loads its code",
        "Warm up before the part that matters, or set CUDA_MODULE_LOADING=EAGER to load at "
        "start-up.",
    ),
    "other_api": Recommendation(
        "Host time in other CUDA calls",
        "while the host was inside other CUDA calls",
        "Create streams, events and handles once, outside the loop, and cache the results of "
        "queries.",
    ),
    "mpi": Recommendation(
        "Waiting in MPI",
        "while the host was inside an MPI call",
        "Launch GPU work before the exchange, and overlap the two with MPI_Isend and MPI_Irecv. To "
        "see whether a rank is a straggler, give every rank's profile to nsysan ranks.",
    ),
    "host_callback": Recommendation(
        "Host callbacks block a stream",
        "while a callback from cudaLaunchHostFunc blocked its stream",
        "Shorten the callback, or put it on a separate stream, behind an event.",
    ),
    "os_wait": Recommendation(
        "Sleeping and waiting on the host",
        "while the host slept, or waited for I/O or another thread",
        "Fetch input ahead of time, with more loader workers or prefetching, and remove sleeps "
        "between launches.",
    ),
    "host_code": Recommendation(
        "Host work between launches",
        "while the host ran non-CUDA code",
        "Launch the next GPU work first and do the host work while it runs, or shorten that code; "
        "a CPU profiler will name it.",
    ),
}


for code, advice in RECOMMENDATIONS.items():
    if code not in (IdleCause.STARTUP, IdleCause.SHUTDOWN):  # Registered with `unused_time`.
        register_finding_code(code, f"The GPU was idle {advice.circumstance}.")
