"""Warnings and findings that accompany a result, and the registry of their codes."""

from dataclasses import InitVar, dataclass
from typing import Any


@dataclass(frozen=True)
class AnalysisWarning:
    """A condition that limits a result's accuracy: one entry of its `warnings`."""

    code: str
    message: str
    next_step: str
    input: str | None = None
    """The file that the warning concerns, if the result has several inputs."""


@dataclass(frozen=True)
class Estimate:
    """A predicted time, with an 80% prediction interval from `low_ns` to `high_ns`."""

    expected_ns: int
    low_ns: int
    high_ns: int


@dataclass(frozen=True)
class Location:
    """A function or call site in the user's code."""

    file: str
    line: int
    function: str
    is_definition: bool = False
    """Whether `line` is only the function's `def`, which is all that a Python stack records."""


@dataclass(frozen=True, eq=False)
class Highlight:
    """The parts of a trace that a finding is about. Times are arrays of profile timestamps."""

    operation_starts: Any = ()
    operation_ends: Any = ()
    host_starts: Any = ()
    host_ends: Any = ()


@dataclass(frozen=True)
class Finding:
    """A performance problem, with its evidence, its fix and the predicted gain."""

    code: str
    title: str
    evidence: str
    next_step: str
    at_stake_ns: int | None = None
    """The potential saving in the window if the bottleneck cost nothing, so an upper bound on
    the gain. None if the fix saves no time."""
    share: float | None = None
    """`at_stake_ns` as a fraction of the window."""
    subject: str | None = None
    """The range, operator or kernel that it is about."""
    fix: str = ""
    """The change to make. Defaults to `next_step`."""
    line: str = ""
    """The line of code or the flag to add. `fix` ends with it."""
    gain_ns: int | None = None
    """The estimated gain in a mean step under the profiler; where nothing repeats, in the
    window."""
    predicted_step_ns: int | None = None
    """The mean step under the profiler, after this change alone."""
    predicted_window_ns: int | None = None
    """Replaces `predicted_step_ns` in a profile that has no steps."""
    assumption: str = ""
    best_case: bool = False
    """Whether the gain is an upper bound, because the profile does not show what is achievable."""
    is_risk: bool = False
    """Whether it matters even if it gains nothing."""
    change: str | None = None
    """The change's name, which `what-if --change` takes."""
    untraced: Estimate | None = None
    """The mean step without a profiler, after this change alone, or with those that it `needs`."""
    needs: tuple[str, ...] = ()
    """The changes without which it cannot be made."""
    location: Location | None = None
    risk: str = ""
    """What the change can cost: numerics, memory or compile time."""
    framework: str | None = None
    """The training framework that `fix` is written for: `trainer`, `lightning` or `accelerate`."""
    highlight: InitVar[Highlight | None] = None
    """What the page marks on its timeline. It is not a field, so JSON and equality ignore it."""

    def __post_init__(self, highlight: Highlight | None) -> None:
        object.__setattr__(self, "highlight", highlight)
        object.__setattr__(self, "fix", self.fix or self.next_step)


@dataclass(frozen=True)
class Code:
    """A registered code and its one-sentence meaning, as listed in the manual."""

    code: str
    meaning: str


@dataclass(frozen=True)
class WarningCode(Code):
    decisive: bool = False
    """Whether it can change the result, and so belongs on a page's first screen."""

    def __call__(self, message: str, next_step: str) -> AnalysisWarning:
        return AnalysisWarning(self.code, message, next_step)


WARNING_CODES: dict[str, WarningCode] = {}
FINDING_CODES: dict[str, Code] = {}
_DEFAULT_CODES: set[str] = set()


def register_warning_code(code: str, meaning: str, *, decisive: bool = False) -> WarningCode:
    """Register `code`, and return a callable that creates warnings with it."""
    return _register_code(WARNING_CODES, WarningCode(code, meaning, decisive))


def is_decisive(warning: AnalysisWarning) -> bool:
    """Return True if `warning` can change the result, and so belongs on the first screen."""
    return WARNING_CODES[warning.code].decisive


def register_finding_code(code: str, meaning: str) -> Code:
    """Register the code of a finding, replacing a default registration."""
    if code in _DEFAULT_CODES:
        _DEFAULT_CODES.remove(code)
        del FINDING_CODES[code]
    return _register_code(FINDING_CODES, Code(code, meaning))


def register_default_finding_code(code: str, meaning: str) -> None:
    """Register the code of a finding, unless a rule registers it before or after."""
    if code not in FINDING_CODES:
        register_finding_code(code, meaning)
        _DEFAULT_CODES.add(code)


def _register_code[C: "Code"](codes: dict[str, C], entry: C) -> C:
    """Add and return `entry`; raise `ValueError` if a different one has its code."""
    if codes.setdefault(entry.code, entry) != entry:
        raise ValueError(f"the code {entry.code} is registered twice, with different meanings")
    return entry


INVALID_TIMESTAMPS = register_warning_code(
    "invalid_timestamps",
    "Some GPU records have invalid timestamps, and are left out.",
    decisive=True,
)
UNREADABLE_ROWS = register_warning_code(
    "unreadable_rows", "Rows of a printed table are cut short or cannot be read.", decisive=True
)
DROPPED_RECORDS = register_warning_code(
    "dropped_records", "The profiler reported that it dropped records.", decisive=True
)
