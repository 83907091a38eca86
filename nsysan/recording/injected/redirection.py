"""Copy-on-write for Python's file functions, where the kernel can only deny writes.

Landlock protects the user's files. This module lets the common writers succeed nevertheless, in a
shadow directory, and lets the program read back what it wrote.
"""

import builtins
import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from typing import Any

from .patching import Function, on_import, wrap_function

# The functions as they are before `redirect_writes` replaces them.
_stat, _mkdir, _open = os.lstat, os.mkdir, io.open
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Shadow:
    """Maps the program's paths to their copies."""

    def __init__(self, root: str, writable_directories: Sequence[str]) -> None:
        self._root = root
        self._exempt = tuple(f"{path}/" for path in (root, *writable_directories))
        self.deleted_paths: set[str] = set()

    def get_copy_path(self, path: Any) -> str | None:
        """Return the path of the copy, or None if `path` is not redirected."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        absolute_path = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
        return None if f"{absolute_path}/".startswith(self._exempt) else self._root + absolute_path

    def resolve_for_reading(self, path: Any) -> Any:
        copy_path = self.get_copy_path(path)
        if copy_path is None:
            return path
        if copy_path in self.deleted_paths:
            return copy_path
        mode = _get_mode(copy_path)
        return path if not mode or (stat.S_ISDIR(mode) and _get_mode(path)) else copy_path

    def resolve_for_writing(self, path: Any, keeps_content: bool = False) -> Any:
        copy_path = self.get_copy_path(path)
        if copy_path is None:
            return path
        _create_directories(copy_path.rpartition("/")[0])
        if keeps_content and self.resolve_for_reading(path) is path and _get_mode(path):
            if stat.S_ISDIR(_get_mode(path)):
                _create_directories(copy_path)
            else:
                with _open(path, "rb") as source, _open(copy_path, "wb") as target:
                    shutil.copyfileobj(source, target)
        return copy_path


def redirect_writes(root: str, writable_directories: Sequence[str]) -> None:
    shadow = _Shadow(root, writable_directories)
    _redirect_opening(shadow)
    _redirect_path_operations(shadow)
    _redirect_directories(shadow)

    def redirect_saver(module: Any, name: str, keyword: str) -> None:
        """Redirect a function that passes its second argument, a path, to native code."""

        @wrap_function(module, name)
        def save(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if keyword in kwargs:
                kwargs[keyword] = shadow.resolve_for_writing(kwargs[keyword])
            else:
                args = (args[0], shadow.resolve_for_writing(args[1]), *args[2:])
            return original(*args, **kwargs)

    on_import("torch.serialization", lambda module: redirect_saver(module, "save", "f"))
    on_import("safetensors.torch", lambda module: redirect_saver(module, "save_file", "filename"))


def _redirect_opening(shadow: _Shadow) -> None:
    @wrap_function(io, "open")
    def open_file(original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):
            return original(file, mode, *args, **kwargs)
        if set(mode).isdisjoint("wax+"):
            return original(shadow.resolve_for_reading(file), mode, *args, **kwargs)
        return original(shadow.resolve_for_writing(file, "w" not in mode), mode, *args, **kwargs)

    builtins.open = io.open

    @wrap_function(os, "open")
    def open_descriptor(
        original: Function, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs.get("dir_fd") is None and flags & _WRITE_FLAGS:
            path = shadow.resolve_for_writing(path, not flags & os.O_TRUNC)
        elif kwargs.get("dir_fd") is None:
            path = shadow.resolve_for_reading(path)
        return original(path, flags, *args, **kwargs)


def _redirect_path_operations(shadow: _Shadow) -> None:
    def read_metadata(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        is_relative = kwargs.get("dir_fd") is not None
        return original(path if is_relative else shadow.resolve_for_reading(path), *args, **kwargs)

    def write_metadata(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(shadow.resolve_for_writing(path, True), *args, **kwargs)

    def move_file(original: Function, source: Any, target: Any, **kwargs: Any) -> None:
        original(
            shadow.resolve_for_writing(source, True), shadow.resolve_for_writing(target), **kwargs
        )
        shadow.deleted_paths.add(shadow.get_copy_path(source) or "")

    def create_link(
        original: Function, source: Any, target: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(source, shadow.resolve_for_writing(target), *args, **kwargs)

    def remove_path(original: Function, path: Any, **kwargs: Any) -> None:
        copy_path = None if kwargs.get("dir_fd") is not None else shadow.get_copy_path(path)
        if copy_path is None:
            original(path, **kwargs)
            return
        _stat(shadow.resolve_for_reading(path))
        with contextlib.suppress(FileNotFoundError):
            original(copy_path)
        shadow.deleted_paths.add(copy_path)

    for names, wrapper in {
        ("stat", "lstat", "access"): read_metadata,
        ("chmod", "utime", "truncate"): write_metadata,
        ("rename", "replace"): move_file,
        ("symlink",): create_link,
        ("remove", "unlink", "rmdir"): remove_path,
    }.items():
        for name in names:
            wrap_function(os, name)(wrapper)  # type: ignore[arg-type]
    # Its descriptor-based implementation would bypass the redirection.
    shutil._use_fd_functions = False  # type: ignore[attr-defined]
    if hasattr(shutil, "_rmtree_impl"):
        shutil._rmtree_impl = shutil._rmtree_unsafe  # type: ignore[attr-defined]


def _redirect_directories(shadow: _Shadow) -> None:
    @wrap_function(os, "mkdir")
    def create_directory(original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        if _get_mode(shadow.resolve_for_reading(path)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        original(shadow.resolve_for_writing(path), *args, **kwargs)

    @wrap_function(os, "scandir")
    def scan_directory(original: Function, path: Any = ".") -> Any:
        copy_path = shadow.get_copy_path(path)
        if copy_path is None or not (_get_mode(copy_path) or shadow.deleted_paths):
            return original(path)
        entries = {
            entry.name: entry
            for entry in original(shadow.resolve_for_reading(path))
            if f"{copy_path}/{os.fsdecode(entry.name)}" not in shadow.deleted_paths
        }
        if _get_mode(copy_path):
            entries |= {entry.name: _ShadowEntry(entry, path) for entry in original(copy_path)}
        return _EntryIterator(list(entries.values()))

    @wrap_function(os, "listdir")
    def list_directory(_: Function, path: Any = ".") -> list[Any]:
        return [entry.name for entry in os.scandir(path)]


class _ShadowEntry:
    """A directory entry of the shadow directory, under the path that the program expects."""

    def __init__(self, entry: Any, directory: Any) -> None:
        self._entry = entry
        self.path = os.path.join(os.fsdecode(directory), entry.name)  # noqa: PTH118

    def __fspath__(self) -> str:
        return str(self.path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _EntryIterator(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self._entries

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        pass


def _get_mode(path: Any) -> int:
    """Return the file mode, or 0 if `path` does not exist."""
    try:
        return _stat(path).st_mode
    except (OSError, ValueError):
        return 0


def _create_directories(path: str) -> None:
    if not _get_mode(path):
        _create_directories(path.rpartition("/")[0])
        with contextlib.suppress(FileExistsError):
            _mkdir(path)
