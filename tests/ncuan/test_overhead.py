import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ncuan
from tests.ncuan.builders import (
    ACTIVE,
    ELAPSED,
    NCU,
    find_warning,
    format_details_csv,
    get_warning_codes,
    make_cycles_launch,
    make_launch,
)
from tests.sweeps import select_size

pytestmark = pytest.mark.slow

SWEEP = """4 57411 56039; 8 53557 52814; 16 54442 52944; 32 56177 54898; 64 62074 59025;
128 71079 67872; 256 94546 91361; 512 144229 141022; 1024 247222 244968; 2048 442415 437754;
4096 829170 825422; 8192 1764811 1768175; 16384 3484585 3477970"""


def test_the_first_launch(run):
    result = run("ncuan", "overhead", NCU / "first_launch.live.csv", "--format", "json").json
    [row] = result["launches"]
    assert (row["duration_ns"], row["elapsed_cycles"], row["active_cycles"]) == (2464, 4820, 2045)
    assert (row["overhead_cycles"], round(row["overhead_ns"], 1)) == (2775, 1418.6)
    assert (row["id"], row["passes"]) == (0, None)


@pytest.mark.parametrize(
    "header", [f"K,{ELAPSED} [cycle],{ACTIVE} [cycle]", "K,elapsed.max,active.max"]
)
def test_a_published_sweep_keeps_its_negative_overhead(read, header):
    rows = [",".join(row.split()) for row in SWEEP.split(";")]
    result = ncuan.overhead(read("\n".join([header, *rows])))
    launches = result.to_dict()["launches"]
    expected = [1372, 743, 1498, 1279, 3049, 3207, 3185, 3207, 2254, 4661, 3748, -3364, 6615]
    assert [row["overhead_cycles"] for row in launches] == expected
    assert {row["overhead_ns"] for row in launches} == {None}
    assert "passes" in find_warning(result, "negative_overhead").message
    assert result.by == "K"
    assert "−3,364" in result.to_html()


@pytest.mark.parametrize(
    ("name", "extremes", "passes"),
    [("gemm_sweep.raw.csv", (3076, 3689), 1), ("gemm_sweep_full.raw.csv.xz", (989, 5936), 38)],
)
def test_only_multi_pass_collection_gives_a_warning(name, extremes, passes):
    result = ncuan.overhead(ncuan.load(NCU / name))
    actual = result.launches["overhead_cycles"]
    assert (actual.min(), actual.max()) == extremes
    assert set(result.launches["passes"]) == {passes}
    assert ("multi_pass" in get_warning_codes(result)) == (passes > 1)


def test_the_details_pages_cycles_give_no_estimate_but_the_command(run, save):
    shown = {
        "GPU Speed Of Light Throughput / Elapsed Cycles [cycle]": "2,004",
        "GPU Speed Of Light Throughput / SM Active Cycles [cycle]": "54",
    }
    outcome = run("ncuan", "overhead", save(format_details_csv(make_launch(shown))))
    outcome.assert_fails(3, f"--metrics {ELAPSED},{ACTIVE},gpu__time_duration.sum", "average")


def test_the_average_based_estimate_is_shown_but_not_used(read):
    metrics = {
        ELAPSED: 5000,
        ACTIVE: 3000,
        "gpc__cycles_elapsed.max": 5100,
        "sm__cycles_active.avg": 100,
    }
    result = ncuan.overhead(read(format_details_csv(make_launch(metrics))))
    assert result.launches[["overhead_cycles", "shortcut_cycles"]].to_numpy().tolist() == [
        [2000, 5000]
    ]
    assert "2.50 times" in " ".join(str(result).split())


def test_spikes_are_measured_and_do_not_affect_the_median(read):
    overheads = [2400, 2410, 2390, 2400, 3100, 2405, 9000, 2395, 2400]
    steady = [make_cycles_launch(100 + cost, 100) for cost in overheads]
    larger_grid = [make_cycles_launch(9100, 100, grid=8192)] * 5
    result = ncuan.overhead(read(format_details_csv(*steady, *larger_grid)))
    assert result.launches["spike"].dropna().to_dict() == {4: "small", 6: "large"}
    assert result.launches["spike_cycles"].dropna().tolist() == [700, 6600]
    assert "cache or TLB miss" in str(result)


@settings(max_examples=select_size(4, 12))
@given(
    st.lists(st.tuples(*[st.integers(1, 10**7)] * 3, st.sampled_from("ab")), min_size=1, max_size=9)
)
def test_each_kernels_figures_follow_the_definition(read, launches):
    result = ncuan.overhead(
        read(format_details_csv(*(make_cycles_launch(e, a, t, name=n) for e, a, t, n in launches)))
    )
    for row in result.kernels.to_dict("records"):
        labels = [
            (e - a, t * (e - a) / e, t) for e, a, t, name in launches if name == row["kernel"]
        ]
        assert row["median_cycles"] == statistics.median(cost for cost, _, _ in labels)
        assert row["total_overhead_ns"] == pytest.approx(
            sum(time for _, time, _ in labels), abs=1e-3
        )
        assert row["total_duration_ns"] == sum(duration for _, _, duration in labels)
    assert ("negative_overhead" in get_warning_codes(result)) == any(
        a > e for e, a, _, _ in launches
    )


def test_a_launch_that_lacks_a_counter_is_kept_as_unknown(read):
    result = ncuan.overhead(
        read(format_details_csv(make_cycles_launch(4820, 2045), make_cycles_launch(4820, "n/a")))
    )
    assert [row["overhead_cycles"] for row in result.to_dict()["launches"]] == [2775, None]
    assert result.files["launches"].tolist() == [1]
    assert "missing_values" in get_warning_codes(result)


def test_files_appear_side_by_side(run):
    files = [NCU / "null_grids.raw.csv", NCU / "null_grids_flushed.raw.csv"]
    result = run("ncuan", "overhead", *files, "--format", "json").json
    assert [(row["input"], row["launches"]) for row in result["files"]] == [
        (f.name, 90) for f in files
    ]
    assert "against grid size" in run("ncuan", "overhead", *files).out


def test_the_floor_is_an_empty_kernel_on_its_smallest_grid(run, save):
    empty = format_details_csv(
        make_cycles_launch(2500, 100),
        make_cycles_launch(2700, 100),
        make_cycles_launch(9000, 100, grid=8192),
    )
    work = save(format_details_csv(make_cycles_launch(10_000, 7000)))
    for floor in (save(empty), "2500"):
        result = run("ncuan", "overhead", work, "--floor", floor, "--format", "json").json
        assert (result["floor_cycles"], result["kernels"][0]["above_floor_cycles"]) == (2500, 500)


def test_a_text_label_can_be_the_axis(read):
    profile = read(f"cache,{ELAPSED},{ACTIVE}\nwarm,10,4\ncold,20,4\n")
    assert ">cold<" in ncuan.overhead(profile, by="Cache").to_html().partition("<svg")[2]
    with pytest.raises(ncuan.UsageError, match="order, cache"):
        ncuan.overhead(profile, by="grid")
