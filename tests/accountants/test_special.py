import math

import mpmath
import numpy as np
import pytest

from accountants import special


@pytest.mark.parametrize("z", [-1e150, -1e4, -40, -35.001, -34.999, -9, -1e-9, 0, 0.7, 9, 34, 1e9])
def test_log_ndtr(z):
    with mpmath.workdps(300):
        truth = float(mpmath.log(mpmath.ncdf(z))) if z > -1e99 else -z * z / 2
    assert special.log_ndtr(z) == pytest.approx(truth, rel=1e-15 if z < 1 else 1e-12, abs=0)
    assert special.log_ndtr(np.full((2, 3), z)).tolist() == [[special.log_ndtr(z)] * 3] * 2


def test_the_ends():
    assert special.log_ndtr(np.array([-math.inf, math.inf])).tolist() == [-math.inf, 0]
    assert [special.ndtri(p) for p in (0, 0.5, 1)] == [-math.inf, 0, math.inf]
    assert special.ndtr(special.ndtri(1e-300)) == pytest.approx(1e-300, rel=1e-11, abs=0)
