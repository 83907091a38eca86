"""Classifies kernels by name, using the regular expressions in `patterns.txt`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, lru_cache
from importlib.resources import files

from nscommon.errors import UsageError
from nscommon.io.files import InputFile
from nscommon.io.text import read_text
from nscommon.kernels.signature import NAME_CACHE_SIZE, parse_signature


class KernelClass(StrEnum):
    MATMUL = "matmul"
    """cuBLAS, CUTLASS, Tensile and Triton matmuls, with their split-K helpers."""
    CONVOLUTION = "convolution"
    """cuDNN's and MIOpen's, forward and backward."""
    ATTENTION = "attention"
    """FlashAttention, cuDNN's, memory-efficient and paged attention."""
    NORMALIZATION = "normalization"
    """Layer, batch, group and RMS norms, and softmax."""
    ELEMENTWISE = "elementwise"
    """Arithmetic, activations, casts, dropout, and compilers' pointwise fusions."""
    REDUCTION = "reduction"
    """Sums, pooling, losses, scans and sorts."""
    OPTIMIZER = "optimizer"
    """Fused and `foreach` updates, and gradient clipping."""
    COMMUNICATION = "communication"
    """NCCL, RCCL, NVSHMEM, MSCCL++, DeepEP, and the all-reduce of vLLM and TensorRT-LLM."""
    MEMORY = "memory"
    """Gathers, embeddings, concatenation and changes of layout."""
    OTHER = "other"
    """Any name that is not recognised, as most of your own kernels are."""


class TensorCores(StrEnum):
    YES = "yes"
    NO = "no"
    UNKNOWN = "unknown"


class InputType(StrEnum):
    FP64 = "fp64"
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    FP4 = "fp4"
    INT8 = "int8"


class Library(StrEnum):
    ATEN = "aten"
    INDUCTOR = "inductor"
    TRITON = "triton"
    XLA = "xla"
    TENSORFLOW = "tensorflow"
    EIGEN = "eigen"
    CUBLAS = "cublas"
    CUDNN = "cudnn"
    CUTLASS = "cutlass"
    FLASH_ATTENTION = "flash_attention"
    CUB = "cub"
    CUPY = "cupy"
    NCCL = "nccl"
    ROCM = "rocm"


class Framework(StrEnum):
    """In order of precedence: TensorFlow compiles with XLA too, so XLA alone means JAX."""

    PYTORCH = "pytorch"
    TENSORFLOW = "tensorflow"
    JAX = "jax"
    CUPY = "cupy"


PATTERNS_VARIABLE = "NSYSAN_KERNEL_PATTERNS"
NOT_NEEDED = "not_needed"
"""For `tensor_cores`: none are used, and none would help, as in a matrix-vector product."""

PROPERTIES: Mapping[str, Sequence[str]] = {
    "class": list(KernelClass),
    "tensor_cores": [*TensorCores, NOT_NEEDED],
    "input_type": list(InputType),
    "library": list(Library),
    "framework": list(Framework),
}


@dataclass(frozen=True)
class KernelPattern:
    value: str
    expression: re.Pattern[str]


@cache
def load_patterns() -> Mapping[str, Sequence[KernelPattern]]:
    """Return the patterns of each property in matching order: the user's, then the built-in
    ones.
    """
    table: dict[str, list[KernelPattern]] = {key: [] for key in PROPERTIES}
    built_in = files("nscommon.kernels").joinpath("patterns.txt").read_text("utf-8")
    path = os.environ.get(PATTERNS_VARIABLE)
    added = _parse_patterns(read_text(InputFile(path)), path) if path else ()
    for key, pattern in [*added, *_parse_patterns(built_in, "patterns.txt")]:
        table[key].append(pattern)
    return table


def _parse_patterns(text: str, path: str) -> Iterator[tuple[str, KernelPattern]]:
    """Yield (property, pattern) for each `property value regex` line of `text`."""
    for number, line in enumerate(text.splitlines(), 1):
        fields = line.strip().split(None, 2)
        if not fields or fields[0].startswith("#"):
            continue
        if len(fields) < 3 or fields[0] not in PROPERTIES:
            raise UsageError(
                path,
                f"line {number} is not a property, a value and a pattern",
                f"Write lines such as `class matmul ^my_gemm`, for {', '.join(PROPERTIES)}.",
            )
        key, value, expression = fields
        if value not in PROPERTIES[key]:
            cause = f"line {number} has an unknown {key}"
            raise UsageError(path, cause, f"Use one of {', '.join(PROPERTIES[key])}.")
        try:
            yield key, KernelPattern(value, re.compile(expression))
        except (re.error, OverflowError, RecursionError) as error:
            cause = f"the pattern on line {number} is not a regular expression ({error})"
            raise UsageError(path, cause, "Escape special characters with a backslash.") from None


