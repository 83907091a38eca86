"""Synthetic traces of publicly reported situations. Times are in microseconds.

Each `build_NAME` returns the path of a PyTorch trace, of an nsys export, or of a directory with one
trace per rank. Its docstring gives the command and the expected result.
"""

# ruff: noqa: E501 - kernel names are verbatim.
import itertools
import json
import random
import sqlite3
from contextlib import contextmanager
from pathlib import Path

HOST_PID = 4000
EPOCH_US = 5_000_000_000
COMPUTE_STREAM = 7
BF16, FP32 = "c10::BFloat16", "float"
NO_INPUT = ("", [], "")
BF16_GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn"
FLASH_ATTENTION = (
    "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4, "
    "cutlass::bfloat16_t>>(Flash_fwd_params)"
)
ELEMENTWISE_ADD = (
    "void at::native::vectorized_elementwise_kernel<4, "
    "at::native::CUDAFunctor_add<c10::BFloat16>>(int)"
)


def describe_gpu(name, major, minor, sm_count, memory_gb):
    return {
        "id": 0,
        "name": name,
        "totalGlobalMem": memory_gb * 10**9,
        "numSms": sm_count,
        "computeMajor": major,
        "computeMinor": minor,
    }


A100 = describe_gpu("NVIDIA A100-SXM4-80GB", 8, 0, 108, 80)
T4 = describe_gpu("Tesla T4", 7, 5, 40, 16)


def describe_tensor(*dimensions, dtype=BF16):
    return dtype, list(dimensions), ""


def describe_scalar(value):
    return "Scalar", [], str(value)


class TraceBuilder:
    """A Kineto trace of one host thread, whose clock is `host_time`, and of in-order GPU
    streams."""

    def __init__(self, gpu=A100, **header):
        self.header = {"schemaVersion": 1, "deviceProperties": [gpu], **header}
        self.events = []
        self.host_time = 0
        self.stream_end_time = {COMPUTE_STREAM: 0}
        self.id_counter = itertools.count(1)

    def add_event(self, category, name, start, duration, arguments, pid=HOST_PID, tid=HOST_PID):
        event = {
            "ph": "X",
            "cat": category,
            "name": name,
            "pid": pid,
            "tid": tid,
            "ts": EPOCH_US + start,
            "dur": duration,
            "args": arguments,
        }
        self.events.append(event)
        return event

    @contextmanager
    def record_range(self, name, category="user_annotation", **arguments):
        start = self.host_time
        event = self.add_event(
            category, name, start, 0, {"External id": next(self.id_counter), **arguments}
        )
        self.host_time += 1
        yield
        self.host_time += 1
        event["dur"] = self.host_time - start

    def record_operator(self, name, *inputs):
        types, dimensions, values = ([entry[index] for entry in inputs] for index in range(3))
        return self.record_range(
            name,
            "cpu_op",
            **{"Input type": types, "Input Dims": dimensions, "Concrete Inputs": values},
        )

    def record_steps(self, step_count):
        for step_index in range(step_count):
            with self.record_range(f"ProfilerStep#{step_index + 3}"):
                yield step_index

    def call_runtime(self, name, duration=5):
        correlation_id = next(self.id_counter)
        self.add_event(
            "cuda_runtime", name, self.host_time, duration, {"correlation": correlation_id}
        )
        self.host_time += duration
        return correlation_id

    def add_gpu_event(self, category, name, duration, correlation_id, **arguments):
        start = max(self.host_time + 2, self.stream_end_time[COMPUTE_STREAM] + 1)
        self.stream_end_time[COMPUTE_STREAM] = start + duration
        arguments = {
            "device": 0,
            "context": 1,
            "stream": COMPUTE_STREAM,
            "correlation": correlation_id,
            **arguments,
        }
        self.add_event(category, name, start, duration, arguments, pid=0, tid=COMPUTE_STREAM)

    def launch_kernel(self, name, duration, block_count=864, **arguments):
        correlation_id = self.call_runtime("cudaLaunchKernel")
        self.add_gpu_event(
            "kernel",
            name,
            duration,
            correlation_id,
            grid=[block_count, 1, 1],
            block=[256, 1, 1],
            **arguments,
        )

    def copy_memory(self, name, duration, byte_count):
        self.add_gpu_event(
            "gpu_memcpy", name, duration, self.call_runtime("cudaMemcpyAsync", 8), bytes=byte_count
        )

    def synchronize_stream(self, call_name="cudaStreamSynchronize"):
        self.call_runtime(
            call_name, max(self.stream_end_time[COMPUTE_STREAM] - self.host_time, 0) + 3
        )

    def run_matmul(self, duration, size=4096, dtype=BF16, kernel_name=BF16_GEMM):
        with self.record_operator(
            "aten::mm",
            describe_tensor(size, size, dtype=dtype),
            describe_tensor(size, size, dtype=dtype),
        ):
            self.host_time += 8
            self.launch_kernel(kernel_name, duration)

    def write_json(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({**self.header, "traceEvents": self.events}))
        return path


