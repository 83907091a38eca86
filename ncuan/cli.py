"""The `ncuan` command. Each subcommand parses its arguments and calls one function."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

import ncuan
from nscommon.command import (
    CommandArgument,
    FormatOption,
    HtmlOption,
    NoteOption,
    OutputFormat,
    PageOption,
    PlotOption,
    TitleOption,
    create_app,
    run_and_render,
    run_app,
)

if TYPE_CHECKING:
    from nscommon.profile import Profile

_INPUT = "An ncu report or export, a table of metrics, or nvprof metrics; - is standard input."
File = Annotated[str, typer.Argument(metavar="FILE", help=_INPUT, show_default=False)]
Files = Annotated[list[str], typer.Argument(metavar="FILE...", help=_INPUT, show_default=False)]
Kernels = Annotated[
    list[str] | None,
    typer.Option("--kernel", metavar="NAME", help="Part of a name, or a glob. Repeatable."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", metavar="NAME", help="Part of a name, or a glob. Repeatable."),
]
Launches = Annotated[
    list[int] | None, typer.Option("--launch", metavar="ID", help="A launch's id. Repeatable.")
]


def run_diagnose(
    files: Files,
    kernel: Kernels = None,
    launch: Launches = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """Why each kernel is slow, what to change, and the time after that.

    Further files are recordings of the same program that add missing counters.
    """
    run_and_render(
        lambda: ncuan.diagnose(*map(ncuan.load, files), kernel=kernel or (), launch=launch or ()),
        files,
        output_format,
        html,
        plot_path=plot,
    )


def run_overhead(
    files: Files,
    kernel: Kernels = None,
    by: Annotated[
        str | None, typer.Option(metavar="grid|order|LABEL", help="What to plot against.")
    ] = None,
    floor: Annotated[
        str | None,
        typer.Option(metavar="FILE|CYCLES", help="An empty kernel's profile, or its overhead."),
    ] = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """Estimate the GPU-side cost of each launch."""
    run_and_render(
        lambda: ncuan.overhead(
            *map(ncuan.load, files), kernel=kernel or (), by=by, floor=_load_floor(floor)
        ),
        [*files, floor],
        output_format,
        html,
        plot_path=plot,
    )


def _load_floor(given: str | None) -> "Profile | float | None":
    """Parse `given` as a cycle count if it is all digits, else load it as a path."""
    if given is None:
        return None
    return float(given) if given.isascii() and given.isdigit() else ncuan.load(given)


def run_throughput(
    file: File,
    kernel: Kernels = None,
    launch: Launches = None,
    durations: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A run without metrics, to take the times from."),
    ] = None,
    flops: Annotated[
        list[str] | None,
        typer.Option(metavar="[PRECISION=]N", help="Per launch, if not counted: 2.1GFLOP."),
    ] = None,
    size: Annotated[
        str | None, typer.Option("--bytes", metavar="N", help="Per launch, if not counted: 16MiB.")
    ] = None,
    peak_flops: Annotated[
        list[str] | None, typer.Option(metavar="[PRECISION=]RATE", help="Such as 67TFLOP/s.")
    ] = None,
    peak_bandwidth: Annotated[
        str | None, typer.Option(metavar="RATE", help="Such as 86.4GB/s.")
    ] = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """FLOP/s, bandwidth, and what bounds each kernel.

    PRECISION is fp32, fp64, fp16 or tensor.
    """
    run_and_render(
        lambda: ncuan.throughput(
            ncuan.load(file),
            kernel=kernel or (),
            launch=launch or (),
            durations=ncuan.load(durations) if durations else None,
            flops=flops,
            bytes=size,
            peak_flops=peak_flops,
            peak_bandwidth=peak_bandwidth,
        ),
        [file, durations],
        output_format,
        html,
        plot_path=plot,
    )


def run_compare(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help=_INPUT, show_default=False)],
    after: Annotated[str, typer.Argument(metavar="AFTER", show_default=False)],
    kernel: Kernels = None,
    metric: Metrics = None,
    pair: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OLD=NEW", help="A kernel in BEFORE and its name in AFTER. Repeatable."
        ),
    ] = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """How much faster a kernel got, what changed in it, and what limits it now."""
    run_and_render(
        lambda: ncuan.compare(
            ncuan.load(before),
            ncuan.load(after),
            kernel=kernel or (),
            metric=metric or (),
            pair=pair or (),
        ),
        [before, after],
        output_format,
        html,
        plot_path=plot,
    )


def run_metrics(
    file: File,
    kernel: Kernels = None,
    metric: Metrics = None,
    launch: Launches = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
) -> None:
    """List metrics as a tidy table, in base units."""
    run_and_render(
        lambda: ncuan.metrics(
            ncuan.load(file), kernel=kernel or (), metric=metric or (), launch=launch or ()
        ),
        [file],
        output_format,
        html,
    )


def run_report(
    files: Files,
    output: PageOption = None,
    kernel: Kernels = None,
    title: TitleOption = None,
    note: NoteOption = "",
    output_format: FormatOption = OutputFormat.TEXT,
    plot: PlotOption = None,
) -> None:
    """Everything that the counters show, on one page."""
    run_and_render(
        lambda: ncuan.review(*map(ncuan.load, files), kernel=kernel or ()),
        files,
        output_format,
        output,
        title,
        note,
        plot_path=plot,
    )


def run_record(
    command: CommandArgument,
    output: Annotated[
        str | None,
        typer.Option(
            "-o", "--output", metavar="PATH", help="A .ncu-rep or .csv. [default: kernelsN.ncu-rep]"
        ),
    ] = None,
    overhead: Annotated[
        bool, typer.Option("--overhead", help="Collect only the launch overhead, in one pass.")
    ] = False,
    from_profile: Annotated[
        str | None,
        typer.Option("--from", metavar="PROFILE", help="Only the main kernels of this timeline."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the ncu command without running it.")
    ] = False,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
) -> None:
    """Run a program under ncu with the right flags, and review its kernels."""
    run_and_render(
        lambda: ncuan.record(
            command, output, overhead=overhead, from_profile=from_profile, dry_run=dry_run
        ),
        [from_profile],
        output_format,
        html,
        shorten=lambda document: replace(document, first_screen_only=not dry_run),
    )


_COMMANDS: Mapping[str, Mapping[str, Callable[..., object]]] = {
    "Start here": {"report": run_report, "record": run_record},
    "Individual analyses": {
        "diagnose": run_diagnose,
        "throughput": run_throughput,
        "overhead": run_overhead,
        "metrics": run_metrics,
    },
    "Compare versions": {"compare": run_compare},
}
app = create_app(
    "ncuan",
    "Find why a kernel is slow, and how fast it runs, from Nsight Compute or nvprof counters. "
    "No GPU is needed.\n\n"
    "Begin with: ncuan report FILE -o page.html",
    _COMMANDS,
)


def main() -> None:
    run_app(app)
