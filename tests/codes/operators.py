import nsysan
from tests.support.kineto_builder import Kineto


def _analyze_work_outside_operators(tmp_path):
    trace = Kineto()
    trace.add_operator("aten::empty", 1, 2)
    trace.add_kernel("replayed", 10, 20, at=5)
    return nsysan.operators(trace.load(tmp_path))


CASES = {"work_outside_operators": _analyze_work_outside_operators}
