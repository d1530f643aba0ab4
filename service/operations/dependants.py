"""Keeps a run's `model/` as it is while another run goes on reading it, as LoRA, DPO and distillation do."""

import contextlib

from everstep.service.domain.job_state import WrongStateError
from everstep.service.runs.exporting import exported_checkpoint
from everstep.service.runs.run_inputs import rereads_model
from everstep.service.spec.changes import stages
from everstep.service.spec.schema import JobSpec
from everstep.service.store.disk_records import ENDED
from everstep.service.store.store import Job, Store
from everstep.workers.contract.config import Objective
from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import RunRecord, read_any_record
from everstep.workers.storage.hub import is_folder
from everstep.workers.storage.locations import canonical, is_within
from everstep.workers.storage.output import Output


def check_model_may_change(store: Store, spec: JobSpec, made: int) -> None:
    """Before a run goes on from step `made`. It writes the same model again only if it ends where it ended before."""
    output = Output(str(spec.output))
    if not (output.model.exists() and output.record.exists()):
        return
    if (export := exported_checkpoint(output)) and stages(spec)[-1].first_step <= made == export.step:
        return
    if reader := next((job for job in store.output_holders() if _reads(job, output)), None):
        raise WrongStateError(
            f"that would replace {output.model}, which the run of job {reader.id} needs to resume or be forked. "
            "Go on in another output with fork_from, or have that job deleted with its output."
        )


def check_base_stays(store: Store, spec: JobSpec, objective: Objective) -> None:
    """Refuses a new run that would go on reading a model which an active job is going to replace."""
    rereads = objective.is_preference or bool(spec.model.lora or spec.model.freeze or spec.model.train_only)
    awaited = {canonical(wait.output) for wait in spec.waits}
    for place in _folders(spec, with_base=rereads):
        root, is_in_model, _ = f"{canonical(place)}/".rpartition("/model/")
        if is_in_model and root not in awaited and (writer := store.job_active_in(root)):
            raise WrongStateError(
                f"job {writer.id} is going to replace {place}, which this run would go on reading. "
                "Wait for that job with wait_for, or export a checkpoint of it to another folder."
            )


def _folders(spec: JobSpec, with_base: bool) -> list[str]:
    places = (*((spec.model.source, spec.model.adapter) if with_base else ()), spec.train.teacher)
    return [place for place in places if place and is_folder(place)]


def _reads(job: Job, output: Output) -> bool:
    def names_it(with_base: bool) -> bool:
        return any(is_within(place, str(output.model)) for place in _folders(job.spec, with_base))

    if job.spec.brings_code or not names_it(with_base=True):
        return False
    with contextlib.suppress(OSError, InputError):
        if isinstance(record := read_any_record(Output(str(job.spec.output))), RunRecord):
            return names_it(with_base=job.status.state not in ENDED or rereads_model(record.config))
    return job.status.step > 0  # its output may be on a volume that is not mounted
