"""What the tasks on text share: the files, the tokens and the pretrained model."""

import tempfile
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from dpsgd.clipping.forward import LossFn
from hushgrad.config.schema import NETWORKS, Config
from hushgrad.config.values import is_import_path
from hushgrad.data.paths import train_and_test
from hushgrad.data.records import SUFFIXES
from hushgrad.errors import UserError
from hushgrad.files.digests import digest_of_file
from hushgrad.models import pretrained
from hushgrad.models.devices import choose_device
from hushgrad.models.pretrained import Pretrained
from hushgrad.release.reading import Release
from hushgrad.tasks.base import FILE_LAYOUT_NOT_COVERED, Task
from hushgrad.tasks.text.encoding import PlainEncoder
from hushgrad.tasks.text.reading import TextFile
from hushgrad.tasks.text.tokens import Tokens, embedding_count, longest_input, padding_id

_BATCH_TOKENS = 2048


_File = TypeVar("_File", bound=TextFile)


class TextTask(Task, Generic[_File]):
    """Opens the files and loads a Hugging Face model. A subclass sets the first three attributes.

    Attributes:
        auto_class: The class of transformers that loads the model.
        new_head: Whether the model gets a new head, as a classifier does.
        example_file: A value of ``data.path``, for the message if it is empty.
        tune: What is trained: "head", "lora" or "all".
        source: Where the model and its tokenizer come from.
        embeddings: The number of tokens that the model can read.
        max_length: The most tokens in an example.
        on_gpu: Whether a GPU is to train, for which rows are padded to fewer lengths.
        train_file: The private rows.
        test_file: The public test rows, or None.
        people: Each private row's person, or None if the unit is a row.
    """

    libraries = ("transformers",)
    not_covered = (FILE_LAYOUT_NOT_COVERED,)
    can_be_dealt = True

    auto_class: str
    new_head = False
    example_file = "notes.csv"

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        super().__init__(config, earlier, reads_files=reads_files)
        name = config.model.name
        self.tune = config.model.tune or "lora"
        self.on_gpu = choose_device(config.training.device).type == "cuda"
        if name in NETWORKS or is_import_path(name):
            raise UserError(
                f"model.name is {name}, but text needs a Hugging Face model; give its name or folder"
            )
        if self.tune == "head" and not self.new_head:
            raise UserError("model.tune is head, but a language model has no new head; use lora or all")

        if reads_files:  # They come first, since the model may have to be downloaded.
            self._open_files()

        self.source = Pretrained.released(earlier, name) if earlier else Pretrained.named(name)
        if not config.model.merge and (self.tune != "lora" or self.source.adapter_so_far() is None):
            reason = "model.warm_start has none" if self.tune == "lora" else f"model.tune is {self.tune}"
            raise UserError(f"model.merge is false, which releases an adapter alone, but {reason}; remove it")
        self.tokenizer = self.source.tokenizer()
        self.model = self.source.model(self.auto_class, mapped=config.training.shard)
        self.embeddings = embedding_count(self.model)
        self._require_embeddings()
        self.max_length = min(config.data.max_length, longest_input(self.model, self.tokenizer))
        if self.tune == "lora":
            pretrained.import_library("peft")  # So that its absence stops the run before anything is spent.
        self._try_saving()

    def _open_files(self) -> None:
        path, test_path = train_and_test(self.config.data, SUFFIXES, self.example_file)
        self.train_file = self.open("data.path", path)
        self.test_file = self.open("data.test_path", test_path) if test_path else None
        self.find_units(self.train_file.row_names(), has_test_data=self.test_file is not None)
        self.people = self.units.unit_of_row if self.units.people else None

    @abstractmethod
    def open(self, field: str, path: Path) -> _File:
        """Open the file that the config key ``field`` names."""

    def _require_embeddings(self) -> None:
        """Refuse a tokenizer whose tokens the model lacks, unless they are added ones that go unused."""
        tokenizer = self.tokenizer
        encoder = PlainEncoder(tokenizer)
        used = [*encoder.opening, *encoder.closing, padding_id(tokenizer, self.embeddings)]
        ordinary = set(range(self.embeddings, len(tokenizer))) - set(tokenizer.added_tokens_decoder)
        if ordinary or max(*used, tokenizer.eos_token_id or 0) >= self.embeddings:
            raise UserError(
                f"model.name is {self.config.model.name}, whose tokenizer has tokens that it lacks; resize "
                "its embeddings"
            )

    def _try_saving(self) -> None:
        """Save what will not change, so that a model that cannot be saved stops the run before it begins."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                pretrained.try_saving(self.model, Path(folder))
                _save_without_local_paths(self.tokenizer, Path(folder))
            except (ValueError, TypeError, RuntimeError, NotImplementedError) as error:
                reason = " ".join(str(error).split())[:300]
                raise UserError(
                    f"model.name is {self.config.model.name}, which transformers cannot save ({reason}); "
                    "mend its files, or use another"
                ) from None

    def check_data(self) -> None:
        self.train_file.warn_of_ids()
        if self.test_file is not None:
            self.train_file.require_other_units(self.test_file)

    def contents(self) -> list[bytes]:
        return [digest_of_file(self.train_file.path)]

    def make_trainable(self) -> Callable[[Path], None]:
        """Choose the trained parameters of ``model``. Return a function that saves it and its tokenizer."""
        settings = self.config.model
        save_weights = pretrained.make_trainable(
            self.model,
            self.tune,
            source=self.source,
            rank=settings.lora_rank,
            new_head=self.new_head,
            merge=settings.merge,
        )

        def save(folder: Path) -> None:
            save_weights(folder)
            _save_without_local_paths(self.tokenizer, folder)

        return save

    def model_on(self, device: torch.device) -> nn.Module:
        """Return the model on ``device``. One that is to be sharded is left to be moved a layer at a time."""
        model: nn.Module = self.model if self.config.training.shard else self.model.to(device)
        return model

    def in_precision(self, loss: LossFn, device: torch.device) -> LossFn:
        """Return ``loss`` with its products in ``model.precision``. The weights stay in float32."""
        if self.config.model.precision == "float32":
            return loss

        def autocast_loss(model: nn.Module, batch: Any) -> Tensor:
            with torch.autocast(device.type, torch.bfloat16):
                return loss(model, batch)

        return autocast_loss

    def metadata(self) -> dict[str, Any]:
        """Return what every text model's ``model.json`` holds."""
        return {
            "model": self.source.public_name,
            "text": self.config.data.text,
            "header": self.config.data.header,
            "max_length": self.max_length,
        }


