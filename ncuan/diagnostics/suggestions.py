"""Structural optimizations for a kernel without wasted work, from its instruction mix and traffic.

The counters cannot predict their gain. Each `suggest_*` function returns the evidence and the fix,
or None if it does not apply. A comparison with an unmeasured signal (NaN) is false, so `not x < y`
means "x is at least y, or unknown".
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from ncuan.diagnostics.rule import Advice
from ncuan.model.code import Language
from ncuan.model.launch import (
    ATTAINABLE,
    MEMORY_PATH,
    SATURATED,
    WARP_THREADS,
    Launch,
    Unit,
    compute_ratio,
    find_limiting_unit,
)
from nscommon.kernels import Library, find_kernel_class
from nscommon.kernels.classification import LAYOUT_CONVERSION, TENSOR_CORE_CLASSES
from nscommon.units import format_share, format_significant, pluralize

_MIN_NOTABLE_SHARE = 0.02
"""The instruction share from which barriers, shuffles or matrix instructions matter."""
_MIN_FMA_SHARE = 0.15
"""The FMA share from which a kernel is treated as a matmul or a stencil."""
_MIN_LOADS_PER_FMA = 0.45
"""In 4-byte values. A 4 × 4 register tile loads 0.5 per FMA, and an 8 × 8 tile 0.25."""
_MIN_L1_TO_DRAM_RATIO = 1.2
"""A ratio of utilizations. A kernel that reads each byte once has about 0.3."""
_FULL_UTILIZATION = 0.8
"""From this utilization, more loads in flight gain nothing."""
_MIN_BUSY_UTILIZATION = 0.3
"""Below this utilization, reducing a unit's work gains little."""
_MIN_DOMINANT_SHARE = 0.4
"""The share from which one kind of instruction dominates a kernel."""
_MIN_READ_TO_WRITE_RATIO = 1.5
"""From this ratio of DRAM reads to writes, the reads can be several passes over the input."""
_MIN_READ_TO_FOOTPRINT_RATIO = 1.25
"""From this ratio of DRAM reads to allocated memory, some data was certainly read twice."""
_MAX_SINGLE_ELEMENT_LOADS, _MAX_SINGLE_ELEMENT_BYTES, _MAX_SINGLE_ELEMENT_INSTRUCTIONS = (
    2.5,
    12,
    150,
)
"""Limits for a thread that handles one element: two inputs, an output, and a reduction tree."""
_MAX_SHORT_THREAD_INSTRUCTIONS = 1000
"""Above this instruction count, the cost of starting a thread is negligible."""
_DIVISION_INSTRUCTIONS = 20
"""The instruction count of a 32-bit integer division by a variable."""
_MIN_TILE_STALL_SHARE = 0.15
"""The minimum fraction of warp time stalled on tile loads."""


class Suggestion(NamedTuple):
    name: str
    reason: str
    fix: str


def _is_tiled_matmul(launch: Launch) -> bool:
    """Without opcodes, assume a tiled matmul if the SMs are busier than DRAM."""
    multiplies = launch["multiply_add_share"] >= _MIN_FMA_SHARE
    if launch.find_missing("multiply_add_share"):
        busy = (
            launch.get_utilization(Unit.FP32)
            or launch.get_utilization(Unit.SM, Unit.LOAD_STORE) / 5
        )
        multiplies = busy > launch.get_utilization(Unit.DRAM)
    return (
        launch.is_shared_memory_heavy
        and multiplies
        and not launch["shuffle_share"] > _MIN_NOTABLE_SHARE
    )


def _divide_by_thread_count(launch: Launch, amount: float) -> float:
    return compute_ratio(amount, launch["blocks"] * launch["block_threads"])


