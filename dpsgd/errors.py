"""What the library raises and warns."""


class UnsafeModel(ValueError):
    """The model cannot be trained with a true guarantee. It has been left as it was."""


class SlowPathWarning(UserWarning):
    """A slower route is in use. The result and the guarantee are unchanged."""


def reason(error: BaseException) -> str:
    """The first line of an exception, to quote in a warning."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ")
