"""Fills a rank's state from the launch's source."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.launch import Launch
from everstep.workers.contract.reports import Group
from everstep.workers.contract.snapshots import CheckpointId, ShardId, SnapshotSource
from everstep.workers.models.build import draw
from everstep.workers.models.initial_weights import initial_weights
from everstep.workers.parallel.bucket import Part
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Shard, Values, read_parts
from everstep.workers.state.sharding import SCALARS, state_of, weights_of
from everstep.workers.state.slots import map_shared
from everstep.workers.state.snapshot import SnapshotShard, bytes_of
from everstep.workers.state.transfer import TransferClient
from everstep.workers.storage.output import Output

warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # they are only read


def restore(
    launch: Launch,
    mesh: Mesh,
    state: Mapping[str, Tensor],
    frozen: Sequence[Part],
    local: Mapping[ShardId, str],
    secret: str,
) -> None:
    config, architecture, rank = launch.run, launch.run.model.architecture, mesh.rank
    wanted = [held.piece for held in state_of(architecture, launch.layout, rank)]
    from_model = [part.held.piece for part in frozen]
    targets = {piece.name: (piece, state[piece.name]) for piece in wanted}
    targets |= {part.parameter.name: (part.held.piece, part.master) for part in frozen}
    parts: Iterable[tuple[Piece, Values]] = ()
    if launch.source is None:
        weights = [held.piece for held in weights_of(architecture, launch.layout, rank)]
        for name in state.keys() - {piece.name for piece in weights}:
            state[name].zero_()
        from_model += weights
    elif isinstance(launch.source, SnapshotSource):
        parts = read_parts(wanted, snapshot_shards(architecture, launch.source, rank, local, secret), "the snapshot")
    else:
        own = [piece for piece in wanted if rank == 0 or piece not in SCALARS]  # or all would ask for one file
        parts = CheckpointFiles(Output(config.output), launch.source).read(own, may_lack=SCALARS)
    if from_model:
        parts = itertools.chain(parts, initial_weights(config, from_model, draw))
    for part, values in parts:
        piece, tensor = targets[part.name]
        tensor[part.within(piece)].copy_(torch.from_numpy(values))
        mesh.progress.tick()
    for _, tensor in (targets[piece.name] for piece in SCALARS if isinstance(launch.source, CheckpointId)):
        with mesh.progress.waiting(Group.WORLD):
            tensor.copy_(mesh.world.all_reduce(tensor.to(mesh.device)))


def snapshot_shards(
    architecture: Architecture | None, source: SnapshotSource, rank: int, local: Mapping[ShardId, str], secret: str
) -> Iterator[Shard]:
    """This node's first, and the rank's own before all: on an unchanged layout it holds everything."""
    shards = [ShardId(source.snapshot, source.layout, holder) for holder in range(source.layout.devices)]
    for shard in sorted(shards, key=lambda shard: (shard.rank != rank, shard not in local)):
        if shard in local:
            yield SnapshotShard(architecture, shard, bytes_of(map_shared(local[shard])))
            continue
        client = TransferClient(source.holders[shard.rank][0], secret)
        try:
            yield SnapshotShard(architecture, shard, functools.partial(client.fetch, shard), client.address)
        finally:
            client.close()
