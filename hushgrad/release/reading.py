"""Reading a release. It may come from anyone, so nothing in it is run or unpickled."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from accountants import EpsilonDelta, Event, compose, true_positive_rate
from accountants.statement import NOISED
from accountants.training import PoissonGaussian, Schedule, schedule_from
from accountants.versions import require_version
from hushgrad.errors import UserError
from hushgrad.release.versions import MODEL_VERSION, REPORT_VERSION

TRAINING = "Training"  # The purpose under which a report lists the schedule's charge.

_MAX_BYTES = 64 << 20
_DAMAGE = (
    FileNotFoundError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RuntimeError,
    safetensors.SafetensorError,
)


class Release:
    """What a run of ``hushgrad train`` or ``hushgrad pate`` has published.

    Args:
        field: What an error calls ``folder``, such as the config key that gave it.
        folder: A run's folder, or its ``release`` folder under any name.

    Attributes:
        folder: The release's own folder.
        weights: The path of ``model.safetensors``.
        about: The model's description, as in ``model.json``.
        kind: The ``data.name`` that it was trained with.

    Raises:
        UserError: If the folder holds no release, a damaged one, or one from a later hushgrad. Every method
            raises it for a damaged file too.
    """

    def __init__(self, field: str, folder: Path) -> None:
        self.folder = folder / "release" if (folder / "release").is_dir() else folder
        self.weights = self.folder / "model.safetensors"
        with self.reading():
            description = self._description()
            if description is None:
                fix = "give the --out of a run, and if that was stopped, finish it with --resume"
                raise UserError(f"{field} is {folder}, which holds no release of hushgrad; {fix}")
            self.about = description
            self.kind = str(description["data"])

    def json(self, name: str) -> dict[str, Any]:
        """Return the contents of ``report.json`` or ``model.json``. Call it within :meth:`reading`."""
        with (self.folder / name).open("rb") as file:
            text = file.read(_MAX_BYTES)
        return self._parse(text, REPORT_VERSION if name == "report.json" else MODEL_VERSION)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn whatever a damaged file causes within this block into one ``UserError``."""
        try:
            yield
        except _DAMAGE as error:
            raise UserError(f"{self.folder} is damaged ({error!r:.160}); copy it again") from None

    def guarantee(self) -> Event | None:
        """Return the event that limits an attacker most, of those in the report, or None for a baseline."""
        with self.reading():
            privacy = self.json("report.json")["privacy"]
            if privacy["epsilon"] is None:
                return None
            headline = EpsilonDelta(privacy["epsilon"], privacy["delta"])
            if privacy.get("epsilon_of_this_run") != privacy["epsilon"]:  # PATE's, or a warm start's.
                return headline
            if privacy.get("units_kind") == NOISED:  # Another count would have given other charges.
                return headline
            charges = [_schedule_in(privacy).event()]
            for purpose, epsilon in zip(privacy["purposes"], privacy["epsilons_alone"], strict=True):
                if purpose != TRAINING:
                    charges.append(EpsilonDelta(epsilon, privacy["delta"]))
            return min(headline, compose(charges), key=true_positive_rate)

    def classes(self) -> list[str]:
        """Return a classifier's class names, in the order of its outputs."""
        with self.reading():
            return [str(name) for name in self.about["classes"]]

    def network(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Return the network that ``build`` makes from the description, with the released weights."""
        with self.reading():
            with torch.device("meta"):  # So that the file's own figures cannot exhaust memory.
                if self._shape_mismatch(build()) is not None:
                    raise ValueError("its weights do not suit its description")
            return self.load(build())

    def load(self, model: nn.Module) -> nn.Module:
        """Put the released weights into ``model``, and return it.

        Raises:
            UserError: If ``model`` has other tensors than the release, or other shapes.
        """
        with self.reading():
            mismatch = self._shape_mismatch(model)
            if mismatch is not None:
                raise UserError(f"{mismatch}; set model.name to the model that was trained")
            model.load_state_dict(safetensors.torch.load_file(self.weights))
        return model

    def _description(self) -> dict[str, Any] | None:
        if (self.folder / "model.json").is_file():
            return self.json("model.json")
        if not self.weights.is_file():
            return None
        # The built-in data sets need no more than a note in the weights' file.
        with safetensors.safe_open(self.weights, "pt") as file:
            metadata = file.metadata() or {}
        if "hushgrad" not in metadata:
            return None
        return self._parse(metadata["hushgrad"], MODEL_VERSION)

    def _parse(self, text: str | bytes, newest: int) -> dict[str, Any]:
        content = json.loads(text)
        require_version(content["format_version"], newest=newest, source=self.folder, error=UserError)
        return content

    def _shape_mismatch(self, model: nn.Module) -> str | None:
        """Describe the first tensor that differs between ``model`` and the file, if any does."""
        in_model = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
        with safetensors.safe_open(self.weights, "pt") as file:
            in_file = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        for name in in_model | in_file:
            if in_model.get(name) != in_file.get(name):
                return (
                    f"{name} has the shape {in_model.get(name)} in this model and {in_file.get(name)} in "
                    f"{self.weights}"
                )
        return None


def _schedule_in(privacy: Mapping[str, Any]) -> Schedule:
    if "schedule" in privacy:
        return schedule_from(privacy["schedule"])
    # A report that stores no schedule is of a Poisson run.
    return PoissonGaussian.at_rate(
        privacy["sample_rate"], steps=privacy["steps"], noise_multiplier=privacy["noise_multiplier"]
    )
