"""Jobs that follow each other in one output. They are prepared as the leader does it, and their steps are pretended."""

import dataclasses
import json
import shutil

import pytest

from everstep.service.domain.events import Entry, EntryKind
from everstep.service.domain.job_state import JobState, WrongStateError
from everstep.service.leader.preparation import Preparation
from everstep.service.operations.provenance import OwnResults
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.records.run_record import require_config
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints, remove_files
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.json_lines import append_lines
from everstep.workers.storage.output import Output
from tests.support.problems import detail
from tests.support.reference import column
from tests.support.specs import wait_for
from tests.support.steering import pretend_checkpoint, steerable_spec


class Leader:
    """The job driver's part, and the controller's."""

    def __init__(self, jobs, folder):
        self.jobs, self.folder = jobs, folder
        self.output = Output(steerable_spec(folder).output)

    def submit(self, steps):
        changes = [{"at_step": 13, "set": {"train.steps": steps}}] * (steps != 12)
        return self.jobs.submit(steerable_spec(self.folder, train={"steps": 12}, changes=changes)).id

    def prepare(self, job_id):
        preparation = Preparation(self.jobs, self.jobs.get(job_id))
        try:
            return preparation.result.result(60)
        finally:
            preparation.close()

    def train(self, job_id, last, state="succeeded"):
        """It saves every fourth step. The model that it exports holds the job's id."""
        config, job = self.prepare(job_id), self.jobs.get(job_id)
        first = max([0, *(found.step for found in list_checkpoints(self.output))])
        generation = Generations(self.output).claim(first)
        steps = [{"step": step, "generation": generation, "loss": 1 / step} for step in range(first + 1, last + 1)]
        append_lines(self.output.steps, steps)
        for step in range(first + 4, last + 1, 4):
            pretend_checkpoint(job.spec, step, generation)
        if state == "succeeded":
            with self.output.model.replacing_folder() as model:
                (model / "config.json").write_text(job_id)
                label = {"run_id": config.run_id, "step": last, "generation": generation}
                (model / "everstep.json").write_text(json.dumps(label))
        status = dataclasses.replace(job.status, state=JobState(state), step=last, generation=generation)
        entries = [Entry(0, EntryKind.STEP, step) for step in steps]
        self.jobs.store.update(job, status, entries, epoch=1, has_controller=status.state.is_active)
        return job_id

    def check_operations(self, job_id):
        preparation = Preparation(self.jobs, self.jobs.get(job_id))
        wait_for(
            lambda: preparation.check_operations(job := self.jobs.get(job_id)) or not job.unchecked_operations,
            "the check",
        )
        preparation.close()
        return self.jobs.get(job_id)

    def as_the_release_left_it(self, job_id):
        self.jobs.store.update(self.jobs.get(job_id), run_id=None, base_generation=None)
        (self.output.model / "everstep.json").remove()


@pytest.fixture
def leader(jobs, tmp_path):
    return Leader(jobs, tmp_path)


@pytest.fixture(params=["new", "of the release"])
def first(leader, request):
    job_id = leader.train(leader.submit(12), 12)
    if request.param != "new":
        leader.as_the_release_left_it(job_id)
    return job_id


@pytest.fixture
def get(http):
    return lambda job_id, route: http.get(f"/v1/jobs/{job_id}/{route}")


def steps_of(answer):
    return column(answer.json()["items"], "step")


def test_job_gives_its_own_checkpoint_and_never_the_model_of_the_job_that_trained_on(leader, first, get, jobs):
    assert get(first, "model/config.json?step=12").text == first
    second = leader.train(leader.submit(20), 20)
    own = OwnResults(jobs.store, jobs.get(first), leader.output)
    assert (own.has_export(), own.checkpoint(None), own.checkpoint(12)) == (False, *[CheckpointId(12, 1)] * 2)
    assert get(second, "model/config.json").text == second
    assert (steps_of(get(first, "checkpoints")), steps_of(get(second, "checkpoints"))) == (
        [4, 8, 12],
        [4, 8, 12, 16, 20],
    )
    assert f"job {second} has taken over its output" in detail(get(first, "model?step=16"), 409)
    remove_files(CheckpointFiles(leader.output, CheckpointId(12, 1)).paths())
    for query in ("", "?step=12"):
        refusal = detail(get(first, f"model{query}"), 409)
        assert ("no checkpoint of step 12" in refusal, second in refusal, "Use one of 4, 8." in refusal) == (True,) * 3
    assert (jobs.get(first).taken_over_by, get(first, "events").json()["items"][-1]["job"]) == (second, second)


