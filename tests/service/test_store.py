"""The database, and the stored token."""

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from everstep.service.access.token import ensure_token, find_token
from everstep.service.controller.orders import Entry, EntryKind
from everstep.service.job_state import JobState, JobStatus, Worker
from everstep.service.store.database import open_database
from everstep.service.store.store import Store
from everstep.service.store.tables import Base
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from tests.support.specs import tiny_spec


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/everstep.db"


@pytest.fixture
def store(url):
    return Store(open_database(url))


@pytest.fixture
def job(store, tmp_path):
    return store.add_job(tiny_spec(tmp_path), None)


def event(number):
    return Entry(number, EntryKind.EVENT, {"number": number})


def records(store, job, kind=EntryKind.EVENT):
    return store.records_page(job, kind, None, 100).items


def test_migrations_make_exactly_the_tables(url):
    with open_database(url).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_job_is_the_same_after_the_database_is_opened_again(store, job, url):
    worker = Worker(0, "node", "cpu:0", 1, 0, 0, 0, 0)
    status = JobStatus(JobState.RUNNING, step=3, layout=Layout(dp=2), workers=(worker,), loss=1.5)
    store.update(job, status)
    (found,) = Store(open_database(url)).active_jobs()
    assert (found.id, found.spec, found.status) == (job.id, job.spec, status)


def test_journal_entries_that_come_again_are_stored_once(store, job):
    for numbers in ([1, 2], [1, 2], [2, 3], [1]):
        store.update(job, entries=[event(number) for number in numbers])
    assert [record["number"] for record in records(store, job)] == [1, 2, 3]
    assert store.job(job.id).journal_cursor == 3


def test_next_controller_counts_from_one_and_the_service_adds_entries_of_its_own(store, job):
    store.update(job, entries=[event(1), event(2)])
    store.update(job, epoch=2, journal_cursor=0)
    store.update(job, entries=[event(1)])
    store.update(job, entries=[event(0)])
    assert [record["number"] for record in records(store, job)] == [1, 2, 1, 0]


def test_failed_update_stores_neither_entries_nor_cursor(store, job):
    with pytest.raises(sa.exc.IntegrityError):
        store.update(job, entries=[event(1)], wish=None)
    assert (records(store, job), store.job(job.id).journal_cursor) == ([], 0)


def test_step_that_is_made_again_keeps_its_last_record_in_its_own_job(store, job):
    other = store.add_job(job.spec, None)
    entries = [Entry(n, EntryKind.STEP, {"step": step, "n": n}) for n, step in enumerate([1, 2, 3, 2, 3, 3], 1)]
    for owner, part in ((other, entries[:3]), (job, entries[:3]), (job, entries[3:])):
        store.update(owner, entries=part)
    assert [record["n"] for record in records(store, job, EntryKind.STEP)] == [1, 4, 6]
    assert [record["n"] for record in records(store, other, EntryKind.STEP)] == [1, 2, 3]


@pytest.mark.parametrize("bad", ["sqlite://", "everstep.db", "sqlite:///{}/absent/a.db", "sqlite:///{}/text"])
def test_unusable_database_is_refused_with_an_example(tmp_path, bad):
    (tmp_path / "text").write_text("not a database" * 20)
    with pytest.raises(InputError, match=r"--db .* Give a URL such as"):
        open_database(bad.format(tmp_path))


def test_database_of_a_later_version_is_refused(url):
    with open_database(url).begin() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '999'"))
    with pytest.raises(InputError, match="later Everstep"):
        open_database(url)


def test_token_is_made_once_for_its_owner_alone_and_the_environment_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERSTEP_HOME", str(tmp_path / "home"))
    assert find_token() is None
    assert ensure_token() == ensure_token() == (tmp_path / "home/token").read_text()
    assert (tmp_path / "home/token").stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("EVERSTEP_TOKEN", "mine\n")
    assert ensure_token() == "mine"


@pytest.mark.parametrize(("content", "words"), [("", "is empty"), ("two\nlines", "one line"), ("clé", "ASCII")])
def test_token_that_no_request_could_carry_is_refused(tmp_path, monkeypatch, content, words):
    monkeypatch.setenv("EVERSTEP_HOME", str(tmp_path))
    (tmp_path / "token").write_text(content)
    with pytest.raises(InputError, match=words):
        ensure_token()
