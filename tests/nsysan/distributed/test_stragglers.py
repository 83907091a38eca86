"""Straggler detection and attribution, in real jobs and in simulated ones with known answers."""

import gzip
import json
import lzma
import pickle
import re
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nsysan
from nsysan.analyses.ranks.reading import RankReadOptions, measure_rank
from nsysan.distributed.rank_graph import RankGraphRequest
from tests.resources import FIXTURES, get_shared_path
from tests.support.builder import MS, US, NsysTrace, encode_global_id, list_warning_codes
from tests.support.simulated_job import (
    JobPlan,
    JobSimulation,
    analyze_ranks,
    delay_rank,
    generate_plan,
    simulate_and_analyze,
)
from tests.sweeps import select_size

pytestmark = pytest.mark.slow


def analyze_recorded_job(directory):
    return sorted(get_shared_path(f"profiles/{directory}").iterdir())


def get_finding(result, code):
    return next((each for each in result.findings if each.code == code), None)


def assert_the_planted_sleep(late_rank):
    assert (late_rank["rank"], late_rank["range"]) == (1, "load_batch")
    assert late_rank["late_ns_per_step"] == pytest.approx(15 * MS, abs=MS)
    assert late_rank["reason"] == "host"


@pytest.mark.parametrize("command", ["ranks", "report"])
@pytest.mark.parametrize("job", ["ranks/late", "ranks/late_in_one_file.sqlite.xz", "kineto/ranks"])
@pytest.mark.sweep(1)
def test_a_real_straggler_has_its_range_and_predicted_step(run, job, command):
    result = run("nsysan", command, get_shared_path(f"profiles/{job}"), "--format", "json").json
    assert_the_planted_sleep(result["late_rank"])
    assert [rank["rank"] for rank in result["ranks"]] == [0, 1, 2]
    first = result["findings"][0]
    assert (first["code"], first["subject"]) == ("late_rank", "load_batch")
    assert first["predicted_step_ns"] == pytest.approx(23.5 * MS, rel=0.1)
    assert "Rank 1 is" in result["verdict"]
    assert not re.search(r" (\S+ \S+), against \1", first["evidence"])
    assert "waits_for_other_ranks" not in [warning["code"] for warning in result["warnings"]]
    advice = [each["next_step"] for each in result["warnings"] + result["findings"]]
    assert not [text for text in advice if "every rank's profile" in text or "PROFILE..." in text]


def test_the_timers_of_distributed_data_parallel_are_not_blamed_on_the_user():
    # The recorded program makes no event of its own.
    review = nsysan.review(get_shared_path("profiles/ranks/late_in_one_file.sqlite.xz"))
    [timer] = [f for f in review.findings if f.code.startswith("timer_")]
    assert "DistributedDataParallel" in timer.next_step
    # Its long wait is its own, for the loss.
    assert get_finding(review, "synchronization").subject == "cudaStreamSynchronize"


@pytest.mark.parametrize("ranks", [(0, 1, 2), (0, 1), (0, 2), (1, 2)])
@pytest.mark.sweep(1)
def test_a_real_balanced_job_has_no_straggler(ranks):
    result = analyze_ranks(analyze_recorded_job("ranks/even")[rank] for rank in ranks)
    assert result.job.suspect is None
    assert result.late_rank is None
    assert not result.devices["straggler"].any()


@pytest.mark.parametrize("off_ns", [-3_000 * MS, 38 * MS, 3_600_000 * MS])
@pytest.mark.sweep(1)
def test_a_clock_offset_does_not_change_the_result(tmp_path, off_ns):
    paths = sorted((FIXTURES / "ranks").iterdir())
    right = analyze_ranks(paths).to_dict()
    paths[1], packed = tmp_path / "rank1.sqlite", paths[1].read_bytes()
    paths[1].write_bytes(lzma.decompress(packed))
    with closing(sqlite3.connect(paths[1])) as db, db:
        db.execute(f"UPDATE TARGET_INFO_SESSION_START_TIME SET utcEpochNs = utcEpochNs + {off_ns}")
    # Numbers follow the order of the paths, so all three go into one folder.
    for rank in (0, 2):
        paths[rank], source = tmp_path / paths[rank].name, paths[rank]
        paths[rank].write_bytes(source.read_bytes())
    off = analyze_ranks(paths).to_dict()
    assert_the_planted_sleep(off["late_rank"])
    assert off["ranks"][1]["clock_correction_ns"] == pytest.approx(-off_ns, abs=2 * MS)
    assert off["collectives"] == right["collectives"]


