"""Each refusal is met, and then its advice is followed, after which the model trains."""

import io
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

import dpsgd
from dpsgd.opacus import PrivacyEngine
from dpsgd.opacus.data_loader import DPDataLoader
from dpsgd.opacus.grad_sample import GradSampleHooks
from dpsgd.opacus.optimizers import DPOptimizer
from dpsgd.opacus.schedulers import ExponentialNoise
from dpsgd.opacus.utils.uniform_sampler import UniformWithReplacementSampler
from dpsgd.opacus.validators import ModuleValidator
from tests.dpsgd.opacus.advice import (
    after,
    calling,
    each,
    follow,
    ghost,
    in_parts,
    loader_of,
    masked_mean,
    net,
    padded,
    returned,
    sequences,
)
from tests.dpsgd.opacus.runs import classify, make, rows, train
from tests.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore::dpsgd.SlowPathWarning", "ignore:poisson_sampling is False")


# Loops.


def over_another_loader(run, loss):
    train(run._replace(loader=DataLoader(rows(), 12)), loss)


def accumulating(run, loss):
    for batch in run.loader:
        loss(run.model, batch).backward()
    run.optimizer.step()


def without_backward(run, loss):
    for _ in run.loader:
        run.optimizer.step()


def with_two_backward_passes(run, loss):
    for batch in run.loader:
        value = loss(run.model, batch)
        value.backward(retain_graph=True)
        value.backward()


def with_the_bare_optimizer(run, loss):
    train(run._replace(optimizer=run.optimizer.original_optimizer), loss)


def with_the_bare_module(run, loss):
    train(run._replace(model=run.model._module), loss)


def with_a_scaler(run, loss):
    scaler = torch.amp.GradScaler("cpu")
    for batch in run.loader:
        scaler.scale(loss(run.model, batch)).backward()
        scaler.step(run.optimizer)


