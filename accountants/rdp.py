"""An upper bound on epsilon from Renyi differential privacy (RDP)."""

import functools
import math
from collections import Counter

import numpy as np
from scipy import special

from accountants.convolution import log_sum
from accountants.events import Gaussian, Query
from accountants.losses import Floats, pure_epsilon

ORDERS = np.concatenate([np.arange(11, 110) / 10, np.arange(11, 64), np.round(2 ** np.arange(6, 13.1, 0.25))])

_SERIES_TERMS = 256
_ROUND_OFF = 1e-14  # Added to each log moment, which is the log of a sum near 1.


def upper_bound(queries: Counter[Query], delta: float) -> float:
    """Add the queries' divergences, and convert as in Canonne, Kamath and Steinke 2020."""
    total = sum(float(count) * divergences(query) for query, count in queries.items())
    epsilons = total + np.log1p(-1 / ORDERS) - (math.log(delta) + np.log(ORDERS)) / (ORDERS - 1)
    return max(float(epsilons.min()), 0.0)


@functools.lru_cache(maxsize=4096)
def divergences(query: Query) -> Floats:
    """Upper bounds on the query's Renyi divergence at each of ``ORDERS``, in both directions."""
    scale, rate = np.float64(query.noise.noise_multiplier), query.sample_rate
    if isinstance(query.noise, Gaussian):
        unsampled = ORDERS / (2 * scale**2)
        if rate == 1:
            return unsampled
        whole = ORDERS % 1 == 0
        log_moments = np.empty(len(ORDERS))
        log_moments[whole] = [_whole_log_moment(int(order), rate, scale) for order in ORDERS[whole]]
        log_moments[~whole] = _fractional_log_moments(ORDERS[~whole], rate, scale)
        return np.fmin((log_moments + _ROUND_OFF) / (ORDERS - 1), unsampled)

    # Mironov 2017 for the Laplace mechanism; Bun and Steinke 2016 for any pure epsilon.
    log_moments = np.logaddexp(
        np.log(ORDERS) + (ORDERS - 1) / scale, np.log(ORDERS - 1) - ORDERS / scale
    ) - np.log(2 * ORDERS - 1)
    pure = pure_epsilon(query)
    return np.fmin((log_moments + _ROUND_OFF) / (ORDERS - 1), np.minimum(pure, ORDERS * pure * pure / 2))


def _log_terms(order: Floats | int, k: Floats, rate: float, sigma: float) -> Floats:
    """log of |C(order, k)| rate^k (1 - rate)^(order - k) E_Q[(P / Q)^k]."""
    choose = special.gammaln(order + 1) - special.gammaln(k + 1) - special.gammaln(order - k + 1)
    return choose + k * math.log(rate) + (order - k) * math.log1p(-rate) + k * (k - 1) / (2 * sigma**2)


def _whole_log_moment(order: int, rate: float, sigma: float) -> float:
    """The binomial sum of Mironov, Talwar and Zhang 2019, less the 1 that would swamp it."""
    k = np.arange(2.0, order + 1)
    excess = _log_terms(order, k, rate, sigma) + np.log(-np.expm1(-k * (k - 1) / (2 * sigma**2)))
    return float(np.logaddexp(0, log_sum(excess)))


def _fractional_log_moments(orders: Floats, rate: float, sigma: float) -> Floats:
    """Their two series. Late terms alternate and shrink, so stopping on a positive one errs upward."""
    order, k = orders[:, None], np.arange(float(_SERIES_TERMS))
    crossing = sigma**2 * math.log(1 / rate - 1) + 0.5
    terms = np.logaddexp(
        _log_terms(order, k, rate, sigma) + special.log_ndtr((crossing - k) / sigma),
        _log_terms(order, order - k, rate, sigma) + special.log_ndtr((order - k - crossing) / sigma),
    )
    signs = special.gammasgn(order - k + 1)
    signs[:, -1] = np.maximum(signs[:, -1], 0)
    peaks = terms.max(axis=1)
    return peaks + np.log((signs * np.exp(terms - peaks[:, None])).sum(axis=1))
