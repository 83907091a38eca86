"""The messages between the launcher and the program: JSON files in the run directory."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

RUN_DIRECTORY_VARIABLE = "NSYSAN_RUN_DIRECTORY"
CONFIG_FILE = "config.json"


@dataclass
class RunConfig:
    """What to do in one run of the program."""

    launcher_pid: int = 0
    profiler: str | None = None
    """`torch`, `nsys`, or None to measure only."""
    recorded_step_count: int = 5
    max_timed_step_count: int = 50
    step_limit: int | None = None
    """The number of steps after which the program is known to exit."""
    stops_at_torch_import: bool = False
    is_trial: bool = False
    """Whether to seed the program, capture its results and disable experiment trackers."""
    compared_step_count: int | None = None
    """The number of steps whose results to capture. None lets the step time decide."""
    perturbation_seed: int = 0
    """If nonzero, the initial weights get noise of the size of BF16's rounding error."""
    reseeds: bool = False
    """Whether `perturbation_seed` also changes the random stream of dropout and augmentation."""
    changes: list[str] = field(default_factory=list)
    framework: str | None = None
    """The framework whose own settings apply the changes."""
    autocast_dtype: str = "bfloat16"
    worker_count: int = 0
    shadow_directory: str | None = None
    """If set, Python's file writes are redirected there."""
    writable_directories: list[str] = field(default_factory=list)
    """The directories that are exempt from `shadow_directory`."""


@dataclass
class CallSite:
    file: str
    line: int
    function: str


@dataclass
class Observations:
    """What the program was seen to do. It shows whether a change applies, and took effect."""

    framework: str | None = None
    call_sites: dict[str, list[CallSite]] = field(default_factory=dict)
    """By role: a key of `Recording.locations`, `compiler`, or the name of a change."""
    gpu_name: str | None = None
    gpu_uuid: str | None = None
    supports_bf16: bool = True
    uses_random_numbers: bool = False
    """Whether the model or the dataset draws random numbers."""
    has_model: bool = False
    uses_tf32: bool = False
    uses_low_precision: bool = False
    has_convolutions: bool = False
    uses_channels_last: bool = False
    has_fusable_optimizer: bool = False
    uses_fused_optimizer: bool = False
    compiled_graph_count: int = 0
    graph_replay_count: int = 0
    worker_count: int | None = None
    """None if the steps use no DataLoader."""
    has_iterable_dataset: bool = False
    uses_pinned_memory: bool = False
    uses_checkpointing: bool = False
    uses_anomaly_detection: bool = False
    empty_cache_count: int = 0
    uses_eager_attention: bool = False


@dataclass
class Status:
    """The progress of one process that has imported PyTorch."""

    phase: str = "Starting"
    step_count: int = 0
    exception: str | None = None
    """The type and the first line of the exception that ended the process."""
    uses_gpu: bool = False
    has_second_profiler: bool = False


@dataclass
class Measurement:
    """The result of one process that has completed the schedule."""

    rank: int
    local_rank_count: int
    step_source: str
    durations_ns: list[int]
    """The timed steps."""
    is_stable: bool
    warmup_ns: int
    """The time that the first steps took in excess of steady steps."""
    peak_bytes: int
    losses: list[list[float]]
    """For each compared step, the loss of each backward pass."""
    outputs: list[list[float]]
    """For each compared step without a backward pass, a sample of the model's outputs."""
    observations: Observations
    trace_file: str | None = None


def write_message(path: Path, message: Any) -> None:
    """Write a dataclass atomically."""
    temporary_path = path.with_name(f".{os.getpid()}.tmp")
    temporary_path.write_text(json.dumps(asdict(message)), "utf-8")
    temporary_path.replace(path)
