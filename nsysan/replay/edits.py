"""Edits: the effects of an optimization on a recorded run, as data. Any can be combined."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nsysan.model.intervals import Intervals

HostTimes = Intervals | Mapping[int, Intervals]
"""Times on every thread, or by thread."""
Amount = float | NDArray[Any]
"""A number, or one for each of `Replay.operations`. What is uncertain has three such rows, as
`cost` gives them: the likely one lies between the two ends of its range."""


class EstimateBound(Enum):
    """Which value each uncertain amount takes in a replay."""

    LOW = auto()
    LIKELY = auto()
    HIGH = auto()
    IDEAL = auto()
    """Whatever an edit shortens takes no time."""


def select_value(amount: Amount, bound: EstimateBound) -> NDArray[np.float64]:
    """Return the value of `amount` at `bound`."""
    values = np.asarray(amount, float)
    if values.ndim < 2:
        return values
    if bound in (EstimateBound.LOW, EstimateBound.HIGH):
        return np.asarray(values.min(axis=0) if bound is EstimateBound.LOW else values.max(axis=0))
    return np.asarray(values[1])


def select_factor(factor: Amount, bound: EstimateBound) -> NDArray[np.float64]:
    """Return the value of `factor` at `bound`; at IDEAL, 0 for a speed-up and otherwise 1."""
    values = select_value(factor, bound)
    return np.where(values < 1, 0.0, 1.0) if bound is EstimateBound.IDEAL else values


@dataclass(frozen=True, eq=False)
class Scale:
    """Multiply the duration of the `Replay.operations` in `mask`. Their launch calls remain.

    Edits with the same `waste` remove the same time, so only the smallest factor applies.
    """

    mask: ArrayLike
    factor: Amount
    waste: str = ""
    is_hypothetical: bool = False
    """Whether the user chose the factor, so that it applies on top of any `MinDuration`."""


@dataclass(frozen=True, eq=False)
class MinDuration:
    """No combination of `Scale` edits shortens an operation below its floor, unless it removes
    it."""

    duration_ns: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Merge:
    """Fuse the operations in `mask` with their predecessors, which removes the gaps."""

    mask: ArrayLike


@dataclass(frozen=True, eq=False)
class ScaleHost:
    """Multiply the host's own time. Its waits for the GPU follow from the schedule."""

    times: HostTimes
    factor: Amount


@dataclass(frozen=True, eq=False)
class DropWaits:
    """The calls that began in these times return without waiting for the GPU."""

    times: HostTimes


@dataclass(frozen=True, eq=False)
class DropStaging:
    """The copies in `mask` start without staging through the driver's buffer."""

    mask: ArrayLike


@dataclass(frozen=True, eq=False)
class LaunchAsGraph:
    """One call launches each interval's operations, in place of the host's time there."""

    times: HostTimes


@dataclass(frozen=True, eq=False)
class SkipSteps:
    """Exclude these steps from the mean."""

    steps: ArrayLike


@dataclass(frozen=True, eq=False)
class Save:
    """Subtract time from the mean step, for a cause that is not in the graph."""

    time_ns: Amount


@dataclass(frozen=True, eq=False)
class Floor:
    """The mean step takes at least this long, for work that now runs concurrently."""

    time_ns: Amount


@dataclass(frozen=True, eq=False)
class OnRanks:
    """In a job: edits per rank index."""

    edits: Mapping[int, Sequence["Edit"]]


@dataclass(frozen=True, eq=False)
class ScaleStep:
    """In a job: multiply the step time, for a schedule with `launches` times as many launches."""

    factor: Amount
    launches: float


Edit = (
    Scale
    | MinDuration
    | Merge
    | ScaleHost
    | DropWaits
    | DropStaging
    | LaunchAsGraph
    | SkipSteps
    | Save
    | Floor
    | OnRanks
    | ScaleStep
)
