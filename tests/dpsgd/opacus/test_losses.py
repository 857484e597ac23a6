"""The user's loss: a sound one is left alone, a usual coupled one is repaired, and any other is refused."""

import copy
import itertools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from dpsgd.opacus import PrivacyEngine
from dpsgd.opacus.utils.batch_memory_manager import BatchMemoryManager

TOKENS = 5
CLASSES = 4
BOUND = 0.7
CLASS_WEIGHTS = torch.tensor([0.001, 0.02, 0.004, 0.1])
TYPICAL_WEIGHT = CLASSES / (1 / CLASS_WEIGHTS).sum()
HEAD = torch.arange(CLASSES * 3.0).view(CLASSES, 3).cos()


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, CLASSES))


def rows(count=7):
    """Inputs, and labels of which each row keeps a different number. The third keeps none."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, TOKENS, 3, generator=generator)
    y = torch.randint(CLASSES, (count, TOKENS), generator=generator)
    lengths = torch.tensor([5, 2, 0, 1, 4, 3, 2]).repeat(count)[:count]
    return x, y.masked_fill(torch.arange(TOKENS) >= lengths[:, None], -100)


def private(model, x, y, batch_size=None, bound=BOUND, **options):
    return PrivacyEngine(seed=0).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
        data_loader=DataLoader(TensorDataset(x, y), batch_size or len(x)),
        noise_multiplier=0.0,
        max_grad_norm=bound,
        **options,
    )


def clipped_sum(loss_fn, x, y, part=None, **options):
    """Return the sum of one full batch, in units of the bound."""
    model, optimizer, loader = private(tagger(), x, y, **options)
    optimizer.expected_batch_size = 1
    size = part or len(x)
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=size, optimizer=optimizer) as parts:
        for inputs, labels in parts:
            optimizer.zero_grad()
            loss_fn(model(inputs), labels).backward()
            optimizer.step()
    return torch.cat([p.grad.flatten() for p in model.parameters()]).double() / optimizer.max_grad_norm


def looped_sum(loss_fn, x, y):
    """Return the same from plain PyTorch, on one example at a time."""
    model, total = tagger(), 0
    for row in range(len(x)):
        loss = loss_fn(model(x[row : row + 1]), y[row : row + 1])
        grad = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))]).double()
        if grad.isfinite().all():
            total = total + grad / max(float(grad.norm()), BOUND)
    return total


def tokens(out, y, **options):
    return F.cross_entropy(out.mT, y, reduction="none", **options)


def each(out, y):
    return tokens(out, y).sum(1)


def first(y):
    return y[:, 0].clamp(min=0)


def hot(y):
    return F.one_hot(y.clamp(min=0), CLASSES).float()


def squares(out, y):
    return (out - hot(y)).square()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, power, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** power)

    @staticmethod
    def backward(ctx, grad):
        return None, 3 * ctx.saved_tensors[0] ** 2 * grad


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


def in_place(out, y):
    out /= 2
    out[:, :, 0] = 0
    losses = squares(out, y)
    losses[y < 0] = 0
    losses.view(-1, CLASSES).mul_(3)
    return losses.mean()


def filled_in_a_loop(out, y):
    losses = torch.zeros(len(y))
    for row in range(len(y)):
        losses[row] = out[row].square().sum()
    return losses.mean()


def used_twice(out, y):
    total = (tokens(out, y) * (y >= 0)).sum()
    return total / (y >= 0).sum().clamp(min=1) + 0.1 * total / len(y)


def ctc(out, y):
    lengths = torch.ones(len(y), dtype=torch.long)
    return F.ctc_loss(
        out.log_softmax(2).transpose(0, 1), first(y)[:, None] % 3 + 1, lengths * TOKENS, lengths
    )


# Each example must get the gradient that plain PyTorch gives it in a batch of one.
SOUND = {
    "mse": lambda out, y: F.mse_loss(out, hot(y)),
    "several": lambda out, y: 0.3 * F.l1_loss(out, hot(y)) - F.huber_loss(out, -hot(y)) / 2 + 1,
    "stacked": lambda out, y: torch.stack([each(out, y).mean(), out.square().mean()]).mean(),
    "tensor scale": lambda out, y: torch.tensor(0.3) * each(out, y).mean() / torch.tensor(2.0),
    "bce": lambda out, y: F.binary_cross_entropy_with_logits(out, hot(y), pos_weight=CLASS_WEIGHTS),
    "margin": lambda out, y: F.multi_margin_loss(out[:, 0], first(y)),
    "soft labels": lambda out, y: F.cross_entropy(out.flatten(0, 1), hot(y).flatten(0, 1) * 0.9),
    "batchmean": lambda out, y: F.kl_div(out.log_softmax(-1), hot(y), reduction="batchmean"),
    "sum over len": lambda out, y: 0.5 * each(out, y).sum() / len(y),
    "divided first": lambda out, y: (each(out, y) * (1 / len(y))).sum(),
    "examples first": lambda out, y: squares(out, y).mean(0).sum(),
    "indexed": lambda out, y: -out[:, 0].log_softmax(1)[torch.arange(len(y)), first(y)].mean(),
    "gathered": lambda out, y: -out.softmax(-1).gather(-1, y.clamp(min=0)[..., None]).log().mean(),
    "own rmse": lambda out, y: squares(out, y).flatten(1).mean(1).sqrt().mean(),
    "own top": lambda out, y: squares(out, y).flatten(1).topk(3).values.max(1).values.mean(),
    "own count": lambda out, y: (each(out, y) / (y >= 0).sum(1).clamp(min=1)).mean(),
    "unflattened": lambda out, y: (
        out.transpose(0, 1).reshape(-1).view(TOKENS, -1, CLASSES).norm(dim=0).mean()
    ),
    "squeezed": lambda out, y: out[:, :1].squeeze().logsumexp(-1).square().mean(),
    "cosine": lambda out, y: F.cosine_similarity(out[:, 0], out[:, 1]).mean(),
    "normalised": lambda out, y: F.normalize(out.flatten(1)[:, :7])[:, 0].mean(),  # As wide as the batch.
    "triplet": lambda out, y: F.triplet_margin_loss(*out[:, :3].unbind(1)),
    "joined": lambda out, y: torch.cat([out, torch.stack(out.chunk(2, 2), -1).flatten(2)], 1).exp().mean(),
    "frozen head": lambda out, y: F.layer_norm(F.gelu(out @ HEAD), (3,))[..., 0].mean(),
    "convolution": lambda out, y: F.max_pool1d(F.conv1d(F.pad(out, (1, 1)), torch.ones(2, 5, 2)), 2).mean(),
    "gram": lambda out, y: torch.einsum("btc,bsc->bts", out, out).square().mean(),
    "ctc": ctc,
    "custom": lambda out, y: Cube.apply(3, out).mean(),
    "in place": in_place,
    "checkpoint": lambda out, y: checkpoint(each, out, y, use_reentrant=False).mean(),
    "python loop": lambda out, y: sum(squares(*pair).sum() for pair in zip(out, y, strict=True)) / len(y),
    "stacked loop": lambda out, y: torch.stack([out[i].norm() for i in range(len(y))]).mean(),
    "filled in a loop": filled_in_a_loop,
    "repeated": lambda out, y: out.repeat(2, 1, 3).exp().mean(),
    "chunks": lambda out, y: sum(part.square().sum() for part in out.split(3)) / len(y),
    "nothing": lambda out, y: out.sum() * 0 + out.square().mean(),
    "chosen sum": lambda out, y: out[y >= 0].square().sum() / len(y),
}
REPAIRED = {
    "ignored": lambda out, y: F.cross_entropy(out.mT, y),
    "ignored rows": lambda out, y: F.cross_entropy(out[:, 2], y[:, 2]),
    "flattened": lambda out, y: F.cross_entropy(out.view(-1, CLASSES), y.view(-1)),
    "token major": lambda out, y: F.nll_loss(out.transpose(0, 1).flatten(0, 1).log_softmax(1), y.T.flatten()),
    "shifted": lambda out, y: F.cross_entropy(out[:, :-1].reshape(-1, CLASSES), y[:, 1:].reshape(-1)) / 3,
    "smoothed": lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten(), label_smoothing=0.2),
    "masked": lambda out, y: (squares(out, y).sum(2) * (y >= 0)).sum() / (y >= 0).sum(),
    "mask broadcast": lambda out, y: ((y >= 0)[..., None] * squares(out, y)).sum() / ((y >= 0).sum() + 1e-8),
    "where": lambda out, y: torch.where(y >= 0, out[..., 0].exp(), 0).sum(1).sum() / (y >= 0).sum(),
    "sum over count": lambda out, y: F.cross_entropy(out.mT, y, reduction="sum") / (y >= 0).sum(),
    "none over count": lambda out, y: tokens(out, y).sum() / (y >= 0).sum(),
    "each column": lambda out, y: (tokens(out, y).sum(0) / (y >= 0).sum(0).clamp(min=1)).mean(),
    "chosen losses": lambda out, y: tokens(out, y)[y >= 0].mean(),
    "chosen logits": lambda out, y: F.cross_entropy(out[y >= 0], y[y >= 0]),
    "chosen values": lambda out, y: F.smooth_l1_loss(out[y > 1], hot(y)[y > 1]),
    "masked_select": lambda out, y: out.exp().masked_select((y >= 0)[..., None]).mean(),
    "nanmean": lambda out, y: out[..., 0].exp().masked_fill(y < 0, math.nan).nanmean(),
    "with a sound one": lambda out, y: F.cross_entropy(out.mT, y) + 0.1 * out.square().mean(),
    "python max": lambda out, y: tokens(out, y).sum() / max((y >= 0).sum(), 1),
    "used twice": used_twice,
    "dot with a mask": lambda out, y: out[..., 0].flatten() @ (y >= 0).flatten().float() / (y >= 0).sum(),
    "squared norm": lambda out, y: out.norm() ** 2 / len(y),
}


@pytest.mark.parametrize("part", [None, 3])  # The last part has one row.
@pytest.mark.parametrize("name", SOUND | REPAIRED)
def test_each_example_gets_the_gradient_of_its_own_loss(name, part):
    loss_fn = (SOUND | REPAIRED)[name]
    with warnings.catch_warnings(action="error"):
        found = clipped_sum(loss_fn, *rows(), part)
    torch.testing.assert_close(found, looped_sum(loss_fn, *rows()), rtol=0, atol=2e-5)


@pytest.mark.parametrize("value", [0.0, 1e30, math.inf, math.nan])
@pytest.mark.parametrize(
    "name", ["mse", "frozen head", "custom", "smoothed", "masked", "chosen logits", "squared norm"]
)
def test_an_odd_row_moves_the_sum_by_one_bound_at_most(name, value):
    loss_fn = (SOUND | REPAIRED)[name]
    x, y = rows(40)
    x[0] = value
    assert (clipped_sum(loss_fn, x, y) - clipped_sum(loss_fn, x[1:], y[1:])).norm() <= 1.001


@pytest.mark.parametrize("part", [None, 3])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("kept", [1, TOKENS])
def test_class_weights_still_weigh_and_lose_their_scale(kept, smoothing, part):
    options = dict(weight=CLASS_WEIGHTS, label_smoothing=smoothing)

    def weighted(out, y):
        return F.cross_entropy(out[:, :kept].flatten(0, 1), y[:, :kept].flatten(), **options)

    def own(out, y):
        count = (y[:, :kept] >= 0).sum().clamp(min=1)
        return tokens(out, y, **options)[:, :kept].sum() / count / TYPICAL_WEIGHT

    with warnings.catch_warnings(action="error"):
        found = clipped_sum(weighted, *rows(), part, criterion=nn.CrossEntropyLoss(CLASS_WEIGHTS))
    torch.testing.assert_close(found, looped_sum(own, *rows()), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda out, y: each(out, y).sum() / 8,
        lambda out, y: each(out, y).sum() / torch.tensor(3.0),
        lambda out, y: each(out, y).mean() * len(y),
    ],
)
def test_under_a_declared_sum(loss_fn):
    found = clipped_sum(loss_fn, *rows(), loss_reduction="sum")
    torch.testing.assert_close(found, looped_sum(loss_fn, *rows()), rtol=0, atol=2e-5)


@pytest.mark.parametrize(("reduction", "declared"), [("sum", "mean"), ("mean", "sum")])
def test_the_wrong_reduction_is_repaired_with_a_warning(reduction, declared):
    def loss_fn(out, y):
        return F.cross_entropy(out.mT, y, reduction=reduction)

    with pytest.warns(UserWarning, match=f"not a {declared} over the batch"):
        found = clipped_sum(loss_fn, *rows(), loss_reduction=declared)
    torch.testing.assert_close(found, looped_sum(loss_fn, *rows()), rtol=0, atol=2e-5)


def test_a_batch_with_no_labels_adds_nothing():
    x, y = rows()
    for name in ("python max", "masked", "chosen logits", "smoothed"):
        assert not clipped_sum(REPAIRED[name], x, torch.full_like(y, -100)).any()


IN_16_BITS = {
    "cross entropy": lambda out, y: F.cross_entropy(out[:, 0], first(y)),
    "fused": lambda out, y: F.mse_loss(out, hot(y).to(out.dtype)),
    "by hand": lambda out, y: out.abs().sum() / len(y) / 7 + 0.3 * out.float().square().mean(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", IN_16_BITS)
def test_in_16_bits_no_gradient_depends_on_the_size_of_the_batch(name, dtype):
    x, y = (tensor[:1].expand(1030, *tensor.shape[1:]) for tensor in rows())

    def loss_fn(out, y):
        return IN_16_BITS[name](out.to(dtype), y)

    sums = [clipped_sum(loss_fn, x[:count], y[:count], bound=9.0) / count for count in (1, 1021, 1025, 1030)]
    for some, others in itertools.pairwise(sums):
        assert (some - others).norm() <= 2e-5 * some.norm()


def contrastive(out, y):
    return F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(y)))


REFUSED = {
    "contrastive": (contrastive, "mm mixes"),
    "broadcast inside": (lambda out, y: F.mse_loss(out[:, 0, :1], first(y).float()), "mse_loss has shape"),
    "ranking": (lambda out, y: (out[:, None] - out[None]).relu().mean(), "sub mixes"),
    "distances": (lambda out, y: torch.cdist(out[:, 0], out[:, 1]).mean(), "cdist mixes"),
    "shuffled": (lambda out, y: (out * out[torch.arange(len(y)) - 1]).mean(), "mul mixes"),
    "rolled": (lambda out, y: (out * out.roll(1, 0)).mean(), "roll mixes"),
    "softmax": (lambda out, y: (out.softmax(0) * hot(y)).mean(), "softmax runs over"),
    "cox": (lambda out, y: out[:, 0, 0].logcumsumexp(0).mean(), "logcumsumexp runs over"),
    "centred": (lambda out, y: (out - out.mean(0)).square().mean(), "sub hands"),
    "batch norm": (lambda out, y: F.batch_norm(out, None, None, training=True).exp().mean(), "norm mixes"),
    "variance": (lambda out, y: out.var(), "var runs over"),
    "rmse": (lambda out, y: F.mse_loss(out, hot(y)).sqrt(), "sqrt is a nonlinear"),
    "product": (lambda out, y: each(out, y).mean() * out.mean(), "mul is a nonlinear"),
    "dice": (lambda out, y: (out * hot(y)).sum() / out.exp().sum(), "div is a nonlinear"),
    "reduced too soon": (lambda out, y: (each(out, y).mean() * first(y)).mean(), "mul hands"),
    "worst": (lambda out, y: each(out, y).max(), "max runs over"),
    "hardest": (lambda out, y: tokens(out, y).flatten().topk(3).values.mean(), "topk runs over"),
    "ranked": (lambda out, y: each(out, y)[each(out, y).argsort()[:4]].mean(), "in another order"),
    "share": (lambda out, y: (out[..., 0] * (y >= 0)).mean() / (y >= 0).float().mean(), "by the share"),
    "first rows": (lambda out, y: out[:3].sum() / len(y), "by their place"),
    "mean of chunks": (lambda out, y: sum(part.mean() for part in out.split(4)), "by position"),
    "pairs of rows": (lambda out, y: out.view(TOKENS, -1).square().sum(0).mean(), "view spreads"),
    "custom": (lambda out, y: Centre.apply(out).square().mean(), "CentreBackward mixes"),
    "mean weight": (lambda out, y: (each(out, y) * first(y)).mean() / first(y).float().mean(), "mean weight"),
    "norm": (lambda out, y: out.norm(), "norm runs over"),
    "power of a norm": (lambda out, y: out.norm() ** 3, "pow is a nonlinear"),
    "bare loop": (lambda out, y: sum(row.sum() for row in out), "loss_reduction is 'mean'"),
    "python count": (lambda out, y: each(out, y).sum() / (y >= 0).sum().item(), "loss_reduction is 'mean'"),
    "reciprocal": (lambda out, y: each(out, y).sum() * (1 / (y >= 0).sum()), "loss_reduction is 'mean'"),
    "count last": (lambda out, y: each(out, y).sum() / 2 / (y >= 0).sum(), "loss_reduction is 'mean'"),
    "loop in 16 bits": (lambda out, y: sum(row.sum() for row in out.bfloat16()) / len(y), "in 16 bits"),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", REFUSED)
def test_other_coupling_is_refused_before_anything_is_added(name):
    loss_fn, message = REFUSED[name]
    model, optimizer, loader = private(tagger(), *rows())
    optimizer.expected_batch_size = 1
    x, y = next(iter(loader))
    out = model(x)
    with pytest.raises(ValueError, match=message):
        loss_fn(out, y).backward()

    each(out, y).mean().backward()  # The remedy.
    optimizer.step()
    found = torch.cat([p.grad.flatten() for p in model.parameters()]).double() / BOUND
    torch.testing.assert_close(found, looped_sum(lambda *pair: each(*pair).sum(), x, y), rtol=0, atol=2e-5)


def test_a_mean_over_tokens_by_hand_is_refused_under_a_declared_sum():
    with pytest.raises(ValueError, match="is a mean over the batch, but loss_reduction is 'sum'"):
        clipped_sum(REPAIRED["masked"], *rows(), loss_reduction="sum")


def test_a_divisor_that_is_not_a_count_is_discarded_with_a_warning():
    def weighted(out, y):
        return (each(out, y) * (first(y) + 2)).sum() / (first(y) + 2).sum()

    with pytest.warns(UserWarning, match="not the number of its values"):
        found = clipped_sum(weighted, *rows())
    expected = looped_sum(lambda out, y: (each(out, y) * (first(y) + 2)).sum(), *rows())
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def train(loss_fn, **options):
    """Take steps on batches of many sizes, the empty one among them."""
    model, optimizer, loader = private(tagger(), *rows(30), batch_size=2, **options)
    sizes = set()
    for step, (x, y) in enumerate(itertools.chain.from_iterable([loader] * 4)):
        optimizer.zero_grad()
        loss_fn(model(x), y, step).backward()
        optimizer.step()
        sizes.add(len(x))
    assert sizes >= {0, 1, 2, 3, 4}


@pytest.mark.parametrize("name", ["sum over len", "gram", "squeezed", "custom", "smoothed", "chosen logits"])
def test_no_batch_size_and_no_schedule_stops_a_run(name):
    def scheduled(out, y, step):
        return (SOUND | REPAIRED)[name](out, y) * (step / 100) if len(y) else out.sum()

    train(scheduled)


def test_a_python_number_that_follows_the_batch_size_stops_the_run():
    with pytest.raises(ValueError, match="follows the batch's size"):
        train(lambda out, y, _: (out.square() / max(len(y), 1)).sum(), loss_reduction="sum")
    with pytest.raises(ValueError, match="follows the batch's size"):
        train(lambda out, y, _: out.square().sum() / max(len(y), 1), loss_reduction="sum")


@pytest.mark.parametrize(
    ("loop", "loss_reduction"),
    [
        (lambda losses: sum(losses) / len(losses), "sum"),
        (lambda losses: sum(loss / len(losses) for loss in losses), "sum"),
        (lambda losses: sum(losses) / len(losses) / len(losses), "mean"),
    ],
)
def test_so_does_one_that_scales_a_python_loop(loop, loss_reduction):
    def loss_fn(out, y, _):
        return loop([row.square().sum() for row in out]) if len(y) else out.sum()

    with pytest.raises(ValueError, match="follows the batch's size"):
        train(loss_fn, loss_reduction=loss_reduction)


@pytest.mark.parametrize("loss_reduction", ["mean", "sum"])
def test_a_loop_may_divide_each_turn_by_a_number_of_its_own(loss_reduction):
    def loss_fn(out, y, _):
        if not len(y):
            return out.sum()
        total = sum(row.square().sum() / (2 + int(own[0]) % 5) for row, own in zip(out, y, strict=True))
        return total / len(y) if loss_reduction == "mean" else total

    train(loss_fn, loss_reduction=loss_reduction)


DOUBTFUL = {
    "fixed divisor of a loop": (
        lambda out, y: sum(row.sum() for row in out) / 7.5,
        "loss_reduction is 'mean'",
    ),
    "frozen negatives": (lambda out, y: (out[:, 0] @ hot(y)[:, 0].T).logsumexp(1).mean(), "mm has shape"),
    "broadcast targets": (lambda out, y: (out[:, 0, :1] - first(y)).square().mean(), "sub has shape"),
    "fixed divisor": (lambda out, y: each(out, y).sum() / 7.5, "loss_reduction is 'mean'"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_coupling_that_takes_several_batches_to_show_warns_and_then_stops_the_run(name):
    loss_fn, message = DOUBTFUL[name]
    with pytest.warns(UserWarning, match="Epsilon holds only if"), pytest.raises(ValueError, match=message):
        train(lambda out, y, _: loss_fn(out, y) if len(y) else out.sum())


def test_a_repaired_loss_frees_its_graph_and_other_graphs_are_untouched():
    model, _, loader = private(tagger(), *rows())
    x, y = next(iter(loader))
    loss = F.cross_entropy(model(x).mT, y)

    plain = tagger()
    twin = copy.deepcopy(plain)
    contrastive(plain(x), y).backward()
    expected = torch.autograd.grad(contrastive(twin(x), y), list(twin.parameters()))
    torch.testing.assert_close([p.grad for p in plain.parameters()], list(expected))

    loss.backward()
    with pytest.raises(RuntimeError, match="freed"):
        loss.backward()
