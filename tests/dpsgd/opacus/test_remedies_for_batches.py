"""The advice of each refusal of a collated batch, of an output or of a loss leads to training."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

from dpsgd.opacus import PrivacyEngine
from tests.dpsgd.opacus.advice import (
    calling,
    each,
    follow,
    in_parts,
    loader_of,
    masked_mean,
    net,
    padded,
    sequences,
)
from tests.dpsgd.opacus.runs import classify, rows, train
from tests.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::dpsgd.SlowPathWarning")
TOKENS = [(torch.arange(1, length + 1), length % 2) for length in (2, 5, 3, 5, 4, 1)]


def to_fixed_length(examples):
    x, lengths, y = padded(examples)
    return F.pad(x, (0, 0) * (x.dim() - 2) + (0, 6 - x.shape[1])), lengths, y


def to_shortest(examples):
    shortest = min(len(x) for x, _ in examples)
    return default_collate([(x[:shortest], y) for x, y in examples])


def to_one(examples):
    return default_collate([(x[:1], y) for x, y in examples])


def with_longest(examples):
    x, lengths, y = padded(examples)
    return x, lengths, y, int(lengths.max())


def with_shares(examples):
    x, y = default_collate(examples)
    return x, y, (y / y.sum().clamp(min=1) + len(y)).tolist()


def with_a_random_mean(examples):
    x, y = default_collate(examples)
    return x + 0 * torch.rand_like(x), y, x.mean(0)


class PaddedTogether(Dataset):
    def __init__(self, finish):
        self._finish = finish

    def __len__(self):
        return len(TOKENS)

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        return self._finish(pad_sequence([TOKENS[index][0] for index in indices], batch_first=True))


def reader(run):
    return lambda: Net(run, table=nn.Embedding(6, 2))


def first_two(model, batch):
    return classify(model, batch[:2])


def with_lengths(reduce=torch.mean):
    return lambda model, batch: reduce(model(*batch[:2]))


def per_example(model, batch):
    return torch.stack([output.mean() for output in model(list(batch[0]))]).mean()


def by_hand(cast=lambda losses: losses, end=lambda losses: sum(losses) / len(losses)):
    return lambda model, batch: end(list(cast(each(model, batch))))


def reduced(reduce, **options):
    """Return a script whose loss is ``reduce`` of each example's loss and label."""
    return dict(loss=lambda model, batch: reduce(each(model, batch), batch[1]), **options)


def on_several_sizes(run, loss):
    train(run, loss, epochs=6)


def in_evaluation_mode(switch):
    def loop(run, loss):
        for batch in run.loader:
            run.model.train()
            train(run._replace(loader=[batch]), loss)
            switch(run.model)
            train(run._replace(loader=[batch]), loss)

    return loop


def longer_in_a_batch(self, x, lengths):
    return F.pad(self.layer(x - x.mean(1, keepdim=True)), (0, 0, 0, int(len(x) > 2)))


def by_the_node(model, batch):
    outputs = model(batch[0])
    (bridge, _), *_ = outputs.grad_fn.next_functions
    bridge.apply(torch.ones_like(outputs)[:, None])


PER_TOKEN = dict(model=net(lambda self, x, lengths: self.layer(x)), loader=sequences(padded))
BY_ROW = dict(loader=partial(DataLoader, [(x - 0.5, y) for x, y in rows()], 12))
FIRST_TOKEN = dict(model=net(lambda self, x: self.layer(x[:, 0])))
LEAKY = dict(
    model=reader(lambda self, ids, kind: self.table(ids)[:, 0] * (1 + (kind > 1) * ids.shape[1])),
    loss=lambda model, batch: model(batch[0], batch[2][:, None] + 2).mean(),
)
FIRST_ID = dict(
    model=reader(lambda self, ids: self.table(ids[:, 0])), loss=lambda model, ids: model(ids).mean()
)
UP_TO = dict(
    model=net(lambda self, x, longest=5: self.layer(x[:, 0]) / longest), loader=sequences(with_longest)
)
MIXING = dict(model=net(lambda self, x, table: self.layer(x) * torch.sparse.sum(table)))
MIXING["loss"] = calling(lambda x, y: (x, torch.eye(12).to_sparse()))
STATE = dict(
    model=net(lambda self, x, state: self.layer(x + state[0])), loss=calling(lambda x, y: (x, -x[None]))
)
SQUARE = dict(model=net(lambda self, x, table: self.layer(x) * table.mean()))
SQUARE["loss"] = calling(lambda x, y: (x, torch.ones(12, 12)))
KEYWORDS = net(lambda self, x, **options: self.layer(x))
POISSON = dict(loader=partial(DataLoader, rows(40), 20), loop=on_several_sizes)
POISSON |= dict(engine=partial(PrivacyEngine, seed=0), max_grad_norm=0.02)
HALVES = dict(cast=lambda losses: losses.bfloat16())


