"""A run goes on from an adapter that PEFT has saved."""

import json

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from everstep.service.runs.inputs import read_locations
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.models.export import export_model
from everstep.workers.models.initial_weights import initial_weights
from everstep.workers.state.reference_table import ReferenceFiles
from everstep.workers.state.sharding import weights_of
from tests.support import reference
from tests.support.local_training import LocalJob
from tests.support.models import FAMILIES, MODERN, save_model
from tests.support.preferences import preference_changes
from tests.support.random_checkpoints import random_checkpoint
from tests.support.reference import assert_same_run, plain_loop
from tests.support.specs import TINY, merged, start_run, tiny_spec

EXPERTS = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "some layers": (
        TINY,
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1, 3], "use_rslora": True},
    ),
    "whole modules": (TINY | FAMILIES["mistral"], {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
    "experts": (MODERN["qwen3_moe"], EXPERTS),
}


def with_adapter(folder, settings, **options):
    """The `model` of a spec, with an adapter whose trained weights are all far from their first values."""
    model = save_model(folder, settings)
    base = AutoModelForCausalLM.from_pretrained(model["from"])
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, **options))
    generator = torch.Generator().manual_seed(0)
    for parameter in (one for one in adapted.parameters() if one.requires_grad):
        parameter.data = 0.05 * torch.randn(parameter.shape, generator=generator)
    adapted.save_pretrained(folder / "adapter")
    return model | {"lora": {"from": "adapter"}}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_run_goes_on_as_peft_does_and_exports_what_it_loads(tmp_path, warm_parent, monkeypatch, case):
    def loaded(model, _config=None, folder="adapter"):
        return peft.PeftModel.from_pretrained(model, tmp_path / folder, is_trainable=True)

    settings, options = CASES[case]
    config = start_run(tiny_spec(tmp_path, model=with_adapter(tmp_path, settings, **options), train={"steps": 4}))
    monkeypatch.setattr(reference, "with_peft", loaded)
    records, model, _ = plain_loop(config)
    with LocalJob(config, warm_parent) as job:
        assert_same_run(job.launch(Layout(micro_batch_size=8)).finish(), records)
        export_model(config, job.save(), tmp_path / "model")
    ids, exported = torch.arange(90, 120)[None], loaded(reference.first_model(config), folder="model/adapter")
    torch.testing.assert_close(exported(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


def test_each_rank_reads_its_own_part_of_the_same_values(tmp_path):
    config = start_run(tiny_spec(tmp_path, model=with_adapter(tmp_path, MODERN["qwen3_moe"], **EXPERTS)))

    def values(layout, rank):
        return initial_weights(
            config, [held.piece for held in weights_of(config.model.architecture, layout, rank)], None
        )

    whole, layout = {piece.name: (piece, own) for piece, own in values(Layout(), 0)}, Layout(dp=4, tp=2, ep=2)
    for piece, own in (pair for rank in range(layout.devices) for pair in values(layout, rank)):
        assert own.any()
        assert (own == whole[piece.name][1][piece.within(whole[piece.name][0])]).all()


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        ({"use_dora": True}, {}, "has use_dora true, and Everstep has plain LoRA only"),
        ({"rank_pattern": {"q_proj": 2}}, {}, "has rank_pattern"),
        ({"init_lora_weights": "pissa"}, {}, "has init_lora_weights pissa"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, "lora_embedding_A.*, which this run would not train"),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, {}, "trained the embedding and the head apart"),
        ({}, {"lora": {"from": "adapter", "rank": 16}}, r"model\.lora\.rank is 16, but that of model\.lora\.from is 3"),
        ({}, {"lora": {"from": "adapter", "targets": ["q_proj"]}}, "v_proj.*, which this run would not train"),
        ({}, {"overrides": {"num_hidden_layers": 2}}, "does not fit this model"),
        ({}, {"init": "random"}, "an adapter needs its base"),
        ({}, {"freeze": ["q_proj"]}, "all of an adapter trains"),
        ({}, {"lora": {"from": "./pretrained"}}, r"has no adapter_config\.json"),
        ({}, {"from": "adapter", "lora": None}, r"name it in model\.lora\.from"),
    ],
)
def test_adapter_that_would_compute_otherwise_is_refused(tmp_path, options, changes, cause):
    with pytest.raises(InputError, match=cause):
        validate(tiny_spec(tmp_path, model=with_adapter(tmp_path, TINY, **options) | changes), ())


def test_adapter_is_an_input_whose_base_is_named_and_whose_change_is_noticed(tmp_path):
    spec = tiny_spec(tmp_path, model=with_adapter(tmp_path, TINY))
    assert str(tmp_path / "adapter/adapter_model.safetensors") in read_locations(spec)
    assert not [note for note in validate(spec, ()).notes if "was trained on" in note]
    settings = tmp_path / "adapter/adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": "Org/Other"}))
    assert any("was trained on Org/Other" in note for note in validate(spec, ()).notes)
    config = start_run(spec)
    with_adapter(tmp_path / "other", TINY, target_modules=["q_proj"])
    (tmp_path / "other/adapter/adapter_model.safetensors").replace(tmp_path / "adapter/adapter_model.safetensors")
    with pytest.raises(InputError, match="has changed since the run began"):
        list(initial_weights(config, [held.piece for held in weights_of(config.model.architecture, Layout(), 0)], None))


def test_adapter_that_trained_new_tokens_needs_the_same_ones(tmp_path):
    model = save_model(tmp_path, TINY) | {"lora": {"rank": 2}, "new_tokens": ["ab", "ca"]}
    config = start_run(tiny_spec(tmp_path, model=model))
    export_model(config, random_checkpoint(config, 3)[0], tmp_path / "model")
    going_on = model | {"lora": {"from": str(tmp_path / "model/adapter")}}
    validate(tiny_spec(tmp_path / "next", model=going_on), ())
    for tokens in (["ca", "ab"], ["ab"]):
        with pytest.raises(InputError, match="has trained tokens that this run lacks, or has at other ids"):
            validate(tiny_spec(tmp_path / "next", model=going_on | {"new_tokens": tokens}), ())


def test_reference_follows_an_adapter_that_moves_and_needs_it(tmp_path):
    changes = preference_changes(tmp_path, "dpo", model=with_adapter(tmp_path, TINY))
    ReferenceFiles(start_run(tiny_spec(tmp_path, **changes))).write(np.array([[1], [2]]))
    (tmp_path / "moved").mkdir()
    (tmp_path / "adapter").rename(tmp_path / "moved/adapter")
    with pytest.raises(InputError, match=r"model\.lora\.from: .* has no adapter_model"):
        validate(tiny_spec(tmp_path, **changes), (), made=2)
    moved = tiny_spec(tmp_path, **merged(changes, {"model": {"lora": {"from": "moved/adapter"}}}))
    assert ReferenceFiles(resolve(moved, (), made=2).config).read()[0].tolist() == [[1], [2]]
