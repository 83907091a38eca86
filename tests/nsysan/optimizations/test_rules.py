"""Each change is advised where its sign is, with a line that is safe, and nowhere else."""

import pytest

import nsysan
from tests.resources import FIXTURES, get_shared_path
from tests.support import programs
from tests.support.builder import MS
from tests.support.loops import ADD, load_reference
from tests.support.programs import FUSED, GEMM, LERP, STEPS_BY_RULE, write_program


def run_what_if(path, *names):
    return nsysan.what_if(path, changes=names)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    def run_step(trace):
        trace.launch_kernels(GEMM, GEMM)
        trace.launch_backward(*[GEMM.replace("_tn_", "_nt_")] * 4)
        trace.launch_kernels(FUSED, LERP, each=300)

    return nsysan.load(write_program(run_step, tmp_path_factory.mktemp("tuned")))


@pytest.mark.parametrize("name", STEPS_BY_RULE)
def test_an_optimization_gains_where_its_symptom_is(name, tmp_path):
    result = run_what_if(write_program(STEPS_BY_RULE[name], tmp_path), name)
    after, before_ns = result.untraced, result.untraced_before.expected_ns
    assert [finding.change for finding in result.findings] == [name]
    assert after.low_ns < after.expected_ns < min(after.high_ns, 0.8 * before_ns)


def test_a_tuned_program_is_healthy_although_it_averages_its_weights(tuned):
    page = nsysan.review(tuned).to_dict()
    assert (page["healthy"], page["plan"], page["findings"]) == (True, [], [])


def test_a_change_that_does_not_apply_says_why(tuned):
    result = run_what_if(tuned, "fused_optimizer", "tf32")
    assert result.declined["fused_optimizer"] == "the optimizer is fused already"
    assert "No, tf32 does not apply, because" in result.to_dict()["verdict"]
    assert result.untraced == result.untraced_before


@pytest.mark.parametrize("names", [["tf32", "mixed_precision"], ["faster"]])
def test_unknown_changes_and_alternatives_are_refused(tuned, names):
    with pytest.raises(nsysan.UsageError, match="--change"):
        run_what_if(tuned, *names)


def test_a_loop_that_sizes_tensors_by_their_data_gets_no_graph(tmp_path):
    result = run_what_if(write_program(programs.run_experts, tmp_path), "cuda_graph")
    assert "depends on the data" in result.declined["cuda_graph"]


@pytest.mark.parametrize("name", ["stable_shapes", "debug_mode_off"])
def test_the_symptoms_of_a_cause_get_no_advice(name, tmp_path):
    findings = [
        f.change for f in nsysan.review(write_program(STEPS_BY_RULE[name], tmp_path)).findings
    ]
    assert findings[0] == name
    assert not {"fewer_syncs", "shorter_host_work"} & set(findings)


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("file", "name", "real_ms"),
    [
        ("masks.sqlite.xz", "move_to_gpu", 12.55),
        ("recompiles.sqlite.xz", "stable_shapes", 3.03),
        ("recompiles.json.xz", "stable_shapes", 3.03),
        ("anomaly.sqlite.xz", "debug_mode_off", 14.7),
    ],
)
def test_real_programs_lead_with_their_bottleneck(file, name, real_ms):
    first = nsysan.review(FIXTURES / "field" / file).findings[0]
    assert first.change == name
    assert first.untraced.expected_ns == pytest.approx(real_ms * MS, rel=0.25)


@pytest.mark.slow
def test_a_finding_points_into_the_users_code():
    at = (
        nsysan.review(get_shared_path("profiles/field/stacks/experts.json.xz")).findings[0].location
    )
    assert (at.file, at.function) == ("programs.py", "layer")


