"""The public functions of `ncuan`, with argument conversion and their reports."""

from ncuan.analyses.compare import compare
from ncuan.analyses.diagnose import diagnose
from ncuan.analyses.metrics import metrics
from ncuan.analyses.overhead import overhead
from ncuan.analyses.review import review
from ncuan.analyses.throughput import throughput
from ncuan.importers.loader import load
from ncuan.recording import record
from ncuan.report.compare import describe_comparison
from ncuan.report.diagnose import describe_diagnosis
from ncuan.report.metrics import describe_metrics
from ncuan.report.overhead import describe_overhead
from ncuan.report.review import describe_review
from ncuan.report.throughput import describe_throughput
from nscommon.arguments import convert_arguments
from nscommon.errors import MissingData, ProfileError, UnreadableInput, UsageError
from nscommon.profile import Profile
from nscommon.result import build_document

__all__ = [
    "MissingData",
    "Profile",
    "ProfileError",
    "UnreadableInput",
    "UsageError",
    "compare",
    "diagnose",
    "load",
    "metrics",
    "overhead",
    "record",
    "review",
    "throughput",
]

build_document.register(describe_comparison)
build_document.register(describe_diagnosis)
build_document.register(describe_metrics)
build_document.register(describe_overhead)
build_document.register(describe_review)
build_document.register(describe_throughput)
convert_arguments(globals(), load)
