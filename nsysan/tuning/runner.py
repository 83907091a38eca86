"""Runs the program once per trial, isolated, and within the budget."""

import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nsysan.recording.injected.protocol import RunConfig
from nsysan.recording.launcher import ProgramRun, run_program
from nsysan.tuning.isolation import Isolation

_MAX_TIMED_STEP_COUNT = 200
_RECORDED_STEP_COUNT = 4
_RECORDING_STEP_MARGIN = 14
"""The steps that a short program must have left, for the timer's lag and the recording."""
_MIN_STEP_LIMIT = 6
_BUSY_UTILIZATION_PERCENT = 10
_UTILIZATION_PERIOD_S = 1.1
"""The driver averages utilization over up to a second, which can include the previous trial."""


@dataclass(frozen=True)
class Variant:
    """A version of the program. The default is the baseline."""

    changes: tuple[str, ...] = ()
    worker_count: int = 0


class TrialRunner:
    def __init__(
        self, command: Sequence[str], directory: Path, isolation: Isolation, budget_s: float
    ) -> None:
        self.is_gpu_shared = False
        self._command, self._directory, self._isolation = command, directory, isolation
        self._deadline_s = time.monotonic() + budget_s
        self._run_count = 0
        self._gpu_uuid: str | None = None
        self._config = RunConfig(
            recorded_step_count=_RECORDED_STEP_COUNT,
            max_timed_step_count=_MAX_TIMED_STEP_COUNT,
            is_trial=True,
            writable_directories=isolation.writable_directories,
        )

    @property
    def remaining_s(self) -> float:
        return self._deadline_s - time.monotonic()

    @property
    def recorded_step_count(self) -> int:
        return self._config.recorded_step_count

    def reserve_time(self, duration_s: float) -> None:
        """Withhold `duration_s` of the budget from the runs."""
        self._deadline_s -= duration_s

    def run_baseline(self) -> tuple[ProgramRun, float]:
        """Run and record the unchanged program, and configure later runs from what it showed.

        Returns the run, and its duration in seconds.

        Raises:
            ProgramError: If it fails, or has no steps.
        """
        start_s = time.monotonic()
        run = self.run_variant(Variant(), self.remaining_s, records=True)
        if not run.measurements:
            raise run.create_error(self._command, "--budget")
        baseline = run.measurements[0]
        self._gpu_uuid = baseline.observations.gpu_uuid
        self._config = replace(
            self._config,
            compared_step_count=len(baseline.losses or baseline.outputs),
            reseeds=baseline.observations.uses_random_numbers,
            framework=baseline.observations.framework,
            autocast_dtype=choose_autocast_dtype(baseline.observations.supports_bf16),
        )
        return run, time.monotonic() - start_s

    def run_variant(
        self, variant: Variant, timeout_s: float, *, seed: int = 0, records: bool = False
    ) -> ProgramRun:
        """Run `variant`. A nonzero `seed` perturbs the weights and the random stream."""
        run = self._run_once(variant, timeout_s, seed, records)
        if not run.measurements and run.outcome.exit_code == 0 and run.status:
            # The program is too short for the full schedule, but now its length is known.
            limit = run.status.step_count - (_RECORDING_STEP_MARGIN if run.status.uses_gpu else 1)
            if limit >= _MIN_STEP_LIMIT and self._config.step_limit is None:
                self._config.step_limit = limit
                return self._run_once(variant, timeout_s, seed, records)
        return run

    def _run_once(self, variant: Variant, timeout_s: float, seed: int, records: bool) -> ProgramRun:
        self._run_count += 1
        directory = self._directory / str(self._run_count)
        shadow_directory = directory / "shadow"
        config = replace(
            self._config,
            profiler="torch" if records else None,
            changes=list(variant.changes),
            worker_count=variant.worker_count,
            perturbation_seed=seed,
            reseeds=self._config.reseeds and seed > 0,
            shadow_directory=str(shadow_directory) if self._isolation.mode == "landlock" else None,
        )
        self.is_gpu_shared = self.is_gpu_shared or _is_gpu_busy(self._gpu_uuid)
        label = f"Run {self._run_count}, {' + '.join(variant.changes) or 'baseline'}"
        command = [*self._isolation.command_prefix, *self._command]
        timeout_s = min(timeout_s, self.remaining_s)
        run = run_program(command, config, directory, self._isolation.environment, timeout_s, label)
        shutil.rmtree(shadow_directory, ignore_errors=True)
        return run


def choose_autocast_dtype(supports_bf16: bool) -> str:
    return "bfloat16" if supports_bf16 else "float16"


def _is_gpu_busy(uuid: str | None) -> bool:
    """Return whether the GPU runs kernels, which is asked only while no trial is running."""
    if uuid is None or _query_utilization(uuid) < _BUSY_UTILIZATION_PERCENT:
        return False
    time.sleep(_UTILIZATION_PERIOD_S)
    return _query_utilization(uuid) >= _BUSY_UTILIZATION_PERCENT


def _query_utilization(uuid: str) -> int:
    query = [f"--id=GPU-{uuid}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return int(subprocess.run(["nvidia-smi", *query], capture_output=True, timeout=10).stdout)
    return 0
