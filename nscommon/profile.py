"""`Profile`, the in-memory representation that every importer produces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import Store
from nscommon.concurrency import get_lock
from nscommon.diagnostics import AnalysisWarning, Location
from nscommon.schema import MIN_NARROWED_ROWS, SCHEMA, StoredColumn


@dataclass(frozen=True)
class Capture:
    """The commands that messages suggest. The defaults are those of Nsight Systems on Linux."""

    trace: str = "nsys profile --trace=cuda,nvtx,osrt --export=sqlite APP"
    """A timeline with all that most analyses need."""
    with_nvtx: str = "nsys profile --trace=cuda,nvtx APP"
    with_os_calls: str = "nsys profile --trace=cuda,nvtx,osrt APP"
    with_event_times: str = "nsys profile --cuda-event-trace=true APP"
    with_awaited_events: str = with_event_times
    """Which event each wait between streams is for."""
    with_graph_nodes: str = "nsys profile --cuda-graph-trace=node APP"
    with_sm_samples: str = "nsys profile --gpu-metrics-devices=all APP"
    steady_state: str = "nsys profile --capture-range=cudaProfilerApi --capture-range-end=stop APP"
    """Leaves out start-up."""
    with_all_apis: str = "nsys profile --cuda-trace-all-apis=true APP"
    """Also the CUDA calls that are skipped by default, such as `cudaEventElapsedTime`."""
    with_memory: str = "nsys profile --cuda-memory-usage=true APP"
    with_operators: str = "nsys profile --trace=cuda,nvtx --pytorch=autograd-shapes-nvtx APP"
    """PyTorch's operators, with the shapes of their inputs."""
    is_nvidia: bool = True
    """Whether nsys, ncu and nvidia-smi work on this GPU. If not, no message may suggest them."""

    def select_advice(self, advice: str) -> str:
        """Return `advice`, which needs NVIDIA's tools, or a replacement for an AMD GPU."""
        return advice if self.is_nvidia else "PyTorch's profiler cannot show this on an AMD GPU."


ColumnSelection = Mapping[str, Sequence[str]]
"""Columns to read, by frame."""


@dataclass(frozen=True)
class RecordedRank:
    """A process's rank, as assigned by its launcher or framework."""

    rank: int
    world_size: int | None = None


TrainingFramework = Literal["trainer", "lightning", "accelerate"]


@dataclass(frozen=True)
class Recording:
    """What `nsysan record` measured and observed in addition to the trace."""

    step_ns: int | None = None
    """The mean step time, measured with no profiler attached."""
    step_count: int = 0
    framework: TrainingFramework | None = None
    locations: Mapping[str, Location] = field(default_factory=dict)
    """Call sites in the user's code, by role: `model`, `optimizer`, `data_loader`, `framework`,
    `forward` and `backward`. Any role may be absent."""


@dataclass(frozen=True)
class Metadata:
    """The allow-listed facts about a capture: never its environment, host, paths or command."""

    kind: Literal["timeline", "summary", "counters"]
    format: str
    """A description of the file format."""
    tool: str
    """The profiler, with its version where the file gives one."""
    duration_ns: int | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    """Capture options that change what is measured."""
    warnings: tuple[AnalysisWarning, ...] = ()
    hints: tuple[str, ...] = ()
    """Diagnostics that healthy captures have too, but that may explain an empty one."""
    capture: Capture = field(default_factory=Capture)
    """The commands that would record what this profile lacks."""
    platform: Literal["linux", "windows"] | None = None
    start_epoch_ns: int | None = None
    """The profile's time zero on the host's wall clock, in nanoseconds since 1970."""
    began_mid_run: bool = False
    """CUDA was known to be in use before the capture began, so it holds no start-up."""
    ranks: Mapping[int, RecordedRank] = field(default_factory=dict)
    """By process id, for those whose rank was recorded."""
    recording: Recording | None = None
    is_xla: bool = False
    """Whether XLA's profiler recorded it, so that its operators are modules, scopes and HLO."""


