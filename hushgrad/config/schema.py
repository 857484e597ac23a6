"""The keys of ``hushgrad train``: the type, the allowed values, the kinds of data and the default of each.

A new key is a field with a docstring, from which tools/make_reference.py writes its row of the manual.
pydantic applies the annotations when a config is loaded. Making one of these classes directly checks nothing.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from hushgrad.config.values import (
    COLUMNS,
    DELIMITER,
    DEVICE,
    IMPORT_PATH,
    NAME,
    PATH,
    SWITCH,
    WEIGHTS,
    DeclaredColumn,
    Number,
    Only,
    Parser,
    Whole,
    names,
    one_of,
)

BUILT_IN = ("digits", "mnist", "fashion-mnist")
NETWORKS = ("linear", "mlp", "cnn", "relu-mlp", "wrn-16", "wrn-40")

_CHATS = ("chat", "preferences")
_TEXT_COLUMN = ("text", "language-model", "text-to-text")
_TEXTS = (*_TEXT_COLUMN, *_CHATS)
_OWN_DATA = ("tabular", "images", *_TEXTS, "custom")

_FOR_OWN_DATA = Only(_OWN_DATA)
_FOR_TABLES = Only(("tabular",))
_FOR_IMAGES = Only(("images",))
_FOR_TEXTS = Only(_TEXTS)
_FOR_CUSTOM = Only(("custom",))
_FOR_RECORDS = Only(("tabular", *_TEXTS))
_FOR_LABELLED = Only(("tabular", "images", "text", "language-model"))
_FOR_TARGETS = Only(("tabular", "images", *_TEXT_COLUMN))
_FOR_PIXELS = Only((*BUILT_IN, "images"))
_FOR_PRETRAINED = Only(("images", *_TEXTS))

_POSITIVE = Number(gt=0)
_SHARE = Number(ge=0, le=1)


def _model_name(text: str) -> str:
    return text.lower() if text.lower() in NETWORKS else NAME.parse(text)


def _prompt(text: str) -> str:
    return text.replace("\\n", "\n")  # A line break is hard to type in a shell.


def _mechanism(text: str) -> str:
    from accountants.training import SCHEDULES  # NumPy is slow to import, and most configs keep the default.

    return one_of(*SCHEDULES).parse(text)


@dataclass(frozen=True, kw_only=True)
class DataSourceConfig:
    """The keys of ``data`` that both commands have: where the data are, and how to read them."""

    name: Annotated[str, one_of(*BUILT_IN, *_OWN_DATA)]
    """The kind of data, or the name of a built-in data set."""
    path: Annotated[Path | None, PATH] = None
    """Your file or folder. A folder with `train.*` and `test.*` gives both splits."""
    test_path: Annotated[Path | None, PATH, _FOR_OWN_DATA] = None
    """Test data from other people. It is treated as public. If empty, a split is held out."""
    target: Annotated[str | None, NAME, _FOR_TARGETS] = None
    """The column to predict. For text, it is `label` if empty."""
    unit: Annotated[str | None, NAME, _FOR_OWN_DATA] = None
    """The column that identifies a person. If empty, each row is protected by itself."""
    classes: Annotated[tuple[str, ...] | None, names(least=2), _FOR_LABELLED] = None
    """The class names, if they are public. If empty, they are learnt and charged."""
    columns: Annotated[tuple[DeclaredColumn, ...], COLUMNS, _FOR_TABLES] = ()
    """Public types, bounds and categories of columns. The rest is learnt and charged."""
    ignore: Annotated[tuple[str, ...], names(least=0), _FOR_TABLES] = ()
    """Columns that the model must not use."""
    header: Annotated[tuple[str, ...] | None, names(least=1), _FOR_RECORDS] = None
    """The column names, for a file that has no header row."""
    delimiter: Annotated[str | None, DELIMITER, _FOR_RECORDS] = None
    """What separates the cells of a row. If empty, it is detected."""
    quoting: Annotated[str, one_of("auto", "standard", "off"), _FOR_RECORDS] = "auto"
    """With `standard` a quoted cell may span lines; with `off` quotes are text. `auto` stops if in doubt."""
    decimal: Annotated[str | None, one_of("point", "comma"), _FOR_TABLES] = None
    """The decimal mark. If empty, it follows from the delimiter."""
    date_order: Annotated[str | None, one_of("day-first", "month-first"), _FOR_TABLES] = None
    """How to read a date such as 01/02/2024. If empty, such a date stops the run."""
    sheet: Annotated[str | None, NAME, _FOR_RECORDS] = None
    """The sheet of an Excel workbook. If empty, it is the only one that has the columns."""
    summary_rows: Annotated[str, one_of("auto", "skip", "keep"), _FOR_TABLES] = "auto"
    """Whether rows of totals or of units are passed over. `auto` does so, but stops if they may be data."""
    blank_target: Annotated[str | None, NAME, _FOR_TABLES] = None
    """What an empty target stands for, such as `no` or `0`. If empty, such rows are not trained on."""


@dataclass(frozen=True, kw_only=True)
class DataConfig(DataSourceConfig):
    """The ``data`` section of ``hushgrad train``."""

    holdout: Annotated[float, Number(ge=0, le=0.5), _FOR_OWN_DATA] = 0.1
    """The share of units that is held out for evaluation, if there is no test data."""
    rows_per_unit: Annotated[int, Whole(ge=1, le=10**6), _FOR_OWN_DATA] = 16
    """The most rows of one person that a step uses. It does not change epsilon."""
    task: Annotated[str, one_of("auto", "classification", "regression"), _FOR_TABLES] = "auto"
    """Whether the target is a class or a quantity."""
    text: Annotated[str, NAME, Only(_TEXT_COLUMN)] = "text"
    """The column that holds the text."""
    prompt: Annotated[str | None, Parser(_prompt), Only(("language-model", "text-to-text"))] = None
    """Text to put before each example. `{label}` stands for its label. It is published."""
    chat_template: Annotated[str | None, NAME, Only(_CHATS)] = None
    """`simple`, `off` or a Jinja file. If empty, the model's own template is used."""
    max_length: Annotated[int, Whole(ge=8, le=1 << 20), _FOR_TEXTS] = 128
    """The most tokens in one example."""
    image_size: Annotated[int | None, Whole(ge=8, le=1024), _FOR_IMAGES] = None
    """Images are resized to this many pixels a side. If empty, 32 or the backbone's own size."""
    pixel_max: Annotated[float | None, _POSITIVE, _FOR_IMAGES] = None
    """The value of a white pixel. If empty, it follows from the data type."""
    augment: Annotated[tuple[str, ...], names(least=0, each=one_of("flip", "shift")), _FOR_IMAGES] = ()
    """Random augmentations of the training images: `flip`, `shift` or both."""
    dataset: Annotated[str | None, IMPORT_PATH, _FOR_CUSTOM] = None
    """A function or class that returns your data set."""
    test_dataset: Annotated[str | None, IMPORT_PATH, _FOR_CUSTOM] = None
    """The same, for public test data."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The ``model`` section: the network, and the weights that it starts from."""

    name: Annotated[str, Parser(_model_name)]
    """`linear`, `mlp` (tanh) or `relu-mlp`; for images `cnn`, `wrn-16` or `wrn-40`; an import path; or a
    Hugging Face name or folder."""
    hidden: Annotated[int, Whole(ge=1, le=65536)] = 32
    """The width of the last hidden layer. 256 makes a wide ResNet four times as wide."""
    tune: Annotated[str | None, one_of("head", "lora", "all"), _FOR_PRETRAINED] = None
    """Which weights of a pretrained model to train. If empty, `head` for images and `lora` for text."""
    lora_rank: Annotated[int, Whole(ge=1, le=1024), _FOR_PRETRAINED] = 8
    """The rank of the LoRA adapters."""
    merge: Annotated[bool, SWITCH, _FOR_TEXTS] = True
    """Whether the release has the merged weights. `false` leaves only the LoRA adapter."""
    precision: Annotated[str, one_of("float32", "bfloat16"), _FOR_TEXTS] = "float32"
    """`bfloat16` runs the model under autocast. Weights and noise stay in float32."""
    warm_start: Annotated[Path | None, PATH] = None
    """An earlier release to start from."""
    warm_start_data: Annotated[str, one_of("same", "other")] = "same"
    """Whether that release was trained on the `same` people, so that its epsilon is added."""


