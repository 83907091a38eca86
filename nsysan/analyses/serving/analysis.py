"""The split of a server's time into prefill and decode, and the limits of a decode."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

import numpy as np
import pandas as pd

from nscommon.diagnostics import AnalysisWarning, Estimate, Finding, register_warning_code
from nscommon.errors import MissingData, ProfileError, UsageError
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import Result
from nscommon.units import format_quantity, format_time
from nsysan.analyses.runner import MIN_FINDING_SHARE, Analysis, attach_findings, run_analysis
from nsysan.analyses.step_events import StepEvents, collect_step_events
from nsysan.model.arrays import NONE, to_nullable
from nsysan.model.host.calls import LAUNCHES
from nsysan.model.host.nvtx import RANGES
from nsysan.model.intervals import Mask
from nsysan.model.scope import Scope, warn_hidden_kernels
from nsysan.model.serving.decode import (
    DecodeBandwidth,
    DecodePart,
    classify_graph_use,
    compute_decode_bandwidth,
    compute_mean_parts,
    find_token_delays,
    is_scheduler_overlapped,
    summarize_host_phases,
)
from nsysan.model.serving.iterations import ServerIterations as Server
from nsysan.model.serving.iterations import find_serving
from nsysan.model.serving.labels import Phase
from nsysan.model.steps.detection import build_iteration_marks, build_loop
from nsysan.model.steps.loop import StepKind
from nsysan.model.training import is_training
from nsysan.model.view import View, find_main_process, get_operations
from nsysan.optimizations.candidates import collect_candidates, predict_step_findings
from nsysan.optimizations.step import get_step_context
from nsysan.replay.call_sequence import REPLAY_COLUMNS
from nsysan.replay.untraced import build_untraced_model

WAITING = "waiting"
TAIL_QUANTILE = 0.99
_MAX_ITERATION_COUNT_DIFFERENCE = 2
"""Ranks may start and stop their captures one iteration apart, at each end."""
_COLUMNS = ["phase", "requests", "tokens", "start_ns", "duration_ns", "busy_ns", "graph_launches"]

_WARN_MODEL_TOO_LARGE = register_warning_code(
    "model_too_large", "A decode cannot have read the stated weights in its time.", decisive=True
)
_WARN_RANKS_DIFFER = register_warning_code(
    "ranks_differ", "The ranks of a server did not run the same iterations.", decisive=True
)


@dataclass(frozen=True, repr=False)
class Serving(Result):
    scope: Scope
    engine: str | None
    """`vllm` or `sglang`."""
    labelled: bool
    """Whether the engine's ranges state the phases. Otherwise none is called `mixed`."""
    recomputes: bool
    """Whether each decode recomputes the whole sequence, for lack of a KV cache."""
    iterations: pd.DataFrame
    """One row per forward pass."""
    phases: pd.DataFrame
    """The time by phase, with rows for `warm_up` and for `waiting` for requests."""
    decode: pd.DataFrame
    """Decodes by their number of requests. `tail_ns` is the 99th percentile."""
    decode_ns: int | None
    """The median decode."""
    decode_tail_ns: int | None
    """Its 99th percentile."""
    prefill_tokens_per_second: float | None
    """Prompt tokens divided by the time of the iterations that processed them."""
    hold_ups: pd.DataFrame
    """The prefill stalls of running requests: the `index` of the iteration that produced their next
    token, and the inter-token latency `gap_ns`.
    """
    parts: pd.DataFrame
    """GPU time by kind in the mean decode or, without decodes, the mean iteration."""
    host_phases: pd.DataFrame
    """Host time and GPU idle time in that iteration, by engine phase."""
    graphs: pd.DataFrame
    """Iterations by phase and by their `use` of graphs: `none`, `whole` or `piecewise`."""
    overlapped: bool | None
    """Whether the host prepares a decode while the one before runs."""
    bandwidth: DecodeBandwidth
    """What a decode reads on one GPU. `limit_ns` is the time that this takes at the peak."""
    ranks: pd.DataFrame
    """One row per rank. All other fields describe the `shown` rank, which waits least."""
    step_events: Sequence[StepEvents] = field(compare=False)
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()
    untraced: Estimate | None = None
    """The mean step without a profiler, to compare any findings' predictions with."""
    step_iterations: float = 1
    """Iterations per step. It exceeds 1 if a step is a whole `generate` call."""

    @property
    def rank_count(self) -> int:
        """The number of GPUs that share the model."""
        together = self.ranks[_find_synchronized_ranks(self.ranks)]
        return max(len(together), int(together["world_size"].fillna(1).max()))


def compute_serving_times(view: View, *, details: bool = False) -> Serving:
    """Measure each serving process and combine them; raise MissingData if there is none."""
    report_progress("Finding the iterations")
    pids = get_operations(view)["pid"].unique().tolist()
    candidates = (
        find_serving(view) if p == find_main_process(view) else find_serving(view, p) for p in pids
    )
    if not (servers := list(filter(None, candidates))):
        raise _create_missing_server_error(view)
    return combine_ranks([_measure_process(view, server, details) for server in servers])


