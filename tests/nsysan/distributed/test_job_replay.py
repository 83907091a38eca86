"""What a change would gain in a whole job, against programs that are run again with that change."""

import random
from dataclasses import replace

import numpy as np
import pytest

import nsysan
from nsysan.analyses.ranks.reading import RankReadOptions, read_job, resolve_profile_paths
from nsysan.distributed.merged_graph import sort_topologically
from nsysan.optimizations.across_ranks import collect_rank_proposals
from tests.resources import FIXTURES, get_shared_path
from tests.support import small_traces as small
from tests.support.builder import MS, US, list_warning_codes
from tests.support.parallel_job import JobShape, JobSimulator, generate_change, generate_shape
from tests.support.simulated_job import JobPlan, JobSimulation, delay_rank, patch_process_pool
from tests.sweeps import select_size

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


@pytest.fixture(autouse=True)
def _without_processes():
    with patch_process_pool():
        yield


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    """2 ms in `load`, or 8 on rank 2; 10 ms of matmuls; 2.2 ms of all-reduce."""
    return small.write_two_cycles(tmp_path_factory.mktemp("four"), cycles=1)


def get_finding(result, code):
    return next((each for each in result.findings if each.code == code), None)


@pytest.mark.parametrize(
    ("change", "step_ms"),
    [
        ({"rank": 2, "ranges": {"load": 0.25}}, 14.2),
        ({"rank": 0, "ranges": {"load": 0}}, 20.2),
        ({"classes": {"matmul": 0.5}}, 15.2),
        ({"classes": {"communication": 0.5}}, 19.1),
        ({"rank": 0, "classes": {"matmul": 2}}, 24.2),
        ({"changes": ["even_ranks"]}, 14.2),
    ],
)
@pytest.mark.sweep(2)
def test_a_change_gains_only_what_the_last_rank_gains(four, change, step_ms):
    result = nsysan.what_if(four, **change)
    assert result.before_step_ns == pytest.approx(20.2 * MS, rel=0.01)
    assert result.after_step_ns == pytest.approx(step_ms * MS, rel=0.01)
    assert result.untraced.low_ns < step_ms * MS < result.untraced.high_ns
    assert result.parts["after_ns"].sum() == result.after_step_ns


def test_the_command_takes_a_directory_or_a_multi_rank_file(four, tmp_path, run):
    merged = small.write_merged_ranks(tmp_path / "merged")
    for given in (four, merged):
        options = ["--rank", "2", "--range", "load=0.25", "--format", "json"]
        data = run("nsysan", "what-if", given, *options).json
        assert (data["rank"], data["replayed_ranks"]) == (2, [0, 1, 2, 3])
        assert data["after_step_ns"] == pytest.approx(14.2 * MS, rel=0.01)


def test_a_pattern_that_no_rank_matches_is_rejected(four):
    with pytest.raises(nsysan.UsageError, match=r"no rank 7.*0, 1, 2, 3"):
        nsysan.what_if(four, rank=7)
    with pytest.raises(nsysan.UsageError, match="no NVTX range matches 'lod'"):
        nsysan.what_if(four, ranges={"lod": 0})
    with pytest.raises(nsysan.UsageError, match="needs ranks that share collectives"):
        nsysan.what_if(next(four.iterdir()), rank=0)


def test_profiles_that_share_no_collectives_are_no_job(tmp_path):
    for name in "ab":
        small.build_loop_trace(small.build_step((small.GEMM, 1000))).write(tmp_path / name)
    with pytest.raises(nsysan.MissingData, match="shares no collectives"):
        nsysan.what_if(tmp_path)


def test_the_critical_path_runs_through_the_straggler(four):
    result = nsysan.critical_path(four)
    [products, load] = result.parts.head(2).to_dict("records")
    assert (products["rank"], load["rank"], load["name"]) == (2, 2, "load")
    assert [products["ns"], load["ns"]] == pytest.approx([10 * MS, 8 * MS], rel=0.01)
    assert result.parts["ns"].sum() == result.ranges["ns"].sum() == result.step_ns
    assert "on rank 2" in str(result)


