"""Gathers what a job's next controller starts from: its settings, and the journal of a lost predecessor."""

import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future

from everstep.service.controller.journal import journal_path, read_journal, remove_journal
from everstep.service.controller.messages import ControllerSettings, Policy
from everstep.service.domain.events import Entry
from everstep.service.domain.job_state import JobState
from everstep.service.domain.users import User
from everstep.service.recovery.replays import AUTO_REPLAY_EVERY_STEPS
from everstep.service.runs.demand import checkpoint_every_steps, pinned
from everstep.service.spec.schema import JobSpec
from everstep.service.store.store import Job
from everstep.workers.contract.config import AnyConfig, RunConfig
from everstep.workers.records.run_record import RunRecord, read_any_record
from everstep.workers.storage.output import Output
from everstep.workers.storage.store_errors import is_outage

_RETRY_SECONDS = 2


def policy_of(spec: JobSpec, config: AnyConfig) -> Policy:
    verify_every = spec.health.verify_every_steps
    return Policy(
        checkpoint_every_steps=checkpoint_every_steps(
            spec, config.train.steps if isinstance(config, RunConfig) else None
        ),
        checkpoints_kept=spec.checkpoint.keep,
        milestone_every_steps=spec.checkpoint.keep_every_steps,
        hang_timeout_seconds=pinned(spec.health.hang_timeout),
        verifies_state=verify_every != 0,
        replay_every_steps=AUTO_REPLAY_EVERY_STEPS if verify_every == "auto" else verify_every or None,
        samples_replays=verify_every == "auto",
        skips_non_finite=spec.health.on_non_finite == "skip",
        on_spike=spec.health.on_spike,
        max_rollbacks=spec.health.max_rollbacks,
        norms_every_steps=spec.tracking.norms_every_steps,
        tracking=spec.tracking,
        keeps_best=spec.checkpoint.keep_best and not spec.brings_code and spec.data.eval is not None,
    )


def controller_settings(
    job: Job, owner: User, config: AnyConfig, secrets: dict[str, str], replaces_lost: bool, detached: bool
) -> ControllerSettings:
    state = JobState.RECOVERING if replaces_lost else JobState.STARTING
    return ControllerSettings(
        job_id=job.id,
        epoch=job.epoch + 1,
        config=config,
        secret=job.transfer_secret,
        status=dataclasses.replace(job.status, state=state, reason=None, workers=()),
        replaces_lost_controller=replaces_lost,
        environment=job.spec.env,
        policy=policy_of(job.spec, config),
        outlives_service=detached,
        secrets=secrets,
        name=job.spec.name,
        compiles=job.spec.parallel.compile is True,
        withheld_logins=owner.withheld_logins,
        resume_command=job.spec.restart_command,
        request=f"{job.id} {job.queued_at}",
        inherited_workers=job.status.workers,
        totals=job.tally,
        has_run=(job.started_at or 0) >= job.queued_at,
    )


class JournalRecovery:
    """Reads what a lost controller had not handed over, on a thread, so that a hung store holds up no other job.

    It waits out an outage of the store, in which no new controller could start either.
    """

    def __init__(self, job: Job, how_lost: str, wake: Callable[[], None]) -> None:
        self.how_lost = how_lost
        self.record: RunRecord | None = None  # which that controller may have changed
        self.entries: Future[list[Entry]] = Future()
        self.entries.add_done_callback(lambda _: wake())
        self._closed = threading.Event()
        threading.Thread(target=self._run, args=[job], name="journal recovery", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, job: Job) -> None:
        output, entries = Output(str(job.spec.output)), []
        while not self._closed.is_set():
            try:
                entries = read_journal(journal_path(output, job.id, job.epoch), job.journal_cursor)
                self.record = record if isinstance(record := read_any_record(output), RunRecord) else None
                break
            except Exception as error:
                if not is_outage(error):
                    break  # the job goes on without them
            self._closed.wait(_RETRY_SECONDS)
        self.entries.set_result(entries)


def discard_journal(job: Job) -> None:
    output = Output(str(job.spec.output))
    if output.root.is_remote:
        threading.Thread(target=remove_journal, args=[output, job.id, job.epoch], daemon=True).start()
    else:
        remove_journal(output, job.id, job.epoch)
