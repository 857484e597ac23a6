"""The annotations that tell pydantic how to read a config value from its text, and what it may be.

Nothing here imports pydantic until a value is validated, so commands that read no config start quickly.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from annotated_types import Interval

from hushgrad.errors import suggest
from hushgrad.files.cells import canonical_name
from hushgrad.files.dates import days_of

MAX_YAML_BYTES = 1 << 18

_MAX_VALUES = 100_000  # In one list or mapping, which YAML's aliases could make enormous.
_MAX_DEPTH = 3
_MAX_DIGITS = 200
_DIGITS = r"\d+(?:_\d+)*"
_INTEGER = re.compile(rf"\+?{_DIGITS}", re.ASCII)
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_IMPORT_PATH = re.compile(r"(.+\.py|[\w.]+):[^\W\d][\w.]*")
_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_COLUMN_FORMS = "write number, date, category, 0..100, {lower: 0, upper: 100} or {categories: [a, b]}"


@dataclass(frozen=True)
class Parser:
    """Runs ``parse`` before pydantic's own checks. It refuses a value by a ``ValueError`` with the fix.

    ``form`` tells the manual's reader what to write.
    """

    parse: Callable[[Any], Any]
    form: str = "text"

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self.parse, handler(source))


@dataclass(frozen=True)
class Only:
    """Limits a key to these values of ``data.name``."""

    data_names: tuple[str, ...]


# Numbers


@dataclass(frozen=True, kw_only=True)
class Number(Interval):
    """A finite number within bounds, which pydantic checks. ``such_as`` is an example for the message."""

    such_as: str = ""

    def __iter__(self) -> Iterator[Any]:
        yield from super().__iter__()
        yield Parser(_finite_number)

    @property
    def fix(self) -> str:
        """The end of the message about any value that is refused."""
        if self.gt is None and self.lt is None:
            bounds = f"from {_spelt(self.ge)} to {_spelt(self.le)}"
        elif self.gt is None:
            bounds = f"from {_spelt(self.ge)} to below {_spelt(self.lt)}"
        elif self.lt is not None:
            bounds = f"above {_spelt(self.gt)} and below {_spelt(self.lt)}"
        elif self.le is not None:
            bounds = f"above {_spelt(self.gt)}, up to {_spelt(self.le)}"
        else:
            bounds = f"above {_spelt(self.gt)}"
        example = f", such as {self.such_as}" if self.such_as else ""
        return f"it must be a number {bounds}{example}"


@dataclass(frozen=True, kw_only=True)
class Whole(Interval):
    """A whole number from ``ge`` to ``le``, which pydantic checks. It may be written ``1e3``."""

    def __iter__(self) -> Iterator[Any]:
        yield from super().__iter__()
        yield Parser(_whole_number)

    @property
    def fix(self) -> str:
        """The end of the message about any value that is refused."""
        bounds = f"{self.ge} or more" if self.le is None else f"from {self.ge} to {self.le}"
        return f"it must be a whole number, {bounds}"


def _spelt(bound: Any) -> str:
    """Write a bound as people type it: 0.001 and 100, but 1e-4 and 1e4."""
    if bound == 0 or 0.001 <= abs(bound) < 10_000:
        return f"{bound:g}"
    mantissa, exponent = f"{bound:e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def _finite_number(text: str) -> float:
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise ValueError("it must be a number")
    return float(text)


def _whole_number(text: str) -> int:
    if len(text) <= _MAX_DIGITS and _INTEGER.fullmatch(text):
        return int(text)  # Not through a float, so that a long seed keeps every digit.
    number = _finite_number(text)
    if not number.is_integer() or number >= 2**53:
        raise ValueError("it must be a whole number")
    return int(number)


# Words, names and paths


def one_of(*options: str) -> Parser:
    """Accept one of ``options``, in any letter case."""

    def parse(text: str) -> str:
        if text.lower() not in options:
            raise ValueError(suggest(text, options))
        return text.lower()

    return Parser(parse, ", ".join(f"`{option}`" for option in options))


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", text.lower()):
        raise ValueError("use auto, cpu, cuda, cuda:N or mps")
    return text.lower()


def _path(text: str) -> Path:
    refusal = ValueError("it must be a path, in full if it is in another user's home")
    if "\0" in text:
        raise refusal
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise refusal from None


def _name(text: str) -> str:
    if not 0 < len(text) <= 1000 or "\0" in text:
        raise ValueError("it must be a name of 1 to 1000 characters")
    return text


def is_import_path(text: str) -> bool:
    """Say whether ``text`` has the form ``module:name`` or ``file.py:name``."""
    return _IMPORT_PATH.fullmatch(text) is not None


def _import_path(text: str) -> str:
    if not is_import_path(_name(text)):
        raise ValueError("write module:name or file.py:name")
    return text


def _delimiter(text: str) -> str:
    """Return the delimiter's name, since a tab does not survive as a value."""
    names_by_sign = {sign: word for word, sign in _DELIMITERS.items()} | {"\\t": "tab"}
    if text in names_by_sign:
        return names_by_sign[text]
    return one_of(*_DELIMITERS).parse(text)


def delimiter_signs(word: str | None) -> list[str]:
    """Return the delimiter that ``word`` names, or all of them if it is None."""
    return [_DELIMITERS[word]] if word else list(_DELIMITERS.values())


SWITCH = one_of("true", "false")  # pydantic makes the bool. Alone, it would take yes, on and 1 too.
DEVICE = Parser(_device, "`auto`, `cpu`, `cuda`, `cuda:N`, `mps`")
PATH = Parser(_path, "a path")
NAME = Parser(_name)
IMPORT_PATH = Parser(_import_path, "`module:name` or `file.py:name`")
DELIMITER = Parser(_delimiter, one_of(*_DELIMITERS).form)


