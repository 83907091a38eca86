"""Change-point detection and attribution."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nsysan.analyses.compare.noise import GPU_NOISE, estimate_wall_noise
from nsysan.history.change_points import CommitSamples, find_levels
from nsysan.history.series import RunSeries
from tests.nsysan.history.builders import (
    add_commits,
    load_recorded_row,
    make_timed_row,
    store_rows,
    to_runs_frame,
    write_marked_run,
)
from tests.resources import get_fixture_path
from tests.support.builder import US, get_single_row, list_warning_codes
from tests.sweeps import select_size

pytestmark = pytest.mark.slow

BASE = [f"base_{n}" for n in range(1, 7)]
CLIPPED = [f"clipped_{n}" for n in range(1, 4)]


def detect_change_points(times, assumed):
    size = len(times)
    return find_levels(
        CommitSamples(np.log(times), np.ones(size), np.zeros(size)), assumed
    ).change_points


def list_changes(db):
    result = nsysan.history.show("bench", db).changes
    return list(zip(result["commit"], result["measure"], strict=True))


@pytest.mark.sweep(1)
def test_clipping_is_the_only_change_in_nine_real_commits(db):
    store_rows(db, map(load_recorded_row, BASE + CLIPPED))
    change = get_single_row(nsysan.history.show("bench", db).changes)
    assert (change["commit"], change["measure"]) == ("c6", "gpu_time")
    assert change["ratio"] == pytest.approx(1.011, abs=0.0005)
    assert (change["range"], change["class"]) == ("optimizer", "optimizer")


def test_identical_real_runs_give_no_change_in_any_order():
    for order in list(permutations(BASE))[:: select_size(37, 1)]:
        series = RunSeries.from_runs(to_runs_frame([load_recorded_row(name) for name in order]))
        assert not any(levels.change_points for levels in series.levels.values()), order


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1])
def test_at_most_one_steady_history_in_twenty_has_a_change(noise):
    rng = np.random.default_rng(1)
    false = [
        detect_change_points(rng.lognormal(0, noise, 100), estimate_wall_noise(0.2))
        + detect_change_points(rng.lognormal(0, noise / 4, 100), GPU_NOISE)
        for _ in range(300)
    ]
    assert np.mean([bool(result) for result in false]) <= 0.05


def test_a_10_percent_slowdown_is_located_within_one_commit():
    rng = np.random.default_rng(2)
    is_located = []
    for first in rng.integers(10, 90, 300):
        times = rng.lognormal(0, 0.03, 100) * np.where(np.arange(100) < first, 1, 1.1)
        result = detect_change_points(times, estimate_wall_noise(0.2))
        is_located.append(len(result) == 1 and abs(result[0] - first) <= 1)
    assert np.mean(is_located) >= 0.9


def test_skewed_or_autocorrelated_noise_rarely_gives_a_change():
    rng = np.random.default_rng(4)
    skewed = rng.exponential(0.03, (200, 100))
    shocks = rng.normal(0, 0.02, (200, 101))
    for histories in (skewed, shocks[:, 1:] + shocks[:, :-1]):
        assert (
            np.mean([bool(detect_change_points(np.exp(noise), 0.08)) for noise in histories]) <= 0.1
        )


def test_a_slowdown_that_was_reverted_is_still_found():
    times = np.random.default_rng(5).lognormal(0, 0.03, 60)
    times[30:34] *= 1.2
    assert detect_change_points(times, 0.08) == [30, 34]


@given(st.lists(st.integers(3, 12), min_size=1, max_size=5), st.floats(1e3, 1e12))
def test_large_injected_changes_are_detected_at_any_scale(lengths, scale):
    levels = np.repeat([1 + 0.5 * (n % 2) for n in range(len(lengths))], lengths)
    times = scale * levels * np.random.default_rng(3).lognormal(0, 0.001, len(levels))
    assert detect_change_points(times, GPU_NOISE) == np.cumsum(lengths)[:-1].tolist()


@pytest.mark.sweep(1)
def test_a_slower_kernel_is_named_with_its_range(db, tmp_path):
    add_commits(db, tmp_path, {}, {}, {}, {"kernel_us": 3000}, {"kernel_us": 3000})
    result = nsysan.history.show("bench", db)
    assert list_changes(db) == [("c3", "wall_time"), ("c3", "gpu_time")]
    gpu = result.changes.iloc[1]
    assert gpu["ratio"] == pytest.approx(4 / 3)
    assert (gpu["kernel"], gpu["kernel_change_ns"], gpu["range"]) == ("varied", 1000 * US, "solve")
    assert result.commits["gpu_ns"].tolist() == [3000 * US] * 3 + [4000 * US] * 2
    assert result.commits["step_ns"].tolist() == [3520 * US] * 3 + [4520 * US] * 2


@pytest.mark.sweep(1)
def test_a_slower_host_changes_only_wall_time(db, tmp_path):
    add_commits(db, tmp_path, {}, {}, {}, {"load_us": 3500})
    change = get_single_row(nsysan.history.show("bench", db).changes)
    assert (change["measure"], change["range"], change["cause"]) == (
        "wall_time",
        "load",
        "host_code",
    )
    assert change["range_change_ns"] == 3000 * US


@pytest.mark.sweep(1)
def test_another_gpu_is_a_configuration_change_and_no_regression(db, tmp_path):
    add_commits(db, tmp_path, {}, {}, {}, {"gpu": "Old GPU", "kernel_us": 9000})
    result = nsysan.history.show("bench", db)
    assert (list_changes(db), result.is_slower()) == ([], False)
    assert get_single_row(result.breaks)["commit"] == "c3"
    assert "cannot be judged" in result.to_dict()["verdict"]


@pytest.mark.sweep(1)
def test_another_window_is_a_configuration_change(db, tmp_path):
    for number, window in enumerate(["nvtx:step 1"] * 3 + ["api"]):
        run = write_marked_run(tmp_path, start=number)
        nsysan.history.add("bench", [run], f"c{number}", db, window=window, step="none")
    result = nsysan.history.show("bench", db)
    assert (list_changes(db), get_single_row(result.breaks)["commit"]) == ([], "c3")


@pytest.mark.sweep(1)
def test_alternating_gpus_have_separate_series(db):
    slow = {"gpu": "Old GPU"}
    rows = [make_timed_row(30) if n % 2 else make_timed_row(60, 50) | slow for n in range(8)]
    store_rows(db, [*rows, make_timed_row(90, 50) | slow])
    assert list_changes(db) == [("c8", "wall_time")]


@pytest.mark.sweep(1)
def test_one_run_on_a_busy_machine_is_an_outlier(db):
    store_rows(db, map(make_timed_row, [30, 30.1, 29.9, 30, 30.2, 39, 30, 29.8, 30.1]))
    result = nsysan.history.show("bench", db)
    assert (list_changes(db), get_single_row(result.outliers)["commit"]) == ([], "c5")


@pytest.mark.parametrize(
    ("last", "options", "code"),
    [
        ([30], [], 0),
        ([40], [], 1),
        ([40], ["--tolerance", "50%"], 0),
        ([22], [], 0),
        ([40, 40], [], 0),
    ],
    ids=["steady", "slower", "tolerated", "faster", "slower since the commit before"],
)
@pytest.mark.sweep(1)
def test_the_gate_judges_the_newest_commit(run, db, last, options, code):
    store_rows(db, map(make_timed_row, [30, 30.3, 29.8, 30.1, 29.9, 30.2, *last]))
    outcome = run("nsysan", "history", "show", "bench", "--db", db, "--fail-on", "slower", *options)
    assert (outcome.code, "the gate failed" in outcome.err) == (code, bool(code))


def test_a_small_slowdown_fails_the_gate_once_when_it_is_detected(tmp_path):
    times = [30, 31, 29, 30.5, 29.5, 31, 29, 30, 30.5, 29.5] * 2 + [31.8] * 6
    rows, failed = list(map(make_timed_row, times)), []
    for size in range(21, len(rows) + 1):
        store_rows(tmp_path / "h", rows[:size])
        failed.append(nsysan.history.show("bench", tmp_path / "h").is_slower())
    assert (failed[0], sum(failed)) == (False, 1)
    assert list_changes(tmp_path / "h") == [("c20", "wall_time")]


@pytest.mark.sweep(1)
def test_one_new_run_is_enough_against_a_history(run, db):
    store_rows(db, map(load_recorded_row, BASE))
    new = get_fixture_path("train_clipped_1")
    alone = nsysan.compare(get_fixture_path("train_base_1"), new)
    assert alone.gpu_time.verdict == "inconclusive"
    arguments = ["--history", "bench", "--db", db, "--format", "json"]
    result = run("nsysan", "compare", "--after", new, *arguments).json
    assert (result["gpu_time"]["verdict"], result["wall_time"]["verdict"]) == (
        "slower",
        "inconclusive",
    )
    assert run("nsysan", "compare", "--after", new, *arguments, "--fail-on", "slower").code == 1
    review = run("nsysan", "report", new, *arguments, "-o", "review.html").json
    assert review["compare"]["gpu_time"] == result["gpu_time"]


@pytest.mark.sweep(1)
def test_stored_runs_compare_as_their_profiles_do(db, tmp_path):
    old, new = write_marked_run(tmp_path), write_marked_run(tmp_path, kernel_us=2500, load_us=900)
    nsysan.history.add("bench", [old], "c0", db)
    stored = nsysan.compare(nsysan.history.baseline("bench", db), new).to_dict()
    direct = nsysan.compare(old, new).to_dict()
    for key in ("wall_time", "gpu_time", "kernels", "ranges", "idle_causes", "warnings"):
        assert stored[key] == direct[key]


@pytest.mark.sweep(1)
def test_the_baseline_is_the_newest_level_without_the_run_itself(db, tmp_path):
    add_commits(db, tmp_path, {}, {}, {}, {"kernel_us": 3000}, {"kernel_us": 3000})
    new = write_marked_run(tmp_path, kernel_us=5000)
    nsysan.history.add("bench", [new], "c5", db)
    result = nsysan.compare(nsysan.history.baseline("bench", db), new)
    assert (result.gpu_time.before_ns, len(result.before)) == (4000 * US, 2)
    assert "different_settings" not in list_warning_codes(result)


@pytest.mark.sweep(1)
def test_a_baseline_from_another_gpu_is_refused(run, db, tmp_path):
    add_commits(db, tmp_path, {})
    new = write_marked_run(tmp_path, gpu="New GPU")
    outcome = run("nsysan", "compare", "--history", "bench", "--db", db, "--after", new)
    outcome.assert_fails(3, "no earlier run", "New GPU")
