"""Python's special functions, over arrays. Importing SciPy's takes longer than all the rest of a command."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FAR = 35.0  # Standard deviations. Past about 37 the tail underflows.


def _each(function: Callable[[float], float], x: Any) -> NDArray[np.float64]:
    x = np.asarray(x, np.float64)
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def gammaln(x: Any) -> NDArray[np.float64]:
    return _each(math.lgamma, x)


def ndtr(z: Any) -> NDArray[np.float64]:
    """The standard normal distribution function."""
    return _each(math.erfc, np.multiply(z, -math.sqrt(0.5))) / 2


def log_ndtr(z: Any) -> NDArray[np.float64]:
    size = np.abs(z)
    tail = ndtr(-np.minimum(size, _FAR))
    result = np.where(np.greater(z, 0), np.log1p(-tail * (size < _FAR)), np.log(tail))
    if (far := np.less(z, -_FAR)).any():  # The asymptotic series, whose next term is below 1e-18.
        x = np.asarray(size)[far]
        series = np.polyval([-135135, 10395, -945, 105, -15, 3, -1, 0], 1 / x / x)
        result[far] = np.log1p(series) - x * x / 2 - np.log(x) - math.log(2 * math.pi) / 2
    return result


def ndtri(p: float) -> float:
    """The inverse of :func:`ndtr`."""
    return NormalDist().inv_cdf(p) if 0 < p < 1 else math.copysign(math.inf, p - 0.5)
