from collections.abc import Iterator

from nscommon.kernels import InputType, KernelClass
from nscommon.units import format_quantity, format_share, format_time
from nsysan.model.serving.labels import Engine
from nsysan.model.view import compute_peak_ratio, get_compute_capability
from nsysan.optimizations.decodes import find_replayed_decodes
from nsysan.optimizations.matmuls import HALF_TYPES
from nsysan.optimizations.registry import Fix, NotApplicableError, Proposal, register_optimization
from nsysan.optimizations.roofline import exclude_launch_overhead
from nsysan.optimizations.step import StepContext
from nsysan.replay.costs import get_cost, get_likely_cost
from nsysan.replay.edits import Scale

_QUANTIZED = r"(?i:marlin|machete|gptq|awq|[wi]n[at]\d|w[48]a\d|fp[48]|e4m3|e5m2|4bit|dequant)|_F8"
_MAX_QUANTIZED_SHARE = 0.1
_MIN_BANDWIDTH_SHARE = 0.6
"""From this share of the peak, the matmuls are bandwidth-bound. Below it, they are latency-
bound.
"""
_MIN_MATMUL_SHARE, _MIN_OVERHEAD_MULTIPLE = 0.5, 2
_AMPERE = 8


@register_optimization(
    name="smaller_weights",
    code="bandwidth_bound",
    fixes=[
        Fix(
            "Store the weights in 8 bits. With torchao, before you compile the model",
            "from torchao.quantization import Int8WeightOnlyConfig, quantize_\n"
            "quantize_(model, Int8WeightOnlyConfig())",
        ),
        Fix(
            "Store the weights in 8 bits. Start vLLM (in older versions the value is fp8) with",
            "--quantization fp8_per_tensor",
            when=Engine.VLLM,
        ),
        Fix(
            "Store the weights in 8 bits. Start SGLang with",
            "--quantization fp8",
            when=Engine.SGLANG,
        ),
    ],
    risk="It changes the model's outputs slightly, so evaluate it.",
    for_engines=True,
)
def detect_bandwidth_bound_decodes(step: StepContext) -> Iterator[Proposal]:
    """A decode spends most of its time reading 16-bit weights, near peak bandwidth."""
    if not (decodes := find_replayed_decodes(step)) or decodes.server.recomputes:
        return
    matmuls = step.select_class(KernelClass.MATMUL) & decodes.is_decode
    narrow = step.select_kernels(
        lambda k: k.input_type in (InputType.FP8, InputType.FP4, InputType.INT8)
    )
    if step.sum_time_ns(
        matmuls & (narrow | step.match_name(_QUANTIZED))
    ) > _MAX_QUANTIZED_SHARE * step.sum_time_ns(matmuls):
        raise NotApplicableError("the weights are quantized already")
    mask = matmuls & step.select_kernels(lambda kernel: kernel.input_type in HALF_TYPES)
    if step.sum_time_ns(mask) < _MIN_MATMUL_SHARE * step.sum_time_ns(decodes.is_decode):
        return
    if step.sum_time_ns(mask) < _MIN_OVERHEAD_MULTIPLE * get_likely_cost(
        "kernel_start_ns"
    ) * step.sum_per_step(mask):
        raise NotApplicableError("the matmuls are too short to be bandwidth-bound")
    has_fp8 = (
        compute_peak_ratio(step.view, InputType.FP8)
        or (get_compute_capability(step.view) or 0) >= _AMPERE
    )
    if decodes.server.engine and not has_fp8:
        raise NotApplicableError("this GPU is not known to run FP8 weights")
    limit = decodes.compute_bandwidth(step)
    if not limit.weight_bytes:
        raise NotApplicableError(
            "the size of the weights is unknown. Give nsysan serving --model-size"
        )
    if (limit.product_share or 0) < _MIN_BANDWIDTH_SHARE:
        raise NotApplicableError("the profile does not show that the matmuls are bandwidth-bound")
    yield Proposal(
        "Reading the weights is the decode's bottleneck",
        f"Its matmuls read {format_quantity(limit.weight_bytes, 'B')} of 16-bit weights in "
        f"{format_time(limit.product_ns)}, at {format_share(limit.product_share or 0)} of the "
        "memory's bandwidth. More requests at once would share that time.",
        [Scale(mask, exclude_launch_overhead(step, get_cost("half_bytes")))],
        "The decodes' matmuls read half the bytes. Prefills take as long as now.",
        reduces_work=True,
        subject=step.find_largest_name(mask),
        when=decodes.server.engine or "",
    )
