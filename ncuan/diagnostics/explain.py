"""Describes a verdict: its label, its evidence, the fix, and the counters that support it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ncuan.diagnostics.rule import Advice, Bottleneck, CauseText, KernelCause
from ncuan.diagnostics.slow_variants import is_debug_build_possible
from ncuan.diagnostics.suggestions import Suggestion, find_suggestions
from ncuan.diagnostics.verdicts import MIN_GAIN, RULES, LaunchVerdict, is_collective
from ncuan.model.launch import Launch, Unit, find_limiting_unit
from nscommon.units import format_share, format_time

CAUSE_TEXTS: Mapping[KernelCause, CauseText] = {
    **RULES,
    **{
        terms.cause: terms
        for terms in (
            CauseText(KernelCause.AT_MEMORY_LIMIT, "At the memory limit", "is memory-bound"),
            CauseText(KernelCause.AT_COMPUTE_LIMIT, "At the compute limit", "is compute-bound"),
            CauseText(KernelCause.LATENCY, "Latency", "saturates no unit"),
            CauseText(KernelCause.TOO_SHORT, "Too short", "is too short to tune"),
            CauseText(
                KernelCause.UNKNOWN, "Inconclusive", "cannot be diagnosed from these counters"
            ),
        )
    },
}
CAUSE_MEANINGS = {cause.value: f"A kernel {each.phrase}." for cause, each in RULES.items()}
UNIT_LABELS: Mapping[Unit, str] = {
    Unit.DRAM: "DRAM",
    Unit.L2: "L2",
    Unit.L1: "L1 and shared memory",
    Unit.ATOMIC: "an atomic unit of L2",
    Unit.LOAD_STORE: "the load/store pipe",
    Unit.MEMORY: "the memory system",
    Unit.ISSUE: "instruction issue",
    Unit.FP32: "the FP32 pipe",
    Unit.INTEGER: "the integer pipe",
    Unit.FP64: "the FP64 pipe",
    Unit.SPECIAL: "the special-function pipe",
    Unit.TENSOR: "the tensor pipe",
    Unit.SM: "a pipe of the SMs",
    Unit.BLOCKS: "the block scheduler",
}
_WORK_REDUCTIONS: Mapping[Unit, str] = {
    Unit.DRAM: ("move fewer bytes, by fusing it with adjacent kernels or by using smaller types"),
    Unit.L2: (
        "move fewer bytes, by reusing data in shared memory, fusing kernels or smaller types"
    ),
    Unit.L1: "make fewer and wider loads, and reuse each value in registers",
    Unit.LOAD_STORE: "make fewer and wider loads, and reuse each value in registers",
    Unit.MEMORY: "move fewer bytes",
    Unit.ISSUE: "execute fewer instructions, or move matmuls to tensor cores",
    Unit.FP32: "do fewer operations, or move matmuls to tensor cores",
    Unit.INTEGER: "do less index arithmetic, above all division and 64-bit indices",
    Unit.FP64: "use float where its precision suffices",
    Unit.SPECIAL: (
        "call fewer functions such as sin, exp and sqrt, and convert less between types"
    ),
    Unit.TENSOR: "use a narrower input type, or a smaller matmul",
    Unit.SM: "execute fewer instructions",
    Unit.ATOMIC: "make fewer atomic calls",
    Unit.BLOCKS: "start fewer and larger blocks",
}
"""How to reduce the work of each unit when it is the limit."""


_CAUSES_WITH_ARTICLE = (
    KernelCause.DEBUG_BUILD,
    KernelCause.MISALIGNED_SHAPE,
    KernelCause.SMALL_GRID,
    KernelCause.TAIL_WAVE,
)


def format_cause(cause: KernelCause) -> str:
    """Return a cause's label for use inside a sentence, such as `a small grid`."""
    label = CAUSE_TEXTS[cause].label
    label = label if label[1].isupper() else label.lower()
    return f"a {label}" if cause in _CAUSES_WITH_ARTICLE else label


class StallText(NamedTuple):
    waits_for: str
    fix: str


