"""Finding where each column's numbers lie, with no bounds given, from noised histograms.

The first histogram has a bin for each power of 4, and so covers any scale. Two more close in on the range.

Privacy:
    A value falls in one bin of its column, and the bins follow from earlier answers alone. In the first
    histogram a date counts as -1, so that its sign tells a column of dates at no further cost.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hushgrad.files.cells import TEXT
from hushgrad.preprocessing.private_statistics import PrivateStatistics, Statistic

Floats = NDArray[np.float64]

# The first histogram's bins: the negative numbers, one bin around 0, and the positive numbers.
_EXPONENTS = np.arange(-20, 33)
EDGES: Floats = np.concatenate([-(4.0 ** _EXPONENTS[::-1]), 4.0**_EXPONENTS])
_BIN_EXPONENTS = np.concatenate([_EXPONENTS[:0:-1], [0], _EXPONENTS[1:]])
ZERO_BIN = len(_EXPONENTS) - 1
_ORDINARY_EXPONENT = 2  # Numbers from 4 to 16.

_OUTLIER_SHARE = 3e-4  # A bin with a share of the units near this is ignored, even where there is no noise.
_ENOUGH_DEVIATIONS = 12  # A column's commonest bin holds a quarter of it or more, which must stand out.
_BESIDE_DEVIATIONS = 2.5  # A bin beside an occupied one is occupied above this.
_APART_DEVIATIONS = 4.5  # A bin anywhere is. Of 32 empty bins, one passes in about one run of 10,000.
_DATE_DEVIATIONS = 2.5  # A column's dates must outweigh its numbers by this.
_DATE_BINS = (_BIN_EXPONENTS > 0) & (_BIN_EXPONENTS <= 8)  # The years from 1790 to 2149.
_FEWEST_BINS = 4
_MOST_BINS = 32


class ColumnRange(NamedTuple):
    """What the noised histograms so far say about one column."""

    lower: float
    upper: float
    numbers: float  # The noised count of the units that have a number.
    texts: float  # The noised count of those that have text.
    centre: float = 0.0
    spread: float = 1.0
    is_date: bool = False


def rough_ranges(
    statistics: PrivateStatistics, columns: list[Floats], are_dates: list[NDArray[np.bool_]], units: float
) -> list[ColumnRange]:
    """Find each column's range to a power of 4, and count its numbers and its texts.

    Args:
        statistics: What noises and charges the histograms.
        columns: What :func:`numbers_of` gave for one row of each unit.
        are_dates: Which of those are dates.
        units: The expected number of those rows, which is public.
    """
    counts = np.zeros((len(columns), len(EDGES)), np.int64)  # The last bin is for text.
    for column_counts, values, is_date in zip(counts, columns, are_dates, strict=True):
        column_counts[:-1] = histogram(values, EDGES)
        if statistics.tells_dates:
            column_counts[:-1] -= 2 * _DATE_BINS * histogram(values[is_date], EDGES)
        column_counts[-1] = (values == TEXT).sum()
    noise = _noise_level(statistics, Statistic.TYPES, len(columns), units)
    if units < _ENOUGH_DEVIATIONS * noise:
        warnings.warn(
            f"this budget and {units:.0f} units are too few to learn the scales of {len(columns)} columns "
            "well; declare bounds in data.columns, or use fewer columns",
            stacklevel=1,
        )
    noised = statistics.histograms(Statistic.TYPES, counts)
    ranges = []
    for signed_counts, texts in zip(noised[:, :-1], noised[:, -1], strict=True):
        holds_dates = statistics.tells_dates and _holds_dates(signed_counts, noise)
        # Dates that zeros or a placeholder outnumber still count toward the range.
        of_dates = _DATE_BINS & (holds_dates | (signed_counts < -_APART_DEVIATIONS * noise))
        sizes = np.where(of_dates & statistics.tells_dates, -signed_counts, signed_counts)
        ranges.append(_rough_range(sizes, texts=texts, noise=noise)._replace(is_date=holds_dates))
    return ranges


def _holds_dates(signed_counts: Floats, noise: float) -> bool:
    """Say whether the bin that stands out most is one of dates."""
    most_dates = -signed_counts[_DATE_BINS].min()
    most_numbers = max(_scores(signed_counts, noise).max(), signed_counts[ZERO_BIN])
    return bool(most_dates - _DATE_DEVIATIONS * noise > most_numbers)


def _scores(counts: Floats, noise: float) -> Floats:
    """Rate each bin as the column's peak. Where there is only noise, ordinary sizes are the better guess."""
    scores = counts - 0.35 * noise * np.abs(_BIN_EXPONENTS - _ORDINARY_EXPONENT)
    scores[ZERO_BIN] = -np.inf  # Zeros say nothing about a scale.
    return scores


def _rough_range(counts: Floats, *, texts: float, noise: float) -> ColumnRange:
    """Span the bins whose noised ``counts`` stand out. The further from the peak, the more they must."""
    peak = _scores(counts, noise).argmax()

    distance = np.abs(_BIN_EXPONENTS - _BIN_EXPONENTS[peak])
    distance[ZERO_BIN] = 0
    occupied = counts > noise * np.minimum(2.2 + 0.6 * distance, 5)
    occupied[peak] = True
    occupied_bins = np.flatnonzero(occupied)
    return ColumnRange(
        lower=EDGES[occupied_bins[0]],
        upper=EDGES[occupied_bins[-1] + 1],
        numbers=counts[occupied].sum(),
        texts=texts if texts > 2 * noise else 0.0,
    )


def refine_ranges(
    statistics: PrivateStatistics,
    statistic: Statistic,
    columns: list[Floats],
    ranges: list[ColumnRange],
    units: float,
) -> list[ColumnRange]:
    """Narrow each of ``ranges`` by a histogram across it, which is charged as ``statistic``."""
    noise = _noise_level(statistics, statistic, len(columns), units)
    bins = int(min(max(units / (6 * noise), _FEWEST_BINS), _MOST_BINS))  # An even share is 6 deviations.
    edges = [np.linspace(column_range.lower, column_range.upper, bins + 1) for column_range in ranges]
    counts = np.array(list(map(histogram, columns, edges)), np.int64).reshape(len(columns), bins)
    noised = statistics.histograms(statistic, counts)
    refined = []
    for column_range, column_edges, column_counts in zip(ranges, edges, noised, strict=True):
        # A range that reaches 0 may be of zeros and a thin tail, whose bins are only just above the noise.
        is_lenient = statistics.is_first_release or column_range.lower <= 0 <= column_range.upper
        occupied = (_above_noise if is_lenient else _occupied)(column_counts, noise)
        refined.append(_narrowed(column_range, column_edges, column_counts, occupied))
    return refined


def _above_noise(counts: Floats, noise: float) -> NDArray[np.bool_]:
    return counts > _BESIDE_DEVIATIONS * noise


def _occupied(counts: Floats, noise: float) -> NDArray[np.bool_]:
    """Mark the bins that stand well out of the noise, and their neighbours as far as those are above it.

    Among many empty bins one is often a little above the noise, and it would stretch the range to itself.
    """
    likely = _above_noise(counts, noise)
    certain = counts > _APART_DEVIATIONS * noise
    if not certain.any():
        return likely
    stretch_of_bin = np.cumsum(~likely)
    return likely & np.isin(stretch_of_bin, stretch_of_bin[certain])


def _narrowed(
    column_range: ColumnRange, edges: Floats, counts: Floats, occupied: NDArray[np.bool_]
) -> ColumnRange:
    """Drop the empty bins at either end, if the rest hold most numbers, and find their centre and spread."""
    occupied_bins = np.flatnonzero(occupied)
    if len(occupied_bins):
        start = occupied_bins[0]
        stop = occupied_bins[-1] + 1
        if counts[start:stop].sum() > 0.6 * column_range.numbers:
            counts = counts[start:stop]
            edges = edges[start : stop + 1]

    weights = counts.clip(min=1e-9)
    middles = (edges[:-1] + edges[1:]) / 2
    centre = float(np.average(middles, weights=weights))
    variance_between_bins = np.average((middles - centre) ** 2, weights=weights)
    variance_within_bin = (edges[1] - edges[0]) ** 2 / 12
    spread = math.sqrt(variance_between_bins + variance_within_bin)
    return column_range._replace(lower=edges[0], upper=edges[-1], centre=centre, spread=spread)


def _noise_level(statistics: PrivateStatistics, statistic: Statistic, columns: int, units: float) -> float:
    """Return the size of a count that means nothing: the noise's deviation, or a few outliers."""
    return max(statistics.deviation(statistic, columns), _OUTLIER_SHARE * units)


def histogram(values: Floats, edges: Floats) -> NDArray[np.intp]:
    """Count the numbers in each bin. One beyond the edges counts in the last bin on its side."""
    bins = np.searchsorted(edges[1:-1], values[np.isfinite(values)], side="right")
    return np.bincount(bins, minlength=len(edges) - 1)
