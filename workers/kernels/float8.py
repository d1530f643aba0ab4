"""Matmuls in fp8, through torchao."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

ALIGNMENT = 16  # of each dimension of such a matmul


def float8_matmul(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """Each token has a scale of its own and the weights' gradients stay in bf16, so micro-batches do not matter.

    A device without fp8 units rounds in the same way, and multiplies in higher precision.
    """
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    has_units = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), emulate=not has_units)
    layer = Float8Linear(ALIGNMENT, ALIGNMENT, bias=False, config=config, device="meta")

    def multiply(inputs: Tensor, weight: Tensor) -> Tensor:
        outputs: Tensor = torch.func.functional_call(layer, {"weight": weight}, (inputs,))
        return outputs

    return multiply
