"""Rows that are planted in a data set, and the attacker's score for each. A score never sees a coin."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from accountants import SecureRandom
from dpsgd.clipping.forward import LossFn
from hushgrad.audit.bounds import Tally

_TOKENS = 4  # All alike, so that clipping each alone would show.
_OVER_THE_BOUND = 100
# In standard deviations of the noise: of one step's value, and of the difference between two steps'.
_HEIGHTS, _GAPS = (0.0, 0.5, 1.0, 2.0, 3.0), (1e-3, 0.5, 2.0)


class Planted:
    """Some ``rows`` of a data set, and then the canaries that are included."""

    def __init__(self, dataset: Any, rows: NDArray[np.intp], canaries: list[Any]) -> None:
        self._dataset, self._rows, self._canaries = dataset, rows.tolist(), canaries

    def __len__(self) -> int:
        return len(self._rows) + len(self._canaries)

    def __getitem__(self, i: int) -> dict[str, Any]:
        if i < len(self._rows):
            return {"row": self._dataset[self._rows[i]]}
        return self._canaries[i - len(self._rows)]


class Probe(Optimizer):
    """The user's optimizer and one more parameter, in which each gradient canary has a value to itself.

    No real row has a gradient there, so the attacker sees a canary against the noise alone.
    """

    def __init__(self, optimizer: Optimizer, loss_fn: LossFn, count: int, max_grad_norm: float) -> None:
        self._optimizer, self._loss_fn, self._bound = optimizer, loss_fn, max_grad_norm
        device = optimizer.param_groups[0]["params"][0].device
        self._table = nn.Parameter(torch.zeros(count, 1, dtype=torch.float32, device=device))
        self.scores, self._steps = np.zeros(count), 0
        self._high, self._apart = (np.zeros((len(each), count), np.int64) for each in (_HEIGHTS, _GAPS))
        self._last = np.zeros(count)

    def expect(self, *, batch_size: int, noise_multiplier: float, sample_rate: float, groups: int) -> None:
        """What the trainer claims. The canary gets the bound of one of its ``groups``."""
        self._unit = self._bound / math.sqrt(groups) / batch_size
        self._noise, self._rate = noise_multiplier * math.sqrt(groups), sample_rate

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [*self._optimizer.param_groups, {"params": [self._table]}]

    def canary(self, number: int) -> dict[str, Tensor]:
        return {"canary": torch.full((_TOKENS,), number, device="cpu")}

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        if "row" in batch:
            return self._loss_fn(model, batch["row"])
        return _OVER_THE_BOUND * self._bound * F.embedding(batch["canary"], self._table).mean()

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        assert self._table.grad is not None
        seen, noise = self._table.grad.flatten().cpu().double().numpy() / self._unit, self._noise
        if noise:  # The log of the likelihood ratio.
            absent = math.log1p(-self._rate) if self._rate < 1 else -math.inf
            self.scores += np.logaddexp(absent, math.log(self._rate) + (seen - 0.5) / noise**2)
        else:
            self.scores += seen
        self._high += seen > noise * np.array(_HEIGHTS)[:, None]
        if self._steps % 2:
            self._apart += abs(seen - self._last) > math.sqrt(2) * noise * np.array(_GAPS)[:, None]
        self._last, self._steps = seen, self._steps + 1
        self._optimizer.step()

    def tallies(self, included: NDArray[np.bool_], steps: int) -> list[Tally]:
        """Tests of 1 or 2 ``steps`` at a time. If the claim is true, all their trials are independent."""
        counts, trials = self._high if steps == 1 else self._apart, self._steps // steps
        sizes = [int(side.sum()) * trials for side in (included, ~included)]
        return [Tally(each[included].sum(), sizes[0], each[~included].sum(), sizes[1]) for each in counts]


def mislabelled(items: list[Any], rng: SecureRandom) -> list[Any]:
    """Each with another of the classes, which a model can fit only by memorising it.

    Items that have no single class, as for regression or language modelling, stay as they are.
    """
    first = items[0]
    key = "labels" if isinstance(first, Mapping) else 1
    if not (
        key in first if isinstance(first, Mapping) else isinstance(first, tuple | list) and len(first) == 2
    ):
        return items
    labels = [
        torch.as_tensor(item[key]) for item in items if isinstance(item[key], int | np.integer | Tensor)
    ]
    if len(labels) < len(items) or any(each.dim() or each.is_floating_point() for each in labels):
        return items
    classes, places = torch.stack(labels).unique(return_inverse=True)
    shifts = 1 + rng.words(len(items), np.uint32).astype(np.int64) % max(len(classes) - 1, 1)
    wrong = classes[(places.cpu() + torch.from_numpy(shifts)) % len(classes)]

    def relabelled(item: Any, label: Tensor) -> Any:
        if isinstance(item, Mapping):
            return {**item, key: label}
        return item._make((item[0], label)) if hasattr(item, "_make") else type(item)((item[0], label))

    return list(map(relabelled, items, wrong))
