"""The built-in image classifiers."""

import torch
from torch import nn

from hushgrad.data import CLASSES, SIDES
from hushgrad.errors import UserError
from hushgrad.schema import Config


def build_model(config: Config) -> nn.Sequential:
    side, hidden = SIDES[config.data.name], config.model.hidden
    if config.model.name == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(side * side, CLASSES))
    if config.model.name == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(side * side, hidden), nn.Tanh(), nn.Linear(hidden, CLASSES)
        )
    if side != 28:
        raise UserError(f"model.name is cnn, which needs 28x28 images; use mlp for {config.data.name}")
    # The tanh network that Tramer and Boneh 2021 train end to end.
    model = nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1),
        nn.Flatten(), nn.Linear(512, hidden), nn.Tanh(), nn.Linear(hidden, CLASSES),
    )  # fmt: skip
    # Pooling is several times faster with channels last.
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
