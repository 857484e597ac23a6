"""From what a config declares, and private statistics for the rest, to a table's schema."""

import math
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hushgrad.config.schema import DataSourceConfig
from hushgrad.config.values import DeclaredColumn
from hushgrad.data.holdout import HoldoutSplit
from hushgrad.data.id_columns import are_ids, names_codes
from hushgrad.data.parsed_cells import Cells
from hushgrad.errors import UserError, listed, setting
from hushgrad.files.cell_arrays import Forms
from hushgrad.files.cells import TEXT, Form, canonical_name
from hushgrad.preprocessing import class_names
from hushgrad.preprocessing.class_names import Classes, common_labels, count_names, spell_classes
from hushgrad.preprocessing.private_statistics import DIFFERENT, PrivateStatistics, Statistic
from hushgrad.tables.category_counts import CategoryCounts
from hushgrad.tables.ranges import ColumnRange, Floats, refine_ranges, rough_ranges
from hushgrad.tables.reader import Table
from hushgrad.tables.reading import Reading
from hushgrad.tables.schema import MAX_INPUTS, Category, Number, Schema
from hushgrad.tables.target import TargetSizes

# A table with more cells than this is learnt from a sample of its units, to bound memory.
_SAMPLE_CELLS = 20_000_000
_FEWEST_SAMPLED_UNITS = 20_000

_MOST_CATEGORIES = 1000

# Whole numbers are the codes of classes if this many of them cover this share of the target.
_MOST_CODES = 12
_CODES_SHARE = 0.75

# A value is clamped at this many spreads from its column's centre.
_INPUT_SPREADS = 6
_TARGET_SPREADS = 100

_UNDECLARED = ""  # The type of a column that the config does not describe.
_TARGET_TYPE_OF_TASK = {"auto": _UNDECLARED, "classification": "category", "regression": "number"}


