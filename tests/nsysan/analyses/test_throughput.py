import shlex

import pytest

import ncuan
import nsysan
from nscommon.kernels.signature import normalize_template_name
from tests.resources import FIXTURES, get_fixture_path, get_shared_path, require_package
from tests.support.builder import MS, US, get_single_row, list_warning_codes

METRICS = {
    "gpu__time_duration.sum": "ns",
    "dram__bytes.sum": "byte",
    **{
        f"smsp__sass_thread_inst_executed_op_{op}_pred_on.sum": "inst"
        for op in ("fadd", "fmul", "ffma")
    },
}


def write_counters(directory, *launches, gpu="Test GPU"):
    """Each launch is (name, grid, duration in ns, DRAM bytes, fused multiply-adds)."""
    header = [
        "ID",
        "Kernel Name",
        "Block Size",
        "Grid Size",
        "device__attribute_display_name",
        *METRICS,
    ]
    rows = [header, [""] * 5 + list(METRICS.values())]
    for number, (name, grid, duration, size, fmas) in enumerate(launches):
        rows.append(
            [number, name, "(32, 1, 1)", f"({grid}, 1, 1)", gpu, duration, size, 0, 0, fmas]
        )
    path = directory / "counters.csv"
    path.write_text("".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows))
    return ncuan.load(path)


@pytest.mark.slow
def test_known_operations_are_counted_at_full_coverage(run):
    require_package("ncu_report")
    report = get_shared_path("profiles/ncu/flops.ncu-rep")
    result = run(
        "nsysan", "throughput", get_fixture_path("flops"), "--counters", report, "--format", "json"
    ).json
    assert result["coverage"] == 1
    assert (result["flops"]["fp32"], result["flops"]["fp64"]) == (5 * (2**33 + 2**26), 5 * 2**31)
    assert result["flops_per_active_second"]["fp32"] == pytest.approx(
        5 * (2**33 + 2**26) / 2_432_057e-9
    )


@pytest.mark.slow
def test_one_steps_counters_cover_a_training_run():
    step = ncuan.load(FIXTURES / "nsys" / "train_base.ncu.csv.xz")
    result = nsysan.throughput(nsysan.load(get_fixture_path("train_base_1")), step)
    assert result.coverage >= 0.99
    assert result.flops["fp32"] == pytest.approx(30 * 27_304_002_568, rel=0.01)
    assert result.flops["tensor"] is None
    assert "tensor-core work was not measured" in result.to_dict()["verdict"]
    assert not (result.kernels["flops_per_second"] == 0).any()


@pytest.mark.slow
def test_rates_divide_by_the_matched_time_and_by_the_window(trace, tmp_path):
    trace.add_kernel(0, MS, "void ns::add<(int)4>(T1 *)", grid=8)
    trace.add_kernel(2 * MS, 3 * MS, "void ns::add<(int)4>(T1 *)", grid=8)
    trace.add_kernel(3 * MS, 5 * MS, "void ns::add<(int)4>(T1 *)", grid=16)
    result = nsysan.throughput(
        trace.load(), write_counters(tmp_path, ("void add<4>(float *)", 8, MS, 3000, 500))
    )
    data = result.to_dict()
    assert (data["coverage"], data["flops"]["fp32"], data["dram_bytes"]) == (0.5, 2000, 6000)
    assert data["flops_per_active_second"]["fp32"] == pytest.approx(2000 / 0.002)
    assert data["flops_per_window_second"]["fp32"] == pytest.approx(2000 / 0.005)
    assert "low_coverage" in list_warning_codes(result)


@pytest.mark.slow
def test_one_instantiations_counts_are_not_given_to_another(trace, tmp_path):
    trace.add_kernel(0, 100, "void f<float>(T1)")
    trace.add_kernel(100, 400, "void f<double>(T1)")
    assert (
        nsysan.throughput(
            trace.load(), write_counters(tmp_path, ("void f<float>(T1)", 1, 100, 0, 5))
        ).coverage
        == 0.25
    )


