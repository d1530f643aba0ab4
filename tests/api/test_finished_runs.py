"""What may be asked of a run that has ended: one that stopped early, and one whose model other runs read."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from everstep.service.domain.job_state import JobState, WrongStateError
from everstep.service.domain.users import ADMIN
from everstep.service.leader.amendments import amend
from everstep.service.leader.preparation import Preparation
from everstep.service.operations import steering
from everstep.service.runs.resolving import record_run, resolve
from everstep.service.spec.updates import with_settings
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.data.parts import Tokenising
from everstep.workers.records.run_record import LastOperation, require_record
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.evaluations import EvalHistory
from everstep.workers.state.sharding import EVALUATIONS
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output
from tests.support.models import save_model
from tests.support.preferences import preference_changes
from tests.support.specs import TINY, merged, tiny_spec
from tests.support.steering import pretend_step

EXHAUSTED = EvalHistory(14, 1, 1, 4)


def ended(jobs, spec, step, state=JobState.SUCCEEDED):
    class Source:
        def read(self, stored, part):
            return np.array(EXHAUSTED.values(), np.float32)

    job, output = jobs.store.add_job(spec, None, "admin"), Output(spec.output)
    preparation = Preparation(jobs, job)
    preparation.result.result(60)
    preparation.close()
    Generations(output).claim(0)
    files = CheckpointFiles(output, CheckpointId(step, 1))
    files.commit([files.write_index(0, [files.write_shard(0, [EVALUATIONS], Source())])])
    pretend_step(spec, step)
    jobs.store.update(job, dataclasses.replace(job.status, state=state, step=step, generation=1), epoch=1)
    return jobs.get(job.id)


@pytest.fixture
def stopped(jobs, tmp_path):
    (tmp_path / "eval.txt").write_text("hello there " * 20)
    train = {"steps": 60, "eval_every_steps": 2, "early_stopping": {"patience": 3}}
    return ended(jobs, tiny_spec(tmp_path, data={"eval": "eval.txt"}, train=train), 20)


def trains_on_after(jobs, job, settings):
    operation = steering.update(jobs, job.id, settings, None, ADMIN).acts[-1]
    assert amend(jobs, jobs.get(job.id), jobs.get(job.id).acts[-1], Tokenising()), operation
    return not EXHAUSTED.stops_after(require_record(Output(job.spec.output)).config.train, 20)


@pytest.mark.parametrize(
    "fields",
    [{"train.lr": 1e-4}, {"train.steps": 99}, {"train.early_stopping": {"patience": 2}}, {"data.skip": [[30, 31]]}],
)
def test_update_that_would_leave_a_run_stopped_early_is_refused(jobs, stopped, fields):
    with pytest.raises(InputError, match=r"stopped early after step 20.* train\.early_stopping to null"):
        steering.update(jobs, stopped.id, fields, None, ADMIN)
    assert jobs.get(stopped.id) == stopped
    assert trains_on_after(jobs, stopped, fields | {"train.early_stopping": {"patience": 4}})


def test_stop_is_lifted_before_an_update_that_the_run_never_reached(jobs, stopped, tmp_path):
    ahead = resolve(with_settings(stopped.spec, 23, {"train.lr": 1e-4}, tmp_path), (), made=22)
    record_run(ahead.spec, ahead, LastOperation("earlier", 23, 23))
    jobs.store.update(stopped, spec=ahead.spec.plain())
    assert trains_on_after(jobs, stopped, {"train.early_stopping": None})


def with_model(jobs, tmp_path, steps, made, state=JobState.SUCCEEDED):
    """A job whose output has a model of step 4, that model, and a folder for its reader."""
    parent = ended(jobs, tiny_spec(tmp_path, train={"steps": steps}), made, state)
    save_model(tmp_path, TINY)
    model = shutil.copytree(tmp_path / "pretrained", tmp_path / "out/model")
    run_id = require_record(Output(parent.spec.output)).config.run_id
    (model / "everstep.json").write_text(json.dumps({"run_id": run_id, "step": 4, "generation": 1}))
    (folder := tmp_path / "reader").mkdir()
    return parent, model, folder


def test_run_that_is_part_way_beyond_its_model_does_not_go_on_under_a_reader(jobs, tmp_path):
    parent, model, folder = with_model(jobs, tmp_path, steps=20, made=8, state=JobState.SUSPENDED)
    reader = ended(jobs, tiny_spec(folder, model={"from": str(model), "init": "pretrained", "lora": {"rank": 2}}), 2)
    for spoil in (lambda record: record, lambda record: record.write_text("{"), lambda record: record.unlink()):
        spoil(folder / "out/run.json")
        for act in (lambda: jobs.resume(parent.id), lambda: steering.roll_back(jobs, parent.id, 8, [], ADMIN)):
            with pytest.raises(WrongStateError, match=f"the run of job {reader.id} needs"):
                act()


def test_new_reader_must_wait_for_the_job_that_will_replace_its_model(jobs, tmp_path):
    parent, model, folder = with_model(jobs, tmp_path, steps=20, made=8, state=JobState.RUNNING)
    lora = {"from": str(model), "init": "pretrained", "lora": {"rank": 2}}
    with pytest.raises(WrongStateError, match=f"job {parent.id} is going to replace {model}"):
        jobs.submit(tiny_spec(folder, model=lora))
    assert jobs.submit(tiny_spec(folder, model=lora, wait_for=str(parent.spec.output))).is_waiting


def test_damaged_checkpoint_stops_no_update(jobs, stopped):
    for path in Output(stopped.spec.output).checkpoints.glob("*/*.safetensors"):
        path.write_bytes(b"")
    assert steering.update(jobs, stopped.id, {"train.lr": 1e-4}, None, ADMIN).status.state is JobState.QUEUED


@pytest.mark.parametrize("use", ["dpo", "teacher", "lora", "unfinished", "only at first"])
def test_model_is_neither_replaced_nor_removed_while_another_run_reads_it(jobs, tmp_path, use):
    parent, model, folder = with_model(jobs, tmp_path, steps=4, made=4)
    based = {"model": {"from": str(model), "init": "pretrained"}}
    changes = {
        "dpo": preference_changes(folder, "dpo", **based),
        "teacher": {"train": {"teacher": str(model)}},
        "lora": merged(based, {"model": {"lora": {"rank": 2}}}),
    }
    state = JobState.SUSPENDED if use == "unfinished" else JobState.SUCCEEDED
    reader = ended(jobs, tiny_spec(folder, **changes.get(use, based)), 2, state)
    acts = [
        lambda: steering.update(jobs, parent.id, {"train.steps": 9}, None, ADMIN),
        lambda: steering.roll_back(jobs, parent.id, 0, [], ADMIN),
        lambda: jobs.submit(tiny_spec(tmp_path, train={"steps": 9})),
    ]
    if use == "only at first":
        assert acts[0]().status.state is JobState.QUEUED
        return
    for act in acts:
        with pytest.raises(WrongStateError, match=rf"{model}, which the run of job {reader.id} needs.* fork_from"):
            act()
    assert jobs.get(parent.id) == parent
    assert jobs.submit(parent.spec).status.state is JobState.QUEUED  # which trains no step
