import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ncuan
from ncuan.model import overrides
from ncuan.model.commands import build_overhead_command, build_throughput_command
from ncuan.model.operations import compute_launch_operations
from ncuan.report.roofline import RooflinePoint, build_roofline
from tests import resources
from tests.ncuan.builders import (
    DURATION,
    NCU,
    format_details_csv,
    get_warning_codes,
    make_instruction_metrics,
    make_launch,
)
from tests.sweeps import select_size

pytestmark = pytest.mark.slow

ONE_MS = {f"{DURATION} [ms]": "1.00"}
TENSOR = "sm__ops_path_tensor_"
FFMA_PEAK = "sm__sass_thread_inst_executed_op_ffma_pred_on.sum.peak_sustained [inst/cycle]"


def get_only_launch(result):
    [row] = result.to_dict()["launches"]
    return row


def render_text(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize("form", ["details.csv", "details.txt", "raw.csv", "raw.txt.xz"])
def test_known_operations_are_counted_exactly(run, form):
    launches = run("ncuan", "throughput", NCU / f"flops.{form}", "--format", "json").json[
        "launches"
    ]
    assert [(row["flops"]["fp32"], row["flops"]["fp64"]) for row in launches] == [
        (2**33, 0),
        (0, 2**31),
        (2**26, 0),
    ] * 5
    assert [row["flops"]["fp16"] for row in launches[:3]] == [4 * 2**20, 4 * 2**20, 0]
    assert {row["flops"]["tensor"] for row in launches} == {None}
    assert launches[0]["flops_per_second"]["fp32"] == pytest.approx(2**33 / 162_560e-9)


def test_the_suggested_command_gives_every_precision_and_bound():
    result = ncuan.throughput(ncuan.load(NCU / "known_work.throughput.csv"))
    launches = result.launches
    stray = 4 * 2**20
    assert launches["main_flops"].tolist() == [2**33, 2**31, 2**32 + stray, 2**26, 2 * 4096**3, 0]
    assert launches["precision"].tolist() == ["fp32", "fp64", "fp16", "fp32", "tensor", None]
    assert launches["bound"].tolist() == [*["compute"] * 3, "memory", "compute", "launch"]
    assert launches["dram_bytes"][3] == pytest.approx(12 * 2**26, rel=0.02)
    # 132 SMs, each with 4,096 dense bf16 operations a cycle.
    assert launches["peak_tensor"][4] == pytest.approx(132 * 4096 * launches["clock_hz"][4])
    assert "cannot show" not in str(result)


def test_the_fixtures_are_what_the_suggested_commands_collect():
    for name, command in (
        ("overhead", build_overhead_command()),
        ("throughput", build_throughput_command()),
    ):
        arguments = shlex.split(command)
        recorded = set(ncuan.load(NCU / f"known_work.{name}.csv").metrics["name"])
        for metric in arguments[arguments.index("--metrics") + 1].split(","):
            pattern = metric[6:] if metric.startswith("regex:") else f"^{re.escape(metric)}$"
            assert any(re.search(pattern, each) for each in recorded), metric
    overhead = ncuan.overhead(ncuan.load(NCU / "known_work.overhead.csv"))
    assert set(overhead.launches["passes"]) == {1}
    assert len(ncuan.load(NCU / "known_work.two_kernels.csv").kernels) == 3


def test_a_kernel_name_stays_text_in_a_suggested_command():
    arguments = shlex.split(build_throughput_command(["add", "x'; rm -rf $(HOME) |.*"]))
    pattern = arguments[arguments.index("--kernel-name") + 1].removeprefix("regex:")
    assert re.fullmatch(r"\^\(add\|[\w.]+\)\$", pattern)
    assert [bool(re.search(pattern, name)) for name in ("add", "multiply_add")] == [True, False]


def test_rates_and_peaks_equal_nvidias_roofline():
    path = resources.get_shared_path("profiles/ncu/flops_full.ncu-rep")
    actions = list(resources.require_package("ncu_report").load_report(str(path))[0])
    launches = ncuan.throughput(ncuan.load(path)).to_dict()["launches"]
    assert len(launches) == 3
    for action, actual in zip(actions, launches, strict=True):
        value = {name: action[name].value() for name in action.metric_names()}
        plain = "smsp__sass_thread_inst_executed_op_{}_pred_on.sum.per_cycle_elapsed".format
        derived = "derived__{}__sass_thread_inst_executed_op_{}_pred_on_x{}".format
        work = {
            "fp32": [plain("fadd"), plain("fmul"), derived("smsp", "ffma", 2)],
            "fp64": [plain("dadd"), plain("dmul"), derived("smsp", "dfma", 2)],
            "fp16": [derived("smsp", *op) for op in (("hadd", 2), ("hmul", 2), ("hfma", 4))],
        }
        for precision, names in work.items():
            rate = sum(value[name] for name in names) * value["smsp__cycles_elapsed.avg.per_second"]
            peak = (
                value[names[2].replace("smsp", "sm")] * value["sm__cycles_elapsed.avg.per_second"]
            )
            assert actual["flops_per_second"][precision] == pytest.approx(rate, rel=1e-12)
            assert actual["peak_flops_per_second"][precision] == pytest.approx(peak, rel=1e-12)
        peak = (
            value["dram__bytes.sum.peak_sustained"] * value["dram__cycles_elapsed.avg.per_second"]
        )
        assert actual["peak_dram_bytes_per_second"] == pytest.approx(peak, rel=1e-12)
        assert actual["dram_bytes_per_second"] == pytest.approx(value["dram__bytes.sum.per_second"])


def test_estimated_peaks_are_labeled_and_match_the_measured_peaks():
    estimated = ncuan.throughput(ncuan.load(NCU / "flops.raw.csv"))
    row = estimated.to_dict()["launches"][0]
    assert row["origins"]["peak_fp32"] == row["origins"]["peak_bytes_per_second"] == "estimate"
    assert "estimated peak" in render_text(estimated)
    counted = compute_launch_operations(ncuan.load(NCU / "gemm_sweep_full.raw.csv.xz")).iloc[-1]
    for peak in ("peak_fp32", "peak_fp64"):
        per_cycle = estimated.launches[peak][0] / row["clock_hz"]
        assert per_cycle == pytest.approx(counted[peak] / counted["clock_hz"])
    assert row["peak_dram_bytes_per_second"] == pytest.approx(
        counted["peak_bytes_per_second"], rel=0.01
    )


@pytest.mark.parametrize("size", [["--bytes", "16MiB"], ["--bytes", "16777216"], []])
def test_bandwidth_and_its_share_of_a_given_peak(run, save, size):
    counted = ("", "") if size else (",dram__bytes.sum [byte]", ",16777216")
    table = save(f"kernel,{DURATION} [ms]{counted[0]}\ncopy,8.054{counted[1]}\n")
    text = " ".join(
        run("ncuan", "throughput", table, *size, "--peak-bandwidth", "86.4GB/s").out.split()
    )
    assert "2.083 GB/s of DRAM traffic, 2.4% of a peak of 86.40 GB/s" in text
    assert "16.78 MB ÷ 8.0540 ms = 2.083 GB/s" in text


def test_a_peak_names_its_clock(read):
    metrics = {FFMA_PEAK: "2,560", "sm__cycles_elapsed.avg.per_second [Mhz]": "585.00", **ONE_MS}
    result = ncuan.throughput(
        read(
            format_details_csv(
                make_launch(metrics | make_instruction_metrics(fadd=0, fmul=0, ffma=10**9))
            )
        )
    )
    assert get_only_launch(result)["peak_flops_per_second"]["fp32"] == 2560 * 2 * 585e6
    assert (
        "2 × 2,560 ffma per cycle × 585.0 MHz (the SM clock in this run) = 2.995 TFLOP/s"
        in render_text(result)
    )


def test_a_matrix_multiply_with_no_counted_operation_is_not_measured(read):
    zeros = make_instruction_metrics(**{a + b: 0 for a in "fdh" for b in ("add", "mul", "fma")})
    result = ncuan.throughput(read(format_details_csv(make_launch(zeros | ONE_MS))))
    assert get_only_launch(result)["flops"]["tensor"] is None
    assert get_only_launch(result)["bound"] == "unknown"
    assert "tensor_not_measured" in get_warning_codes(result)
    assert "not measured" in render_text(result)
    assert not re.search(r"\b0 FLOP/s", render_text(result) + result.to_html())


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (
            {
                "src_bf16_dst_fp32": 8,
                "op_hgmma_src_bf16_dst_fp32": 8,
                "op_hgmma_src_bf16_dst_fp32_sparsity_off": 8,
            },
            8,
        ),
        (
            {
                "src_fp16": 5,
                "op_hmma_src_fp16_dst_fp32": 2,
                "src_tf32_dst_fp32": 1,
                "src_int8": 100,
            },
            6,
        ),
        ({"src_fp16_dst_fp32_sparsity_off": 3, "src_fp16_dst_fp32_sparsity_on": 4}, 7),
        ({"src_fp4_dst_fp32": 3, "src_fp4_fp6_dst_fp32": 4, "src_fp4_dst_fp32_realtime": 3}, 7),
        ({"src_fp16_bf16_tf32_dst_fp32": 0, "src_fp16_dst_fp16": 0}, 0),
        ({"src_fp16": 0}, None),
    ],
)
def test_overlapping_tensor_paths_count_once(read, paths, expected):
    metrics = {f"{TENSOR}{path}.sum": count for path, count in paths.items()}
    profile = read(format_details_csv(make_launch(metrics | ONE_MS | {"dram__bytes.sum": 1})))
    assert get_only_launch(ncuan.throughput(profile))["flops"]["tensor"] == expected


