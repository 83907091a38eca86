"""The manual's GitHub Actions job works as it is written."""

import os
import re
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from tests.nsysan.history.builders import write_marked_run
from tests.resources import ROOT, require_tool

[WORKFLOW] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text("utf-8"), re.S)


@pytest.mark.slow
@pytest.mark.sweep(1)
def test_the_job_passes_steady_commits_and_fails_slower_ones(db, tmp_path):
    starts = count()

    def run_job(event, commit, kernel_us):
        for n in (1, 2, 3):
            write_marked_run(tmp_path, kernel_us=kernel_us + n, start=next(starts)).replace(
                f"run{n}.sqlite"
            )
        [step] = [step for step in WORKFLOW.split("- name")[1:] if f"== '{event}'" in step]
        lines = "\n".join(re.findall(r"^ +(nsysan .*)", step, re.MULTILINE))
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        settings = {"PATH": path, "NSYSAN_HISTORY": db, "GITHUB_SHA": f"{commit}" * 40}
        Path("page.html").unlink(missing_ok=True)
        code = subprocess.run(["bash", "-ec", lines], env=os.environ | settings).returncode
        assert "</html>" in Path("page.html").read_text("utf-8")
        return code, "slower" in Path("summary.md").read_text("utf-8")

    assert run_job("push", 1, 2000) == (0, False)
    assert run_job("pull_request", 2, 2000) == (0, False)
    assert run_job("pull_request", 3, 2400) == (1, True)
    assert run_job("push", 3, 2400) == (1, True)


def test_the_job_skips_forks_and_edits_only_its_own_comment():
    assert "head.repo.full_name == github.repository" in WORKFLOW.partition("runs-on")[0]
    assert "--edit-last" not in WORKFLOW
    assert "startswith(env.MARKER)" in WORKFLOW


def test_the_job_passes_actionlint():
    actionlint = require_tool("actionlint")
    result = subprocess.run([actionlint, "-"], input=WORKFLOW, text=True, capture_output=True)
    assert (result.returncode, result.stdout) == (0, "")
