"""Job file layouts: several profiler cycles, merged traces, and sends between stages."""

import json
import random

import pytest

import nsysan
from nscommon.errors import ProfileError
from nsysan.analyses.ranks import reading
from tests.support import small_traces as small
from tests.support.builder import MS, US, NsysTrace, list_warning_codes


@pytest.fixture(autouse=True)
def without_processes(monkeypatch):
    def run_sequentially(task, paths, *_):
        return [task(nsysan.load(path)) for path in paths]

    monkeypatch.setattr(reading, "map_profiles", run_sequentially)


def assert_rank_2_of_4_is_late(result):
    assert result.ranks["rank"].tolist() == [0, 1, 2, 3]
    late = result.late_rank
    assert (late.rank, late.range) == (2, "load")
    assert late.late_ns_per_step == pytest.approx(6 * MS, rel=0.03)


@pytest.mark.parametrize("absent", [None, "node_5101_1700000001", "node_5100_1700000000"])
@pytest.mark.sweep(1)
def test_two_cycles_of_four_ranks_are_four_ranks(tmp_path, absent):
    small.write_two_cycles(tmp_path)
    (tmp_path / f"{absent}.json").unlink(missing_ok=True)
    result = nsysan.ranks(tmp_path)
    assert_rank_2_of_4_is_late(result)
    assert list_warning_codes(result) == ["other_cycles"]


def test_an_exported_timeline_in_the_directory_is_not_a_rank(tmp_path):
    small.write_two_cycles(tmp_path, cycles=1)
    nsysan.timeline([tmp_path], tmp_path / "all.json.gz")
    assert_rank_2_of_4_is_late(nsysan.ranks(tmp_path))
    assert_rank_2_of_4_is_late(nsysan.ranks(list(tmp_path.iterdir())))


@pytest.mark.parametrize("by_time", [False, True])
def test_ranks_merged_into_one_file_are_separated(tmp_path, by_time):
    path = small.write_merged_ranks(tmp_path / "merged")
    if by_time:
        trace = json.loads(path.read_text())
        trace["traceEvents"].sort(key=lambda event: event["ts"])
        path.write_text(json.dumps(trace))
    result = nsysan.ranks([path])
    assert_rank_2_of_4_is_late(result)
    assert not list_warning_codes(result)


def test_joined_ranks_that_share_one_track_are_refused(tmp_path):
    path = small.write_merged_ranks(tmp_path / "merged")
    trace = json.loads(path.read_text())
    for event in trace["traceEvents"]:
        if event["cat"] == "kernel":
            event["pid"] = event["args"]["device"] = 0
    path.write_text(json.dumps(trace))
    with pytest.raises(ProfileError, match="each rank's own trace"):
        nsysan.load(path)


def test_every_send_in_a_subgroup_matches_its_receive(tmp_path):
    result = nsysan.ranks(small.write_subgroup_sends(tmp_path))
    assert result.ranks["unmatched_ns"].tolist() == [0] * 4
    assert result.collectives["rank_count"].value_counts().to_dict() == {2: 24, 4: 12}


@pytest.mark.parametrize("from_the_start", [True, False])
def test_the_nccl_payload_distinguishes_pairs_that_end_together(tmp_path, from_the_start):
    """Ranks 0 and 1 send to 2 and 3. A receiver waits 2 ms or 1 ms for its own sender."""
    paths, peers = [], [2, 3, 0, 1]
    for rank, arrives in enumerate([3 * MS, 2 * MS, MS, MS]):
        trace, jitter = NsysTrace(tmp_path), random.Random(0)
        group = {"NCCL communicator ID": 77}
        made = json.dumps(group | {"No. of ranks": 4, "Rank": rank})
        if from_the_start:
            trace.add_range("ncclCommInitRank", 1, 2, jsonText=made)
        for step in range(8):
            at = step * 20 * MS + jitter.randrange(3 * MS)
            trace.add_kernel(at + 9 * US, at + arrives, "gemm", launch=(at + US, at + 2 * US))
            for name, kernel, start, end, payload in [
                ("ncclSend" if rank < 2 else "ncclRecv", "SendRecv", arrives, 4 * MS, True),
                ("ncclAllReduce", "AllReduce", 5 * MS, 6 * MS, False),
            ]:
                start, peer = at + start, {"Peer rank": peers[rank]} if payload else {}
                trace.add_range(name, start - 9 * US, start, jsonText=json.dumps(group | peer))
                launch = (start - 8 * US, start - US)
                trace.add_kernel(start, at + end, f"ncclDevKernel_{kernel}", launch=launch)
        paths.append(trace.save(f"rank{rank}.sqlite"))
    assert nsysan.ranks(paths).ranks["wait_ns"].tolist() == [0, 0, 16 * MS, 8 * MS]
