"""Small programs, each of which triggers one optimization rule. Times are in µs."""

from tests.support.loops import ADD, MUL, SGEMM
from tests.support.small_traces import HOST, TorchTrace

GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1"
ODD_GEMM = "void cutlass::Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1>()"
CONVOLUTION = "sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_tilesize128x128x64"
CONVERSION = "void cudnn::engines_precompiled::nchwToNhwcKernel<float>()"
SOFTMAX = (
    "void (anonymous namespace)::softmax_warp_forward<float, float, float, 10, false, false>()"
)
FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>>(int)"
SELECT = "void at_cuda_detail::cub::DeviceSelectSweepKernel<long>()"
FOREACH = "void at::native::multi_tensor_apply_kernel<at::native::TensorListMetadata<2>, {}>()"
LERP, FUSED = (
    FOREACH.format(f) for f in ("TernaryOpScalarFunctor<LerpFunctor>", "FusedAdamMathFunctor")
)
ADAM = [
    LERP,
    *map(FOREACH.format, ("UnaryOpFunctor<Sqrt>", "PointwiseOpScalarListFunctor<divides>")),
]


class Program(TorchTrace):
    """A trace whose backward pass has a thread of its own."""

    thread = HOST

    def add(self, cat, name, start, dur, args, pid=HOST, tid=None):
        return super().add(cat, name, start, dur, args, pid, self.thread if tid is None else tid)

    def launch_kernels(self, *names, each=1000, host=0):
        for name in names:
            self.now += host
            self.add_kernel(name, each)

    def launch_backward(self, *names, **times):
        self.thread = HOST + 1
        self.launch_kernels(*names, **times)
        self.thread = HOST

    def read_scalar(self):
        self.add_copy("Memcpy DtoH (Device -> Pageable)", 2, 4)


def write_program(step, path, steps=5):
    trace = Program()
    for _ in trace.iter_steps(steps):
        step(trace)
        trace.add_sync()
    return trace.write(path / "trace")


def run_experts(trace):
    for _ in range(16):
        trace.launch_kernels(ADD, each=3, host=30)
        trace.read_scalar()
        trace.launch_kernels(SELECT, GEMM, each=5, host=30)


def run_embedding(trace):
    trace.launch_kernels(GEMM, each=100)
    trace.launch_backward(GEMM, FILL, each=300)
    trace.launch_backward("void at::native::compute_grad_weight<float, long>()", each=20)
    trace.launch_kernels(*ADAM, each=2500)


def run_microbatches(trace):
    for _ in range(4):
        trace.launch_kernels(*[GEMM] * 6, each=10, host=60)
        trace.launch_backward(*[GEMM.replace("_tn_", "_nt_")] * 12, each=10, host=60)
    trace.launch_kernels(FUSED, each=10)


def run_checkpointed(trace):
    layer = [GEMM, SOFTMAX, GEMM, MUL, GEMM]
    trace.launch_kernels(*layer)
    trace.launch_backward(*layer, *[GEMM.replace("_tn_", "_nt_")] * 6)


def run_autotuning(trace):
    for _ in range(12):
        trace.now += 900
        trace.launch_kernels(CONVOLUTION, each=100)
        trace.add_call("cudaEventSynchronize", 110)
    trace.launch_kernels(CONVOLUTION, ADD, each=100)


def run_blocking_launches(trace):
    for _ in range(30):
        trace.now += 100
        call = trace.add_call("cudaLaunchKernel", 110)
        trace.add_kernel(GEMM, 100, correlation=call)["ts"] -= 107
        trace.free_at[7] = trace.now


STEPS_BY_RULE = {
    "tf32": lambda trace: trace.launch_kernels(SGEMM),
    "mixed_precision": lambda trace: trace.launch_kernels(SGEMM),
    "float32": lambda trace: trace.launch_kernels(ADD.replace("float", "double")),
    "fused_attention": lambda trace: trace.launch_kernels(GEMM, MUL, SOFTMAX, GEMM),
    "pad_shapes": lambda trace: trace.launch_kernels(ODD_GEMM),
    "compile": lambda trace: trace.launch_kernels(ADD, MUL, ADD),
    "fused_optimizer": lambda trace: trace.launch_kernels(GEMM, *ADAM),
    "sparse_gradients": run_embedding,
    "channels_last": lambda trace: trace.launch_kernels(CONVERSION, CONVOLUTION),
    "cuda_graph": lambda trace: trace.launch_kernels(*[GEMM] * 30, each=5, host=50),
    "batch_operations": run_experts,
    "larger_batch": run_microbatches,
    "no_recomputation": run_checkpointed,
    "stable_shapes": run_autotuning,
    "debug_mode_off": run_blocking_launches,
}
