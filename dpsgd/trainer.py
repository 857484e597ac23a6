"""The private training loop."""

import inspect
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from tqdm.auto import tqdm

from accountants import Ledger, SecureRandom, Statement, checks
from accountants.ledger import MIXED_UNITS, Reservation
from accountants.statement import round_up
from dpsgd.batches import Batch
from dpsgd.clipping.doubts import Doubts
from dpsgd.clipping.engine import Clipper, check_physical_batch_size
from dpsgd.clipping.forward import LossFn
from dpsgd.clipping.guard import check_model
from dpsgd.clipping.replay import Graphs, Replayer, check_cuda_graphs
from dpsgd.clipping.sums import ClippedSum
from dpsgd.datasets import Reader
from dpsgd.people import ROWS_PER_UNIT, People
from dpsgd.plan import Plan


class Trainer:
    """Trains ``model`` on ``dataset`` by DP-SGD. The model is neither wrapped nor changed in mode.

    Args:
        optimizer: Any optimizer that takes plain gradients. Its parameters are the ones trained.
        dataset: Anything with ``len()`` and indexing. An item is a tensor, or a tuple, list or dict of them.
        loss_fn: ``loss_fn(model, batch)``, as ordinary batched code. It is given one example with a leading
            dimension of 1, and a result that is not a scalar is averaged.
        batch_size: The expected size of a Poisson sample.
        max_grad_norm: The L2 bound on each example's gradient.
        epsilon: The budget, from which the noise is calibrated. Or give ``noise_multiplier``.
        delta: Needed unless ``ledger`` is given.
        epochs: The length of the run, rounded up to whole steps. Or give ``steps``.
        scheduler: Stepped after every step.
        ledger: A budget that is shared with other releases. The run must fit in it.
        unit_ids: Each row's person, as a string or an integer. People are then sampled, ``batch_size`` counts
            people, and ``loss_fn`` is given one person's rows as its batch, whose gradient is clipped as one.
        rows_per_unit: With ``unit_ids``, the most rows of a person in a step, drawn afresh each time.
        units: A public figure to use in place of ``len(dataset)``, or of the number of people.
        seed: Makes the run repeatable. The guarantee then holds only while the seed is secret.
        physical_batch_size: The most examples in memory at once. Chosen from the model if not given, and
            halved if memory runs out.
        clipping: ``"flat"`` shrinks a gradient that is over the bound. ``"per_layer"`` does so for each of
            the K modules that hold trained parameters, with a bound of ``max_grad_norm / sqrt(K)``.
            ``"automatic"`` scales every gradient g by ``max_grad_norm / (|g| + 0.01)``.
        views: How many times each sampled row is read, for augmentation. ``loss_fn`` is given the views as
            its batch, and their mean gradient is clipped as one example.
        cuda_graphs: Replay the clipping as a CUDA graph, for a small model whose examples have one shape.
            ``loss_fn`` then runs only a few times, so it must do the same thing at every step.

    Privacy:
        All the weights that the run passes through are together (epsilon, delta)-DP under adding or
        removing one unit: a row, or all the rows with one id. The number of units is public. ``dataset[i]``
        must depend on its unit alone, and ``loss_fn`` must keep no data outside the model, where that cannot
        be checked.

    >>> from torch.utils.data import TensorDataset
    >>> model, data = nn.Linear(3, 1), TensorDataset(torch.randn(500, 3), torch.randn(500, 1))
    >>> trainer = Trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), data,
    ...                   lambda model, batch: (model(batch[0]) - batch[1]) ** 2,
    ...                   epsilon=3.0, delta=1e-5, epochs=2, batch_size=100, max_grad_norm=1.0)
    >>> trainer.fit(progress=False)
    >>> 2.97 <= trainer.ledger.epsilon() <= 3.0
    True
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        dataset: Any,
        loss_fn: LossFn,
        *,
        batch_size: int,
        max_grad_norm: float,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        epochs: float | None = None,
        steps: int | None = None,
        scheduler: LRScheduler | None = None,
        ledger: Ledger | None = None,
        unit_ids: Any = None,
        rows_per_unit: int = ROWS_PER_UNIT,
        units: int | None = None,
        seed: int | None = None,
        physical_batch_size: int | None = None,
        clipping: str = "flat",
        views: int = 1,
        cuda_graphs: bool = False,
    ) -> None:
        check_model(model, loss_fn)
        _check_optimizer(optimizer)
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self._loss_fn, self._reader = loss_fn, Reader(dataset, checks.whole("views", views, least=1))
        rows_per_unit = checks.whole("rows_per_unit", rows_per_unit, least=1)
        self._people = None if unit_ids is None else People(unit_ids, self._reader.size, rows_per_unit)
        self._size = self._reader.size if self._people is None else len(self._people)
        if not set(map(id, self._trained().values())) & set(map(id, model.parameters())):
            raise ValueError(
                "optimizer holds no trainable parameter of model; build it from model.parameters()"
            )
        if self._reader.size == 0 and units is None:
            raise ValueError("dataset is empty; it needs at least one row")
        if ledger is not None and not isinstance(ledger, Ledger):
            raise TypeError(f"ledger is {ledger!r}; it must be an accountants.Ledger")
        if delta is None and ledger is not None:
            delta = ledger.delta
        delta = checks.positive_delta(delta)
        self._seed = None if seed is None else checks.whole("seed", seed, least=0)
        self._physical_batch_size = check_physical_batch_size(physical_batch_size)
        self._plan = Plan.make(
            units=self._size if units is None else units,
            batch_size=batch_size,
            max_grad_norm=max_grad_norm,
            clipping=clipping,
            epochs=epochs,
            steps=steps,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            delta=delta,
        )
        self._graphs = (
            Graphs(self._trained(), self._plan.batch_size) if check_cuda_graphs(cuda_graphs) else None
        )
        self._ledger = ledger if ledger is not None else Ledger(epsilon=epsilon or math.inf, delta=delta)
        self._ledger.check(self._plan.event)
        _check_scheduler(scheduler)
        checks.warn_of_large_delta(self._ledger.delta, self._plan.units)
        self._doubts = Doubts()
        self._reservation: Reservation | None = None
        self._rng: SecureRandom

    # Read-only, since changing one of these alone would make epsilon false.

    @property
    def ledger(self) -> Ledger:
        return self._ledger

    @property
    def noise_multiplier(self) -> float:
        return self._plan.noise_multiplier

    @property
    def max_grad_norm(self) -> float:
        return self._plan.max_grad_norm

    @property
    def sample_rate(self) -> float:
        return self._plan.sample_rate

    @property
    def steps(self) -> int:
        """The number of steps planned."""
        return self._plan.steps

    @property
    def steps_taken(self) -> int:
        return self._reservation.taken if self._reservation else 0

    def step(self) -> None:
        """Sample, clip, charge, add noise and update. A step past the plan raises ``BudgetExceeded``.

        Nothing is returned, because the loss and the size of the sample are private.
        """
        _check_scheduler(self.scheduler)
        if self._reservation is None:
            self._start_stream(position := len(self._ledger.charges))
        else:
            self._reservation.require_step()
        self._drop_gradients()  # To free their memory.
        parameters = self._trained()
        sums = self._clipped_sums(parameters)

        # Reserved only now, so that a model that is refused has cost nothing.
        if self._reservation is None:
            self._reservation = self._ledger.reserve(
                self._plan.step_event,
                steps=self._plan.steps,
                seeded=self._seed is not None,
                people=self._people is not None,
            )
            if (
                self._seed is not None and self._reservation.position != position
            ):  # Another program was first.
                self._start_stream(self._reservation.position)
                sums = self._clipped_sums(parameters)
        self._reservation.spend()
        self._plan.privatise_(sums.buffers, self._rng)
        self._drop_gradients()  # The optimizer must meet none but ours, even on a frozen parameter.
        _set_gradients(list(parameters.values()), list(sums.totals.values()))
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()

    def fit(self, *, progress: bool = True) -> None:
        """Take the remaining steps, with a bar that shows the time left and the epsilon spent."""
        if self._reservation is not None:
            self._reservation.require_step()
        with tqdm(total=self.steps, initial=self.steps_taken, unit="step", disable=not progress) as bar:
            due = 0.0
            while self.steps_taken < self.steps:
                self.step()
                now = time.monotonic()
                if progress and (now >= due or self.steps_taken == self.steps):
                    bar.set_postfix_str(f"epsilon {round_up(self._ledger.epsilon(), 3)}", refresh=False)
                    due = now + max(0.2, 100 * (time.monotonic() - now))  # Accounting gets 1% of the time.
                bar.update()

    def statement(self) -> Statement:
        """The guarantee for everything on the ledger. This run counts in full, even if it stopped early."""
        statement = self._ledger.statement(units=self._plan.units)
        if self._people is None:
            # On a ledger whose unit is a person, this run's number of rows is not a number of people.
            note = f"The number of rows in this run, {self._plan.units}, is treated as public."
            return (
                replace(statement, units=None, notes=(*statement.notes, note))
                if statement.people
                else statement
            )
        note = f"A step used at most {self._people.most_rows} of a person's rows, and clipped them together."
        unreserved = (MIXED_UNITS,) if statement.charges and not statement.people else ()
        return replace(statement, people=True, notes=(*statement.notes, *unreserved, note))

    def _start_stream(self, position: int) -> None:
        """Runs that share a ledger must not share noise or samples, even if they share a seed."""
        self._rng = SecureRandom(seed=self._seed, stream=f"run {position}")

    def _held(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _drop_gradients(self) -> None:
        for parameter in self._held():
            parameter.grad = None

    def _trained(self) -> dict[str, Tensor]:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        unique = {id(parameter): parameter for parameter in self._held() if parameter.requires_grad}
        return {names.get(key, f"optimizer[{i}]"): p for i, (key, p) in enumerate(unique.items())}

    def _clipped_sums(self, parameters: dict[str, Tensor]) -> ClippedSum:
        clipper = (Clipper if self._graphs is None else partial(Replayer, self._graphs))(
            self.model,
            self._loss_fn,
            parameters,
            max_grad_norm=self._plan.max_grad_norm,
            clipping=self._plan.clipping,
            rng=self._rng,
            physical_batch_size=self._physical_batch_size,
            doubts=self._doubts,
        )
        sample, devices = self._plan.sample(self._size, self._rng), clipper.devices
        groups = [sample] if self._people is None else self._people.rows_of(sample, self._rng)

        def read() -> Iterator[Batch]:
            return (b.to(devices[0]) for rows in groups for b in self._reader.read(rows, self._rng, devices))

        return clipper.run(read)[0]


def _set_gradients(parameters: list[Tensor], means: list[Tensor]) -> None:
    """Fused optimizers need each gradient to be laid out as its parameter is."""
    copies = []
    for parameter, mean in zip(parameters, means, strict=True):
        alike = mean.dtype == parameter.dtype and mean.stride() == parameter.stride()
        parameter.grad = grad = mean if alike else torch.empty_like(parameter)
        copies += [] if alike else [(grad, mean)]
    if copies:
        torch._foreach_copy_([grad for grad, _ in copies], [mean for _, mean in copies])


def _check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; it must be a torch.optim.Optimizer")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is inspect.Parameter.empty
    if needs_closure or isinstance(optimizer, torch.optim.SparseAdam):
        raise TypeError(
            f"optimizer is {type(optimizer).__name__}, which needs more than a dense gradient; "
            "use one such as SGD or Adam"
        )


def _check_scheduler(scheduler: object) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(
            "scheduler is ReduceLROnPlateau, which needs a metric; leave it out, and step it yourself "
            "between calls to trainer.step() with a metric from public data"
        )
    if scheduler is not None and not callable(getattr(scheduler, "step", None)):
        raise TypeError(f"scheduler is a {type(scheduler).__name__}; it must have a step() method")
