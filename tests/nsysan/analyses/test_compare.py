from functools import cache
from itertools import combinations, permutations

import numpy as np
import pytest

import nsysan
from nsysan.analyses.compare.noise import (
    GPU_NOISE,
    compute_delta,
    compute_t_quantile,
    estimate_wall_noise,
)
from tests.resources import edit_fixture, get_fixture_path, get_shared_path
from tests.support.builder import MS, US, NsysTrace, list_warning_codes
from tests.support.loops import add_steps
from tests.support.loops import load_reference as clinic
from tests.sweeps import select_size

pytestmark = pytest.mark.slow

SIGNIFICANT = {"faster", "slower"}


@cache
def load_shared_run(name):
    return nsysan.load(get_shared_path(f"profiles/train/{name}.sqlite"))


@cache
def load_bundled_run(name):
    return nsysan.load(get_fixture_path(f"train_{name}"))


def test_identical_runs_are_never_called_faster_or_slower():
    runs = range(1, 7)
    splits = [([a], [b]) for a, b in permutations(runs, 2)]
    splits += [(side, [n for n in runs if n not in side]) for side in combinations(runs, 3)]
    for sides in select_size(splits[::10], splits):
        result = nsysan.compare(*([load_shared_run(f"base_{n}") for n in side] for side in sides))
        assert not {result.wall_time.verdict, result.gpu_time.verdict} & SIGNIFICANT, sides


@pytest.fixture(scope="module")
def clipping():
    return nsysan.compare(
        *([load_bundled_run(f"{side}_{n}") for n in (1, 2, 3)] for side in ("base", "clipped"))
    )


def test_clipping_is_slower_in_gpu_time_and_inconclusive_in_wall_time(clipping):
    assert (clipping.step, clipping.gpu_time.verdict, clipping.wall_time.verdict) == (
        "step N",
        "slower",
        "inconclusive",
    )
    assert clipping.gpu_time.ratio == pytest.approx(1.011, abs=0.001)
    assert clipping.wall_time.runs_needed > 3
    new = clipping.kernels[clipping.kernels["status"] == "appeared"]
    assert set(new["range"]) == {"optimizer"}
    assert "lpnorm_cleanup" in clipping.to_dict()["findings"][0]["evidence"]
    assert (clipping.kernels["after_count"] - clipping.kernels["before_count"])[
        clipping.kernels["kind"] == "kernel"
    ].sum() == 16


def test_the_changes_add_up_to_the_totals(clipping):
    wall, gpu = (
        change.after_ns - change.before_ns for change in (clipping.wall_time, clipping.gpu_time)
    )
    assert clipping.kernels["change_ns"].sum() == pytest.approx(gpu)
    assert clipping.ranges["change_ns"].sum() == pytest.approx(wall)
    assert clipping.idle_causes["change_ns"].sum() == pytest.approx(wall - gpu)


def test_a_large_change_is_detected_from_one_run_per_side():
    result = nsysan.compare(load_shared_run("base_1"), load_shared_run("fp32"))
    assert (result.wall_time.verdict, result.gpu_time.verdict) == ("slower", "slower")
    assert "(assumed)" in str(result)


def test_a_slow_loader_is_the_largest_change_among_the_ranges():
    top = nsysan.compare(load_bundled_run("base_1"), load_bundled_run("slow_loader")).ranges.iloc[0]
    assert top["name"] == "load_batch"
    assert 4 * MS < top["change_ns"] < 5 * MS


@pytest.mark.parametrize(("tolerance", "code"), [("0%", 1), ("0.005", 1), ("2%", 0)])
@pytest.mark.sweep(2)
def test_the_gate_fails_only_beyond_the_tolerance(run, tolerance, code):
    before, after = (get_fixture_path(f"train_{side}_?") for side in ("base", "clipped"))
    outcome = run(
        "nsysan",
        "compare",
        "--before",
        before,
        "--after",
        after,
        "--fail-on",
        "slower",
        "--tolerance",
        tolerance,
        "--format",
        "markdown",
    )
    assert outcome.code == code
    assert "**GPU time per step is slower (+1.1%)" in outcome.out


def test_an_ambiguous_tolerance_is_refused(run):
    run("nsysan", "compare", "--before", "a", "--after", "b", "--tolerance", "5").assert_fails(
        2, "2% or 0.02"
    )


def build_two_kernel_trace(directory, second_starts, length):
    directory.mkdir()
    trace = NsysTrace(directory)
    for step in range(3):
        start = step * 1000
        trace.add_range(f"step {step}", start, start + 5)
        trace.add_kernel(start, start + length, "a", launch=(start, start + 1))
        trace.add_kernel(
            start + second_starts,
            start + second_starts + length,
            "b",
            launch=(start + 2, start + 3),
            stream=8,
        )
    return trace


