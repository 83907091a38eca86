"""The manual's list of fields and columns, which is read off real results."""

import ast
import dataclasses
import inspect
import tempfile
from itertools import pairwise
from pathlib import Path

import pandas as pd

import ncuan
import nsysan

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
_OPENING = """# The fields and columns of each result

A field is an attribute of the [Python result](python.md) and a key of the [JSON](json.md). One with
columns is a dataframe in Python, and a list of rows in JSON. ᴶ marks what only JSON has, and ᴾ what
only Python has. `python docs/generate.py` writes this page.

| A name that ends in | Is |
|---|---|
| `_ns` | Nanoseconds. `start_ns` and `end_ns` count from the start of the capture |
| `_bytes`, `_cycles`, `_hz`, `count` | A number of those |
| `share`, `utilization`, `coverage` | A fraction of 1 |
| `ratio` | After divided by before |
| `_per_second` | A rate, without a prefix: FLOP/s or bytes/s |

`input` is a file as you gave it, `device` a [GPU's number](utilization.md#definitions), and `name`
or `kernel` a full name. The [glossary](glossary.md) and each command's page define the other words.
Every result also has [`warnings` and `findings`](json.md#json)."""
_ON_EVERY_RESULT = {
    *("format_version", "nsysan_version", "analysis", "inputs", "verdict", "method"),
    *("warnings", "findings", "window"),
}
_DESCRIPTIONS = {
    "healthy": "Whether the review finds the program healthy.",
    "nsysan report: plan": "The changes in order, each with the `untraced` step after all so far, "
    "and the index of its `finding`.",
    "unjudged": "The largest kind of work that is not known to run well, or null.",
    "nsysan report: mean_step_ns": "The mean step under the profiler.",
    "untraced_before": "The mean step without a profiler, as estimated.",
    "nsysan what-if: untraced": "The same after the changes.",
    "nsysan report: devices": "As in `nsysan utilization`.",
    "kernel_classes": "Kernel time by [class](breakdown.md#kernel-classes).",
    "kernel_causes": "With `--counters`: `settled`, the share of kernel time with a known cause, "
    "and `kernels` with `name`, `cause`, `count`, `kernel_ns`, `mended_ns` and `share`, for a mean "
    "step if `per_step` is true.",
    "steps": "One row per step.",
    "step_count": "How many steps count. Null where nothing repeats.",
    "step_ns": "The mean step, outliers included. In `nsysan steps` this key is the median.",
    "before_step_ns": "The mean step, as measured.",
    "after_step_ns": "The mean step, as predicted.",
    "step_times": "Each step's time, for the chart.",
    "unused_devices": "GPUs that did no work.",
    "minor_devices": "GPUs that did almost no work.",
    "streams": "Busy time per stream.",
    "processes": "Busy time per process.",
    "streams_over_time": "Per stream and bin, the shares spent on compute and on transfers only.",
    "gap_sizes": "Idle time by the length of the gap.",
    "longest_gaps": "With the GPU operations `before` and `after` each.",
    "causes": "Idle time per GPU and cause.",
    "idle_causes": "Idle time per GPU and cause, with `explain_idle`.",
    "same_thread": "Whether `--same-thread` was given.",
    "model": "The FLOPs of all operators whose shapes give them.",
    "api_calls": "Per CUDA function.",
    "os_calls": "Per OS function.",
    "totals": "Over all launches.",
    "flops": "Operations of the matched kernels, by precision.",
    "dram_bytes": "DRAM traffic of the matched kernels.",
    "flops_per_active_second": "Over the time in which a matched kernel ran.",
    "dram_bytes_per_active_second": "Over the time in which a matched kernel ran.",
    "flops_per_window_second": "Over the window, idle time included.",
    "dram_bytes_per_window_second": "Over the window, idle time included.",
    "kernels": "One row per kernel.",
    "launches": "One row per launch.",
    "ncu_command": "The command that records counters for the largest kernels.",
    "collect_command": "The command that records the counters that are missing.",
    "output": "The file that was written.",
    "nsysan ranks: ranks": "A row per rank. Times are in its own window.",
    "late_rank": "The straggler in the steady steps, or null.",
    "lateness": "The `pattern` is `always`, `sometimes`, `moving`, `unsure` or `none`. Null "
    "where too few steps are shared.",
    "clock_error_ns": "The residual clock error after alignment, for the worst rank.",
    "collectives": "A row per collective that was matched. Times are means over its ranks.",
    "collective_types": "Their sums, by operation and group size.",
    "rank_collectives": "Their sums, by rank and operation.",
    "shared_clock": "Whether the ranks are drawn on one clock.",
    "step": "What one step is. Null if whole windows are compared.",
    "wall_time": "Its verdict. `variation` is the relative standard deviation between runs.",
    "gpu_time": "Its verdict. `runs_needed` per side would decide an inconclusive one.",
    "runs": "One row per run.",
    "name": "The history's name.",
    "nsysan history add: commit": "The commit that the runs were added to.",
    "histories": "One row per history.",
    "overhead": "The result of `ncuan overhead`, or null.",
    "throughput": "The result of `ncuan throughput` for each file, or null.",
    "collection": "How the counters of each file were recorded.",
    "units": "The unit of each metric.",
    "only_before": "Kernels that only the first file has.",
    "only_after": "Kernels that only the second file has.",
}
"""For the keys that have no docstring in the code."""


