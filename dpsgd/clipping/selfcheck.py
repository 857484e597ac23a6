"""Comparing the fast route with the loop, because vmap is not right about every operation."""

import math
from dataclasses import replace
from enum import Enum, auto

import torch

from accountants import SecureRandom
from dpsgd.batches import Batch
from dpsgd.clipping.forward import Problem
from dpsgd.clipping.loop import example_gradient
from dpsgd.clipping.records import merge
from dpsgd.clipping.sums import full_precision, working_dtype
from dpsgd.clipping.vectorised import Vectorised
from dpsgd.global_rngs import secret_torch_rngs

# Wide enough for a ReLU that rounds the other way, or a TF32 convolution. vmap's mistakes are far larger.
_TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-2}
_HALF_PRECISION_TOLERANCE = 0.2


class Verdict(Enum):
    SAME = auto()
    SAME_SO_FAR = auto()  # Some gradients were zero, as behind a layer that starts at zero.
    DIFFERENT = auto()


def compare_routes(problem: Problem, batch: Batch) -> Verdict:
    """Whether a few examples get the same gradient both ways."""
    problem = replace(problem, dropout=False)
    devices = [parameter.device for parameter in problem.parameters.values()]
    rows = sorted({0, len(batch) // 2, len(batch) - 1})

    # Any other randomness is made the same on both routes. Nothing computed here is summed.
    with secret_torch_rngs(SecureRandom(seed=0), devices):
        fast = Vectorised(problem)
        fast.run(batch.select(rows), randomness="same")
    tolerance = max(_TOLERANCES.get(dtype, _HALF_PRECISION_TOLERANCE) for dtype in fast.dtypes)

    untested = set(fast.uses)
    for i, row in enumerate(rows):
        with secret_torch_rngs(SecureRandom(seed=0), devices):
            expected = example_gradient(problem, batch.select([row]))
        sizes, error = {}, 0.0
        with full_precision(devices[0]):
            for name, parameter in problem.parameters.items():
                dtype = working_dtype(parameter)
                difference = expected.get(name, parameter.new_zeros(())).to(dtype)
                sizes[name] = float(difference.norm())
                if name in fast.uses:
                    record = merge(fast.uses[name], parameter.shape, dtype)
                    difference = difference - record.dense(parameter.shape, slice(i, i + 1))[0]
                error = math.hypot(error, difference.norm())
        size = math.hypot(*sizes.values())
        if not math.isfinite(size):
            continue
        if not error <= tolerance * size + 1e-6 * tolerance:
            return Verdict.DIFFERENT
        untested -= {name for name in sizes if sizes[name] > 0}
    return Verdict.SAME_SO_FAR if untested else Verdict.SAME
