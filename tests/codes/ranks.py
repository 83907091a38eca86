"""A case for each warning and finding about the ranks of a job."""

from pathlib import Path

import nsysan
from tests.support import small_traces as small
from tests.support.builder import MS, NsysTrace
from tests.support.simulated_job import (
    JobPlan,
    JobSimulation,
    analyze_ranks,
    delay_rank,
    patch_process_pool,
    simulate_and_analyze,
)


def _make_job_case(**plan):
    return lambda directory: simulate_and_analyze(directory, **{"ranks": 3, "layers": 1, **plan})[1]


def _analyze_unreadable_rank(directory):
    paths = JobSimulation(JobPlan(2, steps=3)).write(directory)
    Path(paths[1]).write_bytes(b"SQLite format 3\0")
    return nsysan.ranks(paths, jobs=1)


def _analyze_unrelated_runs(directory):
    first = JobSimulation(JobPlan(2)).write(directory / "first")
    second = JobSimulation(JobPlan(2, kernel_ns=3 * MS, start_ns=60_000 * MS)).write(
        directory / "second"
    )
    return analyze_ranks([first[0], second[1]])


def _analyze_minor_gpu(directory):
    trace = NsysTrace(directory)
    trace.add_kernel(0, 100 * MS)
    for start in range(20):
        trace.add_kernel(start, start + 1, device=1)
    return analyze_ranks([trace.save()])


def _analyze_small_collectives(directory):
    def add_step(trace):
        trace.add_kernel(small.GEMM, 2000)
        for _ in range(50):
            trace.add_kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 30)

    return nsysan.review(small.build_loop_trace(add_step, count=4).write(directory / "trace"))


def _analyze_disjoint_groups(directory):
    plan = JobPlan(6, 2, absent=(1, 2, 4), names_communicators=True, layers=1, steps=5)
    with patch_process_pool():
        return nsysan.what_if(JobSimulation(plan).write(directory))


CASES = {
    "pipeline_bubble": lambda directory: analyze_ranks(
        [small.write_pipeline_bubble(directory, 2, 2, steps=4)]
    ),
    "small_collectives": _analyze_small_collectives,
    "low_bus_bandwidth": _make_job_case(transfer_ns=30 * MS, names_communicators=True),
    "ranks_not_replayed": _analyze_disjoint_groups,
    "other_cycles": lambda directory: nsysan.ranks(small.write_two_cycles(directory), jobs=1),
    "late_rank": _make_job_case(host_delay=delay_rank(1, 5 * MS)),
    "late_in_some_steps": _make_job_case(
        host_delay=lambda rank, step: 20 * MS * (rank == 1 and step % 4 == 3)
    ),
    "moving_lateness": _make_job_case(host_delay=lambda rank, step: 5 * MS * (rank == step % 3)),
    "partial_job": _make_job_case(absent=(1,)),
    "clock_offset": _make_job_case(clock_error_ns={1: 3000 * MS}),
    **dict.fromkeys(
        ["unequal_windows", "unmatched_collectives"],
        _make_job_case(steps=12, first_step={2: 8}),
    ),
    "ranks_not_compared": _make_job_case(
        ranks=6, tensor=2, absent=(1, 2, 4), names_communicators=True
    ),
    "unrelated_runs": _analyze_unrelated_runs,
    "missing_ranks": _analyze_unreadable_rank,
    "minor_gpus": _analyze_minor_gpu,
}
