"""What a server's owner is told to change. Predictions are checked against the changed server."""

import re
from dataclasses import replace
from importlib import import_module

import pytest

import nsysan
from tests.resources import get_fixture_path, get_shared_path
from tests.support import small_traces
from tests.support.builder import MS
from tests.support.servers import (
    PAGED,
    SKINNY,
    Batch,
    Server,
    build_traffic,
    build_two_bursts,
    format_old_vllm_label,
    format_sglang_label,
    format_vllm_label,
)
from tests.sweeps import select_size

TRAINING = r"(?i)optimizer|\bAdam|\bloss\b|gradient|backward|training|DataLoader|epoch|stall"
ONE_REQUEST = [Batch(0, 1, 2000), *[Batch(1)] * 11]


def list_changes(result):
    return {finding.change: finding for finding in result.findings if finding.change}


def format_first_screen(review):
    content = review.to_dict()
    return str([content[key] for key in ("verdict", "findings", "warnings", "unjudged")])


def measure_mean_ns(directory, server, iterations):
    return nsysan.steps(server.write(directory, iterations, "changed")).mean_step_ns


@pytest.mark.parametrize(
    ("server", "text"),
    [
        (Server(format_vllm_label, "none", python=100), "without --enforce-eager"),
        (Server(format_sglang_label, "none", python=100), "without --disable-decode-cuda-graph"),
        (
            Server(format_vllm_label, "piecewise", python=600),
            '{"cudagraph_mode": "FULL_AND_PIECEWISE"}',
        ),
        (Server(format_vllm_label, captured=8, python=100), "--max-cudagraph-capture-size 40"),
        (Server(format_sglang_label, captured=8, python=100), "--cuda-graph-max-bs-decode 40"),
    ],
)
@pytest.mark.sweep(2)
def test_an_engine_gets_its_flag_for_graphs(tmp_path, server, text):
    server, iterations = replace(server, layers=8), [Batch(40), Batch(40), Batch(8)] * 2
    review = nsysan.review(server.write(tmp_path, iterations))
    finding = list_changes(review)["cuda_graph"]
    assert text in finding.fix
    after_ns = measure_mean_ns(tmp_path, replace(server, graphs="whole", captured=40), iterations)
    assert finding.predicted_step_ns == pytest.approx(after_ns, rel=0.1)
    assert not re.search(TRAINING, format_first_screen(review))


@pytest.mark.parametrize(
    ("label", "text"),
    [
        (format_vllm_label, "without --no-async-scheduling"),
        (format_sglang_label, "--disable-overlap-schedule"),
    ],
)
def test_the_wait_for_tokens_is_overlapped_and_never_removed(tmp_path, label, text):
    server, iterations = Server(label, scheduling=500), [Batch(8)] * 30
    findings = list_changes(nsysan.review(server.write(tmp_path, iterations)))
    assert list(findings) == ["overlap_scheduler"]
    assert text in findings["overlap_scheduler"].fix
    after_ns = measure_mean_ns(tmp_path, replace(server, overlapped=True), iterations)
    assert findings["overlap_scheduler"].predicted_step_ns == pytest.approx(after_ns, rel=0.12)


@pytest.mark.parametrize("label", [format_vllm_label, format_sglang_label])
def test_enabled_features_are_not_advised(tmp_path, label):
    server = Server(label, overlapped=True, scheduling=400, kernel="marlin::Marlin<bfloat16>")
    path = server.write(tmp_path, build_traffic(tokens=512, mixed=True))
    assert not nsysan.review(path).findings
    assert not nsysan.serving(path, model_bytes=10**9).findings


@pytest.mark.parametrize(
    ("label", "mixed", "line"),
    [
        (format_vllm_label, True, "--max-num-batched-tokens 512"),
        (format_sglang_label, False, "--chunked-prefill-size 512 --enable-mixed-chunk"),
        (format_sglang_label, True, "--chunked-prefill-size 512"),
    ],
)
@pytest.mark.sweep(1)
def test_chunked_prefill_predicts_no_gain_in_the_mean(tmp_path, label, mixed, line):
    server = Server(label, overlapped=True)
    result = nsysan.serving(server.write(tmp_path, build_traffic(tokens=30_000, mixed=mixed)))
    finding = list_changes(result)["chunked_prefill"]
    assert "the mean time is unchanged" in " ".join(str(result).split())
    assert (finding.line, finding.gain_ns) == (line, 0)
    chunked = nsysan.serving(
        server.write(tmp_path, build_traffic(tokens=512, mixed=True), "chunked")
    )
    low, high = re.search(r"ms \(([\d.]+) to ([\d.]+)\)", finding.evidence).groups()
    assert float(low) < chunked.hold_ups["gap_ns"].max() / MS < float(high)


