"""Fits the factors in costs.tsv to measured step times, and reports the prediction error.

    python benchmarks/predictions.py score            the factors as they are
    python benchmarks/predictions.py fit [--write]    each program left out; --write saves the fit
    python benchmarks/predictions.py add PROGRAM PROFILE TUNE.json    rows from `nsysan tune`

measurements.tsv has a row for each profile and change. `change` is empty for the program as it is,
and joins several names with `+`. `measured_ms` is the step without a profiler, or empty if the
change could not be applied. `traced_ms` is the program's own timing under the profiler, if known.

"""

import argparse
import json
from contextlib import contextmanager
from functools import cache
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import nsysan
from nsysan.model.steps.detection import open_view
from nsysan.optimizations.candidates import collect_candidates, collect_edits, predict_step_findings
from nsysan.optimizations.step import StepContext
from nsysan.replay import costs
from nsysan.replay.untraced import UntracedModel, build_untraced_model, estimate_profiler_overhead
from nsysan.report.analysis import Review
from nsysan.report.planner import add_plan

ROOT = Path(__file__).resolve().parent.parent
TABLE_PATH, COSTS_PATH = ROOT / "benchmarks/measurements.tsv", ROOT / "nsysan/replay/costs.tsv"
PLOT_PATH = ROOT / "docs/images/predictions.svg"
BOUNDS, RANGE_FACTORS = ["low", "likely", "high"], ["replay", "gain_error"]
PROBE = 0.2
"""The step in a factor's logarithm by which its effect on the predictions is measured."""
NOISE, PRIOR_SPREAD = 0.12, 0.4
"""In natural logarithms: a typical residual, and the uncertainty of a factor's prior."""
MAX_WIDTH, TARGET_COVERAGE = 1.62, 0.9
"""Above the four in five that a range promises, since these programs also shaped the rules."""


class FactorTable(dict):
    """A substitute for `load_costs()` that records which factors are read."""

    def __init__(self, factors):
        super().__init__(zip(factors.index, factors[BOUNDS].to_numpy().tolist(), strict=True))
        self.used_names = set()

    def __getitem__(self, name):
        self.used_names.add(name)
        return super().__getitem__(name)


@contextmanager
def use_factors(factors):
    table = FactorTable(factors)
    with mock.patch.object(costs, "load_costs", lambda: table):
        yield table.used_names


def shift_factors(factors, log_shifts):
    """Return `factors` with each row multiplied by the exponential of its shift."""
    shifted = factors.copy()
    shifted[BOUNDS] = factors[BOUNDS].mul(
        np.exp(log_shifts.reindex(factors.index).fillna(0)), axis=0
    )
    return shifted


