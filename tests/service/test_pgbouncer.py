"""The database behind a real PgBouncer, which lends a session for one transaction at a time."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy as sa

from everstep.service.domain.events import Entry, EntryKind
from everstep.service.store import database
from everstep.service.store.store import Store
from everstep.service.store.transactions import Transactions
from tests.support.specs import tiny_spec

pytestmark = pytest.mark.slow


@pytest.fixture
def url(postgres):
    with postgres.pooled(postgres.new_database()) as url:
        yield url


def test_more_writers_than_sessions_store_every_step(engine, tmp_path):
    store = Store(engine)
    jobs = [store.add_job(tiny_spec(tmp_path, output=f"out-{number}"), None) for number in range(4)]

    def train(job):
        for step in range(1, 40, 2):
            store.update(job, entries=[Entry(at, EntryKind.STEP, {"step": at, "loss": 1.0}) for at in (step, step + 1)])
            assert store.job(job.id).journal_cursor == step + 1
        return [record["step"] for record in store.records_page(job, EntryKind.STEP, None, 100).items]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, jobs)) == [list(range(1, 41))] * 4


def test_frozen_leader_loses_its_lock_and_no_setting_reaches_other_clients(url, engine, monkeypatch):
    with psycopg.connect(url) as other:
        assert other.execute("SHOW idle_in_transaction_session_timeout").fetchone() == ("0",)
    monkeypatch.setattr(database, "_IDLE_SECONDS", 1)
    lead = Store(engine).lead
    seen = lead.read()

    def freeze():
        with Transactions(engine, seen.term).writing() as connection:
            assert lead.take(seen, "rival")  # which waits for the row
            connection.execute(sa.select(1))

    with pytest.raises(database.OUTAGES):
        freeze()
    assert lead.read().holder == "rival"
