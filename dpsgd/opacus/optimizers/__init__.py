"""One optimizer stands for all of Opacus's."""

from dpsgd.opacus.optimizers.optimizer import DPOptimizer

__all__ = ["DPOptimizer"]
