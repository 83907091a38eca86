from itertools import count

import pytest

import ncuan


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Write text or bytes to a new file. The scope is the session, so Hypothesis can use it."""
    directory, numbers = tmp_path_factory.mktemp("counters"), count()

    def write_input(content):
        path = directory / f"input{next(numbers)}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_input


@pytest.fixture(scope="session")
def read(save):
    return lambda content: ncuan.load(save(content))
