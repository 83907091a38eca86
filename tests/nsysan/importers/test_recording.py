"""The JSON object that `nsysan record` adds to a profile."""

import json
import time

import pytest

import nsysan
from nscommon.diagnostics import Location
from nscommon.profile import Recording
from tests.support.builder import NsysTrace
from tests.support.kineto_builder import Kineto

MODEL = {"file": "src/train.py", "line": 31, "function": "main"}
WRITTEN = {"step_ns": 1500, "step_count": 8, "framework": "trainer", "locations": {"model": MODEL}}
EXPECTED = Recording(1500, 8, "trainer", {"model": Location("src/train.py", 31, "main")})


def write_pytorch_trace(directory, recording):
    trace = Kineto(nsysan=recording)
    trace.add_kernel("work", 10, 20, at=1)
    return trace.save(directory)


def write_nsys_export(directory, recording):
    trace = NsysTrace(directory)
    trace.add_kernel(10, 20)
    trace.add("NSYSAN_RECORDING", json=json.dumps(recording))
    return trace.save()


@pytest.mark.parametrize("write_profile", [write_pytorch_trace, write_nsys_export])
def test_recording_is_read_and_cached(tmp_path, monkeypatch, write_profile):
    monkeypatch.setenv("NSYSAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("nsysan.cache.profile_store.MIN_CACHED_BYTES", 0)
    path = write_profile(tmp_path, WRITTEN)
    time.sleep(0.05)  # A file is not cached within one file-system clock tick of its last write.
    assert nsysan.load(path).recording == EXPECTED
    assert list((tmp_path / "cache").rglob("*.arrow"))
    assert nsysan.load(path).recording == EXPECTED


@pytest.mark.parametrize("write_profile", [write_pytorch_trace, write_nsys_export])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (None, None),
        ([1], None),
        ({"step_ns": -5, "step_count": 3, "framework": "keras"}, Recording(step_count=3)),
        ({"step_ns": 9.6, "step_count": "x", "locations": 7, "new": 1}, Recording(step_ns=10)),
        (
            {"locations": {"model": {"file": 3}, "forward": MODEL | {"file": "/home/me/a.py"}}},
            Recording(locations={"forward": Location("a.py", 31, "main")}),
        ),
    ],
)
def test_invalid_fields_are_omitted(tmp_path, write_profile, written, expected):
    assert nsysan.load(write_profile(tmp_path, written)).recording == expected
