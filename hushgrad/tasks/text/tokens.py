"""Texts as tokens, padded so that no unit's length depends on another's."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpsgd.data.buckets import GPU_BUCKETS
from hushgrad.errors import UserError
from hushgrad.files.spool import Spool
from hushgrad.tasks.text.encoding import PlainEncoder

IGNORE_INDEX = -100  # The label that torch's cross-entropy skips.

_TEXTS_AT_ONCE = 512
_LONGEST_INPUT = 1 << 20  # For a model that states no limit.


def padded_lengths(lengths: NDArray[np.int64], max_length: int) -> NDArray[np.int64]:
    """Round up to a multiple of 8, and past 32 to three significant bits, so that few shapes are left.

    >>> padded_lengths(np.array([1, 8, 9, 33, 65, 120]), 100).tolist()
    [8, 8, 16, 40, 80, 100]
    """
    _, bit_lengths = np.frexp(lengths)
    step = 2 ** np.maximum(bit_lengths.astype(np.int64) - 3, 3)
    rounded_up = (lengths + step - 1) // step * step
    return np.minimum(rounded_up, max_length)


def padded_by_unit(
    lengths: NDArray[np.int64], max_length: int, people: NDArray[np.intp] | None, *, on_gpu: bool
) -> NDArray[np.int64]:
    """Return the length that each row is padded or cut to. A GPU prefers padding to more passes.

    >>> padded_by_unit(np.array([1, 9, 65, 120]), 100, people=None, on_gpu=True).tolist()
    [64, 64, 100, 100]

    Privacy:
        It follows from the row's own length, or from the longest of its person's, so that they run together.
    """
    if on_gpu:
        distinct, position = np.unique(lengths, return_inverse=True)
        buckets = np.array([GPU_BUCKETS.round_up(length) for length in distinct.tolist()], np.int64)
        padded = np.minimum(buckets[position], max_length)
    else:
        padded = padded_lengths(lengths, max_length)
    if people is None:
        return padded
    longest_of_person = np.zeros(len(people), np.int64)
    np.maximum.at(longest_of_person, people, padded)
    return longest_of_person[people]


def padded_to(values: NDArray[Any], length: int, filler: int) -> Tensor:
    """Return the first ``length`` of ``values``, with ``filler`` after them if they are too few."""
    result = np.full(length, filler, np.int64)
    result[: len(values)] = values[:length]
    return torch.from_numpy(result)


def padded_example(ids: NDArray[Any], labels: NDArray[Any], length: int, padding: int) -> dict[str, Tensor]:
    """Return a causal model's example of ``length`` tokens, each of which has a label or ``IGNORE_INDEX``."""
    return {
        "input_ids": padded_to(ids, length, padding),
        "attention_mask": (torch.arange(length) < len(ids)).long(),
        "labels": padded_to(labels, length, IGNORE_INDEX),
    }


def random_window(padding: int, stored: Any) -> dict[str, Tensor]:
    """Return a causal model's example, from a row of a :class:`TokenDataset` as it is stored."""
    ids = np.asarray(stored[0])
    length = int(stored[1])
    if len(ids) > length:
        ids = ids[int(torch.randint(len(ids) - length + 1, ())) :]
    return padded_example(ids, ids, length, padding)


def embedding_count(model: Any) -> int:
    """Return the number of tokens that the model can read."""
    return model.get_input_embeddings().weight.shape[0]


def padding_id(tokenizer: Any, embeddings: int | None = None) -> int:
    """Return the id to pad with. A tokenizer that has none below ``embeddings`` is given its end token."""
    if tokenizer.pad_token is None or (embeddings is not None and tokenizer.pad_token_id >= embeddings):
        if tokenizer.eos_token is None:
            raise UserError(
                "model.name has a tokenizer with no padding or end token; add one, or use another"
            )
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer.pad_token_id


def longest_input(model: Any, tokenizer: Any) -> int:
    """Return the most tokens that both the model and its tokenizer allow."""
    limits = [
        tokenizer.model_max_length,
        getattr(model.config, "max_position_embeddings", None) or 0,
        _LONGEST_INPUT,
    ]
    for name, module in model.named_modules():
        # RoBERTa's positions start after its padding id.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            limits.append(module.num_embeddings - module.padding_idx - 1)
    return int(min(limit for limit in limits if limit > 0))


