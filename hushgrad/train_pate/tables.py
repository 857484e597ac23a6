"""PATE on a table. The inputs' schema comes from the public pool, so only the classes cost anything."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import compress, count

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from accountants import Ledger, SecureRandom
from accountants.errors import InvalidArgument
from accountants.streams import derived_seed, plan_label
from hushgrad.config.pate_schema import PateConfig, PateDataConfig
from hushgrad.config.values import DeclaredColumn
from hushgrad.data.holdout import HoldoutSplit
from hushgrad.data.paths import require_apart, train_and_test
from hushgrad.data.records import SUFFIXES
from hushgrad.errors import UserError
from hushgrad.files.cells import canonical_name
from hushgrad.files.spool import Spool
from hushgrad.metrics import score_rows
from hushgrad.models.networks import logits_and_labels
from hushgrad.noised_queries import NoisedQueries
from hushgrad.preprocessing import class_names
from hushgrad.preprocessing.class_names import MISSING, Classes, count_names, learn_classes
from hushgrad.preprocessing.private_statistics import PrivateStatistics, Statistic, StatisticsBudget
from hushgrad.quality.calibration import Correction
from hushgrad.quality.classifier import Classifier
from hushgrad.tables.checks import check_tables
from hushgrad.tables.inference import SchemaInference
from hushgrad.tables.preview import Preview
from hushgrad.tables.reader import Table
from hushgrad.tables.schema import Expand, Schema
from hushgrad.tables.target_checks import require_two_targets
from hushgrad.tasks.output_layer import corrector
from hushgrad.train_pate.seeds import digest_of_rows
from hushgrad.train_pate.setup import Split, pool_size
from pate.journal import Journal

CALIBRATION = "calibration"  # Its name in the journal.

_SCHEMA_SHARE = 0.1  # Fixed, since PATE does not treat the number of units as public.
_CALIBRATION_SHARE = 0.05
_BLOCK_VALUES = 1 << 22  # How many of a network's inputs are made at once, to bound memory.
_TEACHER_MODELS = ("linear", "mlp", "kernel")
_STUDENT_MODELS = ("linear", "mlp")  # A kernel would hold rows of the pool.


class Tables:
    """The private table, the pool and the test rows. Making one checks them all, and spends nothing.

    Attributes:
        private_rows: The number of rows in the private table. It is not noised.
        pool_size: The number of public rows that the teachers may be asked about.
        input_schema: The input columns, with placeholders for the classes.
        public: The pool's rows, as a network takes them.
        statistics_budget: What learning any undeclared classes and calibrating the student cost.
    """

    def __init__(self, config: PateConfig) -> None:
        data = config.data
        self._data = data
        self._seed = config.seed
        path, test_path = train_and_test(data, SUFFIXES, "people.csv")
        if test_path is None and data.public_path is None:
            raise UserError(
                "data.public_path and data.test_path are both empty, but PATE needs rows that are public; "
                "give either, or use hushgrad train tabular"
            )
        self._private = Table("data.path", path, data)
        self._declared_classes = _declared_classes(data)
        _check_config(config)
        self._row_names = list(self._private.row_names())
        self._units = HoldoutSplit(self._row_names, people=data.unit is not None, holdout=0, seed=config.seed)
        require_two_targets(self._private, data)
        self.private_rows = len(self._row_names)

        names = self._private.names
        self._test = Table("data.test_path", test_path, data, names) if test_path else None
        if data.public_path is None:
            assert self._test is not None
            self._pool = self._test
        else:
            require_apart("data.public_path", data.public_path, path)
            self._pool = Table("data.public_path", data.public_path, data, names, labelled=False)
            if self._test:
                self._test.check()
        public_rows = HoldoutSplit(self._pool.row_names(), people=False, holdout=0, seed=0)
        self.pool_size = public_rows.count if data.public_path else pool_size(data.public, public_rows.count)
        separate_pool = None if self._pool is self._test else self._pool
        check_tables(self._private, {"data.test_path": self._test, "data.public_path": separate_pool}, data)
        self.input_schema = _input_schema(self._pool, public_rows, data)
        self.statistics_budget = _statistics_budget(config)

        # Encoding can refuse a table, so it does not wait for the classes, which may have to be paid for.
        tables = dict.fromkeys(filter(None, (self._private, self._pool, self._test)))
        self._inputs = {table: table.encoded(self.input_schema).tensors[0] for table in tables}
        pool = self._inputs[self._pool][: self.pool_size]
        self.public = _expanded(self.input_schema, pool, torch.ones(len(pool), dtype=torch.bool))

    @property
    def learns_classes(self) -> bool:
        """Whether :meth:`learn` draws noise, since the config does not declare the classes."""
        return not self._declared_classes

    @cached_property
    def digest(self) -> str:
        """A hash of the private table, from which the classes are learnt."""
        return digest_of_rows(self._inputs[self._private], texts=(self._row_names, list(self._label_texts())))

    def require_common_label(self) -> None:
        """Refuse labels so rare that learning the classes would almost surely be paid for in vain.

        Privacy:
            Like the other checks of the file, this reads the rows exactly, and may only stop a run.
        """
        threshold = self.statistics_budget.threshold(Statistic.CLASSES)
        if max(count_names(self._label_texts()).values(), default=0) < threshold / 2:
            raise class_names.none_common(threshold)

    def learn(self, ledger: Ledger | None, journal: Journal) -> tuple[Schema, Split]:
        """Learn any classes that are not declared, and label the rows.

        With no ledger, the classes are not noised, and must not be released.
        """
        classes = self._learn_classes(ledger, journal)
        schema = replace(self.input_schema, target=classes)

        inputs = self._inputs[self._private]
        labels = _labels(self._private, schema)
        classes.check(labels.numpy(), self._private.records.path, "are not trained on")
        has_class = labels >= 0
        ids = list(compress(self._row_names, has_class.tolist())) if self._units.people else None

        if self._test:
            test = self._test_rows(self._test, schema, classes)
        else:
            test = TensorDataset(inputs[:0], labels[:0])

        private = TensorDataset(_expanded(schema, inputs, has_class), labels[has_class])
        return schema, Split(private, self.public, test, ids)

    def preview(self, schema: Schema) -> Preview:
        """Return what a dry run shows of the private table."""
        return Preview(self._private, schema, self._data)

    def calibrate(
        self, student: nn.Module, schema: Schema, data: Split, seed: int | None, journal: Journal
    ) -> bool:
        """Correct the student in place, if the plan has a charge for that, and return whether it has.

        The teachers' votes go to the likelier class, so a student learns too little of a rare one.

        Privacy:
            This is one Gaussian query about the private units, which :meth:`learn` charged.
        """
        noise_multiplier = self.statistics_budget.noise.get(Statistic.CALIBRATION)
        if noise_multiplier is None:
            return False
        predictor = predictor_of(schema)
        rows = score_rows(student, predictor.outputs, data.private)
        people = None if data.ids is None else np.unique(np.array(data.ids, object), return_inverse=True)[1]
        weights = digest_of_rows(*student.state_dict().values())  # Each student gets noise of its own.
        rng = SecureRandom(seed=seed, stream=f"calibration {plan_label(noise_multiplier)} {weights}")
        queries = NoisedQueries(len(rows), people, noise_multiplier=noise_multiplier, rng=rng)
        drawn = predictor.calibrate(queries, rows)
        scale, offsets = journal(CALIBRATION, [float(drawn.scale), drawn.offsets.tolist()])
        corrector(student, {})(Correction(scale, np.array(offsets)))
        return True

    def _learn_classes(self, ledger: Ledger | None, journal: Journal) -> Classes:
        if self._declared_classes:
            PrivateStatistics(self.statistics_budget, ledger, self._seed).finish()
            return Classes(self._declared_classes)
        seed = derived_seed(self._seed, f"table {self.digest}")
        draws = count()
        statistics = PrivateStatistics(
            self.statistics_budget,
            ledger,
            seed,
            run_once=lambda draw: journal(f"classes {next(draws)}", draw()),
        )
        one_row_each = self._units.one_row_each(1.0, statistics.rng)
        classes = learn_classes(statistics, compress(self._label_texts(), one_row_each))
        statistics.finish()
        return classes

    def _label_texts(self) -> Iterator[str]:
        return (label for _, (column,) in self._private.chunks([]) for label in column)

    def _test_rows(self, table: Table, schema: Schema, classes: Classes) -> TensorDataset:
        """Return the rows of the test table that have a label and are not in the pool."""
        start = self.pool_size if table is self._pool else 0
        inputs = self._inputs[table][start:]
        labels = _labels(table, schema)[start:]
        classes.check(labels.numpy(), table.records.path, "count as wrong")
        labelled = labels != MISSING
        return TensorDataset(inputs[labelled], labels[labelled])


def predictor_of(schema: Schema) -> Classifier:
    """Return what calibrates and assesses a student."""
    assert isinstance(schema.target, Classes)
    return Classifier(schema.target.names, logits_and_labels, batch_size=_BLOCK_VALUES // schema.inputs + 1)


def export(schema: Schema, student: nn.Module) -> nn.Module:
    """Return the student as ``hushgrad train tabular`` would release it, from encoded rows to scores."""
    return nn.Sequential(Expand(schema), student.cpu()).eval()


def _labels(table: Table, schema: Schema) -> Tensor:
    """Return the index of each row's class."""
    labels = Spool(np.int64)
    for chunk in table.columns([], with_target=True):
        labels.extend(schema.encode_target(chunk.column(0)))
    return torch.from_numpy(labels.finish())


