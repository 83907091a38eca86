"""Exports profiles as one file of trace-event JSON, for Perfetto."""

import gzip
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import PurePath
from typing import IO, cast

import pandas as pd

from nscommon import __version__
from nscommon.diagnostics import AnalysisWarning
from nscommon.document import Column, Document, Section, Table
from nscommon.errors import UsageError
from nscommon.output import OutputKind, StrPath, check_output, write_atomically
from nscommon.privacy import shorten_paths
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import build_document
from nscommon.units import format_quantity, pluralize
from nsysan.analyses.documents import build_context, build_window_json, format_gpu_names
from nsysan.exporters.timeline.alignment import (
    AlignedView,
    TimelineExport,
    align_profiles,
    find_file_warnings,
    find_view_warnings,
)
from nsysan.exporters.timeline.gpu import (
    build_idle_track,
    build_memory_counters,
    build_stream_tracks,
)
from nsysan.exporters.timeline.host import (
    build_critical_path_track,
    build_host_tracks,
    build_step_track,
    find_visible_steps,
)
from nsysan.exporters.timeline.tracks import LaunchFlows, TrackGroup, build_launch_flows
from nsysan.exporters.timeline.writer import EventWriter
from nsysan.importers import load
from nsysan.importers.discovery import find_profiles
from nsysan.model.arrays import NONE
from nsysan.model.scope import require_timeline
from nsysan.model.view import View, find_main_process, get_operations
from nsysan.model.windows import check_window

TIMELINE_OUTPUT = OutputKind(
    "timeline from nsysan",
    re.compile(rb'\{"otherData":\{"generator":"nsysan"'),
    (".json", ".json.gz"),
)
_GZIP_LEVEL = 3
"""Three times as fast as the default level, for files about a quarter larger."""


def timeline(
    profiles: Iterable[StrPath | Profile],
    output: StrPath,
    window: str = "session",
    device: int | None = None,
    *,
    step: str | None = None,
) -> TimelineExport:
    """Write a profile, or the ranks of a job, for Perfetto. A name that ends in .gz is gzipped."""
    check_window(window)
    pending, shared = align_profiles(_load_profiles(profiles, output), window, device, step)
    numbers = _assign_gpu_numbers(pending)
    scopes = tuple(aligned.view.scope for aligned in pending)
    warnings: list[AnalysisWarning] = []
    with write_atomically(output) as scratch, ExitStack() as files:
        stream: IO[bytes] = files.enter_context(scratch.open("wb"))
        if os.fspath(output).lower().endswith(".gz"):
            compressor = gzip.GzipFile("", "wb", _GZIP_LEVEL, stream, mtime=0)
            stream = cast(IO[bytes], files.enter_context(compressor))
        writer = EventWriter(stream, _build_header(pending, numbers, shared))
        next_id, step_count, steps_on_path = 1, 0, 0
        for gpu_numbers in numbers:
            # A profile's tables are released once it is written.
            aligned = pending.pop(0)
            report_progress(f"Writing the timeline of {aligned.view.scope.name}")
            launched = build_launch_flows(aligned.view, next_id)
            groups, steps, on_path = _build_groups(aligned, launched, gpu_numbers, len(scopes) > 1)
            for group in groups:
                writer.write_group(group, aligned.offset_ns)
            next_id = launched.next_id
            step_count, steps_on_path = step_count + steps, steps_on_path + on_path
            warnings += find_view_warnings(aligned.view)
        writer.write_footer()
        json_bytes = stream.tell()
    warnings += find_file_warnings(len(scopes), shared, json_bytes)
    return TimelineExport(
        os.fspath(output),
        json_bytes,
        scopes,
        shared,
        pd.DataFrame(writer.tracks, columns=["group", "name", "events"]),
        step_count,
        steps_on_path,
        tuple(dict.fromkeys(warnings)),
    )


def _load_profiles(profiles: Iterable[StrPath | Profile], output: StrPath) -> list[Profile]:
    """Expand and load `profiles`, after checking that `output` may be written."""
    items = [
        item
        for each in profiles
        for item in ([each] if isinstance(each, Profile) else find_profiles([each]))
    ]
    if not items:
        raise UsageError("timeline", "no profile was given", "Name at least one.")
    paths = [each.path if isinstance(each, Profile) else each for each in items]
    check_output(output, paths, TIMELINE_OUTPUT)
    loaded = [each if isinstance(each, Profile) else load(each) for each in items]
    for profile in loaded:
        require_timeline(profile)
    return loaded


def _assign_gpu_numbers(placed: Sequence[AlignedView]) -> list[dict[int, int]]:
    """Number each profile's GPUs uniquely within the file, since every rank may have a GPU 0."""
    if len(placed) == 1:
        return [{gpu: gpu for gpu in placed[0].view.gpus}]
    numbers = count()
    return [{gpu: next(numbers) for gpu in each.view.gpus} for each in placed]


