"""Every private name of PyTorch and transformers that Everstep uses."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return outputs


def run_backward(outputs: Tensor, gradient: Tensor) -> None:
    """As Tensor.backward, which takes most of a second to import SymPy for a check of the two shapes."""
    torch.autograd.graph._engine_run_backward(
        (outputs,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def set_recompile_limit(limit: int) -> None:
    """PyTorch 2.11 has no public name for it."""
    importlib.import_module("torch._dynamo.config").recompile_limit = limit  # type: ignore[attr-defined]


def count_collectives() -> int:
    """That this process has begun in groups of all ranks."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    everyone = max((group.size() for group in groups), default=0)
    return sum(group._get_sequence_number_for_group() for group in groups if group.size() == everyone)  # type: ignore[attr-defined]


def initialise_module(model: Any, module: nn.Module) -> None:
    """By the rules of a transformers model."""
    model._init_weights(module)
