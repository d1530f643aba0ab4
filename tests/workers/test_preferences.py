"""DPO and KTO equal TRL's, on every layout, from a reference that is computed once."""

import dataclasses
import os
import shutil
import signal

import numpy as np
import pytest

from everstep.service.runs.resolving import record_run, resolve
from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.link import Signal
from everstep.workers.contract.reports import REWARD_FIGURES, Evaluation, ReferenceProgress, StepRecord
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.data.batches import Batches
from everstep.workers.state.reference_table import ReferenceFiles, ReferenceTable
from everstep.workers.storage.output import Output
from tests.support.data import write_lines
from tests.support.local_training import EPOCH, LocalJob, ending_at, start_warm_parent, train
from tests.support.models import MODERN, save_model
from tests.support.preferences import preference_changes, preference_run, records_for, with_trl
from tests.support.reference import assert_same_run, column
from tests.support.specs import TINY, merged, start_run, tiny_spec

ONE_DEVICE = Layout(micro_batch_size=8)
OBJECTIVES = ("dpo", "kto")
RELAY = (
    Layout(dp=3, zero=3, micro_batch_size=2),
    Layout(tp=2, cp=2, micro_batch_size=3),
    Layout(dp=2, pp=2, zero=1, schedule="zero_bubble", row_shares=(3, 1)),
    Layout(pp=2, cp=2, schedule="dualpipe", recompute="full", micro_batch_size=2),
    Layout(dp=2, zero=2, offload="cpu", micro_batch_size=4),
)


def answers_scored(job):
    return sum(one.answers for one in job.of_generation(ReferenceProgress) if one.share == 1)


