"""Small scripts, with which to meet a refusal and then to take its advice."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from dpsgd.opacus import PrivacyEngine
from dpsgd.opacus.utils.batch_memory_manager import BatchMemoryManager
from tests.dpsgd.opacus.runs import Run, classify, make, rows, steps_of, train, weights
from tests.zoo import Net

REFUSALS = (ValueError, TypeError, RuntimeError, AttributeError)


def net(run=None, **parts):
    """Return a maker of models that have a linear ``layer``, and call ``run(self, *inputs)``."""
    run = run or (lambda self, x: self.layer(x))
    return lambda: Net(run, layer=nn.Linear(3, 2), **parts)


def trains(model=net(), loss=classify, loop=train, **options):  # noqa: B008
    """Run a script with no noise, so that only the examples' gradients can move the weights."""
    model = model()
    before = weights(model)
    options = {name: value() if isinstance(value, partial) else value for name, value in options.items()}
    run = make(model, **dict(noise_multiplier=0.0) | options)
    loop(run, loss)
    assert steps_of(run.engine) >= 1
    assert 0 < (weights(model) - before).norm() < 1


def each(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y, reduction="none")


def calling(arguments):
    """Return a loss that calls the model on ``arguments(x, y)``."""
    return lambda model, batch: F.cross_entropy(model(*arguments(*batch)), batch[1])


def returned(model, batch):
    return model(*batch).mean()


def loader_of(**options):
    return partial(DataLoader, rows(), **options)


def in_parts(run, loss, loader=None):
    loader = run.loader if loader is None else loader
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=5, optimizer=run.optimizer) as parts:
        train(run._replace(loader=parts), loss)


def after(*changes):
    def loop(run, loss):
        for change in changes:
            change(run)
        train(run, loss)

    return loop


def sequences(collate_fn):
    data = [(torch.randn(length, 3), length % 2) for length in (2, 5, 3, 5, 4, 1)]
    return partial(DataLoader, data, 6, collate_fn=collate_fn)


def padded(examples):
    xs, ys = zip(*examples, strict=True)
    return pad_sequence(xs, batch_first=True), torch.tensor(list(map(len, xs))), torch.tensor(ys)


def masked_mean(model, batch):
    x, lengths, _ = batch
    mask = torch.arange(x.shape[1]) < lengths[:, None]
    return (model(x, lengths).square().sum(2) * mask).sum() / mask.sum()


def ghost(loss, **options):
    model = nn.Embedding(5, 5)
    before = weights(model)
    private, optimizer, criterion, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(torch.randint(5, (6, 4)), 6),
        noise_multiplier=0.0,
        max_grad_norm=1.0,
        **dict(grad_sample_mode="ghost") | options,
    )
    train(Run(None, private, optimizer, loader), lambda model, tokens: loss(criterion, model(tokens), tokens))
    assert not torch.equal(weights(model), before)


def follow(advice, refused, advised):
    """The script ``refused`` is stopped with that advice, and ``advised`` trains."""
    with pytest.raises(REFUSALS, match=advice):
        trains(**refused)
    trains(**advised)
