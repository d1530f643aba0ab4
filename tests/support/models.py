"""Small pretrained models and chats for them."""

import json
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.specs import TINY, merged, start_run, tiny_spec

EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 7, "tie_word_embeddings": False},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "attention_bias": True},
    "mixtral": {
        "model_type": "mixtral",
        "num_local_experts": 4,
        "intermediate_size": 68,
        "tie_word_embeddings": False,
        **EXPERTS,
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "moe_intermediate_size": 20,
        "intermediate_size": 68,
        "mlp_only_layers": [1],
        **EXPERTS,
    },
}
SMALL = TINY | {
    "num_hidden_layers": 4,
    "intermediate_size": 68,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
SMALL |= {"initializer_range": 0.1}  # so that attention is far from uniform
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 20, "router_aux_loss_coef": 0.0}
SHARED = {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
ALTERNATING = {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
DELTA_NET = {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "full_attention_interval": 2}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 331, "num_kv_shared_layers": 2}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8, "head_dim": 8}
MAMBA |= {"layers_block_type": ["mamba", "attention", "moe", "mlp"], "moe_shared_expert_intermediate_size": 24}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0], "factor": 4.0}
MODERN = {
    name: SMALL | {"model_type": name} | settings
    for name, settings in {
        "llama": {},
        "qwen3": {"head_dim": 16},
        "qwen3_moe": ROUTED | {"num_experts": 4},
        "qwen3_5_text": DELTA_NET,
        "qwen3_5_moe_text": DELTA_NET | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 12},
        "gemma2": ALTERNATING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
        "gemma3_text": ALTERNATING,
        "gemma4_text": ALTERNATING | PER_LAYER | {"global_head_dim": 16, "final_logit_softcapping": 3.0},
        "deepseek_v3": ROUTED | SHARED | LATENT | {"num_key_value_heads": 4},
        "glm4_moe": ROUTED | SHARED | {"head_dim": 8},
        "gpt_oss": ALTERNATING | ROUTED | {"num_local_experts": 4},
        "olmo3": ALTERNATING,
        "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12},
        "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
        "nemotron_h": MAMBA | ROUTED | {"n_routed_experts": 4, "tie_word_embeddings": False},
    }.items()
}
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def save_model(folder, settings):
    """Its biases are not 0 nor its norms 1, so one that is split or added wrongly shows in the first loss."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith("bias")):
                tensor += 0.02 * torch.randn_like(tensor)
    model.save_pretrained(folder / "pretrained")
    return {"from": str(folder / "pretrained"), "init": "pretrained"}


def short_chats(folder, seed=0):
    """The `data` of a spec whose rows each hold a few chats."""
    draw = random.Random(seed)

    def turn(role):
        return {"role": role, "content": "".join(draw.choices("abc ", k=draw.randint(1, 6))) + "."}

    lines = (json.dumps({"messages": [turn("user"), turn("assistant")]}) for _ in range(400))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chats.jsonl").write_text("\n".join(lines))
    return {"train": str(folder / "chats.jsonl"), "chat_template": TEMPLATE, "seq_len": 37}


def pretrained_run(folder, family, **changes):
    """`family` is a name, or a whole config."""
    settings = TINY | FAMILIES[family] if isinstance(family, str) else family
    return start_run(
        tiny_spec(folder, **merged({"model": save_model(folder, settings), "train": {"steps": 10}}, changes))
    )
