"""The guard's checks that need no forward pass, and Opacus's repairs."""

import copy
import math
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from accountants import checks
from dpsgd.batchnorm import replace_with
from dpsgd.clipping.guard import check_module, describe, known_problem
from dpsgd.opacus.validators.errors import (
    IllegalModuleConfigurationError,
    ShouldReplaceModuleError,
    UnsupportedModuleError,
)

_INSTANCE_NORMS = {
    nn.BatchNorm1d: nn.InstanceNorm1d,
    nn.BatchNorm2d: nn.InstanceNorm2d,
    nn.BatchNorm3d: nn.InstanceNorm3d,
}


class ModuleValidator:
    """Recurrent and attention layers are valid as they are. A frozen BatchNorm in training mode is not."""

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[UnsupportedModuleError]:
        check_module(module)
        errors: list[UnsupportedModuleError] = []
        for path, part in module.named_modules():
            if problem := known_problem(part):
                kind = (
                    ShouldReplaceModuleError
                    if isinstance(part, _BatchNorm)
                    else IllegalModuleConfigurationError
                )
                errors.append(kind(f"{describe(path, part)} {problem}."))
        if strict and errors:
            more = f" There are {len(errors) - 1} more." * (len(errors) > 1)
            raise UnsupportedModuleError(f"{errors[0]}{more} ModuleValidator.fix repairs norm layers.")
        return errors

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        return not cls.validate(module)

    @classmethod
    def fix(
        cls, module: nn.Module, *, replace_bn_with_in: bool = False, num_groups: int | None = None
    ) -> nn.Module:
        """A copy with a fresh GroupNorm for each BatchNorm, and no InstanceNorm that keeps statistics.

        Make the optimizer afterwards, from the copy's parameters.
        """
        check_module(module)
        if num_groups is not None and replace_bn_with_in:
            raise ValueError("replace_bn_with_in and num_groups were both given; give at most one")
        groups = None if num_groups is None else checks.whole("num_groups", num_groups, least=1)

        def norm(old: _BatchNorm) -> nn.Module:
            held: Any = old.weight if old.affine else old.running_mean
            like = {} if held is None else {"device": held.device, "dtype": held.dtype}
            if replace_bn_with_in:
                for kind, instance_norm in _INSTANCE_NORMS.items():
                    if isinstance(old, kind):
                        return instance_norm(old.num_features, **like)
                raise UnsupportedModuleError(f"{type(old).__name__} has no InstanceNorm; use a GroupNorm")
            size = old.num_features
            new = nn.GroupNorm(groups or math.gcd(32, size), size, affine=old.affine, **like)
            if old.affine and not old.weight.requires_grad:  # It must keep the scale that it was frozen with.
                new.weight, new.bias = old.weight, old.bias
            return new

        fixed = replace_with(copy.deepcopy(module), norm)
        for part in fixed.modules():
            if isinstance(part, _InstanceNorm):
                part.track_running_stats = False
                part.running_mean = part.running_var = part.num_batches_tracked = None
        return fixed

    @classmethod
    def fix_and_validate(cls, module: nn.Module, **kwargs: Any) -> nn.Module:
        fixed = cls.fix(module, **kwargs)
        cls.validate(fixed, strict=True)
        return fixed
