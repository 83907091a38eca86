import gzip
import json
from collections import Counter, defaultdict
from decimal import Decimal
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nsysan.exporters.timeline.tracks import assign_lanes
from tests import resources
from tests.support.builder import MS, PAGEABLE, US, list_warning_codes
from tests.support.kineto_builder import PID, Kineto

pytestmark = pytest.mark.slow

MUL = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, float, "
    "float, at::native::binary_internal::MulFunctor<float>>>(int, T2)"
)
REQUIRED = {
    "X": {"name", "cat", "ts", "dur"},
    "M": {"name", "args"},
    "C": {"name", "ts", "args"},
    "s": {"name", "cat", "ts", "id"},
    "f": {"name", "cat", "ts", "id", "bp"},
}
"""The fields of each phase in the Trace Event Format, beside `pid` and `tid`."""


class Written:
    """A timeline as a viewer sees it. Reading one checks it against the format."""

    def __init__(self, path):
        data = path.read_bytes()
        text = gzip.decompress(data) if path.suffix == ".gz" else data
        self.events = json.loads(text, parse_float=Decimal, parse_constant=pytest.fail)[
            "traceEvents"
        ]
        self.groups, self.names, self.tracks = {}, {}, defaultdict(list)
        for event in self.events:
            assert REQUIRED[event["ph"]] <= event.keys()
            assert 0 < event["pid"] < 2**32 and 0 < event["tid"] < 2**32 and event["ts"] >= 0
            event["start"] = event["ts"] * 1000
            if event["ph"] == "X":
                event["end"] = event["start"] + event["dur"] * 1000
                self.tracks[event["pid"], event["tid"]].append(event)
            elif (event["ph"], event["name"]) == ("M", "process_name"):
                self.groups[event["pid"]] = event["args"]["name"]
            elif (event["ph"], event["name"]) == ("M", "thread_name"):
                self.names[event["pid"], event["tid"]] = event["args"]["name"]
        assert self.tracks.keys() == self.names.keys()
        assert len({tid for _, tid in self.tracks}) == len(self.tracks)
        assert {pid for pid, _ in self.tracks} <= self.groups.keys()
        for slices in self.tracks.values():
            assert_nested(slices)
        self.arrows = self._collect_arrows()

    def _collect_arrows(self):
        starting = {
            (e["tid"], e["start"]): e for selected in self.tracks.values() for e in selected
        }
        ends = {phase: [e for e in self.events if e["ph"] == phase] for phase in "sf"}
        assert Counter(e["id"] for e in ends["s"]) == Counter({e["id"] for e in ends["f"]})
        calls = {e["id"]: starting[e["tid"], e["start"]] for e in ends["s"]}
        pairs = [(calls[e["id"]], starting[e["tid"], e["start"]]) for e in ends["f"]]
        assert len(pairs) == len(calls) and all(a["start"] <= b["start"] for a, b in pairs)
        return pairs

    def get_slices(self, track):
        selected = [
            e for key, name in self.names.items() if name == track for e in self.tracks[key]
        ]
        return [(event["name"], event["start"], event["end"]) for event in selected]

    def get_counter(self, name):
        selected = [e for e in self.events if e["ph"] == "C" and e["name"] == name]
        return [(event["start"], event["args"]["bytes"]) for event in selected]


def assert_nested(slices):
    around = []
    for event in sorted(slices, key=lambda event: (event["start"], -event["end"])):
        around = [end for end in around if end > event["start"]]
        assert event["start"] <= event["end"] <= min(around, default=event["end"]), event
        around.append(event["end"])


@pytest.fixture
def write(tmp_path):
    def write_timeline(profiles, *arguments, **options):
        result = nsysan.timeline(profiles, tmp_path / "out.json", *arguments, **options)
        timeline = Written(tmp_path / "out.json")
        timeline.result = result
        return timeline

    return write_timeline


def sum_durations(profile, window="session"):
    devices = nsysan.utilization(profile, window).devices
    return devices[["busy_ns", "compute_ns", "communication_ns"]].to_numpy().tolist()


def add_loop(trace, steps=5):
    """Each step: 2 ms on the host in `load`, then a kernel of 3 ms that it waits for."""
    for n in range(steps):
        at = n * 5 * MS
        trace.add_range(f"step {n}", at, at + 5 * MS)
        trace.add_range("load", at, at + 1990 * US)
        trace.add_kernel(at + 2 * MS, at + 5 * MS, MUL, launch=(at + 1990 * US, at + 1995 * US))
        trace.add_call("cudaDeviceSynchronize", at + 1996 * US, at + 5 * MS)
    return trace.load()


