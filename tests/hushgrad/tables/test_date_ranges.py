"""A column's range covers its dates, whatever outnumbers them."""

from types import SimpleNamespace

import numpy as np
import pytest

from hushgrad.tables.ranges import rough_ranges


@pytest.mark.parametrize(("other", "is_date"), [(0.0, False), (2932896.0, True)], ids=["zero", "9999-12-31"])
def test_dates_among_placeholders(other, is_date):
    noise = np.random.default_rng(0)
    statistics = SimpleNamespace(
        tells_dates=True,
        deviation=lambda *_: 10.0,
        histograms=lambda _, counts: counts + noise.normal(0, 10, counts.shape),
    )
    days = np.concatenate([np.full(600, other), np.linspace(18_000, 20_000, 400)])
    (found,) = rough_ranges(statistics, [days], [(days > 0) | is_date], len(days))
    assert found.lower <= 18_000
    assert found.upper >= 20_000
