"""The JSON that the API gives and takes."""

from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from everstep.service.domain.events import SavedStep
from everstep.service.domain.job_state import DesiredState, JobState, Operation
from everstep.service.domain.privacy import before_details, public_reason, without_commands
from everstep.service.domain.users import User
from everstep.service.operations.nodes import NodeStanding
from everstep.service.scheduler.restrictions import Bar
from everstep.service.store.charts import Point
from everstep.service.store.store import Job
from everstep.service.store.transactions import Page
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.usage import TimeParts

T = TypeVar("T")


class JobView(BaseModel, use_attribute_docstrings=True):
    id: str
    name: str
    state: JobState
    step: int
    layout: Layout | None
    devices: int
    generation: int
    goodput: float | None
    reason: str | None
    total_steps: int | None
    loss: float | None
    tokens_per_second: float | None
    seconds_left: float | None
    spares: list[str]
    """The nodes that are warm, and ready to stand in."""
    output: str
    created_at: float
    owner: str
    priority: int
    wish: DesiredState
    """What was last asked of it. It may take until the end of a step to follow."""
    ended_at: float | None
    step_seconds: float | None
    mfu: float | None
    peak_memory_bytes: int | None
    """Of the fullest device."""
    step_parts: TimeParts | None
    """Of a recent step, in seconds, as a mean over the ranks."""
    time_spent: TimeParts
    """The same over all steps."""
    recovery_seconds: float
    faults: dict[str, int]
    """By cause."""
    checkpoint: SavedStep | None
    """The last that this job made."""
    acts: list[Operation]
    """Those that were asked for, and are not done yet."""
    run_id: str | None
    """The run that the job trains, as run.json and an export's everstep.json name it."""
    taken_over_by: str | None
    """The job that took its output after it."""

    @classmethod
    def of(cls, job: Job, caller: User) -> "JobView":
        status = job.status
        reason = status.reason if caller.sees_data_of(job.owner) else public_reason(status)
        if reason and not caller.sees_all_of(job.owner):
            reason = without_commands(reason, job.plain_spec)
        steps_left = job.total_steps - status.step if job.total_steps and status.state.is_active else None
        return cls(
            id=job.id,
            name=job.plain_spec["name"],
            state=status.state,
            step=status.step,
            layout=status.layout,
            devices=status.layout.devices if status.layout and status.state is not JobState.QUEUED else 0,
            generation=status.generation,
            goodput=status.goodput,
            reason=reason,
            total_steps=job.total_steps,
            loss=status.loss,
            tokens_per_second=status.tokens_per_second,
            seconds_left=steps_left * status.step_seconds if steps_left is not None and status.step_seconds else None,
            spares=list(status.spares) if status.state.is_active else [],
            output=job.plain_spec["output"],
            created_at=job.created_at,
            owner=job.owner,
            priority=job.plain_spec["priority"],
            wish=job.wish,
            ended_at=job.ended_at,
            step_seconds=status.step_seconds,
            mfu=status.mfu,
            peak_memory_bytes=status.peak_memory_bytes,
            step_parts=status.step_parts,
            time_spent=status.time_spent,
            recovery_seconds=job.tally.recovery_seconds,
            faults=job.tally.faults,
            checkpoint=job.tally.checkpoint,
            acts=list(job.acts),
            run_id=job.run_id,
            taken_over_by=job.taken_over_by,
        )


class NodeView(BaseModel, use_attribute_docstrings=True):
    id: str
    address: str
    devices: list[str]
    state: str
    """ready, cordoned, draining, preempted or quarantined."""
    quarantined: dict[str, str]
    """Why, by device."""
    holders: dict[str, str]
    """The id of the job, by device."""
    gpu: str | None
    zone: str | None
    rack: str | None
    spot: bool
    labels: dict[str, str]

    @classmethod
    def of(cls, standing: NodeStanding, caller: User) -> "NodeView":
        node, bars = standing.node, [one.bar.value for one in standing.restrictions if not one.device]
        quarantined = {
            device: one.reason if caller.is_admin else before_details(one.reason)
            for one in standing.restrictions
            if one.bar is Bar.QUARANTINED
            for device in one.devices_on(node)
        }
        return cls(
            id=node.id,
            address=node.address,
            devices=list(node.devices),
            state=bars[-1] if bars else "ready",
            quarantined=quarantined,
            holders=standing.holders,
            gpu=node.gpu_name or None,
            zone=node.zone or None,
            rack=node.rack or None,
            spot=node.is_spot,
            labels=dict(node.labels),
        )


class Chart(BaseModel):
    points: list[Point]


class Verdict(BaseModel):
    """On a spec that would be accepted."""

    output: str
    parameters: int
    data_files: int
    resumes: bool
    notes: list[str]  # sentences on what would not be trained


class Listing(BaseModel, Generic[T]):
    items: list[T]
    next: str | None
    """The cursor of the next page, if there is one now."""
    last: str | None
    """The cursor after these items, from which to ask for what comes later."""


def listing(page: Page[Any], items: list[T]) -> Listing[T]:
    last = None if page.last is None else str(page.last)
    return Listing(items=items, next=last if page.has_more else None, last=last)


def listing_of_all(everything: list[T], cursor: int | None, limit: int) -> Listing[T]:
    start = cursor or 0
    items = everything[start : start + limit]
    return listing(Page(items, start + len(items) if items else None, start + limit < len(everything)), items)


class Resize(BaseModel, extra="forbid"):
    devices: Any
    """As resources.devices in the spec."""


class Problem(BaseModel):
    """RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
