"""Mistakes that the user can fix."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Shown as one line, with exit status 2. It names the field, the value and the fix."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