def _build_header(
    placed: Sequence[AlignedView], numbers: Sequence[dict[int, int]], shared: bool
) -> dict[str, object]:
    """Return the trace's top-level JSON fields; `shared` adds the epoch base time."""
    first = placed[0]
    header: dict[str, object] = {
        "otherData": {"generator": "nsysan", "version": __version__},
        "displayTimeUnit": "ns",
        "schemaVersion": 1,
        "deviceProperties": [
            {"id": number, "name": each.view.scope.gpus[gpu]}
            for each, gpu_numbers in zip(placed, numbers, strict=True)
            for gpu, number in gpu_numbers.items()
        ],
    }
    if shared and (start_ns := first.view.profile.metadata.start_epoch_ns):
        header["baseTimeNanoseconds"] = start_ns - first.offset_ns
    return header


def _build_groups(
    placed: AlignedView, launched: LaunchFlows, numbers: dict[int, int], among_others: bool
) -> tuple[list[TrackGroup], int, int]:
    """Return a profile's groups, its step count, and how many steps have a critical path."""
    view = placed.view
    tracks, step_count, on_path = build_host_tracks(view, launched), 0, 0
    for pid in sorted(pd.unique(get_operations(view)["pid"].to_numpy()).tolist()):
        steps = find_visible_steps(placed, pid)
        leading = [build_step_track(steps)]
        if pid == find_main_process(placed.whole):
            (path, on_path), step_count = build_critical_path_track(placed, steps), len(steps)
            leading.append(path)
        tracks[pid] = [*leading, *tracks.get(pid, [])]
    ranks = view.profile.metadata.ranks
    recorded = [f"Rank {each.rank}" for each in ranks.values()]
    owner = (
        recorded[0] if len(recorded) == 1 else shorten_paths([view.scope.path])[0] * among_others
    )
    groups = []
    for pid in sorted(tracks):
        whose = f"Rank {ranks[pid].rank}" if pid in ranks else owner
        name = "Host" if pid == NONE else f"Host process {pid}"
        groups.append(TrackGroup(_format_title(whose, name), tracks[pid]))
    return [*groups, *_build_gpu_groups(view, launched, numbers, owner)], step_count, on_path


def _build_gpu_groups(
    view: View, launched: LaunchFlows, numbers: dict[int, int], owner: str
) -> Iterator[TrackGroup]:
    """Yield a group per GPU: its idle track, stream tracks and memory counters."""
    for gpu, name in view.scope.gpus.items():
        work = launched.work[launched.work["device"] == gpu]
        tracks = [
            build_idle_track(view, gpu, launched.host_start_ns),
            *build_stream_tracks(view, work, numbers[gpu]),
        ]
        title = _format_title(owner, f"GPU {gpu} ({name})")
        yield TrackGroup(title, tracks, list(build_memory_counters(view, gpu)))


def _format_title(owner: str, name: str) -> str:
    return f"{owner}: {name}" if owner else name


METHOD = (
    "Slices are cut to the window. The host is shown from the launch of the window's first "
    "operation, which may be earlier.",
)
_ALIGNED = (
    "The profiles are aligned by the start times that they store, corrected by the ends of their "
    "collectives. Without collectives, the alignment error is their machines' clock skew."
)
_MAX_LISTED_TRACKS = 20


@build_document.register
def build_timeline_document(result: TimelineExport) -> Document:
    first, several = result.scopes[0], len(result.scopes) > 1
    facts = build_context(first)
    if several:
        gpus = format_gpu_names(name for scope in result.scopes for name in scope.gpus.values())
        facts |= {"File": pluralize(len(result.scopes), "profile"), "GPU": gpus}
    columns = [Column("group", "Group", "name"), Column("name", "Track", "name")]
    table = Table(
        result.tracks, [*columns, Column("events", "Events", "count")], _MAX_LISTED_TRACKS
    )
    keys = ("json_bytes", "shared_clock", "step_count", "steps_on_path", "tracks")
    output = (
        PurePath(result.output).name if PurePath(result.output).is_absolute() else result.output
    )
    return Document(
        analysis="timeline",
        title="Timeline",
        inputs=[scope.path for scope in result.scopes],
        context=facts,
        verdict=(
            f"Wrote {pluralize(len(result.tracks), 'track')} to {PurePath(result.output).name}, in "
            f"{format_quantity(result.json_bytes, 'B')} of JSON. Open it at ui.perfetto.dev."
        ),
        data={"window": build_window_json(first.window), "output": output}
        | {key: getattr(result, key) for key in keys},
        table=result.tracks,
        warnings=result.warnings,
        sections=[Section("Tracks", [table])],
        unavailable=dict(_find_unavailable_topics(result)),
        method=(*METHOD, _ALIGNED) if several and result.shared_clock else METHOD,
    )


def _find_unavailable_topics(result: TimelineExport) -> Iterator[tuple[str, str]]:
    """Yield (topic, remedy) for missing steps, critical paths and memory."""
    capture = result.scopes[0].capture
    if not result.step_count:
        yield "Steps", "None were found in this window. Name their range with --step PATTERN."
    elif left := result.step_count - result.steps_on_path:
        yield (
            f"The critical path of {left:,} of {pluralize(result.step_count, 'step')}",
            "It leaves out warm-up and partial steps, and samples a long run. To see it for any "
            "step, choose --window step:N.",
        )
    if not result.tracks["name"].astype(str).str.startswith("Memory").any():
        yield "Memory", f"No allocations were recorded here. Record with: {capture.with_memory}"
