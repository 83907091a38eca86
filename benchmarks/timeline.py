"""Wall time and peak memory with an empty cache, against peers and an earlier release.

    python -m benchmarks.timeline LONG.sqlite --everyday SHORT.json --release CHECKOUT

LONG is repeated end to end. `nsys` comes from PATH or NSYSAN_NSYS. Each command is a whole
process, and alternates with its peer. `--rounds 1` is the quick mode.
"""

import argparse
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nscommon.io.files import InputFile
from nscommon.io.tools import find_tool

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = ROOT / "fixtures/nsys/train_base_1.sqlite.xz"
NVIDIA_REPORTS = {
    "idle": ["gpu_gaps"],
    "launches": ["cuda_kern_exec_sum"],
    "ranges": ["nvtx_gpu_proj_sum"],
    "summary": [
        "cuda_gpu_kern_sum",
        "cuda_api_sum",
        "cuda_gpu_mem_time_sum",
        "cuda_gpu_mem_size_sum",
        "osrt_sum",
    ],
    "utilization": ["gpu_time_util"],
    "report": [
        "gpu_time_util",
        "gpu_gaps",
        "cuda_gpu_kern_sum",
        "cuda_api_sum",
        "cuda_kern_exec_sum",
        "nvtx_gpu_proj_sum",
    ],
}
CSV_ROW_COUNT = 1_000_000
MIN_SHORT_ROUNDS = 3
"""A run of a second or two is noisy, so it is repeated in the quick mode too."""


class Cost(NamedTuple):
    wall_seconds: float
    megabytes: float
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.wall_seconds:.2f} s, {self.megabytes:,.0f} MB"


def measure_process(command: Sequence[object], **environment: str) -> Cost:
    """Run `command` to its end. Exit if it fails."""
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | environment,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"exit status {process.returncode}: {command}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Cost(time.perf_counter() - start, megabytes, usage.ru_utime + usage.ru_stime)


