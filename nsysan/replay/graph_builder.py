"""Builds the dependency graph by following the calls in order, as the CUDA driver did.

A dependency that the recording contradicts is dropped. If the profile does not say which event or
stream a call named, the last operation that ended in time to be the cause is assumed.
"""

from bisect import bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nscommon.kernels import KernelClass
from nsysan.model.arrays import NONE, to_numpy
from nsysan.model.host.states import get_host_states
from nsysan.model.intervals import Indices, Times, get_bounds, iter_groups
from nsysan.model.kernel_classes import classify_operations
from nsysan.model.view import View, get_operations
from nsysan.replay.call_sequence import CallAction, CallRecord
from nsysan.replay.graph import NEVER, EdgeKind, Graph

_DEFAULT_QUEUE_DEPTH = 1024
"""Operations that the driver queues before a launch blocks, unless more were seen queued."""
_MIN_BLOCKING_DEPTH = 256
_MIN_BLOCKED_RATIO = 3
"""With a deep queue, a launch that takes this multiple of the usual time was blocked."""
_DEFAULT_LATENCY_NS, _DEFAULT_GAP_NS = 3_000, 1_000
"""Where a profile shows no example: from a launch to its start, and between queued operations."""
_SETTLED_NS = 20_000


@dataclass(frozen=True)
class LaunchQueue:
    """Typical launch times, and the launches that a full queue blocked."""

    call_ns: int
    latency_ns: int
    gap_ns: int
    depth: int
    blocked: frozenset[int]
    """Rows of the host calls."""


def measure_queue(view: View, rows: Indices) -> LaunchQueue:
    """Measure the launch queue from the sorted operations at `rows`."""
    all_operations = get_operations(view)
    work = all_operations.iloc[rows]
    work = work[work["call"] != NONE].drop_duplicates("call")
    if work.empty:
        return LaunchQueue(
            0, _DEFAULT_LATENCY_NS, _DEFAULT_GAP_NS, _DEFAULT_QUEUE_DEPTH, frozenset()
        )
    starts = get_bounds(work)[0]
    called, returned = work["call_start_ns"].to_numpy(), work["call_end_ns"].to_numpy()
    free = work["end_ns"].groupby(work["stream"]).shift().fillna(0).to_numpy()
    gaps = (starts - free)[(returned + _SETTLED_NS < free) & (starts >= free)]
    latencies = np.maximum(starts - returned, 0)[free + _SETTLED_NS < called]
    # Operations are in order of their starts, so those queued ahead lie between two rows.
    ahead = work.index.to_numpy() - np.searchsorted(get_bounds(all_operations)[0], called)
    call_ns = int(np.quantile(returned - called, 0.4))
    blocked = (
        (ahead >= _MIN_BLOCKING_DEPTH)
        & (returned - called > _MIN_BLOCKED_RATIO * call_ns)
        & (starts > returned)
    )
    for thread, indices in iter_groups(work["thread"].to_numpy()):
        full = get_host_states(view.profile).queue_full[thread]
        blocked[indices] |= full.measure_overlap(called[indices], returned[indices]) > 0
    return LaunchQueue(
        call_ns,
        int(min(np.median(latencies), _SETTLED_NS)) if len(latencies) else _DEFAULT_LATENCY_NS,
        int(min(np.median(gaps), _SETTLED_NS)) if len(gaps) else _DEFAULT_GAP_NS,
        int(ahead.max(initial=0 if blocked.any() else _DEFAULT_QUEUE_DEPTH)) + 1,
        frozenset(work["call"][blocked].tolist()),
    )


_MAX_RELEASE_NS = 15_000
"""An operation that ends this shortly before something resumes is assumed to have released it."""
_MAX_RECENT_LAUNCHES = 2048
"""A wait for an unknown event is matched among this many of the latest launches."""
_MAX_RECENT_COLLECTIVES = 16
_MAX_GRAPH_BRANCHES = 8
"""Work after a CUDA graph waits for this many of its last nodes to end."""


_SYNCHRONIZING_KINDS = {"default": "blocking", "blocking": "default"}

type StartCause = tuple[int, int, EdgeKind]
"""A node that an operation waits for, the default lag, and the kind of edge."""


