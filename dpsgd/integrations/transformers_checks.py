"""The settings of Hugging Face's trainer that a private run cannot honour.

A check would pass in silence if transformers renamed what it looks for. Such names therefore stand in the
tables here, and ``tests/dpsgd/integrations/test_library_names.py`` finds each in the installed version.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers

_USE_FSDP2 = "use fsdp=True with fsdp_config={'version': 2}"
_DEEPSPEED = f"but DeepSpeed combines gradients before they are clipped; {_USE_FSDP2}"
_SPLIT = (
    f"but tensor, pipeline, context and sequence parallelism split each example among the ranks; {_USE_FSDP2}"
)
_SCALED = "whose loss scaler skips a step when one example overflows; use bf16"
_POISSON = "but batches are secret Poisson samples"


class Restriction(NamedTuple):
    """The only values of a setting that are honoured, and what is said of any other."""

    allowed: tuple[Any, ...]
    objection: str


class FormerSetting(NamedTuple):
    """A setting of older versions: the one that replaced it, and its own values that are honoured."""

    replaced_by: str
    allowed: tuple[Any, ...]


# By attribute of TrainingArguments.
RESTRICTED_SETTINGS = {
    "fp16": Restriction((False,), _SCALED),
    "deepspeed": Restriction((None,), _DEEPSPEED),
    "n_gpu": Restriction(
        (0, 1), "and DataParallel combines gradients unclipped; start a process for each with torchrun"
    ),
    "auto_find_batch_size": Restriction(
        (False,), "which would change the plan; leave it out, since a step splits its batch to fit in memory"
    ),
    "torch_compile": Restriction(
        (False,), "but compiled code would hide its calls from the clipping; leave it out"
    ),
    "train_sampling_strategy": Restriction(
        ("random",), f"{_POISSON}; for speed give the collator pad_to_multiple_of"
    ),
    "data_seed": Restriction((None,), f"{_POISSON}; for a repeatable run give the trainer seed="),
    "include_num_input_tokens_seen": Restriction(("no", False), "but that count is private; leave it out"),
    "debug": Restriction((None, "", []), "which would print private values; debug on public data"),
}

# An entry can go once pyproject.toml admits no version that has it.
FORMER_SETTINGS = {
    "group_by_length": FormerSetting(replaced_by="train_sampling_strategy", allowed=(False,)),  # Before 5.2.
}

# The sizes in accelerate's ParallelismConfig that must be 1. Its other two make hybrid sharding.
SPLITTING_SIZES = ("tp_size", "cp_size", "sp_size")

# How the names end of the optimizers that update during the backward pass.
FUSED_OPTIMIZER_SUFFIXES = ("lomo", "layerwise")

# The methods of the stock trainer that a private step replaces, and where a change to each belongs.
REPLACED_METHODS = {
    "training_step": "put the change in compute_loss, which is given one example",
    "get_train_dataloader": "put the change in train_dataset or data_collator",
    "_get_train_sampler": "choose rows with a Subset, or weight each example in compute_loss",
    "get_batch_samples": "put the change in data_collator or compute_loss",
}


def check_arguments(args: Any, accelerator: Any = None) -> None:
    """Raise ``ValueError`` for the first setting that cannot be honoured.

    Args:
        args: The ``TrainingArguments``.
        accelerator: The trainer's ``Accelerator``, once it has one.
    """
    for name, restriction in RESTRICTED_SETTINGS.items():
        _check_setting(args, name, restriction.allowed, restriction.objection)
    for name, former in FORMER_SETTINGS.items():
        _check_setting(args, name, former.allowed, RESTRICTED_SETTINGS[former.replaced_by].objection)
    if not args.max_grad_norm or args.max_grad_norm < 0:
        raise ValueError(
            f"max_grad_norm is {args.max_grad_norm!r}; it bounds each example, so make it positive"
        )
    optim = getattr(args.optim, "value", args.optim)
    if optim.endswith(FUSED_OPTIMIZER_SUFFIXES):
        raise ValueError(f"optim is {optim!r}, which updates before any noise is added; use 'adamw_torch'")
    _check_parallelism(getattr(args, "parallelism_config", None))
    plugin_arguments = getattr(args, "fsdp_plugin_args", None)
    if plugin_arguments is not None:
        _check_fsdp(plugin_arguments)
    if accelerator is not None:
        _check_accelerator(accelerator)


def check_overrides(trainer: Any, *known: type) -> None:
    """Raise ``TypeError`` if the user has overridden a method that a private step replaces.

    Args:
        trainer: Is searched, as are its class and all the bases of that.
        known: Our own trainer's class, and any others whose overrides are expected.
    """
    for holder in (trainer, *type(trainer).__mro__):
        if holder in (*known, transformers.Trainer):
            continue
        if _is_unknown_trl_trainer(holder, known):
            raise TypeError(
                f"TRL's {holder.__name__} logs figures of its batches, which are private; use SFTTrainer or "
                "DPOTrainer from dpsgd.integrations.trl"
            )
        for name, remedy in REPLACED_METHODS.items():
            if name in vars(holder):
                owner = getattr(holder, "__name__", "the trainer")
                raise TypeError(f"{owner} has its own {name}, which a private step replaces; {remedy}")


def _is_unknown_trl_trainer(holder: Any, known: tuple[type, ...]) -> bool:
    is_trls = isinstance(holder, type) and holder.__module__.startswith("trl.")
    return is_trls and not any(issubclass(cls, holder) for cls in known)


def _check_setting(args: Any, name: str, allowed: tuple[Any, ...], objection: str) -> None:
    if not hasattr(args, name):  # It belongs to another version of transformers.
        return
    value = getattr(args, name)
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}, {objection}")


def _check_accelerator(accelerator: Any) -> None:
    """Check the settings that accelerate also takes from its own configuration, and from the environment."""
    if accelerator.split_batches:
        raise ValueError("split_batches is True; give per_device_train_batch_size for one process instead")
    if accelerator.mixed_precision not in ("no", "bf16"):
        raise ValueError(f"accelerate's mixed_precision is {accelerator.mixed_precision!r}, {_SCALED}")
    distributed_type = accelerator.distributed_type.value
    if distributed_type == "FSDP":
        _check_fsdp(vars(accelerator.state.fsdp_plugin))
        _check_parallelism(getattr(accelerator.state, "parallelism_config", None))
    elif distributed_type != "NO" and not distributed_type.startswith("MULTI_"):
        objection = _DEEPSPEED if distributed_type == "DEEPSPEED" else _SPLIT
        raise ValueError(f"accelerate's distributed_type is {distributed_type}, {objection}")


def _check_parallelism(config: Any) -> None:
    for name in SPLITTING_SIZES:
        size = getattr(config, name, None)
        if size not in (None, 1):
            raise ValueError(f"parallelism_config's {name} is {size}, {_SPLIT}")


def _check_fsdp(plugin: Mapping[str, Any]) -> None:
    """Check the settings of accelerate's ``FullyShardedDataParallelPlugin``."""
    if plugin.get("fsdp_version") != 2:
        raise ValueError(f"fsdp is FSDP1, which combines gradients before they are clipped; {_USE_FSDP2}")
