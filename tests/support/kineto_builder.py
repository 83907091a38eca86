"""Small PyTorch profiler traces, written in tests. Times are in microseconds."""

import itertools
import json

import nsysan

A100 = {
    "id": 0,
    "name": "NVIDIA A100-SXM4-40GB",
    "computeMajor": 8,
    "computeMinor": 0,
    "numSms": 108,
}
PID, MAIN, BACKWARD = 500, 500, 501


class Kineto:
    def __init__(self, **header):
        self.header = {"schemaVersion": 1, "deviceProperties": [A100], **header}
        self.events = []
        self._correlations = itertools.count(1)

    def add(self, cat, name, start, end, tid=MAIN, pid=PID, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid}
        self.events.append(event | {"ts": start, "dur": end - start, "args": args})

    def add_call(self, name, start, end, tid=MAIN):
        correlation = next(self._correlations)
        self.add("cuda_runtime", name, start, end, tid, correlation=correlation)
        return correlation

    def add_kernel(self, name, start, end, at, tid=MAIN, stream=7, cat="kernel", **args):
        """GPU work, with its launch call of one microsecond."""
        call = "cudaLaunchKernel" if cat == "kernel" else "cudaMemcpyAsync"
        where = {"device": 0, "stream": stream, "correlation": self.add_call(call, at, at + 1, tid)}
        self.add(cat, name, start, end, stream, 0, **where, **args)

    def add_range(self, name, start, end, tid=MAIN):
        self.add("user_annotation", name, start, end, tid)

    def add_operator(
        self, name, start, end, dims=None, types=None, values=None, seq=None, tid=MAIN
    ):
        args = {"Input Dims": dims, "Input type": types, "Concrete Inputs": values}
        if seq is not None:
            args |= {"Sequence number": seq, "Fwd thread id": int("Backward" in name)}
        self.add(
            "cpu_op", name, start, end, tid, **{k: v for k, v in args.items() if v is not None}
        )

    def add_python_frame(self, frame, start, end):
        self.add("python_function", frame, start, end)

    def to_json(self, **options):
        return json.dumps({**self.header, "traceEvents": self.events}, **options)

    def save(self, directory, name="trace.json"):
        (directory / name).write_text(self.to_json())
        return directory / name

    def load(self, directory, name="trace.json"):
        return nsysan.load(self.save(directory, name))