def test_quantization_is_advised_only_when_bandwidth_bound(tmp_path):
    path = Server(format_vllm_label, overlapped=True, product=1000).write(tmp_path, [Batch(8)] * 8)
    for model_bytes in (None, 2 * 10**9):
        assert not nsysan.serving(path, model_bytes=model_bytes).findings
    review = nsysan.review(path).to_dict()
    assert not review["healthy"]
    assert "--model-size" in review["unjudged"]["how"]
    (finding,) = nsysan.serving(path, model_bytes=11 * 10**9).findings
    assert (finding.change, finding.line) == ("smaller_weights", "--quantization fp8_per_tensor")
    assert 2.2 * MS < finding.untraced.expected_ns < 3.3 * MS


def test_a_pause_in_a_loop_of_calls_counts_for_its_step(tmp_path):
    steps = nsysan.steps(Server().write(tmp_path, build_two_bursts())).steps
    assert list(steps["duration_ns"] > 1000 * MS) == [False, True]


def test_server_idle_time_without_requests_is_not_a_bottleneck(tmp_path):
    review = nsysan.review(
        Server(format_vllm_label, product=10, scheduling=5).write(tmp_path, build_two_bursts())
    )
    assert review.steps.steps["duration_ns"].max() < 11 * MS
    assert not review.findings
    assert "between requests" in str(review)


@pytest.mark.parametrize("case", [small_traces.write_sglang_steps, small_traces.write_vllm_steps])
def test_no_gain_comes_from_dropping_prefills(tmp_path, case):
    review = nsysan.review(case(tmp_path / "trace"))
    assert not review.findings
    assert not re.search(TRAINING, format_first_screen(review))


def test_rare_prefills_keep_their_share_of_a_long_run(tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("nsysan.replay.sample"), "MAX_REPLAYED_OPERATIONS", 200)
    server, iterations = (
        Server(format_vllm_label, "none", python=100),
        build_traffic(80, (20, 61), tokens=15_000),
    )
    finding = list_changes(nsysan.serving(server.write(tmp_path, iterations)))["cuda_graph"]
    after_ns = measure_mean_ns(tmp_path, replace(server, graphs="whole"), iterations)
    assert finding.predicted_step_ns == pytest.approx(after_ns, rel=0.05)


def test_a_loop_gets_a_cache_and_then_a_static_one(tmp_path):
    server = Server(graphs="none", python=300, recomputes=True)
    review = nsysan.review(server.write(tmp_path, ONE_REQUEST))
    assert [stage.change for stage in review.plan][:2] == ["kv_cache", "static_cache"]
    after_ns = measure_mean_ns(tmp_path, replace(server, recomputes=False), ONE_REQUEST)
    assert review.findings[0].predicted_step_ns == pytest.approx(after_ns, rel=0.25)


@pytest.mark.parametrize(("grows", "change"), [(True, "static_cache"), (False, "cuda_graph")])
def test_a_growing_kv_cache_prevents_graph_capture(tmp_path, grows, change):
    path = Server(graphs="none", python=200, grows=grows).write(tmp_path, ONE_REQUEST)
    findings = list_changes(nsysan.review(path))
    assert next(iter(findings)) == change
    assert len(findings.keys() & {"static_cache", "cuda_graph", "fewer_syncs"}) == 1


@pytest.mark.slow
def test_a_servers_ranks_are_not_told_to_overlap_their_all_reduces(tmp_path):
    for rank in (0, 1):
        job = {"backend": "nccl", "rank": rank, "world_size": 2}
        server = Server(format_vllm_label, overlapped=True, all_reduce=80)
        server.write(tmp_path, [Batch(8)] * 8, f"rank{rank}", distributedInfo=job)
    result = nsysan.ranks(tmp_path, jobs=1)
    assert len(result.collectives) == 32
    assert not list_changes(result)


