"""The built-in image classifiers."""

import torch
from torch import nn

from hushgrad.data import CLASSES, SIDES
from hushgrad.errors import UserError
from hushgrad.schema import Config


def build_model(config: Config) -> nn.Sequential:
    side = SIDES[config.data.name]
    if config.model.name == "cnn" and side != 28:
        raise UserError(f"model.name is cnn, which needs 28x28 images; use mlp for {config.data.name}")
    return classifier(config.model.name, inputs=side * side, hidden=config.model.hidden)


def classifier(name: str, *, inputs: int, hidden: int) -> nn.Sequential:
    if name == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, CLASSES))
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, CLASSES))
    # The tanh network that Tramer and Boneh 2021 train end to end.
    model = nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1),
        nn.Flatten(), nn.Linear(512, hidden), nn.Tanh(), nn.Linear(hidden, CLASSES),
    )  # fmt: skip
    # Pooling is several times faster with channels last.
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def choose_device(name: str, key: str = "training.device") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if kind != "cpu" and int(index or 0) >= torch.get_device_module(kind).device_count():
        raise UserError(f"{key} is {name}, which this machine does not have; use auto")
    return torch.device(kind, int(index)) if index else torch.device(kind)
