"""The chart of the versions of one kernel that were recorded in one file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from ncuan.analyses.diagnose import Diagnosis
from ncuan.diagnostics.explain import format_label
from ncuan.diagnostics.verdicts import LaunchVerdict
from ncuan.report.common import shorten_distinct_names
from nscommon.document import Block, Column, Plot, Section, Series, Table
from nscommon.units import NANOSECONDS, format_significant

_MAX_SERIES = 5


@dataclass(frozen=True)
class VersionSeries:
    """The versions, in launch order."""

    names: Sequence[str]
    times_ns: "pd.Series[float]"
    verdicts: Sequence[LaunchVerdict]

    @property
    def last(self) -> LaunchVerdict:
        return self.verdicts[-1]

    @property
    def summary(self) -> str:
        """A sentence that gives the fastest version's speedup over the first."""
        gain = format_significant(self.times_ns.iloc[0] / self.times_ns.min(), 3)
        return (
            f"Of {len(self.names)} kernels that seem to be versions of one, "
            f"“{self.names[int(self.times_ns.argmin())]}” is {gain} times as fast as "
            f"“{self.names[0]}”"
        )


def _iter_series(result: Diagnosis) -> Iterator[VersionSeries]:
    """Yield up to `_MAX_SERIES` groups of kernels that seem to be versions of one."""
    names = shorten_distinct_names(result.kernels["kernel"])
    medians = result.launches.groupby("kernel")["duration_ns"].median()
    rows = dict(zip(result.kernels["kernel"], result.kernels["row"], strict=True))
    for kernels in result.ladders[:_MAX_SERIES]:
        yield VersionSeries(
            [names[kernel] for kernel in kernels],
            medians[kernels].reset_index(drop=True),
            [result.verdicts[rows[kernel]] for kernel in kernels],
        )


def find_sole_series(result: Diagnosis) -> VersionSeries | None:
    """Return the series if it consists of all the user's kernels. It then leads the page."""
    user_kernels = {
        verdict.launch.kernel for verdict in result.verdicts if not verdict.launch.library
    }
    return next(_iter_series(result)) if [user_kernels] == list(map(set, result.ladders)) else None


def build_series_sections(result: Diagnosis) -> Iterator[Section]:
    """Yield a chart per series of versions, unless the result is a sole series."""
    if not find_sole_series(result):
        yield from (
            Section(series.summary, build_series_chart(series)) for series in _iter_series(result)
        )


def build_series_chart(series: VersionSeries) -> list[Block]:
    """Return a plot and a table of each version's median time."""
    times, positions = series.times_ns, list(range(1, len(series.names) + 1))
    rows = pd.DataFrame(
        {
            "name": [
                f"{number}. {name}" for number, name in zip(positions, series.names, strict=True)
            ],
            "time_ns": times,
            "speed": times.min() / times,
            "step": (times.shift() / times)
            .dropna()
            .map(lambda step: f"{format_significant(step, 3)}×"),
            "cause": [format_label(verdict) for verdict in series.verdicts],
        }
    )
    columns = [
        Column("name", "Version", "name"),
        Column("time_ns", "Median launch", "time"),
        Column("speed", "Speed relative to the fastest", "bar"),
        Column("step", "Speedup", "formatted"),
        Column("cause", "Cause"),
    ]
    line = Series("Median launch", positions, list(times / NANOSECONDS["us"]), "line_and_points")
    plot = Plot(
        "The time of each version, in launch order",
        "Version",
        "Time (µs)",
        [line],
        log_y=True,
        x_ticks={position: str(position) for position in positions},
        y_from_zero=False,
        is_compact=True,
    )
    return [plot, Table(rows, columns, len(rows))]
