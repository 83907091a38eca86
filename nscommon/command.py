"""What the `nsysan` and `ncuan` commands share: options, output and the error boundary.

This module imports neither pandas nor Matplotlib, so that `--help` is instant.
"""

import atexit
import errno
import gc
import io
import logging
import os
import re
import shlex
import signal
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from enum import StrEnum
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from nscommon import __version__
from nscommon.concurrency import share_malloc_arena
from nscommon.errors import ProfileError, UsageError
from nscommon.output import OutputKind, check_output, write_atomically
from nscommon.privacy import redact_arguments
from nscommon.progress import report_progress, show_progress
from nscommon.render.escape import enable_ascii_fallback, escape_control_characters

if TYPE_CHECKING:
    from nscommon.document import Document
    from nscommon.result import Result

DEBUG_VARIABLE = "NSYSAN_DEBUG"
_BLAS_THREADS_VARIABLE = "OPENBLAS_NUM_THREADS"
_SIGPIPE_EXIT_CODE = 141
_FIGURE = OutputKind(
    "figure",
    re.compile(rb"\x89PNG|%PDF|\W*(?:<[?!][^>]*>\s*)*<svg"),
    (".png", ".svg", ".pdf"),
)
_added_variables: set[str] = set()


class OutputFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"


FormatOption = Annotated[
    OutputFormat, typer.Option("--format", help="The format of standard output.")
]
HtmlOption = Annotated[
    str | None, typer.Option("--html", metavar="FILE", help="Also write a self-contained page.")
]
PageOption = Annotated[
    str | None,
    typer.Option("-o", "--output", "--html", metavar="FILE", help="Where to write the page."),
]
PlotOption = Annotated[
    str | None,
    typer.Option("--plot", metavar="FILE", help="Also save the main chart, as .png, .svg or .pdf."),
]
CommandArgument = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND...", help="The program, as you normally run it.")
]
TitleOption = Annotated[str | None, typer.Option(metavar="TEXT", help="The page's title.")]
NoteOption = Annotated[str, typer.Option(metavar="TEXT", help="A note for the top of the page.")]


class GroupedHelp(TyperGroup):
    """Lists commands under their `rich_help_panel`, which Typer's plain help ignores."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands with their summaries, grouped by `rich_help_panel`."""
        width = max(map(len, self.commands))
        rows = defaultdict(list)
        for name, command in self.commands.items():
            summary = (command.help or "").partition("\n")[0]
            rows[getattr(command, "rich_help_panel", None)].append((name.ljust(width), summary))
        for heading, commands in rows.items():
            with formatter.section(heading or "Commands"):
                formatter.write_dl(commands)


def create_app(
    name: str, summary: str, commands: Mapping[str, Mapping[str, Callable[..., object]]]
) -> typer.Typer:
    """Create a program with `--version`. `commands` maps help headings to commands by name."""
    app = typer.Typer(
        name=name,
        cls=GroupedHelp,
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )

    def print_version(is_requested: bool) -> None:
        if is_requested:
            write_stdout(f"{name} {__version__}\n")
            raise typer.Exit

    option = typer.Option("--version", callback=print_version, help="Show the version and exit.")

    @app.callback()
    def parse_options(version: Annotated[bool, option] = False) -> None: ...

    for heading, functions in commands.items():
        for command_name, function in functions.items():
            app.command(command_name, rich_help_panel=heading)(function)
    return app


def run_and_render[R: "Result"](
    analyze: Callable[[], R],
    inputs: Iterable[str | None],
    output_format: OutputFormat,
    html_path: str | None,
    title: str | None = None,
    note: str = "",
    shorten: "Callable[[Document], Document]" = lambda document: document,
    *,
    plot_path: str | None = None,
) -> R:
    """Call `analyze`, print its result, and write the page and the figure if their paths are set.

    `inputs` are never overwritten. `shorten` applies to standard output only.
    """
    input_paths = [path for path in inputs if path]
    if html_path is not None:
        check_output(html_path, input_paths)
    if plot_path is not None:
        _check_plot_path(plot_path, html_path, input_paths)
    files: dict[str, bytes] = {}
    with ExitStack() as stack:
        if html_path is not None:
            from nscommon.render.page_worker import PageWorker

            page_worker = stack.enter_context(closing(PageWorker()))
        stack.enter_context(show_progress())
        from nscommon.result import build_document, plot_document, render_document

        result = analyze()
        document = build_document(result)
        document = replace(
            document, title=title or document.title, note=note, command=_format_command_line()
        )
        if html_path is not None:
            page_worker.submit_document(document)
        if plot_path is not None:
            report_progress("Rendering the figure")
            from nscommon.render.figures import encode_figure

            files[plot_path] = encode_figure(plot_document(document), plot_path[-3:].lower())
        report_progress("Writing the result")
        text = render_document(shorten(document), output_format)
        if html_path is not None:
            report_progress("Rendering the page")
            files[html_path] = page_worker.get_page().encode(errors="replace")
    for path, content in files.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    if output_format is not OutputFormat.TEXT:
        # Machine-readable formats are UTF-8, whatever the terminal's encoding.
        enable_ascii_fallback(sys.stdout, "utf-8")
    write_stdout(text)
    for path in files:
        print(escape_control_characters(f"Wrote {path}"), file=sys.stderr)
    return result


def _check_plot_path(plot_path: str, html_path: str | None, input_paths: list[str]) -> None:
    """Raise for an unknown extension, or a clash with the HTML page or an input."""
    if not plot_path.lower().endswith(_FIGURE.suffixes):
        raise UsageError(
            plot_path, "has no known figure extension", "End it in .png, .svg or .pdf."
        )
    if html_path is not None and Path(html_path).resolve() == Path(plot_path).resolve():
        raise UsageError(
            plot_path, "is also the path of the HTML page", "Give --plot another file."
        )
    check_output(plot_path, input_paths, _FIGURE)


