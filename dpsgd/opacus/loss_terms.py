"""One sum or mean over the batch in a loss, and the weights that it must give each example's values."""

import math
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from dpsgd.opacus import loss_counts
from dpsgd.opacus.loss_graph import COPIES, NORMS, Result
from dpsgd.opacus.loss_owners import Ownership
from dpsgd.opacus.user_warnings import warn

_POWERS = {"mul": 1, "div": -1}


class Step(NamedTuple):
    """A linear operation between a term and the loss, and which of its inputs the term is in."""

    result: Result
    position: int


class Repair(NamedTuple):
    """A reduction that is to pass no gradient on, and the gradient that its values get in place of that."""

    reduction: Result
    root: Tensor | GradientEdge
    gradient: Tensor


class Term:
    """Values that each belong to one example, and the linear path by which they enter the loss.

    Args:
        result: The operation that reduces them over the batch, or else the values themselves.
        owned: Whose they are.
        gradient: That of the loss, with which ``backward()`` starts.
        path: The operations from the loss down to ``result``.
        reduction: "mean" or "sum"; "loop" for one example's value that Python adds to the others'; or "none"
            if ``backward()`` was given a gradient for each value.

    Privacy:
        A value's weight must not depend on other examples. A mean over the batch's tokens, class weights or
        chosen values divides by a total to which every example adds. So such a term is repaired: the total is
        discarded, and each example's values are divided by its own count of them. A term in 16 bits is
        repaired too, since there the rounding of a gradient over the batch's size would depend on that size.
        The weights that an example gets follow from the graph's operations and from that example alone. The
        other numbers in the graph can only stop the run, warn, or show that a repair would change nothing.

    Attributes:
        is_mean: Whether it is a mean, or a sum that is divided by a count.
        missing_power: The power of the batch's size that the constants must supply for the term to be the
            reduction that was declared: -1 for a sum under "mean", and 1 for a mean under "sum".
        has_fixed_divisor: Whether it is a sum over the expected size of a batch, which is then repaired to
            stand for the batch's own size.
        divisor_taken_for_a_constant: A division by a tensor that is left in, since another makes the mean.
    """

    def __init__(
        self, result: Result, owned: Ownership, gradient: Tensor, path: tuple[Step, ...], reduction: str
    ) -> None:
        self.result = result
        self.owned = owned
        self._gradient = gradient
        self.path = path
        self._reduction = reduction
        self._is_declared_mean = owned.call.loss_reduction == "mean"
        self._division = self._division_by_a_tensor() if reduction == "sum" else None
        self.has_fixed_divisor = False
        self.divisor_taken_for_a_constant: Result | None = None
        if self._division is not None and self._is_declared_mean and self._is_a_constant(self._division):
            self.divisor_taken_for_a_constant = self._division
            self._division = None
        self.is_mean = reduction == "mean" or (self._division is not None and self._is_declared_mean)
        self.missing_power = 0 if reduction == "none" else int(self.is_mean) - int(self._is_declared_mean)

    def needs_repair(self, has_16_bits: bool) -> bool:
        """Return whether the weights that the loss gives these values depend on other examples.

        Args:
            has_16_bits: Whether any tensor between the loss and the outputs is in 16 bits.

        Raises:
            CoupledLoss: If they may, and there is no repair.
        """
        is_misdeclared = self._is_misdeclared()
        if has_16_bits and self.missing_power != 0:
            self._require_no_rounded_size()
        if self.is_mean and self.owned.chosen_by == "position":
            self._require_all_examples()
        if self._division is not None and not self.is_mean:
            self._require_no_count(self._division)
        if self.result.operation == "mean" and (division := self._division_by_a_tensor()) is not None:
            self._require_no_share(division)
        if is_misdeclared:
            warn(
                f"the loss is not a {self.owned.call.loss_reduction} over the batch, which loss_reduction "
                "says it is, so each example gets the gradient that it would have alone; match them"
            )
        is_rounded = has_16_bits and (self.is_mean or self._is_declared_mean)
        # A norm's gradient is divided by the norm, which one example can make infinite.
        has_a_root = self._reduction == "sum" and self.result.operation in NORMS and self.result.order != 1
        is_misscaled = is_misdeclared or self.has_fixed_divisor
        needs_repair = is_misscaled or is_rounded or has_a_root or self._divides_by_the_data()
        if needs_repair and self._reduction in ("loop", "none"):
            self.result.refuse(
                "is averaged over the batch by hand in 16 bits, whose rounding depends on the batch's size",
                "Stack the examples' losses, and call backward() on their mean()",
            )
        return needs_repair

    def repair(self) -> Repair:
        """Give each value its weight in its own example's loss, over the ``scale`` of the call."""
        call = self.owned.call
        values = loss_counts.values_of(self.result)
        weights = self._weights(values) * values.factor
        if self.is_mean:
            weights = weights / self._own_divisors(values)
        size = call.expected_examples if self.has_fixed_divisor and call.expected_examples else call.examples
        power = 0 if self._is_misdeclared() else self.missing_power
        weights = weights * (size**-power / (call.scale or 1))
        if values.dtype.itemsize < 4:
            weights = weights.float()  # So that the last bits of a double cannot decide a tie.
        return Repair(self.result, values.root, weights.to(values.dtype).expand(values.shape))

    @property
    def is_in_a_loop(self) -> bool:
        """Whether the term is one example's, and Python adds it to the others'."""
        return self._reduction == "loop"

    def scalings(self, *, below: bool) -> list[Result]:
        """Return what multiplies or divides on the path, and with ``below`` each value before that."""
        results = [step.result for step in self.path]
        if below:
            results += [self.result, *loss_counts.chain_below(self.result)]
        return [result for result in results if result.operation in _POWERS]

    def multiples_of_the_batch_size(
        self, powers: tuple[int, ...] = (1, -1), *, below: bool = True
    ) -> set[tuple[int, int]]:
        """Return each Python number of the scalings that is one, as its place among them and its quotient."""
        multiples = set()
        for place, scaling in enumerate(self.scalings(below=below)):
            for power in powers:
                if quotient := self._quotient(scaling, power):
                    multiples.add((place, quotient))
        return multiples

    def take_for_a_turn_of_a_loop(self) -> None:
        """Leave the term's own mean as it is, since no other example adds to its divisor."""
        self._reduction = "loop"
        self.is_mean = False
        self._division = None
        self.missing_power = 0

    def lacks_the_batch_size(self) -> bool:
        """Return whether the declared reduction needs a factor of the batch's size that no number shows."""
        if self.missing_power == 0:
            return False
        scalings = [step.result for step in self.path] + list(loss_counts.chain_below(self.result))
        return not any(
            self._quotient(scaling, self.missing_power) or _is_zero(scaling.factor()) for scaling in scalings
        )

    def has_unproven_scale(self) -> bool:
        """Return whether that factor could be inside a constant, as it is in ``sum * (beta / len(batch))``.

        Raises:
            CoupledLoss: If the sum is scaled by a count of the batch's unmasked values that has no repair.
        """
        if not self.lacks_the_batch_size() or self.constants() == (1.0,):
            return False
        count = self._count()
        if count == 0:  # As when max(mask.sum(), 1) is a Python number, for once.
            return False
        if self._is_masked() and count != self.owned.call.examples and self._is_over(count):
            self.refuse_reduction()
        return self.owned.call.examples > 1

    def divides_by(self, number: float | None) -> bool:
        """Return whether this is a sum under "mean" that is divided by a certain Python number."""
        if number is None or self._reduction != "sum" or self.missing_power != -1:
            return False
        divisors = (step.result.factor() for step in self.path if step.result.operation == "div")
        return any(isinstance(one, float) and math.isclose(one, number, rel_tol=1e-6) for one in divisors)

    def constants(self) -> tuple[float, ...] | None:
        """Return the loss's gradient and the numbers that scale the term, or None if there may be more."""
        factors: list[Tensor | float | None] = [self._gradient]
        for result in (*(step.result for step in self.path), self.result, *_all_below(self.result)):
            if not result.sources:  # An output of the model.
                continue
            is_weighted = result.operation == "dot" and len(result.sources) == 1
            if is_weighted or result.is_opaque or result.operation == "copy_slices":
                return None
            factors.append(result.factor())
        if any(isinstance(factor, Tensor) and factor.dim() > 0 for factor in factors[1:]):
            return None
        if self._gradient.numel() > 1:
            return None
        return tuple(_number(factor) for factor in factors if factor is not None)

    def refuse_reduction(self) -> NoReturn:
        """Raise :class:`CoupledLoss`, saying that the term is not the reduction that was declared."""
        declared = self.owned.call.loss_reduction
        found = "sum" if self._is_declared_mean else "mean"
        remedy = "end with sum()"
        if self._is_declared_mean:
            remedy = "end with mean(), or divide the sum by len(batch) itself or by the tensor mask.sum()"
        self.result.refuse(
            f"is a {found} over the batch, but loss_reduction is {declared!r}",
            f"Pass loss_reduction={found!r}, or {remedy}",
        )

    def _quotient(self, scaling: Result, power: int) -> int:
        """Return k if an operation multiplies by the number (k * examples) ** power, or else 0."""
        number = scaling.factor()
        if not isinstance(number, float) or number == 0:
            return 0
        quotient = abs(number) ** (power * _POWERS[scaling.operation]) / self.owned.call.examples
        is_whole = quotient < 2**40 and math.isclose(quotient, round(quotient), rel_tol=1e-13)
        return round(quotient) if is_whole else 0

    def _division_by_a_tensor(self) -> Result | None:
        """Return the first division of the sum, if it is by a tensor, as in ``sum / mask.sum()``."""
        for step in reversed(self.path):
            if step.result.operation == "div":
                return step.result if isinstance(step.result.factor(), Tensor) else None
        return None

    def _is_a_constant(self, division: Result) -> bool:
        """Return whether a sum's divisor is no count, in a term that is also divided by the batch's size."""
        if not any(self._quotient(step.result, -1) == 1 for step in self.path):
            return False
        return not self._could_count(division) or abs(_total(division) - self._count()) > 1

    def _is_over(self, count: float) -> bool:
        """Return whether a Python divisor, or any tensor on the path, divides the term by this number."""
        for scaling, _ in self.path:
            factor = scaling.factor()
            if isinstance(factor, Tensor) and factor.numel() == 1:
                expected = count ** -_POWERS[scaling.operation]
                if math.isclose(factor.item(), expected, rel_tol=1e-6):
                    return True
        return self.divides_by(count)

    def _could_count(self, division: Result) -> bool:
        return not division.saved("other").is_floating_point() or self._is_masked()

    def _is_masked(self) -> bool:
        if self._reduction == "loop":
            return False
        if self.owned.chosen_by == "value" or self.result.operation in ("nansum", "dot"):
            return True
        if self.result.operation in loss_counts.NLL_LOSSES:
            return True
        return loss_counts.mask_of(self.result.sources[0]) is not None

    def _divides_by_the_data(self) -> bool:
        if not self.is_mean:
            return False
        if self._division is not None or self.owned.chosen_by is not None:
            return True
        return self.result.operation in loss_counts.NLL_LOSSES and not loss_counts.is_plain_mean(self.result)

    def _is_misdeclared(self) -> bool:
        """Return whether the term is a sum under "mean", or a mean under "sum", that has no constants.

        Raises:
            CoupledLoss: If it is, and a Python loop took the sum.
        """
        if self.owned.call.expected_examples is None:  # A factor of a public size does no harm.
            return False
        if not self.lacks_the_batch_size() or self.constants() != (1.0,):
            return False
        if self._reduction == "loop":
            self.refuse_reduction()
        return True

    def _require_no_rounded_size(self) -> None:
        for scaling in loss_counts.chain_below(self.result):
            if scaling.dtype.itemsize < 4 and self._quotient(scaling, self.missing_power) == 1:
                scaling.refuse(
                    "scales each value by the batch's size in 16 bits, whose rounding depends on that size",
                    "End with mean() or sum() in its place",
                )

    def _count(self) -> float:
        """Return how many values the term counts in the whole batch."""
        if self._reduction == "loop":
            return 1
        return float(loss_counts.counted(self.result, loss_counts.values_of(self.result), self.owned).sum())

    def _require_all_examples(self) -> None:
        if len(self.owned.owners.unique()) < self.owned.call.examples:
            self.result.refuse("averages a part of the batch that was taken by position")

    def _require_no_count(self, division: Result) -> None:
        """Under "sum" a tensor that divides the loss must be a constant."""
        if self._could_count(division) and math.isclose(_total(division), self._count(), rel_tol=1e-3):
            self.refuse_reduction()

    def _require_no_share(self, division: Result) -> None:
        """Refuse ``(losses * weights).mean() / weights.mean()``. Any other tensor is taken for a constant."""
        (values,) = self.result.sources
        for weights, tolerance in ((loss_counts.mask_of(values), 1e-2), (values.factor(), 1e-5)):
            if not isinstance(weights, Tensor) or weights.dim() != len(values.shape):
                continue
            if self.owned.axis is None or weights.shape[self.owned.axis : self.owned.axis + 1] in ((), (1,)):
                continue  # All examples have the same.
            share = float(weights.float().mean())
            if share != 1 and math.isclose(_total(division), share, rel_tol=tolerance):
                division.refuse(
                    "is by the share of the batch's values that a mask keeps, or by their mean weight",
                    "Write (losses * mask).sum() / mask.sum(), or leave the division out",
                )

    def _weights(self, values: loss_counts.Values) -> Tensor:
        """Return the gradient of the reduction's result, with the axes that it dropped put back."""
        exact = torch.float32 if self._gradient.is_mps else torch.float64
        weights = self._gradient.to(exact)
        for result, position in self.path:
            source = result.inputs[position]
            assert source is not None
            if result is not self._division or not self.is_mean:
                weights = _through(result, position, weights)
            weights = weights.reshape(source.shape).to(source.device)
        reduced = self.result.axes(len(values.shape))
        return weights.reshape([1 if axis in reduced else length for axis, length in enumerate(values.shape)])

    def _own_divisors(self, values: loss_counts.Values) -> Tensor:
        """Return, for each value, what its example divides it by in place of the batch's total."""
        axes = self.result.axes(len(values.shape))
        class_weights = loss_counts.class_weights_of(self.result)
        counted = loss_counts.counted(self.result, values, self.owned)
        if self._division is not None:
            if math.prod(self._division.saved("other").shape) == 1:
                axes = list(range(len(values.shape)))
            if class_weights is None:
                self._check_discarded_divisor(self._division, counted)
        counts = loss_counts.own_counts(counted, axes, self.owned)
        return counts if class_weights is None else counts * loss_counts.typical_weight(class_weights)

    def _check_discarded_divisor(self, division: Result, counted: Tensor) -> None:
        """Say so if a sum's divisor is not the count that the repair takes it for."""
        slack = division.saved("other").numel()  # For a divisor that was kept from being zero.
        if math.isclose(_total(division), float(counted.sum()), rel_tol=0.02, abs_tol=1.001 * slack):
            return
        if self.owned.call.examples > 1 and any(self._quotient(step.result, -1) for step in self.path):
            division.refuse(
                "divides a sum over the batch both by a tensor and by the batch's size",
                "Divide by len(batch) first, or give the constant as a Python number",
            )
        warn(
            "the loss divides a sum over the batch by a tensor that is not the number of its values. That "
            "could depend on other examples, so each example's sum is divided by its own number of values "
            "instead, which changes the loss's scale. Give a constant divisor as a Python number"
        )


