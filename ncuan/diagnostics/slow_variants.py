"""Two rules about a slow variant of a kernel: a debug build, and a library's unaligned fallback."""

import re

from ncuan.diagnostics.rule import Advice, Bottleneck, KernelCause, KernelRule
from ncuan.model.launch import ATTAINABLE, Launch, Unit, compute_fraction
from nscommon.units import format_share, pluralize

_MIN_MOVE_SHARE = 0.25
_MIN_SELF_MOVE_SHARE = 0.05
_SLOWDOWNS = (500, 12, 1.5)
"""The maximum, typical and minimum slowdown of a kernel that is not memory-bound."""
_UNAFFECTED_UNITS = (Unit.DRAM, Unit.ATOMIC)
"""Compiler optimization does not change their work."""
_MIN_REMAINING_DRAM_SHARE = 0.25
"""The minimum share of DRAM traffic that remains once variables are in registers."""
_MIN_INTEGER_UTILIZATION = 0.2
_MIN_INTEGER_TO_ISSUE_RATIO = 1.35
"""Moves run on the integer pipe at half rate, so its utilization exceeds that of
instruction issue.
"""


def detect_debug_build(launch: Launch) -> Bottleneck | None:
    """Detect unoptimized code: about half of its instructions are moves, many of a register onto
    itself.
    """
    if not (
        launch["move_share"] >= _MIN_MOVE_SHARE
        and launch["self_move_share"] >= _MIN_SELF_MOVE_SHARE
    ):
        return None
    lasting = {unit: launch.get_utilization(unit) for unit in _UNAFFECTED_UNITS}
    low, expected, high = (
        launch.clamp_prediction(lasting, launch["duration"] / factor)[0] for factor in _SLOWDOWNS
    )
    proof = ("move_share", "self_move_share")
    # A listing omits the functions that the kernel calls, and so their local memory.
    low *= (
        ATTAINABLE
        if launch["counted"] == 1 and launch["local_share"] == 0
        else _MIN_REMAINING_DRAM_SHARE
    )
    ends = (low, min(max(high, expected * 1.5), launch["duration"]))
    return Bottleneck(KernelCause.DEBUG_BUILD, expected, proof, known_range_ns=ends)


def is_debug_build_possible(launch: Launch) -> bool:
    """Return True if an export without opcodes has the pipe utilizations of a debug build, or of
    integer work.
    """
    integer = launch.get_utilization(Unit.INTEGER)
    unseen = bool(launch.find_missing("move_share")) and not launch.library
    threshold = _MIN_INTEGER_UTILIZATION * compute_fraction(launch["blocks"], launch["sms"], 1)
    return unseen and integer >= max(
        _MIN_INTEGER_TO_ISSUE_RATIO * launch.get_utilization(Unit.ISSUE), threshold
    )


def describe_debug_build(launch: Launch, fault: Bottleneck) -> Advice:
    moves, idle = (format_share(launch[signal]) for signal in fault.proof)
    build = launch.select_by_language(
        "Compile without -G (--device-debug; a Debug configuration may add it). For source lines, "
        "-lineinfo is enough.",
        triton="Run without DISABLE_PTXAS_OPT in the environment.",
        numba="Remove debug=True and opt=False from @cuda.jit. For source lines, lineinfo=True is "
        "enough.",
    )
    return (
        f"Moves are {moves} of its instructions, and {idle} copy a register onto itself.",
        f"{build} Then record again, before you tune anything.",
    )


DEBUG_BUILD = KernelRule(
    KernelCause.DEBUG_BUILD,
    "Debug build",
    "is a debug build",
    detect_debug_build,
    describe_debug_build,
)


_FALLBACK = re.compile(r"cutlass\w*_(?:tensorop|wmma)_(\w+)_align(\d+)(?!\d)")
_ELEMENT_BYTES = {r"[de]\d+gemm|f64|^z": 8, r"[su]8|e[45]m[23]": 1, r"f16|(?:^|_)h\d": 2}
_ALIGNED_BYTES = 16
_TUNED_TENSOR_UTILIZATION = 0.75
_NEWER_INSTRUCTION_SPEEDUP = 1.6
"""From Hopper on, aligned kernels use matrix instructions that are faster by this factor."""


def detect_misaligned_shape(launch: Launch) -> Bottleneck | None:
    """Detect a library matmul that runs in a fallback kernel for rows not aligned to 16 bytes.

    The names of CUTLASS kernels, which cuBLAS and cuDNN use too, give the assumed alignment in
    elements. Kernels without tensor cores always assume 1, at no cost.
    """
    if not (name := _FALLBACK.search(launch.kernel)):
        return None
    size = next((n for pattern, n in _ELEMENT_BYTES.items() if re.search(pattern, name[1])), 4)
    if size == 8 or size * int(name[2]) >= _ALIGNED_BYTES:
        return None
    newer = _NEWER_INSTRUCTION_SPEEDUP if launch.has_newer_matrix_instructions else 1
    tensor = launch["tensor"] / 100 / newer
    loads = {Unit.TENSOR: tensor, Unit.DRAM: launch.get_utilization(Unit.DRAM)}
    predicted_ns, limit = launch.clamp_prediction(
        loads, launch["duration"] * tensor / _TUNED_TENSOR_UTILIZATION
    )
    figures = {"alignment": int(name[2]), "multiple": _ALIGNED_BYTES // size}
    return Bottleneck(KernelCause.MISALIGNED_SHAPE, predicted_ns, ("tensor",), figures, limit)


def describe_misaligned_shape(launch: Launch, fault: Bottleneck) -> Advice:
    alignment, multiple = (int(fault.details[key]) for key in ("alignment", "multiple"))
    return (
        f"The library chose a kernel that loads {pluralize(alignment, 'element')} at a time, as it "
        f"must when a dimension or an offset is not a multiple of {multiple}.",
        f"Pad that dimension to a multiple of {multiple}, preferably of 64, where the tensor is "
        "created. In a language model it is often the vocabulary.",
    )


MISALIGNED_SHAPE = KernelRule(
    KernelCause.MISALIGNED_SHAPE,
    "Misaligned shape",
    "runs a matmul with a misaligned shape",
    detect_misaligned_shape,
    describe_misaligned_shape,
)
