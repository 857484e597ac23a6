"""Walking an autograd graph."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def nodes(output: Tensor) -> Iterator[Any]:
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending.extend(parent for parent, _ in node.next_functions)
