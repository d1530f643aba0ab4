"""What the database holds of stored logs and deleted jobs.

A deleted job keeps its row, in a state that no list shows. While its output remains, the row says who owns that output,
and which uploads its run needs.
"""

from collections.abc import Collection

import sqlalchemy as sa

from everstep.service.domain.events import EntryKind
from everstep.service.domain.job_state import JobState
from everstep.service.store.tables import DrillRow, JobRow, NeededStepRow, NoteRow, StepRow, SummaryRow, output_key
from everstep.service.store.transactions import Transactions

DELETED = "deleted"
ENDED = (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)
_ROWS_AT_ONCE = 5000  # so that no transaction holds up the leader's
_IS_LOG = NoteRow.kind == EntryKind.LOG
_SIZE = {
    "sqlite": "SELECT (page_count - freelist_count) * page_size "
    "FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()",
    "postgresql": "SELECT pg_database_size(current_database())",
}


class DiskRecords:
    def __init__(self, transactions: Transactions) -> None:
        self._transactions = transactions

    def database_bytes(self) -> int:
        with self._transactions.reading() as connection:
            return int(connection.exec_driver_sql(_SIZE[connection.dialect.name]).scalar_one())

    def log_bytes(self, jobs: Collection[int]) -> dict[int, int]:
        """By the job's number. A job with no stored line is left out."""
        query = sa.select(NoteRow.job, sa.func.sum(sa.func.length(sa.cast(NoteRow.record, sa.Text))))
        rows = self._transactions.rows(query.where(NoteRow.job.in_(jobs), _IS_LOG).group_by(NoteRow.job))
        return {job: int(size_bytes) for job, size_bytes in rows}

    def remove_log(self, job: int) -> None:
        self._remove(NoteRow.number, NoteRow.job == job, _IS_LOG)

    def mark_deleted(self, job: int, keeps_key: bool) -> bool:
        """False if the job is not over."""
        columns = {"state": DELETED, "follow_ups": 0} | ({} if keeps_key else {"idempotency_key": None})
        over = sa.update(JobRow).where(JobRow.number == job, JobRow.state.in_([*ENDED, DELETED]))
        return self._transactions.write(over.values(columns)) == 1

    def remove_history(self, job: int, job_id: str) -> None:
        self._transactions.write(sa.delete(NeededStepRow).filter_by(job=job))
        self._transactions.write(sa.delete(DrillRow).filter_by(job_id=job_id))
        self._remove(SummaryRow.last, SummaryRow.job == job)
        self._remove(StepRow.step, StepRow.job == job)
        self._remove(NoteRow.number, NoteRow.job == job)

    def half_deleted(self) -> list[tuple[int, str]]:
        """The number and id of each deleted job whose history is not all gone."""
        is_left = sa.or_(*(sa.exists().where(table.job == JobRow.number) for table in (StepRow, NoteRow)))
        query = sa.select(JobRow.number, JobRow.id).where(JobRow.state == DELETED, is_left)
        return [(row.number, row.id) for row in self._transactions.rows(query)]

    def release_output(self, output: str) -> None:
        """Its deleted jobs no longer own it."""
        gone = sa.update(JobRow).where(JobRow.output_key == output_key(output), JobRow.state == DELETED)
        self._transactions.write(gone.values(output_key=None))

    def _remove(self, key: sa.orm.InstrumentedAttribute[int], *conditions: sa.ColumnElement[bool]) -> None:
        some = sa.select(key).where(*conditions).limit(_ROWS_AT_ONCE).correlate(None)
        while self._transactions.write(sa.delete(key.class_).where(*conditions, key.in_(some))):
            pass
