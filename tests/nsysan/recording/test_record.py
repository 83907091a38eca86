"""`nsysan record` on real programs, on the CPU."""

import gzip
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import nsysan
from tests.resources import FIXTURES, ROOT, require_tool, unpack_fixture
from tests.support.user_programs import (
    FRAMEWORK_PROGRAMS,
    TRAINING_LOOP,
    find_line,
    list_leftover_processes,
    write_framework_program,
    write_mock_tool,
    write_program,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def read_trace(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))


def count_ranges(trace, prefix):
    events = [event for event in trace["traceEvents"] if event.get("cat") == "user_annotation"]
    return sum(event["name"].startswith(prefix) for event in events)


def get_lines(trace):
    return {role: (at["file"], at["line"]) for role, at in trace["nsysan"]["locations"].items()}


def test_two_optimizers_a_scaler_and_accumulation_through_a_shell_script(run, project, monkeypatch):
    write_program("""
        assert sys.has_user_hook
        first = nn.Linear(8, 8)  # model
        second = nn.Linear(8, 1)
        optimizers = [torch.optim.SGD(first.parameters(), 0.01)]  # optimizer
        optimizers.append(torch.optim.Adam(second.parameters()))
        scaler = torch.amp.GradScaler("cpu")
        loader = DataLoader(torch.randn(10**5, 8), 2, num_workers=1, multiprocessing_context="fork")  # loader
        for index, batch in enumerate(loader, 1):
            with mark("batch"):
                time.sleep(0.004)
                loss = second(first(batch)).square().mean()
                scaler.scale(loss * (float("inf") if index % 2 else 1)).backward()
            if index % 3 == 0:
                for optimizer in optimizers:
                    scaler.step(optimizer)
                    optimizer.zero_grad()
                scaler.update()
    """)  # noqa: E501
    Path("hooks").mkdir()
    Path("hooks/sitecustomize.py").write_text("import sys; sys.has_user_hook = True")
    monkeypatch.setenv("PYTHONPATH", str(project / "hooks"))
    monkeypatch.setenv("DEMO_TOKEN", "canary-not-for-reports")
    script = f"{sys.executable} -m train; touch next_command"
    result = run(
        "nsysan", "record", "--steps", 4, "--format", "json", "--", "sh", "-c", script
    ).json
    assert (result["profiles"], result["step_count"]) == (["profile1.json.gz"], 4)
    assert result["step_ns"] >= 12e6
    assert [warning["code"] for warning in result["warnings"]][-1] == "cpu_only"
    trace = read_trace("profile1.json.gz")
    assert (count_ranges(trace, "ProfilerStep#"), count_ranges(trace, "batch")) == (4, 12)
    for role, comment in [
        ("model", "model"),
        ("optimizer", "optimizer"),
        ("data_loader", "loader"),
    ]:
        assert get_lines(trace)[role] == ("train.py", find_line(comment))
    for private in ("canary", str(project), sys.prefix, "_nsysan", f'"{socket.gethostname()}"'):
        assert private not in json.dumps(trace)
    assert not Path("next_command").exists()
    assert list_leftover_processes() == []


def test_inference_with_a_compiled_model_has_one_step_per_batch():
    command = write_program("""
        model = nn.TransformerEncoderLayer(8, 2, 8)  # model
        model = torch.compile(model.eval(), backend="eager")
        with torch.no_grad():
            while True:
                for batch in DataLoader(torch.randn(14, 3, 8), 2):
                    with mark("batch"):
                        model(batch), model(batch)
    """)
    result = nsysan.record(command, "out.json.gz", steps=3)
    trace = read_trace("out.json.gz")
    assert (result.step_source, count_ranges(trace, "batch")) == ("data_loader", 3)
    assert get_lines(trace)["model"] == ("train.py", find_line("model"))


def test_dynamo_does_not_trace_the_schedule_from_a_compiled_step():
    command = write_program(
        TRAINING_LOOP,
        """
        import warnings
        warnings.filterwarnings("error", "Dynamo does not know how to trace")
        step = torch.compile(step, backend="eager")
        while True: step(torch.randn(4, 8))
        """,
    )
    assert count_ranges(read_trace(nsysan.record(command).profiles[0]), "ProfilerStep#") == 5


@pytest.mark.parametrize("framework", FRAMEWORK_PROGRAMS)
def test_the_profile_names_the_framework_and_its_lines(framework):
    command = write_framework_program(framework)
    if framework == "accelerate":
        command[1:1] = ["-m", "accelerate.commands.accelerate_cli", "launch", "--cpu"]
    trace = read_trace(nsysan.record(command).profiles[0])
    assert (trace["nsysan"]["framework"], count_ranges(trace, "batch")) == (framework, 5)
    for role in ("model", "framework"):
        assert get_lines(trace)[role] == ("train.py", find_line(role))


