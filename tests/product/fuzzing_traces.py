"""PyTorch traces for the fuzzer, and damage that leaves them valid JSON."""

import gzip
import json
from copy import deepcopy

from tests.resources import FIXTURES
from tests.support.kineto_builder import BACKWARD, PID, Kineto

VALUES = [
    *(None, True, 0, -1, 1, 0.0005, 2**31, 2**32, 2**63 - 1, -(2**63), 10**30, 1e300, 9e15),
    *("", "7", "text", "\ud800", "a\nb\0", [], {}, [[]], [[-1, 2**70]], [None, "x"], {"a": {}}),
]


def _build_trace_with_every_category():
    groups = [{"pg_name": "0", "ranks": [0, 1]}]
    job = {"rank": 1, "world_size": 2, "pg_config": groups}
    trace = Kineto(distributedInfo=job, baseTimeNanoseconds=17 * 10**17)
    collective = {"Collective name": "allreduce", "In msg nelems": 8, "Out msg nelems": 8}
    collective |= {"dtype": "Float", "Process Group Name": "0", "Group size": 2}
    image = [[1, 3, 8, 8], [4, 3, 3, 3], *[[]] * 7]
    options = ["", "", "", "[1, 1]", "[0, 0]", "[1, 1]", "False", "[0, 0]", "1"]
    for step in range(4):
        at = 1000 * (step + 1)
        trace.add_range(f"ProfilerStep#{step}", at, at + 990)
        trace.add_python_frame("train.py(3): step", at + 1, at + 900)
        trace.add_operator("aten::mm", at + 10, at + 30, [[2, 3], [3, 4]], ["float"] * 2, seq=step)
        trace.add_kernel("volta_sgemm_32x32", at + 30, at + 200, at + 20, grid=[1, 1, 1])
        trace.add_operator("aten::convolution", at + 40, at + 60, image, ["float"] * 2, options)
        trace.add_kernel("implicit_convolve_sgemm", at + 200, at + 300, at + 50)
        trace.add_operator("MmBackward0", at + 100, at + 130, [[2, 4]], seq=step, tid=BACKWARD)
        trace.add_kernel("ncclKernel", at + 250, at + 500, at + 110, BACKWARD, 20, **collective)
        copy = "Memcpy DtoH (Device -> Pageable)"
        trace.add_kernel(copy, at + 500, at + 510, at + 140, cat="gpu_memcpy", bytes=4)
        record = trace.add_call("cudaEventRecord", at + 150, at + 151)
        wait = {"device": 0, "stream": 7, "wait_on_stream": 20, "wait_on_cuda_event_id": 1}
        wait["correlation"] = trace.add_call("cudaStreamWaitEvent", at + 160, at + 161)
        wait["wait_on_cuda_event_record_corr_id"] = record
        trace.add("cuda_sync", "Stream Wait Event", at + 160, at + 161, 7, 0, **wait)
        trace.add_call("cudaDeviceSynchronize", at + 170, at + 515)
        trace.add("overhead", "Activity Buffer Request", at + 171, at + 175, 0, -1)
        memory = {"Device Type": 1, "Device Id": 0, "Bytes": 512, "Addr": at}
        memory |= {"Total Allocated": 512 * (step + 1), "Total Reserved": 4096}
        where = {"pid": PID, "tid": PID, "ts": at + 12}
        trace.events.append({"ph": "i", "name": "[memory]", **where, "args": memory})
    return trace.to_json(indent=1).encode()


def build_traces():
    recorded = gzip.decompress((FIXTURES / "kineto" / "unfused_fixed.json.gz").read_bytes())
    return [_build_trace_with_every_category()] * 3 + [recorded]


def apply_json_mutation(data, rng):
    """Change or remove one field in some or all of the objects that have it."""
    trace = json.loads(data)
    events = trace["traceEvents"]
    for _ in range(rng.choice([1, 1, 3])):
        category = rng.choice(events).get("cat")
        alike = [event for event in events if event.get("cat") == category]
        headers = [
            trace,
            *_collect_objects(trace.get("deviceProperties")),
            trace.get("distributedInfo"),
        ]
        choices = [alike, alike, [event.get("args") for event in alike], [rng.choice(headers)]]
        objects = [each for each in _collect_objects(rng.choice(choices)) if each]
        if not objects:
            continue
        key, value, action = rng.choice(list(objects[0])), rng.choice(VALUES), rng.random()
        for each in objects[:: rng.choice([1, 2, 100])]:
            if action < 0.15:
                each.pop(key, None)
            elif action < 0.3 and type(each.get(key)) in (int, float):
                each[key] += rng.randrange(-2000, 2000)
            elif action < 0.35 and each is not trace:
                events.append(dict(each))
            elif action < 0.4:
                each.clear()
            else:
                each[key] = deepcopy(value)
    return json.dumps(trace).encode()


def _collect_objects(values):
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []
