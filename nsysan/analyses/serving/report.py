"""`nsysan.serving` and its document."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import PurePath

import pandas as pd

from nscommon.document import (
    Block,
    Column,
    Document,
    KeyMetric,
    Paragraph,
    Plot,
    Section,
    Segment,
    Series,
    StackedBar,
    Table,
)
from nscommon.errors import UsageError
from nscommon.output import StrPath
from nscommon.profile import Profile
from nscommon.result import build_document
from nscommon.units import (
    choose_time_unit,
    format_estimate,
    format_quantity,
    format_share,
    format_time,
    pluralize,
)
from nsysan.analyses.documents import ReportPart, build_time_columns, create_document
from nsysan.analyses.runner import (
    MIN_FINDING_SHARE,
    public,
)
from nsysan.analyses.serving.analysis import (
    SERVING,
    WAITING,
    Serving,
    add_serving_findings,
    combine_profiles,
    measure_serving_rank,
)
from nsysan.analyses.step_charts import build_timeline_sections
from nsysan.distributed.tasks import map_profiles
from nsysan.importers import load
from nsysan.importers.discovery import find_profiles
from nsysan.model.serving.labels import Phase
from nsysan.model.steps.detection import open_view
from nsysan.model.windows import check_window

METHOD = (
    "An iteration is one forward pass. The engine's ranges state its phase; without them it ends "
    "where the host reads the sampled tokens, and a prefill is recognized by its kernels. It "
    "includes the work launched before the next iteration began, and is timed from the end of the "
    "previous one.",
    "A decode reads all weights and the KV cache once. Its limit is the time that those bytes take "
    "at the memory's peak, which no kernel quite reaches.",
)
_ENGINES: Mapping[str | None, str] = {"vllm": "vLLM", "sglang": "SGLang"}
_PHASES = {
    "prefill": ("Prefill", "prefill"),
    "decode": ("Decode", "decode"),
    "mixed": ("Mixed", "mixed"),
    "warm_up": ("Warm-up", "startup"),
    "partial": ("Partial", "unknown"),
    "waiting": ("Between requests", "idle"),
}
_PARTS = {
    "products": ("Matmuls", "matmul"),
    "attention": ("Attention", "attention"),
    "sampling": ("Sampling", "reduction"),
    "communication": ("Communication", "communication"),
    "other_kernels": ("Other kernels and copies", "elementwise"),
    "graphs": ("Graphs, kernels hidden", "other"),
    "idle": ("GPU idle", "idle"),
}
_HOST_PHASES = {
    "scheduling": "Scheduling",
    "inputs": "Preparing the inputs",
    "model": "Launching the model",
    "sampling": "Launching the sampler",
    "outputs": "Handling the outputs",
    "other": "Other",
}
_NOUNS = {"prefill": "prefill", "decode": "decode", "mixed": "mixed iteration"}
_USES = {"none": "no graph", "whole": "one whole graph", "piecewise": "piecewise graphs"}
_MIN_TAIL_SAMPLES = 5
_MIN_WAITING_SHARE = 0.1
_MIN_LOG_SCALE_RATIO = 20
"""The axis is logarithmic where the slowest iteration takes this many times the fastest."""


@public
def serving(
    profile: StrPath | Sequence[StrPath] | Profile,
    window: str = "api",
    device: int | None = None,
    *,
    model_bytes: int | None = None,
    details: bool = True,
) -> Serving:
    """Split a server's time into prefill and decode, and compare a decode with the bandwidth.

    `profile` may be the files or the directory of tensor-parallel ranks. They are read in new
    processes, so a script must then call this under `if __name__ == "__main__"`. `model_bytes` is
    the size of the weights that a decode reads, on all ranks together.
    Without `details`, the page has no timeline, and the call is faster.
    """
    check_window(window)
    if model_bytes is not None and model_bytes <= 0:
        raise UsageError("model_bytes", f"cannot be {model_bytes}", "Give the size in bytes.")
    if not isinstance(profile, Profile):
        paths = find_profiles([profile] if isinstance(profile, str | os.PathLike) else profile)
        if len(paths) != 1:
            result = combine_profiles(
                map_profiles(partial(measure_serving_rank, window, device, details), paths)
            )
            return add_serving_findings(
                open_view(load(result.scope.path), window, device), result, model_bytes
            )
        profile = load(paths[0])
    profile.preload(*SERVING.needs)
    view = open_view(profile, window, device)
    return add_serving_findings(view, SERVING.run(view, details=details), model_bytes)


@build_document.register
def describe_serving(result: Serving) -> Document:
    document = create_document(
        result.scope,
        build_json(result),
        analysis="serving",
        title="Serving",
        verdict=format_summary(result),
        warnings=result.warnings,
        key_metrics=list(build_key_metrics(result)),
        overview=list(build_overview(result)),
        findings=result.findings,
        sections=[
            *build_sections(result),
            *_build_iteration_sections(result),
            *_build_rank_sections(result),
            _build_iteration_table_section(result),
        ],
        unavailable=dict(list_unavailable_topics(result)),
        main_chart_type=Plot,
        method=METHOD,
        table=result.iterations,
    )
    engine = {"Engine": _ENGINES[result.engine]} if result.engine else {}
    inputs = list(dict.fromkeys(result.ranks["input"]))
    return replace(document, inputs=inputs, context={**document.context, **engine})


def build_json(result: Serving) -> dict[str, object]:
    return {
        "engine": result.engine,
        "labelled": result.labelled,
        "recomputes": result.recomputes,
        "iterations": result.iterations,
        "phases": result.phases,
        "decode": result.decode,
        "decode_ns": result.decode_ns,
        "decode_tail_ns": result.decode_tail_ns,
        "prefill_tokens_per_second": result.prefill_tokens_per_second,
        "hold_ups": result.hold_ups,
        "parts": result.parts,
        "host_phases": result.host_phases,
        "graphs": result.graphs,
        "overlapped": result.overlapped,
        "bandwidth": asdict(result.bandwidth),
        "ranks": result.ranks,
        "untraced": result.untraced,
        "step_iterations": result.step_iterations,
    }


def format_summary(result: Serving) -> str:
    sentences = [format_decode_summary(result), format_prefill_summary(result)]
    if (
        share := result.phases["share"][result.phases["phase"] == WAITING].sum()
    ) >= _MIN_WAITING_SHARE:
        sentences.append(f"{format_share(share)} of the time lies between requests.")
    return " ".join(filter(None, sentences))


def format_decode_summary(result: Serving) -> str:
    """Return a sentence on the median decode time, or "" if there is no decode."""
    if result.decode_ns is None:
        return ""
    requests = result.decode["requests"].dropna()
    batch = f" of {pluralize(int(requests.max()), 'request')}" if len(requests) else ""
    if requests.nunique() > 1:
        batch = f" of {requests.min():,} to {requests.max():,} requests"
    sentence = f"A decode{batch} takes {format_time(result.decode_ns)}"
    if result.recomputes:
        return sentence + ", because it recomputes the whole sequence."
    if result.bandwidth.share:
        read = "weights and the KV cache" if result.bandwidth.cache_bytes else "weights"
        sentence += f"; reading the {read} needs {format_time(result.bandwidth.limit_ns)}"
    return sentence + "."


def format_prefill_summary(result: Serving) -> str:
    """Return a sentence on prefill and mixed iterations, or "" if there are none."""
    phases = result.phases.set_index("phase")
    prompts = phases[phases.index.isin([Phase.PREFILL, Phase.MIXED])]
    if prompts.empty:
        return ""
    subject = " and ".join(
        pluralize(n, _NOUNS[str(phase)]) for phase, n in prompts["count"].items()
    )
    takes = "takes" if prompts["count"].sum() == 1 else "take"
    if result.decode_ns is None:
        total = format_time(prompts["total_ns"].sum())
        return f"{subject} {takes} {total}. There is no decode-only iteration."
    sentence = f"{subject} {takes} {format_share(prompts['share'].sum())} of the time"
    if len(gaps := result.hold_ups["gap_ns"]):
        sentence += f", and running requests then wait up to {format_time(gaps.max())} for a token"
    return sentence + "."


def build_key_metrics(result: Serving) -> Iterator[KeyMetric]:
    if result.decode_ns is not None:
        count = int(result.phases.set_index("phase")["count"].get(Phase.DECODE, 1))
        basis = f"the median of {count:,}" if count > 1 else "the only one"
        if count >= _MIN_TAIL_SAMPLES:
            basis += f"; 99% take up to {format_time(result.decode_tail_ns)}"
        yield KeyMetric("Decode", format_time(result.decode_ns), basis)
    if rate := result.prefill_tokens_per_second:
        max_tokens = result.iterations["tokens"][result.iterations["phase"] != Phase.DECODE].max()
        yield KeyMetric(
            "Prefill", f"{rate:,.0f} tokens/s", f"with up to {max_tokens:,} tokens at once"
        )
    limit = result.bandwidth
    if limit.share and not result.recomputes:
        peak = format_quantity(limit.peak_bytes_per_second, "B/s")
        yield KeyMetric("Bandwidth", format_share(limit.share), f"of {peak}, over a whole decode")


def build_overview(result: Serving) -> Iterator[Block]:
    if len(result.phases) > 1:
        whole = f"{pluralize(len(result.iterations), 'iteration')}"
        yield _build_bar(whole, result.phases["phase"], result.phases["total_ns"], _PHASES)
    what = "decode" if result.decode_ns is not None else "iteration"
    yield _build_bar(
        f"The {'mean ' if len(result.iterations) > 1 else ''}{what}",
        result.parts["part"],
        result.parts["time_ns"],
        _PARTS,
    )
    yield Paragraph(
        " ".join(filter(None, (_format_graph_use(result), _format_bandwidth_limit(result))))
    )
    if result.findings and result.untraced:
        count = round(result.step_iterations)
        step = "the mean iteration" if count == 1 else f"a step of {count:,} iterations"
        best_ns = min((f.untraced or result.untraced).expected_ns for f in result.findings)
        gain = 1 - best_ns / max(result.untraced.expected_ns, 1)
        gain_note = f" They gain up to about {gain:.0%}." if gain >= MIN_FINDING_SHARE else ""
        yield Paragraph(
            f"Predictions are for {step}, which takes {format_estimate(result.untraced)} without "
            f"the profiler.{gain_note}"
        )


def _build_bar(
    label: str,
    keys: "pd.Series[str]",
    time_ns: "pd.Series[int]",
    styles: Mapping[str, tuple[str, str]],
) -> StackedBar:
    """Build a bar of the non-zero times; `styles` maps a key to (label, category)."""
    pairs = zip(keys, time_ns, strict=True)
    return StackedBar(
        label, [Segment(styles[key][0], ns, styles[key][1]) for key, ns in pairs if ns]
    )


def _format_graph_use(result: Serving) -> str:
    """Describe each phase's use of CUDA graphs, and whether scheduling is overlapped."""
    by_use: dict[str, list[str]] = {}
    for phase, rows in result.graphs.groupby("phase"):
        uses = [
            _USES[row["use"]] + (f" ({row['count']:,})" if len(rows) > 1 else "")
            for row in rows.to_dict("records")
        ]
        by_use.setdefault(" or ".join(uses), []).append(_NOUNS[str(phase)])
    sentences = [f"A {' or '.join(nouns)} runs {use}." for use, nouns in by_use.items()]
    if not (result.graphs["use"] != "none").any():
        sentences = ["No iteration runs a CUDA graph."]
    if result.overlapped is not None:
        sentences.append(
            "The host prepares the next decode without waiting for the tokens."
            if result.overlapped
            else "The host prepares a decode only when it has the tokens of the one before."
        )
    return " ".join(sentences)


def _format_bandwidth_limit(result: Serving) -> str:
    """Describe the bytes that a decode reads; return "" if unknown or not applicable."""
    limit = result.bandwidth
    if not limit.weight_bytes or not limit.decode_ns or result.recomputes:
        return ""
    sentence = f"A decode reads {format_quantity(limit.weight_bytes, 'B')} of weights"
    if limit.cache_bytes:
        sentence += f" and {format_quantity(limit.cache_bytes, 'B')} of KV cache"
    sentence += " on each GPU" if result.rank_count > 1 else ""
    sentence += ", as you stated." if limit.stated else ", by the recorded shapes."
    if limit.product_share:
        sentence += f" Its matmuls read them at {format_share(limit.product_share)} of the peak."
    if limit.cache_bytes is None:
        sentence += " The KV cache is not counted."
    return sentence


def build_sections(result: Serving) -> Iterator[Section]:
    if len(result.iterations) > 1:
        rows = result.phases.assign(phase=[_PHASES[phase][0] for phase in result.phases["phase"]])
        columns = [Column("phase", "Phase"), Column("count", "Count", "count")]
        columns += [
            *build_time_columns(median_ns="Median", total_ns="Total"),
            Column("share", "Share", "bar"),
        ]
        blocks: list[Block] = [_build_iteration_plot(result.iterations), Table(rows, columns)]
        if len(gaps := result.hold_ups["gap_ns"]):
            held = (
                f"Prefills stalled the running requests {len(gaps):,} times. The next token then "
                f"took a median of {format_time(gaps.median())}"
                if len(gaps) > 1
                else f"A prefill stalled the running requests once, for {format_time(gaps.max())}"
            )
            usual = f"; a decode takes {format_time(result.decode_ns)}" if result.decode_ns else ""
            blocks.append(Paragraph(f"{held}{usual}."))
        yield Section("The iterations over time", blocks)
    if len(result.decode):
        columns = [Column("requests", "Requests", "count"), Column("count", "Decodes", "count")]
        columns += build_time_columns(median_ns="Median", tail_ns="99th percentile")
        columns.append(Column("tokens_per_second", "Tokens per second", "count"))
        blocks = [_build_decode_plot(result)] if result.decode["requests"].count() > 1 else []
        yield Section("Decode time by requests", [*blocks, Table(result.decode, columns)])
    if len(result.host_phases):
        rows = result.host_phases.assign(phase=result.host_phases["phase"].map(_HOST_PHASES))
        columns = [
            Column("phase", "Phase"),
            *build_time_columns(host_ns="Host time", idle_ns="GPU idle meanwhile"),
        ]
        note = Paragraph("Waits for the GPU are left out. Python stacks slow the host.")
        what = "a decode" if result.decode_ns is not None else "an iteration"
        yield Section(f"The host's work for {what}", [Table(rows, columns), note])


