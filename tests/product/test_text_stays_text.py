import csv
import html
import io
from html.parser import HTMLParser

import pytest

import nsysan
from tests.product.hostile import HOSTILE, list_commands, write_hostile_profile
from tests.resources import get_fixture_path, unpack_fixture
from tests.support.builder import NsysTrace

pytestmark = pytest.mark.slow

CANARY = "canary-not-for-reports"


def parse_tags(page):
    names = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: names.update([tag, *dict(attributes)])
    parser.feed(page)
    return names


@pytest.mark.parametrize("number", range(len(list_commands(""))))
@pytest.mark.parametrize("source", ["hostile", "capture_range"])
@pytest.mark.sweep(6)
def test_names_stay_text_and_the_environment_stays_out(run, tmp_path, source, number):
    if source != "hostile" and list_commands("")[number][0] == "memory":
        source = "leak"  # It has the memory records that the other lacks.
    profile = (
        write_hostile_profile(tmp_path) if source == "hostile" else unpack_fixture(source, tmp_path)
    )
    assert source == "hostile" or CANARY.encode() in profile.read_bytes()
    outputs = {}
    for form in ("text", "json", "csv", "markdown"):
        page_option = ["--html", tmp_path / "page"] if form == "text" else []
        outcome = run("nsysan", *list_commands(profile)[number], "--format", form, *page_option)
        assert outcome.code == 0, outcome.err
        outputs[form] = outcome.out
    outputs["html"] = (tmp_path / "page").read_text("utf-8")
    for output in outputs.values():
        assert "\x1b" not in output
        assert CANARY not in output
    assert not parse_tags(outputs["html"]) & {"img", "onerror"}
    assert "<script>alert" not in outputs["html"]
    assert not parse_tags(outputs["markdown"])
    assert not [
        cell
        for row in csv.reader(io.StringIO(outputs["csv"]))
        for cell in row
        if cell.startswith("=")
    ]


def test_a_name_is_shown_as_it_is(run):
    name = '=1+1 <script>alert(1)</script> "étape", 步骤 $x$'
    result = nsysan.ranges(nsysan.load(get_fixture_path("capture_range")))
    assert name in [row["name"] for row in result.to_dict()["ranges"]]
    assert name in html.unescape(result.to_html())
    text = run(
        "nsysan", "utilization", get_fixture_path("capture_range"), "--window", f"nvtx:{name}"
    ).out
    assert name in " ".join(text.split())
    assert parse_tags(result._repr_html_()) == {"iframe", "title", "srcdoc", "sandbox", "style"}


@pytest.mark.parametrize("name", [HOSTILE, "+1", "-1", "@SUM(1)", "\t=1"])
def test_exported_csv_has_no_formula(trace_with_range, tmp_path, name):
    nsysan.export(trace_with_range(name), tmp_path / "out", "csv")
    [row] = csv.DictReader(io.StringIO((tmp_path / "out" / "ranges.csv").read_text("utf-8")))
    assert row["name"][0] in "'\\"
    assert row["start_ns"] == "-5"


@pytest.fixture
def trace_with_range(tmp_path):
    def load_trace(name):
        trace = NsysTrace(tmp_path)
        trace.add_range(name, -5, 10)
        return trace.load()

    return load_trace


def test_exported_frames_hold_no_environment(tmp_path):
    written = nsysan.export(nsysan.load(get_fixture_path("idle")), tmp_path, "csv")
    assert not [path for path in written if CANARY in path.read_text("utf-8")]
