"""Array concatenation whose result dtype does not depend on the NumPy version."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def concatenate(*parts: ArrayLike) -> NDArray[Any]:
    """Join arrays and scalars into one flat array.

    A Python integer counts as int64. `np.append` is changing to cast it to the other part's dtype,
    in which a sentinel such as -1, or a timestamp beside narrow codes, would overflow.
    """
    return np.concatenate([np.asarray(part) for part in parts], axis=None)
