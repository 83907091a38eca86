"""The pages, in a real browser."""

import re
from contextlib import contextmanager

import pytest

import nsysan
from docs.gallery import PAGES, make_page
from tests.product.hostile import list_commands, write_hostile_profile
from tests.resources import require_package, require_tool
from tests.support.builder import MS, US, NsysTrace
from tests.support.kineto_builder import Kineto
from tests.support.loops import add_steps
from tests.sweeps import select_size

pytestmark = pytest.mark.slow

# The lowest WCAG contrast ratio of any text against its background.
MIN_CONTRAST_SCRIPT = """() => {
  const channels = color => color.match(/[\\d.]+/g).map(Number);
  const luminance = color => channels(color).slice(0, 3)
    .map(v => v / 255).map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4)
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0);
  let lowest = 21;
  for (const element of document.querySelectorAll('main *')) {
    if (![...element.childNodes].some(n => n.nodeType === 3 && n.data.trim())) continue;
    let behind = element;
    const isClear = box => channels(getComputedStyle(box).backgroundColor)[3] === 0;
    while (isClear(behind)) behind = behind.parentElement;
    const style = getComputedStyle(element);
    const ink = element instanceof SVGElement ? style.fill : style.color;
    const [a, b] = [ink, getComputedStyle(behind).backgroundColor].map(luminance);
    lowest = Math.min(lowest, (Math.max(a, b) + 0.05) / (Math.min(a, b) + 0.05));
  }
  return lowest;
}"""
OVERFLOW_SCRIPT = """() => [document.documentElement, ...document.querySelectorAll('.table')]
  .filter(element => element.scrollWidth > element.clientWidth + 1)
  .map(element => element.innerText.slice(0, 80))"""
# The vertical center of each run of canvas rows that contain the color of marks.
MARKED_ROWS_SCRIPT = """async canvas => {
  await new Promise(requestAnimationFrame);
  const {data} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
  const rows = new Set();
  for (let i = 0; i < data.length; i += 4)
    if (data[i] > 190 && data[i + 1] < 40 && data[i + 3] > 200) rows.add(i / 4 / canvas.width | 0);
  return [...rows];
}"""
A4_PRINTABLE_PX = 688
MARKUP_NAME = "</script><img onerror=alert(1) src=x>"
SGEMM = "ampere_sgemm_128x64_nn"
STEP_US = 10_000


@pytest.fixture(scope="module")
def browser():
    with require_package("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=require_tool("chromium"), args=["--disable-background-networking"]
        )


@contextmanager
def open_page(browser, path, **options):
    """Yield a tab, and fail on any request, console message, exception or dialog."""
    tab, problems = browser.new_page(**options), []
    tab.on("request", lambda r: r.url == path.as_uri() or problems.append(f"request {r.url}"))
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, lambda detail: problems.append(repr(detail)))
    tab.goto(path.as_uri())
    yield tab
    assert tab.locator("img, [onerror], main script").count() == 0
    assert [problem for problem in problems if "willReadFrequently" not in problem] == []
    tab.close()


def check_layout(browser, path):
    with open_page(browser, path) as tab:
        for width in (400, 1280):
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.evaluate(OVERFLOW_SCRIPT) == [], (path.name, width)
        assert tab.evaluate(MIN_CONTRAST_SCRIPT) >= 4.5, path.name
        for chart in tab.locator("svg, .bar, .timeline").all():
            assert chart.evaluate("chart => chart.closest('[role=img]')?.ariaLabel")
        tab.emulate_media(media="print")
        tab.set_viewport_size({"width": A4_PRINTABLE_PX, "height": 800})
        assert tab.evaluate(OVERFLOW_SCRIPT) == [], (path.name, "print")
        assert tab.locator(".timeline:visible").count() == tab.locator(".timeline").count()
        assert 1 <= len(re.findall(rb"/Type /Page\b", tab.pdf(format="A4"))) <= 12


def write_page(result, directory):
    """Write the page without its content security policy, so that escaping alone is tested."""
    path = directory / "page.html"
    path.write_text(re.sub("<meta http-equiv.*", "", result.to_html()), "utf-8")
    return path


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    """Each 10 ms step has 4 ms of host work, two 2.5 ms matmuls, and 0.5 ms in `MARKUP_NAME`."""
    directory, trace = tmp_path_factory.mktemp("report"), Kineto()
    trace.add_kernel("initialize", -20, -10, -30)
    for step in range(6):
        start = step * STEP_US
        trace.add_range(f"ProfilerStep#{step}", start, start + STEP_US)
        trace.add_range("tokenize", start + 10, start + 4000)
        trace.add_python_frame("train.py(12): forward", start + 4010, start + 4400)
        for index, (name, duration) in enumerate(
            [(SGEMM, 2500), (SGEMM, 2500), (MARKUP_NAME, 500)]
        ):
            launch, begin = start + 4050 + 100 * index, start + 4200 + 2510 * index
            shapes = [[1024, 4096], [4096, 4096 + index]]
            trace.add_operator("aten::mm", launch - 20, launch + 20, shapes, ["float", "float"])
            trace.add_kernel(
                name, begin, begin + duration, launch, grid=[96, 2, 1], block=[128, 1, 1]
            )
        trace.add_call("cudaDeviceSynchronize", start + 4500, start + 9730)
    return write_page(nsysan.review(trace.load(directory)), directory)


