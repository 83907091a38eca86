"""Cached columns and derived tables of large profiles.

An entry is named `INPUT-STATE-TABLE.arrow`, by three hashes: of the input's path, of the input's
state and nsysan's code, and of the table's key. A changed file or another version of nsysan looks
for other names, so nothing has to be invalidated.
"""

import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import nscommon
from nscommon.caching import Store
from nscommon.diagnostics import WARNING_CODES, WarningCode
from nscommon.errors import UnreadableInput
from nscommon.io.files import format_path
from nscommon.profile import CallExtent, Metadata, Profile, Source
from nsysan.cache.directory import (
    evict_entries,
    get_cache_root,
    get_limit_bytes,
    hash_input_path,
    list_entries,
    list_report_paths,
    prepare_cache_directory,
    remove_entries,
)
from nsysan.cache.serialization import CorruptEntryError, read_value, write_value

MIN_CACHED_BYTES = 20 * 10**6
"""A smaller input, once decompressed, is read in less time than Python takes to start."""
_MIN_FREE_DISK_BYTES = 2 * 10**9
_EVICTION_INTERVAL_BYTES = 50 * 10**6
"""While there is space, the cache's size is checked only after this much has been added."""
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_TICK_NS, _COARSE_TICK_NS = 20 * 10**6, 2 * 10**9
"""A file system's clock ticks every few milliseconds, or on some, every second or two."""


@dataclass(frozen=True)
class _CachedMetadata:
    """What an importer returns before any frame is read."""

    metadata: Metadata
    codes: list[WarningCode]
    """Those of its warnings. They are registered by a module that need not be imported again."""


class ProfileStore(Store):
    """The cache entries of one file, in the state that it had when this object was created."""

    def __init__(self, root: Path, given: str | os.PathLike[str]) -> None:
        self._given, self._path = format_path(given), Path(given).absolute()
        self._directory, self._state = root / "tables", _read_file_state(self._path)
        self._input = hash_input_path(self._path)
        version = _hash_parts(self._state, _sample_content(self._path), _hash_source_code())
        self._prefix = f"{self._input}-{version}"
        self._free_bytes, self._untrimmed_bytes = get_limit_bytes(), 0

    @staticmethod
    def for_path(given: str | os.PathLike[str]) -> "ProfileStore | None":
        """Return None if the cache is disabled, or if a change to the file could go undetected."""
        with suppress(OSError, ValueError):
            if (
                (root := get_cache_root())
                and given != "-"
                and _is_older_than_clock_tick(Path(given))
            ):
                return ProfileStore(root, given)
        return None

    def load_profile(self, reopen: Callable[[Path], Profile]) -> Profile | None:
        """Return the cached profile, if any. `reopen` is called only if a column is not cached."""
        try:
            if "opened" not in self or not prepare_cache_directory("tables"):
                return None
            opened: _CachedMetadata = self.get_value("opened", _CachedMetadata)
        except KeyError:
            return None
        WARNING_CODES.update({code.code: code for code in opened.codes})

        def open_source() -> Source:
            if (
                self._is_unchanged()
                and (reopened := reopen(self._path)).metadata == opened.metadata
            ):
                return reopened.source
            # The metadata differs where another nsys has exported the report again.
            remove_entries(
                entry
                for entry in list_entries("tables")
                if entry.path.name.startswith(self._prefix)
            )
            raise UnreadableInput(
                self._given, "was changed or removed after it was loaded", "Load it again."
            )

        return Profile(self._given, opened.metadata, _LazySource(open_source), self)

    def attach_profile(self, profile: Profile) -> Profile:
        """Return a copy of a newly imported `profile` that caches its tables in this store."""
        if not prepare_cache_directory("tables"):
            return profile
        remove_entries(
            entry
            for entry in list_entries("tables")
            if entry.path.name.startswith(self._input)
            and not entry.path.name.startswith(self._prefix)
        )
        codes = [WARNING_CODES[warning.code] for warning in profile.metadata.warnings]
        self.put_value("opened", _CachedMetadata(profile.metadata, codes))
        return Profile(profile.path, profile.metadata, profile.source, self)

    def __contains__(self, name: str) -> bool:
        return os.access(self._get_entry_path(name), os.R_OK)

    def get_value(self, name: str, kind: Any) -> Any:
        """Read an entry and mark it as used; raise `KeyError` if missing or corrupt."""
        try:
            value = read_value(self._get_entry_path(name), kind)
            os.utime(self._get_entry_path(name))
        except (OSError, CorruptEntryError):
            raise KeyError(name) from None
        return value

    def put_value(self, name: str, value: object) -> None:
        """Store `value`. Errors are ignored, because they only make the next command slower."""
        entry = self._get_entry_path(name)
        with suppress(OSError, UnicodeError):
            # Once a profile has filled the cache, more of it would only push out the rest.
            if (
                self._free_bytes <= 0
                or shutil.disk_usage(self._directory).free < _MIN_FREE_DISK_BYTES
            ):
                return
            descriptor, partial_path = tempfile.mkstemp(".part", f"{entry.stem}.", self._directory)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    write_value(value, file)
                    self._free_bytes -= file.tell()
                    self._untrimmed_bytes -= file.tell()
                if self._free_bytes >= 0 and self._is_unchanged():
                    Path(partial_path).replace(entry)
                    if self._untrimmed_bytes < 0:
                        self._untrimmed_bytes = min(evict_entries(entry), _EVICTION_INTERVAL_BYTES)
            finally:
                Path(partial_path).unlink(missing_ok=True)

    def _get_entry_path(self, name: str) -> Path:
        return (
            self._directory / f"{self._prefix}-{_hash_parts(name.encode(errors='replace'))}.arrow"
        )

    def _is_unchanged(self) -> bool:
        """Return whether the profile's file is still in the state that was recorded."""
        return _read_file_state(self._path) == self._state


