"""The private module."""

from dpsgd.opacus.grad_sample.grad_sample_module import GradSampleHooks, GradSampleModule

__all__ = ["GradSampleHooks", "GradSampleModule"]
