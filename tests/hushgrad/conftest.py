import gzip
import struct

import numpy as np
import pytest

from hushgrad.cli import main


@pytest.fixture
def run(capsys):
    """Run the command in this process: (exit status, standard output, standard error)."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def idx_folder(tmp_path):
    """A small data set in MNIST's format, in which the label is the position of a bright bar."""
    folder = tmp_path / "secret-folder"
    folder.mkdir()
    rng = np.random.default_rng(0)
    for split, size in (("train", 600), ("t10k", 100)):
        labels = rng.integers(10, size=size, dtype=np.uint8)
        images = rng.integers(60, size=(size, 28, 28), dtype=np.uint8)
        for offset in (4, 5):
            images[np.arange(size), 2 * labels + offset] = 255
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
            (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return folder