def test_a_recorded_loop_gets_a_graph_for_its_decodes():
    review = nsysan.review(get_fixture_path("engine"))
    finding = review.findings[0]
    # With that graph and no profiler, the program timed 2.21 ms.
    assert finding.change == "cuda_graph"
    assert finding.untraced.low_ns < 2.21 * MS < finding.untraced.high_ns
    assert not re.search(TRAINING, format_first_screen(review))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("public/serving/generate_without_cache.json", ["kv_cache", "static_cache"]),
        ("profiles/field/generate.sqlite", ["static_cache"]),
        ("profiles/field/serve+graph.json", []),
        *select_size(
            [],
            [
                ("public/serving/generate_with_growing_cache.json", ["static_cache"]),
                ("public/serving/sglang_one_decode.json", []),
                ("public/serving/vllm_one_decode.json", []),
                ("profiles/field/generate.json", ["static_cache"]),
                ("profiles/field/serve+graph.sqlite", []),
            ],
        ),
    ],
)
@pytest.mark.sweep(2)
def test_the_plans_of_real_servers(name, changes):
    review = nsysan.review(get_shared_path(f"{name}.xz"))
    assert [stage.change for stage in review.plan] == changes
    assert list(list_changes(review))[:1] == changes[:1]
    assert not re.search(TRAINING, format_first_screen(review))


@pytest.mark.parametrize(
    ("iterations", "held_up"),
    [([Batch(30, 2, 32000)] * 8, True), ([Batch(0, 1, 32000), *[Batch(1)] * 5] * 3, False)],
    ids=["every iteration is mixed", "one request at a time"],
)
def test_prefills_delay_only_running_requests(tmp_path, iterations, held_up):
    review = nsysan.review(Server(format_vllm_label).write(tmp_path, iterations))
    assert ("chunked_prefill" in list_changes(review)) == held_up


def test_draft_model_graphs_are_not_detected_as_piecewise_or_overlapped(tmp_path):
    def graph(trace, layers):
        call = trace.add_call("cudaGraphLaunch", 30)
        for name in (SKINNY, PAGED) * layers:
            trace.add_kernel(name, 200, correlation=call)

    trace = small_traces.TorchTrace()
    for _ in range(12):
        graph(trace, 1)
        with trace.open_span("step[TARGET_VERIFY bs=8]"):
            graph(trace, 12)
        trace.add_copy("Memcpy DtoH (Device -> Pageable)", 2, 64)
        graph(trace, 1)
        trace.now += 2000
    assert set(list_changes(nsysan.review(trace.write(tmp_path / "drafts")))) == {
        "overlap_scheduler"
    }
    assert "piecewise" not in str(nsysan.serving(tmp_path / "drafts.json").to_dict())


@pytest.mark.slow
def test_a_real_mixed_iteration_gets_smaller_chunks_and_no_plan():
    review = nsysan.review(get_shared_path("public/serving/vllm_one_mixed_iteration.json.xz"))
    assert (review.plan, list(list_changes(review))) == ((), ["chunked_prefill"])


@pytest.mark.parametrize(
    ("label", "requests", "draft_tokens", "size"),
    [
        (format_vllm_label, 35, 0, 40),
        (format_vllm_label, 600, 0, 608),
        (format_vllm_label, 200, 2, 624),
        (format_old_vllm_label, 150, 3, 608),
    ],
)
def test_vllm_capture_size_covers_the_largest_decode(tmp_path, label, requests, draft_tokens, size):
    """vLLM 0.36 rounds the size 608 up to 203 requests of 3 tokens, which needs 609."""
    iterations = [Batch(count, draft_tokens=draft_tokens) for count in (requests, requests, 8)] * 2
    path = Server(label, captured=8, python=100, layers=8).write(tmp_path, iterations)
    finding = list_changes(nsysan.serving(path))["cuda_graph"]
    assert finding.line == f"--max-cudagraph-capture-size {size}"
    assert f'"max_decode_cudagraph_capture_requests": {requests}}}' in finding.fix


def test_a_server_with_unknown_bandwidth_is_not_healthy():
    review = nsysan.review(get_shared_path("public/serving/vllm_whole_capture.json.xz")).to_dict()
    assert not review["healthy"]
    assert "--model-size" in review["unjudged"]["how"]
