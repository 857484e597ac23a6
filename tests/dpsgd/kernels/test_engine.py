"""The whole engine as it runs on a GPU: on the kernels, with padding, and never looking at a norm."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpsgd
from dpsgd.clipping import physical_batches
from dpsgd.clipping.model_cache import cache_of
from dpsgd.clipping.vectorised import Vectorised
from dpsgd.kernels import dispatch
from tests.dpsgd.clipping.test_influence import MODELS, SUM_SLACK, cancelling, chosen_gradient
from tests.dpsgd.kernels.values import DEVICE, each_dtype
from tests.oracle import assert_matches_loop, example_gradients, flat_sum, in_float64, influence, moved
from tests.zoo import CASES, Net

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("forced_on")]

KINDS = {
    "mlp": {"gram_norms", "add_products_", "small_norms", "add_weighted_"},
    "module_called_twice": {"gram_norms"},
    "conv1d_conv3d": {"kept_norms"},
    "conv2d_groups_dilation": {"add_weighted_"},
    "conv_transpose": {"kept_norms"},
    "embedding_padding_idx": {"merged_rows", "add_rows_"},
    "tied_lm_head": {"tied_cross"},
    "bare_parameters": {"small_norms"},
    "multihead_attention": {"kept_norms"},
    "gru": {"add_weighted_"},
    "gpt2": {"norm_gradients", "tied_cross"},
    "lora": {"kept_norms"},
}


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", KINDS)
def test_zoo_models_match_a_loop(name):
    with dispatch.watch() as used:
        assert_matches_loop(*moved(*CASES[name](), DEVICE), tolerance=1e-4)
    assert KINDS[name] <= {c.kernel for c in used}
    assert all(c.triton for c in used)


def case(name, size, dtype):
    model, x_shape, grad_shape = MODELS[name]()
    batch = torch.randn(size, *x_shape), torch.randn(size, *grad_shape)
    model, loss_fn, batch = moved(model, batch, chosen_gradient, DEVICE)
    return model.to(dtype), loss_fn, tuple(t.to(dtype) for t in batch)


@pytest.mark.filterwarnings("ignore::dpsgd.SlowPathWarning")
@each_dtype
@pytest.mark.parametrize("name", sorted(set(MODELS) - {"recurrent"}))
def test_every_kind_of_record_is_accurate_and_bounded(name, dtype):
    model, loss_fn, (x, grad) = case(name, 3, dtype)
    wide_model, wide_batch = in_float64(model, (x, grad))
    grads = example_gradients(wide_model, loss_fn, wide_batch)
    total, norms = flat_sum(model, loss_fn, (x, grad), 0.01)
    tolerance = 1e-3 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(norms.double(), grads.norm(dim=1), rtol=tolerance, atol=0)
    assert (total - 0.01 / grads.norm(dim=1) @ grads).norm() <= 0.01 * 3 * tolerance

    x[1].view(-1)[0] = math.nan
    whole, others = (flat_sum(model, loss_fn, (x[rows], grad[rows]), 0.01)[0] for rows in ([0, 1, 2], [0, 2]))
    assert (whole - others).norm() <= 0.01 * SUM_SLACK


@pytest.mark.parametrize("name", ["one token", "gram", "kept", "tied", "tiles", "conv by pixels"])
@pytest.mark.parametrize(("x_scale", "grad_scale"), [(1e30, 1), (1e19, 1e19), (1e25, 1e-25), (1e-24, 1e18)])
def test_extreme_values(name, x_scale, grad_scale):
    model, loss_fn, (x, grad) = case(name, 3, torch.bfloat16)
    x[0] *= x_scale
    grad[0] *= grad_scale
    assert influence(model, loss_fn, (x, grad), 0, 1e-7) <= 1 + SUM_SLACK


@each_dtype
@pytest.mark.parametrize("gap", [0, 1e-6, 1e-2, 0.2])
def test_tokens_built_to_cancel(dtype, gap):
    x, grad = torch.randn(2, 3, 4, 70)
    x[1], grad[1] = cancelling(2, 70, 1e3, gap, constant=True)
    model, batch = (
        nn.Linear(70, 70, bias=False).to(DEVICE, dtype),
        (x.to(DEVICE, dtype), grad.to(DEVICE, dtype)),
    )
    assert influence(model, chosen_gradient, batch, 1, max_grad_norm=1e-3) <= 1 + SUM_SLACK


@pytest.mark.parametrize("gap", [0, 1e-5, 1e-1])
def test_an_embedding_built_to_cancel_its_tied_head(gap):
    def loss_fn(m, batch):
        ids, h = batch
        return F.linear(h, m.weight).gather(2, ids[..., None]).sum() - (m(ids) * h * (1 + gap)).sum()

    problem = moved(
        nn.Embedding(50, 64), (torch.randint(50, (3, 3)), 1e4 * torch.randn(3, 3, 64)), loss_fn, DEVICE
    )
    assert influence(*problem, 1, max_grad_norm=1e-3) <= 1 + SUM_SLACK


@pytest.mark.parametrize("clipping", ["flat", "per_layer", "automatic"])
@pytest.mark.parametrize("physical_batch_size", [1, 2, 4])
def test_padding_adds_nothing(clipping, physical_batch_size, monkeypatch):
    monkeypatch.setattr(physical_batches, "_SIZE_BITS", 1)
    model, batch = nn.Sequential(nn.Linear(6, 7), nn.LayerNorm(7)), (torch.randn(7, 6), torch.randn(7, 7))
    model, loss_fn, batch = moved(model, batch, chosen_gradient, DEVICE)
    wide_model, wide_batch = in_float64(model, batch)
    run = partial(flat_sum, max_grad_norm=0.1, clipping=clipping, physical_batch_size=physical_batch_size)
    for ours, truth in zip(run(model, loss_fn, batch), run(wide_model, loss_fn, wide_batch), strict=True):
        torch.testing.assert_close(ours.double(), truth, rtol=1e-4, atol=1e-5)


def test_padding_takes_no_branch_of_its_own(monkeypatch):
    monkeypatch.setattr(physical_batches, "_SIZE_BITS", 1)
    model = Net(lambda m, x, flag: (m.a if flag.all() else m.b)(x), a=nn.Linear(3, 2), b=nn.Linear(3, 2))
    batch = torch.randn(10, 3), torch.tensor([1, 1, 1, 0, 1, 0, 1, 0, 1, 1]).bool()
    assert_matches_loop(*moved(model, batch, lambda m, batch: m(*batch).sin(), DEVICE), tolerance=1e-4)


def test_sizes_are_few_and_waste_little():
    sizes = {n: physical_batches.padded_size(n, 10_000) for n in range(1900, 2200)}
    assert all(n <= size <= n * (1 + 1 / 32) for n, size in sizes.items())
    assert len(set(sizes.values())) <= 8
    assert [physical_batches.padded_size(n, 100) for n in (1, 100, 101, 1000)] == [2, 100, 51, 100]
    assert physical_batches.padded_size(5, 1) == 1


def sizes_of_passes(drawn, monkeypatch, **options):
    """The sizes of the second step's passes, when 40 rows are expected and all ``drawn`` are taken."""
    sizes, run = [], Vectorised.run
    model = nn.Linear(3, 2).to(DEVICE)
    settings = dict(noise_multiplier=0.0, delta=1e-5, max_grad_norm=1.0, steps=2, batch_size=40, units=40)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = dpsgd.Trainer(model, optimizer, torch.randn(drawn, 3), lambda m, x: m(x), **settings | options)
    trainer.step()
    with monkeypatch.context() as patch:
        patch.setattr(Vectorised, "run", lambda self, batch: sizes.append(len(batch)) or run(self, batch))
        trainer.step()
    assert sum(sizes) >= drawn
    return set(sizes)


