"""Under loss_reduction="sum", no number in the loss may follow the batch's size."""

import pytest
import torch
from torch.utils.data import DataLoader

from dpsgd.opacus import PrivacyEngine
from tests.dpsgd.opacus.runs import make, rows, steps_of, train


def squares(out):
    return [row.square().sum() for row in out]


def branching(out, y):
    return [2 * loss if label else loss for loss, label in zip(squares(out), y, strict=True)]


FOLLOW_THE_SIZE = {
    "stacked": lambda out, y: torch.stack(squares(out)).sum() / len(y),
    "in one branch": lambda out, y: (out.square() / len(y) + out.abs()).sum(),
    "with a weight": lambda out, y: out.square().sum() * (0.3 / len(y)),
    "with an epsilon": lambda out, y: out.square().sum() / (len(y) + 1e-8),
    "times the size": lambda out, y: out.square().sum() * (0.3 * len(y)),
    "a loop that branches": lambda out, y: sum(branching(out, y)) / len(y),
    "one of two loops": lambda out, y: sum(squares(out)) / len(y) + sum(squares(out.sin())) / 10,
}
DO_NOT = {
    "constants": lambda out, y: (2 * out.square() + 3 * out.abs()).sum() / 4,
    "stacked": lambda out, y: torch.stack(branching(out, y)).sum() / 6,
    "a loop that branches": lambda out, y: sum(branching(out, y)) / 6,
    "a mean times the size": lambda out, y: out.square().mean() * len(y),
}


def run_with(loss):
    def loss_fn(model, batch):
        x, y = batch
        return loss(model(x), y) if len(y) else model(x).sum()

    run = make(loader=DataLoader(rows(60), 6), engine=PrivacyEngine(seed=0), loss_reduction="sum")
    return train(run, loss_fn)


@pytest.mark.parametrize("name", FOLLOW_THE_SIZE)
def test_a_number_that_follows_the_size_is_refused(name):
    with pytest.raises(ValueError, match="follows the batch's size"):
        run_with(FOLLOW_THE_SIZE[name])


@pytest.mark.parametrize("name", DO_NOT)
def test_other_numbers_train(name):
    assert steps_of(run_with(DO_NOT[name]).engine) == 10
