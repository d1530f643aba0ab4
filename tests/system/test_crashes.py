"""Two services on one PostgreSQL, while each part of the control plane fails in turn."""

import contextlib
import os
import signal

import pytest

from everstep.api.client import UnreachableError
from everstep.workers.storage.json_lines import read_lines
from tests.support.certificates import make_certificate
from tests.support.postgres import PASSWORD, Postgres
from tests.support.reference import assert_bit_for_bit, column
from tests.support.specs import tiny_document, wait_for
from tests.support.system import ENDLESS, TOKEN, Run, Service, signal_all
from tests.support.webhooks import receiving

pytestmark = pytest.mark.slow


@pytest.fixture
def postgres():
    with contextlib.closing(Postgres()) as server:
        yield server


@pytest.fixture
def receiver():
    with receiving("/hook") as server:
        yield server


def test_no_job_is_lost_or_run_twice(tmp_path, postgres, receiver, warm_parent):
    options = {"database": postgres.new_database(), "environment": {"EVERSTEP_HOME": str(tmp_path / "home")}}
    options["environment"] |= {"PGPASSWORD": PASSWORD, "EVERSTEP_WEBHOOKS": receiver.urls[0]}
    with Service(tmp_path, "--devices-per-node", 1, **options) as first:
        second = Service(tmp_path, "--devices-per-node", 1, mark=first.mark, tls=make_certificate(tmp_path), **options)
        assert (first.terms_led(), second.terms_led(), second.client.nodes()) == (1, 0, first.client.nodes())
        run = second.submit(tmp_path, train=ENDLESS, checkpoint={"every_steps": 50})
        (worker,) = run.workers()
        with open(f"/proc/{worker['pid']}/environ") as file:
            inherited = file.read()
        assert [word for word in ("RAY_AUTH", PASSWORD, TOKEN) if word in inherited] == []
        waiting = tiny_document(tmp_path / "waiting", train={"steps": 3})
        (waiting_id,) = {service.client.submit(waiting, "one key")["id"] for service in (first, second)}
        wait_for(lambda: run.workers()[0]["utilisation"], "the share of its core that the trainer uses")

        # The database goes, and a trainer is killed meanwhile.
        postgres.crash()
        with pytest.raises(UnreachableError, match="database does not answer"):
            second.client.submit(waiting)
        os.kill(worker["pid"], signal.SIGKILL)
        run.recovery(1)
        postgres.start()
        assert run.workers()[0]["pid"] != worker["pid"]

        # The leader freezes, and wakes to find that the other leads.
        frozen = first.own_processes()
        signal_all(frozen, signal.SIGSTOP)
        wait_for(second.terms_led, "the other service to lead")
        signal_all(frozen, signal.SIGCONT)
        wait_for(lambda: "is started again" in first.log.read_text(), "the old leader to step down")
        run.client = first.client
        run.act("drill", kind="kill")
        run.recovery(2)
        assert (first.terms_led(), len(run.events("started"))) == (1, 1)

        # The new leader is killed, with all of Ray.
        run.wait_for_event("checkpoint")
        doomed = set(first.processes()) - set(first.own_processes())
        signal_all(doomed, signal.SIGSTOP)
        signal_all(doomed, signal.SIGKILL)
        assert run.recovery(3)[1]["source"] == "storage"
        run.suspend()

        late = Run(waiting["output"], first.client, waiting_id)
        late.wait_for_state("succeeded")
        assert (len(first.client.jobs()), column(late.lines(), "step")) == (2, [1, 2, 3])
        assert list(first.client.feed(run.id, "steps").read()) == run.steps()
        stored = [event for event in first.client.events(run.id) if event["kind"] not in ("drill", "starting")]
        assert stored == list(read_lines(run.output.events))

        def announced():
            return list({message["id"]: message["event"]["kind"] for message, _, _ in receiver.posts["/hook"]}.values())

        wait_for(lambda: "succeeded" in announced(), "the last webhook")
        assert announced() == ["fault"] * 3 + ["succeeded"]
        first.process.terminate()
        assert first.wait() == 0
        assert not first.processes()
        assert "Traceback" not in first.log.read_text() + second.log.read_text()
    assert_bit_for_bit(run.steps(), run.replay(warm_parent))
