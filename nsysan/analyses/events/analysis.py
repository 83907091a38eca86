"""Compares each CUDA event timer with the trace."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import pandas as pd

from nscommon.caching import persist
from nscommon.diagnostics import AnalysisWarning, Finding, register_warning_code
from nscommon.errors import MissingData, UsageError
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import Result
from nscommon.units import format_time, pluralize
from nsysan.analyses.events.inference import find_pairs
from nsysan.analyses.events.pairs import EventPair
from nsysan.analyses.events.reconcile import Reconciliation, reconcile_measurement
from nsysan.analyses.events.timers import TOLERANCE, CauseFinder, Timer, TimerBuilder, TimerCause
from nsysan.analyses.runner import Analysis
from nsysan.model.arrays import to_nullable, to_numpy
from nsysan.model.events.log import EventLog, build_event_logs
from nsysan.model.events.streams import StreamOrder
from nsysan.model.gpu.operations import OperationKind
from nsysan.model.host.calls import (
    LAUNCHES,
    find_calls_during,
    get_host_calls,
    get_launched_operations,
)
from nsysan.model.host.nvtx import RANGES, find_innermost_ranges, get_range_labels
from nsysan.model.host.waits import WAITS
from nsysan.model.scope import Scope
from nsysan.model.statistics import summarize_frame
from nsysan.model.view import View
from nsysan.model.windows import NAMED_WINDOWS

PARTS = ["kernel_ns", "transfer_ns", "before_ns", "between_ns", "after_ns"]
_SKETCHED_GROUPS = 4
_SKETCHED_RECORDS = 300


def _group_timers(pairs: pd.DataFrame) -> pd.DataFrame:
    """Group the repeats of each timer, represented by the pair with the median elapsed time."""
    keys = ["series", "kernel", "kernel_count", "graph_count", "cause"]
    numbers = pairs.groupby(keys, dropna=False, sort=False).ngroup()
    elapsed = pairs["elapsed_ns"].groupby(numbers)
    # A real pair stands for its group: the medians of five parts would not add up.
    middle = elapsed.rank(method="first") == (elapsed.transform("size") + 1) // 2
    typical = pairs.index[middle].to_numpy()[np.argsort(numbers[middle].to_numpy())]
    columns = [*keys, "elapsed_ns", *PARTS, "cause_ns", "measured_ns", "residual_ns"]
    groups = pairs.loc[typical, columns].rename(columns={"series": "range"})
    groups = groups.assign(
        pair=typical,
        count=elapsed.size().to_numpy(),
        min_ns=elapsed.min().to_numpy(),
        max_ns=elapsed.max().to_numpy(),
    )
    return pd.DataFrame(groups.reset_index(drop=True))


def sort_by_error(groups: pd.DataFrame) -> pd.DataFrame:
    """Sort `groups` so that misleading timers come first, by decreasing total error."""
    off_ns = (groups["elapsed_ns"] - groups["kernel_ns"]).where(
        ~groups["cause"].isin([TimerCause.WRONG_STREAM, TimerCause.NOT_READY]), groups["cause_ns"]
    )
    order = groups.assign(
        fine=groups["cause"].isin([TimerCause.NONE, TimerCause.NO_WORK]),
        off_ns=-off_ns * groups["count"],
    )
    return groups.loc[order.sort_values(["fine", "off_ns"], kind="stable").index]


def _build_sketches(profile: Profile, timers: list[Timer], groups: pd.DataFrame) -> pd.DataFrame:
    """Collect the host calls and GPU work around the median pair of the main groups."""
    calls, work = get_host_calls(profile), get_launched_operations(profile)
    parts: list[pd.DataFrame] = []
    for number in sort_by_error(groups).drop_duplicates("cause")["pair"].head(_SKETCHED_GROUPS):
        timer = timers[number]
        start, stop = timer.pair.start, timer.pair.stop
        last_ns = max(timer.stop_ns, stop.end_ns)
        last_ns = int(work["end_ns"].to_numpy()[timer.elsewhere].max(initial=last_ns))
        shown = calls.iloc[find_calls_during(profile, start.start_ns + 1, last_ns - 1)]
        lanes = {
            "host": shown[shown["thread"] == stop.thread],
            "timed": work.iloc[timer.covered],
            "elsewhere": work.iloc[timer.elsewhere],
        }
        for lane, rows in lanes.items():
            kinds = (
                rows["kind"]
                if lane == "host"
                else np.where(rows["kind"] == OperationKind.TRANSFER, "transfer", "compute")
            )
            part = rows[["name", "start_ns", "end_ns"]].assign(kind=kinds, pair=number, lane=lane)
            longest = (part["end_ns"] - part["start_ns"]).nlargest(_SKETCHED_RECORDS).index
            parts.append(part.loc[longest].astype({"name": str, "kind": str}))
    return pd.concat(parts, ignore_index=True)


Row = dict[str, object]
_COLUMNS = ["range", "source", "elapsed_ns", *PARTS, "cause", "measured_ns", "residual_ns"]
_UNPROVEN_COLUMNS = ["range", "start_call_ns", "stop_call_ns", "pid", "stream", "evidence"]
_MAX_RESIDUAL_NS = 10_000
"""A few times the usual error of an estimate, which docs/events.md gives."""

_WARN_TIMERS_ELSEWHERE = register_warning_code(
    "timers_elsewhere", "The profile has event timers, but none in this window or on this GPU."
)
_WARN_NO_TIMERS = register_warning_code("no_timers", "No event timer was found.")
_WARN_TOTALS_ONLY = register_warning_code(
    "totals_only", "A measured time is compared with totals, because the profile has no timers."
)
_WARN_STOP_NOT_WAITED_FOR = register_warning_code(
    "stop_not_waited_for", "Nothing waited for a timer's stop event."
)
_WARN_NO_EVENT_IDS = register_warning_code(
    "no_event_ids", "The profile does not say which event each call used."
)
_WARN_MEASURED_DISAGREES = register_warning_code(
    "measured_disagrees", "The measured times differ from the trace."
)


@dataclass(frozen=True, repr=False)
class Events(Result):
    scope: Scope
    pairs: pd.DataFrame
    """One row per timer, in time order. The five parts add up to elapsed."""
    groups: pd.DataFrame
    """Repeats with the same range, kernel and cause; times are those of the median pair."""
    sketches: pd.DataFrame
    """The host calls and the GPU work around the median pair of the main groups."""
    reconciliation: Reconciliation | None
    """For a measured time and a profile with no timers, such as a saved summary."""
    warnings: tuple[AnalysisWarning, ...]
    findings: tuple[Finding, ...] = ()
    doubtful_pairs: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=_UNPROVEN_COLUMNS)
    )
    """Pairs of records that are positioned like a timer, with no evidence that they are one."""


def analyze_events(view: View, *, measured_ns: Sequence[int] | None = None) -> Events:
    """Infer the event timers and explain each. `measured_ns` is what they printed, in order."""
    profile, scope = view.profile, view.scope
    if profile.metadata.kind == "summary" and measured_ns is not None:
        return _compare_with_totals(profile, scope, measured_ns)
    explained = _explain_timers(view, None if measured_ns is None else tuple(measured_ns))
    pairs, groups, sketches, doubtful = explained.tables
    if explained.has_no_timer and measured_ns is not None and len(measured_ns) == 1:
        return replace(_compare_with_totals(profile, scope, measured_ns), doubtful_pairs=doubtful)
    warnings = (*scope.warnings, *explained.warnings)
    return Events(scope, pairs, groups, sketches, None, warnings, doubtful_pairs=doubtful)


@dataclass(frozen=True, eq=False)
class _TimerTables:
    tables: tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame, pd.DataFrame]
    """The pairs, their groups, their sketches, and the doubtful pairs."""
    warnings: tuple[AnalysisWarning, ...]
    has_no_timer: bool = False
    """Whether there is none outside the window either."""


@persist
def _explain_timers(view: View, measured_ns: tuple[int, ...] | None) -> _TimerTables:
    """Find the view's event timers and break each down, matching `measured_ns` to them."""
    profile = view.profile
    report_progress("Finding event timers")
    logs = build_event_logs(profile)
    pairs_by_pid = {log.pid: _find_process_pairs(profile, log) for log in logs}
    streams = {
        log.pid: StreamOrder(profile, log.pid, log.stream_waits)
        for log in logs
        if pairs_by_pid[log.pid]
    }
    selected = {pid: _select_pairs(view, pairs_by_pid[pid], streams[pid]) for pid in streams}
    # As many printed times as there are pairs are proof enough for all of them.
    all_count = measured_ns is not None and len(measured_ns) == sum(map(len, selected.values()))
    proven = {
        pid: [p for p in process_pairs if p.proof or all_count]
        for pid, process_pairs in selected.items()
    }
    doubtful = _build_unproven_table(profile, {} if all_count else selected)
    explained = _build_timers(view, logs, proven, streams)
    timers = [timer for timer, _ in explained]
    anywhere = sum(
        bool(pair.proof) for process_pairs in pairs_by_pid.values() for pair in process_pairs
    )
    if not timers and (not measured_ns or (len(measured_ns) == 1 and not anywhere)):
        tables = pd.DataFrame(columns=_COLUMNS), pd.DataFrame(), pd.DataFrame(), doubtful
        warning = _create_no_timers_warning(profile, logs, anywhere, len(doubtful))
        return _TimerTables(tables, (warning,), has_no_timer=not anywhere)
    pairs = _build_pairs_table(profile, timers, [row for _, row in explained], measured_ns)
    groups = _group_timers(pairs)
    tables = pairs, groups, _build_sketches(profile, timers, groups), doubtful
    return _TimerTables(tables, tuple(_find_warnings(profile, pairs, logs)))


