"""Predictions follow from the work, and stay above its physical floor. The GPU is an H100 SXM."""

from unittest import mock

import pytest

import nsysan
from nsysan.replay import costs
from tests.support.loops import ADD, MUL, SGEMM
from tests.support.programs import write_program
from tests.support.small_traces import build_tensor_input

PEAK_BF16_FLOPS_PER_NS, PEAK_BYTES_PER_NS = 989_400, 3350


def write_matmul(directory, m, k, n, duration_us):
    def run_step(trace):
        with trace.open_operator(
            "aten::mm",
            build_tensor_input(m, k, dtype="float"),
            build_tensor_input(k, n, dtype="float"),
        ):
            trace.launch_kernels(SGEMM, each=duration_us)

    return write_program(run_step, directory)


def predict_ns(path, change, **options):
    return nsysan.what_if(path, changes=[change], **options).after_step_ns


def test_a_thin_matmul_is_bound_by_its_bytes(tmp_path):
    memory_ns = 2 * (2 * 8_000_000 * 32) / PEAK_BYTES_PER_NS
    path = write_matmul(tmp_path, 8_000_000, 32, 32, 900)
    assert memory_ns < predict_ns(path, "mixed_precision") < 2 * memory_ns


def test_no_factor_takes_a_matmul_below_its_flops_at_the_peak(tmp_path):
    floor_ns, path = (
        2 * 8192**3 / PEAK_BF16_FLOPS_PER_NS,
        write_matmul(tmp_path, *[8192] * 3, 21_000),
    )
    absurd = {**costs.load_costs(), "fp32_of_peak": [0.001] * 3}
    with mock.patch.object(costs, "load_costs", lambda: absurd):
        assert predict_ns(path, "mixed_precision") == pytest.approx(floor_ns, rel=0.03)
        halved_ns = predict_ns(path, "mixed_precision", classes={"matmul": 0.5})
    assert halved_ns == pytest.approx(floor_ns / 2, rel=0.05)


def test_a_fused_chain_still_moves_its_input_and_its_output(tmp_path):
    element_count = 250_000_000

    def run_step(trace):
        # Short kernels for so many bytes would suggest an impossible fused time.
        for kernel in [ADD, MUL] * 5:
            with trace.open_operator("aten::mul", build_tensor_input(element_count, dtype="float")):
                trace.launch_kernels(kernel, each=620)

    memory_ns = 2 * 4 * element_count / PEAK_BYTES_PER_NS
    assert memory_ns < predict_ns(write_program(run_step, tmp_path), "compile") < 1.7 * memory_ns
