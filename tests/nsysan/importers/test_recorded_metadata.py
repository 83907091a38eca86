"""What an export records beside the timeline: memory, MPI, ranks, and how the capture began."""

import pytest

import nsysan
from nscommon.profile import RecordedRank
from tests.resources import get_fixture_path, get_shared_path
from tests.support.builder import CUPTI, encode_global_id, get_single_row


def test_a_free_counts_against_its_allocation(trace):
    block = {
        "globalPid": encode_global_id(1),
        "deviceId": 0,
        "bytes": 4096,
        "memKind": 2,
        "address": 64,
    }
    trace.add("CUDA_GPU_MEMORY_USAGE_EVENTS", start=0, memoryOperationType=0, **block)
    trace.add("CUDA_GPU_MEMORY_USAGE_EVENTS", start=9, memoryOperationType=1, **block)
    memory = trace.load().frame("memory", "timestamp_ns", "bytes", "kind", "device")
    assert memory.to_numpy().tolist() == [[0, 4096, "device", 0], [9, -4096, "device", 0]]


def test_mpi_calls_come_from_all_of_its_tables(trace):
    thread = {"globalTid": encode_global_id(1, 2)}
    trace.add(
        "MPI_P2P_EVENTS", start=1, end=2, textId=trace.intern_string("MPI_Send"), size=8, **thread
    )
    trace.add(
        "MPI_START_WAIT_EVENTS", start=3, end=9, textId=trace.intern_string("MPI_Wait"), **thread
    )
    trace.add("MPI_RANKS", rank=5, **thread)
    profile = trace.load()
    calls = profile.frame("mpi_calls", "name", "duration_ns", "tid", "bytes").fillna({"bytes": -1})
    assert calls.to_numpy().tolist() == [["MPI_Send", 1, 2, 8], ["MPI_Wait", 6, 2, -1]]
    assert profile.metadata.ranks == {1: RecordedRank(5)}


def test_a_call_keeps_its_return_value_and_a_callback_its_stream(trace):
    trace.add_call("cudaEventQuery", 1, 2, returnValue=600)
    columns = {"globalPid": encode_global_id(1), "deviceId": 0, "contextId": 3, "streamId": 7}
    trace.add(CUPTI + "GRAPH_HOST_NODE_AND_HOST_LAUNCH", start=4, end=9, **columns)
    profile = trace.load()
    assert get_single_row(profile.api_calls)["return_value"] == 600
    callbacks = profile.frame("host_callbacks", "duration_ns", "stream", "context")
    assert callbacks.to_numpy().tolist() == [[5, 7, 3]]


def test_nccls_payload_gives_the_size_and_the_communicator(trace):
    payload = f'{{"NCCL communicator ID":{2**64 - 1},"Message size [bytes]":4096}}'
    trace.add_range("ncclAllReduce", 1, 2, jsonText=payload)
    trace.add_range("other", 3, 4, jsonText="not JSON")
    ranges = trace.load().frame("ranges", "message_bytes", "communicator")
    assert ranges.dropna().to_numpy().tolist() == [[4096, "f" * 16]]


@pytest.mark.parametrize(
    ("environment", "workers", "ranks"),
    [
        ("TOKEN=secret;SLURM_PROCID=1;SLURM_NTASKS=4", [1], {1: RecordedRank(1, 4)}),
        ("SLURM_PROCID=1;LOCAL_RANK=2;RANK=6;WORLD_SIZE=8;", [1], {1: RecordedRank(6, 8)}),
        ("LOCAL_RANK=2;TOKEN=secret", [1], {}),
        ("SLURM_PROCID=1", [1, 2], {}),
    ],
)
def test_the_launchers_rank_is_given_to_a_lone_worker(trace, environment, workers, ranks):
    trace.add("TARGET_INFO_SYSTEM_ENV", name="DeviceEnvironment", value=environment)
    for pid in workers:
        trace.add_stream(7, "default", pid)
    metadata = trace.load().metadata
    assert metadata.ranks == ranks
    assert "secret" not in repr(metadata)


@pytest.mark.parametrize(("name", "mid_run"), [("capture_range", True), ("first_launch", False)])
def test_a_capture_range_is_known_to_begin_mid_run(name, mid_run):
    assert nsysan.load(get_fixture_path(name)).metadata.began_mid_run is mid_run


def test_two_nodes_stored_start_times_are_151_ms_apart():
    first, later = (
        nsysan.load(get_shared_path(f"public/jobs/allgather_2nodes_rank{n}.sqlite.xz")).metadata
        for n in (0, 4)
    )
    assert round((later.start_epoch_ns - first.start_epoch_ns) / 1e6) == 151


def test_migrations_keep_their_cause():
    profile = nsysan.load(get_shared_path("public/jobs/managed_memory_on_demand.sqlite.xz"))
    to_gpu = profile.transfers.query("direction == 'Unified Host-to-Device'")
    assert to_gpu["migration_cause"].isin(["page_fault", "speculative_prefetch"]).sum() == 24_576
