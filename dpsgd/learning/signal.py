"""Telling the user, early, that the examples have no gradient and the budget is buying only noise.

Privacy:
    The examples' norms are private. They lead to a warning and a line in the private log, and never to a
    change in the run. The one refusal needs made-up examples to agree, and comes before anything is released.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from accountants import SecureRandom
from dpsgd.clipping.engine import Clipper
from dpsgd.clipping.made_up import made_up_batches
from dpsgd.data.batches import Batch
from dpsgd.errors import NoSignalWarning
from dpsgd.mechanism.units import PrivacyUnits

_LEAST_EXAMPLES = 10  # Fewer could all lack a gradient by chance.
_MOST_EXAMPLES = 1024  # Enough for a verdict. The norms of further steps are not kept.
_TRIAL_BATCH_SIZE = 4

_ALL_ZERO = (
    "no example has had a gradient, so the run is spending its budget on noise. Check that some labels are "
    "not masked or truncated away, that the loss reaches the trained parameters, and that it does not "
    "compare the examples of a batch, since it is given one at a time."
)
_NOT_FINITE = (
    "most examples have a gradient that is not finite, and each of those adds nothing. Check for missing "
    "values in the data, for rows with every label masked, for a logarithm, root or division that meets "
    "zero, and for a learning rate that is too high."
)
_COMPARES_EXAMPLES = (
    "loss_fn has no usable gradient on one example, but has one on several, so it compares the examples of "
    "a batch, as a contrastive loss does. It is given one at a time, and would learn nothing. Put each "
    "example's positives and negatives in its own row. Nothing has been charged."
)


class SignalWatch:
    """Looks at the examples' norms after steps 1, 2, 4, 8 and so on, so that a GPU is seldom waited for.

    Args:
        units: What the run samples.
        loop_clipper: Makes a clipper for the run's model and loss, with a generator of its own.
        own_row: A row that this rank may read.
    """

    def __init__(self, units: PrivacyUnits, loop_clipper: Callable[[], Clipper], own_row: int = 0) -> None:
        self._own_row = own_row
        self._units = units
        self._loop_clipper = loop_clipper
        self._steps = 0
        self._norms: list[Tensor] = []
        self._examples = 0
        self._has_had_signal = False
        self._said: set[str] = set()
        self._unlogged: list[str] = []

    def observe(self, norms: list[Tensor], *, charged: bool, is_last: bool) -> None:
        """Take one step's ``norms``, and warn if they show that little can be learnt.

        Raises:
            ValueError: If the run is not yet ``charged``, and its loss needs several examples at once.
        """
        self._steps += 1
        if self._examples < _MOST_EXAMPLES:
            self._norms += norms
            self._examples += sum(map(len, norms))
        if not self._examples or not (is_last or self._steps.bit_count() == 1):
            return

        recent = torch.cat(self._norms).cpu()
        self._has_had_signal |= _has_signal(recent)
        if not charged and not self._has_had_signal and self._loss_compares_examples():
            raise ValueError(_COMPARES_EXAMPLES)
        if self._examples < _LEAST_EXAMPLES and (self._has_had_signal or not is_last):
            return
        self._norms = []
        self._examples = 0
        if 2 * int(recent.isfinite().sum()) < len(recent):
            self._say(_NOT_FINITE)
        elif not self._has_had_signal:
            self._say(_ALL_ZERO)

    def take_warnings(self) -> list[str]:
        """Return what has been said since the last call, for the private log."""
        unlogged = self._unlogged
        self._unlogged = []
        return unlogged

    def _say(self, message: str) -> None:
        if message not in self._said:
            warnings.warn(f"{message} Keep this warning private.", NoSignalWarning, stacklevel=1)
            self._said.add(message)
            self._unlogged.append(message)

    def _loss_compares_examples(self) -> bool:
        """Return whether made-up rows have a gradient as a batch, though none of them has one alone."""
        clipper = self._loop_clipper()
        # A person's rows are a batch already. On a GPU, a made-up index out of range ends the process.
        if self._units.people is not None or any(device.type != "cpu" for device in clipper.devices):
            return False
        (first_row,) = self._units.reader.read(torch.tensor([self._own_row]), SecureRandom(), clipper.devices)
        if any(shape[0] != 1 for shape, _ in first_row.example_shapes):  # So are a row's views.
            return False

        blanks = [
            torch.empty(1, _TRIAL_BATCH_SIZE, *shape[1:], dtype=dtype, device="cpu")
            for shape, dtype in first_row.example_shapes
        ]
        for together in made_up_batches(replace(first_row, tensors=tuple(blanks), stacked=True)):
            rows = tuple(tensor.flatten(0, 1)[:, None] for tensor in together.tensors)
            alone = replace(together, tensors=rows, rows=torch.arange(len(rows[0]), device="cpu"))
            try:
                return not _has_signal(_norms(clipper, alone)) and _has_signal(_norms(clipper, together))
            except Exception:  # The model does not take such values, so the next range is tried.
                continue
        return False


def _has_signal(norms: Tensor) -> bool:
    return bool((norms.isfinite() & (norms > 0)).any())


def _norms(clipper: Clipper, batch: Batch) -> Tensor:
    with warnings.catch_warnings(action="ignore"):
        _, (norms,) = clipper.run(lambda: [batch])
    return norms
