"""Finding a Python number that follows the batch's size in a loss that is declared to be a plain sum.

Such a number lets one example change the weight of all the others. It may be anywhere in the graph, and may
hold a constant too, as ``beta / len(batch)`` does, so only several sizes of batch show it.
"""

import math
from collections import Counter
from collections.abc import Iterator

from dpsgd.opacus.loss_graph import Result
from dpsgd.opacus.loss_terms import Term

_ENOUGH_SIZES = 3  # At two sizes, a schedule can keep step with them by chance.
_TOLERANCE = 1e-6  # Wide enough for len(batch) + 1e-8.


class BatchSizeFactors:
    """Remembers each of a loss's numbers times the batch's size, and over it.

    Privacy:
        This can only stop the run.
    """

    def __init__(self) -> None:
        # By the loss's scalings, the place among them and the power: a product, and the sizes that gave it.
        self._products: dict[tuple[int, int, int], tuple[float, set[int]]] = {}

    def check(self, terms: list[Term]) -> None:
        """Refuse a number whose product with the batch's size, or quotient by it, stays the same."""
        scalings = _scalings([term for term in terms if _is_a_plain_sum(term)])
        signature = hash(tuple(scaling.operation for scaling in scalings))
        for place, (scaling, examples) in enumerate(scalings.items()):
            number = scaling.factor()
            if not isinstance(number, float) or number == 0 or examples == 0:
                continue
            for power in (1, -1):
                product = number * examples**power
                earlier, sizes = self._products.get((signature, place, power), (product, set()))
                if not math.isclose(product, earlier, rel_tol=_TOLERANCE):
                    sizes = set()
                sizes.add(examples)
                self._products[signature, place, power] = (product, sizes)
                if len(sizes) >= _ENOUGH_SIZES:
                    scaling.refuse(
                        "is by a number that follows the batch's size, which loss_reduction='sum' does not "
                        "undo",
                        "Remove that factor, or declare the reduction that the loss really is",
                    )


def _is_a_plain_sum(term: Term) -> bool:
    call = term.owned.call
    return call.loss_reduction == "sum" and call.expected_examples is not None and term.missing_power == 0


def _scalings(terms: list[Term]) -> dict[Result, int]:
    """Return each product or quotient that acts on several examples, with the size of their batch.

    A number in one turn of a loop, such as a length, is that example's own.
    """
    uses = Counter(step.result for term in terms for step in term.path)
    scalings = {}
    for term in terms:
        results = [step.result for step in term.path]
        if term.is_in_a_loop:
            results = [result for result in results if uses[result] > 1]
        else:
            results += _down_to_the_turns(term.result)
        for result in results:
            if result.operation in ("mul", "div"):
                scalings[result] = term.owned.call.examples
    return scalings


def _down_to_the_turns(top: Result) -> Iterator[Result]:
    """Yield ``top`` and all that it comes from, but for what a loop has made and then joined."""
    seen = {top}
    pending = [top]
    while pending:
        result = pending.pop()
        yield result
        if result.operation not in ("stack", "cat", "copy_slices"):
            unseen = [source for source in dict.fromkeys(result.sources) if source not in seen]
            seen.update(unseen)
            pending += unseen
