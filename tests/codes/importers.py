"""A case for each warning that the timeline importers give."""

import os
import sqlite3
from contextlib import closing

import nsysan
from tests.nsysan.importers.test_printed import NSYS_TRACE, NVPROF_TEXT, STATS
from tests.support.builder import CUPTI, MS, NsysTrace, encode_global_id


def make_text_case(text):
    def load_text(directory):
        (directory / "printed.txt").write_text(text, "utf-8")
        return nsysan.load(directory / "printed.txt")

    return load_text


def make_diagnostic_case(severity, text):
    def load_trace(directory):
        trace = NsysTrace(directory)
        trace.add_kernel(1, 2)
        trace.add("DIAGNOSTIC_EVENT", severity=severity, text=text, globalPid=encode_global_id(1))
        return trace.load()

    return load_trace


def load_processes_on_unknown_gpus(directory):
    trace = NsysTrace(directory)
    trace.add_gpu(1)
    for pid in (1, 2):
        trace.add_stream(7, "default", pid)
        trace.add_kernel(1, 2, pid=pid)
    return trace.load()


def load_nvprof_metric_run(directory):
    with closing(sqlite3.connect(directory / "metrics.nvvp")) as db:
        db.executescript(
            "CREATE TABLE StringTable (_id_, value);"
            f"CREATE TABLE {CUPTI}KERNEL AS SELECT 10 AS start, 20 AS end, 0 AS deviceId"
        )
    return nsysan.load(directory / "metrics.nvvp")


def load_trace_with_graphics(directory):
    """The GPU runs a kernel, then 60 ms of Vulkan work in a gap of 80 ms, then a kernel."""
    trace = NsysTrace(directory)
    trace.add_kernel(1 * MS, 10 * MS, launch=(1, 2))
    trace.add(
        "VULKAN_WORKLOAD", start=20 * MS, end=80 * MS, gpu=0, globalTid=encode_global_id(1, 1)
    )
    trace.add_kernel(90 * MS, 100 * MS, launch=(90 * MS - 2, 90 * MS - 1))
    return trace.load()


def load_stale_export(directory):
    trace = NsysTrace(directory)
    trace.add_kernel(1, 2)
    os.utime(trace.save("run.sqlite"), (1e9, 1e9))
    (directory / "run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 1")
    return nsysan.load(directory / "run.sqlite")


CASES = {
    "graphics_work": load_trace_with_graphics,
    "stale_export": load_stale_export,
    "tracing_failed": make_diagnostic_case(3, "A flush returned CUPTI_ERROR_UNKNOWN"),
    "dropped_records": make_diagnostic_case(2, "CUPTI dropped 12 records"),
    "possibly_incomplete": make_diagnostic_case(
        2, "Not all CUDA events might have been collected."
    ),
    "gpu_identity_assumed": load_processes_on_unknown_gpus,
    "serialized_kernels": load_nvprof_metric_run,
    "unreadable_rows": make_text_case(NSYS_TRACE + "1009000,15"),
    "several_summaries": make_text_case(STATS + STATS),
    "invalid_timestamps": make_text_case("==7== 4 records have invalid timestamps\n" + NVPROF_TEXT),
    "coarse_timestamps": make_text_case(NVPROF_TEXT.replace("1.0040ms", "1.00002s")),
}
