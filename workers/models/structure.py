"""The parts of a model that transformers has built: its blocks, its experts, and each parameter's role and split."""

import collections
import fnmatch
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from everstep.workers.contract.architecture import Parameter, Role, Support
from everstep.workers.kernels.torch_private import TorchDispatchMode, fp32_names, initialise_module
from everstep.workers.models.build import stored_tensors

_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn")
_HEAD_COUNT = re.compile(r".*(attention|key_value|kv|query|n)_heads?")
# The dimension of a weight that each style of a TP plan splits, and whether the module joins the parts again.
_STYLES = {
    "colwise": (0, False),
    "rowwise": (1, False),
    "colwise_gather_output": (0, True),
    "rowwise_split_input": (1, True),
}


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def unused_names(model: Any) -> list[str]:
    """What text gives no gradient: other modalities' towers and projections, and attention to an encoder."""
    paths = {module: path for path, module in model.named_modules()}
    reached = ("",)
    if text_config(model) is not model.config:
        parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
        reached = tuple(f"{paths[part]}." if paths[part] else "" for part in parts)  # type: ignore[assignment]
    return [name for name in stored_tensors(model) if not name.startswith(reached) or _CROSS_ATTENTION.search(name)]


def block_paths(model: Any) -> list[str]:
    """The members of its largest list of modules, or of the largest that has one for each layer."""
    unused = set(unused_names(model))
    used = {id(tensor) for name, tensor in stored_tensors(model).items() if name not in unused}
    lists = {path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    layers = getattr(text_config(model), "num_hidden_layers", None)
    sizes = {path: sum(one.numel() for one in lists[path].parameters() if id(one) in used) for path in lists}
    path = max(lists, key=lambda path: (len(lists[path]) == layers and sizes[path] > 0, sizes[path]))
    return [f"{path}.{number}" for number in range(len(lists[path]))]


def are_fused_experts(module: nn.Module) -> bool:
    """Whether it has the form that transformers' ExpertsInterface takes."""
    return "is_concatenated" in vars(module)


def head_divisor(settings: Mapping[str, Any]) -> int:
    """Of all its counts of attention heads. 0 if it has none."""
    counts = [
        count
        for key, value in settings.items()
        for count in (value if isinstance(value, list) else [value])
        if _HEAD_COUNT.fullmatch(str(key)) and "index" not in key and type(count) is int
    ]
    return math.gcd(*counts, *(head_divisor(value) for value in settings.values() if isinstance(value, dict)))


def parameters_of(model: Any, blocks: Sequence[str], support: Support, is_random: bool) -> list[Parameter]:
    """With random weights, nothing is there to be copied to the export, so every parameter counts as used."""
    left_out, fp32 = set(() if is_random else unused_names(model)), fp32_names(model)
    initial = _distributions(model) if is_random else {}
    homes, found = collections.defaultdict[int, set[int | None]](set), dict[str, Parameter]()
    numbers = {path: number for number, path in enumerate(blocks)}
    depth = blocks[0].count(".") + 1
    for name, tensor in model.state_dict(keep_vars=True).items():
        homes[id(tensor)].add(numbers.get(".".join(name.split(".")[:depth])))
    for name, tensor in stored_tensors(model).items():
        if name not in left_out:
            found[name] = Parameter(
                name,
                tuple(tensor.shape) or (1,),
                layer=homes[id(tensor)].pop() if len(homes[id(tensor)]) == 1 else None,  # or several blocks share it
                is_trained=tensor.requires_grad,
                keeps_fp32=any(re.search(part, name) for part in fp32),
                initial=initial.get(id(tensor.untyped_storage()), ()),
            )
    config = text_config(model)
    plan = {key.split(".", 2)[-1]: style for key, style in (config.base_model_tp_plan or {}).items()}
    splits_heads = head_divisor(config.to_dict()) != 1
    for path in blocks:
        block = model.get_submodule(path)
        for inner, parameter, changes in _roles(block, support, is_random):
            if (own := found.get(f"{path}.{inner}.{parameter}")) and own.layer is not None:
                found[own.name] = changes(own)
        for inner, (dim, joins) in _splits(block, plan, support, splits_heads).items():
            for attribute in ("weight", "bias")[: 2 - dim]:
                if (own := found.get(f"{path}.{inner}.{attribute}")) and own.layer is not None:
                    found[own.name] = replace(own, tp_dim=dim, tp_joins=joins)
    return list(found.values())


Change = Callable[[Parameter], Parameter]


def _roles(block: nn.Module, support: Support, is_random: bool) -> Iterator[tuple[str, str, Change]]:
    """A module's path within the block, the name of one of its parameters, and what that becomes."""
    modules = dict(block.named_modules())
    counts = {len(module.down_proj) for module in modules.values() if are_fused_experts(module)}
    for path, module in modules.items():
        if type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "Linear":
            role = Role.TRANSPOSED_LINEAR if isinstance(module, Conv1D) else Role.LINEAR
            if path not in support.bypassed:
                yield path, "weight", lambda own, role=role: replace(own, role=role)  # type: ignore[misc]
        elif are_fused_experts(module) and support.groups_experts:
            for name, _ in module.named_parameters(recurse=False):
                yield path, name, lambda own, module=module: _of_experts(own, module)  # type: ignore[misc]
        for name, tensor in [*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)]:
            if "bias" in name and not tensor.requires_grad and tensor.numel() in counts:
                is_moved = is_random and support.groups_experts
                yield (
                    path,
                    name,
                    lambda own, is_moved=is_moved: replace(  # type: ignore[misc]
                        own, role=Role.SELECTION_BIAS, is_trained=is_moved, keeps_fp32=True
                    ),
                )