def test_the_job_plan_begins_with_the_straggler(four):
    data = nsysan.review(four, untraced_step="20.1ms").to_dict()
    first, changes = data["plan"][0], {each["change"]: each for each in data["findings"]}
    assert (first["change"], data["findings"][0]["code"]) == ("even_ranks", "late_rank")
    assert first["untraced"]["expected_ns"] == pytest.approx(14.2 * MS, rel=0.02)
    assert changes["overlap_communication"]["gain_ns"] == pytest.approx(2.2 * MS, rel=0.02)
    assert (data["healthy"], data["untraced"]["expected_ns"]) == (False, 20_100_000)
    assert data["late_rank"]["rank"] == 2


def test_a_job_gets_a_fix_for_its_kernels(tmp_path):
    for rank in range(2):
        trace = small.TorchTrace(distributedInfo={"backend": "nccl", "rank": rank, "world_size": 2})
        for step in trace.iter_steps(6):
            with trace.open_operator("aten::mm"):
                trace.add_kernel("ampere_sgemm_128x64_nn", 10_000 + step * step % 7)
            trace.add_kernel(ALL_REDUCE, 200, **small.build_collective_args("allreduce", 0, [0, 1]))
            trace.add_sync()
        trace.write(tmp_path / f"rank{rank}")
    [stage, *_] = nsysan.review(tmp_path).plan
    assert stage.finding.code == "tensor_cores_unused"
    assert stage.untraced.expected_ns < 4 * MS
    alone = nsysan.what_if(tmp_path, changes=[stage.change], rank=1)
    assert alone.after_step_ns == pytest.approx(alone.before_step_ns, rel=0.01)


def test_a_single_rank_gets_a_warning_and_a_range_that_includes_zero_gain(four):
    alone = nsysan.what_if(min(four.iterdir()), classes={"matmul": 0.5})
    assert "waits_for_other_ranks" in list_warning_codes(alone)
    assert alone.untraced.low_ns < 15.2 * MS < 20.2 * MS < alone.untraced.high_ns
    assert nsysan.what_if(four, classes={"matmul": 0.5}).untraced.high_ns < 17 * MS


def test_removing_the_sleep_predicts_the_balanced_job():
    """`even` was recorded without the 15 ms, and takes 23.5 ms."""
    result = nsysan.what_if(FIXTURES / "ranks", rank=1, ranges={"load_batch": 1 / 16})
    assert result.after_step_ns == pytest.approx(23.5 * MS, rel=0.1)


@pytest.mark.parametrize("seed", select_size([3, 13, 1070], range(100)))
@pytest.mark.sweep(1)
def test_the_replay_matches_a_resimulated_job(tmp_path, seed):
    shape, change, step_ns = generate_change(seed)
    result = nsysan.what_if(JobSimulator(shape).write(tmp_path), **change)
    assert result.after_step_ns == pytest.approx(step_ns, rel=0.03)


@pytest.mark.parametrize(
    "job",
    select_size(
        ["jobs/fsdp_2gpu_trimmed.sqlite.xz"],
        ["jobs/*2gpu_one*", "jobs/fsdp*", "jobs/allgather*", "kineto/dlrm*/*", "kineto/sampled*/*"],
    ),
)
def test_with_no_change_every_node_of_a_real_job_has_its_recorded_time(job):
    *_, run = read_job(
        resolve_profile_paths(get_shared_path("public") / job),
        RankReadOptions(),
        collect_rank_proposals,
    )
    joined = run.joined
    [times] = joined.compute_earliest_times(
        joined.compute_edge_lengths(run.apply_edits(), recorded=True)[None]
    )
    # The node of a matched kernel now stands for its start.
    moved = np.flatnonzero(times != joined.times[:-1])
    assert set(moved) <= set(joined.collectives["leaves"])
    assert run.predict_time() == run.measured_ns


def test_a_wait_counts_though_the_gpus_clock_is_a_little_ahead(tmp_path):
    def run_step(trace):
        trace.add_kernel(small.GEMM, 10_000)["dur"] += 6

    path = small.build_loop_trace(run_step).write(tmp_path / "trace")
    result = nsysan.what_if(path, classes={"matmul": 0.5})
    assert result.after_step_ns == pytest.approx(5 * MS, rel=0.02)


