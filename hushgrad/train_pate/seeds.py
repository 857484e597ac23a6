"""Gives seeded runs noise of their own, wherever their settings or their data differ."""

import hashlib

from torch import Tensor

from accountants import SecureRandom


def derived_seed(seed: int | None, label: str) -> int | None:
    """Return a seed that is independent of those for other labels. With no seed there is none.

    Privacy:
        For one run, the label may depend on private data, since it picks one of many streams that are alike.
        Two runs with one seed still show whether their labels were equal. So a seed must already differ with
        every setting, and a hash of the data only limits the harm of using one on two versions of a file.
    """
    if seed is None:
        return None
    return int.from_bytes(SecureRandom(seed=seed, stream=label).secret(32))


def digest_of_rows(*tensors: Tensor, texts: object = None) -> str:
    """Return a hash of the tensors, and of lists of their rows' names or labels. It is private."""
    digest = hashlib.sha256(repr(texts).encode())
    for tensor in tensors:
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()
