"""The registry of optimizations, which the review, what-if, tune and the manual all read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache, wraps
from importlib import import_module
from inspect import getdoc
from pkgutil import iter_modules
from typing import Literal

from nscommon.caching import memoize
from nscommon.diagnostics import register_default_finding_code
from nscommon.kernels import Framework
from nsysan.distributed.job_replay import JobReplay
from nsysan.optimizations.step import CallSite, StepContext, TrainingFramework
from nsysan.replay.edits import Edit

TORCH, JAX, TF, CUPY = Framework.PYTORCH, Framework.JAX, Framework.TENSORFLOW, Framework.CUPY
TRAINER, LIGHTNING, ACCELERATE, PLAIN = TrainingFramework
NUMERICS_RISK = "It changes the numerics, so check the results."
ANY_CASE = "*"
"""The `when` of a training framework's fix that applies in every case."""

_CONSTRUCTORS = {TRAINER: "TrainingArguments", LIGHTNING: "Trainer", ACCELERATE: "Accelerator"}
_FRAMEWORK_LABELS = {TRAINER: "Transformers", LIGHTNING: "Lightning", ACCELERATE: "Accelerate"}

type LocationRole = Literal["model", "optimizer", "data_loader", "framework", "forward"]
"""A key of `Recording.locations`."""
type Values = Mapping[str, object]
"""Values for the format fields of a fix."""


class Effort(IntEnum):
    """How much work and risk a fix takes. Between similar gains, the lower effort ranks first."""

    SETTING = 0
    """One line, which changes the results by rounding at most."""
    CHECKED_SETTING = 1
    """One line, after which the results, the memory or the compile time must be checked."""
    REWRITE = 2
    RESTRUCTURE = 3
    """It constrains the whole step, as a manual CUDA graph does."""


@dataclass(frozen=True)
class Fix:
    """How to apply an optimization in one framework and one case."""

    instruction: str
    line: str = ""
    """The code or flag to type. It contains no text from the profile."""
    framework: Framework | TrainingFramework | None = None
    """None for plain CUDA, and for any framework without a fix of its own."""
    when: str = ""
    """The case that it applies to, if the optimization has several."""
    location: LocationRole | None = None
    """The recorded location to edit."""

    def __str__(self) -> str:
        return f"{self.instruction}: {self.line}" if self.line else self.instruction


def create_setting_fixes(instruction: str, when: str = ANY_CASE, **arguments: str) -> list[Fix]:
    """Return a fix for each training framework named in `arguments`.

    `trainer="bf16=True"` gives the line `TrainingArguments(..., bf16=True)`.
    """
    settings = {TrainingFramework(name): argument for name, argument in arguments.items()}
    return [
        Fix(instruction, f"{_CONSTRUCTORS[key]}(..., {argument})", key, when, "framework")
        for key, argument in settings.items()
    ]


@dataclass(frozen=True, eq=False)
class Proposal:
    """One site at which an optimization applies, with the replay edits that model it."""

    title: str
    evidence: str
    edits: Sequence[Edit]
    assumption: str
    call_site: CallSite = field(default_factory=CallSite)
    subject: str = ""
    """The finding's subject if the call site has no name."""
    when: str = ""
    """The case, which selects the fix."""
    values: Values = field(default_factory=dict)
    code: str = ""
    """Overrides the optimization's finding code."""
    needs: tuple[str, ...] = ()
    """The optimizations that must be applied first."""
    best_case: bool = False
    """Whether the profile cannot show how much of the saving is achievable."""
    is_risk: bool = False
    """Whether to report it even if it saves no time."""
    reduces_work: bool = False
    """Whether it removes FLOPs or bytes, so that the recorded ones are no floor."""


class NotApplicableError(Exception):
    """The symptom is present, but the fix does not apply. The message follows "No, because"."""


type Detector = Callable[[StepContext], Iterable[Proposal]]
type JobDetector = Callable[[JobReplay], Iterable[Proposal]]


