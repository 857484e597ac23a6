"""Differentially private SGD for any PyTorch model."""

from dpsgd.clipping.engine import clipped_grad_sum
from dpsgd.errors import SlowPathWarning, UnsafeModel
from dpsgd.trainer import Trainer

__all__ = ["SlowPathWarning", "Trainer", "UnsafeModel", "clipped_grad_sum"]
