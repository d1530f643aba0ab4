"""What users may do to jobs. It changes only the database; the leader's reconciler makes it so."""

import dataclasses
import secrets
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from everstep.service.access.permits import check_milestone_permit, check_output, check_permit, check_read_files
from everstep.service.access.vault import Vault, check_secret_names
from everstep.service.domain.events import UPDATED, Entry, service_event
from everstep.service.domain.job_state import (
    BY_THE_SERVICE,
    Because,
    DesiredState,
    JobState,
    NotFoundError,
    Operation,
    OperationKind,
    Stop,
    WrongStateError,
)
from everstep.service.domain.settings import Settings
from everstep.service.domain.users import ADMIN, ForbiddenError, User
from everstep.service.operations.dependants import check_base_stays, check_model_may_change
from everstep.service.operations.provenance import OwnResults
from everstep.service.operations.waiting import awaited_jobs
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.recovery.policy import ADD_RESUME_COMMAND
from everstep.service.runs.extending import as_extension
from everstep.service.runs.inputs import read_locations
from everstep.service.runs.operation_events import of_update
from everstep.service.runs.validation import Validated, validate, validate_new
from everstep.service.runs.waits import input_within
from everstep.service.scheduler.forecast import why_it_can_never_run
from everstep.service.spec.loading import parse_spec
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.updates import OF_THE_QUEUE, with_settings
from everstep.service.store.cluster_records import ClusterView
from everstep.service.store.store import Change, Job, Store, TakenError, wish_columns
from everstep.service.store.tables import digest
from everstep.workers.contract.errors import InputError
from everstep.workers.state.checkpoints import steps_made
from everstep.workers.storage.hub_access import token_of, using_token
from everstep.workers.storage.locations import canonical
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock

_PRIVATE_FILES = {"events.jsonl", "logs.jsonl", "journals", "run.json", "spec.yaml"}


