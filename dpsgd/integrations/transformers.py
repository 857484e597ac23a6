"""Hugging Face's ``Trainer``, with DP-SGD in place of its batches and its backward pass."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from accountants import Ledger, Statement, durable, runs
from accountants.statement import round_up
from accountants.training import DEFAULT_MECHANISM
from dpsgd.argument_checks import check_optimizer
from dpsgd.data.loader_checks import check_collator
from dpsgd.data.padding import Padding
from dpsgd.data.people import ROWS_PER_UNIT
from dpsgd.data.reader import Reader
from dpsgd.errors import CheckpointError, reason
from dpsgd.integrations.collated_rows import CollatedRows
from dpsgd.integrations.framework_run import FrameworkRun
from dpsgd.integrations.overlap import overlaps
from dpsgd.integrations.saved_weights import replacing_weights
from dpsgd.integrations.settings import PrivacySettings
from dpsgd.integrations.transformers_checks import check_arguments, check_overrides
from dpsgd.integrations.transformers_shards import ShardingTrainer, clear_checkpoint
from dpsgd.integrations.unit_ids import people_of

__all__ = ["Trainer"]

STATE_FILE = "privacy.json"
_UNKNOWN = ("loss", "grad_norm", "train_loss", "total_flos")  # The stock loop would log zeros.


class Trainer(ShardingTrainer):
    """Takes the stock trainer's arguments, and the privacy settings of :class:`dpsgd.Trainer` by keyword.

    The expected batch is ``per_device_train_batch_size * gradient_accumulation_steps * world_size``.
    ``args.max_grad_norm`` bounds each example's gradient, and the noised sum is not clipped again.
    ``compute_loss`` is given one example, collated alone, with that example's own count of tokens.

    Args:
        epsilon: The budget, from which the noise is calibrated. Or give ``noise_multiplier``.
        delta: Needed unless ``ledger`` is given.
        clipping: ``"flat"``, ``"per_layer"`` or ``"automatic"``, as for :class:`dpsgd.Trainer`.
        ledger: A budget that is shared with other releases. Each run must fit in it.
        unit_ids: Makes a person the unit. It is the name of the column that says whose each row is, or a
            list with each row's id. Batch sizes and epochs then count people.
        rows_per_unit: With ``unit_ids``, the most rows of a person in a step, drawn afresh each time. They
            are collated as one batch, whose gradient is clipped as one.
        units: A public figure to use in place of the number of rows, or of people.
        seed: Makes the run repeatable. The guarantee then holds only while the seed is secret.
        physical_batch_size: The most examples in memory at once. Chosen from the model if not given.
        mechanism: How samples and noise are drawn. ``"poisson"`` is DP-SGD.
        bands, bands_memory_gb, max_batch_size: The mechanism's options, as for :class:`dpsgd.Trainer`.
        padding: By default each unit's batch is padded to a bucket by its own length, in the way that the
            collator pads, if the loss is found to ignore that. False turns this off. A dict or a
            :class:`dpsgd.Padding` pads each row as it says, before the collator.

    Raises:
        TypeError, ValueError: If a privacy setting is wrong, or an argument or an overridden method of the
            stock trainer would make the guarantee false.

    Privacy:
        The weights and the logs of the steps behind them are together covered by :meth:`statement`, under
        adding or removing one unit of ``train_dataset``. Steps that a resume drops, and ``eval_dataset``, are
        not. ``args.seed`` has no part in the samples, the noise or the dropout.
    """

    _replaced_trainers: tuple[type, ...] = ()  # Other bases whose training_step is known not to be needed.

    def __init__(
        self,
        *args: Any,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        clipping: str = "flat",
        ledger: Ledger | None = None,
        unit_ids: Any = None,
        rows_per_unit: int = ROWS_PER_UNIT,
        units: int | None = None,
        seed: int | None = None,
        physical_batch_size: int | None = None,
        mechanism: str = DEFAULT_MECHANISM,
        bands: int | None = None,
        bands_memory_gb: float | None = None,
        max_batch_size: int | None = None,
        padding: bool | Padding | Mapping[Any, float] = True,
        **kwargs: Any,
    ) -> None:
        settings = PrivacySettings(
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            delta=delta,
            mechanism=mechanism,
            bands=bands,
            bands_memory_gb=bands_memory_gb,
            max_batch_size=max_batch_size,
            clipping=clipping,
            ledger=ledger,
            unit_ids=unit_ids,
            rows_per_unit=rows_per_unit,
            units=units,
            seed=seed,
            physical_batch_size=physical_batch_size,
            padding=padding,
        )
        self._private_run = FrameworkRun(settings)
        self._in_loss = False
        self._resumed = False
        training_arguments = args[1] if len(args) > 1 else kwargs.get("args")
        if training_arguments is not None:
            check_arguments(training_arguments)  # Before the stock trainer acts on them.
        super().__init__(*args, **kwargs)
        self._check()

    @property
    def ledger(self) -> Ledger:
        """The ledger that every run is charged to."""
        return self._private_run.ledger

    def statement(self) -> Statement:
        """Return the guarantee for everything on the ledger. A run counts in full, even if cut short."""
        return self._private_run.statement()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train as the stock trainer does, but privately. Each call that is no resume is a new charge.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last one in ``output_dir``.

        Returns:
            The stock trainer's summary. The training loss is private, and is given as NaN.

        Raises:
            BudgetExceeded: If the run does not fit in the ledger.
            CheckpointError: If the checkpoint is missing, is damaged, or is of another run.
            NotFinite: If the weights are no longer finite, at a checkpoint or at the end.
        """
        self._check()
        folder = resume_from_checkpoint
        if folder is True:
            folder = self._last_checkpoint()
        self._resumed = bool(folder)
        if folder:
            self._restore(Path(folder))
        callbacks = self.callback_handler.callbacks
        private_steps = _PrivateSteps(self)
        callbacks.insert(0, private_steps)  # First, so that the others see the noised gradient.
        try:
            output = super().train(str(folder) if folder else None, *args, **kwargs)
        finally:
            callbacks.remove(private_steps)
        self._private_run.require_finite()
        return output._replace(training_loss=math.nan)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return empty batches that pace the stock loop. The real ones are drawn in secret, at each step."""
        if self.train_dataset is not None:
            Reader(self.train_dataset)  # It refuses a data set that cannot be sampled.
        settings = self._private_run.settings
        with patch.object(self, "data_collator", self._training_collator()):
            stock = super().get_train_dataloader()
        # The stock loader's data set has lost the columns that the model does not take.
        people = people_of(self.train_dataset, settings.unit_ids, settings.rows_per_unit)
        self._rows = CollatedRows(stock.dataset, stock.collate_fn, people, settings.id_column)
        units: Any = range(settings.units or len(self._rows))
        if not units:
            raise ValueError("train_dataset is empty; it needs at least one row")
        size = min(self.args.per_device_train_batch_size * self.args.world_size, len(units))
        return DataLoader(units, size, drop_last=self.args.dataloader_drop_last, collate_fn=_empty_batch)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Do nothing. The private step comes later, once the stock loop has done its own clipping."""
        return torch.zeros((), device=self.args.device)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Evaluate as the stock trainer does, with a warning if that is on training data."""
        if not isinstance(eval_dataset, str):
            self._warn_of_overlap(self._given_train_dataset(), eval_dataset)
        return super().evaluate(eval_dataset, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as the stock trainer does, with epsilon, and without what would depend on the training data."""
        if self._in_loss:
            warnings.warn(
                "what compute_loss logs is private, and is dropped; log it in evaluation", stacklevel=2
            )
            return
        for name in _UNKNOWN:
            logs.pop(name, None)
        if self.ledger.charges:
            self._add_epsilon(logs)
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model with ``privacy.json``, which holds the statement and the ledger."""
        self._private_run.require_finite()
        if not self._in_checkpoint:
            self._private_run.release()
        state = self._private_run.state() if self.args.should_save else None
        if state is None:
            super().save_model(output_dir, _internal_call)
            return
        folder = Path(output_dir or self.args.output_dir or "")
        folder.mkdir(parents=True, exist_ok=True)
        if self._in_checkpoint:
            clear_checkpoint(folder)
        with replacing_weights(folder, self.model):
            with durable.replacing(folder / STATE_FILE) as draft:  # First, so that no weights lack it.
                draft.write_text(json.dumps(state, indent=1) + "\n", encoding="utf-8")
            super().save_model(output_dir, _internal_call)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the model card, and end it with the privacy statement."""
        super().create_model_card(*args, **kwargs)
        card = Path(self.args.output_dir or "") / "README.md"
        state = self._private_run.state() if self.is_world_process_zero() else None
        if state is not None and card.is_file():
            with card.open("a", encoding="utf-8") as file:
                file.write(f"\n\n## Privacy\n\n```text\n{state['statement']}\n```\n")

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        """Search as the stock trainer does, with every trial charged.

        Raises:
            ValueError: Unless the ledger is in a file, which all the trials then share.
        """
        if not runs.in_a_file(self.ledger):
            raise ValueError(
                "hyperparameter_search trains many times, and every trial costs privacy; give ledger=Ledger("
                "..., path=...) with a budget for them all, or search on public data"
            )
        return super().hyperparameter_search(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Release a checkpoint only once it is whole, so that a crash leaves nothing to redo behind it."""
        self._private_run.require_finite()
        self._private_run.require_release()
        super()._save_checkpoint(*args, **kwargs)
        self._private_run.release()

    def _load_best_model(self) -> None:
        """The stock trainer takes any folder with the best step's number, even one that another run left."""
        folder = Path(self.state.best_model_checkpoint or "")
        self._private_run.require_on_ledger(_stored_state(folder), folder)
        super()._load_best_model()

    def _check(self) -> None:
        check_arguments(self.args, self.accelerator)
        check_overrides(self, Trainer, *self._replaced_trainers)
        check_collator(self.data_collator)

    def _training_collator(self) -> Any:
        """Return what collates one unit's rows."""
        return self.data_collator

    def _padding(self) -> Any:
        """Return the setting for whatever padding :meth:`_training_collator` leaves to be done."""
        return self._private_run.settings.padding

    def _given_train_dataset(self) -> Any:
        """Return the training data as the user knows it."""
        return self.train_dataset

    def _other_models(self) -> list[torch.nn.Module]:
        """Return the models that the loss runs beside the one that is trained."""
        return []

    def _add_epsilon(self, logs: dict[str, float]) -> None:
        if "learning_rate" in logs:  # A line of the running log.
            logs["epsilon"] = float(round_up(self.ledger.epsilon()))
            return
        # The summary and the evaluations reach the model card, where a run must count in full.
        name = "epsilon" if "train_runtime" in logs else "planned_epsilon"
        logs[name] = float(round_up(self.ledger.planned_epsilon()))

    def _last_checkpoint(self) -> str:
        output_dir = self.args.output_dir or ""
        folder = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None  # type: ignore[no-untyped-call]
        if not folder:
            raise CheckpointError(f"output_dir, {self.args.output_dir}, has no checkpoint to resume from")
        return folder

    def _restore(self, folder: Path) -> None:
        if not (folder / "trainer_state.json").is_file():
            raise CheckpointError(
                f"checkpoint {folder} has no trainer_state.json, so it is missing or was cut short; give a "
                "whole one"
            )
        self._private_run.restore(_stored_state(folder), folder)
        last = get_last_checkpoint(folder.resolve().parent)  # type: ignore[no-untyped-call]
        if last and not folder.samefile(last) and not runs.in_a_file(self.ledger):
            warnings.warn(
                f"{last} is a later checkpoint, which this run's epsilon may not cover; delete it, or keep "
                "it private",
                stacklevel=3,
            )

    def _begin(self) -> None:
        args = self.args
        assert self.model is not None
        assert self.optimizer is not None
        check_optimizer(getattr(self.optimizer, "optimizer", self.optimizer))
        self._warn_of_overlap(self.train_dataset, self.eval_dataset)
        if args.dataloader_num_workers:
            warnings.warn(
                "dataloader_num_workers applies to evaluation; a step reads its own rows", stacklevel=1
            )
        batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        self._rows.pad(
            self._padding(),
            self.model,
            self._example_loss,
            mixed_precision=self.accelerator.mixed_precision != "no",
            mask="attention_mask",  # The models of transformers ask for it wherever there is padding.
        )
        with self._training():
            self._private_run.begin(
                self.model,
                self.optimizer,
                self._rows,
                self._example_loss,
                batch_size=batch_size,
                max_grad_norm=args.max_grad_norm,
                last_step=self.state.max_steps,
                steps_done=self.state.global_step,
                resuming=self._resumed,
                distributed=args.world_size > 1,
                other_models=self._other_models(),
            )

    def _warn_of_overlap(self, train_dataset: Any, eval_dataset: Any) -> None:
        datasets = eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]
        id_column = self._private_run.settings.id_column
        if train_dataset is not None and any(overlaps(train_dataset, other, id_column) for other in datasets):
            warnings.warn(
                "eval_dataset has rows of train_dataset, or of its people, and its metrics are logged and "
                "saved without noise, which epsilon does not cover; evaluate on other data",
                stacklevel=1,
            )

    def _step(self) -> None:
        if self._private_run.steps_left:  # Resumed at its end, the stock loop takes one more.
            with self._training():
                self._private_run.step()

    @contextmanager
    def _training(self) -> Iterator[None]:
        assert self.model is not None
        self.model.train()
        enter_training_mode = getattr(self.optimizer, "train", None)  # A schedule-free optimizer has one.
        if callable(enter_training_mode):
            enter_training_mode()
        # With that setting, the tokens of every rank's example would be counted together.
        averaged_tokens = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False
        self._in_loss = True
        try:
            yield
        finally:
            self._in_loss = False
            self.args.average_tokens_across_devices = averaged_tokens

    def _example_loss(self, batch: Any) -> Any:
        assert self.model is not None
        inputs = self._prepare_inputs(dict(batch))
        tokens = None
        # With no count a model takes its own mean. A user's loss may need one.
        if self.compute_loss_func or type(self).compute_loss is not transformers.Trainer.compute_loss:
            _, tokens = self.get_batch_samples(iter([inputs]), 1, self.args.device)
        with self.compute_loss_context_manager():
            return self.compute_loss(self.model, inputs, num_items_in_batch=tokens)


class _PrivateSteps(transformers.TrainerCallback):
    """Runs the private steps at the right points of the stock loop."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._begin()
        settings = self._trainer.args
        if settings.push_to_hub and settings.should_save:  # Each push uploads all that is in the folder.
            with replacing_weights(Path(settings.output_dir or ""), self._trainer.model):
                pass

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._step()

    def on_push_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._private_run.release()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._private_run.release()


def _stored_state(folder: Path) -> Any:
    path = folder / STATE_FILE
    try:
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read ({reason(error)}); restore it") from None


def _empty_batch(rows: Any) -> dict[str, Any]:
    return {}