@dataclass(frozen=True, kw_only=True)
class BudgetConfig:
    """The keys of ``privacy`` that both commands have."""

    epsilon: Annotated[float, _POSITIVE]
    """The privacy budget of this run. The noise is calibrated to it."""
    delta: Annotated[float, Number(gt=0, lt=1, such_as="1e-5")]
    """Keep it well below 1 / the number of units. Above that you get a warning."""
    schema_share: Annotated[float | None, Number(ge=1e-3, le=0.9), _FOR_LABELLED] = None
    """The budget share for learning what is not declared. If empty, it is chosen for you."""
    calibration_share: Annotated[float | None, Number(ge=0, le=0.5), Only(("tabular", "images", "text"))] = (
        None
    )
    """The budget share for making predictions right on average. If empty it is chosen for you; 0 is none."""
    ledger: Annotated[Path | None, PATH] = None
    """A ledger file, which holds one budget for several runs."""
    ledger_epsilon: Annotated[float | None, _POSITIVE] = None
    """The total budget, if that file is new. If empty, it is `privacy.epsilon`."""


@dataclass(frozen=True, kw_only=True)
class PrivacyConfig(BudgetConfig):
    """The ``privacy`` section of ``hushgrad train``."""

    max_grad_norm: Annotated[float | None, Number(ge=1e-12, le=1e12)] = None
    """The clipping bound on each unit's gradient, in L2 norm. If empty, it is chosen for you."""
    mechanism: Annotated[str, Parser(_mechanism)] = "poisson"
    """`poisson` is DP-SGD. `banded` correlates the noise of nearby steps."""
    bands: Annotated[int | None, Whole(ge=1, le=10**5)] = None
    """For `banded`, the number of steps over which noise is correlated. If empty, it is chosen for you."""
    bands_memory_gb: Annotated[float | None, _POSITIVE] = None
    """For `banded`, the most memory for earlier noise. Chosen bands keep to 4 GB if it is empty."""
    max_batch_size: Annotated[int | None, Whole(ge=1)] = None
    """A hard limit on the units in a step. Its privacy cost is accounted for."""
    clipping: Annotated[str, one_of("flat", "per_layer", "automatic")] = "flat"
    """How each gradient is scaled to the clipping bound."""
    units: Annotated[int | None, Whole(ge=1, le=10**12)] = None
    """A public figure for the number of rows or people. If empty, they are counted with noise."""
    exact_units: Annotated[bool, SWITCH] = False
    """`true` declares that the exact number of units is public."""
    enabled: Annotated[bool, SWITCH] = True
    """`false` trains a baseline without privacy, which must not be published."""


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The ``training`` section: the optimizer, the device, and what is logged and saved."""

    auto: Annotated[bool, SWITCH] = False
    """Replace the preset's tuned settings with the untuned rule. Keys that you set still apply."""
    epochs: Annotated[float | None, Number(gt=0, le=1e6)] = None
    """The length of the run, rounded up to whole steps. If empty, the untuned rule sets it."""
    batch_size: Annotated[int | None, Whole(ge=1)] = None
    """The expected number of units in a step. If empty, the untuned rule sets it, or with `training.epochs`
    it is 4 √units and at least 32."""
    learning_rate: Annotated[float | None, Number(gt=0, le=1e12)] = None
    """If empty, the model or the untuned rule sets it. `adam` needs far less than `sgd`."""
    optimizer: Annotated[str, one_of("sgd", "adam")] = "sgd"
    """`adam` has decoupled weight decay, as in AdamW."""
    momentum: Annotated[float, Number(ge=0, lt=1)] = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: Annotated[float, _SHARE] = 0.0
    """The optimizer's weight decay."""
    cooldown: Annotated[float, _SHARE] = 0.0
    """The last share of the run, over which the learning rate falls linearly to 0."""
    views: Annotated[int, Whole(ge=1, le=256), Only(("images", "custom"))] = 1
    """The number of augmented views of each example, whose gradients are averaged before clipping."""
    class_weights: Annotated[tuple[float, ...] | None, WEIGHTS, Only(("tabular", "images", "text"))] = None
    """A public weight for each of `data.classes`, applied so that clipping does not undo it."""
    dpo_beta: Annotated[float, Number(gt=0, le=100), Only(("preferences",))] = 0.1
    """How closely DPO keeps to its reference model."""
    loss: Annotated[str | None, IMPORT_PATH] = None
    """Your own loss, a function of `(model, batch)`."""
    physical_batch_size: Annotated[int | None, Whole(ge=1)] = None
    """The most examples in memory at once. It does not change epsilon. If empty, it is measured."""
    workers: Annotated[int, Whole(ge=0, le=256)] = 0
    """The number of processes that read and decode rows ahead of the step."""
    device: Annotated[str, DEVICE] = "auto"
    """Where to train. `auto` takes a CUDA device if there is one."""
    cuda_graphs: Annotated[bool | None, SWITCH] = None
    """Whether to replay clipping as a CUDA graph. If empty, the small built-in networks do."""
    ema_decay: Annotated[float | None, Number(gt=0, lt=1, such_as="0.999")] = None
    """Release an exponential moving average of the weights, with this decay."""
    checkpoint_every: Annotated[int | None, Whole(ge=1)] = None
    """The steps between checkpoints. If empty, there is one about every minute."""
    log_every: Annotated[int, Whole(ge=1)] = 100
    """The steps between lines of `private/log.jsonl`."""
    evaluate_every: Annotated[int | None, Whole(ge=1)] = None
    """The steps between evaluations for the private log. If empty, there are none."""
    tensorboard: Annotated[bool, SWITCH] = False
    """Whether to log to `private/tensorboard` too."""
    shard: Annotated[bool, SWITCH] = False
    """Under torchrun, divide the weights and the optimizer's state among the processes."""
    rank_timeout: Annotated[float, Number(ge=1, le=1e6)] = 600.0
    """The seconds to wait for another process before giving up."""


