"""Reading text as terminals, Windows and spreadsheets save it."""

import re
from collections.abc import Sequence

from nscommon.io.files import InputFile

_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_ENCODINGS_WITHOUT_BOM = ("utf-8", "windows-1252", "latin-1")
_SEARCH_CHUNK_BYTES = 2**22


def read_text(file: InputFile) -> str:
    """Decode `file`, normalize newlines to `\\n`, and remove BOMs, ANSI escapes and NULs."""
    from bs4 import UnicodeDammit

    text = str(
        UnicodeDammit(file.path.read_bytes(), user_encodings=_ENCODINGS_WITHOUT_BOM).unicode_markup
    )
    if "\r" in text:
        text = re.sub(r"\r+\n|\r", "\n", text.replace("\r\n", "\n"))
    if "\xa0" in text:  # A no-break space from a web page. Between two digits, it groups them.
        text = re.sub(r"\xa0(?:(?<!\d\xa0)|(?!\d))", " ", text)
    if "\x1b" in text:
        text = _ANSI_ESCAPE.sub("", text)
    for character in ("\ufeff", "\0", "\x1a"):
        if character in text:  # Much faster than a replacement that finds nothing.
            text = text.replace(character, "")
    return text


def contains_line(file: InputFile, *pattern_groups: Sequence[str]) -> bool:
    """Return True if one line matches all the RE2 patterns of any group, ignoring ASCII case.

    The file is streamed undecoded, so a large log is rejected quickly and in constant memory.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    with file.path.open("rb") as stream:
        while chunk := stream.read(_SEARCH_CHUNK_BYTES) + stream.readline(_SEARCH_CHUNK_BYTES):
            ascii_text = chunk.replace(b"\0", b"").replace(b"\r", b"\n")
            lines = pc.split_pattern(pa.array([ascii_text], pa.binary()), b"\n").flatten()
            for patterns in pattern_groups:
                matches = lines
                for pattern in patterns:
                    matches = matches.filter(pc.match_substring_regex(matches, f"(?i){pattern}"))
                if len(matches):
                    return True
    return False
