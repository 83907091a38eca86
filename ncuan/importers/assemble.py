"""Builds a `Profile` from a parser's launches and cells, and from ncu's own messages."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ncuan.importers.values import convert_cells, remove_grouping
from ncuan.model import counters
from ncuan.model.collection import FAILED_LAUNCH
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.io.files import InputFile
from nscommon.io.numbers import DecimalMark, parse_number
from nscommon.profile import Metadata, Profile, Source
from nscommon.units import MAX_DURATION_NS

_MARKER = re.compile(r"==(?:PROF|WARNING|ERROR)==[^\n]*")
_PASSES = re.compile(r"100% - (\d{1,4}) pass")
_APPLICATION_PASS = re.compile(r"Application replay pass (\d{1,4})")
_PATH = re.compile(r"""(?:[A-Za-z]:\\|~?/|\\\\).*|\S+@\S+""")
_SETTINGS = {
    "unmodified GPU clocks": ("clock_control", "none"),
    "without fixed GPU frequencies": ("clock_control", "none"),
    "uncontrolled GPU caches": ("cache_control", "none"),
    'Profiling "range"': ("replay_mode", "range"),
    "Application replay pass": ("replay_mode", "application"),
}
_MAX_ERROR_LENGTH = 120


@dataclass(frozen=True)
class ProfilerLog:
    settings: Mapping[str, str]
    passes: tuple[int, ...]
    """The pass count of each launch whose progress was printed."""
    errors: tuple[str, ...]
    """With paths removed, since they contain user names."""
    from_ncu: bool


def read_log(text: str) -> ProfilerLog:
    """Extract the collection settings, pass counts and errors from ncu's lines in `text`."""
    lines = _MARKER.findall(text) if "=" in text else []
    messages = "\n".join(lines) + text[:20_000]
    settings = dict(setting for phrase, setting in _SETTINGS.items() if phrase in messages)
    passes = tuple(map(int, _PASSES.findall(text))) if lines else ()
    if passes and max(passes) > 1:
        # Only kernel replay repeats a launch while it prints that launch's progress.
        settings.setdefault("replay_mode", "kernel")
    if replays := _APPLICATION_PASS.findall(messages):
        passes = (max(map(int, replays)),)
    errors = (
        _PATH.sub("…", line.removeprefix("==ERROR==")[:_MAX_ERROR_LENGTH]).strip(" .")
        for line in lines
        if line.startswith("==ERROR==")
    )
    return ProfilerLog(settings, passes, tuple(dict.fromkeys(errors)), bool(lines))


SOURCE_SECTION = "Source Counters"
UNCOALESCED_MENTION = re.compile(r"ncoalesced (global|shared) access")
_EXCESS_PATTERN = r"(\d{{1,18}}) excessive {0} \(\d+% of the total (\d{{1,18}}) {0}\)"
_EXCESS_UNITS = {"global": "sectors", "shared": "wavefronts"}


def parse_excess_counts(advice: Mapping[int, str], rows: Iterable[int]) -> pd.DataFrame:
    """Extract the excess sectors and wavefronts that a details page gives only in ncu's rule
    output.

    Return the columns `row`, `name` and `value` for the launches at `rows`. ncu prints nothing for
    an excess of zero, so a launch without a mention gets zero.
    """
    records: list[tuple[int, str, int]] = []
    for row in rows:
        text = " ".join(advice.get(row, "").split())
        for space, unit in _EXCESS_UNITS.items():
            if counts := re.search(_EXCESS_PATTERN.format(unit), text):
                records += [(row, f"excess_{unit}", int(counts[1])), (row, unit, int(counts[2]))]
            elif space not in UNCOALESCED_MENTION.findall(text):
                records.append((row, f"excess_{unit}", 0))
    return pd.DataFrame(records, columns=["row", "name", "value"])


TRUNCATED = register_warning_code(
    "truncated",
    "A file of counters appears to be truncated, so launches may be missing.",
    decisive=True,
)
NCU, NVPROF = "Nsight Compute", "nvprof"
SETTINGS = ("clock_control", "cache_control", "replay_mode")
_KERNEL_METRICS = {
    "duration_ns": counters.DURATION,
    "registers_per_thread": "launch__registers_per_thread",
    "static_shared_bytes": "launch__shared_mem_per_block_static",
    "dynamic_shared_bytes": "launch__shared_mem_per_block_dynamic",
}
_MAX_ID = 2**31 - 1
_MAX_ID_DIGITS = len(str(_MAX_ID))
_MAX_VALUE = 1e30
"""Far above any counter, and small enough that products of values stay finite."""
_NVTX_RANGE = re.compile(r'"[^":]*:(.*?)(?::[^:"]*){6}"')
_KEY_AND_VALUE = re.compile(r"(?<!\w)([A-Za-z_]\w{0,30}) ?= ?([-\w.]+)")


