"""An inference server's iterations: its forward passes, each a prefill, a decode or mixed.

    host   |─ prefill ─|·|─ decode ─|·|─ decode ─|· · · · no requests · · · ·|─ prefill ─|
    GPU      ▓▓▓▓▓▓▓▓▓▓    ░░░░░░░░░    ░░░░░░░░░                              ▓▓▓▓▓▓▓▓▓▓

An iteration owns what the host launched until the next one began. Like a step, it ends when that
work has, and lasts from the end of the one before. Time without requests is in none.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nscommon.arrays import concatenate
from nscommon.caching import memoize
from nscommon.profile import Profile
from nsysan.model.arrays import NONE
from nsysan.model.host.calls import get_host_calls, match_names
from nsysan.model.intervals import Intervals, Mask, Times, get_bounds, measure_union_by
from nsysan.model.lost_records import find_earlier_work
from nsysan.model.serving.labels import Engine, Phase, find_labelled_passes
from nsysan.model.serving.passes import (
    classify_phases,
    count_tokens,
    find_host_ends,
    find_pass_ends,
    is_attention,
    mark_recomputing_passes,
    measure_pass_sizes,
    sort_by_launch,
)
from nsysan.model.training import is_training
from nsysan.model.view import View, get_operations, get_process_operations

_MIN_WAIT_RATIO = 20
"""A pause before a prefill is a wait for requests from this multiple of the median pause."""
_MAX_DECODE_TOKENS = 8
"""The most tokens per request in a decode, including draft tokens and padding."""
_COUNTS = ["requests", "tokens", "prompt_tokens", "cached_tokens"]


@dataclass(frozen=True, eq=False)
class ServerIterations:
    engine: Engine | None
    """None for a custom loop, or a library's `generate`."""
    labelled: bool
    """Whether the engine's ranges state the phases. Otherwise no iteration is called mixed."""
    pid: int
    iterations: pd.DataFrame
    """Per iteration: `name`, `phase`; `requests`, `tokens`, `prompt_tokens` and `cached_tokens`,
    or NONE; `start_ns`, `end_ns`, `duration_ns`, `busy_ns`; `waited_ns`, the time without requests
    before it; `launches`, `graph_launches`, `operation_count`, `graph_operation_count`;
    `attends_in_graph`, if most attention kernels are a graph's; and its `host_start_ns`,
    `host_end_ns` and `thread`."""
    owner: NDArray[np.int32]
    """For each row of `get_operations(view)`, its label in `iterations`, or NONE."""
    recomputes: bool
    """Whether each decode processes the whole sequence again, because there is no KV cache."""
    in_calls: bool
    """Whether this is a repeated call, such as `generate`: a prefill, then its own decodes."""

    @property
    def waits(self) -> Intervals:
        """The time without requests."""
        starts = self.iterations["start_ns"]
        return Intervals.from_bounds(starts - self.iterations["waited_ns"], starts)

    def select_phases(self, *phases: Phase) -> pd.DataFrame:
        """Return the iterations whose phase is one of `phases`."""
        return self.iterations[self.iterations["phase"].isin(phases)]

    def mark_operations(self, iterations: pd.DataFrame) -> Mask:
        """Return a mask of the operations that the given rows of `iterations` launched."""
        return np.isin(self.owner, iterations.index, kind="table")


@memoize
def find_serving(view: View, pid: int | None = None) -> ServerIterations | None:
    """Return the iterations of process `pid`, by default the busiest; None if it is no server."""
    work = get_process_operations(view, pid)
    if work.empty or is_training(view):
        return None
    pid = int(work["pid"].iloc[0])
    if len(passes := find_labelled_passes(view, pid)):
        host_passes = _extend_labelled_passes(view, passes, work)
        if host_passes.empty:
            return None
        return _build_iterations(
            view, pid, _add_token_counts(view, host_passes, work), Engine(passes["engine"].iloc[0])
        )
    host_passes = _infer_passes(view, work) if is_attention(view, work).any() else pd.DataFrame()
    return (
        _build_iterations(view, pid, host_passes, None)
        if len(host_passes)
        else _select_window_iterations(view, pid)
    )


def _select_window_iterations(view: View, pid: int) -> ServerIterations | None:
    """Detect the iterations in the whole run, and return those in the view's window of steps."""
    if not (view.whole and view.window.steps and (whole := find_serving(view.whole, pid))):
        return None
    iterations = whole.iterations
    inside = view.window.intervals.contains_times(
        (iterations["start_ns"] + iterations["end_ns"]).to_numpy() // 2
    )
    labels = concatenate(np.where(inside, np.cumsum(inside) - 1, NONE), NONE).astype(np.int32)
    selected = iterations[inside].reset_index(drop=True)
    return replace(whole, iterations=selected, owner=labels[whole.owner]) if len(selected) else None


