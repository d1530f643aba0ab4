"""What the service's storage holds. A user sees their own part, and an admin all."""

import dataclasses
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from everstep.service.disk.caches import cache_sizes
from everstep.service.disk.outputs import OutputSizes, measure
from everstep.service.domain.users import Role, User
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.uploads import Uploads
from everstep.service.store.store import Job
from everstep.service.store.transactions import Page
from everstep.workers.contract.errors import EverstepError
from everstep.workers.storage.files import cache_folder
from everstep.workers.storage.locations import is_url
from everstep.workers.storage.trees import total_bytes


@dataclass(frozen=True)
class Volume:
    location: str
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class UserUploads:
    user: str
    size_bytes: int
    quota_bytes: int | None


@dataclass(frozen=True)
class Disk:
    volumes: list[Volume]
    uploads: list[UserUploads]
    caches: dict[str, int]
    database_bytes: int | None


@dataclass(frozen=True)
class JobUsage(OutputSizes):
    job: str = ""
    name: str = ""
    owner: str = ""
    state: str = ""
    output: str = ""
    problem: str | None = None


def disk_of(jobs: Jobs, caller: User) -> Disk:
    caller.require(Role.USER, "see the disk")
    roots, users = jobs.settings.roots, jobs.store.accounts.users() if caller.is_admin else [caller]
    uploads = [UserUploads(one.name, total_bytes(Uploads(roots, one).folder), one.max_upload_bytes) for one in users]
    if not caller.is_admin:
        return Disk(_volumes([roots.own_folder(caller)]), uploads, {}, None)
    places = [roots.users_folder, *(root.partition("{user}")[0] for root in roots.writable), str(cache_folder())]
    return Disk(_volumes(places), uploads, cache_sizes(), jobs.store.disk.database_bytes())


def jobs_on_disk(jobs: Jobs, caller: User, cursor: int | None, limit: int) -> Page[JobUsage]:
    """Newest first. An output counts for the last job that had it."""
    caller.require(Role.USER, "see the disk")
    page = jobs.store.page_of_output_holders(cursor, limit, None if caller.is_admin else caller.name)
    logs = jobs.store.disk.log_bytes([job.number for job in page.items])
    return Page([_usage(jobs, job, caller, logs.get(job.number, 0)) for job in page.items], page.last, page.has_more)


def _usage(jobs: Jobs, job: Job, caller: User, stored_log_bytes: int) -> JobUsage:
    sizes, problem = OutputSizes(), None
    try:
        has_output = not job.taken_over_by and (job.run_id or job.epoch)
        sizes = measure(jobs.output_of(job, caller)) if has_output else sizes
    except (OSError, EverstepError) as error:
        problem = str(error)
    return JobUsage(
        **vars(dataclasses.replace(sizes, log_bytes=sizes.log_bytes + stored_log_bytes)),
        job=job.id,
        name=job.plain_spec["name"],
        owner=job.owner,
        state="deleted" if job.is_deleted else job.status.state,
        output=job.plain_spec["output"],
        problem=problem,
    )


def _volumes(places: list[str]) -> list[Volume]:
    """Each file system once."""
    found: dict[int, Volume] = {}
    for place in (place for place in places if not is_url(place)):
        nearest = next(path for path in (Path(place), *Path(place).absolute().parents) if os.path.exists(path))
        usage = shutil.disk_usage(nearest)
        found.setdefault(nearest.stat().st_dev, Volume(place, usage.total, usage.free))
    return list(found.values())
