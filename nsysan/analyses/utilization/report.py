"""`nsysan.utilization`, its findings and its document."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from nscommon.diagnostics import Finding, register_finding_code
from nscommon.document import (
    Block,
    Column,
    Document,
    KeyMetric,
    Lane,
    Paragraph,
    Section,
    Segment,
    StackedBar,
    Table,
    Timeline,
)
from nscommon.profile import Profile
from nscommon.result import build_document
from nscommon.units import format_share, format_time, pluralize
from nsysan.analyses.documents import (
    ReportPart,
    build_gpu_columns,
    create_document,
    format_export_command,
    format_window,
    rank_kernels,
)
from nsysan.analyses.runner import MIN_FINDING_SHARE, format_gpu_average, public, run_analysis
from nsysan.analyses.utilization.analysis import UTILIZATION, Utilization
from nsysan.model.arrays import NONE
from nsysan.model.view import View

_MAX_HIDEABLE_COPY_RATIO = 10
"""Overlap gains little if copies take more than this many times as long as kernels."""


register_finding_code("startup", "Much of the window passes before the first GPU work.")
register_finding_code("gaps", "The GPU had nothing to run between its first work and its last.")
register_finding_code("shutdown", "Much of the window passes after the last GPU work.")
register_finding_code("transfers", "Copies or memsets ran while no kernel did.")
register_finding_code("exposed_communication", "Collectives ran while no other kernel did.")


def find_utilization_findings(view: View, result: Utilization) -> Iterator[Finding]:
    return build_device_findings(result.devices)


def build_device_findings(devices: pd.DataFrame) -> Iterator[Finding]:
    """Yield findings for rows of `Utilization.devices`. No two claim the same time."""
    mean = devices.filter(like="_ns").mean().round().astype(int)
    average_note = format_gpu_average(len(devices))
    yield Finding(
        "startup",
        "Start-up, before any GPU work",
        f"{format_time(mean['startup_ns'])} pass before the first GPU work{average_note}. A "
        "process's "
        "first CUDA call creates its context, which takes 100 ms or more.",
        "It is paid once. If the program runs for long, leave it out with --window gpu.",
        int(mean["startup_ns"]),
    )
    between = int(mean["idle_ns"] - mean[["startup_ns", "shutdown_ns", "lost_records_ns"]].sum())
    yield Finding(
        "gaps",
        "Idle gaps between GPU work",
        f"Between its first work and its last, the GPU had nothing to run for "
        f"{format_time(between)}{average_note}.",
        "Run nsysan idle on this profile to see what the host was doing.",
        between,
    )
    yield Finding(
        "shutdown",
        "Time after the last GPU work",
        f"The window goes on for {format_time(mean['shutdown_ns'])} after the last GPU "
        f"work{average_note}.",
        "Leave it out with --window gpu, unless the time to exit matters.",
        int(mean["shutdown_ns"]),
    )
    yield build_transfer_finding(
        int(mean["transfer_only_ns"]), int(mean["compute_ns"]), len(devices)
    )
    yield _build_communication_finding(devices)


def build_transfer_finding(
    time_ns: int, compute_ns: int, gpu_count: int, subject: str = "Copies and memsets"
) -> Finding:
    limit = ""
    if compute_ns < time_ns:
        limit = (
            f" Kernels ran for only {format_time(compute_ns)}, so overlap can hide no more than "
            "that."
        )
    return Finding(
        "transfers",
        "Transfers with no kernel running",
        f"{subject} ran for {format_time(time_ns)}{format_gpu_average(gpu_count)} with no kernel "
        f"running.{limit}",
        "Move less data: keep it on the GPU, or send it in a smaller type."
        if _MAX_HIDEABLE_COPY_RATIO * compute_ns < time_ns
        else "Move less data, or overlap it with kernels: asynchronous copies on a stream of their "
        "own, with any host memory pinned.",
        time_ns,
    )


def _build_communication_finding(devices: pd.DataFrame) -> Finding:
    exposed_ns = round(devices["collective_exposed_ns"].mean())
    return Finding(
        "exposed_communication",
        "Communication does not overlap with compute",
        f"Collectives ran alone for {format_time(exposed_ns)}{format_gpu_average(len(devices))}. "
        "They count "
        "as busy even while they only wait for another rank.",
        "Overlap does not reduce wait time. Run nsysan ranks on all ranks to separate it from "
        "transfer time.",
        exposed_ns,
    )


METHOD = (
    "Busy is the union of kernels, graph executions, copies and memsets on one physical GPU, over "
    "all processes, clipped to the window. Work that overlaps counts once. Compute + transfer only "
    "+ idle = the window, exactly.",
    "Busy says that something ran, not that the SMs were full. nvidia-smi measures something "
    "else: the share of a sampling period in which it saw a kernel.",
    "Profiler overhead counts only where the GPU was idle and the profiler blocked a thread that "
    "makes CUDA calls. Tracing also lengthens each call a little, which no profile records.",
)
_MAX_LANES = 48


@public
def utilization(profile: Profile, window: str = "api", device: int | None = None) -> Utilization:
    """Measure the share of a window in which each GPU ran anything at all."""
    return run_analysis(UTILIZATION, profile, window, device, find_utilization_findings)


@build_document.register
def describe_utilization(result: Utilization) -> Document:
    return create_document(
        result.scope,
        build_json(result),
        analysis="utilization",
        title="GPU utilization",
        verdict=format_summary(result),
        warnings=result.warnings,
        key_metrics=build_key_metrics(result),
        overview=[build_window_bar(result.devices)],
        findings=result.findings,
        sections=[
            build_timeline_section(result),
            *build_sections(result),
            *build_kernel_sections(result),
        ],
        unavailable=list_unavailable_topics(result),
        main_chart_type=Timeline,
        method=METHOD,
        table=result.devices,
    )


def build_json(result: Utilization) -> dict[str, object]:
    unused, minor = result.scope.unused_gpus, result.scope.minor_gpus
    return {
        "devices": result.devices,
        "unused_devices": [{"device": gpu, "name": name} for gpu, name in unused.items()],
        "minor_devices": [{"device": gpu, "name": name} for gpu, name in minor.items()],
        "windows": result.windows,
        "streams": result.streams,
        "processes": result.processes,
        "concurrency": result.concurrency,
        "kernels": result.kernels,
    }


def compute_window_share(devices: pd.DataFrame, column: str) -> float:
    """Return the sum of `column` over the sum of the windows of all `devices`."""
    return float(devices[column].sum() / devices["window_ns"].sum())


def format_headline(result: Utilization) -> str:
    """Format the utilization as a sentence without its final period."""
    devices, window = result.devices, result.scope.span
    share = format_share(compute_window_share(devices, "busy_ns"))
    if any(warning.code in ("lost_gpu_records", "earlier_work") for warning in result.warnings):
        share = f"at least {share}"
    subject = "The GPU was" if len(devices) == 1 else f"On average, {len(devices)} GPUs were"
    return f"{subject} busy for {share} of {format_window(window)}"


def format_summary(result: Utilization) -> str:
    sentence, window = format_headline(result), result.scope.span
    gpu_window = result.windows[result.windows["window"] == "gpu"]
    if len(gpu_window) and any(warning.code == "startup_dominates" for warning in result.warnings):
        gpu_share = format_share(compute_window_share(gpu_window, "busy_ns"))
        if window.name in ("api", "session"):
            sentence += f", and for {gpu_share} from the first GPU work to the last"
    return sentence + "."


def build_key_metrics(result: Utilization) -> list[KeyMetric]:
    idle = build_share_metric(result, "Idle", "idle_ns")
    return [
        *build_work_metrics(result),
        idle,
        *build_overhead_metrics(result),
        *build_sm_metrics(result),
    ]


def build_share_metric(result: Utilization, label: str, column: str) -> KeyMetric:
    """Build a metric of the time in `column` as a share of all GPUs' windows."""
    devices = result.devices
    whole = format_time(devices["window_ns"].sum())
    whole += " window" if len(devices) == 1 else f" of {len(devices)} GPUs' windows"
    basis = f"{format_time(devices[column].sum())} of the {whole}"
    return KeyMetric(label, format_share(compute_window_share(devices, column)), basis)


