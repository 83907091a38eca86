"""A training job whose every time is known, written as one nsys export per rank.

A step loads a batch, runs layers that each end in an all-reduce of a tensor-parallel group, and a
backward pass whose gradients are all-reduced by a data-parallel group on a stream of their own.
"""

import json
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np

import nsysan
from tests.support.builder import MS, US, NsysTrace

EPOCH_NS = 1_700_000_000 * 10**9
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm *)"
BUCKET_BYTES = 25_000_000


@dataclass
class JobPlan:
    ranks: int = 4
    tensor: int = 1
    """The size of a tensor-parallel group."""
    steps: int = 10
    layers: int = 3
    kernel_ns: int = 2 * MS
    launch_ns: int = 20 * US
    transfer_ns: int = 1 * MS
    noise: float = 0.0
    """The relative variation of each host delay and kernel."""
    end_noise_ns: int = 0
    host_delay: object = None
    """From a rank and a step to the extra time in `load_batch`."""
    slowdown: dict = field(default_factory=dict)
    """By rank, a factor on all kernels."""
    extra_kernel_ns: dict = field(default_factory=dict)
    larger_grids: bool = False
    names_communicators: bool = False
    one_stream: bool = False
    has_ranges: bool = True
    synchronizes: bool = True
    clock_error_ns: dict = field(default_factory=dict)
    drift: dict = field(default_factory=dict)
    first_step: dict = field(default_factory=dict)
    """By rank, the step in which its capture begins."""
    absent: tuple = ()
    seed: int = 0
    start_ns: int = 0


def delay_rank(rank, by_ns):
    return lambda candidate, step: by_ns * (candidate == rank)


class JobSimulation:
    def __init__(self, plan):
        self.plan, self._random = plan, np.random.default_rng(plan.seed)
        self._events = []
        self.host, self.gpu, self.side = np.full((3, plan.ranks), 10.0 * MS)
        self.wait_ns, self.transfer_ns, self.collectives = (
            np.zeros(plan.ranks),
            np.zeros(plan.ranks),
            0,
        )
        self.step_starts = []
        for step in range(plan.steps):
            self.step_starts.append(self.host.copy())
            self._run_step(step)
            self._events.append(("range", f"step {step}", self.step_starts[-1], self.host.copy()))
        self.step_ns = (self.gpu.max() - 10 * MS) / plan.steps

    def _list_per_rank(self, values, default):
        return np.array([values.get(rank, default) for rank in range(self.plan.ranks)])

    def _add_noise(self, time_ns):
        return time_ns * np.exp(self.plan.noise * self._random.standard_normal(self.plan.ranks))

    def _run_step(self, step):
        plan, ranks = self.plan, np.arange(self.plan.ranks)
        began = self.host.copy()
        self.host += self._add_noise(MS)
        if plan.host_delay:
            self.host += [plan.host_delay(rank, step) for rank in ranks]
        self._events.append(("range", "load_batch", began, began := self.host.copy()))
        self._run_kernel("embed", plan.kernel_ns / 4)
        if plan.extra_kernel_ns:
            self._run_kernel("augment", self._list_per_rank(plan.extra_kernel_ns, 0))
        for _ in range(plan.layers):
            self._run_kernel("layer", plan.kernel_ns)
            if plan.tensor > 1:
                self.gpu = self._run_collective(ranks // plan.tensor, "tensor", 7, self.gpu, 0.2)
        self._events.append(("range", "forward", began, began := self.host.copy()))
        for _ in range(plan.layers):
            self._run_kernel("gradient", plan.kernel_ns)
            if plan.tensor < plan.ranks:
                ready, stream = np.maximum(self.gpu, self.side), 7 if plan.one_stream else 16
                self.side = self._run_collective(ranks % plan.tensor, "data", stream, ready, 1)
                self.gpu = self.side if plan.one_stream else self.gpu
        self._events.append(("range", "backward", began, self.host.copy()))
        self.gpu = np.maximum(self.gpu, self.side)
        self._run_kernel("update", plan.kernel_ns / 4)
        if plan.synchronizes:
            done = np.maximum(self.host, self.gpu) + 5 * US
            self._events.append(("call", "cudaStreamSynchronize", self.host.copy(), done))
            self.host = done + US

    def _record_launch(self):
        self.host += self.plan.launch_ns
        return self.host - 5 * US

    def _run_kernel(self, name, time_ns):
        launched = self._record_launch()
        starts = np.maximum(self.gpu + US, self.host)
        self.gpu = starts + self._add_noise(time_ns) * self._list_per_rank(self.plan.slowdown, 1)
        self._events.append(("kernel", name, starts, self.gpu, launched, 7, None))

    def _run_collective(self, groups, kind, stream, ready, share):
        launched = self._record_launch()
        starts, last = np.maximum(ready + US, self.host), np.zeros(self.plan.ranks)
        np.maximum.at(last, groups, starts)
        spread = self._random.uniform(0, self.plan.end_noise_ns, self.plan.ranks)
        ends = last[groups] + share * self.plan.transfer_ns + spread
        self.wait_ns += last[groups] - starts
        self.transfer_ns += ends - last[groups]
        self.collectives += len(set(groups))
        named = groups + 1 + 10_000 * (kind == "data"), np.bincount(groups)[0], share * BUCKET_BYTES
        self._events.append(("kernel", ALL_REDUCE, starts, ends, launched, stream, named))
        return ends

    def write(self, directory):
        directory.mkdir(exist_ok=True)
        present = [rank for rank in range(self.plan.ranks) if rank not in self.plan.absent]
        return [
            str(self._build_trace(directory, rank).save(f"rank{rank}.sqlite")) for rank in present
        ]

    def _build_trace(self, directory, rank):
        plan, trace = self.plan, NsysTrace(directory)
        zero_ns = int(self.step_starts[plan.first_step.get(rank, 0)][rank]) - 100 * US - rank
        stored_ns = EPOCH_NS + plan.start_ns + zero_ns + plan.clock_error_ns.get(rank, 0)
        trace.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=stored_ns)
        trace.add("MPI_RANKS", globalTid=1 << 48 | 1 << 24 | 1, rank=rank)

        def to_rank_time(times):
            return round((times[rank] - zero_ns) * (1 + plan.drift.get(rank, 0)))

        for what, name, starts, ends, *launch in self._events:
            if to_rank_time(starts) < 0 or to_rank_time(starts) == to_rank_time(ends):
                continue
            if what == "kernel":
                launched, stream, named = launch
                at = to_rank_time(launched)
                grid = 200 if plan.larger_grids and rank in plan.slowdown else 100
                where = {"stream": stream, "launch": (at, at + 4 * US) if at > 0 else None}
                trace.add_kernel(to_rank_time(starts), to_rank_time(ends), name, grid, **where)
                if named and plan.names_communicators and at > US:
                    payload = {
                        "NCCL communicator ID": int(named[0][rank]),
                        "No. of ranks": int(named[1]),
                    }
                    payload["Message size [bytes]"] = int(named[2])
                    trace.add_range(
                        "ncclAllReduce", at - US, at + 5 * US, jsonText=json.dumps(payload)
                    )
            elif what == "call" or plan.has_ranges:
                getattr(trace, f"add_{what}")(name, to_rank_time(starts), to_rank_time(ends))
        return trace


