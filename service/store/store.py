"""What users asked for, and what happened."""

import dataclasses
import functools
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from everstep.service.domain.events import SCORES, Entry, EntryKind, EventTotals, Scores, stopped_at
from everstep.service.domain.job_state import DesiredState, JobState, JobStatus, Operation, Stop
from everstep.service.domain.users import ADMIN, Role
from everstep.service.spec.schema import JobSpec
from everstep.service.store import charts, histories
from everstep.service.store.accounts import Accounts
from everstep.service.store.charts import Point
from everstep.service.store.cluster_records import ClusterRecords, DrillOrders, note_events
from everstep.service.store.disk_records import DELETED, DiskRecords
from everstep.service.store.histories import Deliveries
from everstep.service.store.node_history import NodeHistory
from everstep.service.store.tables import JobRow, NeededStepRow, NoteRow, StepRow, UserRow, output_key
from everstep.service.store.transactions import LeadRecord, Page, Transactions, page_of
from everstep.workers.contract.codec import from_plain

_HOLDERS_AT_ONCE = 1000
_ACTIVE = [state for state in JobState if state.is_active]
_CONVERTED = {"plain_spec", "wish", "status", "queued_at", "tally", "acts", "unlogged_scores", "is_deleted", "stop"}
_NEEDED_AFTER_FAILURE_SECONDS = 7 * 86400
_IS_LISTED = JobRow.state != DELETED
READING, AWAITING = "Its data is being read.", "It waits for another job."


class TakenError(Exception):
    """Another job has the idempotency key, or is active in the output."""


@dataclass(frozen=True)
class Job:
    number: int
    id: str
    created_at: float
    plain_spec: dict[str, Any]
    submitted_spec: dict[str, Any]
    wish: DesiredState
    status: JobStatus
    total_steps: int | None
    epoch: int
    has_controller: bool
    journal_cursor: int
    transfer_secret: str = field(repr=False)
    owner: str
    queued_at: float
    started_at: float | None
    ended_at: float | None
    tally: EventTotals
    acts: tuple[Operation, ...] = ()  # oldest first
    checked_operation: str | None = None
    run_id: str | None = None
    base_generation: int | None = None
    taken_over_by: str | None = None
    stop: Stop | None = None
    stopped_at: float | None = None
    follow_ups: int = 0
    unlogged_scores: tuple[Scores, ...] = ()
    is_deleted: bool = False

    @property
    def is_waiting(self) -> bool:
        """Whether its waits for other jobs still apply, as they do until it first takes its output."""
        return self.run_id is None and bool(self.spec.waits)

    @property
    def is_suspended(self) -> bool:
        return self.status.state is JobState.SUSPENDED

    @property
    def must_stop_for_an_operation(self) -> bool:
        """A job that trains goes on until each such operation has been checked."""
        return any(operation.needs_a_stop for operation in self.acts) and not (
            self.has_controller and self.unchecked_operations
        )

    @property
    def unchecked_operations(self) -> list[Operation]:
        """Holds the operations that need a stop, and have not been checked yet."""
        stops = [operation for operation in self.acts if operation.needs_a_stop]
        ids = [operation.id for operation in stops]
        return stops[ids.index(self.checked_operation) + 1 :] if self.checked_operation in ids else stops

    @functools.cached_property
    def spec(self) -> JobSpec:
        """Only when it is needed, which in a list of jobs it is not."""
        return JobSpec.model_validate(self.plain_spec)


@dataclass(frozen=True)
class Change:
    status: JobStatus | None = None
    entries: Sequence[Entry] = ()  # number 0 is in no journal
    columns: dict[str, Any] = field(default_factory=dict)