def build_work_metrics(result: Utilization) -> list[KeyMetric]:
    """Build the Busy and Computing shares of the window."""
    return [
        build_share_metric(result, "Busy", "busy_ns"),
        build_share_metric(result, "Computing", "compute_ns"),
    ]


def build_overhead_metrics(result: Utilization) -> Iterator[KeyMetric]:
    """Yield the busy share of the window with profiler overhead subtracted."""
    devices = result.devices
    overhead_ns = devices["profiler_overhead_ns"].sum()
    if rest_ns := devices["window_ns"].sum() - overhead_ns:
        basis = f"of the window minus {format_time(overhead_ns)} of profiler overhead"
        basis = basis if overhead_ns else "of the same window: the profiler caused no idle time"
        share = format_share(devices["busy_ns"].sum() / rest_ns)
        yield KeyMetric("Busy, without the profiler", share, basis)


def build_sm_metrics(result: Utilization) -> Iterator[KeyMetric]:
    """Yield the mean share of active SMs, if it was sampled."""
    if (sampled := result.devices["sm_active"]).notna().any():
        share = format_share(sampled.mean())
        yield KeyMetric("SMs active", share, "of all SMs, the mean of samples in the window")


def _build_work_segments(devices: pd.DataFrame) -> list[Segment]:
    exposed_ns = devices["collective_exposed_ns"].mean()
    return [
        Segment("Compute", devices["compute_ns"].mean() - exposed_ns, "compute"),
        Segment("Collectives only", exposed_ns, "communication"),
        Segment("Transfer only", devices["transfer_only_ns"].mean(), "transfer"),
    ]


