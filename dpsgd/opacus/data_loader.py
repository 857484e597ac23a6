"""A loader that draws its batches as the accountant takes them to be drawn."""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, SequentialSampler, default_collate

from accountants import checks
from dpsgd.data.containers import mapped
from dpsgd.data.loader_checks import LoaderSettings, check_collator, loader_settings
from dpsgd.data.reader import Reader
from dpsgd.data.repeats import require_distinct_rows
from dpsgd.distributed.ranks import Ranks
from dpsgd.opacus.batch_tracking import (
    BatchTracker,
    LogicalBatch,
    PhysicalBatch,
    RandomStreams,
    SamplingRound,
)
from dpsgd.opacus.fetching import Fetcher, FetchRequest, start_worker
from dpsgd.opacus.splitting import fewest_parts, parts_of_each, planned_parts
from dpsgd.opacus.user_warnings import warn
from dpsgd.opacus.utils.uniform_sampler import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)

# The arguments of a DataLoader that say how rows are read, and have no part in which rows are drawn.
_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_MIXING = (
    "collate_fn seems to mix rows, as mixup does, which would let one row change the gradients of others. "
    "Each row has the values that it gets when collated alone, so no mixing takes place; augment each row by "
    "itself, or mix it with public data"
)


class DPDataLoader(DataLoader[Any]):
    """Yields Poisson samples of a data set.

    Args:
        dataset: Anything with ``len()`` and indexing.
        sample_rate: The probability that a row is in a batch.
        collate_fn: Makes a batch from a list of rows, as in ``DataLoader``.
        drop_last: Ignored, since an epoch has no short batch to drop.
        generator: Must be None, since samples are secret.
        distributed: Whether each rank samples a shard of its own.
        batch_first: Ignored, since the example axis is found from the batches themselves.
        rand_on_empty: Whether to yield one made-up row in place of an empty batch. Its gradient is dropped.
        **kwargs: ``DataLoader``'s options for its workers, such as ``num_workers`` and ``pin_memory``.

    Raises:
        ValueError: If a generator is given, or the collate function has a seed.
        TypeError: If an option would choose the batches, as ``shuffle`` does.

    Privacy:
        Each row is in each batch with probability ``sample_rate``, by the secure generator. The batch's
        size is private.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        sample_rate: float,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        generator: Any = None,
        distributed: bool = False,
        batch_first: bool = True,
        rand_on_empty: bool = False,
        **kwargs: Any,
    ) -> None:
        if generator is not None:
            raise ValueError("generator was given, but samples must be secret; use PrivacyEngine(seed=...)")
        for name in kwargs:
            if name not in _WORKER_OPTIONS:
                raise TypeError(f"{name} was given, but DPDataLoader draws its own batches; leave it out")
        check_collator(collate_fn)
        sampler = UniformWithReplacementSampler(num_samples=Reader(dataset).size, sample_rate=sample_rate)
        require_distinct_rows(dataset)
        super().__init__(dataset, batch_sampler=sampler, collate_fn=collate_fn or default_collate, **kwargs)
        self.expected_batch_size = sampler.sample_rate * sampler.num_samples
        self.ranks = Ranks(join=distributed)
        self.streams = RandomStreams()
        self.tracker = BatchTracker()
        self._rows = dataset
        self._sample_rate = sampler.sample_rate
        self._batches_per_epoch = sampler.steps
        self._rand_on_empty = rand_on_empty
        self._poisson_sampling = True
        self._shuffle = False  # For batches of a fixed size.
        self._max_physical_batch_size: int | None = None
        self._fetching_loader: DataLoader[Any] | None = None
        self._has_optimizer = False
        self._device: torch.device | None = None  # Where to put the batches, for Accelerate.

    @classmethod
    def from_data_loader(
        cls,
        data_loader: DataLoader[Any],
        *,
        distributed: bool = False,
        generator: Any = None,
        batch_first: bool = True,
        rand_on_empty: bool = False,
        poisson_sampling: bool = True,
    ) -> Self:
        """Make the private counterpart of an ordinary loader.

        Args:
            data_loader: Gives the rows, the collate function and the options for workers.
            distributed: Whether each rank samples a shard of its own.
            generator: Must be None, since samples are secret.
            batch_first: Ignored, since the example axis is found from the batches themselves.
            rand_on_empty: Whether to yield one made-up row in place of an empty batch.
            poisson_sampling: If False, an epoch is cut into batches of a fixed size, which share no row.

        Returns:
            A loader whose rate is ``data_loader``'s batch size over its number of rows, with as many batches
            in an epoch as ``data_loader`` has.

        Raises:
            ValueError: If the sampler cannot be honoured, or does not suit the number of ranks.
            TypeError: If ``data_loader`` is not a plain ``DataLoader``.
        """
        settings = _settings_of(data_loader, poisson_sampling)
        if generator is None and data_loader.generator is not None:
            warn(
                "data_loader's generator does not draw the private batches, which must be secret; for a "
                "repeatable run use PrivacyEngine(seed=...)"
            )
        loader = cls(
            settings.rows,
            sample_rate=settings.batch_size / len(settings.rows),
            collate_fn=data_loader.collate_fn,
            generator=generator,
            distributed=distributed,
            rand_on_empty=rand_on_empty,
            **_worker_options(data_loader),
        )
        if settings.replicas not in (1, loader.ranks.count):
            raise ValueError(
                f"data_loader has a DistributedSampler for {settings.replicas} ranks, but the module trains "
                f"on {loader.ranks.count}; wrap it in DifferentiallyPrivateDistributedDataParallel"
            )
        if not poisson_sampling:
            if loader.ranks.count > 1:
                raise ValueError("poisson_sampling is False, which needs a single process; set it to True")
            loader._poisson_sampling = False
            loader._shuffle = _shuffles(data_loader)
        # DataLoader forbids assigning these two. The data set is the user's, even where the sampler covers
        # only a part of it.
        vars(loader)["dataset"] = data_loader.dataset
        vars(loader)["batch_size"] = None if poisson_sampling else settings.batch_size
        loader.batch_sampler.steps = settings.batches  # type: ignore[union-attr]
        loader._batches_per_epoch = settings.batches
        loader.expected_batch_size = settings.batch_size
        return loader

    @property
    def rows(self) -> Any:
        """What is sampled: the data set, or the part of it that the first loader's sampler covered."""
        return self._rows

    @property
    def sample_rate(self) -> float:
        """The expected batch size over the number of rows."""
        return self._sample_rate

    @property
    def poisson_sampling(self) -> bool:
        """Whether the batches are Poisson samples, and not of a fixed size."""
        return self._poisson_sampling

    def split(self, most: int) -> Self:
        """Make a loader that yields this one's batches in parts.

        Args:
            most: The most rows in a physical batch.

        Returns:
            A loader that shares this one's generators and its record of batches.
        """
        loader = copy.copy(self)
        loader._max_physical_batch_size = checks.whole("max_physical_batch_size", most, least=1)
        loader._fetching_loader = None
        return loader

    def take_over(self, given: DataLoader[Any]) -> None:
        """Become an optimizer's loader. ``make_private`` calls this with the loader that it was given.

        If that is one of this class, the loop may go on with it, as Lightning does. Its batches then count as
        this one's, unless they belong to another optimizer.
        """
        self._has_optimizer = True
        if not isinstance(given, DPDataLoader) or given._has_optimizer:
            return
        if given.ranks.count == self.ranks.count and given.poisson_sampling == self.poisson_sampling:
            given.tracker = self.tracker
            given.streams = self.streams

    @property
    def _is_accelerate_prepared(self) -> bool:
        """True, which stops Accelerate from rebuilding this as an ordinary loader.

        This is all that ``Accelerator.prepare`` asks of the loader, so it also takes up its device here.
        """
        accelerate = sys.modules.get("accelerate")
        if accelerate is not None and accelerate.state.is_initialized():
            state = accelerate.PartialState()
            if state.num_processes > 1:
                raise ValueError(
                    f"Accelerate has {state.num_processes} processes, and would average gradients that are "
                    "never formed. Leave out accelerator.prepare, give make_private the model in "
                    "DifferentiallyPrivateDistributedDataParallel, and move each batch to accelerator.device"
                )
            self._device = state.device
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        """Let Accelerate mark the loader, as it marks all that it returns."""

    def __copy__(self) -> Self:
        """Return a loader that shares this one's generators and its record of batches."""
        loader = object.__new__(type(self))
        vars(loader).update(vars(self))
        return loader

    def __getstate__(self) -> dict[str, Any]:
        """Give a deep copy or a pickle no seed and no optimizer. It can be given to ``make_private``."""
        # Lightning can record every assignment to a loader, and so those values too.
        state = {name: value for name, value in vars(self).items() if name != "__pl_attrs_record"}
        return state | dict(streams=None, tracker=None, _fetching_loader=None, _has_optimizer=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, streams=RandomStreams(), tracker=BatchTracker())

    def __len__(self) -> int:
        """Return the number of batches in an epoch, or for a loader that is split the number of parts.

        It follows from public figures. An epoch has fewer parts only if it has too few rows to fill them.
        """
        most = self._max_physical_batch_size
        if most is None:
            return self._batches_per_epoch
        if self.poisson_sampling:
            largest_shard = len(range(0, len(self._rows), self.ranks.count))
            return planned_parts(
                rows=largest_shard, sample_rate=self._sample_rate, batches=self._batches_per_epoch, most=most
            )
        batch_size = round(self.expected_batch_size)
        starts = range(0, len(self._rows), batch_size)[: self._batches_per_epoch]
        return sum(fewest_parts(min(batch_size, len(self._rows) - start), most) for start in starts)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Yield an epoch of collated batches, and tell the tracker of each."""
        if self._fetching_loader is None or not self.persistent_workers:
            self._fetching_loader = self._new_fetching_loader()
        # Workers take requests ahead of time, so each one's physical batch waits here until it is yielded.
        in_flight = deque[PhysicalBatch]()
        requests = self._requests(in_flight)
        sampler: Any = self._fetching_loader.sampler
        sampler.requests = requests
        for fetched in self._fetching_loader:
            if sampler.requests is not requests:
                raise RuntimeError(
                    "the loader has persistent_workers, and was started again; finish one epoch"
                )
            physical = in_flight.popleft()
            physical.is_placeholder = fetched.is_placeholder
            physical.collation = fetched.collation
            if fetched.collation is not None and fetched.collation.seems_to_mix:
                warn(_MIXING)
            batch = fetched.batch if self._device is None else _moved(fetched.batch, self._device)
            self.tracker.record(physical, batch)
            yield batch
        self.tracker.awaiting_step = False

    def _new_fetching_loader(self) -> DataLoader[Any]:
        """Make the ordinary loader that runs the workers. Each of its items is a whole batch."""
        fetcher: Any = Fetcher(self._rows, self.collate_fn, self._rand_on_empty, self.dataset)
        options = _worker_options(self)
        options["worker_init_fn"] = partial(start_worker, self.worker_init_fn)
        return DataLoader(
            fetcher, batch_size=None, sampler=_RequestSampler(), collate_fn=_unchanged, **options
        )

    def _requests(self, in_flight: deque[PhysicalBatch]) -> Iterator[FetchRequest]:
        """Draw an epoch. Yield a request for each physical batch, once that is queued on ``in_flight``."""
        epoch = SamplingRound(sample_rate=1.0)
        samples = self._poisson_samples() if self.poisson_sampling else self._fixed_size_batches()
        for position, parts in enumerate(self._in_parts(samples)):
            sampling_round = SamplingRound(self._sample_rate) if self.poisson_sampling else epoch
            logical = LogicalBatch(sampling_round, size=sum(map(len, parts)), epoch=epoch, position=position)
            rng = self.streams.fresh(self.ranks.rank)
            for number, part in enumerate(parts, 1):
                in_flight.append(PhysicalBatch(logical, size=len(part), is_last=number == len(parts)))
                yield FetchRequest(rows=part, secret=int.from_bytes(rng.secret(32)))

    def _in_parts(self, samples: Iterator[NDArray[np.intp]]) -> Iterator[list[NDArray[np.intp]]]:
        """Return the physical batches of each sample. To split them, the whole epoch is drawn at once."""
        if self._max_physical_batch_size is None:
            return ([rows] for rows in samples)
        drawn = list(samples)
        counts = parts_of_each([len(rows) for rows in drawn], self._max_physical_batch_size, len(self))
        return map(np.array_split, drawn, counts)

    def _poisson_samples(self) -> Iterator[NDArray[np.intp]]:
        """Yield an epoch of samples from this rank's shard: rows ``rank``, ``rank + count`` and so on."""
        rank = self.ranks.rank
        count = self.ranks.count
        shard_size = len(range(rank, len(self._rows), count))
        for _ in range(self._batches_per_epoch):
            rng = self.streams.fresh(rank)
            places_in_shard = rng.poisson_sample(shard_size, sample_rate=self._sample_rate)
            yield places_in_shard * count + rank

    def _fixed_size_batches(self) -> Iterator[NDArray[np.intp]]:
        """Yield an epoch of batches that share no row."""
        size = len(self._rows)
        if self._shuffle:
            order = self.streams.fresh(self.ranks.rank).words(size, np.uint64).argsort()
        else:
            order = np.arange(size)
        batch_size = round(self.expected_batch_size)
        batches = np.split(order, range(batch_size, size, batch_size))
        yield from batches[: self._batches_per_epoch]


