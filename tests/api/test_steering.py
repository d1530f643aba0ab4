"""Operations from the request to the output folder, with the test in the driver's place."""

import itertools
import time
import types
from unittest import mock

import numpy as np
import pytest

from everstep.service.domain.events import Entry, EntryKind
from everstep.service.leader.amendments import amend
from everstep.service.leader.preparation import Preparation
from everstep.service.spec.loading import load_spec
from everstep.service.store.store import Store
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.data.parts import HERE
from everstep.workers.records.run_record import require_record
from everstep.workers.state import pins
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints, steps_made
from everstep.workers.state.pieces import Piece
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.json_lines import LineWriter, read_lines
from everstep.workers.storage.local_path import LocalPath
from everstep.workers.storage.output import Output
from tests.support.reference import column
from tests.support.specs import start_run, tiny_document


class Killed(BaseException):
    pass


@pytest.fixture
def trained(http, jobs, move, tmp_path):
    """Gives a function that makes a job at step 18, with checkpoints of steps 5, 10 and 15."""
    (tmp_path / "text.txt").write_text("Some rows of text. " * 500)
    numbers = itertools.count()

    def trained(state="suspended"):
        document = tiny_document(tmp_path / str(next(numbers)), data={"train": str(tmp_path / "text.txt")})
        job = jobs.get(http.post("/v1/jobs", json=document).json()["id"])
        output = Output(start_run(job.spec).output)
        generation = Generations(output).claim(0)
        steps = [{"step": step, "batch": step, "generation": generation, "loss": 1 / step} for step in range(1, 19)]
        LineWriter(output.steps).append(steps)
        for step in (5, 10, 15):
            files, source = CheckpointFiles(output, CheckpointId(step, generation)), lambda *_: np.zeros(1, np.float32)
            shard = files.write_shard(0, [Piece.whole("weight", (1,))], types.SimpleNamespace(read=source))
            files.commit([files.write_index(0, [shard])])
        move(job.id, state, [Entry(0, EntryKind.STEP, step) for step in steps], step=18)
        return job.id, output

    return trained


def carry_out(jobs, job_id):
    while (job := jobs.get(job_id)).acts:
        amend(jobs, job, job.acts[0], HERE)


def test_rollback_is_done_in_full_whichever_of_its_writes_a_kill_follows(http, jobs, trained):
    writes = [(LocalPath, "create"), (LocalPath, "overwrite"), (LineWriter, "append"), (Store, "change")]
    for writes_allowed in itertools.count(1):
        (job_id, output), made = trained(), itertools.count(1)
        assert http.post(f"/v1/jobs/{job_id}/rollback", json={"to_step": 10, "skip": [[12, 13]]}).status_code == 200

        def deadly(write, made=made, last=writes_allowed):
            def call(*arguments):
                result = write(*arguments)
                if next(made) == last:
                    raise Killed
                return result

            return call

        was_killed = False
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in writes:
                patch.setattr(owner, name, deadly(getattr(owner, name)))
            try:
                carry_out(jobs, job_id)
            except Killed:
                was_killed = True
        carry_out(jobs, job_id)
        assert (steps_made(output), list_checkpoints(output)[-1].step, jobs.get(job_id).status.step) == (10, 10, 10)
        assert require_record(output).config.data.skip == ((12, 13),)
        assert load_spec(output.spec).data.skip == jobs.get(job_id).spec.data.skip == [(12, 13)]
        assert column(http.get(f"/v1/jobs/{job_id}/steps").json()["items"], "step") == list(range(1, 11))
        assert http.get(f"/v1/jobs/{job_id}/chart?points=10").json()["points"][-1]["step"] == 10
        for events in (http.get(f"/v1/jobs/{job_id}/events").json()["items"], list(read_lines(output.events))):
            ((kind, user, branch),) = [(event["kind"], event["user"], event["abandoned"]) for event in events]
            assert (kind, user, column(branch, "step")) == ("rolled_back", "admin", list(range(11, 19)))
        assert CheckpointFiles(output, CheckpointId(15, 1)).manifest.exists()
        if not was_killed:
            break
    assert writes_allowed > len(writes)


