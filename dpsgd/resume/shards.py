"""The sharded tensors of a checkpoint, which each rank writes and reads for itself.

The checkpoint's own file has None in the place of each, and under ``shards`` says what they are, and which
folder of safetensors files holds them. That folder is whole before the file names it. Nothing is pickled:
``torch.distributed.checkpoint`` is used without its metadata file, and without its collectives.
"""

import hashlib
import importlib
import re
import secrets
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dpsgd.distributed.ranks import Ranks
from dpsgd.errors import CheckpointError, reason
from dpsgd.sharded_modules import is_sharded
from dpsgd.torch_internals import local_shard
from dpsgd.training_state import TrainingState

FOLDER_NAME = re.compile(r"shards-\d+-[0-9a-f]{8}")

_COPIED_AS_THEY_ARE = (Counter, OrderedDict)

State = dict[str, Any]
Place = tuple[Any, ...]  # The keys that lead to a value in a state.


def hollowed(state: State) -> State:
    """Return ``state`` with its sharded tensors described under ``shards``, if it has any."""
    described = []

    def describe(place: Place, value: Any) -> Any:
        if not is_sharded(value):
            return value
        dim = getattr(value.placements[-1], "dim", None)
        dtype = str(value.dtype).removeprefix("torch.")
        described.append({"place": place, "shape": tuple(value.shape), "dtype": dtype, "dim": dim})
        return None

    hollow: State = _mapped(describe, state)
    return hollow | {"shards": {"tensors": described}} if described else state


def with_shapes(state: State) -> State:
    """Return a hollowed state with a tensor of no values in each hollow, to compare with a model."""
    return _filled(state, lambda entry: torch.empty(entry["shape"], dtype=_dtype(entry), device="meta"))


def write(folder: Path, state: State, step: int, ranks: Ranks) -> State:
    """Write the sharded tensors of ``state`` to a new folder. Return its name and its files' checksums."""
    dcp = _checkpoint_library()
    target = folder / ranks.run_on_rank_zero(lambda: _new_folder(folder, step))
    tensors = {}
    addresses = set()
    for place, tensor in _sharded_in(state).items():
        if _is_ours(tensor):
            address = local_shard(tensor).untyped_storage().data_ptr()
            tensors[_key(place)] = tensor.clone() if address in addresses else tensor  # As a tied weight is.
            addresses.add(address)

    def write_own() -> dict[str, str]:
        if not target.is_dir():
            raise CheckpointError(
                f"checkpoint is {folder}, which not every rank can see; a sharded model needs a folder on a "
                "disk that they all share"
            )
        if not tensors:
            return {}
        file_numbers = dict.fromkeys(tensors, ranks.rank + 1)
        with _failing_as(
            f"a checkpoint could not be written in {folder}", "make room on the disk, and resume"
        ):
            writer = dcp.HuggingFaceStorageWriter(str(target), file_numbers, save_distributed=True)
            dcp.save(tensors, storage_writer=writer, no_dist=True, use_collectives=False)
            (path,) = target.glob(f"*-model-{ranks.rank + 1:05}-of-*.safetensors")
            return {path.name: _digest(path)}

    files = {name: digest for own in ranks.run_on_all(write_own) for name, digest in own.items()}
    return {"folder": target.name, "files": files}


def read(state: State, training: TrainingState, folder: Path | None, ranks: Ranks) -> State:
    """Return a hollowed state for ``training`` to load, with this rank's part of each tensor.

    Every rank must call this, and all raise ``CheckpointError`` if any file is damaged.
    """
    if folder is not None:
        _check_files(folder, state, ranks)
    own: State = {}
    ranks.run_on_all(lambda: own.update(_for_this_rank(state, training, folder)))
    return own


def _check_files(folder: Path, state: State, ranks: Ranks) -> None:
    """Raise ``CheckpointError`` on every rank unless the files that ``state`` names are as written."""
    shards = state.get("shards", {})
    if "files" not in shards:
        return
    source = folder / shards["folder"]

    def check_some() -> None:
        fix = "restore it from a backup, or delete checkpoint.safetensors to go on from the one before"
        with _failing_as(f"checkpoint {source} is missing, truncated or corrupt", fix):
            if not FOLDER_NAME.fullmatch(shards["folder"]):
                raise ValueError("its name is not that of a folder of shards")
            paths = sorted(source.glob("*.safetensors"))
            if [path.name for path in paths] != sorted(shards["files"]):
                raise ValueError("it does not have the files that were written")
            for path in paths[ranks.rank :: ranks.count]:
                if _digest(path) != shards["files"][path.name]:
                    raise ValueError(f"the checksum of {path.name} does not match")

    ranks.run_on_all(check_some)


