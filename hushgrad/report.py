"""What a run says about itself. Everything here may be published."""

import json
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

import torch

import dpsgd
from hushgrad import __version__
from hushgrad.config import as_dict
from hushgrad.schema import Config, PateConfig

FORMAT_VERSION = 1

# Named one by one, so that a new key stays private until it is added here.
_PUBLIC_KEYS = (
    "data.name",
    "model.name",
    "model.hidden",
    "privacy.epsilon",
    "privacy.delta",
    "privacy.max_grad_norm",
    "privacy.clipping",
    "training.epochs",
    "training.batch_size",
    "training.learning_rate",
    "training.optimizer",
    "training.momentum",
    "training.weight_decay",
    "training.cooldown",
)
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 46rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.15rem; margin: 1.6rem 0 .4rem }
.guarantee { border-left: 4px solid #2a7f62; padding: .6rem 1rem; background: #2a7f6218 }
table { border-collapse: collapse; width: 100% } li { overflow-wrap: anywhere } ul { margin: 0 }
th, td { padding: .15rem 2rem .15rem 0; border-bottom: 1px solid #8884 }
th { text-align: left; font-weight: normal; width: 14rem } img { max-width: 100% }
"""


def make_report(config: Config, trainer: dpsgd.Trainer, *, test_accuracy: float) -> dict[str, Any]:
    privacy = {
        **trainer.statement().to_dict(),
        "noise_multiplier": trainer.noise_multiplier,
        "sample_rate": trainer.sample_rate,
        "steps": trainer.steps,
        "max_grad_norm": trainer.max_grad_norm,
    }
    return report_of(privacy, config, _PUBLIC_KEYS, test_accuracy=test_accuracy)


def report_of(
    privacy: Mapping[str, Any],
    config: Config | PateConfig,
    public_keys: Iterable[str],
    *,
    test_accuracy: float,
) -> dict[str, Any]:
    settings = as_dict(config)
    return {
        "format_version": FORMAT_VERSION,
        "privacy": privacy,
        "metrics": {"test_accuracy": test_accuracy},
        "settings": {key: settings[key] for key in public_keys},
        "versions": {"hushgrad": __version__, "torch": str(torch.__version__)},
    }


def write_report(report: Mapping[str, Any], folder: Path, sections: Mapping[str, str] | None = None) -> None:
    """``sections`` has the titles and HTML of any that follow the result."""
    (folder / "report.json").write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", "utf-8")
    (folder / "report.html").write_text(_page(report, sections or {}), "utf-8")


def table(values: Mapping[str, Any]) -> str:
    rows = (f"<tr><th>{escape(key)}</th><td>{escape(str(value))}</td></tr>" for key, value in values.items())
    return f"<table>{''.join(rows)}</table>"


def _page(report: Mapping[str, Any], extra: Mapping[str, str]) -> str:
    def items(texts: Iterable[str]) -> str:
        return "<ul>" + "".join(f"<li>{escape(text)}</li>" for text in texts) + "</ul>"

    privacy = report["privacy"]
    sections = {
        "Result": table({"Test accuracy": f"{report['metrics']['test_accuracy']:.1%}"}),
        **extra,
        "Assumed": items(privacy["assumptions"]),
        "Not covered": items(privacy["not_covered"]),
        "Charged": items(privacy["charges"]),
        "Settings": table(report["settings"]),
        "Versions": table(report["versions"]),
    }
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Privacy report</title><style>{_STYLE}</style><h1>Privacy report</h1>",
            f'<p class="guarantee">{escape(privacy["guarantee"])}</p>',
            *(f"<h2>{title}</h2>{body}" for title, body in sections.items()),
            "</html>\n",
        ]
    )
