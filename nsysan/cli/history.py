"""The commands of the history."""

from typing import Annotated

import typer

import nsysan
from nscommon.command import FormatOption, HtmlOption, OutputFormat, PlotOption, run_and_render
from nscommon.errors import UsageError
from nsysan.cli.compare import Gate, ToleranceOption, enforce_gate, parse_tolerance
from nsysan.cli.options import DatabaseOption, DeviceOption, WindowOption

app = typer.Typer(
    help="Which commit made it slower? Keeps a history of runs.", no_args_is_help=True
)

NameArgument = Annotated[
    str, typer.Argument(metavar="NAME", help="What you call this benchmark, such as train.")
]


@app.command("add")
def run_add(
    name: NameArgument,
    profiles: Annotated[
        list[str],
        typer.Argument(metavar="PROFILE...", help="Files, a directory or a glob. Each is one run."),
    ],
    commit: Annotated[
        str | None, typer.Option(metavar="ID", help="The commit that ran. [default: HEAD]")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A note on the runs. Repeatable.")
    ] = None,
    db: DatabaseOption = None,
    step: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN", help="The range that is one step, or none. [default: detected]"
        ),
    ] = None,
    window: WindowOption = "api",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
) -> None:
    """Store a summary of each run."""
    labels = dict(map(_parse_label, label or ()))
    run_and_render(
        lambda: nsysan.history.add(
            name, profiles, commit, db, labels=labels, window=window, device=device, step=step
        ),
        profiles,
        output_format,
        None,
    )


@app.command("show")
def run_show(
    name: NameArgument,
    db: DatabaseOption = None,
    commit: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The commit to judge. [default: the last one added]"),
    ] = None,
    fail_on: Annotated[
        Gate | None, typer.Option(help="Exit with 1 if it is slower, and 3 if it cannot be judged.")
    ] = None,
    tolerance: ToleranceOption = "0%",
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """The trend, and the commits that changed it."""
    allowed = parse_tolerance(tolerance)
    result = run_and_render(
        lambda: nsysan.history.show(name, db, commit=commit),
        [db],
        output_format,
        html,
        plot_path=plot,
    )
    if fail_on:
        enforce_gate(result, allowed)


@app.command("list")
def run_list(db: DatabaseOption = None, output_format: FormatOption = OutputFormat.TEXT) -> None:
    """The histories in a database."""
    run_and_render(lambda: nsysan.history.list(db), [], output_format, None)


@app.command("remove")
def run_remove(
    name: NameArgument,
    commit: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this commit. [default: all of them]")
    ] = None,
    db: DatabaseOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
) -> None:
    """Delete a commit's runs, or a whole history."""
    run_and_render(lambda: nsysan.history.remove(name, commit, db), [], output_format, None)


def _parse_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise UsageError("--label", f"{text!r} is not KEY=VALUE", "Write it as branch=main.")
    return key, value
