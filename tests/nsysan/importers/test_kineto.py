import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nsysan
from nscommon.io import files
from nsysan.importers.discovery import find_profiles
from nsysan.importers.kineto import document
from nsysan.model.host.calls import get_host_calls
from tests import resources
from tests.support.kineto_builder import PID, Kineto
from tests.sweeps import select_size


def build_small_trace():
    trace = Kineto(traceName="/home/ada/secret/trace.json", host_name="secret-host")
    trace.add_range("ProfilerStep#3", 100, 200)
    trace.add_operator("aten::mm", 101, 110, [[2, 3], [3, 4]], ["float", "float"])
    trace.add_kernel("gemm", 110, 150, at=102, grid=[4, 2, 1], block=[128, 1, 1])
    trace.add_kernel(
        "Memcpy HtoD (Pageable -> Device)", 160, 170, at=120, cat="gpu_memcpy", bytes=64
    )
    trace.add("gpu_user_annotation", "ProfilerStep#3", 110, 170, 7, 0)
    return trace


def load_text(directory, data):
    (directory / "t.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    return nsysan.load(directory / "t.json")


def read_rows(profile, frame, *columns):
    return list(profile.frame(frame, *columns).itertuples(index=False, name=None))


def test_each_category_reaches_its_frame(tmp_path):
    profile = build_small_trace().load(tmp_path)
    assert read_rows(profile, "kernels", "start_ns", "end_ns", "pid", "stream", "grid_y") == [
        (10_000, 50_000, PID, 7, 2)
    ]
    assert read_rows(profile, "transfers", "direction", "source_memory", "bytes") == [
        ("Host-to-Device", "pageable", 64)
    ]
    assert read_rows(profile, "ranges", "name", "duration_ns") == [("ProfilerStep#3", 100_000)]
    assert read_rows(profile, "operators", "name", "shape") == [("aten::mm", "[[2, 3], [3, 4]]")]
    assert read_rows(profile, "devices", "compute_capability") == [("8.0",)]
    assert profile.metadata.began_mid_run


@pytest.mark.slow
@settings(max_examples=select_size(5, 25))
@given(st.integers(1, 1_900_000_000 * 10**9), st.integers(1, 10**10), st.integers(1, 10**10))
def test_times_are_exact_to_the_nanosecond(tmp_path_factory, origin, gap, length):
    def build_event(start, duration):
        ts, dur = (f"{ns // 1000}.{ns % 1000:03}" for ns in (start, duration))
        return f'{{"ph":"X","cat":"kernel","name":"k","pid":0,"tid":7,"ts":{ts},"dur":{dur}}}'

    text = f'{{"traceEvents":[{build_event(origin, 1)},{build_event(origin + gap, length)}]}}'
    profile = load_text(tmp_path_factory.mktemp("t"), text)
    assert read_rows(profile, "kernels", "start_ns", "end_ns") == [(0, 1), (gap, gap + length)]


@pytest.mark.parametrize(
    "save",
    [
        lambda t: gzip.compress(t.to_json().encode()),
        lambda t: t.to_json(indent=4).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda t: t.to_json().encode("utf-16"),
        lambda t: t.to_json(sort_keys=True),
        lambda t: json.dumps(t.events),
        lambda t: t.to_json().replace('"bytes": 64', '"bytes": "64", "GB/s": inf, "group": '),
        lambda t: t.to_json().replace("/home/ada", "C:\\Users\\ada"),
        lambda t: t.to_json().replace('"tid": 7', '"tid": "stream 7"').replace('"stream": 7,', ""),
        lambda t: t.to_json().replace('"ts": 110,', '"ts": 1.1e2,').replace("[128, 1, 1]", '"?"'),
        lambda t: t.to_json().encode().replace(b"aten::mm", b"aten::\xffmm"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, save):
    profile = load_text(tmp_path, save(build_small_trace()))
    assert read_rows(profile, "kernels", "start_ns", "end_ns", "stream") == [(10_000, 50_000, 7)]
    assert read_rows(profile, "transfers", "bytes") == [(64,)]
    assert read_rows(profile, "operators", "shape") == [("[[2, 3], [3, 4]]",)]


@pytest.mark.parametrize("size", [1, 90, 400])
def test_batches_are_not_cut_inside_an_event(tmp_path, monkeypatch, size):
    monkeypatch.setattr(document, "BATCH_BYTES", size)
    trace = Kineto()
    for n in range(1, 21):
        trace.add_kernel('k"}, {"ph', 10 * n, 10 * n + 5, at=n, nested=[{"a": 1}, {"ph": "X"}])
        trace.add_operator("aten::add", n, n + 1)
    profile = trace.load(tmp_path)
    assert [len(profile.frame(name)) for name in ("kernels", "api_calls", "operators")] == [20] * 3


def test_every_prefix_of_a_trace_is_rejected_as_truncated(tmp_path):
    text = build_small_trace().to_json()
    for length in range(20, len(text), 7):
        with pytest.raises(nsysan.UnreadableInput, match=r"t\.json: is a truncated"):
            load_text(tmp_path, text[:length])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"name": "a package"}', "not a PyTorch profiler trace"),
        ('{"a": 1}\n{"a": 2}\n', "not a PyTorch profiler trace"),
        ('{"traceEvents": 3}', "not a PyTorch profiler trace"),
        ('[{"a": 1}]', "PyTorch's profiler"),
        ('{"traceEvents": [{"ph": "X", "name": "paint", "ts": 1, "dur": 1}, 4]}', "PyTorch's"),
        ('{"traceEvents": [{"ph" "X"}]}', "damaged JSON"),
        ('{"traceEvents": ' + "[" * 50_000 + "]" * 50_000 + "}", "nested too deeply|no operators"),
        ('{"traceEvents": ' + "[" * 5_000_000 + "]" * 5_000_000 + "}", "nested too deeply"),
    ],
    ids=range(8),
)
def test_non_trace_json_is_rejected_with_an_explanation(tmp_path, text, cause):
    with pytest.raises(nsysan.UnreadableInput, match=cause):
        load_text(tmp_path, text)


