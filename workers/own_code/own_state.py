"""Turns the state of a user's objects into pieces and back, on any number of ranks.

A DTensor is stored as its shards. Any other value is stored once if it is the same on every rank, and else for each.
"""

import collections
import io
import pickle
import random
import sys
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
from everstep.workers.own_code.rank_state import Compare, RankStateError, digest, is_zero_optimizer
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


@dataclass(frozen=True)
class _OfEachRank:
    """Stands in the outline for a value that each rank has in an outline of its own."""

    ranks: int


class _Compared(dict[str, Any]):
    """An outline whose values were compared across ranks. A plain dict is that of a release which stored rank 0's."""


@dataclass(frozen=True)
class Flattened:
    holdings: list[Holding]
    tensors: list[Tensor]
    rank_state: tuple[str, ...]  # the names of the values that are kept for each rank


@dataclass(frozen=True)
class _Value:
    """One that the loop was given, taken apart."""

    outline: Any
    tensors: dict[str, Tensor]


def flatten(objects: Mapping[str, Any], rank: int, ranks: int, compare: Compare) -> Flattened:
    values, buffers = {name: _taken_apart(name, thing) for name, thing in objects.items()}, _buffers(objects)
    own = _differing(values, buffers, ranks, compare) | {name for name in objects if is_zero_optimizer(objects[name])}
    holdings, tensors = [], []
    for name, value in values.items():
        for path, tensor in value.tensors.items():
            if rank and name not in own and _is_among(tensor, buffers):
                continue  # so that it is read from rank 0, whether from a snapshot or a checkpoint
            piece, is_first = _piece_of(_of_rank(path, rank) if name in own else path, tensor)
            if piece.size:
                holdings.append(Holding(piece, name in own or (is_first if isinstance(tensor, DTensor) else rank == 0)))
                tensors.append(_words(_local(tensor)))
    outline = {name: _OfEachRank(ranks) if name in own else value.outline for name, value in values.items()}
    pickles = [
        (_OUTLINE, _Compared(outline), rank == 0),
        (_random_name(rank, ranks), _random_state(_first_gpu(tensors)), True),
    ]
    if own:
        pickles.append((_of_rank(_OUTLINE, rank), {name: values[name].outline for name in own}, True))
    for name, content, primary in pickles:
        tensors.append(_pickled(content))
        holdings.append(Holding(Piece.whole(name, tuple(tensors[-1].shape)), primary))
    return Flattened(holdings, _on_one_device(tensors), tuple(sorted(own)))


def load(objects: Mapping[str, Any], open_shards: OpenShards, rank: int, ranks: int, compare: Compare) -> None:
    """Raises RankStateError, on every rank and with nothing changed, if the state cannot follow the ranks."""
    outline = _outline(_OUTLINE, open_shards)
    if outline.keys() != objects.keys():
        raise ValueError(f"the saved state has {sorted(outline)}, but the loop was given {sorted(objects)}")
    own = sorted(name for name in outline if isinstance(outline[name], _OfEachRank))
    if own and outline[own[0]].ranks != ranks:
        raise RankStateError(own, outline[own[0]].ranks)
    if own:
        outline |= _outline(_of_rank(_OUTLINE, rank), open_shards)
    # One rank had nothing to differ from, so its values may be its own too. The new ranks show that from the start.
    elif _is_of_one_rank(open_shards) and (new := _differing_at_start(objects, ranks, compare)):
        raise RankStateError(new, 1)
    elif not isinstance(outline, _Compared) and (lost := _differing_at_start(objects, ranks, compare)) and rank == 0:
        print(
            f"Everstep: {' and '.join(lost)} differed between ranks at this start, but the release that saved the "
            "state kept only rank 0's, which every rank now gets. Ranks may read the same data from here on. "
            "To avoid that, set each rank's own part again in the first step.",
            file=sys.stderr,
            flush=True,
        )
    of_rank = tuple(f"/{name}/" for name in own)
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
        name = _of_rank(stored.name, rank) if stored.name.startswith(of_rank) else stored.name
        if (piece := _piece_of(name, tensor)[0]).size:
            targets[name] = piece, torch.empty(piece.shape), _local(tensor)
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


def _taken_apart(name: str, thing: Any) -> _Value:
    tensors = {}

    def take(path: str, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.numel()):
            return value
        tensors[path] = value
        return _Stored(path, tuple(value.shape), value.dtype)

    return _Value(_mapped(_state_of(thing), take, f"/{name}"), tensors)


def _differing(values: Mapping[str, _Value], buffers: set[int], ranks: int, compare: Compare) -> set[str]:
    if ranks == 1 or not values:
        return set()
    names = sorted(values)
    differences = compare([_digest_of(values[name], buffers, ranks) for name in names])
    return {name for name, differs in zip(names, differences, strict=True) if differs}


def _digest_of(value: _Value, buffers: set[int], ranks: int) -> int:
    """Of what must be alike on all ranks, for the value to be stored once."""
    tensors = value.tensors.values()
    # Ranks outside a DTensor's mesh have another tensor of that name, as the stages of a pipeline do.
    meshes = {tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)}
    members = sorted(mesh.mesh.flatten().tolist() for mesh in meshes if mesh.size() < ranks)
    plain = (tensor for tensor in tensors if not (isinstance(tensor, DTensor) or _is_among(tensor, buffers)))
    return digest((value.outline, members), [_words(tensor.detach()) for tensor in plain])


def _is_of_one_rank(open_shards: OpenShards) -> bool:
    return any(piece.name == _random_name(0, 1) for piece in next(iter(open_shards({}))).pieces)


def _differing_at_start(objects: Mapping[str, Any], ranks: int, compare: Compare) -> list[str]:
    """Not modules or optimizers, whose initial weights each rank may have drawn for itself."""
    others = {name: thing for name, thing in objects.items() if not isinstance(thing, nn.Module | Optimizer)}
    values = {name: _taken_apart(name, thing) for name, thing in others.items()}
    return sorted(_differing(values, _buffers(objects), ranks, compare))


def _buffers(objects: Mapping[str, Any]) -> set[int]:
    """By address, since wrappers such as DDP and torch.compile change the names in a state_dict."""
    found = (buffer for thing in objects.values() if isinstance(thing, nn.Module) for buffer in thing.buffers())
    return {buffer.data_ptr() for buffer in found if not isinstance(buffer, DTensor)}


def _is_among(tensor: Tensor, addresses: set[int]) -> bool:
    return not isinstance(tensor, DTensor) and tensor.data_ptr() in addresses


def _of_rank(name: str, rank: int) -> str:
    return f"{name} of rank {rank}"


def _outline(name: str, open_shards: OpenShards) -> dict[str, Any]:
    outline: dict[str, Any] | None = _unpickled(name, open_shards({}))
    if outline is None:
        raise DamagedStateError("the saved state", f"lacks its {name}")
    return outline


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
    if is_zero_optimizer(thing):  # its own state_dict would first gather every rank's part on one
        settings = [{key: value for key, value in group.items() if key != "params"} for group in thing.param_groups]
        return {"part": thing.optim.state_dict(), "settings": settings}
    return thing if isinstance(thing, dict) else thing.state_dict()


def _set_state(thing: Any, state: Any) -> None:
    if isinstance(thing, dict):
        thing.clear()
        thing.update(state)
    elif is_zero_optimizer(thing):
        thing.optim.load_state_dict(state["part"])
        for group, settings in zip(thing.param_groups, state["settings"], strict=True):
            group.update(settings)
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
