"""The command as a whole: its contract, its outputs, and public profiles."""

import csv
import io
import json
import random
import subprocess
import sys

import pytest

import ncuan
from ncuan.report.common import shorten_distinct_names
from tests import resources
from tests.ncuan.builders import (
    ACTIVE,
    DURATION,
    ELAPSED,
    NCU,
    format_details_csv,
    make_instruction_metrics,
    make_launch,
)

FLOPS = NCU / "flops.details.csv"
COMMANDS = {
    "overhead": [FLOPS],
    "throughput": [FLOPS],
    "metrics": [FLOPS],
    "compare": [FLOPS, NCU / "flops.raw.csv"],
    "report": [FLOPS, NCU / "first_launch.live.txt"],
}
PUBLIC = {
    # Launches, the first one's duration (0 for none), and the analyses that its counters allow.
    "ncu/2019.nsight-cuprof-report": (8, 0, ""),
    "ncu/2020_no_command_line.ncu-rep": (1, 336_704, "throughput"),
    "ncu/2022_nvtx.ncu-rep": (3, 84_480, ""),
    "ncu/2024_basic_set.ncu-rep": (10, 79_232, "overhead"),
    "ncu/2024_full_set.ncu-rep": (1, 47_104, "overhead throughput"),
    "ncu/2025_cutlass_pair.csv": (4, 549_980, ""),
    "ncu/2025_hopper_long_kernel.ncu-rep": (1, 86_532_768, "overhead"),
    "ncu/bom_crlf_late_output.csv": (1, 9_589_248, "throughput"),
    "ncu/cublas_few_sections.csv.xz": (11, 16_748_544, ""),
    "ncu/default_sections_attention.txt.xz": (320, 9_060, ""),
    "ncu/details_2022.txt": (1, 0, ""),
    "ncu/details_mixed_units.csv": (1, 13_310, "throughput"),
    "ncu/details_not_available.csv": (6, 201_792, ""),
    "ncu/details_old_units.txt": (5, 3_200, ""),
    "ncu/details_us_ms_s.csv": (5, 1_790, "throughput"),
    "ncu/details_with_rules.csv": (1, 21_058_944, "throughput"),
    "ncu/details_without_header.txt": (1, 20_850_000, "throughput"),
    "ncu/empty_kernel.csv.xz": (1, 73_216, "overhead throughput"),
    "ncu/flop_counters.csv": (9, 10_776_576, "throughput"),
    "ncu/geforce_attention.csv.xz": (1, 989_088, "overhead throughput"),
    "ncu/geforce_attention_after.ncu-rep.xz": (1, 989_088, "overhead throughput"),
    "ncu/geforce_attention_before.ncu-rep.xz": (1, 1_389_856, "overhead throughput"),
    "ncu/launch_failed_nan.txt": (1, 0, ""),
    "ncu/raw_interrupted.csv": (235, 9_088, "throughput"),
    "ncu/sgemm_ladder_default_sections.ncu-rep.xz": (9, 10_778_432, ""),
    "ncu/summary.csv": (2, 0, "throughput"),
    "ncu/summary_old_units.txt": (3, 2_880_000, ""),
    "nvprof/flop_counts.txt": (3, 0, "throughput"),
    "nvprof/metrics.csv": (1, 0, "throughput"),
    "nvprof/summary.csv": (4, 44_725, ""),
}
UNREADABLE = {
    "damaged.ncu-rep": "damaged",
    "errors_only.csv": "did not match any section",
    "gpu_trace.txt": "nvprof GPU trace",
    "v11_metrics_run.nvprof": "nvprof metric database",
}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.sweep(2)
def test_every_command_gives_every_format(run, tmp_path, command):
    arguments = ("ncuan", command, *COMMANDS[command])
    page = tmp_path / "page.html"
    result = run(*arguments, "--format", "json", "--html", page).json
    assert (result["format_version"], result["analysis"]) == (1, command)
    assert result["inputs"] == [path.name for path in COMMANDS[command]]
    assert all(set(each) >= {"code", "message", "next_step"} for each in result["warnings"])
    assert "fma_chain" in page.read_text() and str(NCU) not in page.read_text()
    rows = list(csv.DictReader(io.StringIO(run(*arguments, "--format", "csv").out)))
    assert any("fma_chain<float, 4096>" in row["kernel"] for row in rows)


def test_standard_input_is_read(run):
    piped = (NCU / "first_launch.live.csv").read_bytes()
    [row] = run("ncuan", "metrics", "-", "--format", "json", stdin=piped).json["launches"]
    assert row["metrics"] == {DURATION: 2464, ACTIVE: 2045, ELAPSED: 4820}


@pytest.mark.slow
def test_metrics_can_be_filtered(run):
    filters = ("--kernel", "fma_*", "--metric", "*dfma*", "--launch", 1, "--launch", 2)
    [row] = run("ncuan", "metrics", FLOPS, *filters, "--format", "json").json["launches"]
    assert (row["id"], row["metrics"]) == (1, make_instruction_metrics(dfma=2**30))
    run("ncuan", "metrics", FLOPS, "--kernel", "gemm").assert_fails(2, "fma_chain, vec_add")
    run("ncuan", "metrics", FLOPS, "--metric", "dram__byte.sum").assert_fails(3, "dram__bytes.sum")


@pytest.mark.slow
def test_a_review_says_what_it_cannot_show(run):
    text = run("ncuan", "report", NCU / "first_launch.live.txt").out
    assert "2.05 µs" in text and "Occupancy" in text
    assert f"--metrics {ELAPSED}" in text and "op_ffma_pred_on.sum" in text