def test_identical_matmuls_in_both_passes_are_no_recomputation(tmp_path):
    def run_step(trace):
        trace.launch_kernels(*[programs.CONVERSION, programs.CONVOLUTION] * 3, ADD)
        trace.launch_backward(*[programs.CONVERSION, programs.CONVOLUTION] * 6, ADD)

    assert (
        "no_recomputation"
        in run_what_if(write_program(run_step, tmp_path), "no_recomputation").declined
    )


def test_a_wait_inside_an_operator_is_not_the_users_to_remove(tmp_path):
    def run_step(trace):
        trace.launch_kernels(*[GEMM] * 15, each=5, host=50)
        with trace.open_operator("aten::coalesce"):
            trace.read_scalar()
        trace.launch_kernels(*[GEMM] * 15, each=5, host=50)

    result = run_what_if(write_program(run_step, tmp_path), "cuda_graph")
    assert "PyTorch's operators" in result.declined["cuda_graph"]


def test_the_sizes_that_ranks_exchange_bar_a_graph(tmp_path):
    def run_step(trace):
        trace.launch_kernels(*[GEMM] * 15, "ncclDevKernel_SendRecv", each=5, host=50)
        trace.read_scalar()
        trace.launch_kernels(*[GEMM] * 15, each=5, host=50)

    assert (
        "on the data"
        in run_what_if(write_program(run_step, tmp_path), "cuda_graph").declined["cuda_graph"]
    )


def test_the_longest_wait_is_named_and_an_inference_fix_mentions_no_loss(tmp_path):
    def run_step(trace):
        trace.launch_kernels(GEMM, host=900)
        trace.add_call("cudaStreamSynchronize", 1004)
        for _ in range(3):
            trace.launch_kernels(ADD, each=1)
            trace.add_call("cudaEventSynchronize", 5)

    [finding] = run_what_if(write_program(run_step, tmp_path), "fewer_syncs").findings
    assert finding.subject == "cudaStreamSynchronize"
    assert "loss" not in finding.fix


@pytest.mark.parametrize(
    ("optimizer", "can_be_fused"), [("AdamW", True), ("SparseAdam", False), ("RAdam", False)]
)
def test_only_an_optimizer_that_takes_the_argument_is_fused(optimizer, can_be_fused, tmp_path):
    def run_step(trace):
        trace.launch_backward(GEMM)
        with trace.open_span(f"Optimizer.step#{optimizer}.step"):
            trace.launch_kernels(*programs.ADAM)

    result = run_what_if(write_program(run_step, tmp_path), "fused_optimizer")
    assert ("fused_optimizer" not in result.declined) == can_be_fused


@pytest.mark.parametrize("with_a_closure", [False, True])
def test_compiling_the_model_leaves_the_optimizers_kernels(with_a_closure, tmp_path):
    def run_model(trace):
        trace.launch_kernels(GEMM, ADD, programs.MUL)
        trace.launch_backward(GEMM)

    def run_step(trace):
        if not with_a_closure:
            run_model(trace)
        with trace.open_span("Optimizer.step#Shampoo.step"):
            if with_a_closure:
                run_model(trace)
            trace.launch_kernels(GEMM, *[ADD] * 6)

    [finding] = run_what_if(write_program(run_step, tmp_path), "compile").findings
    assert finding.evidence.startswith("2 memory-bound kernels")


@pytest.mark.parametrize(("allocating", "leaks"), [((0, 1), False), ((0, 2, 3), True)])
def test_an_allocator_that_stops_growing_has_no_leak(allocating, leaks, tmp_path):
    trace = programs.Program()
    for number in trace.iter_steps(4):
        if number in allocating:
            trace.add_call("cudaMalloc", 20)
        trace.launch_kernels(GEMM)
        trace.add_sync()
    findings = [f.change for f in nsysan.review(trace.write(tmp_path / "trace")).findings]
    assert ("free_memory" in findings) == leaks


