"""Invalid input, unwritable output paths, and limited terminals."""

import errno
import gzip
import lzma
import os
import pickle
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ncuan
import nsysan
from nscommon.io import files
from nscommon.schema import SCHEMA
from tests.resources import FIXTURES, get_fixture_path, unpack_fixture

COMMAND = [sys.executable, "-m", "nsysan"]
PACKERS = [gzip.compress, lzma.compress, files.zstd.compress]


@pytest.fixture
def database(tmp_path):
    return unpack_fixture("first_launch", tmp_path)


def get_busy_ns(outcome):
    return outcome.json["devices"][0]["busy_ns"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"hello\n", "holds no trace or summary"),
        (b"NVR\0rest", "Nsight Compute report"),
        (b'"ID","Kernel Name","Metric Name"\n', "Use ncuan"),
        (b'<?xml version="1.0"?><session/>', "holds no data"),
        (b"PK\3\4", "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"U3w[END]NVIDIA Nsight Systems Stream 2026.1.0.0!\n", "QdstrmImporter -i"),
        (bytes(5000), "not a profile"),
    ],
)
def test_a_wrong_file_gets_one_line_and_no_page(run, tmp_path, content, cause):
    path = tmp_path / "report.sqlite"
    path.write_bytes(content)
    run("nsysan", "utilization", path, "--html", tmp_path / "page.html").assert_fails(
        2, str(path), cause
    )
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_file_and_a_directory_are_named(run, tmp_path):
    run("nsysan", "utilization", tmp_path / "a\nb").assert_fails(2, "a\\nb: no such file")
    for command in ("utilization", "idle"):
        run("nsysan", command, tmp_path).assert_fails(2, "is a directory")


def test_a_truncated_database_is_never_accepted_as_complete(run, database):
    database.write_bytes(database.read_bytes()[:-4096])
    run("nsysan", "utilization", database).assert_fails(2, "truncated")


