"""`ncuan record`: chooses the flags of ncu, runs the program under it, and reviews the result."""

import math
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from ncuan.analyses.overhead import overhead as analyze_overhead
from ncuan.analyses.review import review
from ncuan.importers.loader import load
from ncuan.model.commands import OVERHEAD_METRICS
from nscommon.command import get_user_environment
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.document import Document, ShellCommand
from nscommon.errors import MissingData, ProfileError, UsageError
from nscommon.io.tools import find_tool
from nscommon.kernels.signature import parse_signature
from nscommon.output import OutputKind, StrPath, check_output, find_unused_path, write_atomically
from nscommon.privacy import VerbatimText
from nscommon.process import (
    ProcessOutcome,
    ProgramError,
    format_command,
    parse_command,
    run_process,
)
from nscommon.progress import report_progress
from nscommon.result import Result, build_document

_MAX_LAUNCH_COUNT = 100
"""ncu replays each launch about 40 times for the full set of metrics."""
_MAX_OVERHEAD_LAUNCH_COUNT = 2000
_MAX_KERNEL_COUNT = 5
_MIN_COVERED_SHARE = 0.8
"""Kernels are added, longest total first, until they cover this share of the kernel time."""
_MIN_CONFIGURATION_SHARE = 0.02
"""A grid and block size of a selected kernel must be sampled if it has this share of the time."""
_REPEAT_COUNT = 3
_COUNTERS = OutputKind("new recording", re.compile(rb"(?!)"), (".ncu-rep", ".csv"))
"""An earlier recording cannot be told from the user's own, so no profile is replaced."""

_LAUNCH_LIMIT = register_warning_code(
    "launch_limit", "Only the program's first kernel launches were recorded.", decisive=True
)


@dataclass(frozen=True)
class LaunchSelection:
    function_names: Sequence[str]
    """Empty for all kernels."""
    skipped_count: int
    count: int


@dataclass(frozen=True, repr=False)
class CounterRecording(Result):
    command: tuple[str, ...]
    profiles: tuple[str, ...] = ()
    """Empty after a dry run."""
    review: Result | None = None
    warnings: tuple[AnalysisWarning, ...] = ()


def record(
    command: str | Sequence[str],
    output: StrPath | None = None,
    *,
    overhead: bool = False,
    from_profile: StrPath | None = None,
    dry_run: bool = False,
) -> CounterRecording:
    """Run `command` under ncu, write the counters to `output`, and review them.

    Args:
        overhead: Collect only the three metrics of the launch overhead, in one pass.
        from_profile: A timeline of the same program, whose main kernels are recorded.
        dry_run: Return the ncu command without running it.
    """
    arguments = parse_command(command)
    path = Path(output or find_unused_path("kernels", ".csv" if overhead else ".ncu-rep"))
    if path.suffix not in _COUNTERS.suffixes:
        path = path.with_name(f"{path.name}.ncu-rep")
    check_output(path, [from_profile] if from_profile else [], _COUNTERS)
    max_count = _MAX_OVERHEAD_LAUNCH_COUNT if overhead else _MAX_LAUNCH_COUNT
    selection = LaunchSelection((), 0, max_count)
    if from_profile:
        selection = select_launches(_load_kernels(from_profile), max_count)
    printed_command = ("ncu", *_build_options(path, selection, overhead), *arguments)
    if dry_run:
        return CounterRecording(printed_command)
    ncu = find_tool("ncu")
    if ncu is None:
        raise UsageError(
            "ncu", "was not found", "Install Nsight Compute, and put it on PATH or in NSYSAN_NCU."
        )
    with tempfile.TemporaryDirectory(prefix="ncuan-") as directory:
        raw_path = Path(directory, f"counters{path.suffix}")
        report_progress(f"Recording up to {selection.count} launches with ncu")
        outcome = run_process(
            [str(ncu), *_build_options(raw_path, selection, overhead), *arguments],
            get_user_environment(),
            Path(directory, "output.log"),
            math.inf,
        )
        launch_count = _count_launches(raw_path, outcome, format_command(arguments), selection)
        with write_atomically(path) as temporary_path:
            shutil.copyfile(raw_path, temporary_path)
    result = (analyze_overhead if overhead else review)(load(path))
    warnings = list(result.warnings)
    if not from_profile and launch_count >= selection.count:
        message = f"The program was stopped after its first {selection.count} launches."
        next_step = "To record the kernels that take the most time, add --from with a timeline."
        warnings.insert(0, _LAUNCH_LIMIT(message, next_step))
    return CounterRecording(printed_command, (str(path),), result, tuple(warnings))


def _load_kernels(path: StrPath) -> pd.DataFrame:
    import nsysan

    kernels: pd.DataFrame = nsysan.load(path).kernels
    if kernels.empty:
        raise MissingData(str(path), "has no kernel launches", "Give --from a GPU timeline.")
    return kernels


