"""`everstep drill` against a service whose job does just what the test says."""

import json
import time

import pytest

from everstep.service.domain.events import Entry, EntryKind
from everstep.service.domain.job_state import Worker
from everstep.service.operations.drills import carry_out_drills
from tests.support.specs import tiny_spec

WORKERS = tuple(Worker(rank, "node-0", f"cpu:{rank}", 100 + rank, rank, 0, 0, 0) for rank in range(2))
RECOVERED = {"kind": "recovered", "steps_lost": 1, "source": "memory"}


def fault(cause, rank):
    return {"kind": "fault", "cause": cause, "rank": rank, "node_id": "node-0", "device": f"cpu:{rank}"}


@pytest.fixture
def training(jobs, move, served, tmp_path, monkeypatch):
    def training(*events, workers=WORKERS, **spec):
        def inject(job_id, victim, kind):
            records = [{"time": time.time(), "step": 1, "message": f"About {victim.pid}.", **event} for event in events]
            move(job_id, "running", [Entry(0, EntryKind.EVENT, record) for record in records], workers=workers)
            return True

        job_id = jobs.submit(tiny_spec(tmp_path, **spec)).id
        monkeypatch.setattr(jobs.changed, "set", lambda: carry_out_drills(jobs.store, inject))
        move(job_id, "running" if workers else "recovering", workers=workers)
        return job_id

    return training


@pytest.mark.parametrize(
    ("kind", "events", "status"),
    [
        ("kill", [fault("crash", 1), RECOVERED], 0),
        ("Bit flip", [fault("corruption", 1), RECOVERED], 0),
        ("slow", [fault("straggler", 1)], 0),
        ("kill", [fault("crash", 0), RECOVERED], 1),
        ("kill", [fault("hang", 1), RECOVERED], 1),
        ("kill", [fault("crash", 1)], 1),
        ("kill", [], 1),
    ],
)
@pytest.mark.parametrize("as_json", [False, True])
def test_drill_passes_only_with_the_right_cause_the_right_culprit_and_a_recovery(
    everstep, training, kind, events, status, as_json
):
    outcome = everstep("drill", training(*events), kind, "--rank", 1, "--timeout", 0, *["--json"] * as_json)
    assert outcome.status == status
    assert json.loads(outcome.out)["passed"] == (status == 0) if as_json else ("Failed" in outcome.out) == status
    assert ("About 101." in outcome.out) == bool(events)


@pytest.mark.parametrize(
    ("arguments", "job", "words"),
    [
        (["meteor"], {}, "kill, freeze, hang"),
        (["kill", "--rank", 2], {}, "ranks 0 to 1"),
        (["kill"], {"workers": ()}, "is recovering"),
        (["slow"], {"workers": WORKERS[:1]}, "one rank"),
        (["bit-flip"], {"health": {"verify_every_steps": 0}}, "for good"),
    ],
)
def test_drill_that_cannot_work_or_would_do_lasting_harm_is_refused(everstep, training, arguments, job, words):
    outcome = everstep("drill", training(**job), *arguments)
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err