@dataclass(frozen=True)
class Optimization:
    name: str
    """The value of `--change`."""
    code: str
    """The code of its findings, unless a proposal overrides it."""
    symptom: str
    detect: Callable[[StepContext], list[Proposal]]
    fixes: Sequence[Fix]
    risk: str = ""
    instead_of: tuple[str, ...] = ()
    """Mutually exclusive optimizations. A plan contains at most one of them."""
    explains: tuple[str, ...] = ()
    """Optimizations whose symptoms this one causes. They are suppressed when it applies."""
    for_engines: bool = False
    """Whether a user of vLLM or SGLang can apply it without editing the engine."""
    injection: str | None = None
    """The name under which `nsysan tune` can apply it to an unedited program."""
    injected_case: str = ""
    """The case of the fix that is equivalent to the injection."""
    location: LocationRole | None = None
    """The recorded location to edit, for the fixes that name none."""
    derive_values: Callable[[Values], Values] = dict
    """Completes a proposal's values with defaults and other spellings."""
    effort: Effort = Effort.CHECKED_SETTING
    job_detector: JobDetector | None = None
    """Replaces `detect` when the profiles of several ranks are given."""

    def select_fix(
        self,
        framework: Framework | None,
        training_framework: TrainingFramework | None = PLAIN,
        when: str = "",
        values: Values | None = None,
    ) -> Fix:
        """Return the most specific fix for the frameworks and the case, with `values` filled in.

        If `training_framework` is None (unknown), the fix for a plain PyTorch loop also lists each
        training framework's own setting.
        """
        settings = self._find_settings(when) if framework is TORCH else {}
        by_key = {(fix.framework, fix.when): fix for fix in self.fixes}
        keys = ((framework, when), (None, when), (framework, ""), (None, ""))
        fix = next((by_key[key] for key in keys if key in by_key), self.fixes[0])
        if training_framework is not None:
            fix = settings.get(training_framework, fix)
        elif alternatives := _format_alternatives(settings, fix):
            ending = " In your own loop" if fix.line else ""
            fix = replace(fix, instruction=f"{fix.instruction.rstrip('.')}. {alternatives}{ending}")
        values = self.derive_values(values or {})
        instruction, line = fix.instruction.format(**values), fix.line.format(**values)
        return Fix(instruction, line, location=fix.location or self.location)

    def _find_settings(self, when: str) -> dict[TrainingFramework, Fix]:
        """Return each training framework's fix for `when`, or else its fix for any case."""
        return {
            fix.framework: fix
            for case in (ANY_CASE, when)
            for fix in self.fixes
            if isinstance(fix.framework, TrainingFramework) and fix.when == case
        }


def _format_alternatives(settings: Mapping[TrainingFramework, Fix], plain_fix: Fix) -> str:
    """Return a sentence on the framework fixes that differ from `plain_fix`, or ""."""
    alternatives = [
        f"{settings[framework].line} in {label}"
        for framework, label in _FRAMEWORK_LABELS.items()
        if framework in settings and settings[framework].line != plain_fix.line
    ]
    return f"If a framework runs the loop, use {'; '.join(alternatives)}." if alternatives else ""


_OPTIMIZATIONS: dict[str, Optimization] = {}


def register_optimization(
    *,
    name: str,
    code: str,
    fixes: Sequence[Fix],
    risk: str = "",
    instead_of: tuple[str, ...] = (),
    explains: tuple[str, ...] = (),
    for_engines: bool = False,
    injection: str | None = None,
    injected_case: str = "",
    location: LocationRole | None = None,
    derive_values: Callable[[Values], Values] = dict,
    effort: Effort = Effort.CHECKED_SETTING,
) -> Callable[[Detector], Detector]:
    """Register a detector. The first paragraph of its docstring describes the symptom to users.

    The parameters are fields of `Optimization`.
    """

    def register_detector(detector: Detector) -> Detector:
        symptom = " ".join((getdoc(detector) or "").partition("\n\n")[0].split())
        _OPTIMIZATIONS[name] = Optimization(
            name,
            code,
            symptom,
            memoize(lambda step: list(detector(step))),
            fixes,
            risk,
            instead_of,
            explains,
            for_engines,
            injection,
            injected_case,
            location,
            derive_values,
            effort,
        )
        return detector

    return register_detector


def register_job_optimization(
    *, name: str, code: str, fixes: Sequence[Fix], risk: str = "", for_engines: bool = False
) -> Callable[[JobDetector], JobDetector]:
    """Register an optimization whose detection requires the profiles of all ranks."""

    def register_detector(detector: JobDetector) -> JobDetector:
        @register_optimization(
            name=name, code=code, fixes=fixes, risk=risk, for_engines=for_engines
        )
        @wraps(detector)
        def reject_single_rank(_: StepContext) -> Iterable[Proposal]:
            raise NotApplicableError("it shows only in the profiles of all ranks")

        return register_job_detector(name)(detector)

    return register_detector


def register_job_detector(name: str) -> Callable[[JobDetector], JobDetector]:
    """Give the optimization `name` a detector that inspects all ranks."""

    def register_detector(detector: JobDetector) -> JobDetector:
        _OPTIMIZATIONS[name] = replace(_OPTIMIZATIONS[name], job_detector=detector)
        return detector

    return register_detector


@cache
def load_optimizations() -> Mapping[str, Optimization]:
    """Import every module in `rules/`, and return the optimizations by name."""
    rules = import_module(f"{__package__}.rules")
    for module in iter_modules(rules.__path__):
        import_module(f"{rules.__name__}.{module.name}")
    for optimization in reversed(_OPTIMIZATIONS.values()):
        if optimization.code:
            register_default_finding_code(optimization.code, optimization.symptom)
    return dict(sorted(_OPTIMIZATIONS.items()))


def get_fix(
    name: str, framework: str | None = None, when: str | None = None, **values: object
) -> Fix:
    """Return the PyTorch fix that is equivalent to the injection of the optimization `name`.

    Args:
        framework: `trainer`, `lightning` or `accelerate`; None or `plain` for the user's own loop.
        when: Another case than the injection's.
        values: `dtype` for `mixed_precision`; `workers` for `loader_workers`.
    """
    optimization = load_optimizations()[name]
    when = optimization.injected_case if when is None else when
    return optimization.select_fix(TORCH, TrainingFramework(framework or PLAIN), when, values)
