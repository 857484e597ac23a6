"""What a finished run writes and says, apart from its report."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml
from torch import nn
from torch.utils.data import TensorDataset

from accountants.statement import round_up
from hushgrad.config import as_dict
from hushgrad.data import BRIGHTEST
from hushgrad.report import FORMAT_VERSION
from hushgrad.schema import Config, PateConfig


@torch.no_grad()
def accuracy(model: nn.Module, dataset: TensorDataset) -> float:
    device = next(model.parameters()).device
    images, labels = dataset.tensors
    guesses = torch.cat([model(part.to(device)).argmax(1).cpu() for part in images.split(1024)])
    return int((guesses == labels).sum()) / len(labels)


def write_model(model: nn.Module, data: str, about: Mapping[str, Any], folder: Path) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    about = {
        "format_version": FORMAT_VERSION,
        **about,
        "data": data,
        "input": f"pixels * 2 / {BRIGHTEST[data]} - 1",
    }
    # One key, because safetensors orders several at random and a seeded run should repeat byte for byte.
    content = safetensors.torch.save(weights, metadata={"hushgrad": json.dumps(about)})
    (folder / "model.safetensors").write_bytes(content)


def write_private(config: Config | PateConfig, metrics: Mapping[str, Any], folder: Path) -> None:
    # A PATE preset may set a key that this run cleared, so there the nulls are needed.
    settings = {
        key: value
        for key, value in as_dict(config).items()
        if key != "seed" and (value is not None or isinstance(config, PateConfig))
    }
    header = f"# format_version {FORMAT_VERSION}. The settings of this run, less any seed.\n"
    (folder / "config.yaml").write_text(header + yaml.safe_dump(settings, sort_keys=False), "utf-8")
    unnoised = {"format_version": FORMAT_VERSION, "noised": False, **metrics}
    (folder / "metrics.json").write_text(json.dumps(unnoised, indent=2) + "\n", "utf-8")


def announce(report: Mapping[str, Any], out: Path) -> None:
    privacy = report["privacy"]
    print(
        f"Test accuracy {report['metrics']['test_accuracy']:.1%} at epsilon {round_up(privacy['epsilon'])}, "
        f"delta {privacy['delta']!r}."
    )
    if privacy["seeded"]:
        print("A seed was set, so this guarantee holds only while the seed is secret.")
    print(f"Publish {out / 'release'}; keep {out / 'private'} to yourself.")
