"""Derives a kernel's class, tensor-core use, library and short name from its full name."""

from nscommon.kernels.classification import (
    Framework,
    InputType,
    KernelClass,
    KernelTraits,
    Library,
    TensorCores,
    classify_kernel,
    detect_framework,
    find_kernel_class,
)
from nscommon.kernels.names import shorten_kernel_name, shorten_kernel_names

__all__ = [
    "Framework",
    "InputType",
    "KernelClass",
    "KernelTraits",
    "Library",
    "TensorCores",
    "classify_kernel",
    "detect_framework",
    "find_kernel_class",
    "shorten_kernel_name",
    "shorten_kernel_names",
]
