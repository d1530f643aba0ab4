"""Whether a running job gains by going to another plan."""

from everstep.service.planner.calibration import NOTHING_MEASURED, Measured, as_measured, calibrated
from everstep.service.planner.demand import Demand
from everstep.service.planner.memory import state_bytes
from everstep.service.planner.pace import pace_of
from everstep.service.planner.search import Plan
from everstep.service.planner.timing import step_time
from everstep.service.planner.workload import workload_of

# New trainers join each other and take a slow first step. On GPUs, CUDA and NCCL start too.
_RESTART_SECONDS = {False: 1.0, True: 30.0}
_COPY_RATE = 1e9  # the bytes a second at which a node's agent fetches state


def move_seconds(demand: Demand, to: Plan) -> float:
    """The training that is lost, if each node has to fetch all its state."""
    restart_seconds = _RESTART_SECONDS[bool(to.nodes[0].gpu_memory_bytes)]
    if not demand.architecture:
        return restart_seconds
    rank_bytes = max(state_bytes(demand.architecture, to.layout, pp_rank) for pp_rank in range(to.layout.pp))
    return restart_seconds + rank_bytes * max(len(node.devices) for node in to.nodes) / _COPY_RATE


def is_worth_moving(
    demand: Demand, current: Plan, to: Plan, step_seconds: float, steps_left: int, measured: Measured = NOTHING_MEASURED
) -> bool:
    """Whether the job would end sooner. `step_seconds` is what a step takes now."""
    saved_share = 1 - _relative_time(demand, to, measured) / _relative_time(demand, current, measured)
    return steps_left * step_seconds * saved_share > move_seconds(demand, to)


def _relative_time(demand: Demand, chosen: Plan, measured: Measured) -> float:
    if not (demand.architecture and chosen.nodes[0].gpu_memory_bytes):
        return pace_of(demand, chosen.layout)
    work = workload_of(demand, on_gpus=True)
    return step_time(work, calibrated(as_measured(chosen.nodes), work, measured), chosen.layout).total
