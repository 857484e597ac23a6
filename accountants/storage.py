"""The ledger's file: versioned JSON, read strictly, and replaced whole under a lock."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, get_args

from accountants import checks, events, rdp
from accountants.events import ADD_OR_REMOVE, ZERO_OUT, Event
from accountants.filters import Filter

FORMAT, FORMAT_VERSION = "hushgrad ledger", 2
ARITHMETICS = ("planned", "adaptive")

_LOCK_SECONDS = 120
_MOST_BYTES = 64 << 20
_CHARGE_KEYS = {1: ("event", "steps", "seeded"), 2: ("event", "steps", "seeded", "people")}
_KINDS = {
    kind.__name__: kind
    for kind in (
        *get_args(events.Mechanism),
        events.Poisson,
        events.Shuffled,
        events.Repeated,
        events.Composed,
    )
}


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What is fixed when a ledger is made."""

    epsilon: float
    delta: float
    arithmetic: str
    neighbours: str

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "epsilon", checks.number("epsilon", self.epsilon, "a number above 0", lambda x: x > 0)
        )
        object.__setattr__(self, "delta", checks.delta(self.delta))
        checks.one_of("arithmetic", self.arithmetic, ARITHMETICS)
        checks.one_of("neighbours", self.neighbours, (ADD_OR_REMOVE, ZERO_OUT))
        if self.arithmetic == "adaptive" and self.epsilon == math.inf:
            raise ValueError(
                "epsilon is inf, but an adaptive ledger needs a budget; give one, or use 'planned'"
            )


class Charge(NamedTuple):
    event: Event
    steps: int
    seeded: bool
    people: bool = False  # Whether its unit is all the rows with one id. This is what version 2 adds.

    @property
    def planned(self) -> Event:
        return self.event * self.steps if self.steps > 1 else self.event


class Record(NamedTuple):
    terms: Terms
    filter: Filter | None = None  # Of an adaptive ledger, from its first charge on.
    charges: tuple[Charge, ...] = ()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system frees the lock if its holder dies."""
    import filelock  # Slow to import, and most programs keep no file.

    lock = filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise TimeoutError(
            f"ledger {path} was locked for {_LOCK_SECONDS} s; end the program that holds it, and try again"
        ) from None
    try:
        yield
    finally:
        lock.release()


def continues(record: Record, earlier: Record) -> bool:
    count = len(earlier.charges)
    if record.terms != earlier.terms or (count and record.filter != earlier.filter):
        return False
    # A subclass of an event is read back as its base.
    ours, theirs = record.charges[:count], earlier.charges
    return ours == theirs or [(_encoded(c.event), c.steps) for c in ours] == [
        (_encoded(c.event), c.steps) for c in theirs
    ]


def write(path: Path, record: Record) -> None:
    """Under the lock. When this returns the charge is on the disk, and until then the old file is whole."""
    terms = vars(record.terms) | {
        "epsilon": None if record.terms.epsilon == math.inf else record.terms.epsilon
    }
    # The oldest version that can hold it, so that programs on an older release can still share the file.
    version = 2 if any(charge.people for charge in record.charges) else 1
    content = {"format": FORMAT, "format_version": version, **terms}
    content["filter"] = record.filter and record.filter._asdict()
    entries = (c._asdict() | {"event": _encoded(c.event)} for c in record.charges)
    charges = ",\n".join("  " + json.dumps({key: e[key] for key in _CHARGE_KEYS[version]}) for e in entries)
    text = f'{json.dumps(content, indent=1)[:-2]},\n "charges": [\n{charges}\n ]\n}}\n'
    if len(text) > _MOST_BYTES:
        raise ValueError(f"ledger {path} would pass {_MOST_BYTES >> 20} MiB; charge repeats as event * count")
    if path.exists() and path.stat().st_nlink > 1:
        raise ValueError(f"ledger {path} has a hard link, which would miss this charge; use a symbolic link")
    draft = path.with_name(f"{path.name}.draft")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(path: Path) -> Record:
    if not path.exists():
        raise FileNotFoundError(
            f"ledger {path} does not exist; restore it, or make one with Ledger(epsilon=, delta=, path=)"
        )
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is not a file of a ledger's size")
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
            raise ValueError("it is not a ledger")
        version = checks.whole("format_version", content.pop("format_version", None), least=1)
        if version <= FORMAT_VERSION:
            return _record(content, version)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"ledger {path} is corrupt ({str(error)[:200]}), and was left as it is; restore it from a "
            "backup, since a new ledger would forget what was spent"
        ) from None
    raise ValueError(f"ledger {path} has format_version {version}, which is too new; upgrade hushgrad")


def _record(content: dict[str, Any], version: int) -> Record:
    _require_keys(content, "the file", [*(field.name for field in fields(Terms)), "filter", "charges"])
    rule, entries = content.pop("filter"), content.pop("charges")
    content["epsilon"] = math.inf if content["epsilon"] is None else content["epsilon"]
    terms = Terms(**content)
    if not isinstance(entries, list):
        raise ValueError("charges is not a list")
    charges = []
    for entry in entries:
        _require_keys(entry, "a charge", _CHARGE_KEYS[version])
        steps = checks.whole("steps", entry["steps"], least=1)
        flags = (checks.one_of(key, entry.get(key, False), (False, True)) for key in ("seeded", "people"))
        charges.append(Charge(_decoded(entry["event"]), steps, *flags))
        if events.neighbours(charges[-1].planned) not in (None, terms.neighbours):
            raise ValueError("a charge has other neighbours than the ledger")
    if (rule is not None) != (terms.arithmetic == "adaptive" and bool(charges)):
        raise ValueError("its filter does not suit its arithmetic")
    if rule is not None:
        _require_keys(rule, "filter", Filter._fields)
        rule = Filter(
            checks.number("order", rule["order"], "a Renyi order", lambda x: x in rdp.ORDERS),
            checks.number("set_aside", rule["set_aside"], "from 0 to delta", lambda x: 0 <= x <= terms.delta),
        )
    return Record(terms, rule, tuple(charges))


def _encoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_encoded, value))
    if not isinstance(value, Event):
        return value
    kind = next(kind for kind in _KINDS.values() if isinstance(value, kind))
    return {"kind": kind.__name__} | {
        field.name: _encoded(getattr(value, field.name)) for field in fields(kind)
    }


def _decoded(value: Any) -> Event:
    kind = _KINDS[
        checks.one_of("kind", value.get("kind") if isinstance(value, dict) else value, tuple(_KINDS))
    ]
    _require_keys(value, kind.__name__, ["kind", *(field.name for field in fields(kind))])
    parts = {name: part for name, part in value.items() if name != "kind"}
    if "event" in parts:
        parts["event"] = _decoded(parts["event"])
    if "events" in parts:
        if not isinstance(parts["events"], list):
            raise ValueError("events is not a list")
        parts["events"] = tuple(map(_decoded, parts["events"]))
    return kind(**parts)


def _require_keys(value: Any, name: str, keys: Any) -> None:
    if not isinstance(value, dict) or set(value) != set(keys):
        raise ValueError(f"{name} must have exactly the keys {', '.join(keys)}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return result
