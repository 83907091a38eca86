"""Escaping of text from a profile for terminals, and for streams that are not UTF-8."""

import codecs
import io
import re
import unicodedata
from typing import TextIO

# Control characters, the bidirectional overrides that reorder what follows, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ASCII = str.maketrans("µμ×÷−–—…“”‘’·≥≤≈█▓▒░─", "uux/---~\"\"''|><~#=+.-")


def escape_control_characters(text: str) -> str:
    """Replace control characters, including line breaks, with their escape sequences."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    """Handle an encoding error: return (ASCII approximation, position to resume)."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_ASCII)
    letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return "".join(c if c.isascii() else "?" for c in letters), error.end


def enable_ascii_fallback(stream: TextIO, encoding: str | None = None) -> None:
    """Make `stream` write the closest ASCII for characters that its encoding lacks."""
    codecs.register_error("nearest_ascii", _replace_with_ascii)
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(encoding=encoding, errors="nearest_ascii")
