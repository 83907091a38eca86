"""`nsysan tune`: records a program, tries changes on it, and reports what was measured."""

import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nscommon.command import get_user_environment
from nscommon.diagnostics import (
    AnalysisWarning,
    Finding,
    Location,
    register_finding_code,
    register_warning_code,
)
from nscommon.errors import ProfileError, UsageError
from nscommon.process import format_command, parse_command
from nscommon.units import format_time, parse_timeout
from nsysan.analyses.runner import public
from nsysan.analyses.what_if.report import what_if
from nsysan.importers import load
from nsysan.optimizations.registry import get_fix, load_optimizations
from nsysan.recording.injected.protocol import Observations
from nsysan.recording.launcher import ProgramRun
from nsysan.recording.profiles import compute_step_ns
from nsysan.recording.record import find_timing_warnings, review_profiles, write_traces
from nsysan.report.analysis import Review
from nsysan.tuning.changes import CHANGES
from nsysan.tuning.isolation import create_isolation
from nsysan.tuning.report import BaselineRun, BestVariant, TuneResult
from nsysan.tuning.runner import TrialRunner, Variant, choose_autocast_dtype
from nsysan.tuning.search import Search, Trial, TrialStatus

_MEASURED_GAIN = register_finding_code(
    "measured_gain", "A trial of this change was faster, and gave the baseline's results."
)
_SEARCH_INCOMPLETE = register_warning_code(
    "search_incomplete", "The budget or Ctrl-C ended the search early.", decisive=True
)
_NOTHING_TO_COMPARE = register_warning_code(
    "nothing_to_compare", "The program has no loss or output to compare.", decisive=True
)
_GPU_SHARED = register_warning_code(
    "gpu_shared", "Another process used the GPU between the trials.", decisive=True
)


@public
def tune(
    command: str | Sequence[str],
    *,
    changes: Sequence[str] = (),
    budget: str = "10m",
    allow_writes: bool = False,
) -> TuneResult:
    """Try changes on the unedited `command`, and keep those that are faster with the same results.

    Args:
        changes: Try only these. By default, every change that applies is tried.
        budget: The time limit for all runs together.
        allow_writes: Run without file isolation, so that each trial writes the program's files.

    Raises:
        ProfileError: If the unchanged program fails or has no steps, or cannot be isolated.
    """
    arguments, budget_s = parse_command(command), parse_timeout(budget, "--budget")
    if unknown := [name for name in changes if name not in CHANGES]:
        next_step = f"Choose from {', '.join(sorted(CHANGES))}."
        raise UsageError("--change", f"{unknown[0]!r} cannot be tried without an edit", next_step)
    if not shutil.which(arguments[0]):
        raise UsageError(arguments[0], "is not an executable file", "Check the command after --.")
    with tempfile.TemporaryDirectory(prefix="nsysan-") as temporary_directory:
        directory = Path(temporary_directory).resolve()
        isolation = create_isolation(directory, get_user_environment(), allow_writes)
        runner = TrialRunner(arguments, directory, isolation, budget_s)
        baseline_run, baseline_s = runner.run_baseline()
        search = Search(runner, baseline_run, baseline_s)
        review: Review | None = None
        paths: list[str] = []
        is_interrupted = True
        with suppress(KeyboardInterrupt):
            start_s = time.monotonic()
            paths, review = _review_run(baseline_run, runner)
            # The final review and the predictions follow the last run.
            runner.reserve_time(2 * (time.monotonic() - start_s))
            search.run_search(_sort_changes(changes or CHANGES, review), bool(changes))
            is_interrupted = False
        trials, remaining_review = search.trials, None if search.best.changes else review
        with suppress(KeyboardInterrupt):
            if not is_interrupted:
                trials = _add_predictions(trials, paths, review)
            if search.confirmation:
                remaining_review = _review_run(search.confirmation, runner)[1]
    observations = search.baseline.observations
    return TuneResult(
        program=format_command(arguments),
        gpu_name=observations.gpu_name,
        framework=observations.framework,
        baseline=BaselineRun(
            search.get_step_ns(Variant()),
            max(each.peak_bytes for each in baseline_run.measurements),
            search.baseline.warmup_ns,
        ),
        best=_summarize_best(search),
        trials=tuple(trials),
        compared_values="loss" if search.baseline.losses else "outputs",
        compared_step_count=(
            len(search.baseline.losses or search.baseline.outputs) if search.can_compare else 0
        ),
        findings=(*_build_findings(search), *_select_manual_findings(remaining_review, trials)),
        warnings=(
            *_find_warnings(search, runner, is_interrupted),
            *find_timing_warnings(baseline_run.measurements),
        ),
    )


def _review_run(run: ProgramRun, runner: TrialRunner) -> tuple[list[str], Review | None]:
    """Return the paths of the run's profiles, and their review. A run on the CPU has neither."""
    if not run.measurements[0].trace_file:
        return [], None
    paths = write_traces(run, runner.recorded_step_count, run.directory / "profile.json")
    with suppress(ProfileError):
        return paths, review_profiles(paths)
    return paths, None


def _sort_changes(names: Collection[str], review: Review | None) -> list[str]:
    """Put the changes of the review's plan first, then those of its other findings."""
    findings = [*(stage.finding for stage in review.plan), *review.findings] if review else []
    advised = [finding.change for finding in findings if finding.change]
    return [name for name in dict.fromkeys([*advised, *names]) if name in names]