def test_update_that_the_job_has_run_past_goes_back_to_a_checkpoint_before_it(http, jobs, move, trained):
    job_id, output = trained("running")
    http.post(f"/v1/jobs/{job_id}/update", json={"set": {"train.lr": 1e-5}, "at_step": 19}).raise_for_status()
    with pins.pruning(output, list_checkpoints(output)) as doomed:
        assert sorted(found.step for found in doomed) == [5, 10]
    LineWriter(output.steps).append([{"step": 19, "batch": 19, "generation": 1, "loss": 0}])
    move(job_id, "queued", step=19)
    carry_out(jobs, job_id)
    assert [(event["kind"], event["step"]) for event in read_lines(output.events)] == [
        ("rolled_back", 15),
        ("updated", 15),
    ]
    assert load_spec(output.spec).plain()["changes"] == [{"at_step": 19, "set": {"train.lr": 1e-5}}]


def test_update_whose_data_has_gone_is_refused_by_an_event_and_changes_nothing(http, jobs, trained, tmp_path):
    (job_id, output), other = trained(), tmp_path / "other.txt"
    other.write_text("More text.")
    before = output.record.read_bytes()
    http.post(f"/v1/jobs/{job_id}/update", json={"set": {"data.train": str(other)}}).raise_for_status()
    other.unlink()
    carry_out(jobs, job_id)
    (event,) = read_lines(output.events)
    assert (event["kind"], str(other) in event["message"]) == ("refused", True)
    assert (output.record.read_bytes(), jobs.get(job_id).spec.changes) == (before, [])


def test_rollback_to_a_damaged_checkpoint_is_refused_and_revives_nothing(http, jobs, trained):
    job_id, output = trained("cancelled")
    http.post(f"/v1/jobs/{job_id}/rollback", json={"to_step": 5, "resume": True}).raise_for_status()
    (output.checkpoints / "step-00000005/g000001.0-shard00000.safetensors").unlink()
    carry_out(jobs, job_id)
    (event,) = read_lines(output.events)
    assert (event["kind"], event["message"].endswith("Use 10, 15.")) == ("refused", True)
    assert (steps_made(output), jobs.get(job_id).wish) == (18, "cancel")


def test_rollback_that_has_set_steps_aside_is_never_refused(http, jobs, trained):
    job_id, output = trained()
    http.post(f"/v1/jobs/{job_id}/rollback", json={"to_step": 5, "skip": [[7, 7]]}).raise_for_status()
    with (
        mock.patch("everstep.service.leader.amendments.record_run", side_effect=InputError("no")),
        pytest.raises(InputError),
    ):
        carry_out(jobs, job_id)
    carry_out(jobs, job_id)
    assert column(read_lines(output.events), "kind") == ["rolled_back"]


@pytest.mark.parametrize(
    ("state", "wish"), [("suspended", "suspend"), ("succeeded", "run"), ("failed", "run"), ("cancelled", "run")]
)
def test_job_that_has_ended_trains_on_and_a_suspended_one_does_not(http, trained, state, wish):
    job = http.post(
        f"/v1/jobs/{trained(state)[0]}/update", json={"set": {"train.steps": 30}, "resume": state == "cancelled"}
    ).json()
    assert (job["state"], job["wish"], column(job["acts"], "kind")) == ("queued", wish, ["update"])


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("update", {"set": {"train.lr": 1e-4}, "at_step": 18}, 422, "Use 19 or later"),
        ("update", {"set": {"train.seed": 1}}, 422, "train.seed"),
        ("update", {"set": {}}, 422, "set is empty"),
        ("rollback", {"to_step": 12}, 422, "The nearest before it is 10"),
        ("rollback", {"to_step": 2}, 422, "The nearest after it is 5"),
        ("rollback", {"to_step": 10, "skip": [[9, 12]]}, 422, "11"),
        ("rollback", {"step": 10}, 422, "to_step"),
        ("checkpoints", None, 409, "needs a job that is training"),
        ("checkpoints/7/pin", None, 422, "Use one of 5, 10, 15"),
    ],
)
def test_act_that_cannot_work_is_refused_with_what_would(http, jobs, trained, route, body, status, words):
    job_id, _ = trained()
    answer = http.post(f"/v1/jobs/{job_id}/{route}", json=body)
    assert (answer.status_code, words in answer.json()["detail"], jobs.get(job_id).acts) == (status, True, ()), (
        answer.text
    )


