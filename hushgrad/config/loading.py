"""Making a config from a preset, a YAML file and ``key=value`` overrides, each of which beats the last."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from hushgrad.config.column_overrides import split_column_overrides, with_columns
from hushgrad.config.entries import Entry, read_file, read_overrides
from hushgrad.config.keys import PATE, TRAIN, Command, Key, keys_of
from hushgrad.config.pate_schema import PateConfig
from hushgrad.config.schema import Config, DataConfig
from hushgrad.config.validation import validate_config, validate_entry, validate_text
from hushgrad.config.values import DeclaredColumn
from hushgrad.errors import UserError, suggest
from hushgrad.files.dates import date_of

DEFAULT_PRESET = "digits"
DEFAULT_PATE_PRESET = "pate-digits"
KEYS = TRAIN.keys
PATE_KEYS = PATE.keys

_PREDICT_KEYS = (
    "data.text",
    "data.header",
    "data.delimiter",
    "data.quoting",
    "data.decimal",
    "data.date_order",
    "data.sheet",
    "data.summary_rows",
    "data.pixel_max",
    "model.name",
    "model.precision",
)
_GENERATE_KEYS = ("model.name", "model.precision")
_KEYS_OF_COMMAND = {
    "predict": _PREDICT_KEYS,
    "evaluate": ("data.target", *_PREDICT_KEYS),
    "generate": _GENERATE_KEYS,
}
# What training.auto puts in place of a preset's tuning. hushgrad.train.untuned fills in the empty ones.
_UNTUNED = {
    "privacy.max_grad_norm": "",
    "privacy.clipping": "flat",
    "training.epochs": "",
    "training.batch_size": "",
    "training.learning_rate": "",
    "training.ema_decay": "",
    "training.optimizer": "adam",
    "training.momentum": "0.9",
    "training.weight_decay": "0",
    "training.cooldown": "0.7",
}


def presets(command: str = "train") -> dict[str, Path]:
    """List the presets of a command.

    Args:
        command: ``"train"`` or ``"pate"``.

    Returns:
        Each preset's YAML file, by its name, in alphabetical order.
    """
    package = Path(__file__).parents[1]
    folder = package / "configs"  # Inside the package when installed from a wheel.
    if not folder.is_dir():
        folder = package.parent / "configs"  # Beside it in a checkout.
    paths = sorted(folder.glob("*.yaml"), key=lambda path: path.stem)
    wants_pate = command == "pate"
    return {path.stem: path for path in paths if path.stem.startswith(PATE.preset_prefix) == wants_pate}


def load_config(source: str | Path = DEFAULT_PRESET, overrides: Sequence[str] = ()) -> Config:
    """Load and check the settings of ``hushgrad train``.

    Args:
        source: A preset's name, or a YAML file.
        overrides: Settings such as ``"privacy.epsilon=3"``, which beat those of ``source``.

    Returns:
        The config, with every key that was not given taken from a preset or its default.

    Raises:
        UserError: If the file cannot be read, or a key is unknown, has a bad value or does not suit the data.
    """
    return _load(TRAIN, source, overrides)


def load_pate_config(source: str | Path = DEFAULT_PATE_PRESET, overrides: Sequence[str] = ()) -> PateConfig:
    """Load and check the settings of ``hushgrad pate``.

    Args:
        source: A preset's name, or a YAML file.
        overrides: Settings such as ``"teachers.count=100"``, which beat those of ``source``.

    Returns:
        The config, with every key that was not given taken from a preset or its default.

    Raises:
        UserError: If the file cannot be read, or a key is unknown, has a bad value or does not suit the data.
    """
    if source == "tabular":
        source = "pate-tabular"
    return _load(PATE, source, overrides)


@dataclass(frozen=True)
class _PredictConfig:
    """The one section that ``hushgrad predict`` needs whole."""

    data: DataConfig


def load_predict_config(
    overrides: Sequence[str], command: str = "predict"
) -> tuple[DataConfig, str | None, str]:
    """Return the settings of a command that uses a release: how to read, a model's name and precision."""
    entries = read_overrides(TRAIN, overrides)
    allowed = _KEYS_OF_COMMAND[command]
    for key in entries:
        if key not in allowed:
            raise UserError(f"{key} has no use in hushgrad {command}; it takes {', '.join(allowed)}")
    model = _value_if_given(TRAIN, entries, "model.name")
    precision = _value_if_given(TRAIN, entries, "model.precision") or default_of("model.precision")
    config = validate_config(_PredictConfig, entries | {"data.name": Entry("custom")})
    return config.data, model, precision


def load_query_config(overrides: Sequence[str]) -> DataConfig:
    """Return the settings of ``hushgrad ledger``: how to read a table, and its unit."""
    entries = read_overrides(TRAIN, overrides)
    how_to_read = [key for key in _PREDICT_KEYS if key.startswith("data.") and applies_to(key, "tabular")]
    allowed = ["data.unit", *how_to_read]
    for key in entries:
        if key not in allowed:
            raise UserError(f"{key} has no use in hushgrad ledger; it takes {', '.join(allowed)}")
    return validate_config(_PredictConfig, entries | {"data.name": Entry("tabular")}).data


def parse_key(key: str, text: str, command: str = "train") -> Any:
    """Return the checked value that ``text`` gives a key. Raises ``ValueError``, which holds the fix."""
    return validate_text(_find_key(key, command), text)