@dataclass(frozen=True)
class ParsedText:
    """A parser's result, with all values still as text."""

    format: str
    launches: pd.DataFrame
    """One row per launch, with the fields of `names.FIELDS` that the file has."""
    cells: pd.DataFrame
    """Columns `row` (in `launches`), `name`, `unit`, `value`, and `minimum` and `maximum`."""
    labels: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The user's own columns, one row per launch."""
    delimiter: str = ""
    tool: str = NCU
    warnings: tuple[AnalysisWarning, ...] = ()
    source_lines: pd.DataFrame | None = None
    """The profile's `source_lines` frame, with `row` instead of `launch`."""


def convert_to_profile(file: InputFile, parsed: ParsedText, log: ProfilerLog) -> Profile:
    """Parse the numbers of `parsed`, and add the settings and errors from ncu's `log`."""
    if parsed.cells.empty:
        raise file.create_error(
            f"is {parsed.format} with no launch in it", "Record or export the profile again."
        )
    converted = convert_cells(file, parsed.cells, parsed.delimiter, binary=parsed.tool == NVPROF)
    metrics = converted.metrics
    rows = len(parsed.launches)
    # If the progress lines do not match the launches one to one, they must all agree.
    if log.passes and (len(log.passes) == rows or len(set(log.passes)) == 1):
        passes = {"row": range(rows), "value": np.resize(log.passes, rows).astype(float)}
        logged = pd.DataFrame(passes).assign(name=counters.PASSES, unit="pass", resolution=1.0)
        metrics = pd.concat([metrics, logged], ignore_index=True)
    warnings = [*parsed.warnings, *converted.warnings]
    if log.errors:
        warnings.append(
            FAILED_LAUNCH(
                f"The profiler reported an error ({log.errors[0]}), so launches may be missing "
                "and totals too low.",
                "Check the program with compute-sanitizer, or stop before the failure with "
                "ncu --launch-count N.",
            )
        )
    metadata = Metadata(
        "counters", parsed.format, parsed.tool, settings=log.settings, warnings=tuple(warnings)
    )
    labels = parsed.labels.apply(_normalize_numbers, mark=converted.mark)
    return build_profile(file, metadata, parsed.launches, metrics, labels, parsed.source_lines)


def build_profile(
    file: InputFile,
    metadata: Metadata,
    launches: pd.DataFrame,
    metrics: pd.DataFrame,
    labels: pd.DataFrame,
    source_lines: pd.DataFrame | None = None,
) -> Profile:
    """Build the profile's frames. `launches` and `labels` hold text, and `metrics` numbers by
    `row`.
    """
    source = _LaunchColumns(launches, _deduplicate_metrics(metrics))
    kernels = _build_kernels(source)
    ids = kernels["launch"]
    frames = {
        "kernels": kernels,
        "devices": _build_devices(source, kernels["device"]),
        "metrics": source.metrics.assign(launch=ids.to_numpy(np.int64)[source.metrics["row"]]),
        "labels": _build_labels(ids, source.read_text("nvtx"), labels),
    }
    if source_lines is not None:
        rows = source_lines["row"].to_numpy(np.intp)
        frames["source_lines"] = source_lines.assign(launch=ids.to_numpy(np.int64)[rows])
    settings = {key: metadata.settings.get(key, "unknown") for key in SETTINGS}
    return Profile(file.display_path, replace(metadata, settings=settings), Source(frames))