def _find_process_pairs(profile: Profile, log: EventLog) -> list[EventPair]:
    """Find a process's pairs. If every call was traced, keep only those that were read."""
    if profile.metadata.settings.get("skips_some_calls") != "false":
        return find_pairs(log)
    return [pair for pair in find_pairs(log) if pair.proof] if log.reads else []


def _select_pairs(view: View, pairs: list[EventPair], streams: StreamOrder) -> list[EventPair]:
    """Select the pairs that start in the window, and are not on another GPU."""
    inside = view.window.contains_calls(np.array([pair.start.start_ns for pair in pairs], np.int64))
    # A timer around the first GPU work starts before the `gpu` window does.
    inside |= view.window.name in NAMED_WINDOWS
    return [
        pair
        for pair in compress(pairs, inside)
        if view.device in (None, streams.gpus.get(pair.stop.stream, view.device))
    ]


def _build_timers(
    view: View,
    logs: list[EventLog],
    pairs: Mapping[int, list[EventPair]],
    streams: Mapping[int, StreamOrder],
) -> list[tuple[Timer, Row]]:
    """Build each pair's timer and table row, in time order."""
    timers = []
    for log in logs:
        if pairs.get(log.pid):
            placer = TimerBuilder(view.profile, log, streams[log.pid])
            causes = CauseFinder(view.profile, streams[log.pid])
            timers += [
                (timer, _build_row(timer, log.pid, *causes.find_cause(timer)))
                for timer in map(placer.build_timer, pairs[log.pid])
                if view.device in (None, timer.device)
            ]
    return sorted(timers, key=lambda entry: entry[0].pair.start.start_ns)


def _build_unproven_table(profile: Profile, pairs: Mapping[int, list[EventPair]]) -> pd.DataFrame:
    """Tabulate the event pairs that have no proof of being timers, by start time."""
    rows = [
        (p.start.thread, p.start.start_ns, p.stop.start_ns, pid, p.stop.stream, p.evidence.value)
        for pid, process_pairs in pairs.items()
        for p in process_pairs
        if not p.proof
    ]
    table = pd.DataFrame(rows, columns=_UNPROVEN_COLUMNS).sort_values(
        "start_call_ns", ignore_index=True
    )
    range_rows = find_innermost_ranges(
        profile, to_numpy(table["range"]), to_numpy(table["start_call_ns"])
    )
    return table.assign(
        range=np.asarray(get_range_labels(profile, range_rows, "name"), object),
        **{column: to_nullable(table[column]) for column in ("pid", "stream")},
    )


def _build_row(timer: Timer, pid: int, cause: TimerCause, cause_ns: int) -> Row:
    return {
        "start_ns": timer.start_ns,
        "device": timer.device,
        "pid": pid,
        "stream": timer.stream,
        "source": timer.source.value,
        "evidence": timer.pair.evidence.value,
        "elapsed_ns": timer.elapsed_ns,
        **timer.compute_parts(),
        "kernel_count": timer.kernel_count,
        "graph_count": timer.graph_count,
        "cause": cause.value,
        "cause_ns": cause_ns,
        "waited": timer.pair.waited,
        "proof": str(timer.pair.proof or "measured"),
    }


def _build_pairs_table(
    profile: Profile, timers: list[Timer], rows: list[Row], measured_ns: Sequence[int] | None
) -> pd.DataFrame:
    """Build one row per timer; raise UsageError unless `measured_ns` has one per timer."""
    if measured_ns is not None and len(measured_ns) != len(timers):
        raise UsageError(
            profile.path,
            f"has {pluralize(len(timers), 'event timer')}, but you gave "
            f"{pluralize(len(measured_ns), 'measured time')}",
            "Give one time per timer, in order, with --timings; or narrow --window to your timers.",
        )
    pairs = pd.DataFrame(rows)
    starts = [timer.pair.start for timer in timers]
    threads, times = np.array([(start.thread, start.start_ns) for start in starts], np.int64).T
    range_rows = find_innermost_ranges(profile, threads, times)
    names = get_launched_operations(profile)["name"]
    computes = get_launched_operations(profile)["kind"].to_numpy() != OperationKind.TRANSFER
    firsts = [next((row for row in t.covered if computes[row]), None) for t in timers]
    # A program can print a time only once its stop is recorded, so an inner timer comes first.
    printed = np.argsort([timer.pair.stop.start_ns for timer in timers], kind="stable")
    measured = pd.Series(measured_ns or None, printed, dtype="Int64").sort_index()
    # Benchmarks put one timer around n launches, and print its value divided by n.
    scaled = measured.astype(float) * pairs["kernel_count"]
    per_launch = (pairs["kernel_count"] > 1) & (
        (scaled / pairs["elapsed_ns"] - 1).abs() <= TOLERANCE
    )
    pairs = pairs.assign(
        range=np.asarray(get_range_labels(profile, range_rows, "name"), object),
        series=np.asarray(get_range_labels(profile, range_rows), object),
        kernel=np.array([None if row is None else names.iloc[row] for row in firsts], object),
        measured_ns=measured,
        measured_per_launch=per_launch,
        residual_ns=measured * pairs["kernel_count"].where(per_launch, 1) - pairs["elapsed_ns"],
        **{column: to_nullable(pairs[column]) for column in ("device", "pid", "stream")},
    )
    return pairs[[*_COLUMNS, *(column for column in pairs.columns if column not in _COLUMNS)]]