def suggest_single_pass(launch: Launch) -> Advice | None:
    if _is_tiled_matmul(launch) or launch.uses_tensor_cores:
        return None
    reads = compute_ratio(launch["dram_reads"], launch["dram_writes"])
    footprints = compute_ratio(launch["dram_reads"], launch["allocated_bytes"])
    passes, once = launch["load_passes"], "Read the input once"
    if launch.get_utilization(*MEMORY_PATH) < _MIN_BUSY_UTILIZATION:
        return None
    if (
        footprints >= _MIN_READ_TO_FOOTPRINT_RATIO
        and launch.get_utilization(Unit.DRAM) >= _MIN_BUSY_UTILIZATION
    ):
        reason = f"DRAM reads {format_significant(footprints, 2)} times all of the program's memory"
    elif passes >= 2 and not (
        reads < _MIN_READ_TO_WRITE_RATIO and launch.get_utilization(Unit.DRAM) >= SATURATED
    ):
        reason = f"It loads from global memory in {passes:.0f} passes"
        if _MIN_READ_TO_WRITE_RATIO <= reads < 2 * passes:
            reason += f", and DRAM reads {format_significant(reads, 2)} times what it writes"
        else:
            once = "If the passes load the same input, read it once"
    else:
        return None
    how = launch.select_by_language(
        "keep it in registers or shared memory between the passes, or merge the passes",
        triton="load the whole row as one block, or merge the loops",
    )
    return f"{reason}.", f"{once}: {how}, as an online softmax does."


def suggest_register_tiling(launch: Launch) -> Advice | None:
    reloads = suggest_shared_tiling(launch) and launch["multiply_add_share"] >= _MIN_FMA_SHARE
    if not (reloads or _is_tiled_matmul(launch)) or launch.uses_tensor_cores:
        return None
    if launch.get_utilization(Unit.L1, Unit.LOAD_STORE) < 0.7 * launch.max_utilization:
        return None
    if launch.language is Language.TRITON and suggest_tensor_cores(launch):
        return None
    loaded = sum(
        launch[f"{kind}_share"] * launch.signals.get(f"{kind}_width", 4) / 4
        for kind in ("shared_load", "global_load")
    )
    loads_per_fma = compute_ratio(loaded, launch["multiply_add_share"])
    if loads_per_fma >= _MIN_LOADS_PER_FMA:
        reason = f"It loads {format_significant(loads_per_fma, 2)} values per multiply-add."
    elif (
        not loads_per_fma > 0
        and launch.get_utilization(Unit.L1) > 2 * launch.get_utilization(Unit.FP32) > 0
    ):
        reason = "Shared memory is more than twice as busy as the FP32 pipe."
    elif launch.find_missing("fp32") and launch.get_utilization(Unit.L1) >= SATURATED:
        reason = "Shared memory is the bottleneck, and DRAM is mostly idle."
    else:
        return None
    keep = "Keep" if loads_per_fma > 0 else "If it is a matmul or a stencil, keep"
    return reason, launch.select_by_language(
        f"{keep} more results per thread in registers, up to 8 × 8, so that each value loaded "
        "feeds several multiply-adds.",
        triton="Use larger block sizes, so that each value loaded is used more often.",
    )


def suggest_removing_division(launch: Launch) -> Advice | None:
    share = min(launch["division_share"] * _DIVISION_INSTRUCTIONS, launch["integer_share"])
    if not (
        share >= _MIN_DOMINANT_SHARE / 2
        and launch.get_utilization(Unit.ISSUE) >= ATTAINABLE * launch.max_utilization
    ):
        return None
    constant = launch.select_by_language(
        "a template argument", "a tl.constexpr", "a global constant"
    )
    return (
        f"Dividing integers by a variable takes about {format_share(share)} of its instructions.",
        f"Remove / and % from the loop: make the divisor {constant}, use a shift or a mask for a "
        "power of two, or compute the index by multiplying.",
    )


def suggest_constant_sizes(launch: Launch) -> Advice | None:
    busy = find_limiting_unit(launch.utilizations) in (Unit.ISSUE, Unit.INTEGER, Unit.FP32)
    if not (busy and launch.max_utilization >= 0.5) or suggest_removing_division(launch):
        return None
    if launch["integer_share"] >= _MIN_DOMINANT_SHARE:
        share = format_share(launch["integer_share"])
        reason = f"Indices, comparisons and branches are {share} of its instructions."
    elif launch.find_missing("integer_share") and launch.get_utilization(
        Unit.INTEGER
    ) > launch.get_utilization(Unit.FP32):
        reason = "Its integer pipe is busier than its FP32 pipe."
    else:
        return None
    checks = "move bounds checks out of the inner loop, and avoid division, % and 64-bit indices."
    return reason, launch.select_by_language(
        f"Do less index arithmetic: make loop lengths compile-time constants and unroll, {checks}",
        triton="Do less index arithmetic: pass sizes as tl.constexpr, advance pointers in the "
        "loop, and drop masks that are always true.",
        numba=f"Do less index arithmetic: make loop lengths global constants, {checks}",
    )