def _of_experts(parameter: Parameter, module: Any) -> Parameter:
    name, shape = parameter.name.rpartition(".")[2], parameter.shape
    is_bias, is_down = name.endswith("_bias"), name.startswith("down_proj")
    role = Role.OTHER if is_bias else Role.TRANSPOSED_LINEAR if module.is_transposed else Role.LINEAR
    parameter = replace(parameter, is_expert=True, role=role)
    if is_bias and is_down:
        return parameter
    dim = 1 if is_bias or is_down == module.is_transposed else 2
    if is_down or not (module.has_gate and module.is_concatenated):
        return replace(parameter, tp_dim=dim)
    return replace(
        parameter, shape=(*shape[:dim], 2, shape[dim] // 2, *shape[dim + 1 :]), halves_dim=dim, tp_dim=dim + 1
    )


def _splits(
    block: nn.Module, plan: Mapping[str, str], support: Support, splits_heads: bool
) -> dict[str, tuple[int, bool]]:
    """By transformers' plan, in each of the block's modules that can follow it."""
    regions = collections.defaultdict[str, dict[str, tuple[int, bool]]](dict)
    for path, module in block.named_modules():
        style = next((style for pattern, style in plan.items() if fnmatch.fnmatch(path, pattern)), None)
        if style in _STYLES and isinstance(module, nn.Linear) and "." in path and path not in support.bypassed:
            regions[path.rpartition(".")[0]][path] = _STYLES[style]
    splits: dict[str, tuple[int, bool]] = {}
    for region, own in regions.items():
        kind = type(block.get_submodule(region.partition(".")[0])).__name__
        are_all_joined = all(split == (0, True) for split in own.values())
        if are_all_joined or not (kind in support.recurrent or (kind in support.mixers and not splits_heads)):
            splits |= own
    return splits


def _distributions(model: Any) -> dict[int, tuple[float, ...]]:
    """By the ids of the parameters' storages."""
    tables = {id(module.weight.untyped_storage()) for module in model.modules() if isinstance(module, nn.Embedding)}
    found: dict[int, tuple[float, ...]] = {}

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            target, name = args[0] if args else None, func.overloadpacket.__name__
            if not (isinstance(target, Tensor) and target.is_meta and name.endswith("_")):
                return func(*args, **(kwargs or {}))
            key, numbers = id(target.untyped_storage()), [*args[1:]]
            is_whole = target.nbytes == target.untyped_storage().nbytes()
            plain = {"normal_": (*numbers, *(0.0, 1.0)[len(numbers) :]), "zero_": (0.0, 0.0), "fill_": (*numbers, 0.0)}
            if is_whole or key not in tables:  # an embedding's row for padding is drawn as the others are
                given = plain.get(name, ()) if is_whole else ()
                found[key] = tuple(map(float, given)) if all(isinstance(one, int | float) for one in given) else ()
            return target

    with torch.no_grad(), Watcher():  # type: ignore[no-untyped-call]
        model.apply(lambda module: initialise_module(model, module))
    return found
