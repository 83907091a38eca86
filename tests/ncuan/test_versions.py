"""Advice, against kernels tuned one change at a time: the next version shows what helped."""

import re
from functools import cache

import pytest

import ncuan
from nscommon.document import Plot
from nscommon.result import build_document
from tests.ncuan.builders import NCU, get_warning_codes
from tests.resources import get_shared_path, list_shared_paths, require_package

pytestmark = pytest.mark.slow

LADDERS = NCU / "ladders"
COALESCE, BANKS, ATOMICS = "uncoalesced_access", "bank_conflicts", "atomic_contention"
WIDER, REGISTERS, MORE = "wider_loads", "register_tile", "more_work_per_thread"
NEXT_CHANGES = {
    # From the comments in the sources.
    "cuda": {
        "product": [
            *(COALESCE, "shared_tile", REGISTERS, REGISTERS),
            *(WIDER, BANKS, "overlap_loads", "tensor_cores"),
        ],
        "sum": [ATOMICS, "divergence", BANKS, "warp_shuffles", MORE, WIDER],
        "blur": [COALESCE, "constant_sizes", "shared_tile", REGISTERS],
        "softmax": [COALESCE, "warp_shuffles", "read_once", "read_once", WIDER],
    },
    "triton": {
        "product": ["tensor_cores", "larger_tiles", "overlap_loads"],
        "norm": [WIDER, "read_once"],
        "double": ["small_blocks"],
    },
    "others": {
        "matvec": [COALESCE, WIDER],
        "histogram": [ATOMICS, WIDER],
        "gravity": ["fp64_conversion", "fast_functions", "shared_tile"],
        "relu": [MORE, WIDER],
    },
}
NEXT_CHANGES["rows"] = NEXT_CHANGES["cuda"]
GROUPS = {"full": ("cuda", "rows", "triton"), "default": ("cuda", "triton", "others")}
HELPED = 1.05
LIBRARIES = "profiles/ncu/libraries.ncu-rep.xz"
SGEMM = "public/ncu/sgemm_ladder_default_sections.ncu-rep.xz"


@cache
def load_sample(name):
    if "-rep" in name or "/" not in name:
        require_package("ncu_report")
    return ncuan.load(get_shared_path(name) if "/" in name else LADDERS / f"{name}.ncu-rep.xz")


@cache
def diagnose_launch_rows(name):
    return ncuan.diagnose(load_sample(name)).to_dict()["launches"]


def index_versions(name):
    return {
        re.search(r"\w+(?=[(<[]|$)", row["kernel"])[0]: row for row in diagnose_launch_rows(name)
    }


def list_advice(row):
    """Return the bottleneck to fix, if one is the cause, and then the suggestions."""
    faults = [fault["cause"] for fault in row["faults"]]
    return ([row["cause"]] if row["cause"] in faults else []) + list(row["moves"])


def iter_improvements(sections):
    """Each version whose next change helped, that change, and the next version."""
    for group in GROUPS[sections]:
        rows = index_versions(f"{group}_{sections}")
        for series, changes in NEXT_CHANGES[group].items():
            for at, change in enumerate(changes):
                old, new = (rows.get(f"{series}{n}") for n in (at, at + 1))
                if old and old["duration_ns"] > HELPED * new["duration_ns"]:
                    yield old, change, new


@pytest.mark.parametrize(
    ("sections", "count", "first", "named"), [("full", 26, 21, 24), ("default", 34, 29, 32)]
)
@pytest.mark.sweep(1)
def test_the_advice_names_the_change_that_helped_next(sections, count, first, named):
    actual = [(change, list_advice(old)) for old, change, _ in iter_improvements(sections)]
    assert len(actual) == count
    assert sum(change in advised[:1] for change, advised in actual) >= first
    assert sum(change in advised for change, advised in actual) >= named
    assert max(len(advised) for _, advised in actual) == 2


def test_80_percent_of_fixed_durations_lie_in_the_predicted_range():
    fixed = [
        (old, new)
        for key in GROUPS
        for old, cause, new in iter_improvements(key)
        if old["cause"] == cause
    ]
    inside = [old["low_ns"] <= new["duration_ns"] <= old["high_ns"] for old, new in fixed]
    assert sum(inside) >= 0.8 * len(inside) > 10


def test_debug_builds_are_detected_and_their_range_includes_the_optimized_time():
    debug, optimised = index_versions("debug_default"), index_versions("cuda_default")
    assert {(row["cause"], row["certain"]) for row in debug.values()} == {("debug_build", True)}
    assert all("-G" in row["fix"] and not row["moves"] for row in debug.values())
    inside = [
        row["low_ns"] <= optimised[name]["duration_ns"] <= row["high_ns"]
        for name, row in debug.items()
    ]
    assert sum(inside) >= 0.8 * len(inside) > 20


def test_a_debug_build_precedes_a_bottleneck_that_remains_after_it():
    rows = diagnose_launch_rows("profiles/ncu/debug_build.ncu-rep.xz")
    assert [row["cause"] for row in rows] == ["debug_build"] * 4
    assert [fault["cause"] for fault in rows[0]["faults"]] == ["debug_build", COALESCE]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "name",
    [
        *(f"{group}_{sections}" for sections, groups in GROUPS.items() for group in groups),
        *(
            name
            for name in list_shared_paths("p*/ncu/*.ncu-rep*")
            if not re.search("debug|damag", name)
        ),
    ],
)
def test_no_optimised_build_is_called_a_debug_build(name):
    assert not any(
        "-G" in row["fix"] or row["cause"] == "debug_build" for row in diagnose_launch_rows(name)
    )


