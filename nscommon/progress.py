"""Progress on standard error, shown only while a command runs on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[[str], None]] = []


def report_progress(activity: str) -> None:
    """Report the current activity. This does nothing outside `show_progress`."""
    for listener in _listeners:
        listener(activity)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show reported activities with a spinner and the elapsed time, then erase them."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from nscommon.render.escape import escape_control_characters

    columns = (
        SpinnerColumn("line"),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Starting", total=None)
        _listeners.append(
            lambda activity: progress.update(task, description=escape_control_characters(activity))
        )
        try:
            yield
        finally:
            _listeners.pop()
