"""TRL's ``SFTTrainer`` and ``DPOTrainer``, with DP-SGD in place of their batches and their backward pass."""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any
from unittest.mock import patch

import datasets
from torch import nn
from trl.trainer import dpo_trainer, sft_trainer

from dpsgd.clipping.module_snapshot import Snapshot
from dpsgd.data.buckets import buckets_for
from dpsgd.data.people import ROWS_PER_UNIT
from dpsgd.errors import NoSignalWarning
from dpsgd.integrations.batch_padding import FieldPadding, padded_to_buckets
from dpsgd.integrations.settings import PrivacySettings
from dpsgd.integrations.transformers import Trainer
from dpsgd.integrations.transformers_checks import check_arguments
from dpsgd.integrations.trl_loss import NoGathering, plain_lm_head
from dpsgd.integrations.unit_ids import people_of

__all__ = ["DPOTrainer", "SFTTrainer"]

_PERSON_COLUMN = "hushgrad_person"  # Carries a list of ids through TRL's filtering and shuffling.
_PRIVACY_ARGUMENTS = frozenset(field.name for field in fields(PrivacySettings))
_TEXT_COLLATORS = (sft_trainer.DataCollatorForLanguageModeling, dpo_trainer.DataCollatorForPreference)
_BATCH_LOSSES = ("aot", "aot_unpaired")


class _TRLTrainer(Trainer):
    """What both trainers need beyond Hugging Face's. Each names its TRL class in ``_replaced_trainers``."""

    _metrics: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        privacy = {name: kwargs.pop(name) for name in _PRIVACY_ARGUMENTS.intersection(kwargs)}
        (stock,) = self._replaced_trainers
        given = inspect.signature(stock).bind(*args, **kwargs).arguments  # All by name.
        config = given.get("args")
        if config is not None:
            _check_config(config)
        multiple = getattr(given.get("data_collator") or config, "pad_to_multiple_of", None)
        self._chooses_padding = multiple in ("auto", None)
        self._given_rows: Any = given.get("train_dataset")
        if self._given_rows is not None:
            given["train_dataset"], privacy = _with_units(self._given_rows, privacy)

        super().__init__(**given, **privacy)
        _check_rows_left(self.train_dataset, self._given_rows, self.args)
        self._warn_of_overlap(self._given_rows, given.get("eval_dataset"))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as TRL does, with epsilon, and with TRL's metrics for evaluation alone."""
        self._metrics["train"].clear()
        self._metrics["eval"].pop("num_tokens", None)  # It would count the tokens of training.
        super().log(logs, *args, **kwargs)

    def _check(self) -> None:
        _check_config(self.args)
        super()._check()

    def _given_train_dataset(self) -> Any:
        return self._given_rows

    def _padding(self) -> Any:
        padding = super()._padding()
        is_done = padding is True and type(self.data_collator) in _TEXT_COLLATORS
        return False if is_done else padding

    def _training_collator(self) -> Any:
        collator: Any = self.data_collator
        if type(collator) not in _TEXT_COLLATORS:
            return collator
        collator = copy.copy(collator)
        if getattr(collator, "padding_free", False):  # It would give every length a shape of its own.
            collator.padding_free = False
        if not self._chooses_padding or self._private_run.settings.padding is not True:
            return collator

        collator.pad_to_multiple_of = None  # TRL's own choice, 128, is for whole batches.
        fills = dict(input_ids=collator.pad_token_id, labels=-100, attention_mask=0, completion_mask=0)
        recipe = {f"batch[{name!r}]": FieldPadding(axis=1, fill=fill) for name, fill in fills.items()}
        assert self.model is not None
        buckets = buckets_for(self.model)
        return lambda rows: padded_to_buckets(collator(rows), recipe, buckets)

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Keep TRL's loss from gathering or storing any figure of an example."""
        assert self.model is not None
        stand_ins: dict[str, Any] = {
            "accelerator": NoGathering(self.accelerator),
            "_metrics": defaultdict(lambda: defaultdict(list)),
            "_total_train_tokens": 0,
            "current_gradient_accumulation_steps": 1,  # An example's loss is whole.
        }
        squared_probs = getattr(self, "use_weighting", False)
        with ExitStack() as stack:
            stack.enter_context(super()._training())
            stack.enter_context(patch.multiple(self, create=True, **stand_ins))
            for model in (self.model, *self._other_models()):
                stack.enter_context(plain_lm_head(model, squared_probs=squared_probs))
            yield