def _build_iteration_plot(iterations: pd.DataFrame) -> Plot:
    (unit, size), (x_unit, x_size) = map(
        choose_time_unit, (iterations["duration_ns"].median(), iterations["start_ns"].max())
    )
    series = [
        Series(label, list(rows["start_ns"] / x_size), list(rows["duration_ns"] / size), category=c)
        for phase, (label, c) in _PHASES.items()
        if len(rows := iterations[iterations["phase"] == phase])
    ]
    spread = (
        iterations["duration_ns"].max() > _MIN_LOG_SCALE_RATIO * iterations["duration_ns"].min() > 0
    )
    description = "The time of each iteration, by its start and its phase."
    axes = f"Start ({x_unit})", f"Iteration ({unit})"
    return Plot(description, *axes, series, log_y=bool(spread), is_compact=True)


def _build_decode_plot(result: Serving) -> Plot:
    rows, (unit, size) = result.decode.dropna(), choose_time_unit(result.decode_ns or 0)
    requests = list(rows["requests"].astype(float))
    series = [
        Series("Median", requests, list(rows["median_ns"] / size), "line_and_points", "decode"),
        Series("99th percentile", requests, list(rows["tail_ns"] / size), "rings", "outlier"),
    ]
    if result.bandwidth.share and result.bandwidth.limit_ns:
        limit = [result.bandwidth.limit_ns / size] * len(requests)
        series.append(Series("Bandwidth limit", requests, limit, "dashed", "reference"))
    description = "The time of a decode against the number of its requests."
    ticks = (
        {n: f"{n:,.0f}" for n in requests} if len(requests) <= _MIN_LOG_SCALE_RATIO / 4 else None
    )
    return Plot(description, "Requests", f"Decode ({unit})", series, x_ticks=ticks, is_compact=True)


