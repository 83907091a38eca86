"""ncu's pages as text, live logs, and nvprof's output."""

# The samples keep the widths that the tools print.
# ruff: noqa: E501

import lzma
import re

import pytest

import ncuan
from tests.ncuan.builders import (
    ACTIVE,
    DURATION,
    ELAPSED,
    NCU,
    get_metric_values,
    get_warning_codes,
)

OLD_PAGE = """\
==PROF== Profiling "scale" - 0: 0%....50%....100% - 5 passes
[18] app@host
  scale(int, double *), 2021-Jun-08 16:31:17, Context 1, Stream 7
    Section: Command line profiler metrics
    ------------------------ --------------- ----------
    gpu__time_duration.sum           usecond       3.20
    sm__cycles_elapsed.avg.p   cycle/usecond     550.50
    er_second
    sm__cycles_elapsed.max             cycle      1,762
    ------------------------ --------------- ----------
"""
SUMMARY_PAGE = """\
[18] app@host
  Device 1, CC 8.6
    scale(int) (32, 32, 1)x(64, 1, 1), Invocations 10
      Section: GPU Speed Of Light Throughput
      -------------- ----------- -------- -------- --------
      Metric Name    Metric Unit  Minimum  Maximum  Average
      -------------- ----------- -------- -------- --------
      Elapsed Cycles       cycle 3,796.00 3,798.00 3,797.40
      -------------- ----------- -------- -------- --------
"""
NVPROF_METRICS = """\
==7== Profiling result:
==7== Metric result:
Invocations     Metric Name         Metric Description         Min         Max         Avg
Device "Tesla K20m (1)"
    Kernel: pull(Particles const &, int)
          4   flop_count_sp  Operations(Single Precision)  2.0000e+09  2.0000e+09  2.0000e+09
          4   gld_throughput     Global Load Throughput  1.0000GB/s  3.0000GB/s  2.0000GB/s
          4   alu_fu_utilization       Unit Utilization     Low (2)     Mid (6)     Mid (4)
"""
NVPROF_SUMMARY = """\
==8== Profiling result:
            Type  Time(%)      Time     Calls       Avg       Min       Max  Name
 GPU activities:   80.00%  8.0000ms         4  2.0000ms  1.9000ms  2.1000ms  pull(Particles const &, int)
                   20.00%  2.0000ms         1  2.0000ms  2.0000ms  2.0000ms  [CUDA memcpy HtoD]
"""
NVPROF_TRACE = """\
==8== Profiling result:
   Start  Duration   Grid Size   Block Size  Regs*          Device  Context  Stream  Name
1.1820s  9.0000ms           -            -      -  Tesla K20m (1)        1       7  [CUDA memcpy HtoD]
1.2820s  1.0000ms     (8 1 1)    (256 1 1)     32  Tesla K20m (1)        1       7  pull(Particles const &, int) [114]
1.3820s  3.0000ms     (8 1 1)    (256 1 1)     32  Tesla K20m (1)        1       7  pull(Particles const &, int) [119]
"""
NVPROF_TRACE_CSV = """\
"Start","Duration","Grid X","Grid Y","Grid Z","Block X","Block Y","Block Z","Device","Stream","Name","Correlation_ID"
s,us,,,,,,,,,,
1.18,9000.0,,,,,,,"Tesla K20m (1)","7","[CUDA memcpy HtoD]",1
1.28,2000.0,8,1,1,256,1,1,"Tesla K20m (1)","7","pull(Particles const &, int)",2
"""


def test_an_old_page_with_wrapped_names_and_old_units(read):
    profile = read(OLD_PAGE)
    assert get_metric_values(profile) == {
        (0, DURATION): 3200,
        (0, "sm__cycles_elapsed.avg.per_second"): 550.5e6,
        (0, ELAPSED): 1762,
        (0, "profiler__replayer_passes"): 5,
    }
    assert profile.kernels["name"].tolist() == ["scale(int, double *)"]


def test_a_summary_page_as_text(read):
    profile = read(SUMMARY_PAGE)
    assert get_metric_values(profile) == {(0, "gpc__cycles_elapsed.max"): 3797.4}
    [kernel] = profile.kernels.to_dict("records")
    assert (kernel["invocations"], kernel["grid_y"], kernel["block_x"]) == (10, 32, 64)
    assert profile.devices[["device", "compute_capability"]].to_numpy().tolist() == [[1, "8.6"]]


@pytest.mark.parametrize("name", ["first_launch.live.txt", "flops.details.txt"])
@pytest.mark.parametrize("gap", [" ", "\t"])
def test_a_page_whose_alignment_was_lost_in_pasting(read, name, gap):
    pasted = re.sub(" {2,}", gap, (NCU / name).read_text())
    assert get_metric_values(read(pasted)) == get_metric_values(ncuan.load(NCU / name))


def test_bare_lines_of_name_unit_and_value(read):
    lines = (
        f"{ELAPSED} cycle 4,820\n{ACTIVE} cycle 2,045\n{ELAPSED} cycle 5,000\n{ACTIVE} cycle "
        "2,000\n"
    )
    assert ncuan.overhead(read(lines)).launches["overhead_cycles"].tolist() == [2775, 3000]


