"""The review names the fix, and predicts the step time."""

from statistics import median

import pytest

import nsysan
from tests.resources import get_fixture_path, get_shared_path
from tests.support.builder import MS, US, NsysTrace, list_warning_codes
from tests.support.loops import (
    ADD,
    MUL,
    SGEMM,
    add_steps,
    load_reference,
    load_without_ranges,
    set_h100,
)

pytestmark = pytest.mark.slow

# The planted problem, words of its usual fix, where it is, and the real step in ms after the fix.
PLANTED = {
    "loader": ("host_code", "num_workers", "load_batch", 71.2),
    "decode": ("launch_bound", "CUDAGraph", "model", 0.8),
    "upload": ("pageable_copies", "pin_memory", "upload", 10.4),
    "empty_cache": ("allocation", "empty_cache()", "cleanup", 23.4),
    "precision": ("tensor_cores_unused", "allow_tf32", None, 20.9),
    "unfused": ("unfused_kernels", "torch.compile(model)", None, 2.2),
    "stalls": ("step_outliers", "checkpoint", None, 19.7),
}


@pytest.fixture(params=["with ranges", "without"])
def clinic(request, tmp_path):
    def run_review(name):
        if request.param == "without":
            return nsysan.review(load_without_ranges(f"clinic/{name}", tmp_path))
        return nsysan.review(load_reference(f"clinic/{name}"))

    run_review.has_ranges = request.param == "with ranges"
    return run_review


def compute_gain_share(review, finding):
    return 1 - finding.predicted_step_ns / review.steps.mean_step_ns


def list_codes(review):
    return [finding.code for finding in review.findings]


@pytest.mark.sweep(1)
def test_the_first_finding_is_the_injected_bottleneck(clinic):
    errors = []
    for name, (code, fix_text, subject, real_ms) in PLANTED.items():
        review = clinic(name)
        first = review.findings[0]
        assert (first.code, fix_text in first.fix) == (code, True), name
        assert first.subject == subject or not (subject and clinic.has_ranges)
        assert first.assumption
        errors.append(abs(first.predicted_step_ns - real_ms * MS) / review.steps.mean_step_ns)
    assert max(errors) <= 0.1
    assert median(errors) <= 0.05


@pytest.mark.parametrize("name", PLANTED)
@pytest.mark.sweep(2)
def test_advice_that_is_followed_is_not_repeated(clinic, name):
    fix_text = PLANTED[name][1]
    assert not [f for f in clinic(f"{name}_fixed").findings if fix_text in f.fix]


@pytest.mark.sweep(1)
def test_negative_cases_and_healthy_loops(clinic):
    checks, healthy = clinic("checks"), clinic("healthy")
    assert (list_codes(checks)[0], checks.findings[0].needs) == ("launch_bound", ("fewer_syncs",))
    waits = [f for f in checks.findings if f.code == "synchronization"]
    assert all(compute_gain_share(checks, finding) <= 0.05 for finding in waits)
    assert all(compute_gain_share(healthy, finding) <= 0.15 for finding in healthy.findings)


def test_a_leak_is_in_the_verdict_whatever_its_gain():
    review = nsysan.review(nsysan.load(get_fixture_path("leak")))
    [growth] = [f for f in review.findings if f.code == "memory_growth"]
    assert "67.11 MB" in growth.evidence
    assert "GPU memory grows with every step" in review.to_dict()["verdict"]


@pytest.mark.parametrize("name", PLANTED)
@pytest.mark.sweep(2)
def test_the_first_finding_is_the_same_from_pytorchs_profiler(name):
    review = nsysan.review(nsysan.load(get_shared_path(f"profiles/kineto/{name}.json.gz")))
    assert list_codes(review)[0] == PLANTED[name][0]


@pytest.mark.parametrize(
    ("name", "line", "error"),
    [
        ("heat", "cudaMallocHost", 0.05),
        ("regression", "jax.jit", 0.05),
        ("classify", "channels_last", 0.16),
    ],
)
@pytest.mark.sweep(1)
def test_programs_in_other_styles(name, line, error):
    before, after = (
        nsysan.review(nsysan.load(get_fixture_path(f"trial_{name}{end}"))) for end in ("", "_fixed")
    )
    [finding] = [finding for finding in before.findings[:3] if line in finding.line]
    missed_ns = abs(finding.predicted_step_ns - after.steps.mean_step_ns)
    assert missed_ns <= error * before.steps.mean_step_ns
    assert not [finding for finding in after.findings if line in finding.line]


def test_tensor_cores_are_advised_only_where_there_are_some(trace):
    findings = nsysan.review(add_steps(set_h100(trace), [SGEMM]).load()).findings
    assert {finding.change for finding in findings} == {"tf32", "mixed_precision"}
    pascal = NsysTrace(trace.directory)
    pascal.tables["TARGET_INFO_GPU"] = []
    pascal.add_gpu(0, "Tesla P100", computeMajor=6, computeMinor=0)
    assert list_codes(nsysan.review(add_steps(pascal, [SGEMM]).load(name="old.sqlite"))) == []