@dataclass(frozen=True)
class _LaunchColumns:
    """Typed per-launch columns, read from the launches' fields or from their metrics."""

    launches: pd.DataFrame
    metrics: pd.DataFrame

    def read_field(self, name: str, read: Callable[[str], object], dtype: type) -> "pd.Series[Any]":
        """Parse field `name` of every launch with `read`, once per distinct text."""
        if name not in self.launches:
            return pd.Series(np.full(len(self.launches), np.nan), dtype=dtype)
        codes, texts = pd.factorize(self.launches[name])
        values = [read(str(text).strip()) for text in texts.tolist()]
        known = [np.nan if value == "" else value for value in values]
        return pd.Series(np.array([*known, np.nan], dtype=dtype)[codes], dtype=dtype)

    def read_text(self, name: str, read: Callable[[str], str] = str) -> "pd.Series[str]":
        return self.read_field(name, read, object)

    def read_integer(
        self, name: str, read: Callable[[str], float] | None = None
    ) -> "pd.Series[int]":
        """Return field `name` as nullable integers, parsed with `read` if given."""
        if read is None and name in self.launches:
            # Ids are all distinct, and nearly always plain digits.
            with suppress(pa.ArrowException):
                plain = pa.array(self.launches[name]).cast(pa.string()).cast(pa.uint32())
                numbers = pd.Series(plain.to_numpy(zero_copy_only=False), dtype=float)
                return numbers.where(numbers <= _MAX_ID).astype("Int64")
        return self.read_field(name, read or _parse_integer, float).astype("Int64")

    def read_metric(self, name: str, max_value: int = _MAX_ID) -> "pd.Series[int]":
        """Return each launch's rounded value; NA if absent or outside 0..`max_value`."""
        values = np.full(len(self.launches), np.nan)
        if name in self.metrics["name"].cat.categories:
            mask = (self.metrics["name"] == name).to_numpy()
            values[self.metrics["row"].to_numpy()[mask]] = self.metrics["value"].to_numpy()[mask]
        values[~((values >= 0) & (values <= max_value))] = np.nan
        return pd.Series(values.round()).astype("Int64")


def _build_kernels(source: _LaunchColumns) -> pd.DataFrame:
    """Return the `kernels` frame, renumbering if an ID is missing or repeated."""
    ids = source.read_integer("id")
    if ids.hasnans or not ids.is_unique:
        ids = pd.Series(ids.index, dtype="Int64")
    names = source.read_text("name").where(
        lambda full: full.notna(), source.read_text("short_name")
    )
    device = source.read_integer("device", lambda text: _parse_device(text)[1])
    kernels = pd.DataFrame(
        {
            "launch": ids,
            "name": names.where(names.notna(), counters.UNNAMED),
            "device": device.fillna(source.read_metric("launch__device_id")).fillna(0),
            "pid": source.read_integer("pid"),
            "stream": source.read_integer("stream").fillna(source.read_metric("launch__stream_id")),
            "invocations": source.read_integer("invocations").clip(lower=1),
            **{
                column: source.read_metric(name, MAX_DURATION_NS)
                for column, name in _KERNEL_METRICS.items()
            },
        }
    )
    for level, (index, axis) in product(("grid", "block"), enumerate("xyz")):
        printed = source.read_integer(level, partial(_parse_dimension, index))
        kernels[f"{level}_{axis}"] = printed.fillna(
            source.read_metric(f"launch__{level}_dim_{axis}")
        )
    return kernels


def _build_devices(source: _LaunchColumns, device: "pd.Series[int]") -> pd.DataFrame:
    """Return a row per GPU, with the first value that its launches report."""

    def read_attribute(name: str, max_value: int = _MAX_ID) -> "pd.Series[int]":
        return source.read_metric(f"device__attribute_{name}", max_value)

    columns = {
        "name": source.read_text("device_name"),
        "listed_name": source.read_text("device", lambda text: _parse_device(text)[0]),
        "capability": source.read_text("compute_capability", _parse_capability),
        "major": read_attribute("compute_capability_major"),
        "minor": read_attribute("compute_capability_minor"),
        "sm_count": read_attribute("multiprocessor_count").fillna(
            source.read_metric("launch__sm_count")
        ),
        "memory_bytes": read_attribute("total_memory", MAX_DURATION_NS),
        "memory_hz": read_attribute("memory_clock_rate").astype(float) * 1000,
        "bus_bytes": read_attribute("global_memory_bus_width").astype(float) / 8,
    }
    gpus = pd.DataFrame(columns).groupby(device).first().reset_index()
    stored = gpus["major"].astype(str) + "." + gpus["minor"].fillna(0).astype(str)
    return gpus.assign(
        name=gpus["name"].where(gpus["name"].notna(), gpus["listed_name"]),
        compute_capability=stored.astype(object).where(gpus["major"].notna(), gpus["capability"]),
        # DDR memory transfers twice per clock.
        peak_bytes_per_second=(2 * gpus["memory_hz"] * gpus["bus_bytes"]).where(lambda b: b > 0),
    )


