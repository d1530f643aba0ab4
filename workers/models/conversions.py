"""Learns where transformers puts each stored tensor, by watching its loader work on the meta device.

The answer is boxes, so a rank reads only its share, and an export writes the same form back with no torch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model, revert_weight_conversion
from transformers.modeling_utils import LoadStateDictConfig, load_state_dict

from everstep.workers.contract.config import ModelSource, StoredPart
from everstep.workers.models.build import build_from, stored_tensors
from everstep.workers.models.pretrained import narrowed, parameter_box, whole_part, widened
from everstep.workers.state.pieces import Piece

_COPIES = (Tensor.to, Tensor.clone, Tensor.contiguous, torch.clone)


def trace_loading(
    settings: Mapping[str, Any], code_source: ModelSource | None, shapes: Mapping[str, Sequence[int]] | None
) -> dict[str, Any]:
    """Gives the `parts` of each parameter that is loaded, and the `misfits`, which are stored in another shape.

    A parameter whose conversion is more than cutting, joining and transposing has None for its parts. Without
    `shapes`, the tensors are those that transformers would save.
    """
    model, tracer = build_from(settings, code_source), _Tracer()
    if shapes is None:
        own = {name: torch.empty(tensor.shape, device="meta") for name, tensor in stored_tensors(model).items()}
        shapes = {name: tensor.shape for name, tensor in revert_weight_conversion(model, own).items()}
    stored = {name: torch.empty(tuple(shape), device="meta") for name, shape in shapes.items()}
    for name, tensor in stored.items():
        tracer.note(tensor, [whole_part(name, tuple(tensor.shape))])
    mapping: Any = get_model_conversion_mapping(model)
    config = LoadStateDictConfig(weight_mapping=mapping, device_map={"": "meta"}, dtype=torch.float32)
    with tracer:
        report, _ = convert_and_load_state_dict_in_model(model, stored, config)
    misfits = {name: [list(found), list(needed)] for name, found, needed in report.mismatched_keys}
    parts: dict[str, object] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in report.missing_keys and name not in misfits:
            found = tracer.parts_of(tensor)
            parts[name] = found and [vars(_of_parameter(name, part)) for part in found]
    return {"parts": parts, "misfits": misfits}


def unpickle_weights(pickled: str, destination: str) -> None:
    tensors = load_state_dict(pickled, map_location="cpu", weights_only=True)
    apart = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    safetensors.torch.save_file(apart, destination)


def _of_parameter(name: str, part: StoredPart) -> StoredPart:
    """A parameter of no dimension is trained as one of one value."""
    return replace(part, parameter=name) if part.shape else replace(widened(part, 0), parameter=name)


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[tuple[object, ...], tuple[object, list[StoredPart]]] = {}

    def note(self, tensor: Tensor, parts: list[StoredPart] | None) -> None:
        if parts is not None:
            self._known[_key(tensor)] = tensor.untyped_storage(), parts  # which keeps its id from being used again

    def parts_of(self, tensor: Tensor) -> list[StoredPart] | None:
        return self._known.get(_key(tensor), (None, None))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        results = result if isinstance(result, tuple | list) else [result]
        if not (args and results and isinstance(results[0], Tensor)):
            return result
        if func in (torch.cat, torch.stack):
            dim = (args[1] if args[1:] else (kwargs or {}).get("dim", 0)) % result.ndim
            self.note(result, self._joined(args[0], dim, stacks=func is torch.stack))
        elif isinstance(source := args[0], Tensor) and (parts := self.parts_of(source)):
            for tensor in results:
                if tensor is source and func.__name__.endswith("_") and not func.__name__.startswith("__get"):
                    del self._known[_key(source)]  # changed in place
                elif tensor.untyped_storage() is source.untyped_storage():
                    self.note(tensor, _viewed(parts, source, tensor))
                elif func in _COPIES:
                    self.note(tensor, parts)
        return result

    def _joined(self, tensors: Sequence[Tensor], dim: int, stacks: bool) -> list[StoredPart] | None:
        joined, before = [], 0
        for tensor in tensors:
            if (parts := self.parts_of(tensor)) is None:
                return None
            for part in (widened(part, dim) for part in parts) if stacks else parts:
                offset = tuple(start + before * (at == dim) for at, start in enumerate(part.offset))
                joined.append(replace(part, offset=offset))
            before += 1 if stacks else tensor.shape[dim]
        return joined


def _key(tensor: Tensor) -> tuple[object, ...]:
    return id(tensor.untyped_storage()), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _viewed(parts: list[StoredPart], source: Tensor, view: Tensor) -> list[StoredPart] | None:
    """None unless the view is a box of its source, with its dimensions in any order."""
    if _key(view) == _key(source):
        return parts
    by_stride = {stride: dim for dim, stride in enumerate(source.stride()) if source.shape[dim] > 1}
    dims = [
        by_stride.get(stride) if length > 1 else None for length, stride in zip(view.shape, view.stride(), strict=True)
    ]
    offset, left = [0] * source.ndim, int(view.storage_offset() - source.storage_offset())
    for stride in sorted(by_stride, reverse=True):
        offset[by_stride[stride]], left = divmod(left, stride)
    lengths = dict(zip(dims, view.shape, strict=True))
    box = Piece("", (), tuple(offset), tuple(lengths.get(dim, 1) for dim in range(source.ndim)))
    if left or box.size != view.numel() or box.overlap(Piece.whole("", tuple(source.shape))) != box:
        return None
    cut = (narrowed(part, shared) for part in parts if (shared := parameter_box(part).overlap(box)))
    return [
        replace(
            part,
            offset=tuple(0 if dim is None else part.offset[dim] - offset[dim] for dim in dims),
            shape=tuple(1 if dim is None else part.shape[dim] for dim in dims),
            tensor_dims=tuple(None if dim is None else part.tensor_dims[dim] for dim in dims),
        )
        for part in cut
    ]
