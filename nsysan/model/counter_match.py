"""Matches traced kernels to their counters, although the two profilers spell names differently."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
import pandas as pd

from ncuan.timeline import (
    FAILED_LAUNCH,
    are_arguments_compatible,
    find_collection_warnings,
    normalize_instance_name,
)
from nscommon.diagnostics import AnalysisWarning, register_warning_code
from nscommon.errors import MissingData
from nscommon.kernels import shorten_kernel_name
from nscommon.kernels.signature import extract_function_name
from nscommon.profile import ColumnSelection, Profile
from nscommon.units import pluralize
from nsysan.model.arrays import get_category_codes, to_numpy
from nsysan.model.gpu.operations import OPERATIONS
from nsysan.model.intervals import Indices
from nsysan.model.scope import Scope

SHAPE = tuple(f"{level}_{axis}" for level in ("grid", "block") for axis in "xyz")
SHAPES: ColumnSelection = {"kernels": (*OPERATIONS["kernels"], *SHAPE)}

Key = tuple[str, tuple[int, ...]]

_WARN_DIFFERENT_GPUS = register_warning_code(
    "different_gpus", "The inputs were recorded on different GPUs.", decisive=True
)
_WARN_MATCHED_BY_BARE_NAME = register_warning_code(
    "matched_by_bare_name",
    "Counters were matched without template arguments, so they may belong to another "
    "instantiation.",
    decisive=True,
)


def group_launches(launches: pd.DataFrame) -> tuple[pd.DataFrame, Indices]:
    """Return one row per distinct (name, grid, block), and that row's index for each launch."""
    key_of = get_category_codes(launches["name"]).astype(np.int64)
    for column in SHAPE:
        numbers, values = pd.factorize(to_numpy(launches[column]))
        key_of = pd.factorize(key_of * len(values) + numbers)[0]
    keys = launches[["name", *SHAPE]][~pd.Index(key_of).duplicated()].reset_index(drop=True)
    keys["name"] = keys["name"].astype(str)
    return keys, key_of


def match_launches(
    keys: pd.DataFrame, counters: Profile, usable: Sequence[bool], command: str
) -> tuple[list[list[int]], list[bool]]:
    """Return, per key, the rows of `counters` with the same kernel, grid and block.

    Names with template arguments are matched first. The rest are matched by bare name, unless their
    template arguments conflict. The second list flags the keys that were matched by bare name.
    """
    counter_kernels = counters.frame("kernels", "name", *SHAPE)
    names = counter_kernels["name"].astype(str).tolist()
    # nvprof's metric tables have no grid or block.
    shape = [
        column
        for column in SHAPE
        if counter_kernels[column].notna().any() and keys[column].notna().any()
    ]

    def match_by(normalize_name: Callable[[str], str], free: Sequence[bool]) -> list[list[int]]:
        index: defaultdict[Key, list[int]] = defaultdict(list)
        for row, key in enumerate(_build_match_keys(counter_kernels, shape, normalize_name)):
            if free[row]:
                index[key].append(row)
        return [index.get(key, []) for key in _build_match_keys(keys, shape, normalize_name)]

    exact = match_by(normalize_instance_name, usable)
    taken = {row for rows in exact for row in rows}
    left_over = match_by(
        extract_function_name, [free and row not in taken for row, free in enumerate(usable)]
    )
    agree = cache(are_arguments_compatible)
    matches = [
        rows or [row for row in others if agree(name, names[row])]
        for name, rows, others in zip(keys["name"], exact, left_over, strict=True)
    ]
    if not any(matches):
        raise MissingData(
            counters.path,
            "matches no kernel of the trace by name, grid and block",
            f"Collect counters from the same program and input: {command}",
        )
    return matches, [bool(rows) and not same for rows, same in zip(matches, exact, strict=True)]


def warn_counter_mismatch(
    scope: Scope, counters: Profile, keys: pd.DataFrame
) -> Iterator[AnalysisWarning]:
    """Yield warnings if the counters may not describe the traced kernels.

    `keys` needs the column `by_bare_name`.
    """
    yield from dict.fromkeys(
        warning
        for warning in find_collection_warnings(counters)
        if warning in counters.metadata.warnings or warning.code == FAILED_LAUNCH.code
    )
    if len(bare := keys[keys["by_bare_name"]]):
        yield _WARN_MATCHED_BY_BARE_NAME(
            f"The counters of {pluralize(bare['name'].nunique(), 'kernel')}, such as "
            f"{shorten_kernel_name(bare['name'].iloc[0], 60)}, are matched by bare name: a file "
            "lacks "
            "template arguments, so they may be those of another instantiation of the template.",
            "Export the counters with ncu --print-kernel-base demangled.",
        )
    counter_gpus = set(counters.frame("devices", "name")["name"].dropna())
    if counter_gpus and not counter_gpus & set(scope.gpus.values()):
        yield _WARN_DIFFERENT_GPUS(
            f"The counters are from {', '.join(sorted(counter_gpus))}, and the trace from "
            f"{', '.join(sorted(set(scope.gpus.values())))}. Counts may not carry over, and peaks "
            "do not.",
            "Collect the counters on the GPU that was traced.",
        )


def _build_match_keys(
    kernels: pd.DataFrame, shape: list[str], normalize_name: Callable[[str], str]
) -> list[Key]:
    """Return (normalized name, values of the `shape` columns) for each kernel row."""
    names = [str(name) for name in kernels["name"]]
    spellings = {name: normalize_name(name) for name in set(names)}
    shapes = (
        np.array([to_numpy(kernels[column]) for column in shape]).reshape(len(shape), len(names)).T
    )
    return [(spellings[name], tuple(row)) for name, row in zip(names, shapes.tolist(), strict=True)]