def assert_same_rewards(records, expected):
    assert_same_run(records, expected)
    for name in set(REWARD_FIGURES) - {"reward_accuracy"}:
        assert column(records, name) == pytest.approx(column(expected, name), abs=1e-4), name


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_ten_steps_match_trl(tmp_path, warm_parent, objective):
    config = preference_run(tmp_path, objective)
    ours, theirs = train(config, warm_parent, ONE_DEVICE), with_trl(config, records_for(objective), tmp_path)
    assert config.train.objective == objective
    assert abs(ours[-1]["loss"] - ours[0]["loss"]) > 0.01
    assert column(ours, "loss") == pytest.approx(column(theirs, "loss"), abs=1e-5)
    assert column(ours, "grad_norm") == pytest.approx(column(theirs, "grad_norm"), rel=1e-4)
    names = {"chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    names |= {"reward_margin": "rewards/margins"}
    names |= {"reward_accuracy": "rewards/accuracies"} if objective == "dpo" else {"kl": "kl"}
    for own, other in names.items():  # at the first step, rounding decides which answer is preferred
        assert column(ours[1:], own) == pytest.approx([one.get(other) for one in theirs[1:]], abs=1e-4), own
    assert objective == "dpo" or max(column(ours, "kl")) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_run_is_the_same_across_layouts_and_resizes(tmp_path, warm_parent, objective):
    changes = {"data": {"eval": 0.1}, "train": {"eval_every_steps": 2}}
    expected = train(preference_run(tmp_path / "one", objective, **changes), warm_parent, ONE_DEVICE)
    config = preference_run(tmp_path / "many", objective, **changes)
    with LocalJob(config, warm_parent) as relay:
        for number, layout in enumerate(RELAY, 1):  # each goes back to the initial weights for its own steps
            relay.config = ending_at(config, 2 * number)
            made = relay.launch(layout, relay.source().state, verification=True, replay_every_steps=1000).finish()
            assert_same_rewards(made, expected[: 2 * number])
            assert answers_scored(relay) > 0
    assert column(made, "eval_loss") == pytest.approx(column(expected, "eval_loss"), abs=1e-5)
    assert made[-1]["eval_rewards"] == pytest.approx(expected[-1]["eval_rewards"], abs=1e-4)
    assert made[-1]["eval_rewards"]["reward_margin"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("qwen3_moe", {}, Layout(dp=2, ep=2, micro_batch_size=3)),
        ("qwen3", {"model": {"lora": {"rank": 3}}}, Layout(tp=2)),
        (MODERN["qwen3_5_text"], {}, Layout(dp=2, micro_batch_size=2)),
        (TINY | {"attention_dropout": 0.5}, {}, Layout(dp=2)),
        pytest.param("llama", {}, Layout(micro_batch_size=3, compile=True), marks=pytest.mark.long),
    ],
    ids=["experts", "lora", "recurrent", "dropout", "compiled"],
)
def test_policy_begins_as_its_reference_and_no_layout_changes_it(tmp_path, warm_parent, family, changes, layout):
    one, other = (
        train(ending_at(preference_run(tmp_path / name, "dpo", family, **changes), 3), warm_parent, its_layout)
        for name, its_layout in (("one", ONE_DEVICE), ("other", layout))
    )
    assert one[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert_same_rewards(other, one)
    assert column(other, "expert_load") == column(one, "expert_load")


@pytest.mark.slow
@pytest.mark.parametrize("end", ["kill", "stop"])
def test_reference_pass_goes_on_where_it_was(tmp_path, end):
    config = preference_run(tmp_path, "kto", train={"steps": 150})
    parent = start_warm_parent("tests.support.often_saving_trainer")
    with LocalJob(config, parent) as job:
        job.launch(ONE_DEVICE).listen_until(lambda: ReferenceFiles(config).read()[0].size, "a part of the pass")
        if end == "kill":
            os.kill(job.pids[0], signal.SIGKILL)
        else:
            job.agents["node-0"].signal(EPOCH, Signal.STOP)
            job.finish()
        job.halt()
        kept = ReferenceFiles(config).read()[0]
        assert not job.heard(StepRecord)
        job.launch(ONE_DEVICE).reach(1)
        whole, (coverage,) = ReferenceFiles(config).read()
        assert 0 < kept.shape[1] < whole.shape[1] <= kept.shape[1] + answers_scored(job) < whole.shape[1] + 20
        job.launch(ONE_DEVICE).reach(1)
        assert (job.of_generation(ReferenceProgress), coverage.first_step) == ([], 1)
    parent.close()
    assert len(Output(config.output).reference.names()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_added_data_is_scored_by_the_initial_weights_and_a_fork_inherits_the_rest(tmp_path, warm_parent, objective):
    more = write_lines(tmp_path / "b.jsonl", records_for(objective, 16, seed=1))
    first = preference_changes(tmp_path, objective, model=save_model(tmp_path, TINY), train={"steps": 4})
    changed = merged(first, {"changes": [{"at_step": 5, "set": {"data.train": more, "train.steps": 6}}]})
    expected = train(start_run(tiny_spec(tmp_path / "whole", **changed)), warm_parent, ONE_DEVICE)
    with LocalJob(start_run(tiny_spec(tmp_path, **first)), warm_parent) as job:
        job.launch(ONE_DEVICE).finish()
        checkpoint = job.save()
        record_run(spec := tiny_spec(tmp_path, **changed), resumed := resolve(spec, ()))
        job.config = resumed.config
        assert_same_rewards(job.launch(ONE_DEVICE, checkpoint).finish(), expected)
        assert answers_scored(job) == 32
    forked = changed | {"fork_from": {"output": job.config.output, "step": 4}}
    with LocalJob(start_run(tiny_spec(tmp_path / "fork", **forked)), warm_parent) as fork:
        assert_same_rewards(fork.launch(ONE_DEVICE, CheckpointId(4, 0)).finish(), expected[4:])
        assert not fork.heard(ReferenceProgress)
    other = save_model(tmp_path / "other", TINY | {"initializer_range": 0.5})
    with pytest.raises(InputError, match="does not give the reference of the run in"):
        validate(tiny_spec(tmp_path / "other", **merged(forked, {"model": other})), ())
    with pytest.raises(InputError, match=f"The objective is next_token, and that of the run in .* is {objective}"):
        validate(tiny_spec(tmp_path / "other", **merged(forked, {"train": {"objective": "next_token"}})), ())
    shutil.copy(tmp_path / "other/pretrained/model.safetensors", tmp_path / "pretrained")
    with pytest.raises(InputError, match="have changed since the run began"):
        validate(spec, ())


@pytest.mark.slow
def test_evaluation_before_the_first_step_has_no_margin(tmp_path, warm_parent):
    with LocalJob(ending_at(preference_run(tmp_path, "dpo", data={"eval": 0.2}), 1), warm_parent) as job:
        job.launch(ONE_DEVICE).finish()
    first = job.heard(Evaluation)[0]
    assert (first.step, first.loss, first.rewards["reward_margin"]) == pytest.approx((0, np.log(2), 0), abs=1e-5)


@pytest.mark.slow
def test_each_rank_tells_how_long_its_rows_were(tmp_path, warm_parent):
    config = ending_at(preference_run(tmp_path, "dpo"), 2)
    lengths = Batches.of_run(config).of_step(2).is_real.sum(axis=1).reshape(2, -1).mean(axis=1)
    with LocalJob(config, warm_parent) as job:
        job.launch(Layout(dp=2, micro_batch_size=4)).finish()
        ranks = job.agents["node-0"].poll(EPOCH, job.cursors["node-0"]).progress
    assert [rank.pace.load for rank in ranks] == pytest.approx(lengths / lengths.mean())


def test_table_finds_what_it_was_given_first():
    draw, table, known = np.random.default_rng(0), ReferenceTable(), {}
    for count in (5, 100_000, 0, 40_000, 40_000, 7):
        keys, values = draw.integers(-150_000, 150_000, count), draw.normal(size=count)
        table.add(np.stack([keys, values.view(np.int64)]))
        known = dict(zip(keys.tolist()[::-1], values[::-1], strict=True)) | known
        asked = np.concatenate([draw.integers(-160_000, 160_000, 1000), keys[:50]])
        np.testing.assert_array_equal(table.find(asked), [known.get(key, np.nan) for key in asked.tolist()])


def test_files_of_another_model_or_with_damage_are_not_used(tmp_path):
    config = preference_run(tmp_path, "dpo")
    ReferenceFiles(config).write(np.array([[1, 2], [3, 4]]))
    moved = dataclasses.replace(config.model, source=dataclasses.replace(config.model.source, location="/elsewhere"))
    assert ReferenceFiles(dataclasses.replace(config, model=moved)).read()[0].tolist() == [[1, 2], [3, 4]]
    other = dataclasses.replace(config.model, base_sha256=("0" * 64,))
    assert ReferenceFiles(dataclasses.replace(config, model=other)).read()[0].size == 0
    (file,) = (tmp_path / "out/reference").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    assert ReferenceFiles(config).read()[0].size == 0
