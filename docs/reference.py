"""The pages of the manual that are made from the code."""

import inspect
import pkgutil
from enum import EnumType
from importlib import import_module
from typing import get_args, get_type_hints

import typer

from docs.results import build_results_page, read_field_docstrings
from nscommon.diagnostics import FINDING_CODES, WARNING_CODES
from nscommon.kernels import KernelClass
from nscommon.kernels.classification import PROPERTIES
from nsysan.analyses.events.pairs import PairingEvidence, TimerProof
from nsysan.analyses.events.timers import TimerCause
from nsysan.model.idle.causes import IdleCause
from nsysan.optimizations.registry import load_optimizations

_GENERATED = "`python docs/generate.py` writes this page."
_UNIMPORTABLE = ("recording.injected", "__main__", "report_worker", ".migrations")
_VALUES = {
    "Idle causes": IdleCause,
    "Timer causes": TimerCause,
    "Evidence for a pair": PairingEvidence,
    "Proof of a timer": TimerProof,
    "Kernel classes": KernelClass,
}


def import_all_modules():
    """Import every module, so that all codes are registered."""
    for package in map(import_module, ("nscommon", "ncuan", "nsysan")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not any(part in module.name for part in _UNIMPORTABLE):
                import_module(module.name)
    load_optimizations()


def build_codes_page():
    import_all_modules()
    lines = [
        "# Codes and values",
        "",
        f"Scripts can rely on the codes. The sentences may change. {_GENERATED}",
        "",
        "## Findings",
        "",
        "| Code | Meaning |",
        "|---|---|",
        *(f"| `{code}` | {entry.meaning} |" for code, entry in sorted(FINDING_CODES.items())),
        "",
        "## Warnings",
        "",
        "A warning that can change the answer stands at the top of a review. The rest follow it.",
        "",
        "| Code | Meaning | Can change the answer |",
        "|---|---|---|",
        *(
            f"| `{code}` | {entry.meaning} | {'yes' if entry.decisive else ''} |"
            for code, entry in sorted(WARNING_CODES.items())
        ),
    ]
    for heading, kind in _VALUES.items():
        meanings = read_field_docstrings(kind)
        lines += ["", f"## {heading}", "", "| Value | Meaning |", "|---|---|"]
        lines += [_format_row(f"`{value}`", meanings[value.name]) for value in kind]
    lines += ["", "## Kernel properties", "", "| Property | Values |", "|---|---|"]
    lines += [
        _format_row(f"`{name}`", f"`{'`, `'.join(each)}`") for name, each in PROPERTIES.items()
    ]
    return "\n".join(lines) + "\n"


def build_changes_page():
    lines = [
        "# The changes",
        "",
        "[The review](report.md) looks for each of these, and `what-if --change` takes their "
        "names. "
        f"{_GENERATED}",
    ]
    for change in load_optimizations().values():
        lines += ["", f"## {change.name}", "", change.symptom]
        lines[-1] += f" Its findings have the code `{change.code}`." * bool(change.code)
        lines[-1] += f" It excludes `{'`, `'.join(change.instead_of)}`." * bool(change.instead_of)
        if not (fix := change.fixes[0]).instruction.strip("{}").isidentifier():
            instruction, line = (text.format_map(_Fields()) for text in (fix.instruction, fix.line))
            lines += ["", f"{instruction}:", "", "```", line, "```"] if line else ["", instruction]
        lines += ["", f"Risk: {change.risk.format_map(_Fields())}"] * bool(change.risk)
    return "\n".join(lines) + "\n"


class _Fields(dict):
    def __missing__(self, name):
        return name.upper()


def _format_row(*cells):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def _list_commands(name, command):
    if not hasattr(command, "commands"):
        return [(name, command)]
    return [
        each
        for word, inner in command.commands.items()
        for each in _list_commands(f"{name} {word}", inner)
    ]


def _format_parameter_row(parameter, command):
    kind = get_type_hints(command.callback)[parameter.name]
    choices = [c for each in (kind, *get_args(kind)) if isinstance(each, EnumType) for c in each]
    value = "|".join(choices) or parameter.metavar or ""
    names = ", ".join(parameter.opts) if parameter.param_type_name == "option" else ""
    meaning = (parameter.help or "").replace("[default: ", "Default: ").removesuffix("]")
    if parameter.default and parameter.show_default:
        meaning += f" Default: `{parameter.default}`"
    required = " Required." if names and parameter.required else ""
    return _format_row(f"`{f'{names} {value}'.strip()}`", meaning + required)


def build_commands_page():
    lines = ["# Commands", "", f"`--help` prints the same for each command. {_GENERATED}"]
    for program in ("nsysan", "ncuan"):
        root = typer.main.get_command(import_module(f"{program}.cli").app)
        for name, command in _list_commands(program, root):
            lines += ["", f"## {name}", "", inspect.cleandoc(command.help), ""]
            lines += ["| Argument | Meaning |", "|---|---|"]
            lines += [_format_parameter_row(parameter, command) for parameter in command.params]
    return "\n".join(lines) + "\n"


GENERATED = {
    "changes.md": build_changes_page,
    "codes.md": build_codes_page,
    "commands.md": build_commands_page,
    "results.md": build_results_page,
}