class SchemaInference:
    """Learns what the config does not declare of one table's schema.

    Args:
        table: The rows.
        data: The config's declarations.
        task: auto, classification or regression.
        public: Whether the table needs no protection, so that even its ids may be published.

    Attributes:
        statistics: Those that :meth:`learn` may ask for.
        target_has_tail: Whether :meth:`learn` found a quantity with a long tail, or with many zeros.

    Privacy:
        The statistics follow from the config and the header. Rows reach the schema only as counts that
        ``PrivateStatistics`` has noised, to which each unit brings one row.
    """

    def __init__(self, table: Table, data: DataSourceConfig, task: str, *, public: bool = False) -> None:
        self._table = table
        # With data.unit, a value is named only if many people have it.
        self._may_publish_ids = data.unit is None and not public
        self._target = data.target or ""
        declarations = {canonical_name(column.name): column for column in data.columns}
        # Every input, and then the target.
        self._declared = {
            name: declarations.get(canonical_name(name), DeclaredColumn(name, _UNDECLARED))
            for name in (*table.names, self._target)
        }
        self._declared[self._target] = _declared_target(self._declared[self._target], data, task)
        self._may_need_range = [
            name
            for name, declared in self._declared.items()
            if declared.type != "category" and declared.lower is None
        ]
        self._named_as_codes = {
            name for name in table.names if self._declared[name].type == _UNDECLARED and names_codes(name)
        }
        self._reading = Reading.of(data)
        self.statistics = self._needed_statistics()
        self.target_has_tail = False

    def _needed_statistics(self) -> set[Statistic]:
        may_need_names = {
            name
            for name, declared in self._declared.items()
            if declared.type != "number" and declared.categories is None
        }
        needed: set[Statistic] = set()
        if self._may_need_range:
            needed.update((Statistic.TYPES, Statistic.RANGES, Statistic.SCALES))
        if self._target in self._may_need_range:
            needed.add(Statistic.TARGET)
        if self._target in may_need_names:
            needed.update(class_names.STATISTICS)
        if may_need_names - {self._target}:
            needed.add(Statistic.CATEGORIES)
        return needed

    def learn(self, statistics: PrivateStatistics, units: HoldoutSplit, count: int) -> Schema:
        """Return the schema.

        Args:
            statistics: What noises and charges each count.
            units: The table's units, of which only those for training are read.
            count: The public number of training units.

        Raises:
            UserError: If no column is usable, or the columns make too many inputs.
        """
        reading = Reading.first() if statistics.is_first_release else self._reading
        if reading.version > 1:
            self._table.require_clear_dates(
                name for name in self._declared if name not in self._named_as_codes
            )
        sample_size = max(_SAMPLE_CELLS / len(self._declared), _FEWEST_SAMPLED_UNITS)
        sample_rate = min(sample_size / count, 1.0)
        expected_rows = count * sample_rate
        self._is_sampled = units.one_row_each(sample_rate, statistics.rng)

        # In the order of Statistic, which is the order in which they must be asked.
        numbers, forms = self._read_numbers()
        ranges = self._find_number_columns(statistics, numbers, forms, expected_rows)
        category_counts, label_counts = self._count_values(ranges)
        common = common_labels(statistics, label_counts) if Statistic.CLASSES in self.statistics else {}
        categories = self._category_columns(statistics, category_counts, expected_rows)
        sizes = None
        if self._target in ranges and not statistics.is_first_release:
            sizes = TargetSizes(statistics, numbers[self._target], expected_rows)
        classes = self._classes(statistics, common, ranges.get(self._target), label_counts, sizes)
        if classes is not None:
            ranges.pop(self._target, None)
        ranges = _refined(statistics, numbers, ranges, expected_rows)
        columns = self._number_columns(ranges)
        if classes is None and sizes and (tailed := sizes.with_tail(columns[self._target], _TARGET_SPREADS)):
            columns[self._target] = tailed
            self.target_has_tail = True
        return replace(self._schema({**categories, **columns}, classes), reading=reading)

    def _sampled_cells(self, names: Sequence[str]) -> Iterator[list[Cells]]:
        """Yield the sampled rows' cells for ``names``, and then for any target, a chunk at a time."""
        start = 0
        for chunk in self._table.columns(names, with_target=True):
            stop = start + len(chunk.lines)
            yield [cells.select(self._is_sampled[start:stop]) for cells in chunk.columns()]
            start = stop

    def _read_numbers(self) -> tuple[dict[str, Floats], dict[str, Forms]]:
        """Return the sampled numbers of each column that may need a range, and how each is spelt."""
        rows = int(self._is_sampled.sum())
        numbers = {name: np.empty(rows) for name in self._may_need_range}
        forms = {name: np.empty(rows, np.uint8) for name in self._may_need_range}
        if not numbers:
            return numbers, forms
        start = 0
        for columns in self._sampled_cells([name for name in numbers if name != self._target]):
            stop = start + len(columns[0].codes)
            # The target is last in the cells, and also in the names if it is among them.
            for name, cells in zip(numbers, columns, strict=False):
                numbers[name][start:stop] = cells.numbers()
                forms[name][start:stop] = cells.forms()
            start = stop
        return numbers, forms

    def _find_number_columns(
        self,
        statistics: PrivateStatistics,
        numbers: dict[str, Floats],
        forms: dict[str, Forms],
        expected_rows: float,
    ) -> dict[str, ColumnRange]:
        """Return a rough range for each column that is declared a number, or holds more numbers than text."""
        if not numbers:
            return {}
        columns = []
        for name, values in numbers.items():
            # Here a censored number counts as text, so that a column of <65 and >=65 is two categories.
            censored = forms[name] == Form.CENSORED
            may_be_bands = self._declared[name].type == _UNDECLARED and censored.any()
            columns.append(np.where(censored, TEXT, values) if may_be_bands else values)
        are_dates = [np.isin(forms[name], (Form.BASIC_DATE, Form.FURTHER_DATE)) for name in numbers]
        ranges = dict(zip(numbers, rough_ranges(statistics, columns, are_dates, expected_rows), strict=True))

        def holds_quantities(name: str) -> bool:
            if self._declared[name].type == "number":
                return True
            if name in self._named_as_codes and not statistics.is_first_release:
                return False
            return ranges[name].numbers > ranges[name].texts

        return {name: ranges[name] for name in ranges if holds_quantities(name)}

    def _count_values(
        self, number_columns: Collection[str]
    ) -> tuple[dict[str, CategoryCounts], Counter[str]]:
        """Count the values of each input whose categories must be learnt, and the labels, with no noise."""
        category_counts: dict[str, CategoryCounts] = {}
        for name in self._table.names:
            declared = self._declared[name]
            if declared.type != "number" and name not in number_columns and not declared.categories:
                category_counts[name] = CategoryCounts()
        label_counts: Counter[str] = Counter()
        if not category_counts and self._table.target is None:
            return category_counts, label_counts
        for columns in self._sampled_cells(list(category_counts)):
            if self._table.target is not None:
                label_counts.update(columns.pop().counts())
            for counts, cells in zip(category_counts.values(), columns, strict=True):
                counts.add(cells)
        return category_counts, label_counts

    def _category_columns(
        self, statistics: PrivateStatistics, category_counts: dict[str, CategoryCounts], expected_rows: float
    ) -> dict[str, Category]:
        """Return the inputs whose categories are declared, and those whose categories are learnt.

        Privacy:
            Each column's number of different values is selected as one more value, at no further cost. A row
            with a new value adds 1 to that number, and its value, which no other row has, is not counted. Any
            other row adds 1 to its own value alone. So a unit still adds to one count of each column.
        """
        columns = {}
        for name in self._table.names:
            if declared_categories := self._declared[name].categories:
                columns[name] = Category(name, declared_categories)
        if category_counts:
            exact = [counts.repeated_and_different() for counts in category_counts.values()]
            noised = statistics.names(Statistic.CATEGORIES, exact)
            for name, counts in zip(category_counts, noised, strict=True):
                different = counts.pop(DIFFERENT, None)
                if self._is_left_out_as_ids(name, counts, different, expected_rows):
                    continue
                commonest = sorted(counts, key=counts.__getitem__, reverse=True)[:_MOST_CATEGORIES]
                columns[name] = Category(name, tuple(sorted(commonest)))
        return columns

    def _is_left_out_as_ids(
        self, name: str, named: dict[str, float], different: float | None, expected_rows: float
    ) -> bool:
        """Decide from noised counts whether an undeclared column's ``named`` values are ids, and say so."""
        if different is None:  # The stored answer is an older release's, whose model has the column.
            return False
        if not (named and self._may_publish_ids and self._declared[name].type == _UNDECLARED):
            return False
        if not are_ids(name, named, different=different, rows=expected_rows):
            return False
        warnings.warn(
            f"{name!r} looks like ids, so none of its values is published; set "
            f"{setting('data.unit', name)}, or if they are not people's, "
            "declare it a category in data.columns",
            stacklevel=1,
        )
        return True

    def _classes(
        self,
        statistics: PrivateStatistics,
        common: dict[str, float],
        target_range: ColumnRange | None,
        label_counts: Counter[str],
        sizes: TargetSizes | None,
    ) -> Classes | None:
        """Return the classes, or None if the target is a quantity. ``common`` has the noised counts."""
        declared = self._declared[self._target]
        if declared.categories:
            return Classes(declared.categories)
        if declared.type == "number":
            return None
        if target_range is not None:
            has_codes = _are_codes(common) and sum(common.values()) > _CODES_SHARE * target_range.numbers
            if has_codes and sizes and sizes.is_zero_or_an_amount(common):
                has_codes = False
            self._warn_of_a_doubtful_target(has_codes, common, label_counts)
            if not has_codes:
                return None
        return spell_classes(statistics, common, label_counts)

    def _warn_of_a_doubtful_target(
        self, taken_as_classes: bool, common: dict[str, float], label_counts: Counter[str]
    ) -> None:
        """Warn if the target's numbers could be read the other way. The unnoised counts decide only this."""
        if taken_as_classes:
            doubtful = len(common) != 2
            reading = "classes"
            fix = "data.task=regression"
        else:
            doubtful = _are_codes(count_names(label_counts))
            reading = "a quantity"
            fix = "data.classes"
        if doubtful:
            warnings.warn(
                f"{self._target!r} holds a few whole numbers, which were taken as {reading}; if that is "
                f"wrong, set {fix}",
                stacklevel=1,
            )

    def _number_columns(self, ranges: dict[str, ColumnRange]) -> dict[str, Number]:
        """Return the columns whose ranges were learnt, and those whose bounds are declared."""
        columns = {}
        for name, declared in self._declared.items():
            if name in ranges:
                spreads = _TARGET_SPREADS if name == self._target else _INPUT_SPREADS
                learnt = _learnt_number(name, ranges[name], spreads)
                columns[name] = replace(learnt, is_date=True) if declared.is_date else learnt
            elif declared.lower is not None and declared.upper is not None:
                columns[name] = Number.between(name, declared.lower, declared.upper, is_date=declared.is_date)
        return columns

    def _schema(self, columns: dict[str, Number | Category], classes: Classes | None) -> Schema:
        """Assemble the schema, without the columns in which no category could be named."""
        empty = [
            name for name, column in columns.items() if isinstance(column, Category) and not column.categories
        ]
        inputs = tuple(columns[name] for name in self._table.names if name in columns and name not in empty)
        if not inputs:
            raise UserError(
                "no column has numbers, or values common enough to be named at this budget; list their "
                "categories in data.columns"
            )
        if empty:
            warnings.warn(
                f"{listed(empty, 10)} left out, as no value there is common enough to be named; list the "
                "categories in data.columns, or the column in data.ignore",
                stacklevel=1,
            )
        target = columns[self._target] if classes is None else classes
        assert not isinstance(target, Category)
        schema = Schema(inputs, target)
        if schema.inputs > MAX_INPUTS:
            raise UserError(f"the columns make {schema.inputs} inputs, over {MAX_INPUTS}; add to data.ignore")
        return schema


