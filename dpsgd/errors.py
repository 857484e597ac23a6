"""What the library raises and warns."""

from pathlib import Path
from traceback import walk_tb


class UnsafeModel(ValueError):
    """The model cannot be trained with a true guarantee. It has been left as it was."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read, written or resumed. What was on the disk has been left whole."""


class RankLost(RuntimeError):
    """Another rank has died, or did not answer in time. The step was not taken."""


class SlowPathWarning(UserWarning):
    """A slower route is in use. The result and the guarantee are unchanged."""


class Unsupported(BaseException):
    """Within the engine: the loop must be used. Not an Exception, so that a model cannot swallow it."""


def reason(error: BaseException) -> str:
    """The first line of an exception, to quote in a warning."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ")


def loop_reason(error: BaseException) -> str:
    """Why the fast route failed, and at which line of the model."""
    frames = [
        (str(frame.f_globals.get("__name__")), frame.f_code, line)
        for frame, line in walk_tb(error.__traceback__)
    ]
    checkpointed = any(module == "torch.utils.checkpoint" for module, _, _ in frames)
    text = "the model uses activation checkpointing" if checkpointed else reason(error).split(". Please ")[0]
    for module, code, line in reversed(frames):
        if module.partition(".")[0] not in ("torch", "dpsgd", "contextlib"):
            return f"{text} (at {Path(code.co_filename).name}:{line})"
    return text
