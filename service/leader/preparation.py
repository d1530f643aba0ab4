"""Gets a job ready to ask for devices, on a thread: takes its output, tokenises its data, and records its run."""

import collections
import contextlib
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future

from everstep.service.access.permits import check_reach
from everstep.service.cluster.tokenising import MapOnNodes
from everstep.service.leader.amendments import amend, check_next_operation, record_notices, spec_to_store
from everstep.service.leader.live_amendments import LiveAmendments
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.provenance import OwnResults, take_output
from everstep.service.operations.waiting import awaited_jobs, news_of
from everstep.service.planner.demand import Demand
from everstep.service.runs.extending import Length
from everstep.service.runs.forking import holding_parent
from everstep.service.runs.records import record_code
from everstep.service.runs.resolving import record_run, resolve
from everstep.service.runs.validation import validate
from everstep.service.spec.schema import JobSpec
from everstep.service.store.store import AWAITING, READING, Change, Job
from everstep.workers.contract.config import AnyConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.data.parts import Progress, Tokenising
from everstep.workers.records.run_record import require_config
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputInUseError, OutputLock
from everstep.workers.storage.store_errors import is_outage

_log = logging.getLogger(__name__)
_READERS = collections.defaultdict[str, threading.Semaphore](lambda: threading.Semaphore(2))  # by owner
_RETRY_SECONDS = 0.5
_RECHECK_SECONDS = 5
_AWAITING_SECONDS = 1


class Preparation:
    def __init__(self, jobs: Jobs, job: Job) -> None:
        self._jobs = jobs
        self._job = job
        self._output = Output(str(job.spec.output))
        self._lock: OutputLock | None = None
        self._closed = threading.Event()
        self._readers = _READERS[job.owner]
        self._checker: threading.Thread | None = None
        self.live = LiveAmendments(jobs, self._closed, self._turn_to_read)
        self.reason = AWAITING if job.is_waiting else READING
        self.demand_without_nodes: Demand | None = None  # so that an empty cluster can grow for it
        self.result: Future[AnyConfig] = Future()
        threading.Thread(target=self._run, name="preparation", daemon=True).start()

    def close(self) -> None:
        """Frees the output, as soon as nothing more is written to it."""
        self._closed.set()
        self.result.add_done_callback(lambda _: self._lock.release() if self._lock else None)

    def check_operations(self, job: Job) -> None:
        """While the job trains. It does not wait."""
        if job.has_controller and job.unchecked_operations and not (self._checker and self._checker.is_alive()):
            self._checker = threading.Thread(target=self._check_next_operation, args=[job], name="check", daemon=True)
            self._checker.start()

    def _run(self) -> None:
        try:
            if self._job.is_waiting:
                self._await_others()
            with holding_parent(self._job.spec):
                config = self._rejoin() if self._job.has_controller else self._prepare()
            self.result.set_result(config)
        except Exception as error:
            self.result.set_exception(error)
        self._jobs.changed.set()

    def _await_others(self) -> None:
        jobs, job, known = self._jobs, self._job, None
        while True:
            if (news := news_of(jobs.store, job.spec)) != known:  # which spares their outputs a read in each turn
                if not (awaited := awaited_jobs(jobs.store, job.spec, jobs.owner_of(job))):
                    break
                known, reason = news, awaited[0].reason
            self._wait(reason, _AWAITING_SECONDS)
        self.reason = READING
        with self._turn_to_read():  # it may read what the others have made
            jobs.check(job.spec, jobs.owner_of(job), has_begun=True)

    def _rejoin(self) -> AnyConfig:
        self._lock = OutputLock(self._output, first=False)
        config = require_config(self._output)
        if self._job.run_id is None:
            take_output(self._jobs.store, self._job, self._output)
        return config

    def _prepare(self) -> AnyConfig:
        jobs, job = self._jobs, self._job
        check_reach(job.spec, jobs.owner_of(job), jobs.settings.roots)  # it may have waited for long
        while self._lock is None:
            try:
                self._lock = OutputLock(self._output, first=True)
            except OutputInUseError:
                self._wait("It waits for its output, in which another process is at work.")
        job, was_refused = self._amended()
        with jobs.hub_access(job.spec, jobs.owner_of(job)):
            OwnResults(jobs.store, job, self._output).require_output()
            try:
                config = self._recorded(job.spec)
            except InputError as error:
                if is_outage(error) or not (was_refused and job.run_id and job.status.step):
                    raise
                # Whatever made the operation impossible must not end a run that was stopped only for it.
                config = require_config(self._output)
        take_output(jobs.store, job, self._output)
        return config

    def _amended(self) -> tuple[Job, bool]:
        """The job after its operations, and whether any was refused."""
        was_refused = False
        while (job := self._jobs.get(self._job.id)).must_stop_for_an_operation:
            operation = next(operation for operation in job.acts if operation.needs_a_stop)
            self.reason = f"It is being changed, as {operation.user} asked."
            self._check_open()
            was_refused |= not amend(self._jobs, job, operation, self._tokenising())
        return job, was_refused

    def _recorded(self, spec: JobSpec) -> AnyConfig:
        if spec.brings_code:
            self._jobs.store.confirm_lead()
            return record_code(spec)
        while not (nodes := self._jobs.nodes):  # they decide its precision
            self.demand_without_nodes = self.demand_without_nodes or validate(spec, ()).demand
            self._wait("It waits for the cluster to have a node with devices.")
        self.reason = READING
        with self._turn_to_read():
            resolved = resolve(spec, nodes, self._tokenising())
        self._check_open()
        self._jobs.store.confirm_lead()
        record_run(spec, resolved)
        if Length.of(resolved.spec.train) != Length.of(spec.train):  # a raised length has become an entry of changes
            plain = resolved.spec.plain()
            self._jobs.store.change(self._job, lambda now: Change(columns={"spec": spec_to_store(now, plain, ())}))
        record_notices(self._jobs.store, self._job, self._output, resolved.notices)
        return resolved.config

    def _check_next_operation(self, job: Job) -> None:
        try:
            if not self.live.carry_out(job.id, operation := job.unchecked_operations[0], self._tokenising()):
                with self._turn_to_read():
                    if (job := self._jobs.get(job.id)).unchecked_operations[:1] == [operation]:
                        check_next_operation(self._jobs, job, self._tokenising())
        except Exception as error:  # an outage, or the end of this leader or of the job
            _log.info("An operation of job %s is checked again later: %r", job.id, error)
            self._closed.wait(_RECHECK_SECONDS)
        self._jobs.changed.set()

    @contextlib.contextmanager
    def _turn_to_read(self) -> Iterator[None]:
        while not self._readers.acquire(timeout=_RETRY_SECONDS):
            self._check_open()
        try:
            yield
        finally:
            self._readers.release()

    def _tokenising(self) -> Tokenising:
        on_nodes = MapOnNodes([node.id for node in self._jobs.nodes])
        return Tokenising(on_nodes, self._show_progress, on_nodes.map_files)

    def _show_progress(self, progress: Progress) -> None:
        self.reason = f"Its data is being tokenised: {progress}."
        self._check_open()

    def _wait(self, reason: str, seconds: float = _RETRY_SECONDS) -> None:
        self.reason = reason
        self._closed.wait(seconds)
        self._check_open()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError
