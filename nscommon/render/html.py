"""The page: one file that makes no request, and is complete without its script."""

import base64
import hashlib
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from nscommon import __version__
from nscommon.document import Document, Plot, Series
from nscommon.privacy import redact_document
from nscommon.render import cells, lanes
from nscommon.render.cells import COLORS
from nscommon.render.escape import escape_control_characters
from nscommon.render.interactive import InteractiveTimelines
from nscommon.units import format_approximate_time, format_share, format_time

# The wheel has the templates inside nscommon, and a checkout has them beside it.
_TEMPLATE_DIRECTORIES = [root / "templates" for root in Path(__file__).resolve().parents[1:3]]
_MAX_PAGE_BYTES = 1_950_000
_DATA_TAG = '<script type="application/json" id="timeline-data">'


def to_html(document: Document) -> str:
    """Render the redacted `document` as one self-contained HTML page."""
    document = redact_document(document)
    timelines, environment = InteractiveTimelines(document), _create_environment()
    script = _read_script(has_timelines=bool(timelines))
    page = environment.get_template("page.html").render(
        document=document,
        timelines=timelines,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    # The events get the space that the rest of the page leaves.
    head, tag, tail = page.partition(_DATA_TAG)
    data = timelines.to_json(_MAX_PAGE_BYTES - len(page.encode(errors="replace"))) if tag else ""
    return head + tag + data + tail


def preload_renderer() -> None:
    """Compile the templates, and load Matplotlib and its fonts."""
    for name in ("page.html", "blocks.html"):
        _create_environment().get_template(name)
    _render_plot(Plot("", "x", "y", [Series("", [1], [1])]))


def _read_script(*, has_timelines: bool) -> str:
    """Return the page's JavaScript: for tables, and for timelines if it has any."""
    directory = next(path for path in _TEMPLATE_DIRECTORIES if (path / "page.html").exists())
    names = ["tables.js", "timeline.js"] if has_timelines else ["tables.js"]
    return "".join((directory / name).read_text("utf-8") for name in names)


def to_notebook_html(document: Document) -> str:
    """Return the page in an iframe, which isolates its styles from the notebook's."""
    frame = Markup(
        '<iframe title="{}" srcdoc="{}" sandbox="allow-scripts" '
        'style="width:100%;height:720px;border:0"></iframe>'
    )
    return str(frame.format(document.title, to_html(document)))


def _render_plot(plot: Plot) -> Markup:
    from nscommon.render.figures import render_inline_svg  # Only pages with a plot pay for it.

    view_box, content = render_inline_svg(plot)
    element = Markup('<svg class="plot" viewBox="{}" role="img" aria-label="{}">{}</svg>')
    return element.format(view_box, escape_control_characters(plot.description), Markup(content))


def _finalize_value(value: object) -> object:
    """Escape control characters in a plain `str`; pass other values through."""
    return escape_control_characters(value) if type(value) is str else value


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORIES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_finalize_value,
    )
    environment.globals.update(
        cells=cells,
        lanes=lanes,
        render_plot=_render_plot,
        format_approximate_time=format_approximate_time,
        format_share=format_share,
        format_time=format_time,
        colors=COLORS,
        version=__version__,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment
