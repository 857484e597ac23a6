"""Each rule against ordinary autograd, over its optional arguments and odd shapes."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import dpsgd
from tests.oracle import assert_matches_loop
from tests.zoo import Net

sizes = st.integers(1, 9)
pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
frozen = st.sampled_from([None, "weight", "bias"])


def loss_fn(model, batch):
    out = model(*batch)
    return (out + torch.arange(out.numel()).view(out.shape)).sin().sum()


def freeze(layer, name):
    if name and layer.bias is not None:
        getattr(layer, name).requires_grad_(False)
    return layer.double()


@given(sizes, st.lists(st.integers(1, 4), max_size=2), sizes, sizes, st.booleans(), frozen)
def test_linear(size, middle, inputs, outputs, bias, frozen):
    layer = freeze(nn.Linear(inputs, outputs, bias), frozen)
    assert_matches_loop(layer, loss_fn, (torch.randn(size, *middle, inputs).double(),))


SPELLINGS = {
    "keywords": lambda m, x: F.linear(input=x, weight=m.w, bias=m.b),
    "vector input": lambda m, x: F.linear(x[0, 0], m.w, m.b),
    "vector weight": lambda m, x: F.linear(x, m.b),
    "derived bias": lambda m, x: F.linear(x, m.w, m.b * 2),
    "bias from data": lambda m, x: F.linear(x, m.w, x[0, 0]),
    "constant input": lambda m, x: F.linear(torch.ones(3, 8).double(), m.w, m.b) * x.sum(),
    "weight as input": lambda m, x: F.linear(m.w, m.w) * x.sum(),
    "no tokens": lambda m, x: F.linear(x[:, :0], m.w, m.b).sum() + x @ m.w,
    "matmul": lambda m, x: x @ m.w,
    "weight on the left": lambda m, x: m.w @ x.mT,
    "mm": lambda m, x: torch.mm(x[0], m.w),
    "addmm": lambda m, x: torch.addmm(m.b, x[0], m.w),
    "scaled addmm": lambda m, x: torch.addmm(m.b, x[0], m.w, beta=0.5, alpha=2),
    "addmm with a matrix": lambda m, x: torch.addmm(x[0], x[0], m.w),
    "both orientations": lambda m, x: F.linear((x @ m.w).tanh(), m.w),
    "with weight decay": lambda m, x: F.linear(x, m.w) + m.w.square().sum(),
    "in a list": lambda m, x: F.linear(x, torch.cat([m.w, m.w])),
    "partly detached": lambda m, x: F.linear(x, m.w.detach()) + F.linear(x, m.w.data) + x @ m.w,
    "partly without gradients": lambda m, x: torch.no_grad()(F.linear)(x, m.w, m.b) * (x @ m.w),
    "unused output": lambda m, x: (F.linear(x, m.w, m.b), x * m.b)[1],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_a_linear_map(spelling):
    model = Net(SPELLINGS[spelling], w=nn.Parameter(torch.randn(8, 8)), b=nn.Parameter(torch.randn(8)))
    assert_matches_loop(model.double(), loss_fn, (torch.randn(5, 2, 8).double(),))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    kernel=pairs,
    stride=pairs,
    dilation=pairs,
    padding=st.sampled_from([0, 1, (2, 0), "same", "valid"]),
    groups=st.integers(1, 3),
    channels=st.tuples(sizes, sizes),
    spare=pairs,
    leading=st.sampled_from([(), (1,), (2,)]),
    options=st.tuples(st.booleans(), st.booleans()),
    frozen=frozen,
)
def test_conv2d(kernel, stride, dilation, padding, groups, channels, spare, leading, options, frozen):
    assume(padding != "same" or stride == (1, 1))
    (bias, channels_last), (inputs, outputs) = options, (groups * c for c in channels)
    conv = freeze(nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias), frozen)
    if channels_last:
        conv.to(memory_format=torch.channels_last)
    area = [d * (k - 1) + s for d, k, s in zip(dilation, kernel, spare, strict=True)]
    model = Net(lambda m, x: m.conv(x[0]), conv=conv)
    assert_matches_loop(model, loss_fn, (torch.randn(4, *leading, inputs, *area).double(),))


@pytest.mark.parametrize("side", [3, 12])
def test_a_reused_convolution(side):
    def run(m, x):
        twice = F.conv2d(m.conv(x).tanh(), m.conv.weight, stride=2)
        return twice + (m.conv.weight.square().sum() if side == 12 else 0)

    model = Net(run, conv=nn.Conv2d(16, 16, 3, padding=1)).double()
    assert_matches_loop(model, loss_fn, (torch.randn(4, 16, side, side).double(),))


@given(
    shape=st.lists(st.integers(0, 4), max_size=2),
    padding_idx=st.sampled_from([None, 0, 2, -1]),
    sparse=st.booleans(),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    use=st.sampled_from(["plain", "twice", "tied", "derived"]),
)
def test_embedding(shape, padding_idx, sparse, dtype, use):
    assume(not sparse or (use == "plain" and 0 not in shape))

    def run(m, ids):
        table = m.table * 2 if use == "derived" else m.table
        out = F.embedding(ids, table, padding_idx, sparse=sparse)
        if use == "twice":
            out = out * F.embedding(ids // 2, table)
        return F.linear(out.tanh(), table) if use == "tied" else out

    model = Net(run, table=nn.Parameter(torch.randn(9, 12))).double()
    assert_matches_loop(model, loss_fn, (torch.randint(4, (5, *shape), dtype=dtype) ** 2 % 9,))


def test_frequency_scaling_is_not_left_to_vmap():
    model = nn.Embedding(4, 3, scale_grad_by_freq=True).double()
    with pytest.warns(dpsgd.SlowPathWarning, match="scale_grad_by_freq"):
        assert_matches_loop(model, loss_fn, (torch.randint(4, (5, 6)),))


def test_an_id_past_the_table_cannot_reach_another_example():
    model = Net(lambda m, ids: F.embedding(ids, m.table * 2), table=nn.Parameter(torch.randn(4, 3)))
    ids = torch.zeros(4, 1, dtype=torch.long)
    dpsgd.clipped_grad_sum(model, loss_fn, (ids,), max_grad_norm=1)
    ids[0] = 5
    with pytest.raises(IndexError):
        dpsgd.clipped_grad_sum(model, loss_fn, (ids,), max_grad_norm=1)


def test_clipping_takes_no_more_multiplications_than_ordinary_training():
    def loss_fn(model, batch):  # Not through the modules, to which the counter would add gradient hooks.
        return F.linear(F.linear(*batch, *model[0].parameters()).tanh(), *model[1].parameters()).sum()

    model = nn.Sequential(nn.Linear(100, 200), nn.Linear(200, 50))
    batch = (torch.randn(64, 100),)
    dpsgd.clipped_grad_sum(model, loss_fn, batch, max_grad_norm=1)  # The first call also checks the model.

    def flops(work):
        in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            work()
        return counter.get_total_flops()

    private = flops(lambda: dpsgd.clipped_grad_sum(model, loss_fn, batch, max_grad_norm=1))
    assert private == pytest.approx(flops(lambda: loss_fn(model, batch).backward()), rel=0.01)
