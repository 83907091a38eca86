"""Keeps trials from the user's files and experiment trackers, while caches keep working."""

import getpass
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nscommon.errors import UsageError

SANDBOX_MODES = ("overlay", "landlock")
"""In order of preference. Only an overlay lets writes from native code and subprocesses succeed."""
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}


@dataclass(frozen=True)
class Isolation:
    mode: str | None
    """One of `SANDBOX_MODES`, or None if writes are allowed."""
    command_prefix: list[str]
    environment: Mapping[str, str]
    writable_directories: list[str]


def create_isolation(
    scratch_directory: Path, environment: Mapping[str, str], allow_writes: bool
) -> Isolation:
    """Choose the first sandbox that works on this system.

    Raises:
        UsageError: If none works and `allow_writes` is False.
    """
    mlflow_uri = f"sqlite:///{scratch_directory}/mlflow.db"
    environment = {**environment, **_TRACKERS_OFF, "MLFLOW_TRACKING_URI": mlflow_uri}
    if allow_writes:
        return Isolation(None, [], environment, [])
    directories = [str(scratch_directory)]
    for variable, default in _get_default_caches(environment).items():
        cache = Path(environment.get(variable) or default).expanduser().resolve()
        if not cache.is_dir():
            environment[variable] = str(scratch_directory / variable.lower())
        elif not any(path.is_relative_to(cache) for path in (Path.cwd(), Path.home())):
            directories.append(str(cache))
    sandbox = [sys.executable, "-I", "-S", str(Path(__file__).with_name("sandbox.py"))]
    for mode in SANDBOX_MODES if sys.platform == "linux" else ():
        prefix = [*sandbox, mode, *directories, "--"]
        probe = subprocess.run([*prefix, sys.executable, "-I", "-S", "-c", ""], capture_output=True)
        if probe.returncode == 0:
            if mode == "landlock":
                environment["TMPDIR"] = str(scratch_directory)
            return Isolation(mode, prefix, environment, [*directories, "/dev", "/proc"])
    raise UsageError(
        "tune",
        "cannot protect your files here: the system allows neither mount namespaces nor Landlock",
        "Run it on a copy of the project with --allow-writes; each trial then writes what the "
        "program writes.",
    )


def _get_default_caches(environment: Mapping[str, str]) -> dict[str, Path | str]:
    """Return the default directory for each variable that names a compiler or download cache."""
    cache_home = Path(environment.get("XDG_CACHE_HOME") or "~/.cache")
    hf_home = Path(environment.get("HF_HOME") or cache_home / "huggingface")
    user = f"uid_{os.getuid()}"
    with suppress(OSError, KeyError):
        user = getpass.getuser()
    return {
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        "TRITON_CACHE_DIR": "~/.triton/cache",
        "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
        "TORCH_EXTENSIONS_DIR": cache_home / "torch_extensions",
        "TORCH_HOME": cache_home / "torch",
        "HF_HUB_CACHE": environment.get("HUGGINGFACE_HUB_CACHE") or hf_home / "hub",
        "HF_DATASETS_CACHE": hf_home / "datasets",
        "HF_XET_CACHE": hf_home / "xet",
    }
