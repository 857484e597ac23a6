"""The output folder: claimed before training, and filled in one move after it."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hushgrad.errors import UserError

_PARTS = ("private", "release")  # In this order, so that a release is always a finished run.
_MARKS = ("release/report.json", "private/config.yaml")


def check_out(out: Path, *, overwrite: bool) -> None:
    """Refuse a folder in which finishing a run would destroy something unasked."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out is {out}, which is a file; give a folder")
    held = [part for part in _PARTS if (out / part).exists() or (out / part).is_symlink()]
    if not held:
        return
    if not any((out / mark).is_file() for mark in _MARKS):
        raise UserError(f"--out is {out}, whose {held[0]}/ is not from a hushgrad run; give another folder")
    if not overwrite:
        raise UserError(f"--out is {out}, which already holds a run; give another folder, or add --overwrite")


@contextmanager
def staged(out: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a folder with empty ``release/`` and ``private/``, and move them into ``out`` on success."""
    check_out(out, overwrite=overwrite)
    existed = out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix="unfinished-", dir=out))
    except OSError as error:
        raise UserError(f"--out is {out}, which cannot be written: {error.strerror}; give another") from None
    try:
        (stage / "release").mkdir()
        (stage / "private").mkdir(mode=0o700)
        yield stage
    except BaseException:
        shutil.rmtree(stage)
        if not existed:
            with suppress(OSError):
                out.rmdir()
        raise

    # The budget is spent by now, so a failure from here on keeps the result.
    try:
        check_out(out, overwrite=overwrite)
        for part in reversed(_PARTS) if overwrite else ():
            with suppress(FileNotFoundError):
                (out / part).rename(stage / f"replaced-{part}")
        for part in _PARTS:
            (stage / part).rename(out / part)
    except (UserError, OSError):
        raise UserError(f"{out} changed during the run, so this run's results were left in {stage}") from None
    shutil.rmtree(stage)
