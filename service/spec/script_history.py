"""Stores what is known of a run's `command` in its output, for whichever controller or job comes next."""

import contextlib
import dataclasses
import json

from everstep.service.recovery.restarts import ScriptHistory
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.errors import InputError
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.json_lines import read_last_line, read_lines
from everstep.workers.storage.output import Output, check_version
from everstep.workers.storage.place import Place

FORMAT_VERSION = 1


def read_history(output: Output) -> ScriptHistory:
    place = _place(output)
    try:
        plain = json.loads(place.read_bytes())
        check_version(place, plain.pop("version"), FORMAT_VERSION)
        return from_plain(ScriptHistory, plain)
    except (FileNotFoundError, NotADirectoryError):
        return _from_logs(output)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"output holds {place}, which is not the record of a command's starts ({error!r}). Restore or remove it."
        ) from None


def write_history(output: Output, history: ScriptHistory) -> None:
    output.generations.make_folder()
    _place(output).overwrite(json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(history)}).encode())


def _from_logs(output: Output) -> ScriptHistory:
    """For a run that has no such record: one that never started, or that an earlier release started."""
    sizes = [event["devices"] for event in read_lines(output.events) if "devices" in event]
    return ScriptHistory(sizes[-1] if sizes else 0, uses_loop=_has_traces_of_loop(output))


def _has_traces_of_loop(output: Output) -> bool:
    """By their content, since a script may write a `checkpoints` or a `steps.jsonl` of its own there."""
    with contextlib.suppress(ValueError, OSError):
        if isinstance(last := read_last_line(output.steps), dict) and {"step", "generation"} <= last.keys():
            return True
    return bool(list_checkpoints(output))


def _place(output: Output) -> Place:
    return output.generations / "script.json"
