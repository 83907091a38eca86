"""`.ncu-rep` files, against NVIDIA's own reading of them."""

import csv
import functools
import io
import math
import os
import random
import re
import subprocess

import pytest

import ncuan
from ncuan.importers import report
from tests import resources
from tests.ncuan.builders import NCU, get_metric_values

pytestmark = pytest.mark.slow

REPORT = NCU / "flops.ncu-rep"
UNREADABLE_BY_NCU = ("damaged.ncu-rep",)
LOCALES = ("de_DE", "fr_FR", "en_IN")


@functools.cache
def load_report(path):
    resources.require_package("ncu_report")
    return ncuan.load(path)


def export_report(path, *options, **environment):
    command = [resources.require_tool("ncu"), "--import", path, *options]
    variables = {**os.environ, "LC_ALL": "C", **environment}
    return subprocess.run(command, env=variables, capture_output=True, check=True).stdout


def assert_agree(printed, exact):
    """Every printed value is the exact one, rounded."""
    truth = get_metric_values(exact)
    rows = printed.metrics.dropna(subset="value")
    compared = 0
    for launch, name, value, step in rows[["launch", "name", "value", "resolution"]].to_numpy():
        if not math.isnan(truth.get((launch, name), math.nan)):
            assert abs(value - truth[launch, name]) <= step / 2 + abs(value) * 1e-9, name
            compared += 1
    assert compared >= 0.8 * len(rows)
    shape = ["launch", "name", "grid_x", "block_x", "stream"]
    assert printed.kernels[shape].to_numpy().tolist() == exact.kernels[shape].to_numpy().tolist()


@pytest.mark.parametrize("form", ["details.csv", "details.txt", "raw.csv", "raw.txt.xz"])
def test_the_five_forms_agree_to_their_printed_precision(form):
    assert_agree(ncuan.load(NCU / f"flops.{form}"), load_report(REPORT))


@pytest.mark.parametrize("locale", LOCALES)
@pytest.mark.sweep(1)
def test_the_forms_agree_in_other_locales(read, tmp_path, locale):
    name = f"{locale}.UTF-8"
    made = subprocess.run(
        [resources.require_tool("localedef"), "-i", locale, "-f", "UTF-8", tmp_path / name]
    )
    if made.returncode:
        resources.skip_or_fail("needs the locale definitions (Debian's locales)")
    for options in (["--csv"], [], ["--page", "raw", "--csv"], ["--page", "raw"]):
        page = export_report(REPORT, *options, LOCPATH=str(tmp_path), LC_ALL=name)
        assert b'"1980000"' not in page and not re.search(rb"[ \"]4294967296[\s\"]", page)
        assert_agree(read(page), load_report(REPORT))


@pytest.mark.parametrize("name", resources.list_shared_paths("*/ncu/*.ncu-rep"))
@pytest.mark.sweep(2)
def test_our_values_equal_ncus_raw_page(name):
    path = resources.get_shared_path(name)
    if path.name in UNREADABLE_BY_NCU:
        with pytest.raises(ncuan.UnreadableInput, match="damaged"):
            ncuan.load(path)
        return
    page = export_report(path, "--page", "raw", "--csv", "--print-units", "base").decode()
    header, _, *rows = csv.reader(io.StringIO(page))
    profile = load_report(path)
    actual, compared = get_metric_values(profile), 0
    assert len(profile.kernels) == len(rows)
    for row in rows:
        for metric, cell in list(zip(header, row, strict=True))[header.index("CC") + 1 :]:
            if cell.replace(".", "", 1).removeprefix("-").isdigit():
                assert actual[int(row[0]), metric] == pytest.approx(
                    float(cell), abs=0.00501, rel=1e-15
                ), metric
                compared += 1
    assert compared > 100


@pytest.mark.parametrize(
    "name", ["profiles/ncu/flops_full.ncu-rep", "public/ncu/2024_full_set.ncu-rep"]
)
def test_details_page_labels_map_to_ncu_metric_names(read, name):
    path = resources.get_shared_path(name)
    by_label = get_metric_values(read(export_report(path, "--csv")))
    by_name = get_metric_values(read(export_report(path, "--csv", "--print-metric-name", "name")))
    mapped = {key: value for key, value in by_label.items() if "__" in key[1]}
    assert len(mapped) > 50
    assert mapped == pytest.approx({key: by_name.get(key) for key in mapped}, nan_ok=True)


def test_a_report_says_how_it_was_collected():
    metadata = load_report(REPORT).metadata
    assert metadata.tool == "Nsight Compute 2025.3.1"
    assert metadata.settings == {
        "clock_control": "none",
        "cache_control": "all",
        "replay_mode": "kernel",
    }


def test_a_report_with_no_command_line_leaves_its_settings_unknown():
    profile = load_report(resources.get_shared_path("public/ncu/2020_no_command_line.ncu-rep"))
    assert profile.metadata.settings["cache_control"] == "unknown"


def test_an_installed_ncu_replaces_the_package(monkeypatch):
    monkeypatch.setenv("NSYSAN_NCU", resources.require_tool("ncu"))
    exact = load_report(REPORT)
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    profile = ncuan.load(REPORT)
    assert_agree(profile, exact)
    assert profile.metadata == exact.metadata


def test_with_neither_reader_the_message_names_both(monkeypatch, run):
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    monkeypatch.setattr(report, "find_tool", lambda name: None)
    run("ncuan", "metrics", REPORT).assert_fails(2, "nsysan[ncu]", "ncu --import")


def test_a_truncated_report_is_never_accepted_as_complete(read):
    whole = REPORT.read_bytes()
    for length in [5, 9, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 40)]:
        with pytest.raises(ncuan.UnreadableInput, match="truncated"):
            read(whole[:length])


def test_a_launch_that_the_reader_skips_is_noticed(read):
    resources.require_package("ncu_report")
    damaged = bytearray(REPORT.read_bytes())
    start = damaged.rindex(b"_Z7vec_add")
    damaged[start - 2 : start + 200] = b"\xff" * 202
    with pytest.raises(ncuan.UnreadableInput, match="damaged"):
        read(bytes(damaged))