def _extend_labelled_passes(view: View, passes: pd.DataFrame, work: pd.DataFrame) -> pd.DataFrame:
    """Extend each labelled range to the next, to include sampling and scheduling."""
    starts, ends = get_bounds(passes)
    calls = get_host_calls(view.profile)
    calls = calls[
        (calls["thread"] == passes["thread"].iloc[0]) & ~match_names(calls, "Device|Profiler")
    ]
    calls = calls.sort_values("start_ns")
    following = concatenate(starts[1:], view.window.end_ns + 1)
    last_call = concatenate(0, np.maximum.accumulate(calls["end_ns"].to_numpy()))
    done = np.maximum(ends, last_call[np.searchsorted(calls["start_ns"].to_numpy(), following)])
    done[:-1] = np.minimum(done[:-1], following[:-1])
    pauses = following - done
    usual_ns = int(np.median(pauses[:-1])) if len(pauses) > 1 else 0
    leads_to = concatenate(
        passes["phase"][1:].where(passes["requests"][1:] != 0, Phase.PREFILL), ""
    )
    waits = (leads_to == Phase.PREFILL) & _is_request_wait(pauses, usual_ns, done - starts)
    ends = np.where(waits, done + usual_ns, concatenate(following[:-1], done[-1]))
    extended = passes.assign(host_start_ns=starts, host_end_ns=ends, read_bytes=NONE)
    return extended[extended["requests"] != 0].reset_index(drop=True)


def _add_token_counts(view: View, passes: pd.DataFrame, work: pd.DataFrame) -> pd.DataFrame:
    """Count tokens from shapes and grids, where the engine's labels do not state them.

    SGLang states them only for EXTEND. vLLM's `execute_new_N_cached_M` never does, and reports
    a prompt's later chunks as cached requests.
    """
    running = passes["name"].astype(str).str.extract(r"^execute_new_\d+_cached_(\d+)$")[0]
    is_unstated = running.notna() | (passes["tokens"] == NONE)
    if not is_unstated.any():
        return passes
    work, ends = sort_by_launch(work), passes["host_end_ns"].to_numpy()
    work = work[work["call_start_ns"] >= passes["host_start_ns"].iloc[0]]
    owners = np.searchsorted(ends, work["call_start_ns"], "right")
    tokens, is_decode = count_tokens(view, work, owners, ends), passes["phase"] == Phase.DECODE
    is_chunk = (
        running.notna() & is_decode & (tokens > _MAX_DECODE_TOKENS * (passes["requests"] + 1))
    )
    phase = np.where(passes["requests"] == 1, Phase.PREFILL.value, Phase.MIXED.value)
    # A graph pads its batch, so its grids overstate a decode's tokens.
    is_padded = is_decode & passes.index.isin(
        owners[_mark_graph_launches(view.profile)[work["call"]]]
    )
    is_counted = is_unstated & (is_chunk | ~is_padded) & (tokens >= passes["requests"])
    # Where the label does not say, all but one request of a mixed batch are taken to decode.
    others = (passes["requests"] - 1) * (passes["phase"] == Phase.MIXED)
    prompt_tokens = tokens - running.astype(float).fillna(others).astype(int) + is_chunk
    return passes.assign(
        phase=passes["phase"].mask(is_chunk, phase),
        tokens=passes["tokens"].mask(is_counted, tokens),
        prompt_tokens=passes["prompt_tokens"].mask(
            is_counted & (is_chunk | ~is_decode), prompt_tokens
        ),
    )


def _is_request_wait(pauses: Times, usual_ns: int, lengths: Times) -> Mask:
    """Mark pauses far above `usual_ns` that also exceed the longest of `lengths`."""
    mask: Mask = pauses > max(_MIN_WAIT_RATIO * usual_ns, int(lengths.max()))
    return mask


def _infer_passes(view: View, work: pd.DataFrame) -> pd.DataFrame:
    """Infer one row per forward pass from the launches; empty if none are recognized."""
    work = sort_by_launch(work)
    held = [
        view.window.contains_starts(work[time].to_numpy()) for time in ("call_start_ns", "start_ns")
    ]
    work = work[np.logical_or(*held)]
    if not len(lasts := find_pass_ends(view, work)):
        return pd.DataFrame()
    ends, passes = find_host_ends(view, work, lasts), np.searchsorted(lasts, np.arange(len(work)))
    pass_sizes = measure_pass_sizes(view, work, passes, ends)
    if not (pass_phases := classify_phases(view, work, passes, pass_sizes)):
        return pd.DataFrame()
    decodes, is_recomputing = (
        np.array(pass_phases) == Phase.DECODE,
        mark_recomputing_passes(pass_sizes),
    )
    requests, tokens = pass_sizes["requests"].to_numpy(), pass_sizes["tokens"].to_numpy()
    launches = work["call_start_ns"].to_numpy()[concatenate(0, lasts[:-1] + 1)]
    pauses = launches[1:] - ends[:-1]
    usual_ns = int(np.median(pauses))
    waits = concatenate(True, ~decodes[1:] & _is_request_wait(pauses, usual_ns, ends - launches))
    opening = np.maximum(launches - usual_ns, min(view.window.start_ns, launches[0]))
    return pass_sizes.assign(
        name=[f"{phase} {number}" for number, phase in enumerate(pass_phases)],
        phase=pass_phases,
        requests=np.where(decodes & ~is_recomputing & (requests == NONE), tokens, requests),
        tokens=np.where(decodes & (tokens == NONE), requests, tokens),
        prompt_tokens=np.where(decodes, 0, tokens),
        cached_tokens=NONE,
        host_start_ns=np.where(waits, opening, np.roll(ends, 1)),
        host_end_ns=ends,
        thread=work["thread"].to_numpy()[lasts],
        recomputes=is_recomputing,
    )


