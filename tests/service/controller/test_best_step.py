"""The best step and early stopping, through the real driver, controller and trainers, on a run that overfits."""

import contextlib
import dataclasses
import json
import os
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from everstep.api.cli.main import app
from everstep.service.controller import controller
from everstep.service.disk.cleaning import clean
from everstep.service.domain.events import EntryKind
from everstep.service.domain.settings import DiskRetention
from everstep.service.domain.users import ADMIN
from everstep.service.operations import downloads, steering
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.service.runs.waits import is_in_output
from everstep.service.spec.loading import load_spec
from everstep.service.spec.schema import Wait
from everstep.workers.contract.config import EarlyStopping
from everstep.workers.contract.errors import InputError
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.state.evaluations import EvalHistory
from everstep.workers.storage.json_lines import read_lines
from everstep.workers.storage.output import Output
from tests.support import released
from tests.support.data import write_lines
from tests.support.preferences import preference_changes, records_for
from tests.support.rayless import Rayless
from tests.support.reference import plain_loop
from tests.support.specs import merged, tiny_spec, write_spec
from tests.support.steering import pretend_step, recorded

STOPS = {"early_stopping": {"patience": 3}}


@pytest.fixture
def service(tmp_path, monkeypatch, warm_parent):
    with contextlib.closing(Rayless(tmp_path, monkeypatch, parent=warm_parent)) as rayless:
        yield rayless


def overfitting(folder, **fields):
    (folder / "train.txt").write_text("the quick brown fox jumps over the lazy dog. " * 40)
    (folder / "eval.txt").write_text("a lazy frog hovers over the brown dock, quite numb. " * 4)
    own = {
        "model": {"overrides": {"num_hidden_layers": 1}},
        "data": {"train": "train.txt", "eval": "eval.txt"},
        "train": {"steps": 60, "global_batch_size": 4, "lr": 1e-2, "min_lr": 1e-2, "eval_every_steps": 2},
        "checkpoint": {"keep": 1, "every_steps": 5},
        "resources": {"devices": 1},
    }
    return tiny_spec(folder, **merged(own, fields))


def finish(service, spec):
    job = service.jobs.submit(spec).id
    status = service.wait_for_end(job)
    assert status.state == "succeeded", status.reason
    return job


def eval_losses(output):
    return {step["step"]: step["eval_loss"] for step in read_lines(output.steps) if step.get("eval_loss")}


def best_until(output, last):
    losses = eval_losses(output)
    return min((step for step in losses if step <= last), key=losses.get)


def export_best(output, folder):
    result = CliRunner().invoke(app, ["export", str(output.root), str(folder), "--step", "best", "--json"])
    if result.exception:
        raise result.exception
    return json.loads(result.stdout)["step"]


def kill_trainer_at_first_save_of(service, monkeypatch, steps):
    write = CheckpointFiles.write_shard

    def kill_and_write(files, *arguments):
        if files.id.step in steps:
            steps.remove(files.id.step)
            (job,) = service.jobs.store.active_jobs()
            for trainer in service.agent(job.id)._trainers:
                os.kill(trainer.child.pid, signal.SIGKILL)
        return write(files, *arguments)

    monkeypatch.setattr(CheckpointFiles, "write_shard", kill_and_write)


@pytest.mark.slow
def test_best_step_outlives_pruning_and_is_named_at_the_end(service, tmp_path):
    job = finish(service, spec := overfitting(tmp_path))
    best, status = best_until(service.output, 60), service.status_of(job)
    assert 2 < best < 50
    clean(service.jobs, ADMIN, DiskRetention(), dry_run=False)
    assert [found.step for found in list_checkpoints(service.output)] == [best, 60]
    assert (status.best_step, status.generation) == (best, 1)
    assert f"lowest after step {best}: {status.best_eval_loss:.4f}, against" in service.records(job)[-1]["message"]
    assert export_best(service.output, tmp_path / "best") == downloads.open_model(service.jobs, job, "best", ADMIN).step
    wanted = plain_loop(resolve(spec.model_copy(update={"output": str(tmp_path / "anew")}), ()).config, best)[1]
    for name, found in load_file(tmp_path / "best/model.safetensors").items():
        torch.testing.assert_close(found, wanted.state_dict()[name], atol=2e-3, rtol=0)


@pytest.mark.slow
def test_after_a_rollback_the_best_of_the_remaining_steps_is_still_there(service, tmp_path):
    job = finish(service, overfitting(tmp_path, train={"eval_every_steps": 3}, checkpoint={"keep_every_steps": 4}))
    assert best_until(service.output, 60) > best_until(service.output, 4) == 3
    steering.roll_back(service.jobs, job, 4, [], ADMIN)
    service.jobs.suspend(job)
    service.wait_for_end(job)
    assert export_best(service.output, tmp_path / "best") == 3