def default_of(key: str, command: str = "train") -> Any:
    """Return a key's default, or ``dataclasses.MISSING`` if it has none."""
    return _find_key(key, command).default


def applies_to(key: str, data_name: str, command: str = "train") -> bool:
    """Say whether a key has any use when ``data.name`` is ``data_name``."""
    return _find_key(key, command).applies_to(data_name)


def _find_key(key: str, command: str) -> Key:
    """Look in the keys of ``command``, and then in those of the other command."""
    first = PATE if command == "pate" else TRAIN
    return first.keys[key] if key in first.keys else first.other.keys[key]


def as_dict(config: Config | PateConfig) -> dict[str, Any]:
    """Return every dotted key with its value, in types that JSON and YAML can hold."""
    return {key: _plain(attrgetter(key)(config)) for key in keys_of(config)}


def as_compared(config: Config | PateConfig) -> dict[str, Any]:
    """Do as :func:`as_dict`, with dates as days since 1970, which is how older runs recorded them."""
    columns = tuple(replace(column, is_date=False) for column in config.data.columns)
    return as_dict(config) | {"data.columns": _plain(columns)}


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    if not isinstance(value, tuple):
        return value
    if not value:
        return None
    if isinstance(value[0], DeclaredColumn):
        return {column.name: _plain_column(column) for column in value}
    return list(value)


def _plain_column(column: DeclaredColumn) -> dict[str, Any]:
    details = {field: _plain(getattr(column, field)) for field in ("type", "lower", "upper", "categories")}
    if column.is_date and column.lower is None:
        details["type"] = "date"
    elif column.is_date:
        details |= {bound: date_of(details[bound]).isoformat() for bound in ("lower", "upper")}
    return {field: value for field, value in details.items() if value is not None}


def _load(command: Command, source: str | Path, overrides: Sequence[str]) -> Any:
    overrides, columns = split_column_overrides(overrides)
    entries = _read_source(command, source) | read_overrides(command, overrides)
    if "preset" not in entries and "privacy.epsilon" not in entries:
        raise UserError(f"{source} does not set privacy.epsilon; set it, or name a preset to take it from")
    preset = read_file(command, _preset_file(command, entries))
    if _value_if_given(command, entries, "training.auto"):
        preset |= {key: Entry(text) for key, text in _UNTUNED.items()}
    config = validate_config(command.schema, preset | entries)
    config = replace(config, data=with_columns(config.data, columns))
    _refuse_unused_keys(command, config)
    if isinstance(config, Config):
        _check_class_weights(config)
    return config


def _read_source(command: Command, source: str | Path) -> dict[str, Entry]:
    if source in presets(command.name):
        return {"preset": Entry(str(source))}
    path = Path(source)
    if not path.exists() and not path.suffix:
        raise UserError(f"{str(source)!r} is neither a preset nor a file{_preset_hint(command, str(source))}")
    return read_file(command, path)


def _preset_file(command: Command, entries: dict[str, Entry]) -> Path:
    """Return the preset that the entries name, or else the one for their data."""
    data_name = _value_if_given(command, entries, "data.name")
    if data_name is None:
        data_name = "tabular" if "data.target" in entries else DEFAULT_PRESET
    preset = entries.get("preset", Entry(command.preset_prefix + data_name))
    known = presets(command.name)
    if preset.text not in known:
        raise UserError(f"{preset.where}preset is {preset.text!r}{_preset_hint(command, preset.text)}")
    return known[preset.text]


def _preset_hint(command: Command, name: str) -> str:
    other = command.other.name
    owner = f" (it belongs to hushgrad {other})" if name in presets(other) else ""
    return f"{owner}; {suggest(name, presets(command.name))}"


def _value_if_given(command: Command, entries: dict[str, Entry], key: str) -> Any:
    """Check one key ahead of the others. Returns None if it has no entry."""
    return validate_entry(command.keys[key], entries[key]) if key in entries else None


def _check_class_weights(config: Config) -> None:
    weights = config.training.class_weights
    if weights is None:
        return
    if len(weights) != len(config.data.classes or ()):
        raise UserError(
            f"training.class_weights has {len(weights)} weights; list as many classes in data.classes, in "
            "the same order"
        )
    if config.training.loss is not None:
        raise UserError(
            "training.class_weights is set, but training.loss replaces the loss that it weights; call "
            "dpsgd.weight_by_class in yours"
        )


def _refuse_unused_keys(command: Command, config: Config | PateConfig) -> None:
    """Refuse a key that is set but would have no effect.

    Privacy:
        A key that was silently ignored could be ``data.unit``.
    """
    if config.privacy.ledger_epsilon is not None and config.privacy.ledger is None:
        raise UserError("privacy.ledger_epsilon is set, but privacy.ledger is empty; name the ledger's file")
    if isinstance(config, Config) and config.privacy.exact_units and config.privacy.units is not None:
        raise UserError(
            f"privacy.units is {config.privacy.units}, but privacy.exact_units is true; remove one of them"
        )
    data_name = config.data.name
    for name, value in as_dict(config).items():
        key = command.keys[name]
        if key.applies_to(data_name) or value == _plain(key.default):
            continue
        candidates = [command.preset_prefix + suitable for suitable in key.data_names]
        usable = [preset for preset in candidates if preset in presets(command.name)]
        raise UserError(
            f"{name} is {value!r:.80}, which {data_name} has no use for; remove it, or start from the preset "
            + " or ".join(usable)
        )
