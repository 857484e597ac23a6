"""What a finished run writes, apart from its report."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import yaml
from torch import nn

from accountants import durable
from hushgrad.config.loading import as_dict
from hushgrad.config.pate_schema import PateConfig
from hushgrad.config.schema import Config
from hushgrad.data.built_in import BRIGHTEST
from hushgrad.release.versions import METRICS_VERSION, MODEL_VERSION, SAVED_CONFIG_VERSION


def write_model(model: nn.Module, data: str, about: Mapping[str, Any], folder: Path) -> None:
    """Write ``model.safetensors``, with a description of the model in its metadata.

    Args:
        model: The trained model, on any device.
        data: The config's ``data.name``.
        about: What is needed to build the model again.
        folder: The release.
    """
    # Copied, since safetensors refuses tied weights.
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}
    description = {"format_version": MODEL_VERSION, **about, "data": data}
    if data in BRIGHTEST:
        description["input"] = f"pixels * 2 / {BRIGHTEST[data]} - 1"
    # One key, because safetensors orders several at random and a seeded run should repeat byte for byte.
    content = safetensors.torch.save(weights, metadata={"hushgrad": json.dumps(description)})
    (folder / "model.safetensors").write_bytes(content)


def write_about(about: Mapping[str, Any], folder: Path) -> None:
    """Write ``about``, the description of a model and its inputs, to ``model.json`` in a release."""
    content = json.dumps({"format_version": MODEL_VERSION, **about}, indent=1, ensure_ascii=False)
    (folder / "model.json").write_text(content + "\n", "utf-8")


def _config_text(config: Config | PateConfig) -> str:
    """Return every setting but the seed, as YAML."""
    # With the nulls, since a preset may set a key that this run cleared.
    settings = {key: value for key, value in as_dict(config).items() if key != "seed"}
    header = f"# format_version {SAVED_CONFIG_VERSION}. The settings of this run, less any seed.\n"
    return header + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def write_config(config: Config | PateConfig, path: Path) -> None:
    """Save every setting but the seed. A crash leaves the old file or the new one, whole."""
    durable.write_text(path, _config_text(config))


def write_private(config: Config | PateConfig, metrics: Mapping[str, Any], folder: Path) -> None:
    """Write ``config.yaml`` and ``metrics.json``. The metrics are not noised, so ``folder`` is private."""
    write_config(config, folder / "config.yaml")
    unnoised = {"format_version": METRICS_VERSION, "noised": False, **metrics}
    (folder / "metrics.json").write_text(json.dumps(unnoised, indent=2) + "\n", "utf-8")
