"""Lets a job that was interrupted repeat its noised answers, in place of drawing new ones."""

from typing import Any, Protocol

ANSWERED = "answered"  # A job stores this name once it has drawn all that it will.


class Journal(Protocol):
    """Stores the first value that it is given under each name, and returns that one ever after.

    Values are such as JSON holds. A job gives it the votes before it draws anything from them.

    Privacy:
        A job goes on only with what this returns, so a later draw is dropped unseen. That draw is still made,
        from the same stored inputs, so that a seeded stream moves past the noise that has been used.
    """

    def __call__(self, name: str, value: Any, /) -> Any: ...


def no_journal(name: str, value: Any, /) -> Any:
    """Store nothing."""
    return value
