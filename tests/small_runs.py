"""A trainer of eight quick steps, for the tests of checkpoints, callbacks and ranks."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import dpsgd

EXACT = dict(epsilon=None, noise_multiplier=0.0, batch_size=40)
LATEST = "checkpoint.safetensors"


def squared(model, batch):
    return (model(batch[0]) - batch[1]) ** 2


def nothing(model, batch):
    return 0 * model(batch[0])


def rows(count=40):
    source = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(count, 4, generator=source), torch.randn(count, 4, generator=source))


def network(width=4):
    model = nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    )
    model[4].weight = model[3].weight
    model[2].bias.requires_grad_(False)
    return model


def make(folder, model=None, optimizer=torch.optim.Adam, data=None, loss=squared, schedule=None, **changes):
    model = network() if model is None else model
    optimizer = optimizer(model.parameters(), lr=0.05)
    settings = dict(epsilon=2.0, delta=1e-5, steps=8, batch_size=10, max_grad_norm=1.0, checkpoint=folder)
    settings |= dict(scheduler=schedule and schedule(optimizer)) | changes
    return dpsgd.Trainer(model, optimizer, rows() if data is None else data, loss, **settings)


def saved_at(step, folder, **settings):
    trainer = make(folder, **settings)
    for _ in range(step):
        trainer.step()
    trainer.save()
    return trainer


def weights(trainer):
    return nn.utils.parameters_to_vector(trainer.model.parameters()).detach().clone()


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


def changed_row():
    data = rows()
    data.tensors[0][17, 2] += 1e-3
    return data