@pytest.mark.parametrize("route", ["update", "rollback", "checkpoints", "checkpoints/5/pin", "profiles"])
def test_only_its_owner_steers_a_job(trained, user, route):
    body = {"update": {"set": {"train.lr": 1e-4}}, "rollback": {"to_step": 5}}.get(route, {})
    assert user("other").post(f"/v1/jobs/{trained('running')[0]}/{route}", json=body).status_code == 403


def test_checkpoint_that_is_pinned_or_being_read_is_not_pruned(served, everstep, http, trained):
    job_id, output = trained()
    five, ten, fifteen = checkpoints = list_checkpoints(output)

    def prunable():
        with pins.pruning(output, checkpoints) as doomed:
            return doomed

    assert everstep("checkpoint", "pin", job_id, "--step", 5).status == 0
    assert column(http.get(f"/v1/jobs/{job_id}/checkpoints").json()["items"], "pinned") == [True, False, False]
    with pins.holding(output, ten):
        assert prunable() == {fifteen}
        with mock.patch("time.time", return_value=time.time() + 2 * pins.HOLD_SECONDS):
            assert prunable() == {ten, fifteen}, "a reader that has died holds nothing"
    assert everstep("checkpoint", "unpin", job_id).out == "Step 5 is no longer pinned.\n"
    assert prunable() == {five, ten, fifteen}
    with pins.pruning(output, [five]), pytest.raises(InputError, match="has just been pruned"):
        pins.pin(output, five)
    events = http.get(f"/v1/jobs/{job_id}/events").json()["items"]
    assert [(event["kind"], event["user"]) for event in events] == [("pinned", "admin"), ("unpinned", "admin")]


def test_skip_that_lies_ahead_is_taken_back_in_whole_or_in_part(http, jobs, trained):
    job_id, output = trained()
    http.post(f"/v1/jobs/{job_id}/rollback", json={"to_step": 10, "skip": [[11, 14], [17, 18]]}).raise_for_status()
    carry_out(jobs, job_id)
    for body, cause in (
        ({"unskip": [[9, 12]]}, "step 10 has trained batch 10"),
        ({"unskip": [[15, 16]]}, "skips none of those"),
        ({"unskip": [[14, 12]]}, "ends before it begins"),
        ({"unskip": [[11, 12]], "at_step": 15}, "nothing is set"),
    ):
        assert cause in http.post(f"/v1/jobs/{job_id}/update", json=body).text
    http.post(f"/v1/jobs/{job_id}/update", json={"unskip": [[12, 13], [16, 30]]}).raise_for_status()
    carry_out(jobs, job_id)
    assert require_record(output).config.data.skip == ((11, 11), (14, 14))
    assert load_spec(output.spec).data.skip == jobs.get(job_id).spec.data.skip == [(11, 11), (14, 14)]
    assert "took back the skip of batches 12 to 13" in list(read_lines(output.events))[-1]["message"]


def test_pin_that_is_being_written_keeps_its_checkpoint(trained):
    _, output = trained()
    pins.pin(output, (checkpoints := list_checkpoints(output))[0])
    (mark,) = output.pins.glob("*.pin")
    mark.rename(f"{mark}.0a1b2c3d.partial")
    with pins.pruning(output, checkpoints) as doomed:
        assert doomed == set(checkpoints[1:])


def test_new_interval_of_milestones_drops_no_earlier_one(http, jobs, trained):
    job_id, output = trained()
    for every in (5, 10):
        http.post(f"/v1/jobs/{job_id}/update", json={"set": {"checkpoint.keep_every_steps": every}}).raise_for_status()
        carry_out(jobs, job_id)
    assert [found.step for found in list_checkpoints(output) if pins.is_pinned(output, found)] == [5, 15]


def test_update_checks_a_milestone_job_and_can_drop_a_secret_that_is_gone(http, jobs, trained):
    job_id, _ = trained()
    command = {"milestone_job": {"command": ["true"], "workdir": "/nowhere"}}
    assert "which is not a folder" in http.post(f"/v1/jobs/{job_id}/update", json={"set": command}).text
    jobs.store.update(job := jobs.get(job_id), spec=job.plain_spec | {"secrets": ["OLD_TOKEN"]})
    http.post(f"/v1/jobs/{job_id}/update", json={"set": {"secrets": []}}).raise_for_status()
    preparation = Preparation(jobs, jobs.get(job_id))
    assert (preparation.result.result(60).train.steps, jobs.get(job_id).spec.secrets) == (20, [])
    preparation.close()
