"""Reviews of public profiles whose right answers their owners state, and simulated equivalents."""

import pytest

import nsysan
from tests.resources import get_shared_path
from tests.support.builder import MS
from tests.support.loops import load_public_vit
from tests.support.small_traces import GEMM, LAYER, TorchTrace, build_step

EMBEDDING = "void at::native::indexSelectLargeIndex<c10::BFloat16, long>(int)"


def test_the_layers_of_one_forward_pass_are_not_steps():
    review = nsysan.review(get_shared_path("public/other_gpus/t4_one_forward_pass.json.xz"))
    assert review.steps is None
    assert "free_memory" not in [finding.change for finding in review.findings]


@pytest.mark.parametrize(("pass_count", "step_count"), [(1, 0), (2, 0), (4, 4)])
def test_only_whole_passes_are_steps(tmp_path, pass_count, step_count):
    trace = TorchTrace()
    for _ in range(pass_count):
        build_step((EMBEDDING, 10), *LAYER * 24)(trace)
        trace.add_sync()
    steps = nsysan.review(trace.write(tmp_path / "trace")).steps
    assert (len(steps.steps) if steps else 0) == step_count


def test_the_plan_leaves_out_copies_that_compute_hides():
    review = nsysan.review(load_public_vit("bf16"))
    assert review.today["transfer"] < 2 * MS
    assert review.plan[0].by_class["transfer"] < 3 * MS


def test_offloading_names_its_uploaded_bytes():
    review = nsysan.review(get_shared_path("public/training/fsdp_offload.sqlite.xz"))
    assert "Host-to-device copies move 50.95 GB in total" in review.findings[0].evidence
    assert review.today["transfer"] == pytest.approx(940 * MS, rel=0.03)


@pytest.mark.slow
def test_a_single_step_names_the_rank_that_the_others_wait_for():
    verdict = nsysan.ranks(get_shared_path("public/kineto/dlrm_8ranks_2023"), jobs=1).to_dict()[
        "verdict"
    ]
    assert verdict.startswith("The other ranks wait for rank 7")


@pytest.mark.parametrize(
    ("factors", "drifts"),
    [
        ([1] * 30, False),
        ([1 + step / 100 for step in range(30)], True),
        ([1] * 22 + [1.4] * 8, True),
        ([1] * 6 + [1.15] * 24, True),
        ([1, 1.1, 1.05] * 10, False),
    ],
    ids=["constant", "gradual", "late throttling", "early throttling", "noise"],
)
def test_a_drifting_step_is_not_healthy(tmp_path, factors, drifts):
    trace = TorchTrace()
    for step in trace.iter_steps(len(factors)):
        build_step(*[(GEMM, 2000 * factors[step])] * 5)(trace)
        trace.add_sync()
    review = nsysan.review(trace.write(tmp_path / "trace"))
    assert review.to_dict()["healthy"] != drifts
    assert [finding.code for finding in review.findings] == ["step_time_drifts"] * drifts
    assert ("throttling" in str(review)) == drifts