@dataclass(frozen=True, kw_only=True)
class FeaturesConfig:
    """The ``features`` section of ``hushgrad train``: what is done to an image before the model sees it."""

    name: Annotated[str, one_of("pixels", "scattering"), _FOR_PIXELS] = "pixels"
    """`pixels`, or the square roots of the `scattering` coefficients, which are learnt from no data."""
    normalise: Annotated[str, one_of("groups", "orders"), _FOR_PIXELS] = "groups"
    """Standardise an image's scattering in `groups` of three channels, or by `orders` for colour."""
    centre: Annotated[bool, SWITCH, _FOR_PIXELS] = False
    """Subtract a noised mean, for a budget share of 1%."""
    components: Annotated[int | None, Whole(ge=2, le=4096), _FOR_PIXELS] = None
    """The number of noised principal components to find."""
    project: Annotated[bool, SWITCH, _FOR_PIXELS] = False
    """Keep only those components."""
    whitening: Annotated[float, Number(ge=0, le=2), _FOR_PIXELS] = 0.0
    """Divide each component by its standard deviation over the last one's, to this power."""
    share: Annotated[float, Number(ge=1e-3, le=0.5), _FOR_PIXELS] = 0.1
    """The budget share for the principal components."""
    cache: Annotated[bool, SWITCH, _FOR_PIXELS] = True
    """Keep scattering features on disk. The cache is then as private as the images."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of ``hushgrad train``, as ``load_config`` returns them.

    Each section is an attribute, so the key ``privacy.epsilon`` is ``config.privacy.epsilon``.
    """

    data: DataConfig
    features: FeaturesConfig = FeaturesConfig()
    model: ModelConfig
    privacy: PrivacyConfig
    training: TrainingConfig
    title: Annotated[str | None, NAME] = None
    """The report's heading. It is published."""
    seed: Annotated[int | None, Whole(ge=0)] = None
    """Makes the run repeatable. The guarantee then holds only while the seed is secret."""
