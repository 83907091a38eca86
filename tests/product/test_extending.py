"""The architecture page's example rule and example analysis each work as one file."""

import json
import re
import subprocess
import sys

import pytest

from tests.resources import ROOT
from tests.support.builder import MS, US, NsysTrace
from tests.support.loops import add_steps

# A separate process, because a rule cannot be unregistered.
EXTENDED = """
import sys
import nsysan.optimizations.rules, nsysan.analyses
nsysan.optimizations.rules.__path__.append("optimizations/rules")
nsysan.analyses.__path__.append("analyses")
import json
from nsysan.analyses.streams import streams
from nsysan.cli import app
print(json.dumps(streams(sys.argv[1]).to_dict()), "\\f")
for words in (["report"], ["what-if", "--change", "no_clearing"]):
    app([*words, sys.argv[1], "--format", "json"], standalone_mode=False)
    print("\\f")
"""


@pytest.mark.slow
def test_the_documented_rule_and_analysis_work(tmp_path):
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    for name, example in re.findall(r"```py\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(example)
    trace = add_steps(NsysTrace(tmp_path), ["[CUDA memset]", "work"])
    done = subprocess.run(
        [sys.executable, "-c", EXTENDED, trace.save()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    streams, review, what_if = map(json.loads, done.stdout.split("\f")[:3])
    assert streams["streams"] == [{"stream": 7, "count": 8}]
    [finding] = review["findings"]
    assert (finding["code"], review["plan"][0]["change"]) == ("needless_memsets", "no_clearing")
    assert finding["predicted_step_ns"] == what_if["after_step_ns"]
    assert what_if["after_step_ns"] == pytest.approx(MS, abs=30 * US)
