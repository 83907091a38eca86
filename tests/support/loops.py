"""Synthetic loops with known injected effects, and the recorded reference loops."""

import lzma
import sqlite3
from contextlib import closing
from functools import cache

import nsysan
from tests.resources import get_shared_path
from tests.support.builder import MS, US

SGEMM = "ampere_sgemm_128x64_nn"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)"
MUL = "void at::native::vectorized_elementwise_kernel<4, at::native::MulFunctor<float>>(int)"


@cache
def load_reference(name):
    """Load a reference profile, such as `clinic/loader` or `pipeline/base`."""
    return nsysan.load(get_shared_path(f"profiles/{name}.sqlite.xz"))


@cache
def load_public_vit(precision):
    return nsysan.load(get_shared_path(f"public/training/vit_{precision}.sqlite.xz"))


def set_h100(trace):
    trace.tables["TARGET_INFO_GPU"] = []
    trace.add_gpu(0, "NVIDIA H100 80GB HBM3", computeMajor=9, computeMinor=0)
    return trace


def add_steps(trace, names=("work",), steps=4, pauses=None, between=None, marked=True):
    """Add steps that launch 1 ms kernels and wait for them, with 20 µs of overhead per step.

    `pauses` delays steps before their range opens, inside a range `between` if that is given.
    """
    now = 0
    for step in range(steps):
        pause = (pauses or {}).get(step, 0)
        if pause and between:
            trace.add_range(between, now, now + pause)
        start = now + pause
        for n, name in enumerate(names):
            launch = (start + (1 + 5 * n) * US, start + (5 + 5 * n) * US)
            trace.add_kernel(
                start + 10 * US + n * MS, start + 10 * US + (n + 1) * MS, name, launch=launch
            )
        now = start + 20 * US + len(names) * MS
        trace.add_call("cudaDeviceSynchronize", start + 100 * US, now - 5 * US)
        if marked:
            trace.add_range(f"step {step}", start, now)
    return trace


def load_without_ranges(name, directory):
    """Load a reference loop with its NVTX ranges removed."""
    path = directory / "bare.sqlite"
    path.write_bytes(lzma.decompress(get_shared_path(f"profiles/{name}.sqlite.xz").read_bytes()))
    with closing(sqlite3.connect(path)) as db:
        db.execute("DROP TABLE NVTX_EVENTS")
    return nsysan.load(path)
