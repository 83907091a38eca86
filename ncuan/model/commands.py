"""The commands that collect what an analysis needs.

Most write the raw page as CSV: it is in base units, holds the passes and the device, and is read
without NVIDIA's software.
"""

import re
import shlex
from collections.abc import Sequence

from ncuan.model import counters

PROGRAM = "./your-program"
OVERHEAD_METRICS = (counters.ELAPSED_MAX, counters.ACTIVE_MAX, counters.DURATION)
MORE_REPORT = "more.ncu-rep"
OPTIONAL_METRICS = (
    # The suffixes exclude the `_realtime` duplicate of each tensor path on Blackwell.
    r"regex:^((sm__ops_path_tensor_.*([0-9]|_on|_off)|smsp__sass_thread_inst_executed_op_f...2_pred_on)"
    rf"\.sum(\.peak_sustained)?|{counters.DRAM_BYTES}|{counters.DRAM_PEAK_PER_CYCLE}"
    rf"|{counters.DRAM_CLOCK}|{counters.DURATION})$"
)
"""Tensor paths, packed FP32 instructions and DRAM. Not every GPU has them, so a regex selects them.

It includes the duration, so that it matches something on any GPU.
"""


def build_overhead_command() -> str:
    """Return the command that collects both cycle maxima and the duration in one pass."""
    return _build_csv_command("overhead.csv", OVERHEAD_METRICS, ["--cache-control", "none"])


def build_throughput_command(kernels: Sequence[str] = ()) -> str:
    """Return the command that collects operations, bytes and peaks, for `kernels` only if given."""
    metrics = [
        *(
            counters.get_instruction_metric(letter + operation)
            for letter in counters.OPCODE_LETTERS.values()
            for operation in ("add", "mul", "fma")
        ),
        *map(counters.get_fma_peak_metric, counters.OPCODE_LETTERS),
        counters.SM_CLOCK,
        *OVERHEAD_METRICS,
        OPTIONAL_METRICS,
    ]
    return _build_csv_command("throughput.csv", metrics, _build_kernel_filter(kernels))


def build_diagnosis_command(
    sections: Sequence[str], metrics: Sequence[str], kernels: Sequence[str], clock_control: str
) -> str:
    """Return the command that collects `sections`, and those of `metrics` that the GPU has.

    It writes a report, since only a report has source lines.
    """
    options = [argument for section in sections for argument in ("--section", section)]
    if metrics:
        options += ["--metrics", f"regex:^({'|'.join([*metrics, counters.DURATION])})$"]
    if clock_control in ("none", "base", "boost"):
        options += ["--clock-control", clock_control]
    return shlex.join(
        ["ncu", "-f", "-o", MORE_REPORT, *options, *_build_kernel_filter(kernels), PROGRAM]
    )


def build_full_command() -> str:
    """Return the command that collects everything that a diagnosis can use."""
    return f"ncu --set full --clock-control none -o kernels {PROGRAM}"


def build_export_command() -> str:
    """Return the command that prints every counter of a report. It needs no GPU."""
    return "ncu --import your-report.ncu-rep --csv --page raw --log-file raw.csv"


def _build_kernel_filter(kernels: Sequence[str]) -> list[str]:
    """Return ncu's `--kernel-name` arguments for `kernels`, or [] for none."""
    # Names come from a profile, so each special character becomes a wildcard.
    names = "|".join(re.sub(r"\W", ".", name, flags=re.ASCII) for name in dict.fromkeys(kernels))
    return ["--kernel-name", f"regex:^({names})$"] if names else []


def build_plain_run_command() -> str:
    """Return the nvprof command that times kernels without collecting metrics."""
    return f"nvprof --print-gpu-summary --csv --log-file plain.csv {PROGRAM}"


def _build_csv_command(output: str, metrics: Sequence[str], options: Sequence[str]) -> str:
    export = ["--csv", "--page", "raw", "--log-file", output]
    collect = ["--clock-control", "none", *options, "--metrics", ",".join(metrics)]
    return shlex.join(["ncu", *export, *collect, PROGRAM])
