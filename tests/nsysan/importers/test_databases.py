"""nsys exports and nvprof databases."""

import os
import sqlite3
import struct
from collections import Counter
from contextlib import closing
from pathlib import PureWindowsPath

import pandas as pd
import pytest

import nsysan
from nscommon.io import sqlite
from nscommon.schema import SCHEMA
from nsysan.importers.discovery import find_profiles
from tests.resources import (
    edit_fixture,
    get_fixture_path,
    get_shared_path,
    list_shared_paths,
    unpack_fixture,
)
from tests.support.builder import CUPTI, encode_global_id, get_single_row, list_warning_codes


@pytest.mark.parametrize("name", list_shared_paths("public/nsys/*.sqlite", "public/nvprof/v*"))
@pytest.mark.slow
@pytest.mark.sweep(6)
def test_every_frame_has_the_schema_whatever_the_file(name):
    profile = nsysan.load(get_shared_path(name))
    for frame, columns in SCHEMA.items():
        assert profile.frame(frame).dtypes.astype(str).to_dict() == columns


@pytest.fixture
def reads(monkeypatch):
    """The (table, columns) of each bulk read."""
    seen, read = [], sqlite.Database.read_columns

    def record_read(self, table, integers, *rest):
        if not any(rest[2:]):  # The clocks are checked by the first rows.
            seen.append((table, set(integers)))
        return read(self, table, integers, *rest)

    monkeypatch.setattr(sqlite.Database, "read_columns", record_read)
    return seen


def test_utilization_reads_neither_the_api_table_nor_launch_shapes(reads):
    nsysan.utilization(nsysan.load(get_fixture_path("idle")))
    columns = dict(reads)
    assert CUPTI + "RUNTIME" not in columns
    assert columns[CUPTI + "KERNEL"] == {
        "start",
        "end",
        "deviceId",
        "streamId",
        "globalPid",
        "demangledName",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "analysis", ["utilization", "idle", "launches", "ranges", "summary", "events", "review"]
)
def test_each_table_is_read_once_per_command(reads, analysis):
    # Where some launches have no GPU record, as in `events`, every command must match them up.
    name = "idle" if analysis in ("utilization", "summary") else "events"
    getattr(nsysan, analysis)(nsysan.load(get_fixture_path(name)))
    # An overhead table holds two frames, the profiler's rows and CUDA's, which are read apart.
    counts = Counter(table for table, _ in reads if not table.endswith("OVERHEAD"))
    assert set(counts.values()) == {1}


@pytest.mark.slow
def test_reading_in_many_chunks_gives_the_same_rows(monkeypatch, tmp_path):
    path = edit_fixture(
        "idle", tmp_path, f"DELETE FROM {CUPTI}KERNEL WHERE rowid BETWEEN 100 AND 900"
    )
    whole = nsysan.load(path)
    expected = whole.kernels, whole.compute_call_extent()
    monkeypatch.setattr(sqlite, "_ROWS_PER_READ", 256)
    chunked = nsysan.load(path)
    assert chunked.compute_call_extent() == expected[1]
    pd.testing.assert_frame_equal(chunked.kernels, expected[0])


def test_values_only_in_the_middle_of_a_table_are_detected(trace, monkeypatch):
    """The readers guess from the first and the last rows, and must check every guess."""
    monkeypatch.setattr(sqlite, "_ROWS_PER_READ", 4)
    monkeypatch.setattr("nsysan.importers.tables._SAMPLED_CALLS", 2)
    streams = [8 if n == 9 else 7 for n in range(20)]
    for n, stream in enumerate(streams):
        trace.add_kernel(
            105 + 10 * n, 109 + 10 * n, launch=(100 + 10 * n, 101 + 10 * n), stream=stream
        )
        if call := {5: (3, 4, 1), 9: (150, 999, 1), 13: (200, 201, 6)}.get(n):
            trace.add_call("cudaFree", *call[:2], tid=call[2])
    profile = trace.load()
    extent = profile.source.scan_call_extent()
    assert (extent.start_ns, extent.end_ns, extent.launch_count) == (3, 999, 20)
    assert extent.threads == {(1, 1), (1, 6)}
    assert profile.kernels["stream"].tolist() == streams


def test_invalid_timestamps_are_left_out_of_columns_read_later_too(trace):
    trace.add_kernel(0, 0, "lost")
    trace.add_kernel(50, 40, "backwards")
    trace.add_kernel(-(2**62), 10, "ancient")
    trace.add_kernel(10, 20, "good", launch=(5, 6))
    trace.add_call("cudaFree", 0, 0)
    profile = trace.load()
    assert profile.frame("kernels", "name")["name"].tolist() == ["good"]
    assert profile.frame("kernels", "grid_x", "duration_ns").to_numpy().tolist() == [[1, 10]]
    result = nsysan.utilization(profile)
    assert get_single_row(result.devices)["window_ns"] == 15
    assert "3 GPU records with invalid timestamps" in result.warnings[0].message