_WIDER_LOADS = "Make fewer and wider loads, and reuse each value in registers."
_MORE_ILP = "Give each thread several independent chains of work, by unrolling its loop."
STALL_TEXTS: Mapping[str, StallText] = {
    "stall_long_scoreboard": StallText(
        "loads from global or local memory",
        "Keep more bytes in flight: load 16 bytes per thread, or several values before using any.",
    ),
    "stall_short_scoreboard": StallText("shared memory or special functions", _MORE_ILP),
    "stall_barrier": StallText(
        "other warps at a barrier",
        "Balance the work between barriers, or do more work per barrier.",
    ),
    "stall_membar": StallText("memory fences", "Use fewer or narrower __threadfence() calls."),
    "stall_wait": StallText("the previous instruction's result", _MORE_ILP),
    "stall_math_pipe_throttle": StallText(
        "a full arithmetic pipe", "Do fewer operations of the most frequent kind."
    ),
    "stall_mio_throttle": StallText(
        "a full queue to shared memory or special functions", _WIDER_LOADS
    ),
    "stall_lg_throttle": StallText("a full queue to global memory", _WIDER_LOADS),
    "stall_tex_throttle": StallText("a full queue to the texture unit", _WIDER_LOADS),
    "stall_no_instruction": StallText(
        "instructions to be fetched", "Unroll and inline less, so that the loop fits the cache."
    ),
    "stall_branch_resolving": StallText("branches", "Unroll the inner loop, or branch less."),
    "stall_sleeping": StallText("a sleep to end", "Sleep less, or wait outside the kernel."),
    "stall_drain": StallText(
        "their last stores", "Give each thread more work, so that fewer warps end."
    ),
}


_MAX_COUNTERS = 3
_MAX_SUGGESTIONS = 2
_MIN_LINE_SHARE = 0.1
"""A line is named only if it has this share of the waste or the samples."""
_MIN_NEAR_LIMIT_UTILIZATION = 0.6
"""From this utilization, a kernel is not described as latency-bound."""
_CAUSES_WITH_LIBRARY_FIX = (
    KernelCause.DEBUG_BUILD,
    KernelCause.MISALIGNED_SHAPE,
    KernelCause.UNCOALESCED_ACCESS,
    KernelCause.SMALL_GRID,
    KernelCause.TAIL_WAVE,
)
_GENERIC_LIBRARY_FIX = (
    "This is a library kernel, so change its inputs: another shape, layout or dtype can select a "
    "faster one."
)


@dataclass(frozen=True)
class VerdictExplanation:
    evidence: str
    fix: str
    signals: tuple[str, ...]
    """Up to three signals that support the verdict."""
    suggestions: tuple[str, ...]
    """The names of the suggestions in `fix`."""


def explain_verdict(verdict: LaunchVerdict) -> VerdictExplanation:
    """Return the evidence, fix, supporting signals and suggestion names."""
    launch, suggestions = verdict.launch, _select_suggestions(verdict)
    later_fixes = [suggestion.fix for suggestion in suggestions]
    if verdict.bottlenecks:
        evidence, fix = describe_bottleneck(launch, verdict.bottlenecks[0])
        sentences, proof = (
            [evidence, _describe_hot_line(verdict), _describe_limit(verdict)],
            verdict.bottlenecks[0].proof,
        )
    else:
        (evidence, fix), proof = (
            _describe_without_bottleneck(verdict),
            _select_supporting_signals(verdict),
        )
        sentences = [evidence]
        if suggestions:
            sentences.append(suggestions[0].reason)
            fix, later_fixes = suggestions[0].fix, later_fixes[1:]
    sentences += [_describe_other_bottlenecks(verdict), _describe_uncertainty(verdict)]
    if is_debug_build_possible(launch):
        sentences.append(
            "Most of its instructions are integer operations or moves, as in a debug build."
        )
        fix = f"First check that it was not compiled with -G. {fix}"
    fix += "".join(f" After that, {text[0].lower()}{text[1:]}" for text in later_fixes)
    signals = dict.fromkeys([*proof, *_list_utilization_signals(launch)[:1]])
    measured = [signal for signal in signals if signal in launch.signals]
    return VerdictExplanation(
        " ".join(filter(None, sentences)),
        fix,
        tuple(measured[:_MAX_COUNTERS]),
        tuple(suggestion.name for suggestion in suggestions),
    )


def format_predicate(verdict: LaunchVerdict) -> str:
    """Return the predicate that follows the kernel's name, such as `probably has bank
    conflicts`.
    """
    text = (
        "is near a hardware limit" if _is_near_limit(verdict) else CAUSE_TEXTS[verdict.cause].phrase
    )
    if verdict.certain or verdict.cause is KernelCause.UNKNOWN:
        return text
    return f"is probably {text[3:]}" if text.startswith("is ") else f"probably {text}"


def format_label(verdict: LaunchVerdict) -> str:
    """Return the cause's label or "Near a limit", with "(likely)" if uncertain."""
    likely = not verdict.certain and verdict.cause is not KernelCause.UNKNOWN
    text = "Near a limit" if _is_near_limit(verdict) else CAUSE_TEXTS[verdict.cause].label
    return text + (" (likely)" if likely else "")


def describe_bottleneck(launch: Launch, bottleneck: Bottleneck) -> Advice:
    """Return (evidence, fix); a library kernel gets a generic fix for most causes."""
    evidence, fix = RULES[bottleneck.cause].describe(launch, bottleneck)
    is_editable = not launch.library or bottleneck.cause in _CAUSES_WITH_LIBRARY_FIX
    return evidence, fix if is_editable else _GENERIC_LIBRARY_FIX


def format_prediction(verdict: LaunchVerdict) -> str:
    """Describe the duration after the fix, and the unit that then limits it."""
    if math.isnan(verdict.predicted_ns):
        return "The file lacks the metrics to estimate its cost."
    if verdict.predicted_ns > (1 - MIN_GAIN) * verdict.launch["duration"] and verdict.limit:
        return (
            "After the fix, the duration should be about the same, with "
            f"{UNIT_LABELS[verdict.limit]} still the limit."
        )
    limit = verdict.bottlenecks[0].next_limit if verdict.launch.is_limit_known else None
    then = f", with {UNIT_LABELS[limit]} the busiest unit" if limit else ""
    low, high = map(format_time, verdict.range_ns)
    return (
        f"After the fix, it should take about {format_time(verdict.predicted_ns)} ({low} to "
        f"{high}) instead of {format_time(verdict.launch['duration'])}{then}."
    )


def join_with_conjunction(texts: Iterable[str], conjunction: str = "and") -> str:
    """Join one or more `texts` as "a, b and c"."""
    *first, last = texts
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def find_top_stall(launch: Launch) -> str | None:
    """Return the name of the largest stall signal, or None if none was measured."""
    stalls = [stall for stall in STALL_TEXTS if launch[stall] > 0 and launch["warp_cycles"] > 0]
    return max(stalls, key=launch.__getitem__, default=None)


def _is_near_limit(verdict: LaunchVerdict) -> bool:
    """Return whether a latency-bound launch has a nearly saturated unit."""
    return (
        verdict.cause is KernelCause.LATENCY
        and verdict.launch.max_utilization >= _MIN_NEAR_LIMIT_UTILIZATION
    )


def _select_suggestions(verdict: LaunchVerdict) -> list[Suggestion]:
    """Return the suggestions to show. After a fix with a large gain there is none, since the
    counters change too much.
    """
    if verdict.cause is KernelCause.TOO_SHORT:
        return [
            suggestion
            for suggestion in find_suggestions(verdict.launch)
            if suggestion.name == "keep_the_layout"
        ]
    if verdict.cause in (KernelCause.UNKNOWN, KernelCause.DEBUG_BUILD, KernelCause.SMALL_BLOCKS):
        return []
    if not verdict.bottlenecks:
        return find_suggestions(verdict.launch)[:_MAX_SUGGESTIONS]
    return (
        find_suggestions(verdict.launch)[:1]
        if verdict.predicted_ns > verdict.launch["duration"] / 2
        else []
    )


def _format_utilization(launch: Launch, unit: Unit) -> str:
    return f"{UNIT_LABELS[unit]} at {format_share(launch.utilizations[unit])} of its peak"


def _describe_limit(verdict: LaunchVerdict) -> str:
    """Return a sentence on the limiting or else the busiest unit, or ""."""
    if verdict.limit in (Unit.ATOMIC, Unit.BLOCKS) or verdict.cause is KernelCause.DEBUG_BUILD:
        return ""
    if verdict.limit:
        return f"It keeps {_format_utilization(verdict.launch, verdict.limit)}."
    unit = (
        find_limiting_unit(verdict.launch.utilizations) if verdict.launch.is_limit_known else None
    )
    return f"The busiest unit is {_format_utilization(verdict.launch, unit)}." if unit else ""


def _format_causes(causes: Iterable[KernelCause]) -> list[str]:
    """Return the text of each distinct cause, in order."""
    return [format_cause(cause) for cause in dict.fromkeys(causes)]


def _describe_other_bottlenecks(verdict: LaunchVerdict) -> str:
    """Return sentences on the secondary and minor bottlenecks, or ""."""
    sentences = []
    if others := _format_causes(bottleneck.cause for bottleneck in verdict.bottlenecks[1:]):
        sentences.append(f"Other bottlenecks: {join_with_conjunction(others)}.")
    small_gain = (
        ", whose fix alone gains little" if verdict.cause is not KernelCause.DEBUG_BUILD else ""
    )
    for verb, is_proved in (("also shows", True), ("may also have", False)):
        if minor := _format_causes(
            f.cause for f in verdict.minor if bool(f.missing_signals) is not is_proved
        ):
            sentences.append(f"It {verb} {join_with_conjunction(minor)}{small_gain}.")
    return " ".join(sentences)


