"""Arrays that may be larger than memory."""

import tempfile
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray


class Spool:
    """Rows go to a temporary file that has no name, and come back memory-mapped."""

    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self._dtype, self._shape, self._rows = dtype, row_shape, 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def extend(self, rows: ArrayLike) -> None:
        array = np.ascontiguousarray(rows, self._dtype)
        assert array.shape[1:] == self._shape
        self._file.write(array.data)
        self._rows += len(array)

    def finish(self) -> NDArray[Any]:
        with self._file:
            self._file.flush()
            if not self._file.tell():
                return np.zeros((self._rows, *self._shape), self._dtype)
            return np.asarray(np.memmap(self._file, self._dtype, "r+", shape=(self._rows, *self._shape)))
