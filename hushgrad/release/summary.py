"""A release's results in a few words, for the terminal and the report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from accountants.statement import round_up

TOO_NOISY = "too noisy to tell"

_METRIC_LABELS = {
    "test_accuracy": "Test accuracy",
    "test_auc": "AUC",
    "test_log_loss": "Log-loss",
    "test_mae": "Mean absolute error",
    "test_rmse": "Root mean squared error",
    "test_share_capped": "Errors over the cap",
    "test_mean_prediction": "Mean prediction",
    "test_mean_target": "Mean of the target",
    "test_loss": "Test loss",
    "test_perplexity": "Test perplexity",
    "test_perplexity_before": "Perplexity before training",
}
_CLASS_LABELS = {
    "test_recall": "Share of {!r} that is flagged",
    "test_mean_prediction": "Mean predicted chance of {!r}",
    "test_mean_target": "Observed share of {!r}",
}
_SHARES = ("test_accuracy", "test_share_capped")
_MEANS = ("test_mean_prediction", "test_mean_target")
_LOSSES = ("test_log_loss", "test_rmse")
_LOW_RECALL = 0.5


class MetricRow(NamedTuple):
    """One metric as text. What it does not have is empty."""

    label: str
    cap: str  # How each row's value was clamped.
    value: str
    range: str
    constant: str

    @property
    def full_label(self) -> str:
        return f"{self.label} ({self.cap})" if self.cap else self.label

    @property
    def full_value(self) -> str:
        return f"{self.value} (noised: {self.range})" if self.range else self.value


def metric_rows(report: Mapping[str, Any]) -> list[MetricRow]:
    """Return each metric of a report, with its range if it is noised and a constant's if that is known."""
    evaluation = report.get("evaluation", {})
    quality = report.get("quality", {})
    focus = quality.get("class")
    rows = []
    for name, value in report["metrics"].items():
        is_of_class = focus is not None and name in _CLASS_LABELS
        is_share = is_of_class or name in _SHARES
        label = _CLASS_LABELS[name].format(focus) if is_of_class else _METRIC_LABELS.get(name, name)
        is_too_noisy = name in evaluation.get("too_noisy", ())
        ends = [_figure(end, is_share) for end in evaluation.get("ranges", {}).get(name, ())]
        constant = ""
        if name in quality.get("constant", {}) and not is_too_noisy:
            constant = _figure(quality["constant"][name], is_share)
            if constant_ends := evaluation.get("constant_ranges", {}).get(name):
                constant += f" ({' to '.join(_figure(end, is_share) for end in constant_ends)})"
        rows.append(
            MetricRow(
                label=label,
                cap=_cap_text(name, evaluation.get("caps", {}).get(name)),
                value=TOO_NOISY if is_too_noisy else _figure(value, is_share),
                range=" to ".join(ends),
                constant=constant,
            )
        )
    return rows


def shown_metrics(report: Mapping[str, Any]) -> dict[str, str]:
    """Return the label and the text of each metric in a report. A noised one comes with its range."""
    return {row.full_label: row.full_value for row in metric_rows(report)}


def _figure(value: float, is_share: bool = False) -> str:
    if is_share:
        return f"{value:.1%}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.{3 if abs(value) < 1 else 4}g}"


def _cap_text(name: str, cap: list[float] | None) -> str:
    if cap is None:
        return ""
    if name in _MEANS:
        return f"each row's kept from {_figure(cap[0])} to {_figure(cap[1])}"
    return f"each row's capped at {_figure(cap[1])}"


def cautions(report: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each way in which a report's metrics could be taken for more than they are."""
    metrics = report["metrics"]
    evaluation = report.get("evaluation", {})
    quality = report.get("quality", {})
    too_noisy = evaluation.get("too_noisy", ())
    known = {name: value for name, value in metrics.items() if name not in too_noisy}
    sentences = []
    if too_noisy:
        can_be_evaluated = bool(quality)  # Only classifiers and regressions can.
        remedy = "Give data.test_path, if you have rows that are public"
        if can_be_evaluated:
            remedy = "Use hushgrad evaluate on rows that are public, or that you keep to yourself"
        sentences.append(
            "At this budget there are too few held-out units to measure every figure: the noise hides some. "
            f"{remedy}."
        )
    if "test_rmse" in evaluation.get("caps", {}):
        sentences.append(
            "The errors are capped, to protect the held-out units. If a few are far over the cap, the "
            "uncapped figures are much larger. hushgrad evaluate gives those."
        )
    for name in _LOSSES:
        if name in known and name in quality.get("constant", {}):
            least = evaluation.get("ranges", {}).get(name, [known[name]])[0]
            most = evaluation.get("constant_ranges", {}).get(name, [quality["constant"][name]])[-1]
            if least >= most:
                sentences.append(f"By its {_METRIC_LABELS[name].lower()}, it is no better than a constant.")
    if known.get("test_recall", 1) < _LOW_RECALL:
        sentences.append(
            f"Most rows of {quality['class']!r} are not flagged, as their chance is under a half. Judge by "
            "the AUC and its range, not the accuracy, and give predict a lower --threshold."
        )
    return sentences


def metrics_table(report: Mapping[str, Any]) -> str:
    """Return the metrics as aligned lines of text, followed by any cautions."""
    rows = metric_rows(report)
    cells = [(row.full_label, row.full_value, row.constant) for row in rows]
    cells.insert(0, ("", "This model", "A constant"))
    label_width, value_width = (max(len(line[column]) for line in cells) for column in (0, 1))
    lines = [
        f"  {label:{label_width}}  {value:{value_width}}  {other}".rstrip() for label, value, other in cells
    ]
    return "\n".join([*lines, *cautions(report)])


def announce(report: Mapping[str, Any], out: Path) -> None:
    """Print a finished run's result, its guarantee, and what in the folder ``out`` may be published."""
    privacy = report["privacy"]
    has_table = bool(report.get("quality", {}).get("constant"))
    result = "Trained" if has_table else _result_text(report)
    if privacy["epsilon"] is None:
        print(f"{result} with NO PRIVACY.")
    else:
        print(f"{result} at epsilon {round_up(privacy['epsilon'])}, delta {privacy['delta']!r}.")
    if has_table:
        print(metrics_table(report))
    elif sentences := cautions(report):
        print("\n".join(sentences))
    if privacy["epsilon"] is None:
        print(f"This is a baseline to compare with: publish nothing in {out}.")
        return
    if privacy["seeded"]:
        print("A seed was set, so this guarantee holds only while the seed is secret.")
    print(f"Publish {out / 'release'}; keep {out / 'private'} to yourself.")


def _result_text(report: Mapping[str, Any]) -> str:
    rows = [row for row in metric_rows(report) if row.value != TOO_NOISY]  # A caution tells of the others.
    if not rows:
        return "Trained"
    text = ", ".join(f"{row.full_label.lower()} {row.full_value}" for row in rows)
    return text[0].upper() + text[1:]
