"""Text classification with a Hugging Face model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from hushgrad.config.schema import Config
from hushgrad.data.plain_batches import batches
from hushgrad.metrics import Floats, by_accuracy, score_rows
from hushgrad.models import pretrained
from hushgrad.models.pretrained import Pretrained
from hushgrad.preprocessing import class_names
from hushgrad.preprocessing.class_names import MISSING, Classes
from hushgrad.preprocessing.private_statistics import PrivateStatistics
from hushgrad.quality.assessment import Predictor
from hushgrad.quality.classifier import Classifier
from hushgrad.release.reading import Release
from hushgrad.tasks.base import NO_ROWS, DataSplit, PredictRequest, PreparedTask, labelled_rows
from hushgrad.tasks.class_weights import weighted_loss
from hushgrad.tasks.output_layer import pretrained_corrector, restore_offsets
from hushgrad.tasks.prediction import classification_table
from hushgrad.tasks.text.base import TextColumnTask, logits_of, scoring_batch_size
from hushgrad.tasks.text.encoding import PlainEncoder
from hushgrad.tasks.text.reading import open_for_release, predict_inputs
from hushgrad.tasks.text.tokens import TokenDataset, Tokens, embedding_count, longest_input, padding_id

_ROUNDING = 1e-4  # A smaller change in the logits, as a share of their length, is no change.

# The head is centred and the clipping bound is chosen on these, so that neither costs any privacy.
_MADE_UP_TEXTS = (
    "The train leaves at nine.",
    "I could not find my keys this morning.",
    "What a lovely garden!",
    "Prices rose again in March.",
    "She fixed the old radio with a spoon.",
    "This soup is far too salty.",
    "Please sign the form and send it back.",
    "The dog slept all day.",
    "We lost the match, but played well.",
    "It was a long and tiring story.",
    "Water boils sooner on a mountain.",
    "Thanks for the kind letter.",
    "Nobody came to the meeting.",
    "A bright, quick and clever child.",
    "The road is closed for repairs.",
    "He hates waiting in line.",
)


class TextClassificationTask(TextColumnTask):
    """Tunes a pretrained model, with a new head, to give each text its label."""

    auto_class = "AutoModelForSequenceClassification"
    new_head = True
    can_calibrate = True

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        super().__init__(config, earlier, reads_files=reads_files)
        self.padding_side = "right"
        if self.known_classes() is None:
            self.statistics = class_names.STATISTICS

    def prepare(self, private_statistics: PrivateStatistics, device: torch.device) -> PreparedTask:
        if self.reads_files:
            label_names = self.train_file.labels()
            classes = self.find_classes(private_statistics, label_names)
            labels = classes.indices(label_names)
            classes.check(labels, self.train_file.path, "are not trained on")
            labels[~self.train_has_text] = MISSING
        else:
            classes = Classes(self.lead_metadata["classes"])

        # Loaded again, since the size of the head was not known before.
        model = self.source.model(self.auto_class, classes.names, mapped=self.config.training.shard)
        model.config.pad_token_id = padding_id(self.tokenizer)  # A decoder finds the last token by it.
        self.model = model
        self.padding_side = self._harmless_padding_side()
        train, test = self._datasets(classes, labels) if self.reads_files else NO_ROWS

        save_model = self.make_trainable()
        made_up = self._made_up_batches()
        fold_centring = pretrained.centre_head(model, lambda: [logits_of(model, batch) for batch in made_up])
        max_grad_norm = pretrained.suggest_max_grad_norm(model, logits_of(model, made_up[0]))

        def save(folder: Path) -> None:
            fold_centring()
            save_model(folder)

        loss = weighted_loss(self.config, classes, _logits_and_labels, device) or _cross_entropy
        metadata = {"classes": list(classes.names), "padding_side": self.padding_side, **self.metadata()}
        correct = None
        if self.is_calibrated():
            correct = pretrained_corrector(model, metadata, lambda: logits_of(model, made_up[0]))
        batch_size = scoring_batch_size(self.max_length)
        return PreparedTask(
            model=self.model_on(device),
            loss=self.in_precision(loss, device),
            scoring=by_accuracy(_logits_and_labels, batch_size),
            train=train,
            test=test,
            save=save,
            learning_rate=pretrained.LEARNING_RATES[self.tune],
            max_grad_norm=max_grad_norm,
            small=False,
            metadata=metadata,
            predictor=Classifier(classes.names, _logits_and_labels, batch_size),
            correct=correct,
        )

    def _datasets(self, classes: Classes, labels: NDArray[np.int64]) -> tuple[DataSplit, DataSplit | None]:
        """Return the training rows, and the test file's rows or else the held-out ones."""
        dataset = TokenDataset(
            self.train_tokens, labels, self.people, padding_side=self.padding_side, on_gpu=self.on_gpu
        )
        train, held_out = self.split(dataset, trainable=labels >= 0, testable=labels != MISSING)
        if self.test_file is None:
            return train, held_out
        test_labels = classes.indices(self.test_file.labels())
        classes.check(test_labels, self.test_file.path, "count as wrong")
        test_labels[~self.test_has_text] = MISSING
        test_rows = TokenDataset(self.test_tokens, test_labels, padding_side=self.padding_side)
        return train, labelled_rows(test_rows, test_labels)

    @torch.no_grad()
    def _harmless_padding_side(self) -> str:
        """Return the side on which padding leaves a made-up text's logits as they are.

        XLNet reads the last position, and so needs the left. The tokenizer's ``padding_side`` is no guide:
        many ask for the left for generation, which would move GPT-2's positions.
        """
        encoder = PlainEncoder(self.tokenizer, self.embeddings)
        ids = torch.tensor(encoder.encode_inputs(_MADE_UP_TEXTS[:1], self.max_length // 2))
        width = ids.shape[1]

        def logits(before: int, after: int) -> Tensor:
            padded_ids = F.pad(ids, (before, after), value=padding_id(self.tokenizer))
            mask = F.pad(torch.ones_like(ids), (before, after))
            return logits_of(self.model, {"input_ids": padded_ids, "attention_mask": mask})

        unpadded = logits(0, 0)
        change_on_right = (logits(0, width) - unpadded).norm()
        if change_on_right <= _ROUNDING * unpadded.norm():
            return "right"
        return "left" if (logits(width, 0) - unpadded).norm() < change_on_right else "right"

    def _made_up_batches(self) -> list[dict[str, Tensor]]:
        tokens = Tokens([_MADE_UP_TEXTS], self.tokenizer, self.max_length, whole=False)
        dataset = TokenDataset(tokens, labels=None, padding_side=self.padding_side)
        return [batch for _, batch in batches(dataset, len(dataset), torch.device("cpu"))]

    @staticmethod
    def labelled_outputs(release: Release, request: PredictRequest) -> tuple[Predictor, Floats]:
        file = open_for_release("FILE", release, request, labelled=True)
        classes = Classes(release.classes())
        labels = classes.indices(file.labels())
        classes.check(labels, file.path, "count as wrong")
        labels[~file.has_text()] = MISSING
        released = _load(release, request)
        rows = labelled_rows(released.dataset(file.text_chunks(), labels), labels)
        predictor = Classifier(classes.names, _logits_and_labels, released.batch_size)
        return predictor, score_rows(released.model, predictor.outputs, rows.dataset)

    @staticmethod
    def predict(release: Release, request: PredictRequest) -> Iterator[list[Any]]:
        chunks = predict_inputs(release, request)
        classes = release.classes()
        released = _load(release, request)

        def scored_chunks() -> Iterator[tuple[range, Tensor]]:
            first_row = 1
            for texts in chunks:
                if not texts:
                    continue
                dataset = released.dataset([texts], labels=None)
                logits = torch.zeros(len(texts), len(classes))
                for positions, batch in batches(dataset, released.batch_size, torch.device("cpu")):
                    logits[positions] = logits_of(released.model, batch).float()
                yield range(first_row, first_row + len(texts)), logits
                first_row += len(texts)

        return classification_table("row", classes, scored_chunks())


class _Released(NamedTuple):
    """A released model, with a function from chunks of texts and any labels to its data set."""

    model: nn.Module
    dataset: Callable[..., TokenDataset]
    batch_size: int


def _load(release: Release, request: PredictRequest) -> _Released:
    source = Pretrained.released(release, request.model)
    tokenizer = source.tokenizer()
    model = source.model(TextClassificationTask.auto_class)
    embeddings = embedding_count(model)
    model.config.pad_token_id = padding_id(tokenizer, embeddings)
    model.to(getattr(torch, request.decoding.precision))
    padding_side = str(release.about.get("padding_side", "right"))
    with release.reading():
        trained_length = max(int(release.about["max_length"]), 1)
        max_length = min(trained_length, longest_input(model, tokenizer))
        restore_offsets(model, release.about)

    def dataset(chunks: Iterable[Sequence[str]], labels: NDArray[np.int64] | None) -> TokenDataset:
        tokens = Tokens(chunks, tokenizer, max_length, whole=False, embeddings=embeddings)
        return TokenDataset(tokens, labels, padding_side=padding_side)

    return _Released(model, dataset, scoring_batch_size(max_length))


def _logits_and_labels(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    return logits_of(model, batch), batch["labels"]


def _cross_entropy(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return F.cross_entropy(logits_of(model, batch), batch["labels"])
