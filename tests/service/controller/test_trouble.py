"""Bugs in the controller, an output that goes away, and floods of output."""

import shutil
import time

import pytest

from everstep.service.controller import journal
from everstep.service.controller.controller import Controller
from everstep.service.controller.requests import Requests
from everstep.service.controller.states import State
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.domain.events import EntryKind
from everstep.workers.contract.reports import LogLine
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.json_lines import read_lines


def break_method(monkeypatch, owner, name, times):
    method, left = getattr(owner, name), [times]

    def broken(*arguments):
        left[0] -= 1
        if left[0] >= 0:
            raise KeyError("a bug")
        return method(*arguments)

    monkeypatch.setattr(owner, name, broken)


def saved_steps(service):
    return [checkpoint.step for checkpoint in list_checkpoints(service.output)]


@pytest.fixture
def saved_job(service):
    """It trains, with step 1 in a checkpoint."""
    job = service.start()
    service.train(job, 1)
    service.jobs.suspend(job)
    service.wait_for_end(job)
    service.jobs.resume(job)
    service.wait_for_start(job, 2)
    return job


def test_controller_that_raises_is_replaced_and_loses_no_step(service, monkeypatch):
    job = service.start()
    service.train(job, 1)
    break_method(monkeypatch, StatusRecorder, "step", times=1)
    service.agent(job).step(2)
    assert service.wait_for_start(job, 2).resume_step == 2
    (fault,) = (event for event in service.records(job) if event["kind"] == "fault")
    assert (fault["cause"], fault["evidence"]["how"]) == ("crash", "it raised KeyError('a bug')")
    assert [record["step"] for record in service.records(job, EntryKind.STEP)] == [1, 2]
    assert any("Traceback" in line["text"] for line in service.records(job, EntryKind.LOG))


def test_devices_of_a_lost_controllers_trainers_stay_reserved_until_they_are_halted(service, monkeypatch):
    job = service.start(resources={"devices": {"min": 1}})
    service.train(job, 1)
    monkeypatch.setattr(Controller, "_plan", lambda _: State.WAITING)  # so the next controller halts nothing
    service.kill_controller(job)
    service.jobs.resize(job, 1)
    service.wait_until(lambda: service.records(job)[-1]["kind"] == "fault", "the next controller to report")
    for _ in range(3):
        service.reconcile()
    assert len(service.holdings_of(job)) == 4


@pytest.mark.parametrize(("owner", "name"), [(StatusRecorder, "step"), (Requests, "run"), (Controller, "_keep_agents")])
def test_job_whose_controllers_keep_raising_is_saved_before_it_fails(service, monkeypatch, owner, name):
    job = service.start()
    service.train(job, 1)
    break_method(monkeypatch, owner, name, times=1000)
    service.agent(job).step(2)
    status = service.wait_for_end(job)
    assert (status.state, saved_steps(service)) == ("failed", [2])
    assert status.reason.endswith("again and again, the last time: it raised KeyError('a bug')")


def test_exception_in_a_commit_does_not_leave_the_job_waiting(service, monkeypatch):
    job = service.start()
    service.train(job, 1)
    break_method(monkeypatch, CheckpointFiles, "commit", times=1)
    service.jobs.suspend(job)
    assert (service.wait_for_end(job).state, saved_steps(service)) == ("suspended", [1])


def test_job_whose_secret_is_gone_when_its_controller_is_lost_is_saved_before_it_fails(service):
    service.jobs.vault.put("admin", "MY_TOKEN", "a value")
    job = service.start(secrets=["MY_TOKEN"])
    service.train(job, 1)
    service.jobs.vault.remove("admin", "MY_TOKEN")
    service.kill_controller(job)
    assert ("MY_TOKEN" in service.wait_for_end(job).reason, saved_steps(service)) == (True, [1])


@pytest.mark.parametrize("keeps_the_folder", [False, True])
@pytest.mark.parametrize("next_comes", ["a step", "its end", "a suspend"])
def test_job_whose_output_is_deleted_fails_and_calls_nothing_saved(service, saved_job, keeps_the_folder, next_comes):
    before = sum(event["kind"] not in ("resumed", "starting") for event in service.records(saved_job))
    service.wait_until(lambda: len(list(read_lines(service.output.events))) == before, "the journal to be written")
    for path in service.output.root.iterdir() if keeps_the_folder else [service.output.root]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if next_comes == "a step":
        service.agent(saved_job).step(2)
    elif next_comes == "its end":
        service.agent(saved_job).finish()
    else:
        service.jobs.suspend(saved_job)
    status = service.wait_for_end(saved_job)
    assert status.reason.startswith(f"Its output {service.output.root} was deleted, so no step is saved.")
    assert status.state == "failed"
    assert not {"checkpoint", "saved"} & {event["kind"] for event in service.records(saved_job)[before:]}
    assert not service.output.checkpoints.exists()


def test_job_whose_output_is_moved_away_waits_and_saves_when_it_is_back(service, saved_job):
    service.output.root.rename(service.folder / "away")
    service.train(saved_job, 2)
    service.jobs.suspend(saved_job)
    service.wait_until(lambda: "waits for its output" in (service.status_of(saved_job).reason or ""), "it to wait")
    (service.folder / "away").rename(service.output.root)
    assert (service.wait_for_end(saved_job).state, saved_steps(service)) == ("suspended", [1, 2])


def test_cancelled_job_does_not_name_a_checkpoint_that_was_deleted(service, saved_job):
    shutil.rmtree(service.output.checkpoints)
    service.jobs.cancel(saved_job)
    service.wait_for_end(saved_job)
    assert service.records(saved_job)[-1]["message"] == "admin cancelled the job. Everstep holds none of its state."


def test_plain_script_may_clear_its_output_itself(service):
    job = service.start()
    service.wait_until(service.output.events.exists, "the journal to be written")
    shutil.rmtree(service.output.root)
    service.agent(job).say(LogLine(time.time(), 0, "cleared"))
    service.agent(job).finish()
    assert service.wait_for_end(job).state == "succeeded"


@pytest.mark.parametrize(
    ("limit", "value", "kept", "why"),
    [("MAX_LOG_BYTES", 70 * 100, 100, "has reached its limit"), ("MAX_BACKLOG_ENTRIES", 0, 0, "service was down")],
)
def test_log_past_its_limit_keeps_the_last_lines_and_counts_the_rest(service, monkeypatch, limit, value, kept, why):
    monkeypatch.setattr(journal, limit, value)
    job = service.start()
    for number in range(1000):
        service.agent(job).say(LogLine(time.time(), 0, f"{number:06d}"))
    service.agent(job).finish()
    service.wait_for_end(job)
    lines = service.records(job, EntryKind.LOG)
    assert [int(line["text"]) for line in lines if line["rank"] == 0] == [*range(kept), *range(980, 1000)]
    (notice,) = (line["text"] for line in lines if "left out here" in line["text"])
    assert notice.startswith(f"[everstep] {980 - kept} lines were left out here")
    assert why in notice