def in_bfloat16(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return classify(model, batch)


def on_two_batches(run, loss):
    (first, _), (second, _) = next(iter(run.loader)), next(iter(run.loader))
    run.model(first, second)


def freezing_in_a_batch(run, loss):
    for batch in run.loader:
        value = loss(run.model, batch)
        run.model.layer.bias.requires_grad_(False)
        value.backward()


def resuming(**options):
    def loop(run, loss):
        file = io.BytesIO()
        run.engine.save_checkpoint(path=file, module=run.model, checkpoint_dict={"extra": Extra(1)})
        file.seek(0)
        with torch.serialization.safe_globals(options.get("allowed", [])):
            run.engine.load_checkpoint(path=file, module=run.model, torch_load_kwargs=options.get("kwargs"))
        train(run, loss)

    return loop


@dataclass
class Extra:
    value: object


# Models and data.


def with_batchnorm():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


def with_frozen_bias():
    model = net()()
    model.layer.bias.requires_grad_(False)
    return model


def with_another_forward():
    model = net()()
    model.forward = lambda x: model.layer(x)
    return model


def packed(examples):
    xs, ys = zip(*examples, strict=True)
    return pack_sequence(xs, enforce_sorted=False), torch.tensor(ys)


def pack(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


def recurrent(run):
    return lambda: Net(run, rnn=nn.LSTM(3, 2, batch_first=True))


def padded_states(self, x, lengths):
    states, _ = self.rnn(pack(x, lengths))
    return pad_packed_sequence(states, batch_first=True, total_length=x.shape[1])[0]


def centred(examples):
    x, y = torch.utils.data.default_collate(examples)
    return x - x.mean(0), y


def with_inner_gradient(take):
    def run(self, x):
        x = x.clone().requires_grad_()
        return self.layer(x + take(self.layer(x).square().sum(), x))

    return net(run)


LAST_STATE = recurrent(lambda self, sequence: self.rnn(sequence)[1][0][0])
PACKS_INSIDE = dict(
    model=recurrent(lambda self, x, lengths: self.rnn(pack(x, lengths))[1][0][0]),
    loader=sequences(padded),
    loss=lambda model, batch: F.cross_entropy(model(*batch[:2]), batch[2]),
)
PER_TOKEN = dict(model=net(lambda self, x, lengths: self.layer(x)), loader=sequences(padded))
TWO_INPUTS = net(lambda self, x, other: self.layer(x) + self.layer(other))
SCALED = net(lambda self, x, scale: self.layer(x) * scale)
SHARED = dict(model=net(lambda self, x, table: self.layer(x) * table.sum()))
SHARED["loss"] = calling(lambda x, y: (x, torch.ones(5, 5)))
SETTINGS = dict(model=net(lambda self, x, sizes: self.layer(x) * sizes[0]))
SETTINGS["loss"] = calling(lambda x, y: (x, list(range(1, 13))))
SUMMED = dict(model=net(lambda self, x, y: F.cross_entropy(self.layer(x), y, reduction="sum")), loss=returned)
POISSON = partial(DPDataLoader, rows(), sample_rate=1.0)
SEEDED = dict(engine=partial(PrivacyEngine, seed=0))
SUM = dict(loss=lambda model, batch: each(model, batch).sum(), criterion=nn.CrossEntropyLoss(reduction="sum"))
UNFREEZE = after(lambda run: run.model.requires_grad_())
OTHER = PrivacyEngine().accountant


def poisson_sampler(size):
    return loader_of(batch_sampler=UniformWithReplacementSampler(num_samples=size, sample_rate=1.0))


# By the advice in the message: what is refused, and the script that takes the advice.
CASES = {
    # The options of make_private.
    "use 'hooks'": (dict(grad_sample_mode="no_op"), dict(grad_sample_mode="hooks")),
    r"noise_generator.*seed=": (dict(noise_generator=torch.Generator()), SEEDED),
    "secure_mode=True.*leave either out": (
        dict(engine=partial(PrivacyEngine, seed=0, secure_mode=True)),
        dict(engine=partial(PrivacyEngine, secure_mode=True)),
    ),
    "not an option.*leave it out": (dict(alphas=[2]), {}),
    "clipping='adaptive'; give that": (dict(max_clipbound=2.0), dict(max_clipbound=2.0, clipping="adaptive")),
    "raise it to 3": (
        dict(clipping="adaptive", noise_multiplier=1.5),
        dict(clipping="adaptive", noise_multiplier=1.5, unclipped_num_std=3),
    ),
    "use clipping='per_layer'": (
        dict(max_grad_norm=[1, 1]),
        dict(max_grad_norm=[1, 1], clipping="per_layer"),
    ),
    "give one for each": (
        dict(max_grad_norm=[1], clipping="per_layer"),
        dict(max_grad_norm=[1, 2], clipping="per_layer"),
    ),
    "use clipping='flat'": (
        dict(model=with_frozen_bias, max_grad_norm=[1], clipping="per_layer", loop=UNFREEZE),
        dict(model=with_frozen_bias, loop=UNFREEZE),
    ),
    "criterion.*match them": (SUM, SUM | dict(loss_reduction="sum")),
    r"build it from module\.parameters": (dict(optimizer=torch.optim.SGD(nn.Linear(3, 2).parameters())), {}),
    r"ModuleValidator\.fix repairs": (
        dict(model=with_batchnorm),
        dict(model=lambda: ModuleValidator.fix(with_batchnorm())),
    ),
    "use a GroupNorm": (
        dict(model=lambda: ModuleValidator.fix(nn.SyncBatchNorm(3), replace_bn_with_in=True)),
        dict(model=lambda: ModuleValidator.fix(nn.SyncBatchNorm(3))),
    ),
    "use wrap_model=True": (
        dict(model=with_another_forward, wrap_model=False),
        dict(model=with_another_forward),
    ),
    # Loaders.
    "choose rows with a Subset": (
        dict(loader=loader_of(batch_size=4, sampler=WeightedRandomSampler([1] * 12, 4))),
        dict(loader=partial(DataLoader, Subset(rows(), [1, 2, 5]), 3)),
    ),
    "give it a batch_size": (
        dict(loader=loader_of(batch_sampler=[[0]])),
        dict(loader=loader_of(batch_size=12)),
    ),
    "shuffle was given.*leave it out": (dict(loader=partial(POISSON, shuffle=True)), dict(loader=POISSON)),
    "generator was given.*seed=": (
        dict(loader=partial(POISSON, generator=torch.Generator())),
        SEEDED | dict(loader=POISSON),
    ),
    "set it to True": (dict(loader=POISSON, poisson_sampling=False), dict(loader=POISSON)),
    "make that 12": (dict(loader=poisson_sampler(9)), dict(loader=poisson_sampler(12))),
    "Transform each row by itself": (
        dict(loader=loader_of(batch_size=12, collate_fn=centred)),
        dict(loader=partial(DataLoader, [(x - 0.5, y) for x, y in rows()], 12)),
    ),
    # Objects that are made or changed by hand.
    r"get one from PrivacyEngine\.make_private": (
        dict(loop=after(lambda run: DPOptimizer(run.optimizer, noise_multiplier=1, max_grad_norm=1))),
        {},
    ),
    "with wrap_model=False": (
        dict(loop=after(lambda run: GradSampleHooks(run.model, batch_first=True))),
        dict(wrap_model=False, loop=with_the_bare_module),
    ),
    "give the one that make_private returned": (
        dict(loop=after(lambda run: ExponentialNoise(run.optimizer.original_optimizer, gamma=0.9))),
        dict(loop=after(lambda run: ExponentialNoise(run.optimizer, gamma=0.9))),
    ),
    "those that one call": (dict(loop=lambda run, loss: in_parts(run, loss, POISSON())), dict(loop=in_parts)),
    r"accountant\.load_state_dict": (
        dict(loop=after(lambda run: setattr(run.engine, "accountant", OTHER))),
        dict(loop=after(lambda run: run.engine.accountant.load_state_dict(OTHER.state_dict()))),
    ),
    "if you trust it.*safe_globals": (dict(loop=resuming()), dict(loop=resuming(allowed=[Extra]))),
    "leave that out.*safe_globals": (
        dict(loop=resuming(kwargs=dict(weights_only=False))),
        dict(loop=resuming(allowed=[Extra])),
    ),
    # The loop.
    "iterate over that loader": (dict(loop=over_another_loader), {}),
    "raise the loader's batch_size and use BatchMemoryManager": (
        dict(loop=accumulating, loader=loader_of(batch_size=6)),
        dict(loop=in_parts),
    ),
    r"Call loss\.backward": (dict(loop=without_backward), {}),
    "add the losses up": (
        dict(loop=with_two_backward_passes),
        dict(loss=lambda model, batch: (losses := each(model, batch)).mean() + losses.square().mean()),
    ),
    "use the one it returned": (dict(loop=with_the_bare_optimizer), {}),
    "pass wrap_model=False": (
        dict(loop=with_the_bare_module),
        dict(loop=with_the_bare_module, wrap_model=False),
    ),
    "return the penalty from forward": (
        dict(loss=lambda model, batch: classify(model, batch) + model.layer.weight.square().sum()),
        dict(
            model=net(lambda self, x, y: classify(self.layer, (x, y)) + self.layer.weight.square().sum()),
            loss=returned,
        ),
    ),
    r"torch\.autocast": (dict(loop=with_a_scaler), dict(loss=in_bfloat16)),
    r"model\.enable_hooks": (
        dict(loop=after(lambda run: run.model.disable_hooks())),
        dict(loop=after(lambda run: run.model.disable_hooks(), lambda run: run.model.enable_hooks())),
    ),
    "do that between steps": (
        dict(loop=freezing_in_a_batch),
        dict(loop=after(lambda run: run.model.layer.bias.requires_grad_(False))),
    ),
    "call requires_grad_": (
        dict(model=lambda: net()().requires_grad_(False)),
        dict(model=lambda: net()().requires_grad_(False), loop=UNFREEZE),
    ),
    "one batch at a time": (
        dict(model=TWO_INPUTS, loop=on_two_batches),
        dict(model=TWO_INPUTS, loss=calling(lambda x, y: (x, x))),
    ),
    # The model's arguments.
    "detach it": (
        dict(loss=calling(lambda x, y: [x.requires_grad_()])),
        dict(loss=calling(lambda x, y: [x.requires_grad_().detach()])),
    ),
    r"move any other call.*into its forward": (
        dict(loss=lambda model, batch: classify(model, batch) + model(-batch[0]).mean()),
        dict(model=TWO_INPUTS, loss=calling(lambda x, y: (x, -x))),
    ),
    "give its loss a weight of 0": (
        dict(loss=lambda model, batch: classify(model, (batch[0][batch[1] > 0], batch[1][batch[1] > 0]))),
        dict(loss=lambda model, batch: (each(model, batch) * batch[1]).mean()),
    ),
    "pass the batch as a tensor": (dict(loss=calling(lambda x, y: [torch.tensor(1.0)])), {}),
    r"ambiguous.*example_axes=\{1: None\}": (SHARED, SHARED | dict(example_axes={1: None})),
    "it has 2; correct that": (SHARED | dict(example_axes={1: 2}), SHARED | dict(example_axes={1: None})),
    "must be a dict": (SHARED | dict(example_axes=[1]), SHARED | dict(example_axes={1: None})),
    r"For the first.*\{1: 0\}": (SETTINGS, SETTINGS | dict(example_axes={1: 0})),
    "and give that None": (SETTINGS, SETTINGS | dict(example_axes={1: None})),
    "Leave 1 out of example_axes": (
        dict(model=TWO_INPUTS, loss=calling(lambda x, y: (x, x)), example_axes={1: None}),
        dict(model=TWO_INPUTS, loss=calling(lambda x, y: (x, x))),
    ),
    "If to one, pass 1 as a tensor": (
        dict(model=SCALED, loss=calling(lambda x, y: (x, x[:, :1].numpy()))),
        dict(model=SCALED, loss=calling(lambda x, y: (x, x[:, :1]))),
    ),
    "the model was given a PackedSequence.*inside forward": (
        PACKS_INSIDE | dict(model=LAST_STATE, loss=lambda model, batch: model(pack(*batch[:2]))),
        PACKS_INSIDE,
    ),
    "collate_fn returned a PackedSequence": (dict(model=LAST_STATE, loader=sequences(packed)), PACKS_INSIDE),
    # Its outputs.
    "the model returned a PackedSequence.*total_length": (
        PACKS_INSIDE | dict(model=recurrent(lambda self, x, lengths: self.rnn(pack(x, lengths))[0])),
        PACKS_INSIDE | dict(model=recurrent(padded_states), loss=masked_mean),
    ),
    "return its tensors": (
        dict(model=net(lambda self, x: torch.distributions.Normal(self.layer(x), 1, validate_args=False))),
        dict(
            loss=lambda model, batch: (
                -torch.distributions.Normal(model(batch[0]), 1).log_prob(batch[0][:, :2]).mean()
            )
        ),
    ),
    "return a result for each one": (dict(model=net(lambda self, x: self.layer(x) @ self.layer(x).T)), {}),
    "use it inside forward": (
        dict(model=net(lambda self, x, y: self.layer.weight * 2), loss=returned),
        dict(model=net(lambda self, x, y: (self.layer.weight * 2).mean() + self.layer(x)), loss=returned),
    ),
    "is a sum over the batch.*match them": (SUMMED, SUMMED | dict(loss_reduction="sum")),
    r"torch\.autograd\.grad": (
        dict(model=with_inner_gradient(lambda value, x: value.backward() or x.grad)),
        dict(model=with_inner_gradient(lambda value, x: torch.autograd.grad(value, x)[0])),
    ),
    # The loss.
    "Mask the padding in the loss": (
        PER_TOKEN | dict(loss=lambda model, batch: model(*batch[:2])[:, -1].mean()),
        PER_TOKEN | dict(loss=masked_mean),
    ),
    "Compute each example's loss from its own": (
        dict(loss=lambda model, batch: each(model, batch).mean().sqrt()),
        dict(loss=lambda model, batch: each(model, batch).sqrt().mean()),
    ),
    "may also be computed in the model's forward": (
        dict(loss=lambda model, batch: model(batch[0]).logsumexp((0, 1))),
        dict(model=net(lambda self, x, y: self.layer(x).logsumexp(1)), loss=returned),
    ),
    "same shape": (
        dict(loss=lambda model, batch: F.mse_loss(model(batch[0])[:, :1], batch[0][:, 1])),
        dict(loss=lambda model, batch: F.mse_loss(model(batch[0])[:, 0], batch[0][:, 1])),
    ),
}


@pytest.mark.parametrize("advice", CASES)
def test_the_advice_of_a_refusal_leads_to_training(advice):
    follow(advice, *CASES[advice])


def flattened(criterion, logits, tokens, **options):
    return criterion(logits.flatten(0, 1), tokens.flatten(), **options)


def with_shape(criterion, logits, tokens):
    return flattened(criterion, logits, tokens, shape=logits.shape)


def test_the_advice_of_ghost_modes_refusals_leads_to_training():
    with pytest.raises(ValueError, match="use 'ghost'"):
        ghost(with_shape, grad_sample_mode="ghost_fsdp")
    with pytest.raises(ValueError, match=r"shape=logits\.shape"):
        ghost(flattened)
    with pytest.raises(ValueError, match="must give each example's loss"):
        ghost(with_shape, criterion=lambda logits, tokens: F.cross_entropy(logits, tokens))
    ghost(with_shape)


@pytest.mark.parametrize("option", [dict(mechanism="banded"), dict(bands=2)])
def test_banded_noise_trains_where_its_refusal_points(option):
    with pytest.raises(ValueError, match=r"use dpsgd\.Trainer"):
        make(**option)
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = dict(noise_multiplier=1.0, delta=1e-5, steps=4, batch_size=4, max_grad_norm=1.0)
    trainer = dpsgd.Trainer(model, optimizer, rows(40), classify, mechanism="banded", bands=2, **settings)
    trainer.fit()
    assert trainer.ledger.epsilon() > 0
