"""CUDA's enumerations and names, normalized to the schema's spelling."""

import re
from collections.abc import Mapping

from nscommon.profile import Capture

DIRECTIONS: Mapping[int, str] = {
    1: "Host-to-Device",
    2: "Device-to-Host",
    3: "Host-to-Array",
    4: "Array-to-Host",
    5: "Array-to-Array",
    6: "Array-to-Device",
    7: "Device-to-Array",
    8: "Device-to-Device",
    9: "Host-to-Host",
    10: "Peer-to-Peer",
    11: "Unified Host-to-Device",
    12: "Unified Device-to-Host",
    13: "Unified Device-to-Device",
}
MEMSET = "[CUDA memset]"
JAX_READ, JAX_BLOCK = "np.asarray(jax.Array)", "block_until_ready"
"""JAX waits for the GPU without a CUDA call. These waits are listed among the API calls."""
JAX_WAIT_PATTERN = f"^(?:{re.escape(JAX_READ)}|{JAX_BLOCK})$"
JAX_COMPILATION = "[XLA compilation]"

MEMORY_KINDS = (
    "pageable",
    "pinned",
    "device",
    "array",
    "managed",
    "device_static",
    "managed_static",
)
"""In CUPTI's order. nsys numbers them from 0, and nvprof from 1."""

MIGRATION_CAUSES: Mapping[int, str] = {
    1: "user_prefetch",
    2: "page_fault",
    3: "speculative_prefetch",
    4: "eviction",
    5: "access_counters",
}
"""Causes of unified-memory migrations. The driver prefetches speculatively around a page fault."""

STREAM_KINDS: Mapping[int, str] = {1: "blocking", 2: "non_blocking", 3: "default"}

NO_ID = 0xFFFFFFFF
"""CUPTI's "no stream" and "no event"."""

_API_VERSION = re.compile(r"_v\d{4,5}(?=_|$)")
_MEMORY_LOCATIONS = {"H": "Host", "D": "Device", "A": "Array", "P": "Peer"}
_PRINTED_DIRECTION = re.compile(r"\b([HDAP])(?:to|\w+-to-)([HDAP])")
_CUDA_OVERHEAD = {
    "module_load": re.compile(
        r"(?:function|module) loading|(?:driver|jit) compiler", re.IGNORECASE
    ),
    "queue_full": re.compile("command buffer full", re.IGNORECASE),
}


def strip_api_version(name: str) -> str:
    """Strip the version suffix of a CUDA call: `cudaMalloc_v3020` becomes `cudaMalloc`."""
    return _API_VERSION.sub("", name)


def format_copy_name(direction: str | None) -> str:
    return f"[CUDA memcpy {direction or 'Unknown'}]"


def parse_copy_direction(name: str) -> str | None:
    """Return the direction in a name such as `[CUDA memcpy HtoD]`, or None."""
    match = _PRINTED_DIRECTION.search(name)
    if not match:
        return None
    direction = f"{_MEMORY_LOCATIONS[match[1]]}-to-{_MEMORY_LOCATIONS[match[2]]}"
    return f"Unified {direction}" if "Unified" in name else direction


def classify_cuda_overhead(name: str) -> str | None:
    """Return the kind of an overhead record that is CUDA's own, or None if it is the profiler's."""
    return next((kind for kind, pattern in _CUDA_OVERHEAD.items() if pattern.search(name)), None)


_WINDOWS_CAPTURE = Capture(
    trace="nsys profile --trace=cuda,nvtx --export=sqlite APP",
    with_os_calls="record on Linux, since nsys does not trace OS calls on Windows.",
)


def get_nsys_capture(platform: str | None) -> Capture:
    """Return the nsys commands that work on `platform`."""
    return _WINDOWS_CAPTURE if platform == "windows" else Capture()


def normalize_transfer_name(name: str) -> str:
    """Return the schema's name for a name such as `Memset` or `Memcpy HtoD (Pinned -> Device)`."""
    if "memset" in name.lower():
        return MEMSET
    return format_copy_name(parse_copy_direction(name.removeprefix("Memcpy")))
