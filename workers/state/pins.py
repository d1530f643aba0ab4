"""Keeps checkpoints from being pruned: by a pin until it is taken away, and by a hold while someone reads them.

A keeper writes its mark and then looks for the pruner's. The pruner does the reverse. So one of them gives way.
"""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Collection, Iterator
from typing import Any

from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.state.checkpoint_files import MANIFEST, CheckpointFiles, checkpoint_of
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath

FORMAT_VERSION = 1
HOLD_SECONDS = 300  # after which a reader that has died no longer counts
_PIN, _PRUNING = "pin", "pruning"


def pin(output: Output, checkpoint: CheckpointId) -> None:
    """The pin keeps run.json too. After a rollback, only that says how the checkpoint's steps were trained."""
    _keep(output, checkpoint, _PIN, None, run=output.record.read_bytes().decode() if output.record.exists() else None)


def record_at_pin(output: Output, checkpoint: CheckpointId) -> str | None:
    """None for a pin of a release that kept none."""
    run: str | None = json.loads(_mark(output, checkpoint, _PIN).read_bytes()).get("run")
    return run


def specs_at_pins(output: Output) -> Iterator[dict[str, Any]]:
    for name in (name for name in output.pins.names() if name.endswith(f".{_PIN}")):
        with contextlib.suppress(FileNotFoundError, ValueError):  # unpinned, or of no use to a fork
            if run := json.loads((output.pins / name).read_bytes()).get("run"):
                yield json.loads(run)["spec"]


def complete(output: Output, checkpoints: Collection[CheckpointId]) -> None:
    """Adds run.json to the pins that lack it, before a rollback abandons their checkpoints."""
    for checkpoint in checkpoints:
        if is_pinned(output, checkpoint) and record_at_pin(output, checkpoint) is None:
            pin(output, checkpoint)


def abandoned(output: Output, generations: Generations) -> list[CheckpointId]:
    """The pinned checkpoints that a rollback has set aside, oldest first."""
    names = set(output.pins.names())
    committed = map(checkpoint_of, output.checkpoints.glob(f"step-*/*-{MANIFEST}")) if names else ()
    pinned = (found for found in committed if found and _mark(output, found, _PIN).name in names)
    return sorted(found for found in pinned if generations.not_rolled_back(found.generation, found.step) < found.step)


def unpin(output: Output, checkpoint: CheckpointId) -> None:
    _mark(output, checkpoint, _PIN).remove()


def is_pinned(output: Output, checkpoint: CheckpointId) -> bool:
    return _mark(output, checkpoint, _PIN).status() is not None


def hold(output: Output, checkpoint: CheckpointId, name: str, seconds: float = HOLD_SECONDS) -> None:
    _keep(output, checkpoint, f"hold-{name}", time.time() + seconds)


def let_go(output: Output, name: str) -> None:
    with contextlib.suppress(OSError):  # it then runs out
        for mark in output.pins.glob(f"*.hold-{name}"):
            mark.remove()


@contextlib.contextmanager
def holding(output: Output, checkpoint: CheckpointId) -> Iterator[None]:
    """Where the output cannot be written, it is read without a hold."""
    name, ended = uuid.uuid4().hex[:12], threading.Event()

    def renew() -> None:
        while not ended.wait(HOLD_SECONDS / 5):
            with contextlib.suppress(OSError, InputError):
                hold(output, checkpoint, name)

    with contextlib.suppress(OSError):
        hold(output, checkpoint, name)
    threading.Thread(target=renew, name="hold", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        let_go(output, name)


@contextlib.contextmanager
def pruning(
    output: Output, checkpoints: Collection[CheckpointId], is_only_pruner: bool = True
) -> Iterator[set[CheckpointId]]:
    """Gives those that nobody keeps, or can come to keep within the block. An only pruner clears stale marks too."""
    free = not_kept(output, checkpoints)
    try:
        for checkpoint in free:
            output.pins.make_folder()
            _mark(output, checkpoint, _PRUNING).overwrite(b"")  # which a full disk still has room for
        yield not_kept(output, free)
    finally:
        own = (_mark(output, checkpoint, _PRUNING) for checkpoint in free)
        for mark in output.pins.glob(f"*.{_PRUNING}") if is_only_pruner else own:
            mark.remove()


def _keep(output: Output, checkpoint: CheckpointId, kind: str, until: float | None, **more: str | None) -> None:
    output.pins.make_folder()
    (mark := _mark(output, checkpoint, kind)).overwrite(
        json.dumps({"version": FORMAT_VERSION, "until": until, **more}).encode()
    )
    manifest = CheckpointFiles(output, checkpoint).manifest  # listed, as NFS may remember a file that has gone
    if _mark(output, checkpoint, _PRUNING).status() or manifest.name not in manifest.parent.names():
        mark.remove()
        raise InputError(f"the checkpoint of step {checkpoint.step} has just been pruned. Use a later one.")


def not_kept(output: Output, checkpoints: Collection[CheckpointId]) -> set[CheckpointId]:
    kept = set()
    for name in output.pins.names() if checkpoints else ():
        stem, _, kind = name.partition(".")
        with contextlib.suppress(FileNotFoundError, ValueError):  # let go of, or being written
            # A pin's file is written under another name at first.
            is_pin = kind.partition(".")[0] == _PIN
            if is_pin or (kind != _PRUNING and json.loads((output.pins / name).read_bytes())["until"] > time.time()):
                kept.add(stem)
    return {checkpoint for checkpoint in checkpoints if _stem(checkpoint) not in kept}


def _mark(output: Output, checkpoint: CheckpointId, kind: str) -> StoragePath:
    return output.pins / f"{_stem(checkpoint)}.{kind}"


def _stem(checkpoint: CheckpointId) -> str:
    return f"step-{checkpoint.step:08d}-g{checkpoint.generation:06d}"
