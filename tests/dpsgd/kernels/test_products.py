"""The kernels for linear maps and convolutions, against float64."""

import pytest
import torch
import torch.nn.functional as F

from dpsgd import kernels
from dpsgd.clipping.conv_gradients import Window, _taps, _tokens
from dpsgd.kernels.operands import Factors, kept_dtype
from tests.dpsgd.kernels.values import DEVICE, assert_near, each_dtype, values, weights_without_first

pytestmark = pytest.mark.kernels


def assert_products_hold(op, factors, grads):
    """``grads`` is the truth, (B, P, D) in float64."""
    squared = grads.square().sum((1, 2))
    norms = op("gram_norms")(factors)
    assert_near(norms.squared, squared)
    assert (norms.allowance <= 0.01 * factors.sizes[0] * squared).all()
    assert_near(op("tile_norms")(factors), squared)

    kept, kept_squared = op("kept_norms")(factors)
    assert_near(kept, grads, kept_dtype(factors.left.dtype))
    assert_near(kept_squared, kept.double().square().sum((1, 2)))

    total, weights = values(*grads.shape[1:]), weights_without_first(factors.left, factors.right)
    expected = total + torch.tensordot(weights.double(), grads, 1)
    op("add_products_")(total, factors, weights)
    assert_near(total, expected)


@each_dtype
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((0, 3, 4, 5), "rows"),
        ((2, 1, 1, 1), "rows"),
        ((11, 7, 5, 131), "gaps"),
        ((3, 131, 70, 3), "columns"),
        ((3, 64, 144, 272), "rows"),
    ],
    ids=str,
)
def test_linear_maps(op, shape, layout, dtype):
    size, length, *widths = shape
    left, right = (values(size, length, width, dtype=dtype, layout=layout) for width in widths)
    assert_products_hold(op, Factors(left, right), left.double().mT @ right.double())


@each_dtype
@pytest.mark.parametrize(
    ("channels", "area", "window"),
    [
        (1, (9, 11), Window((4, 3), (2, 1), (2, 0), (1, 2))),
        (35, (5, 4), Window((3, 2), (1, 1), (1, 1), (1, 1))),
        (144, (6,), Window((2,), (3,), (0,), (2,))),
        (3, (3, 4, 3), Window((2, 2, 2), (1, 2, 1), (0, 1, 1), (1, 1, 1))),
    ],
    ids=["one channel", "odd channels", "1d", "3d"],
)
def test_convolutions(op, channels, area, window, dtype):
    convolve = getattr(F, f"conv{len(area)}d")
    x, weight = values(3, 2, channels, *area, dtype=dtype), values(7, channels, *window.kernel).double()
    outputs = [convolve(images.double(), weight.requires_grad_(), None, *window[1:]) for images in x]
    grad = values(3, *outputs[0].shape, dtype=dtype)
    grads = [torch.autograd.grad(y, weight, g.double())[0] for y, g in zip(outputs, grad, strict=True)]
    factors = Factors(_tokens(grad), _tokens(x), _taps(window, x.shape[1:], grad.shape[3:], DEVICE))
    assert_products_hold(op, factors, torch.stack(grads).movedim(2, -1).flatten(2))


@each_dtype
@pytest.mark.parametrize("layout", ["rows", "columns", "gaps"])
@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 67, 81), (1, 2, 16)], ids=str)
def test_pack(op, shape, layout, dtype):
    x = values(*shape, dtype=dtype, layout=layout)
    packed = op("pack")(x)
    assert packed.is_contiguous()
    assert packed.shape[2] in range(shape[2], shape[2] + 16)
    assert packed.shape[2] % 16 == 0
    assert torch.equal(packed[..., : shape[2]], x)
    assert not packed[..., shape[2] :].any()


def test_packed_factors_give_the_same_results(op, forced_on):
    left, right = values(3, 5, 37, layout="gaps"), values(3, 5, 21, layout="columns")
    factors = kernels.packed(Factors(left, right))
    assert factors.zeros == (11, 11)
    assert_products_hold(op, factors, left.double().mT @ right.double())


@each_dtype
@pytest.mark.parametrize("width", [5, 3000 if DEVICE.type == "cuda" else 300])
@pytest.mark.parametrize("kind", ["constant", "one large", "dust"])
def test_the_gram_error_is_within_its_allowance(op, dtype, width, kind):
    """Two tokens that cancel but for one step of the dtype, with rounding errors that all lean one way."""
    size = 48 if DEVICE.type == "cuda" else 1  # The interpreter is slow, and has no matrix units to probe.
    row = torch.rand(size, 1, 1).add(1).expand(size, 1, width).clone()
    if kind != "constant":
        # Products that are just too small for a sum that starts with a large one.
        row[..., 1:] = 2.0 ** torch.linspace(-12.1, -13.5, size).view(-1, 1, 1)
        row[..., 0] = 1
        if kind == "dust":
            row[..., ::128] = 1
    row = row.to(DEVICE, dtype)
    left, right = torch.cat([row, -row], 1), torch.cat([row, row * (1 + torch.finfo(dtype).eps)], 1)
    for factors in Factors(left, right), Factors(left[:, :1], right[:, :1]):
        a, b = factors.left.double(), factors.right.double()
        truth = ((a @ a.mT) * (b @ b.mT)).sum((1, 2))
        squared, allowance = op("gram_norms")(factors)
        # A single token cannot cancel, and the reference leaves its norm's last digits alone.
        slack = 0 if a.shape[1] > 1 or op("gram_norms").__module__.endswith("products") else 1e-4 * truth
        assert ((squared - truth).abs() <= allowance + slack).all()


@each_dtype
@pytest.mark.parametrize("gap", [0, 2**-7, 2**-4])
def test_the_sum_is_of_the_values_that_were_measured(op, dtype, gap):
    """Rounding a scaled factor to 16 bits would leave an error far above the norm of tokens that cancel."""
    left, right = values(1, 8, 40, dtype=dtype), values(1, 8, 50, dtype=dtype)
    left, right = torch.cat([left, -left * (1 + gap)], 1), torch.cat([right, right], 1)
    squared, allowance = op("gram_norms")(factors := Factors(left, right))
    total = op("add_products_")(torch.zeros(40, 50, device=DEVICE), factors, (squared + allowance).rsqrt())
    assert total.double().norm() <= 1 + 1e-5


@each_dtype
def test_a_broken_example_stays_in_its_own_norm(op, dtype):
    factors = Factors(values(3, 5, 6, dtype=dtype), values(3, 5, 7, dtype=dtype))
    factors.left[1, 4, 5] = torch.nan
    for squared in op("gram_norms")(factors)[0], op("tile_norms")(factors), op("kept_norms")(factors)[1]:
        assert squared.isfinite().tolist() == [True, False, True]


def test_a_kept_gradient_may_pass_the_range_of_float16(op):
    x = torch.full((2, 3, 4), 6e4, dtype=torch.float16, device=DEVICE)
    assert_near(op("kept_norms")(Factors(x, x))[0], x.double().mT @ x.double())