def _parse_device(text: str) -> tuple[str, float]:
    """Return a device's name and number from `0` (ncu), `Tesla V100 (0)` (nvprof) or free text."""
    if text.isdigit():
        return "", _parse_integer(text)
    numbered = re.fullmatch(r"(.*) \((\d+)\)", text)
    return (numbered[1], _parse_integer(numbered[2])) if numbered else (text, math.nan)


def _parse_capability(text: str) -> str:
    """Normalize a compute capability: a spreadsheet saves 9.0 as `9` or `9,0`."""
    match = re.fullmatch(r"(\d\d?)(?:[.,](\d)0*)?", text)
    return f"{match[1]}.{match[2] or 0}" if match else ""


def _deduplicate_metrics(metrics: pd.DataFrame) -> pd.DataFrame:
    """Keep the most precise value of a metric that several sections show for one launch."""
    metrics = metrics.astype({"name": "category"})
    metrics["value"] = metrics["value"].where(metrics["value"].abs() < _MAX_VALUE)
    names = metrics["name"].cat
    keys = metrics["row"].astype(np.int64) * len(names.categories) + names.codes
    if not (keys.is_monotonic_increasing and keys.diff().all()):
        repeated = keys.duplicated(keep=False)
        finest_first = metrics.loc[repeated, "resolution"].sort_values(kind="stable").index
        metrics = metrics.drop(finest_first[keys.loc[finest_first].duplicated().to_numpy()])
    if not np.bincount(metrics["name"].cat.codes, minlength=len(names.categories)).all():
        metrics["name"] = metrics["name"].cat.remove_unused_categories()
    return metrics


def _parse_integer(text: str) -> float:
    """Parse an ID or a size, or return NaN. A mark before three digits is a thousands separator."""
    if re.fullmatch(r"\d(?:[.,]\d+)?[eE]\+?0?\d", text, re.ASCII):
        text = f"{float(text.replace(',', '.')):.0f}"
    digits = text if text.isdigit() else re.sub(r"[.,]0{1,2}$|[.,\s'’]", "", text.strip())
    valid = digits.isdecimal() and len(digits) <= _MAX_ID_DIGITS
    return int(digits) if valid and int(digits) <= _MAX_ID else math.nan


def _parse_dimension(index: int, text: str) -> float:
    """Return dimension `index` of `(4096, 1, 1)`, `4096,1,1`, `(4096 1 1)` or a single number."""
    inner = text.strip(" ()")
    grouped = "(" not in text and " " not in inner and not math.isnan(parse_number(inner, "."))
    for separator in () if grouped else (r",\s+", r"[,;x]", r" +"):
        if len(parts := re.split(separator, inner)) == 3:
            return _parse_integer(parts[index])
    size = _parse_integer(inner)
    return 1 if index and not math.isnan(size) else size


def _normalize_numbers(column: "pd.Series[str]", mark: DecimalMark) -> "pd.Series[str]":
    """Remove locale formatting from the labels that are numbers."""
    plain = {
        text: remove_grouping(text, mark)
        for text in column.dropna().unique()
        if not math.isnan(parse_number(text, mark))
    }
    return column.map(lambda text: plain.get(text, text))


def extract_innermost_range(stack: str) -> str:
    """Return the name of the last range in the NVTX column of ncu's CSV."""
    ranges = _NVTX_RANGE.findall(stack[-2000:])
    return str(ranges[-1]) if ranges else ""


def _build_labels(
    ids: "pd.Series[int]", nvtx: "pd.Series[str]", user_columns: pd.DataFrame
) -> pd.DataFrame:
    """Build the labels from the user's columns, the innermost NVTX range, and each `key=value` in
    its name.
    """
    by_range: Mapping[str, Mapping[str, str]] = {
        name: {**dict(_KEY_AND_VALUE.findall(name[:200])), counters.NVTX_LABEL: name}
        for name in nvtx.dropna().unique()
    }
    ranges = pd.DataFrame.from_dict(dict(by_range), orient="index").reindex(nvtx.to_numpy())
    ranges = ranges.reset_index(drop=True).drop(columns=user_columns.columns, errors="ignore")
    wide = pd.concat([user_columns.reset_index(drop=True), ranges], axis=1).astype(object)
    long = pd.DataFrame(
        {
            "launch": np.tile(ids.to_numpy(np.int64), wide.shape[1]),
            "name": np.repeat(wide.columns.to_numpy(dtype=object), len(ids)),
            "value": wide.to_numpy().ravel(order="F"),
        }
    )
    return long[long["value"].notna() & (long["value"] != "")]
