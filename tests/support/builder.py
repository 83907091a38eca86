"""Builds small Nsight Systems exports record by record."""

import random
import sqlite3
from collections import defaultdict
from contextlib import closing
from itertools import count

import nsysan

US = 1_000
MS = 1_000_000
CUPTI = "CUPTI_ACTIVITY_KIND_"
NO_ID = 0xFFFFFFFF
PAGEABLE, PINNED, DEVICE = range(3)


def encode_global_id(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


class NsysTrace:
    """Times are nanoseconds. Work with `launch=(start, end)` gets its API call too."""

    def __init__(self, directory):
        self.directory = directory
        self.tables = defaultdict(list)
        self.strings = {}
        self.correlations = defaultdict(lambda: count(1))
        self.files = count()
        self.add_gpu(0)

    def add(self, table, **row):
        self.tables[table].append(row)

    def intern_string(self, text):
        return self.strings.setdefault(text, len(self.strings) + 1)

    def add_gpu(self, number, name="Test GPU", **columns):
        self.add(
            "TARGET_INFO_GPU",
            **{"id": number, "cuDevice": number, "name": name, "smCount": 8, **columns},
        )

    def add_stream(self, number, kind, pid=1):
        flag = ["blocking", "non_blocking", "default"].index(kind) + 1
        self.add("TARGET_INFO_CUDA_STREAM", processId=pid, streamId=number, flag=flag)

    def add_call(self, name, start, end, pid=1, tid=1, correlation=None, **columns):
        correlation = correlation or next(self.correlations[pid])
        self.add(
            CUPTI + "RUNTIME",
            start=start,
            end=end,
            globalTid=encode_global_id(pid, tid),
            correlationId=correlation,
            nameId=self.intern_string(name),
            **columns,
        )
        return correlation

    def _add_operation(
        self,
        table,
        api,
        start,
        end,
        columns,
        launch=None,
        stream=7,
        device=0,
        pid=1,
        tid=1,
        correlation=None,
    ):
        if launch:
            correlation = self.add_call(api, *launch, pid, tid, correlation)
        correlation = correlation or next(self.correlations[pid])
        self.add(
            CUPTI + table,
            start=start,
            end=end,
            deviceId=device,
            streamId=stream,
            globalPid=encode_global_id(pid),
            correlationId=correlation,
            **columns,
        )
        return correlation

    def add_kernel(self, start, end, name="work", grid=1, **where):
        shape = {"gridX": grid, "gridY": 1, "gridZ": 1, "blockX": 32, "blockY": 1, "blockZ": 1}
        columns = {"demangledName": self.intern_string(name), **shape}
        return self._add_operation("KERNEL", "cudaLaunchKernel_v7000", start, end, columns, **where)

    def add_graph(self, start, end, **where):
        return self._add_operation("GRAPH_TRACE", "cudaGraphLaunch_v10000", start, end, {}, **where)

    def add_copy(
        self, start, end, size=1000, source=PINNED, api="cudaMemcpyAsync_v3020", to=DEVICE, **where
    ):
        kind = 1 if source != DEVICE else 8 if to == DEVICE else 2
        columns = {"bytes": size, "copyKind": kind, "srcKind": source, "dstKind": to}
        return self._add_operation("MEMCPY", api, start, end, columns, **where)

    def add_range(self, name, start, end, pid=1, tid=1, domain=0, kind=59, **columns):
        self.add(
            "NVTX_EVENTS",
            start=start,
            end=end,
            eventType=kind,
            text=name,
            domainId=domain,
            globalTid=encode_global_id(pid, tid),
            **columns,
        )

    def add_allocation(self, time, size, address, kind=DEVICE, device=0, pid=1, tid=1):
        """A negative size frees. From before the capture, at time zero, there is no call."""
        name = "cudaMalloc_v3020" if size > 0 else "cudaFree_v3020"
        self.add(
            "CUDA_GPU_MEMORY_USAGE_EVENTS",
            start=time,
            globalPid=encode_global_id(pid),
            deviceId=device,
            address=address,
            bytes=abs(size),
            memKind=kind,
            memoryOperationType=int(size < 0),
            correlationId=self.add_call(name, time, time + 1, pid, tid) if time else 0,
        )

    def add_interval(self, table, name, start, end, pid=1, tid=1):
        self.add(
            table,
            start=start,
            end=end,
            globalTid=encode_global_id(pid, tid),
            nameId=self.intern_string(name),
        )

    def add_os_call(self, *arguments, **where):
        self.add_interval("OSRT_API", *arguments, **where)

    def add_overhead(self, *arguments, **where):
        self.add_interval("PROFILER_OVERHEAD", *arguments, **where)

    def add_event_call(self, name, event, start, end, stream=NO_ID, timestamp=0):
        ids = {"correlationId": self.add_call(name, start, end), "globalPid": encode_global_id(1)}
        ids |= {"deviceId": 0, "streamId": stream, "eventId": event}
        if "Record" in name:
            self.add(CUPTI + "CUDA_EVENT", timestamp=timestamp, **ids)
        else:
            self.add(CUPTI + "SYNCHRONIZATION", start=start, end=end, syncType=0, **ids)

    def save(self, name=None, shuffle=None):
        path = self.directory / (name or f"trace{next(self.files)}.sqlite")
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA synchronous = off")
            db.execute("CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT)")
            db.executemany(
                "INSERT INTO StringIds VALUES (?, ?)", [(i, s) for s, i in self.strings.items()]
            )
            for table, rows in self.tables.items():
                columns = list(dict.fromkeys(column for row in rows for column in row))
                values = [[row.get(column) for column in columns] for row in rows]
                if shuffle is not None:
                    random.Random(shuffle).shuffle(values)
                db.execute(f"CREATE TABLE {table} ({', '.join(f'`{c}`' for c in columns)})")
                db.executemany(
                    f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})", values
                )
            db.commit()
        return path

    def load(self, **options):
        return nsysan.load(self.save(**options))


def list_warning_codes(result):
    return [warning.code for warning in result.warnings]


def get_single_row(frame):
    [row] = frame.to_dict("records")
    return row