@pytest.mark.slow
def test_dpo_in_bf16_has_the_same_samples_best_step_and_early_stop_after_a_kill(service, tmp_path, monkeypatch):
    def outcome(name):
        swapped = [one | {"chosen": one["rejected"], "rejected": one["chosen"]} for one in records_for("dpo", 8, 1)]
        train = {"steps": 40, "eval_every_steps": 2, "precision": "bf16", **STOPS}
        train["samples"] = {"prompts": ["xy"], "max_tokens": 4}
        own = {"data": {"eval": write_lines(tmp_path / "held.jsonl", swapped)}, "train": train, "output": name}
        own |= {"model": {"overrides": {"num_hidden_layers": 1}}, "resources": {"devices": 1}}
        job = finish(service, tiny_spec(tmp_path, **preference_changes(tmp_path, "dpo", **own)))
        samples = {event["step"]: event["samples"] for event in service.records(job) if event["kind"] == "samples"}
        status = service.status_of(job)
        return status.generation, status.step, status.best_step, status.best_eval_loss, samples

    generation, *unbroken = outcome("unbroken")
    assert (generation, *unbroken[:2]) == (1, 8, 2)
    assert {2, 4, 6, 8} <= unbroken[-1].keys()
    kill_trainer_at_first_save_of(service, monkeypatch, {2})
    assert outcome("killed") == (2, *unbroken)


@pytest.mark.slow
def test_early_stop_comes_at_the_same_step_whatever_is_killed_and_a_change_lifts_it(service, tmp_path, monkeypatch):
    calm = service.status_of(finish(service, overfitting(tmp_path, train=STOPS)))
    losses = eval_losses(service.output)
    assert calm.step == best_until(service.output, 60) + 6 < 60
    spec = overfitting(tmp_path, train=STOPS, output="troubled", checkpoint={"every_steps": 1000})
    kill_trainer_at_first_save_of(service, monkeypatch, to_kill := {calm.best_step})
    job = finish(service, spec)
    assert (to_kill, service.status_of(job).step, service.status_of(job).best_step) == (
        set(),
        calm.step,
        calm.best_step,
    )
    assert f"stopped early, after step {calm.step} of 60" in service.records(job)[-1]["message"]
    assert service.records(job, EntryKind.STEP)[-1]["verified_step"] == calm.step
    assert export_best(Output(spec.output), tmp_path / "best") == calm.best_step

    assert is_in_output(Wait("wait_for", str(spec.output), None))

    with pytest.raises(InputError, match=r"train\.lr: 0\.02, train\.early_stopping: null"):
        validate(spec.model_copy(update={"train": spec.train.model_copy(update={"lr": 0.02})}), ())

    again = finish(service, spec)
    assert (service.status_of(again).step, service.records(again, EntryKind.STEP)) == (calm.step, [])
    steering.update(service.jobs, again, {"train.early_stopping": {"patience": 5}}, None, ADMIN)
    assert service.wait_for_end(again).step == calm.step + 4 > max(losses)


def lose_the_controller(service, job):
    service.kill_controller(job)


def resize(service, job):
    service.jobs.resize(job, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "has_snapshots"),
    [(lose_the_controller, True), (None, False), pytest.param(resize, True, marks=pytest.mark.long)],
)
def test_best_step_and_early_stop_are_those_of_the_logged_losses(
    service, tmp_path, monkeypatch, trouble, has_snapshots
):
    choose, commit, may_commit = controller.choose_safeguards, CheckpointFiles.commit, threading.Event()

    def with_less_memory(*arguments):
        protection, of_nodes = choose(*arguments)
        return dataclasses.replace(protection, snapshots=has_snapshots), of_nodes

    def commit_late(files, *arguments):
        if trouble and files.id.step == 6 and not may_commit.is_set():  # so that the trainers wait at step 8
            may_commit.wait(60)
            raise OSError("the disk is full")
        commit(files, *arguments)

    monkeypatch.setattr(controller, "choose_safeguards", with_less_memory)
    monkeypatch.setattr(CheckpointFiles, "commit", commit_late)
    spec = overfitting(
        tmp_path, train=STOPS | {"eval_every_steps": 2 if trouble else 5}, checkpoint={"every_steps": 99}
    )
    job = service.jobs.submit(spec).id
    if trouble:
        service.wait_until(lambda: service.status_of(job).step == 8, "the trainers' wait")
        trouble(service, job)
        may_commit.set()
    status, best = service.wait_for_end(job), best_until(service.output, 60)
    assert (status.state, status.best_step, status.step) == ("succeeded", best, best + 3 * spec.train.eval_every_steps)
    assert export_best(service.output, tmp_path / "best") == best
    assert status.layout.devices == 1 + (trouble is resize)
    assert trouble or status.generation == 1


