"""Simulates a data-, tensor- and pipeline-parallel job, instruction by instruction.

It shares no code with nsysan's replay: a change is applied to the programs, which then run again.
"""

import json
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import count, product

from tests.support.builder import MS, US, NsysTrace, encode_global_id

FORWARD_GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn"
GRADIENT = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_nt"
NORM, UPDATE = "layer_norm_kernel", "adam_update_kernel"
KERNELS = {
    "ncclAllReduce": "ncclDevKernel_AllReduce_Sum_f32_RING_LL",
    "ncclSend": "ncclDevKernel_SendRecv",
    "ncclRecv": "ncclDevKernel_SendRecv",
}
COMPUTE, GRADIENTS = 7, 8
THREAD = encode_global_id(1, 1)
CALL_NS, LATENCY_NS, GAP_NS = 5 * US, 3 * US, US


@dataclass(frozen=True)
class JobShape:
    data: int = 2
    tensor: int = 1
    stages: int = 1
    microbatches: int = 1
    layers: int = 2
    steps: int = 6
    product_ns: int = MS
    transfer_ns: int = 300 * US
    """Of a bucket of gradients."""
    activations: float = 1 / 3
    """Their size, in buckets."""
    bucket_bytes: int = 25_000_000
    load_ns: int = MS
    dispatch_ns: int = 10 * US
    noise: float = 0.03
    alternates: bool = False
    """One forward and one backward pass in turn, and not all forward passes first."""
    eager_sends: bool = False
    """A send ends without its receiver, as a small one does."""
    through_mpi: bool = False
    """Gradients are summed by a blocking call on the host."""
    names_events: bool = True
    names_communicators: bool = True
    late: dict = field(default_factory=dict)
    """By rank, its extra time in `load`."""
    seed: int = 0

    @property
    def ranks(self):
        return self.data * self.stages * self.tensor


def generate_shape(seed):
    choose = random.Random(seed).choice
    data, tensor, stages = choose(
        [(4, 1, 1), (1, 3, 1), (1, 1, 4), (2, 2, 1), (2, 1, 2), (1, 2, 3), (2, 2, 2), (3, 1, 1)]
    )
    return JobShape(
        data,
        tensor,
        stages,
        microbatches=choose([2, 3, 4]) if stages > 1 else 1,
        layers=choose([1, 2, 3]),
        product_ns=choose([200 * US, MS, 3 * MS]),
        transfer_ns=choose([100 * US, 600 * US, 3 * MS]),
        load_ns=choose([100 * US, 2 * MS]),
        dispatch_ns=choose([10 * US, 10 * US, 150 * US]),
        noise=choose([0.01, 0.05, 0.15]),
        alternates=choose([True, False]),
        eager_sends=choose([True, False, False]),
        through_mpi=choose([True, False, False, False]),
        names_events=choose([True, False]),
        names_communicators=stages > 1 or choose([True, False]),
        late=choose([{}, {choose(range(data * tensor * stages)): choose([2, 8]) * MS}]),
        seed=seed,
    )


def generate_change(seed):
    """Return a job, the options of a what-if, and the step time of the job with that change."""
    shape, choose = generate_shape(seed), random.Random(-seed).choice
    rank = choose([None, choose(range(shape.ranks))])
    matmul, load, network = choose([0.2, 0.5, 2]), choose([0, 1, 3]), choose([0.3, 1, 3])
    classes = {"matmul": matmul} | ({"communication": network} if rank is None else {})
    changed = JobSimulator(
        shape, {FORWARD_GEMM: matmul, GRADIENT: matmul, "load": load} | classes, rank
    )
    return shape, {"rank": rank, "classes": classes, "ranges": {"load": load}}, changed.step_ns


