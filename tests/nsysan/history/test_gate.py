"""The gate passes only runs that it could judge, and fails only changes in the code."""

import json
import lzma
import os
import shutil
import subprocess
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nsysan.history.ancestry import sort_commits
from tests.nsysan.history.builders import (
    make_timed_row,
    store_rows,
    write_marked_run,
    write_unmarked_run,
)
from tests.nsysan.history.simulation import simulate_gate_rates
from tests.resources import FIXTURES, get_shared_path
from tests.support.builder import MS, US, NsysTrace, get_single_row, list_warning_codes
from tests.support.loops import add_steps

GATE = ("--fail-on", "slower")
STEADY = [30, 30.3, 29.8, 30.1, 29.9, 30.2]


@pytest.fixture
def db(tmp_path):
    return tmp_path / "history.sqlite"


@pytest.fixture
def show(run, db):
    return lambda *arguments: run(
        "nsysan", "history", "show", "bench", "--db", db, *GATE, *arguments
    )


@pytest.fixture
def push(show, db):
    """Add runs as the next commit, or as a named one, and give the gate's exit code."""
    numbers = count()

    def add_and_show(*profiles, commit=None):
        nsysan.history.add("bench", profiles, commit or f"c{next(numbers)}", db)
        return show().code

    return add_and_show


@pytest.fixture
def pull_request(run, db):
    def run_comparison(*profiles):
        after = [word for profile in profiles for word in ("--after", profile)]
        return run("nsysan", "compare", "--history", "bench", "--db", db, *after, *GATE)

    return run_comparison


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ({}, {"lost": "c", "slower": 3.9}, 1),
        ({}, {"lost": "c"}, 3),
        ({"lost": "c"}, {}, 3),
        ({"lost": "c", "slower": 3.9}, {}, 3),
    ],
    ids=["slower even so", "flattered", "against a flattered run", "faster"],
)
def test_a_run_that_lost_records_never_passes(run, tmp_path, old, new, code):
    before, after = write_unmarked_run(tmp_path, **old), write_unmarked_run(tmp_path, **new)
    outcome = run("nsysan", "compare", "--before", before, "--after", after, *GATE)
    assert outcome.code == code
    assert ("GPU records are missing" in outcome.err) == (code == 3)


def test_a_configuration_change_exits_with_3_once(push, show, tmp_path):
    assert push(write_marked_run(tmp_path)) == 0
    assert push(write_unmarked_run(tmp_path)) == 3
    assert "To accept the new configuration" in show().err
    assert push(write_unmarked_run(tmp_path, start=1)) == 0


def test_a_10x_slowdown_without_nvtx_ranges_does_not_pass(push, tmp_path):
    exits = []
    for name in ("after/sizes+bucket", "sizes"):
        trace = json.loads(
            lzma.decompress(get_shared_path(f"profiles/field/{name}.json.xz").read_bytes())
        )
        events = [e for e in trace["traceEvents"] if "annotation" not in e.get("cat", "")]
        (path := tmp_path / "bare.json").write_text(json.dumps(trace | {"traceEvents": events}))
        exits.append(push(path))
    assert exits[0] == 0 != exits[1]


def test_a_small_kernel_in_every_second_step_changes_no_step(push, pull_request, db, tmp_path):
    assert [push(write_unmarked_run(tmp_path, start=n)) for n in range(2)] == [0, 0]
    for every in (2, 3):
        assert pull_request(write_unmarked_run(tmp_path, extra_every=every)).code == 0
        assert push(write_unmarked_run(tmp_path, extra_every=every)) == 0
    assert nsysan.history.show("bench", db).changes.empty
    assert pull_request(write_unmarked_run(tmp_path, slower=1.5)).code == 1
    assert push(write_unmarked_run(tmp_path, slower=1.5)) == 1
    gpu = nsysan.history.show("bench", db).changes.iloc[-1]
    assert (gpu["before_ns"], gpu["after_ns"]) == pytest.approx((6e6, 9e6), rel=0.001)
    assert gpu["kernel_change_ns"] == 500_000


def test_more_steps_pass_and_another_loop_is_a_configuration_change(push, tmp_path):
    assert [push(write_unmarked_run(tmp_path, steps=steps)) for steps in (12, 24)] == [0, 0]
    assert push(write_unmarked_run(tmp_path, steps=7, names="ab")) == 3
    assert push(write_unmarked_run(tmp_path, steps=24, slower=2)) == 1


