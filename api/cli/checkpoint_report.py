"""`everstep checkpoint list` and `verify`."""

import json
import sys
from typing import Any

from everstep.api.cli.display import print_table
from everstep.workers.contract.errors import DamagedStateError, InputError
from everstep.workers.records.run_record import require_config
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import find_checkpoint, list_checkpoints, list_uncommitted
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import absolute_location
from everstep.workers.storage.store_errors import StoreError


def report(location: str, step: int | None, read_everything: bool, as_json: bool) -> bool:
    """True if no damage was found."""
    output = Output(absolute_location("OUTPUT", location))
    try:
        return _report(output, step, read_everything, as_json)
    except OSError as error:
        raise InputError(f"OUTPUT {output.root} cannot be read: {error.strerror}.") from None


def _report(output: Output, step: int | None, read_everything: bool, as_json: bool) -> bool:
    require_config(output)
    checkpoints = list_checkpoints(output) if step is None else [find_checkpoint(output, step)]
    examined = (_examine(CheckpointFiles(output, checkpoint), read_everything) for checkpoint in checkpoints)
    items = [item for item in examined if item]
    if as_json:
        print(json.dumps({"items": items, "next": None}))
    elif items:
        sound = "verified" if read_everything else "committed"
        rows = (
            (item["step"], f"{item['size_bytes'] / 1e6:,.1f} MB", "damaged" if item["damage"] else sound, item["path"])
            for item in items
        )
        print_table(("step", "size", "state", "path"), rows)
    else:
        print(f"{output.root} has no checkpoint yet.")
    damage = [problem for item in items for problem in item["damage"]]
    for problem in damage:
        print(f"damaged: {problem}", file=sys.stderr)
    if read_everything and step is None:
        # Not damage: a save that is under way looks the same.
        for checkpoint in list_uncommitted(output):
            print(f"skipped: {CheckpointFiles(output, checkpoint).manifest} is not written, or gone", file=sys.stderr)
    return not damage


def _examine(files: CheckpointFiles, read_everything: bool) -> dict[str, Any] | None:
    """None for a checkpoint that a running job pruned meanwhile."""
    damage, shards = [], []
    try:
        shards = files.open()
    except (DamagedStateError, OSError) as error:
        damage.append(_as_damage(error))
    for shard in shards:
        try:
            shard.verify() if read_everything else shard.check_header()
        except (DamagedStateError, OSError) as error:
            damage.append(_as_damage(error))
    if not files.manifest.exists():
        return None
    size_bytes = sum(shard.size_bytes for shard in shards)
    facts = {"step": files.id.step, "generation": files.id.generation, "path": str(files.folder)}
    return {**facts, "size_bytes": size_bytes, "damage": damage}


def _as_damage(error: DamagedStateError | OSError) -> str:
    if isinstance(error, StoreError):  # the files may well be sound
        raise error
    return str(error)
