"""The operators as a tree, and the operator and source line of each launch or moment."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nsysan.model.arrays import NONE, find_nearest_ancestors, get_category_codes, to_numpy
from nsysan.model.host.calls import get_launched_operations
from nsysan.model.host.nvtx import RangeStack, build_stacks, find_range_parents, get_nvtx_ranges
from nsysan.model.host.threads import get_thread_table
from nsysan.model.intervals import Indices, Times, get_bounds, iter_groups

_FIELDS = re.compile(
    r"(?P<stashed>, stashed seq = (?P<stashed_seq>\d{1,18}))?(?:, seq = (?P<seq>-?\d{1,18}))?"
    r"(?:, op_id = \d+)?(?:, sizes = (?P<sizes>\[[\[\]\d, ]*\]))?(?:, input_op_ids = .*)?"
)
_FIRST_FIELD = re.compile(r", (?:stashed seq|seq|op_id|sizes) = ")
_OPERATOR = re.compile(r"^[a-z_][\w.]*::|Backward|^triton_")
"""`record_function` ranges get the same fields. Their names are free, and they have no `seq`."""


class OperatorName(NamedTuple):
    name: str
    shape: str | None
    sequence: int | None
    is_operator: bool
    is_backward: bool

    @property
    def series(self) -> str:
        """The name and input shapes, which repeats of one operator share."""
        return (
            f"{self.name}, sizes = {self.shape}" if self.is_operator and self.shape else self.name
        )


def parse_operator(text: str) -> OperatorName | None:
    """Parse a range name such as `aten::mm, seq = 7, sizes = [[2, 3]]`; None if not PyTorch's."""
    first = _FIRST_FIELD.search(text)
    fields = first and _FIELDS.fullmatch(text, first.start())
    if not first or not fields:
        return None
    name, number = text[: first.start()], int(fields["stashed_seq"] or fields["seq"] or -1)
    backward = bool(fields["stashed"]) or "Backward" in name or name.startswith("autograd::engine")
    is_operator = number >= 0 or bool(_OPERATOR.search(name))
    return OperatorName(
        name, fields["sizes"], number if number >= 0 else None, is_operator, backward
    )


NO_OPERATOR = "[no operator]"
_INPUTS = ("shape", "input_types", "input_values")
_COMMS_RECORD = "record_param_comms"
"""Not an operator, but a note of a collective's sizes inside the one that runs it."""
_MAX_DEPTH = 200
"""Operators nest about ten deep. This bounds the time spent on a corrupt trace."""


@memoize
def build_operator_tree(profile: Profile) -> pd.DataFrame:
    """Return the operators of the threads that call CUDA, parents first. It may be empty.

    Columns: `start_ns`, `end_ns`, `thread`, `name`, `shape`, `input_types`, `input_values`,
    `sequence`, `is_backward`; and, as rows of this frame or NONE, `parent`, `root` and `forward`:
    the forward operator whose gradient a backward operator or its descendant computes.
    """
    tree: pd.DataFrame = _read_operators(profile)
    if tree.empty:
        tree = _parse_range_operators(profile)
    if len(tree):
        report_progress("Nesting the operators")
    starts, ends = get_bounds(tree)
    order = np.lexsort((-ends, starts))
    tree = tree.take(order[tree["thread"].to_numpy()[order] != NONE]).reset_index(drop=True)
    parents = find_range_parents(tree)
    roots, forward = (
        find_nearest_ancestors(parents, parents == NONE),
        _link_forward_operators(profile, tree),
    )
    forward = concatenate(forward, NONE)[find_nearest_ancestors(parents, forward != NONE)]
    return tree.assign(parent=parents, root=roots, forward=forward)


def iter_ancestors(parents: Indices) -> Iterator[tuple[Indices, Indices]]:
    """Yield (rows, their parents), then (rows, their grandparents), and so on."""
    rows = np.flatnonzero(parents != NONE)
    above = parents[rows]
    for _ in range(_MAX_DEPTH):
        if not len(rows):
            break
        yield rows, above
        further = parents[above] != NONE
        rows, above = rows[further], parents[above[further]]


def _read_operators(profile: Profile) -> pd.DataFrame:
    rows = profile.frame("operators")
    rows = rows[rows["name"] != _COMMS_RECORD]
    return rows[["start_ns", "end_ns", "name", *_INPUTS]].assign(
        thread=get_thread_table(profile).lookup_threads(rows),
        sequence=to_numpy(rows["sequence"]),
        is_backward=rows["is_backward"].to_numpy(bool, na_value=False),
    )


def _parse_range_operators(profile: Profile) -> pd.DataFrame:
    """Return operator rows parsed from NVTX range names, as `emit_nvtx` writes them."""
    ranges = get_nvtx_ranges(profile)
    parsed = [parse_operator(name) for name in ranges["name"].cat.categories]
    operators = {
        code: operator
        for code, operator in enumerate(parsed)
        if operator and operator.is_operator and operator.name != _COMMS_RECORD
    }
    ranges = ranges[np.isin(get_category_codes(ranges["name"]), list(operators))]
    facts = pd.DataFrame(
        [
            (operator.name, operator.shape, operator.sequence, operator.is_backward)
            for operator in operators.values()
        ],
        pd.Index(list(operators), dtype=np.int64),
        ["name", "shape", "sequence", "is_backward"],
        dtype=object,
    ).loc[get_category_codes(ranges["name"])]
    unknown = pd.Categorical([None] * len(ranges))
    return ranges[["start_ns", "end_ns", "thread"]].assign(
        name=pd.Categorical(facts["name"]),
        shape=pd.Categorical(facts["shape"]),
        input_types=unknown,
        input_values=unknown,
        sequence=to_numpy(facts["sequence"].astype("Int64")),
        is_backward=facts["is_backward"].to_numpy(bool),
    )


