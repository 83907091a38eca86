"""The names of the metrics that the analyses read."""

DURATION = "gpu__time_duration.sum"
ELAPSED_MAX = "sm__cycles_elapsed.max"
ACTIVE_MAX = "sm__cycles_active.max"
SMS = ("launch__sm_count", "device__attribute_multiprocessor_count")
PASSES = "profiler__replayer_passes"

# What the details page calls "Elapsed Cycles" and "SM Active Cycles".
DETAILS_ELAPSED = "gpc__cycles_elapsed.max"
DETAILS_ACTIVE = "sm__cycles_active.avg"

SM_CLOCK = "sm__cycles_elapsed.avg.per_second"
DRAM_CLOCK = "dram__cycles_elapsed.avg.per_second"
RATED_CLOCK_KHZ = "device__attribute_clock_rate"
DRAM_BYTES = "dram__bytes.sum"
DRAM_PEAK_PER_CYCLE = "dram__bytes.sum.peak_sustained"

SM_THROUGHPUT = "sm__throughput.avg.pct_of_peak_sustained_elapsed"
MEMORY_THROUGHPUT = "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"

UNNAMED = "(unnamed kernel)"
NVTX_LABEL = "NVTX"

PRECISIONS = ("fp32", "fp64", "fp16", "tensor")
INTEGER = "integer"
"""Integer work on tensor cores. It has a peak of its own, and is excluded from FLOP counts."""
KINDS_OF_WORK = (*PRECISIONS, INTEGER)
PRECISION_NAMES = {
    "fp32": "FP32",
    "fp64": "FP64",
    "fp16": "FP16",
    "tensor": "Tensor",
    INTEGER: "Integer tensor",
}
NO_DRAM_COUNTERS = ("7.2", "8.7", "10.1", "11.0", "12.1")
"""The compute capabilities of GPUs that share the CPU's memory, such as Orin and Thor."""
OPCODE_LETTERS = {"fp32": "f", "fp64": "d", "fp16": "h"}

DESCRIPTIVE = ("device__", "launch__", "profiler__", "nvlink__", "numa__", "c2clink__")
"""Prefixes of what ncu stores with every launch without measuring it."""


def get_work_unit(kind: str) -> str:
    """Return "OP" for integer work, and "FLOP" for any other `kind`."""
    return "OP" if kind == INTEGER else "FLOP"


def get_instruction_metric(opcode: str, unit: str = "smsp") -> str:
    """Return the name of the counter of thread instructions with one opcode, such as `ffma`."""
    return f"{unit}__sass_thread_inst_executed_op_{opcode}_pred_on.sum"


def get_fma_peak_metric(precision: str) -> str:
    """Return the name of the metric for the GPU's peak FMA instructions per cycle."""
    return get_instruction_metric(f"{OPCODE_LETTERS[precision]}fma", "sm") + ".peak_sustained"
