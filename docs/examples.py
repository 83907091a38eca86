"""The manual's examples: running them, and bringing the output that they show up to date.

In a `console` block, a line that begins with `$` is a command, and the lines below it are excerpts
of its output, separated by lines of `…`. A page's commands run in order, in one new directory.
"""

import contextlib
import io
import os
import re
import shlex
import sys
import tempfile
from difflib import SequenceMatcher
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES.append(ROOT / "skills/nsysan/SKILL.md")
ELLIPSIS = "…"
_BLOCK = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
_EXAMPLE = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_SETTINGS = {
    "COLUMNS": "100",
    "NSYSAN_HISTORY": ".nsysan-history.sqlite",
    "NSYSAN_CACHE_DIR": "off",
}
_FIRST_LINES = 12
"""An example without output gets about so many lines."""
_MAX_LINE_COUNT_CHANGE = 2
"""An excerpt may gain or lose so many lines when its wording changes."""
_MIN_SIMILARITY = 0.5


def list_examples(page):
    """Return each command of a page, with the output that it shows."""
    blocks = _BLOCK.findall(page.read_text("utf-8"))
    return [example for block in blocks for example in _EXAMPLE.findall(block)]


def split_command(command):
    return shlex.split(command.replace("\\\n", ""))


@contextlib.contextmanager
def enter_temporary_directory():
    """Enter a directory in which the bundled profiles have the same paths as in a clone."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in ("fixtures", "nsysan"):
            Path(name).symlink_to(ROOT / name)
        yield


def run_command(arguments):
    """Return a command's standard output. Only `--fail-on` may exit with 1."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        patch.multiple(sys, argv=list(arguments), stdout=out, stderr=err),
        patch.dict(os.environ, _SETTINGS),
    ):
        try:
            import_module(f"{arguments[0]}.cli").main()
        except SystemExit as stop:
            if stop.code and not (stop.code == 1 and "--fail-on" in arguments):
                raise RuntimeError(f"{shlex.join(arguments)}: {err.buffer.getvalue()}") from None
    return out.buffer.getvalue().decode()


def split_excerpts(shown):
    pieces = re.split(rf"^ *{ELLIPSIS}\n", shown, flags=re.MULTILINE)
    return [piece for piece in pieces if piece.strip()]


def _find_closest_lines(excerpt, lines, start):
    """Return the range of `lines`, from `start` on, that is most similar to `excerpt`."""
    exact = excerpt.strip("\n").splitlines()
    for first in range(start, len(lines)):
        if lines[first : first + len(exact)] == exact:
            return first, first + len(exact)
    size = len(exact)
    matcher = SequenceMatcher(b=excerpt.split(), autojunk=False)
    best, best_range = _MIN_SIMILARITY, None
    for first in range(start, len(lines)):
        for stop in range(
            first + max(size - _MAX_LINE_COUNT_CHANGE, 1), first + size + _MAX_LINE_COUNT_CHANGE + 1
        ):
            if stop <= len(lines) and lines[first] and lines[stop - 1]:
                matcher.set_seq1(" ".join(lines[first:stop]).split())
                if matcher.quick_ratio() > best and matcher.ratio() > best:
                    best, best_range = matcher.ratio(), (first, stop)
    return best_range


def _find_summary_lines(lines):
    """Return the range of `lines` from the summary up to the first warning."""
    first = lines.index("") + 1 if "" in lines else 0
    warned = next((n for n, line in enumerate(lines) if line.startswith("Warning")), len(lines))
    ends = [n for n, line in enumerate([*lines, ""]) if not line and n > first]
    within = [n for n in ends if n <= min(first + _FIRST_LINES, warned)]
    return first, max(within, default=first + _FIRST_LINES)


def refresh_output(shown, printed):
    """Update each excerpt to the current output, and drop those that no longer occur."""
    lines = [line.rstrip() for line in printed.splitlines()]
    spans = []
    for excerpt in split_excerpts(shown):
        if span := _find_closest_lines(excerpt, lines, spans[-1][1] if spans else 0):
            spans.append(span)
        else:
            print(f"No longer printed, so look at the text around it:\n{excerpt}", file=sys.stderr)
    spans = spans or [_find_summary_lines(lines)]
    output_lines = []
    for (first, stop), following in zip(spans, [*(n for n, _ in spans[1:]), None], strict=True):
        between = lines[stop:following]
        output_lines += lines[first:stop] + ([ELLIPSIS] if any(between) else between)
    return "\n".join(output_lines).rstrip() + "\n"


def refresh_page(page):
    def refresh_example(example):
        command, shown = example.groups()
        return f"$ {command}\n{refresh_output(shown, run_command(split_command(command)))}"

    with enter_temporary_directory():
        return _BLOCK.sub(
            lambda block: _EXAMPLE.sub(refresh_example, block[0]), page.read_text("utf-8")
        )
