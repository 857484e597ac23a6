"""Excel's formats that pad a whole number with zeros, as those of ids and postcodes do.

openpyxl reads a cell's format, but does not apply it.
"""

import re
from functools import lru_cache

# A digit's place, quoted text, an escaped letter, a sign that needs no quotes, or a colour or locale.
_PART = re.compile(r'(?P<digit>[0#])|"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|(?P<sign>[-+() /:])|\[[\w$-]+\]')


def padded_number(value: object, number_format: str) -> str | None:
    """Return a whole number as its format shows it, or None unless that format pads it with zeros.

    >>> padded_number(42, "00000"), padded_number(1234567, '"P"000-00-0000'), padded_number(42, "0.00")
    ('00042', 'P001-23-4567', None)
    """
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1:
        return None
    template = _template(number_format)
    if template is None:
        return None
    literals, zeros = template
    digits = str(int(value)).zfill(zeros)
    first_width = len(digits) - len(literals) + 2  # The first place takes all the digits that are left over.
    if first_width < 1:
        places = [""] * (1 - first_width) + list(digits)
    else:
        places = [digits[:first_width], *digits[first_width:]]
    return "".join(literal + place for literal, place in zip(literals, [*places, ""], strict=True))


@lru_cache
def _template(number_format: str) -> tuple[tuple[str, ...], int] | None:
    """Return the text before, between and after a format's digits, and the fewest digits that it shows."""
    for_positives = number_format.partition(";")[0]
    if _PART.sub("", for_positives):
        return None
    literals = [""]
    places = ""
    for part in _PART.finditer(for_positives):
        if part["digit"]:
            places += part["digit"]
            literals.append("")
        else:
            literals[-1] += part["quoted"] or part["escaped"] or part["sign"] or ""
    zeros = len(places.lstrip("#"))
    return (tuple(literals), zeros) if zeros > 1 else None
