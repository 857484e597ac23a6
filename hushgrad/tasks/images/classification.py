"""The image task: from folders or arrays of images to a classifier."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hushgrad.config.schema import NETWORKS, Config
from hushgrad.config.values import is_import_path
from hushgrad.data.holdout import known_people
from hushgrad.data.overlap import require_other_people, require_other_rows
from hushgrad.data.paths import train_and_test
from hushgrad.errors import UserError
from hushgrad.features.extractor import FeatureExtractor, budget_shares, extractor_from_config
from hushgrad.files import cifar
from hushgrad.files import images as image_files
from hushgrad.files.spool import Spool
from hushgrad.metrics import Floats, by_accuracy, score_rows
from hushgrad.models import pretrained
from hushgrad.models.networks import (
    cross_entropy,
    image_network,
    is_small,
    logits_and_labels,
    users_model,
    with_features,
)
from hushgrad.models.pretrained import Pretrained
from hushgrad.preprocessing import class_names
from hushgrad.preprocessing.class_names import MISSING, Classes
from hushgrad.preprocessing.private_statistics import PrivateStatistics
from hushgrad.quality.assessment import Predictor
from hushgrad.quality.classifier import Classifier
from hushgrad.release.reading import Release
from hushgrad.release.writing import write_model
from hushgrad.tasks.base import NO_ROWS, DataSplit, PredictRequest, PreparedTask, Task, labelled_rows
from hushgrad.tasks.class_weights import weighted_loss
from hushgrad.tasks.feature_rows import FeatureRows, repeat_to_length
from hushgrad.tasks.images.backbone import (
    check_backbone,
    released_classifier,
    separable_head,
    trainable_classifier,
    transform_of,
)
from hushgrad.tasks.images.datasets import DecodedImages, ImageDataset, image_example
from hushgrad.tasks.images.transform import ImageTransform
from hushgrad.tasks.output_layer import corrector, pretrained_corrector, restore_offsets
from hushgrad.tasks.prediction import (
    classification_table,
    evaluation_batch,
    extractor_from_release,
    load_released_model,
    model_metadata,
)

_LEARNING_RATE = 3e-3  # Adam's. A head's usual rate is too high for features that are not centred.


class _Classifier(NamedTuple):
    """A model from images to logits, with what differs between a network and a pretrained backbone."""

    model: nn.Module
    save: Callable[[Path], None]
    metadata: dict[str, Any]
    learning_rate: float | None
    max_grad_norm: float


class ImageTask(Task):
    """Classifies colour images with one of our networks, the user's own, or a pretrained backbone.

    Where the first part of the model is fixed (a feature extractor, or a frozen backbone), it is run once
    over the images, and only the rest is trained.
    """

    libraries = ("pillow",)
    can_calibrate = True
    can_be_dealt = True

    def __init__(self, config: Config, earlier: Release | None, *, reads_files: bool = True) -> None:
        super().__init__(config, earlier, reads_files=reads_files)
        data = config.data
        if reads_files:
            path, test_path = train_and_test(data, ("", ".npz"), "photos")
            path = cifar.find(path) or path

        self._tune = config.model.tune or "head"
        self._backbone = self._choose_backbone()
        self._transform = self._choose_transform()
        if self._backbone is not None:
            check_backbone(self._backbone, self._transform, self._tune)

        if earlier:
            self._extractor = extractor_from_release(earlier, colours=3, side=self._transform.side)
        else:
            self._extractor = extractor_from_config(config.features, colours=3, side=self._transform.side)
            self.shares = budget_shares(config.features)
        if self._extractor is not None:
            _check_extractor(config, self._extractor)
        if self.known_classes() is None:
            self.statistics = class_names.STATISTICS

        if not reads_files:
            return
        self._train = self._decode("data.path", path, unit=data.unit)
        self._test = self._decode_test_images(path, test_path)
        row_names = self._train.row_names(by_person=data.unit is not None)
        self.find_units(row_names, has_test_data=self._test is not None)

    def _choose_backbone(self) -> Pretrained | None:
        model = self.config.model
        if model.name not in NETWORKS and not is_import_path(model.name):
            return Pretrained.released(self.earlier) if self.earlier else Pretrained.named(model.name)
        if model.tune is not None:
            raise UserError(f"model.tune is {model.tune}, but {model.name} is not pretrained; remove it")
        return None

    def _choose_transform(self) -> ImageTransform:
        default = ImageTransform() if self._backbone is None else transform_of(self._backbone)
        if self.earlier:
            return ImageTransform.from_release(self.earlier)
        return default._replace(side=self.config.data.image_size or default.side)

    def _decode(
        self, field: str, path: Path, *, unit: str | None = None, part: str = "train"
    ) -> DecodedImages:
        side = self._transform.side
        images = image_files.labelled(field, path, side, self.config.data.pixel_max, unit=unit, part=part)
        return DecodedImages(images, path, side, part)

    def _decode_test_images(self, path: Path, test_path: Path | None) -> DecodedImages | None:
        """They are at ``test_path``, or else beside the training arrays in one file."""
        if test_path is not None:
            part = "test" if image_files.has_test_arrays(test_path) else "train"
            return self._decode("data.test_path", test_path, part=part)
        if image_files.has_test_arrays(path):
            return self._decode("data.path", path, part="test")
        return None

    def check_data(self) -> None:
        test = self._test
        if test is None:
            return
        source = f"data.test_path is {test.path}"
        if test.path == self._train.path:
            source = f"data.path is {test.path}, with a test set"
        unit = self.config.data.unit
        if unit is not None and (people := known_people(image_files.person_ids(test.path, unit, test.part))):
            require_other_people(source, unit, known_people(self._train.people), people)
        else:
            require_other_rows(source, self._train.digests(), test.digests())

    def contents(self) -> Iterator[bytes]:
        for pixels in self._train.pixels:
            yield pixels.tobytes()
        yield ascii([self._train.labels, self._train.people]).encode()

    def prepare(self, private_statistics: PrivateStatistics, device: torch.device) -> PreparedTask:
        config = self.config
        if self.reads_files:
            classes = self.find_classes(private_statistics, self._train.labels)
            labels = self._class_indices(classes, self._train, "are not trained on")
            _warn_if_numbered_from_one(classes, self._train.labels, labels)
        else:
            classes = Classes(self.lead_metadata["classes"])

        if self._backbone is None:
            classifier = self._network_classifier(classes)
        else:
            classifier = self._backbone_classifier(self._backbone, classes)
        model = classifier.model
        metadata = {"classes": list(classes.names), "image": self._transform._asdict(), **classifier.metadata}
        correct = None
        if self._backbone is None:
            correct = corrector(model, metadata)
        elif self.is_calibrated():
            correct = pretrained_corrector(model, metadata, lambda: model(self._transform.blank_batch()))
        trained = model if self._extractor is None else model.get_submodule("network")
        if not config.training.shard or (self._backbone is not None and self._tune == "head"):
            trained.to(device)  # Otherwise it is moved a layer at a time, as it is sharded.
        head = self._head_to_train_alone(model, device)

        def dataset_of(images: DecodedImages, targets: NDArray[np.int64]) -> Any:
            if self._extractor is not None:
                inputs = self._extracted_features(self._extractor, images, private_statistics)
            elif head is not None:
                inputs = self._backbone_features(model, head, images)
            else:
                return ImageDataset(images.pixels, targets, self._transform)
            return TensorDataset(inputs, torch.from_numpy(targets))

        train, test = NO_ROWS
        if self.reads_files:
            train, test = self._split_and_augment(dataset_of(self._train, labels), labels)
            if self._test is not None:
                test_labels = self._class_indices(classes, self._test, "count as wrong")
                test = labelled_rows(dataset_of(self._test, test_labels), test_labels)
        reads_pixels = self._extractor is None and head is None
        batch_size = evaluation_batch(config.model, self._transform.batch_size)
        return PreparedTask(
            model=trained if head is None else head,
            loss=weighted_loss(config, classes, logits_and_labels, device) or cross_entropy,
            scoring=by_accuracy(logits_and_labels, batch_size),
            train=train,
            test=test,
            save=classifier.save,
            learning_rate=classifier.learning_rate if self._extractor is None else None,
            max_grad_norm=classifier.max_grad_norm,
            small=is_small(config.model.name) if self._backbone is None else head is not None,
            metadata=metadata,
            predictor=Classifier(classes.names, logits_and_labels, batch_size),
            correct=correct,
            example_of=partial(image_example, self._transform, config.data.augment or ())
            if reads_pixels
            else None,
        )

    def _class_indices(self, classes: Classes, images: DecodedImages, fate: str) -> NDArray[np.int64]:
        # Declared classes are in the user's order, so a label may be a position among them.
        indices = classes.indices(images.labels, numbered=self.config.data.classes is not None)
        classes.check(indices, images.path, fate)
        return indices

    def _network_classifier(self, classes: Classes) -> _Classifier:
        settings = self.config.model
        model = _network(settings.name, settings.hidden, self._transform.side, len(classes), self._extractor)
        self.load_earlier_weights(model)
        metadata = model_metadata(settings, self._extractor)
        return _Classifier(
            model=model,
            save=partial(write_model, model, "images", metadata),
            metadata=metadata,
            learning_rate=_LEARNING_RATE,
            max_grad_norm=1.0,
        )

    def _backbone_classifier(self, backbone: Pretrained, classes: Classes) -> _Classifier:
        model, save = trainable_classifier(
            backbone, classes.names, self._transform, tune=self._tune, rank=self.config.model.lora_rank
        )
        return _Classifier(
            model=model,
            save=save,
            metadata={"model": backbone.public_name},
            learning_rate=min(pretrained.LEARNING_RATES[self._tune], _LEARNING_RATE),
            max_grad_norm=pretrained.suggest_max_grad_norm(model, model(self._transform.blank_batch())),
        )

    def _head_to_train_alone(self, model: nn.Module, device: torch.device) -> nn.Linear | None:
        """Return the head, if a frozen backbone gives it the same features of an image at every step."""
        if self._backbone is None or self._tune != "head":
            return None
        if self.config.data.augment or self.config.training.loss:
            return None
        return separable_head(model, self._transform, device)

    def _extracted_features(
        self, extractor: FeatureExtractor, images: DecodedImages, private_statistics: PrivateStatistics
    ) -> Tensor:
        def read(rows: slice) -> Tensor:
            return self._transform.normalise(images.pixels[rows])

        features = FeatureRows(extractor, self)
        if images is self._train:
            return features.fit_transform(read, len(images.pixels), private_statistics)
        return features.transform(read, len(images.pixels))

    @torch.no_grad()
    def _backbone_features(self, model: nn.Module, head: nn.Linear, images: DecodedImages) -> Tensor:
        """Run the whole model once over the images, and return what its head was given."""
        spool = Spool(np.float32, head.in_features)
        batch_size = self._transform.batch_size
        starts = range(0, len(images.pixels), batch_size)
        with head.register_forward_pre_hook(lambda _, inputs: spool.extend(inputs[0].cpu().numpy())):
            for start in self.slow_batches(starts, "Running the backbone"):
                batch = self._transform.normalise(images.pixels[start : start + batch_size])
                model(batch.to(head.weight.device))
        return repeat_to_length(torch.from_numpy(spool.finish()), len(images.pixels))

    def _split_and_augment(self, plain: Any, labels: NDArray[np.int64]) -> tuple[DataSplit, DataSplit | None]:
        dataset = plain
        if self.config.data.augment:
            dataset = ImageDataset(self._train.pixels, labels, self._transform, self.config.data.augment)
        return self.split(dataset, trainable=labels >= 0, testable=labels != MISSING, plain=plain)

    @staticmethod
    def labelled_outputs(release: Release, request: PredictRequest) -> tuple[Predictor, Floats]:
        transform = ImageTransform.from_release(release)
        classes = Classes(release.classes())
        model = _released_model(release, request, transform.side)
        path = cifar.find(Path(request.source)) or Path(request.source)
        part = "test" if image_files.has_test_arrays(path) else "train"
        files = image_files.labelled("FILE", path, transform.side, request.data.pixel_max, part=part)
        images = DecodedImages(files, path, transform.side, part)
        labels = classes.indices(images.labels, numbered=True)
        classes.check(labels, path, "count as wrong")
        rows = labelled_rows(ImageDataset(images.pixels, labels, transform), labels)
        predictor = Classifier(classes.names, logits_and_labels, transform.batch_size)
        return predictor, score_rows(model, predictor.outputs, rows.dataset)

    @staticmethod
    def predict(release: Release, request: PredictRequest) -> Iterator[list[Any]]:
        transform = ImageTransform.from_release(release)
        classes = release.classes()
        model = _released_model(release, request, transform.side)
        images = image_files.unlabelled(Path(request.source), transform.side, request.data.pixel_max)

        def scored_batches() -> Iterator[tuple[list[Any], Tensor]]:
            while batch := list(itertools.islice(images, transform.batch_size)):
                inputs = transform.normalise(np.stack([image.pixels for image in batch]))
                yield [image.name for image in batch], model(inputs)

        return classification_table("image", classes, scored_batches())


def _released_model(release: Release, request: PredictRequest, side: int) -> nn.Module:
    def build(name: str, hidden: int) -> nn.Module:
        extractor = extractor_from_release(release, colours=3, side=side)
        return _network(name, hidden, side, len(release.classes()), extractor)

    if "hidden" in release.about:
        return load_released_model(release, request, build)
    model = released_classifier(release)
    with release.reading():
        restore_offsets(model, release.about)
    return model


def _check_extractor(config: Config, extractor: FeatureExtractor) -> None:
    if config.data.augment:
        raise UserError("data.augment is set, but features are made once for each image; clear either")
    if not is_import_path(config.model.name):
        with_features(extractor, config.model.name, hidden=1, outputs=1)  # Raises unless it takes rows.


def _network(
    name: str, hidden: int, side: int, outputs: int, extractor: FeatureExtractor | None
) -> nn.Module:
    if extractor is not None:
        return with_features(extractor, name, hidden=hidden, outputs=outputs)
    if is_import_path(name):
        return users_model(name, inputs=3 * side**2, outputs=outputs)
    return image_network(name, side=side, hidden=hidden, outputs=outputs)


def _warn_if_numbered_from_one(classes: Classes, labels: list[str], indices: NDArray[np.int64]) -> None:
    """Warn if some ``labels`` were taken as positions among the classes, and none of those is 0."""
    positions = indices[indices != classes.indices(labels)]
    if positions.size == 0 or positions.min() == 0:
        return
    lowest = positions.min()
    warnings.warn(
        f"labels that are numbers count from 0 in data.classes, but none is 0, so {lowest} is "
        f"taken as {classes.names[lowest]!r}; check that",
        stacklevel=1,
    )
