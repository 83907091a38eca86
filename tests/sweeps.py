"""Long sweeps run in full with `pytest --sweep`, and otherwise on a seeded sample."""

IS_FULL = False
"""Set by `conftest.py`, before any test is collected."""


def select_size(sample, full):
    """Return `full` under `--sweep`, else `sample`: a count of seeds or examples, or a list of
    inputs.
    """
    return full if IS_FULL else sample
