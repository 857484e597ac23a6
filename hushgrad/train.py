"""``hushgrad train``: from a config to a released model."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import dpsgd
from accountants import SecureRandom
from dpsgd.global_rngs import secret_torch_rngs
from hushgrad.data import load_data
from hushgrad.errors import UserError
from hushgrad.models import build_model, choose_device
from hushgrad.output import staged
from hushgrad.report import make_report, write_report
from hushgrad.results import accuracy, announce, write_model, write_private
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
        about = {"model": config.model.name, "hidden": config.model.hidden}
        write_model(model, config.data.name, about, stage / "release")
        write_report(report, stage / "release")
        write_private(config, {"train_accuracy": accuracy(model, train_set)}, stage / "private")
    announce(report, out)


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