class Store:
    def __init__(
        self,
        engine: sa.Engine,
        webhooks: Collection[str] = (),
        term: int | None = None,
        announces_checkpoints: bool = False,
    ) -> None:
        """With a `term`, each write raises DeposedError once another service leads."""
        self._transactions = transactions = Transactions(engine, term)
        self.term = term or 0
        self.confirm_lead = transactions.confirm_lead
        self.accounts = Accounts(transactions)
        self.cluster = ClusterRecords(transactions)
        self.deliveries = Deliveries(transactions, webhooks, announces_checkpoints)
        self.disk = DiskRecords(transactions)
        self.drills = DrillOrders(transactions)
        self.lead = LeadRecord(transactions)
        self.node_history = NodeHistory(transactions)

    def add_job(self, spec: JobSpec, idempotency_key: str | None, owner: str = ADMIN.name) -> Job:
        key = output_key(str(spec.output))
        insert = sa.insert(JobRow).values(
            id=secrets.token_hex(6),
            idempotency_key=idempotency_key,
            created_at=time.time(),
            spec=spec.plain(),
            submitted_spec=spec.plain() if idempotency_key else {},
            wish=DesiredState.RUN,
            **_status_columns(JobStatus(reason=AWAITING if spec.waits else READING)),
            epoch=0,
            has_controller=False,
            journal_cursor=0,
            transfer_secret=secrets.token_hex(32),
            owner=owner,
            output_key=key,
            held_output_key=key,
        )
        try:
            with self._transactions.writing() as connection:
                job = _job(connection.execute(insert.returning(JobRow)).one())
                for its_key, step in {(output_key(output), step) for output, step in spec.needed_steps}:
                    connection.execute(sa.insert(NeededStepRow).values(output_key=its_key, step=step, job=job.number))
                return job
        except sa.exc.IntegrityError:
            raise TakenError from None

    def job(self, job_id: str) -> Job | None:
        return next(iter(self._jobs(sa.select(JobRow).where(JobRow.id == job_id, _IS_LISTED))), None)

    def job_with_key(self, idempotency_key: str) -> Job | None:
        return next(iter(self._jobs(sa.select(JobRow).where(JobRow.idempotency_key == idempotency_key))), None)

    def job_active_in(self, output: str) -> Job | None:
        return next(iter(self._jobs(sa.select(JobRow).where(JobRow.held_output_key == output_key(output)))), None)

    def first_job_in(self, output: str) -> Job | None:
        """It owns the output, even once it is deleted."""
        query = sa.select(JobRow).where(JobRow.output_key == output_key(output)).order_by(JobRow.number)
        return next(iter(self._jobs(query.limit(1))), None)

    def jobs_in(self, output: str, with_deleted: bool = False) -> list[Job]:
        """Oldest first."""
        query = sa.select(JobRow).where(JobRow.output_key == output_key(output)).order_by(JobRow.number)
        return self._jobs(query if with_deleted else query.where(_IS_LISTED))

    def output_holder(self, job_id: str) -> Job | None:
        """A deleted job too, until its output is deleted."""
        return next(
            iter(self._jobs(sa.select(JobRow).where(JobRow.id == job_id, JobRow.output_key.is_not(None)))), None
        )

    def output_holders(self) -> Iterator[Job]:
        page = self.page_of_output_holders(None, _HOLDERS_AT_ONCE)
        yield from page.items
        while page.has_more:
            yield from (page := self.page_of_output_holders(page.last, _HOLDERS_AT_ONCE)).items

    def page_of_output_holders(self, before: int | None, limit: int, owner: str | None = None) -> Page[Job]:
        """Newest first, with the deleted jobs whose output is not."""
        return self._page(
            sa.select(JobRow).where(sa.or_(_IS_LISTED, JobRow.output_key.is_not(None))), before, limit, owner
        )

    def active_jobs(self) -> list[Job]:
        """Oldest first."""
        return self._jobs(sa.select(JobRow).where(JobRow.state.in_(_ACTIVE)).order_by(JobRow.number))

    def jobs_that_stopped_unasked(self, failed_since: float) -> list[Job]:
        """Those that are no longer active."""
        is_recent = sa.and_(JobRow.state == JobState.FAILED, JobRow.stopped_at > failed_since)
        is_suspended = sa.and_(JobRow.state == JobState.SUSPENDED, JobRow.stopped_at > 0)
        return self._jobs(sa.select(JobRow).where(sa.or_(is_recent, is_suspended)).order_by(JobRow.number))

    def paused_jobs(self) -> list[Job]:
        return self._jobs(sa.select(JobRow).where(JobRow.wish == DesiredState.PAUSE).order_by(JobRow.number))

    def jobs_to_follow_up(self) -> list[Job]:
        return self._jobs(sa.select(JobRow).where(JobRow.follow_ups > 0))

    def has_work(self) -> bool:
        """Whether any job is active, or is to be followed up."""
        busy = sa.select(JobRow.id).where(sa.or_(JobRow.state.in_(_ACTIVE), JobRow.follow_ups > 0))
        return bool(self._transactions.rows(busy.limit(1)))

    def needed_steps(self, job: Job) -> frozenset[int]:
        """Those that jobs of its owner's or an admin's need. One that has failed may soon be submitted again."""
        own_key = sa.select(JobRow.output_key).where(JobRow.number == job.number).correlate(None).scalar_subquery()
        admins = sa.select(UserRow.name).where(UserRow.role == Role.ADMIN)
        query = (
            sa.select(NeededStepRow.step)
            .join(JobRow)
            .where(NeededStepRow.output_key == own_key, JobRow.taken_over_by.is_(None))
            .where(JobRow.state.not_in([JobState.SUCCEEDED, JobState.CANCELLED]))
            .where(
                sa.or_(JobRow.state != JobState.FAILED, JobRow.ended_at > time.time() - _NEEDED_AFTER_FAILURE_SECONDS)
            )
            .where(sa.or_(JobRow.owner == job.owner, JobRow.owner.in_(admins)))
        )
        return frozenset(row.step for row in self._transactions.rows(query))

    def ended_among(self, job_ids: Collection[str]) -> set[str]:
        ended = sa.select(JobRow.id).where(JobRow.id.in_(job_ids), JobRow.state.not_in(_ACTIVE))
        return {row.id for row in self._transactions.rows(ended)}

    def count_by_state(self) -> dict[str, int]:
        counts = sa.select(JobRow.state, sa.func.count().label("jobs")).group_by(JobRow.state)
        return {row.state: row.jobs for row in self._transactions.rows(counts) if row.state != DELETED}

    def jobs_page(
        self, before: int | None, limit: int, states: Collection[JobState] = (), owner: str | None = None
    ) -> Page[Job]:
        """Newest first."""
        query = sa.select(JobRow).where(JobRow.state.in_(states) if states else _IS_LISTED)
        return self._page(query, before, limit, owner)

    def records_page(
        self,
        job: Job,
        kind: EntryKind,
        cursor: int | None,
        limit: int,
        topics: Collection[str] = (),
        newest_first: bool = False,
    ) -> Page[dict[str, Any]]:
        """A step that was made more than once has its last record. `topics` are kinds of events, or ranks."""
        if kind is EntryKind.STEP:
            key, query = StepRow.step, sa.select(StepRow.step, StepRow.record).where(StepRow.job == job.number)
        else:
            key = NoteRow.number
            query = sa.select(key, NoteRow.record).where(NoteRow.job == job.number, NoteRow.kind == kind)
            query = query.where(NoteRow.topic.in_(topics)) if topics else query
        if cursor is not None:
            query = query.where(key < cursor if newest_first else key > cursor)
        rows = self._transactions.rows(query.order_by(key.desc() if newest_first else key).limit(limit + 1))
        return page_of([(number, record) for number, record in rows], limit)

    def chart(self, job: Job, first: int | None, last: int | None, most_points: int) -> list[Point]:
        with self._transactions.reading() as connection:
            return charts.chart(connection, job.number, first, last, most_points)

    def update(self, job: Job, status: JobStatus | None = None, entries: Sequence[Entry] = (), **columns: Any) -> None:
        self.change(job, lambda _: Change(status, entries, columns))

    def change(self, job: Job, decide: Callable[[Job], Change]) -> None:
        """`decide` sees the job as it is now, and nobody else changes it meanwhile. It must not use the store.

        All is one transaction, so that no journal entry is stored twice or skipped.
        """
        with self._transactions.writing() as connection:
            self._change(connection, job, decide)

    def followed_up(self, job: Job, other: Job | None = None, decide: Callable[[Job], Change] | None = None) -> None:
        """Notes that the news which `job` was read with has been acted on, and changes `other` in one transaction."""
        with self._transactions.writing() as connection:
            if other and decide:
                self._change(connection, other, decide)
            self._change(connection, job, lambda now: Change(columns={"follow_ups": now.follow_ups - job.follow_ups}))

    def add_scores(self, job: Job, scores: Scores) -> None:
        """To its curves, if it has made that step."""
        with self._transactions.writing() as connection:
            self._change(connection, job, lambda _: Change())  # so that no steps are summarised meanwhile
            histories.add_scores(connection, job.number, scores)

    def _change(self, connection: sa.Connection, job: Job, decide: Callable[[Job], Change]) -> None:
        row = sa.update(JobRow).where(JobRow.number == job.number)
        locked = connection.execute(row.values(epoch=JobRow.epoch).returning(JobRow)).one()
        current = _job(locked)
        change = decide(current)
        if current.is_deleted:  # it only learns who has its output
            heir = {name: value for name, value in change.columns.items() if name == "taken_over_by"}
            change = Change(columns=heir)
        columns = self._add_entries(connection, current, change.entries) | change.columns
        if change.status:
            columns |= _status_columns(change.status)
        if change.status and change.status.state.is_active != current.status.state.is_active:
            ends = current.status.state.is_active
            columns |= {"held_output_key": None if ends else locked.output_key}
            columns |= {"ended_at": time.time() if ends else None}
        if _calls_for_follow_up(current, change):
            columns["follow_ups"] = current.follow_ups + 1
        try:
            if columns:
                connection.execute(row.values(columns))
        except sa.exc.IntegrityError:
            if columns.get("held_output_key"):
                raise TakenError from None
            raise

    def _add_entries(self, connection: sa.Connection, job: Job, entries: Sequence[Entry]) -> dict[str, Any]:
        """Gives the columns that they change."""
        entries = [entry for entry in entries if entry.number == 0 or entry.number > job.journal_cursor]
        histories.add_entries(connection, job.number, entries)
        columns: dict[str, Any] = {}
        if cursor := max((entry.number for entry in entries), default=0):
            columns["journal_cursor"] = cursor
        if events := [entry.record for entry in entries if entry.kind is EntryKind.EVENT]:
            note_events(connection, job.id, events)
            self.deliveries.add(connection, {"id": job.id, "name": job.spec.name, "owner": job.owner}, events)
            tally = job.tally.counting(events, functools.partial(histories.find_saved, connection, job.number))
            columns |= {"tally": dataclasses.asdict(tally), "stopped_at": stopped_at(job.stopped_at, events)}
        if answered := {event["act"] for event in events if "act" in event}:
            columns |= acts_column(operation for operation in job.acts if operation.id not in answered)
        if logged := {event["job"] for event in events if event.get("kind") == SCORES}:
            columns |= scores_column(scores for scores in job.unlogged_scores if scores.job not in logged)
        return columns

    def _page(self, query: sa.Select[JobRow], before: int | None, limit: int, owner: str | None) -> Page[Job]:
        query = query.order_by(JobRow.number.desc()).limit(limit + 1)
        query = query if before is None else query.where(JobRow.number < sa.literal(before, sa.BigInteger))
        query = query if owner is None else query.where(JobRow.owner == owner)
        return page_of([(job.number, job) for job in self._jobs(query)], limit)

    def _jobs(self, query: sa.Select[JobRow]) -> list[Job]:
        return [_job(row) for row in self._transactions.rows(query)]