class GraphBuilder:
    """Accumulates nodes and edges."""

    def __init__(self) -> None:
        self.times: list[int] = []
        self.starts: list[int] = []
        # Flat lists convert to arrays several times faster than lists of tuples.
        self._nodes: list[int] = []
        self._edges: list[int] = []
        self.origins: dict[int, int] = {}
        self.helpers: dict[int, int] = {}
        self.guessed = 0

    def add_node(
        self,
        time_ns: int,
        thread: int = NONE,
        call: int = NONE,
        row: int = NONE,
        duration_ns: int = 0,
    ) -> int:
        """Append a node that ends at `time_ns`, and return its index."""
        self.times.append(time_ns)
        self.starts.append(time_ns - duration_ns)
        self._nodes += row, duration_ns, thread, call
        return len(self.times) - 1

    def add_edge(self, source: int, lag_ns: int, kind: EdgeKind) -> None:
        """Add an edge from `source` to the newest node."""
        self._edges += source, len(self.times) - 1, lag_ns, kind

    def add_start_edges(self, causes: Sequence[StartCause]) -> None:
        """Link the newest node to `causes`. The one with the least slack keeps its recorded lag."""
        times, target, start_ns = self.times, len(self.times) - 1, self.starts[-1]
        ready_ns = max([times[node] + default_ns for node, default_ns, _ in causes])
        for node, default_ns, kind in causes:
            lag_ns = start_ns - times[node]
            if default_ns < lag_ns and times[node] + default_ns < ready_ns:
                lag_ns = default_ns
            self._edges += node, target, lag_ns, kind

    def build_graph(self) -> Graph:
        rows, durations, threads, calls = _split_columns(self._nodes)
        sources, targets, lags, kinds = _split_columns(self._edges)
        nodes = (np.array(self.times, np.int64), rows, durations, threads, calls)
        edges = (sources, targets, lags, kinds.astype(np.int8))
        return Graph(*nodes, *edges, self.origins, self.helpers, self.guessed)


def _split_columns(values: list[int]) -> Times:
    """Return the four interleaved columns of `values` as contiguous rows."""
    return np.fromiter(values, np.int64, len(values)).reshape(-1, 4).T.copy()


