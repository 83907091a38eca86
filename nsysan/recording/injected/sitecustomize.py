"""The entry point, which the launcher places beside `_nsysan_injected`."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def run_shadowed_sitecustomize() -> None:
    """Run the `sitecustomize` module that Python would have found without this one."""
    directory = str(Path(__file__).parent)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != directory])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    from _nsysan_injected.startup import install_hooks

    install_hooks()
    run_shadowed_sitecustomize()