def test_the_size_limit_is_stated(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 100)
    with pytest.raises(nsysan.UnreadableInput, match="limit of 100 B for JSON"):
        build_small_trace().load(tmp_path)


def test_lost_timestamps_are_left_out_and_counted(tmp_path):
    trace, now = Kineto(), 1_700_000_000_000_000
    trace.add_kernel("kept", now + 5, now + 9, at=now)
    trace.add_kernel("zero", 0, 4, at=now + 1)
    trace.add_kernel("backwards", now + 9, now + 5, at=now + 2)
    profile = trace.load(tmp_path)
    assert read_rows(profile, "kernels", "name", "start_ns") == [("kept", 5000)]
    assert profile.count_dropped_rows("kernels") == 2
    assert profile.metadata.start_epoch_ns == now * 1000


def test_an_old_trace_has_its_ranges_among_the_operators(tmp_path):
    trace = Kineto()
    stack = "/env/lib/python3.7/site-packages/torch/nn.py(9): linear;/home/ada/train.py(46): main"
    for name in ("ProfilerStep#5", "forward", "AddBackward0"):
        trace.add("Operator", name, 1, 9, "500")
    trace.add("Operator", "aten::add", 2, 3, "500", **{"Call stack": stack})
    trace.add("Kernel", "k", 4, 5, "stream 7", 0)
    profile = trace.load(tmp_path)
    assert read_rows(profile, "ranges", "name") == [("ProfilerStep#5",), ("forward",)]
    assert read_rows(profile, "operators", "name") == [("AddBackward0",), ("aten::add",)]
    assert read_rows(profile, "python_frames", "file", "line") == [("train.py", 46)]


def test_a_wait_is_tied_to_the_record_that_it_waits_for(tmp_path):
    trace = build_small_trace()
    record, wait = (
        trace.add_call("cudaEventRecord", 130, 131),
        trace.add_call("cudaStreamWaitEvent", 132, 133),
    )
    waited = {"wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": record}
    where = {"device": 0, "stream": 20, "correlation": wait, "wait_on_cuda_event_id": 9}
    trace.add("cuda_sync", "Stream Wait Event", 132, 133, 20, 0, **where, **waited)
    profile = trace.load(tmp_path)
    assert read_rows(profile, "events", "correlation_id", "stream", "event_id") == [(record, 7, 9)]
    assert read_rows(profile, "syncs", "correlation_id", "stream", "event_id") == [(wait, 20, 9)]


def test_a_collective_keeps_its_size_and_group(tmp_path):
    groups = [{"pg_name": "2", "ranks": [4, 5, 6, 7]}]
    trace = Kineto(distributedInfo={"rank": 5, "world_size": 8, "pg_config": groups})
    notes = {"Collective name": "_allgather_base", "In msg nelems": 10, "Out msg nelems": 40}
    notes |= {"dtype": "BFloat16", "Process Group Name": "2", "Group size": 4}
    trace.add_kernel("ncclDevKernel_AllGather_RING_LL", 5, 9, at=1, **notes)
    profile = trace.load(tmp_path)
    columns = ("input_bytes", "output_bytes", "communicator", "communicator_rank")
    assert read_rows(profile, "collectives", *columns) == [(20, 80, "2", 1)]
    assert (profile.metadata.ranks[PID].rank, profile.metadata.ranks[PID].world_size) == (5, 8)


