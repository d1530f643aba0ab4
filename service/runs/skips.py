"""Takes back skips that a run has not passed yet."""

from collections.abc import Sequence
from dataclasses import replace

from everstep.service.runs.resolving import Resolved
from everstep.service.spec.changes import Skips, merged
from everstep.workers.contract.data_config import DataConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.data.timetable import batch_of_step
from everstep.workers.records.run_record import require_record
from everstep.workers.storage.output import Output

Spans = Sequence[tuple[int, int]]


def check_skips_lie_ahead(output: Output, unskip: Spans, made: int, skip: Spans = ()) -> None:
    """`skip` are those that the same operation adds."""
    if unskip:
        data = require_record(output).config.data
        _check_not_passed(data, unskip, made)
        for first, last in unskip:
            if without(data.skip, [(first, last)]) == merged(data.skip):
                raise InputError(f"unskip has [{first}, {last}], but the run skips none of those batches.")
            if without(skip, [(first, last)]) != merged(skip):
                raise InputError(f"unskip has [{first}, {last}], and skip has some of the same batches. Remove one.")


def taking_back_skips(resolved: Resolved, unskip: Spans, made: int) -> Resolved:
    """A run's length and mixtures never depend on its skips, so nothing else changes."""
    if not unskip:
        return resolved
    _check_not_passed(data := resolved.config.data, unskip, made)
    skips = without(data.skip, unskip)
    spec = resolved.spec.model_copy(update={"given_data": resolved.spec.data.model_copy(update={"skip": list(skips)})})
    return replace(resolved, spec=spec, config=replace(resolved.config, data=replace(data, skip=skips)))


def without(skips: Spans, unskip: Spans) -> Skips:
    left = list(skips)
    for first, last in unskip:
        parts = (part for start, end in left for part in ((start, min(end, first - 1)), (max(start, last + 1), end)))
        left = [(start, end) for start, end in parts if start <= end]
    return merged(left)


def _check_not_passed(data: DataConfig, unskip: Spans, made: int) -> None:
    trained = batch_of_step(data, made)
    for first, last in unskip:
        if first > last:
            raise InputError(f"unskip has [{first}, {last}], which ends before it begins. Swap the two.")
        if first <= trained:
            raise InputError(
                f"unskip has [{first}, {last}], but step {made} has trained batch {trained}, and past steps never "
                f"change. Roll back to before batch {first}, or begin the range at {trained + 1}."
            )
