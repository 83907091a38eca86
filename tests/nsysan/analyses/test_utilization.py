from collections import defaultdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import nsysan
from tests.resources import get_fixture_path, get_shared_path, list_shared_paths
from tests.support.builder import US, NsysTrace, get_single_row, list_warning_codes

# From a plain-Python reading of the files: window, busy and compute, in nanoseconds.
KNOWN = [
    ("first_launch", "api", 142_749_025, 6_624, 1_024),
    ("idle", "api", 509_091_790, 180_056_403, 121_827_784),
    ("idle", "nvtx:two_streams", 50_091_215, 50_043_116, None),
    ("idle", "nvtx:host_sleeps", 81_924_143, 20_005_731, None),
    ("idle", "nvtx:host_computes", 50_661_074, 20_005_702, None),
    ("idle", "nvtx:launch_bound", 25_125_335, 1_762_697, None),
    ("idle", "nvtx:allocates", 43_108_907, 20_005_736, None),
    ("idle", "nvtx:pageable_copies", 70_497_739, 68_215_150, 10_002_882),
    ("graphs", "api", None, 50_244_544, None),
    ("capture_range", "api", None, 11_006_291, None),
    ("flops", "api", None, None, 2_432_057),
    ("profiles/nsys/graphs_nodes.sqlite", "api", None, 50_344_323, None),
    (
        "public/nsys/2019_keras_start_end_ranges.sqlite",
        "api",
        4_943_793_680,
        446_409_365,
        444_522_162,
    ),
    ("public/nsys/2020_unversioned_rapids.sqlite", "api", 2_717_555_828, 106_259_946, 85_847_520),
    (
        "public/nsys/2023_streams_gpu_metrics.sqlite",
        "api",
        2_875_116_363,
        2_136_572_533,
        14_835_396,
    ),
    ("public/nsys/2025_graph_level.sqlite", "api", 164_691_840, 8_085_376, 8_077_792),
    ("public/nsys/2026_windows_pytorch.sqlite", "api", 1_789_997_935, 85_162_209, 34_869_183),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "window", "window_ns", "busy_ns", "compute_ns"), KNOWN)
@pytest.mark.sweep(8)
def test_known_figures_match_to_the_nanosecond(run, name, window, window_ns, busy_ns, compute_ns):
    path = get_shared_path(name) if "/" in name else get_fixture_path(name)
    [device] = run("nsysan", "utilization", path, "--window", window, "--format", "json").json[
        "devices"
    ]
    expected = {"window_ns": window_ns, "busy_ns": busy_ns, "compute_ns": compute_ns}
    expected = {key: value for key, value in expected.items() if value}
    assert {key: device[key] for key in expected} == expected
    assert (
        device["compute_ns"] + device["transfer_only_ns"] + device["idle_ns"] == device["window_ns"]
    )


operations = st.lists(
    st.tuples(
        st.sampled_from(["kernel", "graph", "copy"]),
        st.integers(1, 150),
        st.integers(0, 40),
        st.sampled_from([1, 2]),
        st.sampled_from([0, 1]),
        st.sampled_from([7, 8]),
    ),
    min_size=1,
    max_size=14,
)


