"""Keeps what users ask of the job of `everstep run` in its output, since its database ends with the process."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from everstep.service.domain.job_state import Operation, OperationKind
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.updates import OF_THE_QUEUE
from everstep.service.store.store import Change, Job, Store, acts_column
from everstep.service.store.tables import digest
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import RunRecord, read_any_record
from everstep.workers.state.checkpoints import steps_made
from everstep.workers.storage.output import Output, check_version
from everstep.workers.storage.path import StoragePath

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Kept:
    given: str  # the digest of the spec that the command was given
    run_id: str | None
    of_the_queue: dict[str, Any]
    acts: tuple[Operation, ...]


@dataclass(frozen=True)
class Steered:
    given: JobSpec
    spec: JobSpec  # with the acts that are done
    acts: tuple[Operation, ...] = ()  # that are not
    is_kept: bool = False


def steered(given: JobSpec) -> Steered:
    """The same spec goes on as it was steered. One that was edited has the last word, but for the pending acts."""
    output = Output(str(given.output))
    if (kept := _read(output)) is None:
        return Steered(given, given)
    record = read_any_record(output)
    if kept.run_id not in (None, record and record.config.run_id):
        return Steered(given, given)
    acts = kept.acts
    if isinstance(record, RunRecord) and (last := record.operation) and steps_made(output) >= last.first_step:
        acts = tuple(one for one in acts if (one.id, one.kind) != (last.id, OperationKind.ROLLBACK))  # it is done
    if kept.given != _digest(given):
        return Steered(given, given, acts)
    plain = record.spec if isinstance(record, RunRecord) else given.plain()
    return Steered(given, JobSpec.model_validate(plain | kept.of_the_queue), acts, is_kept=True)


class KeepingStore(Store):
    _job_id: str | None = None

    def keep(self, job: Job, so_far: Steered) -> None:
        """Gives a new job the acts that are not done, and keeps its acts from now on."""
        self._output, self._lock = Output(str(job.spec.output)), threading.Lock()
        self._last = self._kept(job, _digest(so_far.given))
        self._job_id, self._is_steered = job.id, so_far.is_kept
        if so_far.acts:
            self.update(job, dataclasses.replace(job.status, step=steps_made(self._output)), **acts_column(so_far.acts))
        elif not so_far.is_kept:
            _place(self._output).remove()

    def change(self, job: Job, decide: Callable[[Job], Change]) -> None:
        super().change(job, decide)
        if job.id == self._job_id:
            with self._lock, contextlib.suppress(OSError):  # the next change tries again
                self._write(self._kept(self.job(job.id) or job, self._last.given))

    def _kept(self, job: Job, given: str) -> _Kept:
        return _Kept(given, job.run_id, {field: job.plain_spec[field] for field in OF_THE_QUEUE}, job.acts)

    def _write(self, kept: _Kept) -> None:
        self._is_steered |= bool(kept.acts) or kept.of_the_queue != self._last.of_the_queue
        if self._is_steered and kept != self._last:
            self._output.journals.make_folder(parents=True)
            _place(self._output).overwrite(json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(kept)}).encode())
            self._last = kept


def _place(output: Output) -> StoragePath:
    return output.journals / "acts.json"


def _digest(spec: JobSpec) -> str:
    return digest(json.dumps(spec.plain(), sort_keys=True))


def _read(output: Output) -> _Kept | None:
    try:
        plain = json.loads(_place(output).read_bytes())
        check_version(_place(output), plain.pop("version"), FORMAT_VERSION)
        return from_plain(_Kept, plain)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"output holds {_place(output)}, which is damaged ({error!r}). Remove it.") from None
