"""Zero-concentrated differential privacy (Bun and Steinke 2016): one number, rho, which adds."""

import math
from collections import Counter

from accountants.events import Query
from accountants.losses import own_rho, pure_epsilon
from accountants.search import crossing


def total_rho(queries: Counter[Query]) -> float:
    return math.fsum(count * rho_of(query) for query, count in queries.items())


def rho_of(query: Query) -> float:
    """Sampling lowers it only by way of a pure epsilon: a sampled Gaussian has the rho of a plain one."""
    rho, epsilon = own_rho(query.noise), pure_epsilon(query)
    return max(epsilon * epsilon / 2 if rho is None else rho, math.ulp(0))


def classic_epsilon(rho: float, delta: float) -> float:
    """Their Proposition 1.3."""
    return math.inf if delta == 0 else rho + 2 * math.sqrt(rho) * math.sqrt(-math.log(delta))


def tight_epsilon(rho: float, delta: float) -> float:
    """Canonne, Kamath and Steinke 2020, Corollary 13, at the best order 1 + t. Any order is valid."""
    if delta == 0 or rho == math.inf:
        return math.inf
    log_t = crossing(
        lambda x: (
            math.log(rho * math.exp(x) * math.exp(x) + math.log1p(math.exp(x))) - math.log(-math.log(delta))
        ),
        -700.0,
        700.0,
        tolerance=1e-9,
    )
    t = math.exp(log_t)
    return max((1 + t) * rho - math.log1p(1 / t) - (math.log(delta) + math.log1p(t)) / t, 0.0)