def _declared_target(data: PateDataConfig) -> DeclaredColumn | None:
    """Return the target's entry in ``data.columns``, if it has one."""
    target = canonical_name(data.target or "")
    for column in data.columns:
        if canonical_name(column.name) == target:
            return column
    return None


def _declared_classes(data: PateDataConfig) -> tuple[str, ...] | None:
    if data.classes:
        return data.classes
    target = _declared_target(data)
    return target.categories if target else None


def _check_config(config: PateConfig) -> None:
    target = _declared_target(config.data)
    if target is not None and target.type == "number":
        raise UserError(
            f"data.columns makes {config.data.target!r} a number, but PATE needs classes; use hushgrad train"
        )
    _check_model("teachers.model", config.teachers.model, _TEACHER_MODELS)
    _check_model("student.model", config.student.model, _STUDENT_MODELS)
    if config.privacy.data_dependent and not _declared_classes(config.data):
        raise UserError(
            "privacy.data_dependent is true, so its plan needs the classes; list them in data.classes"
        )


def _check_model(key: str, model: str, allowed: tuple[str, ...]) -> None:
    if model not in allowed:
        raise UserError(f"{key} is {model}, which does not suit a table; use one of {', '.join(allowed)}")


def _input_schema(pool: Table, public_rows: HoldoutSplit, data: PateDataConfig) -> Schema:
    """Learn the input columns from the pool, with no noise. The schema's classes are placeholders."""
    target = _declared_target(data)
    input_columns = tuple(column for column in data.columns if column is not target)
    inputs_only = replace(data, classes=("0", "1"), columns=input_columns)
    inference = SchemaInference(pool, inputs_only, "classification", public=True)
    return inference.learn(PrivateStatistics(seed=0), public_rows, public_rows.count)