def read_view(tab):
    figure = tab.locator("#timeline-0")
    return tuple(float(figure.get_attribute(f"data-view-{edge}")) for edge in ("start", "end"))


def read_details(element):
    labels, values = (element.locator(tag).all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(labels, values, strict=True))


def find_canvas_box(tab):
    canvas = tab.locator("canvas").first
    canvas.scroll_into_view_if_needed()
    return canvas.bounding_box()


def read_track_tooltip(tab, fraction, track):
    """Move the mouse down the canvas at `fraction` of its width, and return `track`'s tooltip."""
    box = find_canvas_box(tab)
    for y in range(0, int(box["height"]), 12):
        tab.mouse.move(box["x"] + fraction * box["width"], box["y"] + y)
        details = read_details(tab.locator(".tooltip:visible"))
        if details.get("Track", "").startswith(track):
            return details, y
    pytest.fail(f"no event on the track {track}")


@pytest.mark.parametrize(
    "name", select_size(["report", "history", "counters-report", "idle"], PAGES)
)
def test_every_kind_of_page_fits_screens_and_paper(browser, tmp_path, name):
    check_layout(browser, make_page(name, tmp_path))


def test_a_hostile_name_runs_no_script_and_breaks_no_layout(browser, run, tmp_path):
    page = tmp_path / "page.html"
    for command in list_commands(write_hostile_profile(tmp_path))[:: select_size(7, 1)]:
        assert run("nsysan", *command, "--html", page).code == 0
        page.write_text(re.sub("<meta http-equiv.*", "", page.read_text("utf-8")), "utf-8")
        check_layout(browser, page)


def test_the_timeline_zooms_and_pans_by_mouse_and_keyboard(browser, report_path):
    with open_page(browser, report_path) as tab:
        assert read_view(tab) == (0, 10 * MS)
        box = find_canvas_box(tab)
        x, y = round(box["x"] + box["width"] / 4), box["y"] + 50
        tab.mouse.move(x, y)
        tab.mouse.wheel(0, -400)
        tab.wait_for_selector("#timeline-0:not([data-view-start='0'])")
        start, end = read_view(tab)
        assert end - start < 5 * MS
        assert start + (end - start) / 4 == pytest.approx(2.5 * MS, rel=0.01)
        tab.mouse.down()
        tab.mouse.move(x - box["width"] / 5, y)
        tab.mouse.up()
        assert read_view(tab)[0] == pytest.approx(start + (end - start) / 5, rel=0.01)
        for key, expected in [("0", (0, 10)), ("w", (2.5, 7.5)), ("ArrowRight", (3.5, 8.5))]:
            tab.keyboard.press(key)
            assert read_view(tab) == pytest.approx([time * MS for time in expected])


def test_hovering_shows_a_kernels_details_and_marks_its_launch_call(browser, report_path):
    with open_page(browser, report_path) as tab:
        canvas = tab.locator("canvas").first
        assert canvas.evaluate(MARKED_ROWS_SCRIPT) == []
        assert read_track_tooltip(tab, 0.2, "GPU idle")[0]["Name"] == "GPU idle: host code"
        assert read_track_tooltip(tab, 0.2, "Critical path")[0]["Name"] == "Host time: tokenize"
        assert read_track_tooltip(tab, 0.415, "Operators")[0]["Name"] == "aten::mm"
        call_y = read_track_tooltip(tab, 0.95, "CUDA calls")[1]
        details, kernel_y = read_track_tooltip(tab, 0.95, "Stream 7")
        assert details == {
            "Name": MARKUP_NAME,
            "Duration": "500 µs",
            "Start": "9.22 ms",
            "Track": "Stream 7",
            "Grid": "96 × 2 × 1",
            "Block": "128 × 1 × 1",
            "Operator": "aten::mm",
            "Shapes": "[[1024, 4096], [4096, 4098]]",
            "Source": "train.py:12, forward",
            "Launch call": "cudaLaunchKernel at 4.25 ms",
        }
        assert {call_y, kernel_y} <= set(canvas.evaluate(MARKED_ROWS_SCRIPT))
        tab.mouse.down()
        tab.mouse.up()
        assert read_details(tab.locator(".selection"))["Name"] == MARKUP_NAME
        tab.keyboard.press("ArrowLeft")
        assert read_details(tab.locator(".selection"))["Name"] == SGEMM


