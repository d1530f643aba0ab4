"""Stores in a run's output what the run is, and what the starts of its `command` have shown."""

import contextlib
import dataclasses
import json

from everstep.service.domain.job_state import ScriptHistory
from everstep.service.spec.documents import dump_document
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import CodeRecord, RunRecord, write_record
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.json_lines import read_last_line, read_lines
from everstep.workers.storage.output import Output, check_version
from everstep.workers.storage.path import StoragePath

_HEADING = "# The whole spec of this run, as it now stands. Everstep rewrites this file.\n"


def write_run(output: Output, record: RunRecord | CodeRecord) -> None:
    write_record(output, record)
    output.spec.overwrite((_HEADING + dump_document(record.spec, allow_unicode=True)).encode())


FORMAT_VERSION = 1


def read_history(output: Output) -> ScriptHistory:
    path = _place(output)
    try:
        plain = json.loads(path.read_bytes())
        check_version(path, plain.pop("version"), FORMAT_VERSION)
        return from_plain(ScriptHistory, plain)
    except (FileNotFoundError, NotADirectoryError):
        return _from_logs(output)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"output holds {path}, which is not the record of a command's starts ({error!r}). Restore or remove it."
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


def _place(output: Output) -> StoragePath:
    return output.generations / "script.json"
