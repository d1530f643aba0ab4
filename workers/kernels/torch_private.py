"""Every private name of PyTorch and transformers that Everstep uses."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return outputs


def flash_attention(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """What `varlen_attn` calls. That has no way to a backward pass from a merged log-sum-exp."""
    mixed, log_sums, *_ = torch.ops.aten._flash_attention_forward(*arguments, False, **options)
    return mixed, log_sums


def flash_attention_backward(gradient: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    of_dropout = gradient.new_empty(2, dtype=torch.uint64), gradient.new_empty(0)
    return tuple(torch.ops.aten._flash_attention_backward(gradient.contiguous(), *arguments, *of_dropout, **options))


def cpu_attention(*sides: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    mixed, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*sides, **options)
    return mixed, log_sums


def cpu_attention_backward(*sides: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return tuple(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*sides, dropout_p=0.0, **options))


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def run_backward(outputs: GradientEdge, gradient: Tensor) -> None:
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


def use_attention(model: nn.Module, name: str) -> None:
    """A module asks its config for the name in each pass."""
    for config in (vars(module)["config"] for module in model.modules() if "config" in vars(module)):
        config._attn_implementation_internal = name


def gated(experts: Any, gate_and_up: Tensor) -> Tensor:
    outputs: Tensor = experts._apply_gate(gate_and_up)
    return outputs


def router_recorders(model: nn.Module) -> list[Any]:
    """Which modules give the routers' logits, and where in their outputs."""
    tables = (getattr(module, "_can_record_outputs", None) or {} for module in model.modules())
    found: Any = next((table["router_logits"] for table in tables if "router_logits" in table), [])
    return found if isinstance(found, list) else [found]


def fp32_names(model: Any) -> list[str]:
    """Parts of the names of the weights that transformers never casts."""
    return list(model._keep_in_fp32_modules_strict or ())


F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """As torch.compiler.disable, which takes seconds to import the compiler."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*arguments, **named)

    return cast(F, call)
