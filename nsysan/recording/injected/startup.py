"""Runs at the start of every Python process of the program, and waits for `import torch`."""

import json
import os
from pathlib import Path
from typing import Any

from .patching import LIGHTNING_PACKAGES, Function, on_import, watch_import, wrap_function
from .protocol import CONFIG_FILE, RUN_DIRECTORY_VARIABLE, RunConfig

_FRAMEWORK_MODULES = (
    "accelerate.accelerator",
    "transformers.trainer",
    "transformers.training_args",
    *(f"{package}.trainer.trainer" for package in LIGHTNING_PACKAGES),
    *(f"{package}.strategies.strategy" for package in LIGHTNING_PACKAGES),
)


def install_hooks() -> None:
    if RUN_DIRECTORY_VARIABLE not in os.environ:
        return
    run_directory = Path(os.environ[RUN_DIRECTORY_VARIABLE])
    config = RunConfig(**json.loads((run_directory / CONFIG_FILE).read_bytes()))
    if config.shadow_directory:
        from .redirection import redirect_writes

        redirect_writes(config.shadow_directory, config.writable_directories)
    if config.is_trial:
        _seed_generators()
        _pin_tracker_settings()

    def start_session(_: object) -> None:
        from .session import Session

        Session(config, run_directory).start()

    # One of these can be the module that imports torch.
    for name in _FRAMEWORK_MODULES:
        watch_import(name)
    on_import("torch", start_session)


def _seed_generators() -> None:
    """Make an unseeded program repeatable. A seed that the program sets later takes precedence."""
    seed = int(os.environ.get("RANK", "0"))
    on_import("random", lambda module: module.seed(seed))
    on_import("torch", lambda module: module.manual_seed(seed))

    def seed_numpy(module: Any) -> None:
        module.seed(seed)
        seeds = module.SeedSequence(seed)

        @wrap_function(module, "default_rng")
        def create_generator(original: Function, seed: object = None) -> Any:
            return original(seeds.spawn(1)[0] if seed is None else seed)

    on_import("numpy.random", seed_numpy)


def _pin_tracker_settings() -> None:
    """Ignore the arguments that would override the trackers' environment variables."""

    def pin_wandb_mode(module: Any) -> None:
        @wrap_function(module, "init")
        def start_run(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs | {"mode": "disabled"})

    def pin_mlflow_uri(module: Any) -> None:
        wrap_function(module, "set_tracking_uri")(lambda *args, **kwargs: None)

    on_import("wandb", pin_wandb_mode)
    on_import("mlflow", pin_mlflow_uri)
