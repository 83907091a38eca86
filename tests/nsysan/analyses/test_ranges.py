import sqlite3
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nsysan.model.host import projection
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.host.nvtx import derive_series_names, get_nvtx_ranges
from nsysan.model.intervals import expand_slices
from tests.resources import get_fixture_path, get_shared_path
from tests.support.builder import NsysTrace, get_single_row, list_warning_codes


def test_colliding_ids_of_two_processes_stay_apart():
    ranges = nsysan.ranges(nsysan.load(get_fixture_path("processes"))).ranges
    assert ranges.set_index("name")["kernel_ns"].to_dict() == {
        "parent_a": 2_519_453,
        "parent_b": 5_012_820,
        "child_a": 7_519_143,
        "child_b": 10_013_023,
    }


@pytest.mark.slow
def test_the_backward_threads_kernels_belong_to_backward():
    profile = nsysan.load(get_fixture_path("train_base_1"))
    result = nsysan.ranges(profile)
    actual = {row.name: (row.kernel_count, row.kernel_ns) for row in result.ranges.itertuples()}
    assert actual["forward"] == (3_480, 233_590_229)
    assert actual["backward"] == (6_360, 378_906_787)
    assert actual["optimizer"] == (960, 44_841_811)
    assert result.tree[["depth", "name", "count"]].head(2).to_numpy().tolist() == [
        [0, "step N", 30],
        [1, "load_batch", 30],
    ]
    same_thread_ranges = nsysan.ranges(profile, same_thread=True).ranges.set_index("name")
    assert same_thread_ranges.loc["backward", "kernel_count"] == 30


owner = st.tuples(st.sampled_from([1, 2]), st.sampled_from([1, 2, 3]))


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(owner, st.integers(0, 1), st.integers(1, 60), st.integers(0, 50)),
        min_size=1,
        max_size=8,
    ),
    st.lists(
        st.tuples(owner, st.integers(1, 100), st.integers(0, 30), st.integers(0, 20)),
        min_size=1,
        max_size=10,
    ),
    st.booleans(),
)
def test_projection_matches_a_brute_force_reference(
    tmp_path_factory, ranges, launches, same_thread
):
    trace = NsysTrace(tmp_path_factory.mktemp("trace"))
    trace.add("ANALYSIS_DETAILS", duration=200)
    for name, ((pid, tid), domain, start, length) in zip("abcdefgh", ranges, strict=False):
        trace.add_range(name, start, start + length, pid, tid, domain, kind=60)
    # Every thread launches on the one stream, so each may be working for another.
    launches = [*launches, *(((p, t), 150, 0, 1) for p in (1, 2) for t in (1, 2, 3))]
    for (pid, tid), time, delay, length in launches:
        trace.add_kernel(
            time + delay, time + delay + length, launch=(time, time + 1), pid=pid, tid=tid
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(projection, "_PAIR_BATCH_SIZE", 3)
        actual = nsysan.ranges(trace.load(shuffle=1), same_thread=same_thread).ranges.set_index(
            "name"
        )
    for name, (thread, domain, start, length) in zip("abcdefgh", ranges, strict=False):
        work = []
        for launcher, time, delay, duration in launches:
            # A range in a library's domain gives way to the program's own, and not the reverse.
            has_user_range = any(
                t == launcher and d in (0, domain) and s <= time < s + n for t, d, s, n in ranges
            )
            falls_back = not same_thread and launcher[0] == thread[0] and not has_user_range
            if start <= time < start + length and (launcher == thread or falls_back):
                work.append((time + delay, time + delay + duration))
        assert actual.loc[
            name, ["kernel_count", "kernel_ns", "gpu_busy_ns", "gpu_span_ns"]
        ].tolist() == [
            len(work),
            sum(end - begin for begin, end in work),
            len({tick for span in work for tick in range(*span)}),
            max((end for _, end in work), default=0) - min((begin for begin, _ in work), default=0),
        ]


def test_a_start_end_range_owns_the_launch_inside_it(trace):
    trace.add_range("epoch", 0, 50, kind=60)
    trace.add_kernel(100, 130, launch=(10, 20))
    assert get_single_row(nsysan.ranges(trace.load()).ranges)["kernel_ns"] == 30


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["step 0", "step 1"], {"step N"}),
        ([f"conv2d it={n}" for n in range(0, 50, 10)], {"conv2d it=N"}),
        (["gemm_v1", "gemm_v2", "gemm_v3"], {"gemm_v1", "gemm_v2", "gemm_v3"}),
        (["conv1d", "conv2d"], {"conv1d", "conv2d"}),
        (["n=100", "n=200", "n=300"], {"n=100", "n=200", "n=300"}),
        (["fp16", "fp32"], {"fp16", "fp32"}),
        (["K=4", "K=8", "K=16", "K=32"], {"K=4", "K=8", "K=16", "K=32"}),
        (["step 7"], {"step 7"}),
    ],
)
def test_only_names_that_differ_by_a_counter_are_grouped(names, expected):
    assert set(derive_series_names(names)) == expected