def test_clock_offset_and_drift_do_not_change_the_result(tmp_path):
    plan = JobPlan(3, clock_error_ns={1: 4000 * MS}, drift={2: 1e-4}, first_step={0: 2}, noise=0.02)
    result = nsysan.what_if(JobSimulation(plan).write(tmp_path), kernels={"layer": 0.5})
    assert result.before_step_ns - result.after_step_ns == pytest.approx(3 * MS, rel=0.03)


def test_ranks_whose_last_steps_differ_are_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr("nsysan.distributed.rank_graph._TARGET_JOB_OPERATIONS", 1)
    plan = JobPlan(2, steps=20, noise=0.01, host_delay=delay_rank(1, 5 * MS))
    paths = [
        JobSimulation(plan).write(tmp_path / "long")[0],
        JobSimulation(replace(plan, steps=12)).write(tmp_path / "short")[1],
    ]
    result = nsysan.what_if(paths, rank=1, ranges={"load_batch": 1 / 6})
    assert result.sampled_steps == 3
    assert result.before_step_ns - result.after_step_ns == pytest.approx(5 * MS, rel=0.05)


def test_an_oversized_job_replays_the_stragglers_pipeline(tmp_path, monkeypatch):
    for module in ("rank_graph", "job_replay"):
        monkeypatch.setattr(f"nsysan.distributed.{module}.MAX_JOB_OPERATIONS", 500)
    shape = JobShape(data=3, stages=2, microbatches=2, late={4: 8 * MS}, noise=0.01)
    result = nsysan.what_if(JobSimulator(shape).write(tmp_path), rank=4, ranges={"load": 1 / 9})
    assert {4, 5} < set(result.job.ranks) < set(range(6))
    assert "ranks_not_replayed" in list_warning_codes(result)
    fixed = JobSimulator(replace(shape, late={}))
    assert result.after_step_ns == pytest.approx(fixed.step_ns, rel=0.03)


def test_steps_delayed_by_one_rank_are_replayed_unless_outside_the_window(tmp_path):
    """A step takes 15 ms, of which 6 are `layer`. In 2 of 9, rank 1 takes 45 ms more."""
    plan = JobPlan(2, noise=0.01, host_delay=lambda rank, step: 45 * MS * (rank and step in (3, 7)))
    paths = JobSimulation(plan).write(tmp_path)
    rebalanced = nsysan.what_if(paths, changes=["even_ranks"])
    steady = nsysan.what_if(paths, "steady", kernels={"layer": 0.5})
    times = [rebalanced.before_step_ns, rebalanced.after_step_ns, steady.after_step_ns]
    assert times == pytest.approx([25 * MS, 15 * MS, 12 * MS], rel=0.02)


def test_a_straggler_has_its_full_gain_when_another_ranks_peer_is_missing(tmp_path):
    plan = JobPlan(4, 2, steps=6, absent=(3,), names_communicators=True, slowdown={2: 2})
    late_rank = get_finding(nsysan.ranks(JobSimulation(plan).write(tmp_path)), "late_rank")
    fixed = JobSimulation(replace(plan, slowdown={}))
    assert late_rank.predicted_step_ns == pytest.approx(fixed.step_ns, rel=0.05)


def test_the_wait_before_an_mpi_call_is_needed(tmp_path):
    paths = JobSimulator(JobShape(through_mpi=True, load_ns=0, transfer_ns=3 * MS)).write(tmp_path)
    result = nsysan.what_if(paths, changes=["fewer_syncs"])
    assert result.after_step_ns == pytest.approx(result.before_step_ns, rel=0.02)


def test_a_cycle_is_broken_at_a_rendezvous():
    """Nodes 1 and 3 leave collectives, and each rendezvous (4 and 5) waits for the other's end."""
    sources, targets = np.array([(0, 1), (2, 3), (4, 1), (5, 3), (3, 4), (1, 5)]).T
    positions = sort_topologically(6, sources, targets, np.array([1, 3]))
    assert (positions[sources] > positions[targets]).tolist() == [False, False, True, *[False] * 3]


def test_the_bubble_is_a_pipelines_first_finding(tmp_path):
    """Four stages and four micro-batches: 3 in 7 slots are idle, and 3 in 11 with eight."""
    directory = small.write_pipeline_bubble(tmp_path, steps=5)
    for result in (nsysan.ranks(directory), nsysan.review(directory)):
        first = result.findings[0]
        assert (first.code, first.change) == ("pipeline_bubble", "more_microbatches")
        assert first.evidence.startswith("4 stages work on 4 micro-batches")
        assert first.predicted_step_ns == pytest.approx(44.2 * MS * 11 / 14, rel=0.06)


