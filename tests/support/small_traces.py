"""Small PyTorch traces of whole programs, with known answers. Times are in microseconds.

Each case takes a path without a suffix, writes a trace or a directory, and returns its path.
Its docstring states the right answer.
"""

import itertools
import json
import random
from contextlib import contextmanager

HOST, EPOCH, MB = 4000, 5_000_000_000, 1_000_000
BF16, NONE = "c10::BFloat16", ("", [], "")
GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_cublas"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)"
FLASH = (
    "void flash::flash_fwd_kernel"
    "<Flash_fwd_kernel_traits<128, 128, 64, 4, cutlass::bfloat16_t>>(Flash_fwd_params)"
)
LAYER = [(GEMM, 700), (FLASH, 250), (ADD, 50)]  # 1 ms
DECODE_LAYER = [
    ("nvjet_tst_128x24_64x11_2x1_v_bz_TNT", 700),
    ("flashinfer::BatchDecodeWithPagedKVCacheKernel", 250),
    (ADD, 50),
]


def build_device(name, major, minor=0):
    return {
        "id": 0,
        "name": name,
        "totalGlobalMem": 80_000 * MB,
        "numSms": 132,
        "computeMajor": major,
        "computeMinor": minor,
    }


H100 = build_device("NVIDIA H100 80GB HBM3", 9)


def build_tensor_input(*dims, dtype=BF16):
    return dtype, list(dims), ""


def build_scalar_input(value):
    return "Scalar", [], str(value)


class TorchTrace:
    """One host thread, whose clock is `now`, and streams that run what it launches in order."""

    def __init__(self, epoch=EPOCH, gpu=H100, **header):
        self.header, self.epoch = {"deviceProperties": [gpu], **header}, epoch
        self.events, self.now, self.free_at, self.ids = [], 0, {}, itertools.count(1)

    def add(self, cat, name, start, dur, args, pid=HOST, tid=HOST):
        self.events.append(
            {
                "ph": "X",
                "cat": cat,
                "name": name,
                "pid": pid,
                "tid": tid,
                "ts": self.epoch + start,
                "dur": dur,
                "args": args,
            }
        )
        return self.events[-1]

    @contextmanager
    def open_span(self, name, cat="user_annotation", **args):
        start = self.now
        event = self.add(cat, name, start, 0, {"External id": next(self.ids), **args})
        self.now += 1
        yield
        self.now += 1
        event["dur"] = self.now - start

    def open_operator(self, name, *inputs):
        types, dims, values = ([one[i] for one in inputs] for i in range(3))
        return self.open_span(
            name, "cpu_op", **{"Input type": types, "Input Dims": dims, "Concrete Inputs": values}
        )

    def iter_steps(self, count, first=3):
        for number in range(count):
            with self.open_span(f"ProfilerStep#{first + number}"):
                yield number

    def add_call(self, name, dur=4):
        correlation = next(self.ids)
        self.add("cuda_runtime", name, self.now, dur, {"correlation": correlation})
        self.now += dur
        return correlation

    def add_kernel(self, name, dur, stream=7, correlation=None, until=None, **args):
        correlation = correlation or self.add_call("cudaLaunchKernel")
        start = max(self.now + 2, self.free_at.get(stream, 0))
        self.free_at[stream] = end = until or start + dur
        args = {
            "device": 0,
            "context": 1,
            "stream": stream,
            "correlation": correlation,
            "grid": [528, 1, 1],
            "block": [256, 1, 1],
            **args,
        }
        return self.add("kernel", name, start, end - start, args, pid=0, tid=stream)

    def add_sync(self):
        self.add_call("cudaDeviceSynchronize", max(*self.free_at.values(), self.now) - self.now + 2)

    def add_copy(self, name, dur, size):
        """A blocking copy."""
        correlation, start = next(self.ids), max(self.now + 8, self.free_at.get(7, 0))
        self.free_at[7] = start + dur
        self.add(
            "cuda_runtime",
            "cudaMemcpyAsync",
            self.now,
            start + dur + 3 - self.now,
            {"correlation": correlation},
        )
        args = {"device": 0, "context": 1, "stream": 7, "correlation": correlation, "bytes": size}
        self.add("gpu_memcpy", name, start, dur, args, pid=0, tid=7)
        self.now = start + dur + 5

    def write(self, path, edit=lambda data: data):
        trace = {"schemaVersion": 1, **self.header, "traceEvents": self.events}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".json").write_bytes(edit(json.dumps(trace).encode()))
        return path.with_suffix(".json")


