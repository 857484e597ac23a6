"""Keeping an earlier run's weights from being loaded under this run's privacy statement.

Privacy:
    transformers and peft only overwrite, and they save weights under several names. Another run's would
    otherwise stay beside this run's statement, and be loaded with its own weights or in their place.
"""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

EARLIER = "_earlier"  # The Hugging Face trainer uploads no name that starts with an underscore.

BASE_WEIGHTS = ("model*.safetensors*", "pytorch_model*")
_ADAPTER = ("adapter_model.*", "adapter_config.json")


@contextmanager
def replacing_weights(folder: Path, model: object) -> Iterator[None]:
    """Set aside the weights in ``folder`` that the block, which saves ``model`` there, does not replace."""
    source = str(getattr(model, "name_or_path", None) or "")
    holds_the_base = bool(source) and Path(source).resolve() == folder.resolve()
    patterns = _ADAPTER if holds_the_base else BASE_WEIGHTS + _ADAPTER
    names = [path.name for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    if not names:
        yield
        return

    (folder / EARLIER).mkdir(exist_ok=True)
    earlier = Path(tempfile.mkdtemp(prefix="weights-", dir=folder / EARLIER))
    for name in names:
        (folder / name).replace(earlier / name)

    yield  # If the save fails, they stay set aside, since the statement may already be the new one.

    kept = [name for name in names if not (folder / name).exists()]
    for name in set(names) - set(kept):
        (earlier / name).unlink()
    if kept:
        warnings.warn(
            f"{folder} held {', '.join(kept)} from before, which would have been loaded as part of this "
            f"model. That is now in {earlier}, and the privacy statement does not cover it.",
            stacklevel=4,
        )
        return
    earlier.rmdir()
    if not any(earlier.parent.iterdir()):
        earlier.parent.rmdir()
