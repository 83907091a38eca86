"""The range names with which vLLM and SGLang label each forward pass."""

import re
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np
import pandas as pd

from nsysan.model.arrays import NONE, filter_rows, get_category_codes
from nsysan.model.host.nvtx import find_range_parents, get_nvtx_ranges
from nsysan.model.intervals import Mask, Times, get_bounds
from nsysan.model.view import View, get_process_operations
from nsysan.model.windows import NAMED_WINDOWS


class Engine(StrEnum):
    VLLM = auto()
    SGLANG = auto()


class Phase(StrEnum):
    PREFILL = auto()
    DECODE = auto()
    MIXED = auto()


STEP_PATTERNS = {Engine.SGLANG: "step[[]*", Engine.VLLM: "execute_*"}
"""The `--step` pattern for each engine's ranges."""
_MIN_INSIDE_SHARE = 0.99

# execute_new_2_cached_30
_VLLM_REQUESTS = re.compile(r"execute_new_(\d{1,9})_cached_(\d{1,9})$")
# execute_context_2(900)_generation_30(30), or with the sums of query and key lengths:
# execute_930_context_2(sq900sk900sqsq…)_generation_30(sq30sk5120sqsq…)
_PART = r"(\d{1,9})\((?:sq)?(\d{1,9})(?:sk(\d{1,12}))?\w*\)"
_VLLM_TOKENS = re.compile(rf"execute_(?:\d+_)?context_{_PART}_generation_{_PART}")
# step[DECODE bs=30], step[EXTEND bs=2 toks=900], step[MIXED bs=32], or with detailed
# annotations step[MIXED bs=32 c=2 g=30 c_sq=900 g_sk=5120]
_SGLANG = re.compile(r"step\[([A-Z][A-Z_0-9]*)( [^\]]*)?\]$")
_SGLANG_PHASES = {
    "EXTEND": Phase.PREFILL,
    "SPLIT_PREFILL": Phase.PREFILL,
    "MIXED": Phase.MIXED,
    "DECODE": Phase.DECODE,
    "VERIFY": Phase.DECODE,
    "TARGET_VERIFY": Phase.DECODE,
    "IDLE": Phase.DECODE,
}
"""A draft model's passes are left out. They count for the iteration before them."""


@dataclass(frozen=True)
class PassLabel:
    """Counts that the label does not state are NONE."""

    engine: Engine
    phase: Phase
    requests: int
    tokens: int
    prompt_tokens: int
    cached_tokens: int
    """The summed lengths of the requests that decode, which is what attention reads."""


def parse_label(name: str) -> PassLabel | None:
    """Parse a vLLM or SGLang range name into phase and counts; None for other names."""
    if match := _VLLM_REQUESTS.match(name):
        new, running = map(int, match.groups())
        tokens, prompt_tokens = (NONE, NONE) if new else (running, 0)
        return PassLabel(
            Engine.VLLM, _derive_phase(new, running), new + running, tokens, prompt_tokens, NONE
        )
    if match := _VLLM_TOKENS.match(name):
        new, prompt_tokens, _, running, sampled, cached = (int(n or NONE) for n in match.groups())
        tokens = prompt_tokens + sampled
        return PassLabel(
            Engine.VLLM, _derive_phase(new, running), new + running, tokens, prompt_tokens, cached
        )
    if (match := _SGLANG.match(name)) and match[1] in _SGLANG_PHASES:
        return _parse_sglang_label(match[1], match[2] or "")
    return None


def _derive_phase(new: int, running: int) -> Phase:
    """Return the phase from the counts of `new` (prefill) and `running` requests."""
    return Phase.DECODE if not new else Phase.MIXED if running else Phase.PREFILL


def _parse_sglang_label(mode: str, fields: str) -> PassLabel:
    stated = {key: int(value) for key, value in re.findall(r"(\w+)=(\d{1,12})\b", fields)}
    phase, requests = _SGLANG_PHASES[mode], 0 if mode == "IDLE" else stated.get("bs", NONE)
    prompt_tokens = stated.get("c_sq", stated.get("toks", NONE) if phase is Phase.PREFILL else NONE)
    if phase is Phase.DECODE:
        prompt_tokens, tokens = 0, stated.get("g_sq", requests if mode == "DECODE" else NONE)
    else:
        tokens = NONE if prompt_tokens == NONE else prompt_tokens + stated.get("g_sq", 0)
    tokens = stated.get("toks", tokens)
    return PassLabel(
        Engine.SGLANG, phase, requests, tokens, prompt_tokens, stated.get("g_sk", NONE)
    )


def find_labelled_passes(view: View, pid: int) -> pd.DataFrame:
    """Return the labelled ranges of process `pid` in order, including those without requests.

    Columns: `name`, `start_ns`, `end_ns`, `thread`, and the fields of `PassLabel`. May be empty.
    """
    ranges = get_nvtx_ranges(view.profile)
    parsed = enumerate(map(parse_label, ranges["name"].cat.categories))
    labels = {code: vars(label) for code, label in parsed if label}
    ranges = ranges[
        np.isin(get_category_codes(ranges["name"]), list(labels)) & ranges["pid"].isin([pid, NONE])
    ]
    if ranges.empty:
        return pd.DataFrame()
    stated = pd.DataFrame.from_dict(labels, "index").loc[get_category_codes(ranges["name"])]
    passes = ranges[["name", "start_ns", "end_ns", "thread"]].join(stated.set_axis(ranges.index))
    # Some builds of SGLang put a label in vLLM's form around their own. The outer one says more.
    engine = Engine.SGLANG if (passes["engine"] == Engine.SGLANG).any() else Engine.VLLM
    passes = passes[find_range_parents(passes) == NONE].assign(engine=engine)
    mask = passes["thread"].to_numpy() == passes["thread"].mode()[0]
    if view.window.name not in NAMED_WINDOWS:
        mask[mask] = _mark_window_passes(view, pid, passes["start_ns"].to_numpy()[mask])
    return filter_rows(passes.reset_index(drop=True), mask)


def _mark_window_passes(view: View, pid: int, starts: Times) -> Mask:
    """Return a mask of the passes that start in the window, or were queued earlier and run
    in it.
    """
    work = get_process_operations(view, pid)
    # Work from before the first pass gets index 0.
    owner = np.searchsorted(starts, work["call_start_ns"].to_numpy(), "right")
    first, last = get_bounds(work)
    inside_ns, whole_ns = (
        np.bincount(owner, times, len(starts) + 1)[1:]
        for times in (view.window.intervals.measure_overlap(first, last), last - first)
    )
    held: Mask = view.window.contains_starts(starts) | (inside_ns > _MIN_INSIDE_SHARE * whole_ns)
    return held