def build_loop_trace(step, count=12, **header):
    """`step(trace)`, and then a wait for the GPU, `count` times."""
    trace = TorchTrace(**header)
    for _ in trace.iter_steps(count):
        step(trace)
        trace.add_sync()
    return trace


def build_step(*kernels):
    return lambda trace: [trace.add_kernel(name, dur) for name, dur in kernels]


def build_collective_args(name, group, members, **more):
    sizes = {
        "In msg nelems": 4 * MB,
        "Out msg nelems": 4 * MB,
        "Group size": len(members),
        "dtype": "Float",
    }
    return {
        "Collective name": name,
        "Process Group Name": str(group),
        "Process Group Ranks": str(members),
        **sizes,
        **more,
    }


def write_fp32_matmuls_and_convolutions(path):
    """The longest kernel is a convolution, but matmuls take 71% of the time.

    The fix must include `matmul.allow_tf32`, or its successor.
    """
    convolution = (
        "sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_nchwkcrs_nchw_"
        "tilesize128x128x8_ffma_execute_kernel__5x_cudnn"
    )
    products = [(f"ampere_sgemm_128x64_{form}", 2500) for form in ("nn", "tn", "nt")]
    return build_loop_trace(
        build_step((ADD, 50), (convolution, 3000), *products),
        gpu=build_device("NVIDIA A100-SXM4-40GB", 8),
    ).write(path)


def write_cudnn9_fp32(path, name="_5x_cudnn_volta_scudnn_128x64_relu_medium_nn_v1"):
    """cuDNN 9 puts a prefix before its old names. `tensor_cores_unused`, as without the prefix."""
    return build_loop_trace(
        build_step((ADD, 50), (name, 3000)), gpu=build_device("Tesla T4", 7, 5)
    ).write(path)


def write_collective_lookalikes(
    path, names=("triton_poi_fused_all_reduce_mul_0", "small_reduce_kernel(float*)")
):
    """One GPU, and no communication at all."""
    return build_loop_trace(build_step(*[(GEMM, 800), *((name, 400) for name in names)] * 4)).write(
        path
    )


def write_pageable_download(path):
    """Results are copied to the host.

    `batch.pin_memory()` and a DataLoader do nothing for that; a pinned target does.
    """
    return build_loop_trace(
        lambda t: (
            t.add_kernel(ADD, 50),
            t.add_kernel(GEMM, 3000),
            t.add_copy("Memcpy DtoH (Device -> Pageable)", 8000, 64 * MB),
        )
    ).write(path)


def write_grace_hopper_upload(path):
    """Pageable uploads at 67 GB/s take 56% of a step, on a link that carries 450 GB/s.

    Not healthy.
    """

    def run_step(t):
        return (
            t.add_copy("Memcpy HtoD (Pageable -> Device)", 4000, 268 * MB),
            t.add_kernel(ADD, 50),
            t.add_kernel(GEMM, 3000),
        )

    return build_loop_trace(run_step, gpu=build_device("NVIDIA GH200 480GB", 9)).write(path)


def write_sliding_window_attention(path, window=4096):
    """4 x 32 x 128 x (32768 w - w^2 / 2) FLOPs per call, within 1%: 2.06e12 for w = 4,096.

    No rate may exceed the GPU's peak.
    """

    def run_step(trace):
        q, k = build_tensor_input(1, 32768, 32, 128), build_tensor_input(1, 32768, 8, 128)
        with trace.open_operator(
            "flash_attn::_flash_attn_forward",
            q,
            k,
            k,
            *map(build_scalar_input, ("0.", 0.088, True, window, 0, "0.", "", False)),
        ):
            trace.add_kernel(FLASH, 6250)

    return build_loop_trace(run_step).write(path)


