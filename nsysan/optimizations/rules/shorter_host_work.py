from collections.abc import Iterator

from nsysan.optimizations.host_work import HostActivity, find_host_sites
from nsysan.optimizations.registry import Effort, Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import ScaleHost


@register_optimization(
    name="shorter_host_work",
    code="host_code",
    fixes=[
        Fix(
            "Launch the next GPU work first and do this while it runs, or shorten it. A CPU "
            "profiler such as py-spy or perf names the code."
        )
    ],
    effort=Effort.REWRITE,
)
def detect_other_host_work(step: StepContext) -> Iterator[Proposal]:
    """The GPU waits in each step while the host works or sleeps, and the profile cannot say why."""
    for site in find_host_sites(step, HostActivity.OTHER):
        yield Proposal(
            f"The GPU waits while the host {'sleeps' if site.is_asleep else 'works'}",
            site.evidence + site.hint,
            [ScaleHost(site.times, get_cost("best_case"))],
            "That time no longer delays the launches.",
            site.call_site,
            "host code",
            code=site.code,
            best_case=True,
        )
