"""`fork_from`: where a fork goes on, and what it may differ in."""

import shutil

import pytest

from everstep.service.access.permits import check_reach
from everstep.service.domain.users import ForbiddenError, Role, Roots, User
from everstep.service.runs.forking import holding_parent
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.service.spec.changes import with_change
from everstep.service.spec.loading import load_spec
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.state import pins
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output
from tests.support.steering import (
    PIECE,
    assert_whole_epochs,
    course,
    mixture,
    pretend_checkpoint,
    pretend_step,
    recorded,
    steerable_spec,
)

STEERED = {
    "data": {"train": mixture(a=2, b=1), "skip": [[2, 3], [9, 9], [15, 16]]},
    "train": {"steps": None, "epochs": 1.1, "warmup_steps": "auto", "batch_ramp": {"start": 2, "steps": 4}},
    "changes": [
        {"at_step": 4, "set": {"train.lr": 0.1}},
        {"at_step": 10, "set": {"train.epochs": 2, "data.train": mixture(c=3, a=2)}},
        {"at_step": 14, "set": {"train.global_batch_size": 7, "train.schedule": "linear"}},
    ],
}


def parent_with(folder, *checkpoints, **fields):
    spec = recorded(steerable_spec(folder, **fields)).spec
    for step in checkpoints:
        pretend_checkpoint(spec, step)
    return spec


def fork_of(folder, step=None, **fields):
    return steerable_spec(folder, **{"output": "fork", "fork_from": {"output": "out", "step": step}} | fields)


def saved_value(spec):
    (checkpoint,) = list_checkpoints(output := Output(spec.output))
    return checkpoint, next(CheckpointFiles(output, checkpoint).read([PIECE]))[1][0]


@pytest.mark.parametrize("step", [1, 6, 9, 10, 13, 17])
def test_fork_with_its_parents_spec_goes_on_as_the_parent_does_and_so_does_its_own_fork(tmp_path, step):
    parent = parent_with(tmp_path, step, **STEERED)
    for old, new, at in (("out", "fork", step), ("fork", "twin", step), ("twin", "grandchild", step + 2)):
        fork = load_spec(tmp_path / old / "spec.yaml", [f"output=../{new}", "fork_from={output: .}"])
        recorded(fork)
        assert course(fork, at + 1) == course(parent, at + 1) != []
        if new == "twin":
            pretend_checkpoint(fork, step + 2)


def test_shared_source_goes_on_where_it_stopped_under_another_batch_size_and_mixture(tmp_path):
    parent = parent_with(tmp_path, 5, data={"train": mixture(a=3, b=1)})
    fork = recorded(fork_of(tmp_path, data={"train": mixture(c=1, b=2)}, train={"global_batch_size": 3})).spec
    pretend_step(fork, 7)
    recorded(with_change(fork, 9, {"data.train": "a.jsonl"}, tmp_path))
    assert_whole_epochs(steps := course(parent)[:5] + course(fork, 6))
    assert [len(batch) for _, batch in steps] == [4] * 5 + [3] * 15


def test_fork_with_another_batch_size_ends_with_its_parents_epoch(tmp_path):
    parent = parent_with(tmp_path, 3, train={"steps": None})
    fork = recorded(fork_of(tmp_path, train={"steps": None, "global_batch_size": 9})).spec
    assert [len(batch) for _, batch in course(fork, 4)] == [9, 2]
    assert_whole_epochs(course(parent)[:3] + course(fork, 4))


