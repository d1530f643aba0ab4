"""Finds which of Loop's values differ between ranks, and so must be kept for each."""

import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from everstep.workers.contract.errors import EverstepError

# Given one digest for each value, it tells for each whether any two ranks gave different ones. All ranks call it.
Compare = Callable[[Sequence[int]], Sequence[bool]]

_GRID_WORDS = 1024


class RankStateError(EverstepError):
    """The saved state has values of each rank, and the number of ranks has changed."""

    def __init__(self, names: Sequence[str], ranks: int) -> None:
        super().__init__(f"{' and '.join(names)} can be restored only on {ranks} ranks")
        self.names, self.ranks = tuple(names), ranks


def digest(outline: Any, words: Sequence[Tensor] = ()) -> int:
    """62 bits that depend on values alone, and not on addresses, identities or the order of a set."""
    content = io.BytesIO()
    try:
        _CanonicalPickler(content).dump(outline)
    except (ValueError, RecursionError):  # it contains itself
        content = io.BytesIO(pickle.dumps(outline))
    found = hashlib.blake2b(content.getbuffer(), digest_size=8)
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in words:
        by_device.setdefault(tensor.device, []).extend(_sketch(tensor))
    for sketches in by_device.values():  # one wait for each GPU
        found.update(torch.cat(sketches).cpu().numpy().data)
    return int.from_bytes(found.digest()) >> 2


def is_zero_optimizer(thing: Any) -> bool:
    return _is_instance(thing, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def check_supported(objects: Mapping[str, Any]) -> None:
    for name, thing in objects.items():
        modules = thing.modules() if isinstance(thing, nn.Module) else ()
        if any(_is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel") for module in modules):
            raise TypeError(
                f"{name} uses FullyShardedDataParallel (FSDP1), whose flat shards Loop cannot save. "
                "Shard it with torch.distributed.fsdp.fully_shard (FSDP2)."
            )
        if is_zero_optimizer(thing) and not isinstance(getattr(thing, "optim", None), torch.optim.Optimizer):
            raise TypeError(
                f"{name} is a ZeroRedundancyOptimizer with overlap_with_ddp, which has no state_dict on its ranks. "
                "Turn overlap_with_ddp off."
            )


def _is_instance(thing: Any, module: str, kind: str) -> bool:
    """Without the import, which takes a second. A script that has such an object has made it already."""
    return module in sys.modules and isinstance(thing, getattr(sys.modules[module], kind))


def _sketch(words: Tensor) -> list[Tensor]:
    """Sums of the rows and columns of a grid, at the speed of memory. One sum would miss two shuffles of a list."""
    flat = words.view(torch.int32).view(-1)
    whole = len(flat) // _GRID_WORDS * _GRID_WORDS
    grid = flat[:whole].view(-1, _GRID_WORDS)
    return [flat[whole:], *(grid.sum(dim, dtype=torch.int32) for dim in (0, 1) if whole)]


class _CanonicalPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # no memo, which would tell one object from two equal ones

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(map(digest, value))
        if isinstance(value, Tensor):  # pickle names a storage by its address
            return str(value.dtype), tuple(value.shape), value.tolist()
        return None
