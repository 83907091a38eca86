"""Wrapping the program's functions, and finding the line of the user's code that called them."""

import functools
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from .protocol import CallSite

Function = Callable[..., Any]

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_START_DIRECTORY = Path.cwd()
_LIBRARY_PREFIXES = ("<", sysconfig.get_path("stdlib"), str(Path(__file__).parent))


class _ImportWatcher:
    """A meta path finder that runs callbacks after a module has been executed."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], object]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec and spec.loader:

            @wrap_function(spec.loader, "exec_module")
            def execute_module(original: Function, module: ModuleType) -> None:
                original(module)
                for callback in self.callbacks.pop(module.__name__, ()):
                    callback(module)

        return spec


_WATCHER = _ImportWatcher()


def on_import(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback` with the module `name`, now or as soon as the program has imported it."""
    watch_import(name)
    if name in _WATCHER.callbacks:
        _WATCHER.callbacks[name].append(callback)
    else:
        callback(sys.modules[name])


def watch_import(name: str) -> None:
    """Let `on_import` wait for the module `name`, even if it is called during that import."""
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    if name not in sys.modules:
        _WATCHER.callbacks.setdefault(name, [])


def wrap_function(owner: Any, name: str) -> Callable[[Function], Function]:
    """Return a decorator that installs a wrapper as `owner.name`.

    The wrapper's first argument is the original function.
    """

    def install_wrapper(wrapper: Function) -> Function:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call_wrapper(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, call_wrapper)
        return wrapper

    return install_wrapper


def call_before(owner: Any, name: str, callback: Function) -> None:
    """Call `callback` with the arguments of each call of `owner.name`, before that call."""

    @wrap_function(owner, name)
    def notify_and_call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        callback(*args, **kwargs)
        return original(*args, **kwargs)


def find_call_site(*, skips_constructors: bool = False) -> CallSite | None:
    """Return the innermost frame outside installed packages and the standard library."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        file = _get_user_file(code.co_filename)
        if file and not (skips_constructors and code.co_name == "__init__"):
            return CallSite(file, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None


@functools.cache
def _get_user_file(filename: str) -> str | None:
    """Return `filename` without an absolute directory, or None if it belongs to a library."""
    path = _START_DIRECTORY / filename
    if filename.startswith(_LIBRARY_PREFIXES) or {"site-packages", "dist-packages"} & {*path.parts}:
        return None
    if path.is_relative_to(_START_DIRECTORY):
        return path.relative_to(_START_DIRECTORY).as_posix()
    return path.name