class TokenRows:
    """Rows of token ids, end to end in one memory-mapped array. Add them all, and then call :meth:`finish`.

    Attributes:
        lengths: Each row's number of tokens.
    """

    def __init__(self) -> None:
        self._id_spool = Spool(np.int32)
        self._length_spool = Spool(np.int64)

    def extend(self, rows: Sequence[Sequence[int]]) -> None:
        self._id_spool.extend(list(itertools.chain.from_iterable(rows)))
        self._length_spool.extend([len(row) for row in rows])

    def finish(self) -> None:
        self._ids = self._id_spool.finish()
        self.lengths = self._length_spool.finish()
        self._starts = self.lengths.cumsum() - self.lengths
        del self._id_spool, self._length_spool  # Open files cannot be sent to a process that reads rows.

    def __getitem__(self, row: int) -> NDArray[np.int32]:
        start = self._starts[row]
        return self._ids[start : start + self.lengths[row]]


class Tokens(TokenRows):
    """The token ids of many texts. Each has at least one.

    Args:
        chunks: The texts, some at a time.
        tokenizer: The model's.
        max_length: The most tokens in an example.
        whole: Whether to keep each text whole and give it an end token, as a language model needs. Otherwise
            it is cut to ``max_length``.
        follows_prompt: Whether each whole text will follow a prompt, and so starts with a space.
        embeddings: The number of tokens that the model can read.
    """

    def __init__(
        self,
        chunks: Iterable[Sequence[str]],
        tokenizer: Any,
        max_length: int,
        *,
        whole: bool,
        follows_prompt: bool = False,
        embeddings: int | None = None,
    ) -> None:
        super().__init__()
        self.max_length = max_length
        self.padding_id = padding_id(tokenizer, embeddings)
        encoder = PlainEncoder(tokenizer, embeddings)
        end_id = tokenizer.eos_token_id
        for texts in _small_batches(chunks):
            stripped = [text.strip() for text in texts]
            if follows_prompt:
                rows = encoder.encode([f" {text}" for text in stripped])
            else:
                rows = encoder.encode_inputs(stripped, None if whole else max_length)
            for row in rows:
                if whole and end_id is not None and row[-1:] != [end_id]:
                    row.append(end_id)
                if not row:
                    row.append(self.padding_id)
            self.extend(rows)
        self.finish()


def _small_batches(chunks: Iterable[Sequence[str]]) -> Iterator[Sequence[str]]:
    for texts in chunks:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            yield texts[start : start + _TEXTS_AT_ONCE]


class TokenDataset:
    """Padded examples, each with ``input_ids``, ``attention_mask`` and ``labels``.

    Args:
        tokens: The texts.
        labels: Each text's class. With None, a text's tokens are its labels.
        people: Each text's person, if the unit is a person.
        windows: Whether a text that is too long gives a random window, in place of its start. This is for
            texts without ``labels``, which are padded on the right.
        padding_side: "right", or "left" for a model that reads its answer off the last position.
        on_gpu: Whether the examples are to be trained on by a GPU.
    """

    def __init__(
        self,
        tokens: Tokens,
        labels: NDArray[np.int64] | None,
        people: NDArray[np.intp] | None = None,
        *,
        windows: bool = False,
        padding_side: str = "right",
        on_gpu: bool = False,
    ) -> None:
        self._tokens = tokens
        self._labels = labels
        self._windows = windows
        self._padding_side = padding_side
        self._padded_lengths = padded_by_unit(tokens.lengths, tokens.max_length, people, on_gpu=on_gpu)

    def __len__(self) -> int:
        return len(self._padded_lengths)

    def stored(self, row: int) -> tuple[NDArray[np.int32], int]:
        """Return all of a text's tokens, and the length of its example."""
        return self._tokens[row], int(self._padded_lengths[row])

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        if self._windows:
            return random_window(self._tokens.padding_id, self.stored(row))
        ids, length = self.stored(row)
        example = padded_example(ids, ids, length, self._tokens.padding_id)
        if self._padding_side == "left":
            example = {name: values.roll(max(length - len(ids), 0)) for name, values in example.items()}
        if self._labels is not None:
            example["labels"] = torch.tensor(self._labels[row])
        return example
