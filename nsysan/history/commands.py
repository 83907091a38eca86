"""Adding, showing, listing and removing runs, and using a history as a baseline."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, partial

import msgspec
import pandas as pd
import sqlalchemy as sa

from nscommon.diagnostics import AnalysisWarning
from nscommon.errors import MissingData, UnreadableInput, UsageError
from nscommon.kernels.names import shorten_name
from nscommon.output import StrPath
from nscommon.profile import Profile
from nscommon.progress import report_progress
from nscommon.result import Result
from nsysan.analyses.compare.analysis import Comparison, HistoryBaseline, compare_runs
from nsysan.analyses.compare.noise import Noise
from nsysan.analyses.compare.runs import LoopPeriod, RankDeduplicator, RunSummary
from nsysan.analyses.compare.validity import GateBlocker
from nsysan.history import store
from nsysan.history.ancestry import (
    get_checked_out_commit,
    is_checked_out,
    read_lineage,
    resolve_commit_name,
)
from nsysan.history.database import (
    FIRST_ADD_HINT,
    DatabaseLocation,
    NoHistoryError,
    check_writable,
    locate_database,
    open_for_reading,
    open_for_writing,
)
from nsysan.history.series import (
    CONFIGURATION_COLUMNS,
    Measure,
    RunSeries,
    drop_dirty_runs,
    normalize_steps,
)
from nsysan.history.summary import (
    RunDetails,
    get_configuration,
    measure_view,
    restore_run,
    shorten_commit,
    summarize_profile,
)
from nsysan.history.trend import (
    WARN_REPEATED_RECORDING,
    StoredRuns,
    Trend,
    compute_trend,
    describe_configuration_change,
)
from nsysan.importers import load
from nsysan.importers.discovery import find_profiles
from nsysan.model.view import View
from nsysan.model.windows import check_window

_MAX_NAME_LENGTH = 200
_MAX_SUGGESTIONS = 8
_MIN_PREFIX_LENGTH = 7
_FULL_HASH = re.compile("[0-9a-f]{40,64}")


@dataclass(frozen=True, repr=False)
class Added(Result):
    name: str
    database: str
    commit: str
    runs: pd.DataFrame
    """Per `input`: its times, and `stored`, which is false if the commit already had that run."""
    warnings: tuple[AnalysisWarning, ...]


@dataclass(frozen=True, repr=False)
class Listing(Result):
    database: str
    histories: pd.DataFrame
    removed_runs: int | None = None
    """Set by `remove`, which then lists what is left."""
    warnings: tuple[AnalysisWarning, ...] = ()


def add(
    name: str,
    profiles: Sequence[StrPath | Profile],
    commit: str | None = None,
    db: StrPath | None = None,
    *,
    labels: Mapping[str, str] | None = None,
    window: str = "api",
    device: int | None = None,
    step: str | None = None,
) -> Added:
    """Store a summary of each profile as one run of `commit`, in one transaction."""
    location, commit = locate_database(db), get_checked_out_commit() if commit is None else commit
    _check_names(NAME=name, commit=commit)
    commit = resolve_commit_name(commit)
    check_window(window)
    if not profiles:
        raise UsageError("profiles", "is empty", "Pass one or more profiles.")
    check_writable(location)
    rows, inputs, warnings = [], [], []
    jobs = RankDeduplicator()
    for profile in filter(jobs.is_new_job, _iter_profiles(profiles)):
        report_progress(f"Summarizing {profile.name}")
        row, run_warnings = summarize_profile(profile, window, device, step)
        rows.append({**row, "labels": dict(labels or {})})
        inputs.append(profile.path)
        warnings += [
            AnalysisWarning(w.code, f"{profile.name}: {w.message}", w.next_step)
            for w in run_warnings
        ]
    warnings += jobs.warnings
    lineage, now = read_lineage(commit), {"added_at": datetime.now(UTC)}
    with open_for_writing(location) as connection:
        commit_id = store.register_commit(connection, name, commit, lineage)
        stored = [store.insert_run(connection, commit_id, row | now) for row in rows]
        holders = {
            c
            for row in rows
            for c in store.find_commits_with_recording(connection, name, row["fingerprint"])
        }
    if others := sorted(holders - {commit}):
        warnings.append(
            WARN_REPEATED_RECORDING(
                f"The same recording is also stored under {shorten_commit(others[0])}.",
                "Record each commit separately, and delete the wrong one with nsysan history "
                "remove.",
            )
        )
    table = pd.DataFrame(rows).drop(columns=["details", "labels", "fingerprint"])
    table.insert(0, "input", inputs)
    return Added(name, location.short_label, commit, table.assign(stored=stored), tuple(warnings))


def _iter_profiles(given: Sequence[StrPath | Profile]) -> Iterator[Profile]:
    """Load files lazily, since each profile can take gigabytes."""
    yield from (each for each in given if isinstance(each, Profile))
    yield from map(load, find_profiles(each for each in given if not isinstance(each, Profile)))


def show(name: str, db: StrPath | None = None, *, commit: str | None = None) -> Trend:
    """Return the trend of a history, and judge `commit`, by default the one that was last
    added to.
    """
    location = locate_database(db)
    with open_for_reading(location) as connection:
        runs = read_named_runs(location, connection, name)
        last = runs["commit"].iloc[int(runs["turn"].argmax())]
        target_commit = last if commit is None else _expand_commit(commit, name, runs)
        runs = normalize_steps(runs, cache(partial(read_stored_period, location, connection, runs)))
        return compute_trend(
            name,
            location.short_label,
            runs,
            target_commit,
            partial(fetch_runs, location, connection),
        )


def list_histories(db: StrPath | None = None) -> Listing:
    """List the histories in a database."""
    location = locate_database(db)
    try:
        with open_for_reading(location) as connection:
            return Listing(location.short_label, store.read_histories(connection))
    except NoHistoryError:
        columns = ["name", "commits", "runs", "newest_commit"]
        return Listing(location.short_label, pd.DataFrame(columns=columns))


def remove(name: str, commit: str | None = None, db: StrPath | None = None) -> Listing:
    """Delete one commit, named in full or by a prefix, or else the whole history."""
    location = locate_database(db)
    with open_for_reading(location) as connection:
        runs = read_named_runs(location, connection, name)
    commit = None if commit is None else _expand_commit(commit, name, runs)
    with open_for_writing(location) as connection:
        removed = store.delete_commits(connection, name, commit)
        return Listing(location.short_label, store.read_histories(connection), removed)


def _expand_commit(commit: str, name: str, runs: pd.DataFrame) -> str:
    """Return the one stored commit that `commit` names, in full or by a prefix."""
    commits: list[str] = runs["commit"].unique().tolist()
    resolved = resolve_commit_name(commit) if commit.isprintable() else commit
    if exact := [each for each in (resolved, commit) if each in commits]:
        return exact[0]
    candidates = [c for c in commits if len(commit) >= _MIN_PREFIX_LENGTH and c.startswith(commit)]
    if _FULL_HASH.fullmatch(resolved):
        candidates += [
            c for c in commits if len(c) >= _MIN_PREFIX_LENGTH and resolved.startswith(c)
        ]
    if len(candidates) != 1:
        raise UsageError(
            "--commit",
            f"{commit!r} names {'several commits' if candidates else 'no commit'} of {name!r}",
            "nsysan history show --format csv lists them in full.",
        )
    return candidates[0]


def read_named_runs(
    location: DatabaseLocation, connection: sa.Connection, name: str
) -> pd.DataFrame:
    """Return the runs of history `name`.

    Raises:
        MissingData: If the database has no such history.
    """
    _check_names(NAME=name)
    runs = store.read_runs(connection, name)
    if runs.empty:
        names = [repr(shorten_name(known)) for known in store.read_histories(connection)["name"]]
        raise MissingData(
            location.short_label,
            f"has no history named {name!r}",
            f"It has: {', '.join(names[:_MAX_SUGGESTIONS])}." if names else FIRST_ADD_HINT,
        )
    return runs


def _read_run_details(
    location: DatabaseLocation, connection: sa.Connection, runs: pd.DataFrame
) -> list[RunDetails]:
    try:
        details_by_id = store.read_details(connection, runs["id"].tolist())
        return msgspec.convert([details_by_id[run] for run in runs["id"]], list[RunDetails])
    except ValueError as error:
        raise UnreadableInput(
            location.label,
            f"has a damaged run among the commits from {shorten_commit(runs['commit'].iloc[0])} on",
            "Delete its commit with nsysan history remove.",
        ) from error


def fetch_runs(
    location: DatabaseLocation, connection: sa.Connection, runs: pd.DataFrame
) -> StoredRuns:
    """Read the details of `runs`, which are rows from `normalize_steps`, as comparable runs."""
    details = _read_run_details(location, connection, runs)
    return [restore_run(*run) for run in zip(runs.to_dict("records"), details, strict=True)]


def read_stored_period(
    location: DatabaseLocation, connection: sa.Connection, runs: pd.DataFrame, row: int
) -> LoopPeriod:
    """Return the step count and kernel counts of the run labeled `row` in `runs`."""
    [details] = _read_run_details(location, connection, runs.loc[[row]])
    count = details.all_steps or int(runs["step_count"][row])
    return LoopPeriod(count, {work.name: work.count for work in details.kernels})


def _check_names(**names: str) -> None:
    """Raise `UsageError` for a value that is blank, unprintable or too long."""
    for argument, name in names.items():
        if not (name.strip() and name.isprintable() and len(name) <= _MAX_NAME_LENGTH):
            raise UsageError(
                argument,
                f"cannot be {shorten_name(name)!r}",
                f"Use 1 to {_MAX_NAME_LENGTH} printable characters.",
            )


_MAX_BASELINE_RUNS = 30
"""Beyond this many, more runs narrow the interval of one new run by under 2%."""


@dataclass(frozen=True)
class StoredBaseline(HistoryBaseline):
    name: str
    location: DatabaseLocation

    def compare_with(self, after: Sequence[View], step: str | None) -> Comparison:
        """Compare with the runs since the history's last change point, using the noise of the whole
        series.
        """
        new = [measure_view(view, step) for view in after]
        with open_for_reading(self.location) as connection:
            history = read_named_runs(self.location, connection, self.name)
            is_same = history["fingerprint"].isin([run.fingerprint for run in new])
            holders = history["commit"][is_same].unique().tolist()
            # A stored run is compared with the commits before its own, never with itself.
            stored = history[~history["commit"].isin(holders[-1:]).cummax()]
            stored = drop_dirty_runs(stored).reset_index(drop=True)

            @cache
            def load_period(row: int) -> LoopPeriod:
                if row >= len(stored):
                    return new[row - len(stored)].period
                return read_stored_period(self.location, connection, stored, row)

            rows = pd.DataFrame([*stored.to_dict("records"), *map(_to_row, new)])
            rows = normalize_steps(rows, load_period)
            earlier, new_rows = rows.iloc[: len(stored)], rows.iloc[len(stored) :]
            if len(new_rows.drop_duplicates(CONFIGURATION_COLUMNS)) > 1:
                raise MissingData(
                    after[0].profile.path,
                    "differs from another of the new runs in its GPU, its profiler or its steps",
                    "Compare them with the history one at a time.",
                )
            comparable = rows[
                (rows[CONFIGURATION_COLUMNS] == new_rows[CONFIGURATION_COLUMNS].iloc[0]).all(axis=1)
            ]
            if len(comparable) == len(new_rows):
                raise self._create_configuration_error(earlier, new_rows)
            level, counts, noise = find_newest_level(comparable, len(new_rows))
            old = [
                run for run, _ in fetch_runs(self.location, connection, level.astype({"id": int}))
            ]
        # Times are per step of the first new run.
        first_factor = new_rows["holds"].iloc[0]
        new = [
            run.scale_step(first_factor / factor)
            for run, factor in zip(new, new_rows["holds"], strict=True)
        ]
        return compare_runs(
            [replace(run.scale_step(first_factor), step=new[0].step) for run in old],
            new,
            whole=step is not None,
            counts=[True] * len(old) + counts if all(run.complete for run in new) else None,
            wall_known=noise[Measure.WALL_TIME],
            gpu_known=noise[Measure.GPU_TIME],
            blockers=list(_find_reused_recordings(holders)),
        )

    def _create_configuration_error(
        self, earlier: pd.DataFrame, new_rows: pd.DataFrame
    ) -> MissingData:
        """Return the error for a new run whose configuration no earlier run has."""
        run = new_rows.iloc[0]
        configuration = (
            f"with this {describe_configuration_change(earlier, run)}"
            if len(earlier)
            else f"on {run['gpu']}"
        )
        return MissingData(
            self.location.short_label,
            f"has no earlier run of {self.name!r} {configuration}",
            "Record with the earlier configuration. To accept the new configuration, record the "
            "baseline's commit in the new way, and store it with nsysan history add.",
        )


def find_newest_level(
    rows: pd.DataFrame, new_count: int
) -> tuple[pd.DataFrame, list[bool], dict[Measure, Noise]]:
    """Return the baseline runs, a counted flag per new run, and the noise per measure.

    The last `new_count` of `rows` are the new runs.
    """
    series = RunSeries.from_runs(rows.iloc[:-new_count])
    wall, gpu = (series.split_by_level(measure)[-1] for measure in Measure)
    # A change of either time begins a new level.
    level = wall[wall["id"].isin(gpu["id"])].tail(_MAX_BASELINE_RUNS)
    counts = RunSeries.from_runs(rows).all_runs["counted"].tail(new_count).tolist()
    return level, counts, {measure: series.levels[measure].noise for measure in Measure}


def _to_row(run: RunSummary) -> dict[str, object]:
    """Return `run` as a row of a commit that follows all others."""
    times = {"wall_ns": run.wall_ns, "gpu_ns": run.gpu_ns, "step_ns": None, "added_at": None}
    return {"commit": "", "step_count": run.steps, **get_configuration(run), **times}


def _find_reused_recordings(holders: Sequence[str]) -> Iterator[GateBlocker]:
    """Yield a blocker unless `holders`, which store the new runs, is the checked-out commit."""
    for commit in holders:
        if not is_checked_out(commit):
            name = shorten_commit(commit)
            yield GateBlocker(
                f"a new run is already stored under commit {name}, which is not checked out",
                f"Record the current code, or run nsysan history show with --commit {name}.",
                overrides_slowdown=len(holders) > 1,
            )


def baseline(name: str, db: StrPath | None = None) -> HistoryBaseline:
    """Return a history, to pass to `compare` as `before` or to `review` as `baseline`."""
    return StoredBaseline(name, locate_database(db))
