"""`nsysan record`: runs a program under a profiler, writes the profile, and reviews it."""

import math
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from nscommon.command import get_user_environment
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.document import Document
from nscommon.errors import MissingData, UsageError
from nscommon.io.tools import find_tool
from nscommon.output import (
    OutputKind,
    StrPath,
    check_output,
    check_output_path,
    find_unused_path,
)
from nscommon.privacy import VerbatimText
from nscommon.process import ProgramError, format_command, parse_command
from nscommon.progress import report_progress
from nscommon.result import Result, build_document
from nscommon.units import format_time, parse_timeout, pluralize
from nsysan.analyses.runner import public
from nsysan.importers import load
from nsysan.recording.injected.protocol import Measurement, RunConfig
from nsysan.recording.launcher import ProgramRun, run_program
from nsysan.recording.profiles import (
    EXPORT,
    TRACE,
    compute_step_ns,
    encode_recording,
    write_export,
    write_trace,
)
from nsysan.report.analysis import Review
from nsysan.report.review import review

_NSYS_OPTIONS = (
    "--trace=cuda,nvtx",
    "--cuda-graph-trace=node",
    "--sample=none",
    "--cpuctxsw=none",
    "--resolve-symbols=false",
    "--kill=sigkill",
)
_NSYS_CAPTURE_RANGE = (
    "--capture-range=cudaProfilerApi",
    "--capture-range-end=stop-shutdown",
    # The ranks of torchrun are outside the process group that nsys kills.
    "--wait=primary",
)
_NSYS_REPORT_TIMEOUT_S = 300
"""The time that nsys gets to write its report, after the program's own timeout."""
_RANK_PATTERN = "rank*.json.gz"
_STEP_DESCRIPTIONS = {
    "optimizer": "optimizer update",
    "data_loader": "DataLoader batch",
    "model": "model call",
}

UNSTABLE_STEP = register_warning_code(
    "unstable_step", "The step time still drifted while it was measured.", decisive=True
)
_CPU_ONLY = register_warning_code(
    "cpu_only", "The recorded program did not use a GPU.", decisive=True
)


@dataclass(frozen=True, repr=False)
class RecordResult(Result):
    program: str
    profiles: tuple[str, ...]
    step_ns: int | None
    """The mean step time without a profiler; None if the program was recorded whole."""
    step_count: int
    step_source: str | None
    """The event that ends a step: `optimizer`, `data_loader` or `model`."""
    review: Review | None
    """None if the program did not use a GPU."""
    warnings: tuple[AnalysisWarning, ...]


@public
def record(
    command: str | Sequence[str],
    output: StrPath | None = None,
    *,
    profiler: str = "torch",
    steps: int = 5,
    timeout: str = "10m",
) -> RecordResult:
    """Run `command`, record `steps` steady steps into `output`, stop it, and review the profile.

    Raises:
        ProfileError: If the program fails, has no steps, or does not finish them in `timeout`.
    """
    arguments, timeout_s = parse_command(command), parse_timeout(timeout, "--timeout")
    if profiler not in ("torch", "nsys"):
        raise UsageError("--profiler", f"cannot be {profiler!r}", "Choose torch or nsys.")
    if steps < 1:
        raise UsageError("--steps", f"must be >= 1; got {steps}", "Give a count such as 5.")
    kind = EXPORT if profiler == "nsys" else TRACE
    output_path = _check_output_path(output, kind)
    config = RunConfig(profiler=profiler, recorded_step_count=steps)
    with tempfile.TemporaryDirectory(prefix="nsysan-") as temporary_directory:
        directory = Path(temporary_directory)
        if profiler == "nsys":
            run, paths = _record_with_nsys(arguments, config, directory, timeout_s, output_path)
        else:
            environment = get_user_environment()
            run = run_program(arguments, config, directory, environment, timeout_s, "Program")
            if not run.measurements:
                raise run.create_error(arguments, "--timeout")
            paths = write_traces(run, steps, output_path)
    return _review_recording(format_command(arguments), run, paths, steps)


def _check_output_path(output: StrPath | None, kind: OutputKind) -> Path:
    """Validate `output` both as a file and as a directory, since the rank count is not known."""
    if output is None:
        output = find_unused_path("profile", kind.suffixes[-1])
    path = Path(output)
    if str(output).endswith("/") or path.is_dir():
        path /= f"rank0{kind.suffixes[-1]}"
        if not path.parent.is_dir():
            check_output_path(path.parent)
            return path
    for existing_path in (path, *_get_rank_directory(path).glob(_RANK_PATTERN)):
        check_output(existing_path, kind=kind if existing_path == path else TRACE)
    return path


def _get_rank_directory(output_path: Path) -> Path:
    if output_path.name.startswith("rank0."):
        return output_path.parent
    return output_path.with_name(output_path.name.removesuffix(".gz").removesuffix(".json"))


def write_traces(run: ProgramRun, step_count: int, output_path: Path) -> list[str]:
    """Write each rank's PyTorch trace: one to `output_path`, several to a directory of its name."""
    report_progress("Writing the profile")
    paths = [output_path]
    if len(run.measurements) > 1:
        directory = _get_rank_directory(output_path)
        if directory.is_file():
            directory = Path(find_unused_path(str(directory), ""))
        paths = [directory / f"rank{each.rank}.json.gz" for each in run.measurements]
    paths[0].parent.mkdir(exist_ok=True)
    step_ns = compute_step_ns(run.measurements)
    for measurement, path in zip(run.measurements, paths, strict=True):
        recording = encode_recording(measurement, step_ns, step_count)
        write_trace(run.directory / str(measurement.trace_file), recording, path)
    if paths[0].match(_RANK_PATTERN):
        # The ranks of an earlier, larger recording would be read as part of this one.
        for stale_path in set(paths[0].parent.glob(_RANK_PATTERN)) - set(paths):
            check_output(stale_path, kind=TRACE)
            stale_path.unlink()
    return list(map(str, paths))


