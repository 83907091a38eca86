"""Finding a program's steps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from tests.resources import get_fixture_path, get_shared_path
from tests.support import small_traces
from tests.support.builder import MS, US, NsysTrace
from tests.support.loops import add_steps, load_reference, load_without_ranges
from tests.support.small_traces import ADD, GEMM, build_step

pytestmark = pytest.mark.slow

# The count of steps and their mean in ms, from the programs and their recordings.
CLINIC = {
    "loader": (10, 328.4),
    "loader_fixed": (10, 71.2),
    "decode": (20, 12.5),
    "decode_fixed": (20, 0.8),
    "upload": (15, 42.3),
    "upload_fixed": (15, 10.4),
    "empty_cache": (15, 33.8),
    "empty_cache_fixed": (15, 23.4),
    "precision": (12, 31.4),
    "precision_fixed": (12, 20.9),
    "unfused": (12, 11.6),
    "unfused_fixed": (12, 2.2),
    "stalls": (36, 61.0),
    "stalls_fixed": (36, 19.7),
    "checks": (20, 26.7),
    "checks_fixed": (20, 28.2),
    "leak": (30, 5.3),
    "healthy": (12, 75.9),
    "operators": (20, 49.7),
    "whole_run": (10, 347),
    "generate": (3, 241.7),
}


def select_steps(result, kind):
    return list(result.steps["index"][result.steps["kind"] == kind])


@pytest.mark.parametrize("name", CLINIC)
@pytest.mark.sweep(3)
def test_real_loops_with_and_without_their_ranges(name, tmp_path):
    count, mean_ms = CLINIC[name]
    marked = nsysan.steps(load_reference(f"clinic/{name}"))
    assert (marked.source, len(marked.steps)) == ("nvtx", count)
    assert marked.mean_step_ns == pytest.approx(mean_ms * MS, rel=0.05)
    bare = nsysan.steps(load_without_ranges(f"clinic/{name}", tmp_path))
    assert bare.source == "pattern"
    assert abs(len(bare.steps) - count) <= 1
    assert bare.mean_step_ns == pytest.approx(mean_ms * MS, rel=0.05)


def test_checkpoints_are_outliers_and_a_cold_step_is_warm_up():
    stalls = nsysan.steps(load_reference("clinic/stalls"))
    assert (select_steps(stalls, "outlier"), stalls.outlier_period) == ([7, 19, 31], 12)
    assert stalls.step_ns == pytest.approx(19.1 * MS, rel=0.02)
    assert select_steps(nsysan.steps(load_reference("clinic/whole_run")), "warm_up") == [0]
    change = nsysan.compare(
        load_reference("clinic/loader"), load_reference("clinic/whole_run")
    ).wall_time
    assert change.ratio < 1.1


def test_tokens_inside_a_request_are_a_separate_loop_level():
    profile = load_reference("clinic/generate")
    level = nsysan.steps(profile).levels.nlargest(3, "count").query("33 <= count <= 36").iloc[0]
    assert len(nsysan.steps(profile, step=level["pattern"]).steps) == level["count"]


def test_nothing_repeats_in_one_launch(run):
    run("nsysan", "steps", get_fixture_path("first_launch")).assert_fails(
        3, "has no steps", "--step"
    )


def test_a_step_ends_with_its_work_when_the_host_runs_ahead(trace):
    for step in range(5):
        trace.add_range(f"step {step}", step * 100 * US, (step + 1) * 100 * US)
        launch = (step * 100 * US, step * 100 * US + 5 * US)
        trace.add_kernel(10 * US + step * MS, 10 * US + (step + 1) * MS, launch=launch)
    assert nsysan.steps(trace.load()).step_ns == MS


def test_an_outlier_is_explained_by_its_extra_work(run, trace):
    add_steps(trace, steps=9, pauses={4: 7 * MS}, between="checkpoint")
    result = run("nsysan", "steps", trace.save(), "--format", "json").json
    assert [step["kind"] for step in result["steps"]] == ["steady"] * 4 + ["outlier"] + [
        "steady"
    ] * 4
    assert (result["step_ns"], result["mean_step_ns"]) == (1020 * US, round(1020 * US + 7 * MS / 9))
    assert {"name": "checkpoint", "extra_ns": 7 * MS}.items() <= next(
        extra for extra in result["extras"] if extra["kind"] == "range"
    ).items()


def test_steps_that_get_slower_drift(trace):
    add_steps(trace, steps=12, pauses={step: step * 30 * US for step in range(12)})
    assert nsysan.steps(trace.load()).drift_ns == (1065 * US, 1305 * US)


def test_no_step_is_whole_where_records_are_lost():
    result = nsysan.steps(get_shared_path("public/training/graphs_with_missing_kernels.json.xz"))
    assert "No step was recorded whole" in result.to_html()


def test_the_steps_before_records_were_lost_are_whole_once_the_clock_is_corrected():
    result = nsysan.steps(get_shared_path("public/jobs/ddp_lost_kernel_records.sqlite.xz"))
    assert result.has_whole_steps
    assert "lost_gpu_records" in [warning.code for warning in result.warnings]
    assert result.step_ns == pytest.approx(50 * MS, rel=0.05)


@given(
    st.lists(st.sampled_from("abcd"), max_size=8),
    st.lists(st.integers(0, 100), min_size=5, max_size=9),
)
def test_a_known_period_is_detected_and_no_time_is_lost(tmp_path_factory, names, pauses):
    trace = NsysTrace(tmp_path_factory.mktemp("period"))
    pauses = {step: us * US for step, us in enumerate(pauses)}
    add_steps(trace, ["first", *names], len(pauses), pauses, marked=False)
    steps = nsysan.steps(trace.load()).steps
    assert list(steps["kernel_count"]) == [len(names) + 1] * len(pauses)
    assert list(steps["start_ns"][1:]) == list((steps["start_ns"] + steps["duration_ns"])[:-1])


ADAM = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>(int)"
FORWARD = [("embed", 50), *[(GEMM, 300), ("gelu", 40), (GEMM, 300), (ADD, 20)] * 5, ("loss", 30)]
BACKWARD = [("loss_backward", 30), *[(GEMM, 600), ("gelu_backward", 40), (GEMM, 600)] * 5]


def build_unmarked_trace(path, steps):
    """A trace of some lists of kernels, and the mean time that a list takes."""
    trace = small_traces.TorchTrace()
    trace.add_call("cudaDeviceSynchronize")
    began = trace.now
    for kernels in steps:
        build_step(*kernels)(trace)
        trace.add_copy("Memcpy DtoH (Device -> Pageable)", 2, 4)
    return nsysan.load(trace.write(path / "trace")), (trace.now - began) * US / len(steps)


@pytest.mark.parametrize("micro_batches", [[4] * 4, [8] * 3, [3, 5, 4, 6, 2]])
def test_a_step_ends_with_the_optimizer(tmp_path, micro_batches):
    steps = [(FORWARD + BACKWARD) * count + [(ADAM, 200)] for count in micro_batches]
    profile, mean_ns = build_unmarked_trace(tmp_path, steps)
    result = nsysan.steps(profile)
    assert len(result.steps) == len(steps)
    assert result.mean_step_ns == pytest.approx(mean_ns, rel=0.02)


@pytest.mark.parametrize("count", [6, 9])
@pytest.mark.parametrize("first", [0, 1, 2])
@pytest.mark.parametrize("batches", [1, 10])
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.sweep(6)
def test_an_evaluation_in_every_third_step_counts_for_the_mean(
    tmp_path, count, first, batches, before
):
    train, evaluate = [*FORWARD, *BACKWARD, (ADAM, 200)], [*FORWARD, ("accuracy", 10)] * batches
    both = evaluate + train if before else train + evaluate
    profile, mean_ns = build_unmarked_trace(
        tmp_path, [both if n % 3 == first else train for n in range(count)]
    )
    result = nsysan.steps(profile)
    assert len(result.steps) == count
    assert result.mean_step_ns == pytest.approx(mean_ns, rel=0.02)


def test_steps_whose_kernels_depend_on_the_data_end_with_their_read(tmp_path):
    def list_step_kernels(number):
        tried = [(f"convolve_{number}_{n}", 100) for n in range(40 + 17 * number)]
        return [("randn", 20), *tried, ("argmax", 10)]

    profile, mean_ns = build_unmarked_trace(
        tmp_path, [list_step_kernels(number) for number in (1, 0, 2)]
    )
    result = nsysan.steps(profile)
    assert (len(result.steps), result.mean_step_ns) == (3, pytest.approx(mean_ns, rel=0.02))


@pytest.mark.parametrize(
    ("name", "count", "mean_ms"),
    [
        ("field/engine.sqlite", 40, 5.6325),
        ("field/serve.sqlite", 32, 4.2436),
        ("field/generate.sqlite", 3, 200.46),
        ("field/sizes.sqlite", 3, 445.62),
    ],
)
def test_the_step_is_the_one_that_the_program_timed(name, count, mean_ms):
    result = nsysan.steps(nsysan.load(get_shared_path(f"profiles/{name}.xz")))
    assert len(result.steps) == count
    assert result.mean_step_ns == pytest.approx(mean_ms * MS, rel=0.05)


def test_a_graph_is_one_launch_whichever_branch_starts_first():
    """The program launches one graph 25 times."""
    assert (
        len(nsysan.steps(get_shared_path("public/nsys/2025_graph_nodes_overlap.sqlite")).steps)
        == 25
    )
