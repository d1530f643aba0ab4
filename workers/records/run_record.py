"""Reads and writes run.json, which says which run an output holds."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, NoReturn

from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.config import AnyConfig, CodeConfig, RunConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.records.older_records import todays_model
from everstep.workers.storage.output import Output, check_version

FORMAT_VERSION = 4  # of run.json, and of the logs beside it


@dataclass(frozen=True)
class LastOperation:
    """The update or rollback that has made the record what it is, so that nobody carries it out twice."""

    id: str
    first_step: int  # the steps before it were left as they were
    at_step: int


@dataclass(frozen=True)
class RunRecord:
    spec: dict[str, Any]
    config: RunConfig
    operation: LastOperation | None = None


@dataclass(frozen=True)
class CodeRecord:
    spec: dict[str, Any]
    config: CodeConfig


def read_record(output: Output) -> RunRecord | None:
    if isinstance(record := read_any_record(output), CodeRecord):
        raise InputError(f"{output.root} holds a run of a job's own code, and no model of Everstep's making.")
    return record


def read_any_record(output: Output, copy: str | None = None) -> RunRecord | CodeRecord | None:
    """With `copy`, an earlier content of run.json is read in its place."""
    record: RunRecord | CodeRecord
    try:
        plain = json.loads(copy or output.record.read_bytes())
        check_version(output.record, version := plain.pop("version"), FORMAT_VERSION)
        if version < 4 and "model" in plain["config"]:
            plain["config"]["model"] = todays_model(plain["config"]["model"])
        record = from_plain(CodeRecord, plain) if "workdir" in plain["config"] else from_plain(RunRecord, plain)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"output holds {output.record}, which is not the record of an Everstep run ({error!r}). "
            "Restore the file, or choose another output."
        ) from None
    # The folder may have been moved since.
    return dataclasses.replace(record, config=dataclasses.replace(record.config, output=str(output.root)))  # type: ignore[arg-type]


def require_record(output: Output) -> RunRecord:
    return read_record(output) or _refuse(output)


def require_any_record(output: Output) -> RunRecord | CodeRecord:
    return read_any_record(output) or _refuse(output)


def require_config(output: Output) -> AnyConfig:
    return require_any_record(output).config


def _refuse(output: Output) -> NoReturn:
    raise InputError(f"{output.root} holds no run: it has no run.json. Give the `output` folder of a job.")


def write_record(output: Output, record: RunRecord | CodeRecord) -> None:
    plain = {"version": FORMAT_VERSION, **dataclasses.asdict(record)}
    output.record.overwrite(json.dumps(plain, indent=1).encode())
