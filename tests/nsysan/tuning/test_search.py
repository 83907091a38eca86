"""The search and its report, on a simulated program."""

import math
import random

import pytest

from nscommon.errors import UsageError
from nscommon.result import build_document, render_document
from nsysan.optimizations.registry import get_fix, load_optimizations
from nsysan.recording.injected.protocol import Status
from nsysan.tuning import search
from nsysan.tuning.changes import CHANGES
from nsysan.tuning.comparison import find_output_difference
from tests.resources import FIXTURES
from tests.support.simulated_tuning import tune_simulation


def list_statuses(result):
    return [(trial.changes[-1], trial.status) for trial in result.trials]


def get_loader_bound_step_ms(config):
    """The loader and the GPU overlap, so a faster GPU gains nothing until there are workers."""
    gpu_ms = 10 if "mixed_precision" in config.changes else 30
    return max(gpu_ms, 160 / (config.worker_count or 1))


def test_a_change_is_retried_after_the_bottleneck_moves():
    result = tune_simulation(
        get_loader_bound_step_ms, changes=["mixed_precision", "loader_workers"]
    )
    assert list_statuses(result) == [
        ("mixed_precision", "no_gain"),
        ("loader_workers", "accepted"),
        ("loader_workers", "no_gain"),
        ("mixed_precision", "accepted"),
        ("loader_workers", "accepted"),
    ]
    assert (result.baseline.step_ns, result.best.step_ns) == (160e6, 10e6)
    assert [finding.location.line for finding in result.findings] == [9, 5]
    assert "num_workers=16" in result.findings[1].line
    assert "train.py:12" in result.findings[0].evidence


def test_every_format_reports_the_measurement_and_the_compile_time():
    result = tune_simulation(lambda config: 20 if "compile" in config.changes else 50)
    content = result.to_dict()
    assert content["best"]["changes"] == ["compile"]
    assert content["best"]["break_even_step_count"] == 1000
    assert {"step_ns", "peak_bytes"} <= set(content["baseline"])
    keys = {"changes", "status", "reason", "step_ns", "predicted_ns", "peak_bytes", "warmup_ns"}
    assert keys <= set(content["trials"][0])
    for output_format in ("text", "markdown", "html"):
        text = " ".join(render_document(build_document(result), output_format).split())
        for phrase in ("50.0 ms → 20.0 ms", "over 40 steps", "torch.compile(model)", "train.py:3"):
            assert phrase in text.replace("\\", "")


@pytest.mark.parametrize("step_ms", [2, 50])
@pytest.mark.parametrize("loss", [1.2, math.nan])
def test_a_different_loss_is_rejected_regardless_of_speed(step_ms, loss):
    result = tune_simulation(
        lambda config: step_ms if config.changes else 10,
        lambda config, step: loss if config.changes and step > 20 else 1,
        changes=["mixed_precision"],
    )
    assert list_statuses(result) == [("mixed_precision", "results_differ")]
    assert result.best.changes == ()


def test_without_results_to_compare_only_exact_changes_are_accepted():
    result = tune_simulation(lambda config: 10 / (1 + len(config.changes)), lambda *_: math.nan)
    assert result.best.changes == ("loader_workers",)
    assert "nothing_to_compare" in [warning.code for warning in result.warnings]


def test_failed_trials_are_reported_and_the_search_continues():
    outcomes = {
        "mixed_precision": Status(exception="OutOfMemoryError: in /home/ada/work/model.py"),
        "channels_last": Status(step_count=3),
        "fused_optimizer": 5,
        "compile": 1,
    }
    result = tune_simulation(
        lambda config: outcomes[config.changes[-1]] if config.changes else 10,
        observed={"compiled_graph_count": 0},
        changes=[*outcomes, "tf32"],
    )
    assert dict(list_statuses(result)) == {
        "tf32": "not_applied",
        "mixed_precision": "failed",
        "channels_last": "timeout",
        "fused_optimizer": "accepted",
        "compile": "not_applied",
    }
    assert result.trials[1].reason == "OutOfMemoryError: in model.py"


