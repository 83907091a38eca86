"""Captures of JAX's profiler."""

import gzip
import json
import random

import pandas as pd
import pytest

import nsysan
from nsysan.importers.discovery import find_profiles
from tests.resources import get_shared_path
from tests.support.builder import get_single_row
from tests.support.xla_builder import COMPUTE, GPU, HOST, MAIN, XlaCapture, encode_message

A10G, MI300 = "public/jax/a10g_convolution", "public/jax/mi300_convolution.xplane.pb"
RUN = "plugins/profile/2026_01_02_03_04_05"
KERNELS = [("gemm_fusion_dot_1", 100), ("loop_add_fusion", 20), ("loop_add_fusion", 20)]


def build_capture(step_count=4, **options):
    capture = XlaCapture(**options)
    for index in range(step_count):
        with capture.open_span("train", step_num=index):
            capture.copy_batch(4096, 5)
            capture.run_module("step", KERNELS)
            capture.read_scalar()
    return capture


@pytest.fixture(params=["xplane", "json"])
def load(request, tmp_path):
    return lambda capture: nsysan.load(getattr(capture, f"save_{request.param}")(tmp_path / "file"))


def sum_busy_ns(profile):
    return nsysan.utilization(profile, "session").devices["busy_ns"].sum()


def test_both_public_formats_equal_a_plain_reading_of_the_json():
    path = get_shared_path(f"{A10G}.trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    expected = [
        (e["name"], round(e["dur"] * 1e3)) for e in events if e.get("tid") == 13 and "dur" in e
    ]
    for profile in map(nsysan.load, (path, get_shared_path(f"{A10G}.xplane.pb.xz"))):
        assert list(profile.kernels[["name", "duration_ns"]].itertuples(False, None)) == expected
        assert sum_busy_ns(profile) == 114_242  # XProf's kernel statistics give the same.
        assert nsysan.steps(profile).steps["kernel_count"].tolist() == [6] * 10


def test_a_public_xplane_has_its_gpu_and_source_lines():
    profile = nsysan.load(get_shared_path(f"{A10G}.xplane.pb.xz"))
    assert get_single_row(profile.devices[["name", "sm_count"]]) == {
        "name": "NVIDIA A10G",
        "sm_count": 80,
    }
    sources = nsysan.operators(profile).sources
    assert sources["source"].tolist() == ["myconv_jax.py:71", "myconv_jax.py:75"]
    assert nsysan.memory(profile).allocator == "xla"


@pytest.mark.slow
def test_a_sharded_call_on_eight_amd_gpus_is_one_step():
    profile = nsysan.load(get_shared_path(MI300))
    assert profile.kernels["duration_ns"].sum() == 28_137_077  # From XProf's kernel statistics.
    assert set(profile.devices["name"]) == {"AMD Instinct MI300X"}
    assert nsysan.steps(profile).steps["kernel_count"].tolist() == [47] * 5
    assert "jax.jit" not in json.dumps(nsysan.review(profile).to_dict())


def test_kernels_copies_and_calls_are_joined(load):
    profile = load(build_capture(1))
    kernel = profile.kernels.iloc[0]
    assert kernel[["grid_x", "grid_y", "block_x", "dynamic_shared_bytes"]].tolist() == [
        9,
        2,
        128,
        8,
    ]
    assert profile.transfers[["direction", "source_memory", "bytes"]].to_numpy().tolist() == [
        ["Host-to-Device", "pinned", 4096],
        ["Device-to-Host", "device", 4],
    ]
    calls = profile.api_calls.sort_values("start_ns")
    names = ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync", "np.asarray(jax.Array)"]
    assert (calls["name"].tolist(), set(calls["tid"])) == (names, {MAIN[1]})
    assert calls["correlation_id"].iloc[1] == kernel["correlation_id"]
    assert sum_busy_ns(profile) == (140 + 5 + 3) * 1000


def test_a_step_annotation_is_a_step_and_runtime_events_are_no_ranges(load):
    profile = load(build_capture())
    assert nsysan.steps(profile).steps["name"].tolist() == [f"train {n}" for n in range(4)]
    assert set(profile.ranges["name"]) == {"jit_step", *(f"train {n}" for n in range(4))}


def test_calls_on_a_separate_line_get_their_thread(load):
    profile = load(build_capture(call_line=(HOST, 999, "Host Threads/999")))
    assert set(profile.api_calls["tid"]) == {MAIN[1]}


def test_a_wait_for_an_older_array_is_no_device_synchronization(load):
    capture = XlaCapture()
    capture.run_module("step", KERNELS)
    with capture.open_span("np.asarray(jax.Array)"):
        capture.host_us += 20
    assert load(capture).api_calls["name"].tolist() == ["cuGraphLaunch"]


def test_derived_lines_are_not_counted_twice(load):
    capture = build_capture(1)
    capture.add_event((GPU, 99, "XLA Modules"), "jit_step", 0, 5000)
    capture.add_event(COMPUTE, "instant", 9000, 9000)
    profile = load(capture)
    assert (len(profile.kernels), sum_busy_ns(profile)) == (4, 148_000)


