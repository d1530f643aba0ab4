"""What a plan is asked for, beside the job: a cluster, a budget of tokens and a price."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from everstep.service.domain.bad_values import in_words
from everstep.service.planner.calibration import Measured, as_measured, measured_by_doctor
from everstep.service.planner.demand import StateBytes
from everstep.service.planner.hardware import Node, gpu_node
from everstep.service.planner.machines import (
    BYTES_A_GIGABIT,
    Machine,
    listed_gpu,
    parse_cluster,
    usual_machine,
)
from everstep.service.planner.timing import LINK_SHARE
from everstep.service.spec.fields import TokenCount
from everstep.workers.agent.gpus import Gpu
from everstep.workers.contract.errors import InputError

HOST_GB_PER_GPU = 256


def _as_typed(value: object) -> object:
    """Reads $3 and 1,000. A comma that may be a decimal one is refused."""
    return re.sub(r"^\s*\$|(?<=\d),(?=\d{3}(?!\d))", "", value) if isinstance(value, str) else value


Rate = Annotated[float, Field(ge=1e-3, le=1e9), BeforeValidator(_as_typed)]


class PlanOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    cluster: str | None = None
    """The cluster to plan for, such as 16x8:h100-80gb. Defaults to the live one."""
    tokens: TokenCount | None = None
    """The budget, such as 15T or 3e11. By default that of train.steps."""
    noise_scale: Annotated[float, Field(gt=0, le=1e18)] | None = None
    """A step's `noise_scale`, in tokens. With it, the plan says where more replicas stop paying."""
    price: Annotated[float, Field(ge=0, le=1e6), BeforeValidator(_as_typed)] | None = None
    """Dollars for one device and hour."""
    network_gbps: Rate | None = None
    """The network bandwidth of each node, in Gbit/s."""
    link_gbps: Rate | None = None
    """The bandwidth from one device to the others of its node, in Gbit/s."""
    tflops: Rate | None = None
    """What one device reaches on large matrices, as `everstep doctor` measures it."""
    bytes_per_parameter: Annotated[str, Field(pattern=r"^\d\d?(\.\d+)?([,+]\d\d?(\.\d+)?){2}$")] | None = None
    """A parameter's bytes of weights, gradients and optimizer state, such as 2,2,12. Defaults to the engine's own."""
    host_gb_per_gpu: Annotated[float, Field(ge=1e-3, le=1e6)] | None = None
    """The host memory for each device, which holds the snapshots. Defaults to the live nodes', or else to 256."""
    top: Annotated[int, Field(ge=1, le=100)] = 10
    """How many layouts to list."""

    @property
    def state_bytes(self) -> StateBytes | None:
        return StateBytes(*map(float, re.split("[,+]", self.bytes_per_parameter))) if self.bytes_per_parameter else None

    @property
    def measured(self) -> Measured:
        return Measured(matmul_flops=self.tflops and self.tflops * 1e12)


def options_of_doctor(file: Path) -> dict[str, float]:
    """What a saved `everstep doctor --json` says."""
    try:
        measured, gbps = measured_by_doctor(json.loads(file.read_bytes())["checks"]), LINK_SHARE * BYTES_A_GIGABIT
        figures = [("tflops", measured.matmul_flops, 1e12), ("link_gbps", measured.link_rate, gbps)]
        figures.append(("network_gbps", measured.network_rate, gbps))
        options = {name: value / unit for name, value, unit in figures if value}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"--doctor {file} is not a readable report. Save one with `everstep doctor --json`.") from None
    if not options:
        raise InputError(f"--doctor {file} has no measurement. Run `everstep doctor --json` while devices are idle.")
    return options


def read_options(values: dict[str, Any]) -> PlanOptions:
    try:
        return PlanOptions.model_validate({name: value for name, value in values.items() if value is not None})
    except ValidationError as failure:
        error = failure.errors()[0]
        name = str(error["loc"][0])
        fields = PlanOptions.model_fields
        about = fields[name].description if name in fields else f"Use {', '.join(fields)}."
        raise InputError(f"{in_words(name, error)}\n{about}") from None


@dataclass(frozen=True)
class Cluster:
    machine: Machine
    devices: int
    room_bytes: int  # what `auto` lets a trainer use
    has_bf16: bool
    node: Node  # one of those with the least host memory
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        node_devices = self.machine.node_devices
        return f"{self.devices // node_devices}x{node_devices}:{self.machine.device.name}"


def named_cluster(options: PlanOptions) -> Cluster:
    nodes, node_devices, gpu = parse_cluster(options.cluster or "")
    machine = _with_links(usual_machine(gpu, node_devices), options)
    gpus = [Gpu(f"GPU-{slot}", gpu.memory_bytes, gpu.has_bf16) for slot in range(node_devices)]
    node = _with_host_memory(gpu_node("", "", gpus, int(HOST_GB_PER_GPU * 1e9 * node_devices)), options)
    return Cluster(machine, nodes * node_devices, node.trainer_memory_bytes, gpu.has_bf16, node)


def live_cluster(options: PlanOptions, nodes: Sequence[Node]) -> Cluster:
    """Nodes that lack some of their devices are left out, so that TP is open to the others."""
    machine = _with_links(as_measured(nodes), options)
    whole = [node for node in nodes if len(node.devices) >= machine.node_devices]
    devices, all_devices = len(whole) * machine.node_devices, sum(len(node.devices) for node in nodes)
    unlisted = sorted({node.gpu_name or "A GPU" for node in whole if node.gpu_memory_bytes and not listed_gpu(node)})
    notes = [f"{name} is not in the planner's table, so its times are another GPU's." for name in unlisted]
    if devices < all_devices:
        notes.append(f"The nodes differ in size, so this plan is for {devices:,} of the {all_devices:,} devices.")
    if not machine.has_gpus:
        notes.append("Times on CPUs are rough, so there `auto` leaves the plainest layout only for a clear gain.")
    room_bytes = min(node.trainer_memory_bytes for node in whole)
    least = _with_host_memory(min(whole, key=lambda node: node.host_memory_bytes), options)
    return Cluster(machine, devices, room_bytes, all(node.has_bf16 for node in whole), least, tuple(notes))


def _with_host_memory(node: Node, options: PlanOptions) -> Node:
    given = options.host_gb_per_gpu
    return replace(node, host_memory_bytes=int(given * 1e9 * node.device_count)) if given else node


def _with_links(machine: Machine, options: PlanOptions) -> Machine:
    if options.network_gbps:
        machine = replace(machine, network_rate=options.network_gbps * BYTES_A_GIGABIT)
    if options.link_gbps:
        machine = replace(machine, device=replace(machine.device, link_rate=options.link_gbps * BYTES_A_GIGABIT))
    return machine
