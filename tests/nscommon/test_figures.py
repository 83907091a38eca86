"""Matplotlib figures: `Result.plot`, `--plot` and the SVG in pages."""

import html
import math
import re
import shlex
import subprocess
import sys

import matplotlib as mpl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import ncuan
import nsysan
from docs.gallery import PAGES
from nscommon.diagnostics import Estimate
from nscommon.document import Plot, RangedBar, RangedBars, Segment, Series, StackedBar
from nscommon.render.figures import draw_chart, encode_figure, render_inline_svg
from tests.resources import FIXTURES, ROOT, get_fixture_path
from tests.support.builder import MS, NsysTrace
from tests.support.loops import add_steps

SIGNATURES = {"png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF"}


@pytest.fixture
def steps(tmp_path):
    """Steps of two 1 ms kernels each."""
    return nsysan.steps(add_steps(NsysTrace(tmp_path), ["first", "second"]).save())


def list_texts(figure):
    return [text.get_text() for text in figure.findobj(mpl.text.Text)]


def test_step_times_are_plotted_in_the_unit_of_the_axis(steps):
    [ax] = steps.plot().axes
    assert ax.get_ylabel() == "Step time (ms)"
    plotted = sorted(point for line in ax.lines for point in line.get_xydata().tolist())
    assert plotted == [
        [index, ns / MS] for index, ns in steps.steps[["index", "duration_ns"]].values
    ]


def test_plot_draws_on_the_given_axes_only(steps):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert steps.plot(ax=right) is figure
    assert right.lines
    assert not left.has_data()
    assert figure.axes == [left, right]


def test_figures_follow_rc_params_and_pages_do_not(steps):
    page = steps.to_html()
    with mpl.rc_context({"figure.figsize": (9, 5), "font.size": 17, "axes.facecolor": "black"}):
        before = dict(mpl.rcParams)
        figure = steps.plot()
        assert steps.to_html() == page
        assert dict(mpl.rcParams) == before
    assert tuple(figure.get_size_inches()) == (9, 5)
    assert figure.axes[0].xaxis.label.get_fontsize() == 17
    assert figure.axes[0].get_facecolor() == (0, 0, 0, 1)
    assert figure._repr_png_().startswith(SIGNATURES["png"])


def test_index_selects_another_chart(steps):
    assert "Critical path" in list_texts(steps.plot(index=1))
    with pytest.raises(nsysan.UsageError, match="index: cannot be 9"):
        steps.plot(index=9)


def test_a_result_without_a_chart_raises_missing_data():
    with pytest.raises(ncuan.MissingData, match="has no chart"):
        ncuan.metrics(FIXTURES / "ncu/flops.raw.csv").plot()


def test_a_breakdown_has_one_bar_for_each_nonzero_part():
    parts = [Segment("a", 3 * MS, "compute"), Segment("b", 0, "idle"), Segment("c", MS, "transfer")]
    [ax] = draw_chart(StackedBar("Title", parts)).axes
    assert [bar.get_width() for bar in ax.patches] == [3, 1]
    assert [text.get_text() for text in ax.texts] == ["3.00 ms (75.0%)", "1.00 ms (25.0%)"]


def test_predicted_bars_are_hatched_and_labeled():
    parts, estimate = [Segment("Step", 20 * MS, "compute")], Estimate(20 * MS, 15 * MS, 30 * MS)
    bars = [RangedBar("", parts, estimate, source) for source in ("measured", "predicted")]
    [ax] = draw_chart(RangedBars("Title", bars)).axes
    assert [bool(bar.get_hatch()) for bar in ax.patches] == [False, True]
    assert [text.get_text() for text in ax.texts] == ["20.0 ms, measured", "about 20 ms, predicted"]
    assert list(ax.lines[1].get_xdata()) == [15, 30]


@pytest.mark.parametrize("name", [r"$\frac{$ 步骤", "_private", "</svg><img onerror=a>"])
def test_a_name_is_drawn_literally(name):
    plot = Plot("", "x", "y", [Series(name, [1], [1]), Series("other", [2], [2])])
    assert encode_figure(draw_chart(plot), "png")
    svg = render_inline_svg(plot)[1]
    assert "<img" not in svg
    assert name in map(html.unescape, re.findall(r">([^<]+)</text>", svg))


@given(st.lists(st.floats(1e-9, 1e15), max_size=4), st.booleans(), st.booleans())
@example([7.0, 7.0], True, False)
@example([101.0, 102.0], True, False)
def test_an_axis_contains_its_values_and_distinct_ticks(values, is_log, from_zero):
    series = Series("", range(len(values)), values)
    [ax] = draw_chart(Plot("", "x", "y", [series], log_y=is_log, y_from_zero=from_zero)).axes
    low, high = ax.get_ylim()
    labels = [t.get_text() for t in ax.get_yticklabels() if low <= t.get_position()[1] <= high]
    assert 2 <= len(set(labels)) == len(labels) <= 12
    assert all(low <= value <= high for value in values)


def test_downsampling_keeps_a_spike_and_drops_invalid_points():
    heights = [1.0] * 50_000
    heights[7], heights[8], heights[31_234] = math.nan, 0, 1000
    plot = Plot("", "x", "y", [Series("", range(50_000), heights, "line")], log_y=True)
    line = max(re.findall(r' d="([^"]*)"', render_inline_svg(plot)[1]), key=len)
    points = re.findall(r"[ML] (\S+) (\S+)", line)
    assert len(points) <= 1500
    assert len({y for _, y in points}) == 2


@pytest.mark.slow
@pytest.mark.sweep(6)
@pytest.mark.parametrize("name", sorted(set(PAGES) - {"summary", "operators"}))
def test_every_command_with_a_chart_saves_it(run, tmp_path, monkeypatch, name):
    monkeypatch.chdir(ROOT)
    file_format = list(SIGNATURES)[len(name) % 3]
    path = tmp_path / f"figure.{file_format}"
    outcome = run(*shlex.split(PAGES[name][0]), "--plot", path)
    assert (outcome.code, outcome.err) == (0, f"Wrote {path}\n")
    assert path.read_bytes().startswith(SIGNATURES[file_format])


@pytest.mark.parametrize("file_format", SIGNATURES)
def test_plot_replaces_a_figure_but_no_profile(run, tmp_path, file_format):
    profile = add_steps(NsysTrace(tmp_path), ["work"]).save()
    path = tmp_path / f"figure.{file_format.upper()}"
    assert [run("nsysan", "steps", profile, "--plot", path).code for _ in range(2)] == [0, 0]
    path.write_bytes(profile.read_bytes())
    run("nsysan", "steps", profile, "--plot", path).assert_fails(2, "not overwritten")
    assert path.read_bytes() == profile.read_bytes()


def test_a_bad_plot_path_is_rejected_before_the_analysis(run, tmp_path):
    run("nsysan", "idle", "absent", "--plot", tmp_path / "a.jpg").assert_fails(2, ".png, .svg or")
    path = tmp_path / "a.svg"
    run("nsysan", "idle", "absent", "--plot", path, "--html", path).assert_fails(
        2, "also the path of the HTML page"
    )


@pytest.mark.slow
def test_text_and_json_do_not_import_matplotlib():
    script = (
        "import sys, nsysan; result = nsysan.review(sys.argv[1]); str(result); result.to_dict(); "
        "assert 'matplotlib' not in sys.modules; "
        "result.plot(); assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, get_fixture_path("flops")], check=True)