class Case:
    """A profile, which is loaded and replayed once, and its measurements."""

    def __init__(self, rows):
        self.program, self.path, traced_ms = rows[["program", "profile", "traced_ms"]].iloc[0]
        self.rows = rows
        self.view = open_view(nsysan.load(ROOT / self.path), "api", None)
        # As in the program's own log, a step may be a multiple of the one that nsysan finds.
        step_ns = StepContext(self.view).replay.measured_ns
        self.ms_per_ns = 1e-6 if np.isnan(traced_ms) else traced_ms / step_ns

    def build_model(self) -> UntracedModel:
        for function in (build_untraced_model, estimate_profiler_overhead):
            self.view.memo.pop((function.__wrapped__,), None)
        return build_untraced_model(self.view)

    def predict_changes(self, changes, model, step):
        """Return the `Estimate` after each of `changes`, in milliseconds."""
        names = (filter(None, change.split("+")) for change in changes)
        edits = [collect_edits(collect_candidates(step, group)) for group in names]
        estimates = [(e.low_ns, e.expected_ns, e.high_ns) for e in model.predict_estimates(edits)]
        return np.array(estimates) * self.ms_per_ns

    def linearize(self, factors):
        """Return the measured rows with their predictions, and the slope of each prediction's
        logarithm in the logarithm of each factor."""
        rows = self.rows.dropna(subset="measured_ms")
        with use_factors(factors) as overhead_names:
            model = self.build_model()
        with use_factors(factors) as used_names:
            base = self.predict_changes(rows["change"], model, step := StepContext(self.view))
        slopes = pd.DataFrame(0.0, rows.index, factors.index)
        for name in (overhead_names | used_names) & set(factors.index[factors["prior"].notna()]):
            with use_factors(shift_factors(factors, pd.Series({name: PROBE}))):
                if name in overhead_names:
                    probe = self.predict_changes(rows["change"], self.build_model(), step)
                else:
                    probe = self.predict_changes(rows["change"], model, StepContext(self.view))
            slopes[name] = np.log(probe[:, 1] / base[:, 1]) / PROBE
        return rows.assign(**dict(zip(BOUNDS, base.T, strict=True))), slopes

    def score(self, factors):
        """Judge the review's first finding against the changes that were tried alone."""
        tried = self.rows[self.rows["change"].str.fullmatch(r"\w+")].dropna(subset="measured_ms")
        if tried.empty:
            return None
        with use_factors(factors):
            model, step = self.build_model(), StepContext(self.view)
            candidates = collect_candidates(step)
            findings = predict_step_findings(step, candidates, model)
            review = add_plan(Review({}), model, candidates, findings, lambda _: {})
        now_ms = review.untraced.expected_ns * self.ms_per_ns
        before_ms = next(iter(self.rows["measured_ms"][self.rows["change"] == ""]), now_ms)
        gains, first = 1 - tried["measured_ms"] / before_ms, next(iter(review.findings), None)
        result = {"program": self.program, "profile": Path(self.path).name}
        result["change"] = first and first.change
        # Only a review without a plan can be healthy.
        result["is_false_all_clear"] = (
            gains.max() >= 0.15
            and not review.plan
            and nsysan.review(self.view.profile).to_dict()["healthy"]
        )
        estimate = first.untraced if first else review.untraced
        bounds = (
            np.array([estimate.low_ns, estimate.expected_ns, estimate.high_ns]) * self.ms_per_ns
        )
        if gains.max() < 0.1:
            return result | {"is_good": bounds[1] >= 0.85 * now_ms}
        is_first = tried["change"] == result["change"]
        measured = min(
            tried["measured_ms"][is_first], key=lambda ms: abs(ms - bounds[1]), default=np.nan
        )
        return (
            result
            | dict(zip(BOUNDS, bounds, strict=True))
            | {
                "measured_ms": measured,
                "is_good": (gains[is_first] >= 0.75 * gains.max()).any(),
                "is_close": abs(bounds[1] / measured - 1) <= 0.25,
                "is_covered": bounds[0] <= measured <= bounds[2],
            }
        )


def fit_shifts(factors, rows, slopes):
    """Return the shifts of the factors' logarithms that minimize a robust error plus the prior.

    Each program has the same total weight, however many rows it has.
    """
    free = factors[factors["prior"].notna()]
    jacobian = slopes.loc[rows.index, free.index].to_numpy()
    residuals = np.log(rows["measured_ms"] / rows["likely"]).to_numpy()
    row_counts = rows.groupby("program")["program"].transform("size").to_numpy()
    precision = np.full(len(free), PRIOR_SPREAD**-2)
    to_prior, shifts = np.log(free["prior"] / free["likely"]).to_numpy(), np.zeros(len(free))
    for _ in range(20):  # Iteratively reweighted least squares for a Cauchy loss.
        weights = np.minimum(3 / row_counts, 1) / (NOISE**2 + (residuals - jacobian @ shifts) ** 2)
        normal = jacobian.T @ (jacobian * weights[:, None]) + np.diag(precision)
        shifts = np.linalg.solve(normal, jacobian.T @ (weights * residuals) + precision * to_prior)
    return pd.Series(shifts, free.index)


