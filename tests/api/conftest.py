"""A service with no reconciler: jobs stay as they are until a test moves them."""

import sys
from dataclasses import dataclass

import pytest

from everstep.api.cli.main import main
from everstep.api.rest.app import create_app
from everstep.api.rest.server import bind, serving
from everstep.service.job_state import JobState, JobStatus
from everstep.service.jobs import Jobs
from everstep.service.planner.hardware import cpu_node
from everstep.service.store.database import open_database
from everstep.service.store.store import Store


@pytest.fixture
def jobs(tmp_path):
    nodes = [cpu_node(f"node-{index}", "127.0.0.1", 2, 1 << 34) for index in range(3)]
    return Jobs(Store(open_database(f"sqlite:///{tmp_path}/everstep.db")), nodes)


@pytest.fixture
def app(jobs):
    return create_app(jobs, "secret")


@pytest.fixture
def served(app, monkeypatch):
    with bind("127.0.0.1", 0) as listener, serving(app, listener) as url:
        monkeypatch.setenv("EVERSTEP_URL", url)
        monkeypatch.setenv("EVERSTEP_TOKEN", "secret")
        yield url


@pytest.fixture
def move(jobs):
    def move(job_id, state, entries=(), **fields):
        status = JobStatus(JobState(state), **fields)
        store = jobs.store.update if status.state.is_active else jobs.end
        store(jobs.get(job_id), status=status, entries=entries)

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
