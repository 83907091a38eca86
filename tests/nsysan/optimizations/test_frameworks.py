"""The fixes are written for the library that runs the loop, and point at the line to edit."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

import nsysan
from tests.resources import FIXTURES, skip_or_fail
from tests.support.builder import MS
from tests.support.loops import ADD, SGEMM
from tests.support.printed_lines import list_framework_fixes, list_printed_lines
from tests.support.programs import GEMM, Program

SITE_PACKAGES = "/venv/lib/python3.12/site-packages"
TRAINER_FRAME = f"{SITE_PACKAGES}/transformers/trainer.py(2500): _inner_training_loop"
ACCELERATE_FRAME = f"{SITE_PACKAGES}/accelerate/accelerator.py(2400): backward"
LIGHTNING_FRAME = f"{SITE_PACKAGES}/lightning/pytorch/trainer/call.py(300): _call_strategy_hook"


def write_trace(directory, frames=(), kernels=(SGEMM, ADD), timing=None, **header):
    trace = Program(**header)
    for _ in trace.iter_steps(5):
        start = trace.now
        trace.launch_kernels(*kernels, **timing or {})
        for frame in frames:
            trace.add("python_function", frame, start, trace.now - start, {})
        trace.add_sync()
    return trace.write(directory / "trace")


def find_finding(path, change):
    return next(finding for finding in nsysan.review(path).findings if finding.change == change)


@pytest.mark.parametrize(
    ("frames", "framework", "line"),
    [
        ([TRAINER_FRAME, ACCELERATE_FRAME], "trainer", "TrainingArguments(..., bf16=True)"),
        ([LIGHTNING_FRAME], "lightning", 'Trainer(..., precision="bf16-mixed")'),
        ([ACCELERATE_FRAME], "accelerate", 'Accelerator(..., mixed_precision="bf16")'),
    ],
)
def test_a_framework_gets_its_own_setting(frames, framework, line, tmp_path):
    finding = find_finding(write_trace(tmp_path, frames), "mixed_precision")
    assert (finding.framework, finding.line) == (framework, line)


def test_a_transformers_model_is_not_detected_as_trainer(tmp_path):
    frames = ["train.py(7): main", f"{SITE_PACKAGES}/transformers/modeling_bert.py(9): forward"]
    finding = find_finding(write_trace(tmp_path, frames), "mixed_precision")
    assert finding.framework is None
    assert ("torch.autocast" in finding.line, "TrainingArguments" in finding.fix) == (True, False)
    assert (finding.location.line, finding.location.is_definition) == (7, True)


def test_an_unknown_loop_gets_the_plain_line_and_each_setting(tmp_path):
    finding = find_finding(write_trace(tmp_path), "mixed_precision")
    assert finding.framework is None
    assert "torch.autocast" in finding.line
    assert all(
        text in finding.fix for text in ("bf16=True", "bf16-mixed", 'mixed_precision="bf16"')
    )


def test_a_framework_gets_no_manual_capture(tmp_path):
    path = write_trace(tmp_path, [TRAINER_FRAME], [GEMM, ADD] * 15, {"each": 5, "host": 50})
    fix = find_finding(path, "cuda_graph").fix
    assert ("reduce-overhead" in fix, "CUDAGraph" in fix) == (True, False)


def test_a_recording_gives_the_step_the_framework_and_the_line(tmp_path, run):
    locations = {"framework": {"file": "train.py", "line": 48, "function": "main"}}
    recording = {
        "step_ns": 3 * MS,
        "step_count": 20,
        "framework": "trainer",
        "locations": locations,
    }
    path = write_trace(tmp_path, (), [SGEMM, ADD] * 15, {"each": 50, "host": 150}, nsysan=recording)
    assert nsysan.review(path).untraced.expected_ns == 3 * MS
    assert nsysan.what_if(path).untraced_before.expected_ns == 3 * MS
    text = " ".join(run("nsysan", "report", path).out.split())
    assert "A step takes 3.00 ms without the profiler, as measured." in text
    assert "Where: train.py:48 (the line to edit)" in text


def test_a_recorded_step_of_another_loop_is_ignored(tmp_path):
    path = write_trace(tmp_path, nsysan={"step_ns": 900 * MS, "step_count": 20})
    assert nsysan.review(path).untraced.expected_ns == pytest.approx(2 * MS, rel=0.05)


@pytest.mark.slow
def test_each_fix_takes_effect_and_keeps_the_loss(tmp_path):
    for name in ("torch", "transformers", "lightning", "accelerate"):
        if not find_spec(name):
            skip_or_fail(f"needs the Python package {name}")
    lines_path = tmp_path / "lines.json"
    lines_path.write_text(
        json.dumps({"lines": list_printed_lines(), "fixes": list_framework_fixes()})
    )
    command = [sys.executable, FIXTURES / "workloads/lines/in_frameworks.py", lines_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert result.returncode == 0, result.stderr[result.stderr.find("FAILED") :]
    assert json.dumps("TrainingArguments(..., bf16=True)") in result.stdout.splitlines()