class Jobs:
    def __init__(self, store: Store, nodes: Sequence[Node] = (), settings: Settings | None = None) -> None:
        """`nodes` stand for the cluster until a reconciler has seen it."""
        self.store = store
        self.settings = settings or Settings()
        self.vault = Vault(store.accounts, self.settings.secret_key)
        self.changed = threading.Event()  # wakes the reconciler
        if nodes:
            store.cluster.publish(ClusterView(tuple(nodes)))

    @property
    def nodes(self) -> Sequence[Node]:
        return self.store.cluster.view().nodes

    def get(self, job_id: str) -> Job:
        job = self.store.job(job_id)
        if job is None:
            raise NotFoundError(f"there is no job {job_id}. `everstep list` shows the ids.")
        return job

    def get_own(self, job_id: str, caller: User, deed: str = "change") -> Job:
        job = self.get(job_id)
        caller.require_ownership(job.id, job.owner, deed)
        return job

    def output_of(self, job: Job, caller: User) -> Output:
        """Checked anew, as the roots or the links in it may have changed since the job was submitted."""
        check_output(str(job.spec.output), caller, self.settings.roots)
        return Output(str(job.spec.output))

    def require_output(self, job: Job) -> None:
        """Refuses a job that has stopped, and whose output is no longer as it left it."""
        if not job.status.state.is_active:
            OwnResults(self.store, job, Output(str(job.spec.output))).require_output()

    def owner_of(self, job: Job) -> User:
        owner = self.store.accounts.user(job.owner)
        assert owner, "users are never removed"
        return owner

    def parse(self, document: Any, caller: User) -> JobSpec:
        """Where the usual output is closed to the caller, it goes to their own folder."""
        spec, roots = parse_spec(document, Path.cwd()), self.settings.roots
        if document.get("output") or roots.allows(caller, str(spec.output), to_write=True):
            return spec
        return parse_spec(document | {"output": f"{roots.own_folder(caller)}/runs/{spec.name}"}, Path.cwd())

    def check(
        self,
        spec: JobSpec,
        owner: User,
        nodes: Sequence[Node] | None = None,
        made: int | None = None,
        has_begun: bool = False,
    ) -> Validated:
        """Nothing about its waits or its evaluations stops a job that has begun."""
        is_new, roots = made is None and not has_begun, self.settings.roots
        check_secret_names(spec.secrets)
        check_permit(spec, owner, roots)
        if is_new:
            check_milestone_permit(spec, owner, roots)
        for place in () if owner.is_admin else _outputs_that_would_clash(str(spec.output)):
            if (first := self.store.first_job_in(place)) and first.owner != owner.name:
                raise ForbiddenError(f"output {spec.output} overlaps a run of {first.owner}'s. Choose another output.")
        awaited = {one.wait.output: one.job.spec for one in awaited_jobs(self.store, spec, owner)} if is_new else {}
        if not input_within(spec, awaited):
            check_read_files(spec, owner, roots)
            self._check_reads_no_records(spec, owner)
        nodes = self.nodes if nodes is None else nodes
        with self.hub_access(spec, owner):
            return validate_new(spec, nodes, awaited) if is_new else validate(spec, nodes, made)

    def hub_access(self, spec: JobSpec, owner: User) -> AbstractContextManager[None]:
        """In its block, this thread reaches the hub as the job would."""
        secrets = self.vault.values(owner.name, spec.secrets)
        return using_token(token_of(spec.env | secrets, owner.withheld_logins))

    def submit(self, spec: JobSpec, idempotency_key: str | None = None, caller: User = ADMIN) -> Job:
        # Each user has keys of their own.
        key = idempotency_key and (
            idempotency_key if caller.name == ADMIN.name else digest(f"{caller.name} {idempotency_key}")
        )
        if earlier := self._submitted_before(spec, key):
            return earlier
        validated = self.check(spec, caller)
        if not spec.brings_code:
            check_base_stays(self.store, spec, validated.demand.objective)
        try:
            self._check_output_is_free(spec)
            self._check_no_model_is_lost(spec)
            job = self.store.add_job(spec, key, caller.name)
        except (TakenError, InputError) as error:
            if earlier := self._submitted_before(spec, key):
                return earlier
            raise self._in_use(spec) if isinstance(error, TakenError) else error from None
        self.changed.set()
        return job

    def cancel(self, job_id: str, caller: User = ADMIN) -> Job:
        stop = Stop(Because.USER, f"{caller.name} cancelled the job.", caller.name)

        def decide(job: Job) -> Change:
            if job.status.state is not JobState.SUSPENDED:
                return _stopping(job, DesiredState.CANCEL, JobState.CANCELLED, stop)
            entries = service_event("cancelled", job.status.step, stop.message, because=stop.because, user=stop.user)
            status = dataclasses.replace(job.status, state=JobState.CANCELLED, reason=None)
            return Change(status, entries, wish_columns(DesiredState.CANCEL, stop))

        self.store.change(self.get_own(job_id, caller), decide)
        return self._changed(job_id)

    def suspend(
        self, job_id: str, desired: DesiredState = DesiredState.SUSPEND, caller: User = ADMIN, why: str | None = None
    ) -> Job:
        """With `why`, no user has asked for it."""
        stop = (
            Stop(Because.SERVICE, why) if why else Stop(Because.USER, f"{caller.name} suspended the job.", caller.name)
        )
        stop = BY_THE_SERVICE if desired is DesiredState.PAUSE else stop
        self.store.change(self.get_own(job_id, caller), lambda job: _stopping(job, desired, JobState.SUSPENDED, stop))
        return self._changed(job_id)

    def resume(self, job_id: str, caller: User = ADMIN, by_the_service: bool = False) -> Job:
        def decide(job: Job) -> Change:
            if _is_to_run(job):
                return Change()
            if job.status.state is not JobState.SUSPENDED:
                raise WrongStateError(
                    f"job {job.id} is {_standing(job)}, and only a suspended job can be resumed. "
                    "Once a job has ended, submit its spec again to go on with its run."
                )
            place_in_queue = job.queued_at if job.wish is DesiredState.PAUSE else time.time()
            queued = dataclasses.replace(job.status, state=JobState.QUEUED, reason=None)
            message = f"{caller.name} resumed the job."
            entries = service_event("resumed", job.status.step, message, because=Because.USER, user=caller.name)
            entries = resumed_by_the_service(job) if by_the_service else entries
            return Change(queued, entries, wish_columns(DesiredState.RUN) | {"queued_at": place_in_queue})

        job = self.get_own(job_id, caller)
        if job.status.state is JobState.SUSPENDED and job.wish is not DesiredState.PAUSE:  # which no user had stopped
            try:
                self.require_output(job)
                self.check(job.spec, self.owner_of(job), nodes=(), has_begun=not job.is_waiting)
                self._check_output_is_free(job.spec)
                self._check_no_model_is_lost(job.spec)
            except (InputError, WrongStateError):
                if not _is_to_run(self.get(job_id)):  # or another request has just resumed it, and it is in its own way
                    raise
        try:
            self.store.change(job, decide)
        except TakenError:
            raise self._in_use(job.spec) from None
        return self._changed(job_id)

    def resize(self, job_id: str, devices: Any, caller: User = ADMIN) -> Job:
        self.requeue(self.get_own(job_id, caller), {"resources.devices": devices}, caller)
        return self.get(job_id)

    def requeue(self, job: Job, settings: Mapping[str, Any], caller: User) -> Job:
        """Sets the job's priority or resources. The last of the result's `acts` is the operation, which is done."""
        spec = with_settings(job.spec, 1, settings, Path.cwd())
        is_resized = spec.resources != job.spec.resources
        if job.wish is DesiredState.CANCEL or not (job.status.state.is_active or job.is_suspended):
            raise WrongStateError(f"job {job.id} is {_standing(job)}, so it cannot be resized or given a priority.")
        may_restart = not job.spec.command or job.status.script.may_restart(job.spec.resume_command)
        if is_resized and job.has_controller and not may_restart:
            raise WrongStateError(
                f"job {job.id} cannot be resized, as its command would start again from its beginning. "
                + ADD_RESUME_COMMAND
            )
        self.check_can_run(job, spec, self.check(spec, self.owner_of(job), has_begun=not job.is_waiting).demand)
        operation = Operation(secrets.token_hex(6), OperationKind.UPDATE, caller.name, settings=dict(settings))
        message, details = of_update(operation, job.status.step + 1)
        entries = service_event(UPDATED, job.status.step, message, **details)
        given = {field: spec.plain()[field] for field in OF_THE_QUEUE}
        self.store.change(job, lambda now: Change(None, entries, {"spec": now.plain_spec | given}))
        changed = self._changed(job.id)
        return dataclasses.replace(changed, acts=(*changed.acts, operation))

    def check_can_run(self, job: Job, spec: JobSpec, demand: Demand) -> None:
        """Refuses to change a job so that it would wait for ever. `demand` is that of the new spec."""
        before, after = ((one.resources, one.parallel, one.train.micro_batch_size) for one in (job.spec, spec))
        groups = self.settings.worker_groups
        if before != after and (why := why_it_can_never_run(demand, self.owner_of(job), self.nodes, groups)):
            raise InputError(f"job {job.id} is left as it is, since it could not train with that change. {why}")

    def check_no_job_is_active_in(self, spec: JobSpec) -> None:
        if self.store.job_active_in(str(spec.output)):
            raise self._in_use(spec)

    def _check_reads_no_records(self, spec: JobSpec, owner: User) -> None:
        """A root that users share holds their logs too, which a spike or an error of this job would show."""
        for location in () if owner.is_admin or spec.brings_code else read_locations(spec):
            parts = canonical(location).split("/")
            for output in ("/".join(parts[:index]) for index, part in enumerate(parts) if part in _PRIVATE_FILES):
                if (first := self.store.first_job_in(output)) and first.owner != owner.name:
                    raise ForbiddenError(
                        f"data names the logs or the spec of a run of {first.owner}'s. Leave them out."
                    )

    def _check_output_is_free(self, spec: JobSpec) -> None:
        self.check_no_job_is_active_in(spec)
        # `everstep run`, or another database's service, may be at work there.
        OutputLock(Output(str(spec.output)), first=True).release()

    def _check_no_model_is_lost(self, spec: JobSpec) -> None:
        if not spec.brings_code and (output := Output(str(spec.output))).model.exists():
            check_model_may_change(self.store, as_extension(spec)[0], steps_made(output))

    def _in_use(self, spec: JobSpec) -> InputError:
        holder = self.store.job_active_in(str(spec.output))
        which = f"job {holder.id}" if holder else "another job"
        return InputError(f"output {spec.output} is in use by {which}. Cancel that job, or choose another output.")

    def _submitted_before(self, spec: JobSpec, idempotency_key: str | None) -> Job | None:
        earlier = self.store.job_with_key(idempotency_key) if idempotency_key else None
        if earlier and JobSpec.model_validate(earlier.submitted_spec) != spec:
            raise InputError(f"Idempotency-Key was used for job {earlier.id}, which has another spec. Use a new key.")
        return earlier

    def _changed(self, job_id: str) -> Job:
        self.changed.set()
        return self.get(job_id)


def _outputs_that_would_clash(output: str) -> set[str]:
    """Itself, those among whose files it lies, and those that lie among its own."""
    written = Output(output := canonical(output)).written()
    names, parts = {place.name for place in written}, output.split("/")
    around = ("/".join(parts[:index]) for index, part in enumerate(parts) if part in names)
    return {output, *around, *map(str, written)}


def resumed_by_the_service(job: Job) -> list[Entry]:
    return service_event("resumed", job.status.step, "The service has started again.", because=Because.SERVICE)


def _is_to_run(job: Job) -> bool:
    return job.status.state.is_active and job.wish is DesiredState.RUN


def _stopping(job: Job, desired: DesiredState, outcome: JobState, stop: Stop) -> Change:
    if job.status.state is outcome:  # a paused job must still be told, or the next service resumes it
        wish = wish_columns(desired, stop) if job.wish is DesiredState.PAUSE else {}
        return Change(columns=wish | ({"stopped_at": None} if stop.user else {}))  # which ends its alert
    if not job.status.state.is_active or (job.wish is DesiredState.CANCEL and desired is not DesiredState.CANCEL):
        raise WrongStateError(f"job {job.id} is {_standing(job)}, so it cannot be {outcome}.")
    return Change(columns=wish_columns(desired, stop))


def _standing(job: Job) -> str:
    if job.status.state.is_active:
        return "being cancelled" if job.wish is DesiredState.CANCEL else "still stopping"
    return f"over ({job.status.state})"
