"""The factors that predictions assume, from `costs.tsv`.

`benchmarks/predictions.py` fits those that have a `prior`. The others have no measurement.
"""

import csv
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

Cost = NDArray[np.float64]
"""The low, likely and high value as three rows, which broadcast against one value per operation."""


@cache
def load_costs() -> Mapping[str, Sequence[float]]:
    """Return the low, likely and high value of each factor, by name."""
    lines = files(__package__).joinpath("costs.tsv").read_text("utf-8").splitlines()
    rows = csv.DictReader(lines, delimiter="\t")
    return {row["name"]: [float(row[key]) for key in ("low", "likely", "high")] for row in rows}


def get_cost(name: str) -> Cost:
    """Return the cost's values as a column vector, one row per estimate bound."""
    return np.array(load_costs()[name], float)[:, None]


def get_likely_cost(name: str) -> float:
    """Return the middle (likely) one of the cost's values."""
    return load_costs()[name][1]
