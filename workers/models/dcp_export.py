"""Writes a checkpoint as a DCP folder through PyTorch's writer, a few chunks at a time. It runs in a subprocess."""

import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from everstep.workers.contract.architecture import Parameter, Role
from everstep.workers.contract.config import Names, RunConfig, decays, learning_rate
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.dcp_names import Form, forms_of, paths_of
from everstep.workers.models.export import grouped
from everstep.workers.models.pretrained import Pretrained, parts_of
from everstep.workers.models.trained_weights import TILE_VALUES, TrainedWeights
from everstep.workers.processes.linux import die_with_parent
from everstep.workers.state.catalogue import Catalogue
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import MOMENTS, Piece
from everstep.workers.state.reader import Values
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path

_FILE_VALUES = 1 << 26  # PyTorch holds all tensors of a file until it is written

Keys = tuple[str, ...]


@dataclass(frozen=True)
class _Chunk:
    keys: Keys  # in the nested state
    box: Piece
    read: Callable[[], Values]


def write_folder(config: RunConfig, checkpoint: CheckpointId, destination: str, names: Names, tokens: int) -> None:
    """`tokens` have been trained by then. The metadata comes last."""
    die_with_parent()
    folder, chunks = storage_path(destination), list(_chunks(config, checkpoint, names))
    planner = _Planner(chunks)
    planner.set_up_planner(_small_entries(config, checkpoint.step, names, tokens), is_coordinator=True)
    # Each plan becomes a file, as if it were a rank's.
    plans, metadata = planner.create_global_plan([planner.create_local_plan(), *planner.plans_of_chunks()])
    with tempfile.TemporaryDirectory() as on_the_way:
        writer = FileSystemWriter(local := Path(on_the_way if folder.is_remote else destination))
        writer.set_up_storage_writer(True)
        results = []
        for plan in writer.prepare_global_plan(plans):
            results.append(writer.write_data(plan, planner).wait())
            _upload(local, folder)
        writer.finish(metadata, results)
        _upload(local, folder)


def _upload(local: Path, folder: StoragePath) -> None:
    for path in list(local.iterdir()) if folder.is_remote else ():
        with open(path, "rb") as file, (folder / path.name).writing() as sink:
            shutil.copyfileobj(file, sink)
        path.unlink()


def _form(found: Parameter, config: RunConfig, names: Names) -> Form:
    return forms_of(found.name, found, config.model.architecture, names)[0]


def _optimized(config: RunConfig) -> list[Parameter]:
    return [one for one in config.model.architecture.weights if one.is_trained and one.role is not Role.SELECTION_BIAS]


def _state_keys(name: str, state: str, names: Names) -> Keys:
    return ("optimizer", f"state.{name}.{state}") if names is Names.TORCHTITAN else ("optimizer", "state", name, state)


def _chunks(config: RunConfig, checkpoint: CheckpointId, names: Names) -> Iterator[_Chunk]:
    shape, optimized = config.model.architecture, _optimized(config)
    weights = TrainedWeights(config, [checkpoint], functools.cache(lambda: Pretrained.open(config.model)))
    files = CheckpointFiles(Output(config.output), checkpoint)
    wanted = tuple(Piece.whole(one.name, one.shape).of_moment(moment) for one in optimized for moment in MOMENTS)
    moments = Catalogue(files, files.read_manifest(), wanted)
    for found, parts in parts_of(config.model).items():
        whole, has_no_dims = Piece.whole(found.name, found.shape), not parts[0].tensor_shape
        for form in (forms_of(path, found, shape, names)[0] for path in paths_of(found, shape)):
            keys: Keys = (form.name,) if names is Names.TORCHTITAN else ("model", form.name)
            yield from _chunks_of(keys, found, whole, form, weights.merged, has_no_dims)
        for moment in MOMENTS if found.is_trained and found.role is not Role.SELECTION_BIAS else ():
            keys = _state_keys((form := _form(found, config, names)).name, moment, names)
            yield from _chunks_of(keys, found, whole.of_moment(moment), form, moments.read, has_no_dims)


