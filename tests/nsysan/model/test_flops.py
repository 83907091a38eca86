"""FLOPs of packed, grouped and masked matmuls."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nsysan.model.operators.flops import count_flops
from tests.support import small_traces as small


def get_single_operator(path):
    table = nsysan.operators(nsysan.load(path)).operators
    return table[table["self_gpu_ns"] > 0].squeeze()


@pytest.mark.parametrize(
    ("case", "flops"),
    [
        (small.write_packed_fp4_matmul, 2 * 8192 * 4096 * 8192),
        (small.write_sliding_window_attention, 4 * 32 * 128 * (32768 * 4096 - 4096**2 // 2)),
        (small.write_inner_attention, 34_359_738_368),
    ],
)
def test_flops_of_a_call(tmp_path, case, flops):
    row = get_single_operator(case(tmp_path / "trace"))
    assert row["flops"] == flops * row["count"]
    assert 0 < row["share_of_peak"] < 1


def test_attention_that_would_beat_the_peak_has_no_flops(tmp_path):
    def run_step(trace):
        q = small.build_tensor_input(1, 32768, 32, 128)
        with trace.open_operator(
            "flash_attn::_flash_attn_forward", q, q, q
        ):  # The window is not recorded.
            trace.add_kernel(small.FLASH, 6250)

    assert get_single_operator(small.build_loop_trace(run_step).write(tmp_path / "trace")).isna()[
        "flops"
    ]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("_scaled_mm_v2", [[64, 32], [32, 16], [[1]]]),
        ("_grouped_mm", [[64, 32], [4, 32, 16], [4]]),
        ("_grouped_mm", [[4, 16, 32], [4, 32, 16]]),
        ("_grouped_mm", [[64, 32], [32, 16], [4]]),
        ("_scaled_grouped_mm", [[4, 64, 32], [32, 16], [4]]),
    ],
)
def test_grouped_matmul_partitions_one_axis(name, shapes):
    assert count_flops(f"aten::{name}", json.dumps(shapes), None, None) == 2 * 64 * 32 * 16


@given(st.integers(1, 60), st.integers(1, 60), st.booleans(), *[st.integers(-1, 70)] * 2)
def test_attention_counts_only_unmasked_scores(queries, keys, causal, left, right):
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries)
    limits = [0 if causal else right if right >= 0 else np.inf, -left if left >= 0 else -np.inf]
    # A score on the mask's edge counts as half.
    seen = (np.sign(limits[0] - ahead) + np.sign(ahead - limits[1])) / 2
    shapes = [[1, length, 1, 8] for length in (queries, keys, keys)]
    values = ["", "", "", "0.", "0.1", *map(str, (causal, left, right))]
    actual = count_flops(
        "flash_attn::_flash_attn_forward", *map(json.dumps, (shapes, values)), None
    )
    assert (actual or 0) == 4 * 8 * seen.sum()