LAYOUT_CONVERSION = r"nchwToNhwc|nhwcToNchw"
"""The kernels by which cuDNN converts a tensor's layout."""
TENSOR_CORE_CLASSES = frozenset(
    {KernelClass.MATMUL, KernelClass.CONVOLUTION, KernelClass.ATTENTION}
)
"""The classes that tensor cores can run."""

_FLOATING = (
    r"\b(?:(?P<bf16>BFloat16|__nv_bfloat16|bfloat16_t|_*hip_bfloat16|bfloat16)"
    r"|(?P<fp16>Half|__half|half_t|half)|(?P<tf32>tfloat32_t)|(?P<fp32>float)|(?P<fp64>double)"
    r"|(?P<fp4>Float4_e2m1\w*|__nv_fp4_e2m1|float_e2m1_t)"
    r"|(?P<fp8>Float8_e\dm\d\w*|__nv_fp8_e\dm\d|float_e[45]m[23]_t))\b"
)
_FIRST_FLOATING = re.compile(_FLOATING)
_LAMBDA_FLOATING = re.compile(rf"lambda\d*'?\((?:bool, )?(?:\w+::)*{_FLOATING}")


@dataclass(frozen=True, slots=True)
class KernelTraits:
    """The properties that a kernel's name shows. None and `unknown` mean that it does not
    show one.
    """

    kernel_class: KernelClass
    tensor_cores: TensorCores
    misses_tensor_cores: bool
    """A library kernel that could use tensor cores and does not."""
    input_type: InputType | None
    library: Library | None
    framework: Framework | None


def find_kernel_class(name: str) -> KernelClass:
    """Return the kernel's class, which is faster than computing all its traits."""
    result = KernelClass(
        _match_property("class", parse_signature(name).subject) or KernelClass.OTHER
    )
    # Optimizers share their launcher with _foreach_copy_, which servers and FSDP call.
    return (
        KernelClass.MEMORY if result is KernelClass.OPTIMIZER and "CopyFunctor" in name else result
    )


@lru_cache(NAME_CACHE_SIZE)
def classify_kernel(name: str) -> KernelTraits:
    """Return all the traits that the kernel's `name` shows."""
    parts, kind = parse_signature(name), find_kernel_class(name)
    if kind in TENSOR_CORE_CLASSES:
        # Template arguments count only here: elsewhere they are functors, named by anyone.
        full_name = f"{parts.subject}<{parts.arguments}>" if parts.arguments else parts.subject
        cores = _match_property("tensor_cores", full_name) or TensorCores.UNKNOWN
    elif kind is KernelClass.OTHER:
        cores = _match_property("tensor_cores", parts.subject) or TensorCores.UNKNOWN
    else:
        cores = NOT_NEEDED
    input_type = _match_property("input_type", parts.subject) or find_floating_type(parts.arguments)
    if input_type == InputType.FP32 and cores == TensorCores.YES:
        input_type = InputType.TF32
    library, framework = (
        _match_property("library", parts.subject),
        _match_property("framework", parts.subject),
    )
    return KernelTraits(
        kind,
        TensorCores.NO if cores == NOT_NEEDED else TensorCores(cores),
        cores == TensorCores.NO and kind in TENSOR_CORE_CLASSES,
        InputType(input_type) if input_type else None,
        Library(library) if library else None,
        Framework(framework) if framework else None,
    )


def detect_framework(names: Iterable[str]) -> Framework | None:
    """Return the framework whose own kernels are among `names`, if any."""
    frameworks = {_match_property("framework", parse_signature(name).subject) for name in names}
    return next((framework for framework in Framework if framework in frameworks), None)


def find_floating_type(arguments: str) -> str | None:
    """Return the type that a kernel's lambda takes, or else its first floating-point argument."""
    match = _LAMBDA_FLOATING.search(arguments) or _FIRST_FLOATING.search(arguments)
    return match.lastgroup if match else None


@lru_cache(NAME_CACHE_SIZE)
def _match_property(key: str, text: str) -> str | None:
    """Return the value of the first pattern for property `key` to match, or None."""
    for pattern in load_patterns()[key]:
        if pattern.expression.search(text):
            return pattern.value
    return None
