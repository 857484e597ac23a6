"""What a run says about itself. Everything here may be published."""

import datetime
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from accountants import EpsilonDelta, Event, Statement, epsilon, in_plain_words, true_positive_rate
from dpsgd.statement import CHECKPOINTS_NOT_COVERED
from hushgrad import __version__
from hushgrad.config.loading import as_dict
from hushgrad.config.pate_schema import PateConfig
from hushgrad.config.schema import BUILT_IN, Config
from hushgrad.release.charges import in_words
from hushgrad.release.html import PateDetails, page, pate_page
from hushgrad.release.model_card import write_model_card
from hushgrad.release.versions import REPORT_VERSION

# Named one by one, so that a new key stays private until it is added here.
PUBLIC_KEYS = (
    "data.name",
    "data.target",
    "data.unit",
    "data.rows_per_unit",
    "data.holdout",
    "data.max_length",
    "data.image_size",
    "data.augment",
    "features.name",
    "features.normalise",
    "features.centre",
    "features.components",
    "features.project",
    "features.whitening",
    "features.share",
    "model.name",
    "model.hidden",
    "model.tune",
    "model.lora_rank",
    "model.precision",
    "privacy.enabled",
    "privacy.epsilon",
    "privacy.delta",
    "privacy.schema_share",
    "privacy.max_grad_norm",
    "privacy.mechanism",
    "privacy.bands",
    "privacy.max_batch_size",
    "privacy.clipping",
    "training.epochs",
    "training.batch_size",
    "training.learning_rate",
    "training.optimizer",
    "training.momentum",
    "training.weight_decay",
    "training.cooldown",
    "training.ema_decay",
    "training.views",
    "training.class_weights",
    "training.dpo_beta",
    "training.loss",
)


def not_covered(
    data_name: str, task_exclusions: Sequence[str], *, public_test: bool, pretrained: bool = True
) -> tuple[str, ...]:
    """List what the guarantee of a command leaves out.

    This replaces the library's own list, which cannot assume that whatever is learnt from the data is
    charged.

    Args:
        data_name: The config's ``data.name``.
        task_exclusions: The task's own ``not_covered``.
        public_test: Whether the metrics are exact, on test data that is treated as public.
        pretrained: Whether the model may have seen other data first.
    """
    exclusions = []
    if public_test:
        exclusions.append("Test data, and metrics computed on it: they are treated as public.")
    exclusions += [
        "Tuning: settings chosen by looking at this data or at other runs on it.",
        "Other releases from the same people. Each adds to what is known of them.",
    ]
    if pretrained:
        exclusions.append("Data that the model was pretrained on.")
    if data_name not in BUILT_IN:
        exclusions.append(
            "What the config declares, such as classes, categories and bounds: it is treated as public."
        )
    exclusions += [
        *task_exclusions,
        "Anything learnt from the data before hushgrad read it, or by code of the user's own.",
        CHECKPOINTS_NOT_COVERED,
        "Rounding that depends on a batch's size, as on a GPU.",
        "Timing, error messages and warnings, and whether the run finished.",
    ]
    return tuple(exclusions)


def itemised_statement(
    statement: Statement, charges: Mapping[str, Event], worst: Sequence[Event], delta: float
) -> dict[str, Any]:
    """Return a statement as the report's ``privacy`` section, with the purpose and the cost of each charge.

    Args:
        statement: The guarantee.
        charges: Each charge, by its purpose.
        worst: A unit is exposed to one of these. The plain words describe the one that reveals most.
        delta: The delta at which each charge's own epsilon is given.
    """
    epsilons_alone = [_epsilon_alone(event, delta) for event in charges.values()]
    most_revealing = max(worst, key=true_positive_rate) if len(worst) > 1 else worst[0]
    itemised = replace(statement, charges=tuple(map(repr, charges.values())))
    return itemised.to_dict() | {
        "purposes": list(charges),
        "descriptions": [in_words(event) for event in charges.values()],
        "epsilons_alone": epsilons_alone,
        "in_plain_words": in_plain_words(most_revealing),
    }