def _create_no_timers_warning(
    profile: Profile, logs: list[EventLog], elsewhere: int, doubtful: int
) -> AnalysisWarning:
    """Create the warning from counts of timers outside the view and of unproven pairs."""
    if elsewhere:
        return _WARN_TIMERS_ELSEWHERE(
            f"The profile has {pluralize(elsewhere, 'timer')}, but none was started in this window "
            "on the chosen GPUs.",
            "Leave out --window and --device to see them.",
        )
    records = sum(len(log.records) for log in logs)
    reason = (
        f"Of {pluralize(records, 'event record')}, no pair appears to be a timer"
        if records
        else "The profile has no event records"
    )
    if doubtful:
        reason += f", though {pluralize(doubtful, 'pair')} enclose work as a timer would"
    capture = profile.metadata.capture
    return _WARN_NO_TIMERS(
        f"{reason}. Events that only order streams or guard buffers are not timers.",
        capture.select_advice(
            f"If the program does time with events, record with: {capture.with_all_apis}"
        ),
    )


def _compare_with_totals(profile: Profile, scope: Scope, measured_ns: Sequence[int]) -> Events:
    """Reconcile exactly one measured time with the totals of a saved summary."""
    if len(measured_ns) != 1:
        raise UsageError(
            profile.path,
            f"is a saved summary, with no timers to match to {pluralize(len(measured_ns), 'time')}",
            "Give one typical time with --measured.",
        )
    kernels, calls = summarize_frame(profile, "kernels"), summarize_frame(profile, "api_calls")
    if kernels.empty:
        raise MissingData(
            profile.path,
            "lists no kernels to compare with",
            f"Record with: {profile.metadata.capture.trace}",
        )
    warning = _WARN_TOTALS_ONLY(
        "No timer can be seen here, only totals per name. Which kernel was timed, and what else "
        "the timer included, is a guess.",
        f"To see it, analyse the timeline from: {profile.metadata.capture.with_event_times}",
    )
    tables = pd.DataFrame(columns=_COLUMNS), pd.DataFrame(), pd.DataFrame()
    return Events(
        scope,
        *tables,
        reconcile_measurement(measured_ns[0], kernels, calls),
        (*scope.warnings, warning),
    )


def _find_warnings(
    profile: Profile, pairs: pd.DataFrame, logs: list[EventLog]
) -> Iterator[AnalysisWarning]:
    capture = profile.metadata.capture
    if unwaited := int((~pairs["waited"]).sum()):
        yield _WARN_STOP_NOT_WAITED_FOR(
            f"Nothing waited for the stop event of {pluralize(unwaited, 'timer')} in time. Until "
            "it "
            "has happened, cudaEventElapsedTime returns an error and no time. A wait for another "
            "stream does not help.",
            "Call cudaEventSynchronize(stop) before reading the timer."
            + f" To see what each read returned: {capture.with_all_apis}" * capture.is_nvidia,
        )
    if any(log.records and not log.has_ids for log in logs):
        yield _WARN_NO_EVENT_IDS(
            "The profile does not say which event each call used, or on which stream. Pairs are "
            "inferred from call order only, so a timer on the wrong stream is not detected.",
            capture.select_advice(f"Record with: {capture.with_event_times}"),
        )
    allowed_ns = np.maximum(TOLERANCE * pairs["elapsed_ns"], _MAX_RESIDUAL_NS)
    residuals = pairs["residual_ns"].abs().astype(float)
    if (far := int((residuals > allowed_ns).sum())) > TOLERANCE * len(pairs):
        yield _WARN_MEASURED_DISAGREES(
            f"For {far:,} of {pluralize(len(pairs), 'timer')}, the measured time differs from the "
            f"trace, by up to {format_time(residuals.max())}.",
            "Check the unit and the order, and that the times come from the run that was traced.",
        )


EVENTS = Analysis(
    "events", analyze_events, [LAUNCHES, RANGES, WAITS, {"events": ["timestamp_ns", "device"]}]
)
