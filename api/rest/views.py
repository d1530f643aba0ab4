"""Makes the API's answers from the service's values, and pages them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from pydantic import BaseModel
from pydantic_core import to_jsonable_python as plain

from everstep.api import answers
from everstep.service.domain.job_state import JobState
from everstep.service.domain.privacy import (
    before_details,
    public_event,
    public_reason,
    public_settings,
    without_commands,
)
from everstep.service.domain.users import User
from everstep.service.operations.nodes import NodeStanding
from everstep.service.scheduler.restrictions import Bar
from everstep.service.store.charts import Point
from everstep.service.store.node_history import NodeEvent
from everstep.service.store.store import Job
from everstep.service.store.transactions import Page

T = TypeVar("T")


def job_answer(job: Job, caller: User) -> answers.Job:
    status = job.status
    reason = status.reason if caller.sees_data_of(job.owner) else public_reason(status)
    if reason and not caller.sees_all_of(job.owner):
        reason = without_commands(reason, job.plain_spec)
    steps_left = job.total_steps - status.step if job.total_steps and status.state.is_active else None
    return answers.Job(
        id=job.id,
        name=job.plain_spec["name"],
        state=plain(status.state),
        step=status.step,
        layout=plain(status.layout),
        devices=status.layout.devices if status.layout and status.state is not JobState.QUEUED else 0,
        held_devices=status.held_devices if status.state.is_active else 0,
        generation=status.generation,
        goodput=status.goodput,
        reason=reason,
        total_steps=job.total_steps,
        loss=status.loss,
        eval_loss=status.eval_loss,
        best_step=status.best_step,
        best_eval_loss=status.best_eval_loss,
        tokens_per_second=status.tokens_per_second,
        seconds_left=steps_left * status.step_seconds if steps_left is not None and status.step_seconds else None,
        standbys=status.standbys if status.state.is_active else 0,
        spares=list(status.spares) if status.state.is_active else [],
        output=job.plain_spec["output"],
        created_at=job.created_at,
        owner=job.owner,
        priority=job.plain_spec["priority"],
        wish=plain(job.wish),
        ended_at=job.ended_at,
        step_seconds=status.step_seconds,
        mfu=status.mfu,
        peak_memory_bytes=status.peak_memory_bytes,
        step_parts=plain(status.step_parts),
        time_spent=plain(status.time_spent),
        recovery_seconds=job.tally.recovery_seconds,
        faults=job.tally.faults,
        checkpoint=plain(job.tally.checkpoint),
        acts=[plain(replace(one, settings=one.settings and public_settings(one.settings))) for one in job.acts],
        run_id=job.run_id,
        taken_over_by=job.taken_over_by,
    )


def node_answer(standing: NodeStanding, caller: User) -> answers.Node:
    node = standing.node
    quarantined = {
        device: one.reason if caller.is_admin else before_details(one.reason)
        for one in standing.restrictions
        if one.bar is Bar.QUARANTINED
        for device in one.devices_on(node)
    }
    return answers.Node(
        id=node.id,
        address=node.address,
        devices=list(node.devices),
        state=standing.state,
        quarantined=quarantined,
        holders=standing.holders,
        strikes=dict(standing.strikes),
        gpu=node.gpu_name or None,
        zone=node.zone or None,
        rack=node.rack or None,
        spot=node.is_spot,
        labels=dict(node.labels),
    )


def node_event_answer(event: NodeEvent, caller: User) -> answers.NodeEvent:
    record = event.record
    seen = as_seen_by(caller, event.owner, event.spec or {}, record) if event.owner else record
    return answers.NodeEvent(
        id=event.number,
        time=event.time,
        kind=plain(event.kind),
        node_id=event.node_id,
        device=event.device,
        status=plain(event.status),
        message=seen["message"],
        cause=record.get("cause") or record.get("after"),
        job=event.job_id,
        user=record.get("user"),
    )


def as_seen_by(
    caller: User, owner: str, spec: Mapping[str, Any], record: dict[str, Any], words: str = "message"
) -> dict[str, Any]:
    """Gives a job's event or log line without what is private. `words` is the field that holds its text."""
    if caller.sees_all_of(owner):
        return record
    if not caller.sees_data_of(owner):
        return public_event(record)
    return record | {words: without_commands(record[words], spec)}


def answer(kind: type[T], value: object) -> T:
    """The route checks the fields against its return type."""
    return kind(**plain(value))


class Chart(BaseModel):
    points: list[Point]


class Verdict(BaseModel):
    """On a spec that would be accepted."""

    output: str
    parameters: int
    data_files: int
    resumes: bool
    notes: list[str]  # sentences on what would not be trained
    would_wait: str | None
    """Why the job would not start even if it had the cluster to itself."""


class Listing(BaseModel, Generic[T]):
    items: list[T]
    next: str | None
    """The cursor of the next page, if there is one now."""
    last: str | None
    """The cursor after these items, from which to ask for what comes later."""


def listing(page: Page[Any], items: list[T]) -> Listing[T]:
    last = None if page.last is None else str(page.last)
    return Listing(items=items, next=last if page.has_more else None, last=last)


def listing_of_all(everything: Sequence[Any], cursor: int | None, limit: int) -> Listing[Any]:
    start = cursor or 0
    items = plain(everything[start : start + limit])
    return listing(Page(items, start + len(items) if items else None, start + limit < len(everything)), items)


class Resize(BaseModel, extra="forbid"):
    devices: Any
    """As resources.devices in the spec."""


class Retest(BaseModel, extra="forbid"):
    device: str | None = None
    """The start of a device's name. Defaults to all that is quarantined on the node."""


class Problem(BaseModel):
    """RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
