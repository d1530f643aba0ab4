"""LoRA's dropout has PEFT's effect, with masks that no layout changes."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from benchmarks.dry_run import run_step
from benchmarks.plain_runs import LLAMA_3_8B, run_without_data
from everstep.service.planner.memory import memory_of
from everstep.service.planner.workload import Workload
from everstep.service.runs.validation import validate
from everstep.workers.contract.config import Precision
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Evaluation
from everstep.workers.models.export import export_model
from everstep.workers.trainer.lora_dropout import odd_numbers
from tests.support import reference
from tests.support.local_training import LocalJob, ending_at, train
from tests.support.models import FAMILIES, MODERN, TEMPLATE, pretrained_run, save_model, short_chats
from tests.support.reference import assert_same_run, column, held_out_loss, plain_loop
from tests.support.specs import TINY, tiny_spec

RATE = 0.3
LORA = {"lora": {"rank": 3, "dropout": RATE}}
FAST = {"steps": 8, "lr": 1e-2, "global_batch_size": 5}


def mask(adapter, features, step, rows=5, length=32):
    tokens = np.stack([odd_numbers(length, 0, step, row) for row in range(rows)]).astype(np.int64)
    shares = (tokens[..., None] * odd_numbers(features, adapter) + 2**31) % 2**32 / 2**32
    return torch.from_numpy(shares >= RATE)


def with_lora(config, **changes):
    shape = config.model.architecture
    shape = dataclasses.replace(shape, lora=dataclasses.replace(shape.lora, **changes))
    return dataclasses.replace(config, model=dataclasses.replace(config.model, architecture=shape))


def test_masks_drop_the_rate_and_are_independent_across_tokens_features_steps_and_adapters():
    own, later, other = (~mask(name, 512, step, 8, 256) for name, step in (("a", 1), ("a", 2), ("b", 1)))
    assert own.float().mean() == pytest.approx(RATE, abs=0.002)
    assert own.flatten(0, 1).float().mean(1).std() == pytest.approx((RATE * (1 - RATE) / 512) ** 0.5, rel=0.1)
    for neighbour in (later, other, *(own.roll(1, dim) for dim in range(3))):
        assert (own & neighbour).float().mean() == pytest.approx(RATE**2, abs=0.002)


@pytest.mark.slow
def test_one_device_matches_peft_with_the_same_masks_and_evaluates_without(tmp_path, warm_parent, monkeypatch):
    def with_masks(model, config):
        model = plain(model, config)
        for path, module in [(path, module) for path, module in model.named_modules() if hasattr(module, "lora_A")]:
            module.lora_dropout.default.register_forward_hook(
                lambda _, __, x, name=f"{path}.lora_A.weight": (
                    x * mask(name, x.shape[-1], len(done) + 1) / (1 - RATE) if torch.is_grad_enabled() else x
                )
            )
        return model

    config, plain, done = (
        pretrained_run(tmp_path, "llama", model=LORA, train=FAST, data={"eval": 0.0001}),
        reference.with_peft,
        [],
    )
    monkeypatch.setattr(reference, "with_peft", with_masks)
    records, model, _ = plain_loop(config, after_step=lambda step, _: done.append(step))
    with LocalJob(config, warm_parent) as job:
        assert_same_run(job.launch(Layout(micro_batch_size=2, recompute="full")).finish(), records)
        assert job.heard(Evaluation)[-1].loss == pytest.approx(held_out_loss(model, config), abs=1e-5)
        export_model(config, job.save(), tmp_path / "model")
    assert json.loads((tmp_path / "model/adapter/adapter_config.json").read_text())["lora_dropout"] == RATE


@pytest.mark.slow
@pytest.mark.parametrize(("family", "packs"), [("llama", False), ("qwen3_5_text", True)], ids=["unpacked", "recurrent"])
def test_masks_follow_tokens_that_are_rearranged(tmp_path, warm_parent, family, packs):
    config = pretrained_run(
        tmp_path,
        MODERN[family] | {"pad_token_id": None},
        model=LORA,
        train=FAST | {"steps": 4},
        data=short_chats(tmp_path),
    )
    whole, shape = train(config, warm_parent, Layout(micro_batch_size=5)), config.model.architecture
    shape = dataclasses.replace(shape, support=dataclasses.replace(shape.support, packs=packs))
    other = dataclasses.replace(config, model=dataclasses.replace(config.model, architecture=shape))
    assert_same_run(train(other, warm_parent, Layout(micro_batch_size=2, recompute="selective")), whole)
    without = train(with_lora(config, dropout=0), warm_parent, Layout(micro_batch_size=5))
    assert column(without, "grad_norm") != pytest.approx(column(whole, "grad_norm"), rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_run_is_the_same_across_layouts_and_resizes(tmp_path, warm_parent, family):
    config = pretrained_run(
        tmp_path, MODERN[family] | {"pad_token_id": None}, model=LORA, train=FAST, data=short_chats(tmp_path)
    )
    records = train(config, warm_parent, Layout(micro_batch_size=5))
    layouts = [
        Layout(dp=2, ep=1 + (family != "llama")),
        Layout(tp=2, cp=2, micro_batch_size=2, recompute="selective"),
        Layout(pp=2, tp=2, schedule="zero_bubble", recompute="full"),
        Layout(dp=3, zero=1, micro_batch_size=2),
    ]
    with LocalJob(config, warm_parent) as relay:
        for number, layout in enumerate(layouts, 1):
            relay.config = ending_at(config, 2 * number)
            made = relay.launch(layout, relay.source().state, verification=True, replay_every_steps=1000).finish()
            assert_same_run(made, records[: 2 * number])


@pytest.mark.long
@pytest.mark.slow
def test_compiled_blocks_have_the_same_masks(tmp_path, warm_parent):
    config = pretrained_run(tmp_path, "llama", model=LORA, train=FAST | {"steps": 3})
    assert_same_run(*(train(config, warm_parent, Layout(micro_batch_size=5, compile=on)) for on in (True, False)))


@pytest.mark.slow
def test_planner_knows_the_memory_of_the_masks():
    config, layout = (
        run_without_data(LLAMA_3_8B | {"num_hidden_layers": 8}, 1, 4096, Precision.BF16, lora_rank=16),
        Layout(zero=0),
    )
    runs = config, with_lora(config, dropout=RATE)
    without, measured = (run_step(one, layout, 0).peak_bytes for one in runs)
    planned = memory_of(Workload(runs[1].model.architecture, 4096, 1, Precision.BF16, on_gpus=True), layout).total
    assert without < 0.9 * measured <= 0.9 * planned < 1.1 * measured


def test_dropout_for_routed_experts_is_refused(tmp_path):
    model = save_model(tmp_path, TINY | FAMILIES["qwen3_moe"]) | {"lora": {"dropout": RATE, "targets": ["experts"]}}
    with pytest.raises(InputError, match="adapters of routed experts cannot have dropout"):
        validate(tiny_spec(tmp_path, model=model), ())


def test_dropout_with_preferences_is_refused(tmp_path):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair))
    data = {"train": "pairs.jsonl", "chat_template": TEMPLATE}
    with pytest.raises(InputError, match="dpo trains without dropout"):
        validate(tiny_spec(tmp_path, model=LORA, data=data), ())
