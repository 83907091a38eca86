"""Finding NVIDIA's command-line tools, which only their own report formats need."""

import os
import re
import shutil
from pathlib import Path
from typing import Literal

from nscommon.errors import UsageError

_INSTALL_DIRECTORIES = {
    "nsys": (
        "opt/nvidia/nsight-systems*/*/bin",
        "opt/nvidia/nsight-compute/*/host/target-linux-x64",
        "usr/local/cuda*/bin",
        "Program Files/NVIDIA Corporation/Nsight Systems */target-windows-x64",
    ),
    "ncu": (
        "opt/nvidia/nsight-compute/*",
        "usr/local/NVIDIA-Nsight-Compute*",
        "usr/local/cuda*/bin",
        "Program Files/NVIDIA Corporation/Nsight Compute *",
    ),
}


def find_tool(name: Literal["nsys", "ncu"]) -> Path | None:
    """Search NSYSAN_NSYS or NSYSAN_NCU, then PATH, then the default installations, newest first."""
    variable = f"NSYSAN_{name.upper()}"
    if configured := os.environ.get(variable):
        if executable := shutil.which(configured) or shutil.which(name, path=configured):
            return Path(executable).absolute()
        raise UsageError(
            variable, f"{configured} is not a program", f"Point it at {name}, or unset it."
        )
    if executable := shutil.which(name):
        return Path(executable).absolute()
    root = Path(Path.home().anchor or "/")
    for pattern in _INSTALL_DIRECTORIES[name]:
        for directory in sorted(root.glob(pattern), key=_parse_version, reverse=True):
            if executable := shutil.which(name, path=directory):
                return Path(executable)
    return None


def _parse_version(directory: Path) -> list[int]:
    """Return every number in the whole path, as a sort key."""
    return [int(digits) for digits in re.findall(r"\d+", str(directory))]
