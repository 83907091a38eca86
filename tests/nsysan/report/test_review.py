import pytest

import nsysan
from tests.resources import FIXTURES, get_fixture_path
from tests.support.builder import MS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "window", "planted"),
    [
        ("graphs", "gpu", "host_code"),
        ("idle", "nvtx:host_sleeps", "os_wait"),
        ("idle", "nvtx:host_computes", "host_code"),
        ("idle", "nvtx:launch_bound", "launch_bound"),
        ("idle", "nvtx:allocates", "allocation"),
        ("idle", "nvtx:pageable_copies", "pageable_copies"),
        ("first_launch", "api", "startup"),
    ],
)
def test_the_first_finding_is_the_injected_bottleneck(run, name, window, planted):
    result = run(
        "nsysan", "report", get_fixture_path(name), "--window", window, "--format", "json"
    ).json
    assert result["findings"][0]["code"] == planted


def test_a_busy_gpu_with_unclassified_kernels_is_not_healthy():
    result = nsysan.review(nsysan.load(get_fixture_path("idle")), "nvtx:two_streams")
    page = result.to_dict()
    assert (page["healthy"], page["findings"], page["unjudged"]["share"]) == (False, [], 1)
    assert "could not be judged" in page["verdict"]
    assert "ncu --set full" in " ".join(str(result).split())


def test_a_gpu_that_only_waits_in_nccl_is_not_healthy(trace):
    trace.add_kernel(0, MS)
    trace.add_kernel(MS, 10 * MS, "ncclKernel_AllReduce")
    result = nsysan.review(trace.load()).to_dict()
    assert (result["healthy"], result["findings"][0]["code"]) == (False, "exposed_communication")


def test_an_unsupported_analysis_is_reduced_to_one_line(trace):
    trace.add_kernel(0, 100)
    text = str(nsysan.review(trace.load()))
    for line in (
        "Time per phase",
        "--trace=cuda,nvtx",
        "Launch costs",
        "--gpu-metrics-devices",
        "--counters",
    ):
        assert line in text


def test_all_inputs_are_combined_on_one_page(run, tmp_path):
    page = tmp_path / "review.html"
    outcome = run(
        "nsysan",
        "report",
        get_fixture_path("train_slow_loader"),
        "-o",
        page,
        "--baseline",
        get_fixture_path("train_base_1"),
        "--counters",
        FIXTURES / "nsys" / "train_base.ncu.csv.xz",
        "--title",
        "Loader <b>check</b>",
        "--note",
        "First line\nSecond line",
        "--format",
        "markdown",
    )
    assert outcome.out.startswith("### Loader &lt;b&gt;check&lt;/b&gt;")
    assert "> Second line" in outcome.out
    assert len(outcome.out) < 5000
    html = page.read_text("utf-8")
    for phrase in (
        "Loader &lt;b&gt;check",
        "Against the baseline",
        "FLOP/s and bandwidth of each kernel",
        "load_batch",
    ):
        assert phrase in html
    assert str(FIXTURES) not in html


def test_mismatched_counters_affect_only_their_section(run):
    counters = FIXTURES / "nsys" / "train_base.ncu.csv.xz"
    result = run(
        "nsysan", "report", get_fixture_path("flops"), "--counters", counters, "--format", "json"
    ).json
    assert result["throughput"] is None
    assert "input_not_used" in [warning["code"] for warning in result["warnings"]]


def test_work_that_was_launched_before_the_window_is_judged_too(trace):
    for n in range(5):
        trace.add_kernel(n * MS + 100, (n + 1) * MS + 100, f"own_{n}", launch=(10 * n, 10 * n + 5))
    page = nsysan.review(trace.load(), window="1.5ms:").to_dict()
    assert (page["healthy"], page["unjudged"]["share"]) == (False, 1)


def test_a_first_library_call_is_a_one_time_cost_without_a_gain(trace):
    trace.add_kernel(9_000, MS, "first", launch=(0, 5_000))
    trace.add_call("cudaStreamCreateWithFlags", MS, 2000 * MS)
    trace.add_kernel(2001 * MS, 2002 * MS, "second", launch=(2000 * MS, 2001 * MS))
    result = nsysan.review(trace.load())
    assert (result.plan, result.findings[0].code) == ((), "module_load")