def test_only_leading_slow_repeats_are_warm_up(trace):
    for number, length in enumerate([900, 400, 100, 101, 99, 800, 100, 102, 100]):
        trace.add_range(f"step {number}", 1000 * number, 1000 * number + length)
    step = get_single_row(nsysan.ranges(trace.load()).ranges)
    assert (step["warm_up_count"], step["warm_up_ns"], step["host_median_ns"]) == (2, 1300, 101)


def test_a_range_inside_its_own_name_is_flagged_and_split_in_the_tree(trace):
    trace.add_range("recurse", 0, 100)
    trace.add_range("recurse", 10, 30)
    result = nsysan.ranges(trace.load())
    assert "nested_in_itself" in list_warning_codes(result)
    assert result.tree[["depth", "host_ns"]].to_numpy().tolist() == [[0, 100], [1, 20]]


@pytest.mark.slow
def test_over_a_million_ranges_on_three_threads_are_attributed(trace):
    # A method that compares every range with every launch would not finish.
    trace.add_range("op", 0, 8)
    trace.add_kernel(5, 6, launch=(1, 2))
    trace.add_call("cudaStreamSynchronize", 3, 7)
    path = trace.save()
    with closing(sqlite3.connect(path)) as db:
        db.executescript(
            """
            CREATE TABLE n AS WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c LIMIT 1249999)
                SELECT i FROM c;
            INSERT INTO NVTX_EVENTS SELECT 10 * i, 10 * i + 8, 59, 'op', 0, globalTid + i % 3
                FROM n, (SELECT globalTid FROM NVTX_EVENTS LIMIT 1);
            INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME SELECT start + 10 * i, end + 10 * i, globalTid + i % 3,
                correlationId + 2 * i, nameId FROM n, CUPTI_ACTIVITY_KIND_RUNTIME WHERE i < 40000;
            INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, globalPid, correlationId, demangledName)
                SELECT start + 10 * i, end + 10 * i, 0, globalPid, correlationId + 2 * i, demangledName
                FROM n, CUPTI_ACTIVITY_KIND_KERNEL WHERE i < 40000;
            """
        )
    profile = nsysan.load(path)
    actual = get_single_row(nsysan.ranges(profile).ranges)
    assert (actual["count"], actual["kernel_count"], actual["inferred_count"]) == (
        1_250_000,
        40_000,
        0,
    )
    assert nsysan.idle(profile, "gpu").ranges["idle_ns"].tolist() == [39_999 * 7, 39_999 * 2]


def count_kernels(profile):
    return nsysan.ranges(profile).ranges.set_index("name")["kernel_count"].to_dict()


@pytest.mark.slow
def test_a_data_loaders_ranges_have_only_its_own_kernels():
    ranges = nsysan.ranges(
        nsysan.load(get_shared_path("public/jobs/ddp_dali_rank0_of_4.sqlite.xz"))
    ).ranges
    run = get_single_row(ranges[ranges["name"] == "[DALI][Executor] Run"])
    assert (run["kernel_count"], round(run["kernel_ns"], -4)) == (1_973, 68_540_000)