class _LazySource(Source):
    """Defers opening the file, which can mean decompressing, exporting or parsing it."""

    def __init__(self, open_source: Callable[[], Source]) -> None:
        super().__init__()
        self._open = open_source

    @cached_property
    def _source(self) -> Source:
        source = self._open()
        self.dropped = source.dropped
        return source

    def read_frame(self, frame: str, columns: Sequence[str]) -> pd.DataFrame:
        return self._source.read_frame(frame, columns)

    def scan_call_extent(self) -> CallExtent | None:
        return self._source.scan_call_extent()


def _is_older_than_clock_tick(path: Path) -> bool:
    """Return True for a regular file that a further write would give a different timestamp."""
    status = path.stat()
    tick_ns = _TICK_NS if status.st_mtime_ns % 10**9 else _COARSE_TICK_NS
    age_ns = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)
    return stat.S_ISREG(status.st_mode) and abs(age_ns) > tick_ns


def _read_file_state(path: Path) -> bytes:
    """Return the inode, size, mtime and ctime of `path` and of the related files beside it."""
    states = []
    journals = [Path(f"{os.path.realpath(path)}{suffix}") for suffix in ("-wal", "-journal")]
    for file in (path, *journals, *list_report_paths(path)):
        with suppress(OSError):
            status = file.stat()
            states.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return repr(states).encode()


def _sample_content(path: Path) -> bytes:
    """Sample the file's content, since Windows has no ctime. SQLite's change counter is
    included.
    """
    size, samples = path.stat().st_size, []
    with path.open("rb") as file:
        for number in range(_SAMPLES + 1):
            file.seek(max(size - _SAMPLE_BYTES, 0) * number // _SAMPLES)
            samples.append(file.read(_SAMPLE_BYTES))
    return b"".join(samples)


@cache
def _hash_source_code() -> bytes:
    """Hash nsysan's source, because two checkouts can have one version number."""
    packages = (Path(nscommon.__file__).parent, Path(__file__).parents[2])
    files = [file for package in packages for file in sorted(package.rglob("*.py"))]
    versions = f"{nscommon.__version__} {np.__version__} {pd.__version__}".encode()
    return _hash_parts(versions, *map(Path.read_bytes, files)).encode()


def _hash_parts(*parts: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `parts`."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
