"""A job as the estimates see it."""

import functools
from dataclasses import dataclass

from everstep.service.planner.demand import Demand, StateBytes
from everstep.service.planner.sizes import Holding, Sizes, distinct_holdings, sizes_of
from everstep.workers.contract.architecture import Architecture, Technique
from everstep.workers.contract.config import Objective, Precision
from everstep.workers.contract.layout import Layout

FP32_BYTES = 4


@dataclass(frozen=True)
class Workload:
    shape: Architecture
    seq_len: int
    global_batch_size: int
    precision: Precision
    on_gpus: bool
    # As Megatron would run it: every family with a chunked loss, TP's collectives beside the matmuls, and no
    # gathered tokens kept.
    is_tuned: bool = False
    state_bytes: StateBytes | None = None  # in place of the engine's
    is_compiled: bool = False
    objective: Objective = Objective.NEXT_TOKEN
    teacher: Architecture | None = None

    @functools.cached_property
    def of_teacher(self) -> "Workload | None":
        precision = Precision.BF16 if self.precision is Precision.FP8 else self.precision
        sizes = self.seq_len, self.global_batch_size
        return Workload(self.teacher, *sizes, precision, self.on_gpus) if self.teacher else None

    def allows(self, technique: Technique) -> bool:
        return self.is_tuned or self.shape.allows(technique)

    def sizes(self, tp: int) -> Sizes:
        return _sizes(self, tp)

    def holdings(self, layout: Layout) -> tuple[Holding, ...]:
        return _holdings(self, layout.tp, layout.pp, layout.schedule)

    @functools.cached_property
    def has_gate(self) -> bool:
        """Whether its MLP has three matrices."""
        return any("gate" in found.name for found in self.shape.weights)

    @property
    def value_bytes(self) -> int:
        return FP32_BYTES if self.precision is Precision.FP32 else 2

    @property
    def has_whole_logits(self) -> bool:
        return not (self.shape.support.chunks_loss or self.is_tuned)

    @property
    def puts_gradients_off(self) -> bool:
        """As `zero_bubble` and `dualpipe` need."""
        return self.is_tuned or not (self.is_compiled or self.precision is Precision.FP8)

    @property
    def goes_row_by_row(self) -> bool:
        """Dropout is seeded for each row, so that the layout does not change the run."""
        return self.shape.has_dropout and not self.is_tuned


def workload_of(demand: Demand, on_gpus: bool) -> Workload:
    sizes = demand.seq_len, demand.global_batch_size
    compiles = on_gpus and demand.precision is Precision.FP8 if demand.compile is None else demand.compile
    return Workload(
        demand.shape,
        *sizes,
        demand.precision,
        on_gpus,
        is_compiled=compiles,
        objective=demand.objective,
        teacher=demand.teacher,
    )


@functools.lru_cache(4096)
def _sizes(work: Workload, tp: int) -> Sizes:
    return sizes_of(work.shape, tp)


@functools.lru_cache(4096)
def _holdings(work: Workload, tp: int, pp: int, schedule: str) -> tuple[Holding, ...]:
    return distinct_holdings(work.shape, tp, pp, schedule)
