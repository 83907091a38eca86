"""Atomic file output that never overwrites a profile."""

import itertools
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nscommon.errors import UsageError
from nscommon.io.files import read_head

StrPath = str | os.PathLike[str]

_PROFILE_SIGNATURES = re.compile(
    rb"\0|NVIDIA (?:Tegra|Nsight)|traceEvents|schemaVersion|\"ph\""
    rb"|==(?:PROF|\d+)==|(?i:metric.name|total.time|duration)|Time ?\(%\)|\w__\w+\.\w|Section: "
)
"""Matches any binary data, and keywords that every supported text format contains."""
_BYTES_SEARCHED = 2**20
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")


@dataclass(frozen=True)
class OutputKind:
    """A type of output file, with the means to distinguish it from the user's data."""

    name: str
    signature: re.Pattern[bytes]
    """Matches at the start of such a file, once unpacked."""
    suffixes: tuple[str, ...]


PAGE = OutputKind("page", re.compile(rb"\W*<(?:!doctype )?html", re.I), (".html", ".htm"))


def check_output(target: StrPath, inputs: Iterable[StrPath] = (), kind: OutputKind = PAGE) -> None:
    """Raise UsageError if `target` cannot be a file, or if overwriting it could lose data.

    An existing file may be replaced if it is of this `kind`, or has its suffix and is no profile.
    """
    check_output_path(target, inputs)
    path = Path(target)
    if not path.is_file() or not path.stat().st_size or _find_descriptor(path) is not None:
        return
    head = read_head(path, _BYTES_SEARCHED)
    if kind.signature.match(head):
        return
    has_suffix = path.resolve().name.lower().endswith(kind.suffixes)
    if not (has_suffix and head) or _PROFILE_SIGNATURES.search(head):
        raise UsageError(
            str(target),
            f"is not a {kind.name} and may be a profile, so it is not overwritten",
            f"Name another file after the option, such as out{kind.suffixes[0]}.",
        )


def find_unused_path(stem: str, suffix: str) -> str:
    """Return the first of `stem1suffix`, `stem2suffix`, … that is unused, also as a directory."""
    stems = (f"{stem}{number}" for number in itertools.count(1))
    return next(f"{s}{suffix}" for s in stems if not any(map(os.path.lexists, (s, s + suffix))))


def check_output_path(target: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Raise UsageError if `target` is one of `inputs` or cannot be a file."""
    path = Path(target)
    if path.is_dir() or os.fspath(target).endswith(("/", os.sep, "/.")):
        raise UsageError(str(target), "is a directory", "Name a file to write.")
    if not path.parent.is_dir():
        raise UsageError(str(target), "its directory does not exist", "Create the directory first.")
    for source in inputs:
        with suppress(OSError):
            if path.samefile(source):
                raise UsageError(str(target), "is also an input", "Choose another output name.")


@contextmanager
def write_atomically(target: StrPath) -> Iterator[Path]:
    """Yield a temporary path whose content goes to `target` only if the block succeeds."""
    path = Path(target)
    is_stream = _find_descriptor(path) is not None or (path.exists() and not path.is_file())
    try:
        with (
            _copy_to_stream(path) if is_stream else _replace_file(path.resolve()) as temporary_path
        ):
            yield temporary_path
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(
            str(target),
            f"cannot be written ({os.strerror(error.errno) if error.errno else error})",
            "Choose a writable directory with free space.",
        ) from error


@contextmanager
def _replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}.part")
    try:
        if path.exists():
            temporary_path.touch(0o600)  # Until it gets the old file's mode, which may be private.
        yield temporary_path
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def _copy_to_stream(path: Path) -> Iterator[Path]:
    """Yield a temporary path, then copy it to a device, a pipe or an inherited descriptor."""
    with tempfile.TemporaryDirectory(prefix="nsysan-") as directory:
        temporary_path = Path(directory, "output")
        yield temporary_path
        descriptor = _find_descriptor(path)
        with (
            temporary_path.open("rb") as content,
            path.open("wb")
            if descriptor is None
            else os.fdopen(os.dup(descriptor), "wb") as stream,
        ):
            shutil.copyfileobj(content, stream)


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that a path such as /dev/stdout or /dev/fd/3 refers to."""
    if numbered := _DESCRIPTOR.fullmatch(path.as_posix()):
        return int(numbered[1])
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None