def acts_column(acts: Iterable[Operation]) -> dict[str, Any]:
    return {"acts": [dataclasses.asdict(operation) for operation in acts]}


def wish_columns(wish: DesiredState, stop: Stop | None = None) -> dict[str, Any]:
    return {"wish": wish, "stop": stop and dataclasses.asdict(stop)}


def scores_column(unlogged: Iterable[Scores]) -> dict[str, Any]:
    return {"unlogged_scores": [dataclasses.asdict(scores) for scores in unlogged]}


def _calls_for_follow_up(job: Job, change: Change) -> bool:
    state = change.status.state if change.status else job.status.state
    stops = state is not job.status.state and not state.is_active
    if job.plain_spec.get("evaluates"):
        return stops and state is not JobState.SUSPENDED
    has_saved = any(entry.record.get("kind") in ("checkpoint", "started") for entry in change.entries)
    has_milestones = bool(job.plain_spec.get("milestone_job")) and (stops or has_saved)
    return has_milestones or "unlogged_scores" in change.columns or (stops and bool(job.unlogged_scores))


def _status_columns(status: JobStatus) -> dict[str, Any]:
    return {"state": status.state, "status": dataclasses.asdict(status)}


def _job(row: sa.Row[Any]) -> Job:
    columns = dict(zip(row._fields, row, strict=True))
    return Job(
        **{name: columns[name] for name in Job.__match_args__ if name not in _CONVERTED},
        plain_spec=columns["spec"],
        is_deleted=columns["state"] == DELETED,
        wish=DesiredState(columns["wish"]),
        status=from_plain(JobStatus, columns["status"]),
        queued_at=columns["queued_at"] or columns["created_at"],
        tally=from_plain(EventTotals, columns["tally"] or {}),
        acts=tuple(from_plain(Operation, operation) for operation in columns["acts"] or ()),
        stop=from_plain(Stop, columns["stop"]),
        unlogged_scores=tuple(Scores(**scores) for scores in columns["unlogged_scores"] or ()),
    )
