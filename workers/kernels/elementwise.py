"""Replaces a model's norms, MLPs and rotations with fused forms, where those compute the same."""

import copy
import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILONS = ("variance_epsilon", "eps")
_ROTATION = "apply_rotary_pos_emb"


def fuse_elementwise(block: nn.Module) -> None:
    for module in block.modules():
        kind: type = type(module)
        if _is_swiglu(module):
            module.__class__ = _with_forward(kind, _swiglu)
        elif forward := _with_fused_rotation(kind) or ("RMS" in kind.__name__ and _norm_of(module)):
            module.__class__ = _with_forward(kind, forward)


@functools.cache
def _with_forward(kind: type, forward: Any) -> type:
    return type(kind.__name__, (kind,), {"forward": forward, "unfused": kind.forward})  # type: ignore[attr-defined]


def _is_swiglu(module: nn.Module) -> bool:
    """By its code, since a clamp or a gain in it may not show on small values."""
    if type(getattr(module, "act_fn", None)).__name__ not in ("SiLU", "SiLUActivation"):
        return False
    from transformers.models.llama.modeling_llama import LlamaMLP

    own, usual = type(module).forward.__code__, LlamaMLP.forward.__code__
    return (own.co_code, own.co_names) == (usual.co_code, usual.co_names)


@functools.cache
def _with_fused_rotation(kind: Any) -> Any:
    """A copy of its forward pass, which finds another function under that name. transformers itself stays as it is."""
    forward = inspect.unwrap(kind.forward)
    if not (inspect.isfunction(forward) and _ROTATION in forward.__code__.co_names):
        return None
    own, tables = forward.__globals__.get(_ROTATION), torch.arange(96.0).sin().view(2, 2, 3, 8)
    sides = *torch.arange(384.0).cos().view(2, 2, 4, 3, 8), *tables
    try:
        torch.testing.assert_close(own(*sides), _rotate_both(None, *sides))  # type: ignore[misc]
    except Exception:  # it takes other arguments, or does something else
        return None
    names = forward.__globals__ | {_ROTATION: functools.partial(_rotate_both, own)}
    del names["__name__"]  # or the compiler would look the others up in the module
    fused = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    fused.__kwdefaults__ = forward.__kwdefaults__
    return fused


def _rotate_both(unfused: Any, *arguments: Any, **named: Any) -> Any:
    if named or len(arguments) != 4 or torch.compiler.is_compiling():
        return unfused(*arguments, **named)
    queries, keys, cos, sin = arguments
    if cos.requires_grad or (cos.dtype, cos.ndim, cos.shape[-1]) != (queries.dtype, 3, queries.shape[-1]):
        return unfused(*arguments)
    return tuple(_Rotation.apply(side, cos[:, None], sin[:, None]) for side in (queries, keys))  # type: ignore[no-untyped-call]


class _Rotation(torch.autograd.Function):
    """Channel i pairs with channel i + half. Nothing is copied to swap the two."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.cos, ctx.sines = cos, sin.chunk(2, -1)
        return _turned(heads, cos, ctx.sines, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _turned(gradient, ctx.cos, ctx.sines[::-1], -1), None, None


def _turned(heads: Tensor, cos: Tensor, sines: tuple[Tensor, ...], sign: int) -> Tensor:
    turned = heads * cos
    for half, other, sin, value in zip(
        turned.chunk(2, -1), heads.chunk(2, -1)[::-1], sines, (-sign, sign), strict=True
    ):
        half.addcmul_(other, sin, value=value)
    return turned


def _swiglu(mlp: Any, x: Tensor) -> Any:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return mlp.down_proj(functional.silu(gate) * up if torch.compiler.is_compiling() else _Gated.apply(gate, up))  # type: ignore[no-untyped-call]


class _Gated(torch.autograd.Function):
    """SwiGLU that keeps only its inputs."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), functional.silu(gate).mul_(gradient)


@torch.no_grad()
def _norm_of(module: Any) -> Any:
    """The fused form that gives its results on values around the root of its epsilon, and on large ones."""
    weights, epsilon = dict(module.named_parameters()), _epsilon(module)
    is_plain = len(inspect.signature(module.forward).parameters) == 1 and not [*module.buffers()]
    if not (is_plain and epsilon and [*weights] == ["weight"] and module.weight.ndim == 1):
        return None
    twin, values = copy.copy(module), torch.arange(1.0, len(module.weight) + 1).sin()
    vars(twin)["weight"] = values.flip(0)
    inputs = (values * torch.linspace(1, 2, len(values)) + 0.3) * torch.tensor([[[epsilon**0.5], [1e4]]])
    expected = twin.forward(inputs)
    return next((form for form in (_norm, _norm_about_one) if form(twin, inputs).allclose(expected, atol=1e-5)), None)


def _epsilon(module: Any) -> Any:
    return getattr(module, _EPSILONS[0], None) or getattr(module, _EPSILONS[1], None)


def _norm(module: Any, inputs: Tensor) -> Any:
    weight = module.weight
    if inputs.dtype != weight.dtype:
        return module.unfused(inputs)
    return functional.rms_norm(inputs, weight.shape, weight, _epsilon(module))


def _norm_about_one(module: Any, inputs: Tensor) -> Any:
    weight = module.weight
    if inputs.dtype != weight.dtype:
        return module.unfused(inputs)
    normed = functional.rms_norm(inputs, weight.shape, None, _epsilon(module))
    return torch.addcmul(normed, normed, weight)  # 1 + weight would round the weight's small values away
