"""Builds operators and source lines from the HLO operation and the name scope of each kernel."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from google.protobuf.message import DecodeError

from nscommon.kernels import shorten_kernel_name
from nsysan.importers.columns import SPAN
from nsysan.importers.kineto.python_frames import StackFrame, parse_frame
from nsysan.importers.xla.xplane import MESSAGES, decode_text

_MAX_SCOPE_DEPTH = 24
_KEY = ["program_id", "hlo_module", "hlo_op", "name", "event", "is_repeated"]


class Instruction(NamedTuple):
    name: str
    scope: str = ""
    frame: StackFrame | None = None


def _parse_instructions(program: bytes) -> dict[str, Instruction]:
    """Return a module's instructions, by the name of the kernel that XLA would generate."""
    with suppress(DecodeError, IndexError):
        module = MESSAGES["Hlo"].FromString(program).module
        frames = _find_user_frames(module.frame_index)
        return {
            _to_kernel_name(decode_text(item.name)): Instruction(
                decode_text(item.name),
                decode_text((metadata := item.metadata).op_name),
                frames[metadata.frame_id] or _parse_user_frame(metadata.file, metadata.line, b"?"),
            )
            for computation in module.computations
            for item in computation.instructions
        }
    return {}


def find_user_files(program: bytes) -> list[str]:
    """Return the base names of the user's files in a module's stack frames."""
    paths = MESSAGES["Hlo"].FromString(program).module.frame_index.files
    return [frame.file for path in paths if (frame := _parse_user_frame(path, 0, b"?"))]


def _to_kernel_name(name: str) -> str:
    """Strip a `.kd` suffix, and replace each non-word character with `_`."""
    return re.sub(r"\W", "_", name.removesuffix(".kd"))


def _parse_user_frame(path: bytes, line: int, function: bytes) -> StackFrame | None:
    """Return the stack frame, or None if it has no path or is in a package."""
    frame = parse_frame(decode_text(b"%b(%d): %b" % (path, line, function)), "") if path else None
    return frame if frame and frame.package is None else None


def _find_user_frames(index: Any) -> list[StackFrame | None]:
    """Return the innermost user frame for each frame ID. IDs count from 1, parents first."""
    frames: list[StackFrame | None] = [None]
    for frame in index.frames:
        location = index.locations[frame.location_id - 1]
        path, function = (
            index.files[location.file_id - 1],
            index.functions[location.function_id - 1],
        )
        frames.append(_parse_user_frame(path, location.line, function) or frames[frame.parent_id])
    return frames


def build_origins(
    work: pd.DataFrame, programs: Mapping[int, bytes]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the `operators` and `python_frames` rows for GPU operations.

    `work` is sorted by thread and time, and has each operation's part of its launch call as
    `start_ns` and `end_ns`, and the index of its module's `run`.
    """
    work = work.assign(is_repeated=work.duplicated(["correlation_id", "event"], keep=False))
    codes = work.groupby(_KEY, observed=True, dropna=False, sort=False).ngroup().to_numpy()
    keys = work[_KEY].iloc[np.unique(codes, return_index=True)[1]].astype(object)
    keys = keys.where(keys.notna(), None)
    parsed = {key: _parse_instructions(programs.get(key, b"")) for key in set(keys["program_id"])}
    instructions = [_find_instruction(k, parsed[k["program_id"]]) for k in keys.to_dict("records")]
    paths = list(map(_list_scopes, keys["hlo_module"], instructions))
    operators = pd.concat(_iter_scope_rows(work, paths, codes), ignore_index=True)
    operators["is_backward"] = operators["name"].astype(str).str.contains("transpose(", regex=False)
    frames = pd.DataFrame(
        [item.frame or (None,) * len(StackFrame._fields) for item in instructions],
        columns=["name", "file", "line", "package"],
    ).iloc[codes]
    return operators, work[SPAN].join(frames.set_axis(work.index)).dropna(subset="file")


def _find_instruction(key: Any, instructions: Mapping[str, Instruction]) -> Instruction:
    """Return a kernel's HLO instruction by op or kernel name, else a bare name."""
    operation = key["hlo_op"] or ""
    if operation and not operation.startswith("command_buffer"):
        known = instructions.get(_to_kernel_name(operation), Instruction(operation))
        return known._replace(scope=known.scope or key["name"] or "")
    # In a CUDA graph, only the kernel's name identifies its instruction. Identical fusions share
    # one kernel, so a name that repeats does not identify a scope or a source line.
    known = instructions.get(_to_kernel_name(key["event"]), Instruction(""))
    name = known.name or shorten_kernel_name(key["event"])
    return Instruction(name) if key["is_repeated"] else known._replace(name=name)


def _list_scopes(module: str, instruction: Instruction) -> list[str]:
    """Return the module, the nested scopes of a name such as `jit(f)/a/b/mul`, and the HLO name."""
    parts = instruction.scope.partition(";")[0].split("/")[:-1]
    scopes = [part for part in parts if not part.startswith(("jit(", "pjit("))][:_MAX_SCOPE_DEPTH]
    return [
        module,
        *("/".join(scopes[: depth + 1]) for depth in range(len(scopes))),
        instruction.name,
    ]


def _iter_scope_rows(
    work: pd.DataFrame, paths: list[list[str]], codes: Any
) -> Iterator[pd.DataFrame]:
    """Yield the operators of each depth. Consecutive operations of a run share their rows."""
    starts, ends, tids, runs = (work[c].to_numpy() for c in (*SPAN, "run"))
    is_first = np.diff(runs, prepend=runs[:1] - 1) != 0
    for depth in range(max(map(len, paths), default=1)):
        names = np.array([path[depth] if depth < len(path) else None for path in paths], object)
        is_first |= np.diff(pd.factorize(names)[0][codes], prepend=-2) != 0
        firsts, lasts = np.flatnonzero(is_first), np.flatnonzero(np.roll(is_first, -1))
        rows = {"start_ns": starts[firsts], "end_ns": ends[lasts], "tid": tids[firsts]}
        yield pd.DataFrame({**rows, "name": names[codes[firsts]]}).dropna(subset="name")
