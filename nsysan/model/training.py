"""Whether a profile is of a training run."""

from nscommon.caching import memoize
from nscommon.kernels import KernelClass
from nsysan.model.host.calls import match_names
from nsysan.model.host.nvtx import get_nvtx_ranges
from nsysan.model.kernel_classes import classify_operations
from nsysan.model.view import View, get_operations

OPTIMIZER_RANGE = r"^Optimizer\.step#"
NOT_OPTIMIZER_PATTERN = r"Copy|Norm|lpnorm|amp_|[Uu]nscale"
"""Kernels over lists of tensors that also run outside the optimizer."""
_TRAINING_KERNEL_PATTERN = (
    r"(?i:backward|(?<![a-z])(?:bwd|bprop|[dw]grad)(?![a-z]))|_bw_|fmha_cutlassB|FusedAdam|FusedSgd"
    r"|GammaBeta|layer_norm_grad|addcdiv"
)


@memoize
def is_training(view: View) -> bool:
    """Return True if a backward pass or an optimizer update ran."""
    profile, work = view.profile, get_operations(view)
    if match_names(work, _TRAINING_KERNEL_PATTERN).any():
        return True
    is_optimizer = classify_operations(profile, work) == KernelClass.OPTIMIZER
    return bool(
        (is_optimizer & ~match_names(work, NOT_OPTIMIZER_PATTERN)).any()
        or profile.frame("operators", "is_backward")["is_backward"].any()
        or match_names(get_nvtx_ranges(profile), OPTIMIZER_RANGE).any()
    )