def test_kernels_that_got_faster_while_overlap_was_lost_are_pointed_out(tmp_path):
    result = nsysan.compare(
        build_two_kernel_trace(tmp_path / "a", 0, 100).load(),
        build_two_kernel_trace(tmp_path / "b", 80, 80).load(),
    )
    assert (result.gpu_time.before_ns, result.gpu_time.after_ns) == (100, 160)
    assert result.kernels.set_index("name")["change_ns"].to_dict() == {
        "[overlap]": 100,
        "a": -20,
        "b": -20,
    }
    assert result.to_dict()["findings"][0]["title"] == "Kernels got faster, but overlap was lost"


def test_different_gpus_and_capture_settings_are_warnings(tmp_path):
    before, after = (
        build_two_kernel_trace(tmp_path / name, 0, length)
        for name, length in [("a", 100), ("b", 99)]
    )
    after.tables["TARGET_INFO_GPU"][0]["name"] = "Other GPU"
    after.add("META_DATA_CAPTURE", name="CAPTURE_EVENT_TYPE", value="OSRuntime")
    assert {"different_gpus", "different_settings"} <= set(
        list_warning_codes(nsysan.compare(before.load(), after.load()))
    )


def simulate_verdicts(
    runs, wall_change=0.0, gpu_change=0.0, trials=2000, noise=(0.056, 0.0004, 0.81)
):
    """Runs like the six measured ones: wall time varies by 5.6% and GPU time by 0.04%, 19% idle."""
    random = np.random.default_rng(1)
    for _ in range(trials):
        wall = np.exp(random.normal(0, noise[0], (2, runs))) * [[1], [1 + wall_change]]
        gpu = np.exp(random.normal(0, noise[1], (2, runs))) * [[1], [1 + gpu_change]] * noise[2]
        assumed = estimate_wall_noise((1 - gpu / wall).max())
        yield compute_delta(*wall, assumed).verdict, compute_delta(*gpu, GPU_NOISE).verdict


@pytest.mark.parametrize("runs", [1, 2, 3, 5, 10])
@pytest.mark.parametrize("noise", [(0.056, 0.0004, 0.81), (0.08, 0.005, 0.2), (0.01, 0.005, 0.97)])
@pytest.mark.sweep(5)
def test_the_false_verdict_rate_is_at_most_5_percent(runs, noise):
    """Includes a host-bound run and a GPU-bound run, with drifting clocks."""
    verdicts = simulate_verdicts(runs, trials=1000, noise=noise)
    assert (
        np.mean([bool(SIGNIFICANT & set(pair)) for pair in verdicts]) <= 0.065
    )  # 2 s.e. above 5%.


@pytest.mark.parametrize(
    ("degrees_of_freedom", "level", "tabled"),
    [
        (1, 0.975, 12.706),
        (2, 0.99, 6.965),
        (5, 0.975, 2.571),
        (30, 0.995, 2.750),
        (1000, 0.975, 1.962),
    ],
)
def test_quantiles_match_published_tables(degrees_of_freedom, level, tabled):
    assert compute_t_quantile(degrees_of_freedom, level) == pytest.approx(tabled, abs=0.001)


# These are the figures that docs/compare.md states.
@pytest.mark.parametrize(
    ("runs", "wall_change", "gpu_change"), [(1, 0.38, 0.033), (3, 0.2, 0.009), (5, 0.14, 0.004)]
)
def test_the_documented_changes_are_detected_with_80_percent_power(runs, wall_change, gpu_change):
    verdicts = np.array(list(simulate_verdicts(runs, wall_change, gpu_change, 1000)))
    assert ((verdicts == "slower").mean(axis=0) >= 0.8).all()


def test_a_step_excludes_the_backlog_of_earlier_steps():
    result = nsysan.compare(load_shared_run("base_1"), load_shared_run("fp32"), step="optimizer")
    assert result.gpu_time.before_ns == pytest.approx(44_841_811 / 30, rel=0.001)
    assert result.gpu_time.verdict not in SIGNIFICANT


def test_work_outside_the_steps_is_warned_of_and_can_be_compared(tmp_path):
    sides = [build_two_kernel_trace(tmp_path / name, 100, 100) for name in "ab"]
    for trace, length in zip(sides, (50, 500), strict=True):
        trace.add_kernel(3000, 3000 + length, "post", launch=(2990, 3000))
    before, after = (trace.load() for trace in sides)
    assert "work_outside_steps" in list_warning_codes(nsysan.compare(before, after))
    assert nsysan.compare(before, after, step="none").is_slower()


def test_a_step_that_two_threads_open_is_one_step(tmp_path):
    before, after = (build_two_kernel_trace(tmp_path / name, 100, 100) for name in "ab")
    for step in range(3):
        after.add_range(f"step {step}", step * 1000, step * 1000 + 5, tid=2)
    assert nsysan.compare(before.load(), after.load()).runs["steps"].tolist() == [3, 3]


