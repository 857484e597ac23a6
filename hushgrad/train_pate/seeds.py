"""Gives seeded runs noise of their own, wherever their settings or their data differ."""

import hashlib

from torch import Tensor

from accountants import SecureRandom


def derived_seed(seed: int | None, label: str) -> int | None:
    """Return a seed that is independent of those for other labels. With no seed there is none.

    Privacy:
        The label may depend on private data, since it only picks one of many streams that are alike.
    """
    if seed is None:
        return None
    return int.from_bytes(SecureRandom(seed=seed, stream=label).secret(32))


def digest_of_rows(*tensors: Tensor, ids: list[bytes] | None) -> str:
    """Return a hash of the tensors, and of the people to whom the rows belong. It is private."""
    digest = hashlib.sha256(repr(ids).encode())
    for tensor in tensors:
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
