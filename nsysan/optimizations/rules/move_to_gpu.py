from collections.abc import Iterator

from nsysan.optimizations.host_work import HostActivity, find_host_sites, remove_host_round_trip
from nsysan.optimizations.registry import TORCH, Effort, Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext


@register_optimization(
    name="move_to_gpu",
    code="host_code",
    fixes=[
        Fix(
            "Create and use those tensors on the GPU: drop the .cpu() or .numpy() before the work, "
            "and give each new tensor a device",
            'mask = torch.rand(shape, device="cuda") > 0.1  # for example',
            TORCH,
        ),
        Fix("Do that work on the GPU, with CuPy in place of NumPy."),
    ],
    risk="Random numbers differ on the GPU.",
    effort=Effort.REWRITE,
)
def detect_cpu_tensor_work(step: StepContext) -> Iterator[Proposal]:
    """The CPU computes tensors in the middle of a step, such as a mask or a metric."""
    if not (host_sites := find_host_sites(step, HostActivity.TENSORS)):
        return
    yield Proposal(
        "The CPU computes tensors in the middle of a step",
        " ".join(site.evidence for site in host_sites[:2]) + host_sites[0].hint,
        remove_host_round_trip(step, host_sites, host_sites[0].leftover),
        "That work is tensor arithmetic, which the GPU does far faster.",
        host_sites[0].call_site,
        "host code",
    )
