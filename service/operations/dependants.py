"""Keeps a run's `model/` as it is while another run goes on reading it, as LoRA, DPO and distillation do."""

from everstep.service.domain.job_state import WrongStateError
from everstep.service.runs.exporting import is_model_after
from everstep.service.runs.run_inputs import rereads_model
from everstep.service.spec.changes import stages
from everstep.service.spec.schema import JobSpec
from everstep.service.store.disk_records import ENDED
from everstep.service.store.store import Job, Store
from everstep.workers.records.run_record import RunRecord, read_any_record
from everstep.workers.storage.hub import is_folder
from everstep.workers.storage.locations import is_within
from everstep.workers.storage.output import Output


def check_model_may_be_replaced(store: Store, spec: JobSpec, made: int) -> None:
    """A run that has ended trains on if its spec has a change ahead, and then writes another model."""
    output = Output(str(spec.output))
    if stages(spec)[-1].first_step > made and output.model.exists():
        _check_unread(store, output, "training on would replace")


def check_model_may_be_abandoned(store: Store, output: Output, back_to: int) -> None:
    if output.model.exists() and is_model_after(output, back_to):
        _check_unread(store, output, "the rollback would remove")


def _check_unread(store: Store, output: Output, effect: str) -> None:
    if reader := next((job for job in store.output_holders() if _reads(job, output)), None):
        raise WrongStateError(
            f"{effect} {output.model}, which the run of job {reader.id} needs to resume or be forked. "
            "Go on in another output with fork_from, or have that job deleted with its output."
        )


def _reads(job: Job, output: Output) -> bool:
    def is_in_model(place: str | None) -> bool:
        return bool(place and is_folder(place) and is_within(place, str(output.model)))

    if (spec := job.spec).brings_code or not any(
        map(is_in_model, (spec.model.source, spec.model.adapter, spec.train.teacher))
    ):
        return False
    if not isinstance(record := read_any_record(Output(str(spec.output))), RunRecord):
        return False  # it will begin with whatever is there
    return job.status.state not in ENDED or is_in_model(spec.train.teacher) or rereads_model(record.config)
