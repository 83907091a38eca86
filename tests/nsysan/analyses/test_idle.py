from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from tests.resources import edit_fixture, get_fixture_path, get_shared_path, list_shared_paths
from tests.support.builder import MS, PAGEABLE, US, NsysTrace, get_single_row, list_warning_codes


def compute_causes(profile, window="gpu"):
    table = nsysan.idle(profile, window).causes
    return {row.cause: row.idle_ns for row in table.itertuples() if row.idle_ns}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "planted"),
    [
        ("host_sleeps", ["os_wait"]),
        ("host_computes", ["host_code"]),
        ("allocates", ["allocation"]),
        ("launch_bound", ["launch_call", "launch_latency"]),
    ],
)
def test_each_injected_stall_has_its_cause(phase, planted):
    actual = compute_causes(nsysan.load(get_fixture_path("idle")), f"nvtx:{phase}")
    assert sum(actual[cause] for cause in planted) >= 0.97 * sum(actual.values())


@pytest.mark.slow
def test_range_names_locate_a_gap_and_never_explain_it(tmp_path):
    renamed = nsysan.load(edit_fixture("idle", tmp_path, "UPDATE NVTX_EVENTS SET text = 'sleep'"))
    assert compute_causes(renamed) == compute_causes(nsysan.load(get_fixture_path("idle")))


STATES = {
    "profiler": ("overhead", "CUPTI Buffer flush"),
    "module_load": ("call", "cuLibraryLoadData"),
    "allocation": ("call", "cudaMalloc_v3020"),
    "synchronization": ("call", "cudaStreamSynchronize_v3020"),
    "copy_call": ("call", "cuMemcpyHtoDAsync_v2"),
    "launch_call": ("call", "cuLaunchKernelEx"),
    "other_api": ("call", "cudaEventRecord_v3020"),
    "os_wait": ("os_call", "nanosleep"),
}


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.integers(0, 30), st.integers(1, 20), st.integers(0, 25), st.booleans()),
        min_size=1,
        max_size=6,
    ),
    st.lists(
        st.tuples(st.sampled_from(list(STATES)), st.integers(1, 250), st.integers(0, 40)),
        max_size=8,
    ),
    st.integers(0, 100),
)
def test_each_nanosecond_gets_the_first_cause_that_applies(tmp_path_factory, work, states, first):
    trace = NsysTrace(tmp_path_factory.mktemp("trace"))
    trace.add_call("cudaGetDevice", 399, 400)
    host = [(cause, start, start + length) for cause, start, length in states]
    for cause, start, end in host:
        method, name = STATES[cause]
        # A launch that failed leaves no GPU record, and is not missed.
        getattr(trace, f"add_{method}")(
            name, start, end, **({"returnValue": 1} if "Launch" in name else {})
        )
    kernels, now = [], 30
    for gap, duration, lead, launched in work:
        start, now = now + gap, now + gap + duration
        launch = (start - lead - 2, start - lead + 3) if launched else None
        trace.add_kernel(start, now, launch=launch)
        kernels.append((start, now, launch))
        host += [("launch_call", *launch)] if launch else []

    def find_expected_cause(tick):
        later = [kernel for kernel in kernels if kernel[0] > tick]
        if len(later) in (0, len(kernels)):
            return "startup" if later else "shutdown"
        if not (launch := later[0][2]):
            return "unknown"
        if tick >= launch[1]:
            return "launch_latency"
        inside = {cause for cause, start, end in host if start <= tick < end}
        return next((cause for cause in STATES if cause in inside), "host_code")

    idle = [tick for tick in range(first, 400) if not any(a <= tick < b for a, b, _ in kernels)]
    assert compute_causes(trace.load(shuffle=first), f"{first}ns:400ns") == Counter(
        map(find_expected_cause, idle)
    )


def test_a_gap_on_one_stream_is_not_idle_while_another_runs(trace):
    trace.add_kernel(0, 1, stream=1)
    trace.add_kernel(50, 51, stream=1)
    trace.add_kernel(0, 51, stream=2)
    result = nsysan.idle(trace.load())
    assert (
        get_single_row(result.devices)["idle_ns"],
        result.findings,
        len(result.longest_gaps),
    ) == (
        0,
        (),
        0,
    )
    assert "never idle" in str(result)