def test_a_gpus_id_need_not_be_its_cuda_number(trace):
    trace.tables.clear()
    trace.add_gpu(0, "Display adapter", smCount=0, cuDevice=0)
    trace.add_gpu(1, "Second", cuDevice=1)
    trace.add_gpu(2, "First", cuDevice=0)
    trace.add_kernel(1, 2, device=0)
    result = nsysan.utilization(trace.load())
    assert (get_single_row(result.devices)["name"], result.scope.unused_gpus) == (
        "First",
        {1: "Second"},
    )


def test_gpus_are_numbered_by_bus_address_regardless_of_nsys_and_cuda_ids(trace):
    trace.tables.clear()
    for nsys_id, bus in enumerate(["0000:C1:00.0", "0000:0a:00.0", "0000:81:00.0"]):
        trace.add_gpu(nsys_id, bus[5:7], busLocation=bus, cuDevice=0)
    trace.add("TARGET_INFO_CUDA_DEVICE", pid=1, cudaId=0, gpuId=0)
    trace.add("TARGET_INFO_GPU_METRICS", typeId=256, metricId=3, metricName="SMs Active")
    trace.add("GPU_METRICS", timestamp=1, typeId=256, metricId=3, value=50)
    trace.add_kernel(1, 2, device=0)
    profile = trace.load()
    devices = profile.frame("devices", "device", "name", "cuda_number").fillna({"cuda_number": -1})
    assert devices.to_numpy().tolist() == [[0, "0a", -1], [1, "81", -1], [2, "C1", 0]]
    assert (
        get_single_row(profile.kernels)["device"]
        == get_single_row(profile.frame("samples"))["device"]
        == 2
    )


@pytest.mark.slow
def test_gpu_0_of_a_real_job_matches_cuda_although_its_nsys_id_is_1():
    profile = nsysan.load(get_shared_path("public/jobs/ddp_2gpu_one_file.sqlite.xz"))
    assert set(profile.kernels.query("device == 0")["pid"]) == {13096}
    assert (
        round(get_single_row(nsysan.utilization(profile, device=0).devices)["busy_ns"] / 1e4)
        == 23743
    )


@pytest.mark.slow
def test_a_windows_profile_is_never_told_to_trace_os_calls():
    page = nsysan.review(get_shared_path("public/nsys/2026_windows_pytorch.sqlite")).to_html()
    assert "osrt" not in page
    assert "nsys profile" in page


@pytest.mark.parametrize(
    ("path", "uri"),
    [
        (r"\\server\share\a b.sqlite", "file:////server/share/a%20b.sqlite"),
        (r"C:\runs\#1.sqlite", "file:///C:/runs/%231.sqlite"),
    ],
)
def test_a_windows_path_gives_a_sqlite_uri_without_an_authority(path, uri):
    assert sqlite.format_file_uri(PureWindowsPath(path)) == uri


@pytest.mark.parametrize("how", ["replaced", "overwritten", "removed"])
def test_frames_never_come_from_two_recordings(trace, how):
    trace.add_kernel(1, 2, launch=(0, 1))
    path = trace.save("run.sqlite")
    os.utime(path, (1e9, 1e9))
    profile = nsysan.load(path)
    assert len(profile.kernels) == 1
    trace.add_kernel(3, 4, launch=(2, 3))
    again = trace.save("again.sqlite")
    {
        "replaced": lambda: again.replace(path),
        "overwritten": lambda: path.write_bytes(again.read_bytes()),
        "removed": path.unlink,
    }[how]()
    with pytest.raises(nsysan.UnreadableInput, match="after it was loaded"):
        profile.frame("api_calls")


def test_a_newer_report_of_the_same_session_is_only_a_later_copy(trace, tmp_path):
    trace.add_kernel(1, 2)
    trace.add("META_DATA_CAPTURE", name="PROFILING_SESSION_UUID", value="0c01-575f")
    os.utime(export := trace.save("run.sqlite"), (1e9, 1e9))
    for session, expected in ((b"0c01-575f", []), (b"ffff-ffff", ["stale_export"])):
        (tmp_path / "run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 1." + session)
        assert list_warning_codes(nsysan.utilization(export)) == expected


def test_a_report_and_its_export_are_one_rank_when_the_shell_names_both():
    named = ["job/r0.nsys-rep", "job/r0.sqlite", "job/r1.nsys-rep", "other/r0.sqlite"]
    assert find_profiles(named) == named[1:]


