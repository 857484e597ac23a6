"""The keys of ``hushgrad pate``, written as those in :mod:`hushgrad.config.schema` are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from hushgrad.config.schema import BUILT_IN, BudgetConfig, DataSourceConfig
from hushgrad.config.values import DEVICE, NAME, PATH, SWITCH, Number, Only, Whole, one_of

_FOR_BUILT_IN = Only(BUILT_IN)
_FOR_TABLES = Only(("tabular",))

_SHARE = Number(ge=0, le=1)
_NOISE = Number(ge=1e-3, le=1e9)


@dataclass(frozen=True, kw_only=True)
class PateDataConfig(DataSourceConfig):
    """The ``data`` section of ``hushgrad pate``, which also says where the public rows come from."""

    name: Annotated[str, one_of(*BUILT_IN, "tabular")]
    """A built-in data set, or `tabular` for your table."""
    public: Annotated[float, _SHARE]
    """The share of the test data that becomes the public pool."""
    public_path: Annotated[Path | None, PATH, _FOR_TABLES] = None
    """A file of public rows for the pool. It needs no labels."""


@dataclass(frozen=True, kw_only=True)
class PateFeaturesConfig:
    """The ``features`` section of ``hushgrad pate``."""

    name: Annotated[str, one_of("pixels", "scattering"), _FOR_BUILT_IN] = "pixels"
    """`pixels`, or `scattering` coefficients that are standardised in groups of three channels."""
    components: Annotated[int | None, Whole(ge=2, le=4096), _FOR_BUILT_IN] = None
    """The number of principal components, which are fitted on the public pool."""
    whitening: Annotated[float, _SHARE, _FOR_BUILT_IN] = 0.25
    """Divide each component by its standard deviation, to this power."""
    cache: Annotated[bool, SWITCH] = True
    """Keep scattering features on disk. The cache is then as private as the images."""


@dataclass(frozen=True, kw_only=True)
class LearnerConfig:
    """The keys that ``teachers`` and ``student`` both have: a model, and how it is fitted."""

    model: Annotated[str, one_of("kernel", "linear", "mlp", "cnn")]
    """`kernel` is kernel ridge regression, for at most 10,000 rows. `cnn` needs 28x28 pixels."""
    ridge: Annotated[float, Number(ge=1e-4, le=1e4)]
    """The ridge penalty of `kernel`."""
    hidden: Annotated[int, Whole(ge=1, le=65536)] = 32
    """The width of `mlp`, or the channels in the last layer of `cnn`."""
    steps: Annotated[int, Whole(ge=1, le=10**8)] = 300
    """The number of Adam steps for a network."""
    batch_size: Annotated[int, Whole(ge=1, le=65536)] = 32
    """A network's batch size."""
    learning_rate: Annotated[float, Number(gt=0, le=100)] = 0.01
    """A network's first learning rate. It falls linearly to 0."""
    shift: Annotated[int, Whole(ge=0, le=7), _FOR_BUILT_IN] = 0
    """A network's training images are moved at random by up to this many pixels."""
    device: Annotated[str, DEVICE] = "auto"
    """Another device for this network alone. With `auto`, it trains on `training.device`."""


@dataclass(frozen=True, kw_only=True)
class TeachersConfig(LearnerConfig):
    """The ``teachers`` section."""

    count: Annotated[int | None, Whole(ge=1, le=10**7)] = None
    """The number of teachers. If empty, it is 7 times the standard deviation of the noise."""
    jobs: Annotated[int | None, Whole(ge=1, le=1024)] = None
    """The number of processes for `kernel` teachers. If empty, there is one for each core."""
    stack: Annotated[int | None, Whole(ge=1, le=65536)] = None
    """The number of networks that train at once. If empty, it follows from their size."""


@dataclass(frozen=True, kw_only=True)
class StudentConfig(LearnerConfig):
    """The ``student`` section: which rows it asks about, and how it uses the others."""

    selection: Annotated[str, one_of("clusters", "random")] = "clusters"
    """Ask about the rows nearest to the pool's k-means centres, or about random ones."""
    semi_supervised: Annotated[str, one_of("spreading", "self-training", "auto", "none")] = "spreading"
    """How the student uses the public rows that got no label."""
    neighbours: Annotated[int, Whole(ge=1, le=1000)] = 10
    """The number of neighbours of each row, in the graph for label spreading."""
    graph: Annotated[str, one_of("features", "scattering"), _FOR_BUILT_IN] = "features"
    """The space in which clusters and neighbours are found."""


@dataclass(frozen=True, kw_only=True)
class AggregatorConfig:
    """The ``aggregator`` section: how the teachers' votes become noised answers."""

    name: Annotated[str, one_of("lnmax", "gnmax", "confident", "interactive")] = "gnmax"
    """The mechanism that turns the teachers' votes into a noised answer."""
    queries: Annotated[int | None, Whole(ge=1, le=10**9)] = None
    """The number of public rows to ask about. If empty, epsilon and the noise set it."""
    noise: Annotated[float | None, _NOISE] = None
    """The scale of the noise, in votes. If you set it, clear `aggregator.queries`."""
    answers: Annotated[int | None, Whole(ge=1, le=10**9)] = None
    """The most answers of `confident` or `interactive`. If empty, two thirds of the queries."""
    threshold: Annotated[float | None, _SHARE] = None
    """Their threshold, as a share of the teachers. If empty, 0.6 and 0.2."""
    threshold_noise: Annotated[float | None, _NOISE] = None
    """The noise of their threshold test, in votes. If empty, 3 times the noise."""
    confidence: Annotated[float | None, _SHARE] = None
    """Above this probability, `interactive` keeps the student's own answer. If empty, 0.9."""


@dataclass(frozen=True, kw_only=True)
class PatePrivacyConfig(BudgetConfig):
    """The ``privacy`` section of ``hushgrad pate``."""

    data_dependent: Annotated[bool, SWITCH] = False
    """Also publish a noised data-dependent epsilon, paid from the same budget."""


@dataclass(frozen=True, kw_only=True)
class PateTrainingConfig:
    """The ``training`` section of ``hushgrad pate``: what holds for both the teachers and the student."""

    device: Annotated[str, DEVICE] = "auto"
    """Where networks train. `auto` takes a CUDA device if there is one. A `kernel` is fitted on the CPU."""


@dataclass(frozen=True, kw_only=True)
class PateConfig:
    """The settings of ``hushgrad pate``, as ``load_pate_config`` returns them.

    Each section is an attribute, so the key ``teachers.count`` is ``config.teachers.count``.
    """

    data: PateDataConfig
    features: PateFeaturesConfig
    teachers: TeachersConfig
    aggregator: AggregatorConfig
    student: StudentConfig
    privacy: PatePrivacyConfig
    training: PateTrainingConfig = PateTrainingConfig()
    title: Annotated[str | None, NAME] = None
    """The report's heading. It is published."""
    seed: Annotated[int | None, Whole(ge=0)] = None
    """Makes the run repeatable. The guarantee then holds only while the seed is secret."""