class Named(nn.Linear):
    def forward(self, x, num_items_in_batch=None):
        return super().forward(x)


NAMED = dict(model=lambda: Named(3, 2))

# By the advice in the message: what is refused, and the script that takes the advice.
CASES = {
    # Collating.
    r"batch\[0\].*Transform each row": (
        FIRST_TOKEN | dict(loader=sequences(to_shortest)),
        FIRST_TOKEN | dict(loader=sequences(to_one)),
    ),
    r"batch\[2\].*Transform each row": (
        dict(loader=loader_of(batch_size=12, collate_fn=with_shares), loss=first_two),
        BY_ROW,
    ),
    r"batch\[2\].*with public constants": (
        dict(loader=loader_of(batch_size=12, collate_fn=with_a_random_mean), loss=first_two),
        BY_ROW,
    ),
    "transform return tensors": (
        FIRST_ID | dict(loader=partial(DataLoader, PaddedTogether(torch.Tensor.tolist), 6)),
        FIRST_ID | dict(loader=partial(DataLoader, PaddedTogether(list), 6)),
    ),
    "only in part.*one fixed length": (
        LEAKY | dict(loader=partial(DataLoader, TOKENS, 6, collate_fn=padded)),
        LEAKY | dict(loader=partial(DataLoader, TOKENS, 6, collate_fn=to_fixed_length)),
    ),
    "split large ones with BatchMemoryManager": (
        PER_TOKEN | dict(loss=lambda model, batch: masked_mean(model, [part[:3] for part in batch])),
        PER_TOKEN | dict(loss=masked_mean, loop=in_parts),
    ),
    # The model's arguments.
    r"work out in forward\(\) what follows": (
        UP_TO | dict(loss=lambda model, batch: model(batch[0], batch[3]).mean()),
        UP_TO
        | dict(
            model=net(lambda self, x, lengths: self.layer(x[:, 0]) / lengths[:, None]), loss=with_lengths()
        ),
    ),
    "make it an attribute of the model": (
        UP_TO | dict(loss=lambda model, batch: model(batch[0], 5).mean()),
        UP_TO | dict(loss=lambda model, batch: model(batch[0]).mean()),
    ),
    r"is sparse.*to_dense": (
        dict(loss=calling(lambda x, y: [x.to_sparse()]), example_axes={0: 0}),
        dict(loss=calling(lambda x, y: [x.to_sparse().to_dense()]), example_axes={0: 0}),
    ),
    r"is sparse.*\{1: None\}": (MIXING, MIXING | dict(example_axes={1: None})),
    r"\(1, 12, 3\).*the number of its axis": (STATE, STATE | dict(example_axes={1: 1})),
    r"\(12, 12\).*\{1: None\}": (SQUARE, SQUARE | dict(example_axes={1: None})),
    r"one for each example or be shared.*\{0: 0\}": (
        dict(
            model=net(lambda self, xs: self.layer(torch.cat(xs))),
            loss=calling(lambda x, y: [list(-x[:, None])]),
        ),
        dict(
            model=net(lambda self, xs: self.layer(torch.cat(xs))),
            loss=calling(lambda x, y: [list(-x[:, None])]),
            example_axes={0: 0},
        ),
    ),
    "num_items_in_batch.*leave it out": (NAMED | dict(loss=calling(lambda x, y: (x, 12))), NAMED),
    r"must be an argument of forward \(x,": (
        NAMED | dict(example_axes={"inputs": 0}),
        NAMED | dict(example_axes={"x": 0}),
    ),
    r"call model\.train": (
        dict(loop=in_evaluation_mode(nn.Module.eval)),
        dict(loop=in_evaluation_mode(nn.Module.train)),
    ),
    # Its outputs.
    "return the same tensors for every example": (
        PER_TOKEN
        | dict(
            model=net(lambda self, x, lengths: (self.layer(x.mean(1)), x.shape[1])),
            loss=with_lengths(lambda outputs: outputs[0].mean()),
        ),
        PER_TOKEN | dict(model=net(lambda self, x, lengths: self.layer(x.mean(1))), loss=with_lengths()),
    ),
    "return one kind": (
        dict(model=net(lambda self, x: self.layer(x) if len(x) == 1 else (self.layer(x), x))),
        {},
    ),
    "flatten it in the loop": (
        dict(
            model=net(lambda self, x: (0 * self.layer(x)).flatten()),
            loss=lambda model, batch: model(batch[0]).mean(),
        ),
        dict(loss=lambda model, batch: model(batch[0]).flatten().mean()),
    ),
    "padded to the length of the input": (
        PER_TOKEN
        | dict(
            model=net(lambda self, x, lengths: self.layer(x)[:, : int(lengths.max())]), loss=with_lengths()
        ),
        PER_TOKEN | dict(loss=masked_mean),
    ),
    "cannot be lined up.*axis by itself": (
        PER_TOKEN | dict(model=net(longer_in_a_batch), loss=with_lengths()),
        PER_TOKEN | dict(loss=masked_mean),
    ),
    # The loss.
    r"start the backward pass with loss\.backward": (dict(loss=by_the_node), {}),
    r"averages over the padding.*mask\.sum": (
        PER_TOKEN
        | dict(loss=lambda model, batch: (model(*batch[:2]).sum(2) * (batch[0][..., 0] != 0)).mean()),
        PER_TOKEN | dict(loss=masked_mean),
    ),
    "by their place.*a weight of 0": (
        reduced(lambda losses, y: losses[:4].sum() / 12),
        reduced(lambda losses, y: (losses * y).mean()),
    ),
    r"Stack the examples' losses": (
        dict(loss=by_hand(**HALVES), **POISSON),
        dict(loss=by_hand(**HALVES, end=lambda losses: torch.stack(losses).mean()), **POISSON),
    ),
    r"End with mean\(\) or sum\(\)": (
        reduced(lambda losses, y: (losses.bfloat16() / len(y)).sum(), **POISSON),
        reduced(lambda losses, y: losses.bfloat16().mean(), **POISSON),
    ),
    "Pass loss_reduction='sum'": (
        dict(loss=by_hand(end=sum), **POISSON),
        dict(loss=by_hand(end=sum), loss_reduction="sum", **POISSON),
    ),
    r"divide the sum by len\(batch\) itself": (
        dict(loss=by_hand(end=sum), **POISSON),
        dict(loss=by_hand(), **POISSON),
    ),
    "Pass loss_reduction='mean'": (
        PER_TOKEN | dict(loss=masked_mean, loss_reduction="sum"),
        PER_TOKEN | dict(loss=masked_mean),
    ),
    "declare the reduction that the loss really is": (
        dict(loss=by_hand(), loss_reduction="sum", **POISSON),
        dict(loss=by_hand(), **POISSON),
    ),
    "Remove that factor": (
        reduced(lambda losses, y: losses.mean() / len(y), **POISSON),
        reduced(lambda losses, y: losses.mean(), **POISSON),
    ),
    r"mean weight.*mask\.sum": (
        reduced(lambda losses, y: (losses * y).mean() / y.float().mean()),
        reduced(lambda losses, y: (losses * y).sum() / y.sum()),
    ),
    r"Divide by len\(batch\) first": (
        reduced(lambda losses, y: losses.sum() / torch.tensor(100.0) / (2 * len(y))),
        reduced(lambda losses, y: losses.sum() / (2 * len(y)) / torch.tensor(100.0)),
    ),
    "give the constant as a Python number": (
        reduced(lambda losses, y: losses.sum() / torch.tensor(100.0) / (2 * len(y))),
        reduced(lambda losses, y: losses.sum() / 100.0 / (2 * len(y))),
    ),
}


@pytest.mark.parametrize("advice", CASES)
def test_the_advice_of_a_refusal_leads_to_training(advice):
    follow(advice, *CASES[advice])
