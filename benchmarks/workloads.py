"""Speed workloads: a classifier, the shape of one input, and a batch size."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    batch_size: int


def mlp():
    """The 784-1000-10 network of Abadi et al. 2016, without its PCA layer."""
    return nn.Sequential(nn.Linear(784, 1000), nn.ReLU(), nn.Linear(1000, 10))


def cnn():
    """The 26k-parameter tanh CNN that DP papers train on MNIST and Fashion-MNIST."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, 2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1),
        nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1),
        nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10),
    )  # fmt: skip


WORKLOADS = {"mlp": Workload(mlp, (784,), 600), "cnn": Workload(cnn, (1, 28, 28), 512)}
