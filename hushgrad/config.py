"""Reading a config from a preset, a YAML file and ``key=value`` overrides, in that order.

Values stay text until the schema parses them. So YAML's own guesses never apply: ``1e-5`` is a number,
``010`` is ten, and a folder called ``2024`` or ``no`` is a path.
"""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hushgrad.errors import UserError, suggest
from hushgrad.schema import Config

DEFAULT_PRESET = "digits"

_MAX_BYTES = 1 << 18
_NULLS = ("", "~", "null", "none")


class _Entry(NamedTuple):
    text: str
    where: str  # The start of a message about it.


def _keys(schema: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    for field in fields(schema):
        if is_dataclass(field.type):
            yield from _keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


KEYS = dict(_keys(Config))
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def presets() -> dict[str, Path]:
    # Inside the package when installed from a wheel, and beside it in a checkout.
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: str | Path = DEFAULT_PRESET, overrides: Sequence[str] = ()) -> Config:
    """The checked config for a preset's name or a YAML file. Raises :class:`UserError`."""
    known = presets()
    if source in known:
        own = {"preset": _Entry(str(source), "")}
    elif Path(source).exists() or Path(source).suffix:
        own = _read(Path(source))
    else:
        raise UserError(f"{str(source)!r} is neither a preset nor a file; {suggest(str(source), known)}")
    entries = own | _parse_overrides(overrides)

    named = entries.pop("preset", None)
    if named is None and "privacy.epsilon" not in entries:
        raise UserError(f"{source} does not set privacy.epsilon; set it, or name a preset to take it from")
    # Without a named preset, a file starts from the one for its data.
    data = _parse("data.name", entries["data.name"]) if "data.name" in entries else DEFAULT_PRESET
    base = named.text if named else data
    if base not in known:
        raise UserError(f"{named.where if named else ''}preset is {base!r}; {suggest(base, known)}")
    return _build(Config, "", _read(known[base]) | entries)


def as_dict(config: Config) -> dict[str, Any]:
    """Every key with its value."""
    values = {}
    for key in KEYS:
        value: Any = config
        for part in key.split("."):
            value = getattr(value, part)
        values[key] = str(value) if isinstance(value, Path) else value
    return values


def _build(schema: Any, prefix: str, entries: dict[str, _Entry]) -> Any:
    values = {}
    for field in fields(schema):
        key = prefix + field.name
        if is_dataclass(field.type):
            values[field.name] = _build(field.type, f"{key}.", entries)
        elif key in entries or field.default is MISSING:
            values[field.name] = _parse(key, entries.get(key, _Entry("", "")))
    return schema(**values)


def _parse(key: str, entry: _Entry) -> Any:
    field, text = KEYS[key], entry.text.strip()
    if text.lower() in _NULLS and field.default is None:
        return None
    try:
        return field.metadata["parser"](text)
    except ValueError as fix:
        raise UserError(f"{entry.where}{key} is {repr(text[:80]) if text else 'empty'}; {fix}") from None


def _add(entries: dict[str, _Entry], key: str, entry: _Entry) -> None:
    if key in _SECTIONS:
        example = next(known for known in KEYS if known.startswith(f"{key}."))
        raise UserError(f"{entry.where}{key} is a section, not a value; set a key in it, such as {example}")
    if key not in KEYS and key != "preset":
        raise UserError(f"{entry.where}unknown key {key[:80]!r}; did you mean {_nearest(key)}?")
    if key in entries:
        raise UserError(f"{entry.where}duplicate key {key}; keep one of the two")
    entries[key] = entry


def _nearest(key: str) -> str:
    def likeness(known: str) -> float:
        # The last part counts most, so that a key in the wrong section is found.
        pairs = [(key, known), *[(key.rpartition(".")[2], known.rpartition(".")[2])] * 2]
        return sum(difflib.SequenceMatcher(None, a[:80].lower(), b).ratio() for a, b in pairs)

    return (
        "training.learning_rate" if key.rpartition(".")[2] == "lr" else max([*KEYS, "preset"], key=likeness)
    )


def _parse_overrides(overrides: Sequence[str]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not an override; write key=value, as in privacy.epsilon=3")
        _add(entries, key.strip(), _Entry(text, ""))
    return entries


def _read(path: Path) -> dict[str, _Entry]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the config {path}: {error.strerror}; check the path") from None
    if len(raw) > _MAX_BYTES:
        raise UserError(f"{path} is over {_MAX_BYTES >> 10} KiB, too large for a config; check the path")
    try:
        root = yaml.compose(_decode(raw), Loader=yaml.SafeLoader)  # Nodes only: no object is ever built.
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "indent with spaces" if "'\\t'" in str(error.problem) else "check its indentation and quotes"
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem}); {fix}") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        raise UserError(f"{path} is not YAML text; save it as plain text in UTF-8") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} holds no keys; write lines such as 'preset: {DEFAULT_PRESET}'")
    entries: dict[str, _Entry] = {}
    _collect(root, "", path, entries)
    return entries


def _decode(raw: bytes) -> str:
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        text = raw.decode("utf-16")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252")
    # Pasting from a web page brings no-break spaces, and YAML rejects a tab even at the end of a line.
    return "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines())


def _collect(mapping: yaml.MappingNode, prefix: str, path: Path, entries: dict[str, _Entry]) -> None:
    sections = set()
    for name, node in mapping.value:
        where = f"{path}, line {name.start_mark.line + 1}: "
        if not isinstance(name, yaml.ScalarNode):
            raise UserError(f"{where}a key must be a plain word")
        key = prefix + name.value
        empty = isinstance(node, yaml.ScalarNode) and node.value.lower() in _NULLS
        if key in _SECTIONS and (empty or isinstance(node, yaml.MappingNode)):
            if key in sections:
                raise UserError(f"{where}duplicate key {key}; merge the two sections")
            sections.add(key)
            if not empty:
                _collect(node, f"{key}.", path, entries)
        elif isinstance(node, yaml.ScalarNode):
            _add(entries, key, _Entry(node.value, where))
        elif not prefix and key not in KEYS and isinstance(node, yaml.MappingNode) and key != "preset":
            raise UserError(f"{where}unknown key {key[:80]!r}; {suggest(key, sorted(_SECTIONS))}")
        else:
            _add(entries, key, _Entry("", where))
            kind = "list" if isinstance(node, yaml.SequenceNode) else "mapping"
            raise UserError(f"{where}{key} is a {kind}; it must be a single value")
