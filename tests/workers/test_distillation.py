"""Distillation equals a plain loop on every layout, and a teacher that cannot teach is refused."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from everstep.service.planner.options import PlanOptions
from everstep.service.runs.planning import plan_report
from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.data.batches import UNTRAINED, Batches
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.state.sharding import state_of
from tests.support.data import sequences
from tests.support.local_training import LocalJob, ending_at, train
from tests.support.models import FAMILIES, MODERN, pretrained_run, save_model, short_chats
from tests.support.reference import assert_same_run, first_model
from tests.support.specs import TINY, tiny_spec

TEACHER = MODERN["gemma2"] | {"hidden_size": 48, "initializer_range": 0.3}  # another family, width and depth
TRAIN = {"schedule": "constant", "warmup_steps": 0, "weight_decay": 0, "z_loss": 0.01}
RELAY = (
    Layout(micro_batch_size=8),
    Layout(dp=3, zero=3, micro_batch_size=2),
    Layout(tp=2, cp=2, micro_batch_size=3),
    Layout(dp=2, pp=2, zero=3, schedule="interleaved", row_shares=(3, 1)),
    Layout(pp=2, tp=2, schedule="dualpipe", recompute="full", micro_batch_size=2),
)


def teacher_in(folder, settings=TEACHER):
    return save_model(folder / "teacher", settings)["from"]


def add_tokenizer(folder, new_tokens=()):
    Tokenizer.of_bytes(TINY, new_tokens).save(Path(folder, "../tokenizer").resolve())
    shutil.copytree(Path(folder, "../tokenizer"), folder, dirs_exist_ok=True)


def distilling_run(folder, settings=TEACHER, family="llama", **changes):
    given = TRAIN | {"teacher": teacher_in(folder, settings)}
    return pretrained_run(folder, family, data=short_chats(folder), train=given, **changes)


def plain_distillation(config):
    student, batches, records = first_model(config), Batches.of_run(config), []
    teacher = AutoModelForCausalLM.from_pretrained(config.teacher.source.location, attn_implementation="eager")
    optimizer = torch.optim.AdamW(student.parameters(), config.train.lr, config.train.betas, weight_decay=0)
    for step in range(1, config.train.steps + 1):
        own, taught = [], []
        for ids, labels in sequences(batches.of_step(step)):
            is_trained = torch.tensor(labels) != UNTRAINED
            own.append(student(torch.tensor([ids])).logits[0, is_trained])
            taught.append(teacher(torch.tensor([ids])).logits[0, is_trained, : own[0].shape[1]].detach())
        own, taught = torch.cat(own), torch.cat(taught)
        loss = functional.kl_div(own.log_softmax(-1), taught.log_softmax(-1), reduction="batchmean", log_target=True)
        optimizer.zero_grad()
        (loss + config.train.z_loss * own.logsumexp(-1).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step()
        records.append({"step": step, "tokens": len(own), "loss": loss.item(), "grad_norm": norm.item()})
    return records


@pytest.mark.slow
def test_run_matches_a_plain_loop_across_layouts_and_resizes(tmp_path, warm_parent):
    config = distilling_run(tmp_path)
    expected = plain_distillation(config)
    with LocalJob(config, warm_parent) as relay:
        for number, layout in enumerate(RELAY, 1):
            relay.config = ending_at(config, 2 * number)
            made = relay.launch(layout, relay.source().state, verification=True, replay_every_steps=1000).finish()
            assert_same_run(made, expected[: 2 * number])


@pytest.mark.slow
def test_teacher_with_experts_and_a_padded_vocabulary(tmp_path, warm_parent):
    folder = teacher_in(tmp_path, TINY | FAMILIES["mixtral"] | {"vocab_size": 384, "initializer_range": 0.3})
    add_tokenizer(folder)
    config = pretrained_run(
        tmp_path, "llama", data=short_chats(tmp_path), train=TRAIN | {"teacher": folder, "steps": 2}
    )
    assert_same_run(train(config, warm_parent, Layout(tp=2, micro_batch_size=4)), plain_distillation(config))


@pytest.mark.slow
def test_teacher_is_in_no_snapshot_and_is_not_read_again_after_a_kill(tmp_path, warm_parent):
    config, layout = distilling_run(tmp_path), Layout(dp=2, zero=3, micro_batch_size=4)
    expected = plain_distillation(config)
    own = {found.name: found.shape for found in config.model.architecture.weights}
    for held in state_of(config.model.architecture, layout, 0):
        assert own.get(held.piece.name, held.piece.global_shape) == held.piece.global_shape
    with LocalJob(config, warm_parent) as job:
        job.launch(layout, snapshots=True).reach(3)
        os.kill(job.pids[1], signal.SIGKILL)
        source = job.source()
        shutil.rmtree(tmp_path / "teacher")
        assert_same_run(job.launch(layout, source.state).finish(), expected)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (TINY | {"vocab_size": 400}, {}, "has another vocabulary: its vocab_size is 400, and the model's is 331"),
        (TINY, {"train": {"objective": "next_token"}}, "train.teacher is set, but train.objective is next_token"),
        (TINY | {"num_hidden_layers": 2}, {"parallel": {"pp": 3}}, "but its teacher has only 2 layers"),
        (
            TINY | {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 3},
            {"parallel": {"tp": 2}},
            "parallel.tp is 2, but its teacher",
        ),
    ],
)
def test_teacher_that_does_not_fit_is_refused(tmp_path, settings, changes, message):
    given = changes | {"train": changes.get("train", {}) | {"teacher": teacher_in(tmp_path, settings)}}
    with pytest.raises(InputError, match=message):
        validate(tiny_spec(tmp_path, **given), ())


def test_teacher_with_other_tokens_or_no_weights_or_none_is_refused(tmp_path):
    folder = teacher_in(tmp_path, TINY)
    add_tokenizer(folder)
    definition = tmp_path / "teacher/pretrained/tokenizer.json"
    definition.write_text(definition.read_text().replace('"a"', '"?!"').replace('"b"', '"a"').replace('"?!"', '"b"'))
    with pytest.raises(InputError, match="another vocabulary: token 97 is 'a' for the model, and 'b' for the teacher"):
        validate(tiny_spec(tmp_path, train={"teacher": folder}), ())
    with pytest.raises(InputError, match=r"^train\.teacher: .*tiny has no model\.safetensors"):
        validate(tiny_spec(tmp_path, train={"teacher": "tiny"}), ())
    with pytest.raises(InputError, match=r"train\.teacher is missing"):
        validate(tiny_spec(tmp_path, train={"objective": "distill"}), ())


def test_teacher_must_have_the_new_tokens_at_the_same_ids(tmp_path):
    add_tokenizer(folder := teacher_in(tmp_path, TINY), ["ab", "ca"])
    validate(tiny_spec(tmp_path, model={"new_tokens": ["ab", "ca"]}, train={"teacher": folder}), ())
    for tokens in (["ca", "ab"], ["ab", "zz"]):
        with pytest.raises(InputError, match="has another vocabulary: token 25"):
            validate(tiny_spec(tmp_path, model={"new_tokens": tokens}, train={"teacher": folder}), ())


def test_plan_counts_the_teacher(tmp_path):
    folder = teacher_in(tmp_path, TINY)
    alone, taught = (
        plan_report(tiny_spec(tmp_path, train=given), PlanOptions(cluster="1x1:h100-80gb")).layouts[0]
        for given in ({}, {"teacher": folder})
    )
    weights = sum(weight.numel() for weight in AutoModelForCausalLM.from_pretrained(folder).parameters())
    assert taught.memory_parts["weights"] - alone.memory_parts["weights"] == 2 * weights
    assert taught.step_parts["compute"] > alone.step_parts["compute"]
