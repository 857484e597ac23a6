"""Telling a loop of means over single examples, which needs no repair, from a mean over the batch."""

from dpsgd.opacus.loss_counts import chain_below
from dpsgd.opacus.loss_graph import Result
from dpsgd.opacus.loss_terms import Term


def turns_of_a_loop(terms: list[Term]) -> list[Term]:
    """Return the means that seem to be a loop's, such as ``losses[image == i].mean()`` for each ``i``.

    A loop that picks by ``out[i]`` or ``out[i : i + 1]`` is plain from the graph, and is not here.
    """
    means = [term for term in terms if term.is_mean]
    if all(term.owned.call.examples == 1 for term in terms):
        return [term for term in means if _is_the_only_turn(term)]
    turns = [term for term in means if _has_one_chosen_owner(term) and _is_one_of_the_batch(term)]
    return turns if len({int(term.owned.owners[0]) for term in turns}) > 1 else []


def place_in_a_loop(term: Term) -> tuple[int, int] | None:
    """Return a place that all the turns of a loop share, in a batch of any size. Other terms have none.

    A loop's graph grows with the batch, so a place in the graph would never be met at two sizes.
    """
    if not term.is_in_a_loop:
        return None
    return hash(tuple(result.operation for result in term.scalings(below=True))), -1


def _has_one_chosen_owner(term: Term) -> bool:
    return term.owned.chosen_by == "value" and len(term.owned.owners.unique()) == 1


def _is_one_of_the_batch(term: Term) -> bool:
    """Return whether a term is added to others, and under "mean" is averaged with one for each example."""
    call = term.owned.call
    steps = [step.result for step in term.path]
    if call.loss_reduction == "sum":
        return any(step.operation in ("add", "stack", "cat") for step in steps)
    has_mean = any(step.operation == "mean" and step.sources[0].shape == (call.examples,) for step in steps)
    return has_mean or any(
        quotient == 1 for _, quotient in term.multiples_of_the_batch_size(powers=(-1,), below=False)
    )


def _is_the_only_turn(term: Term) -> bool:
    """Return whether a mean in a batch of one is of ``out[i : i + 1, :]`` or ``out[[i]]``, as in a loop."""
    joins_others = any(len(step.result.sources) > 1 for step in term.path)
    if term.owned.call.loss_reduction == "sum" and joins_others:
        return False
    return any(map(_takes_the_only_row, chain_below(term.result))) and _is_one_of_the_batch(term)


def _takes_the_only_row(result: Result) -> bool:
    if result.operation != "index":
        return result.operation == "alias"  # Torch's record of a slice that leaves nothing out.
    rows, *others = result.saved("indices")
    return not others and rows.shape == (1,) and rows.dtype.itemsize > 1  # A mask has one byte a value.