def patch_process_pool():
    """Run the ranks' tasks without starting processes."""
    return patch(
        "nsysan.distributed.tasks.run_in_processes",
        lambda task, paths, _: enumerate(map(task, paths)),
    )


def analyze_ranks(paths, **options):
    with patch_process_pool():
        return nsysan.ranks(list(map(str, paths)), **options)


def simulate_and_analyze(directory, **plan):
    """Return the simulation, and nsysan's analysis of its profiles."""
    simulation = JobSimulation(JobPlan(**plan))
    return simulation, analyze_ranks(simulation.write(directory))


def generate_plan(seed, *, with_late_rank):
    """Return a random job and its straggler. Without one, the delay may move between ranks."""
    random = np.random.default_rng(seed)

    def choose_from(*choices):
        return choices[random.integers(len(choices))]

    ranks, tensor = choose_from(
        (2, 1), (3, 1), (4, 1), (4, 2), (4, 4), (6, 3), (8, 1), (8, 2), (8, 4)
    )
    plan = JobPlan(
        ranks,
        tensor,
        steps=int(random.integers(8, 25)),
        layers=int(random.integers(1, 6)),
        launch_ns=choose_from(20 * US, 20 * US, MS),
        transfer_ns=choose_from(100 * US, MS, 3 * MS),
        noise=choose_from(0, 0.01, 0.05, 0.15),
        end_noise_ns=choose_from(0, 2 * US, 15 * US),
        names_communicators=choose_from(True, False),
        has_ranges=choose_from(True, True, False),
        synchronizes=choose_from(True, True, True, False),
        seed=seed,
    )
    plan.one_stream = choose_from(True, False, False)
    off_ns = choose_from(0, MS, 5000 * MS)
    plan.clock_error_ns = {rank: int(random.uniform(-off_ns, off_ns)) for rank in range(ranks)}
    plan.drift = dict(enumerate(random.uniform(-2e-5, 2e-5, ranks) * choose_from(0, 1)))
    plan.first_step = dict(enumerate(random.integers(choose_from(1, 3), size=ranks).tolist()))
    straggler, step_ns = int(random.integers(ranks)), JobSimulation(plan).step_ns
    if ranks > 3 and not random.integers(5):
        plan.absent = ((straggler + int(random.integers(1, ranks))) % ranks,)
    share = random.uniform(0.2, 1)
    if not with_late_rank:
        delayed_ranks = random.integers(ranks, size=plan.steps)
        plan.host_delay = choose_from(
            None, lambda rank, step: share * step_ns * (rank == delayed_ranks[step])
        )
        return plan, None
    # A host that never waits hides its delay behind the GPU, and slow launches hide a slow GPU.
    if not plan.synchronizes or (plan.launch_ns < MS and choose_from(True, False)):
        plan.launch_ns, plan.slowdown = 20 * US, {straggler: 1 + share}
        plan.transfer_ns = min(plan.transfer_ns, MS)
    else:
        plan.host_delay = delay_rank(straggler, share * step_ns)
    return plan, straggler
