"""Kernel time by class, the breakdown of a step's time, and the counters' verdict on each
kernel.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning
from nscommon.document import Column, Section, Segment, StackedBar, Table
from nscommon.result import Result
from nscommon.units import format_time
from nsysan.analyses.documents import ReportPart
from nsysan.analyses.idle import format_idle_label
from nsysan.analyses.runner import Analysis
from nsysan.analyses.step_charts import CLASS_LABELS
from nsysan.model.arrays import filter_rows
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import LAUNCHES
from nsysan.model.idle.causes import CAUSES, attribute_idle_time
from nsysan.model.intervals import Intervals, get_bounds, sum_by
from nsysan.model.kernel_classes import (
    CATEGORIES,
    classify_operations,
    persist_per_classification,
    sum_busy_by_category,
)
from nsysan.model.steps.detection import find_loop
from nsysan.model.view import View, get_operations


@dataclass(frozen=True, repr=False)
class KernelClasses(Result):
    classes: pd.DataFrame
    """`class`, `kernel_ns` and `share`, of the kernels in the window, the largest first."""
    busy: pd.Series
    """By class, and for `transfer`. With `idle`, it adds up to the mean step, or to the window."""
    idle: pd.Series
    """By cause. With several GPUs, both are means."""
    warnings: tuple[AnalysisWarning, ...] = ()


@persist_per_classification
def compute_kernel_classes(view: View) -> KernelClasses:
    """Return kernel time per class, and the mean step's busy and idle time breakdown."""
    work, loop = get_operations(view), find_loop(view)
    starts, ends = get_bounds(work)
    counts = (work["kind"].to_numpy() == OperationKind.KERNEL) & view.window.contains_operations(
        work
    )
    totals = sum_by(
        classify_operations(view.profile, work).codes, (ends - starts) * counts, len(CATEGORIES)
    )
    classes = pd.DataFrame({"class": CATEGORIES, "kernel_ns": totals})
    classes = filter_rows(classes, totals > 0).sort_values(
        "kernel_ns", ascending=False, kind="stable"
    )
    times = (
        Intervals.from_frame(loop.counted) & view.window.intervals
        if loop
        else view.window.intervals
    )
    count = len(loop.counted) if loop else 1
    causes = [
        {c: attribute_idle_time(view, gpu).sum_cause(c, times) for c in CAUSES} for gpu in view.gpus
    ]
    busy, idle = sum_busy_by_category(view, times) / count, pd.DataFrame(causes).mean() / count
    if loop:  # A step's range can begin before the window does.
        idle["unknown"] += (
            np.maximum(Intervals.from_frame(loop.counted).total - times.total, 0) / count
        )
    classes = classes.assign(share=classes["kernel_ns"] / max(int(totals.sum()), 1))
    return KernelClasses(classes.reset_index(drop=True), busy, idle)


KERNEL_CLASSES = Analysis("kernel_classes", compute_kernel_classes, [LAUNCHES])

_MIN_SEGMENT_SHARE = 0.02
"""Smaller parts of the bar are merged."""


def build_time_bar(result: KernelClasses, whole: str, gpus: int) -> StackedBar:
    """`whole` names the total: `mean step` or `window`."""
    total_ns = float(result.busy.sum() + result.idle.sum())

    def select_large(times: "pd.Series[float]") -> "pd.Series[float]":
        return times[times >= _MIN_SEGMENT_SHARE * total_ns].sort_values(
            ascending=False, kind="stable"
        )

    busy, idle = select_large(result.busy), select_large(result.idle)
    rest_ns = result.busy.drop(busy.index).sum(), result.idle.drop(idle.index).sum()
    parts = [Segment(CLASS_LABELS[str(name)], ns, str(name)) for name, ns in busy.items()]
    parts.append(Segment("Smaller GPU work" if len(busy) else "GPU work", rest_ns[0], "shutdown"))
    parts += [Segment(format_idle_label(str(cause)), ns, str(cause)) for cause, ns in idle.items()]
    parts.append(Segment("Idle: smaller causes" if len(idle) else "Idle", rest_ns[1], "idle"))
    mean = f", on average over {gpus} GPUs" if gpus > 1 else ""
    return StackedBar(f"Where the {format_time(total_ns)} {whole} goes{mean}", parts)


def build_classes_part(result: KernelClasses) -> ReportPart:
    rows = result.classes.assign(label=result.classes["class"].map(CLASS_LABELS))
    columns = [Column("label", "Class"), Column("kernel_ns", "Kernel time in the window", "time")]
    columns.append(Column("share", "Of all kernel time", "bar"))
    section = Section("Kernel time by class", [Table(rows, columns)])
    return ReportPart(result.classes, [section] if len(rows) else [])
