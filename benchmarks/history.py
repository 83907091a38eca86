"""How well and how fast the history finds changes: `python -m benchmarks.history`."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from nsysan.history.series import Measure, RunSeries
from tests.nsysan.history.builders import make_timed_row, store_rows, to_runs_frame
from tests.nsysan.history.simulation import simulate_gate_rates

HISTORIES, COMMITS, NOISE, SLOWDOWN = 1000, 100, 0.03, 1.1
RUNS = 5000
RNG = np.random.default_rng(0)


SHAPES = {
    "normal": lambda size: RNG.normal(0, 1, size),
    "skewed": lambda size: RNG.exponential(1, size),
    "shared by neighbours": lambda size: np.convolve(
        RNG.normal(0, 0.5**0.5, size + 1), [1, 1], "valid"
    ),
}


def simulate_rows(size, first_slow, shape="normal"):
    """Wall time varies by 3% between runs, and GPU time by a tenth of that."""
    wall = 30 * np.exp(NOISE * SHAPES[shape](size))
    wall[first_slow:] *= SLOWDOWN
    return list(map(make_timed_row, wall, 22 * RNG.lognormal(0, NOISE / 10, size)))


def detect_changes(first_slow, shape):
    levels = RunSeries.from_runs(to_runs_frame(simulate_rows(COMMITS, first_slow, shape))).levels
    return [levels[measure].change_points for measure in Measure]


def measure_cpu_seconds(*arguments):
    def get_child_cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    times = []
    for _ in range(3):
        before = get_child_cpu_seconds()
        subprocess.run(
            [sys.executable, "-m", "nsysan", *arguments], check=True, capture_output=True
        )
        times.append(get_child_cpu_seconds() - before)
    return min(times)


if __name__ == "__main__":
    print("1% noise, and one run in twenty 10 to 40% slow.")
    print("Good commits that exit with 1; with 3; slowdowns of 5% that are caught at once:")
    for runs, both in ((3, False), (3, True), (1, False)):
        show, compare = (
            "; ".join(f"{rate:.1%}" for rate in rates)
            for rates in simulate_gate_rates(runs, both, HISTORIES)
        )
        print(
            f"{runs} a commit, noise in {'both times' if both else 'wall time'}: "
            f"history show {show}, compare --history {compare}"
        )
    for shape in SHAPES:
        false = np.mean([any(detect_changes(COMMITS, shape)) for _ in range(HISTORIES)])
        planted = RNG.integers(5, COMMITS - 5, HISTORIES)
        placed = np.mean(
            [any(abs(at - n) <= 1 for at in detect_changes(n, shape)[0]) for n in planted]
        )
        print(f"{shape}: a false change in {false:.1%}, placed within one commit in {placed:.1%}")
    with tempfile.TemporaryDirectory() as directory:
        for size in (10, RUNS):
            db = Path(directory, f"{size}.sqlite")
            store_rows(db, simulate_rows(size, size // 2))
            show = ["history", "show", "bench", "--db", db]
            text, page = (
                measure_cpu_seconds(*show),
                measure_cpu_seconds(*show, "--html", Path(directory, "page.html")),
            )
            print(
                f"{size:,} runs in {db.stat().st_size / 1e6:.1f} MB: "
                f"show takes {text:.1f} CPU seconds, and {page:.1f} with its page"
            )
