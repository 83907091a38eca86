"""NVIDIA's own tool as the reference, and as the exporter of its reports."""

import csv
import io
import re
import shutil
import sqlite3
import subprocess
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import nsysan
from nsysan.importers.nsys import report as nsys_report
from tests.resources import get_shared_path, list_shared_paths, require_tool, unpack_fixture

REPORTS = [
    "cuda_gpu_kern_sum",
    "cuda_api_sum",
    "cuda_gpu_mem_time_sum",
    "cuda_gpu_mem_size_sum",
    "osrt_sum",
    "cuda_kern_exec_sum",
    "nvtx_gpu_proj_sum",
]
COLUMNS = {
    "total_ns": "Total Time (ns)",
    "mean_ns": "Avg (ns)",
    "median_ns": "Med (ns)",
    "min_ns": "Min (ns)",
    "max_ns": "Max (ns)",
    "stddev_ns": "StdDev (ns)",
}


def run_nsys(*arguments, directory):
    done = subprocess.run(
        [require_tool("nsys"), *map(str, arguments)],
        cwd=directory,
        env={"HOME": str(directory), "PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    return done.stdout + done.stderr


def read_stats_rows(directory, report):
    path = directory / f"out_{report}.csv"
    text = path.read_text("utf-8") if path.exists() else ""
    # nsys does not double the quotes inside a range's name.
    text = re.sub(
        r'^"(.*)"(?=,(?:PushPop|StartEnd),)',
        lambda m: '"{}"'.format(m[1].replace('"', '""')),
        text,
        flags=re.MULTILINE,
    )
    return list(csv.DictReader(io.StringIO(text)))


def check_summary(actual, expected):
    # nsys keeps five-digit version suffixes.
    names = [re.sub(r"_v\d{5}$", "", row.get("Name") or row["Operation"]) for row in expected]
    assert sorted(actual["name"]) == sorted(names)
    for name, row in zip(names, expected, strict=True):
        mine = actual.set_index("name").loc[name]
        assert mine["count"] == int(row.get("Instances") or row.get("Num Calls") or row["Count"])
        for key, heading in COLUMNS.items():
            assert mine[key] == pytest.approx(float(row[heading]), abs=0.06), (name, key)


def check_launches(profile, expected):
    by_kernel = defaultdict(list)
    for row in expected:
        by_kernel[row["Kernel Name"]].append(row)
    actual = nsysan.launches(profile).kernels.set_index("name")
    assert set(by_kernel) == set(actual.index[actual["matched"] > 0])
    for name, group in by_kernel.items():
        mine = actual.loc[name]
        assert mine["matched"] == sum(int(row["Count"]) for row in group)
        assert mine["queued"] == sum(int(row["QCount"]) for row in group)
        # nsys has a row per thread, and the median of all lies between those of the threads.
        for key, heading in [("api", "AMed"), ("queue", "QMed"), ("kernel", "KMed")]:
            if medians := [
                float(row[f"{heading} (ns)"]) for row in group if row[f"{heading} (ns)"]
            ]:
                assert min(medians) - 0.06 <= mine[f"{key}_median_ns"] <= max(medians) + 0.06


def check_ranges(profile, stats):
    ranges = nsysan.ranges(profile, same_thread=True).instances
    ranges = ranges[ranges["operation_count"] > 0]
    labels = ranges["domain"].astype(object).fillna("") + ":" + ranges["name"].astype(object)
    groups = ranges.groupby(labels)
    sums = groups[["gpu_span_ns", "host_ns", "operation_count"]].sum().assign(count=groups.size())
    if profile.kernels["graph_node_id"].notna().any():  # nsys counts a graph's kernels as one.
        sums["operation_count"] = pd.Series(
            {row["Range"]: int(row["Total GPU Ops"]) for row in stats}
        )
    headings = ["Total Proj Time (ns)", "Total Range Time (ns)", "Total GPU Ops", "Range Instances"]
    expected = {row["Range"]: [int(row[heading]) for heading in headings] for row in stats}
    assert dict(zip(sums.index, sums.to_numpy().tolist(), strict=True)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", list_shared_paths("p*/nsys/*.sqlite", "profiles/train/*.sqlite"))
@pytest.mark.sweep(5)
def test_totals_equal_nsys_stats(tmp_path, name):
    shutil.copyfile(get_shared_path(name), tmp_path / "copy.sqlite")
    output = run_nsys(
        "stats",
        "-r",
        ",".join(REPORTS),
        "-f",
        "csv",
        "-o",
        "out",
        "copy.sqlite",
        directory=tmp_path,
    )
    reports = {report: read_stats_rows(tmp_path, report) for report in REPORTS}
    profile = nsysan.load(get_shared_path(name))
    if not any(reports.values()):
        assert re.search("ERROR|SKIPPED", output)
        # nsys refuses exports that are too old for it, and has nothing to say of empty ones.
        assert not re.search(r"20(?:2[4-9])", profile.metadata.tool) or profile.api_calls.empty
        return
    summary = nsysan.summary(profile)
    check_summary(summary.kernels, reports["cuda_gpu_kern_sum"])
    check_summary(summary.api_calls, reports["cuda_api_sum"])
    check_summary(summary.os_calls, reports["osrt_sum"])
    if "exporter" in profile.metadata.tool:  # Its memory reports refuse an unversioned export.
        check_summary(summary.transfers, reports["cuda_gpu_mem_time_sum"])
        sizes = {r["Operation"]: float(r["Total (MB)"]) for r in reports["cuda_gpu_mem_size_sum"]}
        megabytes = summary.transfers.set_index("name")["total_bytes"] / 1e6
        assert megabytes.to_dict() == pytest.approx(sizes, abs=0.0006)
    if reports["cuda_kern_exec_sum"]:
        check_launches(profile, reports["cuda_kern_exec_sum"])
    if reports["nvtx_gpu_proj_sum"]:
        # nsys leaves out graphs that were traced as a whole, which we count on purpose.
        with closing(sqlite3.connect(tmp_path / "copy.sqlite")) as db:
            db.execute("DROP TABLE IF EXISTS CUPTI_ACTIVITY_KIND_GRAPH_TRACE")
        check_ranges(nsysan.load(tmp_path / "copy.sqlite"), reports["nvtx_gpu_proj_sum"])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["column", "table", "csv", "tsv"])
@pytest.mark.sweep(1)
def test_what_nsys_stats_prints_is_read_back(tmp_path, form):
    database = unpack_fixture("events", tmp_path)
    for report in ("cuda_gpu_trace", ",".join([*REPORTS, "cuda_gpu_sum", "nvtx_sum"])):
        saved = tmp_path / "saved.txt"
        saved.write_text(
            run_nsys("stats", "-r", report, "-f", form, database, directory=tmp_path), "utf-8"
        )
        printed, exact = (nsysan.summary(nsysan.load(path)) for path in (saved, database))
        for table in ["kernels", "transfers", *["api_calls"] * (report != "cuda_gpu_trace")]:
            mine, expected = (
                getattr(result, table).set_index("name")["total_ns"] for result in (printed, exact)
            )
            assert mine.to_dict() == expected.to_dict()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A real .nsys-rep, of a program with no GPU work."""
    directory = tmp_path_factory.mktemp("report")
    run_nsys(
        "profile",
        "-o",
        "real",
        "-t",
        "nvtx",
        "-s",
        "none",
        "--cpuctxsw=none",
        "sleep",
        "0.2",
        directory=directory,
    )
    if not (directory / "real.nsys-rep").exists():
        importer = next(Path(require_tool("nsys")).parent.parent.glob("*/QdstrmImporter"))
        subprocess.run(
            [importer, "-i", "real.qdstrm"], cwd=directory, capture_output=True, check=True
        )
    return directory / "real.nsys-rep"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NSYSAN_CACHE_DIR", str(tmp_path / "cache 100%"))
    return tmp_path / "cache 100%" / "exports"


def test_a_report_is_exported_into_the_cache_once(report, cache, tmp_path, monkeypatch):
    (tmp_path / "inputs").mkdir()
    copy = shutil.copyfile(report, tmp_path / "inputs" / "no extension")
    assert nsysan.load(copy).metadata.duration_ns > 200_000_000
    assert (list(copy.parent.iterdir()), len(list(cache.iterdir()))) == ([copy], 1)
    monkeypatch.setattr(nsys_report, "find_tool", lambda name: pytest.fail("exported again"))
    assert nsysan.load(copy).path == str(copy)


def test_the_cache_is_bounded_and_can_be_turned_off(report, cache, monkeypatch):
    cache.mkdir(parents=True)
    (cache / f"{1:032x}.sqlite").write_bytes(b"x" * 100)
    monkeypatch.setenv("NSYSAN_CACHE_GB", "1e-06")
    nsysan.load(report)
    [cached] = cache.iterdir()
    assert cached.stat().st_size > 100
    cached.unlink()
    monkeypatch.setenv("NSYSAN_CACHE_DIR", "off")
    assert nsysan.load(report).profiler_overhead.columns[0] == "start_ns"
    assert not list(cache.iterdir())


def test_a_failed_export_leaves_nothing_behind(run, report, cache, tmp_path):
    (tmp_path / "cut.nsys-rep").write_bytes(report.read_bytes()[:2000])
    run("nsysan", "utilization", tmp_path / "cut.nsys-rep").assert_fails(2, "could not export")
    assert not list(cache.iterdir())


def test_without_nsys_the_message_gives_the_export_command(run, tmp_path, monkeypatch, cache):
    monkeypatch.setattr(nsys_report, "find_tool", lambda name: None)
    path = tmp_path / "a b.nsys-rep"
    path.write_bytes(b"NVIDIA Tegra Profiler Report 1")
    run("nsysan", "utilization", path).assert_fails(2, f"nsys export --type sqlite '{path}'")


@pytest.mark.parametrize("option", ["--ts-normalize=true", "--ts-shift=5000000000"])
def test_shifted_timestamps_count_from_the_captures_start(report, tmp_path, option):
    run_nsys("export", "--type=sqlite", option, "-o", "moved.sqlite", report, directory=tmp_path)
    moved, plain = (
        nsysan.load(path).profiler_overhead for path in (tmp_path / "moved.sqlite", report)
    )
    assert len(plain)
    pd.testing.assert_frame_equal(moved, plain)
