"""A case for each warning and finding about steps, replays and comparisons."""

import nsysan
from nsysan.optimizations.registry import load_optimizations
from tests.support import reported_traces
from tests.support.builder import MS, NO_ID, US, NsysTrace
from tests.support.loops import ADD, add_steps, set_h100
from tests.support.programs import STEPS_BY_RULE, write_program

CASES = {}


def register_case(*codes):
    def register_builder(build):
        CASES.update(dict.fromkeys(codes, lambda directory: build(NsysTrace(directory))))
        return build

    return register_builder


for name, step in STEPS_BY_RULE.items():
    CASES[load_optimizations()[name].code] = lambda directory, name=name, step=step: nsysan.what_if(
        write_program(step, directory), changes=[name]
    )


@register_case("step_time_drifts")
def analyze_slowing_steps(trace):
    pauses = {step: step * 30 * US for step in range(12)}
    return nsysan.review(add_steps(trace, steps=12, pauses=pauses).load())


@register_case("waits_for_other_ranks")
def analyze_single_rank(trace):
    return nsysan.review(add_steps(trace, ["ncclDevKernel_AllReduce_Sum_f32_RING_LL"]).load())


@register_case("profiler_cost_changed")
def compare_launch_costs(trace):
    def write_run(host):
        return write_program(
            lambda program: program.launch_kernels(*[ADD] * 40, each=70, host=host),
            trace.directory / str(host),
        )

    return nsysan.compare(write_run(110), write_run(10))


@register_case("step_outliers")
def analyze_stalls(trace):
    return nsysan.steps(add_steps(trace, steps=9, pauses={3: 9 * MS, 6: 9 * MS}).load())


@register_case("page_migration")
def analyze_page_faults(trace):
    trace.add_kernel(MS, 9 * MS, launch=(MS - 9 * US, MS - 5 * US))
    for start in range(MS, 9 * MS, 100 * US):
        columns = {"bytes": 4096, "copyKind": 11, "migrationCause": 2}
        trace._add_operation("MEMCPY", None, start, start + 5 * US, columns, stream=NO_ID)
    return nsysan.review(trace.load())


@register_case("window_misses_its_work")
def analyze_host_running_ahead(trace):
    trace.add_range("launch", 0, 10 * US)
    trace.add_kernel(8 * US, MS, launch=(US, 5 * US))
    return nsysan.utilization(trace.load(), "nvtx:launch")


@register_case("concurrent_steps")
def analyze_thread_pool(trace):
    for request in range(8):
        start, tid = request * MS, 1 + request % 2
        trace.add_range("request", start, start + 1900 * US, tid=tid)
        trace.add_kernel(start + 9 * US, start + 900 * US, launch=(start, start + 5 * US), tid=tid)
    return nsysan.steps(trace.load())


@register_case("steps_are_layers")
def analyze_layer_ranges(trace):
    add_steps(trace, marked=False)
    for n in range(4):
        trace.add_range(
            f"FSDP::pre_forward (model.layers.{n})", n * 1020 * US + 2 * US, n * 1020 * US + 4 * US
        )
    return nsysan.steps(trace.load())


@register_case(
    "steps_of_one_process", "missing_dependencies", "guessed_dependencies", "change_not_replayed"
)
def analyze_incomplete_trace(trace):
    add_steps(trace).add_kernel(0, 9 * US, pid=2)
    trace.add_kernel(1100 * US, 1900 * US, stream=8)
    trace.add_call("cudaStreamWaitEvent", 0, 1)
    trace.add_range("elsewhere", 0, MS, tid=5)
    return nsysan.what_if(trace.load(), ranges={"elsewhere": 0})


@register_case("kernels_appeared", "different_step_counts", "different_gpus")
def compare_added_kernels(trace):
    before = add_steps(NsysTrace(trace.directory), ["old"]).load(name="before.sqlite")
    return nsysan.compare(before, add_steps(set_h100(trace), ["old", "new"], steps=5).load())


@register_case("kernels_vanished", "ranks_of_one_job")
def compare_removed_kernels(trace):
    job = add_steps(NsysTrace(trace.directory), ["kept", "old"])
    ranks = [job.load(name=f"rank{rank}.sqlite") for rank in (0, 1)]
    return nsysan.compare(ranks, add_steps(trace, ["kept"]).load())


@register_case("disturbed_run")
def compare_with_outlier_run(trace):
    runs = [
        add_steps(NsysTrace(trace.directory), pauses={2: pause}).load(name=f"{pause}.sqlite")
        for pause in (0, US, 2 * US, 400 * US)
    ]
    return nsysan.compare(runs[0], runs[1:])


@register_case("repeated_run", "no_steps")
def compare_identical_runs(trace):
    trace.add_kernel(0, MS)
    return nsysan.compare(*[trace.load()] * 2)


@register_case("overlap_lost", "different_settings")
def compare_serialized_streams(trace):
    sides = []
    for start in (0, MS):
        trace.tables["CUPTI_ACTIVITY_KIND_KERNEL"] = []
        trace.add_kernel(0, MS, "a")
        trace.add_kernel(start, start + MS, "b", stream=8)
        sides.append(trace.load())
        trace.add("META_DATA_CAPTURE", name="CAPTURE_EVENT_TYPE", value="OSRuntime")
    return nsysan.compare(*sides)


@register_case("range_changed", "work_outside_steps", "time_between_steps")
def compare_time_between_steps(trace):
    before = add_steps(NsysTrace(trace.directory)).load(name="before.sqlite")
    add_steps(trace, pauses=dict.fromkeys(range(4), 3 * MS), between="log")
    trace.add_kernel(30 * MS, 31 * MS, "late", launch=(29 * MS, 30 * MS))
    return nsysan.compare(before, trace.load(), step="step N")


@register_case("unprocessed_records")
def analyze_failed_import(trace):
    trace.add("DIAGNOSTIC_EVENT", timestamp=0, severity=3, text="Error when processing events: x")
    return nsysan.review(add_steps(trace, pauses=dict.fromkeys(range(4), 3 * MS)).load())


@register_case("synchronized_batch_norm")
def analyze_synchronized_batch_norm(trace):
    job = reported_traces.build_synchronized_batch_norm(trace.directory, step_count=4, rank_count=1)
    return nsysan.review(job / "rank0.json")


@register_case("xla_while_loop")
def analyze_xla_while_loop(trace):
    return nsysan.review(reported_traces.build_xla_while_loop(trace.directory, iteration_count=20))


@register_case("library_fallback")
def analyze_native_convolution(trace):
    def run_step(program):
        with program.open_operator("aten::_slow_conv2d_forward"):
            program.launch_kernels(ADD)

    return nsysan.review(write_program(run_step, trace.directory))