def build_sdpa_math_fallback(
    output_directory,
    step_count=12,
    layer_count=8,
    sequence_length=4096,
    query_heads=16,
    key_heads=4,
):
    """`nsysan report TRACE`. The program calls SDPA with `enable_gqa=True` in FP32, and PyTorch
    selects the math backend.

    Expected: the review states that `scaled_dot_product_attention` fell back to
    `aten::_scaled_dot_product_attention_math`, and advises 16-bit inputs or expanded keys and
    values. It must not advise calling SDPA, which the program already calls.
    """
    query = describe_tensor(1, query_heads, sequence_length, 64, dtype=FP32)
    key = describe_tensor(1, key_heads, sequence_length, 64, dtype=FP32)
    scores = describe_tensor(1, query_heads, sequence_length, sequence_length, dtype=FP32)
    heads = describe_tensor(query_heads, sequence_length, 64, dtype=FP32)
    tf32_gemm = (
        "void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_128x128_32x3_nn_align4>(Params)"
    )
    scale = (query_heads / 16) * (sequence_length / 4096) ** 2
    inputs = (
        query,
        key,
        key,
        NO_INPUT,
        describe_scalar("0."),
        describe_scalar(False),
        NO_INPUT,
        describe_scalar(True),
    )
    trace = TraceBuilder()
    for _ in trace.record_steps(step_count):
        for _ in range(layer_count):
            trace.run_matmul(1200, dtype=FP32, kernel_name=tf32_gemm)
            with (
                trace.record_operator("aten::scaled_dot_product_attention", *inputs),
                trace.record_operator("aten::_scaled_dot_product_attention_math", *inputs),
            ):
                for _ in range(2):
                    with (
                        trace.record_operator("aten::repeat_interleave", key),
                        trace.record_operator("aten::copy_", query, query),
                    ):
                        trace.launch_kernel(
                            "void at::native::elementwise_kernel<128, 2, "
                            "at::native::direct_copy_kernel_cuda>(int)",
                            25,
                        )
                with trace.record_operator(
                    "aten::bmm",
                    heads,
                    describe_tensor(query_heads, 64, sequence_length, dtype=FP32),
                ):
                    trace.launch_kernel(tf32_gemm, round(850 * scale))
                with trace.record_operator("aten::_safe_softmax", scores):
                    with trace.record_operator(
                        "aten::_softmax", scores, describe_scalar(-1), describe_scalar(False)
                    ):
                        trace.launch_kernel(
                            "void at::native::(anonymous namespace)::cunn_SoftMaxForwardSmem<4, "
                            "float, float, float, SoftMaxForwardEpilogue>(float*)",
                            round(1350 * scale),
                        )
                    with trace.record_operator("aten::isneginf", scores):
                        trace.launch_kernel(
                            "void at::native::vectorized_elementwise_kernel<4, "
                            "at::native::isneginf_kernel_impl>(int)",
                            round(800 * scale),
                        )
                    with trace.record_operator(
                        "aten::all", describe_tensor(*scores[1], dtype="bool")
                    ):
                        trace.launch_kernel(
                            "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<bool, "
                            "and_kernel_cuda>>(int)",
                            round(300 * scale),
                        )
                    with trace.record_operator(
                        "aten::where",
                        describe_tensor(1, query_heads, sequence_length, 1, dtype="bool"),
                        describe_tensor(dtype=FP32),
                        scores,
                    ):
                        trace.launch_kernel(
                            "void at::native::elementwise_kernel<128, 2, "
                            "at::native::where_kernel_impl>(int)",
                            round(1400 * scale),
                        )
                with trace.record_operator(
                    "aten::bmm",
                    describe_tensor(query_heads, sequence_length, sequence_length, dtype=FP32),
                    heads,
                ):
                    trace.launch_kernel(tf32_gemm, round(750 * scale))
        trace.synchronize_stream("cudaDeviceSynchronize")
    return trace.write_json(Path(output_directory) / "sdpa_math_fallback.json")


def build_bf16_on_turing(output_directory, step_count=12, layer_count=12, matrix_size=2048, gpu=T4):
    """`nsysan report TRACE`. BF16 matmuls run at 2.3 TFLOP/s on a T4, which has no BF16 tensor
    cores.

    Expected: finding 1 says that this GPU has no BF16 tensor cores, and advises `torch.float16` (65
    TFLOP/s at peak).
    """
    kernel_name = "void magma_sgemmEx_kernel<float, __nv_bfloat16, __nv_bfloat16, true, false, 6, 4, 6, 3, 4>(int, int, int, Tensor, int, Tensor, int)"
    trace = TraceBuilder(gpu)
    for _ in trace.record_steps(step_count):
        for _ in range(layer_count):
            trace.run_matmul(round(2 * matrix_size**3 / 2.3e6), matrix_size, BF16, kernel_name)
            with trace.record_operator(
                "aten::add", *[describe_tensor(matrix_size, matrix_size)] * 2
            ):
                trace.launch_kernel(ELEMENTWISE_ADD, 105)
        trace.synchronize_stream("cudaDeviceSynchronize")
    return trace.write_json(Path(output_directory) / "bf16_on_turing.json")


def build_optimizer_on_cpu(
    output_directory, step_count=8, layer_count=100, optimizer_us=240_000, copy_us=20_000
):
    """`nsysan report TRACE`. An offloaded optimizer runs on the CPU between two pinned copies.

    Expected: finding 1 is the host time in `Optimizer.step#DeepSpeedCPUAdam.step` (`optimizer_us`,
    70% of the step), with no advice about data loading, `fused=True` or CUDA graphs.
    """
    trace = TraceBuilder()
    for _ in trace.record_steps(step_count):
        for _ in range(layer_count):
            trace.run_matmul(600)
        with trace.record_operator("aten::copy_", *[describe_tensor(copy_us * 12_000)] * 2):
            trace.copy_memory("Memcpy DtoH (Device -> Pinned)", copy_us, copy_us * 24_000)
            trace.synchronize_stream()
        with trace.record_range("Optimizer.step#DeepSpeedCPUAdam.step"):
            trace.host_time += optimizer_us
        with trace.record_operator("aten::copy_", *[describe_tensor(copy_us * 12_000)] * 2):
            trace.copy_memory("Memcpy HtoD (Pinned -> Device)", copy_us, copy_us * 24_000)
            trace.synchronize_stream()
    return trace.write_json(Path(output_directory) / "optimizer_on_cpu.json")


