"""A finding names the cause that the profile shows, and promises only a possible gain."""

import csv
import re
from importlib.resources import files

import pytest

import nsysan
from tests.resources import get_shared_path
from tests.support import reported_traces as reported
from tests.support.builder import MS
from tests.support.loops import ADD, MUL, SGEMM
from tests.support.programs import ADAM, CONVERSION, GEMM, SOFTMAX, Program, write_program

# Name, compute capability, and the 16-bit type that its tensor cores run, from the data sheets.
GPUS = [
    ("NVIDIA GeForce RTX 3090", "8.6", "bfloat16"),
    ("NVIDIA GeForce RTX 4090", "8.9", "bfloat16"),
    ("NVIDIA GeForce RTX 5090", "12.0", "bfloat16"),
    ("NVIDIA A10G", "8.6", "bfloat16"),
    ("NVIDIA L40", "8.9", "bfloat16"),
    ("NVIDIA GB10", "12.1", "bfloat16"),
    ("NVIDIA GeForce RTX 5070", "12.0", "bfloat16"),
    ("NVIDIA RTX PRO 4000 Blackwell", "12.0", "bfloat16"),
    ("NVIDIA Thor", "11.0", "bfloat16"),
    ("NVIDIA Graphics Device", "10.3", "bfloat16"),
    ("NVIDIA Graphics Device", "10.0", "bfloat16"),
    ("NVIDIA Graphics Device", "9.0", "bfloat16"),
    ("NVIDIA GeForce RTX 4070", "8.9", "bfloat16"),
    ("NVIDIA RTX 4500 Ada Generation", "8.9", "bfloat16"),
    ("Orin", "8.7", "bfloat16"),
    ("NVIDIA GeForce RTX 3060", "8.6", "bfloat16"),
    ("NVIDIA RTX A4000", "8.6", "bfloat16"),
    ("NVIDIA PG506-230", "8.0", "bfloat16"),
    ("NVIDIA GeForce GTX 1660", "7.5", None),
    ("NVIDIA GeForce RTX 2060", "7.5", "float16"),
    ("Quadro RTX 6000", "7.5", "float16"),
    ("Xavier", "7.2", "float16"),
    ("NVIDIA TITAN V", "7.0", "float16"),
    ("NVIDIA GeForce GTX 1080 Ti", "6.1", None),
    ("Tesla P100-PCIE-16GB", "6.0", None),
    ("AMD Instinct MI250X", "0.0", "bfloat16"),
    ("AMD gfx942", "0.0", "bfloat16"),
    ("AMD gfx950", "0.0", "bfloat16"),
]


def join_fixes(review):
    return " ".join(finding.fix for finding in review.findings)


def test_the_listed_gpus_cover_every_family_of_the_peaks_table():
    lines = files("nsysan.model.gpu").joinpath("peaks.tsv").read_text().splitlines()
    rows = list(csv.DictReader(lines, delimiter="\t"))
    labels = [f"{capability} {name}" for name, capability, _ in GPUS]
    matched = [next(row for row in rows if re.search(row["gpu"], label)) for label in labels]
    assert [row["gpu"] for row in rows if row["kind"] == "family" and row not in matched] == []


@pytest.mark.parametrize(("name", "capability", "dtype"), GPUS)
@pytest.mark.sweep(6)
def test_every_rule_runs_on_every_gpu_family(name, capability, dtype, tmp_path):
    trace = Program(gpu=reported.describe_gpu(name, *map(int, capability.split(".")), 40, 24))
    for _ in trace.iter_steps(4):
        trace.add_copy("Memcpy HtoD (Pageable -> Device)", 3000, 20_000_000)
        trace.launch_kernels(SGEMM, each=20_000)
        trace.launch_kernels(MUL, SOFTMAX, SGEMM, CONVERSION, ADD.replace("float", "double"), *ADAM)
        trace.add_sync()
    review = nsysan.review(trace.write(tmp_path / "trace"), details=False)
    lines = [finding.line for finding in review.findings if finding.change == "mixed_precision"]
    assert re.findall(r"torch\.(b?float16)", "".join(lines)) == ([dtype] if dtype else [])
    assert all(0 < f.untraced.low_ns <= review.untraced.high_ns for f in review.findings)


def test_fp32_on_a_geforce_gets_mixed_precision(tmp_path):
    assert (
        nsysan.review(reported.build_fp32_on_geforce(tmp_path)).findings[0].change
        == "mixed_precision"
    )


def test_bf16_on_turing_gets_float16(tmp_path):
    first = nsysan.review(reported.build_bf16_on_turing(tmp_path)).findings[0]
    assert "no BF16 tensor cores" in first.title
    assert "torch.float16" in first.line


def test_a_cpu_optimizer_is_not_classified_as_data_loading(tmp_path):
    review = nsysan.review(reported.build_optimizer_on_cpu(tmp_path, step_count=5))
    assert review.findings[0].subject == "Optimizer.step#DeepSpeedCPUAdam.step"
    assert "240 ms" in review.findings[0].evidence
    assert not re.search("DataLoader|workers|fused=True|CUDAGraph|item", join_fixes(review))