def build_window_bar(devices: pd.DataFrame, idle: Sequence[Segment] = ()) -> StackedBar:
    """Return a bar of the window, as a mean over GPUs. `idle` subdivides the idle time."""
    label = f"Where the {format_time(devices['window_ns'].mean())} window went"
    label += f", on average over {len(devices)} GPUs" if len(devices) > 1 else ""
    lost_ns = devices["lost_records_ns"].mean()
    idle = idle or [
        Segment("Idle", devices["idle_ns"].mean() - lost_ns, "idle"),
        *([Segment("Unknown: lost records", lost_ns, "lost_records")] if lost_ns else []),
    ]
    return StackedBar(label, [*_build_work_segments(devices), *idle])


def build_timeline_section(
    result: Utilization,
    extra_lanes: Mapping[int, Lane] | None = None,
    extra_legend: Mapping[str, str] | None = None,
) -> Section:
    """`extra_lanes` adds a lane below that of each GPU."""
    scope, window = result.scope, result.scope.span
    legend = {"compute": "Compute", "transfer": "Transfer only"}
    several_processes = result.streams["pid"].nunique() > 1
    lanes: list[Lane] = []
    streams_shown = 0
    for gpu in scope.gpus:
        bins = result.over_time[result.over_time["device"] == gpu]
        lanes.append(Lane(f"GPU {gpu}", _build_layers(bins), tall=True))
        lanes += [extra_lanes[gpu]] if extra_lanes else []
        if bins["sm_active"].notna().any():
            legend["sm_active"] = "SMs active (sampled)"
            lanes.append(Lane("SMs active", {"sm_active": list(bins["sm_active"].fillna(0))}))
        streams = result.streams_over_time[result.streams_over_time["device"] == gpu]
        stream_groups = list(streams.groupby(["pid", "stream"]))[: _MAX_LANES // len(scope.gpus)]
        for (pid, stream), rows in stream_groups:
            label = "no stream" if stream == NONE else f"stream {stream}"
            lanes.append(
                Lane(f"process {pid}, {label}" if several_processes else label, _build_layers(rows))
            )
        streams_shown += len(stream_groups)
    bin_ns = (window.end_ns - window.start_ns) / (len(window.compute_bin_edges()) - 1)
    description = (
        f"Height is the busy share of each {format_time(bin_ns)} bin; any work shows as at least a "
        "thin line. Times count from the start of the capture."
    )
    if streams_shown < len(result.streams):
        description += f" Lanes show {streams_shown} of {len(result.streams)} streams."
    if len(window.intervals) > 1:
        description += " Time between the window's ranges is blank."
    timeline = Timeline(
        description,
        window.start_ns,
        window.end_ns,
        lanes,
        {**legend, **(extra_legend or {})},
        format_export_command([scope.path]),
    )
    return Section("When the GPU was busy", [timeline])


def _build_layers(bins: pd.DataFrame) -> dict[str, Sequence[float]]:
    return {"compute": list(bins["compute"]), "transfer": list(bins["transfer_only"])}


def build_sections(result: Utilization, *, brief: bool = False) -> Iterator[Section]:
    """Yield the breakdowns that apply to this profile. `brief` omits negligible concurrency."""
    gpu = build_gpu_columns(result.scope)
    busy = [Column("busy_ns", "Busy", "time"), Column("utilization", "Share of window", "bar")]
    if gpu or result.scope.unused_gpus:
        yield Section("Each GPU", list(_build_gpu_blocks(result, busy)))
    columns = [Column("window", "--window"), Column("meaning", "Meaning")]
    columns += [Column("window_ns", "Length", "time"), Column("utilization", "Busy", "bar")]
    table = Table(result.windows, [*gpu, *columns], limit=24)
    text = "nvidia-smi uses a different definition, and can read far higher for short kernels."
    notes = [Paragraph(text)] if result.scope.capture.is_nvidia else []
    yield Section("Utilization in each named window", [table, *notes])
    operations = Column("operations", "Operations", "count")
    process = Column("pid", "Process")
    if result.processes["pid"].nunique() > 1:
        table = Table(result.processes, [*gpu, process, operations, *busy])
        yield Section("Busy time of each process; processes can overlap", [table])
        gpu = [*gpu, process]
    if len(result.streams) > 1:
        stream = Column("stream", "Stream", missing="none")
        table = Table(
            _convert_ids_to_objects(result.streams), [*gpu, stream, operations, *busy], limit=10
        )
        yield Section("Busy time of each stream; streams can overlap", [table])
    if not brief or _compute_overlap_share(result) >= MIN_FINDING_SHARE:
        yield _build_concurrency_section(result)


def _convert_ids_to_objects(streams: pd.DataFrame) -> pd.DataFrame:
    return streams.astype({"pid": object, "stream": object})


def _build_gpu_blocks(result: Utilization, busy: list[Column]) -> Iterator[Block]:
    if len(result.devices) > 1:
        times = [
            Column(f"{key}_ns", key.replace("_", " ").capitalize(), "time")
            for key in ("compute", "transfer_only", "idle")
        ]
        columns = [Column("device", "GPU"), Column("name", "Name"), *times, *busy]
        identity = [Column("cuda_number", "CUDA number"), Column("bus_address", "Bus address")]
        columns[1:1] = [column for column in identity if result.devices[column.key].notna().any()]
        yield Table(result.devices, columns, limit=64)
    if unused := result.scope.unused_gpus:
        names = ", ".join(f"GPU {gpu} ({name})" for gpu, name in unused.items())
        yield Paragraph(f"Unused, and excluded from averages: {names}.")


def _compute_overlap_share(result: Utilization) -> float:
    """Return the share of time in which two or more GPU operations ran at once."""
    levels = result.concurrency
    return float(levels.loc[levels["operations"] > 1, "time_ns"].sum() / levels["time_ns"].sum())


def _build_concurrency_section(result: Utilization) -> Section:
    levels = result.concurrency
    if levels["operations"].max() <= 1:
        text = "Kernels and transfers ran strictly one after another."
        return Section("No two operations ran at once", [Paragraph(text)])
    columns = [
        Column("operations", "Operations at once", "count"),
        Column("time_ns", "Time", "time"),
    ]
    columns.append(Column("share", "Share of window", "bar"))
    share = _compute_overlap_share(result)
    return Section(
        f"Two or more operations ran at once for {format_share(share)} of the window",
        [Table(levels, [*build_gpu_columns(result.scope), *columns], limit=24)],
    )


def build_kernel_sections(result: Utilization) -> Iterator[Section]:
    if result.kernels.empty:
        return
    kernels = result.kernels.groupby("name", as_index=False)[
        ["count", "total_ns", "added_ns"]
    ].sum()
    kernels, time_columns = rank_kernels(kernels, result.warnings, "Sum of durations")
    total_ns = kernels["total_ns"].sum()
    columns = [Column("name", "Kernel", "kernel"), Column("count", "Launches", "count")]
    text = (
        f"The durations of {pluralize(kernels['count'].sum(), 'launch', 'launches')} sum to "
        f"{format_time(total_ns)}."
    )
    compute_ns = result.devices["compute_ns"].sum()
    if total_ns > compute_ns and format_time(total_ns) != format_time(compute_ns):
        text += f" Some overlap, so this is more than the {format_time(compute_ns)} of compute."
    table = Table(kernels, [*columns, *time_columns], limit=10)
    yield Section("The kernels that took the most time", [Paragraph(text), table])


def list_unavailable_topics(result: Utilization) -> dict[str, str]:
    """Map "SM activity" to recording advice if it was not sampled; else return {}."""
    if result.devices["sm_active"].notna().any():
        return {}
    capture = result.scope.capture
    return {
        "SM activity": "Busy means that something ran, even on one SM. "
        + capture.select_advice(f"To sample SM activity: {capture.with_sm_samples}")
    }


def build_report_part(result: Utilization) -> ReportPart:
    return ReportPart(
        build_json(result),
        list(build_sections(result, brief=True)),
        METHOD,
        list_unavailable_topics(result),
    )