def test_range_names_come_inline_or_registered_and_marks_are_not_ranges(trace):
    trace.add_range("inline é", 1, 2, textId=0)
    trace.add_range(None, 3, 4, textId=trace.intern_string("registered"), domain=1, kind=60)
    trace.add_range("library", 0, None, domain=1, kind=75)
    trace.add_range("a mark", 5, None, kind=34)
    trace.add_range("never closed", 6, None)
    ranges = trace.load().ranges
    assert ranges["name"].tolist() == ["inline é", "registered"]
    assert ranges["style"].tolist() == ["push_pop", "start_end"]
    assert ranges["domain"].tolist()[1] == "library"


def test_a_backtrace_row_is_not_a_second_call(trace):
    trace.add_call("cudaMalloc_v3020", 1, 9, correlation=4, eventClass=0)
    trace.add_call("cudaMalloc", 1, 10, correlation=4, eventClass=67)
    assert trace.load().api_calls[["name", "duration_ns"]].to_numpy().tolist() == [
        ["cudaMalloc", 8]
    ]


def test_text_that_is_not_utf8_is_read(tmp_path):
    path = edit_fixture("idle", tmp_path, "UPDATE NVTX_EVENTS SET text = CAST(x'6361e9' AS TEXT)")
    assert set(nsysan.load(path).ranges["name"]) == {"ca\ufffd"}


@pytest.mark.parametrize(
    ("severity", "text", "code"),
    [
        (3, "Flush in /home/someone/app returned CUPTI_ERROR_UNKNOWN", "tracing_failed"),
        (2, "CUPTI dropped 12 records on host secret-node, see /home/someone", "dropped_records"),
        (2, "Not all CUDA events might have been collected.", "possibly_incomplete"),
        (2, "No CUDA events collected. Does the process use CUDA?", None),
    ],
)
def test_diagnostics_become_warnings_without_being_quoted(trace, severity, text, code):
    trace.add_kernel(1, 2)
    trace.add("DIAGNOSTIC_EVENT", severity=severity, text=text, globalPid=encode_global_id(1))
    result = nsysan.utilization(trace.load())
    assert list_warning_codes(result) == ([code] if code else [])
    assert "someone" not in result.to_html()


def test_a_write_ahead_database_leaves_nothing_beside_it(tmp_path):
    path = edit_fixture("first_launch", tmp_path, "PRAGMA journal_mode = wal")
    profile = nsysan.load(path)
    assert len(profile.kernels) == 1
    assert list(tmp_path.iterdir()) == [path]


def test_changing_a_frame_does_not_change_the_profile(tmp_path):
    profile = nsysan.load(unpack_fixture("first_launch", tmp_path))
    kernels = profile.kernels
    kernels.loc[0, "end_ns"] = 0
    assert get_single_row(nsysan.utilization(profile).devices)["compute_ns"] == 1024


def test_an_nvprof_database_gets_names_threads_and_times_from_its_start(tmp_path):
    epoch, thread, path = 1_700_000_000_000_000_001, -354666688, tmp_path / "old.nvvp"
    owner = struct.pack("<Ii4x", 99, thread)
    tables = {
        "StringTable(_id_, value)": [(0, "-- null --"), (1, "_Z3addPfi"), (2, "phase")],
        CUPTI + "RUNTIME(cbid, start, end, processId, threadId, correlationId)": [
            (211, epoch + 2, epoch + 5, 99, thread, 1)
        ],
        CUPTI + "CONCURRENT_KERNEL(start, end, deviceId, streamId, correlationId, name)": [
            (epoch + 7, epoch + 10, 0, 7, 1, 1),
            (0, 0, 0, 7, 2, 1),
        ],
        CUPTI + "UNIFIED_MEMORY_COUNTER(counterKind, value, start, end, srcId, dstId)": [
            (1, 4096, epoch + 10, epoch + 12, 5, 0),
            (3, 1, epoch, epoch, 0, 0),
        ],
        CUPTI + "MARKER(flags, timestamp, id, objectId, name, domain)": [
            (2, epoch, 1, owner, 2, 0),
            (4, epoch + 6, 1, owner, 0, 0),
        ],
    }
    with closing(sqlite3.connect(path)) as db:
        for table, rows in tables.items():
            db.execute(f"CREATE TABLE {table}")
            db.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)
        db.commit()
    profile = nsysan.load(path)
    assert profile.kernels[["name", "start_ns", "end_ns"]].to_numpy().tolist() == [
        ["add(float*, int)", 7, 10]
    ]
    assert profile.api_calls[["name", "tid"]].to_numpy().tolist() == [
        ["cudaLaunchKernel", thread + 2**32]
    ]
    assert get_single_row(profile.transfers)["direction"] == "Unified Host-to-Device"
    assert get_single_row(nsysan.utilization(profile).devices)["busy_ns"] == 5
    phase = get_single_row(nsysan.ranges(profile).ranges)
    assert (phase["name"], phase["kernel_ns"], phase["inferred_count"]) == ("phase", 3, 0)
