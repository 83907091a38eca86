import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nsysan
from nsysan.model.operators.flops import count_flops
from nsysan.model.operators.tree import find_launch_origins, parse_operator
from tests import resources
from tests.support.kineto_builder import BACKWARD, Kineto
from tests.sweeps import select_size

pytestmark = pytest.mark.slow

SGEMM, TF32_GEMM = "ampere_sgemm_128x128_nn", "cutlass_80_tensorop_s1688gemm_256x128_16x3_nt_align4"
MM = ([[1000, 500], [500, 100]], ["float", "float"])
MM_FLOPS = 2 * 1000 * 500 * 100


def build_training_trace(gemm=SGEMM):
    trace = Kineto()
    trace.add_python_frame("/home/ada/train.py(12): step", 1, 300)
    trace.add_python_frame("model.py(40): forward", 5, 50)
    trace.add_python_frame("torch/nn/modules/linear.py(9): forward", 6, 45)
    trace.add_operator("aten::linear", 10, 40, seq=7)
    trace.add_operator("aten::t", 11, 12, seq=7)
    trace.add_operator("aten::mm", 15, 25, *MM, seq=7)
    trace.add_kernel(gemm, 20, 30, at=16)
    trace.add_kernel("bias", 35, 38, at=30)
    trace.add_operator("aten::relu", 60, 70, [[1000, 100]], seq=8)
    trace.add_kernel("relu", 65, 67, at=61)
    trace.add_operator(
        "autograd::engine::evaluate_function: MmBackward0", 100, 150, seq=7, tid=BACKWARD
    )
    trace.add_operator("aten::mm", 105, 120, [[500, 1000], [1000, 100]], MM[1], tid=BACKWARD)
    trace.add_kernel(gemm, 110, 130, at=106, tid=BACKWARD)
    trace.add_kernel("stray", 200, 201, at=190)
    return trace


def index_by_name(result, table="operators"):
    return {row["name"]: row for row in result.to_dict()[table]}


def test_self_time_goes_to_the_innermost_operator_and_adds_up(tmp_path):
    result = nsysan.operators(build_training_trace().load(tmp_path))
    times = {
        name: (row["self_gpu_ns"], row["gpu_ns"]) for name, row in index_by_name(result).items()
    }
    assert times["aten::mm"] == (30_000, 30_000)
    assert times["aten::linear"] == (3_000, 13_000)
    assert times["[no operator]"] == (1_000, 1_000)
    assert sum(self_ns for self_ns, _ in times.values()) == result.gpu_ns == 36_000


def test_matmuls_are_grouped_by_shape(tmp_path):
    shapes = nsysan.operators(build_training_trace().load(tmp_path)).to_dict()["shapes"]
    assert [(row["self_gpu_ns"], row["flops"]) for row in shapes if row["name"] == "aten::mm"] == [
        (20_000, MM_FLOPS),
        (10_000, MM_FLOPS),
    ]


def test_unknown_flops_are_never_zero_nor_a_part_of_the_sum(tmp_path):
    trace = build_training_trace()
    trace.add_operator("aten::mm", 250, 260)
    trace.add_kernel(SGEMM, 255, 275, at=251)
    result = nsysan.operators(trace.load(tmp_path))
    assert index_by_name(result)["aten::relu"]["flops"] is None
    assert index_by_name(result)["aten::mm"]["flops"] is None
    assert (result.model.coverage, result.model.utilization) == (0.6, None)


@pytest.mark.parametrize(("gemm", "peak"), [(SGEMM, 19.5e12), (TF32_GEMM, 156e12)])
def test_the_rate_is_compared_with_the_peak_of_the_dtype_used(tmp_path, gemm, peak):
    result = nsysan.operators(build_training_trace(gemm).load(tmp_path), "api")
    assert index_by_name(result)["aten::mm"]["share_of_peak"] == pytest.approx(
        2 * MM_FLOPS / 30e-6 / peak
    )
    assert result.model.utilization == pytest.approx(2 * MM_FLOPS / 185e-6 / peak)