def build_synchronized_batch_norm(
    output_directory, step_count=8, layer_count=50, rank_count=4, collective_us=150, host_us=180
):
    """`nsysan report DIRECTORY`. Each SyncBatchNorm layer gathers statistics and blocks the host;
    its gradient needs an all-reduce.

    Expected: the review names SyncBatchNorm as the source of the waits and small collectives, and
    no rank is late. It must not advise gradient buckets or removing `loss.item()`: DDP already uses
    one bucket, and no loss is read.
    """
    trace_directory = Path(output_directory) / "synchronized_batch_norm"
    activation = describe_tensor(16, 256, 56, 56)
    convolution = "sm80_xmma_{}_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_tilesize128x128x32_stage4_execute_kernel__5x_cudnn"
    for rank in range(rank_count):
        trace = TraceBuilder(
            distributedInfo={"backend": "nccl", "rank": rank, "world_size": rank_count}
        )
        jitter = random.Random(1)

        def launch_collective(
            kernel_name, collective_name, element_count, duration, trace=trace, jitter=jitter
        ):
            arguments = {
                "Collective name": collective_name,
                "Process Group Name": "0",
                "Process Group Ranks": str(list(range(rank_count))),
                "In msg nelems": element_count,
                "Out msg nelems": element_count
                * (rank_count if "gather" in collective_name else 1),
                "Group size": rank_count,
                "dtype": "Float",
            }
            with (
                trace.record_operator(f"c10d::{collective_name}_"),
                trace.record_range("record_param_comms", "cpu_op", **arguments),
            ):
                trace.host_time += 30
                trace.launch_kernel(
                    kernel_name, duration + jitter.randint(0, 20), block_count=2, **arguments
                )

        for _ in trace.record_steps(step_count):
            with trace.record_range("DistributedDataParallel.forward"):
                for _ in range(layer_count):
                    with trace.record_operator(
                        "aten::cudnn_convolution", activation, describe_tensor(256, 256, 3, 3)
                    ):
                        trace.launch_kernel(convolution.format("fprop"), 300)
                    with trace.record_operator("SyncBatchNorm", activation):
                        with trace.record_operator("aten::batch_norm_stats", activation):
                            trace.launch_kernel(
                                "void "
                                "at::native::batch_norm_collect_statistics_channels_last_kernel<Var, c10::BFloat16, float, 4>(int)",
                                30,
                            )
                        launch_collective(
                            "ncclDevKernel_AllGather_RING_LL", "_allgather_base", 513, collective_us
                        )
                        with (
                            trace.record_operator(
                                "aten::index", describe_tensor(rank_count, dtype=FP32)
                            ),
                            trace.record_operator(
                                "aten::nonzero", describe_tensor(rank_count, dtype="bool")
                            ),
                        ):
                            trace.copy_memory("Memcpy DtoH (Device -> Pinned)", 2, 4)
                            trace.synchronize_stream()
                        trace.host_time += host_us
                        with trace.record_operator("aten::batch_norm_elemt", activation):
                            trace.launch_kernel(
                                "void "
                                "at::native::batch_norm_transform_input_channels_last_kernel<c10::BFloat16, float, float, 4>(int)",
                                40,
                            )
            for _ in range(layer_count):
                with (
                    trace.record_range(
                        "autograd::engine::evaluate_function: SyncBatchNormBackward", "cpu_op"
                    ),
                    trace.record_operator("SyncBatchNormBackward", activation),
                ):
                    with trace.record_operator("aten::batch_norm_backward_reduce", activation):
                        trace.launch_kernel(
                            "void at::native::batch_norm_backward_reduce_channels_last_kernel<4, "
                            "c10::BFloat16, float, float>(int)",
                            40,
                        )
                    launch_collective(
                        "ncclDevKernel_AllReduce_Sum_f32_RING_LL", "allreduce", 512, collective_us
                    )
                with (
                    trace.record_range(
                        "autograd::engine::evaluate_function: ConvolutionBackward0", "cpu_op"
                    ),
                    trace.record_operator("aten::convolution_backward", activation),
                ):
                    trace.launch_kernel(convolution.format("dgrad"), 300)
                    trace.launch_kernel(convolution.format("wgrad"), 300)
            launch_collective(
                "ncclDevKernel_AllReduce_Sum_f32_RING_LL", "allreduce", 6_000_000, 400
            )
            trace.synchronize_stream("cudaDeviceSynchronize")
        trace.write_json(trace_directory / f"rank{rank}.json")
    return trace_directory


def build_xla_while_loop(output_directory, step_count=10, iteration_count=300):
    """`nsysan report TRACE`. One jitted JAX loop under nsys: XLA copies a 1-byte predicate to the
    host in every iteration.

    Expected: a step is one call of `jit_simulate` (8.5 ms traced), and the waits are attributed to
    XLA's `while`. The fix is to unroll or vectorize the loop, or to run it on the CPU. The program
    is already jitted, and reads no value inside the loop.
    """
    path = Path(output_directory) / "xla_while_loop.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    global_pid = 1 << 48 | HOST_PID << 24
    global_tid = global_pid | HOST_PID
    connection = sqlite3.connect(path)
    string_ids = {}
    correlation_counter = itertools.count(1)

    def insert_row(table, **row):
        columns = ", ".join(
            f"{name} {'text' if isinstance(value, str) else 'integer'}"
            for name, value in row.items()
        )
        connection.execute(f"create table if not exists {table} ({columns})")
        connection.execute(
            f"insert into {table} values ({', '.join('?' * len(row))})", list(row.values())
        )

    def intern_string(value):
        if value not in string_ids:
            string_ids[value] = len(string_ids) + 1
            insert_row("StringIds", id=string_ids[value], value=value)
        return string_ids[value]

    def insert_call(name, start, end):
        correlation_id = next(correlation_counter)
        insert_row(
            "CUPTI_ACTIVITY_KIND_RUNTIME",
            start=start * 1000,
            end=end * 1000,
            eventClass=1,
            globalTid=global_tid,
            correlationId=correlation_id,
            nameId=intern_string(name),
            returnValue=0,
        )
        return {
            "deviceId": 0,
            "contextId": 1,
            "streamId": 13,
            "correlationId": correlation_id,
            "globalPid": global_pid,
        }

    def insert_range(text, start, end):
        insert_row(
            "NVTX_EVENTS",
            start=start * 1000,
            end=end * 1000,
            eventType=59,
            text=text,
            textId=None,
            globalTid=global_tid,
            domainId=0,
        )

    insert_row(
        "TARGET_INFO_GPU",
        id=0,
        cuDevice=0,
        name=T4["name"],
        smCount=40,
        computeMajor=7,
        computeMinor=5,
        totalMemory=16 * 10**9,
    )
    host_time = 1000
    for _ in range(step_count):
        step_start = host_time
        host_time += 5
        for _ in range(iteration_count):
            for kernel_name in (
                "loop_dynamic_update_slice_fusion",
                "loop_add_fusion",
                "loop_compare_fusion",
            ):
                name_id = intern_string(kernel_name)
                insert_range(
                    f"Thunk:#name=jit(simulate)/jit(main)/while/body,hlo_op={kernel_name}#",
                    host_time,
                    host_time + 5,
                )
                insert_row(
                    "CUPTI_ACTIVITY_KIND_KERNEL",
                    start=(host_time + 5) * 1000,
                    end=(host_time + 7) * 1000,
                    demangledName=name_id,
                    shortName=name_id,
                    gridX=1,
                    gridY=1,
                    gridZ=1,
                    blockX=1,
                    blockY=1,
                    blockZ=1,
                    **insert_call("cuLaunchKernel", host_time + 1, host_time + 4),
                )
                host_time += 5
            insert_row(
                "CUPTI_ACTIVITY_KIND_MEMCPY",
                start=(host_time + 5) * 1000,
                end=(host_time + 7) * 1000,
                bytes=1,
                copyKind=2,
                srcKind=2,
                dstKind=1,
                **insert_call("cuMemcpyDtoHAsync_v2", host_time, host_time + 4),
            )
            insert_call("cuStreamSynchronize", host_time + 4, host_time + 11)
            host_time += 13
        insert_range(
            "Thunk:#name=jit(simulate)/jit(main)/while,hlo_op=while.1#",
            step_start + 2,
            host_time + 1,
        )
        insert_range("XlaModule:#hlo_module=jit_simulate,program_id=2#", step_start, host_time + 3)
        host_time += 95
    connection.commit()
    connection.close()
    return path


