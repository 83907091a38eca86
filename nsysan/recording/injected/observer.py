"""Observes the program's settings, and captures its losses and outputs."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .patching import Function, call_before, find_call_site, on_import, wrap_function
from .protocol import CallSite, Observations

_MAX_CALL_SITE_COUNT = 8
_MAX_TENSORS_PER_STEP = 16
_SAMPLES_PER_OUTPUT = 256
_LOW_PRECISION_DTYPES = (torch.bfloat16, torch.float16)


class Observer:
    """Fills in `Observations`. Probes that cost time run only until `stop_probing`."""

    def __init__(self) -> None:
        self.observations = Observations()
        self.is_probing = True
        self.uses_compiler = False
        self._hooks: list[Any] = []
        self._uses_autocast = False
        self._layer_dtypes: set[Any] = set()

    def install_hooks(self) -> None:
        observations = self.observations

        def on_autocast(context: Any) -> None:
            if self.is_probing and not torch.compiler.is_compiling():
                self._uses_autocast |= context._enabled

        def on_empty_cache() -> None:
            observations.empty_cache_count += 1
            self.add_call_site("keep_memory")

        def on_anomaly_setting(is_enabled: bool, *_: object) -> None:
            if is_enabled and self.is_probing:
                self.add_call_site("debug_mode_off")

        def on_checkpoint(*_: object) -> None:
            if self.is_probing and not torch.compiler.is_compiling():
                observations.uses_checkpointing = True

        call_before(torch.autocast, "__enter__", on_autocast)
        call_before(torch.cuda, "empty_cache", on_empty_cache)
        call_before(torch, "set_anomaly_enabled", on_anomaly_setting)
        # Dynamo recognizes `checkpoint` by identity, so the hook is on a function that it calls.
        on_import(
            "torch.utils.checkpoint",
            lambda module: call_before(module, "_infer_device_type", on_checkpoint),
        )

    def add_call_site(self, role: str, call_site: CallSite | None = None) -> None:
        """Record `call_site` for `role`; by default, the user's current line."""
        call_sites = self.observations.call_sites.setdefault(role, [])
        if len(call_sites) < _MAX_CALL_SITE_COUNT:
            call_site = call_site or find_call_site()
            if call_site and call_site not in call_sites:
                call_sites.append(call_site)

    def probe_layer_dtypes(self, model: Any) -> None:
        """Record the output dtype of matmul layers. A hook would alter a compiled graph."""
        if self.uses_compiler or not self.is_probing:
            return
        layer_types = (torch.nn.Linear, torch.nn.modules.conv._ConvNd)
        self._hooks += [
            layer.register_forward_hook(_DtypeProbe(self._layer_dtypes))
            for layer in model.modules()
            if isinstance(layer, layer_types)
        ]

    @contextlib.contextmanager
    def probe_random_numbers(self) -> Iterator[None]:
        state = _get_random_state() if self.is_probing else None
        yield
        if state and self.is_probing:
            self.observations.uses_random_numbers |= state != _get_random_state()

    def remove_layer_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def stop_probing(self) -> None:
        self.remove_layer_hooks()
        self.is_probing = False
        self.observations.empty_cache_count = 0

    def inspect_program(self, models: list[Any], optimizers: list[Any]) -> Observations:
        """Complete the observations from the current state of the models and optimizers."""
        result = self.observations
        modules = [module for model in models for module in model.modules()]
        parameters = [parameter for model in models for parameter in model.parameters()]
        dtypes = self._layer_dtypes or {parameter.dtype for parameter in parameters}
        result.has_model = bool(models)
        result.uses_low_precision = not dtypes.isdisjoint(_LOW_PRECISION_DTYPES) or (
            not self._layer_dtypes and self._uses_autocast and dtypes != {torch.float64}
        )
        weights = [parameter for parameter in parameters if parameter.dim() == 4]
        result.has_convolutions = bool(weights)
        result.uses_channels_last = any(
            weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()
            for weight in weights
        )
        result.uses_eager_attention = any(
            module.config._attn_implementation == "eager"
            for module in modules
            if hasattr(module, "set_attn_implementation")
        )
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        fused_flags = [bool(group["fused"]) for group in groups if "fused" in group]
        result.has_fusable_optimizer = bool(fused_flags)
        result.uses_fused_optimizer = bool(fused_flags) and all(fused_flags)
        result.compiled_graph_count = count_compiled_graphs()
        if torch.cuda.is_initialized():
            properties = torch.cuda.get_device_properties(torch.cuda.current_device())
            result.gpu_name, result.gpu_uuid = properties.name, str(properties.uuid)
            result.supports_bf16 = properties.major >= 8
            matmul = torch.backends.cuda.matmul
            # Reading `allow_tf32` raises if the program has set `fp32_precision`.
            is_tf32 = getattr(matmul, "fp32_precision", None) == "tf32" or matmul.allow_tf32
            result.uses_tf32 = is_tf32 and properties.major >= 8
        return result