def test_cudnn_plans_each_new_size_also_without_tuning():
    """The program timed 20.2 ms, and 4.79 ms with its inputs padded."""
    result = nsysan.review(get_shared_path("profiles/field/after/sizes+no_benchmark.json.xz"))
    first = result.findings[0]
    assert result.untraced.low_ns < 20.2 * MS < result.untraced.high_ns
    assert first.change == "stable_shapes"
    assert first.untraced.low_ns < 4.79 * MS < first.untraced.high_ns


def test_a_compiler_may_leave_the_layout_of_unknown_convolutions(tmp_path):
    def run_step(trace):
        trace.launch_kernels(programs.CONVERSION, programs.CONVOLUTION)
        trace.launch_kernels(ADD, ADD, each=10)

    after = run_what_if(write_program(run_step, tmp_path), "compile").untraced
    assert after.expected_ns < 1.1 * MS < 2 * MS < after.high_ns


def test_a_closure_is_no_optimizer_where_autograd_has_no_thread(tmp_path):
    def run_step(trace):
        with trace.open_span("Optimizer.step#AdamW.step"):
            trace.launch_kernels(GEMM, ADD, programs.MUL, GEMM, *programs.ADAM)

    [finding] = run_what_if(write_program(run_step, tmp_path), "fused_optimizer").findings
    assert finding.evidence.startswith("Its 3 kernels")


UNSCALE = programs.FOREACH.format("_amp_foreach_non_finite_check_and_unscale_cuda_")


def test_grad_scalers_wait_goes_with_a_fused_optimizer(tmp_path):
    def run_step(trace):
        trace.launch_kernels(*[GEMM] * 15, each=5, host=50)
        trace.launch_backward(*[GEMM] * 15, each=5, host=50)
        trace.launch_kernels(UNSCALE, each=5)
        trace.read_scalar()
        trace.launch_kernels(*programs.ADAM * 3, each=5, host=50)

    path = write_program(run_step, tmp_path)
    assert run_what_if(path, "fewer_syncs").findings[0].subject == "cudaDeviceSynchronize"
    assert [stage.change for stage in nsysan.review(path).plan] == ["fused_optimizer", "cuda_graph"]


@pytest.mark.parametrize("with_a_closure", [False, True])
def test_passes_with_an_update_between_them_are_no_microbatches(with_a_closure, tmp_path):
    def run_pass(trace):
        trace.launch_kernels(*[GEMM] * 6, each=10, host=60)
        trace.launch_backward(*[GEMM] * 12, each=10, host=60)

    def run_step(trace):
        for _ in range(2):
            if not with_a_closure:
                run_pass(trace)
            with trace.open_span("Optimizer.step#SGD.step"):
                run_pass(trace) if with_a_closure else trace.launch_kernels(ADD, each=5)

    assert "larger_batch" in run_what_if(write_program(run_step, tmp_path), "larger_batch").declined


@pytest.mark.parametrize(
    ("slow_step", "reason"),
    [
        (lambda trace: trace.launch_kernels(GEMM, each=4000), "larger inputs"),
        (lambda trace: trace.launch_kernels(GEMM, FUSED, host=1500), "accumulated gradients"),
    ],
)
def test_work_that_the_program_needs_is_no_stall(slow_step, reason, tmp_path):
    trace = programs.Program()
    for number in trace.iter_steps(24):
        slow_step(trace) if number % 4 == 3 else trace.launch_kernels(GEMM)
        trace.add_sync()
    assert (
        reason in run_what_if(trace.write(tmp_path / "t"), "fewer_stalls").declined["fewer_stalls"]
    )


@pytest.mark.slow
def test_what_if_agrees_with_the_review_on_a_leak_and_a_loader():
    assert not run_what_if(load_reference("clinic/leak"), "free_memory").declined
    result = nsysan.what_if(load_reference("clinic/loader"), graph=["load_batch"])
    assert result.after_step_ns == pytest.approx(result.before_step_ns, rel=0.01)
    assert (
        nsysan.review(load_reference("clinic/loader"), step="forward").plan[0].change
        == "loader_workers"
    )
