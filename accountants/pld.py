"""Lower and upper bounds on epsilon from the privacy loss distribution (PLD).

For a pair P, Q and any statistic, epsilon >= log((P_t - delta) / Q_t), where P_t and Q_t are the chances
that the statistic reaches t. The best t gives equality when the statistic is the loss itself.

- Upper bound: apply the equality to a lattice pair that dominates the true one, for removal and addition.
- Lower bound: apply the inequality to the true pair, with the sum of rounded losses as the statistic.

The lattice is refined until the two agree. Both hold up to floating point.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from accountants import exact, rdp, zcdp
from accountants.convolution import Convolution, Tilted, Window
from accountants.events import ZCDP, EpsilonDelta, Gaussian, Query
from accountants.losses import Floats, Loss, pure_epsilon


class Effort(NamedTuple):
    tolerance: float  # The relative gap between the bounds at which refinement stops.
    cells: int  # The most on a lattice.


USUAL = Effort(2e-3, 2**19)
# For searches, which make many queries. Delta is some twenty times as sensitive as epsilon.
QUICK, FINE = Effort(5e-3, 2**16), Effort(2e-4, 2**18)

_TAIL_SHARE = 1e-5  # The share of delta that pays for cutting each query's tails.
_MOST_QUERIES = 2048  # Distinct ones.
_FULL_SIZED_QUERIES = 4  # More share the cells of this many.
_MAX_TERMS = 10**11  # Beyond this, round-off multiplied by the count is no longer negligible.
_TILTS = np.geomspace(1e-4, 1e7, 78)
_LOG_OUTSIDE = -17.0  # The tilted mass that a window aims to leave out.
_LOG_RANGE = 100  # Where untilting multiplies by more than e to this, round-off is all that is left.
_NEAR_RDP = 20  # Below this epsilon, RDP is several times the tolerance above the truth for Gaussian noise.

_Terms = list[tuple[Loss, int]]


def bounds_or_fallback(queries: Counter[Query], delta: float, effort: Effort = USUAL) -> tuple[float, float]:
    """Bracket epsilon, with another method's upper bound wherever that is better. No query has a delta."""
    upper = math.fsum(count * pure_epsilon(query) for query, count in queries.items())
    if delta == 0 or not queries:
        return upper * (1 - 1e-12), upper
    lower, tight = _bounds(queries, delta, effort)
    upper = min(upper, tight)
    gaussian = all(isinstance(query.noise, Gaussian) for query in queries)
    if not (gaussian and upper * (1 - QUICK.tolerance) <= lower < _NEAR_RDP):
        upper = min(
            upper, rdp.upper_bound(queries, delta), zcdp.tight_epsilon(zcdp.total_rho(queries), delta)
        )
    return float(min(lower, upper)), float(upper)


def _bounds(queries: Counter[Query], delta: float, effort: Effort) -> tuple[float, float]:
    """Where the method cannot cope, the bracket is (0, inf)."""
    (noise, sample_rate), total = next(iter(queries)), queries.total()
    if total == 1 and sample_rate == 1 and isinstance(noise, Gaussian):
        return exact.gaussian_bounds(1 / noise.noise_multiplier, delta)
    if len(queries) == 1 and sample_rate == 1 and isinstance(noise, EpsilonDelta):
        return exact.repeated_bounds(noise.epsilon, total, delta)
    if len(queries) > _MOST_QUERIES or any(isinstance(query.noise, ZCDP) for query in queries):
        return 0.0, math.inf
    tail = delta * _TAIL_SHARE / (2 * total)
    if total > _MAX_TERMS or tail < 1e-300:
        return 0.0, math.inf

    terms = [(Loss(query, tail=tail), count) for query, count in queries.items()]
    guess, removal = _plan(terms, delta, removal=True)
    _, addition = _plan(terms, delta, removal=False)
    span = max(removal.high - removal.low, addition.high - addition.low, *(x.high - x.low for x, _ in terms))
    if not 1e-12 < span < 1e9:
        return 0.0, math.inf
    finest = span / effort.cells * max(len(terms) / _FULL_SIZED_QUERIES, 1) ** 0.5
    # The lattice's error is second order: about total * spacing^2 * (1.4 tilt + 1) / 6.
    spacing = min(math.sqrt(6 * effort.tolerance * guess / (total * (1.4 * removal.tilt + 1))), span / 512)

    spacing *= 0.7 if len(terms) > _FULL_SIZED_QUERIES else 1  # For a schedule, a second pass is slow.
    lower, upper = 0.0, math.inf
    for _ in range(5):
        low, high = _on_lattice(terms, delta, max(spacing, finest), removal, addition)
        lower, upper = max(lower, low), min(upper, high)
        if upper - lower <= effort.tolerance * upper < math.inf or spacing <= finest:
            break
        spacing *= min(max(0.2, 0.85 * math.sqrt(effort.tolerance / (1 - lower / upper))), 0.7)
    return lower, upper


