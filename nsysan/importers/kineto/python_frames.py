"""Parses Python stack frames, and removes the directories from their paths."""

import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

_FRAME = re.compile(r"(.+?)\((\d{1,9})\): (.+)")
_INSTALLED = re.compile(r"(?:site|dist)-packages/([^/.]+)")
_STANDARD = re.compile(r"/[lL]ib(?:64)?/(?:python[\d.]+/)?(\w+)")
_GENERATED = re.compile(r"^<|torchinductor_|/\.cache/")
_STANDARD_MODULES = sys.stdlib_module_names - {"code", "test"}
_PROJECT_DIRECTORY = re.compile(
    r"(?i)(?:app|arch|backbone|benchmark|code|common|component|config|core|data|dataloader|dataset"
    r"|engine|example|experiment|layer|lib|loss|model|modeling|module|net|network|op|script|source"
    r"|src|task|test|tool|train|trainer|training|util)(?:e?s)?|\.\.?"
)
_KNOWN_LIBRARIES = frozenset(
    """PIL accelerate aiter apex datasets deepspeed diffusers einops fairscale fbgemm_gpu flash_attn
    flashinfer functorch hydra ignite lightning lightning_fabric lightning_utilities megatron nemo
    numpy nvtx pandas peft pytorch_lightning ray scipy sglang sympy tensorrt_llm timm tokenizers
    torch torchao torchaudio torchdata torchmetrics torchrec torchvision tqdm transformer_engine
    transformers triton trl typing_extensions vllm wandb xformers IPython ipykernel""".split()  # noqa: SIM905
)
"""These are libraries even as a source checkout, as a single file or as the entry point."""


class StackFrame(NamedTuple):
    function: str
    file: str
    """The base name."""
    line: int
    package: str | None
    """None for the user's own code."""


def find_entry_path(outermost_first: Iterable[str]) -> str:
    """Return the path of the first frame outside the standard library, or an empty string."""
    paths = (match[1] for match in map(_FRAME.fullmatch, outermost_first) if match)
    paths = (path.replace("\\", "/") for path in paths)
    launchers = {*_STANDARD_MODULES, "generated"}
    return next((path for path in paths if _find_package(path, path) not in launchers), "")


def parse_frame(text: str, entry_path: str) -> StackFrame | None:
    """Parse `directory/train.py(12): step`. Return None for a built-in, which has no file."""
    match = _FRAME.fullmatch(text)
    if not match:
        return None
    path = match[1].replace("\\", "/")
    return StackFrame(
        match[3], path.rpartition("/")[2], int(match[2]), _find_package(path, entry_path)
    )


def find_user_frame(call_stack: str) -> StackFrame | None:
    """Return the innermost user frame in the stack that PyTorch 1 records for an operator."""
    texts = call_stack.split(";")
    entry_path = find_entry_path(reversed(texts))
    frames = filter(None, (parse_frame(text, entry_path) for text in texts))
    return next((frame for frame in frames if frame.package is None), None)


def _find_package(path: str, entry_path: str) -> str | None:
    """Return the library that `path` belongs to, or None for the user's own code."""
    if installed := _INSTALLED.search(path):
        return installed[1]
    if _GENERATED.search(path):
        return "generated"
    if (standard := _STANDARD.search(path)) and standard[1] in _STANDARD_MODULES:
        return standard[1]
    top, *rest = path.split("/")
    if not top or top.endswith(":"):
        # An absolute path: the script, or a source checkout. `/home/NAME` is no package.
        directories = [name for name in rest[2:-1] if name in _KNOWN_LIBRARIES]
        is_script_directory = path.rpartition("/")[0] == entry_path.rpartition("/")[0]
        is_user_code = is_script_directory or set(directories) <= {"datasets"}
        return None if is_user_code else directories[-1]
    name = top.removesuffix(".py")
    if name in _KNOWN_LIBRARIES or name in _STANDARD_MODULES:
        return name
    is_entry_package = top == entry_path.partition("/")[0]
    return None if not rest or is_entry_package or _PROJECT_DIRECTORY.fullmatch(top) else name
