"""Resolves the labels, headers and units of ncu and nvprof to metric names and base units."""

import csv
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.resources import files

from ncuan.model import counters
from nscommon.units import DECIMAL_PREFIXES, NANOSECONDS

_NCU_NAME = re.compile(r"(?:\w+[.:])*[A-Za-z0-9]+__[\w.]+", re.ASCII)
_NVPROF_NAME = re.compile(
    r"(?:flop|inst|dram|gld|gst|l[12]|tex|shared|local|stall|sysmem|warp|atomic|issued?|sm|branch"
    r"|achieved|tensor|elapsed_cycles|active_warps)_[a-z0-9_]+|ipc"
)
_LABEL_AND_NAME = re.compile(rf".* \(({_NCU_NAME.pattern})\)", re.ASCII)
_HEADER = re.compile(r"(.*?)(?:[\[(]([^\[\]()]*)[\])])?")
_MAX_HEADER_LENGTH = 400
_NO_SECTION = "Command line profiler metrics"
_SHORTHANDS = {"elapsed.max": counters.ELAPSED_MAX, "active.max": counters.ACTIVE_MAX}

DEVICE_NAME = "device__attribute_display_name"
FIELDS: Mapping[str, str | None] = {
    "id": "id",
    **dict.fromkeys(["kernel name", "demangled name", "kernel"], "name"),
    **dict.fromkeys(["function name", "name"], "short_name"),
    **dict.fromkeys(["grid size", "grid"], "grid"),
    **dict.fromkeys(["block size", "block"], "block"),
    "device": "device",
    "device name": "device_name",
    DEVICE_NAME: "device_name",
    "cc": "compute_capability",
    "stream": "stream",
    "process id": "pid",
    "invocations": "invocations",
    # These are never read: some name the host or the user's program.
    **dict.fromkeys(["process name", "host name", "process", "thread id", "context"]),
    **dict.fromkeys(["kernel time", "time", "api call id", "mangled name", "correlation_id"]),
    **dict.fromkeys(["original demangled name", "estimated speedup", "runtime improvement"]),
    **dict.fromkeys(["issues detected", "result type"]),
}
"""Columns that describe a launch, by their header in lower case."""


def is_metric_name(text: str) -> bool:
    """Return True if `text` has the form of an ncu metric name."""
    return len(text) < _MAX_HEADER_LENGTH and _NCU_NAME.fullmatch(text) is not None


def resolve_label(section: str, label: str, body_item: str = "") -> str:
    """Return the metric name for a row of the details page.

    If the metric depends on the ncu version or the GPU, the name is the section and the label.
    """
    section, label = section.strip(), label.strip()
    if is_metric_name(label) or section == _NO_SECTION:
        return label
    if len(label) < _MAX_HEADER_LENGTH and (both := _LABEL_AND_NAME.fullmatch(label)):
        return both[1]
    if not section:
        return _load_unique_labels().get(label.lower(), label)
    key = (section.lower().removesuffix(" throughput"), label.lower())
    if not body_item and key in _load_labels():
        return _load_labels()[key]
    return ": ".join(filter(None, (section, body_item, label)))


def split_header(header: str) -> tuple[str, str]:
    """Split a header such as `gpu__time_duration.sum [us]` into its name and its unit."""
    match = _HEADER.fullmatch(" ".join(header[:_MAX_HEADER_LENGTH].split()))
    assert match is not None
    return match[1].strip(), (match[2] or "").strip()


def resolve_field(header: str) -> str | None:
    """Return the launch field that a column holds, or None."""
    if "Push/Pop_Range" in header:
        return "nvtx"
    return FIELDS.get(split_header(header)[0].lower())


def resolve_metric(header: str) -> str | None:
    """Return the metric that a column holds, or None."""
    name, unit = split_header(header)
    lower = name.lower()
    if lower in FIELDS:
        return None
    if is_metric_name(name):
        # Only the names of sampled metrics, such as `TPC.TriageCompute.sm__…`, have capitals.
        return name if "." in name.partition("__")[0] or name[0].islower() else lower
    if _NVPROF_NAME.fullmatch(lower):
        return lower
    if lower == "memory throughput" and unit:
        return counters.MEMORY_THROUGHPUT if unit == "%" else f"{counters.DRAM_BYTES}.per_second"
    return _SHORTHANDS.get(lower) or (_load_unique_labels().get(lower) if unit else None)


@cache
def _load_labels() -> dict[tuple[str, str], str]:
    """Map each lowercase (section, label) of ncu's details page to its metric."""
    lines = files(__package__).joinpath("labels.tsv").read_text("utf-8").splitlines()
    rows = csv.DictReader(lines, delimiter="\t")
    return {(row["section"].lower(), row["label"].lower()): row["metric"] for row in rows}


@cache
def _load_unique_labels() -> dict[str, str]:
    """Map each label that occurs in only one section to its metric."""
    labels = [label for _, label in _load_labels()]
    return {label: name for (_, label), name in _load_labels().items() if labels.count(label) == 1}


_SECOND_NS = NANOSECONDS["s"]
_NOUNS = {
    **dict.fromkeys(["byte", "bytes", "b"], "byte"),
    **dict.fromkeys(["cycle", "cycles", "clk", "clocks"], "cycle"),
    **dict.fromkeys(["inst", "instructions"], "inst"),
    **dict.fromkeys(["sector", "sectors"], "sector"),
    **dict.fromkeys(["flop", "flops"], "flop"),
    **dict.fromkeys(["%", "percent"], "%"),
    **{noun: noun for noun in ("hz", "request", "warp", "thread", "block", "pass")},
}
_PREFIXED = re.compile(r"([kKMGTP])(i?) ?(\w+)")


@lru_cache(maxsize=1024)
def to_base_unit(unit: str, binary: bool = False) -> tuple[str, float]:
    """Return the base unit of `unit` (such as ns, byte or byte/s) and the factor to it.

    An unknown unit is its own base. With `binary`, a kilobyte is 1,024 bytes, as in nvprof.
    """
    numerator, slash, denominator = (part.strip() for part in unit.partition("/"))
    name, size = _parse_simple_unit(numerator, binary)
    if not slash:
        return name, size
    per, per_size = _parse_simple_unit(denominator, binary)
    if per == "ns":
        return "hz" if name == "cycle" else f"{name}/s", size * _SECOND_NS / per_size
    return f"{name}/{per}", size / per_size


def is_known_unit(unit: str) -> bool:
    return to_base_unit(unit)[0].partition("/")[0] in {"ns", *_NOUNS.values()}


def _parse_simple_unit(unit: str, binary: bool) -> tuple[str, float]:
    """Return (base unit, multiplier), or (`unit`, 1) if it is not recognized."""
    if unit.lower() in NANOSECONDS:
        return "ns", NANOSECONDS[unit.lower()]
    if unit.lower() in _NOUNS:
        return _NOUNS[unit.lower()], 1
    match = _PREFIXED.fullmatch(unit)
    # A small b after a prefix means bits.
    if not match or match[3] == "b" or match[3].lower() not in _NOUNS:
        return unit, 1
    noun, prefix = _NOUNS[match[3].lower()], match[1].replace("K", "k")
    if match[2] or (binary and noun == "byte"):
        return noun, 1024 ** list(DECIMAL_PREFIXES).index(prefix)
    return noun, DECIMAL_PREFIXES[prefix]
