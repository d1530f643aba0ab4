"""What a job needs from a layout."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from everstep.service.planner.labels import Labels
from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.config import Objective, Precision


class StateBytes(NamedTuple):
    """For each trained parameter."""

    weights: float
    gradients: float
    optimizer: float


@dataclass(frozen=True)
class Demand:
    """None leaves a choice to the planner."""

    architecture: Architecture | None  # None for a job that brings its own code
    seq_len: int
    global_batch_size: int
    precision: Precision
    min_devices: int = 1
    max_devices: int | None = None
    tp: int | None = None
    pp: int | None = None
    micro_batch_size: int | None = None
    memory_share: float = 1.0  # of a device's memory; lowered when the estimate has proved too hopeful
    spares: int = 0  # nodes
    gpu: str | None = None
    labels: Labels = ()
    spot: str = "allow"  # or "only", or "never"
    cp: int | None = None
    ep: int | None = None
    zero: int | None = None
    schedule: str | None = None
    recompute: str | None = None
    offload: str = "none"
    shard_size: int | None = None
    compile: bool | None = None
    keeps_size: bool = False  # that of its first start
    is_deviceless: bool = False  # its one process runs on a node's CPUs, and it holds nothing
    objective: Objective = Objective.NEXT_TOKEN  # under DPO, `seq_len` is that of both sides of a pair
    teacher: Architecture | None = None

    @property
    def layers(self) -> int:
        """Each stage needs one of the model's, and one of any teacher's."""
        return min(shape.layers for shape in (self.shape, self.teacher) if shape)

    @property
    def shape(self) -> Architecture:
        assert self.architecture, "a job that brings its own code has no known model"
        return self.architecture

    @property
    def copies_multiple(self) -> int:
        """DP x CP is a multiple of this."""
        return math.lcm(self.cp or 1, self.ep or 1, self.shard_size or 1)

    @property
    def replica_devices(self) -> int:
        """The job's devices are a multiple of this."""
        return (self.tp or 1) * (self.pp or 1) * self.copies_multiple

    @property
    def multiple_fields(self) -> str:
        """The fields that `replica_devices` follows from."""
        sizes = {"cp": self.cp, "ep": self.ep, "shard_size": self.shard_size}
        of_copies = [f"parallel.{name}" for name, size in sizes.items() if (size or 1) > 1]
        return " with ".join(filter(None, ["parallel.tp x parallel.pp", " and ".join(of_copies)]))

    @property
    def is_fixed(self) -> bool:
        return self.min_devices == self.max_devices
