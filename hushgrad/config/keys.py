"""The schema as a flat table of dotted keys, such as ``privacy.epsilon``, for each command."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_args

from hushgrad.config.pate_schema import PateConfig
from hushgrad.config.schema import Config
from hushgrad.config.values import NestedParser, Number, Only, Parser, Whole


@dataclass(frozen=True)
class Key:
    """One field of the schema. ``default`` is ``dataclasses.MISSING`` if it has none."""

    name: str
    annotation: Any
    default: Any

    @property
    def data_names(self) -> tuple[str, ...]:
        """The values of ``data.name`` that the key is limited to. Empty if it applies to all."""
        only = self._marker(Only)
        return only.data_names if only else ()

    @property
    def bounds(self) -> Number | Whole | None:
        """The values that a numeric key allows."""
        return self._marker(Number | Whole)

    @property
    def form(self) -> str:
        """The values that the key allows, in words."""
        if self.bounds is not None:
            return self.bounds.fix.removeprefix("it must be ")
        return self._marker(Parser).form

    @property
    def is_nested(self) -> bool:
        """Whether its value is a list or a mapping."""
        return self._marker(NestedParser) is not None

    def applies_to(self, data_name: str) -> bool:
        """Say whether the key has any use when ``data.name`` is ``data_name``."""
        return not self.data_names or data_name in self.data_names

    def _marker(self, marker_type: Any) -> Any:
        markers = (marker for marker in get_args(self.annotation) if isinstance(marker, marker_type))
        return next(markers, None)


def keys_of(schema: Any, prefix: str = "") -> dict[str, Key]:
    """Return the keys of a config class by their dotted names, in the order of its fields."""
    keys = {}
    for field in fields(schema):
        name = prefix + field.name
        if is_dataclass(field.type):
            keys.update(keys_of(field.type, f"{name}."))
        else:
            keys[name] = Key(name, field.type, field.default)
    return keys


class Command:
    """A command's schema, with its keys and sections, and the start of its presets' names."""

    def __init__(self, name: str, schema: Any, preset_prefix: str) -> None:
        self.name = name
        self.schema = schema
        self.preset_prefix = preset_prefix
        self.keys = keys_of(schema)
        self.sections = {key.partition(".")[0] for key in self.keys if "." in key}

    @property
    def other(self) -> "Command":
        """The other command, to which a stray key or preset may belong."""
        return PATE if self is TRAIN else TRAIN


TRAIN = Command("train", Config, preset_prefix="")
PATE = Command("pate", PateConfig, preset_prefix="pate-")
