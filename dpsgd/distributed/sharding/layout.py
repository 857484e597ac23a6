"""Where FSDP2 has put each value of a model, and which arrangements are refused."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from dpsgd.errors import UnsafeModel
from dpsgd.sharded_modules import sharded_modules
from dpsgd.torch_internals import FsdpState, fsdp_state, local_shard

_ALIGNMENT = 64  # In values.
_ONE_MESH = "Give fully_shard the plain model, and one mesh of all the ranks, with one or two dimensions"


@dataclass(eq=False)
class ShardedParameter:
    """A parameter, of which each rank holds one chunk. The last chunks may be short, or empty.

    Attributes:
        shards: The ``DTensor`` that the optimizer updates.
        dtype: That in which the model computes with it.
        block: The number of its block.
    """

    shards: Any
    dtype: torch.dtype
    block: int
    dim: int = field(init=False)
    count: int = field(init=False)  # Of the chunks.
    chunk_shape: torch.Size = field(init=False)

    def __post_init__(self) -> None:
        self.dim = self.shards.placements[-1].dim
        self.count = self.shards.device_mesh.shape[-1]
        shape = list(self.shards.shape)
        shape[self.dim] = math.ceil(shape[self.dim] / self.count)
        self.chunk_shape = torch.Size(shape)

    @property
    def local(self) -> Tensor:
        """This rank's values."""
        return local_shard(self.shards)

    @property
    def room(self) -> int:
        """The values that its chunk takes up in a flat buffer."""
        return math.ceil(self.chunk_shape.numel() / _ALIGNMENT) * _ALIGNMENT

    def own_part(self, flat: Tensor) -> Tensor:
        """Return this rank's values, from the start of ``flat``. Only the first axis can be short."""
        return flat[: self.local.numel()].view(self.local.shape)

    def empty_chunks(self) -> Tensor:
        """Return a row for each rank's chunk, to fill and :meth:`join`."""
        return self.local.new_empty((self.count, self.chunk_shape.numel()), dtype=self.dtype)

    def join(self, chunks: Tensor) -> Tensor:
        """Return the whole parameter, from a row for each rank's chunk. On the first axis, it is a view."""
        joined = (
            chunks.view(self.count, *self.chunk_shape).movedim(0, self.dim).flatten(self.dim, self.dim + 1)
        )
        return joined.contiguous().narrow(self.dim, 0, self.shards.shape[self.dim])

    def end_to_end(self, whole: Tensor) -> Tensor:
        """Return the chunks of ``whole``, one after another and without padding. This undoes :meth:`join`."""
        if self.dim > 0:
            whole = whole.unflatten(self.dim, (self.count, -1)).movedim(self.dim, 0)
        return whole.reshape(-1)

    def sharded_like(self, own_part: Tensor) -> Tensor:
        """Return the ``DTensor``, laid out as this parameter is, of which this rank holds ``own_part``."""
        like = self.shards
        return DTensor.from_local(
            own_part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )


@dataclass
class Block:
    """The parameters of one call of ``fully_shard``, which are gathered together."""

    state: FsdpState
    parameters: list[ShardedParameter]
    outer: set[int]  # The blocks whose modules contain its own.


class Layout:
    """The blocks of a model, outermost first, and the mesh that they are on.

    Args:
        as_stored: Whether to gather each parameter in its own dtype, whatever the model computes in.

    Raises:
        UnsafeModel: If the model is divided in any other way than by plain or hybrid sharding.
    """

    def __init__(self, model: nn.Module, num_ranks: int, *, as_stored: bool = False) -> None:
        states = {state.modules: state for state in map(fsdp_state, sharded_modules(model))}
        contents = [{inner for module in modules for inner in module.modules()} for modules in states]
        paths = {module: path for path, module in model.named_modules()}
        self.blocks: list[Block] = []
        for number, state in enumerate(states.values()):
            parameters = []
            for module, name in state.places:
                shards = getattr(module, name)
                _check_parameter(_name(paths, module, name), shards, state)
                is_cast = state.precision.param_dtype is not None and shards.is_floating_point()
                dtype = state.precision.param_dtype if is_cast and not as_stored else shards.dtype
                parameters.append(ShardedParameter(shards, dtype, number))
            outer = {other for other, modules in enumerate(contents) if state.modules[0] in modules}
            self.blocks.append(Block(state, parameters, outer - {number}))

        self.parameters = [parameter for block in self.blocks for parameter in block.parameters]
        if not self.parameters:
            raise UnsafeModel("fully_shard has sharded no parameter of the model. Leave it out.")
        _check_ties(states.values(), paths)
        self.mesh = _the_mesh((parameter.shards.device_mesh for parameter in self.parameters), num_ranks)
        self.device = self.parameters[0].local.device
        self.shard_group = self.mesh.get_group(self.mesh.ndim - 1)
        has_replicas = self.mesh.ndim == 2 and self.mesh.shape[0] > 1
        self.replica_group = self.mesh.get_group(0) if has_replicas else None


def _check_parameter(name: str, shards: Any, state: FsdpState) -> None:
    if not isinstance(shards, DTensor):
        raise UnsafeModel(
            f"Parameter {name!r} was replaced after fully_shard. Resize and tie weights before it."
        )
    *others, last = shards.placements
    if type(last) is not Shard:
        raise UnsafeModel(
            f"Parameter {name!r} is placed as {shards.placements}, as by tensor parallelism. {_ONE_MESH}."
        )
    if others not in ([], [Replicate()]) or "tp" in (shards.device_mesh.mesh_dim_names or ()):
        raise UnsafeModel(
            f"Parameter {name!r} is under tensor parallelism, which splits each example among the ranks. "
            f"{_ONE_MESH}."
        )
    if state.offloads:
        raise UnsafeModel(
            f"Parameter {name!r} is offloaded to the CPU. Leave out offload_policy, and use more ranks."
        )
    if type(local_shard(shards)) is not Tensor:
        raise UnsafeModel(f"Parameter {name!r} is quantised as well as sharded. Load it in bfloat16 instead.")
    if shards.is_meta:
        raise UnsafeModel(
            f"Parameter {name!r} has no values. Call model.to_empty(), and load or initialise them."
        )


def _check_ties(states: Iterable[FsdpState], paths: dict[nn.Module, str]) -> None:
    """Refuse a tied weight that two calls of ``fully_shard`` have each made a copy of."""
    seen = set()
    for state in states:
        for (module, name), origin in zip(state.places, state.origins, strict=True):
            if origin in seen:
                raise UnsafeModel(
                    f"Parameter {_name(paths, module, name)!r} is tied to one that another call of "
                    "fully_shard has taken. Shard their modules together, as in "
                    "fully_shard([model.embedding, model.head])."
                )
            seen.add(origin)


def _name(paths: dict[nn.Module, str], module: nn.Module, name: str) -> str:
    return f"{paths.get(module, '')}.{name}".lstrip(".")


def _the_mesh(meshes: Iterable[DeviceMesh], num_ranks: int) -> DeviceMesh:
    mesh, *others = meshes
    if any(other is not mesh and not other.mesh.equal(mesh.mesh) for other in others):
        raise UnsafeModel(f"The model is on several meshes, as under expert parallelism. {_ONE_MESH}.")
    if mesh.size() != num_ranks:
        raise UnsafeModel(
            f"The model's mesh has {mesh.size()} ranks and the run has {num_ranks}, as under pipeline or "
            f"tensor parallelism, or with distributed=False. {_ONE_MESH}."
        )
    return mesh
