"""The training recipe: lengths in tokens, decay shapes, further warm-ups, and what `changes` may set."""

import json
import math
import re

import pytest
import torch

from everstep.service.runs.model_inputs import open_model
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.service.spec.changes import with_change
from everstep.service.spec.loading import load_spec
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.output import Output
from everstep.workers.trainer.telemetry.figures import StepFigures
from tests.support.specs import TINY, merged, tiny_spec
from tests.support.steering import course, pretend_checkpoint, pretend_step, recorded, steerable_spec

LINEAR = {"steps": 10, "lr": 8.0, "min_lr": 0, "warmup_steps": 2, "schedule": "linear"}


def rates(spec, first=1):
    return pytest.approx([rate for rate, _ in course(recorded(spec).spec, first)])


def fork_at(folder, step, parent, **fields):
    pretend_checkpoint(recorded(steerable_spec(folder, **parent)).spec, step)
    return steerable_spec(folder, **merged(parent, {"output": "fork", "fork_from": {"output": "out"}} | fields))


@pytest.mark.parametrize(
    ("shape", "left"),
    [
        ("linear", [0.75, 0.5, 0.25, 0]),
        ("1-sqrt", [0.5, 1 - 0.5**0.5, 1 - 0.75**0.5, 0]),
        ("cosine", [(1 + math.cos(math.pi * done / 4)) / 2 for done in (1, 2, 3, 4)]),
    ],
)
def test_wsd_decays_in_the_shape_that_is_asked_for(tmp_path, shape, left):
    train = LINEAR | {"schedule": "wsd", "decay_steps": 4, "wsd_decay": shape, "min_lr": 2}
    assert rates(steerable_spec(tmp_path, train=train)) == [4, 8, 8, 8, 8, 8, *(2 + 6 * share for share in left)]


@pytest.mark.parametrize(
    ("tokens", "ramp", "steps"),
    [(320, None, 10), (321, None, 11), ("0.32k", None, 10), ("1,600", None, 50), (1, None, 1), (144, 1, 6)],
)
def test_length_in_tokens_ends_with_the_step_that_reaches_them(tmp_path, tokens, ramp, steps):
    train = {"steps": None, "tokens": tokens, "batch_ramp": ramp and {"start": ramp, "steps": 3}}
    made = course(recorded(steerable_spec(tmp_path, train=train)).spec)
    assert (len(made), len(made[-1][1])) == (steps, 4)


def test_length_in_tokens_follows_a_new_batch_size_and_gives_way_to_another_length(tmp_path):
    changes = [{"at_step": 5, "set": {"train.global_batch_size": 8}}]
    spec = steerable_spec(tmp_path, train={"steps": None, "tokens": 320}, changes=changes)
    assert resolve(spec, ()).config.train.steps == 4 + 3
    assert resolve(with_change(spec, 6, {"train.steps": 9}, tmp_path), ()).config.train.steps == 9
    with pytest.raises(InputError, match=r"would end with step 4.*or train.tokens above 192,"):
        resolve(with_change(spec, 6, {"train.tokens": 100}, tmp_path), ())


def test_fork_of_a_checkpoint_with_no_count_of_tokens_counts_its_parents_rows_at_their_own_length(tmp_path):
    config = recorded(fork_at(tmp_path, 5, {}, data={"seq_len": 16})).config
    figures = StepFigures(config, None, None, None, 0, torch.zeros(5))
    for step, tokens in ((5, 5 * 32), (7, 5 * 32 + 2 * 64)):
        figures.resume(step)
        assert figures._tokens == tokens


def test_length_in_tokens_counts_the_rows_of_each_ancestor_at_their_own_length(tmp_path):
    train = {"steps": None, "tokens": 5 * 32 + 3 * 64}
    fork = recorded(fork_at(tmp_path, 5, {}, data={"seq_len": 16}, train=train))
    assert fork.config.train.steps == 8
    pretend_checkpoint(fork.spec, 7)
    fields = {"output": "last", "fork_from": {"output": "fork"}, "data": {"seq_len": 32}}
    last = steerable_spec(tmp_path, **fields, train={"steps": None, "tokens": 5 * 32 + 2 * 64 + 4 * 128})
    assert resolve(last, ()).config.train.steps == 11


@pytest.mark.parametrize("warmup_steps", [2, 4])
def test_fork_of_a_finished_run_warms_up_from_its_last_rate_and_then_decays(tmp_path, warmup_steps):
    fork = fork_at(tmp_path, 10, {"train": LINEAR}, train={"steps": 14 + warmup_steps, "warmup_steps": warmup_steps})
    assert rates(fork, 11) == [*(8 * (at + 1) / warmup_steps for at in range(warmup_steps)), 6, 4, 2, 0]


def test_fork_in_the_middle_of_a_run_warms_up_only_with_another_length_of_warm_up(tmp_path):
    fork = fork_at(tmp_path, 6, {"train": LINEAR})
    assert rates(fork, 7) == [3, 2, 1, 0]
    other = load_spec(tmp_path / "fork/spec.yaml", ["train.warmup_steps=1"])
    assert rates(other, 7) == [8, 16 / 3, 8 / 3, 0]


