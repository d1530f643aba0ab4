"""Adds low-rank adapters to the linear layers and the experts of any model."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from everstep.workers.contract.architecture import Lora, adapter_names
from everstep.workers.kernels.linear import Linear

Dropout = Callable[[Tensor], tuple[Tensor, float]]


def add_adapters(
    model: nn.Module, lora: Lora, weights: Mapping[str, nn.Parameter], dropouts: Mapping[str, Dropout]
) -> None:
    """To each weight whose adapter is among `weights`. The experts must be grouped already."""
    scale = lora.alpha / lora.rank

    def add_update(drop: Dropout | None, linear: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        kept, gain = drop(inputs[0]) if drop else (inputs[0], 1)
        adapted: Tensor = output + linear.lora_B(linear.lora_A(kept.to(linear.lora_A.weight.dtype)) * (scale * gain))
        return adapted

    for name in (name for name in weights if adapter_names(name)[0] in weights):
        path, _, attribute = name.rpartition(".")
        module: Any = model.get_submodule(path)
        down, up = (weights[own] for own in adapter_names(name))
        if attribute != "weight":
            module.forward.adapters[attribute] = down, up, scale
            continue
        with torch.device("meta"):
            module.lora_A, module.lora_B = Linear(1, 1, bias=False), Linear(1, 1, bias=False)
        module.lora_A.weight, module.lora_B.weight = down, up
        module.register_forward_hook(functools.partial(add_update, dropouts.get(adapter_names(name)[0])))
