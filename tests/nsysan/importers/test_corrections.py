"""Records with impossible timestamps, and work with no record."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nsysan
from nsysan.model.kernel_classes import sum_busy_by_category
from nsysan.model.view import View
from tests.nsysan.analyses.test_idle import compute_causes
from tests.resources import get_shared_path
from tests.support import small_traces as small
from tests.support.builder import MS, US, NsysTrace, encode_global_id, list_warning_codes
from tests.support.loops import load_public_vit
from tests.sweeps import select_size


def build_loading_and_matmul_trace(trace):
    with trace.open_span("load"):
        trace.now += 5000
    small.build_step(*[(small.GEMM, 500)] * 10)(trace)


def test_overlong_records_get_the_median_duration(tmp_path):
    profile = nsysan.load(small.write_overlong_records(tmp_path / "trace"))
    steps, summary = nsysan.steps(profile), nsysan.summary(profile)
    assert steps.steps["duration_ns"].tolist() == pytest.approx([10 * MS] * 40, rel=0.005)
    assert summary.kernels["name"].iloc[0] == small.GEMM
    assert profile.kernels["duration_ns"].max() == 700 * US
    assert "2 GPU records" in steps.warnings[0].message
    assert "add<float>" in steps.warnings[0].message


def test_a_record_alone_on_its_stream_cannot_outlast_a_wait(tmp_path):
    trace = small.build_loop_trace(
        lambda t: (t.add_kernel(small.GEMM, 900), t.add_kernel(small.ADD, 50, stream=9))
    )
    small.list_kernels(trace)[-1]["dur"] = 150_000
    assert nsysan.load(trace.write(tmp_path / "trace")).kernels["duration_ns"].max() == 900 * US


def test_branches_of_a_graph_may_overlap_on_one_stream(trace):
    for at, length in enumerate([1, 1, 1, 9]):
        graph = trace.add_call("cudaGraphLaunch", 10 * at * MS, 10 * at * MS + US)
        start = 10 * at * MS + 5 * US
        trace.add_kernel(start, start + length * MS, "branch", correlation=graph)
        for later in (100 * US, 200 * US):
            trace.add_kernel(start + later, start + later + 50 * US, correlation=graph)
    assert trace.load().frame("corrections").empty


@settings(max_examples=select_size(4, 15))
@given(
    st.sampled_from([-3000, -40, 250, 3000, 10**9, -(10**9), 10**15]),
    st.sampled_from([0, 0, 1e-3, -4e-3]),
)
def test_a_gpu_clock_is_aligned_with_the_host_clock(tmp_path_factory, offset, drift):
    directory, trace = (
        tmp_path_factory.mktemp("trace"),
        small.build_loop_trace(build_loading_and_matmul_trace),
    )
    true = nsysan.load(trace.write(directory / "true")).kernels["start_ns"]
    for kernel in small.list_kernels(trace):
        kernel["ts"] += offset + round(drift * (kernel["ts"] - small.EPOCH))
        kernel["dur"] *= 1 + drift
    profile = nsysan.load(trace.write(directory / "skewed"))
    result = profile.kernels["start_ns"] - profile.ranges["start_ns"].min()
    assert (result - true).abs().max() < 15 * US
    assert "gpu_clock_shifted" in list_warning_codes(nsysan.idle(profile))


def test_idle_time_is_attributed_to_host_code_despite_clock_skew(tmp_path):
    result = compute_causes(nsysan.load(small.write_lagging_gpu_clock(tmp_path / "trace")), "api")
    assert result["host_code"] == pytest.approx(11 * 5 * MS, rel=0.01)
    assert result["synchronization"] < 100 * US


def test_clock_skew_is_corrected_in_an_nsys_export(trace):
    for at in range(0, 50 * MS, 10 * MS):
        trace.add_kernel(at + 907 * MS, at + 908 * MS, launch=(at + 7 * MS - 5 * US, at + 7 * MS))
        trace.add_call("cudaDeviceSynchronize", at + 7 * MS, at + 8 * MS + 5 * US)
    assert trace.load().kernels["start_ns"].tolist() == list(range(7 * MS, 57 * MS, 10 * MS))


def test_a_real_clock_that_is_minutes_ahead():
    profile = nsysan.load(get_shared_path("public/nvprof/v22_nccl_rank0.nvvp"))
    assert nsysan.utilization(profile).scope.span.duration_ns < 10_400 * MS


def test_clocks_that_no_shift_corrects_give_no_cause(tmp_path):
    trace = small.build_loop_trace(build_loading_and_matmul_trace)
    for number, kernel in enumerate(small.list_kernels(trace)):
        kernel["ts"] += 2000 if number // 30 % 2 else -2000
    profile = nsysan.load(trace.write(tmp_path / "trace"))
    assert list(compute_causes(profile, "api")) == ["unknown"]
    assert "clocks_disagree" in list_warning_codes(nsysan.idle(profile))


@pytest.mark.parametrize("missing", [range(3), range(3, 6), range(7, 10)], ids=str)
def test_nodes_missing_from_each_replay_are_not_idle_time(tmp_path, missing):
    def step(trace):
        graph = trace.add_call("cudaGraphLaunch", 20)
        for node in range(10):
            trace.add_kernel(small.GEMM, 1000, correlation=graph)
            if node in missing:
                trace.events.pop()

    profile = nsysan.load(small.build_loop_trace(step).write(tmp_path / "trace"))
    result = compute_causes(profile, "gpu")
    assert result.pop("lost_records") == pytest.approx(11.5 * 3 * MS, rel=0.05)
    assert sum(result.values()) < MS
    assert "lost_gpu_records" in list_warning_codes(nsysan.idle(profile))


@pytest.mark.parametrize(("name", "unseen"), [("sglang", 463 * MS), ("vllm", 8.33 * MS)])
def test_a_trace_cut_from_a_longer_one_gets_no_invented_cause(name, unseen):
    profile = nsysan.load(get_shared_path(f"public/serving/{name}_one_decode.json.xz"))
    result = compute_causes(profile, "api")
    assert result.pop("lost_records") == pytest.approx(unseen, rel=0.01)
    assert sum(result.values()) < MS
    assert "earlier_work" in list_warning_codes(nsysan.idle(profile))


def test_graphics_work_is_busy_time(trace):
    trace.add_kernel(1 * MS, 10 * MS, launch=(MS - 2, MS - 1))
    trace.add(
        "VULKAN_WORKLOAD", start=20 * MS, end=80 * MS, gpu=0, globalTid=encode_global_id(1, 1)
    )
    trace.add_kernel(90 * MS, 100 * MS, launch=(90 * MS - 2, 90 * MS - 1))
    assert nsysan.utilization(trace.load()).devices["busy_ns"].tolist() == [79 * MS]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40), st.integers(1, 9)), min_size=1))
@settings(max_examples=select_size(4, 10))
def test_copies_and_collectives_count_only_exposed_time(tmp_path_factory, work):
    trace, times = NsysTrace(tmp_path_factory.mktemp("trace")), [set(), set(), set(), set()]
    for kind, start, length in work:
        times[kind] |= set(range(start, start + length))
        if kind == 3:
            trace.add_copy(start, start + length, stream=kind)
        else:
            trace.add_kernel(
                start, start + length, ["gemm", "gemm", "ncclKernel"][kind], stream=kind
            )
    view = View.from_profile(trace.load())
    result, compute = sum_busy_by_category(view, view.window.intervals), times[0] | times[1]
    assert result[["matmul", "communication", "transfer"]].tolist() == [
        len(compute),
        len(times[2] - compute),
        len(times[3] - times[2] - compute),
    ]


@pytest.mark.slow
def test_the_step_bar_omits_overlapped_copies_and_agrees_with_the_summary():
    text = str(nsysan.review(load_public_vit("bf16"), baseline=load_public_vit("fp32")))
    assert "attention went from 802 ms to 66.9 ms" in text
    assert re.search(r"Attention +(\S+ ms)", text)[1] == "66.9 ms"
    assert not re.search(r"Copies and memsets +\d\d\S* ms", text)  # Kernels hide all but 1.0 ms.