@pytest.mark.parametrize(("physical_batch_size", "size"), [(None, 56), (1000, 56), (16, 14)])
def test_no_example_decides_the_size_of_a_small_pass(physical_batch_size, size, monkeypatch):
    for drawn in (3, 40, 41, 57):
        assert sizes_of_passes(drawn, monkeypatch, physical_batch_size=physical_batch_size) == {size}


def test_a_costly_pass_follows_the_sample_unless_its_size_is_given(monkeypatch):
    monkeypatch.setattr("dpsgd.clipping.engine.idle_size", lambda *_: 8)
    assert [sizes_of_passes(drawn, monkeypatch) for drawn in (3, 4, 41)] == [{8}, {8}, {41}]
    assert sizes_of_passes(41, monkeypatch, physical_batch_size=64) == {56}


def test_memory_is_measured_alike_whether_one_example_or_two_come_first():
    measured = []
    for count in (1, 2):
        model = nn.Linear(30, 20).to(DEVICE)
        flat_sum(model, lambda m, batch: m(*batch).sin(), (torch.randn(count, 30, device=DEVICE),), 1.0)
        measured.append(list(cache_of(model).sizes.example_bytes.values()))
    assert measured[0] == measured[1] != []


def test_explain_shows_the_choices():
    x = torch.randn(2, 3, 40, device=DEVICE)
    explanation = dpsgd.explain(nn.Linear(40, 30).to(DEVICE), lambda model, x: model(x), x)
    lines = [line.split()[:4] for line in str(explanation).splitlines()]
    assert ["gram_norms", "float32", "3x30x40", "Triton"] in lines
    assert "noised_mean_" in [c.kernel for c in explanation.kernels]
