"""Causal language modelling with a Hugging Face model, with or without a label to condition on."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushgrad.config.schema import Config
from hushgrad.errors import UserError
from hushgrad.preprocessing import class_names
from hushgrad.preprocessing.class_names import MISSING, Classes
from hushgrad.preprocessing.private_statistics import PrivateStatistics, Statistic
from hushgrad.release.reading import Release
from hushgrad.tasks.base import NO_ROWS, DataSplit, PredictRequest, PreparedTask, subset
from hushgrad.tasks.text.base import TextColumnTask
from hushgrad.tasks.text.causal import prepared_to_write, require_causal, token_loss
from hushgrad.tasks.text.encoding import PlainEncoder
from hushgrad.tasks.text.generation import TextGenerator
from hushgrad.tasks.text.reading import TextFile, predict_inputs
from hushgrad.tasks.text.tokens import (
    IGNORE_INDEX,
    TokenDataset,
    Tokens,
    padded_by_unit,
    padded_example,
    padding_id,
    random_window,
)

LABEL_FIELD = "{label}"  # What stands for a row's label in ``data.prompt``.

_SHARES_BUDGET = 0.01  # Of the precision. At epsilon 4, each class's count is then off by about 11.


class LanguageModelTask(TextColumnTask):
    """Tunes a pretrained causal model to predict each text's next token.

    With ``data.target``, each text follows a prompt that names its label, and the labels' shares are learnt.
    ``hushgrad generate`` then writes rows like the training data's.
    """

    auto_class = "AutoModelForCausalLM"

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        self.labelled = config.data.target is not None
        self.prompt = _prompt_of(config, earlier)
        super().__init__(config, earlier, reads_files=reads_files)
        require_causal(self.model, config.model.name)
        known_classes = self.known_classes() if self.labelled else None
        if self.labelled:
            self.shares = {Statistic.CLASS_SHARES: _SHARES_BUDGET}
            if known_classes is None:
                self.statistics = class_names.STATISTICS
        if self.prompt is not None:
            self._prompts(known_classes.names if known_classes else [""])  # To refuse one that is too long.
        elif reads_files and self.train_tokens.lengths.max() < 2:
            raise UserError(
                f"every text in {self.train_file.path} is one token, which leaves nothing to predict; check "
                "data.text"
            )

    def tokenise(self, file: TextFile) -> Tokens:
        follows_prompt = self.prompt is not None
        return Tokens(
            file.text_chunks(),
            self.tokenizer,
            self.max_length,
            whole=True,
            follows_prompt=follows_prompt,
            embeddings=self.embeddings,
        )

    def known_classes(self) -> Classes | None:
        if self.earlier is not None and "classes" not in self.earlier.about:
            return Classes(self.config.data.classes) if self.config.data.classes else None
        return super().known_classes()

    def prepare(self, private_statistics: PrivateStatistics, device: torch.device) -> PreparedTask:
        metadata = self.metadata()
        if not self.reads_files:
            train, test = NO_ROWS
        elif self.prompt is None:
            train, test = self._texts_alone()
        elif self.labelled:
            label_names = self.train_file.labels()
            classes = self.find_classes(private_statistics, label_names)
            labels = self._labels(classes, self.train_file, self.train_has_text)
            train, test = self._texts_after_prompts(classes, labels)
            metadata |= {
                "prompt": self.prompt,
                "label": self.config.data.target,
                "classes": list(classes.names),
                "class_shares": self._class_shares(private_statistics, labels, len(classes)),
            }
        else:
            train, test = self._texts_after_prompts(None, np.where(self.train_has_text, 0, MISSING))
            metadata["prompt"] = self.prompt

        task = prepared_to_write(self, token_loss, train, test, metadata, device)
        if self.prompt is None:
            task.example_of = partial(random_window, padding_id(self.tokenizer, self.embeddings))
        return task

    def _texts_alone(self) -> tuple[DataSplit, DataSplit | None]:
        train, test = self.split(
            TokenDataset(
                self.train_tokens, labels=None, people=self.people, windows=True, on_gpu=self.on_gpu
            ),
            trainable=self.train_has_text,
            testable=self.train_has_text,
            plain=TokenDataset(self.train_tokens, labels=None),
        )
        if self.test_file is not None:
            test = DataSplit(subset(TokenDataset(self.test_tokens, labels=None), self.test_has_text))
        return train, test

    def _texts_after_prompts(
        self, classes: Classes | None, labels: NDArray[np.int64]
    ) -> tuple[DataSplit, DataSplit | None]:
        prompts = self._prompts(classes.names if classes else [""])
        dataset = _PromptedTexts(self.train_tokens, prompts, labels, self.people, on_gpu=self.on_gpu)
        train, test = self.split(dataset, trainable=labels >= 0, testable=labels >= 0)
        if self.test_file is not None:
            test_labels = np.where(self.test_has_text, 0, MISSING)
            if classes is not None:
                test_labels = self._labels(classes, self.test_file, self.test_has_text)
            test = DataSplit(subset(_PromptedTexts(self.test_tokens, prompts, test_labels), test_labels >= 0))
        return train, test

    @staticmethod
    def _labels(classes: Classes, file: TextFile, has_text: NDArray[np.bool_]) -> NDArray[np.int64]:
        labels = classes.indices(file.labels())
        classes.check(labels, file.path, "are passed over")
        labels[~has_text] = MISSING
        return labels

    def _prompts(self, labels: Sequence[str]) -> list[list[int]]:
        assert self.prompt is not None
        prompts = prompt_tokens(PlainEncoder(self.tokenizer, self.embeddings), self.prompt, labels)
        longest = max(map(len, prompts))
        if longest >= self.max_length:
            raise UserError(
                f"data.prompt is {self.prompt!r:.80}, whose {longest} tokens leave no room for a text; "
                "shorten it, or raise data.max_length"
            )
        return prompts

    def _class_shares(
        self, private_statistics: PrivateStatistics, labels: NDArray[np.int64], class_count: int
    ) -> list[float]:
        """Return each class's share of the training units.

        Privacy:
            One row of each unit is counted, so a unit is in one bin of the noised histogram at most.
        """
        chosen = labels[self.units.one_row_each(1.0, private_statistics.rng)]
        counts = np.bincount(chosen[chosen >= 0], minlength=class_count)
        (noised,) = private_statistics.histograms(Statistic.CLASS_SHARES, counts[None]).clip(min=0)
        if not noised.any():
            noised = np.ones(class_count)
        return (noised / noised.sum()).round(6).tolist()

    @staticmethod
    def predict(release: Release, request: PredictRequest) -> Iterator[list[Any]]:
        texts = itertools.chain.from_iterable(predict_inputs(release, request))
        generator = TextGenerator(release, LanguageModelTask.auto_class, request.decoding, request.model)
        encoder = generator.encoder
        # Greedy decoding soon goes round in circles without this.
        options = {"no_repeat_ngram_size": 3} if request.decoding.temperature == 0 else {}
        yield ["row", "prediction"]
        for row, text in enumerate(texts, 1):
            (ids,) = encoder.encode([text.strip()])
            yield [row, *generator.write([*encoder.opening, *ids], **options)]


def prompt_tokens(encoder: PlainEncoder, prompt: str, labels: Sequence[str]) -> list[list[int]]:
    """Return the tokens that come before a text, for each of ``labels``."""
    rows = encoder.encode([prompt.replace(LABEL_FIELD, label) for label in labels])
    return [[*encoder.opening, *row] for row in rows]


def _prompt_of(config: Config, earlier: Release | None) -> str | None:
    """Return the config's prompt, or else a warm start's, or else one that names the columns."""
    data = config.data
    prompt = data.prompt
    if prompt is None and earlier is not None and ("label" in earlier.about) == (data.target is not None):
        prompt = earlier.about.get("prompt")
    if data.target is None:
        if data.classes or (prompt is not None and LABEL_FIELD in prompt):
            key = "data.classes" if data.classes else "data.prompt"
            raise UserError(f"{key} needs labels, but data.target is empty; name their column")
        return prompt
    if prompt is None:
        return f"{data.target}: {LABEL_FIELD}\n{data.text}:"
    if LABEL_FIELD not in prompt:
        raise UserError(f"data.prompt is {prompt!r:.80}; put {LABEL_FIELD} where each row's label belongs")
    return prompt


class _PromptedTexts:
    """Each text after its class's prompt, with the loss on the text alone. A long text gives its start."""

    def __init__(
        self,
        tokens: Tokens,
        prompts: Sequence[list[int]],
        labels: NDArray[np.int64],
        people: NDArray[np.intp] | None = None,
        *,
        on_gpu: bool = False,
    ) -> None:
        self._tokens = tokens
        self._prompts = prompts
        self._labels = labels.clip(min=0)  # A row with no class is never read.
        prompt_lengths = np.array([len(prompt) for prompt in prompts])[self._labels]
        self._lengths = padded_by_unit(
            prompt_lengths + tokens.lengths, tokens.max_length, people, on_gpu=on_gpu
        )

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, row: int) -> dict[str, Tensor]:
        prompt = self._prompts[self._labels[row]]
        ids = np.concatenate([prompt, self._tokens[row]]).astype(np.int64)
        labels = ids.copy()
        labels[: len(prompt)] = IGNORE_INDEX
        return padded_example(ids, labels, int(self._lengths[row]), self._tokens.padding_id)
