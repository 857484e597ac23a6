"""A release's LoRA adapter, in the files that peft loads.

The files are read here and not by peft, since a release may come from anyone and peft's config can name code.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

FOLDER = "adapter"  # At the top of a release, transformers would load it in place of the merged weights.
SCALE = 2  # LoRA's alpha over its rank.

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_DOWN = ".lora_A.weight"
_UP = ".lora_B.weight"


class _LowRankChange(NamedTuple):
    """What an adapter adds to one linear layer."""

    down: Tensor
    up: Tensor

    def require_fit(self, layer: Any) -> None:
        shape = (self.up.to("meta") @ self.down.to("meta")).shape
        if shape != (layer.weight if isinstance(layer, nn.Linear) else layer.weight.T).shape:
            raise RuntimeError("the layer has another shape")

    def merge_into(self, layer: Any) -> None:
        """Not in place, since a page that is written to stays in memory as long as its file is mapped."""
        weight = layer.weight.data
        change = SCALE * self.up.to(weight.device) @ self.down.to(weight.device)
        layer.weight.data = weight + (change if isinstance(layer, nn.Linear) else change.T)

    def add_to_output(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        change = SCALE * F.linear(F.linear(inputs[0].float(), self.down), self.up)
        return (output + change).to(output.dtype)


_DEFERRED: WeakKeyDictionary[nn.Module, tuple[RemovableHandle, _LowRankChange | None]] = WeakKeyDictionary()


def read_adapter(release_folder: Path) -> dict[str, Tensor] | None:
    """Return the adapter's tensors by their names in the model, or None if the release has no adapter."""
    path = release_folder / FOLDER / _WEIGHTS
    if not path.is_file():
        return None
    return {name.removeprefix(_PREFIX): value for name, value in safetensors.torch.load_file(path).items()}


@torch.no_grad()
def apply_adapter(model: nn.Module, adapter: Mapping[str, Tensor], *, deferred: bool = False) -> None:
    """Merge an adapter into the weights of the model that it was trained on.

    Args:
        model: That model.
        adapter: What :func:`read_adapter` gave.
        deferred: Whether to leave the large weights in their files until :func:`merge_deferred`. Until then,
            hooks give the model the outputs that it will have.

    Raises:
        AttributeError, KeyError, RuntimeError: If the adapter does not fit the model.
    """
    for name, value in adapter.items():
        if name.endswith(_DOWN):
            layer_name = name.removesuffix(_DOWN)
            layer = model.get_submodule(layer_name)
            change = _LowRankChange(value, adapter[layer_name + _UP])
            change.require_fit(layer)
            if deferred:
                _DEFERRED[layer] = layer.register_forward_hook(change.add_to_output), change
            else:
                change.merge_into(layer)
        elif not name.endswith(_UP):
            parameter = model.get_parameter(name)
            parameter.data = parameter.data.float().copy_(value)
            layer = model.get_submodule(name.rpartition(".")[0])
            if deferred and layer not in _DEFERRED:  # The layers before it may still be in 16 bits.
                _DEFERRED[layer] = layer.register_forward_pre_hook(_widen_input), None


def merge_deferred(module: nn.Module) -> None:
    """Finish what :func:`apply_adapter` has deferred in a part of a model, which must now be in float32."""
    for layer in module.modules():
        if layer in _DEFERRED:
            hook, change = _DEFERRED.pop(layer)
            hook.remove()
            if change is not None:
                change.merge_into(layer)


def _widen_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.float() if x.is_floating_point() else x for x in inputs)


def lora_factors(model: nn.Module, earlier: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the two factors of each adapted layer, joined to those of a warm start's adapter.

    The sum of two low-rank changes is one whose rank is the sum, so the result suits the pretrained model.
    """
    factors = {}
    for name, layer in _lora_layers(model):
        for suffix, own, rank_dim in ((_DOWN, layer.lora_A, 0), (_UP, layer.lora_B, 1)):
            parts = [own["default"].weight.detach().cpu()]
            if name + suffix in earlier:
                parts.insert(0, earlier[name + suffix])
            factors[name + suffix] = torch.cat(parts, rank_dim)
    return factors


def write_adapter(
    model: nn.Module, factors: Mapping[str, Tensor], whole: list[str], base: str | None, release_folder: Path
) -> None:
    """Write an adapter.

    Args:
        model: The trained model, with the adapter merged in.
        factors: What :func:`lora_factors` gave before the merge.
        whole: The modules to store in full, since the pretrained model may not have their weights.
        base: The pretrained model's name, if it is public.
        release_folder: Where the adapter's own folder goes.
    """
    tensors = {name: value for name, value in factors.items() if name.rsplit(".", 2)[0] not in whole}
    ranks = {name.removesuffix(_DOWN): len(value) for name, value in tensors.items() if name.endswith(_DOWN)}
    for module_name in whole:
        for name, parameter in model.get_submodule(module_name).named_parameters(module_name):
            tensors[name] = parameter.detach().to("cpu", copy=True).contiguous()
    rank = max(ranks.values())
    settings = {
        "peft_type": "LORA",
        "task_type": _task_type(model),
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": SCALE * rank,
        "target_modules": list(ranks),
        "fan_in_fan_out": not all(isinstance(model.get_submodule(name), nn.Linear) for name in ranks),
        "modules_to_save": whole or None,
        "inference_mode": True,
    }
    folder = release_folder / FOLDER
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=1) + "\n", "utf-8")
    named = {_PREFIX + name: value for name, value in tensors.items()}
    (folder / _WEIGHTS).write_bytes(safetensors.torch.save(named, metadata={"format": "pt"}))


def _task_type(model: Any) -> str | None:
    """A classifier gets none, since peft would then look for heads of its own choosing."""
    if not model.can_generate():
        return None
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """Within this block, a model that is being tuned with LoRA is the model that it started as."""
    layers = [layer for _, layer in _lora_layers(model)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


@contextmanager
def adapter_kept(model: nn.Module) -> Iterator[None]:
    """Undo any merge within this block, so that the adapter can still be turned off after it."""
    layers = list(_lora_layers(model))
    yield
    for name, layer in layers:
        model.set_submodule(name, layer)
        if layer.merged:
            layer.unmerge()


def _lora_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, module) for name, module in model.named_modules() if hasattr(module, "lora_A"))
