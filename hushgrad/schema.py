"""Every config key, with its type, its default and the values that it allows."""

import math
import re
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Any

from hushgrad.errors import suggest

_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)

Parser = Callable[[str], Any]  # Raises ValueError with the fix.


def _number(allowed: str, accepts: Callable[[float], bool]) -> Parser:
    def parse(text: str) -> float:
        if not (_NUMBER.fullmatch(text) and math.isfinite(float(text)) and accepts(float(text))):
            raise ValueError(f"it must be a number {allowed}")
        return float(text)

    return parse


def _integer(least: int, most: float = math.inf) -> Parser:
    def parse(text: str) -> int:
        value = None
        if re.fullmatch(rf"\+?{_DIGITS}", text[:200], re.ASCII) and len(text) <= 200:
            value = int(text)
        elif _NUMBER.fullmatch(text) and float(text).is_integer() and float(text) < 2**53:
            value = int(float(text))
        if value is None or not least <= value <= most:
            limits = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"it must be a whole number, {limits}")
        return value

    return parse


def _choice(*options: str) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in options:
            raise ValueError(suggest(text, options))
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    return _choice("true", "false")(text) == "true"


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,2})?", text.lower()):
        raise ValueError("use auto, cpu, cuda, cuda:N or mps")
    return text.lower()


def _path(text: str) -> Path:
    try:
        if "\0" not in text:
            return Path(text).expanduser()
    except RuntimeError:
        pass
    raise ValueError("it must be a path, in full if it is in another user's home")


def _key(parser: Parser, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"parser": parser})


_POSITIVE = _number("above 0", lambda x: x > 0)
_SHARE = _number("from 0 to 1", lambda x: 0 <= x <= 1)
_NOISE = _number("from 0.001 to 1e9", lambda x: 1e-3 <= x <= 1e9)


@dataclass(frozen=True, kw_only=True)
class Data:
    name: str = _key(_choice("digits", "mnist", "fashion-mnist"))
    path: Path | None = _key(_path, None)


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str = _key(_choice("linear", "mlp", "cnn"))
    hidden: int = _key(_integer(1, 65536), 32)


@dataclass(frozen=True, kw_only=True)
class Budget:
    epsilon: float = _key(_POSITIVE)
    delta: float = _key(_number("above 0 and below 1, such as 1e-5", lambda x: 0 < x < 1))


@dataclass(frozen=True, kw_only=True)
class Privacy(Budget):
    max_grad_norm: float = _key(_number("from 1e-12 to 1e12", lambda x: 1e-12 <= x <= 1e12))
    clipping: str = _key(_choice("flat", "per_layer", "automatic"), "flat")
    units: int | None = _key(_integer(1, 10**12), None)


@dataclass(frozen=True, kw_only=True)
class Training:
    epochs: float = _key(_number("above 0, up to 1e6", lambda x: 0 < x <= 1e6))
    batch_size: int = _key(_integer(1))
    learning_rate: float = _key(_number("above 0, up to 1e12", lambda x: 0 < x <= 1e12))
    optimizer: str = _key(_choice("sgd", "adam"), "sgd")
    momentum: float = _key(_number("from 0 to below 1", lambda x: 0 <= x < 1), 0.9)
    weight_decay: float = _key(_SHARE, 0.0)
    cooldown: float = _key(_SHARE, 0.0)
    physical_batch_size: int | None = _key(_integer(1), None)
    device: str = _key(_device, "auto")
    cuda_graphs: bool | None = _key(_switch, None)


@dataclass(frozen=True, kw_only=True)
class Config:
    data: Data
    model: Model
    privacy: Privacy
    training: Training
    seed: int | None = _key(_integer(0), None)


# hushgrad pate


@dataclass(frozen=True, kw_only=True)
class PateData(Data):
    public: float = _key(_SHARE)


@dataclass(frozen=True, kw_only=True)
class Features:
    name: str = _key(_choice("pixels", "scattering"))
    components: int | None = _key(_integer(2, 4096), None)
    whitening: float = _key(_SHARE, 0.25)
    cache: bool = _key(_switch, True)


@dataclass(frozen=True, kw_only=True)
class Learner:
    model: str = _key(_choice("kernel", "linear", "mlp", "cnn"))
    ridge: float = _key(_number("from 1e-4 to 1e4", lambda x: 1e-4 <= x <= 1e4))
    hidden: int = _key(_integer(1, 65536), 32)
    steps: int = _key(_integer(1, 10**8), 300)
    batch_size: int = _key(_integer(1, 65536), 32)
    learning_rate: float = _key(_number("above 0, up to 100", lambda x: 0 < x <= 100), 0.01)
    shift: int = _key(_integer(0, 7), 0)
    device: str = _key(_device, "auto")


@dataclass(frozen=True, kw_only=True)
class Teachers(Learner):
    count: int | None = _key(_integer(1, 10**7), None)
    jobs: int | None = _key(_integer(1, 1024), None)
    stack: int | None = _key(_integer(1, 65536), None)


@dataclass(frozen=True, kw_only=True)
class Student(Learner):
    selection: str = _key(_choice("clusters", "random"), "clusters")
    semi_supervised: str = _key(_choice("spreading", "self-training", "auto", "none"), "spreading")
    neighbours: int = _key(_integer(1, 1000), 10)
    graph: str = _key(_choice("features", "scattering"), "features")


@dataclass(frozen=True, kw_only=True)
class Aggregator:
    name: str = _key(_choice("lnmax", "gnmax", "confident", "interactive"), "gnmax")
    queries: int | None = _key(_integer(1, 10**9), None)
    noise: float | None = _key(_NOISE, None)
    answers: int | None = _key(_integer(1, 10**9), None)
    threshold: float | None = _key(_SHARE, None)
    threshold_noise: float | None = _key(_NOISE, None)
    confidence: float | None = _key(_SHARE, None)


@dataclass(frozen=True, kw_only=True)
class PatePrivacy(Budget):
    data_dependent: bool = _key(_switch, False)


@dataclass(frozen=True, kw_only=True)
class PateConfig:
    data: PateData
    features: Features
    teachers: Teachers
    aggregator: Aggregator
    student: Student
    privacy: PatePrivacy
    seed: int | None = _key(_integer(0), None)
