import nsysan
from tests.resources import get_fixture_path
from tests.support.builder import NsysTrace


def _analyze_unmatched_free(directory):
    trace = NsysTrace(directory)
    trace.add_allocation(10, -500, address=1)
    return nsysan.memory(trace.load())


CASES = {
    "memory_before_capture": _analyze_unmatched_free,
    "memory_growth": lambda directory: nsysan.memory(get_fixture_path("leak")),
}