def suggest_shared_tiling(launch: Launch) -> Advice | None:
    caches, dram = (
        launch.get_utilization(Unit.L1, Unit.LOAD_STORE),
        launch.get_utilization(Unit.DRAM),
    )
    if launch.is_shared_memory_heavy or launch["global_load_share"] < 0.03:
        return None
    busiest = find_limiting_unit(launch.utilizations) in (Unit.L1, Unit.LOAD_STORE)
    if launch.find_missing("global_load_share") and not (busiest and launch["shared_bytes"] == 0):
        return None
    if not (
        caches >= _MIN_BUSY_UTILIZATION and caches >= _MIN_L1_TO_DRAM_RATIO * dram
    ) or suggest_thread_coarsening(launch):
        return None
    if launch.find_missing("global_load_share") and launch.l1_replays > 1:
        return None
    tile = "Tile it in shared memory{}: let a block load each value once, and its threads share it."
    return (
        f"It loads the same data repeatedly: L1 is {format_share(caches)} busy, and DRAM "
        f"{format_share(dram)}.",
        launch.select_by_language(
            tile.format(""),
            triton="Work on two-dimensional blocks, with tl.dot for a matmul, so that each value "
            "is loaded once for many results.",
            numba=tile.format(" (cuda.shared.array)"),
        ),
    )


def suggest_thread_coarsening(launch: Launch) -> Advice | None:
    size = _divide_by_thread_count(launch, launch["dram_bytes"])
    instructions = _divide_by_thread_count(launch, launch["instructions"] * WARP_THREADS)
    loads = instructions * launch["global_load_share"]
    if (
        launch.find_missing("global_load_share")
        and not instructions > _MAX_SINGLE_ELEMENT_INSTRUCTIONS
    ):
        loads = size / 4
    if (
        not launch["waves"] >= 2
        or _is_tiled_matmul(launch)
        or instructions > _MAX_SHORT_THREAD_INSTRUCTIONS
    ):
        return None
    if 0 < loads < _MAX_SINGLE_ELEMENT_LOADS and size <= _MAX_SINGLE_ELEMENT_BYTES:
        reason = f"A thread moves only {format_significant(size, 2)} bytes to and from DRAM."
    elif (
        launch.find_missing("dram_bytes")
        and launch.get_utilization(Unit.BLOCKS) >= _MIN_BUSY_UTILIZATION
    ):
        reason = (
            "A block ends every "
            f"{format_significant(1 / launch.get_utilization(Unit.BLOCKS), 2)} cycles."
        )
    else:
        return None
    return reason, launch.select_by_language(
        "Give each thread more work: let it take 8 or more elements in a grid-stride loop, with "
        "fewer blocks.",
        triton=(
            "Give each program more work: raise the block size, to 8 or more elements per thread."
        ),
    )


def suggest_warp_shuffles(launch: Launch) -> Advice | None:
    waits = launch["barrier_share"] >= _MIN_NOTABLE_SHARE
    if not (waits and launch["shuffle_share"] == 0) or _is_tiled_matmul(launch):
        return None
    if launch.uses_tensor_cores or launch.language is Language.TRITON:
        return None
    shuffle = launch.select_by_language("__shfl_down_sync", numba="cuda.shfl_down_sync")
    return (
        f"Barriers are {format_share(launch['barrier_share'])} of its instructions.",
        f"Exchange values within a warp by {shuffle}, and use shared memory and a barrier only "
        "between warps.",
    )


def suggest_larger_tiles(launch: Launch) -> Advice | None:
    tensor, memory = (
        launch.get_utilization(Unit.TENSOR),
        launch.get_utilization(Unit.L1, Unit.L2, Unit.DRAM),
    )
    overlaps = launch["async_copy_share"] > 0 and memory >= max(SATURATED, tensor)
    if not (launch.uses_tensor_cores and (overlaps or memory >= max(2.5 * tensor, 0.4))):
        return None
    return "Loading operands takes longer than the tensor-core math.", launch.select_by_language(
        "Use larger tiles, for the block and for each warp, so that each value loaded feeds more "
        "matrix instructions.",
        triton="Raise the block sizes, and num_warps with them, or let triton.autotune choose.",
    )