def _build_iteration_sections(result: Serving) -> Iterator[Section]:
    """Yield a timeline section for each iteration in `result.step_events`."""
    for step, section in zip(
        result.step_events,
        build_timeline_sections(result.step_events, [result.scope.path]),
        strict=True,
    ):
        noun = _NOUNS[result.iterations["phase"][step.index or 0]]
        heading = f"One {noun}: iteration {step.index}, {format_time(step.duration_ns)}"
        yield replace(section, heading=heading)


def _build_rank_sections(result: Serving) -> Iterator[Section]:
    if len(ranks := result.ranks) > 1:
        rows = ranks.assign(
            input=[PurePath(path).name for path in ranks["input"]],
            shown=ranks["shown"].map({True: "shown above", False: ""}),
        )
        columns = [Column("input", "File", "name"), Column("rank", "Rank", "count")]
        columns += build_time_columns(
            mean_ns="Mean decode", communication_ns="Communication", idle_ns="Idle"
        )
        note = Paragraph(
            "Ranks wait for one another in their collectives. The one that spends least time "
            "there is the bottleneck, and this page shows it."
        )
        yield Section("The ranks", [Table(rows, [*columns, Column("shown", "")]), note])


def _build_iteration_table_section(result: Serving) -> Section:
    columns = [Column("index", "Iteration"), Column("phase", "Phase")]
    columns += [Column("requests", "Requests", "count"), Column("tokens", "Tokens", "count")]
    columns += build_time_columns(duration_ns="Time", busy_ns="GPU work")
    columns.append(Column("graph_launches", "Graphs", "count"))
    return Section("Each iteration", [Table(result.iterations, columns, 20)])