def test_time_between_the_steps_fails_the_gate(tmp_path):
    before = add_steps(NsysTrace(tmp_path), steps=20).load(name="before.sqlite")
    after = add_steps(NsysTrace(tmp_path), steps=20, pauses=dict.fromkeys(range(20), 970 * US))
    result = nsysan.compare(before, after.load())
    assert result.wall_time.after_ns == pytest.approx((1020 + 970 * 19 / 20) * US)
    assert result.is_slower(0.5)


def test_a_cold_first_step_does_not_fail_the_gate(tmp_path):
    before = add_steps(NsysTrace(tmp_path), steps=6).load(name="before.sqlite")
    after = add_steps(NsysTrace(tmp_path), steps=6)
    after.tables["NVTX_EVENTS"][0]["start"] = -50 * MS
    assert nsysan.compare(before, after.load()).wall_time.ratio == 1


def test_start_up_is_not_a_slowdown():
    result = nsysan.compare(clinic("clinic/loader"), clinic("clinic/whole_run"))
    assert result.wall_time.ratio == pytest.approx(350 / 328.4, abs=0.01)
    assert not result.is_slower()


def test_the_number_of_threads_that_serve_requests_changes_nothing(tmp_path):
    sides = []
    for threads in (2, 8):
        trace = NsysTrace(tmp_path)
        for request in range(40):
            at, tid = 5 * request * MS, 1 + request % threads
            trace.add_range("request", at, at + 9 * MS, tid=tid)
            trace.add_kernel(at + 20 * US, at + 4 * MS, launch=(at + US, at + 9 * US), tid=tid)
        sides.append(trace.load(name=f"{threads}.sqlite"))
    result = nsysan.compare(*sides)
    assert (result.wall_time.ratio, result.gpu_time.ratio) == (1, 1)
    assert result.runs["steps"].tolist() == [40, 40]


def test_runs_without_ranges_are_compared_per_repeat_of_their_launches(tmp_path):
    before, after = (
        add_steps(NsysTrace(tmp_path), list("abcde"), steps, marked=False).load(
            name=f"{steps}.sqlite"
        )
        for steps in (6, 12)
    )
    assert nsysan.compare(before, after).gpu_time.ratio == 1


def test_fewer_and_longer_launches_of_one_kernel_are_not_slower_steps(tmp_path):
    before = add_steps(NsysTrace(tmp_path), ["a"], 12, marked=False).load(name="before.sqlite")
    after = add_steps(NsysTrace(tmp_path), ["a", "b"], 6, marked=False).load()
    result = nsysan.compare(before, after)
    assert (result.step, result.gpu_time.ratio) == (None, 1)


@pytest.mark.parametrize(("lost", "verdict"), [("rowid % 2", None), ("rowid > 5400", 1)])
def test_lost_records_are_no_speedup(tmp_path, lost, verdict):
    damaged = edit_fixture(
        "train_base_1", tmp_path, f"DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE {lost}"
    )
    result = nsysan.compare(load_bundled_run("base_1"), nsysan.load(damaged))
    assert "lost_gpu_records" in list_warning_codes(result)
    assert not {result.wall_time.verdict, result.gpu_time.verdict} & SIGNIFICANT
    if verdict:
        assert result.gpu_time.ratio == pytest.approx(verdict, abs=0.002)
    else:
        assert result.to_dict()["verdict"].startswith("No verdict")


def test_each_baseline_keeps_its_own_warning(tmp_path):
    baselines = []
    for number in (1, 2):
        trace = add_steps(NsysTrace(tmp_path))
        trace.add_kernel(30, 20)
        baselines.append(trace.load(name=f"run{number}.sqlite"))
    result = nsysan.review(add_steps(NsysTrace(tmp_path)).load(), baseline=baselines)
    about = [warning.input for warning in result.warnings if warning.code == "invalid_timestamps"]
    assert about == [baseline.path for baseline in baselines]


def test_kernels_that_replace_others_explain_the_change_and_are_no_finding(run, tmp_path):
    before = add_steps(NsysTrace(tmp_path), ["fp32", "copy", "sum"]).save("before.sqlite")
    after = add_steps(NsysTrace(tmp_path), ["bf16", "sum"]).save("after.sqlite")
    assert not nsysan.compare(before, after).findings
    text = run("nsysan", "report", after, "--baseline", before, "--format", "markdown").out
    assert "1 new kernel (1.00 ms per step) replaced 2 (2.00 ms)" in text
    assert "appeared" not in text


def test_the_step_range_does_not_explain_its_own_change():
    before, after = (
        get_shared_path(f"profiles/field/{n}.json.xz") for n in ("lora", "after/lora+one_batch")
    )
    result = nsysan.review(after, baseline=before, details=False)
    verdict = result.to_dict()["verdict"]
    assert "ProfilerStep" not in verdict
    assert "launches 928 GPU operations instead of 3,489" in verdict
    [warning] = [w for w in result.warnings if w.code == "profiler_cost_changed"]
    assert "most" not in warning.message.lower()  # The real steps, 127.6 and 52 ms, give half.
