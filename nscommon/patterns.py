"""Matching the names in a profile against a user's glob pattern."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from nscommon.kernels import shorten_kernel_name
from nscommon.kernels.names import shorten_name
from nscommon.kernels.signature import extract_function_name

_MAX_SUGGESTIONS = 5
_WIDTH = 40


def matches_pattern(name: str, pattern: str, *, part: bool = False) -> bool:
    """Return True if `pattern` equals `name` or matches it as a glob, or with `part`, is a
    substring.

    Equality is tested first because names contain brackets, which are special in a glob.
    """
    return name == pattern or (part and pattern in name) or fnmatchcase(name, pattern)


def find_matching_kernels(names: Iterable[str], pattern: str) -> list[str]:
    """Return the `names` that match by full or bare name, else by short name, else by substring."""
    names = list(names)
    matched = [
        name
        for name in names
        if matches_pattern(name, pattern) or matches_pattern(extract_function_name(name), pattern)
    ]
    matched = matched or [
        name for name in names if matches_pattern(shorten_kernel_name(name), pattern)
    ]
    return matched or [name for name in names if matches_pattern(name, pattern, part=True)]


def format_suggestions(
    names: Iterable[str], pattern: str, format_name: Callable[[str], str] = str
) -> str:
    """Format a few of `names` to suggest for an unmatched `pattern`, the most similar first."""
    candidates = list(dict.fromkeys(map(format_name, names)))
    similar = get_close_matches(pattern.strip("*"), candidates, _MAX_SUGGESTIONS)
    suggestions = list(dict.fromkeys([*similar, *candidates[:_MAX_SUGGESTIONS]]))[:_MAX_SUGGESTIONS]
    return ", ".join(repr(shorten_name(name, _WIDTH)) for name in suggestions)