def test_a_longer_detected_period_is_not_a_slowdown(tmp_path):
    result = nsysan.compare(*(write_unmarked_run(tmp_path, extra_every=every) for every in (2, 3)))
    assert result.wall_time.ratio == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize(
    ("times", "code"),
    [([1, 1, 1.35], 0), ([1.2, 1, 1.35], 3), ([1.05, 1.05, 1.35], 1), ([1.05, 1.05, 1.05], 1)],
)
def test_a_busy_machine_neither_fails_a_commit_nor_hides_a_slowdown(show, db, times, code):
    commits = [[make_timed_row(ms * f) for f in (0.995, 1, 1.005)] for ms in STEADY * 3]
    commits[4][1] = make_timed_row(40)
    store_rows(db, [*commits, [make_timed_row(30 * factor) for factor in times]])
    assert show().code == code
    result = nsysan.history.show("bench", db)
    assert ("disturbed_run" in list_warning_codes(result), result.commits["runs"].min()) == (
        1.35 in times,
        3,
    )


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (1.1, 1)])
def test_compare_excludes_an_outlier_run(run, push, pull_request, tmp_path, factor, code):
    old = [write_unmarked_run(tmp_path, steps=4, slower=f) for f in (0.999, 1, 1.001)]
    new = [write_unmarked_run(tmp_path, steps=4, slower=f * factor) for f in (1.002, 0.998, 1.35)]
    push(*old)
    assert pull_request(*new).code == code
    result = nsysan.compare(old, new)
    assert (result.is_slower(), result.runs["counted"].sum()) == (bool(code), 5)
    assert result.kernels["change_ns"].sum() == pytest.approx((factor - 1) * 6e6, abs=10)


def test_three_runs_per_commit_give_correct_verdicts_on_a_shared_machine():
    for failed, _, caught in simulate_gate_rates(3, both=True, trials=12):
        assert (failed, caught) == (0, 1)


def test_an_earlier_edit_does_not_hide_a_later_one(push, tmp_path):
    push(write_marked_run(tmp_path), commit="a")
    assert push(write_marked_run(tmp_path, start=1), commit="a-dirty") == 0
    assert push(write_marked_run(tmp_path, kernel_us=4000), commit="a-dirty") == 1


@pytest.mark.parametrize("other", [{"gpu": "Old GPU"}, {"traced": "OSRuntime"}])
def test_a_different_gpu_or_options_is_not_attributed_to_the_commit(
    run, push, show, pull_request, tmp_path, other
):
    old, new = write_marked_run(tmp_path), write_marked_run(tmp_path, kernel_us=5000, **other)
    [word] = other.values()
    assert run("nsysan", "compare", "--before", old, "--after", new, *GATE).code == 3
    assert run("nsysan", "compare", "--before", old, "--after", new).code == 0
    push(old)
    pull_request(new).assert_fails(3, word, "To accept the new configuration")
    assert (push(new), word in show().err) == (3, True)


def test_another_profiler_is_a_configuration_change(push, db):
    assert push(FIXTURES / "nsys/leak.sqlite.xz") == 0
    assert push(FIXTURES / "kineto/leak.json.gz") == 3
    assert "PyTorch profiler" in nsysan.history.show("bench", db).broken_by


@pytest.mark.parametrize("name", ["b.sqlite", "b.json", "b.json.gz", "b.nsys-rep", "b.db"])
def test_an_empty_profile_in_a_directory_is_reported(run, tmp_path, name):
    old = write_marked_run(tmp_path)
    (tmp_path / "stderr.log").touch()
    assert run("nsysan", "compare", "--before", old, "--after", tmp_path).code == 0
    (tmp_path / name).touch()
    run("nsysan", "compare", "--before", old, "--after", tmp_path).assert_fails(2, name, "is empty")


def test_the_ranks_of_one_job_are_one_run(db, tmp_path):
    """Ranks are detected from timestamps alone: neither the files nor their names give the rank."""
    for rank, name in enumerate("abc"):
        (tmp_path / f"{name}.sqlite.xz").symlink_to(FIXTURES / f"ranks/rank{rank}.sqlite.xz")
    added = nsysan.history.add("bench", [tmp_path / "?.sqlite.xz"], "a", db)
    assert get_single_row(added.runs)["input"].endswith("a.sqlite.xz")
    assert "ranks_of_one_job" in list_warning_codes(added)


def run_git(*arguments):
    who = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *who, *arguments], text=True, timeout=60).strip()


@pytest.fixture
def commit_chain(monkeypatch):
    """Five commits with one timestamp, so that only their ancestry orders them."""
    monkeypatch.setitem(os.environ, "GIT_COMMITTER_DATE", "2026-01-01T00:00:00Z")
    run_git("init", "-q")
    for number in range(5):
        run_git("commit", "-qm", str(number), "--allow-empty")
    return run_git("rev-list", "--reverse", "HEAD").split()


