"""A case for each warning and finding about one timeline."""

from functools import cache

import nsysan
from nsysan.analyses.events.timers import TimerCause
from tests.nsysan.analyses.test_events import build_scenario
from tests.nsysan.analyses.test_throughput import write_counters
from tests.resources import get_fixture_path
from tests.support import small_traces as small
from tests.support.builder import MS, PAGEABLE, US, NsysTrace

CASES = {}


def register_case(*codes):
    """Register a function from an empty `NsysTrace` to a result."""

    def register_builder(build):
        CASES.update(dict.fromkeys(codes, lambda directory: build(NsysTrace(directory))))
        return build

    return register_builder


def add_idle_gap(trace):
    """The GPU idles from 2 ms to 10 ms."""
    trace.add_kernel(MS, 2 * MS, launch=(MS - 9 * US, MS - 5 * US))
    trace.add_kernel(10 * MS, 11 * MS, launch=(10 * MS - 9 * US, 10 * MS - 5 * US))
    return trace


def make_idle_case(table, name):
    def analyze_trace(trace):
        getattr(add_idle_gap(trace), table)(name, 2 * MS, 9 * MS)
        return nsysan.idle(trace.load())

    return analyze_trace


for code, table, name in [
    ("allocation", "add_call", "cudaMalloc"),
    ("module_load", "add_call", "cuModuleLoad"),
    ("synchronization", "add_call", "cudaDeviceSynchronize"),
    ("copy_call", "add_call", "cudaMemcpy"),
    ("other_api", "add_call", "cudaStreamCreate"),
    ("os_wait", "add_os_call", "nanosleep"),
    ("profiler", "add_overhead", "CUPTI Buffer flush"),
]:
    register_case(code)(make_idle_case(table, name))


@register_case("host_code", "no_os_trace")
def analyze_host_code(trace):
    return nsysan.idle(add_idle_gap(trace).load())


@register_case("lost_gpu_records")
def analyze_lost_record(trace):
    add_idle_gap(trace).add_call("cudaLaunchKernel", 3 * MS, 3 * MS + US)
    return nsysan.idle(trace.load())


@register_case("launch_call")
def analyze_slow_launch(trace):
    add_idle_gap(trace).add_kernel(20 * MS, 21 * MS, launch=(11 * MS, 20 * MS))
    return nsysan.idle(trace.load())


@register_case("first_launches")
def analyze_slow_first_launch(trace):
    add_idle_gap(trace).add_kernel(20 * MS, 21 * MS, "new", launch=(11 * MS, 20 * MS))
    return nsysan.idle(trace.load())


@register_case("launch_latency")
def analyze_launch_latency(trace):
    add_idle_gap(trace).add_kernel(20 * MS, 21 * MS, launch=(11 * MS, 11 * MS + US))
    return nsysan.idle(trace.load())


@register_case("pageable_copies")
def analyze_pageable_copy(trace):
    add_idle_gap(trace).add_copy(3 * MS, 9 * MS, source=PAGEABLE, launch=(2 * MS, 9 * MS))
    return nsysan.idle(trace.load())


@register_case("launch_bound")
def analyze_tiny_kernels(trace):
    for start in range(0, 500 * US, 10 * US):
        trace.add_kernel(start + 6 * US, start + 7 * US, launch=(start, start + 5 * US))
    return nsysan.launches(trace.load())


@register_case("graph_launches", "graphs_hide_kernels", "unmatched_launches")
def analyze_graph_launches(trace):
    call = trace.add_call("cudaGraphLaunch", 0, 5)
    trace.add_kernel(10, 20, correlation=call)
    trace.add_kernel(20, 30, correlation=call)
    trace.add_graph(40, 50)
    return nsysan.launches(trace.load())


@register_case("startup", "startup_dominates", "gaps", "shutdown", "transfers", "profiler_overhead")
def analyze_unused_time(trace):
    trace.add_call("cudaFree", 0, 9 * MS)
    trace.add_copy(10 * MS, 11 * MS)
    trace.add_overhead("CUPTI Buffer flush", 12 * MS, 16 * MS)
    trace.add_kernel(17 * MS, 18 * MS)
    trace.add_call("cudaDeviceReset", 18 * MS, 20 * MS)
    return nsysan.utilization(trace.load())


@register_case("exposed_communication", "invalid_timestamps")
def analyze_collective(trace):
    trace.add_kernel(10, 20, "ncclDevKernel_AllReduce_Sum_f32_RING_LL")
    trace.add_kernel(30, 20)
    return nsysan.utilization(trace.load())


@register_case("minor_gpu", "stream_overlap")
def analyze_stray_copy_and_dependent_launch(trace):
    trace.add_gpu(1)
    trace.add_copy(0, US, device=1)
    trace.add_kernel(0, MS)
    trace.add_kernel(US, 2 * MS)
    return nsysan.utilization(trace.load())


