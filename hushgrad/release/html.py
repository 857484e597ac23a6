"""A report as one self-contained page.

The wording and the markup are in ``templates/``, where Jinja2 escapes every value. This module prepares the
values.
"""

import base64
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from accountants.statement import round_up
from hushgrad.config.schema import BUILT_IN
from hushgrad.files.dates import date_of
from hushgrad.release.plots import Plot, calibration_plot, effect_plots, epsilon_plot
from hushgrad.release.summary import MetricRow, cautions, metric_rows

_LONG_FIGURE = re.compile(r"\d+\.\d{6,}(e-?\d+)?")  # report.json has every digit.
_MOST_SHOWN = 100  # Columns, or names in one cell.
_ROW_NAMES = {
    "tabular": "row of the table",
    "custom": "example of the data set",
    "chat": "conversation",
    "preferences": "prompt with its two answers",
    "text-to-text": "text with its target",
    **dict.fromkeys(("text", "language-model"), "text"),
    **dict.fromkeys(("images", *BUILT_IN), "image"),
}


class PateDetails(NamedTuple):
    """What the page of a PATE run shows beyond that of any other."""

    plan: Mapping[str, Any]  # The aggregator and its figures, by their keys in report.json.
    budget_png: bytes  # The plot of epsilon against queries.
    data_dependent_figure: str | None  # A sentence, if that figure was released.


class _ChargeRow(NamedTuple):
    purpose: str
    description: str
    event: str
    epsilon_alone: str


class _Curve(NamedTuple):
    plot: Plot
    starts_above_zero: bool


class _Results(NamedTuple):
    rows: list[MetricRow]
    cautions: list[str]
    calibration: Plot | None
    focus: str | None


class _SchemaTable(NamedTuple):
    rows: dict[str, Sequence[str]]
    columns_left_out: int


def page(report: Mapping[str, Any], about: Mapping[str, Any], sections: Mapping[str, str]) -> str:
    """Render a report.

    Args:
        report: The content of ``report.json``.
        about: The content of ``model.json``, which may be empty.
        sections: The headings and bodies of further sections. Both are HTML, and are not escaped.
    """
    caller_sections = {Markup(heading): Markup(body) for heading, body in sections.items() if body}
    return _template("report.html").render(_page_values(report, about), caller_sections=caller_sections)


def pate_page(report: Mapping[str, Any], about: Mapping[str, Any], details: PateDetails) -> str:
    """Render the report of a PATE run, with the sections that show its ``details``."""
    return _template("pate_report.html").render(
        _page_values(report, about),
        caller_sections={},
        plan=_plan_rows(details.plan),
        budget_png=details.budget_png,
        data_dependent_figure=details.data_dependent_figure,
    )


def evaluation_page(report: Mapping[str, Any], notice: str) -> str:
    """Render the metrics of ``hushgrad evaluate``, under a ``notice`` about who may see them."""
    return _template("evaluation.html").render(results=_results(report), notice=notice)


def table(values: Mapping[str, Any]) -> str:
    """Render a table of two columns, for a section of your own in :func:`~hushgrad.report.write_report`.

    Args:
        values: Each row's name and value. Both are escaped. A list or a tuple is joined by commas.

    Returns:
        The HTML of the table.

    >>> table({"Classes": ["<=50K", ">50K"]})
    '<table><tr><th>Classes</th><td>&lt;=50K, &gt;50K</td></tr></table>'
    """
    macros: Any = _template("macros.html").module
    # A plain string, since Markup would escape any HTML that the caller adds to it.
    return str(macros.table(values))


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hushgrad.release"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(base64=_base64, cell_text=_cell_text, round_up=round_up)
    return environment.get_template(name)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _cell_text(value: object) -> str:
    if not isinstance(value, list | tuple):
        return str(value)
    text = ", ".join(map(str, value[:_MOST_SHOWN]))
    if len(value) > _MOST_SHOWN:
        text += f", and {len(value) - _MOST_SHOWN} more in model.json"
    return text


