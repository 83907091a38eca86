"""Output that users share holds neither their user name nor their host name."""

import shutil

import pytest

import nsysan
from nscommon.privacy import shorten_paths
from tests.resources import FIXTURES

TRACE_NAME = "secret-node7_4242.1760000000123456789.pt.trace.json.gz"
COMMANDS = [
    "nsysan report {trace} --baseline {other}",
    "nsysan utilization {trace} {other} --jobs 1",
    "nsysan compare --before {trace} --after {other}",
    "nsysan timeline {trace} {other} -o {directory}/timeline.json",
    "nsysan history add train {trace} --db {directory}/history.sqlite --commit abc",
    "nsysan throughput {directory}/flops.sqlite.xz --counters {directory}/flops.raw.csv",
    "nsysan events {directory}/timers.sqlite.xz --timings {directory}/timers.timings.csv",
    "ncuan report {directory}/flops.raw.csv",
    "ncuan overhead {directory}/flops.raw.csv",
]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.sweep(3)
def test_shared_formats_hold_no_directory_or_host_name(run, tmp_path, command):
    (directory := tmp_path / "secret-user").mkdir()
    trace, other = directory / TRACE_NAME, directory / TRACE_NAME.replace("4242", "4243")
    shutil.copy(FIXTURES / "kineto/unfused.json.gz", trace)
    shutil.copy(FIXTURES / "kineto/unfused_fixed.json.gz", other)
    for pattern in ("nsys/flops.sqlite.xz", "nsys/timers.*", "ncu/flops.raw.csv"):
        for path in FIXTURES.glob(pattern):
            shutil.copy(path, directory)
    arguments = command.format(trace=trace, other=other, directory=directory).split()
    page_option = [] if arguments[1] in ("timeline", "history") else ["--html", tmp_path / "a.html"]
    for output_format in ("json", "csv", "markdown"):
        outcome = run(*arguments, "--format", output_format, *page_option)
        assert outcome.code == 0, outcome.err
        assert "secret" not in outcome.out
    for path in (*tmp_path.glob("a.html"), *directory.glob("timeline.json")):
        assert "secret" not in path.read_text("utf-8")


def test_python_results_are_redacted_but_text_keeps_the_real_name(tmp_path):
    result = nsysan.utilization(
        shutil.copy(FIXTURES / "kineto/unfused.json.gz", tmp_path / TRACE_NAME)
    )
    assert result.to_dict()["inputs"] == [TRACE_NAME.replace("secret-node7", "host0")]
    assert "secret" not in result.to_html()
    assert "secret-node7" in str(result)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["/home/ann/a/r.db", "/home/ann/b/r.db"], ["a/r.db", "b/r.db"]),
        (
            ["/home/ann/r.db", "/home/bo/r.db", "/home/ann/r.db"],
            ["r.db (1)", "r.db (2)", "r.db (1)"],
        ),
        (
            ["rank_0.17.pt.trace.json", "fix.xplane.pb"],
            ["rank_0.17.pt.trace.json", "fix.xplane.pb"],
        ),
        (
            ["2026_01_02_03_04_05/n1.corp.xplane.pb", "2026_01_02_03_04_05/n2.trace.json.gz"],
            ["host0.xplane.pb", "host1.trace.json.gz"],
        ),
    ],
)
def test_shortened_paths_stay_distinct(paths, expected):
    assert shorten_paths(paths) == expected