@settings(max_examples=select_size(4, 12))
@given(st.lists(st.integers(0, 10**12), min_size=9, max_size=9), st.integers(1, 10**9))
def test_flops_are_weighted_instructions_over_time(read, counts, duration_ns):
    opcodes = [letter + operation for letter in "fdh" for operation in ("add", "mul", "fma")]
    metrics = make_instruction_metrics(**dict(zip(opcodes, counts, strict=True))) | {
        f"{DURATION} [ns]": duration_ns
    }
    [row] = ncuan.throughput(read(format_details_csv(make_launch(metrics)))).launches.to_dict(
        "records"
    )
    for precision, start, lanes in (("fp32", 0, 1), ("fp64", 3, 1), ("fp16", 6, 2)):
        add, multiply, fused = counts[start : start + 3]
        assert row[precision] == lanes * (add + multiply + 2 * fused)
        assert row[f"{precision}_per_second"] == pytest.approx(row[precision] * 1e9 / duration_ns)


def test_packed_fp32_instructions_count_double_and_their_absence_warns(read):
    plain = make_instruction_metrics(fadd=1, fmul=1, ffma=1) | ONE_MS
    packed = make_launch(plain | make_instruction_metrics(fadd2=10, fmul2=10, ffma2=10), cc="10.0")
    assert (
        get_only_launch(ncuan.throughput(read(format_details_csv(packed))))["flops"]["fp32"]
        == 4 + 80
    )
    assert "incomplete_count" in get_warning_codes(
        ncuan.throughput(read(format_details_csv(make_launch(plain, cc="10.0"))))
    )


def test_a_partial_sum_is_not_reported_as_the_total(read):
    metrics = (
        make_instruction_metrics(ffma=5, dadd=1, dmul=1, dfma=1)
        | {"dram__bytes_read.sum": 7}
        | ONE_MS
    )
    result = ncuan.throughput(read(format_details_csv(make_launch(metrics))))
    assert (get_only_launch(result)["flops"]["fp32"], get_only_launch(result)["dram_bytes"]) == (
        None,
        None,
    )
    assert "incomplete_count" in get_warning_codes(result)


def test_a_kernels_rate_is_its_total_over_its_time(read):
    runs = [make_launch({"dram__bytes.sum": 1000, f"{DURATION} [ns]": time}) for time in (100, 900)]
    failed = make_launch({"dram__bytes.sum": "(!) nan", f"{DURATION} [ns]": "(!) nan"})
    result = ncuan.throughput(read(format_details_csv(*runs, failed)))
    assert result.kernels[["launches", "dram_bytes_per_second"]].to_numpy().tolist() == [[2, 2e9]]
    assert "failed_launch" in get_warning_codes(result)


def test_given_counts_fill_gaps_and_never_replace_counters():
    profile = ncuan.load(NCU / "flops.raw.csv")
    result = ncuan.throughput(
        profile, launch=[0], flops=["5", "tensor=2GFLOP"], peak_flops="100TFLOP/s"
    )
    assert get_only_launch(result)["flops"] == {
        "fp32": 2**33,
        "fp64": 0,
        "fp16": 2**22,
        "tensor": 2e9,
    }
    assert get_only_launch(result)["peak_flops_per_second"]["fp32"] == 1e14
    assert "given_unused" in get_warning_codes(result)
    assert "given_for_several" in get_warning_codes(ncuan.throughput(profile, flops={"tensor": 1}))
    assert "above_peak" in get_warning_codes(ncuan.throughput(profile, peak_bandwidth="1GB/s"))


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (overrides.parse_flops, "2.1GFLOP", 2.1e9),
        (overrides.parse_flops, "2e9", 2e9),
        (overrides.parse_bytes, "16,777,216", 2**24),
        (overrides.parse_bytes, "16 MiB", 2**24),
        (overrides.parse_flop_rate, "67 TFLOPS", 67e12),
        (overrides.parse_bandwidth, "86.4 GB/s", 86.4e9),
    ],
)
def test_amounts_are_read_with_their_units(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    "option",
    ["--bytes=16Mb", "--bytes=1,024", "--bytes=5GB/s", "--peak-bandwidth=86.4", "--flops=-1",
     "--peak-bandwidth=86Gb/s", "--peak-flops=0", "--flops=int8=5", "--flops=nan"],
)  # fmt: skip
def test_an_unclear_amount_is_refused(run, option):
    outcome = run("ncuan", "throughput", NCU / "first_launch.live.csv", option)
    outcome.assert_fails(2, option.partition("=")[0])


