"""The settings of Hugging Face's trainer that a private run cannot honour."""

from typing import Any

import transformers

_SHARDED = "which shards the model and its gradients; use torchrun alone, with peft if it does not fit"
_SCALED = "whose loss scaler skips a step when one example overflows; use bf16"
_POISSON = "but batches are secret Poisson samples"

# Each setting's only values that are honoured, and why the others are not.
_ALLOWED: dict[str, tuple[tuple[Any, ...], str]] = {
    "fp16": ((False,), _SCALED),
    "deepspeed": ((None,), _SHARDED),
    "fsdp": ((None, False, "", []), _SHARDED),
    "parallelism_config": ((None,), _SHARDED),
    "n_gpu": (
        (0, 1),
        "and DataParallel combines gradients unclipped; start a process for each with torchrun",
    ),
    "auto_find_batch_size": (
        (False,),
        "which would change the plan; leave it out, since a step splits its batch to fit in memory",
    ),
    "torch_compile": ((False,), "but compiled code would hide its calls from the clipping; leave it out"),
    "train_sampling_strategy": (("random",), f"{_POISSON}; for speed give the collator pad_to_multiple_of"),
    "group_by_length": ((False,), f"{_POISSON}; for speed give the collator pad_to_multiple_of"),
    "data_seed": ((None,), f"{_POISSON}; for a repeatable run give the trainer seed="),
    "include_num_input_tokens_seen": (("no", False), "but that count is private; leave it out"),
    "debug": ((None, "", []), "which would print private values; debug on public data"),
}
_REPLACED = {
    "training_step": "put the change in compute_loss, which is given one example",
    "get_train_dataloader": "put the change in train_dataset or data_collator",
    "_get_train_sampler": "choose rows with a Subset, or weight each example in compute_loss",
    "get_batch_samples": "put the change in data_collator or compute_loss",
}


def check_arguments(args: Any, accelerator: Any = None) -> None:
    for name, (allowed, problem) in _ALLOWED.items():
        if (value := getattr(args, name, allowed[0])) not in allowed:
            raise ValueError(f"{name} is {value!r}, {problem}")
    if not args.max_grad_norm or args.max_grad_norm < 0:
        raise ValueError(
            f"max_grad_norm is {args.max_grad_norm!r}; it bounds each example, so make it positive"
        )
    optim = getattr(args.optim, "value", args.optim)
    if optim.endswith(("lomo", "layerwise")):
        raise ValueError(f"optim is {optim!r}, which updates before any noise is added; use 'adamw_torch'")
    if accelerator is None:
        return
    # accelerate also takes these from its own configuration, and from the environment.
    if accelerator.split_batches:
        raise ValueError("split_batches is True; give per_device_train_batch_size for one process instead")
    if accelerator.mixed_precision not in ("no", "bf16"):
        raise ValueError(f"accelerate's mixed_precision is {accelerator.mixed_precision!r}, {_SCALED}")
    if (kind := accelerator.distributed_type.value) != "NO" and not kind.startswith("MULTI_"):
        raise ValueError(f"accelerate's distributed_type is {kind}, {_SHARDED}")


def check_overrides(trainer: Any, private: type) -> None:
    for holder in (trainer, *type(trainer).__mro__):
        for name, remedy in _REPLACED.items():
            if name in vars(holder) and holder not in (private, transformers.Trainer):
                owner = getattr(holder, "__name__", "the trainer")
                raise TypeError(f"{owner} has its own {name}, which a private step replaces; {remedy}")
