"""What the rules' property tests draw."""

import math

from hypothesis import strategies as st

sizes = st.integers(1, 9)
small = st.integers(1, 3)
frozen = st.sampled_from([None, "weight", "bias"])
scales = st.sampled_from([1.0, 0.0, 1e-20, 1e4, 1e19, -1e30, math.inf, math.nan])


def freeze(layer, name):
    if name and getattr(layer, "bias", None) is not None:
        getattr(layer, name).requires_grad_(False)
    return layer


def randomised(model):
    """Scales start at one and biases at zero, which would hide mistakes."""
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    return model