def test_a_pytorch_trace_with_a_clock_offset_gives_the_same_straggler(tmp_path):
    for rank, path in enumerate(analyze_recorded_job("kineto/ranks")):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        trace["baseTimeNanoseconds"] += 7_000 * MS * (rank == 2)
        (tmp_path / f"{9 - rank}.json").write_text(json.dumps(trace))
    result = analyze_ranks(sorted(tmp_path.iterdir()))
    assert_the_planted_sleep(result.to_dict()["late_rank"])
    assert "clock_offset" in list_warning_codes(result)


@pytest.mark.parametrize("other", ["ranks/even", "kineto/ranks"])
@pytest.mark.sweep(1)
def test_ranks_of_separate_real_runs_are_no_job(other):
    result = analyze_ranks(
        [*analyze_recorded_job("ranks/late")[:1], *analyze_recorded_job(other)[1:2]]
    )
    assert "unrelated_runs" in list_warning_codes(result)
    assert (result.late_rank, len(result.collectives)) == (None, 0)
    assert result.ranks["wait_ns"].isna().all()
    assert not result.devices["straggler"].any()


def test_two_whole_real_jobs_of_one_program_stay_apart():
    result = analyze_ranks(
        [*analyze_recorded_job("ranks/late"), *analyze_recorded_job("kineto/ranks")]
    )
    assert "unrelated_runs" in list_warning_codes(result)
    assert set(result.collectives["rank_count"]) == {3}


def test_two_runs_of_one_program_are_no_job(tmp_path):
    plan = JobPlan(2, noise=0.05, steps=20)
    first = JobSimulation(plan).write(tmp_path / "a")
    second = JobSimulation(replace(plan, seed=1, start_ns=9_000 * MS)).write(tmp_path / "b")
    assert "unrelated_runs" in list_warning_codes(analyze_ranks([first[0], second[1]]))


@pytest.mark.parametrize("with_late_rank", [True, False])
def test_random_jobs_have_no_missed_or_false_straggler(tmp_path, with_late_rank):
    """benchmarks/ranks.py runs many more."""
    wrong = []
    for seed in range(select_size(1, 12)):
        plan, culprit = generate_plan(seed, with_late_rank=with_late_rank)
        straggler = analyze_ranks(JobSimulation(plan).write(tmp_path / str(seed))).late_rank
        wrong += [seed] * ((straggler and straggler.rank) != culprit)
    assert wrong == []


@settings(max_examples=select_size(2, 12), phases=[Phase.generate])
@given(
    shape=st.sampled_from([(2, 1), (3, 1), (4, 2), (3, 3)]),
    delay_ms=st.integers(3, 40),
    launch_us=st.sampled_from([20, 3000]),
    errors=st.lists(st.integers(-9_000 * MS, 9_000 * MS), min_size=4, max_size=4),
    seed=st.integers(0, 99),
)
def test_a_delay_counts_once_however_many_collectives_wait_for_it(
    tmp_path_factory, shape, delay_ms, launch_us, errors, seed
):
    plan = JobPlan(*shape, layers=2, launch_ns=launch_us * US, noise=0.01, seed=seed)
    plan.clock_error_ns, culprit = dict(enumerate(errors)), seed % plan.ranks
    delayed = JobSimulation(replace(plan, host_delay=delay_rank(culprit, delay_ms * MS)))
    result = analyze_ranks(delayed.write(tmp_path_factory.mktemp("job")))
    assert (result.late_rank.rank, result.late_rank.range) == (culprit, "load_batch")
    assert result.late_rank.late_ns_per_step == pytest.approx(delay_ms * MS, abs=MS)
    predicted_ns = get_finding(result, "late_rank").predicted_step_ns
    assert predicted_ns == pytest.approx(JobSimulation(plan).step_ns, rel=0.06)