def repairs_of(terms: list[Term], has_16_bits: bool) -> list[Repair]:
    """Return the repairs that a loss needs. A reduction that enters it twice is repaired in both places."""
    coupled = {term.result for term in terms if term.needs_repair(has_16_bits)}
    return [term.repair() for term in terms if term.result in coupled]


def _through(result: Result, position: int, weights: Tensor) -> Tensor:
    """Carry a gradient through a linear operation, and keep its precision."""
    if result.operation in COPIES or result.undoes_a_root or (result.operation == "add" and position == 0):
        return weights
    if result.operation == "dot":
        return weights * result.other_vector()
    if result.operation == "copy_slices":
        weights = weights.to(result.dtype)
    gradient = result.input_gradients(weights)[position]
    assert gradient is not None
    return gradient


def _number(factor: Tensor | float) -> float:
    return factor.item() if isinstance(factor, Tensor) else factor


def _is_zero(factor: Tensor | float | None) -> bool:
    return isinstance(factor, float) and factor == 0


def _total(division: Result) -> float:
    return float(division.saved("other").detach().sum(dtype=torch.float32))


def _all_below(result: Result) -> list[Result]:
    found = dict.fromkeys(result.sources)
    waiting = list(found)
    while waiting:
        new = [source for source in waiting.pop().sources if source not in found]
        found.update(dict.fromkeys(new))
        waiting += new
    return list(found)