def suggest_wider_loads(launch: Launch) -> Advice | None:
    width = launch["global_load_width"]
    feeds = launch.get_utilization(Unit.L1, Unit.L2, Unit.DRAM, Unit.LOAD_STORE) >= 0.25
    if not (width < 8 and feeds and launch["global_load_share"] > 0.005):
        return None
    return (
        f"Its global loads fetch {pluralize(round(width), 'byte')} per thread.",
        launch.select_by_language(
            "Widen the loads to 16 bytes per thread (float4), and issue several before using the "
            "first.",
            triton=(
                "Let it load 16 bytes per thread: give a thread 8 or more contiguous elements, "
                "and state their alignment with tl.multiple_of and tl.max_contiguous."
            ),
            numba="Load several values per thread before using the first.",
        ),
    )


def suggest_double_buffering(launch: Launch) -> Advice | None:
    tiled = _is_tiled_matmul(launch) or (launch.uses_tensor_cores and launch["shared_bytes"] > 0)
    waiting = launch.get_stall_share("long_scoreboard", "barrier")
    if not tiled or launch["async_copy_share"] != 0 or waiting < _MIN_TILE_STALL_SHARE:
        return None
    if (
        launch.max_utilization >= _FULL_UTILIZATION
        or launch.get_utilization(Unit.ISSUE, Unit.TENSOR) >= SATURATED
    ):
        return None
    if launch.is_before_ampere and launch.language is Language.TRITON:
        return None
    method = "" if launch.is_before_ampere else "with cuda::memcpy_async or "
    return "It does not compute while a tile is being loaded.", launch.select_by_language(
        f"Double-buffer the tiles: load the next one while computing, {method}through registers.",
        triton="Raise num_stages to 3 or 4, so that the next blocks load during tl.dot.",
        numba="Double-buffer the tiles: load the next into registers while this one is used.",
    )


def suggest_tensor_cores(launch: Launch) -> Advice | None:
    product = _is_tiled_matmul(launch) and launch.multiply_add_share >= _MIN_DOMINANT_SHARE
    if not product or launch.uses_tensor_cores or not launch.has_tensor_cores:
        return None
    share = format_share(launch.multiply_add_share)
    types = "FP16" if launch.is_before_ampere else "TF32 or 16-bit"
    tf32 = "" if launch.is_before_ampere else ', or input_precision="tf32"'
    return f"Multiply-adds are about {share} of its instructions.", launch.select_by_language(
        f"If it is a matmul, and {types} inputs are precise enough, use tensor cores: cuBLAS, "
        "CUTLASS or nvcuda::wmma.",
        triton=f"Use tensor cores, if the precision suffices: give tl.dot FP16 inputs{tf32}.",
        numba="If it is a matmul, call cuBLAS through CuPy, for its tensor cores.",
    )


def suggest_newer_matrix_instructions(launch: Launch) -> Advice | None:
    if not (
        launch.has_newer_matrix_instructions and launch["warp_matrix_share"] > _MIN_NOTABLE_SHARE
    ):
        return None
    return (
        "It uses an earlier architecture's matrix instructions, which cannot reach this GPU's "
        "peak.",
        (
            launch.select_by_language(
                "Use this GPU's native instructions (wgmma on Hopper, tcgen05 on Blackwell), as "
                "CUTLASS and cuBLAS do.",
                triton="Use blocks of 64 rows or more, with num_warps of 4 or 8.",
            )
        ),
    )


def suggest_fast_math(launch: Launch) -> Advice | None:
    if not (
        launch["special_share"] >= 0.03 and find_limiting_unit(launch.utilizations) is Unit.ISSUE
    ):
        return None
    return (
        "It spends its instructions on functions such as exp, and on division.",
        launch.select_by_language(
            "Where their precision suffices, call the fast forms: __expf, rsqrtf and __fdividef.",
            triton="Compute each exp once, and multiply by a reciprocal instead of dividing.",
            numba="If its precision suffices, use @cuda.jit(fastmath=True).",
        ),
    )


