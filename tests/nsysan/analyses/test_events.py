import csv

import numpy as np
import pytest

import nsysan
from tests.resources import FIXTURES, edit_fixture, get_fixture_path, get_shared_path
from tests.support.builder import CUPTI, MS, NO_ID, US, get_single_row, list_warning_codes

PLANTED = {
    "cold_tiny": "module_load",
    "warm_tiny": "launch_cost",
    "nothing": "no_work",
    "spin_5ms": "none",
    "host_late": "host_late",
    "late_stop": "late_stop",
    "sequence_with_gaps": "host_gaps",
    "copy_then_kernel": "includes_transfer",
    "wrong_stream": "wrong_stream",
    "busy_neighbour": "none",
    "waits_on_other_stream": "waits_on_other_stream",
}


def load_printed_times(name):
    with (FIXTURES / "nsys" / f"{name}.timings.csv").open() as stream:
        return list(csv.DictReader(stream))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "source"), [("events", "estimate"), ("events_traced", "device")])
def test_timers_match_what_the_program_printed(run, name, source):
    timings = FIXTURES / "nsys" / f"{name}.timings.csv"
    pairs = run(
        "nsysan", "events", get_fixture_path(name), "--timings", timings, "--format", "json"
    ).json["pairs"]
    rows = load_printed_times(name)
    assert [pair["range"] for pair in pairs] == [row["label"] for row in rows]
    assert [pair["measured_ns"] for pair in pairs] == [
        round(float(r["elapsed_ms"]) * 1e6) for r in rows
    ]
    assert {pair["source"] for pair in pairs} == {source}
    errors = [abs(pair["elapsed_ns"] - pair["measured_ns"]) for pair in pairs]
    assert len(errors) == 126
    # For the estimates, these are the figures that docs/events.md states.
    assert np.median(errors) < (245 if source == "estimate" else US)
    assert np.percentile(errors, 95) < (2550 if source == "estimate" else 7 * US)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["events", "events_traced"])
@pytest.mark.parametrize("sql", ["", "DROP TABLE NVTX_EVENTS"])
def test_each_situation_gets_its_cause(tmp_path, name, sql):
    causes = nsysan.events(nsysan.load(edit_fixture(name, tmp_path, sql))).pairs["cause"]
    actual = {
        (row["label"], cause) for row, cause in zip(load_printed_times(name), causes, strict=True)
    }
    assert {pair for pair in actual if pair[0] in PLANTED} == set(PLANTED.items())


@pytest.mark.slow
def test_nested_overlapping_and_per_stream_timers_match_what_was_printed():
    rows = load_printed_times("timers")
    measured_ns = [round(float(row["elapsed_ms"]) * 1e6) for row in rows]
    pairs = nsysan.events(nsysan.load(get_fixture_path("timers")), measured_ns=measured_ns).pairs
    assert pairs["range"].tolist() == [row["label"] for row in rows]
    assert pairs["elapsed_ns"].tolist() == pytest.approx(pairs["measured_ns"].tolist(), abs=15 * US)
    assert "wrong_stream" not in set(pairs["cause"])


def test_pytorch_internal_events_are_distinguished_from_timers():
    pairs = nsysan.events(nsysan.load(get_fixture_path("torch_timers"))).pairs
    assert pairs["evidence"].tolist() == ["read_together"] * 10
    assert (pairs["kernel_ns"][1::2].to_numpy() > 2.5 * pairs["kernel_ns"][::2].to_numpy()).all()


@pytest.mark.slow
def test_timers_are_still_found_without_the_table_of_events(tmp_path):
    result = nsysan.events(
        nsysan.load(edit_fixture("events", tmp_path, f"DROP TABLE {CUPTI}CUDA_EVENT"))
    )
    assert result.pairs["range"].tolist() == [row["label"] for row in load_printed_times("events")]
    assert "no_event_ids" in list_warning_codes(result)


@pytest.mark.slow
def test_a_cold_timer_is_explained_in_one_sentence(run):
    result = run(
        "nsysan",
        "events",
        get_fixture_path("first_launch"),
        "--measured",
        "370.208us",
        "--format",
        "json",
    ).json
    assert result["verdict"].startswith(
        "The timer reads 368 µs, but its kernel ran for 1.02 µs: on a first launch CUDA must load"
    )
    assert abs(result["pairs"][0]["residual_ns"]) < 7 * US


def test_a_count_that_does_not_match_is_an_error(run):
    run("nsysan", "events", get_fixture_path("events"), "--measured", "21us").assert_fails(
        2, "126 event timers", "1 measured time"
    )