class TextColumnTask(TextTask[TextFile]):
    """A task whose rows have a column of texts.

    Attributes:
        labelled: Whether they have a column of targets too. A subclass sets it.
        train_has_text: Whether each private row has a text. ``train_tokens`` has its tokens.
        test_has_text: The same for the test file, if there is one, as is ``test_tokens``.
    """

    labelled = True

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        super().__init__(config, earlier, reads_files=reads_files)
        if not reads_files:
            return
        self.train_has_text = self.train_file.has_text()
        self.train_tokens = self.tokenise(self.train_file)
        if self.test_file is not None:
            self.test_has_text = self.test_file.has_text()
            self.test_tokens = self.tokenise(self.test_file)

    def open(self, field: str, path: Path) -> TextFile:
        return TextFile(field, path, self.config.data, self.config.data.text, labelled=self.labelled)

    def tokenise(self, file: TextFile) -> Tokens:
        """Return the tokens of the file's texts, each cut to ``max_length``."""
        chunks = file.text_chunks()
        return Tokens(chunks, self.tokenizer, self.max_length, whole=False, embeddings=self.embeddings)


def _save_without_local_paths(tokenizer: Any, folder: Path) -> None:
    arguments = tokenizer.init_kwargs
    tokenizer.init_kwargs = {key: value for key, value in arguments.items() if not _tells_of_a_path(key)}
    tokenizer.save_pretrained(folder)


def _tells_of_a_path(key: str) -> bool:
    return key.endswith(("_file", "_path", "_dir")) or key in ("is_local", "local_files_only")


def scoring_batch_size(max_length: int) -> int:
    """Return the number of texts to run at once outside training."""
    return _BATCH_TOKENS // max_length + 1


def logits_of(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Run a model of transformers on a batch, without showing it the labels."""
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
