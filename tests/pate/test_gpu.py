"""Teachers that are networks, on a card."""

import numpy as np
import pytest
import torch
from torch import nn

from pate import Network, Teachers
from tests.pate.test_teachers import IDS, QUERIES, X, Y, stored_votes

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
LAYERS = {
    "dropout": lambda: nn.Dropout(0.3),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "layer norm": lambda: nn.LayerNorm(16),
    "RMS norm": lambda: nn.RMSNorm(16),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.MaxPool1d(3, 1, 1)),
    "attention": lambda: nn.TransformerEncoderLayer(16, 2, 8, 0, batch_first=True),
}


def network(name):
    def factory():
        layers = nn.Linear(16, 64), nn.Unflatten(1, (4, 16)), LAYERS[name](), nn.Flatten(), nn.Linear(64, 3)
        return nn.Sequential(*layers)

    return Network(factory, steps=15, device=DEVICE)


@pytest.mark.filterwarnings("error:teachers train one at a time")
@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers_are_stacked_and_one_person_changes_one_teacher(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    base, failures = stored_votes(network(name), X, Y, QUERIES, tmp_path / "base", ids=IDS)
    assert failures == 0
    for value in (np.nan, 3e38, 5.0):
        rows = np.concatenate([np.full_like(X[:50], value), X])
        ids = ["new"] * 50 + IDS.tolist()
        folder = tmp_path / str(value)
        other, _ = stored_votes(network(name), rows, np.append(Y[:50], Y), QUERIES, folder, ids=ids)
        assert (other != base).any(axis=1).sum() == 1


def test_the_teachers_learn():
    labels = (X[:, 0] > 0).astype(int)
    model = Network(lambda: nn.Linear(16, 2), steps=300, device=DEVICE)
    votes = Teachers(model, num_teachers=3, classes=range(2), seed=0).vote(X, labels, QUERIES)
    assert (votes.argmax(1) == (QUERIES[:, 0] > 0)).mean() > 0.7
