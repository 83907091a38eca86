"""The commands that analyze a profile. Each docstring is the command's help."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

import ncuan
import nsysan
from nscommon.command import (
    FormatOption,
    HtmlOption,
    NoteOption,
    OutputFormat,
    PageOption,
    PlotOption,
    TitleOption,
    run_and_render,
)
from nscommon.errors import UsageError
from nscommon.units import parse_bytes, parse_time
from nsysan.cli.compare import load_baseline
from nsysan.cli.options import (
    CountersOption,
    DatabaseOption,
    DeviceOption,
    HistoryOption,
    JobsOption,
    ProfileArgument,
    ProfilesArgument,
    SchedulerOption,
    StepOption,
    UntracedStepOption,
    WindowOption,
)
from nsysan.importers.discovery import find_profiles

if TYPE_CHECKING:
    from nscommon.document import Document
    from nscommon.result import Result


def run_report(
    profiles: ProfilesArgument,
    page: PageOption = None,
    counters: CountersOption = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="PROFILE", help="An earlier run to compare with. Repeatable."),
    ] = None,
    history: HistoryOption = None,
    db: DatabaseOption = None,
    untraced_step: UntracedStepOption = None,
    show_all: Annotated[
        bool,
        typer.Option("--all", help="Print every finding and table, not only the first screen."),
    ] = False,
    brief: Annotated[
        bool, typer.Option("--brief", help="Limit JSON to the first screen's keys.")
    ] = False,
    title: TitleOption = None,
    note: NoteOption = "",
    step: StepOption = None,
    window: WindowOption = "api",
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    jobs: JobsOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    plot: PlotOption = None,
) -> None:
    """What should I change, and what would it gain? All on one page."""
    paths, baselines = find_profiles(profiles), find_profiles(baseline or ())
    is_distributed = len(paths) > 1 or scheduler
    if is_distributed and (counters or baselines or history):
        raise UsageError(
            "--counters" if counters else "--history" if history else "--baseline",
            "requires exactly one profile",
            "Run report on the profile of one rank.",
        )

    prints_details = {OutputFormat.TEXT: show_all, OutputFormat.JSON: not brief}.get(
        output_format, False
    )

    def run_review() -> "Result":
        return nsysan.review(
            paths,
            window,
            device,
            step=step,
            counters=None if counters is None else ncuan.load(counters),
            baseline=load_baseline(baselines, history, db),
            untraced_step=untraced_step,
            scheduler=scheduler,
            jobs=jobs,
            details=prints_details or page is not None,
        )

    def shorten_output(document: "Document") -> "Document":
        from nsysan.report.review import select_brief_keys as select_brief_keys

        document = replace(document, first_screen_only=not show_all)
        return select_brief_keys(document) if brief else document

    run_and_render(
        run_review,
        [*paths, *baselines, counters],
        output_format,
        page,
        title,
        note,
        shorten_output,
        plot_path=plot,
    )


def run_critical_path(
    profiles: ProfilesArgument,
    step: StepOption = None,
    window: WindowOption = "api",
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    jobs: JobsOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """What sets the step time?"""
    paths = find_profiles(profiles)
    run_and_render(
        lambda: nsysan.critical_path(
            paths,
            window,
            device,
            step=step,
            scheduler=scheduler,
            jobs=jobs,
            details=html is not None,
        ),
        paths,
        output_format,
        html,
        plot_path=plot,
    )


def run_what_if(
    profiles: ProfilesArgument,
    changes: Annotated[
        list[str] | None,
        typer.Option("--change", metavar="NAME", help="A change from the report, such as compile."),
    ] = None,
    kernels: Annotated[
        list[str] | None,
        typer.Option("--kernel", metavar="GLOB=FACTOR", help="Multiply these kernels' time."),
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="CLASS=FACTOR", help="The same for a class: matmul=0.5."),
    ] = None,
    ranges: Annotated[
        list[str] | None,
        typer.Option(
            "--range", metavar="GLOB=FACTOR", help="Multiply the host's time in these ranges."
        ),
    ] = None,
    no_sync: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="These ranges no longer wait for the GPU."),
    ] = None,
    graph: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="These ranges launch their work as one CUDA graph."),
    ] = None,
    rank: Annotated[
        int | None, typer.Option(metavar="N", help="In a job, change only this rank.")
    ] = None,
    step: StepOption = None,
    window: WindowOption = "api",
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    jobs: JobsOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """What would a change gain?

    Changes can be repeated and combined. A factor of 0.5 halves a time, and 0 removes it.
    """
    by_kernel, by_class = _parse_factors("--kernel", kernels), _parse_factors("--class", classes)
    by_range = _parse_factors("--range", ranges)
    paths = find_profiles(profiles)
    run_and_render(
        lambda: nsysan.what_if(
            paths,
            window,
            device,
            step=step,
            kernels=by_kernel,
            classes=by_class,
            ranges=by_range,
            no_sync=no_sync or (),
            graph=graph or (),
            changes=changes or (),
            rank=rank,
            scheduler=scheduler,
            jobs=jobs,
            details=html is not None,
        ),
        paths,
        output_format,
        html,
        plot_path=plot,
    )


def _parse_factors(option: str, arguments: list[str] | None) -> dict[str, float]:
    """Parse `NAME=FACTOR` arguments. A name may contain `=`, and repeated factors multiply."""
    factors: dict[str, float] = {}
    for text in arguments or ():
        pattern, _, factor = text.rpartition("=")
        try:
            factors[pattern] = factors.get(pattern, 1) * float(factor if pattern else "")
        except ValueError:
            raise UsageError(
                option, f"{text!r} is not NAME=FACTOR", "Write NAME=0.5 to halve its time."
            ) from None
    return factors


def run_serving(
    profiles: ProfilesArgument,
    model_size: Annotated[
        str | None,
        typer.Option(
            metavar="BYTES",
            help="The weights that a decode reads, on all ranks together, such as 16GB. "
            "[default: from shapes]",
        ),
    ] = None,
    window: WindowOption = "api",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """How does the time split between prefill and decode, and what limits a decode?"""
    paths = find_profiles(profiles)
    model_bytes = None if model_size is None else parse_bytes(model_size, "--model-size")
    run_and_render(
        lambda: nsysan.serving(
            paths, window, device, model_bytes=model_bytes, details=html is not None
        ),
        paths,
        output_format,
        html,
        plot_path=plot,
    )


def run_ranks(
    profiles: ProfilesArgument,
    collective: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Further kernels that are collectives. Repeatable."),
    ] = None,
    step: StepOption = None,
    window: WindowOption = "api",
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    jobs: JobsOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """Which rank do the others wait for, and why?"""
    paths = find_profiles(profiles)
    run_and_render(
        lambda: nsysan.ranks(
            paths,
            window,
            device,
            step=step,
            collectives=collective or (),
            scheduler=scheduler,
            jobs=jobs,
        ),
        paths,
        output_format,
        html,
        plot_path=plot,
    )


def run_utilization(
    profiles: ProfilesArgument,
    window: WindowOption = "api",
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    jobs: JobsOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """How busy was the GPU?"""
    paths = find_profiles(profiles)

    def run_analysis() -> "Result":
        if len(paths) > 1 or scheduler:
            result = nsysan.ranks(paths, window, device, scheduler=scheduler, jobs=jobs)
            return replace(result, command="utilization")
        return nsysan.utilization(nsysan.load(paths[0]), window, device)

    run_and_render(run_analysis, paths, output_format, html, plot_path=plot)


def run_ranges(
    profile: ProfileArgument,
    same_thread: Annotated[
        bool,
        typer.Option("--same-thread", help="Count only a range's own thread, as nsys stats does."),
    ] = False,
    window: WindowOption = "session",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """How much host and GPU time did each NVTX range take?"""
    run_and_render(
        lambda: nsysan.ranges(nsysan.load(profile), window, device, same_thread=same_thread),
        [profile],
        output_format,
        html,
        plot_path=plot,
    )


def run_events(
    profile: ProfileArgument,
    timings: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="What the program printed, in order: a CSV, or one time per line."
        ),
    ] = None,
    measured: Annotated[
        list[str] | None,
        typer.Option(metavar="TIME", help="What a timer printed, such as 21us. Once per timer."),
    ] = None,
    window: WindowOption = "api",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """Why does a CUDA event timer differ from the trace?"""
    if timings and measured:
        raise UsageError("--measured", "cannot be combined with --timings", "Give one of the two.")
    times_ns = [parse_time(text, "--measured") for text in measured or ()]
    if min(times_ns, default=0) < 0:
        raise UsageError("--measured", "a time cannot be negative", "Give what the timer printed.")

    def run_analysis() -> "Result":
        from nsysan.importers.text.timings import load_timings

        measured_ns = load_timings(timings) if timings else times_ns or None
        return nsysan.events(nsysan.load(profile), window, device, measured_ns=measured_ns)

    run_and_render(run_analysis, [profile, timings], output_format, html, plot_path=plot)


def run_throughput(
    profile: ProfileArgument,
    counters: CountersOption = None,
    kernel: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN", help="The kernels to which --flops and --bytes apply, as a glob."
        ),
    ] = None,
    flops: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COUNT", help="Operations per launch: 2.1GFLOP for FP32, or fp64=2e9."
        ),
    ] = None,
    dram_bytes: Annotated[
        str | None, typer.Option("--bytes", metavar="SIZE", help="Bytes per launch: 16MiB.")
    ] = None,
    window: WindowOption = "api",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """What FLOP/s and bandwidth did the traced run reach?"""

    def run_analysis() -> "Result":
        return nsysan.throughput(
            nsysan.load(profile),
            None if counters is None else ncuan.load(counters),
            window,
            device,
            kernel=kernel,
            flops=flops,
            dram_bytes=dram_bytes,
        )

    run_and_render(run_analysis, [profile, counters], output_format, html, plot_path=plot)


def run_steps(
    profile: ProfileArgument,
    step: StepOption = None,
    window: WindowOption = "api",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """How long does a step take, and which steps are slow?"""
    run_and_render(
        lambda: nsysan.steps(
            nsysan.load(profile), window, device, step=step, details=html is not None
        ),
        [profile],
        output_format,
        html,
        plot_path=plot,
    )


def run_memory(
    profile: ProfileArgument,
    step: StepOption = None,
    window: WindowOption = "session",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """How much GPU memory is in use, and does it grow?"""
    run_and_render(
        lambda: nsysan.memory(nsysan.load(profile), window, device, step=step),
        [profile],
        output_format,
        html,
        plot_path=plot,
    )


def run_operators(
    profile: ProfileArgument,
    window: WindowOption = "session",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
) -> None:
    """Which PyTorch operators take the GPU's time, and on which shapes?"""
    run_and_render(
        lambda: nsysan.operators(nsysan.load(profile), window, device),
        [profile],
        output_format,
        html,
    )


def run_idle(
    profile: ProfileArgument,
    window: WindowOption = "api",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """Why was the GPU idle?"""
    run_and_render(
        lambda: nsysan.idle(nsysan.load(profile), window, device),
        [profile],
        output_format,
        html,
        plot_path=plot,
    )


def run_launches(
    profile: ProfileArgument,
    window: WindowOption = "api",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
    plot: PlotOption = None,
) -> None:
    """What does a launch cost?"""
    run_and_render(
        lambda: nsysan.launches(nsysan.load(profile), window, device),
        [profile],
        output_format,
        html,
        plot_path=plot,
    )


def run_summary(
    profile: ProfileArgument,
    window: WindowOption = "session",
    device: DeviceOption = None,
    output_format: FormatOption = OutputFormat.TEXT,
    html: HtmlOption = None,
) -> None:
    """Totals per kernel, API call, transfer and OS call."""
    run_and_render(
        lambda: nsysan.summary(nsysan.load(profile), window, device), [profile], output_format, html
    )