@pytest.mark.slow
def test_training_goes_on_while_no_best_step_can_be_saved(service, tmp_path, monkeypatch):
    write = CheckpointFiles.write_shard

    def fail_until_the_end(files, *arguments):
        if files.id.step < 40:
            raise OSError("the disk is full")
        return write(files, *arguments)

    monkeypatch.setattr(CheckpointFiles, "write_shard", fail_until_the_end)
    job = finish(service, spec := overfitting(tmp_path, train={"steps": 40}))
    status, events = service.status_of(job), service.records(job)
    assert (status.generation, status.best_step) == (1, best_until(service.output, 40))
    assert status.best_step in [event["step"] for event in events if event["kind"] == "checkpoint_failed"]
    assert "That step has no checkpoint" in events[-1]["message"]

    again = service.status_of(finish(service, spec))
    assert (again.eval_loss, again.best_step) == (eval_losses(service.output)[40], status.best_step)


@pytest.mark.slow
@pytest.mark.long
def test_run_of_the_release_counts_its_earlier_evaluations(service, tmp_path, monkeypatch):
    overfitting(tmp_path)
    train = {"steps": 60, "global_batch_size": 4, "lr": 1e-2, "min_lr": 1e-2, "eval_every_steps": 2}
    model, data = {"overrides": {"num_hidden_layers": 1}}, {"train": "train.txt", "eval": "eval.txt"}
    path = write_spec(tmp_path, model=model, data=data, train=train, resources={"devices": 1})
    monkeypatch.setattr(released, "_TRAINING", released._TRAINING.replace("dp=2, zero=3", ""))
    released.stop_with_release(tmp_path / "site", [tmp_path], 50)
    best = best_until(service.output, 50)
    with pytest.raises(InputError, match=f"lowest eval loss is {best},.*has no checkpoint"):
        export_best(service.output, tmp_path / "best")
    job = finish(service, load_spec(path))
    assert service.status_of(job).best_step == best == best_until(service.output, 60)
    assert "That step has no checkpoint" in service.records(job)[-1]["message"]
    with pytest.raises(InputError, match=f"lowest eval loss is {best},.*has no checkpoint"):
        export_best(service.output, tmp_path / "best")


@pytest.mark.slow
def test_running_trainers_take_another_interval_and_then_early_stopping(service, tmp_path):
    job = service.jobs.submit(overfitting(tmp_path, train={"steps": 10**6}, checkpoint={"every_steps": 10**6})).id
    service.wait_until(lambda: service.status_of(job).step > 60, "step 60")
    for settings in ({"train.eval_every_steps": 7}, {"train.early_stopping": {"patience": 2, "min_delta": 100}}):
        steering.update(service.jobs, job, settings, None, ADMIN)
        service.wait_until(lambda: not service.jobs.get(job).acts, "the update")
    status, at_step = service.wait_for_end(job), service.jobs.get(job).spec.changes[0].at_step
    assert (status.state, status.generation, status.step) == ("succeeded", 1, at_step + -at_step % 7 + 2 * 7)


@pytest.mark.slow
def test_fork_judges_only_its_own_steps_and_keep_best_can_be_turned_off(service, tmp_path):
    finish(service, overfitting(tmp_path, train={"steps": 40}, checkpoint={"keep_best": False, "every_steps": 1000}))
    with pytest.raises(InputError, match=r"has no checkpoint of that step.*keep_best"):
        export_best(service.output, tmp_path / "best")
    fork = overfitting(tmp_path, train={"steps": 50} | STOPS, output="fork", fork_from={"output": "out"})
    assert service.status_of(finish(service, fork)).best_step > 40


def test_improvement_must_exceed_min_delta_and_a_loss_that_is_not_finite_is_none():
    history, rule, stops = EvalHistory(), EarlyStopping(patience=2, min_delta=0.1), []
    for step, loss in enumerate([float("nan"), 3.0, 2.95, 2.85, float("nan"), 2.8], (1 << 24) + 1):
        history = EvalHistory.from_values(history.with_candidate(step, loss).counting(loss, rule).values())
        stops.append(history.exhausts(rule))
    assert (stops, history.best_step) == ([False] * 5 + [True], (1 << 24) + 6)


def test_eval_interval_may_change_unless_early_stopping_has_counted_by_it(tmp_path):
    for output, train in (("free", {}), ("bound", STOPS)):
        pretend_step(recorded(overfitting(tmp_path, output=output, train=train)).spec, 4)
    other = {"eval_every_steps": 7}
    assert resolve(overfitting(tmp_path, output="free", train=other), ()).config.train.eval_every_steps == 7
    with pytest.raises(InputError, match="must stay 2"):
        resolve(overfitting(tmp_path, output="bound", train=STOPS | other), ())


def test_auto_interval_under_early_stopping_does_not_follow_a_later_length(tmp_path):
    longer = [{"at_step": 30, "set": {"train.steps": 600}}]
    spec = overfitting(tmp_path, train=STOPS | {"eval_every_steps": "auto"}, changes=longer)
    assert resolve(spec, ()).config.train.eval_every_steps == 6


def test_early_stopping_needs_held_out_data(tmp_path):
    with pytest.raises(InputError, match=r"train\.early_stopping is set, but there is no data\.eval"):
        validate(tiny_spec(tmp_path, train=STOPS), ())
