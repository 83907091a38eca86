"""List all that a program can rely on: `python -m tests.product.surface > released_surface.txt`.

Run it on a release. Each line is one command, flag, function, argument, field, column or JSON key
whose name appears in that release's manual.
"""

import dataclasses
import inspect
import re
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

import pandas as pd
import typer

import ncuan
import nsysan
from nscommon.schema import SCHEMA
from tests.resources import FIXTURES, ROOT, get_fixture_path

# The keys under these are names from the profile, and the fields under `scope` are private.
_OPAQUE = ("scope", "before", "after", "counter_settings", "settings")


def _walk_commands(label, group):
    for name, command in group.commands.items():
        yield f"{label} {name}", command
        yield from (
            _walk_commands(f"{label} {name}", command) if hasattr(command, "commands") else ()
        )


def iter_commands():
    for program in ("nsysan", "ncuan"):
        group = typer.main.get_command(import_module(f"{program}.cli").app)
        for name, command in _walk_commands(program, group):
            yield f"command {name}"
            for parameter in command.params:
                for flag in parameter.opts:
                    if flag.startswith("-"):
                        yield f"flag {name} {flag} default={parameter.default}"


def iter_functions():
    for package in (nsysan, nsysan.history, ncuan):
        for name in package.__all__:
            value, label = getattr(package, name), f"{package.__name__}.{name}"
            yield f"name {label}"
            if inspect.isfunction(value):
                for position, argument in enumerate(inspect.signature(value).parameters.values()):
                    where = "keyword" if argument.kind is argument.KEYWORD_ONLY else position
                    default = "" if argument.default is argument.empty else repr(argument.default)
                    yield f"argument {label} {argument.name} {where} {default}".rstrip()
            elif inspect.isclass(value):
                yield from (f"member {label}.{m}" for m in dir(value) if not m.startswith("_"))
                if hasattr(value, "exit_code"):
                    yield f"exit {label} {value.exit_code}"


def iter_results():
    base, slow = (
        nsysan.load(get_fixture_path(f"train_{name}")) for name in ("base_1", "slow_loader")
    )
    counters, timers = (
        ncuan.load(FIXTURES / "ncu/flops.raw.csv"),
        nsysan.load(get_fixture_path("events")),
    )
    flops, trace = (
        nsysan.load(get_fixture_path("flops")),
        nsysan.load(FIXTURES / "kineto/leak.json.gz"),
    )
    for name in ("utilization", "idle", "launches", "ranges", "summary", "steps", "critical_path"):
        yield f"nsysan.{name}", getattr(nsysan, name)(base)
    for name in ("memory", "operators"):
        yield f"nsysan.{name}", getattr(nsysan, name)(trace)
    yield "nsysan.what_if", nsysan.what_if(base, classes={"matmul": 0.5})
    yield "nsysan.events", nsysan.events(timers)
    yield "nsysan.throughput", nsysan.throughput(flops, counters)
    yield "nsysan.compare", nsysan.compare(base, slow)
    yield "nsysan.review", nsysan.review(slow, baseline=base)
    yield "nsysan.ranks", nsysan.ranks(FIXTURES / "ranks", explain_idle=True, jobs=1)
    with tempfile.TemporaryDirectory() as directory:
        yield "nsysan.timeline", nsysan.timeline(flops, Path(directory, "timeline.json"))
        db = shutil.copy(FIXTURES / "history/schema_1.sqlite", directory)
        yield "nsysan.history.show", nsysan.history.show("train", db)
        yield "nsysan.history.add", nsysan.history.add("other", [trace], "a", db)
        yield "nsysan.history.list", nsysan.history.list(db)
    for name in ("overhead", "throughput", "metrics", "review"):
        yield f"ncuan.{name}", getattr(ncuan, name)(counters)
    yield "ncuan.compare", ncuan.compare(counters, counters)
    yield "ncuan.diagnose", ncuan.diagnose(ncuan.load(FIXTURES / "ncu/kernels.raw.csv.xz"))


def iter_fields(label, value, depth=2):
    if isinstance(value, pd.DataFrame):
        yield from (f"column {label} {column}" for column in value.columns)
    elif dataclasses.is_dataclass(value) and depth:
        for name in dir(value):
            if not name.startswith("_") and name not in _OPAQUE:
                yield f"field {label}.{name}"
                yield from iter_fields(f"{label}.{name}", getattr(value, name), depth - 1)


def iter_keys(label, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"key {label}.{key}"
            yield from () if key in _OPAQUE else iter_keys(f"{label}.{key}", item)
    elif isinstance(value, list):
        for item in value[:20]:
            yield from iter_keys(f"{label}[]", item)


def collect_surface():
    entries = {*iter_commands(), *iter_functions()}
    entries |= {f"frame {f} {c} {t}" for f, columns in SCHEMA.items() for c, t in columns.items()}
    for label, result in iter_results():
        entries |= {*iter_fields(label, result), *iter_keys(label, result.to_dict())}
    return entries


def filter_documented(lines):
    """Yield the lines whose names all appear as code in the manual."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "".join(page.read_text("utf-8") for page in pages if page.name != "architecture.md")
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))
    for line in lines:
        kind, path, *rest = line.split()
        names = re.findall(r"\w+", path) + (rest[:1] if kind == "column" else [])
        if kind in ("command", "flag", "frame") or set(names) <= shown:
            yield line


if __name__ == "__main__":
    print("\n".join(sorted(filter_documented(collect_surface()))))
