"""The cache's directories, eviction under one size limit, and cached exports of reports.

An entry is one file that appears by a rename and never changes, so commands can share the cache
without locks. Its mtime is the time of its last use. An export is named `REPORT-CHECKSUM.sqlite`,
by a hash of the report's content and its own checksum, which detects corruption.
"""

import hashlib
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import platformdirs

from nscommon.errors import UsageError
from nscommon.io.files import COMPRESSION_SUFFIX

CacheSection = Literal["exports", "tables"]

DIRECTORY_VARIABLE = "NSYSAN_CACHE_DIR"
"""Sets the cache directory. The value `off` disables the cache."""
LIMIT_VARIABLE = "NSYSAN_CACHE_GB"
_DEFAULT_LIMIT_GB = 20

ENTRY_NAME_PATTERNS: Mapping[CacheSection, re.Pattern[str]] = {
    "exports": re.compile(r"[0-9a-f]{32}(?:-[0-9a-f]{8})?\.sqlite"),
    "tables": re.compile(r"(?:[0-9a-f]{16}-){2}[0-9a-f]{16}\.(?:arrow|\w+\.part)"),
}
"""The directories may hold the user's files too. Release 1.0 gave its exports no checksum."""


class CacheEntry(NamedTuple):
    path: Path
    size: int
    used_ns: int


def get_cache_root() -> Path | None:
    """Return the directory that holds all sections, or None if the cache is disabled."""
    configured = os.environ.get(DIRECTORY_VARIABLE)
    if configured == "off":
        return None
    return Path(configured or platformdirs.user_cache_dir("nsysan", appauthor=False)).absolute()


def prepare_cache_directory(section: CacheSection) -> Path | None:
    """Create and return a section's directory. None if disabled, unwritable or another user's."""
    if (root := get_cache_root()) is None:
        return None
    directory = root / section
    try:
        # Private, because an export holds the profiled process's environment.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_owned = os.name != "posix" or directory.stat().st_uid == os.getuid()
    except OSError:
        return None
    return directory if is_owned and os.access(directory, os.W_OK) else None


def get_limit_bytes() -> int:
    """Return the cache's size limit, from `LIMIT_VARIABLE` (in GB) or the default."""
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if 0 <= (limit := float(text) * 1e9) < math.inf:
            return round(limit)
    raise UsageError(
        LIMIT_VARIABLE, f"cannot be {text!r}", "Give a number of gigabytes, such as 5."
    )


def list_entries(*sections: CacheSection) -> list[CacheEntry]:
    """List the entries in `sections`, or in all sections."""
    root, entries = get_cache_root(), []
    for section in (sections or ENTRY_NAME_PATTERNS) if root else ():
        with suppress(OSError), os.scandir(Path(root or "", section)) as files:
            for file in files:
                if ENTRY_NAME_PATTERNS[section].fullmatch(file.name):
                    with suppress(OSError):  # Another command has just removed it.
                        status = file.stat()
                        entries.append(CacheEntry(Path(file), status.st_size, status.st_mtime_ns))
    return entries


def hash_input_path(path: Path) -> str:
    """Return the prefix of all table entries of the input at `path`."""
    return hashlib.sha256(bytes(path.absolute())).hexdigest()[:16]


def remove_entries(entries: Iterable[CacheEntry]) -> None:
    """Delete `entries`. A process that has one open keeps its content, and on Windows the file."""
    for entry in entries:
        with suppress(OSError):
            entry.path.unlink()


def evict_entries(newest: Path) -> int:
    """Evict least recently used entries down to the size limit, and return the free bytes."""
    free_bytes = get_limit_bytes()
    for entry in sorted(list_entries(), key=lambda entry: (entry.path != newest, -entry.used_ns)):
        free_bytes -= entry.size
        if free_bytes < 0 and entry.path != newest:
            remove_entries([entry])
    return max(free_bytes, 0)


REPORT_SUFFIXES = (".nsys-rep", ".qdrep")
KEY_DIGITS = 32
_CHUNK_BYTES = 2**20


def list_report_paths(export: Path) -> list[Path]:
    """Return the paths at which the nsys report that `export` was made from would be."""
    stem = COMPRESSION_SUFFIX.sub("", export.name).removesuffix(".sqlite")
    return [export.with_name(stem + suffix) for suffix in REPORT_SUFFIXES]


def find_export(key: str) -> Path | None:
    """Return the cached export of the report with hash `key`, removing any that is corrupt."""
    for path, *_ in list_entries("exports"):
        if path.name.startswith(key):
            with suppress(OSError):
                if path.name == _compute_entry_name(key, path):
                    path.touch()
                    return path
                path.unlink()
    return None


def store_export(directory: Path, key: str, export: Path) -> Path:
    """Move a finished `export` into the cache `directory`, and return its new path."""
    export.chmod(0o600)
    entry = export.replace(directory / _compute_entry_name(key, export))
    evict_entries(entry)
    return entry


def _compute_entry_name(key: str, export: Path) -> str:
    """Return a file name made of `key` and the CRC-32 of the contents of `export`."""
    checksum = 0
    with export.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return f"{key}-{checksum:08x}.sqlite"
