"""Gets a job ready to ask for devices, on a thread: takes its output, tokenises its data, and records its run."""

import collections
import threading
from concurrent.futures import CancelledError, Future

from everstep.service.access.permits import check_reach
from everstep.service.amendments import amend
from everstep.service.cluster.tokenising import MapOnNodes
from everstep.service.jobs import Jobs
from everstep.service.planner.demand import Demand
from everstep.service.spec.forking import holding_parent
from everstep.service.spec.own_code import record_code
from everstep.service.spec.resolving import record_run, resolve
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.validation import validate
from everstep.service.store.store import Job
from everstep.workers.contract.config import AnyConfig
from everstep.workers.data.parts import Progress, Tokenising
from everstep.workers.storage.hub_access import using_token
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputInUseError, OutputLock

_READERS = collections.defaultdict[str, threading.Semaphore](lambda: threading.Semaphore(2))  # by owner
_READING = "Its data is being read."
_RETRY_SECONDS = 0.5


class Preparation:
    def __init__(self, jobs: Jobs, job: Job) -> None:
        self._jobs = jobs
        self._job = job
        self._output = Output(str(job.spec.output))
        self._lock: OutputLock | None = None
        self._closed = threading.Event()
        self._readers = _READERS[job.owner]
        self.reason = _READING
        self.demand_without_nodes: Demand | None = None  # so that an empty cluster can grow for it
        self.result: Future[AnyConfig] = Future()
        threading.Thread(target=self._run, name="preparation", daemon=True).start()

    def close(self) -> None:
        """Frees the output, as soon as nothing more is written to it."""
        self._closed.set()
        self.result.add_done_callback(lambda _: self._lock.release() if self._lock else None)

    def _run(self) -> None:
        try:
            with holding_parent(self._job.spec):
                config = self._rejoin() if self._job.has_controller else self._prepare()
            self.result.set_result(config)
        except Exception as error:
            self.result.set_exception(error)
        self._jobs.changed.set()

    def _rejoin(self) -> AnyConfig:
        self._lock = OutputLock(self._output, first=False)
        return self._output.require_config()

    def _prepare(self) -> AnyConfig:
        jobs, spec = self._jobs, self._job.spec
        check_reach(spec, jobs.owner_of(self._job), jobs.settings.roots)  # it may have waited for long
        while self._lock is None:
            try:
                self._lock = OutputLock(self._output, first=True)
            except OutputInUseError:
                self._wait("It waits for its output, in which another process is at work.")
        if spec.brings_code:
            jobs.store.confirm_lead()
            return record_code(spec)
        with using_token(jobs.vault.values(self._job.owner, spec.secrets).get("HF_TOKEN")):
            spec = self._amended()
            while not (nodes := jobs.nodes):  # they settle its precision
                self.demand_without_nodes = self.demand_without_nodes or validate(spec, ()).demand
                self._wait("It waits for the cluster to have a node with devices.")
            self.reason = _READING
            while not self._readers.acquire(timeout=_RETRY_SECONDS):
                self._check_open()
            try:
                resolved = resolve(spec, nodes, self._tokenising())
            finally:
                self._readers.release()
        self._check_open()
        jobs.store.confirm_lead()
        record_run(spec, resolved)
        return resolved.config

    def _amended(self) -> JobSpec:
        while (job := self._jobs.get(self._job.id)).must_stop_for_an_act:
            act = next(act for act in job.acts if act.needs_a_stop)
            self.reason = f"It is being changed, as {act.user} asked."
            self._check_open()
            amend(self._jobs.store, job, act, self._tokenising())
        return job.spec

    def _tokenising(self) -> Tokenising:
        return Tokenising(MapOnNodes([node.id for node in self._jobs.nodes]), self._show_progress)

    def _show_progress(self, progress: Progress) -> None:
        self.reason = f"Its data is being tokenised: {progress}."
        self._check_open()

    def _wait(self, reason: str) -> None:
        self.reason = reason
        self._closed.wait(_RETRY_SECONDS)
        self._check_open()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError
