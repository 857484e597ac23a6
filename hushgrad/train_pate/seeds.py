"""Hashes a run's data, so that seeded runs on different data get noise of their own."""

import hashlib

from torch import Tensor


def digest_of_rows(*tensors: Tensor, texts: object = None) -> str:
    """Return a hash of the tensors, and of lists of their rows' names or labels. It is private."""
    digest = hashlib.sha256(repr(texts).encode())
    for tensor in tensors:
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()
