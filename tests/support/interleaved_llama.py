"""A Llama with torchtitan's names, whose RoPE turns neighbouring features as complex numbers."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, MLP, HEADS, KV_HEADS, HEAD, LAYERS = 331, 32, 67, 4, 2, 8, 2
SETTINGS = {"num_hidden_layers": LAYERS, "tie_word_embeddings": False, "rms_norm_eps": 1e-5}


def linears(**sizes):
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


def turned(features):
    angles = torch.outer(torch.arange(features.shape[1]), 10_000 ** -(torch.arange(0, HEAD, 2) / HEAD))
    pairs = torch.view_as_complex(features.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.exp(1j * angles)[:, None]).flatten(-2)


class Block(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.attention_norm, self.ffn_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.feed_forward = linears(w1=(WIDTH, MLP), w2=(MLP, WIDTH), w3=(WIDTH, MLP))
        self.attention = linears(wo=(WIDTH, WIDTH))
        if is_fused:
            self.attention["qkv_linear"] = linears(wqkv=(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD))
        else:
            self.attention.update(linears(wq=(WIDTH, WIDTH), wk=(WIDTH, KV_HEADS * HEAD), wv=(WIDTH, KV_HEADS * HEAD)))

    def forward(self, hidden):
        normed, attention, mlp = self.attention_norm(hidden), self.attention, self.feed_forward
        if "qkv_linear" in attention:
            groups = attention.qkv_linear.wqkv(normed).unflatten(-1, (KV_HEADS, -1, HEAD))
            query, key, value = (part.flatten(2, 3) for part in groups.split([HEADS // KV_HEADS, 1, 1], dim=3))
        else:
            query, key, value = (attention[name](normed).unflatten(-1, (-1, HEAD)) for name in ("wq", "wk", "wv"))
        sides = (side.transpose(1, 2) for side in (turned(query), turned(key), value))
        mixed = functional.scaled_dot_product_attention(*sides, is_causal=True, enable_gqa=True)
        hidden = hidden + attention.wo(mixed.transpose(1, 2).flatten(2))
        normed = self.ffn_norm(hidden)
        return hidden + mlp.w2(functional.silu(mlp.w1(normed)) * mlp.w3(normed))


class Llama(nn.Module):
    def __init__(self, is_fused=False):
        """A fused one has the names of later versions."""
        super().__init__()
        self.tok_embeddings, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, 1e-5)
        self.layers = nn.ModuleList(Block(is_fused) for _ in range(LAYERS))
        self.head = "lm_head" if is_fused else "output"
        self.add_module(self.head, nn.Linear(WIDTH, VOCABULARY, bias=False))
        self.register_buffer("freqs_cis", torch.ones(4, dtype=torch.complex64), persistent=is_fused)

    def forward(self, ids):
        hidden = self.tok_embeddings(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.get_submodule(self.head)(self.norm(hidden))
