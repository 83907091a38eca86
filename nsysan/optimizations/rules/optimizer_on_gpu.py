from collections.abc import Iterator

from nsysan.optimizations.host_work import HostActivity, find_host_sites, remove_host_round_trip
from nsysan.optimizations.registry import Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost


@register_optimization(
    name="optimizer_on_gpu",
    code="host_code",
    fixes=[
        Fix(
            "If the GPU's memory holds its state, stop offloading it: remove DeepSpeed's "
            "offload_optimizer, or FSDP's CPU offload. Otherwise shard the state over more GPUs, "
            "offload only a part, or raise OMP_NUM_THREADS, which torchrun sets to 1."
        )
    ],
    risk="Adam's state takes 8 bytes of GPU memory per parameter.",
    explains=("fewer_syncs", "overlap_copies", "pin_memory", "cuda_graph", "fused_optimizer"),
    location="optimizer",
)
def detect_cpu_optimizer(step: StepContext) -> Iterator[Proposal]:
    """The optimizer's update runs on the CPU, while the GPU waits."""
    if optimizer_sites := find_host_sites(step, HostActivity.OPTIMIZER):
        yield Proposal(
            "The GPU waits while the optimizer runs on the CPU",
            optimizer_sites[0].evidence,
            remove_host_round_trip(step, optimizer_sites, get_cost("best_case")),
            "The optimizer's state fits the GPU's memory, and its copies are removed too.",
            optimizer_sites[0].call_site,
            "optimizer",
            best_case=True,
        )
