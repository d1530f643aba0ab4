"""Updates, rollbacks and milestones of a job that trains, through the real driver, controller and trainers."""

import contextlib
import os
import signal

import pytest

from everstep.service.controller import stored_run
from everstep.service.domain.events import EntryKind
from everstep.service.domain.users import ADMIN
from everstep.service.operations import steering
from everstep.service.runs.resolving import resolve
from everstep.service.spec.loading import load_spec
from everstep.service.spec.updates import with_settings
from everstep.service.trackers import trackers
from everstep.workers.models.export import export_model
from everstep.workers.records.run_record import require_record
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from tests.support.models import TEMPLATE, short_chats
from tests.support.rayless import Rayless
from tests.support.reference import assert_same_run, column, plain_loop
from tests.support.specs import merged, start_run, tiny_spec, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def service(tmp_path, monkeypatch, warm_parent):
    with contextlib.closing(Rayless(tmp_path, monkeypatch, parent=warm_parent)) as rayless:
        yield rayless


def start(service, devices=1, **fields):
    small = {"model": {"overrides": {"num_hidden_layers": 1}}, "resources": {"devices": devices}}
    small["train"] = {"steps": 10**6, "global_batch_size": 4, "lr": 1e-4, "eps": 1e-4}
    job = service.jobs.submit(tiny_spec(service.folder, **merged(small, fields))).id
    advance(service, job)
    return job


def advance(service, job, beyond=0):
    least = max(beyond, service.status_of(job).step) + 3
    service.wait_until(lambda: service.status_of(job).step >= least, f"step {least}")


def outcome(service, asked):
    service.wait_until(lambda: not service.jobs.get(asked.id).acts, "the operation")
    (event,) = (event for event in service.records(asked.id) if event.get("act") == asked.acts[-1].id)
    assert event["kind"] != "refused", event["message"]
    return event


def update(service, job, **settings):
    given = {field.replace("__", "."): value for field, value in settings.items()}
    event = outcome(service, steering.update(service.jobs, job, given, None, ADMIN))
    advance(service, job, event["at_step"])
    return event


def kinds(service, job):
    return [kind for kind in column(service.records(job), "kind") if kind not in ("checkpoint", "spike")]


def assert_is_the_run_of_its_stored_spec(service, job):
    service.jobs.suspend(job)
    service.wait_for_end(job)
    stored, steps = load_spec(service.output.spec), service.records(job, EntryKind.STEP)
    assert (stored.changes, stored.data.skip) == ((spec := service.jobs.get(job).spec).changes, spec.data.skip)
    anew = stored.model_copy(update={"output": str(service.folder / "anew")})
    assert_same_run(steps, plain_loop(resolve(anew, ()).config, len(steps))[0])
    return steps


def test_rate_length_skips_and_new_data_apply_in_the_running_trainers(service):
    job = start(service, devices=2)
    first = update(service, job, train__lr=3e-4, train__steps=2 * 10**6, train__weight_decay=0.5)
    assert service.jobs.get(job).total_steps == 2 * 10**6
    ahead = service.status_of(job).step + 10**5
    (service.folder / "more.txt").write_text("Some more text. " * 500)
    mixture = [{"path": "sample:python-stdlib", "weight": 1}, {"path": str(service.folder / "more.txt"), "weight": 1}]
    second = update(service, job, data__train=mixture, data__skip=[[ahead, ahead + 1]], checkpoint__every_steps=7)
    steps = assert_is_the_run_of_its_stored_spec(service, job)
    assert kinds(service, job) == ["starting", "started", "updated", "updated", "suspended"]
    assert set(column(steps, "generation")) == {1}
    assert steps[first["at_step"] - 1]["lr"] > 2 * steps[first["at_step"] - 2]["lr"]
    assert [bool(step.get("source_losses")) for step in steps[second["at_step"] - 2 :][:2]] == [False, True]


def test_update_of_a_job_whose_steps_are_not_in_its_log_yet_is_of_the_same_run(tmp_path):
    config = start_run(spec := tiny_spec(tmp_path))
    assert resolve(with_settings(spec, 9, {"train.lr": 1e-5}, tmp_path), (), made=8).config.run_id == config.run_id


