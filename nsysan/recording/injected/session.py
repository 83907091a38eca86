"""The schedule of one process: warm up, time, record, report, and stop."""

import atexit
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch

from .changes import Injector
from .observer import Observer, ResultRecorder, count_compiled_graphs
from .patching import call_before
from .program import ProgramHooks, is_worker
from .protocol import Measurement, RunConfig, Status, write_message
from .steps import StepDetector
from .timing import StepTimer, TimedRange, select_timed_steps

_STATUS_INTERVAL_S = 0.5
_MIN_COMPARED_STEP_COUNT, _MAX_COMPARED_STEP_COUNT = 16, 40
_MAX_COMPARED_NS = 15e9
_RANK_MARGIN_STEP_COUNT = 10
"""The steps between rank 0's decision and the recording, in which the other ranks read it."""
_RANK_WAIT_S = 5
_LOCAL_RANK_COUNT_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


class Session:
    """Drives the schedule from the program's step boundaries."""

    def __init__(self, config: RunConfig, run_directory: Path) -> None:
        self._config, self._run_directory = config, run_directory
        self._status = Status()
        self._status_time_s = 0.0
        self._observer, self._results = Observer(), ResultRecorder(config.is_trial)
        self._injector = Injector(config)
        self._hooks = ProgramHooks(
            StepDetector(self._on_step),
            self._observer,
            self._results,
            self._injector,
            self._on_first_model,
        )
        self._first_model_ns = time.perf_counter_ns()
        self._source: str | None = None
        self._schedule: Iterator[str] = iter(())
        self._timer = StepTimer()
        self._is_starting_profiler = False

    def start(self) -> None:
        self._write_status()
        if self._config.stops_at_torch_import:
            self._wait_until_killed()
        self._observer.uses_compiler = self._injector.compiles
        self._observer.install_hooks()
        self._results.install_hooks(self._observer)
        self._hooks.install_hooks()
        self._injector.install_hooks()
        call_before(sys, "excepthook", self._on_exception)
        if self._config.profiler or self._config.is_trial:
            call_before(torch.profiler.profile, "start", self._on_profiler_start)
            call_before(torch.autograd.profiler.profile, "__enter__", self._on_profiler_start)
        atexit.register(self._write_status)

    def _on_first_model(self) -> None:
        self._first_model_ns = time.perf_counter_ns()

    def _on_exception(self, kind: type, error: BaseException, _: object) -> None:
        first_line = str(error).strip().partition("\n")[0]
        self._status.exception = f"{kind.__name__}: {first_line}" if first_line else kind.__name__
        self._write_status()

    def _on_profiler_start(self, profiler: object) -> None:
        if not self._is_starting_profiler and getattr(profiler, "enabled", True):
            self._status.has_second_profiler = True
            self._write_status()
            self._wait_until_killed()

    def _write_status(self) -> None:
        if not is_worker():
            self._status_time_s = time.monotonic()
            write_message(self._run_directory / f"status.{os.getpid()}.json", self._status)

    def _on_step(self, source: str) -> None:
        if source != self._source:  # An evaluation loop can precede the optimizer's construction.
            self._source, self._status.step_count = source, 0
            self._status.uses_gpu = torch.cuda.is_initialized()
            self._timer = StepTimer(torch.cuda if self._status.uses_gpu else None)
            self._schedule = self._run_schedule(source)
        else:
            self._status.step_count += 1
        self._timer.mark_boundary()
        self._results.end_step()
        phase, self._status.phase = self._status.phase, next(self._schedule)
        if phase != self._status.phase or (
            time.monotonic() - self._status_time_s > _STATUS_INTERVAL_S
        ):
            self._write_status()

    def _run_schedule(self, source: str) -> Iterator[str]:
        """Yield the name of the phase; each `yield` lets the program run one step."""
        config, durations_ns = self._config, self._timer.durations_ns
        first_step_ns = time.perf_counter_ns() - self._first_model_ns
        # One more step shows the DataLoader and the models that belong to it.
        yield "Warming up"
        self._hooks.stop_discovery()
        rank, local_rank_count = _get_rank_and_count()
        timed = yield from self._run_timed_steps(rank, local_rank_count)
        timed_ns = durations_ns[timed.start : timed.stop]
        step_ns = statistics.fmean(timed_ns)
        losses, outputs = self._results.read_values(self._count_compared_steps(step_ns))
        self._results.is_enabled = False
        # Finding the step took two steps, which `first_step_ns` includes.
        warmup_ns = first_step_ns + sum(durations_ns[: timed.start]) - (timed.start + 2) * step_ns
        measurement = Measurement(
            rank,
            local_rank_count,
            source,
            timed_ns,
            timed.is_stable,
            max(round(warmup_ns), 0),
            _get_peak_bytes(),
            losses,
            outputs,
            self._observer.inspect_program(self._hooks.models, self._hooks.optimizers),
        )
        if config.profiler == "torch" and (self._status.uses_gpu or not config.is_trial):
            measurement.trace_file = f"trace.{os.getpid()}.json"
            yield from self._record_with_torch(self._run_directory / measurement.trace_file)
        elif config.profiler == "nsys":
            yield from self._record_with_nsys()
        write_message(self._run_directory / f"measurement.{os.getpid()}.json", measurement)
        # A rank that lags can need the collectives of further steps.
        while not self._wait_for_ranks(local_rank_count):
            yield "Waiting for the other ranks"
        if config.profiler == "nsys" and torch.cuda.is_initialized():
            torch.cuda.profiler.stop()
        self._wait_until_killed()

    def _count_compared_steps(self, step_ns: float) -> int:
        config = self._config
        if not config.is_trial or config.compared_step_count is not None:
            return config.compared_step_count or 0
        count = max(
            min(round(_MAX_COMPARED_NS / max(step_ns, 1)), _MAX_COMPARED_STEP_COUNT),
            _MIN_COMPARED_STEP_COUNT,
        )
        return min(count, config.step_limit or count)

    def _run_timed_steps(
        self, rank: int, local_rank_count: int
    ) -> Generator[str, None, TimedRange]:
        """Run until the timed and the compared steps are over, on all ranks at the same step."""
        config, durations_ns = self._config, self._timer.durations_ns
        path = self._run_directory / "schedule.json"
        if rank % local_rank_count:
            while not path.exists():
                yield "Timing"
            *fields, last_step = json.loads(path.read_bytes())
            timed = TimedRange(*fields)
        else:
            timed = yield from select_timed_steps(
                durations_ns,
                count_compiled_graphs,
                worker_count=self._observer.observations.worker_count or 0,
                prefetched_batch_count=self._hooks.prefetched_batch_count,
                max_count=config.max_timed_step_count,
                step_limit=config.step_limit,
            )
            step_ns = statistics.fmean(durations_ns[timed.start : timed.stop])
            last_step = max(self._status.step_count, self._count_compared_steps(step_ns))
            if local_rank_count > 1:
                last_step += _RANK_MARGIN_STEP_COUNT
                partial_path = path.with_suffix(".tmp")
                partial_path.write_text(json.dumps([*vars(timed).values(), last_step]))
                partial_path.replace(path)
        while self._status.step_count < last_step or len(durations_ns) < timed.stop:
            yield "Timing"
        return timed

    def _record_with_torch(self, path: Path) -> Iterator[str]:
        step_count = self._config.recorded_step_count
        # The profiler's warm-up step absorbs the initialization of CUPTI.
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=step_count, repeat=1)
        profiler = torch.profiler.profile(schedule=schedule, record_shapes=True, with_stack=True)
        self._is_starting_profiler = True
        profiler.start()
        for index in range(step_count + 1):
            yield "Recording"
            if index == 0 and torch.cuda.is_initialized():
                torch.cuda.synchronize()
            profiler.step()
        profiler.export_chrome_trace(str(path))

    def _record_with_nsys(self) -> Iterator[str]:
        if not torch.cuda.is_initialized():
            return
        torch.cuda.synchronize()
        torch.cuda.profiler.start()
        yield "Recording"
        for index in range(self._config.recorded_step_count):
            # A pushed range would be popped by a range of the program that spans the update.
            range_id = torch.cuda.nvtx.range_start(f"ProfilerStep#{index}")
            yield "Recording"
            torch.cuda.nvtx.range_end(range_id)
        torch.cuda.synchronize()

    def _wait_for_ranks(self, local_rank_count: int) -> bool:
        deadline_s = time.monotonic() + _RANK_WAIT_S
        while len(list(self._run_directory.glob("measurement.*"))) < local_rank_count:
            if time.monotonic() > deadline_s:
                return False
            time.sleep(0.05)
        return True

    def _wait_until_killed(self) -> None:
        """Block, so that no exit handler saves a checkpoint and no launcher restarts the rank."""
        try:
            while True:
                os.kill(self._config.launcher_pid, 0)
                time.sleep(0.2)
        finally:
            os._exit(1)


def _get_rank_and_count() -> tuple[int, int]:
    """Return the global rank, and the number of ranks on this host."""
    distributed: Any = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        rank, count = distributed.get_rank(), distributed.get_world_size()
    else:
        rank, count = int(os.environ.get("RANK", "0")), 1
    local_counts = filter(None, map(os.environ.get, _LOCAL_RANK_COUNT_VARIABLES))
    return rank, int(next(local_counts, count))


def _get_peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return int(torch.cuda.max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
