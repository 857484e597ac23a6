"""Making a sharded model look like a plain one, whose weights are gathered as they are used.

Each sharded parameter is replaced by a *proxy*: an ordinary parameter of the whole shape, which holds its
values only while its block is in use. Gathering a block releases all the others, but for those around it.
What autograd has saved of a weight is dropped too, and is gathered again in the backward pass.

Memory is released only by dropping references to it. So a use that goes unseen costs memory, and never reads
memory that has been freed.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpsgd import torch_internals
from dpsgd.clipping.forward import METADATA_QUERIES
from dpsgd.clipping.guard import written_arguments
from dpsgd.clipping.made_up import made_up_like, made_up_weights
from dpsgd.clipping.module_snapshot import Snapshot
from dpsgd.clipping.origins import storage_of
from dpsgd.distributed.sharding.exchange import Exchange
from dpsgd.distributed.sharding.layout import Block, Layout, ShardedParameter
from dpsgd.errors import UnsafeModel
from dpsgd.sharded_modules import is_sharded
from dpsgd.torch_internals import is_batched, unwrap, without_interception

_HELD_OUTSIDE = (
    "loss_fn or the model uses a sharded parameter that it holds outside the model's modules. Read it from "
    "the model in each call, as model.head.weight."
)

_INSTALLED: dict[nn.Module, "Proxies"] = {}


class Proxies:
    """The proxies of one model. It is the engine's ``Lender``.

    Attributes:
        snapshot: That of the present guard, which must know a weight's memory to refuse a write to it.
    """

    def __init__(self, model: nn.Module, layout: Layout, exchange: Exchange) -> None:
        self.snapshot: Snapshot | None = None
        self._model = model
        self._layout = layout
        self._exchange = exchange
        self._blanks = {parameter: _blank(parameter) for parameter in layout.parameters}
        self._proxies = {p: nn.Parameter(blank, requires_grad=False) for p, blank in self._blanks.items()}
        self._by_shards = {id(parameter.shards): parameter for parameter in layout.parameters}
        self._by_proxy = {id(proxy): parameter for parameter, proxy in self._proxies.items()}
        self._by_storage: WeakKeyDictionary[torch.UntypedStorage, ShardedParameter] = WeakKeyDictionary()
        self._gathered: set[int] = set()
        self._pinned: set[ShardedParameter] = set()
        self._made_up: set[int] = set()  # The ids of the proxies whose values are made up for the present.
        self._trained: list[Tensor] = []

    def sharded(self, parameters: dict[str, Tensor]) -> dict[str, ShardedParameter]:
        """Return those of the model's ``parameters`` that are sharded."""
        known = self._by_shards
        return {name: known[id(tensor)] for name, tensor in parameters.items() if id(tensor) in known}

    def standing_for(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the same ``parameters``, with a proxy in the place of each that is sharded."""
        return parameters | {name: self._proxies[p] for name, p in self.sharded(parameters).items()}

    # Putting the proxies in the model.

    @contextmanager
    def installed(self, trained: Iterable[Tensor] = ()) -> Iterator[None]:
        """Within the block the model has the proxies, its own classes, and none of FSDP2's hooks."""
        with ExitStack() as undo:
            undo.callback(self.release)
            if self._model not in _INSTALLED:
                self._install(undo)
            undo.callback(setattr, self, "_trained", self._trained)
            self._trained = list(trained)
            yield

    def _install(self, undo: ExitStack) -> None:
        undo.callback(_INSTALLED.pop, self._model)
        _INSTALLED[self._model] = self
        for number, block in enumerate(self._layout.blocks):
            for module in block.state.modules:
                module.reshard()  # type: ignore[operator]
                self._set_fsdp_aside(module, number, undo)
        for module in self._model.modules():
            table = torch_internals.parameter_table(module)
            for name, shards in table.items():
                if id(shards) in self._by_shards:
                    parameter = self._by_shards[id(shards)]
                    proxy = self._proxies[parameter].requires_grad_(parameter.shards.requires_grad)
                    _replace(table, name, proxy, undo)
            if isinstance(module, nn.RNNBase):  # It also keeps its weights in lists.
                for name, weights in torch_internals.rnn_weight_lists(module).items():
                    _replace(vars(module), name, weights, undo)

    def _set_fsdp_aside(self, module: nn.Module, number: int, undo: ExitStack) -> None:
        block = self._layout.blocks[number]
        undo.callback(setattr, module, "__class__", type(module))
        _, module.__class__ = type(module).__bases__
        for hooks, ours in (
            (torch_internals.forward_pre_hooks(module), partial(self._before_forward, number)),
            (torch_internals.forward_hooks(module), partial(_after_forward, block)),
        ):
            for key in block.state.hook_ids & hooks.keys():
                _replace(hooks, key, ours, undo)

    def _before_forward(self, number: int, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Gather the block, for code that torch cannot see, and cast its inputs as FSDP2 would."""
        self._gather({number})
        precision = self._layout.blocks[number].state.precision
        return _cast((args, kwargs), precision.param_dtype if precision.cast_forward_inputs else None)

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Let ordinary code, outside the engine, run the model within the block."""
        with self.installed(), _Fetching(self):
            yield

    @contextmanager
    def all_made_up(self) -> Iterator[None]:
        """Let ordinary code run the model on made-up weights, frozen ones too, so that nothing is sent."""
        with self.installed(self._model.parameters()), self.made_up(), _Fetching(self):
            yield

    # What the engine calls.

    def fetch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        """Gather the weights that a torch call is about to use. See ``Lender``."""
        used = []
        uses_alias = False
        for tensor in _tensors((*args, *kwargs.values())):
            if is_batched(tensor):
                continue
            if id(tensor) in self._by_proxy:
                used.append(self._by_proxy[id(tensor)])
            elif is_sharded(tensor):
                raise UnsafeModel(_HELD_OUTSIDE)
            elif self._weight_behind(tensor) is not None:
                uses_alias = True
        if used:
            self._gather({parameter.block for parameter in used})
            # Such a call may keep the proxy itself for the backward pass, where it cannot be found.
            if torch_internals.in_autograd_function() or list(
                _tensors(written_arguments(func, args, kwargs))
            ):
                self._pinned.update(used)
        elif not uses_alias:
            return None
        return partial(self._drop_saved_weights, torch_internals.next_node_number())

    @contextmanager
    def made_up(self) -> Iterator[None]:
        """Give the trained parameters made-up values within the block."""
        self.release()
        self._made_up = set(map(id, self._trained))
        try:
            with made_up_weights(x for x in self._trained if x.requires_grad and id(x) not in self._by_proxy):
                yield
        finally:
            self._made_up = set()
            self.release()

    def release(self) -> None:
        """Drop every weight. Call this only between passes."""
        self._pinned.clear()
        self._gathered.clear()
        self._blank(self._layout.parameters)
        torch.clear_autocast_cache()

    # Gathering.

    def _gather(self, wanted: set[int], *, backward: bool = False) -> None:
        if wanted <= self._gathered:
            return
        blocks = self._layout.blocks
        needed = wanted.union(*(blocks[number].outer for number in wanted))
        for number in self._gathered - needed:
            if not blocks[number].state.keeps_weights:
                self._gathered.remove(number)
                self._blank(blocks[number].parameters)
        with without_interception(), torch.no_grad():
            for number in sorted(wanted - self._gathered):
                self._fill(number, backward)
                self._gathered.add(number)

    def _fill(self, number: int, backward: bool) -> None:
        parameters = self._layout.blocks[number].parameters
        proxies = [self._proxies[parameter] for parameter in parameters]
        real = []
        if not self._made_up.issuperset(map(id, proxies)):
            real = self._exchange.gather(number, backward=backward)
        generator = torch.Generator().manual_seed(number)
        for position, (parameter, proxy) in enumerate(zip(parameters, proxies, strict=True)):
            values = made_up_like(proxy, generator) if id(proxy) in self._made_up else real[position]
            if parameter in self._pinned:
                continue
            if self.snapshot is not None:
                self.snapshot.watch_as(values, proxy)
            self._by_storage[values.untyped_storage()] = parameter
            proxy.data = values

    def _blank(self, parameters: Iterable[ShardedParameter]) -> None:
        with without_interception():
            for parameter in parameters:
                if parameter not in self._pinned:
                    self._proxies[parameter].data = self._blanks[parameter]

    # The backward pass.

    def _drop_saved_weights(self, first_node: int, result: Any) -> None:
        """Have the nodes that a call has just made gather again whatever they saved of a weight."""
        with without_interception():
            pending = [unwrap(tensor).grad_fn for tensor in _tensors([result])]
            seen = set()
            while pending:
                node = pending.pop()
                if node is None or node in seen or torch_internals.node_number(node) < first_node:
                    continue
                seen.add(node)
                pending.extend(parent for parent, _ in node.next_functions)
                for saved in torch_internals.saved_tensors(node):
                    if self._weight_behind(saved.data) is not None:
                        saved.register_hooks(self._pack, torch_internals.call_packed)

    def _weight_behind(self, tensor: Tensor | None) -> ShardedParameter | None:
        storage = None if tensor is None else storage_of(tensor)
        return None if storage is None else self._by_storage.get(storage)

    def _pack(self, view: Tensor) -> Callable[[], Tensor]:
        parameter = self._by_storage[view.untyped_storage()]
        geometry = (view.storage_offset(), view.shape, view.stride())
        return partial(self._unpack, parameter, view.dtype, geometry)

    def _unpack(self, parameter: ShardedParameter, dtype: torch.dtype, geometry: tuple[Any, ...]) -> Tensor:
        self._gather({parameter.block}, backward=True)
        with without_interception():
            proxy = self._proxies[parameter]
            return proxy.new_empty(0, dtype=dtype).set_(proxy.untyped_storage(), *geometry)


def installed_in(model: nn.Module) -> Proxies | None:
    """Return the proxies that ``model`` has at present, if it has any."""
    return _INSTALLED.get(model)


class _Fetching(TorchFunctionMode):
    """Gathers the weights that each torch call reads."""

    def __init__(self, proxies: Proxies) -> None:
        super().__init__()
        self._proxies = proxies

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        give_back = None if func in METADATA_QUERIES else self._proxies.fetch(func, args, kwargs)
        result = func(*args, **kwargs)
        if give_back is not None:
            give_back(result)
        return result


def _blank(parameter: ShardedParameter) -> Tensor:
    """Return what a proxy holds between uses: one value, which no gradient that depends on it survives."""
    value = math.nan if parameter.dtype.is_floating_point else 0
    return parameter.local.new_full((), value, dtype=parameter.dtype).expand(parameter.shards.shape)


def _replace(table: dict[Any, Any], key: Any, value: Any, undo: ExitStack) -> None:
    undo.callback(table.__setitem__, key, table[key])
    table[key] = value


def _after_forward(block: Block, module: nn.Module, args: Any, output: Any) -> Any:
    return _cast(output, block.state.precision.output_dtype)


def _cast(values: Any, dtype: torch.dtype | None) -> Any:
    """Return nested ``values``, with their floating-point tensors in ``dtype`` if there is one."""
    if dtype is None:
        return values
    leaves, structure = torch_internals.tree_flatten(values)
    cast = [x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in leaves]
    return torch_internals.tree_unflatten(cast, structure)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
