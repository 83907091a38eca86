"""The `compare` command, and the CI gate that it shares with `history show`."""

import re
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Protocol

import typer

import nsysan
from nscommon.command import (
    FormatOption,
    HtmlOption,
    NoteOption,
    OutputFormat,
    PlotOption,
    TitleOption,
    run_and_render,
)
from nscommon.errors import MissingData, UsageError
from nsysan.cli.options import (
    DatabaseOption,
    DeviceOption,
    HistoryOption,
    WindowOption,
)
from nsysan.importers.discovery import find_profiles

if TYPE_CHECKING:
    from nscommon.profile import Profile
    from nsysan.analyses.compare.analysis import HistoryBaseline
    from nsysan.analyses.compare.validity import GateBlocker

ToleranceOption = Annotated[
    str,
    typer.Option(metavar="SHARE", help="The largest slowdown that passes the gate: 2% or 0.02."),
]


class Gate(StrEnum):
    SLOWER = "slower"


class GateResult(Protocol):
    def is_slower(self, tolerance: float) -> bool: ...
    def find_blocker(self, tolerance: float) -> "GateBlocker | None": ...


def parse_tolerance(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%?)", text.strip())
    if not match or (not match[2] and float(match[1]) >= 1):
        raise UsageError(
            "--tolerance",
            f"{text!r} is not a percentage or a fraction below 1",
            "Write it as 2% or 0.02.",
        )
    return float(match[1]) / (100 if match[2] else 1)


def enforce_gate(result: GateResult, tolerance: float) -> None:
    """Exit with 3 for a run that could not be judged, and with 1 for a slower one."""
    if blocker := result.find_blocker(tolerance):
        raise MissingData("the gate cannot judge this run", blocker.cause, blocker.next_step)
    if result.is_slower(tolerance):
        typer.echo(f"nsysan: the gate failed: slower by more than {tolerance:.1%}.", err=True)
        raise typer.Exit(1)


def run_compare(
    *,
    before: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PROFILE", help="A run before the change, a directory or a glob. Repeatable."
        ),
    ] = None,
    history: HistoryOption = None,
    db: DatabaseOption = None,
    after: Annotated[
        list[str], typer.Option(metavar="PROFILE", help="A run after it. Repeatable.")
    ],
    step: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN", help="The NVTX range that is one step, or none. [default: detected]"
        ),
    ] = None,
    fail_on: Annotated[
        Gate | None,
        typer.Option(help="Exit with 1 if either time is slower, and 3 if it cannot be judged."),
    ] = None,
    tolerance: ToleranceOption = "0%",
    window: WindowOption = "api",
    device: DeviceOption = None,
    title: TitleOption = None,
    note: NoteOption = "",
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """Did a change help?"""
    if not before and history is None:
        raise UsageError(
            "compare", "needs earlier runs", "Pass --before PROFILE or --history NAME."
        )
    allowed, old, new = (
        parse_tolerance(tolerance),
        find_profiles(before or ()),
        find_profiles(after),
    )
    result = run_and_render(
        lambda: nsysan.compare(
            load_baseline(old, history, db), _load_profiles(new), window, device, step=step
        ),
        old + new,
        output_format,
        html,
        title,
        note,
        plot_path=plot,
    )
    if fail_on:
        enforce_gate(result, allowed)


def _load_profiles(paths: list[str]) -> list["Profile"]:
    return [nsysan.load(path) for path in paths]


def load_baseline(
    paths: list[str], history: str | None, db: str | None
) -> "list[Profile] | HistoryBaseline":
    if history is None and db is not None:
        raise UsageError("--db", "requires --history", "Add --history NAME.")
    if history is None:
        return _load_profiles(paths)
    if paths:
        raise UsageError(
            "--history", "cannot be combined with baseline profiles", "Pass only one of them."
        )
    return nsysan.history.baseline(history, db)
