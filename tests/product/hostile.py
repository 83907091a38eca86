"""A profile in which every name is an injection payload."""

from tests.support.builder import MS, US, NsysTrace

HOSTILE = "=1+1 <script>alert(1)</script><img src=x onerror=alert(2)>\"\x1b[2J[bold]$x$ | '; DROP--"


def write_hostile_profile(directory):
    trace = NsysTrace(directory)
    trace.tables["TARGET_INFO_GPU"][0]["name"] = HOSTILE
    for step in range(6):
        start = (step + 1) * MS
        trace.add_range(HOSTILE, start, start + 900 * US)
        trace.add_allocation(start + 1, 1000, address=step)
        trace.add_event_call("cudaEventRecord", 1, start + 1, start + US, stream=7)
        trace.add_call(HOSTILE, start + 2 * US, start + 300 * US)
        trace.add_kernel(
            start + 400 * US,
            start + 500 * US,
            HOSTILE + "x" * 300,
            launch=(start + 390 * US, start + 395 * US),
        )
        trace.add_event_call("cudaEventRecord", 2, start + 396 * US, start + 397 * US, stream=7)
        trace.add_event_call("cudaEventSynchronize", 2, start + 398 * US, start + 501 * US)
    return trace.save("<img src=x onerror=alert(3)>.sqlite")


def list_commands(profile):
    """Every analysis of one timeline."""
    simple = ["utilization", "idle", "events", "launches", "ranges", "memory", "summary", "report"]
    return [
        *([command, profile] for command in simple),
        ["throughput", profile, "--kernel", "*", "--flops", "1e6", "--bytes", "1MB"],
        ["compare", "--before", profile, "--after", profile],
    ]
