"""Older families, dropout, LoRA, and models that bring their own code."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.models.build import build_from
from everstep.workers.models.export import export_model
from everstep.workers.state.checkpoint_files import CheckpointFiles
from tests.support.local_training import LocalJob, ending_at, train
from tests.support.models import FAMILIES, MODERN, pretrained_run, save_model, short_chats
from tests.support.reference import assert_same_run, column, plain_loop
from tests.support.specs import TINY, start_run, tiny_spec

pytestmark = pytest.mark.slow

GPT2 = {"model_type": "gpt2", "vocab_size": 331, "n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 40}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
SIZES = TINY | {"num_hidden_layers": 3, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
OTHERS = {
    "gpt2": GPT2 | NO_DROPOUT,
    "phi": SIZES | {"model_type": "phi", "tie_word_embeddings": False},
    "bloom": {
        "model_type": "bloom",
        "vocab_size": 331,
        "hidden_size": 32,
        "n_layer": 2,
        "n_head": 4,
    },  # has no positions
}
IDS = torch.arange(90, 120)[None]


def assert_same_logits(model, expected):
    torch.testing.assert_close(model.eval()(IDS).logits, expected.eval()(IDS).logits, rtol=0, atol=1e-4)


def train_on_two_layouts(config, parent, first, second):
    with LocalJob(ending_at(config, 5), parent) as job:
        job.launch(first, verification=True, replay_every_steps=1).finish()
        job.config = config
        return job.launch(second, job.source().state, replay_every_steps=6).finish(), job.save()


@pytest.mark.parametrize("name", OTHERS)
def test_packed_chats_match_the_plain_loop_under_zero_and_the_export_loads(tmp_path, warm_parent, name):
    config = pretrained_run(tmp_path, OTHERS[name], data=short_chats(tmp_path))
    records, model, _ = plain_loop(config)
    layouts = Layout(dp=2, zero=3, micro_batch_size=3, recompute="full"), Layout(dp=2, zero=1, micro_batch_size=2)
    made, checkpoint = train_on_two_layouts(config, warm_parent, *layouts)
    assert_same_run(made, records)
    export_model(config, checkpoint, tmp_path / "model")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), model)


def test_random_weights_and_dropout_are_the_same_on_every_layout(tmp_path, warm_parent):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    config = start_run(tiny_spec(tmp_path, model={"from": str(tmp_path)}, train={"steps": 4}))
    alone = train(config, warm_parent, Layout(micro_batch_size=8))
    assert_same_run(train(config, warm_parent, Layout(dp=3, micro_batch_size=2, recompute="selective")), alone)
    assert_same_run(train(config, warm_parent, Layout(pp=2)), alone)
    assert column(alone, "loss")[0] == pytest.approx(5.8, abs=0.1), "about that of a uniform guess"
    with pytest.raises(InputError, match=r"data\.seq_len is 41, but the model has learnt only 40 positions"):
        validate(tiny_spec(tmp_path, model={"from": str(tmp_path)}, data={"seq_len": 41}, output="other"), ())


@pytest.mark.parametrize(
    ("settings", "lora", "layout"),
    [
        (TINY, {"rank": 4, "alpha": 6, "train_modules": ["lm_head"]}, Layout(tp=2, pp=2, micro_batch_size=4)),
        (OTHERS["gpt2"], {"rank": 2, "targets": ["c_attn", "mlp.c_proj"]}, Layout(dp=2, micro_batch_size=4)),
        pytest.param(TINY | FAMILIES["mixtral"], {}, Layout(dp=2, ep=2), marks=pytest.mark.long),
        (MODERN["qwen3_moe"], {"rank": 3, "targets": ["experts", "q_proj"]}, Layout(dp=4, tp=2, ep=2)),
        (MODERN["gpt_oss"], {"rank": 3, "targets": ["experts"]}, Layout(tp=2)),
    ],
    ids=["llama", "gpt2", "mixtral", "experts", "transposed experts"],
)
def test_lora_matches_peft_and_its_adapter_loads_there_with_the_merged_models_logits(
    tmp_path, warm_parent, settings, lora, layout
):
    config = pretrained_run(tmp_path, settings, model={"lora": lora}, train={"steps": 5, "lr": 5e-3})
    records, model, _ = plain_loop(config)
    with LocalJob(config, warm_parent) as job:
        assert_same_run(job.launch(layout).finish(), records)
        checkpoint = job.save()
    stored = {piece.name for shard in CheckpointFiles(job.output, checkpoint).open() for piece in shard.pieces}
    assert not [name for name in stored if name.endswith(("proj.weight", "c_attn.weight"))], "frozen ones are left out"
    export_model(config, checkpoint, tmp_path / "model")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), model)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained")
    assert (base(IDS).logits - model(IDS).logits).abs().max() > 0.01
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "model/adapter"), model)

    save_model(tmp_path, settings | {"initializer_range": 0.03})
    with pytest.raises(InputError, match="have changed since the run began"):
        export_model(config, checkpoint, tmp_path / "other")


@pytest.mark.parametrize(("model", "is_refused"), [("SmolLM2-135M", True), ("SmolLM2-135M-Instruct", False)])
def test_lora_on_a_base_model_that_never_saw_the_templates_tokens_is_refused(tmp_path, model, is_refused):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    template += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    source = {"from": f"HuggingFaceTB/{model}", "init": "pretrained", "tokenizer": None, "lora": {}}
    data = short_chats(tmp_path) | {"chat_template": template}
    if is_refused:
        with pytest.raises(InputError, match=r"Set model\.lora\.train_modules to \[embed_tokens, lm_head\]"):
            start_run(tiny_spec(tmp_path, model=source, data=data))
        source["lora"] = {"train_modules": ["embed_tokens"]}
    assert start_run(tiny_spec(tmp_path, model=source, data=data)).model.architecture.lora


@pytest.mark.parametrize(("field", "name"), [("targets", "qproj"), ("targets", "lm_head"), ("train_modules", "head")])
def test_lora_name_that_matches_nothing_is_refused_with_those_that_would(tmp_path, field, name):
    with pytest.raises(InputError, match=rf"model\.lora\.{field} has {name}, .* Use some of .*q_proj"):
        validate(tiny_spec(tmp_path, model={"lora": {field: [name]}}), ())


REMOTE_CODE = """
import pathlib
from transformers import GPT2Config, GPT2LMHeadModel
pathlib.Path({ran!r}).touch()
class OwnConfig(GPT2Config):
    model_type = "own"
class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_config_cannot_choose_a_kernel_as_that_may_be_code_on_the_hub(key):
    assert build_from(GPT2 | {key: "eager"}, None).config._attn_implementation == "sdpa"


def test_remote_code_runs_only_when_the_spec_allows_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (tmp_path / "config.json").write_text(json.dumps(GPT2 | {"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(REMOTE_CODE.format(ran=str(tmp_path / "ran")))
    with pytest.raises(InputError, match=r"Set model\.trust_remote_code"):
        validate(tiny_spec(tmp_path, model={"from": str(tmp_path)}), ())
    assert not (tmp_path / "ran").exists()
    shape = start_run(tiny_spec(tmp_path, model={"from": str(tmp_path), "trust_remote_code": True})).model.architecture
    assert (shape.model_class, shape.code_files, (tmp_path / "ran").exists()) == ("OwnModel", ("own.py",), True)
