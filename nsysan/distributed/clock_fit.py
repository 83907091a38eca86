"""How far apart two ranks' clocks are, from their collectives alone.

All ranks leave a collective at about the same time, however far apart they arrived. So the right
offset is the one at which the ends coincide:

    one rank     ████|    ██|  ███████|   █|
    another        ██|█████|      ██|  ████|       too early: few ends meet
                    ██| █████|      ██|████|       right

A loop repeats, so an offset that is a whole step off also fits, but only as well as the steps are
alike. The stored start times and the steps' own numbers decide where they are very much alike.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nscommon.arrays import concatenate

Floats = NDArray[np.float64]

SLACK_NS = 10_000
"""Even the shortest collective ends this far apart on different ranks."""
_RESOLUTION_NS = 1_000
_COARSE_SAMPLE_SIZE, _FINE_SAMPLE_SIZE, _SHORTLIST_SIZE = 12, 256, 8
"""Every offset is tried on a few collectives, and the best offsets on many."""
_ANCHOR_COUNT, _INITIAL_FIT_SIZE = 6, 64
_SCORE_NOISE = 2.5
"""Scores from n collectives differ by up to this ÷ √n by chance."""
_MIN_PARTIAL_SHARE = 0.1
_SMALL_SAMPLE_PENALTY = 5
"""A fit to n collectives loses this ÷ √n of its score, since few can coincide by chance."""
_NTP_ERROR_NS, _LOCAL_ERROR_NS = 2_000_000, 100_000
"""Stored start times agree to this with NTP on one network, and on one machine."""
_MAX_DRIFT = 2e-4
_MAX_TIGHT_SHARE = 0.02
"""On GPUs of their own, ranks end within this share of a transfer."""
_MIN_FIT_COUNT, _MIN_TREND_COUNT = 3, 8
_MIN_MATCH_SHARE, _MIN_CONFIRMED_SHARE = 0.9, 0.5
"""The share of the ends that must coincide; the second if the stored start times agree."""
_MIN_CLOSENESS = 2
"""Times that have nothing to do with each other reach a closeness of 1.7."""
_MAX_ERROR_SHARE, _HIGH_CLOSENESS = 0.05, 4
"""An error is small within this share of a transfer, or from this closeness."""
_MAX_ERROR_GROWTH = 2.5
_MAX_STEP_PERIOD = 32
"""In collectives of one kind."""


@dataclass(frozen=True, eq=False)
class CollectiveEnds:
    """Collectives of one kind on one rank, in order of their ends. What is unknown is NaN."""

    times: Floats
    durations: Floats
    steps: Floats
    sizes: Floats

    def __len__(self) -> int:
        return len(self.times)

    def take_rows(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "CollectiveEnds":
        return CollectiveEnds(
            self.times[rows], self.durations[rows], self.steps[rows], self.sizes[rows]
        )

    def sample_evenly(self, max_count: int) -> "CollectiveEnds":
        """Return at most `max_count` rows, evenly spaced by index."""
        return self.take_rows(
            np.linspace(0, len(self) - 1, min(max_count, len(self))).round().astype(int)
        )


@dataclass(frozen=True)
class ClockMapping:
    """Maps a time t on one clock to t + `offset_ns` + `drift` × t on another."""

    offset_ns: float = 0
    drift: float = 0

    def __call__(self, times: ArrayLike) -> Floats:
        moved: Floats = np.asarray(times, float) * (1 + self.drift) + self.offset_ns
        return moved

    def compose_with(self, other: "ClockMapping") -> "ClockMapping":
        """Return the mapping that applies this one first, then `other`."""
        rate = 1 + other.drift
        return ClockMapping(self.offset_ns * rate + other.offset_ns, (1 + self.drift) * rate - 1)

    def invert_mapping(self) -> "ClockMapping":
        return ClockMapping(-self.offset_ns / (1 + self.drift), 1 / (1 + self.drift) - 1)


@dataclass(frozen=True)
class ClockFit:
    clock: ClockMapping
    score: float
    error_ns: float
    """The median distance between two ends that belong together."""
    is_tight: bool
    """Whether no other pair of ranks is likely to do better."""


def _find_nearest(times: Floats, targets: Floats) -> NDArray[np.intp]:
    """Return the index of the sorted `times` that is nearest to each of `targets`."""
    return np.searchsorted((times[1:] + times[:-1]) / 2, targets)


def fit_clock(source: CollectiveEnds, other: CollectiveEnds, stored_ns: float) -> ClockFit | None:
    """Return the mapping from the clock of `source` to that of `other`, or None if none fits.

    `stored_ns` is the offset by the stored start times, or NaN.
    """
    best = _evaluate_fit(
        source,
        other,
        _fit_drift(source, other, _find_best_offset(source, other, stored_ns)),
        stored_ns,
    )
    if not (best and best.is_tight) and len(source) > 2 * _INITIAL_FIT_SIZE:
        grown = _evaluate_fit(
            source, other, _fit_incrementally(source, other, stored_ns), stored_ns
        )
        best = max(filter(None, (best, grown)), key=lambda candidate: candidate.score, default=None)
    if best or np.isnan(stored_ns):
        return best
    return _evaluate_fit(source, other, ClockMapping(stored_ns), stored_ns)


def _fit_incrementally(
    source: CollectiveEnds, other: CollectiveEnds, stored_ns: float
) -> ClockMapping:
    """Fit the middle collectives first, then ever more around them.

    Over a long capture, clocks can drift by more than the time between two collectives.
    """

    def take_middle(count: int) -> CollectiveEnds:
        return source.take_rows(np.arange(len(source))[max(len(source) - count, 0) // 2 :][:count])

    clock, count = (
        _find_best_offset(take_middle(_INITIAL_FIT_SIZE), other, stored_ns),
        _INITIAL_FIT_SIZE,
    )
    while count < 2 * len(source):
        clock, count = _fit_drift(take_middle(count), other, clock), 2 * count
    return clock


def _sample_overlapping(
    source: CollectiveEnds, other: CollectiveEnds, max_count: int
) -> CollectiveEnds:
    """Return a sample of `source`, of which about `max_count` fall within the time of `other`."""
    return source.sample_evenly(max_count * max(len(source) // len(other), 1))


def _find_best_offset(
    source: CollectiveEnds, other: CollectiveEnds, stored_ns: float
) -> ClockMapping:
    """Return the drift-free mapping that best aligns `source`'s ends with `other`'s."""
    anchors = source.sample_evenly(_ANCHOR_COUNT) if len(source) <= len(other) else source
    targets = other if len(source) <= len(other) else other.sample_evenly(_ANCHOR_COUNT)
    offsets = np.subtract.outer(targets.times, anchors.times).ravel()
    likely = [*offsets[[0, -1]], *([] if np.isnan(stored_ns) else [stored_ns])]
    few, many = (
        _sample_overlapping(source, other, _COARSE_SAMPLE_SIZE),
        _sample_overlapping(source, other, _FINE_SAMPLE_SIZE),
    )
    scores = _OffsetCandidates(few, other, offsets[:, None], stored_ns).compute_scores()
    offsets = concatenate(likely, offsets[np.argsort(-scores, kind="stable")[:_SHORTLIST_SIZE]])
    for _ in range(2):
        offsets = (
            offsets + _OffsetCandidates(many, other, offsets[:, None], stored_ns).compute_centres()
        )
    candidates = _OffsetCandidates(many, other, offsets[:, None], stored_ns)
    scores, counts = candidates.compute_scores(), candidates.seen.sum(axis=1)
    # Of fits that differ only by chance, the one that pairs the most collectives is taken.
    near = scores >= scores.max() - _SCORE_NOISE / np.sqrt(max(counts.max(), _MIN_TREND_COUNT))
    return ClockMapping(float(offsets[np.lexsort((scores, counts, near))[-1]]))


class _OffsetCandidates:
    """Scores several offsets at once. Arrays have a row per offset and a column per collective."""

    def __init__(
        self, source: CollectiveEnds, other: CollectiveEnds, shifts: Floats, stored_ns: float
    ) -> None:
        moved = source.times + shifts
        self.partners = other.take_rows(_find_nearest(other.times, moved))
        self.errors = self.partners.times - moved
        self.reach = np.minimum(source.durations, self.partners.durations) + SLACK_NS
        # Beyond the other's first and last collective, its capture may have been off.
        outside = (moved < other.times[0]) | (moved > other.times[-1])
        self.seen = ~outside | (np.abs(self.errors) <= self.reach)
        self.other_size = np.abs(source.sizes - self.partners.sizes) > 0
        self.exact = (np.abs(self.errors) <= SLACK_NS) & ~self.other_size
        self.spacing_ns = max(np.ptp(other.times), other.durations.max(), 1) / len(other)
        self._steps = source.steps - self.partners.steps
        self.from_stored = np.abs(shifts.mean(axis=1) - stored_ns)

    def compute_centres(self) -> Floats:
        """Return each offset's median error; over the exact matches only, if it matches
        partially.
        """
        counted = np.where(self.is_partial_match()[:, None], self.exact, self.seen)
        ordered, counts = np.sort(np.where(counted, self.errors, np.inf)), counted.sum(axis=1)
        middles = np.column_stack([(counts - 1) // 2, counts // 2]).clip(0)
        medians = np.take_along_axis(ordered, middles, 1).mean(axis=1)
        return np.asarray(np.where(counts > 0, medians, 0))

    def is_partial_match(self) -> NDArray[np.bool_]:
        """Return True if only a subset of the ends align, as when two communicators share a
        stream.
        """
        exact, seen = self.exact.sum(axis=1), self.seen.sum(axis=1)
        between = (np.abs(self.errors) <= 3 * SLACK_NS).sum(axis=1) - exact
        has_exact_ends = exact >= np.maximum(_MIN_PARTIAL_SHARE * seen, _MIN_TREND_COUNT)
        is_partial: NDArray[np.bool_] = (
            has_exact_ends & (4 * between < exact) & (exact < _MIN_MATCH_SHARE * seen)
        )
        return is_partial

    def compute_closeness(self) -> Floats:
        """Return the mean log ratio of the collectives' spacing to their distance from their
        partners.

        The nearest pair is excluded, since any offset can be chosen to align one pair.
        """
        distances = np.where(self.other_size, self.spacing_ns, np.abs(self.errors))
        logs = np.where(self.seen, np.log(self.spacing_ns / (distances + _RESOLUTION_NS)), 0)
        counts = np.maximum(self.seen.sum(axis=1) - 1, 1)
        means: Floats = (logs.sum(axis=1) - logs.max(axis=1)) / counts
        return means

    def compute_scores(self) -> Floats:
        """Score each offset by closeness, step numbers and stored offset; higher is better."""
        counts = np.maximum(self.seen.sum(axis=1), 0.01)
        same, other = (self._steps == 0) & self.seen, (np.abs(self._steps) > 0) & self.seen
        by_number = (same.sum(axis=1) - other.sum(axis=1)) / counts
        hints = (
            by_number + (self.from_stored <= _NTP_ERROR_NS) + (self.from_stored <= _LOCAL_ERROR_NS)
        )
        scores: Floats = self.compute_closeness() - _SMALL_SAMPLE_PENALTY / np.sqrt(counts) + hints
        return scores


def _fit_drift(source: CollectiveEnds, other: CollectiveEnds, clock: ClockMapping) -> ClockMapping:
    """Add a rate difference to `clock`, if that at least halves the error."""
    source = _sample_overlapping(source, other, _FINE_SAMPLE_SIZE)
    candidates = _OffsetCandidates(
        source, other, (clock(source.times) - source.times)[None], np.nan
    )
    times, errors = source.times[candidates.seen[0]], candidates.errors[candidates.seen]
    if len(times) >= _MIN_TREND_COUNT and times[-1] > times[0]:
        half = len(times) // 2
        rises, runs = errors[-half:] - errors[:half], times[-half:] - times[:half]
        drift = float(np.median(rises / np.maximum(runs, 1)))
        rest = errors - drift * times
        halved = np.median(np.abs(rest - np.median(rest))) < np.median(np.abs(errors)) / 2
        if halved and abs(clock.drift + drift) <= _MAX_DRIFT:
            return ClockMapping(clock.offset_ns + float(np.median(rest)), clock.drift + drift)
    return clock


def _evaluate_fit(
    source: CollectiveEnds, other: CollectiveEnds, clock: ClockMapping, stored_ns: float
) -> ClockFit | None:
    """Score `clock`; return None unless it shows that the ranks share the collectives."""
    source = _sample_overlapping(source, other, _FINE_SAMPLE_SIZE)
    candidates = _OffsetCandidates(
        source, other, (clock(source.times) - source.times)[None], stored_ns
    )
    errors, reach = candidates.errors[candidates.seen], candidates.reach[candidates.seen]
    if not len(errors):
        return None
    coincides = (np.abs(errors) <= reach) & ~candidates.other_size[candidates.seen]
    if in_part := candidates.is_partial_match()[0]:
        coincides = candidates.exact[candidates.seen]
    error_ns = float(np.median(np.abs(errors[coincides]))) if coincides.any() else np.inf
    if candidates.from_stored[0] <= _NTP_ERROR_NS + 2 * min(error_ns, _NTP_ERROR_NS):
        exact = coincides & (np.abs(errors) <= _MAX_TIGHT_SHARE * reach)
        is_shared = coincides.mean() >= _MIN_CONFIRMED_SHARE or exact.sum() >= _MIN_FIT_COUNT
    else:
        is_shared = (
            len(errors) >= _MIN_FIT_COUNT
            and coincides.mean() >= _MIN_MATCH_SHARE
            and _is_same_job(candidates, errors)
        )
    if not (is_shared or in_part):
        return None
    if coincides.sum() < _MIN_FIT_COUNT:  # The fit has used up what there is to check it with.
        error_ns = max(error_ns, np.nan_to_num(candidates.from_stored[0]))
    is_tight = coincides.sum() >= _MIN_FIT_COUNT and error_ns <= SLACK_NS
    # Ends that coincide exactly where the stored times put them outweigh any other fit.
    is_proof = is_tight and candidates.from_stored[0] <= _LOCAL_ERROR_NS
    return ClockFit(
        clock,
        np.inf if is_proof else float(candidates.compute_scores()[0]),
        error_ns,
        bool(is_tight),
    )


def _is_same_job(candidates: _OffsetCandidates, errors: Floats) -> bool:
    """Return True if the ends align as in one job, and not as in two runs of one program.

    Ranks of one job share each step's random duration, so their error changes less between steps
    than that duration does. If the steps are too alike, the error must be small and not accumulate.
    """
    if candidates.compute_closeness()[0] < _MIN_CLOSENESS:
        return False
    small_ns = SLACK_NS + _MAX_ERROR_SHARE * np.quantile(
        candidates.reach, 0.1
    )  # The shortest hold no wait.
    if len(errors) < _MIN_TREND_COUNT:
        return bool(np.quantile(np.abs(errors), 0.75) <= small_ns)
    times = candidates.partners.times[candidates.seen] - np.array([0 * errors, errors])

    def measure_change(lag: int) -> float:
        return float(np.median(np.abs(errors[lag:] - errors[:-lag])))

    def measure_variation(lag: int) -> float:
        """Return the variation of the time over `lag` collectives, on the steadier rank."""
        lengths = times[:, lag:] - times[:, :-lag]
        return float(np.median(np.abs(lengths.T - np.median(lengths, axis=1)), axis=0).min())

    longest = min(len(errors) // 4, _MAX_STEP_PERIOD)
    variations = np.array([measure_variation(lag) for lag in range(1, longest + 1)])
    period = int(np.argmax(variations <= 2 * variations.min())) + 1
    step = min(range(period, longest + 1, period), key=measure_change)
    if measure_change(step) <= min(variations.min() / 2, 4 * small_ns):
        return True
    far = len(errors) // 2 // step * step
    is_small = (
        measure_change(step) <= small_ns or candidates.compute_closeness()[0] >= _HIGH_CLOSENESS
    )
    return bool(
        is_small and measure_change(far) <= _MAX_ERROR_GROWTH * measure_change(step) + SLACK_NS
    )
