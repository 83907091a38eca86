"""Matching collectives across ranks, and splitting them into wait and transfer."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nsysan
from nsysan.distributed.collectives import parse_collective_type
from tests.resources import get_shared_path
from tests.support.builder import MS, US, NsysTrace, get_single_row, list_warning_codes
from tests.support.kineto_builder import Kineto
from tests.support.simulated_job import (
    BUCKET_BYTES,
    analyze_ranks,
    delay_rank,
    simulate_and_analyze,
)
from tests.sweeps import select_size

pytestmark = pytest.mark.slow


def analyze_public_job(*names):
    return analyze_ranks(get_shared_path(f"public/{name}") for name in names)


def test_most_of_a_real_all_gather_is_waiting_and_a_late_profiler_is_no_straggler():
    result = analyze_public_job(*(f"jobs/allgather_2nodes_rank{rank}.sqlite.xz" for rank in (0, 4)))
    assert result.ranks["wait_ns"].tolist() == pytest.approx([167 * MS, 0], abs=200 * US)
    assert result.ranks["transfer_ns"].tolist() == pytest.approx([19.11 * MS] * 2, abs=200 * US)
    assert result.job.clock_error_ns == pytest.approx(113 * US, abs=US)
    assert result.late_rank is None
    assert not result.devices["straggler"].any()
    assert "no compute to overlap" in result.findings[0].evidence


def test_two_real_ranks_in_one_file_have_their_own_figures():
    result = analyze_public_job("jobs/ddp_2gpu_one_file.sqlite.xz")
    ranks = result.ranks
    assert ranks[["rank", "pid", "device"]].to_numpy().tolist() == [[0, 13096, 0], [1, 13097, 1]]
    assert (ranks["busy_ns"] / MS).round(2).tolist() == [237.43, 73.71]
    assert (ranks["exposed_ns"] / MS).round(2).tolist() == [197.11, 32.23]
    assert len(result.collectives) == 230
    assert result.collectives["bytes"].max() == 15_360_000


def test_all_collectives_of_eight_real_ranks_match():
    result = analyze_public_job(
        *(f"kineto/dlrm_8ranks_2023/rank{rank}.json.gz" for rank in range(8))
    )
    assert result.collectives["rank_count"].tolist() == [8] * 8
    assert result.collectives["operation"].value_counts().to_dict() == {
        "all_to_all": 5,
        "all_reduce": 3,
    }
    assert result.late_rank is None


def test_two_real_ranks_of_many_say_what_is_missing():
    result = analyze_public_job(
        *(f"kineto/sampled_2of128_2023/rank{rank}.json.gz" for rank in range(2))
    )
    assert {"partial_job", "unmatched_collectives"} <= set(list_warning_codes(result))


@settings(max_examples=select_size(2, 12), phases=[Phase.generate])
@given(
    shape=st.sampled_from([(2, 1), (4, 2), (6, 2), (6, 3), (4, 4)]),
    named=st.booleans(),
    errors=st.lists(st.integers(-9_000 * MS, 9_000 * MS), min_size=6, max_size=6),
    drift=st.sampled_from([0, 5e-5]),
    seed=st.integers(0, 99),
)
def test_wait_and_transfer_match_the_simulation_for_any_groups_and_clocks(
    tmp_path_factory, shape, named, errors, drift, seed
):
    truth, result = simulate_and_analyze(
        tmp_path_factory.mktemp("job"),
        ranks=shape[0],
        tensor=shape[1],
        layers=2,
        noise=0.1,
        end_noise_ns=2 * US,
        names_communicators=named,
        clock_error_ns=dict(enumerate(errors)),
        drift={1: drift},
        seed=seed,
    )
    ranks = result.ranks
    assert len(result.collectives) == truth.collectives
    assert ranks["wait_ns"].tolist() == pytest.approx(list(truth.wait_ns), abs=150 * US)
    assert ranks["transfer_ns"].tolist() == pytest.approx(list(truth.transfer_ns), abs=150 * US)
    parts = ranks[["wait_ns", "transfer_ns", "unmatched_ns"]].sum(axis=1)
    assert parts.tolist() == ranks["collective_ns"].tolist()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_captures_that_begin_at_different_steps_match_what_they_share(tmp_path, has_ranges):
    plan = {"first_step": {0: 1, 2: 3}, "clock_error_ns": {2: 4_000 * MS}, "has_ranges": has_ranges}
    result = simulate_and_analyze(
        tmp_path, ranks=3, noise=0.03, host_delay=delay_rank(1, 5 * MS), **plan
    )[1]
    assert result.collectives["rank_count"].tolist() == [3] * 7 * 3
    assert result.ranks["clock_correction_ns"][2] == pytest.approx(-4_000 * MS, abs=US)
    assert (result.ranks["unmatched_ns"] > 0).tolist() == [True, True, False]
    assert "unmatched_collectives" in list_warning_codes(result)


@pytest.mark.parametrize(
    "plan",
    [
        {"tensor": 2, "one_stream": True},
        {
            "ranks": 2,
            "tensor": 2,
            "layers": 10,
            "steps": 40,
            "kernel_ns": 100 * US,
            "drift": {1: 1e-4},
        },
    ],
    ids=["two groups on one stream", "a drift of many collectives"],
)
def test_hard_cases_for_matching(tmp_path, plan):
    delay = {"host_delay": lambda rank, step: (200 + rank) * MS, "clock_error_ns": {1: 900 * MS}}
    truth, result = simulate_and_analyze(tmp_path, noise=0.1, end_noise_ns=2 * US, **delay, **plan)
    assert len(result.collectives) >= 0.95 * truth.collectives
    assert result.ranks["wait_ns"].tolist() == pytest.approx(list(truth.wait_ns), abs=MS)


def test_bandwidth_counts_the_transfer_alone_and_the_whole_group(tmp_path):
    plan = {"names_communicators": True, "host_delay": delay_rank(1, 9 * MS), "absent": (2,)}
    result = simulate_and_analyze(tmp_path, **plan)[1]
    row = get_single_row(result.job.collective_types)
    assert (row["rank_count"], row["group_size"], row["median_bytes"]) == (3, 4, BUCKET_BYTES)
    assert row["algorithm_bytes_per_second"] == pytest.approx(25e9, rel=1e-3)
    assert row["bus_bytes_per_second"] == pytest.approx(25e9 * 2 * 3 / 4, rel=1e-3)
    assert result.ranks["rank"].tolist() == [0, 1, 3]


def write_pytorch_rank(rank, size):
    return Kineto(distributedInfo={"rank": rank, "world_size": size}, baseTimeNanoseconds=10**18)


def build_collective_note(name, size, elements_in, elements_out, **more):
    return {
        "Collective name": name,
        "In msg nelems": elements_in,
        "Out msg nelems": elements_out,
        "dtype": "Float",
        "Group size": size,
        "Process Group Name": "0",
        "Process Group Ranks": str(list(range(size))),
        **more,
    }


@pytest.mark.parametrize(
    ("name", "elements", "factor"),
    [
        ("allreduce", (4000, 4000), 1.5),
        ("_allgather_base", (1000, 4000), 0.75),
        ("_reduce_scatter_base", (4000, 1000), 0.75),
        ("all_to_allv", (4000, 4000), 0.75),
        ("broadcast", (4000, 4000), 1),
    ],
)
@pytest.mark.sweep(2)
def test_bus_bandwidth_is_that_of_nccl_tests(tmp_path, name, elements, factor):
    paths = []
    for rank in range(4):
        trace = write_pytorch_rank(rank, 4)
        arguments = build_collective_note(name, 4, *elements)
        trace.add_kernel("ncclDevKernel_Generic", 100 + 100 * rank, 416, at=1, **arguments)
        paths.append(trace.save(tmp_path, f"{rank}.json"))
    row = get_single_row(analyze_ranks(paths).collectives)
    assert (row["bytes"], row["transfer_ns"], row["last_rank"]) == (16_000, 16 * US, 3)
    assert row["bus_bytes_per_second"] == pytest.approx(factor * 1e9)


@pytest.mark.parametrize("with_peers", [True, False])
def test_the_sends_of_a_pipeline_match_their_receives(tmp_path, with_peers):
    traces = [write_pytorch_rank(rank, 3) for rank in range(3)]
    for batch in range(6):
        for sender in range(2):
            sent = 1000 + 3000 * batch + 17 * batch**2 + 1000 * sender
            for rank, name, start, peer in (
                (sender, "send", sent, {"Dst Rank": sender + 1}),
                (sender + 1, "recv", sent - 300, {"Src Rank": sender}),
            ):
                arguments = build_collective_note(name, 3, 100, 100, **peer) if with_peers else {}
                traces[rank].add_kernel(
                    "ncclDevKernel_SendRecv", start, sent + 50, start - 5, **arguments
                )
    result = analyze_ranks(trace.save(tmp_path, f"{n}.json") for n, trace in enumerate(traces))
    assert result.collectives["rank_count"].tolist() == [2] * 12
    assert result.ranks["wait_ns"].tolist() == [0, 1800 * US, 1800 * US]


def test_broadcasts_are_matched_by_order_and_not_by_their_ends(trace):
    """The root is one broadcast ahead, so its second ends together with the other's first."""
    for pid, broadcasts in ((1, [(20, 30), (31, 41)]), (2, [(35, 41), (42, 50)])):
        for start, end in [(0, 10), (60, 70)]:
            trace.add_kernel(start * MS, end * MS, "ncclDevKernel_AllReduce", pid=pid)
        for start, end in broadcasts:
            trace.add_kernel(start * MS, end * MS, "ncclDevKernel_Broadcast", pid=pid)
    result = analyze_ranks([trace.save()])
    assert result.collectives["start_ns"].tolist() == [0, 20 * MS, 31 * MS, 60 * MS]
    assert result.ranks["unmatched_ns"].tolist() == [0, 0]