def test_a_step_shows_its_work_its_idle_causes_and_its_critical_path(trace, write):
    timeline = write(add_loop(trace), "step:2")
    assert list(timeline.groups.values()) == ["Host process 1", "GPU 0 (Test GPU)"]
    assert timeline.get_slices("Steps") == [("step 2 (steady)", 10 * MS, 15 * MS)]
    assert timeline.get_slices("Stream 7") == [("elementwise: mul<float>", 12 * MS, 15 * MS)]
    assert timeline.get_slices("Idle, by cause") == [
        ("host code", 10 * MS, 11_990 * US),
        ("launch call", 11_990 * US, 11_995 * US),
        ("launch latency", 11_995 * US, 12 * MS),
    ]
    path = timeline.get_slices("Critical path")
    assert path[0] == ("host: load", 10 * MS, 11_990 * US)
    assert path[-1] == ("elementwise: mul<float>", 12 * MS, 15 * MS)
    assert sum(end - start for _, start, end in path) == 5 * MS
    names = [name for name, *_ in timeline.get_slices("Thread 1")]
    assert names == ["step 2", "load", "cudaLaunchKernel", "cudaDeviceSynchronize"]
    [(call, kernel)] = timeline.arrows
    assert (call["name"], kernel["args"]["full name"]) == ("cudaLaunchKernel", MUL)


def test_a_window_cuts_the_work_and_keeps_its_earlier_launch(trace, write, tmp_path):
    trace.add_kernel(100, 200, "before", launch=(0, 10))
    trace.add_kernel(200, 900, "cut", launch=(20, 30))
    trace.add_kernel(900, 1000, "after", launch=(700, 710))
    timeline = write(trace.load(), "300ns:600ns")
    assert timeline.get_slices("Stream 7") == [("cut", 300, 600)]
    assert timeline.get_slices("Thread 1") == [("cudaLaunchKernel", 20, 30)]
    assert timeline.get_slices("Idle, by cause") == [
        ("before the window: GPU work is not shown", 20, 300)
    ]
    assert sum_durations(tmp_path / "out.json") == [[300, 300, 0]]


def test_overlapping_slices_that_do_not_nest_get_separate_tracks(trace, write):
    trace.add_range("outer", 0, 100)
    trace.add_range("inner", 10, 50)
    trace.add_range("crossing", 40, 120)
    trace.add_kernel(10, 90, "long")
    trace.add_kernel(20, 30, "beside")
    timeline = write(trace.load())
    assert timeline.get_slices("Thread 1") == [("outer", 0, 100), ("inner", 10, 50)]
    assert timeline.get_slices("Thread 1 (overlap 1)") == [("crossing", 40, 120)]
    assert timeline.get_slices("Stream 7 (overlap 1)") == [("beside", 20, 30)]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12)), min_size=1), st.booleans())
def test_no_two_slices_on_a_lane_cross(spans, nests):
    starts, lengths = np.array(spans).T
    ends = starts + lengths
    matches = assign_lanes(starts, ends, np.lexsort((-ends, starts)), nests=nests)
    for a, b in combinations(range(len(spans)), 2):
        shared = min(ends[a], ends[b]) - max(starts[a], starts[b])
        if matches[a] == matches[b] and shared > 0:
            assert nests and shared == min(lengths[a], lengths[b])


def test_flow_events_stay_separate_when_process_correlation_ids_collide(trace, write):
    for pid in (1, 2):
        trace.add_kernel(50, 60, f"of {pid}", launch=(pid, pid + 5), pid=pid, correlation=7)
    trace.add_kernel(70, 80, "no launch", correlation=99)
    timeline = write(trace.load())
    pairs = {(timeline.groups[call["pid"]], work["name"]) for call, work in timeline.arrows}
    assert pairs == {("Host process 1", "of 1"), ("Host process 2", "of 2")}


def test_our_importer_reads_back_what_was_written(trace, write, tmp_path):
    trace.add_kernel(1_000_000_000_001, 1_000_000_000_778, MUL, grid=9, launch=(0, 5))
    trace.add_copy(30, 47, 64, PAGEABLE, launch=(10, 20))
    trace.add_graph(60, 71, launch=(50, 55))
    original = trace.load()
    write(original)
    back = nsysan.load(tmp_path / "out.json")
    assert sum_durations(back) == [[777 + 17 + 11, 777 + 11, 0]]
    for frame, *columns in (
        ("kernels", "start_ns", "end_ns", "name", "stream", "grid_x"),
        ("transfers", "name", "source_memory", "destination_memory", "bytes"),
    ):
        expected = original.frame(frame, *columns).to_dict("records")
        assert back.frame(frame, *columns).to_dict("records") == expected
    assert back.metadata.tool == "nsysan timeline"


def write_rank(directory, number, base_ns, start):
    trace = Kineto(distributedInfo={"rank": number, "world_size": 2}, baseTimeNanoseconds=base_ns)
    trace.add_kernel("first", start + 5, start + 10, at=start)
    trace.add_kernel("ncclDevKernel_AllReduce", start + 20, 1000, at=start + 15)
    return trace.save(directory, f"rank{number}.json")


