from collections.abc import Iterator

import numpy as np

from nscommon.units import format_quantity
from nsysan.distributed.bottlenecks import LARGE_BYTES, find_slow_link
from nsysan.distributed.job_replay import JobReplay
from nsysan.optimizations.registry import Fix, Proposal, register_job_optimization
from nsysan.replay.costs import get_cost

_CHECK = (
    "Run once with NCCL_DEBUG=INFO, and see which transport its channels use: NET/Socket is the "
    "slowest. Look for NCCL_P2P_DISABLE and NCCL_IB_DISABLE. If the network itself is that slow, "
    "send less: less often, or in fewer bits"
)


@register_job_optimization(
    name="faster_link",
    code="low_bus_bandwidth",
    fixes=[
        Fix(f"{_CHECK}. To see a machine's links", "nvidia-smi topo -m"),
        Fix(f"{_CHECK}.", when="amd"),
    ],
    for_engines=True,
)
def detect_slow_link(run: JobReplay) -> Iterator[Proposal]:
    """Large collectives reach under a quarter of the rate of the GPU's PCIe link."""
    if not (slow := find_slow_link(run.job)):
        return
    rows, reached = run.joined.collectives, slow.bus_bytes_per_second
    sizes = rows["instance"].map(run.job.matched["instance"].value_counts())
    mask = (rows["operation"] == slow.operation) & (rows["bytes"] >= LARGE_BYTES)
    expected = slow.link_bytes_per_second * get_cost("collective_of_link")
    rate, link = (format_quantity(r, "B/s") for r in (reached, slow.link_bytes_per_second))
    yield Proposal(
        f"Collectives reach a bus bandwidth of only {rate}",
        f"That is {slow.operation} on {slow.group_size:,} ranks, with a median of "
        f"{format_quantity(slow.median_bytes, 'B')}, after the last rank has arrived. The PCIe "
        f"link of such a GPU should carry {link}, and NVLink more. The profile does not say which "
        "link was used.",
        [
            run.scale_transfers(
                (mask & (sizes == slow.group_size)).to_numpy(),
                reached / np.maximum(expected, reached),
            )
        ],
        f"A link is available on which they reach {format_quantity(expected[1, 0], 'B/s')}.",
        subject=slow.operation,
        when="" if run.job.capture.is_nvidia else "amd",
        best_case=True,
        is_risk=True,
    )
