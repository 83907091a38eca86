"""The base of every analysis result."""

from dataclasses import replace
from functools import singledispatch
from typing import TYPE_CHECKING, Any, cast

from nscommon.diagnostics import AnalysisWarning
from nscommon.document import Document
from nscommon.errors import MissingData, UsageError
from nscommon.privacy import redact_document

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Result:
    """A frozen analysis result. Its module registers a builder with `build_document`."""

    if TYPE_CHECKING:
        # Subclasses declare it as a dataclass field, at any position.
        @property
        def warnings(self) -> tuple[AnalysisWarning, ...]: ...

    def to_dict(self) -> dict[str, Any]:
        """Return what `--format json` prints, as Python values."""
        from nscommon.render.data import to_dict

        return to_dict(build_document(self))

    def to_html(self) -> str:
        """Return the page that `--html` writes."""
        from nscommon.render.html import to_html

        return to_html(build_document(self))

    def plot(self, ax: "Axes | None" = None, *, index: int = 0) -> "Figure":
        """Draw a chart with Matplotlib, on `ax` or on a new figure, and return the figure.

        `index` 0 is the main chart, which `--plot` saves. The page's other charts follow in order.

        Raises:
            MissingData: If the result has no chart.
        """
        return plot_document(build_document(self), ax, index)

    def __str__(self) -> str:
        from nscommon.render.text import to_text

        return to_text(build_document(self))

    def _repr_html_(self) -> str:
        from nscommon.render.html import to_notebook_html

        return to_notebook_html(build_document(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def plot_document(document: Document, ax: "Axes | None" = None, index: int = 0) -> "Figure":
    """Draw the chart at `index` in `document.list_charts()`."""
    if not (charts := document.list_charts()):
        raise MissingData(
            document.inputs[0] if document.inputs else document.analysis,
            f"its {document.analysis} result has no chart",
            "Read the result as text or as a table.",
        )
    if not 0 <= index < len(charts):
        raise UsageError("index", f"cannot be {index}", f"Give 0 to {len(charts) - 1}.")
    from nscommon.render.figures import draw_chart

    return draw_chart(charts[index], ax)


@singledispatch
def build_document(result: Result) -> Document:
    """Convert a result to the document that all formats render."""
    raise TypeError(f"no report is registered for {type(result).__name__}")


def render_document(document: Document, output_format: str) -> str:
    """Render a document as `text`, `json`, `csv`, `markdown` or `html`."""
    if output_format == "text":
        from nscommon.render.text import to_text

        return to_text(document, for_terminal=True)
    if output_format == "html":
        from nscommon.render.html import to_html

        return to_html(document)
    if output_format == "markdown":
        from nscommon.render.markdown import to_markdown

        return to_markdown(redact_document(document))
    from nscommon.render.data import to_csv, to_json

    if output_format == "json":
        return to_json(document)
    table = document.table() if callable(document.table) else document.table
    return to_csv(cast("pd.DataFrame", redact_document(replace(document, table=table)).table))