def test_backward_work_is_tied_to_its_forward_operator_and_line(tmp_path):
    profile = build_training_trace().load(tmp_path)
    [row] = nsysan.operators(profile).to_dict()["backward"]
    assert (row["name"], row["backward"]) == ("aten::mm", "MmBackward0")
    assert (row["forward_gpu_ns"], row["backward_gpu_ns"]) == (10_000, 20_000)
    lines = ["model.py:40", "model.py:40", "train.py:12", "model.py:40", "train.py:12"]
    assert find_launch_origins(profile)["source"].tolist() == lines


def test_a_window_holds_the_work_that_starts_in_it(tmp_path):
    row = index_by_name(nsysan.operators(build_training_trace().load(tmp_path), "0us:50us"))[
        "aten::mm"
    ]
    assert (row["count"], row["self_gpu_ns"], row["flops"]) == (1, 10_000, MM_FLOPS)


def test_a_window_without_work_and_a_profile_without_operators_say_so(tmp_path):
    assert "No operator launched" in str(
        nsysan.operators(build_training_trace().load(tmp_path), "70us:80us")
    )
    with pytest.raises(nsysan.MissingData, match="--pytorch=autograd-shapes-nvtx"):
        nsysan.operators(nsysan.load(resources.get_fixture_path("idle")))


@settings(max_examples=select_size(4, 20))
@given(st.lists(st.sampled_from(["a", "b", "close", "launch"]), max_size=30))
def test_totals_equal_a_walk_of_the_stack(tmp_path_factory, moves):
    trace, stack, expected = Kineto(), [], {}
    for n, move in enumerate(["a", "launch", *moves, *["close"] * 31], 1):
        if move == "launch":
            trace.add_kernel("k", 1000 * n, 1000 * n + n, at=10 * n)
            for name in {name for name, _ in stack}:
                self_ns, total = expected.get(name, (0, 0))
                expected[name] = (self_ns + 1000 * n * (name == stack[-1][0]), total + 1000 * n)
        elif move != "close":
            stack.append((move, 10 * n))
        elif stack:
            trace.add_operator(*stack.pop(), 10 * n)
    rows = index_by_name(nsysan.operators(trace.load(tmp_path_factory.mktemp("t"))))
    assert {
        name: (rows[name]["self_gpu_ns"], rows[name]["gpu_ns"]) for name in expected
    } == expected


IMAGE, FILTERS, MAPS = [8, 3, 224, 224], [64, 3, 7, 7], [8, 64, 112, 112]
STEM = 2 * 8 * 118_013_952
"""ResNet's first layer is known to take 118 million multiply-adds an image."""
QKV = [[2, 4, 128, 64]] * 3
SCORES = 2 * 2 * 4 * 128 * 128 * 64
CONVOLVING = ["", "", "", "[2, 2]", "[3, 3]", "[1, 1]"]


@pytest.mark.parametrize(
    ("name", "shapes", "values", "gradient", "flops"),
    [
        ("addmm", [[4], [2, 3], [3, 4]], [], None, 48),
        ("bmm", [[5, 2, 3], [5, 3, 4]], [], None, 240),
        ("mv", [[2, 3], [3]], [], None, 12),
        ("mm", [[2, 3], [4, 5]], [], None, None),
        ("mm", [["2", 3], 7], [], None, None),
        ("convolution", [IMAGE, FILTERS], [*CONVOLVING, "False"], None, STEM),
        ("convolution", [MAPS, FILTERS], [*CONVOLVING, "True"], None, STEM),
        ("convolution", [IMAGE, FILTERS], [], [MAPS], STEM),
        ("convolution", [IMAGE, FILTERS], [], None, None),
        (
            "convolution_backward",
            [MAPS, IMAGE, FILTERS],
            [*[""] * 7, "False", "", "1", "[False, True, True]"],
            None,
            STEM,
        ),
        ("_scaled_dot_product_flash_attention", QKV, [], None, 2 * SCORES),
        ("_scaled_dot_product_flash_attention", QKV, [*[""] * 4, "True"], None, SCORES),
        ("_scaled_dot_product_cudnn_attention_backward", [QKV[0], *QKV], [], None, 5 * SCORES),
    ],
)
def test_flops_from_shapes(name, shapes, values, gradient, flops):
    inputs = json.dumps(shapes), json.dumps(values), gradient and json.dumps(gradient)
    assert count_flops(f"aten::{name}", *inputs) == flops


