"""Hooks into PyTorch and the training frameworks: models, optimizers and DataLoaders."""

import multiprocessing
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .changes import Injector
from .observer import Observer, ResultRecorder, call_without_dynamo, is_capturing_graph
from .patching import (
    LIGHTNING_PACKAGES,
    Function,
    call_before,
    find_call_site,
    on_import,
    wrap_function,
)
from .protocol import CallSite
from .steps import StepDetector


class ProgramHooks:
    """Finds the program's objects, and passes their events to the detector and the observer."""

    def __init__(
        self,
        detector: StepDetector,
        observer: Observer,
        results: ResultRecorder,
        injector: Injector,
        on_first_model: Callable[[], None],
    ) -> None:
        self.models: list[Any] = []
        self.optimizers: list[Any] = []
        self.prefetched_batch_count = 0
        self._detector, self._observer, self._results = detector, observer, results
        self._injector, self._on_first_model = injector, on_first_model
        self._constructor_sites: dict[int, CallSite | None] = {}
        self._wrapped_models: dict[int, Any] = {}
        self._wrapped_optimizer_classes: set[type] = set()
        self._open_iterators: list[weakref.ref[Any]] = []
        self._capturing_graph_id = 0
        self._captured_events: dict[int, list[Callable[[], None]]] = {}
        self._is_in_model = self._is_in_update = False
        self._original_call = torch.nn.Module.__call__

    def install_hooks(self) -> None:
        self._patch_modules()
        self._patch_optimizers()
        self._patch_data_loaders()
        self._patch_cuda_graphs()
        on_import("accelerate.accelerator", self._patch_accelerate)
        on_import("transformers.trainer", self._patch_trainer)
        on_import("transformers.training_args", self._patch_training_arguments)
        for package in LIGHTNING_PACKAGES:
            on_import(f"{package}.trainer.trainer", self._patch_lightning)
            on_import(f"{package}.strategies.strategy", self._patch_lightning_strategy)

    def stop_discovery(self) -> None:
        """Remove the hook on every module call. The models found so far keep their own."""
        self._observer.stop_probing()
        _set_module_call(self._original_call)

    def _patch_modules(self) -> None:
        def on_construction(instance: object, *args: object, **kwargs: object) -> None:
            if self._observer.is_probing and not torch.compiler.is_compiling():
                self._constructor_sites[id(instance)] = find_call_site(skips_constructors=True)

        def discover_model(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._is_top_level_call():
                self._wrap_model(module)
            return self._original_call(module, *args, **kwargs)

        @wrap_function(torch, "compile")
        def compile_callable(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            self._observer.uses_compiler = True
            self._observer.remove_layer_hooks()
            if args and isinstance(args[0], torch.nn.Module):
                self._observer.add_call_site("compiler")
            return original(*args, **kwargs)

        def on_replication(_: object, module: Any, *args: object, **kwargs: object) -> None:
            # Its gradient buckets take the layout that the weights have now.
            self._add_model(module)

        call_before(torch.nn.Module, "__init__", on_construction)
        call_before(torch.nn.parallel.DistributedDataParallel, "__init__", on_replication)
        call_before(torch.utils.data.DataLoader, "__init__", on_construction)
        self._discovering_call = discover_model
        _set_module_call(discover_model)

    def _is_top_level_call(self) -> bool:
        """Return False in a model, a worker, or a backward pass that recomputes activations."""
        return not self._is_in_model and torch._C._current_graph_task_id() < 0 and not is_worker()

    def _add_model(self, model: Any) -> None:
        model = getattr(model, "_orig_mod", model)
        if any(model is module for known in self.models for module in known.modules()):
            return
        # DistributedDataParallel wraps a model that a framework may have passed already.
        is_wrapper = any(known is module for known in self.models for module in model.modules())
        if not self.models:
            self._on_first_model()
        if not is_wrapper:
            self.models.append(model)
            inner = model.module if type(model).__name__.endswith("DataParallel") else model
            if call_site := self._constructor_sites.get(id(inner)):
                self._observer.add_call_site("model", call_site)
            self._injector.edit_model(model)
            self._observer.probe_layer_dtypes(model)

    def _wrap_model(self, model: Any) -> None:
        """Give a module that is called at the top level, and has parameters, a hook of its own."""
        if id(model) in self._wrapped_models or next(model.parameters(), None) is None:
            return
        self._wrapped_models[id(model)] = model
        self._add_model(model)
        observer = self._observer
        call = self._injector.wrap_model_call(model, model._compiled_call_impl or model._call_impl)

        def call_model(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_top_level_call():
                return model._call_impl(*args, **kwargs)
            call_without_dynamo(self._start_model_call, model)
            self._is_in_model = True
            try:
                if observer.is_probing:
                    output = self._call_with_probes(call, args, kwargs)
                else:
                    output = call(*args, **kwargs)
            finally:
                self._is_in_model = False
            self._results.add_output(output)
            return output

        # `Module.__call__` prefers this attribute, and pickling omits it.
        model._compiled_call_impl = call_model

    def _start_model_call(self, model: Any) -> None:
        has_open_loader = bool(self._list_open_iterators())
        self._emit_event(partial(self._detector.on_model_call, id(model), has_open_loader))
        self._injector.reseed_once()

    def _call_with_probes(self, call: Function, args: Any, kwargs: Any) -> Any:
        self._observer.add_call_site("forward")
        _set_module_call(self._original_call)
        try:
            with self._observer.probe_random_numbers():
                return call(*args, **kwargs)
        finally:
            _set_module_call(self._discovering_call)

    def _patch_optimizers(self) -> None:
        @wrap_function(torch.optim.Optimizer, "__init__")
        def initialize(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._observer.add_call_site("optimizer", find_call_site(skips_constructors=True))
            self._detector.add_optimizer(id(optimizer))
            self.optimizers.append(optimizer)
            if type(optimizer) not in self._wrapped_optimizer_classes:
                self._wrapped_optimizer_classes.add(type(optimizer))
                # A step hook would run inside the profiler's range of the optimizer.
                wrap_function(type(optimizer), "step")(self._run_update)

        @wrap_function(torch.amp.GradScaler, "step")
        def step_scaler(
            original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
        ) -> Any:
            # The step also ends if the scaler skips the update.
            return self._run_update(
                lambda _: original(scaler, optimizer, *args, **kwargs), optimizer
            )

    def _run_update(self, step: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_update:
            return step(optimizer, *args, **kwargs)
        self._is_in_update = True
        try:
            result = step(optimizer, *args, **kwargs)
        finally:
            self._is_in_update = False
        call_without_dynamo(self._end_update, optimizer)
        return result

    def _end_update(self, optimizer: Any) -> None:
        if not is_worker():
            self._emit_event(partial(self._detector.on_update, id(optimizer)))

    def _emit_event(self, notify_detector: Callable[[], None]) -> None:
        """Defer the event during a CUDA graph capture, which the timer's query would invalidate."""
        if is_capturing_graph():
            self._captured_events.setdefault(self._capturing_graph_id, []).append(notify_detector)
        else:
            notify_detector()

    def _patch_cuda_graphs(self) -> None:
        """Treat the replay of a graph as the updates and model calls that it has captured."""

        def on_capture(graph: object, *args: object, **kwargs: object) -> None:
            self._capturing_graph_id = id(graph)
            self._captured_events.pop(id(graph), None)

        @wrap_function(torch.cuda.CUDAGraph, "replay")
        def replay_graph(original: Function, graph: object) -> None:
            original(graph)
            self._observer.observations.graph_replay_count += 1
            for notify_detector in self._captured_events.get(id(graph), ()):
                notify_detector()

        call_before(torch.cuda.CUDAGraph, "capture_begin", on_capture)

    def _patch_data_loaders(self) -> None:
        iterator_class = torch.utils.data.dataloader._BaseDataLoaderIter
        observer = self._observer

        def on_iteration(iterator: Any, loader: Any) -> None:
            iterator._nsysan_call_site = self._constructor_sites.get(id(loader))
            if loader.num_workers:
                self._injector.reseed_once()

        @wrap_function(iterator_class, "__next__")
        def fetch_batch(original: Function, iterator: Any) -> Any:
            if is_worker() or self._is_in_model:
                return original(iterator)
            open_iterators = self._list_open_iterators()
            is_first_batch = iterator not in open_iterators
            if not open_iterators or open_iterators[0] is iterator:
                call_without_dynamo(self._detector.on_batch)
            if is_first_batch:
                self._open_iterators.append(weakref.ref(iterator))
            if observer.is_probing:
                self._inspect_iterator(iterator)
            try:
                # The first request also draws the sampler's seed.
                if is_first_batch or not observer.is_probing:
                    return original(iterator)
                with observer.probe_random_numbers():
                    return original(iterator)
            except StopIteration:
                self._open_iterators.remove(weakref.ref(iterator))
                raise

        call_before(iterator_class, "__init__", on_iteration)

    def _list_open_iterators(self) -> list[Any]:
        """Return the unfinished DataLoader iterators, outermost first."""
        self._open_iterators = [ref for ref in self._open_iterators if ref() is not None]
        return [reference() for reference in self._open_iterators]

    def _inspect_iterator(self, iterator: Any) -> None:
        observations = self._observer.observations
        observations.worker_count = iterator._num_workers
        observations.has_iterable_dataset = isinstance(
            iterator._dataset, torch.utils.data.IterableDataset
        )
        observations.uses_pinned_memory = bool(iterator._pin_memory)
        # The workers' random streams are not visible from this process.
        observations.uses_random_numbers |= iterator._num_workers > 0
        self.prefetched_batch_count = iterator._num_workers * getattr(
            iterator, "_prefetch_factor", 0
        )
        if iterator._nsysan_call_site:
            observations.call_sites["data_loader"] = [iterator._nsysan_call_site]

    def _set_framework(self, name: str, call_site: CallSite | None) -> None:
        observations = self._observer.observations
        observations.framework = name
        observations.call_sites["framework"] = [call_site] if call_site else []

    def _store_call_site(self, instance: object, *args: object, **kwargs: object) -> None:
        self._constructor_sites[id(instance)] = find_call_site(skips_constructors=True)

    def _patch_trainer(self, module: Any) -> None:
        def on_training(trainer: Any, *args: object, **kwargs: object) -> None:
            self._set_framework("trainer", self._constructor_sites.get(id(trainer.args)))
            self._add_model(trainer.model)

        for method in ("train", "evaluate", "predict"):
            call_before(module.Trainer, method, on_training)

    def _patch_training_arguments(self, module: Any) -> None:
        call_before(module.TrainingArguments, "__post_init__", self._store_call_site)

    def _patch_accelerate(self, module: Any) -> None:
        def on_preparation(accelerator: Any, model: Any, *args: object, **kwargs: object) -> None:
            if self._observer.observations.framework is None:
                self._set_framework("accelerate", self._constructor_sites.get(id(accelerator)))
            self._add_model(model)

        def prepare_loader(
            original: Function, accelerator: Any, data_loader: Any, *args: Any, **kwargs: Any
        ) -> Any:
            prepared = original(accelerator, data_loader, *args, **kwargs)
            call_site = self._constructor_sites.get(id(data_loader))
            self._constructor_sites[id(getattr(prepared, "base_dataloader", prepared))] = call_site
            return prepared

        call_before(module.Accelerator, "__init__", self._store_call_site)
        call_before(module.Accelerator, "prepare_model", on_preparation)
        wrap_function(module.Accelerator, "prepare_data_loader")(prepare_loader)

    def _patch_lightning(self, module: Any) -> None:
        def on_fit(trainer: Any, model: Any, *args: object, **kwargs: object) -> None:
            self._set_framework("lightning", self._constructor_sites.get(id(trainer)))
            self._add_model(model)

        call_before(module.Trainer, "__init__", self._store_call_site)
        call_before(module.Trainer, "fit", on_fit)

    def _patch_lightning_strategy(self, module: Any) -> None:
        @wrap_function(module.Strategy, "training_step")
        def run_training_step(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            self._injector.reseed_once()
            with self._observer.probe_random_numbers():
                return original(*args, **kwargs)


def _set_module_call(call: Function) -> None:
    """Replace `Module.__call__` so that Dynamo skips it, as it skips the original.

    Otherwise Dynamo traces it for each layer, compiles more slowly, and can recompile later.
    """
    torch.nn.Module.__call__ = call
    if dynamo_module := sys.modules.get("torch._dynamo.variables.nn_module"):
        vars(dynamo_module)["unpatched_nn_module_call"] = call


def is_worker() -> bool:
    """Return whether this is a DataLoader worker, or a child process that is still importing."""
    is_importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    return is_importing or torch.utils.data.get_worker_info() is not None
