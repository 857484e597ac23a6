"""Inputs for the kernels' tests, which run on the GPU if there is one and else in Triton's interpreter."""

import pytest
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["float32", "bfloat16", "float16"])


def values(*shape, dtype=torch.float32, layout="rows"):
    """Off centre, so that different tokens' products count. Any gaps in memory hold NaN."""
    x = (torch.randn(shape) + 0.5).to(DEVICE, dtype)
    if layout == "columns":
        return x.mT.contiguous().mT
    if layout == "gaps":
        whole = x.new_full((*shape[:-1], 2 * shape[-1] + 1), torch.nan)
        return whole[..., 1::2].copy_(x)
    return x


def weights_without_first(*tensors):
    """Breaks the first example, and gives it weight 0."""
    weights = torch.rand(len(tensors[0]), device=DEVICE) + 0.1
    weights[:1] = 0
    for x in tensors:
        x[:1] = torch.nan
    return weights


def assert_near(ours, truth, dtype=torch.float32):
    """To float32's accuracy, or to one step of bfloat16 for values that are stored in it."""
    assert (ours.shape, ours.dtype) == (truth.shape, dtype)
    scale = float(truth.abs().max()) if truth.numel() else 0
    rtol = 2**-7 if dtype == torch.bfloat16 else 0
    torch.testing.assert_close(ours.double(), truth, rtol=rtol, atol=2e-5 * scale)
