"""The private part of a training step: sample, clip, and add noise."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from accountants import SecureRandom
from dpsgd.clipping.compiled import CompiledPasses
from dpsgd.clipping.cuda_graph_replay import GraphCache
from dpsgd.clipping.engine import Clipper
from dpsgd.clipping.forward import LossFn
from dpsgd.clipping.gpu_sync import SyncPolicy
from dpsgd.clipping.library_state import advance_spectral_norms
from dpsgd.clipping.sums import ClippedSum
from dpsgd.distributed.ownership import noised_mean_over_ranks_
from dpsgd.distributed.prefetch import Prefetcher
from dpsgd.distributed.ranks import Ranks
from dpsgd.distributed.sampling import StepSample, draw_sample, shard_of
from dpsgd.learning.signal import SignalWatch
from dpsgd.mechanism import Mechanism, mechanism_for
from dpsgd.mechanism.units import PrivacyUnits
from dpsgd.resume.run_state import RunState
from dpsgd.resume.signals import DeferredSignals
from dpsgd.training_state import TrainingState

if TYPE_CHECKING:
    from dpsgd.distributed.sharding.model import ShardedModel


class PrivateStep:
    """Turns a run's units into one noised gradient at each step. It owns the run's secret generator.

    Privacy:
        The mechanism, the clipping bound and the charge all come from ``run.plan``. What :meth:`clipped_sums`
        returns is private until :meth:`noised_means` has returned.
    """

    def __init__(
        self,
        run: RunState,
        training: TrainingState,
        units: PrivacyUnits,
        loss_fn: LossFn,
        *,
        ranks: Ranks,
        signals: DeferredSignals,
        seed: int | None,
        physical_batch_size: int | None,
        graphs: GraphCache | CompiledPasses | None,
        workers: int,
        sharded: "ShardedModel | None",
    ) -> None:
        self._sharded = sharded
        self._run = run
        self._training = training
        self._units = units
        self._loss_fn = loss_fn
        self._ranks = ranks
        self._signals = signals
        self._seed = seed
        self._physical_batch_size = physical_batch_size
        self._graphs = graphs
        self._sync_policy = SyncPolicy()
        self.prefetcher = Prefetcher(units, workers=workers, steps=run.plan.schedule.steps, ranks=ranks)
        own_row = 0 if sharded is None else shard_of(units.count, ranks.rank, ranks.count).start
        self.signal_watch = SignalWatch(units, self._loop_clipper, own_row)
        # These are made at the first step, when the stream is known.
        self._rng: SecureRandom
        self._mechanism: Mechanism

    def clipped_sums(self, parameters: dict[str, Tensor]) -> ClippedSum:
        """Return the sum of this rank's clipped gradients. The first call starts the run on its ledger."""
        run = self._run
        if run.started:
            return self._sample_and_clip(parameters)

        if run.reserved:  # A resume, which is already paid for.
            run.start()
            self._begin_stream(run.stream())
            return self._sample_and_clip(parameters)

        # A new plan is reserved only after every rank has clipped, so that a refused model costs nothing.
        expected_stream = run.stream()
        self._begin_stream(expected_stream)
        sums = self._sample_and_clip(parameters)
        self._ranks.barrier()
        run.start()
        if self._seed is not None and run.stream() != expected_stream:
            # Another program reserved first, and may be using that very stream.
            self._begin_stream(run.stream())
            sums = self._sample_and_clip(parameters)
        return sums

    def noised_means(self, sums: ClippedSum) -> dict[str, Tensor]:
        """Turn each rank's clipped sums, in place, into the noised mean gradient of the whole sample."""
        plan = self._run.plan
        noised_mean_ = partial(
            self._mechanism.noised_mean_,
            self._run.steps_taken,
            max_grad_norm=plan.max_grad_norm,
            rng=self._rng,
        )
        if self._sharded is not None:
            return self._sharded.noised_means(sums, noised_mean_)
        noised_mean_over_ranks_(sums.buffers, noised_mean_, ranks=self._ranks)
        return sums.totals

    def _begin_stream(self, stream: str) -> None:
        """Make the generator, and a mechanism that remembers nothing of any other."""
        self._rng = SecureRandom(seed=self._seed, stream=stream)
        self._mechanism = mechanism_for(self._run.plan.schedule)

    def _sample_and_clip(self, parameters: dict[str, Tensor]) -> ClippedSum:
        clipper_for = partial(self._clipper, parameters)
        sums, norms = self.prefetcher.clip(self._run.steps_taken, self._draw, clipper_for, self._rng)
        is_last = self._run.steps_taken + 1 == self._run.plan.schedule.steps
        advance = partial(advance_spectral_norms, self._training.model)
        observe = partial(self.signal_watch.observe, norms, charged=self._run.reserved, is_last=is_last)
        if self._sharded is None:
            advance()
            observe()
        else:
            self._sharded.with_weights(advance)
            self._sharded.together(observe)
        return sums

    def _draw(self, step: int) -> StepSample:
        sample = draw_sample(
            self._mechanism,
            step=step,
            units=self._units.count,
            rng=self._rng,
            ranks=self._ranks,
            training=self._training,
            signal=self._signals.caught,
            # Where a data set is tensors, every rank has all of it in memory, and may as well share the work.
            keep_own=self._sharded is not None and not self._units.reader.is_tensors,
        )
        if self._sharded is not None:
            self._sharded.require_equal_replicas()
        if sample.signal:  # Some rank was told to stop, and this exchange has told all the others.
            self._run.save_together()
            self._signals.deliver(sample.signal)
        return sample

    def _clipper(self, parameters: dict[str, Tensor], python_key: bytes) -> Clipper:
        make_clipper: Callable[..., Clipper] = Clipper
        if self._sharded is not None:
            make_clipper = self._sharded.clipper
        elif self._graphs is not None:
            make_clipper = self._graphs.clipper
        return make_clipper(
            self._training.model,
            self._loss_fn,
            parameters,
            max_grad_norm=self._run.plan.max_grad_norm,
            clipping=self._run.plan.clipping,
            rng=self._rng,
            physical_batch_size=self._physical_batch_size,
            sync_policy=self._sync_policy,
            python_key=python_key,
            expected_size=self._run.plan.schedule.batch_size / self._ranks.count,
            padded=self._units.padded,
        )

    def _loop_clipper(self) -> Clipper:
        """Return a clipper for made-up examples, which draws nothing from the run's generator."""
        make_clipper = Clipper if self._sharded is None else partial(self._sharded.clipper, only_norms=True)
        return make_clipper(
            self._training.model,
            self._loss_fn,
            self._training.trainable_parameters(),
            max_grad_norm=1.0,
            clipping="flat",
            rng=SecureRandom(),
            physical_batch_size=1,
            padded=self._units.padded,
        )
