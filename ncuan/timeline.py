"""The only interface through which `nsysan` uses `ncuan`, to join counters to a timeline."""

from ncuan.diagnostics.explain import (
    CAUSE_MEANINGS,
    CAUSE_TEXTS,
    explain_verdict,
    format_label,
    format_predicate,
)
from ncuan.diagnostics.rule import KernelCause
from ncuan.diagnostics.verdicts import (
    BOTTLENECK_CAUSES,
    LaunchVerdict,
    aggregate_by_kernel,
    build_launch_table,
    diagnose_launches,
)
from ncuan.model.collection import FAILED_LAUNCH, find_collection_warnings, mask_failed_launches
from ncuan.model.commands import build_full_command, build_throughput_command
from ncuan.model.counters import INTEGER, PRECISION_NAMES, PRECISIONS
from ncuan.model.matching import are_arguments_compatible, normalize_instance_name
from ncuan.model.operations import (
    compute_launch_operations,
    compute_quantities,
    create_compiler_fp16_warning,
    mask_compiler_fp16,
)
from ncuan.model.overrides import Amount, ByPrecision, parse_bytes, parse_flops, split_by_precision
from ncuan.model.signals import read_signals
from ncuan.model.tensor import INTEGER_TENSOR_WORK, TENSOR_NOT_MEASURED
from ncuan.report.roofline import RooflinePoint, build_roofline

__all__ = [
    "BOTTLENECK_CAUSES",
    "CAUSE_MEANINGS",
    "CAUSE_TEXTS",
    "FAILED_LAUNCH",
    "INTEGER",
    "INTEGER_TENSOR_WORK",
    "PRECISIONS",
    "PRECISION_NAMES",
    "TENSOR_NOT_MEASURED",
    "Amount",
    "ByPrecision",
    "KernelCause",
    "LaunchVerdict",
    "RooflinePoint",
    "aggregate_by_kernel",
    "are_arguments_compatible",
    "build_full_command",
    "build_launch_table",
    "build_roofline",
    "build_throughput_command",
    "compute_launch_operations",
    "compute_quantities",
    "create_compiler_fp16_warning",
    "diagnose_launches",
    "explain_verdict",
    "find_collection_warnings",
    "format_label",
    "format_predicate",
    "mask_compiler_fp16",
    "mask_failed_launches",
    "normalize_instance_name",
    "parse_bytes",
    "parse_flops",
    "read_signals",
    "split_by_precision",
]
