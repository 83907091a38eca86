"""What the review tells a user to type fits their program, and does it no harm."""

import json

import pytest

import nsysan
from nsysan.optimizations.registry import load_optimizations
from tests.resources import FIXTURES
from tests.support import small_traces
from tests.support.loops import ADD
from tests.support.printed_lines import list_printed_lines
from tests.support.programs import ADAM, FUSED, GEMM, LERP, write_program

NOT_RUN = (
    "cupy.float32",
    "cupy.fuse",
    "empty_pinned",
    "fp16",
    "16-mixed",
    "tf32=",
    "mixed_float16",
    "pin_memory=True)",
)
"""Words of the lines whose results have not been compared in a real program."""


def find_fix(path, text):
    """Return the first fix that contains `text`."""
    return next(finding.fix for finding in nsysan.review(path).findings if text in finding.fix)


@pytest.mark.parametrize(
    ("copy", "guard"),
    [("HtoD (Pinned -> Device)", "wait_stream"), ("DtoH (Device -> Pinned)", "synchronize()")],
)
def test_the_copy_stream_keeps_the_data_safe(copy, guard, tmp_path):
    def run_step(trace):
        record = trace.add_kernel(
            f"Memcpy {copy}", 1000, correlation=trace.add_call("cudaMemcpyAsync", 5)
        )
        record["cat"], record["args"]["bytes"] = "gpu_memcpy", 50_000_000
        trace.launch_kernels(GEMM, ADD)

    fix = find_fix(write_program(run_step, tmp_path), "wait_stream")
    assert ("record_stream" in fix, guard in fix) == (True, True)


@pytest.mark.slow
def test_a_conv3d_gets_its_own_layout():
    assert "channels_last_3d" in find_fix(FIXTURES / "field/volumes.json.xz", "channels_last")


@pytest.mark.slow
def test_a_conv1d_gets_no_layout():
    profile = nsysan.load(FIXTURES / "field/waves.json.xz")
    assert not [f.fix for f in nsysan.review(profile).findings if "channels_last" in f.fix]
    assert "Conv1d" in nsysan.what_if(profile, changes=["channels_last"]).declined["channels_last"]


def test_a_download_gets_a_pinned_target(tmp_path):
    fix = find_fix(small_traces.write_pageable_download(tmp_path / "t"), "pin_memory")
    assert ("host.copy_(result)" in fix, "DataLoader" in fix) == (True, False)


def test_matmuls_beside_convolutions_get_both_flags(tmp_path):
    fix = find_fix(small_traces.write_fp32_matmuls_and_convolutions(tmp_path / "t"), "allow_tf32")
    assert ("matmul.allow_tf32" in fix, "cudnn.allow_tf32" in fix) == (True, True)


def test_tf32_is_not_set_in_two_ways(tmp_path):
    path = small_traces.write_fp32_matmuls_and_convolutions(tmp_path / "t")
    assert "fp32_precision" in find_fix(path, "allow_tf32")


def test_the_fused_optimizer_keeps_its_class(tmp_path):
    path = write_program(lambda trace: trace.launch_kernels(GEMM, *ADAM), tmp_path)
    assert [f.line for f in nsysan.review(path).findings if "fused=" in f.fix] == ["fused=True"]


def test_weight_averaging_is_not_an_unfused_optimizer(tmp_path):
    path = write_program(lambda trace: trace.launch_kernels(GEMM, FUSED, LERP), tmp_path)
    assert "unfused_optimizer" not in [finding.code for finding in nsysan.review(path).findings]


def test_saving_in_the_background_has_its_import(tmp_path):
    steps = iter(range(12))

    def run_step(trace):
        trace.launch_kernels(GEMM, ADD)
        if next(steps) % 6 == 4:
            trace.add_copy("Memcpy DtoH (Device -> Pageable)", 20_000, 200_000_000)

    fix = find_fix(write_program(run_step, tmp_path, steps=12), "async_save")
    assert "import torch.distributed.checkpoint" in fix


def test_jax_advice_has_no_flag_that_disables_graphs(tmp_path):
    def run_step(trace):
        trace.launch_kernels(
            *[f"loop_add_fusion_{number}" for number in range(30)], each=3, host=20
        )

    findings = nsysan.review(write_program(run_step, tmp_path)).findings
    assert not [finding.fix for finding in findings if "XLA_FLAGS" in finding.fix]
    assert not [
        f for change in load_optimizations().values() for f in change.fixes if "XLA_FLAGS" in str(f)
    ]


def test_every_printed_line_has_been_run_as_it_is_printed():
    text = (FIXTURES / "workloads/lines/passed.jsonl").read_text()
    missing = set(list_printed_lines()) - set(map(json.loads, text.splitlines()))
    assert not [line for line in missing if not any(text in line for text in NOT_RUN)]
