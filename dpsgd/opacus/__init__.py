"""Opacus's interface on our engine: change the import, and keep your own ``loss.backward()`` loop."""

from dpsgd.opacus import accountants, layers, optimizers, schedulers, utils, validators
from dpsgd.opacus.grad_sample import GradSampleModule
from dpsgd.opacus.privacy_engine import PrivacyEngine

__all__ = [
    "GradSampleModule",
    "PrivacyEngine",
    "accountants",
    "layers",
    "optimizers",
    "schedulers",
    "utils",
    "validators",
]