def test_a_locked_database_says_so(run, database):
    with closing(sqlite3.connect(database)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        run("nsysan", "utilization", database).assert_fails(2, "locked")


def test_another_programs_database_is_refused(run, tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE people (name)")
    run("nsysan", "utilization", tmp_path / "other.db").assert_fails(
        2, "not one from Nsight Systems"
    )


@pytest.mark.parametrize(
    ("option", "code", "cause"),
    [
        ("--window=nvtx:absent", 2, "no NVTX range matches 'absent'. Its ranges include"),
        ("--window=9s:10s", 2, "outside the capture"),
        ("--window=2s:1s", 2, "ends before it starts"),
        ("--window=1:2", 2, "not a time"),
        ("--window=all", 2, "not a window"),
        ("--device=5", 2, "no work on GPU 5"),
    ],
)
def test_a_choice_that_matches_nothing_is_an_error(run, option, code, cause):
    run("nsysan", "utilization", get_fixture_path("idle"), option).assert_fails(code, cause)


@pytest.mark.slow
@pytest.mark.parametrize("pack", PACKERS)
def test_compressed_input_is_recognised_by_content(run, database, pack):
    data = database.read_bytes()
    database.write_bytes(pack(data[:70_000]) + pack(data[70_000:]))
    assert get_busy_ns(run("nsysan", "utilization", database, "--format", "json")) == 6624
    database.write_bytes(pack(data)[:-9])
    run("nsysan", "utilization", database).assert_fails(2, "truncated or damaged archive")


def test_standard_input_is_read(run, database):
    assert (
        get_busy_ns(
            run(
                "nsysan",
                "utilization",
                "-",
                "--format",
                "json",
                stdin=gzip.compress(database.read_bytes()),
            )
        )
        == 6624
    )


@pytest.mark.slow
def test_input_beyond_the_limits_is_refused_before_it_is_read(run, tmp_path):
    path = tmp_path / "huge.csv"
    path.write_bytes(files.zstd.compress(b"a" * 80_000_000))
    run("nsysan", "summary", path).assert_fails(2, "over 1,000 times its size")
    with path.open("wb") as sparse:
        sparse.write(b"text\n" * 1000)
        sparse.truncate(files.MAX_BYTES["text"] + 1)
    run("nsysan", "summary", path).assert_fails(2, "larger than the limit")


@pytest.mark.parametrize("name", ["a b", "what?mode=rw", "#1", "étape 步", "100%25", "[0]"])
@pytest.mark.sweep(3)
def test_special_characters_in_a_read_only_directory_are_supported(run, database, tmp_path, name):
    directory = tmp_path / name
    directory.mkdir()
    path = database.rename(directory / f"{name}.sqlite")
    before = path.read_bytes()
    directory.chmod(0o555)
    assert get_busy_ns(run("nsysan", "utilization", path, "--format", "json")) == 6624
    assert (list(directory.iterdir()), path.read_bytes()) == ([path], before)
    directory.chmod(0o755)


def test_an_output_never_overwrites_an_input(run, database, tmp_path):
    (tmp_path / "link.html").symlink_to(database)
    for target in (database, tmp_path / "link.html"):
        run("nsysan", "report", database, "-o", target).assert_fails(2, "is also an input")
    inside = database.rename(tmp_path / "kernels.csv")
    run("nsysan", "export", inside, "-o", tmp_path, "--format", "csv").assert_fails(
        2, "is also an input"
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kernels.csv", "link.html"]


@pytest.mark.parametrize(
    ("failure", "code"), [(OSError(errno.ENOSPC, ""), 2), (KeyboardInterrupt(), 130)]
)
def test_a_write_that_fails_midway_leaves_the_old_page(
    run, database, tmp_path, monkeypatch, failure, code
):
    page = tmp_path / "page.html"
    page.write_text("old")

    def write_half(path, content):
        with path.open("wb") as stream:
            stream.write(b"half")
        raise failure

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert run("nsysan", "utilization", database, "--html", page).code == code
    assert (sorted(tmp_path.iterdir()), page.read_text()) == ([database, page], "old")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.slow
def test_a_full_disk_gets_one_line(run, database):
    run("nsysan", "utilization", database, "--html", "/dev/full").assert_fails(2, "No space left")
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*COMMAND, "utilization", database], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


@pytest.mark.slow
def test_a_closed_pipe_is_silent_and_is_not_a_failed_gate(database):
    with subprocess.Popen(
        [*COMMAND, "utilization", database], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.slow
def test_a_terminal_that_is_not_utf8_gets_the_nearest_ascii():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii", "COLUMNS": "120"}
    done = subprocess.run(
        [*COMMAND, "ranges", get_fixture_path("capture_range")],
        env=environment,
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert '"etape", ??' in done.stdout.decode("ascii")


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_ctrl_c_leaves_nothing(tmp_path):
    screen, terminal = os.openpty()
    environment = {**os.environ, "TMPDIR": str(tmp_path), "TERM": "xterm"}
    command = [*COMMAND, "utilization", FIXTURES / "nsys", "--html", tmp_path / "page.html"]
    with subprocess.Popen(
        command,
        stderr=terminal,
        env=environment,
        start_new_session=True,
        # A shell's background jobs inherit an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        shown = b""
        while b"Analysed" not in shown:
            shown += os.read(screen, 4096)
        os.killpg(process.pid, signal.SIGINT)
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert (process.returncode, b"Traceback" in shown, list(tmp_path.iterdir())) == (130, False, [])


def test_help_imports_no_dataframes():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nsysan", "--help"],
        capture_output=True,
        text=True,
    )
    assert "utilization" in done.stdout
    assert "numpy" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_export_writes_every_frame(run, database, tmp_path, file_format):
    assert (
        run("nsysan", "export", database, "-o", tmp_path / "out", "--format", file_format).code == 0
    )
    for frame, columns in SCHEMA.items():
        table = getattr(pd, f"read_{file_format}")(tmp_path / "out" / f"{frame}.{file_format}")
        assert (list(table.columns), len(table)) == (
            list(columns),
            len(nsysan.load(database).frame(frame)),
        )
        assert frame != "kernels" or table["duration_ns"].tolist() == [1024]


@pytest.mark.skipif(os.name != "posix", reason="needs file descriptors")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("closed", "code", "message"),
    [(0, 2, "standard input: is empty"), (1, 2, "standard output: is closed"), (2, 0, "busy")],
)
def test_a_closed_stream_is_no_internal_error(database, closed, code, message):
    done = subprocess.run(
        [*COMMAND, "utilization", database if closed else "-"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: os.close(closed),
    )
    assert (done.returncode, message in done.stdout + done.stderr) == (code, True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
@pytest.mark.slow
def test_a_latin_1_file_name_is_read_and_spelled_out(run, database, tmp_path):
    (directory := tmp_path / os.fsdecode(b"\xe9t\xe9")).mkdir()
    path, other, counters = (directory / os.fsdecode(b"caf\xe9%d" % n) for n in range(3))
    for copy in (path, other):
        copy.write_bytes(database.read_bytes())
    counters.write_bytes((FIXTURES / "ncu" / "flops.raw.csv").read_bytes())
    for command in (
        ["nsysan", "report", path, "--baseline", other, "-o", directory / "page.html"],
        ["nsysan", "utilization", directory, "--jobs", "1"],
        ["ncuan", "report", counters],
    ):
        assert "caf\\xe9" in run(*command, "--format", "json").json["inputs"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        *(f"nsysan {name} nsys/events.sqlite.xz" for name in ("summary", "events", "launches")),
        "nsysan report nsys/train_base_1.sqlite.xz",
        "ncuan throughput ncu/flops.raw.csv",
        "ncuan metrics ncu/flops.raw.csv",
    ],
)
@pytest.mark.sweep(2)
def test_only_a_command_overflows_80_columns_and_no_number_is_cut(run, monkeypatch, command):
    program, name, path = command.split()
    lines = {}
    for columns in (80, 400):
        monkeypatch.setenv("COLUMNS", str(columns))
        lines[columns] = run(program, name, FIXTURES / path).out.splitlines()
    too_long = [line for line in lines[80] if len(line) > 80]
    # A line to type stays whole, so that it can be copied.
    assert [line for line in too_long if not re.match(r" +(nsys|ncu|with torch\.)", line)] == []
    narrow, wide = (set(re.findall(r"(?<= )\d+\.\d+%?(?= |$)", " ".join(lines[n]))) for n in lines)
    assert wide <= narrow


@pytest.mark.slow
def test_paths_and_numpy_numbers_are_accepted_as_arguments(database):
    profile, counters = nsysan.load(database), FIXTURES / "ncu" / "flops.raw.csv"
    for function, given, plain in [
        (nsysan.idle, {"device": np.int64(0)}, {"device": 0}),
        (nsysan.events, {"measured_ns": np.array([0.37]) * 1e6}, {"measured_ns": [370_000]}),
    ]:
        assert function(database, **given).to_dict() == function(profile, **plain).to_dict()
    assert len(nsysan.compare(str(database), (p for p in [database, profile])).runs) == 3
    assert nsysan.throughput(get_fixture_path("flops"), counters).coverage == 1
    assert len(ncuan.metrics(counters, launch=np.arange(2)).to_dict()["launches"]) == 2
    assert pickle.loads(pickle.dumps(nsysan.idle)) is nsysan.idle


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: nsysan.load(None), "path: cannot be None"),
        (lambda p: nsysan.utilization(7), "Give a profile or its path"),
        (lambda p: nsysan.idle(nsysan.utilization(p)), "profile: cannot be"),
        (lambda p: nsysan.idle(p, window=(0, 1)), "window: cannot be"),
        (lambda p: nsysan.idle(p, device="0"), "Give a whole number, or None"),
        (lambda p: nsysan.idle(p, device=0.5), "device: cannot be 0.5"),
        (lambda p: nsysan.events(p, measured_ns=[np.nan]), "measured_ns: cannot be"),
        (lambda p: nsysan.compare(p, [None]), "after: cannot be"),
        (lambda p: nsysan.ranks([p], jobs=-1), "jobs: must be >= 1; got -1"),
        (lambda p: ncuan.overhead(FIXTURES / "ncu" / "flops.raw.csv", 3), "others: cannot be"),
    ],
)
def test_any_other_argument_is_a_usage_error(database, call, message):
    with pytest.raises(nsysan.UsageError, match=message):
        call(database)


@pytest.mark.parametrize(
    "line",
    [
        "12:00:01 INFO step 4: total time 12 ms, duration 3\n",
        "start=1 duration=2 name=x stream=3 total_time=4 count=2\n",
        '{"start": 1, "duration": 3, "name": "x", "stream": 1, "total": 3, "count": 2}\n',
    ],
)
def test_a_log_is_refused_without_being_loaded_into_memory(tmp_path, monkeypatch, line):
    (path := tmp_path / "train.log").write_text(line * 100)
    monkeypatch.setattr(Path, "read_bytes", lambda _: pytest.fail("the whole log was read"))
    with pytest.raises(nsysan.UnreadableInput, match=r"holds no trace|not a PyTorch"):
        nsysan.load(path)
