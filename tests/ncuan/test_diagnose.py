"""Causes and predictions, against kernels with injected bottlenecks and their fixed versions."""

import re
import shlex
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncuan
from ncuan.diagnostics.explain import explain_verdict
from ncuan.diagnostics.verdicts import diagnose_launch, diagnose_launches
from ncuan.model.launch import Launch
from ncuan.model.signals import load_signal_definitions, read_signals
from nscommon.render.cells import split_warnings
from nscommon.result import build_document
from tests.ncuan.builders import (
    DURATION,
    NCU,
    format_details_csv,
    get_warning_codes,
    load_diagnosis_columns,
    make_instruction_metrics,
    make_launch,
)
from tests.resources import get_shared_path, list_shared_paths, require_package

pytestmark = pytest.mark.slow

PLANTED = {
    "gather": "uncoalesced_access",
    "lookup": "bank_conflicts",
    "sweep": "small_grid",
    "scale": "low_occupancy",
    "branch": "divergence",
    "window": "local_memory",
    "total": "atomic_contention",
    "blend": "fp64_conversion",
    "waves": "tail_wave",
}
SOUND = ("at_memory_limit", "at_compute_limit", "latency", "too_short")
REPORT = "profiles/ncu/kernels.ncu-rep.xz"
RECORDINGS = [
    "kernels.raw.csv.xz",
    "kernels_milder.raw.csv.xz",
    pytest.param(REPORT, marks=pytest.mark.slow),
]


@cache
def load_sample(name):
    if "-rep" in name or "-report" in name:
        require_package("ncu_report")
    return ncuan.load(get_shared_path(name) if "/" in name else NCU / name)


def index_by_name(result):
    launches = result.to_dict()["launches"]
    return {re.match(r"(?:void )?([^(]+)", row["kernel"])[1]: row for row in launches}


@cache
def diagnose_files(*names):
    return index_by_name(ncuan.diagnose(*map(load_sample, names)))


def get_causes(rows):
    return {kernel: rows[f"{kernel}<0>"]["cause"] for kernel in PLANTED}


def list_missed_causes(rows):
    """Return the injected bottlenecks that are not reported. Each must be unchecked, and not
    misattributed.
    """
    actual = [kernel for kernel, cause in get_causes(rows).items() if cause != PLANTED[kernel]]
    for row in (rows[f"{kernel}<0>"] for kernel in actual):
        assert (row["certain"], row["cause"] in SOUND, row["predicted_ns"]) == (False, True, None)
    assert all(PLANTED[kernel] in rows[f"{kernel}<0>"]["unchecked"] for kernel in actual)
    return actual


def compute_prediction_error(before, after):
    """Return the error of the predicted saving, as a fraction of the time before."""
    return abs(before["predicted_ns"] - after["duration_ns"]) / before["duration_ns"]


@pytest.mark.parametrize("name", RECORDINGS)
def test_every_injected_bottleneck_is_the_cause_and_no_fixed_version_has_one(name):
    rows = diagnose_files(name)
    assert get_causes(rows) == PLANTED
    assert all(rows[f"{kernel}<1>"]["cause"] in SOUND for kernel in PLANTED)
    assert all(2 <= len(rows[f"{kernel}<0>"]["counters"]) <= 3 for kernel in PLANTED)


@pytest.mark.parametrize("name", RECORDINGS)
@pytest.mark.sweep(1)
def test_each_predicted_saving_is_within_8_percent_of_the_real_one(name):
    rows = diagnose_files(name)
    assert (
        max(
            compute_prediction_error(rows[f"{kernel}<0>"], rows[f"{kernel}<1>"])
            for kernel in PLANTED
        )
        < 0.08
    )


@pytest.mark.parametrize("name", RECORDINGS)
def test_no_gain_is_predicted_for_a_kernel_at_its_limit(name):
    for kernel, cause in (("stream", "at_memory_limit"), ("arithmetic", "at_compute_limit")):
        row = diagnose_files(name)[kernel]
        assert (row["cause"], row["predicted_ns"]) == (cause, row["duration_ns"])


@pytest.mark.parametrize(
    ("kernel", "text"),
    [("gather", "i * stride]"), ("lookup", "[first + i]"), ("total", "atomicAdd(out, in[i])")],
)
def test_a_report_points_to_the_responsible_line(kernel, text):
    lines = (NCU / "kernels.cu").read_text().splitlines()
    [number] = [at for at, line in enumerate(lines, 1) if text in line]
    assert diagnose_files(REPORT)[f"{kernel}<0>"]["source"] == f"kernels.cu:{number}"