def test_a_printed_mean_per_launch_reconciles():
    profile = nsysan.load(get_shared_path("public/nsys/2025_cutlass_pair.sqlite"))
    pair = get_single_row(nsysan.events(profile, measured_ns=[459_878]).pairs)
    assert pair["measured_per_launch"]
    assert pair["elapsed_ns"] / pair["kernel_count"] == pytest.approx(459_878, rel=0.01)


@pytest.mark.slow
def test_a_training_loop_has_one_timer_per_step():
    assert nsysan.events(nsysan.load(get_fixture_path("train_base_1"))).pairs["range"].tolist() == [
        f"step {n}" for n in range(30)
    ]


@pytest.mark.parametrize(
    "name", ["2025_pytorch_backward_thread", "2022_events_without_times", "2020_unversioned_rapids"]
)
def test_events_that_guard_buffers_are_not_timers(name):
    result = nsysan.events(nsysan.load(get_shared_path(f"public/nsys/{name}.sqlite")))
    assert result.pairs.empty
    assert "no_timers" in list_warning_codes(result)


def build_scenario(trace, program):
    """One word per 100 µs, on stream 7 unless `@N` follows.

    r1 records event 1, w1 waits for it, q1 queries it, o1 makes a stream wait for it; k is a
    kernel, c an asynchronous copy, and d a device synchronization. n creates an event with flags,
    and N one with timing enabled. s synchronizes a stream, e reads a timer, and E finds it
    not ready. h queues a host callback, and K is a kernel that starts 300 µs after its launch.
    """
    calls = {
        "r": "cudaEventRecord",
        "w": "cudaEventSynchronize",
        "q": "cudaEventQuery",
        "o": "cudaStreamWaitEvent",
        "s": "cudaStreamSynchronize",
    }
    plain_calls = {
        "d": "cudaDeviceSynchronize",
        "n": "cudaEventCreateWithFlags",
        "N": "cudaEventCreate",
        "h": "cudaLaunchHostFunc",
    }
    for position, word in enumerate(program.split()):
        (action, *event), _, stream = word.partition("@")
        start, stream = (position + 1) * 100 * US, int(stream or 7)
        if action in calls:
            trace.add_event_call(
                calls[action], int("".join(event) or NO_ID), start, start + US, stream
            )
        elif action in "kc":
            work = trace.add_kernel if action == "k" else trace.add_copy
            work(start + 2 * US, start + 50 * US, launch=(start, start + US), stream=stream)
        elif action == "K":
            trace.add_kernel(start + 300 * US, start + 310 * US, launch=(start, start + US))
        elif action in "eE":
            trace.add_call(
                "cudaEventElapsedTime", start, start + US, returnValue=600 * (action == "E")
            )
        else:
            trace.add_call(plain_calls[action], start, start + US)
    return nsysan.events(trace.load())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        pytest.param("r1 k r2 w2 r1 k r2 w2", [(0, 2), (4, 6)], id="reused"),
        pytest.param("r1 k r2 w2 r3 k r4 w4", [(0, 2), (4, 6)], id="made afresh"),
        pytest.param("r2 k r1 w1 r2 k r1 w1", [(0, 2), (4, 6)], id="stop created first"),
        pytest.param("r1 w1 k r2 w2", [(0, 3)], id="start waited for"),
        pytest.param("r1 k k k r2 d", [(0, 4)], id="device synchronization"),
        pytest.param("r1 k r3 k r4 w4 k r2 w2", [(2, 4), (0, 7)], id="nested"),
        pytest.param("r1 k r3 k r4 k r2 w2", [(2, 4), (0, 6)], id="nested, one wait"),
        pytest.param("r1 r2 k r3 r4 w4", [(1, 3), (0, 4)], id="nested, ids in order"),
        pytest.param("r1 r3 k r4 r2 d", [(1, 3), (0, 4)], id="nested, no event wait"),
        pytest.param("r1 r3 k r4 w4 r3 k r4 w4 r2 w2", [(1, 3), (5, 7), (0, 9)], id="inner loop"),
        pytest.param("r1 k r3 k r2 k r4 w2 w4", [(0, 4), (2, 6)], id="overlapping"),
        pytest.param("r1 k r3 k r2 k r4 w4", [(0, 4), (2, 6)], id="overlapping, one wait"),
        pytest.param("r1@8 r3@9 k@8 k@9 r2@8 r4@9 d", [(0, 4), (1, 5)], id="one per stream"),
        pytest.param("r1 k r4 r2 k r5 r3 k r6 w6", [(0, 2), (3, 5), (6, 8)], id="two arrays"),
        pytest.param("r1 k r3 r2 k r4 w4", [(0, 2), (3, 5)], id="two short arrays"),
        pytest.param("n r1 k n r2 k n r3 k n r4 d q2 q3 q1 q4", [(4, 7), (1, 10)], id="read back"),
        pytest.param("r1 k r2 k r3 w3 q1 q2 q2 q3", [(0, 2), (2, 4)], id="laps"),
        pytest.param("r1 k r3 w3 k r4 w4 r2 w2", [(2, 5), (0, 7)], id="inner start waited for"),
        pytest.param("r1 k r2 d r3 k r4 d r5 w5 k r6 w6", [(0, 2), (4, 6), (8, 11)], id="mixed"),
        pytest.param("r1 c r2 k r3 c r4 w4", [(0, 2), (2, 4), (4, 6)], id="three phases"),
        pytest.param("r1 k r2 k r3 d", [(0, 2), (2, 4)], id="two phases"),
        pytest.param("n n r1 k r2 k n n r3 k r4 w4", [(2, 4), (8, 10)], id="made apart"),
        pytest.param("c r1 w1 k r2 w2", [(1, 4)], id="start waited for after a copy"),
        pytest.param("r1 k r2 w2 k r2 w2", [(0, 2), (0, 5)], id="running total"),
        pytest.param("c r1 w1 c r2 w2", [], id="waits for copies"),
        pytest.param("k r1 k r2 k r3 w1 k r1 w2 k r2 w3 k r3 d", [], id="a ring of fences"),
        pytest.param("r1 k r9 o9@8 k@8 r9@8 o9 r2 w2", [(0, 7)], id="fork and join"),
        pytest.param("r1 o1@8 k r2 w2", [(0, 3)], id="start also forks"),
        pytest.param("r1 k r9 k r9 k r9 r2 w2", [(0, 7)], id="a library's marker"),
        pytest.param("k r1 o1@8 k@8 r2@8 o2 k r1 o1@8 d", [], id="only ordering"),
        pytest.param("c r1 q1 c r2 d q1 q2", [], id="buffer guards"),
        pytest.param("k r1 k r2 w1 k r1 w2 k r2 w1 w2", [], id="double buffering"),
    ],
)
def test_pairs_are_inferred_from_how_programs_use_events(trace, program, expected):
    pairs = build_scenario(trace, program).pairs
    actual = zip(pairs.get("start_ns", []), pairs["elapsed_ns"], strict=True)
    assert [
        (start // (100 * US) - 1, (start + time) // (100 * US) - 1) for start, time in actual
    ] == sorted(expected)


def test_a_stop_that_nothing_waits_for_is_a_warning(trace):
    result = build_scenario(trace, "r1 k r2")
    assert (len(result.pairs), list_warning_codes(result)) == (1, ["stop_not_waited_for"])


@pytest.mark.parametrize(
    ("kind", "cause", "kernel_ns"),
    [("blocking", "none", 1000 * US), ("non_blocking", "wrong_stream", 0)],
)
def test_the_default_stream_covers_only_the_streams_that_it_waits_for(
    trace, kind, cause, kernel_ns
):
    trace.add_stream(7, "default")
    trace.add_stream(8, kind)
    trace.add_event_call("cudaEventRecord", 1, 0, US, stream=7)
    trace.add_kernel(5 * US, 1005 * US, launch=(2 * US, 4 * US), stream=8)
    trace.add_event_call("cudaEventRecord", 2, 5 * US, 6 * US, stream=7)
    trace.add_event_call("cudaEventSynchronize", 2, 7 * US, 1010 * US)
    pair = get_single_row(nsysan.events(trace.load()).pairs)
    assert (pair["cause"], pair["kernel_ns"]) == (cause, kernel_ns)


def test_a_timer_splits_into_its_five_parts(trace):
    trace.add_event_call("cudaEventRecord", 1, 0, 10, stream=7, timestamp=12)
    trace.add_copy(30, 100, launch=(11, 15))
    trace.add_graph(140, 400, launch=(16, 20))
    trace.add_event_call("cudaEventRecord", 2, 21, 25, stream=7, timestamp=405)
    trace.add_event_call("cudaEventSynchronize", 2, 26, 410)
    pair = get_single_row(nsysan.events(trace.load()).pairs)
    keys = ["elapsed_ns", "before_ns", "transfer_ns", "between_ns", "kernel_ns", "after_ns"]
    assert [pair[key] for key in keys] == [393, 18, 70, 40, 260, 5]


@pytest.mark.slow
def test_the_gpu_window_keeps_a_timer_around_the_first_work(trace):
    build_scenario(trace, "r1 k r2 w2")
    assert len(nsysan.events(trace.load(), "gpu").pairs) == 1
    assert list_warning_codes(nsysan.events(trace.load(), "0:50us")) == ["timers_elsewhere"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ddp_dali_rank0_of_4", "ddp_2gpu_one_file", "ddp_lost_kernel_records"]
)
@pytest.mark.sweep(1)
def test_no_timer_is_invented_in_real_jobs(name):
    review = nsysan.review(nsysan.load(get_shared_path(f"public/jobs/{name}.sqlite.xz")))
    data = review.events.to_dict()
    assert (data["pairs"], data["verdict"]) == ([], "No event timers were found here.")
    assert data["doubtful_pairs"]
    assert "--cuda-trace-all-apis=true" in review.events.warnings[-1].next_step
    assert not [finding for finding in review.findings if finding.code.startswith("timer_")]


@pytest.mark.parametrize(
    ("name", "proof"), [("corners", "timing_events"), ("corners_all_apis", "read")]
)
def test_a_timer_that_was_not_ready_does_not_agree(name, proof):
    result = nsysan.events(nsysan.load(get_shared_path(f"profiles/nsys/{name}.sqlite")))
    assert result.pairs[["range", "cause", "waited", "proof"]].to_numpy().tolist() == [
        ["timer", "none", True, proof],
        ["waits_for_the_wrong_stream", "not_ready", False, proof],
    ]
    assert ("probably" in result.to_dict()["verdict"]) == (proof != "read")


@pytest.mark.parametrize(
    ("program", "proofs", "doubtful"),
    [
        pytest.param("r1 k r2 q2 d", [], 1, id="polled"),
        pytest.param("r1 k r2 d r9 o9@8", [], 1, id="beside events that order"),
        pytest.param("N N n r1 k r2 d r3 o3@8", ["timing_events"], 0, id="made to time"),
        pytest.param("N N n n r3 k r4 d r1 o1@8", [], 1, id="others were made to time"),
        pytest.param("r1 k r2 w2 r9 o9@8", ["waited_at_once"], 0, id="waited for at once"),
        pytest.param("r1 k r2 d e r3 k r4 d", ["read"], 1, id="only one was read"),
        pytest.param("r1 k r2 d r3 k r4 d e e", ["read", "read"], 0, id="read afterwards"),
    ],
)
def test_a_timer_needs_positive_evidence(trace, program, proofs, doubtful):
    result = build_scenario(trace, program)
    assert (list(result.pairs.get("proof", [])), len(result.doubtful_pairs)) == (proofs, doubtful)


def test_a_printed_time_proves_a_doubtful_pair(trace):
    build_scenario(trace, "r1 k r2 q2 d")
    assert (
        get_single_row(nsysan.events(trace.load(), measured_ns=[200 * US]).pairs)["proof"]
        == "measured"
    )


@pytest.mark.parametrize(
    ("program", "waited"),
    [
        ("r1 K r2 s", True),
        ("r1 K r2 s@8", False),
        ("r1 K r2 s@8 d", True),
        ("N N n r1 K r2 r3 o3@8 s@8", True),
        ("r1 K r2 E", False),
        ("r1 K r2 E E e", True),
    ],
)
def test_a_stream_synchronization_waits_for_that_stream_alone(trace, program, waited):
    pair = get_single_row(build_scenario(trace, program).pairs)
    assert (pair["waited"], pair["cause"] == "not_ready") == (waited, not waited)


@pytest.mark.slow
def test_a_timer_does_not_wait_for_another_gpus_default_stream(trace):
    trace.add_gpu(1)
    trace.add_stream(7, "default")
    trace.add_stream(23, "blocking")
    trace.add_kernel(10 * US, 50 * MS, launch=(0, 5 * US))
    trace.add_event_call("cudaEventRecord", 1, 99 * US, 100 * US, stream=23)
    trace.add_kernel(110 * US, 5110 * US, launch=(104 * US, 108 * US), stream=23, device=1)
    trace.add_event_call("cudaEventRecord", 2, 109 * US, 110 * US, stream=23)
    trace.add_call("cudaEventSynchronize", 112 * US, 5115 * US)
    pair = get_single_row(nsysan.events(trace.load()).pairs)
    assert (pair["elapsed_ns"], pair["device"], pair["cause"]) == (5010 * US, 1, "none")