def _describe_uncertainty(verdict: LaunchVerdict) -> str:
    """Return a sentence on why the verdict is uncertain; "" if certain or unknown."""
    if verdict.certain or verdict.cause is KernelCause.UNKNOWN:
        return ""
    if verdict.bottlenecks:
        return "These counters suggest this cause, but do not prove it."
    causes = [KernelCause.DEBUG_BUILD] if is_debug_build_possible(verdict.launch) else []
    causes += [check.cause for check in verdict.unchecked if check.cause in RULES]
    return f"The file cannot rule out {join_with_conjunction(_format_causes(causes), 'or')}."


def _describe_hot_line(verdict: LaunchVerdict) -> str:
    """Return a sentence on the top line's share; "" if small or in a library."""
    line = verdict.hot_line
    if line is None or verdict.launch.library or line.shares[verdict.measure] < _MIN_LINE_SHARE:
        return ""
    measure_label = (
        RULES[verdict.cause].measure_label if verdict.bottlenecks else "the sampled time"
    )
    where = line.source or f"The instruction {line.code}"
    return f"{where} has {format_share(line.shares[verdict.measure])} of {measure_label}."


def _describe_without_bottleneck(verdict: LaunchVerdict) -> Advice:
    """Return (evidence, fix) for a launch in which no bottleneck was detected."""
    launch = verdict.launch
    if is_collective(launch):
        return (
            "It waits for other GPUs, so its counters describe the wait.",
            "Trace every rank with nsys, and run nsysan ranks.",
        )
    if verdict.cause is KernelCause.TOO_SHORT:
        how = "as with a larger batch" if launch.library else "or fuse it with adjacent kernels"
        return (
            f"It takes {format_time(launch['duration'])}, of which any launch costs about "
            f"{format_time(min(launch.overhead_ns, launch['duration']))}.",
            f"If it runs often, give each launch more work, {how}.",
        )
    if verdict.cause is KernelCause.UNKNOWN and not verdict.unchecked:
        return "It gave no data, as a launch that fails does.", "Check it with compute-sanitizer."
    unit = find_limiting_unit(launch.utilizations)
    if verdict.cause is KernelCause.UNKNOWN or unit is None:
        missing = (
            "no duration" if math.isnan(launch["duration"]) else "no utilization for most units"
        )
        return f"The file has {missing}.", "Collect the counters that are missing."
    helps = "Only reducing its work helps" if verdict.limit else "Reducing its work helps most"
    if not verdict.certain and not launch.library:
        helps = f"If it has no such bottleneck, {helps.lower()}"
    less_work = f"{helps}: {_WORK_REDUCTIONS[unit]}."
    if launch.library and unit not in (Unit.DRAM, Unit.TENSOR):
        less_work = f"This is a library kernel. {helps}, as with a narrower type."
    if verdict.limit is not None or _is_near_limit(verdict):
        return _describe_limit(verdict), less_work
    sentences, fix = (
        [_describe_limit(verdict)],
        "Record why its warps stall: ncu --section WarpStateStats.",
    )
    if stall := find_top_stall(launch):
        share = min(launch[stall] / launch["warp_cycles"], 1)
        sentences += [
            f"Its warps wait {format_share(share)} of their time for "
            f"{STALL_TEXTS[stall].waits_for}.",
            _describe_hot_line(verdict),
        ]
        retune = "Let triton.autotune try other block sizes, num_warps and num_stages."
        fix = launch.select_by_language(STALL_TEXTS[stall].fix, retune)
    return " ".join(filter(None, sentences)), _GENERIC_LIBRARY_FIX if launch.library else fix


def _select_supporting_signals(verdict: LaunchVerdict) -> tuple[str, ...]:
    """Return the names of the signals to cite for a verdict with no bottleneck."""
    if verdict.cause is KernelCause.TOO_SHORT:
        return ("duration",)
    if verdict.cause is KernelCause.LATENCY and (stall := find_top_stall(verdict.launch)):
        return stall, "warp_cycles"
    return _list_utilization_signals(verdict.launch)


def _list_utilization_signals(launch: Launch) -> tuple[str, ...]:
    """Return the units' signals, that of the limiting unit first."""
    limit = find_limiting_unit(launch.utilizations)
    units = sorted(
        launch.utilizations, key=lambda unit: (unit is not limit, -launch.utilizations[unit])
    )
    names = (
        unit.value if unit.value in launch.signals else f"{unit}_while_active"
        for unit in units
        if unit is not Unit.BLOCKS
    )
    return tuple(name for name in names if name in launch.signals)
