"""Removes passwords, user names and host names from output that may be shared."""

import dataclasses
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from nscommon.document import Document

_TENSORBOARD_HOST = re.compile(r"^(?!rank_)[^/\\]+(?=_\d+\.\d+\.pt\.trace\.json)")
"""`tensorboard_trace_handler` names a file `HOST_PID.TIME.pt.trace.json`."""
_JAX_HOST = re.compile(r"^[^/\\]+(?=\.(?:xplane\.pb|trace\.json))")
"""`jax.profiler` names a file `HOST.xplane.pb`, in a directory that is named after the time."""
_JAX_RUN_DIRECTORY = re.compile(r"\d{4}(?:_\d\d){5}")
_HOME_PARENTS = ("home", "Users")
_REDACTED = "***"
_MAY_NAME_A_SERVER = re.compile(
    r"postgres[\w+]*(?::|//)|^\w+://[^/\s]*@|(?:^|\s)password\s*=", re.IGNORECASE
)
_OPTION = "--db"
_originals: dict[str, str] = {}


class VerbatimText(str):
    """Text that `redact_document` keeps, such as an output path that a script must open."""


def redact_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """Yield `arguments` without any database's password, user, host or directory.

    A connection string is replaced whole, because a mistyped one cannot be parsed.
    """
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        value = argument.removeprefix(f"{_OPTION}=")
        if previous == _OPTION or value != argument or _MAY_NAME_A_SERVER.search(value):
            is_plain_path = not re.search("[:@=]|^postgres.*//", value)
            redacted = PurePath(value).name if is_plain_path else _REDACTED
            _originals[redacted] = value
            argument = argument.removesuffix(value) + redacted
        yield argument


def restore_database_argument(value: str | None) -> str | None:
    """Return the original value of `--db`, given its redacted form."""
    return value if value is None else _originals.get(value, value)


def shorten_paths(paths: Sequence[str]) -> list[str]:
    """Return the fewest trailing components that distinguish `paths`, without any host name.

    Paths that differ only by their home directory are numbered instead.
    """
    distinct = {path: PurePath(path) for path in paths}
    names = _redact_host_names(list(distinct))
    parts = [(*_get_public_directories(distinct[path]), names[path]) for path in distinct]
    depths = range(1, max(map(len, parts), default=1) + 1)
    depth = next(n for n in depths if len({p[-n:] for p in parts}) == len(set(parts)))
    shortened = [str(PurePath(*p[-depth:])) for p in parts]
    if len(set(shortened)) < len(set(distinct.values())):
        shortened = [f"{name} ({number})" for number, name in enumerate(shortened, 1)]
    return list(map(dict(zip(distinct, shortened, strict=True)).__getitem__, paths))


def _get_public_directories(path: PurePath) -> tuple[str, ...]:
    """Return the directories of `path` below its root, and below the home directory if any."""
    parts = path.parent.parts[bool(path.anchor) :]
    return parts[max((n + 2 for n, part in enumerate(parts) if part in _HOME_PARENTS), default=0) :]


def _redact_host_names(paths: Sequence[str]) -> dict[str, str]:
    """Map each path to its file name, in which a host name becomes `host0`, `host1` and so on."""
    aliases: dict[str, str] = {}

    def get_alias(host: re.Match[str]) -> str:
        return aliases.setdefault(host[0], f"host{len(aliases)}")

    def redact_name(path: PurePath) -> str:
        is_from_jax = _JAX_RUN_DIRECTORY.fullmatch(Path(path).absolute().parent.name)
        return (_JAX_HOST if is_from_jax else _TENSORBOARD_HOST).sub(get_alias, path.name)

    return {path: redact_name(PurePath(path)) for path in paths}


def redact_document(document: "Document") -> "Document":
    """Remove the directories of absolute input paths, and host names, from all of `document`."""
    paths = list(dict.fromkeys(document.inputs))
    replacements = {PurePath(path).name: name for path, name in _redact_host_names(paths).items()}
    for path, shortened in zip(paths, shorten_paths(paths), strict=True):
        if PurePath(path).is_absolute():
            replacements[path] = shortened
    if not (private := [text for text, public in replacements.items() if text != public]):
        return document
    pattern = re.compile("|".join(map(re.escape, sorted(private, key=len, reverse=True))))
    redacted = _map_strings(document, lambda text: pattern.sub(lambda m: replacements[m[0]], text))
    return cast("Document", redacted)


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """Copy nested dataclasses, containers and frames, applying `function` to each string."""
    import pandas as pd

    if type(value) is str:
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_map_strings(item, function) for item in value)
    if isinstance(value, Generator):
        return (_map_strings(item, function) for item in value)
    if isinstance(value, Mapping):
        return {_map_strings(k, function): _map_strings(v, function) for k, v in value.items()}
    if isinstance(value, pd.DataFrame):
        value = value.copy(deep=False)
        for index, dtype in enumerate(value.dtypes):
            cells = [] if dtype.kind in "biuf" else value.iloc[:, index].tolist()
            texts = {cell for cell in cells if type(cell) is str}
            if any(function(text) != text for text in texts):
                value.isetitem(index, pd.Series(_map_strings(cells, function), value.index, object))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(
                value, field.name, _map_strings(getattr(value, field.name), function)
            )
    return value
