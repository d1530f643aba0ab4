"""Each CPU kernel against its definition, in value and in gradient."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

from benchmarks.plain_attention import plain_attention, seen_pairs
from everstep.workers.kernels import attention
from everstep.workers.kernels.attention import Scoring
from everstep.workers.kernels.elementwise import fuse_elementwise
from everstep.workers.kernels.linear import Tape
from everstep.workers.parallel.context import Sequences, attend_sequences, chunks_of
from everstep.workers.parallel.vocabulary import LogitTransform

ALONE = SimpleNamespace(size=1, index=0)
LENGTH = 24
ROWS = st.lists(st.sets(st.integers(1, LENGTH - 1), max_size=4), min_size=1, max_size=3)
WINDOWS = st.none() | st.integers(1, LENGTH)


def positions_of(rows, length=LENGTH):
    return np.array([np.concatenate([np.arange(n) for n in np.diff([0, *sorted(row), length])]) for row in rows])


@given(ROWS, WINDOWS, st.sampled_from([None, 1.5]), st.booleans(), st.sampled_from([6, 8, 12]))
def test_attention_equals_its_definition(rows, window, soft_cap, has_sinks, value_size):
    torch.manual_seed(0)
    positions, scoring = positions_of(rows), Scoring(0.4, window, soft_cap)
    shapes = (positions.size, 4, 8), (positions.size, 2, 8), (positions.size, 2, value_size), (4,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes][: 3 + has_sinks]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_TILE_QUERIES", range(5, 6))
        found = attend_sequences(*[*inputs, None][:4], Sequences(positions, ALONE), scoring, Tape())
        gradients = torch.autograd.grad(found, inputs, gradient := torch.randn_like(found))
    expected = plain_attention(*[*inputs, None][:4], positions, scoring).float()
    torch.testing.assert_close((found, *gradients), (expected, *torch.autograd.grad(expected, inputs, gradient)))


@given(ROWS, WINDOWS, st.sampled_from([1, 2, 3, 4]))
def test_ring_meets_each_visible_pair_once_and_skips_what_is_wholly_masked(rows, window, ranks):
    positions = positions_of(rows)
    places = [
        np.array(
            [row * LENGTH + at for row in range(len(rows)) for chunk in chunks_of(LENGTH, ranks, rank) for at in chunk]
        )
        for rank in range(ranks)
    ]
    met = torch.zeros(positions.size, positions.size, dtype=torch.int64)
    for rank, turn in np.ndindex(ranks, ranks):
        for block in Sequences(positions, SimpleNamespace(size=ranks, index=rank)).blocks(turn, window):
            for queries, keys in block.sequences():
                pairs = torch.ones(len(queries), len(keys), dtype=torch.int64).tril(block.offset)
                pairs = pairs.triu(block.offset - (window or LENGTH) + 1)
                assert pairs.any(dim=0).all()
                assert pairs.any(dim=1).all()
                asking, asked = places[rank][block.queries][queries], places[(rank - turn) % ranks][block.keys][keys]
                met[np.ix_(asking, asked)] += pairs
    assert torch.equal(met, seen_pairs(positions, window).long())


@pytest.mark.parametrize("scoring", [Scoring(1), Scoring(1, window=100), Scoring(1, soft_cap=5)], ids=str)
def test_no_tensor_grows_with_the_square_of_the_row(scoring):
    def largest(length):
        sizes = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
                return result

        inputs, sequences = (
            torch.randn(3, length, 1, 8, requires_grad=True),
            Sequences(positions_of([{9}], length), ALONE),
        )
        with Watch():
            attend_sequences(*inputs, None, sequences, scoring, Tape()).sum().backward()
        return max(sizes)

    assert largest(4096) <= 2.1 * largest(2048)


class ClampedMlp(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


class CentredRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(dim=-1, keepdim=True))


CONFIG = LlamaConfig(hidden_size=16, intermediate_size=24, num_attention_heads=2)


@pytest.mark.parametrize(
    ("module", "is_fused"),
    [
        (LlamaMLP(CONFIG), True),
        (LlamaRMSNorm(16), True),
        (Gemma2RMSNorm(16), True),
        (ClampedMlp(CONFIG), False),
        (CentredRMSNorm(16), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_what_computes_the_same_is_fused(module, is_fused):
    torch.manual_seed(0)
    for weight in module.parameters():
        torch.nn.init.normal_(weight)
    fuse_elementwise(fused := copy.deepcopy(module))
    assert (type(fused) is not type(module)) == is_fused
    inputs, results = torch.randn(3, 5, 16, requires_grad=True), []
    for one in (fused, module):
        results.append([one(inputs), *torch.autograd.grad(one(inputs).square().mean(), [inputs, *one.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_scale_and_cap_of_the_logits_are_measured_and_anything_else_is_refused():
    questions = LogitTransform.questions(50)
    found = LogitTransform.of_answers((questions / 4 / 30).tanh() * 30, 50)
    assert (found.scale, found.soft_cap) == pytest.approx((0.25, 30))
    for logits in (questions[..., :48], questions.clamp(max=30), questions + 1):
        with pytest.raises(ValueError, match="more to its logits"):
            LogitTransform.of_answers(logits, 50)


def test_rotation_is_fused_in_a_copy_of_the_forward_pass():
    torch.manual_seed(0)
    config = LlamaConfig(hidden_size=16, num_attention_heads=2, attn_implementation="eager")
    plain, inputs, tables = (
        LlamaAttention(config, 0),
        torch.randn(2, 5, 16, requires_grad=True),
        torch.randn(2, 2, 5, 8),
    )
    fuse_elementwise(fused := copy.deepcopy(plain))
    results, names = [], []
    for one in (fused, plain):
        with torch.profiler.profile() as profile:
            outputs = one(inputs, tuple(tables), None)[0]
        results.append((outputs, torch.autograd.grad(outputs.square().sum(), inputs)))
        names.append({event.name for event in profile.events()})
    torch.testing.assert_close(*results)
    assert "aten::neg" in names[1] - names[0]
