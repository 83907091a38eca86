"""Host time is attributed before a rule gives advice on it."""

import pytest

import nsysan
from tests.support.builder import MS
from tests.support.loops import ADD
from tests.support.programs import FUSED, GEMM, write_program

UPLOAD, DOWNLOAD = "Memcpy HtoD (Pinned -> Device)", "Memcpy DtoH (Device -> Pinned)"
TRITON = "triton_poi_fused_add_0"


def run_review(run_step, directory, steps=5):
    return nsysan.review(write_program(run_step, directory, steps), details=False)


def run_training_step(trace):
    trace.launch_kernels(GEMM, ADD)
    trace.launch_backward(ADD, GEMM)
    trace.launch_kernels(FUSED, each=100)


def test_a_metric_after_the_update_is_no_input_pipeline(tmp_path):
    def run_step(trace):
        trace.add_copy(UPLOAD, 20, 500_000)
        run_training_step(trace)
        trace.add_copy(DOWNLOAD, 5, 40_000)
        trace.add_copy(DOWNLOAD, 2, 2000)
        start, trace.now = trace.now, trace.now + 20_000
        frame = "/venv/site-packages/sklearn/metrics/_ranking.py(420): roc_auc_score"
        trace.add("python_function", frame, start, 20_000, {})

    review = run_review(run_step, tmp_path)
    assert review.findings[0].change == "move_to_gpu"
    assert "Most of that is in sklearn." in review.findings[0].evidence
    assert "loader_workers" not in [finding.change for finding in review.findings]


@pytest.mark.parametrize(
    ("operator", "change"), [("aten::triu", "move_to_gpu"), ("aten::stack", "loader_workers")]
)
def test_cpu_operators_tell_a_mask_from_a_batch(operator, change, tmp_path):
    def run_step(trace):
        with trace.open_operator(operator):
            trace.now += 20_000
        trace.add_copy(UPLOAD, 20, 500_000)
        run_training_step(trace)

    first = run_review(run_step, tmp_path).findings[0]
    assert first.change == change
    assert f"the CPU operator {operator}" in first.evidence
    assert "DataLoader" not in first.fix


def test_unattributed_time_gets_a_wider_range_and_the_record_command(tmp_path):
    def find_first(range_name):
        def run_step(trace):
            with trace.open_span(range_name):
                trace.now += 20_000
            trace.add_copy(UPLOAD, 20, 500_000)
            run_training_step(trace)

        return run_review(run_step, tmp_path).findings[0]

    known, unknown = map(find_first, ("enumerate(DataLoader)#_SingleProcessDataLoaderIter", "x"))
    assert (known.change, unknown.change) == ("loader_workers", "loader_workers")
    assert ("nsysan record" in known.evidence, "nsysan record" in unknown.evidence) == (False, True)
    assert unknown.untraced.high_ns > 1.2 * known.untraced.high_ns


@pytest.mark.parametrize("passes_per_step", [1, 12])
def test_an_environment_between_forward_passes_gets_no_workers(passes_per_step, tmp_path):
    def run_step(trace):
        for _ in range(passes_per_step):
            trace.add_copy(UPLOAD, 2, 400)
            trace.launch_kernels(*[GEMM, ADD] * 6, each=3, host=40)
            trace.read_scalar()
            trace.now += 600

    review = run_review(run_step, tmp_path, steps=8)
    assert (review.findings[0].change, "environments" in review.findings[0].fix) == (
        "batch_operations",
        True,
    )
    assert "loader_workers" not in [finding.change for finding in review.findings]


@pytest.mark.parametrize("period", [1, 4])
def test_a_recompilation_in_steady_state_is_named(period, tmp_path):
    numbers = iter(range(12))

    def run_step(trace):
        trace.launch_kernels(GEMM)
        if next(numbers) % period == period - 1:
            start, trace.now = trace.now, trace.now + 30_000
            trace.add(
                "python_function",
                "torch/_dynamo/convert_frame.py(900): _compile",
                start,
                30_000,
                {},
            )
        trace.launch_kernels(TRITON, GEMM)

    first = run_review(run_step, tmp_path, steps=12).findings[0]
    assert first.change == "stable_shapes"
    assert first.untraced.expected_ns == pytest.approx(3 * MS, rel=0.1)
