"""The step without the profiler, the plan from there, and how near both come to real times."""

import importlib.util
import json
import random
from itertools import pairwise

import pytest

import nsysan
from docs.examples import run_command
from nscommon.diagnostics import Estimate
from nscommon.units import format_estimate
from tests.resources import FIXTURES, get_shared_path
from tests.support.builder import MS, list_warning_codes
from tests.support.loops import ADD, MUL, SGEMM, load_public_vit
from tests.support.programs import ADAM, GEMM, ODD_GEMM, STEPS_BY_RULE, write_program
from tests.sweeps import select_size


def run_host_bound_step(trace):
    trace.launch_kernels(*[GEMM, ADD] * 20, each=5, host=96)


def test_the_profiler_slows_dispatch_and_neither_the_gpu_nor_a_loader(tmp_path):
    def run_loading_step(trace):
        with trace.open_span("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"):
            trace.now += 9000
        trace.launch_kernels(ADD)

    on_host, on_gpu, in_loader = (
        nsysan.what_if(write_program(step, tmp_path))
        for step in (run_host_bound_step, STEPS_BY_RULE["compile"], run_loading_step)
    )
    assert 1.3 < on_host.before_step_ns / on_host.untraced.expected_ns < 2.2
    for result in (on_gpu, in_loader):
        assert result.untraced.expected_ns == pytest.approx(result.before_step_ns, rel=0.01)


def test_the_users_own_time_is_the_baseline(tmp_path):
    profile = nsysan.load(write_program(run_host_bound_step, tmp_path))
    review = nsysan.review(profile, untraced_step="3.1ms")
    assert review.untraced == Estimate(3_100_000, 3_100_000, 3_100_000)
    assert review.plan[0].change == "cuda_graph"
    with pytest.raises(nsysan.UsageError, match="Check its unit"):
        nsysan.review(profile, untraced_step="3.1s")


def test_no_graph_is_advised_for_the_profilers_own_cost(tmp_path):
    path = write_program(
        lambda trace: trace.launch_kernels(*[GEMM, "fmha_v2"] * 20, ADD, each=70, host=96), tmp_path
    )
    assert nsysan.what_if(path, changes=["cuda_graph"]).findings[0].gain_ns > MS
    assert nsysan.review(path).plan == ()


def test_a_change_that_gains_nothing_today_can_come_second(tmp_path):
    path = write_program(
        lambda trace: trace.launch_kernels(*[SGEMM] * 30, ADD, each=200, host=200), tmp_path
    )
    review = nsysan.review(path)
    first, second = review.plan[:2]
    assert (first.finding.code, second.change) == ("tensor_cores_unused", "cuda_graph")
    assert second.finding.untraced.expected_ns > 0.95 * review.untraced.expected_ns
    assert second.untraced.expected_ns < 0.6 * first.untraced.expected_ns


@pytest.mark.parametrize("seed", select_size([1, 2], range(30)))
def test_any_plan_is_what_its_changes_predict_together(seed, tmp_path):
    rng = random.Random(seed)
    names = [*rng.choices([SGEMM, GEMM, ODD_GEMM, ADD, MUL], k=24), *ADAM]
    times = {"each": rng.choice([10, 80, 900]), "host": rng.choice([5, 40, 150])}
    profile = nsysan.load(
        write_program(lambda trace: trace.launch_kernels(*names, **times), tmp_path)
    )
    review = nsysan.review(profile)
    planned = [stage.change for stage in review.plan]
    estimates = [review.untraced, *(stage.untraced for stage in review.plan)]
    assert planned
    assert not {"tf32", "mixed_precision"} <= set(planned)
    assert all(e.low_ns <= e.expected_ns <= e.high_ns for e in estimates)
    assert all(b.expected_ns <= a.expected_ns for a, b in pairwise(estimates[::2]))
    assert nsysan.what_if(profile, changes=planned).untraced == estimates[-1]


def test_idle_and_the_review_give_one_answer(tmp_path):
    profile = nsysan.load(write_program(run_host_bound_step, tmp_path))
    [entry] = [
        finding for finding in nsysan.idle(profile).findings if finding.code == "launch_bound"
    ]
    first = nsysan.review(profile).findings[0]
    assert (entry.at_stake_ns, entry.fix, entry.untraced) == (
        first.at_stake_ns,
        first.fix,
        first.untraced,
    )


