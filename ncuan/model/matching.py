"""Matches kernel names between two files, whose tools and versions demangle them differently."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from itertools import groupby, pairwise

import pandas as pd

from ncuan.model.counters import UNNAMED
from nscommon.diagnostics import register_warning_code
from nscommon.kernels import Library, classify_kernel
from nscommon.kernels.signature import extract_function_name, normalize_template_name

UNMATCHED_KERNELS = register_warning_code(
    "unmatched_kernels", "Some kernels are in only one of two files of counters.", decisive=True
)

_DIALECT = re.compile(
    r"\([\w: ]+\)(?=-?\d)"  # the type of a value: (cublasOperation_t)1
    r"|\b(?:const|volatile|instance|signed|struct|class|enum)\b"
    r"|(?:(?<=long)|(?<=short)) int\b"
)
_MIN_SIMILARITY = 0.6
_MIN_SIMILARITY_LEAD = 0.1
"""The margin by which a pair must be more similar than either name is to any other."""
_MAX_RENAMED_KERNELS = 20
_MIN_VERSIONS = 3
_MAX_LAUNCH_GROUPS = 2
"""A version runs once to warm up and once to be timed. Kernels that alternate more often are a
loop.
"""
_PUNCTUATION = re.compile(r"[^\w*-]+")


def normalize_instance_name(name: str) -> str:
    """Return the function name and the tokens of its template arguments, independent of the
    demangler.

    For example, `{lambda()#3}` equals `[lambda() (instance 3)]`, and `T const&` equals `const T &`.
    """
    return _PUNCTUATION.sub(" ", normalize_template_name(_DIALECT.sub("", name))).strip()


def are_arguments_compatible(left: str, right: str) -> bool:
    """Return True if the template arguments of two names agree, as far as both have them.

    Exports can omit or truncate the arguments.
    """
    (a, whole_a), (b, whole_b) = _tokenize_arguments(left), _tokenize_arguments(right)
    return a == b or (not whole_a and b[: len(a)] == a) or (not whole_b and a[: len(b)] == b)


def _tokenize_arguments(name: str) -> tuple[list[str], bool]:
    """Return the tokens of a name's template arguments, and whether they are complete."""
    tokens = normalize_instance_name(name).split()[1:]
    if name.count("<") > name.count(">"):
        return tokens[:-1], False
    return tokens, bool(tokens)


_NORMALIZERS: tuple[Callable[[str], str], ...] = (
    str,
    normalize_template_name,
    normalize_instance_name,
    extract_function_name,
)


def pair_names(
    left: Iterable[str], right: Iterable[str], *, same_code: bool = False
) -> dict[str, str]:
    """Map each `left` name to its unique match in `right`, trying stricter normalizations first.

    With `same_code`, different instances of a template never match.
    """
    left_names, right_names = list(dict.fromkeys(left)), list(dict.fromkeys(right))
    if len(left_names) == len(right_names) == 1 and UNNAMED in (*left_names, *right_names):
        return {left_names[0]: right_names[0]}
    pairs: dict[str, str] = {}
    for normalize in _NORMALIZERS:
        if len(pairs) == min(len(left_names), len(right_names)):
            break
        candidates: dict[str, tuple[list[str], list[str]]] = {}
        for side, names in enumerate((left_names, right_names)):
            for name in names:
                candidates.setdefault(normalize(name), ([], []))[side].append(name)
        taken = set(pairs.values())
        for a, b in candidates.values():
            if len(a) == len(b) == 1 and a[0] not in pairs and b[0] not in taken:
                agree = (
                    not same_code
                    or normalize is not extract_function_name
                    or are_arguments_compatible(a[0], b[0])
                )
                pairs |= {a[0]: b[0]} if agree else {}
    return pairs


def pair_renamed_kernels(left: list[str], right: list[str]) -> dict[str, str]:
    """Pair unmatched kernels whose names and parameters are clearly more similar than any
    alternative.
    """
    if max(len(left), len(right)) > _MAX_RENAMED_KERNELS:
        return {}
    similarity = {
        (a, b): SequenceMatcher(None, extract_function_name(a), extract_function_name(b)).ratio()
        + (
            _MIN_SIMILARITY
            if _extract_parameter_types(a)
            and _extract_parameter_types(a) == _extract_parameter_types(b)
            else 0
        )
        / 2
        for a in left
        for b in right
    }
    return {
        a: b
        for (a, b), score in similarity.items()
        if score >= _MIN_SIMILARITY
        and all(
            score - other >= _MIN_SIMILARITY_LEAD
            for (c, d), other in similarity.items()
            if (a == c) != (b == d)
        )
    }


def _extract_parameter_types(name: str) -> str:
    """Return the parameter list without const, restrict or spaces, or ""."""
    inside = re.search(r"\(([^()]*)\)$", name)
    return re.sub(r"\bconst\b|__restrict\w*|\s", "", inside[1]) if inside else ""


def find_version_series(launches: pd.DataFrame) -> list[list[str]]:
    """Return each series of user kernels that appear to be versions of one kernel, in launch order.

    Versions are consecutive, share their parameter types or name prefix, and mostly get faster.
    """
    times = launches.groupby("kernel", sort=False)["duration_ns"].median().dropna().to_dict()
    group_counts = Counter(name for name, _ in groupby(launches["kernel"]))
    candidates = [str(name) for name in times if group_counts[name] <= _MAX_LAUNCH_GROUPS]
    candidates = [
        name for name in candidates if classify_kernel(name).library in (None, Library.TRITON)
    ]
    result: list[list[str]] = []
    for key in (
        lambda name: re.split(r"[_\d]", extract_function_name(name))[0],
        _extract_parameter_types,
    ):
        for shared, group in groupby(candidates, key):
            names = [name for name in group if not any(name in series for series in result)]
            slower = sum(times[b] > 1.3 * times[a] for a, b in pairwise(names))
            if not shared or len(names) < _MIN_VERSIONS or slower > len(names) // 6:
                continue
            if times[names[0]] > 1.2 * times[names[-1]]:
                result.append(names)
    return result