def fit_ranges(factors, rows, held_out_ms):
    """Return `factors` with ranges fitted to the held-out predictions of changes that gain 10%.

    One multiplier on the spread of all fitted factors, `replay` and `gain_error` minimize the
    interval score at `TARGET_COVERAGE`. The median width of each profile's best change stays under
    `MAX_WIDTH`.
    """
    before = rows["profile"].map(rows[rows["change"] == ""].set_index("profile")["likely"])
    speedups = np.log(before / rows["likely"])
    mask = speedups > 0.1
    margin, gain_error = np.log(factors.loc["replay", "high"]), factors.loc["gain_error", "high"]
    below = (np.log(rows["likely"] / rows["low"]) - margin)[mask]
    above = (np.log(rows["high"] / rows["likely"]) - margin - gain_error * speedups)[mask]
    errors = np.log(rows["measured_ms"] / held_out_ms)[mask]
    weights = 1 / rows[mask].groupby("program")["program"].transform("size")

    singles = rows[mask & rows["change"].str.fullmatch(r"\w+")]
    best_singles = singles.sort_values("likely").drop_duplicates("profile").index

    def evaluate(spread, margin, gain_error):
        low, high = -spread * below - margin, spread * above + margin + gain_error * speedups[mask]
        scores = high - low + 2 / (1 - TARGET_COVERAGE) * (errors - errors.clip(low, high)).abs()
        return np.exp((high - low)[best_singles].median()) > MAX_WIDTH, np.average(
            scores, weights=weights
        )

    grid = product(
        np.arange(0.5, 1.3, 0.125), np.arange(0.04, 0.09, 0.01), np.arange(0, 0.16, 0.03)
    )
    spread, margin, gain_error = min(grid, key=lambda point: evaluate(*point))
    fitted, free = factors.copy(), factors[factors["prior"].notna()]
    for bound in ("low", "high"):
        fitted.loc[free.index, bound] = free["likely"] * (free[bound] / free["likely"]) ** spread
    fitted.loc[RANGE_FACTORS, BOUNDS] = [np.exp([-margin, 0, margin]), [0, 0, gain_error]]
    return fitted


def fit_held_out_shifts(factors, rows, slopes):
    """Like `fit_shifts`, with each prior rounded to a power of two.

    The priors were first chosen on these programs, and would otherwise leak the one left out.
    """
    return fit_shifts(factors.assign(prior=2 ** np.log2(factors["prior"]).round()), rows, slopes)


def predict_held_out(factors, rows, slopes):
    """Return each row's prediction from a fit on all other programs."""
    held_out_ms = rows["likely"].copy()
    for _, program_rows in rows.groupby("program"):
        shifts = fit_held_out_shifts(factors, rows.drop(program_rows.index), slopes)
        held_out_ms[program_rows.index] *= np.exp(
            slopes.loc[program_rows.index, shifts.index] @ shifts
        )
    return held_out_ms


def print_factor_effects(factors, rows, slopes, fitted):
    """Print each factor's fit, and by how much the held-out error would grow without it.

    Removing a ratio is setting it to 1, which the slopes can tell only for a ratio near 1.
    """

    def compute_error(factors, rows):
        errors = np.log(rows["measured_ms"] / predict_held_out(factors, rows, slopes)).abs()
        return errors.groupby(rows["program"]).mean().mean()

    error = compute_error(factors, rows)
    print(f"Mean held-out error of all rows: {error:.1%}")
    for name, value in factors["likely"][factors["prior"].notna()].items():
        count = rows["program"][slopes[name].abs() > 0.02].nunique()
        text = f"{name:26} {fitted.loc[name, 'likely']:<9.3g} {count:2} programs"
        if 0.5 < value < 2:
            without = rows.assign(likely=rows["likely"] * value ** -slopes[name])
            text += f"; error without it {compute_error(factors.drop(name), without) - error:+.2%}"
        print(text)