def write_inner_attention(path):
    """Layout (batch, length, heads, size): 4 x 2 x 16 x 2048^2 x 64 = 34,359,738,368 FLOPs."""

    def run_step(trace):
        q = build_tensor_input(2, 2048, 16, 64)
        with trace.open_operator(
            "aten::_flash_attention_forward",
            q,
            q,
            q,
            NONE,
            NONE,
            *map(build_scalar_input, (2048, 2048, "0.", False, False)),
            *[NONE] * 5,
        ):
            trace.add_kernel(FLASH, 120)

    return build_loop_trace(run_step).write(path)


def write_quoted_frame_name(path):
    """PyTorch wrote a label with bare quotes and a line break.

    Only that label is lost: 12 steps of 10.0 ms.
    """
    trace = build_loop_trace(build_step(*[(GEMM, 1000)] * 10), with_stack=1)
    trace.add("python_function", "LABEL", 2, 1, {"Python id": 1, "Python parent id": None})
    return trace.write(
        path, lambda data: data.replace(b"LABEL", b'table = lookup("left", "right")\n(1): <module>')
    )


def write_forked_graph(path, short=3000):
    """A graph forks and joins.

    With `long_branch` at a quarter, `short_branch` is the bottleneck: 5.2 ms per step.
    """

    def run_step(trace):
        with trace.open_span("schedule"):
            trace.now += 170
        graph = {"correlation": trace.add_call("cudaGraphLaunch", 20)}
        trace.add_kernel("embed", 1000, **graph)
        trace.free_at[30] = trace.free_at[7] + 1
        trace.add_kernel("long_branch", 4000, stream=30, **graph)
        trace.add_kernel("short_branch", short, **graph)
        trace.free_at[7] = trace.free_at[30] + 1
        trace.add_kernel("head", 1000, **graph)

    return build_loop_trace(run_step).write(path)


def write_varying_steps(path, seed=4):
    """24 steps of 2,000 kernels take 50 to 250 ms on the GPU, each after 20 ms in `load`.

    Without `load`, a step is 20 ms shorter.
    """
    lengths = random.Random(seed)

    def run_step(trace):
        with trace.open_span("load"):
            trace.now += 20_000
        build_step(*[(GEMM, lengths.randint(25, 125))] * 2000)(trace)

    return build_loop_trace(run_step, 24).write(path)


def build_rank_of_four(rank, late, cycle=0):
    """2 ms in `load`, or 8 on the late rank; 10 ms of matmuls; an all-reduce."""
    trace = TorchTrace(
        EPOCH + cycle * 1_000_000,
        distributedInfo={"backend": "nccl", "rank": rank, "world_size": 4},
    )
    jitter = random.Random(cycle)
    for _ in trace.iter_steps(8, first=3 + 50 * cycle):
        end = trace.now + 20_008 + jitter.randint(0, 300)
        with trace.open_span("load"):
            trace.now += 8000 if rank == late else 2000
        trace.add_kernel(GEMM, 10_000)
        trace.add_kernel(
            "ncclDevKernel_AllReduce_Sum_f32_RING_LL",
            0,
            until=end,
            **build_collective_args("allreduce", 0, [0, 1, 2, 3]),
        )
        trace.add_sync()
    return trace


def write_two_cycles(path, late=2, cycles=2):
    """`schedule(repeat=2)` leaves two traces of each rank.

    There are 4 ranks, and rank 2 is 6 ms late.
    """
    for cycle, rank in itertools.product(range(cycles), range(4)):
        build_rank_of_four(rank, late, cycle).write(
            path / f"node_{5100 + rank}_{1_700_000_000 + cycle}"
        )
    return path


