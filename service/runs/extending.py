"""Reads a spec whose length was raised since its run began as that run, with an entry of `changes`."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from everstep.service.spec.changes import LENGTHS, stages, until, with_checked_changes
from everstep.service.spec.explain import validated
from everstep.service.spec.schema import JobSpec, TrainSpec
from everstep.workers.records.run_record import read_record
from everstep.workers.state.checkpoints import steps_made
from everstep.workers.storage.output import Output


class Length(NamedTuple):
    field: str
    value: float

    @classmethod
    def of(cls, train: TrainSpec) -> "Length":
        given = ((field, getattr(train, field.removeprefix("train."))) for field in LENGTHS)
        return next((cls(field, value) for field, value in given if value), cls("train.epochs", 1))

    @classmethod
    def at_the_end_of(cls, spec: JobSpec) -> "Length":
        return cls.of(stages(spec)[-1].train)

    def exceeds(self, other: "Length") -> bool:
        return self.field == other.field and self.value > other.value


def as_extension(spec: JobSpec, made: int | None = None) -> tuple[JobSpec, tuple[str, ...]]:
    """Returns the spec, and a notice if it makes the run longer.

    The user's file keeps the raised length and never gets the entry, so each later start restores the earlier ones too.
    """
    with contextlib.suppress(OSError, ValueError, KeyError):  # which `run_to_resume` explains
        return _extended(spec, made)
    return spec, ()


def before_own_lengths(stored: JobSpec, spec: JobSpec, made: int) -> JobSpec:
    """The run up to the spec's first change of length. Its last length is what the spec's `train` stands for."""
    return until(stored, min([made, *(step - 1 for step in _steps_with_lengths(spec))]))


def _steps_with_lengths(spec: JobSpec) -> list[int]:
    return [change.at_step for change in spec.changes if _lengths_in(change.set)]


def _extended(spec: JobSpec, made: int | None) -> tuple[JobSpec, tuple[str, ...]]:
    record, wanted = read_record(output := Output(str(spec.output))), Length.of(spec.train)
    if record is None or wanted == Length.of((stored := JobSpec.model_validate(record.spec)).train):
        return spec, ()
    made = steps_made(output) if made is None else made
    so_far = Length.at_the_end_of(past := before_own_lengths(stored, spec, made))
    is_raised = wanted.exceeds(so_far) and not _steps_with_lengths(spec)
    if made <= (record.config.fork.step if record.config.fork else 0) or not (wanted == so_far or is_raised):
        return spec, ()
    lengths = {change.at_step: _lengths_in(change.set) for change in past.changes}
    lengths |= {made + 1: {wanted.field: wanted.value}} if wanted != so_far else {}
    plain, first = spec.plain(), (field.removeprefix("train.") for field in LENGTHS)
    plain["train"] |= {name: getattr(stored.train, name) for name in first}
    plain["changes"] += [{"at_step": step, "set": length} for step, length in lengths.items() if length]
    notice = (
        f"{wanted.field} rises from {so_far.value:.15g} to {wanted.value:.15g}. spec.yaml has that as an entry of "
        f"changes at step {made + 1}, from which the learning rate follows the new length."
    )
    return with_checked_changes(validated(plain), Path.cwd()), (notice,) * (wanted != so_far)


def _lengths_in(settings: dict[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in settings.items() if field in LENGTHS}
