"""All checks that can be made in seconds, with no cluster started."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.reporting.trackers import check_tracking
from everstep.service.spec.demand import check_demand, code_demand, demand_of
from everstep.service.spec.forking import open_parent
from everstep.service.spec.inputs import open_inputs, sample_data
from everstep.service.spec.model_inputs import check_seq_len
from everstep.service.spec.own_code import check_code
from everstep.service.spec.resolving import check_train, choose_precision
from everstep.service.spec.resuming import run_to_resume
from everstep.service.spec.schema import JobSpec


@dataclass(frozen=True)
class Validated:
    demand: Demand
    data_files: int
    resumes: bool

    @property
    def parameters(self) -> int:
        """0 for a job that brings its own code."""
        return self.demand.architecture.parameter_count() if self.demand.architecture else 0


def validate(spec: JobSpec, nodes: Sequence[Node], made: int | None = None) -> Validated:
    check_tracking(spec.tracking, str(spec.output))
    if spec.brings_code:
        return Validated(code_demand(spec), 0, check_code(spec) is not None)
    record = run_to_resume(spec, made)
    if record:
        files, architecture = sample_data(spec), record.config.model.architecture
    else:
        parent = open_parent(spec)
        inputs = open_inputs(parent.settle(spec) if parent else spec)
        if parent:
            parent.check_fits(spec, inputs)
        check_seq_len(inputs.model, spec.data.seq_len)
        files, architecture = inputs.files, inputs.model.architecture
    precision = record.config.train.precision if record else choose_precision(spec, nodes)
    check_train(spec)
    demand = demand_of(spec, architecture, precision)
    check_demand(demand, Path(spec.model.source).name, nodes)
    return Validated(demand, len(files), record is not None)
