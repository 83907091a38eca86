"""The review of captures from JAX's profiler, on simulated programs with one bottleneck each."""

import pytest

import nsysan
from tests.support.xla_builder import XlaCapture

TF32_GEMM = "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x32_warpgroupsize1x1x1_cublas"
FP32_GEMM = (
    "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma_cublas"
)
PRIMITIVES = ["add", "multiply", "tanh", "subtract", "reduce_sum", "square", "divide"]


def list_kernels(gemm=TF32_GEMM, gemm_us=200):
    fusions = [(f"loop_add_fusion_{index}", 30) for index in range(9)]
    return [kernel for fusion in fusions for kernel in ((gemm, gemm_us), fusion)]


def run_jitted(capture):
    capture.run_module("train_step", list_kernels())


def run_jitted_without_graphs(capture):
    capture.run_module("train_step", [(name, 3) for name, _ in list_kernels() * 6], as_graph=False)


def run_eager(capture):
    for _ in range(9):
        capture.run_module("dot_general", [(TF32_GEMM, 200)], dispatch_us=300, as_graph=False)
        for name in PRIMITIVES:
            capture.run_module(name, [(f"loop_{name}_fusion", 25)], dispatch_us=300, as_graph=False)
    capture.run_module("sqrt", [("loop_sqrt_fusion", 25)], dispatch_us=300, as_graph=False)


def run_recompiling(capture):
    capture.run_module("train_step", list_kernels(), compile_us=400_000)


def run_fp32(capture):
    capture.run_module("train_step", list_kernels(FP32_GEMM, 1400))


def run_with_blocking_read(capture):
    capture.host_us += 1500
    run_jitted(capture)
    capture.read_scalar()


def run_without_prefetch(capture):
    capture.host_us += 9000
    capture.copy_batch(32 * 2**20, 1300)
    run_jitted(capture)


def run_review(directory, run_step, is_annotated):
    capture = XlaCapture()
    for index in range(10):
        if is_annotated:
            with capture.open_span("train", step_num=index):
                run_step(capture)
        else:
            run_step(capture)
    return nsysan.review(capture.save_xplane(directory / "host.xplane.pb"))


@pytest.mark.parametrize("is_annotated", [True, False])
@pytest.mark.parametrize(
    ("run_step", "change", "fix"),
    [
        (run_eager, "compile", "step = jax.jit(step)"),
        (run_recompiling, "stable_shapes", "JAX_LOG_COMPILES=1"),
        (run_fp32, "tf32", "jax_default_matmul_precision"),
        (run_with_blocking_read, "fewer_syncs", "float(), print(), np.asarray()"),
        (run_without_prefetch, "loader_workers", "jax.device_put"),
    ],
)
@pytest.mark.slow
@pytest.mark.sweep(5)
def test_the_bottleneck_gets_its_jax_fix(tmp_path, run_step, change, fix, is_annotated):
    findings = run_review(tmp_path, run_step, is_annotated).findings
    assert fix in next(finding.fix for finding in findings[:2] if finding.change == change)
    assert not [finding.fix for finding in findings if "torch" in finding.fix]
    assert any(finding.change == "compile" for finding in findings) == (run_step is run_eager)


@pytest.mark.slow
@pytest.mark.parametrize("run_step", [run_jitted, run_jitted_without_graphs])
def test_a_jitted_program_is_never_told_to_jit(tmp_path, run_step):
    findings = run_review(tmp_path, run_step, is_annotated=False).findings
    assert not [finding.fix for finding in findings if "jax.jit" in finding.fix]
