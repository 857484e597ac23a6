"""Tables, for classification and regression."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from dpsgd.clipping.forward import LossFn
from hushgrad.config.schema import Config
from hushgrad.config.values import is_import_path
from hushgrad.data.paths import train_and_test
from hushgrad.data.records import SUFFIXES
from hushgrad.errors import UserError
from hushgrad.files.digests import digest_of_file
from hushgrad.metrics import Floats, by_accuracy, score_rows
from hushgrad.models.networks import (
    FLAT_NETWORKS,
    check_name,
    classifier,
    cross_entropy,
    logits_and_labels,
    users_model,
)
from hushgrad.preprocessing.class_names import MISSING, Classes
from hushgrad.preprocessing.private_statistics import PrivateStatistics
from hushgrad.quality.assessment import Predictor
from hushgrad.quality.classifier import Classifier
from hushgrad.quality.regression import Regression
from hushgrad.release.reading import Release
from hushgrad.release.writing import write_model
from hushgrad.tables.checks import check_tables
from hushgrad.tables.effects import column_effects
from hushgrad.tables.inference import SchemaInference
from hushgrad.tables.preview import Preview
from hushgrad.tables.reader import Table, open_for_model
from hushgrad.tables.schema import Expand, Schema
from hushgrad.tables.target_checks import require_two_targets
from hushgrad.tasks.base import (
    FILE_LAYOUT_NOT_COVERED,
    NO_ROWS,
    DataSplit,
    PredictRequest,
    PreparedTask,
    Task,
    subset,
)
from hushgrad.tasks.class_weights import weighted_loss
from hushgrad.tasks.output_layer import corrector
from hushgrad.tasks.prediction import (
    evaluation_batch,
    load_released_model,
    model_metadata,
    table_predictions,
)

_FURTHEST_TARGET = 1e15  # In its spreads. The square of that still fits in float32.
# At 1 nearly every gradient is clipped, which fits the median. That is 0 for many a cost.
_MAX_GRAD_NORM_FOR_A_TAIL = 8.0
_BATCH_VALUES = 1 << 22  # About the most input values in a batch that is scored.
_BATCH_ROWS = 8192


class TabularTask(Task):
    """Predicts one column of a table from the others. What the config omits of the schema is learnt."""

    not_covered = (FILE_LAYOUT_NOT_COVERED,)
    can_calibrate = True
    can_be_dealt = True

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        super().__init__(config, earlier, reads_files=reads_files)
        check_name(config.model.name, "tabular", FLAT_NETWORKS)
        data = config.data
        self._earlier_schema = _released_schema(earlier) if earlier else None
        if not reads_files:
            return
        path, test_path = train_and_test(data, SUFFIXES, "people.csv")
        column_names = _column_names(self._earlier_schema) if self._earlier_schema else None
        self._train = Table("data.path", path, data, column_names)
        self._test = Table("data.test_path", test_path, data, self._train.names) if test_path else None
        if self._earlier_schema is None:
            self._inference = SchemaInference(self._train, data, data.task)
            self.statistics = self._inference.statistics
            self.columns = len(self._train.names)
        self.find_units(self._train.row_names(), has_test_data=self._test is not None)
        require_two_targets(self._train, data)
        if self._test is not None:
            self._test.check()

    def check_data(self) -> None:
        check_tables(self._train, {"data.test_path": self._test}, self.config.data)

    def preview(self, prepared: PreparedTask) -> Preview:
        """Return what a dry run shows of the table, once it has been prepared."""
        return Preview(self._train, Schema.from_dict(prepared.metadata), self.config.data)

    def contents(self) -> list[bytes]:
        return [digest_of_file(self._train.records.path)]

    def prepare(self, private_statistics: PrivateStatistics, device: torch.device) -> PreparedTask:
        config = self.config
        schema = self._earlier_schema if self.reads_files else Schema.from_dict(self.lead_metadata)
        if schema is None:
            schema = self._inference.learn(private_statistics, self.units, self.training_units)
        model = _network(schema, config.model.name, config.model.hidden)
        train, test = self._datasets(schema) if self.reads_files else NO_ROWS
        self.load_earlier_weights(model)

        batch_size = evaluation_batch(config.model, batch_size_for(schema))
        predictor = _predictor(schema, batch_size)
        loss: LossFn
        if isinstance(schema.target, Classes):
            loss = weighted_loss(config, schema.target, logits_and_labels, device) or cross_entropy
            scoring = by_accuracy(logits_and_labels, batch_size)
        else:
            loss = _squared_error
            assert isinstance(predictor, Regression)
            scoring = predictor.scoring
        has_tail = self._target_has_tail()
        metadata = model_metadata(config.model)
        about = metadata | schema.to_dict() | {"header": config.data.header}
        if has_tail:
            about["tail"] = True
        return PreparedTask(
            model=model.to(device),
            loss=loss,
            scoring=scoring,
            train=train,
            test=test,
            save=partial(write_model, model, "tabular", metadata),
            max_grad_norm=_MAX_GRAD_NORM_FOR_A_TAIL if has_tail else 1.0,
            metadata=about,
            predictor=predictor,
            correct=corrector(model, about),
            effects=partial(column_effects, model, schema, batch_size),
        )

    def _target_has_tail(self) -> bool:
        if not self.reads_files:
            return "tail" in self.lead_metadata
        return "tail" in self.earlier.about if self.earlier else self._inference.target_has_tail

    def _datasets(self, schema: Schema) -> tuple[DataSplit, DataSplit | None]:
        """Return the training rows, and the test file's rows or else the held-out ones."""
        dataset = self._train.encoded(_unclamped(schema))
        usable = _usable_rows(dataset, schema, self._train.records.path, "are not trained on")
        train, held_out = self.split(
            _with_clamped_targets(dataset, schema),
            trainable=usable.trainable,
            testable=usable.testable,
            plain=dataset,
        )
        if self._test is None:
            return train, held_out
        test_dataset = self._test.encoded(_unclamped(schema))
        usable = _usable_rows(test_dataset, schema, self._test.records.path, "count as wrong")
        return train, DataSplit(subset(test_dataset, usable.testable))

    @staticmethod
    def labelled_outputs(release: Release, request: PredictRequest) -> tuple[Predictor, Floats]:
        schema, model = released_model(release, request)
        header = release.about.get("header")
        table = open_for_model("FILE", Path(request.source), request.data, schema, header, labelled=True)
        dataset = table.encoded(_unclamped(schema))
        usable = _usable_rows(dataset, schema, table.records.path, "count as wrong")
        predictor = _predictor(schema, batch_size_for(schema))
        return predictor, score_rows(model, predictor.outputs, subset(dataset, usable.testable))

    @staticmethod
    def predict(release: Release, request: PredictRequest) -> Iterator[list[Any]]:
        schema, model = released_model(release, request)
        return table_predictions(release, request, schema, model, batch_size_for(schema))


