"""The names that the integrations look for in transformers, accelerate and Lightning are still there.

A refusal that looks for a name passes in silence once the library renames it, and a hook or a shadowed method
under an old name is never called. So the names are read from our own tables and source, and found here in the
installed libraries.
"""

import ast
import importlib
import inspect
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from transformers.trainer_utils import TrainOutput
from transformers.training_args import OptimizerNames

import dpsgd.integrations.lightning
import dpsgd.integrations.transformers
from dpsgd.integrations import lightning_checks, lightning_logging, transformers_checks
from dpsgd.integrations.lightning import PrivacyCallback

SOURCES = Path(dpsgd.integrations.__file__).parent
QUIET = dict(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)


def syntax_nodes(pattern):
    for path in SOURCES.glob(pattern):
        yield from ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def is_attribute_of(owner, node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == owner


def is_private(name):
    return name.isidentifier() and name.startswith("_") and not name.startswith("__")


def our_own_names(pattern):
    """Return the functions and classes that these files define, and what they set on ``self``."""
    names = set()
    for node in syntax_nodes(pattern):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif is_attribute_of("self", node) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return names


def private_names_of_others(pattern):
    """Return the private names that these files use, as attributes or as text, and do not define."""
    used = set()
    overridden = set()
    for node in syntax_nodes(pattern):
        if isinstance(node, ast.Attribute):
            used.add(node.attr)
            if is_attribute_of("super()", node):
                overridden.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
    foreign = (used - our_own_names(pattern)) | overridden
    return {name for name in foreign if is_private(name) and name != "_"}


def missing(names, *owners):
    """Return the names that none of the owners has."""
    return {name for name in names if not any(hasattr(owner, name) for owner in owners)}


def hooks_of(module, base):
    """Return the ``on_...`` methods of every subclass of ``base`` that ``module`` defines."""
    hooks = set()
    for _, cls in inspect.getmembers(module, inspect.isclass):
        if issubclass(cls, base) and cls.__module__ == module.__name__:
            hooks.update(name for name in vars(cls) if name.startswith("on_"))
    assert hooks
    return hooks


# transformers and accelerate.


@pytest.fixture
def arguments(tmp_path):
    return transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])


@pytest.mark.parametrize("name", transformers_checks.RESTRICTED_SETTINGS)
def test_a_restricted_setting_exists_under_its_name_or_a_former_one(name, arguments):
    spellings = [name]
    for former_name, former in transformers_checks.FORMER_SETTINGS.items():
        if former.replaced_by == name:
            spellings.append(former_name)
    assert any(hasattr(arguments, spelling) for spelling in spellings)


@pytest.mark.parametrize("name", transformers_checks.FORMER_SETTINGS)
def test_a_former_setting_is_refused_as_its_replacement_is(name):
    former = transformers_checks.FORMER_SETTINGS[name]
    old_arguments = SimpleNamespace(max_grad_norm=1.0, optim="adamw_torch")
    setattr(old_arguments, name, former.allowed[0])
    transformers_checks.check_arguments(old_arguments)

    setattr(old_arguments, name, True)
    with pytest.raises(ValueError, match=f"{name} is True") as refusal:
        transformers_checks.check_arguments(old_arguments)
    assert transformers_checks.RESTRICTED_SETTINGS[former.replaced_by].objection in str(refusal.value)


@pytest.mark.parametrize("suffix", transformers_checks.FUSED_OPTIMIZER_SUFFIXES)
def test_some_optimizer_has_each_refused_suffix(suffix):
    assert any(optimizer.value.endswith(suffix) for optimizer in OptimizerNames)


def test_the_stock_trainer_has_each_method_that_is_replaced():
    assert not missing(transformers_checks.REPLACED_METHODS, transformers.Trainer)


def test_transformers_has_each_private_name_that_is_used():
    names = private_names_of_others("transformers*.py")
    assert {"_prepare_inputs", "_save_checkpoint", "_get_train_sampler"} <= names
    assert not missing(names, transformers.Trainer, TrainOutput)


def test_transformers_has_each_hook_that_is_implemented():
    hooks = hooks_of(dpsgd.integrations.transformers, transformers.TrainerCallback)
    assert not missing(hooks, transformers.TrainerCallback)


def test_accelerate_has_each_attribute_that_is_checked():
    names = set()
    for node in syntax_nodes("transformers_checks.py"):
        if is_attribute_of("accelerator", node):
            names.add(node.attr)
    assert names
    assert not missing(names - {"state"}, Accelerator)  # That one is set on each instance.


