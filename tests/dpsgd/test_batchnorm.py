import pytest
import torch
from torch import nn

from dpsgd import replace_batchnorm
from tests.oracle import assert_matches_loop, uneven_loss


def test_the_repaired_model_trains_and_keeps_its_parameters():
    shared = nn.BatchNorm2d(12, eps=0.1)
    body = nn.Sequential(nn.Conv2d(2, 12, 2), shared, nn.Tanh(), shared, nn.SyncBatchNorm(12, affine=False))
    model = nn.Sequential(body, nn.Flatten(), nn.BatchNorm1d(48), nn.Linear(48, 3)).double()
    shared.bias.requires_grad_(False)
    before = dict(model.named_parameters())
    assert replace_batchnorm(model) is model
    assert {name: id(p) for name, p in model.named_parameters()} == {
        name: id(p) for name, p in before.items()
    }
    assert body[1] is body[3]
    assert body[1].eps == 0.1
    assert not list(model.buffers())
    assert_matches_loop(model, uneven_loss, (torch.randn(5, 2, 3, 3).double(),))


@pytest.mark.parametrize("channels", [3, 7, 16, 32, 100, 2048])
@pytest.mark.parametrize(("kind", "area"), [(nn.BatchNorm1d, ()), (nn.BatchNorm2d, (1, 1))])
def test_no_group_is_so_small_that_it_erases_the_input(channels, kind, area):
    norm = replace_batchnorm(kind(channels).eval())
    assert not norm.training
    assert norm(torch.randn(2, channels, *area)).abs().unique().numel() > 3


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("odd", "message"), [(Activated(3), "forward method"), (nn.LazyBatchNorm2d(), "no size")]
)
def test_what_cannot_be_replaced_is_named_and_nothing_changes(odd, message):
    model = nn.Sequential(nn.BatchNorm2d(3), odd)
    with pytest.raises(ValueError, match=f"'1'.*{message}"):
        replace_batchnorm(model)
    assert isinstance(model[0], nn.BatchNorm2d)