def test_only_the_gpus_memory_events_are_kept(tmp_path):
    trace = build_small_trace()
    for kind, size in ((1, 512), (0, 8), (1, -512)):
        args = {"Device Type": kind, "Device Id": kind - 1, "Bytes": size, "Total Allocated": 600}
        trace.events.append({"ph": "i", "name": "[memory]", "pid": PID, "ts": 105, "args": args})
    actual = read_rows(trace.load(tmp_path), "memory", "timestamp_ns", "bytes", "allocated_bytes")
    assert actual == [(5000, 512, 600), (5000, -512, 600)]


def test_hip_calls_are_classified_like_their_cuda_equivalents(tmp_path):
    trace = build_small_trace()
    for name in ("hipExtModuleLaunchKernel", "hipMemcpyWithStream", "hipDeviceSynchronize"):
        trace.add_call(name, 180, 181)
    kinds = get_host_calls(trace.load(tmp_path))["kind"].tolist()
    assert kinds[-3:] == ["launch_call", "copy_call", "synchronization"]


@pytest.mark.slow
def test_directories_and_the_host_name_reach_no_output(tmp_path):
    trace = build_small_trace()
    trace.add_python_frame("/home/ada/secret/train.py(12): step", 100, 200)
    trace.add_python_frame(
        "/home/ada/secret/venv/site-packages/torch/nn/linear.py(5): forward", 101, 110
    )
    profile = trace.load(tmp_path)
    review = nsysan.review(profile)
    exported = [path.read_text() for path in nsysan.export(profile, tmp_path / "out", "csv")]
    assert "secret" not in "".join([review.to_html(), json.dumps(review.to_dict()), *exported])
    assert read_rows(profile, "python_frames", "file", "line") == [
        ("train.py", 12),
        ("linear.py", 5),
    ]
    assert profile.frame("python_frames")["package"].isna().tolist() == [True, False]


def test_a_directory_yields_its_traces_and_no_other_json(tmp_path):
    build_small_trace().save(tmp_path, "rank0.json")
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    assert find_profiles([tmp_path]) == [str(tmp_path / "rank0.json")]


@pytest.mark.slow
@pytest.mark.parametrize("relative", resources.list_shared_paths("public/kineto/*/*.json.gz"))
@pytest.mark.sweep(4)
def test_public_traces_give_their_known_answers(relative):
    path = resources.get_shared_path(relative)
    known = json.loads((path.parent.parent / "answers.json").read_text())
    known = known[path.parent.name][path.name]
    [gpu] = nsysan.utilization(nsysan.load(path), "gpu").to_dict()["devices"]
    compute_ns = gpu["compute_ns"] - (gpu["communication_exposed_ns"] or 0)
    assert gpu["window_ns"] == pytest.approx(known["span_us"] * 1000, abs=1000)
    assert gpu["idle_ns"] == pytest.approx(known["idle_us"] * 1000, abs=1000)
    assert compute_ns == pytest.approx(known["compute_us"] * 1000, abs=1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "relative",
    resources.list_shared_paths("public/kineto/*/rank0.json.gz", "public/kineto/*/worker0*"),
)
@pytest.mark.sweep(1)
def test_every_command_runs_on_a_public_trace_or_names_what_is_missing(relative, tmp_path):
    profile = nsysan.load(resources.get_shared_path(relative))
    review = nsysan.review(profile).to_dict()
    assert all(review[part] for part in ("steps", "idle", "launches", "operators", "summary"))
    for warning in review["warnings"]:
        assert warning["code"] != "guessed_dependencies" or "torch.profiler" in warning["next_step"]
    if not review["memory"]:
        with pytest.raises(nsysan.MissingData, match="profile_memory=True"):
            nsysan.memory(profile)
    path = nsysan.critical_path(profile).to_dict()
    assert sum(part["ns"] for part in path["parts"]) == path["step_ns"]
    slower = nsysan.what_if(profile, kernels={"*": 10}).to_dict()
    assert slower["after_step_ns"] > slower["before_step_ns"]
    assert nsysan.compare(profile, profile).wall_time.ratio == 1
    tracks = nsysan.timeline(profile, tmp_path / "timeline.json").tracks["name"]
    assert {"Steps", "Critical path", "Idle, by cause"} <= set(tracks)