class _DtypeProbe:
    """A forward hook. Unlike a closure, it can be copied and pickled with its model."""

    def __init__(self, dtypes: set[Any]) -> None:
        self._dtypes = dtypes

    def __call__(self, layer: Any, inputs: object, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            self._dtypes.add(output.dtype)


class ResultRecorder:
    """Keeps the losses and output samples of each step on the device, without synchronizing."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._losses: list[list[Any]] = [[]]
        self._outputs: list[list[Any]] = [[]]
        self._has_backward = self._is_in_backward = False
        self._scaled_loss = self._unscaled_loss = None

    def install_hooks(self, observer: Observer) -> None:
        @wrap_function(torch.amp.GradScaler, "scale")
        def scale_loss(original: Function, scaler: Any, outputs: Any) -> Any:
            scaled = original(scaler, outputs)
            if self.is_enabled:
                self._scaled_loss, self._unscaled_loss = scaled, outputs
            return scaled

        @wrap_function(torch.autograd, "backward")
        def run_backward(original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            # Reentrant checkpointing calls `backward` from inside a backward pass.
            if self._is_in_backward or not (self.is_enabled or observer.is_probing):
                return original(tensors, *args, **kwargs)
            if observer.is_probing:
                call_without_dynamo(observer.add_call_site, "backward")
                observer.observations.uses_anomaly_detection |= torch.is_anomaly_enabled()
            call_without_dynamo(self._add_loss, tensors)
            self._scaled_loss = self._unscaled_loss = None
            self._has_backward = self._is_in_backward = True
            try:
                return original(tensors, *args, **kwargs)
            finally:
                self._is_in_backward = False

    def _add_loss(self, tensors: Any) -> None:
        if self.is_enabled and not is_capturing_graph():
            tensors = self._unscaled_loss if tensors is self._scaled_loss else tensors
            self._losses[-1] += [loss.detach().float().mean() for loss in tree_leaves(tensors)]

    def add_output(self, output: Any) -> None:
        if not self.is_enabled or self._has_backward or is_capturing_graph():
            return
        for tensor in tree_leaves(output):
            is_sampled = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
            if is_sampled and len(self._outputs[-1]) < _MAX_TENSORS_PER_STEP:
                # An odd stride does not sample the same column of every row.
                stride = tensor.numel() // _SAMPLES_PER_OUTPUT | 1
                self._outputs[-1].append(tensor.detach().flatten()[::stride].clone())

    def end_step(self) -> None:
        if self.is_enabled:
            self._losses.append([])
            self._outputs.append([])

    def read_values(self, step_count: int) -> tuple[list[list[float]], list[list[float]]]:
        """Return the losses of the first steps, or their outputs if there is no backward pass."""
        if self._has_backward:
            return [[loss.item() for loss in step] for step in self._losses[:-1][:step_count]], []
        steps = self._outputs[:-1][:step_count]
        return [], [[value for tensor in step for value in tensor.tolist()] for step in steps]


def call_without_dynamo(function: Function, *args: Any) -> None:
    """Call `function` untraced. After a graph break, Dynamo would compile it."""
    # The wrapper would import Dynamo, which takes seconds.
    (_call_with_dynamo_disabled if "torch._dynamo" in sys.modules else _call)(function, *args)


def _call(function: Function, *args: Any) -> None:
    function(*args)


_call_with_dynamo_disabled: Function = vars(torch)["_disable_dynamo"](_call)


def count_compiled_graphs() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["stats"]["unique_graphs"]) if utils else 0


def is_capturing_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _get_random_state() -> list[object]:
    state = [random.getstate(), torch.get_rng_state().tolist()]
    if torch.cuda.is_initialized() and not is_capturing_graph():
        state.append(torch.cuda.get_rng_state().tolist())
    if numpy_random := sys.modules.get("numpy.random"):
        state.append(repr(numpy_random.get_state(legacy=False)))
    return state
