"""The kernels for kept gradients, norm layers and embeddings, against float64."""

import pytest
import torch
import torch.nn.functional as F

from dpsgd.kernels.operands import Factors, Term, kept_dtype
from tests.dpsgd.kernels.values import DEVICE, DTYPES, assert_near, each_dtype, values, weights_without_first

pytestmark = pytest.mark.kernels


def assorted(size):
    """Aligned and not, with gaps, and with one row standing for all."""
    grads = [values(size, width, dtype=dtype) for width in (1, 24, 1050) for dtype in DTYPES]
    return [*grads, values(size, 6, layout="gaps"), values(size, 17)[:, 1:9], values(1, 16).expand(size, -1)]


@pytest.mark.parametrize("size", [0, 1, 3])
def test_small_norms(op, size):
    grads = assorted(size)
    for ours, x in zip(op("small_norms")(grads), grads, strict=True):
        assert_near(ours, x.double().square().sum(1))


@pytest.mark.parametrize("size", [0, 1, 37])
def test_weighted_sums(op, size):
    grads = assorted(size)
    weights = torch.stack([weights_without_first(*grads[:-1]) for _ in range(2)])
    memory = values(len(grads), 1100)
    expected = memory.double()
    for i, x in enumerate(grads):
        expected[i, : x.shape[1]] += weights[i % 2, 1:].double() @ x[1:].double()
    op("add_weighted_")([Term(memory[i, : x.shape[1]], x, None, i % 2) for i, x in enumerate(grads)], weights)
    assert_near(memory, expected)


@pytest.mark.parametrize("last", range(4))
def test_a_weighted_sum_restores_the_order_of_the_axes(op, last):
    grads, total, weights = values(3, 5, 4, 3, 7), torch.zeros(5, 4, 3, 7, device=DEVICE), values(1, 3)
    op("add_weighted_")([Term(total, grads.movedim(1 + last, -1).flatten(1), last, 0)], weights)
    assert_near(total, torch.tensordot(weights[0].double(), grads.double(), 1))


@each_dtype
@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize(
    ("shape", "layout", "eps"),
    [
        ((0, 3, 4), "rows", 0.1),
        ((2, 1, 3), "gaps", 0.0),
        ((2, 37, 131), "columns", 0.1),
        ((1, 3, 4112), "rows", 1e-5),
    ],
    ids=str,
)
def test_norm_layers(op, shape, layout, eps, centred, dtype):
    x, grad = (values(*shape, dtype=dtype, layout=layout) for _ in range(2))
    scale, bias = (x.new_ones(shape[0], 1, shape[2], dtype=torch.float64).requires_grad_() for _ in range(2))
    normed = (F.layer_norm if centred else F.rms_norm)(x.double(), shape[2:], eps=eps)
    truths = torch.autograd.grad(normed * scale + bias, (scale, bias), grad.double())
    for ours, truth in zip(op("norm_gradients")(x, grad, eps, centred), truths, strict=True):
        assert_near(ours, truth[:, 0])


def test_a_norm_layer_whose_mean_dwarfs_its_spread(op):
    x, grad = 1024 + values(2, 3, 64).mul(8).round() / 8, values(2, 3, 64)  # Sums of these are exact.
    truth = (F.layer_norm(x.double(), [64], eps=1e-5) * grad).sum(1)
    torch.testing.assert_close(
        op("norm_gradients")(x, grad, 1e-5, True)[0].double(), truth, rtol=0, atol=2e-3
    )


def tables(ids, rows, count):
    return F.one_hot(ids, count).double().mT @ rows.double()


@each_dtype
@pytest.mark.parametrize(
    ("shape", "count", "layout"),
    [((0, 3, 4), 5, "rows"), ((1, 1, 1), 1, "rows"), ((7, 11, 5), 2, "gaps"), ((3, 6, 1030), 9, "columns")],
    ids=str,
)
def test_embeddings(op, shape, count, layout, dtype):
    ids, rows = (
        torch.randint(count, (shape[1], shape[0]), device=DEVICE).T,
        values(*shape, dtype=dtype, layout=layout),
    )
    truth = tables(ids, rows, count)
    ids, rows = op("merged_rows")(ids, rows)
    merged = tables(ids, rows, count)
    assert_near(merged.to(rows.dtype), truth, kept_dtype(dtype))
    torch.testing.assert_close(rows.double().square().sum((1, 2)), merged.square().sum((1, 2)))

    total, weights = values(count, shape[2]), weights_without_first(rows)
    expected = total + torch.tensordot(weights.double(), merged, 1)
    op("add_rows_")(total, ids, rows, weights)
    assert_near(total, expected)


@each_dtype
def test_rows_that_cancel(op, dtype):
    rows = values(2, 1, 5, dtype=dtype) * 1000
    ids = torch.tensor([[4, 2, 4]] * 2, device=DEVICE)
    _, merged = op("merged_rows")(ids, torch.cat([rows, rows / 1024, -rows], 1))
    assert torch.equal(merged.double(), F.pad(rows / 1024, (0, 0, 0, 2)).double())


@each_dtype
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((0, 2, 3, 4, 5), "rows"), ((2, 1, 1, 1, 1), "gaps"), ((2, 67, 70, 9, 35), "columns")],
    ids=str,
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_tied_cross_term(op, shape, layout, sign, dtype):
    size, length, slots, count, width = shape
    left, right = (values(size, length, n, dtype=dtype, layout=layout) for n in (count, width))
    ids, rows = (
        torch.randint(count, (size, slots), device=DEVICE),
        values(size, slots, width, dtype=kept_dtype(dtype)),
    )
    left[:, ::2] *= sign
    cross, unsigned = op("tied_cross")(Factors(left, right), ids, rows)
    truth = ((left.double().mT @ right.double()) * tables(ids, rows, count)).sum((1, 2))
    lengths = rows.double().norm(dim=2, keepdim=True), right.double().norm(dim=2, keepdim=True)
    assert_near(
        unsigned, (tables(ids, lengths[0], count) * (left.double().abs().mT @ lengths[1])).sum((1, 2))
    )
    assert ((cross - truth).abs() <= 2e-6 * unsigned).all()