@dataclass(frozen=True)
class CallExtent:
    """The time span of all CUDA API calls, and the (pid, tid) pairs that made them."""

    start_ns: int
    end_ns: int
    threads: frozenset[tuple[int, int]]
    launch_count: int | None = None
    """How many calls have `Launch` in their name, if that is cheap to count."""


class Source:
    """Supplies an importer's frames to a `Profile`. Subclasses read them on demand."""

    gpu_shift_ns = 0
    """What the importer added to the GPU's times, if they had another origin than the host's."""

    def __init__(self, frames: Mapping[str, pd.DataFrame] | None = None) -> None:
        self._frames = frames or {}
        self.dropped: dict[str, int] = {}
        """Rows left out for invalid timestamps, by frame, known once the frame has been read."""

    def read_frame(self, frame: str, columns: Sequence[str]) -> pd.DataFrame:
        """Return those of `columns` that the file has, and possibly others."""
        return self._frames.get(frame, pd.DataFrame())

    def prefetch_frame(self, frame: str, columns: Sequence[str]) -> None:
        """Start reading `columns` in the background, if possible. `read_frame` will follow."""

    def scan_call_extent(self) -> CallExtent | None:
        """Return the extent of the API calls, or None if they must be loaded to compute it."""
        return None

    def create_sample(self) -> "Source":
        """Return a source of the first rows of each frame, or `self` if a full read is cheap."""
        return self