def write_stdout(text: str) -> None:
    """Write and flush `text`, and turn a failed write into an exit code or a `UsageError`."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes standard output again on exit, which would fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(_SIGPIPE_EXIT_CODE) from None
        if error.errno == errno.EBADF:
            raise UsageError(
                "standard output", "is closed", f"To discard it, send it to {os.devnull}."
            ) from error
        raise UsageError(
            "standard output", f"cannot be written ({error.strerror})", "Check the free space."
        ) from error


def _format_command_line() -> str:
    """Return the command line with absolute paths cut to file names, since pages are shared."""

    def strip_directory(argument: str) -> str:
        is_option = argument.startswith("--")
        option, equals, value = argument.partition("=") if is_option else ("", "", argument)
        if PurePath(value).is_absolute() and "://" not in value:
            value = PurePath(value).name
        return option + equals + value

    return shlex.join([Path(sys.argv[0]).stem, *map(strip_directory, sys.argv[1:])])


def get_user_environment() -> dict[str, str]:
    """Return `os.environ` without the variables that `run_app` set, for a user's program."""
    return {name: value for name, value in os.environ.items() if name not in _added_variables}


def run_app(app: typer.Typer) -> None:
    """Run a command, and turn every failure into one line and an exit code."""
    name = app.info.name or ""
    is_debug = bool(os.environ.get(DEBUG_VARIABLE))
    with _configure_process(name, is_debug):
        try:
            app(prog_name=name)
        except ProfileError as error:
            _report_and_exit(f"{name}: {error}", error.exit_code, getattr(error, "__notes__", ()))
        except (MemoryError, OSError) as error:
            if isinstance(error, MemoryError) or error.errno == errno.ENOMEM:
                _report_and_exit(
                    f"{name}: out of memory. Reduce the capture duration, or use a larger machine."
                )
            subject = error.filename or _format_command_line()
            _report_and_exit(
                f"{name}: {subject}: {error.strerror}. Check the path and the free space."
            )
        except Exception as error:
            if is_debug:
                raise
            _report_and_exit(
                f"{_format_command_line()}: internal error ({type(error).__name__}: {error}). "
                f"Set {DEBUG_VARIABLE}=1 for the details, and please report it."
            )


@contextmanager
def _configure_process(program: str, is_debug: bool) -> Iterator[None]:
    """Apply a command's process-wide settings, and restore them when it returns."""
    with ExitStack() as stack:
        for name in ("argv", "stdin", "stdout", "stderr", "warnoptions"):
            stack.callback(setattr, sys, name, getattr(sys, name))
        sys.argv = [program, *redact_arguments(sys.argv[1:])]
        _prepare_streams(stack)
        _configure_logging(stack, is_debug)
        if not is_debug:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            sys.warnoptions = [*sys.warnoptions, "ignore"]  # multiprocessing passes it to workers.
        # Exiting through SystemExit removes temporary files, as Ctrl-C does.
        for name in ("SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)  # Windows has no SIGHUP, and nohup ignores it.
            if number and signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, previous)
        # Importing pandas creates many objects and no garbage, and nothing uses BLAS's threads.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(400_000)
        share_malloc_arena()
        if _BLAS_THREADS_VARIABLE not in os.environ:
            os.environ[_BLAS_THREADS_VARIABLE] = "1"
            _added_variables.add(_BLAS_THREADS_VARIABLE)
            stack.callback(_added_variables.clear)
            stack.callback(os.environ.pop, _BLAS_THREADS_VARIABLE, None)
        atexit.unregister(gc.freeze)
        atexit.register(gc.freeze)  # Skips the final collection.
        yield


def _configure_logging(stack: ExitStack, is_debug: bool) -> None:
    """Send our debug records to standard error if `is_debug`, and otherwise drop all records."""
    root = logging.getLogger()
    if not root.handlers:  # As with basicConfig, an existing configuration wins.
        handler = logging.StreamHandler() if is_debug else logging.NullHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
        root.addHandler(handler)
        stack.callback(root.removeHandler, handler)
    if is_debug:
        for logger in map(logging.getLogger, ("nscommon", "ncuan", "nsysan")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.DEBUG)


def _prepare_streams(stack: ExitStack) -> None:
    """Replace closed standard streams, buffer stdout and enable the ASCII fallback."""

    def open_stream(descriptor: int, mode: str, encoding: str | None = None) -> Any:
        stream = os.fdopen(descriptor, mode, encoding=encoding)
        stack.callback(close_stream, stream)
        return stream

    def close_stream(stream: Any) -> None:
        with suppress(OSError):  # A failed write has already been reported.
            stream.close()

    # A closed stream is None. Input is then empty and messages are lost, but a lost result must
    # be an error, so standard output gets a read-only file.
    sys.stdin = sys.stdin or open_stream(os.open(os.devnull, os.O_RDONLY), "r")
    sys.stdout = sys.stdout or open_stream(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or open_stream(os.open(os.devnull, os.O_WRONLY), "w")
    # Under PYTHONUNBUFFERED, the remainder of a short write is dropped without an error.
    original = sys.__stdout__
    if original and sys.stdout is original and isinstance(original.buffer, io.RawIOBase):
        sys.stdout = open_stream(os.dup(original.fileno()), "w", original.encoding)
    enable_ascii_fallback(sys.stdout)
    enable_ascii_fallback(sys.stderr)


def _report_and_exit(message: str, exit_code: int = 2, notes: Iterable[str] = ()) -> NoReturn:
    with suppress(OSError):
        for line in (message, *notes):
            print(escape_control_characters(line), file=sys.stderr)
    sys.exit(exit_code)