# Lists and mappings


class NestedParser(Parser):
    """Parses a list or a mapping. It is given a YAML node, or the text of an override."""


def names(*, least: int, each: Parser = NAME) -> NestedParser:
    """Accept a list of ``least`` or more different names, written ``[a, b]`` or ``a,b``."""
    return NestedParser(lambda value: _names(_as_containers(value), least, each), "a list")


def _names(value: Any, least: int, each: Parser = NAME) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.split(",") if value else []
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError("it must be a list, such as [a, b]")
    parsed = tuple(each.parse(item.strip()) for item in value)
    distinct = set(map(canonical_name, parsed))
    if len(distinct) < max(len(parsed), least):
        raise ValueError(f"list {max(least, 1)} or more, each once; letter case and spaces do not count")
    return parsed


def _weights(value: str | yaml.Node) -> tuple[float, ...]:
    items = _as_containers(value)
    if isinstance(items, str):
        items = items.split(",")
    is_list = isinstance(items, list) and all(isinstance(item, str) for item in items)
    if not is_list or not all(
        _NUMBER.fullmatch(item.strip()) and 1e-6 <= float(item) <= 1e6 for item in items
    ):
        raise ValueError("it must be a list of numbers from 1e-6 to 1e6, such as [1, 19]")
    return tuple(map(float, items))


WEIGHTS = NestedParser(_weights, "a list of numbers")


@dataclass(frozen=True)
class DeclaredColumn:
    """What a config says of a column. It is public."""

    name: str
    type: str
    lower: float | None = None
    upper: float | None = None
    categories: tuple[str, ...] | None = None
    is_date: bool = False  # Whether its numbers, and any bounds, are days since 1970.


def _columns(value: str | yaml.Node) -> tuple[DeclaredColumn, ...]:
    declarations = _as_containers(value)
    if not isinstance(declarations, dict):
        raise ValueError("it must map names to types, as in {age: {lower: 0, upper: 100}, zip: category}")
    _names(list(declarations), least=0)
    columns = []
    for name, declaration in declarations.items():
        try:
            columns.append(_column(name.strip(), declaration))
        except ValueError as fix:
            raise ValueError(f"for {name!r}, {fix}") from None
    return tuple(columns)


COLUMNS = NestedParser(_columns, "a mapping")


def declared_column(name: str, text: str) -> DeclaredColumn:
    """Read one column's declaration. Raises ``ValueError``, which holds the fix.

    >>> declared_column("age", "16..100")
    DeclaredColumn(name='age', type='number', lower=16.0, upper=100.0, categories=None, is_date=False)
    """
    return _column(_name(name.strip()), _as_containers(text.strip()))


def _column(name: str, declaration: Any) -> DeclaredColumn:
    if isinstance(declaration, str) and ".." in declaration:
        start, _, end = declaration.partition("..")
        declaration = {"lower": start.strip(), "upper": end.strip()}
    elif isinstance(declaration, str):
        declaration = {"type": declaration}
    elif isinstance(declaration, list):
        declaration = {"categories": declaration}
    details = set(declaration) - {"type"}
    stated_type = str(declaration["type"]).lower() if "type" in declaration else None

    if not details and stated_type in ("number", "category"):
        return DeclaredColumn(name, stated_type)
    if not details and stated_type == "date":
        return DeclaredColumn(name, "number", is_date=True)
    if details == {"categories"} and stated_type in (None, "category"):
        return DeclaredColumn(name, "category", categories=_names(declaration["categories"], least=1))
    if details == {"lower", "upper"} and stated_type in (None, "number", "date"):
        lower = _column_bound(str(declaration["lower"]))
        upper = _column_bound(str(declaration["upper"]))
        if not upper - lower > 1e-30:
            raise ValueError("upper must be above lower")
        is_date = all(_DATE.fullmatch(str(declaration[bound])) for bound in details)
        return DeclaredColumn(name, "number", lower, upper, is_date=is_date)
    raise ValueError(_COLUMN_FORMS)


def _column_bound(text: str) -> float:
    if _DATE.fullmatch(text):
        return days_of(datetime.fromisoformat(text))
    if not _NUMBER.fullmatch(text) or abs(float(text)) > 1e30:
        raise ValueError("it must be a number up to 1e30 in size, or a date such as 2024-12-31")
    return float(text)


def _as_containers(value: str | yaml.Node) -> Any:
    """Turn a YAML node, or text in brackets, into lists and dicts of text. Other text is left as it is."""
    if not isinstance(value, str):
        return _tree(value, itertools.count(1))
    if not value.startswith(("[", "{")):
        return value
    try:
        node: Any = yaml.compose(value[:MAX_YAML_BYTES], Loader=yaml.SafeLoader)
    except (yaml.YAMLError, OverflowError, RecursionError):
        raise ValueError("check its brackets and quotes") from None
    return _tree(node, itertools.count(1))


def _tree(node: yaml.Node, visited: Iterator[int], depth: int = 0) -> Any:
    if next(visited) > _MAX_VALUES or depth > _MAX_DEPTH:
        raise ValueError(f"it may hold {_MAX_VALUES} values, nested three deep")
    if isinstance(node, yaml.SequenceNode):
        return [_tree(item, visited, depth + 1) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return node.value
    pairs = [(_tree(name, visited, depth + 1), _tree(item, visited, depth + 1)) for name, item in node.value]
    if not all(isinstance(name, str) for name, _ in pairs) or len(dict(pairs)) < len(pairs):
        raise ValueError("each name in it must be plain text, given once")
    return dict(pairs)
