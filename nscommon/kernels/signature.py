"""Parses a kernel's name into its function and its template arguments."""

import re
from dataclasses import dataclass
from functools import lru_cache

NAME_CACHE_SIZE = 65_536
"""Several times the distinct kernels of the largest programs, which have about 15,000."""
_MAX_NAME_LENGTH = 6_000
"""Names can be megabytes long, but only their start identifies the kernel."""

_NOISE = re.compile(
    r"\(anonymous namespace\)::|<?unnamed>::|\b[A-Z]\w*="
    r"|\((?:unsigned )?(?:int|bool|long|long long|short|char|[\w:]*[A-Z_][\w:]*)\)(?=-?\d)"
)
_BRACKET = re.compile(r"(?<!-)>|[<()]")
_NUMBA_TAG = re.compile(r"\[(?:abi:)?v\d+(?:,|\]\[abi:)\w+\]")
_ENABLE_IF = re.compile(r"std::enable_if<.*?>::type ")
_FUNCTION = re.compile(r"(?:[\w:]+ )??((?:\w+::)*[A-Za-z_$][\w$.]*)(?=[<(]|$)")
_FIRST_ARGUMENT = re.compile(r"(?:[\w:]*enable_sm\w+<)*((?:\w+::)*[A-Za-z_]\w*)")
_LAUNCHER = re.compile(
    r"(?:^|::)(?:Kernel\d?D?|device_kernel|kernel|_kernel_agent|kentry|kernel_cutlass"
    r"|cuda_parallel_launch_\w+|cutlass_kernel)$"
)
"""Functions that only run their first template argument, as CUTLASS's `Kernel2` does."""
_LENGTH = re.compile(r"(?<![\d])[1-9]\d*(?=[A-Za-z_])")
ANONYMOUS = re.compile(r"\(anonymous namespace\)::|<unnamed>::|\bunnamed>::")
_SPELLING = (
    (re.compile(r"\(anonymous namespace\)::|<?unnamed>::|\b\w+::|\b\w+="), ""),
    (
        re.compile(
            r"\((?:unsigned |signed )?(?:int|long|long long|short|char|bool|[A-Z]\w*)\)(?=-?\d)"
        ),
        "",
    ),
    (re.compile(r"\btrue\b"), "1"),
    (re.compile(r"\bfalse\b"), "0"),
    (re.compile(r"(?<=\d)[uU]?[lL]{0,2}\b|\s"), ""),
)


@dataclass(frozen=True, slots=True)
class Signature:
    function: str
    """With its namespaces. For a name that is not C++, the whole name."""
    arguments: str
    """The template arguments, without casts."""
    launched: str
    """Where `function` is a generic launcher, the type that does the work."""
    is_cpp: bool

    @property
    def subject(self) -> str:
        """What the patterns for a kernel's class are matched against."""
        return f"{self.launched} {self.function}" if self.launched else self.function


@lru_cache(NAME_CACHE_SIZE)
def parse_signature(name: str) -> Signature:
    """Parse a kernel name from any profiler. It may be mangled or truncated."""
    text = name[:_MAX_NAME_LENGTH].removesuffix(".kd")
    if "[" in text:
        text = _NUMBA_TAG.sub("", text)
    if text.startswith("_Z"):
        text = _demangle_identifiers(text.replace("12_GLOBAL__N_1", ""))
    if "<" in text or "(anon" in text:
        text = _NOISE.sub("", text)
    if returned := _ENABLE_IF.match(text):
        text = text[returned.end() :]
    function = _FUNCTION.match(text)
    if function is None or (" " in function[0] and function.end() == len(text)):
        return Signature(text.removeprefix("void "), "", "", is_cpp=False)
    arguments = _extract_template_arguments(text, function.end())
    first = _FIRST_ARGUMENT.match(arguments) if _LAUNCHER.search(function[1]) else None
    launched = first[1] if first and ("::" in first[1] or "_" in first[1].strip("_")) else ""
    return Signature(function[1], arguments, launched, is_cpp=True)


def _extract_template_arguments(text: str, start: int) -> str:
    """Return the text inside the `<…>` at `start`: the rest if unclosed, "" if none."""
    if not text.startswith("<", start):
        return ""
    depth = 0
    for bracket in _BRACKET.finditer(text, start):
        depth += 1 if bracket[0] in "<(" else -1
        if not depth:
            return text[start + 1 : bracket.start()].strip()
    return text[start + 1 :]


def _demangle_identifiers(mangled: str) -> str:
    """Spell a mangled name's identifiers as a signature.

    Profilers leave a name mangled when it is too long for their demangler. Each identifier follows
    its length, and an `I` between two of them opens template arguments.
    """
    parts: list[str] = []
    position = opened = 0
    while length := _LENGTH.search(mangled, position):
        between = mangled[position : length.start()]
        if between.endswith(("Li", "Lb", "Lj", "Ll", "Lm", "S", "T")):
            position = length.end()
            continue
        if parts and between and not opened and not between.startswith("I"):
            break
        if parts and between.startswith("I"):
            parts.append("<")
            opened += 1
        elif parts:
            parts.append(", " if between else "::")
        position = length.end() + int(length[0][:4])
        parts.append(mangled[length.end() : position])
    return "".join(parts) or mangled


def extract_function_name(name: str) -> str:
    """Return the function's name without return type, namespace, template arguments or
    parameters.
    """
    outside, depth, position = [], 0, 0
    text = ANONYMOUS.sub("", name)
    for bracket in _BRACKET.finditer(text):
        if depth == 0:
            outside.append(text[position : bracket.start()])
            if bracket[0] == "(" and "".join(outside).strip():
                break
        depth = depth + 1 if bracket[0] in "<(" else max(depth - 1, 0)
        position = bracket.end()
    else:
        outside.append(text[position:] if depth == 0 else "")
    tokens = "".join(outside).rpartition("::")[2].split()
    return tokens[-1] if tokens else name


def normalize_template_name(name: str) -> str:
    """Return the function's name and template arguments, in a profiler-independent spelling."""
    bare = extract_function_name(name)
    rest = name.partition(f"{bare}<")[2]
    depth = 1
    for position, character in enumerate(rest):
        depth += (character == "<") - (character == ">")
        if not depth:
            rest = rest[:position]
            break
    for pattern, replacement in _SPELLING:
        rest = pattern.sub(replacement, rest)
    return f"{bare}<{rest}>"
