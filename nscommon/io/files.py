"""Opens an input read-only, detects its container format by content, and decompresses it."""

import gzip
import lzma
import os
import re
import shlex
import shutil
import stat
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Literal

from nscommon.errors import UnreadableInput
from nscommon.progress import report_progress
from nscommon.units import format_quantity

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Container = Literal["sqlite", "nsys-report", "ncu-report", "xplane", "text"]

UNKNOWN_FORMAT = "is not a profile in a known format"
MAX_BYTES: dict[Container, int] = {
    "sqlite": 200 * 10**9,
    "nsys-report": 200 * 10**9,
    "ncu-report": 50 * 10**9,
    "xplane": 2**31 - 1,
    "text": 2 * 10**9,
}
MAX_JSON_BYTES = 20 * 10**9
"""A JSON trace is decoded in batches, and other text at once."""
_JSON = re.compile(rb'(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*(?:\{[\s\0]*["}]|\[[\s\0]*[\[{\]])')
COMPRESSION_SUFFIX = re.compile(r"\.(?:gz|xz|zst)$")
_MAX_COMPRESSION_RATIO = 1000
"""Profiles compress by 5 to 100 times. Beyond this, a file is refused before it fills the disk."""
_MIN_DECOMPRESSED_LIMIT = 64 * 2**20
_CHUNK_BYTES = 2**20
_HEAD_BYTES = 4096
_MAGIC: dict[bytes, Container] = {
    b"SQLite format 3\0": "sqlite",
    b"NVIDIA Tegra Profiler Report": "nsys-report",
    b"NVR\0": "ncu-report",
}
_DECOMPRESSORS: dict[bytes, Callable[[Path], BufferedIOBase]] = {
    b"\x1f\x8b": gzip.GzipFile,
    b"\xfd7zXZ\0": lzma.LZMAFile,
    b"\x28\xb5\x2f\xfd": zstd.ZstdFile,
}
_DECOMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)
_SURROGATE = re.compile("[\ud800-\udfff]")
_XPLANE = re.compile(rb"\n.{1,5}(?:\x08.{1,10})?\x12.(?:/host:|/device:|Task Env|#Chip)", re.DOTALL)
"""The start of an XSpace protobuf message, up to the name of its first plane."""
_QDSTRM = b"NVIDIA Nsight Systems Stream"
_ARCHIVES = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"BZh": "a bzip2 archive"}


