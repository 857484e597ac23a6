"""What the tasks that write text share: the loss on the tokens that have labels, and perplexity."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpsgd.clipping.forward import LossFn
from hushgrad.errors import UserError
from hushgrad.metrics import Measure, Scoring
from hushgrad.models.pretrained import LEARNING_RATES
from hushgrad.tasks.base import DataSplit, PreparedTask
from hushgrad.tasks.text.base import TextTask, logits_of, scoring_batch_size
from hushgrad.tasks.text.tokens import IGNORE_INDEX

_WORST_LOSS = 12.0  # Nats a token, on a held-out split. Guessing among 160,000 tokens costs that.
_LARGEST_EXPONENT = 700  # Not far above this, exp() overflows.


@torch.no_grad()
def require_causal(model: nn.Module, name: str) -> None:
    """Raise ``UserError`` unless the logits at the first token stay the same when the last token changes."""
    ids = torch.tensor([[1, 2, 3], [1, 2, 4]])
    logits = logits_of(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    if not torch.allclose(logits[0, 0], logits[1, 0], atol=1e-4):
        raise UserError(f"model.name is {name}, which sees later tokens; use a causal model, such as GPT-2")


def summed_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's cross-entropy, summed over its targets: (rows, tokens, vocabulary) -> (rows,)."""
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.view_as(targets).sum(1)


def mean_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's cross-entropy, averaged over its own targets."""
    return summed_losses(logits, targets) / (targets != IGNORE_INDEX).sum(1).clamp(min=1)


def next_tokens(labels: Tensor) -> Tensor:
    """Return what a causal model should predict at each position."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def token_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Return a causal model's mean loss on each row's labelled tokens."""
    return mean_losses(logits_of(model, batch), next_tokens(batch["labels"]))


def prepared_to_write(
    task: TextTask[Any],
    loss: LossFn,
    train: DataSplit,
    test: DataSplit | None,
    metadata: dict[str, Any],
    device: torch.device,
) -> PreparedTask:
    """Make the task's model trainable by ``loss``, which gives each row's mean loss for a token."""
    save = task.make_trainable()
    loss = task.in_precision(loss, device)
    return PreparedTask(
        model=task.model_on(device),
        loss=loss,
        scoring=_by_perplexity(loss, task.max_length),
        train=train,
        test=test,
        save=save,
        learning_rate=LEARNING_RATES[task.tune],
        small=False,
        metadata=metadata,
    )


def _by_perplexity(loss: LossFn, max_length: int) -> Scoring:
    """Score a model before and after training."""

    def score(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return loss(model, batch)[:, None]

    measures = [Measure("perplexity", _WORST_LOSS, _perplexity)]
    return Scoring(measures, score, scoring_batch_size(max_length), before=True)


def _perplexity(mean_loss: float) -> float:
    return math.exp(min(mean_loss, _LARGEST_EXPONENT))