@pytest.mark.slow
def test_an_instance_without_counters_does_not_get_those_of_one_that_was_not_traced(
    trace, tmp_path
):
    trace.add_kernel(0, 100, "void fma_chain<double>(T1 *)")
    trace.add_kernel(100, 200, "other")
    launches = ("void fma_chain<float>(T1 *)", 1, 100, 0, 5), ("other", 1, 100, 0, 1)
    result = nsysan.throughput(trace.load(), write_counters(tmp_path, *launches))
    assert (result.coverage, result.flops["fp32"]) == (0.5, 2)
    assert "matched_by_bare_name" not in list_warning_codes(result)


@pytest.mark.slow
@pytest.mark.parametrize("counted", ["fma_chain", "void fma_chain<double, 1"])
def test_a_match_by_bare_name_is_reported(trace, tmp_path, counted):
    trace.add_kernel(0, 100, "void fma_chain<double, 16>(T1 *)")
    result = nsysan.throughput(trace.load(), write_counters(tmp_path, (counted, 1, 100, 0, 5)))
    assert result.coverage == 1
    assert "matched_by_bare_name" in list_warning_codes(result)


def test_both_tools_spellings_of_a_template_agree():
    assert normalize_template_name(
        "void at::k<(int)4, (bool)1, c10::Half>(T3)"
    ) == normalize_template_name("void k<4, true, Half>(Half)")


@pytest.mark.slow
def test_several_counts_for_one_key_give_their_mean_and_spread(trace, tmp_path):
    trace.add_kernel(0, 100)
    result = nsysan.throughput(
        trace.load(), write_counters(tmp_path, ("work", 1, 100, 0, 50), ("work", 1, 100, 0, 150))
    )
    assert (result.flops["fp32"], get_single_row(result.kernels)["spread"]) == (200, 1)
    assert "counts_vary" in list_warning_codes(result)


@pytest.mark.slow
def test_a_longer_duration_under_ncu_is_shown_with_its_likely_reasons(trace, tmp_path):
    trace.add_kernel(0, 7 * US)
    result = nsysan.throughput(
        trace.load(), write_counters(tmp_path, ("work", 1, 11_150, 64, 1), gpu="Other GPU")
    )
    kernel = result.to_dict()["kernels"][0]
    assert (kernel["trace_duration_ns"], kernel["counters_duration_ns"]) == (7000, 11_150)
    assert "flushed caches" in kernel["difference"]
    assert "clocks" in kernel["difference"]
    assert "different_gpus" in list_warning_codes(result)


def test_user_supplied_counts_substitute_for_counters(run):
    arguments = [
        "--kernel",
        "vec_",
        "--flops",
        2**26,
        "--bytes",
        "768MiB",
        "--format",
        "json",
    ]
    result = run("nsysan", "throughput", get_fixture_path("flops"), *arguments).json
    assert (result["flops"]["fp32"], result["dram_bytes"]) == (5 * 2**26, 5 * 3 * 4 * 2**26)
    assert result["ncu_command"].startswith("ncu ")


def test_without_counts_the_message_gives_a_safe_ncu_command(run, trace):
    trace.add_kernel(0, 1000, "big'$(reboot)")
    trace.add_kernel(1000, 1001, "tiny")
    outcome = run("nsysan", "throughput", trace.save())
    outcome.assert_fails(3, "ncu --")
    tokens = shlex.split(outcome.err[outcome.err.index("ncu --") :])
    assert tokens[tokens.index("--kernel-name") + 1] == "regex:^(big..)$"


def test_counters_of_another_program_are_refused(trace, tmp_path):
    trace.add_kernel(0, 100)
    with pytest.raises(nsysan.MissingData, match="matches no kernel"):
        nsysan.throughput(trace.load(), write_counters(tmp_path, ("other", 1, 100, 0, 5)))


def test_rates_are_per_gpu_and_a_cut_launch_counts_in_proportion(trace):
    for gpu in (0, 1):
        trace.add_kernel(0, 4 * MS, device=gpu)
    data = nsysan.throughput(trace.load(), None, "1ms:2ms", kernel="*", flops="fp32=4000").to_dict()
    assert data["flops"]["fp32"] == 2000
    assert data["flops_per_active_second"] == data["flops_per_window_second"]
    assert data["flops_per_active_second"]["fp32"] == pytest.approx(1e6)
