"""A GPU and its host, simulated instruction by instruction: the reference for the replay.

It knows nothing of graphs or recordings. A changed program is simply run again.
"""

from hypothesis import strategies as st

from tests.support.builder import NO_ID, US

CALL, LATENCY, GAP = 4 * US, 3 * US, US
STREAMS, EVENTS, NAMES = (7, 8, 9), (1, 2), ("a", "b", "c")

_stream, _event, _name = map(st.sampled_from, (STREAMS, EVENTS, NAMES))
_length = st.integers(30, 900).map(lambda us: us * US)
_launch = st.tuples(st.just("launch"), _stream, _name, _length)
_instruction = st.one_of(
    _launch,
    _launch,
    st.tuples(st.just("host"), _name, _length),
    st.tuples(st.just("join"), _stream, _stream, _event),
    st.tuples(st.just("stream_sync"), _stream, _name),
    st.tuples(st.just("event_sync"), _stream, _event, _name),
    st.tuples(st.just("download"), _stream, _length),
)
programs = st.tuples(_launch, st.lists(_instruction, max_size=14)).map(lambda p: [p[0], *p[1]])


class GpuSimulator:
    def __init__(self, trace, kernels=None, ranges=None, no_sync=()):
        self.trace, self.kernels, self.ranges = trace, kernels or {}, ranges or {}
        self.no_sync = no_sync
        self.now, self.free = 0, dict.fromkeys(STREAMS, 0)
        for stream in STREAMS:
            trace.add_stream(stream, "non_blocking")

    def run(self, program, steps):
        """Each step ends by waiting for the whole GPU. Returns the mean step."""
        for step in range(steps):
            start = self.now
            for name, *arguments in program:
                getattr(self, f"run_{name}")(*arguments)
            self.trace.add_call(
                "cudaDeviceSynchronize", *self._record_call_times(max(self.free.values()))
            )
            self.trace.add_range(f"step {step}", start, self.now)
        return self.now / steps

    def _record_call_times(self, until=0):
        start, self.now = self.now, max(self.now, until) + CALL
        return start, self.now

    def _enqueue_work(self, stream, length):
        start = max(self.now + CALL + LATENCY, self.free[stream] + GAP)
        self.free[stream] = start + length
        return start, start + length

    def run_launch(self, stream, name, length):
        times = self._enqueue_work(stream, round(length * self.kernels.get(name, 1)))
        self.trace.add_kernel(*times, name, stream=stream, launch=self._record_call_times())

    def run_download(self, stream, length):
        times = self._enqueue_work(stream, length)
        call = self._record_call_times(times[1])
        self.trace.add_copy(*times, source=2, to=1, api="cudaMemcpy", stream=stream, launch=call)

    def run_host(self, name, length):
        start, self.now = self.now, self.now + round(length * self.ranges.get(f"work_{name}", 1))
        self.trace.add_range(f"work_{name}", start, self.now)

    def run_join(self, source, waiting, event):
        self.trace.add_event_call(
            "cudaEventRecord", event, *self._record_call_times(), stream=source
        )
        self.trace.add_event_call(
            "cudaStreamWaitEvent", event, *self._record_call_times(), stream=waiting
        )
        self.free[waiting] = max(self.free[waiting], self.free[source])

    def _record_wait(self, name, call, event, stream, until):
        times = self._record_call_times(0 if f"wait_{name}" in self.no_sync else until)
        self.trace.add_event_call(call, event, *times, stream=stream)
        self.trace.add_range(f"wait_{name}", *times)

    def run_stream_sync(self, stream, name):
        self._record_wait(name, "cudaStreamSynchronize", NO_ID, stream, self.free[stream])

    def run_event_sync(self, stream, event, name):
        self.trace.add_event_call(
            "cudaEventRecord", event, *self._record_call_times(), stream=stream
        )
        self._record_wait(name, "cudaEventSynchronize", event, NO_ID, self.free[stream])
