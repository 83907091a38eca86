from collections.abc import Iterator

from nsysan.optimizations.matmuls import ALIGNMENT, estimate_padding, list_unaligned_sizes
from nsysan.optimizations.registry import Effort, Fix, Proposal, register_optimization
from nsysan.optimizations.step import StepContext
from nsysan.replay.edits import Scale

_PAD = (
    "Round the layer's odd size, such as a vocabulary, up to a multiple of 64. Ignore the extra "
    "outputs"
)


@register_optimization(
    name="pad_shapes",
    code="misaligned_shapes",
    fixes=[
        Fix(_PAD, "size = (size + 63) // 64 * 64"),
        Fix(_PAD, "size = {padded}  # in place of {size}", when="known"),
    ],
    risk="Saved weights need padding too, and a sampler must not pick the extra outputs.",
    effort=Effort.REWRITE,
)
def detect_misaligned_matmuls(step: StepContext) -> Iterator[Proposal]:
    """Matmuls have a dimension that is not a multiple of 8, which rules out the fast kernels."""
    mask, slow_now, factors = estimate_padding(step)
    if not mask.any():
        return
    size, call_site = next(iter(list_unaligned_sizes(step)), 0), step.locate_operations(mask)
    yield Proposal(
        f"A dimension of {size:,} misaligns matmuls" if size else "Matmuls are misaligned",
        f"They {step.format_operations(mask, call_site)}"
        + " It matters once they run on tensor cores." * (not slow_now.any()),
        [Scale(mask, factors, ALIGNMENT)],
        "The matmuls then run in the library's fastest kernels.",
        call_site,
        step.find_largest_name(mask),
        when="known" * bool(size),
        values={"size": size, "padded": (size + 63) // 64 * 64},
    )
