"""Reading a loss's autograd graph, to prove that it keeps the examples apart until it adds them up."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpsgd import torch_internals
from dpsgd.opacus.loss_graph import COPIES, NORMS, RESHAPES, Edge, Result, is_elementwise
from dpsgd.opacus.loss_history import LossHistory, Place
from dpsgd.opacus.loss_loops import place_in_a_loop, turns_of_a_loop
from dpsgd.opacus.loss_owners import MIXES, ModelCall, Ownership, follow
from dpsgd.opacus.loss_probe import UntriedBackward, guesses, keeps_examples_apart
from dpsgd.opacus.loss_terms import Step, Term
from dpsgd.opacus.padded_means import require_no_mean_over_padding

# What may be done with sums over the batch, besides scaling them by constants.
_LINEAR = (
    RESHAPES
    | COPIES
    | {"add", "sub", "rsub", "neg", "sum", "mean", "stack", "cat", "select", "slice", "unbind"}
    | {"permute", "transpose", "t", "as_strided", "copy_slices"}
)
_PRODUCTS = ("mm", "addmm", "bmm", "cdist", "euclidean_dist")
_ENOUGH_EXAMPLES = 4  # A trial on fewer is repeated at the next step.

_KEEPS_APART = "it keeps the examples apart, and any total that it takes is what loss_reduction names"


class LossReader:
    """Splits each step's loss into terms, and remembers what need not be tried again.

    Privacy:
        Every tensor between the outputs and the loss is found to be of one of two kinds. In an owned tensor,
        each value was computed from one example's outputs. A pooled tensor is a sum or mean of owned values
        over the batch, or a linear function of such tensors. So the loss is a weighted sum of values that
        each depend on one example, and only the weights can still depend on the batch. :class:`Term` sees to
        those. Anything else is refused, except code that cannot be read, which gets a warning.

        The graph shows only what has a gradient. Whatever else the loss uses is taken to be a constant, or to
        belong to the example whose values it meets.
    """

    def __init__(self) -> None:
        self._tried_axes: dict[Place, int | None] = {}  # Of results whose operation has passed its trial.
        self._history = LossHistory()

    def terms(
        self,
        graph: dict[Edge, Result],
        roots: Sequence[tuple[Edge, Tensor]],
        call_of: Callable[[Any], ModelCall | None],
    ) -> tuple[list[Term], bool]:
        """Return the terms of a loss, and whether it has other parts that could not be read.

        Args:
            graph: What ``read_graph`` returned.
            roots: Where ``backward()`` starts, each place with its gradient.
            call_of: Returns the call whose outputs a node made, if any.

        Raises:
            CoupledLoss: If the loss is not a weighted sum of each example's own values.
        """
        signature = hash(tuple(result.operation for result in graph.values()))
        owned: dict[Result, Ownership] = {}
        summands: dict[Result, Ownership] = {}  # For each reduction over the batch, that of what it reduces.
        unread: set[Result] = set()
        for number, result in enumerate(graph.values()):
            place = (signature, number)
            call = call_of(result.node)
            sources = [owned.get(source) for source in result.sources]
            known = [ownership for ownership in sources if ownership is not None]
            if call is not None:
                owned[result] = Ownership(call, 0, torch.arange(call.examples, device="cpu"))
            elif _is_an_unreadable_total(result, sources):
                self._history.doubt(
                    result, "works on the whole batch in a way that cannot be read", _KEEPS_APART
                )
                unread.add(result)
            elif len(known) < len(sources) or _adds_two_examples(result, known):
                _require_linear(result, known)
                self._check_write(result)
            elif (ownership := _reduced_over_the_batch(result, known)) is not None:
                summands[result] = ownership
                self._check_pairs(result, ownership, place)
            else:
                owned[result] = self._ownership(result, known, place)
                self._check_pairs(result, owned[result], place)

        require_no_mean_over_padding(list(graph.values()), owned)
        terms = []
        for edge, gradient in roots:
            if edge in graph:
                terms += _terms_below(graph[edge], gradient, owned, summands, unread)
        self._check_positions(terms)
        self._find_a_loop_of_masks(terms)
        alike: dict[Place, list[Term]] = {}
        for number, term in enumerate(terms):
            alike.setdefault(place_in_a_loop(term) or (signature, number), []).append(term)
        for place, group in alike.items():
            self._history.check_scale(group, place)
        self._history.factors.check(terms)
        return terms, bool(unread)

    def _ownership(self, result: Result, owned: list[Ownership], place: Place) -> Ownership:
        """Return whose values a result holds, by its operation's rule or else by a trial."""
        if result.operation == "copy_slices" and result.inputs[0] is None:  # Such as losses[i] = loss.
            ownership = self._try(result, owned, place) or follow(result, owned)
        else:
            ownership = follow(result, owned) or self._try(result, owned, place)
        return ownership or result.refuse(MIXES)

    def _try(self, result: Result, owned: list[Ownership], place: Place) -> Ownership | None:
        """Return the first ownership that the shapes allow and that a trial does not refute."""
        examples = owned[0].call.examples
        if place in self._tried_axes:
            for guess in guesses(result, owned):
                if guess.axis == self._tried_axes[place]:
                    return guess
        for guess in guesses(result, owned):
            try:
                verdict = keeps_examples_apart(result, guess, owned)
            except UntriedBackward:
                self._history.doubt(result, "has a backward pass that cannot be tried alone", _KEEPS_APART)
                return guess
            if verdict and examples >= _ENOUGH_EXAMPLES:
                self._tried_axes[place] = guess.axis
            if verdict is not False:
                return guess
        return None

    def _check_pairs(self, result: Result, owned: Ownership, place: Place) -> None:
        """Look for a table of each example's output against as many constants, such as the targets."""
        if owned.axis is None or not self._history.may_be_pairwise(place):
            return
        shape = result.sources[0].shape if result.is_fused_loss else result.shape
        is_product = result.operation in _PRODUCTS and not _multiplies_by_a_parameter(result)
        if is_product or _is_widened_by_a_constant(result, shape):
            self._history.check_pairs(result, shape, owned.call.examples, place)

    def _check_write(self, result: Result) -> None:
        """Warn of a write to a view that does more than assign or add. The graph does not name it."""
        if result.operation != "copy_slices":
            return
        ones = torch.ones(result.shape, dtype=result.dtype, device=result.device)
        slopes = [slope for slope in result.input_gradients(ones) if slope is not None]
        if not all(slope.abs().equal(slope.abs().sign()) for slope in slopes):
            self._history.doubt(
                result,
                "changes a view of a sum or mean over the batch in place",
                "that scales it by a constant",
            )

    def _find_a_loop_of_masks(self, terms: list[Term]) -> None:
        """Keep the repair away from a loop that takes each example's values by a mask or a list."""
        turns = turns_of_a_loop(terms)
        if len(turns) > 1:
            self._history.doubt(
                turns[0].result, "seems to be in a loop over the examples", "no turn ever takes two examples"
            )
        for term in turns:
            term.take_for_a_turn_of_a_loop()

    def _check_positions(self, terms: list[Term]) -> None:
        """Refuse a loss that takes some examples by their place in the batch, which other rows decide."""
        taken: dict[ModelCall, set[int]] = {}
        by_position = [term for term in terms if term.owned.chosen_by == "position"]
        for term in by_position:
            taken.setdefault(term.owned.call, set()).update(term.owned.owners.tolist())
        for term in by_position:
            if len(taken[term.owned.call]) == term.owned.call.examples:
                continue
            if term.owned.axis is not None and term.result.sources[0].operation != "stack":
                term.result.refuse(
                    "takes only some of the examples, by their place in the batch",
                    "Take them all, and to leave one out give its loss a weight of 0",
                )
            self._history.doubt(
                term.result,
                "is in a loop that skips some examples",
                "each is skipped for its own values alone",
            )


