"""`ncuan record`, against a mock of ncu."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import ncuan
from ncuan.recording import select_launches
from tests.resources import FIXTURES, get_fixture_path
from tests.support.user_programs import write_mock_tool

pytestmark = pytest.mark.usefixtures("project")


def get_option(command, name):
    return command[command.index(name) + 1]


def test_a_dry_run_prints_the_command_and_writes_nothing(run):
    outcome = run("ncuan", "record", "--overhead", "--dry-run", "--", "./app", "--size", "a b")
    command = shlex.split(outcome.out[outcome.out.index("ncu ") :])
    assert command[-3:] == ["./app", "--size", "a b"]
    assert set(get_option(command, "--metrics").split(",")) == {
        "sm__cycles_elapsed.max",
        "sm__cycles_active.max",
        "gpu__time_duration.sum",
    }
    assert (
        get_option(command, "--clock-control") == get_option(command, "--cache-control") == "none"
    )
    assert list(Path().iterdir()) == []


def test_from_selects_kernels_by_their_bare_function_names():
    command = ncuan.record(
        "./app", from_profile=get_fixture_path("train_base_1"), dry_run=True
    ).command
    pattern = get_option(command, "--kernel-name").removeprefix("regex:")
    assert re.match(pattern, "vectorized_elementwise_kernel")
    assert int(get_option(command, "--launch-skip")) > 0


def test_the_selected_launches_cover_each_configuration_after_warmup():
    step = (
        [("ns::big<1>(int)", 8, 400)] * 2 + [("tiny()", 1, 1)] * 9 + [("ns::big<1>(int)", 4, 300)]
    )
    kernels = pd.DataFrame(step * 20, columns=["name", "grid_x", "duration_ns"])
    kernels = kernels.assign(
        start_ns=kernels.index * 1000,
        end_ns=kernels.index * 1000 + kernels["duration_ns"],
        **dict.fromkeys(["grid_y", "grid_z", "block_x", "block_y", "block_z"], 1),
    )
    selection = select_launches(kernels, 100)
    assert (selection.function_names, selection.skipped_count, selection.count) == (["big"], 9, 9)


def test_the_recording_is_reviewed_and_never_replaced(run, monkeypatch):
    source = FIXTURES / "ncu/first_launch.live.csv"
    body = (
        f"import shutil\nshutil.copy({str(source)!r}, arguments[arguments.index('--log-file') + 1])"
    )
    monkeypatch.setenv("NSYSAN_NCU", write_mock_tool("ncu", body))
    result = run("ncuan", "record", "--overhead", "--format", "json", "--", "./app").json
    assert (result["profiles"], result["command"][-1]) == (["kernels1.csv"], "./app")
    assert "1.42 µs" in result["verdict"]
    run("ncuan", "record", "-o", "kernels1.csv", "--", "./app").assert_fails(2, "not overwritten")
    assert Path("kernels1.csv").read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("body", "exit_code", "phrase"),
    [
        ("sys.exit('==ERROR== ERR_NVGPUCTRPERM - no permission')", 2, "NVreg_RestrictProfiling"),
        ("print('==WARNING== No kernels were profiled.')", 3, "recorded no kernels"),
        ("sys.exit('segmentation fault')", 2, "  segmentation fault"),
    ],
)
def test_a_failed_run_is_explained(run, monkeypatch, body, exit_code, phrase):
    monkeypatch.setenv("NSYSAN_NCU", write_mock_tool("ncu", body))
    outcome = run("ncuan", "record", "--", "./app")
    assert (outcome.code, outcome.out) == (exit_code, "")
    assert phrase in outcome.err
    assert [path.name for path in Path().iterdir()] == ["ncu"]


def test_a_missing_ncu_gets_one_line(run, monkeypatch):
    monkeypatch.setattr("ncuan.recording.find_tool", lambda name: None)
    run("ncuan", "record", "--", "./app").assert_fails(2, "ncu: was not found")
