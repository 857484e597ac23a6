"""The privacy state that goes into a framework's checkpoints. It is plain JSON, and may be published."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from accountants import Ledger, Statement, checks, runs, storage
from accountants.versions import require_version
from dpsgd.errors import reason
from dpsgd.resume.run_account import RunPosition
from dpsgd.resume.terms import Terms

FORMAT = "hushgrad privacy state"
PRIVACY_STATE_VERSION = 1

_TYPES = {"name": str, "ledger": str, "ledger_in_a_file": bool, "line": list, "terms": dict}
_REQUIRED_TERMS = ("epsilon", "noise_multiplier", "delta", "clipping", "batch_size", "max_grad_norm", "seed")


class StoredRun(NamedTuple):
    """A plan, and how far it has come."""

    position: RunPosition
    terms: Terms
    last_step: int  # The framework's own count at the end of the plan.


class PrivacyState(NamedTuple):
    run: StoredRun
    ledger_text: str
    ledger_in_a_file: bool


def write_state(run: StoredRun, ledger: Ledger, statement: Statement) -> dict[str, Any]:
    """Return the plain values to store."""
    return {
        "name": run.position.name,
        "line": list(run.position.steps_per_start),
        "terms": run.terms,
        "noise_multiplier": run.position.noise_multiplier,
        "last_step": run.last_step,
        "format": FORMAT,
        "format_version": PRIVACY_STATE_VERSION,
        "statement": str(statement),
        "ledger": storage.text_of(runs.record_of(ledger)),
        "ledger_in_a_file": runs.in_a_file(ledger),
    }


def read_state(stored: Any) -> PrivacyState:
    """Check what :func:`write_state` returned. An error's message is about "it", the checkpoint."""
    if not isinstance(stored, Mapping) or stored.get("format") != FORMAT:
        raise ValueError(
            "it has no ledger, so what its weights have cost is unknown; if they are public, load them into "
            "the model and start a new run"
        )
    require_version(stored.get("format_version"), newest=PRIVACY_STATE_VERSION, source="its privacy state")
    try:
        _check_fields(stored)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its privacy state is corrupt ({reason(error)}); restore it") from None
    position = RunPosition(stored["name"], tuple(stored["line"]), stored["noise_multiplier"])
    run = StoredRun(position, stored["terms"], stored["last_step"])
    return PrivacyState(run, stored["ledger"], stored["ledger_in_a_file"])


def _check_fields(stored: Mapping[str, Any]) -> None:
    for name, expected in _TYPES.items():
        if not isinstance(stored[name], expected):
            raise TypeError(f"{name} is not a {expected.__name__}")
    terms = stored["terms"]
    for count in (*stored["line"], stored["last_step"], terms["steps"], terms["units"]):
        checks.whole("a count", count, least=0)
    checks.non_negative("noise_multiplier", stored["noise_multiplier"])
    missing = [name for name in _REQUIRED_TERMS if name not in terms]
    if missing:
        raise KeyError(missing[0])
