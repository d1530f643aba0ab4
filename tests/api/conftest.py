"""A service with no reconciler: jobs stay as they are until a test moves them."""

import sys
from dataclasses import dataclass

import pytest
from fastapi.testclient import TestClient

from everstep.api.cli.main import main
from everstep.api.rest.app import create_app
from everstep.api.rest.server import bind, serving
from everstep.service.domain.job_state import JobState, JobStatus
from everstep.service.domain.settings import Settings
from everstep.service.domain.users import Roots
from everstep.service.operations.jobs import Jobs
from everstep.service.planner.hardware import cpu_node
from everstep.service.store.database import open_database
from everstep.service.store.store import Store


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/everstep.db"


@pytest.fixture
def settings(tmp_path):
    return Settings(Roots(str(tmp_path / "users")))


@pytest.fixture
def jobs(database, settings):
    nodes, engine = [cpu_node(f"node-{index}", "127.0.0.1", 2, 1 << 34) for index in range(3)], open_database(database)
    yield Jobs(Store(engine, settings.webhooks), nodes, settings)
    engine.dispose()


@pytest.fixture
def app(jobs):
    return create_app(jobs, "secret")


@pytest.fixture
def http(app):
    """The admin's."""
    with TestClient(app, headers={"Authorization": "Bearer secret"}, raise_server_exceptions=False) as client:
        yield client


@pytest.fixture
def user(app, http):
    def user(name, **rights):
        token = http.post("/v1/tokens", json={"user": name, **rights}).json()["token"]
        return TestClient(app, headers={"Authorization": f"Bearer {token}"})

    return user


@pytest.fixture
def served(app, monkeypatch):
    with bind("127.0.0.1", 0) as listener, serving(app, listener) as url:
        monkeypatch.setenv("EVERSTEP_URL", url)
        monkeypatch.setenv("EVERSTEP_TOKEN", "secret")
        yield url


@pytest.fixture
def move(jobs):
    def move(job_id, state, entries=(), **fields):
        jobs.store.update(jobs.get(job_id), JobStatus(JobState(state), **fields), entries)

    return move


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def everstep(monkeypatch, capsys):
    """Runs the command in this process, where what would be a traceback fails the test."""

    def everstep(*arguments):
        monkeypatch.setattr(sys, "argv", ["everstep", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return everstep