def released_model(release: Release, request: PredictRequest) -> tuple[Schema, nn.Module]:
    """Return a release's schema, and its model from encoded rows to logits or a standardised target."""
    schema = _released_schema(release)
    return schema, load_released_model(release, request, partial(_network, schema))


def _released_schema(release: Release) -> Schema:
    with release.reading():
        return Schema.from_dict(release.about)


def _column_names(schema: Schema) -> list[str]:
    return [column.name for column in schema.columns]


def _network(schema: Schema, name: str, hidden: int) -> nn.Sequential:
    if is_import_path(name):
        body = users_model(name, inputs=schema.inputs, outputs=schema.outputs)
    else:
        body = classifier(name, inputs=schema.inputs, hidden=hidden, outputs=schema.outputs)
    return nn.Sequential(Expand(schema), body)


def batch_size_for(schema: Schema) -> int:
    """Return the most rows to give a model at once."""
    return min(_BATCH_VALUES // schema.inputs + 1, _BATCH_ROWS)


class _UsableRows(NamedTuple):
    """Masks of the rows whose target lets them be trained on, and scored."""

    trainable: NDArray[np.bool_]
    testable: NDArray[np.bool_]


def _usable_rows(dataset: Any, schema: Schema, path: Path, fate: str) -> _UsableRows:
    """Check the targets. ``fate`` tells the user what becomes of a row whose label is no class."""
    _, target_tensor = dataset.tensors
    targets = target_tensor.numpy()
    if isinstance(schema.target, Classes):
        schema.target.check(targets, path, fate)
        if blank := int((targets == MISSING).sum()):
            warnings.warn(
                f"{blank} rows of {path} have no target, and are left out; if an empty cell is a class, name "
                "it, as in data.blank_target=no",
                stacklevel=1,
            )
        return _UsableRows(trainable=targets >= 0, testable=targets != MISSING)
    has_number = np.isfinite(targets)
    if not has_number.any():
        raise UserError(f"{schema.target.name!r} holds no numbers in {path}; check data.target and data.task")
    if not has_number.all():
        count = int((~has_number).sum())
        warnings.warn(
            f"{count} rows of {path} have no number for a target, and are left out; if an empty cell means "
            "0, set data.blank_target=0",
            stacklevel=1,
        )
    return _UsableRows(trainable=has_number, testable=has_number)


def _squared_error(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, targets = batch
    return F.mse_loss(model(inputs).flatten(), targets)


def _predictor(schema: Schema, batch_size: int) -> Classifier | Regression:
    target = schema.target
    if isinstance(target, Classes):
        return Classifier(target.names, logits_and_labels, batch_size)
    bounds = (target.lower, target.upper)
    return Regression(centre=target.centre, scale=target.scale, bounds=bounds, batch_size=batch_size)


def _unclamped(schema: Schema) -> Schema:
    """Return a schema that leaves a target as it is, since errors are measured against the true values."""
    target = schema.target
    if isinstance(target, Classes):
        return schema
    reach = _FURTHEST_TARGET * target.scale
    return replace(schema, target=replace(target, lower=target.centre - reach, upper=target.centre + reach))


def _with_clamped_targets(dataset: TensorDataset, schema: Schema) -> TensorDataset:
    target = schema.target
    if isinstance(target, Classes):
        return dataset
    inputs, targets = dataset.tensors
    lower, upper = ((bound - target.centre) / target.scale for bound in (target.lower, target.upper))
    return TensorDataset(inputs, targets.clamp(lower, upper))