def print_scores(scores):
    print(
        scores[~scores[["is_good", "is_close", "is_covered"]].fillna(True).all(axis=1)]
        .round(2)
        .to_string()
    )
    for column, label in (
        ("is_good", "The first change is a good one"),
        ("is_close", "Its time is within 25%"),
        ("is_covered", "The real time lies in the range"),
        ("is_false_all_clear", "Called healthy, though a change gains 15%"),
    ):
        values = scores[column].dropna().astype(bool)
        print(f"{label}: {values.mean():.0%} ({values.sum()} of {len(values)})")
    print(f"Median width of the range: {(scores['high'] / scores['low']).median():.2f}")


def plot_scores(scores):
    scores, figure = scores.dropna(subset="measured_ms"), Figure((5, 4.6), layout="constrained")
    axes = figure.subplots()
    ends = np.array([scores["measured_ms"].min() / 2, scores["measured_ms"].max() * 2])
    axes.fill_between(ends, 0.75 * ends, 1.25 * ends, color="0.9", label="Within 25%")
    errors = scores["likely"] - scores["low"], scores["high"] - scores["likely"]
    axes.errorbar(
        scores["measured_ms"],
        scores["likely"],
        errors,
        fmt="o",
        markersize=3,
        linewidth=0.7,
        label="First change, with its range",
    )
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    axes.set(xlabel="Measured step after the change (ms)", ylabel="Predicted step (ms)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    figure.savefig(PLOT_PATH, metadata={"Date": None})


def read_measurements():
    return pd.read_csv(TABLE_PATH, sep="\t", dtype={"change": str}).fillna({"change": ""})


def load_cases(programs=()):
    table = read_measurements()
    table = table[table["program"].isin(programs)] if programs else table
    return [Case(rows) for path, rows in table.groupby("profile") if (ROOT / path).exists()]


def score_cases(cases, get_factors):
    return pd.DataFrame(filter(None, (case.score(get_factors(case.program)) for case in cases)))


def cross_validate(cases, factors, *, write):
    rows, slopes = map(pd.concat, zip(*(case.linearize(factors) for case in cases), strict=True))
    held_out_ms = predict_held_out(factors, rows, slopes)
    fitted = shift_factors(
        fit_ranges(factors, rows, held_out_ms), fit_shifts(factors, rows, slopes)
    )
    print_factor_effects(factors, rows, slopes, fitted)

    @cache
    def fit_without(program):
        others = rows["program"] != program
        ranged = fit_ranges(factors, rows[others], held_out_ms[others])
        return shift_factors(ranged, fit_held_out_shifts(factors, rows[others], slopes))

    print_scores(scores := score_cases(cases, fit_without))
    if write:
        fitted.to_csv(
            COSTS_PATH, sep="\t", float_format=lambda value: f"{float(f'{value:.3g}'):.10g}"
        )
        plot_scores(scores)


def add_trials(program, profile, tune_path):
    """Append a row for the baseline and for each timed trial of a run of `nsysan tune`."""
    result = json.loads(Path(tune_path).read_text())
    times = {"+".join(t["changes"]): t["step_ns"] for t in result["trials"] if t["step_ns"]}
    times = {"": result["baseline"]["step_ns"]} | times
    rows = pd.DataFrame(
        {"change": list(times), "measured_ms": np.array(list(times.values())) / 1e6}
    )
    table = pd.concat([read_measurements(), rows.assign(program=program, profile=profile)])
    table.to_csv(TABLE_PATH, sep="\t", index=False)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=["score", "fit", "add"])
    parser.add_argument("arguments", nargs="*", help="For score and fit: only these programs.")
    parser.add_argument("--write", action="store_true")
    options, factors = parser.parse_args(), pd.read_csv(COSTS_PATH, sep="\t", index_col="name")
    if options.command == "add":
        add_trials(*options.arguments)
    elif options.command == "score":
        print_scores(score_cases(load_cases(options.arguments), lambda _: factors))
    else:
        cross_validate(load_cases(options.arguments), factors, write=options.write)


if __name__ == "__main__":
    main()