class DriverModel:
    """Tracks one process's streams and events through consecutive steps."""

    def __init__(
        self, builder: GraphBuilder, view: View, pid: int, rows: Indices, start_ns: int
    ) -> None:
        self._add, self._times = builder, builder.times
        work = get_operations(view).iloc[rows]
        columns = (work[column].tolist() for column in ("start_ns", "end_ns", "stream", "device"))
        self._work = dict(zip(rows.tolist(), zip(*columns, strict=True), strict=True))
        communicates = classify_operations(view.profile, work) == KernelClass.COMMUNICATION
        self._collective_rows = set(rows[np.asarray(communicates)].tolist())
        self._collectives: list[int] = []
        self._queue = measure_queue(view, rows)
        listed = view.profile.frame("streams", "pid", "stream", "kind").dropna()
        listed = listed[to_numpy(listed["pid"]) == pid]
        self._kinds = dict(zip(listed["stream"].tolist(), listed["kind"].tolist(), strict=True))
        self._devices: dict[int, int] = {}
        self.origin = builder.add_node(start_ns)
        """Stands for the GPU work before the steps."""
        builder.origins[self.origin] = start_ns
        # For each stream and event, the nodes that must have ended before what follows it.
        self._ahead: dict[int, list[int]] = {}
        self._events: dict[int, list[int]] = {}
        self._last_stream: dict[int, int] = {}
        self._last_record: dict[int, list[int]] = {}
        self._unsure_streams: set[int] = set()
        self._unsure_threads: set[int] = set()
        self._launched: list[int] = []
        self._by_end: list[tuple[int, int]] = []

    def get_effective_time(self, call: CallRecord) -> int:
        """Return when a call takes effect. An operation can start before its launch returns."""
        if call.action == CallAction.LAUNCH and call.call not in self._queue.blocked:
            return max(min(call.end_ns, self._work[call.rows[0]][0]), call.start_ns)
        return call.start_ns

    def execute_call(self, call: CallRecord, node: int) -> int:
        """Apply `call`, whose node is the newest, and return the thread's last node."""
        match call.action:
            case CallAction.LAUNCH:
                node = self._wait_for_queue(call, node)
                self._add_operations(call, node)
            case CallAction.UNSEEN_LAUNCH:
                self._add_operations(call, NONE)
            case CallAction.BLOCKING:
                [*_, copy] = self._add_operations(call, node)
                if self._add.starts[copy] < call.end_ns:
                    return self._add_wait(call, node, [copy])
            case CallAction.RECORD:
                recorded = self._get_stream_predecessors(self._resolve_stream(call))
                self._events[call.event] = self._last_record[call.thread] = recorded
            case CallAction.STREAM_WAIT:
                self._apply_stream_wait(call)
            case (
                CallAction.EVENT_SYNC
                | CallAction.STREAM_SYNC
                | CallAction.DEVICE_SYNC
                | CallAction.POLL
            ):
                # The GPU's clock can be a little ahead of the host's.
                until_ns = call.end_ns + _MAX_RELEASE_NS * (call.action != CallAction.POLL)
                ended = [n for n in self._find_awaited(call) if self._times[n] <= until_ns]
                return self._add_wait(call, node, ended)
        return node

    def _resolve_stream(self, call: CallRecord) -> int:
        """Return the call's stream, falling back to its thread's last stream, then NONE."""
        return self._last_stream.get(call.thread, NONE) if call.stream == NONE else call.stream

    def _get_stream_predecessors(self, stream: int) -> list[int]:
        """Return the nodes that new work on `stream` waits for.

        The legacy default stream and the blocking streams of its GPU wait for each other.
        """
        nodes = list(self._ahead.get(stream, [self.origin]))
        if partner := _SYNCHRONIZING_KINDS.get(self._kinds.get(stream, "")):
            for other, device in self._devices.items():
                if (
                    self._kinds.get(other) == partner
                    and self._devices.get(stream, device) == device
                ):
                    nodes += self._ahead[other]
        return nodes

    def _get_all_pending(self) -> list[int]:
        """Return the origin node and the nodes that each stream's next work must follow."""
        return [self.origin, *(node for nodes in self._ahead.values() for node in nodes)]

    def _find_last_ended(self, until_ns: int) -> list[int]:
        """Return the pending node that ended last by `until_ns`, as a list of at most one."""
        fitting = [n for n in self._get_all_pending() if self._times[n] <= until_ns]
        return [max(fitting, key=self._times.__getitem__)] if fitting else []

    def _infer_cross_stream_wait(self, row: int, stream: int, until_ns: int) -> list[int]:
        """Return the node on another stream that an unidentified stream wait most likely awaited.

        A collective waits for the work that produced its input, and other work for a collective,
        even if the wait took no time in the recording.
        """
        awaited = self._collectives[-_MAX_RECENT_COLLECTIVES:]
        if row in self._collective_rows:
            awaited = [n for other, ahead in self._ahead.items() if other != stream for n in ahead]
        ended = [node for node in awaited if self._times[node] <= until_ns]
        return sorted(ended, key=self._times.__getitem__)[-1:]

    def _find_resource_holder(self, start_ns: int) -> list[int]:
        """Return the node that ended just before a late start, so held the copy engine or
        the SMs.
        """
        at = bisect_right(self._by_end, (start_ns, len(self._times)))
        ended = [(self._times[self.origin], self.origin), *self._by_end[max(at - 1, 0) : at]]
        return [node for end_ns, node in ended if 0 <= start_ns - end_ns <= _MAX_RELEASE_NS][-1:]

    def _apply_stream_wait(self, call: CallRecord) -> None:
        """Make the stream depend on the awaited event; if unknown, flag it as uncertain."""
        if call.stream != NONE and call.event != NONE and call.event in self._events:
            ahead = self._ahead.get(call.stream, [self.origin])
            self._ahead[call.stream] = list(dict.fromkeys([*ahead, *self._events[call.event]]))
            return
        self._add.guessed += call.event == NONE or not self._events.keys() - {NONE}
        if call.stream == NONE:
            self._unsure_threads.add(call.thread)
        else:
            self._unsure_streams.add(call.stream)

    def _find_awaited(self, call: CallRecord) -> list[int]:
        """Return the nodes that a sync waits for, inferred from timing if not recorded."""
        if call.action == CallAction.DEVICE_SYNC:
            return self._get_all_pending()
        if call.action == CallAction.STREAM_SYNC and call.stream != NONE:
            known = self._get_stream_predecessors(call.stream)
            if call.stream not in self._unsure_streams:
                return known
        elif (
            call.action == CallAction.EVENT_SYNC
            and call.event != NONE
            and call.event in self._events
        ):
            return self._events[call.event]
        elif call.action == CallAction.STREAM_SYNC:
            known = self._get_stream_predecessors(self._resolve_stream(call))
        else:
            known = self._last_record.get(call.thread, [])
        during = [
            n
            for n in self._launched[-_MAX_RECENT_LAUNCHES:]
            if call.start_ns < self._times[n] <= call.end_ns
        ]
        return [*known, *sorted(during, key=self._times.__getitem__)[-1:]]

    def _add_wait(self, call: CallRecord, entered: int, awaited: Sequence[int]) -> int:
        """Add and return the node at which `call` stops waiting. The rest of the call is
        host time.
        """
        if not awaited:
            return entered
        last_ns = max(self._times[node] for node in awaited)
        released_ns = max(min(last_ns, call.end_ns), self._times[entered])
        node = self._add.add_node(released_ns, call.thread, call.call)
        self._add.add_edge(entered, 0, EdgeKind.ORDER)
        for source in awaited:
            self._add.add_edge(source, min(released_ns - self._times[source], 0), EdgeKind.WAIT)
        return node

    def _wait_for_queue(self, call: CallRecord, entered: int) -> int:
        """Add launch-queue back-pressure edges; return the node at which `call` is issued."""
        if call.call not in self._queue.blocked:
            if len(self._launched) >= self._queue.depth:
                oldest = self._launched[-self._queue.depth]
                if self._times[oldest] <= self._times[entered]:
                    self._add.add_edge(oldest, 0, EdgeKind.QUEUE)
            return entered
        released_ns = max(call.end_ns - self._queue.call_ns, call.start_ns)
        at = bisect_right(self._by_end, (released_ns, len(self._times)))
        dequeued = self._by_end[at - 1][1] if at else self.origin
        released = self._add.add_node(released_ns, call.thread, call.call)
        self._add.add_edge(entered, 0, EdgeKind.ORDER)
        self._add.add_edge(dequeued, released_ns - self._times[dequeued], EdgeKind.QUEUE)
        issued_ns = max(min(call.end_ns, self._work[call.rows[0]][0]), released_ns)
        node = self._add.add_node(issued_ns, call.thread, call.call)
        self._add.add_edge(released, issued_ns - released_ns, EdgeKind.HOST)
        return node

    def _add_operations(self, call: CallRecord, issued: int) -> list[int]:
        """Add the operations of `call`, and return their nodes in order of their ends."""
        times, starts, rows = self._times, self._add.starts, call.rows
        first_ns, _, stream, self._devices[stream] = self._work[rows[0]]
        before = [n for n in self._get_stream_predecessors(stream) if starts[n] <= first_ns]
        ready_ns = NEVER if issued == NONE else times[issued]
        for node in before:
            ready_ns = max(ready_ns, times[node])
        if stream in self._unsure_streams or call.thread in self._unsure_threads:
            before += self._find_last_ended(first_ns)
            before += self._infer_cross_stream_wait(rows[0], stream, first_ns)
            self._unsure_streams.discard(stream)
            self._unsure_threads.discard(call.thread)
        if first_ns - ready_ns > _MAX_RELEASE_NS:
            before += self._find_resource_holder(first_ns)
        causes = [(node, self._queue.gap_ns, EdgeKind.STREAM) for node in dict.fromkeys(before)]
        if issued != NONE:
            causes.append((issued, self._queue.latency_ns, EdgeKind.LAUNCH))
        causes = causes or [(self.origin, 0, EdgeKind.STREAM)]
        if len(rows) == 1:
            nodes = [self._add_operation(call, rows[0], causes)]
        else:
            nodes = self._add_graph_nodes(call, causes)
        self._launched.append(nodes[-1])
        end_ns = times[nodes[-1]]
        unfinished = [n for n in self._ahead.get(stream, ()) if times[n] > end_ns]
        self._ahead[stream] = unfinished[-1:] + nodes[-_MAX_GRAPH_BRANCHES:]
        self._last_stream[call.thread] = stream
        return nodes

    def _add_graph_nodes(self, call: CallRecord, causes: Sequence[StartCause]) -> list[int]:
        """Add the operations of a CUDA graph, and return their nodes in order of their ends.

        Each follows the previous one on its stream, and any branch that has ended. If it starts
        later than that, it follows the node that ended last. Root nodes follow `causes`.
        """
        ended: list[tuple[int, int]] = []
        tips: dict[int, int] = {}
        last_rows, to_join = {self._work[row][2]: row for row in call.rows}, list[int]()
        for row in call.rows:
            start_ns, end_ns, branch, _ = self._work[row]
            predecessors = [*to_join, *([tips[branch]] if branch in tips else [])]
            follows = [n for n in predecessors if self._times[n] <= start_ns]
            if all(start_ns - self._times[n] > _MAX_RELEASE_NS for n in follows):
                at = bisect_right(ended, (start_ns, len(self._times)))
                follows += [n for _, n in ended[max(at - 1, 0) : at] if n not in follows]
            inside = [(n, self._queue.gap_ns, EdgeKind.STREAM) for n in follows]
            node = tips[branch] = self._add_operation(call, row, inside or causes)
            to_join = [n for n in to_join if n not in follows] + [node] * (row == last_rows[branch])
            insort(ended, (end_ns, node))
        return [node for _, node in ended]

    def _add_operation(self, call: CallRecord, row: int, causes: Sequence[StartCause]) -> int:
        """Add the node of GPU operation `row` with edges from `causes`; return its index."""
        start_ns, end_ns, _, _ = self._work[row]
        node = self._add.add_node(end_ns, call.thread, call.call, row, end_ns - start_ns)
        self._add.add_start_edges(causes)
        if row in self._collective_rows:
            self._collectives.append(node)
        insort(self._by_end, (end_ns, node))
        return node
