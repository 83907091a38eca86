"""A language model's server as a small PyTorch trace, with known times in microseconds."""

from contextlib import nullcontext
from dataclasses import dataclass

from tests.support.small_traces import ADD, FLASH, GEMM, TorchTrace, build_tensor_input

SKINNY = "nvjet_tst_128x24_64x11_2x1_v_bz_TNT"
PAGED = "flashinfer::BatchDecodeWithPagedKVCacheKernel"
NORM = "void at::native::vectorized_layer_norm_kernel<c10::BFloat16, float>(int)"
ARGMAX = "void at::native::reduce_kernel<512, 1, ReduceOp<float, ArgMaxOps<float>, long>>(int)"
CAT = "void at::native::CatArrayBatchedCopy<OpaqueType<2u>, unsigned int, 4, 64, 64>(int)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"
WIDTH, HIDDEN = 4096, 32768
LAYER_BYTES = 2 * WIDTH * HIDDEN


@dataclass(frozen=True)
class Batch:
    running: int = 0
    new: int = 0
    prompt_tokens: int = 0
    after: int = 0
    """The time without requests before it."""
    draft_tokens: int = 0
    """Speculative tokens per running request."""

    @property
    def decode_tokens(self):
        return self.running * (1 + self.draft_tokens)

    @property
    def phase(self):
        return "decode" if not self.new else "mixed" if self.running else "prefill"


def format_vllm_label(batch):
    return (
        f"execute_context_{batch.new}({batch.prompt_tokens})"
        f"_generation_{batch.running}({batch.decode_tokens})"
    )


def format_old_vllm_label(batch):
    return f"execute_new_{batch.new}_cached_{batch.running}"


def format_sglang_label(batch):
    requests = batch.new + batch.running
    if not batch.new:
        return f"step[DECODE bs={requests}]"
    if batch.running:
        return f"step[MIXED bs={requests}]"
    return f"step[EXTEND bs={requests} toks={batch.prompt_tokens}]"


def build_traffic(count=16, prompts=(3, 11), tokens=2000, running=8, *, mixed=False):
    prefill = Batch(running * mixed, 1, tokens)
    return [prefill if number in prompts else Batch(running) for number in range(count)]


def build_two_bursts():
    return [Batch(0, 1, 2000), *[Batch(1)] * 7, Batch(0, 1, 2000, 1_000_000), *[Batch(1)] * 7]


def generate_traffic(rng, count=30, *, mixed=True):
    def batch():
        if rng.random() < 0.25:
            return Batch(rng.choice([0, 6 * mixed]), rng.randint(1, 3), rng.randint(500, 4000))
        return Batch(rng.choice([2, 6, 8]))

    return [batch() for _ in range(count)]


@dataclass(frozen=True)
class Server:
    """A layer takes `product` + 60 µs in a decode, and 1.25 µs more for each token of a prompt."""

    label: object = None
    graphs: str = "whole"
    captured: int = 1024
    """The largest batch that has a graph."""
    overlapped: bool = False
    scheduling: int = 100
    """The host's time between two passes."""
    python: int = 0
    """The host's time before each launch outside a graph."""
    layers: int = 4
    product: int = 100
    kernel: str = SKINNY
    all_reduce: int = 0
    grows: bool = False
    """Whether each layer copies its cache to make room for a token."""
    recomputes: bool = False

    def run(self, batches, **header):
        trace, ready = TorchTrace(**header), 0
        trace.add_call("cudaDeviceSynchronize")
        for number, batch in enumerate(batches):
            trace.now += self.scheduling + batch.after
            with trace.open_span(self.label(batch)) if self.label else nullcontext():
                self._run_forward(trace, batch, number)
            requests = batch.running + batch.new
            with trace.open_operator("aten::argmax", build_tensor_input(requests, 32000)):
                trace.add_kernel(ARGMAX, 20)
            if self.overlapped:
                trace.add_call("cudaEventSynchronize", max(ready - trace.now, 0) + 2)
                ready = trace.free_at[7]
            else:
                trace.add_copy("Memcpy DtoH (Device -> Pageable)", 2, 8 * requests)
        return trace

    def _run_forward(self, trace, batch, number):
        prompt = batch.prompt_tokens
        if self.recomputes and not prompt:
            prompt = 2000 + number - batch.running
        tokens, use = prompt + batch.decode_tokens, "none" if prompt else self.graphs
        use = use if batch.running <= self.captured else "none"
        graph = trace.add_call("cudaGraphLaunch", 30) if use == "whole" else None

        def launch_kernel(name, dur, **args):
            trace.now += 0 if graph else self.python
            trace.add_kernel(name, dur, correlation=graph, **args)

        for _ in range(self.layers):
            graph = trace.add_call("cudaGraphLaunch", 10) if use == "piecewise" else graph
            launch_kernel(NORM, 5, grid=[tokens, 1, 1])
            shapes = build_tensor_input(tokens, WIDTH), build_tensor_input(WIDTH, HIDDEN)
            with nullcontext() if graph else trace.open_operator("aten::mm", *shapes):
                launch_kernel(GEMM if prompt else self.kernel, self.product + prompt)
            launch_kernel(ADD, 5)
            if self.all_reduce:
                launch_kernel(ALL_REDUCE, self.all_reduce)
            graph = None if use == "piecewise" else graph
            for _ in range(2 * self.grows):
                launch_kernel(CAT, 10 + number)
            launch_kernel(FLASH if prompt else PAGED, 50 + prompt // 4)

    def write(self, directory, batches=None, name="server", **header):
        return self.run(batches or build_traffic(), **header).write(directory / name)