def test_a_file_with_no_counts_gets_the_command(run):
    run("ncuan", "throughput", NCU / "first_launch.live.txt").assert_fails(
        3, build_throughput_command()
    )


def test_operations_are_nan_and_no_error_where_nothing_was_counted():
    table = compute_launch_operations(ncuan.load(NCU / "first_launch.live.csv"))
    assert list(table.dropna(axis=1)) == ["launch", "duration_ns", "overhead_ns", "clock_hz"]
    assert table.shape == (1, 14)


def test_the_roofs_meet_at_the_ridge():
    plot = build_roofline(
        [RooflinePoint("a", 2, 1e12), RooflinePoint("b", 0, 0)], {"fp32": 8e12}, 1e12
    )
    slope, roof, points = plot.series
    assert (slope.x[1], slope.y[1]) == (roof.x[0], roof.y[0]) == (8, 8)
    assert (points.label, points.x, points.y) == ("a", [2], [1])
    assert build_roofline([RooflinePoint("b", 0, 0)], {}, None) is None


def test_the_roofline_has_few_short_labels_however_far_the_points_lie_apart():
    points = [RooflinePoint("a", 0.01, 1e9), RooflinePoint("b", 4e6, 6e13)]
    plot = build_roofline(points, {"fp32": 67e12, "fp16": 68e12}, 4e12)
    assert 3 <= len(plot.x_ticks) <= 7
    assert max(map(len, plot.x_ticks.values())) <= 6
    assert "no room for a label: FP32" in plot.description


def test_matmuls_of_every_type_have_their_known_operations():
    resources.require_package("ncu_report")
    kernels = ncuan.throughput(
        resources.get_shared_path("profiles/ncu/gemms.ncu-rep.xz")
    ).to_dict()["kernels"]
    counts = [{**k["flops"], "integer": k["integer_ops"]}[k["precision"]] for k in kernels]
    assert counts == pytest.approx([2 * 4096**3] * 4, rel=0.01)
    assert sorted(k["precision"] for k in kernels) == ["fp32", "integer", "tensor", "tensor"]


def test_the_suggested_command_counts_an_int8_matmul_against_its_own_peak():
    product = ncuan.throughput(NCU / "int8.throughput.csv").to_dict()["kernels"][0]
    assert (product["integer_ops"], product["bound"]) == (2 * 4096**3, "compute")
    assert product["flops"]["tensor"] == 0
    # An H100 does 8,192 dense INT8 operations a cycle on each of its 132 SMs.
    assert product["peak_integer_ops_per_second"] == pytest.approx(8192 * 132 * product["clock_hz"])


def test_the_suggested_command_requires_no_dram_counter_and_skips_realtime_variants():
    *required, pattern = shlex.split(build_throughput_command())[-2].split(",")
    assert not [name for name in required if name.startswith("dram")]
    requested = re.compile(pattern.removeprefix("regex:")).match
    assert requested("sm__ops_path_tensor_src_int8.sum")
    assert not requested("sm__ops_path_tensor_src_int8_realtime.sum")


def test_fp16_that_the_compiler_added_is_marked_and_real_fp16_is_not():
    result = ncuan.throughput(NCU / "kernels.raw.csv.xz", kernel="blend<1>").to_dict()
    [kernel] = result["kernels"]
    assert (kernel["fp16_from_compiler"], kernel["precision"]) == (True, "fp32")
    assert "FP16" not in result["verdict"]
    known = ncuan.throughput(NCU / "known_work.throughput.csv").to_dict()["kernels"]
    assert [k["fp16_from_compiler"] for k in known if k["precision"] == "fp16"] == [False]
