"""The database, and the stored token."""

import contextlib
import dataclasses
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from everstep.service.domain.events import Entry, EntryKind, Scores
from everstep.service.domain.home import ensure_token, find_token
from everstep.service.domain.job_state import JobState, JobStatus, Worker
from everstep.service.domain.users import ADMIN, User
from everstep.service.leader.election import SILENCE_SECONDS, Election, name_of_process
from everstep.service.planner.hardware import cpu_node
from everstep.service.spec.loading import parse_spec
from everstep.service.store import database
from everstep.service.store.database import connect_to_database, open_database
from everstep.service.store.store import Change, Store, TakenError, scores_column
from everstep.service.store.tables import Base
from everstep.service.store.transactions import DeposedError, Transactions
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from tests.support.specs import tiny_spec, wait_for


@pytest.fixture
def url(any_database):
    return any_database


@pytest.fixture
def store(engine):
    return Store(engine)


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
    other = store.add_job(job.spec.model_copy(update={"output": "/other"}), None)
    entries = [Entry(n, EntryKind.STEP, {"step": step, "n": n}) for n, step in enumerate([1, 2, 3, 2, 3, 3], 1)]
    for owner, part in ((other, entries[:3]), (job, entries[:3]), (job, entries[3:])):
        store.update(owner, entries=part)
    assert [record["n"] for record in records(store, job, EntryKind.STEP)] == [1, 4, 6]
    assert [record["n"] for record in records(store, other, EntryKind.STEP)] == [1, 2, 3]


@pytest.mark.parametrize(
    "bad",
    [
        "sqlite://",
        "everstep.db",
        "sqlite:///{}/absent/a.db",
        "sqlite:///{}/text",
        "mysql://a/b",
        "postgresql://a:hunter2@127.0.0.1:x/b",
        "postgresql://a:hunter2@/b?host={}",
    ],
)
def test_unusable_database_is_refused_with_an_example(tmp_path, bad):
    (tmp_path / "text").write_text("not a database" * 20)
    with pytest.raises(InputError, match=r"--db .* Give a URL such as") as refusal:
        open_database(bad.format(tmp_path))
    assert "hunter2" not in str(refusal.value)


def test_database_of_a_later_version_is_refused(url):
    with open_database(url).begin() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '999'"))
    with pytest.raises(InputError, match="later Everstep"):
        open_database(url)


def test_services_that_start_together_migrate_once(url):
    script = "import sys; from everstep.service.store.database import open_database as o; input(); o(sys.argv[1])"
    starters = [subprocess.Popen([sys.executable, "-c", script, url], stdin=subprocess.PIPE) for _ in range(2)]
    for starter in starters:
        starter.stdin.write(b"\n")
        starter.stdin.close()
    assert [starter.wait() for starter in starters] == [0, 0]


def test_database_of_the_first_format_opens_whole(url, tmp_path):
    config, spec = Config(), tiny_spec(tmp_path)
    config.set_main_option("script_location", str(Path(database.__file__).with_name("migrations")))
    steps = [{"step": step, "loss": float(step)} for step in range(1, 70)]
    fault, line = {"kind": "fault", "cause": "hang"}, {"rank": 1, "text": "a"}
    with connect_to_database(url).begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "1")
        tables = sa.MetaData()
        tables.reflect(connection)
        old = {"id": "old", "submitted_sha256": "", "created_at": 5, "spec": spec.plain(), "wish": "run", "epoch": 1}
        old |= {"state": "running", "status": {"state": "running", "step": 69}, "has_controller": True}
        connection.execute(tables.tables["jobs"].insert(), old | {"journal_cursor": 9, "transfer_secret": ""})
        rows = [{"job": 1, "step": step["step"], "record": step} for step in steps]
        connection.execute(tables.tables["steps"].insert(), rows)
        notes = [("event", fault), ("log", line), ("log", {"rank": None, "text": "b"})]
        connection.execute(tables.tables["notes"].insert(), [{"job": 1, "kind": k, "record": r} for k, r in notes])
    store = Store(open_database(url))
    job = store.job_active_in(spec.output)
    assert (job.id, job.spec, job.owner, job.queued_at, job.tally.faults) == ("old", spec, "admin", 5, {"hang": 1})
    assert records(store, job, EntryKind.STEP) == steps
    assert store.records_page(job, EntryKind.EVENT, None, 9, ["fault"]).items == [fault]
    assert store.records_page(job, EntryKind.LOG, None, 9, ["1"]).items == [line]
    assert [point["curves"]["loss"] for point in store.chart(job, None, None, 4)] == [[1, 32.5, 64], [65, 67, 69]]