def _add_predictions(trials: list[Trial], paths: list[str], review: Review | None) -> list[Trial]:
    """Predict, from the baseline's profile, each trial whose change the review had advised."""
    if review is None:
        return trials
    advised = {finding.change for finding in review.findings}
    profile = load(paths[0]) if len(paths) == 1 else paths

    def predict_step(trial: Trial) -> int | None:
        if trial.changes[-1] in advised:
            with suppress(ProfileError):
                changes = [name for name in trial.changes if name in advised]
                return what_if(profile, changes=changes).untraced.expected_ns
        return None

    return [replace(trial, predicted_ns=predict_step(trial)) for trial in trials]


def _list_accepted_trials(search: Search) -> list[Trial]:
    """Return the last accepted trial of each change in the best variant."""
    accepted = {t.changes[-1]: t for t in search.trials if t.status is TrialStatus.ACCEPTED}
    return [accepted[name] for name in search.best.changes]


def _summarize_best(search: Search) -> BestVariant:
    step_ns = search.get_step_ns(search.best)
    if not search.best.changes:
        return BestVariant((), step_ns)
    if search.confirmation:
        # The runs that selected a variant are biased in its favour. The final one is not.
        step_ns = compute_step_ns(search.confirmation.measurements)
    trials = _list_accepted_trials(search)
    # A later trial finds part of its compiled code in the cache.
    warmup_ns = max(trial.warmup_ns or 0 for trial in trials)
    extra_ns = max(warmup_ns - search.baseline.warmup_ns, 0)
    saved_ns = max(search.get_step_ns(Variant()) - step_ns, 1)
    return BestVariant(
        search.best.changes, step_ns, trials[-1].peak_bytes, extra_ns, -(-extra_ns // saved_ns)
    )


def _build_findings(search: Search) -> Iterator[Finding]:
    """Yield the line to type for each accepted change."""
    observations = search.baseline.observations
    for trial in _list_accepted_trials(search):
        name = trial.changes[-1]
        earlier_trials = search.trials[: search.trials.index(trial)]
        # Consecutive worker counts are one change.
        while earlier_trials and earlier_trials[-1].changes[-1] == name:
            earlier_trials.pop()
        earlier_ns = [t.step_ns for t in earlier_trials if t.status is TrialStatus.ACCEPTED]
        before_ns = earlier_ns[-1] if earlier_ns else search.get_step_ns(Variant())
        dtype = choose_autocast_dtype(observations.supports_bf16)
        fix = get_fix(name, observations.framework, dtype=dtype, workers=search.best.worker_count)
        role = fix.location or name
        if name == "cuda_graph" and role == "model" and "compiler" in observations.call_sites:
            role = "compiler"  # The program's own call of torch.compile would override the mode.
        first, *others = _find_locations(observations, role) or [None]
        evidence = f"Measured: {format_time(before_ns)} → {format_time(trial.step_ns)} per step."
        if others:
            lines = ", ".join(f"{each.file}:{each.line}" for each in others if each)
            evidence += f" The trial also changed {lines}."
        yield Finding(
            _MEASURED_GAIN.code,
            name,
            evidence,
            str(fix),
            line=fix.line,
            change=name,
            location=first,
            framework=observations.framework,
            assumption="The rest of the run behaves as the measured steps did.",
            risk=load_optimizations()[name].risk,
        )


def _find_locations(observations: Observations, role: str) -> list[Location | None]:
    call_sites = observations.call_sites.get(role, ())
    return [Location(site.file, site.line, site.function) for site in call_sites]


def _select_manual_findings(review: Review | None, trials: Sequence[Trial]) -> list[Finding]:
    """Return the planned changes that no trial has decided, which need an edit by hand."""
    decided = {t.changes[-1] for t in trials if t.status is not TrialStatus.NOT_APPLIED}
    return [
        replace(stage.finding, title=f"By hand, predicted: {stage.finding.title}")
        for stage in (review.plan if review else ())
        if decided.isdisjoint((stage.finding.change, *stage.finding.needs))
    ]


def _find_warnings(
    search: Search, runner: TrialRunner, is_interrupted: bool
) -> Iterator[AnalysisWarning]:
    gaps = [f"not tried: {', '.join(search.untried_changes)}"] if search.untried_changes else []
    if search.has_unfinished_trial:
        gaps.append("a trial did not finish")
    if search.best.changes and not search.confirmation:
        gaps.append("the best variant was not confirmed in a fresh run")
    if gaps or is_interrupted:
        cause = "Ctrl-C stopped the search" if is_interrupted else "The budget ran out"
        yield _SEARCH_INCOMPLETE(
            f"{'; '.join([cause, *gaps])}.", "Run it again with a larger --budget, or use --change."
        )
    if not search.can_compare:
        yield _NOTHING_TO_COMPARE(
            "There is no finite loss or floating-point output to compare, so no change of the "
            "numerics was tried.",
            "Check that the unchanged program computes a finite loss.",
        )
    if runner.is_gpu_shared:
        yield _GPU_SHARED(
            "Another process was using the GPU, so the measured times may be wrong.",
            "Run it again on an idle GPU. nvidia-smi lists the other processes.",
        )
