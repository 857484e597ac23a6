"""Large batches in parts that fit in memory."""

from typing import Any

from dpsgd.opacus.data_loader import DPDataLoader
from dpsgd.opacus.optimizers import DPOptimizer


def wrap_data_loader(*, data_loader: Any, max_batch_size: int, optimizer: DPOptimizer) -> DPDataLoader:
    """Step after every part. The optimizer adds the noise and updates after a batch's last."""
    ours = isinstance(data_loader, DPDataLoader) and isinstance(optimizer, DPOptimizer)
    if not ours or data_loader.yielded is not optimizer.loader.yielded:
        raise ValueError("data_loader and optimizer must be those that one call of make_private returned")
    return data_loader.split(max_batch_size)


class BatchMemoryManager:
    """:func:`wrap_data_loader` as a context manager."""

    def __init__(self, *, data_loader: Any, max_physical_batch_size: int, optimizer: DPOptimizer) -> None:
        self.data_loader, self.optimizer = data_loader, optimizer
        self.max_physical_batch_size = max_physical_batch_size

    def __enter__(self) -> DPDataLoader:
        return wrap_data_loader(
            data_loader=self.data_loader,
            max_batch_size=self.max_physical_batch_size,
            optimizer=self.optimizer,
        )

    def __exit__(self, *error: object) -> None:
        """A batch that was left half done is dropped when the next one arrives."""