def test_longer_context_goes_on_at_the_same_share_of_the_source(tmp_path):
    parent_with(tmp_path, 2, data={"pack": True, "seq_len": 5})
    longer = {"data": {"pack": True, "seq_len": 10}, "model": {"overrides": {"rope_theta": 1e6}}}
    config = recorded(fork_of(tmp_path, **longer, train={"precision": "bf16"})).config
    assert (config.data.sources[0].tally.rows, config.data.sources[0].head_start_rows) == (12, 8 * 12 // 23)


@pytest.mark.parametrize("parent_schedule", ["constant", "cosine", "wsd"])
@pytest.mark.parametrize("schedule", ["wsd", "linear"])
def test_cool_down_falls_evenly_from_the_rate_that_the_parent_had(tmp_path, parent_schedule, schedule):
    rate = course(parent_with(tmp_path, 10, train={"schedule": parent_schedule}))[9][0]
    fork = recorded(fork_of(tmp_path, train={"schedule": schedule, "steps": 14, "decay_steps": 4, "min_lr": 0})).spec
    assert [found for found, _ in course(fork, 11)] == pytest.approx([rate * 0.75, rate * 0.5, rate * 0.25, 0])


def test_fork_resumes_without_its_parent_also_before_its_first_step(tmp_path):
    parent_with(tmp_path, 4, 8)
    config = recorded(fork := fork_of(tmp_path)).config
    shutil.rmtree(tmp_path / "out")
    assert validate(fork, ()).resumes
    assert recorded(fork).config == config
    assert (saved_value(fork), load_spec(tmp_path / "fork/spec.yaml").fork_from.step) == ((CheckpointId(8, 0), 8), 8)


def test_fork_gives_way_until_it_has_made_a_step(tmp_path):
    parent_with(tmp_path, 4, 8)
    for step in (4, 8, 4):
        recorded(fork := fork_of(tmp_path, step))
        Generations(Output(fork.output)).claim(step)
        assert saved_value(fork) == (CheckpointId(step, 0), step)
    recorded(steerable_spec(tmp_path, output="fork"))
    assert not Output(fork.output).checkpoints.exists()
    pretend_step(recorded(fork).spec, 5)
    with pytest.raises(InputError, match=r"its fork_from\.step is 4"):
        validate(fork_of(tmp_path, 8), ())


def test_checkpoint_is_not_pruned_while_a_fork_prepares_to_begin_with_it(tmp_path):
    output = Output(parent_with(tmp_path, 3, 6).output)

    def prunable():
        with pins.pruning(output, list_checkpoints(output)) as doomed:
            return sorted(found.step for found in doomed)

    with holding_parent(fork_of(tmp_path, 3)):
        assert prunable() == [6]
    assert prunable() == [3, 6]


def test_copy_that_was_cut_short_is_made_again(tmp_path):
    parent_with(tmp_path, 4)
    recorded(fork := fork_of(tmp_path))
    CheckpointFiles(Output(fork.output), CheckpointId(4, 0)).manifest.remove()
    assert not recorded(fork).resumes
    assert saved_value(fork) == (CheckpointId(4, 0), 4)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"fork_from": {"output": "out", "step": 6}}, "fork_from.step is 6.* nearest before it is 4"),
        ({"fork_from": {"output": "absent"}}, "fork_from.output is .* holds no run"),
        ({"output": "out"}, "own output"),
        ({"train": {"steps": 8}}, "Set train.steps to at least 9"),
        ({"train": {"steps": None}}, "Set train.steps to at least 9"),
        ({"model": {"overrides": {"intermediate_size": 68}}}, r"in intermediate_size, so .* would be \(68, 32\)"),
        ({"model": {"tokenizer": "words"}}, "model.tokenizer is not that of"),
        ({"model": {"lora": {"rank": 2}}}, "model.lora is not that of"),
        ({"data": {"skip": [[8, 9]]}}, r"nearest range that would work is \[9, 9\]"),
        ({"train": {"lr": 0.5}, "changes": STEERED["changes"][:1]}, "train.lr would have no effect"),
        ({"data": {"train": "b.jsonl"}, "changes": [{"at_step": 2, "set": {"data": "c.jsonl"}}]}, "data.train would"),
    ],
)
def test_fork_that_cannot_go_on_is_refused_by_name(tmp_path, fields, words):
    parent_with(tmp_path, 4, 8)
    Tokenizer.of_bytes().save(tmp_path / "words")
    (tmp_path / "words/tokenizer_config.json").write_text('{"eos_token": "!"}')
    with pytest.raises(InputError, match=words):
        resolve(fork_of(tmp_path, **fields), ())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"fork_from": {"output": "../bob/out"}}, "fork_from.output leads to"),
        ({"fork_from": {"output": "linked"}}, "a link in fork_from.output"),
        ({"fork_from": {"output": "uploads/run"}}, "among the uploads"),
        ({"changes": [{"at_step": 2, "set": {"data.train": "../bob/a.txt"}}]}, "data.train leads to"),
    ],
)
def test_roots_cover_the_parent_and_the_data_of_changes(tmp_path, fields, words):
    (tmp_path / "ann/linked").mkdir(parents=True)
    (tmp_path / "ann/linked/checkpoints").symlink_to(tmp_path / "bob")
    ann, roots = User("ann", Role.USER), Roots(str(tmp_path))
    check_reach(fork_of(tmp_path / "ann"), ann, roots)
    with pytest.raises(ForbiddenError, match=words):
        check_reach(steerable_spec(tmp_path / "ann", **fields), ann, roots)
