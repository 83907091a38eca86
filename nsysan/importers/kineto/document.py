"""Validates a trace's JSON as a whole, then decodes its events a few megabytes at a time."""

import mmap
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Raw

from nscommon.errors import UnreadableInput
from nscommon.io.files import InputFile
from nscommon.io.text import contains_line, read_text
from nsysan.importers.kineto.events import TraceEvent, TraceHeader, decode_list, from_fields

BATCH_BYTES = 4 * 2**20
"""Decoded events take a few times their size, so a batch stays small beside the frames."""
_EVENTS = "traceEvents"
_TRACE_SIGNATURE = re.compile(
    r'"(?:traceEvents|schemaVersion|deviceProperties)"|\A\s*\[\s*\{[^{]*"ph"'
)
_BETWEEN_OBJECTS = re.compile(rb"\}\s*(,)\s*\{")
_NO_NUMBER = r"(?:N/A|-?(?i:inf(?:inity)?|nan))"
_STRING_OR_INVALID_VALUE = re.compile(
    # An event's name ends where its next field begins, whatever quotes and line breaks it holds.
    r'(?P<head>"ph":\s*"X",\s*"cat":\s*"\w*",\s*"name":\s*)'
    r'"(?P<name>(?:[^"]|"(?!ph":))*?)"(?=\s*,\s*"(?:pid|tid|ts|dur|args)":)'
    r'|"(?P<string>[^"\\\n]*(?:\\.[^"\\\n]*)*)"'
    rf"|(?<=:)\s*{_NO_NUMBER}?(?=\s*[,}}])|(?<=[\[,])\s*{_NO_NUMBER}(?=\s*[,\]])"
    r"|(?P<comma>,(?=\s*[\]}]))"
)
_INVALID_IN_STRING = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|(")|\\|[\x00-\x1f]')
_EXPORT_AGAIN = "Copy it again, or let the export finish before the program exits."

ByteRange = tuple[int, int]
"""The offsets of a run of complete events within the events array."""


class TraceFile:
    """The decoded header, and the memory-mapped array of events."""

    def __init__(self, file: InputFile, framework: str = "PyTorch") -> None:
        self._file, self._framework = file, framework
        try:
            fields = self._parse_or_repair()
        except RecursionError:
            raise self._create_depth_error() from None
        self.header = from_fields(fields, TraceHeader)
        self._events = memoryview(fields.get(_EVENTS, b""))
        if bytes(self._events[:1]) != b"[":
            raise file.create_error(
                f"is JSON with no {_EVENTS} array, so it is not a PyTorch profiler trace",
                "Give the file that torch.profiler's export_chrome_trace wrote.",
            )

    def iter_batches(self) -> Iterator[tuple[ByteRange, list[TraceEvent]]]:
        """Decode the events in batches of about `BATCH_BYTES`, split between two objects.

        A split point may lie in a string or a nested array. That batch is then invalid JSON, and
        one twice as long is tried.
        """
        start, last, size = 1, len(self._events) - 1, BATCH_BYTES
        while start < last:
            between = _BETWEEN_OBJECTS.search(self._events, min(start + size, last))
            end = between.start(1) if between else last
            try:
                events = self.decode_batch((start, end))
            except msgspec.DecodeError:
                if end == last:
                    raise self._file.create_error("is damaged JSON", _EXPORT_AGAIN) from None
                size = 2 * (end - start)
            else:
                yield (start, end), events
                start, size = end + 1, BATCH_BYTES

    def decode_batch(self, batch: ByteRange) -> list[TraceEvent]:
        data = b"".join([b"[", self._events[batch[0] : batch[1]], b"]"])
        if not data.isascii():
            data = data.decode(errors="replace").encode()
        if hasattr(mmap, "MADV_DONTNEED"):  # Pages that were read would count as our memory.
            self._mapped.madvise(mmap.MADV_DONTNEED)
        try:
            return decode_list(data, TraceEvent)
        except RecursionError:
            raise self._create_depth_error() from None

    def _parse_or_repair(self) -> dict[str, Raw]:
        """Return the top-level fields, retrying on a repaired copy of invalid JSON."""
        try:
            return self._parse_fields(self._file.path)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if "truncated" in str(error) and _TRACE_SIGNATURE.search(
                self._file.head.decode("latin-1")
            ):
                raise self._create_truncation_error() from None
        if not contains_line(self._file, ['"(?:traceEvents|schemaVersion|deviceProperties|ph)"']):
            raise NotATraceError
        text = read_text(self._file).strip()
        if not _TRACE_SIGNATURE.search(text):
            raise NotATraceError
        # A trace ends in its own closing bracket, so a truncated file is rejected without repair.
        repaired = self._file.get_temporary_directory() / "repaired.json"
        is_complete = text.endswith(("}", "]"))
        repaired.write_bytes(
            (_STRING_OR_INVALID_VALUE.sub(_repair_token, text) if is_complete else text).encode()
        )
        try:
            return self._parse_fields(repaired)
        except msgspec.DecodeError as error:
            if "truncated" in str(error) or not is_complete:
                raise self._create_truncation_error() from None
            reason = str(error).removeprefix("JSON is malformed: ")
            raise self._file.create_error(f"is damaged JSON: {reason}", _EXPORT_AGAIN) from None

    def _parse_fields(self, path: Path) -> dict[str, Raw]:
        """Map `path` and return its raw top-level fields; a bare array is the events."""
        with path.open("rb") as stream:
            self._mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        if re.match(rb"\s*\[", self._mapped):
            return {_EVENTS: msgspec.json.decode(self._mapped, type=Raw)}
        return msgspec.json.decode(self._mapped, type=dict[str, Raw])

    def _create_truncation_error(self) -> UnreadableInput:
        return self._file.create_error(
            f"is a truncated {self._framework} profiler trace", _EXPORT_AGAIN
        )

    def _create_depth_error(self) -> UnreadableInput:
        return self._file.create_error(
            "is JSON that is nested too deeply to decode, which no trace is",
            "Give the file that torch.profiler's export_chrome_trace wrote.",
        )


class NotATraceError(Exception):
    """The file only begins like JSON, as a program's log may."""


def _repair_token(match: re.Match[str]) -> str:
    """Repair what some Kineto versions write: `inf`, `N/A` or no value, and unescaped text."""
    text = match["name"] if match["head"] else match["string"]
    if text is None:
        return "" if match["comma"] else "null"
    escaped = _INVALID_IN_STRING.sub(
        lambda invalid: invalid[1] or ('\\"' if invalid[2] else " "), text
    )
    return f'{match["head"] or ""}"{escaped}"'