@pytest.mark.parametrize(
    ("before", "cause", "after"),
    [
        ("transpose_naive", "uncoalesced_access", "transpose_tiled<0>"),
        ("transpose_tiled<0>", "bank_conflicts", "transpose_tiled<1>"),
        ("sum_naive", "atomic_contention", "sum_tuned"),
        ("product<0>", "uncoalesced_access", "product<1>"),
        ("doubled<32>", "small_blocks", "doubled<256>"),
        ("field<2>", "uncoalesced_access", "field<1>"),
        ("spills<8>", "local_memory", "spills<1>"),
        ("ragged<0>", "uneven_blocks", "ragged<1>"),
    ],
)
@pytest.mark.sweep(3)
def test_real_tuning_steps_are_predicted(before, cause, after):
    rows = diagnose_files("tuning.raw.csv.xz")
    assert rows[before]["cause"] == cause != rows[after]["cause"]
    assert compute_prediction_error(rows[before], rows[after]) < 0.1


@pytest.mark.parametrize("kernel", ["in_double", "in_sines", "scatter_add", "broadcast"])
def test_efficient_kernels_that_resemble_a_bottleneck_get_none(kernel):
    assert diagnose_files("tuning.raw.csv.xz")[kernel]["cause"] in SOUND


def test_with_the_default_sections_no_cause_is_wrong_and_the_command_asks_only_for_the_rest():
    rows = diagnose_files("basic.ncu-rep.xz")
    assert list_missed_causes(rows) == ["branch"]
    phrases = shlex.split(
        ncuan.diagnose(load_sample("basic.ncu-rep.xz")).to_dict()["collect_command"]
    )
    assert {"SourceCounters", "WarpStateStats"} <= set(phrases)
    assert not {"SpeedOfLight", "LaunchStats", "Occupancy", "--set"} & set(phrases)
    assert get_causes(diagnose_files("basic.ncu-rep.xz", "more.ncu-rep.xz")) == PLANTED


def test_a_details_page_of_the_full_set_is_not_told_to_record_again():
    result = ncuan.diagnose(load_sample("profiles/ncu/kernels.details.csv.xz"))
    assert list_missed_causes(index_by_name(result)) == ["window", "total", "blend"]
    assert result.to_dict()["collect_command"].startswith("ncu --import")


@pytest.mark.parametrize(
    "without",
    [("dram",), ("global_sectors", "shared_wavefronts"), ("most_active_cycles", "instructions")],
)
def test_the_causes_are_found_without_some_counters(read, without):
    rows = index_by_name(
        ncuan.diagnose(read(load_diagnosis_columns("kernels.raw.csv.xz", without)))
    )
    assert get_causes(rows) == PLANTED


@given(
    st.sampled_from(range(20)),
    st.dictionaries(
        st.sampled_from(list(load_signal_definitions())), st.none() | st.floats(0.01, 3)
    ),
)
def test_no_prediction_exceeds_the_peak_of_the_limiting_unit(row, changes):
    measured = ncuan.diagnose(load_sample("kernels.raw.csv.xz")).verdicts[row].launch.signals
    retained = {name: value for name, value in measured.items() if changes.get(name, 1)}
    changed = Launch(
        "work", {name: value * changes.get(name, 1) for name, value in retained.items()}
    )
    for fault in diagnose_launch(changed).bottlenecks:
        assert not (fault.predicted_ns <= 0 or fault.predicted_ns > changed["duration"])
        if fault.cause in ("small_grid", "tail_wave", "uneven_blocks", "low_occupancy"):
            assert not fault.predicted_ns < changed.max_utilization * changed["duration"]


@pytest.mark.parametrize("name", list_shared_paths("public/ncu/*"))
@pytest.mark.sweep(6)
def test_every_public_file_gets_a_cause_or_a_command(name):
    if name.endswith(("damaged.ncu-rep", "errors_only.csv")):
        with pytest.raises(ncuan.ProfileError, match="again"):
            load_sample(name)
        return
    for row in ncuan.diagnose(load_sample(name)).to_dict()["launches"]:
        assert row["cause"] != "unknown" or re.search("ncu -|compute-sanitizer", row["fix"])


def test_the_report_leads_with_bottlenecks_by_gain_and_no_warning():
    page = build_document(ncuan.review(load_sample("kernels.raw.csv.xz")))
    assert page.verdict.startswith("“total<0>” serializes atomics")
    assert sorted(finding.code for finding in page.findings) == sorted(PLANTED.values())
    gains = [finding.at_stake_ns for finding in page.findings]
    assert gains == sorted(gains, reverse=True)
    first, below = split_warnings(page)
    assert (first, len(below) > 0) == ([], True)
    assert not any("--set full" in advice for advice in page.unavailable.values())


