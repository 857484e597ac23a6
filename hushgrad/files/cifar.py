"""CIFAR-10's binary version: its archive, or the folder from it. Nothing is written or unpickled."""

import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from numpy.typing import NDArray

from hushgrad.errors import UserError

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

_FOLDER, _ARCHIVE = "cifar-10-batches-bin", "cifar-10-binary.tar.gz"
_PARTS = {"train": re.compile(r"data_batch_\d+\.bin"), "test": re.compile(r"test_batch\.bin")}
_RECORD = 1 + 3 * 32 * 32
_BINARY = f"download the binary version, {_ARCHIVE}"


def find(path: Path) -> Path | None:
    """The archive or the folder of batches that ``path`` is, or holds."""
    if path.is_file():
        return path if path.name.lower().endswith((".tar.gz", ".tgz", ".tar")) else None
    for folder in (path, path / _FOLDER):
        if (folder / "data_batch_1.bin").is_file():
            return folder
    if (path / _ARCHIVE).is_file():
        return path / _ARCHIVE
    if any((folder / "data_batch_1").is_file() for folder in (path, path / "cifar-10-batches-py")):
        raise UserError(f"{path} has CIFAR-10's Python version, which would have to be unpickled; {_BINARY}")
    return None


def has_test(path: Path) -> bool:
    return any(True for _ in _batches(path, "test"))


def records(path: Path, part: str) -> Iterator[tuple[str, NDArray[np.uint8], str]]:
    """Each image's place, its (32, 32, 3) pixels and its class, in the order of the files' names."""
    batches = {name: _read(path, name, file) for name, file in _batches(path, part)}
    if not batches:
        raise UserError(
            f"{path} has no {'data_batch_1' if part == 'train' else 'test_batch'}.bin; unpack it if it holds "
            f"images, or for CIFAR-10 {_BINARY}"
        )
    for name in sorted(batches):
        for number, record in enumerate(batches[name], 1):
            if record[0] >= len(CLASSES):
                raise UserError(
                    f"{path}: image {number} of {name} has the label {record[0]}; {_BINARY} again"
                )
            yield (
                f"{name}, image {number}",
                record[1:].reshape(3, 32, 32).transpose(1, 2, 0),
                CLASSES[record[0]],
            )


def _batches(path: Path, part: str) -> Iterator[tuple[str, IO[bytes]]]:
    if path.is_dir():
        for child in (each for each in path.iterdir() if _PARTS[part].fullmatch(each.name)):
            with child.open("rb") as file:
                yield child.name, file
        return
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if (
                    member.isfile()
                    and _PARTS[part].fullmatch(name)
                    and (inner := archive.extractfile(member))
                ):
                    yield name, inner
    except (tarfile.TarError, EOFError, zlib.error, OSError):
        raise UserError(f"{path} is damaged, or is not a tar archive; {_BINARY} again") from None


def _read(path: Path, name: str, file: IO[bytes]) -> NDArray[np.uint8]:
    try:
        content = file.read(100_000 * _RECORD + 1)  # Ten times a real one.
    except (tarfile.TarError, EOFError, zlib.error, OSError):
        content = b""
    if not content or len(content) % _RECORD:
        raise UserError(f"{path}: {name} is cut short, or is not a batch of CIFAR-10; {_BINARY} again")
    return np.frombuffer(content, np.uint8).reshape(-1, _RECORD)