def _chunks_of(
    keys: Keys, found: Parameter, whole: Piece, form: Form, read: Callable[[Piece], Values], has_no_dims: bool
) -> Iterator[_Chunk]:
    if (rows := form.rows) is not None:
        yield _Chunk(keys, whole, lambda: read(whole)[np.argsort(rows)])
        return
    for tile in whole.tiles(TILE_VALUES):
        offset = tile.offset
        if (dim := found.halves_dim) is not None:  # a tile lies in one half, or has all of both
            offset = (*offset[:dim], offset[dim] * found.shape[dim + 1] + offset[dim + 1], *offset[dim + 2 :])
        box = Piece.whole("", ()) if has_no_dims else Piece("", form.shape, offset, found.in_module(tile.shape))
        yield _Chunk(keys, box, functools.partial(read, tile))


def _small_entries(config: RunConfig, step: int, names: Names, tokens: int) -> dict[str, Any]:
    """AdamW's groups have the settings of the next step, as a scheduler leaves them."""
    phase, optimized = config.train.optimizer_phase(step + 1), _optimized(config)
    shape, exempt = config.model.architecture, config.train.no_weight_decay
    members = [
        [_form(found, config, names).name for found in optimized if decays(found, shape, exempt) is wanted]
        for wanted in (True, False)
    ]
    peak, lr = config.train.rate_phase(step + 1).lr, learning_rate(config.train, step + 1)
    adamw = torch.optim.AdamW([torch.zeros(0)], lr, phase.betas, phase.eps, phase.weight_decay)
    settings = {key: value for key, value in adamw.param_groups[0].items() if key != "params"} | {"initial_lr": peak}
    groups = [(own, its) for own, its in zip(members, [settings, settings | {"weight_decay": 0.0}], strict=True) if own]
    steps = {name: torch.tensor(float(step)) for own, _ in groups for name in own}
    if names is Names.TRANSFORMERS:
        state, listed = (
            {name: {"step": one} for name, one in steps.items()},
            [its | {"params": own} for own, its in groups],
        )
        return {"optimizer": {"state": state, "param_groups": listed}, "step": step}
    flat = {f"param_groups.{name}.{key}": value for own, its in groups for name in own for key, value in its.items()}
    adamw.param_groups[0]["initial_lr"] = peak
    schedule = torch.optim.lr_scheduler.LambdaLR(adamw, lambda _: lr / peak if peak else 0, last_epoch=step - 1)
    return {
        "optimizer": flat | {f"state.{name}.step": one for name, one in steps.items()},
        "lr_scheduler": schedule.state_dict(),
        "train_state": {"step": step, "ntokens_seen": tokens},
    }


class _Planner(DefaultSavePlanner):
    """Beside a state's own entries it has chunks, each of which is read only when it is written."""

    def __init__(self, chunks: list[_Chunk]) -> None:
        super().__init__(flatten_sharded_tensors=False)
        self._chunks = {MetadataIndex(".".join(chunk.keys), chunk.box.offset): chunk for chunk in chunks}

    def plans_of_chunks(self) -> Iterator[SavePlan]:
        for group in grouped(list(self._chunks), lambda index: self._chunks[index].box.size, _FILE_VALUES):
            nesting = {index.fqn: self._chunks[index].keys for index in group}
            yield SavePlan([self._item(index) for index in group], planner_data=nesting)

    def lookup_object(self, index: MetadataIndex) -> Any:
        if (chunk := self._chunks.get(index)) is None:
            return super().lookup_object(index)
        return torch.tensor(chunk.read()).reshape(chunk.box.shape)

    def _item(self, index: MetadataIndex) -> WriteItem:
        box = self._chunks[index].box
        place = ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))
        data = TensorWriteData(place, TensorProperties(torch.float32), torch.Size(box.global_shape))
        return WriteItem(index, WriteItemType.SHARD, tensor_data=data)
