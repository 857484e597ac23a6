"""What the commands need of a task: :class:`Task`, and the :class:`PreparedTask` that it makes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import Subset
from tqdm.auto import tqdm

from dpsgd.clipping.forward import LossFn
from hushgrad.config.schema import Config, DataConfig
from hushgrad.config.values import is_import_path
from hushgrad.data.holdout import HoldoutSplit
from hushgrad.errors import UserError
from hushgrad.metrics import Floats, Scoring
from hushgrad.preprocessing.class_names import MISSING, Classes, learn_classes
from hushgrad.preprocessing.private_statistics import PrivateStatistics, Statistic
from hushgrad.quality.assessment import Predictor
from hushgrad.quality.calibration import Correction
from hushgrad.release.reading import Release

Mask = NDArray[np.bool_] | bool  # A flag for each row, or one for all.

FILE_LAYOUT_NOT_COVERED = (
    "The file's encoding, its delimiter, where its rows end, and its header with the columns' names."
)

_DRY_RUN_BATCHES = 2


class DataSplit(NamedTuple):
    """The rows to train on, or those to test on.

    Attributes:
        dataset: A map-style data set. An example must depend on its own unit's rows alone.
        people: Each row's person, or None if the unit is a row.
        plain: The same rows without augmentation, if they can have any.
    """

    dataset: Any
    people: NDArray[np.intp] | None = None
    plain: Any = None


# The training and test rows of a task that reads no files.
NO_ROWS: tuple[DataSplit, DataSplit | None] = (DataSplit(None), None)


@dataclass(kw_only=True)
class PreparedTask:
    """All that a run needs to train, score and release a model, whatever the data is.

    Attributes:
        model: What is trained, on the run's device. Where fixed features were computed in advance, this is
            only the part that follows them.
        loss: Takes the model and a batch. The config's ``training.loss`` replaces it.
        scoring: The metrics, and how to compute them.
        train: The training rows.
        test: The rows to score, if any. If the task's ``units.holdout`` is above 0 they are private, and only
            noised metrics are released. Otherwise they are treated as public.
        save: Writes the whole trained model into the release's folder.
        learning_rate: Adam's, where the config gives none. None leaves it to the untuned rule.
        max_grad_norm: The clipping bound, where the config gives none.
        small: Whether a pass over the training rows costs next to nothing.
        metadata: The content of ``model.json``, which :meth:`Task.predict` gets back as ``release.about``.
            It is published, so it may hold only what is public or noised.
        predictor: For a classifier or a regression, what calibrates it and gives the report's metrics.
        correct: Applies a calibration to the whole trained model, before it is saved.
        effects: Gives the report's ``effects`` from the model alone. It takes the class to describe, if any.
        example_of: Where reading a training row draws at random, what makes the example from the result of
            the data set's ``stored(row)``. Another rank is sent that, and not one draw.
    """

    model: nn.Module
    loss: LossFn
    scoring: Scoring
    train: DataSplit
    test: DataSplit | None
    save: Callable[[Path], None]
    learning_rate: float | None = None
    max_grad_norm: float = 1.0
    small: bool = True
    metadata: dict[str, Any] = field(default_factory=dict)
    predictor: Predictor | None = None
    correct: Callable[[Correction], None] | None = None
    effects: Callable[[str | None], dict[str, Any]] | None = None
    example_of: Callable[[Any], Any] | None = None


class Decoding(NamedTuple):
    """How a model that writes text chooses its tokens.

    Attributes:
        max_new_tokens: The most tokens that it writes. With None, a text is no longer than in training.
        temperature: What the logits are divided by before sampling. At 0 the likeliest token is taken.
        top_p: Only the likeliest tokens that together have this probability are sampled.
        seed: Makes the sampling repeatable. It has no bearing on privacy.
        precision: The name of the type that the weights are run in.
    """

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    precision: str = "float32"


class PredictRequest(NamedTuple):
    """The arguments of ``hushgrad predict``.

    Attributes:
        source: The command's INPUT: a path, or for a text model the text itself.
        data: How to read it.
        model: The user's ``model.name``, if any: an import path, or the model under an adapter.
        decoding: How a model that writes text chooses its tokens.
        keep: The columns of a table that are copied beside its predictions.
    """

    source: str
    data: DataConfig
    model: str | None
    decoding: Decoding
    keep: tuple[str, ...] = ()


class Task(ABC):
    """One type of data, with its models, its loss and its metrics.

    ``hushgrad train`` uses a task in three steps:

    1. It makes the task. The constructor reads and checks every input, and spends nothing. It must call
       :meth:`find_units`, and set ``statistics``, ``shares`` and ``columns`` if step 3 will learn anything.
    2. It calls :meth:`check_data`, counts the units with noise, and divides the budget.
    3. It calls :meth:`prepare`, and then trains, scores and saves what that returns.

    A subclass also implements :meth:`contents`, for resuming, and :meth:`predict`. The other methods are
    there for subclasses to call.

    Privacy:
        Whatever :meth:`prepare` learns from the rows, such as class names or scales, must come from the
        ``PrivateStatistics`` that it is given. Anything else that depends on several units must be listed in
        ``not_covered``.

    Args:
        config: The run's config.
        earlier: The release that a warm start continues, if any. It supplies the weights, the classes and the
            preprocessing, which are not learnt again.
        reads_files: False on the ranks of a sharded run that rank 0 deals rows to. The task then makes only
            the model and the loss, from ``lead_metadata``, and gives ``NO_ROWS``.

    Attributes:
        libraries: The task's own packages, whose versions a report lists.
        not_covered: The task's own exclusions from the guarantee, as sentences of the privacy statement.
        can_calibrate: Whether :meth:`prepare` gives a ``predictor`` and ``correct``.
        can_be_dealt: Whether the constructor takes ``reads_files``.
        lead_metadata: Without files, the ``metadata`` that rank 0 has prepared. It is set before
            :meth:`prepare`.
        units: The units of privacy, and which of them are held out.
        is_public: Whether the training data is a published set, whose size needs no noise.
        training_units: The public number of training units, which is set before :meth:`prepare`. Nothing
            that is released may depend on ``units.count``.
        statistics: The statistics of the schema that :meth:`prepare` may ask for. All are charged.
        shares: Further statistics that it may ask for, each with its own share of the budget.
        columns: The most columns that one statistic covers.
        dry_run: Set by a dry run before :meth:`prepare`, which may then skip most of any slow work.
        skipped_seconds: An estimate of how long the skipped work would have taken.
    """

    libraries: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()
    can_calibrate = False
    can_be_dealt = False
    lead_metadata: dict[str, Any]

    units: HoldoutSplit
    is_public = False
    training_units: int
    statistics: Collection[Statistic] = ()
    shares: Mapping[Statistic, float] = MappingProxyType({})
    columns = 1

    dry_run = False
    skipped_seconds = 0.0

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        self.config = config
        self.earlier = earlier
        self.reads_files = reads_files
        if not reads_files:
            self.find_units(iter(()), has_test_data=True)

    @abstractmethod
    def prepare(self, private_statistics: PrivateStatistics, device: torch.device) -> PreparedTask:
        """Learn what the config leaves undeclared, and build the model and the data sets.

        Args:
            private_statistics: Answers ``statistics`` and ``shares`` with noise, and charges them.
            device: Where to put the model.
        """

    @abstractmethod
    def contents(self) -> Iterable[bytes | memoryview]:
        """Return bytes that change if the training data does, so that a resume can refuse other data."""

    @staticmethod
    @abstractmethod
    def predict(release: Release, request: PredictRequest) -> Iterator[list[Any]]:
        """Yield the table that ``hushgrad predict`` writes: a header, and then a row for each input."""

    @staticmethod
    def labelled_outputs(release: Release, request: PredictRequest) -> tuple[Predictor, Floats]:
        """Run a release on the rows of a file that have a target, for ``hushgrad evaluate``."""
        raise UserError(
            f"{release.folder} holds a model for {release.kind}, but evaluate takes one for a table, or a "
            "classifier of texts or images; use hushgrad predict"
        )

    @abstractmethod
    def check_data(self) -> None:
        """Refuse test data that holds training units, and warn of anything else that weakens the claim."""

    def is_calibrated(self) -> bool:
        """Say, from the config alone, whether the trained model should be calibrated.

        By default it is not where the user has chosen the loss, or continues a release that was not.
        """
        config = self.config
        share = config.privacy.calibration_share
        if not self.can_calibrate or not config.privacy.enabled or share == 0:
            return False
        if is_import_path(config.model.name):
            if share is not None:
                raise UserError(
                    f"privacy.calibration_share is {share:g}, but the last layer of {config.model.name} is "
                    "not known; remove the key"
                )
            return False
        if share is not None:
            return True
        has_own_loss = config.training.loss is not None or config.training.class_weights is not None
        return not has_own_loss and (self.earlier is None or "calibrated" in self.earlier.about)

    def find_units(self, row_names: Iterator[bytes], *, has_test_data: bool) -> None:
        """Set ``units``.

        Args:
            row_names: For each row of the training data, its person's id if ``data.unit`` is set, and
                otherwise its content.
            has_test_data: Whether there is public test data. If there is, no unit is held out.
        """
        data = self.config.data
        holdout = 0.0 if has_test_data else data.holdout
        by_person = data.unit is not None
        self.units = HoldoutSplit(row_names, people=by_person, holdout=holdout, seed=self.config.seed)

    def split(
        self, dataset: Any, *, trainable: Mask = True, testable: Mask = True, plain: Any = None
    ) -> tuple[DataSplit, DataSplit | None]:
        """Divide the rows between training and the held-out split.

        Args:
            dataset: Every row that :meth:`find_units` was given, in the same order.
            trainable: The rows that can be trained on.
            testable: The rows that can be scored.
            plain: ``dataset`` without augmentation, if it has any. Held-out rows are read from this.

        Returns:
            The training rows, and the held-out rows or None.
        """
        if plain is None:
            plain = dataset
        training = ~self.units.held & trainable
        train = DataSplit(subset(dataset, training), self._people_of(training), subset(plain, training))
        if not self.units.holdout:
            return train, None
        held_out = self.units.held & testable
        return train, DataSplit(subset(plain, held_out), self._people_of(held_out))

    def _people_of(self, mask: NDArray[np.bool_]) -> NDArray[np.intp] | None:
        return self.units.unit_of_row[mask] if self.units.people else None

    def known_classes(self) -> Classes | None:
        """Return the classes that cost nothing: a warm start's, or those that the config declares."""
        names = self.earlier.classes() if self.earlier else self.config.data.classes
        return Classes(names) if names else None

    def find_classes(self, private_statistics: PrivateStatistics, labels: Sequence[str]) -> Classes:
        """Return the known classes, or else learn them. ``labels`` has the label of every row."""
        known = self.known_classes()
        if known is not None:
            return known
        chosen = self.units.one_row_each(1.0, private_statistics.rng)
        return learn_classes(private_statistics, compress(labels, chosen))

    def load_earlier_weights(self, model: nn.Module) -> None:
        """Load the weights of a warm start into ``model``, if this run is one."""
        if self.earlier is not None:
            self.earlier.load(model)

    def slow_batches(self, starts: range, title: str) -> Iterator[int]:
        """Yield the first row of each batch of some slow work before training, under a progress bar.

        A dry run gets only the first few batches, and the rest are added to ``skipped_seconds``.
        """
        if not self.dry_run:
            yield from tqdm(starts, title, delay=2, leave=False, disable=None)
            return
        for start in starts[:_DRY_RUN_BATCHES]:
            began = time.perf_counter()
            yield start
        last_batch_seconds = time.perf_counter() - began
        self.skipped_seconds += last_batch_seconds * len(starts[_DRY_RUN_BATCHES:])


def labelled_rows(dataset: Any, labels: NDArray[np.int64]) -> DataSplit:
    """Return the rows of public test data that have a label."""
    return DataSplit(subset(dataset, labels != MISSING))


def subset(dataset: Any, mask: NDArray[np.bool_]) -> Subset[Any]:
    """Return the rows of ``dataset`` where ``mask`` is true."""
    return Subset(dataset, np.flatnonzero(mask))  # type: ignore[arg-type]
