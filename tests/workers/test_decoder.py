import copy
import dataclasses

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

from everstep.workers.contract.architecture import Rope
from everstep.workers.models.decoder import Decoder
from tests.support.specs import TINY, architecture

TOKENS = torch.randint(331, (2, 48), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(48).expand(2, -1)
ORIGINAL = {"original_max_position_embeddings": 64}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    "tuned yarn": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "beta_slow": 2, "attention_factor": 1.3},
}


def large_weights(shape):
    """So large that attention is sharp, and a wrong angle shows in the logits."""
    generator = torch.Generator().manual_seed(1)
    return {
        parameter.name: 0.3 * torch.randn(parameter.shape, generator=generator) + (len(parameter.shape) == 1)
        for parameter in shape.parameters()
    }


def decoder(shape, layers=None):
    model, weights = Decoder(shape, layers).requires_grad_(False), large_weights(shape)
    names = [parameter.name for parameter in shape.parameters(layers)]
    assert len(names) == len(list(model.parameters()))
    for name in names:
        model.get_parameter(model.path_of(name)).copy_(weights[name])
    return model


def reference_logits(changes):
    model = LlamaForCausalLM(LlamaConfig(**copy.deepcopy(TINY | changes))).requires_grad_(False)
    weights = large_weights(architecture(**changes))
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name])
    return model(TOKENS).logits


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": False},
        {"num_key_value_heads": 1},
        {"num_key_value_heads": 4},
        {"head_dim": 12},
        {"rope_theta": 500.0, "rms_norm_eps": 0.01, "pad_token_id": 3},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
    ids=str,
)
def test_logits_equal_transformers(changes):
    assert_close(decoder(architecture(**changes))(TOKENS, POSITIONS), reference_logits(changes))


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("kind", SCALINGS)
def test_scaled_rope_equals_transformers(kind, spelling):
    theta, changes = {"rope_theta": 500.0}, {"head_dim": 16, "max_position_embeddings": 256, "num_hidden_layers": 2}
    changes |= {spelling: SCALINGS[kind], **theta} if spelling == "rope_scaling" else {spelling: SCALINGS[kind] | theta}
    shape, expected = architecture(**changes), reference_logits(changes)
    assert_close(decoder(shape)(TOKENS, POSITIONS), expected)
    for wrong in (Rope("default", 500.0), dataclasses.replace(shape.rope, factor=3.5)):
        assert (decoder(dataclasses.replace(shape, rope=wrong))(TOKENS, POSITIONS) - expected).abs().max() > 0.02


def test_row_with_restarts_equals_its_sequences_one_by_one():
    model, lengths = decoder(architecture()), [[20, 1, 27], [5, 43]]
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    for tokens, logits, row in zip(TOKENS, model(TOKENS, positions, has_restarts=True), lengths, strict=True):
        alone = [model(sequence[None], torch.arange(len(sequence))[None])[0] for sequence in tokens.split(row)]
        assert_close(logits, torch.cat(alone))


@pytest.mark.parametrize("tied", [True, False])
def test_stages_in_turn_equal_the_whole_model(tied):
    shape, passed = architecture(tie_word_embeddings=tied), TOKENS
    for layers in (range(2), range(2, 4), range(4, 5)):
        passed = decoder(shape, layers)(passed, POSITIONS)
    assert torch.equal(passed, decoder(shape)(TOKENS, POSITIONS))


@pytest.mark.parametrize("has_restarts", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_trains_with_only_the_fused_kernel_allowed(dtype, has_restarts):
    model = decoder(architecture(num_hidden_layers=1)).to(dtype).requires_grad_()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        logits = model(TOKENS, POSITIONS % 30, has_restarts)
        nodes, names = [logits.grad_fn], set()
        while nodes:
            names.add((node := nodes.pop()).name())
            nodes += [earlier for earlier, _ in node.next_functions if earlier]
        logits.sum().backward()
    assert any("FlashAttention" in name for name in names)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
