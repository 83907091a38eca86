import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nsysan.model.lost_records import find_lost_records
from tests.nsysan.analyses.test_idle import compute_causes
from tests.resources import edit_fixture, get_fixture_path, get_shared_path, list_shared_paths
from tests.support.builder import CUPTI, MS, US, NsysTrace, list_warning_codes


def add_kernel_loop(trace, lost=(), count=10):
    """An 8 ms kernel every 10 ms."""
    for n in range(count):
        at = (1 + 10 * n) * MS
        if n in lost:
            trace.add_call("cudaLaunchKernel", at - 5 * US, at)
        else:
            trace.add_kernel(at, at + 8 * MS, launch=(at - 5 * US, at))
    return trace


@pytest.mark.slow
def test_a_real_job_that_lost_records_has_no_start_up():
    profile = nsysan.load(get_shared_path("public/jobs/ddp_lost_kernel_records.sqlite.xz"))
    warning = nsysan.utilization(profile).warnings[0]
    assert (warning.code, warning.message[:14]) == ("lost_gpu_records", "4,793 of 8,533")
    actual = compute_causes(profile, "api")
    # Its 13 blocking copies all seem to end 823 ms after their calls: the clock is that far ahead.
    assert actual.pop("lost_records") == pytest.approx(812 * MS, abs=MS)
    assert "startup" not in actual
    assert sum(actual.values()) < 30 * MS


@pytest.mark.parametrize("question", ["utilization", "idle", "launches", "summary", "review"])
def test_every_analysis_warns(trace, question):
    assert "lost_gpu_records" in list_warning_codes(
        getattr(nsysan, question)(add_kernel_loop(trace, [4]).load())
    )


@pytest.mark.slow
@given(st.sets(st.integers(1, 8)))
def test_a_lost_launch_covers_the_time_until_the_next_recorded_work(tmp_path_factory, lost):
    profile = add_kernel_loop(NsysTrace(tmp_path_factory.mktemp("trace")), lost).load()
    assert (len(find_lost_records(profile).calls), find_lost_records(profile).launch_count) == (
        len(lost),
        10,
    )
    runs = len([n for n in lost if n - 1 not in lost])
    assert compute_causes(profile).get("lost_records", 0) == len(lost) * 10 * MS + runs * 5 * US


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["rowid % 2", "rowid > 5400", "rowid <= 5400"])
@pytest.mark.sweep(1)
def test_deleted_kernel_records_are_not_idle_time(tmp_path, rows):
    whole = nsysan.idle(nsysan.load(get_fixture_path("train_base_1"))).causes.set_index("cause")[
        "idle_ns"
    ]
    cut = nsysan.load(
        edit_fixture("train_base_1", tmp_path, f"DELETE FROM {CUPTI}KERNEL WHERE {rows}")
    )
    assert len(find_lost_records(cut).calls) == 5_400
    actual = compute_causes(cut, "api")
    del actual["lost_records"]
    assert sum(actual.values()) <= whole.sum()


def test_a_device_synchronization_ends_the_lost_interval(trace):
    add_kernel_loop(trace, [1, 2], count=4).add_call("cudaDeviceSynchronize", 22 * MS, 29 * MS)
    assert compute_causes(trace.load())["lost_records"] == 18 * MS + 5 * US


def test_a_window_that_avoids_the_loss_has_no_warning(trace):
    assert not list_warning_codes(
        nsysan.utilization(add_kernel_loop(trace, [8]).load(), "1ms:50ms")
    )


def test_lost_records_are_attributed_only_to_the_gpu_of_the_process(trace):
    add_kernel_loop(trace, [4]).add_gpu(1)
    for at in (MS, 90 * MS):
        trace.add_kernel(at, at + MS, launch=(at - US, at), pid=2, device=1)
    spans = find_lost_records(trace.load()).spans
    assert (spans[0].total, spans[1].total) == (10 * MS + 5 * US, 0)


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param([("cudaLaunchKernel", 1, {"returnValue": 9})], id="failed"),
        pytest.param([("cudaMemsetAsync", 1, {})], id="empty memset"),
        pytest.param([("cudaLaunchHostFunc", 1, {})], id="host function"),
        pytest.param(
            [
                ("cudaStreamBeginCapture", 1, {}),
                ("cudaLaunchKernel", 2, {"tid": 2}),
                ("cudaStreamEndCapture", 3, {}),
            ],
            id="captured on another thread",
        ),
    ],
)
def test_calls_that_produce_no_gpu_record_are_not_losses(trace, calls):
    for name, at, columns in calls:
        trace.add_call(name, 20 * MS + at * US, 20 * MS + at * US + 9, **columns)
    assert not len(find_lost_records(add_kernel_loop(trace).load()).calls)


def test_graph_capture_covers_only_its_process_and_interval(trace):
    trace.add_call("cudaLaunchKernel", 10, 20)
    trace.add_call("cudaStreamEndCapture", 30, 40)
    trace.add_call("cudaStreamBeginCapture", 10, 20, pid=2)
    assert len(find_lost_records(add_kernel_loop(trace, [4]).load()).calls) == 1


def test_a_driver_call_inside_a_launch_is_the_same_launch(trace):
    for at in (MS, 41 * MS):
        trace.add_call("cuLaunchKernel", at - 4 * US, at - US)
    lost = find_lost_records(add_kernel_loop(trace, [4]).load())
    assert (len(lost.calls), lost.launch_count) == (1, 10)


def test_launches_still_queued_when_the_capture_ends_are_not_losses(trace):
    add_kernel_loop(trace).add_call("cudaLaunchKernel", 92 * MS, 92 * MS + US)
    assert not len(find_lost_records(trace.load()).calls)
    trace.add_call("cudaDeviceSynchronize", 93 * MS, 107 * MS)
    assert compute_causes(trace.load(), "api")["lost_records"] == 8 * MS


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    list_shared_paths(
        "p*/nsys/*graph*.sqlite", "public/jobs/*_2*", "public/jobs/*dali*", "profiles/kineto/heal*"
    ),
)
@pytest.mark.sweep(3)
def test_complete_profiles_have_no_lost_records(name):
    assert "lost_gpu_records" not in list_warning_codes(
        nsysan.utilization(nsysan.load(get_shared_path(name)))
    )


def test_the_gaps_finding_leaves_out_the_time_of_lost_records(trace):
    actual = nsysan.utilization(add_kernel_loop(trace, [4]).load()).findings
    # Eight gaps of 2 ms, and the 5 µs of the lost launch; from there on the time is unknown.
    assert [f.at_stake_ns for f in actual if f.code == "gaps"] == [8 * 2 * MS - 5 * US]