def test_compare_says_when_only_the_profilers_cost_fell(tmp_path):
    before, after = (
        write_program(
            lambda trace, host=host: trace.launch_kernels(*[ADD] * 40, each=70, host=host),
            tmp_path / str(host),
        )
        for host in (110, 10)
    )
    assert "profiler_cost_changed" in list_warning_codes(nsysan.compare(before, after))
    on_gpu = write_program(lambda trace: trace.launch_kernels(*[ADD] * 40, each=140), tmp_path)
    assert "profiler_cost_changed" not in list_warning_codes(nsysan.compare(after, on_gpu))


@pytest.mark.parametrize(
    ("times_ms", "arguments"),
    [
        ((11.3, 9.21, 14.4), "about 11 ms (9.2 to 14)"),
        ((154.7, 148.5, 161), "about 155 ms (148 to 161)"),
        ((1.61, 0.804, 3.1), "about 1.6 ms (0.80 to 3.1)"),
    ],
)
def test_an_estimate_has_the_digits_that_its_range_supports(times_ms, arguments):
    assert format_estimate(Estimate(*(round(ms * MS) for ms in times_ms))) == arguments


@pytest.mark.slow
def test_a_public_vit_gets_its_owners_next_steps():
    fp32, bf16 = load_public_vit("fp32"), load_public_vit("bf16")
    for profile, name, real_ms in ((fp32, "mixed_precision", 155), (bf16, "compile", 124)):
        first = nsysan.review(profile).findings[0]
        assert first.change == name
        assert first.untraced.low_ns < real_ms * MS < first.untraced.high_ns


@pytest.mark.slow
def test_the_first_screen_is_short():
    arguments = [
        "nsysan",
        "report",
        str(get_shared_path("public/serving/vllm_whole_capture.json.xz")),
    ]
    assert run_command(arguments).count("\n") <= 45
    brief = run_command([*arguments, "--brief", "--format", "json"])
    assert len(brief) < 10_000
    assert {"verdict", "healthy", "untraced", "plan", "findings"} <= set(json.loads(brief))


def test_all_adds_the_tables(tmp_path):
    arguments = ["nsysan", "report", str(write_program(STEPS_BY_RULE["tf32"], tmp_path))]
    assert "Kernel time by class" not in run_command(arguments)
    assert "Kernel time by class" in run_command([*arguments, "--all"])


@pytest.mark.slow
@pytest.mark.parametrize("name", select_size(["rerank"], ["rerank", "radiance", "clusters"]))
def test_measured_times_lie_in_the_predicted_range(name):
    real = json.loads((FIXTURES / "field/unseen/answers.json").read_text())[name]
    review = nsysan.review(FIXTURES / f"field/unseen/{name}.sqlite.xz")
    first, tried = review.findings[0], {key: fix["ms"] for key, fix in real["fixes"].items()}
    assert review.untraced.expected_ns == pytest.approx(real["ms"] * MS, rel=0.2)
    assert first.change == min(tried, key=tried.get)
    assert first.untraced.low_ns < tried[first.change] * MS < first.untraced.high_ns


@pytest.mark.slow
def test_the_score_on_ordinary_programs():
    spec = importlib.util.spec_from_file_location("score", get_shared_path("score.py"))
    spec.loader.exec_module(score := importlib.util.module_from_spec(spec))
    totals, width = score.score(
        get_shared_path("profiles/field"),
        select_size(["gpt+bf16"], []),
        review=lambda _, path: nsysan.review(path).to_dict(),
    )
    minimum = {"step": 0.95, "untraced": 0.95, "honest": 1, "first": 0.85, "after": 0.8}
    minimum |= {"covered": 0.8, "each": 0.75, "plan": 0.75}
    assert not {
        key: counts for key, counts in totals.items() if counts[0] < minimum[key] * counts[1]
    }
    assert width <= select_size(2, 1.7)


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "name", ["training/fsdp_offload.sqlite.xz", "nsys/2023_streams_gpu_metrics.sqlite"]
)
def test_no_plan_promises_that_all_copies_go(name):
    review = nsysan.review(get_shared_path(f"public/{name}"))
    assert review.plan[-1].untraced.expected_ns > 0.4 * review.untraced.expected_ns


def test_a_given_step_neither_shortens_nor_stretches_the_kernels(tmp_path):
    path = write_program(lambda trace: trace.launch_kernels(ADD, MUL, ADD, MUL), tmp_path)
    with pytest.raises(nsysan.UsageError, match="Synchronize"):
        nsysan.review(path, untraced_step="2ms")
    usual, longer = nsysan.review(path), nsysan.review(path, untraced_step="9ms")
    gains = [r.untraced.expected_ns - r.plan[0].untraced.expected_ns for r in (usual, longer)]
    assert gains[1] == pytest.approx(gains[0], rel=0.02)
