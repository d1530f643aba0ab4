"""Runs that begin with a `torch.distributed.checkpoint` (DCP) folder, and exports to one.

PyTorch reads and writes those in a subprocess that is used once, since reading one unpickles its metadata.
"""

import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from everstep.service.spec.changes import stages, until
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.config import Fork, Names, RunConfig, decays
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.data.row_tokens import row_tokens_until
from everstep.workers.data.summary import listed
from everstep.workers.data.timetable import completed
from everstep.workers.models.dcp_names import METADATA, has_torchtitan_names
from everstep.workers.processes.calls import CallError, call
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.storage import hub_access
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath

_OF_ACCELERATE = ("pytorch_model_fsdp_0", "optimizer_0")
_EXAMINING_SECONDS = 1800
_CONVERTING_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class DcpParent:
    root: str
    folders: tuple[str, ...]
    shape: Architecture
    step: int
    notices: tuple[str, ...]

    @property
    def fork(self) -> Fork:
        trained = (f"the data that trained {self.root}",)
        return Fork(self.step, (), 0, 0, 0, unlisted_sources=trained, is_from_dcp=True)

    def copy_checkpoint(self, output: Output) -> None:
        # An attempt of its own, as the subprocess of an earlier one may not have ended yet.
        files = CheckpointFiles(output, CheckpointId(self.step, 0, uuid.uuid4().hex[:8]))
        arguments = self.root, self.folders, self.shape, str(output.root), files.id
        files.commit(_call("dcp_import:convert", f"fork_from: {self.root} could not be converted", *arguments))


def dcp_folders(root: StoragePath) -> tuple[str, ...]:
    """Accelerate saves the model and the optimizer apart."""
    if (root / METADATA).status():
        return (str(root),)
    return tuple(str(root / name) for name in _OF_ACCELERATE if (root / name / METADATA).status())


def open_dcp_parent(spec: JobSpec, shape: Architecture) -> DcpParent | None:
    """Only `format: dcp`, which a service allows with the right to run code, lets anything be unpickled."""
    if not (spec.fork_from and spec.fork_from.is_dcp):
        return None
    root, wanted = Output(spec.fork_from.output).root, spec.fork_from.step
    if shape.lora:
        raise InputError(
            "model.lora is set, but LoRA takes its frozen weights from model.from, and not from a DCP checkpoint. "
            "Remove one of model.lora and fork_from."
        )
    if spec.model.freeze or spec.model.train_only:
        raise InputError(
            "model.freeze or model.train_only is set, but frozen weights come from model.from, and not from a DCP "
            "checkpoint. Remove that, or fork_from."
        )
    try:
        folders = dcp_folders(root)
    except OSError as error:
        raise InputError(f"fork_from.output {root} cannot be read: {error.strerror}.") from None
    if not folders:
        raise InputError(
            f"fork_from.format is dcp, but {root} has no {METADATA}. Give the folder of one finished save, such as "
            "checkpoint/step-1000. To fork a run of Everstep's, remove fork_from.format."
        )
    arguments = str(root), folders, shape, wanted != 0
    failure = f"fork_from: {root} could not be read"
    step, notices, settings = _call("dcp_import:examine", failure, *arguments, timeout_seconds=_EXAMINING_SECONDS)
    if step and shape.uses_muon:
        raise InputError(
            f"train.optimizer is muon, but {root} holds AdamW's state. Set fork_from.step to 0 to take its weights."
        )
    if wanted not in (None, step):
        held = f"is of step {step}" if step else "has no optimizer state, so the run begins at step 1"
        raise InputError(f"fork_from.step is {wanted}, but {root} {held}. Remove fork_from.step.")
    return DcpParent(str(root), folders, shape, step, (*notices, *_other_settings(spec, shape, step, settings)))


def _other_settings(
    spec: JobSpec, shape: Architecture, step: int, saved: Mapping[str, Mapping[str, Any]]
) -> Iterator[str]:
    train, differing = stages(until(spec, step + 1))[-1].train, dict[tuple[str, str, str], list[str]]()
    for found in (found for found in shape.weights if found.name in saved):
        decay = train.weight_decay * decays(found, shape, train.no_weight_decay)
        for setting, own in (("betas", list(train.betas)), ("eps", train.eps), ("weight_decay", decay)):
            theirs = saved[found.name].get(setting, own)
            if (theirs := list(theirs) if isinstance(theirs, tuple) else theirs) != own:
                differing.setdefault((setting, str(theirs), str(own)), []).append(found.name)
    for (setting, before, now), names in differing.items():
        which = "" if len(names) == len(saved) else f" for {listed(names)}"
        yield f"The checkpoint's AdamW had {setting} {before}{which}. This run goes on with {now}."


def export_dcp(config: RunConfig, checkpoint: CheckpointId, destination: StoragePath, names: Names) -> None:
    """Replaces `destination`."""
    shape = config.model.architecture
    if shape.lora:
        raise InputError("--format is dcp, but the run trains with LoRA. Export it without --format, with its adapter.")
    if shape.uses_muon:
        raise InputError("--format is dcp, which holds AdamW's state, but the run trains with Muon. Remove --format.")
    if names is Names.TORCHTITAN and not has_torchtitan_names(shape):
        raise InputError(
            f"--names is torchtitan, which is for a Llama without biases, but this run's {shape.model_class} is not "
            "one. Remove --names."
        )
    tokens = row_tokens_until(completed(config), config.fork, checkpoint.step)
    with destination.replacing_folder() as folder:
        _call("dcp_export:write_folder", "the export failed", config, checkpoint, str(folder), names, tokens)


def _call(function: str, failure: str, *arguments: object, timeout_seconds: float = _CONVERTING_SECONDS) -> Any:
    name, environment = f"everstep.workers.models.{function}", hub_access.environment()
    try:
        return call(name, *arguments, timeout_seconds=timeout_seconds, with_torch=True, environment=environment)
    except CallError as error:
        raise InputError(f"{failure}: {error}.") from error