def test_jobs_that_finish_out_of_order_are_judged_in_order(push, show, commit_chain, db, tmp_path):
    starts = count()

    def push_commit(number):
        run = write_marked_run(
            tmp_path, kernel_us=3000 if number >= 3 else 2000, start=next(starts)
        )
        return push(run, commit=commit_chain[number])

    assert [push_commit(number) for number in (0, 1, 3, 2, 4)] == [0, 0, 1, 0, 0]
    result = nsysan.history.show("bench", db)
    assert (result.commits["commit"].tolist(), set(result.changes["commit"])) == (
        commit_chain,
        {commit_chain[3]},
    )
    assert [push_commit(number) for number in (3, 1, 0)] == [1, 0, 0]
    assert show("--commit", commit_chain[3][:8]).code == 1
    assert get_single_row(nsysan.history.list(db).histories)["newest_commit"] == commit_chain[4]


def test_rerunning_a_good_commit_passes_without_git_ancestry(push, tmp_path):
    assert [push(write_marked_run(tmp_path, start=n)) for n in range(3)] == [0, 0, 0]
    assert push(write_marked_run(tmp_path, kernel_us=3000)) == 1
    assert push(write_marked_run(tmp_path, start=9), commit="c1") == 0


def test_shallow_clones_order_their_commits_too(commit_chain, db, tmp_path, monkeypatch):
    for number in (3, 1, 2):
        run_git("-C", tmp_path, "branch", f"b{number}", commit_chain[number])
        clone = tmp_path / f"clone{number}"
        run_git("clone", "-q", "--depth=1", f"--branch=b{number}", tmp_path.as_uri(), clone)
        monkeypatch.chdir(clone)
        nsysan.history.add("bench", [write_marked_run(tmp_path, start=number)], db=db)
    assert nsysan.history.show("bench", db).commits["commit"].tolist() == commit_chain[1:4]


@given(st.permutations(range(8)), st.booleans())
def test_commits_are_in_git_order_for_any_insertion_order(arrival, by_date):
    commits = {
        str(n): {
            "id": str(n),
            "time": n * by_date,
            "ancestors": ([str(n - 1)] if not by_date else []),
        }
        for n in arrival
    }
    assert sort_commits(commits) == [str(n) for n in range(8)]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("factors", [(1.3, 1.6, 2), (1, 6.6, 6.6), (5, 2.5)])
@pytest.mark.sweep(2)
def test_far_slower_runs_never_pass_however_they_vary(
    run, push, pull_request, tmp_path, factors, count
):
    old = [write_unmarked_run(tmp_path, steps=4, slower=f) for f in (0.999, 1, 1.001)[:count]]
    new = [
        write_unmarked_run(tmp_path, steps=4, slower=f, start=n + 1) for n, f in enumerate(factors)
    ]
    sides = [f"--before={path}" for path in old] + [f"--after={path}" for path in new]
    outcome = run("nsysan", "compare", *sides, *GATE)
    assert outcome.code in (1, 3)
    assert ("No verdict" in outcome.out) == (outcome.code == 3)
    assert push(*old) == 0
    assert pull_request(*new).code in (1, 3)
    assert push(*new) in (1, 3)
    assert pull_request(write_unmarked_run(tmp_path, steps=4, slower=20)).code in (1, 3)


def test_a_dirty_run_is_not_a_baseline(push, pull_request, commit_chain, tmp_path):
    assert push(write_marked_run(tmp_path), commit=commit_chain[0]) == 0
    assert push(write_marked_run(tmp_path, kernel_us=9000), commit=f"{commit_chain[0]}-dirty") == 1
    slower = write_marked_run(tmp_path, kernel_us=3000)
    assert (pull_request(slower).code, push(slower, commit=commit_chain[1])) == (1, 1)


def test_head_resolves_to_its_current_commit(push, show, commit_chain, db, tmp_path):
    assert push(write_marked_run(tmp_path), commit=commit_chain[3][:8]) == 0
    assert push(write_marked_run(tmp_path, start=1), commit="HEAD") == 0
    run_git("commit", "-qm", "slower", "--allow-empty")
    assert push(write_marked_run(tmp_path, kernel_us=9000), commit="HEAD") == 1
    assert [show("--commit", name).code for name in ("HEAD", "HEAD~1", commit_chain[3])] == [
        1,
        0,
        0,
    ]


@pytest.fixture
def run_gates(run, push, pull_request):
    """Return the exit codes of compare --before, compare --history and history show."""

    def run_all(old, new):
        sides = [f"--before={path}" for path in old] + [f"--after={path}" for path in new]
        assert push(*old) == 0
        return run("nsysan", "compare", *sides, *GATE).code, pull_request(*new).code, push(*new)

    return run_all


def record_runs(directory, factors, start=0):
    return [
        write_unmarked_run(directory, steps=4, slower=factor, start=start + index)
        for index, factor in enumerate(factors)
    ]


@pytest.mark.parametrize(
    "factors", [(1, 1.3, 1.3), (1.3, 1.3, 1.3, 1), (1.3, 1), (1, 1.035, 1.035), (0.7, 1.002, 1.002)]
)
def test_one_fast_run_does_not_pass_a_slower_majority(run_gates, db, tmp_path, factors):
    old, new = record_runs(tmp_path, (0.999, 1, 1.001)), record_runs(tmp_path, factors, 10)
    assert run_gates(old, new) == (3, 3, 3)
    assert nsysan.compare(old, new).gpu_time.verdict == "inconclusive"
    assert "cannot be judged" in nsysan.history.show("bench", db).to_dict()["verdict"]
    assert nsysan.compare(old, new).not_judged(tolerance=0.5) is None


def test_a_minority_of_the_baseline_fails_no_commit(run, tmp_path):
    old, new = record_runs(tmp_path, (1, 1.3, 1.3)), record_runs(tmp_path, (1.3, 1.3, 1.3), 10)
    result = nsysan.compare(old, new)
    assert (result.is_slower(), bool(result.not_judged())) == (False, True)


@pytest.mark.parametrize("kernel_us", [2000, 4000])
def test_an_export_older_than_its_report_is_not_judged(run_gates, tmp_path, kernel_us):
    old, new = write_marked_run(tmp_path), write_marked_run(tmp_path, start=1, kernel_us=kernel_us)
    new.with_suffix(".nsys-rep").write_text("A later recording.")
    os.utime(new, (1, 1))
    assert run_gates([old], [new]) == (3, 3, 3)


def test_the_recordings_of_another_commit_are_not_judged(run_gates, push, show, tmp_path):
    push(write_marked_run(tmp_path, start=1), commit="first")
    old = write_marked_run(tmp_path)
    assert run_gates([old], [shutil.copy(old, tmp_path / "copy.sqlite")]) == (3, 3, 3)
    assert "also stored under commit c0" in show().err
    assert show("--commit", "c0").code == 0


def test_stored_runs_of_the_checked_out_commit_are_judged(
    push, pull_request, commit_chain, tmp_path
):
    new = write_marked_run(tmp_path, start=1)
    assert [
        push(write_marked_run(tmp_path), commit=commit_chain[3]),
        push(new, commit=commit_chain[4]),
    ] == [0, 0]
    assert pull_request(new).code == 0


@pytest.mark.parametrize(("slowdown", "code"), [(1, 3), (2, 1)])
def test_a_run_with_dropped_records_never_passes(run_gates, tmp_path, slowdown, code):
    old, new = (add_steps(NsysTrace(tmp_path)) for _ in range(2))
    for kernel in new.tables["CUPTI_ACTIVITY_KIND_KERNEL"]:
        kernel.update(start=kernel["start"] * slowdown + 1, end=kernel["end"] * slowdown + 1)
    new.add("DIAGNOSTIC_EVENT", severity=2, text="Some CUDA events were dropped.")
    assert run_gates([old.save("old.sqlite")], [new.save("new.sqlite")]) == (code,) * 3


def test_more_work_after_the_last_step_does_not_pass(run_gates, tmp_path):
    old, new = (add_steps(NsysTrace(tmp_path)) for _ in range(2))
    new.add_kernel(500 * MS, 600 * MS, "evaluate", launch=(500 * MS - 9 * US, 500 * MS))
    assert run_gates([old.save("old.sqlite")], [new.save("new.sqlite")]) == (3, 3, 3)


def test_a_run_that_ended_before_its_loop_does_not_pass(run, tmp_path):
    old, new = (write_unmarked_run(tmp_path, steps=steps) for steps in (12, 1))
    arguments = ("nsysan", "compare", "--before", old, "--after", new, *GATE)
    assert [run(*arguments, *option).code for option in ([], ["--step", "none"])] == [3, 0]


def test_invalid_timestamps_pass_only_within_the_tolerance(tmp_path):
    old, new = (add_steps(NsysTrace(tmp_path)) for _ in range(2))
    for kernel in new.tables["CUPTI_ACTIVITY_KIND_KERNEL"]:
        kernel["end"] -= 1
    new.add_kernel(30, 20)
    result = nsysan.compare(old.save("old.sqlite"), new.save("new.sqlite"))
    assert "invalid timestamps" in result.not_judged()
    assert result.not_judged(tolerance=0.01) is None