def test_a_chain_of_three_kernels_becomes_one(trace):
    [finding] = nsysan.review(add_steps(trace, [ADD, MUL, ADD]).load()).findings
    assert finding.untraced.low_ns < 1020 * US < finding.untraced.high_ns < 1200 * US
    assert finding.at_stake_ns >= 4 * finding.gain_ns


def test_host_work_is_also_removed_from_a_slow_step(trace):
    pauses = dict.fromkeys(range(8), 5 * MS) | {5: 12 * MS}
    first = nsysan.review(add_steps(trace, steps=8, pauses=pauses, between="load").load()).findings[
        0
    ]
    assert (first.code, first.subject) == ("host_code", "load")
    assert first.predicted_step_ns == pytest.approx(1020 * US, abs=20 * US)


def test_healthy_steps_do_not_hide_idle_time_after_the_loop(trace):
    add_steps(trace, steps=8)
    trace.add_kernel(60 * MS, 61 * MS, "evaluate", launch=(60 * MS - 10 * US, 60 * MS - 5 * US))
    review = nsysan.review(trace.load()).to_dict()
    assert not review["healthy"]
    assert "Host work between launches, outside the steps, takes 85." in review["verdict"]


@pytest.mark.parametrize(
    ("kernel", "stalls"), [("multi_tensor_apply_kernel<FusedAdamMathFunctor>", False), ("x", True)]
)
def test_the_update_after_gradient_accumulation_is_not_a_stall(trace, kernel, stalls):
    now = 0
    for step in range(16):
        start = now
        for name in ["work", kernel][: 1 + (step % 4 == 3)]:
            trace.add_kernel(now + 10 * US, now + MS, name, launch=(now + US, now + 5 * US))
            trace.add_call("cudaDeviceSynchronize", now + 6 * US, now + MS + US)
            now += MS + 2 * US
        trace.add_range("step", start, now)
    assert ("step_outliers" in list_codes(nsysan.review(trace.load()))) == stalls


def test_consecutive_slow_steps_have_no_period(trace):
    add_steps(trace, steps=12, pauses=dict.fromkeys(range(8, 12), 5 * MS))
    steps = nsysan.steps(trace.load())
    assert (list(steps.steps["kind"]).count("outlier"), steps.outlier_period) == (4, None)


def test_graphs_are_not_advised_for_graphs(trace):
    for step in range(40):
        at = step * 100 * US
        trace.add_graph(at + 60 * US, at + 70 * US, launch=(at, at + 55 * US))
    review = nsysan.review(trace.load())
    assert "launch_bound" not in list_codes(review)
    assert "cannot say" in review.to_dict()["verdict"]


def test_a_report_that_nsys_failed_to_write_gets_no_prediction(trace):
    trace.add("DIAGNOSTIC_EVENT", timestamp=0, severity=3, text="Error when processing events: x")
    review = nsysan.review(add_steps(trace, pauses=dict.fromkeys(range(4), 3 * MS)).load())
    assert "unprocessed_records" in list_warning_codes(review)
    assert (list_codes(review), review.to_dict()["healthy"]) == ([], False)


def test_startup_has_no_predicted_gain():
    [first, *_] = nsysan.review(nsysan.load(get_fixture_path("first_launch"))).findings
    assert (first.code, first.gain_ns, first.predicted_window_ns) == ("startup", None, None)


def test_pages_that_migrate_on_demand_lead_the_review():
    profile = nsysan.load(get_shared_path("public/jobs/managed_memory_on_demand.sqlite.xz"))
    first = nsysan.review(profile).findings[0]
    assert (first.code, "cudaMemPrefetchAsync" in first.fix) == ("page_migration", True)
    # With prefetching, the 1.86 s kernel takes 4.78 ms, and the data still has to move.
    assert 1500 * MS < first.gain_ns < 1856 * MS


def test_a_loop_of_copies_is_neither_healthy_nor_launch_bound():
    review = nsysan.review(
        nsysan.load(get_shared_path("public/nsys/2023_streams_gpu_metrics.sqlite"))
    )
    assert (list_codes(review)[0], review.findings[0].best_case) == ("transfers", True)
    assert all(
        compute_gain_share(review, f) < 0.03 for f in review.findings if f.code == "launch_bound"
    )


def test_one_allocation_does_not_keep_its_step_out_of_the_graph(trace):
    for step in range(4):
        at = step * 2 * MS
        for launch in range(at, at + 2 * MS, 50 * US):
            trace.add_kernel(launch + 9 * US, launch + 12 * US, launch=(launch, launch + 5 * US))
        trace.add_range(f"step {step}", at, at + 2 * MS)
    trace.add_call("cudaHostAlloc", 20 * US, 30 * US)
    first = nsysan.review(trace.load()).findings[0]
    assert (first.code, first.predicted_step_ns < 200 * US) == ("launch_bound", True)
