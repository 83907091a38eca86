import pytest

from tests.support.builder import NsysTrace


@pytest.fixture
def trace(tmp_path):
    return NsysTrace(tmp_path)