def _plan(terms: _Terms, delta: float, *, removal: bool) -> tuple[float, Window]:
    """Guess epsilon and choose a window by rough Chernoff bounds. This affects tightness only."""
    # A few queries stand in for a long schedule, each for those just weaker than itself.
    ranked = sorted(terms, key=lambda term: -term[0].high)
    stride = math.ceil(len(ranked) / 16)
    rough = [
        (*ranked[i][0].quadrature(), sum(count for _, count in ranked[i : i + stride]))
        for i in range(0, len(ranked), stride)
    ]

    def cumulant(tilts: Floats) -> Floats:
        powers = 1 + tilts if removal else -tilts
        total = np.zeros(len(tilts))
        for losses, log_q, count in rough:
            exponents = powers[:, None] * losses + log_q
            peaks = exponents.max(axis=1)
            total += count * (peaks + np.log(np.exp(exponents - peaks[:, None]).sum(axis=1)))
        return total

    cumulants = cumulant(_TILTS)
    guesses = (cumulants - math.log(delta) - np.log1p(_TILTS)) / _TILTS - np.log1p(1 / _TILTS)
    best = max(int(guesses.argmin()) - 1, 0)  # Slightly less tilt than Chernoff's gives a narrower window.
    tilt = _TILTS[best]
    slopes = tilt * np.geomspace(0.02, 2000, 25)
    highs = (cumulant(tilt + slopes) - cumulants[best] - _LOG_OUTSIDE) / slopes
    lows = -(cumulant(tilt - slopes) - cumulants[best] - _LOG_OUTSIDE) / slopes
    # The window must reach below epsilon, even where the tilted sum is nearly a point.
    low = min(lows.max(), guesses.min() - 10 / tilt)
    window = Window(tilt, low, highs.min(), slopes[lows.argmax()], slopes[highs.argmin()])
    return max(float(guesses.min()), 1e-9), window


def _on_lattice(
    terms: _Terms, delta: float, spacing: float, removal: Window, addition: Window
) -> tuple[float, float]:
    removed, added = Convolution(removal, spacing), Convolution(addition, spacing)
    power, size = Convolution(removal, spacing), Convolution(removal, spacing, extra_tilt=1.0)
    for loss, count in terms:
        cells = loss.cells(spacing)
        last = cells.first + len(cells.losses) - 1
        removed.add(cells.first, cells.log_split, count)
        added.add(-last, (cells.log_split - cells.losses)[::-1], count)
        # Rounding down makes the statistic drift; whole cells move it back into the window.
        drift = count * float((np.exp(cells.log_split) - np.exp(cells.log_p)) @ cells.losses)
        power.add(cells.first, cells.log_p, count, shift=round(drift / spacing))
        size.add(cells.first, cells.log_q, count, shift=round(drift / spacing))
    # Tests below a loss that epsilon is known to pass cannot matter, and are most of the work.
    upper = _upper(removed.result().since(0), delta * (1 - _TAIL_SHARE))
    upper = max(upper, _upper(added.result().since(upper), delta * (1 - _TAIL_SHARE)))
    totals = power.result(), size.result()
    lower = _lower(*(total.since(0.9 * upper) for total in totals), delta=delta)
    return lower if lower >= 0.95 * upper else _lower(*totals, delta=delta), upper


def _upper(total: Tilted, delta: float) -> float:
    """Every error adds mass, and more mass at any loss can only raise epsilon."""
    if not (np.isfinite(total.weights).all() and math.isfinite(total.log_scale)):
        return math.inf
    chernoff = max((total.log_scale - math.log(delta)) / total.tilt, 0.0)
    delta -= float(np.exp(total.log_above()))  # Mass above the window counts in full.
    if not delta > 0:
        return chernoff
    total = total.since(chernoff - _LOG_RANGE / total.tilt)
    p = total.bounded(side=1) * total.scales(math.log(delta), side=1)
    excess = _tails(p) - 1
    start, stop, edge = _useful(total.losses, excess)
    q = _tails(p[start:] * np.exp(edge - total.losses[start:]))
    found = edge + float(np.log(np.max(excess[start:stop] / q[: stop - start], initial=0.0)))
    # Mass below the window is unknown, and is irrelevant only to an epsilon above it.
    return min(max(found, float(total.losses[0]), 0.0), chernoff) if found < math.inf else chernoff


def _lower(power: Tilted, size: Tilted, *, delta: float) -> float:
    """Every error takes from the test's power or adds to its size."""
    power = power.since((power.log_scale - math.log(delta) - _LOG_RANGE) / power.tilt)
    scales = power.scales(math.log(delta), side=-1)
    excess = _tails(power.bounded(side=-1) * scales) - 2 * (power.above + power.below) * scales - 1
    start, stop, edge = _useful(power.losses, excess)
    size, log_unit = size.since(float(power.losses[start])), math.log(delta) - edge
    q = _tails(size.bounded(side=1) * size.scales(log_unit, side=1))[: stop - start]
    q += np.exp(size.log_above() - log_unit) + 1e-300
    # The outputs that were cut off count as "absent", so neither chance needs a correction for them.
    found = edge + float(np.log(np.max(excess[start:stop] / q, initial=0.0)))
    return max(found, 0.0) if found < math.inf else 0.0


def _useful(losses: Floats, excess: Floats) -> tuple[int, int, float]:
    """The tests worth trying, and the last loss that is reached more often than delta.

    Epsilon is at most that loss, and in float64 cannot be 40 below it.
    """
    found = np.flatnonzero(excess > 0)
    if not len(found):
        return 0, 0, float(losses[0])
    edge = float(losses[found[-1]])
    return int(losses.searchsorted(edge - 40)), int(found[-1]) + 1, edge


def _tails(masses: Floats) -> Floats:
    return masses[::-1].cumsum()[::-1]
