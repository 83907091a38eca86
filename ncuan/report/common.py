"""Parts that all ncuan reports share: kernel names, the inputs, and the collection settings."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from ncuan.model.collection import CollectionSettings, list_file_names, read_collection_settings
from ncuan.model.counters import UNNAMED
from ncuan.model.metrics import to_records
from nscommon.document import Column, Section, Table
from nscommon.kernels import shorten_kernel_names
from nscommon.profile import Profile
from nscommon.units import format_quantity, pluralize

MAX_FINDINGS = 3
"""Per kind of finding. The tables list the other kernels."""
NOT_MEASURED = "not measured"
_MAX_NAME_WIDTH = 36
_MAX_EXACT_INTEGER = 2**53
_CLOCKS = {"none": "not locked", "locked": "locked", "unknown": "unknown"}
_CACHES = {"all": "flushed", "none": "not flushed", "unknown": "unknown"}
_MEANINGS = {
    "Passes": "Each is a separate run of the kernel. Only counters of one pass agree exactly.",
    "Clocks": "Locked clocks make runs repeatable; unlocked ones are like the application's.",
    "SM clock": "The median over launches. Times and peaks follow it.",
    "Caches": "By default ncu flushes them before each pass, so that every kernel starts cold.",
    "Replay": "Except in range replay, kernels run one at a time: overlap is invisible.",
}


def build_context(profiles: Sequence[Profile]) -> dict[str, str]:
    """Return the page's context: the files, their GPUs and the tool."""
    gpus = [
        " ".join(filter(None, (name, capability and f"(CC {capability})")))
        if name
        else f"compute capability {capability}"
        for profile in profiles
        for name, capability in profile.frame("devices", "name", "compute_capability")
        .astype(object)
        .where(lambda frame: frame.notna(), "")
        .itertuples(index=False)
        if name or capability
    ]
    return {
        "File" if len(profiles) == 1 else "Files": ", ".join(list_file_names(profiles)),
        "GPU": _join_distinct(gpus) or "unknown",
        "Tool": _join_distinct(profile.metadata.tool for profile in profiles),
        "Read as": _join_distinct(profile.metadata.format for profile in profiles),
    }


def _join_distinct(texts: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(texts))


def build_collection_section(profiles: Sequence[Profile]) -> Section:
    """Build the table of collection settings, with the effect of each."""
    names = list_file_names(profiles)
    rows = pd.DataFrame({"setting": list(_MEANINGS), "meaning": list(_MEANINGS.values())})
    columns = [Column("setting", "Setting")]
    for index, (name, profile) in enumerate(zip(names, profiles, strict=True)):
        rows[f"file{index}"] = _format_settings(read_collection_settings(profile))
        columns.append(Column(f"file{index}", name if len(profiles) > 1 else "In this file"))
    columns.append(Column("meaning", "Why it matters"))
    return Section("How the counters were collected", [Table(rows, columns)])


def _format_settings(settings: CollectionSettings) -> list[str]:
    """Return table cells: passes, clock control, clock, caches and replay mode."""
    return [
        str(settings.passes or "unknown"),
        _CLOCKS.get(settings.clock_control, f"locked to {settings.clock_control}"),
        format_quantity(settings.clock_hz, "Hz") if settings.clock_hz else "unknown",
        _CACHES.get(settings.cache_control, settings.cache_control),
        settings.replay_mode,
    ]


def build_collection_json(profiles: Sequence[Profile]) -> dict[str, list[CollectionSettings]]:
    return {"collection": [read_collection_settings(profile) for profile in profiles]}


def to_integer_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Convert float columns of whole numbers to nullable integers, so that `2775.0` prints as
    `2775`.
    """
    columns: dict[Hashable, Any] = {}
    for name, column in table.items():
        columns[name] = column.array
        if column.dtype == np.float64:
            missing = column.isna().to_numpy()
            known = np.where(missing, 0, column.to_numpy())
            if (np.abs(known) < _MAX_EXACT_INTEGER).all() and not (known % 1).any():
                columns[name] = pd.arrays.IntegerArray(known.astype(np.int64), missing)
    return pd.DataFrame(columns)


def iter_labeled_rows(table: pd.DataFrame, labels: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Yield the rows of `table` for JSON, each with its `labels`."""
    for row, values in zip(to_records(table), to_records(labels) or repeat({}), strict=False):
        yield row | {"labels": {key: text for key, text in values.items() if isinstance(text, str)}}


def select_nonempty_columns(rows: pd.DataFrame, columns: Iterable[Column]) -> list[Column]:
    return [c for c in columns if (rows[c.key].notna() & (rows[c.key].astype(object) != "")).any()]


def shorten_distinct_names(names: Iterable[str]) -> dict[str, str]:
    """Map each kernel name to a distinct one that fits in a chart's legend."""
    short_names = shorten_kernel_names(dict.fromkeys(names), _MAX_NAME_WIDTH)
    return short_names | ({UNNAMED: UNNAMED} if UNNAMED in short_names else {})


def format_kernel_subject(short_name: str) -> str:
    """Format a kernel's short name as the subject of a sentence."""
    return "The kernel" if short_name == UNNAMED else f"“{short_name}”"


def format_launch_count(count: float) -> str:
    return pluralize(int(count), "launch", "launches")
