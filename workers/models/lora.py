"""Adds low-rank adapters to the linear layers and the experts of any model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from everstep.workers.contract.architecture import Lora, adapter_names
from everstep.workers.kernels.linear import Linear


def add_adapters(model: nn.Module, lora: Lora, weights: Mapping[str, nn.Parameter]) -> None:
    """To each weight whose adapter is among `weights`. The experts must be grouped already."""
    scale = lora.alpha / lora.rank

    def add_update(linear: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        adapted: Tensor = output + linear.lora_B(linear.lora_A(inputs[0].to(linear.lora_A.weight.dtype)) * scale)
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
        module.register_forward_hook(add_update)