def test_a_live_log_gives_its_passes_and_settings():
    profile = ncuan.load(NCU / "first_launch.live.txt")
    assert get_metric_values(profile)[0, "profiler__replayer_passes"] == 10
    assert profile.metadata.settings == {
        "clock_control": "none",
        "cache_control": "unknown",
        "replay_mode": "kernel",
    }


def test_application_replay_is_seen_in_the_log(read):
    log = "".join(f'==PROF== Profiling "scale" - 0: Application replay pass {n}\n' for n in (1, 2))
    profile = read(log + OLD_PAGE.partition("\n")[2])
    assert profile.metadata.settings["replay_mode"] == "application"
    assert get_metric_values(profile)[0, "profiler__replayer_passes"] == 2


@pytest.mark.slow
def test_text_truncated_in_a_number_is_rejected_and_between_rows_warns(read):
    page = (NCU / "flops.details.txt").read_text()
    cut = page.index("4294967296")
    with pytest.raises(ncuan.UnreadableInput, match="truncated"):
        read(page[: cut + 4])
    assert "truncated" in get_warning_codes(ncuan.metrics(read(page[: cut + 11])))
    raw = lzma.decompress((NCU / "flops.raw.txt.xz").read_bytes())
    assert "truncated" not in get_warning_codes(ncuan.metrics(read(raw)))


def test_an_error_is_named_without_the_users_path(read):
    with pytest.raises(ncuan.UnreadableInput, match="Failed to open") as failure:
        read("==ERROR== Failed to open /home/someone/secret.cubin\n")
    assert "someone" not in str(failure.value)


def test_nvprof_metrics_as_text(read):
    profile = read(NVPROF_METRICS)
    assert get_metric_values(profile) == {
        (0, "flop_count_sp"): 2e9,
        (0, "gld_throughput"): 2 * 2**30,
        (0, "alu_fu_utilization"): 4,
    }
    assert profile.devices[["device", "name"]].to_numpy().tolist() == [[1, "Tesla K20m"]]


def test_an_nvprof_csv_given_to_ncuan_is_read(read):
    table = (
        '==7== Metric result:\n"Device","Kernel","Invocations","Metric Name","Metric Description",'
        '"Min","Max","Avg"\n"V100 (0)","f(int, int)",3,"dram_read_bytes","Bytes",10,30,20\n'
    )
    assert get_metric_values(read(table)) == {(0, "dram_read_bytes"): 20}
    trace = (
        '"Device","Context","Stream","Kernel","flop_count_sp"\n,,,,\n"V100 (0)","1","7","f()",64\n'
    )
    assert get_metric_values(read(trace)) == {(0, "flop_count_sp"): 64}


@pytest.mark.slow
def test_nvprof_counts_have_no_rate_without_a_plain_run(read):
    result = ncuan.throughput(read(NVPROF_METRICS)).to_dict()
    [launch] = result["launches"]
    assert (launch["flops"]["fp32"], launch["flops_per_second"]["fp32"]) == (2e9, None)
    assert (
        "--durations"
        in result["warnings"][get_warning_codes(result).index("no_duration")]["next_step"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("plain", [NVPROF_SUMMARY, NVPROF_TRACE, NVPROF_TRACE_CSV])
def test_a_plain_run_gives_the_duration(run, save, plain):
    arguments = (save(NVPROF_METRICS), "--durations", save(plain), "--format", "json")
    result = run("ncuan", "throughput", *arguments).json
    assert result["launches"][0]["flops_per_second"]["fp32"] == 2e9 / 2e-3
    assert result["total"]["flops"]["fp32"] == 4 * 2e9
    assert not {"instrumented_duration", "no_duration"} & set(get_warning_codes(result))


@pytest.mark.slow
def test_durations_from_the_metrics_run_get_a_warning(read):
    same_run = read("==8== Some kernel(s) will be replayed on device 0\n" + NVPROF_SUMMARY)
    assert "instrumented_duration" in get_warning_codes(
        ncuan.throughput(read(NVPROF_METRICS), durations=same_run)
    )
    by_hand = read(f"kernel,inst_integer,flop_count_sp,{DURATION} [ms]\nf,5,1000,4\n")
    assert "instrumented_duration" in get_warning_codes(ncuan.throughput(by_hand))


@pytest.mark.slow
def test_a_plain_run_of_another_program_is_refused(read):
    with pytest.raises(ncuan.MissingData, match="none of the kernels"):
        ncuan.throughput(
            read(NVPROF_METRICS), durations=read(NVPROF_SUMMARY.replace("pull", "push"))
        )


@pytest.mark.parametrize("name", ["矩阵乘法_kernel", "ядро", "커널_행렬", "größe"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_name_in_any_script_is_read_as_it_was_written(read, name, encoding):
    text = (NCU / "first_launch.live.csv").read_text().replace("vec_add", name)
    assert read(text.encode(encoding)).kernels["name"].iloc[0].startswith(f"{name}(")


def test_utf_16_that_ends_inside_its_last_newline_loses_no_value(read):
    text = (NCU / "first_launch.live.csv").read_text()
    assert get_metric_values(read(text.encode("utf-16")[:-1])) == get_metric_values(read(text))
