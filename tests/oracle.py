"""Clipping done the plain way, sharing no code with the engine."""

import copy

import torch

import dpsgd


def example_gradients(model, loss_fn, batch):
    """(B, number of trainable values), by ordinary autograd on one example at a time."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    rows = []
    for i in range(len(batch[0])):
        loss = loss_fn(model, tuple(t[i : i + 1].clone() for t in batch)).mean()
        grads = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
        rows.append(torch.cat([grad.to_dense().flatten() for grad in grads]))
    return torch.stack(rows)


def flat_sum(model, loss_fn, batch, max_grad_norm, **options):
    grads, norms = dpsgd.clipped_grad_sum(model, loss_fn, batch, max_grad_norm=max_grad_norm, **options)
    assert [(name, grad.shape) for name, grad in grads.items()] == [
        (name, p.shape) for name, p in model.named_parameters() if p.requires_grad
    ]
    return torch.cat([grad.flatten() for grad in grads.values()]), norms


def in_float64(model, batch):
    return copy.deepcopy(model).double(), tuple(t.double() if t.is_floating_point() else t for t in batch)


def moved(model, batch, loss_fn, device):
    return model.to(device), loss_fn, tuple(t.to(device) for t in batch)


def assert_matches_loop(model, loss_fn, batch, tolerance=1e-9):
    """With the bound at the median norm, so that some examples are clipped and some are not."""
    grads = example_gradients(model, loss_fn, batch)
    expected_norms = grads.norm(dim=1)
    bound = max(float(expected_norms.median()), 1e-3)
    expected = (bound / expected_norms).clamp(max=1) @ grads
    total, norms = flat_sum(model, loss_fn, batch, bound)
    torch.testing.assert_close(norms, expected_norms, rtol=tolerance, atol=tolerance * bound)
    assert (total - expected).norm() <= tolerance * bound * len(grads)


def influence(model, loss_fn, batch, row, max_grad_norm, **options):
    """How far the sum moves when ``row`` is removed, as a multiple of the bound."""
    others = tuple(torch.cat([t[:row], t[row + 1 :]]) for t in batch)
    with_row, without = (
        flat_sum(model, loss_fn, b, max_grad_norm, **options)[0].double() for b in (batch, others)
    )
    return float((with_row - without).norm()) / max_grad_norm


def uneven_loss(model, batch):
    """Gives every output value a gradient of its own."""
    out = model(*batch)
    return (out + torch.arange(out.numel()).view(out.shape)).sin().sum()


def assert_rule_holds(model, batch, scale, *, stand_ins=False):
    """Exact in float64, by a rule, and bounded in float32 when the last example is scaled by ``scale``."""
    model, batch = in_float64(model, batch)
    assert_matches_loop(model, uneven_loss, batch)
    if not stand_ins:
        assert not [row for row in dpsgd.explain(model, uneven_loss, batch).rows if "stand-in" in row.route]
    batch = tuple(t.float() if t.is_floating_point() else t for t in batch)
    factors = torch.tensor([1.0] * (len(batch[0]) - 1) + [scale])

    def scaled(model, batch):
        *inputs, factor = batch
        return uneven_loss(model, [t * factor[0] if t.is_floating_point() else t for t in inputs]) * factor

    assert influence(model.float(), scaled, (*batch, factors), len(factors) - 1, 1e-2) <= 1 + 1e-3
