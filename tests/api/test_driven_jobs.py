"""What users ask of jobs, through the real driver and controller."""

import contextlib
import signal

import pytest

from everstep.api.cli.run import _exit_status
from everstep.service.domain.job_state import WrongStateError
from everstep.service.domain.settings import Settings
from everstep.service.domain.users import ADMIN, Roots, User
from everstep.service.operations import steering
from everstep.service.spec.loading import parse_spec
from everstep.workers.contract.launch import Login
from everstep.workers.records.run_record import require_record
from tests.support.rayless import Rayless
from tests.support.reference import column
from tests.support.steering import steerable_spec


@pytest.fixture
def service(tmp_path, monkeypatch):
    with contextlib.closing(Rayless(tmp_path, monkeypatch)) as service:
        yield service


def test_job_is_stopped_for_an_update_that_needs_it_and_not_for_one_that_is_refused(service, tmp_path):
    jobs, late = service.jobs, tmp_path / "late.jsonl"
    job_id = jobs.submit(steerable_spec(tmp_path, train={"steps": 12}, resources={"devices": 1})).id
    service.wait_for_start(job_id, 1)
    late.write_text('{"text": "fine"}\n' * 20_000 + '{"text": \n{"text": "fine"}\n')
    steering.update(jobs, job_id, {"data.train": str(late)}, 5, ADMIN)
    service.wait_until(lambda: not jobs.get(job_id).acts, "the refusal")
    assert column(service.records(job_id), "kind") == ["starting", "started", "refused"]
    steering.update(jobs, job_id, {"train.lr": 5e-4, "env.A": "b"}, 5, ADMIN)
    service.wait_for_start(job_id, 2)
    assert column(service.records(job_id), "kind")[3:] == ["waiting", "updated", "starting", "started"]
    assert require_record(service.output).config.train.rate_phase(5).lr == 5e-4


def test_agents_of_a_users_job_are_told_which_logins_to_withhold(service, tmp_path, monkeypatch):
    ann = User("ann", may_run_code=True, shared_logins=(Login.WANDB,))
    service.jobs.store.accounts.put_user(ann, {})
    (folder := tmp_path / "users/ann").mkdir(parents=True)
    monkeypatch.setattr(service.jobs, "settings", Settings(Roots(str(folder.parent))))
    job_id = service.jobs.submit(parse_spec({"name": "a", "command": ["true"]}, folder), caller=ann).id
    service.wait_for_start(job_id, 1)
    assert service.agent(job_id)._settings.withheld_logins == (Login.HUGGINGFACE, Login.MLFLOW)


def test_script_that_cannot_resume_is_not_resized(service):
    job_id = service.start(resources={"devices": 1})
    with pytest.raises(WrongStateError, match="Add resume_command"):
        service.jobs.resize(job_id, 2)


def test_script_that_can_resume_is_resized(service):
    job_id = service.start(resources={"devices": 1}, resume_command="same")
    service.jobs.resize(job_id, 2)
    assert service.wait_for_start(job_id, 2).layout.devices == 2


@pytest.mark.parametrize(("fields", "status"), [({}, 1), ({"resume_command": "same"}, 75)])
def test_script_asks_slurm_for_a_requeue_only_if_it_can_resume(service, fields, status):
    spec = service.jobs.get(service.start(**fields)).spec
    stopped = {"state": "suspended", "checkpoint": None}
    assert _exit_status(spec, stopped, None, asks_for_requeue=True) == status
    assert _exit_status(spec, stopped, signal.SIGTERM, asks_for_requeue=False) == 143


def test_script_that_slurm_requeues_is_not_started_again(service, everstep, monkeypatch):
    service.jobs.cancel(job_id := service.start())
    service.wait_for_end(job_id)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr("everstep.api.cli.run.StopSignals", lambda: None)
    monkeypatch.setattr("everstep.api.cli.run.validate", lambda *_: pytest.fail("it went on to start"))
    done = everstep("run", service.output.spec)
    assert (done.status, "Slurm has requeued the job" in done.err, "Add resume_command" in done.err) == (2, True, True)