def test_host_work_between_a_download_and_an_upload_is_not_data_loading(tmp_path):
    def run_step(trace):
        trace.launch_kernels(GEMM, ADD)
        trace.add_copy("Memcpy DtoH (Device -> Pinned)", 2000, 50_000_000)
        trace.now += 50_000
        trace.add_copy("Memcpy HtoD (Pinned -> Device)", 2000, 50_000_000)

    assert "workers" not in join_fixes(nsysan.review(write_program(run_step, tmp_path)))


def test_synchronized_batch_norm_is_named(tmp_path):
    job = reported.build_synchronized_batch_norm(tmp_path, step_count=4, rank_count=2)
    for review in (nsysan.review(job, jobs=1), nsysan.review(job / "rank0.json")):
        assert review.findings[0].subject == "SyncBatchNorm"
        assert not re.search(r"bucket|item\(\)", join_fixes(review))


def test_xla_loop_synchronizations_are_not_attributed_to_user_code(tmp_path):
    review = nsysan.review(reported.build_xla_while_loop(tmp_path, iteration_count=50))
    assert review.findings[0].change == "unroll_loop"
    assert not re.search(r"Read results|jax\.jit", join_fixes(review))


def test_the_math_backend_of_attention_is_named(tmp_path):
    review = nsysan.review(reported.build_sdpa_math_fallback(tmp_path, step_count=5))
    assert "aten::_scaled_dot_product_attention_math" in review.findings[0].evidence
    assert "repeat_interleave" in review.findings[0].line
    assert "scaled_dot_product_attention(" not in join_fixes(review)


@pytest.mark.parametrize(
    ("operators", "is_fallback"),
    [
        (("aten::conv2d", "aten::_slow_conv2d_forward"), True),
        (("aten::conv2d", "aten::cudnn_convolution"), False),
        (("aten::lstm", "aten::_thnn_fused_lstm_cell"), True),
        (("aten::lstm", "aten::_cudnn_rnn"), False),
    ],
)
def test_an_operator_outside_cudnn_is_named(operators, is_fallback, tmp_path):
    def run_step(trace):
        with trace.open_operator(operators[0]), trace.open_operator(operators[1]):
            trace.launch_kernels(ADD, GEMM)

    findings = nsysan.review(write_program(run_step, tmp_path)).findings
    subjects = [finding.subject for finding in findings if finding.code == "library_fallback"]
    assert len(subjects) == is_fallback
    assert set(subjects) <= set(operators)


def test_a_slow_cuda_call_is_named(tmp_path):
    def run_step(trace):
        for _ in range(12):
            trace.add_call("cudaGetDeviceProperties", 900)
            trace.launch_kernels(GEMM, each=100)

    first = nsysan.review(write_program(run_step, tmp_path)).findings[0]
    assert (first.subject, "12 calls of cudaGetDeviceProperties" in first.evidence) == (
        "cudaGetDeviceProperties",
        True,
    )


def test_autocast_shortens_no_integer_kernel(tmp_path):
    path = reported.build_integer_kernels_under_autocast(tmp_path, step_count=5)
    result = nsysan.what_if(path, changes=["mixed_precision"])
    assert 0 < result.before_step_ns - result.after_step_ns <= 1 * MS


def test_autocast_gains_little_in_a_real_recommender():
    path = get_shared_path("public/other_gpus/rtx2060_integer_kernels.json.xz")
    result = nsysan.what_if(path, changes=["mixed_precision"])
    assert result.before_step_ns - result.after_step_ns <= 2 * MS


def test_no_plan_ends_below_the_time_of_the_upload():
    review = nsysan.review(get_shared_path("public/other_gpus/rtx4500_upload_after.json.xz"))
    assert review.plan[-1].untraced.expected_ns >= 2.8 * MS


def test_pinning_and_overlap_combine():
    path = get_shared_path("public/other_gpus/rtx4500_upload_before.json.xz")
    result = nsysan.what_if(path, changes=["pin_memory", "overlap_copies"])
    assert not result.declined
    assert result.untraced.expected_ns == pytest.approx(7.54 * MS, rel=0.1)


def test_a_trace_without_replayable_work_keeps_its_length():
    review = nsysan.review(get_shared_path("public/nvprof/gpu_trace.txt"))
    assert review.untraced.expected_ns == pytest.approx(7.41 * MS, rel=0.01)
    assert not review.plan


def test_cupy_gets_no_capture_around_cublas(tmp_path):
    path = write_program(
        lambda trace: trace.launch_kernels(*["cupy_add__float32", SGEMM] * 15, each=5, host=50),
        tmp_path,
    )
    assert "cuBLAS" in nsysan.what_if(path, changes=["cuda_graph"]).declined["cuda_graph"]


def test_the_easier_of_two_similar_gains_comes_first():
    review = nsysan.review(get_shared_path("profiles/field/lora.sqlite.xz"), details=False)
    assert review.findings[0].change == review.plan[0].change == "larger_batch"
