"""New tokens get rows that start from the mean, and train."""

import json
import random

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from everstep.service.planner.options import PlanOptions
from everstep.service.runs.planning import plan_report
from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.data.batches import Batches
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.models.export import export_model
from tests.support import reference
from tests.support.local_training import LocalJob, ending_at
from tests.support.models import pretrained_run, save_model
from tests.support.reference import assert_same_run, plain_loop
from tests.support.specs import TINY, tiny_spec

TOKENS = ["<think>", "</think>", "<tool call>"]
TEXT = "a <think>b</think><tool call>"
FULL = TINY | {"vocab_size": 256}
PHI = FULL | {"model_type": "phi", "vocab_size": 257, "tie_word_embeddings": False}  # a spare row, and a head's bias


@pytest.fixture
def data(tmp_path):
    (tmp_path / "text.txt").write_text("".join(random.Random(0).choices([*"abc ", *TOKENS], k=4000)))
    return {"train": "text.txt"}


@pytest.fixture(autouse=True)
def grown_reference(monkeypatch):
    def first_model(config):
        model = AutoModelForCausalLM.from_pretrained(config.model.source.location, attn_implementation="eager")
        means = {name: one.data.mean(0) for name, one in model.named_parameters() if "embed" in name or "head" in name}
        model.resize_token_embeddings(259, mean_resizing=False)
        for name, mean in means.items():
            model.get_parameter(name).data[256:] = mean
        return model

    monkeypatch.setattr(reference, "first_model", first_model)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("settings", [FULL, PHI], ids=["tied", "untied"])
def test_rows_start_from_the_mean_and_the_export_loads(tmp_path, warm_parent, data, settings, lora, monkeypatch):
    config = pretrained_run(tmp_path, settings, model={"new_tokens": TOKENS, "lora": lora}, data=data)
    assert {256, 257, 258} < set(Batches.of_run(config).of_step(1).input_ids.flat)
    records, model, _ = plain_loop(config)
    with LocalJob(config, warm_parent) as job:
        assert_same_run(job.launch(Layout(micro_batch_size=8)).finish(), records)
        export_model(config, job.save(), tmp_path / "model")
    loaders = [(AutoModelForCausalLM, "model"), *[(peft.AutoPeftModelForCausalLM, "model/adapter")] * bool(lora)]
    for loader, folder in loaders:
        tokenizer, loaded = AutoTokenizer.from_pretrained(tmp_path / folder), loader.from_pretrained(tmp_path / folder)
        ids = tokenizer(TEXT, return_tensors="pt").input_ids
        assert (ids.tolist(), tokenizer.decode(ids[0], skip_special_tokens=True)) == (
            [[97, 32, 256, 98, 257, 258]],
            TEXT,
        )
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits, rtol=0, atol=1e-4)
    rows = AutoModelForCausalLM.from_pretrained(tmp_path / "model").get_input_embeddings().weight
    assert not torch.allclose(rows[257], rows[258])
    if lora:
        again = {"from": "pretrained", "init": "pretrained", "lora": {"from": "model/adapter"}}
        with pytest.raises(InputError, match=r"list them in model\.new_tokens"):
            validate(tiny_spec(tmp_path, output="again", model=again, data=data), ())
        assert validate(tiny_spec(tmp_path, output="again", model=again | {"new_tokens": TOKENS}, data=data), ())


@pytest.mark.slow
def test_run_is_the_same_across_layouts_and_resizes(tmp_path, warm_parent, data):
    config = pretrained_run(tmp_path, FULL, model={"new_tokens": TOKENS, "lora": {"rank": 2}}, data=data)
    records = plain_loop(config)[0]
    with LocalJob(config, warm_parent) as relay:
        for number, layout in enumerate([Layout(tp=2, dp=2), Layout(pp=2, cp=2)], 1):
            relay.config = ending_at(config, 2 * number)
            assert_same_run(relay.launch(layout, relay.source().state).finish(), records[: 2 * number])


def test_each_error_about_tokens_that_the_model_lacks_leads_to_the_field(tmp_path, data):
    def check(**model):
        return validate(tiny_spec(tmp_path, model=base | model, data=data), ())

    base = save_model(tmp_path, FULL)
    Tokenizer.of_bytes(FULL, TOKENS).save(tmp_path / "added")
    Tokenizer.of_bytes().save(tmp_path / "larger")
    definition = json.loads((tmp_path / "larger/tokenizer.json").read_text())
    definition["model"]["vocab"]["ab"] = 256
    (tmp_path / "larger/tokenizer.json").write_text(json.dumps(definition))
    for model in ({"tokenizer": "added"}, {"tokenizer": "larger"}, {"overrides": {"vocab_size": 259}}):
        with pytest.raises(InputError, match=r"model\.new_tokens") as refusal:
            check(**model)
        assert "random" not in str(refusal.value)
    for tokens in (TOKENS, "from_tokenizer"):
        assert check(tokenizer="added", new_tokens=tokens).demand.shape.vocab_size == 259
    assert check(tokenizer="larger", new_tokens="from_tokenizer").demand.shape.vocab_size == 257
    with pytest.raises(InputError, match="has rows for all 256 tokens"):
        check(new_tokens="from_tokenizer")
    with pytest.raises(InputError, match=r"model\.embed_tokens is frozen"):
        check(new_tokens=TOKENS, freeze=["embed_tokens"])


def test_plan_counts_the_state_of_the_tables_under_lora(tmp_path):
    without, with_tokens = (
        plan_report(tiny_spec(tmp_path, model={"lora": {}, "new_tokens": tokens}), PlanOptions(cluster="1x1:h100-80gb"))
        .layouts[0]
        .memory_parts["optimizer"]
        for tokens in ([], TOKENS)
    )
    assert with_tokens - without == 12 * (331 + 3) * 32
