"""What a dry run shows of a table: how each column would be read, and a schema to edit.

Privacy:
    All that is shown is exact, and is marked as private. The schema that is written has the columns' names
    and types alone. It has no bound, category or class, since what a config declares is published.
"""

from pathlib import Path

import yaml

from hushgrad.config.loading import as_dict, default_of
from hushgrad.config.schema import Config, DataSourceConfig
from hushgrad.data.id_columns import likely_ids
from hushgrad.errors import listed
from hushgrad.files.cells import canonical_name
from hushgrad.preprocessing.class_names import Classes
from hushgrad.tables.reader import Table
from hushgrad.tables.schema import Category, Number, Schema
from hushgrad.tables.target_checks import missing_targets
from hushgrad.terminal import table as aligned

_MOST_NAMES = 3
_LONGEST_SHOWN = 16
_SCHEMA_HEADING = """\
# The types below were told from private rows, with no noise. Check each against what you know of the column.
# To declare more, put bounds such as 0..100 in place of number, or a list such as [a, b] for category.
# Whatever is declared is published. Take it from a form or a code book, and not from the rows.
# The other settings are those of the command and its preset.
"""


class Preview:
    """A training table, with the schema that a dry run has encoded it by."""

    def __init__(self, table: Table, schema: Schema, data: DataSourceConfig) -> None:
        self._table = table
        self._schema = schema
        self._data = data
        self._columns = {canonical_name(column.name): column for column in schema.columns}
        self._ignored = set(map(canonical_name, data.ignore))
        known = [data.target or "", data.unit or "", *(column.name for column in data.columns)]
        self._ids = likely_ids(table.records, known=known)

    def text(self) -> str:
        """Return a line for each column of the file, and a summary."""
        records = self._table.records
        rows: list[tuple[str, ...]] = [("Column", "Read as", "Missing", "Unread", "Clamped", "")]
        rows += [self._row(name) for name in records.header if name]
        all_rows = next(iter(self._table.tallies.values())).rows
        missing = missing_targets(self._table, self._data)
        no_target = f"{missing.rows} of {all_rows}"
        if missing.rows:
            no_target += f", which are not trained on; the first is {records.where(missing.first_line)}"
        summary = [("Likely ids", listed(self._ids, 10) or "none"), ("Rows with no target", no_target)]
        heading = (
            "PRIVATE: this is read from the rows with no noise, so neither share it nor declare from it."
        )
        return "\n".join([heading, aligned(rows), aligned(summary)])

    def write_schema(self, path: Path, config: Config) -> None:
        """Write a config with the settings of ``config``, the type of each input, and the others ignored."""
        settings: dict[str, dict[str, object]] = {}
        for key, value in as_dict(config).items():
            section, _, field = key.partition(".")
            default = default_of(key)
            if field and value != (None if default == () else default):  # The seed has no section.
                settings.setdefault(section, {})[field] = value

        data = self._data
        declared = {canonical_name(column.name) for column in data.columns}
        columns = as_dict(config)["data.columns"] or {}
        ignore = list(data.ignore)
        for name in self._table.names:
            column = self._columns.get(canonical_name(name))
            if canonical_name(name) in declared:
                continue
            if column is None or name in self._ids:
                ignore.append(name)
            else:
                columns[name] = _type_of(column)
        task = "classification" if isinstance(self._schema.target, Classes) else "regression"
        settings["data"] |= {"task": task, "ignore": ignore, "columns": columns}
        text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
        path.write_text(_SCHEMA_HEADING + text, encoding="utf-8")

    def _row(self, name: str) -> tuple[str, ...]:
        key = canonical_name(name)
        note = "looks like ids or free text" if name in self._ids else ""
        column = self._columns.get(key)
        if column is None:
            return name, self._role(key), "", "", "", note
        tally = self._table.tallies[column.name]
        if tally.unread and not note:
            note = f"cannot read {tally.first_unread[:30]!r}"
        counts = map(str, (tally.missing, tally.unread, tally.clamped))
        return name, _described(column), *counts, note

    def _role(self, key: str) -> str:
        """Say what becomes of a column that is no input."""
        target = self._schema.target
        if key == canonical_name(self._data.target or ""):
            if isinstance(target, Classes):
                return f"the target: classes {listed(target.names, _MOST_NAMES)}"
            return "the target: a quantity"
        if key == canonical_name(self._data.unit or ""):
            return "each person's id"
        return "ignored" if key in self._ignored else "left out"


def _type_of(column: Number | Category) -> str:
    if isinstance(column, Category):
        return "category"
    return "date" if column.is_date else "number"


def _described(column: Number | Category) -> str:
    if isinstance(column, Category):
        return f"category: {listed(map(_shortened, column.categories), _MOST_NAMES)}"
    return f"{_type_of(column)}, clamped from {column.bounds_text}"


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_SHOWN else name[: _LONGEST_SHOWN - 3] + "..."