def write_exchanging_ranks(directory, names):
    """Rank 1 computes 25 ms longer in each step of 50 ms."""
    for rank in range(4):
        trace = NsysTrace(directory)
        for step in range(10):
            start, work = (100 + 50 * step) * MS, (45 if rank == 1 else 20) * MS
            for first, last, name in ((0, work, "gemm"), (work, 50 * MS, names[step % len(names)])):
                at = start + first
                trace.add_kernel(at, start + last, name, launch=(at - 6 * US, at - US))
        yield trace.save(f"rank{rank}.sqlite")


@pytest.mark.parametrize(
    "names",
    [
        [
            "void vllm::cross_device_reduce_2stage<__half, 4>(int)",
            "void deep_ep::intranode::dispatch<4, 768>(int)",
        ],
        ["void tensorrt_llm::kernels::twoShotAllReduceKernel<half, 4>(int)"],
        ["rccl_main_kernel(ncclDevComm*)", "mscclKernel_Sum_float_LL(int)"],
        ["void nvshmemi_barrier_on_stream_kernel(int)"],
    ],
)
@pytest.mark.sweep(1)
def test_other_libraries_collectives_count_too(tmp_path, names):
    result = analyze_ranks(write_exchanging_ranks(tmp_path, names))
    exposed = [300 * MS, 50 * MS, 300 * MS, 300 * MS]
    assert result.ranks["exposed_ns"].tolist() == exposed
    assert result.devices["collective_exposed_ns"].tolist() == exposed
    assert not result.devices["communication_ns"].any()  # This released column is NCCL's.
    assert (result.late_rank.rank, result.late_rank.late_ns_per_step) == (1, 25 * MS)


