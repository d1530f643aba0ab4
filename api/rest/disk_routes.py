"""/v1/disk, and deleting a job"""

from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from everstep.api import answers
from everstep.api.rest.callers import Caller
from everstep.api.rest.requests import Body, Cursor, Limit, read_json, takes
from everstep.api.rest.views import Listing, answer, listing
from everstep.service.disk.cleaning import clean
from everstep.service.disk.deleting import delete_job
from everstep.service.disk.usage import disk_of, jobs_on_disk
from everstep.service.domain.settings import MOST_DAYS, DiskRetention
from everstep.service.operations.jobs import Jobs

Days = Annotated[float, Field(ge=0, le=MOST_DAYS)] | None


class CleanOrder(BaseModel, extra="forbid", strict=True):
    """What has no number of days is kept."""

    dry_run: bool = False
    log_days: Days = None
    export_days: Days = None
    cache_days: Days = None


def disk_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["disk"])

    @router.get("/disk")
    def get_disk(caller: Caller) -> answers.Disk:
        """Free space, uploads and, for an admin, the caches and the database."""
        return answer(answers.Disk, disk_of(jobs, caller))

    @router.get("/disk/jobs")
    def list_jobs_on_disk(caller: Caller, cursor: Cursor = None, limit: Limit = 100) -> Listing[answers.JobUsage]:
        """The caller's own or, for an admin, all. Newest first, and measured now."""
        page = jobs_on_disk(jobs, caller, cursor, limit)
        return listing(page, [answer(answers.JobUsage, usage) for usage in page.items])

    @router.post("/disk/clean", openapi_extra=takes(CleanOrder))
    def clean_disk(caller: Caller, body: Body) -> answers.Cleaning:
        """Removes what no run needs. A user's request removes only their own uploads."""
        order = read_json(body, CleanOrder)
        retention = DiskRetention(order.log_days, order.export_days, order.cache_days)
        return answer(answers.Cleaning, clean(jobs, caller, retention, order.dry_run))

    @router.delete("/jobs/{job_id}")
    def delete(caller: Caller, job_id: str, output: bool = False, dry_run: bool = False) -> answers.Cleaning:
        """Removes an ended job's steps, events and log from the database and, with `output`, its run."""
        return answer(answers.Cleaning, delete_job(jobs, job_id, output, caller, dry_run))

    return router
