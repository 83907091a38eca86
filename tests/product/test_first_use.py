"""What a newcomer meets first: the install, the help and the samples."""

import re

import pytest

import nsysan
from tests.resources import get_fixture_path


@pytest.mark.parametrize("program", ["nsysan", "ncuan"])
def test_the_help_groups_the_commands_and_begins_with_report(run, program):
    text = run(program, "--help").out
    assert f"Begin with: {program} report" in text
    assert re.search(r"Start here:\n  report ", text)
    assert "Commands:" not in text


@pytest.mark.slow
def test_the_sample_prediction_matches_the_optimized_sample(run, tmp_path):
    before, after = run("nsysan", "samples", tmp_path / "new").out.splitlines()
    finding = nsysan.review(before).findings[0]
    assert "allow_tf32" in finding.fix
    assert finding.predicted_step_ns == pytest.approx(nsysan.steps(after).mean_step_ns, rel=0.1)


def test_the_samples_replace_only_themselves(run, tmp_path):
    assert nsysan.samples(tmp_path) == nsysan.samples(tmp_path)
    (tmp_path / "tf32.sqlite.xz").write_text("mine")
    run("nsysan", "samples", tmp_path).assert_fails(2, "tf32.sqlite.xz", "not overwritten")
    assert (tmp_path / "tf32.sqlite.xz").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize("form", ["text", "markdown", "csv", "json"])
@pytest.mark.parametrize("name", ["trial_heat", "leak", "events", "graphs", "idle"])
def test_the_first_screen_is_the_same_with_and_without_a_page(run, tmp_path, name, form):
    """Without one, the details are not computed."""
    command = [
        "nsysan",
        "report",
        get_fixture_path(name),
        "--format",
        form,
        *["--brief"] * (form == "json"),
    ]
    assert run(*command).out == run(*command, "-o", tmp_path / "page.html").out != ""
