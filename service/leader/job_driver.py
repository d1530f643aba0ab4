"""Takes one active job from the database to its end: prepares it, then keeps a controller on it."""

import dataclasses
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from everstep.service.cluster import actors
from everstep.service.cluster.reservations import Reservations
from everstep.service.controller.actor import ControllerHandle, ControllerLostError
from everstep.service.controller.messages import Directives
from everstep.service.domain.events import ROLLED_BACK, Entry, EntryKind, change_the_run, service_event
from everstep.service.domain.job_state import Because, DesiredState, JobState, JobStatus, OperationKind, Stop
from everstep.service.leader.amendments import spec_to_store
from everstep.service.leader.next_controller import JournalRecovery, controller_settings, discard_journal
from everstep.service.leader.preparation import Preparation
from everstep.service.operations.drills import pardoned
from everstep.service.operations.jobs import Jobs, resumed_by_the_service
from everstep.service.operations.provenance import abandon_in_earlier_jobs
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.runs.demand import demand_of, own_code_demand
from everstep.service.runs.run_inputs import have_changed
from everstep.service.scheduler.allocation import Claim, Devices, Grant, Standing, devices_of, shares_of
from everstep.service.store.database import OUTAGES
from everstep.service.store.node_history import strikes_for_job
from everstep.service.store.store import Change, Job, wish_columns
from everstep.service.store.transactions import DeposedError
from everstep.workers.contract.config import AnyConfig, CodeConfig, RunConfig
from everstep.workers.contract.errors import EverstepError, InputError
from everstep.workers.records.run_record import RunRecord
from everstep.workers.storage.store_errors import is_outage

_MAX_CONTROLLERS_WITHOUT_PROGRESS = 5
_SWAP_SECONDS = 10  # a node whose share changes stays granted while Ray replaces its placement group
_RETRY_SECONDS = 2


class JobDriver:
    """Every method may be repeated, by this leader or the next. The database records each action before Ray does."""

    def __init__(self, jobs: Jobs, job: Job, detached: bool) -> None:
        self._jobs = jobs
        self._store = jobs.store
        self._detached = detached
        self._preparation = Preparation(jobs, job)
        self._prepared_at = time.monotonic()
        self._is_retrying = False
        self._config: AnyConfig | None = None
        self._controller: ControllerHandle | None = None
        self._journal_recovery: JournalRecovery | None = None
        self._has_waited = False  # for devices, since it was prepared
        self._inputs_changed: Future[bool] | None = None
        self._reserved_at: dict[str, float] = {}
        self._lost_at_steps: list[int] = []
        self._failure: str | None = None  # for which a last controller is saving the job
        self._yields: str | None = None  # to whom, and why
        self._standing = Standing()
        self._held_devices = job.status.held_devices
        self.has_ended = False

    def close(self) -> None:
        self._preparation.close()
        if self._journal_recovery:
            self._journal_recovery.close()
        self.has_ended = True

    def claim(self, job: Job) -> Claim | None:
        """Returns what the job asks of the cluster, or None while its data is being read and once it has ended."""
        self._preparation.check_operations(job)
        self._preparation.live.hear(
            job, self._controller.last.missed if self._controller and self._controller.last else None
        )
        if not job.has_controller and job.must_stop_for_an_operation and self._config:
            self._config = None
            self._prepare_anew(job)
        if not job.has_controller and job.wish is not DesiredState.RUN and not _owes_an_operation(job):
            self._end_as_asked(job)
            return None
        self._config = self._config or self._prepared(job)
        if self._config is None or (job.must_stop_for_an_operation and not job.has_controller):
            return None
        if isinstance(self._config, CodeConfig):
            return self._claim(job, own_code_demand(job.spec, job.status.script))
        demand = demand_of(job.spec, self._config.model.architecture, self._config.train.precision)
        return self._claim(job, dataclasses.replace(demand, global_batch_size=self._config.train.global_batch_size))

    def claim_on_empty_cluster(self, job: Job) -> Claim | None:
        demand = self._preparation.demand_without_nodes
        return self._claim(job, demand) if demand and not self.has_ended else None

    def drive(
        self,
        job: Job,
        claim: Claim,
        grant: Grant,
        reservations: Reservations,
        nodes: Mapping[str, Node],
        preempted: frozenset[str],
    ) -> None:
        self._standing = grant.standing
        if self._controller and self._controller.last:
            may_use = self._controller.devices_it_may_use()
        else:
            may_use = reservations.holdings_of(job.id) if job.has_controller else frozenset()
            if may_use:  # until an adopted controller has said which devices it excludes, it gets no others
                grant = dataclasses.replace(
                    grant, nodes=shares_of(grant.nodes, may_use), spares=shares_of(grant.spares, may_use)
                )
        held, now = reservations.hold(job.id, grant.devices | may_use, nodes), time.monotonic()
        self._held_devices = len(reservations.holdings_of(job.id))
        if claim.demand.is_deviceless:  # Ray has nothing to reserve for it
            held = {node.id for node in grant.nodes}
        recent = {node_id: at for node_id, at in self._reserved_at.items() if now - at < _SWAP_SECONDS}
        reserved = self._reserved_at = recent | dict.fromkeys(held, now)
        granted, spares = (tuple(node for node in part if node.id in reserved) for part in (grant.nodes, grant.spares))
        desired, stop = self._desired_state(job, grant)
        strikes = strikes_for_job(self._store.node_history.strikes(), job.id, granted + spares)
        directives = Directives(
            desired, claim.demand, granted, preempted, spares, self._store.term, job.acts, stop, strikes
        )
        directives = dataclasses.replace(
            directives,
            needed_steps=self._store.needed_steps(job),
            scores=job.unlogged_scores,
            shortage=grant.shortage,
            eviction=grant.eviction,
            amendment=self._preparation.live.offer,
        )
        if self._journal_recovery:
            self._replace_controller(job, directives, self._journal_recovery, may_use)
        elif job.has_controller:
            try:
                self._exchange(job, directives)
            except ControllerLostError as error:
                self._lose_controller(job, str(error))
        elif grant.shortage or {node.id for node in grant.nodes} - held:
            self._wait(job, grant.shortage or "It waits for Ray to reserve its devices.")
            self._has_waited, self._inputs_changed = True, None
        elif self._has_current_inputs(job):
            self._end_actors(job)  # any that a leader did not live to end
            self._start_controller(job, directives)

    def _claim(self, job: Job, demand: Demand) -> Claim:
        claim = Claim(
            job.id,
            demand,
            is_saved=not job.has_controller,
            owner=job.owner,
            priority=job.spec.priority,
            queued_at=job.queued_at,
            started_at=(job.started_at or job.created_at) if job.has_controller else None,
            is_leaving=job.wish is not DesiredState.RUN or self._yields is not None,
            standing=self._standing,
            may_restart=not job.spec.command or job.status.script.may_restart(job.spec.resume_command),
        )
        if self._controller is None or (last := self._controller.last) is None:
            # No reservation says where a job without devices runs.
            workers = job.status.workers if demand.is_deviceless else ()
            return dataclasses.replace(claim, in_use=frozenset((worker.node_id, worker.device) for worker in workers))
        return dataclasses.replace(
            claim,
            unreachable=last.unreachable,
            is_saved=not last.in_use,
            in_use=last.in_use,
            slowdowns=dict(last.slowdowns),
        )

    def _prepared(self, job: Job) -> AnyConfig | None:
        if not self._preparation.result.done():
            if not (job.has_controller or self._is_retrying):
                self._wait(job, self._preparation.reason)
            return None
        try:
            config = self._preparation.result.result()
        except DeposedError:
            raise
        except OUTAGES:
            self._prepare_again(job)
        except Exception as error:
            is_explained = isinstance(error, EverstepError | OSError)
            problem = str(error) if is_explained else f"The job could not be prepared:\n{traceback.format_exc()}"
            if job.wish is DesiredState.CANCEL:
                self._end_as_asked(job)
            elif job.has_controller:  # it trains on, and its output may come back
                self._wait(job, f"The service cannot read its output: {problem}")
                self._prepare_again(job)
            elif any(operation.kind is OperationKind.ROLLBACK for operation in job.acts):  # which may be half done
                self._wait(job, f"It waits to finish its rollback: {problem}")
                self._prepare_again(job)
            elif is_outage(error):
                self._wait(job, f"It waits for a store that does not answer: {problem}")
                self._prepare_again(job)
            else:
                self._fail(job, problem)
        else:
            self._store.update(job, total_steps=config.train.steps if isinstance(config, RunConfig) else None)
            return config
        return None

    def _has_current_inputs(self, job: Job) -> bool:
        """Checks whether the job's files were rewritten while it waited to start, and if so prepares it again."""
        if job.epoch or not (self._has_waited and isinstance(self._config, RunConfig)):
            return True
        if self._inputs_changed is None:  # on a thread, so that a store that hangs holds up no other job
            thread = ThreadPoolExecutor(1, "inputs")
            self._inputs_changed = thread.submit(have_changed, job.spec, self._config)
            self._inputs_changed.add_done_callback(lambda _: self._jobs.changed.set())
            thread.shutdown(wait=False)
        if not self._inputs_changed.done():
            return False
        if self._inputs_changed.exception() or self._inputs_changed.result():
            self._config = None
            self._prepare_anew(job)
        return self._config is not None

    def _prepare_again(self, job: Job) -> None:
        if time.monotonic() - self._prepared_at > _RETRY_SECONDS:
            self._prepare_anew(job)
            self._is_retrying = True

    def _prepare_anew(self, job: Job) -> None:
        self._preparation.close()
        self._preparation, self._prepared_at = Preparation(self._jobs, job), time.monotonic()
        self._has_waited, self._inputs_changed = False, None

    def _desired_state(self, job: Job, grant: Grant) -> tuple[DesiredState, Stop | None]:
        if job.wish is not DesiredState.RUN or not job.has_controller:
            return job.wish, job.stop
        if grant.must_yield and not self._yields:
            self._store.update(job, entries=service_event("yielding", job.status.step, grant.must_yield))
            self._yields = grant.must_yield
        if self._yields:
            return DesiredState.PAUSE, Stop(Because.SCHEDULER, self._yields)
        if job.must_stop_for_an_operation:
            user, kind = next((one.user, one.kind) for one in job.acts if one.needs_a_stop)
            return DesiredState.PAUSE, Stop(Because(kind), f"It stops for {user}'s {kind}.", user)
        return DesiredState.RUN, None

    def _wait(self, job: Job, reason: str) -> None:
        if (job.status.reason, job.status.held_devices) != (reason, held := self._held_devices):
            self._store.change(
                job, lambda now: Change(dataclasses.replace(now.status, reason=reason, held_devices=held))
            )

    def _start_controller(
        self, job: Job, directives: Directives, how_lost: str | None = None, inherited: Devices = frozenset()
    ) -> None:
        """Starts a controller. `how_lost` says what became of the one that it replaces."""
        assert self._config
        replaces_lost, secrets = how_lost is not None, {}
        try:
            secrets = self._jobs.vault.values(job.owner, job.spec.secrets)
        except InputError as error:
            if not replaces_lost:
                self._fail(job, str(error))
                return
            self._failure = self._failure or str(error)
        settings = controller_settings(
            job, self._jobs.owner_of(job), self._config, secrets, replaces_lost, self._detached
        )
        settings = dataclasses.replace(settings, how_lost=how_lost or "", inherited_devices=inherited)
        if self._failure:  # a tracker may be the very cause
            policy = dataclasses.replace(settings.policy, tracking=None)
            settings = dataclasses.replace(settings, failure=self._failure, policy=policy)
        started_at = job.started_at if replaces_lost else time.time()
        # Stored first: a controller that the database does not know of would never be replaced or ended.
        columns = {"epoch": settings.epoch, "has_controller": True, "journal_cursor": 0, "started_at": started_at}
        self._store.update(job, settings.status, [] if replaces_lost else _starting_event(job, directives), **columns)
        self._controller = ControllerHandle.start(settings, directives)
        self._jobs.changed.set()

    def _exchange(self, job: Job, directives: Directives) -> None:
        self._controller = self._controller or ControllerHandle.adopt(job.id, job.epoch)
        self._controller.on_next_event(self._jobs.changed.set)
        report = self._controller.exchange(directives, job.journal_cursor)
        if report is None:
            return
        entries = self._taken_in(
            job, [entry for entry in report.entries if entry.number > job.journal_cursor], report.record
        )
        status = dataclasses.replace(report.status, held_devices=self._held_devices)
        if status.state.is_active:
            self._store.update(job, status, entries)
            if report.crash:
                raise ControllerLostError(report.crash)
        elif status.state is JobState.SUSPENDED and job.wish is DesiredState.RUN and not report.suspends_itself:
            if _last_change(job, entries) == JobState.SUSPENDED:  # by a service that did not live to store that
                entries += resumed_by_the_service(job)
            queued = dataclasses.replace(status, state=JobState.QUEUED, reason=self._yields)
            self._store.update(job, queued, entries, has_controller=False)
            self._clear_away(job)
        else:
            self._end(job, status, entries, report.suspends_itself)

    def _taken_in(self, job: Job, entries: Sequence[Entry], record: RunRecord | None) -> list[Entry]:
        """A controller's entries, as they are to be stored. What it has changed in the run joins the job's spec."""
        if record and change_the_run(entries):
            done = [one for one in job.acts if record.operation and one.id == record.operation.id]
            steps, self._config = {"total_steps": record.config.train.steps}, record.config
            self._store.change(
                job, lambda now: Change(columns={"spec": spec_to_store(now, record.spec, done), **steps})
            )
        for event in (entry.record for entry in entries if entry.record.get("kind") == ROLLED_BACK):
            abandon_in_earlier_jobs(self._store, job, event["step"])
        return [pardoned(self._store, job, entry) for entry in entries]

    def _lose_controller(self, job: Job, how: str) -> None:
        self._store.confirm_lead()  # to a leader that was frozen, every controller seems silent
        actors.end_actors(actors.controller_names(job.id))
        self._controller, self._journal_recovery = None, JournalRecovery(job, how, self._jobs.changed.set)

    def _replace_controller(self, job: Job, directives: Directives, recovery: JournalRecovery, held: Devices) -> None:
        if not recovery.entries.done():
            if job.wish is DesiredState.CANCEL:
                self._end_as_asked(job)
            return
        entries = self._taken_in(job, recovery.entries.result(), recovery.record)
        # What those generations made is this job's own, even if no controller lives to tell of them.
        generation = max([job.status.generation, *(entry.record.get("generation", 0) for entry in entries)])
        job = dataclasses.replace(job, status=dataclasses.replace(job.status, generation=generation))
        self._store.update(job, job.status, entries)
        self._journal_recovery = None
        self._lost_at_steps.append(job.status.step)
        if self._failure:
            self._fail(job, f"{self._failure}\nThe steps since its last checkpoint are lost.")
            return
        if self._lost_at_steps.count(job.status.step) >= _MAX_CONTROLLERS_WITHOUT_PROGRESS:
            self._failure = f"Its controller was lost again and again, the last time: {recovery.how_lost}"
        now = self._jobs.get(job.id)  # the entries may have answered an operation, and changed the spec
        self._start_controller(now, dataclasses.replace(directives, operations=now.acts), recovery.how_lost, held)
        discard_journal(job)

    def _fail(self, job: Job, reason: str) -> None:
        """Ends a job that has no controller, as does the next."""
        entries = service_event(JobState.FAILED, job.status.step, reason)
        self._end(job, dataclasses.replace(job.status, state=JobState.FAILED, reason=reason), entries)

    def _end_as_asked(self, job: Job) -> None:
        if job.stop and job.stop.back_to:  # the operation's own event tells of this
            self._end(job, dataclasses.replace(job.status, state=job.stop.back_to, reason=job.stop.message or None), [])
            return
        state = JobState.CANCELLED if job.wish is DesiredState.CANCEL else JobState.SUSPENDED
        entries = _stop_event(job, state) if state is JobState.CANCELLED else []
        self._end(job, dataclasses.replace(job.status, state=state, reason=None), entries)

    def _end(self, job: Job, status: JobStatus, entries: Sequence[Entry], suspends_itself: bool = False) -> None:
        status = dataclasses.replace(status, workers=(), held_devices=0)

        def decide(now: Job) -> Change:
            columns: dict[str, object] = {"has_controller": False}
            back_to = now.stop.back_to if now.stop else None
            if suspends_itself and now.wish is not DesiredState.CANCEL:
                columns["wish"] = DesiredState.SUSPEND
            elif back_to in (JobState.FAILED, JobState.SUCCEEDED):
                columns |= wish_columns(DesiredState.RUN)
            is_cancelled_since = status.state is JobState.SUSPENDED and now.wish is DesiredState.CANCEL
            has_new_operation = _owes_an_operation(now) and (job.has_controller or now.acts != job.acts)
            if is_cancelled_since or has_new_operation:
                return Change(dataclasses.replace(status, state=JobState.QUEUED), entries, columns)
            answered, refusals = {entry.record.get("act") for entry in entries}, []
            for operation in (one for one in now.acts if one.id not in answered):
                message = f"The job stopped before {operation.user}'s {operation.kind}."
                refusals += service_event("refused", status.step, message, act=operation.id, user=operation.user)
            # Its controller may have stopped for another cause, and a job is told only once that it is suspended.
            is_untold = status.state is JobState.SUSPENDED and status.state not in (back_to, _last_change(now, entries))
            return Change(
                status, [*entries, *(_stop_event(now, status.state) if is_untold else ()), *refusals], columns
            )

        self.close()
        self._store.change(job, decide)
        self._clear_away(job)

    def _clear_away(self, job: Job) -> None:
        self._controller = self._yields = None
        self._end_actors(job)
        if job.has_controller:
            discard_journal(job)
        self._jobs.changed.set()

    def _end_actors(self, job: Job) -> None:
        if job.epoch:
            self._store.confirm_lead()
            actors.end_actors(name for name in actors.all_names() if actors.job_of(name) == job.id)


def _last_change(job: Job, entries: Sequence[Entry]) -> str:
    return job.tally.counting(entry.record for entry in entries if entry.kind is EntryKind.EVENT).change.kind


def _starting_event(job: Job, directives: Directives) -> list[Entry]:
    devices = len(devices_of(directives.nodes))
    what = f"{devices:,} device{'s' * (devices > 1)}" if devices and not directives.demand.is_deviceless else "a node"
    return service_event("starting", job.status.step, f"The scheduler has given it {what}.", because=Because.SCHEDULER)


def _stop_event(job: Job, state: JobState) -> list[Entry]:
    if job.stop is None:  # an earlier release was asked
        return service_event(state, job.status.step, f"The job was {state}.")
    return service_event(state, job.status.step, job.stop.message, because=job.stop.because, user=job.stop.user)


def _owes_an_operation(job: Job) -> bool:
    """A cancel need not wait for an update, which may have much data to read. A rollback may be half done."""
    return any(
        operation.kind is OperationKind.ROLLBACK or (operation.needs_a_stop and job.wish is not DesiredState.CANCEL)
        for operation in job.acts
    )