def test_search_finds_and_selects_events(browser, report_path):
    with open_page(browser, report_path) as tab:
        search, status = tab.get_by_label("Search names").first, tab.locator("output").first
        for query, expected in [("absent", "0"), ("ATEN::MM", "3"), ("</script>", "2")]:
            search.fill(query)  # A kernel is on its stream and on the critical path.
            assert status.text_content() == f"{expected} matches"
        search.press("Enter")
        assert read_details(tab.locator(".selection"))["Name"] == MARKUP_NAME
        start, end = read_view(tab)
        assert 8 * MS < start < 9220 * US < 9720 * US < end


def test_a_finding_links_to_its_kernels_or_its_gap(browser, report_path):
    with open_page(browser, report_path) as tab:
        for text, expected, time_ms in [("sgemm", "2 events", 5), ("tokenize", "1 interval", 2)]:
            tab.locator(".findings li", has_text=text).first.get_by_role("link").click()
            assert tab.locator("output").first.text_content().endswith(f": {expected} highlighted")
            assert 0 <= tab.locator("canvas").first.bounding_box()["y"] < 200
            tab.get_by_label("Next match").first.click()
            start, end = read_view(tab)
            assert start < time_ms * MS < end < start + 9 * MS


def test_tables_sort_and_filter_rows_beyond_the_first(browser, tmp_path):
    trace = NsysTrace(tmp_path)
    for number in range(1, 31):
        trace.add_kernel(number * 2 * MS, number * (2 * MS + 50 * US), f"kernel_{number}")
    with open_page(browser, write_page(nsysan.utilization(trace.load()), tmp_path)) as tab:
        section = tab.locator("section", has_text="The kernels that took the most time")
        names = section.locator("tbody tr:visible td:first-child")
        assert names.all_text_contents() == [f"kernel_{n}" for n in range(30, 20, -1)]
        for _ in range(2):
            section.get_by_role("button", name="Sum of durations").click()
        assert names.all_text_contents() == [f"kernel_{n}" for n in range(1, 11)]
        section.get_by_label("Filter rows").fill("L_3")
        assert names.all_text_contents() == ["kernel_3", "kernel_30"]
        section.get_by_label("Filter rows").fill("")
        section.get_by_role("button", name="Show more").click()
        assert names.count() == 30


def test_the_page_is_complete_without_javascript(browser, report_path):
    with open_page(browser, report_path, java_script_enabled=False) as tab:
        assert tab.locator("canvas, input, button").count() == 0
        assert "Critical path" in tab.locator("#timeline-0 .timeline:visible").inner_text()
        assert "nsysan timeline trace.json -o" in tab.locator("#timeline-0").inner_text()
        links = tab.locator("nav li a").all()
        assert len(links) == tab.locator("section, footer").count()
        for link in links:
            heading = tab.locator(f"{link.get_attribute('href')} > h2")
            assert heading.text_content() == link.text_content()


def test_a_step_that_is_too_large_is_aggregated(browser, tmp_path, monkeypatch):
    result = nsysan.steps(add_steps(NsysTrace(tmp_path), ["first", "second"] * 400).load())
    full_size = len(result.to_html().encode())
    monkeypatch.setattr("nscommon.render.html._MAX_PAGE_BYTES", full_size - 20_000)
    path = write_page(result, tmp_path)
    assert path.stat().st_size <= full_size - 20_000
    with open_page(browser, path) as tab:
        assert "aggregated" in tab.locator("#timeline-0 .note:visible").inner_text()
        details = read_track_tooltip(tab, 0.5, "Stream 7")[0]
        assert any(re.fullmatch(r"Longest of \d+ merged events", label) for label in details)


def test_idle_gaps_and_the_path_are_aggregated_before_kernels(browser, tmp_path, monkeypatch):
    trace = NsysTrace(tmp_path)
    for step in range(3):
        origin = step * 30 * MS
        trace.add_range(f"step {step}", origin, origin + 30 * MS)
        for start in range(origin, origin + 30 * MS, 15 * US):
            trace.add_kernel(start + 6 * US, start + 14 * US, launch=(start, start + 4 * US))
    monkeypatch.setattr("nscommon.render.interactive._MAX_EVENTS", 6500)
    with open_page(browser, write_page(nsysan.steps(trace.load()), tmp_path)) as tab:
        assert "adjacent idle gaps" in tab.locator("#timeline-0 .note:visible").inner_text()
        assert read_track_tooltip(tab, 0.5, "Stream 7")[0]["Duration"] == "8 µs"
