"""Which of the model's arguments hold examples, and along which axis."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from dpsgd.data.containers import PLAIN, children
from dpsgd.opacus.arguments import ArgumentName, Arguments, BatchedArguments, Leaf
from dpsgd.opacus.batch_tracking import PhysicalBatch
from dpsgd.opacus.collation import as_tensor
from dpsgd.opacus.padded_arguments import PaddingFinder, Paddings, find_shared_paddings
from dpsgd.opacus.row_lists import RowList, with_lists_changed
from dpsgd.opacus.yielded import Yielded, tensors_in

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class ExampleAxes:
    """Finds the example axis of each tensor that a module is called with.

    Every tensor has the examples on its first axis, or on its second without ``batch_first``. A scalar, or a
    tensor whose size there is 1, is shared. Anything else that does not fit is refused, unless
    ``example_axes`` gives its argument an axis, or None for shared. A list may have an item for each example.

    Privacy:
        Every example reads what is shared, so nothing that the loader yielded may be. What is remembered from
        earlier calls only spares a refusal: it never changes an axis.
    """

    def __init__(self, module: nn.Module, batch_first: bool, example_axes: Any) -> None:
        parameters = _forward_parameters(module)
        self.positional_names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
        self.default_axis = 0 if batch_first else 1
        self._declared = _checked_axes(example_axes, parameters, self.positional_names)
        # The paths that an earlier call left in no doubt. A later batch's size may match another axis.
        self._known_batched: set[str] = set()
        self._known_shared: set[str] = set()
        self._known_as_the_loops: set[str] = set()  # They have had a value that the loader did not yield.
        self._padding_finder = PaddingFinder()

    def assign(self, arguments: Arguments, physical: PhysicalBatch | None) -> BatchedArguments:
        """Give each tensor of a call on ``physical`` its axis, or raise if one is ambiguous."""
        if physical is not None and any(map(_has_containers, arguments.values.values())):
            arguments = self._with_row_lists(arguments, physical)
        self._require_plain_values(arguments)
        axes = [self._axis_of(leaf) for leaf in arguments.leaves]
        lengths = {}  # Along its axis, by the index of each leaf that has one.
        for index, axis in enumerate(axes):
            if axis is not None:
                lengths[index] = arguments.leaves[index].tensor.shape[axis]
        if physical is not None and arguments.row_lists:
            size = physical.yielded_rows
        elif lengths:
            size = _number_of_examples(list(lengths.values()), physical)
        else:
            raise ValueError("the model was given no tensor with an example axis; pass the batch as a tensor")
        first_index = min(lengths, default=None)
        for index, length in lengths.items():
            leaf = arguments.leaves[index]
            if length == size:
                self._confirm_batched(leaf, size, physical, is_first=index == first_index)
            elif length == 1 and leaf.argument not in self._declared:
                self._confirm_shared(leaf, size)
                axes[index] = None
            else:
                raise _ambiguous_shape(leaf, size)
        if physical is None or physical.size < 2:
            return BatchedArguments(arguments, axes, size, paddings={})
        _refuse_sharing_private_values(arguments, axes, physical)
        self._refuse_sharing_batch_values(arguments, axes, physical)
        paddings = _paddings_of(arguments, axes, size, physical, self._padding_finder)
        return BatchedArguments(arguments, axes, size, paddings)

    def _refuse_sharing_batch_values(
        self, arguments: Arguments, axes: list[int | None], physical: PhysicalBatch
    ) -> None:
        """Raise if a shared value equals one that collate_fn made of the batch, such as its longest length.

        A step's number or a constant may do so by chance, so an argument that has once differed is spared.
        """
        if physical.collation is None or not physical.collation.batch_values:
            return
        shared: list[tuple[ArgumentName, str, Any]] = []
        for name, skeleton in arguments.skeletons.items():
            shared += [(name, path, value) for path, value in skeleton.others.items()]
        shared += [leaf for leaf, axis in zip(arguments.leaves, axes, strict=True) if axis is None]
        shared = [(name, path, value) for name, path, value in shared if path not in self._known_as_the_loops]
        if not shared:
            return
        yielded = physical.yielded()
        for name, path, value in shared:
            if yielded.equals_a_batch_value(value):
                error = _shared_though_private(path, name)
                error.add_note("If it is a constant, and equal by chance, make it an attribute of the model.")
                raise error
            if not yielded.equals_a_constant(value):
                self._known_as_the_loops.add(path)

    def _with_row_lists(self, arguments: Arguments, physical: PhysicalBatch) -> Arguments:
        """Return the arguments with a :class:`RowList` for each list that has an item for each example."""

        def as_row_list(name: ArgumentName, path: str, items: Sequence[Any]) -> RowList | None:
            if not items or len(items) != physical.yielded_rows:
                return None
            return RowList(items, path) if self._is_row_list(name, path, items, physical) else None

        values = {}
        for name, value in arguments.values.items():
            values[name] = with_lists_changed(value, partial(as_row_list, name), str(name))
        return Arguments(values, arguments.keywords)

    def _is_row_list(
        self, name: ArgumentName, path: str, items: Sequence[Any], physical: PhysicalBatch
    ) -> bool:
        """Tell a list with an item for each example from one that has as many items by chance."""
        yielded = physical.yielded()
        tensors = tensors_in(items)
        axis = self._declared.get(name, self.default_axis)
        if axis is None:
            return False
        if not tensors:
            if name in self._declared or yielded.has_plain_list(items):
                return True
            if isinstance(items, list) and len(set(map(repr, items))) > 1:
                raise _ambiguous_list(path, name, len(items))
            return False
        if yielded.has_items_like(items):
            return True
        if len({type(item) for item in items}) > 1:
            return False
        lengths = {tensor.shape[min(axis, tensor.dim() - 1)] if tensor.dim() else 1 for tensor in tensors}
        are_tensors = isinstance(items[0], Tensor)
        if are_tensors and any((tensor.shape, tensor.dtype) in physical.shapes for tensor in tensors):
            return False
        if lengths == {len(items)}:  # Each may be a whole batch, or else a row, as from list(images).
            return all(map(yielded.could_be_a_row, tensors))
        if are_tensors and lengths <= {1, len(items)} and name not in self._declared:
            if any(map(yielded.has_tensor, tensors)):
                return True
            raise _ambiguous_list(path, name, len(items))
        return True

    def _axis_of(self, leaf: Leaf) -> int | None:
        dimensions = leaf.tensor.dim()
        if leaf.argument in self._declared:
            axis = self._declared[leaf.argument]
            if axis is not None and axis >= dimensions:
                raise ValueError(
                    f"example_axes gives {leaf.path} axis {axis}, but it has {dimensions}; correct that"
                )
        elif dimensions == 0:
            axis = None
        else:
            axis = min(self.default_axis, dimensions - 1)
        if axis is not None and leaf.tensor.layout != torch.strided:
            raise ValueError(
                f"{leaf.path} is sparse, so it cannot be divided among the examples. Pass it after "
                f"to_dense(), or if all share it give make_private example_axes={{{leaf.argument!r}: None}}"
            )
        return axis

    def _confirm_batched(
        self, leaf: Leaf, size: int, physical: PhysicalBatch | None, *, is_first: bool
    ) -> None:
        """Raise if a tensor that fits the batch on its axis could as well have the examples on another."""
        if size < 2:
            return
        shape = leaf.tensor.shape
        as_the_loader_gave = physical is not None and (shape, leaf.tensor.dtype) in physical.shapes
        if shape.count(size) == 1 or as_the_loader_gave:
            self._known_batched.add(leaf.path)
        elif not (is_first or leaf.argument in self._declared or leaf.path in self._known_batched):
            raise _ambiguous_shape(leaf, size)

    def _confirm_shared(self, leaf: Leaf, size: int) -> None:
        """Raise if a tensor of length 1 on its axis could have the examples on another."""
        if size == 0:
            return
        shape = leaf.tensor.shape
        could_hold_examples = len(shape) >= 3 and size in shape[1:]  # As a recurrent (1, B, H) state does.
        if not could_hold_examples:
            self._known_shared.add(leaf.path)
        elif leaf.path not in self._known_shared:
            raise _ambiguous_shape(leaf, size)

    def _require_plain_values(self, arguments: Arguments) -> None:
        """Refuse a value that is not a tensor and may yet depend on the examples, since each would see it."""
        for name, skeleton in arguments.skeletons.items():
            declared_shared = name in self._declared and self._declared[name] is None
            if declared_shared:
                continue
            if name == "num_items_in_batch" and (skeleton.paths or any(skeleton.others.values())):
                raise ValueError(
                    "num_items_in_batch was given, which makes each example's loss depend on the others; "
                    "leave it out"
                )
            for path, value in skeleton.others.items():
                # A list with no tensor, such as one of lengths, may have an item for each example.
                may_be_per_example = _ends_in_an_index(path) and not skeleton.paths and value is not None
                if not isinstance(value, RowList) and (may_be_per_example or not isinstance(value, PLAIN)):
                    raise ValueError(
                        f"{path} is a {type(value).__name__}, which could belong to one example or to all. "
                        f"If to one, pass {name} as a tensor; if to all, give make_private "
                        f"example_axes={{{name!r}: None}}"
                    )


def _has_containers(value: Any) -> bool:
    return children(value) is not None


def _refuse_sharing_private_values(
    arguments: Arguments, axes: list[int | None], physical: PhysicalBatch
) -> None:
    """Raise if something that every example would read came from the loader."""
    shared = [leaf for leaf, axis in zip(arguments.leaves, axes, strict=True) if axis is None]
    with_others = [name for name, skeleton in arguments.skeletons.items() if skeleton.others]
    if not (shared or with_others):
        return
    yielded = physical.yielded()
    for leaf in shared:
        if yielded.has_tensor(leaf.tensor):
            raise _shared_though_private(leaf.path, leaf.argument)
    for name in with_others:
        path = _private_plain_value(arguments.values[name], name, str(name), yielded)
        if path is not None:
            raise _shared_though_private(path, name)


def _private_plain_value(value: Any, key: Any, path: str, yielded: Yielded) -> str | None:
    """Return the path of a list, an array or a plain value in ``value`` that came from the loader."""
    if isinstance(value, Tensor):
        return None
    array = as_tensor(value)
    if array is not None:
        return path if yielded.has_tensor(array) else None
    if isinstance(value, list | tuple) and not tensors_in(value) and yielded.has_plain_list(value):
        return path
    contents = children(value)
    if contents is None:
        return path if yielded.has_plain_value(key, value) else None
    for child_key, child in contents.items():
        found = _private_plain_value(child, child_key, f"{path}[{child_key!r}]", yielded)
        if found is not None:
            return found
    return None


def _shared_though_private(path: str, argument: ArgumentName) -> ValueError:
    return ValueError(
        f"{path} holds values from the loader's batch, but every example would read it, so one row would "
        f"change the gradients of all. Leave {argument!r} out of example_axes, and pass a tensor with a row "
        "for each example or a list with an item for each; work out in forward() what follows from those"
    )


def _paddings_of(
    arguments: Arguments, axes: list[int | None], size: int, physical: PhysicalBatch, finder: PaddingFinder
) -> dict[str, Paddings]:
    """Return the axes of each tensor that are padded for the sake of other rows, by its path."""
    if physical.collation is None or not physical.collation.is_padded:
        return {}
    if size != physical.size:
        raise ValueError(
            f"the model was given {size} examples of a padded batch of {physical.size}, so their padding "
            "cannot be found; call it once on the whole batch, and split large ones with BatchMemoryManager"
        )
    leaves = list(zip(arguments.leaves, axes, strict=True))
    batched = {leaf.path: leaf.tensor.movedim(axis, 0) for leaf, axis in leaves if axis is not None}
    found = finder.find(batched, physical.yielded())
    shared = {
        leaf.path: find_shared_paddings(leaf.path, leaf.tensor, found)
        for leaf, axis in leaves
        if axis is None
    }
    return {path: paddings for path, paddings in (found | shared).items() if paddings}


def _forward_parameters(module: nn.Module) -> list[Parameter]:
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # A TorchScript method has no signature.
        return [Parameter("args", Parameter.VAR_POSITIONAL)]


def _checked_axes(
    example_axes: Any, parameters: list[Parameter], positional_names: list[str]
) -> dict[ArgumentName, int | None]:
    """Check the user's ``example_axes``, and return it with names in place of positions."""
    if example_axes is None:
        return {}
    if not isinstance(example_axes, Mapping):
        raise TypeError(f"example_axes is {example_axes!r}; it must be a dict such as {{'mask': None}}")
    names = [parameter.name for parameter in parameters]
    takes_any_name = any(parameter.kind in _VARIADIC for parameter in parameters)
    declared = {}
    for key, axis in example_axes.items():
        is_position = type(key) is int and 0 <= key < len(positional_names)
        name = positional_names[key] if is_position else key
        valid_name = name in names or takes_any_name
        valid_axis = axis is None or (type(axis) is int and axis >= 0)
        if not (valid_name and valid_axis):
            raise ValueError(
                f"example_axes has {key!r}: {axis!r}; each key must be an argument of forward "
                f"({', '.join(names)}), and each value an axis from 0 or None"
            )
        declared[name] = axis
    return declared


def _number_of_examples(lengths: list[int], physical: PhysicalBatch | None) -> int:
    """Return the size of the loader's batch if a tensor has it, or else the first length that is not 1."""
    if physical is not None and physical.size in lengths:
        return physical.size
    for length in lengths:
        if length != 1:
            return length
    return 1


def _ends_in_an_index(path: str) -> bool:
    """Return whether the path is that of a list's item, such as ``lengths[3]``."""
    return path.endswith("]") and path[-2:-1].isdigit()


def _ambiguous_list(path: str, argument: ArgumentName, size: int) -> ValueError:
    return ValueError(
        f"{path} has {size} items, which could be one for each example or be shared by all. For the first, "
        f"give make_private example_axes={{{argument!r}: 0}}; for the second, pass it as an argument of its "
        "own, and give that None there"
    )


def _ambiguous_shape(leaf: Leaf, size: int) -> ValueError:
    return ValueError(
        f"{leaf.path} has shape {tuple(leaf.tensor.shape)}, with {size} examples, so its example axis is "
        f"ambiguous. Give make_private example_axes={{{leaf.argument!r}: None}} if all the examples share "
        "it, or else the number of its axis"
    )
