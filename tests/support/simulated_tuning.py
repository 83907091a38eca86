"""A fake of the program under `tune`, whose step times and losses a test chooses."""

import gzip
import itertools
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import nsysan
from nscommon.process import ProcessOutcome
from nsysan.recording.injected.protocol import CallSite, Measurement, Observations, Status
from nsysan.recording.launcher import ProgramRun

BASELINE = Observations(
    call_sites={
        "model": [CallSite("train.py", 3, "main")],
        "optimizer": [CallSite("train.py", 4, "main")],
        "data_loader": [CallSite("train.py", 5, "main")],
        "forward": [CallSite("train.py", 9, "main"), CallSite("train.py", 12, "main")],
    },
    has_model=True,
    has_convolutions=True,
    has_fusable_optimizer=True,
    worker_count=0,
)


def tune_simulation(
    get_step_ms,
    get_loss=lambda config, step: 1.0,
    *,
    observed=None,
    is_stable=True,
    trace=None,
    **options,
):
    """Tune a simulated program. `get_step_ms(config)` returns a `Status` for a failed run.

    `trace` stands in for the profile of each recorded run.
    """
    clock_s = itertools.count()

    def run_program(command, config, directory, environment, timeout_s, label):
        step_ms = get_step_ms(config)
        if isinstance(step_ms, Status):
            exit_code = 1 if step_ms.exception else None
            return ProgramRun(Path(), ProcessOutcome(exit_code, not exit_code, ""), step_ms, [])
        observations = replace(
            BASELINE,
            uses_low_precision="mixed_precision" in config.changes,
            uses_channels_last="channels_last" in config.changes,
            uses_fused_optimizer="fused_optimizer" in config.changes,
            compiled_graph_count=int("compile" in config.changes),
            worker_count=config.worker_count,
        )
        measurement = Measurement(
            rank=0,
            local_rank_count=1,
            step_source="optimizer",
            durations_ns=[round(step_ms * 1e6)] * 12,
            is_stable=is_stable,
            warmup_ns=30 * 10**9 * ("compile" in config.changes),
            peak_bytes=10**9,
            losses=[[get_loss(config, step)] for step in range(40)],
            outputs=[],
            observations=replace(observations, **observed or {}),
        )
        if trace and config.profiler:
            directory.mkdir(exist_ok=True)
            measurement.trace_file = "trace.json"
            (directory / "trace.json").write_bytes(gzip.decompress(trace.read_bytes()))
        return ProgramRun(directory, ProcessOutcome(None, False, ""), Status(), [measurement])

    with (
        patch("nsysan.tuning.runner.run_program", run_program),
        patch("nsysan.tuning.runner.time") as runner_time,
        patch("nsysan.tuning.search.time", runner_time),
        patch("os.sched_getaffinity", lambda _: range(16)),
    ):
        runner_time.monotonic = clock_s.__next__
        return nsysan.tune(["sh", "train.sh"], allow_writes=True, **options)