def _for_this_rank(state: State, training: TrainingState, folder: Path | None) -> State:
    """Fill a hollowed state, with its tensors divided as the model now is.

    They come from the files in ``folder`` if the state names any, and else are this rank's present ones.
    """
    if "shards" in state and "files" not in state["shards"]:
        present = _sharded_in(training.state())
        return _filled(state, lambda entry: present[entry["place"]])

    parameters: dict[Any, Any] = training.model.state_dict() | dict(training.model.named_parameters())
    mesh = next((tensor.device_mesh for tensor in parameters.values() if is_sharded(tensor)), None)
    tensors = {}

    def empty(entry: State) -> Tensor:
        tensor = tensors[_key(entry["place"])] = _empty(entry, mesh)
        return tensor

    def divided(place: Place, value: Any) -> Any:
        """Shard what an unsharded run has stored whole."""
        like: Any = parameters.get(_parameter_name(place, state))
        if type(value) is not Tensor or not is_sharded(like) or value.shape != like.shape:
            return value
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)

    filled = _filled(state, empty)
    if tensors:
        dcp = _checkpoint_library()
        assert folder is not None
        source = folder / state["shards"]["folder"]
        with _failing_as(f"checkpoint {source} cannot be read", "restore it from a backup"):
            dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(source)), no_dist=True)
    return dict(_mapped(divided, filled))


def _checkpoint_library() -> Any:
    return importlib.import_module("torch.distributed.checkpoint")  # Slow to import.


def _new_folder(folder: Path, step: int) -> str:
    name = f"shards-{step}-{secrets.token_hex(4)}"
    with _failing_as(f"a checkpoint could not be written in {folder}", "make room on the disk, and resume"):
        (folder / name).mkdir(mode=0o700)
    return name


def _is_ours(tensor: Any) -> bool:
    """Return whether this rank has values of a ``DTensor``, and is the first that has them."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    is_first = all(position == 0 for placement, position in places if placement.is_replicate())
    return is_first and local_shard(tensor).numel() > 0


def _empty(entry: State, mesh: Any) -> Tensor:
    if mesh is None:
        return torch.empty(entry["shape"], dtype=_dtype(entry), device="cpu")
    from torch.distributed import tensor

    last = tensor.Replicate() if entry["dim"] is None else tensor.Shard(entry["dim"])
    placements = [*[tensor.Replicate()] * (mesh.ndim - 1), last]
    return tensor.empty(entry["shape"], dtype=_dtype(entry), device_mesh=mesh, placements=placements)


def _parameter_name(place: Place, state: State) -> str | None:
    """Return the name of the parameter that a value of a state belongs to."""
    match place:
        case ("model" | "average", name):
            return str(name)
        case ("optimizer", "state", "state", int(number), *_):
            return [str(name) for group in state["parameters"] for name, *_shape in group][number]
    return None


def _dtype(entry: State) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, entry["dtype"])
    return dtype


def _key(place: Place) -> str:
    return "/".join(map(str, place))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _failing_as(problem: str, fix: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint|dpsgd\.resume\.shards")
            yield
    except _checkpoint_library().CheckpointException as error:
        ((cause, _),) = error.failures.values()
        raise CheckpointError(f"{problem} ({reason(cause)}); {fix}") from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{problem} ({reason(error)}); {fix}") from None


def _sharded_in(state: State) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    _mapped(lambda place, value: found.setdefault(place, value) if is_sharded(value) else None, state)
    return found


def _filled(state: State, make: Callable[[State], Tensor]) -> State:
    if "shards" not in state:
        return state
    entries = {entry["place"]: entry for entry in state["shards"]["tensors"]}
    return dict(_mapped(lambda place, value: make(entries[place]) if place in entries else value, state))


def _mapped(function: Callable[[Place, Any], Any], value: Any, place: Place = ()) -> Any:
    """Return a copy of nested dicts and lists, with ``function`` applied to all else that they hold."""
    if isinstance(value, Mapping):
        items = {key: _mapped(function, item, (*place, key)) for key, item in value.items()}
        mapping_type: Any = type(value)
        return mapping_type(items) if mapping_type in _COPIED_AS_THEY_ARE else items
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item, (*place, i)) for i, item in enumerate(value))
    return function(place, value)
