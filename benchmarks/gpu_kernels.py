"""Each GPU kernel beside its CPU twin, in value and in gradient. They are parts of `make gpu-check`."""

import copy
import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaDecoderLayer, LlamaRotaryEmbedding

from everstep.workers.kernels.attention import Scoring, attend, attend_backward
from everstep.workers.kernels.elementwise import fuse_elementwise
from everstep.workers.kernels.experts import Groups, grouped_linear
from everstep.workers.kernels.linear import Matmuls, Tape, add_matmul
from everstep.workers.kernels.nf4 import dequantise, quantise
from everstep.workers.parallel.context import Sequences, attend_sequences
from everstep.workers.parallel.vocabulary import Head, LogitTransform, VocabParallel
from everstep.workers.trainer.optim.muon import orthogonalised

TOLERANCE = 2**-6  # of bf16 against fp32, relative to the whole result
ROWS = ((700, 3, 321), (1024,), (130, 894))
POSITIONS = np.array([np.concatenate([np.arange(length) for length in row]) for row in ROWS])


def worst_error(compute, shapes, device: str) -> float:
    """`compute` gives tensors, from inputs of those shapes."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]
    twins = [
        [one.to(path, dtype, copy=True).requires_grad_() for one in inputs]
        for path, dtype in ((device, torch.bfloat16), ("cpu", torch.float32))
    ]
    pairs = zip(*(compute(*own) for own in twins), strict=True)
    errors = [((found.cpu() - wanted).norm() / wanted.norm()).item() for found, wanted in pairs]
    assert all(error <= TOLERANCE for error in errors), errors
    return max(errors)


def with_gradients(result: Tensor, gradient: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return result, *torch.autograd.grad(result, inputs, gradient)


def storage_path(device: str) -> str:
    return "cpu" if device.startswith("cpu") else "cuda"


def packed_attention(_folder: Path, device: str) -> dict:
    sequences, errors = Sequences(POSITIONS, SimpleNamespace(size=1, index=0)), []
    cases = [
        (64, 64, None, None),
        (64, 64, 100, None),
        (96, 60, None, None),
        (64, 64, 100, 2.0),
        (320, 320, None, None),
    ]
    for width, value_width, window, soft_cap in cases:

        def compute(gradient, *sides, scoring=Scoring(width**-0.5, window, soft_cap)):  # noqa: B008
            return with_gradients(attend_sequences(*sides, sequences, scoring, Tape()), gradient, *sides)

        sides = (4, value_width), (4, width), (2, width), (2, value_width)
        errors.append(worst_error(compute, [*((POSITIONS.size, *side) for side in sides), (4,)], storage_path(device)))
    return {"error": max(errors)}


def ring_blocks(_folder: Path, device: str) -> dict:
    """Of queries and earlier keys, with more of either, under windows that cut them in every way."""
    errors = []
    for window, rank, turn in itertools.product((None, 40, 300, 600), range(2), range(2)):
        for block in Sequences(POSITIONS, SimpleNamespace(size=2, index=rank)).blocks(turn, window):

            def compute(gradient, *sides, block=block, scoring=Scoring(0.125, window)):  # noqa: B008
                with torch.no_grad():
                    results = attend(*sides, block, scoring)
                    return *results, *attend_backward(gradient, *sides, *results, block, scoring)

            queries, keys = (span.stop - span.start for span in (block.queries, block.keys))
            errors.append(worst_error(compute, [(queries, 4, 64)] * 2 + [(keys, 2, 64)] * 2, storage_path(device)))
    return {"blocks": len(errors), "error": max(errors)}


def grouped_matmul(_folder: Path, device: str) -> dict:
    counts, errors = torch.tensor([0, 37, 1, 0, 250, 0]), []
    for is_transposed in (False, True):

        def compute(gradient, inputs, weight, is_transposed=is_transposed):
            outputs = grouped_linear(inputs, weight, Groups(counts.to(inputs.device)), is_transposed, Matmuls())
            return with_gradients(outputs, gradient, inputs, weight)

        shapes = (288, 72), (288, 128), (6, 128, 72) if is_transposed else (6, 72, 128)
        errors.append(worst_error(compute, shapes, storage_path(device)))
    return {"error": max(errors)}


def summing_matmul(_folder: Path, device: str) -> dict:
    """Into a view of a larger fp32 sum, twice."""

    def compute(left, right):
        total = torch.ones(200 * 72 + 8, device=left.device)[4:-4].view(200, 72)
        for _ in range(2):
            add_matmul(total, left.detach().T, right.detach().T)
        return (total,)

    return {"error": worst_error(compute, [(333, 200), (333, 72)], storage_path(device))}


def elementwise(_folder: Path, device: str) -> dict:
    """The fused norm, rotation and SwiGLU of a Llama block, beside transformers' own in fp32."""
    config = LlamaConfig(hidden_size=256, intermediate_size=512, num_attention_heads=4, attn_implementation="eager")
    plain, tables = LlamaDecoderLayer(config, 0).bfloat16(), LlamaRotaryEmbedding(config)

    def compute(gradient, hidden):
        block = copy.deepcopy(plain).to(hidden.device, hidden.dtype)
        if hidden.dtype == torch.bfloat16:
            fuse_elementwise(block)
        angles = tables.to(hidden.device)(hidden, torch.arange(96, device=hidden.device)[None])
        return with_gradients(block(hidden, position_embeddings=angles), gradient, hidden, *block.parameters())

    return {"error": worst_error(compute, [(2, 96, 256)] * 2, storage_path(device))}


def chunked_loss(_folder: Path, device: str) -> dict:
    def compute(hidden, weight):
        hidden, weight = hidden.detach(), weight.detach() / 16
        targets = torch.arange(len(hidden), device=hidden.device) * 3
        head = Head(weight, torch.zeros_like(weight, dtype=torch.float32), None, LogitTransform(0.5, 4.0))
        alone = SimpleNamespace(size=1, index=0, all_reduce=lambda tensor: tensor)
        return *VocabParallel(len(weight), alone).cross_entropy(hidden, targets, head, 1.0), head.weight_gradient

    return {"error": worst_error(compute, [(300, 128), (1000, 128)], storage_path(device))}


def nf4(_folder: Path, device: str) -> dict:
    """The blocks and their values are the same bits."""
    weight, results = torch.randn(5000, 64, generator=torch.Generator().manual_seed(0)), []
    for path in (storage_path(device), "cpu"):
        blocks, values = quantise(weight.to(path)), torch.empty(weight.numel(), dtype=torch.bfloat16, device=path)
        dequantise(blocks, values)
        results.append((blocks.cpu(), values.cpu()))
    assert all(map(torch.equal, *results))
    return {}


def muon(_folder: Path, device: str) -> dict:
    """Each step of the iteration magnifies the rounding of the one before."""
    stack = torch.randn(3, 320, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    found, wanted = (orthogonalised(stack.to(path)).float().cpu() for path in (storage_path(device), "cpu"))
    error = ((found - wanted).norm() / wanted.norm()).item()
    assert error <= 2 * TOLERANCE, error
    return {"error": error}


PARTS = {
    "attention": packed_attention,
    "ring": ring_blocks,
    "grouped": grouped_matmul,
    "summing-matmul": summing_matmul,
    "elementwise": elementwise,
    "loss": chunked_loss,
    "nf4": nf4,
    "muon": muon,
}
