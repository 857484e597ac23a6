"""Tuning an encoder-decoder model, such as T5 or BART, to write each text's target."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hushgrad.config.schema import Config
from hushgrad.errors import UserError
from hushgrad.preprocessing.private_statistics import PrivateStatistics
from hushgrad.release.reading import Release
from hushgrad.tasks.base import NO_ROWS, DataSplit, PredictRequest, PreparedTask, subset
from hushgrad.tasks.text.base import TextColumnTask
from hushgrad.tasks.text.causal import mean_losses, prepared_to_write
from hushgrad.tasks.text.encoding import PlainEncoder
from hushgrad.tasks.text.generation import TextGenerator
from hushgrad.tasks.text.reading import TextFile, predict_inputs
from hushgrad.tasks.text.tokens import IGNORE_INDEX, TokenRows, Tokens, padded_by_unit, padded_to


class TextToTextTask(TextColumnTask):
    """Tunes a model to write the column ``data.target`` from the column ``data.text``."""

    auto_class = "AutoModelForSeq2SeqLM"

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        self.prompt = config.data.prompt or str(earlier.about.get("prompt", "") if earlier else "")
        super().__init__(config, earlier, reads_files=reads_files)
        encoder = PlainEncoder(self.tokenizer, self.embeddings)
        if len(encoder.encode_inputs([self.prompt])[0]) >= self.max_length:
            raise UserError(
                f"data.prompt is {self.prompt!r:.80}, which leaves no room for a text; shorten it, or raise "
                "data.max_length"
            )
        if not reads_files:
            return
        self._train_rows, self._train_is_whole = self._dataset(
            self.train_file, self.train_tokens, self.train_has_text, self.people
        )
        self._test = None
        if self.test_file is not None:
            rows, is_whole = self._dataset(self.test_file, self.test_tokens, self.test_has_text, None)
            self._test = DataSplit(subset(rows, is_whole))

    def tokenise(self, file: TextFile) -> Tokens:
        chunks = (_after_prompt(self.prompt, texts) for texts in file.text_chunks())
        return Tokens(chunks, self.tokenizer, self.max_length, whole=False, embeddings=self.embeddings)

    def _dataset(
        self, file: TextFile, inputs: Tokens, has_text: NDArray[np.bool_], people: NDArray[np.intp] | None
    ) -> tuple["_TextPairs", NDArray[np.bool_]]:
        """Return a file's examples, and a mask of those that have both a text and a target."""
        encoder = PlainEncoder(self.tokenizer, self.embeddings, targets=True)
        targets = TokenRows()
        has_target: list[bool] = []
        for labels in file.label_chunks():
            stripped = [label.strip() for label in labels]
            has_target.extend(map(bool, stripped))
            targets.extend(encoder.encode_inputs(stripped, self.max_length))
        targets.finish()

        is_whole = has_text & has_target
        if not is_whole.any():
            raise UserError(f"{file.path} has no row with both a text and a target; check data.target")
        full_rows = int(((targets.lengths >= self.max_length) | (inputs.lengths >= self.max_length)).sum())
        if full_rows:
            warnings.warn(
                f"{full_rows} rows of {file.path} have a text or a target that is cut at {self.max_length} "
                "tokens; raise data.max_length to keep more",
                stacklevel=1,
            )
        return _TextPairs(inputs, targets, self._decoder_start(encoder), people, on_gpu=self.on_gpu), is_whole

    def _decoder_start(self, encoder: PlainEncoder) -> int:
        """Return the decoder's first input. mBART may state none, and takes a target's last token."""
        start = self.model.generation_config.decoder_start_token_id
        if start is None:
            start = getattr(self.model.config, "decoder_start_token_id", None)
        if start is None and hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            made_up = torch.tensor(encoder.encode_inputs(["a"]))
            with contextlib.suppress(ValueError, AttributeError):
                start = int(self.model.prepare_decoder_input_ids_from_labels(labels=made_up)[0, 0])
        if start is None:
            raise UserError(
                f"model.name is {self.config.model.name}, which has no decoder_start_token_id; add it to "
                "the model's config.json"
            )
        self.model.generation_config.decoder_start_token_id = start  # So that generation begins there too.
        return start

    def _datasets(self) -> tuple[DataSplit, DataSplit | None]:
        is_whole = self._train_is_whole
        train, held_out = self.split(self._train_rows, trainable=is_whole, testable=is_whole)
        return train, self._test or held_out

    def prepare(self, private_statistics: PrivateStatistics, device: torch.device) -> PreparedTask:
        train, test = self._datasets() if self.reads_files else NO_ROWS
        metadata = {**self.metadata(), "prompt": self.prompt}
        return prepared_to_write(self, _target_loss, train, test, metadata, device)

    @staticmethod
    def predict(release: Release, request: PredictRequest) -> Iterator[list[Any]]:
        texts = itertools.chain.from_iterable(predict_inputs(release, request))
        generator = TextGenerator(release, TextToTextTask.auto_class, request.decoding, request.model)
        prompt = str(release.about.get("prompt", ""))
        yield ["row", "prediction"]
        for row, text in enumerate(texts, 1):
            (ids,) = generator.encoder.encode_inputs(_after_prompt(prompt, [text]), generator.max_length)
            (target,) = generator.write(ids)
            yield [row, target.strip()]


def _after_prompt(prompt: str, texts: Sequence[str]) -> list[str]:
    return [f"{prompt} {text.strip()}".strip() for text in texts]


class _TextPairs:
    """Examples with an input and a target, each padded by its own length."""

    def __init__(
        self,
        inputs: Tokens,
        targets: TokenRows,
        decoder_start: int,
        people: NDArray[np.intp] | None,
        *,
        on_gpu: bool,
    ) -> None:
        self._inputs = inputs
        self._targets = targets
        self._decoder_start = decoder_start
        self._input_lengths = padded_by_unit(inputs.lengths, inputs.max_length, people, on_gpu=on_gpu)
        self._target_lengths = padded_by_unit(targets.lengths, inputs.max_length, people, on_gpu=on_gpu)

    def __len__(self) -> int:
        return len(self._input_lengths)

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        ids = self._inputs[row]
        target = self._targets[row]
        input_length = int(self._input_lengths[row])
        target_length = int(self._target_lengths[row])
        padding = self._inputs.padding_id
        return {
            "input_ids": padded_to(ids, input_length, padding),
            "attention_mask": (torch.arange(input_length) < len(ids)).long(),
            "decoder_input_ids": padded_to(
                np.append(self._decoder_start, target[:-1]), target_length, padding
            ),
            "labels": padded_to(target, target_length, IGNORE_INDEX),
        }


def _target_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Return each row's mean loss over its target's tokens."""
    inputs = {name: values for name, values in batch.items() if name != "labels"}
    return mean_losses(model(**inputs, use_cache=False).logits, batch["labels"])