def test_database_of_revision_3_keeps_its_users_and_learns_who_took_over_each_output(url, tmp_path):
    config, spec = Config(), tiny_spec(tmp_path)
    config.set_main_option("script_location", str(Path(database.__file__).with_name("migrations")))
    common = {"submitted_sha256": "", "created_at": 1, "spec": spec.plain(), "wish": "run", "state": "succeeded"}
    common |= {"status": {"state": "succeeded"}, "has_controller": False, "journal_cursor": 0, "transfer_secret": ""}
    lives = {"a": ("x", 1, 2), "resumed": ("x", 7, 8), "b": ("x", 4, 5), "unstarted": ("x", None, 3), "c": ("y", 3, 4)}
    with connect_to_database(url).begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "3")
        tables = sa.MetaData()
        tables.reflect(connection)
        for name, (key, began, ended) in lives.items():
            own = {"id": name, "output_key": key, "started_at": began, "ended_at": ended, "epoch": int(bool(began))}
            connection.execute(tables.tables["jobs"].insert(), common | own)
        ann = {"name": "ann", "role": "user", "max_devices": 4, "max_priority": 1, "may_run_code": True}
        connection.execute(tables.tables["users"].insert(), ann)
        node = cpu_node("node", "127.0.0.1", 2, 1 << 30)
        stored = {name: value for name, value in vars(node).items() if name != "matmul_flops"} | {"product_flops": 5e9}
        connection.execute(tables.tables["cluster"].update(), {"version": 1, "view": {"nodes": [stored]}})
        quarantine = {"node_id": "node", "device": "cpu:1", "bar": "quarantined", "reason": "why"}
        connection.execute(tables.tables["restrictions"].insert(), quarantine)
    store = Store(open_database(url))
    (retest,) = store.cluster.ask_for_retests(node, [one.device for one in store.cluster.restrictions()], "admin")
    store.cluster.end_retest(retest, "It passed.", node)
    assert [(one.device, one.status) for one in store.node_history.page(node, None, 9).items] == [("cpu:1", "passed")]
    assert (store.cluster.restrictions(), store.node_history.strikes()) == ([], [])
    assert store.cluster.view().nodes == (dataclasses.replace(node, matmul_flops=5e9),)
    assert [store.job(name).taken_over_by for name in lives] == ["b", None, "resumed", None, None]
    assert store.accounts.user("ann") == User(**ann, may_read_logs=False, shared_logins=())
    assert store.accounts.user("admin") == ADMIN


def test_any_text_and_number_can_be_stored(store, job):
    store.update(job, entries=[Entry(1, EntryKind.LOG, {"text": "a\0\ud83d", "number": float("nan")})])
    assert records(store, job, EntryKind.LOG) == [{"text": "a\0\ud83d", "number": None}]


def test_one_job_at_a_time_is_active_in_an_output(store, job):
    with pytest.raises(TakenError):
        store.add_job(job.spec, None)
    store.update(job, JobStatus(JobState.SUSPENDED))
    later = store.add_job(job.spec, None)
    with pytest.raises(TakenError):
        store.update(job, JobStatus(JobState.QUEUED))
    assert (store.job_active_in(job.spec.output).id, store.first_job_in(job.spec.output).id) == (later.id, job.id)


def test_changes_to_one_job_take_turns(store, job):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: store.change(job, lambda now: Change(columns={"epoch": now.epoch + 1})), range(24)))
    assert store.job(job.id).epoch == 24


def test_follower_leads_once_the_leader_is_still_and_the_old_one_can_then_write_nothing(engine, store, job):
    now = 0
    first, second = (Election(store.lead, lambda: now, json.dumps({"pids": name, "pid": 1})) for name in "ab")
    leader = Store(engine, term=first.stand())
    for now in range(0, 5 * SILENCE_SECONDS, SILENCE_SECONDS):
        leader.update(job, total_steps=now)
        assert second.stand() is None
    now += SILENCE_SECONDS
    assert second.stand() == leader.term + 1
    with pytest.raises(DeposedError):
        leader.update(job, entries=[event(1)])
    assert (records(store, job), first.stand()) == ([], None)


def test_lead_passes_from_a_leader_that_froze_while_it_sent_many_rows(engine, store, monkeypatch):
    if engine.dialect.name == "sqlite":
        pytest.skip("SQLite has one service")
    monkeypatch.setattr("everstep.service.store.transactions._FROZEN_SECONDS", 0)
    clock = itertools.count(step=SILENCE_SECONDS).__next__
    first, second = (Election(store.lead, clock, json.dumps({"pids": name, "pid": 1})) for name in "ab")
    term = first.stand()
    new_term = None
    with contextlib.suppress(*database.OUTAGES), Transactions(engine, term).writing() as connection:
        driver = connection.connection.driver_connection
        with contextlib.suppress(psycopg.OperationalError), driver.pipeline():  # as `executemany` does
            driver.execute("SELECT 1").fetchone()
            new_term = wait_for(second.stand, "the lead", seconds=30)
    assert new_term == term + 1


def test_lead_passes_at_once_when_it_is_given_up_or_its_holder_is_dead(store):
    follower = Election(store.lead, lambda: 0, name_of_process(os.getpid()))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as holder:
        Election(store.lead, lambda: 0, name_of_process(holder.pid)).stand()
        assert follower.stand() is None
    store.lead.give_up(follower.stand())
    rivals = [Election(store.lead, lambda: 0, json.dumps({"pids": name, "pid": 1})) for name in "abcdef"]
    with ThreadPoolExecutor(6) as pool:
        assert len([term for term in pool.map(Election.stand, rivals) if term]) == 1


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


def test_needed_steps_and_scores_are_kept_with_their_follow_ups(store, tmp_path):
    run = store.add_job(tiny_spec(tmp_path), None)
    document = {"name": "e", "command": ["true"], "evaluates": {"output": run.spec.output, "step": 4}}
    evaluation, scores = store.add_job(parse_spec(document, tmp_path), None), Scores("e", 4, {"acc": 0.5})
    assert (store.needed_steps(run), store.needed_steps(evaluation)) == ({4}, set())
    store.update(run, entries=[Entry(step, EntryKind.STEP, {"step": step}) for step in range(1, 9)])
    store.update(evaluation, JobStatus(JobState.SUCCEEDED))
    (ended,) = store.jobs_to_follow_up()
    store.add_scores(run, scores)
    store.followed_up(ended, run, lambda _: Change(columns=scores_column([scores])))
    assert [(job.id, job.unlogged_scores) for job in store.jobs_to_follow_up()] == [(run.id, (scores,))]
    assert [point["curves"] for point in store.chart(run, None, None, 2)] == [{"scores/acc": [0.5] * 3}, {}]
    store.update(run, entries=scores.entries())
    assert (store.job(run.id).unlogged_scores, store.needed_steps(run)) == ((), set())
