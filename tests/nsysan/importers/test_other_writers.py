"""Traces from PyTorch's other exporters, and from ROCm."""

import re

import pytest

import nsysan
from nsysan.model.gpu.peaks import get_gpu_peaks
from tests.resources import get_shared_path
from tests.support import small_traces as small


def build_matmul_trace(**header):
    return small.build_loop_trace(small.build_step(*[(small.GEMM, 1000)] * 10), **header)


def test_the_python_export_has_memory_events_and_an_sm_count(tmp_path):
    gpu = small.build_device("NVIDIA RTX A5000", 8, 6) | {"maxThreadsPerMultiprocessor": 64}
    del gpu["numSms"]
    trace = build_matmul_trace(gpu=gpu)
    args = {"Device Type": 1, "Device Id": 0, "Bytes": 512, "Addr": 8, "Total Allocated": 512}
    trace.add("cpu_instant_event", "[memory]", 50, 17_995.5, args)
    profile = nsysan.load(trace.write(tmp_path / "trace"))
    assert profile.frame("memory")[["timestamp_ns", "bytes"]].values.tolist() == [[50_000, 512]]
    assert profile.devices["sm_count"].tolist() == [64]


def test_cupti_monitors_copies_have_their_kind_in_the_arguments(tmp_path):
    def step(trace):
        trace.add_copy("Memcpy", 3000, 24 * small.MB)
        trace.events[-1]["args"] |= {"copy kind": "HtoD", "src kind": "pageable"}
        trace.events[-1]["args"] |= {"dst kind": "device"}
        trace.add_kernel(small.GEMM, 3200)

    profile = nsysan.load(small.build_loop_trace(step).write(tmp_path / "trace"))
    kinds = profile.transfers[["direction", "source_memory", "destination_memory"]]
    assert kinds.drop_duplicates().values.tolist() == [["Host-to-Device", "pageable", "device"]]
    assert nsysan.review(profile).findings[0].code == "pageable_copies"


def test_bare_quotes_in_a_frames_name_lose_nothing_else(tmp_path):
    steps = nsysan.steps(nsysan.load(small.write_quoted_frame_name(tmp_path / "trace"))).steps
    assert steps["duration_ns"].tolist() == pytest.approx([10e6] * 12, rel=0.01)


@pytest.mark.parametrize("label", ['say "a", "b"', 'x = {"a": "b", "c": 1}', 'ends in "'])
def test_a_range_keeps_its_bare_quotes(tmp_path, label):
    trace = build_matmul_trace()
    trace.add("user_annotation", "LABEL", 2, 1, {})
    path = trace.write(tmp_path / "trace", lambda data: data.replace(b"LABEL", label.encode()))
    assert label in nsysan.load(path).ranges["name"].tolist()


def test_non_finite_numbers_are_accepted_in_an_array(tmp_path):
    trace = build_matmul_trace()
    trace.add("cpu_op", "aten::full", 2, 1, {"Concrete Inputs": "VALUES"})
    path = trace.write(tmp_path / "t", lambda data: data.replace(b'"VALUES"', b"[NaN, 1, -inf]"))
    assert nsysan.load(path).frame("operators")["input_values"].tolist() == ["[null, 1, null]"]


@pytest.mark.parametrize("name", ["AMD Instinct MI300X", ""])
def test_an_mi300x_is_known_though_rocm_numbers_it_twice(tmp_path, name):
    gpu = small.build_device(name, 9, 4) | {"numSms": 304, "totalGlobalMem": 206_141_652_992}
    trace = build_matmul_trace(gpu=gpu, hip_runtime_version=70051831)
    for kernel in small.list_kernels(trace):
        kernel["args"]["device"] = 9
    profile = nsysan.load(trace.write(tmp_path / "trace"))
    for question in (nsysan.utilization, nsysan.events, nsysan.idle):
        text = str(question(profile))
        assert "AMD Instinct MI300X" in text
        assert not re.search(r"\b(nsys|ncu|nvidia-smi)\b", text)
    assert get_gpu_peaks(profile, 9).flops["bf16"] == 1307.4e12


def test_only_real_collectives_are_communication(tmp_path):
    alone = nsysan.utilization(nsysan.load(small.write_collective_lookalikes(tmp_path / "trace")))
    assert alone.devices["collective_ns"].tolist() == [0]
    experts = nsysan.utilization(
        nsysan.load(get_shared_path("public/training/expert_parallel.json.xz"))
    )
    assert experts.devices["collective_ns"].tolist() == pytest.approx([113e6], rel=0.01)


def test_cudnn_9_fp32_kernels_are_classified_as_not_using_tensor_cores(tmp_path):
    review = nsysan.review(nsysan.load(small.write_cudnn9_fp32(tmp_path / "trace")))
    assert review.findings[0].code == "tensor_cores_unused"
