"""config.json is read as transformers reads it."""

import copy
import dataclasses
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from everstep.service.spec.llama_config import apply_overrides, read_architecture
from everstep.workers.contract.architecture import Architecture, Rope
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.errors import InputError
from tests.support.specs import TINY

LLAMA3 = {"factor": 8.0, "original_max_position_embeddings": 16, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN = TINY | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7}
FULL, SLIDING = "full_attention", "sliding_attention"
CONFIGS = [
    *({"model_type": family, "num_hidden_layers": 1} for family in ("mistral", "qwen2", "qwen3")),
    TINY | {"attention_bias": True, "mlp_bias": True},
    TINY | {"model_type": "mistral", "sliding_window": None, "hidden_size": 30, "head_dim": 8},
    TINY | {"model_type": "qwen3", "attention_bias": True, "num_key_value_heads": None},
    TINY | {"model_type": "qwen3", "use_sliding_window": True, "num_hidden_layers": 29},
    QWEN | {"use_sliding_window": False, "max_window_layers": 0, "use_mrope": False},
    QWEN | {"max_window_layers": 0, "rope_scaling": {"type": "yarn", "factor": 4.0}},
    QWEN | {"max_window_layers": 3, "layer_types": [SLIDING, FULL, SLIDING, FULL, FULL]},
    {"model_type": "llama", "num_hidden_layers": 1},
    TINY,
    TINY | {"head_dim": 16, "tie_word_embeddings": False, "pad_token_id": -1, "rms_norm_eps": 1e-5},
    TINY | {"num_key_value_heads": None, "rope_theta": 5e5, "rope_scaling": None, "initializer_range": 0.1},
    TINY | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    TINY | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    TINY | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}},
    TINY | {"original_max_position_embeddings": 8, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    TINY | {"original_max_position_embeddings": 8, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
]


@pytest.mark.parametrize("settings", CONFIGS)
def test_architecture_equals_that_of_transformers(settings):
    ours, config = read_architecture(settings), AutoConfig.for_model(**copy.deepcopy(settings))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert ours.model_class == type(model).__name__
    windows = [
        getattr(layer.self_attn, "sliding_window", getattr(config, "sliding_window", None))
        for layer in model.model.layers
    ]
    assert [ours.window if layer in ours.windowed_layers else None for layer in range(ours.layers)] == windows
    assert {p.name: p.shape for p in ours.parameters()} == {name: p.shape for name, p in model.named_parameters()}
    assert (ours.heads, ours.kv_heads) == (config.num_attention_heads, config.num_key_value_heads)
    assert (ours.norm_eps, ours.init_std) == (config.rms_norm_eps, config.initializer_range)
    assert ours.pad_token_id == model.model.embed_tokens.padding_idx
    rope = config.rope_parameters
    assert (ours.rope.kind, ours.rope.theta) == (rope["rope_type"], rope["rope_theta"])
    assert (ours.rope.factor, ours.rope.amplitude) == (rope.get("factor", 1), model.model.rotary_emb.attention_scaling)
    assert ours.rope.original_positions == rope.get("original_max_position_embeddings", 0)
    assert read_architecture(json.loads(config.to_json_string())) == ours
    assert from_plain(Architecture, json.loads(json.dumps(dataclasses.asdict(ours)))) == ours


def test_stored_architecture_without_the_fields_that_have_defaults_is_llama():
    llama = read_architecture(TINY)
    required = [field.name for field in dataclasses.fields(llama) if field.default is dataclasses.MISSING]
    assert from_plain(Architecture, {name: dataclasses.asdict(llama)[name] for name in required}) == llama


@pytest.mark.parametrize(
    ("overrides", "windowed_layers"),
    [({"use_sliding_window": False}, ()), ({"max_window_layers": 4}, (4,)), ({"num_hidden_layers": 3}, (2,))],
)
def test_override_wins_over_the_layer_types_that_a_config_lists(overrides, windowed_layers):
    settings = QWEN | {"max_window_layers": 2, "layer_types": 2 * [FULL] + 3 * [SLIDING]}
    assert read_architecture(apply_overrides(settings, overrides)).windowed_layers == windowed_layers


def test_window_lowers_the_flops_only_of_rows_that_are_longer():
    full, windowed = (read_architecture(QWEN | {"max_window_layers": first}) for first in (5, 3))
    assert windowed.flops_per_token(6) == full.flops_per_token(6)
    assert full.flops_per_token(10) - windowed.flops_per_token(10) == 12 * 32 * 2 * (10 - 7)


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("settings", "overrides", "rope"),
    [
        ({"rope_parameters": LINEAR | {"rope_theta": 50.0}}, {"rope_theta": 70.0}, Rope("linear", 70, 2)),
        ({"rope_parameters": LINEAR | {"rope_theta": 50.0}}, {"rope_scaling": None}, Rope("default", 50)),
        ({"rope_parameters": LINEAR, "rope_theta": 50.0}, {"rope_scaling": None}, Rope("default", 50)),
        ({"rope_scaling": LINEAR}, {"rope_parameters": {"rope_theta": 70.0}}, Rope("linear", 70, 2)),
        ({"rope_parameters": {"rope_theta": 50.0}}, {"rope_parameters": LINEAR}, Rope("linear", 50, 2)),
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
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise 0.1"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"model_type": ["llama"]}, "model_type .*. Make it a name"),
        ({"attention_bias": "yes"}, "attention_bias must be true or false"),
        ({"is_causal": False}, "is_causal false"),
        ({"sliding_window": 7}, "sliding_window 7, which is not supported yet for Llama"),
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias true"),
        ({"model_type": "mistral", "layer_types": 5 * [FULL]}, "has layer_types"),
        ({"model_type": "mistral", "use_sliding_window": False}, "use_sliding_window false"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "qwen3", "mlp_bias": True}, "mlp_bias true"),
        (QWEN | {"attention_bias": False}, "attention_bias false"),
        (QWEN | {"use_mrope": True}, "use_mrope true"),
        (QWEN | {"dual_chunk_attention_config": {"chunk_size": 8}}, "has dual_chunk_attention_config"),
        (QWEN | {"max_window_layers": -1}, "max_window_layers is -1"),
        (QWEN | {"layer_types": [FULL]}, "one entry for each of 5 layers"),
        (QWEN | {"layer_types": 5 * ["linear_attention"]}, "layer_types has linear_attention"),
        (QWEN | {"layer_types": 5 * [SLIDING], "use_sliding_window": False}, "needs use_sliding_window true"),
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