def _link_forward_operators(profile: Profile, tree: pd.DataFrame) -> Indices:
    """Return, for each backward operator, the last earlier forward one with its sequence number.

    Every operator records the number of the next autograd node, so the last one created that node.
    """
    numbered = pd.DataFrame(
        {
            "row": np.arange(len(tree)),
            "pid": get_thread_table(profile).pids[tree["thread"].to_numpy()],
            "sequence": tree["sequence"],
        }
    )[tree["sequence"] != NONE]
    backward = tree["is_backward"][numbered.index]
    made = numbered[~backward].assign(twin=lambda rows: rows["row"])
    tied = pd.merge_asof(numbered[backward], made, on="row", by=["pid", "sequence"])
    forward_rows = np.full(len(tree), NONE)
    forward_rows[tied["row"].to_numpy()] = tied["twin"].fillna(NONE).to_numpy(np.intp)
    return forward_rows


@memoize
def _build_operator_stacks(profile: Profile) -> dict[int, RangeStack]:
    return build_stacks(build_operator_tree(profile), "thread")


def find_operators_at(profile: Profile, threads: Indices, times: Times) -> Indices:
    """Return the row of the innermost operator of each thread at each time, or NONE."""
    return find_innermost_rows(_build_operator_stacks(profile), threads, times)


def find_innermost_rows(
    by_thread: dict[int, RangeStack], threads: Indices, times: Times
) -> Indices:
    """Return the row of the innermost range open at each (thread, time), or NONE."""
    result = np.full(len(times), NONE)
    for thread, rows in iter_groups(threads):
        if thread in by_thread:
            result[rows] = by_thread[thread].find_innermost(times[rows])
    return result


def get_launch_midpoints(work: pd.DataFrame) -> tuple[Indices, Times]:
    """Return the thread and the midpoint of each operation's launch call.

    Old traces round to microseconds, so a call's start can coincide with an operator's boundary.
    The operations of a graph launch each get an equal part of the call, as XLA's operators do.
    """
    starts, ends = (work[column].to_numpy(np.int64) for column in ("call_start_ns", "call_end_ns"))
    times, calls = starts + (ends - starts) // 2, work["call"].to_numpy()
    if len(rows := np.flatnonzero(work["call"].duplicated(keep=False) & (calls != NONE))):
        by_call = work["start_ns"].iloc[rows].groupby(calls[rows])
        shares = (by_call.rank("first") - 0.5) / by_call.transform("size")
        times[rows] = starts[rows] + (ends - starts)[rows] * shares.to_numpy()
    return work["thread"].to_numpy(np.intp), times


@memoize
def find_launching_operators(profile: Profile) -> Indices:
    """Return the innermost operator at each operation's launch, or NONE."""
    return find_operators_at(profile, *get_launch_midpoints(get_launched_operations(profile)))


@memoize
def _index_user_frames(profile: Profile) -> tuple[pd.DataFrame, dict[int, RangeStack]]:
    """Return the user's Python frames, with `source` as `file.py:line`, and a stack per thread."""
    frames = profile.frame("python_frames")
    frames = frames[frames["package"].isna()]
    frames = frames.assign(thread=get_thread_table(profile).lookup_threads(frames))
    starts, ends = get_bounds(frames)
    frames = frames.iloc[np.lexsort((-ends, starts))]
    frames = frames[frames["thread"] != NONE].reset_index(drop=True)
    source = frames["file"].astype(str) + ":" + frames["line"].astype(str)
    return frames.assign(source=source.astype("category")), build_stacks(frames, "thread")


def find_origins(profile: Profile, threads: Indices, times: Times) -> pd.DataFrame:
    """Return what each thread was running at each time, as nullable categorical columns.

    `operator` and `shape` describe the innermost operator, and `outer` the one that the program
    called. `source` and `function` are the innermost user frame. The backward pass has no Python
    frames, so it gets those of its forward operator.
    """
    tree = build_operator_tree(profile)
    frames, by_thread = _index_user_frames(profile)
    rows = find_operators_at(profile, threads, times)
    roots, forward = (concatenate(tree[column], NONE)[rows] for column in ("root", "forward"))
    frame_rows = find_innermost_rows(by_thread, threads, times)
    tied = np.flatnonzero((frame_rows == NONE) & (forward != NONE))
    forward_operators = tree.iloc[forward[tied]]
    frame_rows[tied] = find_innermost_rows(
        by_thread, forward_operators["thread"].to_numpy(), get_bounds(forward_operators)[0]
    )
    return pd.DataFrame(
        {
            "operator": take_categories(tree["name"], rows),
            "shape": take_categories(tree["shape"], rows),
            "outer": take_categories(tree["name"], roots),
            "source": take_categories(frames["source"], frame_rows),
            "function": take_categories(frames["name"], frame_rows),
        }
    )


@memoize
def find_launch_origins(profile: Profile) -> pd.DataFrame:
    """Return `find_origins` at the launch of every operation."""
    return find_origins(profile, *get_launch_midpoints(get_launched_operations(profile)))


def take_categories(column: "pd.Series[Any]", rows: Indices) -> pd.Categorical:
    """Return the values of a categorical column at `rows`; missing for NONE."""
    return pd.Categorical.from_codes(
        concatenate(get_category_codes(column), NONE)[rows], column.cat.categories
    )
