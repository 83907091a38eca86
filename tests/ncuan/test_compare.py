import cProfile
import pstats

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ncuan
from ncuan.model.matching import pair_names
from tests.ncuan.builders import (
    DURATION,
    ELAPSED,
    NCU,
    format_details_csv,
    get_warning_codes,
    make_cycles_launch,
    make_launch,
)

pytestmark = pytest.mark.slow


def format_timed_launches(*pairs):
    names = ("sm__cycles_elapsed.avg [cycle]", f"{DURATION} [msecond]")
    return format_details_csv(*(make_launch(dict(zip(names, pair, strict=True))) for pair in pairs))


def find_metric_row(result, name):
    [actual] = result.metrics[result.metrics["name"] == name].to_dict("records")
    return actual


def test_a_sass_metric_moves_cycles_a_little_and_the_printed_duration_not_at_all(run, save):
    with_sass = save(format_timed_launches(("3,459,795.33", "2.41"), ("3,458,849.17", "2.40")))
    without = save(format_timed_launches(("3,450,932", "2.40"), ("3,450,957.83", "2.40")))
    for files in ((with_sass, without), (without, with_sass)):
        result = run("ncuan", "compare", *files, "--format", "json").json
        assert result["verdict"] == (
            "The kernel is 0.24% apart in cycles, "
            "and no different in duration at the printed precision."
        )
    [kernel] = result["kernels"]
    metrics = {metric["name"]: metric for metric in kernel["metrics"]}
    assert metrics["sm__cycles_elapsed.avg"]["ratio"] == pytest.approx(3459322.25 / 3450944.915)
    assert (metrics[DURATION]["before"], metrics[DURATION]["after"]) == (2.4e6, 2.405e6)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (["2.40"], ["2.41"], "within_precision"),
        (["2.40"], ["2.42"], "unrepeated"),
        (["2.40", "2.60"], ["2.50", "2.70"], "within_spread"),
        (["2.40", "2.41"], ["2.50", "2.51"], "different"),
    ],
)
def test_a_difference_is_weighed_against_precision_and_spread(read, before, after, verdict):
    sides = [read(format_timed_launches(*((1, time) for time in side))) for side in (before, after)]
    assert find_metric_row(ncuan.compare(*sides), DURATION)["verdict"] == verdict


def test_another_mix_of_grids_is_not_a_difference(read):
    small, large = make_cycles_launch(100, 1), make_cycles_launch(9000, 1, grid=64)
    result = ncuan.compare(
        read(format_details_csv(small, small, large)), read(format_details_csv(small, large, large))
    )
    assert find_metric_row(result, ELAPSED)["ratio"] == 1


def test_a_sweep_is_compared_case_by_case(read):
    sides = [read(f"K,{ELAPSED}\n1,{100 * f}\n2,{1000 * f}\n3,{9000 * f}\n") for f in (1, 2)]
    actual = find_metric_row(ncuan.compare(*sides), ELAPSED)
    assert (actual["ratio"], actual["verdict"]) == (2, "unrepeated")


def test_two_forms_of_one_report_do_not_differ():
    result = ncuan.compare(ncuan.load(NCU / "flops.details.txt"), ncuan.load(NCU / "flops.raw.csv"))
    assert len(result.kernels) == 3
    assert set(result.metrics["verdict"]) == {"equal", "within_precision"}


@settings(max_examples=4)
@given(*[st.lists(st.integers(1, 10**6), min_size=1, max_size=5)] * 2)
def test_swapping_the_sides_inverts_the_ratio(read, left, right):
    a, b = (
        read(format_details_csv(*(make_cycles_launch(value, 1) for value in side)))
        for side in (left, right)
    )
    forward, backward = (
        find_metric_row(ncuan.compare(a, b), ELAPSED),
        find_metric_row(ncuan.compare(b, a), ELAPSED),
    )
    assert forward["ratio"] * backward["ratio"] == pytest.approx(1)
    assert forward["verdict"] == backward["verdict"]


