"""Direct preference optimisation (Rafailov et al. 2023) on pairs of a chosen and a rejected answer."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad.config.schema import Config
from hushgrad.errors import UserError
from hushgrad.metrics import ACCURACY, Scoring
from hushgrad.models.adapters import adapter_kept, adapter_off
from hushgrad.models.pretrained import LEARNING_RATES
from hushgrad.preprocessing.private_statistics import PrivateStatistics
from hushgrad.release.reading import Release
from hushgrad.tasks.base import PreparedTask
from hushgrad.tasks.text.base import logits_of, scoring_batch_size
from hushgrad.tasks.text.causal import next_tokens, summed_losses
from hushgrad.tasks.text.chat import Example, TemplateTask
from hushgrad.tasks.text.chat_rows import pair_of

_SLOWER = 4  # Than tuning on chats, since the model is meant to stay near its reference.


class PreferenceTask(TemplateTask):
    """Tunes a model to prefer each row's chosen answer to its rejected one. A pair is one example."""

    example_file = "pairs.jsonl"

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        self._some_pair_differs = False
        super().__init__(config, earlier, reads_files=reads_files)
        if reads_files and not self._some_pair_differs:
            raise UserError(
                f"chosen and rejected are the same in every row of {self.train_file.path}, which leaves "
                "nothing to learn; check those columns"
            )

    def examples_of(self, row: Mapping[str, Any]) -> list[Example]:
        chosen, rejected = map(self.example_of, pair_of(row))
        chosen_ids, _ = chosen
        rejected_ids, _ = rejected
        if chosen_ids != rejected_ids:
            self._some_pair_differs = True
            if chosen_ids[: self.max_length] == rejected_ids[: self.max_length]:
                length = max(len(chosen_ids), len(rejected_ids))
                raise self.lost_to_truncation("the difference between the answers", length)
        return [chosen, rejected]

    def prepare(self, private_statistics: PrivateStatistics, device: torch.device) -> PreparedTask:
        train, test = self.datasets()
        frozen = None
        is_sharded = self.config.training.shard
        if self.tune != "lora" and not is_sharded:
            frozen = copy.deepcopy(self.model).requires_grad_(False).to(device, torch.float32)
        save_merged = self.make_trainable()
        if self.tune != "lora" and is_sharded:
            frozen = self.source.model(self.auto_class, mapped=True).requires_grad_(False)
            self.model.dpo_reference = _Unsaved(frozen)  # Inside the model, so that it is sharded with it.
        beta = self.config.training.dpo_beta

        def save(folder: Path) -> None:
            with adapter_kept(self.model):  # Scoring comes after saving, and needs the reference.
                save_merged(folder)

        def margin_in_float32(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
            return _margin(model, batch) - _reference_margin(model, frozen, batch)

        margin = self.in_precision(margin_in_float32, device)

        def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
            return F.softplus(-beta * margin(model, batch))

        def score(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
            return (margin(model, batch) > 0)[:, None]

        return PreparedTask(
            model=self.model_on(device),
            loss=loss,
            scoring=Scoring([ACCURACY], score, scoring_batch_size(2 * self.max_length)),
            train=train,
            test=test,
            save=save,
            learning_rate=LEARNING_RATES[self.tune] / _SLOWER,
            small=False,
            metadata=self.metadata(),
        )


class _Unsaved(nn.Module):
    """Holds a module that is left out of checkpoints and of the release."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.unsaved = module
        self.register_state_dict_post_hook(_drop_weights)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_forgive_missing_weights)  # type: ignore[no-untyped-call]


def _drop_weights(module: nn.Module, weights: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in [name for name in weights if name.startswith(prefix)]:
        del weights[name]


def _forgive_missing_weights(module: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if ".unsaved." not in name]


def _margin(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Return log p(chosen) - log p(rejected) for each pair. The tensors are (pairs, 2, tokens)."""
    chats = {name: values.flatten(0, 1) for name, values in batch.items()}
    log_likelihoods = -summed_losses(logits_of(model, chats), next_tokens(chats["labels"])).view(-1, 2)
    return log_likelihoods[:, 0] - log_likelihoods[:, 1]


@torch.no_grad()
def _reference_margin(model: nn.Module, frozen: nn.Module | None, batch: dict[str, Tensor]) -> Tensor:
    """Return the margin of the model that training started from, which with LoRA needs no copy."""
    if frozen is not None:
        return _margin(frozen, batch)
    with adapter_off(model):
        return _margin(model, batch)
