"""A server's iterations, its decodes, and their limit."""

import random

import pytest

import nsysan
from nscommon.errors import MissingData, UsageError
from nscommon.kernels import classify_kernel
from nscommon.units import parse_bytes
from tests.resources import get_fixture_path, get_shared_path
from tests.support import small_traces
from tests.support.builder import MS, US
from tests.support.servers import (
    LAYER_BYTES,
    Batch,
    Server,
    build_traffic,
    build_two_bursts,
    format_old_vllm_label,
    format_sglang_label,
    format_vllm_label,
    generate_traffic,
)
from tests.sweeps import select_size

H100_BYTES_PER_SECOND = 3.35e12
SEEDS = select_size([1], range(40))


def analyze_server(path, **options):
    return nsysan.serving(nsysan.load(path), **options)


def list_prefills(result):
    return list(result.iterations["index"][result.iterations["phase"] != "decode"])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("label", "engine"),
    [(format_vllm_label, "vllm"), (format_old_vllm_label, "vllm"), (format_sglang_label, "sglang")],
)
@pytest.mark.sweep(1)
def test_labels_give_the_phases_of_any_mix(tmp_path, seed, label, engine):
    batches, overlapped = (
        generate_traffic(random.Random(seed)),
        (label is format_sglang_label) == bool(seed % 2),
    )
    profile = nsysan.load(Server(label, overlapped=overlapped).write(tmp_path, batches))
    result, steps = nsysan.serving(profile).to_dict(), nsysan.steps(profile)
    assert result["engine"] == engine
    assert [(row["phase"], row["requests"], row["tokens"]) for row in result["iterations"]] == [
        (batch.phase, batch.new + batch.running, batch.prompt_tokens + batch.running)
        for batch in batches
    ]
    decodes = [batch.running for batch in batches if not batch.new]
    assert {row["requests"]: row["count"] for row in result["decode"]} == {
        requests: decodes.count(requests) for requests in decodes
    }
    assert result["overlapped"] is overlapped
    assert list(steps.steps["phase"]) == [batch.phase for batch in batches]
    assert "outlier" not in set(steps.steps["kind"])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("graphs", ["none", "whole"])
def test_without_labels_the_kernels_give_the_phases(tmp_path, seed, graphs):
    batches = generate_traffic(random.Random(seed), mixed=False)
    result = analyze_server(Server(graphs=graphs, overlapped=seed % 2).write(tmp_path, batches))
    assert result.engine is None
    assert list(result.iterations["phase"]) == [batch.phase for batch in batches]
    assert list(result.iterations["requests"]) == [batch.new + batch.running for batch in batches]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", [small_traces.write_sglang_steps, small_traces.write_vllm_steps])
