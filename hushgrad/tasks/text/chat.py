"""Tuning a causal model on chats, or on instructions with their answers."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushgrad.config.schema import Config
from hushgrad.errors import UserError
from hushgrad.preprocessing.private_statistics import PrivateStatistics
from hushgrad.release.reading import Release
from hushgrad.tasks.base import NO_ROWS, DataSplit, PredictRequest, PreparedTask
from hushgrad.tasks.text.base import TextTask
from hushgrad.tasks.text.causal import prepared_to_write, require_causal, token_loss
from hushgrad.tasks.text.chat_file import ChatFile, questions
from hushgrad.tasks.text.chat_rows import BadRow, Chat, chat_of
from hushgrad.tasks.text.chat_template import ChatTemplate, choose_template
from hushgrad.tasks.text.generation import TextGenerator, end_ids
from hushgrad.tasks.text.tokens import IGNORE_INDEX, TokenRows, padded_by_unit, padded_example, padding_id

Example = tuple[list[int], list[int]]  # Tokens, and a label for each.


class ChatDataset:
    """Rows of one chat each, or of several, with ``input_ids``, ``attention_mask`` and ``labels``.

    With several, as for a pair of answers, each tensor has the shape (chats, tokens).

    Args:
        rows: Each row's chats.
        max_length: The most tokens in a chat. A longer one loses its end.
        padding: The id to pad with.
        people: Each row's person, if the unit is a person.

    Attributes:
        cut_rows: The number of rows that lose part of an answer.
    """

    def __init__(
        self,
        rows: Iterator[list[Example]],
        max_length: int,
        padding: int,
        people: NDArray[np.intp] | None,
        *,
        on_gpu: bool,
    ) -> None:
        self._padding = padding
        self._ids = TokenRows()
        self._labels = TokenRows()
        self.cut_rows = 0
        for examples in rows:
            self._chats_in_row = len(examples)
            self._ids.extend([ids[:max_length] for ids, _ in examples])
            self._labels.extend([labels[:max_length] for _, labels in examples])
            self.cut_rows += any(_has_label(labels[max_length:]) for _, labels in examples)
        self._ids.finish()
        self._labels.finish()
        longest_in_row = self._ids.lengths.reshape(-1, self._chats_in_row).max(axis=1)
        self._lengths = padded_by_unit(longest_in_row, max_length, people, on_gpu=on_gpu)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        length = int(self._lengths[row])
        chats = range(row * self._chats_in_row, (row + 1) * self._chats_in_row)
        examples = [padded_example(self._ids[i], self._labels[i], length, self._padding) for i in chats]
        if len(examples) == 1:
            return examples[0]
        return {name: torch.stack([example[name] for example in examples]) for name in examples[0]}


class TemplateTask(TextTask[ChatFile]):
    """A task whose rows go through the model's chat template. Every row is checked before any charge."""

    auto_class = "AutoModelForCausalLM"
    example_file = "chats.jsonl"

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        super().__init__(config, earlier, reads_files=reads_files)
        require_causal(self.model, config.model.name)
        choose_template(self.tokenizer, config.data.chat_template)
        self.template = ChatTemplate(self.tokenizer, self.embeddings)
        if self.template.drops_text():
            raise UserError(
                "the chat template leaves out what the messages say; set data.chat_template to simple, or to "
                "a Jinja file that writes each message's content"
            )
        if reads_files:
            self._train_rows = self._dataset(self.train_file, self.people)
            self._test_rows = None if self.test_file is None else self._dataset(self.test_file, None)
        self._stop_at_end_of_turn()

    def open(self, field: str, path: Path) -> ChatFile:
        return ChatFile(field, path, self.config.data)

    @abstractmethod
    def examples_of(self, row: Mapping[str, Any]) -> list[Example]:
        """Return the tokens of a row's chats, or raise ``BadRow``."""

    def example_of(self, chat: Chat) -> Example:
        """Return one chat's tokens, uncut. Raise ``BadRow`` if cutting it would leave nothing to learn."""
        ids, labels = self.template.example(chat, self.max_length)
        if not _has_label(labels[1:]):
            raise BadRow("the chat template leaves no answer to learn; check data.chat_template")
        if not _has_label(labels[1 : self.max_length]):
            raise self.lost_to_truncation("the answer", len(ids))
        return ids, labels

    def lost_to_truncation(self, what: str, length: int) -> BadRow:
        """Return the error for a row of ``length`` tokens, of which ``what`` is cut off."""
        fix = f"raise data.max_length to {length}, or shorten the row"
        if self.max_length < self.config.data.max_length:
            fix = "the model holds no more, so shorten the row"
        return BadRow(f"{what} is lost when the row is cut to {self.max_length} tokens; {fix}")

    def _dataset(self, file: ChatFile, people: NDArray[np.intp] | None) -> ChatDataset:
        dataset = ChatDataset(
            file.read(self.examples_of),
            self.max_length,
            padding_id(self.tokenizer),
            people,
            on_gpu=self.on_gpu,
        )
        if dataset.cut_rows:
            warnings.warn(
                f"{dataset.cut_rows} rows of {file.path} lose the end of an answer at {self.max_length} "
                "tokens; raise data.max_length to keep it",
                stacklevel=1,
            )
        return dataset

    def _stop_at_end_of_turn(self) -> None:
        """Make the released model stop where the template ends an answer, whoever runs it."""
        try:
            end_of_turn = self.template.end_of_turn()
        except BadRow:  # It may demand more than a made-up chat has.
            return
        ends = end_ids(self.model, self.tokenizer)
        if end_of_turn is not None and end_of_turn not in ends:
            ends.append(end_of_turn)
        self.model.generation_config.eos_token_id = ends or None

    def contents(self) -> list[bytes]:
        return [*super().contents(), repr(self.tokenizer.chat_template).encode()]

    def datasets(self) -> tuple[DataSplit, DataSplit | None]:
        """Return the training rows, and the test file's rows or else the held-out ones."""
        if not self.reads_files:
            return NO_ROWS
        train, held_out = self.split(self._train_rows)
        return train, held_out if self._test_rows is None else DataSplit(self._test_rows)

    @staticmethod
    def predict(release: Release, request: PredictRequest) -> Iterator[list[Any]]:
        generator = TextGenerator(release, TemplateTask.auto_class, request.decoding, request.model)
        template = ChatTemplate(generator.tokenizer, generator.embeddings)
        yield ["row", "prediction"]
        for row, prompt in enumerate(questions(request, template.question), 1):
            (answer,) = generator.write(prompt)
            yield [row, answer.strip()]


class ChatTask(TemplateTask):
    """Tunes a model to write the assistant's side of each chat."""

    def examples_of(self, row: Mapping[str, Any]) -> list[Example]:
        return [self.example_of(chat_of(row))]

    def prepare(self, private_statistics: PrivateStatistics, device: torch.device) -> PreparedTask:
        train, test = self.datasets()
        return prepared_to_write(self, token_loss, train, test, self.metadata(), device)


def _has_label(labels: list[int]) -> bool:
    return any(label != IGNORE_INDEX for label in labels)
