"""Fits the training recipe to a model, and says where it cannot do what it asks."""

import math
from collections.abc import Sequence
from dataclasses import replace

from everstep.service.spec.changes import stages
from everstep.service.spec.schema import JobSpec, TrainSpec
from everstep.workers.contract.architecture import Architecture, Parameter, Role, can_adapt
from everstep.workers.contract.config import Decay, ModelConfig, RatePhase, Schedule
from everstep.workers.contract.errors import InputError

# For the families that have no TP plan, which would mark these as split by their inputs.
_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "fc_out", "w2")


def with_scaled_init(model: ModelConfig) -> Architecture:
    shape = model.architecture
    if model.pretrained:
        raise InputError("model.scaled_init is set, but the weights are pretrained. Set model.init to random too.")
    scaled = {found.name for found in shape.weights if _is_output_projection(found, shape)}
    if not scaled:
        raise InputError(f"model.scaled_init: no output projection is known in {shape.model_class}. Remove it.")
    initial = 0.0, shape.init_std / math.sqrt(2 * shape.layers)
    weights = (replace(found, initial=initial) if found.name in scaled else found for found in shape.weights)
    return replace(shape, weights=tuple(weights))


def _is_output_projection(found: Parameter, shape: Architecture) -> bool:
    """Whether it writes to the residual stream."""
    if found.layer is None or not can_adapt(found) or shape.is_router(found):
        return False
    inputs_dim, outputs_dim = (-2, -1) if found.role is Role.TRANSPOSED_LINEAR else (-1, -2)
    is_split_by_inputs = found.tp_dim == len(found.shape) + inputs_dim and not found.tp_joins
    is_named_so = found.name.removesuffix(".weight").rpartition(".")[2] in _OUTPUT_PROJECTIONS
    return found.shape[outputs_dim] == shape.hidden_size and (is_split_by_inputs or is_named_so)


def with_optimizer(shape: Architecture, train: TrainSpec) -> Architecture:
    if train.optimizer != "muon":
        return shape
    weights = (replace(found, uses_muon=_is_matrix_of_a_block(found, shape)) for found in shape.weights)
    shape = replace(shape, weights=tuple(weights))
    if not any(found.is_trained and found.uses_muon for found in shape.parameters()):
        raise InputError("train.optimizer is muon, which is for the blocks' matrices, but none is trained. Use adamw.")
    return shape


def _is_matrix_of_a_block(found: Parameter, shape: Architecture) -> bool:
    """Or a matrix for each expert. A convolution's filters are none."""
    dims = len(found.in_module(found.shape))
    is_stacked = found.is_expert or bool(shape.experts and dims == 3 and "expert" in found.name)
    is_matrix = dims == 2 + is_stacked and not found.name.endswith("bias") and found.role is not Role.SELECTION_BIAS
    return is_matrix and found.layer is not None


def check_recipe(spec: JobSpec, shape: Architecture) -> None:
    """Refuses each setting that would have no effect."""
    trains, trained = [stage.train for stage in stages(spec)], [one for one in shape.parameters() if one.is_trained]
    for name in spec.train.no_weight_decay:
        if not any(shape.lies_in(found, [name]) for found in trained):
            known = dict.fromkeys(found.module.rpartition(".")[2] for found in trained)
            raise InputError(
                f"train.no_weight_decay has {name}, which is no trained module of this model. "
                f"Use the ends of modules' paths, such as {', '.join(known)}."
            )
    if any(train.router_z_loss for train in trains) and not (shape.experts and shape.support.watches_routers):
        lack = "transformers gives no logits for its routers" if shape.experts else "it has no experts"
        raise InputError(f"train.router_z_loss is set, but this model cannot have one: {lack}. Remove it.")
    is_shaped = any(train.wsd_decay is not Decay.LINEAR for train in trains)
    if is_shaped and not any(train.schedule is Schedule.WSD for train in trains):
        raise InputError("train.wsd_decay is set, but train.schedule is not wsd. Set that, or remove this.")


def notices_on_warmup(last: RatePhase, is_estimate: bool = False) -> list[str]:
    if last.warmup_end <= last.steps:
        return []
    return [
        f"The warm-up of {last.warmup_steps:,} steps ends at step {last.warmup_end:,}, but the run ends at "
        f"{'about ' * is_estimate}step {last.steps:,}. So its learning rate reaches only {last.rate(last.steps):.3g}, "
        f"and never {last.lr:.3g}. Lower train.warmup_steps, or train for longer."
    ]


def notices_on_new_warmups(stored: Sequence[RatePhase], rates: Sequence[RatePhase]) -> list[str]:
    """In format 3, a change of `warmup_steps` gave the first warm-up another length, and started none."""
    planned = {(one.first_step, one.warmup_steps) for one in stored if not one.warmup_start.step}
    return [
        f"The entry of changes for step {one.first_step:,} now starts another warm-up, of {one.warmup_steps:,} steps "
        f"from a learning rate of {one.warmup_start.lr:.3g}. When it was added it started none, so the rates from that "
        "step on differ from those that were planned. To avoid the warm-up, remove train.warmup_steps from the entry."
        for one in rates
        if (one.first_step, one.warmup_steps) in planned and 0 < one.warmup_start.step == one.first_step - 1
    ]
