"""What a real run, a dry run and an audit share: the data, the plan, the task and the optimizer."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

import dpsgd
from accountants import Ledger, epsilon
from accountants.errors import InvalidArgument
from accountants.statement import NOISED
from dpsgd.data.workers import WorkerLost
from dpsgd.distributed.ranks import Ranks
from dpsgd.errors import RankTimeout
from dpsgd.sharded_modules import sharded_modules
from hushgrad.config.schema import NETWORKS, Config
from hushgrad.config.values import is_import_path
from hushgrad.errors import UserError
from hushgrad.metrics import Floats, Scoring, score_rows
from hushgrad.models.devices import choose_device, require_room_to_train
from hushgrad.models.networks import secret_initialisation, users_loss
from hushgrad.preprocessing.private_statistics import PrivateStatistics
from hushgrad.tasks import task_class
from hushgrad.tasks.base import PreparedTask, Task
from hushgrad.train import dealing, sharding, untuned
from hushgrad.train.budget import BudgetPlan, plan_budget
from hushgrad.train.unit_count import count_units
from hushgrad.train.warm_start import load_warm_start
from hushgrad.user_code import users_code

_CHECKED_BY_THE_TRAINER = ("units", "bands")  # Against the true size of the data, and the free memory.


class Diverged(UserError):
    """A run's weights are not finite, so it has no model to publish."""


@contextmanager
def library_errors() -> Iterator[None]:
    """Show the trainer's errors about checkpoints, ranks and workers as the user's to mend."""
    try:
        yield
    except RankTimeout as error:
        raise UserError(str(RankTimeout(error.problem, "training.rank_timeout"))) from None
    except (dpsgd.CheckpointError, dpsgd.RankLost, WorkerLost) as error:
        raise UserError(str(error)) from None


def total_epsilon(plan: BudgetPlan, task: Task) -> float:
    """Return what a plan costs, as a report gives it. After a noised count, that is the whole budget."""
    privacy = task.config.privacy
    if not privacy.enabled:
        return math.inf
    return privacy.epsilon if plan.count.kind == NOISED else epsilon(plan.event(), delta=privacy.delta)


