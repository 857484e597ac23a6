"""Replacing a file so that a crash, a power cut or a full disk leaves the old one or the new one, whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, *, keep_as: Path | None = None) -> Iterator[Path]:
    """Yield a draft to write, which then takes the place of ``path``. The caller holds a lock.

    With ``keep_as`` the old file moves there, so for a moment it is only there.
    """
    draft = path.with_name(f"{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)
        yield draft
        flush(draft)
        if path.exists():
            shutil.copymode(path, draft)
            if keep_as is not None:
                path.replace(keep_as)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft, draft.open("x", encoding="utf-8") as file:
        file.write(text)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name != "posix" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