def test_only_another_layout_restarts_the_trainers_and_nothing_else(service):
    job = start(service, devices=2, parallel={"tp": 1})
    update(service, job, priority=-3)
    event = update(service, job, parallel__tp=2, train__global_batch_size=6)
    status, spec = service.status_of(job), service.jobs.get(job).spec
    assert (status.layout.tp, status.generation, service.status_of(job, "epoch"), spec.priority) == (2, 2, 1, -3)
    steps = assert_is_the_run_of_its_stored_spec(service, job)
    assert [(step["generation"], step["tokens"]) for step in steps[event["at_step"] - 2 :][:2]] == [(1, 128), (2, 192)]


def test_update_that_needs_new_agents_stops_the_job_and_shows_no_variable(service):
    job = start(service)
    event = update(service, job, env__TOKEN="for my eyes")
    assert (service.status_of(job, "epoch"), service.jobs.get(job).spec.env) == (2, {"TOKEN": "for my eyes"})
    assert "for my eyes" not in str(event)


def test_trackers_are_added_changed_and_removed_while_the_trainers_go_on(service, monkeypatch):
    told = []

    class Hosted:
        title, pause_seconds = "W&B", 0

        def __init__(self, settings, *_):
            self.project = settings.project

        def send(self, points, rewound_to):
            told.extend((self.project, point.step) for point in points)

        def finish(self):
            told.append((self.project, "finished"))

    monkeypatch.setattr(trackers, "WandbRun", Hosted)
    job = start(service, tracking={"tensorboard": False})
    added = update(service, job, tracking__wandb={"project": "first"}, tracking__tensorboard=True)
    update(service, job, tracking__wandb={"project": "second"})
    update(service, job, tracking__wandb=None)
    assert (service.status_of(job, "epoch"), service.status_of(job).generation) == (1, 1)
    service.wait_until(lambda: ("second", "finished") in told and service.output.tensorboard.names(), "the trackers")
    steps = [step for _, step in told if step != "finished"]
    assert steps == list(range(steps[0], steps[-1] + 1))
    assert steps[0] <= added["at_step"]
    assert told[told.index(("first", "finished")) + 1][0] == "second"


def test_rollback_of_an_earlier_jobs_model_and_the_operations_behind_it_keep_the_agents(service):
    earlier = start(service, train={"steps": 30}, checkpoint={"keep_every_steps": 10})
    assert service.wait_for_end(earlier).state == "succeeded"
    longer = [{"at_step": 31, "set": {"train.steps": 10**6}}]
    job = start(service, train={"steps": 30}, checkpoint={"keep_every_steps": 10}, changes=longer)
    advance(service, job, beyond=31)
    assert service.output.model.names()
    steering.roll_back(service.jobs, job, 20, [], ADMIN)
    steering.roll_back(service.jobs, job, 10, [(12, 12)], ADMIN)
    asked = steering.update(service.jobs, job, {"train.lr": 3e-4}, None, ADMIN)
    assert outcome(service, asked)["at_step"] == 11
    service.wait_for_start(job, 2)
    advance(service, job, beyond=31)
    assert (service.status_of(job, "epoch"), [one.resume_step for one in service.launches[job]]) == (1, [30, 10])
    assert not service.output.model.exists()
    kept = service.records(earlier, EntryKind.STEP)
    assert column(kept, "step") == list(range(1, 11))
    service.jobs.suspend(job)
    service.wait_for_end(job)
    steps = kept + service.records(job, EntryKind.STEP)
    anew = load_spec(service.output.spec).model_copy(update={"output": str(service.folder / "anew")})
    assert_same_run(steps, plain_loop(resolve(anew, ()).config, len(steps))[0])


def test_trainers_wait_at_an_update_that_is_not_stored_and_the_next_controller_reports_one_that_is(
    service, monkeypatch
):
    job, write, written = start(service), stored_run.write_run, []

    def write_and_fail(*arguments):
        written.append(write(*arguments) or arguments[1].operation)
        raise OSError("the answer is lost")

    monkeypatch.setattr(stored_run, "write_run", write_and_fail)
    asked = steering.update(service.jobs, job, {"train.lr": 3e-4}, None, ADMIN)
    service.wait_until(lambda: written and service.status_of(job).step == written[0].at_step - 1, "the trainers' wait")
    attempts = len(written)
    service.wait_until(lambda: len(written) > attempts + 2, "further attempts")
    assert service.status_of(job).step == written[0].at_step - 1
    service.kill_controller(job)
    assert outcome(service, asked)["at_step"] == written[0].at_step
    advance(service, job)
    assert_is_the_run_of_its_stored_spec(service, job)