def test_compare_says_which_cause_went_away(read):
    header, units, *rows = load_diagnosis_columns("kernels.raw.csv.xz").splitlines(keepends=True)
    faulty, fixed = (
        read(header + units + "".join(row for row in rows if f"lookup<{twin}>" in row))
        for twin in "01"
    )
    text = ncuan.compare(faulty, fixed).to_dict()["verdict"]
    assert text.startswith(
        "“lookup<1>” is 29.3 times as fast as “lookup<0>”: a launch took 1.06 ms, and now 36.2 µs. "
        "It no longer shows bank conflicts"
    )
    assert "now shows bank conflicts" in ncuan.compare(fixed, faulty).to_dict()["verdict"]


def test_a_cause_is_not_called_gone_where_its_counters_were_not_collected(read):
    before = read(load_diagnosis_columns("kernels.raw.csv.xz"))
    after = read(load_diagnosis_columns("kernels.raw.csv.xz", ["lanes"]))
    outcomes = ncuan.compare(before, after).causes.groupby("cause")["outcome"].agg(set)
    assert outcomes["divergence"] == {"unchecked"}
    assert outcomes["bank_conflicts"] == {"remains"}


@pytest.mark.parametrize(
    "name", ["failed.raw.csv.xz", pytest.param("failed.ncu-rep.xz", marks=pytest.mark.slow)]
)
def test_a_launch_with_no_data_is_reported_and_gives_no_all_clear(name):
    for analyse in (ncuan.diagnose, ncuan.metrics, ncuan.review):
        actual = get_warning_codes(analyse(load_sample(name)))
        assert ("failed_launch" in actual, "unknown_metric" in actual) == (True, False)
    failed = diagnose_files(name)["fail"]
    assert (failed["cause"], failed["predicted_ns"]) == ("unknown", None)
    assert "No kernel has a fault" not in ncuan.diagnose(load_sample(name)).to_dict()["verdict"]


def test_a_misspelt_metric_is_named_and_is_no_failed_launch(run):
    page = run("ncuan", "report", NCU / "misspelt.csv", "--format", "json").json
    assert "failed_launch" not in get_warning_codes(page)
    assert "failed" not in page["verdict"]
    assert "gpu__time_duraton.sum" in page["warnings"][0]["message"]


@pytest.mark.parametrize("capability", ["8.7", "10.3", "11.0", "12.1", "14.0"])
def test_no_bottleneck_is_lost_on_another_compute_capability(read, capability):
    text = load_diagnosis_columns("kernels.raw.csv.xz").replace('"9.0"', f'"{capability}"')
    rows = index_by_name(ncuan.diagnose(read(text)))
    assert get_causes(rows) == PLANTED
    assert compute_prediction_error(rows["blend<0>"], rows["blend<1>"]) < 0.08


@pytest.mark.parametrize("capability", ["8.7", "8.9", "10.3", "11.0", "12.1"])
@pytest.mark.parametrize(("fused", "cause"), [(6, "fp64_conversion"), (18, "at_compute_limit")])
def test_conversions_are_found_where_they_run_on_a_narrow_fp64_pipe(read, capability, fused, cause):
    """Ten SMs with two FP64 lanes, 90% busy, issue 18 thread instructions per cycle."""
    percent = ".avg.pct_of_peak_sustained_elapsed [%]"
    metrics = {
        f"{DURATION} [ns]": 1_000_000,
        "launch__sm_count": 10,
        "smsp__thread_inst_executed_per_inst_executed.ratio": 32,
        f"sm__pipe_fp64_cycles_active{percent}": 90,
        f"sm__inst_executed_pipe_xu{percent}": 0,
        **make_instruction_metrics(".per_cycle_elapsed", dadd=0, dmul=0, dfma=fused),
    }
    result = ncuan.diagnose(
        read(format_details_csv(make_launch(metrics, grid=1000, cc=capability)))
    )
    assert result.launches["cause"].tolist() == [cause]


@pytest.mark.parametrize(
    ("file", "kernel", "advised", "not_advised"),
    [
        ("profiles/ncu/gemms.ncu-rep.xz", "i16832gemm_s8", "newer kernel", "narrower"),
        ("profiles/ncu/flops_full.ncu-rep", "fma_chain<float", "fewer instructions", "more work"),
        ("public/ncu/raw_interrupted.csv", "nchwToNhwcKernel", "channels_last", "fuse"),
        ("public/ncu/empty_kernel.csv.xz", "", "several elements", "larger blocks"),
    ],
)
def test_the_owner_can_follow_the_advice(file, kernel, advised, not_advised):
    profile = load_sample(file)
    fix = next(
        explain_verdict(verdict).fix
        for verdict in diagnose_launches(profile, read_signals(profile))
        if kernel in verdict.launch.kernel
    )
    assert advised in fix
    assert not_advised not in fix