@register_case("no_work_in_window", "window_beyond_capture")
def analyze_window_after_the_work(trace):
    add_idle_gap(trace).add_call("cudaFree", 12 * MS, 13 * MS)
    return nsysan.utilization(trace.load(), "12ms:1s")


@register_case("no_gpu_work", "nested_in_itself", "unclosed_ranges")
def analyze_ranges_without_work(trace):
    trace.add_range("solve", 0, 100)
    trace.add_range("solve", 10, 20)
    trace.add_range("open", 30, None)
    return nsysan.ranges(trace.load())


@register_case("input_not_used")
def analyze_baseline_without_work(trace):
    trace.add_range("solve", 0, 100)
    baseline = trace.load()
    return nsysan.review(add_idle_gap(trace).load(), baseline=baseline)


@cache
def load_known_timers():
    return nsysan.events(nsysan.load(get_fixture_path("events")))


PLANTED = sorted(set(TimerCause) - {"none", "not_ready", "host_callback"})
register_case(*(f"timer_{cause}" for cause in PLANTED))(lambda trace: load_known_timers())
register_case("timer_not_ready")(lambda trace: build_scenario(trace, "r1 k r2 E"))
register_case("timer_host_callback")(lambda trace: build_scenario(trace, "r1 k h K r2 w2"))
register_case("no_timers")(lambda trace: build_scenario(trace, "k"))
register_case("stop_not_waited_for")(lambda trace: build_scenario(trace, "N N r1 k r2"))
register_case("totals_only")(
    lambda trace: nsysan.events(add_idle_gap(trace).load(), measured_ns=[MS])
)


@register_case("timers_elsewhere")
def analyze_window_before_the_timer(trace):
    build_scenario(trace, "r1 k r2 w2")
    return nsysan.events(trace.load(), "0:50us")


@register_case("no_event_ids", "measured_disagrees")
def analyze_timer_without_ids(trace):
    for name, start in [("Create", 0), ("Create", 1), ("Record", 2), ("Record", 5)]:
        trace.add_call(f"cudaEvent{name}", start * US, (start + 1) * US)
    trace.add_kernel(4 * US, MS, launch=(3 * US, 4 * US))
    trace.add_call("cudaEventSynchronize", 6 * US, MS + US)
    return nsysan.events(trace.load(), measured_ns=[5 * MS])


@register_case("several_shapes")
def analyze_counts_for_two_shapes(trace):
    trace.add_kernel(0, MS, grid=1)
    trace.add_kernel(MS, 2 * MS, grid=2)
    return nsysan.throughput(trace.load(), kernel="work", flops=1e9)


@register_case("low_coverage", "counts_vary", "partly_measured")
def analyze_incomplete_counters(trace):
    for number, name in enumerate(["work", "other", "uncounted"]):
        trace.add_kernel(number * MS, (number + 1) * MS, name)
    launches = [("work", 1, MS, 10, 10), ("work", 1, MS, 10, 900), ("other", 1, MS, "n/a", 10)]
    return nsysan.throughput(trace.load(), write_counters(trace.directory, *launches))


@register_case("mpi")
def analyze_mpi_wait(trace):
    add_idle_gap(trace).add_range("MPI_Barrier", 2 * MS, 9 * MS, domain=3)
    trace.add_range("MPI", 0, None, domain=3, kind=75)
    return nsysan.idle(trace.load())


@register_case("host_callback")
def analyze_host_callback(trace):
    add_idle_gap(trace).add_call("cudaLaunchHostFunc", 11 * MS, 11 * MS + US)
    trace.add_kernel(20 * MS, 21 * MS, launch=(11 * MS + 2 * US, 11 * MS + 5 * US))
    return nsysan.idle(trace.load())


def make_small_trace_case(build):
    return lambda directory: nsysan.idle(nsysan.load(build(directory / "trace")))


CASES["overlong_records"] = make_small_trace_case(small.write_overlong_records)
CASES["gpu_clock_shifted"] = make_small_trace_case(small.write_lagging_gpu_clock)


@register_case("clocks_disagree")
def analyze_jumping_clock(trace):
    for step in range(12):
        at, off = (1 + step) * 10 * MS, 2 * MS if step % 2 else -2 * MS
        trace.add_kernel(at + off, at + off + MS, launch=(at - 5 * US, at))
        trace.add_call("cudaDeviceSynchronize", at, at + MS)
    return nsysan.idle(trace.load())


@register_case("earlier_work")
def analyze_earlier_work(trace):
    trace.add_call("cuProfilerStart", 0, US)
    trace.add_kernel(9 * MS, 10 * MS, launch=(5 * US, 9 * US))
    return nsysan.idle(trace.load())
