"""A case for each warning and finding about a server."""

import nsysan
from tests.support.servers import Batch, Server, build_traffic, format_vllm_label


def _analyze_two_captures(directory):
    Server(format_vllm_label).write(directory, name="long")
    Server(format_vllm_label).write(directory, build_traffic(4), name="short")
    (directory / "cut.json").write_text('{"traceEvents": [')
    return nsysan.serving(sorted(directory.iterdir()))


def _make_server_case(server, batches=None):
    return lambda directory: nsysan.serving(server.write(directory, batches))


_ONE_REQUEST = [Batch(0, 1, 2000), *[Batch(1)] * 7]
CASES = {
    "no_kv_cache": _make_server_case(Server(recomputes=True), _ONE_REQUEST),
    "growing_cache": _make_server_case(Server(graphs="none", python=200, grows=True), _ONE_REQUEST),
    "scheduler_not_overlapped": _make_server_case(Server(format_vllm_label, scheduling=2000)),
    "prefills_hold_up_decodes": _make_server_case(
        Server(format_vllm_label), build_traffic(tokens=30_000)
    ),
    "bandwidth_bound": _make_server_case(Server(format_vllm_label), build_traffic(tokens=100)),
    "model_too_large": lambda directory: nsysan.serving(
        Server(format_vllm_label).write(directory), model_bytes=10**12
    ),
    **dict.fromkeys(["ranks_differ", "file_left_out"], _analyze_two_captures),
}