def write_merged_ranks(path, late=2):
    """A script joined the ranks' events, whose correlation ids repeat.

    There are 4 ranks, and rank 2 is 6 ms late in `load`.
    """
    merged = TorchTrace()
    merged.header["deviceProperties"] = [H100 | {"id": rank} for rank in range(4)]
    for rank in range(4):
        for event in build_rank_of_four(rank, late).events:
            event["pid"] += rank
            event["tid"] += rank * (event["cat"] != "kernel")
            event["args"].update({"device": rank} if event["cat"] == "kernel" else {})
            merged.events.append(event)
    return merged.write(path)


def write_subgroup_sends(path, groups=([0, 2], [1, 3])):
    """Two pipelines.

    PyTorch writes the peer's rank in the whole job, not in the group. Every send meets its
    receive.
    """
    for number, group in enumerate(groups, 1):
        for stage, rank in enumerate(group):
            trace = TorchTrace(distributedInfo={"backend": "nccl", "rank": rank, "world_size": 4})
            name, peer = ("recv", "Src Rank") if stage else ("send", "Dst Rank")
            for step in trace.iter_steps(12):
                start = trace.now
                trace.add_kernel(ADD if stage else GEMM, 20 if stage else 4000)
                end = start + 4400 + 30 * number + step * step * 37 % 500
                trace.add_kernel(
                    "ncclDevKernel_SendRecv",
                    0,
                    until=end,
                    **build_collective_args(name, number, group, **{peer: group[1 - stage]}),
                )
                trace.add_kernel(GEMM if stage else ADD, 3000 if stage else 20)
                end = start + 9000 + step * step * 53 % 500
                trace.add_kernel(
                    "ncclDevKernel_AllReduce_Sum_f32_RING_LL",
                    0,
                    until=end,
                    **build_collective_args("allreduce", 0, [0, 1, 2, 3]),
                )
                trace.add_sync()
            trace.write(path / f"rank{rank}")
    return path


def list_kernels(trace):
    return [event for event in trace.events if event["cat"] == "kernel"]


def write_overlong_records(path, steps=40, layers=10, bad_steps=(5, 15), claimed=150_000):
    """Two 50 µs adds are recorded as 150 ms long, past later kernels of their stream and past a
    wait that returned.

    Every step takes 10.0 ms, none stalls, and the matmul is the largest kernel. A warning names
    the bad records.
    """
    trace = build_loop_trace(build_step(*LAYER * layers), steps)
    for step in bad_steps:
        list_kernels(trace)[3 * layers * step + 2]["dur"] = claimed
    return trace.write(path)


def write_lagging_gpu_clock(path, behind=3000, load=5000, products=10, steps=12):
    """The GPU's clock is 3 ms behind the host's, so kernels seem to start before their launches.

    The GPU is idle for 5 ms per step because of `load`, and not because of the wait; or else a
    warning says that the clocks disagree.
    """

    def run_step(trace):
        with trace.open_span("load"):
            trace.now += load
        build_step(*[(GEMM, 500)] * products)(trace)

    trace = build_loop_trace(run_step, steps)
    for kernel in list_kernels(trace):
        kernel["ts"] -= behind
    return trace.write(path)


