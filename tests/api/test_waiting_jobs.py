"""Jobs that wait for another's success, or for one of its steps."""

import contextlib
import json
import shutil
import time

import pytest

from everstep.api.client import Client
from everstep.service.domain.job_state import WrongStateError
from everstep.service.domain.settings import Settings
from everstep.service.domain.users import ADMIN, Roots
from everstep.service.operations import steering
from everstep.service.operations.waiting import awaited_jobs, news_of
from everstep.service.spec.loading import parse_spec
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.json_lines import read_lines
from everstep.workers.storage.output import Output
from tests.support.problems import detail
from tests.support.rayless import Rayless
from tests.support.reference import column
from tests.support.specs import merged, start_run, tiny_document, write_spec
from tests.support.steering import pretend_checkpoint

SMALL = {
    "model": {"overrides": {"num_hidden_layers": 1}},
    "data": {"train": "text.txt"},
    "train": {"global_batch_size": 2, "schedule": "constant"},
    "resources": {"devices": 1},
}


@pytest.fixture
def settings(tmp_path):
    return Settings(Roots(str(tmp_path / "users"), (str(tmp_path),)))


@pytest.fixture
def phase(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where a service's relative paths start
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(5000))))
    return lambda name, **fields: tiny_document(tmp_path, **merged(SMALL, {"name": name, "output": name} | fields))


def submitted(http, document):
    response = http.post("/v1/jobs", json=document)
    assert response.status_code == 201, response.text
    return response.json()["id"]


def fork(output, step=None, steps=30):
    return {"fork_from": {"output": output, "step": step, "wait": True}, "train": {"steps": steps}}


REFUSED = {
    "is the output of no job of this service. Submit that job first": {"wait_for": "absent"},
    "this job's own output": {"wait_for": ["base", "next"]},
    "(base), which ends at step 20.": {"wait_for": {"output": "base", "step": 21}},
    "fork_from waits for step 25 of job": fork("base", 25),
    "(cool), which begins after step 10.": fork("cool", 9),
    "(own), which runs its own code": {"wait_for": {"output": "own", "step": 1}},
    "whose job runs its own code": fork("own"),
    "ends the run by step 20": fork("base", steps=20),
    "ends the run by step 30": fork("cool"),
    "in intermediate_size": fork("cool", 15) | {"model": {"overrides": {"intermediate_size": 64}}},
    "model.lora is not that of": fork("base") | {"model": {"lora": {}}},
    "absent.txt, which does not exist": {"wait_for": "base", "data": {"train": "absent.txt"}},
    "a DCP checkpoint is no job's output": {"fork_from": {"output": "own", "format": "dcp", "wait": True}},
    "wait_for.step cannot be 0": {"wait_for": [{"output": "base", "step": 0}]},
}


def test_wait_that_could_never_end_is_refused_at_validation(http, phase):
    base = submitted(http, phase("base"))
    submitted(http, phase("cool", **fork("base", 10)))
    submitted(http, {"name": "own", "output": "own", "command": ["true"]})
    for words, fields in (REFUSED | {"takes a job's output, and not its id": {"wait_for": base}}).items():
        assert words in detail(http.post("/v1/validate", json=phase("next", **fields)), 422)
    assert http.post("/v1/validate", json=phase("next", **fork("cool", steps=31))).status_code == 200


def test_jobs_that_wait_for_each_other_are_refused(http, phase, move):
    first = submitted(http, phase("a"))
    second, third = submitted(http, phase("b", wait_for="a")), submitted(http, phase("c", **fork("b")))
    move(first, "suspended")
    cause = detail(http.post("/v1/jobs", json=phase("a", wait_for="c")), 422)
    assert f"waits for job {third} (c), which waits for job {second} (b), which waits for this job's output" in cause


def test_step_that_is_past_must_have_a_checkpoint(http, jobs, phase, move):
    def verdict(step):
        return http.post("/v1/validate", json=phase("next", wait_for={"output": "base", "step": step}))

    start_run(spec := jobs.get(base := submitted(http, phase("base"))).spec)
    pretend_checkpoint(spec, 8)
    move(base, "running", step=12)
    for step in (5, 10):
        assert "has passed it and keeps no checkpoint of it. Use one of 8, or" in detail(verdict(step), 422)
    assert (verdict(8).status_code, verdict(13).status_code) == (200, 200)
    move(base, "failed", step=12)
    assert (verdict(8).status_code, "which has failed" in detail(verdict(13), 422)) == (200, True)