def _create_missing_server_error(view: View) -> MissingData:
    if is_training(view):
        return MissingData(
            view.profile.path,
            "is a training run, not a server's: it has a backward pass",
            "Run nsysan report or nsysan steps on it.",
        )
    return MissingData(
        view.profile.path,
        "has no iterations of a language model in the window: no range of vLLM or SGLang, and no "
        "repeated decodes that end by sampling a token",
        "Run nsysan report on it. If it is a server whose CUDA graphs hide the kernels, record "
        f"with: {view.scope.capture.with_graph_nodes}",
    )


def _measure_process(view: View, server: Server, details: bool) -> Serving:
    loop = build_loop(view, build_iteration_marks(server, in_calls=False), server.pid)
    iterations = server.iterations.assign(
        kind=loop.steps["kind"], use=classify_graph_use(server.iterations)
    )
    warm = iterations.loc[loop.counted.index]
    decodes = warm[warm["phase"] == Phase.DECODE]
    typical = decodes if len(decodes) else warm
    parts = compute_mean_parts(view, server, typical)
    decode_ns = round(decodes["duration_ns"].median()) if len(decodes) else None
    prompts = warm[warm["prompt_tokens"] > 0]
    table = iterations.assign(
        **{name: to_nullable(iterations[name]) for name in ("requests", "tokens")}
    )
    recorded = view.profile.metadata.ranks.get(server.pid)
    rank = {
        "input": view.profile.path,
        "rank": recorded.rank if recorded else None,
        "world_size": recorded.world_size if recorded else None,
        "iteration_count": len(iterations),
        "decode_count": int((iterations["phase"] == Phase.DECODE).sum()),
        "mean_ns": sum(parts.values()),
        "communication_ns": parts.get(DecodePart.COMMUNICATION, 0),
        "idle_ns": parts[DecodePart.IDLE],
    }
    return Serving(
        view.scope,
        server.engine and server.engine.value,
        server.labelled,
        server.recomputes,
        table[[*_COLUMNS, "kind"]].reset_index(),
        _summarize_phases(iterations),
        _summarize_by_batch_size(table[table["phase"] == Phase.DECODE]),
        decode_ns,
        round(decodes["duration_ns"].quantile(TAIL_QUANTILE)) if len(decodes) else None,
        _compute_rate(prompts["prompt_tokens"].sum(), prompts["duration_ns"].sum()),
        find_token_delays(server),
        pd.DataFrame({"part": list(map(str, parts)), "time_ns": list(parts.values())}),
        summarize_host_phases(view, typical),
        iterations.groupby(["phase", "use"]).size().reset_index(name="count"),
        is_scheduler_overlapped(view, server),
        compute_decode_bandwidth(view, server, decode_ns, parts),
        pd.DataFrame([rank]).astype({"rank": "Int64", "world_size": "Int64"}),
        collect_step_events(view, loop, max_count=1) if details else (),
        (*view.scope.warnings, *warn_hidden_kernels(view.profile)),
    )


def _compute_rate(amount: float, time_ns: float) -> float | None:
    """Return `amount` per second, or None if either argument is zero."""
    return float(amount / time_ns * 1e9) if amount and time_ns else None


def _summarize_phases(iterations: pd.DataFrame) -> pd.DataFrame:
    """Return count and time per phase, with separate rows for warm-up and waiting."""
    phase = iterations["phase"].mask(iterations["kind"] == StepKind.WARM_UP, StepKind.WARM_UP.value)
    table = iterations.groupby(phase)["duration_ns"].agg(
        count="size", total_ns="sum", median_ns="median"
    )
    table = table.reindex([name for name in map(str, (*Phase, *StepKind)) if name in table.index])
    if len(waits := iterations["waited_ns"][iterations["waited_ns"] > 0]):
        table.loc[WAITING] = [len(waits), waits.sum(), waits.median()]
    rows = pd.DataFrame(table).round().astype(np.int64).rename_axis("phase").reset_index()
    return rows.assign(share=rows["total_ns"] / max(rows["total_ns"].sum(), 1))


def _summarize_by_batch_size(decodes: pd.DataFrame) -> pd.DataFrame:
    """Return decode times by request count. Warm-up decodes count only if no others exist."""
    rows = []
    for requests, group in decodes.groupby(decodes["requests"].fillna(NONE)):
        warm = group[group["kind"] != StepKind.WARM_UP]
        times = (warm if len(warm) else group)["duration_ns"]
        rows.append(
            (requests, len(group), round(times.median()), round(times.quantile(TAIL_QUANTILE)))
        )
    table = pd.DataFrame(
        rows, columns=["requests", "count", "median_ns", "tail_ns"], dtype=np.int64
    )
    rates = (table["requests"] / table["median_ns"] * 1e9).where(table["requests"] != NONE)
    return table.assign(requests=to_nullable(table["requests"]), tokens_per_second=rates)