class _FrameProperty:
    """A descriptor that returns a copy of the frame that has the attribute's name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, profile: "Profile | None", owner: type) -> pd.DataFrame:
        return cast(Any, self) if profile is None else profile.frame(self._name).copy()


class Profile:
    """A recorded profile, as dataframes that load lazily and by column.

    A frame that the file lacks is empty and keeps its columns.
    """

    cache_key = ""
    """A store holds one profile, so `persist` needs nothing to distinguish it."""

    def __init__(
        self, path: str, metadata: Metadata, source: Source, store: Store | None = None
    ) -> None:
        self.path = path
        self.metadata = metadata
        self.source = source
        self.store = store or Store()
        self._columns: dict[str, dict[str, StoredColumn]] = {name: {} for name in SCHEMA}
        self._frames: dict[tuple[str, tuple[str, ...]], pd.DataFrame] = {}

    def __repr__(self) -> str:
        return f"<Profile {self.name}: {self.metadata.format}>"

    @property
    def name(self) -> str:
        """The file name without its directory."""
        return PurePath(self.path).name

    @property
    def recording(self) -> Recording | None:
        """What `nsysan record` added to the profile, or None if another tool recorded it."""
        return self.metadata.recording

    def frame(self, name: str, *columns: str) -> pd.DataFrame:
        """Return some columns of a frame, or all of them, and read no others."""
        names = columns or tuple(SCHEMA[name])
        if (frame := self._frames.get((name, names))) is None:
            self.preload({name: names})
            frame = pd.DataFrame(
                {column: self._get_series(name, column) for column in names}, copy=False
            )
            # A long frame's widened IDs would use too much memory.
            if len(frame) < MIN_NARROWED_ROWS:
                self._frames[name, names] = frame
        return frame.copy(deep=False)

    def preload(self, *selections: ColumnSelection) -> None:
        """Read the columns in all `selections`, in one pass over each table."""
        with get_lock(id(self)):  # A source is not thread-safe.
            unread = {frame: self._list_unread(frame, selections) for frame in SCHEMA}
            frames = [frame for frame in SCHEMA if unread[frame]]
            for frame in frames[1:]:
                self.source.prefetch_frame(frame, unread[frame])
            for frame in frames:
                self._load_columns(frame, unread[frame])

    def _list_unread(self, frame: str, selections: Sequence[ColumnSelection]) -> list[str]:
        """Return the selected columns of `frame` that are neither loaded nor cached."""
        requested = [column for selection in selections for column in selection.get(frame, ())]
        requested += ["start_ns", "end_ns"] if "duration_ns" in requested else []
        return [
            column
            for column in dict.fromkeys(requested)
            if column not in self._columns[frame]
            and column != "duration_ns"
            and f"{frame}.{column}" not in self.store
        ]

    def count_dropped_rows(self, frame: str) -> int:
        """Return the number of rows of `frame` that were dropped for invalid timestamps."""
        return self._get_column(frame, "start_ns").dropped

    def compute_call_extent(self) -> CallExtent | None:
        """Return the extent of the API calls, without loading that large table if possible."""
        is_loaded = self._columns["api_calls"] or "api_calls.start_ns" in self.store
        if not is_loaded and (extent := self.source.scan_call_extent()):
            return extent
        calls = self.frame("api_calls", "start_ns", "end_ns", "pid", "tid", "name")
        if calls.empty:
            return None
        pids = calls["pid"].to_numpy(np.int32, na_value=-1)
        tids = calls["tid"].to_numpy(np.int64, na_value=-1)
        is_thread_change = concatenate(True, (pids[1:] != pids[:-1]) | (tids[1:] != tids[:-1]))
        threads = pd.DataFrame(
            {"pid": pids[is_thread_change], "tid": tids[is_thread_change]}
        ).drop_duplicates()
        names = cast(pd.Categorical, calls["name"].array)
        launches = np.array([*("Launch" in str(name) for name in names.categories), False])
        return CallExtent(
            int(calls["start_ns"].min()),
            int(calls["end_ns"].max()),
            frozenset(zip(threads["pid"].tolist(), threads["tid"].tolist(), strict=True)),
            int(np.count_nonzero(launches[names.codes])),
        )

    def _get_column(self, frame: str, name: str) -> StoredColumn:
        """Return a column from memory, else from the cache, else from the source."""
        loaded = self._columns[frame]
        if name not in loaded:
            try:
                loaded[name] = self.store.get_value(f"{frame}.{name}", StoredColumn)
            except KeyError:
                with get_lock(id(self)):
                    self._load_columns(frame, [name])
        return loaded[name]

    def _get_series(self, frame: str, name: str) -> "pd.Series[Any]":
        """Return a column, deriving `duration_ns` from start and end where possible."""
        if name != "duration_ns":
            return self._get_column(frame, name).to_series()
        starts = self._get_series(frame, "start_ns")
        # Counters have durations and no times.
        if name in self._columns[frame] or starts.hasnans:
            return self._get_column(frame, name).to_series()
        return self._get_series(frame, "end_ns") - starts

    def _load_columns(self, frame: str, columns: Sequence[str]) -> None:
        """Read and cache `columns`; those that the source lacks are filled with NA."""
        loaded, table = self._columns[frame], self.source.read_frame(frame, columns)
        table.index = pd.RangeIndex(len(table))
        available, dropped = set(table.columns), self.source.dropped.get(frame, 0)
        for name, dtype in SCHEMA[frame].items():
            if name not in loaded and (name in available or name in columns):
                loaded[name] = (
                    StoredColumn.from_series(table[name], dtype, dropped)
                    if name in available
                    else StoredColumn.create_missing(len(table), dtype, dropped)
                )
                self.store.put_value(f"{frame}.{name}", loaded[name])

    devices = _FrameProperty()
    """One row per physical GPU."""
    kernels = _FrameProperty()
    """One row per kernel launch. From counters it has a duration and no start."""
    transfers = _FrameProperty()
    """One row per copy or memset."""
    graphs = _FrameProperty()
    """One row per execution of a CUDA graph that was traced as a whole."""
    api_calls = _FrameProperty()
    """One row per CUDA runtime or driver call."""
    os_calls = _FrameProperty()
    """One row per traced operating-system call."""
    ranges = _FrameProperty()
    """One row per NVTX range."""
    events = _FrameProperty()
    """One row per CUDA event record."""
    syncs = _FrameProperty()
    """One row per synchronization."""
    profiler_overhead = _FrameProperty()
    """One row per interval that the profiler spent on itself."""
    metrics = _FrameProperty()
    """One row per (launch, metric), in base units."""