def test_accelerate_still_has_the_sizes_that_split_an_example():
    accelerate = pytest.importorskip("accelerate", minversion="1.12")  # Earlier ones have fewer, or none.
    assert not missing(transformers_checks.SPLITTING_SIZES, accelerate.ParallelismConfig)


@pytest.mark.parametrize(
    ("name", "words"), [("DEEPSPEED", "DeepSpeed"), ("FSDP", "FSDP1"), ("MEGATRON_LM", "tensor, pipeline")]
)
def test_each_other_way_in_which_accelerate_shards_is_refused(name, words, arguments):
    state = SimpleNamespace(
        fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1, sync_module_states=False)
    )
    accelerator = SimpleNamespace(split_batches=False, mixed_precision="no", state=state)
    accelerator.distributed_type = DistributedType.MULTI_GPU
    transformers_checks.check_arguments(arguments, accelerator)

    accelerator.distributed_type = DistributedType[name]
    with pytest.raises(ValueError, match=f"{words}.*fsdp=True"):
        transformers_checks.check_arguments(arguments, accelerator)


# Lightning.


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return importlib.import_module(request.param)


def linear_module(pl):
    class Linear(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch):
            return self.layer(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Linear()


def test_lightning_has_each_class_that_is_looked_for(pl):
    assert not missing(lightning_checks.SUPPORTED_STRATEGIES, pl.strategies)
    assert not missing(lightning_checks.REFUSED_CALLBACKS, pl.callbacks)
    averaging = getattr(pl.callbacks, lightning_checks.AVERAGING_CALLBACK)
    assert hasattr(averaging, "pl_module_contains_batch_norm")


def test_lightning_has_each_private_name_that_is_used(pl):
    names = private_names_of_others("lightning*.py")
    assert {"_data_source", "_call_batch_hook", lightning_checks.COMMUNICATION_HOOK} <= names
    trainer = pl.Trainer(**QUIET)
    owners = [trainer, trainer.fit_loop, linear_module(pl), pl.strategies.DDPStrategy()]
    assert not missing(names, *owners, pl.strategies.launchers)
    assert hasattr(trainer.fit_loop.epoch_loop.val_loop, "_combined_loader")


def test_lightning_has_each_public_method_that_is_shadowed(pl):
    trainer = pl.Trainer(**QUIET)
    assert not missing(["dataloader"], trainer.fit_loop._data_source)
    assert not missing(["training_step", "save_checkpoint"], trainer.strategy)
    assert not missing(["log", "log_dict"], pl.LightningModule)
    assert not missing([*lightning_logging.METRIC_METHODS, "update_called"], torchmetrics.Metric)


def test_lightning_has_each_hook_that_is_implemented_or_warned_of(pl):
    assert not missing(hooks_of(dpsgd.integrations.lightning, pl.Callback), pl.Callback)
    assert not missing(lightning_checks.BATCH_HOOKS, pl.Callback)
    assert not missing([*lightning_checks.BATCH_HOOKS, "backward"], pl.LightningModule)


def test_lightning_hands_its_iterator_to_the_parameter_that_is_refused(pl):
    assert f'"{lightning_checks.ITERATOR_PARAMETER}"' in inspect.getsource(pl.loops.utilities)


def test_a_loss_scaler_is_refused(pl):
    scaler = torch.amp.GradScaler("cpu")
    trainer = pl.Trainer(plugins=pl.plugins.MixedPrecision("16-mixed", "cpu", scaler), **QUIET)
    with pytest.raises(ValueError, match="loss scaler"):
        lightning_checks.check_fit(trainer, linear_module(pl), shared_ledger=False)


def test_a_strategy_that_spawns_is_refused(pl):
    trainer = pl.Trainer(strategy="ddp_spawn", devices=2, **QUIET)
    with pytest.raises(ValueError, match="spawns its processes"):
        lightning_checks.check_fit(trainer, linear_module(pl), shared_ledger=False)


def test_a_communication_hook_is_refused(pl):
    """Lightning calls ``setup`` once the ranks have met, so calling it directly needs no second process."""
    privacy = PrivacyCallback(max_grad_norm=1.0, epsilon=3.0, delta=1e-5)
    plain = pl.Trainer(strategy=pl.strategies.DDPStrategy(), devices=2, **QUIET)
    privacy.setup(plain, linear_module(pl), "fit")

    strategy = pl.strategies.DDPStrategy(ddp_comm_hook=fp16_compress_hook)
    hooked = pl.Trainer(strategy=strategy, devices=2, **QUIET)
    with pytest.raises(ValueError, match="communication hook"):
        privacy.setup(hooked, linear_module(pl), "fit")
    assert not privacy.ledger.charges