def _multiplies_by_a_parameter(product: Result) -> bool:
    """Return whether a product is a frozen layer's, whose width has nothing to do with the batch."""
    matrix = product.saved("mat2") if product.inputs[-1] is None else None
    return matrix is not None and isinstance(torch_internals.base_of(matrix), nn.Parameter)


def _is_an_unreadable_total(result: Result, sources: list[Ownership | None]) -> bool:
    """Return whether custom code or a matrix product makes one number of a batch, or custom code uses one."""
    if not result.is_opaque and result.operation not in ("mm", "bmm", "mv"):
        return False
    owned = [ownership for ownership in sources if ownership is not None]
    if len(owned) < len(sources):
        return result.is_opaque
    batches = [ownership for ownership in owned if ownership.axis is not None]
    if any(batch.call.examples > 1 for batch in batches):
        return math.prod(result.shape) == 1
    return bool(batches) and not result.shape and any(source.shape for source in result.sources)


def _is_widened_by_a_constant(result: Result, shape: tuple[int, ...]) -> bool:
    """Return whether an operation broadcasts all that it has of the outputs to a larger shape."""
    if result.operation == "expand":  # What uses it is judged in its place.
        return False
    if not (is_elementwise(result.operation) or result.is_fused_loss):
        return False
    originals = (source.sources[0] if source.operation == "expand" else source for source in result.sources)
    return all(math.prod(original.shape) < math.prod(shape) for original in originals)


