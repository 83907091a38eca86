import math

import nsysan
from tests.resources import get_fixture_path
from tests.support.builder import PAGEABLE, US, get_single_row, list_warning_codes


def test_equal_correlation_ids_in_two_processes_make_exactly_two_pairs(trace):
    trace.add_kernel(20, 30, "a", launch=(0, 10), pid=1, correlation=7)
    trace.add_kernel(200, 230, "b", launch=(100, 150), pid=2, correlation=7)
    kernels = nsysan.launches(trace.load()).kernels.set_index("name")
    assert kernels[["matched", "api_median_ns", "queue_median_ns"]].to_numpy().tolist() == [
        [1, 50, 50],
        [1, 10, 10],
    ]


def test_a_kernel_with_no_launch_row_counts_and_is_reported(trace):
    trace.add_kernel(20, 30, "a", launch=(0, 10))
    trace.add_kernel(40, 90, "orphan")
    result = nsysan.launches(trace.load())
    orphan = result.to_dict()["kernels"][0]
    assert [orphan[key] for key in ("count", "matched", "api_median_ns", "kernel_median_ns")] == [
        1,
        0,
        None,
        50,
    ]
    assert list_warning_codes(result) == ["unmatched_launches"]
    assert "1 of 2" in result.warnings[0].message


def test_nested_rows_with_one_id_are_one_launch(trace):
    trace.add_call("cuLaunchKernel", 2, 8, correlation=7)
    trace.add_kernel(20, 30, launch=(0, 10), correlation=7)
    kernel = get_single_row(nsysan.launches(trace.load()).kernels)
    assert (kernel["count"], kernel["api_median_ns"]) == (1, 10)


def test_a_kernel_that_starts_inside_its_launch_has_no_queue_time(trace):
    trace.add_kernel(5, 30, launch=(0, 10))
    assert math.isnan(get_single_row(nsysan.launches(trace.load()).kernels)["queue_median_ns"])


def test_backlog_first_launches_and_latency_are_kept_apart(trace):
    trace.add_kernel(100, 1000, launch=(0, 90))
    trace.add_kernel(1001, 1100, launch=(100, 110))
    trace.add_kernel(2015, 2100, launch=(2000, 2010))
    totals = nsysan.launches(trace.load()).totals
    assert (totals.first_api_median_ns, totals.warm_api_median_ns) == (90, 10)
    assert (totals.backlog_count, totals.backlog_median_ns) == (1, 891)
    assert (totals.idle_count, totals.idle_latency_median_ns) == (1, 15)


def test_a_graphs_one_launch_call_counts_once_in_host_time(trace):
    call = trace.add_call("cudaGraphLaunch", 0, 10)
    for start in (20, 40, 60):
        trace.add_kernel(start, start + 10, correlation=call)
    totals = nsysan.launches(trace.load()).totals
    assert (totals.matched, totals.call_count, totals.call_ns, totals.kernel_ns) == (3, 1, 10, 30)
    assert totals.first_count + totals.warm_count == 1


def test_calls_that_waited_for_the_gpu_are_kept_apart(trace):
    trace.add_kernel(20, 500, launch=(0, 10))
    trace.add_call("cudaFree", 100, 510)
    trace.add_call("cudaFree", 600, 620)
    trace.add_copy(720, 900, launch=(700, 710))
    trace.add_copy(1010, 1190, source=PAGEABLE, launch=(1000, 1200))
    trace.add_call("cudaDeviceSynchronize", 1300, 1330)
    calls = nsysan.launches(trace.load()).calls
    assert {(c.name, c.total_ns) for c in calls.itertuples() if c.blocking} == {
        ("cudaFree", 410),
        ("cudaMemcpyAsync", 200),
        ("cudaDeviceSynchronize", 30),
    }


def test_a_backlog_of_short_kernels_is_not_launch_bound(trace):
    for n in range(50):
        trace.add_kernel((100 + 3 * n) * US, (101 + 3 * n) * US, launch=(n * US, n * US + 500))
    assert nsysan.launches(trace.load()).stretches.empty


def test_the_injected_launch_bound_phase_is_detected():
    region = nsysan.launches(nsysan.load(get_fixture_path("idle"))).stretches.iloc[0]
    assert region["range"] == "launch_bound"
    assert 0.9 < region["idle_ns"] / (25_125_335 - 1_762_697) < 1.01
