"""From bytes to lines of text."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from hushgrad.errors import UserError

MAX_LINE = 1 << 24  # Characters.

_START = 1 << 20  # Bytes, in which to find how lines end.
_OR_WINDOWS = "hushgrad-windows-1252"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# Byte by byte, so that one row's encoding cannot change how another row is read.
codecs.register_error(_OR_WINDOWS, _as_windows_1252)


def codec_of(start: bytes) -> tuple[str, str]:
    """The encoding and the error handler for a file that starts so."""
    return ("utf-16", "replace") if start[:2] in (b"\xff\xfe", b"\xfe\xff") else ("utf-8-sig", _OR_WINDOWS)


def open_plain(path: Path) -> IO[bytes]:
    """Open ``path`` decompressed. Its name is no guide, as browsers unzip files and keep the ``.gz``."""
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def lines_of(path: Path) -> Iterator[str]:
    """Each ends in a line feed, if in anything."""
    try:
        with open_plain(path) as raw:
            codec = codec_of(start := raw.read(_START))
            raw.seek(0)
            # Where lines end in a line feed, a carriage return is text: some writers do not quote it.
            returns_only = "\r" in (text := start.decode(*codec)) and "\n" not in text
            file, number = io.TextIOWrapper(raw, *codec, None if returns_only else "\n"), 0
            while line := file.readline(MAX_LINE + 1):
                number += 1
                if "\0" in line:
                    raise UserError(f"{path}, line {number}: this is not plain text; save it as CSV in UTF-8")
                if len(line) > MAX_LINE:
                    raise UserError(f"{path}, line {number}: over {MAX_LINE} characters; split or shorten it")
                yield line.rstrip("\r\n").replace("\r", " ") + "\n" if "\r" in line else line
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path} is truncated or damaged; copy it again") from None