def test_only_its_owner_or_an_admin_has_a_job_save_and_keep_a_step(http, user, jobs, phase, move, tmp_path):
    def after(step, output="base"):
        return phase(f"after-{step}", wait_for={"output": output, "step": step})

    ann, bob = user("ann"), user("bob")
    base = submitted(ann, phase("base", checkpoint={"keep_every_steps": 8}))
    assert "which is ann's. Only its owner or an admin" in detail(bob.post("/v1/jobs", json=after(5)), 403)
    assert "wait_for leads to" in detail(bob.post("/v1/jobs", json=after(5, f"{tmp_path}/users/ann/run")), 403)
    for step in (8, 20, None):
        submitted(bob, after(step))
    hers, admins, failed = submitted(ann, after(5)), submitted(http, after(6)), submitted(ann, after(7))
    move(hers, "suspended")
    move(failed, "failed")
    assert jobs.store.needed_steps(jobs.get(base)) == {5, 6, 7}
    move(hers, "cancelled")
    move(admins, "succeeded")
    assert jobs.store.needed_steps(jobs.get(base)) == {7}
    jobs.store.update(jobs.get(failed), ended_at=time.time() - 8 * 86400)
    assert not jobs.store.needed_steps(jobs.get(base))


def test_fork_waits_until_no_spike_can_roll_its_step_back(http, jobs, phase, move, tmp_path):
    def reasons(**fields):
        return [one.reason for one in awaited_jobs(jobs.store, parse_spec(fields, tmp_path), ADMIN)]

    base = submitted(http, phase("base", train={"steps": 100}, health={"on_spike": "rollback", "max_rollbacks": 2}))
    start_run(spec := jobs.get(base).spec)
    pretend_checkpoint(spec, 8)
    cool = jobs.get(submitted(http, document := phase("cool", **fork("base", 8)))).spec
    move(base, "running", step=27)
    (reason,), news = reasons(**document), news_of(jobs.store, cool)
    assert reason.endswith("to save step 8, and to make step 28, after which no spike can roll it back.")
    assert not reasons(name="score", command=["true"], evaluates={"output": "base", "step": 8})
    for state, step in (("running", 28), ("cancelled", 9)):
        move(base, state, step=step)
        assert (reasons(**document), news_of(jobs.store, cool) == news) == ([], False)


def test_inputs_that_the_awaited_job_will_make_are_checked_later(user, phase):
    submitted(ann := user("ann"), phase("base"))
    for field, fields in {
        "model.from": {"model": {"from": "base/model"}},
        "data.train": {"data": {"train": "base/tokens/*.bin"}},
    }.items():
        (note,) = ann.post("/v1/validate", json=phase("next", wait_for="base", **fields)).json()["notes"]
        assert f"since {field} lies in the output" in note


def test_without_a_service_a_waiting_spec_is_valid_and_is_not_run(everstep, tmp_path, monkeypatch):
    monkeypatch.setattr("everstep.api.cli.run.StopSignals", lambda: None)
    spec = write_spec(tmp_path, **fork("base", 10))
    done = everstep("validate", spec)
    assert (done.status, "only the service can check" in done.out + done.err) == (0, True)
    done = everstep("run", spec)
    assert (done.status, "only a service can wait" in done.err) == (2, True)


def test_chain_from_another_machine_has_its_outputs_and_its_code_there(served, jobs, phase, tmp_path, monkeypatch):
    monkeypatch.setattr("everstep.api.uploading._sees", lambda *_: False)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/score.py").touch()
    evaluation = {"command": ["python", "score.py"], "workdir": "code"}
    specs = []
    for document in (
        phase("base", milestone_job=evaluation),
        phase("next", wait_for="base", model={"from": "base/model"}),
    ):
        (tmp_path / "job.json").write_text(json.dumps(document))
        specs.append(jobs.get(Client().submit_file(tmp_path / "job.json")["id"]).spec)
    base, tuned = specs
    assert (tuned.wait_for[0].output, tuned.model.source) == (base.output, f"{base.output}/model")
    assert base.output == f"{tmp_path}/users/admin/base"
    assert base.milestone_job.workdir.startswith(f"{tmp_path}/users/admin/uploads/")


