"""What a spec asks of the planner, and whether any layout can give it."""

import dataclasses
import importlib.util
from collections.abc import Sequence
from typing import TypeVar

from everstep.service.domain.job_state import ScriptHistory
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.planner.labels import labels_of
from everstep.service.planner.pins import check_pins, refused_setting
from everstep.service.recovery.policy import at_kept_size
from everstep.service.runs.objectives import choose_objective
from everstep.service.runs.teachers import within_teacher
from everstep.service.spec.fields import Auto, in_steps
from everstep.service.spec.schema import DeviceRange, JobSpec
from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.config import Precision
from everstep.workers.contract.errors import InputError

T = TypeVar("T")


def pinned(value: T | Auto) -> T | None:
    return None if value == "auto" else value


def checkpoint_every_steps(spec: JobSpec, steps: int | None) -> int | None:
    """None for auto. `steps` is the run's length, if that is known."""
    every = spec.checkpoint.every_steps
    if isinstance(every, str) and every != "auto" and steps is None:
        raise InputError(f"checkpoint.every_steps is {every} of a length that only the data can tell. Give a number.")
    return None if every == "auto" else max(1, in_steps(every, steps or 0))


def device_range(spec: JobSpec) -> DeviceRange:
    devices = spec.resources.devices
    if isinstance(devices, DeviceRange):
        return devices
    ranks = devices or 1
    return DeviceRange() if ranks == "auto" else DeviceRange(min=ranks, max=ranks)


def code_demand(spec: JobSpec) -> Demand:
    """Returns the demand of a job that brings its own code: devices, and nothing about a model."""
    resources, devices = spec.resources, device_range(spec)
    return Demand(
        architecture=None,
        seq_len=1,
        global_batch_size=1,
        precision=Precision.FP32,
        min_devices=devices.min,
        max_devices=devices.max,
        spares=resources.spares,
        gpu=resources.gpu,
        labels=labels_of(resources.labels),
        spot=resources.spot,
        is_deviceless=resources.devices == 0,
    )


def own_code_demand(spec: JobSpec, history: ScriptHistory) -> Demand:
    """A resize would change a script's global batch, so only a range makes it elastic."""
    keeps_size = bool(spec.command) and spec.resources.devices == "auto"
    return at_kept_size(dataclasses.replace(code_demand(spec), keeps_size=keeps_size), history)


def demand_of(
    spec: JobSpec, architecture: Architecture, precision: Precision, teacher: Architecture | None = None
) -> Demand:
    """An objective that is still `auto` counts as next_token, or as distill with a teacher."""
    parallel, objective = spec.parallel, choose_objective(spec)
    return dataclasses.replace(
        code_demand(spec),
        architecture=within_teacher(architecture, teacher) if teacher else architecture,
        teacher=teacher,
        objective=objective,
        seq_len=spec.data.seq_len * objective.sides,
        global_batch_size=spec.largest_batch_size,
        precision=precision,
        micro_batch_size=pinned(spec.train.micro_batch_size),
        tp=pinned(parallel.tp),
        pp=pinned(parallel.pp),
        cp=pinned(parallel.cp),
        ep=pinned(parallel.ep),
        zero=pinned(parallel.zero),
        schedule=pinned(parallel.schedule),
        recompute=pinned(parallel.recompute),
        offload=parallel.offload,
        shard_size=pinned(parallel.shard_size),
        compile=pinned(parallel.compile),
    )


def check_demand(demand: Demand, model_name: str, nodes: Sequence[Node]) -> None:
    """Refuses what no number of nodes like `nodes` could run. With no nodes, their size is not checked."""
    if not demand.architecture:
        return
    if refused := refused_setting(demand):
        raise InputError(
            f"{refused.field} is {refused.value}, but {model_name} cannot train so: {refused.reason}.\n"
            f"Use {refused.fix}, or leave it at auto."
        )
    check_pins(demand, model_name, max((node.device_count for node in nodes), default=None))
    if demand.precision is Precision.FP8 and not importlib.util.find_spec("torchao"):
        raise InputError(
            "train.precision is fp8, which needs torchao, and that is not installed.\n"
            "Run pip install 'everstep[fp8]', or use bf16."
        )
