"""Every config key and preset, read from the schema and the presets' own files."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hushgrad.config import presets
from hushgrad.config.keys import PATE, TRAIN, Command, Key
from hushgrad.config.schema import BUILT_IN
from reference.markdown import table
from reference.source import source_of

_INTRODUCTION = """\
Set a key in a YAML file, or as `key=value` on the command line; see
[Config files](../how-to/command-line.md#config-files). A default applies when neither you nor the
[preset](presets.md) sets the key. "Only for" lists the values of `data.name` that accept it. The
[glossary](../concepts/glossary.md) explains *unit*, *charge* and *budget share*."""


def config_page() -> Iterator[str]:
    """Yield the page of config keys."""
    yield "# Config keys"
    yield _INTRODUCTION
    for command in (TRAIN, PATE):
        yield f"## hushgrad {command.name}"
        meanings = dict(_meanings(command.schema))
        for section, keys in itertools.groupby(command.keys.values(), key=_section):
            yield f"### {section}" if command is TRAIN else f"### {section} (PATE)"
            rows = (_row(command, key, meanings[key.name]) for key in keys)
            yield table(["Key", "Meaning", "Values", "Default"], rows)


def _section(key: Key) -> str:
    return key.name.partition(".")[0]


def _meanings(schema: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each key's name with its field's docstring, which Python itself does not keep."""
    source = source_of(f"{schema.__module__}.{schema.__name__}")
    for field in dataclasses.fields(schema):
        name = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            yield from _meanings(field.type, f"{name}.")
        elif (docstring := source.all_members[field.name].docstring) is not None:
            yield name, docstring.value
        else:
            raise ValueError(f"{name} has no docstring; write one under its field in {schema.__name__}")


def _row(command: Command, key: Key, meaning: str) -> list[str]:
    every_kind = [kind.strip("`") for kind in command.keys["data.name"].form.split(", ")]
    kinds = [kind for kind in every_kind if key.applies_to(kind)]
    if set(every_kind) - set(kinds) == set(BUILT_IN):
        meaning += " Only for your own data."
    elif kinds != every_kind:
        meaning += " Only for " + ", ".join(f"`{kind}`" for kind in kinds) + "."
    return [f"`{key.name}`", meaning, key.form, _default(key.default)]


def _default(value: Any) -> str:
    if value is dataclasses.MISSING:
        return "preset"
    if value is None or value == ():
        return "empty"
    return f"`{str(value).lower()}`" if isinstance(value, bool) else f"`{value}`"


def presets_page() -> Iterator[str]:
    """Yield the page of presets."""
    yield "# Presets"
    yield (
        "A preset is a config that ships with hushgrad and runs by its name. Its settings are in\n"
        "`configs/NAME.yaml`. [Performance](performance.md#accuracy) has the accuracy of the main ones."
    )
    for command in (TRAIN, PATE):
        yield f"## hushgrad {command.name}"
        rows = (_preset_row(name, path) for name, path in presets(command.name).items())
        yield table(["Preset", "What it is", "Model", "Epsilon", "Delta"], rows)


def _preset_row(name: str, path: Path) -> list[str]:
    text = path.read_text("utf-8")
    comment = itertools.takewhile(lambda line: line.startswith("#"), text.splitlines())
    settings = yaml.load(text, Loader=yaml.BaseLoader)  # Which keeps numbers as they were written.
    model = settings.get("model", {}).get("name") or settings.get("student", {}).get("model")
    return [
        f"`{name}`",
        " ".join(line.lstrip("# ") for line in comment),
        f"`{model}`" if model else "yours",
        settings["privacy"]["epsilon"],
        settings["privacy"]["delta"],
    ]
