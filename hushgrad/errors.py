"""Mistakes that the user can fix."""

import difflib
import shlex
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that is shown as one line, with exit status 2. It names the field, the value and the fix."""


def listed(names: Iterable[str], most: int = 60) -> str:
    """Quote the first ``most`` names for a message, and count the rest."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + rest


def setting(key: str, value: str) -> str:
    """Write ``key=value`` so that it can be pasted into a shell.

    >>> print(setting("data.unit", "id"), setting("data.columns.Cost (net)", "number"))
    data.unit=id 'data.columns.Cost (net)=number'
    """
    return shlex.quote(f"{key}={value}")


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: the nearest known one, or else all of them."""
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