def test_name_scopes_and_source_lines_come_from_the_hlo(tmp_path):
    capture = build_capture()
    scope = "jit(step)/jit(main)/transpose(jvp(loss))/Dense_0/dot_general"
    capture.programs[1] = {
        "gemm_fusion_dot.1": (scope, "/home/secret/model.py", 12),
        "loop_add_fusion": ("jit(step)/Dense_1/add", "/home/secret/model.py", 30),
    }
    result = nsysan.operators(capture.save_xplane(tmp_path / "file"))
    times = result.operators.set_index("name")["gpu_ns"] // 4000
    assert times.drop("[no operator]").to_dict() == {
        "jit_step": 140,
        "transpose(jvp(loss))": 100,
        "transpose(jvp(loss))/Dense_0": 100,
        "gemm_fusion_dot.1": 100,
        # Two instructions share this kernel, so neither its scope nor its line is known.
        "loop_add_fusion": 40,
    }
    assert result.sources["source"].tolist() == ["model.py:12"]
    assert "secret" not in result.to_html()


def test_dropped_records_are_reported(tmp_path):
    capture = build_capture()
    capture.warnings.append("Detected GPU events dropped on secret-node: Profiler has collected 5")
    [warning] = nsysan.load(capture.save_xplane(tmp_path / "file")).metadata.warnings
    assert (warning.code, "secret" in warning.message) == ("dropped_records", False)


def test_a_log_directory_gives_one_file_per_host_of_its_latest_run(tmp_path):
    capture, run = build_capture(), tmp_path / RUN
    capture.save_xplane(tmp_path / RUN.replace("2026", "2025") / "old.xplane.pb")
    capture.save_json(run / "perfetto_trace.json.gz")
    assert find_profiles([tmp_path]) == [str(run / "perfetto_trace.json.gz")]
    capture.save_json(run / "secret2.trace.json.gz")
    expected = [str(capture.save_xplane(run / "secret2.xplane.pb"))]
    assert nsysan.load(tmp_path).path == expected[0]
    expected.append(str(capture.save_json(run / "secret10.trace.json.gz")))
    for directory in (tmp_path, run.parent, run):
        assert find_profiles([directory]) == expected
    with pytest.raises(nsysan.UsageError, match="2 hosts"):
        nsysan.load(tmp_path)
    result = nsysan.ranks([tmp_path], jobs=1)
    assert (len(result.devices), "secret" in json.dumps(result.to_dict())) == (2, False)


@pytest.mark.parametrize(("planes", "cause"), [([], "ran on a CPU"), (["/device:TPU:0"], "a TPU")])
def test_a_capture_without_a_gpu_is_refused(load, planes, cause):
    capture = XlaCapture()
    capture.planes = {name: {} for name in (*planes, HOST)}
    capture.add_event(MAIN, "train", 1, 2)
    with pytest.raises(nsysan.UnreadableInput, match=cause):
        load(capture)


@pytest.mark.parametrize("is_custom_limit", [False, True])
def test_json_that_was_cut_at_the_event_limit_is_refused(tmp_path, monkeypatch, is_custom_limit):
    capture = build_capture()
    if is_custom_limit:
        capture.add_event(MAIN, "$profiler.py:101 start_trace", 1, 2)
    else:
        monkeypatch.setattr("nsysan.importers.xla.trace_json._EVENT_LIMIT", 100)
    while sum(map(len, capture.lines.values())) < 100:
        capture.add_event(MAIN, "$builtins len", 3, 4)
    with pytest.raises(nsysan.UnreadableInput, match=r"limit of 100 events.*\.xplane\.pb"):
        nsysan.load(capture.save_json(tmp_path / "file"))


def test_every_prefix_of_an_xplane_is_refused(tmp_path):
    data = build_capture(1).save_xplane(path := tmp_path / "file").read_bytes()
    before_host_plane = data.index(HOST.encode()) - 5  # Its tag and length, and its name's.
    for length in [*range(20, len(data), 13), before_host_plane]:
        path.write_bytes(data[:length])
        with pytest.raises(nsysan.UnreadableInput, match="truncated or damaged XLA profile"):
            nsysan.load(path)


def test_a_foreign_protobuf_gets_one_line(run, tmp_path):
    onnx = encode_message((1, 8), (2, "pytorch"), (7, encode_message((1, bytes(range(256)) * 9))))
    (tmp_path / "model.xplane.pb").write_bytes(onnx)
    run("nsysan", "report", tmp_path / "model.xplane.pb").assert_fails(2, "holds no trace")


def test_ncuan_refers_an_xplane_to_nsysan(run, tmp_path):
    run("ncuan", "report", build_capture().save_xplane(tmp_path / "file")).assert_fails(2, "nsysan")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sweep(1)
def test_a_corrupt_xplane_is_read_or_refused_with_a_message(tmp_path, seed):
    capture, generator = build_capture(), random.Random(seed)
    capture.programs[1] = {"gemm_fusion_dot.1": ("jit(f)/a/dot", "/home/me/model.py", 12)}
    intact, outcomes = capture.save_xplane(path := tmp_path / "file").read_bytes(), set()
    for _ in range(15):
        data = bytearray(intact)
        data[generator.randrange(len(data))] = generator.randrange(256)
        path.write_bytes(data)
        try:
            outcomes.add(isinstance(nsysan.operators(path).operators, pd.DataFrame))
        except nsysan.ProfileError as error:
            outcomes.add("\n" not in str(error))
    assert outcomes == {True}