@pytest.mark.slow
@pytest.mark.parametrize("loader_domain", [0, 9])
@pytest.mark.parametrize("library_domain", [None, 0, 5])
def test_backward_gets_its_threads_kernels_and_a_loader_gets_none(
    trace, loader_domain, library_domain
):
    for at in range(0, 1000, 100):
        trace.add_range("forward", at, at + 30)
        trace.add_kernel(at + 5, at + 10, launch=(at + 1, at + 2))
        trace.add_range("backward", at + 30, at + 90)
        trace.add_kernel(at + 45, at + 50, launch=(at + 41, at + 42), tid=3)
        if library_domain is not None:
            trace.add_range("library", at + 40, at + 44, tid=3, domain=library_domain)
        trace.add_kernel(at + 95, at + 99, launch=(at + 91, at + 92))
        trace.add_range("prefetch", at, at + 99, tid=2, domain=loader_domain)
    profile = trace.load()
    assert {"library": 10} | count_kernels(profile) == {
        "forward": 10,
        "backward": 10,
        "library": 10,
        "prefetch": 0,
    }
    assert "prefetch" not in set(nsysan.idle(profile).ranges["range"])


def test_a_loader_that_launches_on_its_own_stream_keeps_its_kernels(trace):
    trace.add_range("forward", 0, 100)
    trace.add_kernel(20, 30, launch=(10, 11))
    trace.add_range("decode", 5, 90, tid=2, domain=9)
    trace.add_kernel(50, 60, launch=(40, 41), tid=2, stream=17)
    assert count_kernels(trace.load()) == {"forward": 1, "decode": 1}


@pytest.mark.parametrize(("tid", "domain"), [(1, 0), (1, 4), (3, 0), (3, 4)])
def test_a_thread_that_only_coordinates_gets_its_workers_kernels(trace, tid, domain):
    trace.add_call("cudaGetDevice", 0, 1)
    trace.add_range("solve", 0, 100, tid=tid, domain=domain)
    trace.add_kernel(20, 30, launch=(10, 11), tid=2)
    assert count_kernels(trace.load()) == {"solve": 1}


def test_the_requests_of_a_pool_do_not_take_each_others_kernels(trace):
    for at in range(0, 1000, 100):
        for tid, start, end in ((1, at, at + 90), (2, at + 20, at + 60)):
            trace.add_range("request", start, end, tid=tid)
            trace.add_kernel(start + 5, start + 9, launch=(start + 1, start + 2), tid=tid)
    assert count_kernels(trace.load()) == {"request": 20}


def test_deeply_nested_ranges_list_each_operation_a_bounded_number_of_times(trace, monkeypatch):
    depth, pair_counts = 2000, []
    for level in range(depth):
        start = 10 * level
        trace.add_range(f"level {level}", start, 20 * depth - start)
        # Each kernel overlaps the next by 5 ns.
        trace.add_kernel(start + 5, start + 20, launch=(start + 1, start + 2))

    def count_pairs(firsts, stops):
        pair_counts.append((stops - firsts).sum())
        return expand_slices(firsts, stops)

    monkeypatch.setattr(projection, "expand_slices", count_pairs)
    profile = trace.load()
    ranges, work = get_nvtx_ranges(profile), get_launched_operations(profile)
    totals, kernels = projection.Projection(
        profile, ranges, work, same_thread=False
    ).compute_totals(np.zeros(depth, int))
    counts = np.arange(depth, 0, -1)
    assert totals["kernel_count"].tolist() == counts.tolist()
    assert totals["gpu_busy_ns"].tolist() == (10 * counts + 5).tolist()
    assert get_single_row(kernels)["total_ns"] == 15 * counts.sum()
    assert sum(pair_counts) < 5 * depth
