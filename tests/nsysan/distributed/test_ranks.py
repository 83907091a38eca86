import os
import subprocess
import sys
from pathlib import Path

import pytest

import nsysan
from nsysan.distributed import tasks as jobs
from nsysan.distributed.tasks import run_in_processes
from nsysan.importers.discovery import find_profiles
from tests.resources import get_shared_path, require_package
from tests.support.builder import MS, NsysTrace, list_warning_codes
from tests.sweeps import select_size

pytestmark = pytest.mark.slow


def write_ranks(directory, count, slow=3):
    """Each rank computes, then waits in a collective for the slow one. Their clocks differ."""
    directory.mkdir(exist_ok=True)
    for rank in range(count):
        trace, start = NsysTrace(directory), rank * 1000 * MS
        computed = start + (90 if rank == slow else 60) * MS + rank
        trace.add_kernel(start, computed, launch=(start, start + 1))
        trace.add_kernel(
            computed - 5 * MS,
            start + 100 * MS,
            "ncclDevKernel_AllReduce",
            launch=(start + 2, start + 3),
            stream=8,
        )
        if rank % 2:  # A stray copy on another GPU, as frameworks make.
            trace.add_copy(start, start + 2000, device=1)
        trace.save(f"rank{rank}.sqlite")
    return directory


def test_the_rank_that_the_others_wait_for_is_the_straggler(run, tmp_path, real_workers):
    directory = write_ranks(tmp_path / "job", select_size(6, 11))
    (directory / "rank4.sqlite").write_bytes(b"SQLite format 3\0")
    (directory / "notes.txt").write_text("not a profile")
    result = run(
        "nsysan", "report", directory, "-o", tmp_path / "page.html", "--format", "json"
    ).json
    devices = {
        Path(device["input"]).stem: device for device in result["devices"] if not device["minor"]
    }
    assert list(devices) == [f"rank{n}" for n in range(select_size(6, 11)) if n != 4]
    assert [name for name, device in devices.items() if device["straggler"]] == ["rank3"]
    assert [devices["rank0"][f"communication_{part}_ns"] for part in ("exposed", "overlapped")] == [
        40 * MS,
        5 * MS,
    ]
    assert [Path(row["input"]).stem for row in result["missing"]] == ["rank4"]
    assert result["findings"][0]["code"] == "exposed_communication"
    assert "rank3.sqlite straggles" in (tmp_path / "page.html").read_text("utf-8")


def test_a_report_and_its_export_are_one_rank(tmp_path):
    for name in ("a.nsys-rep", "a.sqlite", "a.sqlite.gz", "b.nsys-rep", "[c].sqlite"):
        (tmp_path / name).touch()
    for given in (tmp_path, tmp_path / "*"):
        assert [Path(path).name for path in find_profiles([given])] == [
            "[c].sqlite",
            "a.sqlite",
            "b.nsys-rep",
        ]
    assert find_profiles([tmp_path / "[c].sqlite"]) == [str(tmp_path / "[c].sqlite")]


def test_if_no_rank_can_be_read_that_is_an_error(run, tmp_path):
    run("nsysan", "utilization", tmp_path / "a", tmp_path / "b").assert_fails(2, "no such file")


def test_two_nccl_ranks_show_their_communication():
    result = nsysan.ranks([get_shared_path(f"public/nvprof/v22_nccl_rank{n}.nvvp") for n in (0, 1)])
    assert result.devices["communication_ns"].iloc[0] == 3_923_215
    assert (result.devices["communication_ns"] > 0).all()
    assert result.collectives["rank_count"].tolist() == [2]


def exit_on_poison(path):
    return os._exit(9) if path == "poison" else path


def test_a_local_worker_that_dies_loses_only_its_own_profile():
    paths = ["a", "poison", "b", "c"]
    assert dict(run_in_processes(exit_on_poison, paths, 1)) == {0: "a", 2: "b", 3: "c"}


@pytest.fixture
def cluster(tmp_path):
    """A real scheduler with two worker processes, on this machine only."""
    distributed = require_package("distributed")
    started = []

    def start_worker(*arguments):
        common = [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            "address.json",
        ]
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *common],
                cwd=tmp_path,
                stderr=subprocess.DEVNULL,
            )
        )
        return started[-1]

    try:
        start_worker("scheduler", "--port", "0")
        workers = [start_worker("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(
            scheduler_file=tmp_path / "address.json", timeout=90, set_as_default=False
        ) as client:
            client.wait_for_workers(2, timeout=90)
            yield client, workers
    finally:
        for process in started:
            process.kill()
            process.wait()


def test_a_cluster_gives_the_same_json_also_when_a_worker_is_stopped(
    run, tmp_path, cluster, monkeypatch
):
    (client, workers), count, midway = cluster, select_size(6, 64), select_size(2, 10)
    command = ["utilization", write_ranks(tmp_path / "job", count), "--format", "json"]
    local = run("nsysan", *command).json
    assert len({device["input"] for device in local["devices"]}) == count
    assert run("nsysan", *command, "--scheduler", client.scheduler.address).json == local

    def stop_a_worker_midway(activity):
        if workers[0].poll() is None and activity.startswith(f"Analysed {midway} "):
            workers[0].kill()
            workers[0].wait()

    monkeypatch.setattr(jobs, "report_progress", stop_a_worker_midway)
    assert run("nsysan", *command, "--scheduler", client.scheduler.address).json == local
    assert workers[0].poll() is not None

    monkeypatch.setattr("nsysan.distributed.tasks.WORKER_TIMEOUT_S", 2)
    workers.pop(0)
    partial = nsysan.ranks(tmp_path / "job", scheduler=client.scheduler.address)
    assert partial.devices["input"].nunique() >= midway
    assert partial.devices["input"].nunique() + len(partial.missing) == count
    assert "missing_ranks" in list_warning_codes(partial)
