"""Small captures of JAX's profiler, in both formats. Times are in microseconds.

The protobuf encoding is written out here, independently of the importer's message definitions.
"""

import gzip
import itertools
import json
from collections import defaultdict
from contextlib import contextmanager

GPU, HOST = "/device:GPU:0", "/host:CPU"
MAIN, POOL = (HOST, 11, "python"), (HOST, 12, "tf_pjrt_thread_pool/12")
COMPUTE = (GPU, 13, "Stream #13(Compute)")
COPY_STREAMS = {
    "H2D": (GPU, 14, "Stream #14(MemcpyH2D)"),
    "D2H": (GPU, 15, "Stream #15(MemcpyD2H)"),
}
H100 = {
    "device_vendor": "Nvidia",
    "gpu_device_name": "NVIDIA H100 80GB HBM3",
    "core_count": 132,
    "compute_cap_major": 9,
    "compute_cap_minor": 0,
}


def encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_field(number, value):
    if isinstance(value, int):
        return encode_varint(number << 3) + encode_varint(value)
    data = value.encode() if isinstance(value, str) else value
    return encode_varint(number << 3 | 2) + encode_varint(len(data)) + data


def encode_message(*fields):
    return b"".join(itertools.starmap(encode_field, fields))


def encode_program(instructions):
    """Encode an HloProto from a mapping of instruction names to (op_name, file, line)."""
    encoded = [
        encode_message((1, name), (7, encode_message((2, scope), (3, file), (4, line))))
        for name, (scope, file, line) in instructions.items()
    ]
    return encode_field(1, encode_field(3, encode_message(*((2, item) for item in encoded))))


class XlaCapture:
    """Simulates a program: `host_us` is the Python thread's clock, and `gpu_us` the GPU's."""

    def __init__(self, call_line=MAIN):
        self.lines, self.planes = defaultdict(list), {GPU: H100, HOST: {}}
        self.programs, self.warnings, self.call_line = {}, [], call_line
        self.host_us = self.gpu_us = 100
        self._correlation_ids = itertools.count(1)

    def add_event(self, line, event, start, end, **stats):
        self.lines[line].append((event, start, end, stats))

    @contextmanager
    def open_span(self, name, **stats):
        start = self.host_us
        self.host_us += 1
        yield
        self.host_us += 1
        self.add_event(MAIN, name, start, self.host_us, **stats)

    def run_module(self, name, kernels, *, dispatch_us=60, as_graph=True, compile_us=0):
        """Call a jitted function whose `kernels` are (name, duration) pairs."""
        with self.open_span(f"PjitFunction({name})"):
            if compile_us:
                with self.open_span("backend_compile_and_load"):
                    self.host_us += compile_us
            self.host_us += dispatch_us
            with self.open_span(f"jit_{name}:XLA GPU module"):
                for group in [kernels] if as_graph else [[kernel] for kernel in kernels]:
                    self._launch_kernels(name, group, as_graph)

    def _launch_kernels(self, module, kernels, as_graph):
        ids = {"correlation_id": next(self._correlation_ids)}
        call = "cuGraphLaunch (CudaGraph:2)" if as_graph else kernels[0][0]
        self.add_event(self.call_line, call, self.host_us, self.host_us + 8, **ids)
        self.host_us += 10
        for name, duration in kernels:
            start = max(self.gpu_us + 1, self.host_us)
            self.gpu_us = start + duration
            stats = {
                "hlo_module": f"jit_{module}",
                "hlo_op": "command_buffer" if as_graph else name,
                "program_id": 1,
                "kernel_details": "regs:16 dynamic_shared:8 grid:9,2,1 block:128,1,1",
            }
            self.add_event(COMPUTE, name, start, self.gpu_us, **ids, **stats)

    def _add_copy(self, direction, start, duration, details):
        """XLA issues copies from its thread pool, on streams of their own."""
        stats = {"correlation_id": next(self._correlation_ids), "memcpy_details": details}
        self.add_event(POOL, f"Memcpy{direction}", self.host_us + 10, self.host_us + 18, **stats)
        self.add_event(
            COPY_STREAMS[direction], f"Memcpy{direction}", start, start + duration, **stats
        )
        self.gpu_us = max(self.gpu_us, start + duration)

    def read_scalar(self):
        with self.open_span("np.asarray(jax.Array)"):
            start = max(self.gpu_us + 2, self.host_us + 20)
            self._add_copy("D2H", start, 3, "kind_src:device kind_dst:pinned size:4 dest:0 async:1")
            self.host_us = self.gpu_us + 30

    def copy_batch(self, size, duration):
        with self.open_span("BatchedDevicePut"):
            details = f"kind_src:pinned kind_dst:device size:{size} dest:0 async:1"
            self._add_copy("H2D", self.host_us + 20, duration, details)
            self.host_us += 40

    def save_xplane(self, path):
        planes = [self._encode_metadata_plane(), *map(self._encode_plane, self.planes)]
        fields = [*((1, plane) for plane in planes), *((3, text) for text in self.warnings)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_message(*fields))
        return path

    def _encode_metadata_plane(self):
        entries = [
            encode_message((2, f"jit_f({key})"), (5, encode_field(6, encode_program(program))))
            for key, program in self.programs.items()
        ]
        fields = [(4, encode_message((1, key), (2, entry))) for key, entry in enumerate(entries, 1)]
        return encode_message((2, "/host:metadata"), *fields)

    def _encode_plane(self, plane):
        event_ids, stat_ids = (defaultdict(itertools.count(1).__next__) for _ in range(2))

        def encode_stat(key, value):
            if key == "hlo_module":  # A reference to a string among the stats' names.
                return encode_message((1, stat_ids[key]), (7, stat_ids[value]))
            return encode_message((1, stat_ids[key]), (4 if isinstance(value, int) else 5, value))

        def encode_event(name, start, end, stats):
            times = [(2, round(start * 1e6))] + [(3, round((end - start) * 1e6))] * (end > start)
            encoded = ((4, encode_stat(*stat)) for stat in stats.items())
            return encode_message((1, event_ids[name]), *times, *encoded)

        fields = [(2, plane), *((6, encode_stat(*stat)) for stat in self.planes[plane].items())]
        for (owner, line_id, name), events in self.lines.items():
            if owner == plane:
                encoded = ((4, encode_event(*event)) for event in events)
                fields.append((3, encode_message((1, line_id), (2, name), *encoded)))
        for number, ids in ((4, event_ids), (5, stat_ids)):
            fields += [
                (number, encode_message((1, i), (2, encode_field(2, n)))) for n, i in ids.items()
            ]
        return encode_message(*fields)

    def save_json(self, path):
        pids = {plane: pid for pid, plane in enumerate(self.planes, 1)}
        events = [
            {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": plane}}
            for plane, pid in pids.items()
        ]
        for (plane, tid, name), line_events in self.lines.items():
            track = {"pid": pids[plane], "tid": tid}
            events.append({"ph": "M", **track, "name": "thread_name", "args": {"name": name}})
            events += [
                {"ph": "X", **track, "ts": start, "dur": end - start, "name": event}
                | {"args": {key: str(value) for key, value in stats.items()}}
                for event, start, end, stats in line_events
            ]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(json.dumps({"traceEvents": [*events, {}]}).encode()))
        return path