@pytest.mark.slow
@given(operations, st.integers(0, 100), st.integers(1, 100), st.integers(0, 9))
@example([("kernel", 1, 0, 1, 1, 7), ("kernel", 64, 1, 1, 0, 7)], 0, 1, 0)
def test_any_timeline_matches_a_brute_force_reference(tmp_path_factory, work, first, length, seed):
    trace = NsysTrace(tmp_path_factory.mktemp("trace"))
    trace.add_gpu(1)
    trace.add_call("cudaFree", 0, 200)
    # The second process sees the two GPUs in the other order, so their numbers collide.
    for pid, ordinal in [(1, 0), (1, 1), (2, 0), (2, 1)]:
        trace.add("TARGET_INFO_CUDA_DEVICE", pid=pid, cudaId=ordinal, gpuId=ordinal ^ (pid - 1))
    busy, compute, streams = defaultdict(set), defaultdict(set), defaultdict(set)
    totals = defaultdict(int)
    for kind, start, duration, pid, ordinal, stream in work:
        getattr(trace, f"add_{kind}")(
            start, start + duration, pid=pid, device=ordinal, stream=stream
        )
        gpu = ordinal ^ (pid - 1)
        inside = set(range(start, start + duration)) & set(range(first, first + length))
        busy[gpu] |= inside
        compute[gpu] |= inside if kind != "copy" else set()
        streams[gpu, pid, stream] |= inside
        totals[gpu] += duration
    # A GPU with under 1% of the other's time is left out.
    busy = {
        gpu: device_work
        for gpu, device_work in busy.items()
        if 100 * totals[gpu] >= max(totals.values())
    }
    result = nsysan.utilization(trace.load(shuffle=seed), f"{first}ns:{first + length}ns")
    assert {
        d.device: (d.window_ns, d.busy_ns, d.compute_ns) for d in result.devices.itertuples()
    } == {gpu: (length, len(busy[gpu]), len(compute[gpu])) for gpu in busy}
    assert {
        (s.device, s.pid, s.stream): s.busy_ns for s in result.streams.itertuples() if s.busy_ns
    } == {key: len(times) for key, times in streams.items() if times and key[0] in busy}
    assert (result.concurrency.groupby("device")["time_ns"].sum() == length).all()
    assert result.to_html().endswith("</html>")


def test_overlapping_streams_count_once_and_their_sum_is_called_a_sum(trace):
    trace.add_kernel(0, 100, stream=1)
    trace.add_kernel(0, 100, stream=2)
    result = nsysan.utilization(trace.load())
    assert get_single_row(result.devices)["busy_ns"] == 100
    assert "sum to 200 ns" in str(result)
    assert result.concurrency["time_ns"].tolist() == [0, 0, 100]


def test_short_kernels_at_50_percent_duty_give_50_percent_with_an_nvidia_smi_note(trace):
    for start in range(0, 1000 * US, 10 * US):
        trace.add_kernel(start, start + 5 * US)
    result = nsysan.utilization(trace.load(), "0:1ms")
    assert get_single_row(result.devices)["utilization"] == 0.5
    assert (
        get_single_row(result.devices)["busy_ns"]
        == get_single_row(result.devices)["idle_ns"]
        == 500 * US
    )
    assert result.to_dict()["verdict"].startswith("The GPU was busy for 50")
    # The note stands with the figures that it is about, and says which way nvidia-smi differs.
    beside_windows = " ".join(str(result).split()).partition("Utilization in each named window")[2]
    assert "nvidia-smi" in beside_windows
    assert "can read far higher for short kernels" in beside_windows


def test_overhead_counts_only_on_an_idle_gpu_and_a_cuda_thread(trace):
    trace.add_kernel(100, 200, launch=(0, 10))
    trace.add_kernel(900, 1000, launch=(880, 890))
    trace.add_overhead("CUPTI Buffer flush", 150, 300)
    trace.add_overhead("CUPTI Buffer flush", 400, 500, tid=2)
    trace.add_overhead("Lazy Function Loading", 600, 700)
    device = get_single_row(nsysan.utilization(trace.load()).devices)
    assert device["profiler_overhead_ns"] == 100
    assert device["utilization_without_overhead"] == 200 / 900


def test_a_gpu_without_work_is_named_and_not_averaged_in(trace):
    trace.add_gpu(1, "Spare GPU")
    trace.add_kernel(10, 20)
    result = nsysan.utilization(trace.load())
    assert get_single_row(result.devices)["utilization"] == 1
    assert result.to_dict()["unused_devices"] == [{"device": 1, "name": "Spare GPU"}]


def test_all_three_named_windows_are_reported(trace):
    trace.add("ANALYSIS_DETAILS", duration=1000)
    trace.add_kernel(400, 500, launch=(100, 110))
    result = nsysan.utilization(trace.load())
    assert result.windows.set_index("window")["window_ns"].to_dict() == {
        "api": 400,
        "session": 1000,
        "gpu": 100,
    }
    assert list_warning_codes(result) == ["startup_dominates"]


def test_a_window_beyond_the_capture_is_cut_to_fit(trace):
    trace.add("ANALYSIS_DETAILS", duration=1000)
    trace.add_kernel(0, 500)
    result = nsysan.utilization(trace.load(), "0:1s")
    assert get_single_row(result.devices)["window_ns"] == 1000
    assert "window_beyond_capture" in list_warning_codes(result)


def test_an_nvtx_window_is_the_union_of_matching_ranges(trace):
    trace.add_kernel(0, 100)
    for name, start, end in [("step [1]", 50, 150), ("step [2]", 140, 160), ("other", 0, 40)]:
        trace.add_range(name, start, end)
    profile = trace.load()
    assert get_single_row(nsysan.utilization(profile, "nvtx:step*").devices)["window_ns"] == 110
    assert get_single_row(nsysan.utilization(profile, "nvtx:step [1]").devices)["busy_ns"] == 50


def test_a_range_with_a_time_from_another_clock_does_not_stretch_the_session():
    result = nsysan.utilization(nsysan.load(get_fixture_path("capture_range")), "session")
    assert get_single_row(result.devices)["window_ns"] == 40_797_262


def test_communication_is_split_into_exposed_and_overlapped(trace):
    trace.add_kernel(0, 100)
    trace.add_kernel(60, 300, "ncclDevKernel_AllReduce(args)", stream=9)
    device = get_single_row(nsysan.utilization(trace.load()).devices)
    assert (device["communication_exposed_ns"], device["communication_overlapped_ns"]) == (200, 40)


def test_whole_graphs_warn_that_they_hide_kernels():
    assert "graphs_hide_kernels" in list_warning_codes(
        nsysan.utilization(nsysan.load(get_fixture_path("graphs")))
    )


def test_sampled_sm_activity_is_the_mean_in_the_window(trace):
    trace.add_kernel(0, 400)
    for metric, name in [(3, "SMs Active [Throughput %]"), (4, "SM Issue")]:
        trace.add("TARGET_INFO_GPU_METRICS", typeId=1 << 32, metricId=metric, metricName=name)
    for time, value in [(-100, 100), (100, 20), (200, 40), (900, 100)]:
        trace.add("GPU_METRICS", timestamp=time, typeId=1 << 32, metricId=3, value=value)
        trace.add("GPU_METRICS", timestamp=time, typeId=1 << 32, metricId=4, value=99)
    assert get_single_row(nsysan.utilization(trace.load()).devices)["sm_active"] == pytest.approx(
        0.3
    )


WITHOUT_A_TIMELINE = {
    "no_events": "no CUDA calls",
    "2020_nvtx_only": "no CUDA calls",
    "2023_api_calls_only": "CUDA was called",
    "2024_cupti_failed": "CUPTI_ERROR_INVALID_DEVICE",
    "2025_cutlass_pair.stdout": "saved summary",
    "old_stats_four_digit_groups": "saved summary",
    "summary": "saved summary",
    "flop_counts": "counters",
    "metrics": "counters",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", list_shared_paths("public/nsys/*", "public/nvprof/*"))
def test_every_public_file_gives_a_result_or_its_cause(run, name):
    outcome = run("nsysan", "utilization", get_shared_path(name), "--format", "json")
    if cause := WITHOUT_A_TIMELINE.get(get_shared_path(name).stem):
        outcome.assert_fails(2 if cause == "counters" else 3, cause)
    else:
        [device] = outcome.json["devices"]
        assert 0 < device["busy_ns"] <= device["window_ns"] < 300e9


def test_a_printed_trace_agrees_with_its_database():
    printed, exported = (
        nsysan.utilization(nsysan.load(get_shared_path(f"public/nsys/2023_julia.{ending}")), "gpu")
        for ending in ("cuda_gpu_trace.csv", "sqlite")
    )
    assert printed.devices.drop(columns=["input", "cuda_number", "bus_address"]).equals(
        exported.devices.drop(columns=["input", "cuda_number", "bus_address"])
    )
    assert printed.kernels.equals(exported.kernels)
