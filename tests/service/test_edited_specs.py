"""What an edit of its spec does to a run that has begun."""

import contextlib
import re

import pytest

from everstep.service.disk.setting_aside import place_aside, set_aside
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.service.spec.documents import parse_document
from everstep.service.spec.loading import load_spec
from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import require_record
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock
from tests.support.rayless import Rayless
from tests.support.steering import course, pretend_step, recorded, steerable_spec


def run_with(folder, made=None, **fields):
    resolved = recorded(steerable_spec(folder, **fields))
    if made:
        pretend_step(resolved.spec, made)
    return resolved


def stored_changes(folder):
    return {change.at_step: change.set for change in load_spec(Output(folder / "out").spec).changes}


def test_refusal_names_every_edit_and_both_ways_on(tmp_path):
    run_with(tmp_path, made=5)
    edits = {"lr": 0.5, "weight_decay": 0.25}
    with pytest.raises(InputError) as refusal:
        validate(steerable_spec(tmp_path, train=edits | {"seed": 3, "steps": 30}), ())
    message = str(refusal.value)
    for words in (
        "train.lr is 0.001",
        "train.weight_decay is 0.1",
        "train.seed is 0",
        "train.steps differs",
        "--restart",
    ):
        assert words in message
    assert "`changes: [{at_step: 6, set: {train.lr: 0.5, train.weight_decay: 0.25}}]`. train.seed cannot" in message


def test_raised_length_becomes_an_entry_and_the_edited_spec_goes_on_working(tmp_path):
    before = course(run_with(tmp_path, made=20).spec)
    assert "rises from 20 to 30" in run_with(tmp_path, made=25, train={"steps": 30}).notices[0]
    assert run_with(tmp_path, train={"steps": 30}).notices == ()
    lower_rate = [{"at_step": 26, "set": {"train.lr": 5e-4}}]
    for made in (28, 40):
        longest = run_with(tmp_path, made, train={"steps": 40}, changes=lower_rate)
    assert stored_changes(tmp_path) == {21: {"train.steps": 30}, 26: {"train.steps": 40, "train.lr": 5e-4}}
    anew = recorded(longest.spec.model_copy(update={"output": str(tmp_path / "anew")}))
    assert (course(longest.spec)[:20], len(course(longest.spec))) == (before, 40)
    assert course(anew.spec) == course(longest.spec)


def test_more_epochs_extend_a_run_and_fewer_steps_or_another_unit_do_not(tmp_path):
    run_with(tmp_path, made=6, train={"steps": None})
    assert run_with(tmp_path, train={"steps": None, "epochs": 2}).config.train.steps == 12
    with pytest.raises(InputError, match="holds another run"):
        run_with(tmp_path, train={"steps": 100})
    run_with(tmp_path, made=5, output="other")
    with pytest.raises(InputError, match=r"set: \{train.steps: 10\}"):
        run_with(tmp_path, output="other", train={"steps": 10})


def test_job_with_a_raised_length_has_the_entry_in_its_own_spec(tmp_path, monkeypatch):
    run_with(tmp_path, made=5)
    with contextlib.closing(Rayless(tmp_path, monkeypatch)) as service:
        job = service.jobs.submit(steerable_spec(tmp_path, train={"steps": 30})).id
        service.wait_for_start(job, 1)
        stored = service.jobs.get(job)
        assert (stored.total_steps, stored.spec.train.steps, stored.spec.changes[0].at_step) == (30, 20, 6)
        assert "rises from 20 to 30" in service.records(job)[0]["message"]


def advised(folder, **fields):
    with pytest.raises(InputError) as refusal:
        validate(steerable_spec(folder, **fields), ())
    return parse_document(re.search("`(changes: .*?)`", str(refusal.value))[1], "advice")["changes"], str(refusal.value)


@pytest.mark.parametrize(
    ("lengths", "made", "edit", "steps"),
    [
        ([20], 20, {"lr": 1e-5}, 40),
        ([20], 5, {"lr": 1e-5, "steps": 3}, 20),
        ([20, 30], 25, {"lr": 1e-5, "steps": 28}, 28),
        ([20, 30], 30, {"lr": 1e-5, "steps": 30}, 60),
    ],
)
def test_advised_entry_works_as_it_is_pasted_and_goes_on_working(tmp_path, lengths, made, edit, steps):
    for length in lengths:
        run_with(tmp_path, min(made, length), train={"steps": length})
    changes, message = advised(tmp_path, train=edit)
    assert edit.get("steps", length) == length or f"its train.steps is {length}," in message
    for further in (made + 2, None):
        train = run_with(tmp_path, further, train={"steps": length}, changes=changes).config.train
        assert (train.steps, train.rate_phase(made).lr, train.rate_phase(made + 1).lr) == (steps, 1e-3, 1e-5)


def test_advised_entry_has_the_whole_of_a_long_value(tmp_path):
    run_with(tmp_path, made=5)
    names = [f"customer support, chats {{2026}} part {number}.txt" for number in range(5)]
    for name in names:
        (tmp_path / name).write_text(f"new {name}")
    changes, _ = advised(tmp_path, data={"train": names})
    run_with(tmp_path, changes=changes)
    assert all(name in str(stored_changes(tmp_path)[6]["data.train"]) for name in names)


def test_restart_does_not_move_a_folder_with_another_programs_run_json(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/run.json").write_text('{"notes": 1}')
    with pytest.raises(InputError, match="not the record of an Everstep run"):
        place_aside(steerable_spec(tmp_path))


def test_restart_moves_neither_the_parent_of_its_fork_nor_a_job_at_work_within(tmp_path):
    spec, inner = recorded(steerable_spec(tmp_path)).spec, Output(tmp_path / "out/runs/inner")
    with pytest.raises(InputError, match=f"and with it {inner.root}, which the job needs"):
        place_aside(steerable_spec(tmp_path, fork_from={"output": str(inner.root)}))
    lock = OutputLock(inner, first=True)
    with pytest.raises(InputError, match=f"and with it {inner.root}, where a job runs"):
        place_aside(spec)
    lock.release()
    assert place_aside(spec) == tmp_path / "out.1"


def test_run_that_is_set_aside_resumes_by_its_own_spec(tmp_path):
    pretend_step(spec := recorded(steerable_spec(tmp_path)).spec, 2)
    run_id = require_record(Output(spec.output)).config.run_id
    set_aside(spec, place := place_aside(spec))
    recorded(spec)
    assert resolve(load_spec(place / "spec.yaml"), ()).config.run_id == run_id


def test_edited_data_is_refused_with_both_ways_on(tmp_path):
    pretend_step(spec := recorded(steerable_spec(tmp_path)).spec, 2)
    (tmp_path / "a.jsonl").write_text('{"text": "new"}')
    with pytest.raises(InputError, match=r"Restore the data to resume.* `everstep run --restart`"):
        resolve(spec, ())