def test_fork_of_a_run_that_has_warmed_up_again_goes_on_as_that_run_does(tmp_path):
    changes = [{"at_step": 7, "set": {"train.warmup_steps": 4, "train.steps": 14}}]
    assert rates(fork_at(tmp_path, 8, {"train": LINEAR, "changes": changes}), 9) == [7, 8, 6, 4, 2, 0]


def test_change_warms_up_from_the_rate_before_it_and_later_changes_keep_that_warm_up(tmp_path):
    changes = [
        {"at_step": 7, "set": {"train.warmup_steps": 4, "train.steps": 14}},
        {"at_step": 9, "set": {"train.global_batch_size": 2}},
    ]
    made = steerable_spec(tmp_path, train=LINEAR, changes=changes)
    assert rates(made) == [4, 8, 7, 6, 5, 4, 5, 6, 7, 8, 6, 4, 2, 0]


def test_change_during_a_warm_up_gives_that_one_another_length(tmp_path):
    changes = [{"at_step": 2, "set": {"train.warmup_steps": 8}}]
    assert rates(steerable_spec(tmp_path, train=LINEAR, changes=changes)) == [4, 2, 3, 4, 5, 6, 7, 8, 4, 0]


@pytest.mark.parametrize(("made", "later_rates"), [(6, [5, 6, 7, 8, 4, 0]), (4, [6.25, 6.5, 6.75, 7, 7.25, 7.5])])
def test_change_that_started_no_warm_up_keeps_its_trained_rates_or_says_that_it_now_starts_one(
    tmp_path, made, later_rates
):
    changes = [{"at_step": 5, "set": {"train.warmup_steps": 8}}]
    spec = recorded(steerable_spec(tmp_path, train=LINEAR, changes=changes)).spec
    record = json.loads((path := Output(spec.output).record).read_bytes())
    del record["config"]["train"]["rates"][1]["warmup_start"]  # as in format 3
    path.overwrite(json.dumps(record).encode())
    pretend_step(spec, made)
    notices = recorded(spec := load_spec(tmp_path / "out/spec.yaml")).notices
    assert ["step 5 now starts another warm-up, of 8 steps" in notice for notice in notices] == [True] * (made < 5)
    assert (rates(spec), recorded(spec).notices) == ([4, 8, 7, 6, *later_rates], ())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"train": {"warmup_steps": 40}}, "of 40 steps ends at step 40, but the run ends at step 20.*only 0.0005"),
        ({"train": {"warmup_steps": 40, "steps": None, "tokens": 64}}, "the run ends at step 2"),
        ({"changes": [{"at_step": 15, "set": {"train.warmup_steps": 7}}]}, "ends at step 21, but"),
    ],
)
def test_validation_and_the_first_start_say_when_a_warm_up_outlasts_the_run(tmp_path, fields, words):
    spec = steerable_spec(tmp_path, **fields)
    for notes in (validate(spec, ()).notes, resolve(spec, ()).notices):
        assert re.search(words, " ".join(notes))
    assert not validate(steerable_spec(tmp_path, train={"warmup_steps": 20}), ()).notes


def test_validation_says_when_a_forks_warm_up_outlasts_it(tmp_path):
    fork = fork_at(tmp_path, 10, {"train": LINEAR}, train={"steps": 12, "warmup_steps": 5})
    assert "ends at step 15, but the run ends at step 12" in validate(fork, ()).notes[0]


@pytest.mark.parametrize(
    ("overrides", "scaled"),
    [
        ({}, {"o_proj", "down_proj"}),
        ({"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}, {"o_proj", "down_proj"}),
        ({"model_type": "gpt_neox"}, {"dense", "dense_4h_to_h"}),
    ],
)
def test_scaled_init_narrows_the_projections_that_write_to_the_residual_stream(tmp_path, overrides, scaled):
    settings = TINY | overrides
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text(json.dumps(settings))
    plain, narrowed = (
        open_model(tiny_spec(tmp_path, model={"from": "other", "scaled_init": on}).model).architecture.weights
        for on in (False, True)
    )
    changed = [new for old, new in zip(plain, narrowed, strict=True) if old != new]
    assert {found.name.removesuffix(".weight").rpartition(".")[2] for found in changed} == scaled
    assert [found.initial for found in changed] == [(0, pytest.approx(0.02 / 10**0.5))] * 10


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"train": {"no_weight_decay": ["embeddings"]}}, "has embeddings, which is no trained.*embed_tokens, q_proj"),
        ({"train": {"no_weight_decay": ["embed_tokens"]}, "model": {"lora": {}}}, "no trained module"),
        ({"train": {"router_z_loss": 0.1}}, "router_z_loss is set.*it has no experts"),
        ({"changes": [{"at_step": 3, "set": {"train.router_z_loss": 0.1}}]}, "it has no experts"),
        ({"train": {"wsd_decay": "1-sqrt"}}, "train.schedule is not wsd"),
        ({"train": {"tokens": "1B"}}, "train.steps and train.tokens are both set"),
        ({"train": {"tokens": "many", "steps": None}}, "train.tokens cannot be many"),
        ({"health": {"max_rollbacks": 5}}, "health.on_spike is not rollback"),
    ],
)
def test_setting_that_would_have_no_effect_is_refused(tmp_path, fields, words):
    with pytest.raises(InputError, match=words):
        validate(tiny_spec(tmp_path, **fields), ())
