"""Applies a trial's changes, each in the same way as the line that the user is told to type."""

import inspect
import random
import sys
from types import MethodType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .patching import LIGHTNING_PACKAGES, Function, call_before, on_import, wrap_function
from .protocol import RunConfig

_CHECKPOINT_OPTIONS = (
    "use_reentrant",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
    "preserve_rng_state",
)
_BF16_ROUNDING_ERROR = 2**-9


class Injector:
    """Patches constructors at import time, and edits each model before its first call."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._changes = frozenset(config.changes)
        self._dtype = getattr(torch, config.autocast_dtype)
        self._precision = "bf16" if self._dtype is torch.bfloat16 else "fp16"
        self.compiles = not self._changes.isdisjoint(("compile", "cuda_graph"))
        self._compile_mode = "reduce-overhead" if "cuda_graph" in self._changes else None
        self._has_reseeded = False

    def install_hooks(self) -> None:
        changes, framework = self._changes, self._config.framework
        if "debug_mode_off" in changes:
            wrap_function(torch, "set_anomaly_enabled")(lambda original, *_: original(False))
        if "keep_memory" in changes:
            wrap_function(torch.cuda, "empty_cache")(lambda _: None)
        if "no_recomputation" in changes:
            on_import("torch.utils.checkpoint", _disable_checkpointing)
        if "fused_optimizer" in changes:
            _fuse_optimizers()
        if framework == "trainer":
            on_import("transformers.training_args", self._configure_trainer)
        elif not changes.isdisjoint(("loader_workers", "pin_memory")):
            self._configure_data_loaders()
        if framework == "lightning":
            for package in LIGHTNING_PACKAGES:
                on_import(f"{package}.trainer.trainer", self._configure_lightning)
        elif framework == "accelerate":
            on_import("accelerate.accelerator", self._configure_accelerate)
        elif framework is None and "mixed_precision" in changes and self._precision == "fp16":
            _add_loss_scaling()

    def edit_model(self, model: Any) -> None:
        """Apply the changes that modify `model` in place."""
        if "tf32" in self._changes:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        if "channels_last" in self._changes:
            model.to(memory_format=torch.channels_last)
        if "fused_attention" in self._changes:
            for module in model.modules():
                if hasattr(module, "set_attn_implementation"):
                    module.set_attn_implementation("sdpa")
        if self._config.perturbation_seed:
            _perturb_weights(model, self._config.perturbation_seed)

    def wrap_model_call(self, model: Any, call: Function) -> Function:
        """Return `call` compiled and under autocast, unless a framework's settings do that."""
        if self._config.framework:
            return call
        if self.compiles:
            call = torch.compile(_add_frame(call, type(model).__name__), mode=self._compile_mode)
        if "mixed_precision" not in self._changes:
            return call
        device_type = next(model.parameters()).device.type

        def convert_output(tensor: Any) -> Any:
            return tensor.float() if tensor.dtype is self._dtype else tensor

        def call_with_autocast(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device_type, self._dtype):
                output = call(*args, **kwargs)
            return tree_map_only(torch.Tensor, convert_output, output)

        return call_with_autocast

    def reseed_once(self) -> None:
        """Switch to another random stream, after the weights and the batch order are drawn."""
        if self._config.reseeds and not self._has_reseeded:
            self._has_reseeded = True
            seed = (torch.initial_seed() + 1000 * self._config.perturbation_seed) % 2**32
            random.seed(seed)
            torch.manual_seed(seed)
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed(seed)

    def _configure_data_loaders(self) -> None:
        overrides: dict[str, object] = {"pin_memory": torch.cuda.is_available()}
        if "loader_workers" in self._changes:
            overrides["num_workers"] = self._config.worker_count
        _override_arguments(torch.utils.data.DataLoader, overrides)

    def _configure_trainer(self, module: Any) -> None:
        settings: dict[str, dict[str, object]] = {
            "mixed_precision": {self._precision: True},
            "compile": {"torch_compile": True},
            "cuda_graph": {"torch_compile_mode": self._compile_mode},
            "fused_optimizer": {"optim": "adamw_torch_fused"},
            "loader_workers": {"dataloader_num_workers": self._config.worker_count},
            "pin_memory": {"dataloader_pin_memory": True},
        }

        def apply_settings(arguments: Any) -> None:
            for change in self._changes & settings.keys():
                # Another algorithm than AdamW must stay what it is.
                if change != "fused_optimizer" or arguments.optim == "adamw_torch":
                    vars(arguments).update(settings[change])

        call_before(module.TrainingArguments, "__post_init__", apply_settings)

    def _configure_lightning(self, module: Any) -> None:
        if "mixed_precision" in self._changes:
            precision = "bf16-mixed" if self._precision == "bf16" else "16-mixed"
            _override_arguments(module.Trainer, {"precision": precision})

        def run_compiled(
            original: Function, trainer: Any, model: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            return original(trainer, torch.compile(model, mode=self._compile_mode), *args, **kwargs)

        if self.compiles:
            wrap_function(module.Trainer, "fit")(run_compiled)

    def _configure_accelerate(self, module: Any) -> None:
        overrides: dict[str, object] = {}
        if "mixed_precision" in self._changes:
            overrides["mixed_precision"] = self._precision
        if self.compiles:
            plugin = module.TorchDynamoPlugin("inductor", self._compile_mode)
            overrides |= {"dynamo_plugin": plugin, "dynamo_backend": None}
        _override_arguments(module.Accelerator, overrides)


def _add_frame(call: Function, name: str) -> Function:
    """Wrap `call` in a function with its own code object, since Dynamo skips torch.nn's frames.

    Models that shared a code object would be recompiled with dynamic shapes.
    """

    def call_in_frame(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    call_in_frame.__code__ = call_in_frame.__code__.replace(co_name=f"call_{name}")
    return call_in_frame


def _override_arguments(owner: type[Any], overrides: dict[str, object]) -> None:
    """Force arguments of the constructor of `owner`, whether passed by position or by keyword."""
    signature = inspect.signature(owner.__init__)

    @wrap_function(owner, "__init__")
    def initialize(original: Function, /, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.arguments.update(overrides)
        original(*bound.args, **bound.kwargs)


def _fuse_optimizers() -> None:
    for optimizer_class in vars(torch.optim).values():
        is_class = isinstance(optimizer_class, type)
        if is_class and "fused" in inspect.signature(optimizer_class.__init__).parameters:
            _override_arguments(optimizer_class, {"fused": True, "foreach": None})


def _disable_checkpointing(module: Any) -> None:
    def call_directly(function: Function, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **{k: v for k, v in kwargs.items() if k not in _CHECKPOINT_OPTIONS})

    module.checkpoint = call_directly


def _add_loss_scaling() -> None:
    """Route `backward`, gradient clipping and `step` through a GradScaler, as FP16 requires."""
    scaler = torch.amp.GradScaler("cuda" if torch.cuda.is_available() else "cpu")
    optimizers: list[Any] = []
    stepped: set[Any] = set()
    unscaled: set[Any] = set()

    @wrap_function(torch.Tensor, "backward")
    def run_backward(original: Function, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if stepped:
            scaler.update()
            stepped.clear()
            unscaled.clear()
        return original(scaler.scale(loss), *args, **kwargs)

    @wrap_function(torch.nn.utils, "clip_grad_norm_")
    def clip_gradients(original: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        for optimizer in set(optimizers) - unscaled - stepped:
            if not {*parameters}.isdisjoint(optimizer.param_groups[0]["params"]):
                scaler.unscale_(optimizer)
                unscaled.add(optimizer)
        return original(parameters, *args, **kwargs)

    def step_with_scaler(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer in stepped:  # The call from `scaler.step`.
            return type(optimizer).step(optimizer, *args, **kwargs)
        stepped.add(optimizer)
        return scaler.step(optimizer, *args, **kwargs)

    def add_optimizer(optimizer: Any, *args: object, **kwargs: object) -> None:
        optimizers.append(optimizer)
        optimizer.step = MethodType(step_with_scaler, optimizer)

    call_before(torch.optim.Optimizer, "__init__", add_optimizer)


def _perturb_weights(model: Any, seed: int) -> None:
    """Add rounding-sized noise, which shows how much training amplifies a harmless difference."""
    for index, parameter in enumerate(model.parameters()):
        if type(parameter) is torch.nn.Parameter and parameter.is_floating_point():
            generator = torch.Generator(parameter.device).manual_seed(seed * 100_003 + index)
            noise = torch.randn(parameter.shape, generator=generator, device=parameter.device)
            parameter.data.mul_(1 + _BF16_ROUNDING_ERROR * noise)