def _compute_results(directory):
    """A real result of each kind, by its heading and its page."""
    train, idle, flops, events = (
        nsysan.load(FIXTURES / "nsys" / f"{name}.sqlite.xz")
        for name in ("train_base_1", "idle", "flops", "events")
    )
    before, after = nsysan.samples(directory)
    trace, db = nsysan.load(FIXTURES / "kineto/leak.json.gz"), directory / "history"
    counters, kernels = (
        ncuan.load(FIXTURES / "ncu" / name) for name in ("flops.raw.csv", "kernels.raw.csv.xz")
    )
    return {
        ("nsysan report", "report"): nsysan.review(before),
        ("nsysan steps", "steps"): nsysan.steps(train),
        ("nsysan critical-path", "what-if"): nsysan.critical_path(before),
        ("nsysan what-if", "what-if"): nsysan.what_if(before, classes={"matmul": 0.5}),
        ("nsysan utilization", "utilization"): nsysan.utilization(idle),
        ("nsysan idle", "utilization"): nsysan.idle(idle),
        ("nsysan ranges", "breakdown"): nsysan.ranges(train),
        ("nsysan operators", "breakdown"): nsysan.operators(trace),
        ("nsysan summary", "breakdown"): nsysan.summary(idle),
        ("nsysan launches", "launches"): nsysan.launches(idle),
        ("nsysan events", "events"): nsysan.events(events),
        ("nsysan memory", "breakdown"): nsysan.memory(trace),
        ("nsysan throughput", "throughput"): nsysan.throughput(flops, counters),
        ("nsysan serving", "serving"): nsysan.serving(
            nsysan.load(FIXTURES / "nsys/engine.sqlite.xz")
        ),
        ("nsysan ranks", "ranks"): nsysan.ranks(FIXTURES / "ranks", jobs=1),
        ("nsysan timeline", "breakdown"): nsysan.timeline(idle, directory / "timeline.json"),
        ("nsysan compare", "compare"): nsysan.compare(before, after),
        ("nsysan history add", "ci"): nsysan.history.add("a", [before], "1", db),
        ("nsysan history show", "ci"): nsysan.history.show("a", db),
        ("nsysan history list and remove", "ci"): nsysan.history.list(db),
        ("ncuan report", "counters"): ncuan.review(counters),
        ("ncuan diagnose", "diagnose"): ncuan.diagnose(kernels),
        ("ncuan throughput", "throughput"): ncuan.throughput(counters),
        ("ncuan overhead", "launches"): ncuan.overhead(counters),
        ("ncuan metrics", "counters"): ncuan.metrics(counters),
        ("ncuan compare", "counters"): ncuan.compare(kernels, kernels),
    }


def read_field_docstrings(kind):
    """The string below each field of a dataclass, or each member of an enum."""
    body = ast.parse(inspect.getsource(kind)).body[0].body
    return {
        (field.targets[0] if isinstance(field, ast.Assign) else field.target).id: below.value.value
        for field, below in pairwise(body)
        if isinstance(field, ast.AnnAssign | ast.Assign) and isinstance(below, ast.Expr)
    }


def _mark_availability(in_json, in_python):
    return {
        name: f"`{name}`" + ("ᴾ" if name not in in_json else "" if name in in_python else "ᴶ")
        for name in dict.fromkeys([*in_json, *in_python])
    }


def _format_columns(in_json, in_python):
    first = in_json[0] if in_json and isinstance(in_json, list) else in_json
    keys = list(first) if isinstance(first, dict) else []
    columns = list(in_python.columns) if isinstance(in_python, pd.DataFrame) else []
    return ", ".join(_mark_availability(keys or columns, columns or keys).values())


def _format_field_rows(heading, result):
    data = {key: value for key, value in result.to_dict().items() if key not in _ON_EVERY_RESULT}
    fields = [field.name for field in dataclasses.fields(result)]
    in_python = [name for name in fields if isinstance(getattr(result, name), pd.DataFrame)]
    in_python += [key for key in data if hasattr(result, key)]
    docstrings = read_field_docstrings(type(result))
    for name, marked in _mark_availability(data, in_python).items():
        if heading == "nsysan report" and name in nsysan.__all__:
            yield f"| {marked} | The result of `nsysan {name}`, or null. | |"
            continue
        columns = (
            "" if name == "units" else _format_columns(data.get(name), getattr(result, name, None))
        )
        holds = (
            _DESCRIPTIONS.get(f"{heading}: {name}")
            or docstrings.get(name)
            or _DESCRIPTIONS.get(name, "")
        )
        yield f"| {marked} | {' '.join(holds.split())} | {columns} |"


def build_results_page():
    lines = [_OPENING]
    with tempfile.TemporaryDirectory() as directory:
        for (heading, page), result in _compute_results(Path(directory)).items():
            lines += ["", f"## {heading}", "", f"See [its page]({page}.md).", ""]
            lines += [
                "| Field | Description | Columns or keys |",
                "|---|---|---|",
                *_format_field_rows(heading, result),
            ]
    return "\n".join(lines) + "\n"
