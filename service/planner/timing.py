"""A rough estimate of a step's time, good only for comparing the layouts of one job."""

from everstep.service.planner.demand import Demand
from everstep.workers.contract.layout import Layout

# A block's TP all-reduces take about this x (tp - 1) / hidden size of its compute time: 16 bytes a channel at
# 300 GB/s, against 72 operations a squared channel at 400 TFLOP/s.
_TP_COST_CHANNELS = 300


def step_time(demand: Demand, layout: Layout) -> float:
    """In units of the time that one device takes for one row. The busiest replica and stage set the pace."""
    shape = demand.architecture
    rows = len(layout.replica_rows(demand.global_batch_size, 0))
    if layout.pp > 1:
        # Micro-batches are padded to one size, and each stage idles while the pipeline fills and drains.
        rows = (layout.micro_batches(demand.global_batch_size) + layout.pp - 1) * layout.micro_batch_size
    compute = rows * len(layout.stage_layers(shape.layers, 0)) / (shape.layers * layout.tp)
    return compute * (1 + _TP_COST_CHANNELS * (layout.tp - 1) / shape.hidden_size)
