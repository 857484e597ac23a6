"""The features and models of ``hushgrad pate``, and the student as one module from images to scores."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import pate
from hushgrad.config.pate_schema import LearnerConfig, PateConfig, PateFeaturesConfig
from hushgrad.data.built_in import CLASSES, SIDES
from hushgrad.errors import UserError
from hushgrad.features.cache import scatter
from hushgrad.features.scattering import CHANNELS_PER_GROUP, scales_for
from hushgrad.models.devices import choose_device
from hushgrad.models.pate_student import GROUP_NORM_EPS, NormalisedScattering, build_student, network
from hushgrad.tables.schema import Schema
from hushgrad.train_pate.estimators import Projection, SphereKernel
from pate.learners import ClassLabels, FittedModel, randomly_labelled

ROLES = ("teachers", "student")

_GRAPH_COMPONENTS = 300


def scattered(images: Tensor, *, cache: bool) -> NDArray[np.float32]:
    """Return the scattering features of images whose pixels are in [-1, 1]."""
    return scatter((images + 1) / 2, scales=scales_for(images.shape[-1]), cache=cache)


def count_features(config: PateConfig) -> int:
    """Return the number of an image's features, before any projection."""
    side = SIDES[config.data.name]
    return side * side if config.features.name == "pixels" else NormalisedScattering(side).width


def count_inputs(config: PateConfig, schema: Schema | None = None) -> int:
    """Return the number of values that a model takes for each row. A table has a ``schema``."""
    if schema:
        return schema.inputs
    return config.features.components or count_features(config)


def count_classes(schema: Schema | None) -> int:
    """Return the number of a table's classes, or without a ``schema`` that of the built-in images."""
    return schema.outputs if schema else CLASSES


def projection(features: PateFeaturesConfig) -> Projection | None:
    """Return the unfitted transformer that goes before both models, or None if they take raw pixels."""
    if features.name == "pixels" and features.components is None:
        return None
    group = CHANNELS_PER_GROUP if features.name == "scattering" else None
    return Projection(features.components, features.whitening, group=group, floor=GROUP_NORM_EPS)


def graph_embedding(public_images: Tensor, features: PateFeaturesConfig) -> NDArray[np.float32]:
    """Return the pool's projected scattering features, in which to find clusters and neighbours."""
    pool = scattered(public_images, cache=features.cache)
    components = min(_GRAPH_COMPONENTS, len(pool), pool[0].size)
    transformer = Projection(
        components, features.whitening, group=CHANNELS_PER_GROUP, floor=GROUP_NORM_EPS, random_state=0
    )
    return transformer.fit(pool).transform(pool)


def learner(config: PateConfig, role: str, schema: Schema | None = None) -> SphereKernel | pate.Network:
    """Return the untrained model of ``role``, which is teachers or student. A table has a ``schema``."""
    section: LearnerConfig = getattr(config, role)
    if section.model == "kernel":
        choose_device(config.training.device)  # A kernel is fitted on the CPU, but a mistake is still one.
        return SphereKernel(section.ridge)
    _check_network(config, role)
    make_network = functools.partial(
        network,
        section.model,
        inputs=count_inputs(config, schema),
        hidden=section.hidden,
        outputs=count_classes(schema),
    )
    return pate.Network(
        make_network,
        steps=section.steps,
        batch_size=section.batch_size,
        learning_rate=section.learning_rate,
        augment=functools.partial(shifted, most=section.shift) if section.shift else None,
        device=str(_device(config, role)),
        stack=config.teachers.stack if role == "teachers" else None,
    )


def try_networks(config: PateConfig, schema: Schema, public: Tensor) -> None:
    """Take two steps of each network on a table's public rows, to find out whether it can be trained."""
    classes = ClassLabels(range(schema.outputs))
    x, y = randomly_labelled(public.numpy(), classes)
    for role in ROLES:
        model = learner(config, role, schema)
        if not isinstance(model, pate.Network):
            continue
        try:
            FittedModel(replace(model, steps=2), x, y, classes=classes, key=bytes(64)).probabilities(x)
        except ValueError as error:
            raise UserError(f"{role}.model fails on public rows with made-up labels: {error}") from None


def _device(config: PateConfig, role: str) -> torch.device:
    """Return the role's own device if it names one, and otherwise ``training.device``."""
    own_device = getattr(config, role).device
    if own_device == "auto":
        return choose_device(config.training.device)
    return choose_device(own_device, f"{role}.device")


def _check_network(config: PateConfig, role: str) -> None:
    """Refuse a convolution or a shift where the network's inputs are not images that suit it."""
    section: LearnerConfig = getattr(config, role)
    if section.model == "cnn" and SIDES[config.data.name] != 28:
        raise UserError(f"{role}.model is cnn, which needs 28x28 images; use mlp for {config.data.name}")
    if projection(config.features) is None:
        return
    needs_images = "which needs images; set features.name=pixels and clear features.components="
    if section.model == "cnn":
        raise UserError(f"{role}.model is cnn, {needs_images}")
    if section.shift:
        raise UserError(f"{role}.shift is {section.shift}, {needs_images}")


def shifted(images: Tensor, most: int) -> Tensor:
    """Move each of (rows, channels, height, width) images by up to ``most`` pixels, repeating its edge."""
    for axis, other_axis in ((2, 3), (3, 2)):
        side = images.shape[axis]
        moves = torch.randint(-most, most + 1, (len(images), 1), device=images.device)
        sources = (torch.arange(side, device=images.device) + moves).clamp(0, side - 1)
        index = sources[:, None].unsqueeze(other_axis).expand_as(images)
        images = images.gather(axis, index)
    return images


def export(config: PateConfig, job: pate.PATE) -> tuple[nn.Module, dict[str, Any]]:
    """Return the features and the student as one module, and what ``load_student`` needs to rebuild it."""
    is_kernel = config.student.model == "kernel"
    metadata = {
        "method": "pate",
        "features": config.features.name,
        "components": config.features.components,
        "model": config.student.model,
        "hidden": config.student.hidden,
        "anchors": len(job.student.anchors_) if is_kernel else None,
    }
    module = build_student(metadata | {"data": config.data.name})
    if config.features.components:
        axes = job.features.axes_
        linear = {"weight": torch.tensor(axes), "bias": torch.tensor(-axes @ job.features.mean_)}
        module.get_submodule("projection").load_state_dict(linear)
    if is_kernel:
        weights = {
            "anchors": torch.tensor(job.student.anchors_),
            "weights": torch.tensor(job.student.weights_),
        }
    else:
        weights = job.student.state_dict()
    module.get_submodule("student").load_state_dict(weights)
    return module.eval(), metadata
