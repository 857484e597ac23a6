"""Hugging Face models: loading one, choosing what to train, and saving it for plain ``from_pretrained``."""

import importlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad.errors import UserError
from hushgrad.models import adapters
from hushgrad.release.reading import Release

LEARNING_RATES = {"head": 1e-2, "lora": 2e-3, "all": 3e-4}  # Adam's, for each value of ``model.tune``.

LOCAL_FOLDER = "a local folder"  # What a release says in place of a path.

_LARGEST_TRIAL_SAVE = 1 << 27  # Parameters. Of a larger model, only the configs are saved as a trial.
_FEATURE_NORM = 5.0  # At this length of the head's input, those rates move a logit by about 1 in ten steps.


def import_library(name: str = "transformers") -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(f"this needs {name}; run pip install 'hushgrad[transformers]'") from None


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Silence transformers, which reports at length that a new head is untrained."""
    logging = import_library().logging
    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


class Pretrained:
    """Where a model comes from: its name on the hub, or a folder.

    Only safetensors are read, and no code that comes with them is run.
    """

    def __init__(self, name: str | Path, release: Release | None = None, base: str | None = None) -> None:
        folder = Path(name).expanduser()
        self._release = release
        self._base = base
        self._is_folder = folder.is_dir()
        self._source = str(folder if self._is_folder else name)

    @classmethod
    def released(cls, release: Release, base: str | None = None) -> "Pretrained":
        """Return the model of an earlier run. ``base`` may name the model under a lone adapter."""
        return cls(release.folder, release, base)

    @classmethod
    def named(cls, name: str) -> "Pretrained":
        """Return the model that ``model.name`` names.

        Raises:
            UserError: If that is an earlier release, whose epsilon would go uncounted.
        """
        folder = Path(name).expanduser()
        if _is_release(folder) or _is_release(folder / "release"):
            raise UserError(
                f"model.name is {name}, an earlier release, whose epsilon may count too; use "
                f"model.warm_start={name}"
            )
        return cls(name)

    @property
    def public_name(self) -> str | None:
        """The name that a release may show. A local path is private, and a warm start keeps its name."""
        if self._release is not None:
            return self._release.about.get("model")
        return LOCAL_FOLDER if self._is_folder else self._source

    def adapter_so_far(self) -> dict[str, Tensor] | None:
        """Return how this model differs from the pretrained one, or None if no adapter can say that."""
        if self._release is None:
            return {}
        with self._release.reading():
            return adapters.read_adapter(self._release.folder)

    def fetch(self, load: Callable[[str], Any]) -> Any:
        """Call ``load`` with the model's name or folder, and turn any failure into a ``UserError``."""
        try:
            with _quiet_transformers():
                return load(self._source)
        except Exception as error:  # Of many types, from several libraries.
            reason = " ".join(str(error).split())[:300]
            if self._release is not None:
                raise UserError(f"{self._source} cannot be loaded ({reason}); copy it again") from None
            raise UserError(
                f"model.name is {self._source!r}, which cannot be loaded ({reason}); give the name or the "
                "folder of a Hugging Face model that suits this data and has safetensors weights"
            ) from None

    def tokenizer(self) -> Any:
        """Load the model's tokenizer."""
        auto = import_library().AutoTokenizer
        tokenizer = self.fetch(lambda source: auto.from_pretrained(source, trust_remote_code=False))
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # What transformers makes of missing files.
            raise UserError(
                f"model.name is {self._source!r}, which has no tokenizer; save one beside the model"
            )
        return tokenizer

    def model(self, auto_class: str, classes: Sequence[str] | None = None, *, mapped: bool = False) -> Any:
        """Load the model in evaluation mode, which keeps BatchNorm's statistics and turns dropout off.

        Args:
            auto_class: The class of transformers that loads it, such as "AutoModelForCausalLM".
            classes: The names of a classifier's outputs. A head of another size is replaced.
            mapped: Whether to keep the files' own dtype, so that the weights stay on the disk until used.
                The caller must then widen them, and call ``adapters.merge_deferred``.

        Raises:
            UserError: If it cannot be loaded, or if weights other than a new head's are missing.
        """
        if self._release is not None and has_only_adapter(self._release):
            return self._base_with_adapter(self._release, auto_class, mapped=mapped)
        dtype = "auto" if mapped else torch.float32
        options: dict[str, Any] = dict(use_safetensors=True, trust_remote_code=False, dtype=dtype)
        if classes is not None:
            options |= dict(
                id2label=dict(enumerate(classes)),
                label2id={name: index for index, name in enumerate(classes)},
                problem_type="single_label_classification",
                ignore_mismatched_sizes=True,
            )
        auto = getattr(import_library(), auto_class)
        head_may_be_new = auto_class.endswith("Classification") and self._release is None

        def load(source: str) -> Any:
            model, loading_info = auto.from_pretrained(source, output_loading_info=True, **options)
            _refuse_missing_weights(model, loading_info, head_may_be_new=head_may_be_new)
            if self._release is not None and auto_class.endswith("Classification"):
                _refuse_other_classes(model, self._release)
            _mend_generation_config(model)
            return model.eval()

        return self.fetch(load)

    def _base_with_adapter(self, release: Release, auto_class: str, *, mapped: bool) -> Any:
        base = self._base or str(self.public_name)
        if self.public_name == LOCAL_FOLDER and not Path(base).expanduser().is_dir():
            raise UserError(
                f"{release.folder} has only an adapter, for a model that was in a local folder; give that "
                "folder as model.name"
            )
        classes = release.classes() if auto_class.endswith("Classification") else None
        model = Pretrained(base).model(auto_class, classes, mapped=mapped)
        adapter = self.adapter_so_far() or {}
        try:
            adapters.apply_adapter(model, adapter, deferred=mapped)
        except (AttributeError, KeyError, RuntimeError):
            raise UserError(
                f"the adapter in {release.folder} does not fit {base}; set model.name to the model that it "
                "was trained on"
            ) from None
        if model.can_generate():
            model.generation_config = self.fetch(import_library().GenerationConfig.from_pretrained)
        return model


