"""Turns the state of a user's objects into pieces and back, on any number of ranks.

A DTensor is stored as its shards. Any other value is taken to be the same on every rank.
"""

import collections
import io
import pickle
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import tensor as sharded
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from everstep.workers.contract.errors import DamagedStateError
from everstep.workers.contract.layout import ceil_div
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Shard, read_parts
from everstep.workers.state.sharding import Holding

_OUTLINE = "outline"  # all that is no tensor
_PICKLE_BLOCK_BYTES = 1 << 14  # so that a slot's size seldom changes
_NARROW_WORDS = {1: torch.uint8, 2: torch.int16}

OpenShards = Callable[[Mapping[str, Piece]], Iterable[Shard]]


@dataclass(frozen=True)
class _Stored:
    """Stands for a tensor in the outline."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def flatten(objects: Mapping[str, Any], rank: int, ranks: int) -> tuple[list[Holding], list[Tensor]]:
    holdings, tensors = [], []

    def store(name: str, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.numel()):
            return value
        words, (piece, is_first) = _words(_local(value)), _piece_of(name, value)
        if piece.size:
            holdings.append(Holding(piece, is_first if isinstance(value, DTensor) else rank == 0))
            tensors.append(words)
        return _Stored(name, tuple(value.shape), value.dtype)

    outline = _mapped({name: _state_of(thing) for name, thing in objects.items()}, store, "")
    drawn = _random_state(_first_gpu(tensors))
    for name, value, primary in ((_OUTLINE, outline, rank == 0), (_random_name(rank, ranks), drawn, True)):
        tensors.append(_pickled(value))
        holdings.append(Holding(Piece.whole(name, tuple(tensors[-1].shape)), primary))
    return holdings, _on_one_device(tensors)


def load(objects: Mapping[str, Any], open_shards: OpenShards, rank: int, ranks: int) -> None:
    if (outline := _unpickled(_OUTLINE, open_shards({}))) is None:
        raise DamagedStateError("the saved state", "lacks its outline")
    if outline.keys() != objects.keys():
        raise ValueError(f"the saved state has {sorted(outline)}, but the loop was given {sorted(objects)}")
    templates, targets = _templates(objects), dict[str, tuple[Piece, Tensor, Tensor]]()
    # These copy what they are given to their own devices. Others may keep it as it is.
    copying = tuple(f"/{name}/" for name, thing in objects.items() if isinstance(thing, nn.Module | Optimizer))
    plain = tuple(f"/{name}/" for name, thing in objects.items() if isinstance(thing, dict))

    def make(_: str, stored: Any) -> Any:
        if not isinstance(stored, _Stored):
            return stored
        like = templates.get(stored.name, templates.get(stored.name.rpartition("/")[0]))
        if _is_learnt(templates.get(stored.name), stored) and stored.name.startswith(plain):
            tensor: Tensor = templates[stored.name]  # an optimizer holds this very object
        elif isinstance(like, DTensor) and like.shape == stored.shape:
            tensor = torch.empty_like(like, dtype=stored.dtype)
        else:
            device = like.device if isinstance(like, Tensor) and not stored.name.startswith(copying) else "cpu"
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
        if (piece := _piece_of(stored.name, tensor)[0]).size:
            targets[stored.name] = piece, torch.empty(piece.shape), _local(tensor)
        return tensor

    states, wanted = _mapped(outline, make, ""), {name: piece for name, (piece, _, _) in targets.items()}
    for part, values in read_parts(list(wanted.values()), open_shards(wanted), "the saved state"):
        piece, words, _ = targets[part.name]
        words[part.within(piece)] = torch.from_numpy(values)
    while targets:
        _, words, tensor = targets.popitem()[1]
        if narrow := _NARROW_WORDS.get(tensor.element_size()):
            words = words.view(torch.int32).to(narrow)
        tensor.copy_(words.view(tensor.dtype).view(tensor.shape))
    for name, thing in objects.items():
        _set_state(thing, states[name])
    if drawn := _unpickled(_random_name(rank, ranks), open_shards({})):
        _set_random_state(_first_gpu(templates.values()), *drawn)


def gpu_of(objects: Mapping[str, Any]) -> torch.device:
    """A script need not have made it the current one."""
    return _first_gpu(_templates(objects).values())


def _is_learnt(value: Any, stored: _Stored) -> bool:
    is_leaf = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    return is_leaf and (value.shape, value.dtype) == (stored.shape, stored.dtype)


def _first_gpu(values: Iterable[Any]) -> torch.device:
    return next((value.device for value in values if isinstance(value, Tensor) and value.is_cuda), torch.device("cuda"))


def _on_one_device(tensors: list[Tensor]) -> list[Tensor]:
    """Where most of their bytes are, as a GPU has no room for state that was offloaded from it."""
    sizes = collections.Counter[torch.device]()
    for tensor in tensors:
        sizes[tensor.device] += tensor.nbytes
    ((device, _),) = sizes.most_common(1)
    return [tensor.to(device) for tensor in tensors]


def _state_of(thing: Any) -> Any:
    return thing if isinstance(thing, dict) else thing.state_dict()


def _set_state(thing: Any, state: Any) -> None:
    if isinstance(thing, dict):
        thing.clear()
        thing.update(state)
    else:
        thing.load_state_dict(state)


def _templates(objects: Mapping[str, Any]) -> dict[str, Any]:
    """How tensors are sharded now. A new optimizer has no state yet, which will be sharded as its parameters are."""
    found: dict[str, Any] = {}
    _mapped({name: _state_of(thing) for name, thing in objects.items()}, found.setdefault, "")
    for name, thing in objects.items():
        if isinstance(thing, Optimizer):
            parameters = (parameter for group in thing.param_groups for parameter in group["params"])
            found |= {f"/{name}/state/{number}": parameter for number, parameter in enumerate(parameters)}
    return found


def _mapped(value: Any, change: Callable[[str, Any], Any], path: str) -> Any:
    if isinstance(value, dict):
        mapped = value.copy()
        for key, item in value.items():
            mapped[key] = _mapped(item, change, f"{path}/{key}")
        if versions := getattr(value, "_metadata", None):  # of a module's parts
            mapped._metadata = versions  # type: ignore[attr-defined]
        return mapped
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change, f"{path}/{number}") for number, item in enumerate(value))
    return change(path, value)


def _local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _words(tensor: Tensor) -> Tensor:
    """Pieces hold 4-byte words. No bit is changed."""
    tensor = torch.atleast_1d(tensor).contiguous()
    narrow = _NARROW_WORDS.get(tensor.element_size())
    return (tensor.view(narrow).to(torch.int32) if narrow else tensor).view(torch.float32)


def _piece_of(name: str, tensor: Tensor) -> tuple[Piece, bool]:
    """In words, and whether this rank is the first of those that have it."""
    piece, is_first = Piece.whole(name, tuple(tensor.shape) or (1,)), True
    if isinstance(tensor, DTensor):
        places = zip(
            tensor.placements, tensor.device_mesh.shape, tensor.device_mesh.get_coordinate() or (), strict=True
        )
        for placement, size, index in places:
            if type(placement) is sharded.Shard:
                whole, chunk = range(piece.shape[placement.dim]), ceil_div(piece.shape[placement.dim], size)
                piece = piece.narrow(placement.dim, whole[index * chunk : (index + 1) * chunk])
            elif placement.is_replicate():
                is_first = is_first and index == 0
            else:
                raise ValueError(f"{name} is placed as {placement!r}. Only Shard and Replicate can be resharded.")
    words = ceil_div(tensor.element_size(), 4)
    global_shape, offset, shape = (
        (*sizes[:-1], sizes[-1] * words) for sizes in (piece.global_shape, piece.offset, piece.shape)
    )
    return Piece(name, global_shape, offset, shape), is_first


def _pickled(value: Any) -> Tensor:
    content = bytearray(pickle.dumps(value))
    return torch.frombuffer(content + bytes(-len(content) % _PICKLE_BLOCK_BYTES), dtype=torch.float32)


def _unpickled(name: str, shards: Iterable[Shard]) -> Any:
    """Only here, in the process of the code that made it."""
    for shard in shards:
        if piece := next((piece for piece in shard.pieces if piece.name == name), None):
            return pickle.load(io.BytesIO(shard.read(piece, piece).tobytes()))
    return None


def _random_name(rank: int, ranks: int) -> str:
    return f"random numbers of rank {rank} of {ranks}"


def _random_state(gpu: torch.device) -> tuple[Any, ...]:
    of_gpu = torch.cuda.get_rng_state(gpu).numpy() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), of_gpu


def _set_random_state(gpu: torch.device, of_python: Any, of_numpy: Any, of_torch: Any, of_gpu: Any) -> None:
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(torch.from_numpy(of_torch))
    if of_gpu is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.from_numpy(of_gpu), gpu)