def test_run_resumes_with_other_waits_and_evaluations_and_its_fork_needs_no_parent(http, phase, tmp_path):
    start_run(base := parse_spec(phase("base"), tmp_path))
    pretend_checkpoint(base, 10)
    start_run(cool := parse_spec(phase("cool", **fork("base", 10)), tmp_path))
    pretend_checkpoint(cool, 15)
    shutil.rmtree(base.output)
    submitted(http, phase("other"))
    for fields in ({}, {"fork_from": {"wait": False}, "wait_for": "other", "milestone_job": {"command": ["true"]}}):
        response = http.post("/v1/validate", json=merged(phase("cool", **fork("base", 10)), fields))
        assert response.json().get("resumes"), response.text


@pytest.fixture
def service(tmp_path, monkeypatch, warm_parent):
    monkeypatch.setattr("everstep.service.leader.preparation._AWAITING_SECONDS", 0.05)
    with contextlib.closing(Rayless(tmp_path, monkeypatch, parent=warm_parent)) as service:
        yield service


def submit(service, document):
    return service.jobs.submit(parse_spec(document, service.folder)).id


def losses(folder):
    return {line["step"]: line["loss"] for line in read_lines(Output(folder).steps)}


@pytest.mark.slow
def test_phases_that_are_submitted_together_continue_one_another_across_restarts(service, phase, tmp_path):
    base = submit(service, phase("base", checkpoint={"every_steps": 2, "keep": 1}))
    second = submit(service, phase("second", **fork("base", 7, steps=12)))
    third = submit(service, phase("third", **fork("second", steps=16)))
    tuned = submit(service, phase("tuned", wait_for="base", model={"from": "base/model", "init": "pretrained"}))
    service.jobs.suspend(third)
    service.jobs.suspend(base)
    reason = f"It waits for job {base} (base) to save step 7. That job is suspended."
    service.wait_until(lambda: service.status_of(second).reason == reason, "its reason")
    with pytest.raises(WrongStateError, match="wait for another job"):
        steering.update(service.jobs, second, {"train.lr": 1e-4}, None, ADMIN)
    service.jobs.suspend(second)
    service.wait_for_end(second)
    service.jobs.resume(base)
    service.wait_for_start(base, 1)
    service.restart()
    assert service.wait_for_end(base).state == "succeeded"
    assert {7, 20} <= {found.step for found in list_checkpoints(Output(tmp_path / "base"))}
    for job in (third, second):
        service.jobs.resume(job)
    service.restart()
    assert [service.wait_for_end(job).state for job in (second, third, tuned)] == ["succeeded"] * 3
    whole = losses(tmp_path / "base")
    assert losses(tmp_path / "second") | losses(tmp_path / "third") == {step: whole[step] for step in range(8, 17)}
    assert losses(tmp_path / "tuned")[1] < whole[1] - 0.1


@pytest.mark.slow
def test_running_job_saves_a_step_that_is_asked_for_and_its_end_is_told_down_the_chain(service, phase, tmp_path):
    base = submit(service, phase("base", train={"steps": 1_000_000}))
    service.wait_until(lambda: service.status_of(base).step > 5, "some steps")
    step = service.status_of(base).step + round(4 / service.status_of(base).step_seconds)
    branch = submit(service, phase("branch", **fork("base", step, steps=step + 1)))
    second, third = (
        submit(service, phase("second", wait_for="base")),
        submit(service, phase("third", wait_for="second")),
    )
    assert service.wait_for_end(branch).state == "succeeded"
    service.wait_until(lambda: service.status_of(base).step > step + 1, "the next step")
    service.jobs.cancel(base)
    assert f"the success of job {base} (base), which was cancelled." in service.wait_for_end(second).reason
    assert f"the success of job {second} (second), which has failed." in service.wait_for_end(third).reason
    assert losses(tmp_path / "branch") == {step + 1: losses(tmp_path / "base")[step + 1]}
    assert column(service.records(third), "kind") == ["failed"]
    assert "fault" not in column(service.records(base), "kind")