def test_a_prefill_is_no_outlier(tmp_path, case, seed):
    rng = random.Random(seed)
    count = rng.randint(20, 60)
    prefills = sorted(rng.sample(range(count), rng.randint(1, count // 2)))
    profile = nsysan.load(case(tmp_path / "trace", count, prefills))
    steps = nsysan.steps(profile)
    assert (len(steps.steps), steps.step_ns) == (count, pytest.approx(8.16 * MS, rel=0.005))
    assert "outlier" not in set(steps.steps["kind"])
    assert list_prefills(nsysan.serving(profile)) == prefills


def test_one_step_of_a_server_without_labels_is_still_a_servers(tmp_path):
    result = analyze_server(Server().write(tmp_path), window="step:3")
    assert result.iterations[["phase", "tokens"]].values.tolist() == [["prefill", 2000]]


def test_a_copy_of_several_tensors_is_no_optimizer():
    name = "void at::native::multi_tensor_apply_kernel<TensorListMetadata<2>, CopyFunctor<int>>()"
    assert classify_kernel(name).kernel_class == "memory"


def test_nvtx_labels_are_read_too(trace):
    for number, batch in enumerate(build_traffic(6, prompts=[2])):
        start = number * MS
        trace.add_range(format_sglang_label(batch), start, start + 100 * US)
        trace.add_graph(start + 20 * US, start + 900 * US, launch=(start + 5 * US, start + 10 * US))
    result = nsysan.serving(trace.load())
    assert (result.engine, len(result.iterations), list_prefills(result)) == ("sglang", 6, [2])
    assert list(result.parts["part"]) == ["graphs", "idle"]


def test_decode_parts_add_up_and_prefills_stall_decodes(tmp_path):
    result = analyze_server(
        Server(format_vllm_label, all_reduce=15).write(tmp_path, build_traffic(prompts=(3, 4, 11)))
    )
    parts = dict(zip(result.parts["part"], result.parts["time_ns"] / US, strict=True))
    idle = parts.pop("idle")
    assert parts == {
        "products": 400,
        "attention": 200,
        "sampling": 22,
        "communication": 60,
        "other_kernels": 40,
    }
    assert 722 + idle == pytest.approx(result.decode_ns / US, rel=0.02)
    prefill_ns = 4 * 2500 * US + result.decode_ns
    assert result.prefill_tokens_per_second == pytest.approx(2000 / prefill_ns * 1e9, rel=0.01)
    assert list(result.hold_ups["index"]) == [5, 12]
    gaps = [2 * prefill_ns + result.decode_ns, prefill_ns + result.decode_ns]
    assert list(result.hold_ups["gap_ns"]) == pytest.approx(gaps, rel=0.01)


@pytest.mark.parametrize(("graphs", "launches"), [("none", 0), ("whole", 1), ("piecewise", 4)])
def test_graphs_are_whole_or_piecewise(tmp_path, graphs, launches):
    result = analyze_server(Server(format_vllm_label, graphs).write(tmp_path))
    assert result.graphs.values.tolist() == [["decode", graphs, 14], ["prefill", "none", 2]]
    assert result.iterations["graph_launches"][5] == launches


def test_time_without_requests_is_in_no_iteration(tmp_path):
    result = analyze_server(Server(format_vllm_label).write(tmp_path, build_two_bursts()))
    assert result.iterations["duration_ns"].max() < 12 * MS
    assert result.phases.set_index("phase")["share"]["waiting"] > 0.95
    assert result.hold_ups.empty


@pytest.mark.parametrize("graphs", ["none", "whole"])
def test_shapes_give_the_weights_even_if_only_a_prefill_shows_them(tmp_path, graphs):
    # Such a prompt's activations are larger than the weights.
    path = Server(format_vllm_label, graphs).write(tmp_path, build_traffic(tokens=40_000))
    limit = analyze_server(path).bandwidth
    assert limit.weight_bytes == 4 * LAYER_BYTES
    assert limit.limit_ns == pytest.approx(4 * LAYER_BYTES / H100_BYTES_PER_SECOND * 1e9, abs=1)
    assert limit.product_share == pytest.approx(LAYER_BYTES / 100e-6 / H100_BYTES_PER_SECOND)


def test_model_size_supplies_the_weights_that_a_graph_hides(tmp_path):
    path = Server(format_vllm_label).write(tmp_path, build_traffic(prompts=()))
    assert analyze_server(path).bandwidth.limit_ns is None
    assert "--model-size" in str(analyze_server(path))
    assert analyze_server(path, model_bytes=10**9).bandwidth.limit_ns == round(1e9 / 3350)
    too_large = analyze_server(path, model_bytes=10**11)
    assert too_large.bandwidth.share is None
    assert [warning.code for warning in too_large.warnings] == ["model_too_large"]


def test_a_size_needs_its_unit():
    assert [parse_bytes(text, "") for text in ("16GB", "1.5 GiB")] == [16 * 10**9, 3 * 2**29]
    for text in ("16", "8B params", "0GB", "-1GB", "1e30TB"):
        with pytest.raises(UsageError, match="--model-size"):
            parse_bytes(text, "--model-size")


@pytest.mark.slow
def test_a_directory_of_ranks_reports_the_rank_with_the_shortest_waits(tmp_path):
    for rank, (product, waits) in enumerate([(100, 50), (140, 10)]):
        Server(format_sglang_label, product=product, all_reduce=waits).write(
            tmp_path, name=f"rank{rank}"
        )
    Server(format_sglang_label).write(tmp_path, [Batch(0, 1, 900)] * 3, name="prefills")
    front_end = small_traces.TorchTrace()
    with front_end.open_operator("aten::empty"):
        front_end.write(tmp_path / "front_end")
    result = nsysan.serving(tmp_path, model_bytes=10**9)
    assert [row["input"].endswith("rank1.json") for row in result.to_dict()["ranks"]] == list(
        result.ranks["shown"]
    )
    assert (len(result.iterations), result.bandwidth.weight_bytes) == (16, 5 * 10**8)
    assert {warning.code for warning in result.warnings} == {"ranks_differ", "file_left_out"}


def test_a_missing_kv_cache_is_detected_from_growing_input(tmp_path):
    batches = [Batch(0, 1, 2000)] + [Batch(1)] * 7
    result = analyze_server(Server(recomputes=True).write(tmp_path, batches))
    assert (result.recomputes, list_prefills(result)) == (True, [0])
    assert list(result.iterations["tokens"]) == list(range(2000, 2008))


def test_a_matmul_is_compared_with_its_roofline_bound(tmp_path):
    shapes = nsysan.operators(Server(graphs="none").write(tmp_path)).shapes
    rows = shapes[shapes["name"] == "aten::mm"].sort_values("flops").to_dict("records")
    assert [row["roof"] for row in rows] == ["memory", "compute"]
    moved = LAYER_BYTES + 2 * 8 * (4096 + 32768)
    assert rows[0]["share_of_roof"] == pytest.approx(moved / 100e-6 / H100_BYTES_PER_SECOND)
    assert rows[1]["share_of_roof"] == pytest.approx(rows[1]["share_of_peak"])


@pytest.mark.parametrize(
    ("name", "reason"), [("train_base_1", "is a training run"), ("graphs", "has no iterations")]
)
def test_other_programs_are_rejected(name, reason):
    with pytest.raises(MissingData, match=reason):
        analyze_server(get_fixture_path(name))


def test_a_recorded_loop_has_its_prefills_at_the_right_indices():
    result = analyze_server(get_fixture_path("engine"))
    assert (len(result.iterations), list_prefills(result)) == (40, [2, 3, 11, 19, 20, 21, 33])
    assert list(result.iterations["requests"][list_prefills(result)]) == [9, 2, 14, 5, 16, 3, 7]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "prefills"),
    [
        ("serve.sqlite", 32, [0, 8, 16, 24]),
        ("serve+graph.sqlite", 32, [0, 8, 16, 24]),
        ("generate.sqlite", 48, [0, 16, 32]),
        # PyTorch's profiler began to record one iteration later.
        ("serve+graph.json", 32, [7, 15, 23, 31]),
        *select_size([], [("engine.json", 40, [1, 2, 10, 18, 19, 20, 32])]),
    ],
)
@pytest.mark.sweep(2)
def test_programs_without_labels(name, count, prefills):
    result = analyze_server(get_shared_path(f"profiles/field/{name}.xz"))
    assert (len(result.iterations), list_prefills(result)) == (count, prefills)


@pytest.mark.slow
def test_a_whole_capture_of_vllm():
    result = analyze_server(get_shared_path("public/serving/vllm_whole_capture.json.xz"))
    each = result.iterations
    assert list(each["phase"]) == ["prefill", "mixed", *["decode"] * 15]
    assert list(each["duration_ns"][:2]) == pytest.approx([69.7 * MS, 17.2 * MS], rel=0.005)
    assert list(each["graph_launches"][:3]) == [25, 25, 1]
    assert result.decode[["requests", "count"]].values.tolist() == [[2, 1], [4, 14]]
    assert result.decode["median_ns"][1] == pytest.approx(12.5 * MS, rel=0.005)
    assert {"scheduling", "inputs", "model", "sampling"} < set(result.host_phases["phase"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engine", "phase", "requests", "time_ms"),
    [
        ("vllm_one_mixed_iteration", "vllm", "mixed", 46, 156),
        ("sglang_one_decode", "sglang", "decode", 32, 10.45),
    ],
)
def test_one_iteration_cut_from_a_running_server(name, engine, phase, requests, time_ms):
    profile = nsysan.load(get_shared_path(f"public/serving/{name}.json.xz"))
    result = nsysan.serving(profile).to_dict()
    (only,) = result["iterations"]
    assert (result["engine"], only["phase"], only["requests"]) == (engine, phase, requests)
    assert only["duration_ns"] == pytest.approx(time_ms * MS, rel=0.005)
    assert nsysan.steps(profile).step_ns == only["duration_ns"]


@pytest.mark.slow
def test_a_recorded_decode_matmul_reaches_58_percent_of_the_bandwidth():
    path = get_shared_path("public/serving/generate_with_growing_cache.json.xz")
    shapes = nsysan.operators(path).to_dict()["shapes"]
    (row,) = (
        row for row in shapes if str(row["shape"]).replace(" ", "") == "[[1,2048],[2048,6144]]"
    )
    assert (row["roof"], row["share_of_roof"]) == ("memory", pytest.approx(0.58, abs=0.005))


def test_an_iteration_that_was_queued_before_the_window_counts_in_it():
    path = get_shared_path("public/serving/vllm_one_decode.json.xz")
    [time_ns] = nsysan.serving(path, window="8370878ns:").iterations["duration_ns"]
    assert time_ns == pytest.approx(10.7 * MS, rel=0.01)
