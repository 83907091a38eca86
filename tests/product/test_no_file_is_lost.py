"""Outputs and the cache replace only what we wrote."""

import gzip
import os
import signal
import stat
import subprocess
import sys

import pandas as pd
import pytest

import nsysan
from tests.nsysan.importers.test_printed import NSYS_TRACE, NVPROF_TEXT, STATS
from tests.resources import FIXTURES, unpack_fixture

COMMAND = [sys.executable, "-m", "nsysan"]
PROFILES = {
    "export": b"SQLite format 3\0",
    "packed": gzip.compress(b"SQLite format 3\0"),
    "report": b"NVIDIA Tegra Profiler Report 1",
    "trace": NSYS_TRACE.encode(),
    "log": ("output\n" * 2000 + NVPROF_TEXT).encode(),
    "stats": STATS.encode("utf-16"),
    "counters": (FIXTURES / "ncu" / "sweep_by_hand.csv").read_bytes(),
    "torch": b'{"traceEvents": []}',
}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


@pytest.fixture
def database(tmp_path):
    return unpack_fixture("first_launch", tmp_path)


@pytest.mark.parametrize("name", ["rank0", "rank0.html"])
@pytest.mark.parametrize("kind", PROFILES)
def test_a_page_never_replaces_a_profile_that_is_no_input(run, database, tmp_path, kind, name):
    (tmp_path / name).write_bytes(PROFILES[kind])
    run("nsysan", "utilization", "--html", tmp_path / name, database).assert_fails(
        2, "may be a profile"
    )
    assert (tmp_path / name).read_bytes() == PROFILES[kind]


@pytest.mark.slow
@posix_only
def test_a_page_replaces_a_page_of_any_name_and_keeps_its_mode(run, database, tmp_path):
    page = tmp_path / "page"
    page.touch()
    page.chmod(0o640)
    for _ in range(2):
        assert run("nsysan", "utilization", database, "--html", page).code == 0
    assert (stat.S_IMODE(page.stat().st_mode), "<html" in page.read_text("utf-8")) == (0o640, True)


def test_a_name_that_ends_in_a_slash_does_not_become_a_file(run, database, tmp_path):
    run("nsysan", "report", database, "-o", f"{tmp_path}/new/").assert_fails(2, "is a directory")
    assert not (tmp_path / "new").exists()


@posix_only
@pytest.mark.slow
def test_a_page_on_standard_output_is_added_to_a_log(database, tmp_path):
    with (tmp_path / "log").open("w") as log:
        print("earlier", file=log, flush=True)
        subprocess.run([*COMMAND, "utilization", database, "--html", "/dev/stdout"], stdout=log)
    before, after = (tmp_path / "log").read_text("utf-8").split("</html>")
    assert (before.startswith("earlier\n"), "busy" in after) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_export_replaces_its_own_files_and_no_others(database, tmp_path, file_format):
    kernels = tmp_path / "out" / f"kernels.{file_format}"
    write = getattr(pd.DataFrame, f"to_{file_format}")
    nsysan.export(database, kernels.parent, file_format)
    of_release_1 = nsysan.load(database).kernels.loc[:, :"invocations"]
    write(of_release_1, kernels, index=False)
    of_release_1_1 = ["launch", "name", "file", "line", "inlined_from", "value"]
    write(pd.DataFrame(columns=of_release_1_1), kernels.with_stem("source_lines"), index=False)
    nsysan.export(database, kernels.parent, file_format)
    write(pd.DataFrame({"start_ns": [1]}), kernels, index=False)
    user_content = kernels.read_bytes()
    with pytest.raises(nsysan.UsageError, match="not written by nsysan export"):
        nsysan.export(database, kernels.parent, file_format)
    assert kernels.read_bytes() == user_content


@pytest.fixture
def report(tmp_path, monkeypatch):
    """A report, a cache, and a function that makes a shell command stand in for nsys."""

    def create_fake_nsys(script):
        (tmp_path / "nsys").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nsys").chmod(0o755)
        (tmp_path / "run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 2031@4@1@19-2v0.")
        return tmp_path / "run.nsys-rep"

    monkeypatch.setenv("NSYSAN_NSYS", str(tmp_path / "nsys"))
    monkeypatch.setenv("NSYSAN_CACHE_DIR", str(tmp_path))
    return create_fake_nsys


@posix_only
def test_the_cache_evicts_only_its_own_entries(report, database, tmp_path, monkeypatch):
    monkeypatch.setenv("NSYSAN_CACHE_GB", "1e-09")
    (tmp_path / "exports").mkdir()
    user_content, entries = (tmp_path / "exports" / f"{name}.sqlite" for name in ("run", "0" * 32))
    for path in (user_content, entries):
        path.write_bytes(b"data")
    nsysan.load(report(f'cp "{database}" "$5"'))
    assert (user_content.exists(), entries.exists()) == (True, False)


@posix_only
@pytest.mark.parametrize("keep", [0, 5000])
def test_a_corrupt_cache_entry_is_regenerated(report, database, tmp_path, keep):
    path = report(f'cp "{database}" "$5"')
    nsysan.load(path)
    [entry] = (tmp_path / "exports").iterdir()
    entry.write_bytes(entry.read_bytes()[:keep].ljust(entry.stat().st_size, b"\xff"))
    assert nsysan.load(path).kernels["duration_ns"].tolist() == [1024]


@posix_only
@pytest.mark.parametrize(
    ("says", "cause"),
    [
        (
            "Report was created in Nsight Systems version (2031.4.1.19-2v0), newer than your "
            "current version (2024.5.1.113-2v0).",
            "needs nsys 2031.4.1 or later, and the one found is 2024.5.1",
        ),
        ("Exportation error", "older than 2031.4.1"),
    ],
)
def test_an_nsys_that_is_too_old_is_told_the_version_needed(run, report, says, cause):
    run("nsysan", "summary", report(f'echo "{says}" >&2; exit 1')).assert_fails(2, cause)


@posix_only
@pytest.mark.slow
def test_a_terminal_hangup_leaves_no_temporary_files(report, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    done = subprocess.run(
        [*COMMAND, "summary", report('echo part > "$5"; kill -HUP $PPID; exec sleep 5')],
        env={**os.environ, "TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    left = [*scratch.iterdir(), *(tmp_path / "exports").iterdir()]
    assert (done.returncode, left) == (128 + signal.SIGHUP, [])


@posix_only
@pytest.mark.slow
def test_a_short_write_is_an_error_also_when_python_is_unbuffered(database, tmp_path):
    import resource

    with (tmp_path / "out.csv").open("w") as out:
        done = subprocess.run(
            [*COMMAND, "summary", database],
            stdout=out,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        )
    assert (done.returncode, b"standard output: cannot be written" in done.stderr) == (2, True)