def test_names_pair_across_spellings_but_never_by_a_guess():
    before_names = [
        "void ns::f<float, (int)4>(T1 *)",
        "void ns::f<double, (int)4>(T1 *)",
        "g(int)",
        "h<1>()",
        "h<2>()",
    ]
    after_names = ["void f<double, int=4>(double*)", "void f<float, 4>(T1 *)", "g", "h"]
    assert pair_names(before_names, after_names) == {
        before_names[0]: after_names[1],
        before_names[1]: after_names[0],
        "g(int)": "g",
    }


def test_kernels_on_one_side_are_named_and_none_in_common_is_an_error(read):
    a, b = make_cycles_launch(5, 1, name="a()"), make_cycles_launch(5, 1, name="b()")
    result = ncuan.compare(read(format_details_csv(a, b)), read(format_details_csv(a)))
    assert (result.only_before, get_warning_codes(result)) == (("b()",), ["unmatched_kernels"])
    with pytest.raises(ncuan.MissingData, match="shares no kernel"):
        ncuan.compare(
            read(format_details_csv(a, make_cycles_launch(5, 1, name="c()"))),
            read(format_details_csv(b)),
        )


def test_the_number_of_table_operations_does_not_grow_with_the_number_of_names(read):
    def count_pandas_calls(names):
        text = format_details_csv(
            *(make_cycles_launch(5 + n, 1, 9, name=f"k{n}()") for n in range(names))
        )
        sides = read(text), read(text)
        with cProfile.Profile() as profiler:
            assert len(ncuan.compare(*sides).to_dict()["kernels"]) == names
        calls = pstats.Stats(profiler).stats
        return sum(calls[site][0] for site in calls if site[2] == "__finalize__")

    assert count_pandas_calls(600) < 1.2 * count_pandas_calls(60)


def load_with_durations(read, **times_us):
    return read(
        format_details_csv(
            *(make_launch({f"{DURATION} [us]": t}, name) for name, t in times_us.items())
        )
    )


@pytest.mark.parametrize(
    ("after", "pairs"),
    [
        ({"fill": 9, "sgemm_tiled": 50}, {"fill": "fill", "sgemm_naive": "sgemm_tiled"}),
        ({"fill": 9, "sgemm_tiled": 50, "sgemm_wider": 40}, {"fill": "fill"}),
        ({"fill": 9, "histogram": 50}, {"fill": "fill"}),
    ],
)
def test_a_renamed_kernel_is_paired_only_with_its_evident_version(read, after, pairs):
    result = ncuan.compare(
        load_with_durations(read, fill=9, sgemm_naive=600), load_with_durations(read, **after)
    )
    assert {row["name"]: row["name_after"] for row in result.to_dict()["kernels"]} == pairs


def test_the_verdict_opens_with_the_change_in_speed_and_its_direction(read):
    slow, fast = load_with_durations(read, naive=600), load_with_durations(read, tiled=50)
    text = [ncuan.compare(*sides).to_dict()["verdict"] for sides in ((slow, fast), (fast, slow))]
    assert text[0].startswith("“tiled” is 12.0 times as fast as “naive”")
    assert text[1].startswith("“naive” is 12.0 times as slow as “tiled”")


def test_a_pair_can_be_named_within_one_file(run, save):
    times = {"sum": 600, "sum_a": 200, "sum_b": 100}
    path = save(
        format_details_csv(
            *(make_launch({f"{DURATION} [us]": t}, name) for name, t in times.items())
        )
    )
    command = ("ncuan", "compare", path, path, "--pair")
    [kernel] = run(*command, "sum=sum_a", "--format", "json").json["kernels"]
    assert (kernel["name"], kernel["name_after"], kernel["speedup"]) == ("sum", "sum_a", 3)
    run(*command, "sum").assert_fails(2, "OLD=NEW")
    run(*command, "sum=sum_").assert_fails(2, "2 kernels")
    run(*command, "sum=sum_a", "--pair", "sum=sum_b").assert_fails(2, "twice")
    assert run(*command, "sum=other").code in (2, 3)
