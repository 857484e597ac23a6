"""Every private name of torch's that the toolkit relies on.

torch may change any of these in any release, so they are spelt here and nowhere else, and
``tests/dpsgd/test_torch_internals.py`` checks what is assumed of each.

Functions are bound at import. The clipping engine answers an error in a pass by falling back to its loop over
examples, so a name that was looked up during a pass and had gone would only make every model slow. The names
that exist only in CUDA or MPS builds are the exception, and are looked up when they are called.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch import pyfunctorch, vmap
from torch.nn.modules import batchnorm, instancenorm, loss
from torch.nn.utils import parametrizations
from torch.nn.utils.prune import BasePruningMethod
from torch.utils import _pytree, checkpoint

# Operations on lists of tensors, in one kernel launch for the whole list.

foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm

# The names by which a ``TorchFunctionMode`` sees ``F.grouped_mm``, and sequences packed and padded.

GROUPED_MM = torch._grouped_mm
PACK_SEQUENCES = torch._pack_padded_sequence
PAD_SEQUENCES = torch._pad_packed_sequence

# Nested containers.

tree_leaves = _pytree.tree_leaves
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten

# The parts of torch.vmap.

load_vmap_decompositions: Callable[[], None] = vmap.lazy_load_decompositions  # type: ignore[attr-defined]
set_vmap_fallback_warning: Callable[[bool], None] = _functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
# ``with vmap_level(batch_size, randomness) as level`` enters a vmap, and ``with outside_vmap()`` suspends it.
vmap_level = vmap.vmap_increment_nesting
outside_vmap = pyfunctorch.temporarily_pop_interpreter_stack
# The level of the innermost torch.func transform, or None outside them all.
current_transform_level = _functorch.maybe_current_level
# ``add_batch_dim(x, dim, level)`` hides a dimension as that of the examples.
add_batch_dim = _functorch._add_batch_dim
# ``remove_batch_dim(x, level, batch_size, dim)`` shows it again, and expands a tensor that has none.
remove_batch_dim = _functorch._remove_batch_dim
is_batched = _functorch.is_batchedtensor

_is_wrapped = _functorch.is_functorch_wrapped_tensor
_unwrap_once = _functorch.get_unwrapped


def unwrap(tensor: Tensor) -> Tensor:
    """Return the ordinary tensor behind one of vmap's, or ``tensor`` itself if it is ordinary."""
    while _is_wrapped(tensor):
        tensor = _unwrap_once(tensor)
    return tensor


# Intercepting torch's calls.

# As a subclass's ``__torch_function__``, this makes operations on it return plain tensors.
disabled_torch_function: Any = torch._C._disabled_torch_function_impl

_DisableTorchFunction = torch._C.DisableTorchFunction
_DisableFuncTorch = torch._C._DisableFuncTorch


@contextmanager
def without_interception() -> Iterator[None]:
    """Hide the block's torch calls from every ``TorchFunctionMode``, and from vmap."""
    with _DisableTorchFunction(), _DisableFuncTorch():
        yield


def compiler_is_loaded() -> bool:
    """Return whether ``torch.compile`` may have been used. Asking torch would import it, which is slow."""
    return "torch._dynamo" in sys.modules


@contextmanager
def as_if_compiling() -> Iterator[None]:
    """Have ``torch.compiler.is_compiling()`` be true within the block."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def written_by(node: Any) -> Iterator[Tensor]:
    """Yield the fake tensors that a node of a traced graph writes to."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return
    arguments = node.target._schema.arguments
    given = dict(zip((argument.name for argument in arguments), node.args, strict=False)) | node.kwargs
    for argument in arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from (source.meta["val"] for source in tree_leaves(given.get(argument.name, ())))