def list_unavailable_topics(result: Serving) -> Iterator[tuple[str, str]]:
    """Yield (topic, reason) for each result that the profile lacks the data for."""
    limit = result.bandwidth
    if limit.decode_ns and not limit.weight_bytes:
        yield (
            "The bandwidth limit",
            "No recorded shapes give the size of the weights. State it: "
            "nsysan serving PROFILE --model-size 16GB",
        )
    elif limit.decode_ns and not limit.peak_bytes_per_second:
        yield "The bandwidth limit", "The bandwidth of this GPU's memory is not known."
    takes_prompts = result.phases["phase"].isin([Phase.PREFILL, Phase.MIXED]).any()
    if takes_prompts and not result.prefill_tokens_per_second:
        yield (
            "Prefill tokens per second",
            "These ranges have no token counts. Newer versions of the engine record them."
            if result.labelled
            else f"Token counts need shapes. Record with: {result.scope.capture.with_operators}",
        )
    if result.engine and result.host_phases.empty:
        yield "The host's phases", "Record with the engine's PyTorch profiler, with Python stacks."


def build_report_part(result: Serving) -> ReportPart:
    opening = Section("Prefill and decode", list(build_overview(result)))
    measured = {
        k: v for k, v in build_json(result).items() if k not in ("untraced", "step_iterations")
    }
    return ReportPart(
        measured, [opening, *build_sections(result)], METHOD, dict(list_unavailable_topics(result))
    )
