"""The counters' findings in the review of a timeline."""

import pytest

import ncuan
import nsysan
from tests.ncuan.builders import NCU, load_diagnosis_columns
from tests.support.builder import MS, US, list_warning_codes

pytestmark = pytest.mark.slow

LOOKUP = ("void lookup<(bool)0>(float *, int)", 2112, 256)
OPTIMIZED_NS = ("void lookup<(bool)1>(float *, int)", 2112, 256)
REAL_SHARE = 36.2 / 1060
"""The mended twin's measured time, as a share of the faulty kernel's."""


@pytest.fixture(scope="module")
def counters():
    return ncuan.load(NCU / "kernels.raw.csv.xz")


def build_loop(trace, kernel, beside=None):
    """Steps of 2.02 ms that wait for a kernel of 2 ms, and for any beside it on another stream."""
    for step in range(4):
        at = step * 2020 * US
        for stream, (name, grid, block) in enumerate(filter(None, [kernel, beside]), 7):
            launch = (at + (stream - 6) * US, at + (stream - 5) * US)
            trace.add_kernel(at + 10 * US, at + 2010 * US, name, grid, launch=launch, stream=stream)
            trace.tables["CUPTI_ACTIVITY_KIND_KERNEL"][-1]["blockX"] = block
        trace.add_call("cudaDeviceSynchronize", at + 20 * US, at + 2015 * US)
        trace.add_range(f"step {step}", at, at + 2020 * US)
    trace.tables["TARGET_INFO_GPU"][0]["name"] = "NVIDIA H200"
    return trace.load()


def test_a_bottleneck_is_a_finding_with_its_effect_on_the_step(trace, counters):
    page = nsysan.review(build_loop(trace, LOOKUP), counters=counters).to_dict()
    [finding, *_] = page["findings"]
    assert (finding["code"], finding["subject"]) == ("bank_conflicts", LOOKUP[0])
    assert finding["predicted_step_ns"] == pytest.approx(20 * US + 2 * MS * REAL_SHARE, abs=20 * US)
    assert "pad each row" in finding["fix"]
    assert page["plan"][0]["change"] == "mend_kernel"
    assert not page["healthy"]


def test_with_fewer_counters_a_bottleneck_is_only_likely_and_a_limit_is_inconclusive(
    trace, tmp_path
):
    proofs = ["shared_wavefronts", "shared_pipe_wavefronts", "bank_conflicts"]
    path = tmp_path / "fewer.csv"
    path.write_text(load_diagnosis_columns("kernels.raw.csv.xz", proofs))
    page = nsysan.review(build_loop(trace, LOOKUP, OPTIMIZED_NS), counters=path)
    rows = page.to_dict()["kernel_causes"]["kernels"]
    assert [row["cause"] for row in rows] == ["bank_conflicts", "unknown"]
    assert "Bank conflicts (likely)" in page.to_html()


def test_a_bottleneck_off_the_critical_path_is_listed_without_a_gain(trace, counters):
    page = nsysan.review(build_loop(trace, LOOKUP, ("other", 1, 32)), counters=counters).to_dict()
    assert page["findings"] == []
    rows = page["kernel_causes"]["kernels"]
    assert [(row["cause"], row["share"]) for row in rows] == [
        ("bank_conflicts", 0.5),
        ("unknown", 0.5),
    ]
    assert "50.0% of its time could not be judged" in page["verdict"]


def test_an_optimized_template_instance_does_not_inherit_a_bottleneck(trace, counters):
    result = nsysan.review(build_loop(trace, OPTIMIZED_NS), counters=counters)
    assert result.findings == ()
    assert "The profile is healthy" in result.to_dict()["verdict"]
    assert "record with ncu, and run" not in " ".join(str(result).split())


def test_fp16_that_the_compiler_added_stays_out_of_the_headline_and_is_explained(trace, counters):
    result = nsysan.throughput(
        build_loop(trace, ("void blend<true>(float *, int)", 4224, 256)), counters
    )
    assert result.flops["fp16"] > 0.05 * result.flops["fp32"]
    assert "FP16" not in result.to_dict()["verdict"]
    assert "compiler_fp16" in list_warning_codes(result)


def test_counters_of_another_launch_shape_are_not_used(trace, counters):
    result = nsysan.review(build_loop(trace, (LOOKUP[0], 7, 256)), counters=counters)
    assert (result.findings, result.to_dict()["kernel_causes"]) == ((), None)
    assert "input_not_used" in list_warning_codes(result)


def test_counters_that_count_no_operations_still_give_their_causes(trace, tmp_path):
    path = tmp_path / "loads.csv"
    path.write_text(load_diagnosis_columns("kernels.raw.csv.xz"))
    result = nsysan.review(build_loop(trace, LOOKUP), counters=path)
    assert result.findings[0].code == "bank_conflicts"
    assert "input_not_used" not in list_warning_codes(result)
    assert path.name in result.to_dict()["inputs"]
