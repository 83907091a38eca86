"""Verdicts on launches with synthetic counters."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ncuan
from ncuan.diagnostics.explain import explain_verdict, format_label, format_prediction
from ncuan.diagnostics.suggestions import find_suggestions
from ncuan.diagnostics.verdicts import diagnose_launch
from ncuan.model.code import KernelCode
from ncuan.model.launch import Launch
from ncuan.model.matching import find_version_series
from ncuan.model.signals import load_signal_definitions
from tests.ncuan.builders import (
    DURATION,
    NCU,
    format_details_csv,
    make_launch,
    make_misaligned_matmul,
    make_signals_launch,
)
from tests.resources import get_shared_path

FULL_GRID = {
    "duration": 1e6,
    "elapsed_cycles": 1e6,
    "mean_active_cycles": 0.99e6,
    "most_active_cycles": 0.99e6,
    "sms": 100,
    "blocks": 8000,
    "block_threads": 256,
    "waves": 10,
    "possible_occupancy": 100,
    "occupancy": 90,
    "blocks_by_warps": 8,
    "shared_bytes": 0,
    "sm": 20,
    "memory": 30,
}
"""A millisecond at 1 GHz, in ten whole waves."""
SHARES = ("move", "self_move", "multiply_add", "integer", "division", "global_load", "shared_load")


def diagnose_signals(without=(), **signals):
    return diagnose_launch(
        Launch("work()", {k: v for k, v in (FULL_GRID | signals).items() if k not in without})
    )


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("tensorop_bf16_s1688gemm_bf16_128x64_nn_align1", "misaligned_shape"),
        ("tensorop_f16_s16816gemm_f16_128x64_32x3_tn_align4", "misaligned_shape"),
        ("tensorop_f16_s16816gemm_f16_128x64_32x3_tn_align8", "at_memory_limit"),
        ("tensorop_s1688gemm_128x64_16x4_tn_align4", "at_memory_limit"),
        ("tensorop_d884gemm_64x64_16x4_nn_align1", "at_memory_limit"),
        ("simt_sgemm_128x64_8x5_nn_align1", "at_memory_limit"),
    ],
)
def test_a_shape_is_misaligned_if_a_tensor_kernel_loads_under_16_bytes(read, kind, cause):
    assert (
        ncuan.diagnose(read(format_details_csv(make_misaligned_matmul(kind)))).launches["cause"][0]
        == cause
    )


@pytest.mark.parametrize(("self_moves", "is_debug"), [(0.25, True), (0, False)])
def test_many_moves_indicate_a_debug_build_only_if_some_are_no_ops(self_moves, is_debug):
    verdict = diagnose_signals(move_share=0.55, self_move_share=self_moves, blocks=1, waves=0.001)
    assert verdict.cause == ("debug_build" if is_debug else "small_grid")


def test_an_export_of_a_possible_debug_build_is_not_reported_as_healthy():
    verdict = diagnose_signals(sm=90, integer=90, issue=52, lanes=32, fp64=0, special=0)
    assert (verdict.certain, explain_verdict(verdict).fix.startswith("First check")) == (
        False,
        True,
    )
    assert diagnose_signals(sm=90, integer=90, issue=85, lanes=32, fp64=0, special=0).certain


def test_high_occupancy_with_idle_units_suggests_atomic_contention():
    verdict = diagnose_signals(sm=0.5, memory=1)
    assert (verdict.cause, verdict.certain) == ("atomic_contention", False)
    assert diagnose_signals(sm=0.5, memory=1, atomic_sectors=0).cause == "latency"


def test_blocks_of_one_warp_gain_more_than_their_idle_sms():
    shape = {"blocks": 95, "waves": 0.03, "mean_active_cycles": 0.94e6, "blocks_by_warps": 32}
    tiny = diagnose_signals(sm=2, memory=2, block_threads=32, possible_occupancy=50, **shape)
    assert (tiny.cause, tiny.predicted_ns < 0.3e6) == ("small_grid", True)


def test_blocks_that_end_at_once_are_not_called_uneven():
    verdict = diagnose_signals(blocks=620_000, waves=775, mean_active_cycles=0.4e6, sm=10, memory=0)
    assert [fault.cause for fault in verdict.bottlenecks] == ["small_blocks"]


def test_blocks_for_each_sm_are_not_called_waves():
    verdict = diagnose_signals(blocks=441, waves=0.88, blocks_by_warps=5, mean_active_cycles=0.8e6)
    assert "4.41 blocks for each SM" in explain_verdict(verdict).evidence


def test_a_tail_wave_that_remains_is_in_the_prediction():
    conflicts = {"shared_bytes": 4096, "shared_wavefronts": 7e7, "ideal_shared_wavefronts": 1e7}
    loads = {"l1": 70, "memory": 70, "issue": 20, **conflicts}
    verdict = diagnose_signals(blocks=1200, waves=1.5, mean_active_cycles=0.75e6, **loads)
    assert verdict.cause == "bank_conflicts"
    # A quarter of the SMs' time stays idle, so the busy ones must issue a third more.
    assert verdict.predicted_ns >= 1e6 * 0.2 / 0.75


def test_a_kernel_with_high_issue_utilization_is_not_mostly_stalled():
    verdict = diagnose_signals(sm=68.5, issue=68.5, warp_cycles=10, stall_wait=3)
    assert format_label(verdict).startswith("Near a limit")
    assert "wait" not in explain_verdict(verdict).evidence


@pytest.mark.parametrize(("reads", "moves"), [(2e9, ("read_once",)), (1e9, ())])
def test_an_input_is_read_twice_only_if_the_reads_exceed_all_memory(reads, moves):
    traffic = {"dram_reads": reads, "dram_writes": 1e9, "dram_bytes": reads + 1e9}
    assert (
        explain_verdict(
            diagnose_signals(dram=90, memory=90, allocated_bytes=1e9, **traffic)
        ).suggestions
        == moves
    )


@pytest.mark.parametrize(
    ("kernel", "file", "language"),
    [
        ("scale(float *)", "scale.cu", "cuda"),
        ("scale", None, "cuda"),
        ("scale", "scale.py", "triton"),
        ("copy[v1,cw51cXTLSUwv](Array<float, 1, C, mutable, aligned>)", None, "numba"),
        ("__main__::copy[abi:v2,cw51cXTLSUwv](Array<float>)", None, "numba"),
    ],
)
def test_the_language_shows_in_the_name_or_the_source_file(kernel, file, language):
    assert KernelCode(file).detect_language(kernel) == language


@pytest.mark.parametrize(
    ("times", "count"),
    [
        ([("sum_a", 900), ("sum_b", 500), ("sum_c", 200)], 1),
        ([("sum_a", 900), ("sum_b", 500), ("sum_c", 200)] * 3, 0),
        ([("sum_a", 200), ("sum_b", 900), ("sum_c", 100)], 0),
        ([("load", 900), ("sort", 500), ("store", 200)], 0),
    ],
)
def test_only_similar_kernels_that_get_faster_are_a_version_series(read, times, count):
    text = format_details_csv(*(make_launch({f"{DURATION} [us]": us}, name) for name, us in times))
    assert len(find_version_series(ncuan.diagnose(read(text)).launches)) == count


@given(
    st.dictionaries(
        st.sampled_from(list(load_signal_definitions())), st.floats(0, 100), min_size=25
    ),
    st.dictionaries(st.sampled_from([f"{kind}_share" for kind in SHARES]), st.floats(0, 1)),
)
def test_any_counters_give_complete_text_and_a_range_around_each_prediction(counters, mix):
    verdict = diagnose_launch(Launch("work()", counters | mix | FULL_GRID))
    explanation = explain_verdict(verdict)
    text = (
        f"{explanation.evidence} {explanation.fix} "
        f"{format_prediction(verdict) if verdict.bottlenecks else ''}"
    )
    assert not {"nan", "inf", "nan%", "None"} & set(text.split())
    causes = [fault.cause for fault in verdict.minor]
    assert len(set(causes)) == len(causes)
    for fault in verdict.bottlenecks:
        low, high = fault.compute_range_ns(1e6)
        assert math.isnan(fault.predicted_ns) or 0 < low <= fault.predicted_ns <= high <= 1e6


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("analyze", [ncuan.diagnose, lambda *p: ncuan.review(*p).diagnosis])
def test_two_runs_of_the_same_launches_are_combined(analyze, order):
    """Launches 2 and 3 read with a stride of 32. Coalesced, the same kernel takes 150 µs."""
    names = ["orin_stride", "orin_stride_sectors"][::order]
    launches = analyze(
        *(get_shared_path(f"public/other_gpus/{name}.txt") for name in names)
    ).launches
    assert (launches["cause"] == "uncoalesced_access").tolist() == [False, False, True, True]
    assert "uneven_blocks" not in set(launches["cause"])
    assert launches["low_ns"][3] < 150_000 < launches["high_ns"][3] < 586_000


GPU_FAMILIES = {
    "Tesla P100": ("6.0", None),
    "Tesla V100": ("7.0", "FP16"),
    "Tesla T4": ("7.5", "FP16"),
    "GeForce GTX 1660": ("7.5", None),
    "A100": ("8.0", "TF32"),
    "GeForce RTX 3090": ("8.6", "TF32"),
    "Orin": ("8.7", "TF32"),
    "GeForce RTX 4090": ("8.9", "TF32"),
    "H100": ("9.0", "TF32"),
    "B200": ("10.0", "TF32"),
    "Thor": ("11.0", "TF32"),
    "GeForce RTX 5090": ("12.0", "TF32"),
}
"""Each GPU's compute capability, and the input type that moves an FP32 matmul to tensor cores."""


