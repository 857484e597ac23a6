"""Opacus's names for a model that is refused."""

from dpsgd.errors import UnsafeModel


class UnsupportedModuleError(UnsafeModel):
    """The model cannot be trained as it is."""


class ShouldReplaceModuleError(UnsupportedModuleError):
    """``ModuleValidator.fix`` can replace the module."""


class IllegalModuleConfigurationError(UnsupportedModuleError):
    """The module has a setting under which it stores data."""