def _record_with_nsys(
    command: list[str], config: RunConfig, directory: Path, timeout_s: float, output_path: Path
) -> tuple[ProgramRun, list[str]]:
    """Record the whole program; or, if it imports PyTorch, restart it and record its steps."""
    nsys = find_tool("nsys")
    if nsys is None:
        raise UsageError(
            "--profiler nsys",
            "nsys was not found",
            "Install Nsight Systems, and put it on PATH or in NSYSAN_NSYS.",
        )
    # nsys keeps copies of the environment and of the output in its temporary files.
    environment = get_user_environment() | {"NSYS_TMPDIR": str(directory)}
    deadline_s = time.monotonic() + timeout_s

    def run_nsys(
        name: str, options: Sequence[str], config: RunConfig, limit_s: float
    ) -> ProgramRun:
        report = f"--output={directory / name / 'report'}"
        arguments = [str(nsys), "profile", *_NSYS_OPTIONS, *options, report, *command]
        return run_program(arguments, config, directory / name, environment, limit_s, "nsys")

    run = run_nsys(
        "whole",
        [f"--duration={math.ceil(timeout_s)}"],
        RunConfig(stops_at_torch_import=True),
        timeout_s + _NSYS_REPORT_TIMEOUT_S,
    )
    recording = None
    if run.status:
        run = run_nsys("steps", _NSYS_CAPTURE_RANGE, config, deadline_s - time.monotonic())
        if not run.measurements:
            raise run.create_error(command, "--timeout")
        if not run.measurements[0].observations.gpu_name:
            raise _create_no_kernels_error(format_command(command), run)
        step_ns = compute_step_ns(run.measurements)
        recording = encode_recording(run.measurements[0], step_ns, config.recorded_step_count)
    elif run.outcome.exit_code and time.monotonic() < deadline_s:
        raise run.outcome.attach_output(
            ProgramError(format_command(command), run.outcome.describe_exit(), "Fix that first.")
        )
    report_progress("Exporting the report")
    export_path = run.directory / "report.sqlite"
    export = [str(nsys), "export", "--type=sqlite", "-o", export_path.name, "report.nsys-rep"]
    subprocess.run(export, cwd=run.directory, stdin=subprocess.DEVNULL, capture_output=True)
    if not export_path.exists():
        raise run.outcome.attach_output(
            ProgramError(
                str(nsys),
                "wrote no report that it can export",
                "Use a complete installation of Nsight Systems, which includes QdstrmImporter.",
            )
        )
    output_path.parent.mkdir(exist_ok=True)
    write_export(export_path, recording, output_path)
    return run, [str(output_path)]


def _create_no_kernels_error(program: str, run: ProgramRun) -> MissingData:
    next_step = "Check that it runs on a GPU, and that no other profiler is attached."
    return run.outcome.attach_output(MissingData(program, "recorded no GPU kernels", next_step))


def review_profiles(paths: Sequence[str]) -> Review | None:
    """Review a recording, or return None if it contains no GPU work."""
    report_progress("Reviewing the profile")
    try:
        result = review(paths if len(paths) > 1 else load(paths[0]))
    except MissingData:
        return None
    return result if len(paths) > 1 or result.utilization else None


def find_timing_warnings(measurements: Sequence[Measurement]) -> list[AnalysisWarning]:
    if all(measurement.is_stable for measurement in measurements):
        return []
    return [
        UNSTABLE_STEP(
            "The step time changed by over 10% while it was measured, or the model recompiled.",
            "Check for other load on the machine, and for input shapes that vary.",
        )
    ]


def _review_recording(program: str, run: ProgramRun, paths: list[str], steps: int) -> RecordResult:
    measurements = run.measurements
    warnings = find_timing_warnings(measurements)
    result = None
    if measurements and not measurements[0].observations.gpu_name:
        warnings.append(
            _CPU_ONLY(
                "The program ran on the CPU, so the profile has no GPU kernels to review.",
                "Record it on a machine with a GPU, with the model on that GPU.",
            )
        )
    elif (result := review_profiles(paths)) is None:
        raise _create_no_kernels_error(program, run)
    return RecordResult(
        program,
        tuple(paths),
        compute_step_ns(measurements) if measurements else None,
        steps if measurements else 0,
        measurements[0].step_source if measurements else None,
        result,
        (*warnings, *(result.warnings if result else ())),
    )


@build_document.register
def build_record_document(result: RecordResult) -> Document:
    location = result.profiles[0] if len(result.profiles) == 1 else Path(result.profiles[0]).parent
    summary = f"Recorded {result.program} to {Path(location).name}."
    if result.step_ns and result.step_source:
        summary = (
            f"Recorded {pluralize(result.step_count, 'step')} of {result.program} to "
            f"{Path(location).name}, one per {_STEP_DESCRIPTIONS[result.step_source]}."
        )
    data = {
        "profiles": list(map(VerbatimText, result.profiles)),
        "step_ns": result.step_ns,
        "step_count": result.step_count,
    }
    if result.review is None:
        verdict = f"{summary} Step time: {format_time(result.step_ns)}, measured."
        table = pd.DataFrame({"profile": result.profiles, "step_ns": result.step_ns})
        return Document(
            "record", "Recording", result.profiles, {}, verdict, data, table, result.warnings
        )
    document = build_document(result.review)
    return replace(
        document,
        analysis="record",
        verdict=f"{summary} {document.verdict}",
        data={**document.data, **data},
        warnings=result.warnings,
        details_hint="For every finding and table, run nsysan report --all on that profile.",
    )
