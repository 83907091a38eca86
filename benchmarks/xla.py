"""nsysan on a long capture of JAX's profiler, beside XProf, as whole processes.

    python benchmarks/xla.py CAPTURE.xplane.pb --peer PYTHON [--megabytes 100] [--rounds 3]

The capture is repeated end to end. PYTHON is that of an environment with `pip install xprof`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nscommon.io.files import InputFile
from nsysan.importers.xla.xplane import MESSAGES

PEER = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
data, _ = xspace_to_tool_data([sys.argv[1]], sys.argv[2], {"use_saved_result": False})
print(data.decode() if isinstance(data, bytes) else data)
"""
Space, Plane, Line, Event, Stat = map(MESSAGES.get, ("Space", "Plane", "Line", "Events", "Stat"))
ID_STATS = (b"correlation_id", b"scope_range_id", b"step_num", b"_p", b"_c")
ID_STRIDE = 10**5


def write_tiled_capture(source: Path, target: Path, size: float) -> None:
    """Repeat every event, with shifted times and IDs, until the file has about `size` bytes."""
    space = Space.FromString(source.read_bytes())
    planes = list(map(Plane.FromString, space.planes))
    lines = [list(map(Line.FromString, plane.lines)) for plane in planes]
    events = [event for group in lines for line in group for event in line.events]
    period_ps = max(Event.FromString(event).offset_ps[0] for event in events) + 10**9
    copies = int(size / sum(len(event) + 7 for event in events))
    for plane, group in zip(planes, lines, strict=True):
        id_stats = {entry.key for entry in plane.stat_names if entry.value.name in ID_STATS}
        for line in group:
            originals = list(map(Event.FromString, line.events))
            for _ in range(1, copies):
                for event in originals:
                    shift_event(event, period_ps, id_stats)
                    line.events.append(event.SerializeToString())
        plane.lines[:] = [line.SerializeToString() for line in group]
    space.planes[:] = [plane.SerializeToString() for plane in planes]
    target.write_bytes(space.SerializeToString())


def shift_event(event, shift_ps: int, id_stats: set[int]) -> None:
    event.offset_ps[0] += shift_ps
    for index, stat in enumerate(map(Stat.FromString, event.stats)):
        if stat.id in id_stats:
            field = "signed" if stat.HasField("signed") else "unsigned"
            setattr(stat, field, getattr(stat, field) + ID_STRIDE)
            event.stats[index] = stat.SerializeToString()


def measure_process(command: list[str]) -> tuple[float, float, float, str]:
    """Return the wall seconds, the CPU seconds, the peak megabytes and the output."""
    start, environment = time.perf_counter(), os.environ | {"NSYSAN_CACHE_DIR": "off"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environment
    ) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return time.perf_counter() - start, cpu_seconds, usage.ru_maxrss / 1000, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capture")
    parser.add_argument("--peer", required=True)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tile-only", metavar="TARGET", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.tile_only:
        source = InputFile(arguments.capture)
        write_tiled_capture(source.path, Path(arguments.tile_only), arguments.megabytes * 1e6)
        return
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/host.xplane.pb"
        # In a process of its own, since a child's peak memory starts at that of its parent.
        subprocess.run([sys.executable, *sys.argv, "--tile-only", path], check=True)
        commands = {
            "nsysan": [sys.executable, "-m", "nsysan", "utilization", path, "--format", "json"],
            "XProf": [arguments.peer, "-c", PEER, path, "overview_page"],
        }
        rounds = [list(map(measure_process, commands.values())) for _ in range(arguments.rounds)]
        print(f"{Path(path).stat().st_size / 1e6:.0f} MB")
        for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
            json.loads(runs[0][3])  # A failed run prints no JSON.
            wall, cpu, megabytes = (statistics.median(run[i] for run in runs) for i in range(3))
            print(f"{name:8}{wall:6.2f} s wall{cpu:7.2f} s CPU{megabytes:7.0f} MB")


if __name__ == "__main__":
    main()