def _epsilon_alone(event: Event, delta: float) -> float:
    if isinstance(event, EpsilonDelta):  # It has a delta of its own.
        return event.epsilon
    return epsilon(event, delta=delta)


def build_report(
    privacy: Mapping[str, Any],
    settings: Mapping[str, Any],
    metrics: Mapping[str, float],
    evaluation: Mapping[str, Any],
    task_libraries: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the content of ``report.json``: these sections, and the versions of the libraries used."""
    return {
        "format_version": REPORT_VERSION,
        "privacy": privacy,
        "metrics": metrics,
        "evaluation": evaluation,
        "settings": settings,
        "versions": _versions(settings, task_libraries),
    }


def _versions(settings: Mapping[str, Any], task_libraries: Sequence[str]) -> dict[str, str]:
    libraries = ["numpy", *task_libraries]
    if "model.lora_rank" in settings:
        libraries.append("peft")
    versions = {"hushgrad": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return versions | {name: importlib.metadata.version(name) for name in libraries}


def report_of(
    privacy: Mapping[str, Any],
    config: Config | PateConfig,
    public_keys: Iterable[str],
    *,
    test_accuracy: float | None,
) -> dict[str, Any]:
    """Build the report of a classifier whose test data is public.

    Args:
        privacy: The ``privacy`` section, such as ``Statement.to_dict()``.
        config: The run's settings.
        public_keys: The settings to publish, such as ``"privacy.epsilon"``. ``data.name`` always is.
        test_accuracy: The accuracy, which is published without noise. None if nothing was measured.

    Returns:
        The content of ``report.json``, for :func:`write_report`.

    Raises:
        KeyError: If one of ``public_keys`` is not a key of the config.
    """
    values = as_dict(config)
    settings = {key: values[key] for key in ("data.name", *public_keys)}
    title = {"title": config.title}
    if test_accuracy is None:
        return build_report(privacy, settings, metrics={}, evaluation={"data": None, "noised": False}) | title
    source = "built-in" if config.data.name in BUILT_IN else "supplied"
    metrics = {"test_accuracy": test_accuracy}
    return build_report(privacy, settings, metrics, evaluation={"data": source, "noised": False}) | title


def write_report(
    report: Mapping[str, Any],
    folder: Path,
    sections: Mapping[str, str] | None = None,
    *,
    about: Mapping[str, Any] | None = None,
) -> None:
    """Write ``report.json`` and ``report.html``, and for a Hugging Face model its card.

    Args:
        report: The content of ``report.json``. The page escapes all of it.
        folder: An existing folder. The report gets the date, and the checksums of the model's files in it.
        sections: The headings and bodies of further sections, which follow the charges. Both are HTML and
            are not escaped, so put any text from data through ``table`` or ``html.escape``.
        about: The content of ``model.json``, whose classes and columns the page lists.

    Raises:
        ValueError: If the report holds a number that is not finite.
    """
    report = _identified(report, folder)
    _write_json(report, folder)
    (folder / "report.html").write_text(page(report, about or {}, sections or {}), "utf-8")
    write_model_card(report, about or {}, folder)


def write_pate_report(
    report: Mapping[str, Any], folder: Path, details: PateDetails, *, about: Mapping[str, Any]
) -> None:
    """Do as :func:`write_report` for a PATE run, whose page also shows ``details``."""
    report = _identified(report, folder)
    _write_json(report, folder)
    (folder / "report.html").write_text(pate_page(report, about, details), "utf-8")


def _identified(report: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Add the date, and the SHA-256 of each file that the model's predictions depend on."""
    checksums = {}
    for path in [*sorted(folder.rglob("*.safetensors")), *folder.glob("model.json")]:
        with path.open("rb") as file:
            checksums[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    # The day on which a search's winner ran would tell of its place among the runs.
    date = None if "search" in report["privacy"] else datetime.date.today().isoformat()
    return {**report, "date": date, "sha256": checksums}


def _write_json(report: Mapping[str, Any], folder: Path) -> None:
    (folder / "report.json").write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", "utf-8")
