"""Naming a seeded generator's stream after the plan that it serves."""

import re

from accountants.randomness import SecureRandom

# A string as repr writes it, which is to be left alone, or else a decimal number.
_TEXT_OR_DECIMAL = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\d+\.\d+(?:e[-+]?\d+)?""")


def plan_label(*settings: object) -> str:
    """Return text that differs between plans, to put in the name of a stream.

    Numbers keep six digits, since the last ones of a calibrated noise differ between machines.

    Privacy:
        Two plans that drew the same values at two scales would give away what they were added to: from
        ``x + a * z`` and ``x + b * z``, anyone can solve for ``x``. Shared samples would not compose as
        independent ones either.

    >>> plan_label({"noise_multiplier": 1.2345678}, 100)
    "({'noise_multiplier': 1.23457}, 100)"
    >>> print(plan_label("Q1.10", "it's 2.0", 2.0))
    ('Q1.10', "it's 2.0", 2)
    """
    return _TEXT_OR_DECIMAL.sub(lambda match: match[1] or f"{float(match[0]):.6g}", repr(settings))


def derived_seed(seed: int | None, label: str) -> int | None:
    """Return a seed that is independent of those for other labels. With no seed there is none.

    Privacy:
        For one run, the label may depend on private data, since it picks one of many streams that are alike.
        Two runs with one seed still show whether their labels were equal. So a seed must already differ with
        every setting, and a hash of the data only limits the harm of using one on two versions of a file.
    """
    if seed is None:
        return None
    return int.from_bytes(SecureRandom(seed=seed, stream=label).secret(32))
