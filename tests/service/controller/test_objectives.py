"""The reference pass, through the real driver, controller and trainers."""

import contextlib

import pytest

from everstep.service.domain.events import EntryKind
from everstep.service.domain.users import ADMIN
from everstep.service.operations import steering
from everstep.workers.contract.layout import Layout
from everstep.workers.storage.json_lines import read_lines
from tests.support.data import write_lines
from tests.support.local_training import ending_at, train
from tests.support.preferences import preference_changes, records_for
from tests.support.rayless import Rayless
from tests.support.reference import assert_bit_for_bit
from tests.support.specs import start_run, tiny_spec

pytestmark = pytest.mark.slow
SMALL = {"model": {"overrides": {"num_hidden_layers": 1}}, "resources": {"devices": 1}}


@pytest.fixture
def service(tmp_path, monkeypatch, warm_parent):
    with contextlib.closing(Rayless(tmp_path, monkeypatch, parent=warm_parent)) as rayless:
        yield rayless


def events(service, job, kind):
    return [event for event in service.records(job) if event["kind"] == kind]


def test_data_that_an_update_adds_is_scored_by_the_running_trainers(service, tmp_path, warm_parent):
    changes = preference_changes(tmp_path, "dpo", **SMALL, train={"steps": 5000, "micro_batch_size": 8})
    job = service.jobs.submit(tiny_spec(tmp_path, **changes)).id
    service.wait_until(lambda: service.status_of(job).step, "a step")
    more = write_lines(tmp_path / "b.jsonl", records_for("dpo", 16, seed=1))
    steering.update(service.jobs, job, {"data.train": more}, None, ADMIN)
    at_step = service.wait_until(lambda: events(service, job, "updated"), "the update")[0]["at_step"]
    service.wait_until(lambda: service.status_of(job).step > at_step, "a step on the new data")
    service.jobs.suspend(job)
    assert service.wait_for_end(job).generation == 1
    ends = [(one["step"], one["answers"]) for one in events(service, job, "reference") if one["share"] == 1]
    assert ends[1:] == [(at_step - 1, 32)]
    planned = changes | {"changes": [{"at_step": at_step, "set": {"data.train": more}}]}
    unbroken = ending_at(start_run(tiny_spec(tmp_path / "unbroken", **planned)), at_step + 1)
    expected = train(unbroken, warm_parent, Layout(micro_batch_size=8))
    assert_bit_for_bit(list(read_lines(service.output.steps))[: at_step + 1], expected)


def test_job_is_suspended_within_its_reference_pass_and_keeps_what_is_done(service, tmp_path):
    job = service.jobs.submit(
        tiny_spec(tmp_path, **preference_changes(tmp_path, "kto", **SMALL, train={"steps": 10**6}))
    ).id
    service.wait_until(lambda: events(service, job, "reference"), "the pass")
    service.jobs.suspend(job)
    assert service.wait_for_end(job).state == "suspended"
    assert (service.records(job, EntryKind.STEP), events(service, job, "fault")) == ([], [])
    assert service.output.reference.names()