@pytest.mark.parametrize(
    ("plan", "reason", "kernel"),
    [
        ({"slowdown": {2: 1.3}}, "slow_gpu", None),
        ({"slowdown": {2: 1.3}, "larger_grids": True}, "more_work", None),
        ({"extra_kernel_ns": {2: 4 * MS}}, "more_work", "augment"),
        ({"host_delay": delay_rank(2, 4 * MS)}, "host", None),
    ],
)
@pytest.mark.sweep(2)
def test_a_slow_gpu_more_work_and_a_slow_host_are_distinguished(tmp_path, plan, reason, kernel):
    straggler = simulate_and_analyze(tmp_path, ranks=3, noise=0.01, **plan)[1].late_rank
    assert (straggler.rank, straggler.reason) == (2, reason)
    assert straggler.late_ns_per_step == pytest.approx(4 * MS, rel=0.1)
    assert kernel is None or (straggler.kernel, straggler.range) == (kernel, "forward")


def test_a_host_that_runs_ahead_limits_the_gain(tmp_path):
    plan = JobPlan(2, launch_ns=3 * MS, synchronizes=False, kernel_ns=MS // 2, transfer_ns=MS // 4)
    delayed = JobSimulation(replace(plan, host_delay=delay_rank(1, 10 * MS)))
    predicted_ns = get_finding(
        analyze_ranks(delayed.write(tmp_path)), "late_rank"
    ).predicted_step_ns
    assert predicted_ns == pytest.approx(JobSimulation(plan).step_ns, rel=0.05)


@pytest.mark.parametrize(
    ("delay", "code"),
    [
        (lambda rank, step: 6 * MS * (rank == step % 4), "moving_lateness"),
        (lambda rank, step: 20 * MS * (rank == 3 and step % 4 == 2), "late_in_some_steps"),
    ],
)
def test_an_intermittent_or_moving_delay_names_no_straggler(tmp_path, delay, code):
    result = simulate_and_analyze(tmp_path, steps=13, host_delay=delay)[1]
    assert result.late_rank is None
    assert result.findings[0].code == code
    assert result.findings[0].predicted_step_ns == pytest.approx(
        JobSimulation(JobPlan()).step_ns, 0.02
    )
    if code == "late_in_some_steps":
        assert "In 3 of 12 steps, rank 3 is 20.0 ms late in “load_batch”" in str(result)


def test_all_stragglers_are_named_and_rebalanced_together(tmp_path):
    delays = {1: 8 * MS, 4: 6 * MS}
    result = simulate_and_analyze(
        tmp_path, ranks=6, host_delay=lambda rank, _: delays.get(rank, 0)
    )[1]
    assert result.to_dict()["lateness"]["ranks"] == [1, 4]
    assert result.devices["straggler"].tolist() == [rank in delays for rank in range(6)]
    assert get_finding(result, "late_rank").gain_ns == pytest.approx(8 * MS, rel=0.01)


def test_a_slow_start_is_not_a_straggler(tmp_path):
    def get_delay(rank, step):
        return 900 * MS * (rank == 1 and step == 0)

    result = simulate_and_analyze(tmp_path, ranks=3, host_delay=get_delay)[1]
    assert result.to_dict()["lateness"]["pattern"] == "none"
    assert not result.devices["straggler"].any()


def test_a_rank_with_lost_records_is_not_a_straggler(tmp_path):
    paths = JobSimulation(JobPlan(3, steps=20, noise=0.01)).write(tmp_path)
    with closing(sqlite3.connect(paths[1])) as db, db:
        db.execute(f"DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE start > {100 * MS}")
    result = analyze_ranks(paths)
    assert result.late_rank is None
    assert "lost_gpu_records" in list_warning_codes(result)


def test_mpi_waits_identify_the_straggler(tmp_path):
    paths = []
    for rank in range(3):
        trace = NsysTrace(tmp_path)
        for step in range(8):
            start = step * 20 * MS + step**2 * US
            done = start + (15 if rank == 2 else 5) * MS
            trace.add_range(f"step {step}", start, start + 19 * MS)
            trace.add_kernel(start + 9 * US, done, "stencil", launch=(start, start + 5 * US))
            call = {
                "globalTid": encode_global_id(1, 1),
                "textId": trace.intern_string("MPI_Allreduce"),
            }
            trace.add("MPI_COLLECTIVES_EVENTS", start=done, end=start + 18 * MS, **call)
        paths.append(trace.save(f"rank{rank}.sqlite"))
    result = analyze_ranks(paths, window="session")
    assert (result.late_rank.rank, result.late_rank.late_ns_per_step) == (2, 10 * MS)
    assert result.ranks["wait_ns"].tolist() == [80 * MS, 80 * MS, 0]


def test_the_overlap_gain_is_bounded_by_transfer_and_compute_time(tmp_path):
    for plan, limit_ns in (
        ({"transfer_ns": 5 * MS}, 3 * MS),
        ({"transfer_ns": 100 * MS}, 13 * MS),
    ):
        result = simulate_and_analyze(
            tmp_path, ranks=2, tensor=2, host_delay=delay_rank(1, 30 * MS), **plan
        )[1]
        gain_ns = get_finding(result, "exposed_communication").gain_ns
        assert gain_ns == pytest.approx(limit_ns, rel=0.01)
        alone = get_finding(nsysan.review(tmp_path / "rank0.sqlite"), "exposed_communication")
        assert "cannot tell waiting" in alone.evidence
        assert alone.gain_ns <= 13 * MS


def test_a_rank_without_compute_has_no_overlap_gain():
    review = nsysan.review(get_shared_path("public/jobs/allgather_2nodes_rank0.sqlite.xz"))
    straggler = get_finding(review, "exposed_communication")
    assert not straggler.gain_ns
    assert "cannot tell waiting" in straggler.evidence
    assert "no other work" in straggler.evidence
    assert not review.to_dict()["healthy"]


def test_the_size_of_a_worker_result_does_not_grow_with_the_kernel_count(tmp_path):
    def measure_pickled_size(kernels):
        trace = NsysTrace(tmp_path)
        for step in range(4):
            start = step * 100 * MS
            trace.add_range(f"step {step}", start, start + 99 * MS)
            for at in range(start, start + 90 * MS, 90 * MS // kernels):
                trace.add_kernel(at + 2, at + US, launch=(at, at + 1))
            trace.add_kernel(start + 91 * MS, start + 98 * MS, "ncclKernel_AllReduce")
        return len(
            pickle.dumps(
                measure_rank(trace.load(), RankReadOptions(), RankGraphRequest(ranks=1024))
            )
        )

    assert measure_pickled_size(3000) < 1.05 * measure_pickled_size(600) < 150_000


def test_the_page_draws_ranks_by_steps_and_keeps_names_as_text(tmp_path):
    paths = JobSimulation(JobPlan(3, host_delay=delay_rank(1, 5 * MS))).write(tmp_path)
    for path in paths:
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE NVTX_EVENTS SET text = '<b>load</b>' WHERE text = 'load_batch'")
    page = analyze_ranks(paths).to_html()
    assert "<b>load" not in page
    assert "&lt;b&gt;load" in page
    # Nine steps of the second rank are shaded, and no other cell.
    assert page.count("h1v1h-1z") == page.count(" 1h1v1h-1z") == 9
    assert "Rank 2, GPU" in page


def test_the_timeline_corrects_a_clock_offset(tmp_path):
    plan = JobPlan(2, steps=4, noise=0.05, clock_error_ns={1: 5_000 * MS})
    written = nsysan.timeline(JobSimulation(plan).write(tmp_path / "job"), tmp_path / "out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    ends = sorted(
        e["ts"] + e["dur"] for e in events if e.get("cat") == "kernel" and "nccl" in e["name"]
    )
    assert written.shared_clock
    assert ends[::2] == pytest.approx(ends[1::2], abs=0.01)
