"""For each change that can be injected: whether it applies, and whether it took effect."""

from collections.abc import Callable
from dataclasses import dataclass

from nsysan.recording.injected.protocol import Observations


@dataclass(frozen=True)
class InjectedChange:
    is_in_effect: Callable[[Observations], bool]
    unnecessary_reason: str
    """Why it is not tried if it is in effect in the baseline."""
    ineffective_reason: str
    """Why a trial does not count if it is not in effect there."""
    requirements: tuple[str, ...] = ()
    """Keys of `_REQUIREMENTS`."""
    alters_numerics: bool = True

    def find_obstacle(self, baseline: Observations) -> str | None:
        """Return why the change does not apply to this program, or None if it does."""
        for is_met, reason in map(_REQUIREMENTS.__getitem__, self.requirements):
            if not is_met(baseline):
                return reason
        return (self.unnecessary_reason or None) if self.is_in_effect(baseline) else None


_REQUIREMENTS: dict[str, tuple[Callable[[Observations], bool], str]] = {
    "gpu": (lambda seen: bool(seen.gpu_name), "the program does not use a GPU"),
    "ampere": (lambda seen: seen.supports_bf16, "the GPU has no TF32"),
    "model": (lambda seen: seen.has_model, "no nn.Module is called outside compiled code"),
    "fp32": (lambda seen: not seen.uses_low_precision, "matmuls already run in 16 bits"),
    "convolution": (lambda seen: seen.has_convolutions, "the model has no 2D convolution"),
    "optimizer": (lambda seen: seen.has_fusable_optimizer, "no optimizer has a fused version"),
    "loader": (lambda seen: seen.worker_count is not None, "the steps use no DataLoader"),
    "sharded": (
        lambda seen: bool(seen.worker_count) or not seen.has_iterable_dataset,
        "each worker would repeat the samples of the IterableDataset, unless it shards them",
    ),
}

# In the order in which they are tried if the review prefers none.
CHANGES = {
    "debug_mode_off": InjectedChange(
        lambda seen: not seen.uses_anomaly_detection,
        "anomaly detection is already off",
        "anomaly detection stayed on",
        alters_numerics=False,
    ),
    "keep_memory": InjectedChange(
        lambda seen: not seen.empty_cache_count,
        "the steps do not call empty_cache()",
        "the steps still call empty_cache()",
        alters_numerics=False,
    ),
    "loader_workers": InjectedChange(
        lambda seen: bool(seen.worker_count),
        "",  # More workers than the baseline has are tried.
        "no worker was started",
        ("loader", "sharded"),
        alters_numerics=False,
    ),
    "mixed_precision": InjectedChange(
        lambda seen: seen.uses_low_precision,
        "matmuls already run in 16 bits",
        "no matmul ran in 16 bits",
        ("model",),
    ),
    "tf32": InjectedChange(
        lambda seen: seen.uses_tf32,
        "TF32 is already enabled",
        "TF32 stayed disabled",
        ("gpu", "ampere", "model", "fp32"),
    ),
    "fused_attention": InjectedChange(
        lambda seen: not seen.uses_eager_attention,
        "no Transformers model uses eager attention",
        "the model does not support SDPA",
    ),
    "no_recomputation": InjectedChange(
        lambda seen: not seen.uses_checkpointing,
        "the model does not use torch.utils.checkpoint",
        "activations were still recomputed",
        alters_numerics=False,
    ),
    "channels_last": InjectedChange(
        lambda seen: seen.uses_channels_last,
        "the weights are already channels-last",
        "the weights kept their layout",
        ("convolution",),
    ),
    "fused_optimizer": InjectedChange(
        lambda seen: seen.uses_fused_optimizer,
        "the optimizer is already fused",
        "the optimizer was not fused",
        ("optimizer",),
    ),
    "pin_memory": InjectedChange(
        lambda seen: seen.uses_pinned_memory,
        "batches are already pinned",
        "batches were not pinned",
        ("gpu", "loader"),
        alters_numerics=False,
    ),
    "compile": InjectedChange(
        lambda seen: seen.compiled_graph_count > 0,
        "the program is already compiled",
        "no graph was compiled",
        ("model",),
    ),
    "cuda_graph": InjectedChange(
        lambda seen: seen.graph_replay_count > 0,
        "the program already replays CUDA graphs",
        "the compiler captured no CUDA graph",
        ("gpu", "model"),
    ),
}
COMPILER_CHANGES = ("compile", "cuda_graph")
"""They exclude each other, and make each later trial slow to start."""