def _page_values(report: Mapping[str, Any], about: Mapping[str, Any]) -> dict[str, Any]:
    """Gather what every page shows."""
    privacy = report["privacy"]
    values = {
        "privacy": privacy,
        "title": report.get("title"),
        "date": report.get("date"),
        "checksums": report.get("sha256", {}),
        "row_name": _ROW_NAMES.get(report["settings"].get("data.name"), "row"),
        "is_calibrated": "calibrated" in about,
        "results": _results(report),
        "effects": report.get("effects"),
        "effect_plots": effect_plots(report["effects"]) if "effects" in report else [],
        "evaluation": report.get("evaluation", {"data": "built-in", "noised": False}),
        "schema": _schema_table(about),
        "settings": report["settings"],
        "versions": report["versions"],
    }
    if privacy["epsilon"] is not None:
        values["charges"] = _charge_rows(privacy)
        values["curve"] = _curve(privacy) if "curve" in privacy else None
    return values


def _results(report: Mapping[str, Any]) -> _Results:
    quality = report.get("quality", {})
    plot = None
    if quality.get("calibration"):
        plot = calibration_plot(quality["calibration"], percent="test_log_loss" in report["metrics"])
    return _Results(metric_rows(report), cautions(report), plot, quality.get("class"))


def _charge_rows(privacy: Mapping[str, Any]) -> list[_ChargeRow]:
    """List the charges. Only an itemised statement gives each one's purpose and its epsilon alone."""
    purposes = privacy.get("purposes", ())
    epsilons = privacy.get("epsilons_alone", ())
    descriptions = privacy.get("descriptions", ())
    return [
        _ChargeRow(
            purpose=purpose or "",
            description=description or "",
            event=_LONG_FIGURE.sub(_shortened, event),
            epsilon_alone="" if epsilon is None else round_up(epsilon),
        )
        for event, purpose, description, epsilon in itertools.zip_longest(
            privacy["charges"], purposes, descriptions, epsilons
        )
    ]


def _shortened(figure: re.Match[str]) -> str:
    return f"{float(figure[0]):.5g}"


def _curve(privacy: Mapping[str, Any]) -> _Curve:
    """Plot epsilon against steps."""
    guarantee = privacy["epsilon"]
    warm_start_epsilon = guarantee - privacy["epsilon_of_this_run"]
    steps, own_epsilons = zip(*privacy["curve"], strict=True)
    epsilons = [warm_start_epsilon + epsilon for epsilon in own_epsilons]
    return _Curve(epsilon_plot(steps, epsilons, guarantee), starts_above_zero=epsilons[0] != 0)


def _schema_table(about: Mapping[str, Any]) -> _SchemaTable:
    """List the classes, and the categories or the scale of each column, that ``model.json`` makes public."""
    columns = list(about.get("columns", ()))
    if "target" in about:
        columns.insert(0, about["target"])
    rows = {}
    if "classes" in about:
        rows["The classes"] = about["classes"]
    for column in columns[:_MOST_SHOWN]:
        rows[column["name"]] = _column_description(column)
    return _SchemaTable(rows, columns_left_out=max(len(columns) - _MOST_SHOWN, 0))


def _column_description(column: Mapping[str, Any]) -> Sequence[str]:
    if column.get("categories"):
        return column["categories"]
    deviation = f"a standard deviation of {column['scale']:,.10g}"
    if column.get("is_date"):
        return f"A date, centred on {date_of(column['centre'])} with {deviation} days"
    return f"A number, centred on {column['centre']:,.10g} with {deviation}"


def _plan_rows(plan: Mapping[str, Any]) -> dict[str, Any]:
    """Label the figures of a PATE plan, and leave out those that its aggregator does not have."""
    rows = {}
    for key, value in plan.items():
        if value is not None:
            label = key.replace("_", " ").capitalize()
            rows[label] = f"{value:.4g}" if isinstance(value, float) else value
    return rows
