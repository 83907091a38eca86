"""Answers from Nsight Systems and nvprof timelines.

>>> import nsysan
>>> nsysan.utilization(nsysan.load("report.sqlite")).devices
"""

from typing import TYPE_CHECKING

from nscommon import __version__
from nscommon.lazy import lazy_attributes

__all__ = [
    "MissingData",
    "Profile",
    "ProfileError",
    "UnreadableInput",
    "UsageError",
    "__version__",
    "compare",
    "events",
    "export",
    "idle",
    "launches",
    "load",
    "ranges",
    "ranks",
    "review",
    "summary",
    "throughput",
    "utilization",
]

if TYPE_CHECKING:
    from nsysan.api import (
        MissingData,
        Profile,
        ProfileError,
        UnreadableInput,
        UsageError,
        compare,
        events,
        export,
        idle,
        launches,
        load,
        ranges,
        ranks,
        review,
        summary,
        throughput,
        utilization,
    )
else:
    __getattr__ = lazy_attributes("nsysan.api", __all__)
