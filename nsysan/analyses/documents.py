"""Labels, columns and headers that the documents of all timeline analyses share."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from nscommon.diagnostics import AnalysisWarning
from nscommon.document import Column, Document, Section
from nscommon.units import format_time
from nsysan.model.scope import Scope, format_gpu_label
from nsysan.model.windows import Window

MAX_REPORT_ROWS = 8
"""The row limit of a table in the report. An analysis's own command shows more."""


@dataclass(frozen=True)
class ReportPart:
    """What one analysis contributes to the report."""

    data: object
    """The JSON under the analysis's name."""
    sections: Sequence[Section] = ()
    method: Sequence[str] = ()
    unavailable: Mapping[str, str] = field(default_factory=dict)


_MAX_COMMAND_PATHS = 8
_MAX_HEADER_GPUS = 2
"""With more GPUs, their identifiers appear in a table and not in the header."""


def build_context(scope: Scope) -> dict[str, str]:
    """Return the header's fields: file, GPU, tool and window."""
    gpus = format_gpu_names(scope.gpus.values())
    # On a machine with several GPUs, say which of them these are.
    if len(scope.identities) > 1 and 0 < len(scope.gpus) <= _MAX_HEADER_GPUS:
        gpus += ": GPU " + ", ".join(format_gpu_label(gpu, scope.identities) for gpu in scope.gpus)
    facts = {"File": scope.name, "GPU": gpus, "Tool": scope.tool}
    if scope.window:
        window = scope.window
        length = format_time(window.duration_ns)
        facts["Window"] = f"{length}, {window.description} (--window {window.name})"
    return {label: value for label, value in facts.items() if value}


def format_gpu_names(names: Iterable[str]) -> str:
    """Format as `8 × NVIDIA H100`."""
    return ", ".join(f"{n} × {name}" if n > 1 else name for name, n in Counter(names).items())


def build_window_json(window: Window | None) -> Mapping[str, object] | None:
    if window is None:
        return None
    return {
        "name": window.name,
        "description": window.description,
        "start_ns": window.start_ns,
        "end_ns": window.end_ns,
        "duration_ns": window.duration_ns,
    }


def format_window(window: Window) -> str:
    """Format as `the 509 ms from the first CUDA activity to the last`."""
    joint = " of " if window.name == "session" else " "
    return f"the {format_time(window.duration_ns)}{joint}{window.description}"


def format_gpu_prefix(scope: Scope, gpu: int) -> str:
    """Return `GPU 1: ` if `scope` has several GPUs, and otherwise an empty string."""
    return f"GPU {gpu}: " if len(scope.gpus) > 1 else ""


CAUSE_LABELS: Mapping[str, str] = {
    "startup": "Start-up",
    "shutdown": "After the last work",
    "launch_latency": "Launch latency",
    "profiler": "Profiler",
    "module_load": "Loading code",
    "allocation": "Allocation",
    "synchronization": "Synchronization",
    "copy_call": "Copy calls",
    "launch_call": "Launch calls",
    "other_api": "Other CUDA calls",
    "os_wait": "OS waits",
    "host_code": "Host code",
    "unknown": "Unknown",
    "mpi": "MPI calls",
    "host_callback": "Host callbacks",
    "lost_records": "Lost records",
}


def build_gpu_columns(scope: Scope) -> list[Column]:
    """Return a GPU column if `scope` has several GPUs, and otherwise none."""
    return [Column("device", "GPU")] if len(scope.gpus) > 1 else []


def build_time_columns(**labels: str) -> list[Column]:
    """Return one duration column for each `key="Label"` argument."""
    return [Column(key, label, "time") for key, label in labels.items()]


def rank_kernels(
    rows: pd.DataFrame, warnings: Iterable[AnalysisWarning], label: str
) -> tuple[pd.DataFrame, list[Column]]:
    """Sort kernels by time and add a `share` column. Return the rows and their time columns.

    The key is `total_ns`, or `added_ns` if `warnings` says that kernels overlap on a stream.
    """
    overlap = "added_ns" in rows and any(warning.code == "stream_overlap" for warning in warnings)
    key = "added_ns" if overlap else "total_ns"
    rows = rows.sort_values(key, ascending=False, kind="stable")
    columns = (
        build_time_columns(total_ns=label, added_ns="Adds")
        if overlap
        else build_time_columns(total_ns=label)
    )
    share = Column("share", "Share of what they add" if overlap else "Share of the sum", "bar")
    return rows.assign(share=rows[key] / max(rows[key].sum(), 1)), [*columns, share]


def format_export_command(paths: Sequence[str]) -> str:
    """Return the command that exports the whole trace for Perfetto."""
    profiles = shlex.join(paths) if len(paths) <= _MAX_COMMAND_PATHS else "PROFILE..."
    return f"nsysan timeline {profiles} -o timeline.json.gz"


def create_document(scope: Scope, data: Mapping[str, object], **fields: Any) -> Document:
    """Create a document with the inputs, header and `window` key of `scope`."""
    return Document(
        inputs=[scope.path],
        context=build_context(scope),
        data={"window": build_window_json(scope.window), **data},
        **fields,
    )


def lowercase_first(label: str) -> str:
    """Lowercase the first letter, unless `label` starts with an acronym."""
    return label if label[:2].isupper() else label[:1].lower() + label[1:]
