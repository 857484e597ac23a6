"""The private training loop."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from accountants import Ledger, Statement, checks
from accountants.training import DEFAULT_MECHANISM, Schedule
from dpsgd import argument_checks
from dpsgd.averaging import Average
from dpsgd.callbacks import Callback, as_callbacks, run_after_step
from dpsgd.clipping.compiled import graphs_for
from dpsgd.clipping.engine import check_physical_batch_size
from dpsgd.clipping.forward import LossFn
from dpsgd.clipping.guard import check_model
from dpsgd.clipping.sums import check_clipping, check_max_grad_norm
from dpsgd.data.fingerprints import DatasetFingerprint
from dpsgd.data.padding import Padding, as_padding
from dpsgd.data.people import ROWS_PER_UNIT
from dpsgd.distributed.consistency import require_same_gradients
from dpsgd.distributed.prefetch import check_workers
from dpsgd.distributed.ranks import RANK_TIMEOUT, Ranks
from dpsgd.errors import CheckpointError, RankLost
from dpsgd.learning.finite import FiniteWeights
from dpsgd.mechanism.memory import gradient_bytes, require_memory
from dpsgd.mechanism.plan import Plan, make_schedule
from dpsgd.mechanism.units import PrivacyUnits
from dpsgd.private_step import PrivateStep
from dpsgd.progress_bar import progress_bar
from dpsgd.resume.checkpoints import CheckpointFolder
from dpsgd.resume.run_state import ManualRelease, RunState
from dpsgd.resume.signals import DeferredSignals
from dpsgd.resume.terms import run_terms
from dpsgd.sharded_modules import sharded_modules
from dpsgd.statement import run_statement
from dpsgd.training_state import TrainingState

if TYPE_CHECKING:
    from dpsgd.distributed.sharding.model import ShardedModel

_T = TypeVar("_T")


class Trainer:
    """Trains ``model`` on ``dataset`` by DP-SGD. The model is neither wrapped nor changed in mode.

    Args:
        model: Any module whose forward pass stores no data in it. It may have been through ``fully_shard``.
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
        padding: For rows whose lengths vary, the value to pad each such field with, as in
            ``{"input_ids": 0, "attention_mask": 0, "labels": -100}``; or a :class:`dpsgd.Padding`. Each row
            is padded by its own length, to one of a few, which is much faster.
        workers: How many processes read ``dataset`` a step ahead, for rows that are slow to decode.
        cuda_graphs: Replay the clipping as a CUDA graph, for a small model whose examples have one shape.
            ``loss_fn`` then runs only a few times, so it must do the same thing at every step.
        compile: Send the forward and backward passes through ``torch.compile``, once for each shape of
            example. The same then holds of ``loss_fn``.
        checkpoint: A private folder for checkpoints. If it holds one, the run goes on from it.
        checkpoint_every: In steps. The default is about a minute. Ctrl-C and SIGTERM write one too.
        data_id: Text that identifies the rows, to compare on a resume and between ranks without reading them.
        callbacks: Functions of the trainer to call after each step, or those of :mod:`dpsgd.callbacks`.
        ema_decay: Keep a moving average of the weights, for :meth:`averaged`.
        distributed: Whether to train together with the other processes of torchrun or ``torch.distributed``.
            Each is given the same arguments and the whole data set, and ``batch_size`` is their total.
        rank_timeout: The seconds to wait for another rank, before raising ``RankLost``.
        mechanism: How samples and noise are drawn. ``"poisson"`` is DP-SGD. ``"banded"`` correlates the noise
            of nearby steps, so that part of it cancels. It may also be a whole ``Schedule``, in place of
            ``batch_size``, ``units``, the run's length, its noise and the next three arguments.
        bands: For ``"banded"``, over how many steps the noise is correlated. With ``epsilon``, the default
            is the number that leaves the least noise, which is 1 (DP-SGD) where more would not help.
        bands_memory_gb: The most memory, on all ranks together, for the ``bands - 1`` gradients' worth of
            earlier noise. Bands that are chosen for you keep to 4 GB unless this is given.
        max_batch_size: For ``"poisson"``, a larger sample is cut to this size at random, which is charged.
        manual_release: For this package's own commands and integrations, and not a stable interface. With it,
            the last step does not call :meth:`release`, and the caller must.

    Raises:
        TypeError, ValueError: If an argument is wrong. Nothing has been charged.
        UnsafeModel: If the model cannot be trained with a true guarantee. The first step may also find this.
        BudgetExceeded: If the run does not fit in ``ledger``.
        CheckpointError: If ``checkpoint`` is in use, is damaged, or holds another run.

    Privacy:
        All the weights that the run passes through are together (epsilon, delta)-DP under adding or
        removing one unit: a row, or all the rows with one id. The number of units is public. ``dataset[i]``
        must depend on its unit alone, and ``loss_fn`` must keep no data outside the model, where that cannot
        be checked.

    >>> import torch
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
        batch_size: int | None = None,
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
        padding: Padding | Mapping[Any, float] | None = None,
        workers: int = 0,
        cuda_graphs: bool = False,
        compile: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        data_id: str | None = None,
        callbacks: Sequence[Callback | Callable[["Trainer"], Any]] = (),
        ema_decay: float | None = None,
        distributed: bool = True,
        rank_timeout: float = RANK_TIMEOUT,
        mechanism: str | Schedule = DEFAULT_MECHANISM,
        bands: int | None = None,
        bands_memory_gb: float | None = None,
        max_batch_size: int | None = None,
        manual_release: ManualRelease | None = None,
    ) -> None:
        if not sharded_modules(model):
            check_model(model, loss_fn)
        argument_checks.check_optimizer(optimizer)
        average = None if ema_decay is None else Average(ema_decay)
        self._training = TrainingState(model, optimizer, scheduler, average, as_callbacks(callbacks))
        self._units = PrivacyUnits(
            dataset,
            views=views,
            unit_ids=unit_ids,
            rows_per_unit=rows_per_unit,
            pad=as_padding(padding, model),
        )
        parameters = self._training.trainable_parameters()
        argument_checks.check_parameters(model, parameters)
        self._ranks = Ranks(
            join=checks.one_of("distributed", distributed, (True, False)),
            timeout=checks.number("rank_timeout", rank_timeout, "from 1 to 1e6", lambda x: 1 <= x <= 1e6),
        )
        self._sharded = _as_sharded(model, self._ranks, cuda_graphs=cuda_graphs, compile=compile)
        if self._sharded is not None:
            self._sharded.check(loss_fn, parameters)
        # The integrations check it too, before they save.
        self.finite_weights = FiniteWeights(model, self._ranks)
        delta = argument_checks.check_delta(delta, ledger)
        seed = None if seed is None else checks.whole("seed", seed, least=0)
        physical_batch_size = check_physical_batch_size(physical_batch_size)
        max_grad_norm = check_max_grad_norm(max_grad_norm)
        clipping = check_clipping(clipping)
        workers = check_workers(workers)

        schedule = make_schedule(
            mechanism,
            dataset_units=self._units.count,
            units=units,
            batch_size=batch_size,
            epochs=epochs,
            steps=steps,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            delta=delta,
            bands=bands,
            bands_memory_gb=bands_memory_gb,
            max_batch_size=max_batch_size,
            gradient_bytes=gradient_bytes(parameters.values()),
        )
        plan = Plan(schedule=schedule, max_grad_norm=max_grad_norm, clipping=clipping)
        if ledger is None:
            ledger = Ledger(epsilon=math.inf if epsilon is None else epsilon, delta=delta)

        graphs = graphs_for(parameters, schedule.batch_size, cuda_graphs=cuda_graphs, compile=compile)
        argument_checks.check_scheduler(scheduler)
        self._checkpoint_every = argument_checks.check_interval(checkpoint, checkpoint_every)
        folder = None if checkpoint is None else CheckpointFolder(checkpoint)
        device = next(iter(parameters.values())).device
        fingerprint = DatasetFingerprint(dataset, self._units.people, data_id, device)
        self._ranks.choose_backend(device)
        require_memory(schedule, parameters.values(), ranks=self._ranks.count)

        terms = run_terms(
            plan,
            epsilon=epsilon,
            delta=delta,
            seeded=seed is not None,
            views=views,
            rows_per_unit=self._units.rows_per_unit,
        )
        # For the callers that pass manual_release. It is not a stable interface either.
        self.run_state = RunState(plan, terms, ledger, self._training, self._ranks, manual_release)
        self.run_state.open(folder, fingerprint)
        if self._sharded is not None:
            self._sharded.copy_first_replica()
        if self._ranks.count > 1 and self._units.count > 0:
            require_same_gradients(self._ranks, self._units, model, loss_fn, parameters, self._sharded)
        checks.warn_of_large_delta(ledger.delta, schedule.units)

        self._signals = DeferredSignals()
        self._private_step = PrivateStep(
            self.run_state,
            self._training,
            self._units,
            loss_fn,
            ranks=self._ranks,
            signals=self._signals,
            seed=seed,
            physical_batch_size=physical_batch_size,
            graphs=graphs,
            workers=workers,
            sharded=self._sharded,
        )
        self._unstarted_callbacks = list(self._training.callbacks)
        self._finished = False
        self._end_is_unrecorded = False
        if self._at_end():  # A crash may have come between the last checkpoint and its release.
            self._finish()

    @property
    def model(self) -> nn.Module:
        """The module that is trained."""
        return self._training.model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._training.model = model

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that is given the noised gradients."""
        return self._training.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self._training.optimizer = optimizer

    @property
    def scheduler(self) -> LRScheduler | None:
        """The learning-rate scheduler. One that is assigned after a resume gets the checkpoint's state."""
        return self._training.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: LRScheduler | None) -> None:
        self._training.assign_scheduler(scheduler)

    # Read-only, since changing one of these alone would make epsilon false.

    @property
    def ledger(self) -> Ledger:
        """The ledger that the run is charged to. ``ledger.epsilon()`` is what has been spent so far."""
        return self.run_state.ledger

    @property
    def schedule(self) -> Schedule:
        """The run's mechanism and its public numbers. ``schedule.event()`` is what the run is charged."""
        return self.run_state.plan.schedule

    @property
    def noise_multiplier(self) -> float:
        """The standard deviation of the noise, over ``max_grad_norm``."""
        return self.schedule.noise_multiplier

    @property
    def max_grad_norm(self) -> float:
        """The L2 bound on each example's gradient."""
        return self.run_state.plan.max_grad_norm

    @property
    def sample_rate(self) -> float:
        """Each unit's chance of being in a step's sample."""
        return self.schedule.sample_rate

    @property
    def steps(self) -> int:
        """The number of steps planned."""
        return self.schedule.steps

    @property
    def steps_taken(self) -> int:
        """The number of steps behind the present weights, with those from before a resume."""
        return self.run_state.steps_taken

    @property
    def rank(self) -> int:
        """This process's rank, which is 0 if it is alone. Only rank 0 should write or publish."""
        return self._ranks.rank

    def step(self) -> None:
        """Sample, clip, add noise, charge and update.

        Nothing is returned, because the loss and the size of the sample are private.

        Raises:
            BudgetExceeded: If every planned step has been taken, or the plan no longer fits the ledger.
            UnsafeModel: If the forward pass stores data in the model.
            RankLost: If another rank has died or does not answer.
            NotFinite: If this is the last step, and the weights are not finite.
        """
        argument_checks.check_scheduler(self.scheduler)
        self._require_own_weights("step")
        self._training.require_scheduler()
        self.run_state.require_step()
        with self._defer_signals(), self._private_step.prefetcher.closing_on_error():
            self._update()
            self._after_update()

    def fit(self, *, progress: bool = True) -> None:
        """Take the remaining steps.

        Args:
            progress: Whether to show a bar with the time left and the epsilon spent.

        Raises:
            BudgetExceeded: If this trainer has already taken its last step. It also raises what
                :meth:`step` does.
        """
        if self._at_end() and not self._finished:  # Its last checkpoint could not be written.
            self._require_own_weights("fit")
            self._finish()
            return
        if self.run_state.started:
            self.run_state.require_step()

        with (
            progress_bar(self.run_state, shown=progress and self._ranks.leads) as advance,
            self._defer_signals(),
            self._private_step.prefetcher.closing_on_error(),
        ):
            while not self._at_end():
                self.step()
                advance()

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context in which the model holds the moving average of its weights.

        Without ``ema_decay`` the context changes nothing.
        """
        average = self._training.average
        if average is None:
            return nullcontext()
        return self._training.holding(average)

    def on_rank_zero(self, work: Callable[[], _T]) -> _T | None:
        """Call ``work`` on rank 0 alone, and return its result there, and None on the other ranks.

        ``work`` may run the model. If that is sharded, every rank must call this, to lend its shards.
        """
        if self._sharded is None:
            return work() if self._ranks.leads else None
        return self._sharded.on_rank_zero(work)

    def save(self) -> None:
        """Write a checkpoint now. Rank 0 does it alone, but every rank must call this for a sharded model.

        Raises:
            ValueError: If the trainer was given no ``checkpoint`` folder.
            CheckpointError: If the checkpoint cannot be written.
        """
        self._require_own_weights("save")
        if not self.run_state.has_checkpoints:
            raise ValueError("checkpoint was not given; give Trainer a folder for checkpoints")
        self.run_state.save()

    def release(self) -> Statement:
        """Call this on rank 0 before anything from an unfinished run is published. The last step does it.

        If the model is sharded, every rank must call it.

        Returns:
            The :meth:`statement` to publish beside the weights.

        Raises:
            BudgetExceeded: If a copy of this run has been released, and the ledger cannot pay for both.
            NotFinite: If the weights are not finite.

        Privacy:
            It writes a checkpoint, and notes on the ledger that these steps may have been seen. Resuming from
            an earlier checkpoint is then a new charge.
        """
        self._require_own_weights("release")
        self.finite_weights.require(self.model)
        self.run_state.release()
        return self.statement()

    def statement(self) -> Statement:
        """Return the guarantee for everything on the ledger. This run counts in full, even if cut short.

        Raises:
            CheckpointError: If the run has ended, but its end could not be written to the ledger.
        """
        if self._end_is_unrecorded:
            raise CheckpointError(
                "the end of this run is not on the ledger, so it must not be published; call fit() again"
            )
        return run_statement(
            self.ledger,
            self.schedule,
            rows_per_unit=self._units.rows_per_unit,
            has_private_state=self.run_state.has_checkpoints or self._ranks.count > 1,
        )

    # One step.

    def _update(self) -> None:
        self._training.drop_gradients()  # To free their memory.
        parameters = self._training.trainable_parameters()
        with self._saving_if_a_rank_is_lost():
            sums = self._private_step.clipped_sums(parameters)
            self._start_callbacks()
            means = self._private_step.noised_means(sums)
        self.run_state.charge_step()
        self._training.update(parameters, [means[name] for name in parameters], self.steps_taken)

    def _start_callbacks(self) -> None:
        """Start each callback once. One that raises is tried again at the next step."""
        while self._unstarted_callbacks:
            self._unstarted_callbacks[0].start(self)
            del self._unstarted_callbacks[0]

    # Callbacks, checkpoints and signals.

    def _after_update(self) -> None:
        at_end = self._at_end()
        try:
            run_after_step(self._training.callbacks, self, self._private_step.signal_watch.take_warnings())
        except Exception:  # The step itself is whole, so it is kept.
            if self._sharded is not None:  # But that takes every rank, and the others may have gone on.
                raise
            if at_end:
                self._finish()
            else:
                self.run_state.save_if_new()
            raise
        if at_end:
            self._finish()
        else:
            self.run_state.save_if_due(self._checkpoint_every)

        # Several ranks must stop together, so they wait until they next draw a sample.
        if self._signals.caught and (at_end or self._ranks.count == 1):
            if not at_end:
                self.run_state.save_if_new()
            self._signals.deliver(self._signals.caught)

    def _at_end(self) -> bool:
        return self.steps_taken >= self.steps

    def _finish(self) -> None:
        self.finite_weights.require(self.model)
        self._end_is_unrecorded = True
        self.run_state.finish()
        self._end_is_unrecorded = False
        self._finished = True

    def _defer_signals(self) -> AbstractContextManager[None]:
        return self._signals.deferring() if self.run_state.has_checkpoints else nullcontext()

    @contextmanager
    def _saving_if_a_rank_is_lost(self) -> Iterator[None]:
        try:
            yield
        except RankLost:
            # Under NCCL a copy from the GPU could wait behind the lost reduction. A lost shard is gone.
            if not self._ranks.on_nccl and self._sharded is None:
                self.run_state.save_if_new()
            raise

    def _require_own_weights(self, method: str) -> None:
        self.run_state.require_current()
        average = self._training.average
        if average is not None and average.applied:
            raise RuntimeError(f"{method}() was called inside averaged(); call it before or after that block")


def _as_sharded(model: nn.Module, ranks: Ranks, **captures: bool) -> "ShardedModel | None":
    if not sharded_modules(model):
        return None
    from dpsgd.distributed.sharding.model import ShardedModel  # Slow to import.

    for name, value in captures.items():
        if value is True:
            raise ValueError(
                f"{name} is True, but a sharded model's weights move at every pass; leave it out"
            )
    return ShardedModel(model, ranks)
