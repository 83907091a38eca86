"""Step detection and the choice of timed steps, on sequences of events. No PyTorch is needed."""

import ast
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from nsysan.recording import injected
from nsysan.recording.injected.steps import StepDetector
from nsysan.recording.injected.timing import StepTimer, select_timed_steps


def replay_events(events, optimizers=""):
    """Return the boundaries as (index, source). Capitals are updates, `|` batches, others calls."""
    boundaries = []
    detector = StepDetector(lambda source: boundaries.append((index, source)))
    for key in optimizers:
        detector.add_optimizer(key)
    for index, event in enumerate(events):  # noqa: B007
        if event == "|":
            detector.on_batch()
        elif event.isupper():
            detector.on_update(event)
        else:
            detector.on_model_call(event, "|" in events)
    return boundaries


@pytest.mark.parametrize(
    ("period", "optimizers", "source"),
    [
        ("|mA", "A", "optimizer"),
        ("|m|m|m|mA", "A", "optimizer"),
        ("|dgdDdG", "GD", "optimizer"),
        ("dDdDdDdDdDgG", "DG", "optimizer"),
        ("gGdDdDdD", "DG", "optimizer"),
        ("mA", "AB", "optimizer"),
        ("|mmm", "", "data_loader"),
        ("m", "", "model"),
        ("eddd", "", "model"),
    ],
)
def test_a_step_is_one_period(period, optimizers, source):
    indices, sources = zip(*replay_events(period * 60, optimizers), strict=True)
    assert set(sources) == {source}
    assert len(indices) > 20
    assert set(map(int.__sub__, indices[1:], indices)) == {len(period)}


def test_batches_without_a_model_call_are_not_steps():
    assert replay_events("|" * 100) == []


def select_range(durations_ms, compiles_until=0, **options):
    durations_ns = []
    schedule = select_timed_steps(
        durations_ns,
        lambda: min(len(durations_ns), compiles_until),
        **{"worker_count": 0, "prefetched_batch_count": 0, "max_count": 50, "step_limit": None}
        | options,
    )
    try:
        for duration_ms in durations_ms:
            next(schedule)
            durations_ns.append(int(duration_ms * 1e6))
    except StopIteration as stop:
        return stop.value, durations_ms[stop.value.start : stop.value.stop]
    pytest.fail("the schedule did not end")


@pytest.mark.parametrize(
    "warmup_ms", [[], [900, 40], [30] * 25, [10 + 100 * 0.9**index for index in range(70)]]
)
def test_warmup_lasts_until_the_step_time_is_stable(warmup_ms):
    timed, durations_ms = select_range(warmup_ms + [10] * 500)
    assert timed.is_stable
    assert sum(durations_ms) / len(durations_ms) == pytest.approx(10, rel=0.05)


def test_steps_that_compile_are_not_timed():
    assert select_range([10] * 500, compiles_until=30)[0].start > 30


def test_the_prefetch_queue_drains_before_whole_bursts_are_timed():
    _, durations_ms = select_range(
        [1] * 12 + [55, 1, 1, 1, 1, 1] * 80, worker_count=6, prefetched_batch_count=12
    )
    assert sum(durations_ms) / len(durations_ms) == 10


def test_a_step_time_that_keeps_growing_is_unstable():
    assert not select_range([10 * 1.02**index for index in range(400)])[0].is_stable


def test_injected_code_needs_only_python_3_10_and_pytorch():
    imported = set()
    for path in Path(injected.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"torch", "_nsysan_injected"}


def test_cuda_events_time_the_gpu_while_the_host_runs_ahead():
    timestamps_ms, synchronized = itertools.count(0, 10), []

    class Event:
        """An event of a GPU that takes 10 ms per step, and is always behind the host."""

        def __init__(self, enable_timing):
            self.time_ms = next(timestamps_ms)

        def record(self):
            pass

        def query(self):
            return False

        def synchronize(self):
            synchronized.append(self.time_ms)

        def elapsed_time(self, later):
            return later.time_ms - self.time_ms

    timer = StepTimer(SimpleNamespace(Event=Event))
    for _ in range(20):
        timer.mark_boundary()
    assert timer.durations_ns == [10**7] * 12
    assert max(synchronized) == 120