def _build_iterations(
    view: View, pid: int, passes: pd.DataFrame, engine: Engine | None
) -> ServerIterations:
    """Assign the operations to the host-side `passes`, and compute each one's GPU times."""
    work, count = get_operations(view), len(passes)
    opened, closed = passes["host_start_ns"].to_numpy(), passes["host_end_ns"].to_numpy()
    (starts, ends), calls = get_bounds(work), work["call"].to_numpy()
    in_process, launches = work["pid"].to_numpy() == pid, work["call_start_ns"].to_numpy()
    owner = (np.searchsorted(opened, launches, "right") - 1).astype(np.int32)
    owner[~in_process | (calls == NONE) | (launches >= closed[owner])] = NONE
    rows = np.flatnonzero(owner != NONE)
    rows = rows[np.argsort(owner[rows], kind="stable")]
    finished = closed.copy()
    np.maximum.at(finished, owner[rows], ends[rows])
    finished = np.maximum.accumulate(finished)
    first = _find_first_start(
        view, work[owner == 0], ends[in_process & (owner == NONE)], int(opened[0])
    )
    begins = np.maximum(concatenate(first, finished[:-1]), opened)
    in_graph = _mark_graph_launches(view.profile)[calls[rows]]
    attends = is_attention(view, work)[rows]
    distinct = ~pd.Index(calls[rows]).duplicated()
    iterations = passes[
        ["name", "phase", *_COUNTS, "host_start_ns", "host_end_ns", "thread"]
    ].assign(
        name=passes["name"].astype(str),
        phase=passes["phase"].astype(str),
        start_ns=begins,
        end_ns=finished,
        duration_ns=finished - begins,
        busy_ns=measure_union_by(owner[rows].astype(np.intp), starts[rows], ends[rows], count),
        waited_ns=concatenate(0, begins[1:] - finished[:-1]),
        launches=np.bincount(owner[rows][distinct], minlength=count),
        graph_launches=np.bincount(owner[rows][distinct & in_graph], minlength=count),
        operation_count=np.bincount(owner[rows], minlength=count),
        graph_operation_count=np.bincount(owner[rows][in_graph], minlength=count),
        attends_in_graph=np.bincount(owner[rows], attends * (2 * in_graph - 1), count) > 0,
    )
    recomputes = "recomputes" in passes and bool(passes["recomputes"].any())
    named_engine = engine or _detect_engine(view.profile, work)
    in_calls = named_engine is None and _is_repeated_call(passes)
    return ServerIterations(
        named_engine, bool(engine), pid, iterations, owner, recomputes, in_calls
    )


def _mark_graph_launches(profile: Profile) -> Mask:
    return match_names(get_host_calls(profile), "GraphLaunch")


def _find_first_start(view: View, work: pd.DataFrame, other_ends: Times, opened_ns: int) -> int:
    """Return the first iteration's start, after any GPU work from before the capture."""
    if work.empty:
        return opened_ns
    starts, ends = get_bounds(work)
    unrecorded = find_earlier_work(view.profile, int(work["device"].iloc[0]))
    if len(unrecorded) and (until_ns := int(unrecorded.ends[-1])) < ends.max():
        return max(until_ns - int((ends - starts)[starts < until_ns].sum()), opened_ns)
    return int(other_ends[other_ends <= starts[0]].max(initial=opened_ns))


def _detect_engine(profile: Profile, work: pd.DataFrame) -> Engine | None:
    """Detect the engine by packages and kernels. SGLang is first, as it uses vLLM's kernels."""
    packages = profile.frame("python_frames", "package")["package"].cat.categories
    signs = {Engine.SGLANG: r"sglang|sgl_|create_flashinfer_kv_indices", Engine.VLLM: r"vllm::"}
    return next(
        (e for e, sign in signs.items() if e in packages or match_names(work, sign).any()), None
    )


def _is_repeated_call(passes: pd.DataFrame) -> bool:
    """Return True if each prefill's batch decodes unchanged, as in `generate` and not in a
    server.
    """
    prefills = np.flatnonzero(passes["phase"] != Phase.DECODE)
    lengths = np.diff(prefills, append=len(passes))
    if len(prefills) < 2 or lengths[:-1].min() < 2:
        return False
    inside = np.setdiff1d(np.arange(prefills[0], len(passes) - 1), prefills - 1)
    reads, requests = passes["read_bytes"].to_numpy(), passes["requests"].to_numpy()
    known = (requests[inside] != NONE) & (requests[inside + 1] != NONE)
    if (
        (reads[inside] != reads[inside + 1]) | known & (requests[inside] != requests[inside + 1])
    ).any():
        return False
    shown = (reads != NONE).all() or known.all()
    return bool(prefills[0] == 0 and (shown or lengths.min() == lengths.max()))
