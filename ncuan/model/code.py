"""A kernel's code in a report: its language, its instruction mix and its hot lines."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

import pandas as pd

from nscommon.kernels import Library, classify_kernel
from nscommon.profile import Profile

_KINDS = {
    "move": r"MOV",
    "global_load": r"LDG|UTMALDG",
    "global_store": r"STG",
    "async_copy": r"LDGSTS|UTMALDG|UBLKCP",
    "shared_load": r"LDS",
    "shared_store": r"STS",
    "wide_shared": r"(?:LDS|STS|LDGSTS)\S*\.128|LDSM",
    "generic_load": r"LD\b",
    "local": r"LDL|STL",
    "multiply_add": r"FFMA|DFMA|HFMA2(?!\.MMA)",
    "warp_matrix": r"[HIDQ]MMA",
    "fp32_matrix": r"HMMA\S*\.F32",
    # Only the routine that divides integers by a variable converts them rounding up.
    "division": r"I2F\S*\.RP",
    "barrier": r"BAR",
    "shuffle": r"SHFL|REDUX",
    "conversion": r"F2F\.(?:F64\.F32|F32\.F64)",
    "special": r"MUFU",
    "integer": r"U?(?:IMAD|IADD|VIADD|ISETP|LEA|SHF\b|LOP|PLOP|SEL|IABS|V?IMNMX)|BRA|BSSY|BSYNC",
}
"""The opcodes of each kind of instruction. A kind's signal is `KIND_share`."""
_WIDTHS = {r"\.[US]8\b": 1, r"\.[US]16\b": 2, r"\.64\b": 8, r"\.128\b|^LDSM|^UTMA": 16}
"""Bytes per thread for each opcode suffix. The default is 4."""
_MIXES = ("executed", "listed")
_NUMBA = re.compile(r"\bcudapy\b|^_ZN6cudapy|\[(?:abi:)?v\d+[],]|B\dv\d+B\d+c")


class Language(StrEnum):
    CUDA = "cuda"
    TRITON = "triton"
    NUMBA = "numba"


@dataclass(frozen=True)
class HotLine:
    """A source line or, without line information, one instruction."""

    file: str | None
    line: int | None
    code: str | None
    shares: Mapping[str, float] = field(default_factory=dict)
    """Its share of each measure's total in the launch. For stalls, the share of its own samples."""
    is_sampled: bool = True

    @property
    def sample_share(self) -> float:
        """Its share of the PC samples or, in a report without any, of the instructions."""
        return self.shares.get("samples" if self.is_sampled else "instructions", 0)

    @property
    def source(self) -> str | None:
        """The location as `file:line`, or None without a source file."""
        return self.file and f"{self.file}:{self.line}"


@dataclass(frozen=True)
class KernelCode:
    file: str | None = None
    lines: tuple[HotLine, ...] = ()
    """Sorted by `sample_share`, descending."""

    def find_top_line(self, measure: str) -> HotLine | None:
        """Return the line with the largest share of `measure`, or None."""
        candidates = [line for line in self.lines if measure in line.shares]
        return max(candidates, key=lambda line: line.shares[measure], default=None)

    def detect_language(self, kernel: str) -> Language:
        if _NUMBA.search(kernel):
            return Language.NUMBA
        from_python = (self.file or "").endswith(".py")
        if classify_kernel(kernel).library is Library.TRITON or (
            from_python and kernel.isidentifier()
        ):
            return Language.TRITON
        return Language.NUMBA if from_python else Language.CUDA


def read_kernel_code(profile: Profile) -> dict[int, KernelCode]:
    """Return each launch's code, by launch ID."""
    rows = profile.frame("source_lines").astype({"name": object, "code": object, "file": object})
    is_mix = rows["name"].isin(_MIXES)
    files = rows[is_mix].groupby("launch")["file"].first().dropna().to_dict()
    rows = rows[~is_mix & (rows["value"] > 0)]
    totals = rows.groupby(["launch", "name"])["value"].transform("sum")
    rows = rows.assign(total=totals).dropna(subset="code").astype(object)
    measured: dict[int, dict[tuple[str, int, str], dict[str, tuple[float, float]]]] = {}
    columns = ["launch", "file", "line", "code", "name", "value", "total"]
    cells = rows[columns].where(rows[columns].notna(), None).itertuples(index=False)
    for launch, file, line, code, name, value, total in cells:
        line_values = measured.setdefault(launch, {}).setdefault((file, line, code), {})
        line_values[name] = (line_values.get(name, (0, 0))[0] + value, total)
    result = {int(str(launch)): KernelCode(file) for launch, file in files.items()}
    for launch, by_line in measured.items():
        sampled = any("samples" in values for values in by_line.values())
        lines = [
            HotLine(*where, _compute_shares(values), sampled) for where, values in by_line.items()
        ]
        lines.sort(key=lambda hot_line: -hot_line.sample_share)
        result[launch] = KernelCode(files.get(launch), tuple(lines))
    return result


def _compute_shares(values: Mapping[str, tuple[float, float]]) -> dict[str, float]:
    """Divide each (value, total); a stall is divided by the line's samples instead."""
    samples = values.get("samples", (0, 0))[0]
    return {
        name: value / (max(samples, value) if name.startswith("stall_") else total)
        for name, (value, total) in values.items()
    }


def compute_instruction_mix(profile: Profile) -> pd.DataFrame:
    """Return, by launch ID, each `KIND_share` of the instructions and the mean access widths in
    bytes.

    `counted` is 1 if ncu counted executed instructions, and 0 if the counts are estimated from the
    listing.
    """
    rows = profile.frame("source_lines", "launch", "name", "code", "value")
    self_moves = rows[rows["name"] == "self_moves"].groupby("launch")["value"].sum()
    rows = rows[rows["name"].isin(_MIXES)].astype({"code": object})
    if rows.empty:
        return pd.DataFrame()
    counts = rows.pivot_table("value", "launch", "code", "sum", fill_value=0)
    opcodes, total = pd.Series(counts.columns.astype(str), counts.columns), counts.sum(axis=1)
    widths = pd.Series(4, counts.columns)
    for pattern, width in _WIDTHS.items():
        widths[opcodes.str.contains(pattern)] = width
    of_kind = {kind: opcodes.str.match(pattern).astype(float) for kind, pattern in _KINDS.items()}
    mix = pd.DataFrame(
        {f"{kind}_share": counts @ weights / total for kind, weights in of_kind.items()}
    )
    for kind in ("global_load", "global_store", "shared_load", "shared_store"):
        mix[f"{kind}_width"] = counts @ (of_kind[kind] * widths) / (counts @ of_kind[kind])
    # A generic load has no address space. If the kernel writes shared memory, assume that one.
    fills = mix["shared_store_share"] + mix["async_copy_share"] > 0
    mix["shared_load_share"] += mix["generic_load_share"] * fills
    mix["global_load_share"] += mix["generic_load_share"] * ~fills
    return mix.assign(
        self_move_share=self_moves / total,
        counted=(rows["name"] == "executed").groupby(rows["launch"]).any(),
    ).astype(float)