def build_integer_kernels_under_autocast(
    output_directory, step_count=12, feature_count=10, integer_kernel_us=1000, matmul_us=100
):
    """`nsysan what-if TRACE --change mixed_precision`. Kernels on int64 and bool tensors take 97%
    of a step, and FP32 matmuls 3%.

    Expected: autocast changes no integer kernel, so the gain is at most `feature_count * matmul_us`
    (1 ms of 31 ms).
    """
    kernels = (
        (
            "aten::eq",
            "void at::native::elementwise_kernel<128, 4, "
            "at::native::gpu_kernel_impl_nocast<at::native::BinaryFunctor<long, long, bool, "
            "CompareEqFunctor<long> > > >(int)",
        ),
        (
            "aten::copy_",
            "void "
            "at::native::unrolled_elementwise_kernel<at::native::direct_copy_kernel_cuda(at::TensorIteratorBase&)::{lambda(long)#1}>(int)",
        ),
        (
            "aten::argmax",
            "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<long, "
            "at::native::ArgMaxOps<long>, unsigned int, long, 4> >(int)",
        ),
    )
    trace = TraceBuilder(T4)
    for _ in trace.record_steps(step_count):
        for _ in range(feature_count):
            for operator_name, kernel_name in kernels:
                with trace.record_operator(
                    operator_name, describe_tensor(128, 200 * integer_kernel_us, dtype="long int")
                ):
                    trace.launch_kernel(kernel_name, integer_kernel_us)
            trace.run_matmul(matmul_us, 512, FP32, "volta_sgemm_128x64_tn")
        trace.synchronize_stream("cudaDeviceSynchronize")
    return trace.write_json(Path(output_directory) / "integer_kernels_under_autocast.json")


def build_fp32_on_geforce(output_directory, name="NVIDIA GeForce RTX 4090", minor=9, sm_count=128):
    """`nsysan report TRACE`. FP32 matmuls take 97% of the step on a GeForce, whose FP16 peak is
    twice its FP32 peak.

    Expected: finding 1 advises mixed precision. The same holds for the RTX 3060, 3090, 4070 and
    5090, the L40 and the A10G.
    """
    trace = TraceBuilder(describe_gpu(name, 8, minor, sm_count, 24))
    for _ in trace.record_steps(12):
        for _ in range(8):
            trace.run_matmul(2700, 4096, FP32, "ampere_sgemm_128x64_nn")
            trace.launch_kernel(ELEMENTWISE_ADD.replace("c10::BFloat16", "float"), 80)
        trace.synchronize_stream("cudaDeviceSynchronize")
    return trace.write_json(Path(output_directory) / "fp32_on_geforce.json")