def test_the_user_can_name_further_collectives(run, tmp_path):
    command = ["nsysan", "ranks", *write_exchanging_ranks(tmp_path, ["void swap_halos<3>(int)"])]
    assert "--collective PATTERN" in run(*command).out
    result = run(*command, "--collective", "swap_*", "--format", "json").json
    assert result["late_rank"]["rank"] == 1
    run(*command, "--collective", "swop_halos").assert_fails(2, "swap_halos")


def test_one_process_on_two_gpus_is_two_ranks_and_a_helper_process_is_none(trace):
    trace.add_gpu(1)
    for device, start in enumerate([10 * MS, 14 * MS]):
        trace.add_kernel(0, start, device=device)
        trace.add_kernel(start, 15 * MS, "my_exchange", device=device)
    trace.add_kernel(0, 15 * MS, "decode", pid=2)
    ranks = nsysan.ranks(trace.save(), collectives=["my_exchange"]).ranks
    assert ranks[["rank", "pid", "device"]].to_numpy().tolist() == [[0, 1, 0], [1, 1, 1]]
    assert ranks["wait_ns"].tolist() == [4 * MS, 0]


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL(ncclDevComm*)", "reduce_scatter"),
        ("ncclKernel_Reduce_RING_LL_Sum_float(ncclWork)", "reduce"),
        ("nccl:_all_gather_base", "all_gather"),
        ("nccl:all_reduce_barrier", "barrier"),
        ("void deep_ep::internode_ll::combine<7168>(void*, int recv_count)", "all_to_all"),
        ("MPI_Waitall", "send_recv"),
        ("ncclDevKernel_Generic_4(ncclDevKernelArgsStorage<4096ul>)", "other"),
    ],
)
def test_the_collective_type_is_parsed_from_the_name(name, operation):
    assert parse_collective_type(name) == operation


def test_totals_over_ranks_include_a_kernel_that_is_small_on_each(tmp_path):
    paths = []
    for rank in range(3):
        trace = NsysTrace(tmp_path)
        for n in range(60):
            trace.add_kernel(n * MS, n * MS + 500, f"only_on_{rank}_{n}")
        trace.add_kernel(70 * MS, 70 * MS + 400, "everywhere")
        paths.append(trace.save(f"rank{rank}.sqlite"))
    kernels = analyze_ranks(paths).kernels
    assert kernels.iloc[0].tolist() == ["everywhere", 3, 1200]
    assert kernels["total_ns"].sum() == 3 * (60 * 500 + 400)