def test_ranks_share_a_clock_and_keep_their_gpus_apart(write, tmp_path):
    paths = [write_rank(tmp_path, 0, 2 * 10**18, 400), write_rank(tmp_path, 1, 2 * 10**18, 100)]
    timeline = write(paths)
    assert f"Rank 1: Host process {PID}" in timeline.groups.values()
    assert [
        (start, end) for name, start, end in timeline.get_slices("Stream 7") if "nccl" in name
    ] == [
        (320 * US, 900 * US),
        (20 * US, 900 * US),
    ]
    assert sum_durations(tmp_path / "out.json") == sum_durations(paths[0]) + sum_durations(paths[1])
    assert {event[1:] for event in write(paths, "100us:200us").get_slices("Stream 7")} == {
        (400 * US, 500 * US)
    }


def test_profiles_of_different_runs_each_begin_at_zero(write, tmp_path):
    timeline = write(
        [write_rank(tmp_path, 0, 2 * 10**18, 400), write_rank(tmp_path, 1, 3 * 10**18, 100)]
    )
    assert [start for name, start, _ in timeline.get_slices("Stream 7") if name == "first"] == [
        5 * US
    ] * 2
    assert list_warning_codes(timeline.result) == ["separate_clocks"]


def test_memory_begins_with_its_last_value_before_the_window(write, tmp_path):
    trace = Kineto()
    trace.add_kernel("k", 101, 200, at=100)
    for at, total in ((105, 512), (110, 1024), (150, 256), (190, 0)):
        args = {"Device Type": 1, "Device Id": 0, "Bytes": 1, "Total Allocated": total}
        trace.events.append({"ph": "i", "name": "[memory]", "pid": PID, "ts": at, "args": args})
    timeline = write(trace.save(tmp_path), "20us:60us")
    assert timeline.get_counter("Memory in use") == [(20 * US, 1024), (50 * US, 256)]


def test_operators_and_user_frames_are_exported_without_directories(write, tmp_path):
    trace = Kineto(traceName="/home/secret/trace.json", host_name="secret")
    trace.add_python_frame("/home/secret/train.py(12): step", 100, 200)
    trace.add_python_frame("/secret/site-packages/torch/nn.py(5): forward", 101, 110)
    trace.add_operator("aten::mm", 102, 109, [[2, 3], [3, 4]], ["float", "float"])
    trace.add_kernel('gemm"\n</script>', 110, 150, at=103)
    write(trace.save(tmp_path))
    assert "secret" not in (tmp_path / "out.json").read_text()
    [row] = nsysan.operators(tmp_path / "out.json").shapes.to_dict("records")
    assert (row["flops"], row["source"], row["kernel"]) == (48, "train.py:12", 'gemm"\n</script>')


def test_the_command_gzips_by_name_and_replaces_only_its_own_output(run, tmp_path):
    first, second = (write_rank(tmp_path, n, 2 * 10**18, 100) for n in range(2))
    before, output = second.read_bytes(), tmp_path / "job.json.gz"
    for _ in range(2):
        assert "ui.perfetto.dev" in run("nsysan", "timeline", first, "-o", output).out
    assert len(Written(output).get_slices("Stream 7")) == 2
    run("nsysan", "timeline", first, "-o", second).assert_fails(2, "is not overwritten")
    run("nsysan", "timeline", tmp_path, "-o", second).assert_fails(2, "is also an input")
    assert second.read_bytes() == before


def test_a_bad_window_leaves_no_file(run, tmp_path):
    path = write_rank(tmp_path, 0, None, 100)
    outcome = run("nsysan", "timeline", path, "-o", tmp_path / "out.json", "--window", "5s:6s")
    outcome.assert_fails(2, "outside the capture")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["graphs", "processes", "capture_range", "first_launch"])
@pytest.mark.sweep(2)
def test_bundled_profiles_nest_and_read_back(write, tmp_path, name):
    profile = nsysan.load(resources.get_fixture_path(name))
    write(profile)
    assert sum_durations(tmp_path / "out.json") == sum_durations(profile)
    assert "canary" not in (tmp_path / "out.json").read_text()


@pytest.mark.parametrize(
    "relative",
    resources.list_shared_paths(
        "public/kineto/[bds]*/rank0.json.gz",
        "public/kineto/resnet*/*.gz",
        "public/jobs/ddp_2gpu*",
        "public/nsys/2025_graph*",
        "profiles/clinic/leak.*",
    ),
)
@pytest.mark.sweep(1)
def test_real_profiles_nest_and_read_back(write, tmp_path, relative):
    profile = nsysan.load(resources.get_shared_path(relative))
    assert write(profile).arrows
    assert sum_durations(tmp_path / "out.json") == sum_durations(profile)