class InputFile:
    """A readable local file. A decompressed or piped copy lives as long as this object."""

    def __init__(self, given: str | os.PathLike[str]) -> None:
        self.display_path = "standard input" if given == "-" else format_path(given)
        """The path as the user gave it, for messages and results."""
        self.path = Path(given)
        self.original_path = self.path if given != "-" else None
        """The user's own file, where `path` may be an unpacked copy. None if we made this one."""
        self._scratch: Path | None = None
        self._original: InputFile | None = None
        self.is_json = False
        """Whether it is text that begins as a JSON document does."""
        try:
            self._make_seekable_copy(piped=given == "-")
            self.head = self._read_head()
            self.size = self.path.stat().st_size
        except FileNotFoundError:
            raise self.create_error("no such file", "Check the path.") from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise self.create_error(
                f"cannot be read ({reason})", "Check its permissions and the free space."
            ) from error
        if not self.size:
            raise self.create_error("is empty", "Record or copy the profile again.")
        self.container = self._detect_container(self.head)
        self._check_size(self.size, self.container)

    def create_error(self, cause: str, next_step: str) -> UnreadableInput:
        """Create an `UnreadableInput` that names this file."""
        return UnreadableInput(self.display_path, cause, next_step)

    def open_conversion(self, path: Path) -> "InputFile":
        """Open `path`, a conversion of this input, under this input's name and keeping it alive."""
        other = InputFile(path)
        other.display_path, other.original_path, other._original = self.display_path, None, self
        return other

    def get_temporary_directory(self) -> Path:
        """Return a private directory that is removed with this object."""
        if self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="nsysan-"))
            weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)
        return self._scratch

    def _read_head(self) -> bytes:
        with self.path.open("rb") as stream:
            return stream.read(_HEAD_BYTES)

    def _make_seekable_copy(self, *, piped: bool) -> None:
        """Point `path` at a temporary copy if the input is a stream or is compressed."""
        if piped:
            self._write_copy(_iter_chunks(sys.stdin.buffer), "piped")
        elif self.path.is_dir():
            raise self.create_error("is a directory", "Name a profile inside it.")
        elif not stat.S_ISREG(self.path.stat().st_mode):
            with self.path.open("rb") as stream:
                self._write_copy(_iter_chunks(stream), "piped")
        if (head := self._read_head()).startswith(tuple(_DECOMPRESSORS)):
            report_progress(f"Unpacking {self.path.name}")
            max_bytes = max(
                self.path.stat().st_size * _MAX_COMPRESSION_RATIO, _MIN_DECOMPRESSED_LIMIT
            )
            try:
                self._write_copy(_iter_decompressed(self.path, head), "unpacked", max_bytes)
            except _DECOMPRESSION_ERRORS:
                raise self.create_error(
                    "is a truncated or damaged archive", "Copy or compress it again."
                ) from None

    def _write_copy(self, chunks: Iterator[bytes], name: str, max_bytes: int | None = None) -> None:
        """Write `chunks` to a temporary file, within size limits, and make it `path`."""
        target = self.get_temporary_directory() / name
        container: Container | None = None
        with target.open("wb") as copy:
            for chunk in chunks:
                if container is None:
                    is_compressed = chunk.startswith(tuple(_DECOMPRESSORS)) and max_bytes is None
                    container = (
                        "sqlite" if is_compressed else self._detect_container(chunk[:_HEAD_BYTES])
                    )
                copy.write(chunk)
                self._check_size(copy.tell(), container)
                if max_bytes is not None and copy.tell() > max_bytes:
                    raise self.create_error(
                        f"unpacks to over {_MAX_COMPRESSION_RATIO:,} times its size, "
                        "which no profile does",
                        "If you trust it, unpack it yourself.",
                    )
        self.path = target

    def _detect_container(self, head: bytes) -> Container:
        """Identify the format by magic bytes and set `is_json`; raise if unsupported."""
        for magic, container in _MAGIC.items():
            if head.startswith(magic):
                return container
        if _XPLANE.match(head):
            return "xplane"
        for magic, archive in _ARCHIVES.items():
            if head.startswith(magic):
                raise self.create_error(f"is {archive}", "Unpack it, or save the sheet as CSV.")
        if _QDSTRM in head[:64]:
            raise self.create_error(
                "is a .qdstrm, the raw capture that nsys leaves when it cannot make a report",
                "Convert it with the importer in the host directory of the same Nsight Systems "
                f"version: QdstrmImporter -i {shlex.quote(self.display_path)}",
            )
        if head[257:262] == b"ustar":
            raise self.create_error("is a tar archive", "Unpack it, and name the profiles inside.")
        if b"\0\0\0\0" in head:
            raise self.create_error(
                UNKNOWN_FORMAT,
                "Give an nsys or ncu report or export, a JAX .xplane.pb, or nvprof output. "
                "A .qdstrm must first go through NVIDIA's QdstrmImporter.",
            )
        self.is_json = bool(_JSON.match(head))
        return "text"

    def _check_size(self, size: int, container: Container) -> None:
        """Raise `UnreadableInput` if `size` exceeds the limit for this format."""
        max_bytes = MAX_JSON_BYTES if self.is_json else MAX_BYTES[container]
        if size > max_bytes:
            limit, kind = format_quantity(max_bytes, "B"), "JSON" if self.is_json else container
            raise self.create_error(
                f"is larger than the limit of {limit} for {kind} input",
                "Reduce the capture duration, or export a shorter time range.",
            )


def format_path(path: str | os.PathLike[str]) -> str:
    r"""Return `path` as text, with bytes that are not UTF-8 escaped as `\\xNN`."""
    return _SURROGATE.sub(lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", os.fspath(path))


def read_head(path: Path, size: int = _HEAD_BYTES) -> bytes:
    """Return the first `size` bytes of a file, decompressed, or b"" if it cannot be read."""
    with suppress(OSError, *_DECOMPRESSION_ERRORS), path.open("rb") as stream:
        head = stream.read(size)
        if head.startswith(tuple(_DECOMPRESSORS)):
            return next(_iter_decompressed(path, head), b"")[:size]
        return head
    return b""


def _iter_chunks(stream: IO[bytes] | BufferedIOBase) -> Iterator[bytes]:
    while chunk := stream.read(_CHUNK_BYTES):
        yield chunk


def _iter_decompressed(path: Path, head: bytes) -> Iterator[bytes]:
    """Yield decompressed chunks, choosing the codec by the magic bytes in `head`."""
    open_file = next(opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic))
    with open_file(path) as stream:
        yield from _iter_chunks(stream)


def get_natural_sort_key(name: str) -> str:
    """Return a key by which `rank2` sorts before `rank10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
