import math
from collections.abc import Iterator

from nscommon.diagnostics import Estimate
from nscommon.units import format_estimate, format_time, pluralize
from nsysan.model.arrays import NONE
from nsysan.model.serving.decode import find_token_delays
from nsysan.model.serving.labels import Engine, Phase
from nsysan.optimizations.decodes import find_decodes
from nsysan.optimizations.registry import Fix, NotApplicableError, Proposal, register_optimization
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost

_NOTICED_NS, _DECODES = 100_000_000, 5
"""A reader notices a pause of this length between two tokens, if it is also so many decodes."""
_CHUNK_DECODES, _SMALLEST_CHUNK = 3, 512
"""A chunk may take so many decodes' time. With fewer tokens, matmuls no longer fill the GPU."""
_MIXING = "SGLang mixing"


@register_optimization(
    name="chunked_prefill",
    code="prefills_hold_up_decodes",
    fixes=[
        Fix(
            "Reduce the prefill chunk size. Start vLLM with",
            "--max-num-batched-tokens {chunk}",
            when=Engine.VLLM,
        ),
        Fix(
            "Reduce the prefill chunk size, and batch decodes with prefills. Start SGLang with",
            "--chunked-prefill-size {chunk} --enable-mixed-chunk",
            when=Engine.SGLANG,
        ),
        Fix(
            "Reduce the prefill chunk size. Start SGLang with",
            "--chunked-prefill-size {chunk}",
            when=_MIXING,
        ),
    ],
    risk="A long prompt waits longer for its first token, and throughput can fall a little.",
    for_engines=True,
)
def detect_long_prefills(step: StepContext) -> Iterator[Proposal]:
    """An engine prefills so many tokens in one iteration that running requests pause."""
    if not (result := find_decodes(step)) or not (server := result.server).engine:
        return
    alone = server.select_phases(Phase.DECODE)["duration_ns"]
    decode_ns = float(alone.median()) if len(alone) else 0
    gaps = find_token_delays(server)
    gaps = gaps[gaps["gap_ns"] >= max(_NOTICED_NS, _DECODES * decode_ns)]
    if gaps.empty:
        return
    prefills = server.select_phases(Phase.PREFILL, Phase.MIXED)
    longest = prefills.nlargest(1, "tokens")
    if (max_tokens := int(longest["tokens"].sum())) <= 0:
        raise NotApplicableError("the profile does not count the prompts' tokens")
    token_ns = float(longest["busy_ns"].sum() / max_tokens)
    # An iteration without a token count is assumed to run at the same rate.
    uncounted_ns = prefills["busy_ns"][prefills["tokens"] == NONE].to_numpy().max(initial=0)
    max_tokens = max(max_tokens, round(uncounted_ns / max(token_ns, 1)))
    chunk_ns = _CHUNK_DECODES * decode_ns or _NOTICED_NS / 2
    chunk = 2 ** int(math.log2(max(chunk_ns / max(token_ns, 1), _SMALLEST_CHUNK)))
    if 2 * chunk > max_tokens:
        raise NotApplicableError(f"no iteration prefills more than {max_tokens:,} tokens already")
    low, expected, high = (
        round(decode_ns + ns) for ns in chunk * token_ns * get_cost("chunk")[:, 0]
    )
    mixes = server.engine is Engine.SGLANG and len(server.select_phases(Phase.MIXED)) > 0
    yield Proposal(
        "Prefills stall the running requests",
        f"They wait up to {format_time(gaps['gap_ns'].max())} for a token, "
        f"{pluralize(len(gaps), 'time')} in this profile"
        + f", where a decode takes {format_time(decode_ns)}"
        * bool(decode_ns)
        + f". One iteration prefills up to {max_tokens:,} tokens. With {chunk:,}, "
        f"that wait should be {format_estimate(Estimate(expected, low, high))}.",
        [],
        "The prompts take as long in all, so the mean iteration's work stays.",
        subject="prefill",
        when=_MIXING if mixes else server.engine,
        values={"chunk": chunk},
        is_risk=True,
    )
