"""``hushgrad train``: from a config to a released model."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import dpsgd
from accountants import SecureRandom
from accountants.statement import round_up
from dpsgd.global_rngs import secret_torch_rngs
from hushgrad.config import as_dict
from hushgrad.data import BRIGHTEST, load_data
from hushgrad.errors import UserError
from hushgrad.models import build_model
from hushgrad.output import staged
from hushgrad.report import FORMAT_VERSION, make_report, write_report
from hushgrad.schema import Config, Training


def train(config: Config, out: Path, *, overwrite: bool = False) -> None:
    device = choose_device(config.training.device)
    if config.training.cuda_graphs and device.type != "cuda":
        raise UserError(f"training.cuda_graphs is true, but the device is {device}; set it to false")
    # Through the cipher, since initial weights can be read from a model and must not give the seed away.
    with secret_torch_rngs(SecureRandom(seed=config.seed, stream="initial weights"), []):
        model = build_model(config).to(device)
    train_set, test_set = load_data(config.data)
    trainer = _make_trainer(config, model, train_set)

    with staged(out, overwrite=overwrite) as stage:
        print(
            f"Training {config.model.name} on {config.data.name} ({device}): {trainer.steps} steps, "
            f"sample rate {trainer.sample_rate:.3g}, noise multiplier {trainer.noise_multiplier:.3g}",
            flush=True,
        )
        trainer.fit()
        report = make_report(config, trainer, test_accuracy=accuracy(model, test_set))
        _write_model(config, model, stage / "release")
        write_report(report, stage / "release")
        _write_private(config, {"train_accuracy": accuracy(model, train_set)}, stage / "private")
    print(
        f"Test accuracy {report['metrics']['test_accuracy']:.1%} at epsilon "
        f"{round_up(report['privacy']['epsilon'])}, delta {config.privacy.delta!r}."
    )
    if config.seed is not None:
        print("A seed was set, so this guarantee holds only while the seed is secret.")
    print(f"Publish {out / 'release'}; keep {out / 'private'} to yourself.")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if kind != "cpu" and int(index or 0) >= torch.get_device_module(kind).device_count():
        raise UserError(f"training.device is {name}, which this machine does not have; use auto")
    return torch.device(kind, int(index)) if index else torch.device(kind)


@torch.no_grad()
def accuracy(model: nn.Module, dataset: TensorDataset) -> float:
    device = next(model.parameters()).device
    images, labels = dataset.tensors
    guesses = torch.cat([model(part.to(device)).argmax(1).cpu() for part in images.split(1024)])
    return int((guesses == labels).sum()) / len(labels)


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def _make_optimizer(training: Training, model: nn.Module) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": training.learning_rate, "weight_decay": training.weight_decay}
    if training.optimizer == "adam":
        return torch.optim.AdamW(model.parameters(), betas=(training.momentum, 0.999), **shared)
    return torch.optim.SGD(model.parameters(), momentum=training.momentum, **shared)


def _make_trainer(config: Config, model: nn.Module, dataset: TensorDataset) -> dpsgd.Trainer:
    privacy, training = config.privacy, config.training
    units = privacy.units or len(dataset)
    if training.batch_size > units:
        raise UserError(
            f"training.batch_size is {training.batch_size}, more than the {units} training rows; "
            f"use at most {units}"
        )
    optimizer = _make_optimizer(training, model)
    try:
        trainer = dpsgd.Trainer(
            model,
            optimizer,
            dataset,
            _loss,
            epsilon=privacy.epsilon,
            delta=privacy.delta,
            max_grad_norm=privacy.max_grad_norm,
            clipping=privacy.clipping,
            units=units,
            epochs=training.epochs,
            batch_size=training.batch_size,
            physical_batch_size=training.physical_batch_size,
            cuda_graphs=next(model.parameters()).is_cuda and training.cuda_graphs is not False,
            seed=config.seed,
        )
    except ValueError as error:  # The schema has passed each value, so this is a budget that cannot be met.
        raise UserError(f"privacy.{error}") from None
    if training.cooldown:
        trainer.scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(1.0, (1 - step / trainer.steps) / training.cooldown)
        )
    return trainer


def _write_model(config: Config, model: nn.Module, folder: Path) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    about = {
        "format_version": FORMAT_VERSION,
        "model": config.model.name,
        "hidden": config.model.hidden,
        "data": config.data.name,
        "input": f"pixels * 2 / {BRIGHTEST[config.data.name]} - 1",
    }
    # One key, because safetensors orders several at random and a seeded run should repeat byte for byte.
    content = safetensors.torch.save(weights, metadata={"hushgrad": json.dumps(about)})
    (folder / "model.safetensors").write_bytes(content)


def _write_private(config: Config, metrics: dict[str, float], folder: Path) -> None:
    settings = {key: value for key, value in as_dict(config).items() if key != "seed" and value is not None}
    header = f"# format_version {FORMAT_VERSION}. The settings of this run, less any seed.\n"
    (folder / "config.yaml").write_text(header + yaml.safe_dump(settings, sort_keys=False), "utf-8")
    unnoised = {"format_version": FORMAT_VERSION, "noised": False, **metrics}
    (folder / "metrics.json").write_text(json.dumps(unnoised, indent=2) + "\n", "utf-8")