class SFTTrainer(_TRLTrainer, sft_trainer.SFTTrainer):
    """Takes the arguments of TRL's, and the privacy settings of :class:`~.transformers.Trainer` by keyword.

    An example's loss is TRL's own, on that example alone. TRL's metrics are logged only in evaluation.

    Raises:
        TypeError, ValueError: If a setting would make the guarantee false, as ``packing`` would.

    Privacy:
        As for :class:`~.transformers.Trainer`. The units are counted before TRL drops the rows that have no
        labels left, so the statement does not show how many those are.
    """

    _replaced_trainers = (sft_trainer.SFTTrainer,)


class DPOTrainer(_TRLTrainer, dpo_trainer.DPOTrainer):
    """Takes the arguments of TRL's, and the privacy settings of :class:`~.transformers.Trainer` by keyword.

    A prompt with its chosen and its rejected answer is one example, and its loss is TRL's own.

    Raises:
        TypeError, ValueError: If a setting would make the guarantee false, or the loss compares pairs.

    Privacy:
        As for :class:`SFTTrainer`. The reference model must be public, or be on the same ledger.
    """

    _replaced_trainers = (dpo_trainer.DPOTrainer,)

    def compute_ref_log_probs(self, model: nn.Module, inputs: Any) -> Any:
        """Precompute a batch's reference scores, with no dropout and nothing kept in the model."""
        snapshot = Snapshot(model.named_modules(), ())
        try:
            return super().compute_ref_log_probs(model.eval(), inputs)  # type: ignore[no-untyped-call]
        finally:
            snapshot.restore_bindings()

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Score each training pair alone, since in a batch its rounding would depend on the others."""
        if dataset is not self.train_dataset:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        # TRL's cache knows nothing of the batch size, and may hold the scores of an ordinary run.
        with patch.object(self, "_precompute_model_hash", f"{self._precompute_model_hash} alone"):
            return super()._precompute_ref_logps(dataset, name, 1)

    def _other_models(self) -> list[nn.Module]:
        return [] if self.ref_model is None else [self.ref_model]


def _check_config(config: Any) -> None:
    check_arguments(config)
    if getattr(config, "packing", False):
        raise ValueError(
            "packing is True, which joins several people's rows into one example; leave it out, since a "
            "step pads each row only by its own length. For evaluation there is eval_packing"
        )
    if getattr(config, "activation_offloading", False):
        raise ValueError(
            "activation_offloading is True, but a step splits its batch to fit in memory; leave it out"
        )
    for loss_type in _BATCH_LOSSES:
        if loss_type in (getattr(config, "loss_type", None) or ()):
            raise ValueError(
                f"loss_type has {loss_type!r}, which sorts the pairs of a batch, but each pair is clipped "
                "alone; use 'sigmoid'"
            )


def _with_units(rows: Any, privacy: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Count the units before TRL drops any row, and put a list of ids in a column that follows the rows."""
    if not isinstance(rows, datasets.Dataset):
        raise TypeError(
            f"train_dataset is a {type(rows).__name__}, but rows are sampled by their numbers; give a "
            "datasets.Dataset, such as one split loaded without streaming"
        )
    if not len(rows):
        raise ValueError("train_dataset is empty; it needs at least one row")
    unit_ids = privacy.get("unit_ids")
    if unit_ids is None and "seq_lengths" in rows.column_names:
        raise ValueError(
            "train_dataset has the column 'seq_lengths', so each row packs several texts; give them unpacked "
            "or, if each row is one person's alone, say whose with unit_ids"
        )
    people = people_of(rows, unit_ids, ROWS_PER_UNIT)
    privacy = dict(privacy)
    if privacy.get("units") is None:
        privacy["units"] = len(rows if people is None else people)
    if people is not None and not isinstance(unit_ids, str):
        rows = rows.add_column(_PERSON_COLUMN, people.person_of_row)
        privacy["unit_ids"] = _PERSON_COLUMN
    return rows, privacy


def _check_rows_left(prepared: Any, given: Any, config: Any) -> None:
    problem = f"no answer within max_length, which is {config.max_length}, and TRL has dropped them; raise it"
    if not len(prepared):
        raise ValueError(f"the rows of train_dataset have {problem}")
    if 2 * len(prepared) < len(given):
        message = f"most rows of train_dataset have {problem}. Keep this warning private."
        warnings.warn(message, NoSignalWarning, stacklevel=3)
