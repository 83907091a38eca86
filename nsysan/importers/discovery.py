"""Expands the user's arguments (files, directories and globs) into a list of profiles."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from nscommon.errors import UnreadableInput
from nscommon.io.files import COMPRESSION_SUFFIX, get_natural_sort_key, read_head
from nscommon.output import StrPath
from nsysan.importers.loader import IMPORTERS, list_xla_captures

_SUFFIXES = tuple(suffix for importer in IMPORTERS for suffix in importer.suffixes)
_AMBIGUOUS_SUFFIXES = (".json", ".db", ".sqlite3", ".sql", ".qdstrm")
"""Suffixes that profiles share with other files."""
_EXPORTED_TIMELINE = b'{"otherData":{"generator":"nsysan"'


def find_profiles(arguments: Iterable[StrPath]) -> list[str]:
    """Return the profiles that `arguments` name. An existing path is never treated as a glob."""
    paths: list[str] = []
    for argument in (os.fspath(given) for given in arguments):
        if hosts := list_xla_captures(Path(argument)):
            expanded = list(map(str, hosts))
        elif Path(argument).is_dir():
            expanded = _deduplicate_captures(
                str(path) for path in Path(argument).iterdir() if _is_profile(path)
            )
            if not expanded:
                raise UnreadableInput(
                    argument,
                    "is a directory with no reports or databases in it",
                    "Name the profiles themselves.",
                )
        elif not os.path.lexists(argument) and re.search(r"[*?\[]", argument):
            matches = glob.glob(argument, recursive=True)  # noqa: PTH207 (pathlib refuses absolute patterns)
            expanded = _deduplicate_captures(path for path in matches if Path(path).is_file())
            if not expanded:
                raise UnreadableInput(argument, "no such file", "Check the path or the pattern.")
        else:
            expanded = [argument]
        paths += expanded
    # The shell may have expanded job/* to both a report and its export.
    selected = set(_deduplicate_captures(paths)) - _find_exported_timelines(paths)
    return [path for path in paths if path in selected]


def _find_exported_timelines(paths: list[str]) -> set[str]:
    """Find the outputs of `nsysan timeline` that lie beside other profiles, which they
    duplicate.
    """
    files = [path for path in paths if Path(path).is_file()] if paths[1:] else []
    timelines = {path for path in files if read_head(Path(path)).startswith(_EXPORTED_TIMELINE)}
    directories = {Path(path).parent for path in files if path not in timelines}
    return {path for path in timelines if Path(path).parent in directories}


def _is_profile(path: Path) -> bool:
    """Return whether a non-hidden file is a profile, by extension or first bytes."""
    if path.name.startswith(".") or not path.is_file():
        return False
    # A damaged profile is known by its name alone, and must be reported, not passed over.
    name = COMPRESSION_SUFFIX.sub("", path.name)
    if name.endswith(_SUFFIXES):
        return True
    # So must a file that is empty or unreadable, and could have been one.
    if not (head := read_head(path)):
        return name.endswith(_AMBIGUOUS_SUFFIXES) or name != path.name
    return any(importer.signature and importer.signature.search(head) for importer in IMPORTERS)


def _identify_capture(path: str) -> tuple[tuple[str, int], int]:
    """Return a key that the files of one capture share, and this file's preference rank."""
    plain = COMPRESSION_SUFFIX.sub("", path)
    for number, importer in enumerate(IMPORTERS):
        for preference, suffix in enumerate(importer.suffixes):
            if plain.endswith(suffix):
                return (plain.removesuffix(suffix), number), preference
    return (plain, 0), 0


def _deduplicate_captures(paths: Iterable[str]) -> list[str]:
    """Keep one file of each report, its export and their compressed copies: the plain export."""
    by_capture: dict[tuple[str, int], str] = {}
    for path in sorted(paths, key=lambda path: (_identify_capture(path)[1], len(path))):
        by_capture.setdefault(_identify_capture(path)[0], path)
    return sorted(by_capture.values(), key=get_natural_sort_key)
