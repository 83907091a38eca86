"""Builders of small ncu inputs."""

import csv
import io
import lzma

from ncuan.model.counters import get_fma_peak_metric
from ncuan.model.signals import load_signal_definitions
from tests.resources import FIXTURES

NCU = FIXTURES / "ncu"
DURATION = "gpu__time_duration.sum"
ELAPSED = "sm__cycles_elapsed.max"
ACTIVE = "sm__cycles_active.max"
DETAILS_HEADER = [
    *("ID", "Process ID", "Process Name", "Host Name", "Kernel Name", "Context", "Stream"),
    *("Block Size", "Grid Size", "Device", "CC", "Section Name", "Metric Name", "Metric Unit"),
    "Metric Value",
]


def make_launch(metrics, name="work(float *)", grid=1, stream=7, cc="9.0"):
    """`metrics` maps `name [unit]`, or `section / label [unit]`, to the printed value."""
    return {"metrics": metrics, "name": name, "grid": grid, "stream": stream, "cc": cc}


def make_cycles_launch(elapsed, active, duration_ns=None, **facts):
    timed = {} if duration_ns is None else {f"{DURATION} [ns]": duration_ns}
    return make_launch(
        {f"{ELAPSED} [cycle]": elapsed, f"{ACTIVE} [cycle]": active, **timed}, **facts
    )


def make_signals_launch(name="work(float *)", grid=100_000, cc="9.0", **values):
    """A launch of 1 ms on 132 SMs, whose counters are given by the names of their signals."""
    values = {"duration": 1_000_000, "sms": 132} | values
    metrics = {
        load_signal_definitions()[signal].metrics[0]: value for signal, value in values.items()
    }
    metrics[f"{DURATION} [ns]"] = metrics.pop(DURATION)
    return make_launch(metrics, name, grid, cc=cc)


def make_misaligned_matmul(kind="tensorop_bf16_s1688gemm_bf16_128x64_nn_align1"):
    name = f"void cutlass::Kernel2<cutlass_75_{kind}>(T1::Params)"
    return make_signals_launch(name, sm=26, memory=76, l1=76, tensor=26, dram=5)


def make_instruction_metrics(suffix="", **counts):
    return {
        f"smsp__sass_thread_inst_executed_op_{opcode}_pred_on.sum{suffix}": count
        for opcode, count in counts.items()
    }


def format_details_csv(*launches):
    """The details page as CSV."""
    rows = [DETAILS_HEADER]
    for index, each in enumerate(launches):
        for header, value in each["metrics"].items():
            name, _, unit = header.removesuffix("]").partition(" [")
            section, _, label = name.rpartition(" / ")
            rows.append(
                [
                    *(index, 41, "private-program", "private-host", each["name"], 1),
                    *(each["stream"], "(32, 1, 1)", f"({each['grid']}, 1, 1)", 0, each["cc"]),
                    *(section or "Command line profiler metrics", label, unit, value),
                ]
            )
    return format_csv(rows, quoting=csv.QUOTE_ALL)


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def load_diagnosis_columns(name, without=()):
    """A bundled raw page, cut down to the metrics that a diagnosis reads."""
    rows = list(csv.reader(lzma.decompress((NCU / name).read_bytes()).decode().splitlines()))
    rows = rows[next(at for at, row in enumerate(rows) if row[:1] == ["ID"]) :]
    read = {
        part
        for signal, definition in load_signal_definitions().items()
        if signal not in without
        for metric in definition.metrics
        for part in metric.split(" + ")
    }
    read |= {get_fma_peak_metric("fp32"), get_fma_peak_metric("fp64")}
    indices = [at for at, header in enumerate(rows[0]) if header in read or header[0].isupper()]
    return format_csv([[row[at] for at in indices] for row in rows], quoting=csv.QUOTE_ALL)


def get_metric_values(profile):
    """{(launch, metric): value}."""
    metrics = profile.metrics
    return dict(
        zip(zip(metrics["launch"], metrics["name"], strict=True), metrics["value"], strict=True)
    )


def get_warning_codes(result):
    """The warning codes of a result or of its JSON."""
    data = result if isinstance(result, dict) else result.to_dict()
    return [warning["code"] for warning in data["warnings"]]


def find_warning(result, code):
    return next(each for each in result.warnings if each.code == code)
