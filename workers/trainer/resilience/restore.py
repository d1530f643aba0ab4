"""Fills a rank's state from the launch's source."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.launch import Launch
from everstep.workers.contract.link import InMemory
from everstep.workers.contract.reports import Group
from everstep.workers.contract.snapshots import CheckpointId, SnapshotSource
from everstep.workers.models.build import draw
from everstep.workers.models.initial_weights import base_reader, initial_weights
from everstep.workers.models.pretrained import Pretrained
from everstep.workers.models.weight_files import check_same_base
from everstep.workers.parallel.bucket import Part
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.parallel.quantised import QuantisedPart
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values, read_parts
from everstep.workers.state.sharding import SCALARS, state_of, weights_of
from everstep.workers.state.snapshot_sources import snapshot_shards
from everstep.workers.storage.output import Output
from everstep.workers.trainer.resilience.frozen_copy import FrozenCopy

warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # they are only read


def restore(
    launch: Launch,
    mesh: Mesh,
    state: Mapping[str, Tensor],
    frozen: Sequence[Part],
    held: InMemory,
    of_teacher: Sequence[Part] = (),
) -> None:
    copy = FrozenCopy(held.frozen, [part.master for part in (*frozen, *of_teacher)]) if held.frozen else None
    is_copied = copy is not None and copy.read()
    missing = () if is_copied else frozen
    _fill(launch, mesh, state, [part for part in missing if not part.parameter.is_quantised], held)
    if quantised := [part for part in missing if isinstance(part, QuantisedPart)]:
        check_same_base(launch.run.model)
        read = base_reader(launch.run, draw, functools.cache(lambda: Pretrained.open(launch.run.model)))
        for part in quantised:
            part.quantise(read)
    if of_teacher and not is_copied:
        load_initial_weights(launch.run.of_teacher, of_teacher, mesh)
    if copy and not is_copied:
        copy.fill()


def load_initial_weights(config: RunConfig, parts: Sequence[Part], mesh: Mesh) -> None:
    by_name = {part.parameter.name: part for part in parts}
    for piece, values in initial_weights(config, [part.held.piece for part in parts], draw):
        part = by_name[piece.name]
        part.master[piece.within(part.held.piece)].copy_(torch.from_numpy(values))
        mesh.progress.tick()


def _fill(launch: Launch, mesh: Mesh, state: Mapping[str, Tensor], frozen: Sequence[Part], memory: InMemory) -> None:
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
        shards = snapshot_shards(architecture, launch.source, rank, memory.shards, memory.secret, wanted)
        parts = read_parts(wanted, shards, "the snapshot")
    else:
        own = [piece for piece in wanted if rank == 0 or piece not in SCALARS]  # or all would ask for one file
        parts = CheckpointFiles(Output(config.output), launch.source).read(own, SCALARS, architecture)
    if from_model:
        parts = itertools.chain(parts, initial_weights(config, from_model, draw))
    for part, values in parts:
        piece, tensor = targets[part.name]
        tensor[part.within(piece)].copy_(torch.from_numpy(values))
        mesh.progress.tick()
    for _, tensor in (targets[piece.name] for piece in SCALARS if isinstance(launch.source, CheckpointId)):
        with mesh.progress.waiting(Group.WORLD):
            tensor.copy_(mesh.world.all_reduce(tensor.to(mesh.device)))