class TrainingSetup:
    """A config with its data read, and the plan of its budget.

    Making one finds the mistakes in the config and the files, and spends nothing. ``key`` stands in for a
    missing seed in the initial weights, so that a resume can make the same ones. With ``ranks`` of a sharded
    run, only rank 0 reads the data, if the task can have its rows dealt.
    """

    def __init__(self, config: Config, key: int | None = None, ranks: Ranks | None = None) -> None:
        self.device = choose_device(config.training.device)
        if config.training.cuda_graphs and self.device.type != "cuda":
            raise UserError(f"training.cuda_graphs is true, but the device is {self.device}; set it to false")
        if config.training.cuda_graphs and config.training.shard:
            raise UserError("training.cuda_graphs is true, but so is training.shard; set one to false")
        self._kept_scores: dict[tuple[int, int], Floats] = {}
        self.config, self.warm_start = load_warm_start(config)
        self._users_loss = users_loss(config.training.loss) if config.training.loss else None
        self.has_users_code = self._users_loss is not None or is_import_path(config.model.name)
        self._weights_seed = key if self.config.seed is None else self.config.seed

        earlier_release = None if self.warm_start is None else self.warm_start.release
        task_type = task_class(config.data.name)
        self.deals_rows = ranks is not None and dealing.is_needed(config, ranks)
        follows = ranks is not None and self.deals_rows and not ranks.leads
        with secret_initialisation(self._weights_seed):
            self.task = task_type(self.config, earlier_release, **({"reads_files": False} if follows else {}))

    @cached_property
    def plan(self) -> BudgetPlan:
        """The run's charges. A real run assigns the plan that it has recorded, and an audit draws its own."""
        return self.draw_plan(self.config.seed)

    def draw_plan(self, seed: int | None) -> BudgetPlan:
        """Count the units, with noise unless their number is declared or public, and divide the budget."""
        return plan_budget(self.task, count_units(self.task, seed))

    def check_data(self) -> None:
        """Refuse or warn of data for which a private release would claim too much."""
        if self.config.privacy.enabled and self.task.reads_files:
            self.task.check_data()

    def new_ledger(self) -> Ledger | None:
        """Return an empty ledger with the run's whole budget, or None for a baseline."""
        privacy = self.config.privacy
        return Ledger(epsilon=privacy.epsilon, delta=privacy.delta) if privacy.enabled else None

    def prepare_task(self, statistics: PrivateStatistics, ranks: Ranks | None = None) -> PreparedTask:
        """Learn the schema through ``statistics``, and build the model and the data sets."""
        self.task.training_units = self.plan.schedule.units

        def prepare() -> PreparedTask:
            with secret_initialisation(self._weights_seed, "weights after the survey"):
                task = self.task.prepare(statistics, self.device)
            statistics.finish()
            return task

        task = dealing.prepare_in_turn(self.task, prepare, ranks) if ranks and self.deals_rows else prepare()
        if self.config.training.shard:
            in_bfloat16 = self.config.model.precision == "bfloat16"
            sharding.place(task.model, self.device, ranks, in_bfloat16=in_bfloat16)
        if not sharded_modules(task.model):
            require_room_to_train(task.model, self.config.model.name)
        if self._users_loss is not None:
            task = replace(task, loss=self._users_loss)
        if self.config.privacy.max_grad_norm is not None:
            task = replace(task, max_grad_norm=self.config.privacy.max_grad_norm)
        return task

    def learning_rate(self, task: PreparedTask) -> float:
        """Return the config's rate, or else the task's, or else that of the rule for untuned runs."""
        training = self.config.training
        if training.learning_rate:
            return training.learning_rate
        schedule = self.plan.schedule
        by_rule = untuned.learning_rate(training.optimizer, schedule.steps, task.model)
        if training.optimizer == "adam":
            return untuned.adam_rate_under(schedule, task.learning_rate or by_rule)
        return by_rule

    def optimizer(self, task: PreparedTask) -> Optimizer:
        training = self.config.training
        parameters = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
        rate = self.learning_rate(task)
        if training.optimizer == "adam":
            betas = (training.momentum, 0.999)
            return torch.optim.AdamW(parameters, lr=rate, betas=betas, weight_decay=training.weight_decay)
        return torch.optim.SGD(
            parameters, lr=rate, momentum=training.momentum, weight_decay=training.weight_decay
        )

    def scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        """Return a scheduler that takes the rate to zero over the last ``training.cooldown`` of the run."""
        cooldown = self.config.training.cooldown
        if not cooldown:
            return None
        steps = self.plan.schedule.steps
        return LambdaLR(optimizer, lambda step: min(1.0, (1 - step / steps) / cooldown))

    def trainer_settings(self, task: PreparedTask, optimizer: Optimizer) -> dict[str, Any]:
        """Return the trainer's arguments that a run and an audit of it must share."""
        config = self.config
        return dict(
            mechanism=self.plan.schedule,
            max_grad_norm=task.max_grad_norm,
            clipping=config.privacy.clipping,
            unit_ids=task.train.people,
            rows_per_unit=config.data.rows_per_unit,
            scheduler=self.scheduler(optimizer),
            views=config.training.views,
            physical_batch_size=config.training.physical_batch_size,
            ema_decay=config.training.ema_decay,
        )

    def uses_cuda_graphs(self, task: PreparedTask) -> bool:
        """Unless the config decides, use them for a small network of ours, whose examples have one shape."""
        if self.config.training.cuda_graphs is not None:
            return self.config.training.cuda_graphs
        if self.has_users_code or self.task.units.people or self.config.training.shard:
            return False
        return self.device.type == "cuda" and task.small

    def scores(self, task: PreparedTask, dataset: Any) -> Floats:
        """Return each row's values of the task's measures."""
        return self._score(task, task.scoring, dataset)

    def outputs(self, task: PreparedTask, dataset: Any) -> Floats:
        """Return each row's outputs and its target, for the task's predictor."""
        assert task.predictor is not None
        return self._score(task, task.predictor.outputs, dataset)

    def _score(self, task: PreparedTask, scoring: Scoring, dataset: Any) -> Floats:
        if (id(scoring), id(dataset)) in self._kept_scores:
            return self._kept_scores[id(scoring), id(dataset)]
        guarded = self.has_users_code and self.config.privacy.enabled
        return score_rows(task.model, scoring, dataset, guarded=guarded, seed=self.config.seed)

    def keep_scores(self, task: PreparedTask, dataset: Any) -> None:
        """Score the final weights now, so that the model need not be run on ``dataset`` again."""
        scoring = task.scoring if task.predictor is None else task.predictor.outputs
        self._kept_scores[id(scoring), id(dataset)] = self._score(task, scoring, dataset)

    @contextmanager
    def running(self, what: str) -> Iterator[None]:
        """Wrap the model's own code, whose faults are the user's to mend unless it is a network of ours."""
        is_foreign = self.has_users_code or self.config.model.name not in NETWORKS
        model_errors: AbstractContextManager[None] = users_code(what) if is_foreign else nullcontext()
        with model_errors, library_errors():
            try:
                yield
            except dpsgd.NotFinite as error:
                raise Diverged(str(error)) from None
            except InvalidArgument as error:
                if error.field not in _CHECKED_BY_THE_TRAINER:
                    raise
                raise UserError(str(error.renamed(f"privacy.{error.field}"))) from None
            except dpsgd.UnsafeModel as error:
                raise UserError(f"model.name is {self.config.model.name}. {error}") from None
