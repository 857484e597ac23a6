"""Decoded images, and the data set that augments them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from hushgrad.data.holdout import person_names
from hushgrad.data.overlap import Digests, digests_of
from hushgrad.files.cells import canonical_name
from hushgrad.files.images import LabelledImage
from hushgrad.files.spool import Spool
from hushgrad.tasks.images.transform import ImageTransform

_MAX_SHIFT = 1 / 8  # Of the side, each way.


class DecodedImages:
    """Every image at a path, decoded once, so that a bad one stops the run before it starts.

    Attributes:
        pixels: Memory-mapped bytes of shape (images, side, side, 3).
        labels: Each image's label, as it was written.
        part: Which set they are, in an archive that holds both: "train" or "test".
        people: Each image's person's id, which is empty if there are no ids.
    """

    def __init__(self, images: Iterable[LabelledImage], path: Path, side: int, part: str) -> None:
        self.path = path
        self.part = part
        self.labels: list[str] = []
        self.people: list[str] = []
        self._names: list[str | int] = []
        spool = Spool(np.uint8, side, side, 3)
        for image in tqdm(images, "Reading images", unit="", delay=5, leave=False, disable=None):
            spool.extend(image.pixels[None])
            self.labels.append(image.label)
            self.people.append(image.person)
            self._names.append(image.name)
        self.pixels = spool.finish()

    def digests(self) -> Digests:
        """Return a digest of each image's pixels."""
        return digests_of(pixels.tobytes() for pixels in self.pixels)

    def row_names(self, *, by_person: bool) -> Iterator[bytes]:
        """Yield each image's person's id, or else its content."""
        if by_person:
            places = (f"{self.path}, image {name}" for name in self._names)
            yield from person_names(zip(self.people, places, strict=True))
            return
        for pixels, label in zip(self.pixels, self.labels, strict=True):
            yield pixels.tobytes() + canonical_name(label).encode()


class ImageDataset:
    """Pairs of a model's input and a label. ``augment`` may hold "flip" and "shift".

    Privacy:
        Augmentation draws from torch's global generator, which the trainer seeds in secret.
    """

    def __init__(
        self,
        pixels: NDArray[np.uint8],
        labels: NDArray[np.int64],
        transform: ImageTransform,
        augment: Sequence[str] = (),
    ) -> None:
        self._pixels = pixels
        self._labels = torch.from_numpy(labels)
        self._transform = transform
        self._augment = augment

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return image_example(self._transform, self._augment, self.stored(row))

    def stored(self, row: int) -> tuple[NDArray[np.uint8], Tensor]:
        """Return an image's pixels and its label, for :func:`image_example`."""
        return self._pixels[row], self._labels[row]


def image_example(transform: ImageTransform, augment: Sequence[str], stored: Any) -> tuple[Tensor, Tensor]:
    """Return a model's input and its label, from a row of an :class:`ImageDataset` as it is stored."""
    pixels, label = stored
    pixels = np.asarray(pixels)
    if "flip" in augment and torch.rand(()) < 0.5:
        pixels = pixels[:, ::-1]
    if "shift" in augment:
        pixels = _shift_at_random(pixels, transform.side)
    return transform.normalise(pixels), label


def _shift_at_random(pixels: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Move an image along both axes, and fill the gap with copies of its edge."""
    max_shift = round(_MAX_SHIFT * side)
    shifts = torch.randint(-max_shift, max_shift + 1, (2,)).tolist()
    for axis, shift in enumerate(shifts):
        pixels = pixels.take(np.arange(side) + shift, axis, mode="clip")
    return pixels