def has_only_adapter(release: Release) -> bool:
    """Say whether a release was made with ``model.merge=false``."""
    return (release.folder / adapters.FOLDER).is_dir() and not (release.folder / "config.json").exists()


def _mend_generation_config(model: Any) -> None:
    """transformers loads settings that it refuses to save, such as a temperature without ``do_sample``."""
    if not model.can_generate() or _can_be_saved(model.generation_config):
        return
    shipped = model.generation_config
    shipped.do_sample = True
    if not _can_be_saved(shipped):
        token_ids = {key: value for key, value in shipped.to_diff_dict().items() if key.endswith("_token_id")}
        model.generation_config = import_library().GenerationConfig(**token_ids)


def _can_be_saved(generation_config: Any) -> bool:
    try:
        generation_config.validate(strict=True)
    except ValueError:
        return False
    return True


def try_saving(model: Any, folder: Path) -> None:
    """Save an untrained model, so that whatever would stop its release is raised before training."""
    with _quiet_transformers():
        if model.num_parameters() <= _LARGEST_TRIAL_SAVE:
            model.save_pretrained(folder)
            return
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


def _is_release(folder: Path) -> bool:
    return (folder / "model.json").is_file() and (folder / "report.json").is_file()


def _refuse_missing_weights(model: Any, loading_info: dict[str, Any], *, head_may_be_new: bool) -> None:
    """Refuse weights that transformers has filled in at random, which suits only a new head."""
    body = set(model.base_model.modules()) - {last_linear(model)}
    mismatched = [name for name, *_shapes in loading_info["mismatched_keys"]]
    for name in {*loading_info["missing_keys"], *mismatched}:
        module_name, _, _ = name.rpartition(".")
        in_head = "pooler" in name or model.get_submodule(module_name) not in body
        if not (in_head and head_may_be_new):
            raise ValueError(f"its weights lack {name}")


def _refuse_other_classes(model: Any, release: Release) -> None:
    if "classes" in release.about and len(release.classes()) != model.config.num_labels:
        raise ValueError("model.json has other classes than its weights")


def last_linear(model: nn.Module) -> nn.Linear | None:
    """Return the last linear layer that the model registers, which in a classifier gives the logits."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return layers[-1] if layers else None


@torch.no_grad()
def centre_head(model: nn.Module, run_made_up: Callable[[], object]) -> Callable[[], None]:
    """Standardise the last layer's input, without changing the model's logits.

    An encoder's features are mostly the same for every text. Clipping would spend the bound on that part, and
    a short run would end with one class for every row.

    Privacy:
        The statistics come from made-up inputs alone.

    Args:
        model: A classifier, which is changed in place if its last layer has a bias and takes rows.
        run_made_up: Runs the model on made-up inputs.

    Returns:
        A function that folds the standardisation back into the layer's weights, to call before saving.
    """
    head = last_linear(model)
    if head is None or head.bias is None:
        return _do_nothing
    head_inputs: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
        run_made_up()
    if not head_inputs or any(batch.dim() != 2 for batch in head_inputs):
        return _do_nothing

    features = torch.cat(head_inputs)
    centre = features.mean(0)
    spread = float((features - centre).norm(dim=1).mean())
    gain = _FEATURE_NORM / max(spread, 1e-2 * float(centre.norm()), 1e-6)
    head.bias.add_(head.weight @ centre)
    head.weight.div_(gain)
    head.register_buffer("centre", centre, persistent=False)
    hook = head.register_forward_pre_hook(lambda layer, inputs: (inputs[0] - layer.centre) * gain)

    @torch.no_grad()
    def fold() -> None:
        hook.remove()
        head.weight.mul_(gain)
        head.bias.sub_(head.weight @ centre.to(head.weight))

    return fold


def _do_nothing() -> None:
    pass


def suggest_max_grad_norm(model: nn.Module, logits: Tensor) -> float:
    """Return a clipping bound for a classifier, from its ``logits`` on one made-up input.

    Under a bound far below the gradients, right and wrong answers pull equally hard, and nothing stops the
    model from giving every row the commonest class. This one spares a row that is more right than wrong.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    norms = []

    def measure_and_drop(parameter: Tensor) -> None:  # A large model's whole gradient may not fit.
        assert parameter.grad is not None
        norms.append(float(parameter.grad.float().norm()))
        parameter.grad = None

    with ExitStack() as hooks:
        for parameter in trained:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(measure_and_drop))
        torch.autograd.backward(logits[0, 0] - logits[0, 1], inputs=trained)
    total_norm = math.hypot(*norms)
    if not math.isfinite(total_norm):
        return 1.0
    bound = max(total_norm / 2, 1)
    return float(f"{bound:.2g}")


