"""The critical path and what-if."""

from importlib import import_module

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from tests.resources import get_fixture_path, get_shared_path, list_shared_paths
from tests.support import small_traces
from tests.support.builder import MS, US, NsysTrace, list_warning_codes
from tests.support.loops import add_steps, load_public_vit, load_reference
from tests.support.simulator import GpuSimulator, programs

pytestmark = pytest.mark.slow

FACTORS = st.sampled_from([0.1, 0.5, 1, 3])


@given(programs, st.data())
def test_a_prediction_equals_running_the_changed_program(tmp_path_factory, program, data):
    directory = tmp_path_factory.mktemp("simulated")
    trace = NsysTrace(directory)
    before_ns = GpuSimulator(trace).run(program, 4)
    kernels = sorted({line[2] for line in program if line[0] == "launch"})
    ranges = sorted({f"work_{line[1]}" for line in program if line[0] == "host"})
    waits = sorted({f"wait_{line[-1]}" for line in program if line[0].endswith("_sync")})
    changes = {
        "kernels": {name: data.draw(FACTORS) for name in kernels},
        "ranges": {name: data.draw(FACTORS) for name in ranges},
        "no_sync": [name for name in waits if data.draw(st.booleans())],
    }
    profile = trace.load()
    result = nsysan.what_if(profile, step="step *", **changes)
    assert result.before_step_ns == before_ns
    after_ns = GpuSimulator(NsysTrace(directory), **changes).run(program, 4)
    assert result.after_step_ns == pytest.approx(after_ns, abs=10 * US)
    assert result.parts["after_ns"].sum() == result.after_step_ns
    path = nsysan.critical_path(profile, step="step *")
    assert path.parts["ns"].sum() == path.ranges["ns"].sum() == path.step_ns == before_ns


def test_the_path_leaves_out_a_kernel_that_another_stream_hides(trace):
    program = [("launch", 7, "long", 900 * US), ("launch", 8, "hidden", 500 * US)]
    GpuSimulator(trace).run([("host", "a", 300 * US), *program], 4)
    path = nsysan.critical_path(trace.load())
    parts = dict(zip(path.parts["name"], path.parts["ns"], strict=True))
    assert (parts["long"], parts["work_a"]) == (900 * US, 300 * US)
    assert "hidden" not in parts
    assert list(path.off_path["name"]) == ["hidden"]


def test_copies_on_two_streams_share_their_engine(trace):
    for step in range(4):
        at = step * 3 * MS
        for n, stream in enumerate((7, 8)):
            launch = (at + 10 * n * US, at + (10 * n + 5) * US)
            copy = (at + 10 * US + n * MS, at + 10 * US + (n + 1) * MS)
            trace.add_copy(*copy, size=10**7, stream=stream, launch=launch)
            launch = (launch[1], launch[1] + 4 * US)
            trace.add_kernel(copy[1] + US, copy[1] + 9 * US, stream=stream, launch=launch)
        trace.add_call("cudaDeviceSynchronize", at + 30 * US, at + 2100 * US)
        trace.add_range(f"step {step}", at, at + 3 * MS)
    parts = nsysan.critical_path(trace.load()).parts
    assert parts["ns"][parts["kind"] == "transfer"].sum() == 2 * MS


def test_without_steps_the_window_is_predicted(trace):
    add_steps(trace, ["a", "b"], steps=1, marked=False)
    result = nsysan.what_if(trace.load(), kernels={"b": 0.25})
    assert result.step_count is None
    assert result.before_step_ns - result.after_step_ns == 750 * US


