"""Where the marks of a report's plots go. ``templates/plots.html`` draws them, and escapes all text."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from hushgrad.files.dates import date_of, days_of

_MOST_COLUMNS = 12
_MOST_CATEGORIES = 8
_LONGEST_LABEL = 22
_ROW_HEIGHT = 17
_DATE_TICKS = 3  # Whole dates are wide.

Point = tuple[float, float]


class Tick(NamedTuple):
    position: float
    label: str


class Plot(NamedTuple):
    """A plot's marks, in pixels from its top left corner."""

    title: str
    size: Point
    area: tuple[float, float, float, float]  # Left, top, right and bottom.
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    guide: tuple[Point, Point]  # A dashed line to compare with.
    lines: Sequence[Sequence[Point]] = ()  # For each series.
    dots: Sequence[Sequence[Point]] = ()
    whiskers: Sequence[tuple[Point, Point]] = ()
    x_label: str = ""
    y_label: str = ""


class _Axis:
    """Maps values from ``lowest`` to ``highest`` onto the pixels from ``start`` to ``end``."""

    def __init__(self, lowest: float, highest: float, start: float, end: float) -> None:
        self.lowest = lowest
        self.highest = highest if highest > lowest else lowest + max(abs(lowest), 1)
        self.start = start
        self.end = end

    def __call__(self, value: float) -> float:
        share = (value - self.lowest) / (self.highest - self.lowest)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, most: int, *, percent: bool = False, least_step: float = 0) -> list[Tick]:
        """Return at most one more than ``most`` ticks, at round values."""
        wanted = max((self.highest - self.lowest) / most, least_step)
        power = 10 ** math.floor(math.log10(wanted))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted)
        multiples = range(math.ceil(self.lowest / step), math.floor(self.highest / step) + 1)
        values = [multiple * step for multiple in multiples]
        return [Tick(self(value), f"{100 * value:.6g}%" if percent else _short(value)) for value in values]

    def date_ticks(self, most: int) -> list[Tick]:
        """Return ticks on an axis of days since 1970: the starts of years, or over a short time, of days."""
        first, last = date_of(self.lowest), date_of(self.highest)
        years = range(first.year + 1, last.year + 1)
        if len(years) > 1:
            years = years[:: math.ceil(len(years) / most)]
            return [Tick(self(days_of(datetime(year, 1, 1))), str(year)) for year in years]
        days = range(math.ceil(self.lowest), math.floor(self.highest) + 1)
        step = len(days) // _DATE_TICKS + 1
        return [Tick(self(day), str(date_of(day))) for day in days[step // 2 :: step]]

    def odds_ticks(self) -> list[Tick]:
        """Return ticks that label log-odds by the factor on the odds, on an axis that is even about 0."""
        factors = [
            factor for factor in (1.01, 1.1, 1.5, 2, 3, 5, 10, 30, 100) if math.log(factor) <= self.highest
        ]
        ticks = [Tick(self(0), "1")]
        for factor in factors[-1:]:
            ticks.append(Tick(self(math.log(factor)), f"\N{MULTIPLICATION SIGN}{factor:g}"))
            ticks.append(Tick(self(-math.log(factor)), f"\N{DIVISION SIGN}{factor:g}"))
        return ticks


def _short(value: float) -> str:
    return f"{value:,.7g}" if abs(value) >= 10_000 else f"{value:.7g}"


def epsilon_plot(steps: Sequence[float], epsilons: Sequence[float], guarantee: float) -> Plot:
    """Plot epsilon against steps, under a line at the guarantee."""
    x = _Axis(0, steps[-1], 56, 680)
    y = _Axis(0, 1.1 * guarantee, 150, 10)
    return Plot(
        title="Epsilon against steps",
        size=(700, 190),
        area=(x.start, y.end, x.end, y.start),
        x_ticks=x.ticks(8, least_step=1),
        y_ticks=y.ticks(5),
        guide=((x.start, y(guarantee)), (x.end, y(guarantee))),
        lines=[[(x(step), y(epsilon)) for step, epsilon in zip(steps, epsilons, strict=True)]],
        x_label="Steps",
        y_label="Epsilon",
    )


def calibration_plot(groups: Sequence[Mapping[str, Any]], *, percent: bool) -> Plot:
    """Plot what was observed against what was predicted, beside the line on which they are equal."""
    values = [value for group in groups for value in (group["predicted"], group["observed"])]
    values += [end for group in groups for end in group.get("range", ())]
    margin = 0.05 * (max(values) - min(values))
    lowest = 0 if percent else min(values) - margin
    highest = min(max(values) + margin, 1) if percent else max(values) + margin
    x = _Axis(lowest, highest, 76, 400)
    y = _Axis(lowest, highest, 240, 10)
    whiskers = [
        ((x(group["predicted"]), y(group["range"][0])), (x(group["predicted"]), y(group["range"][1])))
        for group in groups
        if "range" in group
    ]
    return Plot(
        title="Observed against predicted",
        size=(430, 280),
        area=(x.start, y.end, x.end, y.start),
        x_ticks=x.ticks(6, percent=percent),
        y_ticks=y.ticks(6, percent=percent),
        guide=((x.start, y.start), (x.end, y.end)),
        dots=[[(x(group["predicted"]), y(group["observed"])) for group in groups]],
        whiskers=whiskers,
        x_label="Predicted",
        y_label="Observed",
    )


def effect_plots(effects: Mapping[str, Any]) -> list[Plot]:
    """Plot the columns with the largest effects, all on one scale."""
    columns = effects["columns"][:_MOST_COLUMNS]
    largest = max(abs(effect) for column in columns for series in column["effects"] for effect in series)
    reach = 1.05 * largest or 1.0
    are_odds = effects["kind"] == "log-odds"
    return [
        (_category_plot if isinstance(column["values"][0], str) else _number_plot)(column, reach, are_odds)
        for column in columns
    ]


def _number_plot(column: Mapping[str, Any], reach: float, are_odds: bool) -> Plot:
    values = column["values"]
    x = _Axis(values[0], values[-1], 56, 310)
    y = _Axis(-reach, reach, 108, 6)
    return Plot(
        title=column["name"],
        size=(340, 130),
        area=(x.start, y.end, x.end, y.start),
        x_ticks=x.date_ticks(5) if column.get("is_date") else x.ticks(5),
        y_ticks=y.odds_ticks() if are_odds else y.ticks(5),
        guide=((x.start, y(0)), (x.end, y(0))),
        lines=[list(zip(map(x, values), map(y, series), strict=True)) for series in column["effects"]],
    )


def _category_plot(column: Mapping[str, Any], reach: float, are_odds: bool) -> Plot:
    names = column["values"]
    effects = column["effects"]
    by_size = sorted(range(len(names)), key=lambda row: -max(abs(series[row]) for series in effects))
    rows = sorted(by_size[:_MOST_CATEGORIES], key=lambda row: -effects[0][row])
    title = column["name"]
    if len(rows) < len(names):
        title += f" (the {len(rows)} largest effects)"
    x = _Axis(-reach, reach, 150, 320)
    y = _Axis(-0.5, len(rows) - 0.5, 6, 6 + _ROW_HEIGHT * len(rows))
    return Plot(
        title=title,
        size=(340, y.end + 22),
        area=(x.start, y.start, x.end, y.end),
        x_ticks=x.odds_ticks() if are_odds else x.ticks(4),
        y_ticks=[Tick(y(place), _cut(names[row])) for place, row in enumerate(rows)],
        guide=((x(0), y.start), (x(0), y.end)),
        dots=[[(x(series[row]), y(place)) for place, row in enumerate(rows)] for series in effects],
    )


def _cut(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "\N{HORIZONTAL ELLIPSIS}"
