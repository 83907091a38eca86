from collections.abc import Iterator

import numpy as np
import pandas as pd

from nscommon.kernels import KernelClass, shorten_kernel_name
from nscommon.units import format_share, format_time
from nsysan.distributed.job_replay import JobReplay
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.intervals import Intervals, Times, get_bounds
from nsysan.optimizations.registry import (
    Effort,
    Fix,
    NotApplicableError,
    Proposal,
    register_job_detector,
    register_optimization,
)
from nsysan.optimizations.step import MIN_GAIN_SHARE, StepContext
from nsysan.replay.costs import get_cost
from nsysan.replay.edits import Save, Scale


def find_shortest_durations(collectives: pd.DataFrame) -> Times:
    """Return, for each row of `collectives`, the shortest duration of that collective in any step.

    It moves the same data in every step, so that duration is an upper bound on its transfer time.
    """
    occurrence = collectives.groupby(["step", "name"], observed=True).cumcount()
    same = collectives.groupby(["name", occurrence], observed=True)["duration_ns"]
    return same.transform("min").to_numpy()


@register_optimization(
    name="overlap_communication",
    code="exposed_communication",
    fixes=[
        Fix(
            "First find out whether this is waiting for a straggler, which no overlap hides, or "
            "transfer",
            "nsysan report PROFILE...",
        ),
        Fix(
            "Send each part as soon as it is ready, on a separate stream, while the next is "
            "computed; or send less, by accumulating gradients or in 16 bits.",
            when="job",
        ),
    ],
    effort=Effort.REWRITE,
)
def detect_exposed_collectives(step: StepContext) -> Iterator[Proposal]:
    """Collectives run while no compute kernel does."""
    run, work, mask = step.replay, step.operations, step.select_class(KernelClass.COMMUNICATION)
    if not (total_ns := step.sum_time_ns(mask)):
        return
    exposed_ns = run.measured_ns - run.predict_time(Scale(mask, 0))
    if exposed_ns < MIN_GAIN_SHARE * run.measured_ns:
        return
    transfer_ns = (
        float(find_shortest_durations(work[mask]) @ step.weights[mask])
        if run.has_steps
        else total_ns
    )
    compute_ns = _sum_unoverlapped_compute_ns(work, mask)
    gain_ns, limit = min(exposed_ns, transfer_ns, compute_ns), ""
    if gain_ns == compute_ns:
        some = f"only {format_time(compute_ns)}{step.unit_suffix} of" if compute_ns else "no"
        limit = f" There is {some} other work to hide them behind."
    elif gain_ns < exposed_ns:
        limit = f" Their fastest runs show that at most {format_time(transfer_ns)} is transfer."
    yield Proposal(
        "Communication does not overlap with compute",
        f"Collectives run for {step.format_duration(total_ns)}, led by "
        f"{shorten_kernel_name(step.find_largest_name(mask), 40)}. One rank's profile cannot tell "
        f"waiting for another rank from transfer.{limit}",
        [Save(gain_ns * (1 - get_cost("best_case")))],
        "No rank is a straggler, and the compute does not depend on the transfers.",
        subject=step.find_largest_name(mask),
        best_case=True,
        # However little overlap would gain, the time is lost, and may be another rank's fault.
        is_risk=True,
    )


@register_job_detector("overlap_communication")
def detect_exposed_transfers(run: JobReplay) -> Iterator[Proposal]:
    """Overlap hides a transfer, and only behind compute. It hides no waiting."""
    if not (analysis := run.job.stragglers):
        raise NotApplicableError("the ranks share too few steps")
    every = np.ones(len(run.joined.collectives), bool)
    exposed_ns = run.measured_ns - run.predict_time(run.scale_transfers(every, 0))
    gain_ns = min(exposed_ns, analysis.in_transfer.mean(axis=1).max(), analysis.free_compute_ns)
    if gain_ns < MIN_GAIN_SHARE * run.measured_ns:
        return
    evidence = (
        f"After the last rank has arrived, transfers add {format_time(exposed_ns)} to a step "
        f"({format_share(exposed_ns / run.measured_ns)} of it)."
    )
    if gain_ns == analysis.free_compute_ns:
        evidence += f" There is only {format_time(gain_ns)} of compute to hide them behind."
    factor = 1 - gain_ns / exposed_ns * (1 - get_cost("best_case"))
    yield Proposal(
        "Transfers do not overlap with compute",
        evidence,
        [run.scale_transfers(every, factor)],
        "The compute does not depend on the transfers, and does not slow down when they overlap.",
        subject=next(iter(run.job.collective_types["operation"]), ""),
        when="job",
        best_case=True,
    )


def _sum_unoverlapped_compute_ns(work: pd.DataFrame, collective: np.ndarray) -> float:
    """Return the compute time per step during which no collective runs."""
    kernels = work[~collective & (work["kind"] != OperationKind.TRANSFER)]
    free = kernels["duration_ns"] - Intervals.from_frame(work, collective).measure_overlap(
        *get_bounds(kernels)
    )
    return float((free * kernels["weight"]).sum())
