import pytest

import nsysan
from nsysan.model.host.waits import WaitTarget, classify_call_waits
from tests.nsysan.analyses.test_idle import compute_causes
from tests.resources import get_shared_path
from tests.support.builder import DEVICE, MS, PAGEABLE, PINNED, US, encode_global_id


@pytest.fixture(params=["corners", "corners_all_apis"])
def corners(request):
    return nsysan.load(get_shared_path(f"profiles/nsys/{request.param}.sqlite"))


def test_the_async_copy_blocked_and_the_plain_one_did_not(corners):
    calls = nsysan.launches(corners).calls.set_index("name")
    assert calls.loc[["cudaMemcpyAsync", "cudaMemcpy"], "blocking"].tolist() == [True, False]


def test_a_callback_that_blocks_the_stream_is_not_launch_latency(corners):
    actual = compute_causes(corners, "nvtx:host_callback")
    assert actual["host_callback"] == pytest.approx(30 * MS, rel=0.02)
    assert actual.get("launch_latency", 0) < 20 * US


@pytest.mark.parametrize(
    ("api", "source", "to", "returns_ns", "expected"),
    [
        ("cudaMemcpyAsync", DEVICE, PAGEABLE, 1100, WaitTarget.COPY),
        ("cudaMemcpyAsync", DEVICE, PINNED, 1100, WaitTarget.NOTHING),
        ("cudaMemcpyAsync", PAGEABLE, DEVICE, 1005, WaitTarget.COPY),
        ("cudaMemcpyAsync", PAGEABLE, DEVICE, 30, WaitTarget.NOTHING),
        ("cudaMemcpy", DEVICE, DEVICE, 30, WaitTarget.NOTHING),
        ("cuMemcpyDtoD_v2", DEVICE, DEVICE, 30, WaitTarget.NOTHING),
        ("cudaMemcpy", DEVICE, PINNED, 1100, WaitTarget.COPY),
        ("cudaMemcpy", PINNED, DEVICE, 1100, WaitTarget.COPY),
    ],
)
def test_whether_a_copy_blocks_depends_on_its_memory_kind_not_its_name(
    trace, api, source, to, returns_ns, expected
):
    trace.add_kernel(10, 1000, launch=(0, 5))
    trace.add_copy(1000, 1010, source=source, to=to, api=api, launch=(20, returns_ns))
    assert classify_call_waits(trace.load()).tolist() == [WaitTarget.NOTHING, expected]


def test_each_synchronization_has_its_wait_target(trace):
    expected = {
        "cudaStreamSynchronize_ptsz": WaitTarget.STREAM,
        "cuCtxSynchronize": WaitTarget.DEVICE,
        "hipEventSynchronize": WaitTarget.EVENT,
        "cudaFree": WaitTarget.DEVICE,
        "cudaFreeAsync": WaitTarget.NOTHING,
        "cudaStreamWaitEvent": WaitTarget.NOTHING,
    }
    for at, name in enumerate(expected):
        trace.add_call(name, 10 * at, 10 * at + 5)
    assert classify_call_waits(trace.load()).tolist() == list(expected.values())


def test_a_synchronization_behind_a_callback_waits_for_the_callback(trace):
    trace.add_kernel(10, 100, launch=(0, 5))
    trace.add_call("cudaStreamAddCallback", 6, 8)
    trace.add_call("cudaStreamSynchronize", 9, 900)
    trace.add_kernel(1000, 1100, launch=(990, 1000))
    trace.add_kernel(1200, 1300, launch=(1001, 1005))
    assert compute_causes(trace.load()) == {
        "host_callback": 800,
        "host_code": 90,
        "launch_call": 10,
        "launch_latency": 100,
    }


@pytest.mark.parametrize("form", ["MPI_START_WAIT_EVENTS", "MPI_COLLECTIVES_EVENTS", "NVTX"])
def test_time_in_mpi_is_not_host_code(trace, form):
    trace.add_kernel(10, 100, launch=(0, 10))
    trace.add_kernel(1000, 1100, launch=(990, 1000))
    trace.add_call("cuStreamSynchronize", 200, 300)
    if form == "NVTX":
        trace.add_range("MPI", 0, None, domain=3, kind=75)
        trace.add_range("MPI_Waitall", 100, 900, domain=3)
    else:
        text = trace.intern_string("MPI_Waitall")
        trace.add(form, start=100, end=900, globalTid=encode_global_id(1, 1), textId=text)
    assert compute_causes(trace.load()) == {"mpi": 800, "host_code": 90, "launch_call": 10}


def test_a_real_mpi_job_with_ranges_for_calls():
    profile = nsysan.load(get_shared_path("public/jobs/mpi_saxpy_rank0.sqlite.xz"))
    ranges = profile.ranges
    between = ranges[ranges["start_ns"].between(887_857_742, 1_985_185_585)]
    assert (
        compute_causes(profile)["mpi"]
        == between.loc[between["domain"] == "MPI", "duration_ns"].sum()
    )