def test_sampled_steps_represent_a_long_run(trace, monkeypatch):
    monkeypatch.setattr(import_module("nsysan.replay.sample"), "MAX_REPLAYED_OPERATIONS", 20)
    add_steps(trace, ["a", "b"], steps=60, pauses={9: 50 * MS, 30: 5 * MS, 40: 5 * MS})
    result = nsysan.what_if(trace.load(), kernels={"a": 0.5})
    assert result.sampled_steps < 20
    assert (result.before_step_ns, result.after_step_ns) == (3020 * US, 2520 * US)
    assert f"{result.sampled_steps} of" in result.to_html()


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--range", "load_bach=0", "load_batch"),
        ("--graph", "forwart", "forward"),
        ("--kernel", "nothing_like_it=0.5", "Its kernels include"),
        ("--class", "matmull=0.5", "matmul"),
        ("--range", "forward", "NAME=FACTOR"),
        ("--range", "forward=-1", "factor"),
        ("--range", "forward=nan", "factor"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(run, option, value, message):
    run("nsysan", "what-if", get_fixture_path("train_base_1"), option, value).assert_fails(
        2, message
    )


def test_the_commands_print_the_documented_keys(run, trace):
    path = add_steps(trace, ["a", "b"]).save()
    both = ("--kernel", "a=0.5", "--kernel", "b=0")
    predicted = run("nsysan", "what-if", path, *both, "--format", "json").json
    assert predicted["before_step_ns"] - predicted["after_step_ns"] == 1500 * US
    parts = run("nsysan", "critical-path", path, "--format", "json").json["parts"]
    assert {(p["kind"], p["name"], p["ns"]) for p in parts[:2]} == {
        ("kernel", "a", MS),
        ("kernel", "b", MS),
    }


def test_work_without_launch_calls_limits_the_prediction(trace):
    add_steps(trace).add_kernel(1100 * US, 1900 * US, stream=8)
    assert "missing_dependencies" in list_warning_codes(nsysan.what_if(trace.load()))


# Real runs of pipeline.cu with one part changed.
PIPELINE = {
    "prepare_0": ({"ranges": {"prepare": 0}}, 6.318),
    "bookkeeping_0": ({"ranges": {"bookkeeping": 0}}, 7.810),
    "decide_0": ({"ranges": {"decide": 0}}, 6.878),
    "check_0": ({"no_sync": ["check"]}, 6.808),
    "encode_2000": ({"kernels": {"*encode*": 2000 / 2400}}, 7.422),
    "encode_1200": ({"kernels": {"*encode*": 1200 / 2400}}, 7.025),
    "side_400": ({"kernels": {"*side*": 400 / 1600}}, 7.821),
    "side_4000": ({"kernels": {"*side*": 4000 / 1600}}, 9.412),
    "refine_10": ({"kernels": {"*refine*": 10 / 80}}, 6.889),
    "background_0": ({"kernels": {"*background*": 0}}, 7.808),
    "all_kernels_fast": ({"kernels": {"*": 0.25}}, 4.570),
}


@pytest.mark.parametrize("name", PIPELINE)
@pytest.mark.sweep(3)
def test_one_run_of_the_pipeline_predicts_the_others(name):
    changes, real_ms = PIPELINE[name]
    predicted = nsysan.what_if(load_reference("pipeline/base"), **changes)
    assert predicted.after_step_ns == pytest.approx(real_ms * MS, rel=0.03)


@pytest.mark.parametrize("name", list_shared_paths("profiles/clinic/*.sqlite.xz"))
@pytest.mark.sweep(2)
def test_real_loops_replay_as_recorded(name):
    profile = nsysan.load(get_shared_path(name))
    unchanged, path = nsysan.what_if(profile), nsysan.critical_path(profile)
    assert unchanged.after_step_ns == pytest.approx(nsysan.steps(profile).mean_step_ns, rel=0.01)
    assert path.parts["ns"].sum() == path.step_ns
    # The replay's own steps, before any scaling to the measured mean.
    steps = unchanged.step_times.dropna()
    assert steps["predicted_ns"].sum() == pytest.approx(steps["duration_ns"].sum(), rel=0.01)


@pytest.mark.parametrize(
    ("name", "changes", "real_ms"),
    [
        ("loader", {"ranges": {"load_batch": 0}}, 71.2),
        ("decode", {"graph": ["model"]}, 0.8),
        ("checks", {"no_sync": ["check"]}, 28.2),
        ("precision", {"classes": {"matmul": 1 / 5.9}}, 20.9),
    ],
)
@pytest.mark.sweep(2)
def test_replaying_the_real_change_predicts_the_optimized_run(name, changes, real_ms):
    result = nsysan.what_if(load_reference(f"clinic/{name}"), **changes)
    assert abs(result.after_step_ns - real_ms * MS) < 0.1 * result.before_step_ns


@pytest.mark.parametrize(
    ("factors", "real_ms"),
    [({"long_branch": 0.25}, 5.2), ({"short_branch": 2}, 8.2), ({"short_branch": 0}, 6.2)],
)
def test_the_branches_of_a_graph_run_concurrently(factors, real_ms, tmp_path):
    result = nsysan.what_if(small_traces.write_forked_graph(tmp_path / "t"), kernels=factors)
    assert result.after_step_ns == pytest.approx(real_ms * MS, rel=0.02)


def test_sampling_heterogeneous_steps_does_not_bias_the_gain(tmp_path):
    result = nsysan.what_if(small_traces.write_varying_steps(tmp_path / "t"), ranges={"load": 0})
    assert result.sampled_steps
    assert result.before_step_ns - result.after_step_ns == pytest.approx(20 * MS, rel=0.04)


def test_loader_threads_are_not_the_bottleneck():
    after_ns = nsysan.what_if(load_public_vit("fp32"), classes={"attention": 0.083}).after_step_ns
    assert after_ns == pytest.approx(185 * MS, rel=0.03)