def test_milestones_cost_no_generation_and_a_rollback_keeps_the_agents(service):
    job = start(service, checkpoint={"keep_every_steps": 10})
    advance(service, job, beyond=60)
    assert service.status_of(job).generation == 1
    event = outcome(service, steering.roll_back(service.jobs, job, 30, [(33, 34)], ADMIN))
    assert (event["step"], event["abandoned"][0]["step"], service.status_of(job, "epoch")) == (30, 31, 1)
    advance(service, job, beyond=40)
    steps = assert_is_the_run_of_its_stored_spec(service, job)
    assert column(steps, "batch")[30:34] == [31, 32, 35, 36]
    assert {found.step for found in list_checkpoints(service.output)} >= set(range(10, len(steps) + 1, 10))


def test_running_trainers_take_another_interval_of_replays(service):
    job = start(service, health={"verify_every_steps": 0})
    firsts = {every: update(service, job, health__verify_every_steps=every)["at_step"] for every in (2, 3, 0)}
    advance(service, job)
    steps = service.records(job, EntryKind.STEP)
    for every, first in firsts.items():
        (step,) = (one for one in steps[first + 1 : first + 4] if one["step"] % 3 == 2)
        expected = {2: step["step"] // 2 * 2, 3: step["step"] - 2, 0: step["step"]}[every]
        assert step["verified_step"] == expected
    assert any(one["verified_step"] < one["step"] for one in steps[firsts[2] : firsts[3] - 1])
    assert service.status_of(job).generation == 1


def test_rollback_to_a_state_that_is_still_in_memory_reads_no_checkpoint(service):
    job = start(service, health={"verify_every_steps": 10**5})
    needed = frozenset([service.status_of(job).step + 300])
    service.jobs.store.needed_steps = lambda _: needed
    milestone = service.wait_until(lambda: list_checkpoints(service.output), "the milestone")[-1].step
    advance(service, job, beyond=milestone)
    outcome(service, steering.roll_back(service.jobs, job, milestone, [], ADMIN))
    advance(service, job)
    assert service.launches[job][-1].source.snapshot.step == milestone


@pytest.mark.parametrize("trouble", ["storage", "kill"])
def test_milestone_whose_save_fails_is_saved_from_memory_and_costs_no_step(service, monkeypatch, trouble):
    write, failed = CheckpointFiles.write_shard, []

    def fail_once(files, *arguments):
        if files.id.step == 20 and not failed:
            (trainer,) = service.agent(job)._trainers
            wait_for(lambda: trainer.progress().step >= 23, "the trainer to go on")
            failed.append(trouble == "kill" and os.kill(trainer.child.pid, signal.SIGKILL))
            raise OSError("the disk is full")
        return write(files, *arguments)

    monkeypatch.setattr(CheckpointFiles, "write_shard", fail_once)
    fields = {"train": {"steps": 45}, "checkpoint": {"keep_every_steps": 20, "keep": 1}, "resources": {"devices": 1}}
    job = service.jobs.submit(tiny_spec(service.folder, **fields)).id
    assert service.wait_for_end(job).state == "succeeded"
    assert [found.step for found in list_checkpoints(service.output)] == [20, 40, 45]
    assert service.launches[job][1].resume_step >= 21


def test_model_of_a_run_that_got_chats_as_it_trained_stops_at_the_end_of_a_turn(service):
    job = start(service, data={"seq_len": 37, "chat_template": TEMPLATE.replace("{{ eos_token }}", "|")})
    chats, step = short_chats(service.folder)["train"], service.status_of(job).step
    settings = {"data.train": chats, "train.steps": step + 1520}
    outcome(service, steering.update(service.jobs, job, settings, step + 1500, ADMIN))
    assert (service.wait_for_end(job).state, service.status_of(job, "epoch")) == ("succeeded", 1)
    export_model(require_record(service.output).config, list_checkpoints(service.output)[-1], service.folder / "again")
    for name in ("config.json", "generation_config.json"):
        assert (service.output.model / name).read_text() == (service.folder / "again" / name).read_text()
    assert require_record(service.output).config.data.turn_end_ids