def test_pytorchs_range_names_are_parsed():
    text = "aten::mm, seq = 5, op_id = 9, sizes = [[2, 3], []], input_op_ids = [(1,0), (0,-1)]"
    assert parse_operator(text) == ("aten::mm", "[[2, 3], []]", 5, True, False)
    assert parse_operator("MmBackward, stashed seq = 4")[2:] == (4, True, True)
    assert not parse_operator("forward, op_id = 3").is_operator
    assert parse_operator("load, seq = first") is None


def test_the_known_answers_of_a_real_trace():
    rows = index_by_name(
        nsysan.operators(nsysan.load(resources.get_shared_path("profiles/kineto/unfused.json.gz")))
    )
    product = rows["aten::mm"]
    assert (product["flops"], product["self_gpu_ns"]) == (32 * 2 * 16384 * 2048**2, 5_714_810)
    assert rows["aten::mul"]["self_gpu_ns"] == 18_423_941


def test_nsys_ranges_give_each_matmul_with_its_shape():
    profile = nsysan.load(resources.get_shared_path("profiles/clinic/operators.sqlite.xz"))
    shapes = nsysan.operators(profile).shapes
    products = shapes[shapes["name"] == "aten::addmm"].set_index("shape")["flops"]
    assert len(products) == 3
    assert products["[[768], [8192, 768], [768, 768], [], []]"] == 320 * 2 * 8192 * 768**2


def test_the_review_has_the_top_operators_and_the_flops_utilization(tmp_path):
    result = nsysan.review(build_training_trace().load(tmp_path))
    part = result.to_dict()["operators"]
    assert part["operators"][0]["name"] == "aten::mm"
    # Two products, in the 185 µs from the first launch to the last kernel's end, at 19.5 TFLOP/s.
    assert part["model"]["utilization"] == pytest.approx(2 * MM_FLOPS / 185e-6 / 19.5e12)
    assert "FLOP/s utilization of 5.5%" in " ".join(str(result).split())


def test_compare_gives_the_change_by_operator_and_it_adds_up(tmp_path):
    slower = build_training_trace()
    slower.add_kernel("relu", 70, 77, at=63)
    result = nsysan.compare(
        build_training_trace().load(tmp_path), slower.load(tmp_path, "slower.json")
    )
    rows = result.to_dict()["operators"]
    assert (rows[0]["name"], rows[0]["change_ns"]) == ("aten::relu", 7000)
    assert sum(row["after_ns"] for row in rows) == 43_000
    assert "by operator" in str(result)


def test_compare_has_no_operators_where_a_side_recorded_none(tmp_path):
    plain = Kineto()
    plain.add_kernel("relu", 65, 67, at=61)
    result = nsysan.compare(
        build_training_trace().load(tmp_path), plain.load(tmp_path, "plain.json")
    )
    assert result.to_dict()["operators"] is None


@pytest.mark.parametrize(
    "case",
    [
        *("checks", "decode", "empty_cache", "healthy", "leak"),
        *("loader", "precision", "stalls", "unfused", "upload"),
    ],
)
@pytest.mark.sweep(1)
def test_the_first_finding_is_the_same_from_both_profilers(case):
    torch, nsys = (
        nsysan.review(resources.get_shared_path(f"profiles/{name}")).findings[0]
        for name in (f"kineto/{case}.json.gz", f"clinic/{case}.sqlite.xz")
    )
    assert torch.code == nsys.code
    if case == "checks":  # The one with Python stacks.
        assert "clinic.py:93" in torch.evidence