def draws_at_random(node: Any) -> bool:
    """Return whether a node of a traced graph draws from a generator. Attention without dropout does not."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    for position, argument in enumerate(node.target._schema.arguments):
        if argument.name == "dropout_p":
            return bool(node.args[position] if position < len(node.args) else node.kwargs.get("dropout_p"))
    return True


def is_compiler_error(error: BaseException) -> bool:
    """Return whether ``error`` came from compiling a function, and not from running it."""
    return compiler_is_loaded() and isinstance(error, torch._dynamo.exc.TorchDynamoException)


# Attributes of tensors.

_TENSOR_ATTRIBUTES = vars(torch._C.TensorBase)

# What a ``TorchFunctionMode`` is handed for ``x.data`` and for ``x.data = y``.
GET_DATA = _TENSOR_ATTRIBUTES["data"].__get__
SET_DATA = _TENSOR_ATTRIBUTES["data"].__set__

# A counter that goes up with each in-place write to a tensor, or to any view of it.
tensor_version: Callable[[Tensor], int] = _TENSOR_ATTRIBUTES["_version"].__get__
# The tensor that a view was taken of, or None for a tensor that is not a view.
view_base: Callable[[Tensor], Tensor | None] = _TENSOR_ATTRIBUTES["_base"].__get__

_GetHooks = Callable[[Tensor], dict[int, Any] | None]
# The live tables behind ``register_hook`` and ``register_post_accumulate_grad_hook``, or None before any.
gradient_hooks: _GetHooks = _TENSOR_ATTRIBUTES["_backward_hooks"].__get__
post_accumulate_grad_hooks: _GetHooks = _TENSOR_ATTRIBUTES["_post_accumulate_grad_hooks"].__get__


DROPPED = object()


def saved_values(node: Any) -> Iterator[Any]:
    """Yield what a node of an autograd graph has saved for the backward pass: tensors, sizes and so on.

    For what a checkpoint has dropped it yields :data:`DROPPED`, since reading that would run the block again.
    """
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            raw = _as_tuple(getattr(node, f"_raw_{name.removeprefix('_')}", ()))
            hooks = {getattr(saved, "unpack_hook", None) for saved in raw} - {None}
            if hooks - {call_packed}:
                yield DROPPED
            elif not hooks:
                yield from _as_tuple(getattr(node, name))


def saved_tensors(node: Any) -> Iterator[Any]:
    """Yield the node's saved tensors that have no hooks. Each has ``data`` and ``register_hooks``."""
    node_type: type = type(node)
    for name in _raw_saved_names(node_type):
        for saved in _as_tuple(getattr(node, name)):
            if saved is not None and saved.unpack_hook is None:
                yield saved


@cache
def _raw_saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def call_packed(fetch: Callable[[], Tensor]) -> Tensor:
    """Unpack a weight that was saved as the function that fetches it. :func:`saved_values` omits those."""
    return fetch()


# Each node that a thread makes has a higher number than those before it.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    """Return the number that :func:`next_node_number` gave just before the node was made."""
    return int(node._sequence_nr())


def in_autograd_function() -> bool:
    """Return whether the ``forward`` of an ``autograd.Function`` is running. ``no_grad`` is not that."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def saved_value(node: Any, name: str) -> Any:
    """Return the argument of this name that a node has saved, or None if it has not."""
    return getattr(node, f"_saved_{name}", None)


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def node_outputs(node: Any) -> Sequence[Any]:
    """Describe the outputs of a node's operation. Each description has a ``shape`` and a ``dtype``."""
    outputs: Sequence[Any] = node._input_metadata
    return outputs


def operator_arguments(operator: Any) -> list[str]:
    """Return the names of the arguments of an operator, such as ``torch.ops.aten.mse_loss.default``."""
    return [argument.name for argument in operator._schema.arguments]


def wrap_backward(wrapper: Callable[..., Any]) -> None:
    """Have every ``backward()`` call ``wrapper(run, roots, gradients, ...)`` in place of ``run(roots, ...)``.

    So does ``torch.autograd.grad``, which differs in passing ``accumulate_grad=False``.
    """
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    torch.autograd._engine_run_backward = partial(wrapper, run)  # type: ignore[attr-defined]


# Activation checkpointing.


