"""Tensor-core counters, whose paths overlap.

`src_bf16_dst_fp32` contains `op_hgmma_src_bf16_dst_fp32`, which in turn contains
`op_hgmma_src_bf16_dst_fp32_sparsity_off`. Adding them all would count the same work three times.
"""

import re
from dataclasses import dataclass

import pandas as pd

from ncuan.model.metrics import Flags, Formula, MetricIndex, Term, Values
from nscommon.diagnostics import register_warning_code

TENSOR_NOT_MEASURED = register_warning_code(
    "tensor_not_measured",
    "Tensor-core work was not counted, so FLOP/s can be far too low.",
    decisive=True,
)
INTEGER_TENSOR_WORK = register_warning_code(
    "integer_tensor_work", "Tensor cores did integer work, which is counted separately from FLOPs."
)
_COUNTER = re.compile(
    r"(sm(?:sp)?__ops_path_tensor_(?:op_([a-z]+)_)?src_(\w+?)(?:_dst_([a-z]+\d+))?"
    r"(?:_sparsity_(on|off))?)\.sum(?:\.per_cycle_elapsed|\.per_second)?"
)
_COMMON_INPUT_TYPES = {"fp16", "bf16", "tf32"}
"""Every GPU with these counters has these input types. Unless all are measured, a zero proves
nothing.
"""


@dataclass(frozen=True)
class TensorPath:
    """The qualifiers of a tensor counter. A qualifier that is None includes all of its values."""

    name: str
    instruction: str | None
    source: str
    destination: str | None
    sparsity: str | None

    @property
    def qualifiers(self) -> tuple[str | None, ...]:
        return self.instruction, self.destination, self.sparsity

    @property
    def breadth(self) -> int:
        """The number of unspecified qualifiers; a broader path counts more work."""
        return self.qualifiers.count(None)

    def overlaps_path(self, other: "TensorPath") -> bool:
        """Return whether the two counters can count the same operations."""
        pairs = zip(self.qualifiers, other.qualifiers, strict=True)
        return self.source == other.source and all(a == b or None in (a, b) for a, b in pairs)


def list_tensor_paths(metrics: MetricIndex) -> list[TensorPath]:
    """Return the measured paths, broadest first."""
    matches = (_COUNTER.fullmatch(name) for name in metrics.names if "_realtime" not in name)
    paths = {TensorPath(*match.groups()) for match in matches if match and match[0] in metrics}
    return sorted(paths, key=lambda path: (-path.breadth, path.name))


def count_path_operations(
    metrics: MetricIndex, path: TensorPath, cycles: Values, seconds: Values
) -> Values:
    """Return a path's operations per launch, from its total or else from its rate."""
    total = metrics[f"{path.name}.sum"]
    total = total.fillna(metrics[f"{path.name}.sum.per_cycle_elapsed"] * cycles)
    return total.fillna(metrics[f"{path.name}.sum.per_second"] * seconds)


def list_floating_paths(metrics: MetricIndex) -> list[TensorPath]:
    """Return the measured paths whose operations are FLOPs."""
    return [path for path in list_tensor_paths(metrics) if not path.source.startswith("int")]


def list_integer_paths(metrics: MetricIndex) -> list[TensorPath]:
    return [path for path in list_tensor_paths(metrics) if path.source.startswith("int")]


def has_all_floating_paths(metrics: MetricIndex) -> bool:
    """Return True if the measured paths sum to all floating-point tensor work."""
    broad = [
        p for p in list_floating_paths(metrics) if p.instruction is None and p.sparsity != "on"
    ]
    return {kind for path in broad for kind in path.source.split("_")} >= _COMMON_INPUT_TYPES


def has_int8_path(metrics: MetricIndex) -> bool:
    """Return True if INT8, which is nearly all integer tensor work, was measured."""
    return any(
        path.source == "int8" and path.instruction is None for path in list_tensor_paths(metrics)
    )


def build_tensor_formulas(
    metrics: MetricIndex, paths: list[TensorPath], complete: bool, cycles: Values, seconds: Values
) -> list[Formula]:
    """Return the sum over disjoint `paths`. Unless they are `complete`, a sum of zero
    becomes NaN.
    """
    disjoint: list[TensorPath] = []
    for path in paths:
        if not any(map(path.overlaps_path, disjoint)):
            disjoint.append(path)
    terms = [
        Term(_get_path_label(path), count_path_operations(metrics, path, cycles, seconds))
        for path in disjoint
    ]
    if terms and not complete:
        some = pd.concat([term.values for term in terms], axis=1).sum(axis=1) > 0
        terms = [Term(term.label, term.values.where(some)) for term in terms]
    return [Formula(terms)] if terms else []


def build_tensor_peak_formulas(
    metrics: MetricIndex, paths: list[TensorPath], cycles: Values, seconds: Values, clock: Term
) -> list[Formula]:
    """Return the peak of the narrowest path that did most of each launch's work.

    A broad path's peak is that of its fastest (sparse) member, which is twice the dense peak. A
    launch without tensor work gets the highest dense 16-bit peak.
    """
    paths = paths[::-1]
    done = {path: count_path_operations(metrics, path, cycles, seconds) for path in paths}
    if not done:
        return []
    max_operations = pd.concat(list(done.values()), axis=1).max(axis=1)
    peaks = {path: metrics[f"{path.name}.sum.peak_sustained"] for path in paths}

    def build_formula(path: TensorPath, where: Flags) -> Formula:
        return Formula(
            [Term(f"{_get_path_label(path)} per cycle", peaks[path].where(where))], [clock]
        )

    dense = [path for path in paths if "16" in path.source and path.sparsity == "off"]
    dense.sort(key=lambda path: -peaks[path].fillna(0).max())
    return [
        *(
            build_formula(path, (done[path] > max_operations / 2) & (max_operations > 0))
            for path in paths
        ),
        *(build_formula(path, max_operations == 0) for path in dense[:1]),
    ]


def _get_path_label(path: TensorPath) -> str:
    return path.name.partition("__ops_path_tensor_")[2]
