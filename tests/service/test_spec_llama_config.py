"""config.json is read as transformers reads it."""

import copy
import json

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from everstep.service.spec.llama_config import apply_overrides, read_architecture
from everstep.workers.contract.architecture import Rope
from everstep.workers.contract.errors import InputError
from tests.support.specs import TINY

LLAMA3 = {"factor": 8.0, "original_max_position_embeddings": 16, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = [
    {"model_type": "llama", "num_hidden_layers": 1},
    TINY,
    TINY | {"head_dim": 16, "tie_word_embeddings": False, "pad_token_id": -1, "rms_norm_eps": 1e-5},
    TINY | {"num_key_value_heads": None, "rope_theta": 5e5, "rope_scaling": None, "initializer_range": 0.1},
    TINY | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    TINY | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    TINY | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}},
]


@pytest.mark.parametrize("settings", CONFIGS)
def test_architecture_equals_that_of_transformers(settings):
    ours, config = read_architecture(settings), LlamaConfig(**copy.deepcopy(settings))
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    assert {p.name: p.shape for p in ours.parameters()} == {name: p.shape for name, p in model.named_parameters()}
    assert (ours.heads, ours.kv_heads) == (config.num_attention_heads, config.num_key_value_heads)
    assert (ours.norm_eps, ours.init_std) == (config.rms_norm_eps, config.initializer_range)
    assert ours.pad_token_id == model.model.embed_tokens.padding_idx
    rope = config.rope_parameters
    assert (ours.rope.kind, ours.rope.theta) == (rope["rope_type"], rope["rope_theta"])
    assert (ours.rope.factor, ours.rope.amplitude) == (rope.get("factor", 1), model.model.rotary_emb.attention_scaling)
    assert read_architecture(json.loads(config.to_json_string())) == ours


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("settings", "overrides", "rope"),
    [
        ({"rope_parameters": LINEAR | {"rope_theta": 50.0}}, {"rope_theta": 70.0}, Rope("linear", 70, 2)),
        ({"rope_parameters": LINEAR | {"rope_theta": 50.0}}, {"rope_scaling": None}, Rope("default", 50)),
        ({"rope_parameters": LINEAR, "rope_theta": 50.0}, {"rope_scaling": None}, Rope("default", 50)),
        ({"rope_scaling": LINEAR}, {"rope_parameters": {"rope_theta": 70.0}}, Rope("default", 70)),
    ],
)
def test_rope_override_wins_under_its_older_or_newer_name(settings, overrides, rope):
    merged = apply_overrides(TINY | settings, overrides)
    theirs = LlamaConfig(**copy.deepcopy(merged)).rope_parameters
    assert read_architecture(merged).rope == rope
    assert (theirs["rope_type"], theirs["rope_theta"]) == (rope.kind, rope.theta)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, "model_type gpt2, which is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"attention_bias": True}, "attention_bias true"),
        ({"attention_dropout": 0.1}, "attention_dropout 0.1"),
        ({"num_key_value_heads": 3}, "num_key_value_heads 3 does not divide num_attention_heads 4"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"head_dim": 7}, "need it even"),
        ({"pad_token_id": 331}, "outside the vocabulary"),
        ({"tie_word_embeddings": "no"}, "must be true or false"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "RoPE scaling dynamic is not supported"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale is not supported"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor is null"),
    ],
)
def test_config_that_the_decoder_does_not_implement_is_refused(changes, words):
    with pytest.raises(InputError, match=words):
        read_architecture(TINY | changes)
