"""Peak rates from the vendors' data sheets: dense, at the boost clock.

`peaks.tsv` is in TFLOP/s and GB/s. The first row that matches the compute capability and name is
used. A `board` row is one product. A `family` row gives the rates for a number of SMs, which are
scaled to any GPU of that architecture.
"""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from nscommon.kernels import InputType
from nscommon.profile import Profile


@dataclass(frozen=True)
class Peaks:
    """One GPU's peak rates. An unknown or unsupported rate is None or absent."""

    flops: Mapping[InputType, float] = field(default_factory=dict)
    """Matmul FLOP/s by input type, on tensor cores where they support the type."""
    memory_bytes_per_second: float | None = None
    link_bytes_per_second: float | None = None
    """To or from the host, at the link's full width. None too where both share their memory."""
    estimated: bool = False
    """`flops` assume the clock of a related GPU. Their ratios hold at any clock."""


def get_gpu_peaks(profile: Profile, gpu: int) -> Peaks:
    """Return the GPU's peak rates, or an empty `Peaks` if the profile does not list it."""
    columns = ("name", "compute_capability", "sm_count", "peak_bytes_per_second")
    devices = profile.frame("devices", "device", *columns)
    device = devices.loc[devices["device"].isin([gpu]), list(columns)].astype(object)
    return lookup_peaks(*device.where(device.notna(), None).iloc[0]) if len(device) else Peaks()


@cache
def lookup_peaks(
    name: str | None,
    compute_capability: str | None = None,
    sm_count: int | None = None,
    recorded_bytes_per_second: float | None = None,
) -> Peaks:
    """Return a GPU's peak rates. A recorded memory bandwidth overrides that of the table."""
    subject = f"{compute_capability or '?'} {name or ''}"
    lines = files(__package__).joinpath("peaks.tsv").read_text("utf-8").splitlines()
    rows = csv.DictReader(lines, delimiter="\t")
    row = next((row for row in rows if re.search(row["gpu"], subject)), None)
    if row is None:
        return Peaks(memory_bytes_per_second=recorded_bytes_per_second)
    sms, is_family = int(row["sms"]), row["kind"] == "family"
    # NVIDIA names its partitions. AMD's keep the board's name, and divide it evenly.
    is_part = "MIG" in subject or bool(sm_count and sm_count < sms and sms % sm_count == 0)
    share = max(sm_count or 0, 0) / sms if is_family or is_part else 1
    known = {key: float(row[key]) for key in (*InputType, "memory", "link") if row[key] != "-"}
    return Peaks(
        {kind: known[kind] * 1e12 * share for kind in InputType if kind in known and share},
        recorded_bytes_per_second or (None if is_part else known.get("memory", 0) * 1e9 or None),
        known.get("link", 0) * 1e9 or None,
        estimated=is_family,
    )
