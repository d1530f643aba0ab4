"""`everstep clean`, and the retention that does a part of it unasked. Any step may be cut short, and repeated."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from everstep.service.disk import caches
from everstep.service.disk.needs import Needs, is_unfinished
from everstep.service.disk.outputs import OutputCleaner
from everstep.service.disk.removals import Cleaning, Kind, Removal, days_ago
from everstep.service.domain.settings import DiskRetention
from everstep.service.domain.users import Role, User
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.uploads import Uploads
from everstep.service.store.store import Job
from everstep.workers.storage.files import cache_folder
from everstep.workers.storage.output import Output

_log = logging.getLogger(__name__)
_UPLOAD_GRACE_DAYS = 1 / 24  # between an upload and the submission that names it
_FIRST_PASS_SECONDS, _PASS_SECONDS = 60, 6 * 3600


def clean(jobs: Jobs, caller: User, retention: DiskRetention, dry_run: bool) -> Cleaning:
    """A user cleans only their own uploads."""
    caller.require(Role.USER, "clean up")
    if retention != DiskRetention():
        caller.require(Role.ADMIN, "remove logs, exports or caches")
    cleaner = _Cleaner(jobs, Cleaning(dry_run))
    for user in jobs.store.accounts.users() if caller.is_admin else [caller]:
        cleaner.clean_uploads(user, is_own=user.name == caller.name)
    if caller.is_admin:
        cleaner.clean_checkpoints()
        cleaner.apply(retention)
    return cleaner.cleaning


@contextlib.contextmanager
def applying_retention(jobs: Jobs) -> Iterator[None]:
    """Does nothing unless an admin has set one."""
    stopped = threading.Event()

    def keep_applying() -> None:
        pause_seconds = _FIRST_PASS_SECONDS
        while not stopped.wait(pause_seconds):
            pause_seconds = _PASS_SECONDS
            try:
                _Cleaner(jobs, cleaning := Cleaning(dry_run=False)).apply(jobs.settings.retention)
            except Exception as error:
                _log.warning("The retention is applied again later: %r", error)
                continue
            if removed := cleaning.removed:
                _log.info("The retention has removed %d bytes.", sum(one.size_bytes for one in removed))
            for problem in cleaning.problems:
                _log.warning("%s", problem)

    if jobs.settings.retention != DiskRetention():
        threading.Thread(target=keep_applying, name="retention", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


class _Cleaner:
    def __init__(self, jobs: Jobs, cleaning: Cleaning) -> None:
        self._jobs, self._records, self._needs = jobs, jobs.store.disk, Needs(jobs.store)
        self.cleaning = cleaning

    def clean_uploads(self, user: User, is_own: bool) -> None:
        uploads = Uploads(self._jobs.settings.roots, user)
        with self.cleaning.passing_over(uploads.folder):
            if uploads.folder.names() and (is_own or uploads.last_used() < days_ago(_UPLOAD_GRACE_DAYS)):
                self._needs.catch_up()
                needed = [place for _, place in self._needs.readers_of(str(uploads.folder))]
                for place, size_bytes in uploads.remove_all_but(needed, self.cleaning.dry_run):
                    self.cleaning.removed.append(Removal(Kind.UPLOAD, place, size_bytes))

    def clean_checkpoints(self) -> None:
        for place, its_jobs in self._needs.by_output().items():
            with self.cleaning.passing_over(place):
                if cleaner := self._cleaner_of(its_jobs[-1]):
                    cleaner.remove_abandoned({step for _, step in self._needs.followers_of(place)})
                    if not self._jobs.store.job_active_in(place):
                        cleaner.remove_unfinished()
        for number, job_id in () if self.cleaning.dry_run else self._records.half_deleted():
            self._records.remove_history(number, job_id)

    def apply(self, retention: DiskRetention) -> None:
        if retention.export_days is not None:
            self._remove_exports(days_ago(retention.export_days))
        if retention.log_days is not None:
            self._remove_logs(days_ago(retention.log_days))
        if retention.cache_days is not None:
            with self.cleaning.passing_over(cache_folder()):
                self._needs.catch_up()
                caches.remove_unused(days_ago(retention.cache_days), caches.needed_entries(self._needs), self.cleaning)

    def _remove_exports(self, before: float) -> None:
        for place, its_jobs in self._needs.by_output().items():
            with self.cleaning.passing_over(place):
                is_old = all(_ended_before(job, before) for job in its_jobs) and not its_jobs[-1].spec.brings_code
                if is_old and Output(place).model.exists() and (cleaner := self._cleaner_of(its_jobs[-1])):
                    self._needs.catch_up()
                    if not any(self._needs.readers_of(f"{place}/model")) and not any(self._needs.followers_of(place)):
                        cleaner.remove_export(before)

    def _remove_logs(self, before: float) -> None:
        for place, its_jobs in self._needs.by_output().items():
            old = [job for job in its_jobs if _ended_before(job, before)]
            sizes = self._records.log_bytes([job.number for job in old]) if old else {}
            for job in (job for job in old if job.number in sizes and self._is_still_over(job, before)):
                if not self.cleaning.dry_run:
                    self._records.remove_log(job.number)
                self.cleaning.removed.append(Removal(Kind.LOG, "the database", sizes[job.number], job.id))
            with self.cleaning.passing_over(place):
                if old == its_jobs and Output(place).logs.exists() and (cleaner := self._cleaner_of(old[-1])):
                    cleaner.remove_log(before)

    def _is_still_over(self, job: Job, before: float) -> bool:
        """An update may have revived it."""
        return _ended_before(self._jobs.store.job(job.id) or job, before)

    def _cleaner_of(self, job: Job) -> OutputCleaner | None:
        if not Output(job.plain_spec["output"]).record.exists():
            return None
        # With its owner's rights, so that no link in it leads the service to another's files.
        return OutputCleaner(self._jobs.output_of(job, self._jobs.owner_of(job)), job.id, self.cleaning)


def _ended_before(job: Job, before: float) -> bool:
    return not is_unfinished(job) and (job.ended_at or job.created_at) < before
