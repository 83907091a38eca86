"""Runs the user's command with `injected/` on its `PYTHONPATH`, and collects its messages."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from nscommon.process import ProcessOutcome, ProgramError, format_command, run_process
from nscommon.progress import report_progress
from nscommon.units import pluralize
from nsysan.recording.injected.protocol import (
    CONFIG_FILE,
    RUN_DIRECTORY_VARIABLE,
    Measurement,
    RunConfig,
    Status,
    write_message,
)

_INJECTED_SOURCE = Path(__file__).with_name("injected")


@dataclass(frozen=True)
class ProgramRun:
    directory: Path
    outcome: ProcessOutcome
    status: Status | None
    """That of the most relevant process; None if no process imported PyTorch."""
    measurements: Sequence[Measurement]
    """One per rank, in rank order; empty unless all ranks completed the schedule."""

    def create_error(self, command: Sequence[str], timeout_option: str) -> ProgramError:
        """Explain why the run has no measurement."""
        cause, next_step = self._explain_failure(timeout_option)
        return self.outcome.attach_output(ProgramError(format_command(command), cause, next_step))

    def _explain_failure(self, timeout_option: str) -> tuple[str, str]:
        outcome, status = self.outcome, self.status
        steps = pluralize(status.step_count if status else 0, "step")
        if status and status.has_second_profiler:
            return (
                "starts a PyTorch profiler of its own, and only one can run",
                "Disable it, or give its trace to nsysan report.",
            )
        if outcome.exit_code:
            exception = f" ({status.exception})" if status and status.exception else ""
            return f"{outcome.describe_exit()} after {steps}{exception}", "Fix that error first."
        ending = "before the timeout" if outcome.is_timeout else "before it exited"
        if status is None:
            return (
                f"was not seen to import PyTorch {ending}",
                "For other frameworks use nsysan record --profiler nsys. A PyTorch program must "
                "keep the PYTHONPATH that it is given, and run without -E, -I or -S.",
            )
        if status.phase == Status.phase:
            return (
                f"ran no repeating step {ending}",
                "A step is an optimizer update or, without an optimizer, a DataLoader batch or a "
                f"model call. Run more of them, or increase {timeout_option}.",
            )
        if outcome.is_timeout:
            return (
                f"timed out after {steps}, while {status.phase.lower()}",
                f"If it does not hang, increase {timeout_option}.",
            )
        return (
            f"ended after {steps}, while {status.phase.lower()}",
            "Let it run longer: warm-up, timing and recording take about 30 to 100 steps.",
        )


def run_program(
    command: Sequence[str],
    config: RunConfig,
    directory: Path,
    environment: Mapping[str, str],
    timeout_s: float,
    label: str,
) -> ProgramRun:
    """Run `command` until all its ranks have completed the schedule in `config`.

    Args:
        directory: The run directory, which is created.
        label: The prefix of the progress messages.
    """
    site_directory = directory / "site"
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(_INJECTED_SOURCE, site_directory / "_nsysan_injected", ignore=ignored)
    (package / "sitecustomize.py").rename(site_directory / "sitecustomize.py")
    write_message(directory / CONFIG_FILE, replace(config, launcher_pid=os.getpid()))
    python_path = filter(None, (str(site_directory), environment.get("PYTHONPATH")))
    environment = {
        **environment,
        RUN_DIRECTORY_VARIABLE: str(directory),
        "PYTHONPATH": os.pathsep.join(python_path),
        "PYTHONUNBUFFERED": "1",
    }

    def should_stop() -> bool:
        status = _read_status(directory)
        report_progress(
            f"{label}: {status.phase.lower()}, step {status.step_count}"
            if status and status.step_count
            else f"{label}: starting"
        )
        if status and (status.has_second_profiler or config.stops_at_torch_import):
            return True
        # nsys stops the program itself, and then writes its report.
        measurements = _read_measurements(directory)
        is_in_nsys = config.profiler == "nsys" and any(
            m.observations.gpu_name for m in measurements
        )
        return bool(measurements) and not is_in_nsys

    outcome = run_process(command, environment, directory / "output.log", timeout_s, should_stop)
    return ProgramRun(directory, outcome, _read_status(directory), _read_measurements(directory))


def _read_status(directory: Path) -> Status | None:
    """Return the status of the process that failed first, or else of the one that ran furthest."""
    paths = sorted(directory.glob("status.*"), key=lambda path: path.stat().st_mtime_ns)
    return max(
        (msgspec.json.decode(path.read_bytes(), type=Status) for path in paths),
        key=lambda status: (
            status.has_second_profiler,
            bool(status.exception),
            status.phase != Status.phase,
            status.step_count,
        ),
        default=None,
    )


def _read_measurements(directory: Path) -> list[Measurement]:
    # A loss can be NaN, which msgspec's JSON decoder rejects.
    measurements = [
        msgspec.convert(json.loads(path.read_bytes()), Measurement)
        for path in directory.glob("measurement.*")
    ]
    is_complete = all(len(measurements) >= each.local_rank_count for each in measurements)
    return sorted(measurements, key=lambda each: each.rank) if is_complete else []
