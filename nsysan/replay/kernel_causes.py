"""Maps the bottlenecks that a separate Nsight Compute run shows onto the kernels of a step.

A bottleneck is assumed to cost the same share of a launch in both runs. Times come from the trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ncuan.timeline import (
    BOTTLENECK_CAUSES,
    KernelCause,
    LaunchVerdict,
    aggregate_by_kernel,
    build_full_command,
    build_launch_table,
    diagnose_launches,
    mask_failed_launches,
    read_signals,
)
from nscommon.diagnostics import AnalysisWarning
from nscommon.errors import MissingData
from nscommon.profile import Profile
from nscommon.result import Result
from nsysan.model.arrays import NONE
from nsysan.model.counter_match import SHAPE, group_launches, match_launches, warn_counter_mismatch
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.intervals import Indices
from nsysan.model.view import View
from nsysan.replay.simulation import build_replay


@dataclass(frozen=True, repr=False, eq=False)
class KernelCauses(Result):
    """Times are sums over the launches of a mean step, or of the window if nothing repeats."""

    counters: str
    per_step: bool
    kernels: pd.DataFrame
    """By `name` and `cause`, with the most to gain first: `count`, `kernel_ns`, its `share` of
    all kernel time, and the estimate `optimized_ns`. The cause is `unknown` if nothing matched."""
    verdicts: Sequence[LaunchVerdict | None]
    """For each row of `kernels`, the reasoning on the launch shape that takes most time."""
    row_of: Indices
    """For each of `Replay.operations`, its row of `kernels`, or `NONE` if it is no kernel."""
    optimized_ns: "pd.Series[float]"
    """For each operation, its estimated duration after the fix."""
    warnings: tuple[AnalysisWarning, ...]

    @property
    def settled(self) -> float:
        """The share of the kernel time whose cause is known."""
        return float(self.kernels["share"][self.kernels["cause"] != KernelCause.UNKNOWN].sum())


def diagnose_step_kernels(view: View, *, counters: Profile) -> KernelCauses:
    """Match replayed kernels to diagnoses from `counters`, and estimate optimized times."""
    work = build_replay(view).operations.reset_index(drop=True)
    launches = work[work["kind"] == OperationKind.KERNEL]
    all_verdicts = (
        diagnose_launches(counters, read_signals(counters))
        if counters.metadata.kind == "counters"
        else []
    )
    if launches.empty or not any(v.bottlenecks or v.launch.is_limit_known for v in all_verdicts):
        raise MissingData(
            counters.path, "cannot be diagnosed", f"Record with: {build_full_command()}"
        )
    keys, key_of = group_launches(
        view.profile.frame("kernels", "name", *SHAPE).iloc[launches["row"]]
    )
    keys = _attach_verdicts(keys, counters, all_verdicts)

    launch_keys_by_row = keys.iloc[key_of].set_axis(launches.index)
    durations = launches["duration_ns"]
    # No change makes a launch shorter than the cost of launching it.
    optimized_ns = (durations * launch_keys_by_row["kept"]).clip(
        lower=np.minimum(durations, launch_keys_by_row["overhead_ns"])
    )
    times = launch_keys_by_row[["name", "cause", "verdict"]].assign(
        count=launches["weight"],
        kernel_ns=durations * launches["weight"],
        mended_ns=optimized_ns * launches["weight"],
    )
    table = _sum_by_name_and_cause(times)
    row_of = np.full(len(work), NONE)
    row_of[launches.index] = table.index.get_indexer(
        pd.MultiIndex.from_frame(times[["name", "cause"]])
    )
    return KernelCauses(
        counters.path,
        build_replay(view).has_steps,
        table.drop(columns="verdict").reset_index(),
        [None if row == NONE else all_verdicts[row] for row in table["verdict"]],
        row_of,
        optimized_ns.reindex(work.index).fillna(work["duration_ns"]),
        tuple(warn_counter_mismatch(view.scope, counters, keys)),
    )


def _attach_verdicts(
    keys: pd.DataFrame, counters: Profile, all_verdicts: Sequence[LaunchVerdict]
) -> pd.DataFrame:
    """Add to each launch key its `cause`, its `verdict`, and the share of its time that is `kept`
    after the fix.
    """
    usable = (~mask_failed_launches(counters)).tolist()
    rows, by_bare_name = match_launches(keys, counters, usable, build_full_command())
    matched = np.concatenate([np.array(matches, np.intp) for matches in rows])
    owners = np.repeat(np.arange(len(keys)), [len(matches) for matches in rows])
    launches = build_launch_table(counters, all_verdicts).iloc[matched].assign(kernel=owners)
    # A limit that the counters only suggest must not vouch for the step.
    is_known = launches["certain"] | launches["cause"].isin(BOTTLENECK_CAUSES)
    launches["cause"] = launches["cause"].where(is_known, KernelCause.UNKNOWN.value)
    table = aggregate_by_kernel(launches.reset_index(drop=True)).set_index("kernel")
    verdict_rows = pd.Series(matched[table["row"]], table.index)
    return keys.assign(
        by_bare_name=by_bare_name,
        cause=table["cause"].reindex(keys.index, fill_value=KernelCause.UNKNOWN.value),
        verdict=verdict_rows.reindex(keys.index, fill_value=NONE),
        kept=table["predicted_ns"] / table["duration_ns"],
        overhead_ns=verdict_rows.map(lambda row: all_verdicts[row].launch.overhead_ns),
    )


def _sum_by_name_and_cause(times: pd.DataFrame) -> pd.DataFrame:
    """Sum the times per (name, cause) with the dominant verdict, largest gain first."""
    shapes = times.groupby(["name", "cause", "verdict"]).sum(min_count=1).reset_index("verdict")
    groups = shapes.sort_values("kernel_ns", kind="stable").groupby(["name", "cause"])
    table = groups[["count", "kernel_ns", "mended_ns"]].sum(min_count=1)
    table = table.assign(
        share=table["kernel_ns"] / max(table["kernel_ns"].sum(), 1),
        verdict=groups["verdict"].last(),
    )
    gains = (table["kernel_ns"] - table["mended_ns"]).fillna(0)
    return table.iloc[np.lexsort((-table["kernel_ns"], -gains))]