def apply_model_size(result: Serving, model_bytes: int) -> Serving:
    """Recompute the bandwidth limit with `model_bytes` divided equally among the ranks."""
    limit = result.bandwidth.with_weights(max(model_bytes // result.rank_count, 1), stated=True)
    warnings = result.warnings
    if limit.limit_ns and limit.decode_ns and not limit.share:
        warning = _WARN_MODEL_TOO_LARGE(
            f"Reading {format_quantity(limit.weight_bytes, 'B')} on each GPU takes "
            f"{format_time(limit.limit_ns)} at its peak, which is longer than a decode.",
            "Give --model-size as the weights are stored. For a mixture of experts, count only "
            "the experts that a decode uses.",
        )
        warnings = (*warnings, warning)
    return replace(result, bandwidth=limit, warnings=warnings)


def _find_synchronized_ranks(ranks: pd.DataFrame) -> Mask:
    """Return a mask of the ranks that ran the same iterations as the one with the most decodes."""
    counts = ranks[["iteration_count", "decode_count"]].to_numpy()
    together: Mask = (
        np.abs(counts - counts[counts[:, 1].argmax()]).max(axis=1)
        <= _MAX_ITERATION_COUNT_DIFFERENCE
    )
    return together


def combine_ranks(results: Sequence[Serving]) -> Serving:
    """Return the result of the rank with the least collective time, which the others wait for."""
    ranks = pd.concat([result.ranks for result in results], ignore_index=True)
    together = _find_synchronized_ranks(ranks)
    ranks["shown"] = ranks.index == ranks["communication_ns"][together].idxmin()
    sources = [result for result in results for _ in range(len(result.ranks))]
    shown = sources[int(ranks["shown"].argmax())]
    warnings = tuple(w for w in shown.warnings if w.code != "ranks_differ")
    if not together.all():
        warning = _WARN_RANKS_DIFFER(
            f"{(~together).sum():,} of the {len(ranks):,} processes ran different iterations from "
            f"those shown, which are in {shown.scope.name}.",
            "Run nsysan serving on the files of each replica, or of each capture.",
        )
        warnings = (*warnings, warning)
    return replace(shown, ranks=ranks, warnings=warnings)


SERVING = Analysis("serving", compute_serving_times, [LAUNCHES, RANGES, REPLAY_COLUMNS])

_OPTIMIZATIONS = (
    *("kv_cache", "static_cache", "cuda_graph"),
    *("overlap_scheduler", "chunked_prefill", "smaller_weights"),
)
_WARN_FILE_LEFT_OUT = register_warning_code(
    "file_left_out", "One of a server's profiles has no iterations, or cannot be read."
)


def add_serving_findings(view: View, result: Serving, model_bytes: int | None) -> Serving:
    """Apply `model_bytes`, and add the serving optimizations, sorted by untraced step time."""
    result = attach_findings(view, apply_model_size(result, model_bytes) if model_bytes else result)
    step = get_step_context(view).with_inputs(bandwidth=result.bandwidth)
    if not (proposed := collect_candidates(step, _OPTIMIZATIONS)):
        return result
    base = build_untraced_model(view)
    max_after_ns = (1 - MIN_FINDING_SHARE) * base.untraced.expected_ns

    def get_predicted_ns(finding: Finding) -> int:
        return finding.untraced.expected_ns if finding.untraced else 0

    all_findings = predict_step_findings(step, proposed, base)
    significant = (
        finding
        for finding in all_findings
        if finding.is_risk or get_predicted_ns(finding) <= max_after_ns
    )
    return replace(
        result,
        findings=tuple(
            sorted(significant, key=lambda finding: (finding.needs, get_predicted_ns(finding)))
        ),
        untraced=base.untraced,
        step_iterations=len(result.iterations) / len(step.replay.loop.steps),
    )


def measure_serving_rank(
    window: str, device: int | None, details: bool, profile: Profile
) -> Serving:
    return run_analysis(SERVING, profile, window, device, details=details)


def combine_profiles(outcomes: Sequence[Serving | ProfileError]) -> Serving:
    """Combine the results, and warn of each error: an engine's front end has no GPU work."""
    errors = [outcome for outcome in outcomes if isinstance(outcome, ProfileError)]
    if not (results := [outcome for outcome in outcomes if isinstance(outcome, Serving)]):
        raise errors[0] if errors else UsageError("serving", "no profile was given", "Name one.")
    result = combine_ranks(results)
    left_out = [
        _WARN_FILE_LEFT_OUT(
            f"{PurePath(error.subject).name} is left out: it {error.cause}.",
            "This is expected for the trace of an engine's front end.",
        )
        if isinstance(error, MissingData)
        else _WARN_FILE_LEFT_OUT(
            f"{PurePath(error.subject).name} is left out: {error.cause}.", error.next_step
        )
        for error in errors
    ]
    return replace(result, warnings=(*result.warnings, *left_out))
