"""Training networks: one by itself, or many teachers as one stacked model.

Privacy:
    In a stack, vmap keeps each teacher's tensors apart, the optimizers work element by element, and every
    shape is a public constant. So a teacher's weights are the same, to the bit, whatever the others hold.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.parameter import is_lazy

from pate.histograms import Ints
from pate.network import Network
from pate.rows import Rows
from pate.stack_rules import OwnTables
from pate.streams import OwnStreams, own_generators


class Lesson(NamedTuple):
    """One model's rows and class indices, and the 64 bytes from which all its randomness comes."""

    x: Tensor
    y: Tensor
    key: bytes


def build(network: Network, key: bytes, example: Rows) -> nn.Module:
    """A new module. ``example`` is public, and gives lazy layers their sizes."""
    with own_generators(key):
        made = network.factory()
        if not isinstance(made, nn.Module):
            raise TypeError(f"factory returned a {type(made).__name__}; it must return a torch.nn.Module")
        # A factory may hand out one module, or one backbone, again and again. Teachers must not share it.
        module = copied(made)
        if any(map(is_lazy, _tensors(module))):
            with torch.no_grad():
                module.eval()(inputs(module, example))
    return module.to(network.device)


def copied(module: nn.Module) -> nn.Module:
    # deepcopy refuses a computed tensor, which the older weight_norm keeps as an attribute.
    held = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    return copy.deepcopy(module, {id(value): value.detach().clone() for value in held if not value.is_leaf})


def inputs(module: nn.Module, rows: Rows) -> Tensor:
    """``rows`` in the module's own precision. Integers stay so only for a module that looks them up."""
    array = np.ascontiguousarray(rows.toarray() if sparse.issparse(rows) else rows)
    values = torch.tensor(array.astype(np.float64) if array.dtype == object else array)  # Mixed columns.
    if not values.is_floating_point() and any(
        isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules()
    ):
        return values.long()
    return values.to(next((t.dtype for t in _tensors(module) if t.is_floating_point()), torch.float32))


def lesson(module: nn.Module, x: Rows, y: Ints, key: bytes) -> Lesson:
    return Lesson(inputs(module, x), torch.tensor(y), key)


def train_alone(network: Network, module: nn.Module, lesson: Lesson) -> nn.Module:
    batches, stream = _streams(network, lesson)
    x, y, position = lesson.x.to(network.device), lesson.y.to(network.device), torch.tensor(0)
    augment = _own_augment(network)

    def loss() -> Tensor:
        chosen = torch.from_numpy(next(batches)).to(network.device)
        with OwnStreams([stream], position):
            logits = logits_of(module(augment(x[chosen])))
        return F.cross_entropy(logits, y[chosen])

    with own_generators(lesson.key[::-1], torch.device(network.device)):
        _descend(network, module.train().parameters(), loss)
    return module.eval()


@torch.no_grad()
def scores_alone(network: Network, module: nn.Module, queries: Tensor) -> Tensor:
    parts = queries.split(max(network.batch_size, 256))
    return torch.cat([logits_of(module.eval()(part.to(network.device))).cpu() for part in parts])


def scores_stacked(
    network: Network,
    modules: Sequence[nn.Module],
    lessons: Sequence[Lesson],
    queries: Tensor,
    *,
    channels_last: bool,
) -> Iterator[Tensor]:
    """Train copies of ``modules`` together, and yield their (teachers, queries, classes) logits in parts."""
    template, device = copied(modules[0]), network.device
    parameters, buffers = torch.func.stack_module_state(list(modules))
    batches, streams = zip(*(_streams(network, each) for each in lessons), strict=True)
    x = torch.cat([each.x for each in lessons]).to(device)
    y = torch.cat([each.y for each in lessons]).to(device)
    starts = np.cumsum([0, *(len(each.y) for each in lessons[:-1])])[:, None]
    positions, augment = torch.arange(len(modules)), _own_augment(network)

    def forward(state: dict[str, Tensor], batch: Tensor, position: Tensor) -> Tensor:
        with OwnStreams(streams, position), OwnTables():
            return logits_of(functional_call(template, state, (batch,)))

    def augmented(batch: Tensor, position: Tensor) -> Tensor:
        with OwnStreams(streams, position), OwnTables():
            return augment(batch)

    def loss() -> Tensor:
        chosen = torch.from_numpy(starts + np.stack([next(each) for each in batches])).to(device)
        batch = x.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        if network.augment is not None:
            batch = vmap(augmented)(batch, positions)
        if channels_last:  # vmap makes teachers into groups of channels, which are far faster so.
            batch = batch.permute(1, 3, 4, 0, 2).contiguous().permute(3, 0, 4, 1, 2)
        logits = vmap(forward)(parameters | buffers, batch, positions)
        # A sum over teachers, so that each gets the gradient of its own mean.
        return F.cross_entropy(logits.mT, y[chosen], reduction="sum") / network.batch_size

    template.train()
    _descend(network, parameters.values(), loss)
    template.eval()
    for part in queries.split(2 * network.batch_size):
        with torch.no_grad():
            logits = vmap(forward, (0, None, 0))(parameters | buffers, part.to(device), positions)
        yield logits.cpu()


@torch.no_grad()
def first_logits(network: Network, module: nn.Module, lesson: Lesson) -> Tensor:
    """What a copy of ``module`` gives in its first step, which should follow from the lesson alone."""
    batches, stream = _streams(network, lesson)
    batch, module, augment = lesson.x[next(batches)].to(network.device), copied(module), _own_augment(network)
    with own_generators(lesson.key, batch.device), OwnStreams([stream], torch.tensor(0)):
        return logits_of(module.train()(augment(batch)))


def logits_of(output: Any) -> Tensor:
    return getattr(output, "logits", output)


def _own_augment(network: Network) -> Callable[[Tensor], Tensor]:
    """A copy, since it may remember a batch or hold a generator."""
    return (lambda batch: batch) if network.augment is None else copy.deepcopy(network.augment)


def _descend(network: Network, parameters: Iterable[Tensor], loss: Callable[[], Tensor]) -> None:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    shared: dict[str, Any] = {
        "lr": network.learning_rate,
        "weight_decay": network.weight_decay,
        "fused": True,
    }
    optimizer = (
        torch.optim.AdamW(trained, **shared)
        if network.optimizer == "adam"
        else torch.optim.SGD(trained, momentum=0.9, **shared)
    )
    with torch.enable_grad():
        for step in range(network.steps):
            optimizer.param_groups[0]["lr"] = network.learning_rate * (1 - step / network.steps)
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()


def _streams(network: Network, lesson: Lesson) -> tuple[Iterator[Ints], np.random.Generator]:
    """Batches of one size from reshuffled passes over the rows, and a stream for dropout and augmentation."""
    order, noise = np.random.default_rng(int.from_bytes(lesson.key)).spawn(2)
    size, rows = network.batch_size, len(lesson.y)

    def batches() -> Iterator[Ints]:
        queue = np.zeros(0, np.int64)
        while True:
            passes = np.tile(np.arange(rows), (16 * size // rows + 1, 1))
            queue = np.append(queue, order.permuted(passes, axis=1))
            whole = len(queue) // size * size
            yield from queue[:whole].reshape(-1, size)
            queue = queue[whole:]

    return batches(), noise


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())