def make_trainable(
    model: Any, tune: str, *, source: Pretrained, rank: int, new_head: bool, merge: bool = True
) -> Callable[[Path], None]:
    """Choose the parameters that are trained, in place.

    Args:
        model: A model of transformers.
        tune: The config's ``model.tune``: "head", "lora" or "all".
        source: Where it came from.
        rank: LoRA's rank.
        new_head: Whether the model has a new head, which is then always trained in full.
        merge: Whether LoRA is saved as part of the whole weights, as well as in an adapter.

    Returns:
        A function that saves the model to a folder.
    """
    body = set(model.base_model.modules())
    head_parameters = []
    saved_whole = []  # An adapter holds these modules in full. A checkpoint may have no pooler.
    if new_head:
        body.discard(last_linear(model))
        for name, module in model.named_modules():
            own_parameters = list(module.parameters(recurse=False))
            if module not in body:
                head_parameters.extend(own_parameters)
            if own_parameters and (module not in body or "pooler" in name):
                saved_whole.append(name)

    lora_model = None
    if tune == "lora":
        lora_model = _add_lora(model, body, rank)
    else:
        model.requires_grad_(tune == "all")
    for parameter in head_parameters:
        parameter.requires_grad_()

    earlier_adapter = source.adapter_so_far()

    def save(folder: Path) -> None:
        if lora_model is not None:
            factors = adapters.lora_factors(model, earlier_adapter or {})
            with warnings.catch_warnings():  # Flan-T5's embeddings never were tied, whatever its config says.
                warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
                lora_model.merge_and_unload()
            if earlier_adapter is not None:
                base = None if source.public_name == LOCAL_FOLDER else source.public_name
                adapters.write_adapter(model, factors, saved_whole, base, folder)
        model.config._name_or_path = ""  # It may be a local path.
        with _quiet_transformers():
            if merge:
                model.save_pretrained(folder)
            elif model.can_generate():
                model.generation_config.save_pretrained(folder)

    return save


def _add_lora(model: Any, body: set[nn.Module], rank: int) -> Any:
    """Freeze the model and adapt each linear layer of its ``body``, in place. Return peft's wrapper."""
    peft = import_library("peft")
    conv1d = import_library().pytorch_utils.Conv1D  # GPT-2's linear layer, whose weight is transposed.
    owners = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    # A Mamba block reads these layers' weights without calling them, so their adapters would learn noise.
    mixers = [module for module in body if hasattr(module, "A_log") and hasattr(module, "D")]
    bypassed = {getattr(mixer, name, None) for mixer in mixers for name in ("dt_proj", "out_proj")}
    targets = {
        name: module
        for name, module in model.named_modules()
        if module in body
        and module not in bypassed
        and isinstance(module, nn.Linear | conv1d)
        # Merging into a tied weight would change its other use too. T5 counts its output layer as body.
        and owners[module.weight] == 1
        and not (model.can_generate() and module is model.get_output_embeddings())
    }
    if not targets:
        raise UserError("model.tune is lora, but this model has no linear layers to adapt; use head or all")
    transposed = any(isinstance(module, conv1d) for module in targets.values())
    settings = peft.LoraConfig(
        r=rank, lora_alpha=adapters.SCALE * rank, target_modules=list(targets), fan_in_fan_out=transposed
    )
    try:
        lora_model = peft.LoraModel(model, settings, "default")
    except ValueError as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"model.tune is lora, but peft cannot adapt this model ({reason}); use all") from None
    model.eval()  # The new layers start in training mode.
    return lora_model
