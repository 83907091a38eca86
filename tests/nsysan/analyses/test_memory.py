"""GPU memory: peak, growth per step, and where it is allocated."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nsysan.analyses.memory.usage import estimate_growth_per_step
from tests.resources import FIXTURES, get_fixture_path, get_shared_path
from tests.support.builder import MS, PINNED, US, NsysTrace, get_single_row, list_warning_codes

PLANTED = 67_108_864


def add_loop(trace, steps, add_allocations):
    """Add 1 ms steps, each with a range `forward` where `add_allocations(step, time)` is called."""
    for step in range(steps):
        start = (step + 1) * MS
        trace.add_range(f"step {step}", start, start + 990 * US)
        trace.add_range("forward", start + 10 * US, start + 500 * US)
        trace.add_kernel(
            start + 600 * US, start + 900 * US, launch=(start + 590 * US, start + 595 * US)
        )
        add_allocations(step, start + 20 * US)
    return trace.load()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "operator"),
    [(get_fixture_path("leak"), None), (FIXTURES / "kineto" / "leak.json.gz", "aten::layer_norm")],
)
@pytest.mark.sweep(1)
def test_a_real_leak_has_its_injected_rate(run, path, operator):
    result = run("nsysan", "memory", path, "--format", "json").json
    assert result["devices"][0]["growth_bytes_per_step"] == PLANTED
    assert (result["ranges"][0]["operator"], result["warnings"]) == (operator, [])
    assert nsysan.review(path).to_dict()["memory"]["devices"] == [
        nsysan.memory(path, "api").to_dict()["devices"][0]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "warnings"),
    [
        ("profiles/clinic/empty_cache.sqlite.xz", []),
        ("profiles/clinic/whole_run.sqlite.xz", []),
        ("public/kineto/resnet50_old_2021/worker0.json.gz", ["memory_before_capture"]),
    ],
)
@pytest.mark.sweep(1)
def test_other_real_programs_do_not_grow(name, warnings):
    result = nsysan.memory(get_shared_path(name))
    assert (
        get_single_row(result.devices)["growth_bytes_per_step"],
        list_warning_codes(result),
    ) == (0, warnings)


@pytest.mark.parametrize(
    ("path", "option"),
    [
        (get_fixture_path("idle"), "--cuda-memory-usage=true"),
        (FIXTURES / "kineto" / "unfused.json.gz", "profile_memory=True"),
    ],
)
def test_without_records_it_names_the_option_of_the_same_tool(run, path, option):
    run("nsysan", "memory", path).assert_fails(3, "no records of GPU memory", option)


def test_ranges_are_sorted_by_retained_memory(trace):
    def add_allocations(step, time):
        trace.add_allocation(time, 100, address=step + 1, tid=2)
        trace.add_allocation(time + 500 * US, 9000, address=99)
        trace.add_allocation(time + 510 * US, -9000, address=99)

    trace.tables["TARGET_INFO_GPU"][0]["totalMemory"] = 20_000
    result = nsysan.memory(add_loop(trace, 6, add_allocations))
    rows = result.ranges[["range", "count", "allocated_bytes", "kept_bytes"]]
    assert rows.to_numpy().tolist() == [["forward", 6, 600, 600], ["step N", 6, 54_000, 0]]
    gpu = get_single_row(result.devices)
    assert (gpu["peak_bytes"], gpu["growth_bytes_per_step"]) == (9600, 100)
    assert gpu["steps_until_full"] == (20_000 - 9600) // 100
    assert result.steps["peak_bytes"].tolist() == list(range(9100, 9601, 100))


def test_irregular_growth_has_no_rate_and_is_not_reported_as_stable(trace):
    result = nsysan.memory(
        add_loop(trace, 9, lambda n, time: n == 4 and trace.add_allocation(time, 700, 1))
    )
    assert get_single_row(result.devices)["growth_bytes_per_step"] == 0
    assert "700 B higher after 9 steps" in result.to_dict()["verdict"]


@pytest.mark.slow
def test_without_steps_growth_is_unknown(trace):
    trace.add_allocation(10, 700, address=1)
    result = nsysan.memory(trace.load())
    assert result.to_dict()["devices"][0]["growth_bytes_per_step"] is None
    assert "--step" in str(result)


@pytest.mark.slow
def test_gpus_are_kept_apart_and_pinned_memory_is_the_hosts(trace):
    trace.add_gpu(1)
    for device in (0, 1):
        trace.add_kernel(50, 60, device=device)
    trace.add_allocation(10, 100, address=1)
    trace.add_allocation(20, 30, address=1, pid=2)
    trace.add_allocation(30, 5000, address=2, kind=PINNED)
    trace.add_allocation(40, 7, address=3, device=1)
    profile = trace.load()
    assert nsysan.memory(profile).devices["peak_bytes"].tolist() == [130, 7]
    assert get_single_row(nsysan.memory(profile, device=1).devices)["peak_bytes"] == 7


def test_allocations_before_the_capture_set_the_start_and_not_the_peak(trace):
    for size, address in [(-900, 1), (900, 1), (900, 1), (900, 2), (-900, 2)]:
        trace.add_allocation(0, size, address)
    trace.add_allocation(10, 50, address=3)
    result = nsysan.memory(trace.load())
    gpu = get_single_row(result.devices)
    assert (gpu["start_bytes"], gpu["peak_bytes"], list_warning_codes(result)) == (900, 950, [])
    assert get_single_row(result.ranges)["allocated_bytes"] == 50


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40), st.integers(1, 99)), min_size=1),
    st.integers(0, 39),
    st.integers(1, 40),
)
def test_the_peak_matches_a_brute_force_sum(tmp_path_factory, blocks, first, length):
    trace, in_use = NsysTrace(tmp_path_factory.mktemp("trace")), np.zeros(200, int)
    trace.add_kernel(1, 199)
    for address, (start, life, size) in enumerate(blocks):
        # Frees fall on odd times and allocations on even ones, so their order is never in doubt.
        trace.add_allocation(2 * start, size, address)
        trace.add_allocation(2 * (start + life) - 1, -size, address)
        in_use[2 * start : 2 * (start + life) - 1] += size
    result = nsysan.memory(trace.load(), f"{first}ns:{first + length}ns")
    assert get_single_row(result.devices)["peak_bytes"] == in_use[first : first + length].max()


@given(st.integers(1, 8), st.integers(0, 7), st.integers(4, 20), st.integers(1, 10**9))
def test_stepwise_growth_gives_its_exact_rate_for_any_window(period, phase, stairs, rate):
    levels = (np.arange(period * stairs + 1) + phase) // period * period * rate
    assert estimate_growth_per_step(levels) == rate


def test_one_large_allocation_does_not_hide_or_inflate_a_leak():
    steps = np.arange(31)
    assert estimate_growth_per_step(steps * 512 + (steps > 17) * 10**9) == 512


@pytest.mark.slow
@pytest.mark.parametrize("steps", [12, 30, 300])
def test_cycles_cache_warmup_and_varied_batches_are_rarely_reported_as_growth(steps):
    rng, x = np.random.default_rng(0), np.arange(steps + 1)
    for period in range(2, steps // 2):
        assert not any(
            estimate_growth_per_step((x + phase) % period * 1000) for phase in range(period)
        )
    batches = rng.integers(10**6, 10**7, (500, steps + 1))
    for histories in (batches, np.maximum.accumulate(batches, axis=1)):
        assert np.mean([bool(estimate_growth_per_step(levels)) for levels in histories]) <= 0.02


def test_a_leak_is_found_under_varied_batches():
    noise = np.random.default_rng(0).integers(0, 20_000, (100, 201))
    rates = [estimate_growth_per_step(np.arange(201) * 1000 + levels) for levels in noise]
    assert rates == pytest.approx([1000] * 100, rel=0.15)