@pytest.mark.parametrize(
    "seed", select_size([22], [s for s in range(60) if generate_shape(s).stages > 1])
)
def test_twice_the_microbatches_give_a_step_in_the_range(tmp_path, seed):
    shape = replace(generate_shape(seed), late={}, noise=0.02)
    result = nsysan.what_if(JobSimulator(shape).write(tmp_path), changes=["more_microbatches"])
    halves = {"product_ns": shape.product_ns // 2, "activations": shape.activations / 2}
    finer = JobSimulator(replace(shape, microbatches=2 * shape.microbatches, **halves))
    assert result.findings
    assert result.after_step_ns == pytest.approx(finer.step_ns, rel=0.15)


def test_a_halo_exchange_is_not_a_pipeline(tmp_path):
    traces = [
        small.TorchTrace(distributedInfo={"rank": rank, "world_size": 3}) for rank in range(3)
    ]
    jitter = random.Random(0)
    for _ in zip(*(trace.iter_steps(5) for trace in traces), strict=True):
        for first in (0, 1) * 15:
            for trace in traces if first == 0 else ():
                trace.add_kernel("stencil", jitter.randint(500, 1500))
            end = max(traces[rank].free_at[7] for rank in (first, first + 1)) + 50
            for rank, name, peer in ((first, "send", "Dst Rank"), (first + 1, "recv", "Src Rank")):
                note = small.build_collective_args(
                    name, 0, [0, 1, 2], **{peer: 2 * first + 1 - rank}
                )
                traces[rank].add_kernel("ncclDevKernel_SendRecv", 0, until=end, **note)
        for trace in traces:
            trace.add_sync()
    result = nsysan.ranks([trace.write(tmp_path / f"rank{n}") for n, trace in enumerate(traces)])
    assert result.job.stragglers.stalled.min() > 0.1 * result.job.stragglers.mean_step_ns
    assert not get_finding(result, "pipeline_bubble")


@pytest.mark.parametrize(("transfer_ns", "is_slow"), [(300 * US, False), (20 * MS, True)])
def test_a_bus_bandwidth_far_below_the_link_is_reported(tmp_path, transfer_ns, is_slow):
    """25 MB between two A100s: 83 GB/s, or 1.25."""
    result = nsysan.ranks(JobSimulator(JobShape(transfer_ns=transfer_ns)).write(tmp_path))
    finding = get_finding(result, "low_bus_bandwidth")
    assert ("1.250 GB/s" in finding.title) if is_slow else not finding


def write_many_all_reduces(path, *, in_forward_pass):
    def run_step(trace):
        for layer in range(90):
            trace.add_kernel(small.GEMM, 40)
            if in_forward_pass or layer >= 30:
                trace.add_kernel(ALL_REDUCE, 30)

    return small.build_loop_trace(run_step, count=5).write(path / "trace")


def test_per_gradient_all_reduces_get_bucketing_advice(tmp_path):
    """60 all-reduces of 30 µs, all latency, beside 3.6 ms of matmuls."""
    result = nsysan.review(write_many_all_reduces(tmp_path, in_forward_pass=False))
    finding = get_finding(result, "small_collectives")
    assert (finding.change, "60 all-reduces" in finding.evidence) == ("bucket_gradients", True)
    assert finding.predicted_step_ns == pytest.approx(3.6 * MS, rel=0.05)


def test_tensor_parallel_all_reduces_cannot_be_bucketed(tmp_path):
    path = write_many_all_reduces(tmp_path, in_forward_pass=True)
    declined = nsysan.what_if(path, changes=["bucket_gradients", "even_ranks"]).declined
    assert "forward pass" in declined["bucket_gradients"]
    assert "all ranks" in declined["even_ranks"]


@pytest.mark.slow
def test_a_real_run_with_404_all_reduces_per_step():
    path = get_shared_path("public/training/unbucketed_gradients.json.xz")
    [finding] = nsysan.what_if(path, changes=["bucket_gradients"]).findings
    assert "404 all-reduces" in finding.evidence