def test_a_gain_that_the_final_run_does_not_confirm_is_withdrawn():
    result = tune_simulation(
        lambda config: 5 if config.changes and not config.profiler else 10, changes=["compile"]
    )
    assert (list_statuses(result), result.best.changes) == ([("compile", "no_gain")], ())


def test_ctrl_c_reports_partial_results():
    def get_step_ms(config):
        if "channels_last" in config.changes:
            raise KeyboardInterrupt
        return 5 if "mixed_precision" in config.changes else 10

    result = tune_simulation(get_step_ms)
    assert result.best.changes == ("mixed_precision",)
    assert "Ctrl-C" in result.warnings[0].message
    assert "not tried: channels_last" in result.warnings[0].message


def test_ctrl_c_does_not_list_an_accepted_change_as_untried():
    def get_step_ms(config):
        if config.worker_count > 8:
            raise KeyboardInterrupt
        return 5 if config.changes else 10

    result = tune_simulation(get_step_ms, changes=["loader_workers"])
    assert result.best.changes == ("loader_workers",)
    assert "not tried" not in result.warnings[0].message


def test_a_trial_that_exhausts_the_budget_is_not_reported_as_a_hang():
    def get_step_ms(config):
        if not config.changes:
            return 10
        for _ in range(600):  # Each reading advances the simulated clock by a second.
            search.time.monotonic()
        return Status()

    result = tune_simulation(get_step_ms, changes=["compile"])
    assert result.trials[0].reason == "the budget ran out during the trial"
    assert result.warnings[0].message == "The budget ran out; a trial did not finish."


def test_the_budget_ends_the_search():
    result = tune_simulation(lambda config: 10, budget="20s")
    assert 0 < len(result.trials) < 5
    assert "The budget ran out" in result.warnings[0].message


@pytest.mark.parametrize(("noise", "speedup"), [(0.01, 1.12), (0.1, 2)])
def test_noise_is_rarely_accepted_and_a_real_gain_usually_is(noise, speedup):
    def count_accepted(factor):
        generator = random.Random(0)

        def get_step_ms(config):
            return generator.lognormvariate(2, noise) / (factor if config.changes else 1)

        results = (tune_simulation(get_step_ms, changes=["compile"]) for _ in range(40))
        return sum(bool(result.best.changes) for result in results)

    assert count_accepted(1) <= 1
    assert count_accepted(speedup) >= 38


@pytest.mark.parametrize(
    ("outputs", "is_same"),
    [([101.001, 102, 103], True), ([101.5, 102, 103], False), ([101, 102], False)],
)
def test_outputs_are_compared_without_their_offset(outputs, is_same):
    assert (find_output_difference([outputs], [[[101, 102, 103]]]) is None) == is_same


def test_every_injection_has_a_rule_and_a_fix_for_each_framework():
    assert {rule.injection for rule in load_optimizations().values()} - {None} == set(CHANGES)
    for name in CHANGES:
        for framework in (None, "trainer", "lightning", "accelerate"):
            assert get_fix(name, framework, dtype="float16", workers=4).instruction


def test_an_unknown_change_is_refused():
    with pytest.raises(UsageError, match="'kv_cache' cannot be tried"):
        tune_simulation(lambda config: 10, changes=["kv_cache"])


def test_trials_have_predictions_from_the_baseline_profile():
    # Measured on an H200: torch.compile takes this loop from 11.6 to 2.2 ms.
    result = tune_simulation(
        lambda config: 2.2 if "compile" in config.changes else 11.6,
        trace=FIXTURES / "kineto/unfused.json.gz",
        observed={"gpu_name": "NVIDIA H200"},
    )
    (trial,) = (trial for trial in result.trials if trial.status == "accepted")
    assert trial.changes == ("compile",)
    assert 2.2e6 / 2 < trial.predicted_ns < 2.2e6 * 2
    assert [finding.change for finding in result.findings].count("compile") == 1
