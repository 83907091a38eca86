"""Several GPUs in one file, overlap on a stream, and captures that begin mid-run."""

import sys

import pytest

import nsysan
from tests.resources import get_shared_path
from tests.support.builder import MS, US, NsysTrace, get_single_row, list_warning_codes


def add_gpu_steps(trace, device, count=20, **where):
    for at in range(MS, (1 + 9 * count) * MS, 9 * MS):
        trace.add_range("step", at, at + 9 * MS, **where)
        launch = (at + US, at + 5 * US)
        trace.add_kernel(at + 20 * US, at + 8020 * US, launch=launch, device=device, **where)
    return trace


@pytest.mark.slow
def test_a_stray_copy_on_another_gpu_does_not_halve_utilization(trace):
    trace.add_gpu(3)
    clean = add_gpu_steps(trace, 3).load()
    trace.add_copy(990 * US, 992 * US, launch=(985 * US, 988 * US))
    stray = trace.load()
    result = nsysan.utilization(stray)
    assert get_single_row(result.devices)["utilization"] == pytest.approx(0.89, abs=0.01)
    assert list_warning_codes(result) == ["minor_gpu"]
    assert [row["device"] for row in result.to_dict()["minor_devices"]] == [0]
    assert nsysan.compare(clean, stray).gpu_time.ratio == 1
    assert get_single_row(nsysan.utilization(stray, device=0).devices)["busy_ns"] == 2 * US


def test_a_rank_that_others_wait_for_is_not_minor(trace):
    trace.add_gpu(1)
    trace.add_kernel(0, 900 * MS, "ncclDevKernel_AllGather_RING_LL")
    trace.add_kernel(899 * MS, 900 * MS, "ncclDevKernel_AllGather_RING_LL", device=1, pid=2)
    assert len(nsysan.utilization(trace.load()).devices) == 2


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["pid", "tid"])
def test_one_gpu_has_only_its_own_ranges_and_calls(trace, owner):
    for gpu in range(4):
        where = {owner: 100 + gpu}
        add_gpu_steps(trace, gpu, 20 + gpu, **where).add_call("cudaMalloc", 0, 9, **where)
        trace.add_os_call("poll", 10, 20, **where)
        if owner == "pid":
            trace.add_copy(20, 30, launch=(10, 15), **where)  # Every rank touches GPU 0.
    profile = trace.load()
    step = get_single_row(nsysan.ranges(profile, device=0).ranges)
    assert (step["count"], step["gpu_busy_median_ns"]) == (20, 8 * MS)
    totals = nsysan.summary(profile, device=1)
    assert get_single_row(totals.os_calls)["count"] == 1
    for calls in (totals.api_calls, nsysan.launches(profile, device=1).calls):
        assert calls.set_index("name")["count"].to_dict() == {
            "cudaLaunchKernel": 21,
            "cudaMalloc": 1,
        }
    assert nsysan.utilization(profile, "nvtx:step", 0).scope.span.duration_ns == 180 * MS


def test_a_range_of_the_whole_process_stays_with_each_gpu(trace):
    trace.add_range("step", 0, 100)
    trace.add_kernel(20, 60, launch=(10, 11))
    trace.add_kernel(30, 80, launch=(20, 21), tid=2, device=1, stream=8)
    assert get_single_row(nsysan.ranges(trace.load(), device=1).ranges)["kernel_ns"] == 50


@pytest.mark.slow
def test_gpus_are_shown_with_their_cuda_number_and_bus_address():
    profile = nsysan.load(get_shared_path("public/jobs/ddp_2gpu_one_file.sqlite.xz"))
    result = nsysan.utilization(profile, device=0)
    gpu = get_single_row(result.devices)
    assert (gpu["cuda_number"], round(gpu["busy_ns"], -4)) == (0, 237_430_000)
    assert f"GPU 0 (cuda:0, {gpu['bus_address']})" in " ".join(str(result).split())
    assert gpu["bus_address"] < nsysan.utilization(profile).devices["bus_address"][1]


@pytest.mark.slow
def test_a_kernel_that_starts_early_on_its_stream_is_ranked_by_what_it_adds(trace):
    trace.add_kernel(0, 100, "gemm")
    trace.add_kernel(5, 110, "epilogue")
    trace.add_kernel(0, 50, "elsewhere", stream=8)
    for question in (nsysan.summary, nsysan.utilization):
        result = question(trace.load())
        added = result.kernels.set_index("name")["added_ns"].to_dict()
        assert added == {"gemm": 100, "epilogue": 10, "elsewhere": 50}
        assert list_warning_codes(result) == ["stream_overlap"]
        assert str(result).rindex("gemm") < str(result).rindex("epilogue")


def test_overlap_between_streams_is_no_warning(trace):
    trace.add_kernel(0, 100)
    trace.add_kernel(0, 100, stream=8)
    trace.add_kernel(0, 100, pid=2)
    assert not list_warning_codes(nsysan.summary(trace.load()))


@pytest.mark.slow
def test_a_capture_that_began_mid_run_has_no_start_up():
    review = nsysan.review(nsysan.load(get_shared_path("profiles/clinic/loader.sqlite.xz")))
    assert review.idle.causes.set_index("cause").loc["startup", "idle_ns"] == 0
    assert get_single_row(review.utilization.devices)["startup_ns"] == 0
    assert "context" not in str(review) + str(review.idle) + str(review.utilization)


@pytest.mark.slow
@pytest.mark.parametrize("question", ["idle", "review", "compare"])
@pytest.mark.sweep(1)
def test_the_work_does_not_grow_with_the_number_of_threads(tmp_path, question):
    def count_function_calls(threads):
        trace = NsysTrace(tmp_path)
        for n in range(400):
            at, tid = n * MS, 1 + n * threads // 400
            trace.add_range("request", at, at + 900 * US, tid=tid)
            trace.add_kernel(at + 9 * US, at + 500 * US, launch=(at + US, at + 5 * US), tid=tid)
        profiles = [trace.load() for _ in range(2 if question == "compare" else 1)]
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            getattr(nsysan, question)(*profiles)
        finally:
            sys.setprofile(None)
        return len(events)

    count_function_calls(1)  # Imports.
    assert count_function_calls(400) < 1.5 * count_function_calls(1)
