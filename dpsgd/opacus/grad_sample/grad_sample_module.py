"""The two ways in which a module's calls reach the engine: through a wrapper, or its own ``forward``."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from dpsgd.opacus.forward_backward import PrivateForward
from dpsgd.opacus.user_warnings import warn
from dpsgd.opacus.validators import ModuleValidator
from dpsgd.opacus.validators.errors import UnsupportedModuleError

_NOT_ATTACHED = (
    "this GradSampleModule was copied, unpickled or made by hand, so it is an ordinary model: training it is "
    "not private, and its parameters get no grad_sample. Give it to make_private with an optimizer of its "
    "parameters, or evaluate it after eval(). For per-example gradients use torch.func.vmap and grad"
)


class AbstractGradSampleHooks:
    """What the wrapper and the handle of ``wrap_model=False`` share."""

    _module: nn.Module
    passes: PrivateForward | None  # Users' pickles hold this name.
    _hooks_enabled = True  # Until the engine is attached.

    @property
    def hooks_enabled(self) -> bool:
        """False between :meth:`disable_hooks` and :meth:`enable_hooks`."""
        return self._hooks_enabled if self.passes is None else self.passes.enabled

    def disable_hooks(self) -> None:
        """Make calls ordinary ones until :meth:`enable_hooks`. No step is taken on their gradients."""
        self._hooks_enabled = False
        if self.passes is not None:
            self.passes.enabled = False

    def enable_hooks(self) -> None:
        """Undo :meth:`disable_hooks`."""
        self._hooks_enabled = True
        if self.passes is not None:
            self.passes.enabled = True

    def cleanup(self) -> None:
        """Detach the engine, so that calls are ordinary ones from here on."""
        if self.passes is not None and _passes_of(self._module) is self.passes:
            restore_forward(self._module)
        self.passes = None

    def remove_hooks(self) -> None:
        """Do as :meth:`cleanup` does."""
        self.cleanup()

    def set_grad_sample_to_none(self) -> None:
        """Drop the clipped gradients that no step has used."""
        if self.passes is not None:
            self.passes.optimizer.zero_grad()

    del_grad_sample = set_grad_sample_to_none

    def forbid_grad_accumulation(self) -> None:
        """Do nothing. Batches may be accumulated exactly if they cannot share a row."""

    allow_grad_accumulation = forbid_grad_accumulation

    @classmethod
    def is_supported(cls, module: nn.Module) -> bool:
        """Return whether ``module`` stores no data. Any other layer can be clipped."""
        return ModuleValidator.is_valid(module)

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[UnsupportedModuleError]:
        """Do as ``ModuleValidator.validate`` does."""
        return ModuleValidator.validate(module, strict=strict)


class GradSampleModule(nn.Module, AbstractGradSampleHooks):
    """The wrapper that ``make_private`` returns, whose calls lead to clipped gradients.

    The wrapped module's parameters have no ``grad_sample``. A wrapper that is copied, unpickled or made by
    hand is an ordinary model until it is given to ``make_private``, and warns if it is trained.

    Args:
        m: The module to wrap.
        batch_first: Kept as an attribute, as in Opacus, and so is ``loss_reduction``.
        strict: Ignored, since ``make_private`` checks the module.
        force_functorch: Ignored, as are ``max_grad_norm`` and ``use_ghost_clipping``. There is one engine,
            and the bound is the optimizer's.
    """

    _warns_if_trained = True

    def __init__(
        self,
        m: nn.Module,
        *,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        strict: bool = True,
        force_functorch: bool = False,
        max_grad_norm: float = 1,
        use_ghost_clipping: bool = True,
    ) -> None:
        super().__init__()
        self._module = m
        self.training = m.training
        self.batch_first = batch_first
        self.loss_reduction = loss_reduction
        self.passes = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module, through the engine if ``make_private`` has attached it."""
        if self.passes is not None:
            return self.passes(*args, **kwargs)
        if self._warns_if_trained and self.training and torch.is_grad_enabled():
            self._warns_if_trained = False
            warn(_NOT_ATTACHED)
        return self._module(*args, **kwargs)

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Drop the gradients, as the optimizer's ``zero_grad`` does. They always become None."""
        self.set_grad_sample_to_none()
        super().zero_grad(set_to_none=True)

    def to_standard_module(self) -> nn.Module:
        """Detach the engine, and return the wrapped module."""
        self.cleanup()
        return self._module

    def cleanup(self) -> None:
        """Detach the engine, so that calls are ordinary ones from here on."""
        super().cleanup()
        self._warns_if_trained = False

    def __getattr__(self, name: str) -> Any:
        """Show the wrapped module's public attributes, such as a submodule, ``config`` or ``generate``."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            if name == "per_sample_gradient_norms":
                raise AttributeError(
                    f"Opacus's {name} is not offered; use dpsgd.clipped_grad_sum for the norms"
                ) from None
            return getattr(self._module, name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"passes": None}  # type: ignore[no-untyped-call]


class GradSampleHooks(AbstractGradSampleHooks):
    """Replaces a module's own ``forward`` until :meth:`cleanup`, for ``wrap_model=False``.

    Args:
        m: The module.
        passes: Makes the private counterpart of a ``forward``.
        **options: Opacus's, for a handle that is made by hand.

    Raises:
        TypeError: If it is made by hand.
        ValueError: If something else has replaced the module's ``forward``.
    """

    def __init__(
        self,
        m: nn.Module,
        passes: Callable[[Callable[..., Any]], PrivateForward] | None = None,
        **options: Any,
    ) -> None:
        if passes is None or options:
            raise TypeError(
                "GradSampleHooks made by hand would have no optimizer to clip for; get them from "
                "PrivacyEngine.make_private with wrap_model=False"
            )
        require_own_forward(m)
        restore_forward(m)
        self._module = m
        self.passes = private_forward = passes(m.forward)

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if module is m:
                return private_forward(*args, **kwargs)
            # A deep copy gets this function too, bound to itself.
            return type(module).forward(module, *args, **kwargs)

        vars(forward)["__wrapped__"] = type(m).forward  # For its signature.
        vars(forward)["passes"] = private_forward
        vars(m)["forward"] = MethodType(forward, m)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"passes": None}


def require_own_forward(module: nn.Module) -> None:
    """Refuse a module whose ``forward`` has been replaced by anything but an earlier engine."""
    forward = vars(module).get("forward")
    is_the_classes = getattr(forward, "__func__", None) is type(module).forward  # As after unpickling.
    if not (forward is None or is_the_classes or _passes_of(module) is not None):
        raise ValueError("module's forward has been replaced; clean that up, or use wrap_model=True")


def restore_forward(module: nn.Module) -> None:
    """Give the module its own ``forward`` back, if an engine has replaced it."""
    if _passes_of(module) is not None:
        del vars(module)["forward"]


def _passes_of(module: nn.Module) -> PrivateForward | None:
    return getattr(vars(module).get("forward"), "passes", None)
