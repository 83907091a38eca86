"""nsysan on a long PyTorch trace, beside Holistic Trace Analysis, as whole processes.

    python -m benchmarks.kineto TRACE --peer PYTHON [--kernels 300000] [--rounds 3]
    python -m benchmarks.kineto TRACE --gigabytes 2

The trace is repeated end to end. PYTHON is that of an environment of its own, made with
`pip install HolisticTraceAnalysis==0.5.0 "pandas<3"`.
"""

import argparse
import json
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.timeline import measure_process
from nscommon.io.files import InputFile

PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/")
print(analysis.get_temporal_breakdown(visualize=False))
"""
_SHIFTED = re.compile(rb'("ts": *|"(?:correlation|External id|id)": *)(\d+)')


def write_tiled_trace(source: Path, target: Path, kernels: int, size: float) -> int:
    """Repeat a trace until it has so many kernels and bytes. Return its count of kernels.

    The text is kept as PyTorch wrote it, apart from times and ids. The steps are renamed, since
    the peer's time grows with their number: with hundreds, it takes several times as long.
    """
    text = source.read_bytes()
    array = bytes(msgspec.json.decode(text, type=dict[str, msgspec.Raw])["traceEvents"])
    head, _, tail = text.partition(array)
    slices = [event for event in json.loads(array) if event["ph"] == "X"]
    span = max(e["ts"] + e["dur"] for e in slices) - min(e["ts"] for e in slices)
    each = sum(event.get("cat", "").lower() == "kernel" for event in slices)
    pieces = _SHIFTED.split(array[1:-1].replace(b"ProfilerStep#", b"Repeat "))
    keys, numbers = pieces[1::3], list(map(int, pieces[2::3]))
    ids = [n for key, n in zip(keys, numbers, strict=True) if b"ts" not in key]
    id_stride = max(ids) - min(ids) + 1
    shifts = [int(span) + 1 if b"ts" in key else id_stride for key in keys]
    copies = max(-(-kernels // each), -int(-size // len(array)))
    with target.open("wb") as stream:
        stream.write(head + b"[")
        for copy in range(copies):
            pieces[2::3] = [b"%d" % (n + copy * by) for n, by in zip(numbers, shifts, strict=True)]
            stream.write(b"," * bool(copy) + b"".join(pieces))
        stream.write(b"]" + tail)
    return copies * each


def run_nsysan(command: str, trace: Path) -> list[object]:
    return [sys.executable, "-m", "nsysan", command, trace, "--format", "json"]


def measure_costs(command: list[object]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds, megabytes = measure_process(command)[:2]
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, megabytes


def print_row(name: str, wall: float, cpu: float, megabytes: float) -> None:
    print(f"{name}: {wall:.1f} s, {cpu:.1f} s of CPU, {megabytes:,.0f} MB")


def compare_with_peer(trace: Path, python: str, rounds: int) -> None:
    commands = {"nsysan": run_nsysan("utilization", trace), "HTA": [python, "-c", PEER, trace]}
    runs = [list(map(measure_costs, commands.values())) for _ in range(rounds)]
    rows, peer = np.median(runs, axis=0)
    for name, medians in zip(commands, (rows, peer), strict=True):
        print_row(name, *medians)
    wall, cpu, memory = peer / rows
    print(f"{wall:.1f}× as fast, {cpu:.1f}× by CPU time, in {1 / memory:.0%} of the memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--peer", metavar="PYTHON")
    mode.add_argument("--gigabytes", type=float, help="measure nsysan alone, on this size")
    parser.add_argument("--kernels", type=int, default=300_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    source = InputFile(arguments.source)
    with tempfile.TemporaryDirectory() as directory:
        trace = Path(directory, "trace.json")
        kernels = write_tiled_trace(
            source.path, trace, arguments.kernels, (arguments.gigabytes or 0) * 1e9
        )
        print(f"{kernels:,} kernels in {trace.stat().st_size / 1e6:,.0f} MB")
        if arguments.peer:
            compare_with_peer(trace, arguments.peer, arguments.rounds)
        else:
            for command in ("utilization", "operators"):
                print_row(command, *measure_costs(run_nsysan(command, trace)))
        result = subprocess.run(list(map(str, run_nsysan("summary", trace))), capture_output=True)
        counted = sum(kernel["count"] for kernel in json.loads(result.stdout)["kernels"])
        print(f"nsysan counts {counted:,} kernels.")


if __name__ == "__main__":
    main()
