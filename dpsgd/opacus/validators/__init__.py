"""Finding and repairing the modules that would store data."""

from dpsgd.opacus.validators import errors
from dpsgd.opacus.validators.module_validator import ModuleValidator

__all__ = ["ModuleValidator", "errors"]
