"""What a job has done: /v1/jobs/{id}/steps, /chart, /events, /logs and /workers"""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query

from everstep.api.rest.requests import Cursor, Limit, Step
from everstep.api.rest.views import Chart, Listing, listing, listing_of_all
from everstep.service.controller.orders import EntryKind
from everstep.service.job_state import Worker
from everstep.service.jobs import Jobs

Records = Listing[dict[str, Any]]
Order = Annotated[Literal["oldest", "newest"], Query(description="Which come first.")]


def history_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["histories"])

    def records(
        job_id: str, kind: EntryKind, cursor: int | None, limit: int, order: Order, topics: Collection[str] = ()
    ) -> Records:
        page = jobs.store.records_page(jobs.get(job_id), kind, cursor, limit, topics, order == "newest")
        return listing(page, page.items)

    @router.get("/steps")
    def list_steps(job_id: str, cursor: Cursor = None, limit: Limit = 100, order: Order = "oldest") -> Records:
        """Each step once, with its last record."""
        return records(job_id, EntryKind.STEP, cursor, limit, order)

    @router.get("/chart")
    def get_chart(
        job_id: str, first: Step = None, last: Step = None, points: Annotated[int, Query(ge=4, le=4000)] = 500
    ) -> Chart:
        """The steps from `first` to `last`, thinned to at most that many points. Each point keeps its extremes."""
        return Chart(points=jobs.store.chart(jobs.get(job_id), first, last, points))

    @router.get("/events")
    def list_events(
        job_id: str,
        cursor: Cursor = None,
        limit: Limit = 100,
        order: Order = "oldest",
        kind: Annotated[list[str] | None, Query(max_length=50)] = None,
    ) -> Records:
        return records(job_id, EntryKind.EVENT, cursor, limit, order, kind or ())

    @router.get("/logs")
    def list_logs(
        job_id: str,
        cursor: Cursor = None,
        limit: Limit = 100,
        order: Order = "oldest",
        rank: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    ) -> Records:
        """What the trainers printed, and the controller's own lines, which have no rank."""
        return records(job_id, EntryKind.LOG, cursor, limit, order, () if rank is None else [str(rank)])

    @router.get("/workers")
    def list_workers(job_id: str, cursor: Cursor = None, limit: Limit = 100) -> Listing[Worker]:
        return listing_of_all(list(jobs.get(job_id).status.workers), cursor, limit)

    return router
