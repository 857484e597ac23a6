"""The names of the classes: declared, or learnt and charged."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from hushgrad.errors import UserError, listed
from hushgrad.files.cells import canonical_name, is_missing, normalise_spaces
from hushgrad.preprocessing.private_statistics import PrivateStatistics, Statistic

STATISTICS = (Statistic.CLASSES, Statistic.SPELLING)  # What learning the classes is charged for.
OTHER = "(other)"  # A class of this name takes every label that matches no other.
LONGEST_NAME = 200  # Of a class or a category that is learnt. Longer cells are prose.

# These stand in place of a class's index. Neither is trained on.
UNKNOWN = -1  # The label is none of the classes. In a test, the row counts as wrong.
MISSING = -2  # The row has no label, and is not tested.


class Classes:
    """The classes' names, in the order of a model's outputs. Labels match them by canonical name."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._index_by_key = {canonical_name(name): index for index, name in enumerate(self.names)}

    def __len__(self) -> int:
        return len(self.names)

    def indices(self, labels: Sequence[str], *, numbered: bool = False) -> NDArray[np.int64]:
        """Return the index of each label's class, or ``UNKNOWN`` or ``MISSING``.

        With ``numbered``, a label may also be an index from 0, unless a class's name is itself a number.
        """
        numbers = {}
        if numbered and not any(key.isdigit() for key in self._index_by_key):
            numbers = {str(index): index for index in range(len(self))}
        index_by_label = {}
        for label in set(labels):
            key = canonical_name(label)
            index_by_label[label] = numbers[key] if key in numbers else self._index_of(key)
        return np.array([index_by_label[label] for label in labels], np.int64)

    def _index_of(self, key: str) -> int:
        if key not in self._index_by_key and is_missing(key):  # NA is a label if it was declared as one.
            return MISSING
        # Some test files end each label with a full stop.
        for candidate in (key, key.rstrip("."), OTHER):
            if candidate in self._index_by_key:
                return self._index_by_key[candidate]
        return UNKNOWN

    def check(self, indices: NDArray[np.int64], where: object, fate: str) -> None:
        """Warn of labels that are none of the classes. The count is for the terminal, and is not noised.

        Args:
            indices: What :meth:`indices` returned.
            where: The labels' file.
            fate: What becomes of such rows, as in "count as wrong".

        Raises:
            UserError: If no label is among the classes.
        """
        if not (indices >= 0).any():
            raise UserError(
                f"no label in {where} is among the classes {listed(self.names, 10)}; check the labels, and "
                "list the right ones in data.classes"
            )
        unknown = int((indices == UNKNOWN).sum())
        if unknown:
            warnings.warn(
                f"{unknown} rows of {where} have a label outside the classes {listed(self.names, 10)}, and "
                f"{fate}; list every class in data.classes",
                stacklevel=1,
            )


def learn_classes(statistics: PrivateStatistics, labels: Iterable[str]) -> Classes:
    """Learn the classes from ``labels``, which has at most one for each unit, and charge ``STATISTICS``."""
    counts = Counter(labels)
    return spell_classes(statistics, common_labels(statistics, counts), counts)


def count_names(cells: Iterable[str] | Mapping[str, int]) -> Counter[str]:
    """Count cells by their canonical names, leaving out those that are missing or too long to be names."""
    counts: Counter[str] = Counter()
    for cell, count in Counter(cells).items():
        if is_missing(cell):
            continue
        key = canonical_name(cell)
        if len(key) <= LONGEST_NAME:
            counts[key] += count
    return counts


def common_labels(statistics: PrivateStatistics, labels: Mapping[str, int]) -> dict[str, float]:
    """Select the canonical names that enough units have, from the number of units with each label."""
    (common,) = statistics.names(Statistic.CLASSES, [count_names(labels)])
    return common


def spell_classes(statistics: PrivateStatistics, keys: Iterable[str], labels: Mapping[str, int]) -> Classes:
    """Return the classes for the ``keys`` that :func:`common_labels` gave, spelt as most of the data is.

    Privacy:
        A spelling is selected as a name is, since one row's own spelling would give that row away.

    Raises:
        UserError: If there are no ``keys``.
    """
    class_keys = set(keys)
    if not class_keys:
        raise none_common(statistics.threshold(Statistic.CLASSES))
    spelling_counts: Counter[str] = Counter()
    for label, count in labels.items():
        if canonical_name(label) in class_keys:
            spelling_counts[normalise_spaces(label)] += count
    (common_spellings,) = statistics.names(Statistic.SPELLING, [spelling_counts])

    name_by_key = _spell(class_keys, common_spellings)
    names = [name_by_key[key] for key in sorted(name_by_key, key=_class_order)]
    if len(names) == 1:
        warnings.warn(
            f"only {names[0]!r} is common enough to be named, so every other label counts as {OTHER}; list "
            "the classes in data.classes",
            stacklevel=1,
        )
        names.append(OTHER)
    return Classes(names)


def none_common(threshold: float) -> UserError:
    """Return the error for labels of which none reaches ``threshold``."""
    return UserError(
        f"no label is common enough to be named, which takes about {threshold:.0f} "
        "units at this budget; list the classes in data.classes, and check that the labels are classes"
    )


def _spell(keys: Iterable[str], common_spellings: Mapping[str, float]) -> dict[str, str]:
    """Give each key its commonest selected spelling. The rest are probably in the same letter case."""
    change_case = _letter_case_of(common_spellings)
    name_by_key = {}
    for key in keys:
        guess = change_case(key)
        name_by_key[key] = guess if canonical_name(guess) == key else key
    rarest_first = sorted(common_spellings, key=lambda spelling: common_spellings[spelling])
    for spelling in rarest_first:
        name_by_key[canonical_name(spelling)] = spelling
    return name_by_key


def _letter_case_of(spellings: Collection[str]) -> Callable[[str], str]:
    for change_case in (str.lower, str.capitalize, str.upper, str.title):
        if all(change_case(spelling) == spelling for spelling in spellings):
            return change_case
    return str.lower


def _class_order(key: str) -> tuple[int, str]:
    """Sort words alphabetically, and after them whole numbers by size."""
    digits = len(key) if key.isdigit() else 0
    return digits, key
