from unittest.mock import patch

import nsysan
from tests.support.kineto_builder import Kineto


def _export_timeline(tmp_path, copies):
    trace = Kineto()
    trace.add_kernel("k", 10, 20, at=5)
    return nsysan.timeline([trace.save(tmp_path)] * copies, tmp_path / "out.json")


def _export_large_timeline(tmp_path):
    with patch("nsysan.exporters.timeline.alignment._LARGE_BYTES", 100):
        return _export_timeline(tmp_path, 1)


CASES = {
    "separate_clocks": lambda tmp_path: _export_timeline(tmp_path, 2),
    "large_timeline": _export_large_timeline,
}