def _adds_two_examples(result: Result, owned: list[Ownership]) -> bool:
    """Return whether this is a step of a sum that a Python loop takes over the examples."""
    if result.operation not in ("add", "sub", "copy_slices") or len(owned) != 2:
        return False
    if any(other.axis is not None for other in owned):
        return False
    first, second = owned
    return first.call is not second.call or not first.owners.equal(second.owners)


def _require_linear(result: Result, owned: list[Ownership]) -> None:
    """Refuse to do anything with a sum over the batch but to scale it, and to add it to others."""
    is_broadcast = is_elementwise(result.operation) and any(
        math.prod(source.shape) != math.prod(result.shape) for source in result.sources
    )
    if is_broadcast or any(other.axis is not None for other in owned):
        result.refuse("hands a sum or mean over the batch back to the examples")
    is_weighted_sum = result.operation == "dot" and len(result.sources) == 1
    is_linear = result.operation in _LINEAR or is_weighted_sum or result.factor() is not None
    if not is_linear and not result.undoes_a_root:
        result.refuse("is a nonlinear function of a sum or mean over the batch")


def _reduced_over_the_batch(result: Result, owned: list[Ownership]) -> Ownership | None:
    """Return the ownership of the values that an operation sums or averages over the batch, if it does."""
    if result.reduction == "none":
        return None
    summands = follow(result, owned) if result.is_fused_loss or result.operation == "dot" else owned[0]
    if summands is None or summands.axis is None:
        return None
    dimensions = max(len(result.sources[0].shape), 1)
    return summands if summands.axis in result.axes(dimensions) else None


def _terms_below(
    root: Result,
    gradient: Tensor,
    owned: dict[Result, Ownership],
    summands: dict[Result, Ownership],
    unread: set[Result],
) -> list[Term]:
    """Return a term for each way down from a root to values that examples own."""
    terms = []
    stack: list[tuple[Result, tuple[Step, ...]]] = [(root, ())]
    while stack:
        result, path = stack.pop()
        if result in summands:
            is_root = result.operation in NORMS and result.order != 1
            if is_root and not (path and path[-1].result.undoes_a_root):
                result.refuse("runs over the examples")
            terms.append(Term(result, summands[result], gradient, path, result.reduction))
        elif result in owned:
            terms.append(Term(result, owned[result], gradient, path, "none" if result is root else "loop"))
        elif result not in unread:
            for position, source in enumerate(result.inputs):
                if source is not None:
                    stack.append((source, (*path, Step(result, position))))
    return terms