@pytest.mark.parametrize("gpu", GPU_FAMILIES)
def test_advice_names_only_features_that_the_gpu_has(read, gpu):
    capability, input_type = GPU_FAMILIES[gpu]
    matmul = {"sm": 70, "memory": 40, "fp32": 70, "issue": 40, "tensor": 0}
    launches = [
        make_signals_launch("ampere_sgemm_128x64_nn", cc=capability, **matmul),
        make_signals_launch("my_matmul(float *)", cc=capability, **matmul),
        make_signals_launch("my_tensor_kernel()", cc=capability, sm=62, memory=30, tensor=62),
    ]
    shared_bytes = {f"launch__shared_mem_per_block_{kind}": 4096 for kind in ("static", "dynamic")}
    launches[1]["metrics"] |= shared_bytes
    text = format_details_csv(*launches).replace('"0","' + capability, f'"{gpu} (0)","{capability}')
    library, user_kernel, tensor = ncuan.diagnose(read(text)).verdicts
    for verdict in (library, user_kernel):
        advice = " ".join(suggestion.fix for suggestion in find_suggestions(verdict.launch))
        assert (input_type in advice) if input_type else ("16" not in advice)
        assert input_type == "TF32" or "TF32" not in advice.replace("has no TF32", "")
    assert (tensor.cause == "at_compute_limit") == (capability in ("9.0", "10.0", "11.0"))


def test_a_large_log_is_rejected_without_being_decoded(save, monkeypatch):
    monkeypatch.setattr("ncuan.importers.loader.read_text", None)
    line = "2026-01-01 INFO pkg.__init__ [rank 0] metric name: loss, value=0.5, duration=3 ms\n"
    with pytest.raises(ncuan.UnreadableInput, match="not a profile in a known format"):
        ncuan.load(save(line * 60_000))


@pytest.mark.parametrize(
    "path", sorted(NCU.glob("*.csv")) + sorted(NCU.glob("*.txt")), ids=lambda p: p.name
)
def test_every_text_format_has_the_signature_of_a_large_file(path, monkeypatch):
    monkeypatch.setattr("ncuan.importers.loader._MAX_UNSCREENED_BYTES", 0)
    assert len(ncuan.load(path).kernels)


def test_an_unproven_cause_is_labeled_as_likely():
    assert format_label(diagnose_signals(sm=95)) == "At the compute limit (likely)"