def suggest_newer_attention(launch: Launch) -> Advice | None:
    """FlashAttention 2's kernels are `flash_fwd_kernel` and the like, and 3's are CUTLASS's."""
    is_second = "flash_fwd_" in launch.kernel or "flash_bwd_" in launch.kernel
    if not (launch.library is Library.FLASH_ATTENTION and is_second):
        return None
    if not (launch.has_newer_matrix_instructions and launch.get_utilization(Unit.TENSOR) >= 0.25):
        return None
    return (
        "It is FlashAttention-2, which does not use this GPU's newer matrix instructions.",
        "Use a newer backend: cuDNN's attention, in PyTorch under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.CUDNN_ATTENTION), or a later FlashAttention.",
    )


def suggest_newer_library_kernel(launch: Launch) -> Advice | None:
    older = suggest_newer_matrix_instructions(launch)
    if (
        not older
        or suggest_newer_attention(launch)
        or not launch.get_utilization(Unit.TENSOR) >= _MIN_DOMINANT_SHARE
    ):
        return None
    return (
        older[0],
        "Try a newer version of the library, or an input type for which it has a newer kernel, "
        "such as FP8 instead of INT8.",
    )


def suggest_channels_last(launch: Launch) -> Advice | None:
    if not re.search(LAYOUT_CONVERSION, launch.kernel):
        return None
    return (
        "cuDNN runs it to convert a tensor's layout for a convolution.",
        "Keep the tensors in NHWC to avoid it: in PyTorch, with memory_format=torch.channels_last.",
    )


def suggest_tensor_core_types(launch: Launch) -> Advice | None:
    is_product = (
        find_kernel_class(launch.kernel) in TENSOR_CORE_CLASSES and launch["capability"] >= 7
    )
    is_product = is_product and launch.has_tensor_cores
    if (
        not is_product
        or launch.uses_tensor_cores
        or not launch["fp32"] >= 100 * _MIN_BUSY_UTILIZATION
    ):
        return None
    evidence = "It multiplies in FP32, and leaves the tensor cores idle."
    if launch.is_before_ampere:
        return evidence, "If the precision suffices, give it FP16 inputs. This GPU has no TF32."
    return (
        evidence,
        "If the precision suffices, use 16-bit inputs or allow TF32: CUBLAS_TF32_TENSOR_OP_MATH "
        'in cuBLAS, and torch.set_float32_matmul_precision("high") in PyTorch.',
    )


type Check = Callable[[Launch], Advice | None]

# The keys are the public values of `moves` in JSON, in order of their typical gain.
_USER_KERNEL_CHECKS: dict[str, Check] = {
    "no_division": suggest_removing_division,
    "read_once": suggest_single_pass,
    "more_work_per_thread": suggest_thread_coarsening,
    "warp_shuffles": suggest_warp_shuffles,
    "constant_sizes": suggest_constant_sizes,
    "shared_tile": suggest_shared_tiling,
    "register_tile": suggest_register_tiling,
    "larger_tiles": suggest_larger_tiles,
    "wider_loads": suggest_wider_loads,
    "overlap_loads": suggest_double_buffering,
    "tensor_cores": suggest_tensor_cores,
    "newer_matrix_instructions": suggest_newer_matrix_instructions,
    "fast_functions": suggest_fast_math,
}
_LIBRARY_KERNEL_CHECKS: dict[str, Check] = {
    "keep_the_layout": suggest_channels_last,
    "newer_attention": suggest_newer_attention,
    "newer_library_kernel": suggest_newer_library_kernel,
    "tensor_core_types": suggest_tensor_core_types,
}


def find_suggestions(launch: Launch) -> list[Suggestion]:
    """Return the suggestions that apply to `launch`, the most promising first."""
    checks = _USER_KERNEL_CHECKS
    if launch.library:
        checks = _LIBRARY_KERNEL_CHECKS
    elif launch.get_utilization(Unit.DRAM) >= _FULL_UTILIZATION:
        checks = {"read_once": suggest_single_pass}
    return [
        Suggestion(name, *advice) for name, check in checks.items() if (advice := check(launch))
    ]