class _RequestSampler:
    """A sampler that can be given each epoch's requests, as a loader with persistent workers keeps one."""

    requests: Iterator[FetchRequest]

    def __iter__(self) -> Iterator[FetchRequest]:
        return self.requests


def _unchanged(batch: Any) -> Any:
    return batch


def _moved(batch: Any, device: torch.device) -> Any:
    def move(path: str, leaf: Any) -> Any:
        return leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf

    return mapped(batch, move, "batch")


def _worker_options(loader: DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _WORKER_OPTIONS}


def _shuffles(loader: DataLoader[Any]) -> bool:
    """Return whether a loader with batches of a fixed size puts its rows in a new order each epoch."""
    if isinstance(loader, DPDataLoader):
        return loader._shuffle
    sampler = getattr(loader.batch_sampler, "sampler", None)
    return type(sampler) not in (SequentialSampler, list, tuple, range)


def _settings_of(loader: Any, poisson_sampling: bool) -> LoaderSettings:
    """Return what a loader asks for. It may be an ordinary one, or one that draws Poisson samples already."""
    if isinstance(loader, DPDataLoader):
        if loader.poisson_sampling and not poisson_sampling:
            raise ValueError(
                "poisson_sampling is False, but data_loader draws Poisson samples; set it to True"
            )
        return LoaderSettings(loader.rows, loader.expected_batch_size, loader._batches_per_epoch, replicas=1)
    sampler = getattr(loader, "batch_sampler", None)
    if type(sampler) is DistributedUniformWithReplacementSampler:
        size = sampler.total_size
        replicas = sampler.num_replicas
    elif type(sampler) is UniformWithReplacementSampler:
        size = sampler.num_samples
        replicas = 1
    else:
        return loader_settings(loader, "data_loader")
    if not poisson_sampling or size != len(loader.dataset):
        raise ValueError(
            f"data_loader's sampler draws Poisson samples of {size} rows; make that "
            f"{len(loader.dataset)}, its data set's length, and leave poisson_sampling=True"
        )
    return LoaderSettings(loader.dataset, sampler.sample_rate * size, sampler.steps, replicas)