def _statistics_budget(config: PateConfig) -> StatisticsBudget:
    statistics = () if _declared_classes(config.data) else class_names.STATISTICS
    budget = replace(config.privacy, schema_share=config.privacy.schema_share or _SCHEMA_SHARE)
    try:
        planned = StatisticsBudget.make(statistics, budget, units=1, columns=1)
        share = _calibration_share(config)
        return planned.with_shares({Statistic.CALIBRATION: share} if share else {}, budget)
    except InvalidArgument as error:
        raise UserError(str(error.renamed(f"privacy.{error.field}"))) from None
    except ValueError as error:
        raise UserError(str(error)) from None


def _calibration_share(config: PateConfig) -> float:
    """By default there is none where the config gives the answers the whole budget."""
    share = config.privacy.calibration_share
    if config.privacy.data_dependent and share:
        raise UserError(
            "privacy.data_dependent is true, which leaves no privacy.calibration_share; remove one"
        )
    if share is not None:
        return share
    answers_are_fixed = config.aggregator.noise is not None and config.aggregator.queries is not None
    return 0.0 if config.privacy.data_dependent or answers_are_fixed else _CALIBRATION_SHARE


def _expanded(schema: Schema, rows: Tensor, keep: Tensor) -> Tensor:
    """Turn the encoded ``rows`` that ``keep`` marks into a network's inputs, which are kept on the disk."""
    spool = Spool("float32", schema.inputs)
    expand = Expand(schema)
    block_rows = _BLOCK_VALUES // schema.inputs + 1
    for block, block_keep in zip(rows.split(block_rows), keep.split(block_rows), strict=True):
        spool.extend(expand(block[block_keep]).numpy())
    return torch.from_numpy(spool.finish())
