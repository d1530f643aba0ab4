"""Pinned values that cannot work, each refused with its reason and a fix."""

from typing import NamedTuple

from everstep.service.planner.choices import RECOMPUTATIONS, valid_tp_sizes
from everstep.service.planner.demand import Demand
from everstep.workers.contract.architecture import Architecture, Role, Technique
from everstep.workers.contract.config import Precision
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout


def check_pins(demand: Demand, model_name: str, node_devices: int | None) -> None:
    """`node_devices` are those of the largest node, if any is known."""
    if demand.teacher:
        _check_tp(demand, demand.teacher, "its teacher", node_devices)
    _check_tp(demand, demand.shape, model_name, node_devices)
    _check_stages(demand, model_name)
    _check_ep(demand, model_name)
    if demand.cp and demand.cp > max(1, demand.seq_len // 2):
        raise InputError(
            f"parallel.cp is {demand.cp}, but data.seq_len is {demand.seq_len}, and each CP rank needs two tokens of "
            f"a row.\nUse at most {max(1, demand.seq_len // 2)}, or leave it at auto."
        )
    if demand.shard_size and demand.zero == 0:
        raise InputError(
            f"parallel.shard_size is {demand.shard_size}, but parallel.zero is 0, which shards nothing.\n"
            "Use zero 1, 2 or 3, or leave shard_size at auto."
        )
    _check_devices(demand)


class Refused(NamedTuple):
    field: str
    value: object
    reason: str
    fix: str


def refused_setting(demand: Demand) -> Refused | None:
    """The first pinned field that asks for a technique which the model has failed the probe for."""
    sizes = {Technique.TP: demand.tp, Technique.PP: demand.pp, Technique.CP: demand.cp}
    sizes[Technique.EP] = demand.ep if demand.shape.experts else None  # which has a message of its own
    asked: list[tuple[Technique, str, object, str]] = [
        (technique, technique.lower(), size, "1") for technique, size in sizes.items() if (size or 1) > 1
    ]
    asked += [(Technique.ZERO3, "zero", 3, "2")] * (demand.zero == 3)
    asked += [(one, "recompute", name, "none") for name, one in RECOMPUTATIONS.items() if demand.recompute == name]
    for technique, name, value, fix in asked:
        if reason := demand.shape.support.refusal_of(technique):
            return Refused(f"parallel.{name}", value, reason, fix)
    if demand.precision is Precision.FP8 and not any(found.role is Role.LINEAR for found in demand.shape.weights):
        return Refused("train.precision", "fp8", "its blocks have no nn.Linear", "bf16")
    return None


def _check_tp(demand: Demand, shape: Architecture, model_name: str, largest: int | None) -> None:
    tp, sizes = demand.tp or 1, valid_tp_sizes(shape)
    if tp > 1 and tp not in sizes:
        heads = f"{shape.heads} attention heads" if shape.heads % tp else f"{shape.kv_heads} key-value heads"
        heads = heads if shape.heads % tp or shape.kv_heads % tp else f"weights that split into {sizes[-1]} parts"
        raise InputError(
            f"parallel.tp is {tp}, but {model_name} has {heads}, which {tp} does not divide.\n"
            f"Use {' or '.join(map(str, sizes))}, or leave it at auto."
        )
    if largest is not None and tp > largest:
        raise InputError(
            f"parallel.tp is {tp}, but a TP group must fit in one node, and the largest node has {largest} "
            f"device{'s' * (largest > 1)}.\nUse {' or '.join(str(size) for size in sizes if size <= largest)}, "
            "leave it at auto, or give nodes more devices (--devices-per-node)."
        )


def _check_stages(demand: Demand, model_name: str) -> None:
    layers, pp = demand.layers, demand.pp or 1
    model_name = model_name if layers == demand.shape.layers else "its teacher"
    each = Layout(pp=pp, schedule=demand.schedule or "1f1b").stages // pp
    if pp * each > layers:
        doubled = f" {demand.schedule} has two stages on each rank." if each > 1 else ""
        raise InputError(
            f"parallel.pp is {pp}, but {model_name} has only {layers} layers, and each stage needs one.{doubled}\n"
            f"Use at most {max(1, layers // each)}, or leave it at auto."
        )


def _check_ep(demand: Demand, model_name: str) -> None:
    experts, ep = demand.shape.experts, demand.ep or 1
    if ep > 1 and not experts:
        raise InputError(f"parallel.ep is {ep}, but {model_name} has no experts.\nUse 1, or leave it at auto.")
    if experts and experts.count % ep:
        sizes = " or ".join(str(size) for size in range(1, experts.count + 1) if experts.count % size == 0)
        raise InputError(
            f"parallel.ep is {ep}, but {model_name} has {experts.count} experts, which {ep} does not divide.\n"
            f"Use {sizes}, or leave it at auto."
        )


def _check_devices(demand: Demand) -> None:
    most, multiple = demand.max_devices, demand.replica_devices
    if most is None or most // multiple * multiple >= demand.min_devices:
        return
    asked = most if demand.is_fixed else f"{demand.min_devices} to {most}"
    facts = [f"parallel.tp x parallel.pp is {demand.tp or 1} x {demand.pp or 1}"]
    facts += [f"parallel.cp is {demand.cp}"] * ((demand.cp or 1) > 1)
    for name, size in {"ep": demand.ep, "shard_size": demand.shard_size}.items():
        facts += [f"parallel.{name} is {size} and must divide DP x CP"] * ((size or 1) > 1)
    raise InputError(
        f"resources.devices is {asked}, but {', and '.join(facts)}, which needs a multiple of {multiple}.\n"
        "Change the number of devices, or leave one of them at auto."
    )