def generate_instructions(shape, rank, factors):
    """One rank's instructions. `factors` are by range, by kernel, and for `communication`."""
    copy, stage, part = list(product(*map(range, (shape.data, shape.stages, shape.tensor))))[rank]
    jitter = random.Random(shape.seed * 4096 + rank)
    first = rank - part

    def add_noise(name, time_ns):
        return round(time_ns * jitter.lognormvariate(0, shape.noise) * factors.get(name, 1))

    def build_collective(call, stream, group, members, share, peer=None):
        time_ns = round(shape.transfer_ns * share * factors.get("communication", 1))
        note = {
            "NCCL communicator ID": group,
            "No. of ranks": len(members) if peer is None else shape.stages,
        }
        note |= {"Message size [bytes]": round(shape.bucket_bytes * share)}
        note |= {} if peer is None else {"Peer rank": peer}
        return "collective", stream, call, time_ns, (group, *members), note

    def with_stage(call, other):
        pair = [rank, rank + (other - stage) * shape.tensor][:: 1 if call == "ncclSend" else -1]
        stream = 20 + 2 * (other > stage) + (call == "ncclSend")
        if 0 <= other < shape.stages:
            yield "order", COMPUTE, stream
            yield build_collective(
                call, stream, 300_000 + copy * shape.tensor + part, pair, shape.activations, other
            )
            yield from [("order", stream, COMPUTE)] * (call == "ncclRecv")

    def generate_pass(way, is_last):
        yield from with_stage("ncclRecv", stage - way)
        for _ in range(shape.layers):
            name = FORWARD_GEMM if way > 0 else GRADIENT
            yield "kernel", COMPUTE, name, add_noise(name, shape.product_ns * (1 if way > 0 else 2))
            if shape.tensor > 1:
                group = range(first, first + shape.tensor)
                yield build_collective(
                    "ncclAllReduce", COMPUTE, 100_000 + first, group, shape.activations
                )
            yield "kernel", COMPUTE, NORM, add_noise(NORM, shape.product_ns / 5)
            if is_last and shape.data > 1 and not shape.through_mpi:
                yield "order", COMPUTE, GRADIENTS
                yield build_collective("ncclAllReduce", GRADIENTS, 200_000 + copies[0], copies, 1)
        yield from with_stage("ncclSend", stage + way)

    copies = range(rank % (size := shape.stages * shape.tensor), shape.ranks, size)
    ahead = (
        min(shape.stages - 1 - stage, shape.microbatches)
        if shape.alternates
        else shape.microbatches
    )
    ways = [1] * ahead + [1, -1] * (shape.microbatches - ahead) + [-1] * ahead
    for step in range(shape.steps):
        yield "host", "load", add_noise("load", shape.load_ns + shape.late.get(rank, 0))
        for number, way in enumerate(ways, 1):
            yield from generate_pass(way, number == len(ways))
        if shape.data > 1 and shape.through_mpi:
            yield ("sync",)
            yield (
                "mpi",
                *build_collective("MPI_Allreduce", None, 200_000 + copies[0], copies, 1)[1:],
            )
        elif shape.data > 1:
            yield "order", GRADIENTS, COMPUTE
        yield "kernel", COMPUTE, UPDATE, add_noise(UPDATE, shape.product_ns / 2)
        yield ("sync",)
        yield "step", f"step {step}"


class JobSimulator:
    """Advances each host and each stream until it blocks, round-robin, until all have ended."""

    def __init__(self, shape, factors=None, only=None):
        """`factors` apply to the rank `only`, or to all."""
        self.shape, self._arrivals, self._call_counts = shape, defaultdict(dict), Counter()
        self.ranks = [
            _Rank(
                self,
                rank,
                generate_instructions(shape, rank, factors or {} if only in (None, rank) else {}),
            )
            for rank in range(shape.ranks)
        ]
        while any([rank.run_until_blocked() for rank in self.ranks]):  # noqa: C419
            pass
        assert not any(rank.instructions for rank in self.ranks), "the programs deadlock"

    @property
    def step_ns(self):
        """The mean step after the first."""
        spans = [rank.step_ends[-1] - rank.step_ends[1] for rank in self.ranks]
        return sum(spans) / len(spans) / (self.shape.steps - 1)

    def compute_exit_time(self, rank, arrives_ns, call, time_ns, group):
        """When a rank leaves a collective, or None while another has yet to arrive."""
        arrived = self._arrivals[group, self._call_counts[rank, group]]
        arrived[rank] = arrives_ns
        if call == "ncclSend" and self.shape.eager_sends:
            since_ns = arrives_ns
        elif len(arrived) == len(group) - 1:
            since_ns = max(arrived.values())
        else:
            return None
        self._call_counts[rank, group] += 1
        return since_ns + time_ns

    def write(self, directory):
        directory.mkdir(exist_ok=True)
        return [
            str(rank.build_trace(directory).save(f"rank{rank.number}.sqlite"))
            for rank in self.ranks
        ]


