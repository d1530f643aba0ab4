"""Frozen matrices that are held in NF4, and have their values only while their block runs.

With ZeRO 3 a rank holds some of each one's blocks, and the others travel in NF4 too.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import torch

from everstep.workers.contract.architecture import NF4_BLOCK_VALUES, Parameter
from everstep.workers.contract.layout import ceil_div
from everstep.workers.kernels.host_memory import to_device
from everstep.workers.kernels.nf4 import BLOCK_WORDS, dequantise, quantise
from everstep.workers.parallel.bucket import Part
from everstep.workers.parallel.groups import Pending
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.offload import allocate_state
from everstep.workers.state.nf4_blocks import Runs, held_blocks
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values
from everstep.workers.state.sharding import Holding, is_sharded

_BLOCKS_READ_AT_ONCE = 1 << 17


class QuantisedPart(Part):
    """Its `master` is this rank's blocks."""

    def __init__(self, parameter: Parameter, held: Holding, mesh: Mesh, dtype: torch.dtype) -> None:
        super().__init__(parameter, held, mesh, 1, dtype)
        self._mesh, self.blocks = mesh, held_blocks(parameter, mesh.layout, mesh.rank)
        runs = Runs(self.blocks.computed)
        self.count, self._run_length = runs.blocks, runs.length
        self._places = None if runs.fill_their_blocks else to_device(torch.from_numpy(runs.places()), mesh.device)

    def quantise(self, read: Callable[[Piece], Values]) -> None:
        """It reads each block whole, also where TP has cut one."""
        whole, runs = Piece.whole(self.parameter.name, self.parameter.shape), Runs(self.blocks.computed)
        for first in range(0, len(self.blocks.own), _BLOCKS_READ_AT_ONCE):
            numbers = runs.numbers_of(self.blocks.own[first : first + _BLOCKS_READ_AT_ONCE])
            start, stop = (int(number) * NF4_BLOCK_VALUES for number in (numbers[0], numbers[-1] + 1))
            boxes = [read(box).ravel() for box in whole.between(range(start, min(stop, whole.size)))]
            values = np.concatenate([*boxes, np.zeros(max(0, stop - whole.size), np.float32)])
            own = torch.from_numpy(values.reshape(-1, NF4_BLOCK_VALUES)[numbers - numbers[0]])
            self.master[first : first + len(numbers)] = quantise(own.to(self._mesh.device))
            self._mesh.progress.tick()

    def dequantise(self, blocks: torch.Tensor) -> None:
        self.padded.untyped_storage().resize_(self.padded.nbytes)
        if self._places is None:
            dequantise(blocks, self.padded)
        else:
            dequantise(blocks, values := self.padded.new_empty(len(blocks) * NF4_BLOCK_VALUES))
            self.padded.view(-1, self._run_length).copy_(values.unfold(0, self._run_length, 1)[self._places])


class QuantisedBucket:
    def __init__(self, holdings: Mapping[Parameter, Holding], mesh: Mesh, dtype: torch.dtype) -> None:
        """The parameters are all dense or all experts'."""
        first, self._device = next(iter(holdings)), mesh.device
        sharded = is_sharded(first, mesh.layout)
        self._shards = (mesh.experts if first.is_expert else mesh.dense).shards if sharded else mesh.alone
        self.parts = [QuantisedPart(parameter, held, mesh, dtype) for parameter, held in holdings.items()]
        sizes = (ceil_div(part.count, self._shards.size) for part in self.parts)
        self._columns = list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
        words = self._columns[-1].stop * BLOCK_WORDS
        own = (
            allocate_state(words, torch.int32, mesh, travels=True)
            if sharded
            else torch.empty(words, dtype=torch.int32, device=mesh.device)
        )
        self._own = own.zero_().view(-1, BLOCK_WORDS)
        for part, columns in zip(self.parts, self._columns, strict=True):
            part.master = self._own[columns][: len(part.blocks.own)]
        self._fetching: Pending | None = None
        self._is_fetched = False
        self.release()

    def start_fetching(self) -> None:
        if not (self._is_fetched or self._fetching):
            own = self._own.to(self._device, non_blocking=True)
            self._fetching = self._shards.start_all_gather(own) if self._shards.size > 1 else lambda: own

    def fetch(self) -> None:
        self.start_fetching()
        if self._fetching:
            gathered = self._fetching().view(self._shards.size, -1, BLOCK_WORDS)
            self._fetching, self._is_fetched = None, True
            for part, columns in zip(self.parts, self._columns, strict=True):
                part.dequantise(gathered[:, columns].reshape(-1, BLOCK_WORDS)[: part.count])

    def release(self) -> None:
        if self._fetching:  # and not needed after all
            self._fetching()
        self._fetching, self._is_fetched = None, False
        for part in self.parts:
            part.padded.untyped_storage().resize_(0)