@pytest.mark.parametrize("os_calls_traced", [True, False])
def test_idle_time_is_not_attributed_to_a_thread_that_waited_for_work(trace, os_calls_traced):
    trace.add_kernel(10, 100, launch=(0, 5), tid=1)
    trace.add_call("cudaMalloc", 200, 700, tid=1)
    trace.add_kernel(1000, 1100, launch=(900, 1000), tid=2)
    if os_calls_traced:
        trace.add_os_call("pthread_cond_wait", 1, 850, tid=2)
    assert compute_causes(trace.load()) == {"allocation": 500, "host_code": 300, "launch_call": 100}


def test_idle_time_is_attributed_to_a_sleeping_launch_thread(trace):
    trace.add_kernel(10, 100, launch=(0, 5), tid=1)
    trace.add_call("cudaMalloc", 200, 700, tid=1)
    trace.add_os_call("nanosleep", 1, 900, tid=2)
    trace.add_kernel(1000, 1100, launch=(900, 1000), tid=2)
    assert compute_causes(trace.load()) == {"os_wait": 800, "launch_call": 100}


def test_a_gap_is_located_in_the_ranges_that_it_crosses(trace):
    trace.add_kernel(0, 100, "first", launch=(0, 1))
    trace.add_kernel(20, 30, "short", launch=(2, 3), stream=8)
    trace.add_kernel(1100, 1200, "second", launch=(1090, 1100))
    trace.add_range("outer", 0, 1000)
    trace.add_range("inner", 200, 800)
    result = nsysan.idle(trace.load())
    assert dict(zip(result.ranges["range"], result.ranges["idle_ns"], strict=True)) == {
        "inner": 600,
        "outer": 300,
        None: 100,
    }
    gap = get_single_row(result.longest_gaps)
    assert [gap[key] for key in ("before", "after", "range", "cause")] == [
        "first",
        "second",
        "inner",
        "host_code",
    ]
    assert "no_os_trace" in list_warning_codes(result)


@pytest.mark.slow
def test_only_exposed_pageable_copies_count(trace):
    trace.add_copy(0, 100, source=PAGEABLE)
    trace.add_kernel(70, 200, stream=8)
    trace.add_copy(200, 250)
    result = nsysan.idle(trace.load())
    assert {f.code: f.at_stake_ns for f in result.findings} == {
        "pageable_copies": 70,
        "transfers": 50,
    }


def test_launch_bound_time_is_not_counted_again_under_its_causes(trace):
    for start in range(0, 1000 * US, 10 * US):
        trace.add_kernel(start + 8 * US, start + 9 * US, launch=(start, start + 6 * US))
    trace.add_kernel(6 * MS, 6 * MS + US, launch=(6 * MS - 1, 6 * MS))
    result = nsysan.idle(trace.load(), "gpu")
    assert {f.code: f.at_stake_ns for f in result.findings} == {
        "host_code": 5001 * US - 1,
        "launch_bound": 99 * 10 * US,  # With no time on the host, one launch serves all.
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    list_shared_paths(
        "p*/nsys/*.sqlite", "profiles/train/*.sqlite", "public/nvprof/v*", "public/*/*gpu_trace*"
    ),
)
@pytest.mark.sweep(4)
def test_parts_add_up_exactly_on_every_timeline(name):
    profile = nsysan.load(get_shared_path(name))
    if profile.kernels.empty and profile.transfers.empty and profile.graphs.empty:
        with pytest.raises(nsysan.MissingData, match="no GPU activity"):
            nsysan.idle(profile)
        return
    review = nsysan.review(profile)
    device = get_single_row(review.utilization.devices)
    for table in (review.idle.causes, review.idle.ranges, review.idle.gap_sizes):
        assert table["idle_ns"].sum() == device["idle_ns"]
    parts = review.events.pairs[["kernel_ns", "transfer_ns", "before_ns", "between_ns", "after_ns"]]
    assert (parts.sum(axis=1) == review.events.pairs["elapsed_ns"]).all()
    assert (parts >= 0).all(axis=None)
    lost_ns = device["idle_ns"] + device["transfer_only_ns"] + device["communication_exposed_ns"]
    assert sum(f.at_stake_ns or 0 for f in review.idle.findings if not f.change) <= lost_ns
    assert all((finding.gain_ns or 0) <= (finding.at_stake_ns or 0) for finding in review.findings)
    assert len(review.to_html()) < 2_000_000
