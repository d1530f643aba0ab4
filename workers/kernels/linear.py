"""The one replacement for nn.Linear. Its backward pass can defer the weight's gradient."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from everstep.workers.kernels.torch_private import onednn_linear, version_of


class Tape:
    def __init__(self, is_used: bool = False) -> None:
        self.is_used, self.is_replaying = is_used, False
        self._kept: collections.deque[list[tuple[Tensor, int]]] = collections.deque()

    def keep(self, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        if not self.is_used:
            return compute()
        if not self.is_replaying:
            results = compute()
            self._kept.append([(result.detach(), version_of(result)) for result in results])
            return results
        kept = self._kept.popleft()
        if any(version_of(result) != version for result, version in kept):
            raise RuntimeError("it changes the result of a matrix product in place")
        return tuple(result for result, _ in kept)

    def keep_one(self, compute: Callable[[], Tensor]) -> Tensor:
        return self.keep(lambda: (compute(),))[0]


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


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right.T)
    else:
        total += product(left, right)


@dataclass
class Matmuls:
    """What a rank's matmuls share."""

    tape: Tape = field(default_factory=Tape)
    deferred: list[Callable[[], None]] | None = None  # where a backward pass leaves work for later

    def weight_gradient(self, weight: Tensor, compute: Callable[[], Tensor]) -> Tensor | None:
        if self.deferred is None:
            return compute()
        self.deferred.append(
            lambda: setattr(weight, "grad", compute() if weight.grad is None else weight.grad + compute())
        )
        return None


class Linear(nn.Linear):
    matmuls: Matmuls | None = None  # without them, autograd and the compiler make their own choices
    multiply: Callable[[Tensor, Tensor], Tensor] | None = None  # in place of both
    is_partial = False  # its output is a part of a sum over ranks, to which the bias is added

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.is_partial else self.bias
        if self.multiply:
            outputs = self.multiply(inputs, self.weight)
        elif self.matmuls:
            outputs = _Matmul.apply(inputs, self.weight, self.matmuls, self.is_partial)  # type: ignore[no-untyped-call]
        else:
            return functional.linear(inputs, self.weight, bias)
        return outputs if bias is None else outputs + bias


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, matmuls: Matmuls, is_partial: bool) -> Tensor:
        ctx.weight, ctx.matmuls, tape = weight, matmuls, matmuls.tape
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        if tape.is_used and not is_partial:
            return tape.keep_one(lambda: product(inputs, weight))
        if tape.is_used and tape.is_replaying:  # the tape has the sum
            return inputs.new_empty((*inputs.shape[:-1], len(weight)))
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        weight = ctx.weight
        inputs_gradient = product(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if not weight.requires_grad:
            return inputs_gradient, None, None, None
        left, right = (side.reshape(-1, side.shape[-1]).T for side in (gradient, ctx.saved_tensors[0].detach()))
        return inputs_gradient, ctx.matmuls.weight_gradient(weight, lambda: product(left, right)), None, None
