"""Naming a seeded generator's stream after the plan that it serves."""

import re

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
