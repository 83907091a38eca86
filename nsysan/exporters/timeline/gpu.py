"""A GPU's tracks: idle causes, streams and memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.kernels import find_kernel_class, shorten_kernel_names
from nsysan.analyses.memory.usage import HOST_KINDS, MemoryUsage, read_memory_events
from nsysan.exporters.timeline.tracks import (
    CounterTrack,
    EventCategory,
    FlowEndpoints,
    Slices,
    Track,
)
from nsysan.model.arrays import NONE, to_nullable
from nsysan.model.gpu.operations import FRAMES, OperationKind
from nsysan.model.idle.causes import attribute_idle_time
from nsysan.model.intervals import Times, iter_groups
from nsysan.model.view import View

_NOT_SHOWN = "before the window: GPU work is not shown"


def build_idle_track(view: View, gpu: int, host_start_ns: int) -> Track:
    """Build the idle causes, and mark the time before the window, in which only the host is
    shown.
    """
    causes = [
        pd.DataFrame(
            {
                "start_ns": intervals.starts,
                "end_ns": intervals.ends,
                "name": cause.replace("_", " "),
            }
        )
        for cause, intervals in attribute_idle_time(view, gpu).items()
    ]
    slices = [Slices(EventCategory.IDLE, rows) for rows in causes]
    if host_start_ns < view.window.start_ns:
        lead = {"start_ns": [host_start_ns], "end_ns": view.window.start_ns, "name": _NOT_SHOWN}
        slices.append(Slices(EventCategory.NOTE, pd.DataFrame(lead)))
    return Track("Idle, by cause", slices)


def build_stream_tracks(view: View, work: pd.DataFrame, number: int) -> Iterator[Track]:
    """Build a track per stream from one GPU's `work`. `number` is the GPU's number in the file."""
    shown = shorten_kernel_names(work["name"][work["kind"] == OperationKind.KERNEL].unique())
    processes = list(iter_groups(work["pid"].to_numpy()))
    for pid, of_process in processes:
        for stream, at in iter_groups(work["stream"].to_numpy()[of_process]):
            name = "No stream" if stream == NONE else f"Stream {stream}"
            name += f" of process {pid}" if len(processes) > 1 else ""
            rows = work.iloc[of_process[at]].assign(device=number)
            yield Track(name, list(_build_operation_slices(view, rows, shown)))


def _build_operation_slices(
    view: View, work: pd.DataFrame, shown: Mapping[str, str]
) -> Iterator[Slices]:
    """Yield the slices of kernels, graphs, copies and memsets, in that order."""
    work = work.assign(stream=to_nullable(work["stream"]))
    kernels, graphs, transfers = (work[work["kind"] == kind] for kind in OperationKind)
    shape = [f"{level}_{axis}" for level in ("grid", "block") for axis in "xyz"]
    launch = _read_extra_columns(
        view, kernels, OperationKind.KERNEL, *shape, "registers_per_thread"
    )
    full = kernels["name"].cat.remove_unused_categories()
    short = full.map(shown)
    details = {
        "name": short,
        "full name": full.where(np.asarray(full, object) != np.asarray(short, object)),
        "class": full.map(lambda name: find_kernel_class(name).value),
        "grid": _format_triples(launch[shape[:3]]),
        "block": _format_triples(launch[shape[3:]]),
        "registers per thread": launch["registers_per_thread"],
    }
    yield _build_slices(EventCategory.KERNEL, kernels, details)
    yield _build_slices(EventCategory.GRAPH, graphs, {})
    memory = ("source_memory", "destination_memory")
    details_of_transfers = _read_extra_columns(
        view, transfers, OperationKind.TRANSFER, "name", *memory, "bytes"
    )
    names = list(
        map(_format_transfer_name, *(details_of_transfers[column] for column in ("name", *memory)))
    )
    details_of_transfers = details_of_transfers.assign(name=names)
    is_memset = np.array(["memset" in name for name in names], bool)
    for category, mask in ((EventCategory.COPY, ~is_memset), (EventCategory.MEMSET, is_memset)):
        yield _build_slices(
            category, transfers[mask], dict(details_of_transfers.loc[mask, ["name", "bytes"]])
        )


def _build_slices(
    category: EventCategory, work: pd.DataFrame, details: Mapping[str, Any]
) -> Slices:
    """Return `work` as slices with `details` and the ends of its launch arrows."""
    rows = work[["start_ns", "end_ns", "name", "device", "stream", "correlation"]].assign(**details)
    drawn = np.flatnonzero(work["arrow"] != NONE)
    return Slices(
        category, rows, FlowEndpoints(drawn, work["arrow"].to_numpy()[drawn], is_source=False)
    )


def _read_extra_columns(
    view: View, work: pd.DataFrame, kind: OperationKind, *columns: str
) -> pd.DataFrame:
    """Read `columns` for the operations in `work`, all of one `kind`, from the profile's frame."""
    before = sum(len(view.profile.frame(frame, "start_ns")) for frame in FRAMES[:kind])
    rows = view.profile.frame(FRAMES[kind], *columns).iloc[work["row"].to_numpy() - before]
    return rows.set_axis(work.index)


def _format_triples(sizes: pd.DataFrame) -> "pd.Series[Any]":
    """Format three columns as JSON arrays, each distinct one once."""
    known = sizes.dropna()
    numbers, distinct = pd.MultiIndex.from_frame(known).factorize()
    texts = pd.Index([f"[{x},{y},{z}]" for x, y, z in distinct], dtype=object)
    return pd.Series(pd.Categorical.from_codes(numbers, texts), known.index).reindex(sizes.index)


def _format_transfer_name(name: str, source: object, destination: object) -> str:
    """Format a name such as `CUDA memcpy Host-to-Device (pageable -> device)`."""
    kinds = [kind for kind in (source, destination) if isinstance(kind, str)]
    has_kinds = len(kinds) == 2 or ("memset" in name and kinds)
    return name.strip("[]") + (f" ({' -> '.join(kinds)})" if has_kinds else "")


def build_memory_counters(view: View, gpu: int) -> Iterator[CounterTrack]:
    """Build counters of allocated memory, and of the memory that PyTorch's allocator reserves."""
    events = read_memory_events(view.profile)
    events = events[(events["device"] == gpu) & ~events["kind"].isin(HOST_KINDS)]
    if events.empty:
        return
    usage = MemoryUsage.from_events(events, began_mid_run=view.profile.metadata.began_mid_run)
    name = "Memory in use" if usage.is_complete else "Memory in use, at least"
    times = concatenate(usage.times.min(initial=view.window.start_ns), usage.times)
    yield from _clip_counter(view, name, times, usage.levels)
    reserved = events.dropna(subset="reserved_bytes")
    times, sizes = (reserved[key].to_numpy(np.int64) for key in ("timestamp_ns", "reserved_bytes"))
    yield from _clip_counter(view, "Memory reserved", times, sizes)


def _clip_counter(view: View, name: str, times: Times, sizes: Times) -> Iterator[CounterTrack]:
    """Clip a counter to the window, starting with its last value before the window."""
    start_ns, end_ns = view.window.start_ns, view.window.end_ns
    first, stop = np.searchsorted(times, [start_ns, end_ns], "right")
    if stop:
        rows = slice(max(first - 1, 0), stop)
        yield CounterTrack(name, np.maximum(times[rows], start_ns), sizes[rows])
