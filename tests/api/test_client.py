"""The Python client, and HTTPS."""

import time
import typing

import pytest
import sqlalchemy as sa

from everstep.api import Client, answers
from everstep.api.client import UnreachableError
from everstep.api.rest.server import bind, read_tls, serving
from everstep.service.domain.events import Entry, EntryKind, service_event
from everstep.service.domain.job_state import Worker
from everstep.service.domain.users import User
from everstep.service.planner import report
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import LogLine, StepRecord
from tests.support.certificates import make_certificate
from tests.support.specs import tiny_document


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        *[(answers.Step, StepRecord), (answers.LogLine, LogLine), (answers.Layout, Layout), (answers.Worker, Worker)],
        *[(answers.PlanReport, report.Report), (answers.PlannedLayout, report.Entry), (answers.User, User)],
    ],
)
def test_api_describes_and_gives_every_field_that_the_service_has(http, answer, value):
    schema = http.get("/openapi.json").json()["components"]["schemas"][answer.__name__]
    assert schema["properties"].keys() == typing.get_type_hints(value).keys()


def test_client_steers_a_job_and_reads_its_history(served, move, tmp_path):
    client, document = Client(), tiny_document(tmp_path)
    (job_id,) = {client.submit(document, idempotency_key="k")["id"] for _ in range(2)}
    move(job_id, "running", [*service_event("started", 0, "A."), Entry(0, EntryKind.STEP, {"step": 1})])
    assert (list(client.steps(job_id)), list(client.events(job_id, ["fault"]))) == ([{"step": 1}], [])
    assert [len(list(client.logs(job_id, rank))) for rank in (None, 0)] == [1, 0]
    assert [len(client.jobs([state])) for state in ("running", "queued")] == [1, 0]
    with pytest.raises(TimeoutError, match="still running"):
        client.wait(job_id, timeout_seconds=0)
    assert (client.resize(job_id, {"min": 2})["wish"], client.suspend(job_id)["wish"]) == ("run", "suspend")
    move(job_id, "suspended")
    assert (client.resume(job_id)["state"], client.cancel(job_id)["wish"]) == ("queued", "cancel")


def test_waiting_outlasts_an_absent_database(served, jobs, move, tmp_path, monkeypatch):
    client, pause = Client(), time.sleep
    job_id = client.submit(tiny_document(tmp_path))["id"]

    def absent(_):
        raise sa.exc.OperationalError("", None, Exception())

    turns = iter(
        [lambda: setattr(jobs.store, "job", absent), lambda: [delattr(jobs.store, "job"), move(job_id, "failed")]]
    )
    monkeypatch.setattr(time, "sleep", lambda seconds: next(turns)() if seconds >= 0.5 else pause(seconds))
    assert client.wait(job_id)["state"] == "failed"


def test_service_speaks_https_to_a_client_that_trusts_its_certificate(app, tmp_path):
    certificate, key = make_certificate(tmp_path)
    with bind("127.0.0.1", 0) as listener, serving(app, listener, read_tls(certificate, key)) as url:
        assert len(Client(url, "secret", ca_file=certificate).nodes()) == 3
        with pytest.raises(UnreachableError, match="EVERSTEP_CA_FILE"):
            Client(url, "secret").nodes()