def test_each_rank_gets_a_profile_of_the_same_steps():
    write_program("""
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for index in range(10**6):
            with mark(f"batch {index}"):
                model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    result = nsysan.record([*torchrun, "--local-addr=127.0.0.1", "train.py"], "job")
    assert result.profiles == ("job/rank0.json.gz", "job/rank1.json.gz")
    first, second = (
        {event["name"] for event in read_trace(path)["traceEvents"] if "batch " in event["name"]}
        for path in result.profiles
    )
    assert (len(first), first) == (5, second)
    assert list_leftover_processes() == []


@pytest.mark.parametrize(
    ("parts", "phrase"),
    [
        (["raise ValueError('bad shape')"], "code 1 after 0 steps (ValueError: bad shape)"),
        ([], "ran no repeating step before it exited"),
        (["torch.profiler.profile().start()"], "starts a PyTorch profiler of its own"),
        ([TRAINING_LOOP, "for _ in range(9): step(torch.randn(4, 8))"], "ended after 7 steps"),
    ],
)
def test_a_failure_gets_one_message_with_the_end_of_the_output(run, parts, phrase):
    outcome = run("nsysan", "record", "--", *write_program("print('last words')\n", *parts))
    message, *tail = outcome.err.splitlines()
    assert (outcome.code, outcome.out) == (2, "")
    assert "train.py" in message
    assert phrase in message
    assert "  last words" in tail
    assert [path.name for path in Path().iterdir()] == ["train.py"]


HANGING_PROGRAM = """
import subprocess, time
subprocess.Popen(["sleep", "600"], start_new_session=True)
open("started", "w").close()
time.sleep(600)
"""


def test_a_timeout_leaves_no_process(run):
    outcome = run(
        "nsysan", "record", "--timeout", "1s", "--", sys.executable, "-c", HANGING_PROGRAM
    )
    outcome.assert_fails(2, "before the timeout")
    assert list_leftover_processes() == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process(signal_number, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # A background job inherits an ignored SIGINT.
    main = "import signal, nsysan.cli.application as a; signal.signal(2, signal.default_int_handler); a.main()"  # noqa: E501
    command = [sys.executable, "-c", main, "record", "--", sys.executable, "-c", HANGING_PROGRAM]
    with subprocess.Popen(command) as process:
        while not Path("started").exists() and process.poll() is None:
            time.sleep(0.05)
        assert len(list_leftover_processes()) == 2
        process.send_signal(signal_number)
    assert process.returncode == 128 + signal_number
    assert list_leftover_processes() == []


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--", "no-such-program"], "no-such-program: cannot be run"),
        (["--steps", "0", "--", "true"], "must be >= 1; got 0"),
        (["--timeout", "soon", "--", "true"], "must be a positive duration"),
        (["-o", "mine.json", "--", "true"], "not overwritten"),
        (["-o", "missing/out.json", "--", "true"], "does not exist"),
        (["--profiler", "nsys", "--", "true"], "nsys was not found"),
        (["--", "true"], "was not seen to import PyTorch"),
    ],
)
def test_bad_arguments_get_one_line(run, monkeypatch, arguments, phrase):
    monkeypatch.setattr("nsysan.recording.record.find_tool", lambda name: None)
    Path("mine.json").write_text('{"traceEvents": []}')
    run("nsysan", "record", *arguments).assert_fails(2, phrase)
    assert Path("mine.json").read_text() == '{"traceEvents": []}'


def test_nsys_output_has_no_secret(run, monkeypatch):
    require_tool("nsys")
    monkeypatch.setenv("DEMO_TOKEN", "canary-not-for-reports")
    command = ["sh", "-c", "echo $DEMO_TOKEN; sleep 60", "--token=canary-in-an-argument"]
    outcome = run("nsysan", "record", "--profiler", "nsys", "--timeout", "2s", "--", *command)
    assert outcome.code == 3
    assert "recorded no GPU kernels" in outcome.err
    assert [path.name for path in Path().iterdir()] == ["profile1.sqlite"]
    assert b"canary" not in Path("profile1.sqlite").read_bytes()
    assert list_leftover_processes() == []


def test_a_program_without_pytorch_is_recorded_whole_and_reviewed(run, tmp_path, monkeypatch):
    export = unpack_fixture("idle", tmp_path)
    body = f"import shutil\nif 'export' in arguments: shutil.copy({str(export)!r}, 'report.sqlite')"
    monkeypatch.setenv("NSYSAN_NSYS", write_mock_tool("nsys", body))
    for _ in range(2):  # The second run replaces the first recording.
        arguments = ["--profiler", "nsys", "-o", "app.sqlite", "--format", "json", "--", "./app"]
        result = run("nsysan", "record", *arguments).json
        assert (result["profiles"], result["step_ns"]) == (["app.sqlite"], None)
        assert result["devices"][0]["busy_ns"] == 180_056_403
    assert b"canary" not in Path("app.sqlite").read_bytes()


MOCK_PROGRAM = """
import gzip, os, pathlib
from _nsysan_injected.protocol import *
directory = pathlib.Path(os.environ[RUN_DIRECTORY_VARIABLE])
seen = Observations("lightning", {{"framework": [CallSite("train.py", 7, "main")]}}, "NVIDIA H200")
with gzip.open({trace!r}) as trace:
    (directory / "trace.json").write_bytes(trace.read())
measurement = Measurement(0, 1, "optimizer", [11_500_000], True, 0, 0, [], [], seen, "trace.json")
write_message(directory / "measurement.1.json", measurement)
"""


def test_the_review_uses_the_measured_step_and_the_framework(run):
    trace = str(FIXTURES / "kineto/unfused.json.gz")
    program = write_mock_tool("train", MOCK_PROGRAM.format(trace=trace))
    result = run("nsysan", "record", "--format", "json", "--", program).json
    assert result["step_ns"] == result["untraced"]["expected_ns"] == 11_500_000
    assert result["plan"]
    assert {finding["framework"] for finding in result["findings"] if finding["change"]} == {
        "lightning"
    }
