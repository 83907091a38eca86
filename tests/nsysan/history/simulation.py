"""Both gates on a shared machine: 1% noise, and one run in twenty 10 to 40% slow."""

import numpy as np
import pandas as pd

from nsysan.analyses.compare.noise import compute_delta
from nsysan.analyses.compare.validity import select_blocker
from nsysan.history.commands import find_newest_level
from nsysan.history.series import Measure, RunSeries
from nsysan.history.trend import find_noise_blockers, iter_changes

SLOWDOWN = 1.05


def _sample_noise(random, size):
    busy = np.where(random.random(size) < 0.05, random.uniform(1.1, 1.4, size), 1)
    return random.lognormal(0, 0.01, size) * busy


def _compute_exit_codes(rows, runs):
    """Return the exit codes of `history show` and `compare --history`, without a database."""
    series = RunSeries.from_runs(rows)
    show = any(row["is_new"] and row["ratio"] > 1 for row, *_ in iter_changes(series, True))
    level, counts, noise = find_newest_level(rows, runs)
    new = rows.tail(runs)[counts]
    verdicts = [
        compute_delta(level[m.column], new[m.column], series.get_assumed_noise(m), noise[m]).verdict
        for m in Measure
    ]
    blocker = select_blocker(find_noise_blockers(series), 0, is_slower=False)
    return [1 if is_slower else 3 if blocker else 0 for is_slower in (show, "slower" in verdicts)]


def simulate_gate_rates(runs, both, trials, seed=0):
    """For each gate: the shares of good commits that exit 1 and 3, and of slowdowns that exit 1.

    The commit comes after 10 to 40 others, and the GPU is idle for a quarter of the time. The
    noise is in wall time, or in `both` times independently.
    """
    random, outcomes = np.random.default_rng(seed), []
    for commits in random.integers(11, 42, trials):
        size = commits * runs
        gpu = 22 * (_sample_noise(random, size) if both else random.lognormal(0, 0.001, size))
        commit = np.repeat(np.arange(commits), runs)
        rows = pd.DataFrame({"wall_ns": 30 * _sample_noise(random, size), "gpu_ns": gpu}) * 1e6
        rows = rows.assign(id=range(size), commit=commit.astype(str), number=commit)
        rows = rows.assign(gpu="", added_at=0)
        slower = rows.assign(wall_ns=rows["wall_ns"] * np.where(commit == commits - 1, SLOWDOWN, 1))
        good, bad = (np.array(_compute_exit_codes(each, runs)) for each in (rows, slower))
        outcomes.append([good == 1, good == 3, bad == 1])
    return np.mean(outcomes, axis=0).T