class _Rank:
    def __init__(self, machine, number, instructions):
        self.machine, self.number, self.instructions = machine, number, deque(instructions)
        self.now, self.step_ends, self.records = MS, [MS], []
        self.queues, self.free_at = defaultdict(deque), defaultdict(int)
        self.events, self.event_ids = {}, count(1)

    def run_until_blocked(self):
        """Return True if any instruction ran."""
        moved = False
        for queue, run in (
            (self.instructions, self._on_host),
            *((queue, self._on_stream) for queue in self.queues.values()),
        ):
            while queue and run(*queue[0]):
                queue.popleft()
                moved = True
        return moved

    def _record_call_times(self):
        self.now += CALL_NS
        return self.now - CALL_NS, self.now - US

    def _on_host(self, what, *details):
        began = self.now
        if what == "host":
            self.now += details[1]
            self.records.append(("range", details[0], began, self.now))
        elif what == "step":
            self.records.append(("range", details[0], self.step_ends[-1], self.now))
            self.step_ends.append(self.now)
        elif what == "order":
            event = next(self.event_ids)
            for name, stream in zip(
                ("cudaEventRecord", "cudaStreamWaitEvent"), details, strict=True
            ):
                self.records.append(("event", name, event, *self._record_call_times(), stream))
                self.queues[stream].append((name, stream, event))
        elif what == "sync":
            if any(self.queues.values()):
                return False
            self.now = max(self.now, *self.free_at.values()) + CALL_NS
            self.records.append(("call", "cudaDeviceSynchronize", began, self.now - US))
        elif what == "mpi":
            if (left := self.machine.compute_exit_time(self.number, began, *details[1:4])) is None:
                return False
            self.records.append(("mpi", details[1], began, left))
            self.now = left + US
        else:
            self.now += self.machine.shape.dispatch_ns
            self.queues[details[0]].append(
                (what, details[0], self._record_call_times(), *details[1:])
            )
        return True

    def _on_stream(self, what, stream, *details):
        if what == "cudaEventRecord":
            self.events[details[0]] = self.free_at[stream]
        elif what == "cudaStreamWaitEvent":
            if details[0] not in self.events:
                return False
            self.free_at[stream] = max(self.free_at[stream], self.events[details[0]])
        else:
            launch, name, time_ns, *shared = details
            start = max(self.free_at[stream] + GAP_NS, launch[1] + LATENCY_NS)
            end = start + time_ns
            if shared and not (
                end := self.machine.compute_exit_time(self.number, start, name, time_ns, shared[0])
            ):
                return False
            self.free_at[stream] = end
            self.records.append(("launch", name, start, end, launch, stream, *shared[1:]))
        return True

    def build_trace(self, directory):
        shape, trace = self.machine.shape, NsysTrace(directory)
        trace.tables.clear()
        trace.add_gpu(0, "NVIDIA A100-SXM4-80GB", smCount=108, computeMajor=8, computeMinor=0)
        trace.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=1_700_000_000 * 10**9)
        trace.add("MPI_RANKS", globalTid=THREAD, rank=self.number)
        if shape.stages > 1:
            copy, rest = divmod(self.number, shape.stages * shape.tensor)
            stage, part = divmod(rest, shape.tensor)
            made = {"NCCL communicator ID": 300_000 + copy * shape.tensor + part, "Rank": stage}
            trace.add_range("ncclCommInitRank", MS - 2, MS - 1, jsonText=json.dumps(made))
        for what, *details in self.records:
            if what == "launch":
                name, start, end, launch, stream, *notes = details
                trace.add_kernel(
                    start, end, KERNELS.get(name, name), 108, launch=launch, stream=stream
                )
                for note in notes * shape.names_communicators:
                    trace.add_range(name, launch[0] - US, launch[1] + 1, jsonText=json.dumps(note))
            elif what == "mpi":
                text, start, end = trace.intern_string(details[0]), *details[1:]
                trace.add(
                    "MPI_COLLECTIVES_EVENTS", start=start, end=end, globalTid=THREAD, textId=text
                )
            elif what != "event":
                getattr(trace, f"add_{what}")(*details)
            elif shape.names_events:
                trace.add_event_call(*details)
            else:
                trace.add_call(details[0], *details[2:4])
        return trace