def measure_nsysan(command: str, trace: Path, checkout: Path = ROOT) -> Cost:
    """Run the nsysan of `checkout` with an empty cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        # -P keeps the working directory out of sys.path.
        return measure_process(
            [sys.executable, "-P", "-m", "nsysan", command, trace],
            PYTHONPATH=str(checkout),
            NSYSAN_CACHE_DIR=cache_directory,
        )


def measure_alternately(runs: dict[str, Callable[[], Cost]], round_count: int) -> dict[str, Cost]:
    """Return the median times and the highest peak memory of each of `runs`."""
    rounds = [{name: run() for name, run in runs.items()} for _ in range(round_count)]
    return {
        name: Cost(statistics.median(walls), max(peaks), statistics.median(cpus))
        for name in runs
        for walls, peaks, cpus in [zip(*(costs[name] for costs in rounds), strict=True)]
    }


def write_tiled_trace(source: Path, target: Path, copy_count: int) -> None:
    """Repeat an nsys export, shifting its times and correlation ids."""
    shutil.copyfile(source, target)
    with closing(sqlite3.connect(target)) as db:
        db.executescript("PRAGMA journal_mode = off; PRAGMA synchronous = off")
        db.execute("ATTACH ? AS original", (str(source),))
        start, end, max_id = db.execute(
            "SELECT min(start), max(end), max(correlationId) FROM CUPTI_ACTIVITY_KIND_RUNTIME"
        ).fetchone()
        [kernel_end] = db.execute("SELECT max(end) FROM CUPTI_ACTIVITY_KIND_KERNEL").fetchone()
        offsets = dict.fromkeys(["start", "end", "timestamp"], max(end, kernel_end) - start)
        offsets |= dict.fromkeys(["correlationId", "eventSyncId"], max_id + 1)
        for (table,) in db.execute(
            "SELECT name FROM original.sqlite_master WHERE type = 'table'"
            " AND (name LIKE 'CUPTI_ACTIVITY%' OR name IN ('NVTX_EVENTS', 'OSRT_API'))"
        ).fetchall():
            columns = [row[1] for row in db.execute(f"PRAGMA original.table_info({table})")]
            for copy in range(1, copy_count):
                shifted = ", ".join(
                    f"`{name}` + (`{name}` > 0) * {offsets[name] * copy}"
                    if name in offsets
                    else f"`{name}`"
                    for name in columns
                )
                db.execute(f"INSERT INTO main.{table} SELECT {shifted} FROM original.{table}")
        db.commit()


def build_input(path: Path, write: Callable[[Path], object]) -> Path:
    """Create `path` with `write`, unless an earlier run completed it."""
    if not path.exists():
        write(incomplete := path.with_suffix(".incomplete"))
        incomplete.rename(path)
    return path


def build_tiled_trace(source: Path, directory: Path, copy_count: int) -> Path:
    def write(path: Path) -> None:
        unpacked = InputFile(source)
        write_tiled_trace(unpacked.path, path, copy_count)

    return build_input(directory / f"{source.name.partition('.')[0]}_{copy_count}.sqlite", write)


def count_kernels(trace: Path) -> int:
    with closing(sqlite3.connect(trace)) as db:
        return int(db.execute("SELECT count(*) FROM CUPTI_ACTIVITY_KIND_KERNEL").fetchone()[0])


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compare_with_release(label: str, trace: Path, release: Path, round_count: int) -> None:
    run = partial(measure_nsysan, "report", trace)
    runs: dict[str, Callable[[], Cost]] = {"release": partial(run, release), "current": run}
    before, after = measure_alternately(runs, round_count).values()
    ratio = f"{after.wall_seconds / before.wall_seconds:.2f} of the time"
    print_row(f"`report`, {label}", after, f"the release: {before}", ratio)


def compare_with_nvidia(trace: Path, round_count: int) -> Cost:
    """Print a row for each command. Return the cost of `report`."""
    nsys = find_tool("nsys") or sys.exit("nsys is not on PATH: set NSYSAN_NSYS")
    runs: dict[str, Callable[[], Cost]] = {}
    for command, reports in NVIDIA_REPORTS.items():
        runs[command] = partial(measure_nsysan, command, trace)
        for report in reports:
            tool = "analyze" if report.startswith("gpu_") else "stats"
            runs[report] = partial(measure_process, [nsys, tool, "-r", report, trace])
    costs = measure_alternately(runs, round_count)
    for command, reports in NVIDIA_REPORTS.items():
        peer_seconds = sum(costs[report].wall_seconds for report in reports)
        peer = f"`{reports[0]}`" if len(reports) == 1 else f"{len(reports)} reports"
        ratio = f"{peer_seconds / costs[command].wall_seconds:.1f}× as fast"
        print_row(f"`{command}`", costs[command], f"{peer}: {peer_seconds:.2f} s", ratio)
    return costs["report"]


def measure_scaling(trace: Path, cost: Cost, large_trace: Path) -> None:
    """Compare `report` on `large_trace` with its `cost` on `trace`."""
    kernel_count, large_count = count_kernels(trace), count_kernels(large_trace)
    large_cost = measure_nsysan("report", large_trace)
    ratio = large_cost.wall_seconds / large_count / (cost.wall_seconds / kernel_count)
    print_row(
        f"`report`, {large_count:,} kernels",
        large_cost,
        f"{kernel_count:,} kernels: {cost}",
        f"{ratio:.2f} of the time per kernel",
    )


def compare_with_pandas(directory: Path, round_count: int) -> None:
    # A child's peak memory starts from its parent's, so these are imported last.
    import pandas as pd

    import ncuan
    from benchmarks.counters import write_details

    write = partial(write_details, row_count=CSV_ROW_COUNT, grouped=False)
    path = build_input(directory / "counters.csv", write)
    peer_seconds, seconds = (
        min(timeit.repeat(load, number=1, repeat=round_count))
        for load in (lambda: pd.read_csv(path), lambda: ncuan.load(path).metrics)
    )
    print_row(
        f"`ncuan.load`, {CSV_ROW_COUNT:,} rows",
        f"{seconds:.2f} s",
        f"`pandas.read_csv`: {peer_seconds:.2f} s",
        f"{seconds / peer_seconds:.1f}× the time",
    )


def compile_modules(directory: Path, checkouts: list[Path]) -> None:
    """Write bytecode once, as an installation does."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(directory / "bytecode")
    for checkout in checkouts:
        measure_nsysan("report", SAMPLE, checkout)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, help="an nsys export")
    parser.add_argument("--copies", type=int, default=4)
    parser.add_argument("--large-copies", type=int, default=36, help="0 skips the large trace")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--release", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--everyday", type=Path, help="a short trace, for --release")
    parser.add_argument("--directory", type=Path, help="keeps generated inputs between runs")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    release, short_rounds = arguments.release, max(arguments.rounds, MIN_SHORT_ROUNDS)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.directory or Path(temporary_directory)).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        build_trace = partial(build_tiled_trace, arguments.source, directory)
        trace = build_trace(arguments.copies)
        compile_modules(directory, [ROOT, release] if release else [ROOT])
        print_row("Task", "Measured", "Compared with", "Ratio")
        print_row("---", "--:", "--:", "--:")
        report_cost = compare_with_nvidia(trace, arguments.rounds)
        if release:
            label = f"{count_kernels(trace):,} kernels"
            compare_with_release(label, trace, release, arguments.rounds)
        if release and arguments.everyday:
            compare_with_release("an everyday trace", arguments.everyday, release, short_rounds)
        if arguments.large_copies:
            measure_scaling(trace, report_cost, build_trace(arguments.large_copies))
        compare_with_pandas(directory, short_rounds)


if __name__ == "__main__":
    main()
