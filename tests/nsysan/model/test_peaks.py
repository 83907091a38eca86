"""Peaks of GPUs, against their data sheets."""

import pytest

import nsysan
from nsysan.model.gpu.peaks import Peaks, lookup_peaks
from tests.support import small_traces as small


@pytest.mark.parametrize(
    ("name", "capability", "sms", "input_type", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", None, None, "bf16", 989.4),
        ("NVIDIA H100 PCIe", "9.0", 114, "bf16", 756),
        ("NVIDIA H20", "9.0", 78, "bf16", 148),
        ("NVIDIA H800", "9.0", 132, "fp64", 1),
        ("NVIDIA A10G", "8.6", 80, "bf16", 70),
        ("NVIDIA B300 SXM6 AC", "10.3", 148, "fp4", 13_500),
        ("NVIDIA GB300", "10.3", 152, "bf16", 2500),
        ("AMD Instinct MI300X", None, 304, "fp8", 2614.9),
        # No row has the names below.
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "8.0", 14, "fp16", 14 * 2048 * 1.41e-3),
        ("NVIDIA GB10", "12.1", 48, "fp4", 500),
        ("Orin", "8.7", 16, "int8", 85),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "12.0", 188, "fp32", 120),
        ("NVIDIA RTX 5000 Ada Generation", "8.9", 100, "fp32", 65.3),
        ("NVIDIA RTX A5000", "8.6", 64, "fp16", 111.1),
        ("NVIDIA GeForce RTX 4070", "8.9", 46, "bf16", 58.3),
        ("NVIDIA GeForce RTX 5080", "12.0", 84, "bf16", 112.6),
        ("NVIDIA GeForce RTX 3080", "8.6", 68, "tf32", 29.8),
        ("AMD Instinct MI250X/MI250", None, 104, "fp16", 181),
        ("AMD Instinct MI300X", None, 38, "bf16", 1307.4 / 8),
    ],
)
def test_peaks_agree_with_the_data_sheet(name, capability, sms, input_type, teraflops):
    actual = lookup_peaks(name, capability, sms)
    within = 0.09 if actual.estimated else 0.005
    assert actual.flops[input_type] == pytest.approx(teraflops * 1e12, rel=within)


def test_an_unknown_gpu_has_no_peaks():
    assert lookup_peaks("NVIDIA X9000", "14.0", 200) == lookup_peaks(None) == Peaks()
    assert lookup_peaks("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "8.0").flops == {}
    assert (
        lookup_peaks("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "8.0", 14).memory_bytes_per_second is None
    )
    assert lookup_peaks("NVIDIA GeForce RTX 4070", "8.9", 46).memory_bytes_per_second is None
    assert (
        lookup_peaks("NVIDIA GeForce RTX 4070", "8.9", 46, 504e9).memory_bytes_per_second == 504e9
    )
    assert "fp16" not in lookup_peaks("Quadro T400", "7.5", 6).flops
    assert "bf16" not in lookup_peaks("Tesla V100-SXM2-16GB", "7.0", 80).flops


def test_a_b300_gains_from_tensor_cores_as_a_b200_does(tmp_path):
    def predict_step(name, minor):
        step = small.build_step((small.ADD, 50), ("ampere_sgemm_128x64_nn", 10_000))
        trace = small.build_loop_trace(step, gpu=small.build_device(name, 10, minor)).write(
            tmp_path / str(minor)
        )
        findings = nsysan.review(nsysan.load(trace)).findings
        return next(f for f in findings if f.code == "tensor_cores_unused").predicted_step_ns

    assert predict_step("NVIDIA B300 SXM6 AC", 3) == pytest.approx(
        predict_step("NVIDIA B200", 0), 0.01
    )


def test_pageable_uploads_are_slow_for_grace_hoppers_link(tmp_path):
    review = nsysan.review(nsysan.load(small.write_grace_hopper_upload(tmp_path / "trace")))
    assert review.findings[0].code == "pageable_copies"