class CheckpointSteps(NamedTuple):
    """A call of the generator behind ``checkpoint(use_reentrant=False)``, which yields around the block."""

    generator: Callable[..., Generator[None, None, None]]
    block: Callable[..., Any]
    preserve_rng_state: bool
    options: tuple[Any, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def start(self) -> Generator[None, None, None]:
        """Make that call."""
        return self.generator(self.block, self.preserve_rng_state, *self.options, *self.args, **self.kwargs)


_CHECKPOINT_GENERATOR = checkpoint._checkpoint_without_reentrant_generator
# Raised inside a block that is being run again, as soon as it has saved all that the backward pass needs.
StopRecomputation = checkpoint._StopRecomputationError


def wrap_checkpoints(
    *, reentrant: Callable[..., Any], non_reentrant: Callable[[CheckpointSteps], Any]
) -> None:
    """Route torch's two kinds of checkpoint through these, whichever name ``checkpoint`` was imported by.

    ``reentrant`` is called as ``reentrant(original, block, preserve_rng_state, *args)``.
    """
    num_options = _CHECKPOINT_GENERATOR.__code__.co_argcount - 2

    def generator(block: Any, preserve_rng_state: bool = True, /, *rest: Any, **kwargs: Any) -> Any:
        options = rest[:num_options]
        args = rest[num_options:]
        return non_reentrant(
            CheckpointSteps(_CHECKPOINT_GENERATOR, block, preserve_rng_state, options, args, kwargs)
        )

    checkpoint._checkpoint_without_reentrant_generator = generator  # type: ignore[assignment]
    function: Any = checkpoint.CheckpointFunction
    function.apply = partial(reentrant, function.apply)


@contextmanager
def saved_tensors_hooks_allowed() -> Iterator[None]:
    """Suspend any ``disable_saved_tensors_hooks`` within the block."""
    message = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    try:
        yield
    finally:
        if message is not None:
            torch._C._autograd._saved_tensors_hooks_disable(message)


# Modules.

BatchNormBase = batchnorm._BatchNorm
InstanceNormBase = instancenorm._InstanceNorm
LossBase = loss._Loss
SpectralNormParametrization = parametrizations._SpectralNorm

# Its buffers. The older spectral_norm, which is a hook, puts the weight's name before these.
SPECTRAL_VECTORS = ("_u", "_v")

# The attribute in which a recurrent layer lists its weights. It rebuilds the list whenever they change.
RNN_FLAT_WEIGHTS = "_flat_weights"


def rnn_weight_lists(layer: nn.RNNBase) -> dict[str, list[Any]]:
    """Return what the layer's attributes must hold for it to use its present weights, with no rebuilding."""
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    return {RNN_FLAT_WEIGHTS: weights, "_flat_weight_refs": [weakref.ref(weight) for weight in weights]}


_MODULE_CALL_CODE = nn.Module._call_impl.__code__


def called_module(frame: FrameType) -> nn.Module | None:
    """Return the module whose call this frame is, if it is one."""
    return frame.f_locals["self"] if frame.f_code is _MODULE_CALL_CODE else None


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the live table of the module's own parameters."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live table of the module's own buffers."""
    return module._buffers


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the live table of its children. Unlike ``named_children``, it has every name of a shared one."""
    return module._modules


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the hooks that run before the module's forward pass."""
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the hooks that run after the module's forward pass."""
    return module._forward_hooks


def remove_hooks(module: nn.Module, ids: set[int]) -> None:
    """Remove those of the module's forward hooks and pre-hooks that have these ids."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in ids & hooks.keys():
            del hooks[key]


def pruned_name(hook: BasePruningMethod) -> str:
    """Return the name of the attribute that a pruning hook recomputes."""
    return hook._tensor_name


def copy_module_versions(source: Mapping[str, Any], target: Any) -> None:
    """Copy the modules' versions, which ``load_state_dict`` reads, from one state dict to another."""
    target._metadata = getattr(source, "_metadata", None)


# FSDP2.


class FsdpState(NamedTuple):
    """What one call of ``fully_shard`` has set up."""

    modules: tuple[nn.Module, ...]
    places: list[tuple[nn.Module, str]]  # Where each of its parameters is held. A tied one is listed once.
    origins: list[int]  # Equal for two that were made from one, as far as this release of torch records it.
    precision: Any  # A MixedPrecisionPolicy.
    offloads: bool
    keeps_weights: bool  # From the forward pass to the backward pass.
    hook_ids: set[int]


def local_shard(tensor: Any) -> Tensor:
    """Return this rank's values of a ``DTensor``, more quickly than ``to_local``, or else ``tensor``."""
    return getattr(tensor, "_local_tensor", tensor)


def fsdp_state(module: Any) -> FsdpState:
    """Describe the call of ``fully_shard`` that took in ``module``."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    groups = [group for group in groups if group is not None]
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    handles = [state._pre_forward_hook_handle, state._post_forward_hook_handle]
    return FsdpState(
        modules=state._modules,
        places=[
            (parameter._module_info.module, parameter._module_info.param_name) for parameter in parameters
        ],
        origins=[getattr(parameter, "_orig_param_uid", id(parameter)) for parameter in parameters],
        precision=state._mp_policy,
        offloads=any(parameter.offload_to_cpu for parameter in parameters),
        keeps_weights=all(group.post_forward_mesh_info is None for group in groups),
        hook_ids={part.id for handle in handles for part in getattr(handle, "handles", [handle])},
    )


# TorchScript.

# The C++ object that holds a scripted module's attributes. It has ``getattr`` and ``setattr`` methods.
CompiledModule = torch._C.ScriptModule

_script_iterators = torch._C._jit_debug_module_iterators  # type: ignore[attr-defined]


def compiled_module(module: torch.jit.ScriptModule) -> Any:
    """Return the :data:`CompiledModule` behind a scripted or traced module."""
    script: Any = vars(module).get("_actual_script_module", module)
    return script._c


def compiled_attributes(compiled: Any) -> dict[str, Any]:
    """Return the attributes of a :data:`CompiledModule`, its parameters and buffers too, but no child."""
    attributes = _script_iterators(compiled)["named_attributes"]
    return {name: value for name, value in attributes if not isinstance(value, CompiledModule)}


# The iterator of a DataLoader that has workers.

_remove_worker_pids = torch._C._remove_worker_pids


def stop_watching_workers(iterator: Any) -> None:
    """Have a worker's death raise only where its result is awaited, and not from a signal handler."""
    if iterator._worker_pids_set:
        _remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def end_workers(iterator: Any) -> None:
    """End the iterator's workers now, even those that are busy."""
    for worker in iterator._workers:
        worker.kill()
    iterator._workers_done_event = threading.Event()  # A worker may have died holding the shared one's lock.
    iterator._shutdown_workers()


# Only in CUDA or MPS builds.


def release_cuda_graph_pool(device: torch.device, pool: Any) -> None:
    """Take CUDA's allocator out of the memory pool of a capture that broke, and give the pool up."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)


def default_mps_generator() -> torch.Generator:
    """Return the global generator of Apple's GPU."""
    return torch.mps._get_default_mps_generator()