def write_packed_fp4_matmul(path, m=8192, k=4096, n=8192, dur=110, steps=12):
    """An FP4 element holds two values, so the shapes show k / 2.

    A call has 2 m k n FLOPs, and the FP8 peak does not apply.
    """
    values, scales = "c10::Float4_e2m1fn_x2", "c10::Float8_e4m3fn"
    inputs = (
        build_tensor_input(m, k // 2, dtype=values),
        build_tensor_input(k // 2, n, dtype=values),
        build_tensor_input(m * k // 16, dtype=scales),
        build_tensor_input(n * k // 16, dtype=scales),
        NONE,
        NONE,
        build_scalar_input(15),
        build_scalar_input(False),
    )

    def run_step(trace):
        with trace.open_operator("aten::_scaled_mm", *inputs):
            trace.add_kernel(
                "cutlass3x_sm100_bstensorop_s256x256x64gemm_block_scaled_ue4m3xf4_ue4m3xf4_"
                "f32_bf16_bf16_256x256x256_0_tnn",
                dur,
            )

    return build_loop_trace(run_step, steps, gpu=build_device("NVIDIA B200", 10)).write(path)


def build_server_trace(name, steps, prefills, layers):
    """A server's forward passes, in ranges called `name(is_prefill, requests, tokens)`.

    A decode is a graph of 1 ms per layer.
    """
    trace, lengths, requests = TorchTrace(), random.Random(2), 4
    for number in range(steps):
        is_prefill, tokens = number in prefills, lengths.randint(900, 2000)
        requests += is_prefill
        with trace.open_span(name(is_prefill, requests, tokens)):
            if is_prefill:
                build_step(*[(GEMM, 3 * tokens), (FLASH, tokens), (ADD, 50)] * layers)(trace)
            else:
                graph = trace.add_call("cudaGraphLaunch", 30)
                for kernel in DECODE_LAYER * layers:
                    trace.add_kernel(*kernel, correlation=graph)
            trace.add_kernel("argmax_kernel", 20)
            trace.add_sync()
        trace.now += 100
    return trace


def write_sglang_steps(path, steps=60, prefills=(7, 19, 24, 41, 55), layers=8):
    """SGLang names each forward pass after its phase.

    Those 60 ranges are the steps, and a typical one takes 8.16 ms.
    """

    def format_label(is_prefill, requests, tokens):
        return f"step[EXTEND bs=1 toks={tokens}]" if is_prefill else f"step[DECODE bs={requests}]"

    return build_server_trace(format_label, steps, prefills, layers).write(path)


def write_vllm_steps(path, steps=60, prefills=(7, 19, 24, 41, 55), layers=8):
    """vLLM's ranges say which steps prefill a new request. A decode takes 8.16 ms.

    The five long steps are prefills, which the server must run: they are not stalls, and no gain
    comes from dropping them.
    """

    def format_label(is_prefill, requests, tokens):
        return f"execute_new_{int(is_prefill)}_cached_{requests - is_prefill}"

    return build_server_trace(format_label, steps, prefills, layers).write(path)


def write_pipeline_bubble(path, stages=4, microbatches=4, forward=2000, steps=10):
    """Equal stages run all forward passes, then all backward passes. No rank is late.

    Each waits for (stages - 1) / (microbatches + stages - 1) of a step, 43%. The first finding
    is that bubble; more microbatches shrink it.
    """
    ranks, jitter = list(range(stages)), random.Random(3)
    traces = [
        TorchTrace(distributedInfo={"backend": "nccl", "rank": rank, "world_size": stages})
        for rank in ranks
    ]

    def run_collective(kernel, notes):
        end = max(traces[rank].free_at[7] for rank in notes) + 100 + jitter.randint(0, 30)
        for rank, note in notes.items():
            traces[rank].add_kernel(kernel, 0, until=end, **note)

    for _ in zip(*(trace.iter_steps(steps) for trace in traces), strict=True):
        for order, dur in [(ranks, forward)] * microbatches + [
            (ranks[::-1], 2 * forward)
        ] * microbatches:
            for rank, peer in zip(order, [*order[1:], None], strict=False):
                traces[rank].add_kernel(GEMM, dur)
                if peer is not None:
                    traces[peer].free_at.setdefault(7, 0)
                    run_collective(
                        "ncclDevKernel_SendRecv",
                        {
                            rank: build_collective_args("send", 0, ranks, **{"Dst Rank": peer}),
                            peer: build_collective_args("recv", 0, ranks, **{"Src Rank": rank}),
                        },
                    )
        run_collective(
            "ncclDevKernel_AllReduce_Sum_f32_RING_LL",
            dict.fromkeys(ranks, build_collective_args("allreduce", 0, ranks)),
        )
        for trace in traces:
            trace.add_sync()
    for rank, trace in enumerate(traces):
        trace.write(path / f"rank{rank}")
    return path
