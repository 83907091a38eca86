"""`steady` and `step:N` hold what those steps launched, however far the host runs ahead."""

import pytest

import nsysan
from tests.support.builder import MS, US, get_single_row

pytestmark = pytest.mark.slow


@pytest.fixture
def host_runs_ahead(trace):
    """Six steps are launched in 6 ms, and take 10 ms each on the GPU. Step n copies n + 1 bytes."""
    for step in range(6):
        host, gpu = step * MS, MS + 10 * step * MS
        trace.add_range(f"step {step}", host, host + 900 * US)
        trace.add_range(f"aten::mm, op_id = {step}", host + 150 * US, host + 300 * US)
        trace.add_copy(gpu, gpu + MS, launch=(host + 100 * US, host + 105 * US), size=step + 1)
        trace.add_kernel(
            gpu + MS, gpu + 10 * MS, launch=(host + 200 * US, host + (201 + step) * US)
        )
    return trace.load()


def test_a_step_has_its_own_calls_ranges_and_work(host_runs_ahead):
    summary = nsysan.summary(host_runs_ahead, "step:3")
    assert get_single_row(summary.kernels)["count"] == 1
    assert get_single_row(summary.transfers)["total_bytes"] == 4
    assert summary.api_calls.set_index("name").loc["cudaLaunchKernel", "total_ns"] == 4 * US
    totals = nsysan.launches(host_runs_ahead, "step:3").totals
    assert (totals.count, totals.call_ns) == (1, 4 * US)
    ranges = nsysan.ranges(host_runs_ahead, "step:3").instances
    assert ranges[["name", "kernel_ns"]].to_numpy().tolist() == [
        ["step 3", 9 * MS],
        ["aten::mm, op_id = 3", 9 * MS],
    ]
    product = (
        nsysan.operators(host_runs_ahead, "step:3").operators.set_index("name").loc["aten::mm"]
    )
    assert (product["count"], product["gpu_ns"]) == (1, 9 * MS)
    assert (
        get_single_row(nsysan.utilization(host_runs_ahead, "step:3").devices)["busy_ns"] == 10 * MS
    )


def test_the_steady_window_has_the_kernels_of_the_steady_steps(host_runs_ahead):
    steady = int((nsysan.steps(host_runs_ahead).steps["kind"] == "steady").sum())
    assert steady >= 5
    assert get_single_row(nsysan.summary(host_runs_ahead, "steady").kernels)["count"] == steady
    assert nsysan.launches(host_runs_ahead, "steady").totals.count == steady