@pytest.mark.slow
def test_text_from_a_profile_stays_text_and_private_fields_stay_out(run, save, tmp_path):
    name = "=<script>alert(1)</script>\x07$x^$"
    metrics = {ELAPSED: 9, ACTIVE: 4, f"{DURATION} [ns]": 5, "dram__bytes.sum": 8}
    path = save(
        format_details_csv(
            *[make_launch(metrics | make_instruction_metrics(fadd=1, fmul=1, ffma=1), name=name)]
            * 2
        )
    )
    page = tmp_path / "page.html"
    for command in COMMANDS:
        files = [path] * len(COMMANDS[command])
        text = run("ncuan", command, *files, "--html", page).out
        table = run("ncuan", command, *files, "--format", "csv").out
        everything = text + table + page.read_text()
        assert "<script>" not in page.read_text() and "'=<script>" in table
        assert "\x07" not in everything and "private" not in everything


@pytest.mark.slow
def test_a_reports_environment_and_command_line_reach_no_output():
    resources.require_package("ncu_report")
    result = ncuan.review(ncuan.load(NCU / "flops.ncu-rep"))
    listed = ncuan.metrics(result.profiles[0])
    everything = f"{result}{result.to_html()}{result.to_dict()}{listed.to_dict()}"
    assert not any(secret in everything for secret in ("canary", "/tmp/planted", "/opt/nvidia"))


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"NVIDIA Tegra Profiler Report 1", "nsysan"),
        (b"Time (%),Total Time (ns),Instances,Name\n100.0,5,1,f\n", "nsys stats"),
        (b"==PROF== Connected to process 1\n==PROF== Report: /tmp/a.ncu-rep\n", "no counters"),
        (b"a,b\n1,2\n", "not a profile"),
    ],
)
def test_other_files_are_named_for_what_they_are(run, save, content, phrase):
    path = save(content)
    run("ncuan", "overhead", path).assert_fails(2, str(path), phrase)


@pytest.mark.slow
@pytest.mark.parametrize("name", resources.list_shared_paths("public/ncu/*", "public/nvprof/*"))
@pytest.mark.sweep(6)
def test_each_public_file_gives_a_result_or_its_cause(run, name):
    path = resources.get_shared_path(name)
    if path.name in UNREADABLE or path.suffix in (".nvvp", ".sql"):
        run("ncuan", "metrics", path).assert_fails(2, UNREADABLE.get(path.name, "nsysan"))
        return
    if "rep" in path.suffix:
        resources.require_package("ncu_report")
    profile = ncuan.load(path)
    launches, first_ns, possible = PUBLIC[name.removeprefix("public/")]
    assert "truncated" not in [warning.code for warning in profile.metadata.warnings]
    assert len(ncuan.metrics(profile).to_dict()["launches"]) == launches
    assert profile.kernels["duration_ns"].fillna(0)[0] == first_ns
    review = ncuan.review(profile)
    assert bool(review.overhead) == ("overhead" in possible)
    assert bool(review.throughputs) == ("throughput" in possible)
    findings = json.loads(json.dumps(review.findings, default=vars))
    for finding in findings:
        del finding["highlight"]  # Only the page uses it.
    assert findings == review.to_dict()["findings"]
    for analysis, needs in (("overhead", ACTIVE), ("throughput", "ffma|flop_count_sp")):
        if analysis not in possible:
            with pytest.raises(ncuan.MissingData, match=f"--metrics .*({needs})"):
                getattr(ncuan, analysis)(profile)


@pytest.mark.slow
def test_known_answers_of_the_reference_files():
    def analyze_launches(analyse, name):
        return analyse(ncuan.load(resources.get_shared_path(name))).launches

    assert (
        analyze_launches(ncuan.throughput, "public/ncu/flop_counters.csv")["fp32"][0]
        == 2 * 1024**3 + 1024**2
    )
    assert len(analyze_launches(ncuan.metrics, "public/ncu/raw_interrupted.csv")) == 235
    step = analyze_launches(ncuan.throughput, "profiles/train/base.ncu.csv")
    assert (len(step), step["fp32"].sum()) == (360, 27_304_002_568)
    resources.require_package("ncu_report")
    long = analyze_launches(ncuan.overhead, "public/ncu/2025_hopper_long_kernel.ncu-rep")
    assert long["overhead_cycles"].tolist() == [67_083]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["first_launch.live.csv", "first_launch.live.txt", "null_grids.raw.csv"]
)
@pytest.mark.sweep(1)
def test_damaged_text_gives_a_result_or_one_of_our_errors(read, name):
    original, chance, outcomes = (NCU / name).read_bytes()[:3000], random.Random(0), set()
    for _ in range(10):
        damaged = bytearray(original[: original.rindex(b"\n") + 1])
        for _ in range(chance.randint(1, 6)):
            damaged[chance.randrange(len(damaged))] = chance.choice(b'",\n 0.-x\xff')
        try:
            outcomes.add(ncuan.review(read(bytes(damaged))).to_dict()["analysis"])
        except ncuan.ProfileError as error:
            outcomes.add(error.exit_code)
    assert "report" in outcomes and outcomes <= {"report", 2, 3}


def test_short_names_keep_the_distinguishing_part():
    family = "void at::vectorized_elementwise_kernel<4, at::{}<float>, Array<char *, 2>>(int)"
    short = shorten_distinct_names(
        [family.format("Gelu"), family.format("FillFunctor"), "f<1>(int)"]
    )
    first, second, third = short.values()
    assert ("gelu" in first, "fill" in second, third) == (True, True, "f<1>")


def test_help_imports_no_dataframes():
    check = "import sys, ncuan.cli; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