def test_tuned_libraries_are_not_blamed_and_the_others_get_the_fix_that_helped():
    rows = diagnose_launch_rows(LIBRARIES)
    assert not any(row["faults"] for row in rows[:8])
    assert (rows[0]["limit"], "loads" in rows[0]["fix"]) == ("tensor", False)
    assert ["CUDNN_ATTENTION" in row["fix"] for row in rows[3:5]] == [True, False]
    assert [row["cause"] for row in rows[8:]] == ["misaligned_shape", COALESCE]
    padded = diagnose_launch_rows("triton_default")[-1]["duration_ns"]
    assert rows[8]["low_ns"] < padded < rows[8]["high_ns"]


def test_default_sections_give_a_likely_cause_and_the_command_to_confirm_it():
    naive, coalesced, *_, cublas = diagnose_launch_rows(SGEMM)
    assert (naive["cause"], naive["certain"]) == (COALESCE, False)
    assert naive["low_ns"] < coalesced["duration_ns"] < naive["high_ns"]
    assert "--section SourceCounters" in naive["fix"]
    assert coalesced["faults"] == cublas["faults"] == []
    assert "wait" not in cublas["evidence"]


def test_a_bottleneck_with_a_small_gain_is_listed():
    row = index_versions("cuda_full")["product8"]
    [fault] = row["faults"]
    assert fault["cause"] == BANKS != row["cause"]
    assert fault["gain_ns"] < row["duration_ns"] / 10
    assert "bank conflicts" in row["evidence"]


def test_wide_shared_loads_are_not_padded_by_one_element():
    rows = index_versions("cuda_full")
    assert "by 16 bytes" in rows["product5"]["fix"]
    assert "by one element, as in" in rows["sum2"]["fix"]


def test_integer_modulo_is_detected_only_in_the_version_that_uses_it():
    for name in ("cuda_full", "cuda_default"):
        actual = [key for key, row in index_versions(name).items() if "no_division" in row["moves"]]
        assert actual == ["sum1"]


def test_the_fix_matches_the_kernels_language():
    assert "num_stages" in index_versions("triton_full")["product2"]["fix"]
    assert "memcpy_async" in index_versions("cuda_full")["product6"]["fix"]
    [finding] = ncuan.diagnose(load_sample("numba_full")).findings
    assert finding.title == "“decay0” converts floats to double and back"
    assert "numba.float32" in finding.fix


def test_the_hottest_line_of_a_kernel_at_its_limit_is_its_inner_loop():
    hottest = index_versions("cuda_full")["product2"]["hot_lines"][0]
    lines = (LADDERS / "ladders.cu").read_text().splitlines()
    line = lines[int(hottest["source"].removeprefix("ladders.cu:")) - 1]
    assert hottest["code"] == line.strip()
    assert "sum += left[y][k] * right[k][x]" in line
    assert hottest["stall"] == "mio_throttle"


def test_without_line_information_the_waste_is_shown_by_instruction():
    wasteful = [row for row in diagnose_launch_rows(LIBRARIES)[9]["hot_lines"] if row["waste"]]
    assert {(row["source"], "LDG" in row["code"]) for row in wasteful} == {(None, True)}


def test_each_version_series_gets_a_chart_and_a_sole_one_leads_the_page():
    page = build_document(ncuan.diagnose(load_sample("cuda_default")))
    plots = [b for section in page.sections for b in section.blocks if isinstance(b, Plot)]
    assert [len(plot.series[0].x) for plot in plots] == [9, 7, 5, 6]
    page = build_document(ncuan.diagnose(load_sample("cuda_default"), kernel="blur"))
    assert "“blur4” is 45.4 times as fast as “blur0”" in page.verdict
    assert isinstance(page.overview[0], Plot)


def test_a_geforce_at_half_of_its_tensor_pipe_is_at_its_limit():
    """It does 34.4 GFLOP in 2.28 million cycles, on 34 SMs of 512 FLOP per cycle."""
    for name in ("geforce_attention.csv.xz", "geforce_attention_after.ncu-rep.xz"):
        [row] = diagnose_launch_rows(f"public/ncu/{name}")
        assert (row["cause"], "86.7%" in row["evidence"]) == ("at_compute_limit", True)


def test_renamed_versions_are_compared_by_speed_and_without_routine_warnings():
    sides = [
        load_sample(f"public/ncu/geforce_attention_{side}.ncu-rep.xz")
        for side in ("before", "after")
    ]
    assert "overlap_loads" in ncuan.diagnose(sides[0]).to_dict()["launches"][0]["moves"]
    result = ncuan.compare(*sides)
    assert result.to_dict()["kernels"][0]["speedup"] == pytest.approx(1390 / 989, rel=1e-3)
    assert "1.41 times as fast" in result.to_dict()["verdict"]
    assert get_warning_codes(result) == []
    review = build_document(ncuan.review(*sides))
    assert ([figure.label for figure in review.key_metrics], review.overview) == (["Speedup"], [])
    assert all(row in str(result) for row in ("Instructions", "Registers", "Occupancy", "DRAM"))


def test_a_slowdown_leads_with_its_size_and_not_with_a_hidden_bottleneck():
    result = ncuan.compare(
        load_sample("cuda_default"), load_sample("debug_default"), kernel="product5"
    )
    text = result.to_dict()["verdict"]
    assert text.startswith("“product5” is 830 times as slow as before")
    assert text.endswith("It is now a debug build.")
