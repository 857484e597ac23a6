"""A PyTorch model and how to train it, as a teacher or as the student."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from accountants import checks


@dataclass(frozen=True)
class Network:
    """``factory()`` makes a new module that maps a batch to (batch, classes) logits.

    It takes ``steps`` steps of cross-entropy, at a learning rate that falls linearly to 0.

    Args:
        optimizer: ``"adam"``, with decoupled weight decay, or ``"sgd"``, with momentum 0.9.
        augment: From a training batch to another of the same shape.
        stack: How many teachers train at once, as one model. The default goes by the model's size.

    Privacy:
        ``steps`` and ``batch_size`` are the same for every teacher, however large its shard. Each teacher has
        its own copy of the module and of ``augment``. Neither may keep state elsewhere, as in a closure.
    """

    factory: Callable[[], Any]
    _: KW_ONLY
    steps: int = 300
    batch_size: int = 32
    learning_rate: float = 0.01
    weight_decay: float = 0.0
    optimizer: str = "adam"
    augment: Callable[[Any], Any] | None = None
    device: str = "cpu"
    stack: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.factory) or (
            hasattr(self.factory, "forward") and not isinstance(self.factory, type)
        ):
            raise TypeError(
                f"factory is a {type(self.factory).__name__}; it must be a function that makes a new module, "
                "such as lambda: nn.Linear(64, 10)"
            )
        if self.augment is not None and not callable(self.augment):
            raise TypeError(f"augment is {self.augment!r}; it must be a function of a batch")
        checks.whole("steps", self.steps, least=1)
        checks.whole("batch_size", self.batch_size, least=1)
        checks.positive("learning_rate", self.learning_rate)
        checks.non_negative("weight_decay", self.weight_decay)
        checks.one_of("optimizer", self.optimizer, ("adam", "sgd"))
        if self.stack is not None:
            checks.whole("stack", self.stack, least=1)
