"""The linear layers' products, with a backward pass that can keep less, and can put its weights' gradients off."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from everstep.workers.models.layers import recipe_of
from everstep.workers.parallel.torch_private import onednn_linear

_ONEDNN_FROM_OPERATIONS = 1 << 24  # below this, setting it up costs more than it gains


def prefers_onednn(cpu: Mapping[str, Any]) -> bool:
    """The default, MKL, is slower only where it leaves AMD's AVX-512 unused. Timing the two would let runs differ."""
    return "AMD" in str(cpu.get("cpu_name")) and bool(cpu.get("avx512_f"))


USES_ONEDNN = torch.backends.mkldnn.is_available() and prefers_onednn(torch.cpu.get_capabilities())


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left` times the transpose of `right`."""
    is_large = left.numel() * len(right) >= _ONEDNN_FROM_OPERATIONS
    if USES_ONEDNN and is_large and left.is_cpu and left.dtype == torch.float32:
        return onednn_linear(left, right)
    return functional.linear(left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right.T)
    else:
        total += product(left, right)


class Products:
    def __init__(self, remakes_inputs: bool) -> None:
        self.remakes_inputs = remakes_inputs
        self.put_off: list[Callable[[], None]] | None = None  # where a backward pass leaves work for later

    def multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        recipe = recipe_of(inputs) if self.remakes_inputs else None
        outputs: Tensor = _Product.apply(inputs, weight, recipe, self)  # type: ignore[no-untyped-call]
        return outputs


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, recipe: Callable[[], Tensor] | None, products: Products
    ) -> Tensor:
        ctx.weight, ctx.recipe, ctx.products = weight, recipe if weight.requires_grad else None, products
        ctx.save_for_backward(inputs if weight.requires_grad and not recipe else None)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        weight, recipe, ctx.recipe = ctx.weight, ctx.recipe, None
        inputs_gradient = product(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if not weight.requires_grad:
            return inputs_gradient, None, None, None
        inputs = (recipe() if recipe else ctx.saved_tensors[0]).detach()

        def weight_gradient() -> Tensor:
            return product(gradient.flatten(0, -2).T, inputs.flatten(0, -2).T)

        if ctx.products.put_off is None:
            return inputs_gradient, weight_gradient(), None, None
        ctx.products.put_off.append(lambda: setattr(weight, "grad", weight_gradient()))
        return inputs_gradient, None, None, None