def select_launches(kernels: pd.DataFrame, max_count: int) -> LaunchSelection:
    """Choose the kernels that dominate a timeline, and a range of their launches after warm-up.

    The range is long enough to contain each significant launch configuration wherever it starts,
    because the timeline need not begin at the program's first launch.
    """
    kernels = kernels.sort_values("start_ns").assign(
        function=lambda frame: frame["name"].map(_get_function_name),
        duration_ns=lambda frame: frame["end_ns"] - frame["start_ns"],
    )
    totals = kernels.groupby("function", observed=True)["duration_ns"].sum()
    shares = totals.sort_values(ascending=False) / max(totals.sum(), 1)
    names = shares.index[shares.cumsum() - shares < _MIN_COVERED_SHARE][:_MAX_KERNEL_COUNT]
    launches = kernels[kernels["function"].isin(names)].reset_index(drop=True)
    keys = ["name", *(f"{part}_{axis}" for part in ("grid", "block") for axis in "xyz")]
    min_time_ns = _MIN_CONFIGURATION_SHARE * launches["duration_ns"].sum()
    periods = [
        int(group.index.diff().max()) if len(group) > 1 else len(launches)
        for _, group in launches.groupby(keys, observed=True, dropna=False)
        if group["duration_ns"].sum() >= min_time_ns
    ]
    period = max(periods, default=len(launches))
    skipped_count = min(_REPEAT_COUNT, len(launches) // period // 2) * period
    count = period * (_REPEAT_COUNT if period <= max_count // 10 else 1)
    return LaunchSelection(list(map(str, names)), skipped_count, min(count, max_count))


def _get_function_name(kernel_name: str) -> str:
    """Return the name that `--kernel-name` matches: no namespaces, templates or parameters."""
    return parse_signature(kernel_name).function.rpartition("::")[2]


def _build_options(path: Path, selection: LaunchSelection, overhead: bool) -> list[str]:
    # ncu expands macros that begin with %.
    file = str(path).replace("%", "%%")
    is_csv = path.suffix == ".csv"
    options = ["--csv", "--page", "raw", "--log-file", file] if is_csv else ["-o", file]
    # Locked clocks would make the durations differ from those in a timeline.
    options += ["--target-processes", "all", "--clock-control", "none"]
    if overhead:
        options += ["--cache-control", "none", "--metrics", ",".join(OVERHEAD_METRICS)]
    else:
        options += ["--set", "full"]
    if selection.function_names:
        # A name is text from a profile: any other character than a word's matches as a wildcard.
        names = (re.sub(r"\W", ".", name, flags=re.ASCII) for name in selection.function_names)
        options += ["--kernel-name", f"regex:^({'|'.join(names)})$"]
        options += ["--launch-skip", str(selection.skipped_count)]
    return [*options, "--launch-count", str(selection.count), "--kill", "yes"]


def _count_launches(
    path: Path, outcome: ProcessOutcome, program: str, selection: LaunchSelection
) -> int:
    """Return the number of recorded launches, or raise an error that explains the failed run."""
    if path.suffix == ".csv" and path.exists():  # ncu's messages went to the same file.
        lines = path.read_text("utf-8", "replace").splitlines()
        messages = [line for line in lines if line.startswith(("==ERROR==", "==WARNING=="))]
        outcome = replace(outcome, output="\n".join([outcome.output, *messages]))
    if "ERR_NVGPUCTRPERM" in outcome.output:
        raise ProgramError(
            "ncu",
            "has no permission to read the GPU's performance counters (ERR_NVGPUCTRPERM)",
            "Run as root (in Docker, with --cap-add SYS_ADMIN), or load the nvidia module with "
            "NVreg_RestrictProfilingToAdminUsers=0.",
        )
    try:
        count = len(load(path).kernels)
    except ProfileError:
        count = 0
    if outcome.exit_code and count < selection.count:
        cause = f"{outcome.describe_exit()} under ncu"
        raise outcome.attach_output(ProgramError(program, cause, "Fix that error first."))
    if not count:
        next_step = "Check that it launches CUDA kernels, and that --from is of the same program."
        raise outcome.attach_output(MissingData(program, "recorded no kernels", next_step))
    return count


@build_document.register
def build_recording_document(result: CounterRecording) -> Document:
    data = {
        "profiles": list(map(VerbatimText, result.profiles)),
        "command": list(map(VerbatimText, result.command)),
    }
    if result.review is None:
        line = shlex.join(result.command)
        verdict = "This command records the program:"
        table = pd.DataFrame({"command": [line]})
        return Document(
            "record", "Recording", (), {}, verdict, data, table, overview=[ShellCommand(line)]
        )
    document = build_document(result.review)
    return replace(
        document,
        analysis="record",
        verdict=f"Recorded to {Path(result.profiles[0]).name}. {document.verdict}",
        data={**document.data, **data},
        warnings=result.warnings,
        details_hint="For every table, run ncuan report on that file.",
    )
