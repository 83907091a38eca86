"""The commands that run the user's program."""

from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

import nsysan
from nscommon.command import (
    CommandArgument,
    FormatOption,
    HtmlOption,
    OutputFormat,
    PageOption,
    PlotOption,
    run_and_render,
)


class Profiler(StrEnum):
    TORCH = "torch"
    NSYS = "nsys"


def run_record(
    command: CommandArgument,
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="PATH",
            help="The profile, or a directory for ranks. [default: profileN.json.gz]",
        ),
    ] = None,
    profiler: Annotated[Profiler, typer.Option(help="The profiler to use.")] = Profiler.TORCH,
    steps: Annotated[int, typer.Option(metavar="N", help="The number of steps to record.")] = 5,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="Stop the program after this time.")
    ] = "10m",
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """Record a few steady steps of an unedited program, and review them."""
    run_and_render(
        lambda: nsysan.record(
            command, output, profiler=profiler.value, steps=steps, timeout=timeout
        ),
        [],
        output_format,
        html,
        shorten=lambda document: replace(document, first_screen_only=bool(document.sections)),
        plot_path=plot,
    )


def run_tune(
    command: CommandArgument,
    change: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Try only this change. Repeatable.")
    ] = None,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="The time limit for all runs together.")
    ] = "10m",
    page: PageOption = None,
    allow_writes: Annotated[
        bool, typer.Option("--allow-writes", help="Let trials write the program's real files.")
    ] = False,
    output_format: FormatOption = OutputFormat.TEXT,
    plot: PlotOption = None,
) -> None:
    """Try changes on an unedited program, check its results, and report measured times."""
    run_and_render(
        lambda: nsysan.tune(
            command, changes=change or (), budget=budget, allow_writes=allow_writes
        ),
        [],
        output_format,
        page,
        plot_path=plot,
    )
