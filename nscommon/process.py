"""Running the user's command, so that none of its processes outlives ours."""

import os
import shlex
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePath

import psutil

from nscommon.errors import ProfileError, UsageError

_MARKER_VARIABLE = "NSYSAN_PROCESS_MARKER"
"""Identifies descendants that start a session of their own, as the workers of torchrun do."""
_POLL_INTERVAL_S = 0.05
_MAX_OUTPUT_BYTES = 2**16
_MAX_TAIL_LINE_COUNT = 12
_MAX_TAIL_LINE_LENGTH = 300


class ProgramError(ProfileError):
    """The user's program failed, or did nothing that can be recorded."""


@dataclass(frozen=True)
class ProcessOutcome:
    exit_code: int | None
    """None if the process was still running when it was stopped."""
    is_timeout: bool
    output: str
    """The end of its standard output and standard error."""

    def describe_exit(self) -> str:
        code = self.exit_code or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def attach_output[E: ProfileError](self, error: E) -> E:
        """Add the last lines of the output to `error` as notes, which the command prints."""
        # A progress bar rewrites its line after each carriage return.
        lines = [line.rstrip().rpartition("\r")[2].expandtabs() for line in self.output.split("\n")]
        if lines := [line for line in lines if line.strip()][-_MAX_TAIL_LINE_COUNT:]:
            error.add_note("The end of its output:")
            for line in lines:
                error.add_note(f"  {line[:_MAX_TAIL_LINE_LENGTH]}")
        return error


def parse_command(command: str | Sequence[str]) -> list[str]:
    """Return the arguments of `command`. A string is split as a shell would split it."""
    arguments = shlex.split(command) if isinstance(command, str) else list(map(os.fspath, command))
    if not arguments:
        raise UsageError("COMMAND", "is empty", "Give it after --, such as: -- python train.py")
    return arguments


def format_command(command: Sequence[str]) -> str:
    """Return the program and its script, without directories and options, which can be private."""
    scripts = [
        PurePath(argument).name
        for previous, argument in pairwise(command)
        if argument.endswith((".py", ".sh")) or previous == "-m"
    ]
    return " ".join([PurePath(command[0]).name, *scripts[-1:]])


def run_process(
    command: Sequence[str],
    environment: Mapping[str, str],
    log_path: Path,
    timeout_s: float,
    should_stop: Callable[[], bool] = lambda: False,
) -> ProcessOutcome:
    """Run `command` until it exits, times out, or `should_stop()`; then kill all its processes."""
    marker = uuid.uuid4().hex
    deadline_s = time.monotonic() + timeout_s
    with log_path.open("w+b") as log:
        try:
            process = subprocess.Popen(
                command,
                env={**environment, _MARKER_VARIABLE: marker},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(
                command[0], f"cannot be run ({error.strerror})", "Check the command after --."
            ) from error
        try:
            is_timeout = False
            while (exit_code := process.poll()) is None and not should_stop():
                if is_timeout := time.monotonic() > deadline_s:
                    break
                time.sleep(_POLL_INTERVAL_S)
        finally:
            _kill_descendants(process.pid, marker)
            process.wait()
        log.seek(max(log.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES, 0))
        return ProcessOutcome(exit_code, is_timeout, log.read().decode(errors="replace"))


def _kill_descendants(root_pid: int, marker: str) -> None:
    """Kill until none is left, since a process can fork while the others are being killed."""
    grace_end_s = time.monotonic() + 1
    deadline_s = time.monotonic() + 30
    while (processes := _find_descendants(root_pid, marker)) and time.monotonic() < deadline_s:
        for process in processes:
            with suppress(psutil.Error):
                # Python's resource tracker removes leaked semaphores once its clients are gone.
                is_tracker = "multiprocessing.resource_tracker" in " ".join(process.cmdline())
                if not is_tracker or time.monotonic() > grace_end_s:
                    process.kill()
        time.sleep(0.01)


def _find_descendants(root_pid: int, marker: str) -> list[psutil.Process]:
    """Return the live processes in the session of `root_pid` or with `marker`, oldest first."""
    descendants = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE and (
                os.getsid(process.pid) == root_pid
                or process.environ().get(_MARKER_VARIABLE) == marker
            ):
                descendants |= {process, *process.children(recursive=True)}
    return sorted(descendants, key=lambda process: process.pid)
