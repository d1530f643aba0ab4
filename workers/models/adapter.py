"""LoRA's weights as PEFT stores them. No torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from everstep.workers.contract.architecture import Architecture, Lora, Role, adapter_names
from everstep.workers.contract.config import ModelConfig
from everstep.workers.models.weight_files import open_adapter_file
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Values
from everstep.workers.state.tensor_files import TensorEntry

_PREFIX = "base_model.model."


@dataclass(frozen=True)
class AdapterTensor:
    entry: TensorEntry
    parameter: Piece  # whose values it has
    arrange: Callable[[Values], Values] | None  # if it has them in another order


def adapter_tensors(shape: Architecture) -> list[AdapterTensor]:
    """PEFT unties an embedding that is trained, so that one is stored twice."""
    trained = [(found.name, found) for found in shape.parameters() if found.is_trained]
    trained += [(shape.head, found) for name, found in trained if shape.tied and name == shape.embedding]
    tensors = []
    for name, found in trained:
        stored = found.in_module(found.shape)
        if is_joined := found.is_expert and found.is_adapter:
            experts, rows, columns = stored
            stored = (experts * rows, columns) if found.module.endswith("lora_A") else (rows, columns * experts)
        entry = TensorEntry.of_floats(peft_name(name, is_joined), "F32", stored)
        is_by_column = found.is_expert and found.module.endswith("lora_B")
        whole = Piece.whole(found.name, found.shape)
        tensors.append(AdapterTensor(entry, whole, _experts_last if is_by_column else None))
    return tensors


def peft_name(parameter: str, is_of_experts: bool = False) -> str:
    if is_of_experts:  # PEFT wraps the module once for each weight, with the first innermost, and joins the experts
        module, weight, factor, _ = parameter.rsplit(".", 3)
        parameter = f"{module}.{'base_layer.' * (weight != 'down_proj')}{factor}.weight"
    return _PREFIX + parameter


def read_adapter(model: ModelConfig, wanted: Sequence[Piece]) -> Iterator[tuple[Piece, Values]]:
    """Those of the pieces that the adapter with which the run begins has."""
    tensors = adapter_tensors(model.architecture) if model.adapter else []
    pieces = {piece.name: piece for piece in wanted}
    if not (model.adapter and any(one.parameter.name in pieces for one in tensors)):
        return
    file = open_adapter_file(model.adapter.place, model.adapter.sha256)
    for tensor in (one for one in tensors if one.entry.name in file.tensors):
        whole, stored = tensor.parameter, Piece.whole(tensor.entry.name, tensor.entry.shape)
        if (piece := pieces.pop(whole.name, None)) and stored.shape == whole.shape:
            yield piece, file.read(replace(piece, name=stored.name))
        elif piece:
            values = file.read(stored).reshape(-1, whole.shape[0]).T if tensor.arrange else file.read(stored)
            yield piece, values.reshape(whole.shape)[piece.within(whole)]


def _experts_last(values: Values) -> Values:
    return values.reshape(len(values), -1).T


def adapter_settings(model: ModelConfig, lora: Lora) -> dict[str, Any]:
    shape = model.architecture
    trained = {found.name: found for found in shape.parameters() if found.is_trained}
    adapted = [found for found in shape.weights if adapter_names(found.name)[0] in trained]
    in_full = [found.module for found in trained.values() if not found.is_adapter]
    in_full += [shape.head.rpartition(".")[0]] * (shape.tied and shape.embedding in trained)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.source.location,
        "revision": model.source.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": float(lora.dropout),
        "fan_in_fan_out": any(found.role is Role.TRANSPOSED_LINEAR and not found.is_expert for found in adapted),
        # In full, as PEFT would take a short name to mean some modules that have no adapter here.
        "target_modules": [found.module for found in adapted if not found.is_expert],
        "target_parameters": [found.name for found in adapted if found.is_expert] or None,
        "modules_to_save": list(dict.fromkeys(in_full)) or None,
        "inference_mode": True,
    }
