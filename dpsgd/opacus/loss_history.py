"""What only several batches can show about a loss: whether its numbers and shapes follow their sizes."""

from collections import defaultdict

from dpsgd.opacus.loss_factors import BatchSizeFactors
from dpsgd.opacus.loss_graph import Result
from dpsgd.opacus.loss_terms import Term
from dpsgd.opacus.user_warnings import warn

Place = tuple[int, int]  # A hash of a graph's operations, and the number of one of its results or terms.

_ENOUGH_SIZES = 3  # At two sizes, a schedule over the batch's size can give one number by chance.


class LossHistory:
    """Compares each step's loss with the earlier ones, where one graph proves neither coupling nor its lack.

    Privacy:
        A comparison stops the run or warns. The one exception is :meth:`_divides_by_the_expected_size`.
    """

    def __init__(self) -> None:
        self.factors = BatchSizeFactors()
        self._has_warned = False
        self._not_pairwise: set[Place] = set()
        self._square_sizes: dict[Place, int] = {}
        self._latest_multiples: dict[Place, tuple[int, set[tuple[int, int]]]] = {}
        self._latest_constants: dict[Place, tuple[float, ...] | None] = {}
        self._sizes_with_those_constants: defaultdict[Place, set[int]] = defaultdict(set)
        self._has_fixed_divisor: dict[Place, bool] = {}

    def doubt(self, result: Result, finding: str, duty: str) -> None:
        """Warn, once in a run, that the user must answer for an operation."""
        if not self._has_warned:
            warn(f"the loss's {result.operation} {finding}. Epsilon holds only if {duty}")
            self._has_warned = True

    def may_be_pairwise(self, place: Place) -> bool:
        """Return whether every batch so far has given a result the shape of a table of pairs."""
        return place not in self._not_pairwise

    def check_pairs(self, result: Result, shape: tuple[int, ...], examples: int, place: Place) -> None:
        """Check a result that may be a table of each example's output against each example's target.

        Its two lengths may be equal by chance. One batch in which they differ settles that for good, and
        batches of two sizes in which they are equal stop the run.
        """
        if examples == 1:
            return
        if [length for length in shape if length != 1] != [examples, examples]:
            self._not_pairwise.add(place)
            return
        finding = f"has shape {shape}, and so seems to pair each of {examples} examples with them all"
        if result.is_fused_loss or self._square_sizes.setdefault(place, examples) != examples:
            result.refuse(finding, "Give the outputs and the targets the same shape")
        self.doubt(result, finding, "the second length is the batch's by chance")

    def check_scale(self, terms: list[Term], place: Place) -> None:
        """Check that constants make a term, or a loop's terms, the declared reduction, or repair it."""
        for term in terms:
            self._check_term(term, place)
        if terms[0].owned.call.expected_examples is not None and not terms[0].has_fixed_divisor:
            self._require_no_extra_size(terms, place)

    def _check_term(self, term: Term, place: Place) -> None:
        has_private_size = term.owned.call.expected_examples is not None
        if self._divides_by_the_expected_size(term, place):
            term.has_fixed_divisor = True
            return
        if term.has_unproven_scale():
            if has_private_size:
                self._require_changing_constants(term, place)
            self.doubt(
                term.result,
                f"is not seen to be the {term.owned.call.loss_reduction} that loss_reduction names",
                "its constants make it one, as in sum * (beta / len(batch)). If not, change loss_reduction",
            )
        elif term.divisor_taken_for_a_constant is not None:
            self.doubt(
                term.divisor_taken_for_a_constant,
                "divides a sum over the batch by a tensor, as well as by the batch's size",
                "that tensor does not depend on the batch",
            )

    def _divides_by_the_expected_size(self, term: Term, place: Place) -> bool:
        """Return whether a sum is divided by the loader's ``batch_size``, in place of the batch's own size.

        Privacy:
            The answer is a fact about the script, and the first batch shows it unless its size divides one of
            the term's divisors. Until then the term is taken to be a true mean. If a constant ever changes,
            it may hold the batch's size, so the term is left as it is from then on.
        """
        if self._has_fixed_divisor.get(place) is False:
            return False
        constants = term.constants() if term.divides_by(term.owned.call.expected_examples) else None
        if constants is None or self._latest_constants.setdefault(place, constants) != constants:
            self._has_fixed_divisor[place] = False
        elif term.lacks_the_batch_size():
            self._has_fixed_divisor[place] = True
        return self._has_fixed_divisor.get(place, False)

    def _require_changing_constants(self, term: Term, place: Place) -> None:
        """Refuse constants that should hold the batch's size, if they are the same at several sizes."""
        constants = term.constants()
        sizes = self._sizes_with_those_constants[place]
        if constants is None or constants != self._latest_constants.get(place):
            sizes.clear()
        self._latest_constants[place] = constants
        sizes.add(term.owned.call.examples)
        if len(sizes) >= _ENOUGH_SIZES:
            term.refuse_reduction()

    def _require_no_extra_size(self, terms: list[Term], place: Place) -> None:
        """Refuse a Python number that keeps step with the batch's size, unless it makes the declared mean."""
        term = terms[0]
        examples = term.owned.call.examples
        if examples == 1 or (term.is_in_a_loop and len(terms) < examples):
            return
        # A number that only some turns of a loop have is their own, such as a length.
        multiples = set.intersection(*(each.multiples_of_the_batch_size() for each in terms))
        needed = term.owned.call.loss_reduction == "mean" if term.is_in_a_loop else abs(term.missing_power)
        earlier_examples, earlier_multiples = self._latest_multiples.get(place, (examples, set()))
        self._latest_multiples[place] = (examples, multiples)
        if examples != earlier_examples and len(multiples & earlier_multiples) > needed:
            term.result.refuse(
                "is scaled by a number that follows the batch's size, which "
                f"loss_reduction={term.owned.call.loss_reduction!r} does not undo",
                "Remove that factor, or declare the reduction that the loss really is",
            )
