"""The usual repair for a model that is refused: GroupNorm in place of BatchNorm."""

from collections import OrderedDict
from collections.abc import Callable

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dpsgd.clipping.guard import check_module, describe

_MOST_GROUPS = 32  # Wu and He 2018.
_FEWEST_CHANNELS = 4  # In a group. Without spatial axes, one channel would be normalised to zero.


def replace_batchnorm(model: nn.Module) -> nn.Module:
    """Replace every BatchNorm in ``model`` by a GroupNorm, in place, and return the model.

    The scale and the bias stay the same parameters under the same names, so an optimizer that holds them
    still works. The running statistics are dropped, so a pretrained model computes something else until it
    is trained again. To keep them, call ``.eval()`` on the BatchNorm modules instead.

    >>> replace_batchnorm(nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64)))[1].num_groups
    16
    """
    check_module(model)
    return replace_with(model, _group_norm)


def replace_with(model: nn.Module, make: Callable[[_BatchNorm], nn.Module]) -> nn.Module:
    # All built first, so that an error leaves the model as it was.
    new = {m: _replacement(path, m, make) for path, m in model.named_modules() if isinstance(m, _BatchNorm)}
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if isinstance(child, _BatchNorm):
                parent._modules[name] = new[child]
    return new[model] if isinstance(model, _BatchNorm) else model


def _group_norm(old: _BatchNorm) -> nn.Module:
    channels = old.num_features
    most = 1 if isinstance(old, nn.BatchNorm1d) else min(_MOST_GROUPS, channels // _FEWEST_CHANNELS)
    norm = nn.GroupNorm(
        max(n for n in range(1, max(most, 1) + 1) if channels % n == 0), channels, old.eps, old.affine
    )
    norm.weight, norm.bias = old.weight, old.bias
    return norm


def _replacement(path: str, old: _BatchNorm, make: Callable[[_BatchNorm], nn.Module]) -> nn.Module:
    kind, where = type(old), describe(path, old)
    if isinstance(old, nn.modules.lazy.LazyModuleMixin):
        raise ValueError(f"{where} has no size yet. Run the model once on zeros to create it.")
    norm = make(old)
    if kind.forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        return norm.train(old.training)
    if kind.__module__.startswith("timm.") and list(old._modules) == ["drop", "act"]:
        return nn.Sequential(OrderedDict(norm=norm, **dict(old.named_children()))).train(old.training)
    raise ValueError(
        f"{where} has a forward method of its own, which a GroupNorm would drop. Replace it by hand, or "
        "call .eval() on it to keep its present statistics."
    )