def _declared_target(declared: DeclaredColumn, data: DataSourceConfig, task: str) -> DeclaredColumn:
    """Combine what the task, ``data.classes`` and the target's entry in ``data.columns`` say about it."""
    type_by_key = {
        "data.task": _TARGET_TYPE_OF_TASK[task],
        "data.classes": "category" if data.classes else _UNDECLARED,
        "data.columns": declared.type,
    }
    stated = {key: column_type for key, column_type in type_by_key.items() if column_type != _UNDECLARED}
    types = set(stated.values())
    if len(types) > 1:
        keys = " and ".join(stated)
        raise UserError(f"{keys} disagree on whether {data.target!r} holds classes; remove one")
    categories = data.classes or declared.categories
    if categories and len(categories) < 2:
        raise UserError(f"data.columns gives {data.target!r} one category; list two or more")
    return replace(declared, type=types.pop() if types else _UNDECLARED, categories=categories)


def _refined(
    statistics: PrivateStatistics,
    numbers: dict[str, Floats],
    ranges: dict[str, ColumnRange],
    expected_rows: float,
) -> dict[str, ColumnRange]:
    """Close in on each of the rough ``ranges``, by two more histograms."""
    if not ranges:
        return {}
    columns = [numbers[name] for name in ranges]
    refined = list(ranges.values())
    for statistic in (Statistic.RANGES, Statistic.SCALES):
        refined = refine_ranges(statistics, statistic, columns, refined, expected_rows)
    return dict(zip(ranges, refined, strict=True))


def _are_codes(labels: Collection[str]) -> bool:
    """Return whether ``labels`` are a few whole numbers."""
    return 0 < len(labels) <= _MOST_CODES and all(label.lstrip("-").isdigit() for label in labels)


def _learnt_number(name: str, column_range: ColumnRange, spreads: int) -> Number:
    """Round a column's figures to three digits of its spread, and clamp it ``spreads`` from its centre."""
    digits = 2 - math.floor(math.log10(column_range.spread))
    centre = round(column_range.centre, digits)
    scale = round(column_range.spread, digits)
    reach = scale * spreads
    lower, upper = round(centre - reach, digits), round(centre + reach, digits)
    return Number(name, lower, upper, centre, scale, is_date=column_range.is_date)