def test_job_has_nothing_of_a_new_run_under_the_name_of_its_output(leader, first, get):
    shutil.rmtree(leader.output.root)
    assert "has been deleted or moved" in detail(get(first, "model"), 409)
    second = leader.train(leader.submit(12), 12)
    assert f"job {second} has taken over its output" in detail(get(first, "model"), 409)
    assert (steps_of(get(first, "checkpoints")), steps_of(get(first, "steps"))) == ([], list(range(1, 13)))


def test_job_that_has_not_started_has_nothing_of_the_job_before_it(leader, first, get):
    second = leader.submit(20)
    assert "no checkpoint yet" in detail(get(second, "model"), 409)
    assert get(first, "model/config.json").text == first


@pytest.mark.parametrize(("best", "left"), [(4, (4, 2.0)), (8, (None, None))])
def test_rollback_by_a_later_job_takes_abandoned_evaluations_from_the_earlier_one(leader, first, http, best, left):
    job = leader.jobs.get(first)
    leader.jobs.store.update(job, dataclasses.replace(job.status, eval_loss=3.0, best_step=best, best_eval_loss=2.0))
    second = leader.train(leader.submit(20), 20)
    http.post(f"/v1/jobs/{second}/rollback", json={"to_step": 4}).raise_for_status()
    leader.train(second, 12)
    status = leader.jobs.get(first).status
    assert (status.eval_loss, status.best_step, status.best_eval_loss) == (None, *left)


def test_rollback_by_a_later_job_takes_the_abandoned_steps_from_the_earlier_ones_curves(leader, first, get, http):
    second = leader.train(leader.submit(20), 20)
    http.post(f"/v1/jobs/{second}/rollback", json={"to_step": 4}).raise_for_status()
    leader.train(second, 12)
    assert steps_of(get(first, "steps")) == [1, 2, 3, 4]
    assert get(first, "chart").json()["points"][-1]["step"] == 4
    (event,) = get(first, "events?kind=rolled_back").json()["items"]
    assert (event["job"], column(event["abandoned"], "step")) == (second, list(range(5, 13)))
    assert steps_of(get(first, "checkpoints")) == [4]
    assert second in detail(get(first, "model"), 409), "the new step 12 is not the first job's"


def test_rollback_in_a_new_run_leaves_the_curves_of_the_old_run_alone(leader, first, get, http):
    shutil.rmtree(leader.output.root)
    second = leader.train(leader.submit(12), 12)
    http.post(f"/v1/jobs/{second}/rollback", json={"to_step": 4}).raise_for_status()
    leader.prepare(second)
    assert steps_of(get(first, "steps")) == list(range(1, 13))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("resume", None),
        ("update", {"set": {"train.lr": 0}}),
        ("rollback", {"to_step": 4}),
        ("checkpoints/12/pin", None),
    ],
)
def test_job_cannot_act_on_what_a_later_one_has_trained(leader, http, route, body):
    first = leader.train(leader.submit(12), 8, "suspended")
    second = leader.train(leader.submit(12), 12)
    assert f"job {second} has taken over" in detail(http.post(f"/v1/jobs/{first}/{route}", json=body), 409)


def test_job_goes_on_after_one_that_trained_nothing(leader, http, jobs, move):
    first, second = leader.train(leader.submit(12), 8, "suspended"), leader.submit(12)
    leader.prepare(second)
    move(second, "cancelled")
    http.post(f"/v1/jobs/{first}/resume").raise_for_status()
    leader.train(first, 12)
    assert (jobs.get(first).taken_over_by, jobs.get(second).taken_over_by) == (None, first)


def test_job_whose_output_goes_while_it_waits_does_not_begin_again(leader, http):
    job_id = leader.train(leader.submit(12), 8, "suspended")
    http.post(f"/v1/jobs/{job_id}/resume").raise_for_status()
    shutil.rmtree(leader.output.root)
    with pytest.raises(WrongStateError, match="has been deleted or moved"):
        leader.prepare(job_id)


def test_rollback_removes_the_model_of_the_steps_that_it_abandons(leader, first, http):
    http.post(f"/v1/jobs/{first}/rollback", json={"to_step": 8}).raise_for_status()
    leader.prepare(first)
    assert not leader.output.model.exists()


def test_rollback_keeps_the_model_of_an_earlier_step(leader, http, get):
    first = leader.train(leader.submit(12), 12)
    second = leader.train(leader.submit(24), 20, "suspended")
    http.post(f"/v1/jobs/{second}/rollback", json={"to_step": 16}).raise_for_status()
    leader.prepare(second)
    assert get(first, "model/config.json").text == first


def test_job_stops_for_its_acts_only_once_all_are_checked(leader, http, jobs):
    job_id = leader.train(leader.submit(12), 8, "recovering")
    before = leader.output.record.read_bytes()
    http.post(f"/v1/jobs/{job_id}/update", json={"set": {"train.lr": 5e-4}}).raise_for_status()
    http.post(f"/v1/jobs/{job_id}/rollback", json={"to_step": 4}).raise_for_status()
    assert not jobs.get(job_id).must_stop_for_an_operation
    job = leader.check_operations(job_id)
    assert (job.must_stop_for_an_operation, len(job.acts), leader.output.record.read_bytes()) == (True, 2, before)


@pytest.mark.parametrize("flaw", ["a late record", "a damaged checkpoint"])
def test_act_that_only_a_whole_check_refuses_never_stops_the_job(leader, http, get, tmp_path, flaw):
    job_id = leader.train(leader.submit(12), 8, "running")
    if flaw == "a late record":
        (late := tmp_path / "late.jsonl").write_text('{"text": "fine"}\n' * 20_000 + '{"text": \n{"text": "fine"}\n')
        http.post(f"/v1/jobs/{job_id}/update", json={"set": {"data.train": str(late)}}).raise_for_status()
    else:
        shard = next(leader.output.checkpoints.glob("step-00000004/*.safetensors"))
        shard.write_bytes(shard.read_bytes()[:-1] + b"x")
        http.post(f"/v1/jobs/{job_id}/rollback", json={"to_step": 4}).raise_for_status()
    job = leader.check_operations(job_id)
    assert (job.must_stop_for_an_operation, job.acts, job.status.state, job.spec.changes) == (False, (), "running", [])
    (event,) = get(job_id, "events").json()["items"]
    assert (event["kind"], ("late.jsonl" if flaw == "a late record" else "damaged") in event["message"]) == (
        "refused",
        True,
    )
    assert leader.output.pins.names() == []


def test_job_trains_on_as_it_was_when_its_data_changes_between_the_check_and_the_stop(
    leader, http, jobs, get, tmp_path
):
    job_id = leader.train(leader.submit(12), 8, "running")
    config = require_config(leader.output)
    http.post(f"/v1/jobs/{job_id}/update", json={"set": {"train.lr": 5e-4, "env.NEEDS": "a stop"}}).raise_for_status()
    job = leader.check_operations(job_id)
    (tmp_path / "a.jsonl").write_text('{"text": "other"}\n')
    jobs.store.update(job, dataclasses.replace(job.status, state=JobState.QUEUED), has_controller=False)
    assert leader.prepare(job_id) == config
    assert column(get(job_id, "events").json()["items"], "kind") == ["refused"]


def test_update_with_bad_data_before_the_first_step_is_refused_and_the_job_starts(leader, http, get, tmp_path):
    job_id = leader.submit(12)
    (late := tmp_path / "late.jsonl").write_text('{"text": "fine"}\n')
    http.post(f"/v1/jobs/{job_id}/update", json={"set": {"data.train": str(late)}, "at_step": 5}).raise_for_status()
    late.unlink()
    assert leader.prepare(job_id).train.steps == 12
    assert column(get(job_id, "events").json()["items"], "kind") == ["refused"]
