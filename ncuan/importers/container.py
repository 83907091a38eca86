"""The outer structure of an ncu report, which NVIDIA's readers do not validate.

A report is `NVR\\0`, a header, and blocks. A block has a header, then its sources and results. Each
of these is a Protocol Buffers message after a four-byte length. Walking them finds truncation, and
the few facts about the session that the `ncu-report` package does not offer. The field numbers are
those of the format's description in Nsight Compute's `extras/FileFormat`.
"""

import mmap
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from nscommon.io.files import InputFile

_MAGIC_BYTES = _LENGTH_BYTES = 4
_SOURCES, _RESULTS, _SESSION, _PAYLOAD = 1, 2, 3, 5
_OTHER_RESULTS = (7, 8, 9)
_VERSIONS, _GUI_SETTINGS, _COMMAND_LINE = 8, 10, 11
_GUI_FIELDS = {8: "clock_control", 11: "replay_mode"}
_CLOCK_STATUS, _EXECUTED_LOCKED = 25, 2
_CHOICES = {
    "clock_control": ("base", "boost", "force-boost", "none"),
    "cache_control": ("all", "none"),
    "replay_mode": ("kernel", "application", "range", "app-range"),
}
_VERSION = re.compile(rb"Nsight Compute.{0,30}?(20\d\d\.\d\.\d)", re.DOTALL)
_BOOST_BY_DEFAULT_FROM = "2026.1"


@dataclass(frozen=True)
class ReportSession:
    results: int
    """The number of launches in the report."""
    version: str
    settings: Mapping[str, str]


def inspect_report(file: InputFile) -> ReportSession:
    """Check that a report is complete, and read its collection settings."""
    with (
        file.path.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        try:
            return _walk_blocks(data)
        except EOFError:
            cause = (
                f"is a truncated or damaged report: it ends inside a block, at {file.size:,} bytes"
            )
        except (ValueError, DecodeError):
            cause = "is a damaged report: its blocks are inconsistent"
    raise file.create_error(cause, "Copy or record it again.")


def _walk_blocks(data: mmap.mmap) -> ReportSession:
    """Validate each block, and return the result count, version and settings."""
    _, position = _locate_message(data, _MAGIC_BYTES)
    results, locked = 0, None
    details: list[tuple[int, int | bytes]] = []
    while position < len(data):
        span, position = _locate_message(data, position)
        header = dict(_parse_fields(data[span]))
        end = position + _get_integer_field(header, _PAYLOAD)
        if end > len(data):
            raise EOFError
        details += _parse_fields(header.get(_SESSION, b""))
        sources, kernels = (
            _get_integer_field(header, _SOURCES),
            _get_integer_field(header, _RESULTS),
        )
        others = sum(_get_integer_field(header, key) for key in _OTHER_RESULTS)
        for index in range(sources + kernels + others):
            span, position = _locate_message(data, position)
            if position > end:
                raise ValueError
            # NVIDIA's readers accept a corrupt result silently.
            fields = dict(_parse_fields(data[span])) if index >= sources else {}
            if index == sources and kernels and not results:
                status = fields.get(_CLOCK_STATUS)
                locked = bool(dict(_parse_fields(status)).get(_EXECUTED_LOCKED)) if status else None
        results += kernels + others
        position = end
    version = _find_version(details)
    return ReportSession(results, version, _parse_settings(dict(details), version, locked))


def _locate_message(data: mmap.mmap, position: int) -> tuple[slice, int]:
    """Return the length-prefixed message's slice and the offset that follows it."""
    start = position + _LENGTH_BYTES
    end = start + int.from_bytes(data[position:start], "little")
    if end > len(data):
        raise EOFError
    if end == start:
        raise ValueError
    return slice(start, end), end


def _get_integer_field(fields: Mapping[int, int | bytes], key: int) -> int:
    """Return field `key`, or 0 if absent; raise `ValueError` if it is bytes."""
    value = fields.get(key, 0)
    if not isinstance(value, int):
        raise ValueError
    return value


def _parse_fields(message: int | bytes) -> list[tuple[int, int | bytes]]:
    """Return a message's (field number, value) pairs, by parsing it as a type without known
    fields.
    """
    if not isinstance(message, bytes):
        raise ValueError
    fields = UnknownFieldSet(Empty.FromString(message))
    return [(field.field_number, field.data) for field in cast(Iterable[Any], fields)]


def _find_version(details: list[tuple[int, int | bytes]]) -> str:
    """Return the ncu version in the session's fields, or ""."""
    for key, value in details:
        if key == _VERSIONS and isinstance(value, bytes) and (match := _VERSION.search(value)):
            return match[1].decode()
    return ""


def _parse_settings(
    details: Mapping[int, int | bytes], version: str, locked: bool | None
) -> dict[str, str]:
    """Return only values from `_CHOICES`, since the command line contains paths and arguments."""
    settings: dict[str, str] = {}
    for key, value in _parse_fields(details.get(_GUI_SETTINGS, b"")):
        if key in _GUI_FIELDS and isinstance(value, bytes):
            choice = value.decode("ascii", "replace").lower()
            if choice in _CHOICES[_GUI_FIELDS[key]]:
                settings[_GUI_FIELDS[key]] = choice
    line = details.get(_COMMAND_LINE)
    if isinstance(line, bytes) and line:
        command = line.decode("utf-8", "replace")
        # Options can also come from a file, and then the defaults do not follow from the line.
        if not re.search(r"--config-file-path|\s@", command):
            clock = "boost" if version >= _BOOST_BY_DEFAULT_FROM else "base"
            settings |= {"cache_control": "all", "replay_mode": "kernel"}
            settings |= {"clock_control": clock} if version else {}
        for key_name, choices in _CHOICES.items():
            match = re.search(rf"""--{key_name.replace("_", "-")}[= ]+["']?([\w-]+)""", command)
            if match and match[1] in choices:
                settings[key_name] = match[1]
    if locked is False:
        settings["clock_control"] = "none"
    elif locked:
        settings.setdefault("clock_control", "locked")
    return settings
